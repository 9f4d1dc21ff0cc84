"""The interface of a test quantity: its value, when it is checked, how it is judged, and what a misfit means."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from bayesvet.checks.predictive.effect_size import EffectSizeLimit
from bayesvet.checks.predictive.outcome import Outcome
from bayesvet.checks.predictive.replicates import ATTACH_MODEL, Replicates
from bayesvet.checks.predictive.sample import Covariate, Sample
from bayesvet.models.metadata import ResponseKind
from bayesvet.results.remedy import Advice, Remedy
from bayesvet.results.result import SkippedCheck

type Side = Literal["both", "above", "below"]

CONTINUOUS: frozenset[ResponseKind] = frozenset(["real", "bounded"])
COUNTS: frozenset[ResponseKind] = frozenset(["count", "bounded count"])
NUMERIC = CONTINUOUS | COUNTS
MIN_OBSERVATION_COUNT = 8
_MAX_COMPONENT_COUNT = 8


@dataclass(frozen=True)
class Misfit:
    """A departure from the model. Its headline is "`term`: `response` `predicate`."."""

    term: str
    predicate: str
    suggest_remedies: Callable[[Outcome], Sequence[Remedy]]


def _suggest_judging_size(outcome: Outcome) -> list[Remedy]:
    return [Advice("Judge whether a difference of this size matters before changing the model.")]


@dataclass(frozen=True, eq=False)
class Quantity:
    """A test quantity T. Its functions must be picklable, since an executor may send them to other processes.

    Attributes:
        name: the `statistic` of `ppc`; the finding's check is `ppc.<name>`.
        label: the noun in sentences. `title` replaces it in a report's verdict.
        compute: maps a `Sample` to T, reducing the last axis.
        uses_residuals: whether T depends on the moments. If it `requires_moments`, replicates cannot replace them.
        uses_theta: whether T depends on the draw in another way.
        response_kinds: those for which a report checks T.
        min_small_sample: a report also checks T for any response with this many observations, but under 8.
        side: where the data must lie, relative to the replicates, to count as a misfit in a report.
        is_distance: whether only a high T is a misfit, in `ppc` too.
        warn_below: the tail probability under which a report warns.
        effect_size_limit: says whether a misfit is negligible, so that it cannot fail.
        has_light_tails: whether T's tails are at most exponential, in logs if it `is_ratio`.
        bias_side: where the data of a correct model with many coefficients tend to lie.
        above, below: the misfit that data on that side of the replicates show; by default, misspecification.
        priority: the rank of that misfit among causes, from 0 to 99. A report lists the lowest first.
        plot_kind: the default plot, unless T uses residuals and the moments are unknown.
        covariate, relation: the variable to which T relates the residuals, and words such as "across `g`".
    """

    name: str
    label: str
    compute: Callable[[Sample], np.ndarray]
    _: KW_ONLY
    title: str = ""
    uses_residuals: bool = False
    requires_moments: bool = False
    uses_theta: bool = False
    is_thread_safe: bool = True
    response_kinds: Collection[ResponseKind] = ()
    min_small_sample: int = MIN_OBSERVATION_COUNT
    side: Side = "both"
    is_distance: bool = False
    warn_below: float = 0.01
    effect_size_limit: EffectSizeLimit | None = None
    has_light_tails: bool = False
    is_ratio: bool = False
    bias_side: Side | None = None
    above: Misfit | None = None
    below: Misfit | None = None
    priority: int = 50
    plot_kind: str | None = None
    covariate: Covariate | None = None
    relation: str = ""

    def bind_covariate(self, source: Replicates, by: object) -> Quantity | None:
        """Return T for the argument `by` of `ppc`, or None if T takes no covariate, so that `by` splits the data."""
        return None

    def bind_source(self, source: Replicates) -> Quantity:
        """Return T with whatever it takes from the replicates that it is about to be computed for."""
        return self

    def suits_outcome(self, outcome: Outcome) -> bool:
        """Return whether a report checks T."""
        if outcome.values.size < MIN_OBSERVATION_COUNT:
            return outcome.values.size >= self.min_small_sample
        if (
            outcome.censoring_limits is not None and self.uses_residuals
        ):  # Quantile residuals are real numbers.
            return "real" in self.response_kinds
        # Statistics of the recorded values would mostly test the imputed limits.
        return outcome.kind in self.response_kinds and not outcome.has_unknown_limits

    def build_variants(self, source: Replicates) -> list[Quantity] | SkippedCheck:
        """Return the forms of T that a report tries, of which it keeps the most extreme; or why it cannot."""
        outcome = source.outcome
        if self.requires_moments and not source.has_moments:
            reason = f"The {self.label} of `{outcome.name}` needs its mean and variance at each draw."
            return SkippedCheck(f"ppc.{self.name}", reason, [] if outcome.model else [ATTACH_MODEL])
        if outcome.levels and outcome.level_values is None and not self.uses_residuals:
            is_proportion = outcome.kind == "binary" and self.name == "mean"
            label = f"{self.label} of the levels 0 to {len(outcome.levels) - 1}"
            label = f"proportion of level {outcome.levels[1]}" if is_proportion else label
            return [replace(self, label=label)]
        # The components of a vector have their own scales, so each is checked alone unless there are many.
        event_shape = outcome.distribution.event_shape if outcome.distribution else ()
        max_count = min(_MAX_COMPONENT_COUNT, outcome.values.size / MIN_OBSERVATION_COUNT)
        if self.uses_residuals or len(event_shape) != 1 or event_shape[0] > max_count:
            return [self]
        return [
            replace(
                self,
                label=f"{self.label} in column {index}",
                compute=partial(self._compute_component, slice(index, None, event_shape[0])),
            )
            for index in range(event_shape[0])
        ]

    def _compute_component(self, component: slice, sample: Sample) -> np.ndarray:
        values = sample.values[:, component]
        return self.compute(Sample(values, values.shape[1:], compute_theta=sample.compute_theta))

    def get_misfit(self, outcome: Outcome, is_above: bool) -> Misfit:
        predicate = f"has a {'higher' if is_above else 'lower'} {self.label} than the model predicts"
        default = Misfit("Misspecification", predicate, _suggest_judging_size)
        return (self.above if is_above else self.below) or default

    def find_artefacts(self, source: Replicates) -> list[str]:
        """Return sentences on any feature of the data that makes T extreme without misfit."""
        return []

    def get_plot_covariate(self, outcome: Outcome) -> Covariate | None:
        """Return the default horizontal axis of residual and interval plots."""
        return self.covariate
