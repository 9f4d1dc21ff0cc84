"""The families of a regression. `FAMILIES` registers them, one row each."""

import re
from dataclasses import replace

from bayesvet import distributions as d
from bayesvet.distributions.supports import COUNTS, POSITIVE, REAL, Integers
from bayesvet.errors import OptionError
from bayesvet.formula.brms_spellings import FAMILY_REPLACEMENTS
from bayesvet.formula.families import auxiliary
from bayesvet.formula.families.base import Family
from bayesvet.formula.families.links import LINKS, UNIT_INTERVAL
from bayesvet.formula.families.ordinal import ORDINAL_FAMILIES
from bayesvet.formula.families.survival import SURVIVAL_FAMILIES
from bayesvet.formula.families.two_part import ENDPOINT_FAMILIES, add_hurdle
from bayesvet.formula.priors import set_sampler_origin
from bayesvet.formula.response.categorical import NominalResponse
from bayesvet.formula.response.numeric import LogResponse, PositiveResponse, ProportionResponse, RealResponse
from bayesvet.formula.response.trials import Trials
from bayesvet.graph.ops.elementwise import exp, expit

_REAL, _COUNT, _SUCCESSES = RealResponse(REAL), PositiveResponse(COUNTS), ProportionResponse(COUNTS)
_IDENTITY, _LOG, _LOGIT = {"identity": "location"}, {"log": "log_mean"}, {"logit": "logit"}
# The ex-Gaussian likelihood stays positive as sigma tends to 0, where it is discontinuous. This prior vanishes there.
_EXGAUSSIAN_SIGMA = replace(
    auxiliary.SIGMA, create_prior=lambda unit: set_sampler_origin(d.Gamma(shape=4, rate=6 / unit), unit)
)

