"""`bv.improve_model` on simulated tables: its rules, its stops, its inputs and its report."""

import json
import multiprocessing
import shlex
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesvet as bv
from bayesvet.cli.commands import run_command
from bayesvet.improvement import candidate, search
from bayesvet.results.finding import Finding
from bayesvet.results.remedy import AddTerm, ChangeFamily
from bayesvet.results.result import SkippedCheck

pytestmark = pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
ARM = "<b>treated"


def simulate_table(curvature=0.0, log_sd_ratio=0.0, row_count=120):
    rng = np.random.default_rng(0)
    x, is_treated = rng.normal(size=row_count), np.arange(row_count) % 2
    y = rng.normal(x + curvature * x**2 + is_treated, np.exp(log_sd_ratio * is_treated))
    return pd.DataFrame({"x": x, "arm": np.where(is_treated, ARM, "control"), "y": y}).sample(
        frac=1, random_state=0
    )


def fit_table(table, formula="y ~ x + arm", **options):
    return bv.fit(bv.regression(formula, table, **options), seed=1, chains=8, draws=500)


@pytest.fixture(scope="module")
def fit():
    """Has two misfits: a square in the mean, and a spread that depends on the arm."""
    return fit_table(simulate_table(1.0, 1.0))


@pytest.fixture(scope="module")
def result(fit):
    return bv.improve_model(fit, effects=["arm"])


def test_two_misfits_are_repaired_in_order_by_the_simplest_terms(result):
    assert result.steps == [AddTerm("I(x^2)"), AddTerm("arm", "sigma")]
    assert (result.formula, result.family, result.link) == (
        "y ~ x + arm + I(x^2); sigma ~ arm",
        "normal",
        "identity",
    )
    assert result.outcome == "improved" and result.report.ok and result.fit.model.formula == result.formula
    accepted = result.candidates.query("accepted")
    assert len(accepted) == 2 and result.candidates["formula"].str.contains("s(x)", regex=False).any()
    assert accepted["elpd"].iloc[-1] == pytest.approx(bv.loo(result.fit).elpd)


def test_effects_match_each_model_and_the_mixture_is_their_weighted_mean(fit, result):
    effects = result.effects.set_index("role")
    for role, source in ("original", fit), ("final", result.fit):
        expected = bv.estimate_contrasts(source, "arm").table.iloc[0]
        assert effects.loc[role, "mean"] == pytest.approx(expected["mean"], abs=0.1 * expected["sd"])
    components = effects.drop("stacked")
    assert components["weight"].sum() == pytest.approx(1, abs=1e-5)
    assert effects.loc["stacked", "mean"] == pytest.approx(
        components["weight"] @ components["mean"], abs=0.03
    )


def test_every_format_tells_the_steps_and_escapes_the_data(result):
    page, data = result.report.to_html(), json.loads(result.report.to_json())["improvement"]
    for text in str(result), result._repr_html_(), page:
        assert "sigma ~ arm" in text and "stacked" in text and "bv.fit(bv.regression(" in text
    assert ARM not in page + result._repr_html_() and page.count("<b>After</b><svg") == 2
    assert [step["remedy"] for step in data["steps"]] == ["+ I(x^2)", "sigma ~ arm"]
    assert len(data["candidates"]) == len(result.candidates) and len(data["effects"]) == len(result.effects)
    exec(data["call"], namespace := {"bv": bv, "table": simulate_table(1.0, 1.0)})
    assert namespace["fit"].model.formula == result.formula


@pytest.mark.slow
def test_overdispersion_is_repaired_before_the_structure_that_it_mimics():
    table = bv.read_table(Path(__file__).parents[2] / "examples" / "questions.csv")
    result = bv.improve_model(
        fit_table(table, "questions ~ format + week", family="poisson"), effects="format"
    )
    assert result.steps == [ChangeFamily("negative_binomial"), AddTerm("(1 | student)")]


def test_heavy_tailed_group_effects_are_repaired_although_loo_gains_little():
    rng, group = np.random.default_rng(0), np.arange(240) % 60
    effects = np.append([20, -25, 30], rng.normal(0, 3, 57))
    result = bv.improve_model(
        fit_table({"g": group, "y": rng.normal(effects[group], 0.3)}, "y ~ 1 + (1 | g)")
    )
    assert 'dist="student"' in result.formula and "corrects an interval" in result.candidates["reason"][1]


def test_a_correct_model_is_left_alone():
    result = bv.improve_model(fit := fit_table(simulate_table()))
    assert result.fit is fit and result.steps == [] and result.outcome == "leave it"
    assert list(result.effects["model"]) == ["original"] * 2 and "Leave it" in result.report.to_html()


