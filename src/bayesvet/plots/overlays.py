"""Density and ECDF overlays of the data on 30 replicates. The arguments are as in `predictive`."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from numpy.typing import ArrayLike

from bayesvet.plots import style
from bayesvet.plots.arrays import ReplicatedData, describe_nans, is_discrete, needs_log_scale
from bayesvet.plots.histogram import compute_shared_range
from bayesvet.plots.text import TEXT_COLOUR, format_plot_number
from bayesvet.results.formatting import format_count
from bayesvet.stats.row_blocks import select_evenly

_REPLICATE_COUNT = 30

type _Inverse = Callable[[ArrayLike], np.ndarray]


def _transform_to_axis(data: ReplicatedData) -> tuple[np.ndarray, np.ndarray, _Inverse]:
    """Return the data and some replicates on the scale of the axis, and the inverse of that transformation.

    Positive values that span over three orders of magnitude, as under a diffuse prior, get a log scale.
    """
    sample = data.take(_REPLICATE_COUNT)
    pooled = np.r_[data.observed, sample[np.isfinite(sample)]]
    if needs_log_scale(pooled, 1000):
        return np.log(data.observed), np.log(sample), np.exp
    return data.observed, sample, np.positive


def _describe_clipping(sample: np.ndarray, low: float, high: float) -> list[str]:
    outside = sample[(sample < low) | (sample > high)]
    if not outside.size:
        return []
    percentage = format_plot_number(100 * outside.size / sample.size, 2)
    extreme = outside[np.abs(outside - (low + high) / 2).argmax()]
    return [
        f"{percentage}% of replicated values lie beyond the axis, as far as {format_plot_number(extreme)}."
    ]


def plot_density(
    observed: ArrayLike, replicates: ArrayLike, *, label: str = "y", ax: Axes | None = None
) -> Axes:
    """Plot kernel density estimates of continuous data and of 30 replicates, with a rug of the data.

    Each has a Gaussian kernel with Silverman's bandwidth. Kernels are reflected where the values stop
    abruptly, and at zero if none is negative, so no mass is drawn past a bound.
    """
    data = ReplicatedData.from_arrays(observed, replicates)
    observed, sample, inverse = _transform_to_axis(data)
    edges = np.linspace(*_compute_density_range(observed, sample), 1025)
    x = (edges[:-1] + edges[1:]) / 2
    curves = np.array([_estimate_density(values, edges) for values in (observed, *sample)])
    vertices = _select_vertices(curves)
    ax = style.prepare_axes(ax)
    legend = _draw_overlay(ax, [np.column_stack([x[vertices], curve[vertices]]) for curve in curves], inverse)
    rug = observed[np.unique(np.searchsorted(edges[::5], observed), return_index=True)[1]]
    rug = np.union1d(rug, [observed.min(), observed.max()])
    heights, transform = np.full(len(rug), 0.02), ax.get_xaxis_transform()
    style.draw_points(
        ax, inverse(rug), heights, TEXT_COLOUR, 5, "|", markeredgewidth=0.6, transform=transform
    )
    ax.set_ylim(-0.06 * curves.max(), 1.05 * curves.max())
    style.label_axes(ax, label, "density of the logarithm" if inverse is np.exp else "density")
    notes = data.notes + _describe_clipping(inverse(sample), *inverse(edges[[0, -1]]))
    style.add_footer(ax, notes + describe_nans(sample), legend)
    return ax


def _compute_density_range(observed: np.ndarray, sample: np.ndarray) -> tuple[float, float]:
    """Return the shared range, padded for the tails except at an end where values accumulate, as at a bound."""
    low, high = compute_shared_range(observed, sample)
    if high - low <= 1e-12 * abs(low):
        return low - (abs(low) / 10 or 1), high + (abs(low) / 10 or 1)
    padding = (high - low) / 12
    max_edge_count = max(3, 0.005 * sample.size)
    low_padding, high_padding = (
        0 if (np.abs(sample - edge) < padding / 4).sum() > max_edge_count else padding for edge in (low, high)
    )
    return (max(low - low_padding, 0) if low >= 0 else low - low_padding), high + high_padding


def _estimate_density(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the density at the bin centres. The bandwidth is 0.9 min(sd, IQR / 1.34) n^(-1/5), at least one bin."""
    width = edges[1] - edges[0]
    inside = values[(values >= edges[0]) & (values <= edges[-1])]
    if not inside.size:
        return np.zeros(len(edges) - 1)
    counts = np.histogram(inside, len(edges) - 1, (edges[0], edges[-1]))[0]
    robust_sd = np.subtract(*np.quantile(inside, [0.75, 0.25])) / 1.34
    bandwidth = max(0.9 * min(inside.std(), robust_sd or np.inf) * len(inside) ** -0.2 / width, 1.0)
    radius = int(4 * bandwidth)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / bandwidth) ** 2)
    smoothed = np.convolve(np.pad(counts, radius, mode="symmetric"), kernel / kernel.sum(), mode="valid")
    return smoothed / (len(values) * width)


