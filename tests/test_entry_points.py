"""Degenerate draws, other data, seeds and Ctrl-C, on every check."""

import _thread
import dataclasses
import pickle
import sys
import threading
import time

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.special import log_expit

import bayesvet as bv
from bayesvet.graph.node import variable
from bayesvet.runtime.progress import Progress

pytestmark = pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
PRIORS = {"Intercept": "Normal(0, 1)", "x": "Normal(0, 1)"}


def build_classifier(seed, row_count=40):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.normal(size=row_count)})
    table["y"] = 1 * (table["x"] + rng.logistic(size=row_count) > 0)
    return bv.regression("y ~ x", table, "bernoulli", priors=PRIORS)


@pytest.fixture(scope="module")
def fit():
    return bv.fit(build_classifier(1), seed=1, chains=4, draws=500)


def transform_draws(fit, change, names=("x",)):
    """Return a copy of `fit` with `change` applied to the draws of `names`, and an empty cache."""
    draws = {name: change(values.copy()) if name in names else values for name, values in fit.draws.items()}
    chains, length = next(iter(draws.values())).shape
    stats = {name: values[:chains, :length] for name, values in fit.stats.items()}
    return dataclasses.replace(fit, draws=draws, stats=stats, cache={})


CHECKS = {
    "predict": lambda fit, seed: fit.predict(seed=seed)["y"].mean(axis=(0, 1)),
    "ppc": lambda fit, seed: bv.ppc(fit, "mean", seed=seed).replicated,
    "loo_pit": lambda fit, seed: bv.loo_pit(fit, seed=seed).pit,
    "waic": lambda fit, seed: bv.waic(fit).pointwise,
    "loo": lambda fit, seed: bv.loo(fit, seed=seed).pointwise,
    "kfold": lambda fit, seed: bv.kfold(fit, k=2, seed=seed).pointwise,
    "leave_future_out": lambda fit, seed: bv.leave_future_out(fit, 35, seed=seed).pointwise,
    "compare": lambda fit, seed: bv.compare({"a": fit, "b": fit}, seed=seed).table["pseudo_bma"].to_numpy(),
    "evidence": lambda fit, seed: bv.evidence(fit, seed=seed).log_value,
    "bayes_factor": lambda fit, seed: bv.bayes_factor(fit, fit, widths=None, seed=seed).log_value,
    "sensitivity": lambda fit, seed: bv.sensitivity(fit, seed=seed).table["prior"].to_numpy(),
    "alternatives": lambda fit, seed: bv.sensitivity(fit, alternatives="auto", seed=seed).shifts.to_numpy(),
    "temperature": lambda fit, seed: bv.temperature(fit).eta,
    "pac_bayes": lambda fit, seed: bv.pac_bayes(fit, seed=seed).bound,
}
MODEL_CHECKS = {
    "prior_check": lambda fit, seed: (
        bv.prior_check(fit.model, seed=seed).table.select_dtypes(float).to_numpy()
    ),
    "sbc": lambda fit, seed: bv.sbc(fit.model, simulations=10, seed=seed).ranks["x"],
    **{
        method: lambda fit, seed, method=method: bv.fit(fit.model, method=method, draws=100, seed=seed)["x"]
        for method in ("advi", "laplace", "metropolis")
    },
}


@pytest.mark.parametrize("name", CHECKS | MODEL_CHECKS)
def test_a_seed_repeats_the_result_and_numpys_global_state_is_unused(name, fit):
    results = []
    for global_seed in (1, 2):
        np.random.seed(global_seed)  # noqa: NPY002
        before = pickle.dumps(np.random.get_state())  # noqa: NPY002
        results.append((CHECKS | MODEL_CHECKS)[name](transform_draws(fit, np.copy), 5))
        assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("name", CHECKS)
def test_one_chain_of_odd_length_gives_finite_numbers(name, fit):
    one_chain = transform_draws(fit, lambda values: values[:1, :499], fit.draws)
    assert np.isfinite(CHECKS[name](one_chain, 1)).all()


def insert_nan(values):
    values[0, 5] = np.nan
    return values


# The first two make draws of their own, and the third refuses any fit that fails its diagnosis.
@pytest.mark.parametrize("name", sorted(CHECKS.keys() - {"kfold", "leave_future_out", "temperature"}))
def test_a_nan_draw_is_refused_by_name(name, fit):
    with pytest.raises(bv.BayesvetError, match="`x`"):
        CHECKS[name](transform_draws(fit, insert_nan), 1)


