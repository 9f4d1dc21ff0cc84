"""A position-dependent metric G, compiled, for eight chains at once. A vector is an array (dimension, lane).

G is held as a frame of vectors w_k and values f_k, with G^-1 = sum_k w_k w_k' / f_k. The frame's determinant does not
depend on the position, so log det G is sum_k log f_k up to a constant.

- Fisher: G is the curvature C itself, and the frame comes from its LDL' factors.
- SoftAbs (Betancourt 2013, arXiv:1212.4693): the frame holds the eigenvectors of C in the coordinates of the pooled
  metric M, and each eigenvalue l becomes f(l) = l coth(l / SOFTABS_FLOOR), a smooth absolute value.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from bayesvet.compiler.ir import LANES
from bayesvet.inference.mcmc.simd import call_kernel, load, splat, store
from bayesvet.runtime.numba_cache import native

SOFTABS_FLOOR = 1.0  # the minimum SoftAbs eigenvalue, relative to the pooled metric
_MAX_SWEEPS, _OFF_DIAGONAL_TOLERANCE = 20, 1e-10  # of Jacobi rotations


class Geometry(NamedTuple):
    softabs: bool
    product: tuple[int, int, int]  # the addresses of a `Curvature`'s kernels
    derivative: tuple[int, int, int]
    inputs: np.ndarray  # of every kernel; the next three are views of it
    position: np.ndarray
    right: np.ndarray
    left: np.ndarray
    output: np.ndarray  # the output of either kernel
    eigenvalues: np.ndarray  # (k, lane): the f_k, which are the eigenvalues of G in the frame
    coefficients: np.ndarray  # (k, lane), for intermediate results
    weights: np.ndarray  # (k, lane), for intermediate results
    frame: np.ndarray  # (k, dimension, lane)
    matrix: np.ndarray  # (k, k, lane): for SoftAbs, C in the frame, whose diagonal ends as the eigenvalues
    basis: np.ndarray  # (k, dimension, lane): a frame in which M is the identity
    pooled: np.ndarray  # (dimension, dimension, lane): M
    rotation: np.ndarray  # (cosine and sine, lane)


@native()
def dot(a: np.ndarray, b: np.ndarray) -> Any:
    result = splat(0.0)
    for i in range(len(a)):
        result += load(a, i, 0) * load(b, i, 0)
    return result


@native()
def add_scaled(result: np.ndarray, a: np.ndarray, multiplier: Any, b: np.ndarray) -> None:
    """result = a + multiplier b, with one multiplier per lane."""
    for i in range(len(a)):
        store(result, i, 0, load(a, i, 0) + multiplier * load(b, i, 0))


@native()
def assign(result: np.ndarray, a: np.ndarray) -> None:
    for i in range(len(a)):
        store(result, i, 0, load(a, i, 0))


@native()
def clear(result: np.ndarray) -> None:
    for i in range(len(result)):
        store(result, i, 0, splat(0.0))


@native()
def combine_vectors(result: np.ndarray, vectors: np.ndarray, coefficients: np.ndarray) -> None:
    """result = sum_k coefficients_k vectors_k"""
    clear(result)
    for k in range(len(vectors)):
        add_scaled(result, result, load(coefficients, k, 0), vectors[k])


@native()
def reset_frame(metric: Geometry) -> None:
    """Reset the frame to `metric.basis`. SoftAbs otherwise starts from the frame of the previous position."""
    for k in range(len(metric.frame)):
        assign(metric.frame[k], metric.basis[k])


@native()
def decompose_metric(metric: Geometry) -> None:
    """Set the frame and the f_k for `metric.position`. If G is not positive definite, some f_k is not positive."""
    if metric.softabs:
        _decompose_softabs(metric)
        return
    for k in range(len(metric.frame)):  # Gram-Schmidt on the unit vectors, in the inner product of G
        clear(metric.right)
        store(metric.right, k, 0, splat(1.0))
        call_kernel(metric.product, metric.inputs, metric.output)
        assign(metric.frame[k], metric.right)
        output = metric.output[: k + 1]
        for j in range(k):
            projection = dot(metric.frame[j, : j + 1], output) / load(metric.eigenvalues, j, 0)
            add_scaled(metric.frame[k], metric.frame[k, : j + 1], splat(0.0) - projection, metric.frame[j])
        store(metric.eigenvalues, k, 0, dot(output, metric.frame[k]))


@native()
def _decompose_softabs(metric: Geometry) -> None:
    """Diagonalise by cyclic Jacobi rotations, warm-started from the eigenvectors at the previous position."""
    size, matrix = len(metric.frame), metric.matrix
    for k in range(size):
        assign(metric.right, metric.frame[k])
        call_kernel(metric.product, metric.inputs, metric.output)
        for j in range(k + 1):
            store(matrix[k], j, 0, dot(metric.frame[j], metric.output))
            store(matrix[j], k, 0, load(matrix[k], j, 0))
    for _ in range(_MAX_SWEEPS):
        has_rotated = False
        for k in range(size):
            for j in range(k):
                if _choose_rotation(metric, j, k):
                    _apply_rotation(metric, j, k)
                    has_rotated = True
        if not has_rotated:
            break
    for k in range(size):
        for lane in range(LANES):
            ratio = matrix[k, k, lane] / SOFTABS_FLOOR
            value = SOFTABS_FLOOR if abs(ratio) < 1e-8 else SOFTABS_FLOOR * ratio / math.tanh(ratio)
            metric.eigenvalues[k, lane] = value


@native()
def _choose_rotation(metric: Geometry, j: int, k: int) -> bool:
    """Set the rotation that zeroes element (j, k). Return whether any lane needs one."""
    is_needed, matrix = False, metric.matrix
    for lane in range(LANES):
        first, second, off_diagonal = matrix[j, j, lane], matrix[k, k, lane], matrix[j, k, lane]
        cosine, sine = 1.0, 0.0
        if abs(off_diagonal) > _OFF_DIAGONAL_TOLERANCE * (SOFTABS_FLOOR + min(abs(first), abs(second))):
            ratio = (second - first) / (2 * off_diagonal)
            tangent = math.copysign(1.0, ratio) / (abs(ratio) + math.sqrt(1 + ratio * ratio))
            cosine = 1 / math.sqrt(1 + tangent * tangent)
            sine, is_needed = tangent * cosine, True
        metric.rotation[0, lane], metric.rotation[1, lane] = cosine, sine
    return is_needed


@native()
def _apply_rotation(metric: Geometry, j: int, k: int) -> None:
    cosine, sine = load(metric.rotation, 0, 0), load(metric.rotation, 1, 0)
    for rows in (metric.frame, metric.matrix):
        for i in range(len(rows)):
            a, b = load(rows[j], i, 0), load(rows[k], i, 0)
            store(rows[j], i, 0, cosine * a - sine * b)
            store(rows[k], i, 0, sine * a + cosine * b)
    for i in range(len(metric.matrix)):
        a, b = load(metric.matrix[i], j, 0), load(metric.matrix[i], k, 0)
        store(metric.matrix[i], j, 0, cosine * a - sine * b)
        store(metric.matrix[i], k, 0, sine * a + cosine * b)


@native()
def solve_metric(metric: Geometry, momentum: np.ndarray, velocity: np.ndarray) -> None:
    """velocity = G^-1 momentum. Its coordinates in the frame are left in `metric.coefficients`."""
    for k in range(len(metric.frame)):
        store(metric.coefficients, k, 0, dot(metric.frame[k], momentum) / load(metric.eigenvalues, k, 0))
    combine_vectors(velocity, metric.frame, metric.coefficients)


@native()
def multiply_metric(metric: Geometry, velocity: np.ndarray, momentum: np.ndarray) -> None:
    """momentum = G velocity, which for SoftAbs is M W f W' M velocity."""
    if not metric.softabs:
        assign(metric.right, velocity)
        call_kernel(metric.product, metric.inputs, momentum)
        return
    combine_vectors(metric.output, metric.pooled, velocity)
    for k in range(len(metric.frame)):
        store(metric.coefficients, k, 0, dot(metric.frame[k], metric.output) * load(metric.eigenvalues, k, 0))
    combine_vectors(metric.output, metric.frame, metric.coefficients)
    combine_vectors(momentum, metric.pooled, metric.output)


