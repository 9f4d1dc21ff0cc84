"""The No-U-Turn sampler (Hoffman and Gelman 2014; multinomial, as in Betancourt 2017, arXiv:1701.02434, A.3-A.4).

Each chain is a resumable state machine. A tick advances all eight chains by one leapfrog step, each within
its own trajectory. A stack of subtrees, merged like a binary counter, replaces the recursion: level 0 is the
trajectory so far, and the levels above it are the finished parts of the subtree that will double it.
Static HMC is the same machine with a trajectory of given length and a Metropolis test at its end.
"""

import math
from typing import NamedTuple

import numpy as np

from bayesvet.compiler.ir import LANES
from bayesvet.inference.mcmc import hamiltonian
from bayesvet.inference.mcmc.hamiltonian import (
    GRADIENT,
    MOMENTUM,
    POSITION,
    Target,
    copy_row,
    inlined,
    swap_rows,
)
from bayesvet.inference.mcmc.simd import load, splat, store, sum_lanes
from bayesvet.inference.mcmc.transition import Adaptation, build_record_dtype
from bayesvet.rng.ziggurat import next_normals, next_uniform

# Slots of `vectors`. POSITION, GRADIENT and MOMENTUM are the trajectory's moving end; OTHER_END holds the same
# three for the fixed end. DRAW and CANDIDATE each hold a position and its gradient.
OTHER_END, DRAW, CANDIDATE, STACK = 3 * LANES, 6 * LANES, 8 * LANES, 10 * LANES
# Each level of the stack holds its first momentum, its last, and the sum of all its momenta.
FIRST, LAST, SUM, LEVEL = 0, LANES, 2 * LANES, 3 * LANES

DIVERGENT_ENERGY_ERROR = 1000.0


CHAIN_STATE = build_record_dtype(
    f8="step_size step start_energy weight subtree_weight acceptance lp energy candidate_lp candidate_energy "
    "leaf_lp leaf_energy leaf_weight",
    i8="iteration depth leaf_count level n_steps length retry_count pooled_update_count",
)
STATS = build_record_dtype(
    f8="lp energy acceptance_rate step_size", i8="n_steps tree_depth", b1="diverging reached_max_treedepth"
)


class StepSettings(NamedTuple):
    max_depth: int
    hmc_steps: int  # 0 for NUTS
    adaptation: int  # an `Adaptation`
    target_accept: float


class DrawBuffers(NamedTuple):
    """Output arrays. Row `lane * iteration_count + i` is draw i of a chain; `gradients` may be empty."""

    positions: np.ndarray
    gradients: np.ndarray
    stats: np.ndarray  # (lane, iteration)


def count_slots(max_depth: int) -> int:
    return STACK + LEVEL * (max_depth + 2)


@inlined
def _copy_state(vectors: np.ndarray, lane: int, source: int, target: int) -> None:
    copy_row(vectors, source + POSITION + lane, vectors, target + POSITION + lane)
    copy_row(vectors, source + GRADIENT + lane, vectors, target + GRADIENT + lane)


@inlined
def _push_leaf(vectors: np.ndarray, lane: int, level: int) -> None:
    for part in (FIRST, LAST, SUM):
        copy_row(vectors, MOMENTUM + lane, vectors, STACK + LEVEL * level + part + lane)


@inlined
def merge_subtrees(vectors: np.ndarray, lane: int, level: int, with_leaf: bool) -> bool:
    """Merge into `level` the level above it, or the newest leaf, and return whether the result makes a U-turn.

    A span makes a U-turn if the sum of its momenta has a negative product with the momentum at either end. Three
    spans are checked: the union, and each subtree extended by the adjacent state of the other.
    """
    left = STACK + LEVEL * level + lane
    right_first = MOMENTUM + lane if with_leaf else left + LEVEL + FIRST
    right_sum = MOMENTUM + lane if with_leaf else left + LEVEL + SUM
    both_a = both_b = left_a = left_b = right_a = right_b = splat(0.0)
    for i in range(0, vectors.shape[1], LANES):
        start, before = load(vectors, left + FIRST, i), load(vectors, left + LAST, i)
        after, end = load(vectors, right_first, i), load(vectors, MOMENTUM + lane, i)
        left_total, right_total = load(vectors, left + SUM, i), load(vectors, right_sum, i)
        both, left_span, right_span = left_total + right_total, left_total + after, before + right_total
        both_a, both_b = both_a + both * start, both_b + both * end
        left_a, left_b = left_a + left_span * start, left_b + left_span * after
        right_a, right_b = right_a + right_span * before, right_b + right_span * end
        store(vectors, left + SUM, i, both)
        store(vectors, left + LAST, i, end)
    product = min(sum_lanes(both_a), sum_lanes(both_b), sum_lanes(left_a), sum_lanes(left_b))
    return not min(product, sum_lanes(right_a), sum_lanes(right_b)) > 0


