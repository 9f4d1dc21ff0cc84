"""The default prior of unstructured correlations: its density against its generator."""

import numpy as np
import pytest
from scipy import integrate

import bayesvet.distributions as d
from bayesvet.distributions.correlations import SharedCorrelation


@pytest.mark.parametrize("size", [2, 3, 5])
def test_density_is_the_mixture_over_the_shared_correlation(size):
    prior, uniform = SharedCorrelation(size), d.LKJCholesky(size, 1)
    factor = prior.sample(np.random.default_rng(size), (size, size))
    matrix = factor @ factor.T

    def compute_density_ratio(rho):
        return (np.linalg.eigvalsh(matrix - rho)[0] > 0) * (1 - rho) ** -(size * (size - 1) / 2)

    expected = integrate.quad(compute_density_ratio, 0, 1, limit=500, points=np.linspace(0, 1, 50))[0]
    actual = np.exp(float(prior.log_probability(factor)) - float(uniform.log_probability(factor)))
    assert actual == pytest.approx(expected, rel=1e-4)


def test_draws_have_a_mean_correlation_of_one_half():
    factors = SharedCorrelation(4).sample(np.random.default_rng(0), (20_000, 4, 4))
    mean = (factors @ factors.transpose(0, 2, 1)).mean(axis=0)
    assert mean == pytest.approx(0.5 + 0.5 * np.eye(4), abs=0.015)
