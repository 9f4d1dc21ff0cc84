"""Serial processes and correlated errors, against dense multivariate normal and t algebra."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy import linalg, stats

import bayesvet as bv
from bayesvet.distributions.serial.autoregression import Autoregression, run_durbin_levinson
from bayesvet.distributions.serial.errors import CorrelatedErrors
from bayesvet.distributions.serial.process import SeriesLayout
from bayesvet.distributions.serial.unstructured import Unstructured
from bayesvet.graph.node import constant
from bayesvet.models.simulation import sample_distribution
from bayesvet.models.variables import Observed

KINDS = ["ar1", "ar1 irregular", "ar2", "ar3", "unstructured"]


def compute_autocorrelations(coefficients, lag_count):
    """Solve the Lyapunov equation of the companion form, which does not use partial autocorrelations."""
    size = len(coefficients)
    transition = np.vstack([coefficients, np.eye(size)[:-1]])
    covariance = linalg.solve_discrete_lyapunov(transition, np.diag(np.eye(size)[0]))
    values = [(np.linalg.matrix_power(transition, lag) @ covariance)[0, 0] for lag in range(lag_count)]
    return np.array(values) / covariance[0, 0]


def create_process(kind, rng, has_gaps):
    """Return a process over shuffled rows of three series, and its dense correlation matrix."""
    series, times = np.repeat([0, 1, 2], [7, 1, 5]), np.r_[0:7, 3, 2:7].astype(float)
    rows = rng.permutation(13)[: 9 if has_gaps else 13]
    layout = SeriesLayout(series[rows], times[rows] + (kind == "ar1 irregular") * 0.9 * rng.random(len(rows)))
    lags, visits = np.abs(np.subtract.outer(layout.times, layout.times)), layout.times.astype(int)
    if kind == "unstructured":
        matrix = np.corrcoef(rng.normal(size=(7, 12)))
        process, dense = Unstructured(np.linalg.cholesky(matrix), layout), matrix[np.ix_(visits, visits)]
    elif kind == "ar1 irregular":
        process, dense = Autoregression([0.7], layout), 0.7**lags
    else:
        partials = rng.uniform(-0.9, 0.9, int(kind[-1]))
        autocorrelations = compute_autocorrelations(run_durbin_levinson(partials)[0][-1], 7)
        process, dense = Autoregression(partials, layout), autocorrelations[lags.astype(int)]
    return process, dense * np.equal.outer(layout.series, layout.series)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10**6),
    has_gaps=st.booleans(),
    has_mask=st.booleans(),
    family=st.sampled_from(["normal", "lognormal", "t"]),
)
def test_joint_and_conditional_densities_match_dense_algebra(kind, seed, has_gaps, has_mask, family):
    rng = np.random.default_rng(seed)
    process, correlations = create_process(kind, rng, has_gaps)
    series, size = process.layout.series, len(correlations)
    loc, scale, z = rng.normal(size=size), rng.uniform(0.5, 2, size), rng.normal(size=size)
    is_known = rng.random(size) < (0.7 if has_mask else 1)
    marginal = {
        "normal": bv.Normal(loc, scale),
        "lognormal": bv.LogNormal(loc, scale),
        "t": bv.StudentT(4, loc, scale),
    }
    y = np.exp(z) if family == "lognormal" else z
    observed = Observed("y", CorrelatedErrors(marginal[family], process), y, mask=1.0 * is_known)

    def compute_joint(is_included):
        total = -z[is_included].sum() if family == "lognormal" else 0
        for code in np.unique(series[is_included]):
            rows = np.flatnonzero(is_included & (series == code))
            arguments = loc[rows], (correlations * np.outer(scale, scale))[np.ix_(rows, rows)]
            dense = (
                stats.multivariate_t(*arguments, df=4)
                if family == "t"
                else stats.multivariate_normal(*arguments)
            )
            total += dense.logpdf(z[rows])
        return total

    conditionals = [
        compute_joint(is_known | row) - compute_joint(is_known & ~row) for row in np.eye(size, dtype=bool)
    ]
    assert observed.sequential.log_likelihood.value[is_known].sum() == pytest.approx(
        compute_joint(is_known), rel=1e-8
    )
    np.testing.assert_allclose(observed.log_likelihood.value, conditionals, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_simulated_series_have_the_dense_correlations(kind):
    rng, count = np.random.default_rng(1), 20_000
    process, correlations = create_process(kind, rng, has_gaps=True)
    draws = sample_distribution(process, {}, (count, len(correlations)), rng)
    # The standard error of each second moment is at most sqrt(2 / count) = 0.01.
    np.testing.assert_allclose(draws.T @ draws / count, correlations, atol=0.045)


def test_sequential_probabilities_of_simulated_t_errors_are_uniform():
    rng, layout = (
        np.random.default_rng(1),
        SeriesLayout(np.repeat(np.arange(1000), 4), np.tile([0.0, 1, 2, 5], 1000)),
    )
    errors = CorrelatedErrors(bv.StudentT(3, 1, 2), Autoregression([0.8, -0.4], layout))
    (y,) = sample_distribution(errors, {}, (1, len(layout)), rng)
    assert stats.kstest(np.exp(errors.log_cdf(constant(y)).value), "uniform").pvalue > 0.001
