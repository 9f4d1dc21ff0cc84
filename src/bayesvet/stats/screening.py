"""Convergence diagnostics of many quantities that were drawn exactly, given others that a Markov chain sampled.

Such draws are no more autocorrelated than the chain (Liu, Wong and Kong 1994, Biometrika 81, 27-40). Ranking them all
would take longer than making them, so their moments select those that mix worst, and only those are ranked.
"""

import math

import numpy as np

from bayesvet.runtime.numba_cache import native
from bayesvet.runtime.threads import split_row_blocks, thread_map
from bayesvet.stats.convergence import Convergence, compute_convergence

_MAX_UNSCREENED_COUNT = 100  # quantities
_SELECTED_COUNT = 16  # by each score
_BLOCK_LENGTH = 1024  # quantities, whose sums stay in the first-level cache


def screen_convergence(draws: np.ndarray) -> Convergence:
    """Return `compute_convergence(draws)`, with NaN for R-hat and ESS of quantities that are not among the worst."""
    count = math.prod(draws.shape[2:])
    if count <= _MAX_UNSCREENED_COUNT or draws.shape[1] < 6:
        return compute_convergence(draws)
    flat = np.require(draws.reshape(*draws.shape[:2], count), np.float64)
    blocks = split_row_blocks(count, 1, min(_BLOCK_LENGTH, count // 2 + 1))
    scores = np.hstack(thread_map(lambda block: _score_mixing(flat[..., block]), blocks))
    is_selected = ~np.isfinite(scores).all(axis=0)
    is_selected[np.argpartition(-scores, _SELECTED_COUNT, axis=1)[:, :_SELECTED_COUNT]] = True
    columns = [*np.full((3, count), np.nan), np.zeros(count, bool), np.zeros(count, np.int64)]
    for column, selected in zip(columns, compute_convergence(flat[..., is_selected]), strict=True):
        column[is_selected] = selected
    return Convergence(*(column.reshape(draws.shape[2:]) for column in columns))


@np.errstate(all="ignore")
def _score_mixing(draws: np.ndarray) -> np.ndarray:
    """Return (score, quantity): how the means and the variances of half chains differ, and the lag-1 autocorrelation.

    The scores are not finite for a quantity that is constant, or has a draw that is not finite.
    """
    length = draws.shape[1] // 2
    sums = np.zeros((2 * len(draws), 4, draws.shape[2]))
    _sum_moments(draws, draws[0, 0].copy(), sums)
    means, squares, products = sums[:, 0] / length, sums[:, 1] / length, sums[:, 2] / (length - 1)
    variances = squares - means**2
    within = variances.mean(axis=0)
    autocorrelation = (products - means**2).mean(axis=0) / within
    return np.stack([means.var(axis=0) / within, variances.std(axis=0) / within, autocorrelation])


@native()
def _sum_moments(draws: np.ndarray, origin: np.ndarray, sums: np.ndarray) -> None:
    """Add to `sums[half chain]` the deviations from `origin`, their squares and lag-1 products. Row 3 is scratch."""
    length = draws.shape[1] // 2
    for half in range(len(sums)):
        total, squares, products, previous = sums[half, 0], sums[half, 1], sums[half, 2], sums[half, 3]
        for draw in range(length):
            values = draws[half // 2, half % 2 * length + draw]
            for i in range(len(origin)):
                deviation = values[i] - origin[i]
                total[i] += deviation
                squares[i] += deviation * deviation
                products[i] += deviation * previous[i]
                previous[i] = deviation
