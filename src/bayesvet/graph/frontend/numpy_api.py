"""The implementation for nodes of each supported NumPy and `scipy.special` function."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.errors import ModelError
from bayesvet.graph.frontend.mutable_array import MutableTracedArray
from bayesvet.graph.node import Node, as_node, index_node
from bayesvet.graph.ops import elementwise as e, functions as f, inverse, linalg, structure as s


def _make_gather(function: Callable[..., np.ndarray]) -> Callable[..., Node]:
    """Lift a NumPy `function` that only moves elements: apply it to the flat indices, and gather those."""

    def apply(x: Node, *args: Any, **kwargs: Any) -> Node:
        return s.take(x, function(np.arange(x.size).reshape(x.shape), *args, **kwargs))

    return apply


def _dot(a: ArrayLike, b: ArrayLike) -> Node:
    a, b = as_node(a), as_node(b)
    if b.ndim > 2:
        raise ModelError(f"np.dot takes vectors and matrices here, not shape {b.shape}; use the @ operator.")
    return a @ b if a.ndim and b.ndim else a * b


def _gather_from_pair(function: Callable[..., np.ndarray], x: ArrayLike, others: ArrayLike) -> Node:
    """Evaluate `function(x, others)`, which only moves the elements of two arrays, as a gather."""
    x, others = as_node(x), as_node(others)
    other_indices = x.size + np.arange(others.size).reshape(others.shape)
    return s.take(_append(x, others), function(np.arange(x.size).reshape(x.shape), other_indices))


def _insert(x: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Node:
    return _gather_from_pair(lambda array, items: np.insert(array, obj, items, axis), x, values)


def _pad(x: Node, pad_width: Any, mode: str = "constant", constant_values: ArrayLike = 0) -> Node:
    if mode in ("edge", "wrap", "reflect", "symmetric"):
        return _make_gather(np.pad)(x, pad_width, mode)
    if mode != "constant":
        raise ModelError(f"np.pad cannot pad a parameter with mode={mode!r}; use np.concatenate.")
    return _gather_from_pair(lambda a, fill: np.pad(a, pad_width, constant_values=fill), x, constant_values)


def _where(condition: ArrayLike, a: ArrayLike, b: ArrayLike) -> Node:
    """Drop missing data that `condition` does not select, as in `np.where(np.isnan(x), imputed, x)`."""
    condition, a, b = map(as_node, (condition, a, b))
    if condition.is_constant and a.is_constant and np.isnan(a.value).any():
        a = e.where(condition, a, 0)
    if condition.is_constant and b.is_constant and np.isnan(b.value).any():
        b = e.where(condition, 0, b)
    return e.where(condition, a, b)


def _select(conditions: Any, choices: Any, default: Any = 0) -> Node:
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        default = _where(condition, choice, default)
    return as_node(default)


def _average(
    x: ArrayLike, axis: int | None = None, weights: ArrayLike | None = None, keepdims: bool = False
) -> Node:
    x = as_node(x)
    weights = as_node(1.0 if weights is None else weights)
    if weights.ndim == 1 and axis is not None:
        weights = s.moveaxis(_make_at_least(x.ndim)(weights), -1, axis)
    return s.reduce_sum(x * weights, axis, keepdims) / s.reduce_sum(
        e.broadcast(weights, x.shape), axis, keepdims
    )


def _astype(x: Node, dtype: Any, copy: bool = True) -> Node:
    kind = np.dtype(dtype).kind
    return _to_boolean(x) if kind == "b" else e.multiply(np.sign(x), e.floor(abs(x))) if kind in "iu" else x


def _bincount(codes: Any, weights: Node, minlength: int = 0) -> Node:
    length = len(np.bincount(codes, minlength=minlength))
    return s.scatter([e.broadcast(weights, np.shape(codes)), index_node(np.array(codes, np.intp))], (length,))


def _convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Node:
    kernel, signal = sorted(map(_make_at_least(1), (a, v)), key=len)
    m, n = len(kernel), len(signal)
    rows = {"full": range(n + m - 1), "same": range((m - 1) // 2, (m - 1) // 2 + n), "valid": range(m - 1, n)}
    return _pad(signal, m - 1)[np.add.outer(rows[mode], np.arange(m)[::-1])] @ kernel


def _interp(x: ArrayLike, knots: ArrayLike, values: ArrayLike) -> Node:
    """Interpolate as a sum of ramps, so that any argument may be a parameter."""
    x, knots, values = map(as_node, (x, knots, values))
    return values[0] + f.clip((x[..., None] - knots[:-1]) / _diff(knots), 0, 1) @ _diff(values)


def _kron(a: ArrayLike, b: ArrayLike) -> Node:
    a, b = map(_make_at_least(max(as_node(a).ndim, as_node(b).ndim)), (a, b))
    product = s.expand_dims(a, range(1, 2 * a.ndim, 2)) * s.expand_dims(b, range(0, 2 * b.ndim, 2))
    return s.reshape(product, [m * n for m, n in zip(a.shape, b.shape, strict=True)])


def _matrix_power(matrix: Node, n: int) -> Node:
    if n < 0:
        return _matrix_power(inverse.inverse(matrix), -n)
    if n <= 1:
        return matrix if n else as_node(np.eye(len(matrix)))
    return matrix @ _matrix_power(matrix, n - 1) if n % 2 else _matrix_power(matrix @ matrix, n // 2)


def _norm(x: Node, ord: Any = None, axis: int | None = None, keepdims: bool = False) -> Node:
    if ord is None or ord == "fro":
        return e.sqrt(s.reduce_sum(e.square(x), axis, keepdims))
    if len(s.normalise_axes(axis, x)) != 1 or not 0 < ord < np.inf:
        raise ModelError(f"np.linalg.norm with ord={ord!r} cannot be applied to `{x!r}`, of shape {x.shape}.")
    return s.reduce_sum(abs(x) ** ord, axis, keepdims) ** (1 / ord)


def _block(blocks: Any) -> Node:
    if any(isinstance(row, list) for row in blocks):
        return s.concatenate([_hstack(map(_make_at_least(2), row)) for row in blocks])
    return s.concatenate([_make_at_least(1)(block) for block in blocks], axis=-1)


def _tensordot(a: ArrayLike, b: ArrayLike, axes: Any = 2) -> Node:
    a, b = as_node(a), as_node(b)
    axis_pair = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = s.normalise_axes(axis_pair[0], a), s.normalise_axes(axis_pair[1], b)
    shape = s.drop_axes(a.shape, left) + s.drop_axes(b.shape, right)
    inner_size = math.prod(a.shape[axis] for axis in left)
    a = s.transpose(a, s.drop_axes(tuple(range(a.ndim)), left) + left)
    b = s.transpose(b, right + s.drop_axes(tuple(range(b.ndim)), right))
    return s.reshape(s.reshape(a, (-1, inner_size)) @ s.reshape(b, (inner_size, -1)), shape)


def _full_like(x: Any, fill_value: Any, dtype: Any = float, shape: Any = None) -> MutableTracedArray:
    return MutableTracedArray(
        e.broadcast(fill_value, np.shape(x) if shape is None else np.broadcast_shapes(shape))
    )


def _diag(x: Node, k: int = 0) -> Node:
    if x.ndim != 1:
        return _make_gather(np.diag)(x, k)
    padded = _pad(x, (max(k, 0), max(-k, 0))) if k else x
    return e.where(np.eye(len(padded), k=k), padded, 0)


def _diff(
    x: ArrayLike,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Node:
    x = as_node(x)
    edge_shape = s.collapse_axes(x.shape, s.normalise_axes(axis, x))
    parts = [as_node(part) for part in (prepend, x, append) if part is not None]
    if len(parts) > 1:
        x = s.concatenate([part if part.shape else e.broadcast(part, edge_shape) for part in parts], axis)
    for _ in range(n):
        x = s.take(x, slice(1, None), axis) - s.take(x, slice(-1), axis)
    return x


def _squeeze(x: Node, axis: s.Axes = None) -> Node:
    return s.reshape(x, s.drop_axes(x.shape, [i for i in s.normalise_axes(axis, x) if x.shape[i] == 1]))


def _swapaxes(x: Node, first: int, second: int) -> Node:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return s.transpose(x, order)


def _make_at_least(ndim: int) -> Callable[[Any], Node]:
    return lambda x: s.reshape(x, (1,) * (ndim - as_node(x).ndim) + as_node(x).shape)


def _hstack(arrays: Any) -> Node:
    operands = [_make_at_least(1)(array) for array in arrays]
    return s.concatenate(operands, axis=min(operands[0].ndim - 1, 1))


def _column_stack(arrays: Any) -> Node:
    return s.concatenate([x if x.ndim > 1 else s.reshape(x, (-1, 1)) for x in map(as_node, arrays)], axis=1)


def _append(x: ArrayLike, values: ArrayLike, axis: int | None = None) -> Node:
    operands = [s.reshape(x, -1), s.reshape(values, -1)] if axis is None else [x, values]
    return s.concatenate(operands, axis or 0)


def _einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Node:
    """Support one letter per axis, with no repeated letter in an operand and no ellipsis."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms, nodes = inputs.split(","), [as_node(operand) for operand in operands]
    letters = sorted(set(inputs) - {","})
    output = output if arrow else "".join(letter for letter in letters if inputs.count(letter) == 1)
    if "." in inputs or [len(set(term)) for term in terms] != [node.ndim for node in nodes]:
        raise ModelError(f"np.einsum({subscripts!r}) needs one distinct letter for each axis of each array.")
    order = [*output, *(letter for letter in letters if letter not in output)]
    factors = [as_node(1.0)]
    for term, node in zip(terms, nodes, strict=True):
        aligned = s.transpose(node, [term.index(letter) for letter in order if letter in term])
        absent_axes = [axis for axis, letter in enumerate(order) if letter not in term]
        factors.append(s.expand_dims(aligned, absent_axes))
    return s.contract(reduce(e.multiply, factors[:-1]), factors[-1], range(len(output), len(order)))


