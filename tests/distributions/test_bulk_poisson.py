"""The bulk Poisson generator, against SciPy's distribution function."""

import numpy as np
import pytest
from scipy import stats

import bayesvet as bv
from bayesvet.models.simulation import sample_distribution
from bayesvet.rng.poisson import MAX_INVERSION_MEAN, sample_poisson


def compute_chi_square_p_value(draws, reference):
    """Return the chi-square p-value over bins that extend far into both tails."""
    tail = np.array([1e-5, 1e-4, 1e-3])
    edges = np.unique(reference.ppf([*tail, *np.linspace(0.01, 0.99, 99), *(1 - tail)]))
    counts = np.bincount(np.searchsorted(edges, draws.ravel()), minlength=len(edges) + 1)
    return stats.chisquare(counts, draws.size * np.diff([0, *reference.cdf(edges), 1])).pvalue


@pytest.mark.parametrize("mean", [0.01, 1, 7.5, 30, MAX_INVERSION_MEAN - 0.01, MAX_INVERSION_MEAN, 1e9])
def test_draws_are_poisson_on_both_sides_of_the_inversion_threshold(mean):
    draws = sample_poisson(np.random.default_rng(0), np.array(mean), (4 * 10**6,))
    assert (draws == np.rint(draws)).all()
    assert compute_chi_square_p_value(draws, stats.poisson(mean)) > 0.001


def test_means_broadcast_and_are_not_mutated():
    means = np.array([0, 1e-300, 3, 400.0])
    draws = sample_poisson(np.random.default_rng(0), means[:, None], (4, 50_000))
    assert means.tolist() == [0, 1e-300, 3, 400]
    assert (np.abs(draws.mean(axis=1) - means) <= 4 * np.sqrt(means / 50_000)).all()


def test_bulk_negative_binomial_draws_match_scipy():
    y = sample_distribution(
        bv.NegativeBinomial(mean=20, shape=1.5), {}, (1000, 1000), np.random.default_rng(0)
    )
    assert compute_chi_square_p_value(y, stats.nbinom(1.5, 1.5 / 21.5)) > 0.001
