"""A row of weight w against w equal rows, on simulated data."""

import numpy as np
import pytest
from exact_normal import (
    build_grouped_covariance,
    build_linear_covariance,
    compute_conditional_log_density,
    compute_held_out_log_density,
    grouped,
    linear,
    simulate_line,
)
from hypothesis import given, settings, strategies as st
from scipy import stats

import bayesvet as bv
from bayesvet.posterior.marginalisation import detection

Y, X = simulate_line(12)
WEIGHTS = np.array([1, 3, 0, 2, 1, 5, 1, 0, 4, 2, 1, 3])


def build_weighted_and_repeated(weights, column_count=2):
    """Return a weighted fit, and a fit to the repeated rows that has the same draws."""
    weighted = bv.fit(linear(Y, X[:, :column_count]).with_weights({"y": weights}), seed=1)
    rows = np.repeat(np.arange(len(Y)), weights)
    repeated = linear(Y[rows], X[rows, :column_count])
    return weighted, bv.Fit(weighted.draws, weighted.stats, repeated, weighted.run, state=weighted.state)


@pytest.fixture(scope="module")
def paired_fits():
    return build_weighted_and_repeated(WEIGHTS)


@settings(max_examples=4)
@given(st.lists(st.integers(0, 40), min_size=12, max_size=12).filter(lambda w: sum(x > 4 for x in w) > 7))
def test_comparisons_equal_those_of_repeated_rows(weights):
    pairs = {count: build_weighted_and_repeated(weights, count) for count in (1, 2)}
    for criterion in ("loo", "waic"):
        weighted, repeated = (
            bv.compare({name: pair[position] for name, pair in pairs.items()}, criterion=criterion)
            for position in (0, 1)
        )
        columns = ["elpd", "se", "elpd_diff", "se_diff", "weight", "p"]
        np.testing.assert_allclose(weighted.table[columns], repeated.table[columns], rtol=1e-3, atol=1e-6)
        np.testing.assert_allclose(weighted.table["pseudo_bma"], repeated.table["pseudo_bma"], atol=0.06)
        assert weighted.winner == repeated.winner
    assert bv.temperature(pairs[1][0]).coverage == pytest.approx(bv.temperature(pairs[1][1]).coverage)


def test_loo_leaves_out_one_copy(paired_fits):
    rows = np.repeat(np.arange(12), WEIGHTS)
    result, expected = (
        bv.loo(paired_fits[0]),
        compute_held_out_log_density(Y[rows], build_linear_covariance(X[rows])),
    )
    assert result.reliable and result.pointwise[rows] == pytest.approx(expected, abs=0.05)
    assert not result.pointwise[WEIGHTS == 0].any() and list(result.to_frame()["weight"]) == list(WEIGHTS)


@pytest.mark.parametrize("options", [{"k": 4}, {"k": None}, {"k": 3, "by": True}, {"k": 3, "stratify": True}])
def test_folds_equal_those_of_repeated_rows(paired_fits, options):
    rows, labels = np.repeat(np.arange(12), WEIGHTS), np.arange(12) // 2
    weighted, repeated = (
        bv.kfold(fit, **{name: labels[index] if value is True else value for name, value in options.items()})
        for fit, index in zip(paired_fits, (slice(None), rows), strict=True)
    )
    expected = compute_held_out_log_density(Y[rows], build_linear_covariance(X[rows]), repeated.folds)
    assert weighted.elpd == pytest.approx(expected.sum(), abs=0.5)
    assert weighted.se == pytest.approx(repeated.se, rel=0.05)
    assert list(weighted.folds[WEIGHTS == 0]) == [-1, -1] and weighted.fold_count <= 10


def test_forecasts_total_those_of_repeated_rows(paired_fits):
    rows, first = np.repeat(np.arange(12), WEIGHTS), WEIGHTS[:4].sum()
    expected = compute_conditional_log_density(
        Y[rows], build_linear_covariance(X[rows]), range(first, len(rows)), range(first)
    )
    result = bv.leave_future_out(paired_fits[0], 4)
    assert result.reliable and result.elpd == pytest.approx(expected, abs=0.3)


