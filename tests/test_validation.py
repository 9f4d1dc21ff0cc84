"""An argument of the wrong type gives a BayesvetError that names it, at every entry point."""

import inspect
from functools import partial

import numpy as np
import pandas as pd
import pytest

import bayesvet as bv

INVALID_VALUES = [object(), [[1], [2, 3]], np.ones((2, 3)), float("nan")]
REQUIRED = {
    "fit": ["model"],
    "extend": ["fit", "draws"],
    "summary": ["fit"],
    "diagnose": ["fit"],
    "evaluate_hypothesis": ["fit", "hypothesis"],
    "estimate_means": ["fit"],
    "estimate_contrasts": ["fit", "variable"],
    "estimate_slopes": ["fit", "variable"],
    "estimate_survival": ["fit"],
    "compute_ratios": ["fit"],
    "compute_r2": ["fit"],
    "ppc": ["fit", "statistic"],
    "prior_check": ["model"],
    "loo_pit": ["fit"],
    "sbc": ["model"],
    "waic": ["fit"],
    "loo": ["fit"],
    "kfold": ["fit"],
    "leave_future_out": ["fit"],
    "compare": ["models"],
    "evidence": ["fit"],
    "bayes_factor": ["fit_a", "fit_b"],
    "temperature": ["fit"],
    "sensitivity": ["fit"],
    "pac_bayes": ["fit"],
    "vet": ["fits"],
    "regression": ["formula", "table"],
}
# `refits` matters only with `calibrate`, and `widths` may be any array of positive numbers.
EXCLUDED_PARAMETERS = {"options", "refits", "widths"}


@pytest.fixture(scope="module")
def valid_arguments():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=30), "y": rng.integers(2, size=30)})
    model = bv.regression(
        "y ~ x", table, "bernoulli", priors={"x": "Normal(0, 1)", "Intercept": "Normal(0, 1)"}
    )
    fit = bv.fit(model, seed=1)
    return {
        **dict.fromkeys(["fit", "fits", "fit_a", "fit_b"], fit),
        "model": model,
        "models": {"a": fit, "b": fit},
        "formula": "y ~ x",
        "table": table,
        "draws": 5,
        "hypothesis": "x > 0",
        "variable": "x",
        "statistic": "mean",
    }


def get_outcome(function, **arguments):
    try:
        function(**arguments)
    except bv.BayesvetError:
        return "refused"
    except Exception as error:
        return repr(error)
    return "accepted"


def find_unrefused_cases(function):
    outcomes = {
        (name, type(value).__name__): get_outcome(function, **{name: value})
        for name in set(inspect.signature(function).parameters) - EXCLUDED_PARAMETERS
        for value in INVALID_VALUES
    }
    return {case: result for case, result in outcomes.items() if result != "refused"}


@pytest.mark.parametrize("name", REQUIRED)
def test_a_function_refuses_a_wrong_type_in_every_argument(name, valid_arguments):
    assert (
        find_unrefused_cases(
            partial(getattr(bv, name), **{key: valid_arguments[key] for key in REQUIRED[name]})
        )
        == {}
    )


def test_the_methods_of_results_refuse_wrong_types(valid_arguments):
    fit, comparison = valid_arguments["fit"], bv.compare(valid_arguments["models"])
    methods = [
        fit.predict,
        partial(fit.save, path="unused.nc"),
        fit.to_datatree,
        fit.__getitem__,
        comparison.predict,
        comparison.influential,
    ]
    methods += [partial(bv.sensitivity(fit).power_scaled, component="prior", alpha=2), bv.loo_pit(fit).band]
    assert [find_unrefused_cases(method) for method in methods] == [{}] * len(methods)


def test_a_flag_given_as_text_is_not_taken_as_true(valid_arguments):
    with pytest.raises(bv.OptionError, match="`mean` is 'False', but must be True or False"):
        valid_arguments["fit"].predict(mean="False")


def test_one_number_can_be_the_code_for_missing(tmp_path):
    (tmp_path / "scores.csv").write_text("score,age\n3,-99\n4,12\n")
    assert bv.read_table(tmp_path / "scores.csv", missing=-99)["age"].isna().tolist() == [True, False]


@pytest.mark.parametrize("formula", ["Level (ft) ~ Year", "Year ~ Level (ft)", "Year ~ dose-mg"])
def test_a_column_name_that_needs_backticks_is_shown_with_them(formula):
    table = {"Year": [1, 2, 3], "Level (ft)": [3.0, 1.0, 2.0], "dose-mg": [1.0, 5.0, 2.0]}
    with pytest.raises(bv.FormulaError, match="backticks"):
        bv.regression(formula, table)


def test_a_model_needs_a_function_and_a_factor_needs_a_value():
    with pytest.raises(bv.ModelError, match="needs a function"):
        bv.model("y ~ x")
    with pytest.raises(bv.BayesvetError, match="None"):
        bv.model(lambda: (bv.param("a", bv.Normal(0, 1)), bv.factor("forgot_to_return", None)))()


@pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
def test_a_funnel_is_not_reported_as_multimodality_and_its_advice_names_no_option_that_was_not_given():
    @bv.model
    def hierarchy():
        bv.param("theta", bv.Normal(0, bv.param("tau", bv.HalfCauchy(5))), shape=30)

    advice = bv.diagnose(bv.fit(hierarchy(), method="gibbs", draws=100, seed=1))["rhat"].advice
    assert "NUTS" in advice and "recentre" not in advice
