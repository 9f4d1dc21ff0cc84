"""The metadata that a formula states, in place of what would be inferred from the graph."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import pandas as pd

from bayesvet.distributions import Distribution
from bayesvet.errors import BayesvetError
from bayesvet.formula.builder import RegressionBuilder
from bayesvet.formula.coefficient_terms import describe_coefficients
from bayesvet.formula.coefficients import Coefficients
from bayesvet.formula.curves import list_curves
from bayesvet.formula.parsing.equations import MEAN
from bayesvet.formula.parsing.syntax import list_column_names
from bayesvet.formula.predictor_metadata import describe_predictor
from bayesvet.formula.priors import ResolvedPrior
from bayesvet.formula.response.transformation import transform_response
from bayesvet.formula.response_structure import describe_response
from bayesvet.formula.row_origin import RowOrigin, read_same_rows
from bayesvet.formula.serialisation import serialise_prior
from bayesvet.formula.shifted_coefficients import ShiftedCoefficients, strip_shift
from bayesvet.formula.specification import RegressionSpec
from bayesvet.formula.surface import RegressionSurface
from bayesvet.formula.terms.group import GroupTerm
from bayesvet.models.linear_predictors import ResponseStructure
from bayesvet.models.metadata import (
    Categories,
    Coefficient,
    Curve,
    GroupingFactor,
    ModelMetadata,
    PredictorMetadata,
    RegressionDescription,
    ResponseMetadata,
    SeriesIndex,
    get_response_kind,
)
from bayesvet.models.roles import ParameterMetadata, Role, infer_roles
from bayesvet.models.surface import Estimand, SurfaceProvider
from bayesvet.models.variables import Factor, Observed, Parameter
from bayesvet.results.remedy import Remedy


class _Regression(Protocol):
    parameters: dict[str, Parameter]
    observed: dict[str, Observed]
    factors: dict[str, Factor]
    spec: RegressionSpec
    origin: RowOrigin
    has_replaced_values: bool

    @property
    def priors(self) -> dict[str, ResolvedPrior]: ...
    @property
    def table(self) -> pd.DataFrame: ...
    @property
    def row_labels(self) -> pd.Index: ...


class RegressionMetadata(ModelMetadata, SurfaceProvider):
    def __init__(self, model: _Regression, builder: RegressionBuilder) -> None:
        super().__init__(model.parameters, model.observed, model.factors, {})
        self._model, self._builder = model, builder

    @cached_property
    def parameters(self) -> Mapping[str, ParameterMetadata]:
        roles = self._builder.roles
        inferred = infer_roles(self._parameters, self._observed, self._factors)
        for name, role in roles.items():
            if name in inferred:  # A constant is not a parameter.
                is_top_level = inferred[name].is_top_level and role not in (
                    Role.LOCAL_SCALE,
                    Role.BASIS_COEFFICIENTS,
                )
                is_top_level |= isinstance(self._parameters[name].prior, ShiftedCoefficients)
                inferred[name] = replace(inferred[name], role=role, is_top_level=is_top_level)
        return inferred

    def get_element_priors(self, name: str) -> Mapping[str, Distribution]:
        parameter = self._parameters[name]
        if isinstance(prior := strip_shift(parameter.prior), Coefficients):
            return dict(zip(parameter.names, prior.get_element_priors(), strict=True))
        return super().get_element_priors(name)

    @cached_property
    def responses(self) -> Mapping[str, ResponseMetadata]:
        ((name, observed),) = self._observed.items()
        columns = self._builder.evaluator.rows.columns
        covariates: dict[str, np.ndarray | Categories] = {
            key: columns[key] for key in list_column_names(self._builder.formula.get_covariates())
        }
        covariates |= {key: factor.column for key, factor in self.grouping_factors.items()}
        kind, row_labels = get_response_kind(observed.distribution), self._model.row_labels
        transform = partial(transform_response, self._builder.formula.response, self._builder.evaluator)
        transformation = None if observed.original is None else transform
        positions, are_withheld = self._model.origin.positions, self._model.origin.are_labels_withheld
        response = ResponseMetadata(kind, covariates, {}, row_labels, transformation, positions, are_withheld)
        if serial := self._builder.find_serial_term():
            term, design = serial
            response = replace(
                response, series_index=SeriesIndex(term.time.source, design.series, design.times)
            )
        return {name: response}

    @property
    def data(self) -> Mapping[str, object]:
        codes = {name: factor.column.codes for name, factor in self.grouping_factors.items()}
        return {**self._model.table, **codes}

    @cached_property
    def grouping_factors(self) -> Mapping[str, GroupingFactor]:
        factors: dict[str, GroupingFactor] = {}
        for predictor in itertools.chain.from_iterable(self._builder.predictors.values()):
            for term, design, nodes in predictor:
                for name, column in term.get_groupings(design).items():
                    earlier_names = factors[name].parameter_names if name in factors else ()
                    factors[name] = GroupingFactor(column, (*earlier_names, *nodes))
        return factors

    @property
    def response_structure(self) -> ResponseStructure:
        return describe_response(self._builder, self._parameters)

    @property
    def coefficients(self) -> list[Coefficient]:
        return list(describe_coefficients(self._builder))

    @cached_property
    def predictors(self) -> Mapping[str, PredictorMetadata]:
        (name,), builder = self._observed, self._builder
        return {name: describe_predictor(builder.predictors[MEAN], builder.evaluator)}

    def create_surface(self, estimand: Estimand) -> RegressionSurface:
        model, (observed,) = self._model, self._observed.values()
        return RegressionSurface(
            self._builder, model.parameters, observed, model.row_labels, estimand, model.has_replaced_values
        )

    def select_table_rows(self, table: pd.DataFrame | None) -> pd.DataFrame | None:
        origin, builder = self._model.origin, self._builder
        if table is None:
            return None if origin.source.table is None else origin.source.table.iloc[origin.positions]
        read_same_rows(builder.formula, table, builder.evaluator.rows, origin)  # Validates `table`.
        return table if len(table) == len(origin.positions) else table.iloc[origin.positions]

    def complete_remedy(self, remedy: Remedy) -> Remedy | None:
        try:
            spec = self._model.spec.apply_remedy(remedy)
        except BayesvetError:
            return None
        return remedy if spec.formula == self._model.spec.formula else replace(remedy, formula=spec.formula)

    def combine_remedies(self, remedies: Sequence[Remedy]) -> str:
        spec = self._model.spec
        for remedy in remedies:
            with suppress(BayesvetError):  # An earlier remedy may contain this one.
                spec = spec.apply_remedy(remedy)
        return spec.formula

    @property
    def notes(self) -> list[str]:
        return list(filter(None, dict.fromkeys([self._model.origin.note, *self._builder.notes])))

    @property
    def data_scaled_priors(self) -> tuple[str, ...]:
        return tuple(name for name, entry in self._model.priors.items() if entry.from_data)

    @property
    def curves(self) -> list[Curve]:
        return list_curves(self._builder, self._model.table)

    @cached_property
    def regression(self) -> RegressionDescription:
        spec = self._model.spec
        arguments = [repr(spec.formula), "table", f"family={spec.family!r}"]
        if spec.link is not None:
            arguments.append(f"link={spec.link!r}")
        if spec.priors:
            prior_texts = {name: serialise_prior(prior) for name, prior in spec.priors.items()}
            arguments.append(f"priors={prior_texts!r}")
        if spec.prior_scale != 1:
            arguments.append(f"prior_scale={spec.prior_scale!r}")
        if spec.functions:
            arguments.append("functions=functions")
        return RegressionDescription(
            spec.formula,
            spec.family,
            {name: entry.prior for name, entry in self._model.priors.items()},
            tuple(self._builder.evaluator.rows.columns),
            f"bv.regression({', '.join(arguments)})",
            self._model.has_replaced_values,
            tuple(self._builder.family.list_links()),
            self._builder.family.find_link(spec.link).name,
            self._detect_replaced_weights(),
            self._builder.family.describe_link(spec.link),
            any(
                isinstance(x, GroupTerm) and x.syntax.products for x in self._builder.formula.predictors[MEAN]
            ),
        )

    def _detect_replaced_weights(self) -> bool:
        """Return whether the response has other weights than those that the formula gives it."""
        (observed,), modifier = self._observed.values(), self._builder.formula.modifiers.get("weights")
        if observed.weights is None or observed.survey_weights is not None:
            return False
        return modifier is None or not np.array_equal(
            observed.weights,
            modifier.modify_likelihood(replace(observed, mask=None), self._builder.evaluator).powers,
        )
