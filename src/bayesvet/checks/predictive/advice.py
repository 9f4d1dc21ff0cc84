"""Remedies for each kind of misfit: changes that apply to a regression, and advice for any other model."""

import keyword
import re

import numpy as np

from bayesvet import distributions as d
from bayesvet.checks.predictive.outcome import Outcome
from bayesvet.checks.predictive.sample import Covariate, Groups
from bayesvet.results.remedy import AddModifier, AddTerm, Advice, ChangeFamily, Remedy

SURVIVAL_FAMILIES = ("exponential", "weibull", "loglogistic", "cox")
HEAVIER_TAILED_FAMILIES = {
    "exponential": "weibull",
    "weibull": "loglogistic",
    "normal": "student_t",
    "poisson": "negative_binomial",
    "binomial": "beta_binomial",
    "zero_inflated_poisson": "zero_inflated_negative_binomial",
    "hurdle_poisson": "hurdle_negative_binomial",
    "hurdle_gamma": "hurdle_lognormal",
}
DISPERSION_PARAMETERS = {
    **dict.fromkeys(
        ["normal", "student_t", "lognormal", "hurdle_lognormal", "skew_normal", "exgaussian"], "sigma"
    ),
    **dict.fromkeys(["gamma", "negative_binomial", "zero_inflated_negative_binomial"], "shape"),
    **dict.fromkeys(
        ["weibull", "loglogistic", "com_poisson", "hurdle_gamma", "hurdle_negative_binomial"], "shape"
    ),
    **dict.fromkeys(["beta", "beta_binomial", "ordered_beta", "zero_one_inflated_beta"], "phi"),
    **dict.fromkeys(["ordinal", "sequential", "adjacent_category"], "disc"),
}
_DISTRIBUTION_FAMILIES: dict[type[d.Distribution], str] = {
    d.Normal: "normal",
    d.StudentT: "student_t",
    d.Poisson: "poisson",
    d.NegativeBinomial: "negative_binomial",
    d.Binomial: "binomial",
    d.SkewNormal: "skew_normal",
    d.ExGaussian: "exgaussian",
    d.ComPoisson: "com_poisson",
}
_DISTRIBUTION_LABELS = {
    "student_t": "Student t",
    "lognormal": "lognormal",
    "negative_binomial": "negative binomial",
    "beta_binomial": "beta-binomial",
    "zero_inflated_poisson": "zero-inflated Poisson",
    "zero_inflated_negative_binomial": "zero-inflated negative binomial",
    "zero_inflated_binomial": "zero-inflated binomial",
    "hurdle_poisson": "hurdle Poisson",
    "hurdle_negative_binomial": "hurdle negative binomial",
    "hurdle_gamma": "hurdle gamma",
    "ordered_beta": "ordered beta",
    "skew_normal": "skew normal",
    "exgaussian": "ex-Gaussian",
    "com_poisson": "Conway-Maxwell-Poisson",
}
_ZERO_PARAMETERS = {"zero_inflated": "zi", "hurdle": "hu", "zero_one": "zoi", "ordered_beta": "cutzero"}
_MAX_FIXED_LEVEL_COUNT = 4
_MAX_TERM_COUNT = 3
_CHECK_OUTLIERS = Advice("Look for errors among the extreme rows.")
_ADD_SIGMA = Advice(
    "Allow for heterogeneity, with a group effect for each study or with `sigma=True` in `se()`."
)
_ADD_PREDICTOR = Advice("Look for a missing predictor or group effect.")


def _get_family(outcome: Outcome) -> str:
    """Return the name that a regression would give the family of `outcome`, or "" if it is not known."""
    if outcome.regression:
        return outcome.regression.family
    distribution, prefix = outcome.distribution, ""
    while isinstance(distribution, d.Truncated | d.Censored | d.ZeroInflated):
        if isinstance(distribution, d.ZeroInflated):
            prefix = "hurdle_" if isinstance(distribution, d.Hurdle) else "zero_inflated_"
        distribution = distribution.dist
    if distribution is None:
        return {"count": "poisson", "real": "normal"}.get(outcome.kind, "")
    return "" if outcome.kind == "binary" else prefix + _DISTRIBUTION_FAMILIES.get(type(distribution), "")


