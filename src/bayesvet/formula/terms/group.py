"""`(1 + x | g)`: group-level (random) effects, which are normal or Student t with centre 0."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayesvet.distributions import (
    LKJ,
    LKJCholesky,
    MultivariateNormal,
    MultivariateStudentT,
    Normal,
    StudentT,
)
from bayesvet.distributions.correlations import SharedCorrelation
from bayesvet.distributions.supports import POSITIVE
from bayesvet.errors import FormulaError, OptionError
from bayesvet.formula.column_scales import ColumnScales
from bayesvet.formula.design import INTERCEPT, DesignMatrix, build_design_matrix
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.families.auxiliary import NU
from bayesvet.formula.limits import MAX_VARYING_EFFECTS, check_limit
from bayesvet.formula.parsing.algebra import GroupSyntax, find_factors_without_margin, format_product
from bayesvet.formula.parsing.syntax import Expression
from bayesvet.formula.priors import ResolvedPrior, create_sd_prior
from bayesvet.formula.terms.base import Nodes, Term, TermContext
from bayesvet.graph.node import Node, as_node, variable
from bayesvet.graph.ops.structure import concatenate, reduce_sum, stack
from bayesvet.models.metadata import CHOLESKY_PREFIX
from bayesvet.models.model import Parameter
from bayesvet.models.random_effects import RandomEffect
from bayesvet.models.roles import Role
from bayesvet.models.statements import derived, param
from bayesvet.tables.columns import CategoricalColumn

LKJ_ETA = 2.0


@dataclass(frozen=True)
class GroupDesign:
    """The columns whose coefficients vary, and the group of each row.

    `keys` holds, for each group, its label in each column of the grouping factor. Joined labels can be ambiguous.
    """

    slopes: DesignMatrix
    groups: CategoricalColumn
    keys: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class GroupTerm(Term[GroupDesign]):
    syntax: GroupSyntax

    @property
    def factor_name(self) -> str:
        return format_product(self.syntax.factor)

    def get_variables(self) -> Sequence[Expression]:
        return [factor for product in self.syntax.products for factor in product]

    def get_grouping_factors(self) -> Sequence[Expression]:
        return self.syntax.factor

    def find_full_rank_factors(self) -> set[Expression]:
        return find_factors_without_margin(self.syntax.products, self.syntax.has_intercept)

    def build_design(self, evaluator: Evaluator, fitted: GroupDesign | None) -> GroupDesign:
        """The groups are the combinations of levels that occur, in order. New groups follow the `fitted` ones."""
        slopes = build_design_matrix(self.syntax.products, self.syntax.has_intercept, evaluator)
        columns = [evaluator.evaluate_categories(node) for node in self.syntax.factor]
        codes = np.zeros(len(evaluator.rows), dtype=np.int64)
        for column in columns:
            _, first_rows, codes = np.unique(codes * len(column.levels) + column.codes, True, True)
        labels = [[column.levels[code] for code in column.codes[first_rows]] for column in columns]
        keys = tuple(zip(*labels, strict=True))
        if fitted is not None:
            indices = {key: index for index, key in enumerate(dict.fromkeys(fitted.keys + keys))}
            codes, keys = np.array([indices[key] for key in keys])[codes], tuple(indices)
        return GroupDesign(slopes, CategoricalColumn(codes, tuple(map(":".join, keys)), ordered=False), keys)

    def count_cells(self, design: GroupDesign) -> int:
        return design.slopes.values.size

    def get_groupings(self, design: GroupDesign) -> Mapping[str, CategoricalColumn]:
        return {self.factor_name: design.groups}

    def declare_parameters(self, design: GroupDesign, context: TermContext) -> Nodes:
        """Declare an sd for each effect, and the Cholesky factor of their correlations if they have any."""
        factor, prefix, names = (
            self.factor_name,
            context.scale.prefix,
            self._list_effect_names(design, context),
        )
        remedy = "For a factor f with many levels, write (1 | g:f)."
        check_limit(len(names), MAX_VARYING_EFFECTS, "effects in one group term", remedy)
        if len(design.keys) < 2:
            raise FormulaError(f"{factor} has one level in the rows used, so it cannot define groups.")
        sds = {}
        for name, (typical_sd, origin) in zip(names, self._compute_typical_sds(design, context), strict=True):
            keys = (f"sd({name}|{factor})", f"{prefix}sd({factor})", f"{prefix}sd")
            resolved = context.priors.resolve_prior(
                keys,
                partial(create_sd_prior, typical_sd, origin),
                support=POSITIVE,
                from_data=typical_sd != 1,
            )
            sds[keys[0]] = param(keys[0], resolved.prior)
        if self.syntax.is_student:
            keys = (f"nu({','.join(names)}|{factor})", f"{prefix}nu({factor})", f"{prefix}df({factor})")
            resolved = context.priors.resolve_prior(keys, partial(NU.create_prior, 0), support=POSITIVE)
            sds["nu"] = param(keys[0], resolved.prior)
        if len(names) == 1 or not self.syntax.is_correlated:
            return sds
        return {**sds, "cholesky": self._declare_correlations(names, context)}

    def _declare_correlations(self, names: Sequence[str], context: TermContext) -> Node:
        factor, prefix = self.factor_name, context.scale.prefix
        name = f"cor({','.join(names)}|{factor})"
        user_prior = context.priors.find_user_prior(name, f"{prefix}cor({factor})", f"{prefix}cor")
        if not isinstance(user_prior, LKJ | LKJCholesky | None) or isinstance(user_prior, SharedCorrelation):
            raise OptionError(f'The prior for {name} must be an LKJ, such as "LKJ(2)", not {user_prior!r}.')
        prior = LKJ(len(names), LKJ_ETA if user_prior is None else user_prior.eta)
        resolved = context.priors.record_prior(name, ResolvedPrior(prior, from_user=user_prior is not None))
        assert isinstance(resolved.prior, LKJ)
        cholesky = param(CHOLESKY_PREFIX + name, LKJCholesky(len(names), resolved.prior.eta))
        correlations = cholesky @ cholesky.T
        for (i, first), (j, second) in itertools.combinations(enumerate(names), 2):
            derived(f"cor({first},{second}|{factor})", correlations[j, i])
        return cholesky

    def declare_latent_parameters(self, design: GroupDesign, nodes: Nodes, context: TermContext) -> Nodes:
        """Declare one matrix (group, effect) if the effects are correlated, and otherwise one vector for each."""
        factor, names = self.factor_name, self._list_effect_names(design, context)
        is_reserved = factor in context.reserved_names or factor in context.priors.recorded
        dims = {f"{factor}_level" if is_reserved else factor: design.groups.levels}
        sds = [nodes[f"sd({name}|{factor})"] for name in names]
        nu = nodes.get("nu")
        if "cholesky" in nodes:
            name, cholesky = f"{'+'.join(names)}|{factor}", stack(sds)[:, None] * nodes["cholesky"]
            prior = (
                MultivariateNormal(0, cholesky=cholesky)
                if nu is None
                else MultivariateStudentT(nu, 0, cholesky=cholesky)
            )
            effects = {name: param(name, prior, dims=dims | {f"{name} effect": names})}
        else:
            effects = {
                f"{name}|{factor}": param(
                    f"{name}|{factor}", Normal(0, sd) if nu is None else StudentT(nu, 0, sd), dims=dims
                )
                for name, sd in zip(names, sds, strict=True)
            }
        context.roles.update(dict.fromkeys(effects, Role.GROUP_EFFECT))
        return effects

    def extend_parameters(self, design: GroupDesign, nodes: Nodes, parameters: dict[str, Parameter]) -> Nodes:
        extended = dict(nodes)
        for name, effects in nodes.items():
            if new_group_count := len(design.keys) - len(effects):
                new_name = f"{name} in new groups"
                new_effects = variable(new_name, (new_group_count, *effects.shape[1:]))
                labels = tuple(map(repr, design.keys[len(effects) :]))
                parameters[new_name] = Parameter(new_name, new_effects, parameters[name].prior, labels)
                extended[name] = concatenate([effects, new_effects])
        return extended

    def select_effects(self, design: GroupDesign, effects: Node) -> Node:
        """Return each row's element of `effects`, whose first axis is the group."""
        return effects[design.groups.codes]

    def evaluate_rows(self, design: GroupDesign, nodes: Nodes) -> list[Node]:
        columns = design.slopes.include_intercept()
        row_effects = [self.select_effects(design, effects) for effects in nodes.values()]
        if row_effects[0].ndim == 2:
            return [reduce_sum(as_node(columns) * row_effects[0], 1)]
        return [
            effects if np.all(column == 1) else as_node(column) * effects
            for column, effects in zip(columns.T, row_effects, strict=True)
        ]

    def get_random_effects(
        self, design: GroupDesign, nodes: Nodes, parameters: Mapping[str, Parameter]
    ) -> Sequence[RandomEffect]:
        columns = design.slopes.include_intercept() if design.slopes.names else np.ones(1)
        return [
            RandomEffect.from_prior(self.factor_name, block, parameters[name].prior)
            for name, block in zip(nodes, np.split(columns, len(nodes), axis=-1), strict=True)
        ]

    def _list_effect_names(self, design: GroupDesign, context: TermContext) -> tuple[str, ...]:
        names = (INTERCEPT, *design.slopes.names) if self.syntax.has_intercept else design.slopes.names
        return tuple(map(context.format_name, names))

    def _compute_typical_sds(self, design: GroupDesign, context: TermContext) -> list[list[float]]:
        """Return, for each effect, the mean of its sd's default prior, and the sampler's origin for that sd.

        The origin is the sd between groups that would change the linear predictor by about one unit. The mean
        is larger for a skewed column or a steep slope. The intercepts lie at 0 on every slope's column. If that is
        far from the data and correlated slopes can cancel them, they vary by that much more.
        """
        columns, weights = design.slopes.values, context.weights
        if not columns.size:
            return [[float(context.scale.unit)] * 2]
        means = np.average(columns, 0, weights) * (self.syntax.has_intercept and self.syntax.is_correlated)
        sds = np.sqrt(np.average((columns - means) ** 2, 0, weights))
        sds = np.where(sds > 1e-13 * np.abs(means), sds, np.where(means == 0, 1, np.abs(means)))
        all_false = np.zeros(len(sds), dtype=bool)
        scales = ColumnScales(all_false, means, sds, sds, all_false, np.eye(len(sds)))
        predictor = replace(context.scale, group_codes=design.groups.codes)
        sizes = np.stack([context.effect_size_rule(design.slopes, scales, predictor, weights)[1:], 1 / sds])
        if self.syntax.has_intercept:
            sizes = np.column_stack([np.sqrt(1 + np.sum((means * sizes) ** 2, axis=1)), sizes])
        return [pair.tolist() for pair in context.scale.unit * sizes.T]
