"""The verdict on the fit does not depend on how the same simulated data and model are written down."""

import numpy as np
import pandas as pd
import pytest
import sound_models
from hypothesis import given, settings, strategies as st
from matplotlib.figure import Figure
from scipy import stats

import bayesvet as bv
from bayesvet.checks.predictive.frequency_weights import expand_weights
from bayesvet.checks.predictive.results import DecisionThresholds, PredictiveCheck
from bayesvet.checks.predictive.standard_checks import run_standard_checks
from bayesvet.models.evaluation import evaluate_at_draws
from bayesvet.models.simulation import sample_prior

pytestmark = pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
NAMES = [f"x{index}" for index in range(10)]


def fit_quickly(model):
    return bv.fit(model, chains=8, draws=250, seed=1)


def get_checks(fit):
    return {
        check.name: check for check in run_standard_checks(fit, seed=1) if isinstance(check, PredictiveCheck)
    }


def get_levels(fit):
    return {result.findings[0].check: result.findings[0].level for result in run_standard_checks(fit, seed=1)}


def assert_same_p_values(checks, expected):
    """Within 5 Monte Carlo errors of the difference. A tail at a threshold may fall on either side of it."""
    for name in checks.keys() & expected.keys() - {"autocorrelation"}:
        tails = [min(check.p_value, check.p_lower) for check in (checks[name], expected[name])]
        assert abs(tails[0] - tails[1]) <= 5 * np.hypot(checks[name].mcse, expected[name].mcse), name
        assert {checks[name].level, expected[name].level} != {"ok", "fail"}, name


@settings(max_examples=3)
@given(st.integers(0, 2**16), st.permutations(NAMES), st.sampled_from([1e-3, 1e4]))
def test_checks_do_not_depend_on_term_order_row_order_or_unit(seed, terms, unit):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(600, 10)), columns=NAMES)
    table["y"] = table.x0 + 0.5 * table.x9**2 + rng.normal(size=600) * np.exp(table.x8 / 2)
    expected = get_checks(fit_quickly(bv.regression(f"y ~ {' + '.join(NAMES)}", table)))
    checks = get_checks(fit_quickly(bv.regression(f"y ~ {' + '.join(terms)}", unit * table.sort_values("y"))))
    assert expected.keys() - checks.keys() == {"autocorrelation"}
    assert_same_p_values(checks, expected)
    for result in (checks, expected):
        for name, covariate in (("residual_correlation", "x9"), ("variance_ratio", "x8")):
            assert (result[name].level, result[name].findings[0].subject) == ("fail", ("y", covariate))


def test_extrapolated_tails_are_conservative_and_can_fail_among_many_tries():
    template = bv.ppc(np.arange(9.0), "residual_correlation", by=np.arange(9), replicates=np.eye(9))
    replicated = stats.norm.ppf((np.arange(4000) + 0.5) / 4000) / 10
    for z, level in ((3.8, "ok"), (5.5, "fail")):
        check = PredictiveCheck(
            template.quantity, template.source, z / 10, replicated, DecisionThresholds(0.01, 200)
        )
        assert stats.norm.sf(z) <= check.tail <= 1 / 4001 and check.level == level


def test_separation_is_detected_in_the_last_term():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(600, 64))).add_prefix("x").assign(treated=1 * (np.arange(600) < 30))
    y = table.treated | (rng.random(600) < 0.5)
    fit = bv.fit(
        bv.regression(f"y ~ {' + '.join(table)}", table.assign(y=1 * y), "bernoulli"),
        chains=8,
        draws=100,
        seed=1,
    )
    assert "`treated`" in bv.diagnose(fit)["separation"].message


@pytest.mark.parametrize(("family", "design"), [("normal", "dummies"), ("poisson", "slopes")])
def test_a_correct_model_with_many_coefficients_passes(family, design):
    fit = bv.fit(
        sound_models.build_many_coefficient_model(family, design, 200, 95), chains=8, draws=125, seed=1
    )
    checks = get_checks(fit)
    assert checks["variance"].p_lower < 0.02 and checks["variance"].bias < 0
    assert {check.level for check in checks.values()} == {"ok"}
    assert not bv.ppc(fit, "variance", seed=1).extreme
    groups = {
        "observed_data": {"y": fit.model.observed["y"].value},
        "posterior_predictive": fit.predict(seed=1),
    }
    assert "fail" not in get_levels(bv.Fit(fit.draws, groups=groups)).values()


