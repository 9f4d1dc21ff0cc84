"""Convergence diagnostics for draws shaped (chain, draw, ...), as in R's posterior package.

The definitions are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), "Rank-normalization,
folding, and localization", Bayesian Analysis 16, 667-718. Every chain is split in two, so one chain is
enough. Results have the shape `x.shape[2:]`, and are scalars for a 2-D `x`.

A diagnostic is NaN where it is undefined: for constant draws, for draws with a NaN or an infinity, and for
chains under 4 draws (R-hat) or 6 draws (ESS, MCSE). Test with `not rhat <= limit`, so that NaN fails.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.errors import OptionError
from bayesvet.stats.mixing import (
    compute_autocovariance,
    compute_rhat_and_ess,
    compute_split_ess,
    split_chains,
)
from bayesvet.stats.ranks import SortedDraws
from bayesvet.stats.row_blocks import map_rows, to_draws_array

MAX_RHAT, MIN_ESS = 1.01, 400  # the limits that the paper recommends
SUMMARY_COLUMNS = ("mean", "sd", "q05", "q50", "q95", "mcse_mean", "ess_bulk", "ess_tail", "rhat")

type RowStatistic = Callable[[np.ndarray], np.ndarray]


class Convergence(NamedTuple):
    """R-hat and effective sample sizes of each quantity, with the reason for any NaN.

    `constant` is true where all draws are equal; `non_finite` counts NaN and infinite draws. Otherwise, in
    long enough chains only `ess_tail` can be NaN, harmlessly: if 5% of the draws equal the maximum (binary
    draws).
    """

    rhat: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray
    constant: np.ndarray
    non_finite: np.ndarray


def compute_convergence(x: ArrayLike) -> Convergence:
    """Compute R-hat, bulk ESS and tail ESS of every quantity in `x`, sorting each once."""
    return Convergence(*map_rows(lambda rows, _: _diagnose_rows(SortedDraws(rows)), to_draws_array(x)))


def summarise_draws(x: ArrayLike) -> dict[str, np.ndarray]:
    """Compute the `SUMMARY_COLUMNS` of every quantity in `x`, in that order. `sd` has divisor S - 1."""

    def compute_columns(rows: np.ndarray, _: slice) -> list[np.ndarray]:
        draws = SortedDraws(rows)
        diagnostics = _diagnose_rows(draws)
        has_nan = np.isnan(draws.ordered[:, -1])
        quantiles = [np.where(has_nan, np.nan, draws.quantile(level)) for level in (0.05, 0.5, 0.95)]
        mean, sd = _standardise_rows(rows)
        mcse_mean = sd / np.sqrt(compute_split_ess(rows))
        return [mean, sd, *quantiles, mcse_mean, diagnostics.ess_bulk, diagnostics.ess_tail, diagnostics.rhat]

    return dict(zip(SUMMARY_COLUMNS, map_rows(compute_columns, to_draws_array(x)), strict=True))


def rhat(x: ArrayLike) -> np.ndarray:
    """Return the rank-normalised split R-hat of each quantity in the draws `x` (chain, draw, ...).

    Values above 1.01 indicate non-convergence; constant chains at different values give infinity. It is the
    maximum of the R-hats of the normal scores of x (location) and of |x - median| (scale). If |x - median| is
    constant, only the first is used (R gives NA).

    >>> round(float(rhat(np.random.default_rng(1).normal(size=(4, 100)))), 4)
    0.9952
    """
    return _map_quantities(_rhat, x)


def ess(x: ArrayLike, kind: str = "bulk") -> np.ndarray:
    """Return the effective sample size, at most S log10(S), of each quantity in `x` (chain, draw, ...).

    `kind` selects the ESS of the mean of: the normal scores (`"bulk"`); the indicators of the 5% and 95%
    quantiles, whichever is smaller (`"tail"`); x (`"mean"`); (x - mean)^2 (`"sd"`); the median's indicator
    (`"median"`).
    """
    statistics: dict[str, RowStatistic] = {
        "bulk": lambda rows: compute_rhat_and_ess(SortedDraws(rows).normal_scores()[0])[1],
        "tail": lambda rows: _ess_tail(SortedDraws(rows)),
        "mean": lambda rows: _ess_moment(rows, 1),
        "sd": lambda rows: _ess_moment(rows, 2),
        "median": lambda rows: _ess_quantile(SortedDraws(rows), 0.5),
    }
    return _map_quantities(_select_statistic(statistics, kind), x)


def mcse(x: ArrayLike, kind: str = "mean") -> np.ndarray:
    """Return the Monte Carlo standard error of an estimate for each quantity in `x` (chain, draw, ...).

    `kind` names the estimate: `"mean"` (sd / sqrt(ESS)), `"sd"` (delta method on the variance) or `"median"`
    (half the width of its 68% interval; section 4.4 of the paper).
    """
    statistics: dict[str, RowStatistic] = {"mean": _mcse_mean, "sd": _mcse_sd, "median": _mcse_median}
    return _map_quantities(_select_statistic(statistics, kind), x)


def autocorrelation(x: ArrayLike, max_lag: int = 100) -> np.ndarray:
    """Return the autocorrelation (chain, lag, ...) of `x` at lags 0 to min(`max_lag`, draws - 1)."""
    if not isinstance(max_lag, int | np.integer) or max_lag < 0:
        raise OptionError(f"`max_lag` is {max_lag!r}: expected a non-negative integer.")

    def compute_correlations(rows: np.ndarray, _: slice) -> list[np.ndarray]:
        _standardise_rows(rows)
        rows -= rows[..., :1]
        covariance = compute_autocovariance(rows - rows.mean(axis=2, keepdims=True), pooled=False)
        return [covariance[..., : max_lag + 1] / covariance[..., :1]]

    return np.moveaxis(map_rows(compute_correlations, to_draws_array(x))[0], (-2, -1), (0, 1))


def _select_statistic(statistics: dict[str, RowStatistic], kind: str) -> RowStatistic:
    if not isinstance(kind, str) or kind not in statistics:
        raise OptionError(f"`kind` is {kind!r}: choose one of {', '.join(map(repr, statistics))}.")
    return statistics[kind]


def _map_quantities(statistic: RowStatistic, x: ArrayLike) -> np.ndarray:
    def compute_if_finite(rows: np.ndarray, _: slice) -> list[np.ndarray]:
        is_finite = np.isfinite(rows).all(axis=(1, 2))
        return [np.where(is_finite, statistic(rows), np.nan)]

    return map_rows(compute_if_finite, to_draws_array(x))[0]


def _diagnose_rows(draws: SortedDraws) -> Convergence:
    bulk, folded = draws.normal_scores()
    rhat_bulk, ess_bulk = compute_rhat_and_ess(bulk)
    rhat_folded, _ = compute_rhat_and_ess(folded, with_ess=False)
    minima, maxima = draws.ordered[:, 0], draws.ordered[:, -1]
    is_finite = np.isfinite(minima) & np.isfinite(maxima)
    non_finite = np.zeros(len(is_finite), dtype=np.int64)
    non_finite[~is_finite] = (~np.isfinite(draws.ordered[~is_finite])).sum(axis=1)
    return Convergence(
        rhat=np.where(is_finite, np.fmax(rhat_bulk, rhat_folded), np.nan),
        ess_bulk=np.where(is_finite, ess_bulk, np.nan),
        ess_tail=np.where(is_finite, _ess_tail(draws), np.nan),
        constant=is_finite & (minima == maxima),
        non_finite=non_finite,
    )


def _standardise_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's mean and sd. Centre it and divide it by its range in place, to prevent overflow."""
    flat = rows.reshape(len(rows), rows.shape[1] * rows.shape[2])
    value_range = np.ptp(flat, axis=1)
    mean = np.where(value_range == 0, flat[:, 0], flat.mean(axis=1))
    flat -= mean[:, None]
    flat /= np.where(value_range == 0, 1, value_range)[:, None]
    return mean, value_range * np.sqrt(np.einsum("rs,rs->r", flat, flat) / (flat.shape[1] - 1))


