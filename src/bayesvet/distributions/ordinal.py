"""Ordinal distributions on 0, ..., K, with K cutpoints."""

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.array_supports import Increasing
from bayesvet.distributions.categorical import (
    LevelDistribution,
    draw_categories,
    select_category,
    stack_categories,
)
from bayesvet.distributions.counts import sum_log_tails
from bayesvet.distributions.probability_links import PROBABILITY_LINKS, ProbabilityLink
from bayesvet.distributions.supports import POSITIVE, REAL, Support
from bayesvet.errors import ModelError
from bayesvet.graph.node import Node, Shape, as_node
from bayesvet.graph.ops.elementwise import (
    broadcast,
    difference,
    exp,
    expit,
    expm1,
    log,
    minimum,
    softplus,
    where,
)
from bayesvet.graph.ops.functions import clip, cumsum, log1mexp, log_softmax
from bayesvet.graph.ops.structure import concatenate, reduce_sum


def _pad_categories(table: Node, before: float | None = None, after: float | None = None) -> Node:
    first, last = ([] if x is None else [broadcast(x, (*table.shape[:-1], 1))] for x in (before, after))
    return concatenate([*first, table, *last], -1)


class OrdinalDistribution(LevelDistribution):
    """A distribution whose probabilities depend on F(z_k), where z_k = `disc` (`cutpoints`[k] - `eta`)."""

    cutpoint_domain: Support = REAL

    def __init__(
        self, eta: ArrayLike, cutpoints: ArrayLike, *, disc: ArrayLike = 1, link: str = "logit"
    ) -> None:
        if not isinstance(link, str) or link not in PROBABILITY_LINKS:
            names = ", ".join(PROBABILITY_LINKS)
            raise ModelError(f"The `link` of {type(self).__name__} is {link!r}. Choose from {names}.")
        self.eta = self.argument("eta", eta)
        self.cutpoints = self.argument("cutpoints", stack_categories(cutpoints), self.cutpoint_domain, ndim=1)
        self.disc = self.argument("disc", disc, POSITIVE)
        self.link = link

    @property
    def category_count(self) -> int:
        return int(self.cutpoints.shape[-1]) + 1

    @property
    def _cdf(self) -> ProbabilityLink:
        return PROBABILITY_LINKS[self.link]

    def _compute_distances(self) -> Node:
        return self.disc[..., None] * (self.cutpoints - self.eta[..., None])

    def _log_probabilities(self) -> Node:
        """Return the log probability of each category, along a new last axis."""
        raise NotImplementedError

    def probabilities(self) -> Node:
        return exp(self._log_probabilities())

    def log_density(self, x: Node) -> Node:
        return select_category(self._log_probabilities(), x)

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        return sum_log_tails(self._log_probabilities(), x)

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        symbolic = self.map_arguments(lambda array, ndim: as_node(array))
        return draw_categories(rng, symbolic.probabilities().value, size)

    def __repr__(self) -> str:
        text = super().__repr__()
        return text if self.link == "logit" else f"{text[:-1]}, link={self.link!r})"


class Cumulative(OrdinalDistribution):
    """Cumulative distribution on 0, ..., K: Pr(X <= k) = F(disc (cutpoints[k] - eta)).

    Args:
        eta: the linear predictor.
        cutpoints: K increasing thresholds along the last axis.
        disc: the discrimination, which is the reciprocal of the latent variable's scale.
        link: the name of F's inverse: logit, probit, cloglog or cauchit.
    """

    cutpoint_domain = Increasing()

    def _select_distance(self, k: Node) -> Node:
        """Return z_k, with `k` clipped to the cutpoints, so that no infinity enters a gradient."""
        return self.disc * (select_category(self.cutpoints, clip(k, 0, self.category_count - 2)) - self.eta)

    def log_density(self, x: Node) -> Node:
        """Subtract the probabilities beyond the category's two thresholds, in the tail where they are smaller."""
        low, high = self._select_distance(x - 1), self._select_distance(x)
        is_first, is_last = x == 0, x == self.category_count - 1
        is_upper = where(is_first + is_last, is_last, low + high > 0)
        near = self._cdf.log_tail(where(is_upper, low, high), is_upper)
        far = self._cdf.log_tail(where(is_upper, high, low), is_upper)
        log_fraction = where(is_first + is_last, 0, log1mexp(minimum(difference(far, near), 0)))
        return near + log_fraction + Increasing().log_indicator(self.cutpoints)

    def _log_probabilities(self) -> Node:
        expanded = self.map_arguments(lambda node, ndim: np.expand_dims(node, -1 - ndim))
        return expanded.log_density(as_node(np.arange(self.category_count)))

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        z, is_last = self._select_distance(x), x >= self.category_count - 1
        return where(is_last, 0, self._cdf.log_cdf(z)), where(is_last, -np.inf, self._cdf.log_tail(z, 1))

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        latent = self.eta + self._cdf.draw(rng, size) / (self.disc if "disc" in self.arguments else 1)
        draws = np.where(np.isnan(latent), np.nan, 0.0)
        for k in range(self.category_count - 1):
            draws += latent > self.cutpoints[..., k]
        return draws


