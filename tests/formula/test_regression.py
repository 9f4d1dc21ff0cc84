import pickle
import time

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, softmax

import bayesvet as bv
from bayesvet.errors import BayesvetWarning, DataError, FormulaError, ModelError, OptionError
from bayesvet.fits.fit import Fit
from bayesvet.formula.prior_text import format_prior, parse_prior
from bayesvet.formula.regression import regression
from bayesvet.formula.serialisation import parse_spec, serialise_spec
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.node import variable
from bayesvet.models.evaluation import evaluate_at_draws, evaluate_log_priors
from bayesvet.models.simulation import sample_prior
from bayesvet.posterior.posterior import Posterior

BASE = pd.DataFrame({"y": [1, 2, 3, 4], "x": [1, 2, 3, 6], "g": list("abca")})
_rng = np.random.default_rng(0)
SIMULATED = pd.DataFrame(
    {
        "x": _rng.normal(5, 1, 40),
        "z": _rng.uniform(1, 2, 40),
        "g": _rng.choice(list("abcd"), 40),
        "share": _rng.beta(2, 3, 40),
        "count": _rng.integers(0, 3, 40),
        "n": _rng.integers(3, 9, 40),
        "passed": _rng.choice(["Yes", "no"], 40),
    }
)


def build_draw(model, values):
    return model.join_named_elements(
        {name: np.asarray(value, dtype=float)[None] for name, value in values.items()}
    )


def compute_log_likelihood(model, draws):
    (observed,) = model.observed.values()
    return evaluate_at_draws(model, [observed.log_likelihood], draws)[0]


def sample_prior_draws(model, count=3):
    return sample_prior(model, count, np.random.default_rng(1))


def predict_response(model, draws, table, mean=True, seed=1):
    (values,) = model.predict(draws, table, mean=mean, rng=np.random.default_rng(seed)).values()
    return values


def compute_zero_inflated_log_pmf(y, zi, counts):
    return np.log(zi * (y == 0) + (1 - zi) * counts.pmf(y))


LIKELIHOODS = {
    "normal": ("z", {"sigma": 2}, lambda y, eta: stats.norm(eta, 2).logpdf(y)),
    "student_t": ("z", {"sigma": 2, "nu": 4}, lambda y, eta: stats.t(4, eta, 2).logpdf(y)),
    "lognormal": ("z", {"sigma": 2}, lambda y, eta: stats.lognorm(2, scale=np.exp(eta)).logpdf(y)),
    "gamma": ("z", {"shape": 3}, lambda y, eta: stats.gamma(3, scale=np.exp(eta) / 3).logpdf(y)),
    "beta": ("share", {"phi": 6}, lambda y, eta: stats.beta(6 * expit(eta), 6 * expit(-eta)).logpdf(y)),
    "bernoulli": ("passed", {}, lambda y, eta: stats.bernoulli(expit(eta)).logpmf(y == "Yes")),
    "binomial": ("count | trials(n)", {}, lambda y, eta: stats.binom(SIMULATED["n"], expit(eta)).logpmf(y)),
    "beta_binomial": (
        "cbind(count, n - count)",
        {"phi": 6},
        lambda y, eta: stats.betabinom(SIMULATED["n"], 6 * expit(eta), 6 * expit(-eta)).logpmf(y),
    ),
    "poisson": ("count", {}, lambda y, eta: stats.poisson(np.exp(eta)).logpmf(y)),
    "negative_binomial": (
        "count",
        {"shape": 3},
        lambda y, eta: stats.nbinom(3, 3 / (3 + np.exp(eta))).logpmf(y),
    ),
    "zero_inflated_poisson": (
        "count",
        {"zi": 0.2},
        lambda y, eta: compute_zero_inflated_log_pmf(y, 0.2, stats.poisson(np.exp(eta))),
    ),
    "zero_inflated_negative_binomial": (
        "count",
        {"zi": 0.2, "shape": 3},
        lambda y, eta: compute_zero_inflated_log_pmf(y, 0.2, stats.nbinom(3, 3 / (3 + np.exp(eta)))),
    ),
}


