"""Extreme arguments and far tails, against mpmath."""

import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import special, stats

import bayesvet.distributions as d
from bayesvet.compiler.kernel import Kernel
from bayesvet.distributions.special import log_incomplete_beta, log_incomplete_gamma, log_scaled_pochhammer
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.evaluate import evaluate
from bayesvet.graph.node import as_node, variable


@pytest.fixture(autouse=True)
def use_high_precision():
    with mp.workdps(50):
        yield


def compute_value_and_gradient(build, *arguments):
    """Return the evaluator's value and gradient, after asserting that compiled code agrees."""
    inputs = {variable(f"a{i}"): value for i, value in enumerate(arguments)}
    output = build(*inputs)
    nodes = [output, *gradient(output, list(inputs))]
    results = np.array(evaluate(nodes, inputs))
    compiled = Kernel(list(inputs), nodes)(np.array([arguments], dtype=float))[0]
    np.testing.assert_allclose(compiled, results, rtol=1e-7, atol=1e-10, equal_nan=False)
    return results[0], results[1:]


def convert_arguments_to_arrays(dist):
    return dist.map_arguments(lambda node, ndim: node.value)


@pytest.mark.parametrize("shape", [1e8, 9e9, 1e12, 1e16])
def test_negative_binomial_reaches_the_poisson_limit(shape):
    def build(mean, log_shape):
        return d.NegativeBinomial(mean=mean, shape=np.exp(log_shape))

    value, gradients = compute_value_and_gradient(lambda *a: build(*a).log_probability(3), 5, np.log(shape))
    assert value == pytest.approx(-1.963446, abs=1e-6)
    assert gradients == pytest.approx([-0.4, 0], abs=1e-7)
    counts = np.arange(15.0)
    assert build(5, np.log(shape)).log_cdf(as_node(counts)).value == pytest.approx(
        stats.poisson.logcdf(counts, 5), abs=1e-6
    )


@pytest.mark.parametrize("build", [d.Poisson, lambda mean: d.NegativeBinomial(mean=mean, shape=2)])
def test_a_mean_of_zero_is_a_point_mass_at_zero(build):
    value, gradients = compute_value_and_gradient(lambda mean: build(mean=mean).log_probability(0), 0)
    assert (value, gradients[0]) == pytest.approx((0, -1))
    assert float(build(mean=0).log_probability(1)) == -np.inf


@pytest.mark.parametrize(
    ("build", "arguments", "bound", "exact", "expected"),
    [
        (d.Normal, (0, 1), 40, lambda m, s: mp.ncdf((m - 40) / s), -804.60844),
        (lambda k, s: d.Weibull(shape=k, scale=s), (2, 1), 30, lambda k, s: mp.exp(-((30 / s) ** k)), -900),
        (
            lambda a, r: d.Gamma(shape=a, rate=r),
            (2, 1),
            800,
            lambda a, r: mp.gammainc(a, 800 * r, mp.inf, regularized=True),
            -793.31414,
        ),
    ],
)
def test_censoring_far_in_a_tail(build, arguments, bound, exact, expected):
    value, gradients = compute_value_and_gradient(
        lambda *a: d.Censored(build(*a), high=bound).log_probability(bound), *arguments
    )
    assert value == pytest.approx(expected, abs=1e-5)
    derivatives = [
        float(mp.diff(lambda *a: mp.log(exact(*a)), arguments, order)) for order in ((1, 0), (0, 1))
    ]
    assert gradients == pytest.approx(derivatives, rel=1e-8)


@pytest.mark.parametrize(("low", "high"), [(40, 41), (-41, -40), (40, np.inf), (-1e-4, 1e-4)])
def test_truncation_far_in_a_tail(low, high):
    x = min(low + 0.01, high)
    value, gradients = compute_value_and_gradient(
        lambda m: d.Truncated(d.Normal(m, 1), low=low, high=high).log_probability(x), 0
    )
    assert value == pytest.approx(stats.truncnorm.logpdf(x, low, high), rel=1e-10)
    assert gradients[0] == pytest.approx(x - stats.truncnorm.mean(low, high), abs=1e-7)


