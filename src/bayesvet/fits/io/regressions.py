"""Stores a regression in a saved fit, and builds it again."""

import copy
import warnings
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from bayesvet.errors import BayesvetError, BayesvetWarning, DataError, FormulaError
from bayesvet.fits.io.migrations import Arrays, detect_other_weights, get_format_1_effect_sizes
from bayesvet.fits.io.serialisation import Json
from bayesvet.fits.io.verification import ModelMismatchError, require_matching_model
from bayesvet.fits.record import FitRecord
from bayesvet.formula.basis_enlargement import adopt_bases
from bayesvet.formula.effect_sizes import estimate_effect_sizes
from bayesvet.formula.model_frame import ModelFrame
from bayesvet.formula.regression import Regression, build_regression
from bayesvet.formula.row_origin import RowOrigin
from bayesvet.formula.serialisation import (
    find_user_code,
    parse_columns,
    parse_resolved_priors,
    parse_spec,
    serialise_columns,
    serialise_spec,
)
from bayesvet.models.model import Model
from bayesvet.results.finding import Finding
from bayesvet.results.remedy import Advice

_LOAD_ADVICE = Advice(
    "To predict or refit, build the model that was fitted and pass it to bv.load as model=.",
    "To predict or refit, attach the model in Python, with bv.load(source, model=...).",
)


class UnknownWeightsError(ModelMismatchError):
    """A file of format 1 was fitted with weights that the model does not have."""


def get_row_dim(model: Regression) -> str:
    (name,) = model.observed
    return model.dims[name][0]


def serialise_regression(model: Regression, row_labels: bool) -> tuple[Json, Arrays]:
    """Return the description of `model`, and its table, which is empty if the model cannot be rebuilt from it."""
    description, origin, rows = serialise_spec(model.spec), model.origin, model.current_rows
    columns, arrays = ([], {}) if find_user_code(description) else serialise_columns(rows.columns)
    has_labels = not model.rows.index.equals(pd.Index(origin.positions))
    return description | {
        "columns": columns,
        "format_1_coding": model.rows.format_1_coding,
        "has_replaced_response": rows.has_replaced_response,
        "row_dim": get_row_dim(model),
        "note": origin.note if row_labels else origin.anonymous_note,
        "anonymous_note": origin.anonymous_note,
        "are_labels_withheld": origin.are_labels_withheld or (has_labels and not row_labels),
        "has_replaced_values": model.has_replaced_values,
    }, arrays


def restore_regression(fit: FitRecord, table: Arrays) -> None:
    """Set `fit.model` to the saved regression. If that fails, record the reason and keep the stored groups."""
    assert fit.provenance is not None and fit.provenance.regression is not None
    note_count = len(fit.run.notes)
    try:
        try:
            model = _rebuild_regression(fit, fit.provenance.regression, table, is_weighted=True)
        except DataError, FormulaError:
            if not fit.groups.get("weights"):
                raise
            # A fit that was first saved in format 1 has centring and knots that ignore its weights.
            model = _rebuild_regression(fit, fit.provenance.regression, table, is_weighted=False)
    except BayesvetError as error:
        reason = error.difference if isinstance(error, ModelMismatchError) else str(error)
        message = f"The fit was opened without its model. {reason}"
        fit.run.notes.append(f"{message} {_LOAD_ADVICE.text}")
        if isinstance(error, UnknownWeightsError):
            # These count each row once, so they would give wrong scores and checks.
            del fit.groups["observed_data"]
            for group in ("log_likelihood", "posterior_predictive"):
                fit.groups.pop(group, None)
            fit.run.findings.append(Finding("load.weights", "warn", None, message, remedies=[_LOAD_ADVICE]))
    else:
        fit.model = model
    for note in () if find_user_code(fit.provenance.regression) else fit.run.notes[note_count:]:
        warnings.warn(note, BayesvetWarning, stacklevel=6)


def match_regression(fit: FitRecord, model: Regression) -> Regression:
    """Return `model`, with the defaults of the saved `fit` if its own differ. Raise `DataError` if it is another."""
    assert fit.provenance is not None and fit.provenance.regression is not None
    model = adopt_bases(model, fit.provenance.regression["formula"])
    with suppress(ModelMismatchError):
        return _require_same_posterior(fit, model)
    description = fit.provenance.regression
    if not fit.provenance.has_default_priors:
        model = model.reset_default_priors(None, get_format_1_effect_sizes)
    elif description["prior_scale"] == model.spec.prior_scale:
        saved, priors = parse_resolved_priors(description), dict(model.spec.resolved_priors)
        for name in saved.keys() & priors.keys():
            if not (saved[name].from_user or priors[name].from_user):
                priors[name] = saved[name]
        means = {name: tuple(values) for name, values in description["predictor_means"].items()}
        if saved.keys() <= priors.keys():
            model = model.with_spec(replace(model.spec, resolved_priors=priors, predictor_means=means))
    return _require_same_posterior(fit, model)


def _require_same_posterior(fit: FitRecord, model: Regression) -> Regression:
    assert fit.provenance is not None
    require_matching_model(fit, model)
    if fit.provenance.has_weights:
        return model
    has_other_weights = detect_other_weights(fit, copy.replace(model, temper=fit.temper))
    if has_other_weights is None and all(observed.weights is None for observed in model.observed.values()):
        fit.run.notes.append(
            "Format 1 stored no weights, and this file does not show whether the fit had any. If it was made with "
            "`with_weights`, pass that model to bv.load as model=, or refits and scores will be wrong."
        )
    if has_other_weights:
        raise UnknownWeightsError(
            "The log posterior differs from the saved one, so the fit had other weights, which format 1 did not store."
        )
    return model


def _rebuild_regression(fit: FitRecord, description: Json, table: Arrays, *, is_weighted: bool) -> Regression:
    assert fit.provenance is not None
    spec, labels = parse_spec(description), fit.coords[description["row_dim"]]
    columns = parse_columns(description["columns"], table)
    if len(labels) != len(table["column_0"]):
        raise ModelMismatchError("It holds only some of the rows of its regression.")
    origin = RowOrigin(
        fit.provenance.row_positions.get(description["row_dim"], labels),
        description["note"],
        description["anonymous_note"],
        description["are_labels_withheld"],
    )
    weights = fit.groups.get("weights", {})
    rule = estimate_effect_sizes if fit.provenance.has_default_priors else get_format_1_effect_sizes
    model = build_regression(
        spec,
        ModelFrame(
            columns,
            pd.Index(labels),
            description["format_1_coding"],
            description.get("has_replaced_response", False),
        ),
        origin,
        next(iter(weights.values()), None) if is_weighted else None,
        rule=rule,
    )
    values = fit.groups.get("observed_data", {})
    if description["has_replaced_values"] or (
        not fit.provenance.has_default_priors and _has_other_values(model, values)
    ):
        model = model.with_values(values)
    # The method of `Regression` would scale the default priors again.
    weighted = Model.with_weights(model, weights)
    return _require_same_posterior(fit, weighted.with_mask(fit.groups.get("masks", {})))


def _has_other_values(model: Regression, values: Arrays) -> bool:
    """Return whether `values` replaced the response."""
    ((name, observed),) = model.observed.items()
    return (
        name in values
        and values[name].shape == observed.value.shape
        and not np.allclose(values[name], observed.value, 1e-12, 0)
    )