_ROWS = (
    Family(
        "normal",
        _REAL,
        _IDENTITY,
        lambda location, sigma: d.Normal(location, sigma),
        (auxiliary.SIGMA,),
        robust_family="student_t",
        is_least_squares=True,
    ),
    Family(
        "student_t",
        _REAL,
        _IDENTITY,
        lambda location, sigma, nu: d.StudentT(nu, location, sigma),
        (auxiliary.SIGMA, auxiliary.NU),
    ),
    Family(
        "skew_normal",
        _REAL,
        _IDENTITY,
        lambda location, sigma, alpha: d.SkewNormal(mean=location, sd=sigma, alpha=alpha),
        (auxiliary.SIGMA, auxiliary.ALPHA),
    ),
    Family(
        "exgaussian",
        _REAL,
        _IDENTITY,
        lambda location, sigma, beta: d.ExGaussian(mean=location, sigma=sigma, beta=beta),
        (_EXGAUSSIAN_SIGMA, auxiliary.EXPONENTIAL_MEAN),
    ),
    Family(
        "lognormal",
        LogResponse(POSITIVE),
        _IDENTITY,
        lambda location, sigma: d.LogNormal(location, sigma),
        (auxiliary.SIGMA,),
        is_least_squares=True,
    ),
    Family(
        "gamma",
        PositiveResponse(POSITIVE),
        _LOG,
        lambda log_mean, shape: d.Gamma(shape=shape, rate=shape * exp(-log_mean)),
        (auxiliary.GAMMA_SHAPE,),
    ),
    Family(
        "beta",
        ProportionResponse(UNIT_INTERVAL),
        _LOGIT,
        lambda logit, phi: d.Beta(phi * expit(logit), phi * expit(-logit)),
        (auxiliary.BETA_PHI,),
    ),
    Family("bernoulli", ProportionResponse(Integers(0, 1)), _LOGIT, d.Bernoulli, can_separate=True),
    Family(
        "binomial",
        _SUCCESSES,
        _LOGIT,
        lambda logit, trials: d.Binomial(trials, logit=logit),
        modifiers={"trials": Trials()},
        robust_family="beta_binomial",
        can_separate=True,
    ),
    Family(
        "beta_binomial",
        _SUCCESSES,
        _LOGIT,
        lambda logit, trials, phi: d.BetaBinomial(trials, phi * expit(logit), phi * expit(-logit)),
        (auxiliary.BINOMIAL_PHI,),
        modifiers={"trials": Trials()},
    ),
    Family("poisson", _COUNT, _LOG, d.Poisson, robust_family="negative_binomial"),
    Family("negative_binomial", _COUNT, _LOG, d.NegativeBinomial, (auxiliary.COUNT_SHAPE,)),
    Family(
        "zero_inflated_poisson",
        _COUNT,
        _LOG,
        lambda zi, **count: d.ZeroInflated(d.Poisson(**count), p=zi),
        (auxiliary.ZERO_INFLATION,),
        robust_family="zero_inflated_negative_binomial",
    ),
    Family(
        "zero_inflated_negative_binomial",
        _COUNT,
        _LOG,
        lambda zi, **count: d.ZeroInflated(d.NegativeBinomial(**count), p=zi),
        (auxiliary.COUNT_SHAPE, auxiliary.ZERO_INFLATION),
    ),
    Family(
        "zero_inflated_binomial",
        _SUCCESSES,
        _LOGIT,
        lambda logit, trials, zi: d.ZeroInflated(d.Binomial(trials, logit=logit), p=zi),
        (auxiliary.ZERO_INFLATION,),
        modifiers={"trials": Trials()},
    ),
    Family(
        "com_poisson",
        _COUNT,
        _LOG,
        lambda log_mean, shape: d.ComPoisson(log_mu=log_mean, shape=shape),
        (auxiliary.COM_POISSON_SHAPE,),
    ),
    *ENDPOINT_FAMILIES,
    *ORDINAL_FAMILIES,
    Family("categorical", NominalResponse(COUNTS), _LOGIT, d.Categorical),
    *SURVIVAL_FAMILIES,
)
FAMILIES = {family.name: family for family in _ROWS}
FAMILIES |= {
    family.name: family
    for family in (
        add_hurdle(FAMILIES["poisson"], robust_family="hurdle_negative_binomial"),
        *(add_hurdle(FAMILIES[name]) for name in ("negative_binomial", "gamma", "lognormal")),
    )
}
_SYNONYMS = {
    "hurdle_negbinomial": "hurdle_negative_binomial",
    "zero_inflated_negbinomial": "zero_inflated_negative_binomial",
    "ordbeta": "ordered_beta",
    "gaussian": "normal",
    "student": "student_t",
    "t": "student_t",
    "logistic": "bernoulli",
    "negbinomial": "negative_binomial",
    "negativebinomial": "negative_binomial",
    "cumulative": "ordinal",
    "cratio": "sequential",
    "sratio": "sequential",
    "acat": "adjacent_category",
    "log_logistic": "loglogistic",
}


def _suggest_family(key: str) -> str:
    """Return advice for the unknown family `key`, which may be a call in R's syntax, as in binomial("probit")."""
    name, _, arguments = key.partition("(")
    if name in FAMILY_REPLACEMENTS:
        return f"Use {FAMILY_REPLACEMENTS[name]}."
    if _SYNONYMS.get(name, name) in FAMILIES:
        links = [word for word in re.findall("[a-z]+", arguments) if word in LINKS]
        return f"Use family={name!r}{f' with link={links[0]!r}' if links else ''}."
    return f"Choose from {', '.join(FAMILIES)}."


def find_family(name: str) -> Family:
    key = str(name).strip().lower().replace("-", "_").replace(" ", "_")
    if (family := FAMILIES.get(_SYNONYMS.get(key, key))) is None:
        raise OptionError(f"There is no family {name!r}. {_suggest_family(key)}")
    if key == "cratio":  # The continuation ratio is the stopping ratio only under a symmetric link.
        return replace(family, link_arguments={x: x for x in family.link_arguments if x != "cloglog"})
    return family
