"""Plots of prior and likelihood sensitivity."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from bayesvet.errors import DataError
from bayesvet.plots import style
from bayesvet.plots.arrays import MAX_ROWS, select_largest, to_vector
from bayesvet.plots.text import TEXT_COLOUR, format_plot_number
from bayesvet.results.formatting import format_count


def plot_power_scaling(
    names: Sequence[str],
    prior: ArrayLike,
    likelihood: ArrayLike,
    *,
    threshold: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Plot each parameter's sensitivity to power-scaling the `prior` and `likelihood` (Kallioinen et al. 2023).

    Both above `threshold` suggests prior-data conflict; the prior alone, a weakly informative likelihood. Of
    more than 30 parameters, those most sensitive to the prior are shown.
    """
    prior_values = to_vector(prior, "prior", len(names))
    likelihood_values = to_vector(likelihood, "likelihood", len(names))
    shown, notes = _select_rows(prior_values, MAX_ROWS, "those most sensitive to the prior")
    y = np.arange(len(shown))
    ax = style.prepare_axes(ax, style.get_figure_size(len(shown)))
    squares = style.draw_points(ax, likelihood_values[shown], y, style.GREY, 6, "s", clip_on=False, zorder=3)
    is_sensitive = prior_values[shown] >= threshold
    legend = []
    for mask, colour, marker, name in (
        (~is_sensitive, style.BLUE, "o", "prior"),
        (is_sensitive, style.ALERT, "D", "prior, past the threshold"),
    ):
        if mask.any():
            x = prior_values[shown][mask]
            legend.append(
                (style.draw_points(ax, x, y[mask], colour, 5.5, marker, clip_on=False, zorder=3), name)
            )
    line = style.draw_reference(ax, x=threshold, colour=TEXT_COLOUR, style="--")
    ax.set_xlim(0, max(ax.get_xlim()[1], 1.3 * threshold))
    style.label_rows(ax, [names[index] for index in shown])
    style.label_axes(ax, "sensitivity to power-scaling")
    notes += _describe_missing(np.array([prior_values, likelihood_values]))
    style.add_footer(ax, notes, [*legend, (squares, "likelihood"), (line, f"threshold {threshold:g}")])
    return ax


def plot_shifts(
    names: Sequence[str],
    shifts: Mapping[str, ArrayLike],
    *,
    sign_changes: Mapping[str, ArrayLike] | None = None,
    threshold: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the shift of each quantity in `names` under each alternative, in posterior standard deviations.

    `shifts` maps each alternative to one value per quantity (NaN if absent). `sign_changes`, with the same
    layout, circles the estimates that change sign, and ±`threshold` is shaded. The 20 quantities and 6
    alternatives with the largest shifts are shown, sign changes first.
    """
    if not shifts:
        raise DataError("`shifts` is empty; pass at least one alternative.")
    table = np.array([to_vector(values, name, len(names)) for name, values in shifts.items()])
    flags = dict.fromkeys(shifts, np.zeros(len(names))) | dict(sign_changes or {})
    changes_sign = np.array([to_vector(flags[name], name, len(names)) > 0 for name in shifts])
    magnitudes = np.where(np.isfinite(table), np.abs(table), 0)
    scores = magnitudes + changes_sign * magnitudes.max()
    scores.flat[magnitudes.argmax()] = np.inf
    shown, notes = _select_rows(scores.max(axis=0), 20, "those that move most")
    selected = select_largest(scores.max(axis=1), len(style.SERIES_STYLES))
    if len(selected) < len(table):
        notes.append(f"{len(selected)} of {len(table):,} alternatives shown: those that matter most.")
    ax = style.prepare_axes(ax, style.get_figure_size(round(len(shown) * (1 + len(selected) / 6)) + 2))
    offsets = (np.arange(len(selected)) - (len(selected) - 1) / 2) * min(0.2, 0.7 / len(selected))
    x, y = table[np.ix_(selected, shown)], np.arange(len(shown)) + offsets[:, None]
    alternatives = list(shifts)
    legend: list = [
        (style.draw_points(ax, x[row], y[row], colour, 5, marker), alternatives[index])
        for row, (index, (colour, marker)) in enumerate(zip(selected, style.SERIES_STYLES, strict=False))
    ]
    if (circled := changes_sign[np.ix_(selected, shown)]).any():
        outline = {"markerfacecolor": "none", "markeredgewidth": 1.1}
        circles = style.draw_points(ax, x[circled], y[circled], style.ALERT, 10, "o", **outline)
        legend.append((circles, "changes sign"))
    if threshold is not None:
        band = ax.axvspan(-threshold, threshold, color=style.PALE_GREY, linewidth=0, zorder=0)
        legend.append((band, f"within {threshold:g} sd"))
    style.draw_reference(ax, x=0)
    x_limit = 1.1 * max(magnitudes.max(), threshold or 0, 0.5)
    ax.set_xlim(-x_limit, x_limit)
    style.label_rows(ax, [names[index] for index in shown])
    style.label_axes(ax, "shift, in posterior standard deviations")
    style.add_footer(ax, notes + _describe_missing(x), legend)
    return ax


def _select_rows(scores: np.ndarray, max_count: int, reason: str) -> tuple[np.ndarray, list[str]]:
    notes = [f"{max_count} of {len(scores):,} shown: {reason}."] if len(scores) > max_count else []
    return select_largest(scores, max_count), notes


def _describe_missing(values: np.ndarray) -> list[str]:
    missing_count = int((~np.isfinite(values)).sum())
    return (
        [f"Not shown: {format_count(missing_count, 'missing or infinite value')}."] if missing_count else []
    )


def plot_temperature(
    eta: ArrayLike,
    score: ArrayLike,
    se: ArrayLike | None = None,
    *,
    chosen: float | None = None,
    label: str = "cross-validated loss",
    ax: Axes | None = None,
) -> Axes:
    """Plot the criterion `score`, named by `label`, against the likelihood power `eta`, marking `chosen`.

    The axis is logarithmic if eta spans more than a factor of 10.
    """
    x = to_vector(eta, "eta")
    y = to_vector(score, "score", len(x))
    errors = None if se is None else to_vector(se, "se", len(x))
    ax = style.prepare_axes(ax)
    legend, notes = style.draw_curve(ax, x, y, errors, label, "temperature")
    legend.append((style.draw_reference(ax, x=1), "ordinary Bayes"))
    if chosen is not None:
        legend.append(
            (
                style.draw_reference(ax, x=chosen, colour=TEXT_COLOUR, style="--"),
                f"chosen: {format_plot_number(chosen, 2)}",
            )
        )
    if 0 < 10 * x.min() < x.max():
        style.set_log_scale(ax, "x", x.min(), max(x.max(), 1), 7)
    style.label_axes(ax, "η, the power of the likelihood", label)
    style.add_footer(ax, notes, legend)
    return ax