def _select_vertices(curves: np.ndarray) -> np.ndarray:
    """Return at most 150 grid indices, densest where the curvature is high, so that a narrow peak keeps its shape."""
    curvature = np.sqrt(np.abs(np.diff(curves, 2, prepend=curves[:, :1], append=curves[:, -1:])).max(axis=0))
    cumulative = np.cumsum(curvature + (curvature.mean() or 1) / 4)
    return np.union1d(np.searchsorted(cumulative, np.linspace(0, cumulative[-1], 149)), [curves[0].argmax()])


def _draw_overlay(ax: Axes, paths: list[np.ndarray], inverse: _Inverse) -> style.Legend:
    """Draw the first path as the data and the others as replicates."""
    paths = [np.column_stack([inverse(path[:, 0]), path[:, 1]]) for path in paths]
    if inverse is np.exp:
        style.set_log_scale(ax, "x", paths[0][0, 0], paths[0][-1, 0])
    lines = LineCollection(paths[1:], colors=style.SKY, linewidths=0.7, alpha=0.7)
    ax.add_collection(lines)
    (line,) = ax.plot(*paths[0].T, color=TEXT_COLOUR, linewidth=1.7, zorder=3)
    return [(line, "data"), (lines, format_count(len(paths) - 1, "replicate"))]


def plot_ecdf(
    observed: ArrayLike, replicates: ArrayLike, *, label: str = "y", ax: Axes | None = None
) -> Axes:
    """Plot the empirical distribution functions of the data and of 30 replicates, for any ordered outcome.

    Each curve is exact at its corners and at both ends. With many distinct values, a replicate's curve has 90
    steps and the data's 600.
    """
    data = ReplicatedData.from_arrays(observed, replicates)
    observed, sample, inverse = _transform_to_axis(data)
    low, high = compute_shared_range(observed, sample)
    margin = (high - low) / 50 or 0.5
    low, high = low - margin, high + margin
    paths = [_compute_ecdf_path(observed, low, high, 600)]
    paths += [_compute_ecdf_path(values, low, high, 90) for values in sample]
    ax = style.prepare_axes(ax)
    legend = _draw_overlay(ax, paths, inverse)
    style.draw_points(ax, inverse([observed.min(), observed.max()]), [0, 1], TEXT_COLOUR, 4, zorder=3)
    ax.set(xlim=inverse([low, high]), ylim=(-0.03, 1.03))
    if inverse is not np.exp and is_discrete(observed):
        style.set_integer_ticks(ax.xaxis, 7)
    style.label_axes(ax, label, "cumulative proportion")
    notes = data.notes + _describe_clipping(inverse(sample), *inverse([low, high])) + describe_nans(sample)
    style.add_footer(ax, notes, legend)
    return ax


def _compute_ecdf_path(values: np.ndarray, low: float, high: float, max_steps: int) -> np.ndarray:
    """Return the vertices (x, probability) of an ECDF: both ends of its jump at up to `max_steps` values."""
    ordered = np.sort(values)
    inside = ordered[(ordered >= low) & (ordered <= high)]
    jumps = np.unique(inside)
    if len(jumps) > max_steps:
        evenly_spaced = np.searchsorted(inside, np.linspace(inside[0], inside[-1], max_steps // 3))
        jumps = np.unique(
            inside[np.r_[select_evenly(len(inside), max_steps - max_steps // 3), evenly_spaced]]
        )
    x = np.r_[low, jumps, high]
    counts = np.column_stack([np.searchsorted(ordered, x, side) for side in ("left", "right")])
    return np.column_stack([x.repeat(2), counts.ravel() / len(values)])
