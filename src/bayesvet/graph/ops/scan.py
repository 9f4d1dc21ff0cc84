"""The scan primitive for recurrences. Its gradient is a scan in the reverse direction."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesvet.errors import ModelError
from bayesvet.graph import node as graph
from bayesvet.graph.differentiate import pull_back
from bayesvet.graph.evaluate import evaluate_lanes
from bayesvet.graph.frontend.operators import mark_new_array
from bayesvet.graph.node import Node, Op, as_node, constant, make_node, substitute, variable
from bayesvet.graph.ops.dynamic_indexing import Bindings, enter_scan_step
from bayesvet.graph.ops.elementwise import add, broadcast, broadcast_shapes


@dataclass(frozen=True, eq=False)
class ScanBody:
    """The body of a scan: `updates` and `outputs` as graphs over `carries`, `items` and `captured`.

    The scan node's arguments are the initial carries, the sequences and the captured values. Its results, read
    by `RESULT` nodes, are the final carries, then the carries entering each step, then the stacked outputs.
    """

    length: int
    backward: bool
    carries: tuple[Node, ...]
    items: tuple[Node, ...]
    captured: tuple[Node, ...]
    updates: tuple[Node, ...]
    outputs: tuple[Node, ...]

    def split_arguments(self, args: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        first, second = len(self.carries), len(self.carries) + len(self.items)
        return args[:first], args[first:second], args[second:]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.carries + self.items + self.captured

    @property
    def stacked(self) -> tuple[Node, ...]:
        return self.carries + self.outputs


def _evaluate_scan(node: Node, *values: np.ndarray) -> list[np.ndarray]:
    body: ScanBody = node.attr
    carries, sequences, captured = body.split_arguments(values)
    batch_size = max(value.shape[-1] for value in values)
    stacks = [np.empty((body.length, *value.shape, batch_size)) for value in body.stacked]
    for t in reversed(range(body.length)) if body.backward else range(body.length):
        operands = [*carries, *(sequence[t] for sequence in sequences), *captured]
        inputs = dict(zip(body.inputs, operands, strict=True))
        results = evaluate_lanes(body.updates + body.stacked, inputs)
        carries = results[: len(carries)]
        for stack, result in zip(stacks, results[len(carries) :], strict=True):
            stack[t] = result
    return [*carries, *stacks]


def _pull_back_scan(node: Node, cotangents: dict[int, Node], active: list[bool]) -> list[Node | None]:
    """Back-propagate through time. Gradients of captured values accumulate in additional carries."""
    body: ScanBody = node.attr
    carry_count = len(body.carries)
    _, sequences, captured = body.split_arguments(node.args)
    _, item_active, captured_active = body.split_arguments(active)
    items = [item for item, is_active in zip(body.items, item_active, strict=True) if is_active]
    active_captured = [
        value for value, is_active in zip(body.captured, captured_active, strict=True) if is_active
    ]

    seeded = sorted(index for index in cotangents if index >= carry_count)
    seeds = [variable("seed", body.stacked[index - carry_count].shape) for index in seeded]
    adjoints = [variable("adjoint", carry.shape) for carry in body.carries]
    sums = [variable("sum", value.shape) for value in active_captured]
    gradients = pull_back(
        [*body.updates, *(body.stacked[index - carry_count] for index in seeded)],
        [*adjoints, *seeds],
        [*body.carries, *active_captured, *items],
    )
    updates = [*gradients[:carry_count], *map(add, sums, gradients[carry_count:], strict=False)]
    saved_carries = _get_results(node)[carry_count : 2 * carry_count]
    initial = {node: cotangents.get(k, broadcast(0.0, node.shape)) for k, node in enumerate(adjoints)}
    initial |= {accumulator: broadcast(0.0, accumulator.shape) for accumulator in sums}
    inputs = dict(zip(body.carries + body.items, [*saved_carries, *sequences], strict=True))
    inputs |= {seed: cotangents[index] for seed, index in zip(seeds, seeded, strict=True)}
    outputs = substitute(updates + gradients[len(updates) :], dict(zip(body.captured, captured, strict=True)))
    finals, stacks = build_scan(body.length, initial, inputs, outputs, backward=not body.backward)
    remaining = iter([*stacks, *finals[carry_count:]])
    return [
        *finals[:carry_count],
        *(next(remaining) if is_used else None for is_used in active[carry_count:]),
    ]


def _get_result(scan_node: Node, index: int, shape: tuple[int, ...]) -> Node:
    if scan_node.is_constant:
        return constant(evaluate_lanes([scan_node], {})[0][index][..., 0])
    return make_node(RESULT, [scan_node], shape, index)


SCAN: Op = Op(
    "scan",
    build=lambda node, args: make_node(SCAN, args, (), node.attr, fold=False),
    evaluate=_evaluate_scan,
    pull_back=_pull_back_scan,
)
RESULT = Op(
    "result",
    build=lambda node, args: _get_result(args[0], node.attr, node.shape),
    evaluate=lambda node, results: results[node.attr],
    pull_back=lambda node, cotangent: [(node.attr, cotangent)],  # type: ignore[list-item]
)


def _get_results(scan_node: Node) -> list[Node]:
    body: ScanBody = scan_node.attr
    shapes = [carry.shape for carry in body.carries] + [(body.length, *value.shape) for value in body.stacked]
    if scan_node.is_constant:
        return [constant(value[..., 0]) for value in evaluate_lanes([scan_node], {})[0]]
    return [_get_result(scan_node, index, shape) for index, shape in enumerate(shapes)]


def build_scan(
    length: int, carries: Bindings, items: Bindings, body: Sequence[Node], backward: bool = False
) -> tuple[list[Node], list[Node]]:
    """Return the final carries and the stacked outputs of a recurrence, with loop invariants hoisted.

    `carries` and `items` map the inputs of `body` to initial values and to sequences. `body` holds the updated carries,
    then the outputs.
    """
    order = graph.sort_nodes(body)
    varying = graph.find_dependents(order, [*carries, *items])
    referenced = [*body, *(arg for node in order if node in varying for arg in node.args)]
    invariant_nodes = (node for node in referenced if node not in varying and not node.is_constant)
    invariants = {node: variable(repr(node), node.shape) for node in invariant_nodes}
    body, carry_count = tuple(substitute(body, invariants)), len(carries)
    inputs = tuple(carries), tuple(items), tuple(invariants.values())
    scan_body = ScanBody(length, backward, *inputs, updates=body[:carry_count], outputs=body[carry_count:])
    args = [*carries.values(), *items.values(), *invariants]
    results = _get_results(make_node(SCAN, args, (), scan_body, fold=False))
    return results[:carry_count], results[2 * carry_count :]


def _flatten_tree(tree: Any) -> list[Node]:
    if isinstance(tree, dict):
        return _flatten_tree(tuple(tree[key] for key in sorted(tree)))
    if isinstance(tree, tuple):
        return [leaf for branch in tree for leaf in _flatten_tree(branch)]
    return [] if tree is None else [as_node(tree)]


def _unflatten_tree(tree: Any, leaves: Iterator[Node]) -> Any:
    if isinstance(tree, dict):
        return {key: _unflatten_tree(tree[key], leaves) for key in sorted(tree)}
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)(_unflatten_tree(branch, leaves) for branch in tree)
    return None if tree is None else mark_new_array(next(leaves))


def scan(step: Callable[[Any, Any], tuple[Any, Any]], initial: Any, xs: Any) -> Any:
    """Run the recurrence `carry, output = step(carry, x)` for each `x` along the first axis of `xs`.

    Args:
        step: the step function. It is traced once, so compile time does not depend on the number of steps.
        initial: the first carry: an array, or a tuple or dict of arrays.
        xs: an array, or a tuple or dict of arrays of equal length.

    Returns:
        The outputs, stacked along a new first axis, in the structure of one output.
    """
    initials, sequences = _flatten_tree(initial), _flatten_tree(xs)
    lengths = {sequence.shape[:1] for sequence in sequences}
    if len(lengths) != 1 or () in lengths:
        shapes = [sequence.shape for sequence in sequences]
        raise ModelError(f"bv.scan got `xs` of shapes {shapes}; give arrays of one length, one row per step.")

    for _ in range(len(initials) + 1):  # a scalar carry may broadcast to the shape of its update
        carries = {variable("carry", value.shape): value for value in initials}
        items = {variable("x", sequence.shape[1:]): sequence for sequence in sequences}
        with enter_scan_step(carries, items):
            returned = step(_unflatten_tree(initial, iter(carries)), _unflatten_tree(xs, iter(items)))
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        if not is_pair or len(_flatten_tree(returned[0])) != len(initials):
            raise ModelError(
                "The `step` of bv.scan must return (carry, output), with a carry like `initial`."
            )

        pairs = list(zip(initials, _flatten_tree(returned[0]), strict=True))
        initials = [broadcast(value, broadcast_shapes(value.shape, update.shape)) for value, update in pairs]
        if all(value.shape == carry.shape for value, carry in zip(initials, carries, strict=True)):
            updates = [broadcast(update, value.shape) for value, update in pairs]
            _, stacks = build_scan(len(sequences[0]), carries, items, updates + _flatten_tree(returned[1]))
            return _unflatten_tree(returned[1], iter(stacks))
    raise ModelError("The carry of bv.scan changes shape at every step; it must keep the shape of `initial`.")
