import numpy as np
import pandas as pd
import posteriors
import pytest
from conjugate import compute_mean_posterior, normal_mean
from hypothesis import given, strategies as st
from scipy import special, stats

import bayesvet as bv
from bayesvet.checks.pac_bayes.bounds import compute_catoni_bound, compute_kl_bound

Y = np.random.default_rng(0).normal(1, 1, 50)


@bv.model
def logistic(y, X):
    bv.observe("y", bv.Bernoulli(logit=X @ bv.param("beta", bv.Normal(0, 1), shape=X.shape[1])), y)


def simulate_classes(rng, n):
    """Simulated rows whose true boundary is curved, so that `logistic` is misspecified."""
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 3))])
    return (2 * X[:, 1] - X[:, 2] + X[:, 3] ** 2 - 1 > rng.logistic(size=n)) * 1.0, X


@pytest.fixture(scope="module")
def classifier():
    return bv.fit(logistic(*simulate_classes(np.random.default_rng(1), 300)), seed=1)


@given(st.floats(0, 0.9), st.floats(0, 50), st.integers(100, 10**6))
def test_the_kl_bound_solves_its_equation_and_bounds_catoni_from_below(risk, kl, n):
    bound = compute_kl_bound(risk, kl, n, 0.05)
    if bound < 0.999:
        divergence = stats.entropy([risk, 1 - risk], [bound, 1 - bound])
        assert divergence == pytest.approx((kl + np.log(2 * np.sqrt(n) / 0.05)) / n, rel=1e-6)
    # The best c of all turns Catoni's bound into the kl bound, given the same confidence term.
    assert (
        risk
        < compute_kl_bound(risk, kl, n, 0.05 * 2 * np.sqrt(n) / 12)
        <= compute_catoni_bound(risk, kl, n, 0.05) + 1e-9
    )


@pytest.mark.parametrize("posterior", ["exact", "gaussian"])
@pytest.mark.parametrize("eta", [1, 0.2])
def test_the_kl_term_and_the_risk_match_the_closed_form(posterior, eta):
    fit = bv.fit(normal_mean(Y, bv.Normal(0, 1)), temper=eta, seed=1)
    result = bv.pac_bayes(fit, "squared", loss_range=(0, 100), posterior=posterior)
    mean, sd = compute_mean_posterior(Y, 0, 1, likelihood_power=eta)
    expected_kl = (sd**2 + mean**2 - 1) / 2 - np.log(sd)
    assert result.kl == pytest.approx(expected_kl, abs=0.06)  # four standard errors
    assert result.empirical_risk == pytest.approx(np.mean((Y - mean) ** 2) + sd**2, rel=0.015)
    assert result.bound > 100 * compute_kl_bound(result.empirical_risk / 100, result.kl, 50, 0.05)


def test_both_kl_terms_agree_for_a_hierarchy():
    groups = np.arange(50) % 5

    @bv.model
    def grouped(y):
        effects = bv.param("effects", bv.Normal(0, bv.param("tau", bv.LogNormal(0, 0.3))), shape=5)
        bv.observe("y", bv.Normal(effects[groups], 1), y)

    fit = bv.fit(grouped(Y), seed=1)
    exact, normal = (
        bv.pac_bayes(fit, "log", loss_range=(0, 5), posterior=kind) for kind in ("exact", "gaussian")
    )
    assert exact.kl == pytest.approx(normal.kl, abs=0.3)


def test_named_losses_equal_equivalent_functions(classifier):
    X = classifier.model.arguments["X"]
    for name, function in {
        "error": lambda y, theta: (X @ theta["beta"] > 0) != y,
        "brier": lambda y, theta: (special.expit(X @ theta["beta"]) - y) ** 2,
    }.items():
        named, custom = bv.pac_bayes(classifier, name), bv.pac_bayes(classifier, function)
        assert (named.empirical_risk, named.bound) == pytest.approx((custom.empirical_risk, custom.bound))
    assert "With probability 95%" in repr(named)


def test_the_error_rate_of_several_classes():
    rng = np.random.default_rng(2)
    x = rng.normal(size=200)
    y = np.digitize(3 * x + rng.logistic(size=200), [-2, 2])

    @bv.model
    def ordered():
        bv.observe(
            "y", bv.Categorical(logit=bv.param("b", bv.Normal(0, 3)) * np.outer(x, [-1, 0, 1]) + [0, 1, 0]), y
        )

    fit = bv.fit(ordered(), seed=1)
    scores = fit["b"][..., None, None] * np.outer(x, [-1, 0, 1]) + [0, 1, 0]
    assert bv.pac_bayes(fit).empirical_risk == pytest.approx(np.mean(scores.argmax(axis=-1) != y))


def test_the_error_rate_on_wells_is_bounded_below_a_half(reference_directory):
    data = posteriors.load_posterior(reference_directory, "wells").data
    X = np.column_stack([np.ones(len(data["dist"])), data["dist"] / 100, data["arsenic"], data["educ"] / 4])
    result = bv.pac_bayes(bv.fit(logistic(data["switched"], X), seed=1), loss="error", delta=0.05)
    assert result.empirical_risk < result.bound < 0.5
    assert result.catoni < 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "log"}, "unbounded"),
        ({"loss": "squared", "loss_range": (0, np.inf)}, "unbounded"),
        ({"loss": lambda y, theta: 3 * y}, "outside its range"),
        ({"loss": lambda y, theta: np.nan * y}, "outside its range"),
        ({"loss": lambda y, theta: 0.5}, "one loss for each"),
        ({"loss": "hinge"}, "use one of"),
        ({"delta": 5}, "`delta`"),
        ({"posterior": "laplace"}, "`posterior`"),
    ],
)
def test_unbounded_losses_and_bad_options_are_refused(classifier, options, message):
    with pytest.raises(bv.BayesvetError, match=message):
        bv.pac_bayes(classifier, **options)


