"""Distributions of survival times that have no closed form elsewhere: the log-logistic, and the Cox model's."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.base import Distribution
from bayesvet.distributions.positive import clip_to_positive
from bayesvet.distributions.real import Logistic
from bayesvet.distributions.supports import NON_NEGATIVE, POSITIVE
from bayesvet.errors import ModelError
from bayesvet.graph.node import Node, Shape, as_node
from bayesvet.graph.ops.elementwise import exp, expm1, lgamma, log, maximum, softplus, square, where
from bayesvet.graph.ops.functions import log1mexp
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.results.formatting import format_number

SPLINE_ORDER = 4  # cubic hazards
_DEGREES = range(SPLINE_ORDER + 1)
_QUADRATURE_POINT_COUNT = 100  # Gauss-Legendre points, divided among the intervals between knots
_BLOCK_SIZE = 2**14  # of draws that each have their own weights
_MAX_NEWTON_STEPS, _NEWTON_TOLERANCE = 60, 1e-10


class LogLogistic(Distribution):
    """Log-logistic distribution with `shape` > 0 and median `scale` > 0: Pr(X > x) = 1 / (1 + (x / scale)^shape).

    Moments of order `shape` or more are infinite.
    """

    support = POSITIVE

    def __init__(self, *, shape: ArrayLike, scale: ArrayLike) -> None:
        self.shape_ = self.argument("shape_", shape, POSITIVE)
        self.scale = self.argument("scale", scale, POSITIVE)

    def _compute_log_odds(self, x: Node) -> Node:
        return self.shape_ * (log(x) - log(self.scale))

    def log_density(self, x: Node) -> Node:
        return Logistic(0, 1).log_density(self._compute_log_odds(x)) + log(self.shape_) - log(x)

    def log_cdf(self, x: Node) -> Node:
        return -softplus(-self._compute_log_odds(x))

    def log_survival(self, x: Node) -> Node:
        return -softplus(self._compute_log_odds(x))

    def _compute_log_moment(self, order: int) -> Node:
        """Return log E[(X / scale)^order], if that is finite."""
        return lgamma(1 + order / self.shape_) + lgamma(1 - order / self.shape_)

    def mean(self) -> Node:
        return where(self.shape_ > 1, self.scale * exp(self._compute_log_moment(1)), np.inf)

    def variance(self) -> Node:
        excess = expm1(self._compute_log_moment(2) - 2 * self._compute_log_moment(1))
        return where(self.shape_ > 2, square(self.mean()) * excess, np.inf)

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        with np.errstate(over="ignore"):
            return clip_to_positive(self.scale * np.exp(rng.logistic(size=size) / self.shape_))


class HazardBasis:
    """Cubic M-splines in s = t^`power`, and their integrals from 0, the I-splines (Ramsay 1988).

    Each M-spline integrates to 1 between the first and the last of the increasing positive `knots`, and is constant
    in s outside them. A power below 1 allows a hazard that is infinite at 0. `horizon` is the end of follow-up.
    `polynomials[j, d, k]` is the coefficient of u^d in I-spline k at s = starts[j] + u widths[j].

    `origin` is the start of follow-up, before which the splines and their integrals are 0. Under delayed entry the
    data say nothing of the earlier hazard, so all probabilities are conditional on survival to `origin`.
    """

    def __init__(self, knots: np.ndarray, horizon: float, power: float = 1.0, origin: float = 0.0) -> None:
        from scipy.interpolate import BSpline

        self.knots, self.horizon, self.power, self.origin = knots, horizon, power, origin
        padded = np.pad(points := (knots / knots[-1]) ** power, SPLINE_ORDER - 1, mode="edge")
        heights = SPLINE_ORDER / (padded[SPLINE_ORDER:] - padded[:-SPLINE_ORDER])
        integrals = BSpline(padded, np.diag(heights), SPLINE_ORDER - 1).antiderivative()
        self.size, self.starts = len(heights), np.r_[0, points]
        self.widths, points = np.r_[np.diff(self.starts), 1], np.r_[points[0], points]
        terms = [integrals(points, nu=d) * self.widths[:, None] ** d / math.factorial(d) for d in _DEGREES]
        self.polynomials = np.stack(terms, axis=1)
        self.polynomials[[0, -1], 2:] = 0
        self.polynomials[1:, 0] += self.polynomials[0, 1]
        self.polynomials[:, 0] -= self.evaluate_splines(np.asarray(origin))[0]

    def evaluate_splines(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the I-splines and their derivatives in time, as (..., spline). Both are 0 outside (origin, inf)."""
        is_valid = (times > 0) & (times >= self.origin) & (times < np.inf)
        points = np.where(is_valid, times / self.knots[-1], 0) ** self.power
        pieces = np.searchsorted(self.starts, points, side="right") - 1
        fractions = (points - self.starts[pieces]) / self.widths[pieces]
        coefficients = (self.polynomials[pieces, degree] for degree in reversed(_DEGREES))
        values, slopes = _evaluate_polynomial(coefficients, fractions[..., None])
        rates = self.power * points / np.where(is_valid, times, 1) / self.widths[pieces]
        return np.maximum(values, 0), np.maximum(slopes, 0) * rates[..., None]

    def evaluate_mixture(self, weights: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the sum of the I-splines with `weights` (..., spline). A broadcast time is evaluated once."""
        times = np.asarray(times[tuple(slice(None if stride else 1) for stride in times.strides)])
        return np.where(
            times < np.inf, np.einsum("...k,...k", self.evaluate_splines(times)[0], weights), np.inf
        )

    def invert_mixture(self, weights: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the times at which the I-splines with `weights` (..., spline) sum to `targets`."""
        if weights.ndim == 2 and targets.ndim == 1 and len(weights) > _BLOCK_SIZE:
            blocks = (slice(start, start + _BLOCK_SIZE) for start in range(0, len(weights), _BLOCK_SIZE))
            return np.concatenate([self.invert_mixture(weights[block], targets[block]) for block in blocks])
        polynomials = np.tensordot(self.polynomials, weights, (-1, -1))  # (piece, degree, ...)
        polynomials = np.expand_dims(polynomials, tuple(range(2, 3 + targets.ndim - weights.ndim)))
        pieces = sum(targets >= start for start in polynomials[1:, 0])
        coefficients = np.take_along_axis(polynomials, np.asarray(pieces)[None, None], 0)[0]
        remainders, coefficients[0] = targets - coefficients[0], 0
        fractions = remainders / coefficients.sum(axis=0)  # exact in the two linear pieces
        low, high = np.zeros(targets.shape), np.where(pieces < len(self.starts) - 1, 1.0, np.inf)
        for _ in range(_MAX_NEWTON_STEPS):
            values, slopes = _evaluate_polynomial(coefficients[::-1], fractions)
            if not (is_pending := np.abs(values - remainders) > _NEWTON_TOLERANCE * targets).any():
                break
            low, high = np.where(values < remainders, (fractions, high), (low, fractions))
            proposals = fractions - (values - remainders) / slopes
            proposals = np.where((low < proposals) & (proposals < high), proposals, (low + high) / 2)
            fractions = np.where(is_pending, proposals, fractions)
        points = self.starts[pieces] + np.nan_to_num(fractions) * self.widths[pieces]
        return self.knots[-1] * points ** (1 / self.power)


def _evaluate_polynomial(coefficients: Iterable[np.ndarray], x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the derivative at `x`, by Horner's rule. The highest of the `coefficients` comes first."""
    value = slope = np.zeros(())
    for coefficient in coefficients:
        value, slope = value * x + coefficient, slope * x + value
    return value, slope


class ProportionalHazards(Distribution):
    """The Cox model: the hazard is exp(`log_ratio`) times the M-splines of `basis`, summed with `weights`.

    The data say nothing of the hazard beyond the horizon, so the moments are those of min(X, horizon). Its
    functions of a time accept only data.
    """

    support = POSITIVE

    def __init__(self, log_ratio: ArrayLike, weights: ArrayLike, basis: HazardBasis) -> None:
        self.log_ratio = self.argument("log_ratio", log_ratio)
        self.weights = self.argument("weights", weights, NON_NEGATIVE, ndim=1)
        self.basis = basis

    def _compute_baseline(self, x: Node) -> tuple[Node, Node]:
        """Return the cumulative baseline hazard and the baseline hazard."""
        if not x.is_constant:
            raise ModelError("The times of a Cox model must be data, but these depend on parameters.")
        cumulative, hazard = (
            as_node(splines) @ self.weights
            if self.weights.ndim == 1
            else reduce_sum(splines * self.weights, -1)
            for splines in self.basis.evaluate_splines(x.value)
        )
        return cumulative, hazard

    def log_density(self, x: Node) -> Node:
        return self.log_ratio + log(self._compute_baseline(x)[1]) + self.log_survival(x)

    def log_cdf(self, x: Node) -> Node:
        return log1mexp(self.log_survival(x))

    def log_survival(self, x: Node) -> Node:
        return -exp(self.log_ratio) * self._compute_baseline(x)[0]

    def compute_restricted_moments(self, start: Node, end: Node) -> tuple[Node, Node]:
        """Return the mean and variance of min(X, horizon) given start < X <= end, by integrating its survival."""
        knots = np.r_[self.basis.origin, self.basis.knots, self.basis.horizon]
        first = np.clip(start.value, self.basis.origin, self.basis.horizon)
        edges = np.clip(knots, first[..., None], end.value[..., None])[..., None]
        points, weights = np.polynomial.legendre.leggauss(math.ceil(_QUADRATURE_POINT_COUNT / len(knots)))
        half_widths, shape = np.diff(edges, axis=-2) / 2, (*edges.shape[:-2], -1)
        times = (edges[..., :-1, :] + half_widths * (1 + points)).reshape(shape)
        log_first, log_last = (self.log_tail_probabilities(bound)[1][..., None] for bound in (start, end))
        expanded = self._replace(log_ratio=self.log_ratio[..., None])
        survival = exp(expanded.log_survival(as_node(times)) - log_first)
        if np.isfinite(end.value).any():
            survival = (survival - exp(log_last - log_first)) / -expm1(log_last - log_first)
        terms = survival * (half_widths * weights).reshape(shape)
        mean, second_moment = reduce_sum(terms, -1), reduce_sum(2 * (times - first[..., None]) * terms, -1)
        return first + mean, maximum(second_moment - square(mean), 0)

    def mean(self) -> Node:
        return self.compute_restricted_moments(as_node(0.0), as_node(np.inf))[0]

    def variance(self) -> Node:
        return self.compute_restricted_moments(as_node(0.0), as_node(np.inf))[1]

    def describe_mean(self) -> str:
        origin, horizon = (format_number(time) for time in (self.basis.origin, self.basis.horizon))
        condition = f" (given survival to {origin})" if self.basis.origin else ""
        return f"restricted mean survival time up to {horizon}{condition}"

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        with np.errstate(all="ignore"):
            targets = rng.standard_exponential(size) * np.exp(-self.log_ratio)
            return clip_to_positive(self.basis.invert_mixture(self.weights, targets))

    def sample_between(self, rng: np.random.Generator, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Draw once for each pair of bounds. The cumulative hazard since `low` is a truncated exponential."""
        with np.errstate(all="ignore"):
            start, end = (self.basis.evaluate_mixture(self.weights, bound) for bound in (low, high))
            ratio = np.exp(self.log_ratio)
            increments = -np.log1p(rng.random(low.shape) * np.expm1(ratio * (start - end))) / ratio
            times = self.basis.invert_mixture(self.weights, start + increments)
        return clip_to_positive(np.clip(times, low, high))
