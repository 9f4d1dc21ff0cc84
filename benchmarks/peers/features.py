"""The tasks of features.py in ArviZ, PyMC, Bambi and pandas. bayesvet_features.py has their counterparts."""

import io
import math
import tempfile
from functools import cache, partial
from pathlib import Path

import arviz as az
import bambi as bmb
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import simulated

from peers import with_nutpie
from peers.refits import Refits

QUIET = {"progressbar": False}
SAMPLING = {"chains": 4, **QUIET}


def warm_up():
    plt.switch_backend("agg")
    with_nutpie.warm_up()
    prepare_plot_trace(seed=0, draws=100)()
    prepare_save(seed=0, parameters=1)()


def _make_tree(draws):
    return az.from_dict({"posterior": {"x": draws}})


def _build_model(**size):
    return with_nutpie.build_model("logistic", simulated.simulate_study(**size))


@cache
def _get_refits(**size):
    """Return the cached fit for `size`, which all seeds and tasks share and must not modify."""
    return Refits(simulated.simulate_study(**size))


def _make_fit_task(function):
    """Return a task that times `function(tree, seed)` inside the model's context."""

    def task(seed, **size):
        model, tree = _build_model(**size), _get_refits(**size).fitted.copy()

        def run():
            with model:
                return function(tree, seed)

        return run

    return task


def _prepare_diagnostic(function, seed, parameters):
    draws = simulated.simulate_draws(seed, parameters=parameters)
    return lambda: float(function(draws).mean())


prepare_rhat, prepare_ess, prepare_mcse = (
    partial(_prepare_diagnostic, function) for function in (az.rhat, az.ess, az.mcse)
)


def prepare_diagnose(seed, parameters):
    tree = _make_tree(simulated.simulate_unmixed_draws(seed, parameters))
    return lambda: float(az.diagnose(tree, return_diagnostics=True)[1]["rhat"]["rhat_values"]["x"].max())


def prepare_compare(seed, rows):
    trees = {
        name: az.from_dict({"posterior": {"mu": mu}, "log_likelihood": {"y": log_likelihood}})
        for name, (mu, log_likelihood) in simulated.simulate_model_set(seed, rows).items()
    }
    return lambda: az.compare(trees, round_to="none")["weight"][list(trees)].round(3).tolist()


def _prepare_plot(function, seed, draws):
    tree = _make_tree(simulated.simulate_draws(seed, draws, parameters=4))

    def run():
        plots = function(tree, backend="matplotlib")
        plt.savefig(io.BytesIO(), dpi=100)
        plt.close("all")
        return plots.viz["plot"]["x"].size

    return run


prepare_plot_trace, prepare_plot_rank, prepare_plot_autocorrelation = (
    partial(_prepare_plot, function) for function in (az.plot_trace, az.plot_rank, az.plot_autocorr)
)


@_make_fit_task
def prepare_loo_of_fit(tree, seed):
    return float(az.loo(pm.stats.compute_log_likelihood(tree, **QUIET)).elpd)


def _compute_loo_pit(tree, seed):
    pm.stats.compute_log_likelihood(tree, **QUIET)
    pm.sample_posterior_predictive(tree, extend_inferencedata=True, random_seed=seed, **QUIET)
    return float(np.corrcoef(az.loo_pit(tree)["y"], tree["observed_data"]["y"])[0, 1])


prepare_loo_pit = _make_fit_task(_compute_loo_pit)


@_make_fit_task
def prepare_vet(tree, seed):
    az.diagnose(tree)
    az.summary(tree)
    _compute_loo_pit(tree, seed)
    replicates, y = tree["posterior_predictive"]["y"].values, tree["observed_data"]["y"].values
    print(np.mean(replicates.mean(-1) >= y.mean()))
    pm.stats.compute_log_prior(tree, **QUIET)
    az.psense_summary(tree, var_names=["alpha", "beta", "tau"])
    return float(az.loo(tree).elpd)


def prepare_prior_check(seed, **size):
    model, y = _build_model(**size), simulated.simulate_study(**size)["y"]

    def run():
        replicates = pm.sample_prior_predictive(4000, model, random_seed=seed)["prior_predictive"]["y"].values
        return float(np.mean(replicates.mean(axis=-1) >= y.mean()))

    return run


