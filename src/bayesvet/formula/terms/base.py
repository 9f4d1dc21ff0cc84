"""The interface of a term."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bayesvet.distributions import Distribution
from bayesvet.formula.effect_sizes import EffectSizeRule, PredictorScale
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.parsing.syntax import Expression
from bayesvet.formula.priors import PriorResolver
from bayesvet.graph.node import Node
from bayesvet.models.model import Parameter
from bayesvet.models.random_effects import RandomEffect
from bayesvet.models.roles import Role
from bayesvet.tables.columns import CategoricalColumn

type Nodes = Mapping[str, Node]  # The parameters of one term, by name.


@dataclass(frozen=True)
class MeanContext:
    """`declare_residual_sd` returns `sigma`, if that is one parameter on the scale of the mean's linear predictor."""

    has_auxiliary_formulas: bool
    declare_residual_sd: Callable[[], Node | None]


@dataclass(frozen=True)
class TermContext:
    """What a term needs to declare its parameters. It adds their `roles` by name, and any `notes` for the user."""

    scale: PredictorScale
    priors: PriorResolver
    effect_size_rule: EffectSizeRule
    weights: np.ndarray | None
    reserved_names: Collection[str]  # of variables and axes
    roles: dict[str, Role]
    notes: list[str]
    mean: MeanContext | None = None  # None in the formula of an auxiliary parameter.

    def list_coefficient_keys(self) -> tuple[str, ...]:
        """Return the keys of `priors=` for all slopes. `coefficients` covers every level of a categorical response."""
        return self.format_name("coefficients"), *(["coefficients"] if self.mean else [])

    def format_name(self, name: str) -> str:
        """Return `name` with the predictor's prefix. Summaries hide a leading underscore, so backticks protect it."""
        name = self.scale.prefix + name
        return f"`{name}`" if name.startswith("_") else name


class Term[Design = Any](ABC):
    """A parsed, immutable term. Its `Design` holds what it computes from the data: a basis, codes, knots.

    The same term serves every level of a categorical response, and both fitted and new rows.
    """

    # If true, the term's variables only locate a row in a noise process, as a time does. They are not predictors,
    # and keep their recorded values when an effect sets or shifts a column.
    is_noise_process: ClassVar[bool] = False

    @abstractmethod
    def get_variables(self) -> Sequence[Expression]:
        """Return the expressions whose values the term uses."""

    def get_grouping_factors(self) -> Sequence[Expression]:
        """Return the expressions of which the term uses only the labels."""
        return ()

    def get_optional_factors(self) -> Sequence[Expression]:
        """Return those of the grouping factors that a row may lack without being dropped."""
        return ()

    def find_full_rank_factors(self) -> set[Expression]:
        """Return the variables that, if categorical, are coded by an indicator for every level."""
        return set()

    @abstractmethod
    def build_design(self, evaluator: Evaluator, fitted: Design | None) -> Design:
        """Return the design of the evaluator's rows. For new rows, `fitted` is that of the fitted rows."""

    def count_cells(self, design: Design) -> int:
        """Return the size of `design`, if a formula may have so many such terms that their total needs a limit."""
        return 0

    def get_offset(self, design: Design) -> np.ndarray | None:
        """Return the part of the term that has no parameter. Default priors allow for it."""
        return None

    def get_groupings(self, design: Design) -> Mapping[str, CategoricalColumn]:
        """Return, by name, the grouping factors whose levels index the term's group effects."""
        return {}

    def estimate_mean_size(self, design: Design, context: TermContext) -> float:
        """Return the effect size of the term's mean over the rows, if the intercept must compensate for that mean."""
        return 0.0

    def declare_parameters(self, design: Design, context: TermContext) -> Nodes:
        """Declare the top-level parameters with `param`, taking their priors from `context.priors`."""
        return {}

    def declare_latent_parameters(self, design: Design, nodes: Nodes, context: TermContext) -> Nodes:
        """Declare the parameters whose priors depend on `nodes`, and return all that `evaluate_rows` needs."""
        return nodes

    def extend_parameters(self, design: Design, nodes: Nodes, parameters: dict[str, Parameter]) -> Nodes:
        """Return `nodes` for the `design` of new rows. Add to `parameters` any that must be drawn from a prior.

        If such a parameter has `names`, one for each row, a row's draws depend only on its name.
        """
        return nodes

    @abstractmethod
    def evaluate_rows(self, design: Design, nodes: Nodes) -> list[Node]:
        """Return the summands that the term adds to the linear predictor, apart from its offset."""

    def get_random_effects(
        self, design: Design, nodes: Nodes, parameters: Mapping[str, Parameter]
    ) -> Sequence[RandomEffect]:
        """Return independent effects that replace `evaluate_rows` in an unseen group, if the term has any.

        `nodes` are those of the fitted rows, and `parameters` holds the priors in force.
        """
        return ()

    def modify_arguments(self, arguments: Nodes, design: Design, nodes: Nodes) -> Nodes:
        """Return the `arguments` of the family's distribution, with those that the term supplies or changes."""
        return arguments

    def correlate_rows(self, distribution: Distribution, design: Design, nodes: Nodes) -> Distribution:
        """Return the joint distribution of the fitted rows, each of which has its marginal in `distribution`."""
        return distribution
