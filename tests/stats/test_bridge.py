import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import optimize, signal, special, stats

from bayesvet.errors import DataError, InferenceError, OptionError
from bayesvet.stats.bridge import run_bridge_sampling, solve_bridge
from bayesvet.stats.convergence import ess


def normal_log_density(points):
    return -0.5 * (points**2 + np.log(2 * np.pi)).sum(axis=1)


def log_gamma_density(points):
    """The normalised density of the logs of independent Gamma(2) variables."""
    return (2 * points - np.exp(points)).sum(axis=1)


def simulate_log_gamma_chains(rng, correlation, shape):
    noise = rng.normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - correlation**2)
    return np.log(special.gammaincinv(2, special.ndtr(signal.lfilter([1], [1, -correlation], noise, axis=1))))


@pytest.mark.parametrize("method", ["warp", "normal"])
@pytest.mark.parametrize("shift", [0, -1e5])
def test_beta_binomial_evidence_is_accurate_under_a_large_offset(method, shift):
    def log_density(points):
        return np.log(45) + 3 * special.log_expit(points[:, 0]) + 9 * special.log_expit(-points[:, 0]) + shift

    draws = special.logit(np.random.default_rng(0).beta(3, 9, (4, 1000, 1)))
    result = run_bridge_sampling(draws, log_density, method=method, seed=1)
    assert abs(result.log_value - shift - np.log(1 / 11)) < 4 * result.se < 0.02


def test_scales_differing_by_ten_orders_of_magnitude():
    scales = np.array([1e-6, 1e4])
    draws = np.random.default_rng(0).normal(0, scales, (1, 4000, 2))
    result = run_bridge_sampling(draws, lambda x: stats.norm.logpdf(x, 0, scales).sum(axis=1), seed=1)
    assert abs(result.log_value) < 4 * result.se < 0.02


def test_nearly_collinear_parameters():
    mixing = np.array([[1, 1, 1], [0, 1e-5, 0], [0, 0, 1]])
    draws = np.random.default_rng(0).normal(size=(4, 1000, 3)) @ mixing
    result = run_bridge_sampling(draws, lambda x: normal_log_density(x @ np.linalg.inv(mixing)), seed=1)
    assert abs(result.log_value - np.log(1e-5)) < 4 * result.se < 0.02


def test_three_hundred_dimensions():
    result = run_bridge_sampling(
        np.random.default_rng(0).normal(size=(4, 500, 300)), normal_log_density, seed=1
    )
    assert abs(result.log_value) < 4 * result.se < 0.1


def test_nan_outside_the_support_counts_as_zero_density():
    draws = np.random.default_rng(0).gamma(2, size=(4, 1000, 1))
    result = run_bridge_sampling(draws, lambda x: np.log(x[:, 0]) - x[:, 0], seed=1)
    assert abs(result.log_value) < 4 * result.se < 0.05


@pytest.mark.parametrize(
    ("correlation", "shape", "run_count"),
    [
        (0.8, (4, 500, 3), 100),
        pytest.param(0, (4, 1000, 10), 400, marks=pytest.mark.slow),
        pytest.param(0.8, (1, 4000, 10), 400, marks=pytest.mark.slow),
        pytest.param(0.6, (16, 250, 40), 400, marks=pytest.mark.slow),
    ],
)
def test_standard_error_is_calibrated(correlation, shape, run_count):
    rng = np.random.default_rng(0)
    results = [
        run_bridge_sampling(simulate_log_gamma_chains(rng, correlation, shape), log_gamma_density, seed=rng)
        for _ in range(run_count)
    ]
    z = np.array([result.log_value / result.se for result in results])
    # The root mean square of standard normals has sd 1 / sqrt(2 runs).
    assert np.sqrt(np.mean(z**2)) == pytest.approx(1, abs=4 / np.sqrt(2 * run_count))


def test_too_few_draws_for_the_dimension_raise():
    with pytest.raises(InferenceError, match="120 draws.*too few.*100 dimensions"):
        run_bridge_sampling(np.random.default_rng(0).normal(size=(1, 120, 100)), normal_log_density)


def test_poor_overlap_raises():
    draws = np.random.default_rng(0).standard_t(2, size=(4, 250, 200))
    with pytest.raises(InferenceError, match="far from normal"):
        run_bridge_sampling(draws, lambda x: -1.5 * np.log(2 + x**2).sum(axis=1), seed=1)


def test_invalid_input_raises():
    draws = np.random.default_rng(0).normal(size=(4, 200, 2))
    with pytest.raises(InferenceError, match="have not converged"):
        run_bridge_sampling(draws + np.arange(4)[:, None, None], normal_log_density)
    with pytest.raises(InferenceError, match="dimension 1 are constant"):
        run_bridge_sampling(draws * [1, 0], normal_log_density)
    with pytest.raises(InferenceError, match="nan at a posterior draw"):
        run_bridge_sampling(draws, lambda x: np.log(x[:, 0]))
    with pytest.raises(DataError, match="one per point"):
        run_bridge_sampling(draws, lambda x: x)
    with pytest.raises(OptionError, match="'warp3'"):
        run_bridge_sampling(draws, normal_log_density, method="warp3")


def test_seeded_result_is_reproducible():
    draws = np.random.default_rng(0).normal(size=(3, 200, 2))
    first, repeated, other = (run_bridge_sampling(draws, normal_log_density, seed=seed) for seed in (1, 1, 2))
    assert first == repeated != other


@given(st.integers(0, 1000), st.floats(0.05, 3), st.floats(-1e4, 1e4))
def test_bridge_root_matches_scipy_brentq(seed, sd, log_evidence):
    rng = np.random.default_rng(seed)
    draw_ratios = rng.normal(log_evidence + sd**2 / 2, sd, (4, 250))
    proposal_ratios = rng.normal(log_evidence - sd**2 / 2, sd, 1500)
    proposal_ratios[:5] = -np.inf
    odds = min(ess(draw_ratios), 1000) / 1500

    def compute_residual(log_z):
        shift = np.log(odds) - log_z
        return (
            special.expit(proposal_ratios + shift).mean() - odds * special.expit(-draw_ratios - shift).mean()
        )

    expected = optimize.brentq(compute_residual, log_evidence - 10, log_evidence + 10, xtol=1e-12)
    assert solve_bridge(draw_ratios, proposal_ratios).log_value == pytest.approx(expected, abs=1e-8)
