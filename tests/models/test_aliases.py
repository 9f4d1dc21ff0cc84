"""`a += b` on an expression in parameters means what it does in NumPy, or is refused."""

import numpy as np
import pytest
import scipy.special
from applied_models import MODELS
from hypothesis import given, strategies as st

import bayesvet as bv
from bayesvet.graph.evaluate import evaluate
from bayesvet.graph.frontend.aliasing import AliasTracker
from bayesvet.models import tracing

X = np.array([[0.3, 0.9, 0.5], [0.2, 0.7, 0.4], [1.1, 0.6, 0.8]])
ARRAY_EXPRESSIONS = [
    "{}",
    "{}.T",
    "{}[::-1]",
    "{}.reshape(3, 3)",
    "{} + 0",
    "1 * {}",
    "{} * 2",
    "{}[[0, 1, 2]]",
]
ARRAY_EXPRESSIONS += ["{}.flatten().reshape(3, 3)", "np.log(np.exp({}))", "softmax({}, axis=1)"]
NAMES = st.sampled_from("abc")
LINES = st.one_of(
    st.builds(
        lambda new, form, old: f"{new} = {form.format(old)}", NAMES, st.sampled_from(ARRAY_EXPRESSIONS), NAMES
    ),
    st.builds("{} {}= np.cos({}) + 2".format, NAMES, st.sampled_from("+-*/"), NAMES),
    st.builds("row = {}[{}]; row += 1".format, NAMES, st.integers(0, 2)),
)


def evaluate_traced(program):
    @bv.model
    def example(data):
        x = bv.param("x", bv.Normal(0, 1), shape=X.shape)
        bv.factor("result", program(x, data, bv.softmax))

    model = example(X.copy())
    return evaluate([model.factors["result"].log_density], {model.parameters["x"].node: X})[0]


def compile_program(lines, result):
    def program(x, data, softmax):
        names = {"a": x, "b": x * 2, "c": x * 2, "np": np, "softmax": softmax}
        exec("\n".join(lines), names)
        return eval(result, names)

    return program


@given(st.lists(LINES, max_size=6), NAMES, st.sampled_from(["", "[0]", "[1, 2]"]))
def test_a_program_agrees_with_numpy_or_is_refused(lines, name, key):
    program = compile_program(lines, name + key)
    try:
        actual = evaluate_traced(program)
    except bv.ModelError as error:
        assert "in place" in str(error) and any("= np.cos" in line or "+=" in line for line in lines)
    else:
        np.testing.assert_allclose(actual, program(X.copy(), X, scipy.special.softmax), rtol=1e-10)


@pytest.mark.parametrize(
    "lines, result",
    [
        (["b += 1"], "b + c"),  # equal expressions, and so one node
        (["m = 0", "m += a", "m += b"], "m * a"),
        (["m = a", "m += b", "m *= m"], "m"),
        (["s = a[0, 0]", "t = s", "s += 1"], "s + t"),
        (["row = a[0]", "row += 1"], "row + a[1]"),
        (["m = a.copy()", "n = m", "m += b"], "n + a"),
    ],
)
def test_mutation_without_an_alias_is_accepted(lines, result):
    program = compile_program(lines, result)
    np.testing.assert_allclose(evaluate_traced(program), program(X.copy(), X, None))


def alias_through_list(x, data, softmax):
    history = []
    for _ in range(3):
        x *= 0.5
        history.append(x)
    return np.stack(history)


def alias_through_rows(x, data, softmax):
    for row in x:
        row -= row.mean()
    return x


def alias_through_argument(x, data, softmax):
    mean = data
    mean += x
    return mean * np.sqrt(data)


@pytest.mark.parametrize(
    "program",
    [
        alias_through_list,
        alias_through_rows,
        alias_through_argument,
        compile_program(["first, _ = np.split(a, [1])", "first *= 2"], "a"),
        compile_program(["m = softmax(a)", "n = m", "m /= 2"], "n"),
    ],
)
def test_mutation_read_through_an_alias_is_refused(program):
    with pytest.raises(bv.ModelError, match=r"in place.*another name.* at `bv.factor.*`a = a \+ \.\.\.`"):
        evaluate_traced(program)


@pytest.mark.parametrize("name", MODELS)
def test_valid_models_pass_alias_analysis(name, monkeypatch):
    function, arguments = MODELS[name]
    expected = function(*arguments)
    monkeypatch.setattr(tracing, "LabelTracker", lambda arguments: AliasTracker([]))
    assert function(*arguments).parameters.keys() == expected.parameters.keys()
