import _thread
import multiprocessing
import os
import pickle
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import numpy as np
import pytest
from exact_normal import linear, simulate_line

import bayesvet as bv
from bayesvet.graph.node import as_node
from bayesvet.inference.refit import WarmStart, has_converged, refit_model
from bayesvet.runtime.progress import Progress
from bayesvet.runtime.tasks import run_tasks

Y, X = simulate_line(outliers=[(9, 14)])


@pytest.fixture(scope="module")
def fit():
    return bv.fit(linear(Y, X), seed=1)


def kill_worker_once(marker_path, parent_pid):
    def task(item):
        if item == 3 and os.getpid() != parent_pid and not marker_path.exists():
            marker_path.touch()
            os._exit(1)
        return item**2

    return task


@pytest.mark.parametrize("shift", [0, 500])
@pytest.mark.parametrize("has_state", [True, False])
def test_a_refit_finds_the_new_posterior(fit, shift, has_state):
    model = fit.model.with_values({"y": Y + shift}).with_weights({"y": np.arange(30) > 0})
    result = refit_model(fit if has_state else bv.Fit(fit.draws), model, 1)
    covariance = np.linalg.inv(np.eye(2) / 9 + X[1:].T @ X[1:])
    mean, sd = covariance @ X[1:].T @ (Y[1:] + shift), np.sqrt(np.diag(covariance))
    assert has_converged(result) and np.all(np.abs(result["beta"].mean((0, 1)) - mean) < 0.15 * sd)


def test_changed_parameters_cause_a_cold_start_and_leave_the_parent_unchanged(fit):
    before = pickle.dumps(WarmStart.from_fit(fit))
    assert refit_model(fit, linear(Y, X[:, :1]), 1)["beta"].shape == (8, 250, 1)
    refit_model(fit, fit.model, 1)
    assert pickle.dumps(WarmStart.from_fit(fit)) == before and len(before) < 10_000


def test_unconverged_refit_is_reported(fit):
    model = fit.model.with_priors({"beta": bv.Flat()}).with_weights({"y": 0})
    assert not has_converged(refit_model(fit, model, 1, draws=50, max_doublings=1))


def test_a_deep_local_model_survives_pickling():
    @bv.model
    def deep(y):
        mean = bv.param("mu", bv.Normal(0, 1))
        for _ in range(1500):
            mean = np.tanh(mean) + 0.1
        bv.observe("y", bv.Normal(mean, 1), y)

    copy = pickle.loads(pickle.dumps(deep(np.zeros(3))))
    assert copy.parameters["mu"].prior.scale is as_node(1.0)
    assert copy.function(np.zeros(5)).observed["y"].shape == (5,)
    assert cloudpickle.loads(cloudpickle.dumps(copy)).observed["y"].log_likelihood.shape == (3,)


def test_process_pool_matches_threads_and_survives_a_killed_worker(fit, tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert np.array_equal(bv.kfold(fit, 3, executor=pool).pointwise, bv.kfold(fit, 3).pointwise)
        with pytest.warns(bv.BayesvetWarning, match="lost a worker"):
            results = run_tasks(kill_worker_once(tmp_path / "died", os.getpid()), range(6), executor=pool)
    assert results == [0, 1, 4, 9, 16, 25]


@pytest.mark.slow
def test_dask_cluster_matches_threads_and_survives_a_killed_worker(fit, tmp_path):
    from dask.distributed import Client

    table = {"y": Y, "x": X[:, 1]}
    regression = bv.fit(bv.regression("y ~ x", table), seed=1)
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        executor = client.get_executor()
        for score in (bv.kfold, bv.leave_future_out):
            assert np.array_equal(score(fit, executor=executor).pointwise, score(fit).pointwise)
        remote = bv.loo(regression, executor=executor)
        regression.cache.clear()
        assert set(remote.method) != {"psis"} and np.array_equal(
            remote.pointwise, bv.loo(regression).pointwise
        )
        results = run_tasks(kill_worker_once(tmp_path / "died", os.getpid()), range(6), executor=executor)
    assert results == [0, 1, 4, 9, 16, 25] and (tmp_path / "died").exists()


def test_an_interrupt_stops_running_tasks():
    def run_slow_task(_):
        for _ in range(1000):
            Progress(False).update("", 0, 1)
            time.sleep(0.01)

    started = time.monotonic()
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        run_tasks(run_slow_task, range(4))
    assert time.monotonic() - started < 5  # one task alone takes 10 s


def test_task_errors_propagate_to_the_caller():
    with pytest.raises(ZeroDivisionError):
        run_tasks(lambda item: 1 / item, [1, 0, 2])
    with pytest.raises(bv.OptionError, match="get_executor"):
        run_tasks(abs, [1], executor="dask")
