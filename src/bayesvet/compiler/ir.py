"""A builder of textual LLVM IR. A `Vector` is a SIMD value whose operators append instructions."""

import struct
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

LANES = 8
FLOAT, INTEGER, MASK = f"<{LANES} x double>", f"<{LANES} x i64>", f"<{LANES} x i1>"


def _make_binary(float_opcode: str, integer_opcode: str, reflected: bool = False) -> Callable[..., Vector]:
    def apply(self: Vector, other: Vector | float) -> Vector:
        left, right = self, self.builder.splat(other, self.type)
        if reflected:
            left, right = right, left
        instruction = float_opcode if self.type == FLOAT else integer_opcode
        return self.builder.emit_vector(self.type, f"{instruction} {left}, {right.name}")

    return apply


def _make_comparison(float_opcode: str, integer_opcode: str) -> Callable[..., Vector]:
    def apply(self: Vector, other: Vector | float) -> Vector:
        instruction = f"fcmp {float_opcode}" if self.type == FLOAT else f"icmp {integer_opcode}"
        right = self.builder.splat(other, self.type)
        return self.builder.emit_vector(MASK, f"{instruction} {self}, {right.name}")

    return apply


class Vector:
    """A vector of doubles, 64-bit integers or booleans. Comparisons with NaN are false, except `!=`."""

    __slots__ = ("builder", "name", "type")

    def __init__(self, builder: FunctionBuilder, type: str, name: str) -> None:
        self.builder, self.type, self.name = builder, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    # `contract` allows fused multiply-add. No flag assumes away NaN or infinity.
    __add__ = __radd__ = _make_binary("fadd contract", "add")
    __mul__ = __rmul__ = _make_binary("fmul contract", "mul")
    __sub__ = _make_binary("fsub contract", "sub")
    __rsub__ = _make_binary("fsub contract", "sub", reflected=True)
    __truediv__, __rtruediv__ = _make_binary("fdiv", "sdiv"), _make_binary("fdiv", "sdiv", True)
    __and__, __or__, __xor__ = _make_binary("", "and"), _make_binary("", "or"), _make_binary("", "xor")
    __lshift__, __rshift__ = _make_binary("", "shl"), _make_binary("", "lshr")
    __lt__, __le__ = _make_comparison("olt", "slt"), _make_comparison("ole", "sle")
    __gt__, __ge__ = _make_comparison("ogt", "sgt"), _make_comparison("oge", "sge")
    __eq__: Any = _make_comparison("oeq", "eq")
    __ne__: Any = _make_comparison("une", "ne")

    def __neg__(self) -> Vector:
        if self.type != FLOAT:
            return 0 - self
        negative = self.builder.emit_vector(FLOAT, f"fneg {self}")
        self.builder.negated_names[negative.name] = self.name
        return negative

    def __invert__(self) -> Vector:
        return self ^ (1 if self.type == MASK else -1)

    def __abs__(self) -> Vector:
        """Emit the same instruction for x and -x, so that common subexpression elimination merges them."""
        name = self.name
        while name in self.builder.negated_names:
            name = self.builder.negated_names[name]
        return Vector(self.builder, FLOAT, name).call_intrinsic("fabs")

    def call_intrinsic(self, name: str, *others: Vector | float) -> Vector:
        """Call the LLVM intrinsic `name` on doubles, such as `sqrt` or `copysign`."""
        return self.builder.call(f"llvm.{name}.v{LANES}f64", self, *map(self.builder.splat, others))

    def bitcast(self) -> Vector:
        """Reinterpret doubles as integers, or integers as doubles."""
        target = INTEGER if self.type == FLOAT else FLOAT
        return self.builder.emit_vector(target, f"bitcast {self} to {target}")

    def select(self, if_true: Vector | float, if_false: Vector | float) -> Vector:
        """Select per lane by this mask. Two Python scalars are treated as doubles."""
        type = next((operand.type for operand in (if_true, if_false) if isinstance(operand, Vector)), FLOAT)
        operands = [self.builder.splat(operand, type) for operand in (if_true, if_false)]
        return self.builder.emit_vector(type, f"select {self}, {operands[0]}, {operands[1]}")


