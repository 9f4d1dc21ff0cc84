"""The population coefficients of a linear predictor: one vector, with a prior for each element.

The vector holds the coefficients as the user reads them. Centring and scaling happen in the map from the
sampler's coordinates, so they change neither the priors nor what is reported.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayesvet.distributions import Distribution, Normal
from bayesvet.distributions.base import FisherMetric
from bayesvet.distributions.supports import Support, is_unbounded
from bayesvet.formula.constraints import ConstrainedSupport, LinearConstraint
from bayesvet.formula.prior_text import format_prior, is_built_in
from bayesvet.graph.node import Node, Shape, as_node, index_node
from bayesvet.graph.ops.elementwise import broadcast, exp, log, where
from bayesvet.graph.ops.functions import cumsum
from bayesvet.graph.ops.structure import concatenate, scatter

_MAX_REJECTION_ROUNDS = 40


@dataclass(frozen=True)
class Standardisation:
    """The location and scale of the coefficients b. Each array has one value for each coefficient.

    `intercept_signs` is 1 for an intercept, -1 for a cutpoint and 0 for a slope, and `means` holds the means of
    the slopes' columns, so b + intercept_signs * (means @ b) are the coefficients with the predictors centred. The
    sampler sees those less `centres`, divided by `scales`. The first `cutpoint_count` coefficients increase
    within consecutive runs of `run_length`. If cutpoints differ in their slopes, `means` has a column for each.
    """

    intercept_signs: np.ndarray
    means: np.ndarray
    centres: np.ndarray
    scales: np.ndarray
    cutpoint_count: int = 0
    run_length: int = 1

    def compute_shift[Array: (Node, np.ndarray)](
        self, values: Array, intercept_signs: np.ndarray
    ) -> Array | float:
        if not (intercept_signs.any() and self.means.any()):
            return 0.0
        shift = values @ self.means
        return intercept_signs * (shift[..., None] if self.means.ndim == 1 else shift)


def _select_elements(vector: Node, positions: np.ndarray) -> Node:
    """Return the elements at increasing `positions`. Indexing costs the compiler a loop, even if it takes them all."""
    return vector if len(positions) == len(vector) else vector[positions]


def _select_element(index: int, argument: Node, event_ndim: int) -> Node:
    return as_node(argument.value[index]) if argument.ndim > event_ndim else argument


def _assemble_vector(pieces: Sequence[Node], positions: Sequence[np.ndarray]) -> Node:
    """Return the vector that has each of `pieces` at its `positions`."""
    arrays = [broadcast(piece, indices.shape) for piece, indices in zip(pieces, positions, strict=True)]
    joined = concatenate(arrays) if len(arrays) > 1 else arrays[0]
    order = np.argsort(np.concatenate(positions))
    return joined if np.all(np.diff(order) == 1) else joined[order]


class _StandardisedSupport(Support):
    """The map from the sampler's coordinates. A coefficient with bounds keeps the map of its prior."""

    def __init__(
        self, standardisation: Standardisation, bounded: Sequence[tuple[np.ndarray, Support]]
    ) -> None:
        self.standardisation, self.bounded = standardisation, bounded
        is_real = np.ones(len(standardisation.scales), dtype=bool)
        for indices, _ in bounded:
            is_real[indices] = False
        self.intercept_signs = standardisation.intercept_signs * is_real
        self.cutpoint_count = standardisation.cutpoint_count if standardisation.run_length > 1 else 0
        self.real_indices = np.flatnonzero(is_real)[self.cutpoint_count :]
        # The cutpoints whose coordinate is the log of the gap to the previous one.
        self.gap_indices = np.flatnonzero(np.arange(self.cutpoint_count) % standardisation.run_length)

    def contains(self, x: Node) -> Node:
        is_inside, gaps = as_node(1.0), self.gap_indices
        for indices, support in self.bounded:
            is_inside = is_inside * (
                np.sum(1 - support.contains(x[..., indices]), axis=-1, keepdims=True) == 0
            )
        if len(gaps):
            is_inside = is_inside * (np.sum(x[..., gaps] < x[..., gaps - 1], axis=-1, keepdims=True) == 0)
        return broadcast(is_inside, x.shape)

    def constrain(self, free: Node) -> tuple[Node, Node]:
        scales, count = self.standardisation.scales, self.cutpoint_count
        scaled = self.standardisation.centres + scales * free
        pieces: list[tuple[Node, Node | np.ndarray, np.ndarray]]  # values, log Jacobians, indices
        pieces = [
            (
                _select_elements(scaled, self.real_indices),
                np.log(scales[self.real_indices]),
                self.real_indices,
            )
        ]
        if count:
            indices, length = np.arange(count), self.standardisation.run_length
            is_gap = indices % length > 0
            steps = where(is_gap, scales[:count] * exp(free[:count]), scaled[:count])
            cutpoints = cumsum(steps) if length == count else cumsum(steps.reshape(-1, length), 1).reshape(-1)
            pieces.append((cutpoints, np.log(scales[:count]) + free[:count] * is_gap, indices))
        pieces += [(*support.constrain(free[indices]), indices) for indices, support in self.bounded]
        values, log_jacobians, positions = zip(*(piece for piece in pieces if len(piece[2])), strict=True)
        centred = _assemble_vector(values, positions)
        shift = self.standardisation.compute_shift(centred, self.intercept_signs)
        return centred - shift, _assemble_vector(log_jacobians, positions)

    def unconstrain(self, x: Node) -> Node:
        scales, gaps = self.standardisation.scales, self.gap_indices
        centred = x + self.standardisation.compute_shift(x, self.intercept_signs)
        linear_indices = np.concatenate(
            [np.setdiff1d(np.arange(self.cutpoint_count), gaps), self.real_indices]
        )
        pieces = [
            (
                _select_elements((centred - self.standardisation.centres) / scales, linear_indices),
                linear_indices,
            )
        ]
        if len(gaps):
            pieces.append((log((x[gaps] - x[gaps - 1]) / scales[gaps]), gaps))
        pieces += [(support.unconstrain(x[indices]), indices) for indices, support in self.bounded]
        return _assemble_vector(*zip(*(piece for piece in pieces if len(piece[1])), strict=True))

    def __str__(self) -> str:
        return "regression coefficients"


