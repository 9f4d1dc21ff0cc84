"""The times of an autoregressive term: numbers or dates, and the step in which their gaps are counted."""

import re
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd

from bayesvet.errors import DataError
from bayesvet.formula.model_frame import Column
from bayesvet.tables.columns import CategoricalColumn
from bayesvet.tables.levels import parse_date

type TimeUnit = Literal["", "day", "month"]  # empty for numbers

_PERIOD = re.compile(r"[12][0-9]{3}(?:-(?:0[1-9]|1[0-2])|-?Q[1-4])")
_DURATION = re.compile(r"-?[0-9]+ days \+?[0-9]{2}:[0-9]{2}:")  # as pandas prints one
_STEP_TOLERANCE = 0.02  # in steps; it allows for months written as years with three decimals
_MIN_SINGLE_STEP_FRACTION = 0.2  # of the gaps
_MAX_MEDIAN_STEP_COUNT = 10  # above this, the coefficient of one step would be too near 1 for its prior
_MIN_RELATIVE_GAP = 1e-9  # in steps; a shorter gap is a rounding error between equal times


def read_times(column: Column, name: str, unit: TimeUnit | None = None) -> tuple[np.ndarray, TimeUnit]:
    """Return the time of each row of the variable `name`, and its unit. New rows must have the fitted `unit`.

    Dates that all fall on one day of the month, or all on its last, are counted in months, and others in days.
    """
    if not isinstance(column, CategoricalColumn):
        return column, ""
    column = column.drop_unused_levels()
    numbers = pd.to_numeric(pd.Series(column.levels), errors="coerce").to_numpy(dtype=float)
    if all(map(_DURATION.match, column.levels)):
        numbers = (pd.to_timedelta(list(column.levels)) / pd.Timedelta(days=1)).to_numpy()
    if not unit and np.isfinite(numbers).all():
        return numbers[column.codes], ""
    dates = [pd.Period(x).start_time if _PERIOD.fullmatch(x) else parse_date(x) for x in column.levels]
    if unit == "" or None in dates:
        is_valid = (
            np.isfinite(numbers) if unit == "" or (unit is None and not any(dates)) else pd.notna(dates)
        )
        expected = {None: "numbers, or dates such as 2024-03-01", "": "numbers"}.get(unit, "dates")
        raise DataError(
            f"The time {name} is {column.levels[np.argmin(is_valid)]!r}, but ar() needs {expected}. Convert the column."
        )
    local = pd.DatetimeIndex([date.tz_localize(None) for date in dates if date is not None])
    has_one_time_of_day = len(set(local.time)) == 1
    is_monthly = has_one_time_of_day and (local.is_month_end.all() or local.day.nunique() == 1)
    if unit == "month" and not is_monthly:
        raise DataError(
            f"The fitted dates of {name} are months, so the new ones must share one day of the month."
        )
    if is_monthly and unit != "day":
        return (12.0 * local.year + local.month).to_numpy()[column.codes], "month"
    # A day is one step across a change of daylight saving time, but hours are counted as they elapse.
    instants = local if has_one_time_of_day else pd.to_datetime(dates, utc=True).tz_localize(None)
    return ((instants - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy()[column.codes], "day"


@dataclass(frozen=True)
class TimeAxis:
    """Lag 1 is `step` times the `unit`. If `is_regular`, every gap is a whole number of steps."""

    unit: TimeUnit
    step: float
    is_regular: bool

    @classmethod
    def from_gaps(cls, gaps: np.ndarray, unit: TimeUnit, lag_count: int) -> Self:
        """Take the shortest of the positive `gaps` as the step if it divides the others, and else their median.

        Where single steps are rare, the data hardly tell the sign of an AR(1) coefficient, so time is continuous.
        """
        is_single_step = gaps < 1.5 * gaps.min()
        regular = cls(unit, float(np.sort(gaps[is_single_step]).mean()), True)
        steps = regular.count_steps(gaps)
        is_dense = np.median(steps) <= _MAX_MEDIAN_STEP_COUNT  # False if any is NaN
        has_sign = is_dense and is_single_step.mean() >= _MIN_SINGLE_STEP_FRACTION
        if has_sign or (lag_count > 1 and not np.isnan(steps).any()):
            return regular
        return cls(unit, regular.step if is_dense else float(np.median(gaps)), False)

    def count_steps(self, gaps: np.ndarray) -> np.ndarray:
        """Return `gaps` in steps; NaN where a regular axis has no such time."""
        steps = gaps / self.step
        if not self.is_regular:
            return np.where(steps < _MIN_RELATIVE_GAP, 0, steps)
        return np.where(np.abs(steps - steps.round()) <= _STEP_TOLERANCE, steps.round(), np.nan)

    def describe_step(self) -> str:
        return f"{self.step:.4g} {self.unit}{'s' if self.unit and self.step != 1 else ''}".rstrip()
