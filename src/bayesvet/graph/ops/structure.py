"""Structural operations: reshaping, indexing, reductions and contractions."""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.errors import DataError, ModelError
from bayesvet.graph.node import Node, Op, Shape, as_node, index_node, make_node
from bayesvet.graph.ops.elementwise import BROADCAST, broadcast, broadcast_shapes, equal, strip_broadcast
from bayesvet.graph.traits import Cost, Trait

Axes = int | Sequence[int] | None


def normalise_axes(axis: Axes, x: Node, ndim: int | None = None) -> tuple[int, ...]:
    """Return `axis` as a tuple of non-negative axes, in the given order. None means all axes."""
    ndim = x.ndim if ndim is None else ndim
    try:
        return tuple(range(ndim)) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, ndim)
    except ValueError:
        raise ModelError(f"`{x!r}` has shape {x.shape}, so axis={axis} does not exist.") from None


def drop_axes(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)


def collapse_axes(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


# Reshaping

RESHAPE = Op(
    "reshape",
    build=lambda node, args: reshape(args[0], node.shape),
    evaluate=lambda node, x: x.reshape(node.shape + x.shape[-1:]),
    pull_back=lambda node, cotangent: [reshape(cotangent, node.args[0].shape)],
    traits=Trait.MOVES_DATA | Trait.LINEAR,
    cost=Cost(0, 0),
)
TRANSPOSE = Op(
    "transpose",
    build=lambda node, args: transpose(args[0], node.attr),
    evaluate=lambda node, x: x.transpose(*node.attr, node.ndim),
    pull_back=lambda node, cotangent: [transpose(cotangent, np.argsort(node.attr).tolist())],
    traits=Trait.MOVES_DATA | Trait.LINEAR,
    cost=Cost(0, 0),
)


def reshape(x: ArrayLike, shape: int | Sequence[int]) -> Node:
    x = as_node(x)
    new_shape = tuple(map(int, shape)) if isinstance(shape, Sequence) else (int(shape),)
    if new_shape.count(-1) == 1 and (product := math.prod(new_shape)):
        new_shape = tuple(x.size // -product if length == -1 else length for length in new_shape)
    if math.prod(new_shape) != x.size or min(new_shape, default=0) < 0:
        raise ModelError(f"`{x!r}` has shape {x.shape}, which cannot be reshaped to {shape}.")
    if x.op is RESHAPE:
        x = x.args[0]
    if not strip_broadcast(x).shape:
        return broadcast(strip_broadcast(x), new_shape)
    return x if x.shape == new_shape else make_node(RESHAPE, [x], new_shape)


def transpose(x: ArrayLike, axes: Sequence[int] | None = None) -> Node:
    x = as_node(x)
    order = tuple(reversed(range(x.ndim))) if axes is None else normalise_axes(axes, x)
    if len(order) != x.ndim:
        raise ModelError(f"`{x!r}` has shape {x.shape}; the axes {axes} are not a permutation.")
    if x.op is TRANSPOSE:
        x, order = x.args[0], tuple(x.attr[axis] for axis in order)
    if order == tuple(range(x.ndim)):
        return x
    return make_node(TRANSPOSE, [x], tuple(x.shape[axis] for axis in order), order)


def moveaxis(x: ArrayLike, source: int, destination: int) -> Node:
    x = as_node(x)
    order = list(range(x.ndim))
    order.insert(normalise_axes(destination, x)[0], order.pop(normalise_axes(source, x)[0]))
    return transpose(x, order)


def expand_dims(x: ArrayLike, axis: Axes) -> Node:
    x = as_node(x)
    ndim = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    axes, lengths = normalise_axes(axis, x, ndim), iter(x.shape)
    return reshape(x, [1 if output_axis in axes else next(lengths) for output_axis in range(ndim)])


# Indexing. `take` gathers along one axis; `scatter`, its adjoint, adds updates into an array of zeros.


def _evaluate_scatter(node: Node, *values: np.ndarray) -> np.ndarray:
    result = np.zeros((*node.shape, max(update.shape[-1] for update in values[::2])))
    for update, indices in zip(values[::2], values[1::2], strict=True):
        np.add.at(result, (slice(None),) * node.attr + (indices,), update)
    return result


def _pull_back_scatter(node: Node, cotangent: Node) -> list[Node | None]:
    return [term for index in node.args[1::2] for term in (gather(cotangent, index, node.attr), None)]


TAKE = Op(
    "take",
    build=lambda node, args: gather(args[0], args[1], node.attr),
    evaluate=lambda node, x, indices: np.take(x, indices, axis=node.attr),
    pull_back=lambda node, cotangent: [
        scatter([cotangent, node.args[1]], node.args[0].shape, node.attr),
        None,
    ],
    traits=Trait.MOVES_DATA | Trait.LINEAR | Trait.SELECTS,
    cost=Cost(1, 2),
)
SCATTER = Op(
    "scatter",
    build=lambda node, args: scatter(args, node.shape, node.attr),
    evaluate=_evaluate_scatter,
    pull_back=_pull_back_scatter,
    traits=Trait.LINEAR,
)


MOVES = (BROADCAST, RESHAPE, TRANSPOSE, TAKE)  # each element of the result is one of the first argument


def apply_movement(node: Node, array: np.ndarray) -> np.ndarray:
    """Apply the data-movement operation of `node` to `array` in place of its first argument."""
    assert node.op.evaluate is not None
    return node.op.evaluate(node, array[..., None], *(index.value for index in node.args[1:]))[..., 0]


def gather(x: Node, index: Node, axis: int = 0) -> Node:
    """Gather from `x` along `axis` with the bounds-checked index node `index`."""
    shape = x.shape[:axis] + index.shape + x.shape[axis + 1 :]
    if not strip_broadcast(x).shape:
        return broadcast(strip_broadcast(x), shape)
    if isinstance(index.attr, range) and index.attr == range(x.shape[axis]):
        return x
    if x.op is SCATTER and x.attr == axis and isinstance(index.attr, int):
        targets = [target.attr for target in x.args[1::2]]
        if all(isinstance(target, int) for target in targets) and targets.count(index.attr) == 1:
            return x.args[2 * targets.index(index.attr)]  # an element of a stack
    return make_node(TAKE, [x, index], shape, axis)


def scatter(updates_and_indices: Sequence[Node], shape: Shape, axis: int = 0) -> Node:
    return make_node(SCATTER, updates_and_indices, shape, axis)


def take(x: ArrayLike, indices: Any, axis: int | None = None) -> Node:
    """Implement `np.take`. Generated code has no bounds checks, so every index is validated here."""
    x = reshape(x, -1) if axis is None else as_node(x)
    (axis,) = normalise_axes(axis or 0, x)
    length = x.shape[axis]
    if isinstance(indices, slice):
        return gather(x, index_node(range(length)[indices]), axis)
    if isinstance(indices, Node) and not indices.is_constant:
        from bayesvet.graph.ops.dynamic_indexing import take_dynamic

        return take_dynamic(x, indices, axis)
    validated = validate_indices(indices, length, x)
    return gather(x, index_node(validated if validated.ndim else int(validated)), axis)


def compress_indices(indices: np.ndarray) -> int | range | np.ndarray:
    """Return the vector `indices` as an int or a range where possible, which need no index array when compiled."""
    if len(indices) == 1:
        return int(indices[0])
    is_contiguous = len(indices) and (np.diff(indices) == 1).all()
    return range(indices[0], indices[-1] + 1) if is_contiguous else indices


def validate_indices(indices: Any, length: int, x: Node) -> np.ndarray:
    if isinstance(indices, Node) and not indices.is_constant:
        raise indices.make_tracer_error(
            "used as an index beside an array; index in two steps, as x[i][array]"
        )
    values = np.asarray(indices)
    if values.dtype.kind not in "iuf":
        raise DataError(
            f"`{x!r}` is indexed with {values.flat[0]!r}, but an index must be an integer; "
            "np.unique(labels, return_inverse=True) turns labels into codes."
        )
    with np.errstate(invalid="ignore"):
        integers = values.astype(np.intp)
    is_invalid = (integers != values) | (integers >= length) | (integers < -length)
    if not _allows_negative_indices(indices, integers, length):
        is_invalid |= integers < 0
    if is_invalid.any():
        value = values[is_invalid].flat[0]
        location = f" at position {np.flatnonzero(is_invalid)[0]}" if values.ndim else ""
        raise DataError(
            f"The index into `{x!r}` is {value:.12g}{location}, but must be a whole number from 0 to "
            f"{length - 1}; check for codes that start at 1, missing labels, or a `shape=` that is too small."
            + (f" To count from the end, write index % {length}." if value < 0 else "")
        )
    return np.where(integers < 0, integers + length, integers)


def _allows_negative_indices(indices: Any, integers: np.ndarray, length: int) -> bool:
    """Return whether negative `indices` count from the end: in a scalar, a short list or a contiguous range.

    In an array of category codes, -1 is instead pandas's marker for a missing label.
    """
    if not integers.ndim or not integers.size:
        return True
    if isinstance(indices, list | tuple | range):
        return integers.size <= length
    is_contiguous = integers.ndim == 1 and integers.size > 1 and (np.abs(np.diff(integers)) == 1).all()
    is_range = is_contiguous and np.ptp(integers) == integers.size - 1
    return bool(is_range and (integers.size == length or integers.min() < -1))


def getitem(x: Node, key: Any) -> Node:
    """Implement NumPy indexing: axis by axis where that is equivalent, otherwise through flat indices."""
    items = list(key) if isinstance(key, tuple) else [key]
    indexers = [item for item in items if item is not None and item is not Ellipsis]
    non_slices = (item for item in indexers if not isinstance(item, slice))
    arrays = [np.zeros(item.shape) if isinstance(item, Node) else np.asarray(item) for item in non_slices]
    index_count = len(indexers)
    if index_count > x.ndim:
        raise ModelError(
            f"`{x!r}` has shape {x.shape}, so it cannot take {index_count} indices; check its `shape=`."
        )
    has_mask = any(array.dtype == bool for array in arrays)
    is_advanced = has_mask or (len(arrays) > 1 and any(array.ndim for array in arrays))
    result, axis = x, 0
    for item_index, item in enumerate([] if has_mask else items):
        if item is Ellipsis:
            axis += x.ndim - index_count
        elif is_advanced and item is not None:
            if not isinstance(item, slice):
                items[item_index] = validate_indices(item, x.shape[axis], x)
            axis += 1
        elif not is_advanced:
            previous_ndim = result.ndim
            result = expand_dims(result, axis) if item is None else take(result, item, axis)
            axis += 1 if item is None else result.ndim - previous_ndim + 1
    if not is_advanced:
        return result
    try:
        array_key = tuple(np.asarray(item) if hasattr(item, "__array__") else item for item in items)
        flat_indices = np.arange(x.size).reshape(x.shape)[array_key]
    except IndexError as error:
        raise DataError(f"The index does not fit `{x!r}`, of shape {x.shape}: {error}.") from None
    return take(x, flat_indices)


def concatenate(arrays: Sequence[ArrayLike], axis: int = 0) -> Node:
    """Join `arrays` of parameters or data along the existing `axis` into one expression, as `np.concatenate`."""
    operands = [as_node(array) for array in arrays]
    (axis,) = normalise_axes(axis, operands[0])
    if len({(operand.ndim, drop_axes(operand.shape, [axis])) for operand in operands}) > 1:
        raise ModelError(
            f"Cannot concatenate shapes {[operand.shape for operand in operands]} on axis {axis}."
        )
    args, end = [], 0
    for operand in operands:
        args += [operand, index_node(range(end, end := end + operand.shape[axis]))]
    return scatter(args, (*operands[0].shape[:axis], end, *operands[0].shape[axis + 1 :]), axis)


def stack(arrays: Sequence[ArrayLike], axis: int = 0) -> Node:
    """Join `arrays` of parameters or data along the new `axis` into one expression, as `np.stack`."""
    operands = [as_node(array) for array in arrays]
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    (axis,) = normalise_axes(axis, operands[0], len(shape) + 1)
    args = [arg for i, operand in enumerate(operands) for arg in (broadcast(operand, shape), index_node(i))]
    return scatter(args, (*shape[:axis], len(operands), *shape[axis:]), axis)


# Reductions. `contract` is the sum of a broadcast product, which covers every kind of matrix product.


def _expand_reduced(node: Node, reduced: Node, shape: Shape) -> Node:
    return broadcast(reshape(reduced, collapse_axes(shape, node.attr)), shape)


def _pull_back_max(node: Node, cotangent: Node) -> list[Node]:
    (x,) = node.args
    is_max = equal(x, _expand_reduced(node, node, x.shape))
    return [is_max * _expand_reduced(node, cotangent / reduce_sum(is_max, node.attr), x.shape)]


def _evaluate_contract(node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    shape = np.broadcast_shapes(a.shape, b.shape)
    letters = string.ascii_letters[: len(shape)]
    operands: list[np.ndarray] = []
    subscripts = []
    for operand in (a, b):
        kept = [axis for axis in range(-operand.ndim, 0) if operand.shape[axis] == shape[axis]]
        operands.append(operand.reshape([shape[axis] for axis in kept]))
        subscripts.append("".join(letters[axis] for axis in kept))
    output = "".join(letter for axis, letter in enumerate(letters) if axis not in node.attr)
    return np.einsum(f"{','.join(subscripts)}->{output}", *operands, optimize=math.prod(shape) > 20_000)


def _pull_back_contract(node: Node, cotangent: Node) -> list[Node]:
    a, b = node.args
    shape = broadcast_shapes(a.shape, b.shape)
    expanded = _expand_reduced(node, cotangent, shape)
    return [
        reshape(contract(expanded, other, get_broadcast_axes(operand.shape, shape)), operand.shape)
        for operand, other in ((a, b), (b, a))
    ]


SUM = Op(
    "sum",
    build=lambda node, args: reduce_sum(args[0], node.attr),
    evaluate=lambda node, x: x.sum(axis=node.attr),
    pull_back=lambda node, cotangent: [_expand_reduced(node, cotangent, node.args[0].shape)],
    traits=Trait.REDUCTION | Trait.LINEAR,
)
MAX = Op(
    "max",
    build=lambda node, args: reduce_max(args[0], node.attr),
    evaluate=lambda node, x: x.max(axis=node.attr),
    pull_back=_pull_back_max,
    traits=Trait.REDUCTION | Trait.SELECTS,
)
CONTRACT = Op(
    "contract",
    build=lambda node, args: contract(args[0], args[1], node.attr),
    evaluate=_evaluate_contract,
    pull_back=_pull_back_contract,
    traits=Trait.REDUCTION | Trait.BILINEAR,
    cost=Cost(1, 0.25),
)


# sum(log(x)), compiled as one logarithm of a running product. It has no derivative and is NaN if an element is zero or
# subnormal, so it is valid only in the sampler's final graph.
SUM_OF_LOGS: Op = Op(
    "sum_of_logs",
    build=lambda node, args: make_node(SUM_OF_LOGS, args, ()),
    evaluate=lambda node, x: np.log(x).sum(axis=tuple(range(x.ndim - 1))),
)


def _reduce(op: Op, x: Node, axis: Axes, keepdims: bool) -> Node:
    axes = tuple(sorted(normalise_axes(axis, x)))
    shape = drop_axes(x.shape, axes)
    result = reshape(x, shape) if math.prod(shape) == x.size else make_node(op, [x], shape, axes)
    return reshape(result, collapse_axes(x.shape, axes)) if keepdims else result


def reduce_sum(x: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Node:
    """Implement `np.sum`."""
    x = as_node(x)
    if x.op is BROADCAST and axis is None and not keepdims and x.size:
        return reduce_sum(x.args[0]) * (x.size / x.args[0].size)
    return _reduce(SUM, x, axis, keepdims)


def reduce_max(x: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Node:
    """Implement `np.max`."""
    x = as_node(x)
    if any(x.shape[reduced_axis] == 0 for reduced_axis in normalise_axes(axis, x)):
        raise ModelError(f"`{x!r}` has shape {x.shape}, and an empty array has no maximum or minimum.")
    return _reduce(MAX, x, axis, keepdims)


def contract(a: Node, b: Node, axes: Sequence[int]) -> Node:
    """Return sum(a * b, axes) without materialising the product."""
    shape = broadcast_shapes(a.shape, b.shape)
    if math.prod(shape[axis] for axis in axes) == 1:
        return reshape(a * b, drop_axes(shape, axes))
    if broadcast_shapes(strip_broadcast(a).shape, strip_broadcast(b).shape) == shape:
        a, b = strip_broadcast(a), strip_broadcast(b)
    return make_node(CONTRACT, [a, b], drop_axes(shape, axes), tuple(axes))


def get_broadcast_axes(shape: Shape, target: Shape) -> list[int]:
    """Return the axes of `target` along which an array of `shape` is broadcast."""
    padded = (1,) * (len(target) - len(shape)) + shape
    return [axis for axis, length in enumerate(target) if padded[axis] != length]


def sum_to_shape(x: Node, shape: Shape) -> Node:
    """Sum `x` to `shape`: the adjoint of broadcasting."""
    return x if x.shape == shape else reshape(reduce_sum(x, get_broadcast_axes(shape, x.shape)), shape)


def matmul(a: ArrayLike, b: ArrayLike) -> Node:
    a, b = as_node(a), as_node(b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ModelError(
            f"`{a!r} @ {b!r}` has shapes {a.shape} and {b.shape}; the column count of the first must "
            "equal the row count of the second."
        )
    if b.ndim == 1:
        return contract(a, b, [a.ndim - 1])
    right = b if a.ndim == 1 or b.ndim == 2 else expand_dims(b, -3)
    left = expand_dims(a, -1)
    return contract(left, right, [max(left.ndim, right.ndim) - 2])
