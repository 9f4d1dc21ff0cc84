"""Initialisation, seeds, the number of draws, extension and interrupts."""

import gc
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bayesvet as bv
from bayesvet.inference.mcmc import nuts, sampler, stopping

ignore_warnings = pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")


@bv.model
def groups(y):
    tau = bv.param("tau", bv.HalfNormal(1))
    theta = bv.param("theta", bv.Normal(0, tau), shape=len(y))
    bv.derived("gap", theta[0] - theta[1])
    bv.observe("y", bv.Normal(theta, 1), y)


@bv.model
def two_modes(height=0.0):
    t = bv.param("t", bv.Normal(0, 5))
    bv.observe("y", bv.Normal(t**2, 0.5), 9)
    bv.factor("tilt", height * np.tanh(5 * t))


Y = np.random.default_rng(0).normal(0, 2, 60)


def test_badly_scaled_predictor_initialises_by_default():
    @bv.model
    def scaled():
        a, b = bv.param("a", bv.Normal(0, 5)), bv.param("b", bv.Normal(0, 1))
        bv.observe("y", bv.Poisson(log_mean=a + b * np.arange(2, 10) * 1e4), [1, 2, 2, 4, 5, 7, 11, 15])

    fit = bv.fit(scaled(), seed=1)
    assert (fit["a"].mean(), fit["a"].std()) == pytest.approx((-0.63, 0.58), abs=0.03)
    assert (fit["b"].mean(), fit["b"].std()) == pytest.approx((3.71e-5, 7.7e-6), abs=4e-7)


@ignore_warnings
@pytest.mark.parametrize("metric", ["auto", "diagonal", "dense", "low_rank"])
def test_short_warmup_and_constant_gradients_give_a_valid_metric(metric):
    sd = np.logspace(-3, 3, 200)

    @bv.model
    def scales():
        bv.param("x", bv.Normal(0, sd))
        bv.param("laplace", bv.Laplace(0, 1))
        bv.param("exponential", bv.Exponential(rate=1))

    fit = bv.fit(scales(), seed=1, chains=4, warmup=150, draws=1000, metric=metric)
    assert fit.run.tuned["warmup"] == 150
    np.testing.assert_allclose(fit["x"].std(axis=(0, 1)), sd, rtol=0.15)
    assert (fit["laplace"].std(), fit["exponential"].std()) == pytest.approx((np.sqrt(2), 1), rel=0.15)


@pytest.mark.parametrize(("mean", "sd"), [(1e9, 1), (1e-3, 1e-7), (-5e4, 2e4)])
def test_data_far_from_the_origin_is_found(mean, sd):
    y = np.random.default_rng(0).normal(mean, sd, 200)

    @bv.model
    def plain():
        bv.observe("y", bv.Normal(bv.param("mu", bv.Flat()), np.exp(bv.param("log_sigma", bv.Flat()))), y)

    fit = bv.fit(plain(), seed=1)
    assert abs(fit["mu"].mean() - y.mean()) < 4.5 * bv.mcse(fit["mu"])
    assert fit["mu"].std() == pytest.approx(y.std(ddof=1) / np.sqrt(200 * 197 / 199), rel=0.05)


def test_a_failed_start_names_the_term_and_the_observation():
    @bv.model
    def impossible():
        upper_bound = bv.param("top", bv.Uniform(0, 1))
        bv.observe("y", bv.Uniform(0, upper_bound), [0.1, 0.0001, 5.0])

    with pytest.raises(bv.InferenceError, match="likelihood of `y` has log density -inf at position 2"):
        bv.fit(impossible(), seed=1)


@ignore_warnings
def test_both_of_two_equal_modes_are_kept_and_sampling_stops_early():
    for seed in range(24):
        fit = bv.fit(two_modes(), seed=seed)
        assert 0 < np.mean(fit["t"] > 0) < 1
        assert fit.shape[1] < stopping.MAX_ITERATIONS / 2


def test_chains_in_a_mode_of_negligible_mass_are_restarted():
    fit = bv.fit(two_modes(height=20.0), seed=1)
    assert fit["t"].min() > 0
    assert fit.run.tuned["restarted_chains"] > 0
    assert bv.diagnose(fit).ok


def test_a_failed_diagnosis_warns():
    with pytest.warns(bv.BayesvetWarning, match="cannot be trusted"):
        bv.fit(two_modes(), seed=1)


@ignore_warnings
@pytest.mark.parametrize("count", [1, 4, 9, 24])
def test_a_seed_gives_the_same_draws_on_any_number_of_cores(count, monkeypatch):
    monkeypatch.setattr(nuts, "MIN_THREAD_COST", 0)
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    fits = []
    for core_count in (1, 4):
        monkeypatch.setattr("os.process_cpu_count", lambda core_count=core_count: core_count)
        fits.append(bv.fit(groups(Y), seed=1, chains=count, draws=77))
    assert fits[0]["theta"].shape == (count, 77, 60)
    np.testing.assert_array_equal(fits[0]["theta"], fits[1]["theta"])
    np.testing.assert_array_equal(fits[0].predict(seed=2)["y"], fits[1].predict(seed=2)["y"])
    assert len(np.unique(fits[0]["tau"][:, -1])) == count
    np.testing.assert_array_equal(np.random.get_state()[1], before)  # noqa: NPY002


