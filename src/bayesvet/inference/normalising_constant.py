"""The normalising constant of a fit's posterior, and the conditions on the priors under which it is defined."""

import math

import numpy as np

from bayesvet.errors import ModelError
from bayesvet.fits.fit import Fit
from bayesvet.models.metadata import get_display_name
from bayesvet.models.model import Model
from bayesvet.posterior.posterior import Posterior
from bayesvet.runtime.threads import one_blas_thread
from bayesvet.stats.bridge import Evidence, run_bridge_sampling

_MAX_CENTRING_DRAWS = 2000


def require_normalised_priors(model: Model, purpose: str) -> None:
    """Raise a `ModelError` that names the prior, unless the joint prior is a probability distribution."""
    for parameter in model.parameters.values():
        # The joint prior comes last: it may lack a constant that those of its elements have.
        priors = [
            *model.metadata.get_element_priors(parameter.name).items(),
            (parameter.name, parameter.prior),
        ]
        for name, prior in ((get_display_name(name), prior) for name, prior in priors):
            if not prior.proper:
                raise ModelError(
                    f"`{name}` has an improper prior, whose constant is arbitrary, so {purpose} would be arbitrary "
                    "too. Give it a proper prior: for a flat one between bounds, bv.Uniform."
                )
            if not prior.normalised:
                raise ModelError(
                    f"The prior of `{name}`, {prior!r}, lacks its normalising constant, which {purpose} needs. Use "
                    "one that has it; bv.Ordered has it if all elements share one distribution."
                )
    for factor in model.factors.values():
        if factor.is_prior:
            raise ModelError(
                f"With the factor `{factor.name}` the prior need not integrate to 1, as {purpose} requires. "
                "Write it as the distribution of a parameter."
            )


def unconstrain_draws(
    fit: Fit, model: Model, marginalise: bool = False
) -> tuple[Posterior, np.ndarray, np.ndarray]:
    """Return the posterior, the centring in which it is most nearly normal, and the draws (draw, dimension) in it.

    The centring is estimated from the first half of the draws, so it also suits a fit from another sampler.
    """
    posterior = Posterior(model, marginalise=marginalise)
    centring = np.zeros(posterior.centring_size)
    positions = posterior.unconstrain(fit.parameter_draws, centring)
    if centring.size:
        sample = slice(0, len(positions) // 2, math.ceil(len(positions) / (2 * _MAX_CENTRING_DRAWS)))
        centring, positions = posterior.recentre_positions(positions, centring, sample)
    return posterior, centring, positions


def estimate_log_normaliser(fit: Fit, seed: int | None) -> Evidence:
    """Estimate the log of the integral of prior times likelihood, weighted and tempered, by bridge sampling."""
    posterior, centring, positions = unconstrain_draws(
        fit, fit.require_model("The evidence"), marginalise=True
    )
    with one_blas_thread:
        return run_bridge_sampling(
            positions.reshape(*fit.shape, -1),
            lambda points: posterior.value_and_gradient(points, centring)[0],
            seed=seed,
        )
