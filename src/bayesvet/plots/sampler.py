"""Diagnostic plots for MCMC and variational inference.

`draws` is a dict of arrays (chain, draw, ...), and `labels` may name the elements of any of them. The chain
plots show up to six parameters, those that mix worst when there are more, and return a flat array of axes.
"""

from statistics import NormalDist

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from numpy.typing import ArrayLike

from bayesvet.errors import DataError
from bayesvet.plots import style
from bayesvet.plots.arrays import (
    compute_interval,
    find_finite,
    needs_log_scale,
    select_largest,
    split_segments,
    to_vector,
)
from bayesvet.plots.draws import Draws, Labels, NamedDraws, ScalarParameters, to_divergence_mask
from bayesvet.plots.histogram import (
    compute_bin_counts,
    compute_bin_edges,
    compute_bulk_range,
    describe_overflow,
    draw_bars,
)
from bayesvet.plots.text import (
    NOTE_COLOUR,
    NOTE_SIZE,
    TEXT_COLOUR,
    format_plot_number,
    get_text_properties,
    truncate_label,
)
from bayesvet.results.formatting import format_count
from bayesvet.stats.convergence import autocorrelation, ess
from bayesvet.stats.row_blocks import select_evenly, to_draws_array

MAX_PANELS = 6
MAX_CHAINS = 32
_RANK_GRID = np.linspace(0, 1, 21)
_ESS_CUT_INDICES = np.array([0, 3, 9, 15, 18])


