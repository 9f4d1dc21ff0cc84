"""Simulated arrays and tables shared by bayesvet and the peers."""

import numpy as np

FORMULA = "y ~ x0 + x1 + x2 + x3 + x4 + (1 | group)"


def simulate_log_likelihood(seed, draws=1000, rows=5000):
    """Return draws (4, draws) of a normal mean, and the log-likelihood (4, draws, rows) of data under them."""
    rng = np.random.default_rng(seed)
    mu = rng.normal(0, 0.1, size=(4, draws))
    return mu, -0.5 * (rng.normal(size=rows) - mu[..., None]) ** 2 - 0.5 * np.log(2 * np.pi)


def simulate_draws(seed, draws=1000, parameters=2000):
    return np.random.default_rng(seed).normal(size=(4, draws, parameters))


def simulate_unmixed_draws(seed, parameters):
    """Return draws in which one chain of the first parameter is shifted."""
    draws = simulate_draws(seed, parameters=parameters)
    draws[0, :, 0] += 1
    return draws


def simulate_model_set(seed, rows):
    """Return draws and log-likelihoods of three misspecified normal models, which stacking improves on."""
    rng = np.random.default_rng(seed)
    y, mu = rng.normal(0, 1.4, rows), rng.normal(0, rows**-0.5, (4, 1000))
    means = {"low": mu - 1, "middle": mu + 0.2, "high": mu + 1.3}
    return {name: (mean, -0.5 * (y - mean[..., None]) ** 2) for name, mean in means.items()}


def simulate_logistic(rows, predictors, groups):
    """Simulate a logistic regression with a random intercept for each of `groups` groups (0 for none)."""
    rng = np.random.default_rng(0)
    X, group = rng.normal(size=(rows, predictors)), rng.integers(max(groups, 1), size=rows)
    logit = -0.5 + X @ rng.normal(0, 0.3, predictors)
    if groups:
        logit += rng.normal(0, 0.7, groups)[group]
    return {"X": X, "y": rng.binomial(1, 1 / (1 + np.exp(-logit))), "group": group, "groups": groups}


def simulate_study(rows, groups=0):
    """Simulate the logistic regression of the `features` suite."""
    return simulate_logistic(rows, 5, groups)


def add_null_predictor(data):
    """Return `data` with an additional predictor that has no effect."""
    return data | {"X": np.column_stack([data["X"], np.random.default_rng(1).normal(size=len(data["y"]))])}


def simulate_table(rows, groups):
    """Return the data of `simulate_study` as the columns of FORMULA."""
    data = simulate_study(rows, groups)
    predictors = {f"x{k}": column for k, column in enumerate(data["X"].T)}
    return {"y": data["y"], **predictors, "group": np.char.add("g", data["group"].astype(str))}
