"""Plots for cross-validation and model comparison."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from bayesvet.errors import DataError
from bayesvet.plots import arrays, style
from bayesvet.plots.arrays import MAX_POINTS, MAX_ROWS, to_vector
from bayesvet.plots.text import (
    NOTE_COLOUR,
    NOTE_SIZE,
    TEXT_COLOUR,
    format_plot_number,
    get_text_properties,
    truncate_label,
)
from bayesvet.results.formatting import format_count

_REPAIR_STYLES = [
    *style.SERIES_STYLES[:1],
    *style.SERIES_STYLES[2:],
]  # Orange is too similar to `style.ALERT`.


def plot_pareto_k(
    pareto_k: ArrayLike,
    threshold: float = 0.7,
    *,
    repairs: ArrayLike | None = None,
    rows: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each row's Pareto k before repair, marked by the repair method.

    `repairs` holds a short phrase for each row, such as "refitted", or "" where nothing was done; unrepaired
    rows above `threshold` are marked unreliable. `rows` holds their ids, which are 0, 1, ... by default. An
    infinite k is drawn along the top. NaN means that k does not apply, and is counted in a note.
    """
    k = to_vector(pareto_k, "pareto_k")
    x, ids = _locate_rows(rows, len(k))
    methods = np.full(len(k), "") if repairs is None else np.asarray(repairs).ravel().astype(str)
    arrays.validate_length(methods, "repairs", len(k))
    y_values = np.r_[k[np.isfinite(k)], 0, threshold]
    y_max = y_values.max() + 0.15 * np.ptp(y_values)
    y, is_defined = np.clip(k, y_values.min(), y_max), ~np.isnan(k)
    is_unrepaired = is_defined & (methods == "")
    series = [("reliable", is_unrepaired & (k <= threshold), style.GREY, ".")]
    for name, (colour, marker) in zip(np.unique(methods[is_defined & ~is_unrepaired]), cycle(_REPAIR_STYLES)):
        series.append((name, is_defined & (methods == name), colour, marker))
    series.append(("unreliable", is_unrepaired & (k > threshold), style.ALERT, "X"))
    ax = style.prepare_axes(ax)
    legend, shown_count = [], 0
    for index, (name, mask, colour, marker) in enumerate(series):
        if (indices := np.flatnonzero(mask)).size:
            max_count, size = max(20, 800 // (len(series) - 1)), 5.5 if len(indices) < 100 else 3.5
            if index == 0:  # the reliable rows
                max_count, size = 900, 7
            shown = indices[arrays.thin_points(x[indices], y[indices], max_count)]
            points = style.draw_points(ax, x[shown], y[shown], colour, size, marker)
            legend.append((points, f"{truncate_label(name)} ({len(indices):,})"))
            shown_count += len(shown)
    legend.append(
        (style.draw_reference(ax, y=threshold, colour=TEXT_COLOUR, style="--"), f"limit {threshold:.2f}")
    )
    flagged = np.flatnonzero(k > threshold)
    if len(flagged) <= 100:
        _annotate_points(ax, x, y, ids, flagged[np.argsort(-k[flagged], kind="stable")[:5]])
    notes = arrays.describe_thinning(shown_count, int(is_defined.sum()), "row")
    if infinite_count := int(np.isposinf(k).sum()):
        notes.append(f"k is infinite for {format_count(infinite_count, 'row')}, drawn along the top.")
    if not is_defined.all():
        notes.append(f"k does not apply to {format_count(int((~is_defined).sum()), 'row')}.")
    ax.margins(y=0.08)
    style.set_integer_ticks(ax.xaxis, 7)
    style.label_axes(ax, "row", "Pareto k")
    style.add_footer(ax, notes, legend)
    return ax


def _locate_rows(rows: ArrayLike | None, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the x coordinates and ids of `count` rows. Integer ids are used as coordinates."""
    ids = np.arange(count) if rows is None else np.asarray(rows).ravel()
    arrays.validate_length(ids, "rows", count)
    return (ids if ids.dtype.kind in "iu" else np.arange(count)).astype(float), ids


def _annotate_points(ax: Axes, x: np.ndarray, y: np.ndarray, ids: np.ndarray, candidates: np.ndarray) -> None:
    """Annotate the points `candidates` with their `ids`, in order, skipping labels that would overlap."""
    ax.autoscale_view()
    positions = ax.transLimits.transform(np.column_stack([x[candidates], y[candidates]]))
    occupied: list[np.ndarray] = []
    for index, position in zip(candidates, positions, strict=True):
        if not any((np.abs(position - other) < (0.15, 0.06)).all() for other in occupied):
            occupied.append(position)
            offset, side = ((-5, 0), "right") if position[0] > 0.8 else ((5, 0), "left")
            options = get_text_properties(
                NOTE_SIZE, NOTE_COLOUR, ha=side, va="center", textcoords="offset points"
            )
            ax.annotate(truncate_label(ids[index], 8), (x[index], y[index]), offset, **options)


def plot_comparison(
    names: Sequence[str],
    elpd_diff: ArrayLike,
    se_diff: ArrayLike,
    *,
    reliable: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each model's elpd difference from the best model, with 2 standard errors, best first.

    An interval that includes zero means that the difference is within sampling error. The sign of `elpd_diff`
    is ignored. Models for which `reliable` is false are marked. At most the best 29 and the worst are shown.
    """
    count = len(names)
    elpd, se = -np.abs(to_vector(elpd_diff, "elpd_diff", count)), to_vector(se_diff, "se_diff", count)
    is_reliable = np.ones(count, bool) if reliable is None else to_vector(reliable, "reliable", count) != 0
    order, notes = np.argsort(-elpd, kind="stable"), []
    if len(order) > MAX_ROWS:
        order = np.r_[order[: MAX_ROWS - 1], order[-1]]
        notes.append(f"Of {len(names):,} models, the best {MAX_ROWS - 1} and the worst are shown.")
    elpd, margin, is_reliable = elpd[order], 2 * se[order], is_reliable[order]
    ax = style.prepare_axes(ax, style.get_figure_size(len(order) + 3))
    style.draw_reference(ax, x=0)
    legend: list = []
    for mask, colour, marker, name in (
        (is_reliable, style.BLUE, "o", "difference ± 2 SE"),
        (~is_reliable, style.ALERT, "X", "unreliable estimate"),
    ):
        if (y := np.flatnonzero(mask)).size:
            bars = ax.hlines(y, (elpd - margin)[y], (elpd + margin)[y], color=colour, linewidth=1.5)
            legend.append(((bars, style.draw_points(ax, elpd[y], y, colour, 6.5, marker)), name))
    left, right = ax.get_xlim()
    ax.set_xlim(left, right + 0.33 * (right - left))
    ax.set_xticks([tick for tick in ax.get_xticks() if left <= tick <= right])
    # One very poor model compresses the small differences, so the values are also printed.
    for row, value in enumerate(elpd):
        text = "no estimate"
        if np.isfinite(value):
            text = f"{format_plot_number(value)} ± {format_plot_number(margin[row])}" if row else "best"
        options = get_text_properties(NOTE_SIZE, ha="right", va="center", backgroundcolor="white")
        ax.text(0.99, row, text, transform=ax.get_yaxis_transform(), **options)
    style.label_rows(ax, [names[index] for index in order])
    style.label_axes(ax, "elpd difference from the best model")
    style.add_footer(ax, notes, legend)
    return ax


def plot_pointwise(
    difference: ArrayLike,
    names: tuple[str, str],
    x: ArrayLike | None = None,
    *,
    x_label: str = "x",
    rows: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each row's elpd `difference` (first of `names` minus second) against `x` or the row.

    The largest differences are labelled with their ids in `rows`, which are 0, 1, ... by default.
    """
    y = to_vector(difference, "difference")
    position, ids = _locate_rows(rows, len(y))
    position = position if x is None else to_vector(x, "x", len(y))
    is_finite, notes = arrays.find_finite("row", position, y)
    position, y, ids = position[is_finite], y[is_finite], ids[is_finite]
    largest = np.argsort(-np.abs(y), kind="stable")[:5]
    shown = np.union1d(arrays.thin_points(position, y, MAX_POINTS - 5), largest)
    ax = style.prepare_axes(ax)
    style.draw_reference(ax)
    legend = []
    for name, mask, (colour, marker) in zip(names, (y >= 0, y < 0), style.SERIES_STYLES, strict=False):
        indices = shown[mask[shown]]
        points = style.draw_points(ax, position[indices], y[indices], colour, 3.5, marker, alpha=0.75)
        legend.append((points, f"{truncate_label(name, 13)} better ({(mask & (y != 0)).sum():,})"))
    ax.margins(y=0.08)
    _annotate_points(ax, position, y, ids, largest[y[largest] != 0])
    if x is None:
        style.set_integer_ticks(ax.xaxis, 7)
    style.label_axes(ax, "row" if x is None else x_label, "difference in elpd")
    total = f"The differences sum to {format_plot_number(y.sum())}."
    style.add_footer(ax, [total, *notes, *arrays.describe_thinning(len(shown), len(y), "row")], legend)
    return ax


def plot_bayes_factor(
    widths: ArrayLike,
    log_values: ArrayLike,
    se: ArrayLike | None = None,
    *,
    names: tuple[str, str] = ("the first model", "the second model"),
    stated: float | None = 1.0,
    x_label: str = "prior width, as a multiple of the stated one",
    ax: Axes | None = None,
) -> Axes:
    """Plot the Bayes factor of the first of `names` over the second against the prior `widths`, on log scales.

    `log_values` and `se` are natural logarithms; NaN leaves a gap. `stated` marks the width of the fitted
    prior.
    """
    x = to_vector(widths, "widths")
    if not (np.isfinite(x) & (x > 0)).all():
        raise DataError(f"`widths` includes {x[~(np.isfinite(x) & (x > 0))][0]:g}; pass positive widths.")
    y = to_vector(log_values, "log_values", len(x)) / np.log(10)
    errors = None if se is None else to_vector(se, "se", len(x)) / np.log(10)
    ax = style.prepare_axes(ax)
    legend, notes = style.draw_curve(ax, x, y, errors, "Bayes factor", "width")
    style.draw_reference(ax)
    if stated is not None:
        legend.append((style.draw_reference(ax, x=stated, colour=TEXT_COLOUR, style="--"), "stated prior"))
    style.set_log_scale(ax, "x", x.min(), x.max(), 7)
    low, high = ax.get_ylim()
    low, high = min(low, -0.6, -0.12 * high), max(high, 0.6, -0.12 * low)
    style.set_integer_ticks(ax.yaxis, 6)
    ax.set_ylim(low, high)
    ticks = ax.get_yticks() if high - low > 3 else np.log10([0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100])
    ticks = ticks[(ticks >= low) & (ticks <= high)]
    ax.set_yticks(
        ticks,
        [
            format_plot_number(10**tick) if abs(tick) < 4 else f"1e{format_plot_number(tick, 9)}"
            for tick in ticks
        ],
    )
    style.label_axes(ax, x_label, "Bayes factor")
    explanation = f"Above 1 favours {truncate_label(names[0])}; below 1 favours {truncate_label(names[1])}."
    style.add_footer(ax, [explanation, *notes], legend)
    return ax