def plot_trace(
    draws: Draws, diverging: ArrayLike | None = None, *, labels: Labels = None, ax: style.Panels = None
) -> np.ndarray:
    """Plot each parameter's trace, with the chains concatenated so that they do not overlap.

    A long chain is summarised by the median and range of each segment, because thinning would hide its
    autocorrelation. The median is flat if the chain mixes well. `diverging` (chain, draw) adds a rug of
    divergences.
    """
    parameters, notes = _select_worst_mixing(draws, labels)
    mask = to_divergence_mask(diverging, parameters[0][1].shape)
    chains, chain_notes = _select_chains(parameters, mask)
    count, length = len(parameters), mask.shape[1]
    axes = style.prepare_panels(ax, range(count), (count, 1), (style.FIGURE_SIZE[0], 1.6 + 0.95 * count))
    max_points = min(1600, 3900 // count) // len(chains)
    max_points = min(max_points, length // 2) if length > max_points else max_points
    divergences = np.flatnonzero(mask[chains])
    rug_bins = divergences * min(150, 360 // count) // mask[chains].size
    divergences = divergences[np.unique(rug_bins, return_index=True)[1]]
    for panel, (name, values) in zip(axes, parameters, strict=True):
        legend = _draw_trace(panel, np.where(np.isfinite(values), values, np.nan)[chains], max_points)
        if divergences.size:
            x = divergences // length + _compute_x_offset(divergences % length, length)
            y, transform = np.full(len(x), 0.04), panel.get_xaxis_transform()
            rug = style.draw_points(panel, x, y, style.ALERT, 6, "|", markeredgewidth=1, transform=transform)
            legend.append((rug, f"divergence ({mask.sum():,})"))
        panel.set_xlim(-0.5, len(chains) - 0.5)
        panel.set_xticks([])
        panel.margins(y=0.15)
        style.reduce_ticks(panel.yaxis)
        style.set_title(panel, name, 36)
        if needs_log_scale(values):
            style.set_log_scale(panel, "y", values.min(), values.max(), 4)
            style.set_title(panel, f"{truncate_label(name, 28)} (log scale)", 36)
    axes[-1].set_xticks(range(len(chains)), [str(chain) for chain in chains])
    style.label_axes(axes[-1], f"chain ({format_count(length, 'draw')} each, in order)")
    style.add_footer(axes, notes + chain_notes, legend)
    return axes


def _compute_x_offset(draw: np.ndarray, length: int) -> np.ndarray:
    return 0.92 * (draw / max(length - 1, 1) - 0.5)


def _draw_trace(ax: Axes, values: np.ndarray, max_points: int) -> list:
    length = values.shape[1]
    starts = split_segments(length, max_points)
    x, medians = _compute_x_offset((starts + np.r_[starts[1:], length] - 1) / 2, length), values
    if length > max_points:
        medians = np.column_stack([np.median(part, axis=1) for part in np.split(values, starts[1:], axis=1)])
    paths = [np.column_stack([chain + x, row]) for chain, row in enumerate(medians)]
    lines = LineCollection(paths, colors=[style.BLUE, style.NAVY], linewidths=0.6)
    ax.add_collection(lines)
    name = f"median of {length / max_points:,.0f} draws" if length > max_points else "draws"
    legend: list = [(lines, name)]
    if length > max_points:
        starts = split_segments(length, max(2, max_points // 4))
        x = np.linspace(-0.46, 0.46, len(starts))
        lows, highs = np.fmin.reduceat(values, starts, axis=1), np.fmax.reduceat(values, starts, axis=1)
        outlines = [
            np.column_stack([chain + np.r_[x, x[::-1]], np.r_[low, high[::-1]]])
            for chain, (low, high) in enumerate(zip(lows, highs, strict=True))
        ]
        band = PolyCollection(outlines, facecolors=style.PALE_BLUE, edgecolors=style.PALE_BLUE, linewidths=1)
        ax.add_collection(band)
        legend.append((band, "range of all draws"))
    ax.autoscale_view()
    return legend


def plot_rank(draws: Draws, *, labels: Labels = None, ax: style.Panels = None) -> np.ndarray:
    """Plot each chain's ECDF minus the pooled ECDF against rank (Säilynoja, Bürkner and Vehtari 2022).

    Chains outside the simultaneous band are highlighted, and the farthest is labelled. Unlike the paper's,
    the band accounts for autocorrelation; its coverage is about 95% or more. A single chain is split in four.
    """
    parameters, notes = _select_worst_mixing(draws, labels)
    chain_count, length = parameters[0][1].shape
    unit = "chain"
    if chain_count == 1:
        if length < 4:
            raise DataError(f"A rank plot of one chain needs at least 4 draws, but it has {length}.")
        parameters = [(name, values[0, : length // 4 * 4].reshape(4, -1)) for name, values in parameters]
        chain_count, unit = 4, "part"
        notes.append("The only chain is split into four parts.")
    axes = style.prepare_grid(ax, len(parameters))
    legend = {}
    for panel, (name, values) in zip(axes, parameters, strict=True):
        pooled, differences, lower, upper = compute_rank_differences(values, len(parameters))
        bound = np.where(differences > 0, upper, -lower)
        distance = (np.abs(differences) / np.where(bound > 0, bound, np.inf)).max(axis=1)
        legend["95% band"] = panel.fill_between(pooled, lower, upper, color=style.PALE_GREY, linewidth=0)
        shown = select_largest(distance, MAX_CHAINS)
        for entry, colour, indices in (
            (unit, style.BLUE, shown[distance[shown] <= 1]),
            (f"{unit} outside the band", style.ALERT, shown[distance[shown] > 1]),
        ):
            if indices.size:
                paths = [np.column_stack([pooled, row]) for row in differences[indices]]
                lines = LineCollection(paths, colors=colour, linewidths=0.7, alpha=0.7)
                legend[entry] = panel.add_collection(lines)
        if distance.max() > 1:
            _annotate_panel(panel, f"farthest: {unit} {distance.argmax()}", style.ALERT)
        limit = 1.25 * max(upper.max(), -lower.min(), np.abs(differences).max()) or 0.1
        panel.set(xlim=(0, 1), ylim=(-limit, limit))
        _finish_panel(panel, name, values, len(axes))
    style.label_grid(axes, "fractional rank", "ECDF difference")
    if chain_count > MAX_CHAINS:
        notes.append(f"Each panel shows the {MAX_CHAINS} of {chain_count:,} chains that deviate most.")
    style.add_footer(axes, notes, [(handle, entry) for entry, handle in legend.items()])
    return axes


def compute_rank_differences(values: np.ndarray, panel_count: int = 1) -> tuple[np.ndarray, ...]:
    """Return the pooled ECDF u of `values` (chain, draw), each chain's difference, and the band's limits.

    For one of C chains the difference has variance u (1 - u) (1 - 1/C) / E, where E is the ESS within one
    chain of the indicator of lying below the quantile, at most the chain's length. The band is z sds wide,
    with z Bonferroni-corrected for panels, chains and grid points. Towards the ends the difference is
    skewed, by 1.5 (1 - 2u) / sqrt(u (1 - u) E) for an autocorrelated two-state chain, and its long side
    gets the Cornish-Fisher term for that.
    """
    chain_count, length = values.shape
    cuts = np.sort(values, axis=None)[(_RANK_GRID[1:-1] * (values.size - 1)).astype(int)]
    ranks = np.searchsorted(cuts, values)
    ecdfs = np.array([np.bincount(row, minlength=len(cuts) + 1) for row in ranks]).cumsum(axis=1) / length
    ecdfs = np.column_stack([np.zeros(chain_count), ecdfs])
    pooled = ecdfs.mean(axis=0)
    # Centring each chain prevents an outlying chain from widening the band.
    indicators = ranks[..., None] <= _ESS_CUT_INDICES
    centred = indicators - indicators.mean(axis=1, keepdims=True)
    chain_ess = np.fmin(ess(centred, "mean") / chain_count, length)
    grid_ess = np.interp(np.arange(-1, len(cuts) + 1), _ESS_CUT_INDICES, chain_ess)
    z = NormalDist().inv_cdf(1 - 0.025 / (panel_count * chain_count * len(cuts)))
    half_width = z * np.sqrt(pooled * (1 - pooled) * (1 - 1 / chain_count) / grid_ess)
    skew = np.where(half_width > 0, (z**2 - 1) / 4 * (1 - 2 * pooled) * (1 - 2 / chain_count) / grid_ess, 0)
    return pooled, ecdfs - pooled, np.minimum(skew, 0) - half_width, np.maximum(skew, 0) + half_width


def plot_autocorrelation(
    draws: Draws, *, max_lag: int = 30, labels: Labels = None, ax: style.Panels = None
) -> np.ndarray:
    """Plot the median and range over chains of the autocorrelation, at lags up to `max_lag`."""
    parameters, notes = _select_worst_mixing(draws, labels)
    curves = [autocorrelation(values, max_lag) for _, values in parameters]
    axes = style.prepare_grid(ax, len(parameters))
    lags = select_evenly(curves[0].shape[1], 200)
    for panel, (name, values), curve in zip(axes, parameters, curves, strict=True):
        # A constant chain has zero variance; its autocorrelation is shown as 1.
        is_stuck = (values == values[:, :1]).all(axis=1, keepdims=True) & (values != values[0, 0]).any()
        low, median, high = compute_interval(np.where(is_stuck, 1.0, curve[:, lags]), 1.0)
        band = panel.fill_between(lags, low, high, color=style.PALE_BLUE, linewidth=0)
        (line,) = panel.plot(lags, median, color=style.BLUE, linewidth=1.4)
        style.draw_reference(panel)
        panel.set(xlim=(0, max(lags[-1], 1)), ylim=(np.nanmin([*low, -0.2]) - 0.05, 1.05))
        _finish_panel(panel, name, values, len(axes))
        style.set_integer_ticks(panel.xaxis, 4)
    style.label_grid(axes, "lag", "autocorrelation")
    chain_count = len(parameters[0][1])
    legend = [(line, "median"), (band, f"range of {chain_count:,} chains")]
    style.add_footer(axes, notes, legend if chain_count > 1 else [])
    return axes


def _annotate_panel(ax: Axes, text: str, colour: str) -> None:
    ax.text(0.03, 0.99, text, transform=ax.transAxes, va="top", **get_text_properties(NOTE_SIZE, colour))


def _finish_panel(ax: Axes, name: str, values: np.ndarray, panel_count: int) -> None:
    if (values == values[0, 0]).all():
        _annotate_panel(ax, "constant", NOTE_COLOUR)
    style.reduce_ticks(ax.xaxis)
    style.set_title(ax, name, {1: 36, 2: 17, 4: 17}.get(panel_count, 11))


def _select_worst_mixing(draws: Draws, labels: Labels) -> tuple[list[NamedDraws], list[str]]:
    parameters, notes = ScalarParameters(draws, labels).select_elements(MAX_PANELS)
    for name, values in parameters:
        if non_finite_count := int((~np.isfinite(values)).sum()):
            notes.append(
                f"{truncate_label(name)} is missing or infinite in {format_count(non_finite_count, 'draw')}."
            )
    return parameters, notes


def _select_chains(parameters: list[NamedDraws], diverging: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Select up to `MAX_CHAINS` chains: those with an extreme draw, then with divergences or outlying means."""
    chain_count = len(diverging)
    if chain_count <= MAX_CHAINS:
        return np.arange(chain_count), []
    scores = diverging.any(axis=1).astype(float)
    for _, values in parameters:
        values = np.nan_to_num(values, posinf=0, neginf=0)
        scores += np.abs(values.mean(axis=1) - values.mean()) / (values.std() or 1)
        scores[[values.min(axis=1).argmin(), values.max(axis=1).argmax()]] = np.inf
    return select_largest(scores, MAX_CHAINS), [
        f"{MAX_CHAINS} of {chain_count:,} chains shown: the most unusual."
    ]


def plot_energy(energy: ArrayLike, *, bfmi: ArrayLike | None = None, ax: Axes | None = None) -> Axes:
    """Plot the marginal and transition distributions of `energy` (chain, draw) (Betancourt 2016).

    A much narrower transition distribution indicates slow exploration of the tails. The minimum of `bfmi`,
    each chain's E-BFMI, is reported below the plot.
    """
    values = to_draws_array(energy, "energy").astype(float)
    is_finite, notes = find_finite("draw", values)
    values = np.where(is_finite, values, np.nan)
    means = np.nansum(values, axis=1, keepdims=True) / np.maximum(is_finite.sum(axis=1, keepdims=True), 1)
    centred = (values - means)[is_finite]
    changes = np.diff(values, axis=1)[is_finite[:, 1:] & is_finite[:, :-1]]
    if not changes.size:
        raise DataError(f"`energy` has shape {values.shape} and no two consecutive finite draws.")
    ranges = [*compute_bulk_range(centred), *compute_bulk_range(changes)]
    edges = compute_bin_edges(min(ranges), max(ranges), 50)
    marginal, transition = (
        compute_bin_counts(x, edges) / len(x) / np.diff(edges) for x in (centred, changes)
    )
    ax = style.prepare_axes(ax)
    bars = draw_bars(ax, marginal, edges, style.SKY, gap=0)
    outline = ax.stairs(transition, edges, color=TEXT_COLOUR, linewidth=1.3)
    style.label_axes(ax, "energy", "density")
    notes += describe_overflow(np.r_[centred, changes], edges, "value")
    if bfmi is not None:
        chain_bfmi = to_vector(bfmi, "bfmi", len(values))
        worst_chain = int(chain_bfmi.argmin())
        notes.insert(
            0, f"Lowest E-BFMI: {format_plot_number(chain_bfmi[worst_chain], 2)}, in chain {worst_chain}."
        )
    style.add_footer(ax, notes, [(bars, "energy, about its chain's mean"), (outline, "change between draws")])
    return ax


def plot_elbo(elbo: ArrayLike, steps: ArrayLike | None = None, *, ax: style.Panels = None) -> np.ndarray:
    """Plot `elbo` against the optimiser's `steps` (1, 2, ... by default): all steps, and the second half.

    Early values are often lower by orders of magnitude, so only the second panel shows convergence. A long
    trace is summarised by the median and range of each segment.
    """
    values = to_vector(elbo, "elbo")
    x = np.arange(1.0, len(values) + 1) if steps is None else to_vector(steps, "steps", len(values))
    is_finite, notes = find_finite("step", x, values)
    x, values = x[is_finite], values[is_finite]
    if len(values) <= 400 and (np.diff(values) < 0).any():
        notes.append("The ELBO drops where it is re-estimated from new draws or after reparameterisation.")
    axes = style.prepare_grid(ax, 2)
    for panel, name, start in zip(axes, ("all steps", "second half"), (0, len(x) // 2), strict=True):
        part = values[start:]
        starts = split_segments(len(part), 80 if len(values) > 400 else 400)
        midpoints = [np.median(segment) for segment in np.split(x[start:], starts[1:])]
        low, median, high = np.transpose(
            [compute_interval(segment, 1.0) for segment in np.split(part, starts[1:])]
        )
        band = panel.fill_between(midpoints, low, high, color=style.PALE_BLUE, linewidth=0.8)
        marker = "." if len(part) < 20 else ""
        (line,) = panel.plot(midpoints, median, color=style.BLUE, linewidth=1.3, marker=marker)
        style.set_integer_ticks(panel.xaxis, 4)
        style.set_title(panel, name)
    style.label_grid(axes, "step", "ELBO")
    legend = [(line, "median of each segment of steps"), (band, "range")]
    style.add_footer(axes, notes, legend if len(values) > 400 else [])
    return axes
