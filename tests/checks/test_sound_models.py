"""Models that are true of their simulated data raise no false alarm, and messages use the user's names."""

import itertools

import numpy as np
import pytest
import sound_models
from scipy.special import expit

import bayesvet as bv
from bayesvet.checks.diagnostics.convergence import ConvergenceDiagnostics
from bayesvet.checks.diagnostics.pathologies import detect_high_correlation
from bayesvet.checks.predictive.loo_pit import LooPit
from bayesvet.checks.predictive.standard_checks import run_standard_checks

pytestmark = pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
GROUP = np.arange(200) % 20


def alarms(findings):
    return [each.message for each in findings if each.level in ("warn", "fail")]


@pytest.mark.parametrize(
    ("family", "groups"), list(zip(sound_models.RESPONSES, itertools.cycle(sound_models.GROUPS)))
)
def test_a_sound_regression_passes_its_diagnosis(family, groups):
    fit = bv.fit(sound_models.simulate_regression(family, groups, 150), seed=1)
    assert not alarms(bv.diagnose(fit).findings)


@bv.model
def abilities(rng):
    y = rng.random((60, 5)) < expit(rng.normal(size=(60, 1)))
    y[0] = True
    ability, ease = bv.param("t", bv.Normal(0, 1), shape=60), bv.param("b", bv.Normal(0, 2), shape=5)
    bv.observe("y", bv.Bernoulli(logit=ability[:, None] + ease), y)


@bv.model
def hyperparameters_in_a_vector(rng):
    theta = bv.param("theta", bv.Normal(0, 1), shape=3)
    effects = bv.param("u", bv.Normal(theta[0], np.exp(theta[1])), shape=20)
    x = rng.normal(size=200)
    y = rng.random(200) < expit(rng.normal(size=20)[GROUP] + x)
    bv.observe("y", bv.Bernoulli(logit=effects[GROUP] + theta[2] * x), y)


@bv.model
def two_outcomes(rng):
    bv.observe("y", bv.Bernoulli(logit=bv.param("a", bv.Normal(0, 2))), rng.random(100) < 0.5)
    bv.observe("z", bv.StudentT(bv.param("nu", bv.Gamma(shape=4, rate=0.2)), 0, 1), rng.standard_t(20, 100))


@pytest.mark.parametrize("model", [abilities, hyperparameters_in_a_vector, two_outcomes])
def test_a_sound_model_function_passes_its_diagnosis(model):
    assert not alarms(bv.diagnose(bv.fit(model(np.random.default_rng(0)), seed=1)).findings)


def test_separation_is_still_found_beside_group_effects():
    rng = np.random.default_rng(0)
    treated = np.arange(200) < 30
    table = {"y": 1 * (treated | (rng.random(200) < 0.5)), "treated": 1 * treated, "g": GROUP}
    fit = bv.fit(bv.regression("y ~ treated + (1 | g)", table, "bernoulli"), seed=1, draws=100)
    assert "no limit on `treated`." in bv.diagnose(fit)["separation"].message


def test_elements_tied_by_a_constraint_are_no_ridge():
    @bv.model
    def tied():
        bv.param("w", bv.Dirichlet([2, 2]))
        bv.param("k", bv.SumToZero(1), shape=2)

    assert detect_high_correlation(ConvergenceDiagnostics(bv.fit(tied(), seed=1, draws=50))) is None


def test_an_intercept_and_its_group_effects_are_no_ridge():
    rng = np.random.default_rng(0)
    table = {"y": rng.normal(rng.normal(size=20)[GROUP], 0.01), "g": GROUP}
    assert (
        detect_high_correlation(
            ConvergenceDiagnostics(bv.fit(bv.regression("y ~ (1 | g)", table), seed=1, draws=50))
        )
        is None
    )


def test_a_curved_ridge_is_still_found():
    @bv.model
    def product():
        bv.observe(
            "y", bv.Normal(bv.param("a", bv.LogNormal(0, 1)) * bv.param("b", bv.LogNormal(0, 1)), 0.02), 2.0
        )

    assert (
        "`a`" in detect_high_correlation(ConvergenceDiagnostics(bv.fit(product(), seed=1, draws=100))).message
    )


def test_messages_name_a_correlation_as_the_user_does():
    rng = np.random.default_rng(0)
    x, effects = rng.normal(size=200), rng.normal(size=20)[GROUP]
    table = {"y": rng.normal(effects * (1 - x), 0.5), "x": x, "g": GROUP}
    fit = bv.fit(bv.regression("y ~ x + (x | g)", table, priors={"cor": "LKJ(8)"}), seed=1, draws=60)
    name = "cor(Intercept,x|g)"
    fit.stats["diverging"] = fit[name] < np.quantile(fit[name], 0.05)
    fit.stats["energy"] = fit[name]
    diagnosis, sensitivity = bv.diagnose(fit), bv.sensitivity(fit, priors=name)
    text = f"{diagnosis} {sensitivity} {list(sensitivity.by_prior)}"
    assert not any(word in text for word in ("cholesky", "funnel", "highly correlated"))
    assert name in diagnosis["divergences"].message and "LKJ" in diagnosis["divergences"].advice
    assert f"prior of `{name}`" in sensitivity.findings[0].message


@pytest.mark.parametrize(("zero_fraction", "levels"), [(0, []), (0.3, ["fail"])])
def test_rounding_is_not_reported_as_zero_inflation(zero_fraction, levels):
    rng = np.random.default_rng(0)
    y = rng.normal(0, 5, 300).round() * (rng.random(300) >= zero_fraction)
    checks = run_standard_checks(bv.fit(bv.regression("y ~ 1", {"y": y}), seed=1), seed=1)
    findings = [finding for check in checks for finding in check.findings]
    assert [finding.level for finding in findings if finding.check == "ppc.zeros"] == levels


def test_a_misfit_with_the_right_coverage_is_not_called_too_narrow():
    even = (np.arange(1000) + 0.5) / 1000
    pit = np.interp(even, [0, 0.25, 0.45, 0.5, 1], [0, 0.25, 0.3, 0.5, 1])
    assert "wrong shape" in LooPit("y", pit, np.zeros(1000), 0.7).findings[0].message


def test_sbc_ranks_the_correlation_itself():
    labels = list(
        bv.sbc(sound_models.simulate_regression("normal", "slopes", 30), simulations=20, seed=1).ranks
    )
    assert "cor(Intercept,x|g)" in labels and not any("cholesky" in label for label in labels)


@pytest.mark.parametrize(
    ("family", "y", "words"),
    [
        ("categorical", ["a", "b", "c", "c"], "proportion of level a of `y` is 0.25"),
        ("bernoulli", ["no", "yes", "yes", "yes"], "proportion of level yes of `y` is 0.75"),
        ("ordinal", [1, 2, 3, 3], "mean of `y` is 2.25"),
    ],
)
def test_categories_are_not_described_by_their_codes(family, y, words):
    fit = bv.fit(bv.regression("y ~ 1", {"y": y * 5}, family), seed=1, draws=100)
    assert words in run_standard_checks(fit, seed=1)[0].findings[0].message
