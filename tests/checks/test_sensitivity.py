from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from conjugate import compute_mean_posterior, linear, normal_mean
from hypothesis import given, strategies as st
from scipy import stats

import bayesvet as bv
from bayesvet.checks.sensitivity.log_components import Prior
from bayesvet.checks.sensitivity.prior_conflict import compute_conflict_scores, compute_direct_influences
from bayesvet.models.evaluation import evaluate_log_priors

Y = np.random.default_rng(0).normal(1, 1, 10)
GROUPS = np.repeat(np.arange(8), 5)
GROUPED = np.random.default_rng(1).normal(size=8)[GROUPS] + np.random.default_rng(2).normal(size=40)


@pytest.fixture(scope="module")
def informative_fit():
    return bv.fit(normal_mean(Y, bv.Normal(0, 0.5)), seed=1)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(3)
    x, z = rng.normal(50, 1, 80), rng.normal(size=80)
    return pd.DataFrame({"x": x, "z": z, "y": 2 * x + z + rng.normal(size=80)})


@bv.model
def hierarchy(y, centred):
    mu, tau = bv.param("mu", bv.Normal(0, 10)), bv.param("tau", bv.HalfNormal(5))
    if centred:
        effects = bv.param("effects", bv.Normal(mu, tau), shape=8)[GROUPS]
    else:
        effects = mu + tau * bv.param("z", bv.Normal(0, 1), shape=8)[GROUPS]
    bv.observe("y", bv.Normal(effects, 1), y)


def compute_exact_sensitivity(prior_power, likelihood_power):
    """CJS per doubling of the power, between the closed-form posteriors of `informative_fit`."""
    mean, sd = compute_mean_posterior(Y, 0, 0.5)
    grid = mean + sd * np.linspace(-3.9, 3.9, 4001)  # the range of 16,000 draws
    p = stats.norm.cdf(grid, mean, sd)
    q = stats.norm.cdf(grid, *compute_mean_posterior(Y, 0, 0.5, prior_power, likelihood_power))
    squares = [
        (a * np.log2(2 * a / (a + b)) + b * np.log2(2 * b / (a + b))).sum() / (a + b).sum()
        for a, b in ((p, q), (1 - p, 1 - q))
    ]
    return np.sqrt(max(squares)) / np.log2(1.01)


def test_sensitivities_match_the_closed_form(informative_fit):
    row = bv.sensitivity(informative_fit).table.loc["mu"]
    # The tolerance allows for Monte Carlo error in the tails.
    assert row["prior"] == pytest.approx(compute_exact_sensitivity(1.01, 1), rel=0.15)
    assert row["likelihood"] == pytest.approx(compute_exact_sensitivity(1, 1.01), rel=0.15)
    assert row["diagnosis"] == "potential prior-data conflict"


@pytest.mark.parametrize(
    ("component", "alpha"),
    [("prior", 0.8), ("mu", 1.5), ("likelihood", 1.3), ("likelihood", 0.02), ("prior", 60)],
)
def test_power_scaled_posteriors_match_the_closed_form_by_weights_or_refit(informative_fit, component, alpha):
    mean, sd = compute_mean_posterior(Y, 0, 0.5, *((1, alpha) if component == "likelihood" else (alpha, 1)))
    row = bv.sensitivity(informative_fit).power_scaled(component, alpha).loc["mu"]
    assert abs(row["mean"] - mean) < 0.08 * sd  # four standard errors at an ESS of 2,500
    assert row["sd"] == pytest.approx(sd, rel=0.06)


def test_an_informative_prior_warns_a_contradicted_one_fails_and_a_weak_one_passes(informative_fit):
    assert bv.sensitivity(informative_fit).findings[0].level == "warn"
    assert bv.sensitivity(bv.fit(normal_mean(Y, bv.Normal(0, 10)), seed=1)).findings[0].level == "ok"
    conflict = bv.sensitivity(bv.fit(normal_mean(Y + 4, bv.Normal(0, 0.5)), seed=1))
    assert not conflict.ok
    assert "prior of `mu` conflicts" in conflict.findings[0].message


