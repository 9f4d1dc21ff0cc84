"""bayesvet's timed tasks for features.py (see worker.py). Each recompiles its model."""

import ctypes
import gc
import io
import math
import platform
import tempfile
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import simulated
from bayesvet_tasks import fit_quietly, load_draws, logistic, reset_cache

import bayesvet as bv

SAMPLING = {"chains": 4, "draws": 1000}


def warm_up():
    """Load the libraries and the Numba code that the tasks share."""
    plt.switch_backend("agg")
    prepare_html_report(seed=0, rows=100, groups=5)()
    prepare_save(seed=0, parameters=1)()
    for method in (prepare_hmc, prepare_metropolis, prepare_gibbs, prepare_rmhmc):
        method(seed=0, rows=30)()


def release_memory():
    """Return freed memory to the system, so that earlier tasks do not inflate the peak."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _fit_study(seed, **size):
    return fit_quietly(logistic(**simulated.simulate_study(**size)), seed, **SAMPLING)


def _make_fit_task(function):
    """Return a task that times `function(fit)`. The checks take their seed from the fit."""
    return lambda seed, **size: reset_cache(partial(function, _fit_study(seed, **size)))


def _prepare_diagnostic(function, seed, parameters):
    draws = simulated.simulate_draws(seed, parameters=parameters)
    return lambda: float(function(draws).mean())


prepare_rhat, prepare_ess, prepare_mcse = (
    partial(_prepare_diagnostic, function) for function in (bv.rhat, bv.ess, bv.mcse)
)


def prepare_diagnose(seed, parameters):
    fit = load_draws(simulated.simulate_unmixed_draws(seed, parameters))
    return lambda: bv.diagnose(fit)["rhat"].value


def prepare_waic(seed, rows):
    _, log_likelihood = simulated.simulate_log_likelihood(seed, rows=rows)
    return lambda: bv.waic(log_likelihood).elpd


def prepare_compare(seed, rows):
    models = {name: log_lik for name, (_, log_lik) in simulated.simulate_model_set(seed, rows).items()}
    return lambda: bv.compare(models).table["weight"][list(models)].round(3).tolist()


def _prepare_plot(kind, seed, draws):
    """Time a plot of four parameters, including rendering to PNG."""
    diagnosis = bv.diagnose(load_draws(simulated.simulate_draws(seed, draws, parameters=4)))

    def run():
        panel_count = np.size(diagnosis.plot(kind))
        plt.savefig(io.BytesIO(), dpi=100)
        plt.close("all")
        return panel_count

    return run


prepare_plot_trace, prepare_plot_rank, prepare_plot_autocorrelation = (
    partial(_prepare_plot, kind) for kind in ("trace", "rank", "autocorrelation")
)

prepare_loo_of_fit = _make_fit_task(lambda fit: bv.loo(fit).elpd)
prepare_grouped_kfold = _make_fit_task(lambda fit: bv.kfold(fit, k=5, by="group").elpd)
prepare_leave_future_out = _make_fit_task(lambda fit: bv.leave_future_out(fit).elpd)
prepare_pac_bayes = _make_fit_task(lambda fit: bv.pac_bayes(fit, seed=1).bound)
prepare_vet = _make_fit_task(lambda fit: bv.vet({"model": fit}).models["model"].loo.elpd)


def prepare_loo_pit(seed, **size):
    fit, y = _fit_study(seed, **size), simulated.simulate_study(**size)["y"]
    return reset_cache(lambda: float(np.corrcoef(bv.loo_pit(fit, seed=1).pit, y)[0, 1]))


def prepare_prior_check(seed, **size):
    model = logistic(**simulated.simulate_study(**size))
    return reset_cache(lambda: bv.prior_check(model, seed=seed).checks["y"]["mean"].p_value)


def prepare_alternative_priors(seed, **size):
    """Time power-scaling of the coefficients, and a refit under each of two narrower priors."""
    fit = _fit_study(seed, **size)
    data = simulated.simulate_study(**size)
    models = {str(scale): logistic(**data, scale=scale) for scale in (0.05, 0.2)}
    return reset_cache(lambda: bv.sensitivity(fit, alternatives=models, names="beta").shifts.iloc[0].tolist())


def prepare_evidence(seed, rows):
    """Time the fit too, because the peer's sequential Monte Carlo yields draws and evidence together."""
    return reset_cache(lambda: bv.evidence(_fit_study(seed, rows=rows)).log_value)


