"""The arguments of a model function under new data, and data sets that mix new rows with fitted rows."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Number
from typing import Any

import numpy as np

from bayesvet.errors import DataError
from bayesvet.models.model import Model

MAX_LAG_COUNT = 60  # arrays whose lengths differ by at most this may be lagged views of the same rows

type Path = tuple[Any, ...]  # the name of an argument, then the keys within nested dicts and tuples
type Leaves = dict[Path, Any]


def is_table(value: Any) -> bool:
    return hasattr(value, "columns")


def get_column_names(value: Any) -> list[Any]:
    """Return the column names of a table or the keys of a dict, and [] for any other `value`."""
    return list(value.columns if is_table(value) else value if isinstance(value, dict) else ())


def _is_pandas(value: Any) -> bool:
    """Return whether `value` is a Series or a DataFrame."""
    return hasattr(value, "iloc")


def get_shape(value: Any) -> tuple[int, ...]:
    """Return the shape of an array or table, the length of a sequence, and () for any other `value`."""
    if isinstance(value, type):  # such as `bv.Normal`, whose `shape` is a property
        return ()
    return (len(value),) if isinstance(value, list | tuple | range) else tuple(getattr(value, "shape", ()))


def map_leaves(function: Callable[[Path, Any], Any], value: Any, path: Path = ()) -> Any:
    """Return `value` with `function(path, leaf)` in place of each leaf of its nested dicts and tuples of arrays."""
    if isinstance(value, dict):
        mapped = copy.copy(value)
        mapped.update({key: map_leaves(function, item, (*path, key)) for key, item in value.items()})
        return mapped
    if isinstance(value, tuple) and any(map(get_shape, value)):
        items = (map_leaves(function, item, (*path, index)) for index, item in enumerate(value))
        return getattr(value, "_make", tuple)(items)
    return function(path, value)


def get_leaves(arguments: Mapping[str, Any]) -> Leaves:
    leaves: Leaves = {}
    map_leaves(leaves.setdefault, dict(arguments))
    return leaves


def get_columns(arguments: Mapping[str, Any], row_count: int) -> list[np.ndarray]:
    """Return the columns of those arrays and tables among `arguments` that have `row_count` rows."""
    columns = []
    for leaf in get_leaves(arguments).values():
        if get_shape(leaf)[:1] == (row_count,):
            arrays = [leaf[name] for name in leaf.columns] if is_table(leaf) else [leaf]
            columns += [column for array in arrays for column in np.asarray(array).reshape(row_count, -1).T]
    return columns


def copy_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arguments` with each array, list and table copied, so that changes in place do not reach them."""
    return map_leaves(lambda path, leaf: copy.copy(leaf) if get_shape(leaf) else leaf, dict(arguments))


def are_equal(first: Any, second: Any) -> bool:
    """Return whether two leaves hold the same values. NaN equals NaN."""
    if first is second:
        return True
    if is_table(first) and is_table(second) and list(first.columns) != list(second.columns):
        return False
    if _is_pandas(first) and _is_pandas(second) and not first.index.equals(second.index):
        return False
    try:
        left, right = np.asarray(first), np.asarray(second)
        return left.shape == right.shape and bool(
            np.all((left == right) | ((left != left) & (right != right)))
        )
    except TypeError, ValueError:  # ragged lists, and pandas' NA
        return False


def resolve_arguments(model: Model, new_data: object, argument_names: list[str]) -> dict[str, Any]:
    """Return the arguments, among `argument_names`, that `new_data`, a dict or a table, replaces."""
    if isinstance(new_data, Mapping) or not any(map(is_table, model.arguments.values())):
        # Columns that are not arguments belong to the one table or dict argument that has any of them.
        keys = set(get_column_names(new_data))
        owners = [name for name, value in model.arguments.items() if keys & set(get_column_names(value))]
        if len(owners) == 1 and keys.isdisjoint(argument_names):
            new_data = {owners[0]: new_data}
    if not isinstance(new_data, Mapping):
        new_data = _resolve_table(model, new_data, argument_names) if is_table(new_data) else {}
    if not new_data or (unknown := set(new_data) - set(argument_names)):
        problem = f"`{min(map(str, unknown))}` is not one" if new_data else "none was given"
        raise DataError(
            f"New data replaces arguments of `{model.name}` ({', '.join(argument_names)}), but {problem}."
        )
    fitted = get_leaves(model.arguments)
    changes = {
        name: _convert_container(name, new, model.arguments.get(name)) for name, new in new_data.items()
    }
    # An array that replaces a Series takes the labels of the other data of its length, the new data by preference.
    leaves = [*fitted.values(), *get_leaves(changes).values()]
    indices = {len(leaf): leaf.index for leaf in leaves if _is_pandas(leaf)}
    return map_leaves(lambda path, leaf: _convert_leaf(path, leaf, fitted.get(path), indices), changes)


