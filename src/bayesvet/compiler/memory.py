"""Memory allocation for generated code, and strided views."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal

import numpy as np

from bayesvet.compiler.ir import FLOAT, LANES, FunctionBuilder, Vector
from bayesvet.graph.node import INDEX, Node, Shape

# lanes: one vector per element; data: one double shared by all lanes; index: a stored 32-bit index; range: a computed
# index; register: a loaded vector.
type StorageKind = Literal["lanes", "data", "index", "range", "register"]
_IR_TYPES = {"lanes": FLOAT, "data": "double", "index": "i32"}

_MAX_STACK_ARRAY_SIZE = 32  # larger arrays are allocated in the scratch buffer
_MAX_STACK_SIZE = 1024


def get_row_major_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, eq=False)
class View:
    """Element (i, j, ...) is at `base + offset + i * strides[0] + j * strides[1] + ...`."""

    builder: FunctionBuilder
    kind: StorageKind
    base: Any
    shape: Shape
    strides: Shape
    offset: int = 0

    def __getitem__(self, key: int | str | tuple[int | str, ...]) -> View:
        return reduce(View.index_axis, key if isinstance(key, tuple) else [key], self)

    def index_axis(self, index: int | str, axis: int = 0) -> View:
        """Select `index` along `axis`, which is dropped. `index` is an int or the name of a run-time value."""
        stride = self.strides[axis]
        base, offset = self.base, self.offset
        if isinstance(index, int):
            offset += index * stride
        elif stride:
            step = index if stride == 1 else self.builder.emit_pure(f"mul nsw i64 {index}, {stride}")
            base = self._offset_pointer(step)
        shape, strides = (sizes[:axis] + sizes[axis + 1 :] for sizes in (self.shape, self.strides))
        return View(self.builder, self.kind, base, shape, strides, offset)

    def slice_axis(self, indices: range, axis: int) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(indices), strides[axis] * indices.step
        offset = self.offset + indices.start * self.strides[axis]
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def transpose(self, order: Shape) -> View:
        shape, strides = (tuple(sizes[axis] for axis in order) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: Shape) -> View:
        strides = tuple(0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + strides)

    def reshape(self, shape: Shape) -> View | None:
        """Return a view of `shape`, or None if that requires a copy."""
        lengths = tuple(length for length in self.shape if length != 1)
        strides = tuple(stride for n, stride in zip(self.shape, self.strides, strict=True) if n != 1)
        if lengths == tuple(length for length in shape if length != 1):
            remaining = iter(strides)
            return replace(self, shape=shape, strides=tuple(0 if n == 1 else next(remaining) for n in shape))
        is_contiguous = strides == get_row_major_strides(lengths)
        return replace(self, shape=shape, strides=get_row_major_strides(shape)) if is_contiguous else None

    def _offset_pointer(self, step: int | str) -> str:
        if self.kind == "range":
            return self.builder.emit_pure(f"add nsw i64 {self.base}, {step}")
        return self.builder.emit_pure(f"getelementptr {_IR_TYPES[self.kind]}, ptr {self.base}, i64 {step}")

    @property
    def pointer(self) -> str:
        return self._offset_pointer(self.offset) if self.offset else str(self.base)

    def load(self) -> Vector:
        if self.kind == "register":
            return self.base
        if self.kind == "lanes":
            return self.builder.load(self.pointer)
        scalar = self.builder.emit(f"load double, ptr {self.pointer}, align 8")
        inserted = self.builder.emit(f"insertelement {FLOAT} poison, double {scalar}, i64 0")
        splat = f"shufflevector {FLOAT} {inserted}, {FLOAT} poison, <{LANES} x i32> zeroinitializer"
        return Vector(self.builder, FLOAT, self.builder.emit(splat))

    def store(self, value: Vector) -> None:
        self.builder.store(value, self.pointer)

    def load_index(self) -> int | str:
        """Return the value of a scalar index view."""
        if self.kind == "range":
            return self.offset if self.base == 0 else self.pointer
        loaded = self.builder.emit(f"load i32, ptr {self.pointer}, align 4")
        return self.builder.emit(f"zext i32 {loaded} to i64")


def wrap_register(value: Vector) -> View:
    return View(value.builder, "register", value, (), ())


class Allocator:
    """Allocates the stack, scratch space and constants of one function.

    Constants are read through an address table, so the code depends on the shapes of the data but not its values.
    """

    def __init__(self, builder: FunctionBuilder) -> None:
        self.builder = builder
        self.scratch_size = 0
        self.scalars: list[float] = []
        self.arrays: list[np.ndarray] = []  # the table's first entry is `scalars`; these follow
        self._constants: dict[Node, View] = {}
        self._stack_size = 0
        self._scalars_pointer = self._load_table_entry(0)

    def allocate(self, shape: Shape) -> View:
        size, strides = math.prod(shape), get_row_major_strides(shape)
        if size <= _MAX_STACK_ARRAY_SIZE and self._stack_size < _MAX_STACK_SIZE:
            self._stack_size += size
            return View(self.builder, "lanes", self.builder.allocate_stack(size), shape, strides)
        self.scratch_size += size
        return View(self.builder, "lanes", "%scratch", shape, strides, self.scratch_size - size)

    def constant(self, node: Node) -> View:
        if node not in self._constants:
            self._constants[node] = self._allocate_constant(node)
        return self._constants[node]

    def _allocate_constant(self, node: Node) -> View:
        value = node.attr
        if isinstance(value, int):
            return View(self.builder, "range", 0, (), (), value)
        if isinstance(value, range):
            return View(self.builder, "range", 0, node.shape, (value.step,), value.start)
        if not node.shape and node.op is not INDEX:
            if float(value) in (0, 0.5, -0.5, 1, -1, 2, np.inf, -np.inf):
                return wrap_register(self.builder.splat(float(value)))
            self.scalars.append(float(value))
            return View(self.builder, "data", self._scalars_pointer, (), (), len(self.scalars) - 1)
        self.arrays.append(np.ascontiguousarray(value, dtype=np.uint32 if node.op is INDEX else np.float64))
        kind: StorageKind = "index" if node.op is INDEX else "data"
        pointer = self._load_table_entry(len(self.arrays))
        return View(self.builder, kind, pointer, node.shape, get_row_major_strides(node.shape))

    def _load_table_entry(self, index: int) -> str:
        entry, pointer = self.builder.new_name(), self.builder.new_name()
        self.builder.prologue.append(f"{entry} = getelementptr ptr, ptr %table, i64 {index}")
        self.builder.prologue.append(f"{pointer} = load ptr, ptr {entry}")
        return pointer
