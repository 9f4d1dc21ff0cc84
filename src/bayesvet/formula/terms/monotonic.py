"""`mo(x)`: a monotonic effect of an ordered predictor (Bürkner and Charpentier 2020).

At level x of 0, ..., D the term is b D (ζ_1 + ... + ζ_x), for a simplex ζ. So b is the average step between levels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from bayesvet.distributions import Dirichlet, Normal
from bayesvet.errors import DataError, FormulaError, OptionError
from bayesvet.formula.column_scales import compute_column_scales
from bayesvet.formula.design import DesignMatrix
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.limits import MAX_BASIS_COLUMNS, check_limit
from bayesvet.formula.parsing.syntax import Call, Expression, format_expression
from bayesvet.formula.priors import ResolvedPrior
from bayesvet.formula.terms.base import Nodes, Term, TermContext
from bayesvet.formula.terms.population import PRIOR_WIDTH
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.functions import cumsum
from bayesvet.graph.ops.structure import concatenate
from bayesvet.models.roles import Role
from bayesvet.models.statements import param
from bayesvet.tables.columns import CategoricalColumn
from bayesvet.tables.levels import listing


@dataclass(frozen=True)
class MonotonicTerm(Term[CategoricalColumn]):
    call: Call

    def __post_init__(self) -> None:
        if len(self.call.arguments) != 1 or self.call.keywords:
            raise FormulaError(f"mo() takes one ordered predictor, as in mo(dose), not {self.call.source!r}.")

    @property
    def factor(self) -> Call:
        """The predictor as categories, so that the distinct values of a numeric column are its levels."""
        return Call(self.call.arguments[0].source, "C", self.call.arguments, ())

    def get_variables(self) -> Sequence[Expression]:
        return [self.factor]

    def build_design(self, evaluator: Evaluator, fitted: CategoricalColumn | None) -> CategoricalColumn:
        column = evaluator.evaluate_factor(self.factor)
        assert isinstance(column, CategoricalColumn)
        if fitted is not None:
            return column.recode(fitted.levels, ordered=True)
        column, source = column.sort_numerically(), self.call.source
        if len(column.levels) < 2:
            raise FormulaError(f"{source} has one level in the rows used. Leave it out of the formula.")
        check_limit(len(column.levels), MAX_BASIS_COLUMNS, f"levels in {source}", "For a curve, use s().")
        if not column.ordered and len(column.levels) > 2:
            name = format_expression(self.call.arguments[0])
            raise DataError(
                f"{source} needs ordered levels, but {listing(column.levels)} have no order. List them, "
                f'as in mo(C({name}, levels=["low", "mid", "high"])), or use an ordered Categorical.'
            )
        return column

    def _estimate_slope_size(self, design: CategoricalColumn, context: TermContext) -> float:
        names = (self.call.source,)
        linear = DesignMatrix(design.codes[:, None] * 1.0, names, ((self.factor,),), has_intercept=True)
        scales = compute_column_scales(linear, context.weights)
        return float(context.effect_size_rule(linear, scales, context.scale, context.weights)[1])

    def estimate_mean_size(self, design: CategoricalColumn, context: TermContext) -> float:
        return self._estimate_slope_size(design, context) * float(
            np.average(design.codes, 0, context.weights)
        )

    def declare_parameters(self, design: CategoricalColumn, context: TermContext) -> Nodes:
        """Declare b, with the default prior of a slope on the level's index, and ζ."""
        name, size = context.format_name(self.call.source), self._estimate_slope_size(design, context)
        default = partial(Normal, 0, PRIOR_WIDTH * context.scale.unit * size)
        slope = param(name, context.priors.resolve_prior((name,), default, from_data=True).prior)
        context.roles[name] = Role.COEFFICIENTS
        if len(design.levels) == 2:
            return {"slope": slope, "steps": as_node(np.ones(1))}
        return {"slope": slope, "steps": _declare_steps(f"steps({name})", design.levels, context)}

    def evaluate_rows(self, design: CategoricalColumn, nodes: Nodes) -> list[Node]:
        heights = concatenate([as_node(np.zeros(1)), cumsum(nodes["steps"])])
        return [(nodes["slope"] * len(nodes["steps"]) * heights)[design.codes]]


def _declare_steps(name: str, levels: tuple[str, ...], context: TermContext) -> Node:
    """Declare the simplex `name`. Each element is labelled by the level at which its step ends."""
    step_count, prior = len(levels) - 1, context.priors.find_user_prior(name)
    if prior is not None and not (isinstance(prior, Dirichlet) and prior.shape == (step_count,)):
        raise OptionError(
            f"The prior for {name!r} must be a Dirichlet of length {step_count}, not {prior!r}."
        )
    candidate = ResolvedPrior(prior or Dirichlet(np.ones(step_count)), from_user=prior is not None)
    return param(name, context.priors.record_prior(name, candidate).prior, dims={f"{name} level": levels[1:]})
