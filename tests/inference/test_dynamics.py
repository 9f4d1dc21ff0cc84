"""The sampler in layers: the integrator, the U-turn rule and the metric."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

import bayesvet as bv
from bayesvet.compiler.kernel import allocate_aligned
from bayesvet.fits.state import Metric
from bayesvet.inference.mcmc import hamiltonian, trajectories
from bayesvet.inference.mcmc.adaptation.mass_matrix import estimate_metric
from bayesvet.posterior.posterior import Posterior

SIZE = 11


@bv.model
def skewed():
    bv.param("x", bv.Gamma(shape=np.linspace(2, 5, SIZE), rate=1))


@bv.model
def standard_normal():
    bv.param("x", bv.Normal(0, 1), shape=SIZE)


def draw_metric(rng, size=SIZE, rank=3):
    directions = np.linalg.qr(rng.normal(size=(size, rank)))[0].T
    return Metric(rng.normal(size=size), rng.uniform(0.3, 0.6, size), directions, rng.uniform(0.5, 2, rank))


def integrate_leapfrog(model, metric, position, momentum, step, step_count):
    """Return the final position, momentum and energy of eight trajectories."""
    posterior = Posterior(model)
    scratch = posterior.kernel.allocate_scratch()
    target = hamiltonian.build_target(posterior.kernel, np.empty(0), metric, scratch)
    vectors = allocate_aligned(24, 16)
    (
        vectors[hamiltonian.POSITION : hamiltonian.POSITION + 8, :SIZE],
        vectors[hamiltonian.MOMENTUM :, :SIZE],
    ) = position, momentum
    hamiltonian.evaluate_gradient(target, vectors)
    kinetic = np.sum(momentum**2, axis=1) / 2
    for _ in range(step_count):
        for lane in range(8):
            hamiltonian.begin_leapfrog(vectors, lane, step)
        hamiltonian.evaluate_gradient(target, vectors)
        kinetic = np.array([hamiltonian.finish_leapfrog(vectors, lane, step) for lane in range(8)])
    return vectors[:8, :SIZE], vectors[hamiltonian.MOMENTUM :, :SIZE], kinetic - target.outputs[0]


@pytest.mark.parametrize("rank", range(SIZE + 1))
def test_the_compiled_metric_is_the_linear_map_at_every_rank(rank):
    rng = np.random.default_rng(rank)
    metric, position = draw_metric(rng, rank=rank), rng.normal(size=(8, SIZE))
    _, momentum, _ = integrate_leapfrog(standard_normal(), metric, position, np.zeros((8, SIZE)), 1e-7, 1)
    stretch = np.eye(SIZE) + metric.directions.T @ np.diag(metric.stretches - 1) @ metric.directions
    linear = metric.scale[:, None] * stretch
    np.testing.assert_allclose(momentum / 1e-7, -(metric.centre + position @ linear.T) @ linear, atol=1e-9)


def test_a_chain_recovers_from_a_gradient_that_is_not_finite():
    @bv.model
    def disc():
        x = bv.param("x", bv.Normal(0, 1), shape=3)
        bv.factor("inside", np.log(np.sqrt(4 - np.sum(x**2))))

    with pytest.warns(bv.BayesvetWarning):
        fit = bv.fit(disc(), seed=1, metric="dense", target_accept=0.6, draws=200)
    assert 0.01 < fit.stats["diverging"].mean() < 0.7
    assert (np.ptp(fit["x"][:, -50:], axis=1) > 0.5).all()


def test_the_leapfrog_is_reversible():
    rng = np.random.default_rng(0)
    metric, (position, momentum) = draw_metric(rng), rng.normal(size=(2, 8, SIZE))
    end_position, end_momentum, _ = integrate_leapfrog(skewed(), metric, position, momentum, 0.1, 30)
    returned_position, returned_momentum, _ = integrate_leapfrog(
        skewed(), metric, end_position, -end_momentum, 0.1, 30
    )
    assert np.abs(end_position - position).max() > 1
    np.testing.assert_allclose([returned_position, -returned_momentum], [position, momentum], atol=1e-11)


def test_the_energy_error_is_of_second_order():
    rng = np.random.default_rng(1)
    metric, start = draw_metric(rng), rng.normal(size=(2, 8, SIZE))
    before = integrate_leapfrog(skewed(), metric, *start, 0.0, 0)[2]
    coarse, fine = (integrate_leapfrog(skewed(), metric, *start, 1 / n, n)[2] - before for n in (100, 200))
    np.testing.assert_allclose(coarse / fine, 4, rtol=0.02)


def test_the_leapfrog_follows_the_exact_flow_of_a_normal():
    position, momentum = np.random.default_rng(2).normal(size=(2, 8, SIZE))
    identity = Metric.diagonal(np.zeros(SIZE), np.ones(SIZE))
    end, _, _ = integrate_leapfrog(standard_normal(), identity, position, momentum, 1e-3, 1000)
    np.testing.assert_allclose(end, position * np.cos(1) + momentum * np.sin(1), atol=1e-6)  # step squared


@given(st.integers(0, 10**6))
def test_subtree_merge_checks_all_three_spans(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        left, right = rng.normal(0.4, 1, size=(2, 4, 3))
        vectors = allocate_aligned(trajectories.count_slots(2), 8)
        for level, momenta in enumerate((left, right)):
            slots = (
                trajectories.STACK
                + trajectories.LEVEL * level
                + np.array([trajectories.FIRST, trajectories.LAST, trajectories.SUM])
            )
            vectors[slots, :3] = momenta[0], momenta[-1], momenta.sum(axis=0)
        vectors[hamiltonian.MOMENTUM, :3] = right[-1]
        momenta_union = np.vstack([left, right])
        spans = (momenta_union, momenta_union[:5], momenta_union[3:])
        expected = any(min(span.sum(axis=0) @ span[0], span.sum(axis=0) @ span[-1]) <= 0 for span in spans)
        assert trajectories.merge_subtrees(vectors, 0, 0, False) == expected


def compute_inverse_metric(metric):
    factor = metric.to_position(np.eye(len(metric.scale))) - metric.centre
    return factor.T @ factor


@pytest.mark.parametrize("size", [2, 10, 30])
def test_the_metric_of_a_normal_is_exact_from_few_points_anywhere(size):
    rng = np.random.default_rng(size)
    root = rng.normal(size=(size, size)) * np.logspace(-2, 2, size)[:, None]
    covariance = root @ root.T
    positions = (5 + rng.normal(size=(4, size, size))) * np.sqrt(np.diag(covariance))
    gradients = -positions @ np.linalg.inv(covariance)
    identity = Metric.diagonal(np.zeros(size), np.ones(size))
    estimate = compute_inverse_metric(estimate_metric(positions, gradients, identity, kind="dense"))
    np.testing.assert_allclose(np.linalg.eigvals(np.linalg.solve(covariance, estimate)).real, 1, rtol=1e-3)


def test_a_diagonal_metric_is_exact_for_independent_normals_and_chosen_for_them():
    sd = np.logspace(-3, 3, 200)
    positions = np.random.default_rng(0).normal(size=(8, 5, 200)) * sd
    metric = estimate_metric(positions, -positions / sd**2, Metric.diagonal(0 * sd, 1 + 0 * sd))
    assert metric.kind == "diagonal"
    np.testing.assert_allclose(metric.scale, sd, rtol=1e-12)


def test_one_high_variance_direction_selects_a_low_rank_metric():
    rng = np.random.default_rng(0)
    direction = np.full(300, 300**-0.5)
    noise = rng.normal(size=(16, 40, 300))
    projection = (noise @ direction)[..., None] * direction
    identity = Metric.diagonal(np.zeros(300), np.ones(300))
    metric = estimate_metric(noise + 19 * projection, -(noise - 0.95 * projection), identity, budget=1e7)
    assert 1 <= len(metric.stretches) <= 3
    assert 10 < np.sqrt(direction @ compute_inverse_metric(metric) @ direction) < 30  # the truth is 20


@given(st.integers(0, 10**6))
def test_whitening_is_inverted_exactly(seed):
    rng = np.random.default_rng(seed)
    metric, points = draw_metric(rng), rng.normal(size=(3, SIZE))
    np.testing.assert_allclose(metric.to_position(metric.to_whitened(points)), points, atol=1e-12)
    np.testing.assert_allclose(metric.to_gradient(metric.to_whitened_gradient(points)), points, atol=1e-12)
