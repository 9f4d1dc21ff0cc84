"""Special functions as graphs, so that they compile and are differentiable in every argument.

The incomplete gamma and beta functions are integrals of log-concave functions of log x or logit x. Each uses a fixed
double-exponential quadrature (Takahasi and Mori 1974) over the tail away from the mode, scaled by that tail's width.
Unlike a continued fraction, its cost does not grow with the shapes.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops import elementwise as e
from bayesvet.graph.ops.elementwise import (
    exp,
    expm1,
    lgamma,
    log,
    log1p,
    maximum,
    minimum,
    softplus,
    sqrt,
    where,
)
from bayesvet.graph.ops.functions import log1mexp
from bayesvet.graph.ops.structure import reduce_sum

_MIN_STIRLING_SHAPE = 1e3  # above this, two terms of Stirling's series are exact to rounding
_SMALL_SHAPE = 0.5  # a smaller shape gives a tail too long for the quadrature alone
_TINY_SHAPE = 1e-7  # below this, one tail rounds to 1, and its logarithm is proportional to the shape
LOG_EPSILON = -37.0  # exp of a smaller number is negligible beside 1


def has_exponential_factor(x: Node) -> bool:
    """Return whether `x` is exp(t) or expit(t), or a product or ratio with one, and so may underflow or overflow."""
    x = e.strip_broadcast(x)
    if x.op in (e.multiply.op, e.divide.op):
        return any(map(has_exponential_factor, x.args))
    return x.op in (exp.op, e.expit.op)


def log_positive(x: Node) -> Node:
    """Return log x for x > 0. It is finite even where an exponential factor of `x` underflows or overflows."""
    inner = e.strip_broadcast(x)
    if inner.op not in (e.multiply.op, e.divide.op) or not has_exponential_factor(inner):
        return log(x)
    # Two other factors may both be negative, so the product is split only beside a factor of known sign.
    if not any(arg.op in (exp.op, e.expit.op) for arg in inner.args):
        return log(x)
    left, right = map(log_positive, inner.args)
    return e.broadcast(left + right if inner.op is e.multiply.op else left - right, x.shape)


def lgamma_positive(a: Node) -> Node:
    """Return lgamma(a) for a > 0. It is finite even where an exponential factor of `a` underflows."""
    return lgamma(a + 1) - log_positive(a) if has_exponential_factor(a) else lgamma(a)


def _stirling_series(a: Node) -> Node:
    return (1 / 12 - (1 / 360) / e.square(a)) / a


def stirling_remainder(a: Node) -> Node:
    """Return lgamma(a) - [(a - 1/2) log a - a + log sqrt(2 pi)]."""
    direct = lgamma(a) - (a - 0.5) * log(a) + a - e.LOG_SQRT_2PI
    return where(a > _MIN_STIRLING_SHAPE, _stirling_series(a), direct)


def log_scaled_pochhammer(a: Node, x: ArrayLike) -> Node:
    """Return log[Gamma(a + x) / (Gamma(a) a^x)] for x >= 0, without cancellation as it tends to 0 for large a."""
    if has_exponential_factor(a):
        x = where(e.equal(x, 0), 1, x)  # The result is 0 for both, and lgamma(a + 1) is finite at a = 0.
    asymptotic = (a + x - 0.5) * log1p(x / a) - x + _stirling_series(a + x) - _stirling_series(a)
    direct = lgamma(a + x) - lgamma_positive(a) - x * log_positive(a)
    return where(a > _MIN_STIRLING_SHAPE, where(a < np.inf, asymptotic, 0), direct)


def log_choose(n: Node, k: Node) -> Node:
    """Return the log binomial coefficient, accurate for large n."""
    smaller = minimum(k, n - k)
    base = n - smaller + 1
    return log_scaled_pochhammer(base, smaller) + smaller * log(base) - lgamma(smaller + 1)


def _build_half_line_rule(step: float, first: float, last: float) -> tuple[Node, Node]:
    """Return points and weights for an integral over (0, infinity), by the substitution u = exp(t - exp(-t))."""
    t = np.arange(first, last, step)
    points = np.exp(t - np.exp(-t))
    return as_node(points), as_node(step * points * (1 + np.exp(-t)))


_POINTS, _WEIGHTS = _build_half_line_rule(0.125, -3.25, 4.5)


def integrate_decay(width: Node, decay: Callable[[Node], Node]) -> Node:
    """Integrate exp(-decay(u)) over (0, infinity), where `width` is the scale of its decay."""
    return width * reduce_sum(_WEIGHTS * exp(-decay(width[..., None] * _POINTS)), -1)


def _tail_correction(rate: Node) -> Node:
    """Return the error of the unit-width quadrature for the integral of exp(-rate u).

    With a small shape, the integrand curves over a width of 1 and then has a long exponential tail. The quadrature
    resolves the curved part, and this term adds the remainder.
    """
    return 1 / rate - integrate_decay(as_node(1.0), lambda u: rate[..., None] * u)


def _complete_tails(t: Node, log_tail: Node, is_upper: Node) -> tuple[Node, Node]:
    """Return both log tails from `log_tail`, the upper one if `is_upper`, with their limits for infinite `t`."""
    tail = minimum(log_tail, 0)
    complement, is_finite = log1mexp(tail), abs(t) < np.inf
    log_lower = where(is_finite, where(is_upper, complement, tail), minimum(t, 0))
    return log_lower, where(is_finite, where(is_upper, tail, complement), minimum(-t, 0))


def _extrapolate_tails(
    log_large: Node, log_small: Node, shape: Node, floor: Node | float
) -> tuple[Node, Node]:
    """Return the log tails at `shape`, from those at max(`shape`, `floor`). `log_large` is the one that tends to 0."""
    log_hazard = where(log_small < LOG_EPSILON, log_small, log(-log_large)) + log_positive(shape) - log(floor)
    extrapolated = where(log_hazard < LOG_EPSILON, log_hazard, log1mexp(-exp(log_hazard)))
    return where(shape < floor, -exp(log_hazard), log_large), where(shape < floor, extrapolated, log_small)


def log_incomplete_gamma(a: Node, log_x: Node) -> tuple[Node, Node]:
    """Return log P(a, x) and log Q(a, x), the regularised lower and upper incomplete gamma functions."""
    return _extrapolate_tails(*_integrate_gamma(maximum(a, _TINY_SHAPE), log_x), a, _TINY_SHAPE)


def _integrate_gamma(a: Node, log_x: Node) -> tuple[Node, Node]:
    x, from_mode = exp(log_x), log_x - log(a)
    log_peak = a * (from_mode - expm1(from_mode)) + 0.5 * log(a) - e.LOG_SQRT_2PI - stirling_remainder(a)
    is_upper = x > maximum(a, 1)
    sign, is_long_tail = 2 * is_upper - 1, (1 - is_upper) * (a < _SMALL_SHAPE)
    slope = where(is_upper, x - a + 2 * sqrt(x), maximum(a - x, 0) + sqrt(a))

    def decay(u: Node) -> Node:
        step = sign[..., None] * u
        return x[..., None] * expm1(step) - a[..., None] * step

    correction = exp(x) * _tail_correction(a)
    integral = integrate_decay(1 / where(is_long_tail, 1, slope), decay) + where(is_long_tail, correction, 0)
    return _complete_tails(log_x, log_peak + log(integral), is_upper)


def log_incomplete_beta(a: Node, b: Node, logit_x: Node) -> tuple[Node, Node]:
    """Return log I_x(a, b) and log(1 - I_x(a, b)), for the regularised incomplete beta function."""
    a_floor, b_floor = _TINY_SHAPE * minimum(b, 1), _TINY_SHAPE * minimum(a, 1)
    log_lower, log_upper = _integrate_beta(maximum(a, a_floor), maximum(b, b_floor), logit_x)
    log_lower, log_upper = _extrapolate_tails(log_lower, log_upper, a, a_floor)
    return _extrapolate_tails(log_upper, log_lower, b, b_floor)[::-1]


def _integrate_beta(a: Node, b: Node, logit_x: Node) -> tuple[Node, Node]:
    mode = log(a) - log(b)
    remainders = stirling_remainder(a + b) - stirling_remainder(a) - stirling_remainder(b)
    log_mode = 0.5 * (log(a) - softplus(mode)) - e.LOG_SQRT_2PI + remainders
    a_term, b_term = a * (softplus(-logit_x) - softplus(-mode)), b * (softplus(logit_x) - softplus(mode))
    log_peak = log_mode - a_term - b_term
    is_upper = logit_x > log(maximum(a, 1)) - log(maximum(b, 1))
    sign, is_long_tail = 2 * is_upper - 1, where(is_upper, b, a) < _SMALL_SHAPE
    x, complement = e.expit(logit_x), e.expit(-logit_x)
    slope = maximum(sign * (b * x - a * complement), 0) + sqrt((a + b) * x * complement + 1e-300)

    # Use the smaller of x and 1 - x, which avoids cancellation when one shape is very large.
    is_low = logit_x < 0
    smaller, shape, direction = where(is_low, x, complement), where(is_low, a, b), where(is_low, sign, -sign)

    def decay(u: Node) -> Node:
        step = direction[..., None] * u
        return (a + b)[..., None] * log1p(smaller[..., None] * expm1(step)) - shape[..., None] * step

    amplitude = exp((a + b) * softplus(-sign * logit_x))
    correction = amplitude * where(is_upper, _tail_correction(b), _tail_correction(a))
    integral = integrate_decay(1 / where(is_long_tail, 1, slope), decay) + where(is_long_tail, correction, 0)
    return _complete_tails(logit_x, log_peak + log(integral), is_upper)


def log_student_tails(df: Node, z: Node) -> tuple[Node, Node]:
    """Return log Pr(|T| <= |z|) and log Pr(|T| > |z|) for Student's t."""
    return log_incomplete_beta(as_node(0.5), 0.5 * df, 2 * log(abs(z)) - log(df))