@given(st.floats(-6, 6), st.floats(0.02, 0.98))
def test_the_influence_of_a_normal_prior_is_the_stated_function_of_the_conflict(z, fraction):
    posterior = (
        z * np.sqrt(1 - fraction)
        + np.sqrt(fraction) * stats.norm.ppf((np.arange(4000) + 0.5) / 4000)[:, None]
    )
    (influence,) = compute_direct_influences(Prior("mu", -(posterior**2) / 2, posterior), posterior)
    assert influence == pytest.approx(abs(z) * np.sqrt(fraction * (1 - fraction)), rel=1e-3, abs=1e-9)
    (score,) = compute_conflict_scores(Prior("mu", -(posterior**2) / 2, posterior), posterior)
    assert score == pytest.approx(abs(z) if fraction < 0.5 else 2 * influence, rel=1e-3, abs=1e-8)


def test_centred_and_non_centred_forms_have_the_same_sensitivity():
    results = [
        bv.sensitivity(bv.fit(hierarchy(GROUPED, form), seed=1), names="tau") for form in (True, False)
    ]
    assert [list(result.by_prior) for result in results] == [["mu", "tau"]] * 2
    assert results[0].table["prior"].item() == pytest.approx(results[1].table["prior"].item(), abs=0.015)


def test_standard_normal_coefficients_are_priors_but_abilities_are_random_effects():
    @bv.model
    def rasch(y, design):
        ability = bv.param("ability", bv.Normal(0, 1), shape=40)
        beta = bv.param("beta", bv.Normal(0, 1), shape=35)
        bv.observe("y", bv.Bernoulli(logit=ability[:, None] - design @ beta), y)

    model = rasch(np.zeros((40, 50)), np.random.default_rng(0).normal(size=(50, 35)))
    assert model.metadata.top_level_names == ["beta"]


def test_a_regression_names_the_one_coefficient_whose_prior_is_wrong(table):
    fit = bv.fit(bv.regression("y ~ x + z", table, priors={"x": "Normal(0, 0.25)"}), seed=1)
    result = bv.sensitivity(fit)
    (finding,) = result.findings
    assert finding.headline == "Prior-data conflict: the prior of `x` conflicts with the data."
    remedy = finding.remedies[-1]
    assert finding.subject == (remedy.parameter,) == ("x",)
    wider = bv.fit(fit.model.with_prior_width(remedy.multiplier, ["x"]), seed=1, draws=500)
    assert bv.sensitivity(wider).ok
    assert result.by_prior.loc["x"].idxmax() == "x"
    assert bv.sensitivity(fit, priors="z").findings[0].level == "ok"


def build_stored_fit(shift=0.0):
    m = np.random.default_rng(3).normal(size=(4, 500))
    groups = {
        "log_prior": {"m": np.full(m.shape, -np.log(20) - shift)},
        "log_likelihood": {"y": -(m**2) / 2 - shift},
    }
    return bv.Fit({"m": m}, groups=groups)


@pytest.mark.parametrize("shift", [0, 1e5])
def test_a_constant_offset_of_the_log_components_changes_nothing(shift):
    result = bv.sensitivity(build_stored_fit(shift))
    assert result.table.loc["m", "prior"] == 0
    assert result.table.loc["m", "likelihood"] == pytest.approx(0.086, abs=0.001)
    assert "cannot test a flat prior" in repr(result)