class OrderedLogistic(Cumulative):
    """Proportional odds (cumulative logit) distribution on 0, ..., K: Pr(X <= k) = expit(cutpoints[k] - eta).

    Args:
        eta: the linear predictor.
        cutpoints: K increasing thresholds along the last axis.
    """

    disc, link = as_node(1.0), "logit"

    def __init__(self, eta: ArrayLike, cutpoints: ArrayLike) -> None:
        self.eta = self.argument("eta", eta)
        self.cutpoints = self.argument("cutpoints", stack_categories(cutpoints), self.cutpoint_domain)

    def log_density(self, x: Node) -> Node:
        """Use expit(b) - expit(a) = expit(b) expit(-a) (1 - exp(a - b)), whose last factor is common to all rows."""
        lower, upper = (
            _pad_categories(self.cutpoints, before=-np.inf),
            _pad_categories(self.cutpoints, after=np.inf),
        )
        log_gaps = log(-expm1(lower - upper)) + Increasing().log_indicator(self.cutpoints)[..., None]
        log_gap, upper, lower = (select_category(table, x) for table in (log_gaps, upper, lower))
        return log_gap - softplus(self.eta - upper) - softplus(lower - self.eta)

    def mean(self) -> Node:
        return reduce_sum(expit(self.eta[..., None] - self.cutpoints), -1)


class Sequential(OrdinalDistribution):
    """Stopping ratio distribution on 0, ..., K: Pr(X = k given X >= k) = F(disc (cutpoints[k] - eta)).

    Args:
        eta: the linear predictor.
        cutpoints: K thresholds along the last axis, in any order.
        disc: the discrimination.
        link: the name of F's inverse: logit, probit, cloglog or cauchit.
    """

    def _log_probabilities(self) -> Node:
        z = self._compute_distances()
        log_reaching = _pad_categories(cumsum(self._cdf.log_tail(z, 1), z.ndim - 1), before=0)
        return log_reaching + _pad_categories(self._cdf.log_cdf(z), after=0)

    def log_density(self, x: Node) -> Node:
        """Multiply the probabilities of passing each threshold below `x`, and of stopping at its own."""
        steps = np.arange(self.category_count - 1)
        terms = self._cdf.log_tail(self._compute_distances(), x[..., None] > steps)
        return reduce_sum(where(x[..., None] >= steps, terms, 0), -1)


class AdjacentCategory(OrdinalDistribution):
    """Adjacent category distribution on 0, ..., K: Pr(X = k + 1 given k <= X <= k + 1) = F(disc (eta - cutpoints[k])).

    Args:
        eta: the linear predictor.
        cutpoints: K thresholds along the last axis, in any order.
        disc: the discrimination.
        link: the name of F's inverse: logit, probit, cloglog or cauchit.
    """

    def _log_probabilities(self) -> Node:
        z = -self._compute_distances()
        log_odds = z if self.link == "logit" else self._cdf.log_cdf(z) - self._cdf.log_tail(z, 1)
        return log_softmax(_pad_categories(cumsum(log_odds, z.ndim - 1), before=0))
