"""Validation and subsampling of the arrays that plots receive."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.errors import DataError
from bayesvet.results.formatting import format_count
from bayesvet.validation import convert_to_array as convert_to_array

MAX_POINTS = 1200
MAX_ROWS = 30
_MAX_REPLICATE_VALUES = 4_000_000


def to_numeric(values: ArrayLike, name: str) -> np.ndarray:
    """Convert `values` to a non-empty numeric array, without copying if it already is one."""
    array = convert_to_array(name, values, DataError)
    if array.size == 0:
        raise DataError(f"`{name}` is empty; pass at least one value to plot.")
    return array


def to_vector(values: ArrayLike, name: str, length: int | None = None) -> np.ndarray:
    """Convert `values` to a flat float array, and check its `length` if that is not None."""
    array = to_numeric(values, name).astype(float, copy=False).ravel()
    validate_length(array, name, length)
    return array


def validate_length(array: np.ndarray, name: str, length: int | None) -> None:
    """Raise DataError if `length` is not None and differs from that of `array`."""
    if length is not None and len(array) != length:
        raise DataError(f"`{name}` has {format_count(len(array), 'value')}; expected {length:,}.")


def find_finite(noun: str, *arrays: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return the mask where all `arrays` are finite, and a note that counts the omitted `noun`s."""
    is_finite = np.logical_and.reduce([np.isfinite(array) for array in arrays])
    if not is_finite.any():
        raise DataError(f"Every {noun} is missing or infinite; a plot needs at least one finite value.")
    omitted_count = int(is_finite.size - is_finite.sum())
    return is_finite, [
        f"Not shown: {format_count(omitted_count, noun)} with missing or infinite values."
    ] if omitted_count else []


def is_discrete(values: ArrayLike) -> bool:
    """Return whether all finite `values` are integers."""
    array = np.asarray(values, dtype=float)
    return bool(np.all((array == np.round(array)) | np.isnan(array)))


def needs_log_scale(values: np.ndarray, min_ratio: float = 15) -> bool:
    """Return whether `values` need a log axis: all are positive, and q99 / q01 exceeds `min_ratio`."""
    if not (values.min() > 1e-200 and values.max() < 1e200):
        return False
    low, high = np.quantile(values, [0.01, 0.99])
    return bool(high > min_ratio * low)


def select_stratified(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` indices below `count`, one from each equal stratum.

    The offset within each stratum follows the golden-ratio sequence, to avoid aliasing with periodic rows.
    """
    if count <= max_count:
        return np.arange(count)
    edges = np.arange(max_count + 1) * count // max_count
    return edges[:-1] + (np.arange(max_count) * 0.6180339887 % 1 * np.diff(edges)).astype(int)


def select_largest(scores: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices of the `max_count` largest `scores`, in index order. Ties favour the lower index."""
    return np.sort(np.argsort(-scores, kind="stable")[:max_count])


def thin_points(x: np.ndarray, y: np.ndarray, max_count: int = MAX_POINTS) -> np.ndarray:
    """Return the indices of at most `max_count` (20 or more) of the finite points, retaining outliers.

    They comprise the extremes of `x` and `y`, a stratified sample, and one point from each grid cell that the
    sample missed, so every omitted point shares a cell with a plotted one.
    """
    if len(x) <= max_count:
        return np.arange(len(x))
    grid_size = int(np.sqrt(0.4 * max_count))
    column, row = (((v - v.min()) / (np.ptp(v) or 1) * (grid_size - 1e-6)).astype(int) for v in (x, y))
    cells = column * grid_size + row
    occupied, first_indices = np.unique(cells, return_index=True)
    extremes = [x.argmin(), x.argmax(), y.argmin(), y.argmax()]
    sample = np.union1d(select_stratified(len(x), max_count - len(occupied) - 4), extremes)
    return np.union1d(sample, first_indices[~np.isin(occupied, cells[sample])])


def describe_thinning(shown_count: int, total: int, noun: str) -> list[str]:
    """Return a note if `thin_points` omitted any of `total` points."""
    note = f"{shown_count:,} of {format_count(total, noun)} shown: an even sample, plus outliers."
    return [note] if shown_count < total else []


def describe_nans(sample: np.ndarray) -> list[str]:
    """Return a note that counts the NaN values in the replicated `sample`, if it has any."""
    omitted_count = int(np.isnan(sample).sum())
    return (
        [f"Not shown: {format_count(omitted_count, 'undefined replicated value')}."] if omitted_count else []
    )


def split_segments(count: int, max_count: int) -> np.ndarray:
    """Return the start indices of at most `max_count` nearly equal segments that cover `count` values."""
    segment_count = min(count, max_count)
    return np.arange(segment_count) * count // segment_count


@dataclass(frozen=True)
class ReplicatedData:
    """Observed values (row,) and their replicates, which are read on demand and never copied in full.

    Rows with a missing observed value are dropped from both. `rows` holds the indices of the remaining rows.
    """

    observed: np.ndarray
    rows: np.ndarray
    source: np.ndarray
    draw_shape: tuple[int, ...]
    notes: list[str]

    @classmethod
    def from_arrays(cls, observed: ArrayLike, replicates: ArrayLike) -> ReplicatedData:
        """Check that `replicates` is shaped (draw, *observed.shape) or (chain, draw, *observed.shape)."""
        data, source = np.atleast_1d(to_numeric(observed, "observed")), to_numeric(replicates, "replicates")
        leading_ndim = source.ndim - data.ndim
        if leading_ndim not in (1, 2) or source.shape[leading_ndim:] != data.shape:
            raise DataError(
                f"The replicates have shape {source.shape} and the observed values {data.shape}; "
                "pass replicates shaped (draw, row) or (chain, draw, row)."
            )
        flat = data.astype(float).ravel()
        is_finite, notes = find_finite("row", flat)
        return cls(flat[is_finite], np.flatnonzero(is_finite), source, source.shape[:leading_ndim], notes)

    def take(self, max_count: int, rows: np.ndarray | None = None) -> np.ndarray:
        """Return up to `max_count` replicates (replicate, row), stratified over the draws, at `rows` or all rows.

        Large data sets get fewer, but at least the 40 that a 95% interval needs.
        """
        columns = self.rows if rows is None else self.rows[rows]
        max_count = min(max_count, max(40, _MAX_REPLICATE_VALUES // len(columns)))
        draws = np.unravel_index(select_stratified(int(np.prod(self.draw_shape)), max_count), self.draw_shape)
        selected = [self.source[draw].ravel()[columns] for draw in zip(*draws, strict=True)]
        return np.array(selected, dtype=float)


def compute_interval(values: np.ndarray, probability: float) -> np.ndarray:
    """Return the lower limit, median and upper limit of a central `probability` interval along axis 0.

    The limits are order statistics, rounded outwards, so that they are attainable for discrete data and the
    interval is not too narrow for few replicates. NaN sorts above every number.
    """
    count = len(values)
    tail_index = max(int((count + 1) * (1 - probability) / 2 + 1e-9) - 1, 0)
    return np.sort(values, axis=0)[[tail_index, (count - 1) // 2, count - 1 - tail_index]]
