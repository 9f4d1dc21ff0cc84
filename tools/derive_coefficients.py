"""Derives the polynomials of the vector functions, by interpolation at Chebyshev points in 80 digits.

Run `python tools/derive_coefficients.py > src/bayesvet/compiler/coefficients.py`.
"""

from itertools import batched

import mpmath as mp

mp.mp.dps = 80

STIRLING_FROM = 5
GAMMA_CENTRE = 2.25
MILLS_CENTRE = 4
DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)


def print_constant(name, description, values):
    print(f"\n# {description}\n{name} = (")
    for row in batched(values, 4, strict=False):
        print("   ", *(f"{float(value)!r}," for value in row))
    print(")")


def fit_polynomial(name, description, function, low, high, term_count):
    def chebyshev_points(count):
        return [(low + high + (high - low) * mp.cospi(mp.mpf(j + 0.5) / count)) / 2 for j in range(count)]

    points = chebyshev_points(term_count)
    powers = mp.matrix([[point**j for j in range(term_count)] for point in points])
    coefficients = list(mp.lu_solve(powers, [function(point) for point in points]))
    error = max(
        abs(sum(c * point**j for j, c in enumerate(coefficients)) / function(point) - 1)
        for point in chebyshev_points(100)
    )
    print_constant(
        name, f"{description} on [{float(low):.4g}, {float(high):.4g}]; {float(error):.0e}", coefficients
    )


def compose_sqrt(function):
    return lambda z: function(mp.sqrt(z))


def compose_inverse_sqrt(function):
    return lambda z: function(1 / mp.sqrt(z))


def compose_ratio(function, centre):
    """Return `function` of x as a function of u = (x - centre) / (x + centre)."""
    return lambda u: function(centre * (1 + u) / (1 - u))


def split_into_limbs(value, grids):
    """Yield terms that sum to `value`: a multiple of 2^-grid for each of `grids`, then the remainder."""
    for grid in grids:
        limb = mp.nint(value * 2**grid) / 2**grid
        value -= limb
        yield limb
    yield value


def softplus_remainder(y):
    logarithm = 2 * mp.asinh(mp.sqrt(y) / 2)
    return (logarithm / mp.sinh(logarithm) - 1) / y


def stirling_remainder(x):
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def main():
    print('"""Written by tools/derive_coefficients.py. Polynomials start at the constant term.\n')
    print('Each comment gives the function, its interval, and the relative error before rounding.\n"""\n')
    print("# fmt: off")
    print(f"STIRLING_FROM = {STIRLING_FROM}\nGAMMA_CENTRE = {GAMMA_CENTRE}\nMILLS_CENTRE = {MILLS_CENTRE}")
    print_constant(
        "LOG_2", "log 2, as a multiple of 2^-32 and a remainder", split_into_limbs(mp.log(2), [32])
    )
    print_constant(
        "HALF_PI", "pi / 2, as 25-bit limbs and a remainder", split_into_limbs(mp.pi / 2, [25, 50, 75, 100])
    )
    print_constant(
        "DIGAMMA_ROOT", "The positive zero of digamma, as two limbs", split_into_limbs(DIGAMMA_ROOT, [52])
    )

    half_width = mp.mpf(0.3467)
    fit_polynomial(
        "EXP", "(exp r - 1 - r) / r^2", lambda r: (mp.expm1(r) - r) / r**2, -half_width, half_width, 10
    )
    fit_polynomial("SOFTPLUS", "(L / sinh L - 1) / y, in y = 4 sinh^2(L / 2)", softplus_remainder, 0, 0.5, 10)
    for name, description, function, max_argument, term_count in [
        ("LOG", "2 (atanh s - s) / s^3", lambda s: 2 * (mp.atanh(s) - s) / s**3, 0.1716, 7),
        (
            "LONG_LOG",
            "2 (atanh s - s - s^3 / 3) / s^5",
            lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5,
            0.1716,
            8,
        ),
        ("SIN", "(sin s - s) / s^3", lambda s: (mp.sin(s) - s) / s**3, 0.7855, 6),
        ("COS", "(cos s - 1) / s^2", lambda s: (mp.cos(s) - 1) / s**2, 0.7855, 7),
        ("ARCTAN", "(arctan s - s) / s^3", lambda s: (mp.atan(s) - s) / s**3, 0.4143, 11),
    ]:
        fit_polynomial(name, f"{description}, in s^2", compose_sqrt(function), 0, max_argument**2, term_count)

    bounds = [mp.mpf(x - GAMMA_CENTRE) / (x + GAMMA_CENTRE) for x in (1, STIRLING_FROM)]
    for name, description, function, term_count in [
        ("LGAMMA", "lgamma x / ((x - 1)(x - 2))", lambda x: mp.loggamma(x) / ((x - 1) * (x - 2)), 22),
        ("DIGAMMA", "x digamma x / (x - root)", lambda x: x * mp.digamma(x) / (x - DIGAMMA_ROOT), 22),
    ]:
        description += ", in (x - GAMMA_CENTRE) / (x + GAMMA_CENTRE)"
        fit_polynomial(name, description, compose_ratio(function, GAMMA_CENTRE), *bounds, term_count)
    for name, description, function, term_count in [
        ("LGAMMA", "x (lgamma x - (x - 1/2) log x + x - log(2 pi) / 2)", stirling_remainder, 7),
        ("DIGAMMA", "x^2 (log x - digamma x) - x/2", lambda x: x**2 * (mp.log(x) - mp.digamma(x)) - x / 2, 8),
        ("TRIGAMMA", "x^3 trigamma x - x^2 - x/2", lambda x: x**3 * mp.psi(1, x) - x**2 - x / 2, 9),
        ("TETRAGAMMA", "-x^4 tetragamma x - x^2 - x", lambda x: -(x**4) * mp.psi(2, x) - x**2 - x, 9),
    ]:
        fit_polynomial(
            f"{name}_TAIL",
            f"{description}, in 1 / x^2",
            compose_inverse_sqrt(function),
            0,
            STIRLING_FROM**-2,
            term_count,
        )

    mills = compose_ratio(lambda x: (x + MILLS_CENTRE) * mp.ncdf(-x) * mp.exp(x**2 / 2), MILLS_CENTRE)
    fit_polynomial(
        "MILLS", "(x + c) Phi(-x) exp(x^2 / 2), in (x - c) / (x + c) for c = MILLS_CENTRE", mills, -1, 1, 25
    )


if __name__ == "__main__":
    main()
