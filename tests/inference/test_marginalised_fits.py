"""Fits whose normal effects are marginalised, against fits of the same models as written."""

import copy
import os

import numpy as np
import pytest

import bayesvet as bv
from bayesvet.inference import effect_draws
from bayesvet.inference.mcmc.sampler import McmcOptions
from bayesvet.inference.refit import has_converged, refit_model
from bayesvet.stats.convergence import compute_convergence
from bayesvet.stats.screening import screen_convergence

NESTED, CROSSED = "y ~ x + (x | pupil) + (1 | school)", "y ~ x + (1 | pupil) + (1 | rater)"


def simulate_table(pupil_count=40, seed=0):
    rng = np.random.default_rng(seed)
    pupil = np.repeat(np.arange(pupil_count), rng.integers(1, 6, pupil_count))
    x, rater = rng.integers(0, 3, len(pupil)), rng.integers(0, 6, len(pupil))
    y = x + rng.normal(size=pupil_count)[pupil] + rng.normal(size=8)[pupil % 8] + np.sin(rater)
    return {"y": y + rng.normal(size=len(y)), "x": x, "pupil": pupil, "school": pupil % 8, "rater": rater}


def fit_without_marginalisation(model, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(McmcOptions, "can_marginalise", False)
        fit = bv.fit(model, **options)
    assert "marginalised" not in fit.run.tuned
    return fit


@pytest.fixture(scope="module", params=[NESTED, CROSSED])
def fits(request):
    model = bv.regression(request.param, simulate_table())
    return bv.fit(model, seed=1), fit_without_marginalisation(model, seed=2, draws=500)


def assert_same_posterior(first, second):
    """Means and sds agree within 4.5 Monte Carlo errors, which chance exceeds once in 150,000."""
    for name in first.names:
        for kind, statistic in (("mean", np.mean), ("sd", np.std)):
            error = np.hypot(bv.mcse(first[name], kind), bv.mcse(second[name], kind))
            difference = statistic(first[name], axis=(0, 1)) - statistic(second[name], axis=(0, 1))
            assert np.max(np.abs(difference) / error) < 4.5, (name, kind)


def test_posterior_equals_that_of_the_model_as_written(fits):
    fit, written = fits
    assert "pupil" in fit.run.tuned["marginalised"][0] and fit.state.positions.shape[1] <= 11
    assert bv.diagnose(fit).ok and "was marginalised" in str(fit)
    assert_same_posterior(fit, written)
    for name in fit.run.tuned["marginalised"]:
        assert np.shape(fit.run.tuned["centring"][name]) == np.shape(written.run.tuned["centring"][name])


def test_evidence_equals_quadrature():
    y = np.random.default_rng(0).normal(0, 2, 20)

    @bv.model
    def means():
        theta = bv.param("theta", bv.Normal(0, bv.param("tau", bv.Exponential(rate=1))), shape=len(y))
        bv.observe("y", bv.Normal(theta, 1), y)

    tau = np.linspace(0, 20, 4001)
    integrand = np.exp(-tau - (y @ y / (1 + tau**2) + len(y) * np.log(2 * np.pi * (1 + tau**2))) / 2)
    evidence = bv.evidence(bv.fit(means(), seed=1))
    assert evidence.log_value == pytest.approx(np.log(np.trapezoid(integrand, tau)), abs=4 * evidence.se)
    assert evidence.se < 0.01


def test_saved_fits_extend_in_their_own_coordinates(fits):
    for fit in fits:
        loaded = bv.load(fit.to_datatree())
        assert bv.diagnose(loaded)["ess"].value == bv.diagnose(fit)["ess"].value
        extended, expected = bv.extend(loaded, 20), bv.extend(fit, 20)
        assert extended.run.notes == fit.run.notes
        assert extended.state.positions.shape == fit.state.positions.shape
        for name in fit.names:
            np.testing.assert_array_equal(extended[name], expected[name])
            np.testing.assert_array_equal(extended[name][:, :-20], fit[name])


def test_refits_start_from_either_fit_and_draw_a_held_out_group_from_its_prior(fits):
    table = simulate_table()
    model = copy.replace(fits[0].model.with_mask({"y": table["pupil"] != 3}), temper=0.8)
    refits = [refit_model(fit, model, seed) for seed, fit in enumerate(fits)]
    assert all(map(has_converged, refits))
    assert refits[0].run.tuned["warmup"] < refits[1].run.tuned["warmup"]
    assert_same_posterior(*refits)
    effects = refits[0][refits[0].run.tuned["marginalised"][0]][:, :, 3]
    intercepts = np.atleast_3d(effects)[..., 0]
    assert np.std(intercepts / refits[0]["sd(Intercept|pupil)"]) == pytest.approx(1, abs=0.06)


@pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
def test_many_effects_are_the_same_on_any_number_of_cores_and_in_either_layout(monkeypatch):
    model, fits = bv.regression(CROSSED, simulate_table(300)), []
    for core_count in (1, 3):
        monkeypatch.setattr(os, "process_cpu_count", lambda count=core_count: count)
        fits.append(bv.fit(model, seed=1, chains=11, draws=203))
    np.testing.assert_array_equal(*(fit["Intercept|pupil"] for fit in fits))
    loaded = bv.load(fits[0].to_datatree())
    assert bv.diagnose(loaded)["rhat"].value == bv.diagnose(fits[0])["rhat"].value
    monkeypatch.setattr(effect_draws, "_MIN_LANE_ELEMENTS", np.inf)
    assert_same_posterior(fits[0], bv.fit(model, seed=2))


@pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
@pytest.mark.parametrize(
    ("options", "is_marginalised"),
    [({"recentre": False}, False), ({"method": "laplace"}, False), ({"method": "metropolis"}, True)],
)
def test_which_methods_marginalise(options, is_marginalised):
    fit = bv.fit(bv.regression("y ~ x + (1 | pupil)", simulate_table()), seed=1, draws=100, **options)
    assert ("marginalised" in fit.run.tuned) == is_marginalised
    assert fit["Intercept|pupil"].std(axis=(0, 1)).min() > 0.1


def test_screening_finds_each_kind_of_poor_mixing():
    draws = np.random.default_rng(0).normal(1e6, 1, size=(8, 200, 50, 10))
    draws[0, :, 1, 1] += 1
    draws[0, :, 2, 2] = 1e6 + 3 * (draws[0, :, 2, 2] - 1e6)
    draws[:, :, 3, 3] = np.repeat(draws[:, ::4, 3, 3], 4, axis=1)
    draws[:, :, 4, 4], draws[1, 1, 5, 5] = 7, np.inf
    screened, expected = screen_convergence(draws), compute_convergence(draws)
    is_ranked = ~np.isnan(screened.rhat)
    assert is_ranked.diagonal()[1:4].all() and is_ranked.sum() <= 48
    np.testing.assert_array_equal(screened.ess_bulk[is_ranked], expected.ess_bulk[is_ranked])
    np.testing.assert_array_equal(screened[3:], expected[3:])


@pytest.mark.slow
@pytest.mark.parametrize("formula", [NESTED, CROSSED, "y ~ x + (x || pupil) + (x | school)"])
def test_calibration(formula):
    priors = {
        "Intercept": "Normal(0, 1)",
        "x": "Normal(0, 1)",
        "sd": "HalfNormal(1)",
        "sigma": "Gamma(shape=4, rate=4)",
    }
    result = bv.sbc(bv.regression(formula, simulate_table(16), priors=priors), seed=1)
    assert result.p_value > 0.005 and not result.failed_count


@pytest.mark.slow
@pytest.mark.parametrize("formula", ["y ~ (1 | pupil); sigma ~ x", "y ~ (1 | school) + (1 | x); sigma ~ 1"])
def test_calibration_with_a_modelled_sigma_and_with_sum_to_zero_coordinates(formula):
    priors = {"Intercept": "Normal(0, 1)", "sd": "HalfNormal(1)", "sigma_Intercept": "Normal(0, 0.3)"}
    result = bv.sbc(bv.regression(formula, simulate_table(16), priors=priors), seed=1)
    assert result.p_value > 0.005 and not result.failed_count
