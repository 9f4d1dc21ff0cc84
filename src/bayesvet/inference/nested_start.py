"""Initial values for a model that extends a fitted one with new parameters."""

import numpy as np

from bayesvet.fits.fit import Fit
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.node import variable
from bayesvet.inference.refit import WarmStart
from bayesvet.models.model import Model

_START_RADIUS = 0.5  # of a new constrained parameter, in its unconstrained coordinates


def build_nested_start(start: WarmStart, model: Model, seed: int) -> Fit:
    """Return draws of every parameter of `model`, from which its chains can start.

    A parameter with the name and shape of one in `start` keeps those draws. A new coefficient or group effect is 0,
    where the extension equals the fitted model. Other new ones are dispersed about the sampler's origin.
    """
    rng, count = np.random.default_rng(seed), next(iter(start.draws.values())).shape[1]
    values: dict[str, np.ndarray] = {}
    for name, parameter in model.parameters.items():
        support = parameter.prior.support
        free = variable(name, support.get_free_shape(parameter.shape))
        node = support.constrain(free)[0]
        radius = 0 if node is free or parameter.names else _START_RADIUS
        inputs = {model.parameters[key].node: x for key, x in values.items()}
        inputs[free] = rng.uniform(-radius, radius, (count, *free.shape))
        elements = model.split_named_elements({name: evaluate_batch([node], inputs, count)[0]})
        for key, default in elements.items():
            if key in start.draws and start.draws[key].shape[1:] == default.shape:
                elements[key] = start.draws[key][0]
        values[name] = np.stack(list(elements.values()), axis=-1) if parameter.names else elements[name]
    return Fit({name: x[None] for name, x in model.split_named_elements(values).items()})
