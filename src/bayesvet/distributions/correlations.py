"""The LKJ distribution (Lewandowski, Kurowicka and Joe 2009, doi:10.1016/j.jmva.2009.04.008).

In a C-vine, the partial correlations of column j = 0, 1, ... of a K x K matrix are independent, and follow
Beta(b, b) rescaled to (-1, 1), with b = eta + (K - 2 - j) / 2. That gives the constant and the generator.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.array_supports import CorrelationFactors, CorrelationMatrices, get_diagonals
from bayesvet.distributions.base import Distribution
from bayesvet.distributions.multivariate import validate_size
from bayesvet.distributions.special import log_scaled_pochhammer
from bayesvet.distributions.supports import POSITIVE
from bayesvet.graph.node import Node, Shape
from bayesvet.graph.ops.elementwise import broadcast, exp, log, log1p, square, where, xlogy
from bayesvet.graph.ops.functions import log1mexp
from bayesvet.graph.ops.linalg import cholesky, solve_triangular
from bayesvet.graph.ops.structure import reduce_sum


class _LKJFamily(Distribution):
    def __init__(self, size: int, eta: ArrayLike) -> None:
        self.size = validate_size(self, size)
        self.eta = self.argument("eta", eta, POSITIVE)

    @property
    def event_shape(self) -> Shape:
        return (self.size, self.size)

    def _get_beta_shapes(self) -> Any:
        """Return the shape b for each column except the last."""
        return self.eta[..., None] + 0.5 * np.arange(self.size - 1)[::-1]

    def _log_normaliser(self) -> Node:
        """Each partial correlation contributes 2^(2b - 1) B(b, b) = sqrt(pi) Gamma(b) / Gamma(b + 1/2)."""
        shapes = self._get_beta_shapes()
        log_constants = 0.5 * log(math.pi / shapes) - log_scaled_pochhammer(shapes, 0.5)
        return reduce_sum(np.arange(self.size - 1, 0, -1) * log_constants, -1)

    def _sample_factors(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        factors, remaining = np.zeros(size), np.ones(size[:-1])
        shapes = self._get_beta_shapes()
        for j in range(self.size - 1):
            shape = shapes[..., j, None]
            beta = np.clip(rng.beta(shape, shape, (*size[:-2], self.size - 1 - j)), 1e-15, 1 - 1e-15)
            factors[..., j, j] = remaining[..., j]
            factors[..., j + 1 :, j] = (2 * beta - 1) * remaining[..., j + 1 :]
            remaining[..., j + 1 :] *= 2 * np.sqrt(beta * (1 - beta))
        factors[..., -1, -1] = remaining[..., -1]
        return factors

    def __repr__(self) -> str:
        return f"{type(self).__name__}(size={self.size}, eta={self.eta!r})"


class LKJ(_LKJFamily):
    """LKJ distribution of `size` x `size` correlation matrices R: density proportional to det(R)^(`eta` - 1)."""

    support: CorrelationMatrices = CorrelationMatrices()

    def log_density(self, x: Node) -> Node:
        log_determinant = 2 * reduce_sum(log(get_diagonals(cholesky(x))), -1)
        return (self.eta - 1) * log_determinant - self._log_normaliser() + self.support.log_indicator(x)

    def mean(self) -> Node:
        return broadcast(np.eye(self.size), self.shape)

    def variance(self) -> Node:
        return (1 - np.eye(self.size)) / (2 * self.eta[..., None, None] + self.size - 1)

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        factors = self._sample_factors(rng, size)
        return np.where(np.eye(self.size), 1.0, factors @ np.swapaxes(factors, -1, -2))


class LKJCholesky(_LKJFamily):
    """Distribution of the Cholesky factor L of a correlation matrix L L' that follows LKJ(`size`, `eta`)."""

    support: CorrelationFactors = CorrelationFactors()

    def log_density(self, x: Node) -> Node:
        kernel = reduce_sum(xlogy(2 * self._get_beta_shapes() - 2, get_diagonals(x)[..., 1:]), -1)
        return kernel - self._log_normaliser() + self.support.log_indicator(x)

    def _get_diagonal_shapes(self) -> tuple[Node, np.ndarray]:
        """The square of the diagonal element of row i follows Beta(eta + (K - 1 - i) / 2, i / 2)."""
        rows = np.arange(self.size)[:, None]
        return self.eta[..., None, None] + 0.5 * (self.size - 1 - rows), 0.5 * rows

    def mean(self) -> Node:
        a, b = self._get_diagonal_shapes()
        log_mean = log_scaled_pochhammer(a, 0.5) - log_scaled_pochhammer(a + b, 0.5) + 0.5 * log(a / (a + b))
        return exp(log_mean) * np.eye(self.size)

    def variance(self) -> Node:
        a, b = self._get_diagonal_shapes()
        return where(np.eye(self.size), a / (a + b) - square(self.mean()), np.tri(self.size) * 0.5 / (a + b))

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self._sample_factors(rng, size)


class SharedCorrelation(LKJCholesky):
    """The Cholesky factor of R = rho 1 1' + (1 - rho) C, with rho ~ Uniform(0, 1) and C ~ LKJ(`size`, 1).

    Under an LKJ it is improbable that many correlations are all high, as those of repeated measures are, so it shrinks
    their mean towards 0. Here rho is integrated out. C is positive definite if rho < r = 1 / (1' R⁻¹ 1), and the m
    correlations have the Jacobian (1 - rho)^-m, so the density is that of LKJ(1) times its integral from 0 to r.
    """

    def __init__(self, size: int = 2) -> None:
        super().__init__(size, 1)

    def log_density(self, x: Node) -> Node:
        exponent = self.size * (self.size - 1) // 2 - 1
        if exponent < 0:
            return super().log_density(x)
        bound = 1 / reduce_sum(square(solve_triangular(x, np.ones(self.size), lower=True)), -1)
        length = -log1p(-bound)  # of the range of -log(1 - rho)
        log_integral = (
            exponent * length + log1mexp(-exponent * length) - math.log(exponent) if exponent else log(length)
        )
        return super().log_density(x) + log_integral

    def mean(self) -> Node:
        raise self._make_missing_error("mean")

    def variance(self) -> Node:
        raise self._make_missing_error("variance")

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        factors, rho = self._sample_factors(rng, size), rng.random((*size[:-2], 1, 1))
        return np.linalg.cholesky(rho + (1 - rho) * factors @ np.swapaxes(factors, -1, -2))

    def __repr__(self) -> str:
        return f"SharedCorrelation(size={self.size})"
