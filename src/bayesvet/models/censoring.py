"""Censoring limits that the data do not record, imputed so that replicates are censored as the data were.

A status column gives the limit of a censored row, but of any other row only that its limit lies beyond its value.
That limit is drawn from the Kaplan-Meier estimate with events and censoring exchanged, as in a conditional bootstrap.
Follow-up often differs between arms, sites or years of entry, so the estimate
is made within strata, found by splitting the rows wherever a log-rank test shows such a difference.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bayesvet.distributions import Censored, Truncated
from bayesvet.distributions.truncated import IntervalCensored
from bayesvet.graph.analysis.row_dependence import find_row_sources
from bayesvet.graph.node import INDEX
from bayesvet.models.model import Model
from bayesvet.models.variables import Observed

_MIN_STRATUM_SIZE, _MAX_LEVEL_COUNT = 8, 200
_SPLIT_LEVEL = 0.005  # of one log-rank test; about ten effective cuts of a column share a level of 0.05


def get_constant_limits(observed: Observed) -> np.ndarray | None:
    """Return the lower and upper censoring limits as (2, ...), or None unless `observed` has such data."""
    distribution = observed.distribution
    if not isinstance(distribution, Censored) or not all(
        limit.is_constant for limit in distribution.limits()
    ):
        return None
    return np.array([np.broadcast_to(limit.value, observed.shape) for limit in distribution.limits()])


def find_unknown_limits(observed: Observed) -> list[int]:
    """Return the sides (-1 for left, 1 for right) on which only the censored rows of `observed` have a real limit.

    The other rows then have a placeholder: a limit beyond all values, or one computed from their own value.
    """
    if (limits := get_constant_limits(observed)) is None:
        return []
    sides = []
    for side, side_limits in zip((-1, 1), limits, strict=True):
        values, ends = side * observed.value, side * side_limits
        if (is_free := values < ends).all() or not is_free.any():
            continue
        free_values, free_ends = values[is_free], ends[is_free]
        with np.errstate(all="ignore"):
            is_derived = np.ptp(free_ends) > 0 and any(
                np.allclose(x, x[0], 1e-9, 0) for x in (free_ends - free_values, free_ends / free_values)
            )
        if is_derived or free_ends.min() > values.max():
            sides.append(side)
    return sides


def has_unknown_inspections(observed: Observed) -> bool:
    """Return whether values are known only from inspections whose schedule the data do not determine."""
    return isinstance(observed.distribution, IntervalCensored) or len(find_unknown_limits(observed)) > 1


def impute_censoring_limits(model: Model) -> Model:
    """Return a model with the same posterior, in which each unknown limit has a value from its distribution."""
    changed = {
        name: _impute_limits(observed, *sides)
        for name, observed in model.observed.items()
        if (sides := find_unknown_limits(observed)) and not has_unknown_inspections(observed)
    }
    return copy.replace(model, observed=model.observed | changed) if changed else model


def _impute_limits(observed: Observed, side: int) -> Observed:
    distribution, limits = observed.distribution, get_constant_limits(observed)
    assert isinstance(distribution, Censored) and limits is not None
    times, ends = side * observed.value.ravel(), side * limits[(side + 1) // 2].ravel()
    entries = np.full(times.shape, -np.inf)
    if isinstance(inner := distribution.dist, Truncated) and (bound := inner.limits()[side < 0]).is_constant:
        entries = side * np.broadcast_to(bound.value, observed.shape).ravel()
    is_censored, (columns, factors) = times >= ends, _get_covariates(observed)
    successors = times + 1 if distribution.support.discrete else np.nextafter(times, np.inf)
    if (
        distribution.support.discrete
    ):  # A count is censored at its limit, so an exact one has passed its own value.
        times = np.where(is_censored, times, times + 0.5)
    # Sorted, so that the result does not depend on the order of the rows.
    order = np.lexsort([*columns, is_censored, times])
    levels = np.empty(len(times))
    levels[order] = np.random.default_rng(0).standard_exponential(len(times))
    ends = np.where(is_censored, times, np.inf)
    for rows in _find_strata(times, is_censored, entries, columns, factors):
        points, hazards = _estimate_censoring_hazards(times[rows], is_censored[rows], entries[rows])
        with np.errstate(divide="ignore"):
            cumulative = np.r_[
                0, np.cumsum(np.minimum(-np.log1p(-hazards), 1e3))
            ]  # minus the log of the estimate
        targets = cumulative[np.searchsorted(points, times[free := rows[~is_censored[rows]]])] + levels[free]
        ends[free] = np.r_[points, np.inf][np.searchsorted(cumulative[1:], targets)]
    # An event that ties with its limit was observed, so the limit is the next possible value.
    limits[(side + 1) // 2] = side * np.where(is_censored, times, np.maximum(ends, successors)).reshape(
        observed.shape
    )
    low, high = (None if np.isinf(limit).all() else limit for limit in limits)
    return replace(observed, distribution=Censored(distribution.dist, low=low, high=high))


def _get_covariates(observed: Observed) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the numeric columns and the group indices on which the uncensored distribution of a vector depends."""
    assert isinstance(observed.distribution, Censored)
    arguments = [x for x in observed.distribution.dist.get_argument_nodes() if x.shape[:1] == observed.shape]
    columns, factors = [], []
    for source in dict.fromkeys(source for node in arguments for source in find_row_sources(node)):
        if source.op is INDEX:
            factors += list(np.reshape(source.value, (len(source), -1)).T)
        elif source.is_constant:
            columns += [x for x in source.value.reshape(len(source), -1).T if x.min() < x.max()]
    return columns, factors