def _has_fixed_scale(outcome: Outcome) -> bool:
    """Return whether `outcome` is that of a regression whose residual scales are all known standard errors."""
    if not outcome.regression or DISPERSION_PARAMETERS.get(outcome.regression.family) != "sigma":
        return False
    return not any("sigma" in name for name in outcome.regression.priors)


def _suggest_censoring(outcome: Outcome) -> list[Remedy]:
    """Suggest a floor or a ceiling where the values of a regression accumulate at their minimum or maximum."""
    distinct, counts = np.unique(outcome.values, return_counts=True)
    if (
        not outcome.regression
        or outcome.censoring_limits is not None
        or outcome.is_discrete
        or (
            outcome.distribution is not None and outcome.distribution.support.mixed
        )  # It has point masses already.
        or len(counts) < 3
    ):
        return []
    limits = [
        f"{keyword}={np.format_float_positional(distinct[end], trim='-')}"
        for keyword, end in (("lower", 0), ("upper", -1))
        if counts[end] > max(2, 1.5 * counts[1:-1].max())
    ]
    return (
        [AddModifier(f"cens({', '.join(limits)})", condition="if values beyond are recorded there")]
        if limits
        else []
    )


def _suggest_family(outcome: Outcome, family: str | None) -> list[Remedy]:
    if family is None:
        return []
    if outcome.regression:
        return [ChangeFamily(family)]
    condition = "" if outcome.model else ", unless the model has one"
    return [Advice(f"Try a {_DISTRIBUTION_LABELS[family]} distribution{condition}.")]


def _suggest_heavier_tails(outcome: Outcome) -> list[Remedy]:
    return _suggest_family(outcome, HEAVIER_TAILED_FAMILIES.get(_get_family(outcome)))


def _quote_column(name: str) -> str:
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"


def _format_term(outcome: Outcome, covariate: Covariate) -> str:
    """Return the formula term of `covariate`: a slope, a factor, or a group effect if it has many levels."""
    assert outcome.model and outcome.regression
    name, values, _ = covariate
    is_grouping_factor = name in outcome.model.metadata.grouping_factors
    is_expression = is_grouping_factor and name not in outcome.regression.column_names  # such as `a:b`
    text = name if is_expression else _quote_column(name)
    if not isinstance(values, Groups):
        return text
    is_pooled = is_grouping_factor or len(values.levels) > _MAX_FIXED_LEVEL_COUNT
    return f"(1 | {text})" if is_pooled else f"C({text})"


def _suggest_terms(outcome: Outcome, covariates: list[Covariate], parameter: str | None) -> list[Remedy]:
    """Return a remedy that adds to the formula of `parameter` those `covariates` that it lacks, if they are few."""
    if not outcome.regression or parameter is None:
        return []
    prefix = f"{parameter}_"
    if parameter == "sigma" and _has_fixed_scale(outcome):
        return [_ADD_SIGMA]
    coefficients = " ".join(name.replace(prefix, "") for name in outcome.regression.priors if prefix in name)
    terms = [
        _format_term(outcome, covariate)
        for covariate in covariates
        if covariate.is_column and not re.search(rf"(?<!\w){re.escape(covariate.name)}(?!\w)", coefficients)
    ]
    return [AddTerm(" + ".join(terms), parameter)] if 0 < len(terms) <= _MAX_TERM_COUNT else []


def suggest_for_location(outcome: Outcome) -> list[Remedy]:
    return [Advice("Check that the model has an intercept, and that its priors allow the data's location.")]


