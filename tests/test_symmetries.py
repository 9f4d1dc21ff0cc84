"""End-to-end invariance of estimates, LOO scores and verdicts, on simulated data and through public names.

Each test analyses two equivalent statements of one problem. Their sampler seeds differ, so their Monte Carlo
errors are independent and the error of a difference is the root of the sum of the squared MCSEs.
"""

import dataclasses
import functools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, seed, settings, strategies as st
from scipy.special import expit

import bayesvet as bv

pytestmark = pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")

# The file makes about 10,000 comparisons, most of them of pointwise scores. A normal error exceeds 5 standard
# errors with probability 6e-7, so all pass with probability 0.99, whatever the seeds.
MAX_Z = 5
ROW_COUNT, GROUP_COUNT = 80, 8
CHAIN_COUNT, DRAW_COUNT = 8, 250
CONTINUOUS_FAMILIES = {"normal", "gamma"}
# The documented thresholds between levels. Those of a predictive check are divided by its number of tries.
PREDICTIVE_THRESHOLDS = np.array([0.01, 0.002])
OTHER_THRESHOLDS = {"loo_pit": [0.01, 0.002], "sensitivity.prior": [0.1, 0.05]}


@dataclasses.dataclass(frozen=True)
class Scenario:
    interface: str  # "formula" or "function"
    family: str
    has_groups: bool
    is_misspecified: bool

    def __str__(self):
        groups = "grouped" if self.has_groups else "pooled"
        return (
            f"{self.interface}-{self.family}-{groups}-{'misspecified' if self.is_misspecified else 'correct'}"
        )


SCENARIOS = [
    Scenario("formula", "normal", has_groups=True, is_misspecified=False),
    Scenario("formula", "gamma", has_groups=False, is_misspecified=False),
    Scenario("formula", "ordinal", has_groups=False, is_misspecified=False),
    Scenario("formula", "poisson", has_groups=False, is_misspecified=True),
    Scenario("function", "bernoulli", has_groups=True, is_misspecified=False),
    Scenario("function", "normal", has_groups=False, is_misspecified=True),
]


@dataclasses.dataclass(eq=False)
class Analysis:
    """The results of one fit, in the original units and row order."""

    fit: object
    report: object
    draws: dict
    scores: np.ndarray
    score_mcse: np.ndarray
    elpd: float


def simulate_table(scenario, data_seed):
    """Simulate a skewed `x`, a `z` correlated with it, a group code `g` and the response `y`.

    A misspecified Poisson model gets overdispersed counts, and a misspecified normal model skewed errors.
    """
    rng = np.random.default_rng(data_seed)
    x = rng.gamma(4, 0.5, ROW_COUNT)
    z = 0.5 * x + rng.normal(size=ROW_COUNT)
    g = rng.permutation(np.arange(ROW_COUNT) % GROUP_COUNT)
    eta = 0.5 * x - 0.4 * z + scenario.has_groups * rng.normal(0, 0.8, GROUP_COUNT)[g]
    match scenario.family, scenario.is_misspecified:
        case "normal", False:
            y = rng.normal(eta)
        case "normal", True:
            y = eta + 3 * rng.exponential(size=ROW_COUNT)
        case "gamma", False:
            y = rng.gamma(4, np.exp(eta) / 4)
        case "ordinal", False:
            y = np.digitize(rng.logistic(eta), [-0.5, 0.5, 1.5])
        case "bernoulli", False:
            y = rng.binomial(1, expit(eta - 0.5))
        case "poisson", True:
            y = rng.poisson(np.exp(1 + eta) * rng.gamma(2, 0.5, ROW_COUNT))
    return pd.DataFrame({"x": x, "z": z, "g": g, "y": y})


