"""Multiple membership and Student t group effects, on simulated data."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesvet as bv

SCHOOL_COUNT, ROW_COUNT = 12, 150


def simulate_movers():
    """A third of the pupils have a second school, which for some equals the first."""
    rng = np.random.default_rng(3)
    first, second = rng.integers(1, SCHOOL_COUNT + 1, (2, ROW_COUNT))
    has_moved = rng.random(ROW_COUNT) < 1 / 3
    years = np.column_stack([rng.integers(1, 5, ROW_COUNT), has_moved * rng.integers(1, 5, ROW_COUNT)])
    membership = np.zeros((ROW_COUNT, SCHOOL_COUNT))
    for schools, column in zip((first, second), years.T, strict=True):
        np.add.at(membership, (np.arange(ROW_COUNT), schools - 1), column / years.sum(axis=1))
    y = membership @ rng.normal(0, 2, SCHOOL_COUNT) + rng.normal(size=ROW_COUNT)
    table = pd.DataFrame({"y": y, "first": first, "second": second, "t1": years[:, 0], "t2": years[:, 1]})
    return table.assign(second=table.second.where(has_moved), t2=table.t2.where(has_moved)), membership


def test_membership_gives_the_exact_posterior(tmp_path):
    table, membership = simulate_movers()
    priors = {"sd": "Constant(2)", "sigma": "Constant(1)", "Intercept": "Normal(0, 3)"}
    model = bv.regression("y ~ 1 + (1 | mm(first, second, weights=cbind(t1, t2)))", table, priors=priors)
    fit = bv.fit(model, seed=1)
    design = np.column_stack([np.ones(ROW_COUNT), membership])
    covariance = np.linalg.inv(design.T @ design + np.diag([1 / 9] + [1 / 4] * SCHOOL_COUNT))
    effects = fit["Intercept|mm(first, second)"]
    assert list(fit.coords["mm(first, second)"]) == [str(school) for school in range(1, SCHOOL_COUNT + 1)]
    errors = effects.mean((0, 1)) - (covariance @ design.T @ table.y)[1:]
    assert np.all(np.abs(errors) < 5 * bv.mcse(effects))
    np.testing.assert_allclose(effects.std((0, 1)), np.sqrt(np.diag(covariance))[1:], rtol=0.06)
    fit.save(tmp_path / "fit.nc")
    expected = fit["Intercept"][..., None] + effects @ membership.T
    np.testing.assert_allclose(
        bv.load(tmp_path / "fit.nc").predict(table, mean=True)["y"], expected, atol=1e-12
    )


def test_new_members_are_drawn_with_equal_weights():
    table, _ = simulate_movers()
    fit = bv.fit(bv.regression("y ~ (1 | mm(first, second))", table, priors={"sd": "Constant(2)"}), seed=1)
    new = pd.DataFrame({"first": [98, 98, 98], "second": [None, 99, 98]})
    deviations = fit.predict(new, mean=True, seed=1)["y"] - fit["Intercept"][..., None]
    np.testing.assert_allclose(deviations.std((0, 1)), [2, 2**0.5, 2], rtol=0.04)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ (1 | mm(first))", "two or more grouping columns"),
        ("y ~ (1 | mm(first, second, weights=t1))", "a weight for each"),
        ("y ~ (1 | mm(first, second, weights=cbind(t1, t1)))", "t1 is .* since its group is missing"),
        ("y ~ (1 | mm(first, second, weights=cbind(-t1, t2)))", "at least 0"),
        ("y ~ (1 | gr(first, dist='cauchy'))", 'dist="student"'),
    ],
)
def test_invalid_group_terms_are_refused(formula, message):
    with pytest.raises(bv.BayesvetError, match=message):
        bv.regression(formula, simulate_movers()[0])


def simulate_outlying_group():
    rng = np.random.default_rng(4)
    g, x = np.arange(240) % 30, rng.normal(size=240)
    effects = np.append(rng.normal(0, 0.5, 29), 8)
    return pd.DataFrame({"g": g, "x": x, "y": effects[g] + x + rng.normal(size=240)})


def test_student_effects_resist_an_outlying_group():
    table = simulate_outlying_group()
    normal = bv.fit(bv.regression("y ~ x + (1 | g)", table), seed=1)
    student = bv.fit(bv.regression("y ~ x + (1 | gr(g, dist='student'))", table), seed=1)
    assert bv.diagnose(student).ok and np.median(student["nu(Intercept|g)"]) < 4
    assert student["sd(Intercept|g)"].mean() < 0.7 < 1.3 < normal["sd(Intercept|g)"].mean()


def test_correlated_student_effects_match_their_marginal_density():
    """With a residual sd too large for the data to matter, the effects follow their multivariate t prior."""
    priors = {"sigma": "Constant(1e6)", "sd": "Constant(2)", "nu(g)": "Constant(5)"}
    model = bv.regression("y ~ (x | gr(g, dist='student'))", simulate_outlying_group()[:30], priors=priors)
    fit = bv.fit(model, seed=1)
    (intercepts, slopes), rho = (
        np.moveaxis(fit["Intercept+x|g"] / 2, -1, 0),
        fit["cor(Intercept,x|g)"][..., None],
    )
    distances = (intercepts**2 - 2 * rho * intercepts * slopes + slopes**2) / (1 - rho**2) / 2
    probabilities = np.array([0.1, 0.5, 0.9, 0.99])
    actual = (distances[..., None] < stats.f(2, 5).ppf(probabilities)).mean((0, 1, 2))
    np.testing.assert_allclose(actual, probabilities, atol=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(
    "term", ["mo(t1)", "C(t1, Sum)", "(1 | mm(first, second))", "(1 | gr(first, dist='student'))"]
)
def test_terms_pass_simulation_based_calibration(term):
    model = bv.regression(f"y ~ {term}", simulate_movers()[0][:60])
    assert bv.sbc(model, simulations=100, seed=1).ok
