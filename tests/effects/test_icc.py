"""`bv.compute_icc` against the closed forms, on simulated data and arbitrary draws."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from simulated_draws import build_arbitrary_fit

import bayesvet as bv

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "x": RNG.normal(1, 1, 48),
        "g": list("stuv") * 12,
        "h": list("pqr") * 16,
        "binary": RNG.integers(2, size=48),
        "count": RNG.integers(3, size=48),
        "positive": RNG.gamma(2, size=48),
        "share": RNG.random(48),
    }
)
LOGISTIC = np.pi**2 / 3


def compute_predictor(fit):
    return (
        fit["Intercept"][..., None]
        + fit["x"][..., None] * TABLE.x.to_numpy()
        + np.tile(fit["Intercept|g"], 12)
    )


def compute_mean(fit):
    return np.exp(compute_predictor(fit)).mean(axis=-1)


def compute_logit_variance(fit):
    p = expit(compute_predictor(fit).mean(axis=-1))
    return 1 / ((1 + fit["phi"]) * p * (1 - p))


@pytest.mark.parametrize(
    ("response", "family", "link", "compute_residual"),
    [
        ("positive", "normal", None, lambda fit: fit["sigma"] ** 2),
        ("positive", "lognormal", None, lambda fit: fit["sigma"] ** 2),
        ("positive", "gamma", None, lambda fit: np.log1p(1 / fit["shape"])),
        ("binary", "bernoulli", None, lambda fit: LOGISTIC),
        ("binary", "bernoulli", "probit", lambda fit: 1),
        ("binary", "bernoulli", "cloglog", lambda fit: np.pi**2 / 6),
        ("count", "poisson", "sqrt", lambda fit: 1 / 4),
        ("positive | event(binary)", "weibull", None, lambda fit: np.pi**2 / 6 / fit["shape"] ** 2),
        ("count", "ordinal", None, lambda fit: LOGISTIC),
        ("count", "poisson", None, lambda fit: np.log1p(1 / compute_mean(fit))),
        ("count", "negative_binomial", None, lambda fit: np.log1p(1 / compute_mean(fit) + 1 / fit["shape"])),
        ("share", "beta", None, compute_logit_variance),
        ("count | trials(3)", "beta_binomial", None, lambda fit: LOGISTIC + compute_logit_variance(fit)),
    ],
)
def test_the_residual_variance_is_that_of_the_family_and_link(response, family, link, compute_residual):
    fit = build_arbitrary_fit(bv.regression(f"{response} ~ x + (1 | g)", TABLE, family, link=link))
    between = fit["sd(Intercept|g)"] ** 2
    expected = between / (between + compute_residual(fit))
    np.testing.assert_allclose(bv.compute_icc(fit).draws, expected[..., None], rtol=1e-9)


def test_varying_slopes_and_sigmas_are_averaged_over_weighted_rows():
    weights, x = np.arange(48) % 4, TABLE.x.to_numpy()
    model = bv.regression("positive ~ x + (1 + x | g) + (1 | h); sigma ~ x", TABLE).with_weights(
        {"positive": weights}
    )
    fit = build_arbitrary_fit(model)
    a, b, cholesky = fit["sd(Intercept|g)"], fit["sd(x|g)"], fit["_cholesky_cor(Intercept,x|g)"]
    mean, mean_square = np.average([x, x**2], 1, weights)
    by_g, by_h = (
        a**2 + 2 * a * b * cholesky[..., 1, 0] * mean + b**2 * mean_square,
        fit["sd(Intercept|h)"] ** 2,
    )
    sigma = np.exp(fit["sigma_Intercept"][..., None] + fit["sigma_x"][..., None] * x)
    expected = np.stack([by_g, by_h, by_g + by_h]) / (by_g + by_h + np.average(sigma**2, -1, weights))
    result = bv.compute_icc(fit)
    assert list(result.table["group"]) == ["g", "h", "total"]
    np.testing.assert_allclose(result.draws, np.moveaxis(expected, 0, -1), rtol=1e-9)


def test_draws_with_an_infinite_residual_variance_give_zero_and_a_note():
    fit = build_arbitrary_fit(bv.regression("positive ~ (1 | g)", TABLE, "student_t"))
    fit.draws["nu"] = np.where(np.arange(20) < 2, 1.5, 4) * np.ones((2, 1))
    result, between = bv.compute_icc(fit), fit["sd(Intercept|g)"] ** 2
    expected = np.where(fit["nu"] > 2, between / (between + 2 * fit["sigma"] ** 2), 0)
    np.testing.assert_allclose(result.draws[..., 0], expected)
    assert "infinite in 4 draws" in repr(result)


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("count ~ (1 | g)", "zero_inflated_poisson", "no single residual variance"),
        ("count ~ (1 | g)", "categorical", "no single residual variance"),
        ("positive ~ x; sigma ~ (1 | g)", "normal", "no group term"),
    ],
)
def test_a_model_without_an_icc_is_refused(formula, family, message):
    with pytest.raises(bv.ModelError, match=message):
        bv.compute_icc(build_arbitrary_fit(bv.regression(formula, TABLE, family)))
