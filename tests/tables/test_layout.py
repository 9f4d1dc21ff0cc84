"""Rows of a file that are not observations: further header rows and summary rows."""

import numpy as np
import pandas as pd
import pytest

from bayesvet.errors import BayesvetWarning
from bayesvet.tables.read import read_table

pytestmark = pytest.mark.filterwarnings("error::bayesvet.errors.BayesvetWarning")

ROWS = [
    ["A", 31, 7.5],
    ["A", 58, 2.25],
    ["A", 12, 4.0],
    ["B", 90, 1.5],
    ["B", 44, 8.75],
    ["C", 27, 3.0],
]
SUMS = [262, 27.0]
SUBTOTALS = [*ROWS[:3], ["A Total", 101, 13.75], *ROWS[3:5], ["B Total", 134, 10.25]]
SUMMARY_LAYOUTS = {
    "last": [*ROWS, ["Total", *SUMS]],
    "first": [["TOTAL", *SUMS], *ROWS],
    "sorted among the data": [*ROWS[:3], ["All sites", *SUMS], *ROWS[3:]],
    "blank label": [*ROWS, ["", *SUMS]],
    "any label": [["Europe", *SUMS], *ROWS],
    "one column summed": [*ROWS, ["Total", 262, ""]],
    "suppressed cells": [*ROWS, ["Total", 265, 27.4]],
    "grand total of weighted means": [*ROWS, ["Grand Total", 50.1, 4.4]],
    "subtotals": [*SUBTOTALS, ROWS[5], ["C Total", *ROWS[5][1:]], ["Grand Total", *SUMS]],
    "nested subtotals": [*SUBTOTALS, ["North total", 235, 24.0], ROWS[5], ["C Total", *ROWS[5][1:]]],
    "subtotals above": [["Subtotal", 101, 13.75], *ROWS[:3], ["Subtotal", 161, 13.25], *ROWS[3:]],
    "blank subtotals": [*ROWS[:3], ["", 101, 13.75], *ROWS[3:], ["", 161, 13.25], ["Total", *SUMS]],
    "statistics": [*ROWS, ["Mean", 43.67, 4.5], ["SD", 27.6, 2.9], ["N", 6, 6]],
}


@pytest.fixture(params=["csv", "xlsx"])
def read_rows(request, tmp_path):
    def write_and_read(rows):
        frame, path = (
            pd.DataFrame(rows, columns=["site", "sales", "staff"]),
            tmp_path / f"data.{request.param}",
        )
        (frame.to_csv if request.param == "csv" else frame.to_excel)(path, index=False)
        return read_table(path).to_numpy().tolist()

    return write_and_read


@pytest.mark.parametrize("layout", SUMMARY_LAYOUTS)
def test_summary_rows_are_left_out_with_a_warning(read_rows, layout):
    with pytest.warns(BayesvetWarning, match="summary row"):
        assert read_rows(SUMMARY_LAYOUTS[layout]) == ROWS


def test_a_last_row_named_total_that_is_no_sum_is_data(read_rows):
    with pytest.warns(BayesvetWarning, match="Line 8 .* read as data"):
        assert read_rows([*ROWS, ["Total", 120, 9.5]]) == [*ROWS, ["Total", 120, 9.5]]


@pytest.mark.parametrize(
    "rows",
    [
        [*ROWS, ["Max", 90, 8.75]],
        [*ROWS[:2], ["ALL", 89, 9.75], *ROWS[2:]],
        [["a", 1, 2], ["b", 2, 3], ["c", 3, 5]],
        [["All Saints", 4, 4], *[[name, 1, 1] for name in "abcd"], ["Total hip", 4, 4], ["e", 0, 7]],
        [["a", 1, 2], ["b", 2, 3], ["Total hip", 3, 4]],
        [["a", 1, 2], ["b", 2, 3], ["Total hip", 3, 4], ["c", 1, 1], ["d", 1, 4], ["All Saints", 2, 0]],
    ],
)
def test_rows_that_equal_a_statistic_by_chance_are_data(read_rows, rows):
    assert read_rows(rows) == rows


def test_simulated_small_counts_lose_no_row(tmp_path):
    rng = np.random.default_rng(0)
    for row_count in rng.integers(12, 40, 60):
        labels = rng.choice(["Total hip", "Partial hip", "All Saints", "Other"], row_count)
        counts = rng.poisson(rng.uniform(0.3, 3, 3), (row_count, 3))
        pd.DataFrame(counts, columns=list("xyz")).assign(g=labels).to_csv(tmp_path / "data.csv", index=False)
        assert len(read_table(tmp_path / "data.csv")) == row_count


def test_the_header_rows_of_a_qualtrics_export_are_skipped(read_rows):
    questions = ["Which site?", "Sales last year", "Staff"]
    assert read_rows([questions, ['{"ImportId":"QID1"}'] * 3, *ROWS]) == ROWS


@pytest.mark.parametrize(
    "row", [["Which site?", "Sales last year", ""], ["", "EUR", "people"], ["", "(kg)", ""]]
)
def test_a_row_of_questions_or_units_is_part_of_the_header(read_rows, row):
    with pytest.warns(BayesvetWarning, match="Line 2 .* describes the columns"):
        assert read_rows([row, *ROWS]) == ROWS


@pytest.mark.parametrize("row", [["D", "absent", "absent"], ["D", "<5", "<0.1"], ["A", "lost", "refused"]])
def test_a_first_row_with_invalid_cells_is_data(read_rows, row):
    assert len(read_rows([row, *ROWS])) == 7
