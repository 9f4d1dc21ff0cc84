"""Alias analysis: detects programs in which `a += b` differs between ndarrays and nodes.

NumPy mutates the array, and with it all aliases and views; a node is immutable. The two agree unless an alias is read
afterwards. Interning makes aliases indistinguishable from equal expressions, so a function that uses `+=` on an array
is traced a second time, with a distinct object for every array result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bayesvet.errors import ModelError
from bayesvet.graph.frontend.operators import MutationTracker, NodeProxy, active_tracker, get_base_array
from bayesvet.graph.node import Node
from bayesvet.graph.ops.structure import RESHAPE

_VIEWS = "reshape ravel transpose swapaxes moveaxis squeeze expand_dims flip fliplr flipud diagonal"
_VIEW_FUNCTIONS = {name: getattr(np, name) for name in _VIEWS.split()}
_VIEW_FUNCTIONS |= {"broadcast_to": np.broadcast_to, "getitem": np.ndarray.__getitem__}


class _VersionedArray(Node, NodeProxy):
    """A node with per-element write counts: `versions` is shared among views, and `snapshot` is as of this value."""

    __slots__ = ("snapshot", "versions")

    def __init__(self, node: Node, versions: np.ndarray, snapshot: np.ndarray) -> None:
        super().__init__(RESHAPE, (node,), node.shape)
        self.versions, self.snapshot = versions, snapshot

    def as_node(self) -> Node:
        if (self.versions != self.snapshot).any():
            raise ModelError(f"`{self!r}` is read after an in-place modification.")
        return self.args[0]


def _unwrap(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unwrap, value))
    return value.as_node() if isinstance(value, _VersionedArray) else value


class AliasTracker(MutationTracker):
    """Tracks one trace, and raises `ModelError` on a read of a value that NumPy would have mutated.

    `data` holds copies of the function's arguments. A mutated one is filled with NaN, which every statement rejects.
    """

    def __init__(self, data: Sequence[Any]) -> None:
        super().__init__()
        self._data = data

    def wrap_result(self, value: Any) -> Any:
        if type(value) is not Node or not value.shape or value.is_constant:
            return value
        return _VersionedArray(value, np.zeros(value.shape, np.int16), np.zeros(value.shape, np.int16))

    def call_function(self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        if not args:
            return self.wrap_result(function(**kwargs))
        source, other_args = args[0], _unwrap(args[1:])
        is_view = name in _VIEW_FUNCTIONS and isinstance(source, _VersionedArray)
        token = active_tracker.set(MutationTracker())
        try:
            result = function(source.args[0] if is_view else _unwrap(source), *other_args, **kwargs)
        finally:
            active_tracker.reset(token)
        if name == "split" and isinstance(source, _VersionedArray):
            splits = (np.split(array, *other_args, **kwargs) for array in (source.versions, source.snapshot))
            return list(map(_VersionedArray, result, *splits, strict=False))
        key = other_args[0] if name == "getitem" else ()
        if not is_view or any(isinstance(k, Node) for k in (key if isinstance(key, tuple) else [key])):
            return self.wrap_result(result)
        versions = _VIEW_FUNCTIONS[name](source.versions, *other_args, **kwargs)
        view = _VersionedArray(
            result, versions, _VIEW_FUNCTIONS[name](source.snapshot, *other_args, **kwargs)
        )
        return view if view.shape else view.as_node()

    def record_mutation(self, target: Any, new: Any) -> Any:
        if isinstance(target, _VersionedArray):
            target.versions = target.versions if target.versions.flags.writeable else target.versions.copy()
            target.versions += 1
            return _VersionedArray(_unwrap(new), target.versions, target.versions.copy())
        if isinstance(target, np.ndarray) and any(get_base_array(target) is array for array in self._data):
            target.fill(np.nan)
        return new
