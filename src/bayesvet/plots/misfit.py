"""The plot of a misfit: a few series of summarised residuals, against what the model predicts for them."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from bayesvet.plots import style
from bayesvet.plots.text import TEXT_COLOUR, TICK_SIZE, get_text_properties, truncate_label

type Series = tuple[
    str, np.ndarray, np.ndarray, np.ndarray | None
]  # a label, x, y and the standard errors of y

_SERIES_STYLES = ((TEXT_COLOUR, "o"), *style.SERIES_STYLES[1:4], *style.SERIES_STYLES[5:], (style.GREY, "v"))


def plot_series(
    x_label: str,
    y_label: str,
    series: Sequence[Series],
    expected: float | Series,
    tick_labels: Sequence[str],
    annotations: Mapping[str, tuple[float, float]],
    is_connected: bool,
    ax: Axes | None = None,
) -> Axes:
    """Plot each of `series` with two standard errors, and `expected` as a line. Label the points `annotations`."""
    ax = style.prepare_axes(ax)
    legend: list[tuple[Artist, str]] = []
    width = np.ptp(np.concatenate([x for _, x, _, _ in series])) or 1
    for index, ((label, x, y, errors), (colour, marker)) in enumerate(
        zip(series, _SERIES_STYLES, strict=False)
    ):
        x = x + 0.012 * width * (index - (len(series) - 1) / 2)  # so that error bars do not overlap
        if errors is not None:
            ax.vlines(x, y - 2 * errors, y + 2 * errors, color=colour, linewidth=0.8, alpha=0.6)
        line_options = {"linestyle": "-" if is_connected else "none", "linewidth": 1.1}
        legend.append(
            (style.draw_points(ax, x, y, colour, 4.5 if len(x) < 60 else 3, marker, **line_options), label)
        )
    if isinstance(expected, tuple):
        legend.append((ax.plot(*expected[1:3], color=style.BLUE, linewidth=1.3, zorder=1.5)[0], expected[0]))
    else:
        legend.append((style.draw_reference(ax, y=expected, colour=style.BLUE), "model"))
    for label, point in annotations.items():
        style.draw_points(ax, *point, style.ALERT, 5, "D")
        is_right = point[0] > np.mean(ax.get_xlim())
        options = get_text_properties(TICK_SIZE, ha="right" if is_right else "left", va="center")
        ax.annotate(
            truncate_label(label), point, (-6 if is_right else 6, 0), textcoords="offset points", **options
        )
    if tick_labels:
        labels = [truncate_label(label, 60 // len(tick_labels)) for label in tick_labels]
        ax.set_xticks(range(len(labels)), labels, **get_text_properties(TICK_SIZE))
        ax.set_xlim(-0.5, len(labels) - 0.5)
    style.label_axes(ax, x_label, y_label)
    style.add_footer(ax, [], legend)
    return ax
