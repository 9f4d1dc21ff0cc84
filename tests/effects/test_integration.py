"""Group effects and transformed responses, against closed forms and SciPy's quadrature."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from scipy.special import expit, softmax
from synthetic_fits import assert_draws_equal, create_fit, get_draws

import bayesvet as bv

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(150)
WEIGHTS /= WEIGHTS.sum()


def compute_linear(fit, x, prefix=""):
    return get_draws(fit, f"{prefix}Intercept") + get_draws(fit, f"{prefix}x") * np.asarray(x)


def integrate_density(function, distribution):
    bounds = distribution.support()
    return integrate.quad_vec(lambda e: function(e) * distribution.pdf(e), *bounds, epsrel=1e-12)[0]


@pytest.mark.parametrize("sd", [0.1, 2, 4, 12])
def test_marginal_probability_is_the_integral(table, sd):
    model = bv.regression("binary ~ x + (1 | g)", table, "bernoulli")
    fit = create_fit(model, values={"sd(Intercept|g)": sd, "Intercept": -2})
    eta = compute_linear(fit, [0.0, 1.0])
    expected = integrate_density(lambda u: expit(eta + u), stats.norm(0, sd))
    assert_draws_equal(bv.estimate_means(fit, grid={"x": [0, 1]}, groups="marginal"), expected)
    assert_draws_equal(bv.estimate_means(fit, grid={"x": [0, 1]}, groups="zero"), expit(eta))


@pytest.mark.parametrize(("response", "family"), [("count", "poisson"), ("positive", "gamma")])
def test_marginal_mean_and_slope_add_the_variances_of_all_terms(table, response, family):
    fit = create_fit(bv.regression(f"{response} ~ x + (1 + x | g) + (1 | h)", table, family))
    names = ("sd(Intercept|g)", "sd(x|g)", "cor(Intercept,x|g)", "sd(Intercept|h)")
    (a, b, r, c), x = (get_draws(fit, name) for name in names), table.x.to_numpy()
    means = np.exp(compute_linear(fit, x) + (a**2 + 2 * r * a * b * x + (b * x) ** 2 + c**2) / 2)
    assert_draws_equal(bv.estimate_means(fit, groups="marginal"), means.mean(axis=1))
    slopes = means * (get_draws(fit, "x") + r * a * b + b**2 * x)
    assert_draws_equal(bv.estimate_slopes(fit, "x", groups="marginal"), slopes.mean(axis=1))


def test_marginal_mean_under_a_link_that_is_cut_off(table):
    fit = create_fit(bv.regression("binary ~ x + (1 | g)", table, "bernoulli", link="log"))
    eta, sd = compute_linear(fit, 0), get_draws(fit, "sd(Intercept|g)")
    expected = stats.norm.cdf(eta / sd) + np.exp(eta + sd**2 / 2) * stats.norm.cdf(-eta / sd - sd)
    assert_draws_equal(bv.estimate_means(fit, grid={"x": 0}, groups="marginal"), expected, 1e-4)


def test_marginal_slope_is_finite_where_the_variance_is_zero(table):
    fit = create_fit(bv.regression("binary ~ x + (0 + x | g)", table, "bernoulli"))
    expected = stats.logistic.pdf(get_draws(fit, "Intercept")) * get_draws(fit, "x")
    assert_draws_equal(bv.estimate_slopes(fit, "x", grid={"x": 0}, groups="marginal"), expected)


def test_group_effects_of_other_parameters_are_integrated(table):
    fit = create_fit(bv.regression("count ~ x + (1 | g); zi ~ x + (1 | h)", table, "zero_inflated_poisson"))
    zi = expit(compute_linear(fit, 1, "zi_") + get_draws(fit, "sd(zi_Intercept|h)") * NODES) @ WEIGHTS
    rate = np.exp(compute_linear(fit, 1) + get_draws(fit, "sd(Intercept|g)") ** 2 / 2)[:, 0]
    assert_draws_equal(bv.estimate_means(fit, grid={"x": 1}, groups="marginal"), (1 - zi) * rate)
    assert_draws_equal(bv.estimate_means(fit, grid={"x": 1}, groups="marginal", parameter="zi"), zi)


@pytest.mark.parametrize(("response", "levels", "tolerance"), [("arm", "bc", 1e-9), ("count", "123", 2e-3)])
def test_categorical_response_has_one_dimension_for_each_level(table, response, levels, tolerance):
    fit = create_fit(bv.regression(f"{response} ~ x + (1 | g)", table, "categorical"), shape=(2, 4))
    nodes = np.linspace(-7, 7, 141 if len(levels) == 2 else 29)
    weights = stats.norm.pdf(nodes)
    points = np.meshgrid(*[nodes] * len(levels))
    logits = [
        compute_linear(fit, 1, f"{level}_") + get_draws(fit, f"sd({level}_Intercept|g)") * point.ravel()
        for level, point in zip(levels, points, strict=True)
    ]
    mass = np.prod(np.meshgrid(*[weights / weights.sum()] * len(levels)), axis=0).ravel()
    expected = softmax(np.stack([0 * logits[0], *logits], axis=1), axis=1) @ mass
    result = bv.estimate_means(fit, grid={"x": 1}, groups="marginal")
    assert_draws_equal(result, expected, tolerance)
    assert any("quasi-Monte Carlo" in note for note in result.notes) == (len(levels) > 2)


def test_student_t_group_effects_have_a_marginal_probability_but_no_marginal_rate(table):
    def create_student_fit(formula, family):
        model = bv.regression(formula, table, family)
        scale = model.parameters["sd(Intercept|g)"].node
        return create_fit(model.with_priors({"Intercept|g": bv.StudentT(3, 0, scale)}))

    fit = create_student_fit("binary ~ x + (1 | g)", "bernoulli")
    eta, sd = compute_linear(fit, 1), get_draws(fit, "sd(Intercept|g)")
    expected = integrate_density(lambda e: expit(eta + sd * e), stats.t(3))
    assert_draws_equal(bv.estimate_means(fit, grid={"x": 1}, groups="marginal"), expected)
    with pytest.raises(bv.InferenceError, match='does not exist.*groups="zero"'):
        bv.estimate_means(create_student_fit("count ~ x + (1 | g)", "poisson"), groups="marginal")


def test_new_group_is_shared_by_both_sides_and_by_calls(table):
    fit = create_fit(
        bv.regression("real ~ x + (1 | g)", table), shape=(2, 500), values={"sd(Intercept|g)": 3}
    )
    assert_draws_equal(bv.estimate_contrasts(fit, "x", groups="new"), get_draws(fit, "x"))
    new, zero = (bv.estimate_means(fit, groups=groups).draws for groups in ("new", "zero"))
    assert stats.kstest((new - zero).ravel(), stats.norm(0, 3).cdf).pvalue > 1e-3
    assert not np.allclose(new, bv.estimate_means(fit, groups="new", seed=1).draws)

    first = fit.predict({"x": [0.0], "g": ["new"]}, mean=True, seed=1)["real"]
    second = fit.predict({"x": [1.0, 1.0], "g": ["another", "new"]}, mean=True, seed=2)["real"]
    np.testing.assert_allclose(second[..., 1] - first[..., 0], fit["x"], atol=1e-12)
    assert np.std(second[..., 1] - second[..., 0]) == pytest.approx(3 * np.sqrt(2), rel=0.1)
    cells = pd.DataFrame({"x": [1.0, 1.0], "g": ["another", "new"]})
    assert_draws_equal(bv.estimate_means(fit, data=cells), second.mean(axis=2))


TRANSFORMATIONS = {
    "log(positive)": np.exp,
    "log10(positive + 2)": lambda z: 10**z - 2,
    "log1p(positive)": np.expm1,
    "sqrt(positive)": np.square,
    "I(positive^(1/3))": lambda z: z**3,
    "I((positive^0.5 - 1) / 0.5)": lambda z: (z / 2 + 1) ** 2,
    "I(3 - 2 * positive)": lambda z: (3 - z) / 2,
    "asinh(positive)": np.sinh,
    "logit(fraction)": expit,
    "log(fraction / (1 - fraction))": expit,
}


@pytest.mark.parametrize("response", TRANSFORMATIONS)
def test_transformed_response_is_on_its_original_scale(table, response):
    fit = create_fit(
        bv.regression(f"{response} ~ x + (1 | g)", table), values={"sigma": 0.4, "sd(Intercept|g)": 0.3}
    )
    inverse, eta = TRANSFORMATIONS[response], compute_linear(fit, table.x)
    for groups, sd in (("zero", 0.4), ("marginal", 0.5)):
        result = bv.estimate_means(fit, groups=groups)
        assert_draws_equal(result, (inverse(eta[..., None] + sd * NODES) @ WEIGHTS).mean(axis=1))
    assert result.question.response in ("positive", "fraction")
    assert_draws_equal(bv.estimate_means(fit, groups="zero", scale="median"), inverse(eta).mean(axis=1))
    assert_draws_equal(bv.estimate_means(fit, groups="zero", scale="link"), eta.mean(axis=1))


@pytest.mark.parametrize(
    ("response", "expected"),
    [("log(positive / z)", "positive / z"), ("I(real - z)", "real - z"), ("abs(real)", "abs(real)")],
)
def test_response_without_an_inverse_is_named(table, response, expected):
    assert (
        f"`{expected}`" in bv.estimate_means(create_fit(bv.regression(f"{response} ~ x", table))).description
    )


def test_transformation_under_other_families(table):
    fit = create_fit(bv.regression("sqrt(positive) ~ x", table, "gamma"))
    expected = np.exp(2 * compute_linear(fit, table.x)) * (1 + 1 / get_draws(fit, "shape"))
    assert_draws_equal(bv.estimate_means(fit), expected.mean(axis=1))
    assert_draws_equal(bv.estimate_slopes(fit, "x"), (2 * get_draws(fit, "x") * expected).mean(axis=1))
    fit = create_fit(bv.regression("sqrt(positive) ~ x", table, "student_t"), values={"nu": 5})
    expected = compute_linear(fit, table.x) ** 2 + get_draws(fit, "sigma") ** 2 * 5 / 3
    assert_draws_equal(bv.estimate_means(fit), expected.mean(axis=1))


@pytest.mark.parametrize(
    ("formula", "family", "values"),
    [
        ("log(positive) ~ x", "student_t", {"nu": 200, "sigma": 0.05}),
        ("sqrt(positive) ~ x", "student_t", {"nu": 1.8}),
        ("I(1 / positive) ~ x", "normal", {"Intercept": 5, "sigma": 0.1}),
        ("positive ~ x; sigma ~ (1 | g)", "lognormal", {}),
    ],
)
def test_mean_that_does_not_exist_is_refused(table, formula, family, values):
    fit = create_fit(bv.regression(formula, table, family), values=values)
    with pytest.raises(
        bv.InferenceError, match='expected value of `positive`.* does not exist.*scale="median"'
    ):
        bv.estimate_means(fit, groups="marginal")
    assert np.isfinite(bv.estimate_means(fit, scale="median").draws).all()


def test_heavy_tailed_posterior_has_a_median_but_no_mean(table):
    sds = stats.t(3).isf(np.random.default_rng(0).uniform(0.001, 0.5, 2000))
    model = bv.regression("count ~ x + (1 | g)", table, "poisson")
    fit = create_fit(model, shape=(2, 1000), values={"sd(Intercept|g)": sds})
    result = bv.estimate_means(fit, groups="marginal")
    assert result.table[["mean", "sd"]].isna().all(axis=None)
    assert result.table["median"][0] == np.median(result.draws)
    assert "Report the median" in repr(result)
    assert bv.estimate_means(fit).table["mean"].notna().all()
