"""Simulated regressions with one planted misfit, each with the statistic of the classical test that knows its form.

A kind's `simulate(rng, size)` gives a table, which follows the fitted model at a `size` of 0. Large values of its
statistic show the misfit, and `max_size` bounds the search for the size at which that test has 95% power.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtri

type Table = dict[str, np.ndarray]


class Kind(NamedTuple):
    cause: str
    formula: str
    family: str
    simulate: Callable[[np.random.Generator, float], Table]
    compute_statistic: Callable[[Table], float]
    max_size: float = 2.0


def fit_glm(y, columns, family="normal"):
    """Return the weighted design, the Pearson residuals and the linear predictor of a maximum likelihood fit."""
    design = np.column_stack([np.ones(len(y)), *columns])
    eta = {"normal": y, "bernoulli": 0.0 * y}.get(family, np.full(len(y), np.log(np.abs(y).mean())))
    for _ in range(2 if family == "normal" else 8):
        mean = {"normal": np.positive, "bernoulli": expit}.get(family, np.exp)(eta)
        sd = np.sqrt(
            {"bernoulli": mean * (1 - mean), "poisson": mean, "gamma": mean**2}.get(family, 1 + 0 * y)
        )
        root = sd if family in ("bernoulli", "poisson") else np.ones(len(y))
        weighted, residuals, last_eta = design * root[:, None], (y - mean) / sd, eta
        eta = design @ np.linalg.solve(weighted.T @ weighted, weighted.T @ (root * eta + residuals))
    return weighted, residuals, last_eta


def score_columns(y, columns, added, family="normal"):
    """Return Rao's statistic for the columns `added`, divided by the dispersion."""
    design, residuals, _ = fit_glm(y, columns, family)
    basis = np.linalg.qr(np.column_stack([design, design[:, :1] * np.column_stack(added)]))[0]
    return np.square(basis.T @ residuals).sum() / np.square(residuals).mean()


def get_residuals(t, family="normal"):
    return fit_glm(t["y"], [t["x"], t["z"], t["f"] == "b"], family)[1]


def simulate_predictors(rng, row_count):
    t = {"x": rng.normal(size=row_count), "z": rng.uniform(-1.7, 1.7, row_count)}
    t["f"] = rng.choice(["a", "b"], row_count)
    return t, 0.5 * t["x"] - 0.3 * t["z"] + 0.4 * (t["f"] == "b")


def simulate_response(rng, family, eta):
    return {
        "normal": lambda: rng.normal(eta),
        "bernoulli": lambda: rng.binomial(1, expit(eta)),
        "poisson": lambda: rng.poisson(np.exp(eta + 0.5)),
        "gamma": lambda: rng.gamma(3, np.exp(eta) / 3),
        "negative_binomial": lambda: rng.poisson(rng.gamma(3, np.exp(eta + 1.5) / 3)),
        "ordinal": lambda: np.searchsorted([-1, 0.2, 1.3], rng.logistic(eta)),
    }[family]()


_TEST_FAMILIES = {"negative_binomial": "gamma", "ordinal": "normal"}
FORMULA = "y ~ x + z + f"


def plant_term(cause, family, row_count, build_term):
    def simulate(rng, size):
        t, eta = simulate_predictors(rng, row_count)
        return t | {"y": simulate_response(rng, family, eta + size * build_term(t))}

    def compute_statistic(t):
        columns = [t["x"], t["z"], t["f"] == "b"]
        return score_columns(t["y"], columns, [build_term(t)], _TEST_FAMILIES.get(family, family))

    return Kind(cause, FORMULA, family, simulate, compute_statistic, 2.0 if family != "poisson" else 1.0)


def plant_response(cause, family, row_count, simulate_y, compute_statistic, max_size=2.0):
    def simulate(rng, size):
        t, eta = simulate_predictors(rng, row_count)
        return t | {"y": simulate_y(rng, t, eta, size)}

    return Kind(cause, FORMULA, family, simulate, compute_statistic, max_size)


def plant_groups(cause, family, shape, term, simulate_effects, compute_statistic, max_size=2.0):
    """`shape` is the number of groups and their size. `simulate_effects` gives an array of that shape."""

    def simulate(rng, size):
        t, eta = simulate_predictors(rng, shape[0] * shape[1])
        codes, times = np.indices(shape).reshape(2, -1)
        t |= {"g": np.char.add("g", codes.astype(str)), "week": times}
        effects = np.broadcast_to(simulate_effects(rng, t["x"].reshape(shape), size), shape).ravel()
        is_error = cause == "serial_correlation" and family == "normal"
        return t | {"y": eta + effects if is_error else simulate_response(rng, family, eta + effects)}

    def compute_from_residuals(t):
        residuals = get_residuals(t, _TEST_FAMILIES.get(family, family))
        return compute_statistic((residuals / residuals.std()).reshape(shape), t["x"].reshape(shape))

    return Kind(cause, FORMULA + term, family, simulate, compute_from_residuals, max_size)


