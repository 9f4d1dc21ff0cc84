"""Sensitivity of posterior marginals to raising the prior or the likelihood to a power alpha.

Kallioinen, Paananen, Bürkner and Vehtari (2023), "Detecting and diagnosing prior and likelihood sensitivity
with power-scaling", Statistics and Computing 34, 57.

The measure is the cumulative Jensen-Shannon distance, from 0 to 1, between distribution functions P and Q:

    CJS^2 = integral of [P log2(2P / (P + Q)) + Q log2(2Q / (P + Q))] dx / integral of (P + Q) dx

over the range of the draws. The larger of the values for x and -x is taken, so sign conventions do not
matter. It is 0 for a constant quantity and NaN for one with non-finite draws.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.errors import DataError, OptionError
from bayesvet.runtime.numba_cache import native
from bayesvet.stats.psis import SmoothedWeights, psis
from bayesvet.stats.row_blocks import map_rows, sort_rows, to_draws_array

SENSITIVITY_THRESHOLD = 0.05
"""The paper's threshold above which a quantity counts as sensitive."""


class PowerScaling(NamedTuple):
    """`sensitivity` (..., component); each component's maximum Pareto k; and whether it is `flat` (constant).

    Power-scaling cannot test a flat component: its sensitivity is 0 and its k is NaN. Where k exceeds
    `k_threshold(S)`, the sensitivity needs refits.
    """

    sensitivity: np.ndarray
    pareto_k: np.ndarray
    flat: np.ndarray


def compute_power_scaling(x: ArrayLike, log_components: ArrayLike, delta: float = 0.01) -> PowerScaling:
    """Compute the sensitivity of `x` (chain, draw, ...) to `log_components` (chain, draw, component).

    A component is a log prior, a part of one, or a log likelihood. With alpha = 1 + delta, the sensitivity
    is (CJS at alpha + CJS at 1 / alpha) / (2 log2 alpha): distance per doubling of the power. Each quantity
    is sorted once for all components.
    """
    if not 0 < delta < math.inf:
        raise OptionError(f"`delta` is {delta!r}: it must be a positive number, such as 0.01.")
    components = to_draws_array(log_components, "log_components")
    if components.ndim != 3:
        raise DataError(f"`log_components` has shape {components.shape}: expected (chain, draw, component).")
    lower, upper = (compute_power_weights(components, alpha) for alpha in (1 / (1 + delta), 1 + delta))
    distances = compute_weighted_cjs(x, np.stack([lower.log_weights, upper.log_weights], axis=-1))
    is_flat = _subtract_maximum(components).min(axis=(0, 1)) == 0
    sensitivity = distances.mean(axis=-1) / math.log2(1 + delta)
    sensitivity = np.where(is_flat & ~np.isnan(sensitivity), 0.0, sensitivity)
    return PowerScaling(sensitivity, np.fmax(lower.pareto_k, upper.pareto_k), is_flat)


def compute_power_weights(log_component: ArrayLike, alpha: float) -> SmoothedWeights:
    """Compute PSIS weights, component^(alpha - 1), for each entry of `log_component` (chain, draw, ...)."""
    return psis((alpha - 1) * _subtract_maximum(to_draws_array(log_component, "log_component")))


def compute_weighted_cjs(x: ArrayLike, log_weights: ArrayLike) -> np.ndarray:
    """Compute CJS between the draws `x` (chain, draw, ...) and the same draws under each set of weights.

    `log_weights` is (chain, draw, *sets), up to a constant per set. The result is `x.shape[2:] + sets`.
    """
    draws, logs = to_draws_array(x), to_draws_array(log_weights, "log_weights")
    if logs.shape[:2] != draws.shape[:2]:
        raise DataError(
            f"`x` has {draws.shape[:2]} chains and draws, but `log_weights` has {logs.shape[:2]}."
        )
    size = math.prod(draws.shape[:2])
    weights = np.exp(logs - logs.max(axis=(0, 1)), dtype=np.float64).reshape(size, -1)
    distances = _compute_distances(draws, np.full(size, 1 / size), weights / weights.sum(axis=0))
    return distances.reshape(draws.shape[2:] + logs.shape[2:])[()]