def suggest_for_overdispersion(outcome: Outcome) -> list[Remedy]:
    if outcome.is_discrete:
        return [*_suggest_heavier_tails(outcome), _ADD_PREDICTOR]
    if _has_fixed_scale(outcome):
        return [_ADD_SIGMA]
    if _get_family(outcome) in SURVIVAL_FAMILIES:
        return suggest_for_survival_curve(None, outcome)
    return [_CHECK_OUTLIERS, Advice("Check that the prior of the scale allows this variance.")]


def suggest_for_underdispersion(outcome: Outcome) -> list[Remedy]:
    if _get_family(outcome) in SURVIVAL_FAMILIES:
        return suggest_for_survival_curve(None, outcome)
    if outcome.kind == "count":
        family = "com_poisson" if _get_family(outcome) in ("poisson", "negative_binomial") else None
        bounded = Advice("If the counts have an upper limit, try a binomial or an ordinal model.")
        return [*_suggest_family(outcome, family), bounded]
    return [Advice("Check that the priors allow so small a variance, or try a family with lighter tails.")]


def suggest_for_zero_inflation(outcome: Outcome) -> list[Remedy]:
    family = _get_family(outcome)
    if family in ("poisson", "negative_binomial", "binomial"):
        return [*_suggest_family(outcome, f"zero_inflated_{family}"), *_suggest_heavier_tails(outcome)]
    for prefix, parameter in _ZERO_PARAMETERS.items():
        if family.startswith(prefix):
            terms = _suggest_terms(outcome, outcome.covariates, parameter)
            return terms or [Advice("Look for a missing predictor of the probability of zero.")]
    two_part = Advice("Try a two-part model: one for whether a value is zero, and one for the other values.")
    if outcome.is_discrete:
        return _suggest_family(outcome, "hurdle_negative_binomial" if family == "com_poisson" else None) or [
            two_part
        ]
    name = (
        None if outcome.values.min() < 0 else "ordered_beta" if outcome.values.max() <= 1 else "hurdle_gamma"
    )
    return [*_suggest_censoring(outcome), *(_suggest_family(outcome, name) or [two_part])]


def suggest_for_zero_deflation(outcome: Outcome) -> list[Remedy]:
    if outcome.regression and outcome.values.min() > 0:
        return [AddModifier("trunc(lb=1)", condition="if zeros could not be recorded")]
    if outcome.regression:
        if (family := _get_family(outcome).removeprefix("zero_inflated_")) in (
            "poisson",
            "negative_binomial",
        ):
            return _suggest_family(outcome, f"hurdle_{family}")
        return [Advice("Try a hurdle family, which gives zeros a probability of their own.")]
    return [Advice("If zeros could not be recorded, truncate the distribution with bv.Truncated.")]


def suggest_for_heavy_tails(outcome: Outcome) -> list[Remedy]:
    return [_CHECK_OUTLIERS, *(_suggest_heavier_tails(outcome) or [_ADD_PREDICTOR])]


def suggest_for_light_tails(outcome: Outcome) -> list[Remedy]:
    wrapper = "`trunc()` or `cens()`" if outcome.regression else "bv.Truncated or bv.Censored"
    return _suggest_censoring(outcome) or [
        Advice(f"If the outcome is bounded, use a bounded family, or {wrapper}.")
    ]


def suggest_for_left_skew(outcome: Outcome) -> list[Remedy]:
    advice = Advice("Transform the outcome, or try a family with a different skewness.")
    return _suggest_family(
        outcome, "skew_normal" if _get_family(outcome) in ("normal", "student_t") else None
    ) or [advice]


def suggest_for_right_skew(outcome: Outcome) -> list[Remedy]:
    if outcome.is_discrete:
        return suggest_for_overdispersion(outcome)
    if (family := _get_family(outcome)) in ("skew_normal", "hurdle_gamma"):  # Their skewness is limited.
        return _suggest_family(outcome, "exgaussian" if family == "skew_normal" else "hurdle_lognormal")
    return _suggest_lognormal(outcome) or suggest_for_left_skew(outcome)


