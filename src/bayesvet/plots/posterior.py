"""Forest and pairs plots of posterior draws.

`draws` is a dict of arrays (chain, draw, ...), and `labels` may name the elements of any of them.
"""

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from bayesvet.errors import DataError
from bayesvet.plots import style
from bayesvet.plots.arrays import MAX_ROWS, find_finite, needs_log_scale, thin_points
from bayesvet.plots.draws import Draws, Labels, ScalarParameters, to_divergence_mask
from bayesvet.plots.text import NOTE_SIZE, TEXT_COLOUR, get_text_properties
from bayesvet.results.formatting import format_count, format_level

MAX_PAIRED = 4


def plot_forest(draws: Draws, *, labels: Labels = None, level: float = 0.9, ax: Axes | None = None) -> Axes:
    """Plot each parameter's posterior median with its central credible intervals of probability 0.5 and `level`.

    Above 30 parameters, each variable keeps its elements with the lowest and highest means, so that a long
    vector does not displace the scalars. `style.rows_size` gives the figure size.
    """
    parameters = ScalarParameters(draws, labels)
    selected, notes = np.arange(parameters.count), []
    if parameters.count > MAX_ROWS:
        means = parameters.compute_scores(lambda block: block.mean(axis=(0, 1)))
        variable_means = np.split(means, np.cumsum(parameters.sizes)[:-1])
        variable_depths = np.concatenate([_compute_depth(part) for part in variable_means])
        selected = np.sort(np.lexsort((_compute_depth(means), variable_depths))[:MAX_ROWS])
        reason = "those with the lowest and highest means"
        notes = [f"{MAX_ROWS} of {parameters.count:,} parameters shown: {reason}."]
    rows = parameters.get_elements(selected)
    quantiles = np.full((5, len(rows)), np.nan)
    ax = style.prepare_axes(ax, style.get_figure_size(len(rows)))
    for row, (_, values) in enumerate(rows):
        if np.isfinite(values).all():
            quantiles[:, row] = np.quantile(values, [(1 - level) / 2, 0.25, 0.5, 0.75, (1 + level) / 2])
        else:
            options = get_text_properties(
                NOTE_SIZE, style.ALERT, transform=ax.get_yaxis_transform(), va="center"
            )
            ax.text(0.01, row, "has non-finite draws", **options)
    y, (lower, q25, q50, q75, upper) = np.arange(len(rows)), quantiles
    outer = ax.hlines(y, lower, upper, color=style.BLUE, linewidth=1.1)
    inner = ax.hlines(y, q25, q75, color=style.BLUE, linewidth=3.2)
    medians = style.draw_points(ax, q50, y, TEXT_COLOUR, 5)
    left, right = ax.get_xlim()
    if left < 0 < right:
        style.draw_reference(ax, x=0)
    style.label_rows(ax, [name for name, _ in rows])
    style.label_axes(ax, "posterior value")
    style.add_footer(
        ax, notes, [(medians, "median"), (inner, "50%"), (outer, f"{format_level(level)} interval")]
    )
    return ax


def _compute_depth(values: np.ndarray) -> np.ndarray:
    """Return each value's depth: its rank counted from the nearer extreme."""
    rank = np.argsort(np.argsort(values, kind="stable"))
    return np.minimum(rank, len(values) - 1 - rank)


def plot_pairs(
    draws: Draws, diverging: ArrayLike | None = None, *, labels: Labels = None, ax: style.Panels = None
) -> np.ndarray:
    """Plot each pair of two to four parameters, highlighting the `diverging` (chain, draw) draws.

    Of more parameters, those that best separate the divergent draws are shown or, without divergences, those
    that mix worst. A positive parameter that spans orders of magnitude gets a log axis, which reveals a
    funnel. For p parameters, returns the lower triangle of a (p - 1) by (p - 1) grid, row by row.
    """
    parameters = ScalarParameters(draws, labels)
    if parameters.count < 2:
        raise DataError("A pairs plot needs two parameters, but `draws` holds one; add another.")
    mask = to_divergence_mask(diverging, parameters.shape)
    if 0 < mask.sum() < mask.size:
        reason = "those in which the divergences stand out most"
        selected, notes = parameters.select_elements(MAX_PAIRED, lambda x: _score_separation(x, mask), reason)
    else:
        selected, notes = parameters.select_elements(MAX_PAIRED)
    names = [name for name, _ in selected]
    is_finite, omission_notes = find_finite("draw", *(values for _, values in selected))
    columns, divergent = [values[is_finite] for _, values in selected], mask[is_finite]
    is_log = [needs_log_scale(column) for column in columns]
    scaled = [np.log(column) if log else column for column, log in zip(columns, is_log, strict=True)]
    grid_size = len(selected) - 1
    pairs = [(row, column) for row in range(grid_size) for column in range(row + 1)]
    size = (style.FIGURE_SIZE[0], 3.4 + 0.9 * grid_size)
    axes = style.prepare_panels(
        ax, [row * grid_size + column for row, column in pairs], (grid_size, grid_size), size
    )
    max_points = min(1200, 1680 // len(pairs))
    for panel, (row, column) in zip(axes, pairs, strict=True):
        i, j = column, row + 1
        x, y = columns[i], columns[j]
        legend, is_thinned = [], False
        for indices, max_count, colour, marker, alpha, noun in (
            (np.flatnonzero(~divergent), max_points, style.BLUE, "o", 0.4, "draw"),
            (np.flatnonzero(divergent), max_points // 4, style.ALERT, "D", 0.9, "divergence"),
        ):
            if indices.size:
                shown = indices[thin_points(scaled[i][indices], scaled[j][indices], max_count)]
                points = style.draw_points(panel, x[shown], y[shown], colour, 3, marker, alpha=alpha)
                legend.append((points, format_count(len(indices), noun)))
                is_thinned |= len(shown) < len(indices)
        for direction, axis, index in (("x", panel.xaxis, i), ("y", panel.yaxis, j)):
            if is_log[index]:
                style.set_log_scale(panel, direction, columns[index].min(), columns[index].max(), 4)
            elif grid_size > 1:
                style.reduce_ticks(axis)
        if row < grid_size - 1:
            style.hide_tick_labels(panel.xaxis)
        if column > 0:
            style.hide_tick_labels(panel.yaxis)
        style.label_axes(panel, names[i] if row == grid_size - 1 else "", names[j] if column == 0 else "")
    notes += omission_notes + (["Each panel shows an even sample, plus outliers."] if is_thinned else [])
    style.add_footer(axes, notes + (["Note the log scale."] if any(is_log) else []), legend)
    return axes


def _score_separation(block: np.ndarray, diverging: np.ndarray) -> np.ndarray:
    """Return the standardised mean difference of the divergent draws, on the log scale for positive elements."""
    block = np.where(block.min(axis=(0, 1)) > 0, np.log(np.abs(block)), block)
    difference = block[diverging].mean(axis=0) - block.mean(axis=(0, 1))
    return np.nan_to_num(np.abs(difference) / block.std(axis=(0, 1)))
