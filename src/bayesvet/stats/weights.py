"""Stacking and pseudo-BMA+ model weights, from pointwise cross-validated log predictive densities.

Yao, Vehtari, Simpson and Gelman (2018), "Using stacking to average Bayesian predictive distributions",
Bayesian Analysis 13, 917-1007. `pointwise` is always shaped (model, observation), and `frequencies`, if given,
holds the positive number of times that each observation occurs.
"""

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.errors import DataError

# Above this many observations, the Bayesian bootstrap of a sum is replaced by its normal limit.
_MAX_BOOTSTRAP_SIZE = 5000


def compute_stacking_weights(pointwise: ArrayLike, frequencies: np.ndarray | None = None) -> np.ndarray:
    """Return the weights w on the simplex that maximise sum_i log sum_k w_k exp(pointwise[k, i]).

    The problem is concave. It is solved by Newton's method with a shrinking barrier mu sum_k log w_k, which
    also makes identical models share their weight equally. Dropping the constraint and subtracting
    (1 + K mu) sum_k w_k from the mean over observations leaves the same optimum.
    """
    elpd = _validate_pointwise(pointwise)
    model_count, row_count = elpd.shape
    density = np.exp(elpd - elpd.max(axis=0))
    weights = np.full(model_count, 1 / model_count)
    fractions = np.full(row_count, 1 / row_count) if frequencies is None else frequencies / frequencies.sum()
    for barrier in np.logspace(-2, -12, 6):
        for _ in range(50):
            # The gradient and Hessian are with respect to relative changes in the weights.
            ratios = density / (weights @ density)
            gradient = weights * (ratios @ fractions - 1 - model_count * barrier) + barrier
            hessian = np.outer(weights, weights) * (ratios * fractions @ ratios.T)
            hessian += barrier * np.eye(model_count)
            step = np.linalg.solve(hessian, gradient)
            weights *= 1 + step * 0.9 / max(-step.min(), 0.9)
            if gradient @ step < 1e-3 * barrier:
                break
    return weights / weights.sum()


def compute_pseudo_bma_weights(
    pointwise: ArrayLike,
    frequencies: np.ndarray | None = None,
    *,
    replicates: int = 1000,
    seed: int | np.random.Generator | None = 0,
) -> np.ndarray:
    """Return pseudo-BMA+ weights, exp(elpd_k) / sum_j exp(elpd_j), averaged over a Bayesian bootstrap of the rows.

    The default seed is fixed, so that the weights are reproducible.
    """
    elpd = _validate_pointwise(pointwise)
    frequencies = np.ones(elpd.shape[1]) if frequencies is None else frequencies
    count = frequencies.sum()
    rng = np.random.default_rng(seed)
    differences = elpd - elpd[0]
    if len(frequencies) <= _MAX_BOOTSTRAP_SIZE:
        totals = count * rng.dirichlet(frequencies, replicates) @ differences.T
    else:
        covariance = np.atleast_2d(np.cov(differences, ddof=0, aweights=frequencies)) * count**2 / (count + 1)
        mean = differences @ frequencies
        totals = rng.multivariate_normal(mean, covariance, replicates, check_valid="ignore")
    weights = np.exp(totals - totals.max(axis=1, keepdims=True))
    return (weights / weights.sum(axis=1, keepdims=True)).mean(axis=0)


def _validate_pointwise(pointwise: ArrayLike) -> np.ndarray:
    try:
        elpd = np.asarray(pointwise, dtype=np.float64)
    except ValueError as error:
        raise DataError("`pointwise` must be numeric, with the same observations per model.") from error
    if elpd.ndim != 2 or not elpd.size:
        raise DataError(f"`pointwise` has shape {elpd.shape}: expected (model, observation).")
    if not np.isfinite(elpd).all():
        model, row = np.argwhere(~np.isfinite(elpd))[0]
        raise DataError(f"Model {model} has elpd {elpd[model, row]} for observation {row}: must be finite.")
    return elpd
