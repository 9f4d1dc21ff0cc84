"""Simulated regressions for the families and links beyond the basic ones. The simulators use only NumPy and SciPy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special, stats
from scipy.special import expit

import bayesvet as bv

COUNTS = np.arange(80)
CUTPOINTS = np.array([-1, 0.3, 1.5])
LABELS = ("0|1", "1|2", "2|3")


@dataclass
class FamilyModel:
    """`simulate(rng, x, z)` draws the response for a uniform x on (-1, 1) and a binary z, at the values `truth`."""

    formula: str
    family: str
    truth: dict
    simulate: Callable
    link: str | None = None

    def create_table(self, row_count, seed=1):
        rng = np.random.default_rng(seed)
        x, z = rng.uniform(-1, 1, row_count), rng.integers(0, 2, row_count)
        return pd.DataFrame({"y": self.simulate(rng, x, z), "x": x, "z": z})

    def build_model(self, row_count, seed=1, **options):
        return bv.regression(
            self.formula, self.create_table(row_count, seed), self.family, link=self.link, **options
        )


def draw_index(rng, weights):
    cumulative = np.cumsum(weights, axis=1)
    return (rng.random((len(weights), 1)) * cumulative[:, -1:] > cumulative).sum(axis=1)


def draw_skew_normal(rng, mean, sd, alpha):
    standard = stats.skewnorm(alpha)
    return mean + sd * (standard.rvs(len(mean), random_state=rng) - standard.mean()) / standard.std()


def draw_beta(rng, eta, phi):
    return rng.beta(phi * expit(eta), phi * expit(-eta))


def draw_bernoulli(rng, p):
    return 1 * (rng.random(len(p)) < p)


def draw_cumulative(rng, cdf):
    return (rng.random((len(cdf), 1)) > cdf).sum(axis=1)


def draw_sequential(rng, stopping):
    return np.cumprod(rng.random(stopping.shape) > stopping, axis=1).sum(axis=1)


def draw_ordered_beta(rng, eta, low, high, phi):
    latent = eta + rng.logistic(size=len(eta))
    return np.select([latent < low, latent > high], [0, 1], draw_beta(rng, eta, phi))


def name_thresholds(template, values):
    return {template.format(label): value for label, value in zip(LABELS, values, strict=True)}


def create_hurdle_model(family, extra, draw_positive):
    return FamilyModel(
        "y ~ x; hu ~ z",
        family,
        {"Intercept": 1, "x": 0.6, "hu_Intercept": -1, "hu_z": 0.8} | extra,
        lambda rng, x, z: draw_bernoulli(rng, expit(1 - 0.8 * z)) * draw_positive(rng, np.exp(1 + 0.6 * x)),
    )


FAMILY_MODELS = {
    "skew_normal": FamilyModel(
        "y ~ x; sigma ~ z; alpha ~ z",
        "skew_normal",
        {"Intercept": 50, "x": 6, "sigma_Intercept": 2, "sigma_z": 0.4, "alpha_Intercept": 3, "alpha_z": 1},
        lambda rng, x, z: draw_skew_normal(rng, 50 + 6 * x, np.exp(2 + 0.4 * z), 3 + z),
    ),
    "exgaussian": FamilyModel(
        "y ~ x; beta ~ z",
        "exgaussian",
        {"Intercept": 600, "x": 40, "sigma": 50, "beta_Intercept": 4.5, "beta_z": 0.4},
        lambda rng, x, z: (
            rng.normal(600 + 40 * x, 50) + np.exp(4.5 + 0.4 * z) * (rng.exponential(size=len(x)) - 1)
        ),
    ),
    "hurdle_poisson": create_hurdle_model(
        "hurdle_poisson", {}, lambda rng, mu: 1 + draw_index(rng, stats.poisson.pmf(COUNTS + 1, mu[:, None]))
    ),
    "hurdle_negative_binomial": create_hurdle_model(
        "hurdle_negative_binomial",
        {"shape": 3},
        lambda rng, mu: 1 + draw_index(rng, stats.nbinom.pmf(COUNTS + 1, 3, 3 / (3 + mu[:, None]))),
    ),
    "hurdle_gamma": create_hurdle_model("hurdle_gamma", {"shape": 3}, lambda rng, mu: rng.gamma(3, mu / 3)),
    "hurdle_lognormal": create_hurdle_model(
        "hurdle_lognormal", {"sigma": 0.5}, lambda rng, mu: rng.lognormal(np.log(mu), 0.5)
    ),
    "zero_inflated_binomial": FamilyModel(
        "y | trials(8) ~ x",
        "zero_inflated_binomial",
        {"Intercept": 0.2, "x": 0.6, "zi": 0.3},
        lambda rng, x, z: (rng.random(len(x)) > 0.3) * rng.binomial(8, expit(0.2 + 0.6 * x)),
    ),
    "zero_one_inflated_beta": FamilyModel(
        "y ~ x; coi ~ z",
        "zero_one_inflated_beta",
        {"Intercept": 0.2, "x": 0.6, "phi": 8, "zoi": 0.3, "coi_Intercept": -0.5, "coi_z": 1},
        lambda rng, x, z: np.where(
            rng.random(len(x)) < 0.3, draw_bernoulli(rng, expit(z - 0.5)), draw_beta(rng, 0.2 + 0.6 * x, 8)
        ),
    ),
    "ordered_beta": FamilyModel(
        "y ~ x; cutzero ~ z",
        "ordered_beta",
        {
            "Intercept": 0.2,
            "x": 0.9,
            "phi": 8,
            "cutzero_Intercept": -2,
            "cutzero_z": 0.7,
            "cutone": np.log(4),
        },
        lambda rng, x, z: draw_ordered_beta(rng, 0.2 + 0.9 * x, 0.7 * z - 2, 0.7 * z + 2, 8),
    ),
    "com_poisson": FamilyModel(
        "y ~ x",
        "com_poisson",
        {"Intercept": 1.5, "x": 0.4, "shape": 2.5},
        lambda rng, x, z: draw_index(rng, stats.poisson.pmf(COUNTS, np.exp(1.5 + 0.4 * x)[:, None]) ** 2.5),
    ),
    "sequential": FamilyModel(
        "y ~ z + cs(x)",
        "sequential",
        {"z": 0.5} | name_thresholds("cutpoint[{}]", [-0.5, -1, 0.5]) | name_thresholds("x[{}]", [1, 0, -1]),
        lambda rng, x, z: draw_sequential(
            rng, stats.gumbel_l.cdf([-0.5, -1, 0.5] - np.outer(x, [1, 0, -1]) - 0.5 * z[:, None])
        ),
        link="cloglog",
    ),
    "adjacent_category": FamilyModel(
        "y ~ x",
        "adjacent_category",
        {"x": 0.8} | name_thresholds("cutpoint[{}]", [0.3, -0.6, 0.4]),
        lambda rng, x, z: draw_index(
            rng, np.exp(np.outer(0.8 * x, range(4)) - np.cumsum([0, 0.3, -0.6, 0.4]))
        ),
    ),
    "ordinal with disc": FamilyModel(
        "y ~ x + z; disc ~ z",
        "ordinal",
        {"x": 0.8, "z": 0.4, "disc_z": -0.6} | name_thresholds("cutpoint[{}]", CUTPOINTS),
        lambda rng, x, z: draw_cumulative(
            rng, special.ndtr(np.exp(-0.6 * z)[:, None] * (CUTPOINTS - (0.8 * x + 0.4 * z)[:, None]))
        ),
        link="probit",
    ),
    # The first two thresholds nearly meet at x = -1.
    "ordinal with cs": FamilyModel(
        "y ~ cs(x)",
        "ordinal",
        name_thresholds("cutpoint[{}]", CUTPOINTS) | name_thresholds("x[{}]", [1.2, 0, 0.4]),
        lambda rng, x, z: draw_cumulative(rng, expit(CUTPOINTS - np.outer(x, [1.2, 0, 0.4]))),
    ),
    "ordinal with thres": FamilyModel(
        "y | thres(gr = z) ~ x",
        "ordinal",
        {"x": 0.8}
        | name_thresholds("cutpoint[0, {}]", CUTPOINTS)
        | name_thresholds("cutpoint[1, {}]", CUTPOINTS / 2),
        lambda rng, x, z: draw_cumulative(
            rng, stats.cauchy.cdf(np.outer(1 - z / 2, CUTPOINTS) - 0.8 * x[:, None])
        ),
        link="cauchit",
    ),
    # In these four the mean reaches the bound of its domain.
    "bernoulli, identity": FamilyModel(
        "y ~ x",
        "bernoulli",
        {"Intercept": 0.5, "x": 0.5},
        lambda rng, x, z: draw_bernoulli(rng, 0.5 + 0.5 * x),
        "identity",
    ),
    "binomial, log": FamilyModel(
        "y | trials(8) ~ x",
        "binomial",
        {"Intercept": -1, "x": 1},
        lambda rng, x, z: rng.binomial(8, np.exp(x - 1)),
        "log",
    ),
    "poisson, identity": FamilyModel(
        "y ~ x", "poisson", {"Intercept": 3, "x": 3}, lambda rng, x, z: rng.poisson(3 + 3 * x), "identity"
    ),
    "poisson, sqrt": FamilyModel(
        "y ~ x", "poisson", {"Intercept": 2, "x": 2}, lambda rng, x, z: rng.poisson((2 + 2 * x) ** 2), "sqrt"
    ),
    "gamma, inverse": FamilyModel(
        "y ~ x",
        "gamma",
        {"Intercept": 0.0105, "x": 0.01, "shape": 4},
        lambda rng, x, z: rng.gamma(4, 0.25 / (0.0105 + 0.01 * x)),
        "inverse",
    ),
    "normal, log": FamilyModel(
        "y ~ x",
        "normal",
        {"Intercept": 4, "x": 2, "sigma": 30},
        lambda rng, x, z: rng.normal(np.exp(4 + 2 * x), 30),
        "log",
    ),
    "negative_binomial, softplus": FamilyModel(
        "y ~ x",
        "negative_binomial",
        {"Intercept": 4, "x": 6, "shape": 3},
        lambda rng, x, z: rng.negative_binomial(3, 3 / (3 + np.logaddexp(0, 4 + 6 * x))),
        "softplus",
    ),
    "beta, cloglog": FamilyModel(
        "y ~ x",
        "beta",
        {"Intercept": -0.5, "x": 0.7, "phi": 15},
        lambda rng, x, z: draw_beta(rng, special.logit(stats.gumbel_l.cdf(0.7 * x - 0.5)), 15),
        "cloglog",
    ),
}