def _to_boolean(x: ArrayLike) -> Node:
    node = as_node(x)
    return node if node.op in (e.less.op, e.less_equal.op, e.equal.op) else 1 - e.equal(node, 0)


def _arcsinh(x: Node) -> Node:
    """Return arcsinh(x), accurately for x >= 0."""
    return e.log1p(x + x * (x / (1 + e.sqrt(1 + e.square(x)))))


def _argmax(x: Node, axis: int | None = None) -> Node:
    rows = s.reshape(x, -1) if axis is None else s.moveaxis(x, axis, -1)
    is_max = e.equal(rows, s.reduce_max(rows, -1, keepdims=True))
    return -s.reduce_max(e.where(is_max, -np.arange(rows.shape[-1]), -np.inf), -1)


def _sort_by_key(x: Node, get_values: Callable[[Node], Any], axis: int | None = -1) -> Node:
    """Return `get_values(x)` in the sort order of `x`. Ranks come from all pairwise comparisons."""
    rows = s.reshape(x, -1) if axis is None else s.moveaxis(x, axis, -1)
    indices, left, right = np.arange(rows.shape[-1]), rows[..., None], rows[..., None, :]
    ranks = s.reduce_sum(e.where(indices < indices[:, None], right <= left, right < left), -1)
    has_rank = e.equal(ranks[..., None, :], indices[:, None])
    selected = e.where(has_rank, as_node(get_values(rows))[..., None, :], 0)
    return s.moveaxis(s.reduce_sum(selected, -1), -1, axis or 0)


