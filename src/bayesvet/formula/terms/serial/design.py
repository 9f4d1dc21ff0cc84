"""The series and the time of each row of a serial term, for fitted rows and for new rows among them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesvet.distributions.serial.process import SeriesLayout
from bayesvet.errors import DataError
from bayesvet.formula.limits import check_limit
from bayesvet.formula.terms.group import GroupDesign
from bayesvet.formula.terms.serial.time_axis import TimeAxis

# The missing times of AR(p > 1) are stepped through, so their number is limited.
MAX_MISSING_STEPS_PER_ROW, MIN_MISSING_STEP_LIMIT = 20, 10_000


class MergedRows(NamedTuple):
    """`layout` starts with the fitted `rows` of the new rows' series. `indices` locates the new rows in it."""

    layout: SeriesLayout
    rows: np.ndarray
    indices: np.ndarray


@dataclass(frozen=True, eq=False)
class SerialDesign:
    """The rows of the term `source`. New rows, which may repeat, refer to the `fitted` ones.

    `times` are in the unit of `axis` or, without one, are indices of `visits`. `subjects` is None for one series.
    """

    source: str
    times: np.ndarray
    subjects: GroupDesign | None
    labels: pd.Index
    axis: TimeAxis | None = None
    lag_count: int = 0
    visits: tuple[str, ...] = ()
    fitted: SerialDesign | None = None

    @property
    def series(self) -> np.ndarray:
        return (
            np.zeros(len(self.times), dtype=np.intp) if self.subjects is None else self.subjects.groups.codes
        )

    @cached_property
    def layout(self) -> SeriesLayout:
        """The layout of fitted rows."""
        layout = self._convert_to_steps(SeriesLayout(self.series, self.times), self.labels)
        require_distinct_times(self.source, layout, self.labels)
        return layout

    def merge_rows(self, fitted: SeriesLayout, times: np.ndarray) -> MergedRows:
        """Join these new rows to the `fitted` values at the unconverted `times`. Equal rows are merged."""
        rows = np.flatnonzero(np.isin(fitted.series, self.series))
        series = np.unique(np.r_[fitted.series[rows], self.series], return_inverse=True)[1]
        joined = self._convert_to_steps(SeriesLayout(series, np.r_[times[rows], self.times]), self.labels)
        codes, cells = pd.MultiIndex.from_arrays([joined.series, joined.times]).factorize()
        layout = SeriesLayout(*(cells.get_level_values(level).to_numpy() for level in (0, 1)))
        return MergedRows(layout, rows, codes[len(rows) :])

    def _convert_to_steps(self, layout: SeriesLayout, labels: pd.Index) -> SeriesLayout:
        """Return `layout` with its times in steps. `labels` are those of its last rows, which errors may name."""
        if self.axis is None:
            return layout
        steps = self.axis.count_steps(layout.gaps)
        if np.isnan(steps).any():
            row = int(np.argmax(np.isnan(steps)))
            label = labels[max(row, layout.shift_rows(-1)[row]) - len(layout)]
            raise DataError(
                f"The time of row {label} is not a whole number of steps from the others of its series, and "
                f"{self.source} has no value between steps. Use times that are {self.axis.describe_step()} apart."
            )
        if self.lag_count > 1:
            limit = max(MAX_MISSING_STEPS_PER_ROW * len(layout), MIN_MISSING_STEP_LIMIT)
            remedy = "Use p=1, or give distant stretches different subjects."
            check_limit(int(np.maximum(steps - 1, 0).sum()), limit, f"missing times in {self.source}", remedy)
        totals = np.cumsum(steps[layout.order])
        return SeriesLayout(layout.series, totals[layout.ranks] - totals[layout.ranks - layout.positions])


def require_distinct_times(source: str, layout: SeriesLayout, labels: pd.Index) -> None:
    """Raise `DataError` if two rows of one series of the term `source` have the same time."""
    if (is_repeated := (layout.gaps == 0) & (layout.positions > 0)).any():
        row = int(is_repeated.argmax())
        raise DataError(
            f"Rows {labels[layout.shift_rows(-1)[row]]} and {labels[row]} have the same time in one series of "
            f"{source}. Name the column that separates the series, as in ar(time, subject) or "
            "ar(time, subject:session), or combine the rows."
        )
