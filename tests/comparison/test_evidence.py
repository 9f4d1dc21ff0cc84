import copy

import numpy as np
import pandas as pd
import posteriors
import pytest
from conjugate import compute_linear_evidence, linear, normal_mean
from scipy import special, stats

import bayesvet as bv

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=60), RNG.normal(size=60)
SCHOOLS, ERRORS = np.array([28, 8, -3, 7, -1, 1, 18, 12.0]), np.array([15, 10, 16, 11, 9, 11, 10, 18.0])


@bv.model
def build_binomial_model(prior, count=2):
    bv.observe("y", bv.Binomial(10, p=bv.param("p", prior)), count)


@pytest.fixture(scope="module")
def pair():
    y = 0.45 * X + NOISE
    return y, bv.fit(linear(y, X), seed=1), bv.fit(linear(y), seed=2)


@pytest.mark.parametrize(
    ("model", "exact"),
    [
        (lambda: posteriors.eight_schools(SCHOOLS, ERRORS), -31.3113),
        (lambda: normal_mean(SCHOOLS, bv.Normal(0, 5), ERRORS), -30.8442),
        (lambda: build_binomial_model(bv.Beta(1, 1)), -2.397895),
        (lambda: normal_mean(1.0, bv.HalfNormal(1)), -1.096473),
        (lambda: normal_mean(1.0, bv.Truncated(bv.Normal(0, 1), low=0)), -1.096473),
    ],
    ids=["eight schools", "common mean", "beta-binomial", "half-normal", "bounded normal"],
)
def test_known_evidences_keep_every_constant(model, exact):
    result = bv.evidence(bv.fit(model(), seed=1))
    assert abs(result.log_value - exact) < min(4 * result.se + 1e-4, 0.03)


def test_the_evidence_of_the_poisson_absences_model(reference_directory):
    @bv.model
    def counts(days, X):
        alpha, beta = bv.param("alpha", bv.Normal(0, 5)), bv.param("beta", bv.Normal(0, 1), shape=X.shape[1])
        bv.observe("days", bv.Poisson(log_mean=alpha + X @ beta), days)

    result = bv.evidence(
        bv.fit(counts(**posteriors.load_posterior(reference_directory, "absences").data), seed=1)
    )
    assert result.log_value == pytest.approx(-1166.78, abs=0.03)


def test_evidence_is_stable_for_extreme_constants_and_scales():
    @bv.model
    def awkward():
        bv.param("t", bv.Normal(0, np.array([1e-6, 1e4])))
        bv.factor("constant", -1e5)

    result = bv.evidence(bv.fit(awkward(), seed=1))
    assert result.log_value == pytest.approx(-1e5, abs=0.02)
    assert "omits no constant" in repr(result)


def test_too_few_draws_raise_error():
    model = bv.model(lambda: bv.param("t", bv.Normal(0, 1), shape=100))()
    with pytest.raises(bv.InferenceError):
        bv.evidence(bv.Fit({"t": RNG.normal(size=(1, 120, 100))}, model=model))


@pytest.mark.parametrize("slope", [0.25, 0.5, 0.9, 1.3, 1.47])
def test_bayes_factors_of_conjugate_regressions(slope):
    y = slope * X + NOISE
    result = bv.bayes_factor(bv.fit(linear(y, X), seed=1), bv.fit(linear(y), seed=2), widths=None)
    assert (
        abs(result.log_value - (compute_linear_evidence(y, X) - compute_linear_evidence(y)))
        < 3 * result.se
        < 0.02
    )


def test_the_curve_shows_the_jeffreys_lindley_effect(pair):
    y, slope_fit, null_fit = pair
    result = bv.bayes_factor(slope_fit, null_fit, widths=[0.3, 10, 1000, 1e6])
    exact = [
        compute_linear_evidence(y, X, width) - compute_linear_evidence(y) for width in result.curve.index[:-1]
    ]
    assert result.widened == ["b"]
    assert (np.abs(result.curve["log_value"].loc[:1000] - exact) < 4 * result.curve["se"].loc[:1000]).all()
    assert result.curve["log_value"].iloc[-1] == pytest.approx(exact[-1] - np.log(1000), abs=0.01)
    assert result.log_value > 0 > result.curve["log_value"].iloc[-1]
    assert "prior width" in result.plot().get_xlabel()


def test_sensitivity_to_prior_width_is_flagged():
    result = bv.bayes_factor(
        bv.fit(build_binomial_model(bv.Beta(1, 1), 1), seed=1),
        bv.fit(build_binomial_model(bv.Beta(9, 9), 1), seed=1),
    )
    exact = [
        stats.betabinom.logpmf(1, 10, 1 / width, 1 / width)
        - stats.betabinom.logpmf(1, 10, 9 / width, 9 / width)
        for width in result.curve.index
    ]
    np.testing.assert_allclose(result.curve["log_value"], exact, atol=0.03)
    assert {finding.check: finding.level for finding in result.findings}["bayes_factor.prior_width"] == "warn"


