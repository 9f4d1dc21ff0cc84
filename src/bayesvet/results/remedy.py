"""Remedies: the next step that a finding or an error recommends, as data.

A remedy renders itself for Python or for the command line. Those that change a regression are applied by
`RegressionSpec.apply_remedy`.
"""

import json
import shlex
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from bayesvet.results.formatting import format_code

type Interface = Literal["python", "command_line"]
type OptionValue = str | float | None


def format_option(name: str, value: OptionValue, interface: Interface) -> str:
    """Return the keyword argument `name` as typed in `interface`, with `value` unless that is None."""
    if interface == "python":
        return f"{name}={'' if value is None else json.dumps(value) if isinstance(value, str) else value}"
    return f"--{name.replace('_', '-')}" + ("" if value is None else f" {shlex.quote(str(value))}")


@dataclass(frozen=True)
class Remedy:
    """One sentence of advice. `condition`, such as "if the extreme rows are correct", says when it applies.

    `formula` is the whole formula that results from the remedy, if that is known.
    """

    _: KW_ONLY
    condition: str = ""
    formula: str = field(default="", compare=False)

    def describe_action(self, interface: Interface) -> str:
        """Return the action as an imperative clause, in lower case and without a full stop."""
        raise NotImplementedError

    def render(self, interface: Interface) -> str:
        sentence = ", ".join(filter(None, [self.condition, self.describe_action(interface)]))
        return f"{sentence[0].upper()}{sentence[1:]}{self.formula and f': {format_code(self.formula)}'}."


@dataclass(frozen=True)
class Advice(Remedy):
    """Complete sentences that no program can apply. `command_line_text` replaces a `text` that names Python calls."""

    text: str
    command_line_text: str | None = None

    def render(self, interface: Interface) -> str:
        return (
            self.text if interface == "python" or self.command_line_text is None else self.command_line_text
        )


@dataclass(frozen=True)
class AddTerm(Remedy):
    """Add the formula text `term` to the linear predictor of `parameter`, or of the mean if that is None."""

    term: str
    parameter: str | None = None

    def describe_action(self, interface: Interface) -> str:
        addition = f"+ {self.term}" if self.parameter is None else f"; {self.parameter} ~ {self.term}"
        return f"add {format_code(addition)} to the formula"


@dataclass(frozen=True)
class AddModifier(Remedy):
    """Add the formula text `modifier`, such as "cens(lower=0)", to the response, or its arguments to a like one."""

    modifier: str

    def describe_action(self, interface: Interface) -> str:
        return f"add {format_code(f'| {self.modifier}')} to the response"


@dataclass(frozen=True)
class ChangeFamily(Remedy):
    family: str

    def describe_action(self, interface: Interface) -> str:
        return f"try {format_option('family', self.family, interface)}"


@dataclass(frozen=True)
class ChangeLink(Remedy):
    link: str

    def describe_action(self, interface: Interface) -> str:
        return f"try {format_option('link', self.link, interface)}"


@dataclass(frozen=True)
class SetOption(Remedy):
    """Set an option that both interfaces have, to one of `values` if any are given.

    `verb` can be "raise", for example. `purpose`, such as "to choose one", follows the option.
    """

    name: str
    values: tuple[OptionValue, ...] = (None,)
    verb: str = "use"
    purpose: str = ""

    def describe_action(self, interface: Interface) -> str:
        options = " or ".join(format_option(self.name, value, interface) for value in self.values)
        return f"{self.verb} {options} {self.purpose}".rstrip()


@dataclass(frozen=True)
class RescalePrior(Remedy):
    """Multiply the scale of the prior of `parameter` by `multiplier`."""

    parameter: str
    multiplier: float

    def describe_action(self, interface: Interface) -> str:
        ratio, direction = max((self.multiplier, "wider"), (1 / self.multiplier, "narrower"))
        option = "" if interface == "python" else " (--prior, for a formula)"
        return f"try a prior for `{self.parameter}` that is {ratio:.3g} times {direction}{option}"


def render_remedies(remedies: Iterable[Remedy], interface: Interface) -> str:
    """Return the distinct sentences of `remedies`, in order."""
    return " ".join(filter(None, dict.fromkeys(remedy.render(interface) for remedy in remedies)))
