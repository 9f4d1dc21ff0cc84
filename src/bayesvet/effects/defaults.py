"""One contrast or more for every predictor, in one pass, for reports and for checks that follow the effects."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesvet.effects.averaging import Scenario, StackedTable, compute_averages
from bayesvet.effects.effect_question import Question
from bayesvet.effects.estimates import Estimates
from bayesvet.effects.presentation import (
    Axis,
    cross_axes,
    describe_estimand,
    list_level_axes,
    summarise_effects,
)
from bayesvet.effects.questions import create_surface, require_model, validate_predictor
from bayesvet.effects.rows import Population, get_codes, read_population
from bayesvet.effects.scenarios import Comparison, build_comparison
from bayesvet.errors import BayesvetError
from bayesvet.fits.fit import Fit
from bayesvet.models.evaluation import count_draws
from bayesvet.models.integration import UndefinedMeanError
from bayesvet.models.model import Draws, Model
from bayesvet.models.surface import Estimand, ResponseSurface
from bayesvet.results.formatting import format_list
from bayesvet.stats.row_blocks import select_evenly

MAX_DEFAULT_PREDICTORS = 50
MAX_DEFAULT_LEVELS = 20


@dataclass(frozen=True)
class DefaultEffects:
    """`draws` is (draw, effect). The product of `axes` identifies the effects: variable, contrast and any level."""

    draws: np.ndarray
    axes: Sequence[Axis]
    surface: ResponseSurface
    description: str
    notes: Sequence[str]

    @property
    def identifiers(self) -> dict[str, np.ndarray]:
        return cross_axes(self.axes)


def estimate_default_effects(
    fit: Fit,
    variables: Sequence[str] | None = None,
    *,
    level: float = 0.95,
    draws_per_chain: int | None = None,
    scale: str | None = None,
    groups: str = "fitted",
    grid: Mapping[str, np.ndarray] | None = None,
) -> Estimates:
    """Summarise `compute_default_effects`, at `select_evenly(draw count, draws_per_chain)` of each chain or all."""
    model, (chain_count, draw_count) = require_model(fit), fit.shape
    draws = fit.parameter_draws
    if draws_per_chain is not None and draws_per_chain < draw_count:
        indices = (
            draw_count * np.arange(chain_count)[:, None] + select_evenly(draw_count, draws_per_chain)
        ).ravel()
        draws = {name: values[indices] for name, values in draws.items()}
    effects = compute_default_effects(model, draws, variables, scale=scale, groups=groups, grid=grid)
    surface = effects.surface
    question = Question("difference", surface.response_name, scale=str(surface.estimand.scale))
    return summarise_effects(
        fit, surface, effects.draws, effects.axes, effects.description, question, level, effects.notes
    )


def compute_default_effects(
    model: Model,
    draws: Draws,
    variables: Sequence[str] | None = None,
    *,
    scale: str | None = None,
    groups: str = "fitted",
    grid: Mapping[str, np.ndarray] | None = None,
    max_row_count: int | None = None,
) -> DefaultEffects:
    """Return the average difference in the response for each of `variables`; by default, a regression's predictors.

    Levels are compared with the reference. A number rises by 1 or, if it is not an integer and its sd is below 0.5, by
    the power of 10 below its sd. Without a `scale`, it is the first of response, median and link that exists. Past
    `max_row_count` distinct rows, a systematic sample of them is averaged. That suits the change in an effect, but
    not its interval, which omits the sampling error. `grid` holds values at which to compare numeric `variables`.
    """

    def compute_on_scale(name: str) -> DefaultEffects:
        surface = create_surface(model, draws, Estimand(groups, name))
        return _compute_effects(surface, model, draws, variables, grid or {}, max_row_count)

    try:
        return compute_on_scale(scale or "response")
    except UndefinedMeanError:
        if scale is not None:
            raise
    try:
        effects = compute_on_scale("median")
    except BayesvetError:
        effects = compute_on_scale("link")
    note = f"The response has no expected value under this model, so effects are on the {effects.surface.quantity}."
    return replace(effects, notes=[note, *effects.notes])


def _compute_effects(
    surface: ResponseSurface,
    model: Model,
    draws: Draws,
    variables: Sequence[str] | None,
    grid: Mapping[str, np.ndarray],
    max_row_count: int | None,
) -> DefaultEffects:
    population, draw_count = read_population(model, surface, None, (), None), count_draws(draws)
    notes: list[str] = []
    if variables is not None:
        names = [variables] if isinstance(variables, str) else variables
        names = [validate_predictor(surface, name, "effects") for name in names]
        comparisons = [
            _build_default_comparison(surface, name, draw_count, grid.get(name))
            for name in dict.fromkeys(names)
        ]
    else:
        names = surface.predictor_names if model.metadata.regression is not None else ()
        comparisons = _list_feasible_comparisons(
            surface, population, names[:MAX_DEFAULT_PREDICTORS], draw_count
        )
        if omitted := [name for name in names if all(c.name != name for c in comparisons)]:
            notes.append(
                f"For the effects of {format_list(omitted, 'code', max_count=6)}, use estimate_contrasts."
            )
    scenarios: list[Scenario] = []
    pairs: list[tuple[int, int]] = []
    for comparison in comparisons:  # All numeric predictors share the scenario that changes nothing.
        scenarios += [scenario for scenario in comparison.scenarios if scenario not in scenarios]
        indices = [scenarios.index(scenario) for scenario in comparison.scenarios]
        pairs += [(indices[high], indices[low]) for high, low in comparison.pairs]
    differences = np.empty((draw_count, 0))
    if scenarios:
        if surface.is_rowwise and max_row_count is not None:
            population = _sample_rows(population.merge_rows(population.columns), max_row_count)
        means = compute_averages(surface, draws, population, scenarios)
        high, low = np.transpose(pairs)
        differences = (means[:, high] - means[:, low]).reshape(draw_count, -1)
    labels = {
        "variable": np.array([c.name for c in comparisons for _ in c.pairs], dtype=object),
        "contrast": np.array(
            [label for c in comparisons for label in c.format_labels(surface, "-")], dtype=object
        ),
    }
    subject = f"Difference in the average {surface.quantity} when each variable changes"
    description = describe_estimand(surface, population, subject, ())
    return DefaultEffects(differences, [labels, *list_level_axes(surface)], surface, description, notes)


def _build_default_comparison(
    surface: ResponseSurface, name: str, draw_count: int, values: np.ndarray | None = None
) -> Comparison:
    values, step = surface.list_values(name) if values is None else values, None
    if values is None and np.any((x := get_codes(surface.columns[name])) % 1):
        sd = math.sqrt(np.average((x - np.average(x, weights=surface.weights)) ** 2, weights=surface.weights))
        step = 10.0 ** math.floor(math.log10(sd)) if 0 < sd < 0.5 else 1.0
    return build_comparison(surface, name, values, "reference", step, draw_count)


def _list_feasible_comparisons(
    surface: ResponseSurface, population: Population, names: Sequence[str], draw_count: int
) -> list[Comparison]:
    """Omit the factors with many levels, and the numbers whose step leaves the domain of a term."""
    comparisons = []
    for name in names:
        try:
            comparison = _build_default_comparison(surface, name, draw_count)
            if comparison.step is not None:
                row = np.argmax(get_codes(population.columns[name]), keepdims=True)
                StackedTable(surface, population, comparison.scenarios).build_graph(np.ones(1, np.intp), row)
        except BayesvetError:
            continue
        comparisons += [comparison] if len(comparison.scenarios) <= MAX_DEFAULT_LEVELS else []
    return comparisons


def _sample_rows(population: Population, max_row_count: int) -> Population:
    """Return a systematic sample in proportion to the weights. Sorting stratifies it, whatever the row order."""
    if len(population.labels) <= max_row_count:
        return population
    order = np.lexsort([get_codes(population.columns[name]) for name in sorted(population.columns)])
    targets = (np.arange(max_row_count) + 0.5) / max_row_count
    rows, counts = np.unique(
        order[np.searchsorted(np.cumsum(population.weights[order]), targets)], return_counts=True
    )
    description = f"a systematic sample of {max_row_count:,} of {population.description}"
    return replace(population.select_rows(rows, counts / max_row_count), description=description)
