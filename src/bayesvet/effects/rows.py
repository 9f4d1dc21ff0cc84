"""The rows over which an effect is averaged, their weights and their subgroups."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from bayesvet.errors import DataError, OptionError
from bayesvet.models.metadata import Categories
from bayesvet.models.model import Model
from bayesvet.models.surface import Columns, ResponseSurface
from bayesvet.results.formatting import format_count, format_list
from bayesvet.tables.columns import (
    CategoricalColumn,
    find_column,
    is_temporal,
    read_categories,
    read_column,
    read_numbers,
)
from bayesvet.tables.levels import format_label, listing
from bayesvet.tables.read import read_table
from bayesvet.validation import convert_to_array

_LOGICAL_LEVELS = ("FALSE", "TRUE")


def get_codes(column: np.ndarray | Categories) -> np.ndarray:
    """Return the numbers of a numeric `column`, or the codes of a categorical one."""
    return column if isinstance(column, np.ndarray) else column.codes


def replace_codes(column: np.ndarray | Categories, codes: np.ndarray) -> np.ndarray | Categories:
    """Invert `get_codes`: return a column of the type of `column` that holds `codes`."""
    if isinstance(column, np.ndarray):
        return codes
    assert isinstance(column, CategoricalColumn)
    return replace(column, codes=codes)


def decode_values(column: np.ndarray | Categories, codes: np.ndarray) -> np.ndarray:
    """Return the values that `codes` stand for in `column`, as a table shows them."""
    if not isinstance(column, np.ndarray):
        return (
            codes == 1 if column.levels == _LOGICAL_LEVELS else np.array(column.levels, dtype=object)[codes]
        )
    is_integer = np.all((codes == np.round(codes)) & (np.abs(codes) < 2**53))
    return codes.astype(np.int64) if is_integer else codes


def validate_column_name(name: object, known: Iterable[str], argument: str, advice: str = "") -> str:
    """Return `name`. Raise `OptionError`, with the list of `known` columns, unless it is one of them."""
    names = list(known)
    if not isinstance(name, str) or name not in names:
        columns = "the column" if len(names) == 1 else "one of the columns"
        raise OptionError(
            f"`{argument}` has {reprlib.repr(name)}, but must name {columns} "
            f"{listing(names, most=40) or '(none)'}. {advice}"
        )
    return name


@dataclass(frozen=True)
class Population:
    """Rows of positive weight.

    Attributes:
        weights: they sum to 1 within each subgroup.
        subgroups: the index of each row's subgroup.
        subgroup_values: by the name of each column of `by`, its value in each subgroup.
        description: a phrase for the rows and their weights.
        notes: remarks on subgroups without weight, and on groups that were not fitted.
    """

    columns: Columns
    labels: pd.Index
    weights: np.ndarray
    subgroups: np.ndarray
    subgroup_values: Mapping[str, np.ndarray]
    description: str
    notes: tuple[str, ...] = ()

    @property
    def subgroup_count(self) -> int:
        return int(self.subgroups.max()) + 1

    def select_rows(self, rows: np.ndarray, weights: np.ndarray) -> Self:
        """Return the population of the indices `rows`, with new `weights`."""
        columns = {
            name: replace_codes(column, get_codes(column)[rows]) for name, column in self.columns.items()
        }
        return replace(
            self, columns=columns, labels=self.labels[rows], weights=weights, subgroups=self.subgroups[rows]
        )

    def merge_rows(self, names: Iterable[str]) -> Self:
        """Return one row, with their total weight, for the rows of a subgroup that are equal in the columns `names`."""
        codes, row_count = self.subgroups, len(self.labels)
        for name in names:
            column_codes, values = pd.factorize(get_codes(self.columns[name]), use_na_sentinel=False)
            if len(values) > 0.9 * row_count:
                return self
            codes, _ = pd.factorize(codes * len(values) + column_codes)
        rows = np.empty(codes.max() + 1, dtype=np.intp)
        rows[codes[::-1]] = np.arange(row_count)[::-1]
        return self.select_rows(rows, np.bincount(codes, self.weights))


def read_population(
    model: Model,
    surface: ResponseSurface,
    data: object,
    by: Sequence[str],
    weights: object,
    set_names: Iterable[str] = (),
    required_name: str | None = None,
) -> Population:
    """Return the rows of `data`, or the fitted ones. `data` needs the column `required_name`, but not `set_names`."""
    table = None if data is None else read_table(data)
    if table is None:
        columns, labels = {name: surface.columns[name] for name in surface.input_names}, surface.labels
    else:
        skipped = set(set_names) - set(surface.recorded_names)
        absent = set(surface.optional_names) - {*table.columns, required_name}
        names = [name for name in surface.input_names if name not in skipped | absent]
        columns, labels = dict(surface.read_columns(table, names)), table.index
        for name in skipped.intersection(surface.input_names):
            fitted = surface.columns[name]
            columns[name] = replace_codes(fitted, np.repeat(get_codes(fitted)[:1], len(table)))
    finder = _ColumnFinder(model, surface, table)
    row_weights, weight_description = _read_weights(
        finder, len(labels), _align_weights(finder, labels, weights)
    )
    rows = np.flatnonzero(row_weights)
    subgroups, by_columns = np.zeros(len(rows), dtype=np.intp), {}
    for name in by:
        by_columns[name] = column = finder.find_column(name, "by")
        values, codes = np.unique(get_codes(column)[rows], return_inverse=True)
        _, first_rows, subgroups = np.unique(subgroups * len(values) + codes, True, True)
    subgroup_values = {
        name: decode_values(column, get_codes(column)[rows[first_rows]])
        for name, column in by_columns.items()
    }
    source = (
        format_count(len(labels), "fitted row") if table is None else f"{format_count(len(labels))} of `data`"
    )
    normalised = row_weights[rows] / row_weights.max()
    normalised /= np.bincount(subgroups, normalised)[subgroups]
    notes = (
        *_describe_omitted_subgroups(by_columns, subgroups, len(labels)),
        *_describe_unseen_groups(surface, columns, rows),
    )
    description = f"the {source}, with {weight_description}"
    population = Population(columns, labels, normalised, subgroups, subgroup_values, description, notes)
    if len(rows) == len(labels):
        return population
    every_row = replace(population, subgroups=np.zeros(len(labels), dtype=np.intp))
    return replace(every_row.select_rows(rows, normalised), subgroups=subgroups)


def _describe_omitted_subgroups(by_columns: Columns, subgroups: np.ndarray, row_count: int) -> Iterator[str]:
    """Yield a note if the rows of positive weight, whose `subgroups` are given, lack a combination of `by_columns`."""
    if by_columns and len(subgroups) < row_count:
        codes = pd.DataFrame({name: get_codes(column) for name, column in by_columns.items()})
        if omitted_count := len(codes.drop_duplicates()) - int(subgroups.max()) - 1:
            yield (
                f"The table omits {format_count(omitted_count, 'value')} of {format_list(by_columns, 'code')} "
                "whose weights are all 0."
            )


def _describe_unseen_groups(surface: ResponseSurface, columns: Columns, rows: np.ndarray) -> Iterator[str]:
    """Yield a note for each grouping column that has a label in `rows` that was not fitted."""
    for name, column in columns.items():
        fitted = surface.columns[name]
        if column is fitted or name not in surface.group_names or surface.estimand.groups != "fitted":
            continue
        codes = get_codes(column)[rows]
        unseen = np.setdiff1d(
            codes[codes >= 0] if isinstance(column, CategoricalColumn) else codes, get_codes(fitted)
        )
        if len(unseen):
            labels = listing(map(format_label, decode_values(column, unseen)))
            yield f"The effects of groups of `{name}` that were not fitted are drawn from their distribution: {labels}."


@dataclass(frozen=True)
class _ColumnFinder:
    """Finds a column in `table`. For the fitted rows, it looks in the model, and then in the model's source table."""

    model: Model
    surface: ResponseSurface
    table: pd.DataFrame | None

    def find_column(self, name: str, argument: str) -> np.ndarray | Categories:
        """Return the column `name`, which the user gave as `argument`. It has no missing values."""
        surface, table = self.surface, self.table
        if name in surface.columns:
            column = surface.columns[name] if table is None else surface.read_columns(table, [name])[name]
        else:
            source = self.model.metadata.select_table_rows(None) if table is None else table
            advice = "For another column, pass the table as data=." if source is None else ""
            validate_column_name(
                name, surface.columns if source is None else map(str, source), argument, advice
            )
            values = find_column(source, name)
            column = read_categories(values) if is_temporal(values) else read_column(values)
        if (np.isnan(column) if isinstance(column, np.ndarray) else column.codes < 0).any():
            raise DataError(
                f"The column {name!r} of `{argument}` has missing values. Fill them, or drop those rows."
            )
        return column