@ignore_warnings
def test_concurrent_fits_equal_sequential_fits():
    def run(size):
        return bv.fit(groups(Y[:size]), seed=size, draws=50)["tau"]

    sizes = range(30, 42)
    with ThreadPoolExecutor(6) as pool:
        concurrent_draws = list(pool.map(run, sizes))
    np.testing.assert_array_equal(concurrent_draws, [run(size) for size in sizes])


def test_default_draw_count_converges_and_the_recorded_seed_reproduces_it():
    fit = bv.fit(groups(Y))
    assert fit["tau"].size >= 4000
    assert bv.rhat(fit["theta"]).max() < 1.01
    np.testing.assert_allclose(fit["gap"], fit["theta"][..., 0] - fit["theta"][..., 1], atol=1e-12)
    np.testing.assert_array_equal(bv.fit(groups(Y), seed=fit.run.seed)["tau"], fit["tau"])


@ignore_warnings
def test_extend_preserves_the_draws_and_does_not_mutate_the_fit():
    fit = bv.fit(groups(Y), seed=1, draws=30)
    extended = bv.extend(fit, 500)
    assert (fit.shape, extended.shape, extended.stats["lp"].shape) == ((16, 30), (16, 530), (16, 530))
    np.testing.assert_array_equal(extended["gap"][:, :30], fit["gap"])
    np.testing.assert_array_equal(bv.extend(fit, 500)["tau"], extended["tau"])
    assert bv.diagnose(extended).ok


def test_a_long_automatic_run_thins_to_stay_within_its_memory(monkeypatch):
    monkeypatch.setattr(stopping, "AUTOMATIC_DRAW_BYTES", 1)
    fit = bv.fit(groups(Y), seed=1, max_tree_depth=1, target_accept=0.99)  # short steps mix slowly
    assert fit.run.tuned["thinning"] > 1
    assert fit.shape == fit.stats["diverging"].shape
    assert 250 <= fit.shape[1] < 1000
    assert bv.rhat(fit["theta"]).max() < 1.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 0}, "`draws` is 0"),
        ({"chains": 2.5}, "`chains` is 2.5"),
        ({"tune": 5}, "no option `tune`"),
        ({"method": "magic"}, "'magic'"),
        ({"seed": -1}, "`seed` is -1"),
        ({"temper": -1}, "`temper` is -1"),
        ({"target_accept": "high"}, "`target_accept` is 'high'"),
        ({"draws": 10**8}, "GB"),
    ],
)
def test_invalid_option_is_named_in_the_error(options, message):
    with pytest.raises(bv.BayesvetError, match=message):
        bv.fit(groups(Y), **options)


@pytest.mark.parametrize("stage", ["Warming up", "Sampling"])
def test_interrupt_stops_all_chains_and_keeps_only_completed_draws(stage, monkeypatch):
    bv.fit(groups(Y), seed=1)
    signal_times, thread_count = [], threading.active_count()

    def interrupt_once(self, label, done, total):
        if label == stage and done > 5000 and not signal_times:
            signal_times.append(time.monotonic())
            threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()

    monkeypatch.setattr(sampler.Progress, "update", interrupt_once)
    with pytest.raises(KeyboardInterrupt) as caught:
        bv.fit(groups(Y), seed=1, warmup=10**5 if stage == "Warming up" else 100, draws=10**5)
    time.sleep(0.05)
    assert threading.active_count() == thread_count
    if stage == "Warming up":
        assert caught.value.fit is None
        return
    fit = bv.recover()
    assert fit is caught.value.fit
    assert not fit.run.complete
    assert 0 < fit.shape[1] < 10**5
    assert f"{fit.shape[1]:,} draws" in str(caught.value)
    assert fit.stats["lp"].shape == fit.shape
    assert fit["tau"].min() > 0


@ignore_warnings
def test_progress_goes_to_standard_error(capsys):
    bv.fit(groups(Y), seed=1, draws=50, progress=True)
    captured = capsys.readouterr()
    assert not captured.out
    assert "Sampling" in captured.err


def test_a_fit_loads_no_heavy_library():
    script = (
        "import sys, bayesvet as bv\n"
        "bv.fit(bv.model(lambda: bv.observe('y', bv.Poisson(log_mean=bv.param('a', bv.Normal(0, 1))), [1, 2]))())\n"
        "print([name for name in ('pandas', 'matplotlib', 'xarray', 'scipy.stats') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
@pytest.mark.parametrize("method", ["nuts", "hmc", "metropolis", "gibbs", "rmhmc", "advi", "laplace"])
def test_draws_are_freed_without_garbage_collection(method):
    model = bv.regression("y ~ x", {"x": np.arange(20.0), "y": np.sin(np.arange(20))})
    bv.fit(model, method=method, draws=100)  # Numba's first compilation keeps frames alive.
    gc.disable()
    try:
        fit = bv.fit(model, method=method, seed=1, draws=100)
        memory = weakref.ref(fit["sigma"].base)
        assert memory().base is None
        del fit
        assert memory() is None
    finally:
        gc.enable()
