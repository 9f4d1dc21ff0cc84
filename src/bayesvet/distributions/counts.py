"""Count distributions."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions import special
from bayesvet.distributions.base import Distribution, FisherMetric, JointTailDistribution
from bayesvet.distributions.real import MIN_BULK_SIZE
from bayesvet.distributions.special import (
    has_exponential_factor,
    log_choose,
    log_positive,
    log_scaled_pochhammer,
)
from bayesvet.distributions.supports import COUNTS, NON_NEGATIVE, POSITIVE, PROBABILITY, Integers
from bayesvet.errors import LimitError
from bayesvet.graph.node import Node, Shape
from bayesvet.graph.ops import elementwise as e
from bayesvet.graph.ops.elementwise import exp, expit, lgamma, log, log1p, minimum, softplus, square, where
from bayesvet.graph.ops.functions import log1mexp, logsumexp

MAX_CDF_TRIALS = 10_000
_MAX_SHAPE = 1e150  # a negative binomial with a larger shape is Poisson to rounding


def _find_probit(log_odds: Node) -> Node | None:
    """Return t if `log_odds` is log Phi(t) - log Phi(-t). One normal CDF then gives a row's probability."""
    if log_odds.op is e.subtract.op and all(arg.op is e.log_ndtr.op for arg in log_odds.args):
        probit, other = (arg.args[0] for arg in log_odds.args)
        return probit if other is -probit else None
    return None


class ProbabilityFamily(Distribution):
    """A family with a probability argument, given as `p` or as `logit`."""

    p: Any = None
    logit: Any = None

    def _set_probability(self, p: ArrayLike | None, logit: ArrayLike | None) -> None:
        self._require_one_of(p=p, logit=logit)
        if logit is None:
            self.p = self.argument("p", p, PROBABILITY)
        else:
            self.logit = self.argument("logit", logit)

    def _get_logit(self) -> Node | None:
        """Return `logit`, or t if `p` is expit(t), or else None."""
        return self.p.args[0] if self.p is not None and self.p.op is expit.op else self.logit

    def _log_bernoulli(self, success: Node | int) -> Node:
        """Return log p where `success` is 1, and log(1 - p) where it is 0."""
        if (log_odds := self._get_logit()) is not None:
            if (probit := _find_probit(log_odds)) is not None:
                return e.log_ndtr((2 * success - 1) * probit)
            return -softplus((1 - 2 * success) * log_odds)
        if self.p.op is exp.op and self.p.args[0].op is e.log_ndtr.op:  # a probit link
            return e.log_ndtr((2 * success - 1) * self.p.args[0].args[0])
        return where(success, log(self.p), log1p(-self.p))

    def _get_probability(self) -> Node:
        return self.p if self.logit is None else expit(self.logit)

    def _compute_trial_information(self, n: ArrayLike) -> FisherMetric:
        log_odds = self._get_logit()
        log_odds = self._log_bernoulli(1) - self._log_bernoulli(0) if log_odds is None else log_odds
        return [(log_odds, n * expit(log_odds) * expit(-log_odds))]

    def _evaluate_probability(self) -> np.ndarray:
        """Return the probability as an array, for `sample`."""
        if self.logit is None:
            return self.p
        # In-place operations speed up predictive checks of large binary data.
        odds_against = np.negative(self.logit, out=np.empty(np.shape(self.logit)))
        with np.errstate(over="ignore"):
            np.exp(odds_against, out=odds_against)
        odds_against += 1
        return np.reciprocal(odds_against, out=odds_against)


class Bernoulli(ProbabilityFamily):
    """Bernoulli distribution on {0, 1}, with the success probability `p` or the log odds `logit`."""

    support = Integers(0, 1)

    def __init__(self, *, p: ArrayLike | None = None, logit: ArrayLike | None = None) -> None:
        self._set_probability(p, logit)

    def log_density(self, x: Node) -> Node:
        return self._log_bernoulli(x)

    def log_cdf(self, x: Node) -> Node:
        return where(x, 0, self._log_bernoulli(0))

    def log_survival(self, x: Node) -> Node:
        return where(x, -np.inf, self._log_bernoulli(1))

    def mean(self) -> Node:
        return self._get_probability()

    def variance(self) -> Node:
        return self._get_probability() * (1 - self._get_probability())

    def information(self, x: Node) -> FisherMetric:
        return self._compute_trial_information(1)

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        uniform = rng.random(size)
        return np.less(uniform, self._evaluate_probability(), out=uniform)


