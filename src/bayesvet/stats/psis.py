"""Pareto smoothed importance sampling, and the pointwise terms of PSIS-LOO and WAIC, as in R's loo package.

Vehtari, Gelman and Gabry (2017), "Practical Bayesian model evaluation using leave-one-out cross-validation
and WAIC", Statistics and Computing 27, 1413-1432.

A Pareto k has two special values. NaN means not applicable: the largest ratios are equal, so no draw
dominates and the estimate is reliable. Infinity means that no tail could be fitted, because the draws are too
few (see `has_enough_draws`) or one dominates. The test `pareto_k > k_threshold(S)` handles both.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.errors import DataError, OptionError
from bayesvet.results.formatting import format_count
from bayesvet.runtime.numba_cache import native
from bayesvet.runtime.threads import split_row_blocks, thread_map
from bayesvet.stats.mixing import compute_split_ess
from bayesvet.stats.pareto import MIN_TAIL_LENGTH, compute_tail_length, smooth_tails
from bayesvet.stats.row_blocks import map_rows, to_draws_array

NON_FINITE_KINDS = ("nan", "-inf", "+inf")

# While a row's log likelihood spans less than this, likelihoods and weights multiply without underflow.
_MAX_LOG_RANGE = 300.0


class SmoothedWeights(NamedTuple):
    """Smoothed log weights, shaped like the ratios and normalised over chain and draw; and each set's Pareto k."""

    log_weights: np.ndarray
    pareto_k: np.ndarray


class PointwiseLoo(NamedTuple):
    """LOO and WAIC terms, one per observation. WAIC's elpd is `lppd - p_waic`; p_loo is `lppd - elpd_loo`.

    `mcse` is the Monte Carlo standard error of `elpd_loo`, valid where k is under its threshold.
    `non_finite` (..., 3) counts the observation's draws of each of the `NON_FINITE_KINDS`. An observation
    with any has an infinite k and NaN estimates, so call `require_finite` before summing.
    """

    elpd_loo: np.ndarray
    lppd: np.ndarray
    p_waic: np.ndarray
    pareto_k: np.ndarray
    r_eff: np.ndarray
    mcse: np.ndarray
    non_finite: np.ndarray

    @classmethod
    def join(cls, blocks: Iterable[PointwiseLoo]) -> PointwiseLoo:
        """Concatenate the results for consecutive `blocks` of rows."""
        return cls(*map(np.concatenate, zip(*blocks, strict=True)))

    def require_finite(self, label: Callable[[int], str] | None = None) -> None:
        """Raise a DataError naming each observation with non-finite draws, their kind and their number.

        `label` names an observation from its flat index; the default is "observation 2".
        """
        counts = self.non_finite.reshape(-1, len(NON_FINITE_KINDS))
        affected = np.flatnonzero(counts.any(axis=1))
        if not affected.size:
            return
        details = []
        for flat_index in affected[:5].tolist():
            index = tuple(map(int, np.unravel_index(flat_index, self.non_finite.shape[:-1] or (1,))))
            name = label(flat_index) if label else f"observation {index if len(index) > 1 else flat_index}"
            kind_counts = zip(NON_FINITE_KINDS, counts[flat_index].tolist(), strict=True)
            kinds = [f"{kind} in {format_count(count, 'draw')}" for kind, count in kind_counts if count]
            details.append(f"{name} is {' and '.join(kinds)}")
        if affected.size > len(details):
            details.append(f"and {affected.size - len(details):,} more are not finite")
        raise DataError(
            f"The log-likelihood of {'; '.join(details)}. LOO and WAIC need finite values: check that these "
            "observations are not missing and lie inside the likelihood's support in every draw."
        )


def get_k_threshold(size: int) -> float:
    """Return min(1 - 1 / log10 S, 0.7), the Pareto k above which an estimate from S = `size` draws is unreliable."""
    return min(1 - 1 / math.log10(size), 0.7) if size > 1 else -math.inf