class Coefficients(Distribution):
    """Independent `priors`, one for each coefficient. Those of one kind form a block, at `positions`.

    Where `is_centred` is true, the prior is that of an intercept or cutpoint with the predictors at their means.
    That shear has determinant 1. Cutpoints are the order statistics of draws from their common prior.
    The density is not renormalised for `constraints`, which must imply any order of the cutpoints.
    """

    def __init__(
        self,
        priors: Sequence[Distribution],
        is_centred: np.ndarray,
        standardisation: Standardisation,
        constraints: Sequence[LinearConstraint] = (),
    ) -> None:
        self.standardisation = standardisation
        self.intercept_signs = standardisation.intercept_signs * is_centred
        indices_by_kind: dict[object, list[int]] = {}
        for position, prior in enumerate(priors):
            kind = (
                Normal if type(prior) is Normal else format_prior(prior) if is_built_in(prior) else id(prior)
            )
            indices_by_kind.setdefault(kind, []).append(position)
        self.positions = [np.array(positions) for positions in indices_by_kind.values()]
        self.blocks = [
            Normal(
                *np.array(
                    [[node.value for node in priors[index].get_argument_nodes()] for index in positions]
                ).T
            )
            if kind is Normal
            else priors[positions[0]]
            for kind, positions in indices_by_kind.items()
        ]
        self.proper = all(prior.proper for prior in priors)
        self.normalised = all(prior.normalised for prior in priors)
        pairs = zip(self.positions, self.blocks, strict=True)
        bounded = [(indices, block.support) for indices, block in pairs if not is_unbounded(block.support)]
        self.support = _StandardisedSupport(standardisation, bounded)
        # A coefficient whose prior has bounds cannot be shifted. The likelihood then excludes invalid values.
        if constraints and not any(c.direction[indices].any() for c in constraints for indices, _ in bounded):
            unordered = _StandardisedSupport(replace(standardisation, run_length=1), bounded)
            self.support = ConstrainedSupport(unordered, constraints, can_scale=not bounded)

    def get_element_priors(self) -> list[Distribution]:
        """Return the prior of each coefficient, in order."""
        priors = {
            position: block.map_arguments(partial(_select_element, index))
            for indices, block in zip(self.positions, self.blocks, strict=True)
            for index, position in enumerate(indices)
        }
        return [priors[position] for position in sorted(priors)]

    def rescale_prior(self, factor: float | np.ndarray) -> Distribution:
        """Rescale each coefficient's prior. Cutpoints share one, which takes their first `factor` other than 1."""
        factors, cutpoint_count = (
            np.full(self.batch_shape, factor, dtype=float),
            self.standardisation.cutpoint_count,
        )
        if cutpoint_count:
            factors[:cutpoint_count] = factors[np.argmax(factors[:cutpoint_count] != 1)]
        blocks = [
            block.rescale_prior(factors[indices] if np.ptp(factors[indices]) else float(factors[indices[0]]))
            for indices, block in zip(self.positions, self.blocks, strict=True)
        ]
        return self._replace(blocks=blocks)

    @property
    def batch_shape(self) -> Shape:
        return self.intercept_signs.shape

    def _centre_intercepts(self, x: Node) -> Node:
        return x + self.standardisation.compute_shift(x, self.intercept_signs)

    def log_density(self, x: Node) -> Node:
        centred, count = self._centre_intercepts(x), self.standardisation.cutpoint_count
        pairs = zip(self.positions, self.blocks, strict=True)
        pieces = [block.log_density(_select_elements(centred, indices)) for indices, block in pairs]
        density = _assemble_vector(pieces, self.positions)
        length = self.standardisation.run_length
        return density + math.lgamma(length + 1) / length * (np.arange(len(x)) < count) if count else density

    def information(self, x: Node) -> FisherMetric | None:
        centred, pairs = self._centre_intercepts(x), []
        for indices, block in zip(self.positions, self.blocks, strict=True):
            if (information := block.information(centred[indices])) is None:
                return None
            for pair in information:
                coordinate, weight = (
                    scatter([broadcast(node, indices.shape), index_node(indices)], x.shape) for node in pair
                )
                pairs.append((coordinate, weight))
        return pairs

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        """Draw by rejection under constraints. A draw that fails every round gives means at their bounds."""
        values = self._sample_unconstrained(rng, size).reshape(-1, size[-1])
        if isinstance(self.support, ConstrainedSupport):
            pending = np.arange(len(values))
            for _ in range(_MAX_REJECTION_ROUNDS):
                pending = pending[self.support.test_constraints(as_node(values[pending])).value == 0]
                if not len(pending):
                    break
                values[pending] = self._sample_unconstrained(rng, (len(pending), size[-1]))
        return values.reshape(size)

    def _sample_unconstrained(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        values, length = np.empty(size), self.standardisation.run_length
        for indices, block in zip(self.positions, self.blocks, strict=True):
            values[..., indices] = block.sample(rng, (*size[:-1], len(indices)))
        for start in range(0, self.standardisation.cutpoint_count, length):
            values[..., start : start + length].sort(axis=-1)
        return values - self.standardisation.compute_shift(values, self.intercept_signs)

    def __repr__(self) -> str:
        return " and ".join(
            format_prior(block, 3) if block.shape < (9,) else "Normal(...)" for block in self.blocks
        )