class Binomial(ProbabilityFamily, JointTailDistribution):
    """Binomial distribution: successes in `n` trials, each with the probability `p` or the log odds `logit`."""

    def __init__(self, n: ArrayLike, *, p: ArrayLike | None = None, logit: ArrayLike | None = None) -> None:
        self.n = self.argument("n", n, COUNTS)
        self._set_probability(p, logit)

    @property
    def support(self) -> Integers:  # type: ignore[override]
        return Integers(0, self.n)

    def log_density(self, x: Node) -> Node:
        if (log_odds := self._get_logit()) is not None:
            # One softplus per row, with the sign that avoids cancellation when nearly all trials agree.
            sign = where(x + x > self.n, -1, 1)
            kernel = minimum(x, self.n - x) * sign * log_odds - self.n * softplus(sign * log_odds)
        else:
            successes = e.guarded_multiply(x, self._log_bernoulli(1))
            kernel = successes + e.guarded_multiply(self.n - x, self._log_bernoulli(0))
        return kernel + log_choose(self.n, x)

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        logit = self._log_bernoulli(1) - self._log_bernoulli(0)
        log_upper, log_lower = special.log_incomplete_beta(x + 1, self.n - x, logit)
        return where(x < self.n, log_lower, 0), where(x < self.n, log_upper, -np.inf)

    def mean(self) -> Node:
        return self.n * self._get_probability()

    def variance(self) -> Node:
        return self.n * self._get_probability() * (1 - self._get_probability())

    def information(self, x: Node) -> FisherMetric:
        return self._compute_trial_information(self.n)

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return draw_binomial(rng, self.n, self._evaluate_probability(), size)


class BetaBinomial(JointTailDistribution):
    """Beta-binomial distribution: successes in `n` trials whose probability follows Beta(`a`, `b`)."""

    def __init__(self, n: ArrayLike, a: ArrayLike, b: ArrayLike) -> None:
        self.n = self.argument("n", n, COUNTS)
        self.a = self.argument("a", a, POSITIVE)
        self.b = self.argument("b", b, POSITIVE)

    @property
    def support(self) -> Integers:  # type: ignore[override]
        return Integers(0, self.n)

    def log_density(self, x: Node) -> Node:
        """Use the binomial at p = a / (a + b), and three corrections that vanish as a + b grows."""
        n, a, b = self.n, self.a, self.b
        log_odds = log_positive(a) - log_positive(b)
        binomial = log_choose(n, x) - x * softplus(-log_odds) - (n - x) * softplus(log_odds)
        numerator = binomial + log_scaled_pochhammer(a, x) + log_scaled_pochhammer(b, n - x)
        return numerator - log_scaled_pochhammer(a + b, n)

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        max_trials = int(self.n.value.max(initial=0))
        if max_trials > MAX_CDF_TRIALS:
            raise LimitError(f"BetaBinomial's CDF needs `n` <= {MAX_CDF_TRIALS}, not {max_trials}.")
        counts = np.arange(max_trials + 1.0)
        expanded = self.map_arguments(lambda node, ndim: node[..., None])
        terms = where(expanded.n < counts, -np.inf, expanded.log_density(minimum(counts, expanded.n)))
        return sum_log_tails(terms, x)

    def mean(self) -> Node:
        return self.n * self.a / (self.a + self.b)

    def variance(self) -> Node:
        n, a, b = self.n, self.a, self.b
        return n * a * b * (a + b + n) / (square(a + b) * (a + b + 1))

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        tiny = np.finfo(float).tiny
        p = rng.beta(np.maximum(self.a, tiny), np.maximum(self.b, tiny), size)
        return draw_binomial(rng, self.n, p, size)


class _MeanCountFamily(JointTailDistribution):
    """A family of unbounded counts whose mean is given as `mean` or as `log_mean`."""

    support = COUNTS
    mean_: Any = None
    log_mean: Any = None

    def _set_mean(self, mean: ArrayLike | None, log_mean: ArrayLike | None) -> None:
        self._require_one_of(mean=mean, log_mean=log_mean)
        if log_mean is None:
            self.mean_ = self.argument("mean_", mean, NON_NEGATIVE)
        else:
            self.log_mean = self.argument("log_mean", log_mean)

    def mean(self) -> Node:
        return self.mean_ if self.log_mean is None else exp(self.log_mean)

    def _get_log_mean(self) -> Node:
        return log_positive(self.mean_) if self.log_mean is None else self.log_mean

    def _has_log_link(self) -> bool:
        return self.log_mean is not None or self.mean_.op is exp.op

    def _multiply_by_log_mean(self, x: Node) -> Node:
        log_mean = self._get_log_mean()
        return x * log_mean if self._has_log_link() else e.guarded_multiply(x, log_mean)

    def _evaluate_mean(self) -> np.ndarray:
        """Return the mean as an array, for `sample`."""
        with np.errstate(over="ignore"):
            return self.mean_ if self.log_mean is None else np.exp(self.log_mean)

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        if x.is_constant and not x.value.any():  # truncation at zero, as in hurdle models, needs no integral
            log_zero = self.log_density(x)
            return log_zero, where(log_zero > -1e-200, self._get_log_mean(), log1mexp(log_zero))
        return self._log_tails_by_integral(x)

    def _log_tails_by_integral(self, x: Node) -> tuple[Node, Node]:
        raise NotImplementedError


