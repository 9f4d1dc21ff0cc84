"""An MCMC run of any transition: warm-up, sampling, restarts after divergences, and extension."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from bayesvet.errors import InferenceError, OptionError
from bayesvet.fits.fit import Fit
from bayesvet.fits.record import Run
from bayesvet.fits.state import State
from bayesvet.inference.collector import DrawCollector
from bayesvet.inference.initialisation import build_initial_state
from bayesvet.inference.mcmc import stopping
from bayesvet.inference.mcmc.adaptation.warmup import Warmup
from bayesvet.inference.mcmc.transition import Adaptation, Transition
from bayesvet.inference.methods import MethodOptions
from bayesvet.models.model import Model
from bayesvet.posterior.posterior import Posterior
from bayesvet.runtime.progress import Progress
from bayesvet.validation import validate_integer

RESTART_TARGETS = (0.9, 0.95, 0.99)  # the target acceptance rates after divergences
_MAX_DIVERGENCE_RATE = 1 / 4000  # in a costly run
_MAX_WINDOW_ELEMENTS, _MAX_WINDOW_LENGTH = 2**21, 4096
_MIN_WINDOW_COST, _MAX_WINDOW_COST = 8e6, 4e9  # operations; the maximum bounds the work lost to an interrupt


@dataclass(frozen=True)
class McmcOptions(MethodOptions):
    """The options of every MCMC method. None means that the sampler chooses the value."""

    chains: int = 16
    draws: int | None = None
    warmup: int | None = None
    target_accept: float | None = None
    metric: str = "auto"
    recentre: bool = True
    can_marginalise: ClassVar[bool] = True  # whether `recentre` also marginalises normal effects

    def __post_init__(self) -> None:
        validate_integer("chains", self.chains, 1, 1024)
        if self.draws is not None:
            validate_integer("draws", self.draws, 1, 10**8)
        if self.warmup is not None:
            validate_integer("warmup", self.warmup, 0, 10**6)
        if (rate := self.target_accept) is not None and not (isinstance(rate, float) and 0 < rate < 1):
            raise OptionError(f"`target_accept` is {rate!r}, but must lie between 0 and 1.")
        if self.metric not in ("auto", "diagonal", "dense", "low_rank"):
            raise OptionError(f"`metric` is {self.metric!r}; use 'auto', 'diagonal', 'dense' or 'low_rank'.")

    @abstractmethod
    def build_transition(self, posterior: Posterior, state: State) -> Transition: ...

    def fit_model(self, model: Model, run: Run, start: Fit | None, progress: bool | None) -> Fit:
        return Sampler(model, self, run, start=start, progress=progress).sample_posterior()


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a fit. `fit` holds the draws made after warm-up, marked incomplete, or is None."""

    def __init__(self, message: str, fit: Fit | None) -> None:
        super().__init__(message)
        self.fit = fit


