"""Products with dummies become indexing, and keep their value and gradient."""

import numpy as np
from hypothesis import given, strategies as st

import bayesvet as bv
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.evaluate import evaluate
from bayesvet.graph.node import as_node, variable
from bayesvet.graph.passes.simplification import simplify
from bayesvet.posterior.posterior import Posterior


@given(st.integers(0, 1000), st.integers(0, 2), st.lists(st.integers(2, 90), min_size=1, max_size=3))
def test_value_and_gradient(seed, dense_count, level_counts):
    rng = np.random.default_rng(seed)
    blocks = [
        rng.normal(size=(200, 1)) * np.eye(count)[rng.integers(count, size=200), 1:] for count in level_counts
    ]
    X = rng.permutation(np.hstack([rng.normal(size=(200, dense_count)), *blocks]), axis=1)
    b, values, weights = variable("b", X.shape[1:]), rng.normal(size=X.shape[1]), rng.normal(size=200)
    (product,) = simplify([as_node(X) @ b])
    actual = evaluate([product, *gradient(product * weights, [b])], {b: values})
    np.testing.assert_allclose(actual[0], X @ values, atol=1e-12)
    np.testing.assert_allclose(actual[1], weights @ X, atol=1e-12)


def test_gradient_cost_is_linear_in_the_number_of_levels():
    def estimate_cost(level_count):
        rng, levels = np.random.default_rng(0), np.arange(5 * level_count) % level_count
        table = {"y": rng.poisson(3, len(levels)), "x": rng.normal(size=len(levels)), "f": levels.astype(str)}
        return Posterior(bv.regression("y ~ x + f", table, "poisson")).cost

    assert estimate_cost(240) < 4.2 * estimate_cost(60)
