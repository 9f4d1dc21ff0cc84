"""Simulated regressions, correct or misspecified in one way, for measuring what the standard checks report."""

import warnings

import numpy as np
import pandas as pd

import bayesvet as bv
from bayesvet.checks.predictive.standard_checks import run_standard_checks

ROW_COUNT = 200
FAMILIES = ("normal", "poisson", "negative_binomial", "bernoulli", "gamma")
# fault: the family that is fitted, and the check that should detect it
FAULTS = {
    "overdispersion": ("poisson", "ppc.variance"),
    "excess zeros": ("poisson", "ppc.zeros"),
    "heavy tails": ("normal", "ppc.normality"),
    "variance by group": ("normal", "ppc.variance_ratio"),
    "variance with the mean": ("normal", "ppc.variance_ratio"),
    "serial correlation": ("normal", "ppc.autocorrelation"),
    "curvature": ("normal", "ppc.residual_correlation"),
    "skew": ("normal", "ppc.skewness"),
}


def simulate_autoregression(rng, count, phi):
    noise = rng.normal(size=count)
    for t in range(1, count):
        noise[t] += phi * noise[t - 1]
    return noise


def simulate_table(case, seed):
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=ROW_COUNT), rng.integers(3, size=ROW_COUNT)
    eta = 1 + 0.4 * x + 0.2 * g
    mean = np.exp(eta)
    y = {
        "normal": lambda: rng.normal(eta),
        "poisson": lambda: rng.poisson(mean),
        "negative_binomial": lambda: rng.poisson(mean * rng.gamma(2, 1 / 2, ROW_COUNT)),
        "bernoulli": lambda: rng.binomial(1, 1 / (1 + np.exp(1 - eta))),
        "gamma": lambda: mean * rng.gamma(3, 1 / 3, ROW_COUNT),
        "overdispersion": lambda: rng.poisson(mean * rng.gamma(2, 1 / 2, ROW_COUNT)),
        "excess zeros": lambda: rng.poisson(mean) * (rng.random(ROW_COUNT) > 0.25),
        "heavy tails": lambda: eta + rng.standard_t(2.5, ROW_COUNT),
        "variance by group": lambda: rng.normal(eta, 1 + (g == 1)),
        "variance with the mean": lambda: rng.normal(3 * eta, np.exp(eta - 1)),
        "serial correlation": lambda: eta + simulate_autoregression(rng, ROW_COUNT, 0.4),
        "curvature": lambda: rng.normal(eta + 0.4 * x**2),
        "skew": lambda: eta + rng.exponential(size=ROW_COUNT),
    }[case]()
    return pd.DataFrame({"y": y, "x": x, "g": np.array(["a", "b", "c"])[g]})


def run_checks(case, seed):
    family = FAULTS[case][0] if case in FAULTS else case
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bv.BayesvetWarning)
        fit = bv.fit(
            bv.regression("y ~ x + g", simulate_table(case, seed), family=family), seed=seed, progress=False
        )
    results = [*run_standard_checks(fit, seed=seed), bv.loo_pit(fit, seed=seed)]
    return {finding.check: finding for result in results for finding in result.findings}
