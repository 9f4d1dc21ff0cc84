"""Linear constraints on population coefficients, which the map from the sampler's coordinates enforces.

A Hamiltonian trajectory that meets a hard boundary diverges. So each constraint moves the coefficients along one
direction, such as the intercept, by an amount that is negligible far from the boundary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bayesvet.distributions.supports import Support
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.elementwise import broadcast, log, maximum, softplus
from bayesvet.graph.ops.functions import log1mexp
from bayesvet.graph.ops.structure import reduce_max

_SOFTNESS = 3.0  # The distance from a boundary within which the map bends, in standard errors of a mean.

type Squash = Callable[[Node, Node | None], tuple[Node, Node]]


@dataclass(frozen=True)
class LinearConstraint:
    """0 < `rows` @ b[`indices`] + `offset` < `width`, in units of the distance within which the map bends.

    Adding `direction` to the coefficients b raises every row by 1.
    """

    indices: np.ndarray
    rows: np.ndarray
    offset: np.ndarray
    width: float
    direction: np.ndarray

    @classmethod
    def create(
        cls, rows: np.ndarray, low: np.ndarray, high: np.ndarray, direction: np.ndarray, standard_error: float
    ) -> Self:
        """Return the constraint `low` < `rows` @ b < `high`, where `high` - `low` is the same in every row."""
        unit = _SOFTNESS * standard_error
        sign, bound = (1, low) if np.isfinite(low).all() else (-1, high)
        indices = np.flatnonzero(rows.any(axis=0))
        distinct = np.unique(sign * np.column_stack([rows[:, indices], -bound]), axis=0) / unit
        if np.linalg.matrix_rank(distinct - distinct[0]) == 1:  # Only the ends of a line can be extreme.
            distinct = distinct[[0, -1]]
        width = float(np.min(high - low)) / unit
        return cls(indices, distinct[:, :-1], distinct[:, -1], width, sign * unit * direction)

    def compute_margins(self, b: Node) -> tuple[Node, Node | None]:
        """Return the distances of the lowest row from 0, and of the highest row from a finite `width`."""
        values = b[..., self.indices] @ self.rows.T + self.offset
        return -reduce_max(-values, [-1]), None if np.isinf(self.width) else self.width - reduce_max(
            values, [-1]
        )

    def shift_coefficients(self, b: Node, squash: Squash) -> tuple[Node, Node]:
        """Move `b` along `direction`, so that `squash` acts on its margins. Return the log Jacobian too."""
        shift, log_jacobian = squash(*self.compute_margins(b))
        return b + shift * self.direction, log_jacobian

    def scale_coefficients(self, b: Node, squash: Squash) -> tuple[Node, Node]:
        """Scale `b` so that `squash` keeps the range of its rows below `width`; no shift could fit a wider one.

        The range is homogeneous about a point at which all rows are equal, so that needs a constant `offset`.
        """
        lower, upper = self.compute_margins(b)
        if upper is None or np.ptp(self.offset):
            return b, as_node(0.0)
        row_range, centre = self.width - lower - upper, (self.width / 2 - self.offset[0]) * self.direction
        shift, log_slope = squash(self.width + row_range, self.width - row_range)
        ratio = 1 + shift / maximum(row_range, 1e-12)
        return centre + ratio * (b - centre), log_slope + (len(centre) - 1) * log(ratio)


def _squash(lower: Node, upper: Node | None) -> tuple[Node, Node]:
    """Return the shift that makes the margins `lower` and `upper` positive, and the log derivative of that map."""
    shift, log_slope = softplus(-lower), -softplus(-lower)
    if upper is None:
        return shift, log_slope
    return shift - softplus(-upper), log_slope - softplus(-upper) + log1mexp(-lower - upper)


def _unsquash(lower: Node, upper: Node | None) -> tuple[Node, Node]:
    """Return the shift that inverts `_squash`, with no derivative."""
    return log1mexp(-lower) - (0 if upper is None else log1mexp(-upper)), as_node(0.0)


class ConstrainedSupport(Support):
    """The vectors of `base` that satisfy all `constraints`. The direction of one must not affect the others.

    `can_scale` says that no coefficient has bounds of its own.
    """

    def __init__(self, base: Support, constraints: Sequence[LinearConstraint], can_scale: bool) -> None:
        self.base, self.constraints = base, constraints
        self._steps = [c.scale_coefficients for c in constraints if can_scale] + [
            c.shift_coefficients for c in constraints
        ]

    def test_constraints(self, x: Node) -> Node:
        """Return 1 for each vector along the last axis of `x` that satisfies the constraints, else 0."""
        is_inside = as_node(1.0)
        for constraint in self.constraints:
            for margin in constraint.compute_margins(x):
                is_inside = is_inside if margin is None else is_inside * (margin > 0)
        return is_inside

    def contains(self, x: Node) -> Node:
        is_inside = self.base.contains(x)
        return is_inside * self.test_constraints(x)[..., None] if x.is_constant else is_inside

    def constrain(self, free: Node) -> tuple[Node, Node]:
        values, log_jacobian = self.base.constrain(free)
        log_jacobian = broadcast(log_jacobian, free.shape)
        for step in self._steps:
            values, term = step(values, _squash)
            log_jacobian = log_jacobian + term / free.size
        return values, log_jacobian

    def unconstrain(self, x: Node) -> Node:
        for step in reversed(self._steps):
            x, _ = step(x, _unsquash)
        return self.base.unconstrain(x)

    def __str__(self) -> str:
        return "regression coefficients that give every fitted row a valid distribution"
