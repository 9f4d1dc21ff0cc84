"""Renders a plot as compact inline SVG, for the HTML report."""

import hashlib
import io
import re
import threading
import warnings
from collections.abc import Callable
from xml.etree import ElementTree

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.text import Annotation
from matplotlib.transforms import ScaledTranslation

from bayesvet.plots.text import LABEL_SIZE, NOTE_SIZE, TICK_SIZE, estimate_text_width
from bayesvet.results.escaping import escape_control_characters
from bayesvet.runtime.forks import hold_across_forks

FOOTER_LABEL = "footer"
"""The label of the annotation below an axes. Its offset and line count determine the bottom margin."""

_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "bayesvet", "axes.titley": 1.0}
_ROOT_STYLE = (
    "max-width:100%;height:auto;stroke-linejoin:round;"
    "font-family:system-ui,'Segoe UI',Helvetica,Arial,'DejaVu Sans',sans-serif"
)
_LONG_DECIMAL = re.compile(r"-?\d+\.\d{2,}")
_SETTINGS_LOCK = threading.RLock()  # Matplotlib reads its SVG options from global settings only.
hold_across_forks(_SETTINGS_LOCK)


def to_svg(draw: Callable[[Axes], object], size: tuple[float, float] = (6.4, 3.6), *, key: str = "") -> str:
    """Call `draw(ax)` on the axes of a new figure of `size` inches, and return one `<svg>` element for HTML.

    For example `to_svg(lambda ax: plot_trace(draws, ax=ax), (6.4, 5))`: plots with several panels divide the
    axes among them. Text stays text, in the browser's fonts. The result refers to nothing outside itself,
    and depends neither on the user's Matplotlib settings nor on the time. Its ids derive from its content and
    from `key`, which is needed only to include an identical plot twice in one page.
    """
    settings = {name: value for name, value in matplotlib.rcParamsDefault.items() if name != "backend"}
    buffer = io.StringIO()
    with _SETTINGS_LOCK, matplotlib.rc_context(settings | _SETTINGS), warnings.catch_warnings():  # type: ignore[arg-type]
        # The browser draws the glyphs, so it does not matter that Matplotlib's fonts lack some.
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not support")
        figure = Figure(figsize=size, dpi=72)
        canvas = FigureCanvasSVG(figure)
        draw(figure.add_subplot())
        _arrange_axes(figure)
        canvas.print_svg(buffer, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    source = escape_control_characters(buffer.getvalue())
    return _compact_svg(source, "f" + hashlib.sha256((key + source).encode()).hexdigest()[:7])


def _arrange_axes(figure: Figure) -> None:
    """Lay out a regular grid of axes from the estimated sizes of their text, which avoids a trial rendering."""
    width, height = figure.get_size_inches() * 72
    corners = np.array([ax.get_position(original=True).p0 for ax in figure.axes]).round(4)
    columns = np.unique(corners[:, 0], return_inverse=True)[1]
    rows = np.unique(corners[:, 1], return_inverse=True)[1]
    margins = np.array([_reserve_margins(ax) for ax in figure.axes])
    lefts, panel_width = _divide_length(width, columns, margins[:, 0], margins[:, 1])
    bottoms, panel_height = _divide_length(height, rows, margins[:, 2], margins[:, 3])
    for ax, left, bottom in zip(figure.axes, lefts, bottoms, strict=True):
        ax.set_position((left / width, bottom / height, panel_width / width, panel_height / height))


def _divide_length(
    length: float, cells: np.ndarray, before: np.ndarray, after: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the offset of each axes along one direction, and the panel length that the margins leave."""
    count = cells.max() + 1
    before, after = (
        np.array([side[cells == cell].max() for cell in range(count)]) for side in (before, after)
    )
    panel_length = max((length - before.sum() - after.sum()) / count, 10.0)
    return (np.cumsum(before + panel_length + after) - panel_length - after)[cells], panel_length


def _reserve_margins(ax: Axes) -> tuple[float, float, float, float]:
    """Position the axis labels, and return the left, right, bottom and top margins in points."""
    x_ticks, y_ticks = _estimate_tick_widths(ax.xaxis), _estimate_tick_widths(ax.yaxis)
    left = 9 + max(y_ticks, default=0)
    bottom = 20.0 if x_ticks else 6.0
    inches = ax.figure.dpi_scale_trans
    ax.yaxis.set_label_coords(0, 0.5, ax.transAxes + ScaledTranslation(-left / 72, 0, inches))
    ax.xaxis.set_label_coords(0.5, 0, ax.transAxes + ScaledTranslation(0, -bottom / 72, inches))
    left += _estimate_height(ax.get_ylabel(), LABEL_SIZE) + 3
    bottom += _estimate_height(ax.get_xlabel(), LABEL_SIZE) + 2
    for text in ax.texts:
        if isinstance(text, Annotation) and text.get_label() == FOOTER_LABEL:
            bottom = 3 - text.xyann[1] + _estimate_height(text.get_text(), NOTE_SIZE)
    has_title = any(ax.get_title(side) for side in ("left", "center", "right"))
    return left, max(8, x_ticks[-1] / 2 if x_ticks else 0), bottom, 20 if has_title else 7


def _estimate_tick_widths(axis: Axis) -> list[float]:
    labels = axis.get_major_formatter().format_ticks(list(axis.get_majorticklocs()))
    return [estimate_text_width(label, TICK_SIZE) for label in labels if label]


def _estimate_height(text: str, size: float) -> float:
    return 1.3 * size * len(text.splitlines())


def _compact_svg(source: str, prefix: str) -> str:
    """Return Matplotlib's SVG with its ids renamed, coordinates rounded to 0.1 point and shared styles hoisted."""
    root = ElementTree.fromstring(source)
    short_ids: dict[str, str] = {}

    def get_short_id(name: str) -> str:
        return short_ids.setdefault(name, f"{prefix}-{len(short_ids)}")

    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.tail = None
        attributes = element.attrib
        if element.tag in ("text", "tspan"):
            attributes["style"] = re.sub(r"font-family:[^;]*;? ?| '[^;]*", "", attributes.get("style", ""))
            attributes["style"] = re.sub(r"font: ", "font-size: ", attributes["style"])
        else:
            element.text = None
        if attributes.get("transform", "").startswith("rotate(-0 "):
            del attributes["transform"]
        if target := attributes.pop("{http://www.w3.org/1999/xlink}href", None):
            attributes["href"] = f"#{get_short_id(target[1:])}" if target.startswith("#") else target
        if "clip-path" in attributes:
            attributes["clip-path"] = f"url(#{get_short_id(attributes['clip-path'][5:-1])})"
        for name in attributes.keys() & {"d", "x", "y"}:
            rounded = _LONG_DECIMAL.sub(lambda match: f"{float(match[0]):.1f}", attributes[name])
            attributes[name] = re.sub(r"\s*([MLCQz])\s*", r"\1", rounded)
    for element in root.iter():
        if (name := element.attrib.pop("id", "")) in short_ids:
            element.set("id", short_ids[name])
        # Matplotlib's one style sheet would apply to the whole page.
        element[:] = [child for child in element if child.tag not in ("style", "metadata")]
        for name in ("style", "clip-path"):
            values = {child.get(name) for child in element}
            if element.tag == "g" and name not in element.attrib and len(values) == 1 and None not in values:
                for child in element:
                    element.set(name, child.attrib.pop(name))
    root.attrib.update(role="img", style=_ROOT_STYLE)
    return ElementTree.tostring(root, encoding="unicode")