@inlined
def _begin_trajectory(
    vectors: np.ndarray, chains: np.ndarray, lane: int, size: int, settings: StepSettings, rng: np.ndarray
) -> None:
    chain = chains[lane]
    _copy_state(vectors, lane, DRAW, POSITION)
    store(vectors, MOMENTUM + lane, vectors.shape[1] - LANES, splat(0.0))  # clear NaN padding
    next_normals(rng, vectors[MOMENTUM + lane, :size])
    _copy_state(vectors, lane, DRAW, OTHER_END)
    copy_row(vectors, MOMENTUM + lane, vectors, OTHER_END + MOMENTUM + lane)
    _push_leaf(vectors, lane, 0)
    chain.energy = chain.start_energy = hamiltonian.finish_leapfrog(vectors, lane, 0.0) - chain.lp
    chain.step = chain.step_size * (0.9 + 0.2 * next_uniform(rng)) * (1 if next_uniform(rng) < 0.5 else -1)
    chain.length = 1 + int(settings.hmc_steps * (0.5 + next_uniform(rng)) - 0.5)
    chain.weight, chain.subtree_weight, chain.acceptance = 1.0, 0.0, 0.0
    chain.depth = chain.leaf_count = chain.level = chain.n_steps = 0


@inlined
def _grow_tree(vectors: np.ndarray, chains: np.ndarray, lane: int, rng: np.ndarray) -> bool:
    """Add the newest state to the tree. Return whether the trajectory has made a U-turn."""
    chain = chains[lane]
    chain.leaf_count += 1
    chain.subtree_weight += chain.leaf_weight
    if next_uniform(rng) * chain.subtree_weight <= chain.leaf_weight:  # uniform progressive sampling
        _copy_state(vectors, lane, POSITION, CANDIDATE)
        chain.candidate_lp, chain.candidate_energy = chain.leaf_lp, chain.leaf_energy

    count, with_leaf = chain.leaf_count, True
    if count % 2:
        chain.level += 1
        _push_leaf(vectors, lane, chain.level)
    while count % 2 == 0:
        if not with_leaf:
            chain.level -= 1
        if merge_subtrees(vectors, lane, chain.level, with_leaf):
            return True
        count, with_leaf = count // 2, False
    if chain.leaf_count < 1 << chain.depth:
        return False

    if next_uniform(rng) * chain.weight <= chain.subtree_weight:  # biased progressive sampling
        _copy_state(vectors, lane, CANDIDATE, DRAW)
        chain.lp, chain.energy = chain.candidate_lp, chain.candidate_energy
    chain.weight += chain.subtree_weight
    chain.depth += 1
    chain.subtree_weight, chain.leaf_count, chain.level = 0.0, 0, 0
    if merge_subtrees(vectors, lane, 0, False):
        return True
    if next_uniform(rng) < 0.5:  # continue from the other end
        chain.step = -chain.step
        for slot in (POSITION, GRADIENT, MOMENTUM):
            swap_rows(vectors, slot + lane, OTHER_END + slot + lane)
        swap_rows(vectors, STACK + FIRST + lane, STACK + LAST + lane)
    return False


@inlined
def adapt_step_size(chains: np.ndarray, lane: int, acceptance: float, settings: StepSettings) -> None:
    """Adapt the step size to `settings.target_accept` by stochastic approximation (Robbins and Monro 1951).

    PER_CHAIN uses a constant gain, which tracks a chain during burn-in. With POOLED the gain decays as 1/t, scaled by
    the slope of acceptance against log step size, which is about 2 (1 - target).
    """
    error = acceptance - settings.target_accept
    if settings.adaptation == Adaptation.PER_CHAIN.value:
        chains[lane].step_size *= 2.0 if acceptance > 0.99 else math.exp(error)
    elif settings.adaptation == Adaptation.POOLED.value:
        chains[0].pooled_update_count += 1
        gain = 1 / ((1 - settings.target_accept) * (chains[0].pooled_update_count + 10))
        step_size = chains[0].step_size * math.exp(max(gain * error, -0.5))
        for other_lane in range(LANES):
            chains[other_lane].step_size = max(step_size, 1e-12)