def build_model(scenario, source, terms=("x", "z", "g"), x_unit=1.0, y_unit=1.0):
    """Build the scenario's model of a frame or a file.

    A formula has default priors and ignores `x_unit` and `y_unit`. A model function scales its priors by them.
    """
    terms = [term for term in terms if term != "g" or scenario.has_groups]
    if scenario.interface == "formula":
        right_side = " + ".join("(1 | g)" if term == "g" else term for term in terms)
        return bv.regression(f"y ~ {right_side}", source, scenario.family)

    @bv.model
    def linear_model(x, z, g, y):
        eta = bv.param("Intercept", bv.Normal(0, 10 * y_unit))
        for term in terms:
            if term == "g":
                tau = bv.param("tau", bv.HalfNormal(2 * y_unit))
                eta = eta + bv.param("effect", bv.Normal(0, tau), shape=GROUP_COUNT)[g]
            else:
                column, unit = (x, x_unit) if term == "x" else (z, 1.0)
                eta = eta + bv.param(term, bv.Normal(0, 5 * y_unit / unit)) * column
        if scenario.family == "bernoulli":
            bv.observe("y", bv.Bernoulli(logit=eta), y)
        else:
            bv.observe("y", bv.Normal(eta, bv.param("sigma", bv.HalfNormal(10 * y_unit))), y)

    table = source if isinstance(source, pd.DataFrame) else bv.read_table(source)
    return linear_model(**{name: table[name].to_numpy() for name in "xzgy"})


def fit_model(model, sampler_seed):
    """Fit with short chains, for speed, and double them up to twice while a diagnostic fails."""
    fit = bv.fit(model, seed=sampler_seed, chains=CHAIN_COUNT, draws=DRAW_COUNT)
    while fit.shape[1] < 4 * DRAW_COUNT and not bv.diagnose(fit).ok:
        fit = bv.extend(fit, fit.shape[1])
    return fit


def analyse_fit(fit, row_index=slice(None)):
    """Run `bv.vet`, and take the pointwise scores at `row_index`."""
    report = bv.vet({"model": fit})
    loo = report.models["model"].loo
    draws = {name: fit[name] for name in fit.names if not name.startswith("_")}
    return Analysis(fit, report, draws, loo.pointwise[row_index], loo.mcse[row_index], loo.elpd)


@functools.cache
def analyse_baseline(scenario, data_seed):
    return analyse_fit(fit_model(build_model(scenario, simulate_table(scenario, data_seed)), 1))


def assert_same_estimates(actual, expected):
    assert actual.draws.keys() == expected.draws.keys()
    for name, expected_draws in expected.draws.items():
        for kind, statistic in {"mean": np.mean, "sd": np.std}.items():
            difference = statistic(actual.draws[name], axis=(0, 1)) - statistic(expected_draws, axis=(0, 1))
            mcse = np.hypot(bv.mcse(actual.draws[name], kind=kind), bv.mcse(expected_draws, kind=kind))
            np.testing.assert_array_less(np.abs(difference), MAX_Z * mcse, err_msg=f"{kind} of {name}")


def assert_same_scores(actual, expected):
    mcse = np.hypot(actual.score_mcse, expected.score_mcse)
    np.testing.assert_array_less(np.abs(actual.scores - expected.scores), MAX_Z * mcse)
    # Rows share draws, so their errors are correlated. The sum of the MCSEs bounds the total's at any correlation.
    assert abs(actual.elpd - expected.elpd) < MAX_Z * mcse.sum()


def get_findings(result):
    return {finding.check: finding for finding in result.findings}


def is_near_threshold(analysis, check, baseline):
    """Whether the value of `check` is within Monte Carlo error of a threshold between levels.

    If the check reports no MCSE, that of the equivalent analysis `baseline` is estimated.
    """
    finding = get_findings(analysis.report)[check]
    if finding.level == "skipped":
        return False
    if check.startswith("ppc."):
        (result,) = [
            result
            for result in analysis.report.models["model"].predictive
            if result.findings[0].check == check
        ]
        tail, mcse = min((result.p_value, result.mcse), (result.p_lower, result.mcse_lower))
        thresholds = PREDICTIVE_THRESHOLDS / result.standard.test_count
        # The reported MCSE is 0 when no replicate is extreme, so the binomial error at the threshold is its minimum.
        mcse = np.maximum(mcse, np.sqrt(thresholds / (CHAIN_COUNT * DRAW_COUNT)))
        return bool(np.any(np.abs(tail - thresholds) < MAX_Z * mcse))
    distances = np.abs(np.log(finding.value / np.array(OTHER_THRESHOLDS[check])))
    return bool(np.any(distances < MAX_Z * estimate_log_mcse(baseline, check)))


