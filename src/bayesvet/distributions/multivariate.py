"""Distributions of vectors along the last axis. `variance` returns the marginal variances."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions import array_supports
from bayesvet.distributions.array_supports import Increasing, RealVectors, Simplex, ZeroSum, all_trailing
from bayesvet.distributions.base import ArgumentSpec, Distribution, FisherMetric, LocationScaleForm
from bayesvet.distributions.categorical import stack_categories
from bayesvet.distributions.positive import clip_to_positive
from bayesvet.distributions.real import Normal
from bayesvet.distributions.supports import POSITIVE, get_bounds
from bayesvet.errors import ModelError
from bayesvet.graph.node import Node, Shape, as_node
from bayesvet.graph.ops import linalg
from bayesvet.graph.ops.elementwise import (
    LOG_SQRT_2PI,
    broadcast,
    lgamma,
    log,
    square,
    strip_broadcast,
    xlogy,
)
from bayesvet.graph.ops.structure import reduce_sum, reshape

MAX_PROPOSAL_COUNT = 50_000_000


class MultivariateNormal(Distribution):
    """Multivariate normal distribution. Give exactly one of `cov` and `cholesky`.

    Args:
        loc: the mean vector, or a scalar for all elements.
        cov: the covariance matrix, or a stack of them.
        cholesky: the lower triangular L with covariance L L', or a stack of them.
    """

    support = RealVectors()

    def __init__(
        self, loc: ArrayLike, *, cov: ArrayLike | None = None, cholesky: ArrayLike | None = None
    ) -> None:
        self._require_one_of(cov=cov, cholesky=cholesky)
        name = "cholesky" if cov is None else "cov"
        domain = array_supports.CholeskyFactors() if cov is None else array_supports.CovarianceMatrices()
        matrix, loc = as_node(cholesky if cov is None else cov), as_node(stack_categories(loc))
        size = matrix.shape[-1:]
        if matrix.ndim < 2 or matrix.shape[-2:-1] != size or loc.shape[-1:] not in ((), size):
            raise ModelError(
                f"MultivariateNormal has `loc` of shape {loc.shape} and `{name}` of shape {matrix.shape}; "
                "it needs a square matrix, whose size is the length of the last axis of `loc`."
            )
        self._validate_argument(name, matrix, ArgumentSpec(domain, 2))
        self._matrix_text = f"{name}={matrix!r}"
        self.loc = self.argument("loc", broadcast(loc, loc.shape or size), ndim=1)
        factor = matrix if cov is None else linalg.cholesky(matrix)
        factor = factor + domain.log_indicator(matrix)[..., None, None]
        self.cholesky = self.argument("cholesky", factor, ndim=2)

    @property
    def event_shape(self) -> Shape:
        return tuple(self.cholesky.shape[-1:])

    def log_density(self, x: Node) -> Node:
        residuals, size = x - self.loc, self.cholesky.shape[-1]
        if self.cholesky.ndim > 2:  # forward substitution, for all the matrices at once
            result = as_node(-size * LOG_SQRT_2PI)
            for j in range(size):
                z = residuals[..., j] / self.cholesky[..., j, j]
                residuals = residuals - z[..., None] * self.cholesky[..., j]
                result = result - 0.5 * square(z) - log(self.cholesky[..., j, j])
            return result
        whitened = linalg.solve_triangular(self.cholesky, reshape(residuals, (-1, size)).T, lower=True)
        mahalanobis = reshape(reduce_sum(square(whitened), 0), residuals.shape[:-1])
        return -0.5 * mahalanobis - linalg.log_triangular_determinant(self.cholesky) - size * LOG_SQRT_2PI

    def mean(self) -> Node:
        return self.loc

    def variance(self) -> Node:
        return reduce_sum(square(self.cholesky), -1)

    def hierarchy(self) -> LocationScaleForm | None:
        if self.cholesky.ndim > 2:
            return None
        return LocationScaleForm(self.loc, self.cholesky, Normal(0, 1), matrix=True)

    def information(self, x: Node) -> FisherMetric | None:
        if not self.cholesky.is_constant or self.cholesky.ndim > 2:
            return None
        return [((x - self.loc) @ np.linalg.inv(self.cholesky.value).T, 1)]

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.loc + np.einsum("...ij,...j->...i", self.cholesky, rng.standard_normal(size))

    def __repr__(self) -> str:
        return f"MultivariateNormal(loc={self.loc!r}, {self._matrix_text})"


class Dirichlet(Distribution):
    """Dirichlet distribution on the simplex: density proportional to prod(x^(`concentration` - 1))."""

    support: Simplex = Simplex()

    def __init__(self, concentration: ArrayLike) -> None:
        self.concentration = self.argument("concentration", stack_categories(concentration), POSITIVE, ndim=1)
        if self.event_shape < (2,):
            raise ModelError("Dirichlet needs a `concentration` of length 2 or more, such as np.ones(3).")

    @property
    def event_shape(self) -> Shape:
        return tuple(self.concentration.shape[-1:])

    def log_density(self, x: Node) -> Node:
        alpha = self.concentration
        log_normaliser = reduce_sum(lgamma(alpha), -1) - lgamma(reduce_sum(alpha, -1))
        return reduce_sum(xlogy(alpha - 1, x), -1) - log_normaliser + self.support.log_indicator(x)

    def mean(self) -> Node:
        return self.concentration / reduce_sum(self.concentration, -1, keepdims=True)

    def variance(self) -> Node:
        return self.mean() * (1 - self.mean()) / (reduce_sum(self.concentration, -1, keepdims=True) + 1)

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        """Gamma(a) is Gamma(a + 1) U^(1 / a); on the log scale, small concentrations do not underflow."""
        alpha = self.concentration
        log_gammas = np.log(rng.standard_gamma(alpha + 1, size)) - rng.standard_exponential(size) / alpha
        weights = np.exp(log_gammas - log_gammas.max(axis=-1, keepdims=True))
        return clip_to_positive(weights / weights.sum(axis=-1, keepdims=True))


class SumToZero(Distribution):
    """Zero-sum normal distribution: K independent Normal(0, `scale`) values minus their mean.

    Each has variance scale² (1 - 1/K). The density is that of K - 1 orthonormal coordinates. K is `size`, or comes from
    `shape=` in bv.param.
    """

    support: ZeroSum = ZeroSum()

    def __init__(self, scale: ArrayLike, size: int | None = None) -> None:
        self.scale = self.argument("scale", scale, POSITIVE)
        self.size = None if size is None else validate_size(self, size)

    @property
    def event_shape(self) -> Shape:
        return (self.size or 1,)

    def log_density(self, x: Node) -> Node:
        kernel = -0.5 * reduce_sum(square(x), -1) / square(self.scale)
        return kernel - (x.shape[-1] - 1) * (log(self.scale) + LOG_SQRT_2PI) + self.support.log_indicator(x)

    def mean(self) -> Node:
        return broadcast(0.0, self.shape)

    def variance(self) -> Node:
        if self.size is None:
            raise ModelError("The variance of SumToZero depends on its length; give `size`.")
        return broadcast(square(self.scale)[..., None] * (1 - 1 / self.size), self.shape)

    def hierarchy(self) -> LocationScaleForm:
        return LocationScaleForm(
            as_node(0.0), self.scale[..., None] if self.scale.ndim else self.scale, Normal(0, 1)
        )

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        normal = rng.standard_normal(size)
        return np.asarray(self.scale)[..., None] * (normal - normal.mean(axis=-1, keepdims=True))


class Ordered(Distribution):
    """Independent values of the continuous `dist` along the last axis, conditioned on increasing.

    If all K are identically distributed, they are order statistics and the density includes K!. Otherwise the
    normalising constant is unknown and is omitted. K may come from `shape=` in bv.param.
    """

    def __init__(self, dist: Distribution) -> None:
        self.dist = self._validate_component(dist)
        if dist.support.discrete:
            raise ModelError(f"Ordered needs a distribution with a density, which {dist!r} is not.")
        if not all(_is_uniform_along(bound, -1) for bound in get_bounds(dist.support)):
            raise ModelError(f"Ordered needs the same bounds for every element, unlike {dist!r}.")
        is_uniform: list[bool] = []
        dist.map_arguments(lambda node, ndim: is_uniform.append(_is_uniform_along(node, -1 - ndim)))
        self.is_exchangeable = all(is_uniform)
        self.proper, self.normalised = dist.proper, dist.normalised and self.is_exchangeable

    @property
    def support(self) -> Increasing:  # type: ignore[override]
        return Increasing(self.dist.support)

    @property
    def batch_shape(self) -> Shape:
        return self.dist.batch_shape[:-1]

    @property
    def event_shape(self) -> Shape:
        return self.dist.batch_shape[-1:] or (1,)

    def map_arguments(self, function: Callable[[Any, int], Any]) -> Self:
        """The last batch axis of the wrapped distribution is this one's event axis."""
        return super().map_arguments(lambda x, ndim: function(x if x.ndim > ndim else x[None], ndim + 1))

    def rescale_prior(self, factor: float | np.ndarray) -> Distribution:
        """Apply the first factor other than 1 to all elements, since the normalising constant assumes one scale."""
        factors = np.ravel(factor)
        return self._replace(dist=self.dist.rescale_prior(float(factors[np.argmax(factors != 1)])))

    def compute_validity(self) -> Node:
        is_valid = self.dist.compute_validity()
        return all_trailing(is_valid) if is_valid.ndim else is_valid

    def log_density(self, x: Node) -> Node:
        terms = self.dist.log_density(x)
        log_permutations = lgamma(terms.shape[-1] + 1) if self.is_exchangeable and self.proper else 0
        return reduce_sum(terms, -1) + log_permutations + self.support.log_indicator(x)

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        draws = np.array(self.dist.sample(rng, size), dtype=float)
        if self.is_exchangeable:
            return np.sort(draws, axis=-1)
        proposal_count = 0
        while (pending := (np.diff(draws, axis=-1) < 0).any(axis=-1)).any():
            rows = self.select_batch(size[:-1], pending)
            shape = (max(1, 100_000 // draws[pending].size), *draws[pending].shape)
            proposals = rows.dist.sample(rng, shape)
            accepted = (np.diff(proposals, axis=-1) >= 0).all(axis=-1).argmax(axis=0)
            draws[pending] = proposals[accepted, np.arange(shape[1])]
            if (proposal_count := proposal_count + proposals.size) > MAX_PROPOSAL_COUNT + 100 * draws.size:
                raise ModelError(
                    f"Draws of the {type(self.dist).__name__} in Ordered too seldom increase for rejection sampling; "
                    "give every element the same prior, or priors that overlap less."
                )
        return draws


def _is_uniform_along(node: Node, axis: int) -> bool:
    node = strip_broadcast(node)
    if node.ndim < -axis or node.shape[axis] == 1:
        return True
    return node.is_constant and bool(np.all(node.value == np.take(node.value, [0], axis)))


def validate_size(family: Distribution, size: object) -> int:
    if not isinstance(size, int | np.integer) or size < 2:
        raise ModelError(f"The `size` of {type(family).__name__} is {size!r}, but needs an integer >= 2.")
    return int(size)
