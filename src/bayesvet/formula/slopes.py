"""The derivative of a regression's graph in one column of its table.

The terms build their designs once, for copies of the rows at several small offsets of the column. The constants of
that graph are differentiated across the copies, and the chain rule through the rest of the graph is exact. So a term
or a user's function needs no derivative of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesvet.errors import DataError, ModelError
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.model_frame import Column, ModelFrame
from bayesvet.formula.parsing.syntax import Expression
from bayesvet.graph.analysis.row_dependence import find_row_sources, select_rows
from bayesvet.graph.finite_differences import TOLERANCE, differentiate_stencil, list_offsets
from bayesvet.graph.node import CONSTANT, Node, as_node, constant, sort_nodes, substitute, variable
from bayesvet.graph.push_forward import push_forward
from bayesvet.models.surface import Slope
from bayesvet.tables.columns import CategoricalColumn

# The steps are the column's sd over 2 to these powers.
_STEP_EXPONENTS, _REFINED_STEP_EXPONENTS = range(8, 13), range(8, 41)
_MAX_ERROR = 1e-5


def repeat_rows(rows: ModelFrame, count: int) -> ModelFrame:
    indices = np.tile(np.arange(len(rows)), count)
    columns: dict[str, Column] = {
        name: column[indices] if isinstance(column, np.ndarray) else column.select_rows(indices)
        for name, column in rows.columns.items()
    }
    return replace(rows, columns=columns, index=rows.index[indices])


@dataclass(frozen=True, kw_only=True)
class _OffsetEvaluator(Evaluator):
    """Evaluates rows at offsets from those of `centre`. It marks in `is_outside` those outside a function's domain."""

    centre: Evaluator
    is_outside: np.ndarray

    def evaluate_categories(self, node: Expression) -> CategoricalColumn:
        return self.centre.evaluate_categories(node)

    def evaluate_column(self, node: Expression) -> Column:
        try:
            return super().evaluate_column(node)
        except DataError:
            fallback = np.asarray(self.centre.evaluate_column(node))
        with np.errstate(all="ignore"):
            values = self._evaluate_node(node)
        self.is_outside[~np.isfinite(values).reshape(len(values), -1).all(axis=1)] = True
        return np.where(np.isfinite(values), values, fallback)


class Stencil:
    """Copies of the rows of `evaluator` at offsets of the column of `slope`, whose typical variation is `scale`."""

    def __init__(self, evaluator: Evaluator, slope: Slope, scale: float) -> None:
        name, exponents = slope.name, _REFINED_STEP_EXPONENTS if slope.is_refined else _STEP_EXPONENTS
        self.name, self.is_refined, self.scale, self.labels = (
            name,
            slope.is_refined,
            scale,
            evaluator.rows.index,
        )
        x = np.asarray(evaluator.rows.columns[name])
        points = x + list_offsets(scale, exponents)[:, None]
        self.offsets = points - x
        centre = evaluator.with_rows(repeat_rows(evaluator.rows, len(points)))
        rows = replace(centre.rows, columns=centre.rows.columns | {name: points.ravel()})
        is_outside = np.zeros(points.size, dtype=bool)
        self.evaluator = _OffsetEvaluator(
            **vars(centre.with_rows(rows)), centre=centre, is_outside=is_outside
        )
        self.errors = np.zeros(len(x))  # relative, the largest of each row
        self._tangents: dict[Node, tuple[Node, Node]] = {}  # placeholder: (value, derivative)
        self._selected: dict[Node, Node] = {}

    def find_deferred_rows(self) -> np.ndarray | None:
        """Return which rows need smaller steps. With the smallest, raise `DataError` for a row without a slope."""
        if not self.is_refined:
            return ~(self.errors <= TOLERANCE)
        if not self.errors.max() <= _MAX_ERROR:
            raise DataError(
                f"The formula has no finite derivative in {self.name} at row {self.labels[np.argmax(self.errors)]}. "
                "Use a grid of other values, or a contrast."
            )
        return None

    def select_centre(self, node: Node, event_ndim: int = 0) -> Node:
        """Return `node` in the rows without an offset, with a placeholder for each constant that varies."""
        if node.ndim == event_ndim or len(node) != self.offsets.size:
            return node
        for source in find_row_sources(node):
            if source.op is CONSTANT and source not in self._selected:
                self._differentiate_constant(source)
            elif not source.is_constant and any(
                other.op is CONSTANT and self.offsets.size in other.shape for other in sort_nodes([source])
            ):
                raise ModelError(f"A term combines several rows, so {self.name} has no slope. Use contrasts.")
        return select_rows([node], np.arange(len(self.labels)), self._selected)[0]

    def _differentiate_constant(self, source: Node) -> None:
        values = source.value.reshape(*self.offsets.shape, -1)
        if not (is_varying := (values != values[0]).any(axis=(0, 1))).any():
            return
        varying = values[..., is_varying]
        varying[self.evaluator.is_outside.reshape(self.offsets.shape)] = np.nan
        with np.errstate(all="ignore"):
            # A value near 0 has the rounding error of the larger values from which it was computed.
            sizes = (np.abs(varying[0]) + np.abs(varying[0]).mean(axis=0)) / self.scale
            slopes, errors = differentiate_stencil(varying, self.offsets, self.scale)
            relative_errors = np.where(errors == 0, 0, errors / (sizes + np.abs(slopes)))
        self.errors = np.maximum(self.errors, relative_errors.max(axis=1))
        derivative, shape = np.zeros(values.shape[1:]), (len(self.labels), *source.shape[1:])
        derivative[:, is_varying] = slopes
        self._selected[source] = placeholder = variable(self.name, shape)
        self._tangents[placeholder] = (as_node(values[0].reshape(shape)), constant(derivative.reshape(shape)))

    def restore_constants(self, nodes: Sequence[Node]) -> list[Node]:
        """Return `nodes`, which were built from the results of `select_centre`, without placeholders."""
        return substitute(nodes, {node: value for node, (value, _) in self._tangents.items()})

    def differentiate(self, output: Node) -> Node:
        """Return the derivative of each element of `output`, which was built from the results of `select_centre`."""
        tangents = {node: derivative for node, (_, derivative) in self._tangents.items()}
        return self.restore_constants([push_forward(output, tangents)])[0]
