"""`bv.estimate_means`, `bv.estimate_contrasts` and `bv.estimate_slopes`.

Each averages over rows within every draw, compares those averages, and summarises last.
"""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesvet.effects.averaging import Scenario, compute_averages
from bayesvet.effects.effect_question import Quantity, Question
from bayesvet.effects.estimates import Estimates
from bayesvet.effects.function_surface import FunctionSurface
from bayesvet.effects.presentation import Axis, describe_estimand, list_level_axes, summarise_effects
from bayesvet.effects.rows import Population, decode_values, read_population, validate_column_name
from bayesvet.effects.scenarios import (
    Grid,
    build_comparison,
    describe_extrapolation,
    expand_grid,
    read_grid,
    validate_result_size,
)
from bayesvet.errors import InferenceError, OptionError
from bayesvet.fits.fit import Fit, validate_fit
from bayesvet.models.model import Draws, Model
from bayesvet.models.surface import SCALES, Estimand, ResponseSurface, SurfaceProvider, validate_choice
from bayesvet.validation import validate_level

_KINDS: dict[str, Quantity] = {"difference": "difference", "ratio": "ratio", "odds_ratio": "odds_ratio"}
_SUBJECTS: dict[Quantity, str] = {
    "mean": "Average",
    "difference": "Difference in the average",
    "ratio": "Ratio of the average",
    "odds_ratio": "Odds ratio of the average",
    "slope": "Slope of the average",
}


def estimate_means(
    fit: Fit,
    *,
    by: str | Sequence[str] | None = None,
    grid: Mapping[str, object] | None = None,
    data: object = None,
    weights: str | ArrayLike | None = None,
    groups: str = "fitted",
    scale: str = "response",
    parameter: str | None = None,
    level: float = 0.95,
    seed: int | None = None,
    observed: str | None = None,
) -> Estimates:
    """Estimate the expected response, averaged over rows (marginal means; with `data`, post-stratification).

    Args:
        fit: the fit of a regression, or of a model function.
        by: one or more columns. Each combination of their values is averaged over its own rows.
        grid: values by column name. Every row is set to each combination of them, and then averaged.
        data: a table to average over, in place of the fitted rows.
        weights: the name of a column, or one number for each row. By default, the fitted rows have their
            frequency or survey weights, times any binomial trials, and the rows of `data` have equal weights.
        groups: the group effects: "fitted", "marginal" (integrated over their distribution), "zero", or "new"
            (those of one unseen group).
        scale: "response" (the original scale of a transformed response, and the probability of a level or of
            success in one trial), "link" (the linear predictor), or "median" (each row's median response).
        parameter: a distributional parameter, such as "sigma", to estimate in place of the response.
        level: the probability of the central credible interval.
        seed: selects other draws of the effects of unseen groups.
        observed: the name of the response, if a model function has several.

    Returns:
        A result with a row for each combination of `grid`, `by` and the levels of a categorical response.
    """
    request = EffectRequest.read(fit, Estimand(groups, scale, parameter, seed), observed, by, grid, level)
    population = request.read_population(data, weights)
    means = request.compute_averages(population, [Scenario()])
    return request.build_result(means, population, "mean")


