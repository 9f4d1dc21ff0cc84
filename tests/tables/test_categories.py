"""Which cells are the same category, in the fitted rows and in new ones, and which levels have an order."""

import datetime

import numpy as np
import pandas as pd
import pytest

from bayesvet.errors import BayesvetWarning, DataError
from bayesvet.formula.model_formula import parse_formula
from bayesvet.formula.model_frame import build_model_frame, build_prediction_frame
from bayesvet.formula.regression import regression
from bayesvet.tables.columns import read_column
from bayesvet.tables.read import read_table

pytestmark = pytest.mark.filterwarnings("ignore::bayesvet.errors.BayesvetWarning")

DAYS = pd.date_range("2024-03-01", periods=3)


def build_table(values):
    return pd.DataFrame({"y": np.sin(np.arange(len(values))), "g": values})


@pytest.fixture
def write_cells(tmp_path):
    def write_file(cells, delimiter=","):
        build_table(cells).to_csv(tmp_path / "data.csv", index=False, sep=delimiter)
        return tmp_path / "data.csv"

    return write_file


def match_new_labels(fitted, new):
    rows, _ = build_model_frame(parse_formula("y ~ (1 | g)"), build_table(fitted))
    return (
        build_prediction_frame(pd.DataFrame({"g": new}), ["g"], rows.columns)
        .columns["g"]
        .get_row_labels()
        .tolist()
    )


def test_codes_that_are_equal_as_numbers_are_categories_or_numbers_by_use(write_cells):
    path = write_cells(["1.1", "1.10", "1.2", "1.20"])
    with pytest.warns(BayesvetWarning, match="both '1.1' and '1.10'"):
        assert regression("y ~ (1 | g)", path).metadata.grouping_factors["g"].column.levels == (
            "1.1",
            "1.10",
            "1.2",
            "1.20",
        )
    assert regression("y ~ g", path).rows.columns["g"].tolist() == [1.1, 1.1, 1.2, 1.2]
    for response in ('g == "1.10"', 'g %in% ["1.10"]'):
        (observed,) = regression(f"{response} ~ y", path, "bernoulli").observed.values()
        assert observed.value.tolist() == [0, 1, 0, 0]
    with pytest.raises(DataError, match="both as numbers and as categories"):
        regression("y ~ g + (1 | g)", path)


@pytest.mark.parametrize("cells", [["1.1"], ["1.10"], ["1.10", "2.5"], ["1.100"]])
def test_a_new_file_keeps_the_spelling_of_codes_that_are_equal_as_numbers(write_cells, cells):
    rows, _ = build_model_frame(parse_formula("y ~ (1 | g)"), build_table(["1.1", "1.10", "2.5"]))
    new = build_prediction_frame(read_table(write_cells(cells)), ["g"], rows.columns)
    assert new.columns["g"].get_row_labels().tolist() == cells


def test_zero_padded_integers_in_a_file_are_still_a_numeric_predictor(write_cells):
    path = write_cells(["01", "02", "10"])
    assert regression("y ~ g", path).rows.columns["g"].tolist() == [1, 2, 10]
    assert "C(g, reference=2)[T.01]" in regression("y ~ C(g, reference=2)", path).priors
    assert regression("C(g, levels=[10, 2, 1]) ~ y", path, "ordinal").observed["g"].value.tolist() == [
        2,
        1,
        0,
    ]


@pytest.mark.parametrize("cells", [["1", "1.0", "2"], ["0.0", "-0.0", "0.5"]])
def test_other_spellings_of_one_number_are_one_group(write_cells, cells):
    assert regression("y ~ (1 | g)", write_cells(cells)).metadata.data["g"].tolist() == [0, 0, 1]


def test_identifiers_that_were_rounded_to_floats_are_refused(write_cells, tmp_path):
    build_table([1234567890123456789, 1234567890123456790, 5]).to_excel(tmp_path / "data.xlsx", index=False)
    sources = [
        tmp_path / "data.xlsx",
        write_cells(["1.23457E+18", "2"]),
        build_table(np.float32([123456789, 2])),
    ]
    for source in sources:
        with pytest.raises(DataError, match="codes may have merged"):
            regression("y ~ (1 | g)", source)
    assert (
        len(
            regression("y ~ (1 | g)", build_table([1e18, 2.5e18]))
            .metadata.grouping_factors["g"]
            .column.levels
        )
        == 2
    )