def _align_weights(finder: _ColumnFinder, labels: pd.Index, weights: object) -> object:
    """Return `weights` in the order of the rows' `labels`, if it is a Series that has each of them once."""
    if not (isinstance(weights, pd.Series) and weights.index.is_unique and labels.isin(weights.index).all()):
        return weights
    responses = finder.model.metadata.responses.values()
    has_labels = all(x.row_labels is not None and not x.are_labels_withheld for x in responses)
    return weights.loc[labels] if labels.is_unique and (has_labels or finder.table is not None) else weights


def _read_weights(finder: _ColumnFinder, row_count: int, weights: object) -> tuple[np.ndarray, str]:
    """Return the weight of each row, and a phrase for the weights."""
    surface, table = finder.surface, finder.table
    if weights is None:
        if table is not None or surface.weights is None:
            return np.ones(row_count), "equal weights"
        values, description = surface.weights, f"their {surface.weight_description}"
        description += "" if description.endswith("weights") else " as weights"
    elif not isinstance(weights, str):
        values, description = convert_to_array("weights", weights) * 1.0, "the given weights"
    elif isinstance(column := finder.find_column(weights, "weights"), np.ndarray):
        values, description = column, f"the weights `{weights}`"
    else:
        values = read_numbers(pd.Series(decode_values(column, column.codes), name=weights))
        description = f"the weights `{weights}`"
    if values.shape != (row_count,):
        raise DataError(
            f"`weights` has shape {values.shape}, but must have one number for each of the {row_count:,} rows"
            f"{' that were fitted, after those with missing values were dropped' if table is None else ''}."
        )
    if (is_invalid := ~np.isfinite(values) | (values < 0)).any():
        index = int(np.argmax(is_invalid))
        raise DataError(
            f"`weights` is {values[index]:g} at position {index}, but must be finite and at least 0."
        )
    if not values.any():
        raise DataError("`weights` is 0 in every row. Give at least one row a positive weight.")
    return values, description