def _convert_container(name: str, new: Any, fitted: Any) -> Any:
    """Return `new` as a table, dict or tuple if `fitted` is one, so that their leaves correspond."""
    if isinstance(fitted, dict) and is_table(new):
        return {key: new[key] for key in fitted if key in new.columns}
    if isinstance(fitted, tuple) and isinstance(new, list):
        return tuple(new)
    if is_table(fitted) and (isinstance(new, dict) or (not is_table(new) and len(get_shape(new)) == 2)):
        import pandas as pd

        return pd.DataFrame(new, columns=None if isinstance(new, dict) else list(fitted.columns))
    is_nested = [(name,) not in get_leaves({name: value}) for value in (fitted, new)]
    if fitted is not None and new is not None and is_nested[0] != is_nested[1]:
        raise DataError(
            f"The new `{name}` is a {type(new).__name__}, but the fitted one is a {type(fitted).__name__}. Give "
            "both the same structure."
        )
    return new


def _resolve_table(model: Model, table: Any, argument_names: list[str]) -> dict[str, Any]:
    """`table` replaces the function's one table argument, and its columns replace the arguments of their names."""
    columns = {name: table[name] for name in table.columns if name in argument_names}
    table_names = [name for name, value in model.arguments.items() if is_table(value)]
    if not table_names:
        return columns
    if len(table_names) > 1:
        raise DataError(
            f"`{model.name}` has the table arguments {', '.join(table_names)}, so one new table is ambiguous. "
            f"Pass a dict, as in {{{table_names[0]!r}: table}}."
        )
    fitted = model.arguments[table_names[0]]
    # An argument that differed from the fitted column of its name, as a transformation does, is not that column.
    return {
        name: column
        for name, column in columns.items()
        if get_shape(model.arguments.get(name)) == (len(fitted),)
        and (name not in fitted.columns or are_equal(np.asarray(fitted[name]), model.arguments[name]))
    } | {table_names[0]: table}


def _convert_leaf(path: Path, new: Any, fitted: Any, indices: Mapping[int, object]) -> Any:
    """Return `new` in the container type of `fitted`. A scalar in place of an array applies to every element."""
    is_scalar = isinstance(new, Number | str | bytes | np.generic)
    if not (is_scalar or get_shape(new) or new is None or callable(new) or are_equal(new, fitted)):
        raise DataError(
            f"The new `{path[0]}` is a {type(new).__name__}, whose rows cannot be compared with the fitted rows. "
            "Give the model function arrays, tables, or dicts of them."
        )
    if new is None or is_table(fitted) or not get_shape(fitted):
        return np.asarray(new) if hasattr(new, "to_numpy") and not is_table(new) else new
    if is_scalar:
        new = np.full(get_shape(fitted), new)
    if isinstance(fitted, list | tuple | range):
        return list(new)
    if isinstance(fitted, np.ndarray):
        return np.asanyarray(new)
    if type(new) is type(fitted):
        return new
    keywords = {"index": indices.get(len(new))} if _is_pandas(fitted) else {}
    return type(fitted)(np.asarray(new), **keywords)


def find_axis(fitted: Any, new: Any) -> int:
    """Return the axis of rows: the first along which two arrays differ in length, and otherwise 0."""
    pairs = [] if is_table(fitted) else zip(get_shape(fitted), get_shape(new), strict=False)
    return next((axis for axis, (before, after) in enumerate(pairs) if before != after), 0)


def _concatenate_rows(fitted: Any, new: Any) -> Any:
    if isinstance(fitted, list | tuple | range):
        return [*fitted, *new]
    if isinstance(fitted, np.ndarray):
        join = np.ma.concatenate if type(fitted).__name__ == "MaskedArray" else np.concatenate
        return join([fitted, new], axis=find_axis(fitted, new))
    if type(fitted).__module__.startswith("pandas"):
        return _concatenate_pandas(fitted, new)
    import narwhals as nw

    native = nw.from_native(fitted, eager_only=True, allow_series=True)
    if isinstance(native, nw.Series):
        values = np.concatenate([native.to_numpy(), np.asarray(new)])
        values = values.tolist() if values.dtype == object else values
        dtype = None if native.dtype.is_numeric() else native.dtype
        return nw.new_series(native.name, values, dtype, backend=native.implementation).to_native()
    columns = {
        name: _concatenate_rows(fitted[name], new[name]) for name in native.columns if name in new.columns
    }
    return nw.from_dict(columns, backend=native.implementation).to_native()


