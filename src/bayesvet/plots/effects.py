"""Plots of estimated effects. `intervals` is an array (row, 3) of posterior medians, lower and upper bounds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

from bayesvet.plots import style
from bayesvet.plots.arrays import MAX_POINTS, MAX_ROWS, describe_thinning, thin_points
from bayesvet.plots.text import TEXT_COLOUR
from bayesvet.results.formatting import format_count, format_level
from bayesvet.stats.row_blocks import select_evenly

MAX_SERIES = 12
MAX_PANELS = 20
_MAX_CATERPILLAR_ROWS = 200
_MAX_CATERPILLAR_PANELS = 6


class Curve(NamedTuple):
    """`intervals` at each of `x`, and the observed `points` (row, 2) that belong to them."""

    x: np.ndarray
    intervals: np.ndarray
    points: np.ndarray = np.empty((0, 2))


def _assign_styles(names: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Return a colour and a marker for each series. More than the palette has get a sequential colour map."""
    if len(names) <= len(style.SERIES_STYLES):
        return dict(zip(names, style.SERIES_STYLES, strict=False))
    colours = colormaps["viridis"](np.linspace(0, 0.9, len(names)))
    return {name: (to_hex(colour), "o") for name, colour in zip(names, colours, strict=True)}


def _describe_marks(level: float) -> str:
    return f"Posterior medians and {format_level(level)} credible intervals."


