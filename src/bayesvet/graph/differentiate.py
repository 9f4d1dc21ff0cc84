"""Reverse-mode automatic differentiation. It maps graphs to graphs, so it composes to higher derivatives."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any

from bayesvet.graph.node import Node, as_node, find_dependents, sort_nodes
from bayesvet.graph.ops.elementwise import add, broadcast, guarded_multiply, where
from bayesvet.graph.ops.structure import SCATTER, scatter, sum_to_shape
from bayesvet.graph.traits import Trait


def gradient(output: Node, inputs: Sequence[Node]) -> list[Node]:
    """Return the gradient of sum(`output`) with respect to each of `inputs`."""
    return pull_back([output], [broadcast(1.0, output.shape)], inputs)


def pull_back(outputs: Sequence[Node], cotangents: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """Return the vector-Jacobian product: the gradient of sum_k <cotangents[k], outputs[k]>, cotangents fixed."""
    order = sort_nodes(outputs, set(inputs))
    active = find_dependents(order, inputs)
    always_used = set(outputs)
    pending: dict[Node, list[Any]] = defaultdict(list)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        pending[output].append(cotangent)

    for node in reversed(order):
        if node not in active or node not in pending:
            continue
        if node in always_used and Trait.SELECTS not in node.op.traits:
            always_used.update(node.args)
        terms = _pull_back_node(node, pending.pop(node), active, guard_nan=node not in always_used)
        for arg, term in zip(node.args, terms, strict=True):
            if term is not None and arg in active:
                pending[arg].append(term if isinstance(term, tuple) else sum_to_shape(term, arg.shape))
    return [_accumulate_cotangents(pending[node] or [broadcast(0.0, node.shape)]) for node in inputs]


def _pull_back_node(node: Node, pending: list[Any], active: set[Node], guard_nan: bool) -> Sequence[Any]:
    if isinstance(pending[0], tuple):  # a multi-output node receives (index, cotangent) pairs
        assert node.op.pull_back is not None
        return node.op.pull_back(node, dict(pending), [arg in active for arg in node.args])
    cotangent = _accumulate_cotangents(pending)
    if node.op is where.op:
        return [None, where(node.args[0], cotangent, 0), where(node.args[0], 0, cotangent)]
    if node.op.partials is None:
        assert node.op.pull_back is not None
        return node.op.pull_back(node, cotangent)
    multiply = guarded_multiply if guard_nan else Node.__mul__
    return [
        None if partial is None or arg not in active else multiply(cotangent, as_node(partial))
        for arg, partial in zip(node.args, node.op.partials(node, *node.args), strict=True)
    ]


def _accumulate_cotangents(terms: Sequence[Node]) -> Node:
    """Sum `terms`, merging all scatters along the same axis into one."""
    scatter_args: dict[int, list[Node]] = defaultdict(list)
    for term in terms:
        if term.op is SCATTER:
            scatter_args[term.attr] += term.args
    merged = [scatter(args, terms[0].shape, axis) for axis, args in scatter_args.items()]
    return reduce(add, [term for term in terms if term.op is not SCATTER] + merged)
