"""Supports of vectors and matrices, and their bijections from unconstrained space."""

import math

import numpy as np

from bayesvet.distributions.supports import COUNTS, REAL, Interval, Support, get_bounds
from bayesvet.errors import ModelError
from bayesvet.graph.node import Node, Shape, as_node
from bayesvet.graph.ops.elementwise import broadcast, exp, log, softplus, sqrt, square, tanh, where
from bayesvet.graph.ops.functions import cumsum, log_softmax, softmax
from bayesvet.graph.ops.linalg import cholesky
from bayesvet.graph.ops.structure import concatenate, reduce_sum, reshape, take

TOLERANCE = 1e-5  # of sum and symmetry constraints; accepts values rounded to six decimals


def all_trailing(condition: Node, ndim: int = 1) -> Node:
    """Return 1 where `condition` holds along all of the last `ndim` axes, else 0."""
    return reduce_sum(1 - condition, range(-ndim, 0)) == 0


def _transpose_matrices(matrices: Node) -> Node:
    return np.swapaxes(matrices, -1, -2)  # type: ignore[return-value]


def get_diagonals(matrices: Node) -> Node:
    size = matrices.shape[-1]
    return reshape(matrices, (*matrices.shape[:-2], size * size))[..., :: size + 1]


class ArraySupport(Support):
    """A set of vectors or matrices.

    The compiler cannot eliminate its membership test, and a `where` around a density would prevent splitting it into
    terms. So `contains` tests only constants, and densities add `log_indicator` for other values.
    """

    event_ndim = 1

    def test_constraint(self, x: Node) -> Node:
        """Return 1 for each value of `x` that satisfies the constraint, else 0."""
        raise NotImplementedError

    def contains(self, x: Node) -> Node:
        if not x.is_constant:
            return broadcast(1.0, x.shape[: -self.event_ndim])
        return all_trailing(REAL.contains(x), self.event_ndim) * self.test_constraint(x)

    def log_indicator(self, x: Node) -> Node:
        """Return minus infinity for each non-constant value of `x` outside the set, else 0."""
        return as_node(0.0) if x.is_constant else where(self.test_constraint(x), 0, -np.inf)

    def drop_parameter_bounds(self) -> Support:
        return RealVectors()


class RealVectors(ArraySupport):
    def test_constraint(self, x: Node) -> Node:
        return as_node(1.0)

    def constrain(self, free: Node) -> tuple[Node, Node]:
        return free, as_node(0.0)

    def unconstrain(self, x: Node) -> Node:
        return x

    def __str__(self) -> str:
        return "vectors of finite numbers"


class ZeroSum(ArraySupport):
    """Vectors that sum to 0. The bijection appends a 0 and applies a Householder reflection onto (1, ..., 1)."""

    def test_constraint(self, x: Node) -> Node:
        return abs(reduce_sum(x, -1)) <= TOLERANCE * reduce_sum(abs(x), -1)

    def get_free_shape(self, shape: Shape) -> Shape:
        if not shape or shape[-1] < 2:
            raise ModelError(f"A parameter of {self} needs a length of 2 or more; give `shape=`.")
        return (*shape[:-1], shape[-1] - 1)

    def constrain(self, free: Node) -> tuple[Node, Node]:
        sqrt_size = math.sqrt(free.shape[-1] + 1)
        last = reduce_sum(free, -1, keepdims=True) / sqrt_size
        return concatenate([free - last / (sqrt_size - 1), last], -1), as_node(0.0)

    def unconstrain(self, x: Node) -> Node:
        return x[..., :-1] + x[..., -1:] / (math.sqrt(x.shape[-1]) - 1)

    def __str__(self) -> str:
        return "numbers that sum to 0"


