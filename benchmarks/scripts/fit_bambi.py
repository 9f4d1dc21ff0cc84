"""One fit by Bambi at its defaults, with four chains and no check. Usage: fit_bambi.py DATA FORMULA FAMILY"""

import sys

import bambi as bmb
import pandas as pd

if __name__ == "__main__":
    path, formula, family = sys.argv[1:]
    bmb.Model(formula, pd.read_csv(path), family=family).fit(chains=4, random_seed=1, progressbar=False)
