"""Random-walk Metropolis with normal proposals, whose covariance and scale adapt during warm-up and then stay fixed.

The covariance is the inverse mass matrix from warm-up. The scale targets an acceptance rate of 0.44 in one
dimension, falling to 0.234 in many (Roberts, Gelman and Gilks 1997). The walk then needs about three proposals per
dimension for one independent draw, so by default a draw is kept only after two for each dimension.
"""

import math
from dataclasses import dataclass

import numpy as np

from bayesvet.compiler.ir import LANES
from bayesvet.compiler.kernel import allocate_aligned
from bayesvet.fits.state import State
from bayesvet.inference.density import build_density_kernel
from bayesvet.inference.mcmc.hamiltonian import POSITION, Target, build_target, copy_row, evaluate_gradient
from bayesvet.inference.mcmc.sampler import McmcOptions
from bayesvet.inference.mcmc.synchronous import Batch, SynchronousTransition, validate_step_count
from bayesvet.inference.mcmc.trajectories import DRAW, adapt_step_size
from bayesvet.inference.mcmc.transition import Adaptation, Transition, build_record_dtype
from bayesvet.posterior.posterior import Posterior
from bayesvet.runtime.numba_cache import native

_MIN_PROPOSALS, _MAX_PROPOSALS = 10, 1000  # between kept draws, by default


@dataclass(frozen=True)
class Options(McmcOptions):
    """`steps` is the number of proposals per stored draw; 1 stores every state of the chain."""

    steps: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_step_count(self.steps)

    def build_transition(self, posterior: Posterior, state: State) -> Transition:
        return MetropolisTransition(posterior, state, self)


class MetropolisTransition(SynchronousTransition):
    statistics = build_record_dtype(f8="lp acceptance_rate step_size", i8="n_steps")

    def __init__(self, posterior: Posterior, state: State, options: Options) -> None:
        super().__init__(posterior, state, options.target_accept or 0.234 + 0.206 / posterior.size)
        self._kernel = build_density_kernel(posterior)
        self._warmup_steps = min(max(2 * posterior.size, _MIN_PROPOSALS), _MAX_PROPOSALS)
        self._steps = int(options.steps or self._warmup_steps)
        self.steps_per_iteration = float(self._steps)

    def advance_batch(self, batch: Batch) -> None:
        metric, scratch = self.state.metric, self._kernel.allocate_scratch()
        target = build_target(self._kernel, self.state.centring, metric, scratch)
        vectors = allocate_aligned(DRAW + LANES, len(target.work))
        vectors[POSITION : POSITION + LANES, : self.posterior.size] = metric.to_whitened(batch.start)
        proposal_count = self._steps if batch.settings.adaptation == Adaptation.FIXED else self._warmup_steps
        _run_random_walk(target, vectors, proposal_count, batch)
        batch.positions[...] = metric.to_position(batch.positions)


@native()
def _run_random_walk(target: Target, vectors: np.ndarray, proposal_count: int, batch: Batch) -> None:
    """Run the chains in whitened coordinates, with each current state at DRAW and its proposal at POSITION."""
    chains, rng, stats, size = batch.chains, batch.rng, batch.stats, batch.positions.shape[2]
    evaluate_gradient(target, vectors)
    for lane in range(LANES):
        copy_row(vectors, POSITION + lane, vectors, DRAW + lane)
        chains[lane].lp = target.outputs[0, lane]
    for iteration in range(stats.shape[1]):
        for _ in range(proposal_count):
            for lane in range(LANES):
                for i in range(size):
                    increment = chains[lane].step_size * rng.standard_normal()
                    vectors[POSITION + lane, i] = vectors[DRAW + lane, i] + increment
            evaluate_gradient(target, vectors)
            for lane in range(LANES):
                lp = target.outputs[0, lane]
                acceptance = math.exp(min(lp - chains[lane].lp, 0.0)) if math.isfinite(lp) else 0.0
                if rng.random() < acceptance:
                    copy_row(vectors, POSITION + lane, vectors, DRAW + lane)
                    chains[lane].lp = lp
                stats[lane, iteration].acceptance_rate += acceptance / proposal_count
                adapt_step_size(chains, lane, acceptance, batch.settings)
        for lane in range(LANES):
            chain, record = chains[lane], stats[lane, iteration]
            record.lp, record.step_size, record.n_steps = chain.lp, chain.step_size, proposal_count
            for i in range(size):
                batch.positions[lane, iteration, i] = vectors[DRAW + lane, i]