class Simplex(ZeroSum):
    """Probability vectors, as the softmax of a vector that sums to 0. With `closed`, data may hold zeros."""

    def __init__(self, closed: bool = False) -> None:
        self.closed = closed

    def test_constraint(self, x: Node) -> Node:
        if _is_softmax(x):
            return as_node(1.0)
        is_positive = all_trailing(Interval(0, closed=self.closed).contains(x))
        return is_positive * (abs(reduce_sum(x, -1) - 1) <= TOLERANCE)

    def constrain(self, free: Node) -> tuple[Node, Node]:
        """The Jacobian, onto all elements but the last, is sqrt(K) times the product of all K."""
        log_values = log_softmax(super().constrain(free)[0])
        size = log_values.shape[-1]
        return exp(log_values), log_values + 0.5 * math.log(size) / size

    def unconstrain(self, x: Node) -> Node:
        return super().unconstrain(log(x) - reduce_sum(log(x), -1, keepdims=True) / x.shape[-1])

    def __str__(self) -> str:
        return f"numbers {'of at least' if self.closed else 'above'} 0 that sum to 1"


def _is_softmax(x: Node) -> bool:
    if x.op is not exp.op or not x.args[0].args:
        return False
    logits = x.args[0].args[0]
    return logits.shape == x.shape and softmax(logits) is x


class Increasing(ArraySupport):
    """Increasing vectors with elements in `element_support`, whose bounds must not vary along the vector."""

    def __init__(self, element_support: Support = REAL) -> None:
        self.element_support = element_support

    def test_constraint(self, x: Node) -> Node:
        earlier, later = x[..., :-1], x[..., 1:]
        is_ordered = earlier < later if x.is_constant else earlier <= later
        is_increasing = all_trailing(is_ordered) if x.shape[-1] > 1 else 1
        return all_trailing(self.element_support.contains(x)) * is_increasing

    def drop_parameter_bounds(self) -> Support:
        return Increasing(self.element_support.drop_parameter_bounds())

    def get_free_shape(self, shape: Shape) -> Shape:
        if not shape:
            raise ModelError("An ordered parameter is a vector; give its length with `shape=`.")
        return shape

    def constrain(self, free: Node) -> tuple[Node, Node]:
        """Exponentiate the increments. With exactly one bound, the distance to it is the first increment."""
        low, high = self.element_support.low, self.element_support.high
        if low is not None and high is None:
            return low + cumsum(exp(free), -1), free
        if high is not None and low is None:
            return high - cumsum(exp(free), -1)[..., ::-1], free
        is_increment = np.arange(free.shape[-1]) > 0
        increments = where(is_increment, exp(free), free)
        values, log_jacobian = self.element_support.constrain(cumsum(increments, -1))
        return values, where(is_increment, free, 0) + log_jacobian

    def unconstrain(self, x: Node) -> Node:
        low, high = get_bounds(self.element_support)
        if (self.element_support.low is None) != (self.element_support.high is None):
            distances = (high - x)[..., ::-1] if self.element_support.low is None else x - low
            return log(_diff_from_zero(distances))
        increments = _diff_from_zero(self.element_support.unconstrain(x))
        return where(np.arange(x.shape[-1]) > 0, log(increments), increments)

    def __str__(self) -> str:
        return f"increasing {self.element_support}"


def _diff_from_zero(x: Node) -> Node:
    """Invert a cumulative sum along the last axis."""
    return concatenate([x[..., :1], x[..., 1:] - x[..., :-1]], -1)


class CountsWithTotal(ArraySupport):
    discrete = True

    def __init__(self, n: Node) -> None:
        self.n = n

    def test_constraint(self, x: Node) -> Node:
        return all_trailing(COUNTS.contains(x)) * (reduce_sum(x, -1) == self.n)

    def __str__(self) -> str:
        return f"whole numbers of at least 0 that sum to {self.n!r}"


