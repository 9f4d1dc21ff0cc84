"""Models as applied researchers write them, on simulated data. `MODELS` maps a name to (function, arguments)."""

import math

import numpy as np
import pandas as pd
import polars as pl
import scipy.linalg
from scipy import special, stats
from scipy.interpolate import BSpline
from scipy.special import expit, logsumexp, softmax

import bayesvet as bv

MODELS = {}
rng = np.random.default_rng(0)
N = 60
x, X, group = rng.normal(size=N), rng.normal(size=(N, 3)), np.arange(N) % 6
y = 0.5 * x + rng.normal(size=6)[group] + rng.normal(size=N)
counts, times = rng.poisson(np.exp(0.3 * x + 0.5)), rng.weibull(1.5, N) * np.exp(0.3 * x)
series = np.cumsum(rng.normal(0, 0.3, N)) + rng.normal(0, 0.5, N)
trait = rng.normal(size=(N, 1))
scores = trait * [1, 0.8, 0.6, 0.9] + rng.normal(0, 0.6, (N, 4))
table = pd.DataFrame({"y": y, "x": x, "z": X[:, 0], "group": group, "flag": x > 0}, index=np.arange(N)[::-1])


def register_model(*arguments):
    def register(function):
        MODELS[function.__name__] = bv.model(function), arguments
        return function

    return register


def declare_normal(name, shape=(), scale=1):
    return bv.param(name, bv.Normal(0, scale), shape=shape)


def declare_positive(name, shape=()):
    return bv.param(name, bv.LogNormal(0, 0.5), shape=shape)


@register_model(scores > 0, np.exp(rng.normal(size=(N, 4)) - 0.3 * trait), counts)
def item_response(correct, seconds, hints):
    theta = declare_normal("theta", len(correct))
    a, b, guess = declare_positive("a", 4), declare_normal("b", 4), bv.param("guess", bv.Beta(2, 8))
    bv.observe("correct", bv.Bernoulli(p=guess + (1 - guess) * expit(a * (theta[:, None] - b))), correct)
    bv.observe(
        "seconds",
        bv.LogNormal(declare_normal("time", 4) - declare_normal("speed") * theta[:, np.newaxis], 1),
        seconds,
    )
    bv.observe("hints", bv.Poisson(log_mean=declare_normal("c") + declare_normal("d") * theta), hints)


@register_model(np.digitize(scores, [-1, 0, 1]).ravel(), np.repeat(np.arange(N), 4), np.tile(np.arange(4), N))
def graded_response(answer, person, item):
    theta, cuts = declare_normal("theta", N), bv.param("cuts", bv.Ordered(bv.Normal(0, 2)), shape=(4, 3))
    bv.observe(
        "answer", bv.OrderedLogistic(declare_positive("a", 4)[item] * theta[person], cuts[item]), answer
    )


@register_model(np.digitize(scores, [-0.5, 0.5]))
def partial_credit(answer):
    steps = declare_normal("theta", (N, 1, 1)) - declare_normal("delta", (4, 2))
    scores = np.concatenate([np.zeros((N, 4, 1)), np.cumsum(steps, axis=-1)], axis=-1)
    bv.observe("answer", bv.Categorical(p=softmax(scores, axis=-1)), answer)


@register_model(scores)
def factor_analysis(y):
    loadings = np.zeros((4, 2))
    loadings[np.tril_indices(4, -1, 2)] = declare_normal("below", 5)
    np.fill_diagonal(loadings, declare_positive("diagonal", 2))
    cov = loadings @ loadings.T + np.diag(declare_positive("unique", 4) ** 2)
    bv.observe("y", bv.MultivariateNormal(declare_normal("mu", 4), cov=cov), y)


@register_model(series)
def local_level(y):
    q, r = declare_positive("q"), declare_positive("r")

    def step(state, value):
        mean, variance = state[0], state[1] + q**2
        gain = variance / (variance + r**2)
        return (mean + gain * (value - mean), (1 - gain) * variance), (mean, variance + r**2)

    means, variances = bv.scan(step, (0.0, 10.0), y)
    bv.observe("y", bv.Normal(means, np.sqrt(variances)), y)


