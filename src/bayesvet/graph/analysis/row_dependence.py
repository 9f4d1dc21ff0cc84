"""Row-wise dependence analysis: finds the per-row inputs of a graph, and restricts it to a subset of rows."""

from collections.abc import Sequence

import numpy as np

from bayesvet.graph.node import INDEX, Node, index_node, sort_nodes
from bayesvet.graph.ops import structure
from bayesvet.graph.ops.elementwise import BROADCAST, broadcast
from bayesvet.graph.ops.structure import CONTRACT, MAX, RESHAPE, SCATTER, SUM, TAKE, TRANSPOSE, gather


def _find_row_axes(args: Sequence[Node], ndim: int, row_count: int) -> list[bool]:
    """Return, for each of the broadcast `args`, whether its first axis is the row axis."""
    return [arg.ndim == ndim and arg.shape[0] == row_count for arg in args]


def find_rowwise_arguments(node: Node) -> list[bool] | None:
    """Return, for each argument, whether row i of `node` reads only its row i; None if `node` is not row-wise."""
    op, args = node.op, node.args
    if not node.shape:
        return None
    if op.is_elementwise or op is BROADCAST:
        return _find_row_axes(args, node.ndim, node.shape[0])
    if op is CONTRACT and 0 not in node.attr:
        return _find_row_axes(args, node.ndim + len(node.attr), node.shape[0])
    if op is TAKE:
        is_slice = not args[1].shape or isinstance(args[1].attr, range)
        return [True, False] if node.attr else None if is_slice else [False, True]
    if op is SCATTER and node.attr:
        return [True, False] * (len(args) // 2)
    preserves_rows = (
        (op is RESHAPE and args[0].shape[:1] == node.shape[:1])
        or (op in (SUM, MAX) and 0 not in node.attr)
        or (op is TRANSPOSE and node.attr[0] == 0)
    )
    return [True] if preserves_rows else None


def _sort_rowwise_nodes(outputs: Sequence[Node]) -> list[Node]:
    """Return, in topological order, the nodes whose row i contributes to row i of `outputs`."""
    order, reached = sort_nodes(outputs), set(outputs)
    for node in reversed(order):
        if node in reached and (rowwise_mask := find_rowwise_arguments(node)):
            reached.update(arg for arg, is_rowwise in zip(node.args, rowwise_mask, strict=True) if is_rowwise)
    return [node for node in order if node in reached]


def find_row_sources(output: Node) -> list[Node]:
    """Return the leaves of the row-wise subgraph of `output`: the arrays that distinguish its rows."""
    return [node for node in _sort_rowwise_nodes([output]) if find_rowwise_arguments(node) is None]


def select_rows(
    outputs: Sequence[Node], rows: np.ndarray, selected: dict[Node, Node] | None = None
) -> list[Node]:
    """Return `output[rows]` for `outputs` of equal length, computed from only those rows of the data.

    `selected` memoises intermediate nodes across calls with the same `rows`.
    """
    cache = {} if selected is None else selected
    index = index_node(rows)
    for node in _sort_rowwise_nodes(outputs):
        if node in cache:
            continue
        rowwise_mask = find_rowwise_arguments(node)
        if rowwise_mask is None:
            cache[node] = index_node(node.value[rows]) if node.op is INDEX else gather(node, index)
            continue
        args = [cache[arg] if rowwise else arg for arg, rowwise in zip(node.args, rowwise_mask, strict=True)]
        shape = (len(rows), *node.shape[1:])
        if node.op is SCATTER:
            cache[node] = structure.scatter(args, shape, node.attr)
        elif node.op is RESHAPE or node.op is BROADCAST:
            cache[node] = (structure.reshape if node.op is RESHAPE else broadcast)(args[0], shape)
        else:
            cache[node] = node.with_args(args)
    return [cache[output] for output in outputs]


def find_unique_rows(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the first index of each distinct row and the inverse mapping, as `np.unique`, by hashing rows."""
    row_count = len(arrays[0])
    columns = np.hstack([array.reshape(row_count, -1) for array in arrays], dtype=np.float64)
    hashes = np.zeros(row_count, dtype=np.uint64)
    for bits in columns.view(np.uint64).T:
        hashes = (hashes ^ bits) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    order = np.argsort(hashes)
    is_first = np.ones(row_count, dtype=bool)
    repeats = np.flatnonzero(hashes[order[1:]] == hashes[order[:-1]])
    is_first[repeats + 1] = (columns[order[repeats + 1]] != columns[order[repeats]]).any(axis=1)
    first_rows = np.minimum.reduceat(order, np.flatnonzero(is_first))
    data_order = np.argsort(first_rows)
    inverse = np.empty(row_count, dtype=np.intp)
    inverse[order] = np.argsort(data_order)[np.cumsum(is_first) - 1]
    return first_rows[data_order], inverse
