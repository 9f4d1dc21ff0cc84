"""Conversion of a table's column to numbers or categories, when a model uses it."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from bayesvet.errors import DataError, FormulaError
from bayesvet.results.remedy import SetOption
from bayesvet.tables.cells import CellError, NumberParser, is_number, strip_cells
from bayesvet.tables.levels import format_label, listing, parse_decimal
from bayesvet.tables.missing import EXTENDED_MISSING_MARKERS, MISSING_MARKERS, NUMERIC_MISSING_MARKERS

# Keys of `DataFrame.attrs`, under which the file reader records what a column's values do not show.
INVALID_CELLS_KEY = "invalid_cells"  # {column: [row label, text, location, reason, is_ambiguous]}
NUMERIC_TEXT_KEY = "numeric_text"  # [column], numbers left as text because their spelling may be significant
PADDED_CODES_KEY = "padded_codes"  # {column: "1.10 2.50"}, the spelling of floats that may be codes
# Text with more levels than this is categorical only if it does not look like numbers or identifiers.
MAX_IMPLICIT_LEVEL_COUNT = 20
_MARKERS = MISSING_MARKERS | EXTENDED_MISSING_MARKERS
_INTEGER = re.compile("-?[0-9]+")
_BAND = re.compile(r"[0-9]+ ?(\+|or more|[-–] ?[0-9]+)|[<>≤≥]=? ?[0-9]+|[0-9][a-dA-D]")
_SCHOOL_GRADE = re.compile("[PTJS]?K|KG|(pre[- ]?)?K(indergarten)?|reception", re.IGNORECASE)


@dataclass(frozen=True)
class CategoricalColumn:
    """`codes` index `levels`, and are -1 where the value is missing.

    `ordered` is true if `levels` are in a declared order or in increasing numerical order.
    """

    codes: np.ndarray
    levels: tuple[str, ...]
    ordered: bool

    def select_rows(self, rows: np.ndarray) -> CategoricalColumn:
        return CategoricalColumn(self.codes[rows], self.levels, self.ordered)

    def count_levels(self) -> np.ndarray:
        """Return the number of rows at each level."""
        return np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:]

    def drop_unused_levels(self) -> CategoricalColumn:
        levels = [level for level, count in zip(self.levels, self.count_levels(), strict=True) if count]
        return self.recode(levels, ordered=self.ordered)

    def recode(self, levels: Sequence[str], *, ordered: bool) -> CategoricalColumn:
        """Return the column with codes that index `levels`. A row whose label is not among them is missing."""
        indices = {level: index for index, level in enumerate(levels)}
        new_codes = np.array([*(indices.get(level, -1) for level in self.levels), -1], dtype=np.int64)
        return CategoricalColumn(new_codes[self.codes], tuple(levels), ordered)

    def rename_levels(self, labels: Sequence[str]) -> CategoricalColumn:
        """Return the column with `labels` in place of its levels. Levels with equal labels are merged."""
        renamed = CategoricalColumn(self.codes, tuple(labels), self.ordered)
        return renamed.recode(list(dict.fromkeys(labels)), ordered=self.ordered)

    def sort_numerically(self) -> CategoricalColumn:
        """Return the column in increasing order if it is unordered and its levels are numbers, else unchanged."""
        if self.ordered or not self.levels or None in map(parse_decimal, self.levels):
            return self
        numbers = {level: Decimal(level) for level in self.levels}
        levels = sorted(numbers, key=numbers.__getitem__)
        return self.recode(levels, ordered=len(set(numbers.values())) == len(levels))

    def get_row_labels(self) -> np.ndarray:
        """Return the label of every row, or the empty string where it is missing."""
        return np.array([*self.levels, ""])[self.codes]


def find_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Return the column `name` of `table`, ignoring differences in spacing and Unicode normalisation."""
    indices = np.flatnonzero(table.columns == name).tolist()
    if not indices:
        expected, *names = (unicodedata.normalize("NFKC", format_label(text)) for text in (name, *table))
        indices = [index for index, actual in enumerate(names) if actual == expected]
    if len(indices) > 1:
        raise DataError(f"The table has {len(indices)} columns called {name!r}. Rename all but one.")
    if not indices:
        folded = {str(column).casefold(): str(column) for column in table.columns}
        similar = difflib.get_close_matches(name.casefold(), folded, n=1)
        hint = f" Did you mean {folded[similar[0]]!r}?" if similar else ""
        longer = [text for text in folded.values() if name != text and name in re.split(r"[^\w.]+", text)]
        if longer:
            hint = f" If you mean `{longer[0]}`, write it between backticks, as here."
        raise FormulaError(f"The table has no column {name!r}.{hint} Its columns are {listing(table)}.")
    return table.iloc[:, indices[0]]


def is_temporal(column: pd.Series) -> bool:
    """Return whether the type of `column` is a date, a time or a duration."""
    kinds = ("date", "datetime", "datetime64", "period", "time", "timedelta", "timedelta64")
    return column.dtype.kind in "mM" or types.infer_dtype(column) in kinds


def build_date_error(column: pd.Series) -> DataError:
    return DataError(
        f"Column {column.name!r} holds dates or times, such as {listing(map(format_label, column.dropna()[:1]))}. "
        f"Convert them to numbers, such as days since the start, or write C({column.name}) for one "
        "category each."
    )


