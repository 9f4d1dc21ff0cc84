"""`rescale_prior` against the families that it should produce."""

import numpy as np
import pytest
from scipy import stats

import bayesvet as bv


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        (bv.Normal(1, 2), stats.norm(1, 6)),
        (bv.StudentT(4, 1, 2), stats.t(4, 1, 6)),
        (bv.HalfCauchy(2), stats.halfcauchy(0, 6)),
        (bv.LogNormal(0, 2), stats.lognorm(6)),
        (bv.Exponential(rate=2), stats.expon(0, 1.5)),
        (bv.Beta(6, 3), stats.beta(2, 1)),
        (bv.Truncated(bv.Normal(0, 2), low=0, high=3), stats.truncnorm(0, 0.5, 0, 6)),
        (bv.Uniform(0, 2), stats.uniform(0, 2)),
        (bv.InverseGamma(shape=2, scale=3), stats.invgamma(2, scale=3)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_rescaling_by_three_gives_the_expected_density_and_preserves_the_original(prior, expected):
    x, original_text = [0.2, 0.9], repr(prior)
    np.testing.assert_allclose(prior.rescale_prior(3).log_probability(x).value, expected.logpdf(x))
    assert repr(prior) == repr(prior.rescale_prior(1)) == original_text


def test_an_array_of_factors_rescales_each_element():
    assert bv.Normal(0, 2).rescale_prior(np.array([1, 3])).variance().value.tolist() == [4, 36]


def test_ordered_elements_share_one_factor_and_stay_normalised():
    prior, x = bv.Ordered(bv.Normal(0, 2)).rescale_prior(np.array([1, 3])), [-1, 2]
    assert float(prior.log_probability(x)) == pytest.approx(stats.norm(0, 6).logpdf(x).sum() + np.log(2))
