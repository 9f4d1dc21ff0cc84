"""Model checking with ArviZ, PyMC and Bambi. The fit that is checked is never timed."""

import arviz as az
import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import simulated
from scipy import stats

from peers import with_nutpie

SAMPLING = {"chains": 4, "progressbar": False}
warm_up = with_nutpie.warm_up


def prepare_loo(r_eff, seed):
    mu, log_likelihood = simulated.simulate_log_likelihood(seed)
    tree = az.from_dict({"posterior": {"mu": mu}, "log_likelihood": {"y": log_likelihood}})
    return lambda: float(az.loo(tree, reff=r_eff).elpd)


def prepare_summary(seed):
    tree = az.from_dict({"posterior": {"x": simulated.simulate_draws(seed)}})
    return lambda: float(az.summary(tree, round_to="none")["ess_bulk"].mean())


def _fit_radon(data, seed):
    model = with_nutpie.build_model("radon", data)
    return model, pm.sample(model=model, random_seed=seed, **SAMPLING)


def prepare_predictive_checks(data, statistics, seed):
    model, tree = _fit_radon(data, seed)
    functions = {"mean": np.mean, "variance": np.var, "min": np.min, "max": np.max, "skewness": stats.skew}

    def run():
        predictive = pm.sample_posterior_predictive(tree, model=model, random_seed=seed, progressbar=False)
        replicates, y = predictive["posterior_predictive"]["y"].values, data["log_radon"]
        return [
            float(np.mean(functions[name](replicates, axis=-1) >= functions[name](y))) for name in statistics
        ]

    return run


def prepare_power_scaling(data, seed):
    model, tree = _fit_radon(data, seed)

    def run():
        pm.stats.compute_log_likelihood(tree, model=model, progressbar=False)
        pm.stats.compute_log_prior(tree, model=model, progressbar=False)
        return float(az.psense_summary(tree)["likelihood"]["sigma_y"])

    return run


class PoissonRefits(az.SamplingWrapper):
    """Refits a Bambi Poisson regression of days on X, with the priors of `bayesvet_tasks.poisson_absences`."""

    def __init__(self, data, seed):
        self.table = pd.DataFrame(data["X"]).add_prefix("x").assign(days=data["days"])
        self.seed = seed
        model, tree = self.sample(self.table)
        model.compute_log_likelihood(tree)
        # `reloo` reserves the name `__obs__`.
        tree["log_likelihood"] = tree["log_likelihood"].dataset.rename(__obs__="row")
        super().__init__(model, tree)

    def sel_observations(self, idx):
        held_out = np.atleast_1d(idx)
        return self.table.drop(index=held_out), self.table.iloc[held_out]

    def sample(self, modified_observed_data):
        priors = {
            "Intercept": bmb.Prior("Normal", mu=0, sigma=5),
            "common": bmb.Prior("Normal", mu=0, sigma=1),
        }
        formula = "days ~ " + " + ".join(self.table.columns[:-1])
        model = bmb.Model(formula, modified_observed_data, "poisson", priors, center_predictors=False)
        return model, model.fit(random_seed=self.seed, **SAMPLING)

    def get_inference_data(self, fitted_model):
        return fitted_model

    def log_likelihood__i(self, excluded_obs, idata__i):
        model, tree = idata__i
        scored = model.compute_log_likelihood(tree, excluded_obs, inplace=False)
        return scored["log_likelihood"]["days"].rename(__obs__="row")


def prepare_loo_with_refits(data, seed):
    refits = PoissonRefits(data, seed)
    return lambda: float(az.reloo(refits).elpd)


def prepare_ten_fold(data, seed):
    refits = PoissonRefits(data, seed)
    return lambda: float(az.loo_kfold(refits.idata_orig, refits, k=10, seed=seed).elpd)