class Sampler:
    """Runs the transition of `options` on `model`, and records its tuning in `run`.

    The chains continue from `state`, which is modified, or start at draws of the fit `start`. Given both, the
    state is used only if its positions are the last draws of `start`.
    """

    def __init__(
        self,
        model: Model,
        options: McmcOptions,
        run: Run,
        state: State | None = None,
        start: Fit | None = None,
        progress: bool | None = False,
    ) -> None:
        self.options, self.run, self._progress = options, run, Progress(progress)
        is_extension = (
            "metric" in run.tuned
        )  # which keeps the coordinates of its fit, and the meaning of `lp`
        marginalise = (
            not run.tuned.keys().isdisjoint(["marginalised", "sum_to_zero"])
            if is_extension
            else options.recentre and options.can_marginalise
        )
        self.posterior = posterior = Posterior(model, options.recentre, marginalise)
        if not posterior.size:
            raise InferenceError(f"Every parameter of `{model.name}` is empty: there is nothing to sample.")
        draw_count = options.draws or stopping.count_min_draws(options.chains)
        self.collector = DrawCollector(posterior, options.chains, draw_count)
        if state is not None and start is not None and not _is_state_at_last_draws(start, posterior, state):
            state = None
        self._needs_burn_in = state is None
        if state is None:
            draws = None if start is None else model.join_named_elements(start.draws)
            state = build_initial_state(posterior, options.chains, run.seed or 0, draws)
        self.transition = options.build_transition(posterior, state)

    def sample_posterior(self) -> Fit:
        return self._run_interruptibly(self._warm_up_and_sample)

    def extend_fit(self, fit: Fit, draw_count: int) -> Fit:
        """Return `fit`, which these chains made, with `draw_count` more draws in each chain."""
        self.run, old_count = replace(copy.deepcopy(fit.run), complete=True), fit.shape[1]
        self.collector.restore_fit(fit, old_count + draw_count)

        def resume_sampling() -> None:
            transition = self.transition
            if self._needs_burn_in:
                transition.target_accept = fit.run.tuned.get("target_accept", transition.target_accept)
                Warmup(transition, None, self.options.metric).run_stages()
                self.run.notes.append(f"The chains warmed up again after draw {old_count:,}.")
                self._needs_burn_in = False
            self._sample_until(old_count + draw_count)

        return self._run_interruptibly(resume_sampling)

    def _run_interruptibly(self, task: Callable[[], None]) -> Fit:
        initial_target = self.transition.target_accept
        try:
            with self._progress:
                task()
                self.collector.draw_effects(self.transition.state)
        except KeyboardInterrupt:
            if not self.collector.count:
                raise Interrupted("Interrupted before any draw was kept.", None) from None
            message = f"Interrupted after {self.collector.count:,} draws in each chain"
            self.run.complete, self.collector.convergence = False, {}
            self.run.notes.append(f"{message}.")
            hint = "catch bv.Interrupted, or call bv.recover(), to get them"
            raise Interrupted(f"{message}; {hint}.", self._build_fit(initial_target)) from None
        return self._build_fit(initial_target)

    def _warm_up_and_sample(self) -> None:
        options, transition, collector, bar = self.options, self.transition, self.collector, self._progress
        warmup = Warmup(transition, options.warmup, options.metric)
        transition.on_progress = lambda n: bar.update("Warming up", warmup.iteration_count + n, warmup.length)
        warmup.run_stages(self._needs_burn_in)
        self.run.tuned |= {"warmup": warmup.iteration_count, "restarted_chains": warmup.restart_count}

        draw_count = options.draws or stopping.choose_initial_draw_count(transition, collector)
        may_restart = transition.can_diverge and options.target_accept is None and options.warmup is None
        targets = list(RESTART_TARGETS) if may_restart else []
        while not self._sample_until_converged(draw_count, may_restart=bool(targets)):
            if len(targets) == len(RESTART_TARGETS) and collector.divergence_rate > 4 * _MAX_DIVERGENCE_RATE:
                del targets[0]
            # The rejection rate is proportional to the squared step size. The draws so far count as warm-up.
            target = max(targets.pop(0), transition.target_accept)
            self.run.tuned["warmup"] += collector.count * collector.thinning
            collector.clear()
            transition.state.step_sizes *= math.sqrt((1 - target) / (1 - transition.target_accept))
            transition.target_accept = target

    def _sample_until_converged(self, min_draw_count: int, may_restart: bool) -> bool:
        """Sample at least `min_draw_count` draws. Return False if `may_restart` and divergences require a restart."""
        transition, collector = self.transition, self.collector
        if not self._sample_until(min_draw_count, stop_at_divergence=may_restart):
            return False
        if self.options.draws is None:
            for draw_count in stopping.generate_draw_counts(transition, collector, self.run.notes):
                self._sample_until(draw_count)
                is_costly = transition.gradient_count * transition.step_cost > 10 * stopping.CHEAP_RUN_COST
                if may_restart and collector.divergence_rate > (_MAX_DIVERGENCE_RATE if is_costly else 0):
                    return False
        return True

    def _sample_until(self, draw_count: int, stop_at_divergence: bool = False) -> bool:
        """Sample until each chain has `draw_count` draws. Return False if a divergence stopped it."""
        transition, collector, bar = self.transition, self.collector, self._progress
        collector.reserve_draws(draw_count)
        thinning = collector.thinning
        # Capturing `self` would create a reference cycle, and the draws would outlive their fit.
        transition.on_progress = lambda n: bar.update("Sampling", collector.count + n // thinning, draw_count)
        row_size = len(transition.state.positions) * max(self.posterior.size, collector.sampled_element_count)
        while collector.count < draw_count:
            iteration_cost = transition.step_cost * transition.steps_per_iteration
            max_iterations = int(min(_MAX_WINDOW_ELEMENTS // row_size, _MAX_WINDOW_COST // iteration_cost))
            length = min(
                min(max(max_iterations, 16), _MAX_WINDOW_LENGTH) // thinning + 1, draw_count - collector.count
            )
            if stop_at_divergence:
                length = min(length, max(collector.count, 100, int(_MIN_WINDOW_COST / iteration_cost)))
            window = transition.advance_chains(length * thinning, Adaptation.FIXED)
            collector.add_window(window, transition.state.centring)
            if stop_at_divergence and window.stats["diverging"].any():
                return False
        return True

    def _build_fit(self, initial_target: float) -> Fit:
        _record_tuning(self.run, self.transition, self.collector.thinning, initial_target)
        self.transition.record_tuning(self.run, self.collector.stats)
        return self.collector.build_fit(self.run, self.transition.state)


def _is_state_at_last_draws(fit: Fit, posterior: Posterior, state: State) -> bool:
    """Return whether `state` is at the last draws of `fit`. Another release may have saved other coordinates."""
    if (state.positions.shape[1], len(state.centring)) != (posterior.size, posterior.centring_size):
        return False
    values = posterior.constrain(state.positions[: fit.shape[0]], state.centring)
    return all(
        np.allclose(values[name], draws.reshape(*fit.shape, *draws.shape[1:])[:, -1], 1e-6, 0, equal_nan=True)
        for name, draws in fit.parameter_draws.items()
        if name not in posterior.marginalised_names
    )


def _record_tuning(run: Run, transition: Transition, thinning: int, initial_target: float) -> None:
    """Update `run.tuned` and, unless the run is an extension, add the notes that describe it."""
    state, is_extension = transition.state, "metric" in run.tuned
    centring = transition.posterior.compute_fractions(state.positions, state.centring)
    run.tuned |= {
        "metric": state.metric.kind,
        "step_size": float(state.step_sizes.mean()),
        "thinning": thinning,
        "centring": {name: fractions.round(3).tolist() for name, fractions in centring.items()},
        "gradients": run.tuned.get("gradients", 0) + transition.gradient_count * len(state.positions),
    }
    run.tuned["operations"] = run.tuned["gradients"] * transition.step_cost
    if is_extension:
        return
    target = run.tuned["target_accept"] = transition.target_accept
    if marginalised := transition.posterior.marginalised_names:
        run.tuned["marginalised"] = list(marginalised)
    if zero_sum := [name for name, part in transition.posterior.coordinates.items() if part.sums_to_zero]:
        run.tuned["sum_to_zero"] = zero_sum
    for name, fractions in centring.items():
        if name in marginalised:
            run.notes.append(f"`{name}` was marginalised, and drawn exactly given the other parameters.")
        elif name in zero_sum:
            run.notes.append(f"`{name}` was sampled as its mean and contrasts that sum to zero.")
        elif fractions.size:
            low, high = fractions.min(), fractions.max()
            form = "non-centred" if high <= 0.1 else "centred" if low >= 0.9 else "partly centred"
            run.notes.append(f"`{name}` was sampled {form} (centring {low:.1f} to {high:.1f}).")
    if target > initial_target:
        run.notes.append(f"After divergences, the target acceptance was raised to {target}.")
    if thinning > 1:
        run.notes.append(f"To save memory, one draw in {thinning} was kept.")