@pytest.mark.parametrize("family", LIKELIHOODS)
def test_the_likelihood_of_each_family_equals_scipys(family):
    response, extra, expected = LIKELIHOODS[family]
    model = regression(f"{response} ~ x + offset(log(n)) + (1 | g)", SIMULATED, family)
    effects = np.array([0.1, -0.2, 0.3, 0])
    values = {"Intercept": -3, "x": 0.3, "sd(Intercept|g)": 1, "Intercept|g": effects} | extra
    eta = -3 + 0.3 * SIMULATED["x"] + np.log(SIMULATED["n"]) + effects[SIMULATED["g"].map("abcd".index)]
    y = SIMULATED[next(iter(model.observed))]
    np.testing.assert_allclose(
        compute_log_likelihood(model, build_draw(model, values))[0], expected(y, eta), rtol=1e-10
    )


def test_ordinal_and_categorical_likelihoods_and_predictions():
    table, rows = SIMULATED.assign(y=10 * SIMULATED["count"] + 10), np.arange(40)
    x = table["x"].to_numpy()[:, None]
    ordinal = regression("y ~ x", table, "ordinal")
    draw = build_draw(ordinal, {"cutpoint[10|20]": 1, "cutpoint[20|30]": 2.5, "x": 0.3})
    probabilities = np.diff(expit(np.array([-np.inf, 1, 2.5, np.inf]) - 0.3 * x))
    np.testing.assert_allclose(
        compute_log_likelihood(ordinal, draw)[0], np.log(probabilities[rows, table["count"]])
    )
    np.testing.assert_allclose(predict_response(ordinal, draw, table)[0], probabilities @ [10, 20, 30])
    assert set(predict_response(ordinal, draw, table, mean=False)[0]) == {10, 20, 30}

    categorical = regression("y ~ x", table, "categorical")
    draw = build_draw(categorical, {"20_Intercept": 1, "20_x": -0.2, "30_Intercept": -1, "30_x": 0.3})
    probabilities = softmax(np.array([0, 1, -1]) + x * [0, -0.2, 0.3], axis=1)
    np.testing.assert_allclose(
        compute_log_likelihood(categorical, draw)[0], np.log(probabilities[rows, table["count"]])
    )
    np.testing.assert_allclose(predict_response(categorical, draw, table)[0], probabilities)


def test_a_formula_for_the_scale_and_correlated_effects():
    model = regression("z ~ (x | g); sigma ~ share", SIMULATED)
    draws = sample_prior_draws(model, 1)
    values = {name: value[0] for name, value in model.split_named_elements(draws).items()}
    effects = values["Intercept+x|g"]
    by_row = effects[model.metadata.grouping_factors["g"].column.codes]
    mean = values["Intercept"] + by_row[:, 0] + by_row[:, 1] * SIMULATED["x"]
    sigma = np.exp(values["sigma_Intercept"] + values["sigma_share"] * SIMULATED["share"])
    np.testing.assert_allclose(
        compute_log_likelihood(model, draws)[0], stats.norm(mean, sigma).logpdf(SIMULATED["z"])
    )
    r = evaluate_at_draws(model, [model.derived["cor(Intercept,x|g)"]], draws)[0][0]
    sds = np.array([values["sd(Intercept|g)"], values["sd(x|g)"]])
    joint = stats.multivariate_normal(cov=np.outer(sds, sds) * [[1, r], [r, 1]])
    np.testing.assert_allclose(
        evaluate_log_priors(model, draws)["Intercept+x|g"], joint.logpdf(effects).sum()
    )
    assert model.coords["g"].tolist() == list("abcd")


@pytest.mark.parametrize(
    ("response", "slope"),
    [
        ("log(z)", lambda z: 1 / z),
        ("I(-1 / z)", lambda z: z**-2),
        ("scale(z)", lambda z: 0 * z + 1 / z.std()),
    ],
)
def test_a_transformed_response_carries_its_jacobian(response, slope):
    observed = regression(f"{response} ~ x", SIMULATED).observed[response]
    np.testing.assert_allclose(observed.log_jacobian, np.log(slope(SIMULATED["z"])), atol=1e-12)
    np.testing.assert_array_equal(observed.original, SIMULATED["z"])


def test_the_normal_on_the_log_scale_is_the_lognormal():
    logged, direct = regression("log(z) ~ x", SIMULATED), regression("z ~ x", SIMULATED, "lognormal")
    draws = sample_prior_draws(logged)
    np.testing.assert_allclose(compute_log_likelihood(logged, draws), compute_log_likelihood(direct, draws))


@pytest.mark.parametrize("response", ["abs(x - 5)", "floor(x)", "I((x - 5)^2)"])
def test_a_non_differentiable_transformation_has_no_jacobian(response):
    assert regression(f"{response} ~ z", SIMULATED).observed[response].original is None


