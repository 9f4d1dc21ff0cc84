"""Finds the quantities that only their priors determine.

The prior sensitivity does not reveal them: it is 0.086 under a normal prior, as under one that merely shrinks, and 0
under a uniform prior.
"""

import math

import numpy as np
import pandas as pd

from bayesvet.checks.sensitivity.identifiability import find_unidentified
from bayesvet.checks.sensitivity.log_components import Prior, standardise_columns
from bayesvet.checks.sensitivity.power_scaling import PowerScaler
from bayesvet.fits.fit import Fit
from bayesvet.models.metadata import CURVE_PREFIX, get_display_name
from bayesvet.models.roles import Role
from bayesvet.stats.power_scaling import SENSITIVITY_THRESHOLD

# Fractions of a quantity's posterior precision.
_PRIOR_ONLY_FRACTION = 0.85  # from the prior
_SHRINKAGE_FRACTION = 0.25  # from the prior
_IDENTIFIED_FRACTION = 0.75  # from the likelihood
# That of a normal posterior with 15% of its precision from the likelihood.
_MIN_LIKELIHOOD_SENSITIVITY = 0.013
_MIN_KURTOSIS = 2.6


def find_prior_only(scaler: PowerScaler, table: pd.DataFrame) -> tuple[list[str], list[str]]:
    """Return the labels that only priors determine, and those that a fit without its model leaves undecided.

    `table` has the sensitivities. A quantity is prior-only if the priors supply nearly all its precision; if, in a
    model without random effects, it is insensitive to the likelihood; or if it is non-identifiable.
    """
    fit, components = scaler.fit, scaler.components
    is_sensitive = table["prior"].to_numpy() >= SENSITIVITY_THRESHOLD
    is_top_level = table.index.isin(_get_labels(fit, components.priors))
    draws = scaler.stack_quantities(fit).reshape(math.prod(fit.shape), -1)
    is_candidate = (
        (is_sensitive | is_top_level)
        & (np.ptp(draws, axis=0) > 0)
        & ~table.index.isin(_list_shrunk_labels(fit))
    )
    table, draws = table[is_candidate], draws[:, is_candidate]
    labels, is_sensitive, is_top_level = table.index, is_sensitive[is_candidate], is_top_level[is_candidate]
    prior_fraction, prior_se = _estimate_precision_fractions(draws, scaler.sum_log_density(components.priors))
    data_fraction, data_se = _estimate_precision_fractions(draws, components.likelihood)

    is_prior_only = is_sensitive & (prior_fraction >= np.maximum(_PRIOR_ONLY_FRACTION, 0.5 + 3 * prior_se))
    # Another sampler may store the priors of the top-level parameters alone.
    has_all_priors = (
        fit.model or fit.top_level_names or set(fit.names) <= set(fit.groups.get("log_prior", ()))
    )
    if has_no_effects := bool(has_all_priors) and not components.unscaled and not components.unclassified:
        is_prior_only |= is_top_level & (table["likelihood"].to_numpy() < _MIN_LIKELIHOOD_SENSITIVITY)
    is_undecided = is_top_level & ~is_prior_only & (data_fraction - 2 * data_se < _IDENTIFIED_FRACTION)
    if fit.model is None:
        flat_priors = [prior for prior in components.priors if not np.ptp(prior.log_density, axis=0).all()]
        is_flat = labels.isin(_get_labels(fit, flat_priors))
        lacks_data = has_no_effects & (data_fraction + 2 * data_se < 0.5)
        # Draws that fill the bounds of a nearly flat prior have a kurtosis near the uniform's 1.8.
        fills_bounds = (standardise_columns(draws) ** 4).mean(axis=0) < _MIN_KURTOSIS
        is_undecided &= is_flat | fills_bounds | lacks_data | (prior_fraction >= _SHRINKAGE_FRACTION)
        return list(labels[is_prior_only]), list(labels[is_undecided])
    if is_undecided.any():
        scaled = {prior.name for prior in components.priors}
        names = [name for name in fit.model.metadata.top_level_names if get_display_name(name) in scaled]
        is_prior_only |= is_undecided & labels.isin(find_unidentified(fit, fit.model, names))
    return list(labels[is_prior_only]), []


def _list_shrunk_labels(fit: Fit) -> list[str]:
    """Return the labels of curves and of slopes with a shrinkage prior, whose hyperpriors are meant to limit them."""
    names = [name for name in fit.draws if name.startswith(CURVE_PREFIX)]
    for name, entry in fit.model.metadata.parameters.items() if fit.model else ():
        if fit.model and entry.role is Role.COEFFICIENTS and not entry.is_top_level:
            names += fit.model.parameters[name].names
    return [label for name in names for label in fit.labels(name)]


def _estimate_precision_fractions(
    draws: np.ndarray, log_density: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fraction of each quantity's posterior precision that a component supplies, and its standard error.

    It is -d log variance / d log power = -Cov(u^2, `log_density`), where u is `draws` (S, Q) standardised. In a
    normal posterior the fractions of prior and likelihood sum to 1. The error treats the draws as independent.
    """
    products = (1 - standardise_columns(draws) ** 2) * (log_density - log_density.mean()).reshape(-1, 1)
    return products.mean(axis=0), products.std(axis=0) / math.sqrt(len(products))


def _get_labels(fit: Fit, priors: list[Prior]) -> list[str]:
    """Return the labels of the elements that `priors` govern, if `fit` reports them."""
    names = [name for prior in priors for name in prior.names or [prior.name] if name in fit]
    return [label for name in names for label in fit.labels(name)]
