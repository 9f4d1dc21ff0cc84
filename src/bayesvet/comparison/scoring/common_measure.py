"""A common dominating measure for the log scores of several models.

A probability has no unit and a density has one, so their ratio is arbitrary. Where any model gives a row a
probability, every model is scored by its probability of the same event:

- for a discrete value, the interval between the midpoints to its neighbours, on each side the widest that any
  discrete support gives, and the whole tail where a support ends;
- for a censored value, or a point mass at the end of the support, everything from that value outwards;
- for an interval-censored value, its interval.

The events partition the real line, so the logarithmic score stays proper.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayesvet.comparison.scoring.observations import Observations, ObservedVariable
from bayesvet.comparison.scoring.point_masses import PointMasses, compute_gaps
from bayesvet.comparison.scoring.response_transformation import fit_affine_map, transform_bounds
from bayesvet.distributions.supports import get_bounds
from bayesvet.distributions.truncated_moments import log_mass_between
from bayesvet.errors import DataError, ModelError
from bayesvet.graph.node import Node, constant
from bayesvet.graph.ops.elementwise import broadcast, logaddexp, where
from bayesvet.models.model import Model
from bayesvet.models.variables import Observed
from bayesvet.results.remedy import Advice

ATTACH_MODELS = Advice(
    "Pass each fit with its model; see bv.load(source, model=...).",
    "Name the replicates with --replicates, or attach the models in Python, with bv.load(source, model=...).",
)
_MATCH_MASSES = Advice("Compare models that put point masses on the same values.")
_TIE_SHIFT = 1e-9  # relative to the distance from a value to its bound


class MeasureError(DataError):
    """The models cannot be scored on one measure."""


class Events(NamedTuple):
    """The rows that a model must score by their interval, and the `bounds` (2, row) around the `recorded` values."""

    is_rescored: np.ndarray
    recorded: np.ndarray
    bounds: np.ndarray


def find_common_events(
    observations: Mapping[str, Observations], orders: Mapping[str, np.ndarray]
) -> dict[str, Events]:
    """Return the events of each model whose likelihood is not on the common measure, in its own row order.

    `orders` is the result of `pair_rows`. Models whose point masses are unknown are left out. Raise `MeasureError`
    if one model gives a row a probability, another gives it a density, and no interval follows from the data.
    """
    _require_jacobians(observations, orders)
    known = {name: rows for name, rows in observations.items() if rows.has_known_masses}
    if len(known) < 2 or not any(rows.has_point_masses for rows in known.values()):
        return {}
    reference = min(known, key=lambda name: _rank_reference(known[name]))
    recorded, is_present = known[reference].recorded, known[reference].weights[orders[reference]] > 0
    assert recorded is not None
    if len(recorded) != len(is_present):  # multivariate rows have no intervals
        recorded = np.zeros(len(is_present))
    recorded = recorded[orders[reference]]
    by_model = [_join_masses(rows, orders[name], recorded) for name, rows in known.items()]
    has_mass, is_discrete, gaps, is_censored, is_at_end, extents = map(np.array, zip(*by_model, strict=True))

    any_discrete, any_censored = is_discrete.any(axis=0), is_censored.any(axis=0)
    radii = np.where(any_discrete, np.where(is_discrete[:, None], gaps, 0).max(axis=0) / 2, 0)
    radii = np.maximum(radii, extents.max(axis=0))
    needs_interval = (
        ~any_discrete & ~has_mass.all(axis=0) & ~any_censored.any(axis=0) & ~extents.any(axis=(0, 1))
    )
    radii[any_censored | (needs_interval & (is_at_end | ~has_mass[:, None]).all(axis=0))] = np.inf
    # A model's own point mass is already the probability of the event if it has no other mass in the interval.
    is_isolated = is_discrete[:, None] & ((gaps > radii) | (np.isnan(gaps).all(axis=0) & ~any_censored))
    is_event_mass = has_mass & (np.isclose(radii, extents, atol=0) | is_at_end | is_isolated).all(axis=1)
    is_rescored = has_mass.any(axis=0) & ~is_event_mass & is_present

    if (is_undefined := is_rescored & ~(radii.sum(axis=0) > 0)).any():
        model_index, row = np.argwhere(is_undefined)[0]
        names, label = list(known), known[reference].get_label(orders[reference][row])
        if has_mass[:, row].all():
            raise MeasureError(
                f"The neighbours of row {label} in the support of `{names[np.isnan(gaps[:, 0, row]).argmax()]}` are "
                "unknown, so no recording interval follows from the data.",
                Advice("Use a discrete family for the recorded response, or for an affine map of it."),
            )
        raise MeasureError(
            f"`{names[has_mass[:, row].argmax()]}` gives row {label} a probability and `{names[model_index]}` "
            "gives it a density, and no recording interval follows from the data.",
            _MATCH_MASSES,
        )
    bounds = recorded + radii * [[-1], [1]]
    inverses = {name: np.argsort(orders[name]) for name in known}
    return {
        name: Events(*(field[..., inverses[name]] for field in (mask, recorded, bounds)))
        for name, mask in zip(known, is_rescored, strict=True)
        if mask.any()
    }


def _require_jacobians(observations: Mapping[str, Observations], orders: Mapping[str, np.ndarray]) -> None:
    """Raise `MeasureError` if densities on different scales would be compared without a Jacobian.

    A discrete model makes every score a probability, which needs none.
    """
    lacking = [name for name, rows in observations.items() if any(v.lacks_jacobian for v in rows.variables)]
    if not lacking or any(
        all(v.masses is not None and v.masses.is_discrete.all() for v in rows.variables)
        for rows in observations.values()
    ):
        return

    def get_values(name: str) -> np.ndarray:
        variables = observations[name].variables
        parts = [np.full(v.size, np.nan) if v.values is None else v.values.ravel() for v in variables]
        return np.concatenate(parts)[orders[name]]

    for name, rows in observations.items():
        has_jacobian = name not in lacking and any(v.original is not None for v in rows.variables)
        if has_jacobian or not np.array_equal(get_values(name), get_values(lacking[0])):
            raise MeasureError(
                f"The transformation of `{lacking[0]}` has no finite Jacobian at some values, as sqrt has none at 0, "
                f"so its density is not comparable with that of `{name}`.",
                Advice("Use log1p(y) or sqrt(y + 0.5). For counts, add a count model to the comparison."),
            )


def _rank_reference(observations: Observations) -> tuple[bool, bool, int]:
    """Return a sort key for the model that sets the common scale: numbers, then numeric levels, then most levels."""
    level_count = sum(len(variable.levels) for variable in observations.variables)
    return any(variable.has_text for variable in observations.variables), level_count > 0, -level_count


def _locate_levels(variable: ObservedVariable, recorded: np.ndarray) -> np.ndarray:
    """Return each level on the common scale of `recorded`. An unused level is extrapolated, or else NaN."""
    assert variable.recorded is not None and variable.values is not None
    intercept, slope = fit_affine_map(variable.recorded.ravel(), recorded) or (np.nan, np.nan)
    positions = intercept + slope * variable.level_values
    positions[variable.values.ravel().astype(int)] = recorded
    return positions


def _join_masses(observations: Observations, order: np.ndarray, recorded: np.ndarray) -> PointMasses:
    """Return the point masses of all variables in the row `order`, in which the common values are `recorded`."""
    parts, local_recorded = [], recorded[np.argsort(order)]
    for variable, rows, _ in observations.split_rows(np.arange(observations.size)):
        assert variable.masses is not None and variable.recorded is not None
        if not variable.levels:
            parts.append(variable.masses)
            continue
        positions = _locate_levels(variable, values := local_recorded[rows])
        parts.append(PointMasses.create_discrete(compute_gaps(values, positions[~np.isnan(positions)])))
    return PointMasses(*(np.concatenate(field, axis=-1)[..., order] for field in zip(*parts, strict=True)))


def apply_events(name: str, model: Model, observations: Observations, events: Events) -> Observations:
    """Return `observations` with the log probability of `events` as their score. `name` is the model's, for errors."""
    variables = []
    for variable, rows, _ in observations.split_rows(np.arange(observations.size)):
        variable_events = Events(*(field[..., rows] for field in events))
        is_changed = variable_events.is_rescored.any()
        variables.append(_score_intervals(name, model, variable, variable_events) if is_changed else variable)
    return Observations(tuple(variables))


