"""The benchmark's posteriors in NumPyro."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import logsumexp
from numpyro import deterministic, distributions as d, factor, sample
from numpyro.distributions import constraints


def sample_flat(name, *shape, support=constraints.real):
    return sample(name, d.ImproperUniform(support, (), shape))


def sample_normal(name, loc=0.0, scale=1.0, *shape):
    return sample(name, d.Normal(loc, scale).expand(shape).to_event())


def sample_non_centred(name, loc, scale, size):
    return deterministic(name, loc + scale * sample_normal(f"z_{name}", 0, 1, size))


def scan_recurrence(step, initial, xs):
    """Return `initial`, followed by `step(previous, x)` for each element of `xs`."""
    _, later = lax.scan(lambda previous, x: (step(previous, x),) * 2, initial, xs)
    return jnp.concatenate([jnp.asarray(initial)[None], later])


def eight_schools(y, sigma):
    theta = sample_non_centred("theta", sample_normal("mu", 0, 5), sample("tau", d.HalfCauchy(5)), len(y))
    sample("y", d.Normal(theta, sigma), obs=y)


def kidiq(kid_score, mom_hs, mom_iq):
    X = np.column_stack([np.ones(len(mom_hs)), mom_hs, mom_iq, mom_hs * mom_iq])
    sample("y", d.Normal(X @ sample_flat("beta", 4), sample("sigma", d.HalfCauchy(2.5))), obs=kid_score)


def diamonds(y, X):
    mean = sample("intercept", d.StudentT(3, 8, 10)) + (X - X.mean(0)) @ sample_normal("b", 0, 1, 24)
    sample("y", d.Normal(mean, sample("sigma", d.FoldedDistribution(d.StudentT(3, 0, 10)))), obs=y)


def wells(switched, dist, arsenic, educ):
    X = np.column_stack([dist / 100, arsenic, educ / 4])
    sample("y", d.BernoulliLogits(sample_flat("alpha") + X @ sample_flat("beta", 3)), obs=switched)


def ar5(y):
    lags = np.column_stack([y[5 - k : -k] for k in range(1, 6)])
    mean = sample_normal("alpha", 0, 10) + lags @ sample_normal("beta", 0, 10, 5)
    sample("y", d.Normal(mean, sample("sigma", d.HalfCauchy(2.5))), obs=y[5:])


def absences(days, X):
    mean = jnp.exp(sample_normal("alpha", 0, 5) + X @ sample_normal("beta", 0, 1, 6))
    sample("y", d.NegativeBinomial2(mean, sample("shape", d.Exponential(0.2))), obs=days)


def radon(log_radon, county, log_uppm, floor):
    alpha = sample_non_centred(
        "alpha", sample_normal("mu_alpha", 0, 10), sample("sigma_alpha", d.HalfNormal()), 386
    )
    beta = sample_normal("beta", 0, 10, 2)
    mean = alpha[county] + beta[0] * log_uppm + beta[1] * floor
    sample("y", d.Normal(mean, sample("sigma_y", d.HalfNormal())), obs=log_radon)


def irt_2pl(y):
    items, students = y.shape
    theta = sample_non_centred("theta", 0, sample("sigma_theta", d.HalfCauchy(2)), students)
    a = deterministic("a", jnp.exp(sample("sigma_a", d.HalfCauchy(2)) * sample_normal("z_a", 0, 1, items)))
    b = sample_normal("b", sample_normal("mu_b", 0, 5), sample("sigma_b", d.HalfCauchy(2)), items)
    sample("y", d.BernoulliLogits(a[:, None] * (theta - b[:, None])), obs=y)


def germination(n, N, x1, x2):
    X = np.column_stack([np.ones(len(n)), x1, x2, x1 * x2])
    b = sample_non_centred("b", 0, sample("sigma", d.HalfCauchy(1)), len(n))
    sample("y", d.BinomialLogits(X @ sample_normal("alpha", 0, 5, 4) + b, N), obs=n)


def garch(y, sigma1):
    mu, alpha0 = sample_flat("mu"), sample_flat("alpha0", support=constraints.positive)
    alpha1 = sample("alpha1", d.Beta(1, 2))
    beta1 = deterministic("beta1", (1 - alpha1) * sample("share", d.Uniform()))
    shocks = alpha0 + alpha1 * (y[:-1] - mu) ** 2
    variances = scan_recurrence(lambda previous, shock: shock + beta1 * previous, sigma1**2, shocks)
    sample("y", d.Normal(mu, jnp.sqrt(variances)), obs=y)


def arma(y):
    mu, phi, theta = sample_normal("mu", 0, 10), sample_normal("phi", 0, 2), sample_normal("theta", 0, 2)
    inputs = mu + (phi + theta) * y[:-1]
    means = scan_recurrence(lambda previous, value: value - theta * previous, mu + phi * mu, inputs)
    sample("y", d.Normal(means, sample("sigma", d.HalfCauchy(2.5))), obs=y)


def mixture(y):
    mu = sample_flat("mu", 2, support=constraints.ordered_vector)
    sigma, theta = sample("sigma", d.HalfNormal(2).expand([2])), sample("theta", d.Beta(5, 5))
    first, second = (d.Normal(mu[k], sigma[k]).log_prob(y) for k in range(2))
    factor("prior", d.Normal(0, 2).log_prob(mu).sum())
    factor("y", jnp.logaddexp(jnp.log(theta) + first, jnp.log1p(-theta) + second).sum())


def hmm(y):
    moves = jnp.log(jnp.stack([sample(name, d.Dirichlet(np.ones(2))) for name in ("theta1", "theta2")]))
    mu = sample_flat("mu", 2, support=constraints.positive_ordered_vector)
    emissions = -0.5 * (y[:, None] - mu) ** 2

    def step(forward, emission):
        return jnp.logaddexp(forward[0] + moves[0], forward[1] + moves[1]) + emission

    factor("prior", d.Normal(np.array([3, 10])).log_prob(mu).sum())
    factor("y", logsumexp(scan_recurrence(step, emissions[0], emissions[1:])[-1]))


def gp_poisson(x, k):
    rho, alpha = sample("rho", d.Gamma(25, 4)), sample("alpha", d.HalfNormal(2))
    covariance = alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + 1e-10 * np.eye(len(x))
    f = deterministic("f", jnp.linalg.cholesky(covariance) @ sample_normal("z", 0, 1, len(x)))
    sample("y", d.Poisson(jnp.exp(f)), obs=k)


def add_group_term(name, index, size, slope, centred):
    effects = f"effects_{name}"
    if slope is None:
        sd = sample(f"sd_{name}", d.HalfNormal(2.5))
        return (sample_normal if centred else sample_non_centred)(effects, 0, sd, size)[index]
    sd, z = sample(f"sd_{name}", d.HalfNormal(2.5).expand([2])), sample_normal("z", 0, 1, 2, size)
    correlation = deterministic(f"cor_{name}", 2 * sample("unit", d.Beta(2, 2)) - 1)  # LKJ(2), two dimensions
    intercepts, slopes = sd[0] * z[0], sd[1] * (correlation * z[0] + jnp.sqrt(1 - correlation**2) * z[1])
    deterministic(effects, jnp.stack([intercepts, slopes], axis=1))
    return intercepts[index] + slopes[index] * slope


def regression(family, y, X, means, sds, groups):
    """A model of untuned.py."""
    b = sample_normal("b", 0, 2.5 * sds, len(sds))
    beta = deterministic("beta", b / sds)
    eta = X @ b + sum(add_group_term(*group) for group in groups)
    if family == "ordinal":
        centre = sample_flat("centre", int(y.max()), support=constraints.ordered_vector)
        location = deterministic("cutpoints", centre + means @ beta)
    else:
        centre = sample_flat("centre")
        location = deterministic("Intercept", centre - means @ beta)
    factor("prior", d.Normal(0, 5).log_prob(location).sum())
    match family:
        case "normal":
            likelihood = d.Normal(centre + eta, sample("sigma", d.HalfNormal(2.5)))
        case "bernoulli":
            likelihood = d.BernoulliLogits(centre + eta)
        case "poisson":
            likelihood = d.Poisson(jnp.exp(centre + eta))
        case "negative_binomial":
            likelihood = d.NegativeBinomial2(jnp.exp(centre + eta), sample("shape", d.Exponential(0.1)))
        case "gamma":
            shape = sample("shape", d.Exponential(0.1))
            likelihood = d.Gamma(shape, shape * jnp.exp(-centre - eta))
        case "ordinal":
            likelihood = d.OrderedLogistic(eta, centre)
    sample("y", likelihood, obs=y)


def large_logistic(X, y, group, groups, rows):
    """The model of advi.py, on a minibatch scaled to `rows` rows."""
    logit = sample_normal("alpha", 0, 2.5) + X @ sample_normal("beta", 0, 2.5, X.shape[1])
    if groups:
        logit += sample_normal("effects", 0, sample("tau", d.HalfNormal(1)), groups)[group]
    factor("y", rows * d.BernoulliLogits(logit).log_prob(y).mean())