def test_default_priors_are_as_documented():
    x, y = SIMULATED["x"], SIMULATED["z"]
    model = regression("z ~ x", SIMULATED)
    priors = evaluate_log_priors(model, build_draw(model, {"Intercept": 0.4, "x": 0.2, "sigma": 0.5}))
    expected = stats.norm(y.mean(), 2.5 * y.std()).logpdf(0.4 + 0.2 * x.mean())
    expected += stats.norm(0, 2.5 * y.std() / x.std(ddof=0)).logpdf(0.2)
    np.testing.assert_allclose(priors["coefficients"], expected)
    np.testing.assert_allclose(priors["sigma"], stats.expon(scale=y.std()).logpdf(0.5))
    assert model.data_scaled_priors == ("Intercept", "x", "sigma")
    assert f"Normal(0, {2.5 * y.std() / x.std(ddof=0):.3g})" in repr(model)


def test_the_users_priors_apply_to_the_reported_parameters():
    user_priors = {
        "Intercept": bv.Normal(1, 2),
        "x": "HalfNormal(3)",
        "g": "student_t(4, 0, 1)",
        "g[T.c]": "Cauchy(0, 1/2)",
    }
    model = regression("z ~ x + g", SIMULATED, priors=user_priors | {"sigma": "Normal(0, 2)"})
    values = {"Intercept": 0.4, "x": 0.2, "g[T.b]": 1, "g[T.c]": 2, "g[T.d]": 3, "sigma": 0.5}
    priors = evaluate_log_priors(model, build_draw(model, values))
    expected = (
        stats.norm(1, 2).logpdf(0.4) + stats.halfnorm(0, 3).logpdf(0.2) + stats.cauchy(0, 0.5).logpdf(2)
    )
    np.testing.assert_allclose(priors["coefficients"], expected + stats.t(4).logpdf([1, 3]).sum())
    np.testing.assert_allclose(priors["sigma"], stats.halfnorm(0, 2).logpdf(0.5))
    assert model.data_scaled_priors == ()


COEFFICIENT_LAYOUTS = [
    ("z ~ x * g", "normal", {}),
    ("z ~ 0 + g + x", "normal", {"x": "Uniform(-1, 2)"}),
    ("z ~ x + share", "normal", {"Intercept": "Gamma(shape=2, rate=1)", "share": "Logistic(0, 1)"}),
    ("n ~ x + z", "ordinal", {"z": "HalfNormal(1)"}),
    ("passed == 'no' ~ 1", "ordinal", {"cutpoints": "StudentT(5, 0, 2)"}),
]


@pytest.mark.parametrize(("formula", "family", "priors"), COEFFICIENT_LAYOUTS)
def test_internal_centring_is_invertible_and_has_the_right_jacobian(formula, family, priors):
    parameter = regression(formula, SIMULATED, family, priors=priors).parameters["coefficients"]
    support, (size,), step = parameter.prior.support, parameter.shape, 1e-6
    free = variable("free", (size,))
    value, log_jacobian = support.constrain(free)
    points = np.random.default_rng(2).normal(size=size) + step * np.vstack(
        [np.zeros(size), np.eye(size), -np.eye(size)]
    )
    values, jacobians, recovered = evaluate_batch(
        [value, log_jacobian, support.unconstrain(value)], {free: points}, len(points)
    )
    np.testing.assert_allclose(recovered, points, atol=1e-10)
    differences = (values[1 : size + 1] - values[size + 1 :]) / (2 * step)
    assert jacobians[0].sum() == pytest.approx(np.linalg.slogdet(differences)[1], abs=1e-6)


def test_the_prior_of_cutpoints_is_normalised_and_matches_its_generator():
    model = regression("count ~ x", SIMULATED, "ordinal")
    draws = sample_prior_draws(model, 4000)
    first, second, slope = draws["coefficients"].T
    centred = np.array([first, second]) - slope * SIMULATED["x"].mean()
    expected = np.log(2) + stats.norm(0, 5).logpdf(centred).sum(axis=0)
    expected += stats.norm(0, 2.5 / SIMULATED["x"].std(ddof=0)).logpdf(slope)
    np.testing.assert_allclose(evaluate_log_priors(model, draws)["coefficients"], expected)
    assert stats.kstest(centred[1], lambda c: stats.norm(0, 5).cdf(c) ** 2).pvalue > 1e-3


