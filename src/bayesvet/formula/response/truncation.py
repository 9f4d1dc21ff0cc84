"""`y | trunc(lb, ub)`: rows with values outside the bounds could not have entered the data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayesvet.distributions import Truncated
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.parsing.syntax import Call, Expression, list_column_names
from bayesvet.formula.response.base import Response, ResponseModifier, bind_arguments, require_rows
from bayesvet.models.model import Observed


@dataclass(frozen=True)
class Trunc(ResponseModifier):
    """The bounds `lower` and `upper` are inclusive. Each is a constant, a column or None."""

    lower: Expression | None
    upper: Expression | None

    @classmethod
    def from_call(cls, call: Call) -> Self:
        return cls(*bind_arguments(call, ("lb", "ub"), "trunc(lb=0), trunc(ub=100) or both"))

    def get_variables(self) -> Sequence[Expression]:
        return [node for node in (self.lower, self.upper) if node]

    def modify_response(self, response: Response, evaluator: Evaluator) -> Response:
        for keyword, node, side in (("lb", self.lower, -1), ("ub", self.upper, 1)):
            if node is not None:
                is_inside = side * response.values <= side * evaluator.evaluate_vector(node)
                problem = (
                    f"which trunc({keyword}={node.source}) excludes. Correct the bound, or drop the row."
                )
                require_rows(is_inside, response.node, response.values, evaluator, problem)
        return (
            replace(response, entry_times=evaluator.evaluate_vector(self.lower)) if self.lower else response
        )

    def modify_likelihood(self, observed: Observed, evaluator: Evaluator) -> Observed:
        low, high = (_evaluate_bound(node, evaluator) for node in (self.lower, self.upper))
        return replace(observed, distribution=Truncated(observed.distribution, low=low, high=high))


def _evaluate_bound(node: Expression | None, evaluator: Evaluator) -> np.ndarray | None:
    if node is None:
        return None
    values = evaluator.evaluate_vector(node)
    return values if list_column_names([node]) else values[0]
