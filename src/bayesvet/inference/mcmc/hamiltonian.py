"""Hamiltonian dynamics for eight chains, in whitened coordinates, where the mass matrix is the identity.

The chains' vectors are rows of one matrix, `vectors[slot + lane]`, padded with zeros to a multiple of eight columns.
Only the gradient is computed with one chain in each SIMD lane.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from bayesvet.compiler.ir import LANES
from bayesvet.compiler.kernel import Kernel, allocate_aligned
from bayesvet.fits.state import Metric
from bayesvet.inference.mcmc.simd import call_kernel, load, load_broadcast, splat, store, sum_lanes, transpose
from bayesvet.runtime.numba_cache import native

inlined: Any = native(forceinline=True)  # for functions that cost no more than a call

POSITION, GRADIENT, MOMENTUM = 0, LANES, 2 * LANES


class Target(NamedTuple):
    """A compiled log density, the arrays of a `Metric`, and the buffers between them."""

    addresses: tuple[int, int, int]
    inputs: np.ndarray  # (position then centring, lane)
    outputs: np.ndarray  # (log density then gradient, lane)
    work: np.ndarray  # (padded dimension, lane)
    projections: np.ndarray  # (padded rank, lane)
    centre: np.ndarray
    scale: np.ndarray
    right_factor: np.ndarray  # the linear map is I + left_factor @ right_factor
    left_factor: np.ndarray  # or I + left_factor, if right_factor has no rows


def build_target(kernel: Kernel, centring: np.ndarray, metric: Metric, scratch: np.ndarray) -> Target:
    """Allocate the buffers of one batch. The caller must keep `scratch`, the kernel's scratch buffer, alive."""
    rank, size = metric.directions.shape
    right_factor, left_factor = metric.directions, metric.directions.T * (metric.stretches - 1)
    if 2 * rank > size:
        right_factor, left_factor = right_factor[:0], left_factor @ right_factor
    right_factor, left_factor = _pad_matrix(right_factor), _pad_matrix(left_factor)
    inputs = allocate_aligned(kernel.input_size, LANES)
    inputs[size:] = centring[:, None]
    return Target(
        kernel.get_addresses(scratch),
        inputs,
        outputs=allocate_aligned(size + 1, LANES),
        work=allocate_aligned(math.ceil(size / LANES) * LANES, LANES),
        projections=allocate_aligned(left_factor.shape[1], LANES),
        centre=np.ascontiguousarray(metric.centre),
        scale=np.ascontiguousarray(metric.scale),
        right_factor=right_factor,
        left_factor=left_factor,
    )


def _pad_matrix(matrix: np.ndarray) -> np.ndarray:
    padded = np.zeros([math.ceil(length / 4) * 4 for length in matrix.shape])
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded


@inlined
def _add_product(matrix: np.ndarray, source: np.ndarray, target: np.ndarray) -> None:
    """target += matrix @ source, with eight independent accumulators to hide the multiply-add latency."""
    for i in range(0, matrix.shape[0], 4):
        a, b = load(target, i, 0), load(target, i + 1, 0)
        c, d = load(target, i + 2, 0), load(target, i + 3, 0)
        e = f = g = h = splat(0.0)
        for k in range(0, matrix.shape[1], 2):
            even, odd = load(source, k, 0), load(source, k + 1, 0)
            a, e = a + load_broadcast(matrix, i, k) * even, e + load_broadcast(matrix, i, k + 1) * odd
            b, f = b + load_broadcast(matrix, i + 1, k) * even, f + load_broadcast(matrix, i + 1, k + 1) * odd
            c, g = c + load_broadcast(matrix, i + 2, k) * even, g + load_broadcast(matrix, i + 2, k + 1) * odd
            d, h = d + load_broadcast(matrix, i + 3, k) * even, h + load_broadcast(matrix, i + 3, k + 1) * odd
        store(target, i, 0, a + e)
        store(target, i + 1, 0, b + f)
        store(target, i + 2, 0, c + g)
        store(target, i + 3, 0, d + h)


@inlined
def _apply_low_rank_update(target: Target) -> None:
    """work += sum_k (stretch_k - 1) u_k (u_k . work), which is its own transpose."""
    work, projections = target.work, target.projections
    if len(projections) == 0:
        return
    for k in range(len(projections)):
        store(projections, k, 0, splat(0.0) if len(target.right_factor) else load(work, k, 0))
    _add_product(target.right_factor, work, projections)
    _add_product(target.left_factor, projections, work)


@inlined
def evaluate_gradient(target: Target, vectors: np.ndarray) -> None:
    """Set each chain's GRADIENT from its POSITION, and store the log densities in `target.outputs[0]`."""
    work, size = target.work, len(target.scale)
    for i in range(0, size, LANES):
        transpose(vectors, POSITION, i, work, i, 0)
    _apply_low_rank_update(target)
    for i in range(size):
        store(target.inputs, i, 0, splat(target.centre[i]) + splat(target.scale[i]) * load(work, i, 0))
    call_kernel(target.addresses, target.inputs, target.outputs)
    for i in range(size):
        store(work, i, 0, splat(target.scale[i]) * load(target.outputs, i + 1, 0))
    _apply_low_rank_update(target)
    for i in range(0, size, LANES):
        transpose(work, i, 0, vectors, GRADIENT, i)


@inlined
def begin_leapfrog(vectors: np.ndarray, lane: int, step: float) -> None:
    """Take a half step of the momentum, then a full step of the position."""
    for i in range(0, vectors.shape[1], LANES):
        momentum = load(vectors, MOMENTUM + lane, i) + splat(step / 2) * load(vectors, GRADIENT + lane, i)
        store(vectors, MOMENTUM + lane, i, momentum)
        store(vectors, POSITION + lane, i, load(vectors, POSITION + lane, i) + splat(step) * momentum)


@inlined
def finish_leapfrog(vectors: np.ndarray, lane: int, step: float) -> float:
    """Take the final half step of the momentum, and return the kinetic energy."""
    squares = splat(0.0)
    for i in range(0, vectors.shape[1], LANES):
        momentum = load(vectors, MOMENTUM + lane, i) + splat(step / 2) * load(vectors, GRADIENT + lane, i)
        store(vectors, MOMENTUM + lane, i, momentum)
        squares += momentum * momentum
    return sum_lanes(squares) / 2


@inlined
def copy_row(source: np.ndarray, row: int, target: np.ndarray, target_row: int) -> None:
    for i in range(0, source.shape[1], LANES):
        store(target, target_row, i, load(source, row, i))


@inlined
def swap_rows(vectors: np.ndarray, row: int, other_row: int) -> None:
    for i in range(0, vectors.shape[1], LANES):
        saved = load(vectors, row, i)
        store(vectors, row, i, load(vectors, other_row, i))
        store(vectors, other_row, i, saved)
