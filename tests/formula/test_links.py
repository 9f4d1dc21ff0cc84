"""Links, the constraints that keep a mean or thresholds valid, and the input checks of the further families."""

import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from family_models import FAMILY_MODELS
from hypothesis import given, strategies as st
from scipy import special, stats

import bayesvet as bv
from bayesvet.formula.families import FAMILIES
from bayesvet.formula.families.links import LINKS
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.evaluate import evaluate, evaluate_batch
from bayesvet.graph.node import as_node, variable
from bayesvet.results.remedy import ChangeFamily

EXACT_CDFS = {
    "probit": mp.ncdf,
    "cloglog": lambda eta: -mp.expm1(-mp.exp(eta)),
    "cauchit": lambda eta: 0.5 + mp.atan(eta) / mp.pi,
}


@pytest.mark.parametrize(
    ("link", "eta"),
    [*((link, eta) for link in EXACT_CDFS for eta in (-60, -9, 0.3, 6)), ("probit", 40), ("cauchit", 1e9)],
)
@pytest.mark.parametrize("family", ["bernoulli", "binomial"])
def test_probability_links_are_exact_in_the_tails(family, link, eta):
    x, trials = variable("eta"), {"trials": 1} if family == "binomial" else {}
    distribution = FAMILIES[family].build_distribution(
        **FAMILIES[family].get_mean_argument(x, LINKS[link]), **trials
    )
    for y in (0, 1):
        log_probability = distribution.log_probability(y)
        with mp.workdps(400):
            logs = [mp.log(abs(1 - y - EXACT_CDFS[link](eta + mp.mpf(step)))) for step in (0, 1e-20)]
            expected = float(logs[0]), float((logs[1] - logs[0]) / 1e-20)
        actual = evaluate([log_probability, *gradient(log_probability, [x])], {x: np.array(float(eta))})
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-200)


@pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
@given(mean=st.floats(1e-9, 1 - 1e-6))
def test_each_link_inverts_and_converts_its_predictor(link, mean):
    predictor = as_node(link.compute_predictor(mean))
    assert float(link.inverse(predictor)) == pytest.approx(mean, rel=1e-9)
    assert float(link.convert_predictor(predictor, LINKS["log"])) == pytest.approx(np.log(mean), abs=1e-9)


def test_the_link_is_printed_and_reproduced():
    table = FAMILY_MODELS["bernoulli, identity"].create_table(30)
    model = bv.regression("y ~ x", table, "bernoulli", link="Probit")
    assert model.link == "probit" and "probit link" in repr(model)
    assert repr(eval(model.metadata.regression.call)) == repr(model)
    assert bv.regression("y ~ x", table, "bernoulli", link="logit").spec.link is None


@pytest.mark.parametrize(
    "model",
    [
        *(
            FAMILY_MODELS[name].build_model(40)
            for name in ("bernoulli, identity", "binomial, log", "ordinal with cs")
        ),
        bv.regression(
            "y | thres(gr = z) ~ cs(x + I(x^2))", FAMILY_MODELS["ordinal with cs"].create_table(40), "ordinal"
        ),
        bv.regression(
            "y ~ 0 + C(z) + x + offset(x^2)",
            FAMILY_MODELS["poisson, sqrt"].create_table(40),
            "poisson",
            link="identity",
        ),
    ],
    ids=lambda model: f"{model.link}: {model.formula}",
)
def test_the_constrained_map_is_a_bijection_onto_valid_coefficients(model):
    parameter, step = model.parameters["coefficients"], 1e-6
    free, size = variable("free", parameter.shape), parameter.shape[0]
    values, log_jacobian = parameter.prior.support.constrain(free)
    for point in np.random.default_rng(1).normal(size=(4, size)):
        value, terms = evaluate([values, log_jacobian], {free: point})
        assert evaluate([model.observed["y"].log_likelihood], {parameter.node: value})[0].min() > -1e3
        np.testing.assert_allclose(
            parameter.prior.support.unconstrain(as_node(value)).value, point, atol=1e-6
        )
        shifted = evaluate_batch(
            [values], {free: point + step * np.vstack([np.eye(size), -np.eye(size)])}, 2 * size
        )[0]
        assert np.linalg.slogdet((shifted[:size] - shifted[size:]) / (2 * step))[1] == pytest.approx(
            terms.sum(), abs=1e-3
        )


