"""Posterior predictive plots: the observed data against replicated data.

`observed` is shaped (row,) and `replicates` (draw, row) or (chain, draw, row); an outcome with more axes is
flattened. Rows whose observed value is missing are excluded from both. No plot reads more than 400 replicates,
so a few hundred from across the chains serve as well as all of them. `label` names the outcome.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from bayesvet.errors import DataError
from bayesvet.plots import style
from bayesvet.plots.arrays import (
    MAX_ROWS,
    ReplicatedData,
    compute_interval,
    describe_nans,
    find_finite,
    is_discrete,
    select_largest,
    select_stratified,
    to_vector,
)
from bayesvet.plots.histogram import (
    compute_bin_counts,
    compute_bin_edges,
    compute_bulk_range,
    compute_shared_range,
    describe_overflow,
    draw_bars,
)
from bayesvet.plots.overlays import plot_density as plot_density, plot_ecdf as plot_ecdf
from bayesvet.plots.text import TEXT_COLOUR, format_plot_number
from bayesvet.stats.row_blocks import select_evenly

_MAX_REPLICATES = 400
_MAX_INTERVALS = 200


def plot_replicates(
    observed: ArrayLike, replicates: ArrayLike, *, label: str = "y", ax: style.Panels = None
) -> np.ndarray:
    """Plot a histogram of the data beside those of five replicates, with shared bins and limits."""
    data = ReplicatedData.from_arrays(observed, replicates)
    sample = data.take(5)
    max_bin_count = int(np.clip(2 * np.sqrt(len(data.observed)), 10, 30))
    has_integers = is_discrete(data.observed) and is_discrete(sample)
    edges = compute_bin_edges(
        *compute_shared_range(data.observed, sample), max_bin_count, 1.0 if has_integers else None
    )
    counts = [compute_bin_counts(values, edges) for values in (data.observed, *sample)]
    axes = style.prepare_grid(ax, len(counts))
    for index, panel in enumerate(axes):
        draw_bars(panel, counts[index], edges, style.SKY if index else TEXT_COLOUR)
        panel.set_ylim(0, 1.05 * np.max(counts))
        style.reduce_ticks(panel.xaxis)
        if has_integers:
            style.set_integer_ticks(panel.xaxis, 4)
        style.set_integer_ticks(panel.yaxis, 3)
        style.set_title(panel, f"replicate {index}" if index else "data")
    style.label_grid(axes, label, "rows")
    style.add_footer(
        axes, data.notes + describe_overflow(sample, edges, "replicated value") + describe_nans(sample)
    )
    return axes


def plot_rootogram(
    observed: ArrayLike, replicates: ArrayLike, *, label: str = "y", ax: Axes | None = None
) -> Axes:
    """Plot the frequency of each count against the replicates' mean and 90% interval (Kleiber and Zeileis 2016).

    The square-root scale stabilises the variance of the frequencies. A wide range is grouped into at most
    40 bars, with a separate bar for zero, and open-ended bars for outliers.
    """
    data = ReplicatedData.from_arrays(observed, replicates)
    if not is_discrete(data.observed):
        value = data.observed[data.observed != data.observed.round()][0]
        raise DataError(f"A rootogram needs integers, but `{label}` has {value}; plot its density.")
    sample = data.take(_MAX_REPLICATES)
    pooled = sample[find_finite("replicated value", sample)[0]]
    ranges = np.round(
        [
            *compute_bulk_range(data.observed),
            *compute_bulk_range(pooled[select_stratified(len(pooled), 200_000)]),
        ]
    )
    low, high = ranges.min(), ranges.max()
    edges = (
        np.r_[-0.5, compute_bin_edges(1, high, 39, 1.0)]
        if low == 0 < high
        else compute_bin_edges(low, high, 40, 1.0)
    )
    names = [_format_count_range(first + 0.5, last - 0.5) for first, last in pairwise(edges)]
    notes = list(data.notes)
    if (bin_width := int(edges[-1] - edges[-2])) > 1:
        notes.append(f"Each bar covers {bin_width:,} counts{', but zero has its own' if low == 0 else ''}.")
    if min(data.observed.min(), pooled.min()) < edges[0]:
        edges, names = np.r_[edges[0] - 1, edges], [f"<{format_plot_number(edges[0] + 0.5, 9)}", *names]
        notes.append(f"The smallest observed value is {format_plot_number(data.observed.min(), 9)}.")
    if max(data.observed.max(), pooled.max()) > edges[-1]:
        edges, names = np.r_[edges, edges[-1] + 1], [*names, f">{format_plot_number(edges[-1] - 0.5, 9)}"]
        notes.append(f"The largest observed value is {format_plot_number(data.observed.max(), 9)}.")
    counts = compute_bin_counts(data.observed, edges)
    replicated = np.array([compute_bin_counts(values, edges) for values in sample])
    lower, _, upper = compute_interval(replicated, 0.9)
    x = np.arange(len(counts))
    ax = style.prepare_axes(ax)
    bars = draw_bars(ax, np.sqrt(counts), np.arange(len(counts) + 1) - 0.5, style.SILVER, gap=0.15)
    intervals = ax.vlines(x, np.sqrt(lower), np.sqrt(upper), color=style.BLUE, linewidth=1.3)
    means = style.draw_points(ax, x, np.sqrt(replicated.mean(axis=0)), size=4, clip_on=False, zorder=3)
    ticks = _select_ticks(names)
    ax.set_xticks(ticks, [names[tick] for tick in ticks])
    max_count = max(counts.max(), upper.max())
    levels = np.unique([float(f"{level:.1g}") for level in (np.linspace(0, 1, 6) ** 2 * max_count).round()])
    levels = levels[levels <= max_count]
    ax.set_yticks(np.sqrt(levels), [format_plot_number(level, 9) for level in levels])
    style.label_axes(ax, label, "rows (square-root scale)")
    legend: style.Legend = [(bars, "data"), ((intervals, means), "replicates: mean and 90% interval")]
    style.add_footer(ax, notes + describe_nans(sample), legend)
    return ax


def _format_count_range(first: float, last: float) -> str:
    return (
        format_plot_number(first, 9)
        if first == last
        else f"{format_plot_number(first, 9)}–{format_plot_number(last, 9)}"
    )


def _select_ticks(names: list[str]) -> np.ndarray:
    """Return the indices of evenly spaced bars and of the last, so that their `names` do not overlap."""
    stride = math.ceil(len(names) * (max(map(len, names)) + 3) / 60)
    return np.r_[np.arange(0, len(names) - stride, stride), len(names) - 1]


def plot_bars(
    observed: ArrayLike,
    replicates: ArrayLike,
    *,
    categories: Sequence[object] | None = None,
    label: str = "y",
    ax: Axes | None = None,
) -> Axes:
    """Plot the proportion of each class of a binary, ordinal or categorical outcome, against replicates.

    With `categories`, the values are the codes 0, 1, ... of those names. Of more than 30 categories, those
    that the replicates match worst are shown.
    """
    data = ReplicatedData.from_arrays(observed, replicates)
    sample = data.take(_MAX_REPLICATES)
    codes = np.union1d(data.observed, sample[np.isfinite(sample)])
    if not is_discrete(codes):
        raise DataError(f"Bars need integer codes, but `{label}` has other values; plot its density or ECDF.")
    if categories is not None:
        if codes[0] < 0 or codes[-1] >= len(categories):
            raise DataError(
                f"`{label}` has codes from {codes[0]:g} to {codes[-1]:g}, but {len(categories)} categories are "
                "named; code them 0, 1, ... in the order of the names."
            )
        codes = np.arange(len(categories))
    edges = np.r_[codes - 0.5, codes[-1] + 0.5]
    counts = np.array([compute_bin_counts(values, edges) for values in (data.observed, *sample)])
    proportions = counts / len(data.observed)
    lower, median, upper = compute_interval(proportions[1:], 0.9)
    selected = select_largest(
        np.abs(proportions[0] - median) / (upper - lower + 1 / len(data.observed)), MAX_ROWS
    )
    y = np.arange(len(selected))
    ax = style.prepare_axes(ax, style.get_figure_size(len(selected) + 3))
    bars = ax.barh(y, proportions[0, selected], 0.7, color=style.SILVER, linewidth=0)
    intervals = ax.hlines(y, lower[selected], upper[selected], color=style.BLUE, linewidth=1.5)
    medians = style.draw_points(ax, median[selected], y, size=5, clip_on=False, zorder=3)
    style.label_rows(
        ax, [format_plot_number(codes[i], 9) if categories is None else categories[i] for i in selected]
    )
    style.label_axes(ax, "proportion of rows", label)
    notes = list(data.notes)
    if len(codes) > MAX_ROWS:
        notes.append(f"{len(selected)} of {len(codes):,} categories shown: the worst matched.")
    legend: style.Legend = [(bars[0], "data"), ((intervals, medians), "replicates: median and 90% interval")]
    style.add_footer(ax, notes + describe_nans(sample), legend)
    return ax


def plot_intervals(
    observed: ArrayLike,
    replicates: ArrayLike,
    x: ArrayLike | None = None,
    *,
    label: str = "y",
    x_label: str = "x",
    ax: Axes | None = None,
) -> Axes:
    """Plot each row's value over its 50% and 90% predictive intervals, against `x` or in order of prediction.

    Of more than 200 rows, a systematic sample is shown, with the 10 worst predicted and both extreme values.
    """
    data = ReplicatedData.from_arrays(observed, replicates)
    pilot = data.take(100)
    pilot_interval = compute_interval(pilot, 0.9)
    if x is None:
        # The quantiles of a discrete outcome tie, and the table's order must not break those ties.
        position = np.argsort(np.lexsort((pilot.mean(axis=0), pilot_interval.mean(axis=0)))) + 1.0
    else:
        position = to_vector(x, "x", int(np.prod(data.source.shape[len(data.draw_shape) :])))[data.rows]
    is_finite, notes = find_finite("row", position)
    rows = np.flatnonzero(is_finite)[np.lexsort((data.observed[is_finite], position[is_finite]))]
    if len(rows) > _MAX_INTERVALS:
        values, (low, median, high) = data.observed[rows], pilot_interval[:, rows]
        with np.errstate(invalid="ignore"):
            widths = high - low
            errors = np.abs(values - median) / np.where(widths > 0, widths, 1)
        extremes = [*select_largest(errors, 10), values.argmin(), values.argmax()]
        row_count, rows = len(rows), rows[np.union1d(select_evenly(len(rows), _MAX_INTERVALS - 12), extremes)]
        notes.append(f"{len(rows)} of {row_count:,} rows shown: an even sample, plus the worst predicted.")
    sample, position, values = data.take(_MAX_REPLICATES, rows), position[rows], data.observed[rows]
    (low, _, high), (inner_low, _, inner_high) = compute_interval(sample, 0.9), compute_interval(sample, 0.5)
    is_outside = (values < low) | (values > high)
    width = float(np.clip(250 / len(rows), 1.5, 6))
    ax = style.prepare_axes(ax)
    outer = ax.vlines(position, low, high, color=style.PALE_BLUE, linewidth=width)
    inner = ax.vlines(position, inner_low, inner_high, color=style.SKY, linewidth=width)
    points = style.draw_points(ax, position[~is_outside], values[~is_outside], TEXT_COLOUR)
    legend = [(inner, "50%"), (outer, "90% interval"), (points, "data")]
    if is_outside.any():
        outliers = style.draw_points(ax, position[is_outside], values[is_outside], style.ALERT, 3.8, "D")
        legend.append((outliers, "outside"))
    if is_discrete(position):
        style.set_integer_ticks(ax.xaxis, 7)
    style.label_axes(ax, "rows, in order of prediction" if x is None else x_label, label)
    style.add_footer(ax, data.notes + notes, legend)
    return ax
