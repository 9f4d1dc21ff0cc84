import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, strategies as st

from bayesvet.errors import BayesvetError, BayesvetWarning, DataError, FormulaError, OptionError
from bayesvet.tables.columns import CategoricalColumn, find_column, read_categories, read_column
from bayesvet.tables.read import read_table

CLEAN = "school,größe,年龄\nNorth,1.62,1200\nSouth,-1.75,7\nZürich,NA,25300\n"
EXPECTED = {"school": ["North", "South", "Zürich"], "größe": [1.62, -1.75, np.nan], "年龄": [1200, 7, 25300]}
FILE_VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "  "),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "points between thousands": CLEAN.replace(",", ";").replace(".", ",").replace("25300", "25.300"),
    "commas between thousands": CLEAN.replace("1200", '"1,200"'),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "title": "Heights, spring term\n\n" + CLEAN,
    "padded title": "Heights,,\nExported,2024,\n,,\n" + CLEAN,
    "stray spaces": CLEAN.replace(",", " , "),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "notes below": CLEAN + "\nCollected in spring\nby the school nurse\n",
    "repeated header": CLEAN.replace("South", "school,größe,年龄\nSouth"),
    "minus sign": CLEAN.replace("-", "−"),
    "full-width digits": CLEAN.replace("1200", "１２００"),
    "a dot for missing": CLEAN.replace("NA", "."),
}


def read_contents(table):
    columns = {name: read_column(find_column(table, name)) for name in table.columns}
    return {
        name: (column.get_row_labels() if isinstance(column, CategoricalColumn) else column).tolist()
        for name, column in columns.items()
    }


@pytest.fixture
def write_csv(tmp_path):
    def write_file(text, encoding="utf-8"):
        path = tmp_path / "data.csv"
        path.write_bytes(text.encode(encoding))
        return path

    return write_file


@pytest.mark.parametrize("form", FILE_VARIANTS)
def test_an_ordinary_file_reads_like_a_clean_one(write_csv, form):
    table = read_table(write_csv(FILE_VARIANTS[form]))
    np.testing.assert_equal(read_contents(table), EXPECTED)
    assert table.index.tolist() == [0, 1, 2]


def test_every_kind_of_source_gives_the_same_table(tmp_path):
    frame = pd.DataFrame(EXPECTED)
    frame.to_excel(tmp_path / "data.xlsx", index=False, startrow=2, startcol=1)
    frame.to_parquet(tmp_path / "data.parquet")
    polars = pl.DataFrame(EXPECTED)
    for source in (frame, EXPECTED, polars, polars.lazy(), tmp_path / "data.xlsx", tmp_path / "data.parquet"):
        np.testing.assert_equal(read_contents(read_table(source)), EXPECTED)


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16", "utf-16-le"])
def test_another_encoding_names_the_option_that_settles_it(write_csv, encoding):
    path = write_csv(CLEAN, encoding)
    with pytest.raises(DataError, match="encoding="):
        read_table(path)
    np.testing.assert_equal(read_contents(read_table(path, encoding=encoding)), EXPECTED)


def test_a_stray_word_is_an_error_only_in_a_column_that_is_used(write_csv):
    table = read_table(write_csv("Title\nx,y\n1,1\n2,absent\n3,5\n"))
    assert read_column(table["x"]).tolist() == [1, 2, 3]
    with pytest.raises(DataError, match="'y' has 'absent' in line 4 of data.csv"):
        read_column(table["y"])
    table.loc[1, "y"] = "2.5"
    assert read_column(table["y"]).tolist() == [1, 2.5, 5]


@pytest.mark.parametrize("values", [[1.5, "oops", 3], ["1", "oops", "3"]])
def test_a_stray_word_in_a_frame_names_its_row(values):
    with pytest.raises(DataError, match="'oops' in row b"):
        read_column(pd.Series(values, index=list("abc"), name="x"))


