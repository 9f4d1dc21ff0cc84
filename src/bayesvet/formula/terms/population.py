"""The population-level (fixed) effects of a linear predictor: its intercept or cutpoints, and its slopes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np

from bayesvet.distributions import Normal
from bayesvet.errors import FormulaError, OptionError
from bayesvet.formula.coefficients import Coefficients, Standardisation
from bayesvet.formula.column_scales import ColumnScales, compute_column_scales
from bayesvet.formula.constraints import LinearConstraint
from bayesvet.formula.design import INTERCEPT, DesignMatrix, build_design_matrix
from bayesvet.formula.effect_sizes import PredictorScale
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.parsing.algebra import Product, find_factors_without_margin, format_product
from bayesvet.formula.parsing.syntax import Expression
from bayesvet.formula.prior_text import format_prior
from bayesvet.formula.shifted_coefficients import ShiftedCoefficients
from bayesvet.formula.terms.base import Nodes, Term, TermContext
from bayesvet.formula.terms.cutpoints import resolve_cutpoint_priors, select_cutpoints, standardise_cutpoints
from bayesvet.formula.terms.shrinkage import declare_shrunk_slopes, find_shrinkage_prior
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.structure import concatenate
from bayesvet.models.roles import Role
from bayesvet.models.statements import derived, param
from bayesvet.tables.levels import listing

PRIOR_WIDTH = 2.5  # The sd of a coefficient's default prior, in multiples of its effect size.


@dataclass(frozen=True)
class PopulationTerm(Term[DesignMatrix]):
    """All population-level coefficients, which form one vector so that their columns can be centred together."""

    products: tuple[Product, ...]
    has_intercept: bool

    def get_variables(self) -> Sequence[Expression]:
        return [factor for product in self.products for factor in product]

    def find_full_rank_factors(self) -> set[Expression]:
        return find_factors_without_margin(self.products, self.has_intercept)

    def build_design(self, evaluator: Evaluator, fitted: DesignMatrix | None) -> DesignMatrix:
        return build_design_matrix(self.products, self.has_intercept, evaluator)

    def declare_parameters(self, design: DesignMatrix, context: TermContext) -> Nodes:
        cutpoint_names = context.scale.cutpoint_names
        if cutpoint_names and not self.has_intercept:
            raise FormulaError("An ordinal model has cutpoints in place of an intercept. Remove the 0 or -1.")
        intercept_names = cutpoint_names or ((context.format_name(INTERCEPT),) if self.has_intercept else ())
        names = (*intercept_names, *map(context.format_name, design.names))
        keys = _list_prior_keys(names, design, context)
        constants = [None if key == ("cutpoints",) else context.priors.find_constant(*key) for key in keys]
        if all(value is None for value in constants):
            vector = self._declare_vector(names, design, context)
        else:
            vector = self._declare_with_constants(names, np.array(constants, dtype=float), design, context)
        if cutpoint_names:
            return {"coefficients": vector, "cutpoints": select_cutpoints(vector, context.scale)}
        return {"coefficients": vector} if names else {}

    def _declare_with_constants(
        self, names: tuple[str, ...], constants: np.ndarray, design: DesignMatrix, context: TermContext
    ) -> Node:
        """Return all coefficients. Those whose `constants` are not NaN are fixed, and so act as an offset."""
        is_free, intercept_count = np.isnan(constants), len(names) - len(design.names)
        for name, value in compress(zip(names, constants, strict=True), ~is_free):
            derived(name, value)
        fixed = np.nan_to_num(constants)
        offset = design.values @ fixed[intercept_count:] + fixed[:intercept_count].sum()
        context = replace(context, scale=context.scale.subtract_offset(offset, context.weights))
        free = self._declare_vector(
            tuple(compress(names, is_free)), _select_columns(design, is_free), context
        )
        return _interleave(is_free, free, as_node(fixed[~is_free]))

    def _declare_vector(self, names: tuple[str, ...], design: DesignMatrix, context: TermContext) -> Node:
        prior, is_shrunk = find_shrinkage_prior(_list_prior_keys(names, design, context), context)
        if prior is None:
            return self._declare_independent(names, design, context)
        if is_shrunk[: len(names) - len(design.names)].any():
            raise OptionError(
                f"{format_prior(prior)} is for slopes, not for {names[0]!r}. Give it to `coefficients`."
            )
        others = _select_columns(design, ~is_shrunk)
        has_intercept = (
            others.has_intercept or compute_column_scales(others, context.weights).is_indicator.any()
        )
        columns = _select_columns(design, is_shrunk).values
        slopes, offset = declare_shrunk_slopes(
            prior, [*compress(names, is_shrunk)], columns, bool(has_intercept), context
        )
        context = replace(context, scale=replace(context.scale, bounds=None))  # Those depend on all slopes.
        vector = self._declare_independent(tuple(compress(names, ~is_shrunk)), others, context, offset)
        return _interleave(is_shrunk, slopes, vector)

    def _declare_independent(
        self, names: tuple[str, ...], design: DesignMatrix, context: TermContext, offset: Node | None = None
    ) -> Node:
        """Declare the coefficients with priors of their own. The others add `offset` at their columns' means."""
        if not names:
            return as_node(np.empty(0))
        scales = compute_column_scales(design, context.weights)
        note_redundant_columns(design, scales, context)
        vector_name = f"{context.scale.prefix}coefficients"
        # Changing a shrinkage prior changes the columns of the vector, so their means are kept by their names.
        means_key = vector_name if offset is None else " ".join(names)
        prior = _build_prior(means_key, names, design, scales, context)
        vector = param(
            vector_name, prior if offset is None else ShiftedCoefficients(prior, offset), names=names
        )
        context.roles[vector_name] = Role.COEFFICIENTS
        return vector

    def evaluate_rows(self, design: DesignMatrix, nodes: Nodes) -> list[Node]:
        if "cutpoints" in nodes:
            slopes = slice(nodes["cutpoints"].size, None)
            return [as_node(design.values) @ nodes["coefficients"][slopes]] if design.names else []
        if design.names:
            return [as_node(design.include_intercept()) @ nodes["coefficients"]]
        return [nodes["coefficients"][0]] if nodes else []

    def modify_arguments(self, arguments: Nodes, design: DesignMatrix, nodes: Nodes) -> Nodes:
        return {**arguments, "cutpoints": nodes["cutpoints"]} if "cutpoints" in nodes else arguments


