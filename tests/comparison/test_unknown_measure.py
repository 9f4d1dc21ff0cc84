"""Fits with only stored log likelihoods and observed values, on simulated data. The likelihoods are SciPy's."""

import numpy as np
import pytest
from scipy import stats

import bayesvet as bv

RNG = np.random.default_rng(0)
COUNTS = RNG.negative_binomial(2, 0.2, 300).astype(float)
AMOUNTS = RNG.gamma(2, 1, 300)
SPIKED = AMOUNTS * (RNG.random(300) > 0.4)


def build_stored_fit(y, log_likelihood, **groups):
    noise = np.random.default_rng(1).normal(0, 0.01, (4, 200, 1))
    groups |= {"log_likelihood": {"log_lik": log_likelihood + noise}, "observed_data": {"y": y}}
    return bv.Fit({"mu": noise[..., 0]}, groups=groups)


def compare_stored(y, **log_likelihoods):
    return bv.compare({name: build_stored_fit(y, values) for name, values in log_likelihoods.items()})


def score_normal(y):
    return stats.norm.logpdf(y, y.mean(), y.std())


def score_hurdle(y, shape):
    positive = y[y > 0]
    log_density = stats.gamma.logpdf(y, shape, scale=positive.mean() / shape)
    return np.where(y > 0, np.log(0.6) + log_density, np.log(0.4))


@pytest.mark.parametrize("sign", [1, -1])  # a spike at the minimum, or at the maximum
@pytest.mark.parametrize("unit", [0.001, 0.1, 10, 1000])
def test_a_density_is_not_ranked_against_a_point_mass(unit, sign):
    y = SPIKED * unit
    result = compare_stored(sign * y, hurdle=score_hurdle(y, 2), normal=score_normal(y))
    assert result.winner is None and result.table["elpd_diff"].isna().all()
    assert "`normal` appears to be a density" in result.verdict
    assert "--replicates" in result.findings[0].remedies[0].render("command_line")


@pytest.mark.parametrize("unit", [0.001, 1, 1000])
def test_two_point_masses_get_a_qualified_winner(unit):
    y = SPIKED * unit
    result = compare_stored(y, true=score_hurdle(y, 2), narrow=score_hurdle(y, 12))
    assert result.winner == "true" and result.findings[0].level == "warn"
    assert f"unchecked: {np.mean(y == 0):.0%} of the data equal 0" in result.verdict


def test_counts_get_a_qualified_winner():
    scores = {"poisson": stats.poisson.logpmf(COUNTS, 8), "true": stats.nbinom.logpmf(COUNTS, 2, 0.2)}
    result = compare_stored(COUNTS, **scores)
    assert result.winner == "true" and "unchecked: the data are whole numbers" in result.verdict


def test_a_density_above_one_is_not_ranked_against_counts():
    narrow = np.where(COUNTS == 0, 2.0, score_normal(COUNTS))
    result = compare_stored(COUNTS, narrow=narrow, true=stats.nbinom.logpmf(COUNTS, 2, 0.2))
    assert result.winner is None and "`narrow` exceeds 0" in result.verdict


@pytest.mark.parametrize("y", [AMOUNTS, AMOUNTS.round(1) + 0.05, AMOUNTS / 1000])
def test_continuous_data_get_an_unqualified_winner(y):
    result = compare_stored(y, true=stats.gamma.logpdf(y, 2, scale=y.mean() / 2), normal=score_normal(y))
    assert result.winner == "true" and result.findings[0].level == "ok" and "assumes" not in result.verdict


def test_plain_arrays_get_an_unqualified_winner():
    fits = {"true": stats.nbinom.logpmf(COUNTS, 2, 0.2), "poisson": stats.poisson.logpmf(COUNTS, 8)}
    result = bv.compare({k: build_stored_fit(COUNTS, x).groups["log_likelihood"] for k, x in fits.items()})
    assert result.winner == "true" and "assumes" not in result.verdict


def test_rows_that_a_stored_mask_holds_out_are_not_scored():
    mask, log_likelihood = np.arange(300) >= 100, score_normal(AMOUNTS)
    result = bv.loo(build_stored_fit(AMOUNTS, log_likelihood, masks={"y": 1.0 * mask}))
    assert result.elpd == pytest.approx(log_likelihood[mask].sum(), abs=0.2)
