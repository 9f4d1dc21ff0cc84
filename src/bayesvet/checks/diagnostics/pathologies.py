"""Pathologies of the posterior: multimodality, impropriety, separation and non-identifiability.

Each `detect_` function returns a finding, or None if there is no evidence of its pathology.
"""

import math
from collections.abc import Callable
from itertools import compress

import numpy as np

from bayesvet.checks.diagnostics.convergence import FAILING_RHAT, ConvergenceDiagnostics
from bayesvet.checks.diagnostics.density_probe import DensityProbe, select_free_elements
from bayesvet.checks.diagnostics.elements import (
    Element,
    compute_variance_inflation,
    format_labels,
    get_parameter,
    get_parameter_names,
    select_elements,
)
from bayesvet.checks.diagnostics.hamiltonian import compute_rank_correlations
from bayesvet.distributions import Bernoulli, Binomial
from bayesvet.distributions.categorical import LevelDistribution
from bayesvet.fits.fit import Fit
from bayesvet.models.model import Model
from bayesvet.models.roles import Role
from bayesvet.results.finding import Finding
from bayesvet.results.formatting import format_number
from bayesvet.results.remedy import Advice
from bayesvet.stats.convergence import ess
from bayesvet.stats.row_blocks import select_evenly

_MIN_MODE_DISTANCE = 4  # in within-chain sds
_MIN_CHAIN_ESS = 15
_INNER_RADIUS, _OUTER_RADIUS, _DIFFERENCE_STEP = 1e3, 1e6, 1e-4  # in posterior sds
_MAX_DRIFT = 1e8
_MIN_VARIANCE_INFLATION = 100  # the ratio of a marginal variance to the conditional one
_MIN_LIKELIHOOD_FRACTION = 0.2  # of the posterior's precision along a ridge
_MIN_RIDGE_CORRELATION = 0.98
_CATEGORICAL_FAMILIES = (Bernoulli, Binomial, LevelDistribution)
_SEPARATION = "predictors separate the outcomes, so ever larger coefficients fit at least as well."


def detect_multimodality(mixing: ConvergenceDiagnostics) -> Finding | None:
    """Detect clusters of chains that are far apart in some element while each mixes well, unlike slow chains."""
    for element in mixing.worst(10, above=FAILING_RHAT):
        draws, label = element.draws, element.label
        chain_ess = np.nan_to_num(ess(draws.T[None]))
        modes = [mode for mode in _cluster_chains(draws) if np.median(chain_ess[mode]) >= _MIN_CHAIN_ESS]
        if len(modes) < 2:
            continue
        locations = ", ".join(
            f"{len(mode)} near {format_number(np.median(draws[mode]))}" for mode in modes[:6]
        )
        evidence = f"In `{label}`, the chains lie apart: {locations}."
        if "lp" in mixing.fit.stats:
            difference = np.ptp([np.median(mixing.fit.stats["lp"][mode]) for mode in modes])
            evidence += f" Their median log densities differ by {difference:,.1f}."
        advice = Advice(
            "More draws will not help, and the fraction of chains in a mode is not its probability. If the modes "
            "are symmetric (label switching in a mixture, or a change of sign), select one with an ordered or "
            "positive prior; otherwise use priors to exclude the implausible ones, or report each."
        )
        value, headline = float(len(modes)), "Multimodality: the chains found different modes."
        return Finding("modes", "fail", value, headline, [advice], evidence=evidence, subject=(label,))
    return None


def _cluster_chains(draws: np.ndarray) -> list[np.ndarray]:
    """Return the chain indices of each cluster of `draws` (chain, draw)."""
    q25, median, q75 = np.quantile(draws, [0.25, 0.5, 0.75], axis=1)
    order = np.argsort(median)
    # A chain that changed mode spans the gap, so its interquartile range is capped at twice the median one.
    sds = np.minimum(q75 - q25, 2 * np.median(q75 - q25))[order] / 1.349
    is_gap = np.diff(median[order]) > _MIN_MODE_DISTANCE * (sds[1:] + sds[:-1]) / 2
    clusters = np.split(order, np.flatnonzero(is_gap) + 1)
    # A cluster whose interquartile range covers the median of another, as in a funnel, is not a mode.
    q25, median, q75 = np.transpose([np.quantile(draws[cluster], [0.25, 0.5, 0.75]) for cluster in clusters])
    covered_counts = ((q25[:, None] <= median) & (median <= q75[:, None])).sum(axis=1)
    return list(compress(clusters, covered_counts == 1))


