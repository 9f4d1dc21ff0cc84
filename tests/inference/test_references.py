"""Reference posteriors, sampled with the default options."""

import numpy as np
import posteriors
import pytest
from scipy import stats

import bayesvet as bv

SCHOOLS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def assert_mean(draws, expected):
    assert abs(np.mean(draws) - expected) < 4.5 * bv.mcse(draws * 1.0)


@pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
@pytest.mark.parametrize("name", posteriors.MODELS)
def test_reference_posterior(reference_directory, name):
    posterior = posteriors.load_posterior(reference_directory, name)
    assert posteriors.find_mismatches(bv.fit(posterior.model(), seed=1), posterior.reference) == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
def test_all_references_match_on_five_seeds_and_nearly_all_pass_their_diagnosis(reference_directory):
    pass_count = 0
    for name in posteriors.MODELS:
        posterior = posteriors.load_posterior(reference_directory, name)
        for seed in range(1, 6):
            fit = bv.fit(posterior.model(), seed=seed)
            assert posteriors.find_mismatches(fit, posterior.reference) == [], (name, seed)
            pass_count += bv.diagnose(fit).ok
    assert pass_count >= 66


def test_centred_eight_schools_reaches_the_neck_of_the_funnel_without_divergences():
    fits = [bv.fit(posteriors.eight_schools(*SCHOOLS), seed=seed) for seed in range(10)]
    assert_mean(np.vstack([fit["tau"] for fit in fits]) < 0.5, 0.1012)  # by quadrature
    assert sum(not fit.stats["diverging"].any() for fit in fits) >= 8
    assert "`theta` was sampled" in repr(fits[0])


def test_funnel_marginal_matches_its_closed_form():
    @bv.model
    def funnel():
        v = bv.param("v", bv.Normal(0, 3))
        bv.param("x", bv.Normal(0, np.exp(v / 2)), shape=9)

    v = bv.fit(funnel(), seed=1)["v"]
    for threshold in (-6, -3, 0, 3, 6):
        assert_mean(v < threshold, stats.norm.cdf(threshold, scale=3))


def test_a_conjugate_posterior_with_few_gradients():
    y = np.array([3, 0, 5, 2, 4])

    @bv.model
    def counts():
        bv.observe("y", bv.Poisson(mean=bv.param("rate", bv.Gamma(shape=2, rate=1))), y)

    fit = bv.fit(counts(), seed=1)
    for probability in (0.02, 0.5, 0.98):
        assert_mean(fit["rate"] < stats.gamma.ppf(probability, 2 + y.sum(), scale=1 / 6), probability)
    assert fit.stats["n_steps"].mean() < 4


def test_long_trajectories_are_not_truncated():
    @bv.model
    def correlated():
        bv.param("x", bv.MultivariateNormal(np.zeros(2), cov=[[1, 0.9999], [0.9999, 1]]))

    fit = bv.fit(correlated(), seed=1, metric="diagonal")
    assert fit.stats["n_steps"].max() > 127
    assert_mean(fit["x"][..., 0] ** 2, 1)


@pytest.mark.parametrize(("seed", "centred"), [(1, True), (2, True), (1, False), (2, False)])
def test_informative_groups_mix_well_with_the_intercept(seed, centred):
    rng = np.random.default_rng(seed)
    group, means = np.repeat(np.arange(100), 20), rng.normal(1000, 100, 100)

    @bv.model
    def tight(y):
        intercept = bv.param("intercept", bv.Flat())
        s = 100 * bv.param("s", bv.LogNormal(0, 1))
        effect = bv.param("effect", bv.Normal(0, s if centred else 1), shape=100) * (1 if centred else s)
        bv.observe("y", bv.Normal(intercept + effect[group], 1), y)

    y = rng.normal(means[group], 1)
    fit = bv.fit(tight(y), seed=seed)
    assert bv.diagnose(fit).ok
    assert_mean(fit["intercept"], y.mean())  # exact for a balanced design
    assert fit.stats["n_steps"].mean() < 32