def read_numbers(column: pd.Series) -> np.ndarray:
    """Return `column` as floats, NaN where missing. Raise `DataError` for a cell that is not a finite number."""
    if is_temporal(column):
        raise build_date_error(column)
    if types.is_complex_dtype(column):
        raise DataError(f"Column {column.name!r} holds complex numbers. Convert them to real numbers.")
    if types.is_numeric_dtype(column) or types.infer_dtype(column) == "boolean":
        values = column.astype("Float64" if column.dtype == object else column.dtype)
        values = values.to_numpy(dtype=float, na_value=np.nan)
    else:
        values = _parse_numbers(column)
    if np.isinf(values).any():
        row_index = int(np.argmax(np.isinf(values)))
        raise DataError(
            f"Column {column.name!r} is {values[row_index]} in row {column.index[row_index]}. "
            "Correct it, or leave it empty if missing."
        )
    return values


def read_categories(column: pd.Series) -> CategoricalColumn:
    """Return `column` as categories: in a Categorical's own order, else in numerical or alphabetical order."""
    is_categorical, is_numeric = isinstance(column.dtype, pd.CategoricalDtype), column.dtype.kind in "iuf"
    try:
        codes, values = (
            (column.cat.codes, column.cat.categories) if is_categorical else column.factorize(sort=is_numeric)
        )
    except (TypeError, NotImplementedError) as error:
        raise DataError(f"Column {column.name!r} must hold one scalar in each cell.") from error
    # NumPy prints a float32 with the digits of its own precision.
    labels = [format_label(value) for value in (np.asarray(values) if values.dtype.kind == "f" else values)]
    levels = [label for label in dict.fromkeys(labels) if label]
    categories = CategoricalColumn(np.asarray(codes), tuple(labels), ordered=False)
    if is_categorical:
        categories = categories.recode(levels, ordered=bool(column.cat.ordered))
        increasing = categories.sort_numerically()
        return increasing if levels in (sorted(levels), list(increasing.levels)) else categories
    numbers = [level for level in levels if level not in _MARKERS]
    if is_numeric:
        return categories.recode(numbers, ordered=True)
    if numbers and all(map(is_number, numbers)):
        levels = numbers
    return categories.recode(sorted(levels), ordered=False).sort_numerically()


def read_column(column: pd.Series) -> np.ndarray | CategoricalColumn:
    """Return `column` as numbers or as categories, according to its content.

    Text that is mostly numbers is numeric, so that a stray word is an error. The exceptions have few levels:
    integers that a frame stores as text, bands (0, 1, 2, 3+) and school grades (K, 1, 2, 3).
    """
    kind = types.infer_dtype(column)
    if kind == "categorical":
        return read_categories(column)
    if not types.is_string_dtype(column.dtype) or kind == "boolean" or is_temporal(column):
        return read_numbers(column)
    categories = read_categories(column)
    counts = dict(zip(categories.levels, categories.count_levels().tolist(), strict=True))
    number_count = sum(count for level, count in counts.items() if is_number(level))
    present = {level: count for level, count in counts.items() if level not in NUMERIC_MISSING_MARKERS}
    if 2 * number_count <= sum(present.values()):
        return categories
    if kind in ("string", "mixed-integer") and len(counts) <= MAX_IMPLICIT_LEVEL_COUNT:
        words = {level: count for level, count in present.items() if not _INTEGER.fullmatch(level)}
        if words and all(
            _SCHOOL_GRADE.fullmatch(level) or (_BAND.fullmatch(level) and count > 1)
            for level, count in words.items()
        ):
            return categories.recode([level for level in counts if level not in _MARKERS], ordered=False)
        # Integers beside "." or "-" are text only because a parser did not know that marker.
        is_declared_text = kind == "string" and len(present) == len(counts) and not column.isin(["."]).any()
        if is_declared_text and not words and column.name not in column.attrs.get(NUMERIC_TEXT_KEY, ()):
            return categories
    return read_numbers(column)


def _parse_numbers(column: pd.Series) -> np.ndarray:
    """Parse a column of text. An invalid cell that the file reader recorded is reported with its line."""
    cells = pa.chunked_array(pa.array(column.astype("string[pyarrow]").fillna(""))).combine_chunks()
    invalid_cell = column.attrs.get(INVALID_CELLS_KEY, {}).get(column.name)
    row_label, text, location, reason, is_ambiguous = invalid_cell or ("",) * 5
    if invalid_cell is None or not (column[column.index == row_label] == text).any():
        try:
            return NumberParser(strip_cells(cells)).parse(prefer_point=invalid_cell is None)
        except CellError as error:
            text, reason, is_ambiguous = (
                cells[error.row_index].as_py().strip(),
                str(error),
                error.is_ambiguous,
            )
            location = f"row {column.index[error.row_index]}"
    hint = "" if is_number(text) else f" If the column holds categories, write C({column.name})."
    remedies = [SetOption("decimal", (".", ","), purpose="to name the decimal mark")] if is_ambiguous else []
    raise DataError(f"Column {column.name!r} has {text[:60]!r} in {location}, {reason}.{hint}", *remedies)
