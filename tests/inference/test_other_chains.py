"""Requirements shared by static HMC, Metropolis, Gibbs and Riemannian HMC."""

import numpy as np
import posteriors
import pytest
from scipy import stats

import bayesvet as bv
from bayesvet.errors import OptionError
from bayesvet.inference.mcmc import synchronous

METHODS = ["hmc", "metropolis", "gibbs", "rmhmc"]
RNG = np.random.default_rng(7)
X = np.column_stack([np.ones(30), RNG.normal(3, 1, 30)])
Y = X @ [1.0, -0.5] + RNG.normal(size=30)
COUNTS, EXPOSURE = np.array([0, 3, 1, 7]), np.array([0.5, 2.0, 1.0, 4.0])


@bv.model
def conjugate_pairs():
    beta = bv.param("beta", bv.Normal(0, 2), shape=2)
    bv.observe("y", bv.Normal(X @ beta, 1), Y)
    rate = bv.param("rate", bv.Gamma(shape=2, rate=1))
    bv.observe("counts", bv.Poisson(mean=rate * EXPOSURE), COUNTS)
    p = bv.param("p", bv.Beta(0.5, 2))
    bv.observe("successes", bv.Binomial(10, p=p), 1)
    variance = bv.param("variance", bv.InverseGamma(shape=3, scale=2))
    bv.observe("z", bv.Normal(0, np.sqrt(variance)), Y[:6])


def assert_quantiles_match(draws, exact):
    """Each of five quantiles has its probability, within 4.5 Monte Carlo standard errors."""
    for probability in (0.025, 0.25, 0.5, 0.75, 0.975):
        is_below = draws < exact.ppf(probability)
        error = is_below.mean(axis=1).std(ddof=1) / np.sqrt(len(draws))
        min_error = np.sqrt(probability * (1 - probability) / draws.size)
        assert abs(is_below.mean() - probability) < 4.5 * max(error, min_error)


@pytest.mark.parametrize("method", METHODS)
def test_conjugate_posteriors_are_recovered(method):
    fit = bv.fit(conjugate_pairs(), method=method, seed=1, draws=1500)
    covariance = np.linalg.inv(X.T @ X + np.eye(2) / 4)
    mean = covariance @ X.T @ Y
    for contrast in ([1, 0], [0, 1], [1, 3]):
        exact = stats.norm(contrast @ mean, np.sqrt(contrast @ covariance @ contrast))
        assert_quantiles_match(fit["beta"] @ contrast, exact)
    assert_quantiles_match(fit["rate"], stats.gamma(2 + COUNTS.sum(), scale=1 / (1 + EXPOSURE.sum())))
    assert_quantiles_match(fit["p"], stats.beta(1.5, 11))
    assert_quantiles_match(fit["variance"], stats.invgamma(6, scale=2 + Y[:6] @ Y[:6] / 2))
    assert bv.diagnose(fit).ok


@pytest.mark.parametrize("method", METHODS)
def test_kidiq_matches_its_reference(method, reference_directory):
    posterior = posteriors.load_posterior(reference_directory, "kidiq")
    fit = bv.fit(posterior.model(), method=method, seed=1)
    assert posteriors.find_mismatches(fit, posterior.reference) == []


@pytest.mark.parametrize("method", METHODS)
def test_a_seed_gives_the_same_draws_on_any_number_of_cores(method, monkeypatch):
    monkeypatch.setattr(synchronous, "MIN_THREAD_COST", 0)
    fits = []
    for core_count in (1, 3):
        monkeypatch.setattr("os.process_cpu_count", lambda core_count=core_count: core_count)
        fits.append(bv.fit(conjugate_pairs(), method=method, seed=2, chains=20))
    np.testing.assert_array_equal(fits[0]["beta"], fits[1]["beta"])


@pytest.mark.parametrize("method", METHODS)
def test_an_extended_fit_keeps_its_draws_its_tuning_and_its_notes(method):
    fit = bv.fit(conjugate_pairs(), method=method, seed=3)
    extended = bv.extend(fit, 100)
    np.testing.assert_array_equal(extended["p"][:, :-100], fit["p"])
    assert extended.run.notes == fit.run.notes
    assert len(extended.run.findings) == len(fit.run.findings)
    assert extended.run.tuned.get("step_size") == pytest.approx(fit.run.tuned.get("step_size"))
    assert_quantiles_match(extended["p"][:, -100:], stats.beta(1.5, 11))


@pytest.mark.parametrize("method", ["metropolis", "gibbs"])
def test_draws_stay_within_the_support(method):
    @bv.model
    def truncated():
        x = bv.param("x", bv.Normal(0, 1))
        bv.factor("boundary", np.where(x > 0, 0, -np.inf))

    assert_quantiles_match(bv.fit(truncated(), method=method, seed=1)["x"], stats.halfnorm())


@pytest.mark.parametrize("method", ["hmc", "rmhmc"])
def test_step_count_is_jittered_around_the_option(method):
    steps = bv.fit(conjugate_pairs(), method=method, seed=1, steps=8).stats["n_steps"]
    assert steps.mean() == pytest.approx(8, abs=0.5)
    assert set(range(4, 13)) <= set(steps.flat)
    assert steps.max() == 12


def test_metropolis_with_one_step_stores_every_state():
    fit = bv.fit(conjugate_pairs(), method="metropolis", seed=1, steps=1, draws=5000, target_accept=0.4)
    has_moved = np.diff(fit["p"], axis=1) != 0
    assert has_moved.mean() == pytest.approx(fit.stats["acceptance_rate"].mean(), abs=0.01)
    assert has_moved.mean() == pytest.approx(0.4, abs=0.05)


@pytest.mark.parametrize("method", ["hmc", "metropolis", "rmhmc"])
@pytest.mark.parametrize("steps", [0, 2.5, "8", True, 10**6])
def test_invalid_step_count_raises(method, steps):
    with pytest.raises(OptionError, match="`steps` is"):
        bv.fit(conjugate_pairs(), method=method, steps=steps)
