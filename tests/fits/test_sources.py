"""Both sources against SciPy, for a weighted, tempered model with vector, matrix and multivariate outcomes."""

import copy

import numpy as np
import pytest
from scipy import stats

import bayesvet as bv
from bayesvet.fits.sources import ModelSource, StoredSource, get_source

RNG = np.random.default_rng(1)
X = RNG.normal(size=7)
DATA = {"vector": RNG.normal(size=7), "matrix": RNG.normal(size=(7, 3)), "pairs": RNG.normal(size=(7, 2))}
WEIGHTS = np.array([1.0, 2, 0, 1, 3, 1, 1])
SLOPES = 50 * RNG.normal(size=(2, 30))
MEANS = SLOPES.reshape(-1, 1) * X
LOG_LIKELIHOODS = {
    "vector": stats.norm.logpdf(DATA["vector"], MEANS),
    "matrix": stats.norm.logpdf(DATA["matrix"], MEANS[..., None]),
    "pairs": stats.norm.logpdf(DATA["pairs"], MEANS[..., None]).sum(axis=-1),
}


@bv.model
def three_outcomes():
    mean = bv.param("slope", bv.Normal(0, 2)) * X
    bv.observe("vector", bv.Normal(mean, 1), DATA["vector"])
    bv.observe("matrix", bv.Normal(mean[:, None], 1), DATA["matrix"])
    bv.observe("pairs", bv.MultivariateNormal(mean[:, None] * np.ones(2), cov=np.eye(2)), DATA["pairs"])


@pytest.fixture(scope="module", params=[ModelSource, StoredSource])
def source(request):
    model = copy.replace(three_outcomes().with_weights({"vector": WEIGHTS}), temper=0.5)
    fit = bv.Fit({"slope": SLOPES}, model=model)
    source = get_source(fit if request.param is ModelSource else bv.load(fit.to_datatree()))
    assert isinstance(source, request.param)
    return source


@pytest.mark.parametrize("name", DATA)
def test_readers_by_element_draw_and_row_agree_with_scipy(source, name):
    expected = LOG_LIKELIHOODS[name]
    read, blocks = source.build_likelihood_reader(name)
    np.testing.assert_allclose(np.vstack([read(block) for block in blocks]).T, expected.reshape(60, -1))
    np.testing.assert_allclose(np.vstack([x for _, x in source.iterate_log_likelihood(name)]), expected)

    indices = np.array([0, 29, 30, 59])
    block = source.build_predictive_reader(name, indices, 3)(slice(2, 5), np.random.default_rng(2))
    np.testing.assert_allclose(block.log_likelihood, expected[indices, 2:5].reshape(4, -1))
    assert block.replicates.shape[2] == (2 if name == "pairs" else 1)
    assert np.abs(block.replicates.reshape(4, 3, -1) - MEANS[indices, 2:5, None]).max() < 5


def test_totals_include_weights_and_tempering(source):
    unweighted = LOG_LIKELIHOODS["matrix"].sum(axis=(1, 2)) + LOG_LIKELIHOODS["pairs"].sum(axis=1)
    expected = 0.5 * (LOG_LIKELIHOODS["vector"] @ WEIGHTS + unweighted)
    np.testing.assert_allclose(source.compute_total_log_likelihood(), expected)
    np.testing.assert_allclose(source.get_variable("vector").powers, 0.5 * WEIGHTS)
    log_prior = source.compute_log_priors()["slope"]
    np.testing.assert_allclose(log_prior, stats.norm.logpdf(SLOPES.reshape(-1, 1), 0, 2))


def test_single_log_likelihood_is_paired_with_the_only_outcome_of_its_shape():
    log_likelihood = LOG_LIKELIHOODS["vector"][None]
    groups = {"log_likelihood": {"log_lik": log_likelihood}, "observed_data": {"y": X, "n": np.array([7])}}
    source = StoredSource.from_groups(groups)
    assert source.get_variable("log_lik").values is X
    assert source.find_array("log_likelihood", "y") is log_likelihood
    groups["observed_data"]["x"] = -X
    assert source.get_variable("log_lik").values is None