@pytest.mark.parametrize(
    ("remedy", "priors", "reason"),
    [
        (AddTerm("arm", "sigma"), {"sigma": "Exponential(rate=1)"}, "your prior for `sigma`"),
        (ChangeFamily("lognormal"), {"x": "Normal(0, 1)"}, "your prior for `x`"),
        (AddTerm("unused"), {}, "`unused` as a predictor"),
        (AddTerm("unused", "sigma"), {}, "`unused` as a predictor"),
    ],
)
def test_a_repair_that_changes_the_question_is_refused(remedy, priors, reason):
    table = simulate_table().assign(y=lambda t: np.exp(t["y"]), unused=np.arange(120) % 7)
    model = bv.regression("y ~ x + arm", table, priors=priors)
    with pytest.raises(bv.OptionError, match=reason):
        model.build_repair(remedy, None)
    assert model.build_repair(AddTerm("(1 | unused)"), None).formula == "y ~ x + arm + (1 | unused)"


def test_a_repair_that_takes_a_column_out_of_the_dot_is_refused():
    model = bv.regression("y ~ .", simulate_table().assign(week=np.arange(120)))
    with pytest.raises(bv.OptionError, match="drop the predictor `week`"):
        model.build_repair(AddTerm("ar(week)"), None)


def test_no_repair_is_found_if_the_only_one_discards_a_prior():
    result = bv.improve_model(fit_table(simulate_table(0, 1.0), priors={"sigma": "Exponential(rate=0.5)"}))
    assert result.outcome == "no repair found" and "Not tried: `sigma ~ arm`" in str(result)


def test_the_budget_stops_the_search_after_the_first_candidate(fit):
    result = bv.improve_model(fit, max_operations=1)
    assert result.outcome == "budget reached" and len(result.candidates) == 2 and len(result.steps) == 1


def raise_when_fitting(monkeypatch, is_affected, error):
    fit_model = candidate.FitTask.fit_model

    def fit_or_raise(task):
        if is_affected(task.model.formula):
            raise error
        return fit_model(task)

    monkeypatch.setattr(candidate.FitTask, "fit_model", fit_or_raise)


def test_a_failed_candidate_does_not_end_the_search(fit, monkeypatch):
    raise_when_fitting(monkeypatch, lambda formula: "s(x)" in formula, ZeroDivisionError("no basis"))
    result = bv.improve_model(fit)
    assert len(result.steps) == 2 and "ZeroDivisionError: no basis" in result.report.to_html()


def test_an_interrupt_keeps_the_best_so_far(fit, monkeypatch):
    raise_when_fitting(monkeypatch, lambda formula: "I(x^2);" in formula, KeyboardInterrupt())
    result = bv.improve_model(fit)
    assert result.outcome == "interrupted" and result.steps == [AddTerm("I(x^2)")]
    assert "interrupted" in str(result) and "final" in set(result.effects["role"])


@pytest.mark.parametrize("remedies", [[], [AddTerm("x")]], ids=["at once", "when no later step removes it"])
def test_a_step_that_adds_a_failure_is_not_kept(remedies, monkeypatch):
    check_model_fit = candidate.check_model_fit

    class FailedCheck(SkippedCheck):
        findings = (Finding("ppc.invented", "fail", 0.0, "A failure.", remedies),)

    def add_failure(fit, *arguments, **options):
        return check_model_fit(fit, *arguments, **options) + [FailedCheck("", "")] * (
            "sigma" in fit.model.formula
        )

    monkeypatch.setattr(candidate, "check_model_fit", add_failure)
    result = bv.improve_model(fit_table(simulate_table(0, 1.0)))
    assert (
        "sigma" not in result.formula and result.candidates["reason"][1] == "It adds a failure: ppc invented."
    )


def test_only_the_original_and_the_accepted_models_are_checked_and_each_once(fit, monkeypatch):
    formulas, check_model_fit = [], candidate.check_model_fit

    def record_check(fit, *arguments, **options):
        formulas.append(fit.model.formula)
        return check_model_fit(fit, *arguments, **options)

    monkeypatch.setattr(candidate, "check_model_fit", record_check)
    monkeypatch.setattr(search, "MAX_STEP_COUNT", 1)
    result = bv.improve_model(fit)
    result.report.to_json()
    assert formulas == ["y ~ x + arm", "y ~ x + arm + I(x^2)"] and result.outcome == "budget reached"