def has_enough_draws(size: int, r_eff: ArrayLike = 1.0) -> np.ndarray:
    """Return whether `size` draws suffice to estimate k. If not, weights are unsmoothed and k is infinite."""
    return compute_tail_length(size, r_eff) >= MIN_TAIL_LENGTH


def is_nearly_constant(log_ratios: np.ndarray) -> bool:
    """Return whether the raw ratios r have an effective sample size, (sum r)^2 / sum r^2, above 0.85 S.

    k is invariant to the scale of the tail. The ratios of a posterior to its best normal approximation
    concentrate at a local maximum, and can give k > 1 while all lie within a few percent of 1.
    """
    ratios = np.exp(log_ratios - log_ratios.max())
    return bool(ratios.mean() ** 2 > 0.85 * np.mean(ratios**2))


def psis(log_ratios: ArrayLike, r_eff: ArrayLike = 1.0) -> SmoothedWeights:
    """Smooth and normalise log importance ratios (chain, draw, ...); a vector is one set of ratios.

    `r_eff`, a number or one per set, is the ESS over S of the draws, and sets the length of the tail.
    A ratio of -inf is a weight of zero. A set with NaN or +inf, or only -inf, gets NaN weights and k = inf.
    """
    draws = to_draws_array(log_ratios, "log_ratios")
    efficiency = _validate_r_eff(r_eff, draws.shape[2:])

    def smooth_block(rows: np.ndarray, block: slice) -> tuple[np.ndarray, np.ndarray]:
        ratios = rows.reshape(len(rows), math.prod(rows.shape[1:]))
        maxima = ratios.max(axis=1, keepdims=True)
        is_valid = np.isfinite(maxima[:, 0])
        neg_log_ratios = maxima - ratios
        neg_log_ratios[~is_valid] = 0
        tails = smooth_tails(neg_log_ratios, np.zeros(len(rows)), efficiency[block])
        log_weights = -neg_log_ratios
        np.put_along_axis(log_weights, tails.indices, tails.log_ratios, axis=1)
        log_weights -= _compute_softmax(log_weights)[1][:, None]
        log_weights[~is_valid] = np.nan
        return log_weights.reshape(rows.shape), np.where(is_valid, tails.pareto_k, np.inf)

    log_weights, pareto_k = map_rows(smooth_block, draws)
    log_weights = np.moveaxis(log_weights, (-2, -1), (0, 1))
    return SmoothedWeights(log_weights[0] if np.ndim(log_ratios) == 1 else log_weights, pareto_k)


def compute_loo_terms(
    log_likelihood: np.ndarray,
    r_eff: ArrayLike | None = None,
    *,
    log_ratios: ArrayLike | None = None,
    eta: ArrayLike = 1.0,
    log_scores: np.ndarray | None = None,
) -> PointwiseLoo:
    """Compute pointwise LOO and WAIC terms from `log_likelihood` (row, chain, draw), which is not modified.

    Rows are independent, so a large data set can be streamed block by block and concatenated with
    `PointwiseLoo.join`. Working memory is a few megabytes per core.

        elpd_loo = log sum_s w_s p(y | theta_s),  w = PSIS of exp(log_ratios) p(y | theta_s)^-eta
        lppd = log mean_s p(y | theta_s),  p_waic = var_s log p(y | theta_s), with divisor S - 1

    `r_eff` is a number or one per row; by default, the split-chain ESS of the likelihood (not its log) over
    S, or 1 where that is undefined. `log_ratios` (chain, draw) is log posterior - log approximation for draws
    from an approximation (Magnusson et al. 2019); lppd and p_waic ignore it. `eta`, a number or one per row,
    is the power of the likelihood that is left out.

    `log_scores`, shaped like `log_likelihood`, is averaged in place of p(y | theta_s), while the weights still come
    from the likelihood. p_waic is then the covariance of the two: the same second-order expansion of elpd_loo.
    """
    row_count, chain_count, draw_count = log_likelihood.shape
    size = chain_count * draw_count
    if size < 2 or not row_count:
        raise DataError(
            f"The log-likelihood has shape {(chain_count, draw_count, row_count)}: "
            "LOO and WAIC need at least 2 draws and 1 observation."
        )
    powers = np.broadcast_to(np.asarray(eta, dtype=np.float64), row_count)
    if not ((powers >= 0) & (powers < math.inf)).all():
        raise OptionError(f"`eta` is {eta!r}: the likelihood's power must be finite and non-negative.")
    efficiency = None if r_eff is None else _validate_r_eff(r_eff, (row_count,))
    offsets = None
    if log_ratios is not None:
        offsets = np.asarray(log_ratios, dtype=np.float64).ravel()
        if offsets.size != size or not np.isfinite(offsets.max()):
            raise DataError(
                f"`log_ratios` has shape {np.shape(log_ratios)} and maximum {offsets.max(initial=-np.inf)}: "
                f"expected shape {(chain_count, draw_count)}, without NaN or +inf."
            )
        offsets = offsets - offsets.max()

    def process_block(block: slice) -> PointwiseLoo:
        block_r_eff, scores = (None if array is None else array[block] for array in (efficiency, log_scores))
        with np.errstate(all="ignore"):
            rows = np.require(log_likelihood[block], np.float64, ["C", "A", "W"])
            return _compute_pointwise(rows, block_r_eff, offsets, powers[block], scores)

    return PointwiseLoo.join(thread_map(process_block, split_row_blocks(row_count, size, 2**18)))


