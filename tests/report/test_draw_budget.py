"""On large data, `vet` uses only the draws that each verdict needs, and never refits failed chains."""

import os
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesvet as bv
from bayesvet.checks.predictive import replicates
from bayesvet.checks.predictive.coefficient_bias import get_simulated_refits, has_many_coefficients
from bayesvet.checks.predictive.loo_pit import PitOptions, check_calibration
from bayesvet.checks.predictive.standard_checks import run_standard_checks
from bayesvet.comparison.scoring import likelihood
from bayesvet.runtime.progress import Progress

ROW_COUNT = 600


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=ROW_COUNT), rng.integers(20, size=ROW_COUNT)
    x[0] = 40  # a row of high leverage
    y = x + rng.normal(size=20)[g] + rng.normal(size=ROW_COUNT)
    return pd.DataFrame({"x": x, "g": g, "y": y, "skewed": x + rng.exponential(size=ROW_COUNT)})


@pytest.fixture(scope="module")
def fit(table):
    return bv.fit(bv.regression("y ~ x + (1 | g)", table), seed=1)


def treat_data_as_large(monkeypatch):
    monkeypatch.setattr(replicates, "_FIRST_STAGE_SIZE", 1)
    monkeypatch.setattr(likelihood, "_MAX_ELEMENT_COUNT", 1)


def test_draw_counts_grow_to_all_draws():
    assert replicates.plan_draw_counts((16, 250), 100) == [4000]
    assert replicates.plan_draw_counts((16, 250), 10**6) == [128, 512, 4000]
    assert replicates.plan_draw_counts((3, 40), 10**6) == [120]


@pytest.mark.parametrize("response", ["y", "skewed"])
def test_sequential_checks_reach_the_verdicts_of_all_draws(table, response, monkeypatch):
    fit = bv.fit(bv.regression(f"{response} ~ x + (1 | g)", table), seed=1)
    expected = run_standard_checks(fit, seed=2)
    treat_data_as_large(monkeypatch)
    actual = run_standard_checks(fit, seed=2)
    assert [check.level for check in actual] == [check.level for check in expected]
    assert any(check.level == "fail" for check in actual) == (response == "skewed")
    assert min(check.draws for check in actual) == 128
    for check, reference in zip(actual, expected, strict=True):
        if check.quantity.relation == reference.quantity.relation:
            assert abs(check.p_value - reference.p_value) < 4 * np.hypot(check.mcse, reference.mcse)


def test_a_tail_probability_near_the_threshold_is_not_conclusive(fit):
    check = run_standard_checks(fit, draws=128, seed=2)[0]
    replicated = np.random.default_rng(0).permutation(stats.norm.ppf((np.arange(128) + 0.5) / 128))
    results = [replace(check, observed=z, replicated=replicated).is_conclusive for z in (0.5, 2.2, 4, 9, 40)]
    assert results == [True, False, False, False, True]


def test_sequential_loo_pit_gives_all_draws_to_rows_with_uneven_weights(fit, monkeypatch):
    expected = bv.loo_pit(fit, seed=2)
    treat_data_as_large(monkeypatch)
    actual = check_calibration(fit, None, PitOptions(seed=2, is_sequential=True), None)
    is_smoothed = ~np.isnan(actual.pareto_k)
    assert is_smoothed[0] and is_smoothed.mean() < 0.05
    assert actual.pareto_k[is_smoothed] == pytest.approx(expected.pareto_k[is_smoothed])
    binomial_sd = np.sqrt(1 / (6 * 128))  # averaged over uniform probabilities
    assert np.std(actual.pit - expected.pit) < 1.3 * binomial_sd
    assert actual.ok


def test_thinned_loo_agrees_within_its_monte_carlo_error(fit, monkeypatch):
    expected = bv.loo(replace(fit, cache={}), repair=True)
    treat_data_as_large(monkeypatch)
    actual = bv.loo(replace(fit, cache={}), repair=True)
    is_refined = actual.pareto_k == expected.pareto_k
    assert is_refined[expected.pareto_k > 0.7].all() and is_refined[0] and is_refined.mean() < 0.3
    z_scores = ((actual.pointwise - expected.pointwise) / actual.mcse)[~is_refined]
    assert 0.5 < np.std(z_scores) < 1.2
    assert abs(actual.elpd - expected.elpd) < 3 * np.linalg.norm(actual.mcse)


def test_results_do_not_depend_on_the_core_count(fit, monkeypatch):
    treat_data_as_large(monkeypatch)
    reports = []
    for core_count in (1, 3):
        monkeypatch.setattr(os, "process_cpu_count", lambda count=core_count: count)
        reports.append(bv.vet(replace(fit, cache={})).to_json())
    assert reports[0] == reports[1]


def test_failed_chains_are_not_refitted(table):
    fit = bv.fit(bv.regression("y ~ x", table.assign(y=table.y + 60 * (table.index == 0))), seed=1, draws=250)
    offsets = np.linspace(-0.5, 0.5, fit.shape[0])[:, None]
    failed = replace(fit, draws=fit.draws | {"x": fit["x"] + 0.2 * offsets}, cache={})
    with pytest.warns(bv.BayesvetWarning):
        result = bv.loo(failed)
    assert result.refits == 0 and "chains disagree" in str(result)
    assert get_simulated_refits(failed, None, False) == []


def test_a_correlation_matrix_counts_as_its_free_elements(table):
    fit = bv.fit(bv.regression("y ~ x + (x | g)", table[1:100]), seed=1, draws=50)
    assert not has_many_coefficients(fit, 99)


def test_nested_progress_updates_the_outer_bar(capsys):
    with Progress(True) as outer:
        with Progress(True) as inner:
            inner.update("Scoring rows", 1, 2)
        assert inner._bar is None and outer._bar.tasks[0].description == "Scoring rows"
    assert capsys.readouterr().err.count("Scoring rows") == 1