@pytest.mark.parametrize("a", [1e-7, 1e-3, 0.3, 0.5, 1, 7.5, 300, 1e5, 1e7])
def test_incomplete_gamma_matches_mpmath(a):
    """Errors in a log are relative errors in the probability; the rule's are below 1e-8."""
    points = [1e-30, 0.01, 0.99, 1.01, 900, a, a + 3 * a**0.5, a * np.exp(-5 / (1 + a) ** 0.5)]
    log_lower, log_upper = log_incomplete_gamma(as_node(a), as_node(np.log(points)))
    for x, actual in zip(points, zip(log_lower.value, log_upper.value, strict=True), strict=True):
        with mp.workdps(30):
            lower = mp.mpf(x) ** a * mp.exp(-x) * mp.hyp1f1(1, mp.mpf(a) + 1, x, maxterms=10**6)
            lower /= mp.gamma(mp.mpf(a) + 1)
            upper = 1 - lower if lower < 0.999 else mp.gammainc(a, x, mp.inf, regularized=True)
        assert actual == pytest.approx([float(mp.log(lower)), float(mp.log(upper))], rel=1e-8, abs=1e-8)


@pytest.mark.parametrize("a", [1e-5, 0.3, 0.5, 4, 200])
@pytest.mark.parametrize("b", [1e-5, 0.5, 1, 30])
def test_incomplete_beta_matches_mpmath(a, b):
    logits = [-60, -3, -0.01, 0.01, 2, 60, np.log(a / b)]
    log_lower, log_upper = log_incomplete_beta(as_node(a), as_node(b), as_node(logits))
    for t, actual in zip(logits, zip(log_lower.value, log_upper.value, strict=True), strict=True):
        exact = [mp.betainc(p, q, 0, mp.sigmoid(s), regularized=True) for p, q, s in ((a, b, t), (b, a, -t))]
        assert actual == pytest.approx([float(mp.log(tail)) for tail in exact], rel=1e-8, abs=1e-8)


@given(st.floats(-3, 7), st.floats(-3, 7), st.floats(0.001, 0.999))
def test_incomplete_beta_for_any_shapes(log_a, log_b, p):
    a, b = 10**log_a, 10**log_b
    x = np.clip(special.betaincinv(a, b, p), 1e-300, 1 - 1e-9)
    log_lower, _ = log_incomplete_beta(as_node(a), as_node(b), as_node(special.logit(x)))
    assert np.exp(log_lower.value) == pytest.approx(special.betainc(a, b, x), rel=1e-7)


@given(st.floats(-8, 17), st.integers(0, 10_000))
def test_log_scaled_pochhammer_matches_mpmath(log_a, x):
    a = mp.mpf(10**log_a)
    with mp.workdps(50):
        exact = float(mp.loggamma(a + x) - mp.loggamma(a) - x * mp.log(a))
    assert float(log_scaled_pochhammer(as_node(float(a)), x)) == pytest.approx(exact, rel=1e-12, abs=1e-11)


@pytest.mark.parametrize(
    ("dist", "x", "expected"),
    [
        (d.StudentT(1e15, 0, 1), 2, stats.norm.logpdf(2)),
        (d.Bernoulli(logit=800), 0, -800),
        (d.Bernoulli(logit=40), 1, -np.exp(-40)),
        (d.Binomial(10, logit=40), 10, -10 * np.exp(-40)),
        (d.Binomial(1e12, p=1e-12), 3, stats.poisson.logpmf(3, 1)),
        (d.Binomial(5, p=0), 0, 0),
        (d.Binomial(5, p=1), 5, 0),
        (d.BetaBinomial(9, 1e15, 3e15), 2, stats.binom.logpmf(2, 9, 0.25)),
        (d.OrderedLogistic(900, [-1, 1]), 1, -899 + np.log1p(-np.exp(-2))),
        (d.ZeroInflated(d.Poisson(log_mean=50), p=0.2), 0, np.log(0.2)),
        (d.Truncated(d.Poisson(log_mean=-800), low=1), 2, -800 - np.log(2)),
        (d.Mixture([0, 1], [d.Normal(0, 1), d.Normal(0, 2)]), 100, stats.norm.logpdf(100, 0, 2)),
        (d.Truncated(d.Normal(0, 1e20), low=-1, high=1), 0.3, np.log(0.5)),
        (d.Truncated(d.ZeroInflated(d.Poisson(mean=200), p=0.1), low=1, high=2), 1, -np.log(101)),
        (d.Multinomial(3, p=[0, 1]), [0, 3], 0),
    ],
    ids=repr,
)
def test_limiting_cases_avoid_cancellation(dist, x, expected):
    assert float(dist.log_probability(x)) == pytest.approx(expected, rel=1e-10, abs=1e-300)


