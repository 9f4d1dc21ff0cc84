"""Both log tails and their gradients against mpmath, at the predictors and values that censoring can meet."""

import mpmath as mp
import numpy as np
import pytest
from scipy import special, stats

import bayesvet.distributions as d
from bayesvet.compiler.kernel import Kernel
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.node import variable
from bayesvet.graph.ops.elementwise import exp, expit


def compute_gamma_tails(a, x):
    lower = x**a * mp.exp(-x) * mp.hyp1f1(1, a + 1, x) / mp.gamma(a + 1) if x < a + 1 else None
    upper = mp.gammainc(a, x, mp.inf, regularized=True) if lower is None else 1 - lower
    return 1 - upper if lower is None else lower, upper


def compute_beta_tails(a, b, logit):
    if logit > 0:
        return compute_beta_tails(b, a, -logit)[::-1]
    x = mp.sigmoid(logit)
    lower = x**a * (1 - x) ** b * mp.hyp2f1(a + b, 1, a + 1, x) / (a * mp.beta(a, b))
    return lower, 1 - lower


def compute_exgaussian_tails(x, mean, beta):
    z = x - mean + beta
    scaled_density = mp.exp((0.5 / beta - z) / beta) * mp.ncdf(z - 1 / beta)
    return mp.ncdf(z) - scaled_density, mp.ncdf(-z) + scaled_density