@pytest.mark.parametrize("centred", [True, False])
def test_stored_log_densities_give_what_the_model_gives(centred):
    fit = bv.fit(hierarchy(GROUPED, centred), seed=1)
    mu, tau = fit["mu"][..., None], fit["tau"][..., None]
    name, loc, scale = ("effects", mu, tau) if centred else ("z", 0, 1)
    effects = fit[name] if centred else mu + tau * fit[name]
    priors = {
        "mu": stats.norm.logpdf(fit["mu"], 0, 10),
        "tau": stats.halfnorm.logpdf(fit["tau"], 0, 5),
        name: stats.norm.logpdf(fit[name], loc, scale),
    }
    groups = {"log_prior": priors, "log_likelihood": {"y": stats.norm.logpdf(GROUPED, effects[..., GROUPS])}}
    pd.testing.assert_frame_equal(
        bv.sensitivity(bv.Fit(fit.draws, groups=groups)).table, bv.sensitivity(fit).table
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # one refit is of an improper posterior
def test_failed_weights_are_replaced_by_refits_and_never_reported():
    @bv.model
    def cancelling():
        """A standard normal, as a prior and a likelihood that are both steep."""
        t = bv.param("t", bv.Normal(0, 1))
        bv.factor("steep prior", -400 * np.maximum(t, 0) ** 2, prior=True)
        bv.factor("steep likelihood", 400 * np.maximum(t, 0) ** 2)

    fit = bv.fit(cancelling(), seed=1)
    result = bv.sensitivity(fit, priors="t")
    assert "sensitivity to the likelihood comes from refits" in repr(result)
    # At the power 2/3 only the half below 0 remains; at 3/2 the posterior is improper.
    grid = np.linspace(-4, 4, 4001)
    p, q = stats.norm.sf(grid), np.maximum(1 - 2 * stats.norm.cdf(grid), 1e-300)
    distance = np.sqrt((p * np.log2(2 * p / (p + q)) + q * np.log2(2 * q / (p + q))).sum() / (p + q).sum())
    assert result.table.loc["t", "likelihood"] == pytest.approx(distance / np.log2(1.5), rel=0.15)
    t = fit["t"]
    groups = {"log_prior": {"t": -(t**2) / 2}, "log_likelihood": {"y": 400 * np.maximum(t, 0) ** 2}}
    assert np.isnan(bv.sensitivity(bv.Fit({"t": t}, groups=groups)).table.loc["t", "likelihood"])


def test_shifts_and_signs_under_models_fits_and_subsets(informative_fit):
    alternatives = {
        "opposed": normal_mean(Y, bv.Normal(-5, 0.3)),
        "wide": bv.fit(normal_mean(Y, bv.Normal(0, 10)), seed=2),
        "half": np.arange(10) < 5,
        "unrelated": linear(Y),
    }
    result = bv.sensitivity(informative_fit, alternatives=alternatives)
    mean, sd = compute_mean_posterior(Y, 0, 0.5)
    others = [
        compute_mean_posterior(Y, -5, 0.3),
        compute_mean_posterior(Y, 0, 10),
        compute_mean_posterior(Y[:5], 0, 0.5),
    ]
    expected = [(other_mean - mean) / sd for other_mean, _ in others] + [np.nan]
    np.testing.assert_allclose(result.shifts.loc["mu"], expected, rtol=0.04, atol=0.1)
    assert list(result.sign_changes.loc["mu"]) == [True, False, False, False]
    assert [result.findings[index].level for index in (1, 4)] == ["warn", "skipped"]
    with ThreadPoolExecutor(1) as executor:
        with_executor = bv.sensitivity(informative_fit, alternatives=alternatives, executor=executor)
    pd.testing.assert_frame_equal(with_executor.shifts, result.shifts)
    assert result.plot().get_xlabel().startswith("shift")
    assert result.plot(kind="power_scaling").get_xlabel().startswith("sensitivity")
    assert "other sign" in result._repr_html_()


def test_automatic_alternatives(informative_fit, table):
    mean, sd = compute_mean_posterior(Y, 0, 0.5)
    expected = [(compute_mean_posterior(Y, 0, width)[0] - mean) / sd for width in (1.5, 0.5 / 3)]
    np.testing.assert_allclose(
        bv.sensitivity(informative_fit, alternatives="auto").shifts.loc["mu"], expected, atol=0.12
    )
    shifts = bv.sensitivity(bv.fit(bv.regression("y ~ z", table), seed=1), alternatives="auto").shifts
    assert list(shifts) == ["wider priors", "narrower priors", "student_t likelihood"]
    assert np.isnan(shifts.loc["sigma", "student_t likelihood"])


def test_widening_one_coefficient_equals_stating_the_wider_prior(table):
    narrow, wide = (bv.regression("y ~ x + z", table, priors={"z": f"Normal(0, {sd})"}) for sd in (1, 3))
    assert narrow.metadata.scalable_priors == ["Intercept", "x", "z", "sigma"]
    draws = {name: np.full((1, *parameter.shape), 0.7) for name, parameter in narrow.parameters.items()}
    widened, stated = (
        evaluate_log_priors(model, draws) for model in (narrow.with_prior_width(3, ["z"]), wide)
    )
    np.testing.assert_allclose(list(widened.values()), list(stated.values()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": "nu"}, "`names` names 'nu'"),
        ({"priors": []}, "`priors` is empty"),
        ({"alternatives": "all"}, 'must be "auto" or a dict'),
        ({"alternatives": {"a": normal_mean}}, "bound to its data"),
        ({"alternatives": {"a": np.ones(3, bool)}}, "one value for each row"),
    ],
)
def test_bad_options_are_named(informative_fit, options, message):
    with pytest.raises(bv.OptionError, match=message):
        bv.sensitivity(informative_fit, **options)


def test_draws_alone_cannot_be_power_scaled_but_can_be_compared_with_alternatives(informative_fit):
    draws_only = bv.Fit({"mu": informative_fit["mu"]})
    with pytest.raises(bv.ModelError, match="log prior"):
        bv.sensitivity(draws_only)
    assert bv.sensitivity(draws_only, alternatives={"same": informative_fit}).shifts.loc["mu", "same"] == 0


def simulate_regression(seed):
    """A formula, a table simulated from it, and its family."""
    rng = np.random.default_rng(seed)
    n, family = rng.choice([30, 100, 300]), ["normal", "bernoulli", "poisson", "negative_binomial"][seed % 4]
    data = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(20, 4, n), "g": np.arange(n) % 10})
    grouped = seed % 8 >= 4
    predictor = (
        0.5 + 0.8 * data.x + rng.normal(0, 0.1) * (data.z - 20) + grouped * rng.normal(0, 0.5, 10)[data.g]
    )
    data["y"] = {
        "normal": lambda: predictor + rng.normal(size=n),
        "bernoulli": lambda: (predictor > rng.logistic(size=n)) * 1,
        "poisson": lambda: rng.poisson(np.exp(predictor)),
        "negative_binomial": lambda: rng.poisson(np.exp(predictor) * rng.gamma(2, 1 / 2, n)),
    }[family]()
    return "y ~ x + z" + " + (1 | g)" * grouped, data, family


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
def test_default_priors_almost_never_fail_and_contradicted_ones_are_named():
    def get_finding(seed, **options):
        return bv.sensitivity(
            bv.fit(bv.regression(*simulate_regression(seed), **options), seed=seed)
        ).findings[0]

    levels = pd.Series([get_finding(seed).level for seed in range(200)])
    wrong = [get_finding(seed, priors={"x": "Normal(-1, 0.3)"}) for seed in range(200, 280)]
    named = np.mean(["x" in finding.subject and finding.level != "ok" for finding in wrong])
    print(dict(levels.value_counts()), named, np.mean([finding.level == "fail" for finding in wrong]))
    assert (levels == "fail").mean() < 0.01
    assert named >= 0.9


def test_frequency_weights_equal_repeated_rows():
    counts, keep = np.arange(10) % 4, np.arange(10) < 6
    prior = bv.Normal(0, 0.5)
    repeated = bv.fit(normal_mean(Y.repeat(counts), prior), seed=1)
    weighted = bv.Fit(repeated.draws, model=normal_mean(Y, prior).with_weights({"y": counts}))
    groups = {
        "log_prior": {"mu": stats.norm.logpdf(repeated["mu"], 0, 0.5)},
        "log_likelihood": {"y": stats.norm.logpdf(Y, repeated["mu"][..., None])},
        "weights": {"y": counts},
    }
    for fit in (weighted, bv.Fit(repeated.draws, groups=groups)):
        pd.testing.assert_frame_equal(bv.sensitivity(fit).table, bv.sensitivity(repeated).table)
    mean, sd = compute_mean_posterior(Y.repeat(counts), 0, 0.5)
    expected = (compute_mean_posterior(Y.repeat(counts * keep), 0, 0.5)[0] - mean) / sd
    shifts = bv.sensitivity(weighted, alternatives={"first": keep}, seed=1).shifts
    assert shifts.loc["mu", "first"] == pytest.approx(expected, abs=0.1)  # four Monte Carlo errors
