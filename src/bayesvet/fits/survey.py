"""Fits with survey weights, whose draws are adjusted after sampling and so follow no posterior density."""

from dataclasses import replace

from bayesvet.errors import ModelError
from bayesvet.fits.record import ATTACH_MODEL, FitRecord
from bayesvet.models.model import Model
from bayesvet.results.remedy import Advice

_USE_OTHER_CHECKS = Advice(
    "Compare weighted models by bv.loo. To check the form of the model, fit it without survey_weights().",
    "To check the form of the model, fit it without survey_weights().",
)


def has_survey_weights(subject: FitRecord | Model) -> bool:
    model = subject if isinstance(subject, Model) else subject.model
    if model is None:
        return isinstance(subject, FitRecord) and bool(subject.unadjusted_draws)
    return any(observed.survey_weights is not None for observed in model.observed.values())


def refuse_survey_weights(subject: FitRecord | Model, purpose: str) -> None:
    """Raise `ModelError` if `subject` has survey weights. `purpose` is the subject of the message."""
    if has_survey_weights(subject):
        raise ModelError(
            f"{purpose} needs a model of how the sampled rows arose. With survey weights the model describes the "
            "population, from which the rows were drawn with unequal probabilities.",
            _USE_OTHER_CHECKS,
        )


def get_unadjusted_fit[F: FitRecord](fit: F) -> F:
    """Return `fit` with the draws that its sampler made, which importance sampling and further chains start from."""
    if not fit.unadjusted_draws:
        return fit
    if fit.model is None:
        raise ModelError(
            "The stored log likelihood of a fit with survey weights is that of adjusted draws.", ATTACH_MODEL
        )
    if "unadjusted fit" not in fit.cache:
        fit.cache["unadjusted fit"] = replace(fit, draws=fit.unadjusted_draws, unadjusted_draws={}, cache={})
    return fit.cache["unadjusted fit"]
