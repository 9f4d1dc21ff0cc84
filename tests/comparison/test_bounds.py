"""Uniform(0, theta) with a Pareto prior, where the largest row bounds theta and everything has a closed form."""

import numpy as np
import pytest

import bayesvet as bv

pytestmark = pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
Y = np.insert(np.random.default_rng(0).permutation(np.linspace(0.1, 2, 19)), 12, 3.0)
LOW, SHAPE = 0.5, 1.0


@bv.model
def uniform(y):
    excess = bv.param("excess", bv.Exponential(rate=SHAPE))
    bv.observe("y", bv.Uniform(0, bv.derived("theta", LOW * np.exp(excess))), y)


def compute_log_evidence(y):
    return np.log(SHAPE * LOW**SHAPE / (SHAPE + len(y))) - (SHAPE + len(y)) * np.log(max(LOW, *y))


def compute_log_predictive(row, training):
    return compute_log_evidence(np.append(training, row)) - compute_log_evidence(training)


EXACT = np.array([compute_log_predictive(Y[i], np.delete(Y, i)) for i in range(len(Y))])


@pytest.fixture(scope="module")
def fit():
    return bv.fit(uniform(Y), seed=1)


def test_loo_refits_without_the_row_that_sets_the_bound(fit):
    result = bv.loo(fit)
    assert result.reliable and list(np.flatnonzero(result.method == "refit")) == [12]
    np.testing.assert_allclose(result.pointwise, EXACT, atol=0.1)


@pytest.mark.parametrize(
    "score", [bv.waic, lambda f: bv.loo(f, repair=False), lambda f: bv.loo(f, max_refits=0)]
)
def test_bounding_row_is_unreliable_without_refit(fit, score):
    result = score(fit)
    assert not result.reliable and list(np.flatnonzero(result.unreliable)) == [12]


def test_loo_pit_flags_bounding_row(fit):
    assert list(np.flatnonzero(np.isinf(bv.loo_pit(fit, seed=1).pareto_k))) == [12]


def test_tied_maxima_are_not_bounding_rows():
    y = np.append(Y, 3.0)
    result = bv.loo(bv.fit(uniform(y), seed=1))
    assert result.refits == 0
    np.testing.assert_allclose(result.pointwise[-1], compute_log_predictive(3.0, Y), atol=0.02)


def test_kfold_forecasts_and_evidence(fit):
    folds = bv.kfold(fit, len(Y), seed=1)
    np.testing.assert_allclose(folds.pointwise, EXACT, atol=0.1)
    future = bv.leave_future_out(fit, 5, seed=1)
    np.testing.assert_allclose(
        future.pointwise, [compute_log_predictive(Y[t], Y[:t]) for t in range(5, 20)], atol=0.3
    )
    assert folds.reliable and future.reliable
    assert bv.evidence(fit, seed=1).log_value == pytest.approx(compute_log_evidence(Y), abs=0.05)


def test_power_scaling(fit):
    mean = bv.sensitivity(fit).power_scaled("likelihood", 0.8).loc["theta", "mean"]
    shape = SHAPE + 0.8 * len(Y)
    assert mean == pytest.approx(3 * shape / (shape - 1), abs=0.02)


@pytest.mark.slow
def test_sbc():
    assert all(entry.level == "ok" for entry in bv.sbc(uniform(Y), seed=1).findings)
