"""Plots of residuals and of probability integral transforms (PIT)."""

from statistics import NormalDist

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import Collection
from numpy.typing import ArrayLike

from bayesvet.errors import DataError
from bayesvet.plots import style
from bayesvet.plots.arrays import (
    MAX_ROWS,
    ReplicatedData,
    compute_interval,
    describe_thinning,
    find_finite,
    select_largest,
    thin_points,
    to_numeric,
    to_vector,
    validate_length,
)
from bayesvet.plots.text import TEXT_COLOUR, truncate_label
from bayesvet.results.formatting import format_count
from bayesvet.stats.row_blocks import select_evenly


def plot_residuals(
    x: ArrayLike,
    residuals: ArrayLike,
    *,
    x_label: str = "fitted value",
    label: str = "residual",
    ax: Axes | None = None,
) -> Axes:
    """Plot `residuals` (row,) against fitted values or a numeric covariate `x`, with binned means of all rows.

    For a discrete outcome use `plot_binned_residuals`, and for a categorical `x`, `plot_group_residuals`.
    """
    y = to_vector(residuals, "residuals")
    x = to_vector(x, "x", len(y))
    is_finite, notes = find_finite("row", x, y)
    x, y = x[is_finite], y[is_finite]
    selected = thin_points(x, y)
    ax = style.prepare_axes(ax)
    style.draw_reference(ax)
    points = style.draw_points(
        ax, x[selected], y[selected], TEXT_COLOUR, 3.2, alpha=0.4 if len(x) > 200 else 0.65
    )
    legend = [(points, "row")]
    if len(x) >= 40:
        bins = _assign_quantile_bins(x, min(len(x) // 20, 20))
        centres, means = _compute_bin_means(bins, x), _compute_bin_means(bins, y)
        (line,) = ax.plot(centres, means, color=style.BLUE, linewidth=1.8)
        legend.append((line, "local mean"))
    style.label_axes(ax, x_label, label)
    style.add_footer(ax, notes + describe_thinning(len(selected), len(x), "row"), legend)
    return ax


def _assign_quantile_bins(x: np.ndarray, max_bin_count: int) -> np.ndarray:
    """Return each value's quantile bin, numbered consecutively. Ties up to rounding share a bin, in any row order."""
    rounded = np.round((x - x.min()) / (np.ptp(x) or 1), 12)
    _, bins, counts = np.unique(rounded, return_inverse=True, return_counts=True)
    if len(counts) <= max_bin_count:
        return bins
    mid_ranks = np.cumsum(counts) - counts / 2
    return np.unique((mid_ranks * max_bin_count / len(x)).astype(int), return_inverse=True)[1][bins]


def _compute_bin_means(bins: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(bins, values) / np.bincount(bins)


def plot_binned_residuals(
    x: ArrayLike,
    residuals: ArrayLike,
    sd: ArrayLike,
    *,
    x_label: str = "fitted value",
    label: str = "residual",
    ax: Axes | None = None,
) -> Axes:
    """Plot mean residuals in min(sqrt(n), 40) bins of `x`, for discrete outcomes (Gelman and Hill 2007, 5.6).

    `sd` is each residual's standard deviation under the model: sqrt(p (1 - p)) for y - p, say, or 1 for
    Pearson residuals. The band is ±2 sqrt(sum of sd²) / m for a bin of m rows. The book takes the sd from the
    residuals themselves, which gives false positives in bins where every outcome is the same.
    """
    y = to_vector(residuals, "residuals")
    x = to_vector(x, "x", len(y))
    sd = np.broadcast_to(to_vector(sd, "sd", None if np.size(sd) == 1 else len(y)), y.shape)
    is_finite, notes = find_finite("row", x, y, sd)
    x, y, sd = x[is_finite], y[is_finite], sd[is_finite]
    bins = _assign_quantile_bins(x, min(int(np.sqrt(len(x))), 40))
    centres, means = _compute_bin_means(bins, x), _compute_bin_means(bins, y)
    limit = 2 * np.sqrt(_compute_bin_means(bins, sd**2) / np.bincount(bins))
    is_outside = np.abs(means) > limit
    ax = style.prepare_axes(ax)
    band: Collection
    if len(centres) > 5:
        band = ax.fill_between(centres, -limit, limit, color=style.PALE_BLUE, linewidth=0)
    else:
        band = ax.vlines(centres, -limit, limit, color=style.PALE_BLUE, linewidth=10, zorder=1)
    style.draw_reference(ax)
    points = style.draw_points(ax, centres[~is_outside], means[~is_outside], TEXT_COLOUR, 4.5)
    legend = [(band, "±2 SE"), (points, "mean of a bin")]
    if is_outside.any():
        outliers = style.draw_points(ax, centres[is_outside], means[is_outside], style.ALERT, 4.5, "D")
        legend.append((outliers, "outside (1 in 20 expected)"))
    style.label_axes(ax, x_label, f"mean {label}")
    style.add_footer(
        ax, [f"{format_count(len(x), 'row')} in {format_count(len(centres), 'bin')}.", *notes], legend
    )
    return ax


def plot_group_residuals(
    groups: ArrayLike,
    residuals: ArrayLike,
    *,
    group_label: str = "group",
    label: str = "residual",
    ax: Axes | None = None,
) -> Axes:
    """Plot the median, interquartile range and range of `residuals` (row,) by group, in decreasing variance.

    Of more than 30 groups, the 10 of largest and 10 of smallest variance are shown, and the 10 most extreme others.
    """
    y = to_vector(residuals, "residuals")
    labels = np.asarray(groups).ravel().astype(str)
    validate_length(labels, "groups", len(y))
    is_finite, notes = find_finite("row", y)
    names, codes = np.unique(labels[is_finite], return_inverse=True)
    y, sizes = y[is_finite], np.bincount(codes)
    ordered, starts = y[np.lexsort((y, codes))], np.cumsum(sizes) - sizes
    positions = starts + np.array([0, 0.25, 0.5, 0.75, 1])[:, None] * (sizes - 1)
    quantiles = np.interp(positions, np.arange(len(y)), ordered)
    sums_of_squares = np.bincount(codes, (y - _compute_bin_means(codes, y)[codes]) ** 2)
    selected = np.argsort(-sums_of_squares / np.maximum(sizes - 1, 1), kind="stable")
    if len(names) > MAX_ROWS:
        scores = np.abs(quantiles[:, selected]).max(axis=0)
        replicated = np.flatnonzero(sizes[selected] > 1)
        scores[np.r_[replicated[:10], replicated[-10:]]] = np.inf
        selected = selected[select_largest(scores, MAX_ROWS)]
        notes.append(f"{MAX_ROWS} of {len(names):,} groups shown: those with extreme variances or residuals.")
    low, q25, median, q75, high = quantiles[:, selected]
    rows = np.arange(len(selected))
    ax = style.prepare_axes(ax, style.get_figure_size(len(selected)))
    style.draw_reference(ax, x=0)
    ranges = ax.hlines(rows, low, high, color=TEXT_COLOUR, linewidth=0.8)
    boxes = ax.hlines(rows, q25, q75, color=style.GREY, linewidth=5)
    medians = style.draw_points(ax, median, rows, TEXT_COLOUR, 4.5)
    style.label_rows(ax, [f"{truncate_label(names[group], 12)} ({sizes[group]:,})" for group in selected])
    style.label_axes(ax, label, f"{group_label} (rows)")
    style.add_footer(ax, notes, [(medians, "median"), (boxes, "interquartile range"), (ranges, "range")])
    return ax


def plot_qq(
    residuals: ArrayLike,
    replicates: ArrayLike,
    *,
    label: str = "standardised residual",
    ax: Axes | None = None,
) -> Axes:
    """Plot sorted residuals against Phi⁻¹((i - 1/2) / n), in the replicates' pointwise 95% envelope.

    `replicates` holds the residuals of replicated data, (draw, row) or (chain, draw, row). `residuals` is
    (row,) or, better, has the same shape: each draw's are then sorted before their median is taken, as the
    replicates' are. Averaging residuals first would shrink them, most of all in a model with many parameters.
    """
    values = to_numeric(residuals, "residuals")
    one_draw = values[(0,) * (values.ndim - 1)] if values.ndim else values
    replicated = ReplicatedData.from_arrays(one_draw, replicates)
    row_count = len(replicated.observed)
    normal = NormalDist()
    selected = np.arange(row_count)
    if row_count > 400:
        max_score = normal.inv_cdf(1 - 0.5 / row_count)
        spaced = [normal.cdf(z) * row_count for z in np.linspace(-max_score, max_score, 300)]
        selected = np.unique(np.r_[selected[:50], np.array(spaced, dtype=int), selected[-50:]])
    x = np.array([normal.inv_cdf((rank + 0.5) / row_count) for rank in selected])
    sample = (
        ReplicatedData.from_arrays(one_draw, values).take(200)
        if values.ndim > 1
        else replicated.observed[None]
    )
    y = np.median(np.sort(sample, axis=1)[:, selected], axis=0)
    low, median, high = compute_interval(np.sort(replicated.take(400), axis=1)[:, selected], 0.95)
    is_outside = (y < low) | (y > high)
    ax = style.prepare_axes(ax)
    band = ax.fill_between(x, low, high, color=style.PALE_BLUE, linewidth=0)
    (line,) = ax.plot(x, median, color=style.BLUE, linewidth=0.9)
    points = style.draw_points(ax, x[~is_outside], y[~is_outside], TEXT_COLOUR, 3)
    legend: list[tuple[Artist | tuple[Artist, ...], str]] = [((band, line), "replicates: pointwise 95%")]
    legend.append((points, "data"))
    if is_outside.any():
        legend.append((style.draw_points(ax, x[is_outside], y[is_outside], style.ALERT, 3, "D"), "outside"))
    style.label_axes(ax, "normal quantile", label)
    notes = list(replicated.notes)
    if len(selected) < row_count:
        notes.append(f"{len(selected)} of {row_count:,} rows shown, including the 50 at each end.")
    style.add_footer(ax, notes, legend)
    return ax


def plot_pit(
    pit: ArrayLike,
    grid: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    *,
    probability: float = 0.95,
    label: str = "PIT",
    ax: Axes | None = None,
) -> Axes:
    """Plot the ECDF of `pit` minus the uniform CDF, in a simultaneous band (Säilynoja et al. 2022).

    `lower` and `upper` bound the ECDF itself, as probabilities, at the increasing points of `grid`;
    `probability` is their coverage. The ECDF is drawn at those points only, so it leaves the band in the
    plot exactly when it fails the test. Positive then negative values mean that predictions are too narrow.
    """
    values, x = to_vector(pit, "pit"), to_vector(grid, "grid")
    low, high = to_vector(lower, "lower", len(x)), to_vector(upper, "upper", len(x))
    is_finite, notes = find_finite("row", values)
    for name, array in (("pit", values[is_finite]), ("grid", x), ("lower", low), ("upper", high)):
        if (is_invalid := ~((array >= -1e-9) & (array <= 1 + 1e-9))).any():
            raise DataError(f"`{name}` has the value {array[is_invalid][0]:g}; pass probabilities.")
    ecdf = np.searchsorted(np.sort(values[is_finite]), x, side="right") / is_finite.sum()
    excess = np.maximum(low - ecdf, ecdf - high)
    selected = np.union1d(select_evenly(len(x), 500), select_largest(excess, 50))
    x, low, high, ecdf, excess = np.array([x, low, high, ecdf, excess])[:, selected]
    is_outside = excess > 1e-12
    ax = style.prepare_axes(ax)
    band = ax.fill_between(x, low - x, high - x, color=style.PALE_BLUE, linewidth=0)
    style.draw_reference(ax)
    (line,) = ax.plot(x, ecdf - x, color=TEXT_COLOUR, linewidth=1.3)
    legend = [
        (band, f"{100 * probability:g}% simultaneous band"),
        (line, format_count(is_finite.sum(), "value")),
    ]
    if is_outside.any():
        legend.append(
            (style.draw_points(ax, x[is_outside], (ecdf - x)[is_outside], style.ALERT, 3, "D"), "outside")
        )
    ax.set_xlim(0, 1)
    style.label_axes(ax, label, "ECDF − uniform")
    style.add_footer(ax, notes, legend)
    return ax