def test_a_posterior_on_the_boundary_equals_quadrature():
    """One group has only successes, and the other only failures. The evidence treats invalid means as likelihood 0."""
    table, prior = {"y": [0] * 6 + [1] * 4, "x": [0] * 6 + [1] * 4}, "Normal(0, 1)"
    model = bv.regression(
        "y ~ x", table, "bernoulli", link="identity", priors={"Intercept": prior, "x": prior}
    )
    fit = bv.fit(model, seed=1)
    low, high = np.meshgrid(*[(np.arange(400) + 0.5) / 400] * 2)
    density = stats.norm.pdf(low) * stats.norm.pdf(high - low) * (1 - low) ** 6 * high**4
    assert not fit.stats["diverging"].any()
    assert fit["x"].mean() == pytest.approx(
        np.average(high - low, weights=density), abs=4 * bv.mcse(fit["x"])
    )
    assert bv.evidence(fit, seed=1).log_value == pytest.approx(np.log(density.mean()), abs=0.03)
    assert fit.predict({"x": [-50, 50]}, mean=True)["y"].mean(axis=(0, 1)) == pytest.approx([0, 1], abs=0.02)


def test_thresholds_that_cross_in_new_rows_still_give_probabilities():
    model = FAMILY_MODELS["ordinal with cs"].build_model(40)
    draws = {"coefficients": np.tile([-1, 0.3, 1.5, 1.2, 0, 0.4], (4000, 1))}
    arguments = {"new_data": {"x": [-3]}, "rng": np.random.default_rng(1)}
    assert set(model.predict(draws, mean=False, **arguments)["y"].ravel()) == {0, 2, 3}
    expected = special.expit([-2.6, -2.6, -2.7]).sum()
    np.testing.assert_allclose(model.predict(draws, mean=True, **arguments)["y"], expected)


@pytest.mark.parametrize(("name", "power"), [("gamma, inverse", -1), ("normal, log", 0)])
def test_default_priors_follow_the_unit_of_the_response(name, power):
    case = FAMILY_MODELS[name]
    table = case.create_table(100)
    original, scaled = (
        bv.regression("y ~ x", table.assign(y=table["y"] * unit), case.family, link=case.link)
        for unit in (1, 1e4)
    )
    assert float(scaled.priors["x"].prior.scale) == pytest.approx(
        float(original.priors["x"].prior.scale) * 1e4**power, rel=1e-5
    )
    if name == "normal, log":
        assert float(original.priors["sigma"].prior.mean()) == pytest.approx(table["y"].std())


@pytest.mark.parametrize(("family", "parameter", "slope"), [("normal", "sigma", 3), ("gamma", "shape", -6)])
def test_a_steep_dispersion_slope_is_within_its_default_prior(family, parameter, slope):
    rng = np.random.default_rng(1)
    x = rng.beta(1, 2, 300)
    x /= x.std()
    shape = np.exp(slope * (x - x.max()))
    y = rng.normal(0, 1e3 * shape) if family == "normal" else rng.gamma(shape, 1 / shape)
    prior = bv.regression(f"y ~ 1; {parameter} ~ x", {"y": y, "x": x}, family).priors[f"{parameter}_x"].prior
    assert float(prior.scale) > abs(slope)


def test_disc_has_no_intercept_however_it_is_written():
    table = (
        FAMILY_MODELS["ordinal with disc"]
        .create_table(40)
        .assign(g=lambda table: np.where(table["z"], "b", "a"))
    )
    for terms in ("g", "0 + g"):
        priors = bv.regression(f"y ~ x; disc ~ {terms}", table, "ordinal").priors
        assert [name for name in priors if name.startswith("disc")] == ["disc_g[T.b]"]


def test_only_the_densities_of_a_two_part_family_have_a_jacobian():
    table = FAMILY_MODELS["ordered_beta"].create_table(50).assign(percent=lambda table: 100 * table["y"])
    observed = bv.regression("I(percent / 100) ~ x", table, "ordered_beta").observed["I(percent / 100)"]
    np.testing.assert_allclose(observed.log_jacobian, np.where(table["y"].isin([0, 1]), 0, np.log(0.01)))


