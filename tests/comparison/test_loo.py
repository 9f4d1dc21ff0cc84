import json
import subprocess
import sys

import numpy as np
import pandas as pd
import posteriors
import pytest
from exact_normal import (
    build_grouped_covariance,
    build_linear_covariance,
    compute_fold_scores,
    compute_held_out_log_density,
    grouped,
    linear,
    simulate_line,
)
from scipy import stats

import bayesvet as bv
from bayesvet.comparison.cross_validation.holdout import Holdout
from bayesvet.comparison.cross_validation.loo import estimate_loo
from bayesvet.comparison.scoring.likelihood import Likelihood
from bayesvet.inference.refit import refit_model

L = stats.norm.logpdf(np.linspace(-1.5, 1.5, 8), np.random.default_rng(2).normal(0, 0.3, size=(4, 250, 1)))
OUTLIERS = [(9, 14), (0, 9)]


def stored_fit(**log_likelihood):
    return bv.Fit({"mu": np.zeros((4, 250))}, groups={"log_likelihood": log_likelihood})


@pytest.fixture(scope="module")
def outlier_data():
    y, X = simulate_line(outliers=OUTLIERS)
    return bv.fit(linear(y, X), seed=1), compute_held_out_log_density(y, build_linear_covariance(X))


def test_arrays_match_r_loo():
    result = bv.loo(L, r_eff=1)
    assert (result.elpd, result.se, result.p) == pytest.approx((-11.9863, 1.4012, 0.7502), abs=1e-4)
    assert result.reliable and bv.waic(L).elpd == pytest.approx(-11.9829, abs=1e-4)


def test_waic_matches_definition():
    likelihoods = [[0.30, 0.40, 0.20, 0.50], [0.10, 0.15, 0.05, 0.20], [0.60, 0.55, 0.65, 0.50]]
    result = bv.waic(np.log(likelihoods).T[None])
    assert (result.lppd, result.p, result.deviance) == pytest.approx((-3.68265, 0.53065, 8.42660), abs=1e-5)


def test_constant_likelihood_is_reliable():
    values = L.copy()
    values[..., 0] = np.log(0.5)
    result = bv.loo(values, r_eff=1)
    assert (result.pointwise[0], result.elpd) == pytest.approx((-0.693147, -10.4802), abs=1e-4)
    assert np.isnan(result.pareto_k[0]) and result.reliable


@pytest.mark.parametrize("score", [bv.loo, bv.waic])
@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_non_finite_values_are_named(score, value):
    values = L.copy()
    values[0, 0, 2] = value
    with pytest.raises(bv.DataError, match=f"observation 2 is {value} in 1 draw"):
        score(values)


def test_short_tails_long_tails_and_underflow():
    with pytest.warns(bv.BayesvetWarning, match="20 draws are too few"):
        assert bv.loo(L[:2, :10], r_eff=1).elpd == pytest.approx(-12.0217, abs=1e-4)
    assert bv.loo(L, r_eff=0.001).elpd == pytest.approx(-11.9886, abs=1e-4)
    shifted = L - 1000 * (np.arange(8) == 0)
    assert bv.loo(shifted, r_eff=1).elpd == pytest.approx(-1011.9863, abs=1e-4)
    assert bv.loo(shifted).pareto_k == pytest.approx(bv.loo(L).pareto_k)


def test_multiple_variables_are_concatenated_and_reported():
    fit = stored_fit(y=L[..., :5], z=L[..., 5:])
    result = bv.loo(fit, r_eff=1)
    assert result.elpd == pytest.approx(-11.9863, abs=1e-4) and "joins `y` (5 rows) and `z`" in repr(result)
    assert bv.loo(fit, r_eff=1, variables="z").pointwise == pytest.approx(result.pointwise[5:])
    assert result.labels[5] == "z[0]"
    with pytest.raises(bv.OptionError, match="y, z"):
        bv.loo(fit, variables="w")