def _estimate_censoring_hazards(
    times: np.ndarray, is_censored: np.ndarray, entries: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct censoring times, and the fraction of the rows at risk that is censored at each."""
    points, counts = np.unique(times[is_censored], return_counts=True)
    exit_counts = (
        np.searchsorted(np.sort(times[~is_censored]), points, side="right") + np.cumsum(counts) - counts
    )
    return points, counts / (np.searchsorted(np.sort(entries), points, side="right") - exit_counts)


def _find_strata(
    times: np.ndarray,
    is_censored: np.ndarray,
    entries: np.ndarray,
    columns: list[np.ndarray],
    factors: list[np.ndarray],
) -> Iterator[np.ndarray]:
    """Yield the rows of each leaf of a tree that splits by the largest significant log-rank statistic."""
    from scipy.special import chdtri

    level = _SPLIT_LEVEL / max(len(columns) + len(factors), 1)
    pending, min_size = [np.arange(len(times))], max(_MIN_STRATUM_SIZE, math.isqrt(len(times)) // 2)
    while pending:
        rows = pending.pop()
        observed = is_censored[rows]
        points, hazards = _estimate_censoring_hazards(times[rows], observed, entries[rows])
        cumulative = np.r_[0, np.cumsum(hazards)]
        exits = np.where(
            observed, *(np.searchsorted(points, times[rows], side) for side in ("right", "left"))
        )
        expected = cumulative[exits] - cumulative[np.searchsorted(points, entries[rows])]
        candidates = [column[rows] for column in columns]
        for (
            factor
        ) in factors:  # A factor whose levels differ is ordered by their ratios of observed to expected.
            _, codes = np.unique(factor[rows], return_inverse=True)
            counts, means = np.bincount(codes, observed), np.bincount(codes, expected) + 1e-9
            if np.sum((counts - means) ** 2 / means) > chdtri(len(counts) - 1, level):
                candidates.append((counts / means)[codes])
        splits = [_find_best_split(x, observed, expected, min_size) for x in candidates]
        statistic, is_low = max(splits, key=lambda split: split[0], default=(0, observed))
        if statistic > chdtri(1, level):
            pending += [rows[is_low], rows[~is_low]]
        else:
            yield rows


def _find_best_split(
    x: np.ndarray, observed: np.ndarray, expected: np.ndarray, min_size: int
) -> tuple[float, np.ndarray]:
    """Return the largest log-rank statistic of a cut of `x`, and a mask of the rows below that cut."""
    _, codes = np.unique(x, return_inverse=True)
    sizes, counts, means = (np.cumsum(np.bincount(codes, weights)) for weights in (None, observed, expected))
    variances = means * (1 - means / (means[-1] or math.inf))
    if len(sizes) > _MAX_LEVEL_COUNT:  # Balanced cuts of a continuous column keep the tree shallow.
        min_size = max(min_size, len(x) // 4)
    is_allowed = (np.minimum(sizes, len(x) - sizes) >= min_size) & (variances > 1e-9)
    statistics = np.divide((counts - means) ** 2, variances, out=np.zeros(len(sizes)), where=is_allowed)
    return float(statistics.max()), codes <= statistics.argmax()
