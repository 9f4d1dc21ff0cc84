import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.special import rel_entr, softmax

from bayesvet.errors import DataError
from bayesvet.stats.power_scaling import (
    compute_cjs,
    compute_power_scaling,
    compute_power_weights,
    compute_weighted_cjs,
)

DRAWS = np.random.default_rng(3).normal(size=(4, 500))


def compute_reference_cjs(x, x_weights, y, y_weights):
    distances = []
    for sign in 1, -1:
        points = np.unique(sign * np.append(x, y))
        p, q = (sign * x <= points[:-1, None]) @ x_weights, (sign * y <= points[:-1, None]) @ y_weights
        divergence = (rel_entr(p, (p + q) / 2) + rel_entr(q, (p + q) / 2)) / np.log(2)
        distances.append(np.sqrt(divergence @ np.diff(points) / ((p + q) @ np.diff(points))))
    return max(distances)


@given(st.integers(0, 10**6), st.sampled_from([0.01, 0.3, 50]), st.sampled_from([0, 12]))
def test_distances_equal_the_definition(seed, scale, decimals):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=120).round(decimals), rng.normal(scale, size=50).round(decimals)
    log_weights, uniform = scale * rng.normal(size=120), np.full(120, 1 / 120)
    assert compute_weighted_cjs(x, log_weights) == pytest.approx(
        compute_reference_cjs(x, uniform, x, softmax(log_weights)), rel=1e-6
    )
    assert compute_cjs(x, y) == pytest.approx(
        compute_reference_cjs(x, uniform, y, np.full(50, 1 / 50)), rel=1e-6
    )


@pytest.mark.parametrize("shift", [0, -1e5])
def test_flat_prior_has_zero_sensitivity_at_any_offset(shift):
    log_components = np.stack([np.full_like(DRAWS, -np.log(20)), -(DRAWS**2) / 2], axis=-1)
    result = compute_power_scaling(DRAWS, log_components + shift)
    assert result.sensitivity[0] == 0
    assert result.sensitivity[1] == pytest.approx(0.086, abs=0.001)
    assert result.flat.tolist() == [True, False]
    assert np.isnan(result.pareto_k[0])
    assert result.pareto_k[1] < 0.5


def test_sensitivity_preserves_shape_and_is_scale_invariant():
    with_nan = np.where(DRAWS > 3, np.nan, DRAWS)
    x = np.stack([DRAWS, 5 - 1e6 * DRAWS, np.ones_like(DRAWS), with_nan], axis=-1).reshape(4, 500, 2, 2)
    sensitivity = compute_power_scaling(x, np.stack([DRAWS, -(DRAWS**2), np.abs(DRAWS)], axis=-1)).sensitivity
    assert sensitivity.shape == (2, 2, 3)
    assert sensitivity[0, 1] == pytest.approx(sensitivity[0, 0])
    assert (sensitivity[1, 0] == 0).all()
    assert np.isnan(sensitivity[1, 1]).all()


@pytest.mark.parametrize("alpha", [0.7, 1.5])
def test_weights_give_the_conjugate_power_scaled_posterior(alpha):
    # A Normal(0, 1) prior and one observation 2 ~ Normal(mu, 1).
    mu = np.random.default_rng(0).normal(1, 0.5**0.5, (4, 10_000))
    weights = np.exp(compute_power_weights(-(mu**2) / 2, alpha).log_weights)
    mean = (weights * mu).sum()
    # Both have Monte Carlo errors of about 0.005.
    assert [mean, (weights * (mu - mean) ** 2).sum()] == pytest.approx(
        [2 / (1 + alpha), 1 / (1 + alpha)], abs=0.02
    )


def test_invalid_input_error_reports_value_or_shape():
    with pytest.raises(DataError, match="is -inf at"):
        compute_power_scaling(DRAWS, np.where(DRAWS > 3, -np.inf, DRAWS)[..., None])
    with pytest.raises(DataError, match=r"\(4, 500\).*\(2, 500\)"):
        compute_power_scaling(DRAWS, DRAWS[:2, :, None])