@register_model(scores[:25, :3])
def kalman_filter(y):
    F, H = np.array([[bv.param("phi", bv.Uniform(-1, 1)), 0.2], [0, 0.5]]), X[:3, :2]
    Q, R = np.diag(declare_positive("q", 2)), declare_positive("r") * np.eye(3)

    def step(state, value):
        m, P = F @ state[0], F @ state[1] @ F.T + Q
        S, v = H @ P @ H.T + R, value - H @ m
        K = P @ H.T @ np.linalg.inv(S)
        _, logdet = np.linalg.slogdet(S)
        return (m + K @ v, (np.eye(2) - K @ H) @ P), -0.5 * (logdet + v @ np.linalg.solve(S, v))

    bv.factor("filter", bv.scan(step, (np.zeros(2), np.eye(2)), y))


@register_model(x[:20], y[:20])
def gaussian_process(x, y):
    K = declare_positive("eta") ** 2 * np.exp(
        -0.5 * np.subtract.outer(x, x) ** 2 / declare_positive("rho") ** 2
    )
    K = K.copy()
    K[np.diag_indices(len(x))] += declare_positive("sigma") ** 2
    bv.observe("y", bv.MultivariateNormal(np.zeros(len(x)), cov=K), y)


@register_model(x[:15], y[:15])
def gaussian_process_marginal_density(x, y):
    r = np.abs(x[:, None] - x[None, :]) * math.sqrt(3) / bv.param("rho", bv.InverseGamma(shape=5, scale=5))
    K = (1 + r) * np.exp(-r) + np.eye(len(x)) * math.exp(declare_normal("noise"))
    L = scipy.linalg.cholesky(K, lower=True)
    z = scipy.linalg.solve_triangular(L, y, lower=True)
    again = y @ scipy.linalg.cho_solve(scipy.linalg.cho_factor(K), y)
    bv.factor("marginal", -0.25 * (z.dot(z) + again) - np.log(np.diag(L)).sum())


@register_model(series)
def arma_in_a_loop(y):
    mu, phi, theta = (
        declare_normal("mu"),
        bv.param("phi", bv.Uniform(-1, 1)),
        bv.param("theta", bv.Uniform(-1, 1)),
    )
    expected, error = np.empty(len(y)), np.zeros(len(y))
    expected[0] = mu
    for t in range(1, len(y)):
        error[t - 1] = y[t - 1] - expected[t - 1]
        expected[t] = mu + phi * y[t - 1] + theta * error[t - 1]
    bv.observe("y", bv.Normal(expected, declare_positive("sigma")), y)


@register_model(series)
def autoregression(y):
    phi = declare_normal("phi", 3)
    mu = np.zeros(len(y) - 3)
    for k in range(3):
        mu += phi[k] * y[2 - k : -1 - k]
    bv.observe(
        "y", bv.StudentT(bv.param("nu", bv.Gamma(shape=2, rate=0.1)), mu, declare_positive("s")), y[3:]
    )


@register_model(series, np.arange(N) % 4)
def seasonal_smoothing(y, quarter):
    season, alpha = declare_normal("season", 4), bv.param("alpha", bv.Beta(2, 2))

    def step(level, row):
        value, q = row
        return level + alpha * (value - level - season[q]), level + season[q]

    bv.observe("y", bv.Normal(bv.scan(step, y[0], (y, quarter)), declare_positive("sigma")), y)


@register_model(group % 2, (y > 0).astype(int))
def reinforcement_learning(choice, reward):
    rate, inverse_temperature = bv.param("rate", bv.Beta(1, 1)), declare_positive("inverse_temperature")

    def step(values, trial):
        chosen, outcome = trial
        change = rate * (outcome - values[chosen]) * (np.arange(2) == chosen)
        return values + change, inverse_temperature * values

    bv.observe("choice", bv.Categorical(logit=bv.scan(step, np.zeros(2), (choice, reward))), choice)


@register_model(series)
def hidden_markov(y):
    stay, mu = bv.param("stay", bv.Beta(4, 2), shape=2), bv.param("mu", bv.Ordered(bv.Normal(0, 2)), shape=2)
    log_transitions = np.log(np.array([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]]))
    sigma = declare_positive("sigma")

    def step(forward, value):
        forward = logsumexp(forward[:, None] + log_transitions, axis=0) + stats.norm.logpdf(value, mu, sigma)
        return forward, forward

    bv.factor("forward", special.logsumexp(bv.scan(step, np.log([0.5, 0.5]), y)[-1]))


