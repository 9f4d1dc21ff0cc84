"""Frequency weights as repeated rows, so that each observation of a weighted row gets its own replicate."""

import copy
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from bayesvet.distributions.base import format_position
from bayesvet.errors import DataError, LimitError
from bayesvet.graph.analysis.row_dependence import select_rows
from bayesvet.graph.node import Node
from bayesvet.graph.ops.elementwise import broadcast
from bayesvet.graph.ops.structure import reshape
from bayesvet.models.model import Model
from bayesvet.models.variables import Observed

MAX_ADDED_OBSERVATIONS = 1_000_000


def get_copy_counts(name: str, weights: np.ndarray | None) -> np.ndarray | None:
    """Return `weights` as integers, or None if all are 1. Raise unless replicates can be made for them.

    If the weights of a matrix are constant within each row, the result has one count for each row.
    """
    if weights is None or (weights == 1).all():
        return None
    counts = np.round(weights)
    if (is_fractional := np.abs(weights - counts) > 1e-9 * np.maximum(counts, 1)).any():
        index = tuple(np.argwhere(is_fractional)[0].tolist())
        raise DataError(
            f"The weight of `{name}` is {weights[index]:g}{format_position(index)}, but a fraction of an observation "
            "has no replicate. Use whole-number weights, or check the unweighted model."
        )
    if not counts.any():
        raise DataError(
            f"Every weight of `{name}` is 0, so it has no observation; give a row a positive weight."
        )
    if counts.sum() > counts.size + MAX_ADDED_OBSERVATIONS:
        raise LimitError(
            f"The weights of `{name}` sum to {counts.sum():,.0f}, and replicates are limited to "
            f"{MAX_ADDED_OBSERVATIONS:,} more observations than rows. Model the counts as binomial or Poisson "
            "responses, or check a fit to a random sample of the observations."
        )
    counts = counts.astype(np.intp)
    if counts.ndim > 1 and ((by_row := counts.reshape(len(counts), -1)) == by_row[:, :1]).all():
        return by_row[:, 0]
    return counts


def repeat_rows(array: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Merge the leading axes of `array` that `counts` spans, and repeat each entry `counts` times."""
    return np.repeat(array.reshape(-1, *array.shape[counts.ndim :]), counts.ravel(), axis=0)


def expand_weights(model: Model, names: Iterable[str] | None = None) -> Model:
    """Return a model with the same posterior, in which the variables `names` (default: all) have no weights."""
    expanded = {
        name: _repeat_observations(model.observed[name], counts)
        for name in (model.observed if names is None else names)
        if (counts := get_copy_counts(name, model.observed[name].weights)) is not None
    }
    return copy.replace(model, observed=model.observed | expanded) if expanded else model


def _repeat_observations(observed: Observed, counts: np.ndarray) -> Observed:
    shape, rows = observed.shape, np.repeat(np.arange(counts.size), counts.ravel())
    selected: dict[Node, Node] = {}

    def repeat_argument(node: Node, event_ndim: int) -> Node:
        batch_ndim = node.ndim - event_ndim
        if counts.ndim > 1 and batch_ndim:
            event_shape = node.shape[batch_ndim:]
            node = reshape(broadcast(node, shape + event_shape), (counts.size, *event_shape))
        elif not batch_ndim or batch_ndim < len(shape) or len(node) != counts.size:
            return node
        return select_rows([node], rows, selected)[0]

    def repeat_pointwise(array: np.ndarray | None) -> np.ndarray | None:
        return None if array is None else repeat_rows(np.broadcast_to(array, shape), counts)

    return replace(
        observed,
        distribution=observed.distribution.map_arguments(repeat_argument),
        value=repeat_rows(observed.value, counts),
        original=None if observed.original is None else repeat_rows(observed.original, counts),
        log_jacobian=repeat_pointwise(observed.log_jacobian),
        mask=repeat_pointwise(observed.mask),
        weights=None,
    )
