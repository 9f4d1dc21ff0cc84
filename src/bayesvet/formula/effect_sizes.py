"""How large a coefficient may plausibly be. Its default prior is normal, with a multiple of that as its sd."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bayesvet.formula.column_scales import ColumnScales, compute_variance_inflation
from bayesvet.formula.design import DesignMatrix
from bayesvet.formula.pilot import PilotModel, fit_pilot

MAX_SD_PER_IQR = 2.0  # A normal column has 0.74, and an exponential one 0.91.
NULL_ERROR_FACTOR = 1.5  # The prior then supplies at most 7% of the precision of a weak effect.
# Of the pilot estimate. A larger factor leaves the posterior mean of a steep logistic slope biased away from 0.
ESTIMATE_FACTOR = 0.6
MAX_PILOT_GROUPS = 30  # Bounds the number of pilot fits for one group term.


@dataclass(frozen=True)
class Thresholds:
    """The `labels` of the thresholds of an ordinal response, whether they must increase, and the set of each row."""

    labels: tuple[str, ...]
    is_ordered: bool
    group_codes: np.ndarray

    @property
    def run_length(self) -> int:
        """The number of consecutive cutpoints that increase."""
        return len(self.labels) if self.is_ordered else 1


@dataclass(frozen=True)
class PredictorScale:
    """What the default priors of one linear predictor are scaled to, apart from its design.

    Attributes:
        centre, unit: a typical value of the predictor less its offset, and the unit in which it varies.
        pilot: None if no response reveals the coefficients.
        prefix: starts the name of each of the predictor's parameters.
        cutpoint_names: those of an ordinal response, which replace the intercept.
        is_least_squares: as for `Family`.
        pilot_scale: the centre and unit of `pilot`, if its link is not the predictor's.
        group_codes: the group of each row, if the sizes are those of varying slopes.
        thresholds: the structure of the cutpoints, which come in one set for each group.
        bounds: the range of the population term in each row, if the link can put the mean outside its domain.
        has_residual_pilot: whether `pilot` models the residuals of another, and so only adds to the other bounds.
    """

    centre: float
    unit: float
    pilot: PilotModel | None
    prefix: str = ""
    cutpoint_names: tuple[str, ...] = ()
    is_least_squares: bool = False
    pilot_scale: tuple[float, float] | None = None
    group_codes: np.ndarray | None = None
    thresholds: Thresholds | None = None
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    has_residual_pilot: bool = False

    def standardise_pilot(self) -> PilotModel:
        assert self.pilot is not None
        return self.pilot.standardise(*self.pilot_scale or (self.centre, self.unit))

    def subtract_offset(self, offset: np.ndarray, weights: np.ndarray | None) -> PredictorScale:
        """Return the scale of what remains of the predictor, if `offset` is a known part of it."""
        mean = float(np.average(offset, weights=weights))
        unit = float(np.sqrt(self.unit**2 + np.average((offset - mean) ** 2, weights=weights)))
        bounds = self.bounds and (self.bounds[0] - offset, self.bounds[1] - offset)
        return replace(
            self, centre=self.centre - mean, unit=unit, pilot=None, pilot_scale=None, bounds=bounds
        )


type EffectSizeRule = Callable[[DesignMatrix, ColumnScales, PredictorScale, np.ndarray | None], np.ndarray]


def estimate_effect_sizes(
    matrix: DesignMatrix, scales: ColumnScales, predictor: PredictorScale, weights: np.ndarray | None
) -> np.ndarray:
    """Return a size, in the predictor's unit, for the intercept or cutpoints, then for the coefficient of each column.

    Each is the largest of: one unit per sd of the column; a multiple of the standard error that the design
    allows; and a multiple of the pilot estimate less its standard error. The last is 0 under separation,
    where that error is infinite. For varying slopes, the pilot is fitted within groups instead.
    """
    sizes = np.concatenate([[1.0], np.where(scales.is_indicator, 1, 1 / scales.partial_sd)])
    bounds = np.concatenate([[1.0], 1 / scales.sd])
    with np.errstate(all="ignore"):
        if predictor.group_codes is not None:
            bounds[1:] *= _estimate_within_group_sizes(matrix, scales, predictor, predictor.group_codes)
        else:
            multipliers = np.ones(len(bounds))
            if predictor.pilot is None or predictor.has_residual_pilot:
                multipliers[1:] = np.sqrt(compute_variance_inflation(scales.correlation, scales.is_redundant))
            if predictor.pilot is not None:
                estimated = _estimate_standardised_sizes(matrix, scales, predictor.standardise_pilot())
                multipliers = np.fmax(multipliers, estimated) if predictor.has_residual_pilot else estimated
            bounds *= multipliers
    bounds[1:][scales.is_indicator] = np.maximum(bounds[1:][scales.is_indicator], bounds[0])
    if not predictor.is_least_squares:
        bounds = np.fmax(bounds, _allow_for_outliers(matrix, scales, weights, sizes))
    # Rounding keeps the priors independent of the order of summation, and so of the number of cores.
    return sizes * np.fmax(np.round(bounds / sizes, 2), 1)


def widen_intercept(rule: EffectSizeRule, size: float) -> EffectSizeRule:
    """Return `rule` for an intercept that also compensates for an uncentred term, whose mean has the effect `size`."""

    def estimate_sizes(
        matrix: DesignMatrix, scales: ColumnScales, predictor: PredictorScale, weights: np.ndarray | None
    ) -> np.ndarray:
        sizes = rule(matrix, scales, predictor, weights)
        return np.where(np.r_[True, scales.is_indicator], np.round(np.hypot(sizes, size), 2), sizes)

    return estimate_sizes


def _estimate_standardised_sizes(matrix: DesignMatrix, scales: ColumnScales, pilot: PilotModel) -> np.ndarray:
    columns = matrix.values - scales.mean
    columns /= scales.sd
    estimate = fit_pilot(pilot, columns, matrix.has_intercept)
    supported = np.sign(estimate.values) * np.fmax(np.abs(estimate.values) - estimate.errors, 0)
    supported *= ESTIMATE_FACTOR
    sizes = np.fmax(np.abs(supported), NULL_ERROR_FACTOR * estimate.null_errors)
    intercept_count = len(sizes) - columns.shape[1]
    # One separated dummy leaves the pilot's intercept undetermined, so then the other slopes set its size.
    slopes = supported[intercept_count:] * ~scales.is_indicator
    predictor_sd = np.sqrt(np.abs(slopes @ scales.correlation @ slopes))
    fallback = min(predictor_sd, estimate.errors[:intercept_count].max(initial=0))
    return np.concatenate([[sizes[:intercept_count].max(initial=fallback)], sizes[intercept_count:]])


def _estimate_within_group_sizes(
    matrix: DesignMatrix, scales: ColumnScales, predictor: PredictorScale, codes: np.ndarray
) -> np.ndarray:
    """Return the root mean square, over the largest groups, of each standardised pilot slope less its standard error.

    A pilot of all rows would miss steep slopes that differ in sign between groups.
    """
    column_count = len(scales.sd)
    if predictor.pilot is None or predictor.is_least_squares:
        return np.zeros(column_count)
    pilot = predictor.standardise_pilot()
    counts = np.bincount(codes, pilot.weights * pilot.trials)
    largest = np.argsort(-counts, kind="stable")[:MAX_PILOT_GROUPS]
    squares = []
    for code in largest[counts[largest] > column_count + 1]:
        rows = np.flatnonzero(codes == code)
        columns = matrix.values[rows] / scales.sd
        columns -= np.average(columns, 0, (pilot.weights * pilot.trials)[rows])
        estimate = fit_pilot(pilot.select_rows(rows), columns, has_intercept=True)
        squares.append(np.fmax(np.abs(estimate.values) - estimate.errors, 0)[-column_count:] ** 2)
    return np.sqrt(np.mean(squares, axis=0)) if squares else np.zeros(column_count)


def _allow_for_outliers(
    matrix: DesignMatrix, scales: ColumnScales, weights: np.ndarray | None, sizes: np.ndarray
) -> np.ndarray:
    """Return `sizes` with the sd of each numeric main effect capped at `MAX_SD_PER_IQR` interquartile ranges.

    If outliers move a column's mean outside its quartiles, the intercept is an extrapolation, and its size grows.
    """
    sizes, column_counts, intercept_variance = sizes.copy(), Counter(matrix.products), 1.0
    for index, product in enumerate(matrix.products):
        if len(product) > 1 or column_counts[product] > 1:
            continue
        column = matrix.values[:, index]
        low, high = np.quantile(column, [0.25, 0.75], method="inverted_cdf", weights=weights)
        if high > low:
            mean = np.average(column, weights=weights)
            sd = np.sqrt(np.average((column - mean) ** 2, weights=weights))
            sizes[1 + index] *= max(sd / (MAX_SD_PER_IQR * (high - low)), 1)
            intercept_variance += (sizes[1 + index] * (mean - np.clip(mean, low, high))) ** 2
    sizes[np.concatenate([[True], scales.is_indicator])] = np.sqrt(intercept_variance)
    return sizes