@pytest.mark.parametrize(
    "text", ["x;y\n1.234;a\n2.500;b\n", 'x,y\n"1.234",a\n"2,500",b\n', "x;y\n1,234;a\n7;b\n"]
)
def test_a_mark_that_can_be_read_both_ways_is_not_guessed(write_csv, text):
    with pytest.raises(DataError, match="line 2 .* decimal="):
        read_column(read_table(write_csv(text))["x"])
    point, comma = (read_table(write_csv(text), decimal=mark)["x"][0] for mark in ".,")
    assert {point, comma} == {1.234, 1234}


def test_bands_of_counts_are_categories(write_csv):
    table = read_table(write_csv("children,y\n0,1\n1,1\n2,1\n3+,1\n3+,1\n"))
    assert read_column(table["children"]).levels == ("0", "1", "2", "3+")


def test_a_last_row_called_average_is_left_out_only_if_it_is_one(write_csv):
    assert len(read_table(write_csv("rating,x\nPoor,1\nGood,4\nAverage,2\n"))) == 3
    assert len(read_table(write_csv("rating,x\nPoor,1\nGood,3\nAverage,2\n"))) == 3
    with pytest.warns(BayesvetWarning, match="summary row"):
        assert len(read_table(write_csv("rating,x\nPoor,11\nGood,14\nAverage,12.5\n"))) == 2


def test_one_column_with_decimal_commas(write_csv):
    assert read_table(write_csv("score\n1,5\n2,25\n3\n"))["score"].tolist() == [1.5, 2.25, 3]


def test_percentages_and_money_are_numbers(write_csv):
    table = read_table(write_csv('a,b\n12.5%,"$1,200.50"\n50%,-$3\n'))
    assert read_contents(table) == {"a": [0.125, 0.5], "b": [1200.5, -3]}


def test_a_total_row_is_left_out_with_a_warning(write_csv):
    with pytest.warns(BayesvetWarning, match="Line 5"):
        np.testing.assert_equal(read_contents(read_table(write_csv(CLEAN + "Total,-0.13,26507\n"))), EXPECTED)


@pytest.mark.parametrize(
    "text", ['"","x"\n"4",1.5\n"7",2\n', ",x\nAda,1.5\nBo,2\n", "x\ty\n1\t1.5\ta\n2\t2\tb\n"]
)
def test_an_unnamed_first_column_labels_the_rows(write_csv, text):
    table = read_table(write_csv(text))
    assert table["x"].tolist() == [1.5, 2]
    assert table.index.tolist() in ([4, 7], ["Ada", "Bo"], [1, 2])


def test_words_that_only_look_missing_and_long_codes_are_kept(write_csv):
    path = write_csv("aid,region,id\nNone,NA,90071992547409921\nFull,EU,90071992547409922\n")
    assert read_categories(read_table(path)["aid"]).levels == ("Full", "None")
    assert read_categories(read_table(path)["region"]).levels == ("EU",)
    assert read_categories(read_table(path, missing=[])["region"]).levels == ("EU", "NA")
    assert len(read_categories(read_table(path)["id"]).levels) == 2


@pytest.mark.parametrize(
    ("missing", "levels"), [([-99], ("EU",)), (["-99"], ("EU",)), ([-99, ""], ("EU", "NA"))]
)
def test_only_a_list_of_numbers_adds_to_the_default_markers(write_csv, missing, levels):
    table = read_table(write_csv("region,x\nNA,1\nEU,2\n-99,3\nEU,4\n"), missing=missing)
    assert read_categories(table["region"]).levels == levels


def test_a_code_for_missing_can_be_named(write_csv):
    np.testing.assert_equal(
        read_table(write_csv("x,y\n-99,1\n2,1\n"), missing=[-99])["x"].tolist(), [np.nan, 2]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("x,y\n", "no rows"),
        ("1,2\n3,4\n", "only numbers"),
        ("x,y\n1,2\n1,5,2\n3,4\n", "Line 3 .* more cells"),
        ("x,y\n1,5,2\n2,5,3\n", "Line 2 .* more cells"),
        ('x,y\n1,"a\n2,b\n', "unclosed quote"),
    ],
)
def test_a_broken_file_gets_a_message_naming_the_cause(write_csv, text, message):
    with pytest.raises(DataError, match=message):
        read_table(write_csv(text))


