"""Branch-free SIMD exponentials and logarithms that do not call the C library.

Every function is accurate with and without fused multiply-add, and handles zeros, subnormals, infinities and NaN as
NumPy does, except for the sign of a zero result.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any

from bayesvet.compiler import coefficients
from bayesvet.compiler.ir import Vector

# Adding this to a double below 2^51 rounds it to an integer, which then occupies the low bits of the sum.
ROUNDING_SHIFT = 1.5 * 2.0**52

_BIAS = 1023
_FRACTION_BITS = 52
_FRACTION_MASK = (1 << _FRACTION_BITS) - 1
_EXP_MIN, _EXP_MAX = -746.0, 710.0


def _to_bits(value: float) -> int:
    return int.from_bytes(struct.pack(">d", value), signed=True)


def polyval(x: Vector, terms: Sequence[float]) -> Vector:
    """Evaluate terms[0] + terms[1] x + ..., by Estrin's scheme in blocks of four and Horner's in x^4."""

    def combine_pairs(parts: Sequence[Any], power: Vector) -> list[Any]:
        combined = [low + power * high for low, high in zip(parts[::2], parts[1::2], strict=False)]
        return [*combined, *parts[2 * len(combined) :]]

    square = x * x
    *lower, total = combine_pairs(combine_pairs(terms, x), square)
    for part in reversed(lower):
        total = part + (square * square) * total
    return total


def clamp_below(x: Vector, bound: Vector | float) -> Vector:
    """Return max(x, bound), propagating a NaN in `x`. This is one instruction on x86-64."""
    return (x < bound).select(bound, x)


def clamp_above(x: Vector, bound: Vector | float) -> Vector:
    return (x > bound).select(bound, x)


def truncate_mantissa(x: Vector, bit_count: int) -> Vector:
    """Truncate `x` to `bit_count` significant bits, so that products of truncated values are exact."""
    return (x.bitcast() & -(1 << (53 - bit_count))).bitcast()


def integer_to_float(integer: Vector) -> Vector:
    """Exact for |integer| < 2^51. Before AVX-512, x86-64 has no vector instruction for this."""
    return (integer + _to_bits(ROUNDING_SHIFT)).bitcast() - ROUNDING_SHIFT


def split_exponent(x: Vector) -> tuple[Vector, Vector]:
    """Return the mantissa m in [1, 2) and the integer k with x = m 2^k, for positive normal x."""
    bits = x.bitcast()
    return ((bits & _FRACTION_MASK) | _to_bits(1.0)).bitcast(), (bits >> _FRACTION_BITS) - _BIAS


def floor(x: Vector) -> Vector:
    """`llvm.floor` would call the C library on processors without SSE4.1."""
    integer_threshold = 2.0**52
    nearest = ((abs(x) + integer_threshold) - integer_threshold).call_intrinsic("copysign", x)
    return (abs(x) < integer_threshold).select((nearest > x).select(nearest - 1.0, nearest), x)


def _reduce_exp(x: Vector, bias: int, sign: int = 1) -> tuple[Vector, Vector]:
    """Reduce sign x = k log 2 + r with |r| <= log(2) / 2. Return r, and k + `bias` in the low bits."""
    rounded = x * (sign / math.log(2)) + (ROUNDING_SHIFT + bias)
    k = rounded - (ROUNDING_SHIFT + bias)
    high, low = coefficients.LOG_2
    exact = x - k * high if sign > 0 else k * -high - x
    return exact - k * low, rounded.bitcast()


def _power_of_two(biased_exponent: Vector) -> Vector:
    return (biased_exponent << _FRACTION_BITS).bitcast()


def _expm1_remainder(r: Vector, scale: float = 1.0) -> Vector:
    return (r * r) * polyval(r, [scale * term for term in coefficients.EXP])


def exp(x: Vector, correction: Vector | None = None) -> Vector:
    """Return exp(x + correction), where |correction| < 1e-4 holds the low-order digits of the argument."""
    r, exponent = _reduce_exp(clamp_above(clamp_below(x, _EXP_MIN), _EXP_MAX), 2 * _BIAS)
    if correction is not None:
        r = r + (abs(x) < -_EXP_MIN).select(correction, 0.0)
    # 2^k is applied in halves, since at either end of the range it is not a normal number.
    half = exponent >> 1
    return ((1.0 + r) + _expm1_remainder(r)) * _power_of_two(half) * _power_of_two(exponent - half)


def exp_minus_abs(x: Vector) -> Vector:
    """Return exp(-|x|). It cannot overflow, so 2^(k + 64) is normal, and the polynomial takes 2^-64 at no cost."""
    scale = 2.0**-64
    r, exponent = _reduce_exp(clamp_above(abs(x), -_EXP_MIN), _BIAS + 64, sign=-1)
    return ((scale + r * scale) + _expm1_remainder(r, scale)) * _power_of_two(exponent)


def expm1(x: Vector) -> Vector:
    """Return 2^k expm1(r) + (2^k - 1), computed at half size since k may be 1024."""
    r, exponent = _reduce_exp(clamp_above(clamp_below(x, -40.0), _EXP_MAX), _BIAS - 1)
    reduced, half_scale = r + _expm1_remainder(r), _power_of_two(exponent)
    return (half_scale == 0.5).select(reduced, 2.0 * (half_scale * reduced + (half_scale - 0.5)))


def tanh(x: Vector) -> Vector:
    shifted = expm1(-2.0 * abs(x))
    return (shifted / (shifted + 2.0)).call_intrinsic("copysign", x)


def _centre_exponent(x: Vector) -> Vector:
    """Return the bits of x = m 2^k, offset so that the exponent field holds the k with 1/2 <= m^2 < 2."""
    return x.bitcast() + (_to_bits(1.0) - _to_bits(math.sqrt(0.5)))


def _extract_exponent(bits: Vector, bias: Vector | float) -> Vector:
    """Return the exponent field minus a bias. `bias` includes `ROUNDING_SHIFT`."""
    return ((bits >> _FRACTION_BITS) | _to_bits(ROUNDING_SHIFT)).bitcast() - bias


def _reduce_log(x: Vector) -> tuple[Vector, Vector]:
    """Return m and k, both doubles, with x = m 2^k and 1/2 <= m^2 < 2, for positive finite x."""
    is_subnormal = x < 2.0**-1022
    bits = _centre_exponent(is_subnormal.select(x * 2.0**54, x))
    mantissa = ((bits & _FRACTION_MASK) + _to_bits(math.sqrt(0.5))).bitcast()
    bias = is_subnormal.select(ROUNDING_SHIFT + _BIAS + 54, ROUNDING_SHIFT + _BIAS)
    return mantissa, _extract_exponent(bits, bias)


def _assemble_log(x: Vector, k: Vector, f: Vector, s: Vector) -> Vector:
    """Return log x for x = 2^k (1 + f) and s = f / (2 + f), from log(1 + f) = 2 atanh s and 2 s = f - s f."""
    square = s * s
    value = k * math.log(2) + (f - s * (f - square * polyval(square, coefficients.LOG)))
    special_value = (x == 0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(value, special_value)


def log(x: Vector) -> Vector:
    mantissa, k = _reduce_log(x)
    f = mantissa - 1.0
    return _assemble_log(x, k, f, f / (mantissa + 1.0))


def log1p(x: Vector) -> Vector:
    """With k taken from 1 + x, f = 2^-k x + (2^-k - 1) keeps the digits of x that 1 + x rounds away."""
    total = 1.0 + x
    bits = _centre_exponent(total)
    scale = _power_of_two(2 * _BIAS + 2 - (bits >> _FRACTION_BITS))  # 4 * 2^-k, which is normal for all k
    four_f = x * scale + (scale - 4.0)
    k = _extract_exponent(bits, ROUNDING_SHIFT + _BIAS)
    return _assemble_log(total, k, 0.25 * four_f, four_f / (four_f + 8.0))


def _expit_pair(x: Vector) -> tuple[Vector, Vector]:
    """Return expit(-|x|) and expit(|x|)."""
    exponential = exp_minus_abs(x)
    upper = 1.0 / (1.0 + exponential)
    return exponential * upper, upper


def expit(x: Vector) -> Vector:
    return (x < 0.0).select(*_expit_pair(x))


def _softplus_minus_abs(x: Vector) -> Vector:
    """Return L = log(1 + e) for e = exp(-|x|), with no division but the one that `expit` makes.

    For y = e^2 / (1 + e) = 4 sinh^2(L / 2), sinh L is e - y / 2, and L / sinh L is a smooth function of y.
    """
    exponential = exp_minus_abs(x)
    y = exponential * _expit_pair(x)[0]
    sinh = exponential - 0.5 * y
    return sinh + (sinh * y) * polyval(y, coefficients.SOFTPLUS)


def softplus(x: Vector) -> Vector:
    return clamp_below(x, 0.0) + _softplus_minus_abs(x)


def difference(a: Vector, b: Vector) -> Vector:
    """Return a - b, but 0 where both are the same infinity."""
    return (a == b).select(0.0, a - b)


def logaddexp(a: Vector, b: Vector) -> Vector:
    return clamp_below(a, b) + _softplus_minus_abs(difference(a, b))


def _extended_log(x: Vector) -> tuple[Vector, Vector]:
    """Return log x to about 64 bits, as 26 leading bits and a remainder, for positive finite x.

    log m = 2 atanh s + 2 atanh d, where s is (m - 1) / (m + 1) truncated so that the first two terms of its
    series are exact, and d = (m - 1 - s (m + 1)) / (m + 1 - s (m - 1)) corrects for the truncation.
    """
    mantissa, k = _reduce_log(x)
    f = mantissa - 1.0
    s, f_high = truncate_mantissa(f / (mantissa + 1.0), 14), truncate_mantissa(f, 26)
    d = (((f - 2.0 * s) - s * f_high) - s * (f - f_high)) / (2.0 + (f - s * f))
    square = s * s
    cube = square * s
    two_thirds_high, two_thirds_low = 1365 / 2048, 1 / 6144
    first, second, third = k * coefficients.LOG_2[0], 2.0 * s, cube * two_thirds_high
    remainder = cube * (two_thirds_low + square * polyval(square, coefficients.LONG_LOG))
    remainder = remainder + (k * coefficients.LOG_2[1] + d * (2.0 + d * d * (2 / 3)))
    high = truncate_mantissa((first + second) + (third + remainder), 26)
    return high, (((first - high) + second) + third) + remainder


def power(x: Vector, y: Vector) -> Vector:
    """Return exp(y log |x|) in extended precision, with the signs and special cases of C's `pow`."""
    magnitude = abs(x)
    log_high, log_low = _extended_log(magnitude)
    # From 2^70 on, every exponent is even, and maps any base except 1 to zero or infinity.
    y = clamp_above(clamp_below(y, -(2.0**70)), 2.0**70)
    y_high = truncate_mantissa(y, 26)
    is_regular = (magnitude > 0.0) & (magnitude < math.inf)
    exponent = is_regular.select(y_high * log_high, y * (magnitude == 0.0).select(-math.inf, magnitude))
    value = exp(exponent, (y - y_high) * log_high + y * log_low)

    is_integer = floor(y) == y
    is_odd = is_integer & (2.0 * floor(0.5 * y) != y)
    value = is_odd.select(value.call_intrinsic("copysign", x), value)
    value = ((x < 0.0) & is_regular & ~is_integer).select(math.nan, value)
    return ((y == 0.0) | (x == 1.0)).select(1.0, value)