@pytest.mark.parametrize(
    "dist",
    [
        d.Poisson(log_mean=[-800, 50, 800]),
        d.NegativeBinomial(log_mean=[-800, 50, 800], shape=[[1e-8], [1e20]]),
        d.Gamma(shape=1e-5, rate=1e-3),
        d.InverseGamma(shape=1e-3, scale=1e-3),
        d.Beta(1e-4, 1e-4),
        d.Dirichlet([1e-4] * 3),
        d.LogNormal(0, 1000),
        d.Binomial(5, logit=[-900, 900]),
        d.Categorical(logit=[900, -900]),
        d.LKJCholesky(3, 1e-3),
    ],
    ids=repr,
)
def test_draws_from_wide_priors_stay_in_the_support(dist):
    draws = convert_arguments_to_arrays(dist).sample(np.random.default_rng(1), (200, *dist.shape))
    assert dist.support.contains(as_node(draws)).value.all()


@pytest.mark.parametrize(
    "dist",
    [
        d.Truncated(d.Normal(0, 1), low=40),
        d.Truncated(d.Normal(0, 1), low=0.5, high=0.5001),
        d.Truncated(d.Normal(0, 1e20), low=-1, high=1),
        d.Truncated(d.ZeroInflated(d.Poisson(mean=0.01), p=0.5), low=1),
        d.Truncated(d.Cauchy(0, 1), high=-1e6),
        d.Truncated(d.Gamma(shape=2, rate=1), low=800),
        d.Truncated(d.Gamma(shape=50, rate=1), high=1),
        d.Truncated(d.Beta(2, 300), low=0.9),
        d.Truncated(d.StudentT(3, 0, 1), low=1e3),
        d.Truncated(d.Mixture([0.5, 0.5], [d.Normal(-20, 1), d.Normal(20, 1)]), low=-5, high=5),
        d.Truncated(d.Poisson(mean=1e6), low=1.01e6),
        d.Truncated(d.NegativeBinomial(mean=1e-4, shape=1e-4), low=1),
    ],
    ids=repr,
)
def test_truncated_draws_far_in_a_tail_are_uniform_under_their_cdf(dist):
    rng = np.random.default_rng(1)
    draws = convert_arguments_to_arrays(dist).sample(rng, (2000,))
    assert dist.support.contains(as_node(draws)).value.all()
    pit_values = np.exp(dist.log_tail_probabilities(draws)[0].value)
    pit_values -= rng.random(2000) * np.exp(dist.log_mass(as_node(draws)).value)
    assert stats.kstest(pit_values, "uniform").pvalue > 1e-3


def test_undefined_moments_are_not_finite():
    assert np.isnan(d.Truncated(d.Cauchy(0, 1), low=0).mean().value)
    heavy_tailed = d.Truncated(d.StudentT(2, 0, 1), low=0)
    assert float(heavy_tailed.mean()) == pytest.approx(np.sqrt(2))
    assert np.isnan(heavy_tailed.variance().value)
    assert np.isnan(d.StudentT(1, 0, 1).mean().value)
    assert float(d.InverseGamma(shape=2, scale=1).variance()) == np.inf


