"""Means, contrasts and slopes of every family and link, against NumPy on the same draws."""

import numpy as np
import pytest
from scipy import special, stats
from scipy.special import expit
from synthetic_fits import assert_draws_equal, create_fit, get_draws

import bayesvet as bv
from bayesvet.formula.families import FAMILIES
from bayesvet.formula.families.links import LINKS
from bayesvet.models.evaluation import evaluate_at_draws


def compute_com_poisson_mean(eta, b):
    counts = np.arange(400)
    log_terms = b["shape"][..., None] * (counts * eta[..., None] - special.gammaln(counts + 1))
    terms = np.exp(log_terms - log_terms.real.max(axis=-1, keepdims=True))
    return terms @ counts / terms.sum(axis=-1)


def logistic(x):
    """Unlike SciPy's `expit`, this takes complex numbers."""
    return 1 / (1 + np.exp(-x))


def compute_ordered_beta_mean(eta, b):
    above_zero, one = logistic(eta - b["cutzero"]), logistic(eta - b["cutzero"] - np.exp(b["cutone"]))
    return one + (above_zero - one) * logistic(eta)


def apply_hurdle(mean, positive_probability, b):
    return (1 - b["hu"]) * mean / positive_probability


def compute_ordinal(compute_weights):
    def compute_probabilities(eta, b):
        weights = np.stack(compute_weights(b["cutpoint[low|mid]"] - eta, b["cutpoint[mid|high]"] - eta), -1)
        return weights / weights.sum(axis=-1, keepdims=True)

    return compute_probabilities


# family: (response, the expected value as a function of the linear predictor and the draws `b`)
MEANS = {
    **dict.fromkeys(["normal", "student_t", "skew_normal", "exgaussian"], ("real", lambda eta, b: eta)),
    **dict.fromkeys(["poisson", "negative_binomial"], ("count", lambda eta, b: np.exp(eta))),
    **dict.fromkeys(["binomial", "beta_binomial"], ("count | trials(n)", lambda eta, b: logistic(eta))),
    **dict.fromkeys(
        ["zero_inflated_poisson", "zero_inflated_negative_binomial"],
        ("count", lambda eta, b: (1 - b["zi"]) * np.exp(eta)),
    ),
    "lognormal": ("positive", lambda eta, b: np.exp(eta + b["sigma"] ** 2 / 2)),
    "gamma": ("positive", lambda eta, b: np.exp(eta)),
    "exponential": ("positive", lambda eta, b: np.exp(eta)),
    "weibull": ("positive", lambda eta, b: np.exp(eta) * special.gamma(1 + 1 / b["shape"])),
    "loglogistic": ("positive", lambda eta, b: np.exp(eta) / np.sinc(1 / b["shape"])),
    "beta": ("fraction", lambda eta, b: logistic(eta)),
    "bernoulli": ("binary", lambda eta, b: logistic(eta)),
    "zero_inflated_binomial": ("count | trials(n)", lambda eta, b: (1 - b["zi"]) * logistic(eta)),
    "com_poisson": ("count", compute_com_poisson_mean),
    "zero_one_inflated_beta": ("closed", lambda eta, b: b["zoi"] * b["coi"] + (1 - b["zoi"]) * logistic(eta)),
    "ordered_beta": ("closed", compute_ordered_beta_mean),
    "hurdle_poisson": ("count", lambda eta, b: apply_hurdle(np.exp(eta), -np.expm1(-np.exp(eta)), b)),
    "hurdle_negative_binomial": (
        "count",
        lambda eta, b: apply_hurdle(
            np.exp(eta), -np.expm1(-b["shape"] * np.log1p(np.exp(eta) / b["shape"])), b
        ),
    ),
    "hurdle_gamma": ("amount", lambda eta, b: apply_hurdle(np.exp(eta), 1, b)),
    "hurdle_lognormal": ("amount", lambda eta, b: apply_hurdle(np.exp(eta + b["sigma"] ** 2 / 2), 1, b)),
    "ordinal": (
        "rating",
        compute_ordinal(lambda a, c: [logistic(a), logistic(c) - logistic(a), logistic(-c)]),
    ),
    "sequential": (
        "rating",
        compute_ordinal(lambda a, c: [logistic(a), logistic(-a) * logistic(c), logistic(-a) * logistic(-c)]),
    ),
    "adjacent_category": ("rating", compute_ordinal(lambda a, c: [1 + 0 * a, np.exp(-a), np.exp(-a - c)])),
    "categorical": ("rating", lambda eta, b: np.exp(eta) / np.exp(eta).sum(axis=-1, keepdims=True)),
}
INVERSE_LINKS = {
    "logit": ("bernoulli", expit),
    "probit": ("bernoulli", stats.norm.cdf),
    "cloglog": ("bernoulli", lambda eta: -np.expm1(-np.exp(eta))),
    "cauchit": ("bernoulli", stats.cauchy.cdf),
    "log": ("normal", np.exp),
    "identity": ("gamma", lambda eta: eta),
    "inverse": ("gamma", np.reciprocal),
    "sqrt": ("poisson", np.square),
    "softplus": ("poisson", special.softplus),
}


