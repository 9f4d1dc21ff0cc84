"""Code generation: emits a loop for each fused group of nodes, and recurses into its rows."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from bayesvet.compiler import fusion, instructions
from bayesvet.compiler.fusion import AFTER, BUFFER, WRITE, FusedLoop, Schedule, make_write
from bayesvet.compiler.ir import FunctionBuilder, Vector
from bayesvet.compiler.memory import Allocator, View, wrap_register
from bayesvet.compiler.partial_sums import lower_contraction
from bayesvet.graph.node import CONSTANT, INDEX, Node, rewrite_graph, sort_nodes
from bayesvet.graph.ops import structure
from bayesvet.graph.ops.dynamic_indexing import Bindings
from bayesvet.graph.ops.elementwise import BROADCAST, broadcast
from bayesvet.graph.ops.inverse import INVERSE, LOG_DETERMINANT
from bayesvet.graph.ops.linalg import CHOLESKY, SOLVE
from bayesvet.graph.ops.scan import RESULT, SCAN, ScanBody
from bayesvet.graph.ops.structure import CONTRACT, MAX, RESHAPE, SCATTER, SUM, SUM_OF_LOGS, TAKE, TRANSPOSE
from bayesvet.graph.traits import Trait

_MIN_HOT_TRIP_COUNT = 40  # code that runs this often per call justifies inlining and unrolling
_MAX_UNROLLED_OPERATIONS = {False: 6, True: 100}  # in cold and in hot code


def wrap_view(view: View) -> Node:
    return Node(BUFFER, (), view.shape, view)


class BlockEmitter:
    """Emits `WRITE` statements at one nesting level, which executes `trip_count` times per call."""

    def __init__(self, allocator: Allocator, trip_count: int = 1) -> None:
        self.allocator, self.trip_count = allocator, trip_count
        self.is_hot = trip_count >= _MIN_HOT_TRIP_COUNT
        self.builder: FunctionBuilder = allocator.builder
        self.views: dict[Node, View] = {}
        self.users: dict[Node, list[Node]] = {}

    def emit_statements(self, statements: Sequence[Node], bindings: Bindings | None = None) -> None:
        schedule = Schedule(sort_nodes(rewrite_graph(statements, self._lower_reduction, bindings)))
        self.users = schedule.users
        while True:
            for node in schedule.pop_unblocked():
                if self._try_emit(node):
                    schedule.mark_done(node)
            if schedule.is_finished:
                return
            self._emit_loop(loop := schedule.select_next_loop())
            for node in loop.members:
                schedule.mark_done(node)

    def _emit_nested(
        self, statements: Sequence[Node], bindings: Bindings | None = None, trip_count: int = 1
    ) -> None:
        BlockEmitter(self.allocator, self.trip_count * trip_count).emit_statements(statements, bindings)

    def _allocate_filled(self, shape: tuple[int, ...], value: float) -> View:
        view = self.allocator.allocate(shape)
        flat = view.reshape((int(np.prod(shape)),))
        assert flat is not None
        for i in self._iterate_rows(flat.shape[0], unroll=flat.shape[0] <= (32 if self.is_hot else 4)):
            flat[i].store(self.builder.splat(value))
        return view

    def _iterate_rows(self, length: int, unroll: bool) -> Iterable[int | str]:
        if unroll:
            yield from range(length)
        else:
            with self.builder.loop(length) as i:
                yield i

    def _lower_reduction(self, node: Node) -> Node:
        """Lower a reduction over the first axis to writes into a buffer, and emit the buffer's initialisation."""
        if node.op is INVERSE or node.op is LOG_DETERMINANT:
            return node.args[1]
        if node.op is CONTRACT:
            node = lower_contraction(node)
        if (node.op is SUM or node.op is MAX) and 0 in node.attr:
            buffer = wrap_view(self._allocate_filled(node.shape, 0.0 if node.op is SUM else -np.inf))
            (x,) = node.args
            kept_shape = structure.collapse_axes(x.shape, node.attr)
            target = broadcast(structure.reshape(buffer, kept_shape), x.shape)
            return Node(AFTER, (buffer, make_write(target, x, node.op.name)), node.shape)
        if node.op is SCATTER and node.attr == 0:
            buffer = wrap_view(self._allocate_filled(node.shape, 0.0))
            targets = (_build_scatter_target(buffer, index) for index in node.args[1::2])
            writes = map(partial(make_write, mode="sum"), targets, node.args[::2], strict=True)
            return Node(AFTER, (buffer, *writes), node.shape)
        if node.op is SUM_OF_LOGS:
            state = self.allocator.allocate((len(instructions.INITIAL_PRODUCT_STATE),))
            for k, value in enumerate(instructions.INITIAL_PRODUCT_STATE):
                state[k].store(self.builder.splat(value))
            buffer = wrap_view(state[0])
            step = make_write(broadcast(buffer, node.args[0].shape), node.args[0], "product")
            return Node(AFTER, (buffer, step), (), "product")
        return node

    def _load_scalar(self, node: Node) -> Vector:
        value = self.views[node].load()
        self.views[node] = wrap_register(value)
        return value

    def _try_emit(self, node: Node) -> bool:
        """Emit `node`, whose arguments are done, and return True; return False if it needs a fused loop."""
        op, views = node.op, self.views
        if op is BUFFER:
            views[node] = node.attr
        elif op is CONSTANT or op is INDEX:
            views[node] = self.allocator.constant(node)
        elif op is AFTER:
            buffer = views[node.args[0]]
            views[node] = wrap_register(instructions.finalise_log_product(buffer)) if node.attr else buffer
        elif Trait.MOVES_DATA in op.traits and (view := self._try_view(node)) is not None:
            views[node] = view
        elif fusion.find_streamed_arguments(node) is not None:
            return False
        elif op is WRITE:
            instructions.accumulate(node.attr, views[node.args[0]], self._load_scalar(node.args[1]))
        elif op is SCAN:
            self._emit_scan(node)
        elif op is CHOLESKY:
            views[node] = self._allocate_filled(node.shape, 0.0)
            instructions.cholesky(views[node.args[0]], views[node])
        elif op is SOLVE:
            views[node] = self.allocator.allocate(node.shape)
            instructions.solve_lower(views[node.args[0]], views[node.args[1]], views[node], node.attr)
        elif op is not RESULT:
            args = [self._load_scalar(arg) for arg in node.args]
            views[node] = wrap_register(instructions.elementwise(op.name, args, is_hot=self.is_hot))
        return True

    def _try_view(self, node: Node) -> View | None:
        source = self.views[node.args[0]]
        if node.op is BROADCAST:
            return source.broadcast(node.shape)
        if node.op is TRANSPOSE:
            return source.transpose(node.attr)
        if node.op is RESHAPE:
            return source.reshape(node.shape) or self._emit_copy(source).reshape(node.shape)
        index = node.args[1]
        if isinstance(index.attr, range):
            return source.slice_axis(index.attr, node.attr)
        return None if index.shape else source.index_axis(self.views[index].load_index(), node.attr)

    def _emit_copy(self, source: View) -> View:
        copy = self.allocator.allocate(source.shape)
        self._emit_nested([make_write(wrap_view(copy), wrap_view(source))])
        return copy

    def _emit_loop(self, loop: FusedLoop) -> None:
        members = set(loop.members)
        inputs = dict.fromkeys(arg for node in loop.members for arg in node.args if arg not in members)
        for arg in inputs:
            if not arg.shape and self.views[arg].kind in ("lanes", "data"):
                self._load_scalar(arg)  # loaded once, before the loop
        unstreamed = {arg: arg if arg.op is INDEX else wrap_view(self.views[arg]) for arg in inputs}
        buffers = {node: self.allocator.allocate(node.shape) for node in loop.live_out}

        unroll = loop.length <= 1 or loop.operation_count <= _MAX_UNROLLED_OPERATIONS[self.is_hot]
        for i in self._iterate_rows(loop.length, unroll):
            rows: dict[Node, Node] = {}
            for node in loop.members:
                args = []
                for arg, streamed in zip(node.args, fusion.find_streamed_arguments(node) or (), strict=True):
                    if streamed and arg not in rows:
                        rows[arg] = wrap_view(self.views[arg][i])
                    if streamed:
                        args.append(rows[arg])
                    elif arg.ndim == node.ndim and node.op is not TAKE and node.op is not SCATTER:
                        args.append(wrap_view(self.views[arg][0]))  # broadcast along the rows
                    else:
                        args.append(unstreamed[arg])
                rows[node] = fusion.build_row(node, args)
            statements = [rows[node] for node in loop.members if node.op is WRITE]
            statements += [make_write(wrap_view(view[i]), rows[node]) for node, view in buffers.items()]
            self._emit_nested(statements, trip_count=1 if unroll else loop.length)
        self.views.update(buffers)

    def _emit_scan(self, node: Node) -> None:
        body: ScanBody = node.attr
        carry_count = len(body.carries)
        initial, sequences, captured = body.split_arguments(node.args)
        carries = [self._emit_copy(self.views[arg]) for arg in initial]
        for arg in captured:
            if not arg.shape:
                self._load_scalar(arg)
        stacked_results = (user for user in self.users[node] if user.attr >= carry_count)
        stacks = {user.attr: self.allocator.allocate(user.shape) for user in stacked_results}

        with self.builder.loop(body.length) as step:
            t = self.builder.emit_pure(f"sub nsw i64 {body.length - 1}, {step}") if body.backward else step
            sources = carries + [self.views[arg][t] for arg in sequences]
            sources += [self.views[arg] for arg in captured]
            bindings = dict(zip(body.inputs, map(wrap_view, sources), strict=True))
            updated = [wrap_view(self.allocator.allocate(carry.shape)) for carry in carries]
            statements = list(map(make_write, updated, body.updates, strict=True))
            for k, view in stacks.items():
                statements.append(make_write(wrap_view(view[t]), body.stacked[k - carry_count]))
            self._emit_nested(statements, bindings, body.length)
            carry_writes = list(map(make_write, map(wrap_view, carries), updated, strict=True))
            self._emit_nested(carry_writes, trip_count=body.length)
        for user in self.users[node]:
            self.views[user] = stacks[user.attr] if user.attr >= carry_count else carries[user.attr]


def _build_scatter_target(buffer: Node, index: Node) -> Node:
    """Return the rows of `buffer` at `index`. The node is not interned, so it is never shared or materialised."""
    return Node(TAKE, (buffer, index), index.shape + buffer.shape[1:], 0)
