"""Conversion of a grid of text to a DataFrame of numbers, booleans and text."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesvet.tables.cells import CellError, NumberParser, match_values
from bayesvet.tables.columns import INVALID_CELLS_KEY, NUMERIC_TEXT_KEY, PADDED_CODES_KEY
from bayesvet.tables.layout import Grid
from bayesvet.tables.missing import EXTENDED_MISSING_MARKERS, MISSING_MARKERS, MissingCodes

_BOOLEAN_SPELLINGS = frozenset({"TRUE", "FALSE", "True", "False", "true", "false"})


def convert_grid(names: list[str], body: Grid, *, decimal: str | None, prefer_point: bool) -> pd.DataFrame:
    """Return the table whose columns are `names` and whose rows are `body`.

    A numeric column stays text if it has an invalid cell, or if conversion would merge or alter codes. Both are
    recorded in `attrs`, for `read_column`.

    Args:
        decimal: the decimal mark. By default it is inferred from the column, or else from the other columns.
        prefer_point: whether 1.234 has a decimal point if no column determines the mark.
    """
    parsers = body.parsers
    index = _read_row_labels(parsers[0]) if len(names) > 1 and names[0] == "" else None
    if index is None:
        index = pd.RangeIndex(len(body))
    else:
        names, parsers = names[1:], parsers[1:]
    names = [name or f"column {number}" for number, name in enumerate(names, start=1)]
    file_marks = {
        parser.decimal_marks[0] for parser in parsers if parser.is_numeric and len(parser.decimal_marks) == 1
    }
    file_mark = min(file_marks) if len(file_marks) == 1 else None
    columns, invalid_cells, numeric_text, padded_codes = [], {}, [], {}
    for name, parser in zip(names, parsers, strict=True):
        if parser.is_numeric:
            try:
                mark = decimal or (file_mark if len(parser.decimal_marks) == 2 else None)
                values = parser.parse(mark, prefer_point=prefer_point and not file_marks)
            except CellError as error:
                row = error.row_index
                location = f"line {body.line_numbers[row]} of {body.file_name}"
                (row_label,) = index[row : row + 1].tolist()
                invalid_cells[name] = [
                    row_label,
                    parser.text[row].as_py(),
                    location,
                    str(error),
                    error.is_ambiguous,
                ]
            else:
                if not parser.has_long_integers(values):
                    if not parser.has_significant_spelling(values):
                        columns.append(_downcast_integers(values))
                        if (
                            columns[-1].dtype.kind == "f"
                            and (codes := parser.list_padded_codes()) is not None
                        ):
                            padded_codes[name] = " ".join(codes)
                        continue
                    numeric_text.append(name)
        columns.append(_convert_text(parser.text, body.missing))
    table = pd.DataFrame(dict(enumerate(columns)), index=index, copy=False).set_axis(names, axis=1)
    notes = {INVALID_CELLS_KEY: invalid_cells, NUMERIC_TEXT_KEY: numeric_text, PADDED_CODES_KEY: padded_codes}
    table.attrs = {key: value for key, value in notes.items() if value}
    return table


def _read_row_labels(parser: NumberParser) -> pd.Index | None:
    """Return an unnamed first column as row labels, if it holds distinct integers or distinct text."""
    if len(parser.text.unique()) < len(parser.text):
        return None
    if parser.match_rows("-?[0-9]{1,15}").all():
        return pd.Index(parser.parse().astype(np.int64))
    return None if parser.is_numeric else pd.Index(parser.text.to_pylist())


def _downcast_integers(values: np.ndarray) -> np.ndarray:
    is_integer = np.all(values == np.rint(values)) and np.all(np.abs(values) < 2.0**53)
    return values.astype(np.int64) if is_integer else values


def _convert_text(text: pa.Array, missing: MissingCodes) -> pd.api.extensions.ExtensionArray:
    markers = missing.spellings | {""}
    if missing.keeps_default_markers:
        markers |= MISSING_MARKERS
        # Beside cells such as .csv or .py, the cell .c is a category and not Stata's missing value.
        cells = set(text.filter(pc.starts_with(text, ".")).unique().to_pylist()) - markers
        if all(cell in EXTENDED_MISSING_MARKERS or cell[1:2].isdigit() for cell in cells):
            markers |= EXTENDED_MISSING_MARKERS
    is_missing = match_values(text, markers)
    text = pc.if_else(is_missing, None, text) if is_missing.any() else text
    first_cell = text[int(np.argmin(is_missing))].as_py()
    if first_cell in _BOOLEAN_SPELLINGS and np.all(is_missing | match_values(text, _BOOLEAN_SPELLINGS)):
        return pd.BooleanDtype().__from_arrow__(pc.equal(pc.ascii_lower(text), "true"))
    return pd.arrays.ArrowStringArray(text)
