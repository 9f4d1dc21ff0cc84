"""Write this directory's sampler output and expected.json.

The model is the centred eight schools (data: Rubin 1981), with a low maximum tree depth, so that the files
hold divergences and saturated trees. Needs PyMC, nutpie, NumPyro, ArviZ 1.x and h5netcdf; CmdStan (the
environment variable CMDSTAN names its directory); and Rscript with posterior, loo and jsonlite.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import arviz as az
import jax
import numpy as np
import numpyro
import nutpie
import pandas as pd
import pymc as pm
import xarray as xr
from numpyro import distributions as dist

OUTPUT_DIRECTORY = Path(__file__).parent.resolve()
DATA = json.loads((OUTPUT_DIRECTORY / "schools.json").read_text())
Y, SIGMA = np.array(DATA["y"], float), np.array(DATA["sigma"], float)
SCHOOLS = list("ABCDEFGH")
CHAIN_COUNT, DRAW_COUNT, MAX_DEPTH = 2, 100, 4
SATURATION_FLAGS = {
    "pymc": "reached_max_treedepth",
    "nutpie": "maxdepth_reached",
    "numpyro": "reached_max_tree_depth",
}
CMDSTAN_RUNS = {
    "cmdstan": (4, "num_warmup=500 num_samples=200"),
    "cmdstan_thinned": (2, "num_warmup=200 num_samples=400 save_warmup=true thin=3"),
}


def write_cmdstan(build_directory):
    """Run CmdStan with relative paths only, so that the headers name no directory."""
    for name in ("schools.stan", "schools.json"):
        shutil.copy(OUTPUT_DIRECTORY / name, build_directory)
    subprocess.run(["make", "-C", os.environ["CMDSTAN"], str(build_directory / "schools")], check=True)
    for name, (chains, options) in CMDSTAN_RUNS.items():
        for chain in range(1, chains + 1):
            output = f"{name}_{chain}.csv"
            command = (
                f"./schools id={chain} random seed=1 data file=schools.json output file={output} "
                f"sample {options} algorithm=hmc engine=nuts max_depth={MAX_DEPTH}"
            )
            subprocess.run(command.split(), cwd=build_directory, check=True)
            text = (build_directory / output).read_text()
            (OUTPUT_DIRECTORY / output).write_text(text.replace(f"{build_directory}/", ""))


def sample_pymc_trees():
    with pm.Model(coords={"school": SCHOOLS}) as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = pm.Normal("theta", mu, tau, dims="school")
        pm.Normal("y", theta, SIGMA, observed=Y, dims="school")
        sizes = {"chains": CHAIN_COUNT, "draws": DRAW_COUNT, "tune": 500}
        trees = {
            "pymc": pm.sample(**sizes, step=pm.NUTS(max_treedepth=MAX_DEPTH), cores=1, random_seed=1),
            "nutpie": nutpie.sample(
                nutpie.compile_pymc_model(model), **sizes, maxdepth=MAX_DEPTH, seed=1, save_warmup=False
            ),
        }
        for tree in trees.values():
            pm.compute_log_likelihood(tree)
            pm.sample_posterior_predictive(tree, extend_inferencedata=True, random_seed=1)
    return trees


def sample_numpyro_tree():
    def schools(y=None):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
        with numpyro.plate("school", len(Y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau)), SIGMA), obs=y)

    kernel = numpyro.infer.NUTS(schools, max_tree_depth=MAX_DEPTH)
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=500, num_samples=DRAW_COUNT, num_chains=CHAIN_COUNT)
    fields = ("potential_energy", "energy", "num_steps", "accept_prob", "adapt_state.step_size")
    mcmc.run(jax.random.key(1), Y, extra_fields=fields)
    replicates = numpyro.infer.Predictive(schools, mcmc.get_samples())(jax.random.key(2))
    return az.from_numpyro(mcmc, posterior_predictive=replicates, log_likelihood=True)


def read_cmdstan_draws(name, chains):
    """Return the draws after warm-up as a table, and the counts of divergences and saturated trees."""
    tables = []
    for chain in range(1, chains + 1):
        path = OUTPUT_DIRECTORY / f"{name}_{chain}.csv"
        before_sampling = path.read_text().partition("# Adaptation terminated")[0].splitlines()
        warmup_rows = sum(not line.startswith("#") for line in before_sampling) - 1
        tables.append(pd.read_csv(path, comment="#").iloc[warmup_rows:].assign(chain=chain))
    table = pd.concat(tables)
    return table, table["divergent__"].sum(), (table["treedepth__"] >= MAX_DEPTH).sum()


def read_netcdf_draws(name):
    """As read_cmdstan_draws. Saturation is the sampler's own flag."""
    tree = xr.load_datatree(OUTPUT_DIRECTORY / f"{name}.nc")
    table = pd.DataFrame({"chain": np.repeat(np.arange(1, CHAIN_COUNT + 1), DRAW_COUNT)})
    for scalar in ("mu", "tau"):
        table[scalar] = tree["posterior"][scalar].values.ravel()
    for label, array in (("theta", tree["posterior"]["theta"]), ("log_lik", tree["log_likelihood"]["y"])):
        table[[f"{label}.{j + 1}" for j in range(len(Y))]] = array.values.reshape(-1, len(Y))
    stats = tree["sample_stats"]
    return table, stats["diverging"].sum(), stats[SATURATION_FLAGS[name]].sum()


def compute_expected(table, divergences, saturated):
    command = ["Rscript", str(OUTPUT_DIRECTORY / "expected.R")]
    output = subprocess.run(command, input=table.to_csv(), text=True, capture_output=True, check=True).stdout
    counts = {"max_depth": MAX_DEPTH, "divergences": int(divergences), "saturated": int(saturated)}
    return counts | json.loads(output)


if __name__ == "__main__":
    numpyro.enable_x64()
    with tempfile.TemporaryDirectory() as build_directory:
        write_cmdstan(Path(build_directory))
    results = {
        name: compute_expected(*read_cmdstan_draws(name, chains))
        for name, (chains, _) in CMDSTAN_RUNS.items()
    }
    for name, tree in (sample_pymc_trees() | {"numpyro": sample_numpyro_tree()}).items():
        tree.to_netcdf(OUTPUT_DIRECTORY / f"{name}.nc", engine="h5netcdf")
        results[name] = compute_expected(*read_netcdf_draws(name))
    (OUTPUT_DIRECTORY / "expected.json").write_text(json.dumps(results, indent=1) + "\n")