def compute_cjs(x: ArrayLike, y: ArrayLike) -> np.ndarray:
    """Compute CJS between two samples (chain, draw, ...) of the same quantities, such as a fit and a refit.

    Monte Carlo error alone gives about ESS^-1/2, so smaller distances are not significant.
    """
    first, second = to_draws_array(x), to_draws_array(y, "y")
    if first.shape[2:] != second.shape[2:]:
        raise DataError(f"The quantities' shape is {first.shape[2:]} in `x`, but {second.shape[2:]} in `y`.")
    sizes = [math.prod(sample.shape[:2]) for sample in (first, second)]
    shape = first.shape[2:]
    pooled = np.concatenate([first.reshape(1, sizes[0], *shape), second.reshape(1, sizes[1], *shape)], axis=1)
    base, other = np.repeat([1 / sizes[0], 0], sizes), np.repeat([0, 1 / sizes[1]], sizes)
    return _compute_distances(pooled, base, other[:, None])[..., 0][()]


def _subtract_maximum(components: np.ndarray) -> np.ndarray:
    """Subtract each log component's maximum. A component that varies only by rounding error becomes zero."""
    if not np.isfinite(components).all():
        index = tuple(np.argwhere(~np.isfinite(components))[0].tolist())
        raise DataError(
            f"The log prior or likelihood is {components[index]} at (chain, draw, ...) = {index}: "
            "power-scaling needs it finite in every draw."
        )
    maxima = components.max(axis=(0, 1)).astype(np.float64)
    centred = components - maxima
    return np.where(-centred.min(axis=(0, 1)) <= 1e-13 * np.maximum(np.abs(maxima), 1), 0.0, centred)


def _compute_distances(draws: np.ndarray, base: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute CJS (..., set) between `draws` weighted by `base` (S,) and by each column of `weights` (S, set)."""
    weight_deltas = np.ascontiguousarray(weights - base[:, None])

    def compute_block(rows: np.ndarray, _: slice) -> list[np.ndarray]:
        ordered, order = sort_rows(rows.reshape(len(rows), len(base)))
        integrals = np.zeros((len(rows), weight_deltas.shape[1], 2, 2))
        _integrate_cjs(ordered, order, base, weight_deltas, integrals)
        result = np.sqrt((integrals[..., 0] / integrals[..., 1]).max(axis=-1) / math.log(2))
        value_range = (ordered[:, -1] - ordered[:, 0])[:, None]
        return [np.where(np.isfinite(value_range), np.where(value_range == 0, 0.0, result), np.nan)]

    return map_rows(compute_block, draws)[0]


@native()
def _integrate_cjs(
    ordered: np.ndarray, order: np.ndarray, base: np.ndarray, weight_deltas: np.ndarray, integrals: np.ndarray
) -> None:
    """Fill `integrals` (row, set, x or -x, numerator or denominator) of CJS^2, in natural logarithms."""
    row_count, size = ordered.shape
    for row in range(row_count):
        for column in range(weight_deltas.shape[1]):
            p = difference = divergence = mass = upper_divergence = upper_mass = 0.0
            for rank in range(size - 1):
                p += base[order[row, rank]]
                difference += weight_deltas[order[row, rank], column]  # Q - P, without cancellation.
                dx, total = ordered[row, rank + 1] - ordered[row, rank], 2 * p + difference
                divergence += dx * _evaluate_integrand(total, difference)
                mass += dx * total
                upper_divergence += dx * _evaluate_integrand(2 - total, difference)
                upper_mass += dx * (2 - total)
            result = integrals[row, column]
            result[0, 0], result[0, 1] = divergence, mass
            result[1, 0], result[1, 1] = upper_divergence, upper_mass


@native()
def _evaluate_integrand(total: float, difference: float) -> float:
    """Compute P log(2P / (P + Q)) + Q log(2Q / (P + Q)), from P + Q and Q - P."""
    d = abs(difference) / total
    if d < 0.03:  # The series is exact to 2e-14 here, and has neither cancellation nor logarithms.
        square = d * d
        return total / 2 * square * (1 + square * (1 / 6 + square * (1 / 15 + square * (1 / 28))))
    if d < 1:
        return total / 2 * ((1 + d) * math.log1p(d) + (1 - d) * math.log1p(-d))
    return total * math.log(2)
