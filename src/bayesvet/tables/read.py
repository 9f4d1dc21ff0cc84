"""`read_table`: the entry point for data frames, dicts of arrays and files."""

import os
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from bayesvet.errors import DataError, OptionError
from bayesvet.results.remedy import SetOption
from bayesvet.tables.cells import is_number
from bayesvet.tables.conversion import convert_grid
from bayesvet.tables.delimited import read_delimited
from bayesvet.tables.frames import convert_to_frame, read_arrow_file, read_stata_file
from bayesvet.tables.layout import locate_header, split_header
from bayesvet.tables.missing import MissingCodes
from bayesvet.tables.summaries import drop_summary_rows
from bayesvet.validation import validate_integer, validate_types

_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_ARROW_FORMATS = {".parquet": "Parquet", ".pq": "Parquet"} | dict.fromkeys(
    [".feather", ".arrow", ".ipc"], "Feather"
)
_UNSUPPORTED_FORMATS = {
    suffix: advice
    for suffixes, advice in {
        ".sav .zsav .por": "an SPSS file. Export it as CSV, or pass pandas.read_spss(path)",
        ".sas7bdat .xpt": "a SAS file. Export it as CSV, or pass pandas.read_sas(path)",
        ".rds .rda .rdata": "an R data file. Save it with write.csv",
        ".json .jsonl .ndjson": "a JSON file. Export it as CSV, or pass pandas.read_json(path)",
        ".pkl .pickle .npy .npz .mat .h5 .db .sqlite .numbers .pdf .docx": "not a table. Export it as CSV",
        ".zip .tar .tgz .7z .xz": "an archive. Extract the table from it",
    }.items()
    for suffix in suffixes.split()
}


def read_table(
    source: object,
    *,
    sheet: str | int | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: int | None = None,
    missing: Iterable[object] | str | float | None = None,
) -> pd.DataFrame:
    """Read a pandas or polars frame, a dict of arrays, or a CSV, TSV, Excel, Parquet, Feather or Stata file.

    In text files and workbooks, titles, blank rows, notes and summary rows are left out. A numeric column with
    an invalid cell stays text, and is an error only if a model uses it.

    Args:
        sheet: the name of a workbook's sheet, or its index from 0. Required if several sheets hold data.
        encoding: of a text file; UTF-8, with or without a byte-order mark, by default.
        delimiter: the character between cells; by default, the one that makes the rows equally long.
        decimal: "." or ","; by default, inferred from the file's numbers.
        header: the line of the column names, counted from 1; by default, the first that spans the table.
        missing: the codes of missing values, in any source. Numbers match by value. A list of numbers adds
            to the default markers (NA, N/A, NULL and others). Any other list replaces them in a file's text columns.
    """
    validate_types(encoding=encoding, delimiter=delimiter, decimal=decimal)
    if header is not None:
        header = validate_integer("header", header, 1)
    if decimal not in (None, ".", ","):
        raise OptionError(f'decimal={decimal!r} must be "." or ",".')
    codes = MissingCodes() if missing is None else MissingCodes.parse(missing)
    if not isinstance(source, str | os.PathLike):
        return codes.mask_table(convert_to_frame(source))
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if not path.is_file():
        raise DataError(f"There is no file {str(source)!r}. Check the path.")
    if suffix in _UNSUPPORTED_FORMATS:
        raise DataError(f"{path.name} cannot be read: it is {_UNSUPPORTED_FORMATS[suffix]}.")
    if suffix in _ARROW_FORMATS:
        return codes.mask_table(read_arrow_file(path, _ARROW_FORMATS[suffix]))
    if suffix == ".dta":
        return codes.mask_table(read_stata_file(path, codes))
    if suffix in _WORKBOOK_SUFFIXES:
        from bayesvet.tables.workbook import read_workbook

        grid = read_workbook(path, sheet, decimal or ".")
        header_index, prefer_point = locate_header(grid, header), True
    else:
        grid, header_index, delimiter = read_delimited(
            path, encoding=encoding, delimiter=delimiter, header=header
        )
        # Locales with a decimal comma separate cells by semicolons, tabs or bars.
        prefer_point = delimiter in ", " or len(grid.columns) == 1
    first_name, *other_names = grid.get_rows(header_index)[0]
    if header is None and is_number(first_name) and all(map(is_number, filter(None, other_names))):
        raise DataError(
            f"Line {header_index + 1} of {path.name} holds only numbers where the column names should be. Add "
            "a line of names.",
            SetOption("header", purpose="to give its number", condition="if the file has one"),
        )
    names, body = split_header(grid, header_index, codes)
    table = convert_grid(names, drop_summary_rows(body), decimal=decimal, prefer_point=prefer_point)
    return codes.mask_table(table)
