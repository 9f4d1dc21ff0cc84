"""The shared plot style. It is set per axes, so the user's Matplotlib settings are not modified.

The hues are from Okabe and Ito's colour-blind-safe palette, and each has one meaning throughout: near-black
for the data, blue for model output, vermilion for warnings.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backend_bases import RendererBase
from matplotlib.lines import Line2D
from matplotlib.text import Annotation
from matplotlib.ticker import FixedLocator, MaxNLocator, NullFormatter, NullLocator
from matplotlib.transforms import Bbox, ScaledTranslation
from numpy.typing import ArrayLike

from bayesvet.errors import OptionError
from bayesvet.plots.arrays import find_finite
from bayesvet.plots.svg import FOOTER_LABEL, to_svg as to_svg
from bayesvet.plots.text import (
    LABEL_SIZE,
    NOTE_COLOUR,
    NOTE_SIZE,
    TEXT_COLOUR,
    TICK_SIZE,
    NumberFormatter,
    estimate_text_width,
    get_font_families,
    get_text_properties,
    truncate_label,
    wrap_label,
    wrap_text,
)
from bayesvet.stats.row_blocks import select_evenly

BLUE = "#0072b2"
NAVY = "#12405e"
SKY = "#7fbfe3"
PALE_BLUE = "#d5e8f4"
ALERT = "#d55e00"
GREY = "#9aa1a8"
SILVER = "#c9cdd1"
PALE_GREY = "#eceef0"
SERIES_STYLES = (
    (BLUE, "o"),
    ("#e69f00", "s"),
    ("#009e73", "D"),
    ("#cc79a7", "^"),
    (TEXT_COLOUR, "v"),
    ("#56b4e9", "P"),
)
"""Colours for unordered series, each with its own marker so that they differ in print too."""

FIGURE_SIZE = (6.4, 3.6)

type Panels = Axes | Sequence[Axes] | np.ndarray | None
type Legend = Sequence[tuple[Artist | tuple[Artist, ...], str]]


def get_figure_size(row_count: int) -> tuple[float, float]:
    """Return the figure size, in inches, for a plot with `row_count` labelled rows."""
    return FIGURE_SIZE[0], 1.5 + 0.19 * min(max(row_count, 3), 30)


def prepare_axes(ax: Panels, size: tuple[float, float] = FIGURE_SIZE) -> Axes:
    """Apply the shared style to `ax`, or to the axes of a new pyplot figure of `size`, and return it."""
    if ax is not None and not isinstance(ax, Axes):
        raise OptionError(f"`ax` is a {type(ax).__name__}, but this plot has one panel; pass one Axes.")
    return prepare_panels(ax, [0], (1, 1), size)[0]


def prepare_panels(
    ax: Panels, cells: Sequence[int], shape: tuple[int, int], size: tuple[float, float]
) -> np.ndarray:
    """Return one styled axes for each of `cells`, the row-major indices into a grid of `shape`.

    A single `ax` is replaced by the grid. An array of that shape is indexed by `cells`, and any other array
    is used from its start. Unused axes are hidden.
    """
    if ax is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=size, layout="constrained")
        grid = figure.add_gridspec(*shape)
        axes = [figure.add_subplot(grid[cell]) for cell in cells]
    elif isinstance(ax, Axes) and len(cells) > 1 and (subplot_spec := ax.get_subplotspec()) is not None:
        inner, parent = subplot_spec.subgridspec(*shape, wspace=0.35, hspace=0.5), ax.figure
        parent.delaxes(ax)
        axes = [parent.add_subplot(inner[cell]) for cell in cells]
    else:
        supplied = np.asarray(ax, dtype=object)
        if supplied.size < len(cells) or not all(isinstance(panel, Axes) for panel in supplied.flat):
            raise OptionError(
                f"This plot has {len(cells)} panels, but `ax` does not hold that many Matplotlib Axes; "
                f"pass a {shape[0]} by {shape[1]} array of them, or one subplot to be divided."
            )
        used_cells = list(cells) if supplied.shape == shape else list(range(len(cells)))
        axes = list(supplied.ravel()[used_cells])
        for unused_axes in np.delete(supplied.ravel(), used_cells):
            unused_axes.set_axis_off()
    for panel in axes:
        _apply_style(panel)
    return np.array(axes, dtype=object)


def prepare_grid(ax: Panels, panel_count: int, max_columns: int = 3) -> np.ndarray:
    """Return `panel_count` styled axes in evenly filled rows of at most `max_columns`."""
    row_count = math.ceil(panel_count / max_columns)
    shape = row_count, math.ceil(panel_count / row_count)
    return prepare_panels(ax, range(panel_count), shape, (FIGURE_SIZE[0], max(3.0, 1.0 + 1.7 * row_count)))


def _apply_style(ax: Axes) -> None:
    for side, spine in ax.spines.items():
        spine.set(visible=side in ("left", "bottom"), color=GREY, linewidth=0.7)
    ax.tick_params(color=GREY, length=3, pad=3)
    ax.tick_params(labelcolor=NOTE_COLOUR, labelsize=TICK_SIZE, labelfontfamily=list(get_font_families()))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], min_n_ticks=3))
        axis.set_major_formatter(NumberFormatter())


def reduce_ticks(axis: Axis) -> None:
    """Reduce the number of ticks on `axis`, for a small panel."""
    axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))


def set_integer_ticks(axis: Axis, max_count: int = 5) -> None:
    """Restrict the ticks of `axis` to integers, with at most `max_count` intervals."""
    axis.set_major_locator(MaxNLocator(max_count, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def hide_tick_labels(axis: Axis) -> None:
    """Hide the tick labels of an inner panel's `axis`."""
    axis.set_major_formatter(NullFormatter())


