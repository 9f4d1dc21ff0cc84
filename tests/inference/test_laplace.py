import numpy as np
import posteriors
import pytest
from hypothesis import given, strategies as st
from scipy import optimize, special, stats

import bayesvet as bv
from bayesvet.errors import InferenceError, LimitError
from bayesvet.inference.density import Density
from bayesvet.inference.hessian import Hessian
from bayesvet.posterior.posterior import Posterior

pytestmark = pytest.mark.filterwarnings("ignore::bayesvet.errors.BayesvetWarning")
X = np.array([-3.0, -2, -1, 1, 2, 3])


def fit_laplace(model, **options):
    return bv.fit(model, method="laplace", seed=1, **options)


@pytest.mark.parametrize("name", [name for name in posteriors.MODELS if name != "radon"])
def test_the_hessian_matches_differences_of_the_gradient(reference_directory, name):
    density = Density(Posterior(posteriors.load_posterior(reference_directory, name).model()), lambda: None)
    rng = np.random.default_rng(0)
    density.centring = rng.uniform(size=len(density.centring))
    position, vectors = (
        0.1 * rng.normal(size=density.posterior.size),
        rng.normal(size=(3, density.posterior.size)),
    )
    forward, backward = (density.value_and_gradient(position + step * vectors)[1] for step in (1e-5, -1e-5))
    expected = (forward - backward) / 2e-5
    np.testing.assert_allclose(
        vectors @ Hessian(density).compute_matrix(position), expected, atol=1e-5 * np.abs(expected).max()
    )


@given(st.floats(0.5, 1e4), st.floats(-12, 12))
def test_a_gamma_gives_stirlings_formula(shape, log_rate):
    """log x has its mode at log(shape / rate), with curvature `shape`."""
    fit = fit_laplace(
        bv.model(lambda: bv.param("x", bv.Gamma(shape=shape, rate=np.exp(log_rate))))(), draws=100
    )
    stirling = (shape - 0.5) * np.log(shape) - shape + 0.5 * np.log(2 * np.pi)
    assert np.log(fit["x"]).mean() == pytest.approx(np.log(shape) - log_rate, abs=1e-4)
    assert fit.run.tuned["log_evidence"] == pytest.approx(stirling - special.gammaln(shape), abs=2e-3)


def test_laplace_is_exact_for_a_normal_posterior():
    @bv.model
    def line():
        b = bv.param("b", bv.Normal(0, 3), shape=2)
        bv.observe("y", bv.Normal(b[0] + b[1] * (X + 50), 1), X**2)

    fit = fit_laplace(line())
    evidence = stats.multivariate_normal(np.zeros(6), np.eye(6) + 9 + 9 * np.outer(X + 50, X + 50)).logpdf(
        X**2
    )
    np.testing.assert_allclose(fit.stats["log_weight"], evidence, atol=1e-6)
    assert bv.diagnose(fit).ok
    assert "may understate variance" in str(bv.diagnose(fit))


@pytest.mark.parametrize("name", ["kidiq", "wells", "radon", "mixture"])
def test_nearly_normal_references(reference_directory, name):
    posterior = posteriors.load_posterior(reference_directory, name)
    fit = fit_laplace(posterior.model())
    for variable, expected in posterior.reference.items():
        values = fit[variable].reshape(fit.shape[1], -1)
        assert np.abs((values.mean(axis=0) - expected["mean"]) / expected["sd"]).max() < 0.2
        np.testing.assert_allclose(values.std(axis=0), expected["sd"], rtol=0.15)


def test_a_hierarchy_gets_the_mode_and_curvature_of_its_marginal():
    y, sigma = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([5.0, 3, 6, 4, 3, 4, 3, 6])

    def compute_loss(point):
        mu, tau = point[0], np.exp(point[1])
        prior = stats.norm.logpdf(mu, 0, 5) + stats.halfcauchy.logpdf(tau, scale=5) + point[1]
        return -prior - stats.norm.logpdf(y, mu, np.hypot(sigma, tau)).sum()

    mode = optimize.minimize(compute_loss, [0, 1]).x
    steps = 1e-3 * np.eye(2)
    hessian = [
        [
            (
                compute_loss(mode + a + b)
                - compute_loss(mode + a - b)
                - compute_loss(mode - a + b)
                + compute_loss(mode - a - b)
            )
            / 4e-6
            for a in steps
        ]
        for b in steps
    ]
    fit = fit_laplace(posteriors.eight_schools(y, sigma))
    np.testing.assert_allclose([fit["mu"].mean(), np.log(fit["tau"]).mean()], mode, atol=1e-3)
    evidence = -compute_loss(mode) + np.log(2 * np.pi) - 0.5 * np.linalg.slogdet(hessian)[1]
    assert fit.run.tuned["log_evidence"] == pytest.approx(evidence, abs=5e-3)


def test_a_skewed_posterior_is_flagged():
    fit = fit_laplace(bv.model(lambda: bv.param("x", bv.Gamma(shape=0.7, rate=1)))())
    assert any(finding.level in ("warn", "fail") for finding in fit.run.findings)


def separated():
    bv.observe("y", bv.Bernoulli(logit=X * bv.param("b", bv.Flat())), X > 0)


def separated_with_intercept():
    bv.observe("y", bv.Bernoulli(logit=bv.param("a", bv.Normal(0, 1)) + X * bv.param("b", bv.Flat())), X > 0)


def non_identified():
    bv.observe("y", bv.Normal(bv.param("a", bv.Flat()) + bv.param("b", bv.Flat()), 1), X)


def kink():
    bv.observe("y", bv.Laplace(bv.param("b", bv.Normal(0, 10)), 1), X[1:])


def singularity():
    bv.observe("y", bv.Normal(0, bv.param("b", bv.HalfNormal(1))), np.zeros(5))


@pytest.mark.parametrize("function", [separated, separated_with_intercept, non_identified, kink, singularity])
def test_missing_smooth_mode_raises(function):
    with pytest.raises(InferenceError, match=r"does not exist.*`b`"):
        fit_laplace(bv.model(function)())


def test_dimension_limit_raises():
    with pytest.raises(LimitError, match="1,000 dimensions"):
        fit_laplace(bv.model(lambda: bv.param("x", bv.Normal(0, 1), shape=1001))())