def _validate_r_eff(r_eff: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Return `r_eff` as a flat array with one positive number per set of ratios."""
    values = np.asarray(r_eff)
    if values.shape not in ((), shape):
        raise OptionError(f"`r_eff` has shape {values.shape}: expected a scalar or shape {shape}.")
    invalid = values[~(np.isfinite(values) & (values > 0))] if values.dtype.kind in "iuf" else values.ravel()
    if invalid.size:
        raise OptionError(f"`r_eff` has the value {invalid.tolist()[0]!r}: it must be a positive number.")
    return np.broadcast_to(values.astype(np.float64), shape).ravel()


def _compute_pointwise(
    rows: np.ndarray,
    r_eff: np.ndarray | None,
    offsets: np.ndarray | None,
    eta: np.ndarray,
    log_scores: np.ndarray | None,
) -> PointwiseLoo:
    """Compute the terms for one block of `rows`. `offsets` are the `log_ratios`, shifted to a maximum of 0."""
    row_count, size = len(rows), rows[0].size
    log_lik = rows.reshape(row_count, size)
    maxima, minima = log_lik.max(axis=1), log_lik.min(axis=1)
    is_invalid = ~(np.isfinite(maxima) & np.isfinite(minima))
    non_finite = np.zeros((row_count, len(NON_FINITE_KINDS)), dtype=np.int64)
    if is_invalid.any():
        values = log_lik[is_invalid]
        non_finite[is_invalid] = np.sum([np.isnan(values), values == -np.inf, values == np.inf], axis=2).T
        log_lik = np.where(is_invalid[:, None], 0, log_lik)
        maxima[is_invalid] = minima[is_invalid] = 0

    likelihood, p_waic = np.empty((row_count, size)), np.empty(row_count)  # relative to its maximum
    _fill_shifted_and_variance(log_lik, maxima, likelihood, p_waic)
    np.exp(likelihood, out=likelihood)
    lppd = np.log(likelihood.mean(axis=1))
    if r_eff is None:
        r_eff = np.nan_to_num(compute_split_ess(likelihood.reshape(rows.shape).copy()) / size, nan=1.0)

    is_standard_loo = (eta == 1).all() and offsets is None and log_scores is None
    if is_standard_loo and (maxima - minima).max() < _MAX_LOG_RANGE:
        tails = smooth_tails(log_lik, minima, r_eff)
        tail_weights = np.exp(tails.log_ratios + (maxima - minima)[:, None])
        elpd_loo, squared_error, scratch = np.empty(row_count), np.empty(row_count), np.empty(size)
        _estimate_standard_loo(likelihood, tails.indices, tail_weights, elpd_loo, squared_error, scratch)
    else:
        neg_log_ratios = eta[:, None] * (log_lik - minima[:, None]) - (0 if offsets is None else offsets)
        neg_log_ratios -= neg_log_ratios.min(axis=1, keepdims=True)
        tails = smooth_tails(neg_log_ratios, np.zeros(row_count), r_eff)
        log_weights = np.negative(neg_log_ratios, out=neg_log_ratios)
        np.put_along_axis(log_weights, tails.indices, tails.log_ratios, axis=1)
        weights, log_total = _compute_softmax(log_weights)
        scores = (log_lik if log_scores is None else log_scores.reshape(-1, size)) - maxima[:, None]
        if log_scores is not None:
            lppd = _compute_softmax(scores)[1] - math.log(size)
            centred = (values - values.mean(axis=1, keepdims=True) for values in (log_lik, scores))
            p_waic = np.einsum("rs,rs->r", *centred) / (size - 1)
        terms, log_estimate = _compute_softmax(log_weights + scores)
        terms -= weights
        elpd_loo, squared_error = log_estimate - log_total, np.einsum("rs,rs->r", terms, terms)

    # The relative variance of the estimate is sum_s w_s^2 (p_s / estimate - 1)^2 / r_eff; it is converted
    # to the log scale by a log-normal approximation.
    mcse = np.sqrt(np.log1p(squared_error / r_eff))
    nan_mask = np.where(is_invalid, np.nan, 0)
    return PointwiseLoo(
        elpd_loo=elpd_loo + maxima + nan_mask,
        lppd=lppd + maxima + nan_mask,
        p_waic=p_waic + nan_mask,
        pareto_k=np.where(is_invalid, np.inf, tails.pareto_k),
        r_eff=r_eff + nan_mask,
        mcse=mcse + nan_mask,
        non_finite=non_finite,
    )


@native(fastmath={"reassoc", "contract"})
def _fill_shifted_and_variance(
    values: np.ndarray, shifts: np.ndarray, shifted: np.ndarray, variances: np.ndarray
) -> None:
    """Fill `shifted` with each row minus its shift, and `variances` with its variance (divisor S - 1)."""
    row_count, size = values.shape
    for row in range(row_count):
        shift, total, square_sum = shifts[row], 0.0, 0.0
        for s in range(size):
            shifted[row, s] = values[row, s] - shift
        for s in range(size):
            total += shifted[row, s]
        for s in range(size):
            square_sum += (shifted[row, s] - total / size) ** 2
        variances[row] = square_sum / (size - 1)


@native(fastmath={"reassoc", "contract"})
def _estimate_standard_loo(
    likelihood: np.ndarray,
    tail_indices: np.ndarray,
    tail_weights: np.ndarray,
    log_estimates: np.ndarray,
    squared_errors: np.ndarray,
    w: np.ndarray,
) -> None:
    """Fill in log(sum w p / sum w) and its relative variance, where w = 1 / p except at `tail_indices`.

    This saves the general case's two exponentials per draw. `w` is scratch space.
    """
    row_count, size = likelihood.shape
    for row in range(row_count):
        p = likelihood[row]
        for s in range(size):
            w[s] = 1 / p[s]
        for rank in range(tail_indices.shape[1]):
            w[tail_indices[row, rank]] = tail_weights[row, rank]
        weight_sum = weighted_sum = square_sum = 0.0
        for s in range(size):
            weight_sum += w[s]
            weighted_sum += w[s] * p[s]
        estimate = weighted_sum / weight_sum
        for s in range(size):
            square_sum += (w[s] * (p[s] - estimate)) ** 2
        log_estimates[row], squared_errors[row] = math.log(estimate), square_sum / weighted_sum**2


def _compute_softmax(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the softmax and the log-sum-exp of each row of `logs`."""
    maxima = logs.max(axis=1, keepdims=True)
    values = np.exp(logs - maxima)
    total = values.sum(axis=1, keepdims=True)
    values /= total
    return values, (maxima + np.log(total))[:, 0]
