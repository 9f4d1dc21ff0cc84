"""A compiled graph and its calling convention."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from bayesvet.compiler.codegen import BlockEmitter, wrap_view
from bayesvet.compiler.fusion import make_write
from bayesvet.compiler.instructions import compile_library_functions
from bayesvet.compiler.ir import LANES, FunctionBuilder
from bayesvet.compiler.jit import compile_cached
from bayesvet.compiler.memory import Allocator, View
from bayesvet.errors import LimitError, ModelError
from bayesvet.graph.node import Node, find_inputs
from bayesvet.runtime.threads import split_row_blocks, thread_map

MAX_SCRATCH_BYTES = 4 * 2**30
_ELEMENTS_PER_TASK = 2**20  # a few milliseconds
_TRANSPOSE_COST = 8  # of moving an element into or out of the lanes, relative to reading it
_KERNEL_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 4)


def allocate_aligned(*shape: int) -> np.ndarray:
    """Return zeros of `shape` aligned to a cache line, so that no SIMD vector straddles two."""
    size = math.prod(shape)
    buffer = np.zeros(size + 8)
    start = -buffer.ctypes.data % 64 // 8
    return buffer[start : start + size].reshape(shape)


def to_lanes(points: np.ndarray) -> np.ndarray:
    """Transpose `points` from (point, element) to (batch, element, lane), padding with the last point."""
    count, size = points.shape
    full_count, remainder = divmod(count, LANES)
    lanes = allocate_aligned(math.ceil(count / LANES), size, LANES)
    lanes[:full_count] = points[: full_count * LANES].reshape(full_count, LANES, size).transpose(0, 2, 1)
    if remainder:
        lanes[-1] = points[np.minimum(full_count * LANES + np.arange(LANES), count - 1)].T
    return lanes


def copy_from_lanes(lanes: np.ndarray, points: np.ndarray) -> None:
    """Fill the contiguous array `points` (point, element) from `lanes` (batch, element, lane)."""
    full_count, remainder = divmod(len(points), LANES)
    batches = points[: full_count * LANES].reshape(full_count, LANES, points.shape[1])
    batches[...] = lanes[:full_count].transpose(0, 2, 1)
    if remainder:
        points[full_count * LANES :] = lanes[full_count, :, :remainder].T


def _bind_buffer(builder: FunctionBuilder, pointer: str, batch: str, nodes: Sequence[Node]) -> list[Node]:
    """Return a view for each of `nodes`, flattened and consecutive in one `batch` of the buffer at `pointer`."""
    size = sum(node.size for node in nodes)
    flat = View(builder, "lanes", pointer, (1, size), (size, 1))[batch]
    views, start = [], 0
    for node in nodes:
        view = flat.slice_axis(range(start, start := start + node.size), 0).reshape(node.shape)
        assert view is not None
        views.append(wrap_view(view))
    return views


def generate_kernel(inputs: Sequence[Node], outputs: Sequence[Node]) -> tuple[str, Allocator]:
    """Return the LLVM IR of `kernel(count, inputs, outputs, table, scratch)`, which evaluates `count` batches."""
    if unbound := set(find_inputs(outputs)) - set(inputs):
        raise ModelError(f"`{unbound.pop()!r}` belongs to another model, or to the inside of a bv.scan step.")
    builder = FunctionBuilder()
    allocator = Allocator(builder)
    with builder.loop("%count") as batch:
        targets = _bind_buffer(builder, "%outputs", batch, outputs)
        bindings = dict(zip(inputs, _bind_buffer(builder, "%inputs", batch, inputs), strict=True))
        statements = list(map(make_write, targets, outputs, strict=True))
        BlockEmitter(allocator).emit_statements(statements, bindings)
    pointers = ", ".join(f"ptr noalias %{name}" for name in ("inputs", "outputs", "table", "scratch"))
    return builder.format_module(f"void @kernel(i64 %count, {pointers})"), allocator


class Kernel:
    """Machine code for `outputs` as a function of `inputs`, each side flattened into one vector per lane.

    A kernel may be called from several threads at once, each with a scratch buffer of its own.
    """

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        ir, allocator = generate_kernel(inputs, outputs)
        if (scratch_bytes := allocator.scratch_size * LANES * 8) > MAX_SCRATCH_BYTES:
            raise LimitError(
                f"The model's intermediate arrays need {scratch_bytes / 2**30:.0f} GB, and the limit is "
                f"{MAX_SCRATCH_BYTES // 2**30} GB; look for a broadcast that makes an array too large."
            )
        self.input_size = sum(node.size for node in inputs)
        self.output_size = sum(node.size for node in outputs)
        self._scratch_size = allocator.scratch_size
        self._code = compile_cached(ir, "kernel", compile_library_functions(allocator.builder))
        self._constants = [np.array(allocator.scalars, dtype=np.float64), *allocator.arrays]
        self._table = np.array([array.ctypes.data for array in self._constants], dtype=np.uintp)
        self._batch_cost = sum(array.size for array in self._constants) + self._scratch_size
        self._batch_cost += _TRANSPOSE_COST * (self.input_size + self.output_size)
        self._function = _KERNEL_SIGNATURE(self._code.address)

    def allocate_scratch(self) -> np.ndarray:
        return allocate_aligned(self._scratch_size, LANES)

    def get_addresses(self, scratch: np.ndarray) -> tuple[int, int, int]:
        """Return the function, table and `scratch` addresses for Numba. The caller keeps kernel and buffer alive."""
        return self._code.address, self._table.ctypes.data, scratch.ctypes.data

    def evaluate_lanes(self, lanes: np.ndarray) -> np.ndarray:
        """Map `lanes` (batch, input_size, lane) to an array (batch, output_size, lane)."""
        if lanes.shape[1:] != (self.input_size, LANES):
            raise ValueError(f"expected {self.input_size} inputs in {LANES} lanes, got shape {lanes.shape}")
        lanes = np.ascontiguousarray(lanes, dtype=np.float64)
        results, scratch = allocate_aligned(len(lanes), self.output_size, LANES), self.allocate_scratch()
        self._function(len(lanes), lanes.ctypes.data, results.ctypes.data, *self.get_addresses(scratch)[1:])
        return results

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Map `points` (point, input_size) to an array (point, output_size), in parallel if it is large."""
        results = np.empty((len(points), self.output_size))

        def evaluate_batches(batches: slice) -> None:
            rows = slice(batches.start * LANES, batches.stop * LANES)
            copy_from_lanes(self.evaluate_lanes(to_lanes(points[rows])), results[rows])

        batch_count = math.ceil(len(points) / LANES)
        thread_map(evaluate_batches, split_row_blocks(batch_count, self._batch_cost, _ELEMENTS_PER_TASK))
        return results