def test_fractional_weights_hold_out_at_most_one():
    weights, expected = np.tile([0.3, 1.0, 2.5], 4), []
    for row in range(12):
        retained = weights - np.minimum(weights, 1) * (np.arange(12) == row)
        covariance = np.linalg.inv(np.eye(2) / 9 + X.T * retained @ X)
        mean, variance = X[row] @ covariance @ (X.T * retained @ Y), 1 + X[row] @ covariance @ X[row]
        expected.append(stats.norm.logpdf(Y[row], mean, np.sqrt(variance)))
    fit = bv.fit(linear(Y, X).with_weights({"y": weights}), seed=1)
    for result in (bv.loo(fit), bv.kfold(fit, None)):
        assert result.pointwise == pytest.approx(expected, abs=0.1)
        assert result.elpd == pytest.approx(weights @ result.pointwise)


@pytest.mark.parametrize("max_refits", [None, 12])
def test_repairs_retain_the_other_copies(max_refits, monkeypatch):
    if max_refits:
        monkeypatch.setattr(
            "bayesvet.comparison.cross_validation.loo_repair.LooRepair.match_moments",
            lambda self, rows, can_refit: rows,
        )
    y, design = simulate_line(12, outliers=[(9, 25)])
    weights = np.r_[2, WEIGHTS[1:]]
    result = bv.loo(bv.fit(linear(y, design).with_weights({"y": weights}), seed=1), max_refits=max_refits)
    rows = np.repeat(np.arange(12), weights)
    assert result.reliable and result.method[0] != "psis"
    assert result.pointwise[rows] == pytest.approx(
        compute_held_out_log_density(y[rows], build_linear_covariance(design[rows])), abs=0.3
    )


@pytest.mark.parametrize("has_closed_form", [False, True])
def test_quadrature_integrates_an_effect_only_for_a_single_copy(monkeypatch, has_closed_form):
    monkeypatch.setattr(detection, "MIN_EFFECT_COUNT", 12 if has_closed_form else 13)
    group, rows = np.arange(12), np.repeat(np.arange(12), WEIGHTS)
    result = bv.loo(bv.fit(grouped(Y, group, 2.0, 0.1).with_weights({"y": WEIGHTS}), seed=1))
    is_integrated = result.method == "integration"
    assert is_integrated[WEIGHTS == 1].all() and is_integrated[WEIGHTS != 1].any() == has_closed_form
    assert result.pointwise[rows] == pytest.approx(
        compute_held_out_log_density(Y[rows], build_grouped_covariance(rows, 2.0, 0.1)), abs=0.1
    )


def test_absent_and_repeated_rows_set_no_bound():
    @bv.model
    def uniform(y):
        bv.observe("y", bv.Uniform(0, bv.param("theta", bv.Exponential(rate=0.1))), y)

    y = np.r_[np.linspace(0.1, 1, 10), 2, 50]
    result = bv.loo(bv.fit(uniform(y).with_weights({"y": np.r_[np.ones(10), 2, 0]}), seed=1))
    assert result.reliable and result.refits == 0 and result.pointwise[-1] == 0


def test_the_cost_does_not_grow_with_the_total_weight():
    weights = WEIGHTS * 1e8
    fit = bv.fit(linear(Y, X).with_weights({"y": weights}), seed=1)
    expected = weights @ stats.norm.logpdf(Y, X @ fit["beta"].mean(axis=(0, 1)))
    for result in (bv.loo(fit), bv.kfold(fit, 3)):
        assert result.elpd == pytest.approx(expected, abs=10)


def test_weights_survive_without_the_model_and_must_agree(paired_fits, tmp_path):
    paired_fits[0].save(tmp_path / "fit.nc")
    assert bv.loo(bv.load(tmp_path / "fit.nc")).elpd == pytest.approx(bv.loo(paired_fits[0]).elpd)
    with pytest.raises(bv.DataError, match="weights 3 and 1"):
        bv.compare({"weighted": paired_fits[0], "plain": bv.fit(linear(Y, X), seed=1)})
    with pytest.raises(bv.DataError, match="positive weight"):
        bv.loo(bv.fit(linear(Y, X).with_weights({"y": 0}), seed=1))
