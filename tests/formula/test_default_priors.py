"""The default priors: their symmetries, separation, and the coverage of their intervals."""

import numpy as np
import pandas as pd
import pytest
from prior_coverage import SCENARIOS
from saved_fits import FORMULAS, TABLE, list_prior_arguments
from scipy import optimize, stats
from scipy.special import expit

import bayesvet as bv
from bayesvet.formula.pilot import PilotModel, fit_pilot

pytestmark = pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")


def assert_same_priors(model, expected_model, scales=None):
    actual, expected = list_prior_arguments(model), list_prior_arguments(expected_model)
    assert actual.keys() == expected.keys()
    for name, arguments in expected.items():
        scale = (scales or {}).get(name, 1)
        np.testing.assert_allclose(actual[name], np.multiply(arguments, scale), 1e-6, 1e-9, err_msg=name)


def test_the_pilot_equals_maximum_likelihood():
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(200), rng.normal(size=(200, 2))])
    y, ones = rng.binomial(5, expit(design @ [1, 3, -1])), np.ones(200)
    estimate = fit_pilot(PilotModel("logit", y[:, None] / 5, 0 * ones, ones, 5 * ones), design[:, 1:], True)
    expected = optimize.minimize(lambda b: -stats.binom.logpmf(y, 5, expit(design @ b)).sum(), np.zeros(3)).x
    errors = np.sqrt(np.diag(np.linalg.inv(design.T * 5 * stats.logistic.pdf(design @ expected) @ design)))
    np.testing.assert_array_less(
        np.abs(estimate.values - expected), 0.04 * errors
    )  # the root of its tolerance
    np.testing.assert_allclose(estimate.errors, errors, rtol=0.01)


@pytest.mark.parametrize("family", FORMULAS)
def test_weights_give_the_priors_of_repeated_rows(family):
    formula = FORMULAS[family].split("~")[0] + "~ z + near_z + x + offset(n / 50) + (z | g)"
    counts = np.random.default_rng(1).integers(0, 5, 24)
    model = bv.regression(formula, TABLE, family)
    weighted = model.with_weights(dict.fromkeys(model.observed, counts))
    assert_same_priors(weighted, bv.regression(formula, TABLE.iloc[np.repeat(np.arange(24), counts)], family))
    assert list_prior_arguments(weighted) != list_prior_arguments(model)


@pytest.mark.parametrize("family", FORMULAS)
def test_priors_follow_units_and_ignore_the_order_of_terms_and_rows(family):
    response, terms = FORMULAS[family].split("~")[0], ["z", "near_z", "x", "n", "I(2 * n)", "I(n + z)"]
    model = bv.regression(f"{response}~ {' + '.join(terms)}", TABLE, family)
    other = bv.regression(
        f"{response}~ {' + '.join(terms[::-1])}", TABLE[::-1].assign(x=TABLE["x"] / 1e6), family
    )
    assert_same_priors(other, model, {name: 1e6 for name in model.priors if name.split("_")[-1] == "x"})
    assert model.parameters[next(iter(model.parameters))].prior.proper


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_true_slope_lies_within_two_prior_sds(name):
    scenario = SCENARIOS[name]
    model = bv.regression(*scenario.simulate(np.random.default_rng(0)), scenario.family)
    assert abs(scenario.truth[-1]) < 2 * list_prior_arguments(model)["x"][1]


def simulate_varying_slopes(log_sd, slope_sd):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(30), 40)
    x = rng.lognormal(0, log_sd, 1200) if log_sd else rng.normal(size=1200)
    return {"x": x, "g": groups, "y": rng.binomial(1, expit(rng.normal(0, slope_sd, 30)[groups] * x))}


def get_slope_sd_prior_mean(terms, table):
    return 1 / list_prior_arguments(bv.regression(f"y ~ {terms}", table, "bernoulli"))["sd(x|g)"][0]


@pytest.mark.parametrize("terms", ["x + (0 + x | g)", "(x | g)"])
@pytest.mark.parametrize(("log_sd", "slope_sd"), [(2, 1), (3, 1), (0, 5)])
def test_the_sd_prior_of_a_skewed_or_steep_varying_slope_covers_the_truth(terms, log_sd, slope_sd):
    table = simulate_varying_slopes(log_sd, slope_sd)
    mean = get_slope_sd_prior_mean(terms, table)
    assert slope_sd < stats.expon(scale=mean).ppf(0.99)
    assert get_slope_sd_prior_mean(terms, table | {"x": table["x"] / 1e6}) == pytest.approx(1e6 * mean)


def test_the_sd_prior_of_an_ordinary_varying_slope_is_not_widened():
    table = simulate_varying_slopes(0, 0.5)
    assert get_slope_sd_prior_mean("x + (x | g)", table) == pytest.approx(1 / table["x"].std())


@pytest.mark.parametrize("is_complete", [True, False])
def test_separation_does_not_widen_the_prior_and_is_diagnosed(is_complete):
    x = np.linspace(-2, 2, 60) if is_complete else np.repeat([0.0, 1.0], 30)
    model = bv.regression(
        "y ~ x", {"x": x, "y": (x > 0) | (np.arange(60) % 3 == 0) & (not is_complete)}, "bernoulli"
    )
    assert list_prior_arguments(model)["x"] == pytest.approx([0, 2.5 / x.std()])
    fit = bv.fit(model, seed=1)
    diagnosis = bv.diagnose(fit)
    assert 2 < fit["x"].mean() * x.std() < 10
    assert diagnosis.ok and diagnosis["separation"].level == "warn"


@pytest.mark.parametrize("name", ["skewed, logistic", "steep, ordinal", "collinear, normal"])
def test_widened_priors_pass_the_prior_check(name):
    scenario = SCENARIOS[name]
    model = bv.regression(*scenario.simulate(np.random.default_rng(0)), scenario.family)
    assert [finding.level for finding in bv.prior_check(model, draws=500, seed=1).findings] == ["ok", "ok"]


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_intervals_cover_at_the_nominal_rate(name):
    """With -s, print the row of the table in docs/formulas.md."""
    scenario, data_set_count, rows = SCENARIOS[name], 200, []
    for seed in range(data_set_count):
        formula, table = scenario.simulate(np.random.default_rng(seed))
        fit = bv.fit(bv.regression(formula, table, scenario.family), seed=seed, chains=8, draws=125)
        ratios = fit["x"] / scenario.truth[-1]
        rows.append(
            (0.025 < np.mean(ratios < 1) < 0.975, scenario.is_in_profile_interval(table), np.median(ratios))
        )
    coverage, profile_coverage, ratio = pd.DataFrame(rows).mean()
    print(f"\n| {name} | {coverage:.1%} | {profile_coverage:.1%} | {ratio:.2f} |")
    assert coverage * data_set_count >= stats.binom.ppf(0.001, data_set_count, 0.95)
