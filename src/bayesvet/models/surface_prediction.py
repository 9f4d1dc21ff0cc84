"""Predictions for each row under a choice of groups, scale or distributional parameter."""

import copy

import numpy as np

from bayesvet.errors import OptionError
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.node import variable
from bayesvet.models.evaluation import count_draws
from bayesvet.models.integration import (
    MAX_QUADRATURE_DIMENSION,
    Integral,
    UndefinedMeanError,
    evaluate_integral,
)
from bayesvet.models.metadata import get_response_kind
from bayesvet.models.model import Draws, Model
from bayesvet.models.new_groups import draw_new_groups
from bayesvet.models.simulation import resample_parameters, simulate_responses, validate_size
from bayesvet.models.surface import Estimand, ResponseSurface, RowGraph, SurfaceProvider
from bayesvet.models.variables import Observed


def evaluate_graph(surface: ResponseSurface, graph: RowGraph, value: Integral, draws: Draws) -> np.ndarray:
    """Return `value`, which is that of `graph` or a function of it, as (draw, ...). It is finite."""
    draws = draw_new_groups(graph.parameters, draws, surface.estimand.seed)
    values = {parameter.node: draws[name] for name, parameter in graph.parameters.items()}
    if (dimension := len(value.abscissae)) > MAX_QUADRATURE_DIMENSION:
        surface.notes.append(
            f"The integral over {dimension} dimensions is by quasi-Monte Carlo, with a relative error of about 0.1%."
        )
    with surface.explain_undefined_mean():
        result = evaluate_integral(value, values, count_draws(draws))
        if failure_count := np.sum(~np.isfinite(result).reshape(len(result), -1).all(axis=1)):
            raise UndefinedMeanError(f"It is not finite in {failure_count:,} of {len(result):,} draws.")
    return result


def predict_estimand(
    model: Model, estimand: Estimand, new_data: object, draws: Draws, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return `estimand`, or a simulated outcome, as (draw, row, ...). See `Fit.predict`."""
    if not isinstance(model.metadata, SurfaceProvider):
        raise OptionError(
            f"`{model.name}` is a model function, but groups=, scale= and parameter= of `predict` need a formula. "
            "Record the quantity with bv.derived, or average it with bv.estimate_means."
        )
    surface, ((name, fitted),) = model.metadata.create_surface(estimand), model.observed.items()
    if estimand.is_simulated and estimand.groups == "fitted":
        outcomes = model.predict(draws, new_data, mean=False, rng=rng)[name]
    else:
        columns, labels = (
            (surface.columns, surface.labels) if new_data is None else surface.read_rows(new_data)
        )
        with surface.explain_undefined_mean():
            graph = surface.build_rows(columns, labels)
        if not estimand.is_simulated:
            validate_size(count_draws(draws), graph.value.integrand.shape)
            return {estimand.parameter or name: evaluate_graph(surface, graph, graph.value, draws)}
        outcomes = _simulate_outcomes(model, graph, estimand, draws, rng)
        if get_response_kind(fitted.distribution) in ("ordinal", "categorical"):
            outcomes = fitted.level_values[outcomes.astype(int)]
    outcome = variable("outcome", outcomes.shape[1:])
    return {name: np.array(evaluate_batch([surface.inverse(outcome)], {outcome: outcomes}, len(outcomes))[0])}


def _simulate_outcomes(
    model: Model, graph: RowGraph, estimand: Estimand, draws: Draws, rng: np.random.Generator
) -> np.ndarray:
    observed = Observed("y", graph.distribution, np.full(graph.value.integrand.shape, np.nan))
    extended = copy.replace(model, parameters=graph.parameters, observed={"y": observed})
    if estimand.groups == "marginal":  # Each row is then in a group of its own.
        draws = resample_parameters(extended, graph.parameters.keys() - draws.keys(), draws, rng)
    return simulate_responses(extended, draw_new_groups(graph.parameters, draws), mean=False, rng=rng)["y"]