def test_a_regression_with_unknown_noise_matches_quadrature():
    data = pd.DataFrame({"x": X + 30, "y": 0.4 * X + NOISE})
    priors = {"Intercept": "Normal(0, 20)", "x": "Normal(0, 1)", "sigma": "HalfNormal(2)"}
    result = bv.evidence(bv.fit(bv.regression("y ~ x", data, priors=priors), seed=1))
    sigmas, shared = np.linspace(0.5, 2, 151), 400 + np.outer(data.x, data.x)
    terms = [stats.multivariate_normal(cov=shared + sigma**2 * np.eye(60)).logpdf(data.y) for sigma in sigmas]
    exact = special.logsumexp(terms + stats.halfnorm.logpdf(sigmas, 0, 2)) + np.log(0.01)
    assert abs(result.log_value - exact) < 4 * result.se
    assert not result.findings
    assert "scaled to these data" in repr(bv.evidence(bv.fit(bv.regression("y ~ x", data), seed=1)))


def test_priors_without_constants_are_refused_by_name():
    @bv.model
    def tilted():
        bv.factor("tilt", -(bv.param("t", bv.Normal(0, 1)) ** 2), prior=True)

    data = pd.DataFrame({"x": X, "y": NOISE})
    for model, name in [
        (normal_mean(1.0, bv.Flat()), "`mu` has an improper prior"),
        (bv.regression("y ~ x", data, priors={"x": "Flat()"}), "`x` has an improper prior"),
        (tilted(), "factor `tilt`"),
        (bv.model(lambda: bv.param("cuts", bv.Ordered(bv.Normal(np.arange(2), 1))))(), "prior of `cuts`"),
        (copy.replace(linear(NOISE), temper=0.5), "temper=0.5"),
        (None, "may lack constants"),
    ]:
        with pytest.raises(bv.ModelError, match=name):
            bv.evidence(bv.Fit({"t": np.zeros((4, 10))}, model=model))


def test_bayes_factor_rejects_unconverged_fit(pair):
    _, slope_fit, null_fit = pair
    unmixed = bv.Fit(
        {"a": null_fit["a"] + 0.05 * np.arange(len(null_fit["a"]))[:, None]}, model=null_fit.model
    )
    with pytest.raises(bv.InferenceError, match="fails its diagnosis"):
        bv.bayes_factor(slope_fit, unmixed)


def test_transformed_data_require_jacobian():
    y = np.linspace(-1.5, 1.5, 8) + 3

    @bv.model
    def lognormal(y):
        bv.observe("y", bv.LogNormal(bv.param("mu", bv.Normal(0, 5)), 1), y)

    @bv.model
    def logged(y):
        bv.observe(
            "y", bv.Normal(bv.param("mu", bv.Normal(0, 5)), 1), np.log(y), original=y, log_jacobian=-np.log(y)
        )

    def plain(values):
        return normal_mean(values, bv.Normal(0, 5))

    def factor(first, second):
        return bv.bayes_factor(bv.fit(first, seed=1), bv.fit(second, seed=2), widths=None)

    with pytest.raises(bv.DataError, match="not fits to the same data"):
        factor(plain(y[1:]), plain(y[:-1]))
    with pytest.raises(bv.DataError, match="logarithm"):
        factor(plain(y), lognormal(np.exp(y)))
    with pytest.raises(bv.DataError, match="different rows"):
        factor(plain(y), plain(y).with_weights({"y": np.arange(8) > 0}))
    assert factor(logged(np.exp(y)), lognormal(np.exp(y))).log_value == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("options", [{"widths": [0, 1]}, {"widths": "wide"}, {"priors": "c"}])
def test_bad_options_are_named(pair, options):
    with pytest.raises(bv.OptionError, match=next(iter(options))):
        bv.bayes_factor(*pair[1:], **options)


@pytest.mark.slow
def test_standard_error_is_calibrated():
    scores = []
    for seed in range(60):
        y = seed / 40 * X + NOISE
        result = bv.bayes_factor(
            bv.fit(linear(y, X), seed=seed), bv.fit(linear(y), seed=seed + 99), widths=None
        )
        scores.append(
            (result.log_value - compute_linear_evidence(y, X) + compute_linear_evidence(y)) / result.se
        )
    print(np.mean(scores), np.std(scores), np.abs(scores).max(), result.value)
    assert abs(np.mean(scores)) < 0.5  # four standard errors, as below
    assert 0.64 < np.std(scores) < 1.36
