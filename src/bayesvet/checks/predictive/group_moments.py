"""Sizes, sums and sums of squares within groups, for a block of draws, each in one pass with no temporaries."""

import numpy as np
from numba import types

from bayesvet.runtime.numba_cache import native

_MATRIX = types.Array(types.float64, 2, "C", readonly=True)
_INDICES = types.Array(types.intp, 1, "C", readonly=True)
_RESULT = types.float64[:, :, ::1]
_REASSOCIATE = {"reassoc", "contract"}


@native(types.void(_MATRIX, _INDICES, _INDICES, _RESULT), fastmath={"contract"})
def _accumulate_groups(values: np.ndarray, order: np.ndarray, sizes: np.ndarray, moments: np.ndarray) -> None:
    for draw in range(len(values)):
        row, start = values[draw], 0
        for group, size in enumerate(sizes):
            total = squares = 0.0
            origin = row[order[start]] if size else 0.0
            for index in order[start : start + size]:
                value = row[np.uintp(index)] - origin
                total += value
                squares += value * value
            moments[0, draw, group], moments[1, draw, group], moments[2, draw, group] = size, total, squares
            start += size


def compute_group_moments(values: np.ndarray, order: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return (moment, draw, group), for `values` (draw, observation) that `order` sorts by group.

    Values are measured from each group's first value, so that equal values give exactly 0.
    """
    moments = np.empty((3, len(values), len(sizes)))
    _accumulate_groups(np.ascontiguousarray(values), order, sizes, moments)
    return moments


@native(types.void(_MATRIX, _MATRIX, _MATRIX, _RESULT), fastmath=_REASSOCIATE)
def _accumulate_tails(values: np.ndarray, keys: np.ndarray, cutoffs: np.ndarray, moments: np.ndarray) -> None:
    for draw in range(len(values)):
        key_row = min(draw, len(keys) - 1)
        row, key = values[draw], keys[key_row]
        for tail in range(2):
            sign = 1.0 - 2 * tail
            cutoff = sign * cutoffs[key_row, tail]
            size = total = squares = 0.0
            for i in range(len(row)):
                is_in_tail = np.float64(sign * key[i] <= cutoff)
                size += is_in_tail
                total += is_in_tail * row[i]
                squares += is_in_tail * row[i] * row[i]
            moments[0, draw, tail], moments[1, draw, tail], moments[2, draw, tail] = size, total, squares


def compute_tail_moments(values: np.ndarray, keys: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
    """Return (moment, draw, 2), of the values whose keys are at most `cutoffs[:, 0]`, and at least `cutoffs[:, 1]`.

    `keys` and `cutoffs` have a row for each draw, or one for all.
    """
    moments = np.empty((3, len(values), 2))
    keys = np.broadcast_to(keys, (len(cutoffs), values.shape[1]))
    _accumulate_tails(
        np.ascontiguousarray(values), np.ascontiguousarray(keys), np.ascontiguousarray(cutoffs), moments
    )
    return moments
