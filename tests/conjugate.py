"""Small models whose posteriors and marginal likelihoods have closed forms."""

import numpy as np
from scipy import stats

import bayesvet as bv


@bv.model
def normal_mean(y, prior, sigma=1.0):
    bv.observe("y", bv.Normal(bv.param("mu", prior), sigma), y)


@bv.model
def linear(y, x=None, width=1.0):
    """Unit noise, an intercept with a Normal(0, 2) prior and, given `x`, a slope with a Normal(0, width) prior."""
    mean = bv.param("a", bv.Normal(0, 2))
    if x is not None:
        mean = mean + bv.param("b", bv.Normal(0, width)) * x
    bv.observe("y", bv.Normal(mean, 1), y)


@bv.model
def poisson(y, x):
    beta = bv.param("beta", bv.Normal(0, 2.5), shape=2)
    bv.observe("y", bv.Poisson(log_mean=beta[0] + beta[1] * x), y)


def compute_mean_posterior(y, prior_mean, prior_sd, prior_power=1.0, likelihood_power=1.0):
    """Return the posterior mean and sd of `normal_mean` with a normal prior and unit noise."""
    prior_precision, data_precision = prior_power / prior_sd**2, likelihood_power * len(y)
    precision = prior_precision + data_precision
    return (prior_precision * prior_mean + data_precision * np.mean(y)) / precision, precision**-0.5


def compute_linear_evidence(y, x=None, width=1.0):
    covariance = np.eye(len(y)) + 4 + (0 if x is None else width**2 * np.outer(x, x))
    return stats.multivariate_normal(np.zeros(len(y)), covariance).logpdf(y)