def set_log_scale(ax: Axes, direction: str, low: float, high: float, max_count: int = 6) -> None:
    """Make the "x" or "y" axis logarithmic, with at most `max_count` round ticks between `low` and `high`."""
    ax.set(**{f"{direction}scale": "log"})
    decades = 10.0 ** np.arange(np.floor(np.log10(low)), np.ceil(np.log10(high)) + 1)
    for multiples in ([1, 1.5, 2, 3, 5, 7], [1, 2, 5], [1, 3], [1]):
        ticks = np.outer(decades, multiples).ravel()
        ticks = ticks[(ticks >= low / 1.001) & (ticks <= high * 1.001)]
        if len(ticks) <= max_count:
            break
    axis = ax.xaxis if direction == "x" else ax.yaxis
    locations = list(ticks[:: math.ceil(len(ticks) / max_count)]) if len(ticks) > 1 else [low, high]
    axis.set_major_locator(FixedLocator(locations))
    axis.set_major_formatter(NumberFormatter())
    axis.set_minor_locator(NullLocator())


def label_rows(ax: Axes, names: Iterable[object]) -> None:
    """Label y = 0, 1, ... with `names`, from the top down."""
    labels = [truncate_label(name) for name in names]
    ax.set_yticks(range(len(labels)), labels, **get_text_properties(TICK_SIZE))
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0, pad=5)
    ax.spines["left"].set_visible(False)
    transform = ax.get_yaxis_transform()
    ax.hlines(range(len(labels)), 0, 1, transform=transform, color=PALE_GREY, linewidth=0.6, zorder=0)


def draw_points(
    ax: Axes,
    x: ArrayLike,
    y: ArrayLike,
    colour: str = BLUE,
    size: float = 3.5,
    marker: str = "o",
    **properties: Any,
) -> Line2D:
    """Draw unconnected markers, with further Line2D `properties`."""
    options: dict[str, Any] = {"linestyle": "none", "markersize": size, "markeredgewidth": 0} | properties
    return ax.plot(x, y, color=colour, marker=marker, **options)[0]


def draw_reference(
    ax: Axes, *, x: float | None = None, y: float = 0.0, colour: str = GREY, style: str = "-"
) -> Line2D:
    """Draw a reference line: vertical at `x` if that is not None, otherwise horizontal at `y`."""
    options: dict[str, Any] = {"color": colour, "linewidth": 0.9, "linestyle": style, "zorder": 1.5}
    return ax.axhline(y, **options) if x is None else ax.axvline(x, **options)


def draw_curve(
    ax: Axes, x: np.ndarray, y: np.ndarray, se: np.ndarray | None, name: str, noun: str
) -> tuple[list, list[str]]:
    """Draw `y` ± 2 `se` against `x`, with gaps at missing values. Return the legend entries and notes."""
    is_finite, notes = find_finite(noun, x, y)
    order = np.argsort(x)
    order = order[np.union1d(select_evenly(len(x), 300), [np.nanargmin(y[order]), np.nanargmax(y[order])])]
    x, y = x[order], np.where(is_finite, y, np.nan)[order]
    (line,) = ax.plot(x, y, color=BLUE, linewidth=1.5, marker="o" if len(x) <= 40 else "", markersize=4)
    legend: list = [(line, name)]
    if se is not None:
        band = ax.fill_between(x, y - 2 * se[order], y + 2 * se[order], color=PALE_BLUE, linewidth=0)
        legend.append((band, "±2 SE"))
    return legend, notes