def _suggest_lognormal(outcome: Outcome) -> list[Remedy]:
    is_transformed = outcome.model and outcome.model.observed[outcome.name].original is not None
    is_applicable = _get_family(outcome) in ("normal", "student_t") and outcome.values.min() > 0
    return _suggest_family(outcome, "lognormal") if is_applicable and not is_transformed else []


def suggest_for_survival_curve(covariate: Covariate | None, outcome: Outcome) -> list[Remedy]:
    """`covariate` is None if the curve of all rows is misfitted."""
    family = _get_family(outcome)
    if not outcome.regression or outcome.is_discrete or outcome.values.min() <= 0:
        return [Advice("See where the curves part, and try a family with another shape of hazard.")]
    if covariate is None:
        if family == "cox":
            return [Advice("If the times were rounded, state their intervals with `cens(status, end)`.")]
        return [*_suggest_heavier_tails(outcome), ChangeFamily("cox")]
    if covariate.name not in outcome.columns:
        return suggest_for_omitted_variable(covariate, outcome)
    text = f"If the hazards are not proportional, try the weibull family with `; shape ~ {covariate.name}`."
    return _suggest_terms(outcome, [covariate], DISPERSION_PARAMETERS.get(family)) or [Advice(text)]


def suggest_for_non_normality(outcome: Outcome) -> list[Remedy]:
    if _get_family(outcome) in SURVIVAL_FAMILIES:
        return suggest_for_survival_curve(None, outcome)
    return [*_suggest_heavier_tails(outcome), Advice("If the Q-Q plot is skewed, transform the outcome.")]


def suggest_for_serial_correlation(outcome: Outcome) -> list[Remedy]:
    if outcome.series_index is not None:
        return [
            Advice("Try another order p in ar(), a trend or a season, or a group effect for each series.")
        ]
    term = "a trend" if outcome.regression else "a trend or an autoregressive term"
    return [Advice(f"If the rows are in time order, add {term}; if they are clustered, a group effect.")]


def suggest_for_heteroscedasticity(covariate: Covariate | None, outcome: Outcome) -> list[Remedy]:
    """`covariate` is None if the variance changes with the fitted values."""
    family = _get_family(outcome)
    if family == "cox" and covariate:
        return suggest_for_survival_curve(covariate, outcome)
    if family in HEAVIER_TAILED_FAMILIES and family not in DISPERSION_PARAMETERS:
        return suggest_for_overdispersion(outcome)
    covariates = outcome.covariates if covariate is None else [covariate]
    remedies = _suggest_terms(outcome, covariates, DISPERSION_PARAMETERS.get(family))
    remedies += [] if covariate else _suggest_lognormal(outcome)
    return remedies or [Advice("Model the dispersion with predictors of its own."), _ADD_PREDICTOR]


def suggest_for_nonlinearity(name: str, outcome: Outcome) -> list[Remedy]:
    """Suggest the square of the predictor `name`, unless a polynomial or a spline already spans it."""
    assert outcome.regression
    x = re.escape(column := _quote_column(name))
    pattern = rf"I\({x} ?(\^|\*\*) ?2\)|(poly|bs|ns|square)\({x}[,)]"
    if any(re.match(pattern, coefficient) for coefficient in outcome.regression.priors):
        return [Advice(f"Try a more flexible curve in `{name}`, or wider priors for its coefficients.")]
    return [AddTerm(f"I({column}^2)")]


def suggest_for_omitted_variable(covariate: Covariate, outcome: Outcome) -> list[Remedy]:
    if outcome.regression and covariate.is_column and covariate.name not in outcome.columns:
        return [AddTerm(_format_term(outcome, covariate))]
    kind = "a term" if isinstance(covariate.values, np.ndarray) else "a factor or a group effect"
    return [Advice(f"Add {kind} for these values of `{covariate.name}` to the model of the mean.")]
