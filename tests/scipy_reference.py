"""A SciPy reference implementation of the model language, which accumulates the log joint density."""

import numpy as np
from scipy import special, stats


class ReferenceFamily:
    def __init__(self, log_density, frozen=None):
        self.log_density, self.frozen = log_density, frozen


def _wrap_scipy(freeze):
    def family(*args, **kwargs):
        frozen = freeze(*map(np.asarray, args), **{name: np.asarray(value) for name, value in kwargs.items()})
        return ReferenceFamily(getattr(frozen, "logpmf", None) or frozen.logpdf, frozen)

    return staticmethod(family)


def _resolve_link(value, linked, inverse_link):
    return inverse_link(linked) if value is None else value


def _make_categorical(probabilities):
    return ReferenceFamily(
        lambda y: np.log((probabilities * np.eye(probabilities.shape[-1])[y.astype(int)]).sum(-1))
    )


def _scan(step, carry, xs):
    outputs = []
    for x in zip(*xs, strict=True) if isinstance(xs, tuple) else xs:
        carry, output = step(carry, x)
        outputs.append(output)
    return (
        tuple(map(np.array, zip(*outputs, strict=True))) if isinstance(output, tuple) else np.array(outputs)
    )


def _make_lkj_log_density(size, eta):
    """Lewandowski, Kurowicka and Joe (2009), equation 16."""
    k = np.arange(1, size)
    b = eta + (size - k - 1) / 2
    constant = np.sum((size - k) * ((2 * eta - 2 + size - k) * np.log(2) + special.betaln(b, b)))
    return lambda matrix: (eta - 1) * np.linalg.slogdet(matrix)[1] - constant


class ReferenceModel:
    """Replaces the module `bayesvet` in a model function, with the parameters fixed at `values`."""

    Normal, Cauchy, Laplace = _wrap_scipy(stats.norm), _wrap_scipy(stats.cauchy), _wrap_scipy(stats.laplace)
    StudentT, Beta, BetaBinomial = _wrap_scipy(stats.t), _wrap_scipy(stats.beta), _wrap_scipy(stats.betabinom)
    Dirichlet = _wrap_scipy(stats.dirichlet)
    HalfNormal = _wrap_scipy(lambda scale: stats.halfnorm(0, scale))
    LogNormal = _wrap_scipy(lambda loc, scale: stats.lognorm(scale, 0, np.exp(loc)))
    Uniform = _wrap_scipy(lambda low, high: stats.uniform(low, high - low))
    Exponential = _wrap_scipy(lambda rate: stats.expon(0, 1 / rate))
    Gamma = _wrap_scipy(lambda shape, rate: stats.gamma(shape, 0, 1 / rate))
    InverseGamma = _wrap_scipy(lambda shape, scale: stats.invgamma(shape, 0, scale))
    Weibull = _wrap_scipy(lambda shape, scale: stats.weibull_min(shape, 0, scale))
    Bernoulli = _wrap_scipy(
        lambda p=None, logit=None: stats.bernoulli(_resolve_link(p, logit, special.expit))
    )
    Binomial = _wrap_scipy(
        lambda n, p=None, logit=None: stats.binom(n, _resolve_link(p, logit, special.expit))
    )
    Poisson = _wrap_scipy(
        lambda mean=None, log_mean=None: stats.poisson(_resolve_link(mean, log_mean, np.exp))
    )
    NegativeBinomial = _wrap_scipy(
        lambda log_mean, shape: stats.nbinom(shape, shape / (shape + np.exp(log_mean)))
    )
    Multinomial = _wrap_scipy(lambda n, p: stats.multinomial(n, p))
    scan = staticmethod(_scan)

    def __init__(self, values):
        self.values, self.total = values, 0.0

    def param(self, name, prior, shape=None, **labels):
        self.observe(name, prior, self.values[name])
        return self.values[name]

    def observe(self, name, family, value, **labels):
        self.factor(name, family.log_density(np.asarray(value, dtype=float)))

    def factor(self, name, log_density):
        self.total += np.sum(log_density)

    def derived(self, name, value):
        return value

    def MultivariateNormal(self, loc, cov=None, cholesky=None):
        cov = cholesky @ cholesky.T if cov is None else cov
        return ReferenceFamily(lambda y: stats.multivariate_normal(cov=cov).logpdf(y - loc))

    def LKJ(self, size, eta):
        return ReferenceFamily(_make_lkj_log_density(size, eta))

    def LKJCholesky(self, size, eta):
        return ReferenceFamily(
            lambda f: _make_lkj_log_density(size, eta)(f @ f.T) + np.log(np.diag(f)) @ np.arange(size)[::-1]
        )

    def SumToZero(self, scale):
        return ReferenceFamily(
            lambda x: stats.norm(0, scale).logpdf(x).sum() - stats.norm(0, scale).logpdf(0)
        )

    def Ordered(self, family):
        return ReferenceFamily(lambda x: family.log_density(x).sum(-1) + special.gammaln(x.shape[-1] + 1))

    def Categorical(self, p=None, logit=None):
        return _make_categorical(_resolve_link(p, logit, lambda x: special.softmax(x, axis=-1)))

    def OrderedLogistic(self, eta, cutpoints):
        return _make_categorical(np.diff(special.expit(cutpoints - eta[..., None]), prepend=0, append=1))

    def Mixture(self, weights, components):
        return ReferenceFamily(
            lambda y: np.log(
                sum(w * np.exp(p.log_density(y)) for w, p in zip(weights, components, strict=True))
            )
        )

    def ZeroInflated(self, family, p):
        return ReferenceFamily(lambda y: np.log(p * (y == 0) + (1 - p) * np.exp(family.log_density(y))))

    def Truncated(self, family, low=-np.inf, high=np.inf):
        mass = family.frozen.cdf(high) - family.frozen.cdf(low - hasattr(family.frozen.dist, "pmf"))
        return ReferenceFamily(
            lambda y: np.where((low <= y) & (y <= high), family.log_density(y) - np.log(mass), -np.inf)
        )

    def Censored(self, family, low=-np.inf, high=np.inf):
        tails = [family.frozen.logcdf(low), family.frozen.logsf(high)]
        return ReferenceFamily(lambda y: np.select([y <= low, y >= high], tails, family.log_density(y)))
