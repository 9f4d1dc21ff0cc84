"""Estimates the centring whose pseudo-observations match a posterior's gradient and curvature.

With v = u + shift and Q = A' diag(q) A, the log density has the gradient L'A' diag(q) (y - A v) - e in a group's e,
and the curvature I + L'QL. Both are local, so the chains need not have mixed. Points are on the first axis, and
each is weighted by its squared scale, which is its information about Q.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from bayesvet.posterior.centring.reparameterisation import (
    Entry,
    Matrix,
    StandardisedEffects,
    iterate_normal_conditionals,
)

_DIFFERENCE_STEP = 1e-4  # of a forward difference, in conditional standard deviations
_MIN_INFORMATION = 1e-6  # r, below which a pseudo-observation is dropped

type GradientFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


def estimate_centring(
    effects: StandardisedEffects, centring: np.ndarray, compute_gradient: GradientFunction, rng: Generator
) -> np.ndarray:
    """Return a new centring. `compute_gradient(z, centring)` is that of the log density in this hierarchy's z.

    Each block is evaluated non-centred, where z is e. All groups are perturbed at once, with random signs.
    """
    estimate, precision = np.zeros_like(centring), effects.compute_precisions(centring)
    for block in effects.blocks:
        non_centred = centring.copy()
        for j in block:
            effects.get_column(non_centred, j)[...] = 0
        position = effects.compute_position(non_centred)
        gradient = compute_gradient(position, non_centred)
        curvature: Matrix = {}
        for k in block:
            step = _DIFFERENCE_STEP * rng.choice([-1.0, 1.0], effects.noise[k].shape) / np.sqrt(precision[k])
            perturbed = position.copy()
            effects.get_column(perturbed, k)[...] += step
            change = compute_gradient(perturbed, non_centred) - gradient
            curvature |= {(i, k): -effects.get_column(change, i) / step for i in block}

        q, a = _factorise_information(effects.scale, block, curvature, len(position))
        y = _estimate_observations(effects, block, q, a, gradient)
        for j in block:
            rows = [q[j], y[j], *(a[j, k] for k in range(j + 1, block.stop))]
            effects.get_column(estimate, j)[: len(rows)] = np.where(
                (q[j] > 0) & np.isfinite(sum(rows)), rows, 0
            )
    return estimate


def _estimate_information(scale: Matrix, curvature: Matrix) -> Matrix:
    """Return the Q for which the sum of L'QL over the points is that of curvature - I, by back substitution."""
    information: Matrix = {}
    for i, k in sorted(curvature, reverse=True):
        residual = np.nansum((curvature[i, k] + curvature[k, i]) / 2 - (i == k), axis=0)
        for (a, b), entry in information.items():
            if a >= i and b >= k:
                residual = residual - entry * np.sum(scale[a, i] * scale[b, k], axis=0)
        information[i, k] = residual / np.sum(scale[i, i] * scale[k, k], axis=0)
    return information


def _factorise_information(
    scale: Matrix, block: range, curvature: Matrix, point_count: int
) -> tuple[dict[int, Entry], Matrix]:
    """Return q and A with Q = A' diag(q) A, clipped to q >= 0 where noise or heavy tails make Q indefinite."""
    residual, q, a = _estimate_information(scale, curvature), {}, {}
    for j in block:
        variance = sum(np.sum(scale[j, k] ** 2, axis=0) for k in range(block.start, j + 1)) / point_count
        is_informative = residual[j, j] * variance > _MIN_INFORMATION
        q[j] = np.where(is_informative, residual[j, j], 0.0)
        for k in range(j, block.stop):
            limit = np.sqrt(np.maximum(residual[k, k], 0) / q[j])
            a[j, k] = np.where(is_informative, np.clip(residual[j, k] / q[j], -limit, limit), float(j == k))
        for i, k in residual:
            if min(i, k) > j:
                residual[i, k] = residual[i, k] - q[j] * a[j, i] * a[j, k]
    return q, a


def _estimate_observations(
    effects: StandardisedEffects, block: range, q: dict[int, Entry], a: Matrix, gradient: np.ndarray
) -> dict[int, Entry]:
    """Return y, by least squares from L'h = gradient + e + L'Q v at each point, where h = A' diag(q) y."""
    scale, noise = effects.scale, effects.noise
    value = {i: sum((scale[i, k] * noise[k] for k in range(i + 1)), effects.mean[i]) for i in block}
    predicted = {j: sum(a[j, k] * value[k] for k in range(j, block.stop)) for j in block}
    weighted = {i: sum(a[j, i] * q[j] * predicted[j] for j in range(block.start, i + 1)) for i in block}
    projected = {k: sum(scale[i, k] * weighted[i] for i in range(k, block.stop)) for k in block}
    target = {k: effects.get_column(gradient, k) + noise[k] + projected[k] for k in block}
    columns = {i: range(block.start, i + 1) for i in block}
    triangle = [(i, j) for i in block for j in columns[i]]
    gram = {(i, j): sum((scale[i, k] * scale[j, k]).sum(axis=0) for k in columns[j]) for i, j in triangle}
    moments = {i: np.nansum(sum(scale[i, k] * target[k] for k in columns[i]), axis=0) for i in block}
    h: dict[int, Entry] = {}
    y: dict[int, Entry] = {}
    for j, (solution, _) in zip(block, iterate_normal_conditionals(block, gram, moments, h), strict=True):
        h[j] = solution
        y[j] = np.where(q[j] > 0, (solution - sum(a[i, j] * q[i] * y[i] for i in y)) / q[j], 0.0)
    return y
