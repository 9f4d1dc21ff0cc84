"""Every source and file format gives the same table, and therefore the same model."""

import datetime
import gzip
from compression import zstd

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

from bayesvet.errors import DataError, OptionError
from bayesvet.formula.parsing.equations import MEAN
from bayesvet.formula.regression import regression
from bayesvet.tables.columns import read_categories, read_column
from bayesvet.tables.read import read_table

pytestmark = pytest.mark.filterwarnings("ignore::bayesvet.errors.BayesvetWarning")

LARGE_ID = 1234567890123456789
GROUP_CODES = [
    ["north", "south east", "Zürich", "a, b"],
    ["1.1", "1.10", "1.2", "1.20"],
    ["007", "07", "7", "70"],
    ["1e3", "10e2", "1E3", "2e5"],
    [str(LARGE_ID + step) for step in range(4)],
    [3, 10, -2, 200],
    [0.5, 1.0, 2.25, 10.0],
    [datetime.date(2024, month, 3) for month in (1, 2, 10, 11)],
]
FRAME = pd.DataFrame({"y": [0.5, -1.25, 3.0], "count": [3, 4, 9], "group": ["a, b", "c", "a, b"]})


def describe_model(source, **options):
    model = regression("y ~ x * f + x:flag + (0 + flag | g)", read_table(source, **options))
    population, group = model._builder.predictors[MEAN][0].designs
    return {
        "rows": model.row_labels.tolist(),
        "response": model.observed["y"].value.tolist(),
        "design": (population.names, population.values.tolist()),
        "slopes": (group.slopes.names, group.slopes.values.tolist()),
        "groups": (group.groups.levels, group.groups.codes.tolist()),
    }


@st.composite
def generate_columns(draw):
    """Return a table whose first four rows are complete, and whose other cells may be None or the code -99."""
    codes, extra_count = draw(st.sampled_from(GROUP_CODES)), draw(st.integers(0, 8))
    numbers = st.integers(-(10**7), 10**7).map(lambda integer: integer / 64)
    columns = {
        "y": ([0.5, 1.5, -2.0, 4.0], numbers | st.just(-99.0)),
        "x": ([1, 5, 2, 8], st.integers(-500, 5000) | st.just(-99)),
        "f": (["low", "high"] * 2, st.sampled_from(["low", "high", "None", "-99"])),
        "flag": ([True, True, False, False], st.booleans()),
        "g": (codes, st.sampled_from(codes)),
    }
    return {
        name: first + draw(st.lists(cells | st.none(), min_size=extra_count, max_size=extra_count))
        for name, (first, cells) in columns.items()
    } | {"id": [f"row {index}" for index in range(4 + extra_count)]}


@given(columns=generate_columns())
def test_every_source_gives_the_same_model(tmp_path_factory, columns):
    directory = tmp_path_factory.mktemp("sources")
    frame, polars = pd.DataFrame(columns), pl.DataFrame(columns)
    frame.to_csv(directory / "pandas.csv", index=False)
    frame.to_csv(directory / "semicolons.csv", index=False, sep=";", decimal=",")
    frame.to_excel(directory / "data.xlsx", index=False)
    polars.write_csv(directory / "polars.csv")
    polars.write_parquet(directory / "data.parquet")
    expected = describe_model(columns, missing=[-99])
    is_complete = [None not in row and not {-99, "-99"} & set(row) for row in polars.drop("g").rows()]
    assert expected["rows"] == np.flatnonzero(frame["g"].notna().to_numpy() & is_complete).tolist()
    for source in (frame, frame.convert_dtypes(), polars, *sorted(directory.iterdir())):
        assert describe_model(source, missing=[-99]) == expected, source
        assert describe_model(read_table(source, missing=[-99])) == expected, source


@pytest.mark.parametrize("suffix", ["dta", "feather", "parquet", "csv.gz", "csv.bz2", "csv.zst"])
def test_binary_and_compressed_files_equal_the_frame(tmp_path, suffix):
    path = tmp_path / f"data.{suffix}"
    writers = {
        "dta": lambda: FRAME.to_stata(path, write_index=False),
        "csv.zst": lambda: path.write_bytes(zstd.compress(FRAME.to_csv(index=False).encode())),
        "feather": lambda: FRAME.to_feather(path),
        "parquet": lambda: FRAME.to_parquet(path),
    }
    writers.get(suffix, lambda: FRAME.to_csv(path, index=False))()
    assert read_table(path).to_dict("list") == FRAME.to_dict("list")


@pytest.mark.parametrize("row_names", [["1", "2", "3"], ["Fiat 128", "Valiant", "7"]])
def test_the_default_layout_of_r_write_table(tmp_path, row_names):
    rows = [
        f'"{name}" {y} {count} "{group}"' for name, y, count, group in FRAME.set_axis(row_names).itertuples()
    ]
    (tmp_path / "data.txt").write_text("\n".join(['"y" "count" "group"', *rows]))
    table = read_table(tmp_path / "data.txt")
    assert table.to_dict("list") == FRAME.to_dict("list")
    assert list(map(str, table.index)) == row_names


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\ty\nFiat 128\t1.5\t2\nValiant\t3\t4\n", {"x": [1.5, 3], "y": [2, 4]}),
        ("# Spring\r\nx\ty\r\n9\t1.5\t2\r\n4\t3\t4\r\n", {"x": [1.5, 3], "y": [2, 4]}),
        ('"1940" "1945"\n"Food" 1.5 2\n"Health" 3 4\n', {"1940": [1.5, 3], "1945": [2, 4]}),
        ('"","1940"\n"Food",1.5\n"Health",3\n', {"1940": [1.5, 3]}),
        ('"x"\n"1" 67\n"2" 54.7\n', {"x": [67, 54.7]}),
        ('"x" "y"\n58 115\n59 117\n', {"x": [58, 59], "y": [115, 117]}),
        ('"Title"\n"g","x"\n"a",1\n"b",2\n', {"g": ["a", "b"], "x": [1, 2]}),
        ("Title\ng;1990\na;1\nb;2\n", {"g": ["a", "b"], "1990": [1, 2]}),
    ],
)
def test_other_layouts_of_r_are_distinguished_from_titles(tmp_path, text, expected):
    (tmp_path / "data.txt").write_bytes(text.encode())
    assert read_table(tmp_path / "data.txt").to_dict("list") == expected


