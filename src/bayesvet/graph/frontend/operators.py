"""NumPy's operator and dispatch protocols for nodes. Every call is resolved in the table of NumPy functions."""

import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from bayesvet.errors import ModelError
from bayesvet.graph.frontend.operands import validate_operands

if TYPE_CHECKING:
    from bayesvet.graph.node import Node

_MAX_OBJECT_ARRAY_SIZE = 400
_LAPACK_CALLERS = ("scipy._lib._util", "scipy.linalg._misc")


def _is_called_by_scipy_linalg() -> bool:
    """Return whether a `scipy.linalg` function that deprecates object arrays is converting a node to an array."""
    callers = islice(traceback.walk_stack(sys._getframe(2)), 3)
    return any(frame.f_globals.get("__name__") in _LAPACK_CALLERS for frame, _ in callers)


def get_base_array(array: np.ndarray) -> np.ndarray:
    """Return the base array that owns the memory of `array`."""
    return get_base_array(array.base) if isinstance(array.base, np.ndarray) else array


class NodeProxy:
    """An array-like object whose current value is a node."""

    __slots__ = ()

    def as_node(self) -> Node:
        raise NotImplementedError


class MutationTracker:
    """Records augmented assignments (`a += b`) in one trace. For a node, they only rebind the name."""

    def __init__(self) -> None:
        self.has_mutation = False
        self.replaced: list[weakref.ref[np.ndarray]] = []  # ndarrays that must have no alias

    def wrap_result(self, value: Any) -> Any:
        """Hook for a value that the model function receives as a newly allocated array."""
        return value

    def call_function(self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def record_argument(self, node: Any, value: object) -> None:
        """Hook for a `value` that a distribution has converted to `node`."""

    def record_mutation(self, target: Any, new: Any) -> Any:
        self.has_mutation = True
        if isinstance(target, np.ndarray):
            self.replaced.append(weakref.ref(get_base_array(target)))
        return new


active_tracker: ContextVar[MutationTracker | None] = ContextVar("bayesvet in place", default=None)


def mark_new_array(value: Any) -> Any:
    """Register the result of a public function, which bypasses operator dispatch, as a new array."""
    tracker = active_tracker.get()
    return value if tracker is None else tracker.wrap_result(value)


@cache
def _get_implementation(name: str) -> Callable[..., Node]:
    from bayesvet.graph.frontend.numpy_api import FUNCTIONS

    if name not in FUNCTIONS:
        raise ModelError(
            f"`{name}` cannot be applied to a parameter. Write it with these: {', '.join(sorted(FUNCTIONS))}."
        )
    return FUNCTIONS[name]


def _dispatch(name: str, /, *args: Any, **kwargs: Any) -> Any:
    # np.where may discard the masked elements, as in imputation; any that it keeps are NaN.
    validate_operands([*args, *kwargs.values()], allow_masked=name in ("where", "select"))
    tracker, function = active_tracker.get(), _get_implementation(name)
    return tracker.call_function(name, function, args, kwargs) if tracker else function(*args, **kwargs)


def _record_mutation(target: Any, new: Any) -> Any:
    tracker = active_tracker.get()
    return new if tracker is None else tracker.record_mutation(target, new)


def _forward(name: str) -> Callable[..., Node]:
    return lambda *args, **kwargs: _dispatch(name, *args, **kwargs)


def _augment(name: str) -> Callable[..., Node]:
    def apply(self: Node, other: Any) -> Node:
        result = _dispatch(name, self, other)
        return _record_mutation(self, result) if self.shape and result.shape == self.shape else result

    return apply


def _reflect(name: str) -> Callable[..., Node]:
    return lambda self, other: _dispatch(name, other, self)


class Operators:
    __slots__ = ()
    __pandas_priority__ = 5000  # pandas defers `series * node` to `__rmul__`
    __hash__ = object.__hash__

    if TYPE_CHECKING:
        shape: Any
        is_constant: bool
        value: Any
        size: Any

    __add__, __radd__ = _forward("add"), _reflect("add")
    __sub__, __rsub__ = _forward("subtract"), _reflect("subtract")
    __mul__, __rmul__ = _forward("multiply"), _reflect("multiply")
    __truediv__, __rtruediv__ = _forward("divide"), _reflect("divide")
    __floordiv__, __rfloordiv__ = _forward("floor_divide"), _reflect("floor_divide")
    __mod__, __rmod__ = _forward("remainder"), _reflect("remainder")
    __pow__, __rpow__ = _forward("power"), _reflect("power")
    __matmul__, __rmatmul__ = _forward("matmul"), _reflect("matmul")
    __and__, __rand__ = _forward("logical_and"), _reflect("logical_and")
    __or__, __ror__ = _forward("logical_or"), _reflect("logical_or")
    __iadd__, __isub__, __imul__ = _augment("add"), _augment("subtract"), _augment("multiply")
    __itruediv__, __ifloordiv__ = _augment("divide"), _augment("floor_divide")
    __imod__, __ipow__, __imatmul__ = _augment("remainder"), _augment("power"), _augment("matmul")
    __iand__, __ior__ = _augment("logical_and"), _augment("logical_or")
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __eq__: Any = _forward("equal")
    __ne__: Any = _forward("not_equal")
    __neg__, __pos__ = _forward("negative"), _forward("positive")
    __abs__, __invert__ = _forward("absolute"), _forward("logical_not")
    __getitem__ = _forward("getitem")

    sum, mean, prod, cumsum = _forward("sum"), _forward("mean"), _forward("prod"), _forward("cumsum")
    max, min, var, std = _forward("max"), _forward("min"), _forward("var"), _forward("std")
    dot, clip, squeeze, repeat = _forward("dot"), _forward("clip"), _forward("squeeze"), _forward("repeat")
    ravel, flatten, copy = _forward("ravel"), _forward("flatten"), _forward("copy")
    astype, cumprod = _forward("astype"), _forward("cumprod")
    swapaxes, take = _forward("swapaxes"), _forward("take")
    diagonal, trace, any, all = _forward("diagonal"), _forward("trace"), _forward("any"), _forward("all")
    argmax, argmin, argsort = _forward("argmax"), _forward("argmin"), _forward("argsort")
    dtype = np.dtype(float)
    exp, log, sqrt = _forward("exp"), _forward("log"), _forward("sqrt")  # NumPy calls these on object arrays

    @property
    def T(self) -> Node:
        return _dispatch("transpose", self)

    def transpose(self, *axes: Any) -> Node:
        return _dispatch("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    def reshape(self, *shape: Any) -> Node:
        return _dispatch("reshape", self, shape[0] if len(shape) == 1 else shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self!r} is a scalar and has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Node]:
        return (self[i] for i in range(len(self)))

    def item(self) -> Node:
        return self.reshape(())

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *args: Any, out: Any = None, **kwargs: Any
    ) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        result = _dispatch(name, *args, **kwargs)
        return result if out is None else result.store_output(out[0], args[0])

    def store_output(self, out: Any, operand: Any) -> Any:
        """Handle a ufunc's `out=` argument, through which NumPy also implements `ndarray += node`."""
        if isinstance(out, NodeProxy):
            out[...] = self  # type: ignore[index]
            return out
        if out is not operand or not isinstance(out, np.ndarray):
            raise self.make_tracer_error("written to `out=`; assign the result to a name")
        return _record_mutation(out, self)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Node:
        return _dispatch(function.__name__, *args, **kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """Return a constant's value, or else an object array of scalar nodes, as `np.array([a, b])` needs."""
        if self.is_constant:
            return np.array(self.value, dtype=dtype)
        is_too_large = self.size > _MAX_OBJECT_ARRAY_SIZE
        if dtype not in (None, object) or is_too_large or _is_called_by_scipy_linalg():
            raise self.make_tracer_error("converted to an ndarray; use np.stack or np.concatenate")
        elements = np.empty(self.shape, dtype=object)
        for index in np.ndindex(*self.shape):
            elements[index] = self[index]
        return elements

    def __bool__(self) -> bool:
        if self.is_constant:
            return bool(self.value)
        raise self.make_tracer_error(
            "tested by a Python `if`, `and`, `or`, `min` or `max`; use np.where(test, a, b)"
        )

    def __float__(self) -> float:
        if self.is_constant:
            return float(self.value)
        raise self.make_tracer_error(
            "converted to a float or stored in a NumPy array; use np.exp rather than math.exp, "
            "and assign into np.array(data, dtype=float) or collect values in a list for np.stack"
        )

    def __index__(self) -> NoReturn:
        raise self.make_tracer_error(
            "used as a size, or as an index into data. In bv.scan, pass that data in `xs`; for an unknown class, "
            "sum over the alternatives, as bv.Mixture does"
        )

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise self.make_tracer_error("modified in place; assign into its .copy(), or use np.where")

    def make_tracer_error(self, action: str) -> ModelError:
        return ModelError(f"`{self!r}` depends on parameters, so it cannot be {action}.")
