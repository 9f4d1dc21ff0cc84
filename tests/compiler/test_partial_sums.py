import numpy as np
import pytest

from bayesvet.compiler.kernel import Kernel
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.node import variable


@pytest.mark.parametrize("row_count", [1, 2, 20, 300])
@pytest.mark.parametrize("column_count", [15, 16, 17, 18, 19, 20, 150])
def test_a_matrix_times_a_vector_and_its_gradient_match_numpy(row_count, column_count):
    rng = np.random.default_rng(0)
    X, points = rng.normal(size=(row_count, column_count)), rng.normal(size=(11, column_count))
    b = variable("b", (column_count,))
    product = X @ np.sin(b)
    actual = Kernel([b], [product, *gradient(np.sum(product**2), [b])])(points)
    expected = np.sin(points) @ X.T
    np.testing.assert_allclose(actual, np.hstack([expected, 2 * expected @ X * np.cos(points)]), atol=1e-9)
