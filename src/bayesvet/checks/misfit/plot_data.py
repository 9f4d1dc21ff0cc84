"""The few points that show a misfit, computed during the scan so that its result holds no working model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from bayesvet.checks.misfit.columns import Column
from bayesvet.checks.misfit.working_model import WorkingModel, rank_values
from bayesvet.checks.predictive.sample import Groups
from bayesvet.stats.row_blocks import select_evenly

MAX_POINT_COUNT = 400
_MAX_SERIES_COUNT = 6
_MAX_LEVEL_COUNT = 12


class Series(NamedTuple):
    """Points (`x`, `y`), with their standard `errors` if those are known."""

    label: str
    x: np.ndarray
    y: np.ndarray
    errors: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class PlotData:
    """The arguments of `plots.misfit.plot_series`, and a `caption` that says what a correct model would show.

    `expected` is what the model predicts, as a constant or a curve. `tick_labels` name x = 0, 1, ..., and
    `annotations` give the coordinates of single points to be labelled.
    """

    caption: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    expected: float | Series = 0.0
    tick_labels: Sequence[str] = ()
    annotations: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    is_connected: bool = True


def assign_bins(column: Column, max_count: int) -> tuple[np.ndarray, np.ndarray, Sequence[str]]:
    """Return the bin of each row, the position of each bin, and the bins' labels if they are levels."""
    if isinstance(column.values, Groups) or column.level_count <= max(max_count, 2):
        groups = column.groups
        if column.is_numeric:
            return groups.codes, np.unique(column.numbers), ()
        count = len(groups.levels)
        return groups.codes, np.arange(count), groups.levels if count <= _MAX_LEVEL_COUNT else ()
    _, bins = np.unique((rank_values(column.numbers) * max_count).astype(int), return_inverse=True)
    return bins, np.bincount(bins, column.numbers) / np.bincount(bins), ()


def choose_bin_count(row_count: int) -> int:
    return int(np.clip(np.sqrt(row_count), 4, 16))


def average_bins(
    label: str, bins: np.ndarray, positions: np.ndarray, values: np.ndarray, sd: float
) -> Series:
    """Return the mean of `values` in each bin that has any, with errors from their common `sd`."""
    counts = np.bincount(bins, minlength=len(positions))
    sums, is_filled = np.bincount(bins, values, len(positions)), counts > 0
    return Series(
        label, positions[is_filled], sums[is_filled] / counts[is_filled], sd / np.sqrt(counts[is_filled])
    )


def get_row_residuals(model: WorkingModel, columns: np.ndarray | None = None) -> np.ndarray:
    """Return one residual for each row. Of several channels, take the one that correlates most with `columns`."""
    residuals = (model.residuals / model.scale).reshape(-1, model.channel_count)
    if columns is None or model.channel_count == 1:
        return residuals[:, 0]
    return residuals[:, np.square(columns.T @ residuals).sum(axis=0).argmax()]


def bin_residuals(residuals: np.ndarray, column: Column, by: Column | None = None) -> PlotData:
    """Return binned `residuals` against `column`, with one series for each level or half of `by`."""
    parts = Groups(np.zeros(len(residuals), dtype=int), ("binned mean",))
    if by is not None:
        codes, positions, _ = assign_bins(by, 2)
        is_split = by.is_numeric and by.level_count > 2
        names = ("low", "high")[: len(positions)] if is_split else by.groups.levels
        parts = Groups(codes, tuple(f"{by.label}: {name}" for name in names))
    bins, positions, tick_labels = assign_bins(
        column, choose_bin_count(len(residuals) // len(parts.levels) ** 2)
    )
    series = [
        average_bins(
            parts.levels[code], bins[parts.codes == code], positions, residuals[parts.codes == code], 1
        )
        for code in np.sort(np.argsort(-parts.sizes, kind="stable")[:_MAX_SERIES_COUNT])
    ]
    caption = "Binned residuals, with two standard errors. If the model fits, they scatter about zero with no pattern."
    return PlotData(caption, column.label, "mean standardised residual", series, tick_labels=tick_labels)


def build_quantile_plot(values: np.ndarray, y_label: str, caption: str) -> PlotData:
    """Return a normal Q-Q plot of `values`, with all the most extreme points among those kept."""
    count = len(values)
    ends = np.arange(min(count, MAX_POINT_COUNT // 8))
    ranks = np.unique([*ends, *select_evenly(count, MAX_POINT_COUNT // 2), *(count - 1 - ends)])
    quantiles = ndtri((ranks + 0.5) / count)
    series = [Series("data", quantiles, np.sort(values)[ranks])]
    expected = Series("model", quantiles[[0, -1]], quantiles[[0, -1]])
    return PlotData(caption, "normal quantile", y_label, series, expected, is_connected=False)