@pytest.mark.parametrize("marker", ["#NULL!", ".a", ".Z", ".", "#DIV/0!", "NA"])
@pytest.mark.parametrize("levels", [["EU", "AS"], ["1", "2"]])
def test_the_missing_values_of_statistical_packages(write_cells, marker, levels):
    model = regression("y ~ (1 | g)", write_cells([*levels, marker]))
    assert (model.row_labels.tolist(), sorted(model.metadata.grouping_factors["g"].column.levels)) == (
        [0, 1],
        sorted(levels),
    )


def test_cells_that_only_resemble_missing_values_are_categories(write_cells):
    assert read_column(read_table(write_cells([".c", ".py"]))["g"]).levels == (".c", ".py")
    with pytest.warns(BayesvetWarning, match="'NA' as a category"):
        assert regression("y ~ (1 | g)", build_table(["EU", "NA"])).metadata.grouping_factors[
            "g"
        ].column.levels == ("EU", "NA")
    assert regression("y ~ (1 | g)", build_table(["1", "NA", "2"])).metadata.grouping_factors[
        "g"
    ].column.levels == ("1", "2")


def test_missing_codes_in_a_file_match_by_value(write_cells):
    table = read_table(
        write_cells(["-99.0", "1.5", "NA", "-99", "refused", "-9.90"]), missing=[-99, "-9.9", "refused"]
    )
    np.testing.assert_equal(table["g"].to_numpy(), [np.nan, 1.5, *[np.nan] * 4])
    assert read_table(write_cells(["99,000", "1,234.5"]), missing=[99])["g"].tolist() == [99000, 1234.5]


@pytest.mark.parametrize(
    ("cells", "delimiter"), [(["950", "1.200"], ","), (["950", "1.234"], "\t"), (["1.234", "12.500"], "|")]
)
def test_a_point_that_may_separate_thousands_is_refused(tmp_path, cells, delimiter):
    pd.DataFrame({"x": cells, "n": [1, 2]}).to_csv(tmp_path / "data.txt", index=False, sep=delimiter)
    with pytest.raises(DataError, match="Column 'x' .* decimal="):
        read_column(read_table(tmp_path / "data.txt")["x"])
    assert read_table(tmp_path / "data.txt", decimal=",")["x"].min() > 900


@pytest.mark.parametrize(
    "cells", [["K", "1", "2", "3"], ["Pre-K", "1", "1", "2"], ["1", "1", "2", "3a", "3a"]]
)
def test_school_grades_and_stages_are_categories(write_cells, cells):
    mixed = build_table([int(cell) if cell.isdigit() else cell for cell in cells])
    for source in (write_cells(cells), build_table(cells), mixed):
        assert regression("y ~ g", source).rows.columns["g"].levels == tuple(sorted(set(cells)))


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        "%d.%m.%Y",
        "%m/%d/%Y",
        "%d/%m/%y %H:%M",
        "%d-%b-%y",
        "%d%b%Y",
        "%B %d, %Y",
        "%Y-%m-%dT%H:%M:%SZ",
    ],
)
def test_dates_as_text_are_not_coded_as_dummies(write_cells, date_format):
    path = write_cells(DAYS.strftime(date_format))
    with pytest.raises(DataError, match=r"dates or times.*C\(g\)"):
        regression("y ~ g", path)
    assert len(regression("y ~ C(g)", path).rows.columns["g"].levels) == 3


@pytest.mark.parametrize(
    "values", [DAYS, DAYS.date, DAYS.to_period(), DAYS - DAYS[0], [datetime.time(8)] * 2]
)
def test_date_types_are_not_coded_as_dummies(values):
    with pytest.raises(DataError, match="dates or times"):
        regression("y ~ g", build_table(values))


@pytest.mark.parametrize(
    "levels", [["Jan", "May"], ["2019-20", "2020-21"], ["1.2.3", "1.2.4"], ["10-19", "20-29"]]
)
def test_labels_that_resemble_dates_are_categories(levels):
    assert regression("y ~ g", build_table(levels)).rows.columns["g"].levels == tuple(levels)


