"""On simulated data of many rows, a clear but small misfit warns and says so, and a large one still fails."""

import numpy as np
import pytest

import bayesvet as bv
from bayesvet.checks.predictive.quantities import QUANTITIES
from bayesvet.checks.predictive.standard_checks import run_standard_checks

ROW_COUNT = 50_000


def fit_misspecified_model(kind, size):
    rng = np.random.default_rng(0)
    x, z = rng.uniform(-1, 1, ROW_COUNT), rng.standard_normal(ROW_COUNT + 1)
    errors = {
        "skewness": z[1:] + size / 6 * z[1:] ** 2,
        "autocorrelation": z[1:] + size * z[:-1],
        "variance_ratio": z[1:] * (1 + size) ** (x * 3 / 8),
        "residual_correlation": z[1:] + size * x**2 / np.std(x**2),
    }
    return bv.fit(bv.regression("y ~ x", {"x": x, "y": 0.3 * x + errors[kind]}), seed=1)


@pytest.mark.parametrize(
    ("kind", "small", "large"),
    [
        ("skewness", 0.12, 0.6),
        ("autocorrelation", 0.06, 0.3),
        ("variance_ratio", 0.17, 1.0),
        ("residual_correlation", 0.04, 0.2),
    ],
)
def test_level_depends_on_effect_size(kind, small, large):
    for size, level in ((small, "warn"), (large, "fail")):
        checks = {
            check.name: check
            for check in run_standard_checks(fit_misspecified_model(kind, size), draws=400, seed=1)
        }
        assert min(checks[kind].p_value, checks[kind].p_lower) == 0
        (finding,) = checks[kind].findings
        assert finding.level == level
        assert ("difference is small" in finding.message) == (level == "warn")
        assert level == "fail" or all(check.level != "fail" for check in checks.values())


@pytest.mark.parametrize(("skew", "level"), [(0.15, "warn"), (0.6, "fail")])
def test_loo_pit_level_depends_on_effect_size(skew, level):
    result = bv.loo_pit(fit_misspecified_model("skewness", skew), draws=400, seed=1)
    assert result.p_value < 0.002
    assert result.findings[0].level == level


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize(
    ("name", "negligible", "substantial"), [("mean", 3.02, 3.2), ("max", 3.2, 4), ("sd", 3.1, 3.3)]
)
def test_the_limits_do_not_depend_on_units(unit, name, negligible, substantial):
    y = unit * np.random.default_rng(0).standard_normal(1000)
    assert QUANTITIES[name].effect_size_limit(unit * negligible, unit * 3, y)
    assert not QUANTITIES[name].effect_size_limit(unit * substantial, unit * 3, y)


def test_rare_zeros_infinite_values_and_custom_quantities_are_never_negligible():
    y = np.arange(10.0)
    assert QUANTITIES["zeros"].effect_size_limit(0.31, 0.3, y)
    assert not QUANTITIES["zeros"].effect_size_limit(0.01, 0.0, y)
    assert not QUANTITIES["variance"].effect_size_limit(1, np.inf, y)
    replicates = np.tile(1.0001 * y, (1000, 1))
    levels = [bv.ppc(y, statistic, replicates=replicates).level for statistic in ("max", np.max)]
    assert levels == ["warn", "fail"]


def test_draws_match_parameters_across_blocks():
    y = np.random.default_rng(0).standard_normal(ROW_COUNT)

    @bv.model
    def location():
        bv.observe("y", bv.Normal(bv.param("mu", bv.Normal(0, 1)), 2), y)

    fit = bv.fit(location(), seed=1)
    named = bv.ppc(fit, "chi2", draws=48, seed=1)
    custom = bv.ppc(fit, discrepancy=lambda y, theta: np.sum((y - theta["mu"]) ** 2) / 4, draws=48, seed=1)
    assert len(np.unique(custom.observed)) == len(custom.replicated) == 48
    np.testing.assert_allclose(
        [named.observed, named.replicated], [custom.observed, custom.replicated], rtol=1e-11
    )
