"""Every feature of formulas against every function. Each cell is a result checked by another route, or a refusal.

The default run takes `DEFAULT_CASES`; `pytest -m slow tests/test_features.py` takes the rest.
"""

import contextlib
import functools
import io
import json
import warnings

import numpy as np
import pandas as pd
import pytest
from feature_cases import CASES, ROW_COUNT, SLOPE
from scipy import special

import bayesvet as bv
from bayesvet.cli.commands import run_command
from bayesvet.formula.families import FAMILIES
from bayesvet.formula.families.links import LINKS
from bayesvet.formula.response import MODIFIER_TYPES
from bayesvet.formula.terms import TERM_TYPES

pytestmark = pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")

DEFAULT_CASES = ("weibull", "hurdle_gamma", "s", "ar")
MAX_Z = 5
MIN_P_VALUE = 1e-4  # The table computes a few hundred p-values of correct models.
ORDINAL_FAMILIES = ("ordinal", "sequential", "adjacent_category")


@functools.cache
def get_table(name):
    return CASES[name].build_table(seed=list(CASES).index(name))


def fit_case(name, table, seed=1):
    case = CASES[name]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "These draws cannot be trusted")
        return bv.fit(bv.regression(case.formula, table, case.family, **case.options), seed=seed)


@functools.lru_cache(maxsize=4)
def get_fit(name):
    return fit_case(name, get_table(name))


def predict_mean(fit, table, **options):
    return fit.predict(table, mean=True, seed=1, **options)["y"]


def estimate_expected_value(fit, estimate, *arguments, **options):
    """Return the draws of `estimate`. An ordinal one, which has a row for each level, is combined into a mean score."""
    draws = estimate(fit, *arguments, **options).draws
    return draws @ np.arange(draws.shape[-1]) if fit.model.family in ORDINAL_FAMILIES else draws[..., 0]


def assert_equal_means(first, second):
    assert abs(first.mean() - second.mean()) < MAX_Z * np.hypot(bv.mcse(first), bv.mcse(second))


def check_fit(name, fit, table, directory):
    assert abs(fit["x"].mean() - SLOPE) < 4 * fit["x"].std()


def check_predict(name, fit, table, directory):
    """Outcomes for new rows scatter about their mean. An unseen group widens the mean, if the model has groups."""
    new = table.iloc[[3, 77]].drop(columns=["y", "died", "status", "upper", "n"], errors="ignore")
    new = new.assign(g=[new.g.iloc[0], 1000], t=[9, 0] if name.startswith("ar") else new.t)
    means, outcomes = predict_mean(fit, new), fit.predict(new, seed=1)["y"]
    if name == "cox":  # Its mean is restricted to the follow-up.
        outcomes = np.minimum(outcomes, table.y.max())
    errors = (outcomes - means).reshape(-1, 2)
    assert np.all(np.abs(errors.mean(axis=0)) < MAX_Z * errors.std(axis=0) / np.sqrt(len(errors)))
    if "|" in CASES[name].formula.partition("~")[2]:
        assert means[..., 1].std() > predict_mean(fit, new, groups="zero")[..., 1].std()


def check_effects(name, fit, table, directory):
    """Contrasts and slopes equal differences of predictions. With serial terms, those are of an unseen series."""
    groups = "marginal" if name in ("ar", "ar latent", "unstr") else "fitted"

    def average(shift):
        means = predict_mean(fit, table.assign(x=table.x + shift), groups=groups)
        trial_count = 8 if "trials(8)" in fit.model.formula else 1  # Effects are per trial.
        return np.average(means, axis=-1, weights=fit.model.observed["y"].weights) / trial_count

    step = 1e-4
    contrast = estimate_expected_value(fit, bv.estimate_contrasts, "x", groups=groups)
    slope = estimate_expected_value(fit, bv.estimate_slopes, "x", groups=groups)
    np.testing.assert_allclose(contrast, average(1) - average(0), rtol=1e-7, atol=1e-10)
    np.testing.assert_allclose(slope, (average(step) - average(-step)) / (2 * step), rtol=1e-5, atol=1e-8)


def check_predictive(name, fit, table, directory):
    for statistic in ("mean", "variance"):
        result = bv.ppc(fit, statistic, seed=1)
        assert min(result.p_value, result.p_lower) > 0
    calibration = bv.loo_pit(fit, seed=1)
    if name == "ar latent":  # Each row has a parameter of its own.
        assert "high Pareto k" in str(calibration) and np.isnan(calibration.p_value)
    else:
        assert calibration.p_value > MIN_P_VALUE


def check_cross_validation(name, fit, table, directory):
    """LOO approximates what refits without a tenth of the rows give, less what those rows teach."""
    loo, folds = bv.loo(fit, seed=1), bv.kfold(fit, k=10, seed=1)
    assert loo.reliable and np.corrcoef(loo.pointwise, folds.pointwise)[0, 1] > 0.9
    assert abs(loo.elpd - folds.elpd) < 0.06 * ROW_COUNT