@pytest.mark.parametrize(
    "text",
    [
        "Normal(-1.5, 1e-07)",
        "Truncated(StudentT(3, 0, 2), low=0)",
        "Flat()",
        "LKJ(2)",
        "Mixture([0.25, 0.75], [Normal(0, 1), Laplace(0, 3)])",
        "Gamma(shape=2, rate=0.1)",
    ],
)
def test_prior_text_round_trips(text):
    assert format_prior(parse_prior(text)) == text


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"X": "Normal(0, 1)"}, "'X' matches no parameter.*'x'"),
        ({"cor": "LKJ(2)"}, "matches no parameter"),
        ({"x": "print(1)"}, "no distribution 'print'"),
        ({"x": "Normal(0, x)"}, "neither a number"),
        ({"x": 3}, "must be a distribution"),
        ({"x": "Poisson(mean=1)"}, "continuous"),
        ({"sigma": "Uniform(-2, -1)"}, "no weight"),
    ],
)
def test_a_bad_prior_is_an_error(priors, message):
    with pytest.raises(OptionError, match=message):
        regression("y ~ x", BASE, priors=priors)


@pytest.mark.parametrize(
    ("formula", "family", "error", "message"),
    [
        ("z ~ x", "poisson", DataError, r"z is 1\.\d+ in row 0.*whole numbers"),
        ("count ~ x", "gamma", DataError, "count is 0 in row .*above 0"),
        ("n | trials(count) ~ x", "binomial", DataError, "more than the"),
        ("count ~ x", "binomial", DataError, r"trials\(n\)"),
        ("count | trials(n) ~ x", "poisson", FormulaError, "binomial"),
        ("g ~ x", "normal", DataError, "holds text"),
        ("g ~ x", "bernoulli", DataError, "which value is the success"),
        ("g ~ x", "ordinal", DataError, r"order of g's levels is not known"),
        ("count ~ x; sigma ~ x", "poisson", FormulaError, "no parameter but the mean"),
        ("z ~ (1 | g) + (x | g)", "normal", FormulaError, "Two parameters"),
        ("z ~ x", "von_mises", OptionError, "no family"),
    ],
)
def test_a_response_that_does_not_suit_the_family_is_an_error(formula, family, error, message):
    with pytest.raises(error, match=message):
        regression(formula, SIMULATED, family)


def test_the_order_of_an_ordinal_response_can_be_listed():
    model = regression("C(g, levels=['c', 'a', 'b']) ~ x", BASE, "ordinal")
    assert (model.response_levels, model.observed["g"].value.tolist()) == (("c", "a", "b"), [1, 2, 0, 1])


def test_separation_under_a_flat_prior_is_refused():
    table = {"x": [-3, -2, -1, 1, 2, 3], "y": [0, 0, 0, 1, 1, 1], "mixed": [0, 1, 0, 1, 0, 1]}
    with pytest.raises(ModelError, match="separation: 'x'"):
        regression("y ~ 0 + x", table, "bernoulli", priors={"x": bv.Flat()})
    assert (
        not regression("mixed ~ 0 + x", table, "bernoulli", priors={"x": bv.Flat()})
        .parameters["coefficients"]
        .prior.proper
    )


def test_a_redundant_column_is_named():
    with pytest.warns(BayesvetWarning, match=r"cannot tell 'I\(2 \* x - 1\)'"):
        regression("z ~ x + I(2 * x - 1) + share", SIMULATED)


def test_rows_with_missing_values_are_dropped_with_a_count():
    table = BASE.assign(y=[1, 2, 3, None], unused=[None, None, "oops", 1]).set_axis(list("pqrs"))
    with pytest.warns(BayesvetWarning, match=r"Dropped 1 of 4 rows for missing values \(y: 1\).*'s'"):
        model = regression("y ~ center(x)", table)
    assert model.coords[model.dims["y"][0]].tolist() == list(model.row_labels) == list("pqr")
    draw = build_draw(model, {"Intercept": 0, "center(x)": 1, "sigma": 1})
    assert predict_response(model, draw, {"x": [2, 5]}).tolist() == [[0, 3]]
    with pytest.raises(DataError, match="missing in row 1"):
        predict_response(model, draw, {"x": [2, None]})


@pytest.mark.parametrize("right", ["scale(x)", "poly(x, 2)", "g + (0 + x | g); sigma ~ center(x)"])
def test_a_new_row_is_predicted_as_the_same_fitted_row_is(right):
    model = regression(f"y ~ {right}", BASE)
    draws = sample_prior_draws(model)
    np.testing.assert_allclose(
        predict_response(model, draws, {"x": [6], "g": ["a"]}), predict_response(model, draws, None)[:, 3:]
    )


