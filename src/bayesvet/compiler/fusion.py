"""Loop fusion and scheduling.

A loop runs over the first axis. An operation *streams* an argument if its row i reads only row i of that argument. The
two then share a loop and the argument is never materialised, so a likelihood and its gradient take one pass over the
data. Reductions over the first axis become `WRITE` statements that accumulate into a buffer.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bayesvet.graph.analysis.row_dependence import find_rowwise_arguments
from bayesvet.graph.node import Node, Op, sort_nodes
from bayesvet.graph.ops import structure
from bayesvet.graph.ops.elementwise import BROADCAST, broadcast
from bayesvet.graph.ops.structure import MAX, RESHAPE, SCATTER, SUM, TAKE, TRANSPOSE


def _rebuild(node: Node, args: Sequence[Node]) -> Node:
    return Node(node.op, tuple(args), node.shape, node.attr)


BUFFER = Op("buffer")  # an array in memory; `attr` is its View
WRITE = Op("write", _rebuild)  # (target, value); `attr` is "set" or an accumulation mode
AFTER = Op("after", _rebuild)  # (buffer, *writes): the buffer, ordered after the writes


def make_write(target: Node, value: Node, mode: str = "set") -> Node:
    return Node(WRITE, (target, broadcast(value, target.shape)), target.shape, mode)


def find_streamed_arguments(node: Node) -> Sequence[bool] | None:
    """Return, for each argument, whether `node` streams it; None if `node` is not row-wise."""
    return [True, True] if node.op is WRITE and node.shape else find_rowwise_arguments(node)


def build_row(node: Node, args: Sequence[Node]) -> Node:
    """Return one row of `node`, from `args`: that row of each streamed argument, and the others in full."""
    op, shape = node.op, node.shape[1:]
    if op is WRITE:
        return make_write(args[0], args[1], node.attr)
    if op is BROADCAST:
        return broadcast(args[0], shape)
    if op is RESHAPE:
        return structure.reshape(args[0], shape)
    if op is TAKE:
        return structure.gather(args[0], args[1], max(node.attr - 1, 0))
    if op is SCATTER:
        return structure.scatter(args, shape, node.attr - 1)
    if op is TRANSPOSE:
        return structure.transpose(args[0], [axis - 1 for axis in node.attr[1:]])
    if op is SUM or op is MAX:
        reduce = structure.reduce_sum if op is SUM else structure.reduce_max
        return reduce(args[0], [axis - 1 for axis in node.attr])
    return node.with_args(args)


@dataclass
class FusedLoop:
    length: int
    members: list[Node]  # in topological order
    live_out: list[Node]  # the members that are read after the loop

    @property
    def operation_count(self) -> int:
        return sum(member.size for member in self.members)


class Schedule:
    """An incremental list scheduler. Each update visits only the users of the completed node."""

    def __init__(self, order: Sequence[Node]) -> None:
        self.users: dict[Node, list[Node]] = defaultdict(list)
        self._order = order
        self._indices = {node: index for index, node in enumerate(order)}
        self._streamed = {node: find_streamed_arguments(node) for node in order}
        self._pending_counts = {node: len(node.args) for node in order}
        self._unstreamed_users: dict[Node, list[Node]] = defaultdict(list)
        for node, is_streamed in self._streamed.items():
            for index, arg in enumerate(node.args):
                self.users[arg].append(node)
                if is_streamed is None or not is_streamed[index]:
                    self._unstreamed_users[arg].append(node)
        self._done: set[Node] = set()
        self._unblocked_heap = [index for index, node in enumerate(order) if not node.args]
        # A node is *ready* if a loop could compute it now: each argument is done, or ready and streamed.
        self._unready_counts = dict(self._pending_counts)
        self._ready: set[Node] = set()
        self._loop_roots: set[Node] = set()  # ready nodes that must be materialised

    @property
    def is_finished(self) -> bool:
        return len(self._done) == len(self._order)

    def pop_unblocked(self) -> Iterator[Node]:
        """Yield each node once, as soon as all its arguments are done."""
        while self._unblocked_heap:
            if (node := self._order[heapq.heappop(self._unblocked_heap)]) not in self._done:
                yield node

    def mark_done(self, node: Node) -> None:
        self._done.add(node)
        self._loop_roots.discard(node)
        for user in self.users[node]:
            self._pending_counts[user] -= 1
            if not self._pending_counts[user]:
                heapq.heappush(self._unblocked_heap, self._indices[user])
        pending = list(self._unstreamed_users.get(node, ()) if node in self._ready else self.users[node])
        while pending:
            user = pending.pop()
            self._unready_counts[user] -= 1
            if not self._unready_counts[user] and self._streamed[user]:
                self._ready.add(user)
                unstreamed = Counter(self._unstreamed_users.get(user, ()))
                pending += (Counter(self.users[user]) - unstreamed).elements()
                if user.op is WRITE or unstreamed:
                    self._loop_roots.add(user)

    def select_next_loop(self) -> FusedLoop:
        """Return the cheapest ready loop. Deferring costly loops lets them fuse more operations."""
        by_length: dict[int, list[Node]] = defaultdict(list)
        for node in sorted(self._loop_roots, key=self._indices.__getitem__, reverse=True):
            by_length[node.shape[0]].append(node)
        length, members = min(
            ((length, set(sort_nodes(roots, self._done))) for length, roots in by_length.items()),
            key=lambda candidate: max(node.size for node in candidate[1]),
        )
        order = sorted(members, key=self._indices.__getitem__)
        escaping = {node for node in order if not members.issuperset(self.users[node])}
        escaping |= {node for node in order if node in self._unstreamed_users}
        live_out = [node for node in reversed(order) if node.op is not WRITE and node in escaping]
        return FusedLoop(length, order, live_out)
