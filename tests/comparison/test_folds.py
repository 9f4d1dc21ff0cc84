from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from exact_normal import (
    build_grouped_covariance,
    build_linear_covariance,
    compute_conditional_log_density,
    compute_fold_scores,
    compute_held_out_log_density,
    grouped,
    linear,
    simulate_line,
)
from hypothesis import given, strategies as st

import bayesvet as bv
from bayesvet.comparison.cross_validation.fold_assignment import assign_folds
from bayesvet.comparison.scoring.estimate import compute_standard_error
from bayesvet.comparison.verdict import compute_monte_carlo_error

ROW_ERROR = 0.3  # three times the Monte Carlo error that each row aims for


@pytest.fixture(scope="module")
def line():
    y, X = simulate_line(outliers=[(9, 14)])
    return bv.fit(linear(y, X), seed=1), y, build_linear_covariance(X)


def test_folds_match_the_closed_form_even_for_an_outlier(line):
    fit, y, covariance = line
    result = bv.kfold(fit, 5)
    assert result.reliable and list(np.bincount(result.folds)) == [6] * 5
    assert result.pointwise == pytest.approx(
        compute_held_out_log_density(y, covariance, result.folds), abs=ROW_ERROR
    )


def test_held_out_groups_are_integrated_over_and_clustered():
    rng, group = np.random.default_rng(2), np.repeat(np.arange(8), 5)
    y = rng.normal(0, 2, 8)[group] + rng.normal(0, 0.01, 40)
    result = bv.kfold(bv.fit(grouped(y, group, 2.0, 0.01), seed=1), None, by="group")
    exact = compute_held_out_log_density(y, build_grouped_covariance(group, 2.0, 0.01), group)
    assert result.reliable and result.pointwise == pytest.approx(exact, abs=0.1)
    assert result.se == pytest.approx(np.sqrt(8 * np.bincount(group, result.pointwise).var(ddof=1)))
    assert "8 whole groups" in repr(result)


@given(st.lists(st.integers(1, 30), min_size=2, max_size=5), st.floats(0, 1))
def test_the_clustered_variance_is_not_too_small_for_groups_of_any_sizes(sizes, correlation):
    # The squared error is a quadratic form, so its mean is a sum over the independent sources of variation.
    clusters = np.repeat(np.arange(len(sizes)), sizes)
    shared, row_effects = np.eye(len(sizes))[:, clusters], np.eye(len(clusters))
    sources = np.vstack([np.sqrt(correlation) * shared, np.sqrt(1 - correlation) * row_effects])
    expected = sum(compute_standard_error(source, clusters) ** 2 for source in sources)
    assert expected >= (1 - 1e-9) * np.sum(sources.sum(axis=1) ** 2)


def test_a_difference_between_unequal_groups_has_the_jackknife_error():
    rng, group = np.random.default_rng(3), np.repeat(np.arange(4), [20, 3, 5, 2])
    y = rng.normal(0, 2, 4)[group] + rng.normal(0, 1, 30)
    scores = {sd: bv.kfold(bv.fit(grouped(y, group, sd, 1.0), seed=1), None, by="group") for sd in (2.0, 4.0)}
    difference = scores[2.0].pointwise - scores[4.0].pointwise
    jackknife_sums = np.array([30 * difference[group != code].mean() for code in range(4)])
    expected = np.sqrt(3 / 4 * np.sum((jackknife_sums - difference.sum()) ** 2))
    assert bv.compare(scores).table["se_diff"].iloc[1] == pytest.approx(expected)


@given(st.lists(st.integers(0, 4), min_size=2, max_size=60), st.integers(2, 12))
def test_folds_are_even_within_every_stratum(strata, k):
    strata = np.array(strata)
    folds = assign_folds(np.arange(len(strata)), strata, k, np.random.default_rng(0))
    for members in [folds, *(folds[strata == code] for code in set(strata))]:
        assert np.ptp(np.bincount(members, minlength=k)) <= 1


