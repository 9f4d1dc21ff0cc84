"""Cross-validation of correlated rows and of whole groups, against exact predictive densities."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from serial_data import (
    COEFFICIENT_SD,
    GROUP_SD,
    build_exact_model,
    compute_covariance,
    compute_error_covariance,
    compute_log_predictive,
    simulate_panel,
)

import bayesvet as bv
from bayesvet.comparison.cross_validation.holdout import Holdout
from bayesvet.comparison.scoring.likelihood import Likelihood


@pytest.fixture(scope="module", params=[1, 2])
def panel(request):
    """The table, a fit, and the exact log p(y[target] | y[given]) as a function of the two masks."""
    table = simulate_panel(lag_count=request.param)
    covariance, fit = (
        compute_covariance(table, request.param),
        bv.fit(build_exact_model(table, request.param), seed=1),
    )
    return (
        table,
        fit,
        lambda *masks: compute_log_predictive(covariance, table.y.to_numpy(), *map(np.asarray, masks)),
    )


def assert_within_error(estimate, expected, max_error):
    """Each score is within 4.5 of its reported Monte Carlo errors, and within `max_error`."""
    errors = np.abs(estimate.pointwise - expected)
    assert estimate.reliable and (errors < 4.5 * estimate.mcse + 1e-3).all() and errors.max() < max_error


def test_loo_conditions_each_row_on_all_the_others(panel):
    table, fit, compute_exact = panel
    expected = [compute_exact(row, ~row) for row in np.eye(len(table), dtype=bool)]
    assert_within_error(bv.loo(fit), expected, 0.1)


def test_loo_refit_of_neighbouring_rows_still_conditions_on_them(panel):
    table, fit, compute_exact = panel
    rows = table.reset_index(drop=True).query("subject == 's1'").sort_values("week").index[2:4].to_numpy()
    scores = Holdout.from_fit(fit, Likelihood.from_input(fit).observations).score_fold(rows, 1)
    expected = [compute_exact(row, ~row) for row in np.eye(len(table), dtype=bool)[rows]]
    assert (np.abs(scores.elpd - expected) < 0.05 + 3 * np.hypot(scores.mcse, scores.fold_error)).all()


def test_kfold_integrates_out_the_other_held_out_rows(panel):
    table, fit, compute_exact = panel
    result = bv.kfold(fit, 2)
    rows = np.eye(len(table), dtype=bool)
    expected = [
        compute_exact(row, result.folds != fold) for row, fold in zip(rows, result.folds, strict=True)
    ]
    np.testing.assert_allclose(result.pointwise, expected, atol=0.25)  # 2.5 times the target error of a row
    assert np.mean(np.abs(result.pointwise - expected)) < 0.03


def test_leave_future_out_forecasts_all_series_in_time_order(panel):
    table, fit, compute_exact = panel
    result = bv.leave_future_out(fit, 6, horizon=2)
    expected = [compute_exact(table.week.between(t, t + 1), table.week < t) for t in (6, 7)]
    assert_within_error(result, expected, 0.3)


def test_joint_folds_score_whole_series(panel):
    table, fit, compute_exact = panel
    result = bv.kfold(fit, None, by="subject", joint=True)
    assert list(result.to_frame().index) == list(table.subject.unique())
    assert_within_error(
        result, [compute_exact(table.subject == s, table.subject != s) for s in result.labels], 0.2
    )


def test_joint_folds_score_parts_of_series(panel):
    table, fit, compute_exact = panel
    result = bv.kfold(fit, None, by=(period := table.week // 5), joint=True)
    assert_within_error(result, [compute_exact(period == p, period != p) for p in result.labels], 0.3)


def test_evidence_uses_the_joint_likelihood(panel):
    table, fit, compute_exact = panel
    everything = np.ones(len(table), dtype=bool)
    assert bv.evidence(fit, seed=1).log_value == pytest.approx(
        compute_exact(everything, ~everything), abs=0.05
    )


@pytest.mark.parametrize("is_centred", [True, False])
def test_joint_folds_integrate_nested_effects_of_a_model_function(is_centred):
    """The rows fix the effects so tightly that their prior draws alone would miss by many units."""
    rng, room = np.random.default_rng(1), np.repeat(np.arange(16), 5)
    school = room // 4
    y = rng.normal(size=4)[school] + rng.normal(size=16)[room] + 0.05 * rng.normal(size=80)

    @bv.model
    def nested(room, y):
        schools = bv.param("schools", bv.Normal(bv.param("mu", bv.Normal(0, 2)), 1), shape=4)[
            np.arange(16) // 4
        ]
        if is_centred:
            rooms = bv.param("rooms", bv.Normal(schools, 1))
        else:
            rooms = schools + bv.param("sd", bv.LogNormal(0, 1e-4)) * bv.param("z", bv.Normal(0, 1), shape=16)
        bv.observe("y", bv.Normal(rooms[room], 0.05), y)

    result = bv.kfold(bv.fit(nested(room, y), seed=1), None, by=school, joint=True)
    covariance = 4.0 + np.equal.outer(school, school) + np.equal.outer(room, room) + 0.05**2 * np.eye(80)
    assert_within_error(
        result, [compute_log_predictive(covariance, y, school == s, school != s) for s in range(4)], 0.1
    )


def test_joint_folds_of_counts_match_quadrature_and_pair_in_any_row_order():
    rng, group = np.random.default_rng(2), np.repeat(np.arange(6), 8)
    table = pd.DataFrame({"g": group, "y": rng.poisson(np.exp(4 + rng.normal(size=6))[group])})
    priors = {"Intercept": bv.Normal(4, 1e-4), "sd": bv.LogNormal(0, 1e-4)}
    tables = {"sorted": table, "shuffled": table.sample(frac=1, random_state=1)}
    fits = {
        name: bv.fit(bv.regression("y ~ (1 | g)", x, "poisson", priors=priors), seed=1)
        for name, x in tables.items()
    }
    comparison = bv.compare({name: bv.kfold(fit, 2, by="g", joint=True) for name, fit in fits.items()})
    u, step = np.linspace(-5, 5, 5001, retstep=True)
    terms = stats.poisson.logpmf(table.y.to_numpy()[:, None], np.exp(4 + u)).reshape(6, 8, -1).sum(axis=1)
    for estimate in comparison.estimates.values():
        assert_within_error(estimate, special.logsumexp(terms + stats.norm.logpdf(u), axis=1, b=step), 0.03)
    assert comparison.winner is None
    with pytest.raises(bv.DataError, match="a whole new group"):
        bv.compare({"joint": comparison.estimates["sorted"], "rows": bv.loo(fits["sorted"])})
    with pytest.raises(bv.OptionError, match="needs `by`"):
        bv.kfold(fits["sorted"], joint=True)


def test_a_model_without_the_term_is_compared_on_the_same_forecasts():
    table = simulate_panel(8, 12)
    plain, serial = (bv.fit(bv.regression(f, table), seed=1) for f in ("y ~ x", "y ~ x + ar(week, subject)"))
    assert bv.compare({"plain": plain, "serial": serial}).winner == "serial"
    forecasts = {
        "serial": bv.leave_future_out(serial, 9),
        "plain": bv.leave_future_out(plain, 9, time=table.week),
    }
    assert next(iter(bv.compare(forecasts).estimates)) == "serial"
    with pytest.raises(bv.DataError, match="otherwise than week"):
        bv.leave_future_out(serial, time=-table.week)


def test_loo_of_a_latent_process_integrates_each_value_given_its_neighbours():
    """With a Student t of 1e6 degrees of freedom and known scales, the model is normal."""
    rng, lags = np.random.default_rng(3), np.abs(np.subtract.outer(np.arange(30), np.arange(30)))
    covariance = 0.8**lags + 0.05**2 * np.eye(30)
    y = np.linalg.cholesky(covariance) @ rng.normal(size=30)
    scales = {"ar_sd": 1, "sigma": 0.05, "nu": 1e6}
    priors = {name: bv.LogNormal(np.log(value), 1e-4) for name, value in scales.items()}
    priors |= {"ar": "Constant(0.8)", "Intercept": "Normal(0, 1)"}
    fit = bv.fit(bv.regression("y ~ ar(t)", {"t": np.arange(30), "y": y}, "student_t", priors=priors), seed=1)
    result = bv.loo(fit)
    assert not result.refits
    assert_within_error(
        result, [compute_log_predictive(covariance + 1, y, r, ~r) for r in np.eye(30, dtype=bool)], 0.1
    )


def test_joint_folds_integrate_a_latent_process_with_gaps_beside_a_group_effect():
    """A gamma response of shape 1e4 is lognormal, with the sd 0.01 on the log scale."""
    table = simulate_panel(4, 7, lag_count=2)
    scales = {"ar_sd": compute_error_covariance(table, 2)[0, 0] ** 0.5, "sd": GROUP_SD, "shape": 1e4}
    priors = {name: bv.LogNormal(np.log(value), 1e-4) for name, value in scales.items()}
    priors |= {"pacf[1]": "Constant(0.7)", "pacf[2]": "Constant(-0.4)"}
    priors |= dict.fromkeys(["Intercept", "x"], bv.Normal(0, COEFFICIENT_SD))
    formula = "z ~ x + (1 | subject) + ar(week, subject, p=2)"
    fit = bv.fit(
        bv.regression(formula, table.assign(z=np.exp(table.y)), "gamma", priors=priors), seed=1, draws=250
    )
    result = bv.kfold(fit, None, by="subject", joint=True)
    covariance, y = compute_covariance(table, 2) + 1e-4 * np.eye(len(table)), table.y.to_numpy()
    masks = [(table.subject == subject).to_numpy() for subject in result.labels]
    assert_within_error(
        result, [compute_log_predictive(covariance, y, x, ~x) - y[x].sum() for x in masks], 0.2
    )
