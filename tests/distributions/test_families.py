"""Every family and wrapper against SciPy: density, tails, moments, generator, gradient and compiled code."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import bayesvet.distributions as d
from bayesvet.compiler.kernel import Kernel
from bayesvet.errors import ModelError
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.evaluate import evaluate, evaluate_batch
from bayesvet.graph.node import as_node, variable
from bayesvet.graph.ops.elementwise import broadcast
from bayesvet.graph.ops.structure import reduce_sum

DRAW_COUNT = 20_000


class DiscreteReference:
    """A reference distribution on 0, 1, 2, ... from its probabilities."""

    def __init__(self, p):
        self.p, self.k = np.asarray(p) / np.sum(p), np.arange(len(p))

    def logpmf(self, x):
        return np.log(self.p[x.astype(int)])

    def cdf(self, x):
        return (self.k <= x[..., None]) @ self.p

    def sf(self, x):
        return (self.k > x[..., None]) @ self.p

    def mean(self):
        return self.k @ self.p

    def var(self):
        return (self.k - self.mean()) ** 2 @ self.p


class QuadratureReference:
    """A reference distribution from a density on (low, high) and point masses, by adaptive quadrature."""

    def __init__(self, pdf, low, high, atoms=None):
        self.pdf, self.low, self.high, self.atoms = pdf, low, high, atoms or {}
        self.total = self.integrate_over(lambda x: 1)

    def integrate_over(self, function, start=-np.inf, end=np.inf):
        a, b = max(start, self.low), min(end, self.high)
        continuous_part = (
            integrate.quad(lambda x: function(x) * self.pdf(x), a, b, epsabs=1e-13, epsrel=1e-11)[0]
            if a < b
            else 0
        )
        return continuous_part + sum(mass * function(x) for x, mass in self.atoms.items() if start < x <= end)

    def logpdf(self, x):
        return np.log([(self.atoms.get(point) or self.pdf(point)) / self.total for point in x])

    def cdf(self, x):
        return np.array([self.integrate_over(lambda x: 1, end=point) for point in x]) / self.total

    def sf(self, x):
        return np.array([self.integrate_over(lambda x: 1, start=point) for point in x]) / self.total

    def mean(self):
        return self.integrate_over(lambda x: x) / self.total

    def var(self):
        mean = self.mean()
        return self.integrate_over(lambda x: (x - mean) ** 2) / self.total


@dataclass
class Case:
    """`build(*arguments)` should agree with `reference` at `points`."""

    build: Any
    arguments: tuple
    reference: Any
    points: Any

    def __post_init__(self):
        self.points = np.array(self.points, dtype=float)
        self.inputs = {
            variable(f"a{i}", np.shape(a)): np.array(a, float) for i, a in enumerate(self.arguments)
        }
        self.dist = self.build(*self.inputs)

    def value(self, node):
        return evaluate([node], self.inputs)[0]

    def sample(self, count):
        def with_draw_axis(node, ndim):
            return self.value(node)[None]

        size = (count, *self.points.shape[1:])
        return self.dist.map_arguments(with_draw_axis).sample(np.random.default_rng(1), size)


K = np.arange(400)
REAL_POINTS, POSITIVE_POINTS, COUNT_POINTS = [-9, -1.3, 0.4, 0.7, 12], [0.01, 0.6, 2.5, 14], [0, 1, 4, 7]
P = np.array([0.2, 0.5, 0.3])
NB = stats.nbinom(1.7, 1.7 / (1.7 + 3.2))
GAMMA = stats.gamma(2.5, scale=1 / 0.8)
NORMAL = stats.norm(0.4, 1.5)


def softmax(scores):
    return np.exp(scores) / np.sum(np.exp(scores))


def truncate_counts(reference, low, high):
    return DiscreteReference(np.where((low <= K) & (high >= K), reference.pmf(K), 0))


def censor_counts(reference, low, high):
    return DiscreteReference(np.bincount(np.clip(K, low, high), reference.pmf(K)))


def normal_pdf(x, loc=0.4, scale=1.5):
    return np.exp(-0.5 * ((x - loc) / scale) ** 2) / (scale * np.sqrt(2 * np.pi))


def gamma_pdf(x, shape=2.5, rate=0.8):
    return rate**shape * x ** (shape - 1) * np.exp(-rate * x) / special.gamma(shape)


def create_skew_normal(mean, sd, alpha):
    omega = sd / stats.skewnorm(alpha).std()
    return stats.skewnorm(alpha, mean - omega * stats.skewnorm(alpha).mean(), omega)


def create_sequential(stopping):
    return DiscreteReference(np.append(stopping, 1) * np.cumprod(np.append(1, 1 - stopping)))


def create_com_poisson(mu, shape):
    return DiscreteReference(special.softmax(shape * (K * np.log(mu) - special.gammaln(K + 1))))


LATENT = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l, "cauchit": stats.cauchy}
CUTPOINTS, UNORDERED = np.array([-1, 0.5, 1.5]), np.array([0.5, -1, 1.5])
ORDINAL = {
    f"{kind.__name__} {link}": Case(
        lambda eta, cutpoints, disc, kind=kind, link=link: kind(eta, cutpoints, disc=disc, link=link),
        (0.3, cutpoints, 1.2),
        reference,
        [0, 1, 2, 3],
    )
    for link, latent in LATENT.items()
    for kind, cutpoints, reference in [
        (
            d.Cumulative,
            CUTPOINTS,
            DiscreteReference(np.diff(latent.cdf(1.2 * (CUTPOINTS - 0.3)), prepend=0, append=1)),
        ),
        (d.Sequential, UNORDERED, create_sequential(latent.cdf(1.2 * (UNORDERED - 0.3)))),
        (
            d.AdjacentCategory,
            UNORDERED,
            DiscreteReference(np.cumprod([1, *1 / latent.sf(1.2 * (0.3 - UNORDERED)) - 1])),
        ),
    ]
}
ENDPOINT_MASSES = {0: special.expit(-1 - 0.3), 1: special.expit(0.3 - 2)}

UNIVARIATE = ORDINAL | {
    **{
        f"skew normal, alpha {alpha}": Case(
            lambda m, s, a: d.SkewNormal(mean=m, sd=s, alpha=a),
            (0.4, 1.5, alpha),
            create_skew_normal(0.4, 1.5, alpha),
            [-4, -1.3, 0.3, 0.7, 3],
        )
        for alpha in (-2.5, 0, 4)
    },
    "exgaussian": Case(
        lambda m, s, b: d.ExGaussian(mean=m, sigma=s, beta=b),
        (0.4, 1.5, 2),
        stats.exponnorm(2 / 1.5, 0.4 - 2, 1.5),
        REAL_POINTS,
    ),
    **{
        f"com-poisson, shape {shape}": Case(
            lambda t, k: d.ComPoisson(log_mu=t, shape=k),
            (np.log(3.2), shape),
            create_com_poisson(3.2, shape),
            COUNT_POINTS,
        )
        for shape in (0.7, 3)
    },
    "truncated skew normal": Case(
        lambda m, s, a: d.Truncated(d.SkewNormal(mean=m, sd=s, alpha=a), low=-1, high=3),
        (0.4, 1.5, -4),
        QuadratureReference(create_skew_normal(0.4, 1.5, -4).pdf, -1, 3),
        [-0.9, 0, 2.5],
    ),
    "truncated exgaussian": Case(
        lambda m, s, b: d.Truncated(d.ExGaussian(mean=m, sigma=s, beta=b), low=-1.8),
        (0.4, 0.2, 2),
        QuadratureReference(stats.exponnorm(2 / 0.2, 0.4 - 2, 0.2).pdf, -1.8, np.inf),
        [-1.7, 0, 2.5],
    ),
    "hurdle counts": Case(
        lambda p, m, k: d.Hurdle(d.NegativeBinomial(mean=m, shape=k), p=p),
        (0.3, 3.2, 1.7),
        DiscreteReference(0.3 * (K == 0) + 0.7 * truncate_counts(NB, 1, np.inf).p),
        COUNT_POINTS,
    ),
    "hurdle lognormal": Case(
        lambda p, m: d.Hurdle(d.LogNormal(m, 0.6), p=p),
        (0.3, 0.4),
        QuadratureReference(lambda x: 0.7 * normal_pdf(np.log(x), 0.4, 0.6) / x, 0, np.inf, {0: 0.3}),
        [0, *POSITIVE_POINTS],
    ),
    "zero-one-inflated beta": Case(
        lambda a, zoi, coi: d.ZeroOneInflated(d.Beta(a, 3), zoi=zoi, coi=coi),
        (2, 0.3, 0.2),
        QuadratureReference(lambda x: 0.7 * 12 * x * (1 - x) ** 2, 0, 1, {0: 0.24, 1: 0.06}),
        [0, 0.01, 0.6, 1],
    ),
    "ordered beta": Case(
        lambda eta, cutpoints, phi: d.OrderedBeta(eta, cutpoints, phi=phi),
        (0.3, [-1, 2], 5),
        QuadratureReference(
            lambda x: (
                (1 - sum(ENDPOINT_MASSES.values())) * stats.beta.pdf(x, *5 * special.expit([0.3, -0.3]))
            ),
            0,
            1,
            ENDPOINT_MASSES,
        ),
        [0, 0.01, 0.6, 1],
    ),
    "normal": Case(d.Normal, (0.4, 1.5), NORMAL, REAL_POINTS),
    "student": Case(d.StudentT, (7.5, 0.4, 1.5), stats.t(7.5, 0.4, 1.5), REAL_POINTS),
    "cauchy": Case(d.Cauchy, (0.4, 1.5), stats.cauchy(0.4, 1.5), REAL_POINTS),
    "laplace": Case(d.Laplace, (0.5, 1.5), stats.laplace(0.5, 1.5), REAL_POINTS),
    "logistic": Case(d.Logistic, (0.4, 1.5), stats.logistic(0.4, 1.5), REAL_POINTS),
    "half normal": Case(d.HalfNormal, (1.5,), stats.halfnorm(0, 1.5), [1e-4, *POSITIVE_POINTS]),
    "half cauchy": Case(d.HalfCauchy, (1.5,), stats.halfcauchy(0, 1.5), POSITIVE_POINTS),
    "half student": Case(
        d.HalfStudentT, (6, 1.5), QuadratureReference(stats.t(6, 0, 1.5).pdf, 0, np.inf), POSITIVE_POINTS
    ),
    "lognormal": Case(d.LogNormal, (0.4, 0.6), stats.lognorm(0.6, scale=np.exp(0.4)), POSITIVE_POINTS),
    "exponential": Case(lambda r: d.Exponential(rate=r), (0.8,), stats.expon(0, 1 / 0.8), POSITIVE_POINTS),
    "gamma": Case(lambda a, r: d.Gamma(shape=a, rate=r), (2.5, 0.8), GAMMA, POSITIVE_POINTS),
    "inverse gamma": Case(
        lambda a, s: d.InverseGamma(shape=a, scale=s), (6.5, 2), stats.invgamma(6.5, scale=2), POSITIVE_POINTS
    ),
    "weibull": Case(
        lambda a, s: d.Weibull(shape=a, scale=s), (1.4, 2), stats.weibull_min(1.4, scale=2), POSITIVE_POINTS
    ),
    "log-logistic": Case(
        lambda a, s: d.LogLogistic(shape=a, scale=s), (6.5, 2), stats.fisk(6.5, scale=2), POSITIVE_POINTS
    ),
    "beta": Case(d.Beta, (0.7, 3.1), stats.beta(0.7, 3.1), [0.001, 0.2, 0.6, 0.99]),
    "uniform": Case(d.Uniform, (-1, 3), stats.uniform(-1, 4), [-0.9, 0, 2.5]),
    "bernoulli": Case(lambda p: d.Bernoulli(p=p), (0.3,), stats.bernoulli(0.3), [0, 1]),
    "bernoulli logit": Case(
        lambda t: d.Bernoulli(logit=t), (0.3,), stats.bernoulli(special.expit(0.3)), [0, 1]
    ),
    "bernoulli probit": Case(
        lambda t: d.Bernoulli(p=special.ndtr(t)), (0.3,), stats.bernoulli(special.ndtr(0.3)), [0, 1]
    ),
    "binomial": Case(lambda p: d.Binomial(7, p=p), (0.3,), stats.binom(7, 0.3), COUNT_POINTS),
    "binomial logit": Case(
        lambda t: d.Binomial(7, logit=t), (0.3,), stats.binom(7, special.expit(0.3)), COUNT_POINTS
    ),
    "beta binomial": Case(
        lambda a, b: d.BetaBinomial(7, a, b), (0.7, 2), stats.betabinom(7, 0.7, 2), COUNT_POINTS
    ),
    "poisson": Case(lambda m: d.Poisson(mean=m), (3.2,), stats.poisson(3.2), COUNT_POINTS),
    "poisson log": Case(lambda t: d.Poisson(log_mean=t), (np.log(3.2),), stats.poisson(3.2), COUNT_POINTS),
    "negative binomial": Case(lambda m, k: d.NegativeBinomial(mean=m, shape=k), (3.2, 1.7), NB, COUNT_POINTS),
    "negative binomial log": Case(
        lambda t, k: d.NegativeBinomial(log_mean=t, shape=k), (np.log(3.2), 1.7), NB, COUNT_POINTS
    ),
    "categorical": Case(lambda w: d.Categorical(p=softmax(w)), (np.log(P),), DiscreteReference(P), [0, 1, 2]),
    "categorical logit": Case(
        lambda w: d.Categorical(logit=w), (np.log(P) + 3,), DiscreteReference(P), [0, 1, 2]
    ),
    "ordered logistic": Case(
        d.OrderedLogistic,
        (0.3, [-1, 0.5, 2]),
        DiscreteReference(np.diff(special.expit(np.array([-np.inf, -1, 0.5, 2, np.inf]) - 0.3))),
        [0, 1, 2, 3],
    ),
    "mixture": Case(
        lambda w, m, r: d.Mixture([w, 1 - w], [d.Normal(m, 1.5), d.Exponential(rate=r)]),
        (0.3, 0.4, 0.8),
        stats.Mixture(
            [stats.Normal(mu=0.4, sigma=1.5), stats.make_distribution(stats.expon)() / 0.8],
            weights=[0.3, 0.7],
        ),
        REAL_POINTS,
    ),
    "mixture of counts": Case(
        lambda w, m: d.Mixture(softmax(w), [d.Poisson(mean=m), d.Binomial(3, p=0.4), d.Poisson(mean=9)]),
        (np.log(P), 3.2),
        DiscreteReference(
            P @ [stats.poisson.pmf(K, 3.2), stats.binom.pmf(K, 3, 0.4), stats.poisson.pmf(K, 9)]
        ),
        COUNT_POINTS,
    ),
    "zero-inflated": Case(
        lambda p, m, k: d.ZeroInflated(d.NegativeBinomial(mean=m, shape=k), p=p),
        (0.3, 3.2, 1.7),
        DiscreteReference(0.3 * (K == 0) + 0.7 * NB.pmf(K)),
        COUNT_POINTS,
    ),
    "hurdle": Case(
        lambda t, m: d.ZeroInflated(d.Truncated(d.Poisson(mean=m), low=1), logit=t),
        (special.logit(0.3), 3.2),
        DiscreteReference(0.3 * (K == 0) + 0.7 * truncate_counts(stats.poisson(3.2), 1, np.inf).p),
        COUNT_POINTS,
    ),
    "zero-inflated gamma": Case(
        lambda p, a: d.ZeroInflated(d.Gamma(shape=a, rate=0.8), p=p),
        (0.3, 2.5),
        QuadratureReference(lambda x: 0.7 * gamma_pdf(x), 0, np.inf, {0: 0.3}),
        [0, *POSITIVE_POINTS],
    ),
    "truncated normal": Case(
        lambda m, s, a, b: d.Truncated(d.Normal(m, s), low=a, high=b),
        (0.4, 1.5, -1, 3),
        QuadratureReference(normal_pdf, -1, 3),
        [-0.9, 0, 2.5],
    ),
    "normal's far tail": Case(
        lambda m, s: d.Truncated(d.Normal(m, s), high=-12),
        (0.4, 1.5),
        stats.truncnorm(-np.inf, -12.4 / 1.5, 0.4, 1.5),
        [-13, -12.2, -12.01],
    ),
    "truncated gamma": Case(
        lambda a, r: d.Truncated(d.Gamma(shape=a, rate=r), high=3),
        (0.4, 0.8),
        QuadratureReference(lambda x: gamma_pdf(x, 0.4), 0, 3),
        POSITIVE_POINTS[:3],
    ),
    "gamma's far tail": Case(
        lambda a, r: d.Truncated(d.Gamma(shape=a, rate=r), low=30),
        (2.5, 0.8),
        QuadratureReference(lambda x: 1e9 * gamma_pdf(x), 30, np.inf),
        [30.1, 31, 35],
    ),
    "truncated student": Case(
        lambda df, m: d.Truncated(d.StudentT(df, m, 1.5), low=0),
        (7.5, 0.4),
        QuadratureReference(stats.t(7.5, 0.4, 1.5).pdf, 0, np.inf),
        POSITIVE_POINTS,
    ),
    "truncated lognormal": Case(
        lambda m, s: d.Truncated(d.LogNormal(m, s), low=0.5, high=20),
        (0.4, 0.6),
        QuadratureReference(lambda x: normal_pdf(np.log(x), 0.4, 0.6) / x, 0.5, 20),
        POSITIVE_POINTS[1:],
    ),
    "truncated negative binomial": Case(
        lambda m, k: d.Truncated(d.NegativeBinomial(mean=m, shape=k), low=0.5, high=7),
        (3.2, 1.7),
        truncate_counts(NB, 1, 7),
        COUNT_POINTS[1:],
    ),
    "poisson's far tail": Case(
        lambda m: d.Truncated(d.Poisson(mean=m), low=15),
        (3.2,),
        truncate_counts(stats.poisson(3.2), 15, np.inf),
        [15, 16, 18],
    ),
    "binomial's far tail": Case(
        lambda p: d.Truncated(d.Binomial(40, p=p), high=6),
        (0.6,),
        truncate_counts(stats.binom(40, 0.6), 0, 6),
        [0, 4, 5, 6],
    ),
    "truncated beta binomial": Case(
        lambda a: d.Truncated(d.BetaBinomial(7, a, 2), low=1),
        (0.7,),
        truncate_counts(stats.betabinom(7, 0.7, 2), 1, 7),
        COUNT_POINTS[1:],
    ),
    "truncated mixture": Case(
        lambda w, m: d.Truncated(d.Mixture([w, 1 - w], [d.Normal(m, 1.5), d.Normal(9, 1)]), low=3, high=7),
        (0.3, 0.4),
        QuadratureReference(lambda x: 0.3 * normal_pdf(x) + 0.7 * normal_pdf(x, 9, 1), 3, 7),
        [3.1, 5, 6.5],
    ),
    "censored zero-inflated": Case(
        lambda p, m: d.Censored(d.ZeroInflated(d.Poisson(mean=m), p=p), high=7),
        (0.3, 3.2),
        DiscreteReference(np.bincount(np.minimum(K, 7), 0.3 * (K == 0) + 0.7 * stats.poisson.pmf(K, 3.2))),
        COUNT_POINTS,
    ),
    "censored normal": Case(
        lambda m, s: d.Censored(d.Normal(m, s), low=-1, high=3),
        (0.4, 1.5),
        QuadratureReference(normal_pdf, -1, 3, {-1: NORMAL.cdf(-1), 3: NORMAL.sf(3)}),
        [-1, 0, 2.5, 3],
    ),
    "censored gamma": Case(
        lambda a, r: d.Censored(d.Gamma(shape=a, rate=r), high=4),
        (2.5, 0.8),
        QuadratureReference(gamma_pdf, 0, 4, {4: GAMMA.sf(4)}),
        [0.01, 2.5, 4],
    ),
    "censored weibull": Case(
        lambda a, s: d.Censored(d.Weibull(shape=a, scale=s), high=4),
        (0.6, 2),
        QuadratureReference(
            lambda x: 0.3 * (x / 2) ** -0.4 * np.exp(-((x / 2) ** 0.6)), 0, 4, {4: np.exp(-(2**0.6))}
        ),
        [0.01, 2.5, 4],
    ),
    "truncated exponential": Case(
        lambda r: d.Truncated(d.Exponential(rate=r), low=1, high=4),
        (0.8,),
        stats.truncexpon(3 * 0.8, 1, 1 / 0.8),
        [1.01, 2.5, 3.9],
    ),
    "truncated beta": Case(
        lambda a, b: d.Truncated(d.Beta(a, b), high=0.5),
        (0.7, 3),
        QuadratureReference(lambda x: x**-0.3 * (1 - x) ** 2, 0, 0.5),
        [0.01, 0.2, 0.45],
    ),
    "censored counts": Case(
        lambda m, k: d.Censored(d.NegativeBinomial(mean=m, shape=k), low=1, high=7),
        (3.2, 1.7),
        censor_counts(NB, 1, 7),
        COUNT_POINTS[1:],
    ),
}


class MultivariateReference:
    def __init__(self, logpdf, mean, variance):
        self.logpdf, self.mean, self.var = logpdf, lambda: mean, lambda: variance


COV = np.array([[2, 0.6, -0.4], [0.6, 1, 0.2], [-0.4, 0.2, 0.5]])
VECTORS = np.array([[-1, 0.3, 0.7], [-3, 1, 2]])
MVN = MultivariateReference(stats.multivariate_normal(P, COV).logpdf, P, np.diag(COV))
DIRICHLET = stats.dirichlet([0.5, 2, 3])
CORRELATIONS = np.array([[[1, r], [r, 1]] for r in (-0.6, 0.2)])
SCALED_BETA = stats.beta(2.5, 2.5, -1, 2)  # the correlation of a 2 x 2 matrix that follows LKJ(2.5)
ROOT_MEAN = SCALED_BETA.expect(lambda r: np.sqrt(1 - r**2))

MULTIVARIATE = {
    "multivariate normal": Case(
        lambda m, s: d.MultivariateNormal(m, cov=(s + s.T) / 2), (P, COV), MVN, VECTORS
    ),
    "multivariate normal by factor": Case(
        lambda m, f: d.MultivariateNormal(m, cholesky=np.tril(f)), (P, np.linalg.cholesky(COV)), MVN, VECTORS
    ),
    "multivariate t": Case(
        lambda df, m, f: d.MultivariateStudentT(df, m, cholesky=np.tril(f)),
        (9.0, P, np.linalg.cholesky(COV)),
        MultivariateReference(stats.multivariate_t(P, COV, 9).logpdf, P, np.diag(COV) * 9 / 7),
        VECTORS,
    ),
    "mixture of vectors": Case(
        lambda w, m: d.Mixture(
            [w, 1 - w], [d.MultivariateNormal(m, cov=COV), d.MultivariateNormal(0, cov=COV)]
        ),
        (0.3, P),
        MultivariateReference(
            lambda x: np.log(0.3 * np.exp(MVN.logpdf(x)) + 0.7 * np.exp(MVN.logpdf(x + P))),
            0.3 * P,
            np.diag(COV) + 0.21 * P**2,
        ),
        VECTORS,
    ),
    "dirichlet": Case(
        d.Dirichlet,
        ([0.5, 2, 3],),
        MultivariateReference(lambda x: DIRICHLET.logpdf(x.T), DIRICHLET.mean(), DIRICHLET.var()),
        [P, [0.01, 0.09, 0.9]],
    ),
    "multinomial": Case(
        lambda w: d.Multinomial(6, logit=w),
        (np.log(P),),
        MultivariateReference(stats.multinomial(6, P).logpmf, 6 * P, 6 * P * (1 - P)),
        [[0, 6, 0], [1, 2, 3]],
    ),
    "sum to zero": Case(
        lambda s: d.SumToZero(s, 3),
        (1.5,),
        MultivariateReference(
            stats.multivariate_normal(cov=2.25 * (np.eye(3) - 1 / 3), allow_singular=True).logpdf,
            np.zeros(3),
            np.full(3, 1.5),
        ),
        VECTORS,
    ),
    "ordered": Case(
        lambda m, s: d.Ordered(d.Normal(m, s)),
        (0.4, 1.5),
        MultivariateReference(
            lambda x: NORMAL.logpdf(x).sum(-1) + np.log(6),
            0.4 + 1.5 * np.array([-1, 0, 1]) * 1.5 / np.sqrt(np.pi),
            2.25 * (1 + np.array([2 * 3**0.5 - 9, -4 * 3**0.5, 2 * 3**0.5 - 9]) / (4 * np.pi)),
        ),
        VECTORS,
    ),
    "lkj": Case(
        lambda eta: d.LKJ(2, eta),
        (2.5,),
        MultivariateReference(
            lambda x: SCALED_BETA.logpdf(x[:, 1, 0]), np.eye(2), (1 - np.eye(2)) * SCALED_BETA.var()
        ),
        CORRELATIONS,
    ),
    "lkj factor": Case(
        lambda eta: d.LKJCholesky(2, eta),
        (2.5,),
        MultivariateReference(
            lambda x: SCALED_BETA.logpdf(x[:, 1, 0]),
            np.diag([1, ROOT_MEAN]),
            np.array([[0, 0], [SCALED_BETA.var(), 1 - SCALED_BETA.var() - ROOT_MEAN**2]]),
        ),
        np.linalg.cholesky(CORRELATIONS),
    ),
}
CASES = UNIVARIATE | MULTIVARIATE
UNBATCHED_CASES = {"multivariate normal", "multivariate normal by factor", "mixture of vectors"}
WITHOUT_MOMENTS = {"cauchy", "half cauchy", "ordered"}


def get_method(reference, *names):
    return next(getattr(reference, name) for name in names if hasattr(reference, name))


def assert_close(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * 1e-3, equal_nan=False)


def build_outputs(case):
    """Return the log density and, for a univariate family, both log tail probabilities."""
    x = as_node(case.points)
    tails = () if case.dist.event_shape else case.dist.log_tail_probabilities(x)
    return [case.dist.log_probability(x), *tails]


def test_cases_cover_every_family():
    families = {name for name in d.__all__ if inspect.isclass(getattr(d, name))} - {
        "Distribution",
        "Flat",
        "Constant",
    }
    assert {type(case.dist).__name__ for case in CASES.values()} == families


@pytest.mark.parametrize("name", CASES)
def test_log_density_matches_the_reference(name):
    case = CASES[name]
    discrete = case.dist.support.discrete and not case.dist.event_shape
    expected = getattr(case.reference, "logpmf" if discrete else "logpdf")(case.points)
    assert_close(case.value(case.dist.log_probability(case.points)), expected)
    assert_close(case.build(*case.arguments).log_probability(case.points).value, expected)
    x = variable("x", case.points.shape)
    assert_close(evaluate([case.dist.log_probability(x)], {**case.inputs, x: case.points})[0], expected)


@pytest.mark.parametrize("name", UNIVARIATE)
def test_tail_probabilities_match_the_reference(name):
    case = CASES[name]
    x = as_node(case.points)
    assert_close(np.exp(case.value(case.dist.log_cdf(x))), case.reference.cdf(case.points))
    assert_close(
        np.exp(case.value(case.dist.log_survival(x))), get_method(case.reference, "sf", "ccdf")(case.points)
    )
    log_cdf, log_survival = case.dist.log_tail_probabilities([-np.inf, np.inf])
    assert (case.value(log_cdf).tolist(), case.value(log_survival).tolist()) == ([-np.inf, 0], [0, -np.inf])


@pytest.mark.parametrize("name", CASES)
def test_moments_match_the_reference(name):
    case = CASES[name]
    if name in WITHOUT_MOMENTS:
        with pytest.raises(ModelError, match="mean"):
            case.dist.mean()
        return
    assert_close(case.value(case.dist.mean()), case.reference.mean(), 1e-7)  # some come from quadrature
    assert_close(case.value(case.dist.variance()), get_method(case.reference, "var", "variance")(), 1e-7)


@pytest.mark.parametrize("name", CASES)
def test_draws_match_the_reference(name):
    """Within 4.5 standard errors, which some 400 comparisons all meet with probability 0.997."""
    case = CASES[name]
    draws = case.sample(DRAW_COUNT)
    assert draws.shape == (DRAW_COUNT, *case.points.shape[1:])
    assert np.isfinite(case.value(case.dist.log_probability(draws[:200]))).all()
    if name in UNIVARIATE:
        p = np.clip(case.reference.cdf(case.points), 0, 1)
        empirical_cdf = (draws[:, None] <= case.points).mean(axis=0)
        assert (np.abs(empirical_cdf - p) <= 4.5 * np.sqrt(p * (1 - p) / DRAW_COUNT) + 1 / DRAW_COUNT).all()
    if "cauchy" not in name:
        mean, variance = case.reference.mean(), get_method(case.reference, "var", "variance")()
        for values, expected in ((draws, mean), ((draws - mean) ** 2, variance)):
            assert (
                np.abs(values.mean(axis=0) - expected) <= 4.5 * values.std(axis=0) / DRAW_COUNT**0.5 + 1e-12
            ).all()


def sum_finite(case, node):
    """Return the sum of the elements of `node` that are finite at the arguments of `case`."""
    return reduce_sum(np.where(np.isfinite(case.value(node)), node, 0))


@pytest.mark.parametrize("name", CASES)
def test_gradient_matches_finite_differences(name):
    case, step = CASES[name], 1e-6
    for output in (sum_finite(case, node) for node in build_outputs(case)):
        gradients = evaluate(gradient(output, list(case.inputs)), case.inputs)
        for (node, value), derivative in zip(case.inputs.items(), gradients, strict=True):
            offsets = step * np.eye(value.size).reshape(-1, *value.shape)
            batch = {other: fixed_value[None] for other, fixed_value in case.inputs.items()}
            batch[node] = np.concatenate([value + offsets, value - offsets])
            forward, backward = evaluate_batch([output], batch, 2 * value.size)[0].reshape(2, -1)
            np.testing.assert_allclose(
                derivative.ravel(), (forward - backward) / (2 * step), rtol=2e-6, atol=2e-6
            )


@pytest.mark.parametrize("name", CASES)
def test_compiled_code_equals_the_evaluator(name):
    case = CASES[name]
    nodes = build_outputs(case)[:2]
    nodes += gradient(nodes[0], list(case.inputs))
    point = np.concatenate([value.ravel() for value in case.inputs.values()])
    compiled = Kernel(list(case.inputs), nodes)(point[None])[0]
    assert_close(compiled, np.concatenate([value.ravel() for value in evaluate(nodes, case.inputs)]), 1e-8)


@pytest.mark.parametrize("name", [name for name in CASES if name not in UNBATCHED_CASES])
def test_batched_arguments_give_batched_results(name):
    case = CASES[name]
    pair = case.dist.map_arguments(lambda node, ndim: broadcast(node, (2, *node.shape)))
    assert pair.batch_shape == (2,)
    expected = case.value(case.dist.log_probability(case.points))[:, None].repeat(2, axis=1)
    assert_close(case.value(pair.log_probability(case.points[:, None])), expected)
    if name not in WITHOUT_MOMENTS:
        assert_close(case.value(pair.variance())[1], case.value(case.dist.variance()))
    arrays = pair.map_arguments(lambda node, ndim: case.value(node)[None])
    draws = arrays.sample(np.random.default_rng(1), (5, 2, *case.points.shape[1:]))
    assert np.isfinite(case.value(pair.log_probability(draws))).all()


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.dist.hierarchy()])
def test_the_non_centred_form_has_the_same_density(name):
    case = CASES[name]
    hierarchy, support = case.dist.hierarchy(), case.dist.support
    noise = as_node(np.linspace(-1, 2, 3)[: 2 if name == "sum to zero" else 3])
    scale = np.diagonal(hierarchy.scale) if hierarchy.matrix else broadcast(hierarchy.scale, noise.shape)
    shift = hierarchy.scale @ noise if hierarchy.matrix else scale * noise
    x, log_jacobian = support.constrain(hierarchy.loc + shift)
    log_density = reduce_sum(case.dist.log_density(x)) + reduce_sum(log_jacobian) + reduce_sum(np.log(scale))
    assert_close(case.value(log_density), case.value(reduce_sum(hierarchy.standard.log_density(noise))))


@pytest.mark.parametrize("name", CASES)
def test_methods_give_the_same_result_for_array_likes_as_for_nodes(name):
    case = CASES[name]
    distribution, points = case.build(*case.arguments), case.points
    method_names = [
        "log_density",
        "log_probability",
        "log_mass",
        "log_density_within_support",
        "information",
    ]
    values = [points, points.tolist()]
    if name in UNIVARIATE:
        method_names += ["log_cdf", "log_survival", "log_tail_probabilities", "log_tails"]
        values += [pd.Series(points, index=np.arange(len(points))[::-1]), float(points[1]), round(points[-1])]
    for method in (getattr(distribution, name) for name in method_names if hasattr(distribution, name)):
        for value in values:
            np.testing.assert_equal(
                convert_to_arrays(method(value)), convert_to_arrays(method(as_node(value)))
            )
    assert distribution.log_density(x=points.tolist()) is distribution.log_density(as_node(points))


def convert_to_arrays(result):
    """Replace each node in nested lists and tuples by its value."""
    if isinstance(result, list | tuple):
        return [convert_to_arrays(item) for item in result]
    return result if result is None else as_node(result).value