class FunctionBuilder:
    """Builds the body of one function, with scoped common subexpression elimination."""

    def __init__(self) -> None:
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.callee_arities: dict[str, int] = {}
        self.negated_names: dict[str, str] = {}  # name of -x -> name of x
        self._name_count = 0
        self._block = "entry"
        self._subexpressions: ChainMap[str, str] = ChainMap()

    def new_name(self) -> str:
        self._name_count += 1
        return f"%v{self._name_count}"

    def emit(self, instruction: str) -> str:
        """Append `instruction` unconditionally, as a load requires, and return the name of its result."""
        name = self.new_name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def emit_pure(self, instruction: str) -> str:
        for scope in self._subexpressions.maps:
            if instruction in scope:
                return scope[instruction]
        name = self._subexpressions[instruction] = self.emit(instruction)
        return name

    def emit_vector(self, type: str, instruction: str) -> Vector:
        return Vector(self, type, self.emit_pure(instruction))

    def splat(self, value: Vector | float, type: str = FLOAT) -> Vector:
        """Broadcast a Python scalar to every lane. A `Vector` is returned unchanged."""
        if isinstance(value, Vector):
            return value
        if type == FLOAT:
            return Vector(self, type, f"splat (double 0x{struct.pack('>d', value).hex()})")
        return Vector(self, type, f"splat ({'i64' if type == INTEGER else 'i1'} {int(value)})")

    def call(self, function: str, *args: Vector) -> Vector:
        """Call the side-effect-free `function` on vectors of doubles."""
        self.callee_arities[function] = len(args)
        return self.emit_vector(FLOAT, f"call {FLOAT} @{function}({', '.join(map(str, args))})")

    def load(self, pointer: str) -> Vector:
        return Vector(self, FLOAT, self.emit(f"load {FLOAT}, ptr {pointer}, align 8"))

    def store(self, value: Vector, pointer: str) -> None:
        self.lines.append(f"store {value}, ptr {pointer}, align 8")

    def allocate_stack(self, size: int = 1) -> str:
        """Allocate stack space for `size` vectors, which LLVM promotes to registers where it can."""
        name = self.new_name()
        self.prologue.append(f"{name} = alloca [{size} x {FLOAT}], align 64")
        return name

    @contextmanager
    def loop(self, stop: int | str, start: int | str = 0) -> Iterator[str]:
        """Emit `for i in range(start, stop)` over 64-bit integers, and yield the name of i."""
        counter, incremented = self.new_name(), self.new_name()
        head, body, latch, end = (f"{part}{self._name_count}" for part in ("head", "body", "latch", "end"))
        self.lines.append(f"br label %{head}\n{head}:")
        self.lines.append(f"{counter} = phi i64 [{start}, %{self._block}], [{incremented}, %{latch}]")
        in_range = self.emit(f"icmp slt i64 {counter}, {stop}")
        self.lines.append(f"br i1 {in_range}, label %{body}, label %{end}\n{body}:")
        self._block, self._subexpressions = body, self._subexpressions.new_child()
        yield counter
        self.lines += [f"br label %{latch}\n{latch}:", f"{incremented} = add nsw i64 {counter}, 1"]
        self.lines.append(f"br label %{head}\n{end}:")
        self._block, self._subexpressions = end, self._subexpressions.parents

    def format_module(self, signature: str, result: str = "void") -> str:
        """Return a module that defines this function with `signature`, and declares its callees."""
        declarations = [
            f"declare {FLOAT} @{name}({', '.join([FLOAT] * arity)}) nounwind willreturn memory(none)"
            for name, arity in self.callee_arities.items()
        ]
        header = f'define {signature} nounwind "min-legal-vector-width"="512" {{\nentry:'
        return "\n".join([*declarations, header, *self.prologue, *self.lines, f"ret {result}", "}"])
