import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies as st
from rich.cells import cell_len

import bayesvet as bv
from bayesvet.report.terminal import render_text
from bayesvet.results.remedy import SetOption
from bayesvet.results.result import SkippedCheck


def get_levels(report):
    return {(verdict.question, verdict.model): verdict.level for verdict in report.verdicts}


def build_fit(name="a", **variables):
    return bv.Fit({name: np.random.default_rng(0).normal(size=(4, 500)), **variables})


def test_the_verdicts_fail_the_poisson_and_pick_the_negative_binomial(report):
    assert get_levels(report) == {
        ("draws", "poisson"): "ok",
        ("draws", "negative_binomial"): "ok",
        ("fit", "poisson"): "fail",
        ("fit", "negative_binomial"): "ok",
        ("comparison", None): "ok",
        ("assumptions", "poisson"): "ok",
        ("assumptions", "negative_binomial"): "ok",
    }
    assert report.winner == "negative_binomial"
    assert not report.ok


def test_the_leading_findings_are_few_distinct_and_have_advice(report):
    leading = report.models["poisson"].leading
    assert leading[0].check == "misfit.overdispersion"
    assert len(leading) <= 3
    assert not any(finding.check.startswith("ppc.") for finding in leading)  # Those are its symptoms.
    assert all(finding.advice for finding in leading)


def test_the_dict_holds_the_results_of_the_individual_checks(report, fits):
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    for name, fit in fits.items():
        model, loo = data["models"][name], bv.loo(fit)
        assert model["summary"]["week"]["mean"] == pytest.approx(fit["week"].mean())
        assert [model["loo"][key] for key in ("elpd", "se", "p")] == pytest.approx([loo.elpd, loo.se, loo.p])
        assert all(
            list(finding) == ["check", "level", "value", "message", "advice"] for finding in model["findings"]
        )
    assert [row["model"] for row in data["comparison"]["table"]] == ["negative_binomial", "poisson"]


def test_the_same_fits_give_the_same_report(report, fits):
    assert bv.vet(fits).to_dict() == report.to_dict()


def test_one_fit_is_named_after_its_family_and_not_compared(fits):
    report = bv.vet(fits["negative_binomial"])
    assert report.ok
    assert list(report.models) == ["negative_binomial"]
    assert get_levels(report)["comparison", None] == "skipped"
    assert report.to_dict()["comparison"]["winner"] is None


def test_checks_that_cannot_run_are_skipped_with_reasons_and_pass_no_question():
    report = bv.vet(build_fit())
    assert [verdict.level for verdict in report.verdicts] == ["ok", "skipped", "skipped", "skipped"]
    skipped = {finding.check: finding for finding in report.findings if finding.level == "skipped"}
    assert {"divergences", "ppc", "loo_pit", "loo", "sensitivity.prior"} <= set(skipped)
    for view in (" ".join(repr(report).split()), report.to_html(), report._repr_html_()):
        assert all(" ".join(finding.message.split()[:3]) in view for finding in skipped.values())
    assert report.to_dict()["models"]["fit"]["loo"] is None


def test_draws_whose_mixing_cannot_be_judged_do_not_pass():
    fit = bv.Fit({"a": np.ones((4, 100))}, {"diverging": np.zeros((4, 100), bool)})
    assert get_levels(bv.vet(fit))["draws", "fit"] != "ok"


def test_undefined_and_infinite_numbers_are_null():
    report = bv.vet(build_fit(fixed=np.ones((4, 500)), infinite=np.full((4, 500), np.inf)))
    summary = json.loads(report.to_json(), parse_constant=pytest.fail)["models"]["fit"]["summary"]
    assert summary["fixed"]["rhat"] is None
    assert summary["infinite"]["mean"] is None
    assert "infinite" in report.to_html()


def test_draws_that_cannot_be_trusted_pass_no_other_question_and_win_nothing(fits):
    good = fits["negative_binomial"]
    diverging = np.arange(good.stats["diverging"].size).reshape(good.shape) % 10 == 0
    bad = replace(good, stats=good.stats | {"diverging": diverging}, cache={})
    report = bv.vet({"poisson": fits["poisson"], "bad": bad})
    assert [get_levels(report)[question, "bad"] for question in ("draws", "fit", "assumptions")] == [
        "fail",
        "warn",
        "warn",
    ]
    assert report.winner is None


def test_a_winner_that_misfits_gets_a_warning(fits, questions):
    plain = bv.fit(bv.regression("questions ~ 1", questions, "poisson"), seed=1)
    report = bv.vet({"plain": plain, "full": fits["poisson"]})
    assert report.winner == "full"
    assert get_levels(report)["comparison", None] == "warn"


def test_fits_to_other_data_are_not_compared(fits, questions):
    fewer = bv.fit(bv.regression("questions ~ week + format", questions[:200], "poisson"), seed=1)
    (finding,) = bv.vet({"all": fits["poisson"], "fewer": fewer}).comparison.findings
    assert finding.level == "skipped"
    assert "same data" in finding.message


@pytest.mark.parametrize("argument", [{}, [], "fit.nc", {"a": 1}, {1: build_fit(), "1": build_fit()}])
def test_anything_but_fits_is_refused(argument):
    with pytest.raises(bv.OptionError):
        bv.vet(argument)


@pytest.mark.parametrize("width", [60, 80, 100])
def test_the_text_fits_the_terminal_and_leads_with_the_verdicts(report, width):
    text = render_text(report, width=width)
    assert max(map(cell_len, text.splitlines())) <= width
    parts = ["1. Can", "2. Does", "3. Is", "4. How", "What needs attention", "Estimates", "Comparison"]
    assert sorted(parts, key=text.index) == parts


@given(st.text(min_size=1, max_size=120) | st.sampled_from(["\x1b[2J\x07", "年龄" * 50, "a\u202eb\r"]))
def test_any_name_prints_within_the_width_and_without_control_codes(name):
    text = render_text(bv.vet({name: build_fit(f"x{name}")}), width=80)
    assert not any(character in text for character in "\x1b\x07\r\x9b\u202e")
    assert max(map(cell_len, text.split("\n"))) <= 80


def test_hidden_variables_are_not_named():
    report = bv.vet(build_fit(_factor=np.ones((4, 500))))
    assert "_factor" not in report.to_json()


def test_the_comparison_receives_the_executor_and_progress(fits, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "bayesvet.workflow.vet.compare", lambda models, **options: calls.append(options) or bv.compare(models)
    )
    with ThreadPoolExecutor(1) as executor:
        bv.vet(fits, seed=3, executor=executor, progress=False)
    assert calls == [{"seed": 3, "executor": executor, "progress": False}]


def test_the_sample_size_counts_frequency_weights(report, questions):
    assert "400 rows" in repr(report)
    model = bv.regression("questions ~ 1", questions[:30], "poisson").with_weights(
        {"questions": [0, 2, 5] * 10}
    )
    assert "70 observations in 30 weighted rows" in repr(bv.vet(bv.fit(model, seed=1, draws=100)))


def test_a_skipped_check_keeps_the_remedies_of_its_error():
    error = bv.DataError("There are 3 draws.", SetOption("draws", verb="raise"))
    skipped = SkippedCheck.from_error("loo", "LOO could not run.", error)
    (finding,) = skipped.findings
    assert str(skipped) == "[skipped] LOO could not run. There are 3 draws. Raise draws=."
    assert replace(finding, interface="command_line").advice == "Raise --draws."
    assert not skipped.ok
