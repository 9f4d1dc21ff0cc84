"""The 14 reference posteriors as bayesvet models, written as their files state them, and the matching rule.

    posterior = load(reference_directory, "radon")
    assert mismatches(bv.fit(posterior.model()), posterior.reference) == []

The directory holds `posteriors/NAME.json`, each with `data` and, per parameter, the flat lists `mean`, `sd` and
`ess_bulk` of a long reference run. Most come from posteriordb (github.com/stan-dev/posteriordb).
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import bayesvet as bv

HEAVY_TAILED = ("tau", "sigma_a", "sigma_b", "a")


@bv.model
def eight_schools(y, sigma):
    mu = bv.param("mu", bv.Normal(0, 5))
    tau = bv.param("tau", bv.HalfCauchy(5))
    theta = bv.param("theta", bv.Normal(mu, tau), shape=len(y))
    bv.observe("y", bv.Normal(theta, sigma), y)


@bv.model
def kidiq(kid_score, mom_hs, mom_iq):
    beta = bv.param("beta", bv.Flat(), shape=4)
    sigma = bv.param("sigma", bv.HalfCauchy(2.5))
    mean = beta[0] + beta[1] * mom_hs + beta[2] * mom_iq + beta[3] * mom_hs * mom_iq
    bv.observe("kid_score", bv.Normal(mean, sigma), kid_score)


@bv.model
def diamonds(y, X):
    b = bv.param("b", bv.Normal(0, 1), shape=X.shape[1])
    intercept = bv.param("intercept", bv.StudentT(3, 8, 10))
    sigma = bv.param("sigma", bv.HalfStudentT(3, 10))
    bv.observe("y", bv.Normal(intercept + (X - X.mean(axis=0)) @ b, sigma), y)


@bv.model
def wells(switched, dist, arsenic, educ):
    alpha = bv.param("alpha", bv.Flat())
    beta = bv.param("beta", bv.Flat(), shape=3)
    logit = alpha + beta[0] * dist / 100 + beta[1] * arsenic + beta[2] * educ / 4
    bv.observe("switched", bv.Bernoulli(logit=logit), switched)


@bv.model
def ar5(y):
    alpha = bv.param("alpha", bv.Normal(0, 10))
    beta = bv.param("beta", bv.Normal(0, 10), shape=5)
    sigma = bv.param("sigma", bv.HalfCauchy(2.5))
    lags = np.column_stack([y[5 - k : -k] for k in range(1, 6)])
    bv.observe("y", bv.Normal(alpha + lags @ beta, sigma), y[5:])


@bv.model
def absences(days, X):
    alpha = bv.param("alpha", bv.Normal(0, 5))
    beta = bv.param("beta", bv.Normal(0, 1), shape=X.shape[1])
    shape = bv.param("shape", bv.Exponential(rate=0.2))
    bv.observe("days", bv.NegativeBinomial(log_mean=alpha + X @ beta, shape=shape), days)


@bv.model
def radon(log_radon, county, log_uppm, floor):
    mu_alpha = bv.param("mu_alpha", bv.Normal(0, 10))
    beta = bv.param("beta", bv.Normal(0, 10), shape=2)
    sigma_alpha = bv.param("sigma_alpha", bv.HalfNormal(1))
    sigma_y = bv.param("sigma_y", bv.HalfNormal(1))
    alpha = bv.param("alpha", bv.Normal(mu_alpha, sigma_alpha), shape=386)
    mean = alpha[county] + beta[0] * log_uppm + beta[1] * floor
    bv.observe("log_radon", bv.Normal(mean, sigma_y), log_radon)


@bv.model
def irt_2pl(y):
    items, students = y.shape
    sigma_theta = bv.param("sigma_theta", bv.HalfCauchy(2))
    sigma_a = bv.param("sigma_a", bv.HalfCauchy(2))
    sigma_b = bv.param("sigma_b", bv.HalfCauchy(2))
    mu_b = bv.param("mu_b", bv.Normal(0, 5))
    theta = bv.param("theta", bv.Normal(0, sigma_theta), shape=students)
    a = bv.param("a", bv.LogNormal(0, sigma_a), shape=items)
    b = bv.param("b", bv.Normal(mu_b, sigma_b), shape=items)
    bv.observe("y", bv.Bernoulli(logit=a[:, None] * (theta - b[:, None])), y)


@bv.model
def germination(n, N, x1, x2):
    alpha = bv.param("alpha", bv.Normal(0, 5), shape=4)
    sigma = bv.param("sigma", bv.HalfCauchy(1))
    b = bv.param("b", bv.Normal(0, sigma), shape=len(n))
    logit = alpha[0] + alpha[1] * x1 + alpha[2] * x2 + alpha[3] * x1 * x2 + b
    bv.observe("n", bv.Binomial(N, logit=logit), n)


@bv.model
def garch(y, sigma1):
    mu = bv.param("mu", bv.Flat())
    alpha0 = bv.param("alpha0", bv.Flat(0))
    # Flat on the triangle: alpha1 has the marginal density 2 (1 - alpha1), and beta1 is uniform given it.
    alpha1 = bv.param("alpha1", bv.Beta(1, 2))
    beta1 = bv.param("beta1", bv.Uniform(0, 1 - alpha1))

    def step(variance, value):
        return alpha0 + alpha1 * (value - mu) ** 2 + beta1 * variance, variance

    bv.observe("y", bv.Normal(mu, np.sqrt(bv.scan(step, sigma1**2, y))), y)


@bv.model
def arma(y):
    mu = bv.param("mu", bv.Normal(0, 10))
    phi = bv.param("phi", bv.Normal(0, 2))
    theta = bv.param("theta", bv.Normal(0, 2))
    sigma = bv.param("sigma", bv.HalfCauchy(2.5))

    def step(mean, value):
        return mu + phi * value + theta * (value - mean), mean

    bv.observe("y", bv.Normal(bv.scan(step, mu + phi * mu, y), sigma), y)


@bv.model
def mixture(y):
    mu = bv.param("mu", bv.Ordered(bv.Normal(0, 2)), shape=2)
    sigma = bv.param("sigma", bv.HalfNormal(2), shape=2)
    theta = bv.param("theta", bv.Beta(5, 5))
    components = [bv.Normal(mu[0], sigma[0]), bv.Normal(mu[1], sigma[1])]
    bv.observe("y", bv.Mixture([theta, 1 - theta], components), y)


@bv.model
def hmm(y):
    theta1 = bv.param("theta1", bv.Dirichlet(np.ones(2)))
    theta2 = bv.param("theta2", bv.Dirichlet(np.ones(2)))
    mu = bv.param("mu", bv.Ordered(bv.Truncated(bv.Normal(np.array([3, 10]), 1), low=0)))

    def step(state, value):
        """The forward algorithm: `state` holds the states' probabilities given the earlier values."""
        joint = np.log(state) - 0.5 * (value - mu) ** 2 - 0.5 * np.log(2 * np.pi)
        log_density = np.logaddexp(joint[0], joint[1])
        filtered = np.exp(joint - log_density)
        return filtered[0] * theta1 + filtered[1] * theta2, log_density

    bv.factor("y", np.sum(bv.scan(step, np.full(2, 0.5), y)))


