"""Distributions on the positive real line."""

import math

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.base import Distribution, FisherMetric, JointTailDistribution, LocationScaleForm
from bayesvet.distributions.real import LOG_2, Cauchy, Normal, StudentT, draw_normal
from bayesvet.distributions.special import (
    lgamma_positive,
    log_incomplete_gamma,
    log_positive,
    log_scaled_pochhammer,
    log_student_tails,
)
from bayesvet.distributions.supports import NON_NEGATIVE, POSITIVE
from bayesvet.graph.node import Node, Shape
from bayesvet.graph.ops import elementwise as e
from bayesvet.graph.ops.elementwise import LOG_SQRT_2PI, exp, expm1, lgamma, log, log_ndtr, square, where
from bayesvet.graph.ops.functions import log1mexp

_FLOAT = np.finfo(float)


def clip_to_positive(values: np.ndarray) -> np.ndarray:
    """Clip `values` that underflowed or overflowed to the positive finite range."""
    return np.clip(values, _FLOAT.tiny, _FLOAT.max)


class _HalfFamily(Distribution):
    support = NON_NEGATIVE

    def __init__(self, scale: ArrayLike) -> None:
        self.scale = self.argument("scale", scale, POSITIVE)


class HalfNormal(_HalfFamily):
    """Half-normal distribution: the absolute value of a Normal(0, `scale`) variable."""

    def log_density(self, x: Node) -> Node:
        return -0.5 * square(x / self.scale) - log(self.scale) + (LOG_2 - LOG_SQRT_2PI)

    def log_cdf(self, x: Node) -> Node:
        z = x / self.scale
        series = log(z) - square(z) / 6 + (LOG_2 - LOG_SQRT_2PI)
        return where(z < 1e-3, series, log1mexp(self.log_survival(x)))

    def log_survival(self, x: Node) -> Node:
        return LOG_2 + log_ndtr(-x / self.scale)

    def mean(self) -> Node:
        return self.scale * math.sqrt(2 / math.pi)

    def variance(self) -> Node:
        return square(self.scale) * (1 - 2 / math.pi)

    def information(self, x: Node) -> FisherMetric:
        return [(log(x) - log(self.scale), 2)]

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.scale * np.abs(rng.standard_normal(size))


class HalfCauchy(_HalfFamily):
    """Half-Cauchy distribution: the absolute value of a Cauchy(0, `scale`) variable. It has no moments."""

    def log_density(self, x: Node) -> Node:
        return Cauchy(0, self.scale).log_density(x) + LOG_2

    def log_cdf(self, x: Node) -> Node:
        below_median = log(e.arctan(x / self.scale) * (2 / math.pi))
        return where(x < self.scale, below_median, log1mexp(self.log_survival(x)))

    def log_survival(self, x: Node) -> Node:
        return Cauchy(0, self.scale).log_survival(x) + LOG_2

    def information(self, x: Node) -> FisherMetric:
        return [(log(x) - log(self.scale), 0.5)]

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.scale * np.abs(rng.standard_cauchy(size))


class HalfStudentT(JointTailDistribution):
    """Half-t distribution: |X| for X ~ StudentT(`df`, 0, `scale`). Moments of order `df` or more are infinite."""

    support = NON_NEGATIVE

    def __init__(self, df: ArrayLike, scale: ArrayLike) -> None:
        self.df = self.argument("df", df, POSITIVE)
        self.scale = self.argument("scale", scale, POSITIVE)

    def log_density(self, x: Node) -> Node:
        return StudentT(self.df, 0, self.scale).log_density(x) + LOG_2

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        return log_student_tails(self.df, x / self.scale)

    def mean(self) -> Node:
        density_at_zero = exp(log_scaled_pochhammer(0.5 * self.df, 0.5) - LOG_SQRT_2PI)
        return where(self.df > 1, 2 * self.scale * density_at_zero * self.df / (self.df - 1), np.inf)

    def variance(self) -> Node:
        return where(self.df > 2, StudentT(self.df, 0, self.scale).variance() - square(self.mean()), np.inf)

    def information(self, x: Node) -> FisherMetric | None:
        return [(log(x) - log(self.scale), 2 * self.df / (self.df + 3))] if self.df.is_constant else None

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.scale * np.abs(rng.standard_t(self.df, size))


class LogNormal(Distribution):
    """Log-normal distribution: log X has mean `loc` and standard deviation `scale` > 0."""

    support = POSITIVE

    def __init__(self, loc: ArrayLike, scale: ArrayLike) -> None:
        self.loc = self.argument("loc", loc)
        self.scale = self.argument("scale", scale, POSITIVE)

    def log_density(self, x: Node) -> Node:
        return Normal(self.loc, self.scale).log_density(log(x)) - log(x)

    def log_cdf(self, x: Node) -> Node:
        return log_ndtr((log(x) - self.loc) / self.scale)

    def log_survival(self, x: Node) -> Node:
        return log_ndtr((self.loc - log(x)) / self.scale)

    def mean(self) -> Node:
        return exp(self.loc + 0.5 * square(self.scale))

    def variance(self) -> Node:
        return expm1(square(self.scale)) * square(self.mean())

    def hierarchy(self) -> LocationScaleForm:
        return LocationScaleForm(self.loc, self.scale, Normal(0, 1))

    def information(self, x: Node) -> FisherMetric:
        return Normal(self.loc, self.scale).information(log(x))

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        with np.errstate(over="ignore"):
            return clip_to_positive(np.exp(draw_normal(rng, self.loc, self.scale, size)))


