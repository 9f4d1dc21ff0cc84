"""Invalid input, repr, per-row arguments, and custom families."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import bayesvet.distributions as d
from bayesvet.distributions.base import find_first_outside
from bayesvet.distributions.supports import POSITIVE
from bayesvet.errors import BayesvetError, ModelError
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.evaluate import evaluate
from bayesvet.graph.node import as_node, variable

NORMAL, POISSON = d.Normal(0, 1), d.Poisson(mean=1)


def draw_values(dist, *size):
    return dist.map_arguments(lambda node, ndim: node.value).sample(np.random.default_rng(1), size)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: d.Normal(0, [1, -2]), "`scale` of Normal is -2 at position 1, but needs numbers above 0"),
        (lambda: d.Normal(NORMAL, 1), "bv.param"),
        (lambda: d.Gamma(2, 1), r"Write Gamma\(shape=..., rate=...\)"),
        (lambda: d.Gamma(shape=0, rate=1), "`shape` of Gamma is 0"),
        (lambda: d.Poisson(), "exactly one of `mean=` and `log_mean=`"),
        (lambda: d.Bernoulli(p=0.5, logit=0), "exactly one"),
        (lambda: d.Bernoulli(p=1.2), "is 1.2"),
        (lambda: d.Binomial(2.5, p=0.5), "`n` of Binomial is 2.5"),
        (lambda: d.Uniform([0, 3], 2), "low=3 and high=2 at position 1;"),
        (lambda: d.Uniform(0, np.inf), "`high` of Uniform is inf"),
        (lambda: d.Categorical(p=[0.5, 0.6]), r"\[0.5 0.6\].*sum to 1"),
        (lambda: d.Categorical(p=0.5), "must be a vector"),
        (lambda: d.OrderedLogistic(0, [1, 0]), "increasing"),
        (lambda: d.Dirichlet([1]), "2 or more"),
        (lambda: d.MultivariateNormal(0, cov=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: d.MultivariateNormal(0, cov=[[1, 0], [0.5, 1]]), "symmetric"),
        (lambda: d.MultivariateNormal(0, cholesky=[[1, 0.5], [0.5, 1]]), "lower triangular"),
        (lambda: d.MultivariateNormal([0, 0, 0], cov=np.eye(2)), r"\(3,\).*\(2, 2\)"),
        (lambda: d.LKJ(2.5, 1), "`size` of LKJ is 2.5"),
        (lambda: d.Ordered(POISSON), "density"),
        (lambda: d.Ordered(d.Uniform([0, 1], 2)), "same bounds"),
        (lambda: d.Mixture([0.5, 0.5], [NORMAL]), "one weight for each"),
        (lambda: d.Mixture([0.5, 0.5], NORMAL), "a list"),
        (lambda: d.Mixture([0.5, 0.5], [NORMAL, POISSON]), "all discrete or all continuous"),
        (lambda: d.Mixture([0.5, 0.5], [NORMAL, d.Flat()]), "integrate to 1"),
        (lambda: d.Truncated(d.Normal, low=0), "wraps a distribution"),
        (lambda: d.Truncated(d.Beta(1, 1), low=2), "no probability"),
        (lambda: d.Truncated(NORMAL, low=np.nan), "`low` of Truncated is nan"),
        (lambda: d.Truncated(d.Censored(NORMAL, low=0), high=1), "put Truncated inside Censored"),
        (lambda: d.Censored(POISSON, high=2.5), "whole numbers.*2.5"),
        (lambda: d.Censored(NORMAL, low=0).support.constrain(as_node(0)), "cannot be censored"),
        (lambda: draw_values(d.Flat(), 2), "improper"),
    ],
)
def test_errors_name_the_invalid_argument(build, message):
    with pytest.raises(BayesvetError, match=message):
        build()


@pytest.mark.parametrize(
    ("dist", "data", "expected"),
    [
        (POISSON, [1, 2.7, 3], ((1,), "2.7")),
        (POISSON, [1.0, 2.0, 3.0], None),
        (d.Gamma(shape=1, rate=1), [1.2, 0, 3.1], ((1,), "0")),
        (d.Exponential(rate=1), [0, 1], None),
        (NORMAL, [0, np.nan], ((1,), "nan")),
        (d.Binomial([3, 5], p=0.5), [4, 4], ((0,), "4")),
        (d.Categorical(p=[0.5, 0.5]), [1, 2], ((1,), "2")),
        (d.Multinomial(3, p=[0.5, 0.5]), [[1, 2], [1, 1]], ((1,), "[1 1]")),
        (d.Truncated(POISSON, high=variable("high")), [1, 2.7], ((1,), "2.7")),
        (d.Truncated(d.LogNormal(0, 1), low=0, high=2), [2, 0], ((1,), "0")),
        (d.Censored(d.LogNormal(0, 1), low=1, high=[2, 3]), [1, 3.5], ((1,), "3.5")),
        (d.ZeroInflated(d.Beta(1, 1), p=0.5), [0, 1], ((1,), "1")),
        (d.Mixture([0.5, 0.5], [d.Beta(1, 1), d.Uniform(0.5, 2)]), [2, 0], ((1,), "0")),
    ],
)
def test_the_first_value_outside_the_support_is_located(dist, data, expected):
    assert find_first_outside(as_node(data), dist.support) == expected


@pytest.mark.parametrize(
    ("build", "argument", "x"),
    [
        (lambda a: d.Normal(0, a), -1, 0),
        (lambda a: d.Bernoulli(p=a), 1.2, 1),
        (lambda a: d.Uniform(a, 1), 2, 1.5),
        (lambda a: d.Categorical(p=a), [0.5, 0.6], 0),
        (lambda a: d.Categorical(p=a), [1.5, -0.5], 0),
        (lambda a: d.Categorical(p=np.exp(a - 1)), [1, 1], 0),
        (lambda a: d.Multinomial(2, p=a), [0.5, 0.6], [1, 1]),
        (lambda a: d.Mixture(a, [NORMAL, NORMAL]), [0.5, 0.6], 0),
        (lambda a: d.OrderedLogistic(0, a), [0, 2, 1], 0),
        (lambda a: d.MultivariateNormal(0, cov=a), [[1, 0], [0.5, 1]], [0, 0]),
        (lambda a: d.MultivariateNormal(0, cov=a), [[1, 2], [2, 1]], [0, 0]),
        (lambda a: d.MultivariateNormal(0, cholesky=a), [[1, 0.5], [0.5, 1]], [0, 0]),
        (lambda a: d.Ordered(d.Normal(0, a)), [1, -1], [0, 1]),
    ],
)
def test_invalid_parameters_give_minus_infinity_or_nan(build, argument, x):
    node = variable("a", np.shape(argument))
    (value,) = evaluate([build(node).log_probability(x)], {node: argument})
    assert np.isnan(value) or value == -np.inf


@pytest.mark.parametrize(
    "text",
    [
        "Gamma(shape=2, rate=1)",
        "NegativeBinomial(mean=3, shape=2)",
        "Truncated(Normal(loc=0, scale=1), low=0)",
        "Mixture([0.5, 0.5], [Poisson(mean=1), Poisson(log_mean=2)])",
        "MultivariateNormal(loc=[0, 1], cov=[[2, 0], [0, 1]])",
        "LKJCholesky(size=3, eta=2)",
        "Flat(low=0)",
    ],
)
def test_repr_round_trips(text):
    assert repr(eval(text, vars(d).copy())) == text


def test_flat_stays_flat_when_truncated():
    high = variable("high")
    for dist in (d.Flat(0, high), d.Truncated(d.Flat(), low=0, high=high)):
        assert not dist.proper
        assert evaluate([dist.log_probability([-1, 1, 3])], {high: 2})[0].tolist() == [-np.inf, 0, -np.inf]


def test_per_row_bounds_match_scipy():
    scale, x = variable("scale"), np.array([0.5, 2, 3, 1])
    low, high = np.array([-np.inf, -np.inf, 1, 1]), np.array([np.inf, 2, np.inf, 4])
    reference, base = stats.weibull_min(1.5, scale=2), d.Weibull(shape=1.5, scale=scale)
    censored = [reference.logpdf(0.5), reference.logsf(2), reference.logpdf(3), reference.logcdf(1)]
    truncated = reference.logpdf(x) - np.log(reference.cdf(high) - reference.cdf(low))
    for wrapper, expected in ((d.Censored, censored), (d.Truncated, truncated)):
        dist = wrapper(base, low=low, high=high)
        node = dist.log_probability(x)
        value, derivative, mean = evaluate([node, *gradient(node, [scale]), dist.mean()], {scale: 2})
        forward, backward = (evaluate([node], {scale: 2 + step})[0].sum() for step in (1e-6, -1e-6))
        assert value == pytest.approx(expected)
        assert derivative == pytest.approx((forward - backward) / 2e-6)
        draws = draw_values(wrapper(d.Weibull(shape=1.5, scale=2), low=low, high=high), 20_000, 4)
        assert (np.abs(draws.mean(axis=0) - mean) < 4 * draws.std(axis=0) / 20_000**0.5).all()


def test_a_list_of_arrays_gives_one_weight_for_each_item():
    w = np.array([0.1, 0.7])
    dist = d.Mixture([w, 1 - w], [d.Normal(0, 1), d.Normal(10, 1)])
    assert dist.mean().value == pytest.approx([9, 3])


def test_ordered_supports_non_identical_priors():
    dist = d.Ordered(d.Normal([0, 1], 1))
    assert not dist.normalised
    assert d.Ordered(d.Normal(np.zeros(2), 1)).normalised
    assert float(dist.log_probability([0, 2])) == pytest.approx(stats.norm.logpdf([0, 1]).sum())
    increments = np.diff(draw_values(dist, 2000, 2))[:, 0]
    assert stats.kstest(increments, stats.truncnorm(-(0.5**0.5), np.inf, 1, 2**0.5).cdf).pvalue > 1e-3


class Rayleigh(d.Distribution):
    support = POSITIVE

    def __init__(self, scale):
        self.scale = self.argument("scale", scale, POSITIVE)

    def log_density(self, x):
        return np.log(x / self.scale**2) - 0.5 * (x / self.scale) ** 2

    def sample(self, rng, size):
        return rng.rayleigh(self.scale, size)


class RayleighWithCDF(Rayleigh):
    def log_cdf(self, x):
        return np.log(-np.expm1(-0.5 * (x / self.scale) ** 2))


def test_a_custom_family_works_in_wrappers_that_need_no_cdf():
    pdf = stats.rayleigh(scale=2).pdf
    mixture = d.Mixture([0.4, 0.6], [Rayleigh(2), NORMAL])
    assert np.exp(mixture.log_probability([-1, 1]).value) == pytest.approx(
        0.4 * pdf([-1, 1]) + 0.6 * stats.norm.pdf(1)
    )
    inflated = d.ZeroInflated(Rayleigh(2), p=0.25)
    assert np.exp(inflated.log_probability([0, 1]).value) == pytest.approx([0.25, 0.75 * pdf(1)])
    assert (draw_values(mixture, 10_000) < 0).mean() == pytest.approx(0.3, abs=0.02)
    assert (draw_values(inflated, 10_000) == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert (np.diff(draw_values(d.Ordered(Rayleigh(2)), 10, 3)) > 0).all()
    with pytest.raises(ModelError, match="Rayleigh has no `log_cdf`"):
        d.Truncated(Rayleigh(2), low=1).log_probability(2)


def test_a_custom_family_with_a_cdf_can_be_truncated():
    dist, reference = d.Truncated(RayleighWithCDF(2), low=7), stats.rayleigh(scale=2)
    assert float(dist.log_probability(8)) == pytest.approx(reference.logpdf(8) - reference.logsf(7))
    assert float(dist.mean()) == pytest.approx(reference.expect(lb=7, conditional=True))
    assert stats.kstest(reference.sf(draw_values(dist, 1000)) / reference.sf(7), "uniform").pvalue > 1e-3


def test_common_densities_do_not_import_scipy():
    code = (
        "import sys, bayesvet.distributions as d;"
        "d.StudentT(3, 0, 1).log_probability(1); d.NegativeBinomial(mean=1, shape=2).log_probability([1, 2]);"
        "sys.exit('scipy.special' in sys.modules or 'scipy.stats' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_custom_family_receives_nodes_except_inside_sample():
    class GridRayleigh(Rayleigh):
        def sample(self, rng, size):
            grid = np.linspace(0.01, 20, 2000)
            cumulative = np.cumsum(np.exp(self.log_density(grid)))
            return grid[np.searchsorted(cumulative, cumulative[-1] * rng.random(size))]

    assert GridRayleigh(2).log_density([1, 3]).value == pytest.approx(stats.rayleigh.logpdf([1, 3], scale=2))
    assert draw_values(GridRayleigh(2), 4000).mean() == pytest.approx(stats.rayleigh.mean(scale=2), abs=0.1)
