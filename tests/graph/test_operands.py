"""Array subclasses and sparse matrices give NumPy's result or an error, never another result."""

import operator

import numpy as np
import pytest
from scipy import sparse

import bayesvet as bv
from bayesvet.errors import BayesvetError, DataError
from bayesvet.graph.evaluate import evaluate
from bayesvet.graph.node import as_node, variable

pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass:PendingDeprecationWarning")

DATA = np.array([[2.0, -1.0], [0.5, 3.0]])
POINT = np.array([[0.3, 1.1], [-0.7, 0.9]])


class DoublingArray(np.ndarray):
    def __rmul__(self, other):
        return 2 * np.asarray(self) * other


class PlainSubclass(np.ndarray):
    pass


INCOMPATIBLE_OPERANDS = {
    "matrix": (lambda: np.matrix(DATA), "np.asarray"),
    "masked": (lambda: np.ma.masked_less(DATA, 0), "1 of its elements are masked"),
    "masked matrix": (lambda: np.ma.array(np.matrix(DATA)), "np.asarray"),
    "subclass": (lambda: DATA.view(DoublingArray), "np.asarray"),
    "sparse matrix": (lambda: sparse.csr_matrix(DATA), "toarray"),
    "sparse array": (lambda: sparse.coo_array(DATA), "toarray"),
}


def multiply_in_place(data, b):
    product = np.zeros((2, 2))
    product[:] = b
    product *= data
    return product


def multiply_before_assignment(data, b):
    product = data * np.ones((2, 2))
    np.zeros(1)[0] = b[0, 0]  # makes every new array assignable
    return product + b[0, 0]


EXPRESSIONS = {
    "left product": operator.mul,
    "right product": lambda data, b: b * data,
    "scalar product, squared": lambda data, b: (data * b[0, 0]) ** 2,
    "sum, then product": lambda data, b: (data + b) * b,
    "matrix product, then product": lambda data, b: (data @ b) * b,
    "mean of a ufunc": lambda data, b: np.mean(np.add(data, b)),
    "count of a comparison": lambda data, b: np.sum(data < b),
    "concatenation": lambda data, b: np.concatenate([data, b])[:2] * b,
    "in place": multiply_in_place,
    "assignable constant": multiply_before_assignment,
}


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
@pytest.mark.parametrize("operand_name", INCOMPATIBLE_OPERANDS)
def test_a_model_gives_the_numpy_result_or_an_error(operand_name, expression):
    data = INCOMPATIBLE_OPERANDS[operand_name][0]()

    @bv.model
    def build_model():
        bv.derived("result", expression(data, bv.param("b", bv.Normal(0, 1), shape=(2, 2))))

    try:
        model = build_model()
    except BayesvetError:
        return
    (actual,) = evaluate([model.derived["result"]], {model.parameters["b"].node: POINT})
    np.testing.assert_allclose(actual, np.ma.filled(expression(data, POINT), np.nan))


@pytest.mark.parametrize(
    ("build_operand", "remedy"), INCOMPATIBLE_OPERANDS.values(), ids=INCOMPATIBLE_OPERANDS
)
def test_the_error_names_the_shape_and_the_remedy(build_operand, remedy):
    with pytest.raises(DataError, match=rf"shape \(2, 2\).*{remedy}"):
        variable("b", (2, 2)) * build_operand()


@pytest.mark.parametrize("data", [np.ma.array(DATA), DATA.view(PlainSubclass)], ids=["unmasked", "subclass"])
def test_subclasses_with_ndarray_semantics_are_accepted(data):
    b = variable("b", (2, 2))
    (actual,) = evaluate([as_node(data * b + b @ data)], {b: POINT})
    np.testing.assert_allclose(actual, DATA * POINT + POINT @ DATA)


def test_where_imputes_masked_elements():
    b, data = variable("b"), np.ma.masked_less(DATA, 0)
    assert evaluate([np.where(data.mask, b, data)], {b: 7})[0].tolist() == [[2, 7], [0.5, 3]]


def test_a_matrix_is_accepted_as_a_distribution_argument():
    distribution = bv.MultivariateNormal(0, cov=np.matrix([[4.0, 0], [0, 1]]))
    assert float(distribution.log_density(as_node([0, 0]))) == pytest.approx(-np.log(4 * np.pi))
