"""The benchmark's posteriors in PyMC. Call each inside a `pm.Model` block."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

ORDERED = pm.distributions.transforms.ordered


def add_non_centred(name, loc, scale, size):
    return pm.Deterministic(name, loc + scale * pm.Normal(f"z_{name}", shape=size))


def scan_recurrence(step, initial, xs, parameters):
    """Return `initial`, followed by `step(x, previous, *parameters)` for each element of `xs`."""
    later = pytensor.scan(step, [xs], [initial], parameters, strict=True, return_updates=False)
    return pt.concatenate([initial[None], later])


def eight_schools(y, sigma):
    theta = add_non_centred("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), len(y))
    pm.Normal("y", theta, sigma, observed=y)


def kidiq(kid_score, mom_hs, mom_iq):
    X = np.column_stack([np.ones(len(mom_hs)), mom_hs, mom_iq, mom_hs * mom_iq])
    pm.Normal("y", X @ pm.Flat("beta", shape=4), pm.HalfCauchy("sigma", 2.5), observed=kid_score)


def diamonds(y, X):
    mean = pm.StudentT("intercept", nu=3, mu=8, sigma=10) + (X - X.mean(0)) @ pm.Normal("b", shape=24)
    pm.Normal("y", mean, pm.HalfStudentT("sigma", nu=3, sigma=10), observed=y)


def wells(switched, dist, arsenic, educ):
    X = np.column_stack([dist / 100, arsenic, educ / 4])
    pm.Bernoulli("y", logit_p=pm.Flat("alpha") + X @ pm.Flat("beta", shape=3), observed=switched)


def ar5(y):
    lags = np.column_stack([y[5 - k : -k] for k in range(1, 6)])
    mean = pm.Normal("alpha", 0, 10) + lags @ pm.Normal("beta", 0, 10, shape=5)
    pm.Normal("y", mean, pm.HalfCauchy("sigma", 2.5), observed=y[5:])


def absences(days, X):
    mean = pt.exp(pm.Normal("alpha", 0, 5) + X @ pm.Normal("beta", shape=6))
    pm.NegativeBinomial("y", mu=mean, alpha=pm.Exponential("shape", lam=0.2), observed=days)


def radon(log_radon, county, log_uppm, floor):
    alpha = add_non_centred("alpha", pm.Normal("mu_alpha", 0, 10), pm.HalfNormal("sigma_alpha"), 386)
    beta = pm.Normal("beta", 0, 10, shape=2)
    mean = alpha[county] + beta[0] * log_uppm + beta[1] * floor
    pm.Normal("y", mean, pm.HalfNormal("sigma_y"), observed=log_radon)


def irt_2pl(y):
    items, students = y.shape
    theta = add_non_centred("theta", 0, pm.HalfCauchy("sigma_theta", 2), students)
    a = pm.Deterministic("a", pt.exp(pm.HalfCauchy("sigma_a", 2) * pm.Normal("z_a", shape=items)))
    b = pm.Normal("b", pm.Normal("mu_b", 0, 5), pm.HalfCauchy("sigma_b", 2), shape=items)
    pm.Bernoulli("y", logit_p=a[:, None] * (theta - b[:, None]), observed=y)


def germination(n, N, x1, x2):
    X = np.column_stack([np.ones(len(n)), x1, x2, x1 * x2])
    b = add_non_centred("b", 0, pm.HalfCauchy("sigma", 1), len(n))
    pm.Binomial("y", n=N, logit_p=X @ pm.Normal("alpha", 0, 5, shape=4) + b, observed=n)


def garch(y, sigma1):
    mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Beta("alpha1", 1, 2)
    beta1 = pm.Deterministic("beta1", (1 - alpha1) * pm.Uniform("share"))
    shocks = alpha0 + alpha1 * (y[:-1] - mu) ** 2
    first = pt.constant(sigma1**2, dtype="float64")
    variances = scan_recurrence(
        lambda shock, previous, beta1: shock + beta1 * previous, first, shocks, [beta1]
    )
    pm.Normal("y", mu, pt.sqrt(variances), observed=y)


def arma(y):
    mu, phi, theta = pm.Normal("mu", 0, 10), pm.Normal("phi", 0, 2), pm.Normal("theta", 0, 2)
    inputs = mu + (phi + theta) * y[:-1]
    means = scan_recurrence(
        lambda value, previous, theta: value - theta * previous, mu + phi * mu, inputs, [theta]
    )
    pm.Normal("y", means, pm.HalfCauchy("sigma", 2.5), observed=y)


def mixture(y):
    mu = pm.Normal("mu", 0, 2, shape=2, transform=ORDERED, initval=[-1, 1])
    sigma, theta = pm.HalfNormal("sigma", 2, shape=2), pm.Beta("theta", 5, 5)
    first, second = (pm.logp(pm.Normal.dist(mu[k], sigma[k]), y) for k in range(2))
    pm.Potential("y", pt.logaddexp(pt.log(theta) + first, pt.log1p(-theta) + second).sum())


def hmm(y):
    transition = pt.stack([pm.Dirichlet(name, np.ones(2)) for name in ("theta1", "theta2")])
    mu = pm.Deterministic("mu", pt.cumsum(pm.HalfFlat("gaps", shape=2, initval=[3, 7])))
    emissions = -0.5 * (y[:, None] - mu) ** 2

    def step(emission, forward, log_transition):
        return pt.logaddexp(forward[0] + log_transition[0], forward[1] + log_transition[1]) + emission

    forward = scan_recurrence(step, emissions[0], emissions[1:], [pt.log(transition)])
    pm.Potential("y", pt.logsumexp(forward[-1]) + pm.logp(pm.Normal.dist([3, 10]), mu).sum())


def gp_poisson(x, k):
    rho, alpha = pm.Gamma("rho", alpha=25, beta=4), pm.HalfNormal("alpha", 2)
    covariance = alpha**2 * pt.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + 1e-10 * np.eye(len(x))
    f = pm.Deterministic("f", pt.linalg.cholesky(covariance) @ pm.Normal("z", shape=len(x)))
    pm.Poisson("y", pt.exp(f), observed=k)


def add_group_term(name, index, size, slope, centred):
    effects = f"effects_{name}"
    if slope is None:
        sd = pm.HalfNormal(f"sd_{name}", 2.5)
        return (pm.Normal(effects, 0, sd, shape=size) if centred else add_non_centred(effects, 0, sd, size))[
            index
        ]
    sd, z = pm.HalfNormal(f"sd_{name}", 2.5, shape=2), pm.Normal("z", shape=(2, size))
    correlation = pm.Deterministic(f"cor_{name}", 2 * pm.Beta("unit", 2, 2) - 1)  # LKJ(2) in two dimensions
    intercepts, slopes = sd[0] * z[0], sd[1] * (correlation * z[0] + pt.sqrt(1 - correlation**2) * z[1])
    pm.Deterministic(effects, pt.stack([intercepts, slopes], axis=1))
    return intercepts[index] + slopes[index] * slope


def regression(family, y, X, means, sds, groups):
    """A model of untuned.py."""
    b = pm.Normal("b", 0, 2.5 * sds)
    beta = pm.Deterministic("beta", b / sds)
    eta = X @ b + sum(add_group_term(*group) for group in groups)
    if family == "ordinal":
        centre = pm.Flat("centre", shape=int(y.max()), transform=ORDERED, initval=np.arange(y.max()))
        location = pm.Deterministic("cutpoints", centre + means @ beta)
    else:
        centre = pm.Flat("centre")
        location = pm.Deterministic("Intercept", centre - means @ beta)
    pm.Potential("prior", pm.logp(pm.Normal.dist(0, 5), location).sum())
    match family:
        case "normal":
            pm.Normal("y", centre + eta, pm.HalfNormal("sigma", 2.5), observed=y)
        case "bernoulli":
            pm.Bernoulli("y", logit_p=centre + eta, observed=y)
        case "poisson":
            pm.Poisson("y", pt.exp(centre + eta), observed=y)
        case "negative_binomial":
            pm.NegativeBinomial("y", mu=pt.exp(centre + eta), alpha=pm.Exponential("shape", 0.1), observed=y)
        case "gamma":
            shape = pm.Exponential("shape", 0.1)
            pm.Gamma("y", alpha=shape, beta=shape * pt.exp(-centre - eta), observed=y)
        case "ordinal":
            pm.OrderedLogistic("y", eta=eta, cutpoints=centre, compute_p=False, observed=y)


def logistic(X, y, group, groups, scale=2.5, mutable=False):
    """The model of features.py. If it is `mutable`, refits can change its rows and the prior's scale."""
    predictors = X.shape[1]
    if mutable:
        X, y, group, scale = map(pm.Data, ("X", "y", "group", "scale"), (X, y, group, scale), strict=True)
    logit = pm.Normal("alpha", 0, 2.5) + X @ pm.Normal("beta", 0, scale, shape=predictors)
    if groups:
        logit += add_non_centred("effects", 0, pm.HalfNormal("tau", 1), groups)[group]
    pm.Bernoulli("outcome" if mutable else "y", logit_p=logit, observed=y)