def estimate_contrasts(
    fit: Fit,
    variable: str,
    *,
    kind: str = "difference",
    pairs: str = "reference",
    step: float | None = None,
    by: str | Sequence[str] | None = None,
    grid: Mapping[str, object] | None = None,
    data: object = None,
    weights: str | ArrayLike | None = None,
    groups: str = "fitted",
    scale: str = "response",
    parameter: str | None = None,
    level: float = 0.95,
    seed: int | None = None,
    observed: str | None = None,
) -> Estimates:
    """Compare the average response between values of the column `variable`, to which every row is set in turn.

    A factor, or a column with two values, is compared between its levels, or those that `grid` lists for it. Any
    other number goes from x to x + `step`. The remaining arguments are those of `estimate_means`.

    Args:
        kind: the "difference", "ratio" or "odds_ratio" of the two averages.
        pairs: each level against the "reference", against the one before it ("sequential"), or "all" pairs.
        step: the change of a numeric column; 1 by default.
    """
    request = EffectRequest.read(fit, Estimand(groups, scale, parameter, seed), observed, by, grid, level)
    validate_choice("kind", kind, list(_KINDS))
    surface, name = request.surface, validate_predictor(request.surface, variable, "variable")
    values = surface.list_values(name) if step is None else None
    if values is not None and name in request.grid:
        values = request.grid.pop(name)
    comparison = build_comparison(surface, name, values, pairs, step, math.prod(fit.shape))
    population = request.read_population(data, weights, name, is_set=values is not None)
    request.notes.extend(comparison.describe_extrapolation(surface, population, request.grid))
    means = request.compute_averages(population, comparison.scenarios, pair_count=len(comparison.pairs))
    high, low = (means[:, list(indices)] for indices in zip(*comparison.pairs, strict=True))
    labels = comparison.format_labels(surface, "-" if kind == "difference" else "/")
    change = f"between values of `{name}`" if values is not None else f"when `{name}` changes by {labels[0]}"
    contrasts = _compare_averages(high, low, kind, surface)
    if kind == "ratio" and scale == "link":
        request.notes.append(
            "A ratio of linear predictors is not an odds or rate ratio. For those, exponentiate the draws of "
            'kind="difference".'
        )
    return request.build_result(
        contrasts, population, _KINDS[kind], change, name, [{"contrast": np.array(labels)}]
    )


def estimate_slopes(
    fit: Fit,
    variable: str,
    *,
    by: str | Sequence[str] | None = None,
    grid: Mapping[str, object] | None = None,
    data: object = None,
    weights: str | ArrayLike | None = None,
    groups: str = "fitted",
    scale: str = "response",
    parameter: str | None = None,
    level: float = 0.95,
    seed: int | None = None,
    observed: str | None = None,
) -> Estimates:
    """Estimate the derivative of the expected response in the column `variable`, averaged over rows.

    It runs through every term and parameter that uses the column. At a kink it is the derivative from the right.
    The remaining arguments are those of `estimate_means`.
    """
    request = EffectRequest.read(fit, Estimand(groups, scale, parameter, seed), observed, by, grid, level)
    surface, name = request.surface, validate_predictor(request.surface, variable, "variable")
    if not isinstance(surface.columns[name], np.ndarray):
        raise OptionError(f"{name!r} is categorical, so it has no slope. Use estimate_contrasts.")
    population = request.read_population(data, weights, name)
    slopes = request.compute_averages(population, [Scenario()], slope_name=name)
    if not slopes.any():
        request.notes.append(
            f"The slope is 0 by construction here. For steps in `{name}`, use estimate_contrasts."
        )
    return request.build_result(slopes, population, "slope", f"with respect to `{name}`", name)


def create_surface(
    model: Model, draws: Draws, estimand: Estimand, observed: str | None = None
) -> ResponseSurface:
    """Return the response surface of a regression, or of the variable `observed` of a model function."""
    if not isinstance(model.metadata, SurfaceProvider):
        return FunctionSurface(model, draws, estimand, observed)
    if observed is not None:
        validate_choice("observed", observed, list(model.observed))
    return model.metadata.create_surface(estimand)


def require_model(fit: Fit) -> Model:
    """Return the model of `fit`. Raise unless it is a fit that has one."""
    validate_fit(fit, "Estimating effects")
    return fit.require_model("Estimating effects")


def validate_predictor(surface: ResponseSurface, name: object, argument: str) -> str:
    """Return `name`. Raise `OptionError` unless it is a predictor of the estimand."""
    advice = ""
    if isinstance(name, str) and name in surface.input_names:
        advice = f"The {surface.quantity} has no such predictor. An exposure or a group is set by grid=."
    return validate_column_name(name, surface.predictor_names, argument, advice)


