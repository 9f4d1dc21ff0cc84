"""Draws of the effects of groups that were not fitted. They depend on the group's name, not on the call."""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np

from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.models.evaluation import count_draws
from bayesvet.models.simulation import sample_distribution, validate_size
from bayesvet.models.variables import Parameter


def draw_new_groups(
    parameters: Mapping[str, Parameter], draws: Mapping[str, np.ndarray], seed: int | None = None
) -> dict[str, np.ndarray]:
    """Return `draws`, with those of `parameters` that it lacks drawn from their priors.

    Each row of a parameter with `names` has its own generator. So two calls give a group the same effect in each
    draw, whatever other rows they have, and the difference of their predictions is that within one group.
    """
    result, count = dict(draws), count_draws(draws)
    for name, parameter in parameters.items():
        if name in result:
            continue
        validate_size(count, parameter.shape)
        prior, inputs = (
            parameter.prior,
            {p.node: result[key] for key, p in parameters.items() if key in result},
        )
        arguments = [node for node in prior.get_argument_nodes() if not node.is_constant]
        values = dict(zip(arguments, evaluate_batch(arguments, inputs, count), strict=True))
        result[name] = effects = np.empty((count, *parameter.shape))
        if parameter.names and not prior.batch_shape:
            for index, label in enumerate(parameter.names):
                rng = _create_generator([name, label], seed)
                effects[:, index] = sample_distribution(prior, values, effects[:, index].shape, rng)
        else:
            rng = _create_generator([name, *parameter.names], seed)
            effects[...] = sample_distribution(prior, values, effects.shape, rng)
    return result


def _create_generator(keys: Iterable[str], seed: int | None) -> np.random.Generator:
    text = repr([*keys, None if seed is None else int(seed)])
    return np.random.default_rng(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest()))
