"""Population terms of ordinal models: category-specific effects `cs(x)`, and the predictor of `disc`."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from bayesvet.distributions import Constant, Normal
from bayesvet.errors import FormulaError, OptionError
from bayesvet.formula.coefficients import Coefficients, Standardisation
from bayesvet.formula.column_scales import compute_column_scales
from bayesvet.formula.constraints import LinearConstraint
from bayesvet.formula.design import DesignMatrix
from bayesvet.formula.effect_sizes import PredictorScale
from bayesvet.formula.limits import MAX_DESIGN_COLUMNS, check_limit
from bayesvet.formula.parsing.algebra import Expander, Product, format_product
from bayesvet.formula.parsing.syntax import Call
from bayesvet.formula.priors import ResolvedPrior
from bayesvet.formula.shrinkage_priors import ShrinkagePrior
from bayesvet.formula.terms.base import Nodes, Term, TermContext
from bayesvet.formula.terms.cutpoints import resolve_cutpoint_priors, select_cutpoints, standardise_cutpoints
from bayesvet.formula.terms.population import PRIOR_WIDTH, PopulationTerm, note_redundant_columns
from bayesvet.graph.node import Node, as_node
from bayesvet.models.roles import Role
from bayesvet.models.statements import param


def _resolve_slope_prior(keys: Sequence[str], size: float, context: TermContext) -> ResolvedPrior:
    default = partial(Normal, 0, PRIOR_WIDTH * context.scale.unit * size)
    names = tuple(map(context.format_name, (*keys, "coefficients")))
    if isinstance(prior := context.priors.find_current_prior(*names), Constant | ShrinkagePrior):
        raise OptionError(
            f"The prior of {names[0]!r} is {type(prior).__name__}, but a formula with cs(), or for disc, needs a "
            "separate distribution for each coefficient. For a known coefficient, use offset()."
        )
    return context.priors.resolve_prior(names, default, from_data=True)


def _declare_coefficients(
    resolved: dict[str, ResolvedPrior],
    standardisation: Standardisation,
    constraints: Sequence[LinearConstraint],
    context: TermContext,
) -> Node:
    priors, is_centred = zip(
        *((entry.prior, not entry.from_user) for entry in resolved.values()), strict=True
    )
    context.roles[name := f"{context.scale.prefix}coefficients"] = Role.COEFFICIENTS
    return param(
        name, Coefficients(priors, np.array(is_centred), standardisation, constraints), names=tuple(resolved)
    )


@dataclass(frozen=True)
class CategorySpecificTerm(PopulationTerm):
    """The population term, where the columns of `specific_products` have a coefficient b_k for each threshold.

    Threshold k is then its cutpoint less x b_k. The vector holds the cutpoints, the common slopes, and the b_k of
    each column, so that constraints can keep the thresholds of a cumulative model in order in every fitted row.
    """

    specific_products: tuple[Product, ...]

    @classmethod
    def from_call(cls, call: Call) -> Self:
        if len(call.arguments) == 1 and not call.keywords:
            syntax = Expander((), ()).expand_predictor(call.arguments[0])
            if syntax.products and syntax.has_intercept and not syntax.groups:
                return cls(syntax.products, True, syntax.products)
        raise FormulaError(f"cs() takes population terms, as in cs(x) or cs(x + g), not {call.source!r}.")

    def _mark_specific_columns(self, design: DesignMatrix) -> np.ndarray:
        specific = set(map(frozenset, self.specific_products))
        return np.array([frozenset(product) in specific for product in design.products], dtype=bool)

    def _index_slopes(self, design: DesignMatrix, threshold_count: int) -> list[tuple[int, int]]:
        """Return the column and the threshold of each slope. A common slope has the threshold -1."""
        is_specific = self._mark_specific_columns(design)
        common = [(column, -1) for column in np.flatnonzero(~is_specific).tolist()]
        return common + list(itertools.product(np.flatnonzero(is_specific).tolist(), range(threshold_count)))

    def name_slopes(self, design: DesignMatrix, labels: Sequence[str]) -> list[tuple[str, Product]]:
        """Return the name and the product of each slope, for thresholds with these `labels`."""
        return [
            (design.names[column] + (f"[{labels[k]}]" if k >= 0 else ""), design.products[column])
            for column, k in self._index_slopes(design, len(labels))
        ]

    def declare_parameters(self, design: DesignMatrix, context: TermContext) -> Nodes:
        scale, is_specific = context.scale, self._mark_specific_columns(design)
        if scale.thresholds is None or not self.has_intercept:
            raise FormulaError(
                "cs() belongs in the main formula of the ordinal, sequential or adjacent_category family, "
                "which must keep its intercept."
            )
        labels, cutpoint_count = scale.thresholds.labels, len(scale.cutpoint_names)
        slopes = self._index_slopes(design, len(labels))
        check_limit(
            len(slopes), MAX_DESIGN_COLUMNS, "category-specific coefficients", "Put fewer terms in cs()."
        )
        note_redundant_columns(design, scales := compute_column_scales(design, context.weights), context)
        sizes = context.effect_size_rule(design, scales, scale, context.weights)
        remark = "with the predictors at their means"
        cutpoint_priors = resolve_cutpoint_priors(context, PRIOR_WIDTH * scale.unit * sizes[0], remark)
        resolved = dict(zip(scale.cutpoint_names, cutpoint_priors, strict=True))
        for (column, k), (name, product) in zip(slopes, self.name_slopes(design, labels), strict=True):
            keys = [name, design.names[column], format_product(product)]
            keys += [f"cs({keys[-1]})"] if k >= 0 else []
            resolved[context.format_name(name)] = _resolve_slope_prior(keys, sizes[1 + column], context)

        columns, thresholds = np.array(slopes).T
        column_means = np.array(
            context.priors.predictor_means.setdefault("coefficients", tuple(scales.mean.tolist()))
        )
        applies = (thresholds[:, None] < 0) | (thresholds[:, None] == np.arange(cutpoint_count) % len(labels))
        means = np.zeros((len(resolved),) * 2)
        means[cutpoint_count:, :cutpoint_count] = column_means[columns, None] * applies
        centres, steps = standardise_cutpoints(scale)
        standardisation = Standardisation(
            -1.0 * (np.arange(len(resolved)) < cutpoint_count),
            means,
            np.pad(centres, (0, len(slopes))),
            np.concatenate([steps, scale.unit / (scales.sd[columns] * np.sqrt(len(resolved)))]),
            cutpoint_count,
            scale.thresholds.run_length,
        )
        constraints = _prevent_crossing(design.values[:, is_specific], len(resolved), scale)
        vector = _declare_coefficients(resolved, standardisation, constraints, context)
        first_specific = cutpoint_count + int(np.sum(~is_specific))
        return {
            "coefficients": vector,
            "cutpoints": select_cutpoints(vector, scale),
            "common": vector[cutpoint_count:first_specific],
            "specific": vector[first_specific:].reshape(-1, len(labels)),
        }

    def evaluate_rows(self, design: DesignMatrix, nodes: Nodes) -> list[Node]:
        is_common = ~self._mark_specific_columns(design)
        return [as_node(design.values[:, is_common]) @ nodes["common"]] if is_common.any() else []

    def modify_arguments(self, arguments: Nodes, design: DesignMatrix, nodes: Nodes) -> Nodes:
        effects = as_node(design.values[:, self._mark_specific_columns(design)]) @ nodes["specific"]
        return {**arguments, "cutpoints": nodes["cutpoints"], "specific_effects": effects}


def _prevent_crossing(columns: np.ndarray, size: int, scale: PredictorScale) -> list[LinearConstraint]:
    """Return the constraints that each row's thresholds increase. `columns` have the last of `size` coefficients."""
    assert scale.thresholds is not None
    length, codes, constraints = scale.thresholds.run_length, scale.thresholds.group_codes, []
    first_slopes = size - length * np.arange(columns.shape[1], 0, -1)
    for code in np.unique(codes):
        x = np.unique(columns[codes == code], axis=0)
        for k in range(1, length):
            rows, direction, index = np.zeros((len(x), size)), np.zeros(size), code * length + k
            rows[:, [index - 1, index]] = -1, 1
            rows[:, first_slopes + k - 1], rows[:, first_slopes + k] = x, -x
            direction[index : (code + 1) * length] = 1
            bounds = np.zeros(len(x)), np.full(len(x), np.inf)
            standard_error = scale.unit / np.sqrt(np.sum(codes == code))
            constraints.append(LinearConstraint.create(rows, *bounds, direction, standard_error))
    return constraints


