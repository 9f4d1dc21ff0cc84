"""Slopes against derivatives in closed form."""

import numpy as np
import pytest
from scipy import interpolate, stats
from synthetic_fits import assert_draws_equal, create_fit, get_draws

import bayesvet as bv

FUNCTIONS = {"wave": lambda x: np.sin(25 * x), "cdf": stats.norm.cdf}
DERIVATIVES = {
    "log(z)": lambda z: 1 / z,
    "sqrt(z)": lambda z: 0.5 / np.sqrt(z),
    "I(1 / z^3)": lambda z: -3 / z**4,
    "exp(z)": np.exp,
    "center(z)": np.ones_like,
    "wave(z)": lambda z: 25 * np.cos(25 * z),
    "cdf(z)": stats.norm.pdf,
    "abs(z - 2)": lambda z: np.where(z >= 2, 1, -1),
    "maximum(z - 2, 0)": lambda z: 1.0 * (z >= 2),
}
GRID = np.array([1e-3, 0.5, 2 - 1e-5, 2, 2 + 1e-5, 7])


@pytest.mark.parametrize("term", DERIVATIVES)
def test_slope_of_a_transformation(table, term):
    fit = create_fit(bv.regression(f"real ~ {term}", table, functions=FUNCTIONS))
    expected = get_draws(fit, term) * DERIVATIVES[term](GRID)
    actual = bv.estimate_slopes(fit, "z", grid={"z": GRID}).draws.reshape(expected.shape)
    # Where a function is flat, as the CDF is at 7, the rounding of its values limits the absolute error.
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-11 * np.abs(fit[term]).max())


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_slope_of_a_spline_at_and_beside_its_knots(table, degree):
    fit = create_fit(bv.regression(f"real ~ bs(z, knots=[2, 4], degree={degree})", table))
    knots = np.r_[[table.z.min()] * (degree + 1), 2, 4, [table.z.max()] * (degree + 1)]
    coefficients = fit.parameter_draws["coefficients"] * (np.arange(degree + 3) > 0)
    expected = interpolate.BSpline(knots, coefficients.T, degree)(GRID, nu=1).T
    assert_draws_equal(bv.estimate_slopes(fit, "z", grid={"z": GRID}), expected)


@pytest.mark.parametrize("term", ["poly(z, 4)", "ns(z, 4)", "s(z)", "s(z, by=arm)", "t2(z, x)"])
def test_slope_of_a_curve_integrates_to_its_contrast(table, term):
    fit = create_fit(bv.regression(f"real ~ {term}", table))
    nodes, weights = np.polynomial.legendre.leggauss(5)
    ordered = np.sort(table.z)  # Between adjacent values, each of these is one polynomial.
    low, width = ordered[20], ordered[21] - ordered[20]
    slopes = bv.estimate_slopes(fit, "z", grid={"z": low + width * (nodes + 1) / 2}).draws
    assert_draws_equal(
        bv.estimate_contrasts(fit, "z", grid={"z": low}, step=width), slopes @ weights * width / 2
    )


def test_slope_runs_through_interactions_offsets_group_effects_and_other_parameters(table):
    formula = "positive ~ z * x + z:flag + offset(log(z)) + (0 + z | g); sigma ~ log(z)"
    fit = create_fit(bv.regression(formula, table, "lognormal"), values={"sigma_log(z)": 0.2})
    b = {name: get_draws(fit, name) for name in fit.names}
    x, z, flag, codes = (
        table.x.to_numpy(),
        table.z.to_numpy(),
        table.flag.to_numpy(),
        table.g.factorize(sort=True)[0],
    )
    coefficient = b["z"] + b["z:x"] * x + b["z:flag"] * flag + b["z|g"][:, codes]
    variance = np.exp(2 * b["sigma_Intercept"]) * z**0.4
    means = z * np.exp(b["Intercept"] + b["x"] * x + coefficient * z + variance / 2)
    assert_draws_equal(
        bv.estimate_slopes(fit, "z"), (means * (coefficient + (1 + 0.2 * variance) / z)).mean(axis=1)
    )


def test_slope_keeps_the_group_of_a_column_that_is_also_a_grouping_factor(table):
    fit = create_fit(bv.regression("real ~ n + (1 | n)", table))
    assert_draws_equal(bv.estimate_slopes(fit, "n"), get_draws(fit, "n"))


@pytest.mark.parametrize(("origin", "unit"), [(2000, 10), (0, 1e-9), (1.7e9, 1e6)])
def test_slope_in_any_unit(table, origin, unit):
    fit = create_fit(bv.regression("real ~ x + I(x^2)", table.assign(x=(x := origin + unit * table.x))))
    expected = get_draws(fit, "x") + 2 * get_draws(fit, "I(x^2)") * x.mean()
    np.testing.assert_allclose(bv.estimate_slopes(fit, "x").draws.ravel(), expected.ravel(), rtol=2e-9)


def test_infinite_and_absent_slopes(table):
    with pytest.raises(bv.DataError, match="no finite derivative in count at row"):
        bv.estimate_slopes(create_fit(bv.regression("real ~ sqrt(count)", table)), "count")
    fit = create_fit(bv.regression("real ~ I(count > 1) + arm", table))
    result = bv.estimate_slopes(fit, "count")
    assert not result.draws.any()
    assert "use estimate_contrasts" in repr(result)
    with pytest.raises(bv.OptionError, match="'arm' is categorical"):
        bv.estimate_slopes(fit, "arm")
