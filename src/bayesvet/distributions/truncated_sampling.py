"""Sampling from truncated distributions: by rejection, or by CDF inversion when acceptance is rare."""

import numpy as np
from numpy.random import Generator

from bayesvet.distributions.base import Distribution
from bayesvet.distributions.categorical import draw_categories
from bayesvet.distributions.supports import get_bounds
from bayesvet.distributions.survival import ProportionalHazards
from bayesvet.distributions.truncated_moments import NARROW_FRACTION, log_mass_between, to_exclusive_bound
from bayesvet.graph.node import as_node
from bayesvet.graph.ops.functions import softmax

_MIN_ACCEPTANCE_RATE = 0.03  # below this, inversion is cheaper than rejection
_BLOCK_SIZE = 20_000  # values per inversion; a CDF by quadrature needs about 100 doubles for each
_NEWTON_STEPS = 10  # then every other step bisects, which resolves a double in 64 bisections


def draw_truncated(rng: Generator, dist: Distribution, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Draw from `dist`, whose arguments are arrays, truncated to each pair of bounds in `low` and `high`."""
    if isinstance(dist, ProportionalHazards):
        return dist.sample_between(rng, low, high)
    size = low.shape
    draws = np.array(dist.sample(rng, size), dtype=float).reshape(-1)
    low, high = low.reshape(-1), high.reshape(-1)
    rejected = (draws < low) | (draws > high)
    pending, dist = np.flatnonzero(rejected), dist.select_batch(size, rejected.reshape(size))
    while pending.size and 1 - rejected.mean() >= _MIN_ACCEPTANCE_RATE:
        draws[pending] = proposals = dist.sample(rng, pending.shape)
        rejected = (proposals < low[pending]) | (proposals > high[pending])
        pending, dist = pending[rejected], dist.select_batch(pending.shape, rejected)
    for first in range(0, pending.size, _BLOCK_SIZE):
        block = slice(first, first + _BLOCK_SIZE)
        rows = pending[block]
        with np.errstate(all="ignore"):
            draws[rows] = _draw_by_inversion(
                rng, dist.select_batch(pending.shape, block), low[rows], high[rows]
            )
    return draws.reshape(size)


def _draw_by_inversion(rng: Generator, dist: Distribution, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Draw without rejection. For a mixture, first draw a component by its probability within the bounds."""
    symbolic = _convert_to_nodes(dist)
    if not (components := symbolic.parts()):
        return _invert_cdf(dist, low, high, rng.random(low.size))
    start, end = to_exclusive_bound(symbolic, as_node(low)), as_node(high)
    weights = softmax([w + log_mass_between(component, start, end) for w, component in components], 0)
    labels, draws = draw_categories(rng, weights.value.T, low.shape), np.full(low.shape, np.nan)
    for k, (_, component) in enumerate(components):
        if (rows := labels == k).any():
            selected = component.map_arguments(lambda node, ndim: node.value).select_batch(low.shape, rows)
            draws[rows] = draw_truncated(rng, selected, low[rows], high[rows])
    return draws


def _convert_to_nodes(dist: Distribution) -> Distribution:
    """Return `dist` with constant nodes as arguments, so that its graph methods fold to constants."""
    return dist.map_arguments(lambda array, ndim: as_node(array))


def _invert_cdf(dist: Distribution, low: np.ndarray, high: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the truncated quantiles at `levels`, by safeguarded Newton iteration on the log of the smaller tail."""
    symbolic = _convert_to_nodes(dist)
    discrete = symbolic.support.discrete
    support_low, support_high = (bound.value for bound in get_bounds(symbolic.support))
    start = to_exclusive_bound(symbolic, as_node(np.maximum(low, support_low)))
    end = as_node(np.minimum(np.floor(high) if discrete else high, support_high))
    log_mass = log_mass_between(symbolic, start, end).value
    log_below = np.logaddexp(symbolic.log_tail_probabilities(start)[0].value, log_mass + np.log(levels))
    log_above = np.logaddexp(symbolic.log_tail_probabilities(end)[1].value, log_mass + np.log1p(-levels))
    use_upper, target = log_above < log_below, np.minimum(log_below, log_above)
    is_narrow = (log_mass < target + np.log(NARROW_FRACTION)) & (not discrete)

    result, rows = np.full(levels.shape, np.nan), np.arange(levels.size)
    left, right = start.value, end.value  # the quantile lies in (left, right]
    x = np.where(use_upper, left + discrete, right)
    x = np.where(np.isfinite(x), x, _bisect_doubles(left, right, discrete))
    for step in range(_NEWTON_STEPS + 2 * 66):
        symbolic = _convert_to_nodes(dist)
        log_cdf, log_sf = (tail.value for tail in symbolic.log_tail_probabilities(as_node(x)))
        tail = np.where(use_upper, log_sf, log_cdf)
        residual = np.where(use_upper, target - tail, tail - target)  # increases with x
        is_past_root = np.where(np.isnan(residual), x > 0, residual >= 0)
        left, right = np.where(is_past_root, left, x), np.where(is_past_root, x, right)
        tolerance = 0 if discrete else 1e-9 * np.exp(log_mass - target).clip(0, 1)
        has_converged = np.abs(residual) < tolerance
        done = has_converged | (np.maximum(left + discrete, np.nextafter(left, np.inf)) >= right)
        result[rows[done]] = np.where(np.isfinite(log_mass), np.where(has_converged, x, right), np.nan)[done]
        if done.all():
            break

        slope = np.exp(symbolic.log_density(as_node(x)).value - tail)
        newton = x - residual / (np.log1p(slope) if discrete else slope)
        if discrete:
            newton = np.clip(np.ceil(newton), left + 1, right - 1)
        is_usable = (left < newton) & (newton < right) & (step < _NEWTON_STEPS or step % 2 == 1)
        x = np.where(is_usable, newton, _bisect_doubles(left, right, discrete))
        dist = dist.select_batch(done.shape, ~done)
        x, left, right, use_upper, target, log_mass, rows = (
            array[~done] for array in (x, left, right, use_upper, target, log_mass, rows)
        )
    return np.where(is_narrow, start.value + levels * (end.value - start.value), result)


def _bisect_doubles(left: np.ndarray, right: np.ndarray, discrete: bool) -> np.ndarray:
    """Return the midpoint of `left` and `right` in the ordering of representable doubles."""
    ranks = [np.where(x < 0, -1, 1) * np.abs(x).view(np.int64) for x in (left, right)]
    rank = ranks[0] // 2 + ranks[1] // 2 + (ranks[0] & ranks[1] & 1)
    middle = np.sign(rank) * np.abs(rank).view(np.float64)
    return np.clip(np.floor(middle), left + 1, right - 1) if discrete else middle
