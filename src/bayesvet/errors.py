"""The errors and warnings that bayesvet raises. Each message names the variable, the value and the remedy."""

from bayesvet.results.escaping import escape_control_characters
from bayesvet.results.remedy import Interface, Remedy, render_remedies


class _ExceptionWithRemedies(Exception):
    """An error or warning whose text is `message`, then the `remedies`."""

    def __init__(self, message: str, *remedies: Remedy) -> None:
        super().__init__(message, *remedies)
        self.message, self.remedies = message, remedies

    def render(self, interface: Interface) -> str:
        """Return the text, with the arguments or options of `interface`."""
        text = f"{self.message} {render_remedies(self.remedies, interface)}"
        return escape_control_characters(text.rstrip())

    def __str__(self) -> str:
        return self.render("python")


class BayesvetError(_ExceptionWithRemedies):
    """Base class of every error that bad input can cause."""


class DataError(BayesvetError, ValueError):
    """A value, array, table or file cannot be used."""


class ModelError(BayesvetError, ValueError):
    """A model function or a distribution is written in a way that has no meaning."""


class FormulaError(ModelError):
    """A regression formula cannot be read, or does not fit its table."""


class OptionError(BayesvetError, ValueError):
    """An argument has a value that the function does not accept."""


class LimitError(BayesvetError):
    """The input is past one of the stated limits."""


class InferenceError(BayesvetError, RuntimeError):
    """No reliable result can be computed."""


class BayesvetWarning(_ExceptionWithRemedies, UserWarning):
    """A result was returned, but needs the user's attention."""
