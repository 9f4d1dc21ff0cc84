"""The response surface of a model function, which is traced again with other arguments."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import numpy as np
import pandas as pd

from bayesvet.distributions.categorical import LevelDistribution
from bayesvet.distributions.truncated import remove_censoring
from bayesvet.effects.rows import decode_values, get_codes
from bayesvet.errors import DataError, OptionError
from bayesvet.graph.node import Node, as_node, substitute
from bayesvet.graph.ops.elementwise import broadcast
from bayesvet.models.expectation import build_expected_value, build_median
from bayesvet.models.integration import Integral
from bayesvet.models.metadata import Categories
from bayesvet.models.model import Draws, Model
from bayesvet.models.new_data import get_column_names, get_shape, is_table
from bayesvet.models.prediction import build_prediction_model
from bayesvet.models.surface import Columns, Estimand, ResponseSurface, RowGraph, Slope, validate_choice
from bayesvet.tables.columns import CategoricalColumn, find_column, read_categories, read_numbers

# The central difference of order 6, by multiple of the step (Fornberg 1988, Mathematics of Computation 51, table 1).
_STENCIL_WEIGHTS = {1: 3 / 4, 2: -3 / 20, 3: 1 / 60}
_RELATIVE_STEP = 2.0**-8


class FunctionSurface(ResponseSurface):
    """The columns are the function's numbers, its vectors of one value a row, and the columns of its tables."""

    is_rowwise = False

    def __init__(self, model: Model, draws: Draws, estimand: Estimand, observed_name: str | None) -> None:
        if estimand.groups != "fitted" or estimand.scale == "link":
            raise OptionError(
                f"`{model.name}` is a model function, whose groups and link are not known, so groups= and "
                'scale="link" need a formula. For an argument of its distribution, use parameter=.'
            )
        if observed_name is not None or len(model.observed) != 1:
            validate_choice("observed", observed_name, list(model.observed))
        self._model, self._draws, self.estimand, self.parameters = model, draws, estimand, model.parameters
        self._observed = observed = model.observed[observed_name or next(iter(model.observed))]
        if observed.value.ndim != 1:
            raise DataError(
                f"`{observed.name}` has shape {observed.value.shape}, but effects need one value a row."
            )
        self.labels, self.weights, self.inverse = (
            pd.RangeIndex(len(observed.value)),
            observed.weights,
            as_node,
        )
        self.response_name, self.notes = estimand.parameter or observed.name, []
        self._owners: dict[str, str] = {}  # by column, the argument that is or holds it
        self._fitted: dict[str, pd.Series] = {}
        self._collect_columns()
        self.columns = {name: _read_values(values) for name, values in self._fitted.items()}
        self.input_names = self.predictor_names = [
            name for name, values in self._fitted.items() if not np.array_equal(values, observed.value)
        ]
        self.optional_names = [
            name
            for name, owner in self._owners.items()
            if name != owner or isinstance(model.arguments[name], Real)
        ]
        self.quantity = f"{'median' if estimand.scale == 'median' else 'expected value'} of `{observed.name}`"
        if (distribution := remove_censoring(observed.distribution)) is not observed.distribution:
            self.quantity += " without censoring"
        if estimand.parameter is not None:
            validate_choice("parameter", estimand.parameter, [n.rstrip("_") for n in distribution.arguments])
            self.quantity = f"parameter `{estimand.parameter}`"
        elif isinstance(observed.distribution, LevelDistribution):
            self.quantity = f"probability of each level of `{observed.name}`"
            self.levels = [str(code) for code in range(observed.distribution.probabilities().shape[-1])]

    def _collect_columns(self) -> None:
        row_count = len(self.labels)
        for argument, value in self._model.arguments.items():
            candidates = {name: value[name] for name in get_column_names(value)} or {argument: value}
            for name, values in candidates.items():
                is_scalar = name == argument and isinstance(values, Real)
                is_vector = get_shape(values) == (row_count,) and np.ndim(np.asarray(values)[0]) == 0
                if isinstance(name, str) and (is_scalar or is_vector):
                    self._owners[name] = argument
                    self._fitted[name] = pd.Series(np.broadcast_to(values, row_count), name=name)

    def read_columns(self, table: pd.DataFrame, names: Sequence[str]) -> Columns:
        columns: dict[str, np.ndarray | Categories] = {}
        for name in names:
            fitted = self.columns[name]
            if isinstance(fitted, np.ndarray):
                columns[name] = read_numbers(find_column(table, name))
            else:
                column = read_categories(find_column(table, name))
                columns[name] = column.recode(
                    list(dict.fromkeys(fitted.levels + column.levels)), ordered=False
                )
        return columns

    def build_rows(
        self,
        columns: Columns,
        labels: pd.Index,
        recorded: Columns | None = None,
        slope: Slope | None = None,
    ) -> RowGraph:
        graph = self._trace_rows(columns, len(labels))
        if slope is None:
            return graph
        x, fitted = get_codes(columns[slope.name]), get_codes(self.columns[slope.name])
        scale = np.full(len(x), np.std(fitted) or abs(fitted[0]) or 1.0)
        # A positive column may enter through its logarithm, which varies on the scale of the value itself.
        step = _RELATIVE_STEP * (np.minimum(scale, x) if min(x.min(), fitted.min()) > 0 else scale)
        derivative = as_node(0.0)
        for multiple, weight in _STENCIL_WEIGHTS.items():
            high, low = (
                self._trace_rows({**columns, slope.name: x + sign * multiple * step}, len(x)).value.integrand
                for sign in (1, -1)
            )
            derivative = derivative + (high - low) * (weight / step).reshape(-1, *(1,) * (high.ndim - 1))
        return replace(graph, value=Integral(derivative))

    def _trace_rows(self, columns: Columns, row_count: int) -> RowGraph:
        changes = self._build_arguments(columns, row_count)
        traced = build_prediction_model(self._model, self._draws, changes) if changes else self._model
        nodes = {p.node: self.parameters[name].node for name, p in traced.parameters.items()}
        distribution = remove_censoring(traced.observed[self._observed.name].distribution).map_arguments(
            lambda node, _: substitute([node], nodes)[0]
        )
        value: Node
        if (name := self.estimand.parameter) is not None:
            value = vars(distribution)[name if name in distribution.arguments else f"{name}_"]
        elif self.estimand.scale == "median":
            value = build_median(distribution, as_node)
        else:
            return RowGraph(
                build_expected_value(distribution, row_count, as_node, ()), self.parameters, distribution
            )
        return RowGraph(Integral(broadcast(value, (row_count,))), self.parameters, distribution)

    def _build_arguments(self, columns: Columns, row_count: int) -> dict[str, object]:
        """Return the arguments that differ from the fitted ones, in their fitted types where possible."""
        arrays = {name: self._restore_type(name, column) for name, column in columns.items()}
        changed = {
            self._owners[name]
            for name, array in arrays.items()
            if not np.array_equal(array, self._fitted[name])
        }
        changes: dict[str, object] = {}
        for argument in sorted(changed):
            fitted = self._model.arguments[argument]
            held = {name: array for name, array in arrays.items() if self._owners[name] == argument}
            if isinstance(fitted, Real):
                if np.ptp(held[argument].astype(float)):
                    raise DataError(
                        f"`{argument}` is one number in `{self._model.name}`, so it cannot vary by row."
                    )
                changes[argument] = held[argument][0].item()
            elif isinstance(fitted, dict):
                changes[argument] = {
                    key: v for key, v in fitted.items() if get_shape(v) != (len(self.labels),)
                } | held
            else:
                changes[argument] = pd.DataFrame(held) if is_table(fitted) else held[argument]
        return changes

    def _restore_type(self, name: str, column: np.ndarray | Categories) -> np.ndarray:
        fitted = self._fitted[name].to_numpy()
        if not isinstance(column, np.ndarray):
            return decode_values(column, column.codes)
        converted = column.astype(fitted.dtype)
        return converted if np.array_equal(converted, column) else column


def _read_values(values: pd.Series) -> np.ndarray | CategoricalColumn:
    return values.to_numpy(dtype=float) if values.dtype.kind in "biuf" else read_categories(values)
