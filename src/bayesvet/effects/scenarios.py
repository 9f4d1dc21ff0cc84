"""The scenarios that a grid and a contrast describe."""

import itertools
import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import cast

import numpy as np
import pandas as pd

from bayesvet.effects.averaging import Scenario
from bayesvet.effects.rows import Population, decode_values, get_codes, validate_column_name
from bayesvet.errors import DataError, LimitError, OptionError
from bayesvet.models.surface import ResponseSurface, validate_choice
from bayesvet.results.formatting import format_number
from bayesvet.tables.cells import is_number
from bayesvet.tables.levels import format_label, listing

MAX_RESULT_SIZE = 2**27  # draws times rows of a table: 1 GB
_MAX_EXTRAPOLATED_FRACTION = 0.25

type Grid = dict[str, np.ndarray]  # by column name, its codes or numbers


def validate_result_size(row_count: int, draw_count: int) -> None:
    if row_count * draw_count > MAX_RESULT_SIZE:
        raise LimitError(
            f"The result would have {row_count:,} rows of {draw_count:,} draws, and the limit is "
            f"{MAX_RESULT_SIZE:,} values. Use a smaller grid, fewer pairs, or a `by` with fewer values."
        )


def read_grid(surface: ResponseSurface, grid: object) -> Grid:
    """Return the argument `grid` as codes or numbers. Raise for an unknown column or level."""
    if isinstance(grid, pd.DataFrame):
        raise OptionError(
            '`grid` is a DataFrame, but must be a dict of values to cross, such as {"age": [20, 30]}. '
            "For one estimate in each row of a table, pass it as data=, with its columns as by=."
        )
    if not isinstance(grid, Mapping | None):
        raise OptionError(f'`grid` is {reprlib.repr(grid)}, but must be a dict, such as {{"age": [20, 30]}}.')
    result = {}
    for key, entry in (grid or {}).items():
        name = validate_column_name(key, surface.input_names, "grid")
        values, fitted = _read_values(name, entry), surface.columns[name]
        if isinstance(fitted, np.ndarray) and any(isinstance(x, str) and not is_number(x) for x in values):
            raise DataError(
                f"`grid` has {reprlib.repr(entry)} for {name!r}, but needs numbers. Its fitted values range from "
                f"{fitted.min():.6g} to {fitted.max():.6g}, with a mean of {fitted.mean():.6g}."
            )
        column = surface.read_columns(values.to_frame(), [name])[name]
        if not isinstance(fitted, np.ndarray) and (is_new := get_codes(column) >= len(fitted.levels)).any():
            raise DataError(
                f"`grid` has the level {format_label(values[np.argmax(is_new)])!r} for {name!r}, but its levels are "
                f"{listing(fitted.levels, most=40)}."
            )
        result[name] = get_codes(column)
    return result


def _read_values(name: str, entry: object) -> pd.Series:
    """Return `entry`, the value or values of the column `name` in a grid."""
    if isinstance(
        entry, set | frozenset
    ):  # The first value is a contrast's reference, and hash order varies.
        entry = sorted(entry, key=lambda value: (0, value) if isinstance(value, Real) else (1, str(value)))
    is_iterable = isinstance(entry, Iterable) and not isinstance(entry, str | np.ndarray)
    array = np.asarray(list(cast(Iterable[object], entry)) if is_iterable else entry, dtype=object)
    if array.ndim > 1 or not array.size or pd.isna(array.ravel()).any():
        raise OptionError(
            f"`grid` has {reprlib.repr(entry)} for {name!r}, but needs a value or a list of values."
        )
    return pd.Series(array.ravel(), name=name).infer_objects()


def expand_grid(grid: Grid) -> list[dict[str, float]]:
    """Return every combination of the values of `grid`. The last column varies fastest."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def describe_extrapolation(surface: ResponseSurface, grid: Grid) -> list[str]:
    """Return a note for each numeric column of `grid` that has values outside its fitted range."""
    notes = []
    for name, values in grid.items():
        if isinstance(fitted := surface.columns[name], np.ndarray) and name not in surface.exposure_names:
            outside = values[(values < fitted.min()) | (values > fitted.max())]
            if len(outside):
                extremes = " to ".join(map(format_label, np.unique([outside.min(), outside.max()]).round(10)))
                notes.append(
                    f"`{name}` at {extremes} is outside {_describe_range(fitted)}, so this extrapolates."
                )
    return notes


def _describe_range(fitted: np.ndarray) -> str:
    return f"the range of the fitted data ({fitted.min():.6g} to {fitted.max():.6g})"


@dataclass(frozen=True)
class Comparison:
    """The contrasts of the column `name`: each of `pairs` indexes the `scenarios` as (compared, reference)."""

    name: str
    scenarios: Sequence[Scenario]
    pairs: Sequence[tuple[int, int]]
    step: float | None = None

    def format_labels(self, surface: ResponseSurface, operator: str) -> list[str]:
        """Return the label of each pair, such as "small - regular", or "+1" for a step."""
        if self.step is not None:
            return [f"{self.step:+.12g}"]
        codes = np.array([scenario.values[self.name] for scenario in self.scenarios])
        labels = [format_label(value) for value in decode_values(surface.columns[self.name], codes)]
        return [f"{labels[high]} {operator} {labels[low]}" for high, low in self.pairs]

    def describe_extrapolation(
        self, surface: ResponseSurface, population: Population, grid: Grid
    ) -> list[str]:
        if self.step is None:
            return []
        if self.name in grid:
            return describe_extrapolation(surface, {self.name: grid[self.name] + self.step})
        fitted, shifted = (
            get_codes(surface.columns[self.name]),
            get_codes(population.columns[self.name]) + self.step,
        )
        fraction = np.average((shifted < fitted.min()) | (shifted > fitted.max()), weights=population.weights)
        note = (
            f"A step of {format_number(self.step)} takes `{self.name}` outside {_describe_range(fitted)} in "
            f"{fraction:.0%} of the rows, so this extrapolates. Give a smaller step=."
        )
        return [note] if fraction > _MAX_EXTRAPOLATED_FRACTION else []


def build_comparison(
    surface: ResponseSurface, name: str, values: np.ndarray | None, pairs: str, step: object, draw_count: int
) -> Comparison:
    """Return the contrasts between `values` of the column `name`. With None, return that from x to x + `step`."""
    validate_choice("pairs", pairs, ("reference", "all", "sequential"))
    if step is not None and not isinstance(surface.columns[name], np.ndarray):
        raise OptionError(f"`step` is {step!r}, but {name!r} is categorical. Select its levels with grid=.")
    if values is None:
        size = 1.0 if step is None else float(step) if isinstance(step, Real) else math.nan
        if not math.isfinite(size) or size == 0:
            raise OptionError(f"`step` is {reprlib.repr(step)}, but must be a finite number other than 0.")
        return Comparison(name, [Scenario(), Scenario(shifts={name: size})], [(1, 0)], size)
    if (count := len(values)) < 2:
        raise OptionError(
            f"A contrast of {name!r} needs two of its values, but there is one. List two in grid=."
        )
    validate_result_size(count * (count - 1) // 2 if pairs == "all" else count, draw_count)
    if pairs == "all":
        indices = [(high, low) for low, high in itertools.combinations(range(count), 2)]
    else:
        indices = [(high, 0 if pairs == "reference" else high - 1) for high in range(1, count)]
    return Comparison(name, [Scenario({name: value}) for value in values], indices)
