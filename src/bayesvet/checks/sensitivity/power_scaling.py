"""Power-scaling of a fit: by importance sampling where it is reliable, and otherwise by refits.

Kallioinen, Paananen, Bürkner and Vehtari (2023), Statistics and Computing 34, 57.
"""

import copy
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import batched

import numpy as np

from bayesvet.checks.diagnostics.convergence import has_failed_chains
from bayesvet.checks.sensitivity.log_components import LogComponents, Prior
from bayesvet.errors import InferenceError
from bayesvet.fits.fit import Fit
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.inference.refit import WarmStart, has_converged, refit_model
from bayesvet.models.evaluation import flatten_points
from bayesvet.models.model import Model
from bayesvet.models.variables import Factor
from bayesvet.runtime.tasks import run_tasks, spawn_task_seeds
from bayesvet.stats.convergence import ess
from bayesvet.stats.power_scaling import compute_cjs, compute_power_scaling, compute_power_weights
from bayesvet.stats.psis import get_k_threshold

POWER_STEP = 0.01
# Refits use this power and its reciprocal, since their Monte Carlo error would exceed the effect of `POWER_STEP`.
REFIT_POWER = 1.5
REFIT_DRAW_COUNT = 1000  # in each of eight chains
_MIN_RELATIVE_ESS = 0.1  # of importance weights

type Component = Sequence[Prior] | None  # some priors, or None for the likelihood


@dataclass(frozen=True)
class ScalingResult:
    """`sensitivity` (quantity, component), and for each component whether it is flat, or its weights have failed.

    The sensitivity to a failed component comes from refits, and is NaN if none converged.
    """

    sensitivity: np.ndarray
    is_flat: np.ndarray
    has_failed: np.ndarray


@dataclass(frozen=True)
class PowerScaler:
    """Raises `components` of the posterior of `fit` to powers, and measures the effect on the variables `names`.

    If the quantities are not variables of `fit`, `derive` maps it, or a refit, to a fit that has them.
    """

    fit: Fit
    components: LogComponents
    names: list[str]
    seed: int | None
    derive: Callable[[Fit], Fit] | None = None

    def stack_quantities(self, fit: Fit) -> np.ndarray:
        """Return the variables `names` of `fit` as one array (chain, draw, quantity)."""
        draw_count, source = math.prod(fit.shape), self.derive(fit) if self.derive else fit
        # An effect that a refit cannot give is unknown there.
        variables = (source[name] if name in source else np.full(fit.shape, np.nan) for name in self.names)
        columns = [values.reshape(draw_count, -1) for values in variables]
        return flatten_points(columns, draw_count).reshape(*fit.shape, -1)

    def sum_log_density(self, component: Component) -> np.ndarray:
        """Return the log density of `component` as (chain, draw)."""
        if component is None:
            return self.components.likelihood.reshape(self.fit.shape)
        terms = [prior.log_density.sum(axis=1) for prior in component]
        return sum(terms, np.zeros(math.prod(self.fit.shape))).reshape(self.fit.shape)

    def compute_sensitivity(
        self, components: Sequence[Component], executor: Executor | None = None, progress: bool | None = None
    ) -> ScalingResult:
        log_densities = np.stack([self.sum_log_density(component) for component in components], axis=-1)
        quantities = self.stack_quantities(self.fit)
        sensitivity, pareto_k, is_flat = compute_power_scaling(quantities, log_densities, POWER_STEP)
        # Weights within a factor of two of each other are reliable, whatever the shape of their tail.
        is_uneven = POWER_STEP * np.ptp(log_densities, axis=(0, 1)) > math.log(2)
        has_failed = is_uneven & (pareto_k > get_k_threshold(math.prod(self.fit.shape)))
        sensitivity[:, has_failed] = np.nan
        if has_failed.any() and self.fit.model is not None and not has_failed_chains(self.fit):
            indices, powers = np.flatnonzero(has_failed).tolist(), (1 / REFIT_POWER, REFIT_POWER)
            models = [self._scale_model(components[index], power) for index in indices for power in powers]
            refits = refit_models(self.fit, models, self.seed, executor, progress)
            for index, pair in zip(indices, batched(refits, len(powers), strict=True), strict=True):
                if distances := [
                    _estimate_cjs(quantities, self.stack_quantities(fit)) for fit in pair if fit
                ]:
                    sensitivity[:, index] = np.mean(distances, axis=0) / math.log2(REFIT_POWER)
        return ScalingResult(sensitivity, is_flat, has_failed)

    def compute_moments(self, component: Component, alpha: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and standard deviation of each quantity, with `component` raised to `alpha`."""
        log_weights, pareto_k = compute_power_weights(self.sum_log_density(component), alpha)
        fit, weights = self.fit, np.exp(log_weights).ravel()
        if (
            pareto_k > get_k_threshold(weights.size)
            or 1 / (weights @ weights) < _MIN_RELATIVE_ESS * weights.size
        ):
            fit.require_model(f"Importance sampling is unreliable at the power {alpha:g}. Refitting")
            (refitted,) = refit_models(fit, [self._scale_model(component, alpha)], self.seed)
            if refitted is None:
                raise InferenceError(
                    f"With the power {alpha:g} the refit did not converge, perhaps because the posterior is "
                    "then improper. Try a power nearer to 1."
                )
            fit, weights = refitted, np.full(math.prod(refitted.shape), 1 / math.prod(refitted.shape))
        values = self.stack_quantities(fit).reshape(weights.size, -1)
        mean = weights @ values
        return mean, np.sqrt(weights @ (values - mean) ** 2)

    def _scale_model(self, component: Component, alpha: float) -> Model:
        model = self.fit.require_model("Refitting")
        if component is None:
            return copy.replace(model, temper=model.temper * alpha)
        factors = [
            Factor(f"power of {prior.name}", (alpha - 1) * reduce_sum(prior.graph), is_prior=True)
            for prior in component
            if prior.graph is not None
        ]
        return copy.replace(model, factors=model.factors | {factor.name: factor for factor in factors})


def refit_models(
    fit: Fit,
    models: Sequence[Model],
    seed: int | None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> list[Fit | None]:
    """Return `refit_until_converged` of each of `models`, warm-started from `fit`."""
    start, tasks = WarmStart.from_fit(fit), zip(models, spawn_task_seeds(seed, len(models)), strict=True)
    return run_tasks(
        lambda task: refit_until_converged(start, *task), tasks, executor=executor, progress=progress
    )


def refit_until_converged(start: WarmStart, model: Model, seed: int) -> Fit | None:
    """Return a refit that is long enough to compare with a fit, or None if it could not start or did not converge."""
    try:
        result = refit_model(start, model, seed, draws=REFIT_DRAW_COUNT, max_doublings=2)
    except InferenceError:
        return None
    return result if has_converged(result) else None


def _estimate_cjs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the CJS of two samples, less the bias of its square, which is (1/ESS1 + 1/ESS2) / (8 log 2)."""
    bias = np.nan_to_num(1 / ess(first) + 1 / ess(second)) / (8 * math.log(2))
    return np.sqrt(np.maximum(compute_cjs(first, second) ** 2 - bias, 0))