def note_redundant_columns(design: DesignMatrix, scales: ColumnScales, context: TermContext) -> None:
    """Add a note on the columns whose coefficients the likelihood does not identify."""
    if scales.is_redundant.any():
        context.notes.append(
            "The design matrix is rank deficient: the data cannot tell "
            f"{listing(np.array(design.names)[scales.is_redundant], most=6)} from a constant or a combination "
            "of earlier columns. Only the priors identify those coefficients; consider removing the terms."
        )
    if (thresholds := context.scale.thresholds) and thresholds.group_codes.any():
        _, first_rows = np.unique(thresholds.group_codes, return_index=True)
        is_absorbed = (design.values == design.values[first_rows[thresholds.group_codes]]).all(axis=0)
        if is_absorbed.any():
            context.notes.append(
                f"The cutpoints of thres() absorb {listing(np.array(design.names)[is_absorbed], most=6)}, constant "
                "within each of its groups. Only the priors identify those coefficients; consider removing the terms."
            )


def _select_columns(design: DesignMatrix, is_selected: np.ndarray) -> DesignMatrix:
    """`is_selected` has an element for each intercept or cutpoint, then for each column of `design`."""
    is_intercept, is_slope = np.split(is_selected, [len(is_selected) - len(design.names)])
    return DesignMatrix(
        design.values[:, is_slope],
        tuple(compress(design.names, is_slope)),
        tuple(compress(design.products, is_slope)),
        has_intercept=bool(is_intercept.any()),
    )