def _merge_specific_terms(terms: Sequence[Term]) -> tuple[Term, ...]:
    """Return `terms` with every `cs()` merged into the first, the population term. `x + cs(x)` is `cs(x)`."""
    population, *others = terms
    specific = [p for term in others if isinstance(term, CategorySpecificTerm) for p in term.products]
    if not specific:
        return tuple(terms)
    assert isinstance(population, PopulationTerm)
    distinct: dict[frozenset[object], Product] = {}
    for product in (*population.products, *specific):
        distinct.setdefault(frozenset(product), product)
    products = tuple(sorted(distinct.values(), key=len))
    merged = CategorySpecificTerm(products, population.has_intercept, tuple(specific))
    return merged, *(term for term in others if not isinstance(term, CategorySpecificTerm))


@dataclass(frozen=True)
class RelativeTerm(PopulationTerm):
    """The population term of a parameter whose level is not identified: contrasts and slopes, with no intercept.

    It is 0 at the reference levels, with each other column at the value in its fitted range that is nearest to 0.
    """

    def declare_parameters(self, design: DesignMatrix, context: TermContext) -> Nodes:
        if not design.names:
            return {}
        note_redundant_columns(design, scales := compute_column_scales(design, context.weights), context)
        sizes = context.effect_size_rule(design, scales, context.scale, context.weights)
        resolved = {
            context.format_name(name): _resolve_slope_prior((name, format_product(product)), size, context)
            for name, product, size in zip(design.names, design.products, sizes[1:], strict=True)
        }
        zeros, steps = np.zeros(len(resolved)), context.scale.unit / (scales.sd * np.sqrt(len(resolved)))
        return {
            "coefficients": _declare_coefficients(
                resolved, Standardisation(zeros, zeros, zeros, steps), (), context
            ),
            "origin": as_node(np.clip(0, design.values.min(axis=0), design.values.max(axis=0))),
        }

    def evaluate_rows(self, design: DesignMatrix, nodes: Nodes) -> list[Node]:
        return [(design.values - nodes["origin"]) @ nodes["coefficients"]] if nodes else []


def adapt_population_terms(
    predictors: Mapping[str, Sequence[Term]], relative_names: Collection[str]
) -> dict[str, tuple[Term, ...]]:
    """Return `predictors` with each `cs()` in its population term, and no intercept in those of `relative_names`."""
    adapted = {}
    for key, (population, *others) in predictors.items():
        if key in relative_names and type(population) is PopulationTerm:
            population = RelativeTerm(
                population.products, has_intercept=True
            )  # That selects treatment contrasts.
        adapted[key] = _merge_specific_terms([population, *others])
    return adapted
