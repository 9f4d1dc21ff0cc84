import numpy as np
import pytest

from bayesvet.graph.evaluate import evaluate
from bayesvet.graph.node import constant, variable
from bayesvet.graph.ops.elementwise import exp
from bayesvet.graph.passes.weighted_sums import optimise_sum
from bayesvet.models.evaluation import estimate_cost


@pytest.mark.parametrize("continuous_column", [None, 0, 1])
def test_only_rows_equal_in_every_column_are_merged(continuous_column):
    rng = np.random.default_rng(0)
    X, b = rng.integers(3, size=(1000, 2)).astype(float), variable("b", (2,))
    if continuous_column is not None:
        X[:, continuous_column] = rng.normal(size=1000)
    total = optimise_sum(exp(constant(X) @ b), np.ones(1000))
    assert evaluate([total], {b: np.array([0.3, -0.2])})[0] == pytest.approx(np.exp(X @ [0.3, -0.2]).sum())
    assert (estimate_cost([total]) < 1000) == (continuous_column is None)