def test_tables_list_every_family_and_link():
    assert MEANS.keys() | {"cox"} == FAMILIES.keys()
    assert INVERSE_LINKS.keys() == LINKS.keys()


@pytest.mark.parametrize("family", MEANS)
def test_family_equals_numpy(table, family):
    response, compute_mean = MEANS[family]
    data = table.assign(amount=table.positive * table.binary, closed=np.clip(2 * table.fraction - 0.3, 0, 1))
    model = bv.regression(f"{response} ~ x + I(x^2) + flag + (1 | g)", data, family)
    fit = create_fit(model, values={"shape": np.linspace(1.2, 3, 24)} if "shape" in model.parameters else {})
    b, codes = {name: get_draws(fit, name) for name in fit.names}, table.g.factorize(sort=True)[0]
    x, flag = table.x.to_numpy(), table.flag.to_numpy()

    def compute_average(x, flag, effects=None):
        def compute_linear(prefix):
            slopes = b[f"{prefix}x"] * x + b[f"{prefix}I(x^2)"] * x**2 + b[f"{prefix}flag"] * flag
            offsets = b[f"{prefix}Intercept|g"][:, codes] if effects is None else effects
            return b.get(f"{prefix}Intercept", 0) + slopes + offsets

        if family == "categorical":
            eta = np.stack([0 * compute_linear("mid_"), compute_linear("mid_"), compute_linear("high_")], -1)
        else:
            eta = compute_linear("")
        return np.average(compute_mean(eta, b), axis=1, weights=table.n if "trials" in response else None)

    assert_draws_equal(bv.estimate_means(fit), compute_average(x, flag))
    assert_draws_equal(bv.estimate_contrasts(fit, "flag"), compute_average(x, 1) - compute_average(x, 0))
    assert_draws_equal(bv.estimate_slopes(fit, "x"), compute_average(x + 1e-30j, flag).imag / 1e-30)
    if family not in ("categorical", "com_poisson"):
        nodes = np.linspace(-7, 11, 181)
        averages = [compute_average(np.ones(len(x)), 1, b["sd(Intercept|g)"] * node) for node in nodes]
        marginal = bv.estimate_means(fit, grid={"x": 1, "flag": True}, groups="marginal")
        assert_draws_equal(marginal, np.tensordot(0.1 * stats.norm.pdf(nodes), averages, 1))


def test_cox_mean_is_the_area_under_the_survival_curve(table):
    fit = create_fit(bv.regression("positive ~ flag", table, "cox"), shape=(2, 2))
    result = bv.estimate_means(fit, grid={"flag": table.flag[0]})
    distribution = fit.model.observed["positive"].distribution
    nodes, weights = np.polynomial.legendre.leggauss(40)
    half_widths = (
        np.diff(knots := np.r_[0, distribution.basis.knots, distribution.basis.horizon])[:, None] / 2
    )
    times = (knots[:-1, None] + half_widths * (1 + nodes)).reshape(-1, 1)
    first_row = distribution.map_arguments(lambda node, ndim: node[:1] if node.ndim > ndim else node)
    (log_survival,) = evaluate_at_draws(
        fit.model, [first_row.log_survival(times.ravel())], fit.parameter_draws
    )
    assert_draws_equal(result, np.exp(log_survival) @ (half_widths * weights).ravel())
    assert "restricted mean survival time" in result.description


