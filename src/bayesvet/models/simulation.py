"""Simulation from a model: replicates, predictions for new data, and draws from the prior."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from bayesvet.distributions.base import Distribution
from bayesvet.errors import LimitError, ModelError
from bayesvet.graph.node import Node, Shape
from bayesvet.graph.ops.elementwise import broadcast
from bayesvet.models.evaluation import count_draws, evaluate_at_draws, evaluate_in_blocks
from bayesvet.models.model import Draws, Model

MAX_SIMULATED_BYTES = 8 * 2**30


def sample_blocks(
    model: Model,
    distribution: Distribution,
    shape: Shape,
    draws: Draws,
    rng: np.random.Generator,
    other_outputs: Sequence[Node] = (),
) -> Iterator[tuple[slice, np.ndarray, list[np.ndarray]]]:
    """Yield blocks of `draws`, each with one simulated array of `shape` per draw, and the values of `other_outputs`."""
    arguments = distribution.get_argument_nodes()
    placeholder = broadcast(0.0, shape)  # makes the blocks small enough for the simulated values too
    for block, values in evaluate_in_blocks(model, [*arguments, *other_outputs, placeholder], draws):
        size = (block.stop - block.start, *shape)
        inputs = {node: value for node, value in zip(arguments, values, strict=False) if not node.is_constant}
        yield block, sample_distribution(distribution, inputs, size, rng), values[len(arguments) : -1]


def sample_distribution(
    distribution: Distribution, values: Mapping[Node, np.ndarray], size: Shape, rng: np.random.Generator
) -> np.ndarray:
    """Simulate an array of shape `size`, (draw, ...). `values` holds the non-constant arguments as (draw, ...)."""

    def add_draw_axis(node: Node, event_ndim: int) -> np.ndarray:
        value = values[node] if node in values else node.value[None]
        padding = (1,) * (len(size) - distribution.support.event_ndim + event_ndim - value.ndim)
        return value.reshape(len(value), *padding, *value.shape[1:])

    with np.errstate(all="ignore"):
        return np.broadcast_to(distribution.map_arguments(add_draw_axis).sample(rng, size), size)


def _sample_array(
    model: Model, distribution: Distribution, shape: Shape, draws: Draws, rng: np.random.Generator
) -> np.ndarray:
    """Simulate one array of `shape` for each of `draws`."""
    validate_size(count_draws(draws), shape)
    result = np.empty((count_draws(draws), *shape))
    for block, simulated, _ in sample_blocks(model, distribution, shape, draws, rng):
        result[block] = simulated
    return result


def validate_size(count: int, shape: Shape) -> None:
    if (byte_count := 8 * count * np.prod(shape, dtype=float)) > MAX_SIMULATED_BYTES:
        raise LimitError(
            f"{count:,} draws of an array of shape {shape} need {byte_count / 2**30:.0f} GB, and the limit is "
            f"{MAX_SIMULATED_BYTES // 2**30} GB; ask for fewer rows at a time."
        )


def resample_parameters(
    model: Model, names: Iterable[str], draws: Draws, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return `draws` with the parameters `names` resampled from their priors, conditional on the others."""
    result, selected_names = dict(draws), set(names)
    for name, parameter in model.parameters.items():
        if name in selected_names:
            if not parameter.prior.proper:
                raise ModelError(
                    f"`{name}` has the improper prior {parameter.prior!r}, which cannot be simulated."
                )
            result[name] = _sample_array(model, parameter.prior, parameter.shape, result, rng)
    return result


def sample_prior(model: Model, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return `count` independent draws of all parameters from the prior."""
    for name, factor in model.factors.items():
        if factor.is_prior:
            raise ModelError(f"The prior cannot be simulated, since it includes the factor `{name}`.")
    placeholders = {name: np.broadcast_to(np.nan, (count, *p.shape)) for name, p in model.parameters.items()}
    return resample_parameters(model, model.parameters, placeholders, rng)


def simulate_responses(
    model: Model, draws: Draws, *, mean: bool, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return each observed variable, simulated once per draw or, with `mean`, as its expected value."""
    results = {}
    for name, observed in model.observed.items():
        shape = observed.value.shape
        if mean:
            validate_size(count_draws(draws), shape)
            (results[name],) = evaluate_at_draws(
                model, [broadcast(observed.distribution.mean(), shape)], draws
            )
        else:
            results[name] = _sample_array(model, observed.distribution, shape, draws, rng)
    return results
