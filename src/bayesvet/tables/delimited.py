"""Reading of delimited text (CSV, TSV, R's `write.table`) into a grid. pandas tokenises it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesvet.errors import DataError, OptionError
from bayesvet.results.remedy import SetOption
from bayesvet.tables.cells import is_number, strip_cells
from bayesvet.tables.layout import SAMPLE_ROW_COUNT, Grid, locate_header
from bayesvet.tables.missing import MISSING_MARKERS

_DELIMITERS = "\t;|,"


def read_delimited(
    path: Path, *, encoding: str | None, delimiter: str | None, header: int | None
) -> tuple[Grid, int, str]:
    """Return the cells of the file `path`, the index of its header row, and its delimiter."""
    content = _read_as_utf8(path, encoding)
    lines = list(islice(io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=""), SAMPLE_ROW_COUNT))
    declaration = re.match(r'"?sep=([^"])"?[\r\n]', "".join(lines[:1]))  # Excel reads and writes this line.
    delimiter = _validate_delimiter(delimiter or (declaration[1] if declaration else _infer_delimiter(lines)))
    try:
        rows = _split_rows(io.TextIOWrapper(io.BytesIO(content), "utf-8"), delimiter)
        if not any(rows):
            raise DataError(f"{path.name} is empty.")
        if (index := _find_r_header(lines, rows, delimiter)) is not None and header in (None, index + 1):
            offset = len("".join(lines[:index]).encode())
            content = content[:offset] + f'""{delimiter}'.encode() + content[offset:]
            rows[index], header = ["", *rows[index]], index + 1
        frame = pd.read_csv(
            io.BytesIO(content),
            sep=delimiter,
            header=None,
            names=range(max(map(len, rows))),
            index_col=False,
            dtype=pd.ArrowDtype(pa.large_string()),  # pandas fills this type without Python strings.
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (csv.Error, pd.errors.ParserError) as error:
        raise DataError(
            f"{path.name} cannot be split into columns at {delimiter!r} "
            f"({str(error).split('C error:')[-1].strip()}). Look for an unclosed quote or an unquoted "
            "delimiter.",
            SetOption(
                "delimiter", purpose="to name it", condition="if another character separates the cells"
            ),
        ) from error
    arrays = (pa.chunked_array(pa.array(frame[key].array)).combine_chunks() for key in frame.columns)
    grid = Grid([strip_cells(array) for array in arrays], np.arange(1, len(frame) + 1), path.name)
    header_index = locate_header(grid, header)
    width = len(rows[header_index] if header_index < len(rows) else grid.columns)
    if (is_wide := grid.is_filled[header_index:, width:].any(axis=1)).any():
        raise DataError(
            f"Line {header_index + 1 + np.argmax(is_wide)} of {path.name} has more cells than the {width} column "
            f"names on line {header_index + 1}. Quote any cell that contains {delimiter!r}, or add the missing name."
        )
    return grid, header_index, delimiter


def _read_as_utf8(path: Path, encoding: str | None) -> bytes:
    """Return the text of `path` in UTF-8. Arrow decompresses the file according to its suffix."""
    try:
        with pa.input_stream(path) as stream:
            text: str = stream.read().decode(encoding or "utf-8-sig")
        if "\0" in text:  # The tokeniser would truncate the cell.
            raise UnicodeError
        return text.encode()
    except UnicodeError as error:
        raise DataError(
            f"{path.name} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding.",
            SetOption("encoding", ("cp1252", "gb18030", "utf-16"), verb="try"),
        ) from error
    except LookupError as error:
        raise OptionError(f"`encoding` is {encoding!r}, which is not the name of a text encoding.") from error
    except OSError as error:
        raise DataError(f"{path.name} cannot be read: {error}") from error


def _validate_delimiter(delimiter: str) -> str:
    delimiter = {"\\t": "\t", "tab": "\t"}.get(delimiter, delimiter)
    if len(delimiter) != 1 or delimiter in '"\r\n' or not delimiter.isascii():
        raise OptionError(
            f'`delimiter` is {delimiter!r}, but must be one character, such as "," or ";", or "tab".'
        )
    return delimiter


def _split_rows(lines: Iterable[str], delimiter: str) -> list[list[str]]:
    return list(islice(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), SAMPLE_ROW_COUNT))


def _infer_delimiter(lines: list[str]) -> str:
    """Return the delimiter that splits the most `lines` into the same number of cells."""
    lines = [line.strip(" \r\n") for line in lines if line.strip()]
    has_one_name = bool(lines) and not re.search(',|" "', lines[0])
    if has_one_name and all(is_number(line) or line in MISSING_MARKERS for line in lines[1:]):
        return ";" if any(mark in lines[0] for mark in ";|") else "\t"  # One column, whose commas are marks.

    def count_cells(delimiter: str) -> list[int]:
        try:
            return [len(row) for row in _split_rows(lines, delimiter) if len(row) > 1 and any(row)]
        except csv.Error:
            return []

    sample = "".join(lines)
    scores = {
        delimiter: max(Counter(count_cells(delimiter)).values(), default=0) if delimiter in sample else 0
        for delimiter in _DELIMITERS
    }
    best = max(scores, key=scores.__getitem__)
    # R writes row names without a name above them, and another delimiter may occur inside its quoted cells.
    is_quoted = len(lines) > 1 and all(re.match('"[^"]*" +[^ ,;|]', line) for line in lines[1:])
    if scores[best] == 0 or is_quoted:
        widths = count_cells(" ")
        has_row_names = is_quoted or (len(lines) > 1 and lines[1].startswith("1 "))
        if len(widths) >= max(1, len(lines) - is_quoted) and len(set(widths[has_row_names:])) <= 1:
            return " "
    return best


def _find_r_header(lines: list[str], rows: list[list[str]], delimiter: str) -> int | None:
    """Return the index of a header that lacks a name for the row names below it, as R's `write.table` writes.

    Every later row is one cell wider, and starts with a distinct label. A title above the header, or a comma or
    space inside every row, has the same shape, so the labels must also be quoted or numbered from 1, unless
    several names are separated by tabs, semicolons or bars.
    """
    filled = [index for index, row in enumerate(rows) if row]
    index = max((index for index in filled if len(rows[index]) != len(rows[filled[-1]])), default=filled[-1])
    body = [row for row in rows[index + 1 :] if row]
    labels = [row[0] for row in body]
    if not body or len(body[0]) != len(rows[index]) + 1 or len(set(labels)) < len(labels):
        return None
    if 2 * sum(row[-1] != "" for row in body) <= len(body):  # The rows only end with a delimiter.
        return None
    is_quoted = all(line.startswith('"') for line in lines[index:] if line.strip())
    is_numbered = delimiter != "," and labels == [str(number + 1) for number in range(len(labels))]
    has_data = any(map(is_number, body[0]))
    is_unambiguous = delimiter not in ", " and len(rows[index]) > 1 and has_data
    return (
        index if is_numbered or is_unambiguous or (is_quoted and (has_data or len(rows[index]) > 1)) else None
    )