@native()
def _compute_divided_difference(metric: Geometry, j: int, k: int, lane: int) -> float:
    """(f(l_j) - f(l_k)) / (l_j - l_k) for SoftAbs, or f' where the eigenvalues are equal."""
    first, second = metric.matrix[j, j, lane], metric.matrix[k, k, lane]
    if abs(first - second) > 1e-6 * (SOFTABS_FLOOR + abs(first)):
        return (metric.eigenvalues[j, lane] - metric.eigenvalues[k, lane]) / (first - second)
    ratio, coth = first / SOFTABS_FLOOR, metric.eigenvalues[j, lane] / first
    return 2 * ratio / 3 if abs(ratio) < 1e-3 else coth - ratio * (coth * coth - 1)


@native()
def _add_half_derivative(metric: Geometry, result: np.ndarray) -> None:
    """Add half the gradient of left' C right to `result`."""
    call_kernel(metric.derivative, metric.inputs, metric.output)
    add_scaled(result, result, splat(0.5), metric.output)


@native()
def compute_log_determinant_gradient(metric: Geometry, result: np.ndarray) -> None:
    """result = the gradient of log det G / 2, which is sum_k (f'_k / f_k) w_k' dC w_k / 2."""
    clear(result)
    for k in range(len(metric.frame)):
        for lane in range(LANES):
            derivative = _compute_divided_difference(metric, k, k, lane) if metric.softabs else 1.0
            metric.weights[k, lane] = derivative / metric.eigenvalues[k, lane]
        assign(metric.right, metric.frame[k])
        clear(metric.left)
        add_scaled(metric.left, metric.left, load(metric.weights, k, 0), metric.right)
        _add_half_derivative(metric, result)


@native()
def compute_kinetic_force(metric: Geometry, momentum: np.ndarray, result: np.ndarray) -> None:
    """result = minus the gradient of p' G^-1 p / 2 at fixed p, which is v' dG v / 2 for the velocity v."""
    clear(result)
    solve_metric(metric, momentum, metric.right)
    if not metric.softabs:
        assign(metric.left, metric.right)
        _add_half_derivative(metric, result)
        return
    for k in range(len(metric.frame)):
        for j in range(len(metric.frame)):
            for lane in range(LANES):
                product = metric.coefficients[j, lane] * metric.coefficients[k, lane]
                metric.weights[j, lane] = product * _compute_divided_difference(metric, j, k, lane)
        combine_vectors(metric.left, metric.frame, metric.weights)
        assign(metric.right, metric.frame[k])
        _add_half_derivative(metric, result)