def test_models_that_break_the_assumptions_are_refused():
    @bv.model
    def data_dependent_prior(y, statistic):
        bv.observe("y", bv.Normal(bv.param("mu", bv.Normal(0, statistic(y))), 1), y)

    @bv.model
    def lagged(y):
        bv.observe("y", bv.Normal(bv.param("rho", bv.Normal(0, 1)) * y[:-1], 1), y[1:])

    for model, message in [
        (normal_mean(Y, bv.Flat()), "`mu` has an improper prior"),
        (data_dependent_prior(Y, np.std), "`mu` is scaled from the same data"),
        (data_dependent_prior(Y, np.max), "`mu` is scaled from the same data"),
        (bv.regression("y ~ x", pd.DataFrame({"y": Y, "x": np.arange(50)})), "scaled from the same data"),
        (lagged(Y), "independent rows"),
        (posteriors.eight_schools(Y, np.ones(50)), "`theta` has one value for each row"),
        (normal_mean(Y[:3], bv.Normal(0, 1)), "at least 8 rows"),
    ]:
        with pytest.raises(bv.ModelError, match=message):
            bv.pac_bayes(bv.Fit({"mu": np.zeros((4, 10))}, model=model), "absolute", loss_range=(0, 3))


@pytest.mark.slow
def test_the_bounds_hold_on_held_out_data():
    test_y, test_X = simulate_classes(np.random.default_rng(1000), 20_000)
    margins = []
    for seed in range(100):
        fit = bv.fit(
            logistic(*simulate_classes(np.random.default_rng(seed), [30, 100, 1000][seed % 3])), seed=seed
        )
        risk = np.mean((fit["beta"][:, :20] @ test_X.T > 0) != test_y)
        result = bv.pac_bayes(fit)
        margins.append([result.bound - risk, result.catoni - risk])
    print(np.min(margins, axis=0), np.median(margins, axis=0))
    assert (np.mean(np.array(margins) > 0, axis=0) >= 0.95).all()


def test_the_gaussian_kl_of_a_hierarchy_matches_its_closed_form():
    """With known scales the posterior is normal, and the data change the coordinates of the group effects."""
    groups = np.arange(60) % 6
    y = np.random.default_rng(0).normal(1 + groups / 3)

    @bv.model
    def effects():
        a, m = bv.param("a", bv.Normal(0, 5)), bv.param("m", bv.Normal(0, 1))
        bv.observe("y", bv.Normal(a + bv.param("u", bv.Normal(m, 1), shape=6)[groups], 1), y)

    prior = np.diag([25.0, *[0] * 6]) + np.pad(1 + np.eye(6), (1, 0))  # of a and u; m given u is unchanged
    design = np.column_stack([np.ones(60), np.eye(6)[groups]])
    covariance = np.linalg.inv(np.linalg.inv(prior) + design.T @ design)
    mean, ratio = covariance @ design.T @ y, np.linalg.solve(prior, covariance)
    exact = (np.trace(ratio) + mean @ np.linalg.solve(prior, mean) - 7 - np.linalg.slogdet(ratio)[1]) / 2
    result = bv.pac_bayes(bv.fit(effects(), seed=1), "absolute", loss_range=(0, 5), posterior="gaussian")
    assert result.kl == pytest.approx(exact, abs=0.25)


@pytest.mark.parametrize("loss", ["error", lambda y, theta: y / (1 + theta["beta"][0] ** 2)])
def test_frequency_weights_equal_repeated_rows(loss):
    (y, X), counts = simulate_classes(np.random.default_rng(2), 30), np.arange(30) % 5
    repeated = bv.fit(logistic(y.repeat(counts), X.repeat(counts, axis=0)), seed=1, draws=250)
    weighted = bv.Fit(repeated.draws, model=logistic(y, X).with_weights({"y": counts}))
    actual, expected = (bv.pac_bayes(fit, loss, seed=1) for fit in (weighted, repeated))
    assert actual.n == expected.n == 60
    assert (actual.empirical_risk, actual.kl, actual.bound) == pytest.approx(
        (expected.empirical_risk, expected.kl, expected.bound)
    )
    with pytest.raises(bv.ModelError, match="weight 0.5"):
        bv.pac_bayes(bv.Fit(repeated.draws, model=logistic(y, X).with_weights({"y": counts / 2})))


def test_the_exact_kl_term_needs_draws_whose_convergence_was_diagnosed():
    constant = bv.Fit({"mu": np.ones((4, 100))}, model=normal_mean(Y, bv.Normal(0, 1)))
    with pytest.raises(bv.InferenceError, match='fails its diagnosis.*posterior="gaussian"'):
        bv.pac_bayes(constant, "absolute", loss_range=(0, 3))
