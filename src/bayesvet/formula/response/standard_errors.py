"""`y | se(s)`: each value is an estimate with a known standard error, as in a meta-analysis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bayesvet.errors import FormulaError
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.parsing.syntax import Call, Expression, Literal
from bayesvet.formula.response.base import ResponseModifier, bind_arguments, require_rows

_NEGLIGIBLE_ERROR = 1e-150  # stands for 0 in new rows, since a scale must be positive


@dataclass(frozen=True)
class StandardErrors(ResponseModifier):
    """The residual scale is `column` or, if `has_sigma`, the root of its square plus that of the parameter sigma."""

    column: Expression
    has_sigma: bool

    @classmethod
    def from_call(cls, call: Call) -> Self:
        usage = "se(s), or se(s, sigma=True) for a residual sd as well"
        match bind_arguments(call, ("x", "sigma"), usage):
            case (Expression() as column, None):
                return cls(column, False)
            case (Expression() as column, Literal(_, bool(has_sigma))):
                return cls(column, has_sigma)
        raise FormulaError(f"Cannot read {call.source}. Write {usage}.")

    def get_variables(self) -> Sequence[Expression]:
        return [self.column]

    def evaluate_arguments(self, evaluator: Evaluator) -> dict[str, np.ndarray]:
        errors = evaluator.evaluate_vector(self.column)
        is_valid = errors >= 0 if self.has_sigma or not evaluator.is_fitting else errors > 0
        require_rows(is_valid, self.column, errors, evaluator, "but a standard error must be positive.")
        return {"se": np.maximum(errors, _NEGLIGIBLE_ERROR)}
