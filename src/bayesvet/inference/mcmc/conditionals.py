"""The updates of a Gibbs sweep, compiled, for eight chains at once. Arrays are (element, lane).

An exact update needs no algebra of its own. Once the family is known, the gradient of the log density is
alpha - beta T(u) for a known statistic T, so the gradient at two points gives the family's two parameters.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from bayesvet.compiler.ir import LANES
from bayesvet.inference.mcmc.simd import call_kernel
from bayesvet.inference.mcmc.synchronous import Batch
from bayesvet.inference.mcmc.transition import build_record_dtype
from bayesvet.runtime.numba_cache import native

JOINT_NORMAL, NORMAL, GAMMA, BETA, SLICE = range(5)
# An update moves `indices[first:last]`. Its kernel gives the log density and gradient or, for a slice, the
# conditional log density of each coordinate.
UPDATE = build_record_dtype(i8="kind first last function table scratch", f8="rate")
SLICE_STATE = build_record_dtype(f8="origin level left right", i8="left_steps right_steps", b1="is_done")
_SLICE_WIDTH = 6.0  # in the metric's standard deviations
_MAX_STEPS_OUT, _MAX_EVALUATIONS = 64, 400

type Addresses = tuple[int, int, int]


class Workspace(NamedTuple):
    inputs: np.ndarray  # the position, then the centring
    outputs: np.ndarray
    scale: np.ndarray  # (dimension,)
    gradients: np.ndarray  # (coordinate of an update, lane)
    precision: np.ndarray  # (lane, coordinate, coordinate)
    slices: np.ndarray  # (coordinate, lane) of SLICE_STATE


@native()
def _draw_log_gamma(shape: float, rng: Generator) -> float:
    """Draw log Gamma(a) as log Gamma(a + 1) + log(U) / a, which does not underflow for small a = `shape`."""
    return math.log(rng.standard_gamma(shape + 1)) - rng.standard_exponential() / shape


@native()
def _get_probe(kind: int, rate: float, origin: float, scale: float, is_second: bool) -> tuple[float, float]:
    """Return one of two gradient evaluation points u, and T(u). The points are chosen to avoid cancellation."""
    if kind == NORMAL:
        u = origin + scale if is_second else origin
        return u, u - origin
    if kind == GAMMA:
        exponent = 100.0 if is_second else -100.0
        return exponent / rate, math.exp(exponent)
    u = 2.0 if is_second else -2.0
    return u, 1 / (1 + math.exp(-u))


@native()
def _draw_independent(
    kind: int, rate: float, kernel: Addresses, indices: np.ndarray, work: Workspace, rng: Generator
) -> int:
    """Draw conditionally independent coordinates exactly. One with an improper conditional keeps its value."""
    for is_second in (False, True):
        for j, i in enumerate(indices):
            for lane in range(LANES):
                if is_second:
                    work.gradients[j, lane] = work.outputs[1 + i, lane]
                else:
                    work.slices[j, lane].origin = work.inputs[i, lane]
                origin = work.slices[j, lane].origin
                work.inputs[i, lane] = _get_probe(kind, rate, origin, work.scale[i], is_second)[0]
        call_kernel(kernel, work.inputs, work.outputs)
    for j, i in enumerate(indices):
        for lane in range(LANES):
            origin = work.slices[j, lane].origin
            low = _get_probe(kind, rate, origin, work.scale[i], False)[1]
            high = _get_probe(kind, rate, origin, work.scale[i], True)[1]
            beta = (work.gradients[j, lane] - work.outputs[1 + i, lane]) / (high - low)
            alpha, u = work.gradients[j, lane] + beta * low, math.nan
            if kind == NORMAL and beta > 0:
                u = origin + alpha / beta + rng.standard_normal() / math.sqrt(beta)
            elif kind == GAMMA and 0 < alpha / rate < math.inf and beta / rate > 0:
                u = (_draw_log_gamma(alpha / rate, rng) - math.log(beta / rate)) / rate
            elif kind == BETA and 0 < alpha < beta < math.inf:
                u = _draw_log_gamma(alpha, rng) - _draw_log_gamma(beta - alpha, rng)
            work.inputs[i, lane] = u if math.isfinite(u) else origin
    return 2


@native()
def _draw_joint_normal(kernel: Addresses, indices: np.ndarray, work: Workspace, rng: Generator) -> int:
    """With gradient g and precision L L', the draw is u + L'^-1 (L^-1 g + z) for standard normal z."""
    size = len(indices)
    call_kernel(kernel, work.inputs, work.outputs)
    for j, i in enumerate(indices):
        for lane in range(LANES):
            work.gradients[j, lane] = work.outputs[1 + i, lane]
    for j, i in enumerate(indices):
        for lane in range(LANES):
            work.slices[j, lane].origin = work.inputs[i, lane]
            work.inputs[i, lane] += work.scale[i]
        call_kernel(kernel, work.inputs, work.outputs)
        for lane in range(LANES):
            origin = work.slices[j, lane].origin
            for k in range(j + 1):
                decrease = work.gradients[k, lane] - work.outputs[1 + indices[k], lane]
                work.precision[lane, j, k] = decrease / (work.inputs[i, lane] - origin)
            work.inputs[i, lane] = origin

    for lane in range(LANES):
        cholesky, shift = work.precision[lane], work.gradients[:, lane]
        for j in range(size):  # the Cholesky factor and the forward solve, a row at a time
            for k in range(j + 1):
                residual = cholesky[j, k]
                for m in range(k):
                    residual -= cholesky[j, m] * cholesky[k, m]
                cholesky[j, k] = residual / cholesky[k, k] if k < j else np.sqrt(residual)
                shift[j] = shift[j] - cholesky[j, k] * shift[k] if k < j else shift[j] / cholesky[j, j]
        for j in range(size - 1, -1, -1):
            shift[j] += rng.standard_normal()
            for k in range(j + 1, size):
                shift[j] -= cholesky[k, j] * shift[k]
            shift[j] /= cholesky[j, j]
        if math.isfinite(shift[0]):  # it depends on every other element
            for j, i in enumerate(indices):
                work.inputs[i, lane] += shift[j]
    return size + 1


@native()
def _draw_slice(kernel: Addresses, indices: np.ndarray, work: Workspace, rng: Generator) -> int:
    """Slice sampling by stepping out and shrinking (Neal 2003, figures 3 and 5), of independent coordinates at once."""
    call_kernel(kernel, work.inputs, work.outputs)
    for j, i in enumerate(indices):
        for lane in range(LANES):
            state, width = work.slices[j, lane], _SLICE_WIDTH * work.scale[i]
            state.origin = work.inputs[i, lane]
            state.level = work.outputs[j, lane] - rng.standard_exponential()
            state.left = state.origin - width * rng.random()
            state.right = state.left + width
            state.left_steps = int(_MAX_STEPS_OUT * rng.random())
            state.right_steps = _MAX_STEPS_OUT - 1 - state.left_steps
            state.is_done = not math.isfinite(state.level)

    call_count, is_pending = 1, True
    while is_pending:
        for j, i in enumerate(indices):
            for lane in range(LANES):
                state = work.slices[j, lane]
                if state.is_done:
                    continue
                if call_count == _MAX_EVALUATIONS:  # by now the interval has shrunk to its origin
                    work.inputs[i, lane], state.is_done = state.origin, True
                elif state.left_steps or state.right_steps:
                    work.inputs[i, lane] = state.left if state.left_steps else state.right
                else:
                    work.inputs[i, lane] = state.left + (state.right - state.left) * rng.random()
        call_kernel(kernel, work.inputs, work.outputs)
        call_count, is_pending = call_count + 1, False
        for j, i in enumerate(indices):
            for lane in range(LANES):
                state, width = work.slices[j, lane], _SLICE_WIDTH * work.scale[i]
                if state.is_done:
                    continue
                is_inside = state.level < work.outputs[j, lane] < math.inf
                if state.left_steps:
                    state.left -= width * is_inside
                    state.left_steps = (state.left_steps - 1) * is_inside
                elif state.right_steps:
                    state.right += width * is_inside
                    state.right_steps = (state.right_steps - 1) * is_inside
                elif is_inside:
                    state.is_done = True
                elif work.inputs[i, lane] < state.origin:
                    state.left = work.inputs[i, lane]
                else:
                    state.right = work.inputs[i, lane]
                is_pending |= not state.is_done
    return call_count


@native()
def run_sweeps(
    updates: np.ndarray, indices: np.ndarray, density: Addresses, work: Workspace, batch: Batch
) -> None:
    """Apply all `updates` in order for each draw of `batch`. `indices` holds their coordinates."""
    rng, stats, positions = batch.rng, batch.stats, batch.positions
    for iteration in range(stats.shape[1]):
        call_count = 1
        for update in updates:
            kernel = update.function, update.table, update.scratch
            coordinates = indices[update.first : update.last]
            if update.kind == SLICE:
                call_count += _draw_slice(kernel, coordinates, work, rng)
            elif update.kind == JOINT_NORMAL:
                call_count += _draw_joint_normal(kernel, coordinates, work, rng)
            else:
                call_count += _draw_independent(update.kind, update.rate, kernel, coordinates, work, rng)
        call_kernel(density, work.inputs, work.outputs)
        for lane in range(LANES):
            stats[lane, iteration].lp, stats[lane, iteration].n_steps = work.outputs[0, lane], call_count
            for i in range(positions.shape[2]):
                positions[lane, iteration, i] = work.inputs[i, lane]
