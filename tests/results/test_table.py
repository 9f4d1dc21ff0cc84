"""Exports keep users' text as text. Each format is read back by an independent parser."""

import csv
import io
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from markdown_it import MarkdownIt

from bayesvet.results.table import ResultTable

LABELS = [
    "=1+1",
    "@SUM(A1)",
    "-2+3",
    " =A1",
    "#REF!",
    "a|b",
    "*x*",
    "_y_",
    "[z](w)",
    "<b>",
    "$5 & 10%",
    "\\input{f}",
    "007",
]


def build_table(labels=LABELS):
    values = np.full(len(labels), -1.23456789)
    table = ResultTable({"=level_1": pd.Categorical(labels), "mean": values, "sd": 0.012}, index=labels)
    return table.rename_axis("+name")


def parse_markdown(text):
    """Return the text of each cell. Fail if a cell has any markup."""
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for cell in cells for child in cell} <= {"text"}
    return ["".join(child.content for child in cell) for cell in cells]


def test_csv_has_no_formula_and_full_precision():
    rows = list(csv.reader(io.StringIO(build_table([*LABELS, "-1.5"]).to_csv())))
    assert rows[0] == ["'+name", "'=level_1", "mean", "sd"]
    assert [row[1] for row in rows[1:]] == [*(f"'{label}" for label in LABELS[:4]), *LABELS[4:], "-1.5"]
    assert rows[1][:3] == ["'=1+1", "'=1+1", "-1.23456789"]


def test_excel_stores_labels_unchanged_as_text(tmp_path):
    build_table().to_excel(tmp_path / "table.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "table.xlsx").active
    assert {cell.data_type for row in sheet for cell in row} == {"s", "n"}
    assert [cell.value for cell in sheet["B"]] == ["=level_1", *LABELS]
    assert sheet["C2"].value == -1.23456789


def test_excel_keeps_the_formulas_that_a_workbook_had(tmp_path):
    with pd.ExcelWriter(tmp_path / "table.xlsx") as writer:
        pd.DataFrame({"total": ["=1+2"]}).to_excel(writer)
        build_table(["=1+1", "a\x07"]).to_excel(writer, startrow=4)
    sheet = openpyxl.load_workbook(tmp_path / "table.xlsx").active
    assert [cell.value for row in sheet for cell in row if cell.data_type == "f"] == ["=1+2"]
    assert sheet["B7"].value == "a\\x07"


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.text("ab1_*`[]()<>|&~$\\#!;.", min_size=1, max_size=8) | st.sampled_from([*LABELS[4:], "1e5"]))
def test_markdown_renders_any_label_literally(label):
    for table in (build_table([label]), ResultTable(build_table([label]))):
        assert parse_markdown(table.to_markdown())[4:6] == [label, label]


def test_latex_has_no_command_from_a_label():
    body = build_table().to_latex(columns=["=level_1", "mean"]).split("\\midrule")[1]
    escapes = {"textbackslash", "textbar", "textless", "textgreater"}
    assert set(re.findall(r"\\([a-z]+)", body)) == escapes | {"bottomrule", "end"}
    assert "\\$5 \\& 10\\%" in body and "\n{[}z{]}(w)" in body


def test_documents_round_as_the_printed_table_does_unless_a_format_is_given():
    table = ResultTable({"mean": [1.23456], "sd": [0.012]}, index=["a"])
    assert all("1.235 " in text for text in (repr(table), table.to_markdown(), table.to_latex()))
    assert "1.2346" in table.to_markdown(floatfmt=".4f") and "1.2346" in table.to_latex(float_format="%.4f")


@pytest.mark.parametrize(
    "derive", [lambda x: x.round(2), lambda x: x[["mean"]], lambda x: x.reset_index(), lambda x: x.T]
)
def test_derived_tables_are_escaped_too(derive):
    table = derive(build_table(["=1+1\x1b"]))
    assert "'=1+1" in table.to_csv() and "\x1b" not in repr(table)


def test_selected_columns_and_rows_keep_their_rounding():
    table = ResultTable({"median": [1.23456] * 2, "sd": 0.12, "lower": 1.0123, "upper": 1.4987})
    table.attrs["notes"] = ["A note."]
    for derived in (table[["median", "lower", "upper"]], table.head(1), table.sort_values("median")):
        texts = (repr(derived), derived._repr_html_(), derived.to_markdown(), derived.to_latex())
        assert all(re.search(r"1\.23\b", text) and "1.50" in text and "note" not in text for text in texts)
    rounded = table.round(3)[["median", "sd"]]
    assert all(re.search(r"1\.235\b", x) for x in (repr(rounded), rounded.to_markdown(), rounded.to_latex()))
    large = (table + 12345).round(2)
    assert "12346.23" in large.to_markdown() and "12346.23" in large.to_latex()


def test_a_skewed_positive_interval_does_not_print_a_bound_of_zero():
    table = ResultTable({"median": [12.3], "sd": 300.0, "lower": 0.42, "upper": 900.0})
    assert repr(table).split()[-4:] == ["12", "300", "0.4", "900"]
