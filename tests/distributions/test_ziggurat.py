"""The bulk normal generator, against NumPy's bits and the normal distribution function."""

import numpy as np
import pytest
from scipy import stats

import bayesvet as bv
from bayesvet.models.simulation import sample_distribution
from bayesvet.rng import ziggurat


def test_bits_match_numpy_sfc64():
    reference = np.random.SFC64(1)
    state, actual = reference.state["state"]["state"], []
    for _ in range(100):
        bits, state = ziggurat.next_bits(tuple(map(np.uint64, state)))
        actual.append(bits)
    assert actual == reference.random_raw(100).tolist()


def test_all_layers_have_equal_area():
    edges = ziggurat.compute_layer_edges()
    heights = np.exp(-(edges**2) / 2)
    base = edges[1] * heights[1] + np.sqrt(2 * np.pi) * stats.norm.sf(edges[1])
    np.testing.assert_allclose([edges[0] * heights[1], *edges[1:-1] * np.diff(heights[1:])], base, rtol=1e-9)


def test_draws_are_normal_in_the_bulk_and_the_tails():
    rng, counts = np.random.default_rng(0), 0
    tail = np.array([3.3, 3.6, 3.8, 3.95, ziggurat.TAIL_START, 4.15, 4.3, 4.6, np.inf])
    edges = np.concatenate([-tail[::-1], np.linspace(-3, 3, 301), tail])
    for _ in range(40):
        counts += np.histogram(ziggurat.sample_normal(rng, 0, 1, (10**6,)), edges)[0]
    expected = 4e7 * np.diff(stats.norm.cdf(edges))
    assert stats.chisquare(counts, expected).pvalue > 0.001
    assert np.abs((counts - expected) / np.sqrt(expected)).max() < 4.5


def test_draws_and_their_squares_are_uncorrelated_within_and_between_calls():
    rng = np.random.default_rng(0)
    first, second = (ziggurat.sample_normal(rng, 0, 1, (10**6,)) for _ in range(2))
    series = np.array([first[2:], first[1:-1], first[:-2], second[2:]])
    assert np.abs(np.corrcoef([*series, *series**2]) - np.eye(8)).max() < 0.0065


@pytest.mark.parametrize("size", [(40_000,), (200, 200), (50, 20, 40)])
def test_locations_and_scales_broadcast(size):
    loc = np.arange(size[-1])
    scale = np.linspace(1, 2, size[0]).reshape(-1, *[1] * (len(size) - 1))
    z, y = (
        ziggurat.sample_normal(np.random.default_rng(0), *arguments, size)
        for arguments in ((0, 1), (loc, scale))
    )
    np.testing.assert_allclose(y, loc + scale * z, rtol=1e-14)


def test_bulk_log_normal_draws_match_scipy():
    y = sample_distribution(bv.LogNormal(1, 0.5), {}, (100, 1000), np.random.default_rng(0))
    assert stats.kstest(y.ravel(), stats.lognorm(0.5, scale=np.e).cdf).pvalue > 0.001
