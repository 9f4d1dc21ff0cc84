import numpy as np
import posteriors
import pytest
from hypothesis import given, strategies as st
from scipy import stats

import bayesvet as bv
from bayesvet.errors import BayesvetWarning, OptionError
from bayesvet.graph.node import variable
from bayesvet.inference.mcmc.conjugacy import find_dependencies
from bayesvet.inference.mcmc.gibbs import SweepPlan
from bayesvet.posterior.posterior import Posterior

RNG = np.random.default_rng(3)
GROUP = np.arange(60) % 6
X, Y = RNG.normal(size=(2, 60))
COUNTS, BINARY = RNG.poisson(2, 60), RNG.integers(0, 2, 60)
GAMMA, NORMAL, BETA = bv.Gamma(shape=2, rate=1), bv.Normal(0, 1), bv.Beta(2, 3)


@bv.model
def one_parameter(prior, likelihood, data, shape=6):
    bv.observe("y", likelihood(bv.param("x", prior, shape=shape)), data)


def assert_uniform(probabilities):
    """Assert that `probabilities`, the exact CDF at independent draws, are uniform."""
    assert stats.kstest(probabilities.ravel(), "uniform").pvalue > 1e-4


@pytest.mark.parametrize(
    ("prior", "likelihood", "data", "label"),
    [
        (NORMAL, lambda x: bv.Normal(x[GROUP] * X + x[0], 2), Y, "normal"),
        (bv.LogNormal(0, 1), lambda x: bv.Normal(np.log(x)[GROUP], 2), Y, "normal"),
        (GAMMA, lambda x: bv.Poisson(mean=x[GROUP] * np.exp(X)), COUNTS, "gamma"),
        (GAMMA, lambda x: bv.Exponential(rate=x[GROUP]), np.exp(Y), "gamma"),
        (GAMMA, lambda x: bv.Normal(0, 1 / np.sqrt(x[GROUP])), Y, "gamma"),
        (GAMMA, lambda x: bv.Normal(0, x[GROUP] ** -0.5), Y, "gamma"),
        (bv.InverseGamma(shape=2, scale=1), lambda x: bv.Normal(0, np.sqrt(x[GROUP])), Y, "inverse-gamma"),
        (bv.Flat(0), lambda x: bv.Normal(0, x[GROUP]), Y, "generalised gamma"),
        (BETA, lambda x: bv.Bernoulli(p=x[GROUP]), BINARY, "beta"),
        (BETA, lambda x: bv.Bernoulli(p=x), BINARY.reshape(10, 6), "beta"),
        (bv.Uniform(0, 1), lambda x: bv.Binomial(20, p=x[GROUP]), COUNTS, "beta"),
        # Each of these looks conjugate, and is not.
        (NORMAL, lambda x: bv.Normal(x[0] * x[1], 1), Y, "slice"),
        (NORMAL, lambda x: bv.Normal(np.exp(x)[0] / np.exp(x)[1], 1), Y, "slice"),
        (NORMAL, lambda x: bv.Normal(np.where(x > 0, x, 0)[GROUP], 1), Y, "slice"),
        (NORMAL, lambda x: bv.Truncated(bv.Normal(x[GROUP], 1), low=-9), Y, "slice"),
        (NORMAL, lambda x: bv.Poisson(log_mean=x[GROUP]), COUNTS, "slice"),
        (GAMMA, lambda x: bv.Poisson(mean=x[GROUP] + 1), COUNTS, "slice"),
        (GAMMA, lambda x: bv.Poisson(mean=x[0] + x[1]), COUNTS, "slice"),
        (GAMMA, lambda x: bv.Normal(0, x[GROUP]), Y, "slice"),
        (GAMMA, lambda x: bv.Uniform(-9 * x[GROUP], 9 * x[GROUP]), Y, "slice"),
        (bv.Truncated(GAMMA, low=1), lambda x: bv.Poisson(mean=x[GROUP]), COUNTS, "slice"),
        (BETA, lambda x: bv.Bernoulli(p=0.5 * x[GROUP]), BINARY, "slice"),
        (BETA, lambda x: bv.Bernoulli(p=0.2 + 0.8 * x[GROUP]), BINARY, "slice"),
    ],
)
def test_conjugacy_is_recognised_where_it_holds_and_only_there(prior, likelihood, data, label):
    assert SweepPlan(Posterior(one_parameter(prior, likelihood, data), recentre=False)).labels == {"x": label}


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_exact_draws_of_variances_hold_in_any_unit(unit):
    prior = bv.InverseGamma(shape=2, scale=unit**2)
    fit = bv.fit(
        one_parameter(prior, lambda x: bv.Normal(0, np.sqrt(x[GROUP])), Y * unit), method="gibbs", seed=1
    )
    assert_uniform(stats.invgamma(7, scale=1 + np.bincount(GROUP, Y**2) / 2).cdf(fit["x"] / unit**2))


