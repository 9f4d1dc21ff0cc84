"""The result of a misfit scan: its causes, what each would do to the effects, and what was scanned or skipped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from bayesvet.checks.misfit.plot_data import PlotData
from bayesvet.errors import OptionError
from bayesvet.results.annotations import Axes, DataFrame
from bayesvet.results.finding import Finding
from bayesvet.results.formatting import format_with_common_precision
from bayesvet.results.result import CheckResult

_Z_95 = 1.96
_MIN_RELATIVE_SHIFT = 0.1
_MAX_NEGLIGIBLE_SD_RATIO = 1.2


class EffectShift(NamedTuple):
    """The posterior `mean` and `sd` of the coefficient `name`, and their predicted values under a remedy."""

    name: str
    mean: float
    sd: float
    new_mean: float
    new_sd: float

    @property
    def standardised_shift(self) -> float:
        return abs(self.new_mean - self.mean) / self.sd

    @property
    def change(self) -> float:
        """The largest movement of an end of the 95% interval, in sds."""
        return self.standardised_shift + _Z_95 * abs(self.new_sd / self.sd - 1)

    @property
    def is_material(self) -> bool:
        """Whether the mean moves by more than its sd and a tenth of its size, or the sd changes by a fifth."""
        is_moved = abs(self.new_mean - self.mean) > max(self.sd, _MIN_RELATIVE_SHIFT * abs(self.mean))
        return is_moved or not 1 / _MAX_NEGLIGIBLE_SD_RATIO < self.new_sd / self.sd < _MAX_NEGLIGIBLE_SD_RATIO

    @property
    def conclusion(self) -> str:
        """How the conclusion from the 95% interval would change, or the empty string."""
        was_clear, is_clear = abs(self.mean) > _Z_95 * self.sd, abs(self.new_mean) > _Z_95 * self.new_sd
        if was_clear and is_clear and self.mean * self.new_mean < 0:
            return "its sign would reverse"
        if was_clear == is_clear or self.change < 0.5:
            return ""
        return f"its interval would {'exclude' if is_clear else 'include'} zero"

    def describe(self) -> str:
        def format_estimate(mean: float, sd: float) -> str:
            values = mean, mean - _Z_95 * sd, mean + _Z_95 * sd
            return "{} ({} to {})".format(*format_with_common_precision(values, min(self.sd, self.new_sd)))

        change = f"from {format_estimate(self.mean, self.sd)} to about {format_estimate(self.new_mean, self.new_sd)}"
        return f"`{self.name}` would go {change}{self.conclusion and f', so {self.conclusion}'}."


@dataclass(frozen=True, eq=False, repr=False)
class Misfit(CheckResult):
    """One cause of misfit.

    Attributes:
        title: the statistical term for the cause.
        shifts: the predicted change of every effect, given the causes before this one.
        is_negligible: whether it is detectable but too small to matter.
        rows: the positions of any influential rows among the model's.
    """

    finding: Finding
    title: str
    shifts: tuple[EffectShift, ...]
    is_negligible: bool
    plot_data: PlotData
    rows: tuple[int, ...] = ()

    @property
    def findings(self) -> list[Finding]:
        return [self.finding]

    @property
    def table(self) -> DataFrame:
        """By effect, the posterior `mean` and `sd`, and the predicted `new_mean` and `new_sd`."""
        import pandas as pd

        return pd.DataFrame(self.shifts, columns=EffectShift._fields).set_index("name")

    def _format_table(self) -> DataFrame | None:
        return self.table if self.shifts else None

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the residuals that show the misfit, on `ax` if given. Return the axes."""
        from bayesvet.plots.misfit import plot_series

        options = {name: value for name, value in vars(self.plot_data).items() if name != "caption"}
        return plot_series(**options, ax=ax)


@dataclass(frozen=True, eq=False, repr=False)
class MisfitScan(CheckResult):
    """The scan of the observed `variable`.

    Attributes:
        misfits: the causes found, in order of priority.
        other_findings: one for each cause that was scanned and not found, or that should have been scanned.
        scanned: by cause, the columns, pairs or groupings that were tested.
        skipped: by cause, why nothing was tested.
        symptoms: the causes that are significant alone, but were not selected beside `misfits`.
    """

    variable: str
    misfits: Sequence[Misfit]
    other_findings: Sequence[Finding]
    scanned: Mapping[str, tuple[str, ...]]
    skipped: Mapping[str, str]
    symptoms: tuple[str, ...] = ()

    @cached_property
    def findings(self) -> list[Finding]:
        return [*(misfit.finding for misfit in self.misfits), *self.other_findings]

    @property
    def table(self) -> DataFrame:
        """By cause, the `level`, the adjusted `p_value`, and what was `scanned` or the reason that nothing was."""
        import pandas as pd

        findings = {finding.check.removeprefix("misfit."): finding for finding in self.findings}
        rows: dict[str, tuple[str, float | None, str]] = {
            name: (x.level, x.value, ", ".join(self.scanned.get(name, ()))) for name, x in findings.items()
        }
        rows |= {name: ("symptom", *rows[name][1:]) for name in self.symptoms}
        rows |= {name: ("skipped", None, reason) for name, reason in self.skipped.items()}
        return pd.DataFrame.from_dict(rows, orient="index", columns=["level", "p_value", "scanned"])

    def _format_table(self) -> DataFrame:
        return self.table

    def _format_sentences(self) -> list[str]:
        return [str(misfit.finding) for misfit in self.misfits]

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the leading misfit, on `ax` if given. Return the axes."""
        if not self.misfits:
            raise OptionError(f"The scan found no misfit of `{self.variable}`, so it has nothing to plot.")
        return self.misfits[0].plot(ax=ax)