def centre_rows(values):
    return values - values.mean(axis=1, keepdims=True)


def standardise_moment(values, order):
    return np.mean((values - values.mean()) ** order) / values.std() ** order


def simulate_intercepts(rng, x, size):
    return size * rng.normal(size=(len(x), 1))


def simulate_slopes(rng, x, size):
    return simulate_intercepts(rng, x, 0.6) + x * simulate_intercepts(rng, x, size)


def simulate_series(rng, x, size):
    errors, correlation = rng.normal(size=x.shape), min(size, 0.95)
    for time in range(1, x.shape[1]):
        errors[:, time] = correlation * errors[:, time - 1] + np.sqrt(1 - correlation**2) * errors[:, time]
    return errors + simulate_intercepts(rng, x, 0.7 * (len(x) > 1))


def score_intercepts(residuals, x):
    return residuals.mean(axis=1).var()


def score_slopes(residuals, x):
    return np.square(np.vecdot(centre_rows(residuals), x)).sum() / np.square(centre_rows(residuals)).sum()


def score_lag(residuals, x):
    residuals = centre_rows(residuals)
    return np.sum(residuals[:, 1:] * residuals[:, :-1]) / np.square(residuals).sum()


def score_spread(build_column):
    return lambda t: abs(np.corrcoef(np.square(get_residuals(t)), build_column(t))[0, 1])


def score_zeros(t):
    means = np.exp(fit_glm(t["y"], [t["x"], t["z"], t["f"] == "b"], "poisson")[2])
    probabilities = np.maximum(np.exp(-means), 0.01)
    return np.sum((t["y"] == 0) / probabilities - 1) / np.sqrt(
        np.sum(1 / probabilities - 1) - 0.9 * means.sum()
    )


def score_link(t):
    columns = [t["x"], t["z"], t["f"] == "b"]
    return score_columns(t["y"], columns, [fit_glm(t["y"], columns, "bernoulli")[2] ** 2], "bernoulli")


def score_thresholds(t):
    """Return the difference between the slopes of x in the first and the last binary split (Brant's test)."""
    columns = [t["x"], t["z"], t["f"] == "b"]
    low, high = (fit_glm(1.0 * (t["y"] > level), columns, "bernoulli")[2] for level in (0, 2))
    return abs(np.linalg.lstsq(np.column_stack([np.ones(len(low)), *columns]), low - high)[0][1])


def score_outlier(t):
    design, residuals, _ = fit_glm(t["y"], [t["x"], t["z"], t["f"] == "b"])
    return np.max(residuals**2 / (1 - np.square(np.linalg.qr(design)[0]).sum(axis=1))) / residuals.var()


def simulate_outlier(rng, t, eta, size):
    eta[0] += 0.5 * (4.5 - t["x"][0]) - size
    t["x"][0] = 4.5
    return rng.normal(eta)


def simulate_confounder(rng, t, eta, size):
    t["w"] = 0.7 * t["x"] + 0.7 * rng.normal(size=len(eta))
    return rng.normal(eta + size * t["w"])


def simulate_skewed_link(rng, t, eta, size):
    """The Aranda-Ordaz family, from the logit at a `size` of 0, through the cloglog at 1."""
    shape = max(1 - size, -0.9) or 1e-9
    survival = np.maximum(1 + shape * np.exp(2 * eta - 1), 1e-12) ** (-1 / shape)
    return rng.binomial(1, 1 - np.minimum(survival, 1))


def simulate_thresholds(rng, t, eta, size):
    cutpoints = np.array([-1.5, 0.2, 1.8]) + size * np.outer(t["x"].clip(-2, 2), [-0.5, 0, 0.5])
    return (rng.logistic(eta)[:, None] > cutpoints).sum(axis=1)


def simulate_t(rng, size, shape):
    return rng.standard_t(1 / max(size, 1e-3), shape)


def simulate_skewed(rng, size, count):
    shape = 4 / max(size, 1e-3) ** 2  # `size` is the skewness
    return (rng.gamma(shape, size=count) - shape) / np.sqrt(shape)


def simulate_underdispersed(rng, t, eta, size):
    trials = np.ceil(np.exp(eta + 1.5) / np.clip(size, 1e-3, 0.95))
    return rng.binomial(trials.astype(int), np.exp(eta + 1.5) / trials)


def simulate_floor(rng, t, eta, size):
    y = rng.normal(eta)
    return np.maximum(y, np.quantile(y, min(size, 0.9)))


def score_normality(values):
    return -np.corrcoef(np.sort(values), ndtri((np.arange(len(values)) + 0.5) / len(values)))[0, 1]


