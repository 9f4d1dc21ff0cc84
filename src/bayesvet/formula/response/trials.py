"""`y | trials(n)`: the number of trials of a binomial response."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bayesvet.distributions.supports import COUNTS
from bayesvet.errors import DataError, FormulaError
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.parsing.syntax import Call, Chain, Expression, Name
from bayesvet.formula.response.base import Response, ResponseModifier, validate_support


@dataclass(frozen=True)
class Trials(ResponseModifier):
    """Without a `count`, every row has one trial."""

    count: Expression | None = None
    is_family_specific = True

    @classmethod
    def from_call(cls, call: Call) -> Self:
        if len(call.arguments) != 1 or call.keywords:
            raise FormulaError(f"trials() takes one unnamed argument: {call.source}.")
        return cls(call.arguments[0])

    def get_variables(self) -> Sequence[Expression]:
        return () if self.count is None else (self.count,)

    def evaluate_arguments(self, evaluator: Evaluator) -> dict[str, np.ndarray]:
        if self.count is None:
            return {"trials": np.ones(len(evaluator.rows))}
        counts = evaluator.evaluate_vector(self.count)
        validate_support(counts, COUNTS, self.count, evaluator, "trials()")
        return {"trials": counts}

    def modify_response(self, response: Response, evaluator: Evaluator) -> Response:
        if (is_excess := response.values > response.trial_counts).any():
            index, name = int(np.argmax(is_excess)), response.node.source
            advice = "Correct it." if self.count else f"Give the trials, as in {name} | trials(n) ~ ..."
            raise DataError(
                f"{name} is {response.values[index]:g} in row {evaluator.rows.index[index]}, which is more than the "
                f"{response.trial_counts[index]:g} trials there. {advice}"
            )
        return response

    def compute_dependent_columns(self, response: Response) -> dict[str, np.ndarray]:
        match self.count:
            case Chain(_, (successes, Name(_, failures)), ("+",)) if successes == response.node:
                return {failures: response.trial_counts - response.values}
        return {}