@pytest.mark.parametrize(
    ("fitted", "new", "expected"),
    [
        (DAYS, DAYS.date[:1], ["2024-03-01"]),
        (DAYS, ["2024-03-02T00:00", "3.3.2024", "1 Mar 2024"], ["2024-03-02", "2024-03-03", "2024-03-01"]),
        (["2024-03-01 00:00:00", "2024-03-02 00:00:00"], DAYS[:1], ["2024-03-01 00:00:00"]),
        (DAYS.tz_localize("UTC"), ["2024-03-01T01:00+01:00"], ["2024-03-01 00:00:00+00:00"]),
        (["03/01/2024", "04/01/2024"], ["3/1/2024", "01/03/2024"], ["03/01/2024", "01/03/2024"]),
        ([1, 2], ["2.0", "01", "3"], ["2", "1", "3"]),
        (["007", "012"], [7.0, 13.0], ["007", "13"]),
        (["0.50", "1.25"], [0.5], ["0.50"]),
        ([0.1, 0.2], np.float32([0.1]), ["0.1"]),
        ([True, False], ["TRUE", 0], ["True", "False"]),
        (["1.1", "1.10"], ["1.10", "1.100"], ["1.10", "1.100"]),
        (["AA", "Aa"], ["aa"], ["aa"]),
    ],
)
def test_new_rows_take_the_fitted_spelling(fitted, new, expected):
    assert match_new_labels(fitted, new) == expected


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        (["1.1", "1.10"], [1.1]),
        ([1.1, 1.2], ["1.10"]),
        (["North", "South"], ["north"]),
        (DAYS, ["03/01/2024"]),
        (DAYS, DAYS.tz_localize("UTC")),
    ],
)
def test_a_new_label_that_may_be_a_fitted_level_is_refused(fitted, new):
    with pytest.raises(DataError, match="Column 'g' of the new table has"):
        match_new_labels(fitted, new)


@pytest.mark.parametrize(
    ("response", "levels", "family"),
    [
        ("g", ["mid", "high", "low"], "ordinal"),
        ("g", ["survived", "died"], "bernoulli"),
        ("C(g, reference='low')", ["high", "low", "mid"], "ordinal"),
    ],
)
def test_an_unordered_categorical_gives_a_response_no_order(response, levels, family):
    with pytest.raises(DataError, match="order of|which value is the success"):
        regression(f"{response} ~ y", build_table(pd.Categorical(levels, levels)), family)


def test_an_unordered_categorical_of_numbers_has_their_order():
    table = build_table(pd.Categorical([3, 1, 2], [3, 1, 2]))
    assert regression("g ~ y", table, "ordinal").observed["g"].value.tolist() == [2, 0, 1]
    assert regression("g ~ y", table, "poisson").observed["g"].value.tolist() == [3, 1, 2]
    assert regression("g ~ y", table[:2], "bernoulli").observed["g"].value.tolist() == [1, 0]
    assert "g[T.1]" in regression("y ~ g", table).priors


def test_declared_levels_of_an_ordinal_response_are_kept():
    levels = ("never", "rarely", "often", "always")
    table = build_table(pd.Categorical.from_codes([0, 2, 2, 0], levels, ordered=True))
    for source in (table, regression("g ~ y", table, "ordinal").table):
        model = regression("g ~ y", source, "ordinal")
        assert (model.response_levels, model.observed["g"].value.tolist()) == (levels, [0, 2, 2, 0])
    for family in ("categorical", "bernoulli"):
        assert regression("g ~ y", table, family).response_levels == ("never", "often")


def test_none_is_missing_among_numbers_but_a_level_among_categories():
    table = build_table(["None", "1", "2", "1"])
    assert regression("y ~ C(g)", table).rows.columns["g"].levels == ("1", "2", "None")
    for marker in ("None", "."):
        assert regression("y ~ g", table.replace("None", marker)).rows.columns["g"].tolist() == [
            1,
            2,
            1,
        ]
    bands = build_table(["None", "1", "1", "2", "2", "3+", "3+"])
    assert regression("y ~ g", bands).rows.columns["g"].levels == ("1", "2", "3+", "None")
