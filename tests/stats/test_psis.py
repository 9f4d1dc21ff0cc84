import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats
from scipy.special import logsumexp, softmax

from bayesvet import loo
from bayesvet.errors import DataError, OptionError
from bayesvet.stats.pareto import compute_tail_length
from bayesvet.stats.psis import PointwiseLoo, compute_loo_terms, get_k_threshold, has_enough_draws, psis

DATA = Path(__file__).parent / "data"
ARRAYS = dict(np.load(DATA / "log_likelihood.npz"))
EXPECTED = json.loads((DATA / "expected.json").read_text())["log_likelihood"]
RECORDED = json.loads((DATA / "recorded.json").read_text())
Y = np.linspace(-1.5, 1.5, 8)
LOG_LIK = stats.norm.logpdf(Y, np.random.default_rng(2).normal(0, 0.3, size=(4, 250, 1)))


def compute_loo(array, *arguments, **options):
    """Call `compute_loo_terms` on an `array` with the stored layout (chain, draw, ...)."""
    terms = compute_loo_terms(array.reshape(*array.shape[:2], -1).transpose(2, 0, 1), *arguments, **options)
    return PointwiseLoo(*(term.reshape(array.shape[2:] + term.shape[1:]) for term in terms))


def compute_reference_psis(log_ratios):
    """Return log weights and k by a direct implementation of the published algorithm."""
    logs = log_ratios - log_ratios.max()
    length = int(np.ceil(min(len(logs) / 5, 3 * np.sqrt(len(logs)))))
    order = np.argsort(logs, kind="stable")
    cutoff = np.exp(logs[order[-length - 1]])
    x = np.exp(logs[order[-length:]]) - cutoff
    grid_size = 30 + int(np.sqrt(length))
    grid = 1 / x[-1] + (1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))) / (
        3 * x[int(length / 4 + 0.5) - 1]
    )
    shapes = np.log1p(-grid[:, None] * x).mean(axis=1)
    theta = grid @ softmax(length * (np.log(-grid / shapes) - shapes - 1))
    shape = np.log1p(-theta * x).mean()
    k = (length * shape + 5) / (length + 10)
    quantiles = stats.genpareto.ppf((np.arange(length) + 0.5) / length, k, cutoff, -shape / theta)
    logs[order[-length:]] = np.minimum(np.log(quantiles), 0)
    return logs - logsumexp(logs), k


@pytest.mark.parametrize("name", EXPECTED)
def test_loo_and_waic_equal_r(name):
    # R's values are recorded to 13 digits.
    expected, fixed, default = EXPECTED[name], compute_loo(ARRAYS[name], 1), compute_loo(ARRAYS[name])
    assert fixed.elpd_loo == pytest.approx(expected["loo_r_eff_1"]["pointwise"], rel=1e-9)
    assert fixed.pareto_k == pytest.approx(expected["loo_r_eff_1"]["pareto_k"], rel=1e-9)
    assert default.r_eff == pytest.approx(expected["loo"]["r_eff"], rel=1e-9)
    assert default.pareto_k == pytest.approx(expected["loo"]["pareto_k"], rel=1e-9)
    assert default.elpd_loo.sum() == pytest.approx(expected["loo"]["elpd"], rel=1e-9)
    assert default.p_waic.sum() == pytest.approx(expected["waic"]["p"], rel=1e-9)
    assert (default.lppd - default.p_waic).sum() == pytest.approx(expected["waic"]["elpd"], rel=1e-9)


def test_monte_carlo_error_and_weights_equal_r():
    result = compute_loo(ARRAYS["normal"])
    assert result.mcse == pytest.approx(RECORDED["mcse_elpd_loo"], rel=1e-9)
    log_weights = psis(-ARRAYS["normal"], result.r_eff).log_weights
    assert log_weights.max(axis=(0, 1)) == pytest.approx(RECORDED["largest_log_weight"], rel=1e-9)


def test_waic_worked_example():
    likelihoods = np.array([[0.30, 0.40, 0.20, 0.50], [0.10, 0.15, 0.05, 0.20], [0.60, 0.55, 0.65, 0.50]])
    result = compute_loo_terms(np.log(likelihoods)[:, None])
    lppd, p_waic = result.lppd.sum(), result.p_waic.sum()
    assert [lppd, p_waic, -2 * (lppd - p_waic)] == pytest.approx([-3.68265, 0.53065, 8.42660], abs=1e-5)


