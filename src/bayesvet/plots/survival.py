"""Kaplan-Meier curves of the data over those of their replicates."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from bayesvet.plots import style
from bayesvet.plots.text import TEXT_COLOUR
from bayesvet.results.formatting import format_count


def plot_kaplan_meier(
    times: np.ndarray,
    curves: Mapping[str, np.ndarray],
    *,
    label: str = "time",
    notes: Sequence[str] = (),
    ax: Axes | None = None,
) -> Axes:
    """Plot, for each group of `curves`, survival probabilities (curve, time): the data's, then those of replicates.

    A curve ends where its probabilities are NaN.
    """
    ax, legend = style.prepare_axes(ax), []
    steps = np.append(times.repeat(2)[1:], times[-1])
    for (name, probabilities), (colour, _) in zip(curves.items(), style.SERIES_STYLES * 2, strict=False):
        observed, *replicated = (np.column_stack([steps, curve.repeat(2)]) for curve in probabilities)
        light, dark, alpha = (style.SKY, TEXT_COLOUR, 0.7) if len(curves) == 1 else (colour, colour, 0.22)
        ax.add_collection(lines := LineCollection(replicated, colors=light, linewidths=0.7, alpha=alpha))
        (line,) = ax.plot(*observed.T, color=dark, linewidth=1.9, zorder=3)
        legend.append((line, name or "data"))
    lowest = min(np.nanmin(probabilities) for probabilities in curves.values())
    ax.set(xlim=times[[0, -1]], ylim=(lowest - 0.03 * (1.01 - lowest), 1 + 0.03 * (1.01 - lowest)))
    style.label_axes(ax, label, "survival probability (Kaplan-Meier)")
    style.add_footer(ax, notes, [*legend, (lines, format_count(len(replicated), "replicate"))])
    return ax