@functools.cache
def estimate_log_mcse(analysis, check):
    """Estimate the Monte Carlo error of the log value of a check that reports none, from five more runs."""
    values = []
    for run_seed in range(10, 15):
        fit = bv.fit(analysis.fit.model, seed=run_seed, chains=CHAIN_COUNT, draws=DRAW_COUNT)
        result = bv.loo_pit(fit, seed=run_seed) if check == "loo_pit" else bv.sensitivity(fit)
        values.append(get_findings(result)[check].value)
    return np.std(np.log(values), ddof=1)


def assert_same_verdicts(actual, expected, excluded_checks=()):
    """Compare the levels of the findings on fit and on priors, and the verdicts that follow from them.

    The sampler's diagnostics and the Pareto k describe one run and not the model, so they must only not fail.
    """
    actual_findings, expected_findings = get_findings(actual.report), get_findings(expected.report)
    checks = [
        {check for check in findings if check.startswith("ppc.") or check in OTHER_THRESHOLDS}
        for findings in (actual_findings, expected_findings)
    ]
    assert checks[0] == checks[1]
    differing = {
        check for check in checks[0] if actual_findings[check].level != expected_findings[check].level
    }
    for check in sorted(differing - set(excluded_checks)):
        message = f"{actual_findings[check]} differs from {expected_findings[check]}"
        assert all(is_near_threshold(analysis, check, expected) for analysis in (actual, expected)), message
    for first, second in zip(actual.report.verdicts, expected.report.verdicts, strict=True):
        if first.question == "draws":
            assert "fail" not in (first.level, second.level)
        elif not differing:
            assert first.level == second.level, first.question


def assert_equivalent(actual, expected, excluded_checks=()):
    assert_same_estimates(actual, expected)
    assert_same_scores(actual, expected)
    assert_same_verdicts(actual, expected, excluded_checks)


def parametrize_property(scenarios=SCENARIOS, **strategies):
    """Run a test on each scenario, with generated `data_seed` and `strategies`. Shrinking would refit many times."""

    def decorate_test(test):
        test = given(data_seed=st.integers(0, 2**32 - 1), **strategies)(test)
        test = seed(0)(settings(max_examples=2, phases=[Phase.generate])(test))
        return pytest.mark.parametrize("scenario", scenarios, ids=str)(test)

    return decorate_test


UNITS = st.sampled_from([1e4, 1e-4, 2.54, 1 / 365])


@parametrize_property(terms=st.sampled_from([("g", "z", "x"), ("z", "g", "x"), ("z", "x", "g")]))
def test_order_of_terms(scenario, data_seed, terms):
    model = build_model(scenario, simulate_table(scenario, data_seed), terms)
    assert_equivalent(analyse_fit(fit_model(model, 2)), analyse_baseline(scenario, data_seed))


@parametrize_property(sort_column=st.sampled_from(["y", "x", None]), ascending=st.booleans())
def test_order_of_rows(scenario, data_seed, sort_column, ascending):
    table = simulate_table(scenario, data_seed).sample(frac=1, random_state=data_seed)
    if sort_column:
        table = table.sort_values(sort_column, ascending=ascending)
    actual = analyse_fit(fit_model(build_model(scenario, table), 2), row_index=np.argsort(table.index))
    # The lag-1 autocorrelation is a function of the order, so another order gives it an independent p-value.
    assert_equivalent(actual, analyse_baseline(scenario, data_seed), excluded_checks=["ppc.autocorrelation"])
    if sort_column == "y":
        assert get_findings(actual.report)["ppc.autocorrelation"].level in ("ok", "skipped")