def test_a_mixed_model_that_diverges_at_a_bound_is_advised_another_link():
    table = FAMILY_MODELS["poisson, identity"].create_table(100).assign(g=np.arange(100) % 8)
    with pytest.warns(bv.BayesvetWarning, match='bound of its range.*link="softplus"'):
        bv.fit(bv.regression("y ~ x + (1 | g)", table, "poisson", link="identity"), seed=1)


def test_a_main_effect_that_thresholds_by_group_absorb_is_noted():
    with pytest.warns(bv.BayesvetWarning, match=r"thres\(\) absorb 'z', constant"):
        bv.regression(
            "y | thres(gr = z) ~ x * z", FAMILY_MODELS["ordinal with thres"].create_table(40), "ordinal"
        )


@pytest.mark.parametrize("prior", ["Constant(1)", "Horseshoe()"])
def test_category_specific_effects_refuse_priors_without_a_density_for_each(prior):
    with pytest.raises(bv.OptionError, match=r"a formula with cs\(\)"):
        FAMILY_MODELS["sequential"].build_model(40, priors={"coefficients": prior})


@pytest.mark.parametrize(
    ("name", "formula", "family", "statistic"),
    [
        ("com_poisson", "y ~ x", "poisson", "variance"),
        ("zero_inflated_binomial", "y | trials(8) ~ x", "binomial", "zeros"),
        ("skew_normal", "I(-y) ~ x", "normal", "skewness"),
        ("hurdle_gamma", "y ~ x", "normal", "zeros"),
    ],
)
def test_predictive_checks_advise_the_family_that_simulated_the_data(name, formula, family, statistic):
    fit = bv.fit(bv.regression(formula, FAMILY_MODELS[name].create_table(500), family), seed=1)
    remedies = [remedy for finding in bv.ppc(fit, statistic, seed=1).findings for remedy in finding.remedies]
    assert ChangeFamily(name) in remedies
    assert fit.model.apply_remedy(ChangeFamily(name)).family == name


TABLE = pd.DataFrame(
    {"x": [1, 2, 3, 4], "count": [0, 1, 2, 0], "amount": [0, 1.5, 2, 0], "share": [0, 0.2, 0.5, 1]}
)


@pytest.mark.parametrize(
    ("formula", "family", "link", "message"),
    [
        ("amount ~ x", "gamma", None, 'amount is 0 in row 0.*family="hurdle_gamma"'),
        ("amount ~ x", "lognormal", None, 'family="hurdle_lognormal"'),
        ("share ~ x", "beta", None, 'family="ordered_beta".*family="zero_one_inflated_beta"'),
        ("amount ~ x", "poisson", None, 'amount is 1.5 in row 1.*family="hurdle_gamma"'),
        ("share ~ x", "bernoulli", None, 'family="ordered_beta"'),
        ("I(x > 2) ~ count", "ordered_beta", None, "0 distinct values besides 0 and 1"),
        ("I(-x) ~ count", "normal", "log", "The mean of I.* is -2.5, but the log link needs numbers above 0"),
        ("x ~ count", "lognormal", "log", "The lognormal family has no link 'log'"),
        ("count ~ x", "poisson", "probit", "Choose from log, identity, inverse, sqrt, softplus"),
        ("count ~ x", "cratio", "cloglog", "has no link 'cloglog'"),
        ("count ~ cs(x)", "poisson", None, r"cs\(\) belongs in the main formula of the ordinal"),
        ("count ~ x; disc ~ cs(x)", "ordinal", None, r"cs\(\) belongs in the main formula"),
        ("count ~ cs(1 | x)", "ordinal", None, r"cs\(\) takes population terms"),
        ("count | thres(3) ~ x", "ordinal", None, r"Write thres\(gr = g\)"),
        ("count | thres(gr = x) ~ 1", "poisson", None, 'family="ordinal"'),
    ],
)
def test_invalid_input_is_refused_with_a_remedy(formula, family, link, message):
    with pytest.raises(bv.BayesvetError, match=message):
        bv.regression(formula, TABLE, family, link=link)
