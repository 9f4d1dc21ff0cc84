"""Conjugacy detection: the form of each full conditional, and conditional independence, from a posterior's graph.

The graph is that of the unconstrained position u, Jacobians included, so a conjugate pair shows as a log density that
is a sum of few functions of u, with coefficients that do not depend on it:

    u, u²             normal
    u, exp(k u)       exp(k u) is gamma: a rate or a precision for k = 1, a variance for k = -1
    u, softplus(u)    expit(u) is beta

Both analyses are conservative: an unproved form is reported as unknown, and unproved independence as dependence.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from bayesvet.graph.node import Node, find_dependents, get_scalar_value, sort_nodes
from bayesvet.graph.ops.elementwise import broadcast_shapes

_DATA_MOVEMENT_OPS = ("broadcast", "reshape", "transpose", "take")
_LINEAR_OPS = (*_DATA_MOVEMENT_OPS, "add", "subtract", "negative", "sum", "scatter")


class Monomial(NamedTuple):
    """u^degree exp(rate u) expit(u)^expit softplus(u)^softplus. Note that expit(-u) = exp(-u) expit(u)."""

    degree: float = 0
    rate: float = 0
    expit: float = 0
    softplus: float = 0


type Form = frozenset[Monomial] | None  # each element is a linear combination of these; None if unknown
type Dependencies = dict[Node, np.ndarray]
ONE, U, U_SQUARED, SOFTPLUS = Monomial(), Monomial(degree=1), Monomial(degree=2), Monomial(softplus=1)
_LOG_PROBABILITY = frozenset({ONE, U, SOFTPLUS})
_MAX_MONOMIALS = 8


def infer_form(terms: Sequence[Node], sources: Sequence[Node], independent: bool = False) -> Form:
    """Return the non-constant functions of `sources` of which the sum of `terms` is a linear combination.

    Only polynomials may mix several elements, so other forms are recognised only if the elements are known
    to be `independent`.
    """
    order = sort_nodes(terms)
    active, inputs = find_dependents(order, sources), set(sources)
    forms: dict[Node, Form] = {}
    for node in order:
        if node in inputs or node not in active:
            forms[node] = frozenset({U if node in inputs else ONE})
        else:
            arg_forms = [forms[arg] for arg in node.args]
            forms[node] = _infer_node_form(node, arg_forms, active, inputs if independent else set())
    sum_form = _merge_forms(forms[term] for term in terms)
    return None if sum_form is None else sum_form - {ONE}


def _infer_node_form(node: Node, args: list[Form], active: set[Node], sources: set[Node]) -> Form:
    """Return the form of `node` from those of its arguments. Only `sources` may enter non-polynomial functions."""
    name = node.op.name
    if name in _LINEAR_OPS:
        return _merge_forms(form for form, arg in zip(args, node.args, strict=True) if arg.op.name != "index")
    if name in ("where", "solve_lower"):
        return None if node.args[0] in active else _merge_forms(args[1:])
    if name in ("multiply", "guarded_multiply", "contract", "square"):
        return _multiply_forms(args[0], args[-1])
    if name == "divide":
        return _multiply_forms(args[0], _raise_form(args[1], -1))
    if name in ("sqrt", "power"):
        return _raise_form(args[0], 0.5 if name == "sqrt" else get_scalar_value(node.args[1]))
    if name == "log":
        positive_form = _raise_form(args[0], 1)
        return positive_form and (_LOG_PROBABILITY if min(positive_form).expit else frozenset({ONE, U}))

    sign, operand = _strip_movement(node.args[0])
    if name == "log1p" and sign < 0 and operand.op.name == "expit":
        return _LOG_PROBABILITY if _strip_movement(operand.args[0])[1] in sources else None
    if operand not in sources:
        return None
    return {
        "exp": frozenset({Monomial(rate=sign)}),
        "expit": frozenset({Monomial(rate=min(sign, 0), expit=1)}),
        "softplus": _LOG_PROBABILITY,
    }.get(name)


def _strip_movement(node: Node) -> tuple[int, Node]:
    """Return the sign and the operand that remain after removing negations and data movement from `node`."""
    sign = 1
    while node.op.name in (*_DATA_MOVEMENT_OPS, "negative"):
        sign, node = -sign if node.op.name == "negative" else sign, node.args[0]
    return sign, node


def _merge_forms(forms: Iterable[Form]) -> Form:
    union: frozenset[Monomial] = frozenset()
    for form in forms:
        if form is None:
            return None
        union |= form
    return union


def _multiply_forms(left: Form, right: Form) -> Form:
    if left is None or right is None or len(left) * len(right) > _MAX_MONOMIALS**2:
        return None
    return frozenset(Monomial(*(i + j for i, j in zip(a, b, strict=True))) for a in left for b in right)


def _raise_form(form: Form, exponent: float | None) -> Form:
    """Return `form` to the power `exponent`, which is known only for a single positive monomial."""
    if form is None or exponent is None or len(form) != 1:
        return None
    (base,) = form
    return None if base.degree or base.softplus else frozenset({Monomial(*(exponent * i for i in base))})


def find_dependencies(terms: Sequence[Node], source: Node, elements: np.ndarray) -> Dependencies | None:
    """Map each term that uses `source` to the index in `elements` on which each of its elements depends, or -1.

    Return None if some element depends on two. Otherwise the flat `elements` are conditionally independent.
    """
    # Each element holds (max, -min) of the indices that it depends on, so that `maximum` merges the ranges.
    initial = np.full((source.size, 2), -np.inf)
    initial[elements] = np.arange(len(elements))[:, None] * [1, -1]
    ranges = {source: initial.reshape(*source.shape, 2)}
    for node in sort_nodes(terms):
        if any(arg in ranges for arg in node.args):
            ranges[node] = np.broadcast_to(_propagate_range(node, ranges), (*node.shape, 2))
    term_ranges = {term: ranges[term] for term in terms if term in ranges}
    if any((bounds[..., 0] > -bounds[..., 1]).any() for bounds in term_ranges.values()):
        return None
    return {term: np.maximum(bounds[..., 0], -1).astype(np.intp) for term, bounds in term_ranges.items()}


def _propagate_range(node: Node, ranges: dict[Node, np.ndarray]) -> np.ndarray:
    name, arg_bounds = node.op.name, [ranges[arg] for arg in node.args if arg in ranges]
    if name in _DATA_MOVEMENT_OPS:
        assert node.op.evaluate is not None
        return np.asarray(node.op.evaluate(node, arg_bounds[0], *(index.value for index in node.args[1:])))
    if node.op.partials is not None:
        return reduce(np.maximum, arg_bounds)
    if name in ("sum", "max", "contract"):
        shape = (*broadcast_shapes(*(arg.shape for arg in node.args)), 2)
        merged = [np.broadcast_to(x, shape).max(axis=node.attr, initial=-np.inf) for x in arg_bounds]
        return reduce(np.maximum, merged)
    if name == "scatter":
        result = np.full((*node.shape, 2), -np.inf)
        for piece, index in zip(node.args[::2], node.args[1::2], strict=True):
            if piece in ranges:
                np.maximum.at(result, (slice(None),) * node.attr + (index.value,), ranges[piece])
        return result
    if name == "solve_lower" and node.args[0] not in ranges:  # columns are solved independently
        return arg_bounds[0].max(axis=0, initial=-np.inf)
    return reduce(np.maximum, (x.reshape(-1, 2).max(axis=0, initial=-np.inf) for x in arg_bounds))
