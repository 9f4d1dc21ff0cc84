"""Sum-to-zero coordinates of crossed factors: a change of variables that removes their ridge with the intercept."""

import copy

import numpy as np
import pytest
from change_of_variables import assert_a_random_centring_keeps_the_posterior

import bayesvet as bv
from bayesvet.posterior.posterior import Posterior

RNG = np.random.default_rng(0)
G, H, X = RNG.integers(0, 3, 60), RNG.integers(0, 4, 60), RNG.normal(size=60)
TABLE = {"y": RNG.poisson(3, 60), "x": X, "g": G, "h": H, "cell": 2 * G + (X > 0), "w": G % 2}


@bv.model
def crossed(form, y=TABLE["y"]):
    a, b = (bv.param(name, bv.Normal(0, 1)) for name in "ab")
    s, t = (bv.param(name, bv.Uniform(0, 100)) for name in "st")
    if form == "own means":
        u, v = bv.param("u", bv.Normal(10 * a, s), shape=3), bv.param("v", bv.Normal(10 * b, t), shape=4)
    elif form == "non-centred":
        u = a + s * bv.param("u", bv.Normal(0, 1), shape=3)
        v = t * bv.param("v", bv.Normal(0, 1), shape=4)
    else:
        u, v = bv.param("u", bv.Normal(0, s), shape=3), bv.param("v", bv.Normal(0, t), shape=4)
    bv.observe("y", bv.StudentT(30, u[G] + v[H], 1), y)


def build_regression(terms, **options):
    return bv.regression(f"y ~ {terms}", TABLE, "poisson", **options)


BOTH = ["Intercept|g", "Intercept|h"]
CASES = {
    "own means": (lambda: crossed("own means"), ["u", "v"]),
    "non-centred": (lambda: crossed("non-centred"), ["u", "v"]),
    "no intercept": (lambda: crossed("no intercept"), []),
    "formula": (lambda: build_regression("x + w + (1 | g) + (1 | h)"), BOTH),
    "bounded slope": (lambda: build_regression("x + (1 | g) + (1 | h)", priors={"x": "HalfNormal(1)"}), BOTH),
    "slopes": (lambda: build_regression("x + (x || g) + (x | h)"), ["Intercept|g", "x|g"]),
    "nested and crossed": (
        lambda: build_regression("(1 | g) + (1 | cell) + (1 | h)"),
        [*BOTH, "Intercept|cell"],
    ),
    "prior only": (lambda: copy.replace(crossed("own means"), temper=0.0), []),
    "only nested": (lambda: build_regression("(1 | g) + (1 | cell)"), []),
    "held-out level": (
        lambda: build_regression("(1 | g) + (1 | h)").with_mask({"y": G > 0}),
        ["Intercept|h"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_posterior_is_unchanged(name):
    build_model, expected = CASES[name]
    coordinates = Posterior(model := build_model(), marginalise=True).coordinates
    assert {name for name, part in coordinates.items() if part.sums_to_zero} == set(expected)
    assert_a_random_centring_keeps_the_posterior(model, np.random.default_rng(1), marginalise=True)


@pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
def test_factors_with_their_own_means_mix_in_short_trajectories_and_extend():
    fit = bv.fit(crossed("own means"), seed=1, draws=200)
    assert fit.run.tuned["sum_to_zero"] == ["u", "v"]
    assert fit.stats["n_steps"].mean() < 16 and bv.ess(fit["a"]) > 1000
    assert bv.extend(fit, 10).run.notes == fit.run.notes


def test_a_narrow_prior_for_the_intercept_centres_the_means():
    """Non-centred means would lie on a curved ridge with their sds, and need a smaller step size."""
    table = TABLE | {"y": np.random.default_rng(1).poisson(np.exp(2 + G - H / 2))}
    model = bv.regression("y ~ (1 | g) + (1 | h)", table, "poisson", priors={"Intercept": "Normal(0, 0.1)"})
    fit = bv.fit(model, seed=1, draws=200)
    assert fit.run.tuned["centring"]["Intercept|g"][0] > 0.9 and fit.stats["n_steps"].mean() < 16
