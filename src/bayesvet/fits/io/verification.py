"""Verifies that a model is the one that produced a loaded fit."""

import numpy as np

from bayesvet.errors import DataError
from bayesvet.fits.record import VERIFIED_DRAW_COUNT, FitRecord
from bayesvet.models.evaluation import evaluate_at_draws, evaluate_log_priors
from bayesvet.models.model import Model


class ModelMismatchError(DataError):
    """A model is not that of a loaded fit. `difference` is a sentence that says how."""

    def __init__(self, difference: str) -> None:
        super().__init__(f"{difference} Pass the model and the data that made this fit.")
        self.difference = difference


def require_matching_model(fit: FitRecord, model: Model) -> None:
    """Check shapes, observed values, weights and, at a few draws, the stored log likelihood and log prior."""
    values = model.join_named_elements(
        {name: draws[0, :VERIFIED_DRAW_COUNT] for name, draws in fit.draws.items()}
    )
    for name, parameter in model.parameters.items():
        if (shape := values[name].shape[1:]) != parameter.shape:
            raise ModelMismatchError(
                f"`{name}` has shape {shape} in the fit and {parameter.shape} in the model."
            )
    provenance = fit.provenance

    def require_match(group: str, name: str, computed: np.ndarray) -> None:
        saved = fit.groups.get(group, {}).get(name)
        if saved is None:
            return
        if group != "observed_data":
            saved = saved[0, :VERIFIED_DRAW_COUNT]
            if not provenance and saved.shape == computed.shape:  # Other samplers may drop constants.
                saved, computed = saved - saved[0], computed - computed[0]
        if not _are_close(saved, computed, 1e-7 if provenance else 1e-3):
            raise ModelMismatchError(f"The {group.replace('_', ' ')} of `{name}` differs from the saved one.")

    if provenance and set(fit.groups.get("observed_data", model.observed)) != set(model.observed):
        raise ModelMismatchError("The model observes other variables than the saved fit.")
    for name, observed in model.observed.items():
        require_match("observed_data", name, observed.value)
        (pointwise,) = evaluate_at_draws(model, [observed.log_likelihood], values)
        require_match("log_likelihood", name, pointwise)
        if provenance and name not in fit.groups.get("log_likelihood", ()):
            totals = pointwise.reshape(len(pointwise), -1).sum(axis=1)
            saved_totals = np.asarray(provenance.log_likelihood_totals.get(name, totals))[: len(totals)]
            if not _are_close(saved_totals, totals[: len(saved_totals)]):
                raise ModelMismatchError(f"The log likelihood of `{name}` differs from the saved one.")
        if not (provenance and provenance.has_weights):
            continue
        ones = np.ones(observed.shape)
        for group, array in (("weights", observed.weights), ("masks", observed.mask)):
            if not _are_close(fit.groups.get(group, {}).get(name, ones), ones if array is None else array):
                raise ModelMismatchError(f"The {group} of `{name}` differ from the saved ones.")
    for name, log_prior in evaluate_log_priors(model, values).items() if provenance else ():
        require_match("log_prior", name, log_prior)


def _are_close(saved: np.ndarray, computed: np.ndarray, tolerance: float = 1e-7) -> bool:
    return saved.shape == computed.shape and np.allclose(saved, computed, tolerance, tolerance)
