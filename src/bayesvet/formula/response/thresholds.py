"""`y | thres(gr = g)`: a set of ordinal thresholds for each group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayesvet.errors import FormulaError
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.limits import MAX_DESIGN_COLUMNS, check_limit
from bayesvet.formula.parsing.algebra import resolve_variable
from bayesvet.formula.parsing.syntax import Call, Expression
from bayesvet.formula.response.base import Response, ResponseModifier
from bayesvet.tables.columns import CategoricalColumn


@dataclass(frozen=True)
class GroupedThresholds(ResponseModifier):
    """Without a `factor`, all rows share their thresholds."""

    factor: Expression | None = None
    is_family_specific = True

    @classmethod
    def from_call(cls, call: Call) -> Self:
        if call.arguments or [name for name, _ in call.keywords] != ["gr"]:
            raise FormulaError(
                f"Write thres(gr = g), not {call.source!r}. For more thresholds than the data show, list the "
                "levels, as in C(y, levels=[1, 2, 3, 4, 5])."
            )
        group = resolve_variable(call.keywords[0][1])
        return cls(Call(f"C({group.source})", "C", (group,), ()))

    def get_variables(self) -> Sequence[Expression]:
        return () if self.factor is None else (self.factor,)

    def _evaluate_groups(self, evaluator: Evaluator) -> CategoricalColumn | None:
        groups = None if self.factor is None else evaluator.evaluate_factor(self.factor)
        assert not isinstance(groups, np.ndarray)
        return groups

    def evaluate_arguments(self, evaluator: Evaluator) -> dict[str, np.ndarray]:
        groups = self._evaluate_groups(evaluator)
        return {} if groups is None else {"threshold_group": groups.codes}

    def modify_response(self, response: Response, evaluator: Evaluator) -> Response:
        if (groups := self._evaluate_groups(evaluator)) is None:
            return response
        count = len(groups.levels) * (len(response.levels) - 1)
        check_limit(
            count, MAX_DESIGN_COLUMNS, "cutpoints", "Use a group effect, (1 | g), in place of thres()."
        )
        return replace(response, threshold_groups=groups.levels)
