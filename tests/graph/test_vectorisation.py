"""Vectorising the expressions of a Python loop preserves their values and gradients."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from random_graphs import generate_program

import bayesvet as bv
from bayesvet.compiler.kernel import generate_kernel
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.evaluate import evaluate
from bayesvet.graph.node import as_node, variable
from bayesvet.graph.passes.simplification import simplify
from bayesvet.graph.passes.vectorisation import MIN_VECTORISED_COUNT
from bayesvet.graph.passes.weighted_sums import sum_terms, sum_weighted
from bayesvet.posterior.passes import TermKind
from bayesvet.posterior.posterior import Posterior


def assert_same_value_and_gradient(optimised, original, values):
    inputs = list(values)
    actual, expected = (
        evaluate([output, *gradient(output, inputs)], values) for output in (optimised, original)
    )
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-8)


@settings(max_examples=25)
@given(st.integers(0, 2**32))
def test_vectorising_random_programs_preserves_value_and_gradient(seed):
    """Each input of an iteration is private, shared or constant."""
    rng = np.random.default_rng(seed)
    arrays, run = generate_program(seed, steps=4)
    shared = [variable("shared", array.shape) for array in arrays]
    values = dict(zip(shared, arrays, strict=True))
    roles, results = rng.integers(3, size=3), []
    for _ in range(MIN_VECTORISED_COUNT + 2):
        private = [variable("own", array.shape) for array in arrays]
        perturbed = [array + 1e-3 * rng.normal(size=array.shape) for array in arrays]
        values |= dict(zip(private, perturbed, strict=True))
        results.append(run(*((private[k], shared[k], as_node(perturbed[k]))[roles[k]] for k in range(3))))
    terms = [(as_node(node), rng.integers(3, size=np.shape(node)) * 0.5) for pair in results for node in pair]
    assert_same_value_and_gradient(
        sum_terms(terms), sum(sum_weighted(node, np.asarray(w)) for node, w in terms), values
    )

    stacked = np.stack([as_node(array) for _, array in results], axis=-1)
    total = np.sum(stacked * rng.normal(size=stacked.shape))
    for k, (scalar, _) in enumerate(results):
        total = total - scalar if k % 3 else scalar + total
    assert_same_value_and_gradient(simplify([total])[0], total, values)


def declare_coefficients(count, rng):
    mean = 0
    for k in range(count):
        term = bv.param(f"b{k}", bv.Normal(0, 1 + k)) * rng.normal(size=30)
        mean = mean + term if k % 2 else mean - term
    bv.observe("y", bv.Normal(mean, 1), rng.normal(size=30))


def declare_rows(count, rng):
    b = bv.param("b", bv.Normal(0, 1), shape=3)
    for i in range(count):
        bv.observe(f"y{i}", bv.Bernoulli(logit=rng.normal(size=3) @ b), i % 2)


def declare_ragged_groups(count, rng):
    group_sd = bv.param("spread", bv.HalfNormal(1))
    for j in range(count):
        effect = bv.param(f"a{j}", bv.Normal(0, group_sd))
        bv.observe(f"y{j}", bv.StudentT(4, effect, 2), rng.normal(size=rng.integers(2, 9)))


def declare_running_total(count, rng):
    means, total = bv.param("means", bv.Normal(0, 1), shape=3), 0
    for _ in range(count):
        total += bv.logsumexp(-np.sum((rng.normal(size=(rng.integers(2, 5), 1)) - means) ** 2, axis=0))
    bv.factor("mixture", total)


def declare_assignments(count, rng):
    a, mean = bv.param("a", bv.Normal(0, 1), shape=4), np.zeros(count)
    for i in range(count):
        mean[i] = np.exp(a[i % 3] + a[3] * rng.normal())
    bv.observe("y", bv.Poisson(mean=mean), rng.poisson(2, count))


def declare_random_walk(count, rng):
    level, step = 0, bv.param("step", bv.HalfNormal(1))
    for t in range(count):
        level = bv.param(f"level{t}", bv.Normal(level, step))
        bv.observe(f"y{t}", bv.Normal(level, 2), rng.normal())


LOOP_MODELS = [
    declare_coefficients,
    declare_rows,
    declare_ragged_groups,
    declare_running_total,
    declare_assignments,
]


def build_loop_model(function, count):
    return bv.model(lambda: function(count, np.random.default_rng(0)))()


@pytest.mark.parametrize("function", [*LOOP_MODELS, declare_random_walk])
def test_a_vectorised_loop_has_the_declared_density(function):
    model, rng = build_loop_model(function, 40), np.random.default_rng(1)
    posterior = Posterior(model)
    position, centring = rng.normal(size=(1, posterior.size)), rng.random(posterior.centring_size)
    values = {node: batch[0] for node, batch in posterior.bind_inputs(position, centring).items()}
    declared = [observed.log_likelihood for observed in model.observed.values()]
    declared = posterior.substitute_parameters(
        declared + [factor.log_density for factor in model.factors.values()]
    )
    priors = [
        node * weight
        for key, (node, weight) in posterior.terms.items()
        if key.kind in (TermKind.PRIOR, TermKind.PRIOR_ARGUMENTS, TermKind.TRANSFORM)
    ]
    reference = sum(np.sum(node) for node in declared + priors)
    expected = evaluate([reference, *gradient(reference, list(posterior.free.values()))], values)
    np.testing.assert_allclose(
        np.hstack([batch[0] for batch in posterior.value_and_gradient(position, centring)]),
        np.hstack(expected),
        rtol=1e-9,
        atol=1e-9,
    )


@pytest.mark.parametrize("function", LOOP_MODELS)
def test_code_size_grows_only_with_the_input_count(function):
    def measure_code(count):
        posterior = Posterior(build_loop_model(function, count))
        ir, _ = generate_kernel(posterior.inputs, posterior._value_and_gradient)
        return ir.count("\n"), posterior.size + posterior.centring_size

    (short_line_count, short_input_count), (long_line_count, long_input_count) = (
        measure_code(100),
        measure_code(200),
    )
    assert long_line_count - short_line_count <= 20 * (long_input_count - short_input_count) + 50
