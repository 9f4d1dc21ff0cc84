"""Simulated regressions on which a default prior can shrink a real effect, and their maximum-likelihood intervals."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import optimize, stats
from scipy.special import expit, log_expit


@dataclass(frozen=True)
class Scenario:
    """`draw_columns(rng)` gives the predictors, of which the last is `x`. `truth` is the intercept, then the slopes."""

    family: str
    draw_columns: object
    truth: tuple

    def simulate(self, rng):
        """Return the formula and the table of one data set."""
        columns = np.column_stack(self.draw_columns(rng))
        eta = self.truth[0] + columns @ self.truth[1:]
        y = {
            "normal": lambda: rng.normal(eta, 0.5),
            "bernoulli": lambda: rng.binomial(1, expit(eta)),
            "poisson": lambda: rng.poisson(np.exp(eta)),
            "ordinal": lambda: np.digitize(eta + rng.logistic(size=len(eta)), [0, 3]),
        }[self.family]()
        names = [*"abcd"[: columns.shape[1] - 1], "x"]
        return f"y ~ {' + '.join(names)}", {"y": y} | dict(zip(names, columns.T, strict=True))

    def compute_deviance(self, y, eta, extra):
        """Return minus twice the log likelihood, up to a constant. `extra` is the log gap between two cutpoints."""
        if self.family == "normal":
            return len(y) * np.log(np.sum((y - eta) ** 2))
        if self.family == "poisson":
            return 2 * np.sum(np.exp(eta) - y * eta)
        if self.family == "bernoulli":
            return -2 * np.sum(log_expit((2 * y - 1) * eta))
        gap = np.exp(extra)
        low, high = np.array([-np.inf, 0, gap])[y], np.array([0, gap, np.inf])[y]
        return -2 * np.sum(log_expit(high - eta) + log_expit(eta - low) + np.log(-np.expm1(low - high)))

    def is_in_profile_interval(self, table):
        """Return whether the 95% profile-likelihood interval of `x` covers its true slope."""
        y, *predictors = table.values()
        design = np.column_stack([np.ones(len(y)), *predictors])
        true_eta = design @ self.truth

        def minimise_deviance(columns):
            basis = np.linalg.qr(columns)[0]

            def compute_objective(values):
                return self.compute_deviance(y, true_eta + basis @ values[1:], np.log(3) + values[0])

            with np.errstate(all="ignore"):
                return optimize.minimize(compute_objective, np.zeros(1 + basis.shape[1])).fun

        return minimise_deviance(design[:, :-1]) - minimise_deviance(design) < stats.chi2(1).ppf(0.95)


def draw_collinear(rng, row_count, noise):
    shared = rng.normal(0, 10, row_count)
    return shared, shared + rng.normal(0, noise, row_count)


def draw_with_outlier(rng):
    return [np.append(rng.normal(size=199), 5000)]


def draw_with_rare_dummy(rng):
    return rng.normal(size=300), 1.0 * (np.arange(300) < 12)


SCENARIOS = {
    "ordinary, logistic": Scenario(
        "bernoulli", lambda rng: rng.normal(size=(3, 100)).tolist(), (-0.5, 0.5, 0, 1)
    ),
    "skewed, logistic": Scenario("bernoulli", lambda rng: [rng.lognormal(0, 1.8, 300)], (-2, 1)),
    "skewed, Poisson": Scenario("poisson", lambda rng: [rng.lognormal(0, 1.8, 200)], (1, -0.5)),
    "steep, logistic": Scenario("bernoulli", lambda rng: [rng.uniform(0, 100, 300)], (-6, 0.3)),
    "steep, ordinal": Scenario("ordinal", lambda rng: [rng.uniform(0, 100, 200)], (-6, 0.3)),
    "collinear, normal": Scenario("normal", partial(draw_collinear, row_count=100, noise=0.5), (0, -1, 1)),
    "collinear, logistic": Scenario(
        "bernoulli", partial(draw_collinear, row_count=200, noise=0.2), (0, -1.5, 1.5)
    ),
    "rare dummy, logistic": Scenario("bernoulli", draw_with_rare_dummy, (-1.5, 1, 2)),
    "outlier, logistic": Scenario("bernoulli", draw_with_outlier, (0, 0.4)),
}
