"""The scales of a family's linear predictors and auxiliary parameters, from which their default priors follow."""

from dataclasses import replace

import numpy as np

from bayesvet.errors import DataError
from bayesvet.formula.design import DesignMatrix
from bayesvet.formula.effect_sizes import PredictorScale
from bayesvet.formula.families.auxiliary import AuxiliaryParameter, Moments
from bayesvet.formula.families.base import Family
from bayesvet.formula.families.links import LINKS, Link
from bayesvet.formula.pilot import PilotModel, estimate_log_residual_sds
from bayesvet.formula.predictor import LinearPredictor
from bayesvet.formula.response.base import Response
from bayesvet.formula.terms.cutpoints import MIN_CUTPOINT_SD
from bayesvet.formula.terms.offset import OffsetTerm
from bayesvet.formula.terms.population import PopulationTerm
from bayesvet.graph.node import as_node
from bayesvet.results.remedy import ChangeFamily, ChangeLink

_NORMAL_IQR = 1.35


def scale_mean(
    family: Family, link: Link, response: Response, predictor: LinearPredictor
) -> list[PredictorScale]:
    """Return the scale of each linear predictor of the mean under `link`."""
    response, offset = _exclude_point_masses(family, response), predictor.compute_offset()
    response_type = family.response_type
    if link is family.default_link:
        scales = response_type.scale_predictors(response, offset)
        return [replace(scale, is_least_squares=family.is_least_squares) for scale in scales]
    # The offset is on the scale of `link`, so it enters after the conversion.
    (scale,) = response_type.scale_predictors(response, np.zeros_like(offset))
    if scale.cutpoint_names:
        centre, unit = 0.0, _scale_latent_variable(response, link)
    else:
        centre, unit = _convert_scale(scale, response, family.default_link, link)
    low, high = link.compute_range(family.default_link.domain)
    is_bounded = np.isfinite([low, high]).any() and all(
        type(term) in (PopulationTerm, OffsetTerm) for term in predictor.terms
    )
    return [
        replace(
            scale,
            centre=centre - response.compute_mean(offset),
            unit=float(np.hypot(unit, np.sqrt(response.compute_variance(offset)))),
            pilot_scale=(scale.centre, scale.unit),
            bounds=(low - offset, high - offset) if is_bounded else None,
        )
    ]


def _linearise_conversion(centre: float, unit: float, source: Link, target: Link) -> tuple[float, float]:
    """Return `centre` and `unit`, which are under the link `source`, under the link `target`."""
    from_source = source.inverse(as_node(centre + unit * np.array([0, -1e-6, 1e-6]))).value
    converted, low, high = target.compute_predictor(from_source)
    return float(converted), float(abs(high - low)) / 2e-6


def _convert_scale(
    scale: PredictorScale, response: Response, source: Link, target: Link
) -> tuple[float, float]:
    """Return a centre and a unit under `target`. The unit is at least the sd that the quartiles suggest there."""
    centre, unit = _linearise_conversion(scale.centre, scale.unit, source, target)
    if not np.isfinite([centre, unit]).all():
        raise DataError(
            f"The mean of {response.node.source} is {response.compute_mean(response.values):g}, but the "
            f"{target.name} link needs {target.domain}.",
            ChangeLink(source.name),
        )
    values = response.values / np.maximum(response.trial_counts, 1)
    quartiles = np.quantile(values, [0.25, 0.75], method="inverted_cdf", weights=response.weights)
    low, high = target.compute_predictor(quartiles)
    if np.isfinite([low, high]).all():
        unit = max(unit, abs(high - low) / _NORMAL_IQR)
    return centre, float(f"{unit:.6g}")  # Rounding removes the noise of the finite difference.


def _scale_latent_variable(response: Response, link: Link) -> float:
    """Return the unit of an ordinal predictor. Under a heavy-tailed link, rare levels need distant cutpoints."""
    counts = np.bincount(response.values.astype(int), response.frequencies, len(response.levels)) + 0.5
    cutpoints = link.compute_predictor(np.cumsum(counts)[:-1] / counts.sum())
    unit = _linearise_conversion(0, 1, LINKS["logit"], link)[1]
    return round(max(unit, float(np.abs(cutpoints).max()) / MIN_CUTPOINT_SD), 2)


def _exclude_point_masses(family: Family, response: Response) -> Response:
    """Return `response` without weight in the rows that say nothing about its mean, such as the zeros of a hurdle."""
    if family.detect_point_mass is None:
        return response
    is_excluded = family.detect_point_mass(response.values)
    weights = response.frequencies * ~is_excluded
    kept = response.values[weights > 0]
    if not len(kept) or not (family.response_type.support.discrete or np.ptp(kept)):
        listed = " and ".join(f"{value:g}" for value in np.unique(response.values[is_excluded]))
        raise DataError(
            f"The response {response.node.source} has {len(np.unique(kept))} distinct values besides {listed}, "
            f"too few for the {family.name} family.",
            ChangeFamily("bernoulli"),
        )
    return replace(response, values=np.where(is_excluded, kept[0], response.values), weights=weights)


def compute_moments(family: Family, response: Response, mean_scale: PredictorScale) -> Moments:
    response = _exclude_point_masses(family, response)
    _, unit = mean_scale.pilot_scale or (mean_scale.centre, mean_scale.unit)
    y = response.values
    return Moments(response.compute_mean(y), response.compute_variance(y), unit, response.constants)


def scale_auxiliary(
    auxiliary: AuxiliaryParameter,
    value: float,
    response: Response,
    predictor: LinearPredictor,
    mean_predictor: LinearPredictor,
    mean_scale: PredictorScale,
) -> PredictorScale:
    """Return the scale of the `predictor` of `auxiliary`, whose typical value is `value`."""
    offset, pilot = predictor.compute_offset(), None
    typical = float(auxiliary.link.compute_predictor(value))
    if auxiliary.detect_event is not None:
        events = auxiliary.detect_event(response.values)
        pilot = PilotModel("logit", events[:, None], offset, response.frequencies)
    elif auxiliary.sd_exponent and mean_scale.pilot is not None:
        mean_pilot = mean_scale.standardise_pilot()
        columns = (
            _standardise_columns(x.designs[0], mean_pilot.weights) for x in (mean_predictor, predictor)
        )
        log_sds = estimate_log_residual_sds(mean_pilot, *columns)
        if np.isfinite(log_sds).all():
            outcomes = typical + auxiliary.sd_exponent * log_sds
            pilot = PilotModel(
                "identity", outcomes[:, None], offset, mean_pilot.weights * (mean_pilot.trials > 0)
            )
    return PredictorScale(
        typical - response.compute_mean(offset),
        auxiliary.unit,
        pilot,
        prefix=f"{auxiliary.name}_",
        has_residual_pilot=bool(auxiliary.sd_exponent),
    )


def _standardise_columns(design: object, weights: np.ndarray) -> np.ndarray:
    assert isinstance(design, DesignMatrix)
    centred = design.values - np.average(design.values, 0, weights)
    return np.asarray(centred / np.maximum(np.sqrt(np.average(centred**2, 0, weights)), 1e-300))
