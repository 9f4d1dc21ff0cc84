"""Optimisation of weighted sums over rows, for repeated evaluation.

The sum is split into terms. Constant multipliers are folded into the weights, scalar multipliers are hoisted, linear
maps are transposed onto the weights, duplicate rows within a term are merged, and sums of squares are reduced to
sufficient statistics. The result equals the direct sum where that is finite, and is otherwise not finite.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from bayesvet.graph.analysis.row_dependence import find_row_sources, find_unique_rows, select_rows
from bayesvet.graph.node import Node, as_node, constant, get_scalar_value, sort_nodes
from bayesvet.graph.ops import elementwise as e
from bayesvet.graph.ops.structure import CONTRACT, get_broadcast_axes, reduce_sum
from bayesvet.graph.passes.simplification import simplify
from bayesvet.graph.passes.sufficient_statistics import reduce_sum_of_squares
from bayesvet.graph.passes.vectorisation import vectorise_nodes
from bayesvet.graph.traits import Trait

Term = tuple[Node, Node, np.ndarray]  # (node, multiplier, weights): multiplier * sum(weights * node)
_MIN_ROW_COUNT = 24  # shorter sums are not optimised
_MAX_DISTINCT_FRACTION = 0.6  # rows are merged if at most this fraction is distinct
_MAX_CONSTANT_MAGNITUDE = 1e10  # larger terms lose more than 1e-6 to cancellation


def sum_weighted(node: Node, weights: np.ndarray) -> Node:
    """Return sum(weights * node), ignoring elements of weight zero even if they are not finite."""
    if weights.size and weights.min() == weights.max():
        weight = float(weights.flat[0])
        return weight * reduce_sum(node) if weight else as_node(0.0)
    return reduce_sum(e.guarded_multiply(constant(np.array(weights)), node))


def sum_terms(terms: Sequence[tuple[Node, np.ndarray | float]]) -> Node:
    """Return the optimised sum of the (node, weights) pairs in `terms`, with isomorphic terms vectorised."""
    groups, ungrouped = vectorise_nodes([node for node, _ in terms])
    if len(ungrouped) > len(terms) / 2:  # as with a recurrence: the gathers would cost more than they save
        groups, ungrouped = [], list(range(len(terms)))
    sums = [optimise_sum(terms[i][0], np.asarray(terms[i][1])) for i in ungrouped]
    for (group, _), vector in zip(groups, simplify([vector for _, vector in groups]), strict=True):
        weights = [np.broadcast_to(terms[i][1], terms[i][0].shape).ravel() for i in group]
        sums.append(optimise_sum(vector, np.concatenate(weights)))
    return reduce(e.add, sums)


def optimise_sum(node: Node, weights: np.ndarray) -> Node:
    """Return an optimised graph for sum(weights * node)."""
    weights = np.broadcast_to(weights, node.shape)
    if node.size < _MIN_ROW_COUNT:
        return sum_weighted(node, weights)
    merger = _RowMerger()
    sums = [multiplier * merger.sum(term, w) for term, multiplier, w in _split_terms(node, weights)]
    if any(not abs(get_scalar_value(term_sum) or 0) < _MAX_CONSTANT_MAGNITUDE for term_sum in sums):
        return sum_weighted(node, weights)
    return reduce(e.add, sorted(sums, key=lambda term_sum: not term_sum.is_constant), as_node(0.0))


def _split_terms(root: Node, weights: np.ndarray) -> Iterator[Term]:
    """Propagate `weights` from `root` through its linear operations, like cotangents, and yield the terms."""
    pending: dict[Node, dict[Node, np.ndarray]] = defaultdict(dict)
    pending[root][as_node(1.0)] = weights
    for node in reversed(sort_nodes([root])):
        for multiplier, node_weights in pending.pop(node, {}).items():
            is_splittable = node.size >= _MIN_ROW_COUNT and not node.is_constant
            operands = _split_linear(node, multiplier, node_weights) if is_splittable else None
            if operands is None:
                yield node, multiplier, node_weights
            for arg, scalar, arg_weights in operands or ():
                axes = tuple(get_broadcast_axes(arg.shape, arg_weights.shape))
                arg_weights = arg_weights.sum(axis=axes).reshape(arg.shape)
                if any(arg is existing for existing in node.args) and len(pending[arg]) < 8:
                    pending[arg][scalar] = pending[arg].get(scalar, 0) + arg_weights
                elif arg.op is e.square.op:  # a new node, which is not in the traversal
                    yield from ((term, scalar * m, w) for term, m, w in _split_terms(arg, arg_weights))
                else:
                    yield arg, scalar, arg_weights


def _split_linear(node: Node, multiplier: Node, weights: np.ndarray) -> list[Term] | None:
    op, args = node.op, node.args
    if op is e.add.op or op is e.subtract.op:
        right_weights = weights if op is e.add.op else -weights
        return [(args[0], multiplier, weights), (args[1], multiplier, right_weights)]
    if op is e.negative.op or op is e.BROADCAST:
        return [(args[0], multiplier, weights if op is e.BROADCAST else -weights)]
    if op is e.where.op and args[0].is_constant:
        is_true = args[0].value != 0
        return [(args[1], multiplier, weights * is_true), (args[2], multiplier, weights * ~is_true)]
    if op is e.where.op and get_scalar_value(args[2]) == -np.inf and get_scalar_value(args[1]) != 0:
        return [(args[1], multiplier, weights), (e.where(args[0], 0, -np.inf), multiplier, weights)]

    is_squared_product = op is e.square.op and args[0].op is e.multiply.op
    if is_squared_product or op is e.multiply.op or (op is e.guarded_multiply.op and args[0].is_constant):
        a, b = map(e.square, args[0].args) if is_squared_product else args
        for operand, other in ((a, b), (b, a)):
            if operand.is_constant and np.isfinite(operand.value).all():
                return [(other, multiplier, weights * operand.value)]
            if not operand.shape:
                return [(other, multiplier * operand, weights)]
    if Trait.LINEAR in op.traits or (op is CONTRACT and any(arg.is_constant for arg in args)):
        assert op.pull_back is not None
        pairs = zip(args, op.pull_back(node, constant(np.array(weights))), strict=True)
        return [(arg, multiplier, w.value) for arg, w in pairs if w is not None and w.is_constant]
    return None


def _has_few_repeats(array: np.ndarray) -> bool:
    """Return whether the last column of `array` alone has too many distinct values to merge: a fast pre-check."""
    if not array.size:
        return False
    column = np.sort(array.reshape(len(array), -1)[:, -1])
    return bool(np.count_nonzero(column[1:] > column[:-1]) > _MAX_DISTINCT_FRACTION * len(column))


class _RowMerger:
    """Sums terms over their distinct rows. Terms that read the same data share common subexpressions."""

    def __init__(self) -> None:
        self._merged: dict[frozenset[Node], tuple[np.ndarray, np.ndarray, dict[Node, Node]]] = {}

    def sum(self, node: Node, weights: np.ndarray) -> Node:
        if node.is_constant or node.ndim == 0 or len(node) < _MIN_ROW_COUNT or not weights.any():
            return sum_weighted(node, weights)
        sign = -1 if weights.max() <= 0 else 1
        if node.op is e.square.op and (sign * weights).min() >= 0:
            reduced = reduce_sum_of_squares(node.args[0], sign * weights)
            if reduced is not None:
                return sign * reduced
        node, weights = self._merge_rows(node, weights)
        nonzero_rows = np.flatnonzero(weights.reshape(len(node), -1).any(axis=1))
        if len(nonzero_rows) < 0.5 * len(node):
            node, weights = select_rows([node], nonzero_rows)[0], weights[nonzero_rows]
        return sum_weighted(node, weights)

    def _merge_rows(self, node: Node, weights: np.ndarray) -> tuple[Node, np.ndarray]:
        sources = find_row_sources(node)
        if not sources or not all(source.is_constant for source in sources):
            return node, weights
        key = frozenset(sources)
        if key not in self._merged:
            if any(_has_few_repeats(source.value) for source in sources):
                return node, weights
            self._merged[key] = (*find_unique_rows([source.value for source in sources]), {})
        first_rows, inverse, selected = self._merged[key]
        if len(first_rows) > _MAX_DISTINCT_FRACTION * len(node):
            return node, weights
        summed = np.zeros((len(first_rows), *node.shape[1:]))
        np.add.at(summed, inverse, weights)
        return select_rows([node], first_rows, selected)[0], summed
