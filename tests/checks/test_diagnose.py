import re
from dataclasses import replace

import numpy as np
import pytest

import bayesvet as bv
from bayesvet.checks.diagnostics.diagnose import PLOT_KINDS
from bayesvet.fits.record import Run

pytestmark = pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
Z = np.random.default_rng(1).normal(size=(4, 100))


def diagnose_draws(x, **stats):
    return bv.diagnose(bv.Fit({"x": x}, stats))


def test_constant_stuck_and_binary_draws():
    constant = diagnose_draws(np.full((4, 100), 3.0))
    assert not constant.ok and "constant" in constant["rhat"].message
    assert diagnose_draws(np.arange(4.0)[:, None] + 0 * Z)["rhat"].level == "fail"
    assert diagnose_draws((Z > 0.5) * 1.0)["ess"].value == pytest.approx(459.73, abs=0.01)


def test_a_nan_fails_and_is_named():
    diagnosis = diagnose_draws(np.where(Z[0, 5] == Z, np.nan, Z))
    assert not diagnosis.ok and "1 draw of `x`" in diagnosis["non_finite"].message


def test_one_drifting_chain_fails():
    finding = diagnose_draws(np.random.default_rng(1).normal(size=(1, 101)) + np.linspace(0, 3, 101))["rhat"]
    assert finding.level == "fail" and finding.value == pytest.approx(1.45317, abs=1e-5)


def test_chance_among_many_short_chains_is_only_a_warning():
    diagnosis = diagnose_draws(np.random.default_rng(1).normal(size=(16, 60, 2000)))
    assert diagnosis.ok and diagnosis["rhat"].level == "warn" and diagnosis["divergences"].level == "skipped"


def test_few_divergences_fail_only_in_a_cluster():
    x = np.random.default_rng(1).normal(size=(16, 1000))
    assert (
        diagnose_draws(x, diverging=np.arange(x.size).reshape(x.shape) % 3000 == 0)["divergences"].level
        == "warn"
    )
    assert diagnose_draws(x, diverging=x < np.sort(x, axis=None)[6])["divergences"].level == "fail"


def test_a_variable_that_varies_only_in_the_draw_that_splitting_drops_fails_without_a_value():
    finding = diagnose_draws(np.eye(7)[[3]])["rhat"]
    assert finding.level == "fail" and finding.value is None


def test_the_headline_has_no_figures_and_the_subject_is_the_worst_element():
    first, second = (diagnose_draws(np.dstack([Z, Z + shift * np.eye(4)[:, :1]]))["rhat"] for shift in (2, 5))
    assert first.headline == second.headline and first.evidence != second.evidence
    assert first.subject == ("x[1]",)


@pytest.mark.parametrize("options", [{"draws": 10}, {"method": "advi"}, {"method": "laplace"}])
def test_findings_name_no_python_call_on_the_command_line(options):
    @bv.model
    def skewed():
        bv.param("x", bv.Cauchy(0, 1), shape=20)

    fit = bv.fit(skewed(), seed=1, **options)
    fit.run.complete = False
    findings = bv.diagnose(fit).findings
    text = " ".join(replace(finding, interface="command_line").text for finding in findings)
    assert "bv." in " ".join(finding.text for finding in findings)
    assert "--" in text and not re.search(r"bv\.\w+\(|=", text)


def test_summary_shows_small_values_and_no_rhat_for_an_approximation():
    table = bv.summary(bv.Fit({"b": 3.71e-5 + 7.7e-6 * (Z - Z.mean())}, run=Run("advi")))
    assert "0.0000371" in repr(table) and np.isnan(table.loc["b", "rhat"])


def test_the_funnel_is_named_and_plotted():
    @bv.model
    def schools():
        mu, tau = bv.param("mu", bv.Normal(0, 5)), bv.param("tau", bv.HalfCauchy(5))
        theta = bv.param("theta", bv.Normal(mu, tau), shape=8)
        bv.observe("y", bv.Normal(theta, [15, 10, 16, 11, 9, 11, 10, 18]), [28, 8, -3, 7, -1, 1, 18, 12])

    diagnosis = bv.diagnose(bv.fit(schools(), seed=1, recentre=False))
    assert any(
        finding.level == "fail" and "tau" in finding.message and "funnel" in finding.message
        for finding in diagnosis.findings
    )
    for kind in set(PLOT_KINDS) - {"elbo"}:
        assert np.ravel(diagnosis.plot(kind))[0].has_data()
    with pytest.raises(bv.OptionError, match="ADVI"):
        diagnosis.plot("elbo")
    assert np.ravel(bv.diagnose(bv.fit(schools(), method="advi", seed=1)).plot("elbo"))[0].has_data()


def test_separation_with_a_flat_prior_is_named():
    @bv.model
    def separated(x):
        bv.observe("y", bv.Bernoulli(logit=bv.param("x", bv.Flat()) * x), x > 0)

    finding = bv.diagnose(bv.fit(separated(np.array([-3.0, -2, -1, 1, 2, 3])), seed=1, draws=100))["improper"]
    assert finding.level == "fail" and "`x`" in finding.message and "separation" in finding.message


def test_multimodal_chains_are_not_advised_to_run_longer():
    @bv.model
    def bimodal():
        bv.observe("y", bv.Normal(bv.param("t", bv.Normal(0, 5)) ** 2, 0.5), 9.0)

    diagnosis = bv.diagnose(bv.fit(bimodal(), seed=1))
    assert diagnosis["modes"].value == 2 and "will not help" in diagnosis["rhat"].advice
    assert diagnosis["modes"].headline.startswith("Multimodality") and diagnosis["modes"].subject == ("t",)


@pytest.mark.parametrize(
    ("prior", "x", "expected_checks"),
    [
        (bv.Normal(0, 10), np.ones(50), {"identifiability"}),
        (bv.Flat(), np.ones(50), {"improper"}),
        (bv.Normal(0, 1000), np.arange(2000, 2050), set()),
    ],
)
def test_a_ridge_is_distinguished_from_an_uncentred_predictor(prior, x, expected_checks):
    @bv.model
    def line():
        bv.observe("y", bv.Normal(bv.param("a", prior) + bv.param("b", prior) * x, 1), Z[0, :50])

    findings = bv.diagnose(bv.fit(line(), seed=1, draws=200)).findings
    assert {finding.check for finding in findings} & {"identifiability", "improper"} == expected_checks


@pytest.mark.parametrize("noise, expected", [(0, True), (1, False)])
def test_separation_under_a_proper_prior_is_named_and_is_no_conflict(noise, expected):
    x, z, error = np.random.default_rng(0).normal(size=(3, 300))
    table = {"x": x, "z": z, "y": 1 * (x + 0.5 * z + noise * error > 0.4)}
    fit = bv.fit(bv.regression("y ~ x + z", table, "bernoulli"), seed=1, draws=250)
    assert any(finding.check == "separation" for finding in bv.diagnose(fit).findings) == expected
    (finding,) = bv.sensitivity(fit).findings
    assert finding.level != "fail" and ("separation" in finding.message) == expected