@bv.model
def gp_poisson(x, k):
    rho = bv.param("rho", bv.Gamma(shape=25, rate=4))
    alpha = bv.param("alpha", bv.HalfNormal(2))
    z = bv.param("z", bv.Normal(0, 1), shape=len(x))
    covariance = alpha**2 * np.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + 1e-10 * np.eye(len(x))
    f = np.linalg.cholesky(covariance) @ z
    bv.derived("f", f)
    bv.observe("k", bv.Poisson(log_mean=f), k)


MODELS = {
    "eight_schools": eight_schools,
    "kidiq": kidiq,
    "diamonds": diamonds,
    "wells": wells,
    "ar5": ar5,
    "absences": absences,
    "radon": radon,
    "irt_2pl": irt_2pl,
    "germination": germination,
    "garch": garch,
    "arma": arma,
    "mixture": mixture,
    "hmm": hmm,
    "gp_poisson": gp_poisson,
}


@dataclass(frozen=True)
class ReferencePosterior:
    name: str
    data: dict
    reference: dict

    def model(self):
        return MODELS[self.name](**self.data)


def load_posterior(reference_directory, name):
    stored = json.loads((Path(reference_directory) / "posteriors" / f"{name}.json").read_text())
    data = {
        key: np.array(value) if isinstance(value, list) else value for key, value in stored["data"].items()
    }
    return ReferencePosterior(name, data, stored["reference"])


def summarise_draws(draws, parameters):
    """Return the mean, sd and bulk ESS of `parameters` in `draws` (a Fit, or a dict of arrays), as in a reference."""
    summary = {}
    for name in parameters:
        values = np.asarray(draws[name])
        values = values.reshape(*values.shape[:2], -1)
        summary[name] = {
            "mean": values.mean(axis=(0, 1)),
            "sd": values.std(axis=(0, 1), ddof=1),
            "ess_bulk": bv.ess(values),
        }
    return summary


def compare_summaries(summary, reference):
    """Return a message for each element of `summary` that differs from `reference` or is NaN.

    The mean must be within 4.5 sd sqrt(1/ess + 1/ess_reference) of the reference, and the sd within 15%
    (25% for the heavy-tailed parameters).
    """
    messages = []
    for name, expected in reference.items():
        mean, sd, ess = (np.asarray(expected[key]) for key in ("mean", "sd", "ess_bulk"))
        actual = summary[name]
        if actual["mean"].shape != mean.shape:
            messages.append(f"{name} has {actual['mean'].size} elements, reference {mean.size}")
            continue
        tolerances = {
            "mean": 4.5 * sd * np.sqrt(1 / actual["ess_bulk"] + 1 / ess),
            "sd": (0.25 if name in HEAVY_TAILED else 0.15) * sd,
        }
        for key, target in (("mean", mean), ("sd", sd)):
            messages += [
                f"{name}[{i}] has {key} {actual[key][i]:.5g}, reference {target[i]:.5g} ± {tolerances[key][i]:.2g}"
                for i in np.flatnonzero(~(np.abs(actual[key] - target) <= tolerances[key]))
            ]
    return messages


def find_mismatches(draws, reference):
    """Return the differences of `draws` (a Fit, or a dict of arrays) from `reference`; empty if they match."""
    return compare_summaries(summarise_draws(draws, reference), reference)
