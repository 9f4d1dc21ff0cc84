"""Warm-started refits for the checks."""

from dataclasses import asdict, dataclass

import numpy as np

from bayesvet.compiler.ir import LANES
from bayesvet.fits.fit import Fit
from bayesvet.fits.record import Run
from bayesvet.fits.state import State
from bayesvet.inference.initialisation import spawn_generators
from bayesvet.inference.mcmc.nuts import MAX_TREE_DEPTH, TARGET_ACCEPT, Options
from bayesvet.inference.mcmc.sampler import Sampler
from bayesvet.inference.methods import METHODS
from bayesvet.models.evaluation import flatten_points
from bayesvet.models.model import Model
from bayesvet.posterior.posterior import Posterior
from bayesvet.results.finding import Finding
from bayesvet.results.remedy import Advice
from bayesvet.runtime.threads import one_blas_thread
from bayesvet.stats.convergence import compute_convergence
from bayesvet.stats.row_blocks import select_evenly

DEFAULT_DRAW_COUNT = 250  # in each of eight chains
MAX_DOUBLINGS, _REFIT_METHOD = 3, "nuts"
MAX_RHAT, MIN_ESS, MAX_DIVERGENT_FRACTION = 1.05, 100, 0.01
_WARM_START_DRAW_COUNT = 32
_MAX_SQUARED_GRADIENT = 30  # a whitened gradient has a mean square near 1 in the typical set


@dataclass(frozen=True)
class WarmStart:
    """The part of a fit that refits need. Pass it to tasks instead of the fit, as it is cheap to serialise.

    `draws` are a few of the fit's, as (1, draw, ...). `state` is None unless the method supports warm starts.
    """

    draws: dict[str, np.ndarray]
    layout: tuple[object, ...] = ()
    state: State | None = None
    target_accept: float = TARGET_ACCEPT
    max_tree_depth: int = MAX_TREE_DEPTH
    recentre: bool = True

    @classmethod
    def from_fit(cls, fit: Fit | WarmStart) -> WarmStart:
        if isinstance(fit, WarmStart):
            return fit
        indices = np.unravel_index(
            select_evenly(fit.shape[0] * fit.shape[1], _WARM_START_DRAW_COUNT), fit.shape
        )
        derived = fit.model.derived if fit.model else {}
        draws = {name: values[indices][None] for name, values in fit.draws.items() if name not in derived}
        run, method = fit.run, METHODS.get(fit.run.method)
        if fit.model is None or not (method and method.supports_warm_start and isinstance(fit.state, State)):
            return cls(draws)
        tuned, options = (run.tuned, run.options) if run.method == _REFIT_METHOD else ({}, {})
        target = tuned.get("target_accept", TARGET_ACCEPT)
        depth = max(options.get("max_tree_depth", 0), MAX_TREE_DEPTH)
        return cls(draws, _get_layout(fit.model), fit.state, target, depth, run.options.get("recentre", True))


def _get_layout(model: Model) -> tuple[object, ...]:
    """Return a key that is equal for models whose positions have the same coordinates."""
    return tuple((p.name, p.shape, type(p.prior.support).__name__) for p in model.parameters.values())


def refit_model(
    fit: Fit | WarmStart,
    model: Model,
    seed: int,
    *,
    draws: int = DEFAULT_DRAW_COUNT,
    max_doublings: int = MAX_DOUBLINGS,
) -> Fit:
    """Fit `model`, a variant of the model of `fit`, by eight NUTS chains of `draws` draws.

    The chains start with the positions, metric and centring of `fit`. If it has none, they are invalid for `model`,
    or the chains do not converge, warm-up is repeated from its draws. An unconverged run is doubled in length, at
    most `max_doublings` times. `has_converged` reads the result from `run.findings`.
    """
    start = WarmStart.from_fit(fit)
    options = Options(LANES, draws, max_tree_depth=start.max_tree_depth, recentre=start.recentre)

    def build_sampler(state: State | None, initial_draws: Fit | None) -> Sampler:
        sampler = Sampler(model, options, Run(_REFIT_METHOD, seed, asdict(options)), state, initial_draws)
        sampler.transition.target_accept = start.target_accept  # as an option, it could not be raised
        return sampler

    with one_blas_thread:
        if (state := _build_warm_state(start, model, seed)) is not None:
            sampler = build_sampler(state, None)
            is_valid = _is_warm_start_valid(sampler.posterior, state)
            if is_valid and has_converged(result := _sample_until_converged(sampler, max_doublings)):
                return result
        return _sample_until_converged(build_sampler(None, _build_cold_start(start, model)), max_doublings)


