"""Coefficients as ratios, and group effects. The data and the draws are simulated."""

import numpy as np
import pytest
from simulated_draws import build_arbitrary_fit
from synthetic_fits import create_fit

import bayesvet as bv

RNG = np.random.default_rng(0)
TABLE = {
    "x": RNG.normal(size=60),
    "f": list("pqr") * 20,
    "g": list("stuv") * 15,
    "binary": RNG.integers(2, size=60),
    "count": RNG.integers(3, size=60),
    "positive": RNG.gamma(2, size=60),
}


def build_fit(formula, family="normal", **options):
    return build_arbitrary_fit(bv.regression(formula, TABLE, family, **options))


@pytest.mark.parametrize(
    ("formula", "family", "link", "expected"),
    [
        ("binary ~ x", "bernoulli", None, {"x": "odds ratio"}),
        ("binary ~ x", "bernoulli", "log", {"x": "risk ratio"}),
        ("binary ~ x", "bernoulli", "cloglog", {"x": "hazard ratio"}),
        ("positive | event(binary) ~ x", "cox", None, {"x": "hazard ratio"}),
        ("positive | event(binary) ~ x", "weibull", None, {"x": "time ratio"}),
        ("count ~ cs(x)", "sequential", None, {"x[0|1]": "odds ratio", "x[1|2]": "odds ratio"}),
        ("binary ~ x + s(positive)", "bernoulli", None, {"x": "odds ratio"}),
        ("count ~ x; zi ~ x", "zero_inflated_poisson", None, {"x": "rate ratio", "zi_x": "odds ratio"}),
        ("count ~ x", "ordinal", None, {"x": "odds ratio"}),
        ("count ~ x", "categorical", None, {"1_x": "odds ratio", "2_x": "odds ratio"}),
        ("positive ~ x", "gamma", None, {"x": "mean ratio"}),
        ("positive ~ x", "lognormal", None, {"x": "geometric mean ratio"}),
        ("log(positive) ~ x", "normal", None, {"x": "geometric mean ratio"}),
        ("positive ~ x; sigma ~ x", "normal", None, {"sigma_x": "sigma ratio"}),
    ],
)
def test_the_link_names_the_ratio(formula, family, link, expected):
    fit = build_fit(formula, family, link=link)
    result = bv.compute_ratios(fit)
    assert dict(zip(result.table["coefficient"], result.table["ratio"], strict=True)) == expected
    np.testing.assert_array_equal(result.draws, np.exp(np.stack([fit[name] for name in expected], axis=-1)))
    assert list(result.table["p_positive"]) == [np.mean(fit[name] > 0) for name in expected]


def test_contrasts_name_their_reference_levels():
    table = bv.compute_ratios(build_fit('binary ~ x * C(f, reference="q")', "bernoulli")).table
    assert list(table["reference"]) == ["1 unit less", *['C(f, reference="q") = q'] * 4]
    assert list(table["ratio"]) == ["odds ratio"] * 3 + ["ratio of odds ratios"] * 2


def test_an_identity_link_has_no_ratios():
    with pytest.raises(bv.ModelError, match="estimate_contrasts"):
        bv.compute_ratios(build_fit("positive ~ x"))


def test_group_effects_have_one_row_for_each_effect_and_group():
    fit = build_fit("positive ~ x + (1 + x | g) + (1 | f)")
    result = bv.estimate_group_effects(fit)
    assert dict(result.table["effect"].value_counts()) == {"Intercept|g": 4, "x|g": 4, "Intercept|f": 3}
    (row,) = result.table.query("effect == 'x|g' and group == 'u'").index
    np.testing.assert_array_equal(result.draws[..., row], fit["Intercept+x|g"][..., 2, 1])
    assert list(bv.estimate_group_effects(fit, "f").table["group"]) == list("pqr")
    with pytest.raises(bv.OptionError, match="'g'"):
        bv.estimate_group_effects(fit, "h")


def test_a_heavy_tailed_ratio_has_no_mean(table):
    values = {"x": np.random.default_rng(0).normal(0, 4, 2000), "z": np.linspace(-1, 1, 2000)}
    fit = create_fit(bv.regression("binary ~ x + z", table, "bernoulli"), shape=(2, 1000), values=values)
    result = bv.compute_ratios(fit)
    assert list(result.table["mean"].isna()) == [True, False] and "Report the median" in repr(result)
