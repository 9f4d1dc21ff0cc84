import json

import numpy as np
import pytest
from conjugate import compute_mean_posterior, normal_mean, poisson

import bayesvet as bv

TRUTH = np.array([2.0, 0.3])


def simulate_counts(seed, shape=None, n=200):
    """A Poisson model of simulated counts, which are negative binomial if `shape` is given."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    mean = np.exp(TRUTH[0] + TRUTH[1] * x)
    return poisson(rng.poisson(mean if shape is None else mean * rng.gamma(shape, 1 / shape, n)), x)


@pytest.mark.parametrize("eta", [0.05, 0.5, 3])
def test_tempered_posteriors_match_the_closed_form(eta):
    y = np.random.default_rng(0).normal(2, 1, 30)
    draws = bv.fit(normal_mean(y, bv.Normal(0, 0.5)), temper=eta, seed=1)["mu"]
    mean, sd = compute_mean_posterior(y, 0, 0.5, likelihood_power=eta)
    assert abs(draws.mean() - mean) < 4 * bv.mcse(draws)
    assert abs(draws.std() - sd) < 4 * bv.mcse(draws, "sd")


@pytest.mark.parametrize("true_sd", [2, 10])
def test_selected_power_corrects_understated_variance(true_sd):
    y = np.random.default_rng(0).normal(0, true_sd, 200)
    fit = bv.fit(normal_mean(y, bv.Normal(0, 100)), temper="auto", seed=1)
    assert fit.model.temper == pytest.approx(1 / y.var(ddof=1), rel=0.2)  # the search stops within 10%
    assert fit.run.tuned["temper"] == fit.model.temper


def test_well_specified_model_has_power_near_one():
    assert bv.fit(simulate_counts(0), temper="auto", seed=1).model.temper > 0.75


def test_overdispersed_counts_get_the_sandwich_errors_and_a_curve():
    model = simulate_counts(0, shape=1.5)
    fit = bv.fit(model, temper="auto", seed=1)
    design = np.column_stack([np.ones(200), model.arguments["x"]])
    mean = np.exp(design @ fit["beta"].mean(axis=(0, 1)))
    bread = np.linalg.inv(design.T * mean @ design)
    sandwich = bread @ (design.T * (model.arguments["y"] - mean) ** 2 @ design) @ bread
    np.testing.assert_allclose(fit["beta"].std(axis=(0, 1)), np.sqrt(np.diag(sandwich)), rtol=0.2)

    curve = bv.temperature(fit)
    assert curve.eta == fit.model.temper < 0.3
    assert np.interp(curve.eta, curve.etas, curve.coverage) == pytest.approx(0.95, abs=0.015)
    assert "raised to the power" in repr(fit)
    assert json.loads(json.dumps(fit.run.tuned["temperature"]))["fitted"][0] == 1
    assert "coverage" in curve.plot().get_ylabel()

    suggestion = bv.temperature(bv.fit(model, seed=1))
    assert suggestion.findings[0].level == "warn"
    assert suggestion.eta == pytest.approx(curve.eta, rel=0.25)


def test_a_temperature_needs_rows_to_resample():
    with pytest.raises(bv.ModelError, match="at least 10 observations"):
        bv.fit(normal_mean(np.zeros(3), bv.Normal(0, 1)), temper="auto")
    with pytest.raises(bv.ModelError, match="factor `f`"):
        bv.fit(bv.model(lambda: bv.factor("f", -(bv.param("t", bv.Normal(0, 1)) ** 2)))(), temper="auto")


@pytest.mark.slow
def test_coverage_over_many_data_sets():
    def covers(fit):
        low, high = np.quantile(fit["beta"], [0.025, 0.975], axis=(0, 1))
        return (low < TRUTH) & (high > TRUTH)

    correct = [bv.fit(simulate_counts(seed), temper="auto", seed=seed).model.temper for seed in range(100)]
    etas, plain, tempered = [], [], []
    for seed in range(100):
        fit = bv.fit(simulate_counts(seed, 1.5), temper="auto", seed=seed)
        etas.append(fit.model.temper)
        tempered.append(covers(fit))
        plain.append(covers(bv.fit(simulate_counts(seed, 1.5), seed=seed)))
    print(
        np.quantile(correct, [0, 0.05, 0.5]),
        np.quantile(etas, [0, 0.5, 1]),
        np.mean(plain),
        np.mean(tempered),
    )
    assert np.quantile(correct, 0.05) > 0.75
    assert max(etas) < 0.4
    assert np.mean(plain) < 0.7 < 0.89 < np.mean(tempered)  # 0.95 less four standard errors