def score_dispersion(t):
    return np.square(get_residuals(t, "poisson")).mean()


def build_square(t):
    return t["x"] ** 2 - 1


def build_slope_difference(t):
    return t["x"] * ((t["f"] == "b") - 0.5)


# fmt: off
KINDS = {
    "quadratic, normal": plant_term("nonlinearity", "normal", 150, build_square),
    "quadratic, binary": plant_term("nonlinearity", "bernoulli", 500, build_square),
    "quadratic, ordinal": plant_term("nonlinearity", "ordinal", 300, build_square),
    "sine, Poisson": plant_term("nonlinearity", "poisson", 250, lambda t: np.sin(3 * t["z"])),
    "hinge, gamma": plant_term("nonlinearity", "gamma", 200, lambda t: np.maximum(t["z"], 0)),
    "interaction, normal": plant_term("interaction", "normal", 200, build_slope_difference),
    "interaction, binary": plant_term("interaction", "bernoulli", 600, lambda t: t["x"] * t["z"]),
    "interaction, negative binomial": plant_term("interaction", "negative_binomial", 250, build_slope_difference),
    "link, binary": plant_response("link", "bernoulli", 3000, simulate_skewed_link, score_link, 1.9),
    "thresholds, ordinal": plant_response("proportional_odds", "ordinal", 600, simulate_thresholds, score_thresholds),
    "clustering, normal": plant_groups("clustering", "normal", (25, 8), "", simulate_intercepts, score_intercepts),
    "clustering, binary": plant_groups("clustering", "bernoulli", (40, 12), "", simulate_intercepts, score_intercepts),
    "clustering, Poisson": plant_groups("clustering", "poisson", (12, 20), "", simulate_intercepts, score_intercepts),
    "slopes, normal": plant_groups("varying_slope", "normal", (30, 8), " + (1 | g)", simulate_slopes, score_slopes),
    "slopes, binary": plant_groups("varying_slope", "bernoulli", (40, 20), " + (1 | g)", simulate_slopes, score_slopes),
    "serial, panel": plant_groups(
        "serial_correlation", "normal", (30, 8), " + (1 | g)", simulate_series, score_lag, 0.9
    ),
    "serial, one series": plant_groups("serial_correlation", "normal", (1, 150), "", simulate_series, score_lag, 0.9),
    "heavy-tailed groups": plant_groups(
        "group_distribution", "normal", (150, 4), " + (1 | g)",
        lambda rng, x, size: 1.5 * simulate_t(rng, size, (len(x), 1)),
        lambda residuals, x: standardise_moment(residuals.mean(axis=1), 4), 0.8,
    ),
    "spread by number": plant_response(
        "heteroscedasticity", "normal", 200,
        lambda rng, t, eta, size: rng.normal(eta, np.exp(size * t["x"])), score_spread(lambda t: t["x"]), 1,
    ),
    "spread by factor": plant_response(
        "heteroscedasticity", "normal", 120,
        lambda rng, t, eta, size: rng.normal(eta, np.exp(size * (t["f"] == "b"))),
        score_spread(lambda t: t["f"] == "b"),
    ),
    "heavy tails": plant_response(
        "heavy_tails", "normal", 400,
        lambda rng, t, eta, size: eta + simulate_t(rng, size, len(eta)),
        lambda t: standardise_moment(get_residuals(t), 4), 0.6,
    ),
    "skewness": plant_response(
        "skewness", "normal", 200,
        lambda rng, t, eta, size: eta + simulate_skewed(rng, size, len(eta)),
        lambda t: abs(standardise_moment(get_residuals(t), 3)),
    ),
    "floor": plant_response(
        "censoring", "normal", 300, simulate_floor, lambda t: score_normality(get_residuals(t)), 0.8
    ),
    "overdispersion": plant_response(
        "overdispersion", "poisson", 200,
        lambda rng, t, eta, size: rng.poisson(rng.gamma(1 / (size + 1e-6), np.exp(eta + 1) * (size + 1e-6))),
        score_dispersion, 1,
    ),
    "underdispersion": plant_response(
        "underdispersion", "poisson", 200, simulate_underdispersed, lambda t: -score_dispersion(t), 0.9
    ),
    "zero inflation": plant_response(
        "zero_inflation", "poisson", 250,
        lambda rng, t, eta, size: rng.poisson(np.exp(eta + 0.7)) * (rng.random(len(eta)) > size), score_zeros, 0.45,
    ),
    "influential row": plant_response("influential_rows", "normal", 80, simulate_outlier, score_outlier, 12),
    "confounder": plant_response(
        "unused_column", "normal", 200, simulate_confounder,
        lambda t: score_columns(t["y"], [t["x"], t["z"], t["f"] == "b"], [t["w"]]),
    ),
}
# fmt: on