def _rhat(rows: np.ndarray) -> np.ndarray:
    return np.fmax(
        *(compute_rhat_and_ess(scores, with_ess=False)[0] for scores in SortedDraws(rows).normal_scores())
    )


def _ess_quantile(draws: SortedDraws, probability: float) -> np.ndarray:
    return compute_rhat_and_ess(split_chains(draws.rows <= draws.quantile(probability)[:, None, None]))[1]


def _ess_tail(draws: SortedDraws) -> np.ndarray:
    return np.minimum(_ess_quantile(draws, 0.05), _ess_quantile(draws, 0.95))


def _ess_moment(rows: np.ndarray, power: int) -> np.ndarray:
    _standardise_rows(rows)
    rows **= power
    return compute_split_ess(rows)


def _mcse_mean(rows: np.ndarray) -> np.ndarray:
    _, sd = _standardise_rows(rows)
    return sd / np.sqrt(compute_split_ess(rows))


def _mcse_sd(rows: np.ndarray) -> np.ndarray:
    value_range = np.ptp(rows, axis=(1, 2))
    _standardise_rows(rows)
    squares = rows**2
    variance, variance_of_squares = squares.mean(axis=(1, 2)), squares.var(axis=(1, 2))
    return value_range * np.sqrt(variance_of_squares / compute_split_ess(squares) / (4 * variance))


def _mcse_median(rows: np.ndarray) -> np.ndarray:
    from scipy.special import betaincinv

    draws = SortedDraws(rows)
    size = draws.ordered.shape[1]
    shape = _ess_quantile(draws, 0.5) / 2 + 1
    low, high = (np.nan_to_num(size * betaincinv(shape, shape, level)) for level in (0.1586553, 0.8413447))
    ranks = np.clip(np.column_stack([np.floor(low), np.ceil(high)]), 1, size).astype(np.int64)
    limits = np.take_along_axis(draws.ordered, ranks - 1, axis=1)
    return np.where(np.isnan(shape), np.nan, (limits[:, 1] - limits[:, 0]) / 2)
