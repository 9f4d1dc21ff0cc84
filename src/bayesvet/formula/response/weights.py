"""`y | weights(n)`, by which a row stands for n equal rows, and `y | survey_weights(w)` for unequal sampling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayesvet.errors import DataError
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.parsing.syntax import Call, Expression
from bayesvet.formula.response.base import Response, ResponseModifier, bind_arguments, require_rows
from bayesvet.models.model import Observed


@dataclass(frozen=True)
class _WeightsModifier(ResponseModifier):
    column: Expression
    applies_to_new_rows = False

    @classmethod
    def from_call(cls, call: Call) -> Self:
        usage = "weights(n) for frequencies, or survey_weights(w) for sampling weights, which are scaled to mean 1"
        (column,) = bind_arguments(call, ("x",), usage)
        assert column is not None
        return cls(column)

    def get_variables(self) -> Sequence[Expression]:
        return [self.column]

    def _read_weights(self, evaluator: Evaluator) -> np.ndarray:
        weights = evaluator.evaluate_vector(self.column)
        problem = "but a weight must be at least 0. Correct it, or use 0 to leave the row out."
        require_rows(weights >= 0, self.column, weights, evaluator, problem)
        if not weights.any():
            raise DataError(f"The weight {self.column.source} is 0 in every row, so there is nothing to fit.")
        return weights


class FrequencyWeights(_WeightsModifier):
    def modify_response(self, response: Response, evaluator: Evaluator) -> Response:
        return replace(response, weights=self._read_weights(evaluator))

    def modify_likelihood(self, observed: Observed, evaluator: Evaluator) -> Observed:
        return replace(observed, weights=self._read_weights(evaluator))


class SurveyWeights(_WeightsModifier):
    order = 1  # It multiplies any frequency weights.

    def _scale_weights(self, frequencies: np.ndarray | float, evaluator: Evaluator) -> np.ndarray:
        """Return the weights with a mean of 1 over the sampled units, of which each row has its `frequencies`."""
        weights = self._read_weights(evaluator)
        if not (unit_counts := frequencies * (weights > 0)).any():
            raise DataError(f"{self.column.source} is 0 in every row that has a positive frequency weight.")
        weights = weights / weights.max()  # Their sum could overflow.
        return weights / np.average(weights, weights=1.0 * unit_counts)

    def modify_response(self, response: Response, evaluator: Evaluator) -> Response:
        return replace(
            response, weights=response.frequencies * self._scale_weights(response.frequencies, evaluator)
        )

    def modify_likelihood(self, observed: Observed, evaluator: Evaluator) -> Observed:
        weights = self._scale_weights(observed.powers, evaluator)
        return replace(observed, weights=observed.powers * weights, survey_weights=weights)
