"""Skewed families on the whole real line, located by their means."""

import math

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.base import JointTailDistribution
from bayesvet.distributions.real import LOG_2, draw_normal
from bayesvet.distributions.special import integrate_decay
from bayesvet.distributions.supports import POSITIVE
from bayesvet.graph.node import Node, Shape
from bayesvet.graph.ops.elementwise import (
    LOG_SQRT_2PI,
    difference,
    log,
    log1p,
    log_ndtr,
    logaddexp,
    minimum,
    sqrt,
    square,
    where,
)
from bayesvet.graph.ops.functions import log1mexp

_MIN_ASYMPTOTIC_MILLS = 40.0  # Above it, five terms of the series are exact to 1e-13.


def _log_normal_density(z: Node) -> Node:
    return -0.5 * square(z) - LOG_SQRT_2PI


def _log_mills_ratio(t: Node) -> Node:
    """Return log[Phi(-t) / phi(t)], without the cancellation of the two logarithms at large `t`."""
    u = 1 / square(t)
    series = log1p(u * (-1 + u * (3 + u * (-15 + 105 * u)))) - log(t)
    return where(t > _MIN_ASYMPTOTIC_MILLS, series, log_ndtr(-t) - _log_normal_density(t))


def _log_light_tail(t: Node, alpha: Node) -> Node:
    """Return the log of the integral of 2 phi(z) Phi(-`alpha` z) over z > `t`, for `t` and `alpha` of at least 0."""
    log_mills, curvature = _log_mills_ratio(alpha * t), 1 + square(alpha)

    def decay(u: Node) -> Node:
        start = t[..., None]
        gaussian = curvature[..., None] * u * (start + 0.5 * u)
        return gaussian + log_mills[..., None] - _log_mills_ratio(alpha[..., None] * (start + u))

    integral = integrate_decay(1 / (curvature * t + 3 * sqrt(curvature)), decay)
    return LOG_2 - 2 * LOG_SQRT_2PI - 0.5 * curvature * square(t) + log_mills + log(integral)


class SkewNormal(JointTailDistribution):
    """Skew normal distribution with the given `mean` and standard deviation `sd`, and the slant `alpha`.

    The density is 2 phi(z) Phi(alpha z) / omega for z = (x - xi) / omega, with the xi and omega of those moments.
    """

    def __init__(self, *, mean: ArrayLike, sd: ArrayLike, alpha: ArrayLike) -> None:
        self.mean_ = self.argument("mean_", mean)
        self.sd = self.argument("sd", sd, POSITIVE)
        self.alpha = self.argument("alpha", alpha)

    def compute_location_scale(self) -> tuple[Node, Node]:
        """Return xi and omega. Inside `sample` they are arrays."""
        standard_mean = math.sqrt(2 / math.pi) * self.alpha / np.sqrt(1 + self.alpha**2)
        omega = self.sd / np.sqrt(1 - standard_mean**2)
        return self.mean_ - omega * standard_mean, omega

    def log_density(self, x: Node) -> Node:
        xi, omega = self.compute_location_scale()
        z = (x - xi) / omega
        return _log_normal_density(z) + log_ndtr(self.alpha * z) + (LOG_2 - log(omega))

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        """The tails beyond |z| and below -|z| sum to 2 Phi(-|z|), so only the lighter one needs an integral."""
        xi, omega = self.compute_location_scale()
        z = (x - xi) / omega
        is_upper, is_right_skewed = z > 0, self.alpha > 0
        distance = (2 * is_upper - 1) * z
        light = _log_light_tail(distance, (2 * is_right_skewed - 1) * self.alpha)
        both = LOG_2 + log_ndtr(-distance)
        tail = where(is_upper == is_right_skewed, both + log1mexp(difference(light, both)), light)
        return where(is_upper, log1mexp(tail), tail), where(is_upper, tail, log1mexp(tail))

    def mean(self) -> Node:
        return self.mean_

    def variance(self) -> Node:
        return square(self.sd)

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        folded, noise = np.abs(rng.standard_normal(size)), rng.standard_normal(size)
        xi, omega = self.compute_location_scale()
        return np.asarray(xi + omega * (self.alpha * folded + noise) / np.sqrt(1 + self.alpha**2))


class ExGaussian(JointTailDistribution):
    """Ex-Gaussian distribution with the given `mean`: a normal of sd `sigma` plus an exponential of mean `beta`."""

    def __init__(self, *, mean: ArrayLike, sigma: ArrayLike, beta: ArrayLike) -> None:
        self.mean_ = self.argument("mean_", mean)
        self.sigma = self.argument("sigma", sigma, POSITIVE)
        self.beta = self.argument("beta", beta, POSITIVE)

    def _standardise(self, x: Node) -> Node:
        return (x - self.mean_ + self.beta) / self.sigma

    def _log_scaled_density(self, z: Node) -> Node:
        """Return log(beta f) = r (r / 2 - z) + log Phi(z - r) for r = sigma / beta, in a form that does not cancel."""
        r = self.sigma / self.beta
        direct = r * (0.5 * r - z) + log_ndtr(z - r)
        return where(r - z > _MIN_ASYMPTOTIC_MILLS, _log_normal_density(z) + _log_mills_ratio(r - z), direct)

    def log_density(self, x: Node) -> Node:
        return self._log_scaled_density(self._standardise(x)) - log(self.beta)

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        """Use F = Phi(z) - beta f. In the lower tail, the ratio of those terms is one of Mills ratios."""
        z = self._standardise(x)
        log_scaled = self._log_scaled_density(z)
        by_mills = _log_mills_ratio(self.sigma / self.beta - z) - _log_mills_ratio(-z)
        log_ratio = where(z < 0, by_mills, log_scaled - log_ndtr(z))
        return log_ndtr(z) + log1mexp(minimum(log_ratio, 0)), logaddexp(log_ndtr(-z), log_scaled)

    def mean(self) -> Node:
        return self.mean_

    def variance(self) -> Node:
        return square(self.sigma) + square(self.beta)

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return draw_normal(rng, self.mean_, self.sigma, size) + self.beta * (
            rng.standard_exponential(size) - 1
        )
