"""Branch-free SIMD trigonometric, gamma and normal distribution functions.

The gamma functions give NaN for negative arguments, except +inf at the poles of `lgamma` and `trigamma`.
"""

import math
from itertools import pairwise

from bayesvet.compiler import coefficients, elementary_math
from bayesvet.compiler.coefficients import GAMMA_CENTRE, MILLS_CENTRE, STIRLING_FROM
from bayesvet.compiler.elementary_math import ROUNDING_SHIFT, clamp_above, clamp_below, exp, log, polyval
from bayesvet.compiler.ir import Vector

# Adjacent doubles are 0.25 radians apart at this magnitude. Larger angles give NaN.
MAX_ANGLE = 2.0**50


def _reduce_angle(x: Vector) -> tuple[Vector, Vector]:
    """Reduce x = k pi / 2 + r with |r| <= pi / 4. Return r, and integers with k mod 4 in their low bits.

    k is split into a multiple of 2^25 and a remainder, and pi / 2 into 25-bit limbs, so that products are exact.
    """
    limbs = coefficients.HALF_PI
    k_high = (x * (2 / math.pi) + ROUNDING_SHIFT * 2**25) - ROUNDING_SHIFT * 2**25
    r = (x - k_high * limbs[0]) - k_high * limbs[1]
    rounded = (r - k_high * limbs[2]) * (2 / math.pi) + ROUNDING_SHIFT
    k_low = rounded - ROUNDING_SHIFT
    r = r - k_low * limbs[0]
    for limb, next_limb in pairwise(limbs[1:]):
        r = r - (k_low * limb + k_high * next_limb)
    return (abs(x) <= MAX_ANGLE).select(r - k_low * limbs[-1], math.nan), rounded.bitcast()


def _evaluate_sine(r: Vector, quadrant: Vector) -> Vector:
    square = r * r
    sine = r + (r * square) * polyval(square, coefficients.SIN)
    cosine = 1.0 + square * polyval(square, coefficients.COS)
    value = ((quadrant & 1) == 0).select(sine, cosine)
    return (value.bitcast() ^ ((quadrant >> 1) << 63)).bitcast()


def sin(x: Vector) -> Vector:
    return _evaluate_sine(*_reduce_angle(x))


def cos(x: Vector) -> Vector:
    r, quadrant = _reduce_angle(x)
    return _evaluate_sine(r, quadrant + 1)


def arctan(x: Vector) -> Vector:
    """Return the nearest of 0, pi / 4 and pi / 2, plus the arctangent of an s with |s| <= tan(pi / 8)."""
    magnitude = abs(x)
    is_small, is_large = magnitude < math.sqrt(2) - 1, magnitude > math.sqrt(2) + 1
    numerator = is_small.select(magnitude, is_large.select(-1.0, magnitude - 1.0))
    s = numerator / is_small.select(1.0, is_large.select(magnitude, magnitude + 1.0))
    square = s * s
    residual = s + (s * square) * polyval(square, coefficients.ARCTAN)
    base_angle = is_small.select(0.0, is_large.select(math.pi / 2, math.pi / 4))
    return (base_angle + residual).call_intrinsic("copysign", x)


def _handle_poles(x: Vector, value: Vector) -> Vector:
    """Return `value` for positive `x`, +inf at 0, -1, -2, ..., and NaN between those."""
    integer_threshold = 2.0**52
    bounded = clamp_below(x, -integer_threshold)
    is_integer = (bounded - integer_threshold) + integer_threshold == bounded
    return (x > 0.0).select(value, is_integer.select(math.inf, math.nan))


def _reduce_gamma(x: Vector) -> tuple[Vector, Vector]:
    """Return z (x + 1 if x < 1, else x) and the polynomial argument (z - c) / (z + c)."""
    z = (x < 1.0).select(x + 1.0, x)
    return z, (z - GAMMA_CENTRE) / (z + GAMMA_CENTRE)


def lgamma(x: Vector) -> Vector:
    """Use (x - 1)(x - 2) times a polynomial on [1, 5), lgamma(x + 1) - log x below, and Stirling's form above."""
    logarithm, inverse, is_below_one = log(x), 1.0 / x, x < 1.0
    zeros = (x - 1.0) * is_below_one.select(x, x - 2.0)
    interpolated = zeros * polyval(_reduce_gamma(x)[1], coefficients.LGAMMA) - is_below_one.select(
        logarithm, 0.0
    )
    series = inverse * polyval(inverse * inverse, coefficients.LGAMMA_TAIL)
    asymptotic = (x - 0.5) * (logarithm - 1.0) + (series + 0.5 * math.log(2 * math.pi / math.e))
    return _handle_poles(x, (x < STIRLING_FROM).select(interpolated, asymptotic))


def digamma(x: Vector) -> Vector:
    """Use (x - root) / x times a polynomial on [1, 5), digamma(x + 1) - 1 / x below, Stirling's form above."""
    inverse = 1.0 / x
    z, ratio = _reduce_gamma(x)
    root_high, root_low = coefficients.DIGAMMA_ROOT
    interpolated = ((z - root_high) - root_low) / z * polyval(ratio, coefficients.DIGAMMA)
    interpolated = interpolated - (x < 1.0).select(inverse, 0.0)
    asymptotic = log(x) - inverse * (0.5 + inverse * polyval(inverse * inverse, coefficients.DIGAMMA_TAIL))
    return (x < 0.0).select(math.nan, (x < STIRLING_FROM).select(interpolated, asymptotic))


def trigamma(x: Vector) -> Vector:
    """Sum 1 / (x + j)^2 over j = 0, 1, ...: five terms, then the asymptotic series."""
    inverse = 1.0 / (x + STIRLING_FROM)
    square = inverse * inverse
    total = inverse + square * (0.5 + inverse * polyval(square, coefficients.TRIGAMMA_TAIL))
    for shift in reversed(range(STIRLING_FROM)):
        inverse = 1.0 / (x + shift)
        total = total + inverse * inverse
    return _handle_poles(x, total)


def tetragamma(x: Vector) -> Vector:
    """Sum -2 / (x + j)^3 over j = 0, 1, ...: five terms, then the asymptotic series."""
    inverse = 1.0 / (x + STIRLING_FROM)
    square = inverse * inverse
    total = square + square * (inverse + square * polyval(square, coefficients.TETRAGAMMA_TAIL))
    for shift in reversed(range(STIRLING_FROM)):
        inverse = 1.0 / (x + shift)
        total = total + (inverse * inverse) * (2.0 * inverse)
    return (x < 0.0).select(math.nan, -total)


def log_ndtr(x: Vector) -> Vector:
    """Return log Phi(x), from Phi(-|x|) = exp(-x^2 / 2) M(|x|), where M is Mills' ratio over sqrt(2 pi)."""
    magnitude = clamp_above(abs(x), 1e300)
    denominator = magnitude + MILLS_CENTRE
    mills = polyval((magnitude - MILLS_CENTRE) / denominator, coefficients.MILLS) / denominator
    high = elementary_math.truncate_mantissa(magnitude, 26)
    tail = mills * exp((-0.5 * high) * high, (0.5 * (high - magnitude)) * (high + magnitude))
    complement = 1.0 - tail
    rounding_error = ((1.0 - complement) - tail) * (1.0 + tail)
    is_positive = x > 0.0
    logarithm = log(is_positive.select(complement, mills))
    return logarithm + is_positive.select(rounding_error, (-0.5 * magnitude) * magnitude)
