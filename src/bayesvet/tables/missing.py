"""The cells that denote a missing value: the default markers, and the codes of `missing=`."""

import re
from dataclasses import dataclass
from string import ascii_letters

import numpy as np
import pandas as pd
from pandas.api import types

from bayesvet.errors import OptionError
from bayesvet.tables.levels import format_label, parse_decimal

# Written by R, pandas, databases, SPSS, SAS and Stata, and the error values of spreadsheets.
MISSING_MARKERS = frozenset(
    {"", "NA", "N/A", "n/a", "NaN", "nan", "NaT", "NULL", "null", "<NA>", "\\N", "."}
    | {"#N/A", "#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"}
)
# The extended missing values of Stata (.a to .z) and SAS (.A to .Z, and ._).
EXTENDED_MISSING_MARKERS = frozenset(f".{letter}" for letter in f"{ascii_letters}_")
# "None" and "-" can be categories, so they are missing only in a column of numbers.
NUMERIC_MISSING_MARKERS = (
    MISSING_MARKERS | EXTENDED_MISSING_MARKERS | {"-", "–", "—", "?", "na", "Na", "n.a.", "None", "NAN"}
)
_MAX_DECIMAL_PLACES = 8


@dataclass(frozen=True)
class MissingCodes:
    """The codes of `missing=`. `numbers` match numeric columns by value, and `spellings` match text."""

    numbers: tuple[int | float, ...] = ()
    spellings: frozenset[str] = frozenset()
    keeps_default_markers: bool = True

    @classmethod
    def parse(cls, missing: object) -> MissingCodes:
        """Return the codes in `missing`, which is one code or an iterable of them."""
        codes = pd.Series(list(missing) if types.is_list_like(missing) else [missing], dtype=object)  # type: ignore[call-overload]
        if isinstance(missing, dict) or not all(map(types.is_scalar, codes)):
            raise OptionError(f'missing={missing!r} must be a list of codes, such as [-99, "refused"].')
        labels = {format_label(code) for code in codes.dropna()}
        numbers = [
            int(label) if re.fullmatch("-?[0-9]+", label) else float(label)
            for label in labels
            if parse_decimal(label) is not None
        ]
        spellings = labels.union(*(_list_spellings(format_label(number)) for number in numbers)) - {""}
        return cls(
            tuple(numbers), frozenset(spellings), keeps_default_markers=0 < len(numbers) == len(labels)
        )

    def mask_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` with a null in place of each code."""
        if self.spellings:
            table = table.copy(deep=False)
            for index, (_, column) in enumerate(table.items()):
                table.isetitem(index, self.mask_column(column).array)
        return table

    def mask_column(self, column: pd.Series) -> pd.Series:
        """Return `column` with a null in place of each code."""
        if isinstance(column.dtype, pd.CategoricalDtype):
            categories = column.cat.categories
            return column.cat.remove_categories(categories[self._match_cells(categories.to_series())])
        if not (is_code := self._match_cells(column)).any():
            return column
        if types.is_integer_dtype(column) and column.astype(float).abs().max() >= 2**53:
            column = column.convert_dtypes()  # NaN would convert the integers to floats.
        return column.mask(is_code)

    def _match_cells(self, column: pd.Series) -> np.ndarray:
        try:
            indices, values = pd.factorize(column)
        except TypeError:  # Lists and dicts are never codes.
            return np.zeros(len(column), dtype=bool)
        if types.is_float_dtype(column):
            numbers = np.asarray(values)
            with np.errstate(over="ignore"):
                is_code = np.isin(numbers, np.array(self.numbers, dtype=float).astype(numbers.dtype))
        else:
            is_code = np.array([format_label(value) in self.spellings for value in values.tolist()], bool)
        return np.append(is_code, False)[indices]


def _list_spellings(number: str) -> set[str]:
    """Return `number` padded with decimal zeros, under both marks. 99.000 is omitted: it may be 99 thousand."""
    integer, _, fraction = number.partition(".")
    fractions = {fraction.ljust(count, "0") for count in range(1, _MAX_DECIMAL_PLACES + 1)}
    if not number.startswith("-"):
        fractions = {digits for digits in fractions if len(digits) != 3}
    return {number, *(f"{integer}{mark}{digits}" for mark in ".," for digits in fractions)}