def _compare_averages(high: np.ndarray, low: np.ndarray, kind: str, surface: ResponseSurface) -> np.ndarray:
    if kind == "difference":
        return high - low
    minimum, maximum = min(high.min(), low.min()), max(high.max(), low.max())
    if kind == "odds_ratio" and not (minimum >= 0 and maximum <= 1 and surface.estimand.scale != "link"):
        raise OptionError(
            f'kind="odds_ratio" needs probabilities, but the {surface.quantity} ranges from {minimum:.3g} to '
            f'{maximum:.3g}. Use kind="ratio" or "difference".'
        )
    with np.errstate(all="ignore"):
        ratios = high / low if kind == "ratio" else high * (1 - low) / (low * (1 - high))
    if not np.isfinite(ratios).all():
        raise InferenceError(f'The denominator of kind="{kind}" is 0 in some draws. Use kind="difference".')
    return ratios


@dataclass
class EffectRequest:
    """The validated arguments that the functions of effects share."""

    fit: Fit
    surface: ResponseSurface
    by: list[str]
    grid: Grid
    level: float
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(
        cls, fit: Fit, estimand: Estimand, observed: str | None, by: object, grid: object, level: float
    ) -> EffectRequest:
        model = require_model(fit)
        validate_choice("scale", estimand.scale, SCALES)
        surface = create_surface(model, fit.parameter_draws, estimand, observed)
        by = by.tolist() if isinstance(by, np.ndarray) else by
        names = [] if by is None else list(by) if isinstance(by, list | tuple | pd.Index) else [by]
        if not all(isinstance(name, str) for name in names):
            raise OptionError(
                f"`by` is {reprlib.repr(by)}, but must be the name of a column, or a list of names."
            )
        values = read_grid(surface, grid)
        notes = describe_extrapolation(surface, values)
        return cls(fit, surface, list(dict.fromkeys(map(str, names))), values, validate_level(level), notes)

    def read_population(
        self, data: object, weights: object, variable: str | None = None, *, is_set: bool = False
    ) -> Population:
        """Return the rows to average. They need no column of the grid, nor `variable` if it `is_set`."""
        names = [*self.grid, *([variable] if variable and is_set else [])]
        self.by = [name for name in self.by if name not in self.grid]  # Each grid value has its own row.
        model = require_model(self.fit)
        population = read_population(model, self.surface, data, self.by, weights, names, variable)
        self.notes += population.notes
        return population

    def compute_averages(
        self,
        population: Population,
        scenarios: Sequence[Scenario],
        slope_name: str | None = None,
        pair_count: int = 1,
    ) -> np.ndarray:
        """Return the averages under `scenarios` at each grid point, as (draw, scenario, point, subgroup, level)."""
        point_count, draw_count = math.prod(map(len, self.grid.values())), math.prod(self.fit.shape)
        cell_count = point_count * population.subgroup_count * (len(self.surface.levels) or 1)
        validate_result_size(max(len(scenarios), pair_count) * cell_count, draw_count)
        points = expand_grid(self.grid)
        crossed = [
            replace(scenario, values={**point, **scenario.values})
            for scenario in scenarios
            for point in points
        ]
        averages = compute_averages(self.surface, self.fit.parameter_draws, population, crossed, slope_name)
        return averages.reshape(draw_count, len(scenarios), point_count, *averages.shape[2:])

    def build_result(
        self,
        draws: np.ndarray,
        population: Population,
        quantity: Quantity,
        change: str = "",
        variable: str | None = None,
        leading_axes: Sequence[Axis] = (),
    ) -> Estimates:
        surface, estimand = self.surface, self.surface.estimand
        grid_axes = [
            {name: decode_values(surface.columns[name], values)} for name, values in self.grid.items()
        ]
        axes = [*leading_axes, *grid_axes, population.subgroup_values, *list_level_axes(surface)]
        question = Question(
            quantity,
            surface.response_name,
            variable,
            tuple(self.grid),
            tuple(self.by),
            surface.response_name if surface.levels else None,
            str(estimand.scale),
            estimand.groups,
            estimand.parameter,
        )
        description = describe_estimand(
            surface, population, f"{_SUBJECTS[quantity]} {surface.quantity} {change}", self.grid
        )
        return summarise_effects(
            self.fit, surface, draws, axes, description, question, self.level, self.notes
        )
