"""bayesvet's timed tasks (see worker.py). Every fit uses the defaults and recompiles its model."""

import math
import time
import warnings
from functools import partial

import numpy as np
import posteriors
import simulated

import bayesvet as bv
from bayesvet.compiler.jit import clear_cache  # The only internal name outside scaling_tasks.py.


def reset_cache(run):
    """Clear the cache of compiled models, so that timing `run` includes compilation. Return `run`."""
    clear_cache()
    return run


def fit_quietly(model, seed, **options):
    return bv.fit(model, seed=seed, progress=False, **options)


def load_draws(draws):
    import xarray as xr

    posterior = xr.Dataset({"x": (("chain", "draw", "x_dim_0"), draws)})
    return bv.load(xr.DataTree.from_dict({"posterior": posterior}))


def warm_up():
    """Load the libraries and the Numba code that the tasks share."""
    fit = fit_quietly(bv.regression("y ~ 1", {"y": np.linspace(-1, 1, 20)}), seed=0)
    bv.summary(fit)
    bv.loo(fit)


def prepare_sample_posterior(posterior, seed):
    def run():
        fit = fit_quietly(posterior.model(), seed)
        return {name: fit[name] for name in posterior.reference}

    return reset_cache(run)


def prepare_sample_regression(regression, seed):
    table = regression.load_table()
    return reset_cache(lambda: regression.extract_draws(fit_quietly(regression.build_model(table), seed)))


def prepare_sample_formula(formula, table, options, seed):
    def run():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "These draws cannot be trusted")
            fit = fit_quietly(bv.regression(formula, table, **options), seed)
        return {name: fit[name] for name in fit.names if not name.startswith("_")}

    return reset_cache(run)


def prepare_effect(question, table, formula, family, factor, number, seed):
    fit = fit_quietly(bv.regression(formula, table, family), seed, chains=4, draws=1000)
    estimate = {
        "contrast": partial(bv.estimate_contrasts, fit, factor),
        "slope": partial(bv.estimate_slopes, fit, number),
        "means": partial(bv.estimate_means, fit, by=factor),
    }[question]
    return reset_cache(lambda: float(estimate().table["mean"].iloc[0]))


def prepare_large_contrast(rows, seed):
    import pandas as pd

    model = bv.regression(simulated.FORMULA, simulated.simulate_table(2000, 50), "bernoulli")
    fit, table = (
        fit_quietly(model, seed, chains=4, draws=1000),
        pd.DataFrame(simulated.simulate_table(rows, 50)),
    )
    return reset_cache(lambda: float(bv.estimate_contrasts(fit, "x0", data=table).table["mean"].iloc[0]))


def prepare_mixed_model(table, formula, family, seed):
    """Time the fit and then `vet`, after both have run on a small model. An unreliable fit is an error."""
    small_table = {"y": np.cos(np.arange(4000) ** 2), "group": np.arange(4000) // 20}
    bv.vet(fit_quietly(bv.regression("y ~ (1 | group)", small_table), seed), progress=False)

    def run():
        start = time.perf_counter()
        fit = fit_quietly(bv.regression(formula, table, family), seed)
        fitted = time.perf_counter()
        if not (diagnosis := bv.diagnose(fit)).ok:
            raise RuntimeError(str(diagnosis))
        bv.vet(fit, progress=False)
        return {"fit": fitted - start, "vet": time.perf_counter() - fitted, "ess": diagnosis["ess"].value}

    return reset_cache(run)


@bv.model
def logistic(X, y, group, groups, scale=2.5):
    logit = bv.param("alpha", bv.Normal(0, 2.5)) + X @ bv.param("beta", bv.Normal(0, scale), shape=X.shape[1])
    if groups:
        tau = bv.param("tau", bv.HalfNormal(1))
        logit = logit + bv.param("effects", bv.Normal(0, tau), shape=groups)[group]
    bv.observe("y", bv.Bernoulli(logit=logit), y)


def prepare_advi(seed, **data):
    def run():
        fit = fit_quietly(logistic(**data), seed, method="advi")
        names = ["alpha", "beta", "effects"] if data["groups"] else ["alpha", "beta"]
        return {name: fit[name].mean(axis=(0, 1)) for name in names}

    return reset_cache(run)


def prepare_loo(r_eff, seed):
    _, log_likelihood = simulated.simulate_log_likelihood(seed)
    return lambda: float(bv.loo(log_likelihood, r_eff=r_eff).elpd)


def prepare_summary(seed):
    fit = load_draws(simulated.simulate_draws(seed))
    return lambda: float(bv.summary(fit)["ess_bulk"].mean())


def prepare_predictive_checks(data, statistics, seed):
    fit = fit_quietly(posteriors.radon(**data), seed)
    return reset_cache(lambda: [float(bv.ppc(fit, name, seed=seed).p_value) for name in statistics])


def prepare_power_scaling(data, seed):
    fit = fit_quietly(posteriors.radon(**data), seed)
    return reset_cache(lambda: float(bv.sensitivity(fit).table["likelihood"]["sigma_y"]))


@bv.model
def poisson_absences(days, X):
    """A Poisson GLM of overdispersed counts, so that several rows have a high Pareto k."""
    alpha = bv.param("alpha", bv.Normal(0, 5))
    beta = bv.param("beta", bv.Normal(0, 1), shape=X.shape[1])
    bv.observe("days", bv.Poisson(log_mean=alpha + X @ beta), days)


def prepare_loo_with_refits(data, seed):
    fit = fit_quietly(poisson_absences(**data), seed)
    return reset_cache(lambda: float(bv.loo(fit, repair=True, seed=seed).elpd))


def prepare_ten_fold(data, seed):
    fit = fit_quietly(poisson_absences(**data), seed)
    return reset_cache(lambda: float(bv.kfold(fit, k=10, seed=seed).elpd))


def prepare_fit_function(name, data, seed):
    return reset_cache(lambda: math.prod(fit_quietly(posteriors.MODELS[name](**data), seed).shape))


def prepare_fit_formula(name, data, seed):
    """Fit the posterior of `prepare_fit_function` from a formula. Both tasks return their draw count."""
    if name == "radon":
        formula, family, table = "log_radon ~ log_uppm + floor + (1 | county)", "normal", data
        priors = {"Intercept": "Normal(0, 10)", "coefficients": "Normal(0, 10)"}
        priors |= {"sd": "HalfNormal(1)", "sigma": "HalfNormal(1)"}
    else:
        columns = {f"x{k}": column for k, column in enumerate(data["X"].T)}
        formula, family = "days ~ " + " + ".join(columns), "negative_binomial"
        table = columns | {"days": data["days"]}
        priors = {"Intercept": "Normal(0, 5)", "coefficients": "Normal(0, 1)"}
        priors |= {"shape": "Exponential(rate=0.2)"}
    build_model = partial(bv.regression, formula, table, family, priors=priors)
    return reset_cache(lambda: math.prod(fit_quietly(build_model(), seed).shape))
