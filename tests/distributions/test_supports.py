"""Bijections from unconstrained space: round trips, Jacobians, and normalisation of transformed densities."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import linalg, stats

import bayesvet.distributions as d
from bayesvet.compiler.kernel import Kernel
from bayesvet.distributions.array_supports import (
    CorrelationFactors,
    CorrelationMatrices,
    Increasing,
    RealVectors,
    Simplex,
    ZeroSum,
)
from bayesvet.distributions.supports import REAL, Interval
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.evaluate import evaluate, evaluate_batch
from bayesvet.graph.node import as_node, variable
from bayesvet.graph.ops.structure import reduce_sum


def get_strict_lower_triangle(x):
    return x[..., np.tri(x.shape[-1], k=-1) > 0]


# name: (support, array shape, the coordinates that its densities refer to)
SUPPORTS = {
    "real": (REAL, (3,), None),
    "above": (Interval(2), (3,), None),
    "below": (Interval(None, 2), (3,), None),
    "between": (Interval(-1, [2, 3, 4]), (3,), None),
    "some bounds infinite": (Interval([0, -np.inf, 0, -np.inf], [1, 1, np.inf, np.inf]), (4,), None),
    "vectors": (RealVectors(), (2, 3), None),
    "zero sum": (ZeroSum(), (2, 4), lambda x: x @ linalg.null_space(np.ones((1, 4)))),
    "simplex": (Simplex(), (2, 4), lambda x: x[..., :-1]),
    "smallest simplex": (Simplex(), (2,), lambda x: x[..., :-1]),
    "increasing": (Increasing(), (2, 3), None),
    "one cutpoint": (Increasing(), (1,), None),
    "increasing above": (Increasing(Interval(1)), (2, 3), None),
    "increasing below": (Increasing(Interval(None, 1)), (3,), None),
    "increasing between": (Increasing(Interval(0, 2)), (3,), None),
    "factors": (CorrelationFactors(), (2, 4, 4), get_strict_lower_triangle),
    "correlations": (CorrelationMatrices(), (2, 4, 4), get_strict_lower_triangle),
    "one correlation": (CorrelationMatrices(), (2, 2), get_strict_lower_triangle),
}


@pytest.mark.parametrize("name", SUPPORTS)
@given(seed=st.integers(0, 1000))
def test_round_trip_and_jacobian(name, seed):
    support, shape, coordinates = SUPPORTS[name]
    free = variable("free", support.get_free_shape(shape))
    point = np.random.default_rng(seed).uniform(-1.5, 1.5, free.shape)
    x, log_jacobian = support.constrain(free)
    value, recovered, log_determinant = evaluate(
        [x, support.unconstrain(x), reduce_sum(log_jacobian)], {free: point}
    )
    assert value.shape == shape
    assert support.contains(as_node(value)).value.all()
    np.testing.assert_allclose(recovered, point, atol=1e-9)

    offsets = 1e-5 * np.eye(free.size).reshape(-1, *free.shape)
    forward, backward = (
        evaluate_batch([x], {free: point + step}, free.size)[0] for step in (offsets, -offsets)
    )
    jacobian = (coordinates or np.asarray)((forward - backward) / 2e-5).reshape(free.size, free.size)
    assert log_determinant == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-5)


PRIORS = [
    (d.LKJ(3, 0.8), (3, 3)),
    (d.LKJCholesky(3, 2.5), (3, 3)),
    (d.Dirichlet([1.5, 2, 3, 1]), (4,)),
    (d.SumToZero(0.7), (4,)),
    (d.Ordered(d.Normal(0, 1)), (2,)),
    (d.Ordered(d.Exponential(rate=1)), (2,)),
    (d.Ordered(d.Beta(2, 2)), (2,)),
    (d.Truncated(d.StudentT(4, 1, 2), low=-1, high=2), (2,)),
]


@pytest.mark.parametrize(("prior", "shape"), PRIORS, ids=repr)
def test_a_prior_integrates_to_one_in_unconstrained_space(prior, shape):
    """By the trapezoid rule in compiled code; the grid leaves out up to 1e-4 of the probability."""
    free = variable("free", prior.support.get_free_shape(shape))
    x, log_jacobian = prior.support.constrain(free)
    axis_points = np.linspace(-7, 7, 41) if free.size == 3 else np.linspace(-13, 13, 201)
    grid = np.stack(np.meshgrid(*[axis_points] * free.size), -1).reshape(-1, free.size)
    log_densities = Kernel([free], [reduce_sum(prior.log_density(x)) + reduce_sum(log_jacobian)])(grid)
    assert np.nansum(np.exp(log_densities)) * (axis_points[1] - axis_points[0]) ** free.size == pytest.approx(
        1, abs=2e-4
    )


@pytest.mark.parametrize(("prior", "shape"), PRIORS, ids=repr)
def test_the_unconstrained_gradient_matches_finite_differences(prior, shape):
    free = variable("free", prior.support.get_free_shape(shape))
    x, log_jacobian = prior.support.constrain(free)
    output = reduce_sum(prior.log_density(x)) + reduce_sum(log_jacobian)
    kernel = Kernel([free], [output, *gradient(output, [free])])
    offsets = 1e-6 * np.eye(free.size)
    for point in (np.zeros(free.size), np.linspace(-1, 0.7, free.size)):
        differences = (kernel(point + offsets)[:, 0] - kernel(point - offsets)[:, 0]) / 2e-6
        np.testing.assert_allclose(kernel(point[None])[0, 1:], differences, atol=1e-6)


def test_lkj_correlations_have_identical_beta_marginals():
    dist = d.LKJ(5, 1.5).map_arguments(lambda node, ndim: node.value)
    for values in get_strict_lower_triangle(dist.sample(np.random.default_rng(1), (3000, 5, 5))).T:
        assert stats.kstest(values, stats.beta(3, 3, -1, 2).cdf).pvalue > 1e-3


def test_the_uniform_lkj_density_is_one_over_the_volume_of_correlation_matrices():
    """The volumes are those of Lewandowski, Kurowicka and Joe (2009)."""
    for size, volume in ((3, np.pi**2 / 2), (4, 32 * np.pi**2 / 27), (5, 3 * np.pi**6 / 128)):
        assert float(d.LKJ(size, 1).log_probability(np.eye(size))) == pytest.approx(-np.log(volume))