@pytest.mark.parametrize(("low", "high"), [(-1e-9, 2e-9), (3, 3.001), (99, 200), (101, 200), (-2e3, -1e3)])
def test_moments_of_a_normal_in_narrow_and_far_ranges(low, high):
    """The closed forms lose up to 1e-3 of the variance just before their limits take over."""
    dist, a, b = d.Truncated(d.Normal(0, 1), low=low, high=high), mp.mpf(low), mp.mpf(high)
    mass = mp.ncdf(-a) - mp.ncdf(-b) if low > 0 else mp.ncdf(b) - mp.ncdf(a)
    mean = (mp.npdf(a) - mp.npdf(b)) / mass
    variance = 1 + (a * mp.npdf(a) - b * mp.npdf(b)) / mass - mean**2
    assert float(dist.mean()) == pytest.approx(float(mean), rel=1e-9, abs=0)
    assert float(dist.variance()) == pytest.approx(float(variance), rel=1e-3, abs=0)


def test_moments_when_nearly_every_value_is_censored():
    dist = d.Censored(d.Normal([-50, 50], 1), low=0, high=10)
    assert dist.mean().value == pytest.approx([0, 10])
    assert dist.variance().value == pytest.approx([0, 0])


def compute_exact_log_density(family, x, eta, phi):
    a, b, rising = phi / (1 + mp.exp(-eta)), phi / (1 + mp.exp(eta)), mp.rf
    if family == "beta_binomial":
        return mp.log(mp.binomial(10, x) * rising(a, x) * rising(b, 10 - x) / rising(a + b, 10))
    if family == "beta":
        return (a - 1) * mp.log(x) + (b - 1) * mp.log(1 - x) - mp.log(mp.beta(a, b))
    if family == "gamma":
        rate = phi * mp.exp(-eta)
        return phi * mp.log(rate) + (phi - 1) * mp.log(x) - rate * x - mp.loggamma(phi)
    mean, shape = (phi, mp.exp(eta)) if family == "count_shape" else (3 * mp.exp(eta), phi)
    coefficient = mp.fprod((shape + k) / (k + 1) for k in range(x))
    return mp.log(coefficient) - shape * mp.log1p(mean / shape) - x * mp.log1p(shape / mean)


LINKED_FAMILIES = {
    "beta_binomial": lambda eta, phi: d.BetaBinomial(10, phi * special.expit(eta), phi * special.expit(-eta)),
    "beta": lambda eta, phi: d.Beta(phi * special.expit(eta), phi * special.expit(-eta)),
    "gamma": lambda eta, phi: d.Gamma(shape=phi, rate=phi * np.exp(-eta)),
    "count_shape": lambda eta, phi: d.NegativeBinomial(mean=phi, shape=np.exp(eta)),
    "count_mean": lambda eta, phi: d.NegativeBinomial(mean=3 * np.exp(eta), shape=phi),
}


@pytest.mark.parametrize(
    ("family", "x", "eta"),
    [
        (family, x, eta)
        for family, values in zip(LINKED_FAMILIES, [(0, 3, 10), (0.25,), (2,), (0, 3), (0, 3)], strict=True)
        for x in values
        for eta in (-1000, 0.5, 720, 1000)
        if (family, eta) != ("gamma", -1000)  # the log density itself overflows
    ],
)
def test_log_density_is_exact_where_an_argument_underflows_or_overflows(family, x, eta):
    def compute_exact(*arguments):
        return compute_exact_log_density(family, x, *arguments)

    value, gradients = compute_value_and_gradient(
        lambda *a: LINKED_FAMILIES[family](*a).log_probability(x), eta, 5
    )
    point = mp.mpf(eta), mp.mpf(5)
    expected = [float(mp.diff(compute_exact, point, order)) for order in ((0, 0), (1, 0), (0, 1))]
    assert [value, *gradients] == pytest.approx(expected, rel=1e-9, abs=1e-9)


def test_negative_binomial_has_a_zero_gradient_where_the_exposure_is_zero():
    def build(eta, rate):
        return d.NegativeBinomial(mean=0.0 * np.exp(eta) * rate, shape=np.exp(eta)).log_probability(0)

    value, gradients = compute_value_and_gradient(build, 0.5, 2)
    assert [value, *gradients] == pytest.approx([0, 0, 0], abs=1e-12)
