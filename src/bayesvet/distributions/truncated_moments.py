"""The probability and conditional moments of a distribution on start < X <= end. Either bound may be infinite."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from bayesvet.distributions.base import Distribution
from bayesvet.distributions.counts import Binomial, NegativeBinomial, Poisson
from bayesvet.distributions.positive import Exponential, Gamma, LogNormal, Weibull
from bayesvet.distributions.real import Normal, SymmetricLocationScale
from bayesvet.distributions.skewed import ExGaussian, SkewNormal
from bayesvet.distributions.supports import get_bounds
from bayesvet.distributions.survival import ProportionalHazards
from bayesvet.errors import ModelError
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops import elementwise as e
from bayesvet.graph.ops.elementwise import exp, floor, guarded_multiply, log, maximum, minimum, square, where
from bayesvet.graph.ops.functions import clip, log1mexp
from bayesvet.graph.ops.structure import concatenate, reduce_sum

MAX_SUMMED_COUNTS = 1000
NARROW_FRACTION = 1e-6  # below this fraction of its tail's mass, a range has a nearly constant density
_MASS_TOLERANCE = 1e-5  # a quadrature that misses more probability than this gives NaN

# Points and weights for an integral over (0, infinity), by u = exp(sinh t) (Takahasi and Mori 1974).
_STEPS = np.arange(-40, 41) / 8
_POINTS = np.exp(np.sinh(_STEPS))
_WEIGHTS = _POINTS * np.cosh(_STEPS) / 8


def to_exclusive_bound(dist: Distribution, x: Node) -> Node:
    """Return the a for which X > a is equivalent to X >= x."""
    return -floor(-x) - 1 if dist.support.discrete else x


def log_mass_between(dist: Distribution, start: Node, end: Node) -> Node:
    """Return log Pr(start < X <= end), as a difference of log probabilities in the smaller tail.

    Between the modes of a mixture neither tail is small, so its components are handled separately. In a range so narrow
    that the difference would cancel, the midpoint rule is used.
    """
    if components := dist.parts():
        return reduce(e.logaddexp, [w + log_mass_between(part, start, end) for w, part in components])
    cdf_start, sf_start = dist.log_tail_probabilities(start)
    cdf_end, sf_end = dist.log_tail_probabilities(end)
    use_lower_tail = cdf_start < -math.log(2)
    log_larger, log_smaller = (
        where(use_lower_tail, cdf_end, sf_start),
        where(use_lower_tail, cdf_start, sf_end),
    )
    log_ratio = minimum(e.difference(log_smaller, log_larger), 0)
    log_interior = log_larger + log1mexp(log_ratio)
    if not dist.support.discrete:
        by_midpoint = log(maximum(end - start, 0)) + dist.log_density(0.5 * (start + end))
        log_interior = where(log_ratio > -NARROW_FRACTION, by_midpoint, log_interior)
    low, high = get_bounds(dist.support)
    log_mass = where(start <= to_exclusive_bound(dist, low), cdf_end, log_interior)
    log_mass = where(end >= high, sf_start, log_mass)
    return e.broadcast(log_mass, e.broadcast_shapes(log_mass.shape, dist.shape))


def pool_moments(groups: Sequence[tuple[Node, Node, Node]]) -> tuple[Node, Node]:
    """Return the mean and variance of a mixture, from the (probability, mean, variance) of each of `groups`.

    A group of negligible probability is ignored, since its moments may be NaN.
    """
    groups = [(where(weight < 1e-100, 0, weight), mean, variance) for weight, mean, variance in groups]
    pooled_mean = reduce(e.add, [guarded_multiply(weight, mean) for weight, mean, _ in groups])
    variances = [guarded_multiply(w, variance + square(mean - pooled_mean)) for w, mean, variance in groups]
    return pooled_mean, reduce(e.add, variances)


def compute_moments(dist: Distribution, start: Node, end: Node) -> tuple[Node, Node]:
    """Return the mean and variance of X given start < X <= end; NaN if infinite or if quadrature fails."""
    if isinstance(dist, ProportionalHazards):
        return dist.compute_restricted_moments(start, end)
    log_mass = log_mass_between(dist, start, end)
    if components := dist.parts():
        weights = [exp(w + log_mass_between(component, start, end) - log_mass) for w, component in components]
        moments = [compute_moments(component, start, end) for _, component in components]
        return pool_moments([(weight, *pair) for weight, pair in zip(weights, moments, strict=True)])
    if type(dist) is Normal:
        return _compute_normal_moments(dist, start, end, log_mass)
    if type(dist) is SkewNormal:
        return _compute_skew_normal_moments(dist, start, end, log_mass)
    if type(dist) is ExGaussian:
        return _compute_exgaussian_moments(dist, start, end, log_mass)
    if type(dist) is Weibull:
        return _compute_weibull_moments(dist, start, end, log_mass)
    if type(dist) in (Exponential, Gamma, LogNormal, Poisson, NegativeBinomial, Binomial):
        return _compute_biased_moments(dist, start, end, log_mass)
    return _integrate_moments(dist, start, end, log_mass)


def _integrate_moments(dist: Distribution, start: Node, end: Node, log_mass: Node) -> tuple[Node, Node]:
    low, high = get_bounds(dist.support)
    start, end = maximum(start, to_exclusive_bound(dist, low)), minimum(end, high)
    centre, scale = _estimate_location_scale(dist)
    centre = clip(centre, start, end)
    if dist.support.discrete:
        points, weights = _build_sum_rule(start, floor(end), centre)
    else:
        points, weights = _build_quadrature_rule(start, end, e.broadcast(centre, log_mass.shape), scale)
    expanded = dist.map_arguments(lambda node, ndim: np.expand_dims(node, -1 - ndim))
    terms = guarded_multiply(weights, exp(expanded.log_density(points) - log_mass[..., None]))
    terms = where(terms < np.inf, terms, 0)  # a point may round to a bound, where the density is undefined
    captured_mass = reduce_sum(terms, -1)

    def average(values: Node) -> Node:
        summands = guarded_multiply(terms, values)
        has_converged = abs(captured_mass - 1) < _MASS_TOLERANCE
        if not dist.support.discrete:  # the outermost points matter only if the moment is infinite
            outermost = abs(summands[..., len(_POINTS) - 1]) + abs(summands[..., -1])
            has_converged = has_converged * (outermost <= _MASS_TOLERANCE * reduce_sum(abs(summands), -1))
        return where(has_converged, reduce_sum(summands, -1) / captured_mass, np.nan)

    mean = average(points)
    return mean, average(square(points - mean[..., None]))


def _compute_normal_moments(dist: Normal, start: Node, end: Node, log_mass: Node) -> tuple[Node, Node]:
    a, b = (start - dist.loc) / dist.scale, (end - dist.loc) / dist.scale
    density_a, density_b = (exp(-0.5 * square(z) - e.LOG_SQRT_2PI - log_mass) for z in (a, b))
    shift = density_a - density_b
    variance = 1 + guarded_multiply(density_a, a - shift) - guarded_multiply(density_b, b - shift)

    # These differences cancel in a narrow range, where the distribution is nearly uniform, and in a far tail, where it
    # is nearly exponential.
    width, middle, distance = b - a, 0.5 * (a + b), maximum(a, -b)
    is_narrow, is_far = width * (1 + abs(middle)) < 1e-2, (distance > 100) * (width * distance > 30)
    shift = where(is_narrow, middle * (1 - square(width) / 12), shift)
    variance = where(is_narrow, square(width) / 12, where(is_far, 1 / (square(distance) + 6), variance))
    return dist.loc + dist.scale * shift, square(dist.scale) * maximum(variance, 0)


def _compute_parts(
    dist: Distribution, normal: Normal, start: Node, end: Node, log_mass: Node
) -> tuple[list[Node], list[Node]]:
    """Return [z^k f] between the bounds, and the integral of z^k g there, for k = 0, 1, 2 and divided by the mass.

    f and g are the densities of `dist` and of `normal`, and z is the distance from the mean of `normal`.
    """
    low, high = (where(abs(x) < np.inf, exp(dist.log_density(x) - log_mass), 0) for x in (start, end))
    a, b, (mean, variance) = start - normal.loc, end - normal.loc, compute_moments(normal, start, end)
    weight, shift = exp(log_mass_between(normal, start, end) - log_mass), mean - normal.loc
    return (
        [guarded_multiply(high, b**k) - guarded_multiply(low, a**k) for k in range(3)],
        [guarded_multiply(weight, moment) for moment in (1, shift, variance + square(shift))],
    )


def _compute_skew_normal_moments(
    dist: SkewNormal, start: Node, end: Node, log_mass: Node
) -> tuple[Node, Node]:
    """Integrate z f = (mean - xi) g - omega² f' by parts, where g is normal with the variance omega² / (1 + alpha²)."""
    xi, omega = dist.compute_location_scale()
    normal, shift = Normal(xi, omega / e.sqrt(1 + square(dist.alpha))), dist.mean() - xi
    boundaries, integrals = _compute_parts(dist, normal, start, end, log_mass)
    mean = shift * integrals[0] - square(omega) * boundaries[0]
    return xi + mean, maximum(shift * integrals[1] + square(omega) * (1 - boundaries[1]) - square(mean), 0)


