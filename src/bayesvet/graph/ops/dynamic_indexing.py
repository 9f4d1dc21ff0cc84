"""Dynamic indexing inside a scan, as in `effect[season]` where `season` is an item of `xs`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.node import Node, as_node, find_inputs, variable
from bayesvet.graph.ops import elementwise as e, structure as s

type Bindings = dict[Node, Node]  # each input of a scan body, and its initial value or sequence
_active_steps: ContextVar[tuple[tuple[Bindings, Bindings], ...]] = ContextVar("scan steps", default=())


@contextmanager
def enter_scan_step(carries: Bindings, items: Bindings) -> Iterator[None]:
    """Mark the tracing of a step function, during which dynamic indexing may add to `items`."""
    token = _active_steps.set((*_active_steps.get(), (carries, items)))
    try:
        yield
    finally:
        _active_steps.reset(token)


def take_dynamic(x: Node, index: Node, axis: int) -> Node:
    """Gather from `x` before the scan if it is loop-invariant, and otherwise by a one-hot selection in each step."""
    steps, index_inputs = _active_steps.get(), find_inputs([index])
    for depth, (_, items) in enumerate(steps):
        if index.shape or not all(node in items and items[node].is_constant for node in index_inputs):
            continue
        data = {node: items[node].value for node in index_inputs}
        (values,) = evaluate_batch([index], data, len(items[index_inputs[0]]))
        indices = s.validate_indices(values, x.shape[axis], x)
        rows = s.moveaxis(x, axis, 0)
        if any(node in bindings for node in find_inputs([x]) for step in steps[depth:] for bindings in step):
            one_hot = e.equal(np.arange(len(rows)), _add_item(items, as_node(indices)))
            return s.reduce_sum(e.where(s.reshape(one_hot, (-1,) + (1,) * (x.ndim - 1)), rows, 0), axis=0)
        return _add_item(items, s.take(rows, indices, 0))
    raise index.make_tracer_error("used as an index; an index is data, or in bv.scan an integer item of `xs`")


def _add_item(items: Bindings, sequence: Node) -> Node:
    item = variable("x", sequence.shape[1:])
    items[item] = sequence
    return item