def set_title(ax: Axes, text: object, ems: float = 13) -> None:
    """Set the panel title to `text`, wrapped to a width of `ems`."""
    ax.set_title(wrap_label(text, ems), loc="left", pad=4, y=1.0, **get_text_properties(LABEL_SIZE))


def label_axes(ax: Axes, x: str = "", y: str = "") -> None:
    """Set the axis labels `x` and `y`, wrapped to the size of `ax`."""
    box = ax.get_window_extent()
    points_per_pixel = 72 / ax.figure.dpi
    ax.set_xlabel(
        wrap_label(x, max(10, 1.1 * box.width * points_per_pixel / LABEL_SIZE)),
        **get_text_properties(LABEL_SIZE),
    )
    ax.set_ylabel(
        wrap_label(y, max(10, 0.9 * box.height * points_per_pixel / LABEL_SIZE)),
        **get_text_properties(LABEL_SIZE),
    )


def label_grid(axes: np.ndarray, x: str, y: str) -> None:
    """Set the axis labels `x` on the bottom row of `axes` and `y` on the left column."""
    corners = np.array([ax.get_position().p0 for ax in axes]).round(3)
    for ax, (left, bottom) in zip(axes, corners == corners.min(axis=0), strict=True):
        label_axes(ax, x if bottom else "", y if left else "")


class _Footer(Annotation):
    """An annotation that may extend under neighbouring panels, so it reports only its height for layout."""

    def get_tightbbox(self, renderer: RendererBase | None = None) -> Bbox:
        box = self.get_window_extent(renderer)
        return Bbox.from_extents(box.x0, box.y0, box.x0 + 1, box.y1 + 1)


def add_footer(axes: Axes | np.ndarray, notes: Iterable[str] = (), legend: Legend = ()) -> None:
    """Add `legend` and `notes` below the bottom left panel, outside the data. Call it after `label_axes`."""
    boxes = {ax: ax.get_window_extent() for ax in np.ravel(np.asarray(axes, dtype=object))}
    ax = min(boxes, key=lambda panel: (round(boxes[panel].y0), boxes[panel].x0))
    width = Bbox.union(list(boxes.values())).width * 72 / ax.figure.dpi
    if isinstance(ax.yaxis.get_major_locator(), FixedLocator):
        names = ax.yaxis.get_major_formatter().format_ticks(list(ax.get_yticks()))
        width -= max(0, max((estimate_text_width(name, TICK_SIZE) for name in names), default=0) - 70)
    bottom_row = [panel for panel, box in boxes.items() if box.y0 < boxes[ax].y0 + 1]
    offset = 23.0 + 14 * max(len(panel.get_xlabel().splitlines()) for panel in bottom_row)
    if legend:
        offset += _add_legend(ax, legend, width, offset)
    text = wrap_text(" ".join(notes), NOTE_SIZE, max(width, 120))
    options = get_text_properties(NOTE_SIZE, NOTE_COLOUR, va="top", label=FOOTER_LABEL, clip_on=False)
    ax.add_artist(_Footer(text, (0, 0), (0, -offset), "axes fraction", "offset points", **options))


def _add_legend(ax: Axes, entries: Legend, width: float, offset: float) -> float:
    """Add a legend `offset` points below the axes, in as many columns as fit, and return its height."""
    names = [truncate_label(name, 26) for _, name in entries]
    widths = np.array([estimate_text_width(name, TICK_SIZE) + 3.2 * TICK_SIZE for name in names])
    column_count = len(names)
    while column_count > 1 and sum(part.max() for part in np.array_split(widths, column_count)) > width:
        column_count -= 1
    # Matplotlib omits labels that start with an underscore, so the real ones are set afterwards.
    legend = ax.legend(
        [handle for handle, _ in entries],
        ["entry"] * len(entries),
        loc="upper left",
        bbox_to_anchor=(0, 0),
        bbox_transform=ax.transAxes + ScaledTranslation(0, -offset / 72, ax.figure.dpi_scale_trans),
        ncols=column_count,
        frameon=False,
        fontsize=TICK_SIZE,
        borderpad=0,
        borderaxespad=0,
        handlelength=1.4,
        handletextpad=0.5,
        columnspacing=1.3,
        labelspacing=0.4,
    )
    legend.set_in_layout(False)  # The note beneath it reserves its height.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **get_text_properties(TICK_SIZE))
    return 13.0 * math.ceil(len(names) / column_count) + 2
