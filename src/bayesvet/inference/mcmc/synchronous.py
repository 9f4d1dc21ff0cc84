"""The base of Metropolis, Gibbs and Riemannian HMC: transitions whose chains iterate in lockstep, in batches."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from bayesvet.compiler.ir import LANES
from bayesvet.compiler.kernel import allocate_aligned
from bayesvet.inference.collector import Window
from bayesvet.inference.mcmc.trajectories import CHAIN_STATE, StepSettings
from bayesvet.inference.mcmc.transition import MIN_THREAD_COST, OPERATIONS_PER_SLICE, Adaptation, Transition
from bayesvet.runtime.threads import thread_map
from bayesvet.validation import validate_integer

MAX_STEPS = 10_000


def validate_step_count(steps: int | None) -> None:
    if steps is not None:
        validate_integer("steps", steps, 1, MAX_STEPS)


class Batch(NamedTuple):
    """The inputs and outputs of eight chains for some iterations."""

    start: np.ndarray  # (lane, dimension)
    chains: np.ndarray  # (lane,) of CHAIN_STATE, which holds the step sizes for `adapt_step_size`
    settings: StepSettings
    rng: np.random.Generator
    positions: np.ndarray  # (lane, draw, dimension)
    stats: np.ndarray  # (lane, draw)


class SynchronousTransition(Transition):
    statistics: ClassVar[np.dtype]  # includes `lp` and `n_steps`

    @abstractmethod
    def advance_batch(self, batch: Batch) -> None:
        """Fill `batch.positions` and `batch.stats` with draws that follow `batch.start`."""

    def build_kernel_inputs(self, start: np.ndarray, extra_row_count: int = 0) -> np.ndarray:
        """Return a batch's positions and the centring as (element, lane), then `extra_row_count` rows of zeros."""
        size, centring = self.posterior.size, self.state.centring
        inputs = allocate_aligned(size + len(centring) + extra_row_count, LANES)
        inputs[:size], inputs[size : size + len(centring)] = start.T, centring[:, None]
        return inputs

    def advance_chains(self, iterations: int, adaptation: Adaptation, max_steps: int | None = None) -> Window:
        state, size, chain_count = self.state, self.posterior.size, len(self.state.positions)
        settings = StepSettings(0, 0, int(adaptation), float(self.target_accept))
        chains = np.zeros(chain_count, CHAIN_STATE)
        chains["step_size"] = state.step_sizes
        position_segments, stats_segments, completed_count = [], [], 0
        lanes = [slice(first, first + LANES) for first in range(0, chain_count, LANES)]
        while completed_count < iterations:
            iteration_cost = self.step_cost * self.steps_per_iteration
            length = min(int(OPERATIONS_PER_SLICE / iteration_cost) + 1, iterations - completed_count)
            position_segments.append(positions := np.empty((chain_count, length, size)))
            stats_segments.append(stats := np.zeros((chain_count, length), self.statistics))
            batches = [
                Batch(state.positions[rows], chains[rows], settings, rng, positions[rows], stats[rows])
                for rows, rng in zip(lanes, state.generators, strict=True)
            ]
            map_batches = thread_map if length * iteration_cost > MIN_THREAD_COST else map
            list(map_batches(self.advance_batch, batches))
            state.positions = positions[:, -1].copy()
            self.steps_per_iteration = max(float(stats["n_steps"].mean()), 1.0)
            self.on_progress(completed_count := completed_count + length)
        state.step_sizes = chains["step_size"].copy()

        positions, stats = np.concatenate(position_segments, axis=1), np.concatenate(stats_segments, axis=1)
        gradients = None
        if adaptation != Adaptation.FIXED:
            _, gradients = self.posterior.value_and_gradient(positions.reshape(-1, size), state.centring)
            gradients = gradients.reshape(positions.shape)
        self.gradient_count += round(stats["n_steps"].mean() * iterations)
        return Window(positions, gradients, {name: stats[name].copy() for name in stats.dtype.names or ()})
