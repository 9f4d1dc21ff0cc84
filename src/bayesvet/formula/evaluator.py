"""Evaluation of the expressions in a formula, by traversal of their syntax trees.

A name resolves only to a column, and a call only to a built-in formula function or one in `functions=`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from bayesvet.errors import BayesvetError, DataError, FormulaError
from bayesvet.formula.functions import (
    REPLACEMENT_ADVICE,
    ROW_WISE_FUNCTIONS,
    STATEFUL_FUNCTIONS,
    SYNONYMS,
    State,
)
from bayesvet.formula.model_frame import Column, ModelFrame, is_logical_column
from bayesvet.formula.parsing.syntax import (
    COMPARISONS,
    Call,
    Chain,
    Expression,
    ListLiteral,
    Literal,
    Name,
    Negation,
    list_column_names,
)
from bayesvet.results.formatting import format_count
from bayesvet.tables.columns import CategoricalColumn, read_categories
from bayesvet.tables.levels import format_label, listing, match_levels
from bayesvet.validation import get_signature

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "&": np.logical_and,
    "|": np.logical_or,
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}


@dataclass(frozen=True)
class Evaluator:
    """Evaluates expressions over `rows`.

    The state that fitting computes (means, knots, levels) is stored by node, and shared with the evaluators
    for new rows.
    """

    rows: ModelFrame
    functions: Mapping[str, Callable[..., Any]]
    weights: np.ndarray | None = None  # The frequency weights of the fitted rows.
    node_states: dict[Expression, State] = field(default_factory=dict)
    is_fitting: bool = True

    def with_rows(self, rows: ModelFrame) -> Evaluator:
        return replace(self, rows=rows, is_fitting=False)

    def get_weighted_state(self, node: Expression) -> State:
        """Return the state of `node`, with the `weights` on which its statistics depend."""
        return self.node_states.setdefault(node, {"weights": self.weights})

    @property
    def uses_weights(self) -> bool:
        """Whether other weights could change a value that has been evaluated."""
        return any("weights" in state for state in self.node_states.values())

    def evaluate_column(self, node: Expression) -> Column:
        """Return `node` for every row: categories, or finite numbers of shape (row,) or (row, column)."""
        with np.errstate(all="ignore"):
            value = self._evaluate_node(node)
        if isinstance(value, CategoricalColumn):
            return value
        values = self._convert_to_numbers(value, node)
        values = np.full(len(self.rows), values) if values.ndim == 0 else values
        if not np.isfinite(values).all():
            index = tuple(np.argwhere(~np.isfinite(values))[0])
            inputs = ", ".join(
                f"{name} is {self._format_cell(name, index[0])}" for name in list_column_names([node])
            )
            raise DataError(
                f"{node.source} is {values[index]} in row {self.rows.index[index[0]]}"
                f"{', where ' if inputs else ''}{inputs}. Correct the value, or use another transformation."
            )
        return values

    def evaluate_vector(self, node: Expression) -> np.ndarray:
        """Return `node` as finite numbers of shape (row,)."""
        values = self._convert_to_numbers(self.evaluate_column(node), node)
        if values.ndim != 1:
            raise FormulaError(f"{node.source} evaluates to {values.shape[1]} columns, but one is expected.")
        return values

    def evaluate_categories(self, node: Expression) -> CategoricalColumn:
        """Return `node` as categories, converting numbers to levels."""
        values = self.evaluate_column(node)
        return (
            values
            if isinstance(values, CategoricalColumn)
            else read_categories(pd.Series(self.evaluate_vector(node)))
        )

    def evaluate_factor(self, node: Expression) -> Column:
        """Return `node` as a predictor. Categories are coded by the fitted levels."""
        values = self.evaluate_column(node)
        if not isinstance(values, CategoricalColumn):
            return values
        if self.is_fitting:
            values = values.drop_unused_levels()
            self.node_states.setdefault(node, {})["levels"] = values.levels
            return values
        return self._recode_levels(values, self.node_states[node]["levels"], node, "Its fitted levels are")

    def is_logical(self, node: Expression) -> bool:
        """Return whether `node`, which must have been evaluated, gave true or false in the fitted rows."""
        if self.is_fitting:
            is_logical = not self.rows.format_1_coding and self._has_logical_type(node)
            self.node_states.setdefault(node, {})["is_logical"] = is_logical
        return bool(self.node_states[node]["is_logical"])

    def _has_logical_type(self, node: Expression) -> bool:
        match node:
            case Name(_, name):
                return is_logical_column(self.rows.columns[name])
            case Chain(_, _, (operator, *_)):
                return operator in (*COMPARISONS, "%in%", "&", "|")
            case Call(_, function) if function in self.functions:
                return bool(self.node_states[node]["returns_booleans"])
            case Call(_, "I", (argument,)):
                return self._has_logical_type(argument)
        return False

    def _format_cell(self, name: str, row_index: int) -> str:
        values = self.rows.columns[name]
        return (
            values.levels[values.codes[row_index]]
            if isinstance(values, CategoricalColumn)
            else f"{values[row_index]:g}"
        )

    def _recode_levels(
        self, values: CategoricalColumn, levels: tuple[str, ...], node: Expression, levels_description: str
    ) -> CategoricalColumn:
        recoded = values.recode(levels, ordered=True)
        if np.any(recoded.codes < 0):
            row_index = int(np.argmax(recoded.codes < 0))
            raise DataError(
                f"{node.source} is {values.levels[values.codes[row_index]]!r} in row {self.rows.index[row_index]}. "
                f"{levels_description} {listing(levels)}; use one of those."
            )
        return recoded

    def _convert_to_numbers(self, value: Any, node: Expression) -> np.ndarray:
        if isinstance(value, str | list):
            raise FormulaError(f"{node.source} is not a number. Quote a column name with `backticks`.")
        if not isinstance(value, CategoricalColumn):
            return np.asarray(value) * 1.0
        numbers = pd.to_numeric(pd.Series(value.levels), errors="coerce").to_numpy(dtype=float)[value.codes]
        if not np.isfinite(numbers).all():
            row_index = int(np.argmin(np.isfinite(numbers)))
            raise DataError(
                f"{node.source} is {value.levels[value.codes[row_index]]!r} in row {self.rows.index[row_index]}, "
                "where a number is needed. Correct the column, or use it as a category."
            )
        return numbers

    def evaluate_operand(self, node: Expression) -> np.ndarray:
        values = self._convert_to_numbers(self._evaluate_node(node), node)
        if values.ndim > 1:
            raise FormulaError(
                f"{node.source} evaluates to {values.shape[1]} columns, so it must be a separate term."
            )
        return values

    def _evaluate_node(self, node: Expression) -> Any:
        match node:
            case Name(_, name):
                column = self.rows.columns[name]
                is_logical = is_logical_column(column) and not self.rows.format_1_coding
                return column.codes * 1.0 if isinstance(column, CategoricalColumn) and is_logical else column
            case Literal(_, value):
                return value
            case ListLiteral(_, items):
                return [self.evaluate_constant(item) for item in items]
            case Negation(_, operand):
                return -self.evaluate_operand(operand)
            case Chain(_, (left, right), (operator,)) if operator in (*COMPARISONS, "%in%"):
                return self._evaluate_comparison(left, operator, right)
            case Chain(_, operands, operators) if not {*operators} & {*COMPARISONS, "%in%", "||", ":"}:
                result = self.evaluate_operand(operands[0])
                for operator, operand in zip(operators, operands[1:], strict=True):
                    result = _OPERATORS[operator](result, self.evaluate_operand(operand)) * 1.0
                return result
            case Call():
                return self._evaluate_call(node)
        raise FormulaError(f"{node.source!r} cannot be computed. Use + - * / ^, one comparison, & and |.")

    def evaluate_constant(self, node: Expression) -> Any:
        if list_column_names([node]):
            raise FormulaError(f"{node.source} must be a number, a list or text in quotes, not a column.")
        value = self._evaluate_node(node)
        return value.item() if isinstance(value, np.ndarray | np.generic) and value.ndim == 0 else value

    def _evaluate_comparison(self, left: Expression, operator: str, right: Expression) -> np.ndarray:
        left_value, right_value = self._evaluate_node(left), self._evaluate_node(right)
        if operator == "%in%" or (isinstance(right_value, str) and operator in ("==", "!=")):
            values = (
                left_value
                if isinstance(left_value, CategoricalColumn)
                else read_categories(pd.Series(self._broadcast_to_rows(left_value, left)))
            )
            if not isinstance(right_value, list | str | float):
                raise FormulaError(
                    f'The right operand of %in% must be a list, such as ["a", "b"], not {right.source}.'
                )
            state = self.node_states.setdefault(Chain("", (left, right), ("%in%",)), {})
            if self.is_fitting:
                constants = right_value if isinstance(right_value, list) else [right_value]
                state["matches"] = [_match_constant(item, values.levels, left) for item in constants]
                if unknown := [label for label in state["matches"] if label not in values.levels]:
                    raise DataError(
                        f"{left.source} is never {unknown[0]!r}. Its levels are {listing(values.levels)}."
                    )
            return np.isin(values.levels, state["matches"])[values.codes] != (operator == "!=")
        if (
            isinstance(left_value, CategoricalColumn)
            and isinstance(right_value, CategoricalColumn)
            and operator in ("==", "!=")
        ):
            return _OPERATORS[operator](left_value.get_row_labels(), right_value.get_row_labels())
        return _OPERATORS[operator](
            self._broadcast_to_rows(left_value, left), self._broadcast_to_rows(right_value, right)
        )

    def _broadcast_to_rows(self, value: Any, node: Expression) -> np.ndarray:
        """Return `value` with shape (row,). Raise for NaN, which a comparison would convert to false."""
        values = self._convert_to_numbers(value, node)
        return (
            np.broadcast_to(values, len(self.rows))
            if values.ndim < 2 and np.isfinite(values).all()
            else self.evaluate_vector(node)
        )

    def _evaluate_call(self, node: Call) -> Any:
        if node.function in self.functions:
            return self._call_user_function(node)
        name = node.function.removeprefix("np.")
        name = SYNONYMS.get(name, name)
        if name in ROW_WISE_FUNCTIONS or name == "I":
            function, argument_count = ROW_WISE_FUNCTIONS.get(name, (None, 1))
            if len(node.arguments) != argument_count or node.keywords:
                raise FormulaError(
                    f"{name}() takes {format_count(argument_count, 'unnamed argument')}: {node.source}."
                )
            return (
                function(*map(self.evaluate_operand, node.arguments))
                if function
                else self._evaluate_node(node.arguments[0])
            )
        if name not in STATEFUL_FUNCTIONS and name != "C":
            if name in REPLACEMENT_ADVICE:
                raise FormulaError(f"A formula cannot call {node.function!r}. {REPLACEMENT_ADVICE[name]}")
            function_names = ", ".join(
                sorted([*ROW_WISE_FUNCTIONS, *STATEFUL_FUNCTIONS, "C", "I", "offset", *self.functions])
            )
            raise FormulaError(
                f"A formula cannot call {node.function!r}. It can call {function_names}, and what you pass in "
                "functions=. Quote a column name that contains brackets with `backticks`."
            )
        if not node.arguments:
            raise FormulaError(f"{node.source} needs a column as its first argument.")
        options = [self.evaluate_constant(argument) for argument in node.arguments[1:]]
        keywords = {keyword: self.evaluate_constant(value) for keyword, value in node.keywords}
        data = node.arguments[0]
        function, leading_arguments = (
            (self._evaluate_categorical, [data])
            if name == "C"
            else (
                STATEFUL_FUNCTIONS[name],
                [self.get_weighted_state(node), self.evaluate_vector(data)],
            )
        )
        try:
            get_signature(function).bind(*leading_arguments, *options, **keywords)
            return function(*leading_arguments, *options, **keywords)
        except BayesvetError:
            raise
        except (TypeError, ValueError) as error:
            raise FormulaError(f"Cannot compute {node.source}: {error}.") from error

    def _evaluate_categorical(
        self, data: Expression, levels: Any = None, reference: Any = None, contrasts: Any = "treatment"
    ) -> CategoricalColumn:
        """Evaluate `C(data, levels=, reference=)`: categories ordered as `levels`, with `reference` first."""
        if contrasts not in ("treatment", "sum") or (contrasts == "sum" and reference is not None):
            raise ValueError(
                'contrasts must be "treatment", or "sum" without a reference. For ordered levels, use mo() or poly()'
            )
        values = self.evaluate_categories(data)
        if levels is not None:
            names = tuple(map(format_label, levels)) if isinstance(levels, list) else ()
            if not names or len(set(names)) < len(names):
                raise ValueError('levels must be a list of different labels, such as ["low", "high"]')
            spellings = match_levels(values.levels, names, data.source, is_text=True)
            if len(set(spellings)) == len(spellings):
                values = values.rename_levels(spellings)
            values = self._recode_levels(values, names, data, "The listed levels are")
        if reference is not None and self.is_fitting:
            reference_level = _match_constant(reference, values.levels, data)
            if (
                reference_level not in values.levels
                or values.levels.index(reference_level) not in values.codes
            ):
                raise ValueError(
                    f"the reference {reference_level!r} is not among {listing(np.unique(values.get_row_labels()))}"
                )
            reordered = tuple(dict.fromkeys((reference_level, *values.levels)))
            # A reference orders two levels. Among more, it neither gives an order nor keeps one that it changes.
            is_ordered = len(reordered) == 2 or (values.ordered and reordered == values.levels)
            values = values.recode(reordered, ordered=is_ordered or self.rows.format_1_coding)
        return values

    def _call_user_function(self, node: Call) -> Column:
        """Call the user's function of `node` with NumPy arrays, and record whether it is row-wise."""
        inputs = [self._evaluate_node(part) for part in node.get_children()]
        inputs = [
            value.get_row_labels() if isinstance(value, CategoricalColumn) else value for value in inputs
        ]
        inputs = [
            int(value) if isinstance(value, float) and value.is_integer() else value for value in inputs
        ]

        def call_on_rows(rows: slice) -> np.ndarray:
            values = [
                argument[rows].copy() if np.ndim(argument) and not isinstance(argument, list) else argument
                for argument in inputs
            ]
            keywords = dict(zip(dict(node.keywords), values[len(node.arguments) :], strict=True))
            return np.asarray(self.functions[node.function](*values[: len(node.arguments)], **keywords))

        state = self.node_states.setdefault(node, {})
        if state.get("uses_other_rows") and not self.is_fitting:
            raise FormulaError(
                f"The value of {node.source} in a row depends on the other rows, so it cannot be evaluated "
                "for new rows. Compute it as a column of both tables."
            )
        try:
            result = call_on_rows(slice(None))
        except Exception as error:
            raise FormulaError(f"{node.source} raised {type(error).__name__}: {error}") from error
        if result.ndim not in (1, 2) or len(result) != len(self.rows) or result.size == 0:
            raise FormulaError(
                f"{node.source} must return one value per row, but its shape is {result.shape}."
            )
        if self.is_fitting:
            state["uses_other_rows"] = not _is_row_wise(call_on_rows, result)
            state["returns_booleans"] = result.dtype == bool and result.ndim == 1
        if result.dtype.kind in "biuf":
            return result.astype(float)
        labels = read_categories(pd.Series(result.ravel(), name=node.source))
        if result.ndim > 1 or np.any(labels.codes < 0):
            raise FormulaError(f"{node.source} must return numbers, or one label per row.")
        return labels


def _match_constant(constant: object, levels: tuple[str, ...], variable: Expression) -> str:
    """Return the label of a formula's `constant`, as the `levels` of `variable` spell it."""
    label = format_label(constant)
    if label in levels or label.casefold() in map(str.casefold, set(levels) - {"False", "True"}):
        return label
    return match_levels([label], levels, variable.source, is_text=False)[0]


def _is_row_wise(call_on_rows: Callable[[slice], np.ndarray], expected: np.ndarray) -> bool:
    """Return whether `call_on_rows` gives the `expected` values on subsets of the rows."""
    for rows in (slice(0, 1), slice(len(expected) // 2, None)):
        try:
            actual = call_on_rows(rows)
        except Exception:  # A function that raises on a subset depends on the other rows.
            return False
        is_equal = np.allclose if expected.dtype.kind == "f" and actual.dtype.kind == "f" else np.array_equal
        if actual.shape != expected[rows].shape or not is_equal(actual, expected[rows]):
            return False
    return True
