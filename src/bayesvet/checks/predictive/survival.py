"""The test quantity `survival`: how far a Kaplan-Meier curve lies from those that the model predicts."""

from dataclasses import dataclass, replace
from functools import partial
from typing import override

import numpy as np

from bayesvet import distributions as d
from bayesvet.checks.predictive.advice import SURVIVAL_FAMILIES, suggest_for_survival_curve
from bayesvet.checks.predictive.outcome import Outcome
from bayesvet.checks.predictive.quantity import MIN_OBSERVATION_COUNT, Misfit, Quantity
from bayesvet.checks.predictive.replicates import Replicates
from bayesvet.checks.predictive.sample import Covariate, Groups, Sample
from bayesvet.distributions.truncated import remove_censoring
from bayesvet.errors import LimitError
from bayesvet.stats.kaplan_meier import estimate_kaplan_meier

MAX_CURVE_COUNT = 6
_GRID_LEVELS = np.linspace(0.02, 0.98, 25)
_NEGLIGIBLE_DIFFERENCE = 0.02  # of survival probabilities


@dataclass(frozen=True)
class Cohort:
    """The `rows` that share a Kaplan-Meier curve, with their right-censoring `limits` and any delayed `entries`."""

    label: str
    rows: np.ndarray
    limits: np.ndarray
    entries: np.ndarray | None

    def estimate_survival(self, sample: Sample, grid: np.ndarray) -> np.ndarray:
        times = sample.values[:, self.rows]
        return estimate_kaplan_meier(times, times >= self.limits, grid, self.entries)


def build_cohorts(source: Replicates, covariate: Covariate | None) -> list[Cohort]:
    """Return one cohort for each level of `covariate`, or for each third of a numeric one, or one for all rows."""
    outcome, size = source.outcome, source.outcome.values.size
    groups = Groups(np.zeros(size, dtype=np.intp), ("",))
    if covariate is not None:
        groups = Groups.from_values(values := covariate.values)
        if len(groups.levels) > MAX_CURVE_COUNT:
            if isinstance(values, Groups) or values.dtype.kind not in "iuf":
                raise LimitError(
                    f"`{covariate.name}` has {len(groups.levels):,} groups, and Kaplan-Meier curves are limited to "
                    f"{MAX_CURVE_COUNT}; merge some."
                )
            groups = Groups.from_tertiles(values)
    limits, entries = np.full(size, np.inf), None
    if outcome.censoring_limits is not None and not source.has_completed_data:
        limits = outcome.censoring_limits[1]
    inner = outcome.distribution and remove_censoring(outcome.distribution)
    if isinstance(inner, d.Truncated) and (low := inner.limits()[0]).is_constant and low.size > 1:
        entries = np.broadcast_to(low.value, outcome.shape).ravel()
    return [
        Cohort(level, rows, limits[rows], None if entries is None else entries[rows])
        for level, rows in zip(groups.levels, np.split(groups.order, groups.starts[1:]), strict=True)
    ]


def compute_distance(
    references: list[tuple[Cohort, np.ndarray, np.ndarray, np.ndarray]], sample: Sample
) -> np.ndarray:
    """Return the largest |S(t) - mean| / sd over the cohorts and their grids, with the moments of replicated S(t)."""
    distances = [
        (np.abs(cohort.estimate_survival(sample, grid) - mean) / sd).max(axis=-1)
        for cohort, grid, mean, sd in references
    ]
    return np.max(distances, axis=0)


def _describe_small_difference(
    difference: float, observed: float, replicated: float, y: np.ndarray
) -> str | None:
    return (
        f"under {_NEGLIGIBLE_DIFFERENCE} in survival probability"
        if difference < _NEGLIGIBLE_DIFFERENCE
        else None
    )


class KaplanMeierDistance(Quantity):
    @override
    def suits_outcome(self, outcome: Outcome) -> bool:
        is_survival = outcome.regression is not None and outcome.regression.family in SURVIVAL_FAMILIES
        return (is_survival or outcome.has_unknown_limits) and outcome.values.size >= MIN_OBSERVATION_COUNT

    @override
    def bind_covariate(self, source: Replicates, by: object) -> Quantity:
        return self._bind_groups(source.outcome.get_covariate(by))

    @override
    def build_variants(self, source: Replicates) -> list[Quantity]:
        """Try all rows together, and the levels of each factor, whose curves show non-proportional hazards."""
        return [self] + [
            self._bind_groups(covariate)
            for covariate in source.outcome.covariates
            if isinstance(groups := covariate.values, Groups)
            and 1 < len(groups.levels) <= MAX_CURVE_COUNT
            and groups.sizes.min() >= MIN_OBSERVATION_COUNT
        ]

    def _bind_groups(self, covariate: Covariate) -> Quantity:
        predicate = f"has Kaplan-Meier curves across `{covariate.name}` that the model does not reproduce"
        misfit = Misfit("Misspecified hazard", predicate, partial(suggest_for_survival_curve, covariate))
        return replace(self, covariate=covariate, relation=f"across `{covariate.name}`", above=misfit)

    @override
    def bind_source(self, source: Replicates) -> Quantity:
        """The grids and the reference curves come from replicates, so that they do not favour or penalise the data."""
        (data, replicates), references, difference = source.examples, [], 0.0
        for cohort in build_cohorts(source, self.covariate):
            times = replicates.values[:, cohort.rows]
            grid = np.quantile(times[(times < cohort.limits) | (times >= cohort.limits).all()], _GRID_LEVELS)
            curves = cohort.estimate_survival(replicates, grid)
            mean, sd = curves.mean(axis=0), np.hypot(curves.std(axis=0), 0.5 / len(cohort.rows))
            references.append((cohort, grid, mean, sd))
            difference = max(
                difference, np.abs(cohort.estimate_survival(data, grid).mean(axis=0) - mean).max()
            )
        limit = partial(_describe_small_difference, difference)
        return replace(self, compute=partial(compute_distance, references), effect_size_limit=limit)
