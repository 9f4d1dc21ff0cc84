"""`offset(x)`: a term whose coefficient is 1."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayesvet.errors import FormulaError
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.parsing.syntax import Call, Expression
from bayesvet.formula.terms.base import Nodes, Term
from bayesvet.graph.node import Node


@dataclass(frozen=True)
class OffsetTerm(Term[np.ndarray]):
    call: Call

    def __post_init__(self) -> None:
        if len(self.call.arguments) != 1 or self.call.keywords:
            raise FormulaError(f"offset() takes one unnamed argument: {self.call.source}.")

    def get_variables(self) -> Sequence[Expression]:
        return self.call.arguments

    def build_design(self, evaluator: Evaluator, fitted: np.ndarray | None) -> np.ndarray:
        return evaluator.evaluate_vector(self.call.arguments[0])

    def get_offset(self, design: np.ndarray) -> np.ndarray:
        return design

    def evaluate_rows(self, design: np.ndarray, nodes: Nodes) -> list[Node]:
        return []
