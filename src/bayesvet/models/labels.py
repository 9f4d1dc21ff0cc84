"""Detects pandas and xarray operands that are combined by position where their library would align them by label.

A node has no labels, so `a * slope + b` adds the Series `b` by position. The labels that each node would have had in
pandas are therefore tracked while a model function runs.
"""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bayesvet.distributions.base import Distribution
from bayesvet.errors import DataError
from bayesvet.graph.frontend.operators import MutationTracker
from bayesvet.graph.node import Node

if TYPE_CHECKING:
    import pandas as pd

_MAX_XARRAY_CALL_DEPTH = 8
_SHAPE_PRESERVING_FUNCTIONS = ("where", "clip", "copy", "astype", "cumsum", "cumprod")


class LabelMismatchError(DataError):
    """Elements with different labels would be combined."""


class _Axis(NamedTuple):
    """The `labels` along one axis of the operand `source`, and its `dim` if that is an xarray object."""

    source: str
    labels: pd.Index | None
    dim: Hashable = None


type _Axes = tuple[_Axis | None, ...]  # the trailing axes of an array; None for one without labels


class LabelTracker(MutationTracker):
    """Tracks the labels in one trace. The `arguments` of the model function give the operands their names."""

    def __init__(self, arguments: Mapping[str, object]) -> None:
        super().__init__()
        self._names = {id(value): name for name, value in arguments.items()}
        self._axes: dict[Node, _Axes] = {}

    def call_function(self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if not isinstance(result, Node) or not result.shape:
            return result
        operands = list(map(self._get_axes, args))
        if any(operands) and "xarray" in sys.modules:
            _merge_axes(*map(self._get_axes, _find_xarray_operands()))
        axes = _infer_result_axes(name, operands, args, kwargs) if any(operands) else ()
        if axes and not any(result is arg for arg in args):
            self._axes[result] = axes
        elif not any(operands):  # Equal expressions share a node, so labels may remain from another one.
            self._axes.pop(result, None)
        return result

    def record_argument(self, node: Node, value: object) -> None:
        self._axes[node] = self._get_axes(value)

    def validate_distribution(self, distribution: Distribution, value: object = None) -> None:
        """Raise `LabelMismatchError` unless the labels of the arguments of `distribution` and of `value` match."""
        merged, ndim = self._get_axes(value), len(distribution.shape)
        event_ndims = {
            getattr(distribution, name): spec.ndim for name, spec in distribution.arguments.items()
        }
        for node in distribution.get_argument_nodes():
            # Axes of an argument that a value lacks are dropped, as for cutpoints, and the converse are padded.
            extra_ndim = max(node.ndim - ndim, 0)
            if node in event_ndims:
                extra_ndim = event_ndims[node] - len(distribution.event_shape)
            axes = self._get_axes(node)
            merged = _merge_axes(
                merged, axes[:-extra_ndim] if extra_ndim > 0 else axes + (None,) * -extra_ndim
            )

    def _get_axes(self, value: object) -> _Axes:
        if isinstance(value, Node):
            return self._axes.get(value, ())
        pandas, xarray = sys.modules.get("pandas"), sys.modules.get("xarray")
        if pandas and isinstance(value, pandas.DataFrame):
            source = self._describe_operand(
                value, f"DataFrame({', '.join(map(str, value.columns[:3]))}, ...)"
            )
            return tuple(_Axis(source, labels) for labels in value.axes)
        if pandas and isinstance(value, pandas.Series):
            return (_Axis(self._describe_operand(value, value.name), value.index),)
        if xarray and isinstance(value, xarray.DataArray):
            source = self._describe_operand(value, value.name)
            return tuple(_Axis(source, value.indexes.get(dim), dim) for dim in value.dims)
        return ()

    def _describe_operand(self, value: Any, name: Hashable) -> str:
        name = self._names.get(id(value), name)
        return f"an unnamed array of shape {value.shape}" if name is None else f"`{name}`"


def _find_xarray_operands() -> tuple[object, object]:
    """Return the operands of a calling `DataArray + node`, of which xarray passes on only the unlabelled values."""
    for frame, _ in islice(traceback.walk_stack(sys._getframe()), _MAX_XARRAY_CALL_DEPTH):
        if frame.f_code.co_qualname == "DataArray._binary_op":
            return frame.f_locals.get("self"), frame.f_locals.get("other")
    return None, None


def _infer_result_axes(name: str, operands: list[_Axes], args: Sequence[Any], kwargs: Any) -> _Axes:
    """Return the axes of the result of the NumPy function `name`. It has none if the function may reorder elements."""
    if name in ("matmul", "dot") and len(args) == 2 and all(1 <= np.ndim(arg) <= 2 for arg in args):
        left, right = (_pad_axes(axes, np.ndim(arg)) for axes, arg in zip(operands, args, strict=True))
        _merge_axes(left[-1:], right[:1])
        return left[:-1] + right[1:]
    if name == "getitem":  # `effects[codes]` has the labels of `codes`
        is_mask = bool(operands[1]) and np.asarray(args[1]).dtype == bool
        return () if is_mask or not operands[1] else operands[1] + (None,) * (np.ndim(args[0]) - 1)
    if name in ("sum", "mean") and isinstance(axis := kwargs.get("axis", [*args, None][1]), int):
        axes = list(_pad_axes(operands[0], np.ndim(args[0])))
        del axes[axis]
        return () if kwargs.get("keepdims") else tuple(axes)
    functions = (getattr(sys.modules.get(module), name, None) for module in ("numpy", "scipy.special"))
    is_elementwise = any(isinstance(function, np.ufunc) and not function.signature for function in functions)
    merged: _Axes = ()
    if is_elementwise or name in _SHAPE_PRESERVING_FUNCTIONS:
        for operand in operands:
            merged = _merge_axes(merged, operand)
    return merged


def _pad_axes(axes: _Axes, ndim: int) -> _Axes:
    return (None,) * (ndim - len(axes)) + axes


def _merge_axes(first: _Axes, second: _Axes) -> _Axes:
    """Return the axes that result from broadcasting. Raise `LabelMismatchError` if two of them conflict."""
    ndim = max(len(first), len(second))
    pairs = list(zip(_pad_axes(first, ndim), _pad_axes(second, ndim), strict=True))
    for left, right in pairs:
        if left and right:
            _validate_alignment(left, right)
    return tuple(left or right for left, right in pairs)


def _validate_alignment(left: _Axis, right: _Axis) -> None:
    if None not in (left.dim, right.dim) and left.dim != right.dim:
        raise LabelMismatchError(
            f"The dimension {left.dim!r} of {left.source} would be paired with {right.dim!r} of {right.source}, "
            "since an expression in parameters broadcasts by position. Give both the same dimensions first, with "
            "xarray.broadcast; or call .to_numpy() on them to pair by position."
        )
    if left.labels is None or right.labels is None or _can_pair_by_position(left.labels, right.labels):
        return
    index = int(np.argmax(left.labels.to_numpy(object) != right.labels.to_numpy(object)))
    raise LabelMismatchError(
        f"The labels of {left.source} and {right.source} are not aligned: position {index} has "
        f"{left.labels.tolist()[index]!r} and {right.labels.tolist()[index]!r}. An expression in parameters pairs "
        "elements by position. Align them first, as in `b = b.reindex_like(a)`; or call .to_numpy() on them to pair "
        "by position."
    )


def _can_pair_by_position(left: pd.Index, right: pd.Index) -> bool:
    """Return whether the labels are equal, unrelated, or shifted by a constant lag, as in `y[1:]` and `y[:-1]`."""
    if len(left) != len(right) or left.equals(right):
        return True
    if not (left.is_unique and right.is_unique):
        return Counter(left) != Counter(right)
    indices = right.to_flat_index().get_indexer(left.to_flat_index())
    lags = np.unique((indices - np.arange(len(left)))[indices >= 0])
    return len(lags) == 0 or (len(lags) == 1 and (lags[0] != 0 or indices.min() >= 0))
