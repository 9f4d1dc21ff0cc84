"""nutpie on PyMC models. Compiling is not timed."""

import pickle

import nutpie
import pymc as pm

from peers import pymc_models

_compiled = {}


def build_model(model, data):
    with pm.Model() as pymc_model:
        getattr(pymc_models, model)(**data)
    return pymc_model


def prepare_sample(model, data, parameters, seed, cores, adaptation):
    key = pickle.dumps((model, data))
    if key not in _compiled:
        _compiled[key] = nutpie.compile_pymc_model(build_model(model, data))

    def run():
        options = {"chains": 4, "cores": cores, "progress_bar": False, "save_warmup": False}
        posterior = nutpie.sample(_compiled[key], seed=seed, adaptation=adaptation, **options)["posterior"]
        return {name: posterior[name].values for name in parameters}

    return run


def warm_up():
    with pm.Model() as trivial_model:
        pm.Normal("x")
    nutpie.sample(nutpie.compile_pymc_model(trivial_model), progress_bar=False)
