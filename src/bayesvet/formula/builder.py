"""From a formula and its rows to the parameters and the likelihood of a model."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from bayesvet.distributions import Distribution
from bayesvet.errors import FormulaError
from bayesvet.formula.design import DesignMatrix
from bayesvet.formula.effect_sizes import EffectSizeRule, PredictorScale
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.families import FAMILIES, find_family
from bayesvet.formula.families.auxiliary import SIGMA, AuxiliaryParameter
from bayesvet.formula.families.base import Family
from bayesvet.formula.families.modification import modify_family
from bayesvet.formula.model_formula import Formula
from bayesvet.formula.model_frame import ModelFrame, build_prediction_frame
from bayesvet.formula.parsing.equations import MEAN
from bayesvet.formula.parsing.syntax import Name, list_column_names
from bayesvet.formula.predictor import LinearPredictor
from bayesvet.formula.predictor_scales import compute_moments, scale_auxiliary, scale_mean
from bayesvet.formula.priors import PriorResolver
from bayesvet.formula.response.base import Response, ResponseModifier
from bayesvet.formula.response.censoring import censor_likelihood
from bayesvet.formula.response.imputation import impute_censored_values
from bayesvet.formula.response.transformation import attach_jacobian
from bayesvet.formula.separation import check_separation
from bayesvet.formula.specification import RegressionSpec
from bayesvet.formula.terms.base import MeanContext, Nodes, TermContext
from bayesvet.formula.terms.ordinal import adapt_population_terms
from bayesvet.formula.terms.population import PopulationTerm
from bayesvet.formula.terms.serial.design import SerialDesign
from bayesvet.formula.terms.serial.terms import SerialTerm, bind_serial_terms
from bayesvet.graph.node import Node
from bayesvet.models.model import Model, Observed
from bayesvet.models.roles import Role
from bayesvet.models.statements import observe
from bayesvet.models.tracing import trace_model
from bayesvet.results.remedy import ChangeFamily
from bayesvet.tables.levels import listing


@dataclass
class RegressionBuilder:
    """Declares the model of one response, and states its likelihood again for new rows.

    `predictors` has a list for the mean and for each auxiliary parameter with a formula: one linear predictor or,
    once declared for a categorical response, one for each level but the first. `auxiliary_nodes` holds the
    auxiliary parameters without a formula.
    """

    formula: Formula
    family_name: str
    link_name: str | None
    evaluator: Evaluator
    response: Response
    predictors: dict[str, list[LinearPredictor]]
    auxiliary_nodes: dict[str, Node] = field(default_factory=dict)
    roles: dict[str, Role] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(
        cls, formula: Formula, spec: RegressionSpec, rows: ModelFrame, weights: np.ndarray | None
    ) -> Self:
        """Evaluate the response and the designs of `formula` in `rows`, which have the frequency `weights`."""
        family, evaluator = find_family(spec.family), Evaluator(rows, spec.functions)
        _validate_formula(formula, family := modify_family(family, formula.modifiers))
        relative_names = [auxiliary.name for auxiliary in family.auxiliaries if auxiliary.is_relative]
        bound = bind_serial_terms(formula.predictors, family.name, list(formula.modifiers))
        formula = replace(formula, predictors=adapt_population_terms(bound, relative_names))
        if rows.has_replaced_response and not isinstance(formula.response, Name):
            formula = replace(formula, response=Name(formula.response_name, formula.response_name))
        response = _read_response(formula, family, evaluator)
        builder = cls(formula, family.name, spec.link, evaluator, response, {})
        weights = builder.select_weights(response.weights if weights is None else weights)
        if weights is not None:
            builder.evaluator = evaluator = Evaluator(rows, spec.functions, weights)
            builder.response = _read_response(formula, family, evaluator)
        builder.predictors = {
            key: [LinearPredictor.build(terms, evaluator)] for key, terms in formula.predictors.items()
        }
        return builder

    @property
    def family(self) -> Family:
        return modify_family(FAMILIES[self.family_name], self.formula.modifiers)

    def select_weights(self, weights: np.ndarray | None) -> np.ndarray | None:
        """Return `weights`, or None if they leave no row, or no variation, to scale the default priors to."""
        if weights is None or not len(values := self.response.values[weights > 0]):
            return None
        return weights if self.family.response_type.support.discrete or np.ptp(values) > 0 else None

    def declare_model(self, model: Model, priors: PriorResolver, rule: EffectSizeRule) -> Self:
        """Declare the parameters and the response in the empty `model`. Return a copy that holds their nodes."""
        declared = replace(self, predictors=dict(self.predictors), auxiliary_nodes={}, roles={}, notes=[])
        trace_model(model, lambda: declared._declare_variables(priors, rule))
        name = self.formula.response_name
        observed = replace(model.observed[name], levels=self.response.levels)
        if not self.family.response_type.support.discrete:
            observed = attach_jacobian(observed, self.formula.response, self.evaluator)
        for modifier in _list_modifiers(self.formula, self.family):
            observed = modifier.modify_likelihood(observed, self.evaluator)
        model.observed[name] = censor_likelihood(observed, self.response)
        return declared

    def _declare_variables(self, priors: PriorResolver, rule: EffectSizeRule) -> None:
        name, response, contexts = self.formula.response_name, self.response, {}
        reserved_names = (name, "chain", "draw", "row")

        def declare_predictors(
            key: str, scales: list[PredictorScale], mean: MeanContext | None = None
        ) -> None:
            contexts[key] = [
                TermContext(
                    scale, priors, rule, response.weights, reserved_names, self.roles, self.notes, mean
                )
                for scale in scales
            ]
            self.predictors[key] = list(map(self.predictors[key][0].declare_parameters, contexts[key]))

        def declare_auxiliary(auxiliary: AuxiliaryParameter) -> Node:
            if auxiliary.name not in self.auxiliary_nodes:
                value = auxiliary.estimate_value(moments)
                self.auxiliary_nodes[auxiliary.name] = auxiliary.declare_parameter(value, priors)
            return self.auxiliary_nodes[auxiliary.name]

        def declare_residual_sd() -> Node | None:
            is_constant = SIGMA.name not in self.predictors and "se" not in self.formula.modifiers
            has_sd = SIGMA in self.family.auxiliaries and is_constant and link is self.family.default_link
            return declare_auxiliary(SIGMA) if has_sd else None

        completed = response  # The default priors follow the response as it would be without censoring.
        if self.family.response_type.needs_imputation:
            completed = impute_censored_values(response)
        mean_predictor, link = self.predictors[MEAN][0], self.family.find_link(self.link_name)
        mean_scales = scale_mean(self.family, link, completed, mean_predictor)
        moments = compute_moments(self.family, completed, mean_scales[0])
        declare_predictors(MEAN, mean_scales, MeanContext(len(self.predictors) > 1, declare_residual_sd))
        for auxiliary in self.family.auxiliaries:
            if auxiliary.name in self.predictors:
                predictor, value = self.predictors[auxiliary.name][0], auxiliary.estimate_value(moments)
                scale = scale_auxiliary(
                    auxiliary, value, completed, predictor, mean_predictor, mean_scales[0]
                )
                declare_predictors(auxiliary.name, [scale])
            else:
                declare_auxiliary(auxiliary)
        priors.check_all_matched()
        for key, key_contexts in contexts.items():  # Latent parameters are many, so they come last.
            pairs = zip(self.predictors[key], key_contexts, strict=True)
            self.predictors[key] = [
                predictor.declare_latent_parameters(context) for predictor, context in pairs
            ]
        self.predictors = {key: self.predictors[key] for key in contexts}
        if name in priors.recorded:
            raise FormulaError(
                f"The response and a parameter are both called {name!r}. Write I({name}) ~ ..."
            )
        if self.family.can_separate and isinstance(
            design := self.predictors[MEAN][0].designs[0], DesignMatrix
        ):
            check_separation(design, response, priors.recorded)
        index = self.evaluator.rows.index
        labels = index.to_numpy() if index.dtype.kind in "iu" else np.array([str(label) for label in index])
        row_dim = "row_label" if "row" in priors.recorded or name == "row" else "row"
        distribution = self._build_distribution(self.predictors, response.arguments)
        for term, term_design, nodes in self.predictors[MEAN][0]:
            distribution = term.correlate_rows(distribution, term_design, nodes)
        observe(name, distribution, response.values, dims={row_dim: labels})

    def _build_distribution(
        self, predictors: Mapping[str, list[LinearPredictor]], modifier_arguments: Mapping[str, np.ndarray]
    ) -> Distribution:
        family = self.family
        mean = family.response_type.combine_predictors(
            [predictor.evaluate_rows() for predictor in predictors[MEAN]]
        )
        auxiliary_nodes = self.auxiliary_nodes | {
            auxiliary.name: auxiliary.link.inverse(predictors[auxiliary.name][0].evaluate_rows())
            for auxiliary in family.auxiliaries
            if auxiliary.name in predictors
        }
        arguments: Nodes = family.get_mean_argument(mean, family.find_link(self.link_name)) | auxiliary_nodes
        for term, design, nodes in predictors[MEAN][0]:
            arguments = term.modify_arguments(arguments, design, nodes)
        return family.build_distribution(**arguments, **modifier_arguments, **self.response.constants)

    def find_serial_term(self, table: pd.DataFrame | None = None) -> tuple[SerialTerm, SerialDesign] | None:
        """Return the first `ar` or `unstr` term and its design, for the fitted rows or for those of `table`."""
        for predictors in self.predictors.values():
            for term, design, _ in predictors[0]:
                if isinstance(term, SerialTerm) and isinstance(design, SerialDesign):
                    if table is None:
                        return term, design
                    names = list_column_names(term.get_grouping_factors())
                    rows = build_prediction_frame(table, names, self.evaluator.rows.columns)
                    return term, term.build_design(self.evaluator.with_rows(rows), design)
        return None

    def extend_model(self, model: Model, table: pd.DataFrame) -> Model:
        """Return the fitted `model` with the rows of `table`, and with further parameters for their new groups."""
        formula, parameters = self.formula, dict(model.parameters)
        variables = [variable for modifier in self.new_row_modifiers for variable in modifier.get_variables()]
        names = list_column_names([*variables, *formula.get_covariates(), *formula.get_grouping_factors()])
        evaluator = self.evaluator.with_rows(
            build_prediction_frame(table, names, self.evaluator.rows.columns, formula.find_optional_columns())
        )
        predictors = {}
        for key, terms in formula.predictors.items():
            new_predictor = LinearPredictor.build(terms, evaluator, self.predictors[key][0])
            predictors[key] = [
                fitted.extend_to_rows(new_predictor, parameters) for fitted in self.predictors[key]
            ]
        observed = self.observe_new_rows(predictors, evaluator)
        return copy.replace(model, parameters=parameters, observed={observed.name: observed})

    @property
    def new_row_modifiers(self) -> list[ResponseModifier]:
        return [item for item in _list_modifiers(self.formula, self.family) if item.applies_to_new_rows]

    def observe_new_rows(
        self, predictors: Mapping[str, list[LinearPredictor]], evaluator: Evaluator
    ) -> Observed:
        """Return the unobserved response of the rows of `evaluator`, whose linear predictors are `predictors`."""
        modifiers = self.new_row_modifiers
        distribution = self._build_distribution(predictors, _evaluate_arguments(modifiers, evaluator))
        observed = Observed(self.formula.response_name, distribution, np.full(len(evaluator.rows), np.nan))
        for modifier in modifiers:
            observed = modifier.modify_likelihood(observed, evaluator)
        return observed


def _validate_formula(formula: Formula, family: Family) -> None:
    names = [auxiliary.name for auxiliary in family.auxiliaries if auxiliary.takes_formula]
    for name in formula.predictors:
        if name == "sigma" and name not in names and "se" in formula.modifiers:
            raise FormulaError(
                "There is a formula for 'sigma', but se() replaces it. Add sigma=True to se()."
            )
        if name != MEAN and name not in names:
            others = f"only {listing(names)}" if names else "no parameter but the mean"
            raise FormulaError(f"There is a formula for {name!r}, but the {family.name} family has {others}.")
    terms = formula.predictors[MEAN]
    if family.name == "cox" and any(isinstance(x, PopulationTerm) and not x.has_intercept for x in terms):
        raise FormulaError(
            "The intercept of a Cox model is the level of its baseline hazard. Remove the 0 or -1."
        )
    for name, modifier in formula.modifiers.items():
        if modifier.is_family_specific and name not in family.modifiers:
            remedies = [ChangeFamily(other.name) for other in FAMILIES.values() if name in other.modifiers]
            raise FormulaError(
                f"The response has {name}(), which the {family.name} family does not take.", *remedies[:1]
            )


def _list_modifiers(formula: Formula, family: Family) -> list[ResponseModifier]:
    return sorted({**family.modifiers, **formula.modifiers}.values(), key=lambda modifier: modifier.order)


def _evaluate_arguments(modifiers: list[ResponseModifier], evaluator: Evaluator) -> dict[str, np.ndarray]:
    return {
        name: value
        for modifier in modifiers
        for name, value in modifier.evaluate_arguments(evaluator).items()
    }


def _read_response(formula: Formula, family: Family, evaluator: Evaluator) -> Response:
    modifiers = _list_modifiers(formula, family)
    arguments = _evaluate_arguments(modifiers, evaluator)
    response = family.response_type.read_response(formula.response, evaluator, arguments, family.name)
    response = replace(response, arguments=arguments, support=family.response_type.support)
    for modifier in modifiers:
        response = modifier.modify_response(response, evaluator)
    response = response if evaluator.weights is None else replace(response, weights=evaluator.weights)
    return replace(response, constants=family.response_type.compute_constants(response, evaluator))