@pytest.mark.parametrize("formula", ["rating ~ x + cs(arm)", "rating | thres(gr=arm) ~ x"])
def test_variable_that_moves_thresholds_has_an_effect_but_no_link_scale(table, formula):
    fit = create_fit(bv.regression(formula, table, "sequential"))
    a, b = (fit.predict(table.assign(arm=arm), mean=True)["rating"].mean(axis=2) for arm in "ab")
    contrast = bv.estimate_contrasts(fit, "arm", grid={"arm": ["a", "b"]})
    np.testing.assert_allclose(contrast.draws @ np.arange(3), b - a)
    with pytest.raises(bv.OptionError, match="thresholds of `rating` vary by row"):
        bv.estimate_contrasts(fit, "arm", scale="link")


def test_infinite_mean_has_no_slope(table):
    fit = create_fit(
        bv.regression("positive ~ x", table, "loglogistic"), values={"shape": np.linspace(0.9, 3, 24)}
    )
    for estimate in (bv.estimate_contrasts, bv.estimate_slopes):
        with pytest.raises(bv.InferenceError, match="not finite in 2 of 24 draws"):
            estimate(fit, "x")


@pytest.mark.parametrize("link", INVERSE_LINKS)
def test_link_equals_numpy(table, link):
    family, inverse = INVERSE_LINKS[link]
    model = bv.regression(f"{MEANS[family][0].replace('real', 'positive')} ~ x", table, family, link=link)
    fit = create_fit(model, values={"Intercept": 1.2, "x": np.linspace(-0.2, 0.2, 24)})
    eta = 1.2 + get_draws(fit, "x") * table.x.to_numpy()
    assert_draws_equal(bv.estimate_means(fit), inverse(eta).mean(axis=1))
    derivative = (
        8 * (inverse(eta + 5e-4) - inverse(eta - 5e-4)) - inverse(eta + 1e-3) + inverse(eta - 1e-3)
    ) / 6e-3
    assert_draws_equal(bv.estimate_slopes(fit, "x"), (get_draws(fit, "x") * derivative).mean(axis=1))


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("real ~ gp(x) + mo(count)", "normal"),
        ("rating ~ cs(x) + flag; disc ~ x", "sequential"),
        ("rating | thres(gr=h) ~ x + flag", "ordinal"),
        ("positive | event(binary) ~ x + (1 | g)", "cox"),
        ("positive | event(binary) ~ x + (1 | g)", "weibull"),
        ("count | cens(upper=3) ~ x + (1 | g)", "poisson"),
        ("positive | trunc(lb=0.1) ~ x + (1 | g)", "normal"),
        ("count | trunc(ub=5) ~ x + (1 | g)", "negative_binomial"),
        ("real | se(z) ~ x + (1 | g)", "normal"),
        ("binary ~ x + (1 + x | mm(g, h))", "bernoulli"),
        ('binary ~ x + (1 + x | gr(g, dist="student"))', "bernoulli"),
        ("count ~ x + ar(time, g)", "poisson"),
        ("positive ~ x + ar(time, g)", "lognormal"),
        ("real ~ x + unstr(visit, series)", "normal"),
    ],
)
def test_other_terms_agree_with_predictions(table, formula, family):
    data = table.assign(time=table.groupby("g").cumcount(), visit=table.index % 3, series=table.index // 3)
    fit = create_fit(bv.regression(formula, data, family))
    (predicted,) = fit.predict(mean=True).values()
    means = bv.estimate_means(fit).draws
    assert np.allclose(
        means @ np.arange(3) if "rating" in formula else means[..., 0], predicted.mean(axis=2), 1e-9
    )
    for groups in ("fitted", "marginal", "new"):
        step, options = 1e-5, {"groups": groups, "by": "flag"}
        difference = bv.estimate_contrasts(fit, "x", grid={"x": 0.3 - step / 2}, step=step, **options)
        assert_draws_equal(
            bv.estimate_slopes(fit, "x", grid={"x": 0.3}, **options), difference.draws / step, 1e-6
        )