def keep_three_draws(values):
    return values[:1, :3]


@pytest.mark.parametrize("name", ["evidence", "bayes_factor", "temperature", "pac_bayes"])
@pytest.mark.parametrize("change", [np.zeros_like, keep_three_draws])
def test_checks_that_need_converged_draws_refuse_degenerate_ones(name, change, fit):
    with pytest.raises(bv.InferenceError, match="constant|diagnos"):
        CHECKS[name](transform_draws(fit, change, fit.draws), 1)


@pytest.mark.parametrize("name", ["kfold", "leave_future_out"])
@pytest.mark.parametrize("change", [np.zeros_like, keep_three_draws])
def test_checks_that_refit_do_not_depend_on_degenerate_draws(name, change, fit):
    # The Monte Carlo error of each score is below 0.02, and the score of constant draws differs by up to 0.5.
    scores = CHECKS[name](transform_draws(fit, change, fit.draws), 1)
    np.testing.assert_allclose(scores, CHECKS[name](fit, 1), atol=0.1)


def test_constant_draws_give_the_results_of_a_point_mass(fit):
    """With both coefficients 0, every outcome has probability 1/2. Simulated means get five standard errors."""
    constant = transform_draws(fit, np.zeros_like, fit.draws)
    for name, expected in {"waic": np.log(0.5), "loo": np.log(0.5), "compare": 0.5, "sensitivity": 0}.items():
        np.testing.assert_allclose(CHECKS[name](constant, 1), expected, atol=1e-12)
    np.testing.assert_allclose(CHECKS["predict"](constant, 1), 0.5, atol=5 * 0.5 / np.sqrt(2000))
    assert CHECKS["ppc"](constant, 1).mean() == pytest.approx(0.5, abs=5 * 0.5 / np.sqrt(2000 * 40))
    y = fit.model.observed["y"].value
    np.testing.assert_allclose(
        CHECKS["loo_pit"](constant, 1), 0.25 + y / 2, atol=0.25 + 5 * 0.5 / np.sqrt(2000)
    )
    assert not np.isfinite(
        CHECKS["alternatives"](constant, 1)
    ).all()  # Shifts are in posterior sds, which are 0.


def test_three_draws_give_the_results_of_their_definitions(fit):
    short = transform_draws(fit, keep_three_draws, fit.draws)
    x, y = fit.model.table["x"].to_numpy(), fit.model.observed["y"].value
    log_likelihood = log_expit((2 * y - 1) * (short["Intercept"].T + short["x"].T * x))
    waic = np.log(np.exp(log_likelihood).mean(axis=0)) - log_likelihood.var(axis=0, ddof=1)
    np.testing.assert_allclose(CHECKS["waic"](short, 1), waic)
    assert not bv.loo(short, repair=False).reliable
    np.testing.assert_allclose(CHECKS["compare"](short, 1), 0.5)
    assert set(3 * CHECKS["predict"](short, 1)) <= {0, 1, 2, 3}
    for name, size in {"ppc": 3, "loo": 40, "loo_pit": 40, "sensitivity": 2, "alternatives": 4}.items():
        assert np.isfinite(CHECKS[name](short, 1)).sum() == size


@pytest.mark.parametrize("change", [insert_nan, np.zeros_like, keep_three_draws])
def test_the_report_on_degenerate_draws_is_written_and_is_not_ok(change, fit, tmp_path):
    report = bv.vet(transform_draws(fit, change, fit.draws))
    report.save(tmp_path / "report.html")
    assert report.verdicts[0].level in ("fail", "skipped")
    assert "ok" not in [verdict.level for verdict in report.verdicts]


COMPARISONS = {
    "fits": lambda a, b: bv.compare({"a": a, "b": b}),
    "loo": lambda a, b: bv.compare({"a": bv.loo(a), "b": bv.loo(b)}),
    "waic": lambda a, b: bv.compare({"a": bv.waic(a), "b": bv.waic(b)}),
    "kfold": lambda a, b: bv.compare({"a": bv.kfold(a, k=2), "b": bv.kfold(b, k=2)}),
    "future": lambda a, b: bv.compare({"a": bv.leave_future_out(a, 35), "b": bv.leave_future_out(b, 35)}),
    "loaded": lambda a, b: bv.compare({"a": bv.load(a.to_datatree()), "b": bv.load(b.to_datatree())}),
    "bayes_factor": bv.bayes_factor,
}


@pytest.fixture(scope="module")
def fit_to_other_data():
    return bv.fit(build_classifier(2), seed=1, chains=4, draws=500)


