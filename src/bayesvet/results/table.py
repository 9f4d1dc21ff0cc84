"""DataFrames that print at the posterior's precision, and export text as text. Importing this module loads pandas."""

import math
from collections.abc import Callable, Mapping
from typing import Any, override

import numpy as np
import pandas as pd

from bayesvet.results.escaping import (
    escape_control_characters,
    escape_latex,
    escape_markdown,
    escape_spreadsheet_formula,
)
from bayesvet.results.formatting import (
    format_html,
    format_number,
    format_probability,
    format_text,
    format_with_common_precision,
    map_text,
)

_ESTIMATE_COLUMNS = ("mean", "median", "sd", "q05", "q50", "q95", "lower", "upper")
_FORMATTERS: dict[str, Callable[[float], str]] = {
    "mcse_mean": "{:.2g}".format,
    "rhat": "{:.3f}".format,
    **dict.fromkeys(["ess_bulk", "ess_tail"], "{:,.0f}".format),
    **dict.fromkeys(["p_positive", "p_rope", "probability"], format_probability),
    "evidence_ratio": format_number,
}


class ExportableTable(pd.DataFrame):
    """A DataFrame whose exports never turn a label or a text cell into markup or a formula.

    The tables derived from it, by selecting or rounding for example, are of this class too.
    """

    @property
    def _constructor(self) -> type[ExportableTable]:
        return ExportableTable

    def _has_labels(self) -> bool:
        """Return whether the index holds more than row numbers, so that a document needs it."""
        return self.index.dtype.kind != "i" or self.index.name is not None

    def _format_numbers(self) -> pd.DataFrame:
        """Return the table as a document shows it, with any numbers that have a natural precision as text."""
        table = pd.DataFrame(self, copy=True)
        if not self._is_summary():
            return table
        numeric = [name for name, dtype in self.dtypes.items() if dtype.kind == "f"]
        if len(self) and self._has_spread():
            names = [name for name in _ESTIMATE_COLUMNS if name in numeric]
            table[names] = [format_estimates(row) for row in table[names].to_dict("records")]
        for name in _FORMATTERS.keys() & numeric:
            table[name] = ["-" if math.isnan(value) else _FORMATTERS[name](value) for value in self[name]]
        return table

    def _has_spread(self) -> bool:
        """Return whether an sd or an interval, which sets the precision of a row, is among the columns."""
        numeric = {name for name, dtype in self.dtypes.items() if dtype.kind == "f"}
        return any(names <= numeric for names in ({"sd"}, {"lower", "upper"}, {"q05", "q95"}))

    def _is_summary(self) -> bool:
        """Return whether the rows are posterior summaries that the user has not rounded."""
        return self.columns.is_unique and self._has_spread() and not self.attrs.get("is_rounded")

    def _get_float_format(self) -> str:
        """Return the format of numbers without a natural precision: six digits, or all that `round` left."""
        return ".15g" if self.attrs.get("is_rounded") else "g"

    def _list_notes(self) -> list[str]:
        return []

    def _render(self, renderer: Callable[..., str]) -> str:
        max_rows, has_labels = pd.get_option("display.max_rows"), self._has_labels()
        return renderer(self._format_numbers(), self._list_notes(), max_rows=max_rows, index=has_labels)

    @override
    def round(self, *args: Any, **options: Any) -> ExportableTable:
        """As in pandas. The result prints and exports with those digits."""
        table = ExportableTable(super().round(*args, **options))
        table.attrs = {**self.attrs, "is_rounded": True}
        return table

    @override
    def to_csv(self, path_or_buf: Any = None, **options: Any) -> str | None:
        """As in pandas. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
        escape = escape_spreadsheet_formula
        return map_text(self, escape).to_csv(path_or_buf, **_rename_columns(options, escape))

    @override
    def to_markdown(self, buf: Any = None, *, index: bool | None = None, **options: Any) -> str | None:
        """As in pandas, with text escaped. Without `floatfmt`, numbers are rounded as they print."""
        table = pd.DataFrame(self) if "floatfmt" in options else self._format_numbers()
        index = self._has_labels() if index is None else index
        is_text = [True] * index + [dtype.kind not in "iuf" for dtype in table.dtypes]
        alignments = ["left"] * index + ["right" if dtype.kind in "iuf" else "left" for dtype in self.dtypes]
        text_indices = [position for position, flag in enumerate(is_text) if flag]  # "007" must not become 7.
        defaults = {"disable_numparse": text_indices, "colalign": alignments} if len(self) else {}
        return map_text(table, escape_markdown).to_markdown(
            buf, index=index, **{"floatfmt": self._get_float_format()} | defaults | options
        )

    @override
    def to_latex(self, buf: Any = None, *, escape: bool | None = None, **options: Any) -> str | None:
        """As in pandas, with text escaped unless `escape` is False.

        Without `float_format` or `formatters`, numbers are rounded as they print.
        """
        has_format = options.keys() & {"float_format", "formatters"}
        table = pd.DataFrame(self) if has_format else self._format_numbers()
        options.setdefault("float_format", lambda value: format(value, self._get_float_format()))
        dtypes = self.dtypes if options.get("columns") is None else self.dtypes[list(options["columns"])]
        alignments = ["r" if dtype.kind in "iuf" else "l" for dtype in dtypes]
        index_count = self.index.nlevels if options.setdefault("index", self._has_labels()) else 0
        options.setdefault("column_format", "l" * index_count + "".join(alignments))
        if escape is not False:
            table, options = map_text(table, escape_latex), _rename_columns(options, escape_latex)
        return table.to_latex(buf, escape=False, **options)

    @override
    def to_excel(self, excel_writer: Any, **options: Any) -> None:
        """As in pandas. Text that begins with `=` is stored as text, and not as a formula."""
        if not isinstance(excel_writer, pd.ExcelWriter):
            names = ("engine", "engine_kwargs", "storage_options")
            with pd.ExcelWriter(excel_writer, **{x: options.pop(x) for x in names if x in options}) as writer:
                return self.to_excel(writer, **options)
        # Only openpyxl lets the type of a written cell be corrected.
        can_set_type = excel_writer.engine == "openpyxl"
        escape = escape_control_characters if can_set_type else escape_spreadsheet_formula
        sheet_name = options.get("sheet_name", "Sheet1")
        sheet = excel_writer.sheets.get(sheet_name) if can_set_type else None
        earlier_formulas = {(cell.coordinate, cell.value) for cell in _list_evaluated_cells(sheet)}
        map_text(self, escape).to_excel(excel_writer, **_rename_columns(options, escape))
        for cell in _list_evaluated_cells(excel_writer.sheets[sheet_name] if can_set_type else None):
            if (cell.coordinate, cell.value) not in earlier_formulas:
                cell.data_type, cell.quotePrefix = "s", True
        return None

    @override
    def __repr__(self) -> str:
        if self._is_summary():
            return self._render(format_text)
        return repr(map_text(self, lambda text: escape_control_characters(text, multiline=False)))

    def _repr_html_(self) -> str:
        return self._render(format_html) if self._is_summary() else super()._repr_html_()


class ResultTable(ExportableTable):
    """Posterior summaries, which print above the sentences in `.attrs["notes"]`. Derived tables omit those."""

    @override
    def _is_summary(self) -> bool:
        return True

    @override
    def _list_notes(self) -> list[str]:
        return list(self.attrs.get("notes", []))


def format_estimates(row: Mapping[str, float]) -> list[str]:
    """Round the values of `row` by its sd or, if heavy tails make that larger, by the width of its interval.

    Without an sd, a quarter of that width stands for it. The positive lower bound of a skewed interval keeps a digit.
    """
    lower, upper = row.get("q05", row.get("lower", math.nan)), row.get("q95", row.get("upper", math.nan))
    width = (upper - lower) or math.nan
    texts = format_with_common_precision(row.values(), float(np.fmin(row.get("sd", width / 4), width)))
    if not 0 < 5 * (row.get("median", math.nan) - lower) < upper - lower:
        return texts
    return [
        f"{value:.1g}" if key in ("lower", "median") and value > 0 and not text.strip("0.") else text
        for (key, value), text in zip(row.items(), texts, strict=True)
    ]


def _rename_columns(options: dict[str, Any], escape: Callable[[str], str]) -> dict[str, Any]:
    """Return `options`, in which the options that name columns use the escaped names."""

    def rename(name: object) -> object:
        return escape(name) if isinstance(name, str) else name

    if options.get("columns") is not None:
        options = options | {"columns": list(map(rename, options["columns"]))}
    if isinstance(options.get("formatters"), Mapping):
        options = options | {"formatters": {rename(key): x for key, x in options["formatters"].items()}}
    return options


def _list_evaluated_cells(sheet: Any) -> list[Any]:
    """Return the cells of the openpyxl `sheet` (or None) that hold a formula or an error value."""
    rows = [] if sheet is None else sheet.iter_rows()
    return [cell for row in rows for cell in row if cell.data_type in ("f", "e")]
