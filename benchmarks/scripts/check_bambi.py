"""What `bayesvet check DATA FORMULA` does for counts or binary data, with Bambi and ArviZ.

Usage: check_bambi.py DATA FORMULA FAMILY... The whole process is timed. No row is refitted and nothing is drawn.
"""

import sys

import arviz as az
import bambi as bmb
import numpy as np
import pandas as pd

STATISTICS = {"variance": np.var, "max": np.max, "zeros": lambda y, axis: np.mean(y == 0, axis=axis)}


def vet(formula, table, family):
    model = bmb.Model(formula, table, family=family)
    tree = model.fit(chains=4, random_seed=1, progressbar=False)
    print(az.summary(tree))
    az.diagnose(tree)
    model.predict(tree, kind="response")
    (response,) = tree["observed_data"].data_vars
    replicates, y = tree["posterior_predictive"][response].values, table[response].to_numpy()
    for name, statistic in STATISTICS.items():
        print(name, np.mean(statistic(replicates, axis=-1) >= statistic(y, axis=-1)))
    model.compute_log_likelihood(tree)
    model.compute_log_prior(tree)
    az.loo_pit(tree)
    print(az.psense_summary(tree, var_names=list(tree["log_prior"].data_vars)))
    return az.loo(tree, pointwise=True)


if __name__ == "__main__":
    path, formula, *families = sys.argv[1:]
    table = pd.read_csv(path)
    estimates = {family: vet(formula, table, family) for family in families}
    print(az.compare(estimates) if len(families) > 1 else f"elpd {estimates[families[0]].elpd}")
