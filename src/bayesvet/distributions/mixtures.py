"""Finite mixtures and zero inflation."""

from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.array_supports import CLOSED_SIMPLEX
from bayesvet.distributions.base import Distribution, JointTailDistribution
from bayesvet.distributions.categorical import draw_categories, stack_categories
from bayesvet.distributions.counts import Binomial, ProbabilityFamily
from bayesvet.distributions.supports import Integers, Support, unite_supports
from bayesvet.errors import ModelError
from bayesvet.graph.node import Node, Shape, as_node
from bayesvet.graph.ops.elementwise import add, guarded_multiply, log, logaddexp, square, where


def _validate_normalised(wrapper: Distribution, dist: Distribution) -> None:
    if not (dist.proper and dist.normalised):
        raise ModelError(f"{type(wrapper).__name__} needs densities that integrate to 1, unlike {dist!r}.")


class Mixture(JointTailDistribution):
    """Finite mixture: each value independently follows `dists[k]` with probability `weights[..., k]`.

    Args:
        weights: probabilities along the last axis, or a list with one item per component.
        dists: the components, all discrete or all continuous, with the same event shape.
    """

    def __init__(self, weights: ArrayLike, dists: Sequence[Distribution]) -> None:
        if not isinstance(dists, Iterable):
            raise ModelError(f"Mixture needs a list of distributions as `dists`, but got {dists!r}.")
        self.dists = [self._validate_component(dist, univariate=False) for dist in dists]
        self.weights = self.argument("weights", stack_categories(weights), CLOSED_SIMPLEX)
        if self.weights.shape[-1] != len(self.dists):
            raise ModelError(
                f"Mixture has {len(self.dists)} distributions but `weights` of shape {self.weights.shape}; "
                "its last axis needs one weight for each, as in [w, 1 - w]."
            )
        for dist in self.dists:
            _validate_normalised(self, dist)
            if _get_measure(dist) != _get_measure(self.dists[0]):
                raise ModelError(
                    f"Mixture cannot mix {self.dists[0]!r} with {dist!r}: its distributions must be all "
                    "discrete or all continuous, with values of one kind and shape."
                )

    @property
    def support(self) -> Support:  # type: ignore[override]
        first_support = self.dists[0].support
        if first_support.event_ndim or all(dist.support is first_support for dist in self.dists):
            return first_support
        return unite_supports([dist.support for dist in self.dists], first_support.discrete)

    @property
    def event_shape(self) -> Shape:
        return self.dists[0].event_shape

    def parts(self) -> list[tuple[Node, Distribution]]:
        penalty = CLOSED_SIMPLEX.log_indicator(self.weights)
        return [(log(self.weights[..., k]) + penalty, dist) for k, dist in enumerate(self.dists)]

    def _log_average(self, log_values: Iterable[Node]) -> Node:
        terms = [log(self.weights[..., k]) + log_value for k, log_value in enumerate(log_values)]
        return reduce(logaddexp, terms) + CLOSED_SIMPLEX.log_indicator(self.weights)

    def _average(self, values: Iterable[Node]) -> Node:
        event_axes = (None,) * len(self.event_shape)
        terms = [guarded_multiply(self.weights[..., k, *event_axes], x) for k, x in enumerate(values)]
        return reduce(add, terms)

    def log_density(self, x: Node) -> Node:
        return self._log_average(dist.log_density_within_support(x) for dist in self.dists)

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        log_lower, log_upper = zip(*(dist.log_tail_probabilities(x) for dist in self.dists), strict=True)
        return self._log_average(log_lower), self._log_average(log_upper)

    def mean(self) -> Node:
        return self._average(dist.mean() for dist in self.dists)

    def variance(self) -> Node:
        mean = self.mean()
        return self._average(dist.variance() + square(dist.mean() - mean) for dist in self.dists)

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        batch = size[: len(size) - len(self.event_shape)]
        labels, draws = draw_categories(rng, self.weights, batch), np.full(size, np.nan)
        for k, dist in enumerate(self.dists):
            rows = labels == k
            draws[rows] = dist.select_batch(batch, rows).sample(rng, (int(np.sum(rows)), *size[len(batch) :]))
        return draws

    def __repr__(self) -> str:
        return f"Mixture({self.weights!r}, {self.dists!r})"


def _get_measure(dist: Distribution) -> tuple[bool, Shape, type[Support] | None]:
    """Identify the base measure of `dist`. Densities can be added only if it is the same."""
    return dist.support.discrete, dist.event_shape, type(dist.support) if dist.event_shape else None


class ZeroInflated(ProbabilityFamily, JointTailDistribution):
    """Zero inflation: 0 with the probability `p` (or log odds `logit`), else a value of `dist`, possibly 0."""

    def __init__(
        self, dist: Distribution, *, p: ArrayLike | None = None, logit: ArrayLike | None = None
    ) -> None:
        self.dist = self._validate_component(dist, mixed=True)
        _validate_normalised(self, dist)
        self._set_probability(p, logit)

    @property
    def support(self) -> Support:  # type: ignore[override]
        return unite_supports([self.dist.support, Integers(0, 0)], self.dist.support.discrete, mixed=True)

    def parts(self) -> list[tuple[Node, Distribution]]:
        return [(self._log_bernoulli(1), Binomial(0, p=0)), (self._log_bernoulli(0), self.dist)]

    def _add_zero_mass(self, includes_zero: Node, log_base: Node) -> Node:
        log_weighted = self._log_bernoulli(0) + log_base
        return where(includes_zero, logaddexp(self._log_bernoulli(1), log_weighted), log_weighted)

    def log_density(self, x: Node) -> Node:
        log_base = self.dist.log_density_within_support(x)
        if not self.dist.support.discrete:
            log_base = where(x == 0, self.dist.log_mass(as_node(0.0)), log_base)
        return self._add_zero_mass(x == 0, log_base)

    def log_mass(self, x: Node) -> Node:
        return self._add_zero_mass(x == 0, self.dist.log_mass(x))

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        log_lower, log_upper = self.dist.log_tail_probabilities(x)
        return self._add_zero_mass(x >= 0, log_lower), self._add_zero_mass(x < 0, log_upper)

    def mean(self) -> Node:
        return (1 - self._get_probability()) * self.dist.mean()

    def variance(self) -> Node:
        p = self._get_probability()
        return (1 - p) * (self.dist.variance() + p * square(self.dist.mean()))

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return np.where(rng.random(size) < self._evaluate_probability(), 0.0, self.dist.sample(rng, size))