def test_stata_value_labels_become_ordered_levels(tmp_path):
    frame = pd.DataFrame({"rating": [1, 3, -9, np.nan], "age": [20, 99, 30, 40], "repeated": [1, 2, 3, 1]})
    labels = {
        "rating": {-9: "refused", 1: "poor", 2: "fair", 3: "good", 4: "best", 99: "not asked"},
        "age": {99: "99 or older"},
        "repeated": {1: "a", 2: "a", 3: "b"},
    }
    frame.to_stata(tmp_path / "data.dta", write_index=False, value_labels=labels)
    table = read_table(tmp_path / "data.dta", missing=[-9])
    rating = read_column(table["rating"])
    assert (rating.levels, rating.ordered) == (("poor", "fair", "good", "best"), True)
    assert rating.codes.tolist() == [0, 2, -1, -1]
    assert read_column(table["age"]).tolist() == [20, 99, 30, 40]
    assert table["repeated"].tolist() == ["a", "a", "b", "a"]


@pytest.mark.parametrize(
    ("suffix", "content", "cause"),
    [
        ("dta", b"x,y\n1,2\n", "as a Stata file"),
        ("dta", b"", "as a Stata file"),
        ("feather", b"x,y\n1,2\n", "as a Feather file"),
        ("csv.gz", b"x,y\n1,2\n", "cannot be read"),
        ("csv.gz", gzip.compress(b"x,y\n1,2\n")[:-9], "Truncated"),
        ("sav", b"$FL2\0", "SPSS"),
        ("rds", b"\x1f\x8b", "R data file"),
        ("zip", b"PK\3\4", "archive"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_an_unreadable_file_is_refused_for_its_cause(tmp_path, suffix, content, cause):
    (tmp_path / f"data.{suffix}").write_bytes(content)
    with pytest.raises(DataError, match=cause):
        read_table(tmp_path / f"data.{suffix}")


@pytest.mark.parametrize(
    "values",
    [
        [1, -99, 2],
        np.array([1, -99, 2], np.int8),
        np.array([1, -9.9, 2], np.float32),
        pd.array([1, -99, 2], "Int64"),
        pd.array([1, -99, 2], "float64[pyarrow]"),
        [LARGE_ID, -99, LARGE_ID + 1],
        ["a", "-99.0", "b"],
        ["a", -99.0, "b"],
        ["a", " refused", "b"],
        pd.Categorical([1.0, -99.0, 2.0]),
        pl.Series(["a", "-99", "b"], dtype=pl.Enum(["a", "b", "-99"])),
        pd.to_datetime(["2024-01-01", "1900-01-01", "2024-01-02"]),
    ],
    ids=lambda values: str(pd.Series(list(values)).tolist()),
)
def test_missing_codes_apply_to_every_dtype(values):
    column = read_categories(read_table({"x": values}, missing=[-99, -9.9, "refused", "1900-01-01"])["x"])
    assert (column.codes.tolist(), len(column.levels)) == ([0, -1, 1], 2)


def test_missing_codes_do_not_modify_the_source():
    frame = pd.DataFrame({"x": [1.0, -99.0], "flag": [False, True]})
    assert read_table(frame, missing=[-99, 0]).isna().sum().tolist() == [1, 0]
    assert frame["x"].tolist() == [1, -99]
    with pytest.raises(OptionError, match="list of codes"):
        read_table(frame, missing={"x": -99})


def test_large_identifiers_stay_distinct_beside_a_missing_value(tmp_path):
    ids = [LARGE_ID, None, LARGE_ID + 1]
    polars = pl.DataFrame({"id": ids, "y": [1, 2, 3]})
    polars.write_parquet(tmp_path / "data.parquet")
    polars.write_ipc(tmp_path / "data.feather")
    polars.write_csv(tmp_path / "data.csv")
    columns = (ids, pd.array(ids), pa.array(ids), polars["id"], polars["id"].cast(pl.Int128))
    for source in (polars, *tmp_path.iterdir(), *({"id": column} for column in columns)):
        assert read_categories(read_table(source)["id"]).levels == (str(LARGE_ID), str(LARGE_ID + 1))


def test_levels_in_order_of_appearance_are_sorted(tmp_path):
    polars = pl.DataFrame({"g": pl.Series(["mid", "low", "high"], dtype=pl.Categorical)})
    polars.write_parquet(tmp_path / "polars.parquet")
    for source in (
        polars,
        tmp_path / "polars.parquet",
        polars.to_arrow().to_pandas(types_mapper=pd.ArrowDtype),
    ):
        assert read_column(read_table(source)["g"]).levels == ("high", "low", "mid")
    pd.DataFrame({"g": pd.Categorical(["a", "b"], ["b", "a"])}).to_parquet(tmp_path / "pandas.parquet")
    assert read_column(read_table(tmp_path / "pandas.parquet")["g"]).levels == ("b", "a")
