"""Bounded losses, averaged over the rows at each draw."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions import Bernoulli, Binomial
from bayesvet.distributions.categorical import LevelDistribution
from bayesvet.errors import DataError, OptionError
from bayesvet.graph.node import Node
from bayesvet.graph.ops.elementwise import broadcast, maximum, minimum, where
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.models.evaluation import count_draws, evaluate_at_draws
from bayesvet.models.model import Draws, Model
from bayesvet.models.variables import Observed
from bayesvet.validation import convert_to_array

type Loss = str | Callable[[np.ndarray, dict[str, np.ndarray]], ArrayLike]

_UNBOUNDED_LOSSES = ("absolute", "squared", "log")
LOSS_NAMES = {"error": "error rate", "brier": "brier loss"} | {
    x: f"capped {x} loss" for x in _UNBOUNDED_LOSSES
}


def validate_loss_range(loss: Loss, loss_range: ArrayLike | None) -> tuple[float, float]:
    """Return the minimum and the maximum of `loss`. Raise `OptionError` for an unknown or unbounded one."""
    if not callable(loss) and not (isinstance(loss, str) and loss in LOSS_NAMES):
        raise OptionError(
            f"`loss` is {loss!r:.60}; use one of {', '.join(LOSS_NAMES)}, or a function of (y, theta)."
        )
    if loss_range is None:
        if loss in _UNBOUNDED_LOSSES:
            raise OptionError(
                f"The {loss} loss is unbounded, and PAC-Bayes bounds hold only for a bounded one. Cap it with "
                "loss_range=(0, cap), chosen without looking at the data."
            )
        return 0.0, 1.0
    bounds = list(convert_to_array("loss_range", loss_range).ravel())
    if len(bounds) != 2 or not all(math.isfinite(bound) for bound in bounds) or bounds[0] >= bounds[1]:
        raise OptionError(
            f"`loss_range` is {loss_range!r}, but must be two finite numbers, (low, high): no bound holds for an "
            "unbounded loss."
        )
    return float(bounds[0]), float(bounds[1])


def compute_mean_losses(
    model: Model, observed: Observed, loss: Loss, loss_range: tuple[float, float], draws: Draws
) -> np.ndarray:
    """Return the weighted mean loss at each draw. A named loss is clipped; a function must respect `loss_range`."""
    weights = np.broadcast_to(observed.powers, observed.shape)
    if isinstance(loss, str):
        clipped = minimum(
            maximum(broadcast(_build_loss_graph(loss, observed), observed.shape), loss_range[0]),
            loss_range[1],
        )
        means = evaluate_at_draws(
            model, [reduce_sum(where(weights > 0, clipped, 0) * weights) / weights.sum()], draws
        )[0]
        if not np.isfinite(means).all():
            raise DataError(
                f"The {loss} loss of `{observed.name}` is not finite at some draws; use another loss."
            )
        return means
    derived = dict(
        zip(model.derived, evaluate_at_draws(model, list(model.derived.values()), draws), strict=True)
    )
    values = {**draws, **model.split_named_elements(draws), **derived}
    means = np.empty(count_draws(draws))
    for draw in range(len(means)):
        theta = {name: array[draw] for name, array in values.items()}
        losses = _validate_losses(loss(observed.value, theta), observed, loss_range)
        means[draw] = np.average(losses, weights=weights)
    return means


def _validate_losses(result: ArrayLike, observed: Observed, loss_range: tuple[float, float]) -> np.ndarray:
    losses = np.asarray(result, dtype=float)
    if losses.shape != observed.shape:
        raise DataError(
            f"The loss function returned the shape {losses.shape}, but must give one loss for each observation: "
            f"{observed.shape}."
        )
    losses = np.where(observed.powers > 0, losses, loss_range[0])
    if not (is_in_range := (losses >= loss_range[0]) & (losses <= loss_range[1])).all():
        row = int(np.argmin(is_in_range))
        raise DataError(
            f"The loss of observation {row} is {losses.flat[row]:g}, outside its range from {loss_range[0]:g} to "
            f"{loss_range[1]:g}. No bound holds for an unbounded loss: cap it, and state its `loss_range`."
        )
    return losses


def _build_loss_graph(loss: str, observed: Observed) -> Node:
    """Return the loss of each row, as a graph over the parameters."""
    distribution, y = observed.distribution, observed.value
    if loss == "log":
        return -observed.log_likelihood
    if loss in _UNBOUNDED_LOSSES:
        residuals = distribution.mean() - y
        losses = abs(residuals) if loss == "absolute" else residuals**2
        return reduce_sum(losses, [-1]) if distribution.support.event_ndim else losses
    if isinstance(distribution, LevelDistribution):
        probabilities = broadcast(
            distribution.probabilities(), (*y.shape, distribution.probabilities().shape[-1])
        )
        one_hot = (y[..., None] == np.arange(probabilities.shape[-1])).astype(float)
        if loss == "brier":
            return reduce_sum((probabilities - one_hot) ** 2, [-1]) / 2
        return reduce_sum(probabilities >= reduce_sum(probabilities * one_hot, [-1])[..., None], [-1]) > 1
    has_single_trials = (
        isinstance(distribution, Binomial)
        and distribution.n.is_constant
        and np.all(distribution.n.value == 1)
    )
    if isinstance(distribution, Bernoulli) or has_single_trials:
        error = abs(distribution.mean() - y)
        return error**2 if loss == "brier" else error >= 0.5
    raise OptionError(
        f"The {loss} loss is for binary or categorical outcomes, and `{observed.name}` is "
        f'{type(distribution).__name__}. Use loss="absolute" with a `loss_range`, or a function of your own.'
    )