def detect_improper_posterior(fit: Fit) -> Finding | None:
    """Detect a direction in which the posterior density is not integrable. That requires an improper prior."""
    if fit.model is None or all(parameter.prior.proper for parameter in fit.model.parameters.values()):
        return None
    if not (labels := _find_unbounded(fit, select_free_elements(fit), DensityProbe.compute_log_posterior)):
        return None
    is_separation = any(element.label in labels for element in _select_classifier_elements(fit))
    headline = (
        f"Improper posterior: its density does not decay along {format_labels(labels)}, so the estimates are "
        "invalid."
    )
    evidence = f"This is separation: the {_SEPARATION}" if is_separation else "The likelihood sets no bound."
    advice = Advice(
        f"Give {format_labels(labels)} a proper prior, such as a normal one with a plausible scale."
    )
    return Finding("improper", "fail", None, headline, [advice], evidence=evidence, subject=tuple(labels))


def detect_separation(fit: Fit) -> Finding | None:
    if not (labels := tuple(find_separated_labels(fit))):
        return None
    headline = f"Separation: the data set no limit on {format_labels(labels)}."
    evidence = f"The {_SEPARATION}"
    advice = Advice("Only the prior limits the estimate: choose it with care. A narrower one samples better.")
    return Finding("separation", "warn", None, headline, [advice], evidence=evidence, subject=labels)


def find_separated_labels(fit: Fit) -> list[str]:
    """Return the labels of the elements along which the likelihood of a categorical outcome does not decay."""
    if "separated" not in fit.cache:
        elements = _select_classifier_elements(fit)
        fit.cache["separated"] = _find_unbounded(fit, elements, DensityProbe.compute_log_likelihood)
    return fit.cache["separated"]


def _select_classifier_elements(fit: Fit) -> list[Element]:
    """Return the free elements on which the likelihood of a categorical outcome depends.

    It is constant along any other, such as the sd of random effects, and that is not separation.
    """
    observed = fit.model.observed.values() if fit.model else ()
    outcomes = [variable for variable in observed if isinstance(variable.distribution, _CATEGORICAL_FAMILIES)]
    if not outcomes or not (elements := select_free_elements(fit)):
        return []
    origin, axes = _get_origin_and_axes(elements)
    points = np.vstack([origin, origin + _INNER_RADIUS * axes])
    values = DensityProbe(fit, elements).sum_log_likelihoods(outcomes, points)
    is_constant = np.isclose(values[1:], values[0], rtol=1e-12, atol=0).reshape(2, -1).all(axis=0)
    return list(compress(elements, ~is_constant))


def _get_origin_and_axes(elements: list[Element]) -> tuple[np.ndarray, np.ndarray]:
    """Return one draw, and steps of one posterior sd along each element: first positive, then negative."""
    sds = np.diag([np.ptp(np.quantile(element.draws, [0.16, 0.84])) / 2 for element in elements])
    return np.array([element.draws[0, -1] for element in elements]), np.vstack([sds, -sds])