@inlined
def _finish_trajectory(
    vectors: np.ndarray,
    chains: np.ndarray,
    lane: int,
    diverging: bool,
    reached_max_depth: bool,
    settings: StepSettings,
    buffers: DrawBuffers,
) -> None:
    chain = chains[lane]
    acceptance = chain.acceptance / chain.n_steps
    if settings.adaptation == Adaptation.PER_CHAIN.value and acceptance < 0.01 and chain.retry_count < 200:
        chain.retry_count += 1  # the step size is still far too large: retry the iteration
        chain.step_size /= 4
        return
    stats = buffers.stats[lane, chain.iteration]
    stats.lp, stats.energy = chain.lp, chain.energy
    stats.acceptance_rate, stats.step_size = acceptance, chain.step_size
    stats.n_steps, stats.tree_depth = chain.n_steps, chain.depth
    stats.diverging, stats.reached_max_treedepth = diverging, reached_max_depth
    row = lane * buffers.stats.shape[1] + chain.iteration
    copy_row(vectors, DRAW + POSITION + lane, buffers.positions, row)
    if len(buffers.gradients):
        copy_row(vectors, DRAW + GRADIENT + lane, buffers.gradients, row)
    chain.iteration += 1
    adapt_step_size(chains, lane, acceptance, settings)


@inlined
def _compute_leaf_weights(target: Target, vectors: np.ndarray, chains: np.ndarray) -> None:
    """Finish the leapfrog step of every lane. The loops do not branch on results, so the lanes are pipelined."""
    for lane in range(LANES):
        chain = chains[lane]
        chain.leaf_lp = target.outputs[0, lane]
        chain.leaf_energy = hamiltonian.finish_leapfrog(vectors, lane, chain.step) - chain.leaf_lp
    for lane in range(LANES):  # the limit applies only far from equilibrium
        chain = chains[lane]
        chain.leaf_weight = math.exp(min(chain.start_energy - chain.leaf_energy, 600.0))


@inlined
def _add_leaf(
    vectors: np.ndarray,
    chains: np.ndarray,
    lane: int,
    settings: StepSettings,
    buffers: DrawBuffers,
    rng: np.ndarray,
) -> bool:
    """Add the newest state to the trajectory of `lane`. Return whether the trajectory has ended."""
    chain = chains[lane]
    energy_error = chain.leaf_energy - chain.start_energy
    diverging = not (energy_error < DIVERGENT_ENERGY_ERROR and math.isfinite(energy_error))
    weight = 0.0 if diverging else chain.leaf_weight
    chain.n_steps += 1
    chain.acceptance += min(weight, 1.0)
    reached_max_depth = False
    if diverging:
        has_ended = True
    elif settings.hmc_steps:
        has_ended = chain.n_steps == chain.length
        if has_ended:
            chain.acceptance = min(weight, 1.0) * chain.n_steps
            if next_uniform(rng) <= weight:
                _copy_state(vectors, lane, POSITION, DRAW)
                chain.lp, chain.energy = chain.leaf_lp, chain.leaf_energy
    else:
        has_u_turn = _grow_tree(vectors, chains, lane, rng)
        reached_max_depth = not has_u_turn and chain.depth == settings.max_depth
        has_ended = has_u_turn or reached_max_depth
    if has_ended:
        _finish_trajectory(vectors, chains, lane, diverging, reached_max_depth, settings, buffers)
    return has_ended


@inlined
def run_trajectories(
    target: Target,
    vectors: np.ndarray,
    chains: np.ndarray,
    settings: StepSettings,
    buffers: DrawBuffers,
    rng: np.ndarray,
    max_ticks: int,
    is_first_call: bool,
) -> bool:
    """Evaluate at most `max_ticks` gradients, and return whether `buffers` is full.

    If `is_first_call`, each chain starts at its POSITION. `rng` is a `ziggurat.new_state`.
    """
    iteration_count, size = buffers.stats.shape[1], len(target.scale)
    for tick in range(max_ticks):
        hamiltonian.evaluate_gradient(target, vectors)
        _compute_leaf_weights(target, vectors, chains)
        is_running = False
        for lane in range(LANES):
            chain = chains[lane]
            if chain.iteration == iteration_count:
                continue
            is_starting = is_first_call and tick == 0
            if is_starting:
                _copy_state(vectors, lane, POSITION, DRAW)
                chain.lp = chain.leaf_lp
            if is_starting or _add_leaf(vectors, chains, lane, settings, buffers, rng):
                if chain.iteration == iteration_count:
                    _copy_state(vectors, lane, DRAW, POSITION)  # keep an idle lane's inputs finite
                    continue
                _begin_trajectory(vectors, chains, lane, size, settings, rng)
            hamiltonian.begin_leapfrog(vectors, lane, chain.step)
            is_running = True
        if not is_running:
            return True
    return False
