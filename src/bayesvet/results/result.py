"""The base class of results that hold findings, and the result of a check that could not run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self

from bayesvet.results.finding import Finding
from bayesvet.results.formatting import format_html, format_text
from bayesvet.results.remedy import Remedy

if TYPE_CHECKING:
    import pandas as pd


class CheckResult:
    """A printable result. A subclass defines `findings` as a field or a property; a dataclass needs `repr=False`."""

    if TYPE_CHECKING:  # At run time, a dataclass would take this property for the default of its field.

        @property
        def findings(self) -> Sequence[Finding]: ...

    @property
    def ok(self) -> bool:
        """Whether every check ran and none failed. There may still be warnings."""
        return all(finding.level in ("ok", "warn") for finding in self.findings)

    def _format_sentences(self) -> list[str]:
        return [str(finding) for finding in self.findings]

    def _format_table(self) -> pd.DataFrame | None:
        """Return the table that is shown above the sentences, or None."""
        return None

    def __repr__(self) -> str:
        return format_text(self._format_table(), self._format_sentences())

    def _repr_html_(self) -> str:
        return format_html(self._format_table(), self._format_sentences())


class _Error(Protocol):
    """The attributes of a `BayesvetError`, whose module imports this package."""

    message: str
    remedies: tuple[Remedy, ...]


@dataclass(eq=False, repr=False)
class SkippedCheck(CheckResult):
    """The result of a check that could not run. The fields are those of its one finding."""

    check: str
    headline: str
    remedies: Sequence[Remedy] = ()
    evidence: str = ""

    @classmethod
    def from_error(cls, check: str, headline: str, error: _Error) -> Self:
        """Return a skipped `check` that has the message of `error` as its evidence, and the same remedies."""
        return cls(check, headline, error.remedies, error.message)

    @property
    def findings(self) -> list[Finding]:
        return [Finding(self.check, "skipped", None, self.headline, self.remedies, evidence=self.evidence)]
