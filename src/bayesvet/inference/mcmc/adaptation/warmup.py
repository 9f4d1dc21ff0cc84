"""Warm-up pooled over all chains: adaptation of the centring, the mass matrix (metric) and the step size.

1. Burn-in: short windows of short trajectories, a step size per chain, until the log density stops rising.
2. Adaptation: doubling windows, each followed by a new centring and metric, until the metric stops changing.
3. Final window: the metric is fixed and only the step size adapts.
"""

import math
from dataclasses import dataclass

import numpy as np

from bayesvet.fits.state import Metric
from bayesvet.inference.collector import Window
from bayesvet.inference.initialisation import run_gradient_ascent
from bayesvet.inference.mcmc.adaptation.mass_matrix import estimate_metric
from bayesvet.inference.mcmc.adaptation.stuck_chains import find_stuck_chains, replace_chains
from bayesvet.inference.mcmc.transition import Adaptation, Transition

MAX_WARMUP = 1500
_BURN_IN_WINDOW_LENGTH = 6
_MAX_METRIC_ELEMENTS = 4_000_000  # of draws used for one estimate


@dataclass
class Warmup:
    """Runs the three stages for exactly `length` iterations or, if that is None, until the tuning converges."""

    transition: Transition
    length: int | None = None
    metric_kind: str = "auto"
    iteration_count: int = 0
    restart_count: int = 0  # of chains that were stuck

    def run_stages(self, needs_burn_in: bool = True) -> None:
        """Warm up. Without `needs_burn_in`, the chains must start in the typical set, tuned for a similar posterior."""
        limit = MAX_WARMUP if self.length is None else self.length
        final_length = 20 if self.length is None else min(max(limit // 5, 10), 100, limit)
        if needs_burn_in:
            self._run_burn_in(limit // 2)
        self._run_adaptation(limit - final_length, min_window_count=2 if needs_burn_in else 1)
        if remaining := final_length if self.length is None else limit - self.iteration_count:
            self._run_window(remaining, Adaptation.POOLED)

    def _run_window(self, length: int, adaptation: Adaptation, max_steps: int | None = None) -> Window:
        state = self.transition.state
        if adaptation == Adaptation.POOLED:
            state.step_sizes[:] = np.median(state.step_sizes)
        window = self.transition.advance_chains(length, adaptation, max_steps)
        if adaptation == Adaptation.POOLED:
            state.step_sizes[:] = np.exp(np.log(state.step_sizes).mean())
        self.iteration_count += length
        return window

    def _run_burn_in(self, limit: int) -> None:
        posterior, state = self.transition.posterior, self.transition.state
        lp_sd = 1 + np.sqrt(posterior.size / 2)  # in the typical set
        mean_lp, stable_window_count, window_count = np.full(len(state.positions), -np.inf), 0, 0
        while self.iteration_count + _BURN_IN_WINDOW_LENGTH <= limit:
            run_gradient_ascent(posterior, state, steps=12)
            max_steps = 2 ** (4 + window_count // 3) - 1
            window = self._run_window(_BURN_IN_WINDOW_LENGTH, Adaptation.PER_CHAIN, max_steps)
            with np.errstate(invalid="ignore"):
                gain = window.stats["lp"].mean(axis=1) - mean_lp
            change = self._update_tuning(window, robust=True, recentre=window_count % 2 == 1)
            window_count += 1
            mean_lp = window.stats["lp"].mean(axis=1)
            is_rising, is_lagging = gain > 3 * lp_sd, mean_lp < np.fmax.reduce(mean_lp) - 10 - 6 * lp_sd
            stable_window_count = stable_window_count + 1 if is_rising.mean() <= 0.25 and change < 1 else 0
            if stable_window_count >= (5 if (is_lagging & is_rising).any() else 3 if is_lagging.any() else 1):
                break
        if window_count:
            self._restart_stuck_chains(window)

    def _run_adaptation(self, limit: int, min_window_count: int) -> None:
        base_length, window_count = 20, 0
        while (remaining := limit - self.iteration_count) >= _BURN_IN_WINDOW_LENGTH:
            length = remaining if remaining < 2.5 * base_length else base_length
            window = self._run_window(length, Adaptation.POOLED, max_steps=2 ** (7 + window_count) - 1)
            window_count += 1
            has_restarted = self._restart_stuck_chains(window)
            # Chains in separate modes never mix, so they extend warm-up only for short windows.
            is_unmixed = has_restarted or _is_drifting(window) or (base_length <= 80 and _is_unmixed(window))
            change = self._update_tuning(window, robust=has_restarted, recentre=True)
            if self.length is None and window_count >= min_window_count and change < 0.35 and not is_unmixed:
                return
            base_length *= 2

    def _update_tuning(self, window: Window, robust: bool, recentre: bool) -> float:
        """Update the centring, then the metric, and rescale the step sizes. Return the size of the change."""
        posterior, state = self.transition.posterior, self.transition.state
        assert window.gradients is not None
        previous, old_scale = state.metric, _estimate_gradient_scale(state.metric, window.gradients)
        stride = math.ceil(window.positions.size / _MAX_METRIC_ELEMENTS)
        window.positions, window.gradients = window.positions[:, ::stride], window.gradients[:, ::stride]
        centring_change_size = self._update_centring(window) if recentre and posterior.centring_size else 0.0
        budget = 2 * self.transition.step_cost * window.stats["n_steps"].sum() / 8
        state.metric = estimate_metric(
            window.positions, window.gradients, previous, self.metric_kind, posterior.cost, budget, robust
        )
        if old_scale > 0 and (new_scale := _estimate_gradient_scale(state.metric, window.gradients)) > 0:
            max_ratio = 10 if robust else 2
            state.step_sizes *= np.clip(old_scale / new_scale, 1 / max_ratio, max_ratio)
        return centring_change_size or _measure_metric_change(previous, state.metric)

    def _update_centring(self, window: Window) -> float:
        """Reparameterise the chains and `window` in a better centring. Return the size of the change, or 0."""
        posterior, state = self.transition.posterior, self.transition.state
        chain_count, shape = len(state.positions), window.positions.shape
        points = np.vstack([state.positions, window.positions.reshape(-1, posterior.size)])
        centring, points = posterior.recentre_positions(points, state.centring, slice(chain_count, None))
        lp, gradients = posterior.value_and_gradient(points, centring)
        if not (np.isfinite(lp).all() and np.isfinite(gradients).all()):
            return 0.0
        change = 3 * posterior.centring_adapter.measure_change(state.positions, state.centring, centring)
        state.positions, state.centring = points[:chain_count].copy(), centring
        window.positions, window.gradients = (x[chain_count:].reshape(shape) for x in (points, gradients))
        window.stats["lp"] = lp[chain_count:].reshape(chain_count, -1)
        return change

    def _restart_stuck_chains(self, window: Window) -> bool:
        is_stuck = find_stuck_chains(self.transition.state, window)
        replace_chains(is_stuck, self.transition.state, window)
        self.restart_count += int(is_stuck.sum())
        return bool(is_stuck.any())


def _estimate_gradient_scale(metric: Metric, gradients: np.ndarray) -> float:
    """Return the typical sd of the whitened gradient, to which the optimal step size is inversely proportional."""
    with np.errstate(all="ignore"):
        whitened = metric.to_whitened_gradient(gradients[:, -10:])
        return np.sqrt(np.median(whitened.var(axis=1).mean(axis=1)))


def _measure_metric_change(old: Metric, new: Metric) -> float:
    """Return the root mean square log ratio of the standard deviations that the two metrics imply."""
    old_sd, new_sd = (m.scale * np.sqrt(1 + (m.stretches**2 - 1) @ m.directions**2) for m in (old, new))
    return float(np.sqrt(np.mean(np.log(old_sd / new_sd) ** 2)))


def _is_drifting(window: Window) -> bool:
    """Return whether some coordinate drifts in the same direction in most chains."""
    half = window.positions.shape[1] // 2
    drift = window.positions[:, half:].mean(axis=1) - window.positions[:, :half].mean(axis=1)
    mean_drift = np.abs(drift.mean(axis=0))
    sd = window.positions.std(axis=(0, 1))
    return bool(np.any((mean_drift > 0.5 * sd) & (mean_drift > 5 * drift.std(axis=0) / np.sqrt(len(drift)))))


def _is_unmixed(window: Window) -> bool:
    """Return whether the between-chain variance of some coordinate is over 1.5 times its within-chain variance."""
    between, within = window.positions.mean(axis=1).var(axis=0), window.positions.var(axis=1).mean(axis=0)
    return bool(np.any(between > 1.5 * within))