@given(st.integers(0, 10**6), st.integers(30, 3000), st.sampled_from([0.01, 1, 10, 100]), st.booleans())
def test_fast_paths_equal_the_published_algorithm(seed, size, scale, has_ties):
    rng = np.random.default_rng(seed)
    log_lik = scale * rng.normal(size=size)
    if has_ties:
        log_lik[: size // 10] = log_lik[-(size // 10) :]
    log_weights, k = compute_reference_psis(-log_lik)
    smoothed = psis(-log_lik)
    np.testing.assert_allclose(smoothed.log_weights, log_weights, atol=1e-7)
    elpd = logsumexp(log_weights + log_lik)
    mcse = np.sqrt(np.log1p(((np.exp(log_weights + log_lik - elpd) - np.exp(log_weights)) ** 2).sum()))
    for log_ratios in None, np.zeros(size):
        result = compute_loo_terms(log_lik[None, None], 1, log_ratios=log_ratios)
        assert [result.elpd_loo[0], result.pareto_k[0], result.mcse[0]] == pytest.approx(
            [elpd, k, mcse], abs=1e-7
        )


@pytest.mark.parametrize("k", [0.2, 0.7, 1.2])
def test_the_shape_of_a_pareto_sample_is_recovered(k):
    ratios = stats.genpareto.rvs(k, size=(1, 40_000, 10), random_state=np.random.default_rng(0))
    # One estimate from a tail of 600 has sd (1 + k) / sqrt(600).
    assert psis(np.log(ratios)).pareto_k.mean() == pytest.approx(k, abs=4 * (1 + k) / np.sqrt(6000))


def test_constant_likelihood_has_nan_pareto_k():
    modified = LOG_LIK.copy()
    modified[..., 0] = np.log(0.5)
    result = compute_loo(modified, 1)
    assert result.elpd_loo[0] == pytest.approx(np.log(0.5), abs=1e-14)
    assert result.elpd_loo.sum() == pytest.approx(-10.4802, abs=1e-4)
    assert np.isnan(result.pareto_k[0])
    np.testing.assert_array_equal(result.pareto_k[1:], compute_loo(LOG_LIK, 1).pareto_k[1:])
    assert compute_loo(modified).r_eff[0] == 1


@pytest.mark.parametrize("fraction", [0.002, 0.03, 0.5])
def test_two_valued_likelihood_is_exact_with_nan_pareto_k(fraction):
    likelihood = np.where(np.arange(1000) < 1000 * fraction, 0.2, 0.6)
    result = compute_loo_terms(np.log(likelihood)[None, None], 1)
    assert np.isnan(result.pareto_k[0])
    assert result.elpd_loo[0] == pytest.approx(-np.log(np.mean(1 / likelihood)))


def test_dominant_draws_are_flagged_even_among_ties():
    rng = np.random.default_rng(0)
    assert psis(np.append(np.zeros(999), 20)).pareto_k == np.inf
    assert psis(np.append(np.zeros(994), np.full(6, 20))).pareto_k == np.inf
    assert psis(np.append(np.zeros(950), rng.exponential(5, 50))).pareto_k > 0.7
    assert psis(np.append(rng.normal(size=999), 2000)).pareto_k == np.inf
    assert psis(np.append(np.full(998, -np.inf), [0, 1])).pareto_k == np.inf


@pytest.mark.parametrize(("value", "kind"), [(np.nan, "nan"), (-np.inf, "-inf"), (np.inf, r"\+inf")])
def test_non_finite_values_name_observation_kind_and_count(value, kind):
    modified = LOG_LIK.copy()
    modified[0, 0, 2] = value
    result = compute_loo(modified)
    assert np.isnan(result.elpd_loo).tolist() == [row == 2 for row in range(8)]
    assert result.pareto_k[2] == np.inf
    with pytest.raises(DataError, match=f"observation 2 is {kind} in 1 draw"):
        result.require_finite()
    with pytest.raises(DataError, match=r"observation \(0, 2\)"):
        compute_loo(modified.reshape(4, 250, 2, 4)).require_finite()
    with pytest.raises(DataError, match="row 102 is"):
        result.require_finite(lambda index: f"row {100 + index}")


def test_too_few_draws_are_left_unsmoothed():
    result = compute_loo(LOG_LIK[:2, :10], 1)
    assert result.elpd_loo.sum() == pytest.approx(-12.0217, abs=1e-4)
    assert (result.pareto_k == np.inf).all()
    assert not has_enough_draws(20)
    assert has_enough_draws(21)


def test_the_tail_is_capped_at_a_fifth_of_the_draws():
    assert compute_tail_length(1000, 0.001) == 200
    assert compute_loo(LOG_LIK, 0.001).elpd_loo.sum() == pytest.approx(-11.9886, abs=1e-4)


def test_a_tiny_likelihood_does_not_underflow():
    shifted = LOG_LIK - 1000 * (np.arange(8) == 0)
    assert compute_loo(shifted, 1).elpd_loo.sum() == pytest.approx(-1011.9863, abs=1e-4)
    assert compute_loo(shifted).pareto_k == pytest.approx(compute_loo(LOG_LIK).pareto_k)
    assert compute_loo(shifted).r_eff == pytest.approx(compute_loo(LOG_LIK).r_eff)


def test_streamed_blocks_equal_the_whole_array():
    array = np.tile(LOG_LIK[:, :, None], (1, 1, 40, 1)) * np.linspace(1, 2, 40)[:, None]
    unblocked = compute_loo(array)
    assert unblocked.elpd_loo.shape == (40, 8)
    rows = array.reshape(4, 250, -1).transpose(2, 0, 1).copy()
    original = rows.copy()
    for concatenated, expected in zip(
        PointwiseLoo.join([compute_loo_terms(rows[:7]), compute_loo_terms(rows[7:])]), unblocked, strict=True
    ):
        np.testing.assert_allclose(concatenated.ravel(), expected.ravel(), rtol=1e-10)
    np.testing.assert_array_equal(rows, original)


@pytest.mark.parametrize(("eta", "offset"), [(0.3, 0), (1, 0.2), (2, 0.1)])
def test_tempered_and_approximate_posteriors_give_the_closed_form(eta, offset):
    # y ~ Normal(mu, 1) to the power eta, with mu ~ Normal(0, 1).
    posterior = stats.norm(eta * Y.sum() / (1 + 8 * eta), (1 + 8 * eta) ** -0.5)
    source = stats.norm(posterior.mean() + offset, posterior.std() * (1 + 2 * offset))
    mu = source.rvs((4, 5000), random_state=np.random.default_rng(0))
    ratios = posterior.logpdf(mu) - source.logpdf(mu) if offset else None
    result = compute_loo(stats.norm.logpdf(Y, mu[..., None]), log_ratios=ratios, eta=eta)
    precision = 1 + 7 * eta
    exact = stats.norm.logpdf(Y, eta * (Y.sum() - Y) / precision, np.sqrt(1 + 1 / precision))
    assert (np.abs(result.elpd_loo - exact) < 4 * result.mcse).all()
    assert result.mcse.max() < 0.02


def test_threshold_depends_on_the_number_of_draws():
    assert [get_k_threshold(100), get_k_threshold(4000)] == [0.5, 0.7]


def test_nan_ratio_gives_nan_weights():
    result = psis(np.append(np.zeros(99), np.nan))
    assert result.pareto_k == np.inf
    assert np.isnan(result.log_weights).all()


def test_invalid_input_error_names_the_argument():
    with pytest.raises(DataError, match=r"\(1000, 8\)"):
        loo(LOG_LIK.reshape(1000, 8))
    with pytest.raises(DataError, match="at least 2 draws"):
        compute_loo(LOG_LIK[:1, :1])
    with pytest.raises(DataError, match="`log_ratios`"):
        compute_loo(LOG_LIK, log_ratios=np.zeros(3))
    for r_eff in 0, np.nan, "auto", np.ones(3):
        with pytest.raises(OptionError, match="`r_eff`"):
            compute_loo(LOG_LIK, r_eff)
