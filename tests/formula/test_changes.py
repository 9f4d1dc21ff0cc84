"""`with_priors`, `with_values` and `with_weights` on a regression."""

import numpy as np
import pytest
from saved_fits import TABLE, WEIGHTS, list_prior_arguments
from scipy import stats

import bayesvet as bv
from bayesvet.fits.fit import Fit
from bayesvet.formula.serialisation import serialise_spec
from bayesvet.models.evaluation import evaluate_at_draws, evaluate_log_priors

MODEL = bv.regression("y ~ z + g", TABLE, prior_scale=2)
MIXED = bv.regression("y ~ z + (1 | g)", TABLE)


def test_changed_priors_are_in_force_listed_and_kept_by_the_alternatives():
    changed = MODEL.with_priors(
        {"Intercept": "Normal(1, 2)", "z": bv.Laplace(0, 3), "g": "Normal(0, 4)", "sigma": "Normal(0, 5)"}
    )
    actual = evaluate_log_priors(changed, {"coefficients": np.ones((1, 5)), "sigma": np.ones(1)})
    expected = stats.norm(1, 2).logpdf(1) + stats.laplace(0, 3).logpdf(1) + 3 * stats.norm(0, 4).logpdf(1)
    np.testing.assert_allclose(
        [actual["coefficients"][0], actual["sigma"][0]], [expected, stats.halfnorm(0, 5).logpdf(1)]
    )
    assert changed.data_scaled_priors == () and "Laplace(0, 3)" in repr(changed)
    assert list_prior_arguments(changed.with_weights({"y": WEIGHTS})) == list_prior_arguments(changed)
    arguments = {name: list_prior_arguments(model)["z"] for name, model in changed.alternatives().items()}
    assert arguments == {"wider priors": [0, 9], "narrower priors": [0, 1], "student_t likelihood": [0, 3]}


def test_widening_one_coefficient_is_listed():
    expected = list_prior_arguments(MODEL)
    expected["z"][1] *= 4
    assert list_prior_arguments(MODEL.with_prior_width(4, ["z"])) == expected


def test_a_prior_of_group_effects_that_depends_on_a_parameter_reaches_the_alternatives():
    changed = MIXED.with_priors({"Intercept|g": bv.StudentT(3, 0, MIXED.parameters["sd(Intercept|g)"].node)})
    assert "StudentT" in repr(changed) and serialise_spec(changed.spec)["parameter_priors"] == {
        "Intercept|g": None
    }
    for model in changed.alternatives().values():
        prior = model.parameters["Intercept|g"].prior
        assert type(prior) is bv.StudentT and prior.scale is model.parameters["sd(Intercept|g)"].node


def test_replaced_values_are_in_the_table_and_the_alternatives():
    values = np.linspace(0, 1, 24)
    changed = bv.regression("log(y) ~ z", TABLE).with_values({"log(y)": values})
    for model in (changed, *changed.alternatives().values()):
        assert list(model.table) == ["z", "log(y)"] and "replaced" in repr(model)
        np.testing.assert_array_equal([model.table["log(y)"], model.observed["log(y)"].value], [values] * 2)
    counts = bv.regression("cbind(count, n) ~ z", TABLE, "binomial").with_values({"count": np.ones(24)})
    np.testing.assert_array_equal(counts.table["n"], TABLE["count"] + TABLE["n"] - 1)


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("with_priors", {"w": "Normal(0, 1)"}, "'w' matches no parameter"),
        ("with_priors", {"sigma": 3}, "continuous distribution"),
        ("with_priors", {"z": 3}, "must be a distribution"),
        ("with_priors", {"coefficients": bv.Normal([0, 0], 1)}, r"shape \(2,\)"),
        ("with_priors", {"z": bv.Normal(0, MODEL.parameters["sigma"].node)}, "must be a distribution"),
        ("with_priors", [], "takes a dict"),
        ("with_values", {"z": TABLE["z"]}, "keys must be among"),
        ("with_values", {"y": [1, 2]}, r"must have shape \(24,\)"),
        ("with_values", {"y": TABLE["g"]}, "must be numbers"),
        ("with_values", {"y": np.full(24, np.nan)}, "is nan at position 0"),
        ("with_weights", WEIGHTS, "takes a dict"),
        ("with_weights", {"y": -WEIGHTS}, "at least 0"),
    ],
)
def test_a_bad_change_is_refused(method, argument, message):
    with pytest.raises(bv.BayesvetError, match=message):
        getattr(MODEL, method)(argument)


def test_one_coefficient_of_a_joint_prior_cannot_be_changed():
    joint = MIXED.with_priors({"coefficients": bv.MultivariateNormal(0, cov=np.eye(2))})
    with pytest.raises(bv.OptionError, match="joint prior"):
        joint.with_priors({"z": "Normal(0, 1)"})


@pytest.mark.parametrize(
    "formula",
    ["scale(y) ~ center(x) + scale(z):g", "y ~ poly(z, 3)", "y ~ bs(z, df=6); sigma ~ ns(center(x), 3)"],
)
def test_weights_give_the_centring_and_knots_of_repeated_rows(formula):
    counts = np.random.default_rng(1).integers(0, 5, 24)
    counts[TABLE["z"].argmax()] = 0
    model = bv.regression(formula, TABLE)
    (name,) = model.observed
    weighted = model.with_weights({name: counts})
    repeated = bv.regression(formula, TABLE.iloc[np.repeat(np.arange(24), counts)])
    draws = {name: np.full((1, *parameter.shape), 0.3) for name, parameter in model.parameters.items()}
    actual, expected = (
        evaluate_at_draws(m, [m.observed[name].log_likelihood], draws)[0][0] for m in (weighted, repeated)
    )
    np.testing.assert_allclose(np.repeat(actual, counts), expected)
    np.testing.assert_allclose(*(list(evaluate_log_priors(m, draws).values()) for m in (weighted, repeated)))
    # The second model has weights but unweighted knots, as a fit from format 1 has.
    for saved in (weighted, bv.Model.with_weights(model, {name: counts})):
        values = saved.split_named_elements({key: value[None] for key, value in draws.items()})
        loaded = bv.load(Fit(values, model=saved, dims=saved.dims, coords=saved.coords).to_datatree()).model
        np.testing.assert_array_equal(
            *(evaluate_at_draws(m, [m.observed[name].log_likelihood], draws) for m in (loaded, saved))
        )