def has_converged(fit: Fit) -> bool:
    """Return whether a refit passed its diagnostics."""
    return all(finding.level != "fail" for finding in fit.run.findings)


def _build_warm_state(start: WarmStart, model: Model, seed: int) -> State | None:
    if start.state is None or start.layout != _get_layout(model):
        return None
    parent = start.state
    rng, generator = spawn_generators([seed, 1], 2)
    lanes = rng.choice(len(parent.positions), LANES, replace=False)
    positions, step_sizes = parent.positions[lanes], parent.step_sizes[lanes]
    return State(positions, parent.centring.copy(), parent.metric, step_sizes, [generator])


def _is_warm_start_valid(posterior: Posterior, state: State) -> bool:
    """Return whether `state` is near the typical set of `posterior`, with a metric of about the right scale."""
    if (posterior.size, posterior.centring_size) != (state.positions.shape[1], len(state.centring)):
        return False
    lp, gradients = posterior.value_and_gradient(state.positions, state.centring)
    with np.errstate(all="ignore"):
        mean_square = np.mean(state.metric.to_whitened_gradient(gradients) ** 2)
    return bool(np.isfinite(lp).all() and mean_square < _MAX_SQUARED_GRADIENT)


def _build_cold_start(start: WarmStart, model: Model) -> Fit | None:
    """Return the stored draws as a fit, or None unless they hold every parameter of `model`."""
    required = model.split_named_elements({name: np.empty(p.shape) for name, p in model.parameters.items()})
    if all(name in start.draws and start.draws[name].shape[2:] == v.shape for name, v in required.items()):
        return Fit(start.draws)
    return None


def _sample_until_converged(sampler: Sampler, max_doublings: int) -> Fit:
    fit = sampler.sample_posterior()
    rhat, ess = _measure_worst_mixing(fit, sampler.posterior.marginalised_names)
    for _ in range(max_doublings):
        if rhat < (1 + MAX_RHAT) / 2 and ess >= 2 * MIN_ESS:
            break
        fit = sampler.extend_fit(fit, fit.shape[1])
        rhat, ess = _measure_worst_mixing(fit, sampler.posterior.marginalised_names)
    divergent_fraction = float(np.mean(fit.stats["diverging"]))
    evidence = (
        f"The largest R-hat is {rhat:.3f}, the smallest effective sample size is {ess:,.0f}, "
        f"and {divergent_fraction:.1%} of the draws diverged."
    )
    if rhat < MAX_RHAT and ess >= MIN_ESS and divergent_fraction <= MAX_DIVERGENT_FRACTION:
        finding = Finding("refit", "ok", rhat, "The refit converged.", evidence=evidence)
    else:
        advice = Advice("Fit this variant of the model by itself, and diagnose it.")
        finding = Finding(
            "refit", "fail", rhat, "Non-convergence: a refit failed.", [advice], evidence=evidence
        )
    fit.run.findings = [finding]
    return fit


def _measure_worst_mixing(fit: Fit, marginalised_names: list[str]) -> tuple[float, float]:
    """Return the largest R-hat and the smallest bulk ESS of the sampled parameters and the log density."""
    sampled = [draws for name, draws in fit.parameter_draws.items() if name not in marginalised_names]
    count = fit.shape[0] * fit.shape[1]
    values = flatten_points([*sampled, fit.stats["lp"].ravel()], count)
    diagnostics = compute_convergence(values.reshape(*fit.shape, -1))
    if np.isnan(diagnostics.rhat).all():
        return np.inf, 0.0
    return float(np.nanmax(diagnostics.rhat)), float(np.fmin.reduce(diagnostics.ess_bulk))
