"""What a scan knows of one observed variable, with the rows in an order that depends only on their values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from bayesvet.checks.misfit.columns import (
    Column,
    Covariates,
    is_response_copy,
    is_same_partition,
    read_argument_columns,
    read_table_columns,
)
from bayesvet.checks.misfit.correlated_errors import build_innovation_filter
from bayesvet.checks.misfit.likelihood import RowLikelihood
from bayesvet.checks.misfit.linear_form import Effect, LinearForm, build_linear_form, find_predictor
from bayesvet.checks.misfit.projection import orthonormalise
from bayesvet.checks.misfit.working_model import WorkingModel
from bayesvet.checks.predictive.frequency_weights import get_copy_counts
from bayesvet.checks.predictive.replicates import thin_draws
from bayesvet.distributions import StudentT
from bayesvet.distributions.serial.errors import CorrelatedErrors
from bayesvet.errors import DataError, LimitError, ModelError
from bayesvet.fits.fit import Fit
from bayesvet.fits.sources import ModelSource
from bayesvet.fits.survey import refuse_survey_weights
from bayesvet.models.censoring import impute_censoring_limits
from bayesvet.models.metadata import ModelMetadata, RegressionDescription
from bayesvet.models.model import Model
from bayesvet.results.remedy import Advice, Remedy

if TYPE_CHECKING:
    import pandas as pd

MIN_ROW_COUNT = 10
MAX_LEVEL_COUNT = 30  # of an ordinal response
MAX_CHANNEL_COUNT = 9
_MAX_REMEDY_COUNT = 3
_DRAW_ELEMENTS = 2**22
_MIN_SPANNED_FRACTION = 0.8


@dataclass(frozen=True, eq=False)
class ScanData:
    """The response `name`, the working `model` of its fit, and its `covariates`.

    Attributes:
        rows: the index of each scanned row among the model's. A row of frequency weight w occurs w times.
        row_labels: the labels of the model's rows, or None if they are known by index.
        metadata: None for a fit without its model.
        is_shape_known: whether the working model's distribution is that of the fit, rather than a substitute.
        is_nonlinear: whether a model function's mean is not linear in its parameters on any link's scale.
    """

    name: str
    model: WorkingModel
    covariates: Covariates
    effects: tuple[Effect, ...]
    rows: np.ndarray
    row_labels: Sequence[object] | pd.Index | None = None
    levels: tuple[str, ...] = ()
    metadata: ModelMetadata | None = None
    has_noise_process: bool = False
    is_transformed: bool = False
    is_shape_known: bool = True
    is_nonlinear: bool = False

    @property
    def y(self) -> np.ndarray:
        return self.model.likelihood.y

    @property
    def regression(self) -> RegressionDescription | None:
        return self.metadata.regression if self.metadata else None

    @property
    def family(self) -> str:
        return self.regression.family if self.regression else ""

    def get_row_labels(self, rows: np.ndarray) -> list[str]:
        indices = self.rows[rows]
        return [str(index if self.row_labels is None else self.row_labels[index]) for index in indices]

    def offer_remedies(self, remedies: Sequence[Remedy], advice: str) -> list[Remedy]:
        """Return those of `remedies` that apply to the regression, with their formulas; or else the `advice`."""
        completed = [self.metadata.complete_remedy(remedy) for remedy in remedies] if self.metadata else []
        applicable = [remedy for remedy in completed if remedy is not None][:_MAX_REMEDY_COUNT]
        alternatives = [replace(x, condition=x.condition or "alternatively") for x in applicable[1:]]
        return [*applicable[:1], *alternatives] or [Advice(advice)]


def order_rows(y: np.ndarray, covariates: Covariates, copy_counts: np.ndarray | None) -> np.ndarray:
    """Return the row indices sorted by the values of the rows, each as often as its count."""
    used = [*covariates.predictors, *covariates.groupings, *covariates.others]
    keys = [column.numbers for column in sorted(used, key=lambda column: column.names)]
    tie_breakers = [column.numbers for column in covariates.unused if not column.has_identifier_name]
    order = np.lexsort([*tie_breakers[::-1], y, *keys[::-1]])
    rows = order if copy_counts is None else np.repeat(order, copy_counts[order])
    if len(rows) < MIN_ROW_COUNT:
        raise DataError(f"There are {len(rows)} observations, and the scan needs {MIN_ROW_COUNT}.")
    return rows


def read_model_data(fit: Fit, name: str, table: pd.DataFrame | None) -> ScanData:
    """Return the data of the observed variable `name`. Raise a `BayesvetError` that says why it cannot be scanned."""
    model = fit.require_model("The misfit scan")
    refuse_survey_weights(model, "The misfit scan")
    observed, metadata = impute_censoring_limits(model).observed[name], model.metadata
    if observed.value.ndim != 1 or observed.shape != observed.value.shape:
        raise ModelError(
            f"`{name}` has shape {observed.value.shape}, but the scan needs one value for each row."
        )
    predictor, response = metadata.predictors.get(name), metadata.responses[name]
    distribution = observed.distribution
    if isinstance(distribution, CorrelatedErrors):
        distribution = distribution.marginal
        if isinstance(distribution, StudentT) or not observed.powers.all():
            raise ModelError("The scan needs correlated errors to be normal, with no row held out.")
    nodes = predictor.nodes if predictor else (find_predictor(distribution, len(observed.value)),)
    if len(nodes) > MAX_CHANNEL_COUNT or len(observed.levels) > MAX_LEVEL_COUNT:
        raise LimitError(f"`{name}` has {len(observed.levels)} levels, which is too many for the scan.")
    if all(node.is_constant for node in nodes):
        raise ModelError(f"The mean of `{name}` has no parameter.")
    size = len(observed.value) + sum(parameter.node.size for parameter in model.parameters.values())
    draw_indices = thin_draws(fit.shape, int(np.clip(_DRAW_ELEMENTS // size, 64, 1000))).ravel()
    draws = ModelSource(fit).select_draws(draw_indices)
    form = build_linear_form(fit, nodes, draws, has_cutpoints=response.kind == "ordinal")
    if not np.isfinite(form.predictor).all():
        raise ModelError(f"The linear predictor of `{name}` is not finite in some draws.")
    covariates = _read_covariates(model, name, form, metadata.select_table_rows(table))
    rows = order_rows(
        observed.value, covariates, get_copy_counts(name, np.broadcast_to(observed.powers, observed.shape))
    )
    likelihood = RowLikelihood.from_model(model, name, distribution, nodes, draws, rows)
    working_model = WorkingModel.build(likelihood, form.select_rows(rows, len(nodes)))
    if isinstance(observed.distribution, CorrelatedErrors):
        innovation_filter = build_innovation_filter(model, observed.distribution, draws)
        working_model = replace(working_model, innovation_filter=innovation_filter[rows][:, rows])
    return ScanData(
        name.replace("`", ""),  # Messages set it in backticks, as they do `Column.label`.
        working_model,
        covariates.select_rows(rows),
        tuple(form.effects.values()),
        rows,
        response.row_labels,
        observed.levels,
        metadata,
        has_noise_process=predictor is not None and predictor.has_noise_process,
        is_transformed=observed.original is not None,
        is_nonlinear=form.is_nonlinear and metadata.regression is None,
    )


def _read_covariates(model: Model, name: str, form: LinearForm, table: pd.DataFrame | None) -> Covariates:
    metadata, observed = model.metadata, model.observed[name]
    if table is not None and len(table) != len(observed.value):
        raise DataError(f"`data` has {len(table):,} rows, but `{name}` has {len(observed.value):,}.")
    responses, high = [observed.value], observed.distribution.support.high
    if metadata.responses[name].kind == "bounded count" and high is not None and high.is_constant:
        responses += [observed.value / np.maximum(high.value, 1), high.value - observed.value]
    arguments, regression = metadata.responses[name].covariates, metadata.regression
    used_names = set(regression.column_names if regression else arguments)
    unused = [] if table is None else read_table_columns(table, used_names)
    if regression is None:
        outcomes = [other.value for other in model.observed.values()]
        matrices = {
            key: value
            for key, value in metadata.data.items()
            if isinstance(value, np.ndarray) and value.ndim == 2 and len(value) == len(observed.value)
        }
        unused += read_argument_columns({**arguments, **matrices})
        unused = [x for x in unused if not any(np.array_equal(x.numbers, y) for y in outcomes)]
        covariates = classify_columns(unused, form)
    else:
        covariates = _read_regression_columns(metadata, name)
        covariates.unused = unused
    covariates.unused = [column for column in covariates.unused if not is_response_copy(column, responses)]
    covariates.has_table = table is not None
    return covariates


def _read_regression_columns(metadata: ModelMetadata, name: str) -> Covariates:
    assert metadata.regression
    covariates, factors = Covariates(), metadata.grouping_factors
    for variable in metadata.predictors[name].variables:
        column = Column.from_values(variable.text, variable.values, variable.text)
        covariates.predictors.append(replace(column, names=variable.column_names))
    for key, factor in factors.items():
        is_column = key in metadata.regression.column_names  # Otherwise it is an expression, such as `a:b`.
        column = Column.from_values(key, factor.column, None if is_column else key)
        covariates.groupings.append(column if is_column else replace(column, names=tuple(key.split(":"))))
    known_names = {*factors, *(column.names[0] for column in covariates.predictors if len(column.names) == 1)}
    covariates.others = [
        Column.from_values(key, values)
        for key, values in metadata.responses[name].covariates.items()
        if key not in known_names
    ]
    return covariates


def classify_columns(columns: Sequence[Column], form: LinearForm) -> Covariates:
    """Sort `columns` by their part in `form`: those that index its group effects, that it spans, and the rest."""
    covariates, basis = (
        Covariates(),
        orthonormalise(np.column_stack([form.fixed, np.ones(len(form.fixed))]))[0],
    )

    def compute_spanned_fraction(column: Column) -> float:
        if not 0 < column.width < basis.shape[1]:
            return 0.0
        encoded = column.encode()
        return float(np.square(basis.T @ encoded).sum() / (np.square(encoded).sum() or 1))

    for column in columns:
        is_labels = not column.is_numeric or bool((column.numbers % 1 == 0).all())
        factor = replace(column, values=column.groups) if is_labels else None
        codes = [block.codes for block in form.blocks if block.codes is not None]
        if factor and any(is_same_partition(factor.numbers, other) for other in codes):
            covariates.groupings.append(factor)
        elif factor and factor.width > 1 and compute_spanned_fraction(factor) > 0.999:
            covariates.predictors.append(factor)
        else:
            is_spanned = compute_spanned_fraction(column) > _MIN_SPANNED_FRACTION
            (covariates.predictors if is_spanned else covariates.unused).append(column)
    return covariates