@parametrize_property(unit=UNITS)
def test_unit_of_predictor(scenario, data_seed, unit):
    table = simulate_table(scenario, data_seed)
    actual = analyse_fit(fit_model(build_model(scenario, table.assign(x=table.x * unit), x_unit=unit), 2))
    actual.draws["x"] = actual.draws["x"] * unit
    assert_equivalent(actual, analyse_baseline(scenario, data_seed))


@parametrize_property(
    [scenario for scenario in SCENARIOS if scenario.family in CONTINUOUS_FAMILIES], unit=UNITS
)
def test_unit_of_response(scenario, data_seed, unit):
    table = simulate_table(scenario, data_seed)
    actual = analyse_fit(fit_model(build_model(scenario, table.assign(y=table.y * unit), y_unit=unit), 2))
    if scenario.family == "gamma":  # log link
        actual.draws["Intercept"] = actual.draws["Intercept"] - np.log(unit)
    else:
        actual.draws = {name: draws / unit for name, draws in actual.draws.items()}
    actual.scores = actual.scores + np.log(unit)  # the log Jacobian of each row
    actual.elpd += ROW_COUNT * np.log(unit)
    assert_equivalent(actual, analyse_baseline(scenario, data_seed))


@parametrize_property(dialect=st.sampled_from([(";", ","), (",", "."), ("\t", ".")]))
def test_file_against_frame(scenario, data_seed, dialect):
    delimiter, decimal = dialect
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "table.csv"
        simulate_table(scenario, data_seed).to_csv(path, sep=delimiter, decimal=decimal, index=False)
        model = build_model(scenario, path)
    assert_equivalent(analyse_fit(fit_model(model, 2)), analyse_baseline(scenario, data_seed))


def save_and_load(scenario, fit):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "fit.nc"
        fit.save(path)
        return bv.load(path, model=fit.model if scenario.interface == "function" else None)


@parametrize_property(SCENARIOS[::2])  # a round trip costs several fits
def test_save_and_load(scenario, data_seed):
    expected = analyse_baseline(scenario, data_seed)
    loaded = save_and_load(scenario, expected.fit)
    for name, draws in expected.draws.items():
        np.testing.assert_array_equal(loaded[name], draws)
    # A new fit tests the loaded model, with its priors, and not only the stored draws.
    assert_equivalent(analyse_fit(fit_model(loaded.model, 2)), expected)


@functools.cache
def analyse_weighted_and_repeated(scenario, data_seed):
    """Return a fit with weights from 0 to 3, the index that repeats its rows, and the analysis of those rows."""
    table = simulate_table(scenario, data_seed)
    weights = np.random.default_rng([data_seed, 1]).integers(0, 4, ROW_COUNT)
    row_index = np.repeat(np.arange(ROW_COUNT), weights)
    weighted_fit = fit_model(build_model(scenario, table).with_weights({"y": weights}), 2)
    repeated_fit = fit_model(build_model(scenario, table.iloc[row_index].reset_index(drop=True)), 1)
    return weighted_fit, row_index, analyse_fit(repeated_fit)


@parametrize_property()
def test_weights_against_repeated_rows(scenario, data_seed):
    weighted_fit, row_index, expected = analyse_weighted_and_repeated(scenario, data_seed)
    assert_equivalent(analyse_fit(weighted_fit, row_index), expected)


@parametrize_property([SCENARIOS[3]])
def test_saved_weights_against_repeated_rows(scenario, data_seed):
    weighted_fit, row_index, expected = analyse_weighted_and_repeated(scenario, data_seed)
    refit = fit_model(save_and_load(scenario, weighted_fit).model, 3)
    assert_equivalent(analyse_fit(refit, row_index), expected)


@parametrize_property([scenario for scenario in SCENARIOS if scenario.is_misspecified])
def test_misspecified_scenarios_fail(scenario, data_seed):
    """The properties above therefore compare failing verdicts too."""
    verdicts = analyse_baseline(scenario, data_seed).report.verdicts
    assert {verdict.question: verdict.level for verdict in verdicts}["fit"] == "fail"