def test_observations_keep_their_shape():
    result = bv.loo(L.reshape(4, 250, 2, 4), r_eff=1)
    assert result.pointwise.shape == result.pareto_k.shape == (2, 4)
    assert result.elpd == pytest.approx(-11.9863, abs=1e-4) and len(result.to_frame()) == 8


@pytest.mark.parametrize("source", [L[0], "fit.nc", bv.Fit({"mu": L}), {}])
def test_invalid_source_is_rejected(source):
    with pytest.raises(bv.BayesvetError):
        bv.loo(source)


def test_unmixed_chains_are_unreliable():
    with pytest.warns(bv.BayesvetWarning, match="not mixed"):
        assert not bv.loo(L + np.array([0, 0, 0, 1.0])[:, None, None]).reliable


def test_outliers_are_repaired(outlier_data):
    fit, exact = outlier_data
    with pytest.warns(bv.BayesvetWarning):
        plain, approximate = bv.loo(fit, repair=False), bv.waic(fit)
    assert not plain.reliable and not approximate.reliable and plain.pointwise[0] > exact[0] + 3
    result = bv.loo(fit)
    assert result.reliable and result.method[0] != "psis" and bv.loo(fit) is result
    assert result.pointwise == pytest.approx(exact, abs=0.3)  # three times the error that a repair aims for


def test_refits_are_exact_where_the_plain_mean_is_not(outlier_data, monkeypatch):
    monkeypatch.setattr(
        "bayesvet.comparison.cross_validation.loo_repair.LooRepair.match_moments",
        lambda self, rows, can_refit: rows,
    )
    fit, exact = outlier_data
    result = bv.loo(fit, seed=5)
    assert result.method[0] == "refit" and result.pointwise[0] == pytest.approx(exact[0], abs=0.3)
    with pytest.warns(bv.BayesvetWarning, match="max_refits"):
        assert bv.loo(fit, max_refits=0).unreliable[0]


def simulate_wide_design(rows, columns):
    rng = np.random.default_rng(3)
    X = rng.normal(size=(rows, columns))
    y = X @ rng.normal(size=columns) + rng.normal(size=rows)
    return bv.fit(linear(y, X), seed=1), y, build_linear_covariance(X)


def test_moment_matching_is_not_optimistic_in_many_dimensions():
    fit, y, covariance = simulate_wide_design(60, 45)
    result = bv.loo(fit)
    errors = (result.pointwise - compute_held_out_log_density(y, covariance))[result.method != "psis"]
    assert result.reliable and "moment matching" in result.method
    assert abs(errors.mean()) < 0.05  # matching and estimating with the same draws gives 0.13


def test_rows_over_refit_budget_use_kfold(monkeypatch):
    """Against the exact densities given those very folds, and their spread over other assignments."""
    fit, y, covariance = simulate_wide_design(90, 55)
    folds, score_fold, draw_errors = np.arange(90), Holdout.score_fold, []

    def record_fold(self, rows, *others):
        folds[rows] = rows[0]
        densities = score_fold(self, rows, *others)
        draw_errors.extend(densities.mcse)
        return densities

    monkeypatch.setattr(Holdout, "score_fold", record_fold)
    result = bv.loo(fit, max_refits=8)
    in_folds = result.method == "k-fold"
    assert result.reliable and result.refits == 8 == len(set(folds[in_folds]))
    errors = (result.pointwise - compute_held_out_log_density(y, covariance, folds))[in_folds]
    assert abs(errors.sum()) < 4 * np.linalg.norm(draw_errors) < result.se
    rng, totals = np.random.default_rng(0), []
    for _ in range(40):
        folds[in_folds] = rng.permutation(folds[in_folds])
        totals.append(compute_fold_scores(y, covariance, folds)[in_folds].sum())
    assert 0.5 < np.linalg.norm(result.mcse) / np.std(totals) < 2


