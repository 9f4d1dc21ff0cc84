import itertools

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats

from bayesvet.errors import DataError
from bayesvet.stats.uniformity import check_rank_uniformity, check_uniformity


def test_p_values_equal_full_enumeration():
    samples = np.array(list(itertools.product(range(4), repeat=6)))
    counts = (samples[:, :, None] <= np.arange(3)).sum(axis=1)
    binomial = stats.binom(6, [0.25, 0.5, 0.75])
    gamma = np.minimum(binomial.cdf(counts), binomial.sf(counts - 1)).min(axis=1).round(12)
    for value, index in zip(*np.unique(gamma, return_index=True), strict=True):
        assert check_rank_uniformity(samples[index], 3).p_value == pytest.approx(np.mean(gamma <= value))


@pytest.mark.parametrize("size", [30, 5000, 300_000])
def test_extreme_p_value_equals_bonferroni_bound_from_scipy(size):
    result = check_uniformity(((np.arange(size) + 0.5) / size) ** np.exp(9 / np.sqrt(size)))
    counts, binomial = np.round(result.ecdf[1:-1] * size), stats.binom(size, result.grid[1:-1])
    bound = 2 * len(counts) * np.minimum(binomial.cdf(counts), binomial.sf(counts - 1)).min()
    assert 1e-22 < bound < 1e-6
    assert result.p_value == pytest.approx(bound, rel=1e-7, abs=0)


@pytest.mark.parametrize("size", [150, 5000, 1_000_000])
def test_bands_have_their_simultaneous_coverage(size):
    rng = np.random.default_rng(0)
    result = check_uniformity(rng.random(size))
    lower, upper = result.band(0.9)
    ecdfs = rng.multinomial(size, np.diff(result.grid), 20_000).cumsum(axis=1) / size
    # 4 standard errors of the simulation.
    assert ((ecdfs >= lower[1:]) & (ecdfs <= upper[1:])).all(axis=1).mean() == pytest.approx(0.9, abs=0.0085)


@given(st.integers(0, 10**6), st.sampled_from([1, 7, 200]), st.floats(0.6, 1.4))
def test_the_ecdf_leaves_the_band_when_the_test_rejects(seed, size, power):
    result = check_uniformity(np.random.default_rng(seed).random(size) ** power)
    lower, upper = result.band(0.95)
    assert ((result.ecdf < lower) | (result.ecdf > upper)).any() == (result.p_value < 0.05)


@pytest.mark.parametrize("max_rank", [1, 9, 250])
def test_discrete_ranks_are_not_rejected_for_being_discrete(max_rank):
    assert check_rank_uniformity(np.tile(np.arange(max_rank + 1), 1000), max_rank).p_value > 0.99


@pytest.mark.parametrize(("a", "b"), [(0.7, 0.7), (1.5, 1.5), (1, 1.3)])
def test_dispersion_errors_and_bias_are_detected(a, b):
    assert check_uniformity(np.random.default_rng(0).beta(a, b, 2000)).p_value < 1e-4


def test_boundary_values_are_counted():
    assert check_uniformity(np.zeros(50)).p_value < 1e-20
    assert check_uniformity(np.ones(50)).p_value < 1e-20


def test_invalid_input_error_names_the_argument():
    with pytest.raises(DataError, match=r"`values\[1\]` is nan"):
        check_uniformity([0.5, np.nan])
    with pytest.raises(DataError, match=r"`ranks\[0\]` is 11"):
        check_rank_uniformity([11], 10)
    with pytest.raises(DataError, match="must be integers"):
        check_rank_uniformity([1.5], 10)
