"""An array that supports item assignment, for model code such as `mu[t] = a + b * mu[t - 1]`.

Nodes are immutable. The array stores an ndarray of integer codes, each identifying one element of an assigned node, so
NumPy supplies the semantics of views, masks and broadcasting.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayesvet.errors import ModelError
from bayesvet.graph.frontend.operands import validate_operands
from bayesvet.graph.frontend.operators import NodeProxy
from bayesvet.graph.node import Node, as_node, index_node
from bayesvet.graph.ops.elementwise import broadcast
from bayesvet.graph.ops.structure import compress_indices, gather, reshape, scatter


@dataclass
class _ElementStore:
    """The assigned nodes, flattened, and the code of the first element of each."""

    nodes: list[Node] = field(default_factory=list)
    offsets: list[int] = field(default_factory=lambda: [0])

    def add(self, value: Any) -> np.ndarray:
        node = as_node(value)
        self.nodes.append(reshape(node, node.size) if node.shape else node)
        self.offsets.append(self.offsets[-1] + node.size)
        return np.arange(self.offsets[-2], self.offsets[-1]).reshape(node.shape)

    def gather(self, codes: np.ndarray) -> Node:
        if not codes.size:
            return as_node(np.empty(codes.shape))
        flat, scatter_args = codes.ravel(), []
        node_indices = np.searchsorted(self.offsets, flat, side="right") - 1
        order = np.argsort(node_indices, kind="stable")
        for indices in np.split(order, np.flatnonzero(np.diff(node_indices[order])) + 1):
            node_index = node_indices[indices[0]]
            node = self.nodes[node_index]
            if node.shape:
                node = gather(node, index_node(compress_indices(flat[indices] - self.offsets[node_index])))
            if len(indices) == flat.size:
                return reshape(node, codes.shape) if node.size == flat.size else broadcast(node, codes.shape)
            index = index_node(int(indices[0]) if len(indices) == 1 else indices)
            scatter_args += [broadcast(node, index.shape), index]
        return reshape(scatter(scatter_args, flat.shape), codes.shape)


def _unwrap(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_unwrap, value))
    return value.get_value() if isinstance(value, MutableTracedArray) else value


class MutableTracedArray(NodeProxy, np.lib.mixins.NDArrayOperatorsMixin):
    """A mutable copy of `value` to which nodes can be assigned. Other operations use its current value."""

    __pandas_priority__ = 5000

    def __init__(self, value: Any) -> None:
        validate_operands([value])
        self._store = _ElementStore()
        self._codes = self._store.add(value)

    def _make_view(self, codes: np.ndarray) -> MutableTracedArray:
        view = object.__new__(MutableTracedArray)
        view._store, view._codes = self._store, codes
        return view

    def as_node(self) -> Node:
        return self._store.gather(self._codes)

    def get_value(self) -> Any:
        """Return the contents: an ndarray until a non-constant node is assigned, and then a node."""
        node = self.as_node()
        return np.array(node.value)[()] if node.is_constant else node

    def __getitem__(self, key: Any) -> Any:
        if any(isinstance(item, Node) for item in (key if isinstance(key, tuple) else (key,))):
            return self.as_node()[key]
        view = self._make_view(np.asarray(self._codes[key]))
        return view if view.shape else view.get_value()

    def __setitem__(self, key: Any, value: Any) -> None:
        if any(isinstance(item, Node) for item in (key if isinstance(key, tuple) else (key,))):
            raise ModelError(
                "The index of an assignment cannot depend on parameters or on the step of a bv.scan; "
                "write np.where(np.arange(n) == index, new, old)."
            )
        self._codes[key] = self._store.add(value)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._codes.shape

    @property
    def size(self) -> int:
        return self._codes.size

    @property
    def T(self) -> MutableTracedArray:
        return self._make_view(self._codes.T)

    def reshape(self, *shape: Any) -> MutableTracedArray:
        return self._make_view(self._codes.reshape(*shape))

    def ravel(self) -> MutableTracedArray:
        return self.reshape(-1)

    def copy(self) -> MutableTracedArray:
        return self._make_view(self._codes.copy())

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1) -> None:
        self[...] = np.sort(self.get_value(), axis)

    def __len__(self) -> int:
        return len(self._codes)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("put", "partition", "flat"):  # these would mutate a copy
            raise AttributeError(f"an array that may hold parameters has no `{name}`")
        return getattr(self.get_value(), name)

    def __bool__(self) -> bool:
        return bool(self.get_value())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        array = np.asarray(self.get_value(), dtype=dtype)
        array.flags.writeable = bool(copy)  # a write to it would be lost
        return array

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *args: Any, out: Any = None, **kwargs: Any
    ) -> Any:
        if method == "at":
            return self._add_at(ufunc, *args)
        validate_operands(args, allow_masked=True)
        result = getattr(ufunc, method)(*_unwrap(args), **kwargs)
        if out is None:
            return result
        if not isinstance(out[0], MutableTracedArray) and isinstance(result, Node):
            return result.store_output(out[0], args[0])
        out[0][...] = result
        return out[0]

    def _add_at(self, ufunc: np.ufunc, target: Any, key: Any, values: Any) -> None:
        if ufunc is not np.add or target is not self:
            raise ModelError(f"np.{ufunc.__name__}.at cannot be applied to a parameter; np.add.at can.")
        indices = np.arange(self.size).reshape(self.shape)[key]
        index = index_node(np.asarray(indices))
        increments = scatter([broadcast(values, indices.shape), index], (self.size,))
        self[...] = self.as_node() + reshape(increments, self.shape)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.fill_diagonal:
            return np.fill_diagonal(self._codes, self._store.add(args[1]))
        if function in (np.put, np.place, np.putmask, np.copyto, np.put_along_axis) or "out" in kwargs:
            raise ModelError(f"np.{function.__name__} cannot write parameters; use a[key] = value.")
        return function(*_unwrap(args), **{name: _unwrap(value) for name, value in kwargs.items()})

    def __repr__(self) -> str:
        return repr(self.get_value())
