"""Index pushdown: graphs that compute selected elements of an array from only the inputs that they need."""

from collections.abc import Callable

import numpy as np

from bayesvet.graph.analysis.row_dependence import select_rows
from bayesvet.graph.node import Node, constant, find_dependents, sort_nodes, variable
from bayesvet.graph.ops.elementwise import broadcast
from bayesvet.graph.ops.structure import RESHAPE, TAKE, TRANSPOSE, reshape, take
from bayesvet.graph.traits import Trait

type LeafBuilder = Callable[[Node, np.ndarray], Node]


def gather_elements(node: Node, positions: np.ndarray) -> Node:
    """Return the graph of `node.ravel()[positions]`, computing only the required rows where possible."""
    if node.is_constant:
        return constant(node.value.flat[positions] if node.shape else node.value)
    if not node.shape:
        return node
    width = node.size // len(node)
    if width == 1:
        return reshape(select_rows([node], positions)[0], -1)
    rows, indices = np.unique(positions // width, return_inverse=True)
    return take(select_rows([node], rows)[0], indices * width + positions % width)


def select_elements(output: Node, positions: np.ndarray) -> Node:
    """Return the graph of `output.ravel()[positions]`, as a vector."""
    selected = push_down_indices(output, positions, lambda node: output.ndim > 1, gather_elements)
    return broadcast(selected, positions.shape)


def find_used_elements(output: Node, source: Node) -> np.ndarray | None:
    """Return the index of the single element of `source` that each element of `output` uses, or None."""
    active = find_dependents(sort_nodes([output]), [source])
    uses: list[tuple[Node, np.ndarray]] = []

    def record_use(node: Node, positions: np.ndarray) -> Node:
        if node in active:
            uses.append((node, positions))
        return variable("leaf")

    push_down_indices(output, np.arange(output.size), active.__contains__, record_use)
    return uses[0][1] if len(uses) == 1 and uses[0][0] is source else None


def push_down_indices(
    output: Node, positions: np.ndarray, should_enter: Callable[[Node], bool], build_leaf: LeafBuilder
) -> Node:
    """Return the elementwise graph of `output.ravel()[positions]`, with leaves from `build_leaf(node, indices)`.

    Traverse arithmetic, indexing and reshaping nodes for which `should_enter` is true. Equal indices are interned.
    """
    interned = {positions.tobytes(): positions}
    order = sort_nodes([output])
    required: dict[Node, dict[int, np.ndarray]] = {output: {id(positions): positions}}
    sources: dict[tuple[Node, int], list[tuple[Node, int]]] = {}
    for node in reversed(order):
        is_traversable = node.op.is_elementwise or Trait.MOVES_DATA in node.op.traits
        if not (node in required and is_traversable and should_enter(node)):
            continue
        for key, indices in required[node].items():
            sources[node, key] = []
            for arg in node.args[:1] if node.op is TAKE else node.args:
                if (arg_positions := _map_positions(arg, node, indices)) is not indices:
                    arg_positions = interned.setdefault(arg_positions.tobytes(), arg_positions)
                required.setdefault(arg, {})[id(arg_positions)] = arg_positions
                sources[node, key].append((arg, id(arg_positions)))

    built: dict[tuple[Node, int], Node] = {}
    for node in order:
        for key, indices in required.get(node, {}).items():
            if (node, key) not in sources:
                built[node, key] = build_leaf(node, indices)
            else:
                args = [built[source] for source in sources[node, key]]
                built[node, key] = node.with_args(args) if node.op.is_elementwise else args[0]
    return built[output, id(positions)]


def _map_positions(arg: Node, node: Node, positions: np.ndarray) -> np.ndarray:
    """Return the flat indices of `arg` from which the elements `positions` of `node` are computed."""
    if node.op is RESHAPE or (arg.shape == node.shape and node.op not in (TAKE, TRANSPOSE)):
        return positions
    index = np.unravel_index(positions, node.shape or (1,))[: node.ndim]
    if node.op is TRANSPOSE:
        index = tuple(index[axis] for axis in np.argsort(node.attr))
    elif node.op is TAKE:
        start, end = node.attr, node.attr + node.args[1].ndim
        index = (*index[:start], node.args[1].value[index[start:end]], *index[end:])
    else:
        index = tuple(i * (n > 1) for i, n in zip(index[node.ndim - arg.ndim :], arg.shape, strict=True))
    flat = np.ravel_multi_index(index, arg.shape) if arg.shape else 0
    return np.broadcast_to(flat, positions.shape).astype(np.intp)