@register_model(scores.reshape(8, 30))
def panel_of_series(y):
    rho, drift = bv.param("rho", bv.Uniform(0, 1)), declare_normal("drift")

    def unit(start, row):
        path = bv.scan(lambda level, value: (rho * level + (1 - rho) * value, level), start, row)
        return path[-1] + drift, path

    bv.observe("y", bv.Normal(bv.scan(unit, 0.0, y), declare_positive("sigma")), y)


@register_model(np.minimum(times, 1.5), times < 1.5, X)
def survival(time, event, X):
    family = bv.Weibull(
        shape=declare_positive("shape"), scale=np.exp(declare_normal("a") + X.dot(declare_normal("b", 3)))
    )
    bv.observe("time", bv.Censored(family, high=np.where(event, np.inf, time)), time)


@register_model(np.clip(y, -1, 1.5), x)
def tobit(y, x):
    bv.observe(
        "y",
        bv.Censored(
            bv.Normal(declare_normal("a") + declare_normal("b") * x, declare_positive("s")), low=-1, high=1.5
        ),
        y,
    )


@register_model(y[y > -0.5], x[y > -0.5])
def truncated(y, x):
    bv.observe(
        "y",
        bv.Truncated(
            bv.Normal(declare_normal("a") + declare_normal("b") * x, declare_positive("s")), low=-0.5
        ),
        y,
    )


@register_model(counts, x)
def hurdle(y, x):
    positive_counts = bv.Truncated(
        bv.NegativeBinomial(
            log_mean=declare_normal("a") + declare_normal("b") * x, shape=declare_positive("k")
        ),
        low=1,
    )
    bv.observe(
        "y", bv.ZeroInflated(positive_counts, p=expit(declare_normal("c") + declare_normal("d") * x)), y
    )


@register_model(rng.normal(4 * (group % 3) - 4, 0.7))
def mixture_of_three(y):
    w, mu = bv.param("w", bv.Dirichlet([2, 2, 2])), bv.param("mu", bv.Ordered(bv.Normal(0, 5)), shape=3)
    sd = declare_positive("sd", 3)
    bv.observe("y", bv.Mixture(w, [bv.Normal(m, s) for m, s in zip(mu, sd, strict=True)]), y)


@register_model(scores > 0)
def latent_classes(correct):
    proportion, p = (
        bv.param("proportion", bv.Beta(2, 2)),
        bv.param("p", bv.Ordered(bv.Beta(2, 2)), shape=(4, 2)),
    )
    by_class = correct @ np.log(p) + (~correct) @ np.log1p(-p)
    bv.factor("classes", logsumexp(by_class, b=np.array([proportion, 1 - proportion]), axis=1))


@register_model(list(map(int, counts)), list(map(int, group)), 12)
def sum_to_zero(successes, group, trials):
    effect = bv.param("effect", bv.SumToZero(declare_positive("tau")), shape=max(group) + 1)
    bv.observe("successes", bv.Binomial(trials, logit=declare_normal("a") + effect[group]), successes)


@register_model(y, x, group)
def varying_slopes(y, x, group):
    L = np.diag(declare_positive("tau", 2)) @ bv.param("L", bv.LKJCholesky(2, 2))
    lines = declare_normal("mean", 2) + (L @ declare_normal("z", (2, 6))).T
    a, b = lines[group].T
    bv.observe("y", bv.Normal(a + b * x, declare_positive("sigma")), y)


@register_model(scores[:, :3], x)
def related_regressions(y, x):
    sd, R = declare_positive("sd", 3), bv.param("R", bv.LKJ(3, 2))
    bv.derived("partial", np.linalg.inv(R))
    bv.observe("y", bv.MultivariateNormal(np.outer(x, declare_normal("b", 3)), cov=np.outer(sd, sd) * R), y)


@register_model(rng.multinomial(20, [0.5, 0.3, 0.2], 8))
def dirichlet_multinomial(votes):
    alpha = bv.param("proportion", bv.Dirichlet(np.ones(3))) * bv.param("size", bv.LogNormal(2, 1))
    for i, row in enumerate(votes):
        bv.observe(f"votes{i}", bv.Multinomial(row.sum(), p=bv.param(f"p{i}", bv.Dirichlet(alpha))), row)


