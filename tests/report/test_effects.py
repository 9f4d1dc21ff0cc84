"""The effects, R² and ICC of a report, and the fourth verdict. The data is simulated."""

import json

import numpy as np
import pandas as pd
import pytest
from simulated_draws import build_arbitrary_fit

import bayesvet as bv
from bayesvet.report.provenance import format_python_call
from bayesvet.workflow import paper_results
from bayesvet.workflow.paper_results import compute_paper_results

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.normal(size=80), "arm": ["a", "b"] * 40, "g": np.repeat(list("stuv"), 20)})
TABLE["y"] = TABLE.x + (TABLE.arm == "b") + RNG.normal(size=80)


def fit_normal(formula, **options):
    return bv.fit(bv.regression(formula, TABLE, **options), seed=1, chains=8, draws=250)


def get_fourth_verdict(report):
    return report.verdicts[-1].level, report.verdicts[-1].message


@pytest.fixture(scope="module")
def plain_fit():
    return fit_normal("y ~ x + arm")


def test_the_json_has_the_effects_on_the_scale_of_the_response(report, fits, questions):
    data = json.loads(report.to_json())
    model, fit = data["models"]["poisson"], fits["poisson"]
    rates = np.exp(fit["Intercept"][..., None] + fit["week"][..., None] * questions.week.to_numpy()).mean(
        axis=-1
    )
    expected = rates * np.expm1(fit["format[T.seminar]"])
    (row,) = (row for row in model["effects"] if row["variable"] == "format")
    # The report thins the draws; this is four Monte Carlo errors of a 2.5% quantile of 4,000.
    assert [row["lower"], row["upper"]] == pytest.approx(
        np.quantile(expected, [0.025, 0.975]), abs=0.17 * expected.std()
    )
    assert (data["level"], model["link"], model["icc"], model["skipped_effects"]) == (0.95, "log", [], {})
    assert [row["kind"] for row in model["r2"]] == ["conditional"]


def test_every_view_puts_the_effects_straight_after_the_verdicts(report):
    for view in (repr(report), report._repr_html_()):
        parts = ["4. How", "Effects in", "format: seminar", "R²", "What needs attention"]
        assert sorted(parts, key=view.index) == parts


def test_the_selected_effects_and_level_are_reported_and_reproduced(plain_fit):
    report = bv.vet(plain_fit, effects="arm", level=0.8)
    (row,) = report.to_dict()["models"]["normal"]["effects"]
    assert [row["lower"], row["upper"]] == pytest.approx(np.quantile(plain_fit["arm[T.b]"], [0.1, 0.9]))
    assert get_fourth_verdict(report) == ("ok", "The priors have little influence on the effect of `arm`.")
    assert "effects=['arm'], level=0.8" in format_python_call(report) and "90%" in repr(report)


def test_an_unknown_effect_is_an_error_that_lists_the_predictors(plain_fit):
    with pytest.raises(bv.OptionError, match="'x' and 'arm'"):
        bv.vet(plain_fit, effects=["dose"])


def test_the_fourth_verdict_names_the_effect_that_a_prior_shapes():
    fit = fit_normal("y ~ x + arm", priors={"arm": "Normal(1, 0.1)"})
    level, message = get_fourth_verdict(bv.vet(fit))
    assert level == "warn" and message.endswith("the effect of `arm`.")


def test_a_prior_that_shapes_no_effect_leaves_the_fourth_verdict_ok():
    report = bv.vet(
        fit_normal("y ~ x + (1 | g)", priors={"sd": "LogNormal(-2, 0.3)", "sigma": "LogNormal(0, 0.05)"})
    )
    level, message = get_fourth_verdict(report)
    assert report.models["normal"].sensitivity.findings[0].level == "warn"
    assert level == "ok" and "effect of `x`. Other estimates" in message


def test_alternatives_apply_to_the_effects(plain_fit):
    sceptic = fit_normal("y ~ x + arm", priors={"arm": "Normal(0, 0.1)"})
    shifts = bv.sensitivity(plain_fit, effects=["arm"], alternatives={"sceptic": sceptic}).shifts
    base = plain_fit["arm[T.b]"]
    assert shifts.to_numpy().item() == pytest.approx((sceptic["arm[T.b]"].mean() - base.mean()) / base.std())
    level, message = get_fourth_verdict(bv.vet(plain_fit, alternatives={"sceptic": sceptic}))
    assert level == "warn" and '"sceptic"' in message and "`arm`" in message


def test_an_effect_that_fails_is_skipped_with_its_reason():
    table = TABLE.assign(p=np.linspace(0.05, 0.99, 80), count=np.arange(80) % 3)
    model = bv.regression("count ~ x + logit(p) + (1 | g)", table, "zero_inflated_poisson")
    results = compute_paper_results(build_arbitrary_fit(model), None, 0.95)
    assert results.effects.row_variables == ["x"] and list(results.skipped) == ["p", "ICC"]


def test_the_default_effects_are_capped_and_the_rest_named():
    table = TABLE[["y"]].assign(**{f"x{index}": RNG.normal(size=80) for index in range(14)})
    fit = build_arbitrary_fit(bv.regression("y ~ .", table))
    assert list(compute_paper_results(fit, None, 0.95).skipped) == ["x12", "x13"]
    assert compute_paper_results(fit, ["x13"], 0.95).effects.row_variables == ["x13"]


def test_large_data_thin_the_draws_and_keep_every_row(plain_fit, monkeypatch):
    monkeypatch.setattr(paper_results, "_MAX_EVALUATION_COUNT", 1)
    results = compute_paper_results(plain_fit, ["x"], 0.95)
    estimates = results.effects.estimates
    assert (estimates.draws.shape, results.r2.draws.shape) == ((8, 125, 1), (8, 25, 1))
    np.testing.assert_allclose(estimates.draws[..., 0], estimates.fit["x"])