class Poisson(_MeanCountFamily):
    """Poisson distribution with the given `mean` >= 0, or with its logarithm `log_mean`."""

    def __init__(self, *, mean: ArrayLike | None = None, log_mean: ArrayLike | None = None) -> None:
        self._set_mean(mean, log_mean)

    def log_density(self, x: Node) -> Node:
        return self._multiply_by_log_mean(x) - self.mean() - lgamma(x + 1)

    def _log_tails_by_integral(self, x: Node) -> tuple[Node, Node]:
        return special.log_incomplete_gamma(x + 1, self._get_log_mean())[::-1]

    def variance(self) -> Node:
        return self.mean()

    def information(self, x: Node) -> FisherMetric:
        return [(self._get_log_mean(), self.mean())]

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return draw_poisson(rng, self._evaluate_mean(), size)


class NegativeBinomial(_MeanCountFamily):
    """Negative binomial distribution with `mean` (or `log_mean`) and variance mean + mean² / `shape`."""

    def __init__(
        self, *, mean: ArrayLike | None = None, log_mean: ArrayLike | None = None, shape: ArrayLike
    ) -> None:
        self._set_mean(mean, log_mean)
        self.shape_ = self.argument("shape_", shape, POSITIVE)

    def log_density(self, x: Node) -> Node:
        """Each term tends to a term of the Poisson log density, or to 0, as `shape` grows."""
        shape, log_shape = self.shape_, log_positive(self.shape_)
        if has_exponential_factor(shape):
            shape, log_shape = minimum(shape, _MAX_SHAPE), minimum(log_shape, math.log(_MAX_SHAPE))
        if self._has_log_link() or has_exponential_factor(self.mean_) or has_exponential_factor(self.shape_):
            log_mean = self._get_log_mean()
            if not self._has_log_link():  # This keeps the gradient finite where an exposure is 0.
                log_mean = where(log_mean > -np.inf, log_mean, -np.inf)
            log_dispersion = softplus(log_mean - log_shape)
        else:
            log_dispersion = log1p(self.mean_ / shape)
        kernel = self._multiply_by_log_mean(x) - (x + shape) * log_dispersion
        return kernel + log_scaled_pochhammer(self.shape_, x) - lgamma(x + 1)

    def _log_tails_by_integral(self, x: Node) -> tuple[Node, Node]:
        return special.log_incomplete_beta(
            self.shape_, x + 1, log_positive(self.shape_) - self._get_log_mean()
        )

    def variance(self) -> Node:
        return self.mean() + square(self.mean()) / self.shape_

    def information(self, x: Node) -> FisherMetric | None:
        weight = self.mean() / (1 + self.mean() / self.shape_)
        return [(self._get_log_mean(), weight)] if self.shape_.is_constant else None

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        with np.errstate(all="ignore"):
            multiplier = rng.standard_gamma(self.shape_, size) / self.shape_
            return draw_poisson(rng, np.where(multiplier == 0, 0, multiplier * self._evaluate_mean()), size)


def draw_poisson(rng: np.random.Generator, mean: np.ndarray, size: Shape) -> np.ndarray:
    """Return Poisson draws as floats. Means too large for NumPy use the normal approximation."""
    is_supported = np.less(mean, 1e12) & np.greater_equal(mean, 0)
    if is_supported.all():
        if math.prod(size) < MIN_BULK_SIZE:
            return np.asarray(rng.poisson(mean, size), dtype=float)
        from bayesvet.rng.poisson import sample_poisson

        return sample_poisson(rng, mean, size)
    mean = np.minimum(mean, np.finfo(float).max)
    with np.errstate(invalid="ignore"):
        approximation = np.rint(mean + np.sqrt(mean) * rng.standard_normal(size))
    return np.where(is_supported, rng.poisson(np.where(is_supported, mean, 0), size), approximation)


def draw_binomial(rng: np.random.Generator, n: np.ndarray, p: np.ndarray, size: Shape) -> np.ndarray:
    """Return binomial draws as floats; NaN where `p` is outside [0, 1]."""
    is_valid = np.greater_equal(p, 0) & np.less_equal(p, 1)
    draws = rng.binomial(np.asarray(n).astype(np.int64), np.where(is_valid, p, 0), size)
    return np.where(is_valid, draws, np.nan)


def sum_log_tails(log_probabilities: Node, x: Node) -> tuple[Node, Node]:
    """Return both log tails at `x`, from the `log_probabilities` of 0, 1, 2, ... along the last axis."""
    is_lower = x[..., None] >= np.arange(log_probabilities.shape[-1])
    log_cdf = logsumexp(where(is_lower, log_probabilities, -np.inf), -1)
    return log_cdf, logsumexp(where(is_lower, -np.inf, log_probabilities), -1)