def test_a_regression_keeps_its_row_labels_and_aligns_columns():
    y, X = simulate_line()
    table = pd.DataFrame({"y": y, "x": X[:, 1], "class": list("abcde") * 6}, index=np.arange(100, 130))
    table.loc[103, "x"] = np.nan
    with pytest.warns(bv.BayesvetWarning):
        fit = bv.fit(bv.regression("y ~ x", table), seed=1)
    frame = bv.kfold(fit, by=table["class"]).to_frame()
    assert list(frame.index) == list(table.dropna().index) == list(bv.loo(fit).labels)
    assert (frame["fold"].groupby(table["class"]).nunique() == 1).all()
    with pytest.raises(bv.OptionError, match="pass its values"):
        bv.kfold(fit, by="class")


@pytest.mark.parametrize(
    "options", [{"k": 1}, {"by": [1, 2]}, {"by": [1] * 30}, {"by": [None] + [1] * 29}, {"seed": -1}]
)
def test_bad_folds_are_refused(line, options):
    with pytest.raises(bv.BayesvetError):
        bv.kfold(line[0], **options)


@pytest.mark.parametrize("horizon", [1, 3])
def test_forecasts_match_the_closed_form(horizon):
    y, X = simulate_line(120)
    y[70] += 9
    result = bv.leave_future_out(bv.fit(linear(y, X), seed=1), 10, horizon=horizon)
    exact = [
        compute_conditional_log_density(y, build_linear_covariance(X), range(t, t + horizon), range(t))
        for t in result.origins
    ]
    assert result.reliable and result.pointwise == pytest.approx(exact, abs=ROW_ERROR)
    assert list(result.to_frame().index) == list(range(10, 121 - horizon)) and result.refitted.mean() < 0.5


def test_different_targets_are_not_compared(line):
    fit = line[0]
    with pytest.raises(bv.DataError, match="same way"):
        bv.compare({"rows": fit, "groups": bv.kfold(fit, by=np.arange(30) // 15)})


@pytest.mark.parametrize("group_size", [1, 3])
def test_the_monte_carlo_error_includes_the_noise_of_assigning_folds(group_size):
    rng, units = np.random.default_rng(4), np.arange(60) // group_size
    X = rng.normal(size=(60, 12))
    y = X[:, :11].sum(axis=1) + rng.normal(size=60)
    designs, by = (X, X[:, :11]), None if group_size == 1 else units
    assignments = [assign_folds(units, None, 4, rng) for _ in range(100)]
    totals = np.array(
        [[compute_fold_scores(y, build_linear_covariance(x), f).sum() for f in assignments] for x in designs]
    )
    fits = [bv.fit(linear(y, x), seed=1) for x in designs]
    results = [[bv.kfold(fit, 4, by, seed=seed) for fit in fits] for seed in range(3)]
    reported = np.sqrt(np.mean([np.sum(pair[0].mcse ** 2) for pair in results]))
    paired = np.sqrt(np.mean([compute_monte_carlo_error(*pair) ** 2 for pair in results]))
    # The errors are estimates from three assignments, and include the error of the draws.
    assert 0.5 < reported / totals[0].std() < 2 and 0.5 < paired / np.std(totals[0] - totals[1]) < 2


def test_fold_noise_can_withhold_the_winner(line):
    result = bv.kfold(line[0], 5)
    worse = replace(
        result, pointwise=result.pointwise - 0.3, mcse=0 * result.mcse, fold_errors=np.zeros((30, 1))
    )
    exact = replace(worse, pointwise=result.pointwise)
    noisy = replace(exact, mcse=np.ones(30), fold_errors=np.ones((30, 1)))
    assert bv.compare({"a": exact, "b": worse}).winner == "a"
    assert "Monte Carlo error" in bv.compare({"a": noisy, "b": worse}).verdict
