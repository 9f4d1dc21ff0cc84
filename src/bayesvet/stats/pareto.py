"""Replace the largest importance ratios by the quantiles of a generalised Pareto distribution fitted to them.

Vehtari, Simpson, Gelman, Yao and Gabry (2024), "Pareto smoothed importance sampling", JMLR 25(72). The fit
is that of Zhang and Stephens (2009), Technometrics 51, 316-325, with the settings of R's loo package.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.runtime.numba_cache import native
from bayesvet.stats.row_blocks import gather_rows, pack_sort_keys

MIN_TAIL_LENGTH = 5
"""The minimum number of draws for fitting a generalised Pareto tail."""

# Log ratios within this range give practically equal weights; their shape is rounding error.
_TIE_TOLERANCE = 1e-9
# Ratios above a block of ties that cannot be fitted are accepted if each is under 10 times the tied ratio,
# or if enough of them are equal to estimate their total weight to within 20%.
_MAX_LOG_EXCESS = math.log(10)
_MIN_EQUAL_COUNT = 25


class SmoothedTails(NamedTuple):
    """The indices (row, M) of each row's largest ratios, their smoothed logs (row, M), and the shape k (row,)."""

    indices: np.ndarray
    log_ratios: np.ndarray
    pareto_k: np.ndarray


def compute_tail_length(size: int, r_eff: ArrayLike = 1.0) -> np.ndarray:
    """Return M = ceil(min(S / 5, 3 sqrt(S / r_eff))), the number of smoothed ratios among S = `size`."""
    return np.ceil(np.minimum(0.2 * size, 3 * np.sqrt(size / np.asarray(r_eff)))).astype(np.int64)


def smooth_tails(neg_log_ratios: np.ndarray, minima: np.ndarray, r_eff: np.ndarray) -> SmoothedTails:
    """Smooth the upper tails of the negated log ratios `neg_log_ratios` (row, S), whose row minima are `minima`.

    The smoothed log ratios are relative to the maximum. Shorter tails are padded with unchanged ratios.
    """
    row_count, size = neg_log_ratios.shape
    lengths = compute_tail_length(size, r_eff)
    width = min(int(lengths.max(initial=1)) + 1, size)  # The tail and the cutoff below it.
    # Among equal ratios the later draw counts as the larger, as in R.
    keys, mask = pack_sort_keys(neg_log_ratios, minima, np.arange(size - 1, -1, -1))
    keys.partition(width - 1, axis=1)
    indices = size - 1 - (np.sort(keys[:, :width], axis=1) & mask)
    log_ratios = minima[:, None] - np.sort(gather_rows(neg_log_ratios, indices), axis=1)

    cutoffs = gather_rows(log_ratios, np.minimum(lengths, width - 1)[:, None])
    pareto_k, lengths, has_ties = _select_tails(log_ratios, cutoffs, lengths)
    excess = np.exp(log_ratios) - np.exp(cutoffs)
    shape, scale = np.full(row_count, np.nan), np.full(row_count, np.nan)
    _fit_generalised_pareto(excess, lengths, shape, scale, np.empty((3, 30 + math.isqrt(width))))
    shape = (lengths * shape + 10 * 0.5) / (lengths + 10)  # Regularised by 10 pseudo-observations of 0.5.
    is_fitted = np.isfinite(shape)

    survival = (np.arange(width) + 0.5) / lengths[:, None]
    k = np.where(shape == 0, 1e-100, shape)[:, None]
    quantiles = scale[:, None] * np.expm1(-k * np.log(survival)) / k
    smoothed = np.minimum(np.log(quantiles + np.exp(cutoffs)), 0)
    log_ratios = np.where((is_fitted & ~has_ties)[:, None] & (survival < 1), smoothed, log_ratios)
    return SmoothedTails(indices, log_ratios, np.where(is_fitted, shape, pareto_k))


def _select_tails(
    log_ratios: np.ndarray, cutoffs: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for each descending row, the k to report without a fit, the tail length, and whether it has ties.

    R's loo reports k = inf whenever a quarter of the tail ties with the cutoff, which is a false positive for
    discrete or saturated likelihoods. Here k comes from the ratios above the ties; as in R, none is smoothed.
    """
    above_count = (log_ratios > cutoffs).sum(axis=1)
    has_ties = lengths - above_count >= np.maximum(np.floor(lengths / 4 + 0.5), 1)
    lengths = np.where(has_ties, above_count, lengths)
    tail_range = -gather_rows(log_ratios, np.maximum(lengths - 1, 0)[:, None])[:, 0]
    log_excess = -cutoffs[:, 0]
    is_constant = tail_range < _TIE_TOLERANCE
    is_stable = log_excess < np.where(has_ties, _MAX_LOG_EXCESS, _TIE_TOLERANCE)
    is_stable |= is_constant & (lengths >= _MIN_EQUAL_COUNT)
    is_degenerate = is_constant | (lengths < MIN_TAIL_LENGTH)
    return np.where(is_degenerate & is_stable, np.nan, np.inf), np.where(is_degenerate, 0, lengths), has_ties


@native()
def _fit_generalised_pareto(
    excess: np.ndarray, lengths: np.ndarray, shape: np.ndarray, scale: np.ndarray, scratch: np.ndarray
) -> None:
    """Fit the first `lengths[row]` values x of each descending row; skip degenerate rows.

    With theta = -k / sigma, the best k is mean log(1 - theta x), and the profile log likelihood is
    N (log(-theta / k) - k - 1). The estimate of theta is its likelihood-weighted mean over a grid.
    """
    theta, product, profile = scratch[0], scratch[1], scratch[2]
    for row in range(len(lengths)):
        x, size = excess[row], lengths[row]
        if size == 0:
            continue
        quartile = x[size - int(size / 4 + 0.5)]
        if not quartile > 1e-290:
            continue
        grid_size = 30 + int(math.sqrt(size))
        for j in range(grid_size):
            theta[j] = 1 / x[0] + (1 - math.sqrt(grid_size / (j + 0.5))) / (3 * quartile)
            product[j], profile[j] = 1.0, 0.0

        # Take one logarithm per batch of factors, as long a batch as cannot overflow or underflow.
        max_log_factor = max(math.log(1 - theta[0] * x[0]), -math.log(1 - theta[grid_size - 1] * x[0]), 1.0)
        batch_size = max(int(690 / max_log_factor), 1)
        for start in range(0, size, batch_size):
            for i in range(start, min(start + batch_size, size)):
                value = x[i]
                for j in range(grid_size):
                    product[j] *= 1 - theta[j] * value
            for j in range(grid_size):
                profile[j] += math.log(product[j])
                product[j] = 1.0

        max_profile = -math.inf
        for j in range(grid_size):
            k = profile[j] / size
            profile[j] = size * (math.log(-theta[j] / k) - k - 1)
            if profile[j] > max_profile:
                max_profile = profile[j]
        weighted_sum = weight_sum = 0.0
        for j in range(grid_size):
            if profile[j] <= max_profile:  # Skips the 0/0 of a grid point that is exactly zero.
                weight = math.exp(profile[j] - max_profile)
                weighted_sum += weight * theta[j]
                weight_sum += weight
        estimate, k = weighted_sum / weight_sum, 0.0
        for i in range(size):
            k += math.log1p(-estimate * x[i]) / size
        shape[row], scale[row] = k, -k / estimate
