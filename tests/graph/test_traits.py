"""Each declared trait of an operation holds for its NumPy evaluation."""

import numpy as np
import pytest

from bayesvet.graph.evaluate import evaluate
from bayesvet.graph.node import variable
from bayesvet.graph.ops import elementwise
from bayesvet.graph.traits import Trait

A, B = variable("a", (6, 6)), variable("b", (6, 6))
NODES = [A.T, A.reshape(-1), A[[0, 0, 3]], np.broadcast_to(A, (2, 6, 6)), np.stack([A, B])]
NODES += [A.sum(0), A.max(0), A @ variable("v", (6,))]
BINARY = "add subtract multiply divide guarded_multiply power less less_equal equal maximum minimum logaddexp"
UNARY = "negative square sqrt absolute floor exp expm1 log log1p expit softplus tanh sin cos lgamma log_ndtr"
NODES += [getattr(elementwise, name)(A, B) for name in BINARY.split()]
NODES += [getattr(elementwise, name)(A) for name in UNARY.split()]


@pytest.mark.parametrize("node", NODES, ids=lambda node: node.op.name)
def test_declared_traits_match_the_evaluation(node):
    rng, traits = np.random.default_rng(0), node.op.traits
    operands = list(dict.fromkeys(arg for arg in node.args if not arg.is_constant))
    first, second = ([3 * rng.normal(size=arg.shape) for arg in operands] for _ in range(2))

    def evaluate_at(*values):
        return evaluate([node], dict(zip(operands, values, strict=True)))[0]

    result = evaluate_at(*first)
    combined = [x - 2 * y for x, y in zip(first, second, strict=True)]
    is_linear = result.any() and np.allclose(evaluate_at(*combined), result - 2 * evaluate_at(*second))
    assert (Trait.LINEAR in traits) == is_linear
    if Trait.BILINEAR in traits:
        np.testing.assert_allclose(evaluate_at(2 * first[0], -3 * first[1]), -6 * result)
    if Trait.MOVES_DATA in traits:
        assert np.isin(result, first[0]).all()
    if traits & (Trait.NON_NEGATIVE | Trait.UNIT_INTERVAL):
        assert 0 <= np.nanmin(result) <= np.nanmax(result) <= (1 if Trait.UNIT_INTERVAL in traits else np.inf)
    if Trait.PIECEWISE_CONSTANT in traits:
        np.testing.assert_array_equal(evaluate_at(first[0] + 1e-9, *first[1:]), result)