def test_a_workbook_with_two_tables_asks_for_the_sheet(tmp_path):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as writer:
        for name, value in (("autumn", 1.234), ("spring", 2.5)):
            pd.DataFrame({"x": [value], "y": [1]}).to_excel(writer, sheet_name=name, index=False)
    with pytest.raises(DataError, match="'autumn' and 'spring'.*sheet="):
        read_table(path)
    assert read_table(path, sheet="autumn")["x"][0] == 1.234
    assert read_table(path, sheet=1)["x"][0] == 2.5
    with pytest.raises(OptionError, match="no sheet"):
        read_table(path, sheet="winter")


def test_a_merged_cell_applies_to_all_its_rows(tmp_path):
    index = pd.MultiIndex.from_product([["North", "South"], [1, 2]], names=["school", "pupil"])
    pd.DataFrame({"y": range(4)}, index).to_excel(tmp_path / "book.xlsx")
    assert read_table(tmp_path / "book.xlsx")["school"].tolist() == ["North", "North", "South", "South"]


@pytest.mark.parametrize("source", [{"x": [1, 2], "y": [1]}, {"x": np.ones((2, 2))}, 3, "absent.csv"])
def test_what_is_not_a_table_is_refused(source):
    with pytest.raises(DataError):
        read_table(source)


def test_unknown_and_repeated_column_names(write_csv):
    table = read_table(write_csv("Days,x,x\n1,2,3\n"))
    with pytest.raises(FormulaError, match="Did you mean 'Days'"):
        find_column(table, "days")
    with pytest.raises(DataError, match="2 columns called 'x'"):
        find_column(table, "x")


def test_only_a_stated_order_of_levels_counts_as_an_order():
    words = ["mid", "low", "high"]
    enum = read_table(pl.DataFrame({"g": pl.Series(words, dtype=pl.Enum(["low", "mid", "high"]))}))["g"]
    assert (read_categories(enum).levels, read_categories(enum).ordered) == (("low", "mid", "high"), True)
    assert not read_categories(
        read_table(pl.DataFrame({"g": pl.Series(words, dtype=pl.Categorical)}))["g"]
    ).ordered
    assert not read_categories(pd.Series(words, dtype="category")).ordered
    assert read_categories(pd.Series([10.0, 9.0, np.nan])).levels == ("9", "10")


@given(values=st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=8))
def test_numbers_survive_a_file_exactly(tmp_path_factory, values):
    path = tmp_path_factory.mktemp("numbers") / "data.csv"
    pd.DataFrame({"x": values, "y": 0.5}).to_csv(path, index=False, sep=";", decimal=",")
    assert read_table(path)["x"].tolist() == values


@pytest.mark.filterwarnings("ignore::bayesvet.errors.BayesvetWarning")
def test_any_text_gives_a_table_or_a_clear_error(write_csv):
    pieces = [*',,,;\t\n\n\n" .-%#', "x", "y", "1", "2.5", "1,234", "NA", "Total", "TRUE", "é", "1e999", "$"]
    generator = np.random.default_rng(1)
    tables = 0
    for _ in range(300):
        try:
            read_contents(read_table(write_csv("".join(generator.choice(pieces, generator.integers(1, 25))))))
            tables += 1
        except BayesvetError:
            continue
    assert tables > 20


@pytest.mark.parametrize("row", [0, 999, 1000, 2499])
def test_one_cell_anywhere_in_a_long_column_decides_how_it_is_read(tmp_path, row):
    cells = ["1.234"] * 2500
    cells[row] = "1.234,5"
    (tmp_path / "long.csv").write_text("x;y\n" + "".join(f"{cell};a\n" for cell in cells))
    assert read_table(tmp_path / "long.csv")["x"].sum() == 2500 * 1234 + 0.5
