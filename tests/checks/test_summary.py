"""`bv.summary` at any level, of derived draws, and of a formula's terms. The data is simulated."""

import numpy as np
import pytest
from synthetic_fits import create_fit

import bayesvet as bv

DRAWS = np.random.default_rng(0).normal(size=(4, 100, 3))


@pytest.fixture(scope="module")
def fit():
    rng = np.random.default_rng(1)
    table = {
        "y": rng.normal(size=60),
        "x": rng.normal(size=60),
        "a b": list("pqr") * 20,
        "g": list("stuv") * 15,
    }
    model = bv.regression("y ~ x * `a b` + poly(x, 2) + (1 | g); sigma ~ `a b`", table)
    return bv.Fit(
        dict.fromkeys([*model.aliases, "sd(Intercept|g)", "Intercept|g"], DRAWS[..., 0]), model=model
    )


def test_a_level_adds_the_central_interval_and_changes_no_other_column():
    fit = bv.Fit({"a": DRAWS, "b": DRAWS[..., 0] > 0})
    table = bv.summary(fit, level=0.8)
    np.testing.assert_allclose(table[["lower", "upper"]][:3].T, np.quantile(DRAWS, [0.1, 0.9], axis=(0, 1)))
    assert table.drop(columns=["lower", "upper"]).equals(bv.summary(fit))
    assert "80% credible interval" in repr(table)


def test_derived_draws_are_summarised_as_a_fit_is():
    expected = bv.summary(bv.Fit({"value": DRAWS}))
    assert bv.summary(DRAWS).equals(expected) and bv.summary({"value": DRAWS}).equals(expected)


@pytest.mark.parametrize("draws", [np.ones((4000, 3)), {}, {"a": "text"}, "fit.nc", np.float64(1)])
def test_anything_else_is_refused(draws):
    with pytest.raises(bv.BayesvetError, match="chain, draw"):
        bv.summary(draws)


@pytest.mark.parametrize("level", [0, 1, 95, "0.9", True])
def test_a_level_must_be_a_probability(level):
    with pytest.raises(bv.OptionError, match="level"):
        bv.summary(DRAWS, level=level)


@pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("x", ["x"]),
        ("x:a b", ["x:a b[T.q]", "x:a b[T.r]"]),
        ("sigma_a b", ["sigma_a b[T.q]", "sigma_a b[T.r]"]),
        ("poly(x,2)", ["poly(x, 2)[1]", "poly(x, 2)[2]"]),
        ("g", ["sd(Intercept|g)", "Intercept|g"]),
        ("(1 | g)", ["sd(Intercept|g)", "Intercept|g"]),
    ],
)
def test_a_term_selects_its_variables(fit, term, expected):
    assert list(bv.summary(fit, term).index) == expected


@pytest.mark.parametrize(
    ("formula", "family", "term", "expected"),
    [
        ("y ~ x + ar(t, s)", "normal", "ar(t,s)", ["ar[1]"]),
        ("y ~ x + ar(t, s, p=2)", "normal", "ar(t, s, p=2)", ["pacf[1]", "pacf[2]", "ar[1]", "ar[2]"]),
        ("y ~ x + unstr(t, s)", "normal", "unstr(t, s)", ["cor(0,1|t)", "cor(0,2|t)", "cor(1,2|t)"]),
        ("y ~ x * C(t)", "normal", "t", ["C(t)[T.1]", "C(t)[T.2]"]),
        ("y ~ x * C(t)", "normal", "t:x", ["x:C(t)[T.1]", "x:C(t)[T.2]"]),
        ("y ~ x; sigma ~ t", "normal", "sigma", ["sigma_Intercept", "sigma_t"]),
        ("y ~ (x || s)", "normal", "sd", ["sd(Intercept|s)", "sd(x|s)"]),
        ("t ~ x", "ordinal", "cutpoints", ["cutpoint[0|1]", "cutpoint[1|2]"]),
    ],
)
def test_special_terms_and_columns_select_their_variables(formula, family, term, expected):
    table = {"y": DRAWS[0, :60, 0], "x": DRAWS[0, :60, 1], "t": np.arange(60) % 3, "s": np.arange(60) // 3}
    fit = create_fit(bv.regression(formula, table, family))
    assert sorted(bv.summary(fit, term).index) == sorted(expected)
