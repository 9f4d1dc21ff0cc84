"""Overrides for the library functions that do not take part in NumPy's dispatch protocols.

`np.exp(x)` dispatches on `x`, but `scipy.special.logsumexp(x)`, `math.exp(x)` and `np.zeros(3)` do not. A model
function that fails is therefore run again as a copy, in which the names of such functions are bound to versions that
accept nodes. Neither the libraries nor the user's function are modified.
"""

import builtins
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, reduce
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from bayesvet.graph.frontend.mutable_array import MutableTracedArray
from bayesvet.graph.frontend.operators import mark_new_array
from bayesvet.graph.node import Node, as_node, contains_nodes
from bayesvet.graph.ops import elementwise as e, functions as f, inverse, linalg
from bayesvet.graph.ops.structure import concatenate

_COPY_MARKER = "__bayesvet_copy__"  # marks the globals of a copied function
_LIBRARIES = ("numpy", "scipy", "math")


def _logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False) -> Node:
    return f.logsumexp(a if b is None else as_node(a) + e.log(b), axis, keepdims)


def _solve_triangular(a: Any, b: Any, trans: Any = 0, lower: bool = False, check_finite: bool = True) -> Node:
    if trans in (0, "N"):
        return linalg.solve_triangular(a, b, lower=lower)
    return linalg.solve_triangular(as_node(a).T, b, lower=not lower)


def _cholesky(a: Any, lower: bool = False, check_finite: bool = True) -> Node:
    return linalg.cholesky(a) if lower else linalg.cholesky(as_node(a).T).T


def _cho_solve(factor: tuple[Any, bool], b: Any, check_finite: bool = True) -> Node:
    lower = as_node(factor[0]) if factor[1] else as_node(factor[0]).T
    return linalg.solve_triangular(lower.T, linalg.solve_triangular(lower, b, lower=True), lower=False)


def _toeplitz(c: Any, r: Any = None) -> Node:
    column, row = as_node(c), as_node(c if r is None else r)
    lags = np.arange(len(column))[:, None] - np.arange(len(row))
    return concatenate([column, row])[np.where(lags >= 0, lags, len(column) - lags)]


def _khatri_rao(a: Any, b: Any) -> Node:
    products = as_node(a)[:, None] * as_node(b)
    return products.reshape(-1, products.shape[-1])


def _standardise_argument(function: Callable[[Node, Any], Node]) -> Callable[..., Node]:
    return lambda x, loc=0, scale=1: function((as_node(x) - loc) / scale, scale)


def _log_normal_density(z: Node, scale: Any) -> Node:
    return -0.5 * z**2 - e.log(scale) - e.LOG_SQRT_2PI


_NODE_IMPLEMENTATIONS: dict[str, dict[str, Any]] = {
    "math": {
        **{name: getattr(e, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "lgamma")},
        "sin": e.sin,
        "cos": e.cos,
        "pow": e.power,
        "fabs": e.absolute,
    },
    "numpy": {
        "array": lambda x, dtype=float: MutableTracedArray(x),
        "asarray": lambda x, dtype=float: x if isinstance(x, Node | MutableTracedArray) else as_node(x),
    },
    "scipy.special": {
        "logsumexp": _logsumexp,
        "softmax": lambda x, axis=None: f.softmax(x, axis),
        "log_softmax": lambda x, axis=None: f.log_softmax(x, axis),
        "softplus": e.softplus,
    },
    "scipy.linalg": {
        "solve_triangular": _solve_triangular,
        "cholesky": _cholesky,
        "cho_factor": lambda a, lower=False, check_finite=True: (_cholesky(a, lower), lower),
        "cho_solve": _cho_solve,
        "solve": lambda a, b, assume_a=None: inverse.solve(a, b),
        "toeplitz": _toeplitz,
        "khatri_rao": _khatri_rao,
        "norm": np.linalg.norm,
        "inv": inverse.inverse,
        "det": inverse.determinant,
    },
}
_NORMAL_METHODS = {
    "cdf": _standardise_argument(lambda z, scale: f.ndtr(z)),
    "sf": _standardise_argument(lambda z, scale: f.ndtr(-z)),
    "logcdf": _standardise_argument(lambda z, scale: e.log_ndtr(z)),
    "logsf": _standardise_argument(lambda z, scale: e.log_ndtr(-z)),
    "logpdf": _standardise_argument(_log_normal_density),
    "pdf": _standardise_argument(lambda z, scale: e.exp(_log_normal_density(z, scale))),
}
_CONSTRUCTORS = (np.zeros, np.ones, np.empty, np.eye, np.identity, np.array, np.copy)
_LIKE_CONSTRUCTORS = (np.zeros_like, np.ones_like, np.empty_like)
_LIST_FUNCTIONS = (np.sum, np.mean, np.prod, np.max, np.min, np.cumsum, np.dot, np.diag, np.outer, np.where)
_MATRIX_FUNCTIONS = (np.linalg.cholesky, np.linalg.inv, np.linalg.solve, np.linalg.det, np.linalg.slogdet)