@pytest.mark.parametrize("name", ["underdispersion", "overdispersion"])
def test_misfit_is_still_found_among_many_coefficients(name):
    rng, g = np.random.default_rng(0), np.arange(300) % 30
    y = rng.binomial(10, 0.7, 300) if name == "underdispersion" else rng.negative_binomial(3, 0.3, 300)
    fit = bv.fit(bv.regression("y ~ C(g)", {"y": y, "g": g}, "poisson"), chains=8, draws=125, seed=1)
    assert get_levels(fit)["ppc.chi2"] == "fail"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["normal", "poisson", "negative_binomial", "gamma", "binomial", "ordinal"])
@pytest.mark.parametrize("shape", [("dummies", 400, 200), ("dummies", 2400, 240), ("slopes", 160, 75)])
def test_no_family_fails_for_its_number_of_coefficients(family, shape):
    fit = fit_quickly(sound_models.build_many_coefficient_model(family, *shape))
    assert "fail" not in {*get_levels(fit).values(), bv.loo_pit(fit, seed=1).findings[0].level}


@bv.model
def counts(y, x, g):
    b = bv.param("b", bv.Normal(0, 0.5), shape=3)
    bv.observe("y", bv.Poisson(log_mean=b[g] + 0.3 * x), y)


@pytest.fixture(scope="module")
def weighted_and_repeated():
    """The same draws, with frequency weights and with repeated rows. The third group has weight 0."""
    rng = np.random.default_rng(0)
    x, g, y = rng.normal(size=45), np.arange(45) % 3, rng.poisson(1.5, 45)
    weights = rng.integers(5, size=45) * (g < 2)
    fit = fit_quickly(counts(y, x, g).with_weights({"y": weights}))
    return fit, bv.Fit(fit.draws, model=counts(*(column.repeat(weights) for column in (y, x, g)))), weights


def test_weights_equal_repeated_rows_in_every_check(weighted_and_repeated):
    weighted, repeated, weights = weighted_and_repeated
    checks, expected = get_checks(weighted), get_checks(repeated)
    assert get_levels(weighted) == get_levels(repeated)
    for name, check in expected.items():
        np.testing.assert_allclose(checks[name].replicated, check.replicated)
        np.testing.assert_allclose(checks[name].observed, check.observed)
    np.testing.assert_allclose(bv.loo_pit(weighted, seed=1).pit, bv.loo_pit(repeated, seed=1).pit)
    pd.testing.assert_frame_equal(
        *(bv.prior_check(fit, draws=200, seed=1).table for fit in (weighted, repeated))
    )
    by = np.where(weights > 0, np.arange(45) % 2, np.nan)
    for by_weighted, by_repeated in (("g", "g"), (by, by.repeat(weights))):
        pd.testing.assert_frame_equal(
            bv.ppc(weighted, np.std, by=by_weighted, draws=32, seed=1).table,
            bv.ppc(repeated, np.std, by=by_repeated, draws=32, seed=1).table,
        )


def test_weights_equal_repeated_rows_in_refits(weighted_and_repeated):
    fits = weighted_and_repeated[:2]
    np.testing.assert_equal(*(bv.sbc(fit.model, simulations=10, seed=1).ranks for fit in fits))
    check = bv.ppc(fits[0], "max", calibrate=True, refits=10, draws=200, seed=1)
    assert (
        check.source.outcome.shape == fits[1].model.observed["y"].shape
        and len(check.reference_p_values) == 10
    )


@pytest.mark.parametrize("kind", ["data", "intervals", "residuals"])
def test_weights_equal_repeated_rows_in_plots(weighted_and_repeated, kind):
    axes = [
        bv.ppc(fit, "chi2", draws=64, seed=1).plot(kind, ax=Figure().subplots())
        for fit in weighted_and_repeated[:2]
    ]
    for line, expected in zip(*(ax.lines for ax in axes), strict=True):
        np.testing.assert_allclose(line.get_xydata(), expected.get_xydata())


