"""`(1 | mm(g1, g2))`: multiple membership. Row i gets Σ_k w_ik u[g_ik], from one set of group effects u."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesvet.errors import DataError, FormulaError
from bayesvet.formula.design import build_design_matrix
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.parsing.algebra import GroupSyntax, resolve_variable
from bayesvet.formula.parsing.syntax import Call, Expression, ListLiteral, Literal
from bayesvet.formula.terms.base import Nodes
from bayesvet.formula.terms.group import GroupDesign, GroupTerm
from bayesvet.graph.node import Node, as_node
from bayesvet.models.model import Parameter
from bayesvet.models.random_effects import RandomEffect
from bayesvet.tables.columns import CategoricalColumn


@dataclass(frozen=True)
class MembershipDesign(GroupDesign):
    """`codes` and `weights` have shape (row, membership). `groups` holds the group with the largest weight."""

    codes: np.ndarray
    weights: np.ndarray

    def compute_total_weights(self) -> np.ndarray:
        """Return, for each membership, the sum of the row's weights for that same group."""
        return sum(
            (self.codes == codes[:, None]) * weights[:, None]
            for codes, weights in zip(self.codes.T, self.weights.T, strict=True)
        ) + np.zeros(self.codes.shape)


@dataclass(frozen=True)
class MembershipTerm(GroupTerm):
    """The groups after the first may be missing. With `is_scaled`, the weights of each row sum to 1."""

    members: tuple[Expression, ...]
    weights: tuple[Expression, ...]
    is_scaled: bool

    @classmethod
    def from_call(cls, call: Call, syntax: GroupSyntax) -> MembershipTerm:
        members, options = tuple(map(resolve_variable, call.arguments)), dict(call.keywords)
        weights, scale = options.pop("weights", None), options.pop("scale", Literal("", True))
        is_list = isinstance(weights, ListLiteral) or (
            isinstance(weights, Call) and weights.function == "cbind"
        )
        columns = weights.get_children() if weights is not None and is_list else ()
        is_valid = weights is None or len(columns) == len(members)
        if len(members) < 2 or options or not is_valid or not isinstance(scale, Literal):
            raise FormulaError(
                "mm() takes two or more grouping columns, and optionally a weight for each and scale=False, as in "
                f"mm(g1, g2, weights=cbind(w1, w2)). Found {call.source!r}."
            )
        # Inside I(), a column among the grouping factors is read as numbers.
        numbers = tuple(Call(column.source, "I", (resolve_variable(column),), ()) for column in columns)
        return cls(syntax, members, numbers, bool(scale.value))

    @property
    def factor_name(self) -> str:
        return f"mm({', '.join(member.source for member in self.members)})"

    def get_grouping_factors(self) -> Sequence[Expression]:
        return (*self.members, *self.weights)

    def get_optional_factors(self) -> Sequence[Expression]:
        return (*self.members[1:], *self.weights[1:])

    def build_design(self, evaluator: Evaluator, fitted: GroupDesign | None) -> MembershipDesign:
        columns = [evaluator.evaluate_categories(member).drop_unused_levels() for member in self.members]
        labels = sorted({level for column in columns for level in column.levels})
        levels = CategoricalColumn(np.arange(0), tuple(labels), ordered=False).sort_numerically().levels
        if fitted is not None:
            levels = tuple(dict.fromkeys(fitted.groups.levels + levels))
        codes = np.column_stack([column.recode(levels, ordered=False).codes for column in columns])
        design = MembershipDesign(
            build_design_matrix(self.syntax.products, self.syntax.has_intercept, evaluator),
            CategoricalColumn(codes[:, 0], levels, ordered=False),
            tuple((level,) for level in levels),
            np.where(codes < 0, codes[:, :1], codes),
            self._evaluate_weights(codes >= 0, evaluator),
        )
        main_codes = design.codes[np.arange(len(codes)), design.compute_total_weights().argmax(axis=1)]
        return replace(design, groups=replace(design.groups, codes=main_codes))

    def _evaluate_weights(self, is_member: np.ndarray, evaluator: Evaluator) -> np.ndarray:
        weights = np.ones(is_member.shape)
        for index, node in enumerate(self.weights):
            weights[:, index] = evaluator.evaluate_operand(node)
        is_valid = np.where(is_member, np.isfinite(weights) & (weights >= 0), np.nan_to_num(weights) == 0)
        if self.weights and not is_valid.all():
            row, index = np.argwhere(~is_valid)[0]
            expected = (
                "a number of at least 0"
                if is_member[row, index]
                else "0 or missing, since its group is missing"
            )
            raise DataError(
                f"The weight {self.weights[index].source} is {weights[row, index]:g} in row "
                f"{evaluator.rows.index[row]}, but must be {expected}."
            )
        weights = np.where(is_member, weights, 0)
        if not self.is_scaled:
            return weights
        if not (totals := weights.sum(axis=1, keepdims=True)).all():
            row_label = evaluator.rows.index[np.argmin(totals)]
            raise DataError(f"All weights of {self.factor_name} are 0 in row {row_label}. Make one positive.")
        return weights / totals

    def select_effects(self, design: GroupDesign, effects: Node) -> Node:
        assert isinstance(design, MembershipDesign)
        weights = design.weights.T.reshape(*design.weights.T.shape, *[1] * (effects.ndim - 1))
        pairs = zip(design.codes.T, weights, strict=True)
        return sum((as_node(weight) * effects[codes] for codes, weight in pairs), start=as_node(0.0))

    def get_random_effects(
        self, design: GroupDesign, nodes: Nodes, parameters: Mapping[str, Parameter]
    ) -> Sequence[RandomEffect]:
        """A weighted sum of independent normal effects has the sd of one, times the root sum of squared weights."""
        assert isinstance(design, MembershipDesign)
        norms = np.sqrt(np.sum(design.weights * design.compute_total_weights(), axis=1, keepdims=True))
        effects = super().get_random_effects(design, nodes, parameters)
        return [replace(effect, loadings=as_node(norms) * effect.loadings) for effect in effects]
