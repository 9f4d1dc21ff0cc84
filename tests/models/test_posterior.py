"""The sampler's graph, with all its rewrites, against the plain sum of the model's terms."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from change_of_variables import assert_a_random_centring_keeps_the_posterior
from hypothesis import given, strategies as st
from scipy import stats

import bayesvet as bv
from bayesvet.graph.analysis.row_dependence import find_unique_rows
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.node import sort_nodes
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.inference.refit import refit_model
from bayesvet.models.evaluation import RowFunction, evaluate_at_draws, flatten_points
from bayesvet.posterior import posterior as posterior_module
from bayesvet.posterior.passes import select_passes
from bayesvet.posterior.posterior import Posterior
from bayesvet.runtime.threads import split_row_blocks

FAMILIES = {
    "normal": lambda eta, s, y: (bv.Normal(eta, s), y - 1.5),
    "unequal": lambda eta, s, y: (bv.Normal(eta, s * (1 + y)), y),
    "lognormal": lambda eta, s, y: (bv.LogNormal(eta, s), y + 0.5),
    "student": lambda eta, s, y: (bv.StudentT(1 + s, eta, s), y),
    "poisson": lambda eta, s, y: (bv.Poisson(log_mean=eta), y),
    "rate": lambda eta, s, y: (bv.Poisson(mean=eta + 30), y),
    "logistic": lambda eta, s, y: (bv.Bernoulli(logit=eta), y > 1),
    "overdispersed": lambda eta, s, y: (bv.NegativeBinomial(log_mean=eta, shape=s), y),
    "zeros": lambda eta, s, y: (bv.ZeroInflated(bv.Poisson(log_mean=eta), p=s / (1 + s)), y),
    "censored": lambda eta, s, y: (bv.Censored(bv.Normal(eta, s), high=3), np.minimum(y, 3)),
    "mixture": lambda eta, s, y: (bv.Mixture([0.3, 0.7], [bv.Normal(eta, s), bv.Normal(0, 3)]), y),
}


@bv.model
def multilevel(family, seed, rows=300):
    rng = np.random.default_rng(seed)
    school = rng.integers(0, 4, rows)
    room, teacher = 2 * school + rng.integers(0, 2, rows), rng.integers(0, 3, rows)
    x = rng.integers(0, 2, (rows, 2)) if rng.random() < 0.5 else rng.normal(size=(rows, 2))
    s, tau = bv.param("s", bv.HalfNormal(1)), bv.param("tau", bv.HalfNormal(1), shape=2)
    factor = tau[:, None] * bv.param("factor", bv.LKJCholesky(2, 2))
    lines = bv.param("lines", bv.MultivariateNormal(np.zeros(2), cholesky=factor), shape=(4, 2))
    rooms = bv.param("rooms", bv.Normal(0, tau[0]), shape=8)
    teachers = bv.param("teachers", bv.StudentT(4, 0, tau[1]), shape=3)
    a, b = bv.param("a", bv.Normal(0, 1)), bv.param("b", bv.Normal(0, 1), shape=2)
    pupils = bv.param("pupils", bv.Normal(0, 1), shape=4), bv.param("years", bv.Normal(0, 1), shape=8)
    options = [
        (b[1] + tau[1] * pupils[0] * s)[school],
        tau[0] * pupils[1][room],
        x @ b,
        b[0] * x[:, 1] / 3,
        rooms[room],
        -s * teachers[teacher],
        lines[school, 0] + lines[school, 1] * x[:, 0],
        np.sum(x * lines[school], axis=1),
        np.log1p(x[:, 0] ** 2),
        np.where(x[:, 0] > 0, a * x[:, 1], rooms[room]),
        (lines @ b)[school] * x[:, 1] / (1 + s),
        np.tanh(teachers)[teacher] * rooms[room],
        (x[:, ::-1] @ lines.T)[np.arange(rows), school],
    ]
    eta = a + sum(option for option in options if rng.random() < 0.4)
    bv.observe("y", *FAMILIES[family](eta, s, rng.poisson(2, rows)))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))]
)
def test_kernel_equals_the_naive_sum_of_terms(family, seed):
    rng = np.random.default_rng(seed)
    rows = [300, 300, 1, 300, 0, 24, 45, 2, 1000][seed % 9]
    model = multilevel(family, seed, rows)
    if seed % 2:
        model = model.with_weights(
            {"y": rng.choice([0, 0.5, 1], rows, p=[0.7, 0.1, 0.2] if seed == 1 else None)}
        )
    posterior = Posterior(model)
    positions, centring = rng.normal(0, 0.4, (5, posterior.size)), rng.random(posterior.centring_size)
    naive_sum = sum(reduce_sum(node * weights) for node, weights in posterior.terms.values())
    expected = evaluate_batch(
        [naive_sum, *gradient(naive_sum, list(posterior.free.values()))],
        posterior.bind_inputs(positions, centring),
        5,
    )
    lp, gradients = posterior.value_and_gradient(positions, centring)
    np.testing.assert_allclose(
        np.column_stack([lp, gradients]), flatten_points(expected, 5), rtol=1e-9, atol=1e-8
    )


@pytest.mark.parametrize("seed", range(6))
def test_any_centring_is_a_change_of_variables(seed):
    assert_a_random_centring_keeps_the_posterior(multilevel("poisson", seed), np.random.default_rng(seed))


def test_each_element_is_centred_according_to_its_own_data():
    sigma = np.array([100, 1, 0.01])

    @bv.model
    def mixed():
        theta = bv.param("theta", bv.Normal(0, bv.param("tau", bv.LogNormal(0, 1))), shape=3)
        bv.observe("y", bv.Normal(theta, sigma), [3, 2, 1])

    positions = np.random.default_rng(0).normal(size=(4, 4))
    centring_estimate, _ = Posterior(mixed()).recentre_positions(positions, np.full(6, 0.5), slice(None))
    np.testing.assert_allclose(
        centring_estimate, [*sigma**-2, 3, 2, 1], rtol=1e-4
    )  # the data's precision and value


def test_normal_likelihood_reduces_to_sufficient_statistics_accurately():
    rng = np.random.default_rng(0)
    x, group = rng.normal(1e6, 1, 50_000), rng.integers(0, 20, 50_000)
    y = 3 + 2 * x + rng.normal(0, 0.01, 50_000)

    @bv.model
    def line():
        a, b = bv.param("a", bv.Flat(), shape=20), bv.param("b", bv.Flat())
        bv.observe("y", bv.Normal(a[group] + b * x, 0.01), y)

    posterior = Posterior(line())
    assert max(node.size for node in sort_nodes([posterior.log_density])) < 50
    (lp,), _ = posterior.value_and_gradient(np.array([[*np.full(20, 3.0), 2.0]]), np.empty(0))
    assert lp == pytest.approx(
        stats.norm.logpdf(y, 3 + 2 * x, 0.01).sum(), abs=0.01
    )  # a Gram matrix errs by 1e5


@pytest.mark.parametrize("in_one_vector", [True, False])
def test_a_long_python_sum_becomes_a_matrix_product(in_one_vector):
    rng = np.random.default_rng(0)
    X, y, b = rng.normal(size=(70, 40)), rng.poisson(1, 70), rng.normal(0, 0.1, 40)

    @bv.model
    def looped():
        beta = bv.param("beta", bv.Flat(), shape=40)
        terms = [(beta[j] if in_one_vector else beta[j] + 1 - 1) * X[:, j] for j in range(40)]
        first = sum(terms[:20]) + 0.5
        bv.observe("y", bv.Poisson(log_mean=sum(terms[20:], np.sin(first) + first)), y)

    posterior = Posterior(looped())
    assert sum(node.size == 70 for node in sort_nodes([posterior.log_density])) < 20
    first = X[:, :20] @ b[:20] + 0.5
    mean = np.exp(np.sin(first) + first + X[:, 20:] @ b[20:])
    (lp,), (lp_gradient,) = posterior.value_and_gradient(b[None], np.empty(0))
    assert lp == pytest.approx(stats.poisson.logpmf(y, mean).sum(), rel=1e-12)
    np.testing.assert_allclose(lp_gradient[:20], ((y - mean) * (1 + np.cos(first))) @ X[:, :20], rtol=1e-9)
    np.testing.assert_allclose(lp_gradient[20:], (y - mean) @ X[:, 20:], rtol=1e-9)


def test_arguments_outside_their_domain_have_zero_density():
    @bv.model
    def linear_rate():
        shift = np.sinh(bv.param("a", bv.Normal(0, 1)))  # so that no bound on `a` is found
        bv.observe("y", bv.Poisson(mean=shift + np.arange(30)), np.arange(30))

    lp, _ = Posterior(linear_rate()).value_and_gradient(np.array([[0.5], [-0.5]]), np.empty(0))
    assert np.isfinite(lp[0])
    assert not lp[1] > -np.inf  # the only negative mean belongs to a count of zero


def test_a_bound_may_depend_on_another_parameter():
    @bv.model
    def triangle():
        a = bv.param("a", bv.Flat(0, 1))
        bv.param("b", bv.Flat(0, 1 - a))

    fit = bv.fit(triangle(), seed=1)
    assert (fit["a"] + fit["b"]).max() < 1
    for name in "ab":
        assert abs(fit[name].mean() - 1 / 3) < 4.5 * bv.mcse(fit[name])


@pytest.mark.parametrize("count", [5, 3000])  # by NumPy, and compiled
def test_the_pointwise_likelihood_comes_in_blocks_of_rows(count):
    model = multilevel("overdispersed", 2, rows=1000)
    posterior = Posterior(model)
    positions = np.random.default_rng(0).normal(0, 0.3, (count, posterior.size))
    draws = posterior.constrain(positions, np.zeros(posterior.centring_size))
    observed = model.observed["y"]
    function = RowFunction(model, observed.log_likelihood, draws, block_length=300)
    (mean,), shape = evaluate_at_draws(model, [observed.distribution.mean()], draws), draws["s"][:, None]
    expected = stats.nbinom.logpmf(observed.value, shape, shape / (shape + mean.reshape(count, -1)))
    np.testing.assert_allclose(
        np.vstack([function(rows) for rows in split_row_blocks(1000, 1, 300)]).T, expected, rtol=1e-9
    )


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0.1, -2.5, 1e300])), min_size=1, max_size=40))
def test_distinct_rows_are_found_exactly(rows):
    table = np.array(rows)
    first, kinds = find_unique_rows([table[:, 0].astype(int), table[:, 1]])
    assert len(first) == len(set(rows))
    np.testing.assert_array_equal(table[first][kinds], table)


@bv.model
def with_factors():
    a, b = bv.param("a", bv.Normal(0, 2)), bv.param("b", bv.Normal(0, 1))
    bv.factor("penalty", -np.abs(a), prior=True)
    bv.factor("summary", -((a - 1) ** 2))
    bv.observe("y", bv.Normal(a + b, 1), [0.5, 1.5])


@pytest.mark.parametrize("power", [1.0, 0.25])
def test_log_prior_includes_prior_factors_and_excludes_the_likelihood(power):
    posterior, a, b = Posterior(copy.replace(with_factors(), temper=power)), 0.7, -0.2
    inputs = posterior.bind_inputs(np.array([[a, b]]), np.empty(0))
    (log_prior,), (log_density,) = evaluate_batch([posterior.log_prior, posterior.log_density], inputs, 1)
    log_likelihood = stats.norm.logpdf([0.5, 1.5], a + b).sum() - (a - 1) ** 2
    assert log_prior == pytest.approx(stats.norm.logpdf([a, b], 0, [2, 1]).sum() - abs(a))
    assert log_density == pytest.approx(log_prior + power * log_likelihood)


def test_parameter_removed_by_a_pass_is_recovered_in_fits_and_refits(monkeypatch):
    def tie_b_to_a(source):
        a, b = source.model.parameters.values()
        return replace(source, model=copy.replace(source.model, parameters={"a": a})), {b.node: 2 * a.node}

    monkeypatch.setattr(posterior_module, "select_passes", lambda *x: [tie_b_to_a, *select_passes(*x)])
    fit = bv.fit(with_factors(), seed=1)
    assert fit.state.positions.shape[1] == 1
    for result in (fit, refit_model(fit, copy.replace(fit.model, temper=0.5), seed=1)):
        np.testing.assert_allclose(result["b"], 2 * result["a"])
