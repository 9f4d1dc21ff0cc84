"""Simulated data from each family of regression, for which the model is true."""

import numpy as np
import pandas as pd
from scipy.special import expit

import bayesvet as bv

GROUPS = {
    "none": "",
    "intercept": " + (1 | g)",
    "slopes": " + (x | g)",
    "nested": " + (1 | g/h)",
    "crossed": " + (1 | g) + (1 | h)",
}
_TRIALS = 12


def _simulate_counts(rng, eta, shape=None):
    return rng.poisson(np.exp(1 + eta) * (rng.gamma(shape, 1 / shape, len(eta)) if shape else 1))


def _simulate_proportions(rng, eta):
    return rng.beta(10 * expit(eta), 10 * expit(-eta))


RESPONSES = {
    "normal": lambda rng, eta: rng.normal(eta),
    "student_t": lambda rng, eta: eta + rng.standard_t(5, len(eta)),
    "lognormal": lambda rng, eta: rng.lognormal(eta, 0.6),
    "gamma": lambda rng, eta: rng.gamma(4, np.exp(eta) / 4),
    "beta": _simulate_proportions,
    "bernoulli": lambda rng, eta: rng.binomial(1, expit(eta)),
    "binomial": lambda rng, eta: rng.binomial(_TRIALS, expit(eta)),
    "beta_binomial": lambda rng, eta: rng.binomial(_TRIALS, _simulate_proportions(rng, eta)),
    "poisson": _simulate_counts,
    "negative_binomial": lambda rng, eta: _simulate_counts(rng, eta, 3),
    "zero_inflated_poisson": lambda rng, eta: _simulate_counts(rng, eta) * (rng.random(len(eta)) > 0.25),
    "zero_inflated_negative_binomial": lambda rng, eta: (
        _simulate_counts(rng, eta, 3) * (rng.random(len(eta)) > 0.25)
    ),
    "ordinal": lambda rng, eta: np.searchsorted([-1, 0, 1.2], rng.logistic(eta)),
    "categorical": lambda rng, *etas: np.argmax(rng.gumbel([0 * etas[0], *etas]), axis=0),
}


def simulate_regression(family, groups, row_count, seed=0):
    rng, group_count = np.random.default_rng(seed), int(row_count**0.5 * 1.3)
    x, f = rng.normal(size=row_count), rng.integers(0, 2, row_count)
    g, h = (
        rng.permutation(row_count) % group_count,
        rng.integers(0, 3 if groups == "nested" else 8, row_count),
    )

    def simulate_predictor():
        eta = 0.1 + 0.5 * x - 0.3 * f
        effects = rng.multivariate_normal([0, 0], [[0.36, 0.07], [0.07, 0.16]], group_count)[g]
        eta += effects[:, 0] * (groups != "none") + effects[:, 1] * x * (groups == "slopes")
        second_effects = rng.normal(0, 0.4, (group_count, 8))
        return (
            eta + second_effects[g, h] * (groups == "nested") + second_effects[0, h] * (groups == "crossed")
        )

    y = RESPONSES[family](rng, *(simulate_predictor() for _ in range(1 + (family == "categorical"))))
    table = pd.DataFrame({"y": y, "x": x, "f": np.array(["a", "b"])[f], "g": g, "h": h, "n": _TRIALS})
    response = "y | trials(n)" if family in ("binomial", "beta_binomial") else "y"
    return bv.regression(f"{response} ~ x + f{GROUPS[groups]}", table, family=family)


def build_many_coefficient_model(family, design, row_count, coefficient_count, seed=0):
    """Return a correct regression with "dummies" (rows sorted by level) or "slopes" for `coefficient_count` terms."""
    rng = np.random.default_rng(seed)
    if design == "dummies":
        g = np.arange(row_count) * coefficient_count // row_count
        table, terms = pd.DataFrame({"g": g}), "C(g)"
        eta = rng.normal(0, 0.5, coefficient_count)[g]
    else:
        table = pd.DataFrame(rng.normal(size=(row_count, coefficient_count))).add_prefix("x")
        terms = " + ".join(table)
        eta = table.to_numpy() @ rng.normal(0, 0.5 / coefficient_count**0.5, coefficient_count)
    response = "y | trials(n)" if "binomial" in family and "negative" not in family else "y"
    return bv.regression(
        f"{response} ~ {terms}", table.assign(y=RESPONSES[family](rng, eta), n=_TRIALS), family
    )