def _compute_exgaussian_moments(
    dist: ExGaussian, start: Node, end: Node, log_mass: Node
) -> tuple[Node, Node]:
    """Integrate f = g - beta f' by parts, where g is the density of the normal summand."""
    normal = Normal(dist.mean() - dist.beta, dist.sigma)
    boundaries, integrals = _compute_parts(dist, normal, start, end, log_mass)
    mean = integrals[1] + dist.beta * (1 - boundaries[1])
    return normal.loc + mean, maximum(integrals[2] + dist.beta * (2 * mean - boundaries[2]) - square(mean), 0)


def _compute_weibull_moments(dist: Weibull, start: Node, end: Node, log_mass: Node) -> tuple[Node, Node]:
    """(X / scale)^shape is exponential, so E(X^r; range) is an incomplete gamma function."""
    hazard_start, hazard_end = ((maximum(bound, 0) / dist.scale) ** dist.shape_ for bound in (start, end))
    hazard_start = hazard_start if not start.is_constant or (start.value > 0).any() else as_node(0.0)

    def compute_moment(order: int) -> Node:
        shape = 1 + order / dist.shape_
        log_fraction = log_mass_between(Gamma(shape=shape, rate=1), hazard_start, hazard_end) - log_mass
        return exp(order * log(dist.scale) + e.lgamma(shape) + log_fraction)

    return compute_moment(1), maximum(compute_moment(2) - square(compute_moment(1)), 0)


