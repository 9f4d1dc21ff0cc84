"""The response surface of a regression: its terms, evaluated in any rows under any treatment of the groups."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd

from bayesvet.distributions import Distribution
from bayesvet.distributions.ordinal import OrdinalDistribution
from bayesvet.distributions.truncated import remove_censoring
from bayesvet.errors import DataError, FormulaError, OptionError
from bayesvet.formula.builder import RegressionBuilder
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.families.links import Link
from bayesvet.formula.functions import SYNONYMS
from bayesvet.formula.model_frame import Column, ModelFrame, build_prediction_frame
from bayesvet.formula.parsing.equations import MEAN
from bayesvet.formula.parsing.syntax import Call, Expression, Name, list_column_names
from bayesvet.formula.predictor import LinearPredictor
from bayesvet.formula.response.inverse import invert_response
from bayesvet.formula.slopes import Stencil, repeat_rows
from bayesvet.formula.terms.offset import OffsetTerm
from bayesvet.formula.unseen_groups import UnseenGroups
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.elementwise import broadcast
from bayesvet.graph.ops.structure import stack
from bayesvet.models.expectation import build_expected_value, build_median
from bayesvet.models.integration import Integral, build_integral
from bayesvet.models.metadata import get_response_kind
from bayesvet.models.surface import Columns, Estimand, ResponseSurface, RowGraph, Slope, validate_choice
from bayesvet.models.variables import Observed, Parameter
from bayesvet.results.remedy import Advice
from bayesvet.tables.columns import CategoricalColumn, find_column
from bayesvet.tables.read import read_table

_MEAN_PARAMETER = "mu"  # the inverse link of the main linear predictor


class RegressionSurface(ResponseSurface):
    def __init__(
        self,
        builder: RegressionBuilder,
        parameters: Mapping[str, Parameter],
        observed: Observed,
        labels: pd.Index,
        estimand: Estimand,
        has_replaced_values: bool,
    ) -> None:
        self._builder, self.parameters, self._observed = builder, parameters, observed
        self.estimand, self.labels, self.weights = estimand, labels, observed.weights
        self.columns, self.notes = builder.evaluator.rows.columns, []
        if estimand.parameter is not None:
            names = [_MEAN_PARAMETER] * builder.family.response_type.has_mean_link
            validate_choice(
                "parameter",
                estimand.parameter,
                names + [a.name for a in builder.family.auxiliaries if a.takes_formula],
            )
        self.response_name, self.inverse = builder.formula.response_name, as_node
        is_continuous = not observed.distribution.support.discrete
        if estimand.scale in ("response", "median") and is_continuous and not has_replaced_values:
            target, self.inverse = invert_response(builder.formula.response, builder.evaluator)
            self.response_name = target.source
        self._sds: dict[str, float] = {}
        self._describe_quantity()
        self._classify_columns()
        is_transformed = (
            self.response_name != builder.formula.response_name or builder.family.response_type.link_suffix
        )
        self.may_lack_posterior_mean = estimand.groups in ("marginal", "new") or bool(is_transformed)

    def _describe_quantity(self) -> None:
        """Set what the value is. A binomial response is taken per trial, and its rows weighted by their trials."""
        builder, estimand, name = self._builder, self.estimand, f"`{self.response_name}`"
        distribution = remove_censoring(self._observed.distribution)
        kind, support = get_response_kind(distribution), distribution.support
        if self.response_name != builder.formula.response_name:
            name += f" (modelled as `{builder.formula.response_name}`)"
        if distribution is not self._observed.distribution:
            name += " without censoring"
        if self._observed.survey_weights is not None:
            self.weight_description = "survey weights"
        modifier_names = [
            key for key, value in builder.formula.modifiers.items() if value.applies_to_new_rows
        ]
        self.is_per_trial = is_per_trial = (
            modifier_names == ["trials"] and estimand.scale is not None and not estimand.is_simulated
        )
        if is_per_trial:
            others = {key: value for key, value in builder.formula.modifiers.items() if key != "trials"}
            self._builder = replace(builder, formula=replace(builder.formula, modifiers=others))
            if np.ptp(trials := builder.response.trial_counts):
                prefix = "" if self.weights is None else f"{self.weight_description} times "
                self.weight_description = f"{prefix}numbers of trials"
                self.weights = trials if self.weights is None else trials * self.weights
        if estimand.parameter is not None:
            self.response_name = estimand.parameter
            noun = "linear predictor of" if estimand.scale == "link" else "parameter"
            self.quantity = f"{noun} `{estimand.parameter}`"
        elif estimand.scale == "link":
            if isinstance(distribution, OrdinalDistribution) and distribution.cutpoints.ndim > 1:
                raise OptionError(
                    f'The thresholds of {name} vary by row, so it has no single linear predictor for scale="link". '
                    'Use scale="response", which gives the probability of each level.'
                )
            link = builder.family.describe_link(builder.link_name)
            self.quantity = f"linear predictor of {name} (link: {link})"
            self.levels = self._observed.levels[1:] if kind == "categorical" else ()
        elif estimand.scale == "median":
            self.quantity = f"median of {name}"
        elif kind in ("ordinal", "categorical"):
            self.quantity, self.levels = f"probability of each level of {name}", self._observed.levels
        elif is_per_trial:
            self.quantity = f"probability per trial of {name}"
        elif kind == "binary":
            self.quantity = f"probability that {name} is {(self._observed.levels or ('0', '1'))[-1]}"
        else:
            self.quantity = f"{distribution.describe_mean() or 'expected value'} of {name}"
        is_bounded = is_per_trial or (support.low is not None and support.high is not None)
        if estimand.parameter is not None:
            is_bounded = self._find_link(estimand.parameter).domain.high is not None
        self.is_bounded = is_bounded and estimand.scale != "link"

    def _classify_columns(self) -> None:
        builder, estimand = self._builder, self.estimand
        keys = list(builder.predictors)
        if estimand.scale == "link" or estimand.parameter is not None:
            keys = [MEAN if estimand.parameter in (None, _MEAN_PARAMETER) else str(estimand.parameter)]
        self.predictor_names, self.factor_names, self.recorded_names, self.group_names = [], [], [], []
        inputs = [variable for modifier in builder.new_row_modifiers for variable in modifier.get_variables()]
        # A factor in a modifier selects parameters, such as thresholds. A number there is an exposure or a bound.
        modifier_factors = [
            n for n in list_column_names(inputs) if not isinstance(self.columns[n], np.ndarray)
        ]
        used: list[Expression] = []  # the inputs of the predictors `keys`
        offsets: list[Expression] = []
        for key, (predictor, *_) in builder.predictors.items():
            for term, design, nodes in predictor:
                variables, factors = list(term.get_variables()), list(term.get_grouping_factors())
                factor_names = list(term.get_groupings(design))
                if (
                    term.is_noise_process
                ):  # Correlated errors, unlike a latent process, leave the mean as it is.
                    factor_names = [
                        e.factor_name for e in term.get_random_effects(design, nodes, self.parameters)
                    ]
                    variables, factors = [], variables + factors if factor_names else []
                # Which of its optional groups a row has affects the variance of their sum.
                factors = factors if estimand.groups == "fitted" or term.get_optional_factors() else []
                inputs += variables + factors
                self.recorded_names += list_column_names(factors) if term.is_noise_process else []
                if key in keys:
                    used += variables + factors
                    self.group_names += [] if term.is_noise_process else list_column_names(factors)
                    if isinstance(term, OffsetTerm):
                        offsets += variables
                    else:
                        self.predictor_names += list_column_names(variables)
                    self.factor_names += factor_names
        self.input_names = list_column_names(inputs)
        self.predictor_names = list(dict.fromkeys(self.predictor_names + modifier_factors))
        self.factor_names = list(dict.fromkeys(self.factor_names))
        self.exposure_names = [n for n in list_column_names(offsets) if n not in self.predictor_names]
        if estimand.parameter is not None:
            required = {*list_column_names(used), *self.recorded_names}
            self.optional_names = [name for name in self.input_names if name not in required]

    def list_values(self, name: str) -> np.ndarray | None:
        """A column inside `C()` is discrete, and has the order of its fitted levels there."""
        column, states = self.columns[name], self._builder.evaluator.node_states
        for node, state in states.items():
            if "levels" in state and _is_factor_of(node, name):
                if isinstance(column, np.ndarray):
                    return np.array(state["levels"], dtype=float)
                if set(state["levels"]) <= set(column.levels):
                    return np.array([column.levels.index(level) for level in state["levels"]])
        return super().list_values(name)

    def read_rows(self, source: object) -> tuple[Columns, pd.Index]:
        table = read_table(source)
        names = [name for name in self.input_names if name not in self.optional_names]
        return self.read_columns(table, names), table.index

    def read_columns(self, table: pd.DataFrame, names: Sequence[str]) -> Columns:
        fitted = self._builder.evaluator.rows.columns
        factors = list_column_names(self._builder.formula.get_grouping_factors())
        for name in set(names).intersection(factors).difference(self.predictor_names):
            try:
                find_column(table, name)
            except FormulaError as error:
                advice = 'For rows without a group, use groups="marginal", "zero" or "new".'
                raise DataError(
                    error.message, *[Advice(advice)] * (self.estimand.groups == "fitted")
                ) from None
        columns = build_prediction_frame(
            table, names, fitted, self._builder.formula.find_optional_columns()
        ).columns
        for name, column in columns.items():
            if isinstance(column, CategoricalColumn) and isinstance(old := fitted[name], CategoricalColumn):
                columns[name] = column.recode(
                    list(dict.fromkeys(old.levels + column.levels)), ordered=old.ordered
                )
        return columns

    def build_rows(
        self,
        columns: Columns,
        labels: pd.Index,
        recorded: Columns | None = None,
        slope: Slope | None = None,
    ) -> RowGraph:
        fitted = self._builder.evaluator
        # In the columns that do not matter, every row takes the value of the first fitted row.
        filler = {name: _repeat_first(column, len(labels)) for name, column in fitted.rows.columns.items()}
        located = {name: (recorded or columns)[name] for name in self.recorded_names}
        rows, recorded_rows = (
            ModelFrame(filler | cast("dict[str, Column]", dict(given)), labels)
            for given in (columns, located)
        )
        if slope is None:
            return self._build_graph(fitted.with_rows(rows), fitted.with_rows(recorded_rows), None)
        stencil = Stencil(fitted.with_rows(rows), slope, self._compute_sd(slope.name))
        repeated = fitted.with_rows(repeat_rows(recorded_rows, len(stencil.offsets)))
        graph = self._build_graph(stencil.evaluator, repeated, stencil)
        limits = tuple(stencil.restore_constants(graph.value.limits))
        value = replace(graph.value, integrand=stencil.differentiate(graph.value.integrand), limits=limits)
        return replace(graph, value=value, is_deferred=stencil.find_deferred_rows())

    def _compute_sd(self, name: str) -> float:
        if name not in self._sds:
            self._sds[name] = float(np.std(np.asarray(self.columns[name]))) or 1.0
        return self._sds[name]

    def _build_graph(self, evaluator: Evaluator, recorded: Evaluator, stencil: Stencil | None) -> RowGraph:
        builder, estimand = self._builder, self.estimand
        groups, predictors = UnseenGroups(estimand, dict(self.parameters)), {}
        for key, fitted_predictors in builder.predictors.items():
            first = fitted_predictors[0]
            designs = [
                term.build_design(recorded if term.is_noise_process else evaluator, design)
                for term, design, _ in first
            ]
            predictors[key] = [
                groups.extend_predictor(key, index, fitted, designs, len(evaluator.rows))
                for index, fitted in enumerate(fitted_predictors)
            ]
        distribution = builder.observe_new_rows(predictors, evaluator).distribution
        row_count = len(evaluator.rows if stencil is None else stencil.labels)
        if estimand.is_simulated:
            value = Integral(broadcast(np.nan, (row_count,)))
        elif estimand.scale == "link" or estimand.parameter is not None:
            node = self._evaluate_parameter(predictors, len(evaluator.rows))
            value = build_integral(node if stencil is None else stencil.select_centre(node), groups.latents)
        else:
            distribution = (
                distribution if stencil is None else distribution.map_arguments(stencil.select_centre)
            )
            value = self._build_response(distribution, row_count, groups)
        return RowGraph(value, groups.parameters, distribution, groups.random_effects, groups.latents)

    def _build_response(self, distribution: Distribution, row_count: int, groups: UnseenGroups) -> Integral:
        response_type = self._builder.family.response_type
        if self.estimand.scale == "median":
            return build_integral(
                broadcast(build_median(distribution, self.inverse), (row_count,)), groups.latents
            )
        if self.estimand.scale is None:
            mean = response_type.get_level_mean(distribution, self._observed.level_values)
            if mean is not None:
                return build_integral(mean, groups.latents)
        return build_expected_value(distribution, row_count, self.inverse, groups.latents)

    def _evaluate_parameter(self, predictors: Mapping[str, list[LinearPredictor]], row_count: int) -> Node:
        """Return the distributional parameter of the estimand, or its linear predictor."""
        name, is_linear = self.estimand.parameter or _MEAN_PARAMETER, self.estimand.scale == "link"
        link, key = self._find_link(name), MEAN if name == _MEAN_PARAMETER else name
        if key not in predictors:
            value = self._builder.auxiliary_nodes[name]
            return broadcast(link.forward(value) if is_linear else value, (row_count,))
        nodes = [predictor.evaluate_rows() for predictor in predictors[key]]
        linear = stack(nodes, -1) if self.levels else nodes[0]
        return linear if is_linear else link.inverse(linear)

    def _find_link(self, parameter: str) -> Link:
        family = self._builder.family
        links = (auxiliary.link for auxiliary in family.auxiliaries if auxiliary.name == parameter)
        return next(links, family.find_link(self._builder.link_name))


def _is_factor_of(node: Expression, name: str) -> bool:
    """Return whether `node` is the column `name` inside one or more calls of `C`."""
    if not (isinstance(node, Call) and SYNONYMS.get(node.function, node.function) == "C"):
        return False
    return node.arguments[0] == Name(name, name) or _is_factor_of(node.arguments[0], name)


def _repeat_first(column: Column, count: int) -> Column:
    if isinstance(column, np.ndarray):
        return np.broadcast_to(column[0], count)
    return replace(column, codes=np.broadcast_to(column.codes[0], count))
