"""Reading of one sheet of an Excel or OpenDocument workbook into a grid."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from bayesvet.errors import DataError, OptionError
from bayesvet.results.remedy import SetOption
from bayesvet.tables.cells import is_number
from bayesvet.tables.layout import Grid
from bayesvet.tables.levels import format_label, listing


def read_workbook(path: Path, sheet: str | int | None, decimal: str) -> Grid:
    """Return the cells of `sheet` as text, with `decimal` as the decimal mark of the stored numbers."""
    try:
        with CalamineWorkbook.from_path(str(path)) as workbook:
            selected = _select_sheet(workbook, path, sheet)
            rows = selected.to_python(skip_empty_area=False) if selected.height else []
    except (OSError, CalamineError) as error:
        raise DataError(f"{path.name} cannot be read as a workbook: {error}") from error
    # The file stores the value of a merged cell in its first row only.
    for (top, left), (bottom, _) in selected.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    text_cells = {cell.strip() for row in rows for cell in row if isinstance(cell, str)}
    has_thousands = any(("," in cell or cell.count(".") > 1) and is_number(cell) for cell in text_cells)

    def format_cell(cell: object) -> str:
        if not isinstance(cell, float):
            return cell.strip() if isinstance(cell, str) else format_label(cell)
        text = format_label(cell)
        # Beside numbers typed as text, the exponent prevents reading a stored 1.234 as 1234.
        is_ambiguous = has_thousands and re.fullmatch(r"-?\d{1,3}\.\d{3}", text)
        return (f"{text}e0" if is_ambiguous else text).replace(".", decimal)

    columns = [pa.array(map(format_cell, cells), pa.large_string()) for cells in zip(*rows, strict=True)]
    return Grid(columns, np.arange(1, len(rows) + 1), path.name)


def _select_sheet(workbook: CalamineWorkbook, path: Path, sheet: str | int | None) -> CalamineSheet:
    """Return the sheet with the name or index `sheet`; by default, the only visible one that holds a table."""
    names = workbook.sheet_names
    load_sheet = partial(workbook.get_sheet_by_name, load_merged_cells=path.suffix.lower() != ".ods")
    if isinstance(sheet, str) and sheet in names:
        return load_sheet(sheet)
    if isinstance(sheet, int) and 0 <= sheet < len(names):
        return load_sheet(names[sheet])
    if sheet is not None:
        raise OptionError(f"{path.name} has no sheet {sheet!r}. Its sheets are {listing(names)}.")
    visible = [entry.name for entry in workbook.sheets_metadata if entry.visible == SheetVisibleEnum.Visible]
    candidates = [candidate for candidate in map(load_sheet, visible) if candidate.height > 1]
    candidates = [candidate for candidate in candidates if candidate.width > 1] or candidates
    if len(candidates) > 1:
        raise DataError(
            f"{path.name} has data on the sheets {listing(candidate.name for candidate in candidates)}.",
            SetOption("sheet", purpose="to choose one"),
        )
    return candidates[0] if candidates else load_sheet(names[0])