class CholeskyFactors(ArraySupport):
    """Lower triangular matrices with a positive diagonal."""

    event_ndim = 2

    def test_constraint(self, x: Node) -> Node:
        is_lower = reduce_sum(where(np.tri(x.shape[-1]), 0, abs(x)), (-2, -1)) == 0
        return is_lower * all_trailing(get_diagonals(x) > 0)

    def __str__(self) -> str:
        return "a lower triangular matrix with a positive diagonal"


class CovarianceMatrices(ArraySupport):
    """Symmetric positive definite matrices. A non-constant indefinite one gives a NaN Cholesky factor."""

    event_ndim = 2

    def test_constraint(self, x: Node) -> Node:
        variances = get_diagonals(x)
        tolerance = TOLERANCE**2 * variances[..., None] * variances[..., None, :]
        is_symmetric = all_trailing(square(x - _transpose_matrices(x)) <= tolerance, 2)
        return is_symmetric * all_trailing(get_diagonals(cholesky(x)) > 0) if x.is_constant else is_symmetric

    def __str__(self) -> str:
        return "a symmetric positive definite matrix"


class CorrelationFactors(CholeskyFactors):
    """Cholesky factors of correlation matrices.

    The free coordinates are artanh of the partial correlations of a C-vine (Lewandowski, Kurowicka and Joe 2009),
    row by row. The Jacobian is onto the elements below the diagonal.
    """

    def test_constraint(self, x: Node) -> Node:
        return super().test_constraint(x) * all_trailing(abs(reduce_sum(square(x), -1) - 1) <= TOLERANCE)

    def get_free_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], math.comb(shape[-1], 2))

    def constrain(self, free: Node) -> tuple[Node, Node]:
        size = (1 + math.isqrt(1 + 8 * free.shape[-1])) // 2
        strict_lower = np.tri(size, k=-1)
        indices = np.zeros((size, size), dtype=int)
        indices[strict_lower > 0] = np.arange(free.shape[-1])
        log_derivatives = 2 * (math.log(2) - free - softplus(-2 * free))  # log(1 - tanh^2)
        log_derivatives = where(strict_lower, take(log_derivatives, indices, -1), 0)
        log_remaining = 0.5 * (log_derivatives @ strict_lower.T)  # log norm of each row from this column on
        factor = where(strict_lower, take(tanh(free), indices, -1), np.eye(size)) * exp(log_remaining)
        return factor, log_derivatives + where(strict_lower, log_remaining, 0)

    def unconstrain(self, x: Node) -> Node:
        size = x.shape[-1]
        tail_squares = square(x) @ np.tri(size, k=-1)
        free = np.sign(x) * (log(abs(x) + sqrt(square(x) + tail_squares)) - 0.5 * log(tail_squares))
        return take(reshape(free, (*x.shape[:-2], size * size)), np.flatnonzero(np.tri(size, k=-1)), -1)

    def __str__(self) -> str:
        return f"{super().__str__()} and rows of length 1"


class CorrelationMatrices(CovarianceMatrices):
    """Correlation matrices, as products of their factors. The Jacobian is onto the elements below the diagonal."""

    def test_constraint(self, x: Node) -> Node:
        return super().test_constraint(x) * all_trailing(abs(get_diagonals(x) - 1) <= TOLERANCE)

    def get_free_shape(self, shape: Shape) -> Shape:
        return CorrelationFactors().get_free_shape(shape)

    def constrain(self, free: Node) -> tuple[Node, Node]:
        factor, log_jacobian = CorrelationFactors().constrain(free)
        size = factor.shape[-1]
        row_log_jacobians = reduce_sum(log_jacobian, -1) + np.arange(size)[::-1] * log(get_diagonals(factor))
        return where(np.eye(size), 1, factor @ _transpose_matrices(factor)), row_log_jacobians

    def unconstrain(self, x: Node) -> Node:
        return CorrelationFactors().unconstrain(cholesky(x))

    def __str__(self) -> str:
        return f"{super().__str__()} with ones on its diagonal"


CLOSED_SIMPLEX = Simplex(closed=True)
