"""The default method, NUTS: runs the compiled trajectories in batches of eight chains, one batch per core."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from bayesvet.compiler.ir import LANES
from bayesvet.compiler.kernel import allocate_aligned
from bayesvet.fits.state import State
from bayesvet.inference.collector import Window
from bayesvet.inference.mcmc import trajectories
from bayesvet.inference.mcmc.hamiltonian import POSITION, build_target
from bayesvet.inference.mcmc.sampler import McmcOptions
from bayesvet.inference.mcmc.transition import MIN_THREAD_COST, OPERATIONS_PER_SLICE, Adaptation, Transition
from bayesvet.posterior.posterior import Posterior
from bayesvet.rng.ziggurat import create_state
from bayesvet.runtime.threads import split_row_blocks, thread_map
from bayesvet.validation import validate_integer

TARGET_ACCEPT = 0.8
MAX_TREE_DEPTH = 10


@dataclass(frozen=True)
class Options(McmcOptions):
    max_tree_depth: int = MAX_TREE_DEPTH

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_integer("max_tree_depth", self.max_tree_depth, 1, 20)

    def build_transition(self, posterior: Posterior, state: State) -> Transition:
        return HamiltonianTransition(posterior, state, self)


class HamiltonianTransition(Transition):
    """NUTS or, if `hmc_steps` is positive, static HMC with that mean number of leapfrog steps."""

    can_diverge = True

    def __init__(self, posterior: Posterior, state: State, options: Options, hmc_steps: int = 0) -> None:
        super().__init__(posterior, state, options.target_accept or TARGET_ACCEPT)
        self.max_depth, self.hmc_steps = int(options.max_tree_depth), hmc_steps

    def advance_chains(self, iterations: int, adaptation: Adaptation, max_steps: int | None = None) -> Window:
        state, size = self.state, self.posterior.size
        depth = min(max_steps.bit_length(), self.max_depth) if max_steps else self.max_depth
        settings = trajectories.StepSettings(
            depth, self.hmc_steps, int(adaptation), float(self.target_accept)
        )
        chain_count, row_size = len(state.positions), math.ceil(size / LANES) * LANES
        positions = allocate_aligned(chain_count, iterations, row_size)
        gradients = allocate_aligned(
            chain_count, 0 if adaptation is Adaptation.FIXED else iterations, row_size
        )
        stats = np.zeros((chain_count, iterations), trajectories.STATS)
        whitened = state.metric.to_whitened(state.positions)
        batches = []
        for index, rng in enumerate(state.generators):
            lanes = slice(index * LANES, (index + 1) * LANES)
            position_rows, gradient_rows = (x[lanes].reshape(-1, row_size) for x in (positions, gradients))
            buffers = trajectories.DrawBuffers(position_rows, gradient_rows, stats[lanes])
            batches.append(batch := _ChainBatch(self, settings, buffers, rng))
            batch.vectors[POSITION : POSITION + LANES, :size] = whitened[lanes]
            batch.chains["step_size"] = state.step_sizes[lanes]

        max_ticks = int(OPERATIONS_PER_SLICE / self.step_cost) + 1
        cost = iterations * self.steps_per_iteration * self.step_cost
        map_batches = thread_map if cost > MIN_THREAD_COST else map
        while pending := [batch for batch in batches if not batch.is_finished]:
            list(map_batches(lambda batch: batch.run_ticks(max_ticks), pending))
            self.on_progress(float(np.mean([batch.chains["iteration"] for batch in batches])))

        window = Window(
            _map_in_place(state.metric.to_position, positions[..., :size]),
            _map_in_place(state.metric.to_gradient, gradients[..., :size]) if gradients.size else None,
            {name: stats[name].copy() for name in trajectories.STATS.names or ()},
        )
        state.positions = window.positions[:, -1].copy()
        state.step_sizes = np.concatenate([batch.chains["step_size"] for batch in batches])
        self.steps_per_iteration = float(window.stats["n_steps"].mean())
        self.gradient_count += round(self.steps_per_iteration * iterations)
        return window


def _map_in_place(function: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """Overwrite `values` with `function(values)`, in blocks of chains that fit in the cache, and return it."""
    blocks = split_row_blocks(len(values), values[0].size)
    thread_map(lambda block: np.copyto(values[block], function(values[block])), blocks)
    return values


class _ChainBatch:
    """The buffers of eight chains during one `advance_chains`."""

    def __init__(
        self,
        transition: Transition,
        settings: trajectories.StepSettings,
        buffers: trajectories.DrawBuffers,
        rng: Generator,
    ) -> None:
        kernel, state = transition.posterior.kernel, transition.state
        self._scratch = kernel.allocate_scratch()
        self.vectors = allocate_aligned(
            trajectories.count_slots(settings.max_depth), buffers.positions.shape[1]
        )
        self.chains = np.zeros(LANES, trajectories.CHAIN_STATE)
        target = build_target(kernel, state.centring, state.metric, self._scratch)
        self._arguments = target, self.vectors, self.chains, settings, buffers, create_state(rng)
        self._is_first_call, self.is_finished = True, False

    def run_ticks(self, max_ticks: int) -> None:
        self.is_finished = trajectories.run_trajectories(*self._arguments, max_ticks, self._is_first_call)
        self._is_first_call = False
