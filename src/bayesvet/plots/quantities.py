"""Plots of a test quantity: T(y, theta) for the data against T(y_rep, theta) for the replicates.

`replicated` holds one value a draw, in any shape. `observed` is one number or, if T depends on the
parameters, one value for each of the same draws. `label` names T. Tail probabilities are only displayed here,
never computed, so a plot cannot disagree with its check: `p_value` is Pr(replicated >= observed) and
`p_lower` is Pr(<=).
"""

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from bayesvet.errors import DataError
from bayesvet.plots import style
from bayesvet.plots.arrays import describe_thinning, find_finite, thin_points, to_vector
from bayesvet.plots.histogram import draw_histogram
from bayesvet.plots.text import TEXT_COLOUR, format_plot_number, truncate_label


def plot_statistic(
    observed: ArrayLike,
    replicated: ArrayLike,
    *,
    label: str = "T",
    p_value: float | None = None,
    p_lower: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a histogram of the replicates' statistic, with a line at the scalar `observed`.

    A discrete statistic gets bars centred on its possible values, so that ties with the data are visible.
    """
    values, data = to_vector(replicated, "replicated"), to_vector(observed, "observed")
    if not np.isfinite(data).all() or np.ptp(data) > 0:
        raise DataError(
            f"The observed {label} is not one finite number (it starts with {data[0]}); "
            "if it varies from draw to draw, plot the scatter or the difference."
        )
    is_finite, notes = find_finite("draw", values)
    notes = _describe_p_values(p_value, p_lower) + notes
    return _plot_histogram(ax, values[is_finite], data[0], label, notes, is_paired=False)


def plot_scatter(
    observed: ArrayLike,
    replicated: ArrayLike,
    *,
    label: str = "T",
    p_value: float | None = None,
    p_lower: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot T(y_rep, theta) against T(y, theta) for each draw. The p-value is the fraction above the diagonal."""
    x, y = _pair_draws(observed, replicated)
    is_finite, notes = find_finite("draw", x, y)
    x, y = x[is_finite], y[is_finite]
    selected = thin_points(x, y)
    ax = style.prepare_axes(ax, (4.8, 4.8))
    points = style.draw_points(ax, x[selected], y[selected], size=3, alpha=0.45)
    low, high = min(x.min(), y.min()), max(x.max(), y.max())
    margin = (high - low) / 25 or abs(low) / 10 or 1
    limits = (low - margin, high + margin)
    (line,) = ax.plot(limits, limits, color=TEXT_COLOUR, linewidth=1)
    ax.set(xlim=limits, ylim=limits)
    style.label_axes(ax, f"{truncate_label(label, 14)}, data", f"{truncate_label(label, 14)}, replicate")
    notes = _describe_p_values(p_value, p_lower) + notes + describe_thinning(len(selected), len(x), "draw")
    style.add_footer(ax, notes, [(points, "one draw"), (line, "equal values")])
    return ax


def plot_difference(
    observed: ArrayLike,
    replicated: ArrayLike,
    *,
    label: str = "T",
    p_value: float | None = None,
    p_lower: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a histogram of T(y_rep, theta) - T(y, theta). The p-value is the fraction that is at least 0."""
    data, values = _pair_draws(observed, replicated)
    is_finite, notes = find_finite("draw", data, values)
    notes = _describe_p_values(p_value, p_lower) + notes
    name = f"{truncate_label(label)}: replicate − data"
    return _plot_histogram(ax, values[is_finite] - data[is_finite], 0, name, notes)


def plot_ratio(
    observed: ArrayLike,
    replicated: ArrayLike,
    *,
    label: str = "T",
    p_value: float | None = None,
    p_lower: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a histogram of T(y_rep, theta) / T(y, theta), for T > 0. The p-value is the fraction that is at least 1."""
    data, values = _pair_draws(observed, replicated)
    is_finite, notes = find_finite("draw", data, values)
    if (data[is_finite] <= 0).any():
        raise DataError(
            f"A ratio needs the data's {label} to be positive, but it reaches {data[is_finite].min():g}; "
            "plot the difference."
        )
    notes = _describe_p_values(p_value, p_lower) + notes
    name = f"{truncate_label(label)}: replicate / data"
    return _plot_histogram(ax, values[is_finite] / data[is_finite], 1, name, notes)


def _pair_draws(observed: ArrayLike, replicated: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    values = to_vector(replicated, "replicated")
    data = to_vector(observed, "observed", None if np.size(observed) == 1 else len(values))
    return np.broadcast_to(data, values.shape), values


def _describe_p_values(p_value: float | None, p_lower: float | None) -> list[str]:
    tails = [(sign, p) for sign, p in (("≥", p_value), ("≤", p_lower)) if p is not None]
    return [f"Pr(replicate {sign} data) = {p:.3f}." for sign, p in tails]


def _plot_histogram(
    ax: Axes | None,
    values: np.ndarray,
    reference: float,
    label: str,
    notes: list[str],
    is_paired: bool = True,
) -> Axes:
    ax = style.prepare_axes(ax)
    bars, histogram_notes = draw_histogram(ax, values, reference, "draw")
    line = ax.axvline(reference, color=TEXT_COLOUR, linewidth=1.8)
    ax.update_datalim([(reference, 0)])
    ax.autoscale_view()
    style.label_axes(ax, label, "draws")
    names = (
        ("draws", "no difference") if is_paired else ("replicates", f"data: {format_plot_number(reference)}")
    )
    style.add_footer(ax, notes + histogram_notes, list(zip((bars, line), names, strict=True)))
    return ax
