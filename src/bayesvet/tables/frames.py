"""Sources whose columns already have types: frames, dicts, and Parquet, Feather and Stata files."""

import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesvet.errors import DataError
from bayesvet.tables.missing import MissingCodes


def convert_to_frame(source: object) -> pd.DataFrame:
    """Return a pandas or polars frame, a dict of arrays or a record array as a DataFrame with text names."""
    if isinstance(source, pd.DataFrame):
        table = source
    elif isinstance(source, Mapping):
        table = _convert_mapping(source)
    elif isinstance(source, np.ndarray) and source.dtype.names:
        table = pd.DataFrame(source)
    else:
        table = _convert_arrow_table(_export_to_arrow(source))
    for index, dtype in enumerate(table.dtypes):
        if isinstance(dtype, pd.ArrowDtype) and pa.types.is_dictionary(dtype.pyarrow_dtype):
            table = table.copy(deep=False)
            table.isetitem(index, _convert_to_series(index, pa.array(table.iloc[:, index])).array)
    if isinstance(table.columns, pd.MultiIndex):
        raise DataError("The table has several levels of column names. Give each column one name.")
    return table if all(isinstance(name, str) for name in table.columns) else table.rename(columns=str)


def _convert_mapping(source: Mapping[object, object]) -> pd.DataFrame:
    arrays = {
        name: _convert_to_series(name, cells).array
        for name, cells in source.items()
        if not np.isscalar(cells)
    }
    if len({len(array) for array in arrays.values()}) > 1:
        sizes = ", ".join(f"{name!r} has {len(array)}" for name, array in arrays.items())
        raise DataError(f"The columns must be equally long, but {sizes} values.")
    indexes = [values.index for values in source.values() if isinstance(values, pd.Series)]
    if any(not index.equals(indexes[0]) for index in indexes):
        raise DataError("The Series have different row labels. Join them into one DataFrame first.")
    return pd.DataFrame({**source, **arrays}, indexes[0] if indexes else None if arrays else [0])


def _convert_to_series(name: object, values: object) -> pd.Series:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _convert_arrow_table(pa.table({"values": values}))["values"]
    if type(values).__module__.startswith("polars"):
        import narwhals

        return convert_to_frame(narwhals.from_native(values, series_only=True).to_frame()).iloc[:, 0]  # type: ignore[call-overload]
    try:
        series = pd.Series(values)
    except (TypeError, ValueError) as error:
        raise DataError(f"Column {name!r} must be one-dimensional, with one value a row.") from error
    # pandas converts a list of integers and None to floats, which merges large identifiers.
    if isinstance(values, list | tuple) and series.dtype.kind == "f" and (series.abs() >= 2**53).any():
        return pd.Series(values, dtype=object)
    return series


def _export_to_arrow(source: object) -> pa.Table:
    import narwhals

    frame = narwhals.from_native(source, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, narwhals.DataFrame):
        raise DataError(
            f"A table cannot be a {type(source).__name__}. Pass a data frame, a dict of arrays or a path."
        )
    wide_integers = narwhals.selectors.by_dtype(narwhals.Int128, narwhals.UInt128)  # Arrow has no such type.
    return frame.with_columns(wide_integers.cast(narwhals.String)).to_arrow()


def _convert_arrow_table(source: pa.Table) -> pd.DataFrame:
    """Return `source` as a DataFrame, with exact integers and with levels that do not depend on row order."""
    nullable_types = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    # pandas and R store the user's order of unordered levels. Other writers store the order of appearance.
    has_level_order = not {b"pandas", b"r"}.isdisjoint(source.schema.metadata or ())
    table = source.to_pandas()
    for index, (name, column) in enumerate(table.items()):
        if isinstance(column.dtype, pd.CategoricalDtype):
            if not (column.cat.ordered or has_level_order):
                table.isetitem(index, column.cat.reorder_categories(column.cat.categories.sort_values()))
        elif column.dtype.kind == "f" and (field := source.schema.get_field_index(str(name))) >= 0:
            original = source.column(field)
            if original.type in nullable_types and (column.abs() >= 2**53).any():
                table.isetitem(index, original.to_pandas(types_mapper=nullable_types.get).array)
    return table


def read_arrow_file(path: Path, format_name: str) -> pd.DataFrame:
    """Return the file `path`, whose `format_name` is "Parquet" or "Feather"."""
    from pyarrow import dataset

    try:
        table = dataset.dataset(path, format=format_name.lower()).to_table()
        return convert_to_frame(_convert_arrow_table(table))
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{path.name} cannot be read as a {format_name} file: {error}") from error


def read_stata_file(path: Path, missing: MissingCodes) -> pd.DataFrame:
    """Return the Stata file `path`, with the `missing` codes masked before the value labels are applied."""
    try:
        with pd.read_stata(path, iterator=True, convert_categoricals=False) as reader:
            table, label_sets = missing.mask_table(reader.read()), reader.value_labels()
            # No public method maps variables to label sets, and pandas' own conversion rejects repeated labels.
            set_names = reader._lbllist
    except (OSError, ValueError, struct.error, StopIteration) as error:
        raise DataError(f"{path.name} cannot be read as a Stata file: {error}") from error
    for name, set_name in zip(table.columns, set_names, strict=True):
        column = table[name]
        labels = {int(code): label for code, label in label_sets.get(set_name, {}).items()}
        # A variable with unlabelled values, such as an age with a label for 99, stays numeric.
        if column.notna().any() and column.dropna().isin(labels).all():
            codes = labels.keys() - set(missing.numbers)
            scale = _select_scale_codes(codes, int(column.min()), int(column.max()))
            levels = list(dict.fromkeys(labels[code] for code in scale))
            table[name] = pd.Categorical(column.map(labels), levels, ordered=True)
    return table


def _select_scale_codes(codes: set[int], low: int, high: int) -> list[int]:
    """Return the `codes` from `low` to `high` or adjoining them. A detached one, such as 99, means missing."""
    while low - 1 in codes and low > 0:
        low -= 1
    while high + 1 in codes:
        high += 1
    return sorted(code for code in codes if low <= code <= high)