def _dispatch_on_nodes(original: Callable[..., Any], override: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `override` if an argument holds a node, and else `original`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        function = override if contains_nodes([*args, *kwargs.values()]) else original
        return mark_new_array(function(*args, **kwargs))

    return call


def _convert_lists(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that a list of nodes is first converted to one node."""
    return lambda *args, **kwargs: function(*(as_node(x) if contains_nodes(x) else x for x in args), **kwargs)


def _reduce_pairwise(pairwise: Callable[..., Node]) -> Callable[..., Node]:
    return lambda *values: reduce(pairwise, values if len(values) > 1 else values[0])


def _make_mutable(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        array = function(*args, **kwargs)
        return MutableTracedArray(array) if isinstance(array, np.ndarray) and array.dtype == float else array

    return call


def _build_overrides() -> dict[int, Any]:
    """Return the overrides by the `id` of the original, for the libraries that are already imported."""
    overrides: dict[int, Any] = {
        id(original := getattr(sys.modules[module], name)): _dispatch_on_nodes(original, function)
        for module, functions in _NODE_IMPLEMENTATIONS.items()
        if module in sys.modules
        for name, function in functions.items()
    }
    overrides |= {id(original): _convert_lists(original) for original in _LIST_FUNCTIONS + _MATRIX_FUNCTIONS}
    for original in _CONSTRUCTORS + _LIKE_CONSTRUCTORS:
        overrides[id(original)] = _make_mutable(overrides.get(id(original), original))
    full = _dispatch_on_nodes(
        np.full, lambda shape, fill_value: MutableTracedArray(np.broadcast_to(as_node(fill_value), shape))
    )
    overrides[id(np.full)] = _make_mutable(full)
    overrides |= {
        id(np.r_): _ConcatenatorProxy(np.r_, np.hstack),
        id(np.c_): _ConcatenatorProxy(np.c_, np.column_stack),
    }
    if "scipy.stats" in sys.modules:
        norm = sys.modules["scipy.stats"].norm
        methods = {
            name: _dispatch_on_nodes(getattr(norm, name), function)
            for name, function in _NORMAL_METHODS.items()
        }
        overrides[id(norm)] = _LibraryProxy(norm, lambda value: value, SimpleNamespace(**methods))
    return overrides


class _ConcatenatorProxy:
    """The override of `np.r_` or `np.c_`."""

    def __init__(self, original: Any, join: Callable[..., Any]) -> None:
        self._original, self._join = original, join

    def __getitem__(self, parts: Any) -> Any:
        if not contains_nodes(parts):
            return self._original[parts]
        return self._join([as_node(part) for part in (parts if isinstance(parts, tuple) else [parts])])


class _DataArray(np.ndarray):
    """A data array whose `.copy()` accepts the assignment of nodes, unless a library makes the copy."""

    def copy(self, order: Any = "C") -> Any:
        is_editable = self.dtype == float and _COPY_MARKER in sys._getframe(1).f_globals
        return MutableTracedArray(np.asarray(self)) if is_editable else np.array(self, order=order)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(_DataArray)


class _LibraryProxy:
    """A module or a library object. Its attributes come from `overrides`, or else pass through `translate`."""

    def __init__(self, original: Any, translate: Callable[[Any], Any], overrides: object = None) -> None:
        self._original, self._translate, self._overrides = original, translate, overrides

    def __getattr__(self, name: str) -> Any:
        if hasattr(self._overrides, name):
            return getattr(self._overrides, name)
        return self._translate(getattr(self._original, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._overrides, "apply", self._original)(*args, **kwargs)


def _iterate_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _iterate_global_names(inner)


@cache
def _get_data_frame_class() -> type:
    """Return a DataFrame subclass that defers `@` to a node, as pandas does for all other operators."""
    import pandas as pd

    class DeferringDataFrame(pd.DataFrame):
        _constructor = property(type)

        def dot(self, other: Any) -> Any:
            return as_node(other).__rmatmul__(self) if contains_nodes(other) else super().dot(other)

    return DeferringDataFrame


def call_with_overrides(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a copy of `function` that sees the overrides, as do the functions of its module that it calls."""
    overrides, module_globals = _build_overrides(), getattr(function, "__globals__", None)

    def translate(value: Any) -> Any:
        if "pandas" in sys.modules and type(value) is sys.modules["pandas"].DataFrame:
            return _get_data_frame_class()(value)
        if type(value) is np.ndarray and value.dtype == float:
            return value.view(_DataArray)
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] in _LIBRARIES:
            return _LibraryProxy(value, translate)
        if isinstance(value, np.ufunc):
            methods = SimpleNamespace(reduce=_convert_lists(value.reduce), apply=_convert_lists(value))
            return _LibraryProxy(value, lambda attribute: attribute, methods)
        if isinstance(value, FunctionType) and id(value) not in overrides:
            if hasattr(value, "model_function"):  # inside another model, a model is just its function
                return translate(value.model_function)
            if value.__globals__ is module_globals:
                return copy_function(value)
        return overrides.get(id(value), value)

    builtin_names = vars(builtins) | {
        "__import__": lambda *args, **kwargs: translate(builtins.__import__(*args, **kwargs)),
        "max": _dispatch_on_nodes(max, _reduce_pairwise(e.maximum)),
        "min": _dispatch_on_nodes(min, _reduce_pairwise(e.minimum)),
    }

    def copy_function(original: FunctionType) -> FunctionType:
        names = original.__globals__ | {"__builtins__": builtin_names, _COPY_MARKER: True}
        cells = tuple(CellType() for _ in original.__closure__ or ())
        copy = overrides[id(original)] = FunctionType(
            original.__code__, names, None, original.__defaults__, cells
        )
        copy.__kwdefaults__ = original.__kwdefaults__
        names |= {
            name: translate(names[name])
            for name in set(_iterate_global_names(copy.__code__))
            if name in names
        }
        for cell, original_cell in zip(cells, original.__closure__ or (), strict=True):
            if original_cell != CellType():  # else the name is not bound yet
                cell.cell_contents = translate(original_cell.cell_contents)
        return copy

    keywords = {key: translate(value) for key, value in kwargs.items()}
    return translate(function)(*map(translate, args), **keywords)