def check_evidence(name, fit, table, directory):
    """The ratio of two evidences is the posterior mean of the ratio of their priors."""
    key = "sigma" if name in ("horseshoe", "r2d2") else "x"
    location, scale = fit[key].mean(), fit[key].std()
    wide, narrow = (
        bv.fit(fit.model.with_priors({key: bv.Normal(location, width * scale)}), seed=2) for width in (2, 1.5)
    )
    log_ratios = np.log(2 / 1.5) - 0.5 * ((wide[key] - location) / scale) ** 2 * (1.5**-2 - 2**-2)
    first, second = bv.evidence(wide, seed=1), bv.evidence(narrow, seed=1)
    expected = special.logsumexp(log_ratios, b=1 / log_ratios.size)
    assert abs(second.log_value - first.log_value - expected) < MAX_Z * np.hypot(first.se, second.se) + 0.02


def check_sensitivity(name, fit, table, directory):
    """The default prior of a slope is weak."""
    result = bv.sensitivity(fit, seed=1)
    assert 0 <= result.table["prior"]["x"] < result.table["likelihood"]["x"]


def check_saving(name, fit, table, directory):
    fit.save(directory / "fit.nc")
    loaded = bv.load(directory / "fit.nc")
    np.testing.assert_allclose(predict_mean(loaded, table[:5]), predict_mean(fit, table[:5]), rtol=1e-10)
    np.testing.assert_allclose(bv.loo(loaded, repair=False).pointwise, bv.loo(fit, repair=False).pointwise)
    assert_equal_means(bv.extend(loaded, 200)["x"][:, -200:], fit["x"])


def check_report(name, fit, table, directory):
    """The command line gives the library's report, with an answer to each question that one model allows."""
    case, priors = CASES[name], CASES[name].options.get("priors", {})
    table.to_csv(directory / "table.csv", index=False)
    arguments = ["check", directory / "table.csv", case.formula, "--family", case.family, "--seed", 1]
    arguments += [word for key, prior in priors.items() for word in ("--prior", f"{key}={prior}")]
    arguments += ["--link", case.options["link"]] if "link" in case.options else []
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert run_command([*map(str, arguments), "--json", "--report", str(directory / "report.html")]) == 0
    actual, expected = json.loads(output.getvalue()), bv.vet(fit).to_dict()
    levels = [verdict["level"] for verdict in actual["verdicts"]]
    assert levels == [verdict["level"] for verdict in expected["verdicts"]]
    # The identity link of a mixed model has a few divergences at its bound; see docs/families.md.
    assert levels[0] in (("ok", "warn") if name == "identity" else ("ok",)) and levels[3] != "skipped"
    assert (levels[1] == "skipped") == ("predictive" in case.refusals)
    assert "<svg" in (directory / "report.html").read_text()


def check_symmetries(name, fit, table, directory):
    """The order of rows, the labels of groups, and the unit and origin of `x` change neither effects nor scores."""
    order = np.random.default_rng(0).permutation(ROW_COUNT)
    labels = {key: "school " + (99 - table[key]).astype(str) for key in ("g", "h") if key in table}
    other = fit_case(name, table.assign(x=1000 * table.x + 2000, **labels).iloc[order], seed=2)
    assert_equal_means(1000 * other["x"], fit["x"])
    first, second = bv.loo(fit, seed=1), bv.loo(other, seed=2)
    errors = np.hypot(first.mcse, second.mcse[np.argsort(order)])
    assert np.all(np.abs(first.pointwise - second.pointwise[np.argsort(order)]) < MAX_Z * errors)


CHECKS = {
    name.removeprefix("check_"): value for name, value in globals().items() if name.startswith("check_")
}


@pytest.mark.parametrize("function", CHECKS)
@pytest.mark.parametrize(
    "name", [name if name in DEFAULT_CASES else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_feature_works_with_function(name, function, tmp_path):
    run_check = functools.partial(CHECKS[function], name, get_fit(name), get_table(name), tmp_path)
    if (message := CASES[name].refusals.get(function)) is None:
        run_check()
    else:
        with pytest.raises(bv.BayesvetError, match=message):
            run_check()


def test_cases_cover_the_registries():
    """The families that are left out are those of tests/test_symmetries.py and tests/formula/test_fits.py."""
    formulas = pd.Series([case.formula for case in CASES.values()])
    assert [
        name for name in {*TERM_TYPES, *MODIFIER_TYPES} if not formulas.str.contains(rf"\b{name}\(").any()
    ] == ["offset"]
    assert set(LINKS) - {case.options.get("link") for case in CASES.values()} == {"logit"}
    assert set(FAMILIES) - {case.family for case in CASES.values()} == {
        *("student_t", "lognormal", "beta", "binomial", "beta_binomial", "negative_binomial", "categorical"),
        *("zero_inflated_poisson", "zero_inflated_negative_binomial"),
    }