class Exponential(Distribution):
    """Exponential distribution with `rate` > 0, and so mean 1 / rate."""

    support = NON_NEGATIVE

    def __init__(self, *, rate: ArrayLike) -> None:
        self.rate = self.argument("rate", rate, POSITIVE)

    def log_density(self, x: Node) -> Node:
        return log(self.rate) - self.rate * x

    def log_cdf(self, x: Node) -> Node:
        return log1mexp(self.log_survival(x))

    def log_survival(self, x: Node) -> Node:
        return -self.rate * x

    def mean(self) -> Node:
        return 1 / self.rate

    def variance(self) -> Node:
        return 1 / square(self.rate)

    def information(self, x: Node) -> FisherMetric:
        return [(log(x) + log(self.rate), 1)]

    def rescale_prior(self, factor: float | np.ndarray) -> Distribution:
        return self._replace(rate=self.rate / factor)

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return rng.standard_exponential(size) / self.rate


def _compute_gamma_metric(shape: Node, log_standard: Node) -> FisherMetric:
    """Return the Fisher metric from the log of a Gamma(`shape`, 1) variable. Mean and shape are orthogonal."""
    return [(log_standard - log(shape), shape), (shape, e.trigamma(shape) - 1 / shape)]


class Gamma(JointTailDistribution):
    """Gamma distribution with `shape`, `rate` > 0: density proportional to x^(shape - 1) exp(-rate x)."""

    support = POSITIVE

    def __init__(self, *, shape: ArrayLike, rate: ArrayLike) -> None:
        self.shape_ = self.argument("shape_", shape, POSITIVE)
        self.rate = self.argument("rate", rate, POSITIVE)

    def log_density(self, x: Node) -> Node:
        kernel = e.xlogy(self.shape_ - 1, x) - self.rate * x
        return kernel + self.shape_ * log_positive(self.rate) - lgamma_positive(self.shape_)

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        return log_incomplete_gamma(self.shape_, log(x) + log_positive(self.rate))

    def mean(self) -> Node:
        return self.shape_ / self.rate

    def variance(self) -> Node:
        return self.shape_ / square(self.rate)

    def information(self, x: Node) -> FisherMetric:
        return _compute_gamma_metric(self.shape_, log(x) + log(self.rate))

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        with np.errstate(over="ignore", divide="ignore"):
            return clip_to_positive(rng.standard_gamma(self.shape_, size) / self.rate)


class InverseGamma(JointTailDistribution):
    """Inverse gamma distribution: 1 / X is Gamma(`shape`, rate=`scale`). Moments of order >= shape are infinite."""

    support = POSITIVE

    def __init__(self, *, shape: ArrayLike, scale: ArrayLike) -> None:
        self.shape_ = self.argument("shape_", shape, POSITIVE)
        self.scale = self.argument("scale", scale, POSITIVE)

    def log_density(self, x: Node) -> Node:
        kernel = -(self.shape_ + 1) * log(x) - self.scale / x
        return kernel + self.shape_ * log(self.scale) - lgamma(self.shape_)

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        return log_incomplete_gamma(self.shape_, log(self.scale) - log(x))[::-1]

    def mean(self) -> Node:
        return where(self.shape_ > 1, self.scale / (self.shape_ - 1), np.inf)

    def variance(self) -> Node:
        return where(self.shape_ > 2, square(self.mean()) / (self.shape_ - 2), np.inf)

    def information(self, x: Node) -> FisherMetric:
        return _compute_gamma_metric(self.shape_, log(self.scale) - log(x))

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        with np.errstate(over="ignore", divide="ignore"):
            return clip_to_positive(self.scale / rng.standard_gamma(self.shape_, size))


class Weibull(Distribution):
    """Weibull distribution with `shape`, `scale` > 0: Pr(X > x) = exp(-(x / scale)^shape)."""

    support = POSITIVE

    def __init__(self, *, shape: ArrayLike, scale: ArrayLike) -> None:
        self.shape_ = self.argument("shape_", shape, POSITIVE)
        self.scale = self.argument("scale", scale, POSITIVE)

    def _log_cumulative_hazard(self, x: Node) -> Node:
        return self.shape_ * (log(x) - log(self.scale))

    def log_density(self, x: Node) -> Node:
        log_hazard = self._log_cumulative_hazard(x)
        return log_hazard - exp(log_hazard) + log(self.shape_) - log(x)

    def log_cdf(self, x: Node) -> Node:
        log_hazard = self._log_cumulative_hazard(x)
        return where(log_hazard < -40, log_hazard, log1mexp(-exp(log_hazard)))

    def log_survival(self, x: Node) -> Node:
        return -exp(self._log_cumulative_hazard(x))

    def mean(self) -> Node:
        return self.scale * exp(lgamma(1 + 1 / self.shape_))

    def variance(self) -> Node:
        return square(self.mean()) * expm1(lgamma(1 + 2 / self.shape_) - 2 * lgamma(1 + 1 / self.shape_))

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        with np.errstate(over="ignore"):
            return clip_to_positive(self.scale * rng.standard_exponential(size) ** (1 / self.shape_))
