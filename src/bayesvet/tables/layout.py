"""Location of the table in a grid of text: its header, and its rows of data."""

import re
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayesvet.errors import BayesvetWarning, DataError, OptionError
from bayesvet.tables.cells import NumberParser, convert_to_numpy, is_number
from bayesvet.tables.levels import format_label
from bayesvet.tables.missing import MissingCodes

# The header and the delimiter are inferred from this many rows.
SAMPLE_ROW_COUNT = 200
_NOTE = re.compile(r"#|\*|```|(source|notes?|generated|exported)\b", re.IGNORECASE)


class TableWarning(BayesvetWarning):
    """Rows of a file were left out, or the levels of a column may be misspelled."""


@dataclass(frozen=True)
class Grid:
    """Columns of stripped text, with the line of each row in the file `file_name`."""

    columns: list[pa.Array]
    line_numbers: np.ndarray
    file_name: str
    missing: MissingCodes = field(default_factory=MissingCodes)

    def __len__(self) -> int:
        return len(self.line_numbers)

    @cached_property
    def parsers(self) -> list[NumberParser]:
        return [NumberParser(column, self.missing.spellings) for column in self.columns]

    @cached_property
    def is_filled(self) -> np.ndarray:
        """A mask of the cells that are not empty, of shape (row, column)."""
        return np.array([convert_to_numpy(pc.binary_length(column)) > 0 for column in self.columns]).T

    def get_rows(self, start: int, count: int = 1) -> list[list[str]]:
        cells = (column[start : start + count].to_pylist() for column in self.columns)
        return [list(row) for row in zip(*cells, strict=True)]

    def select_rows(self, rows: slice | np.ndarray) -> Grid:
        """Return the grid with the `rows` of a slice or a mask."""
        if not isinstance(rows, slice) and rows.all():
            return self
        columns = [cells[rows] if isinstance(rows, slice) else cells.filter(rows) for cells in self.columns]
        return replace(self, columns=columns, line_numbers=self.line_numbers[rows])


def _find_header(rows: list[list[str]]) -> int:
    """Return the index of the first of `rows` that spans the columns which the data fills."""
    is_filled = np.array([[cell != "" for cell in row] for row in rows])
    is_filled[[row[0].startswith("# ") and not all(row) for row in rows]] = False
    indices = np.flatnonzero(is_filled.any(axis=1))
    if len(indices) == 0:
        return 0
    lower_half = indices[len(indices) // 2 :]
    data_columns = is_filled[:, 2 * is_filled[lower_half].sum(axis=0) > len(lower_half)].copy()
    if data_columns.shape[1] > 1:
        data_columns[:, 0] |= data_columns[:, 1:].all(axis=1)  # A first column of row labels has no name.
    spans = data_columns.sum(axis=1) if data_columns.size else is_filled.sum(axis=1)
    first = int(np.argmax(spans))
    # If a column has no name, the first row of data is wider than the header above it.
    if first > indices[0] and any(map(is_number, rows[first])):
        previous = int(indices[indices < first][-1])
        if spans[previous] > max(1, spans[first] / 2) and not any(map(is_number, rows[previous])):
            return previous
    return first


def locate_header(grid: Grid, header: int | None) -> int:
    """Return the row index of the column names: that of line `header`, or else the inferred one."""
    if not grid.is_filled.any():
        raise DataError(f"{grid.file_name} is empty.")
    if header is None:
        start = int(np.argmax(grid.is_filled.any(axis=1)))
        return start + _find_header(grid.get_rows(start, SAMPLE_ROW_COUNT))
    if header > len(grid):
        raise OptionError(
            f"`header` is {header!r}, but must be a line of {grid.file_name}, from 1 to {len(grid)}."
        )
    return header - 1


def split_header(grid: Grid, header_index: int, missing: MissingCodes) -> tuple[list[str], Grid]:
    """Return the names in row `header_index`, and the rows below without blanks, notes and further headers."""
    (names,) = grid.get_rows(header_index)
    is_used = grid.is_filled[header_index:].any(axis=0)
    if not is_used.any():
        raise DataError(f"{grid.file_name} is empty from line {header_index + 1} on.")
    names = [name for name, used in zip(names, is_used, strict=True) if used]
    columns = [column for column, used in zip(grid.columns, is_used, strict=True) if used]
    body = replace(grid, columns=columns, missing=missing)
    body = body.select_rows(slice(header_index + 1, None))
    is_data = body.is_filled.any(axis=1)
    if names[-1]:  # Concatenated files repeat the header.
        for index in np.flatnonzero(convert_to_numpy(pc.equal(body.columns[-1], names[-1]))).tolist():
            is_data[index] &= body.get_rows(index) != [names]
    if len(names) > 1:
        _unmark_notes(body, is_data)
    if not is_data.any():
        raise DataError(f"{grid.file_name} has no rows below the column names on line {header_index + 1}.")
    names = [format_label(name) if "\n" in name else name for name in names]
    return names, _drop_description_rows(body.select_rows(is_data))


def _unmark_notes(body: Grid, is_data: np.ndarray) -> None:
    """Clear `is_data` for rows of one cell that start like a note, or follow a blank row below the table."""
    is_single = body.is_filled[:, 0] & ~body.is_filled[:, 1:].any(axis=1)
    full_rows = np.flatnonzero(is_data & ~is_single)
    for index in np.flatnonzero(is_single) if len(full_rows) else ():
        text = body.columns[0][index].as_py()
        follows_blank = index > full_rows[-1] and not body.is_filled[index - 1].any()
        follows_note = index > full_rows[-1] + 1 and not is_data[index - 1]
        if _NOTE.match(text) or ((follows_blank or follows_note) and not is_number(text)):
            is_data[index] = False


def _drop_description_rows(body: Grid) -> Grid:
    """Return `body` without leading rows of questions or units, as survey tools write below the names."""
    for index, row in enumerate(body.get_rows(0, min(2, len(body) - 1))):
        if any(cell.startswith('{"ImportId":') for cell in row):  # The last header row of a Qualtrics export.
            return body.select_rows(slice(index + 1, None))
    if len(body) < 4 or not _is_description_row(body):
        return body
    location = f"Line {body.line_numbers[0]} of {body.file_name}"
    warnings.warn(f"{location} describes the columns, so it is left out.", TableWarning, stacklevel=2)
    return body.select_rows(slice(1, None))


def _is_description_row(body: Grid) -> bool:
    """Return whether the first row has only words that its columns never repeat, some of them descriptions.

    A description is a word above numbers, or a question above answers.
    """
    (row,) = body.get_rows(0)
    descriptions = set()
    for cell, parser in zip(row, body.parsers, strict=True):
        if parser.is_missing[0]:
            continue
        if parser.is_number[0] or pc.any(pc.equal(parser.text[1:], cell)).as_py():
            return False
        is_above_numbers = parser.is_numeric and np.all((parser.is_number | parser.is_missing)[1:])
        is_question = cell.endswith("?") and not pc.any(pc.ends_with(parser.text[1:], "?")).as_py()
        if is_question or (is_above_numbers and not re.match("[<>≤≥0-9]", cell)):
            descriptions.add(cell)
    # Equal words, as in "absent,absent", are more likely invalid data than units, unless they are in brackets.
    return len(descriptions) > 1 or any(re.fullmatch(r"[(\[]\D.*[)\]]", cell) for cell in descriptions)
