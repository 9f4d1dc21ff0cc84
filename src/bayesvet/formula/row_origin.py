"""Where the rows of a regression lie in its table."""

import warnings
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from bayesvet.errors import BayesvetWarning, DataError
from bayesvet.formula.model_formula import Formula
from bayesvet.formula.model_frame import Column, ModelFrame, build_model_frame
from bayesvet.tables.columns import CategoricalColumn


@dataclass(frozen=True, eq=False, repr=False)
class InMemoryTable:
    """A table that is pickled as None, since columns that no formula uses must not reach a file or a worker."""

    table: pd.DataFrame | None = None

    def __reduce__(self) -> tuple[type[InMemoryTable], tuple[()]]:
        return InMemoryTable, ()


@dataclass(frozen=True)
class RowOrigin:
    """The `positions` of a regression's rows in its table, counted from 0, and the note on dropped rows, if any.

    `note` names those rows by label, and `anonymous_note` by position. `are_labels_withheld` says that the model
    was loaded from a file without the table's labels, which differed from the positions. `source` holds the whole
    table, whose unused columns the misfit scan reads.
    """

    positions: np.ndarray
    note: str = ""
    anonymous_note: str = ""
    are_labels_withheld: bool = False
    source: InMemoryTable = field(default_factory=InMemoryTable)


def locate_rows(formula: Formula, table: pd.DataFrame, rows: ModelFrame, note: str) -> RowOrigin:
    source = InMemoryTable(table.copy(deep=False))  # Copy-on-write isolates it from later edits.
    if len(rows) == len(table):
        return RowOrigin(np.arange(len(rows)), note, note, source=source)
    if table.index.equals(pd.RangeIndex(len(table))):
        return RowOrigin(rows.index.to_numpy(dtype=int), note, note, source=source)
    with warnings.catch_warnings(action="ignore", category=BayesvetWarning):
        rows, anonymous_note = build_model_frame(formula, table.reset_index(drop=True))
    return RowOrigin(rows.index.to_numpy(), note, anonymous_note, source=source)


def read_same_rows(
    formula: Formula, table: pd.DataFrame, fitted: ModelFrame, origin: RowOrigin
) -> ModelFrame:
    """Return the columns of `formula` in the `fitted` rows. `table` is the original, or holds just those rows."""
    mismatch = DataError(
        "The table does not hold the model's rows. Pass the one from which the model was built."
    )
    if len(table) != len(fitted) and len(table) <= origin.positions.max():
        raise mismatch
    rows, note = build_model_frame(
        formula, table if len(table) == len(fitted) else table.iloc[origin.positions]
    )
    if note:
        raise DataError(
            f"The new formula cannot be fitted to the model's rows. {note} Build both models without them."
        )
    if any(_differ(column, fitted.columns.get(name)) for name, column in rows.columns.items()):
        raise mismatch
    return replace(fitted, columns=rows.columns, has_replaced_response=False)


def _differ(column: Column, other: Column | None) -> bool:
    if isinstance(column, CategoricalColumn) and isinstance(other, CategoricalColumn):
        return not np.array_equal(column.get_row_labels(), other.get_row_labels())
    return (
        isinstance(column, np.ndarray)
        and isinstance(other, np.ndarray)
        and not np.array_equal(column, other, equal_nan=True)
    )
