"""Tasks of the `scaling` suite, the only one that uses the internal `Posterior` and `Fit.cache`."""

import dataclasses
import timeit
import tracemalloc

import numpy as np
import simulated
from bayesvet_tasks import fit_quietly, logistic, warm_up as warm_up

import bayesvet as bv
from bayesvet.posterior.posterior import Posterior


def _measure_cost(prepare):
    """Return the minimum time of the function that `prepare` returns, and the peak memory of both."""
    prepare()()  # Excludes first-use imports from the measurement.
    tracemalloc.start()
    function = prepare()
    function()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {"seconds": min(timeit.repeat(function, number=1, repeat=3)), "megabytes": peak_bytes / 2**20}


def prepare_gradient_cost(rows, predictors, groups):
    """Measure 64 gradient evaluations. The memory includes tracing and compilation."""
    data = simulated.simulate_logistic(rows, predictors, groups)

    def prepare():
        posterior = Posterior(logistic(**data))
        positions = np.random.default_rng(0).normal(0, 0.1, (64, posterior.size))
        return lambda: posterior.value_and_gradient(positions, np.zeros(posterior.centring_size))

    return lambda: _measure_cost(prepare)


def prepare_check_cost(check, rows, draws):
    """Measure `check`, passing each call a copy of the fit with an empty cache."""
    fit = fit_quietly(logistic(**simulated.simulate_logistic(rows, 5, 20)), seed=1, draws=draws)
    function = {"loo": bv.loo, "ppc": lambda fit: bv.ppc(fit, "chi2", seed=1), "summary": bv.summary}[check]
    return lambda: _measure_cost(lambda: lambda: function(dataclasses.replace(fit, cache={})))
