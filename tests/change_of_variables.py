"""Compares a reparameterised posterior with the original, using a finite-difference Jacobian."""

import numpy as np
import pytest

from bayesvet.posterior.posterior import Posterior


def assert_a_random_centring_keeps_the_posterior(model, rng, marginalise=False):
    posterior, original = Posterior(model, marginalise=marginalise), Posterior(model, recentre=False)
    position, centring = rng.normal(0, 0.4, (1, posterior.size)), rng.random(posterior.centring_size)

    def convert_to_original(points):
        return original.unconstrain(posterior.constrain(points, centring), np.empty(0))

    steps = 1e-5 * np.eye(posterior.size)
    jacobian = (convert_to_original(position + steps) - convert_to_original(position - steps)) / 2e-5
    density = original.value_and_gradient(convert_to_original(position), np.empty(0))[0]
    expected = density + np.linalg.slogdet(jacobian)[1]
    assert posterior.value_and_gradient(position, centring)[0] == pytest.approx(expected, abs=1e-6)

    values = posterior.constrain(position, centring)
    np.testing.assert_allclose(posterior.unconstrain(values, centring), position, atol=1e-10)
    new_centring, new_position = posterior.recentre_positions(position, centring, slice(None))
    for name, value in posterior.constrain(new_position, new_centring).items():
        np.testing.assert_allclose(value, values[name], atol=1e-10)
