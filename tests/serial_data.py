"""Simulated panels with serial correlation, and a model of them whose joint distribution is exactly normal."""

import numpy as np
import pandas as pd
from scipy import stats

import bayesvet as bv

PARTIALS = {1: [0.7], 2: [0.7, -0.4]}
SIGMA, GROUP_SD, COEFFICIENT_SD = 0.5, 0.8, 3.0


def compute_error_covariance(table, lag_count):
    """Return the covariance of AR errors, from the Yule-Walker equations of `PARTIALS[lag_count]`."""
    first, second = [*PARTIALS[lag_count], 0][:2]
    lags = np.abs(np.subtract.outer(table.week.to_numpy(), table.week.to_numpy())).astype(int)
    correlations = [1, first]
    while len(correlations) <= lags.max():
        correlations.append(first * (1 - second) * correlations[-1] + second * correlations[-2])
    variance = SIGMA**2 / (1 - first**2) / (1 - second**2)
    return variance * np.array(correlations)[lags] * compare_subjects(table)


def compare_subjects(table):
    return np.equal.outer(table.subject.to_numpy(), table.subject.to_numpy())


def compute_covariance(table, lag_count):
    """Return the covariance of `y` under `build_exact_model`, with every parameter integrated out."""
    design = np.column_stack([np.ones(len(table)), table.x])
    effects = COEFFICIENT_SD**2 * design @ design.T + GROUP_SD**2 * compare_subjects(table)
    return effects + compute_error_covariance(table, lag_count)


def simulate_panel(subject_count=5, week_count=9, lag_count=1, seed=1):
    """Return shuffled rows, of which a fifth are missing."""
    rng = np.random.default_rng(seed)
    subjects, weeks = np.divmod(np.arange(subject_count * week_count), week_count)
    table = pd.DataFrame(
        {"subject": [f"s{i}" for i in subjects], "week": weeks, "x": rng.normal(size=len(weeks))}
    )
    table = table.sample(frac=0.8, random_state=seed)
    covariance = GROUP_SD**2 * compare_subjects(table) + compute_error_covariance(table, lag_count)
    return table.assign(y=1 + 0.5 * table.x + np.linalg.cholesky(covariance) @ rng.normal(size=len(table)))


def build_exact_model(table, lag_count):
    """The variance parameters have priors so narrow that they are known."""
    names = ["ar[1]"] if lag_count == 1 else ["pacf[1]", "pacf[2]"]
    priors = {name: f"Constant({value})" for name, value in zip(names, PARTIALS[lag_count], strict=True)}
    priors |= {"sigma": bv.LogNormal(np.log(SIGMA), 1e-4), "sd": bv.LogNormal(np.log(GROUP_SD), 1e-4)}
    priors |= dict.fromkeys(["Intercept", "x"], bv.Normal(0, COEFFICIENT_SD))
    return bv.regression(f"y ~ x + (1 | subject) + ar(week, subject, p={lag_count})", table, priors=priors)


def compute_log_predictive(covariance, y, is_target, is_given):
    """Return log p(y[is_target] | y[is_given]) for y ~ Normal(0, `covariance`)."""

    def compute_log_density(mask):
        return (
            stats.multivariate_normal(cov=covariance[np.ix_(mask, mask)]).logpdf(y[mask])
            if mask.any()
            else 0.0
        )

    return compute_log_density(is_target | is_given) - compute_log_density(is_given)
