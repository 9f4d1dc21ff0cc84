"""Prior-data conflict, from the derivatives of posterior moments with respect to the power of a prior.

The derivative of a posterior mean with respect to the log of that power is its covariance with the log prior.
In posterior standard deviations it is called the prior's influence.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from bayesvet.checks.sensitivity.log_components import Prior, standardise_columns

FALSE_CONFLICT_RATE = 0.001


def compute_influences(quantities: np.ndarray, log_densities: np.ndarray) -> np.ndarray:
    """Return the influence of each of `log_densities` (S, C) on each of `quantities` (S, Q), as (Q, C)."""
    return (
        standardise_columns(quantities).T @ (log_densities - log_densities.mean(axis=0)) / len(log_densities)
    )


def compute_direct_influences(prior: Prior, quantities: np.ndarray) -> np.ndarray:
    """Return, for each term of `prior`, its absolute influence on its parameter.

    A named coefficient's prior may apply to a linear combination, as an intercept's does at the means of the
    predictors, so its influence is maximised over directions. For an unknown parameter, it is maximised over
    `quantities` (S, Q).
    """
    values = quantities if prior.values is None else prior.values
    centred = prior.log_density - prior.log_density.mean(axis=0)
    if prior.names and values.shape[1] < len(values) / 10:
        z = standardise_columns(values)
        covariances = z.T @ centred / len(z)
        slopes = np.linalg.pinv(z.T @ z / len(z), hermitian=True) @ covariances
        return np.sqrt(np.maximum((covariances * slopes).sum(axis=0), 0))
    if values.shape == centred.shape:
        return np.abs((standardise_columns(values) * centred).mean(axis=0))
    return np.abs(compute_influences(values, centred)).max(axis=0, initial=0)


def compute_conflict_scores(prior: Prior, quantities: np.ndarray) -> np.ndarray:
    """Return, for each term of `prior`, a lower bound on |z|, the prior predictive z-score of the data.

    A normal prior that supplies the fraction w of the posterior precision has the influence |z| sqrt(w (1 - w)), so
    |z| is at least twice the influence. If the log prior is exactly quadratic in its parameter, its curvature gives
    w, and so z. w is capped at 1/2, since Monte Carlo error would dominate a small 1 - w.
    """
    lower_bounds = 2 * compute_direct_influences(prior, quantities)
    if prior.values is None or not prior.is_elementwise:
        return lower_bounds
    u, centred = standardise_columns(prior.values), prior.log_density - prior.log_density.mean(axis=0)
    skewness = (u * u * u).mean(axis=0)
    quadratic = u * u - skewness * u - 1  # orthogonal to 1 and to u
    with np.errstate(all="ignore"):
        slope, curvature = (
            (u * centred).mean(axis=0),
            (quadratic * centred).mean(axis=0) / quadratic.var(axis=0),
        )
        is_quadratic = (centred - slope * u - curvature * quadratic).var(axis=0) < 1e-8 * centred.var(axis=0)
        w = np.minimum(-2 * curvature, 0.5)
        exact = np.abs(slope - curvature * skewness) / np.sqrt(w * (1 - w))
    return np.where(is_quadratic & (w > 1e-6), exact, lower_bounds)


def find_conflicts(priors: Sequence[Prior], quantities: np.ndarray) -> dict[str, float]:
    """Return the scores, largest first, that are significant at `FALSE_CONFLICT_RATE` after Bonferroni's correction."""
    term_count = sum(prior.log_density.shape[1] for prior in priors)
    threshold = NormalDist().inv_cdf(1 - FALSE_CONFLICT_RATE / (2 * max(term_count, 1)))
    scores: dict[str, float] = {}
    for prior in priors:
        by_term = compute_conflict_scores(prior, quantities)
        scores |= (
            zip(prior.names, by_term, strict=True) if prior.names else {prior.name: by_term.max(initial=0)}
        )
    return {
        name: scores[name] for name in sorted(scores, key=lambda x: -scores[x]) if scores[name] > threshold
    }


def find_influential_priors(priors: Sequence[Prior], quantities: np.ndarray) -> list[str]:
    """Return the names, strongest first, of the `priors` with at least half the largest influence on any moment."""
    log_densities = np.stack([prior.log_density.sum(axis=1) for prior in priors], axis=1)
    moments = np.hstack([quantities, (quantities - quantities.mean(axis=0)) ** 2])
    influences = np.abs(compute_influences(moments, log_densities)).max(axis=0)
    return [priors[i].name for i in np.argsort(-influences) if influences[i] >= influences.max() / 2]