def _find_unbounded(
    fit: Fit, elements: list[Element], log_density: Callable[[DensityProbe, np.ndarray], np.ndarray]
) -> list[str]:
    """Return the labels of `elements` that vary along a ray on which the density decays slower than 1 / distance.

    The rays start at one draw, and follow each element, the draw itself, and the direction of a higher likelihood.
    """
    if not elements:
        return []
    probe, (origin, axes) = DensityProbe(fit, elements), _get_origin_and_axes(elements)

    def is_non_integrable(rays: np.ndarray) -> np.ndarray:
        points = np.vstack([origin, origin + _INNER_RADIUS * rays, origin + _OUTER_RADIUS * rays])
        values = log_density(probe, points)
        inner, outer = values[1:].reshape(2, -1)
        max_decay = 0.9 * np.log(_OUTER_RADIUS / _INNER_RADIUS)
        return rays.any(axis=1) & (inner > values[0] - 20) & (outer > inner - max_decay)

    is_unbounded = axes[is_non_integrable(axes)].any(axis=0)
    if not is_unbounded.any():
        rays = np.vstack([origin, _ascend_likelihood(probe, axes.diagonal())])
        is_unbounded |= is_non_integrable(rays).any()
    return [element.label for element in compress(elements, is_unbounded)]


def _ascend_likelihood(probe: DensityProbe, sds: np.ndarray) -> np.ndarray:
    """Return the posterior mean or, if twice the mean has a higher likelihood, the result of L-BFGS from there.

    Under a proper prior most draws misclassify a few rows, even where some coefficients would classify all.
    """
    mean = np.array([element.draws.mean() for element in probe.elements])
    at_mean, at_double = probe.compute_log_likelihood(np.vstack([mean, 2 * mean]))
    if not (at_double > at_mean and (sds > 0).all()):
        return mean
    from scipy.optimize import minimize

    steps = _DIFFERENCE_STEP * np.vstack([np.zeros(len(sds)), np.eye(len(sds)), -np.eye(len(sds))])

    def compute_loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        values = -probe.compute_log_likelihood((scaled + steps) * sds)
        return values[0], np.subtract(*values[1:].reshape(2, -1)) / (2 * _DIFFERENCE_STEP)

    return minimize(compute_loss, mean / sds, jac=True, method="L-BFGS-B", options={"maxfun": 60}).x * sds


def detect_unbounded_chains(mixing: ConvergenceDiagnostics) -> Finding | None:
    """Detect chains whose medians differ enormously: the only evidence of impropriety in a fit with no model."""
    unmixed = mixing.worst(10, above=FAILING_RHAT)
    elements = [element for element in unmixed if np.ptp(np.median(element.draws, axis=1)) > _MAX_DRIFT]
    if not elements:
        return None
    maximum, labels = float(np.abs(elements[0].draws).max()), tuple(element.label for element in elements)
    headline = f"Improper posterior, probably: the chains of {format_labels(labels)} drift without bound."
    evidence = f"They reach {format_number(maximum)}, as under a flat prior with separation."
    advice = Advice("Check that every parameter has a proper prior.")
    return Finding("improper", "fail", maximum, headline, [advice], evidence=evidence, subject=labels)


def detect_non_identifiability(fit: Fit) -> Finding | None:
    """Detect parameters of which the likelihood identifies only a linear combination.

    The candidates have a large variance inflation. Each is moved 2 sds either way, and the others follow by their
    regression on it. If the likelihood alone sets its variance, the log likelihood's second difference is -4. This
    distinguishes a flat ridge from the correlation of an intercept with the slope of an uncentred predictor.
    """
    elements = select_free_elements(fit)
    if len(elements) < 2 or fit.shape[0] * fit.shape[1] < 10 * len(elements):
        return None
    inflation = compute_variance_inflation(np.corrcoef(_thin_draws(elements, 100 + 3 * len(elements))))
    candidates = np.flatnonzero(inflation > _MIN_VARIANCE_INFLATION)
    if len(candidates) < 2:
        return None
    draws = _thin_draws(elements, 100 * len(elements))
    covariance, mean, probe = np.cov(draws), draws.mean(axis=1), DensityProbe(fit, elements)
    steps = 2 * covariance[candidates] / np.sqrt(covariance[candidates, candidates])[:, None]
    values = probe.compute_log_likelihood(np.vstack([mean, mean + steps, mean - steps]))
    likelihood_fraction = (2 * values[0] - values[1:].reshape(2, -1).sum(axis=0)) / 4
    is_flat = np.abs(likelihood_fraction) < _MIN_LIKELIHOOD_FRACTION
    if is_flat.sum() < 2:
        return None
    labels = tuple(elements[index].label for index in candidates[is_flat])
    log_prior = probe.compute_log_prior(np.vstack([mean, mean + _OUTER_RADIUS * steps[is_flat]]))
    if (log_prior[1:] > log_prior[0] - 1).any():
        headline = (
            f"Improper posterior: {format_labels(labels)} are not identified, and their priors are flat."
        )
        evidence = "The data determine only a combination of them, so the estimates are invalid."
        advice = Advice("Drop the redundant terms, or give them proper priors.")
        return Finding("improper", "fail", None, headline, [advice], evidence=evidence, subject=labels)
    value = float(inflation[candidates[is_flat]].max())
    headline = f"Non-identifiability: the data determine only a combination of {format_labels(labels)}."
    evidence = f"The priors determine the rest. The variance inflation factor reaches {format_number(value)}."
    advice = Advice("Drop or combine the redundant terms, or interpret only their combination.")
    return Finding("identifiability", "warn", value, headline, [advice], evidence=evidence, subject=labels)


