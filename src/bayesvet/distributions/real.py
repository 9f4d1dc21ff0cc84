"""Location-scale families on the whole real line."""

import math

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.base import Distribution, FisherMetric, LocationScaleForm
from bayesvet.distributions.special import log_scaled_pochhammer, log_student_tails
from bayesvet.distributions.supports import POSITIVE
from bayesvet.graph.node import Node, Shape
from bayesvet.graph.ops import elementwise as e
from bayesvet.graph.ops.elementwise import LOG_SQRT_2PI, arctan, exp, log, log1p, softplus, square, where

LOG_2 = math.log(2)

MIN_BULK_SIZE = 2**15  # smaller samples do not justify loading compiled code


def draw_normal(rng: np.random.Generator, loc: np.ndarray, scale: np.ndarray, size: Shape) -> np.ndarray:
    if math.prod(size) < MIN_BULK_SIZE:
        return loc + scale * rng.standard_normal(size)
    from bayesvet.rng import ziggurat

    return ziggurat.sample_normal(rng, loc, scale, size)


class SymmetricLocationScale(Distribution):
    """The distribution of `loc` + `scale` * z, where z has a standard distribution symmetric about 0."""

    def __init__(self, loc: ArrayLike, scale: ArrayLike) -> None:
        self.loc = self.argument("loc", loc)
        self.scale = self.argument("scale", scale, POSITIVE)

    def _standard_log_cdf(self, z: Node) -> Node:
        raise NotImplementedError

    def log_cdf(self, x: Node) -> Node:
        return self._standard_log_cdf((x - self.loc) / self.scale)

    def log_survival(self, x: Node) -> Node:
        return self._standard_log_cdf((self.loc - x) / self.scale)

    def mean(self) -> Node:
        return self.loc

    def hierarchy(self) -> LocationScaleForm:
        return LocationScaleForm(self.loc, self.scale, type(self)(0, 1))


class Normal(SymmetricLocationScale):
    """Normal distribution with mean `loc` and standard deviation `scale` > 0."""

    def log_density(self, x: Node) -> Node:
        return -0.5 * square((x - self.loc) / self.scale) - log(self.scale) - LOG_SQRT_2PI

    def _standard_log_cdf(self, z: Node) -> Node:
        return e.log_ndtr(z)

    def variance(self) -> Node:
        return square(self.scale)

    def information(self, x: Node) -> FisherMetric:
        return [(x - self.loc, 1 / square(self.scale)), (log(self.scale), 2)]

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return draw_normal(rng, self.loc, self.scale, size)


class StudentT(SymmetricLocationScale):
    """Student's t distribution with `df` > 0 degrees of freedom, location `loc` and `scale` > 0.

    The mean is NaN for df <= 1, and the variance is infinite for df <= 2.
    """

    def __init__(self, df: ArrayLike, loc: ArrayLike, scale: ArrayLike) -> None:
        self.df = self.argument("df", df, POSITIVE)
        super().__init__(loc, scale)

    def log_density(self, x: Node) -> Node:
        kernel = -0.5 * (self.df + 1) * log1p(square((x - self.loc) / self.scale) / self.df)
        return kernel - log(self.scale) + log_scaled_pochhammer(0.5 * self.df, 0.5) - LOG_SQRT_2PI

    def _standard_log_cdf(self, z: Node) -> Node:
        log_central, log_tails = log_student_tails(self.df, z)
        near_zero = log1p(2 * z * exp(log_scaled_pochhammer(0.5 * self.df, 0.5) - LOG_SQRT_2PI)) - LOG_2
        off_centre = where(z < 0, log_tails - LOG_2, log1p(-0.5 * exp(log_tails)))
        return where(log_central < -15, near_zero, off_centre)  # the tails have no derivative at z = 0

    def mean(self) -> Node:
        return where(self.df > 1, self.loc, np.nan)

    def variance(self) -> Node:
        return where(self.df > 2, square(self.scale) * self.df / (self.df - 2), np.inf)

    def hierarchy(self) -> LocationScaleForm:
        return LocationScaleForm(self.loc, self.scale, StudentT(self.df, 0, 1))

    def information(self, x: Node) -> FisherMetric | None:
        if not (df := self.df).is_constant:
            return None
        location_weight = (df + 1) / (df + 3) / square(self.scale)
        return [(x - self.loc, location_weight), (log(self.scale), 2 * df / (df + 3))]

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.loc + self.scale * rng.standard_t(self.df, size)


class Cauchy(SymmetricLocationScale):
    """Cauchy distribution with median `loc` and quartiles at `loc` ± `scale`. It has no mean or variance."""

    def log_density(self, x: Node) -> Node:
        return -log1p(square((x - self.loc) / self.scale)) - log(self.scale) - math.log(math.pi)

    def _standard_log_cdf(self, z: Node) -> Node:
        tail = arctan(1 / abs(z)) / math.pi
        return where(abs(z) < 1, log(0.5 + arctan(z) / math.pi), where(z < 0, log(tail), log1p(-tail)))

    def mean(self) -> Node:
        raise self._make_missing_error("mean")

    def information(self, x: Node) -> FisherMetric:
        return [(x - self.loc, 0.5 / square(self.scale)), (log(self.scale), 0.5)]

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.loc + self.scale * rng.standard_cauchy(size)


class Laplace(SymmetricLocationScale):
    """Laplace (double exponential) distribution with mean `loc`: density exp(-|x - loc| / scale) / (2 scale)."""

    def log_density(self, x: Node) -> Node:
        return -abs(x - self.loc) / self.scale - log(self.scale) - LOG_2

    def _standard_log_cdf(self, z: Node) -> Node:
        return where(z < 0, z - LOG_2, log1p(-0.5 * exp(-z)))

    def variance(self) -> Node:
        return 2 * square(self.scale)

    def information(self, x: Node) -> FisherMetric:
        return [(x - self.loc, 1 / square(self.scale)), (log(self.scale), 1)]

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.loc + self.scale * rng.laplace(size=size)


class Logistic(SymmetricLocationScale):
    """Logistic distribution with mean `loc` and `scale` > 0: CDF expit((x - loc) / scale)."""

    def log_density(self, x: Node) -> Node:
        z = (x - self.loc) / self.scale
        return z - 2 * softplus(z) - log(self.scale)

    def _standard_log_cdf(self, z: Node) -> Node:
        return -softplus(-z)

    def variance(self) -> Node:
        return square(math.pi * self.scale) / 3

    def information(self, x: Node) -> FisherMetric:
        return [(x - self.loc, 1 / (3 * square(self.scale))), (log(self.scale), (3 + math.pi**2) / 9)]

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.loc + self.scale * rng.logistic(size=size)
