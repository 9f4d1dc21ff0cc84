"""Response modifiers: their likelihoods against SciPy, their errors, and their default priors."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from scipy import stats

import bayesvet as bv
from bayesvet.models.evaluation import evaluate_at_draws
from bayesvet.posterior.posterior import Posterior
from bayesvet.results.remedy import AddModifier

TABLE = pd.DataFrame(
    {
        "y": [1.0, 2, 3, 4, 6, 2, 5],
        "status": ["none", "left", "right", "interval", "none", "interval", "right"],
        "code": [0, -1, 1, 2, 0, 2, 1],
        "end": [np.nan, np.nan, np.nan, 7, np.nan, 3, np.nan],
        "died": [1, 1, 0, 1, 0, 1, 0],
        "entry": [0, 1, 1, 2, 0, 1, 3],
        "s": [0.5, 1, 2, 1, 0.7, 1, 3],
        "n": [1, 2, 0, 3, 1, 1, 2],
    }
)
VALUES = {"coefficients": [1.2], "sigma": 1.5, "shape": 1.7, "nu": 4.0}
SCALE = np.exp(1.2)
REFERENCES = {
    "normal": stats.norm(1.2, 1.5),
    "student_t": stats.t(4, 1.2, 1.5),
    "lognormal": stats.lognorm(1.5, scale=SCALE),
    "gamma": stats.gamma(1.7, scale=SCALE / 1.7),
    "poisson": stats.poisson(SCALE),
    "weibull": stats.weibull_min(1.7, scale=SCALE),
    "exponential": stats.expon(scale=SCALE),
    "loglogistic": stats.fisk(1.7, scale=SCALE),
}


def evaluate_likelihood(model):
    """Return the weighted log likelihood of each row at `VALUES`."""
    (observed,) = model.observed.values()
    draws = {name: np.array([VALUES[name]]) for name in model.parameters}
    return observed.powers * evaluate_at_draws(model, [observed.log_likelihood], draws)[0][0]


def get_prior_arguments(model):
    return [node.value for entry in model.priors.values() for node in entry.prior.get_argument_nodes()]


@pytest.mark.parametrize("family", REFERENCES)
def test_censored_truncated_weighted_likelihood_matches_scipy(family):
    reference, y, status = REFERENCES[family], TABLE["y"], TABLE["status"]
    exact = reference.pmf(y) if family == "poisson" else reference.pdf(y)
    below, top = reference.cdf(TABLE["entry"] - (family == "poisson")), reference.cdf(20)
    masses = np.select(
        [status == "left", status == "right", status == "interval"],
        [reference.cdf(y) - below, top - reference.cdf(y), reference.cdf(TABLE["end"]) - reference.cdf(y)],
        exact,
    )
    model = bv.regression("y | weights(n) + cens(status, end) + trunc(lb=entry, ub=20) ~ 1", TABLE, family)
    assert evaluate_likelihood(model) == pytest.approx(TABLE["n"] * np.log(masses / (top - below)), rel=1e-6)


@pytest.mark.parametrize("family", ["weibull", "loglogistic", "cox"])
def test_gradient_is_finite_with_every_kind_of_row(family):
    model = bv.regression("y | cens(status, end) + trunc(lb=entry) ~ s", TABLE, family)
    posterior = Posterior(model)
    points = np.vstack([np.zeros(posterior.size), 1e-6 * np.eye(posterior.size)])
    values, gradients = posterior.value_and_gradient(points, np.zeros(posterior.centring_size))
    assert gradients[0] == pytest.approx((values[1:] - values[0]) / 1e-6, abs=1e-3)


def test_modifier_order_does_not_matter():
    modifiers = ["event(died)", "cens(lower=1)", "trunc(ub=9)", "se(s, sigma=True)", "weights(n)"]
    orders = list(itertools.permutations(modifiers))[::17]
    models = [bv.regression(f"y | {' + '.join(order)} ~ 1", TABLE) for order in orders]
    reference, y = stats.norm(1.2, np.hypot(1.5, TABLE["s"])), TABLE["y"]
    masses = np.where(TABLE["died"], reference.pdf(y), reference.cdf(9) - reference.cdf(y))
    masses[0] = reference.cdf(1)[0]
    for model in models:
        assert evaluate_likelihood(model) == pytest.approx(TABLE["n"] * np.log(masses / reference.cdf(9)))
        assert get_prior_arguments(model) == get_prior_arguments(models[0])


@pytest.mark.parametrize(
    "modifier",
    ["cens(1 - died)", "cens(died == 0)", "cens(censored)", "cens(word)", "event(flag)", "event(answer)"],
)
def test_spellings_of_right_censoring_agree(modifier):
    died = TABLE["died"] == 1
    table = TABLE.assign(
        censored=~died, word=np.where(died, "none", "Right"), flag=died, answer=np.where(died, "yes", "no")
    )
    expected = evaluate_likelihood(bv.regression("y | event(died) ~ 1", table, "weibull"))
    assert evaluate_likelihood(bv.regression(f"y | {modifier} ~ 1", table, "weibull")) == pytest.approx(
        expected
    )


def test_codes_equal_words_and_missing_ends_drop_no_row():
    by_word, by_code = (bv.regression(f"y | cens({name}, end) ~ 1", TABLE) for name in ("status", "code"))
    assert len(by_word.table) == len(TABLE)
    assert evaluate_likelihood(by_code) == pytest.approx(evaluate_likelihood(by_word))
    assert "1 left-censored, 2 right-censored, 2 interval-censored" in repr(by_word)


def test_interval_from_zero_is_left_censoring():
    table = TABLE.assign(y=[1.0, 2, 3, 0, 6, 2, 5])
    likelihood = evaluate_likelihood(bv.regression("y | cens(status, end) ~ 1", table, "weibull"))
    assert likelihood[3] == pytest.approx(REFERENCES["weibull"].logcdf(7))


def test_censored_rows_have_no_jacobian():
    transformed = bv.regression("log(y) | cens(status, log(end)) ~ 1", TABLE)
    expected = evaluate_likelihood(bv.regression("y | cens(status, end) ~ 1", TABLE, "lognormal"))
    assert evaluate_likelihood(transformed) == pytest.approx(expected)


def test_known_errors_replace_sigma():
    model = bv.regression("y | se(s) ~ 1", TABLE, "student_t")
    assert "sigma" not in model.priors
    assert evaluate_likelihood(model) == pytest.approx(stats.t(4, 1.2, TABLE["s"]).logpdf(TABLE["y"]))


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("y | cens(died) ~ 1", "weibull", r"ambiguous.*event\(died\).*cens\(died == 1\)"),
        ("y | cens(died + 1) ~ 1", "weibull", r"need their upper ends.*R's Surv"),
        ("y | event(died + 1) ~ 1", "weibull", r"Say which value is the event"),
        ("y | cens(n) ~ 1", "normal", r"n has '3', but cens\(\) needs"),
        ("y | cens(status, s) ~ 1", "normal", r"s is 1 in row 3, but the interval"),
        ("y | cens(lower=2) ~ 1", "normal", r"y is 1 in row 0, which is below cens\(lower=2\)"),
        ("y | cens(upper=y) ~ 1", "normal", r"Every row of y is right-censored"),
        ("y | cens(floor=0) ~ 1", "normal", r"Cannot read cens\(floor=0\)"),
        ("y | cens(died == 0) + event(died) ~ 1", "normal", r"both give the status"),
        ("died | cens(lower=0) ~ 1", "bernoulli", r"is a category"),
        ("n | trunc(lb=0) ~ 1", "ordinal", r"is a category"),
        ("y | trunc(lb=2) ~ 1", "normal", r"y is 1 in row 0, which trunc\(lb=2\) excludes"),
        ("y | trunc(lb=y) + event(died) ~ 1", "weibull", "no follow-up"),
        ("y | trunc() ~ 1", "normal", r"Write trunc\(lb=0\)"),
        ("y | se(s) ~ 1", "poisson", r"se\(\) gives the residual scale"),
        ("y | se(n) ~ 1", "normal", r"n is 0 in row 2, but a standard error"),
        ("y | se(sigma=True) ~ 1", "normal", r"Write se\(s\)"),
        ("y | se(s) ~ 1; sigma ~ n", "normal", r"sigma=True"),
        ("y | weights(code) ~ 1", "normal", r"code is -1 in row 1"),
        ("y | weights(n, scale=TRUE) ~ 1", "normal", r"survey_weights\(w\)"),
        ("y | event(y == 2) ~ 1", "cox", r"fewer than two distinct times"),
        ("y | event(died) ~ 1; baseline ~ s", "cox", r"baseline"),
        ("y | event(died) ~ 0 + s", "cox", r"level of its baseline hazard"),
        ("y | event(died) ~ 1", "hurdle_gamma", r"point masses beside its density"),
        ("n | event(died) ~ 1", "weibull", r"n is 0 in row 2"),
    ],
)
def test_invalid_modifiers_raise(formula, family, message):
    with pytest.raises(bv.BayesvetError, match=message):
        bv.regression(formula, TABLE, family)


def test_default_priors_follow_the_uncensored_scale():
    latent = np.random.default_rng(1).normal(-20, 15, 4000)  # 91% are censored.
    priors = bv.regression("y | cens(lower=0) ~ 1", {"y": np.maximum(latent, 0)}).priors
    assert priors["Intercept"].prior.loc.value == pytest.approx(-20, abs=5)
    assert 1 / priors["sigma"].prior.rate.value == pytest.approx(15, rel=0.15)


@settings(max_examples=8)
@given(st.sampled_from(["weibull", "cox", "gamma"]), st.permutations(range(len(TABLE))), st.integers(-6, 6))
def test_priors_of_slopes_ignore_row_order_time_unit_and_repetition(family, order, exponent):
    table = TABLE.iloc[list(order)].assign(y=lambda rows: rows["y"] * 10.0**exponent)
    weighted = bv.regression("y | event(died) + weights(n) ~ s", table, family)
    repeated = bv.regression("y | event(died) ~ s", TABLE.loc[TABLE.index.repeat(TABLE["n"])], family)
    assert weighted.priors["s"].prior.scale.value == pytest.approx(
        repeated.priors["s"].prior.scale.value, 0.011
    )


def test_weights_of_the_formula_do_not_count_as_replaced():
    model = bv.regression("y | weights(n) ~ 1", TABLE)
    assert not model.metadata.regression.has_replaced_weights
    assert model.with_weights({"y": TABLE["s"]}).metadata.regression.has_replaced_weights


def test_add_modifier_merges_with_the_formula():
    model = bv.regression("y ~ s; sigma ~ n", TABLE).apply_remedy(AddModifier("cens(lower=1)"))
    assert model.formula == "y | cens(lower=1) ~ s; sigma ~ n"
    model = model.apply_remedy(AddModifier("cens(upper=6)")).apply_remedy(AddModifier("weights(died)"), TABLE)
    assert model.formula == "y | cens(lower=1, upper=6) + weights(died) ~ s; sigma ~ n"
    assert np.array_equal(model.observed["y"].weights, TABLE["died"])
    with pytest.raises(bv.OptionError, match="already has"):
        model.apply_remedy(AddModifier("cens(upper=6)"))
