"""Discrete models with different supports, on simulated data. SciPy gives the probabilities of the common events."""

import numpy as np
import pytest
from scipy import special, stats

import bayesvet as bv

RATINGS = 1 + np.random.default_rng(0).binomial(4, 0.6, 80)


def fit_formula(formula, y, family):
    return bv.fit(bv.regression(f"{formula} ~ 1", {"y": y}, family), seed=1)


def get_scores(rival, fit):
    return bv.compare({"rival": rival, "model": fit}).estimates["model"].pointwise


def compute_expected(event_masses, likelihoods):
    """Return the importance sampling LOO scores from arrays (draw, row)."""
    return pytest.approx(np.log(np.average(event_masses, axis=0, weights=1 / likelihoods)), abs=0.02)


def build_poisson(fit):
    return stats.poisson(np.exp(fit["Intercept"].reshape(-1, 1)))


@bv.model
def sample(y, family):
    bv.observe("y", family(bv.param("Intercept", bv.Normal(0, 2))), y)


def reload_fit(fit, path):
    """Return `fit` as loaded from `path`. A model function is not stored with it."""
    fit.save(path)
    return bv.load(path)


@pytest.mark.parametrize("family", ["ordinal", "categorical"])
def test_counts_are_scored_on_the_cells_of_observed_levels(family):
    y = np.random.default_rng(1).poisson(400, 25)
    levels, indices = np.unique(y, return_inverse=True)
    edges = np.r_[-np.inf, (levels[1:] + levels[:-1]) / 2, np.inf]
    poisson = fit_formula("y", y, "poisson")
    result, draws = (
        bv.compare({"levels": fit_formula("y", y, family), "poisson": poisson}),
        build_poisson(poisson),
    )
    masses = np.diff(draws.cdf(edges))[:, indices]
    assert result.estimates["poisson"].pointwise == compute_expected(masses, draws.pmf(y))
    assert result.winner != "levels"


@pytest.mark.parametrize("limit", [1, 3])
def test_an_upper_limit_includes_the_tail(limit, tmp_path):
    y = np.random.default_rng(2).binomial(limit, 0.6, 50)
    bounded = bv.fit(sample(y, lambda eta: bv.Binomial(limit, logit=eta)), seed=1)
    poisson = bv.fit(sample(y, lambda eta: bv.Poisson(log_mean=eta)), seed=1)
    draws, stored = build_poisson(poisson), reload_fit(bounded, tmp_path / "bounded.nc")
    expected = compute_expected(np.where(y == limit, draws.sf(y - 1), draws.pmf(y)), draws.pmf(y))
    assert get_scores(bounded, poisson) == expected
    assert get_scores(poisson, bounded) == pytest.approx(bv.loo(bounded).pointwise)
    assert bv.compare({"stored": stored, "attached": bounded}).table["reliable"].all()
    detached = reload_fit(poisson, tmp_path / "poisson.nc")
    assert "without its model" in bv.compare({"bounded": bounded, "poisson": detached}).verdict
    if limit == 1:
        assert get_scores(stored, poisson) == expected


def test_an_unused_level_joins_the_event_of_its_neighbour():
    y = np.where(RATINGS < 3, 1, np.where(RATINGS == 3, 3, 4))
    ordinal = fit_formula("C(y, levels=[1, 2, 3, 4])", y, "ordinal")
    cutpoints = np.column_stack([ordinal[f"cutpoint[{k}|{k + 1}]"].ravel() for k in (1, 2, 3)])
    masses = np.diff(special.expit(cutpoints), prepend=0, append=1)
    expected = compute_expected(masses[:, y - 1] + (y == 1) * masses[:, [1]], masses[:, y - 1])
    assert get_scores(fit_formula("y", y, "categorical"), ordinal) == expected


@pytest.mark.parametrize(("response", "successes"), [("I(y - 1)", RATINGS - 1), ("I(5 - y)", 5 - RATINGS)])
def test_numeric_levels_match_an_affine_map(response, successes):
    binomial = fit_formula(f"{response} | trials(4)", RATINGS, "binomial")
    masses = stats.binom.pmf(successes, 4, special.expit(binomial["Intercept"].reshape(-1, 1)))
    assert len(set(RATINGS)) == 5
    assert get_scores(fit_formula("y", RATINGS, "ordinal"), binomial) == compute_expected(masses, masses)