def _fit_nested_models(seed, rows):
    data = simulated.simulate_study(rows)
    models = logistic(**simulated.add_null_predictor(data)), logistic(**data)
    return [fit_quietly(model, seed, **SAMPLING) for model in models]


def prepare_bayes_factor(seed, rows):
    fits = _fit_nested_models(seed, rows)
    return reset_cache(lambda: bv.bayes_factor(*fits, widths=None).log_value)


def prepare_bayes_factor_curve(seed, rows):
    fits = _fit_nested_models(seed, rows)
    return reset_cache(lambda: bv.bayes_factor(*fits).curve["log_value"].tolist())


def prepare_sbc(seed, **size):
    model = logistic(**simulated.simulate_study(**size))

    def run():
        calibration = bv.sbc(model, seed=seed)
        return float(np.mean(list(calibration.ranks.values())) / calibration.max_rank)

    return reset_cache(run)


def prepare_temperature(seed, **size):
    model = logistic(**simulated.simulate_study(**size))
    return reset_cache(lambda: bv.temperature(fit_quietly(model, seed, temper="auto")).eta)


def prepare_html_report(seed, **size):
    report = bv.vet(_fit_study(seed, **size))
    return reset_cache(lambda: report.to_html().count("<svg"))


def _summarise_slope(fit):
    draws = fit["beta"][:, -SAMPLING["draws"] :, 0]
    return [float(draws.mean()), round(bv.ess(draws))]


def _prepare_sampler(method, seed, rows, **options):
    model = logistic(**simulated.simulate_study(rows))
    options |= SAMPLING
    return reset_cache(lambda: _summarise_slope(fit_quietly(model, seed, method=method, **options)))


prepare_hmc = partial(_prepare_sampler, "hmc", steps=3)
prepare_metropolis, prepare_gibbs, prepare_rmhmc = (
    partial(_prepare_sampler, name) for name in ("metropolis", "gibbs", "rmhmc")
)
prepare_extend = _make_fit_task(lambda fit: _summarise_slope(bv.extend(fit, SAMPLING["draws"])))


def prepare_laplace(seed, rows):
    model = logistic(**simulated.simulate_study(rows))

    def run():
        draws = fit_quietly(model, seed, method="laplace")["beta"][..., 0]
        return [float(draws.mean()), float(draws.std())]

    return reset_cache(run)


def prepare_regression(seed, **size):
    table = pd.DataFrame(simulated.simulate_table(**size))

    def run():
        model = bv.regression(simulated.FORMULA, table, "bernoulli")
        return sum(math.prod(parameter.shape) for parameter in model.parameters.values())

    return run


def prepare_predict(seed, rows):
    """Predict new rows of the ten fitted groups."""
    model = bv.regression(simulated.FORMULA, simulated.simulate_table(300, 10), "bernoulli")
    fit = fit_quietly(model, seed, **SAMPLING)
    new_data = pd.DataFrame(simulated.simulate_table(rows, 10)).drop(columns="y")
    return reset_cache(lambda: float(fit.predict(new_data, seed=seed)["y"].mean()))


def prepare_read_table(seed, paths):
    return lambda: float(bv.read_table(*paths)["x0"].sum())


def prepare_save(seed, parameters):
    fit = load_draws(simulated.simulate_draws(seed, parameters=parameters))

    def run():
        with tempfile.TemporaryDirectory() as directory:
            fit.save(path := Path(directory) / "fit.nc")
            return round(path.stat().st_size / 2**20, 1)

    return run


def prepare_load(seed, paths):
    return lambda: float(bv.load(*paths).groups["log_likelihood"]["y"][-1, -1, -1])


def prepare_cmdstan_csv(seed, paths):
    return lambda: float(bv.load(paths)["x"][-1, -1, -1])
