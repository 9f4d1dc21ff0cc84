"""One correctly specified model for each feature of formulas, on data simulated with NumPy and SciPy alone.

In every case the coefficient of `x` is `SLOPE`, and `RIGHT` has a random intercept unless the case replaces it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pandas as pd
from scipy import special, stats

GROUP_COUNT, TIME_COUNT = 30, 5
ROW_COUNT, SLOPE = GROUP_COUNT * TIME_COUNT, 0.5
RIGHT = "x + (1 | g)"
THRESHOLDS = np.array([-1.0, 0.2, 1.2])


@dataclass(frozen=True)
class Case:
    """`simulate(d)` returns `y`, or a dict of columns. `refusals` maps a function to a pattern for its error."""

    formula: str
    family: str
    simulate: Callable
    options: dict = field(default_factory=dict)
    refusals: dict = field(default_factory=dict)

    def build_table(self, seed):
        rng = np.random.default_rng(seed)
        g, t = np.divmod(np.arange(ROW_COUNT), TIME_COUNT)
        columns = {"g": g, "t": t, "x": rng.normal(size=ROW_COUNT), "w": rng.uniform(0, 1, ROW_COUNT)}
        columns |= {"v": rng.uniform(0, 1, ROW_COUNT), "f": rng.integers(0, 3, ROW_COUNT)}
        effects, errors = rng.normal(0, 0.5, GROUP_COUNT), rng.normal(size=ROW_COUNT)
        fixed = 0.3 + SLOPE * columns["x"]
        d = SimpleNamespace(
            **columns, rng=rng, effects=effects, e=errors, fixed=fixed, eta=fixed + effects[g]
        )
        d.u, d.mu, d.p = rng.random(ROW_COUNT), np.exp(d.eta), special.expit(d.eta)
        result = self.simulate(d)
        return pd.DataFrame(columns | (result if isinstance(result, dict) else {"y": result}))


def draw_level(d, probabilities):
    return np.sum(d.u[:, None] > np.cumsum(probabilities, axis=1)[:, :-1], axis=1)


def draw_cumulative(d, cdf, thresholds=THRESHOLDS, discrimination=1.0):
    return np.sum(
        d.u[:, None] > cdf(np.reshape(discrimination, (-1, 1)) * (thresholds - d.eta[:, None])), axis=1
    )


def draw_sequential(d):
    stops = d.rng.random((ROW_COUNT, 3)) < special.expit(THRESHOLDS - d.eta[:, None])
    return np.argmax(np.column_stack([stops, np.ones(ROW_COUNT)]), axis=1)


def draw_adjacent(d):
    log_odds = np.cumsum(np.column_stack([0 * d.eta, d.eta[:, None] - THRESHOLDS]), axis=1)
    return draw_level(d, special.softmax(log_odds, axis=1))


def draw_com_poisson(d, shape=1.6):
    counts = np.arange(60)
    return draw_level(
        d, special.softmax(shape * (np.outer(d.eta + 1, counts) - special.gammaln(counts + 1)), 1)
    )


def draw_hurdle(d, values):
    return np.where(d.rng.random(ROW_COUNT) < 0.3, 0, values)


def draw_positive_count(d, distribution):
    return distribution.ppf(distribution.cdf(0) + d.u * distribution.sf(0))


def draw_proportion(d, zero_probability, one_probability):
    beta = d.rng.beta(8 * d.p, 8 * (1 - d.p))
    return np.select([d.u < zero_probability, d.u > 1 - one_probability], [0, 1], beta)


def draw_correlated(d, correlation):
    return d.rng.multivariate_normal(np.zeros(TIME_COUNT), correlation, GROUP_COUNT).ravel()


def draw_autoregression(d):
    return draw_correlated(d, 0.6 ** np.abs(np.subtract.outer(range(TIME_COUNT), range(TIME_COUNT))))


def censor_times(d, times):
    limits = d.rng.uniform(0.5, 6, ROW_COUNT)
    return {"y": np.minimum(times, limits), "died": (times <= limits) * 1}


def censor_to_intervals(d):
    y = d.eta + d.e
    status = np.select([y > 1.5, y < -1.5, d.u < 0.5], ["right", "left", "interval"], "none")
    lower = np.where(status == "interval", np.floor(2 * y) / 2, np.clip(y, -1.5, 1.5))
    return {"y": lower, "status": status, "upper": lower + 0.5}


def draw_members(d):
    h = d.rng.integers(0, GROUP_COUNT, ROW_COUNT)
    return {"h": h, "y": d.fixed + d.effects[d.g] + d.effects[h] + d.e}


def create_link_case(link, family, simulate):
    return Case(f"y ~ {RIGHT}", family, simulate, {"link": link})


def create_family_case(family, simulate, left="y"):
    return Case(f"{left} ~ {RIGHT}", family, simulate)


def create_term_case(term, compute_term):
    return Case(f"y ~ {RIGHT} + {term}", "normal", lambda d: d.eta + compute_term(d) + 0.5 * d.e)


def create_prior_case(prior):
    options = {"priors": {"coefficients": prior}}
    return Case(f"y ~ {RIGHT} + w + v + t", "normal", lambda d: d.eta + 0.5 * d.e, options)


def create_negative_binomial(mean, shape=3):
    return stats.nbinom(shape, shape / (shape + mean))


_SURVIVAL_TIMES = {
    "weibull": lambda d: d.mu * d.rng.weibull(1.5, ROW_COUNT),
    "exponential": lambda d: d.rng.exponential(d.mu),
    "loglogistic": lambda d: d.mu * np.exp(d.rng.logistic(0, 0.3, ROW_COUNT)),
    "cox": lambda d: 2 * d.rng.exponential(1 / d.mu) ** 0.7,
}
_FAMILIES = {
    "skew_normal": lambda d: d.eta + stats.skewnorm.ppf(d.u, 3),
    "exgaussian": lambda d: d.eta + 0.5 * d.e + d.rng.exponential(1, ROW_COUNT),
    "hurdle_poisson": lambda d: draw_hurdle(d, draw_positive_count(d, stats.poisson(2 * d.mu))),
    "hurdle_negative_binomial": lambda d: draw_hurdle(
        d, draw_positive_count(d, create_negative_binomial(3 * d.mu))
    ),
    "hurdle_gamma": lambda d: draw_hurdle(d, d.rng.gamma(3, d.mu / 3)),
    "hurdle_lognormal": lambda d: draw_hurdle(d, np.exp(d.eta + 0.5 * d.e)),
    "zero_one_inflated_beta": lambda d: draw_proportion(d, 0.1, 0.15),
    "ordered_beta": lambda d: draw_proportion(d, special.expit(-2 - d.eta), special.expit(d.eta - 2)),
    "com_poisson": draw_com_poisson,
    "sequential": draw_sequential,
    "adjacent_category": draw_adjacent,
}
CASES = {
    # Responses
    "cens": create_family_case("normal", censor_to_intervals, "y | cens(status, upper)"),
    "limits": create_family_case(
        "normal", lambda d: np.clip(d.eta + d.e, -0.5, 2), "y | cens(lower=-0.5, upper=2)"
    ),
    "trunc": create_family_case(
        "normal", lambda d: stats.truncnorm.ppf(d.u, -1 - d.eta, np.inf, d.eta), "y | trunc(lb=-1)"
    ),
    "se": create_family_case("normal", lambda d: d.eta + (0.3 + d.w) * d.e, "y | se(0.3 + w)"),
    "weights": Case(
        "y | weights(n) ~ x",
        "bernoulli",
        lambda d: {"y": (d.u < special.expit(d.fixed)) * 1, "n": 1 + (d.w > 0.9)},
    ),
    "survey_weights": Case(
        "y | survey_weights(0.5 + w) ~ x",
        "normal",
        lambda d: d.fixed + d.e,
        refusals=dict.fromkeys(["predictive", "evidence"], "survey weights"),
    ),
    **{
        name: create_family_case(name, lambda d, draw=draw: censor_times(d, draw(d)), "y | event(died)")
        for name, draw in _SURVIVAL_TIMES.items()
    },
    # Links
    "probit": create_link_case("probit", "bernoulli", lambda d: (d.u < special.ndtr(d.eta)) * 1),
    "cloglog": create_link_case("cloglog", "ordinal", lambda d: draw_cumulative(d, stats.gumbel_l.cdf)),
    "cauchit": create_link_case("cauchit", "bernoulli", lambda d: (d.u < stats.cauchy.cdf(d.eta)) * 1),
    "log": create_link_case("log", "normal", lambda d: d.mu + 0.3 * d.e),
    "identity": create_link_case("identity", "poisson", lambda d: d.rng.poisson(4 + d.eta)),
    "inverse": create_link_case("inverse", "gamma", lambda d: d.rng.gamma(20, 1 / (4 + d.eta) / 20)),
    "sqrt": create_link_case("sqrt", "poisson", lambda d: d.rng.poisson((3 + d.eta) ** 2)),
    "softplus": create_link_case("softplus", "poisson", lambda d: d.rng.poisson(np.logaddexp(0, 1 + d.eta))),
    # Families
    **{name: create_family_case(name, simulate) for name, simulate in _FAMILIES.items()},
    "zero_inflated_binomial": create_family_case(
        "zero_inflated_binomial", lambda d: draw_hurdle(d, d.rng.binomial(8, d.p)), "y | trials(8)"
    ),
    "disc": Case(
        f"y ~ {RIGHT}; disc ~ 0 + w",
        "ordinal",
        lambda d: draw_cumulative(d, special.expit, discrimination=np.exp(d.w)),
    ),
    "cs": Case(
        f"y ~ {RIGHT} + cs(w)",
        "ordinal",
        lambda d: draw_cumulative(d, special.expit, THRESHOLDS * (1 + d.w[:, None])),
    ),
    "thres": Case(
        f"y | thres(gr=f) ~ {RIGHT}",
        "ordinal",
        lambda d: draw_cumulative(d, special.expit, THRESHOLDS * (1 + d.f[:, None] / 4)),
    ),
    # Terms
    "s": create_term_case("s(w)", lambda d: np.sin(5 * d.w)),
    "s by": create_term_case("s(w, by=C(f))", lambda d: d.f * np.sin(4 * d.w) / 2),
    "s cyclic": create_term_case("s(w, bs='cc', period=1)", lambda d: np.sin(2 * np.pi * d.w)),
    "t2": create_term_case("t2(w, v)", lambda d: 2 * np.sin(3 * d.w) * d.v),
    "gp": create_term_case("gp(w)", lambda d: np.sin(5 * d.w)),
    "mo": create_term_case("mo(f)", lambda d: np.sqrt(d.f)),
    "sum contrasts": create_term_case("C(f, Sum) + sin(2 * pi * w)", lambda d: d.f == 1),
    "ar": Case("y ~ x + ar(t, g)", "normal", lambda d: d.fixed + draw_autoregression(d)),
    "ar latent": Case(
        "y ~ x + ar(t, g)",
        "poisson",
        lambda d: d.rng.poisson(np.exp(1 + d.fixed + 0.6 * draw_autoregression(d))),
    ),
    "unstr": Case(
        "y ~ x + unstr(t, g)",
        "normal",
        lambda d: d.fixed + draw_correlated(d, 0.4 + 0.6 * np.eye(TIME_COUNT)),
    ),
    "mm": Case("y ~ x + (1 | mm(g, h))", "normal", draw_members),
    "student groups": Case(
        "y ~ x + (1 | gr(g, dist='student'))",
        "normal",
        lambda d: d.fixed + d.rng.standard_t(6, GROUP_COUNT)[d.g] + d.e,
    ),
    # Priors
    "horseshoe": create_prior_case("Horseshoe(expected_count=1)"),
    "r2d2": create_prior_case("R2D2()"),
    "constant": Case(
        f"y ~ {RIGHT} + w",
        "normal",
        lambda d: d.eta + d.w + d.e,
        {"priors": {"w": "Constant(1)", "sigma": "Constant(1)"}},
    ),
}
