"""Evaluates the graphs of a model at many draws, in blocks, so that no draws-by-rows matrix is held in memory."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bayesvet.compiler.ir import LANES
from bayesvet.compiler.kernel import Kernel, to_lanes
from bayesvet.graph.analysis.row_dependence import select_rows
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.node import Node, find_inputs, sort_nodes
from bayesvet.graph.ops.elementwise import broadcast_shapes
from bayesvet.graph.ops.scan import SCAN
from bayesvet.graph.ops.structure import CONTRACT, reduce_sum, reshape
from bayesvet.graph.passes.simplification import simplify
from bayesvet.graph.traits import Trait
from bayesvet.models.model import Draws, Model
from bayesvet.runtime.threads import split_row_blocks

BLOCK_ELEMENTS = 2**21  # 16 MB of doubles
_MIN_COMPILED_COST = 8e6  # NumPy does this many additions in about the time that compilation takes.

type Rows = slice | np.ndarray  # indices along the first axis


def estimate_cost(outputs: Sequence[Node], is_compiled: bool = True) -> float:
    """Estimate the cost of one evaluation of `outputs`, in additions, as compiled code or else by NumPy."""
    cost = 0.0
    for node in sort_nodes(outputs):
        if node.op is SCAN:
            cost += node.attr.length * estimate_cost(node.attr.updates + node.attr.outputs, is_compiled)
        elif node.args:
            shape = broadcast_shapes(*(arg.shape for arg in node.args)) if node.op is CONTRACT else node.shape
            pass_count = len(node) if Trait.CUBIC in node.op.traits else 1
            cost += (
                math.prod(shape) * pass_count * (node.op.cost.compiled if is_compiled else node.op.cost.numpy)
            )
    return cost


def _should_compile(outputs: Sequence[Node], point_count: int) -> bool:
    return point_count * estimate_cost(outputs, is_compiled=False) > _MIN_COMPILED_COST


def flatten_points(values: Sequence[np.ndarray], point_count: int) -> np.ndarray:
    """Concatenate `values`, each of shape (point, ...), into one array of shape (point, element)."""
    columns = (value.reshape(point_count, value[:1].size) for value in values)
    return np.hstack([np.empty((point_count, 0)), *columns])


def unflatten_points(points: np.ndarray, nodes: Sequence[Node]) -> list[np.ndarray]:
    """Split `points`, of shape (..., element), into views with the shapes of `nodes`."""
    ends = np.cumsum([node.size for node in nodes], dtype=int)
    return [
        points[..., end - node.size : end].reshape(points.shape[:-1] + node.shape)
        for node, end in zip(nodes, ends, strict=True)
    ]


class GraphFunction:
    """`outputs` as a function of their inputs. It is compiled if that is faster for `point_count` points in all."""

    def __init__(self, outputs: Sequence[Node], point_count: int) -> None:
        self.outputs, self.inputs = list(outputs), find_inputs(outputs)
        self._kernel = (
            Kernel(self.inputs, simplify(outputs)) if _should_compile(outputs, point_count) else None
        )

    def __call__(self, values: Mapping[Node, np.ndarray], point_count: int) -> list[np.ndarray]:
        """Evaluate at `values`. Inputs and results have shape (point, ...); results may be read-only views."""
        if self._kernel is None:
            return evaluate_batch(self.outputs, values, point_count)
        return unflatten_points(self.flat(values, point_count), self.outputs)

    def flat(self, values: Mapping[Node, np.ndarray], point_count: int) -> np.ndarray:
        """Evaluate at `values`, and return the results concatenated as (point, element)."""
        if self._kernel is None:
            return flatten_points(self(values, point_count), point_count)
        return self._kernel(flatten_points([values[node] for node in self.inputs], point_count))


def count_draws(draws: Draws) -> int:
    return len(next(iter(draws.values())))


def get_input_values(model: Model, draws: Draws, block: slice = slice(None)) -> dict[Node, np.ndarray]:
    """Return the `block` of `draws`, keyed by the parameter nodes of `model`."""
    return {
        parameter.node: draws[name][block] for name, parameter in model.parameters.items() if name in draws
    }


def evaluate_in_blocks(
    model: Model, outputs: Sequence[Node], draws: Draws
) -> Iterator[tuple[slice, list[np.ndarray]]]:
    """Yield consecutive blocks of `draws`, each with the values of `outputs` as (draw, ...)."""
    total_count = count_draws(draws)
    function = GraphFunction(
        list(dict.fromkeys(node for node in outputs if not node.is_constant)), total_count
    )
    elements_per_draw = sum(node.size for node in [*outputs, *function.inputs])
    block_length = max(BLOCK_ELEMENTS // max(elements_per_draw, 1) // LANES, 1) * LANES
    for start in range(0, total_count, block_length):
        block = slice(start, min(start + block_length, total_count))
        length = block.stop - start
        values = dict(
            zip(function.outputs, function(get_input_values(model, draws, block), length), strict=True)
        )
        yield block, evaluate_batch(outputs, values, length)


def evaluate_at_draws(model: Model, outputs: Sequence[Node], draws: Draws) -> list[np.ndarray]:
    """Evaluate `outputs`, graphs over the parameters of `model`, at all `draws`, as (draw, ...)."""
    results = [np.empty((count_draws(draws), *node.shape)) for node in outputs]
    for block, values in evaluate_in_blocks(model, outputs, draws):
        for result, value in zip(results, values, strict=True):
            result[block] = value
    return results


def evaluate_log_priors(model: Model, draws: Draws) -> dict[str, np.ndarray]:
    """Return, by name, the log density of each prior and prior factor at `draws`, summed over its elements."""
    terms = {name: parameter.log_prior for name, parameter in model.parameters.items()}
    terms |= {name: factor.log_density for name, factor in model.factors.items() if factor.is_prior}
    return dict(
        zip(
            terms, evaluate_at_draws(model, [reduce_sum(term) for term in terms.values()], draws), strict=True
        )
    )


def split_rows_evenly(row_count: int, row_size: int, max_size: int = BLOCK_ELEMENTS) -> list[slice]:
    """Split rows into equal blocks of up to about `max_size` elements; at least two if a second thread would help."""
    min_block_count = 2 if row_count * row_size > BLOCK_ELEMENTS // 16 else 1
    block_count = max(math.ceil(row_count * row_size / max_size), min_block_count)
    return split_row_blocks(row_count, 1, math.ceil(row_count / block_count))


class RowFunction:
    """The array `output` at fixed `draws`, as a function of some of its rows.

    Selections of equal length share their machine code, so one that is shorter than `block_length` is padded.
    """

    def __init__(self, model: Model, output: Node, draws: Draws, block_length: int = 0) -> None:
        self.output = output if output.shape else reshape(output, 1)
        self.count, self._block_length = count_draws(draws), block_length
        self._inputs, self._values = find_inputs([output]), get_input_values(model, draws)
        self._lanes = None
        if _should_compile([output], self.count):
            self.output = simplify([self.output])[0]
            self._lanes = to_lanes(flatten_points([self._values[node] for node in self._inputs], self.count))

    def __call__(self, rows: Rows) -> np.ndarray:
        """Return the values in `rows` as (element, draw), with any further axes flattened into the first."""
        indices = np.arange(*rows.indices(len(self.output))) if isinstance(rows, slice) else rows
        size = len(indices) * math.prod(self.output.shape[1:])
        if self._lanes is None:
            (values,) = evaluate_batch(select_rows([self.output], indices), self._values, self.count)
            return np.ascontiguousarray(values.reshape(self.count, size).T)
        padded = select_rows([self.output], np.resize(indices, max(self._block_length, len(indices))))
        lanes = Kernel(self._inputs, padded).evaluate_lanes(self._lanes)
        # NumPy transposes 3 times as fast if each SIMD vector is one opaque element.
        vectors = lanes.view(f"V{lanes.itemsize * LANES}")[:, :size, 0]
        return np.ascontiguousarray(vectors.T).view(float)[:, : self.count]
