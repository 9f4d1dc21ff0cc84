"""What `bayesvet audit FIT` does, with ArviZ. Usage: audit_arviz.py FIT. The whole process is timed."""

import sys

import arviz as az
import numpy as np

tree = az.from_netcdf(sys.argv[1]).load()
print(az.summary(tree))
az.diagnose(tree)
replicates, y = tree["posterior_predictive"]["y"].values, tree["observed_data"]["y"].values
for statistic in (np.var, np.min, np.max):
    print(np.mean(statistic(replicates, axis=-1) >= statistic(y)))
az.loo_pit(tree)
print("elpd", az.loo(tree).elpd)
