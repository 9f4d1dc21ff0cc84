"""Plausible values for censored rows, so that default priors follow the scale of the uncensored response."""

from dataclasses import replace

import numpy as np

from bayesvet.distributions.supports import get_bounds
from bayesvet.formula.response.base import Response
from bayesvet.graph.ops.elementwise import LOG_SQRT_2PI

_MAX_RANGE_COUNT = 500  # of each kind of censored row, in the fit of the normal distribution
_MAX_LOG_SD, _MAX_MEAN = 3.0, 30.0  # in sds of the recorded values; these bind only if the MLE is infinite


def impute_censored_values(response: Response) -> Response:
    """Return `response` with values that have the mean and the variance of the uncensored response.

    One normal distribution is fitted to all rows by maximum likelihood, on the scale on which the support is the
    real line. A censored value becomes the mean of its range. That loses the variance within the ranges, so all
    continuous values are then moved away from the mean to restore it.
    """
    if response.censoring is None or not np.any(masks := response.censoring.classify_rows(response.values)):
        return response
    from scipy.special import expit, logit

    (is_left, is_right, is_interval), y = masks, response.values
    low, high = (float(bound.value) for bound in get_bounds(response.support))
    low -= 0.5 * response.support.discrete
    bounds = np.array([y, np.where(is_interval, response.censoring.interval_end, y)])
    if np.isfinite(high):
        bounds = logit(np.clip((bounds - low) / (high - low), 1e-9, 1 - 1e-9))
    elif np.isfinite(low):
        bounds = np.log(bounds - low)
    centre, sd = response.compute_mean(bounds[0]), np.sqrt(response.compute_variance(bounds[0])) or 1.0
    bounds = np.where([is_left, is_right], [[-np.inf], [np.inf]], (bounds - centre) / sd)
    mean, scale = _fit_censored_normal(bounds, response.frequencies, masks)

    start, end = (bounds - mean) / scale
    with np.errstate(all="ignore"):
        lower, upper = (
            np.exp(-(z**2) / 2 - LOG_SQRT_2PI - _compute_log_mass(start, end)) for z in (start, end)
        )
        scores = np.where(masks.any(axis=0), np.clip(lower - upper, start, end), start)
    if not response.support.discrete:
        scores = scores / (np.sqrt(response.compute_mean(scores**2)) or 1)
    values = centre + sd * (mean + scale * scores)
    if np.isfinite(low):
        values = low + ((high - low) * expit(values) if np.isfinite(high) else np.exp(values))
    if response.support.discrete:
        values = np.where(masks.any(axis=0), values.clip(0, response.arguments.get("trials", high)), y)
    return replace(response, values=values)


def _compute_log_mass(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return log Pr(start < Z <= end) for a standard normal Z, from its smaller tail."""
    from scipy.special import log_ndtr

    start, end = np.where(start > 0, (-end, -start), (start, end))
    return log_ndtr(end) + np.log(np.fmax(-np.expm1(log_ndtr(start) - log_ndtr(end)), 1e-300))


def _fit_censored_normal(bounds: np.ndarray, weights: np.ndarray, masks: np.ndarray) -> tuple[float, float]:
    """Return the mean and sd that maximise the likelihood of standardised `bounds` (2, row), to three decimals."""
    from scipy.optimize import minimize

    weights, is_exact = weights / weights.sum(), ~masks.any(axis=0)
    count, total, square = (weights[is_exact] @ bounds[0, is_exact] ** power for power in range(3))
    levels = (np.arange(_MAX_RANGE_COUNT) + 0.5) / _MAX_RANGE_COUNT
    kinds = []
    for mask in masks:
        if kind_weight := weights[rows := np.flatnonzero(mask)].sum():
            rows = rows[np.lexsort(bounds[:, rows])]
            quantiles = rows[np.searchsorted(np.cumsum(weights[rows]), kind_weight * levels)]
            kinds.append((kind_weight, bounds[:, quantiles]))

    def compute_loss(parameters: np.ndarray) -> float:
        mean, sd = parameters[0], np.exp(parameters[1])
        loss = count * parameters[1] + (square - 2 * mean * total + count * mean**2) / (2 * sd**2)
        return loss - sum(weight * _compute_log_mass(*(x - mean) / sd).mean() for weight, x in kinds)

    limits = [(-_MAX_MEAN, _MAX_MEAN), (-_MAX_LOG_SD, _MAX_LOG_SD)]
    mean, log_sd = minimize(compute_loss, np.zeros(2), bounds=limits, jac="3-point", tol=1e-12).x.round(3)
    return mean, np.exp(log_sd)