# The distribution of a predictor eta and a log dispersion t, a value, its exact tails, and pairs (eta, t).
CASES = {
    "gamma": (
        lambda eta, t: d.Gamma(shape=exp(t), rate=exp(t) * exp(-eta)),
        2,
        lambda eta, t: compute_gamma_tails(mp.exp(t), 2 * mp.exp(t - eta)),
        [(0, 0), (-8, 1), (-60, 1), (-400, 1), (40, 1), (800, 1), (800, -3), (0, -30), (-40, -30), (3, 6)],
    ),
    "beta": (
        lambda eta, t: d.Beta(exp(t) * expit(eta), exp(t) * expit(-eta)),
        0.25,
        lambda eta, t: compute_beta_tails(
            mp.exp(t) * mp.sigmoid(eta), mp.exp(t) * mp.sigmoid(-eta), -mp.log(3)
        ),
        [(0, 0), (-20, 2), (20, 2), (-45, 2), (45, 2), (-800, 2), (800, 2), (-3, 7), (3, 7), (0, -30)],
    ),
    "beta near 0": (
        lambda eta, t: d.Beta(exp(t) * expit(eta), exp(t) * expit(-eta)),
        2**-10,
        lambda eta, t: compute_beta_tails(
            mp.exp(t) * mp.sigmoid(eta), mp.exp(t) * mp.sigmoid(-eta), -mp.log(1023)
        ),
        [(-14, 2), (-20, 2), (-45, 2), (45, 2), (-25, -20)],
    ),
    "negative binomial": (
        lambda eta, t: d.NegativeBinomial(log_mean=eta, shape=exp(t)),
        3,
        lambda eta, t: compute_beta_tails(mp.exp(t), 4, t - eta),
        [(0, 0), (-40, 1), (40, 1), (-400, 1), (800, 1), (800, -2), (1, -30), (30, -30), (1, 30), (6, 30)],
    ),
    "poisson": (
        lambda eta, t: d.Poisson(log_mean=eta + t),
        3,
        lambda eta, t: compute_gamma_tails(4, mp.exp(eta + t))[::-1],
        [(0, 0), (-400, 0), (8, 0), (400, 0)],
    ),
    "binomial": (
        lambda eta, t: d.Binomial(5, logit=eta + t),
        3,
        lambda eta, t: compute_beta_tails(4, 2, eta + t)[::-1],
        [(0, 0), (-400, 0), (800, 0)],
    ),
    "exgaussian": (
        lambda eta, t: d.ExGaussian(mean=eta, sigma=1, beta=exp(t)),
        0,
        lambda eta, t: compute_exgaussian_tails(0, eta, mp.exp(t)),
        [(0, 0), (50, 0), (-900, 0), (3, -12), (-3, -12), (0, 12)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_log_tails_and_gradients_match_mpmath(name):
    build, x, compute_exact, points = CASES[name]
    inputs = [variable("eta"), variable("t")]
    tails = build(*inputs).log_tail_probabilities(x)
    kernel = Kernel(inputs, [node for tail in tails for node in (tail, *gradient(tail, inputs))])
    for point, actual in zip(points, kernel(np.array(points, dtype=float)), strict=True):
        with mp.workdps(420 if name in ("beta", "negative binomial") else 80):
            step = mp.mpf("1e-15")
            logs = np.array(
                [
                    list(map(mp.log, compute_exact(*point + step * np.array(shift))))
                    for shift in ((0, 0), (1, 0), (0, 1))
                ]
            )
            expected = np.vstack([logs[0], (logs[1:] - logs[0]) / step]).T.astype(float)
        np.testing.assert_allclose(actual, expected.ravel(), rtol=1e-6, atol=1e-7, err_msg=str(point))


@pytest.mark.parametrize("alpha", [0.01, 1, 30, 1000])
@pytest.mark.parametrize("z", [-40, -0.1, 1e-3, 2, 40])
def test_skew_normal_tails_match_mpmath(alpha, z):
    """The reference is the integral of Owen's T function, from `alpha` to infinity."""
    with mp.workdps(25):
        scale = 1 / (z * z * alpha + abs(z))
        integral = mp.quad(
            lambda u: mp.exp(-z * z * u * (alpha + u / 2)) / (1 + (alpha + u) ** 2),
            [0, *scale * np.logspace(-4, 2, 4), mp.inf],
        )
        light = mp.exp(-mp.mpf(z * z) * (1 + alpha**2) / 2) * integral / mp.pi
        expected = float(mp.log(light if z < 0 else 2 * mp.ncdf(-z) - light))
    for sign in (1, -1):
        reference = stats.skewnorm(sign * alpha)
        dist = d.SkewNormal(mean=reference.mean(), sd=reference.std(), alpha=sign * alpha)
        assert float(dist.log_tails(sign * z)[int(sign * z > 0)]) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("shape", [0.02, 0.3, 1, 4, 60])
@pytest.mark.parametrize("log_mu", [-60, -3, 0.2, 3, 5, 9])
def test_com_poisson_matches_direct_summation(log_mu, shape):
    """The sum has 64 terms however long the range, and a relative error below 1e-5."""
    counts = np.arange(30_000.0)
    log_pmf = special.log_softmax(shape * (counts * log_mu - special.gammaln(counts + 1)))
    pmf, dist = np.exp(log_pmf), d.ComPoisson(log_mu=log_mu, shape=shape)
    mean = pmf @ counts
    variance = pmf @ (counts - mean) ** 2
    assert (float(dist.mean()), float(dist.variance())) == pytest.approx(
        (mean, variance), rel=1e-5, abs=1e-11
    )
    x = np.unique(
        np.floor(np.maximum(mean + (variance**0.5 + 0.2) * np.array([-30, -3, -1, 0, 1, 3, 20]), 0))
    ).astype(int)
    log_cdf, log_survival = np.logaddexp.accumulate(log_pmf), np.logaddexp.accumulate(log_pmf[::-1])[::-1]
    actual = [node.value for node in (dist.log_density(x), *dist.log_tails(x))]
    np.testing.assert_allclose(actual, [log_pmf[x], log_cdf[x], log_survival[x + 1]], rtol=1e-9, atol=1e-5)
    draws = dist.map_arguments(lambda node, ndim: node.value).sample(np.random.default_rng(1), (4000,))
    p = np.minimum(np.exp(log_cdf[x]), 1)
    assert (
        np.abs((draws[:, None] <= x).mean(axis=0) - p) <= 4.5 * np.sqrt(p * (1 - p) / 4000) + 1 / 4000
    ).all()


@pytest.mark.parametrize(
    ("link", "latent"), [("probit", stats.norm), ("cloglog", stats.gumbel_l), ("logit", stats.logistic)]
)
def test_cumulative_probabilities_are_exact_far_from_the_cutpoints(link, latent):
    eta, cutpoints = np.array([[-45.0], [45.0]]), np.array([-1.0, 1.0])
    log_survival, log_cdf = latent.logsf(cutpoints - eta[0]), latent.logcdf(cutpoints - eta[1])
    expected = [
        [0, log_survival[0] + np.log1p(-np.exp(np.diff(log_survival)[0])), log_survival[1]],
        [log_cdf[0], log_cdf[1] + np.log1p(-np.exp(-np.diff(log_cdf)[0])), 0],
    ]
    actual = d.Cumulative(eta, cutpoints, link=link).log_density([0, 1, 2]).value
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-15)