@pytest.mark.parametrize("weight_shape", [(4, 1), (4, 3)])
def test_expansion_keeps_the_weighted_likelihood_of_matrices_vectors_and_scalars(weight_shape):
    rng = np.random.default_rng(0)

    @bv.model
    def several(y):
        row, column = (
            bv.param("row", bv.Normal(0, 1), shape=(4, 1)),
            bv.param("column", bv.Normal(0, 1), shape=3),
        )
        bv.observe("matrix", bv.Censored(bv.Normal(row, np.exp(column)), low=y - 1), y)
        bv.observe("vectors", bv.MultivariateNormal(row + column, cov=np.eye(3)), y)
        bv.observe("scalar", bv.Normal(column[0], 1), 0.3)

    weights = {"matrix": rng.integers(4, size=weight_shape), "vectors": [2, 0, 1, 3], "scalar": 3}
    model = several(rng.normal(size=(4, 3))).with_weights(weights)
    draws, expanded = sample_prior(model, 5, rng), expand_weights(model)
    for name, observed in model.observed.items():
        pointwise, repeated = evaluate_at_draws(
            model, [observed.log_likelihood, expanded.observed[name].log_likelihood], draws
        )
        np.testing.assert_allclose(
            repeated.reshape(5, -1).sum(1), (pointwise * observed.weights).reshape(5, -1).sum(1)
        )


@pytest.mark.parametrize(
    ("weight", "message"), [(0.5, "is 0.5 at position 0"), (1e9, "limited to"), (0, "Every weight")]
)
def test_weights_without_replicates_are_refused_and_skipped(weighted_and_repeated, weight, message):
    fit = weighted_and_repeated[0]
    fit = bv.Fit(fit.draws, model=fit.model.with_weights({"y": weight}))
    for check in (lambda: bv.ppc(fit, "mean"), lambda: bv.loo_pit(fit), lambda: bv.prior_check(fit)):
        with pytest.raises(bv.BayesvetError, match=message):
            check()
    ((finding,),) = (result.findings for result in run_standard_checks(fit))
    assert finding.level == "skipped" and message in finding.message


def test_stored_replicates_accept_weights_of_0_and_1_only():
    rng = np.random.default_rng(0)
    y, replicates = np.array([1.0, 99, 2, 3]), rng.normal(size=(2, 50, 4))

    def build_fit(weights):
        groups = {
            "observed_data": y,
            "posterior_predictive": replicates,
            "log_likelihood": 0 * replicates,
            "weights": weights,
        }
        return bv.Fit(
            {"a": replicates[..., 0]}, groups={name: {"y": values} for name, values in groups.items()}
        )

    fit = build_fit(np.array([1.0, 0, 1, 1]))
    assert bv.ppc(fit, "max").observed == 3 and bv.loo_pit(fit).pit.shape == (3,)
    with pytest.raises(bv.OptionError, match="model="):
        bv.ppc(build_fit(np.array([1.0, 2, 1, 1])), "max")


@pytest.mark.parametrize("family", ["ordinal", "categorical"])
def test_statistics_receive_the_level_values_of_predictions(family):
    y = np.repeat([-1, 2, 5, 20], [10, 20, 40, 30])
    fit = fit_quickly(bv.regression("y ~ 1", {"y": y}, family))
    tree = fit.to_datatree()
    groups = {name: {"y": tree[name]["y"].values} for name in ("observed_data", "posterior_predictive")}
    for source in (fit, bv.Fit(fit.draws, groups=groups, levels=fit.levels)):
        check = bv.ppc(source, lambda values: np.mean(values >= 5), draws=400, seed=1)
        assert check.observed == 0.7 and check.replicated.mean() == pytest.approx(0.7, abs=0.03)
        assert bv.ppc(source, "mean", draws=8).observed == y.mean()
    assert bv.prior_check(fit, draws=50).checks["y"]["max"].observed == 20
    assert bv.ppc(fit, "chi2", seed=1).replicated.mean() == pytest.approx(100, abs=1.5)
    bars = check.plot("data", ax=Figure().subplots()).patches
    assert [bar.get_width() for bar in bars] == [0.1, 0.2, 0.4, 0.3]
    assert run_standard_checks(fit, seed=1)[0].observed == (0.1 if family == "categorical" else y.mean())


def test_a_check_that_could_not_run_is_not_ok():
    @bv.model
    def two(y):
        mean = bv.param("mean", bv.Normal(0, 1))
        bv.observe("y", bv.Normal(mean, 1), y)
        bv.observe("z", bv.Normal(mean, 1), y)

    y = stats.norm.ppf(np.random.default_rng(0).permutation(30) / 30 + 1 / 60)
    assert bv.vet(fit_quickly(two(y).with_weights({"z": 0.5}))).verdicts[1].level == "skipped"
    assert not bv.diagnose(bv.Fit({"x": np.ones((1, 1))})).ok
