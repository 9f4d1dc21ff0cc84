"""The Conway-Maxwell-Poisson distribution, for counts that are underdispersed or overdispersed."""

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.base import JointTailDistribution
from bayesvet.distributions.supports import COUNTS, POSITIVE
from bayesvet.graph.node import Node, Shape, as_node
from bayesvet.graph.ops.elementwise import (
    exp,
    floor,
    lgamma,
    log,
    log1p,
    maximum,
    minimum,
    softplus,
    sqrt,
    square,
    where,
)
from bayesvet.graph.ops.functions import logsumexp, softmax
from bayesvet.graph.ops.structure import reduce_sum

_LOG_CUTOFF = 32.0  # A term this far below the largest of its sum is negligible.
_MAX_EXACT_MODE = 1e9  # Beyond it, differences of log factorials lose their digits, and draws are normal.
_MAX_REJECTION_ROUNDS = 200

# A sum over a long range is a trapezoidal rule in a smooth index j. The count k(j) = j + stretch * ramp(j) has unit
# steps at both ends, so the boundary terms of the Euler-Maclaurin formula are those of the sum itself.
_STEPS = np.arange(64.0)
_RAMP_START, _RAMP_END = 16.0, 47.0
_RAMP = (np.logaddexp(0, _STEPS - _RAMP_START) - np.logaddexp(0, _STEPS - _RAMP_END)) / (
    _RAMP_END - _RAMP_START
)
_RAMP_SLOPE = (1 / (1 + np.exp(_RAMP_START - _STEPS)) - 1 / (1 + np.exp(_RAMP_END - _STEPS))) / (
    _RAMP_END - _RAMP_START
)


class ComPoisson(JointTailDistribution):
    """Conway-Maxwell-Poisson distribution: Pr(X = k) is proportional to (mu^k / k!)^`shape`, where mu = exp(`log_mu`).

    A `shape` of 1 gives the Poisson distribution, and a larger one underdispersion. The mode is floor(mu). For large
    mu the mean is about mu + 1 / (2 shape) - 1 / 2, and the variance about mu / shape.
    """

    support = COUNTS

    def __init__(self, *, log_mu: ArrayLike, shape: ArrayLike) -> None:
        self.log_mu = self.argument("log_mu", log_mu)
        self.shape_ = self.argument("shape_", shape, POSITIVE)

    def _log_term(self, k: Node) -> Node:
        return self.shape_ * (k * self.log_mu - lgamma(k + 1))

    def _find_first_count(self, last: Node) -> Node:
        """Return the count below which the terms up to `last` are negligible, by their curvature and slope."""
        peak, depth = minimum(last, exp(self.log_mu)), _LOG_CUTOFF / self.shape_
        distance = minimum(sqrt(2 * depth * peak), depth / maximum(self.log_mu - log(peak), 1e-300))
        return maximum(floor(peak - distance) - 1, 0)

    def _find_last_count(self, first: Node) -> Node:
        """Return the count above which the terms from `first` are negligible. The first bound is Bernstein's."""
        peak, depth = maximum(first, exp(self.log_mu)) + 1, _LOG_CUTOFF / self.shape_
        distance = depth / 3 + sqrt(square(depth) / 9 + 2 * depth * peak)
        peak_slope = maximum(log(peak) - self.log_mu, 1e-300)
        bound = peak + minimum(distance, depth / peak_slope)
        # One Newton step on the convex Stirling form k log(k / mu) - k tightens the bound.
        tightened = (bound - peak + peak * peak_slope + depth) / (log(bound) - self.log_mu)
        return floor(minimum(bound, tightened)) + 2

    def _build_sum_rule(self, low: Node | float = 0, high: Node | float = np.inf) -> tuple[Node, Node]:
        """Return counts from `low` to `high`, and the logs of their weighted terms, along a new last axis."""
        first = maximum(low, self._find_first_count(as_node(high)))[..., None]
        last = minimum(high, self._find_last_count(as_node(low)))[..., None]
        stretch = floor(maximum(last - first - _STEPS[-1], 0))  # `floor` marks it as constant for gradients.
        counts = floor(first) + _STEPS + stretch * _RAMP
        expanded = self.map_arguments(lambda node, ndim: node[..., None])
        log_terms = expanded._log_term(counts) + log1p(stretch * _RAMP_SLOPE)
        return counts, where(first + _STEPS <= last, log_terms, -np.inf)

    def log_density(self, x: Node) -> Node:
        log_density = self._log_term(x) - logsumexp(self._build_sum_rule()[1], -1)
        log_mu, shape = self.log_mu, self.shape_
        # For a huge mode the sum cancels, and the normaliser's asymptotic form is exact to rounding.
        log_normaliser = (
            shape * exp(log_mu) - 0.5 * (shape - 1) * (log_mu + np.log(2 * np.pi)) - 0.5 * log(shape)
        )
        return where(
            log_mu + log(shape) < np.log(_MAX_EXACT_MODE), log_density, self._log_term(x) - log_normaliser
        )

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        lower, upper = self._build_sum_rule(high=x)[1], self._build_sum_rule(low=x + 1)[1]
        log_odds = logsumexp(lower, -1) - logsumexp(upper, -1)
        return -softplus(-log_odds), -softplus(log_odds)

    def _compute_moments(self) -> tuple[Node, Node]:
        counts, log_terms = self._build_sum_rule()
        weights, mu = softmax(log_terms), exp(self.log_mu)
        mean = reduce_sum(weights * counts, -1)
        variance = reduce_sum(weights * square(counts - mean[..., None]), -1)
        is_exact = mu * self.shape_ < _MAX_EXACT_MODE
        return where(is_exact, mean, mu), where(is_exact, variance, mu / self.shape_)

    def mean(self) -> Node:
        return self._compute_moments()[0]

    def variance(self) -> Node:
        return self._compute_moments()[1]

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        log_mu, shape = (np.broadcast_to(array, size).ravel() for array in (self.log_mu, self.shape_))
        with np.errstate(all="ignore"):
            mu = np.exp(np.minimum(log_mu, 700))
            draws = np.maximum(np.rint(mu + np.sqrt(mu / shape) * rng.standard_normal(mu.size)), 0)
            pending = np.flatnonzero((mu * shape < _MAX_EXACT_MODE) & (shape > 0))
            for _ in range(_MAX_REJECTION_ROUNDS):
                if not pending.size:
                    break
                draws[pending], is_accepted = _propose_counts(rng, log_mu[pending], shape[pending])
                pending = pending[~is_accepted]
        draws[pending] = np.nan
        return np.asarray(draws.reshape(size))


