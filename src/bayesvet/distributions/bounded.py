"""Families on an interval."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.base import Distribution, FisherMetric, JointTailDistribution, format_position
from bayesvet.distributions.special import lgamma_positive, log_incomplete_beta
from bayesvet.distributions.supports import EXTENDED_REALS, POSITIVE, Interval
from bayesvet.errors import DataError, ModelError
from bayesvet.graph.node import Node, Shape, as_node
from bayesvet.graph.ops.elementwise import broadcast, broadcast_shapes, lgamma, log, square, xlog1py, xlogy
from bayesvet.graph.ops.functions import logit


class Bounded(Distribution):
    """A family with the arguments `low` and `high`, each None if unbounded on that side."""

    low: Any = None
    high: Any = None

    def get_limits(self) -> tuple[Any, Any]:
        """Return `low` and `high`, with an infinity in place of None."""
        return -np.inf if self.low is None else self.low, np.inf if self.high is None else self.high

    def _set_bounds(self, low: ArrayLike | None, high: ArrayLike | None, allow_equal: bool = False) -> None:
        if low is not None:
            self.low = self.argument("low", low, EXTENDED_REALS)
        if high is not None:
            self.high = self.argument("high", high, EXTENDED_REALS)
        low, high = map(as_node, self.get_limits())
        is_empty = low > high if allow_equal else low >= high
        if is_empty.is_constant and is_empty.value.any():
            index = np.unravel_index(is_empty.value.argmax(), is_empty.shape)
            low, high = (broadcast(bound, is_empty.shape).value[index] for bound in (low, high))
            raise DataError(
                f"{type(self).__name__} has low={low:.10g} and high={high:.10g}{format_position(index)}; "
                "`low` must be below `high`."
            )


class Uniform(Bounded):
    """Continuous uniform distribution between the finite bounds `low` < `high`."""

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        self._set_bounds(self.argument("low", low), self.argument("high", high))

    @property
    def support(self) -> Interval:  # type: ignore[override]
        return Interval(self.low, self.high, closed=True)

    def log_density(self, x: Node) -> Node:
        return broadcast(-log(self.high - self.low), broadcast_shapes(x.shape, self.shape))

    def log_cdf(self, x: Node) -> Node:
        return log((x - self.low) / (self.high - self.low))

    def log_survival(self, x: Node) -> Node:
        return log((self.high - x) / (self.high - self.low))

    def mean(self) -> Node:
        return 0.5 * (self.low + self.high)

    def variance(self) -> Node:
        return square(self.high - self.low) / 12

    def information(self, x: Node) -> FisherMetric | None:
        if not (self.low.is_constant and self.high.is_constant):
            return None
        return Beta(1, 1).information((x - self.low) / (self.high - self.low))

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.low + (self.high - self.low) * rng.random(size)


class Flat(Bounded):
    """Improper uniform prior with log density 0, between the optional bounds `low` and `high`."""

    proper = False

    def __init__(self, low: ArrayLike | None = None, high: ArrayLike | None = None) -> None:
        self._set_bounds(low, high)

    @property
    def support(self) -> Interval:  # type: ignore[override]
        return Interval(self.low, self.high, closed=True)

    def log_density(self, x: Node) -> Node:
        return broadcast(0.0, broadcast_shapes(x.shape, self.shape))

    def information(self, x: Node) -> FisherMetric:
        return []

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        raise ModelError("Flat is improper, so it cannot be sampled; use a proper prior.")


class Beta(JointTailDistribution):
    """Beta distribution with shapes `a`, `b` > 0: density proportional to x^(a - 1) (1 - x)^(b - 1)."""

    support = Interval(0, 1)

    def __init__(self, a: ArrayLike, b: ArrayLike) -> None:
        self.a = self.argument("a", a, POSITIVE)
        self.b = self.argument("b", b, POSITIVE)

    def log_density(self, x: Node) -> Node:
        log_beta = lgamma_positive(self.a) + lgamma_positive(self.b) - lgamma(self.a + self.b)
        return xlogy(self.a - 1, x) + xlog1py(self.b - 1, -x) - log_beta

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        return log_incomplete_beta(self.a, self.b, logit(x))

    def mean(self) -> Node:
        return self.a / (self.a + self.b)

    def variance(self) -> Node:
        return self.a * self.b / (square(self.a + self.b) * (self.a + self.b + 1))

    def information(self, x: Node) -> FisherMetric | None:
        a, b = self.a, self.b
        return [(logit(x), a * b / (a + b + 1))] if a.is_constant and b.is_constant else None

    def rescale_prior(self, factor: float | np.ndarray) -> Distribution:
        """Keep the mean, and divide the concentration a + b by `factor`."""
        return self._replace(a=self.a / factor, b=self.b / factor)

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        tiny = np.finfo(float).tiny  # a shape can underflow to 0, and a draw can round to a bound
        return np.clip(rng.beta(np.maximum(self.a, tiny), np.maximum(self.b, tiny), size), tiny, 1 - 2.0**-53)