@register_model(y, x + rng.normal(0, 0.4, N))
def measurement_error(y, measured):
    true = bv.param("true", bv.Normal(declare_normal("mu"), declare_positive("tau")), shape=len(y))
    bv.observe("measured", bv.Normal(true, 0.4), measured)
    bv.observe("y", bv.Normal(declare_normal("a") + declare_normal("b") * true, declare_positive("sigma")), y)


@register_model(y, np.where(group == 0, np.nan, x))
def imputation(y, x):
    filled = np.where(np.isnan(x), declare_normal("missing", len(x)), x)
    bv.observe("y", bv.Normal(declare_normal("b") * filled, declare_positive("sigma")), y)


@register_model(y, np.where(group == 0, np.nan, x))
def imputation_by_assignment(y, x):
    filled = np.copy(x)
    filled[np.isnan(x)] = declare_normal("missing", np.isnan(x).sum())
    bv.observe("y", bv.Normal(declare_normal("b") * filled, declare_positive("sigma")), y)


@register_model(y, x)
def penalised_spline(y, x):
    basis = BSpline.design_matrix(x, np.linspace(-9, 9, 14), 3).toarray()
    weights = np.cumsum(declare_normal("steps", basis.shape[1])) * declare_positive("tau")
    bv.observe("y", bv.Normal(basis @ weights, np.exp(declare_normal("c") + declare_normal("d") * x)), y)


@register_model(y, x)
def change_point(y, x):
    knot, b = bv.param("knot", bv.Uniform(-1, 1)), declare_normal("b", 3)
    bv.observe("y", bv.Laplace(b[0] + b[1] * x + b[2] * np.maximum(x - knot, 0), declare_positive("s")), y)


@register_model(y, group)
def monotonic_effect(y, level):
    steps = np.r_[0, np.cumsum(bv.param("steps", bv.Dirichlet(np.ones(5))))]
    bv.observe(
        "y", bv.Normal(declare_normal("a") + declare_normal("b") * steps[level], declare_positive("s")), y
    )


@register_model(y > 0, X)
def probit(y, X):
    bv.observe("y", bv.Bernoulli(p=stats.norm.cdf(X @ declare_normal("b", 3))), y)


@register_model(counts[:12], np.roll(np.eye(12), 1, 0) + np.roll(np.eye(12), -1, 0))
def spatial_lag(y, W):
    field = np.linalg.solve(np.eye(12) - bv.param("rho", bv.Uniform(0, 0.45)) * W, declare_normal("z", 12))
    bv.observe("y", bv.Poisson(mean=np.exp(declare_normal("a") + 0.3 * field)), y)


@register_model(table)
def pandas_table(d):
    u = bv.param("u", bv.Normal(0, declare_positive("tau")), shape=6)
    mu = (
        d["x"] * declare_normal("a")
        + d[["x", "z"]] @ declare_normal("b", 2)
        + declare_normal("c") * d.flag
        + u[d.group]
    )
    bv.observe("y", bv.Normal(mu, declare_positive("sigma")), d.y)


@register_model(table.y, table.x)
def pandas_columns(y, x):
    mu = x * 0.5 + declare_normal("a")
    bv.observe("y", bv.Normal(mu + np.exp(x / 4) * declare_normal("b"), declare_positive("sigma")), y)


@register_model(pl.from_pandas(table))
def polars_table(d):
    mu = (
        declare_normal("u", 6)[d["group"]]
        + declare_normal("a") * d["x"]
        + d["z"].to_numpy() * declare_normal("b")
    )
    bv.observe("y", bv.Normal(mu, declare_positive("sigma")), d["y"])


@bv.model
def effects(name, size):
    return bv.param(name, bv.Normal(0, declare_positive(f"{name}_sd")), shape=size)


@register_model(counts, group, np.arange(N) % 5)
def nested_models(y, school, teacher):
    eta = effects("school", 6)[school] + effects("teacher", 5)[teacher]
    p, size = expit(declare_normal("a") + eta), declare_positive("size") * 10
    bv.observe("y", bv.BetaBinomial(10, p * size, (1 - p) * size), y)


class Gumbel(bv.Distribution):
    def __init__(self, loc):
        self.loc = self.argument("loc", loc)

    def log_density(self, x):
        return self.loc - x - np.exp(self.loc - x)

    def sample(self, rng, size):
        return rng.gumbel(self.loc, size=size)


@register_model(y, x)
def custom_family(y, x):
    bv.observe("y", Gumbel(declare_normal("a") + declare_normal("b") * x), y)