def _concatenate_pandas(fitted: Any, new: Any) -> Any:
    """A Categorical keeps its fitted categories, which new ones follow. A table keeps the shared columns."""
    import pandas as pd

    if is_table(fitted):
        shared = [name for name in fitted.columns if name in new.columns]
        return pd.DataFrame({name: _concatenate_pandas(fitted[name], new[name]) for name in shared})
    first, second = pd.Series(fitted), pd.Series(new)
    has_default_index = all(isinstance(part.index, pd.RangeIndex) for part in (first, second))
    joined = pd.concat([first, second], ignore_index=has_default_index)
    if isinstance(first.dtype, pd.CategoricalDtype):
        categories = list(dict.fromkeys([*first.cat.categories, *second.dropna().unique()]))
        joined = joined.astype(object).astype(pd.CategoricalDtype(categories, first.cat.ordered))
    if isinstance(fitted, pd.Series):
        return joined
    return pd.Index(joined) if isinstance(fitted, pd.Index) else joined.array


def _take_rows(value: Any, indices: np.ndarray, axis: int) -> Any:
    if isinstance(value, list):
        return [value[index] for index in indices]
    if _is_pandas(value):
        rows = value.iloc[indices]
        return rows.reset_index(drop=True) if type(value.index).__name__ == "RangeIndex" else rows
    return value.take(indices, axis) if isinstance(value, np.ndarray) else value[indices]


@dataclass(frozen=True)
class RowPool:
    """The fitted rows, numbered from 0, followed by the new rows, of the arguments that run over the same rows.

    `arguments` holds all arguments under the new data, and `fitted` the fitted values of the pooled leaves. A leaf
    that is longer than `fitted_count` starts with lagged values. An integer leaf is the number of rows.
    """

    arguments: dict[str, Any]
    fitted: Leaves
    fitted_count: int
    new_count: int

    @property
    def names(self) -> str:
        return ", ".join(dict.fromkeys(f"`{path[0]}`" for path in self.fitted))

    @property
    def fitted_rows(self) -> np.ndarray:
        return np.arange(self.fitted_count)

    @property
    def new_rows(self) -> np.ndarray:
        return self.fitted_count + np.arange(self.new_count)

    @cached_property
    def _pooled(self) -> Leaves:
        new = get_leaves(self.arguments)
        return {
            path: _concatenate_rows(leaf, new[path]) for path, leaf in self.fitted.items() if get_shape(leaf)
        }

    def get_fitted_arguments(self) -> dict[str, Any]:
        return map_leaves(self.fitted.get, self.arguments)

    def select_arguments(self, rows: np.ndarray) -> dict[str, Any]:
        """Return the arguments of the data set that consists of `rows`."""

        def select_leaf(path: Path, new: Any) -> Any:
            if path not in self.fitted:
                return new
            if not get_shape(fitted := self.fitted[path]):
                return len(rows)
            axis = find_axis(fitted, new)
            lag_count = get_shape(fitted)[axis] - self.fitted_count
            indices = rows + lag_count * np.where(rows < self.fitted_count, 1, 2)
            return _take_rows(self._pooled[path], np.r_[indices[0] - lag_count : indices[0], indices], axis)

        return map_leaves(select_leaf, self.arguments)

    def extends_fitted_rows(self) -> bool:
        """Return whether the new rows start with the fitted rows."""
        if self.new_count < self.fitted_count:
            return False
        starts = (self.fitted_rows, self.new_rows[: self.fitted_count])
        first, second = (get_leaves(self.select_arguments(rows)) for rows in starts)
        return all(are_equal(first[path], second[path]) for path in self.fitted)


def build_pools(model: Model, changes: Mapping[str, Any]) -> list[RowPool]:
    """Return one pool for each set of changed arrays that agree in fitted length and in new length, lags aside."""
    arguments, fitted, new = {**model.arguments, **changes}, get_leaves(model.arguments), get_leaves(changes)
    lengths = {}
    for path, leaf in new.items():
        if get_shape(leaf) and get_shape(fitted.get(path)) and not are_equal(leaf, fitted[path]):
            axis = find_axis(fitted[path], leaf)
            lengths[path] = get_shape(fitted[path])[axis], get_shape(leaf)[axis]
    pools = []
    while lengths:
        fitted_count, new_count = counts = min(lengths.values())
        paths = [
            path
            for path, (before, after) in lengths.items()
            if before - fitted_count == after - new_count <= min(MAX_LAG_COUNT, fitted_count)
        ]
        lengths = {path: pair for path, pair in lengths.items() if path not in paths}
        paths += [
            path
            for path, leaf in new.items()
            if isinstance(leaf, Integral) and fitted_count != new_count and (fitted.get(path), leaf) == counts
        ]
        pools.append(RowPool(arguments, {path: fitted[path] for path in paths}, *counts))
    return pools
