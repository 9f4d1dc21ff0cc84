"""Partial non-centred reparameterisation of location-scale hierarchies, for each group and each value of the scale.

An effect is u = m + s e, with e standard. Approximate the likelihood of u + shift by one normal pseudo-observation
y of precision q (`shift` is what the likelihood adds to u, such as an intercept; see `shifts`). Given m and s,

    e ~ Normal(q s (y - m - shift) / (1 + r), 1 / sqrt(1 + r)),    r = q s^2,

and the sampler moves z, which is e standardised by that mean and standard deviation. Where s is small or the data
weak, z is the non-centred e; where s is large or the data ample, z is the centred u + shift, rescaled. A fixed
partial centring (Gorinova, Moore and Hoffman 2020) removes one end of a funnel; this removes both,
as in Kleppe (2019), "Dynamically rescaled Hamiltonian Monte Carlo".

A group's correlated effects, u = m + L e, are standardised jointly, since the data may fix only a combination of
them, as they do of an intercept and the slope of an uncentred predictor. Observation j is then of
sum_k a_jk (u_k + shift_k), for a unit upper triangular matrix A, and e has the precision I + L'A' diag(q) A L.
The work grows as the cube of their number, so they are taken in blocks of `JOINT_BLOCK_SIZE`, each given the earlier.

A *centring* holds q, y and then the diagonals of A above the main one, on its first axis. Zeros mean non-centred,
and any centring with q >= 0 gives the same posterior.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayesvet.distributions.base import LocationScaleForm
from bayesvet.graph.node import Node, Shape
from bayesvet.graph.ops.elementwise import broadcast
from bayesvet.graph.ops.linalg import diagonal, solve_triangular
from bayesvet.graph.ops.structure import reshape

JOINT_BLOCK_SIZE = 4
MAX_CORRELATED_SIZE = 12  # larger correlated blocks are always non-centred

type Entry = Any  # a graph node or an array: the algebra is the same for both
type Matrix = dict[tuple[int, int], Entry]  # the entries of a small matrix for each group, by row and column


def iterate_normal_conditionals(
    block: range, precision: Matrix, potential: dict[int, Entry], values: Entry
) -> Iterator[tuple[Entry, Entry]]:
    """For x ~ Normal(P^-1 potential, P^-1), yield the mean and precision of each x_j given `values[k]` for k < j.

    Overwrite `potential` and the lower triangle `precision`. Each value is read only after its mean is yielded.
    """
    for j in reversed(block):  # Gaussian elimination marginalises the later elements
        for i in range(block.start, j):
            multiplier = precision[j, i] * (1 / precision[j, j])
            potential[i] = potential[i] - multiplier * potential[j]
            for k in range(block.start, i + 1):
                precision[i, k] = precision[i, k] - multiplier * precision[j, k]
    for j in block:
        offset = sum(precision[j, k] * values[k] for k in range(block.start, j))
        yield (potential[j] - offset) * (1 / precision[j, j]), precision[j, j]


@dataclass(frozen=True)
class StandardisedEffects:
    """u + shift, split as `mean + scale @ noise`: graphs, or arrays with points on their first axis.

    For correlated effects, the lists run over their `axis`, and `scale` is a lower triangle. Otherwise each has
    one entry.
    """

    mean: list[Entry]
    scale: Matrix
    noise: list[Entry]
    axis: int | None = None

    @property
    def blocks(self) -> list[range]:
        count = len(self.mean)
        return [range(count)[start : start + JOINT_BLOCK_SIZE] for start in range(0, count, JOINT_BLOCK_SIZE)]

    @property
    def entries(self) -> list[Entry]:
        return [*self.mean, *self.scale.values(), *self.noise]

    def with_entries(self, entries: list[Entry]) -> StandardisedEffects:
        count = len(self.mean)
        scale = dict(zip(self.scale, entries[count:-count], strict=True))
        return StandardisedEffects(entries[:count], scale, entries[-count:], self.axis)

    def get_column(self, array: Entry, j: int) -> Entry:
        return array if self.axis is None else array[..., j, *[slice(None)] * (-1 - self.axis)]

    def join_columns(self, columns: list[Entry]) -> Entry:
        return columns[0] if self.axis is None else np.stack(columns, self.axis)

    def compute_block_mean(self, block: range) -> dict[int, Entry]:
        """Return the mean of each effect in `block`, conditional on the earlier blocks."""
        earlier = range(block.start)
        return {i: sum((self.scale[i, k] * self.noise[k] for k in earlier), self.mean[i]) for i in block}

    def iterate_conditionals(self, centring: Entry) -> Iterator[tuple[Entry, Entry]]:
        """Yield the mean and precision of each column of e, given m, L and the earlier columns of `noise`."""
        for block in self.blocks:
            yield from iterate_normal_conditionals(
                block, *self._build_normal_equations(block, centring), self.noise
            )

    def _build_normal_equations(self, block: range, centring: Entry) -> tuple[Matrix, dict[int, Entry]]:
        """Return the lower triangle of I + L'A' diag(q) A L, and L'A' diag(q) (y - A m)."""
        mean = self.compute_block_mean(block)
        precision: Matrix = {(i, k): float(i == k) for i in block for k in block if k <= i}
        potential: dict[int, Entry] = dict.fromkeys(block, 0.0)
        for j in block:
            q, y, *upper_row = (self.get_column(centring[row], j) for row in range(1 + block.stop - j))
            a = dict(zip(range(j, block.stop), [1.0, *upper_row], strict=True))
            residual = y - sum(a[i] * mean[i] for i in a)
            loading = {k: sum(a[i] * self.scale[i, k] for i in a if i >= k) for k in block}
            for i, k in precision:
                precision[i, k] = precision[i, k] + q * loading[i] * loading[k]
            for i in block:
                potential[i] = potential[i] + q * loading[i] * residual
        return precision, potential

    def compute_precisions(self, centring: Entry) -> list[Entry]:
        """Return 1 + r for each column, which is (dz / de)^2."""
        return [precision for _, precision in self.iterate_conditionals(centring)]

    def compute_fraction(self, centring: np.ndarray) -> np.ndarray:
        """Return the centred fraction r / (1 + r), averaged over the points."""
        return self.join_columns([1 - np.mean(1 / x, axis=0) for x in self.compute_precisions(centring)])

    def compute_position(self, centring: Entry) -> Entry:
        pairs = zip(self.noise, self.iterate_conditionals(centring), strict=True)
        return self.join_columns([(noise - mean) * np.sqrt(precision) for noise, (mean, precision) in pairs])


def is_adjustable(hierarchy: LocationScaleForm) -> bool:
    return not hierarchy.matrix or len(hierarchy.scale) <= MAX_CORRELATED_SIZE


def convert_to_correlated(hierarchy: LocationScaleForm, shape: Shape) -> LocationScaleForm:
    """Give a matrix of a few independent effects per group a diagonal L, so that they are centred jointly."""
    if hierarchy.matrix or len(shape) != 2 or min(shape) > JOINT_BLOCK_SIZE:
        return hierarchy
    axis, group_axis = (-1, -2) if shape[1] <= shape[0] else (-2, -1)
    if (1, 1, *hierarchy.scale.shape)[group_axis] > 1:
        return hierarchy
    return replace(hierarchy, scale=hierarchy.scale * np.eye(shape[axis]), matrix=True, axis=axis)


def get_centring_shape(hierarchy: LocationScaleForm, shape: Shape) -> Shape:
    return 1 + (min(len(hierarchy.scale), JOINT_BLOCK_SIZE) if hierarchy.matrix else 1), *shape


def _build_location_scale(hierarchy: LocationScaleForm, shift: Node, shape: Shape) -> StandardisedEffects:
    mean, scale = hierarchy.loc + shift, hierarchy.scale
    if not hierarchy.matrix or not is_adjustable(hierarchy):
        return StandardisedEffects([mean], {(0, 0): diagonal(scale) if hierarchy.matrix else scale}, [])
    triangle = {(i, k): scale[i, k] for i in range(len(scale)) for k in range(i + 1)}
    effects = StandardisedEffects([], triangle, [], hierarchy.axis)
    return replace(effects, mean=[effects.get_column(broadcast(mean, shape), j) for j in range(len(scale))])


def build_effects_from_position(
    hierarchy: LocationScaleForm, shift: Node, position: Node, centring: Node
) -> tuple[Node, StandardisedEffects]:
    """Return the value u at the sampler's position z, and its decomposition."""
    effects = _build_location_scale(hierarchy, shift, position.shape)
    for j, (mean, precision) in enumerate(effects.iterate_conditionals(centring)):
        effects.noise.append(mean + np.sqrt(1 / precision) * effects.get_column(position, j))
    if not is_adjustable(hierarchy):
        return hierarchy.loc + position @ hierarchy.scale.T, replace(effects, noise=[position])
    scale, noise = effects.scale, effects.noise
    deviations = [sum(scale[i, k] * noise[k] for k in range(i + 1)) for i in range(len(noise))]
    return hierarchy.loc + effects.join_columns(deviations), effects


def build_effects_from_noise(hierarchy: LocationScaleForm, shift: Node, noise: Node) -> StandardisedEffects:
    effects = _build_location_scale(hierarchy, shift, noise.shape)
    return replace(effects, noise=[effects.get_column(noise, j) for j in range(len(effects.mean))])


def standardise_value(hierarchy: LocationScaleForm, value: Node) -> Node:
    if not hierarchy.matrix:
        return (value - hierarchy.loc) / hierarchy.scale
    if hierarchy.axis == -2:
        return solve_triangular(hierarchy.scale, value - hierarchy.loc, lower=True)
    rows = reshape(value - hierarchy.loc, (-1, len(hierarchy.scale)))
    return reshape(solve_triangular(hierarchy.scale, rows.T, lower=True).T, value.shape)
