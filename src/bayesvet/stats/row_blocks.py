"""Transpose draws (chain, draw, ...) into blocks with one contiguous row per quantity.

Blocks fit in the CPU cache, bound memory use, and are processed in parallel threads.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numba import types
from numpy.typing import ArrayLike

from bayesvet.errors import DataError
from bayesvet.runtime.numba_cache import native
from bayesvet.runtime.threads import split_row_blocks, thread_map

type BlockFunction = Callable[[np.ndarray, slice], Sequence[np.ndarray]]


def to_draws_array(x: ArrayLike, name: str = "x") -> np.ndarray:
    """Convert `x` to a real array (chain, draw, ...), without copying if possible. A vector is one chain."""
    try:
        draws = np.asarray(x)
    except ValueError as error:
        raise DataError(f"`{name}` is ragged: all chains must have equal length.") from error
    if draws.dtype.kind not in "biuf":
        raise DataError(
            f"`{name}` is a {type(x).__name__} of {draws.dtype} values: "
            "expected an array of real numbers shaped (chain, draw, ...)."
        )
    if draws.ndim == 0 or 0 in draws.shape[:2]:
        raise DataError(f"`{name}` has shape {draws.shape}: expected draws shaped (chain, draw, ...).")
    if isinstance(x, np.ma.MaskedArray):
        draws = np.where(np.ma.getmaskarray(x), np.nan, draws)
    return draws[None] if draws.ndim == 1 else draws


def copy_rows(draws: np.ndarray, block: slice) -> np.ndarray:
    """Copy the quantities `block` of `draws`, indexed in C order, to a float64 array (row, chain, draw)."""
    try:
        columns = np.reshape(draws, (*draws.shape[:2], math.prod(draws.shape[2:])), copy=False)[:, :, block]
    except ValueError:  # The trailing axes cannot be merged without copying all of `draws`.
        index = np.unravel_index(np.arange(block.start, block.stop), draws.shape[2:])
        columns = np.moveaxis(np.moveaxis(draws, (0, 1), (-2, -1))[index], 0, -1)
    rows = np.empty((columns.shape[2], *columns.shape[:2]))
    transpose_tiled(np.require(columns, np.float64, "A"), rows)
    return rows


@native(types.void(types.Array(types.float64, 3, "A", readonly=True), types.float64[:, :, ::1]))
def transpose_tiled(columns: np.ndarray, rows: np.ndarray) -> None:
    """Copy `columns` to `rows` in tiles of 32 draws, so that each cache line is fetched once."""
    chain_count, draw_count, row_count = columns.shape
    for chain in range(chain_count):
        for start in range(0, draw_count, 32):
            for row in range(row_count):
                source, target = columns[chain, start : start + 32, row], rows[row, chain, start:]
                for draw in range(len(source)):
                    target[draw] = source[draw]


def map_rows(function: BlockFunction, draws: np.ndarray) -> list[np.ndarray]:
    """Apply `function(rows, block)` to all quantities of `draws` (chain, draw, ...), over threads.

    `rows` is a private copy (row, chain, draw) of the quantities `block`. The function returns arrays whose
    first axis is the row; they are concatenated, and that axis takes the shape `draws.shape[2:]`. Floating-point
    warnings are disabled, since NaN is the result for degenerate rows.
    """
    shape = draws.shape[2:]
    block_size = min(2**17, max(draws.size // 4, 2**14))  # Small inputs still yield several blocks.
    blocks = split_row_blocks(math.prod(shape), math.prod(draws.shape[:2]), block_size) or [slice(0, 0)]

    def process_block(block: slice) -> Sequence[np.ndarray]:
        with np.errstate(all="ignore"):
            return function(copy_rows(draws, block), block)

    outputs = zip(*thread_map(process_block, blocks), strict=True)
    return [np.concatenate(parts).reshape(shape + parts[0].shape[1:])[()] for parts in outputs]


def pack_sort_keys(values: np.ndarray, minima: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, int]:
    """Return sort keys for `values` (row, S) with row `minima`, and the mask that extracts `indices` from them.

    Distances from the minimum sort as their bit patterns do. Storing an index below S in the lowest bits lets
    NumPy's SIMD sort replace the much slower `argsort`. Distances equal to S parts in 2**52 are ordered by
    index.
    """
    mask = (1 << values.shape[1].bit_length()) - 1
    keys = np.empty(values.shape, np.int64)
    _fill_keys(values, minima, indices, np.iinfo(np.int64).max - mask, keys)
    return keys, mask


@native()
def _fill_keys(
    values: np.ndarray, minima: np.ndarray, indices: np.ndarray, high_bits: int, keys: np.ndarray
) -> None:
    for row in range(len(values)):
        minimum = minima[row]
        for draw in range(len(indices)):
            keys[row, draw] = (
                np.float64(values[row, draw] - minimum).view(np.int64) & high_bits | indices[draw]
            )


def gather_rows(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return `np.take_along_axis(values, order, axis=1)`, faster, for contiguous `values` (row, S)."""
    return values.take(order + values.shape[1] * np.arange(len(values))[:, None])


def sort_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the exactly sorted rows of `values` (row, S), and the original index of each entry."""
    order, mask = pack_sort_keys(values, values.min(axis=1), np.arange(values.shape[1]))
    order.sort(axis=1)
    order &= mask
    ordered = gather_rows(values, order)
    for row in np.flatnonzero(~(ordered[:, 1:] >= ordered[:, :-1]).all(axis=1)):
        order[row] = np.argsort(values[row])
        ordered[row] = values[row, order[row]]
    return ordered, order


def select_evenly(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices below `count`, including the first and the last."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int)