def _thin_draws(elements: list[Element], max_count: int) -> np.ndarray:
    """Return an array (element, draw) of at most `max_count` draws."""
    indices = select_evenly(elements[0].draws.size, max_count)
    return np.array([element.draws.flat[indices] for element in elements])


def detect_high_correlation(mixing: ConvergenceDiagnostics) -> Finding | None:
    """Detect a pair with a within-chain rank correlation near -1 or 1, as on a curved ridge such as a * b."""
    fit, model = mixing.fit, mixing.fit.model
    names = get_parameter_names(fit)
    if model:  # random effects are correlated with their mean in any hierarchy
        top_level = [model.parameters[name] for name in model.metadata.top_level_names]
        names = [name for name in names if get_parameter(model, name) in top_level]
    unmixed = [element for element in mixing.worst(20) if element.name in names]
    elements = list(dict.fromkeys(unmixed + select_elements(fit, names, 20)))
    if len(elements) < 2 or fit.shape[1] < 20:
        return None
    chains = np.stack([element.draws[:16, select_evenly(fit.shape[1], 250)] for element in elements], axis=1)
    correlations = np.triu(np.median([compute_rank_correlations(chain) for chain in chains], axis=0), 1)
    if model is None:  # a perfect correlation is then more probably that of a derived quantity
        correlations[np.abs(correlations) > 1 - 1e-9] = 0
    for parameter in {element.parameter for element in elements}:
        if model and parameter and _is_jointly_transformed(model, parameter.name):
            is_member = [element.parameter is parameter for element in elements]
            correlations[np.ix_(is_member, is_member)] = 0
    pair = np.unravel_index(np.abs(correlations).argmax(), correlations.shape)
    value, labels = float(correlations[pair]), tuple(elements[index].label for index in pair)
    if abs(value) < _MIN_RIDGE_CORRELATION:
        return None
    headline = f"Weak identifiability: {format_labels(labels)} are highly correlated in the posterior."
    evidence = f"Their rank correlation is {value:.3f}."
    advice = Advice("Centre the predictors, reparameterise by their combination, or tighten a prior.")
    return Finding("identifiability", "warn", value, headline, [advice], evidence=evidence, subject=labels)


def _is_jointly_transformed(model: Model, name: str) -> bool:
    """Return whether the sampler's coordinates lack the correlations among the elements of the parameter `name`.

    A simplex or a correlation matrix is constrained. A formula's coefficients are sampled with the predictors
    centred, and `detect_non_identifiability` finds any that are redundant.
    """
    parameter = model.parameters[name]
    free_size = math.prod(parameter.prior.support.get_free_shape(parameter.shape))
    return free_size < parameter.node.size or model.metadata.parameters[name].role is Role.COEFFICIENTS