def _size_bias(dist: Distribution) -> Distribution:
    """Return the size-biased distribution x f(x) / E(X), shifted by -1 for counts. It is in the same family."""
    if isinstance(dist, LogNormal):
        return LogNormal(dist.loc + square(dist.scale), dist.scale)
    if isinstance(dist, Exponential | Gamma):
        return Gamma(shape=getattr(dist, "shape_", 1) + 1, rate=dist.rate)
    if isinstance(dist, NegativeBinomial):
        return NegativeBinomial(mean=dist.mean() * (1 + 1 / dist.shape_), shape=dist.shape_ + 1)
    if isinstance(dist, Binomial):
        return Binomial(maximum(dist.n - 1, 0), p=dist.p, logit=dist.logit)
    return dist


def _compute_biased_moments(dist: Distribution, start: Node, end: Node, log_mass: Node) -> tuple[Node, Node]:
    """Use E(X; range) = E(X) Pr(range) under the size-biased distribution; biasing twice gives E(X²)."""
    step = float(dist.support.discrete)
    biased = _size_bias(dist)
    twice_biased = _size_bias(biased)
    log_first = log(dist.mean()) - log_mass
    mean = exp(log_first + log_mass_between(biased, start - step, end - step))
    log_twice_biased = log_mass_between(twice_biased, start - 2 * step, end - 2 * step)
    second = exp(log_first + log(biased.mean()) + log_twice_biased)
    return mean, maximum(second + step * mean - square(mean), 0)


def _estimate_location_scale(dist: Distribution) -> tuple[Node, Node]:
    """Return an approximate location and scale of `dist`, for placing quadrature points."""
    if isinstance(dist, SymmetricLocationScale):
        return dist.loc, dist.scale
    scale = as_node(getattr(dist, "scale", 1.0))
    return _get_finite_moment(dist.mean, scale), _get_finite_moment(lambda: e.sqrt(dist.variance()), scale)


def _get_finite_moment(compute_moment: Callable[[], Node], default: Node) -> Node:
    try:
        value = compute_moment()
    except ModelError:
        return default
    return where(abs(value) < np.inf, value, default)


def _build_sum_rule(start: Node, end: Node, centre: Node) -> tuple[Node, Node]:
    """Return the integers in the range that are nearest to `centre`, each with weight 1."""
    widths = end - start
    max_width = widths.value.max() if widths.is_constant else np.inf
    count = int(np.clip(max_width, 1, MAX_SUMMED_COUNTS))
    first = maximum(start + 1, minimum(floor(centre) - count // 2, end - count + 1))
    points = first[..., None] + np.arange(count)
    return points, points <= end[..., None]


def _build_quadrature_rule(start: Node, end: Node, centre: Node, scale: Node) -> tuple[Node, Node]:
    """Return a half-line rule on each side of `centre`, compressed by u / (1 + u / length) if that side is finite."""
    points, weights = [], []
    for bound, sign in ((start[..., None], -1), (end[..., None], 1)):
        length = abs(bound - centre[..., None])
        unit = minimum(scale[..., None], length)
        compression = 1 / (1 + _POINTS * unit / length)
        from_centre = centre[..., None] + sign * unit * _POINTS * compression
        points.append(where(compression < 0.5, bound - sign * length * compression, from_centre))
        weights.append(where(length > 0, unit * _WEIGHTS * square(compression), 0))
    return concatenate(points, -1), concatenate(weights, -1)
