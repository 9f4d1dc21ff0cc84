"""Files of simulated data and draws, which bayesvet and the peers both read. Each writer returns the paths."""

import numpy as np
import pandas as pd
import simulated
import xarray as xr


def write_table(directory, rows, groups):
    path = directory / f"table_{rows}.csv"
    pd.DataFrame(simulated.simulate_table(rows, groups)).to_csv(path, index=False, float_format="%.6g")
    return [path]


def write_netcdf(directory, rows):
    """Write a fit of a normal mean, with its data, log likelihood and replicates, as PyMC would save it."""
    rng = np.random.default_rng(0)
    y = rng.normal(size=rows)
    mu = rng.normal(y.mean(), rows**-0.5, (4, 1000, 1))
    dims, coords = ("chain", "draw", "row"), {"chain": range(4), "draw": range(1000)}
    groups = {
        "posterior": {"mu": (dims[:2], mu[..., 0])},
        "observed_data": {"y": ("row", y)},
        "log_likelihood": {"y": (dims, -0.5 * (y - mu) ** 2 - 0.5 * np.log(2 * np.pi))},
        "posterior_predictive": {"y": (dims, rng.normal(mu, 1, (4, 1000, rows)))},
    }
    path = directory / f"fit_{rows}.nc"
    datasets = {
        name: xr.Dataset(group, coords=None if name == "observed_data" else coords)
        for name, group in groups.items()
    }
    xr.DataTree.from_dict(datasets).to_netcdf(path, engine="h5netcdf")
    return [path]


def write_cmdstan(directory, parameters):
    header = ",".join(["lp__", *(f"x.{k + 1}" for k in range(parameters))])
    paths = [directory / f"output_{parameters}_{chain}.csv" for chain in range(4)]
    for path, draws in zip(paths, simulated.simulate_draws(0, parameters=parameters + 1), strict=True):
        np.savetxt(path, draws, "%.6g", ",", header=f"# num_samples = 1000\n{header}", comments="")
    return paths
