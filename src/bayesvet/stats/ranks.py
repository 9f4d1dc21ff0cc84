"""Quantiles and normal scores of rows of draws, all from one sort of each row."""

from functools import lru_cache
from statistics import NormalDist

import numpy as np

from bayesvet.runtime.numba_cache import native
from bayesvet.stats.row_blocks import sort_rows


class SortedDraws:
    """Rows (row, chain, draw) with their sorted values `ordered` (row, S)."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows
        self.ordered, self._order = sort_rows(rows.reshape(len(rows), rows.shape[1] * rows.shape[2]))

    def quantile(self, probability: float) -> np.ndarray:
        """Return each row's quantile by linear interpolation (R's type 7), exact between equal neighbours."""
        last_index = self.ordered.shape[1] - 1
        position = 1 + last_index * probability  # One-based, so that it rounds as in R.
        below, fraction = int(position) - 1, position % 1
        low, high = self.ordered[:, below], self.ordered[:, min(below + 1, last_index)]
        return np.where((low == high) | (fraction == 0), low, (1 - fraction) * low + fraction * high)

    def normal_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the normal scores of the split chains (row, 2 chain, draw // 2): of x, and of |x - median|.

        A draw of rank r among S scores Phi^-1((r - 3/8) / (S + 1/4)); ties share their average rank.
        """
        row_count, chain_count, draw_count = self.rows.shape
        size = 2 * chain_count * (draw_count // 2)
        ordered, order = self.ordered, self._order
        if draw_count % 2:
            is_kept = np.tile(np.arange(draw_count) != draw_count // 2, chain_count)
            in_halves = is_kept[order]
            ordered = ordered[in_halves].reshape(row_count, size)
            order = (np.cumsum(is_kept) - 1)[order[in_halves]].reshape(row_count, size)
        bulk, folded = np.empty((row_count, size)), np.empty((row_count, size))
        if size:
            scratch = np.empty(size), np.empty(size, np.int64)
            table = _build_score_table(size)
            _fill_normal_scores(ordered, order, self.quantile(0.5), table, bulk, folded, scratch)
        shape = (row_count, 2 * chain_count, draw_count // 2)
        return bulk.reshape(shape), folded.reshape(shape)


def compute_normal_quantiles(probabilities: np.ndarray) -> np.ndarray:
    return np.fromiter(map(NormalDist().inv_cdf, probabilities.tolist()), np.float64, len(probabilities))


@lru_cache(maxsize=4)
def _build_score_table(size: int) -> np.ndarray:
    """Return the normal scores of the ranks 1, 1.5, 2, ..., `size`."""
    lower = compute_normal_quantiles((1 + np.arange(size) / 2 - 3 / 8) / (size + 1 / 4))
    return np.concatenate([lower, -lower[-2::-1]])


@native()
def _fill_normal_scores(
    ordered: np.ndarray,
    order: np.ndarray,
    medians: np.ndarray,
    table: np.ndarray,
    bulk: np.ndarray,
    folded: np.ndarray,
    scratch: tuple[np.ndarray, np.ndarray],
) -> None:
    """Fill `bulk` and `folded` with the normal scores of x and |x - median|, from sorted rows and their `order`."""
    row_count, size = ordered.shape
    distances, folded_order = scratch
    for row in range(row_count):
        values, indices, median = ordered[row], order[row], medians[row]
        _scatter_scores(values, indices, table, bulk[row])

        # Folding needs no second sort: the farthest remaining draw is at one end of the sorted row.
        # Unsigned indices skip Numba's negative-index check.
        low, high = np.uint64(0), np.uint64(size - 1)
        for rank in range(size - 1, -1, -1):
            below, above = median - values[low], values[high] - median
            take_low = below > above
            distances[rank] = below if take_low else above
            folded_order[rank] = indices[low if take_low else high]
            low += np.uint64(take_low)
            high -= np.uint64(not take_low)
        _scatter_scores(distances, folded_order, table, folded[row])


@native()
def _scatter_scores(ordered: np.ndarray, indices: np.ndarray, table: np.ndarray, scores: np.ndarray) -> None:
    """Write the normal score of each value in `ordered` to its original index in `scores`."""
    size = len(ordered)
    for rank in range(size):
        scores[np.uint64(indices[rank])] = table[2 * rank]
    tie_start = 0
    for end in range(1, size + 1):
        if end == size or ordered[end] != ordered[end - 1]:
            if end - tie_start > 1:
                for tied_rank in range(tie_start, end):
                    scores[indices[tied_rank]] = table[tie_start + end - 1]
            tie_start = end