def _median(x: Node, axis: int | None = None) -> Node:
    ordered = _sort_by_key(x, as_node, axis)
    count = ordered.shape[axis or 0]
    return f.mean(s.take(ordered, slice((count - 1) // 2, count // 2 + 1), axis or 0), axis)


def _make_outer(operation: Callable[..., Node]) -> Callable[..., Node]:
    return lambda a, b: operation(s.reshape(a, as_node(a).shape + (1,) * as_node(b).ndim), b)


_GATHERS = (np.repeat, np.tile, np.flip, np.roll, np.delete, np.take_along_axis, np.fliplr, np.flipud)
_DIRECT_EXPORTS = {
    e: "add subtract multiply divide negative square sqrt power absolute floor less less_equal equal "
    "maximum minimum exp expm1 log log1p expit tanh sin cos arctan log_ndtr logaddexp xlogy xlog1py",
    s: "reshape transpose moveaxis expand_dims take getitem concatenate stack matmul",
    f: "cumsum cumprod prod mean var logit ndtr",
    linalg: "cholesky diagonal",
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(module, name) for module, names in _DIRECT_EXPORTS.items() for name in names.split()},
    **{function.__name__: _make_gather(function) for function in _GATHERS},
    "positive": as_node,
    "clip": lambda x, a_min=None, a_max=None, min=None, max=None: f.clip(f.clip(x, a_min, a_max), min, max),
    "copy": MutableTracedArray,
    "astype": _astype,
    "where": _where,
    "select": _select,
    "any": lambda x, *args, **kwargs: s.reduce_sum(_to_boolean(x), *args, **kwargs) > 0,
    "all": lambda x, *args, **kwargs: e.equal(s.reduce_sum(e.equal(x, 0), *args, **kwargs), 0),
    "isfinite": lambda x: e.absolute(x) < np.inf,
    "isnan": lambda x: 1 - e.equal(x, x),
    "heaviside": lambda x, at_zero: e.where(e.equal(x, 0), at_zero, e.less(0, x)),
    "arcsinh": lambda x: e.where(x < 0, -_arcsinh(-x), _arcsinh(x)),
    "arcsin": lambda x: 2 * e.arctan(x / (1 + e.sqrt((1 - x) * (1 + x)))),
    "arccos": lambda x: 2 * e.arctan(e.sqrt((1 - x) / (1 + x))),
    "cbrt": lambda x: np.sign(x) * abs(x) ** (1 / 3),
    "gamma": lambda x: e.where(x > 0, e.exp(e.lgamma(x)), np.nan),
    "average": _average,
    "bincount": _bincount,
    "convolve": _convolve,
    "interp": _interp,
    "polyval": lambda p, x: reduce(lambda value, coefficient: value * x + coefficient, p, as_node(0.0)),
    "insert": _insert,
    "pad": _pad,
    "split": lambda x, sections, axis=0: [
        s.take(x, part, axis) for part in np.split(np.arange(x.shape[axis]), sections)
    ],
    "kron": _kron,
    "block": _block,
    "tensordot": _tensordot,
    "multi_dot": lambda arrays: reduce(s.matmul, arrays),
    "vecdot": lambda a, b, axis=-1: s.reduce_sum(e.multiply(a, b), axis),
    "linspace": lambda start, stop, num=50: (
        start + _make_outer(e.multiply)(np.linspace(0, 1, num), e.subtract(stop, start))
    ),
    "beta": lambda a, b: e.exp(f.log_beta(a, b)),
    "add.reduce": lambda x, axis=0, keepdims=False: s.reduce_sum(x, axis, keepdims),
    "multiply.reduce": lambda x, axis=0, keepdims=False: f.prod(x, axis, keepdims),
    "maximum.reduce": lambda x, axis=0, keepdims=False: s.reduce_max(x, axis, keepdims),
    "add.accumulate": lambda x, axis=0: f.cumsum(x, axis),
    "inv": inverse.inverse,
    "solve": inverse.solve,
    "det": inverse.determinant,
    "slogdet": inverse.slogdet,
    "matrix_power": _matrix_power,
    "argmax": _argmax,
    "argmin": lambda x, axis=None: _argmax(-x, axis),
    "sort": lambda x, axis=-1: _sort_by_key(x, as_node, axis),
    "argsort": lambda x, axis=-1: _sort_by_key(x, lambda rows: np.arange(rows.shape[-1]), axis),
    "median": _median,
    "amax": s.reduce_max,
    "amin": lambda x, *args, **kwargs: np.min(x, *args, **kwargs),
    "logaddexp.accumulate": f.log_cumsum_exp,
    "fabs": e.absolute,
    "float_power": e.power,
    "reciprocal": lambda x: 1 / x,
    "sign": lambda x: e.less(0, x) - e.less(x, 0),
    "ceil": lambda x: -e.floor(-x),
    "floor_divide": lambda a, b: e.floor(e.divide(a, b)),
    "remainder": lambda a, b: a - e.floor(e.divide(a, b)) * b,
    "hypot": lambda a, b: e.sqrt(e.square(a) + e.square(b)),
    "exp2": lambda x: e.exp(x * math.log(2)),
    "log2": lambda x: e.log(x) / math.log(2),
    "log10": lambda x: e.log(x) / math.log(10),
    "tan": lambda x: e.sin(x) / e.cos(x),
    "sinh": lambda x: 0.5 * (e.expm1(x) - e.expm1(-x)),
    "cosh": lambda x: 0.5 * (e.exp(x) + e.exp(-x)),
    "arctanh": lambda x: 0.5 * (e.log1p(x) - e.log1p(-x)),
    "log_expit": lambda x: -e.softplus(-x),
    "gammaln": e.lgamma,
    "psi": e.digamma,
    "betaln": f.log_beta,
    "erfc": lambda x: 2 * f.ndtr(-math.sqrt(2) * x),
    "erf": lambda x: 2 * f.ndtr(math.sqrt(2) * x) - 1,
    "greater": lambda a, b: e.less(b, a),
    "greater_equal": lambda a, b: e.less_equal(b, a),
    "not_equal": lambda a, b: 1 - e.equal(a, b),
    "logical_not": lambda x: e.equal(x, 0),
    "logical_and": lambda a, b: _to_boolean(a) * _to_boolean(b),
    "logical_or": lambda a, b: e.maximum(_to_boolean(a), _to_boolean(b)),
    "bitwise_and": lambda a, b: as_node(a) & b,
    "bitwise_or": lambda a, b: as_node(a) | b,
    "sum": s.reduce_sum,
    "max": s.reduce_max,
    "min": lambda x, *args, **kwargs: -s.reduce_max(-x, *args, **kwargs),
    "std": lambda *args, **kwargs: e.sqrt(f.var(*args, **kwargs)),
    "logaddexp.reduce": lambda x, axis=0, keepdims=False: f.logsumexp(x, axis, keepdims),
    "add.outer": _make_outer(e.add),
    "subtract.outer": _make_outer(e.subtract),
    "multiply.outer": _make_outer(e.multiply),
    "outer": lambda a, b: s.reshape(a, (-1, 1)) * s.reshape(b, -1),
    "dot": _dot,
    "einsum": _einsum,
    "inner": lambda a, b: _dot(a, as_node(b).T),
    "norm": _norm,
    "trace": lambda x: s.reduce_sum(linalg.diagonal(x)),
    "diag": _diag,
    "tril": lambda x, k=0: e.where(np.tri(x.shape[-2], x.shape[-1], k), x, 0),
    "triu": lambda x, k=0: e.where(np.tri(x.shape[-2], x.shape[-1], k - 1), 0, x),
    "diff": _diff,
    "ravel": lambda x: s.reshape(x, -1),
    "flatten": lambda x: s.reshape(x, -1),
    "squeeze": _squeeze,
    "swapaxes": _swapaxes,
    "broadcast_to": lambda x, shape: e.broadcast(x, np.broadcast_shapes(shape)),
    "atleast_1d": _make_at_least(1),
    "atleast_2d": _make_at_least(2),
    "hstack": _hstack,
    "vstack": lambda arrays: s.concatenate([_make_at_least(2)(array) for array in arrays]),
    "column_stack": _column_stack,
    "append": _append,
    "full_like": _full_like,
    "empty_like": lambda x, **kwargs: _full_like(x, 0.0, **kwargs),
    "zeros_like": lambda x, **kwargs: _full_like(x, 0.0, **kwargs),
    "ones_like": lambda x, **kwargs: _full_like(x, 1.0, **kwargs),
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "size": lambda x: x.size,
}
