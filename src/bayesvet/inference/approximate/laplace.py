"""Laplace's approximation: a normal at the mode of the unconstrained posterior, with covariance (-Hessian)^-1.

The random effects of a hierarchy are marginalised first, and the mode is that of the other parameters.
"""

import numpy as np

from bayesvet.errors import InferenceError, LimitError
from bayesvet.fits.record import Run
from bayesvet.inference.approximate import modes
from bayesvet.inference.approximate.approximation import ApproximationOptions
from bayesvet.inference.approximate.gaussians import Gaussian, get_hierarchy_indices
from bayesvet.inference.approximate.modes import ConditionalDensity, MarginalDensity, fit_normal_at_mode
from bayesvet.inference.approximate.variational import ElboOptimiser
from bayesvet.inference.density import Density
from bayesvet.inference.hessian import Hessian
from bayesvet.posterior.posterior import Posterior
from bayesvet.results.remedy import Advice, SetOption

MAX_DIMENSION = 1000
_MAX_FULL_RANK_START_SIZE = 30  # dimensions
_MODE_TOLERANCE = 1e-3  # standard deviations from the mode, before a final full step


class Options(ApproximationOptions):
    def validate_size(self, posterior: Posterior) -> None:
        if posterior.size > MAX_DIMENSION:
            raise LimitError(
                f"Laplace's approximation is limited to {MAX_DIMENSION:,} dimensions, and `{posterior.model.name}` "
                f"has {posterior.size:,}.",
                SetOption("method", ("advi", "nuts")),
            )

    def fit_gaussian(self, optimiser: ElboOptimiser, run: Run) -> Gaussian:
        density, size = optimiser.full_density, optimiser.posterior.size
        # A coarse variational fit selects the centring, and starts in the typical set rather than at a singularity.
        q = _fit_laplace(density, optimiser.find_initial(full_rank=size <= _MAX_FULL_RANK_START_SIZE))
        log_ratio = density.evaluate_log_density(q.mean[None]) - q.log_density(np.zeros((1, size)))
        run.tuned["log_evidence"] = float(log_ratio[0])
        run.notes.append("The draws come from a Laplace approximation, and may understate variance.")
        return q


def _fit_laplace(density: Density, start: Gaussian) -> Gaussian:
    posterior, hessian = density.posterior, Hessian(density)
    indices, hierarchies = np.arange(posterior.size), get_hierarchy_indices(posterior)
    target: ConditionalDensity | MarginalDensity = ConditionalDensity(density, hessian, start.mean, indices)
    if hierarchies:
        target = MarginalDensity(density, hessian, start, np.concatenate(hierarchies))
        indices = target.outer
    try:
        q = fit_normal_at_mode(target, Gaussian(start.mean[indices], start.sd[indices]), _MODE_TOLERANCE)
        modes.validate_mode(target, q)
        return target.build_joint(q) if isinstance(target, MarginalDensity) else q
    except modes.NoModeError as error:
        loadings = np.zeros(posterior.size)
        loadings[indices if len(error.direction) == len(indices) else slice(None)] = np.abs(error.direction)
        raise _build_no_mode_error(posterior, error.reason, np.nan_to_num(loadings)) from None


def _build_no_mode_error(posterior: Posterior, reason: str, loadings: np.ndarray) -> InferenceError:
    """Return an error that names the parameters with the largest `loadings`."""
    is_large = loadings >= 0.5 * loadings.max()
    names = [f"`{name}`" for name, indices in posterior.indices.items() if is_large[indices].any()]
    return InferenceError(
        f"Laplace's approximation does not exist for `{posterior.model.name}`: "
        f"{reason.format(' and '.join(names[:4]))}.",
        Advice("Under separation or collinearity, give the unidentified parameters a proper prior."),
        SetOption("method", ("advi", "nuts"), condition="otherwise"),
    )
