"""Categorical and multinomial distributions. Categories are numbered from 0."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.array_supports import CLOSED_SIMPLEX, CountsWithTotal
from bayesvet.distributions.base import Distribution, JointTailDistribution
from bayesvet.distributions.counts import draw_binomial, sum_log_tails
from bayesvet.distributions.supports import COUNTS, Integers
from bayesvet.graph.node import Node, Shape
from bayesvet.graph.ops import elementwise as e
from bayesvet.graph.ops.elementwise import lgamma, log, square, where
from bayesvet.graph.ops.functions import logsumexp, softmax
from bayesvet.graph.ops.structure import reduce_sum, stack, take


def stack_categories(value: Any) -> Any:
    """Stack a list of arrays, such as [w, 1 - w], along the last axis, so that each item is one category."""
    if isinstance(value, list | tuple) and any(hasattr(item, "shape") for item in value):
        return stack(value, -1)
    return value


def select_category(table: Node, x: Node) -> Node:
    """Return table[..., x], row by row."""
    size = table.shape[-1]
    if not x.is_constant:
        return reduce_sum(where(x[..., None] == np.arange(size), table, 0), -1)
    row_starts = np.arange(0, table.size, size).reshape(table.shape[:-1])
    return take(table, row_starts + np.clip(np.nan_to_num(x.value), 0, size - 1).astype(np.intp))


def draw_categories(rng: np.random.Generator, weights: np.ndarray, size: Shape) -> np.ndarray:
    """Draw categories with probabilities proportional to the last axis of `weights`; NaN for NaN weights."""
    cumulative = np.cumsum(weights, axis=-1)
    uniform = rng.random(size) * cumulative[..., -1]
    draws = np.where(np.isnan(uniform), np.nan, 0.0)
    for k in range(cumulative.shape[-1] - 1):
        draws += uniform >= cumulative[..., k]
    return draws


class LevelDistribution(JointTailDistribution):
    """A distribution on the levels 0, ..., `category_count` - 1, with or without an order."""

    @property
    def category_count(self) -> int:
        raise NotImplementedError

    def probabilities(self) -> Node:
        """Return the probability of each category, along a new last axis."""
        raise NotImplementedError

    @property
    def support(self) -> Integers:  # type: ignore[override]
        return Integers(0, self.category_count - 1)

    def mean(self) -> Node:
        return reduce_sum(self.probabilities() * np.arange(self.category_count), -1)

    def variance(self) -> Node:
        deviations = np.arange(self.category_count) - self.mean()[..., None]
        return reduce_sum(self.probabilities() * square(deviations), -1)


class _CategoryFamily(Distribution):
    """A family with probabilities along the last axis of `p=`, or the softmax of `logit=`."""

    p: Any = None
    logit: Any = None

    def _set_probabilities(self, p: ArrayLike | None, logit: ArrayLike | None) -> None:
        self._require_one_of(p=p, logit=logit)
        if logit is None:
            self.p = self.argument("p", stack_categories(p), CLOSED_SIMPLEX)
        else:
            self.logit = self.argument("logit", stack_categories(logit), ndim=1)

    @property
    def category_count(self) -> int:
        return int((self.p if self.logit is None else self.logit).shape[-1])

    def probabilities(self) -> Node:
        return self.p if self.logit is None else softmax(self.logit)

    def _get_log_weights(self) -> tuple[Node, Node]:
        """Return the log weights, and the per-row offset that normalises them."""
        if self.logit is None:
            return log(self.p), CLOSED_SIMPLEX.log_indicator(self.p)
        return self.logit, -logsumexp(self.logit, -1)

    def _compute_weight_array(self) -> np.ndarray:
        """Return unnormalised probabilities as an array, for `sample`."""
        return self.p if self.logit is None else np.exp(self.logit - self.logit.max(axis=-1, keepdims=True))


class Categorical(_CategoryFamily, LevelDistribution):
    """Categorical distribution on 0, ..., K - 1, with the probabilities `p` or softmax(`logit`) on the last axis."""

    def __init__(self, *, p: ArrayLike | None = None, logit: ArrayLike | None = None) -> None:
        self._set_probabilities(p, logit)

    def log_density(self, x: Node) -> Node:
        log_weights, offset = self._get_log_weights()
        return select_category(log_weights, x) + offset

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        log_weights, offset = self._get_log_weights()
        log_lower, log_upper = sum_log_tails(log_weights, x)
        return log_lower + offset, log_upper + offset

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return draw_categories(rng, self._compute_weight_array(), size)


class Multinomial(_CategoryFamily):
    """Multinomial distribution: counts of `n` draws with the probabilities `p` or softmax(`logit`) on the last axis."""

    def __init__(self, n: ArrayLike, *, p: ArrayLike | None = None, logit: ArrayLike | None = None) -> None:
        self.n = self.argument("n", n, COUNTS)
        self._set_probabilities(p, logit)

    @property
    def support(self) -> CountsWithTotal:  # type: ignore[override]
        return CountsWithTotal(self.n)

    @property
    def event_shape(self) -> Shape:
        return (self.category_count,)

    def log_density(self, x: Node) -> Node:
        log_weights, offset = self._get_log_weights()
        kernel = reduce_sum(e.guarded_multiply(x, log_weights), -1) + e.guarded_multiply(self.n, offset)
        return kernel + (lgamma(self.n + 1) - reduce_sum(lgamma(x + 1), -1)) + self.support.log_indicator(x)

    def mean(self) -> Node:
        return self.n[..., None] * self.probabilities()

    def variance(self) -> Node:
        return self.mean() * (1 - self.probabilities())

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        """Draw each count from its conditional binomial distribution, given the earlier counts."""
        weights = self._compute_weight_array()
        tail_weights = np.cumsum(weights[..., ::-1], axis=-1)[..., ::-1]
        conditional_p = weights / np.where(tail_weights == 0, 1, tail_weights)
        counts, remaining_n = np.empty(size), self.n
        for k in range(size[-1]):
            counts[..., k] = draw_binomial(rng, np.nan_to_num(remaining_n), conditional_p[..., k], size[:-1])
            remaining_n = remaining_n - counts[..., k]
        return counts
