"""Vectors of eight doubles in Numba code, and calls from Numba into a compiled model.

Numba's own vectoriser leaves short loops scalar, and most posteriors have few dimensions.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic, models, overload, register_model

from bayesvet.compiler.ir import LANES

intrinsic: Any = numba_intrinsic  # whose annotations count the typing context as an argument
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_INT32 = ir.IntType(32)


class _VectorType(types.Type):
    pass


_vector = _VectorType("bayesvet.vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _get_pointer(context: Any, builder: Any, array_type: Any, array: Any, row: Any, column: Any) -> Any:
    matrix = context.make_array(array_type)(context, builder, array)
    return cgutils.get_item_pointer(context, builder, array_type, matrix, [row, column])


def _get_vector_pointer(context: Any, builder: Any, *location: Any) -> Any:
    return builder.bitcast(_get_pointer(context, builder, *location), _VECTOR.as_pointer())


def _shuffle(builder: Any, a: Any, b: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT32, LANES), indices))


@intrinsic
def load(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """matrix[row, column : column + 8]"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, matrix, *args), align=8)

    return _vector(matrix, types.intp, types.intp), generate


@intrinsic
def store(typing: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """matrix[row, column : column + 8] = value"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _get_vector_pointer(context, builder, matrix, *args[:3]), align=8)

    return types.none(matrix, types.intp, types.intp, _vector), generate


def _emit_splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.Constant(_VECTOR, None), scalar, _INT32(0))
    return _shuffle(builder, first, first, [0] * LANES)


@intrinsic
def splat(typing: Any, scalar: Any) -> Any:
    """Broadcast `scalar` to every lane."""
    return _vector(types.float64), lambda context, builder, signature, args: _emit_splat(builder, args[0])


@intrinsic
def load_broadcast(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """splat(matrix[row, column]), without Numba's tests for negative indices."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_splat(builder, builder.load(_get_pointer(context, builder, matrix, *args)))

    return _vector(matrix, types.intp, types.intp), generate


@intrinsic
def sum_lanes(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (value,) = args
        for shift in (4, 2, 1):
            value = builder.fadd(value, _shuffle(builder, value, value, [i ^ shift for i in range(LANES)]))
        return builder.extract_element(value, _INT32(0))

    return types.float64(_vector), generate


@intrinsic
def transpose(
    typing: Any, source: Any, row: Any, column: Any, target: Any, target_row: Any, target_column: Any
) -> Any:
    """Copy the 8 x 8 block at (row, column), transposed, to `target`, by three perfect shuffles."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def get_row_pointers(array_type: Any, array: Any, first: Any, column: Any) -> list[Any]:
            rows = [builder.add(first, first.type(i)) for i in range(LANES)]
            return [_get_vector_pointer(context, builder, array_type, array, row, column) for row in rows]

        vectors = [builder.load(pointer, align=8) for pointer in get_row_pointers(source, *args[:3])]
        halves = [[i // 2 + half + LANES * (i % 2) for i in range(LANES)] for half in (0, 4)]
        for _ in range(3):
            pairs = zip(vectors[:4], vectors[4:], strict=True)
            vectors = [_shuffle(builder, a, b, half) for a, b in pairs for half in halves]
        for vector, pointer in zip(vectors, get_row_pointers(target, *args[3:]), strict=True):
            builder.store(vector, pointer, align=8)

    return types.none(source, types.intp, types.intp, target, types.intp, types.intp), generate


@intrinsic
def call_kernel(typing: Any, addresses: Any, inputs: Any, outputs: Any) -> Any:
    """Evaluate one batch. `addresses` comes from `Kernel.addresses`; the arrays are (element, lane)."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, count = cgutils.voidptr_t, ir.IntType(64)
        function, table, scratch = cgutils.unpack_tuple(builder, args[0])
        buffers = [
            builder.bitcast(context.make_array(array_type)(context, builder, array).data, pointer)
            for array_type, array in zip((inputs, outputs), args[1:], strict=True)
        ]
        function_type = ir.FunctionType(ir.VoidType(), [count, *[pointer] * 4]).as_pointer()
        others = [builder.inttoptr(address, pointer) for address in (table, scratch)]
        builder.call(builder.inttoptr(function, function_type), [count(1), *buffers, *others])

    return types.none(addresses, inputs, outputs), generate


def _define_operator(functions: list[Any], instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=["contract"])

        return _vector(_vector, _vector), generate

    def implementation(a, b):  # type: ignore[no-untyped-def]  # Numba compares the two signatures
        return (lambda a, b: apply(a, b)) if a == _vector and b == _vector else None

    for function in functions:
        overload(function)(implementation)


_define_operator([operator.add, operator.iadd], "fadd")
_define_operator([operator.sub, operator.isub], "fsub")
_define_operator([operator.mul], "fmul")
_define_operator([operator.truediv], "fdiv")
