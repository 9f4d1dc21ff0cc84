"""Limits: large graphs, quick refusals, many fits, and concurrent fits."""

import os
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

import bayesvet as bv
from bayesvet.compiler import jit
from bayesvet.posterior.posterior import Posterior

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="measures or caps memory as Linux does")

PRELUDE = """
import numpy as np
import bayesvet as bv

def declare_normal(name, shape=()):
    return bv.param(name, bv.Normal(0, 1), shape=shape)

@bv.model
def counts(size):
    rng = np.random.default_rng(size)
    x = rng.normal(size=(50 + size, 2))
    bv.observe("y", bv.Poisson(log_mean=x @ declare_normal("b", 2)), rng.poisson(1, len(x)))

def fit_counts(size):
    return bv.fit(counts(size), seed=1, progress=False)["b"].mean()
"""


def run_script(script, directory, **environment):
    path = directory / "script.py"
    path.write_text(PRELUDE + textwrap.dedent(script))
    command, settings = [sys.executable, str(path)], os.environ | environment
    result = subprocess.run(command, capture_output=True, text=True, timeout=400, env=settings, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def time_compilation(body):
    jit.clear_cache()
    start_time = time.process_time()
    posterior = Posterior(bv.model(body)(), recentre=False)
    log_density, gradient = posterior.value_and_gradient(np.full((1, posterior.size), 0.01), np.empty(0))
    assert np.isfinite(log_density).all()
    assert np.isfinite(gradient).all()
    return time.process_time() - start_time


@pytest.mark.slow
def test_500_predictors_in_a_python_sum_compile_within_a_second_whatever_the_rows():
    def time_regression(row_count):
        X = np.random.default_rng(0).normal(size=(row_count, 500))

        def body():
            b = bv.param("b", bv.Normal(0, 1), shape=500)
            bv.observe("y", bv.Poisson(log_mean=sum(b[j] * X[:, j] for j in range(500))), np.ones(row_count))

        return min(time_compilation(body) for _ in range(3))

    assert time_regression(1000) < 1
    assert time_regression(10_000) < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "steps", "step"),
    [
        ((), 2900, lambda a: np.sin(a) + 1),
        (50, 1900, lambda a: 0.9 * np.tanh(a) + 1),
        (50, 1900, lambda a: a - 0.01 * a.sum()),
        (3, 350, lambda a: bv.logsumexp(a[:, None] + np.eye(3), axis=0) - 1),
    ],
)
def test_a_python_loop_just_within_the_limit_compiles(shape, steps, step):
    def body():
        a = bv.param("a", bv.Normal(0, 1), shape=shape)
        for _ in range(steps):
            a = step(a)
        bv.observe("y", bv.Normal(a, 1), np.zeros(shape))

    assert time_compilation(body) < 15


PAST_A_LIMIT = [
    "bv.model(lambda: declare_normal('a', 1_000_001))()",
    "bv.model(lambda: [declare_normal(f'a{i}') for i in range(10**7)])()",
    "bv.model(lambda: sum(a * i for a in [declare_normal('a')] for i in range(10**9)))()",
    "bv.model(lambda: declare_normal('a', 10**5)[:, None] * np.ones(10**5))()",
    "bv.model(lambda: bv.softmax(np.ones(10**5))[:, None] * np.ones(10**5))()",
    "bv.model(lambda: np.tile(declare_normal('a', 3), 10**9))()",
    "bv.model(lambda: np.linalg.cholesky(declare_normal('a', (10**4, 1)) * np.ones(10**4)))()",
    "bv.fit(bv.model(lambda: bv.factor('f', np.exp((a := declare_normal('a', 20_000))[:, None] * a)))())",
    "bv.fit(bv.model(lambda: declare_normal('a', 10**6))())",
    "bv.fit(bv.model(lambda: declare_normal('a', 10**6))(), chains=1024)",
    "bv.fit(bv.model(lambda: declare_normal('a', 10**4))(), method='laplace')",
    "bv.fit(counts(0), chains=10**6)",
    "bv.fit(counts(0), draws=10**8)",
]


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("call", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_under_a_cap_on_memory_and_time(call, tmp_path):
    script = f"""
        import resource, time
        fit_counts(0)
        resource.setrlimit(resource.RLIMIT_AS, (3 * 2**30, 3 * 2**30))
        start_time = time.process_time()
        try:
            {call}
        except (bv.LimitError, bv.OptionError):
            print(time.process_time() - start_time)
    """
    assert float(run_script(script, tmp_path)) < 3


@linux_only
@pytest.mark.slow
def test_hundreds_of_fits_leak_no_memory(tmp_path):
    script = """
        import gc, pathlib, resource

        def measure_memory_after(sizes):
            for size in sizes:  # each size is a new compilation
                fit_counts(size)
            gc.collect()
            return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

        before = measure_memory_after(range(100))  # fills the cache of programs
        print((measure_memory_after(range(100, 300)) - before) / 2**20)
    """
    megabytes = float(run_script(script, tmp_path))
    print(megabytes)
    assert megabytes < 20


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["ThreadPoolExecutor(4)", "ProcessPoolExecutor(3, get_context('spawn'))"])
def test_concurrent_fits_on_a_cold_cache_equal_sequential_fits(pool, tmp_path):
    script = f"""
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
        from multiprocessing import get_context

        if __name__ == "__main__":
            with {pool} as pool:
                concurrent_means = list(pool.map(fit_counts, [0, 0, 1, 2, 3, 1]))
            assert concurrent_means == [fit_counts(size) for size in [0, 0, 1, 2, 3, 1]]
    """
    run_script(script, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache"))


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_while_another_thread_fits_can_fit():
    import multiprocessing

    def fit(size):
        body = lambda: bv.param("a", bv.Normal(0, 1), shape=size)  # noqa: E731
        assert bv.fit(bv.model(body)(), seed=1)["a"].std() == pytest.approx(1, abs=0.05)

    def keep_fitting():
        while not stop.is_set():
            jit.clear_cache()
            fit(7)

    fit(7)
    stop = threading.Event()
    thread = threading.Thread(target=keep_fitting)
    thread.start()
    try:
        for size in range(1, 7):
            child = multiprocessing.get_context("fork").Process(target=fit, args=(size,), daemon=True)
            child.start()
            child.join(30)
            child.kill()
            assert child.exitcode == 0
    finally:
        stop.set()
        thread.join()
