"""Linear predictors of new rows under each treatment of the groups: fitted, zero, new or marginal."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from bayesvet.distributions import Distribution, Normal
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.parsing.syntax import Expression
from bayesvet.formula.predictor import LinearPredictor
from bayesvet.formula.terms.base import Nodes, Term
from bayesvet.graph.node import Node, Shape, as_node, variable
from bayesvet.graph.ops.elementwise import sqrt
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.models.integration import Latent
from bayesvet.models.random_effects import RandomEffect
from bayesvet.models.surface import Estimand
from bayesvet.models.variables import Parameter

_MIN_VARIANCE = 1e-300  # keeps the derivative of the square root finite where a varying slope's column is 0


class _SummandTerm(Term[None]):
    """A term whose summands are its nodes."""

    def get_variables(self) -> Sequence[Expression]:
        return ()

    def build_design(self, evaluator: Evaluator, fitted: None) -> None:
        return None

    def evaluate_rows(self, design: None, nodes: Nodes) -> list[Node]:
        return list(nodes.values())


@dataclass
class UnseenGroups:
    """Collects the `parameters` to draw, and the `latents` to integrate, for the groups that `estimand` asks for."""

    estimand: Estimand
    parameters: dict[str, Parameter]
    latents: list[Latent] = field(default_factory=list)
    random_effects: dict[str, list[RandomEffect]] = field(default_factory=dict)

    def extend_predictor(
        self, key: str, index: int, fitted: LinearPredictor, designs: Sequence[object], row_count: int
    ) -> LinearPredictor:
        """Return `fitted`, which is predictor `index` of the distributional parameter `key`, with new `designs`."""
        moved = replace(fitted, designs=designs, row_count=row_count)
        if self.estimand.groups == "fitted":
            return fitted.extend_to_rows(moved, self.parameters)
        entries: list[tuple[Term, object, Nodes]] = []
        effects: list[RandomEffect] = []
        for term, design, nodes in moved:
            effects += (term_effects := term.get_random_effects(design, nodes, self.parameters))
            if not term_effects:
                entries.append((term, design, term.extend_parameters(design, nodes, self.parameters)))
        self.random_effects.setdefault(key, []).extend(effects)
        summands = self._build_summands(f"{key}[{index}]", effects, row_count)
        entries.append((_SummandTerm(), None, {str(i): summand for i, summand in enumerate(summands)}))
        terms, kept_designs, kept_nodes = zip(*entries, strict=True)
        return replace(moved, terms=terms, designs=kept_designs, nodes=kept_nodes)

    def _build_summands(self, prefix: str, effects: Sequence[RandomEffect], row_count: int) -> list[Node]:
        if self.estimand.groups == "zero":
            return []
        if self.estimand.groups == "new":
            return [
                reduce_sum(
                    effect.loadings
                    * self._declare_draw(
                        f"{prefix}|{effect.factor_name}", effect.loadings.shape[-1:], effect.standard
                    ),
                    -1,
                )
                for effect in effects
            ]
        # The normal effects of a row add up to one normal variable, so they need one dimension of quadrature.
        variances = [effect.squared_scale for effect in effects if isinstance(effect.standard, Normal)]
        parts = [
            (e.squared_scale, e.univariate_standard) for e in effects if not isinstance(e.standard, Normal)
        ]
        parts += [(sum(variances, as_node(0.0)), Normal(0, 1))] if variances else []
        summands = []
        for squared_scale, standard in parts:
            if self.estimand.is_simulated:
                error = self._declare_draw(prefix, (row_count,), standard)
            else:
                self.latents.append(Latent(error := variable(prefix), standard))
            summands.append(sqrt(squared_scale + _MIN_VARIANCE) * error)
        return summands

    def _declare_draw(self, prefix: str, shape: Shape, standard: Distribution) -> Node:
        name = f"{prefix} in a new group"
        while name in self.parameters:
            name += "'"
        self.parameters[name] = Parameter(name, variable(name, shape), standard)
        return self.parameters[name].node