def plot_curves(
    panels: Mapping[str, Mapping[str, Curve]],
    x_label: str,
    y_label: str,
    *,
    level: float = 0.95,
    reference: float | None = None,
    point_label: str = "data",
    ax: style.Panels = None,
) -> Axes | np.ndarray:
    """Plot curves with credible bands over their data, by panel title and series name. Panels share their scales."""
    titles = list(panels)[:MAX_PANELS]
    notes = [_describe_marks(level)]
    notes += [f"The first {len(titles)} of {len(panels):,} panels."] if len(titles) < len(panels) else []
    axes = style.prepare_grid(ax, len(titles), 3 if len(titles) < 10 else 4)
    styles = _assign_styles(list(dict.fromkeys(name for title in titles for name in panels[title])))
    curve_count = sum(len(panels[title]) for title in titles)
    legend, point_legend, shown_count, point_count = {}, {}, 0, 0
    for panel, title in zip(axes, titles, strict=True):
        for name, curve in panels[title].items():
            colour, marker = styles[name]
            if len(curve.points):
                x, y = curve.points.T
                shown = thin_points(x, y, max(MAX_POINTS // curve_count, 20))
                point_colour = colour if len(styles) > 1 else TEXT_COLOUR
                points = style.draw_points(panel, x[shown], y[shown], point_colour, 3, marker, alpha=0.45)
                point_legend[point_label] = points
                shown_count, point_count = shown_count + len(shown), point_count + len(curve.points)
            order = np.argsort(curve.x)[select_evenly(len(curve.x), 300)]
            x, (median, lower, upper) = curve.x[order], curve.intervals[order].T
            band = panel.fill_between(x, lower, upper, color=colour, alpha=0.2, linewidth=0)
            (line,) = panel.plot(x, median, color=colour, linewidth=1.6, marker=marker if len(x) < 2 else "")
            legend[name or "estimate"] = (band, line)
        if len(titles) > 1:
            style.set_title(panel, title, 13 if len(titles) < 10 else 10)
            style.reduce_ticks(panel.xaxis)
            style.reduce_ticks(panel.yaxis)
        if reference is not None:
            style.draw_reference(panel, y=reference)
    limits = np.array([[panel.get_xlim(), panel.get_ylim()] for panel in axes])
    for panel in axes:
        panel.set(
            xlim=(limits[:, 0].min(), limits[:, 0].max()), ylim=(limits[:, 1].min(), limits[:, 1].max())
        )
    style.label_grid(axes, x_label, y_label)
    entries: list = [(handle, name) for name, handle in (*legend.items(), *point_legend.items())]
    style.add_footer(axes, notes + describe_thinning(shown_count, point_count, "point"), entries)
    return axes if len(axes) > 1 else axes[0]


def plot_estimates(
    labels: Sequence[str],
    intervals: np.ndarray,
    x_label: str,
    *,
    series: Sequence[str] | None = None,
    level: float = 0.95,
    reference: float | None = None,
    region: tuple[float, float] | None = None,
    ax: style.Panels = None,
) -> Axes:
    """Plot one interval for each of `labels`. Those with equal labels share a row, and differ in their `series`.

    A `reference` of 1 marks ratios, which get a log axis. `region` is a region of practical equivalence.
    """
    rows = {label: index for index, label in enumerate(dict.fromkeys(labels))}
    positions, names = np.array([rows[label] for label in labels]), np.array(series or [""] * len(labels))
    styles, row_count = _assign_styles(list(dict.fromkeys(names))), min(len(rows), MAX_ROWS)
    ax = style.prepare_axes(ax, style.get_figure_size(row_count * (1 + len(styles) // 2)))
    legend: list = []
    for index, (name, (colour, marker)) in enumerate(styles.items()):
        selected = (names == name) & (positions < row_count)
        y = positions[selected] + 0.7 * ((index + 0.5) / len(styles) - 0.5)
        median, lower, upper = intervals[selected].T
        ax.hlines(y, lower, upper, color=colour, linewidth=1.6)
        legend += [(style.draw_points(ax, median, y, colour, 5, marker), name)][: len(styles) - 1]
    if region is not None:
        legend.append((ax.axvspan(*region, color=style.PALE_GREY, zorder=0), "ROPE"))
    if reference is not None:
        style.draw_reference(ax, x=reference)
    shown = intervals[positions < row_count]
    if reference == 1 and np.all((shown > 0) & (shown < np.inf)):
        low, high = min(shown.min(), 1) / 1.05, max(shown.max(), 1) * 1.05
        style.set_log_scale(ax, "x", low, high)
        ax.set_xlim(low, high)
    style.label_rows(ax, list(rows)[:row_count])
    style.label_axes(ax, x_label)
    notes = [f"The first {row_count} of {len(rows):,} rows."] if row_count < len(rows) else []
    style.add_footer(ax, [_describe_marks(level), *notes], legend)
    return ax


def plot_caterpillar(
    panels: Mapping[str, tuple[Sequence[str], np.ndarray]], *, level: float = 0.95, ax: style.Panels = None
) -> Axes | np.ndarray:
    """Plot group effects in increasing order. `panels` maps an effect's name to its groups' labels and intervals."""
    titles = list(panels)[:_MAX_CATERPILLAR_PANELS]
    shape = (1, len(titles)) if len(titles) < 4 else (2, (len(titles) + 1) // 2)
    width, height = style.get_figure_size(max(len(panels[title][0]) for title in titles))
    axes = style.prepare_panels(ax, range(len(titles)), shape, (width, height * shape[0]))
    notes = [_describe_marks(level)]
    notes += [f"The first {len(titles)} of {len(panels)} effects."] if len(titles) < len(panels) else []
    for panel, title in zip(axes, titles, strict=True):
        labels, intervals = panels[title]
        ranks = select_evenly(len(labels), _MAX_CATERPILLAR_ROWS)
        order, is_labelled = np.argsort(-intervals[:, 0], kind="stable")[ranks], len(labels) <= MAX_ROWS
        y, (median, lower, upper) = ranks + (not is_labelled), intervals[order].T
        panel.hlines(y, lower, upper, color=style.BLUE if is_labelled else style.SKY, linewidth=1)
        style.draw_points(panel, median, y, TEXT_COLOUR, 4 if is_labelled else 2.2)
        style.draw_reference(panel, x=0)
        if is_labelled:
            style.label_rows(panel, [labels[index] for index in order])
        else:
            panel.set_ylim(1.02 * len(labels), -0.02 * len(labels))
            style.set_integer_ticks(panel.yaxis)
        if len(ranks) < len(labels):
            notes.append(
                f"{len(ranks)} of {format_count(len(labels), 'group')} shown, at evenly spaced ranks."
            )
        if len(titles) > 1:
            style.reduce_ticks(panel.xaxis)
        style.label_axes(panel, title, "" if is_labelled else "rank of the group")
    style.add_footer(axes, dict.fromkeys(notes))
    return axes if len(axes) > 1 else axes[0]
