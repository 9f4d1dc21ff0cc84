"""The inverse of a response's transformation, such as `log(y + 1)`, as a graph."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.functions import SYNONYMS
from bayesvet.formula.parsing.syntax import Call, Chain, Expression, Name, Negation, list_column_names
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.elementwise import exp, expit, log, log1p, maximum, negative, sqrt, square
from bayesvet.models.expectation import Inverse

_FUNCTION_INVERSES: dict[str, Inverse] = {
    "I": as_node,
    "log": exp,
    "log2": lambda z: exp(z * math.log(2)),
    "log10": lambda z: exp(z * math.log(10)),
    "log1p": lambda z: exp(z) - 1,
    "exp": log,
    "expm1": log1p,
    "sqrt": square,
    "square": lambda z: sqrt(maximum(z, 0)),
    "asinh": lambda z: 0.5 * (exp(z) - exp(-z)),
    "logit": expit,
}


def _invert_power(z: Node, exponent: float) -> Node:
    """A root is undone by its integer power. Otherwise values below the range of the power count as its bound."""
    root = round(1 / exponent, 12)
    return z**root if root.is_integer() else maximum(z, 0) ** (1 / exponent)


# For each operator, the solution y of z = y op c, and that of z = c op y.
_OPERATOR_INVERSES: dict[str, tuple[Callable[[Node, float], Node], Callable[[Node, float], Node]]] = {
    "+": (lambda z, c: z - c, lambda z, c: z - c),
    "-": (lambda z, c: z + c, lambda z, c: c - z),
    "*": (lambda z, c: z / c, lambda z, c: z / c),
    "/": (lambda z, c: z * c, lambda z, c: c / z),
    "^": (_invert_power, lambda z, c: log(z) / log(c)),
}


def invert_response(node: Expression, evaluator: Evaluator) -> tuple[Expression, Inverse]:
    """Return the innermost part of the response `node` that its values determine, and the map to that part.

    That is `y` for `log(y + 1)`, `y / n` for `log(y / n)`, and the response itself for `post - pre` or `abs(y)`.
    """
    steps: list[Inverse] = []
    while (layer := _invert_layer(node, evaluator)) is not None:
        inner, inverse = layer
        expected = evaluator.evaluate_vector(inner)
        actual = inverse(as_node(evaluator.evaluate_vector(node))).value
        if not np.allclose(actual, expected, rtol=1e-7, atol=1e-9 * np.abs(expected).max()):
            break
        node = inner
        steps.append(inverse)
    return node, _compose(steps)


def _compose(steps: list[Inverse]) -> Inverse:
    return lambda z: reduce(lambda value, step: step(value), steps, z)


def _invert_layer(node: Expression, evaluator: Evaluator) -> tuple[Expression, Inverse] | None:
    match node:
        case Negation(_, operand):
            return operand, negative
        case Call(_, function, (operand,)) if function not in evaluator.functions:
            name, state = function.removeprefix("np."), evaluator.node_states.get(node, {})
            if "mean" in state and SYNONYMS.get(name, name) in ("center", "scale"):
                return operand, lambda z: z * state.get("sd", 1.0) + state["mean"]
            inverse = _FUNCTION_INVERSES.get(SYNONYMS.get(name, name))
            return None if inverse is None else (operand, inverse)
        case Chain(_, operands, operators) if _OPERATOR_INVERSES.keys() >= set(operators):
            indices = [index for index, operand in enumerate(operands) if list_column_names([operand])]
            if len(indices) == 1:
                return operands[indices[0]], _invert_chain(node, indices[0], evaluator)
            if operators == ("/",) and len(names := list_column_names([node])) == 1:
                column = Name(names[0], names[0])
                return column, _invert_ratio(*map(evaluator.evaluate_vector, (column, node)))
    return None


def _invert_chain(node: Chain, index: int, evaluator: Evaluator) -> Inverse:
    """Return the inverse of `node` in its operand `index`. The others are constants."""

    def bind_constant(operator: str, side: int, operand: Expression) -> Inverse:
        constant = float(evaluator.evaluate_operand(operand))
        return lambda z: _OPERATOR_INVERSES[operator][side](z, constant)

    later = zip(node.operators[index:], node.operands[index + 1 :], strict=True)
    steps = [bind_constant(operator, 0, operand) for operator, operand in later][::-1]
    if index:
        earlier = Chain("", node.operands[:index], node.operators[: index - 1])
        steps.append(bind_constant(node.operators[index - 1], 1, earlier))
    return _compose(steps)


def _invert_ratio(y: np.ndarray, ratio: np.ndarray) -> Inverse:
    """Return the inverse of `ratio` = (a y + b) / (c y + d), as in the odds y / (100 - y), from its values."""
    equations = np.column_stack([y, np.ones(len(y)), -ratio * y, -ratio])
    norms = np.linalg.norm(equations, axis=0)
    a, b, c, d = (np.linalg.svd(equations / norms, full_matrices=False).Vh[-1] / norms).tolist()
    return lambda z: (b - d * z) / (c * z - a)
