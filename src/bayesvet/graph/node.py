"""The node type of the expression graph, with graph traversal and rewriting.

Nodes are immutable and interned (hash-consed), so `is` tests structural equality. `==` builds a comparison node, as in
NumPy, so `node in list` is invalid. Operations on constants are folded on construction.
"""

import math
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from bayesvet.errors import DataError, LimitError
from bayesvet.graph.frontend.operands import validate_operands
from bayesvet.graph.frontend.operators import NodeProxy, Operators
from bayesvet.graph.traits import UNIT_COST, Cost, Trait
from bayesvet.results.escaping import escape_control_characters
from bayesvet.runtime.forks import hold_across_forks

type Shape = tuple[int, ...]
OPERATIONS: dict[str, Op] = {}
MAX_ELEMENTS = 500_000_000
_MAX_INTERNED_SIZE = 64  # constants up to this size are compared by content, larger ones by identity


@dataclass(frozen=True, eq=False)
class Op:
    """A primitive operation.

    - `build(node, args)` applies the operation to new arguments, with simplification.
    - `evaluate(node, *values)` is the NumPy implementation. Every value has a trailing batch axis.
    - `pull_back(node, cotangent)` returns the vector-Jacobian product for each argument (None for zero).
    - `partials(node, *args)` replaces `pull_back` for elementwise operations.
    """

    name: str
    build: Callable[..., Node] | None = field(default=None, repr=False)
    evaluate: Callable[..., Any] | None = field(default=None, repr=False)
    pull_back: Callable[..., Sequence[Node | None]] | None = field(default=None, repr=False)
    partials: Callable[..., Sequence[Any]] | None = field(default=None, repr=False)
    traits: Trait = Trait.NONE
    cost: Cost = UNIT_COST

    @property
    def is_elementwise(self) -> bool:
        return self.partials is not None

    def __post_init__(self) -> None:
        OPERATIONS[self.name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_operation, (self.name,)


def _get_operation(name: str) -> Op:
    import bayesvet.graph.frontend.numpy_api  # noqa: F401  (defines every operation)

    return OPERATIONS[name]


class Node(Operators):
    """An array-valued expression: `op` applied to `args`, with the static attributes `attr`."""

    __slots__ = ("__weakref__", "args", "attr", "is_constant", "op", "shape")
    op: Op
    args: tuple[Node, ...]
    shape: Shape
    attr: Any
    is_constant: bool

    def __init__(self, op: Op, args: tuple[Node, ...], shape: Shape, attr: Any = None) -> None:
        self.op, self.args, self.shape, self.attr = op, args, shape, attr
        self.is_constant = all(arg.is_constant for arg in args) if args else op is CONSTANT or op is INDEX

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def value(self) -> np.ndarray:
        """The array of a constant node."""
        if not self.is_constant:
            raise self.make_tracer_error("converted to an array")
        return np.asarray(self.attr) if not self.args else np.broadcast_to(self.args[0].attr, self.shape)

    def with_args(self, args: Sequence[Node]) -> Node:
        if all(new is old for new, old in zip(args, self.args, strict=True)):
            return self
        assert self.op.build is not None
        return self.op.build(self, args)

    def __repr__(self) -> str:
        return escape_control_characters(format_node(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_node, (self.op, self.args, self.shape, self.attr)


INPUT = Op("input")
CONSTANT = Op("constant", evaluate=lambda node: node.attr[..., None])
INDEX = Op("index", evaluate=lambda node: np.asarray(node.attr, dtype=np.intp))

# Not a WeakValueDictionary: its callback is Python code, and a Ctrl-C that arrives in a callback is lost.
_intern_table: dict[Hashable, weakref.ref[Node]] = {}
_intern_lock = threading.Lock()
hold_across_forks(_intern_lock)


@dataclass
class _NodeBudget:
    remaining_count: int
    error: Exception


_budget: ContextVar[_NodeBudget | None] = ContextVar("bayesvet node budget", default=None)


@contextmanager
def limit_node_count(max_count: int, error: Exception) -> Iterator[None]:
    """Raise `error` when the block creates more than `max_count` non-constant operations."""
    token = _budget.set(_NodeBudget(max_count, error))
    try:
        yield
    finally:
        _budget.reset(token)


def intern_node(key: Hashable, op: Op, args: tuple[Node, ...], shape: Shape, attr: Any) -> Node:
    with _intern_lock:
        reference = _intern_table.get(key)
        node = None if reference is None else reference()
        if node is None:
            node = Node(op, args, shape, attr)
            _intern_table[key] = weakref.ref(node, partial(_intern_table.pop, key))
        return node


def make_node(op: Op, args: Sequence[Node], shape: Shape, attr: Any = None, fold: bool = True) -> Node:
    """Return the node `op(*args)`, folded to a constant if `fold` is set and all `args` are constant."""
    if math.prod(shape) > MAX_ELEMENTS:
        raise LimitError(
            f"An array of shape {shape} has more than {MAX_ELEMENTS:,} elements; look for a broadcast of a "
            "column against a row."
        )
    if fold and all(arg.is_constant for arg in args):
        assert op.evaluate is not None
        values = [np.asarray(arg.attr, np.intp) if arg.op is INDEX else arg.value[..., None] for arg in args]
        with np.errstate(all="ignore"):
            result = op.evaluate(Node(op, tuple(args), shape, attr), *values)
        return constant(np.asarray(result, dtype=np.float64)[..., 0])
    if (budget := _budget.get()) is not None:
        budget.remaining_count -= 1
        if budget.remaining_count < 0:
            raise budget.error
    return intern_node((op, shape, attr, *map(id, args)), op, tuple(args), shape, attr)


def variable(name: str, shape: Shape = ()) -> Node:
    """Create an input node. Inputs are compared by identity; `name` appears only in messages."""
    return Node(INPUT, (), tuple(shape), name)


def constant(array: np.ndarray) -> Node:
    """Wrap the float64 `array` without copying it. The caller must not mutate it afterwards."""
    if array.size > _MAX_INTERNED_SIZE:
        return Node(CONSTANT, (), array.shape, array)
    return intern_node((array.shape, array.tobytes()), CONSTANT, (), array.shape, array)


def index_node(indices: int | range | np.ndarray) -> Node:
    """Wrap `indices` along one axis, which the caller has bounds-checked."""
    if isinstance(indices, np.ndarray):
        return Node(INDEX, (), indices.shape, indices)
    shape = (len(indices),) if isinstance(indices, range) else ()
    return intern_node((INDEX, indices), INDEX, (), shape, indices)


def _unpickle_node(op: Op, args: tuple[Node, ...], shape: Shape, attr: Any) -> Node:
    """Re-intern an unpickled node, so that `is` remains structural equality."""
    if op is INPUT:
        return variable(attr, shape)
    if op is CONSTANT:
        return constant(attr)
    if op is INDEX:
        return index_node(attr)
    return intern_node((op, shape, attr, *map(id, args)), op, args, shape, attr)


def as_node(value: Any) -> Node:
    """Convert a scalar, an array or a nested list that may contain nodes. Arrays are copied."""
    if type(value) is Node:
        return value
    if isinstance(value, float | int):
        return constant(np.array(value, dtype=np.float64))
    if isinstance(value, NodeProxy):
        return value.as_node()
    if type(value) is not np.ndarray and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        if contains_nodes(np.asarray(value)):  # `masked * node` bypasses the node's operators
            validate_operands([value])
        value = np.ma.filled(value.astype(float), np.nan)
    elif not isinstance(value, list | tuple):
        value = np.asarray(value)
    if contains_nodes(value):
        from bayesvet.graph.ops.structure import stack

        return as_node(value[()]) if getattr(value, "ndim", 1) == 0 else stack(list(value))
    try:
        if np.ndim(value) == 0 and np.asarray(value).item() is None:
            raise ValueError("found None")
        if np.asarray(value).dtype.kind in "cmMUS":
            raise ValueError(f"found {np.asarray(value).flat[0]!r}")
        return constant(np.array(value, dtype=np.float64, order="C"))
    except (TypeError, ValueError) as error:
        raise DataError(f"Expected real numbers in a regular array ({error}); code it as numbers.") from None


def contains_nodes(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == object and any(isinstance(item, Node) for item in value.flat)
    if isinstance(value, list | tuple):
        return any(not isinstance(item, float | int) and contains_nodes(item) for item in value)
    return isinstance(value, Node) or (isinstance(value, NodeProxy) and not value.as_node().is_constant)


def get_scalar_value(node: Node) -> float | None:
    """Return the value of a scalar constant, or None for any other node."""
    return float(node.attr) if node.op is CONSTANT and not node.shape else None


def sort_nodes(outputs: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Return `outputs` and their ancestors in topological order, without entering the nodes in `known`."""
    order: list[Node] = []
    visited: set[Node] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            order.append(node)
        elif node not in visited and node not in known:
            visited.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return order


class _NodeList(list[Node]):
    """A list whose membership test uses identity rather than `==`."""

    def __contains__(self, node: object) -> bool:
        return any(node is item for item in self)


def find_inputs(outputs: Iterable[Node]) -> list[Node]:
    return _NodeList(node for node in sort_nodes(outputs) if node.op is INPUT)


def find_dependents(order: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """Return `sources` and their descendants among the topologically sorted nodes `order`."""
    descendants = set(sources)
    for node in order:
        if any(arg in descendants for arg in node.args):
            descendants.add(node)
    return descendants


def rewrite_graph(
    outputs: Sequence[Node],
    rule: Callable[[Node], Node] = lambda node: node,
    replacements: Mapping[Node, Node] | None = None,
) -> list[Node]:
    """Rebuild `outputs` bottom-up, substituting `replacements` and applying `rule` to every other node."""
    rebuilt = dict(replacements or {})
    for node in sort_nodes(outputs, rebuilt):
        rebuilt[node] = rule(node.with_args([rebuilt[arg] for arg in node.args]))
    return [rebuilt[node] for node in outputs]


def substitute(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    return rewrite_graph(outputs, replacements=replacements)


_INFIX_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}


def format_node(node: Node, depth: int = 3) -> str:
    """Format `node` for messages and printed models, down to `depth` levels."""
    if node.op is INPUT:
        return str(node.attr)
    if node.is_constant:
        if node.size > 6:
            return f"data{list(node.shape)}"
        text = np.array2string(node.value, formatter={"all": "{:.4g}".format}, separator=", ")
        return text.replace("\n", "")
    if node.op.name in ("broadcast", "reshape"):
        return format_node(node.args[0], depth)
    if depth == 0:
        return "..."
    operands = [format_node(arg, depth - 1) for arg in node.args[:3]]
    if node.op.name == "take":
        return f"{operands[0]}[{operands[1]}]"
    if node.op.name in _INFIX_SYMBOLS:
        text = f" {_INFIX_SYMBOLS[node.op.name]} ".join(operands)
        return text if depth == 3 else f"({text})"
    return f"{node.op.name}({', '.join(operands)})"
