"""The distribution of the Cox model against SciPy's B-splines and quadrature."""

import numpy as np
import pytest
from scipy import integrate, interpolate, stats

import bayesvet.distributions as d
from bayesvet.distributions.survival import HazardBasis, ProportionalHazards
from bayesvet.models.simulation import sample_distribution

KNOTS = np.array([0.1, 0.4, 1, 2.5, 3, 6])
WEIGHTS = np.array([0.3, 0.001, 0.2, 0.5, 0.002, 0.1, 0.6, 0.2])
POWER = 0.8
COX = ProportionalHazards(0.3, WEIGHTS, HazardBasis(KNOTS, 8, POWER))


def compute_hazard(time):
    knots = np.pad(KNOTS**POWER, 3, mode="edge")
    spline = interpolate.BSpline(knots, WEIGHTS * 4 / (knots[4:] - knots[:-4]), 3)
    return np.exp(0.3) * spline(np.clip(time, KNOTS[0], KNOTS[-1]) ** POWER) * POWER * time ** (POWER - 1)


def compute_survival(time):
    return np.exp(-integrate.quad(compute_hazard, 0, time, points=KNOTS[time > KNOTS])[0])


def test_density_and_tails_match_the_integrated_hazard():
    times = np.array([1e-6, 0.2, 1, 2.9, 8, 11])
    survival, hazard = (np.array([*map(function, times)]) for function in (compute_survival, compute_hazard))
    assert COX.log_survival(times).value == pytest.approx(np.log(survival))
    assert COX.log_cdf(times).value == pytest.approx(np.log1p(-survival))
    assert COX.log_density(times).value == pytest.approx(np.log(hazard * survival))


@pytest.mark.parametrize(("low", "high"), [(None, None), (0.7, None), (0.7, 5), (None, 20)])
def test_moments_and_draws_are_those_of_the_restricted_time(low, high):
    distribution = d.Truncated(COX, low=low, high=high) if low or high else COX
    start, end = low or 0, min(high or 8, 8)
    first, last = compute_survival(start), compute_survival(high) if high else 0
    times = start + (end - start) * np.linspace(0, 1, 4001) ** 2  # S has an infinite slope at 0.
    survival = (np.exp(COX.log_survival(times).value) - last) / (first - last)
    mean = start + integrate.simpson(survival, x=times)
    second_moment = start**2 + integrate.simpson(2 * times * survival, x=times)
    assert distribution.mean().value == pytest.approx(mean, 1e-6)
    assert distribution.variance().value == pytest.approx(second_moment - mean**2, 1e-6)
    assert distribution.describe_mean() == "restricted mean survival time up to 8"
    draws = sample_distribution(distribution, {}, (20_000,), np.random.default_rng(0))
    assert stats.kstest(draws, lambda x: np.exp(distribution.log_cdf(x).value)).pvalue > 0.001


@pytest.mark.parametrize("origin", [0.03, 0.1])
def test_probabilities_are_conditional_on_survival_to_the_origin(origin):
    delayed = ProportionalHazards(0.3, WEIGHTS, HazardBasis(KNOTS, 8, POWER, origin))
    expected, times = d.Truncated(COX, low=origin), np.array([origin, 0.11, 2, 9])
    assert delayed.log_density(times).value == pytest.approx(expected.log_density(times).value)
    assert delayed.log_survival(np.array([origin / 2, origin])).value == pytest.approx(0)
    assert delayed.mean().value == pytest.approx(expected.mean().value)
    draws = sample_distribution(delayed, {}, (20_000,), np.random.default_rng(0))
    assert stats.kstest(draws, lambda x: np.exp(expected.log_cdf(x).value)).pvalue > 0.001


def test_draws_far_in_the_tail_follow_the_conditional_distribution():
    frail = ProportionalHazards(np.array([4.0, 5.0]), WEIGHTS, HazardBasis(KNOTS, 8, POWER))
    distribution = d.Truncated(frail, low=np.array([2.0, 5.0]), high=np.array([np.inf, 5.01]))
    draws = sample_distribution(distribution, {}, (5000, 2), np.random.default_rng(0))
    assert stats.kstest(np.exp(distribution.log_cdf(draws).value).ravel(), "uniform").pvalue > 0.001


def test_inversion_recovers_times_for_a_batch_of_weights():
    rng, basis = np.random.default_rng(1), HazardBasis(KNOTS, 8, POWER)
    weights, times = np.exp(3 * rng.normal(size=(50, 1, 8))), np.exp(rng.uniform(-12, 3, (50, 40)))
    targets = (basis.evaluate_splines(times)[0] * weights).sum(axis=-1)
    assert basis.invert_mixture(weights, targets) == pytest.approx(times, rel=1e-5)