def test_influential_rows_are_named_with_the_effect_without_them():
    table = simulate_table(row_count=60).reset_index(drop=True)
    table.loc[7, ["x", "y"]] = 6.0, -10.0
    result = bv.improve_model(fit_table(table), effects="x")
    row = result.effects.set_index("role").loc["without rows"]
    expected = bv.estimate_contrasts(fit_table(table.drop(7)), "x", data=table).table.iloc[0]
    assert row["model"].endswith("without row 7") and len(result.fit.model.table) == 60
    assert row["median"] == pytest.approx(expected["median"], abs=0.3 * expected["sd"])
    assert result.report.verdicts[3].level == "warn" and row["conclusion"] == "changes in size"


def test_a_number_that_becomes_a_factor_is_compared_by_level_in_every_model():
    rng = np.random.default_rng(0)
    dose = rng.integers(0, 4, 120)
    result = bv.improve_model(fit_table({"dose": dose, "y": rng.normal(2.0 * (dose % 2))}, "y ~ dose"))
    final = result.effects.query("role == 'final'")
    assert "C(dose)" in result.formula and list(final["median"]) == pytest.approx([2, 0, 2], abs=0.7)
    assert list(result.effects.query("role == 'original'")["contrast"]) == list(final["contrast"])


def test_a_loaded_fit_uses_its_own_columns_and_those_of_data(tmp_path):
    table = simulate_table(1.0).assign(site=np.arange(120) % 10)
    table["y"] += np.random.default_rng(1).normal(0, 1.5, 10)[table["site"]]
    table.loc[3, "x"] = np.nan
    fit_table(table).save(tmp_path / "fit.nc")
    loaded = bv.load(tmp_path / "fit.nc")
    assert bv.improve_model(loaded).formula == "y ~ x + arm + I(x^2)"
    assert set(bv.improve_model(loaded, data=table).steps) == {AddTerm("I(x^2)"), AddTerm("(1 | site)")}


def test_model_functions_and_other_samplers_fits_are_refused(fit):
    @bv.model
    def location(y):
        bv.observe("y", bv.Normal(bv.param("mu", bv.Normal(0, 1)), 1), y)

    draws = {"mu": np.zeros((2, 10))}
    for other, reason in (
        (bv.Fit(draws, model=location(np.zeros(3))), "model function"),
        (bv.Fit(draws), "sampler"),
    ):
        with pytest.raises(bv.ModelError, match=f"{reason}.*bv.vet"):
            bv.improve_model(other)
    for options in {"effects": "y"}, {"max_operations": 0}, {"max_operations": "many"}, {"level": 95}:
        with pytest.raises(bv.OptionError):
            bv.improve_model(fit, **options)


def test_automatic_alternatives_include_the_repairs(fit):
    assert {"+ I(x^2)", "sigma ~ arm"} <= set(bv.sensitivity(fit, effects="arm", alternatives="auto").fits)
    of_parameters = set(bv.sensitivity(fit, alternatives="auto").fits)
    assert (
        "sigma ~ arm" in of_parameters and "+ I(x^2)" not in of_parameters
    )  # It changes the meaning of `x`.
    (checked,) = bv.vet(fit, effects="arm", alternatives="auto").models.values()
    assert {"wider priors", "+ I(x^2)"} <= set(checked.effect_sensitivity.fits)


def test_the_command_prints_a_final_command_that_passes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    simulate_table(0, 1.0).to_csv("my table.csv", index=False)
    arguments = ["check", "my table.csv", "y ~ x + arm", "--family=normal", "--strict", "--seed", "1"]
    assert run_command([*arguments, "--improve", "--json", "--save", "fits"]) == 0
    improvement = json.loads(capsys.readouterr().out)["improvement"]
    assert bv.load("fits/improved.nc").model.formula == improvement["formula"] == "y ~ x + arm; sigma ~ arm"
    assert run_command(shlex.split(improvement["call"])[1:]) == 0 and run_command(arguments) == 1
    assert run_command([*arguments, "y ~ x", "--improve"]) == 2 and "one formula" in capsys.readouterr().err


def assert_same_result(actual, expected):
    pd.testing.assert_frame_equal(actual.candidates, expected.candidates, check_exact=True)
    pd.testing.assert_frame_equal(actual.effects, expected.effects, check_exact=True)
    assert actual.fit.model.metadata.select_table_rows(None) is not None


@pytest.mark.slow
def test_a_process_pool_and_a_dask_cluster_give_the_same_result(fit, result):
    from dask.distributed import Client

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same_result(bv.improve_model(fit, effects=["arm"], executor=pool), result)
    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as client:
        assert_same_result(bv.improve_model(fit, effects=["arm"], executor=client.get_executor()), result)
