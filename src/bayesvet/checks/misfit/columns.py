"""The columns with which a scan builds its candidates: the model's own, and the unused ones of its table."""

import keyword
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from bayesvet.checks.misfit.working_model import rank_values
from bayesvet.checks.predictive.sample import Groups
from bayesvet.errors import BayesvetError
from bayesvet.models.metadata import Categories

if TYPE_CHECKING:
    import pandas as pd

MIN_GROUP_COUNT = 5
MAX_UNUSED_COLUMN_COUNT = 200
_MIN_MEAN_GROUP_SIZE = 1.5
_MAX_COPY_LEVEL_COUNT = 20
_MIN_COPY_CORRELATION = 0.97
_ROW_NUMBER_NAME = re.compile(r"(?i:^(row[_.]?(names?|num\w*|id)?|unnamed.*|index))$|^(X|\.\.\.1)?$")
_IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])(id|idx|key|code|no|num|number|obs|case))$|[a-z]I[Dd]$")


@dataclass(frozen=True, eq=False)
class Column:
    """A number or a level for each row. `text` is its spelling in a formula, and `names` the columns that it uses.

    Missing numbers are replaced by the mean, and missing levels form a level.
    """

    text: str
    names: tuple[str, ...]
    values: np.ndarray | Groups
    missing_count: int = 0
    is_date: bool = False

    @classmethod
    def from_values(cls, name: str, values: np.ndarray | Categories, text: str | None = None) -> Self:
        text = text or (name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`")
        if not isinstance(values, np.ndarray):
            is_missing = values.codes < 0
            groups = Groups(
                np.where(is_missing, len(values.levels), values.codes), (*values.levels, "missing")
            )
            return cls(text, (name,), groups.drop_unused_levels(), int(is_missing.sum()))
        if values.dtype.kind not in "biuf":
            return cls(text, (name,), Groups.from_values(values))
        is_missing = ~np.isfinite(numbers := values.astype(float))
        numbers[is_missing] = 0 if is_missing.all() else numbers[~is_missing].mean()
        return cls(text, (name,), numbers, int(is_missing.sum()))

    @property
    def label(self) -> str:
        return self.text.replace("`", "")

    @property
    def is_numeric(self) -> bool:
        return isinstance(self.values, np.ndarray)

    @cached_property
    def groups(self) -> Groups:
        """One group for each level or distinct number."""
        if isinstance(self.values, Groups):
            return self.values
        return Groups.from_values(self.values)

    @cached_property
    def level_count(self) -> int:
        return len(np.unique(self.numbers))

    @property
    def numbers(self) -> np.ndarray:
        """The values, or the indices of the levels."""
        return self.values if isinstance(self.values, np.ndarray) else self.values.codes

    @property
    def has_identifier_name(self) -> bool:
        return bool(_IDENTIFIER_NAME.search(self.label))

    @property
    def is_grouping(self) -> bool:
        """Whether the column has many repeated labels or integers."""
        is_labels = not self.is_numeric or self.is_date or bool((self.numbers % 1 == 0).all())
        return is_labels and MIN_GROUP_COUNT <= self.level_count <= len(self.numbers) / _MIN_MEAN_GROUP_SIZE

    @property
    def width(self) -> int:
        """The number of columns of `encode`."""
        return 1 if self.is_numeric else self.level_count - 1

    def encode(self) -> np.ndarray:
        """Return the standardised values, or the centred indicators of all levels but the first, as (row, column)."""
        if isinstance(self.values, np.ndarray):
            return ((self.values - self.values.mean()) / (self.values.std() or 1))[:, None]
        indicators = self.values.codes[:, None] == np.arange(1, len(self.values.levels))
        return indicators - indicators.mean(axis=0)

    def select_rows(self, rows: np.ndarray) -> Self:
        if isinstance(self.values, np.ndarray):
            return replace(self, values=self.values[rows])
        return replace(self, values=Groups(self.values.codes[rows], self.values.levels).drop_unused_levels())


@dataclass(eq=False)
class Covariates:
    """The columns of a scan, each list sorted by name.

    Attributes:
        predictors: the variables of the mean.
        groupings: the factors whose levels have group effects.
        others: the model's other columns, such as an exposure or a predictor of sigma.
        unused: the columns that the model lacks, apart from copies of the response.
        has_table: whether the table's columns were available.
    """

    predictors: list[Column] = field(default_factory=list)
    groupings: list[Column] = field(default_factory=list)
    others: list[Column] = field(default_factory=list)
    unused: list[Column] = field(default_factory=list)
    has_table: bool = False

    def __iter__(self) -> Iterator[Column]:
        return iter([*self.predictors, *self.groupings, *self.others, *self.unused])

    def select_rows(self, rows: np.ndarray) -> Covariates:
        """Return the columns in `rows`, without those that are constant there."""

        def select_columns(columns: list[Column]) -> list[Column]:
            selected = (
                column.select_rows(rows) for column in sorted(columns, key=lambda column: column.names)
            )
            return [column for column in selected if np.ptp(column.numbers) > 0]

        lists = self.predictors, self.groupings, self.others, self.unused
        predictors, groupings, others, unused = map(select_columns, lists)
        return Covariates(predictors, groupings, others, unused, self.has_table)


def read_table_columns(table: pd.DataFrame, excluded_names: set[str]) -> list[Column]:
    """Return the columns of `table` that are readable and mostly complete: the first by name, up to a limit."""
    import pandas as pd

    from bayesvet.tables.columns import is_temporal, read_categories, read_column

    columns = []
    for name in sorted(
        name for name in table.columns if isinstance(name, str) and name not in excluded_names
    ):
        # A name that several columns have gives a frame.
        if _ROW_NUMBER_NAME.search(name) or not isinstance(series := table[name], pd.Series):
            continue
        with suppress(BayesvetError, TypeError, ValueError):
            if is_temporal(series):
                times = series if series.dtype.kind == "m" else pd.to_datetime(series.astype(str), utc=True)
                days = ((times - times.min()) / pd.Timedelta(days=1)).to_numpy(float)
                column = replace(Column.from_values(name, days), is_date=True)
            else:
                try:
                    column = Column.from_values(name, read_column(series))
                except BayesvetError:
                    column = Column.from_values(name, read_categories(series))
            if 2 * column.missing_count < len(series):
                columns.append(column)
        if len(columns) == MAX_UNUSED_COLUMN_COUNT:
            break
    return columns


def read_argument_columns(arguments: Mapping[str, np.ndarray | Categories]) -> list[Column]:
    """Return the `arguments` of a model function that have its rows. A matrix gives one for each of its columns."""
    columns = []
    for name, values in arguments.items():
        if isinstance(values, np.ndarray) and values.ndim == 2:
            labels = [f"{name}[:, {index}]" for index in range(min(values.shape[1], MAX_UNUSED_COLUMN_COUNT))]
            columns += [Column.from_values(x, column, x) for x, column in zip(labels, values.T, strict=False)]
        elif not isinstance(values, np.ndarray) or values.ndim == 1:
            columns.append(Column.from_values(name, values, name))
    return columns


def is_response_copy(column: Column, responses: list[np.ndarray]) -> bool:
    """Return whether `column` is a binned or monotone function of one of the forms `responses` of the response."""
    if column.missing_count and column.is_numeric:
        is_present = ~np.isclose(column.numbers, column.numbers.mean(), rtol=1e-12, atol=0)
        column, responses = column.select_rows(is_present), [y[is_present] for y in responses]
    if not len(column.numbers) or not np.ptp(column.numbers):
        return False
    for y in responses:
        if column.level_count <= _MAX_COPY_LEVEL_COUNT and len(y) > 2 * column.level_count:
            groups = column.groups
            low, high = (f.reduceat(y[groups.order], groups.starts) for f in (np.minimum, np.maximum))
            order = np.lexsort((high, low))
            if (high[order][:-1] <= low[order][1:]).all() and (len(np.unique(y)) > 2 or (low == high).all()):
                return True
        if column.is_numeric and np.ptp(y) > 0:
            ranks, y_ranks = rank_values(column.numbers), rank_values(y)
            # A numeric copy of a coarse response, such as the score behind a grade, orders its levels perfectly.
            attainable = np.corrcoef(np.sort(ranks), np.sort(y_ranks))[0, 1]
            if abs(np.corrcoef(ranks, y_ranks)[0, 1]) > _MIN_COPY_CORRELATION * attainable:
                return True
    return False


def is_same_partition(codes: np.ndarray, other_codes: np.ndarray) -> bool:
    pair_count = len(np.unique(codes.astype(np.int64) * (int(other_codes.max()) + 1) + other_codes))
    return pair_count == len(np.unique(codes)) == len(np.unique(other_codes))