def _interleave(is_first: np.ndarray, first: Node, second: Node) -> Node:
    """Return the vector that has the elements of `first` where `is_first`, and those of `second` elsewhere."""
    return concatenate([first, second])[np.argsort(np.argsort(~is_first, kind="stable"))]


def _list_prior_keys(
    names: tuple[str, ...], design: DesignMatrix, context: TermContext
) -> list[tuple[str, ...]]:
    """Return, for each of `names`, the keys of `priors=` that cover it, from most to least specific."""
    intercept_count = len(names) - len(design.names)
    keys: list[tuple[str, ...]] = [
        ("cutpoints" if context.scale.cutpoint_names else name,) for name in names[:intercept_count]
    ]
    for name, product in zip(names[intercept_count:], design.products, strict=True):
        keys.append((name, context.format_name(format_product(product)), *context.list_coefficient_keys()))
    return keys


def _build_prior(
    means_key: str, names: tuple[str, ...], design: DesignMatrix, scales: ColumnScales, context: TermContext
) -> Coefficients:
    """Resolve the priors of `names`: the intercept or the cutpoints, then a slope for each column of `design`."""
    scale, priors = context.scale, context.priors
    cutpoint_count, intercept_count = len(scale.cutpoint_names), len(names) - len(design.names)
    ones = np.ones(intercept_count)
    intercept_signs = np.concatenate([-ones if cutpoint_count else ones, scales.is_indicator])
    if not intercept_signs.any():  # The slopes must then account for the mean of the response as well.
        scale = replace(scale, centre=0.0, unit=float(np.hypot(scale.unit, scale.centre)))
    centres = intercept_signs * context.scale.centre
    steps = scale.unit / np.where(intercept_signs, 1, np.concatenate([ones, scales.sd]) * np.sqrt(len(names)))

    keys = _list_prior_keys(names, design, context)
    sizes = np.ones(1 + len(design.names))
    if any(priors.needs_default(*pair) for pair in zip(names, keys, strict=True)):
        sizes = context.effect_size_rule(design, scales, scale, context.weights)
    sds = PRIOR_WIDTH * scale.unit * np.concatenate([sizes[0] * ones, sizes[1:]])

    remark = "with the predictors at their means" if scales.mean.any() else ""
    resolved = resolve_cutpoint_priors(context, sds[0], remark) if cutpoint_count else []
    for index in range(cutpoint_count, len(names)):
        default = partial(Normal, centres[index], sds[index])
        resolved.append(
            priors.resolve_prior(
                keys[index], default, from_data=True, remark=remark if intercept_signs[index] else ""
            )
        )
    if cutpoint_count:
        centres[:cutpoint_count], steps[:cutpoint_count] = standardise_cutpoints(scale)
    means = priors.predictor_means.setdefault(means_key, tuple(scales.mean.tolist()))
    if len(means) != len(design.names):
        raise FormulaError(
            f"The formula gives {len(design.names)} columns, but its priors are for {len(means)}."
        )
    return Coefficients(
        [entry.prior for entry in resolved],
        np.array([not entry.from_user for entry in resolved]),
        Standardisation(
            intercept_signs,
            np.concatenate([0 * ones, means]),
            centres,
            steps,
            cutpoint_count,
            scale.thresholds.run_length if scale.thresholds else 1,
        ),
        _constrain_mean(design, intercept_signs, scale),
    )


def _constrain_mean(
    design: DesignMatrix, intercept_signs: np.ndarray, scale: PredictorScale
) -> list[LinearConstraint]:
    """Return the constraint that keeps the mean of every row in its domain, if an intercept can enforce it."""
    if scale.bounds is None or not np.allclose((rows := design.include_intercept()) @ intercept_signs, 1):
        return []
    return [LinearConstraint.create(rows, *scale.bounds, intercept_signs, scale.unit / np.sqrt(len(rows)))]
