"""The results of predictive checks, with their verdicts and findings."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import numpy as np

from bayesvet.checks.predictive.p_values import PValues, estimate_tail_probability, is_beyond_replicates
from bayesvet.checks.predictive.quantity import Side
from bayesvet.checks.predictive.replicates import ATTACH_MODEL
from bayesvet.results.annotations import Axes, DataFrame, Panels
from bayesvet.results.finding import Finding, Level
from bayesvet.results.formatting import format_number
from bayesvet.results.remedy import Advice, Remedy
from bayesvet.results.result import CheckResult

FAIL_BELOW = 0.002
_MIN_LOG_LIKELIHOOD_RATIO = 4  # A tail probability at the threshold reaches this about once in 400 times.


@dataclass(frozen=True)
class DecisionThresholds:
    """The thresholds for a tail probability, which are divided among `test_count` checks (Bonferroni)."""

    warn_below: float = 0.025
    test_count: int = 1
    side: Side = "both"


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck(PValues, CheckResult):
    """The p-values of one test quantity, and the verdict on them.

    Attributes:
        group: the group of `by` to which the check is restricted.
        remarks: further sentences of evidence.
        reference_p_values: the mid-p-values of the refits that give `calibrated_p_value`.
        bias: the part of `z_score` that a correct model would show too. It affects the verdict, not the p-values.
        skip_reason: why there can be no verdict.
    """

    standard: DecisionThresholds = DecisionThresholds()
    _: KW_ONLY
    group: str | None = None
    remarks: tuple[str, ...] = ()
    calibrated_p_value: float | None = None
    calibrated_mcse: float | None = None
    reference_p_values: np.ndarray | None = None
    bias: float = 0.0
    skip_reason: str = ""

    @property
    def name(self) -> str:
        return self.quantity.name

    @property
    def variable(self) -> str:
        return self.source.outcome.name

    @property
    def title(self) -> str:
        return self.quantity.title or self.quantity.label

    @property
    def priority(self) -> int:
        return self.quantity.priority

    @property
    def plot_kind(self) -> str:
        lacks_moments = self.quantity.uses_residuals and not self.source.has_moments
        if self.quantity.plot_kind and self.group is None and not lacks_moments:
            return self.quantity.plot_kind
        return "scatter" if np.ndim(self.observed) else "statistic"

    @property
    def is_above(self) -> bool:
        """Whether the data's value lies above the replicates'."""
        return bool((self.mid_p if self.calibrated_p_value is None else self.calibrated_p_value) < 0.5)

    @property
    def _margins(self) -> np.ndarray:
        """By how much each replicate is more extreme than the data on the judged side, in increasing order."""
        side, differences = self.standard.side, self._standardised_differences + self.bias
        is_upper_tail = self.p_value <= self.p_lower if side == "both" else side == "above"
        return differences if is_upper_tail else -differences[::-1]

    @property
    def tail(self) -> float:
        """The tail probability that is compared with the thresholds."""
        may_extrapolate = self.quantity.has_light_tails and self.standard.test_count > 1
        return estimate_tail_probability(self._margins, may_extrapolate) if self.is_defined else np.nan

    @cached_property
    def _negligible_limit(self) -> str | None:
        """The effect size limit, in words, if the misfit is within it."""
        observed, replicated = (self.compute_quantile(x, 0.5) for x in (self.observed, self.replicated))
        if self.quantity.effect_size_limit is None or not np.isfinite(observed - replicated):
            return None
        return self.quantity.effect_size_limit(observed, replicated, self.source.outcome.values)

    @cached_property
    def level(self) -> Level:
        if not self.is_defined or self.skip_reason:
            return "skipped"
        tail = self.tail * self.standard.test_count
        if tail < FAIL_BELOW or is_beyond_replicates(self._margins):
            return "warn" if self._negligible_limit else "fail"
        if self.calibrated_p_value is not None:
            tail = min(tail, self.calibrated_p_value, 1 - self.calibrated_p_value)
        return "warn" if tail < self.standard.warn_below else "ok"

    @property
    def is_conclusive(self) -> bool:
        """Whether more draws are unlikely to change `level`.

        Either the tail probability is significantly above the warning threshold, by a binomial likelihood ratio at
        the effective sample size, or the data lie so far beyond the replicates that even a Cauchy tail would fail.
        """
        if not self.is_defined:
            return not self.draws
        margins, threshold = self._margins, self.standard.warn_below / self.standard.test_count
        if not (tail := float(np.mean(margins >= 0))):
            min_distance = np.ptp(margins) * max(1 / (FAIL_BELOW * self.draws), 1)
            return is_beyond_replicates(margins) and bool(-margins[-1] > min_distance)
        ess = min(max(self.p_value * (1 - self.p_value), 1 / self.draws) / self.mcse**2, self.draws)
        tail = min(tail, 0.5)
        divergence = tail * math.log(tail / threshold) + (1 - tail) * math.log((1 - tail) / (1 - threshold))
        return tail > threshold and ess * divergence > _MIN_LOG_LIKELIHOOD_RATIO

    @property
    def extreme(self) -> bool:
        return self.level in ("warn", "fail")

    @property
    def subject(self) -> str:
        """The label of this check in a table, such as "mean of y"."""
        return f"{self.quantity.label} of {self.variable}"

    def _describe_values(self) -> str:
        words = [f"The {self.quantity.label} of `{self.variable}`", self.quantity.relation]
        subject = " ".join(filter(None, [*words, self.group and f"in {self.group}"]))
        if not self.is_defined:
            draw_count = len(self.replicated)
            return f"{subject} is undefined in {draw_count - self.draws:,} of {draw_count:,} draws."
        quantiles = (self.compute_quantile(self.replicated, probability) for probability in (0.025, 0.975))
        observed, low, high = _format_distinctly(self.compute_quantile(self.observed, 0.5), *quantiles)
        return (
            f"{subject} is {'about ' if np.ndim(self.observed) else ''}{observed}; 95% of replicates give "
            f"{low if low == high else f'{low} to {high}'} (Pr(replicate ≥ data) = {self.p_value:.3f}, "
            f"Pr(≤) = {self.p_lower:.3f})."
        )

    @property
    def findings(self) -> list[Finding]:
        outcome, covariate = self.source.outcome, self.quantity.covariate
        headline, evidence = self._describe_values(), list(self.remarks)
        remedies: Sequence[Remedy] = []
        if not self.is_defined:
            remedies = [Advice("Use a quantity that is defined for these values.")]
        elif self.skip_reason:
            evidence, remedies = [self.skip_reason], [] if outcome.model else [ATTACH_MODEL]
        elif self.extreme:
            misfit = self.quantity.get_misfit(outcome, self.is_above)
            if limit := self._negligible_limit:
                evidence.insert(0, f"The difference is small ({limit}), and may not matter in practice.")
            evidence.insert(0, headline)
            headline = f"{misfit.term}: `{self.variable}` {misfit.predicate}."
            remedies = misfit.suggest_remedies(outcome)
        value = None if self.level == "skipped" else self.p_value
        subject = (self.variable, covariate.name) if covariate and covariate.is_column else (self.variable,)
        check, text = f"ppc.{self.name}", " ".join(evidence)
        return [Finding(check, self.level, value, headline, remedies, evidence=text, subject=subject)]

    @property
    def notes(self) -> list[str]:
        notes = list(self.source.notes)
        if self.is_defined and (undefined_count := len(self.replicated) - self.draws):
            notes.append(f"The quantity is undefined in {undefined_count:,} draws, which are left out.")
        if self.p_tie > 0:
            notes.append(
                f"{self.p_tie:.1%} of replicates tie with the data. Ties count in both tails, and a check is extreme "
                f"only if one tail is small; the mid-p-value is {self.mid_p:.3f}."
            )
        if self.quantity.uses_residuals and not self.source.has_moments:
            notes.append("Without expected values, residuals are differences from the mean replicate.")
        return notes

    def _format_sentences(self) -> list[str]:
        errors = f"Monte Carlo errors: {self.mcse:.2g} and {self.mcse_lower:.2g}, from {self.draws:,} draws."
        return [*super()._format_sentences(), *([errors] if self.is_defined else []), *self.notes]

    def plot(self, kind: str | None = None, *, by: object = None, ax: Axes | None = None) -> Axes | Panels:
        """Plot the check, and return the axes (an array of them for "replicates").

        Args:
            kind: "statistic", "scatter", "difference" or "ratio" for the quantity; "data", "replicates", "density",
                "ecdf", "rootogram", "bars" or "intervals" for the data; "residuals" or "qq"; or "survival" for
                Kaplan-Meier curves. By default, `plot_kind`.
            by: the horizontal axis of residuals and intervals, or the groups of curves: values, or a variable's name.
            ax: the Matplotlib axes on which to draw.
        """
        from bayesvet.checks.predictive.plotting import plot_check

        return plot_check(self, self.plot_kind if kind is None else kind, self.group, by, ax)


def _format_distinctly(*values: float) -> list[str]:
    """Format `values` with three significant digits, or as many more as distinguish them."""
    texts = [format_number(value) for value in values]
    for digit_count in range(4, 10):
        if len(set(texts)) == len(set(values)):
            break
        texts = [f"{value:,.{digit_count}g}" for value in values]
    return texts


def select_most_extreme(checks: Iterable[PredictiveCheck]) -> PredictiveCheck:
    levels = ["fail", "warn", "ok", "skipped"]
    return min(checks, key=lambda check: (levels.index(check.level), check.tail, -abs(check.z_score)))


@dataclass(frozen=True, eq=False, repr=False)
class GroupChecks(CheckResult):
    """One check in each group: `result["A"]` is a `PredictiveCheck`, and the attributes are arrays over `labels`.

    The thresholds are divided among the groups, and the verdict is that of the most extreme.
    """

    checks: dict[str, PredictiveCheck]

    def __getitem__(self, label: object) -> PredictiveCheck:
        return self.checks[str(label)]

    @property
    def labels(self) -> list[str]:
        return list(self.checks)

    @property
    def p_value(self) -> np.ndarray:
        return np.array([check.p_value for check in self.checks.values()])

    @property
    def p_lower(self) -> np.ndarray:
        return np.array([check.p_lower for check in self.checks.values()])

    @property
    def observed(self) -> np.ndarray:
        return np.stack([check.observed for check in self.checks.values()], axis=-1)

    @property
    def replicated(self) -> np.ndarray:
        return np.stack([check.replicated for check in self.checks.values()], axis=-1)

    @cached_property
    def worst(self) -> PredictiveCheck:
        return select_most_extreme(self.checks.values())

    @property
    def extreme(self) -> bool:
        return self.worst.extreme

    @property
    def findings(self) -> list[Finding]:
        return self.worst.findings

    @property
    def table(self) -> DataFrame:
        """By group, the medians over draws of `observed` and `replicated`, the p-values, and their error."""
        import pandas as pd

        checks = self.checks.values()
        medians = {
            "observed": pd.DataFrame(np.atleast_2d(self.observed)).median().to_numpy(),
            "replicated": pd.DataFrame(self.replicated).median().to_numpy(),
        }
        tails = {"p_value": self.p_value, "p_lower": self.p_lower, "mcse": [check.mcse for check in checks]}
        return pd.DataFrame(medians | tails, index=self.labels)

    def _format_table(self) -> DataFrame:
        return self.table

    def _format_sentences(self) -> list[str]:
        return [f"The most extreme of {len(self.checks):,} groups: {self.findings[0]}", *self.worst.notes]

    def plot(self, kind: str | None = None, *, by: object = None, ax: Axes | None = None) -> Axes | Panels:
        """Plot the most extreme group; see `PredictiveCheck.plot`."""
        return self.worst.plot(kind, by=by, ax=ax)
