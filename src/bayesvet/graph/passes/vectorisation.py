"""Vectorisation (loop rerolling): merges the isomorphic expressions of a Python loop into vector expressions.

Nodes are in one *equivalence class* if they apply the same operation to arguments of the same classes. A class is
computed as one vector of its flattened, concatenated members, so the compiler emits a loop rather than an unrolled
body. The steps of a recurrence fall into distinct classes, and are unchanged.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from bayesvet.graph.node import INPUT, Node, as_node, constant, index_node, sort_nodes
from bayesvet.graph.ops import structure as s
from bayesvet.graph.ops.elementwise import broadcast, broadcast_shapes
from bayesvet.graph.traits import Trait

MIN_VECTORISED_COUNT = 16
type _Arrange = Callable[[Node, np.ndarray], np.ndarray]
_MAX_NODE_SIZE = 256  # a larger array is faster in its own loop, which needs no gather


def vectorise_nodes(nodes: Sequence[Node]) -> tuple[list[tuple[list[int], Node]], list[int]]:
    """Return (indices into `nodes`, vector) for each large equivalence class, and the remaining indices."""
    classes = _classify_nodes(nodes) if len(nodes) >= MIN_VECTORISED_COUNT else {}
    members: dict[int, list[int]] = defaultdict(list)
    for i, node in enumerate(nodes):
        members[classes[node] if classes and _is_vectorisable(node) else -1].append(i)
    groups = [group for key, group in members.items() if key >= 0 and len(group) >= MIN_VECTORISED_COUNT]
    vectors = _build_vectors([nodes[i] for group in groups for i in group], classes)
    vectorised = []
    for group in groups:
        vector = vectors[classes[nodes[group[0]]]]
        indices = np.concatenate([vector.indices[nodes[i]].ravel() for i in group])
        vectorised.append((group, broadcast(vector.gather(indices), indices.shape)))
    return vectorised, sorted(set(range(len(nodes))).difference(*groups))


def vectorise_scatter(node: Node) -> Node:
    """Rewrite a stack or concatenation of many operands as a scatter of few vectors."""
    groups, ungrouped = vectorise_nodes(node.args[::2]) if node.op is s.SCATTER else ([], [])
    if not groups:
        return node
    codes = np.arange(node.size).reshape(node.shape)
    targets = [np.take(codes, index.value, node.attr).ravel() for index in node.args[1::2]]
    updates = [(vector, np.concatenate([targets[i] for i in group])) for group, vector in groups]
    updates += [(node.args[2 * i], targets[i]) for i in ungrouped]
    return s.reshape(_scatter_flat(updates, node.size), node.shape)


def _scatter_flat(updates: Sequence[tuple[Node, np.ndarray]], size: int) -> Node:
    """Return a zero vector of length `size` with each of `updates` added at its indices."""
    if len(updates) == 1 and np.array_equal(updates[0][1].ravel(), np.arange(size)):
        return s.reshape(updates[0][0], size)
    args = []
    for update, indices in updates:
        index = index_node(s.compress_indices(indices.ravel()))
        args += [s.reshape(update, index.shape), index]
    return s.scatter(args, (size,))


def _is_vectorisable(node: Node) -> bool:
    if not 0 < node.size <= _MAX_NODE_SIZE:
        return False
    if Trait.REDUCTION in node.op.traits:
        return 0 < math.prod(_get_operand_shape(node)) <= _MAX_NODE_SIZE
    return node.is_constant or node.op.is_elementwise or node.op is INPUT or Trait.LINEAR in node.op.traits


def _get_operands(node: Node) -> Sequence[Node]:
    if node.is_constant or not _is_vectorisable(node):
        return ()
    return node.args[::2] if node.op in (s.TAKE, s.SCATTER) else node.args


def _get_operand_shape(node: Node) -> tuple[int, ...]:
    return broadcast_shapes(*(arg.shape for arg in node.args))


def _classify_nodes(nodes: Sequence[Node]) -> dict[Node, int]:
    """Return the class id of each node, in topological order. A non-vectorisable node is a singleton class."""
    class_ids: dict[Hashable, int] = {}
    classes: dict[Node, int] = {}
    for node in sort_nodes(nodes):
        key: Hashable = "constant" if _is_vectorisable(node) else id(node)
        if key == "constant" and not node.is_constant:
            length = math.prod(_get_operand_shape(node)) // node.size if node.op in (s.MAX, s.CONTRACT) else 0
            key = (node.op, length, *(classes[arg] for arg in _get_operands(node)))
        classes[node] = class_ids.setdefault(key, len(class_ids))
    return classes


@dataclass
class _ClassVector:
    node: Node
    indices: dict[Node, np.ndarray]  # where each member's elements lie in `node`

    def gather(self, indices: np.ndarray) -> Node:
        """Return the elements at `indices`, or a smaller array that broadcasts to them."""
        if self.node.is_constant:
            values = self.node.value[indices]
            is_uniform = (values.view(np.int64) == values.view(np.int64).flat[0]).all()
            return as_node(values.flat[0]) if is_uniform else constant(values)
        if (indices == indices.flat[0]).all():
            return s.take(self.node, indices.flat[0])
        if indices.ndim == 2 and (indices == indices[0]).all():
            return self.gather(indices[0])
        index = s.compress_indices(indices.ravel())
        if isinstance(index, np.ndarray):
            return s.gather(self.node, index_node(indices))
        return s.reshape(s.gather(self.node, index_node(index)), indices.shape)


def _build_vectors(roots: Sequence[Node], classes: dict[Node, int]) -> dict[int, _ClassVector]:
    reachable, members = set(roots), defaultdict(list)
    for node in reversed(classes):
        if node in reachable:
            reachable.update(_get_operands(node))
            members[classes[node]].append(node)
    vectors: dict[int, _ClassVector] = {}
    for class_id in sorted(members):
        nodes = members[class_id][::-1]
        ends = np.cumsum([node.size for node in nodes])
        size, segments = int(ends[-1]), np.split(np.arange(ends[-1]), ends[:-1])
        indices = {node: segment.reshape(node.shape) for node, segment in zip(nodes, segments, strict=True)}
        operands = [vectors[classes[arg]] for arg in _get_operands(nodes[0])]
        if nodes[0].is_constant:
            vector = constant(np.concatenate([node.value.ravel() for node in nodes]).astype(float))
        elif not operands or len(nodes) == 1:
            vector = _scatter_flat(list(indices.items()), size)
        elif Trait.MOVES_DATA in nodes[0].op.traits:  # only the indices change
            vector = operands[0].node
            indices = {node: s.apply_movement(node, operands[0].indices[node.args[0]]) for node in nodes}
        else:
            vector = broadcast(_apply_class_op(indices, operands, size), (size,))
        vectors[class_id] = _ClassVector(vector, indices)
    return vectors


def _apply_class_op(indices: dict[Node, np.ndarray], operands: Sequence[_ClassVector], size: int) -> Node:
    """Apply the operation of a class to the vectors of its operands."""
    nodes = list(indices)
    op = nodes[0].op

    def gather_operand(k: int, arrange: _Arrange = lambda _, source: source.ravel(), step: int = 1) -> Node:
        source = np.concatenate([arrange(node, operands[k].indices[node.args[k * step]]) for node in nodes])
        return broadcast(operands[k].gather(source), source.shape)

    def broadcast_flat(node: Node, source: np.ndarray) -> np.ndarray:
        return np.broadcast_to(source, _get_operand_shape(node)).ravel()

    def arrange_rows(node: Node, source: np.ndarray) -> np.ndarray:
        expanded = np.broadcast_to(source, _get_operand_shape(node))
        return np.moveaxis(expanded, node.attr, range(-len(node.attr), 0)).reshape(node.size, -1)

    if op is s.SCATTER:
        updates = []
        for k in range(len(operands)):
            targets = [np.take(indices[n], n.args[2 * k + 1].value, n.attr).ravel() for n in nodes]
            updates.append((gather_operand(k, step=2), np.concatenate(targets)))
        return _scatter_flat(updates, size)
    if op is s.SUM:  # the reduced lengths may differ
        targets = [broadcast_flat(node, np.expand_dims(indices[node], node.attr)) for node in nodes]
        return _scatter_flat([(gather_operand(0), np.concatenate(targets))], size)
    if op is s.MAX:
        return s.reduce_max(gather_operand(0, arrange_rows), 1)
    if op is s.CONTRACT:
        return s.contract(gather_operand(0, arrange_rows), gather_operand(1, arrange_rows), [1])
    assert op.build is not None
    return op.build(nodes[0], [gather_operand(k, broadcast_flat) for k in range(len(operands))])