def test_effects_of_single_rows_are_integrated_out():
    group = np.r_[np.arange(12), 12, 12, 12]
    y = np.random.default_rng(1).normal(0, 2, 13)[group]
    result = bv.loo(bv.fit(grouped(y, group, 2.0, 0.05), seed=1))
    assert list(result.method) == ["integration"] * 12 + ["psis"] * 3
    assert result.pointwise == pytest.approx(
        compute_held_out_log_density(y, build_grouped_covariance(group, 2.0, 0.05)), abs=0.06
    )


def test_positive_effects_in_a_matrix_are_integrated_out():
    @bv.model
    def counts(y):
        rate = bv.param("rate", bv.Gamma(shape=2, rate=0.1), shape=y.shape[::-1])
        bv.observe("y", bv.Poisson(mean=rate.T), y)

    y = np.array([[0, 3, 17], [25, 60, 140]])
    result = bv.loo(bv.fit(counts(y), seed=1))
    assert result.pointwise == pytest.approx(stats.nbinom.logpmf(y, 2, 0.1 / 1.1), abs=1e-3)


@pytest.mark.parametrize("outliers", [(), [(9, 14)]])
def test_a_tempered_fit_predicts_from_its_tempered_posterior(outliers):
    y, X = simulate_line(outliers=outliers)
    exact = []
    for i in range(len(y)):
        is_training = np.delete(X, i, 0)
        covariance = np.linalg.inv(np.eye(2) / 9 + 0.4 * is_training.T @ is_training)
        mean = covariance @ (0.4 * is_training.T @ np.delete(y, i))
        exact.append(stats.norm.logpdf(y[i], X[i] @ mean, np.sqrt(1 + X[i] @ covariance @ X[i])))
    assert bv.loo(bv.fit(linear(y, X), temper=0.4, seed=1)).pointwise == pytest.approx(exact, abs=0.3)


def test_stored_tempered_fit_retains_likelihood_power():
    y, X = simulate_line()
    fit = bv.fit(linear(y, X), temper=0.4, seed=1)
    groups = {"log_likelihood": {"y": stats.norm.logpdf(y, fit["beta"] @ X.T)}}
    assert bv.loo(bv.Fit(fit.draws, groups=groups, temper=fit.temper)).elpd == pytest.approx(bv.loo(fit).elpd)


def test_an_approximation_is_corrected_by_its_weights():
    y, X = simulate_line()
    covariance = np.linalg.inv(np.eye(2) / 9 + X.T @ X)
    posterior = stats.multivariate_normal(covariance @ X.T @ y, covariance)
    wide = stats.multivariate_normal(posterior.mean + 0.1, 3 * covariance)
    beta = wide.rvs(8000, random_state=1)
    weights = {"log_weight": (posterior.logpdf(beta) - wide.logpdf(beta))[None]}
    fit, exact = (
        bv.Fit({"beta": beta[None]}, weights, linear(y, X)),
        compute_held_out_log_density(y, build_linear_covariance(X)).sum(),
    )
    assert bv.loo(fit).elpd == pytest.approx(exact, abs=0.15)
    assert bv.loo(fit).p == pytest.approx(bv.loo(bv.fit(fit.model, seed=1)).p, abs=0.15)


def test_a_likelihood_factor_is_not_scored():
    @bv.model
    def with_factor(y, prior):
        mu = bv.param("mu", bv.Normal(0, 3))
        bv.factor("extra", -(mu**2), prior=prior)
        bv.observe("y", bv.Normal(mu, 1), y)

    y = np.linspace(-1, 1, 20)
    with pytest.warns(bv.BayesvetWarning, match="`extra`"):
        assert not bv.loo(bv.fit(with_factor(y, False), seed=1)).reliable
    assert bv.loo(bv.fit(with_factor(y, True), seed=1)).reliable


def test_eight_schools(reference_directory):
    fit = bv.fit(posteriors.load_posterior(reference_directory, "eight_schools").model(), seed=1)
    assert bv.loo(fit).elpd == pytest.approx(-30.742, abs=0.15)