def test_exact_draws_of_group_probabilities():
    fit = bv.fit(one_parameter(BETA, lambda x: bv.Bernoulli(p=x[GROUP]), BINARY), method="gibbs", seed=1)
    successes = np.bincount(GROUP, BINARY)
    assert_uniform(stats.beta(2 + successes, 13 - successes).cdf(fit["x"]))


def test_many_group_means_are_drawn_in_one_update_with_weights_and_tempering():
    y, weights = np.linspace(-3, 3, 300), np.arange(300) % 3
    model = one_parameter(NORMAL, lambda x: bv.Normal(x, 1), y, shape=300).with_weights({"y": weights})
    fit = bv.fit(model, method="gibbs", seed=1, temper=0.5)
    precision = 1 + weights / 2
    assert_uniform(stats.norm(y * weights / 2 / precision, precision**-0.5).cdf(fit["x"][:, :20]))
    assert fit.stats["n_steps"].max() == 3


def test_vectorised_slice_updates_match_quadrature():
    model = one_parameter(NORMAL, lambda x: bv.Poisson(log_mean=x[GROUP]), COUNTS)
    model = model.with_weights({"y": np.arange(60) < 40})
    assert len(SweepPlan(Posterior(model)).updates) == 1
    draws = bv.fit(model, method="gibbs", seed=1)["x"][:, ::5]
    grid = np.linspace(-3, 3, 60001)
    for group in range(6):
        counts = COUNTS[:40][GROUP[:40] == group]
        cdf = np.cumsum(np.exp(counts.sum() * grid - len(counts) * np.exp(grid) - grid**2 / 2))
        assert_uniform(np.interp(draws[..., group], grid, cdf / cdf[-1]))


def test_hierarchical_model_reports_its_updates_and_matches_nuts():
    @bv.model
    def groups():
        mean = bv.param("mean", bv.Normal(0, 5))
        slope = bv.param("slope", bv.StudentT(3, 0, 1))
        between = bv.param("between", bv.InverseGamma(shape=4, scale=2))
        precision = bv.param("precision", GAMMA)
        effect = bv.param("effect", bv.Normal(mean, np.sqrt(between)), shape=6)
        bv.observe("y", bv.Normal(effect[GROUP] + slope * X, precision**-0.5), Y)

    fit, nuts = bv.fit(groups(), method="gibbs", seed=1), bv.fit(groups(), seed=1)
    assert fit.run.tuned["updates"] == {
        "mean": "normal",
        "slope": "slice",
        "between": "inverse-gamma",
        "precision": "gamma",
        "effect": "normal",
    }
    assert "Exact normal conditionals: `mean`, `effect`." in repr(fit)
    assert "Slice updates: `slope`." in repr(fit)
    assert posteriors.find_mismatches(fit, posteriors.summarise_draws(nuts, nuts.names)) == []


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=6))
def test_elements_are_independent_unless_some_term_reads_two(pairs):
    first, second = np.array(pairs).T
    x = variable("x", (5,))
    term = np.concatenate([np.exp(x[first]) * x[second], np.ones(1)])
    dependencies = find_dependencies([term], x, np.arange(5))
    if (first == second).all():
        assert dependencies[term].tolist() == [*first, -1]
    else:
        assert dependencies is None


def test_improper_conditional_warns():
    model = one_parameter(bv.Flat(), lambda x: bv.Normal(x[0] + x[1], 1), Y, shape=2)
    with pytest.warns(BayesvetWarning, match="cannot be trusted"):
        bv.fit(model, method="gibbs", seed=1)


def test_gibbs_has_no_target_acceptance():
    with pytest.raises(OptionError, match="target_accept"):
        bv.fit(one_parameter(NORMAL, lambda x: bv.Normal(x[GROUP], 1), Y), method="gibbs", target_accept=0.9)
