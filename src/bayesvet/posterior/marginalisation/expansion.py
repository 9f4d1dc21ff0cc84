"""Expands selected elements of a graph into terms that are linear in some of its inputs, by following their indices."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bayesvet.graph.node import Node, Shape, as_node, find_dependents, find_inputs, sort_nodes
from bayesvet.graph.ops import elementwise as e
from bayesvet.graph.ops.structure import CONTRACT, MOVES, SUM, apply_movement, reshape

MAX_SUMMAND_COUNT = 8  # of a reduction or a multiplier
_MAX_STEP_COUNT, _MAX_DEPTH = 2000, 20

type Products = list[tuple[np.ndarray, Node]]  # the sum of data vectors times scalar graphs


class LinearTerm(NamedTuple):
    """`column * scalar * node.flat[elements]`, where `column` and `elements` have one value for each row."""

    node: Node
    elements: np.ndarray
    column: np.ndarray
    scalar: Node


@dataclass
class Expansion:
    """The `terms` whose node is an input, the `offsets` that depend on no input, and the inputs that are not linear."""

    terms: list[LinearTerm] = field(default_factory=list)
    offsets: list[LinearTerm] = field(default_factory=list)
    nonlinear_inputs: set[Node] = field(default_factory=set)


def expand_linear_terms(output: Node, elements: np.ndarray, inputs: Collection[Node]) -> Expansion:
    """Expand `output.flat[elements]`. The result is complete only if it has no `nonlinear_inputs`."""
    expansion, sources = Expansion(), set(inputs)
    dependents = find_dependents(sort_nodes([output]), sources)
    pending = [LinearTerm(output, elements, np.ones(len(elements)), as_node(1.0))]
    for _ in range(_MAX_STEP_COUNT):
        if not pending:
            return expansion
        if not (term := pending.pop()).column.any():
            continue
        if term.node in sources or term.node not in dependents:
            (expansion.terms if term.node in sources else expansion.offsets).append(term)
        elif (summands := _split_term(term, dependents)) is not None:
            pending += reversed(summands)
        else:
            used = [sources.intersection(find_inputs([arg])) for arg in term.node.args if arg in dependents]
            if term.node.op in (e.multiply.op, CONTRACT):  # a product can be linear in its larger operand
                used = [min(used, key=lambda nodes: sum(node.size for node in nodes))]
            expansion.nonlinear_inputs.update(*used)
    return Expansion(nonlinear_inputs=sources)


def _map_broadcast(arg: Node, shape: Shape, elements: np.ndarray) -> np.ndarray:
    """Return the flat indices of `arg` that broadcast to the `elements` of an array of `shape`."""
    if arg.shape == shape:
        return elements
    return np.broadcast_to(np.arange(arg.size).reshape(arg.shape), shape).ravel()[elements]


def _map_movement(node: Node, elements: np.ndarray) -> np.ndarray:
    source = node.args[0]
    return apply_movement(node, np.arange(source.size).reshape(source.shape)).ravel()[elements]


def _split_term(term: LinearTerm, dependents: set[Node]) -> list[LinearTerm] | None:
    """Return terms in the arguments of `term.node` whose sum is `term`, or None if it is not linear in them."""
    node, elements, column, _ = term
    op, args = node.op, node.args

    def select_argument(arg: Node, multipliers: np.ndarray | float = 1.0) -> LinearTerm:
        return LinearTerm(arg, _map_broadcast(arg, node.shape, elements), column * multipliers, term.scalar)

    if op in MOVES:
        return [term._replace(node=args[0], elements=_map_movement(node, elements))]
    if op is e.add.op or op is e.subtract.op:
        return [select_argument(args[0]), select_argument(args[1], 1.0 if op is e.add.op else -1.0)]
    if op is e.negative.op:
        return [select_argument(args[0], -1.0)]
    if op is e.multiply.op or op is e.divide.op:
        operand, multiplier = args[0], args[1] if op is e.multiply.op else 1 / args[1]
        if operand not in dependents and op is e.multiply.op:
            operand, multiplier = multiplier, operand
        if not dependents.isdisjoint([multiplier, *multiplier.args]):
            return None
        products = expand_products(multiplier, _map_broadcast(multiplier, node.shape, elements))
        if products is None:
            return None
        return [select_argument(operand, array)._replace(scalar=term.scalar * x) for array, x in products]
    if op is SUM or op is CONTRACT:
        shape = e.broadcast_shapes(*(arg.shape for arg in args))
        if (count := math.prod(shape[axis] for axis in node.attr)) > MAX_SUMMAND_COUNT or not count:
            return None
        summand = args[0] if op is SUM else args[0] * args[1]
        dependents.update([summand, e.strip_broadcast(summand)])
        indices = np.moveaxis(np.arange(summand.size).reshape(shape), node.attr, range(len(node.attr)))
        return [term._replace(node=summand, elements=row[elements]) for row in indices.reshape(count, -1)]
    return None


def expand_products(node: Node, elements: np.ndarray, depth: int = 0) -> Products | None:
    """Return `node.flat[elements]` as a sum of a few data vectors times scalars, or None if it is no such sum."""
    if node.is_constant:
        return [(node.value.ravel()[elements], as_node(1.0))]
    if node.op in MOVES:
        return expand_products(node.args[0], _map_movement(node, elements), depth)
    used = np.flatnonzero(np.bincount(elements)).tolist() if node.size > 1 else [0]
    is_masked = node.op is e.multiply.op and node.size > 1 and any(arg.is_constant for arg in node.args)
    is_arithmetic = node.op in (e.add.op, e.multiply.op, e.divide.op) and depth < _MAX_DEPTH
    if is_arithmetic and (len(used) > 1 or is_masked):
        left, right = (
            expand_products(x, _map_broadcast(x, node.shape, elements), depth + 1) for x in node.args
        )
        if left and right and node.op is e.add.op:
            products = left + right
        elif left and right and node.op is e.multiply.op:
            products = [(a * b, s * t) for a, s in left for b, t in right]
        else:
            products = (
                [(a / b, s / t) for a, s in left for b, t in right]
                if left and right and len(right) == 1
                else []
            )
        if 0 < len(products) <= MAX_SUMMAND_COUNT:
            return products
    if len(used) > MAX_SUMMAND_COUNT:
        return None
    return [((elements == i).astype(float), reshape(node, -1)[i] if node.shape else node) for i in used]