def test_poisson_absences(reference_directory):
    @bv.model
    def absences(days, X):
        alpha, beta = bv.param("alpha", bv.Normal(0, 5)), bv.param("beta", bv.Normal(0, 1), shape=X.shape[1])
        bv.observe("days", bv.Poisson(log_mean=alpha + X @ beta), days)

    data = json.loads((reference_directory / "posteriors" / "absences.json").read_text())["data"]
    result = bv.loo(bv.fit(absences(np.array(data["days"]), np.array(data["X"])), seed=1))
    assert result.reliable and result.elpd == pytest.approx(-1195.6, abs=1)


def test_one_effect_a_row_does_not_beat_the_negative_binomial(reference_directory):
    table, formula = pd.read_csv(reference_directory / "quine.csv"), "Days ~ Eth*Age + Sex + Lrn"
    table["pupil"] = range(len(table))
    models = {
        "poisson": bv.regression(f"{formula} + (1 | pupil)", table, "poisson"),
        "negative_binomial": bv.regression(formula, table, "negative_binomial"),
    }
    result = bv.compare({name: bv.fit(model, seed=1) for name, model in models.items()}).table
    assert result["reliable"].all() and -9 < result.loc["poisson", "elpd_diff"] < -5


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="measures memory with the resource module")
def test_a_million_rows_need_under_two_gigabytes():
    script = """
import resource, numpy as np, bayesvet as bv
@bv.model
def line(y, x):
    beta = bv.param("beta", bv.Normal(0, 3), shape=2)
    bv.observe("y", bv.Normal(beta[0] + beta[1] * x, 1), y)
rng = np.random.default_rng(1)
x, y = rng.normal(size=(2, 10**6))
centre = np.polyfit(x, y, 1)[::-1]
fit = bv.Fit({"beta": centre + rng.normal(0, 1e-3, (4, 1000, 2))}, model=line(y, x))
print(bv.loo(fit).p, bv.waic(fit).p, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    p_loo, p_waic, peak = map(float, output.split())
    print(output)
    assert (p_loo, p_waic) == pytest.approx((2, 2), abs=0.15)
    assert peak * (1 if sys.platform == "darwin" else 1024) < 2e9


def test_the_default_budget_counts_every_run_of_the_sampler(monkeypatch):
    @bv.model
    def groups(y):
        effect = bv.param("effect", bv.Normal(0, 3), shape=len(y) // 2)
        bv.observe("y", bv.Normal(effect[np.arange(len(y)) // 2], 1), y)

    rng = np.random.default_rng(0)
    y = np.repeat(rng.normal(0, 3, 200), 2) + rng.normal(size=400)
    fit, runs = bv.fit(groups(y), seed=1, draws=250), []
    monkeypatch.setattr("bayesvet.comparison.cross_validation.loo_repair.compute_refit_budget", lambda fit: 3)
    monkeypatch.setattr(
        "bayesvet.comparison.cross_validation.holdout.refit_model",
        lambda *arguments, **options: runs.append(1) or refit_model(*arguments, **options),
    )
    result = estimate_loo(Likelihood.from_input(fit, None))
    assert result.refits == 3 and len(runs) <= 6
    assert estimate_loo(Likelihood.from_input(fit, None), seed=1) is result


def test_rows_are_repaired_whatever_the_length_of_a_saved_centring():
    y, X = simulate_line(outliers=OUTLIERS)

    @bv.model
    def hierarchical():
        beta = bv.param("beta", bv.Normal(0, bv.param("s", bv.LogNormal(1, 0.2))), shape=X.shape[1])
        bv.observe("y", bv.Normal(X @ beta, 1), y)

    fit = bv.fit(hierarchical(), seed=1)
    expected = bv.loo(fit, seed=1)
    fit.state.centring = np.zeros(1)
    result = bv.loo(fit, seed=2)
    assert result.reliable and (result.method != "psis").any()
    np.testing.assert_allclose(result.pointwise, expected.pointwise, atol=0.3)