def _sum_levels(
    observed: Observed, variable: ObservedVariable, recorded: np.ndarray, bounds: np.ndarray
) -> Node:
    """Return the log probability of all levels within `bounds` (2, row), in any level order."""
    score = observed.log_likelihood
    for index, position in enumerate(_locate_levels(variable, recorded)):
        is_added = (bounds[0] < position) & (position <= bounds[1]) & (observed.value.ravel() != index)
        if is_added.any():
            log_mass = observed.distribution.log_probability(constant(np.full(variable.shape, float(index))))
            score = where(constant(1.0 * is_added.reshape(variable.shape)), logaddexp(score, log_mass), score)
    return score


def _score_intervals(name: str, model: Model, variable: ObservedVariable, events: Events) -> ObservedVariable:
    observed, shape, is_rescored = model.observed[variable.name], variable.shape, events.is_rescored
    distribution, value = observed.conditional_distribution, observed.value.ravel()
    reason = f"`{name}` cannot be scored on the events of `{variable.name}` that another model scores"
    if distribution.support.event_ndim:
        raise MeasureError(f"{reason}, because its values are not single numbers.", _MATCH_MASSES)
    bounds = events.bounds
    if (
        distribution.support.discrete
    ):  # a value at a midpoint joins the lower event, despite rounding or a reflection
        bounds = bounds + _TIE_SHIFT * np.nan_to_num(np.abs(bounds - events.recorded), posinf=0)
    if variable.levels:
        return replace(
            variable, has_events=True, score=_sum_levels(observed, variable, events.recorded, bounds)
        )
    bounds = transform_bounds(model, variable.name, bounds)
    low, high = np.where(is_rescored, bounds, [[-np.inf], [np.inf]])
    if np.isnan([low, high]).any():
        raise MeasureError(
            f"{reason}, because its transformation is not known to be monotone between the recorded values.",
            Advice("Write the transformation in a formula, or use a family for the recorded response."),
        )
    limits = (x.value if x.is_constant else np.nan for x in get_bounds(distribution.support))
    start, end = (np.broadcast_to(limit, shape).ravel() for limit in limits)
    assert variable.masses is not None
    if (~variable.masses.has_mass & ((high <= start) | (low >= end))).any():
        raise MeasureError(f"{reason}, because an event has zero width within its support.", _MATCH_MASSES)
    low = np.where(low == value, np.nextafter(low, -np.inf), low)  # the event includes the value itself
    try:
        log_mass = log_mass_between(distribution, constant(low.reshape(shape)), constant(high.reshape(shape)))
    except ModelError:
        raise MeasureError(
            f"{reason}, because its family has no CDF.", Advice("Add `log_cdf` to it.")
        ) from None
    default_score = observed.log_likelihood if variable.score is None else variable.score
    score = where(constant(1.0 * is_rescored.reshape(shape)), log_mass, default_score)
    return replace(
        variable, has_events=True, score=broadcast(log_mass if is_rescored.all() else score, shape)
    )
