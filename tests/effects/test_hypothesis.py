"""`bv.evaluate_hypothesis` against NumPy on the same simulated draws."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy.special import expit
from synthetic_fits import create_fit

import bayesvet as bv

RNG = np.random.default_rng(0)
NAMES = ["a", "b", "a:b", "sd(Intercept|g)", "x[T.b]", "I(a^2)", "log(a)", "my dose", "exp", "2020", "年龄"]
D = {name: RNG.normal(size=(4, 100)) for name in NAMES}
D |= {"theta": RNG.normal(size=(4, 100, 3)), "Intercept+a|g": RNG.normal(size=(4, 100, 2, 2))}
D["k"] = RNG.integers(3, size=(4, 100))
FIT = bv.Fit(
    D, dims={"Intercept+a|g": ("g", "effect")}, coords={"g": ["p]", "q r"], "effect": ["Intercept", "a"]}
)
A, B = D["a"], D["b"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a > 0.5", A > 0.5),
        ("a:b<=a*b", D["a:b"] <= A * B),
        ("sd(Intercept | g)^2 / 2 > 1e-1", D["sd(Intercept|g)"] ** 2 / 2 > 0.1),
        ("x[b] - x[T.b] / 2 > -a", D["x[T.b]"] / 2 > -A),
        ("I(a^2) > a^2", D["I(a^2)"] > A**2),
        ("log(a) > log(abs(`a`))", D["log(a)"] > np.log(abs(A))),
        ("exp(exp) > my dose + `2020`", np.exp(D["exp"]) > D["my dose"] + D["2020"]),
        ("theta[0] > `theta[2]`", D["theta"][..., 0] > D["theta"][..., 2]),
        ("Intercept+a|g[p], a] > Intercept+a|g[q r,a]", np.diff(D["Intercept+a|g"][..., 1])[..., 0] < 0),
        ("0 < a < 1 | (b > 1 & 年龄 > 0)", ((A > 0) & (A < 1)) | ((B > 1) & (D["年龄"] > 0))),
        ("plogis(a) - (b - 1) > pi / 2", expit(A) - (B - 1) > np.pi / 2),
        ("a > 0 and b > 0 or a < -1", ((A > 0) & (B > 0)) | (A < -1)),
        (["a > 0 | b > 0", "a < 1"], ((A > 0) | (B > 0)) & (A < 1)),
        ("k = 1", D["k"] == 1),
        ("k != 7", D["k"] != 7),
    ],
)
def test_the_probability_is_the_fraction_of_draws(text, expected):
    assert bv.evaluate_hypothesis(FIT, text).probability == expected.mean()


def test_the_table_summarises_the_left_side_minus_the_right():
    result = bv.evaluate_hypothesis(FIT, "a > b + 1", level=0.8, rope=(-1, 1))
    (row,), difference = result.table.to_dict("records"), A - (B + 1)
    probability = np.mean(difference > 0)
    np.testing.assert_array_equal(result.draws[..., 0], difference)
    assert [row["lower"], row["upper"]] == pytest.approx(np.quantile(difference, [0.1, 0.9]))
    assert (row["hypothesis"], row["p_rope"]) == ("a > b + 1", np.mean(abs(difference) <= 1))
    assert (result.probability, row["evidence_ratio"]) == (probability, probability / (1 - probability))


@pytest.mark.parametrize("text", ["a = 1", "a == 1", "a - 1"])
def test_an_equality_is_true_inside_its_rope(text):
    assert bv.evaluate_hypothesis(FIT, text, rope=(-0.5, 0.2)).probability == np.mean((A >= 0.5) & (A <= 1.2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = 0", "rope="),
        ("a + b", "no comparison"),
        ("1 > 0", "no parameter"),
        ("x > 0", r"Did you mean `x\[T.b\]`"),
        ("x[c] > 0", r"has no `x\[c\]`"),
        ("b:a > 0", "has no `b:a`"),
        ("ab > 0", "has no `ab`"),
        ("theta[3] > 0", r"one of `theta\[0\]`"),
        ("sd(a|g) > 0", r"has no `sd\(a\|g\)`"),
        ("sqrt(a) > 0", "undefined in"),
        ("a >", "cannot be read"),
        ("(a > 0) + 1 > 0", "not arithmetic"),
        ("__import__('os') > 0", "The functions are"),
        pytest.param("(" * 40 + "a" + ")" * 40, "nesting", id="deep"),
        pytest.param("a + " * 600, "2,000", id="long"),
    ],
)
def test_a_bad_hypothesis_gets_its_reason(text, message):
    with pytest.raises(bv.BayesvetError, match=message):
        bv.evaluate_hypothesis(FIT, text)


@pytest.mark.parametrize("rope", [0.1, (1, 0), (0, np.nan), "ab", (0, 1, 2)])
def test_a_rope_is_an_interval(rope):
    with pytest.raises(bv.OptionError, match="`rope` is"):
        bv.evaluate_hypothesis(FIT, "a = 0", rope=rope)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*D, *"()[]<>=&|+-*/^:,;~`' 019", "max(", " > 0"]), max_size=8).map("".join))
def test_any_text_gives_a_probability_or_an_error_of_bayesvet(text):
    try:
        result = bv.evaluate_hypothesis(FIT, text)
    except bv.BayesvetError:
        return
    assert 0 <= result.probability <= 1


@pytest.fixture(scope="module")
def regression_fit(table):
    fit = create_fit(bv.regression("real ~ x * C(count) + (x | g)", table))
    coords = {"g": list("pqrst"), "effect": ["Intercept", "x"]}
    return bv.Fit(fit.draws, model=fit.model, dims={"Intercept+x|g": ("g", "effect")}, coords=coords)


@pytest.mark.parametrize("name", ["x:count[2]", "count[T.2]:x", "C(count)[2] : x"])
def test_a_coefficient_may_omit_c_and_reorder_its_factors(regression_fit, name):
    result = bv.evaluate_hypothesis(regression_fit, f"{name} > 0")
    np.testing.assert_array_equal(result.draws[..., 0], regression_fit["x:C(count)[T.2]"])


def test_a_correlated_group_effect_has_its_own_name(regression_fit):
    result = bv.evaluate_hypothesis(regression_fit, "x + x|g[r] > 0")
    expected = regression_fit["x"] + regression_fit["Intercept+x|g"][..., 2, 1]
    np.testing.assert_array_equal(result.draws[..., 0], expected)


def test_the_rows_of_an_effect_can_be_compared(regression_fit):
    slopes = bv.estimate_slopes(regression_fit, "x", by="count", groups="zero")
    result = bv.evaluate_hypothesis(slopes, "row[2] > row[0]")
    np.testing.assert_allclose(result.draws[..., 0], regression_fit["x:C(count)[T.2]"], atol=1e-8)
    assert "`row[2]` has count = 2." in result.notes
    with pytest.raises(bv.OptionError, match=r"from `row\[0\]` to `row\[3\]`"):
        bv.evaluate_hypothesis(slopes, "b2 > b1")