@pytest.mark.parametrize("name", COMPARISONS)
def test_fits_to_other_data_are_refused_by_every_comparison(name, fit, fit_to_other_data):
    with pytest.raises(bv.BayesvetError, match="data"):
        COMPARISONS[name](fit, fit_to_other_data)


def test_the_report_ranks_no_fits_to_different_data(fit, fit_to_other_data):
    report = bv.vet({"a": fit, "b": fit_to_other_data})
    assert report.winner is None
    assert not report.to_dict()["comparison"]["table"]


LONG_JOBS = {
    "sbc": lambda fit: bv.sbc(fit.model, simulations=500),
    "calibration": lambda fit: bv.ppc(fit, "mean", calibrate=True, refits=500),
    "bayes_factor": lambda fit: bv.bayes_factor(fit, fit, widths=np.linspace(0.5, 2, 100)),
    "extend": lambda fit: bv.extend(fit, 500_000),
}


@pytest.mark.parametrize("name", LONG_JOBS)
def test_ctrl_c_stops_a_long_job_and_its_workers(name, fit):
    timer = threading.Timer(0.3, _thread.interrupt_main)
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            LONG_JOBS[name](fit)
    finally:
        timer.cancel()
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.05


def test_a_ctrl_c_in_a_finaliser_is_raised_at_the_next_progress_update():
    class Interrupting:
        def __del__(self):
            raise KeyboardInterrupt

    hook = sys.unraisablehook
    with Progress(False) as progress:
        Interrupting()
        with pytest.raises(KeyboardInterrupt):
            progress.update("work", 1, 2)
        Interrupting()
        with Progress(False) as inner, pytest.raises(KeyboardInterrupt):
            inner.update("a part of the work", 1, 2)
    assert sys.unraisablehook is hook


def test_freeing_a_graph_runs_no_python_code_in_which_ctrl_c_could_be_lost():
    graph, calls = np.exp(variable("x")) + 1.5, []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
    try:
        del graph
    finally:
        sys.setprofile(None)
    assert calls == []


@bv.model
def autoregression(y, lagged):
    slope = bv.param("slope", bv.Normal(0, 1))
    sigma = bv.param("sigma", bv.HalfNormal(2))
    bv.observe("y", bv.Normal(slope * lagged * y[:-1], sigma), y[1:])


@pytest.mark.parametrize("lagged", [True, False])
def test_a_series_loaded_without_its_model_gets_the_same_verdict_on_autocorrelation(lagged):
    series = lfilter([1], [1, -0.8], np.random.default_rng(1).normal(size=150))
    fit = bv.fit(autoregression(series, lagged), seed=1, draws=100)
    loaded = bv.load(fit.to_datatree())
    assert loaded.model is None
    assert [bv.ppc(candidate, "autocorrelation", seed=1).extreme for candidate in (fit, loaded)] == [
        not lagged
    ] * 2


@pytest.mark.parametrize(("centre", "sd"), [(579.0, 0.45), (1.0, 1e-9), (3.7e-5, 7.7e-6), (2e12, 3e10)])
def test_a_printed_summary_keeps_the_digits_that_are_known(centre, sd):
    summary = bv.summary(bv.Fit({"level": np.random.default_rng(1).normal(centre, sd, (4, 500))}))
    printed = [float(cell.replace(",", "")) for cell in repr(summary).splitlines()[1].split()[1:6]]
    np.testing.assert_allclose(printed, summary.iloc[0, :5], atol=0.06 * sd, rtol=0)


def test_a_printed_sensitivity_shows_the_one_sensitive_quantity_among_many():
    @bv.model
    def means(y):
        mu = bv.param("mu", bv.Normal(0, np.where(np.arange(60) == 30, 0.5, 100)), shape=60)
        bv.observe("y", bv.Normal(mu, 1), y)

    assert "mu[30] " in repr(bv.sensitivity(bv.fit(means(np.full(60, 3.0)), seed=1, draws=100)))


def test_new_data_of_another_length_names_the_arguments_left_as_fitted():
    @bv.model
    def line(x, weeks, y):
        bv.observe("y", bv.Poisson(mean=weeks * np.exp(bv.param("b", bv.Normal(0, 1)) * x)), y)

    fit = bv.fit(line(np.arange(5.0), np.ones(5), np.arange(5)), seed=1, draws=100)
    with pytest.raises(bv.DataError, match="leaves weeks"):
        fit.predict({"x": np.ones(2)})