def prepare_alternative_priors(seed, **size):
    refits = _get_refits(**size)

    def compute_shifts(tree, seed):
        pm.stats.compute_log_likelihood(tree, **QUIET)
        pm.stats.compute_log_prior(tree, **QUIET)
        az.psense_summary(tree, var_names=["beta"])
        trees = [tree, *(refits.sample({"scale": scale}) for scale in (0.05, 0.2))]
        base, *others = (fit["posterior"]["beta"].values[..., 0] for fit in trees)
        return [float((other.mean() - base.mean()) / base.std()) for other in others]

    return _make_fit_task(compute_shifts)(seed, **size)


def prepare_grouped_kfold(seed, **size):
    refits = _get_refits(**size)
    tree = refits.copy_with_log_likelihood()
    return lambda: float(az.loo_kfold(tree, refits, k=5, group_by=refits.data["group"], seed=seed).elpd)


def prepare_leave_future_out(seed, rows):
    refits = _get_refits(rows=rows)
    tree = refits.copy_with_log_likelihood()
    return lambda: float(az.lfo_cv(tree, refits, rows // 4, forecast_horizon=1, time_dim="row").elpd)


def prepare_evidence(seed, rows):
    model = _build_model(rows=rows)

    def run():
        stats = pm.sample_smc(1000, model=model, random_seed=seed, **SAMPLING)["sample_stats"]
        return float(np.nanmean(np.hstack(stats["log_marginal_likelihood"].values.ravel())))

    return run


def prepare_bayes_factor(seed, rows):
    """Time the Savage-Dickey density ratio at zero, which applies only to nested models."""
    model = with_nutpie.build_model("logistic", simulated.add_null_predictor(simulated.simulate_study(rows)))
    posterior = pm.sample(model=model, random_seed=seed, **SAMPLING)["posterior"]

    def run():
        prior = pm.sample_prior_predictive(4000, model, ["beta"], random_seed=seed)["prior"]
        groups = {"posterior": posterior, "prior": prior}
        tree = az.from_dict({name: {"x": group["beta"].values[..., -1]} for name, group in groups.items()})
        return float(np.log(az.bayes_factor(tree, "x")["x"].sel(bf_type="BF10")))

    return run


def _prepare_sampler(step, seed, rows):
    model = _build_model(rows=rows)

    def run():
        with model:
            draws = pm.sample(step=step(), random_seed=seed, **SAMPLING)["posterior"]["beta"].values[..., 0]
        return [float(draws.mean()), round(float(az.ess(draws)))]

    return run


prepare_metropolis, prepare_gibbs = (partial(_prepare_sampler, step) for step in (pm.Metropolis, pm.Slice))


def prepare_regression(seed, **size):
    table = pd.DataFrame(simulated.simulate_table(**size))

    def run():
        model = bmb.Model(simulated.FORMULA, table, "bernoulli")
        model.build()
        pymc_model = model.backend.model
        dims = (pymc_model.named_vars_to_dims.get(variable.name, ()) for variable in pymc_model.free_RVs)
        return sum(math.prod(len(pymc_model.coords[dim]) for dim in variable_dims) for variable_dims in dims)

    return run


@cache
def _fit_bambi_model():
    model = bmb.Model(simulated.FORMULA, pd.DataFrame(simulated.simulate_table(300, 10)), "bernoulli")
    return model, model.fit(random_seed=1, **SAMPLING)


def prepare_predict(seed, rows):
    model, tree = _fit_bambi_model()
    new_data = pd.DataFrame(simulated.simulate_table(rows, 10)).drop(columns="y")

    def run():
        predicted = model.predict(tree, "response", new_data, inplace=False, random_seed=seed)
        return float(predicted["posterior_predictive"]["y"].mean())

    return run


def prepare_read_table(seed, paths):
    return lambda: float(pd.read_csv(*paths)["x0"].sum())


def prepare_save(seed, parameters):
    tree = _make_tree(simulated.simulate_draws(seed, parameters=parameters))

    def run():
        with tempfile.TemporaryDirectory() as directory:
            tree.to_netcdf(path := Path(directory) / "fit.nc", engine="h5netcdf")
            return round(path.stat().st_size / 2**20, 1)

    return run


def prepare_load(seed, paths):
    def run():
        with az.from_netcdf(*paths) as tree:
            return float(tree.load()["log_likelihood"]["y"][-1, -1, -1])

    return run


def prepare_cmdstan_csv(seed, paths):
    def run():
        chains = [pd.read_csv(path, comment="#").filter(like="x.") for path in paths]
        return float(_make_tree(np.stack(chains))["posterior"]["x"][-1, -1, -1])

    return run
