"""Probabilities against densities, on simulated data. The reference is the normal predictive CDF from SciPy."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from scipy import integrate, stats

import bayesvet as bv
from bayesvet.comparison.cross_validation.loo_repair import LooRepair

COUNTS = np.random.default_rng(0).poisson(1.0, 30).astype(float)
PRIOR_SD = 3.0


@bv.model
def sample(y, family, value=None, log_jacobian=None):
    distribution = family(bv.param("mu", bv.Normal(0, PRIOR_SD)))
    if value is None:
        bv.observe("y", distribution, y)
    else:
        bv.observe("y", distribution, value, original=y, log_jacobian=log_jacobian)


def fit_sample(y, family, **options):
    return bv.fit(sample(y, family, **options), seed=1)


def fit_normal(y, sd=1.0, **options):
    return fit_sample(y, lambda mu: bv.Normal(mu, sd), **options)


def fit_poisson(y):
    return fit_sample(y, lambda mu: bv.Poisson(log_mean=mu))


def build_predictive(y, is_training, sd=1.0):
    """Return the predictive distribution of each row given the rows `is_training[row]`."""
    variance = 1 / (PRIOR_SD**-2 + is_training.sum(axis=1) / sd**2)
    return stats.norm(variance * (is_training @ y) / sd**2, np.sqrt(variance + sd**2))


def build_loo_predictive(y, sd=1.0):
    return build_predictive(y, ~np.eye(len(y), dtype=bool), sd)


def compute_log_mass(predictive, low, high):
    return np.log(predictive.sf(low) - predictive.sf(high))


def compute_count_bounds(y):
    return np.where(y == 0, -np.inf, y - 0.5), y + 0.5


def get_scores(rival, fit, **options):
    return bv.compare({"rival": rival, "model": fit}, **options).estimates["model"]


@pytest.fixture(scope="module")
def poisson():
    return fit_poisson(COUNTS)


@pytest.fixture(scope="module")
def normal():
    return fit_normal(COUNTS)


@pytest.mark.parametrize("criterion", ["loo", "waic"])
def test_counts_are_scored_by_their_intervals(poisson, normal, criterion):
    expected = compute_log_mass(build_loo_predictive(COUNTS), *compute_count_bounds(COUNTS))
    assert get_scores(poisson, normal, criterion=criterion).pointwise == pytest.approx(expected, abs=0.03)
    assert get_scores(normal, poisson) is bv.loo(poisson)
    assert bv.loo(normal).pointwise == pytest.approx(build_loo_predictive(COUNTS).logpdf(COUNTS), abs=0.03)


def test_results_are_recomputed_on_the_common_measure(poisson, normal):
    low, high = compute_count_bounds(COUNTS)
    folds = get_scores(bv.kfold(poisson, 3), bv.kfold(normal, 3))
    predictive = build_predictive(COUNTS, folds.folds[:, None] != folds.folds)
    assert folds.pointwise == pytest.approx(compute_log_mass(predictive, low, high), abs=0.1)
    future = get_scores(bv.leave_future_out(poisson, 10), bv.leave_future_out(normal, 10))
    predictive = build_predictive(COUNTS, np.tri(30, k=-1))
    assert future.pointwise == pytest.approx(compute_log_mass(predictive, low, high)[10:], abs=0.1)
    report = bv.vet({"poisson": poisson, "normal": normal}, seed=1)
    assert report.comparison.estimates["normal"].elpd == pytest.approx(get_scores(poisson, normal).elpd)
    reused = get_scores(normal, get_scores(poisson, normal))
    assert reused.elpd == pytest.approx(bv.loo(normal).elpd)
    unpickled = bv.loo(pickle.loads(pickle.dumps(normal)))
    assert get_scores(poisson, unpickled).elpd == pytest.approx(get_scores(poisson, normal).elpd)
    detached = pickle.loads(pickle.dumps(bv.loo(normal)))
    assert "without its model" in bv.compare({"poisson": poisson, "normal": detached}).verdict


@pytest.mark.parametrize("method", ["moment matching", "refit"])
def test_repairs_reweight_by_the_density_and_score_the_interval(method, monkeypatch):
    if method == "refit":
        monkeypatch.setattr(LooRepair, "match_moments", lambda self, rows, can_refit: rows)
    y = np.r_[12.0, COUNTS[:11]]
    result = get_scores(fit_poisson(y), fit_normal(y, 0.8))
    expected = compute_log_mass(build_loo_predictive(y, 0.8), *compute_count_bounds(y))
    assert (
        result.reliable and result.method[0] != "psis" and (method != "refit" or result.method[0] == method)
    )
    assert result.pointwise == pytest.approx(
        expected, abs=0.3
    )  # three times the error that a repair aims for


def test_own_effects_are_integrated_over_the_interval(poisson):
    @bv.model
    def latent(y):
        bv.observe("y", bv.Normal(bv.param("effect", bv.Normal(1, 2), shape=len(y)), 0.3), y)

    result = get_scores(poisson, bv.fit(latent(COUNTS), seed=1))
    expected = compute_log_mass(stats.norm(1, np.hypot(2, 0.3)), *compute_count_bounds(COUNTS))
    assert set(result.method) == {"integration"} and result.pointwise == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("response", "function"), [("log1p(y)", np.log1p), ("I(1 / (y + 0.2))", lambda y: 1 / (y + 0.2))]
)
def test_intervals_pass_through_the_formula(poisson, response, function):
    fit = bv.fit(bv.regression(f"{response} ~ 1", {"y": COUNTS}), seed=1)
    draws = stats.norm(fit["Intercept"].reshape(-1, 1), fit["sigma"].reshape(-1, 1))
    is_increasing = function(1.0) > function(0.0)
    cdf = draws.cdf if is_increasing else draws.sf
    masses = cdf(function(COUNTS + 0.5)) - np.where(COUNTS == 0, 0, cdf(function(np.abs(COUNTS - 0.5))))
    ratios = 1 / draws.pdf(function(COUNTS))
    expected = np.log(np.average(masses, axis=0, weights=ratios))
    assert get_scores(poisson, fit).pointwise == pytest.approx(expected, abs=0.02)


def test_only_intervals_are_comparable_without_a_jacobian(poisson, normal):
    model = bv.regression("sqrt(y) ~ 1", {"y": COUNTS})
    model.observed["sqrt(y)"] = replace(model.observed["sqrt(y)"], original=COUNTS)
    fit = bv.fit(model, seed=1)
    draws = stats.norm(fit["Intercept"].reshape(-1, 1), fit["sigma"].reshape(-1, 1))
    masses = draws.cdf(np.sqrt(COUNTS + 0.5)) - (COUNTS > 0) * draws.cdf(np.sqrt(np.abs(COUNTS - 0.5)))
    expected = np.log(np.average(masses, axis=0, weights=1 / draws.pdf(np.sqrt(COUNTS))))
    assert get_scores(poisson, fit).pointwise == pytest.approx(expected, abs=0.02)
    assert "no finite Jacobian" in bv.compare({"sqrt": fit, "normal": normal}).verdict
    assert bv.compare({"a": fit, "b": fit}).table["elpd_diff"].notna().all()


def test_a_stated_transformation_is_used_only_if_it_is_identified(poisson):
    value = np.log1p(COUNTS)
    fit = fit_normal(COUNTS, value=value, log_jacobian=-value)
    low, high = compute_count_bounds(COUNTS)
    expected = compute_log_mass(
        build_loo_predictive(value), np.where(COUNTS > 0, np.log1p(abs(low)), low), np.log1p(high)
    )
    assert get_scores(poisson, fit).pointwise == pytest.approx(expected, abs=0.03)
    unknown = fit_normal(COUNTS, value=np.arcsinh(COUNTS), log_jacobian=-np.log1p(COUNTS**2) / 2)
    result = bv.compare({"poisson": poisson, "normal": unknown})
    assert result.winner is None and "transformation" in result.verdict


def test_the_ends_of_an_ordinal_scale_include_the_tails():
    y = 10 * np.minimum(COUNTS, 2)
    ordinal = bv.fit(bv.regression("y ~ 1", {"y": y}, "ordinal"), seed=1)
    low, high = np.where(y == 0, -np.inf, y - 5), np.where(y == 20, np.inf, y + 5)
    expected = compute_log_mass(build_loo_predictive(y, 8.0), low, high)
    assert get_scores(ordinal, fit_normal(y, 8.0)).pointwise == pytest.approx(expected, abs=0.03)


def test_different_censoring_points_and_censored_counts():
    y = np.clip(np.random.default_rng(1).normal(size=30), -0.5, 0.8)
    lower = fit_sample(y, lambda mu: bv.Censored(bv.Normal(mu, 1), low=-0.5, high=5))
    upper = fit_sample(y, lambda mu: bv.Censored(bv.Normal(mu, 1), high=0.8))
    result = bv.compare({"lower": lower, "upper": upper, "plain": fit_normal(y)})
    predictive = build_loo_predictive(y)
    tails = np.where(y < 0, predictive.logcdf(y), predictive.logsf(y))
    expected = np.where(np.isin(y, [-0.5, 0.8]), tails, predictive.logpdf(y))
    assert result.estimates["plain"].pointwise == pytest.approx(expected, abs=0.03)
    draws = stats.norm(lower["mu"].reshape(-1, 1))
    expected = np.log(np.average(draws.sf(0.8), weights=1 / draws.pdf(0.8)))
    assert result.estimates["lower"].pointwise[y == 0.8] == pytest.approx(expected, abs=0.01)

    y = np.minimum(COUNTS, 2)
    plain, censored = fit_poisson(y), fit_sample(y, lambda mu: bv.Censored(bv.Poisson(log_mean=mu), high=2))
    draws = stats.poisson(np.exp(plain["mu"].ravel()))
    expected = np.log(np.average(draws.sf(1), weights=1 / draws.pmf(2)))
    assert get_scores(censored, plain).pointwise[y == 2] == pytest.approx(expected, abs=0.01)


@settings(max_examples=3)
@given(
    st.integers(0, 99), st.sampled_from([1e-4, 1e3]), st.sampled_from(["censored", "inflated", "jacobian"])
)
def test_differences_do_not_depend_on_the_unit(seed, unit, kind):
    y = np.maximum(np.random.default_rng(seed).normal(0.3, 1, 60), 0)

    def compare_in_unit(unit):
        families = {
            "censored": lambda mu: bv.Censored(bv.Normal(mu * unit, unit), low=0),
            "inflated": lambda mu: bv.ZeroInflated(bv.Exponential(rate=np.exp(mu) / unit), p=0.4),
            "jacobian": lambda mu: bv.Censored(bv.Normal(mu, 1), low=0),
        }
        options = {"value": y, "log_jacobian": -np.log(unit)} if kind == "jacobian" else {}
        plain = fit_sample(y * unit, lambda mu: bv.Normal(mu * unit, unit))
        return bv.compare({"mixed": fit_sample(y * unit, families[kind], **options), "plain": plain})

    expected, actual = compare_in_unit(1.0), compare_in_unit(unit)
    assert actual.winner == expected.winner
    assert actual.table["elpd_diff"].to_dict() == pytest.approx(
        expected.table["elpd_diff"].to_dict(), abs=0.15
    )


def test_an_interior_point_mass_has_no_interval():
    y = np.random.default_rng(2).normal(size=30) * (np.arange(30) % 3 > 0)
    fits = {
        "plain": fit_normal(y),
        "inflated": fit_sample(y, lambda mu: bv.ZeroInflated(bv.Normal(mu, 1), p=0.3)),
    }
    result = bv.compare(fits)
    assert result.winner is None and "no recording interval" in result.verdict
    assert result.table[["elpd_diff", "weight"]].isna().all(axis=None) and not result.table["reliable"].any()
    report = bv.vet(fits, seed=1)
    assert report.winner is None and "no recording interval" in report.to_html() and "nan" not in str(result)
    for action in (result.predict, result.influential, lambda: bv.bayes_factor(*fits.values())):
        with pytest.raises(bv.DataError, match="no recording interval"):
            action()


def test_measure_is_inferred_for_stored_fits(poisson, normal, tmp_path):
    def reload_fit(fit):
        fit.save(tmp_path / "fit.nc")
        return bv.load(tmp_path / "fit.nc")

    stored_poisson, stored_normal = reload_fit(poisson), reload_fit(normal)
    assert get_scores(stored_poisson, normal).elpd == pytest.approx(get_scores(poisson, normal).elpd)
    assert "without its model" in bv.compare({"a": stored_poisson, "b": stored_normal}).verdict
    assert bv.compare({"a": stored_normal, "b": normal}).table["reliable"].all()
    narrow = np.random.default_rng(0).normal(1, 0.01, (4, 250, 30))
    assert "is a density" in bv.compare({"poisson": poisson, "array": narrow}).verdict


@pytest.mark.parametrize("sd", [1.0, 0.3])  # by importance sampling, and by a refit
def test_a_bayes_factor_is_a_ratio_of_probabilities(poisson, sd):
    low, high = compute_count_bounds(COUNTS)
    mu = np.linspace(-3, 4, 2001)[:, None]

    def integrate_evidence(log_likelihood):
        return np.log(
            integrate.trapezoid(
                np.exp(log_likelihood.sum(axis=1)) * stats.norm.pdf(mu[:, 0], 0, PRIOR_SD), mu[:, 0]
            )
        )

    expected = integrate_evidence(stats.poisson.logpmf(COUNTS, np.exp(mu)))
    with np.errstate(divide="ignore"):
        expected -= integrate_evidence(compute_log_mass(stats.norm(mu, sd), low, high))
    result = bv.bayes_factor(poisson, fit_normal(COUNTS, sd), widths=[2])
    assert result.log_value == pytest.approx(expected, abs=0.03) and result.curve.notna().all(axis=None)
    assert result.log_value == pytest.approx(result.evidences[0].log_value - result.evidences[1].log_value)


def test_a_censored_row_has_no_jacobian_in_the_evidence():
    y = np.maximum(np.random.default_rng(3).normal(size=20), 0)
    direct = fit_sample(100 * y, lambda mu: bv.Censored(bv.Normal(100 * mu, 100), low=0))
    scaled = fit_sample(
        100 * y, lambda mu: bv.Censored(bv.Normal(mu, 1), low=0), value=y, log_jacobian=-np.log(100)
    )
    assert bv.evidence(scaled).log_value == pytest.approx(bv.evidence(direct).log_value, abs=0.03)
    assert bv.loo(scaled).elpd == pytest.approx(bv.loo(direct).elpd, abs=0.1)


def test_a_narrow_density_does_not_beat_the_true_count_model():
    arm = np.repeat(["a", "b"], 150)
    table = pd.DataFrame({"arm": arm, "y": np.random.default_rng(4).poisson(np.where(arm == "a", 0.04, 150))})
    models = {"poisson": ("y ~ arm", "poisson"), "normal": ("y ~ arm; sigma ~ arm", "normal")}
    fits = {
        name: bv.fit(bv.regression(formula, table, family), seed=1)
        for name, (formula, family) in models.items()
    }
    assert bv.loo(fits["normal"]).elpd > bv.loo(fits["poisson"]).elpd
    assert bv.compare(fits).table.index[0] == "poisson"
