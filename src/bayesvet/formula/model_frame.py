"""The part of a table that a formula uses: its columns as numbers or categories, over the complete rows."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd
from pandas.api import types

from bayesvet.errors import DataError
from bayesvet.formula.functions import SYNONYMS
from bayesvet.formula.parsing.syntax import (
    Call,
    Chain,
    Expression,
    ListLiteral,
    Literal,
    Name,
    list_column_names,
)
from bayesvet.results.remedy import Advice
from bayesvet.tables.cells import NO, YES
from bayesvet.tables.columns import (
    MAX_IMPLICIT_LEVEL_COUNT,
    PADDED_CODES_KEY,
    CategoricalColumn,
    build_date_error,
    find_column,
    read_categories,
    read_column,
    read_numbers,
)
from bayesvet.tables.layout import TableWarning
from bayesvet.tables.levels import fold_label, is_date, listing, match_levels, parse_decimal
from bayesvet.tables.missing import MISSING_MARKERS

type Column = np.ndarray | CategoricalColumn

# A boolean column is stored as 0 and 1, or with these ordered levels if a term codes it as a factor.
LOGICAL_LEVELS = ("FALSE", "TRUE")
# A float beyond the range of exact integers with at most this many digits is a quantity, such as 2.5e18.
_MAX_QUANTITY_DIGIT_COUNT = 3


class ColumnUsage(Protocol):
    """The expressions of a formula, by how they use their columns."""

    @property
    def response(self) -> Expression: ...
    def get_variables(self) -> Sequence[Expression]: ...
    def get_grouping_factors(self) -> Sequence[Expression]: ...
    def find_optional_columns(self) -> set[str]: ...
    def find_full_rank_factors(self) -> set[Expression]: ...


@dataclass(frozen=True)
class ModelFrame:
    """Columns without missing values, by their names in the formula, and the table's labels for the rows.

    `format_1_coding` selects the rules under which fits of file format 1 were made: a logical is always coded
    as 0 and 1, and `C(reference=)` orders the levels. With `has_replaced_response`, the column of the response holds
    its values after any transformation.
    """

    columns: dict[str, Column]
    index: pd.Index
    format_1_coding: bool = False
    has_replaced_response: bool = False

    def __len__(self) -> int:
        return len(self.index)

    def to_frame(self) -> pd.DataFrame:
        """Return the table from which `build_model_frame` reads back exactly these rows."""
        columns = dict(self.columns)
        for name, values in self.columns.items():
            if isinstance(values, CategoricalColumn):
                columns[name] = (
                    values.codes == 1
                    if is_logical_column(values)
                    else pd.Categorical.from_codes(values.codes, list(values.levels), ordered=values.ordered)
                )
        return pd.DataFrame(columns, index=self.index)


def is_logical_column(values: Column) -> bool:
    return isinstance(values, CategoricalColumn) and values.ordered and values.levels == LOGICAL_LEVELS


def build_model_frame(formula: ColumnUsage, table: pd.DataFrame) -> tuple[ModelFrame, str]:
    """Return the rows of `table` that have every column of `formula`, and a note that counts the dropped rows."""
    columns = _read_columns(formula, table)
    optional = formula.find_optional_columns()
    is_missing = {name: _get_missing_mask(values) for name, values in columns.items() if name not in optional}
    is_complete = ~np.any(list(is_missing.values()), axis=0)
    missing_counts = ", ".join(f"{name}: {mask.sum():,}" for name, mask in is_missing.items() if mask.any())
    if not is_complete.any():
        cause = f"Every row has a missing value ({missing_counts})" if len(table) else "The table has no rows"
        raise DataError(f"{cause}, so there is nothing to fit.")
    response_names = list_column_names([formula.response])
    for name, values in columns.items():
        if not isinstance(values, CategoricalColumn):
            columns[name] = values[is_complete]
            continue
        # The declared, ordered levels of a response are its scale, whether or not each one was observed.
        is_declared = isinstance(find_column(table, name).dtype, pd.CategoricalDtype)
        is_scale = is_declared and name in response_names and values.sort_numerically().ordered
        selected = values.select_rows(is_complete)
        columns[name] = selected if is_scale or is_logical_column(values) else selected.drop_unused_levels()
    missing_value_note = ""
    if missing_counts:
        missing_value_note = (
            f"Dropped {np.sum(~is_complete):,} of {len(table):,} rows for missing values ({missing_counts}). "
            f"Their labels are {listing(table.index[~is_complete], most=8)}."
        )
    return ModelFrame(columns, table.index[is_complete]), missing_value_note


def build_prediction_frame(
    table: pd.DataFrame, names: Iterable[str], fitted: Mapping[str, Column], optional: Collection[str] = ()
) -> ModelFrame:
    """Return the columns `names` of a table to predict for, with the types and spellings of the `fitted` ones."""
    if len(table) == 0:
        raise DataError("The new table has no rows.")
    columns: dict[str, Column] = {}
    for name in names:
        column, fitted_values = find_column(table, name), fitted[name]
        if isinstance(fitted_values, CategoricalColumn):
            columns[name] = _read_new_categories(column, fitted_values)
        else:
            columns[name] = read_numbers(column)
        if name not in optional and (is_missing := _get_missing_mask(columns[name])).any():
            raise DataError(
                f"Column {name!r} of the new table is missing in row {table.index[np.argmax(is_missing)]}. "
                "Supply a value, or drop the row."
            )
    return ModelFrame(columns, table.index)


def _read_new_categories(column: pd.Series, fitted: CategoricalColumn) -> CategoricalColumn:
    _validate_exact_codes(column)
    # As a Categorical, the column keeps a fitted level such as "NA" even beside numbers.
    has_marker = not MISSING_MARKERS.isdisjoint(fitted.levels)
    categories = read_categories(column.astype("category") if has_marker else column).drop_unused_levels()
    is_text = not types.is_numeric_dtype(np.asarray(column.dropna()))
    padded_codes = column.attrs.get(PADDED_CODES_KEY, {}).get(column.name)
    numbers = [number for number in map(parse_decimal, fitted.levels) if number is not None]
    if padded_codes is not None and not is_text and len(set(numbers)) < len(numbers):
        # Only the file's spelling distinguishes fitted levels such as 1.1 and 1.10.
        spellings = {parse_decimal(code): code for code in padded_codes.split()}
        labels = [spellings.get(parse_decimal(level), level) for level in categories.levels]
        categories, is_text = categories.rename_levels(labels), True
    subject = f"Column {column.name!r} of the new table"
    categories = categories.rename_levels(
        match_levels(categories.levels, fitted.levels, subject, is_text=is_text)
    )
    if not is_logical_column(fitted):
        return categories
    if unknown := set(categories.levels) - set(LOGICAL_LEVELS):
        raise DataError(f"{subject} has {listing(sorted(unknown))}, but must be true or false.")
    return categories.recode(LOGICAL_LEVELS, ordered=True)


def _get_missing_mask(values: Column) -> np.ndarray:
    return values.codes < 0 if isinstance(values, CategoricalColumn) else np.isnan(values)


def _read_columns(formula: ColumnUsage, table: pd.DataFrame) -> dict[str, Column]:
    """Return each column of `formula`: as categories if only its labels are used, else by its content."""
    variables = [formula.response, *formula.get_variables()]
    factors = formula.get_grouping_factors()
    uses = {use for variable in variables for use in _list_column_uses(variable)}
    for factor in factors:
        uses.update([(factor.name, True)] if isinstance(factor, Name) else _list_column_uses(factor))
    full_rank_factors = formula.find_full_rank_factors()
    columns: dict[str, Column] = {}
    for name in list_column_names([*variables, *factors]):
        column, node = find_column(table, name), Name(name, name)
        values = _read_variable(column) if (name, False) in uses else read_categories(column)
        if (name, True) in uses:
            _validate_exact_codes(column)
        if isinstance(values, CategoricalColumn):
            if not isinstance(column.dtype, pd.CategoricalDtype) and not types.is_numeric_dtype(column):
                _warn_about_levels(name, values.levels, is_response=formula.response == node)
        elif (name, True) in uses:
            _validate_distinct_numbers(column, values)
        elif node in full_rank_factors and types.infer_dtype(column) == "boolean":
            values = CategoricalColumn(np.nan_to_num(values, nan=-1).astype(np.int64), LOGICAL_LEVELS, True)
        columns[name] = values
    return columns


def _list_column_uses(node: Expression) -> list[tuple[str, bool]]:
    """Return the columns in `node`, each with whether that occurrence uses only its labels."""
    match node:
        case Name(_, name):
            return [(name, False)]
        case Call(_, function, (Name(_, name), *_)) if SYNONYMS.get(function, function) == "C":
            return [
                (name, True),
                *(use for part in node.get_children()[1:] for use in _list_column_uses(part)),
            ]
        case Chain(_, (Name(_, name), Literal(_, str())), ("==" | "!=" | "%in%",)) | Chain(
            _, (Name(_, name), ListLiteral(_, (Literal(_, str()), *_))), ("%in%",)
        ) if not list_column_names(node.get_children()[1:]):
            return [(name, True)]
    return [use for part in node.get_children() for use in _list_column_uses(part)]


def _read_variable(column: pd.Series) -> Column:
    """Return `column` by its content. Text that looks like dates or measurements is not taken as a factor."""
    values = read_column(column)
    if not isinstance(values, CategoricalColumn) or isinstance(column.dtype, pd.CategoricalDtype):
        return values
    sample = values.levels[:: max(1, len(values.levels) // 100)]
    if 2 * sum(map(is_date, sample)) > len(sample):
        raise build_date_error(column)
    if len(values.levels) > max(MAX_IMPLICIT_LEVEL_COUNT, len(column) / 2):
        raise DataError(
            f"Column {column.name!r} is text with {len(values.levels):,} different values in "
            f"{len(column):,} rows, such as {listing(values.levels[:3])}. Convert it to plain numbers, "
            f"or write C({column.name}) if these are categories."
        )
    return values


def _validate_exact_codes(column: pd.Series) -> None:
    """Raise `DataError` if `column` holds identifiers as floats that are too large to be exact."""
    if not types.is_float_dtype(column):
        return
    values = np.asarray(column.dropna())
    is_inexact = np.isfinite(values) & (np.abs(values) > 2.0 ** (np.finfo(values.dtype).nmant + 1))
    for value in np.unique(values[is_inexact]):
        mantissa = np.format_float_scientific(abs(value)).partition("e")[0]
        if len(mantissa) - 1 > _MAX_QUANTITY_DIGIT_COUNT:
            raise DataError(
                f"Column {column.name!r} has the code {value!s} as a {values.dtype}, which cannot hold all its "
                "digits, so different codes may have merged. Store the column as text or as integers."
            )


def _validate_distinct_numbers(column: pd.Series, values: np.ndarray) -> None:
    """Raise `DataError` if `column`, used both as labels and as numbers, has more labels than `values`."""
    if not types.is_float_dtype(column) and len(read_categories(column).levels) > pd.Series(values).nunique():
        raise DataError(
            f"Column {column.name!r} is used both as numbers and as categories, but some of its codes are equal "
            "as numbers. Copy it to a second column, and use one for each purpose."
        )


def _warn_about_levels(name: str, levels: Sequence[str], *, is_response: bool) -> None:
    """Warn of the first of `levels` that may be a missing value, or another spelling of an earlier level."""
    if is_response and {level.casefold() for level in levels} <= YES | NO:
        return
    spellings: dict[object, str] = {}
    for level in levels:
        number = parse_decimal(level)
        # Letter case is often significant in short codes, such as the genotypes AA and Aa.
        key = (fold_label(level) if len(level) > 2 else level) if number is None else number
        if level in MISSING_MARKERS:
            message = f"{level!r} as a category"
            advice = "If it denotes a missing value, list it in"
            remedy = Advice(f"{advice} missing= of read_table.", f"{advice} --missing.")
        elif spellings.setdefault(key, level) != level:
            message = f"both {spellings[key]!r} and {level!r}, which count as different categories"
            remedy = Advice("If they are the same, spell them alike.")
        else:
            continue
        warnings.warn(TableWarning(f"Column {name!r} has {message}.", remedy), stacklevel=5)
        return