def _propose_counts(
    rng: np.random.Generator, log_mu: np.ndarray, shape: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return proposals, and which are accepted. A flat top with geometric tails bounds the log-concave terms."""
    from scipy.special import gammaln

    mode = np.floor(mu := np.exp(log_mu))
    log_mode_factorial = gammaln(mode + 1)

    def compute_log_ratio(k: np.ndarray) -> np.ndarray:
        return np.where(k < 0, -np.inf, shape * ((k - mode) * log_mu - gammaln(k + 1) + log_mode_factorial))

    width = np.floor(
        np.minimum(np.sqrt(mu / shape) + 0.3 / shape, 1 / (shape * np.abs(np.log1p(mode) - log_mu)))
    )
    left, right = np.maximum(mode - width, 0) - 1, mode + width + 1  # The first count of each tail.
    log_left, log_right = compute_log_ratio(left), compute_log_ratio(right)
    left_rate, right_rate = shape * (log_mu - np.log(np.maximum(left, 0))), shape * (np.log1p(right) - log_mu)
    left_mass, right_mass = (
        np.exp(log_left) / -np.expm1(-left_rate),
        np.exp(log_right) / -np.expm1(-right_rate),
    )
    flat_mass = right - left - 1
    uniform = rng.random(mode.size) * (flat_mass + left_mass + right_mass)
    is_flat, is_left = uniform < flat_mass, uniform < flat_mass + left_mass
    rate = np.where(is_left, left_rate, right_rate)
    step_count = np.floor(rng.standard_exponential(mode.size) / rate)
    counts = np.select(
        [is_flat, is_left], [left + 1 + np.floor(uniform), left - step_count], right + step_count
    )
    log_tail_bound = np.where(is_left, log_left, log_right) - np.where(step_count, step_count * rate, 0)
    log_acceptance = compute_log_ratio(counts) - np.where(is_flat, 0, log_tail_bound)
    return counts, -rng.standard_exponential(mode.size) < log_acceptance
