"""The generalised leapfrog (Girolami and Calderhead 2011), compiled, for eight chains at once.

With H(q, p) = -log density(q) + log det G(q) / 2 + p' G(q)^-1 p / 2, one step of size e is

    r  = p - e/2 dH/dq(q, r)                 implicit
    q' = q + e/2 (G(q)^-1 + G(q')^-1) r      implicit
    p' = r - e/2 dH/dq(q', r)

The implicit equations are solved by fixed-point iteration. That may fail, or find another solution in reverse,
which would break detailed balance. So every step is also made backwards, and a trajectory with a step that does not
converge or is not reversible is rejected.
"""

import math
from typing import NamedTuple

import numpy as np

from bayesvet.compiler.ir import LANES
from bayesvet.inference.mcmc.riemannian import geometry
from bayesvet.inference.mcmc.riemannian.geometry import (
    Geometry,
    add_scaled,
    assign,
    decompose_metric,
    dot,
    solve_metric,
)
from bayesvet.inference.mcmc.simd import call_kernel, load, splat, store
from bayesvet.inference.mcmc.synchronous import Batch
from bayesvet.inference.mcmc.trajectories import DIVERGENT_ENERGY_ERROR, adapt_step_size
from bayesvet.runtime.numba_cache import native

ACTIVE, UNCONVERGED, IRREVERSIBLE, DIVERGED = range(4)  # the status of a trajectory
# Distances are in the metric, in which the posterior's local standard deviation is about 1.
CONVERGENCE_TOLERANCE, REVERSIBILITY_TOLERANCE = 1e-6, 1e-4
MAX_ITERATIONS = 40
_MAX_DISTANCE = 1e3


class IntegratorState(NamedTuple):
    """The log density's kernel, and the state of eight trajectories beside `Geometry.position`."""

    density: tuple[int, int, int]
    outputs: np.ndarray  # (log density then gradient, lane)
    lane_status: np.ndarray  # (lane,)
    step_sizes: np.ndarray  # (1, lane), like the next two
    squared_distance: np.ndarray
    energy: np.ndarray
    momentum: np.ndarray  # (dimension, lane), like all the rest
    force: np.ndarray  # the part of -dH/dq that does not depend on the momentum
    half_momentum: np.ndarray
    reverse_momentum: np.ndarray
    start_position: np.ndarray
    end_position: np.ndarray
    half_position: np.ndarray
    iterate: np.ndarray
    difference: np.ndarray
    dual: np.ndarray
    draw: np.ndarray


@native()
def _compute_distance(
    metric: Geometry, state: IntegratorState, a: np.ndarray, b: np.ndarray, are_momenta: bool
) -> None:
    """Set `state.squared_distance` to that between `a` and `b`, which are two momenta or two positions."""
    add_scaled(state.difference, a, splat(-1.0), b)
    if are_momenta:
        solve_metric(metric, state.difference, state.dual)
    else:
        geometry.multiply_metric(metric, state.difference, state.dual)
    store(state.squared_distance, 0, 0, dot(state.difference, state.dual))


@native()
def _has_converged(state: IntegratorState, iteration: int, failure_status: int) -> bool:
    """Return whether the fixed-point iteration has ended in all lanes. Set `failure_status` where it failed."""
    has_converged = True
    for lane in range(LANES):
        distance = abs(state.squared_distance[0, lane])
        if state.lane_status[lane] == ACTIVE and not distance < CONVERGENCE_TOLERANCE**2:
            if distance < _MAX_DISTANCE**2 and iteration < MAX_ITERATIONS - 1:
                has_converged = False
            else:
                state.lane_status[lane] = failure_status
    return has_converged


@native()
def _update_momentum(
    metric: Geometry,
    state: IntegratorState,
    start: np.ndarray,
    p: np.ndarray,
    sign: float,
    result: np.ndarray,
) -> None:
    """result = start - e/2 dH/dq(q, p)"""
    geometry.compute_kinetic_force(metric, p, state.difference)
    add_scaled(state.difference, state.difference, splat(1.0), state.force)
    add_scaled(result, start, splat(sign / 2) * load(state.step_sizes, 0, 0), state.difference)


@native()
def _solve_implicit_steps(
    metric: Geometry, state: IntegratorState, sign: float, half_momentum: np.ndarray, failure_status: int
) -> None:
    """Solve for r, into `half_momentum`, then for the position q'. A `sign` of -1 integrates backwards."""
    assign(half_momentum, state.momentum)
    for iteration in range(MAX_ITERATIONS):
        _update_momentum(metric, state, state.momentum, half_momentum, sign, state.iterate)
        _compute_distance(metric, state, state.iterate, half_momentum, True)
        assign(half_momentum, state.iterate)
        if _has_converged(state, iteration, failure_status):
            break

    half_step = splat(sign / 2) * load(state.step_sizes, 0, 0)
    solve_metric(metric, half_momentum, state.dual)
    add_scaled(state.half_position, metric.position, half_step, state.dual)
    add_scaled(state.iterate, state.half_position, half_step, state.dual)
    for iteration in range(MAX_ITERATIONS):
        assign(metric.position, state.iterate)
        _reset_failed_lanes(metric, state)
        decompose_metric(metric)
        solve_metric(metric, half_momentum, state.dual)
        add_scaled(state.iterate, state.half_position, half_step, state.dual)
        _compute_distance(metric, state, state.iterate, metric.position, False)
        if _has_converged(state, iteration, failure_status):
            break


