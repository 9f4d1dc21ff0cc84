"""`y | cens(status)`, `y | cens(lower=, upper=)` and `time | event(died)`: values known only to lie in a range."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayesvet.distributions.supports import get_bounds
from bayesvet.distributions.truncated import Censored, IntervalCensored
from bayesvet.errors import DataError, FormulaError
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.model_frame import Column
from bayesvet.formula.parsing.syntax import Call, Expression, Name
from bayesvet.formula.response.base import (
    Censoring,
    Response,
    ResponseModifier,
    bind_arguments,
    require_rows,
    validate_support,
)
from bayesvet.models.model import Observed
from bayesvet.tables.cells import NO, YES
from bayesvet.tables.columns import CategoricalColumn
from bayesvet.tables.levels import listing

LEFT, NONE, RIGHT, INTERVAL = -1, 0, 1, 2  # the codes of brms
_STATUS_WORDS = ("left", "none", "right", "interval")  # in the order of their codes
_STATUS_CODES = {word: code for code, word in enumerate(_STATUS_WORDS, LEFT)} | {
    str(code): code for code in (LEFT, NONE, RIGHT, INTERVAL)
}
_TRUE_LABELS, _FALSE_LABELS = {"1", "true", *YES}, {"0", "false", *NO}


@dataclass(frozen=True)
class _CensoringModifier(ResponseModifier):
    """The part of `cens` and `event` that turns a status for each row into `Response.censoring`."""

    status: Expression | None
    applies_to_new_rows = False
    order = 1

    def _censor_rows(
        self, response: Response, evaluator: Evaluator, codes: np.ndarray, ends: np.ndarray | float = np.nan
    ) -> Response:
        """Return `response` with the status `codes`, and with `ends` for its intervals.

        A count that is known to exceed y is recorded as y + 1, the least that it can be.
        """
        values = response.values
        if response.support.discrete and not evaluator.rows.has_replaced_response:
            values = values + (codes >= RIGHT)
        starts_at_bound = (codes == INTERVAL) & (response.values <= get_bounds(response.support)[0].value)
        if not response.support.discrete:  # The interval (0, t] of a positive time is left-censoring at t.
            values, codes = np.where(starts_at_bound, ends, values), np.where(starts_at_bound, LEFT, codes)
        if response.entry_times is not None and not response.support.discrete:
            problem = "where the row is both truncated and censored, so it has no follow-up. Drop it."
            has_follow_up = (values > response.entry_times) | np.isin(codes, (NONE, INTERVAL))
            require_rows(has_follow_up, response.node, values, evaluator, problem)
        censoring = Censoring(
            np.where(codes == LEFT, values, -np.inf),
            np.where(codes == RIGHT, values, np.inf),
            np.where(codes == INTERVAL, ends, np.nan),
        )
        return replace(response, values=values, censoring=censoring)

    def _get_status_codes(self, response: Response) -> np.ndarray:
        assert response.censoring is not None
        is_left, is_right, is_interval = response.censoring.classify_rows(response.values)
        return np.select([is_left, is_right, is_interval], [LEFT, RIGHT, INTERVAL], NONE)


@dataclass(frozen=True)
class Event(_CensoringModifier):
    """Rows in which `status` is 1 or true have an observed event, and the others are right-censored."""

    @classmethod
    def from_call(cls, call: Call) -> Self:
        return cls(*bind_arguments(call, ("status",), "event(died)"))

    def get_variables(self) -> Sequence[Expression]:
        return [self.status] if self.status else []

    def modify_response(self, response: Response, evaluator: Evaluator) -> Response:
        assert self.status is not None
        column = evaluator.evaluate_categories(self.status).drop_unused_levels()
        if not {level.casefold() for level in column.levels} <= _TRUE_LABELS | _FALSE_LABELS:
            last = column.levels[-1]
            raise DataError(
                f"{self.status.source} is {listing(column.levels, most=6)}, but event() needs 1 or true for an "
                "observed event and 0 or false otherwise. Say which value is the event, as in "
                f"event({self.status.source} == {last if last.isdigit() else repr(last)})."
            )
        is_event = np.array([level.casefold() in _TRUE_LABELS for level in column.levels])[column.codes]
        return self._censor_rows(response, evaluator, np.where(is_event, NONE, RIGHT))

    def compute_dependent_columns(self, response: Response) -> dict[str, Column]:
        if not isinstance(self.status, Name):
            return {}
        return {self.status.name: 1.0 * (self._get_status_codes(response) != RIGHT)}


@dataclass(frozen=True)
class Cens(_CensoringModifier):
    """`status` marks censored rows, with `end` for intervals. `lower` and `upper` are a floor and a ceiling."""

    end: Expression | None = None
    lower: Expression | None = None
    upper: Expression | None = None
    order = 2  # Its limits add to a status from `event`.

    @classmethod
    def from_call(cls, call: Call) -> Self:
        usage = "cens(status), cens(status, end) for intervals, or cens(lower=0, upper=100)"
        modifier = cls(*bind_arguments(call, ("status", "y2", "lower", "upper"), usage, positional_count=2))
        if modifier.end and not modifier.status:
            raise FormulaError(f"{call.source} has the ends of intervals but no status. Write {usage}.")
        return modifier

    def get_variables(self) -> Sequence[Expression]:
        return [node for node in (self.status, self.end, self.lower, self.upper) if node]

    def get_optional_variables(self) -> Sequence[Expression]:
        return [self.end] if self.end else []

    def modify_response(self, response: Response, evaluator: Evaluator) -> Response:
        if self.status:
            codes = self._read_status(self.status, evaluator)
            response = self._censor_rows(
                response, evaluator, codes, self._read_ends(codes, response, evaluator)
            )
            validate_support(response.values, response.support, response.node, evaluator, "the family")
        censoring, y = response.censoring or Censoring.create_empty(len(response.values)), response.values
        if self.lower:
            lower = self._read_limit(self.lower, -1, response, evaluator)
            lower = np.where(np.isnan(censoring.interval_end), lower, -np.inf)
            censoring = censoring._replace(low=np.fmax(censoring.low, lower))
        if self.upper:
            upper = self._read_limit(self.upper, 1, response, evaluator)
            censoring = censoring._replace(high=np.fmin(censoring.high, upper))
        problem = "which is both a left and a right censoring point, so the row has no information. Drop it."
        require_rows(censoring.low < censoring.high, response.node, y, evaluator, problem)
        return replace(response, censoring=censoring)

    def _read_limit(
        self, node: Expression, side: int, response: Response, evaluator: Evaluator
    ) -> np.ndarray:
        """Return the floor (`side` -1) or the ceiling (1) of each row."""
        limits, name = evaluator.evaluate_vector(node), response.node.source
        keyword, relation, function = ("lower", "below", "pmax") if side < 0 else ("upper", "above", "pmin")
        problem = (
            f"which is {relation} cens({keyword}={node.source}). A limit is on the scale of {name}, and a censored "
            f"row must equal it: correct the limit, or write {function}({name}, {node.source}) as the response."
        )
        require_rows(
            side * response.values <= side * limits, response.node, response.values, evaluator, problem
        )
        return limits

    def _read_status(self, status: Expression, evaluator: Evaluator) -> np.ndarray:
        column = evaluator.evaluate_categories(status).drop_unused_levels()
        labels, name = [level.strip().casefold() for level in column.levels], status.source
        if set(labels) <= _TRUE_LABELS | _FALSE_LABELS:
            if isinstance(status, Name) and not _TRUE_LABELS.isdisjoint(labels) and not _says_censored(name):
                marked = next(level for level in column.levels if level.strip().casefold() in _TRUE_LABELS)
                value = marked if marked.isdigit() else repr(marked)
                raise DataError(
                    f"cens({name}) is ambiguous: {marked} means censored in brms, but an event in R's Surv. Write "
                    f"event({name}) if it marks an observed event, or cens({name} == {value}) if it marks a "
                    "right-censored row."
                )
            labels = ["right" if label in _TRUE_LABELS else "none" for label in labels]
        if unknown := [
            level for level, x in zip(column.levels, labels, strict=True) if x not in _STATUS_CODES
        ]:
            raise DataError(
                f"{name} has {listing(unknown, most=4)}, but cens() needs {listing(_STATUS_WORDS)}, or their codes "
                f"-1, 0, 1 and 2. To mark observed events instead, write event({name} == ...)."
            )
        return np.array([_STATUS_CODES[label] for label in labels])[column.codes]

    def _read_ends(self, codes: np.ndarray, response: Response, evaluator: Evaluator) -> np.ndarray | float:
        assert self.status is not None
        name = self.status.source
        if self.end is None:
            if (codes == INTERVAL).any():
                raise DataError(
                    f"{name} marks interval-censored rows (code 2), which need their upper ends, as in "
                    f"cens({name}, end). If 2 marks an observed event, as in R's Surv, write event({name} == 2)."
                )
            return np.nan
        with np.errstate(all="ignore"):
            ends = np.broadcast_to(evaluator.evaluate_operand(self.end), codes.shape)
        is_shifted = response.support.discrete and evaluator.rows.has_replaced_response
        is_valid = (codes != INTERVAL) | (np.isfinite(ends) & (ends > response.values - is_shifted))
        problem = f"but the interval of that row needs an upper end above {response.node.source}."
        require_rows(is_valid, self.end, ends, evaluator, problem)
        return ends

    def compute_dependent_columns(self, response: Response) -> dict[str, Column]:
        if not isinstance(self.status, Name):
            return {}
        return {
            self.status.name: CategoricalColumn(self._get_status_codes(response) - LEFT, _STATUS_WORDS, False)
        }


def _says_censored(name: str) -> bool:
    """Return whether the column `name` states that true means censored. A column `cens` often marks events."""
    letters = "".join(filter(str.isalpha, name.casefold()))
    return letters.removeprefix("is").removeprefix("was").removeprefix("right") in ("censored", "cnsr")


def censor_likelihood(observed: Observed, response: Response) -> Observed:
    """Return `observed` with the censoring of `response`. The probability of a censored row has no Jacobian."""
    if (censoring := response.censoring) is None:
        return observed
    is_left, is_right, is_interval = censoring.classify_rows(response.values)
    if is_left.all() or is_right.all():
        raise DataError(
            f"Every row of {response.node.source} is {'left' if is_left.all() else 'right'}-censored, so the data "
            "cannot locate its distribution. Check the coding of the status, or the limit."
        )
    low, high = (_compress_limits(limits) for limits in (censoring.low, censoring.high))
    distribution = Censored(observed.distribution, low=low, high=high)
    if is_interval.any():
        starts, ends = (np.where(is_interval, x, np.inf) for x in (response.values, censoring.interval_end))
        distribution = IntervalCensored(observed.distribution, starts, ends, low=low, high=high)
    if observed.log_jacobian is not None:
        log_jacobian = np.where(is_left | is_right | is_interval, 0, observed.log_jacobian)
        observed = replace(observed, log_jacobian=log_jacobian)
    return replace(observed, distribution=distribution)


def _compress_limits(limits: np.ndarray) -> np.ndarray | None:
    """Return None for no limit, and a scalar for a limit that all rows share."""
    return None if np.isinf(limits).all() else limits[0] if (limits == limits[0]).all() else limits