def test_rows_of_one_new_group_share_an_effect():
    model = regression("y ~ (1 | g)", BASE)
    values = {"Intercept": 1, "sigma": 1, "sd(Intercept|g)": 2, "Intercept|g": [0.1, 0.2, 0.3]}
    draws = {name: np.repeat(value, 4000, axis=0) for name, value in build_draw(model, values).items()}
    new = {"g": ["n1", "n1", "n2", "b"]}
    means = predict_response(model, draws, new)
    np.testing.assert_array_equal(means[:, 0], means[:, 1])
    np.testing.assert_allclose(means[:, 3], 1.2)
    assert abs(np.corrcoef(means[:, 0], means[:, 2])[0, 1]) < 4 / np.sqrt(4000)
    assert stats.kstest(means[:, 2], stats.norm(1, 2).cdf).pvalue > 1e-3
    np.testing.assert_array_equal(predict_response(model, draws, new), means)
    assert np.array_equal(predict_response(model, draws, new, seed=2), means)


def test_a_model_is_rebuilt_exactly_from_a_datatree_and_from_a_pickle():
    table = SIMULATED.drop(columns="n").set_axis([f"pupil {index}" for index in range(40)])
    priors = {
        "sd(g)": bv.Truncated(bv.Normal(1 / 3, 1), low=0),
        "cor": bv.LKJ(2, 4),
        "share": "Laplace(0, 1)",
    }
    formula = "log(z) ~ . - x + ns(x, 3) + (share | g); sigma ~ C(count)"
    model = regression(formula, table, priors=priors, prior_scale=0.5)
    draws = sample_prior_draws(model)
    fit = Fit(
        model.split_named_elements({name: values[None] for name, values in draws.items()}),
        model=model,
        dims=model.dims,
        coords=model.coords,
    )
    for rebuilt in (bv.load(fit.to_datatree(row_labels=True)).model, pickle.loads(pickle.dumps(model))):
        assert repr(rebuilt) == repr(model)
        assert rebuilt.row_labels.equals(table.index)
        np.testing.assert_equal(evaluate_log_priors(rebuilt, draws), evaluate_log_priors(model, draws))
        np.testing.assert_array_equal(
            compute_log_likelihood(rebuilt, draws), compute_log_likelihood(model, draws)
        )
        np.testing.assert_array_equal(
            predict_response(rebuilt, draws, table[:2]), predict_response(model, draws, table[:2])
        )


def test_parsing_a_spec_with_a_user_function_names_the_function():
    model = regression("y ~ cube(x)", BASE, functions={"cube": lambda x: x**3})
    with pytest.raises(OptionError, match="'cube'"):
        parse_spec(serialise_spec(model.spec))


def test_metadata_table_and_alternatives():
    model = regression(
        "count ~ log(z) + passed + (x || g)", SIMULATED, "poisson", priors={"log(z)": "Normal(0, 1)"}
    )
    assert list(model.metadata.responses["count"].covariates) == ["z", "passed", "x", "g"]
    factor = model.metadata.grouping_factors["g"]
    assert factor.parameter_names == ("Intercept|g", "x|g")
    assert factor.column.get_row_labels().tolist() == SIMULATED["g"].tolist()
    assert list(model.table) == ["count", "z", "passed", "x", "g"]
    alternatives = model.alternatives()
    assert alternatives["negative_binomial likelihood"].family == "negative_binomial"
    assert format_prior(alternatives["wider priors"].priors["log(z)"].prior) == "Normal(0, 3)"
    assert (
        format_prior(alternatives["narrower priors"].priors["sd(Intercept|g)"].prior) == "Exponential(rate=3)"
    )


@pytest.mark.parametrize(
    "right", [".", " + ".join(f"(1 | g{index})" for index in range(10))], ids=["500 slopes", "10 groups"]
)
def test_a_large_formula_compiles_within_a_second(right):
    rng = np.random.default_rng(3)
    table = (
        {f"x{index}": rng.normal(size=1000) for index in range(500)}
        if right == "."
        else {f"g{index}": rng.integers(20, size=1000) for index in range(10)}
    )
    table["y"] = rng.poisson(3, 1000)
    assert Posterior(regression("y ~ x", BASE, "poisson")).kernel  # Loads the compiler.
    start = time.thread_time()
    assert Posterior(regression(f"y ~ {right}", table, "poisson")).kernel
    assert time.thread_time() - start < 1
