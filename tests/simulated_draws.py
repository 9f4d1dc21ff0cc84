"""Fits whose draws come from no sampler, for tests of functions of the draws."""

import numpy as np

import bayesvet as bv
from bayesvet.graph.node import as_node


def build_arbitrary_fit(model, seed=0, shape=(2, 20)):
    """Return a fit of `model` with arbitrary draws inside each parameter's support."""
    rng, values = np.random.default_rng(seed), {}
    for name, parameter in model.parameters.items():
        support = parameter.prior.support
        free_shape = support.get_free_shape(parameter.shape)
        draws = [
            support.constrain(as_node(rng.normal(0.3, 0.3, free_shape)))[0].value
            for _ in range(np.prod(shape))
        ]
        values[name] = np.reshape(draws, (*shape, *parameter.shape))
    return bv.Fit(model.split_named_elements(values), model=model, dims=model.dims, coords=model.coords)
