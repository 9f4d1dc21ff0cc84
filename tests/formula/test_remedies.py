"""Remedies applied to a regression give the model that would be written by hand."""

import pickle

import numpy as np
import pytest
from saved_fits import TABLE, WEIGHTS, list_prior_arguments

import bayesvet as bv
from bayesvet.formula.specification import RegressionSpec
from bayesvet.results.remedy import AddTerm, Advice, ChangeFamily, ChangeLink, RescalePrior

MODEL = bv.regression("count ~ z + (1 | g)", TABLE, "poisson", priors={"z": "Uniform(-9, 9)"})


@pytest.mark.parametrize(
    ("formula", "remedy", "expected"),
    [
        ("y ~ x; sigma ~ z;", AddTerm("w"), "y ~ x + w; sigma ~ z"),
        ("y ~ x; sigma ~ z", AddTerm("w", "sigma"), "y ~ x; sigma ~ z + w"),
        ("`a ~ b` ~ `c; d`", AddTerm("`e f`", "nu"), "`a ~ b` ~ `c; d`; nu ~ `e f`"),
        ("y | trials(n) ~ x > 0", AddTerm("1 | g"), "y | trials(n) ~ (x > 0) + (1 | g)"),
        ("y ~ -1 + (a + b)^2 - a:b", AddTerm("a:b"), "y ~ -1 + (a + b)^2 - a:b + a:b"),
        ("y ~ (1 | g) - 1 + x", AddTerm("(x | g)"), "y ~ - 1 + x + (x | g)"),
        ("y ~ (1 || a/`b c`)", AddTerm("(x | a)"), "y ~ (1 || a:`b c`) + (x | a)"),
        ("y ~ (1 | g)", AddTerm("(0 + x | g)"), "y ~ (1 | g) + (0 + x | g)"),
        ("y ~ x; sigma ~ mean + x", AddTerm("mean + z", "sigma"), "y ~ x; sigma ~ mean + x + z"),
        ("y ~ (1 + z | g) + x", AddTerm("(1 + x | g)"), "y ~ x + (1 + x + z | g)"),
        ('y ~ (1 | gr(g, dist="student"))', AddTerm("(x | g)"), 'y ~ (x | gr(g, dist="student"))'),
        ("y ~ (1 | g)", AddTerm('(1 | gr(g, dist="student"))'), 'y ~ (1 | gr(g, dist="student"))'),
    ],
)
def test_a_term_is_added_to_the_parsed_formula(formula, remedy, expected):
    assert RegressionSpec(formula, "normal").apply_remedy(remedy).formula == expected


@pytest.mark.parametrize(
    ("remedy", "formula", "family"),
    [
        (AddTerm("z:x"), "y ~ z + (1 | g) + z:x", "lognormal"),
        (AddTerm("(z | g)"), "y ~ z + (z | g)", "lognormal"),
        (AddTerm("n", "sigma"), "y ~ z + (1 | g); sigma ~ n", "lognormal"),
        (ChangeFamily("Gamma"), "y ~ z + (1 | g)", "gamma"),
    ],
)
def test_the_result_equals_the_model_written_by_hand(remedy, formula, family):
    table, weights = TABLE.assign(y=TABLE["y"].mask(TABLE["n"] == 30)), {"y": WEIGHTS[1:]}
    options = {"priors": {"coefficients": "Normal(0, 1)", "sd": "HalfNormal(1)"}, "prior_scale": 2}
    with pytest.warns(bv.BayesvetWarning, match="Dropped 1"):
        model = bv.regression("y ~ z + (1 | g)", table, "lognormal", **options)
        # A prior stated for one link is dropped under another.
        expected = bv.regression(
            formula, table, family, **({"prior_scale": 2} if family == "gamma" else options)
        )
    actual = model.with_weights(weights).apply_remedy(remedy, table)
    assert repr(actual) == repr(expected.with_weights(weights))


@pytest.mark.parametrize(
    ("family", "name", "changed_names"),
    [
        ("normal", "sigma", ["sigma"]),
        ("normal", "Intercept", ["Intercept"]),
        ("ordinal", "cutpoint[0|1]", ["cutpoint[0|1]", "cutpoint[1|2]"]),
    ],
)
def test_rescaling_changes_only_the_named_prior(family, name, changed_names):
    model = bv.regression("grade ~ z", TABLE, family)
    expected = list_prior_arguments(model)
    for changed_name in changed_names:
        expected[changed_name][-1] *= 0.25 if name == "sigma" else 4
    assert list_prior_arguments(model.apply_remedy(RescalePrior(name, 4))) == expected


def test_a_term_needs_the_table_only_once_the_model_is_unpickled():
    assert MODEL.apply_remedy(AddTerm("x")).formula == "count ~ z + (1 | g) + x"
    with pytest.raises(bv.OptionError, match="pass the `table`"):
        pickle.loads(pickle.dumps(MODEL)).apply_remedy(AddTerm("x"))


def test_prior_scale_leaves_a_beta_prior_unchanged():
    model = bv.regression("count ~ z", TABLE, "zero_inflated_poisson", prior_scale=3)
    assert list_prior_arguments(model.alternatives()["wider priors"])["zi"] == [1, 1]


@pytest.mark.parametrize(
    ("remedy", "table", "message"),
    [
        (AddTerm("z"), TABLE, "already has"),
        (AddTerm("x; zi ~ x"), TABLE, "not a term"),
        (AddTerm("(1 | g)"), TABLE, "already has"),
        (AddTerm("x"), TABLE[::-1], "does not hold the model's rows"),
        (AddTerm("x"), TABLE[:5], "does not hold the model's rows"),
        (AddTerm("x"), TABLE.assign(x=np.where(TABLE["n"] > 30, TABLE["x"], np.nan)), "missing values"),
        (AddTerm("x", "sigma"), TABLE, "no parameter but the mean"),
        (ChangeLink("logit"), None, "no link 'logit'"),
        (RescalePrior("w", 2), None, "no prior for 'w'"),
        (RescalePrior("z", 2), None, "no scale"),
        (RescalePrior("Intercept", 0), None, "must be positive"),
        (Advice("Collect more data."), None, "cannot be applied"),
    ],
)
def test_an_inapplicable_remedy_is_refused(remedy, table, message):
    with pytest.raises(bv.BayesvetError, match=message):
        MODEL.apply_remedy(remedy, table)
