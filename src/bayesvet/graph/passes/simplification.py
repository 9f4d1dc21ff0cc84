"""Local algebraic rewrites that reduce the cost of a graph and preserve its value up to rounding."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayesvet.graph.node import CONSTANT, Node, constant, make_node, rewrite_graph, sort_nodes, substitute
from bayesvet.graph.ops import elementwise as e
from bayesvet.graph.ops.structure import SUM, SUM_OF_LOGS, TAKE, gather, reduce_sum, stack
from bayesvet.graph.passes.sparse_products import index_sparse_product
from bayesvet.graph.passes.vectorisation import MIN_VECTORISED_COUNT, vectorise_scatter
from bayesvet.graph.traits import Trait


class ExtendedReals(NamedTuple):
    low: float
    high: float


_UNBOUNDED = ExtendedReals(-math.inf, math.inf)
_MIN_LOG_SUM_SIZE = 40


def simplify(outputs: Sequence[Node]) -> list[Node]:
    """Remove always-true comparisons, hoist per-group work out of gathers, share reciprocals, and index dummies."""
    bounds: dict[Node, ExtendedReals] = {}

    def rule(node: Node) -> Node:
        intervals = [_get_bounds(arg, bounds) for arg in node.args]
        if node.op is e.less_equal.op and intervals[0].high <= intervals[1].low:
            return e.broadcast(1.0, node.shape)
        bound = ExtendedReals(*_infer_bounds(node, intervals))
        node = index_sparse_product(_multiply_by_reciprocal(_hoist_over_gather(node)))
        bounds[node] = bounds[e.strip_broadcast(node)] = bound
        return node

    return rewrite_graph(rewrite_graph(_vectorise_sums(outputs), vectorise_scatter), rule)


def _vectorise_sums(outputs: Sequence[Node]) -> list[Node]:
    """Rewrite long chains of additions, of scalars or of `coefficient * column`, as matrix products."""
    order = sort_nodes(outputs)
    use_counts = Counter([*outputs, *(arg for node in order for arg in node.args)])
    sums = dict.fromkeys(n for n in order if n.op in (e.add.op, e.subtract.op) and n.ndim <= 1)
    inner = {a for n in sums for a in n.args if a in sums and a.shape == n.shape and use_counts[a] == 1}
    replacements: dict[Node, Node] = {}
    for node in (node for node in sums if node not in inner):
        signs, coefficients, columns, other_terms, pending = [], [], [], [], [(1.0, node)]
        while pending:
            sign, term = pending.pop()
            operands = sorted(term.args, key=lambda arg: arg.ndim) if term.op is e.multiply.op else []
            if term is node or term in inner:
                pending += [(sign if term.op is e.add.op else -sign, term.args[1]), (sign, term.args[0])]
            elif not node.shape:
                signs.append(sign)
                coefficients.append(term)
            elif operands and not operands[0].shape and operands[1].is_constant and term.shape == node.shape:
                coefficients.append(operands[0])
                columns.append(operands[1].value if sign > 0 else -operands[1].value)
            else:
                other_terms.append((sign, term))
        if len(coefficients) >= MIN_VECTORISED_COUNT:
            design = constant(np.column_stack(columns) if node.shape else np.array(signs))
            vectorised = sum((sign * term for sign, term in other_terms), design @ stack(coefficients))
            (replacements[node],) = substitute([vectorised], replacements)
    return substitute(outputs, replacements) if replacements else list(outputs)


def _get_bounds(node: Node, bounds: dict[Node, ExtendedReals]) -> ExtendedReals:
    if node not in bounds and node.op is CONSTANT:
        bounds[node] = ExtendedReals(*_infer_bounds(node, []))
    return bounds.get(node, _UNBOUNDED)


def _infer_bounds(node: Node, args: list[ExtendedReals]) -> tuple[float, float]:
    """Return an interval that contains every non-NaN element of `node`, given those of its `args`."""
    name, traits = node.op.name, node.op.traits
    if node.op is CONSTANT:
        return (float(node.attr.min()), float(node.attr.max())) if node.size else _UNBOUNDED
    if Trait.NON_NEGATIVE in traits or (name in ("sum", "contract", "divide") and min(args).low >= 0):
        return 0.0, math.inf
    if name == "power" and args[0].low >= 0:
        return 0.0, math.inf
    if Trait.UNIT_INTERVAL in traits:
        return 0.0, 1.0
    if Trait.MOVES_DATA in traits or name == "max":
        return args[0]
    if name == "negative":
        return -args[0].high, -args[0].low
    if name == "add":
        return args[0].low + args[1].low, args[0].high + args[1].high
    if name == "subtract":
        return args[0].low - args[1].high, args[0].high - args[1].low
    if name == "multiply":
        corners = [a * b if a and b else 0.0 for a in args[0] for b in args[1]]
        return min(corners), max(corners)
    return _UNBOUNDED


def _hoist_over_gather(node: Node) -> Node:
    """Rewrite f(a[g], b[g], scalars) as f(a, b, scalars)[g] if there are fewer groups than rows."""
    arrays = [arg for arg in node.args if arg.shape]
    if not node.op.is_elementwise or not arrays or any(arg.op is not TAKE or arg.attr for arg in arrays):
        return node
    source, index = arrays[0].args
    for other, other_index in (arg.args for arg in arrays[1:]):
        if other.shape != source.shape or not np.array_equal(other_index.value, index.value):
            return node
    if source.size >= node.size:
        return node
    return gather(node.with_args([arg.args[0] if arg.shape else arg for arg in node.args]), index)


def _multiply_by_reciprocal(node: Node) -> Node:
    if node.op is e.divide.op and (node.args[1].size < node.size or node.args[1].is_constant):
        return node.args[0] * (1 / node.args[1])
    return node


def fuse_log_sums(log_density: Node) -> Node:
    """Rewrite long sums of logarithms as the logarithm of a product. Apply this after differentiation."""

    def rule(node: Node) -> Node:
        if node.op is not SUM or node.shape or node.args[0].size < _MIN_LOG_SUM_SIZE:
            return node
        term = node.args[0]
        if term.op is e.log.op:
            return make_node(SUM_OF_LOGS, term.args, ())
        if term.op is e.softplus.op:
            maximum, difference = e.maximum(term.args[0], 0), term.args[0]
        elif term.op is e.logaddexp.op:
            maximum, difference = e.maximum(*term.args), e.difference(*term.args)
        else:
            return node
        return reduce_sum(maximum) + make_node(SUM_OF_LOGS, [1 + e.exp_minus_abs(difference)], ())

    return rewrite_graph([log_density], rule)[0]
