"""Spellings of brms and other R packages that formulas lack, each with what to write instead."""

from collections.abc import Collection

from bayesvet.errors import FormulaError
from bayesvet.formula.parsing.syntax import list_called_functions

_MODEL_FUNCTION = "Write the model as a model function."
_ADVICE_BY_NAMES = {
    "bf brmsformula lf": 'Join the formulas with a semicolon, as in "y ~ x; sigma ~ z".',
    "te ti": "Write a tensor product smooth as t2(x, z).",
    "arma ma cor_ar cor_arma cor_ma acformula": "Write ar(time, subject, p=2), or unstr(time, subject).",
    "cosy cor_cosy": "Compound symmetry is a random intercept: write (1 | subject).",
    "car sar fcor": "For a spatial trend write t2(east, north), and for regions (1 | region).",
    "mono monotonic": "Write mo(x).",
    "cse": "Write cs(x).",
    "mmc": "A varying slope takes one column for all memberships, as in (1 + x | mm(g1, g2)).",
    "Surv": 'Write "time | event(died) ~ x", or "time | cens(status, upper) ~ x" for intervals. '
    'Surv(start, stop, died) is "stop | event(died) + trunc(lb=start) ~ x".',
    "strata bhaz": "A Cox model has one baseline hazard. For one in each stratum g, use the weibull family with "
    '"time | event(died) ~ x + g; shape ~ g".',
    "frailty frailty.gaussian frailty.gamma cluster": "Write a random intercept, (1 | g).",
    "pspline": "Write s(x).",
    "tt": 'Split each subject\'s follow-up into rows, and write "stop | event(died) + trunc(lb=start) ~ x".',
    "ar1 corAR1 corCAR1": "Write ar(time, subject).",
    "us corSymm": "Write unstr(time, subject), or (x | g) for correlated group effects.",
    "rate resp_rate": "Write the exposure as a term: + offset(log(exposure)).",
    "subset resp_subset": "Select the rows of the table beforehand.",
    "cat resp_cat": "List the levels, as in C(y, levels=[1, 2, 3]) ~ x.",
    "mvbind mvbf set_rescor": "Fit each response in a formula of its own.",
    "me mi nlf dec vreal vint": _MODEL_FUNCTION,
} | {f"resp_{name}": f"Write {name}()." for name in ("cens", "trunc", "se", "weights", "trials", "thres")}
FUNCTION_ADVICE = {name: advice for names, advice in _ADVICE_BY_NAMES.items() for name in names.split()}
# Stan's names for distributions that have other names here.
PRIOR_SPELLINGS = {
    "std_normal": "Normal(0, 1)",
    "double_exponential": "Laplace(loc, scale)",
    "inv_gamma": "InverseGamma(shape=..., scale=...)",
    "lkj_corr": "LKJ(eta)",
    "lkj_corr_cholesky": "LKJ(eta)",
    "hs": "Horseshoe(expected_count=...)",
    "lasso": "Laplace(0, scale), or Horseshoe(expected_count=...)",
}
_REPLACEMENTS_BY_FAMILIES = {
    "nbinom1 nbinom2 nb negative.binomial quasipoisson": "family='negative_binomial'",
    "geometric": "family='negative_binomial' with priors={'shape': 'Constant(1)'}",
    "betabinomial quasibinomial": "family='beta_binomial'",
    "truncated_poisson": "family='poisson' with y | trunc(lb=1), or 'hurdle_poisson'",
    "truncated_nbinom2": "family='negative_binomial' with y | trunc(lb=1), or 'hurdle_negative_binomial'",
    "zero_inflated_beta": "family='zero_one_inflated_beta' with priors={'coi': 'Constant(0)'}",
    "multinomial multinom": "family='categorical', with a row for each level and y | weights(count)",
    "coxph cox.ph": "family='cox'",
    "compois": "family='com_poisson'",
    "tweedie tw zigamma": "family='hurdle_gamma' for positive values and exact zeros",
}
FAMILY_REPLACEMENTS = {
    name: text for names, text in _REPLACEMENTS_BY_FAMILIES.items() for name in names.split()
}
SPLINE_ADVICE = {  # by mgcv's `bs`
    "re": "For random effects write (1 | g), or (0 + x | g).",
    "fs": "For a curve in each group write s(x) + s(x, by=g) + (1 | g).",
    "sz": "For deviations from a common curve write s(x) + s(x, by=g).",
    "mrf": "For regions write (1 | region).",
    "gp": "For a Gaussian process write gp(x).",
}


def validate_spellings(formula: str, user_functions: Collection[str]) -> None:
    """Raise `FormulaError` if `formula` calls a function that only R has, unless it is among `user_functions`."""
    for name in list_called_functions(formula):
        if name in FUNCTION_ADVICE and name not in user_functions:
            raise FormulaError(f"Formulas have no {name}(). {FUNCTION_ADVICE[name]}")
