"""LOO-PIT, prior predictive checks and simulation-based calibration."""

import copy

import numpy as np
import posteriors
import pytest
from scipy import stats

import bayesvet as bv


@bv.model
def location(y, scale=1.0, prior=1.0):
    bv.observe("y", bv.Normal(bv.param("mu", bv.Normal(0, prior)), scale), y)


@bv.model
def counts(y, x, prior=0.5):
    b = bv.param("b", bv.Normal(0, prior), shape=2)
    bv.observe("y", bv.Poisson(log_mean=b[0] + b[1] * x), y)


def build_exact_fit(y, temper=1.0):
    precision = 1 + temper * len(y)
    mu = np.random.default_rng(0).normal(temper * y.sum() / precision, precision**-0.5, (4, 5000))
    return bv.Fit({"mu": mu}, model=copy.replace(location(y), temper=temper))


@pytest.mark.parametrize("temper", [1.0, 0.3])
def test_loo_pit_equals_the_closed_form(temper):
    y = np.array([-1.2, 0.3, 0.8, 1.9, -0.1, 1.1])
    precision = 1 + temper * (len(y) - 1)
    exact = stats.norm.cdf(y, temper * (y.sum() - y) / precision, np.sqrt(1 + 1 / precision))
    pit = bv.loo_pit(build_exact_fit(y, temper), draws=20_000, seed=1).pit
    np.testing.assert_allclose(pit, exact, atol=0.015)  # 4 standard errors of a proportion of 20,000


def test_loo_pit_of_counts_is_randomised_and_uniform():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    result = bv.loo_pit(bv.fit(counts(rng.poisson(np.exp(x / 2 - 1)), x), seed=1), seed=1)
    assert stats.kstest(result.pit, "uniform").pvalue > 0.01
    assert result.findings[0].level == "ok"


@pytest.mark.parametrize(("sd", "word"), [(2, "narrow"), (0.5, "wide")])
def test_loo_pit_names_the_direction(sd, word):
    (finding,) = bv.loo_pit(build_exact_fit(np.random.default_rng(0).normal(0, sd, 200)), seed=1).findings
    assert finding.level == "fail" and f"too {word}" in finding.message


def test_the_pit_of_a_missing_observation_is_missing():
    rng = np.random.default_rng(0)
    y, mu = rng.normal(size=8), rng.normal(0, 0.1, (4, 250, 1))
    y[2] = np.nan
    result = bv.loo_pit(
        y, replicates=rng.normal(mu, size=(4, 250, 8)), log_likelihood=stats.norm.logpdf(y, mu)
    )
    assert np.flatnonzero(np.isnan(result.pit)).tolist() == [2]
    assert "position 2" in repr(result)


def test_loo_pit_gives_no_verdict_when_every_row_has_its_own_parameter():
    @bv.model
    def saturated(y):
        bv.observe("y", bv.Normal(bv.param("mu", bv.Normal(0, 10), shape=len(y)), 1), y)

    rng = np.random.default_rng(0)
    y = rng.normal(0, 10, 50)
    fit = bv.Fit({"mu": rng.normal(y * 100 / 101, (100 / 101) ** 0.5, (4, 1000, 50))}, model=saturated(y))
    assert bv.loo_pit(fit, seed=1).findings[0].level == "skipped"


def get_levels(result):
    return {finding.check: finding.level for finding in result.findings}


def test_prior_check_equals_the_closed_form():
    y = np.random.default_rng(0).normal(1, 1, 25)
    result = bv.prior_check(location(y), seed=1)
    assert result.checks["y"]["mean"].p_value == pytest.approx(
        stats.norm.sf(y.mean(), 0, 1.04**0.5), abs=0.025
    )
    assert set(get_levels(result).values()) == {"ok"} and "mean of y" in repr(result)


def test_prior_check_finds_conflict_and_excessive_width():
    rng = np.random.default_rng(0)
    assert get_levels(bv.prior_check(location(rng.normal(50, 1, 25)), seed=1))["prior.conflict"] == "fail"
    vague = counts(rng.poisson(3, 40), rng.normal(size=40), prior=100)
    assert get_levels(bv.prior_check(vague, seed=1))["prior.width"] == "warn"


def test_sbc_fails_for_a_wrong_density():
    y = np.zeros(10)
    result = bv.sbc(location(y, scale=0.3), simulator=location(y), simulations=40, seed=1)
    assert not result.ok and result.table.inside_50["mu"] < 0.35


def test_sbc_passes_for_the_right_density():
    result = bv.sbc(location(np.zeros(10)), simulations=40, seed=1)
    assert result.ok and list(result.ranks) == ["mu", "log likelihood"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["location", "counts", "schools"])
def test_sbc_passes_for_nuts(name):
    model = {
        "location": lambda: location(np.zeros(10)),
        "counts": lambda: counts(np.zeros(30), np.linspace(-1, 1, 30)),
        "schools": lambda: posteriors.eight_schools(np.zeros(8), np.linspace(9, 18, 8)),
    }[name]()
    assert bv.sbc(model, simulations=1000, seed=1, progress=False).ok
