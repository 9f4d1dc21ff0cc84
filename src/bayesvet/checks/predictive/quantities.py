"""The table of named test quantities, and those that need no module of their own.

Residuals r_i are Pearson residuals (Gelman, Meng and Stern 1996, section 2).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import override

import numpy as np

from bayesvet.checks.predictive import advice, effect_size
from bayesvet.checks.predictive.heteroscedasticity import VarianceRatio
from bayesvet.checks.predictive.nonlinearity import ResidualCorrelation
from bayesvet.checks.predictive.outcome import Outcome
from bayesvet.checks.predictive.quantity import (
    CONTINUOUS,
    COUNTS,
    MIN_OBSERVATION_COUNT,
    NUMERIC,
    Misfit,
    Quantity,
)
from bayesvet.checks.predictive.replicates import Replicates
from bayesvet.checks.predictive.sample import Sample, normalise
from bayesvet.checks.predictive.serial_correlation import Autocorrelation, compute_autocorrelation
from bayesvet.checks.predictive.survival import KaplanMeierDistance
from bayesvet.errors import OptionError
from bayesvet.results.result import SkippedCheck
from bayesvet.stats.ranks import compute_normal_quantiles

_NEIGHBOUR_COUNT = 10


def reduce_values(reduction: Callable[..., np.ndarray], sample: Sample) -> np.ndarray:
    return reduction(sample.values, axis=-1)


def compute_proportion(sample: Sample, value: float = 0) -> np.ndarray:
    return (sample.values == value).mean(axis=-1)


def compute_variance(sample: Sample) -> np.ndarray:
    """Return the variance with divisor n - 1."""
    return np.vecdot(sample.centred_values, sample.centred_values) / (sample.values.shape[-1] - 1)


def compute_sd(sample: Sample) -> np.ndarray:
    return np.sqrt(compute_variance(sample))


def compute_skewness(sample: Sample) -> np.ndarray:
    """Return m3 / m2^1.5, of the central moments with divisor n; NaN for constant values."""
    squares = np.square(sample.centred_values)
    return np.vecdot(squares, sample.centred_values) / squares.shape[-1] / squares.mean(axis=-1) ** 1.5


def compute_chi_square(sample: Sample) -> np.ndarray:
    """Return sum_i r_i²."""
    return np.vecdot(sample.residuals, sample.residuals)


def compute_qq_correlation(sample: Sample) -> np.ndarray:
    """Return the correlation of the sorted residuals with Phi⁻¹((i - 1/2) / n), which is near 1 under normality."""
    ordered = np.sort(sample.centred_residuals, axis=-1)
    return np.vecdot(ordered, _get_normal_scores(ordered.shape[-1])) / np.sqrt(sample.residual_sum_of_squares)


@lru_cache(maxsize=8)
def _get_normal_scores(count: int) -> np.ndarray:
    return normalise(compute_normal_quantiles((np.arange(count) + 0.5) / count))


def _require_covariate(sample: Sample) -> np.ndarray:
    """Stand in for the `compute` that `bind_covariate`, `build_variants` or `bind_source` supplies."""
    raise OptionError("This test quantity needs `by=`: a value for each row, or a variable of the model.")


def _has_excess_zeros(values: np.ndarray) -> bool:
    """Return whether continuous `values` have more zeros than rounding explains, judged by the nearby ties."""
    distinct, counts = np.unique(values, return_counts=True)
    zero_count, other_counts = counts[distinct == 0].sum(), counts[distinct != 0]
    if not (other_counts > 1).any():
        return bool(zero_count > 1)
    tie_count = other_counts[np.argsort(np.abs(distinct[distinct != 0]))[:_NEIGHBOUR_COUNT]].max()
    return bool(zero_count > tie_count + 3 * np.sqrt(2 * tie_count))  # 3 sds of the counts' difference


class ZeroProportion(Quantity):
    """For a categorical response, a report checks the proportion of the first level."""

    @override
    def suits_outcome(self, outcome: Outcome) -> bool:
        if outcome.is_discrete or outcome.values.size < MIN_OBSERVATION_COUNT:
            return super().suits_outcome(outcome)
        return _has_excess_zeros(outcome.values) and not outcome.has_unknown_limits

    @override
    def build_variants(self, source: Replicates) -> list[Quantity] | SkippedCheck:
        if not (levels := source.outcome.levels):
            return super().build_variants(source)
        compute = partial(compute_proportion, value=source.outcome.decode_levels(np.zeros(1))[0])
        return [replace(self, label=f"proportion of level {levels[0]}", compute=compute)]

    @override
    def get_misfit(self, outcome: Outcome, is_above: bool) -> Misfit:
        if outcome.kind in NUMERIC:
            return super().get_misfit(outcome, is_above)
        return _build_location_misfit(self.label, "higher" if is_above else "lower")


def _build_location_misfit(label: str, direction: str) -> Misfit:
    predicate = f"has a {direction} {label} than the model predicts"
    return Misfit("Misspecification", predicate, advice.suggest_for_location)


def _build_location_quantity(name: str, reduction: Callable[..., np.ndarray]) -> Quantity:
    above, below = (_build_location_misfit(name, direction) for direction in ("higher", "lower"))
    return Quantity(name, name, partial(reduce_values, reduction), above=above, below=below, priority=70)


# fmt: off
_OVERDISPERSION = Misfit("Overdispersion", "varies more than the model allows", advice.suggest_for_overdispersion)
_UNDERDISPERSION = Misfit("Underdispersion", "varies less than the model predicts", advice.suggest_for_underdispersion)
_HEAVY_TAILS = Misfit("Heavy tails", "has more extreme values than the model produces", advice.suggest_for_heavy_tails)
_LIGHT_TAILS = Misfit("Light tails", "has less extreme values than the model produces", advice.suggest_for_light_tails)

# A report runs the quantities in this order.
_ROWS = [
    KaplanMeierDistance(
        "survival", "Kaplan-Meier distance", _require_covariate, title="survival curve", side="above", priority=35,
        is_distance=True, plot_kind="survival", has_light_tails=True,
        above=Misfit(
            "Misspecified hazard", "has a Kaplan-Meier curve that the model does not reproduce",
            partial(advice.suggest_for_survival_curve, None),
        ),
    ),
    replace(
        _build_location_quantity("mean", np.mean),
        response_kinds={"binary", "ordinal"}, min_small_sample=1, effect_size_limit=effect_size.compare_locations,
    ),
    _build_location_quantity("sum", np.sum),
    replace(_build_location_quantity("median", np.median), effect_size_limit=effect_size.compare_locations),
    Quantity(
        "variance", "variance", compute_variance,
        response_kinds=NUMERIC | {"ordinal"}, min_small_sample=2, bias_side="below", priority=0,
        effect_size_limit=partial(effect_size.compare_ratio, 1.1), above=_OVERDISPERSION, below=_UNDERDISPERSION,
    ),
    Quantity(
        "sd", "standard deviation", compute_sd, bias_side="below", priority=0,
        effect_size_limit=partial(effect_size.compare_ratio, 1.05), above=_OVERDISPERSION, below=_UNDERDISPERSION,
    ),
    Quantity(
        "chi2", "chi-square discrepancy", compute_chi_square, title="chi-square",
        uses_residuals=True, requires_moments=True, response_kinds=NUMERIC, priority=80,
        effect_size_limit=partial(effect_size.compare_ratio, 1.1), above=_OVERDISPERSION, below=_UNDERDISPERSION,
    ),
    ZeroProportion(
        "zeros", "proportion of zeros", compute_proportion, title="zeros",
        response_kinds=COUNTS | {"categorical"}, bias_side="below", priority=10,
        effect_size_limit=effect_size.compare_proportions,
        above=Misfit("Zero inflation", "has more zeros than the model produces", advice.suggest_for_zero_inflation),
        below=Misfit("Zero deflation", "has fewer zeros than the model produces", advice.suggest_for_zero_deflation),
    ),
    Quantity(
        "max", "maximum", partial(reduce_values, np.max), response_kinds=NUMERIC, bias_side="below", priority=85,
        effect_size_limit=effect_size.compare_extremes, above=_HEAVY_TAILS, below=_LIGHT_TAILS,
    ),
    Quantity(
        "min", "minimum", partial(reduce_values, np.min), response_kinds=CONTINUOUS, bias_side="above", priority=90,
        effect_size_limit=effect_size.compare_extremes, above=_LIGHT_TAILS, below=_HEAVY_TAILS,
    ),
    Quantity(
        "skewness", "skewness", compute_skewness, response_kinds=CONTINUOUS, priority=60,
        effect_size_limit=partial(effect_size.compare_difference, 0.2),
        above=Misfit("Skewness", "is more right-skewed than the model predicts", advice.suggest_for_right_skew),
        below=Misfit("Skewness", "is more left-skewed than the model predicts", advice.suggest_for_left_skew),
    ),
    Quantity(
        "normality", "normal Q-Q correlation", compute_qq_correlation, title="normality",
        uses_residuals=True, response_kinds={"real"}, side="below", priority=40, plot_kind="qq",
        effect_size_limit=partial(effect_size.compare_difference, 0.002),
        below=Misfit(
            "Non-normality", "has residuals further from normal than the model allows",
            advice.suggest_for_non_normality,
        ),
    ),
    Autocorrelation(
        "autocorrelation", "lag-1 autocorrelation", compute_autocorrelation, title="serial correlation",
        uses_residuals=True, bias_side="below", priority=30,
        effect_size_limit=partial(effect_size.compare_difference, 0.1),
        above=Misfit(
            "Serial correlation", "is more similar in adjacent rows than the model predicts",
            advice.suggest_for_serial_correlation,
        ),
        below=Misfit(
            "Negative serial correlation", "is less similar in adjacent rows than the model predicts",
            advice.suggest_for_serial_correlation,
        ),
    ),
    VarianceRatio(
        "variance_ratio", "residual variance ratio", _require_covariate, title="heteroscedasticity",
        uses_residuals=True, response_kinds=NUMERIC, side="above", priority=50, plot_kind="residuals",
        has_light_tails=True, is_ratio=True, effect_size_limit=partial(effect_size.compare_ratio, 1.25),
    ),
    ResidualCorrelation(
        "residual_correlation", "residual correlation", _require_covariate, title="nonlinearity",
        uses_residuals=True, response_kinds=NUMERIC | {"binary", "ordinal"}, priority=20, plot_kind="residuals",
        has_light_tails=True, effect_size_limit=partial(effect_size.compare_difference, 0.05),
    ),
]
# fmt: on
QUANTITIES = {quantity.name: quantity for quantity in _ROWS}
