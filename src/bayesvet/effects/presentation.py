"""The identifying columns, the description and the notes of an effect."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bayesvet.effects.effect_question import Question
from bayesvet.effects.estimates import STATISTIC_COLUMNS, Estimates, build_estimates
from bayesvet.effects.rows import Population
from bayesvet.fits.fit import Fit
from bayesvet.models.surface import ResponseSurface
from bayesvet.results.formatting import format_count, format_list
from bayesvet.stats.psis import psis

_MAX_PARETO_K = 0.7  # Above it, a sample mean converges too slowly to be of use (Vehtari and others 2024).
_MIN_TAIL_DRAW_COUNT = 400
_GROUP_PHRASES = {
    "fitted": "The group effects of {} are the fitted ones.",
    "marginal": "The group effects of {} are integrated over their distribution.",
    "zero": "The group effects of {} are 0, as in a median group.",
    "new": "The group effects of {} are those of one unseen group, drawn once in each draw.",
}

type Axis = Mapping[str, np.ndarray]  # identifying columns that vary together


def list_level_axes(surface: ResponseSurface) -> list[Axis]:
    return [{surface.response_name: np.array(surface.levels, dtype=object)}] if surface.levels else []


def describe_estimand(
    surface: ResponseSurface, population: Population, subject: str, grid: Iterable[str]
) -> str:
    """Return sentences that state the rows, weights, scale and groups of the quantity `subject`."""
    scale = "link" if surface.estimand.scale == "link" else "response"
    parts = [subject.strip(), f"on the {scale} scale", f"over {population.description}"]
    if population.subgroup_values:
        parts.append(f"within each value of {format_list(population.subgroup_values, 'code')}")
    if names := format_list(grid, "code"):
        parts.append(f"and with {names} set to each grid value")
    groups = _GROUP_PHRASES[surface.estimand.groups].format(format_list(surface.factor_names, "code"))
    return f"{', '.join(parts)}. {groups if surface.factor_names else ''}".strip()


def cross_axes(axes: Sequence[Axis]) -> dict[str, np.ndarray]:
    """Return the columns of every combination of `axes`. A name that is already in use gets a final underscore."""
    axes = [axis for axis in axes if axis]
    lengths = [len(next(iter(axis.values()))) for axis in axes]
    columns: dict[str, np.ndarray] = {}
    for axis, indices in zip(axes, np.indices(lengths).reshape(len(axes), math.prod(lengths)), strict=True):
        for name, values in axis.items():
            while name in columns or name in STATISTIC_COLUMNS:
                name += "_"
            columns[name] = values[indices]
    return columns


def summarise_effects(
    fit: Fit,
    surface: ResponseSurface,
    draws: np.ndarray,
    axes: Sequence[Axis],
    description: str,
    question: Question,
    level: float,
    notes: Sequence[str],
) -> Estimates:
    """Return the result for `draws` (draw, ...), whose other axes are in the order of `axes`."""
    draws, identifiers = draws.reshape(fit.shape[0], len(draws) // fit.shape[0], -1), cross_axes(axes)
    names = list(identifiers)[: len(identifiers) - bool(surface.levels)]
    grid_and_by = tuple(names[len(names) - len(question.grid) - len(question.by) :])
    question = replace(
        question,
        grid=grid_and_by[: len(question.grid)],
        by=grid_and_by[len(question.grid) :],
        level_column=list(identifiers)[-1] if surface.levels else None,
        is_per_trial=surface.is_per_trial,
    )
    is_ratio = question.quantity in ("ratio", "odds_ratio")
    notes = list(dict.fromkeys([*surface.notes, *notes]))
    result = build_estimates(
        fit, draws, identifiers, description, level=level, notes=notes, question=question, is_ratio=is_ratio
    )
    may_lack_mean = is_ratio or (surface.may_lack_posterior_mean and not surface.is_bounded)
    return mask_unreliable_moments(result) if may_lack_mean else result


def mask_unreliable_moments(result: Estimates) -> Estimates:
    """Return `result` with NaN for the `mean` and `sd` of each heavy-tailed row, and a note if there is one."""
    if not (is_heavy := _detect_heavy_tails(result.draws)).any():
        return result
    result.table.loc[is_heavy, ["mean", "sd"]] = np.nan
    note = (
        f"In {format_count(int(is_heavy.sum()))} the posterior has tails too heavy for a mean or an sd (Pareto "
        f"k above {_MAX_PARETO_K}), as with few groups or a denominator near 0. Report the median and the interval."
    )
    return replace(result, notes=(*result.notes, note))


def _detect_heavy_tails(draws: np.ndarray) -> np.ndarray:
    """Return, for each quantity in `draws` (chain, draw, quantity), whether its sample mean is unreliable."""
    if math.prod(draws.shape[:2]) < _MIN_TAIL_DRAW_COUNT:
        return np.zeros(draws.shape[2], dtype=bool)
    centre = np.median(draws, axis=(0, 1))
    distances = np.abs(draws - centre)
    with np.errstate(divide="ignore"):
        pareto_k = psis(np.log(distances))[1]
    return (
        np.isfinite(pareto_k)
        & (pareto_k > _MAX_PARETO_K)
        & (distances.max(axis=(0, 1)) > 1e-9 * np.abs(centre))
    )
