"""Histograms that align their bins with discrete values, and are robust to outliers."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import StepPatch

from bayesvet.plots import style
from bayesvet.plots.arrays import find_finite, is_discrete, select_stratified
from bayesvet.plots.text import format_plot_number
from bayesvet.results.formatting import format_count


def compute_bulk_range(values: np.ndarray) -> tuple[float, float]:
    """Return the range of finite `values`, without any that lie over twice its width outside their central 90%."""
    low, high = np.quantile(values, [0.05, 0.95], method="nearest")
    margin = 2 * (high - low) or np.inf
    bulk = values[(values >= low - margin) & (values <= high + margin)]
    return bulk.min(), bulk.max()


def compute_shared_range(observed: np.ndarray, sample: np.ndarray) -> tuple[float, float]:
    """Return a range that contains all of `observed` and the bulk of the replicates in `sample`."""
    values = sample[find_finite("replicated value", sample)[0]]
    low, high = compute_bulk_range(values[select_stratified(len(values), 200_000)])
    low, high = min(low, observed.min()), max(high, observed.max())
    nearby = values[(values >= low - (high - low) / 4) & (values <= high + (high - low) / 4)]
    return min(low, nearby.min()), max(high, nearby.max())


def _find_lattice_step(values: np.ndarray) -> float | None:
    """Return the spacing of `values` if they lie on a lattice, as counts and proportions of a fixed total do."""
    distinct = np.unique(values)
    gaps = np.diff(distinct)
    gaps = gaps[gaps > 1e-12 * np.abs(distinct).max()]
    if gaps.size and np.ptp(distinct) < 1e6 * gaps.min() and (len(gaps) > 1 or not is_discrete(distinct)):
        steps = gaps / gaps.min()
        if np.allclose(steps, steps.round(), rtol=0, atol=1e-3):
            return float(gaps.min())
    return 1.0 if is_discrete(distinct) else None


def compute_bin_edges(low: float, high: float, max_count: int, step: float | None = None) -> np.ndarray:
    """Return the edges of at most `max_count` equal bins that cover `low` to `high`.

    Given the `step` of a lattice, each bin holds equally many of its points and no edge falls on one.
    """
    if step is None:
        if high - low > 1e-12 * abs(low):
            return np.linspace(low, high, max_count + 1)
        step = abs(low) / 10 or 1.0
    point_count = round((high - low) / step) + 1
    points_per_bin = math.ceil(point_count / max_count)
    return low + step * (float(points_per_bin) * np.arange(math.ceil(point_count / points_per_bin) + 1) - 0.5)


def compute_bin_counts(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the count in each bin. The end bins include the values beyond them; NaN is ignored."""
    return np.histogram(np.clip(values[~np.isnan(values)], edges[0], edges[-1]), edges)[0]


def describe_overflow(values: np.ndarray, edges: np.ndarray, noun: str) -> list[str]:
    """Return notes on the values that `compute_bin_counts` clips into the end bins."""
    notes = []
    for side, is_clipped, reduce in (
        ("first", values < edges[0], np.min),
        ("last", values > edges[-1], np.max),
    ):
        if is_clipped.any():
            count, limit = (
                format_count(is_clipped.sum(), noun),
                format_plot_number(reduce(values[is_clipped])),
            )
            notes.append(f"The {side} bar includes {count} beyond it, as far as {limit}.")
    return notes


def draw_bars(ax: Axes, heights: np.ndarray, edges: np.ndarray, colour: str, gap: float = 0.08) -> StepPatch:
    """Draw bars, separated by the fraction `gap` of their width, as one artist whose alternate steps are zero.

    A non-empty bar is at least 1/150 of the tallest, so that a single outlier stays visible.
    """
    heights = np.where(heights > 0, np.maximum(heights, heights.max() / 150), 0)
    inset = np.diff(edges) * gap / 2
    sides = np.column_stack([edges[:-1] + inset, edges[1:] - inset]).ravel()
    steps = np.column_stack([heights, np.zeros(len(heights))]).ravel()[:-1]
    bars = StepPatch(steps, sides, fill=True, facecolor=colour, linewidth=0)
    # `Axes.stairs` would find the limits segment by segment, which takes longer than the rest of a panel.
    ax.add_artist(bars)
    bars.sticky_edges.y.append(0)
    ax.update_datalim([(edges[0], 0), (edges[-1], heights.max())])
    ax.autoscale_view()
    return bars


def draw_histogram(ax: Axes, values: np.ndarray, reference: float, noun: str) -> tuple[StepPatch, list[str]]:
    """Draw a histogram of finite `values`; return its artist and notes. No value is clipped across `reference`."""
    max_bin_count = int(np.clip(np.sqrt(len(values)), 10, 40))
    low, high = compute_bulk_range(values)
    if reference > high and (values >= reference).any():
        high = values[values >= reference].min()
    if reference < low and (values <= reference).any():
        low = values[values <= reference].max()
    step = _find_lattice_step(values)
    is_integer = is_discrete(np.r_[values, reference])
    if low == high != reference and not is_integer:
        step = abs(reference - low) / 10
    edges = compute_bin_edges(low, high, max_bin_count, step)
    has_bar_per_value = step is not None and np.isclose(edges[1] - edges[0], step)
    gap = 0.25 if has_bar_per_value else 0.08 if low <= reference <= high else 0
    bars = draw_bars(ax, compute_bin_counts(values, edges), edges, style.SKY, gap)
    if is_integer:
        style.set_integer_ticks(ax.xaxis, 7)
    style.set_integer_ticks(ax.yaxis)
    return bars, describe_overflow(values, edges, noun)
