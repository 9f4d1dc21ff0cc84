"""`bv.estimate_survival`: survival curves S(t) = Pr(T > t), averaged over rows."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesvet.distributions import Distribution, Truncated
from bayesvet.distributions.survival import ProportionalHazards
from bayesvet.distributions.truncated import remove_censoring
from bayesvet.effects.averaging import Scenario
from bayesvet.effects.effect_question import Question
from bayesvet.effects.estimates import Estimates, build_estimates
from bayesvet.effects.presentation import cross_axes, describe_estimand
from bayesvet.effects.questions import EffectRequest, require_model
from bayesvet.effects.rows import decode_values
from bayesvet.errors import OptionError
from bayesvet.fits.fit import Fit
from bayesvet.graph.ops.elementwise import broadcast, exp
from bayesvet.models.integration import build_integral
from bayesvet.models.model import Model
from bayesvet.models.surface import Columns, Estimand, ResponseSurface, RowGraph, Slope
from bayesvet.validation import convert_to_array

_DEFAULT_TIME_COUNT = 41


def estimate_survival(
    fit: Fit,
    times: ArrayLike | None = None,
    *,
    by: str | Sequence[str] | None = None,
    grid: Mapping[str, object] | None = None,
    data: object = None,
    weights: str | ArrayLike | None = None,
    groups: str = "fitted",
    average: bool = True,
    level: float = 0.95,
    seed: int | None = None,
) -> Estimates:
    """Estimate the probability that the response of a regression exceeds each of `times`, before any truncation.

    The remaining arguments are those of `estimate_means`.

    Args:
        times: by default, 41 times from 0 to the last one in the data.
        average: whether to average the curves over the rows. If not, each row has its own.

    Returns:
        A result with a row for each combination of `grid`, `by` (or "row") and "time". Its plot shows the curves.
    """
    if (model := require_model(fit)).metadata.regression is None:
        raise OptionError(
            "bv.estimate_survival needs a regression. In a model function, record S(t) with bv.derived."
        )
    if not isinstance(average, bool) or (by is not None and not average):
        raise OptionError(f"`average` is {reprlib.repr(average)}, but must be True, or False without `by`.")
    times, modelled_times = _read_times(model, times)
    request = EffectRequest.read(fit, Estimand(groups, "link", seed=seed), None, by, grid, level)
    request.surface = surface = _SurvivalSurface(request.surface, modelled_times)
    population = request.read_population(data, weights)
    if not average:
        indices, labels = np.arange(len(population.labels)), {"row": population.labels.to_numpy()}
        population = replace(
            population, weights=np.ones(len(indices)), subgroups=indices, subgroup_values=labels
        )
    curves = request.compute_averages(population, [Scenario()])
    axes = [{name: decode_values(surface.columns[name], values)} for name, values in request.grid.items()]
    identifiers = cross_axes([*axes, population.subgroup_values, {"time": times}])
    subject = f"Average probability that `{surface.response_name}` exceeds each time"
    return build_estimates(
        fit,
        curves.reshape(*fit.shape, -1),
        identifiers,
        describe_estimand(surface, population, subject, request.grid),
        level=request.level,
        notes=[*surface.notes, *request.notes],
        question=Question("survival", surface.response_name, grid=tuple(identifiers)[-1:], groups=groups),
    )


def _read_times(model: Model, times: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
    """Return `times` as a vector, and on the scale of the formula's response."""
    ((name, observed),) = model.observed.items()
    if observed.levels:
        raise OptionError(f"`{name}` is categorical, so it has no survival curve. Use bv.estimate_means.")
    recorded = observed.value if observed.original is None else observed.original
    distribution = _remove_bounds(observed.distribution)
    horizon = distribution.basis.horizon if isinstance(distribution, ProportionalHazards) else np.inf
    if times is None:
        times = np.linspace(min(recorded.min(), 0), min(recorded.max(), horizon), _DEFAULT_TIME_COUNT)
    values = np.atleast_1d(convert_to_array("times", times)).astype(float)
    if values.ndim > 1 or not values.size or not np.isfinite(values).all():
        raise OptionError(f"`times` is {reprlib.repr(times)}, but must be one or more finite numbers.")
    if values.max() > horizon:
        raise OptionError(
            f"`times` reaches {values.max():g}, but follow-up ends at {horizon:g}, beyond which a Cox model has no "
            "baseline hazard. To extrapolate, use the weibull or loglogistic family."
        )
    if (transform := model.metadata.responses[name].transformation) is None:
        return values, values
    with np.errstate(all="ignore"):
        modelled = np.array([transform(np.full(recorded.shape, value)) for value in values])
    is_increasing = observed.value[recorded.argmin()] < observed.value[recorded.argmax()]
    if not is_increasing or (modelled != modelled[:, :1]).any():
        raise OptionError(
            f"`{name}` is not one increasing function of time at all `times`. Model the time itself."
        )
    return values, modelled[:, 0]


def _remove_bounds(distribution: Distribution) -> Distribution:
    inner = remove_censoring(distribution)
    return inner.dist if isinstance(inner, Truncated) else inner


class _SurvivalSurface(ResponseSurface):
    """The rows of the regression's `surface`, with S(t) at each of `times` along a last axis."""

    def __init__(self, surface: ResponseSurface, times: np.ndarray) -> None:
        vars(self).update(vars(surface))
        self._surface, self._times = surface, times
        self.estimand, self.levels = (
            replace(surface.estimand, scale="response"),
            [f"{time:g}" for time in times],
        )

    def read_columns(self, table: pd.DataFrame, names: Sequence[str]) -> Columns:
        return self._surface.read_columns(table, names)

    def build_rows(
        self, columns: Columns, labels: pd.Index, recorded: Columns | None = None, slope: Slope | None = None
    ) -> RowGraph:
        graph = self._surface.build_rows(columns, labels, recorded)
        # The times become a last axis. An argument that all rows share needs none.
        distribution = _remove_bounds(graph.distribution).map_arguments(
            lambda node, ndim: np.expand_dims(node, -1 - ndim) if node.ndim > ndim else node
        )
        survival = exp(distribution.log_tail_probabilities(self._times)[1])
        return replace(
            graph, value=build_integral(broadcast(survival, (len(labels), len(self._times))), graph.latents)
        )