@native()
def _reset_failed_lanes(metric: Geometry, state: IntegratorState) -> None:
    """Reset each failed lane to its last draw, so that it does not delay the convergence of the others."""
    for lane in range(LANES):
        if state.lane_status[lane] != ACTIVE:
            for i in range(len(metric.position)):
                metric.position[i, lane] = state.draw[i, lane]


@native()
def set_force(metric: Geometry, state: IntegratorState) -> None:
    call_kernel(state.density, metric.inputs, state.outputs)
    geometry.compute_log_determinant_gradient(metric, state.force)
    add_scaled(state.force, state.outputs[1:], splat(-1.0), state.force)


@native()
def set_energy(metric: Geometry, state: IntegratorState) -> None:
    solve_metric(metric, state.momentum, state.dual)
    store(state.energy, 0, 0, splat(0.5) * dot(state.momentum, state.dual) - load(state.outputs, 0, 0))
    for lane in range(LANES):
        for k in range(len(metric.eigenvalues)):
            state.energy[0, lane] += 0.5 * np.log(metric.eigenvalues[k, lane])


@native()
def _check_reversibility(
    metric: Geometry, state: IntegratorState, a: np.ndarray, b: np.ndarray, are_momenta: bool
) -> None:
    _compute_distance(metric, state, a, b, are_momenta)
    for lane in range(LANES):
        has_returned = state.squared_distance[0, lane] < REVERSIBILITY_TOLERANCE**2
        if state.lane_status[lane] == ACTIVE and not has_returned:
            state.lane_status[lane] = IRREVERSIBLE


@native()
def take_leapfrog_step(metric: Geometry, state: IntegratorState) -> None:
    """Take one step and check its reversibility. The frame and force must match the position, and do afterwards."""
    assign(state.start_position, metric.position)
    _solve_implicit_steps(metric, state, 1.0, state.half_momentum, UNCONVERGED)
    set_force(metric, state)
    _update_momentum(metric, state, state.half_momentum, state.half_momentum, 1.0, state.momentum)
    assign(state.end_position, metric.position)
    for lane in range(LANES):
        if state.lane_status[lane] == ACTIVE and not math.isfinite(state.outputs[0, lane]):
            state.lane_status[lane] = DIVERGED

    _solve_implicit_steps(metric, state, -1.0, state.reverse_momentum, IRREVERSIBLE)
    _check_reversibility(metric, state, state.reverse_momentum, state.half_momentum, True)
    _check_reversibility(metric, state, metric.position, state.start_position, False)
    assign(metric.position, state.end_position)
    decompose_metric(metric)


@native()
def _begin_trajectory(
    metric: Geometry, state: IntegratorState, chains: np.ndarray, rng: np.random.Generator
) -> None:
    """Draw the momentum as G v, for a velocity v with covariance G^-1."""
    assign(metric.position, state.draw)
    geometry.reset_frame(metric)
    decompose_metric(metric)
    set_force(metric, state)
    for lane in range(LANES):
        for k in range(len(metric.eigenvalues)):
            metric.weights[k, lane] = rng.standard_normal() / np.sqrt(metric.eigenvalues[k, lane])
    geometry.combine_vectors(state.dual, metric.frame, metric.weights)
    geometry.multiply_metric(metric, state.dual, state.momentum)
    set_energy(metric, state)
    for lane in range(LANES):
        state.lane_status[lane] = ACTIVE
        state.step_sizes[0, lane] = chains[lane].step_size * (0.6 + 0.8 * rng.random())
        chains[lane].lp, chains[lane].start_energy = state.outputs[0, lane], state.energy[0, lane]


@native()
def run_trajectories(metric: Geometry, state: IntegratorState, mean_steps: float, batch: Batch) -> None:
    """Fill `batch` from `state.draw`, by one trajectory and Metropolis test per draw."""
    chains, rng, stats, positions = batch.chains, batch.rng, batch.stats, batch.positions
    for iteration in range(stats.shape[1]):
        _begin_trajectory(metric, state, chains, rng)
        for _ in range(1 + int(mean_steps * (0.5 + rng.random()) - 0.5)):
            for lane in range(LANES):
                stats[lane, iteration].n_steps += state.lane_status[lane] == ACTIVE
            take_leapfrog_step(metric, state)
        set_energy(metric, state)
        for lane in range(LANES):
            chain, record, status = chains[lane], stats[lane, iteration], state.lane_status[lane]
            error = state.energy[0, lane] - chain.start_energy
            if status == ACTIVE and not (error < DIVERGENT_ENERGY_ERROR and math.isfinite(error)):
                status = DIVERGED
            record.acceptance_rate = math.exp(min(-error, 0.0)) if status == ACTIVE else 0.0
            is_accepted = rng.random() < record.acceptance_rate
            for i in range(positions.shape[2]):
                if is_accepted:
                    state.draw[i, lane] = metric.position[i, lane]
                positions[lane, iteration, i] = state.draw[i, lane]
            record.lp = state.outputs[0, lane] if is_accepted else chain.lp
            record.energy = state.energy[0, lane] if is_accepted else chain.start_energy
            record.step_size, record.diverging = chain.step_size, status == DIVERGED
            record.unconverged, record.irreversible = status == UNCONVERGED, status == IRREVERSIBLE
            adapt_step_size(chains, lane, record.acceptance_rate, batch.settings)
