"""`bv.compute_icc`: the share of the unexplained variance, on the link's scale, that lies between groups.

The definitions are those of Nakagawa, Johnson and Schielzeth (2017), with Johnson's (2014) for varying slopes.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import override

import numpy as np

from bayesvet.distributions import Censored, Distribution, Truncated
from bayesvet.effects.estimates import Estimates, build_estimates
from bayesvet.effects.variance_components import RowMoments, compute_shares, evaluate_scalars
from bayesvet.errors import ModelError
from bayesvet.fits.fit import Fit, validate_fit
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.node import Node, as_node, substitute, variable
from bayesvet.graph.ops.elementwise import broadcast, exp, log, log1p, square
from bayesvet.models.linear_predictors import ResponseStructure
from bayesvet.results.annotations import Axes, Panels
from bayesvet.validation import validate_level

_LATENT_VARIANCES = {"logit": math.pi**2 / 3, "probit": 1.0, "cloglog": math.pi**2 / 6}
_LATENT_FAMILIES = ("bernoulli", "binomial", "beta_binomial", "ordinal", "sequential")
# The variance of the logarithm of the response, or of its cumulative hazard, from the auxiliary parameters.
_LOG_VARIANCES: dict[str, Callable[[Mapping[str, Node]], Node]] = {
    "lognormal": lambda values: square(values["sigma"]),
    "weibull": lambda values: math.pi**2 / 6 / square(values["shape"]),
    "loglogistic": lambda values: math.pi**2 / 3 / square(values["shape"]),
    **dict.fromkeys(["exponential", "cox"], lambda values: as_node(math.pi**2 / 6)),
}
_MEAN_FAMILIES = (
    *("normal", "student_t", "skew_normal", "exgaussian", "gamma", "beta"),
    *("poisson", "negative_binomial", "com_poisson"),
)


@dataclass(frozen=True, eq=False, repr=False)
class Icc(Estimates):
    """The result of `compute_icc`. Its identifying column is `group`."""

    @override
    def plot(self, *, ax: Panels | None = None) -> Axes:
        """Plot the credible interval of each ICC on `ax`."""
        return self._plot_rows("intraclass correlation", ax, reference=0.0)


def compute_icc(fit: Fit, *, level: float = 0.95) -> Icc:
    """Compute the intraclass correlation V_g / (sum of all V_g + V_d) of each grouping factor, in each draw.

    V_g is the mean over rows of z'Σz, the variance that the factor's effects add to the linear predictor. V_d is the
    residual variance on that scale. The ICC is adjusted: the variance that the predictors explain is left out.

    Args:
        fit: The fit of a regression with a group term.
        level: The probability of the credible intervals.

    Returns:
        A row for each grouping factor and, if there are several, their "total".
    """
    validate_fit(fit, "bv.compute_icc")
    validate_level(level)
    model = fit.require_model("bv.compute_icc")
    structure, factor_names = model.metadata.response_structure, model.metadata.grouping_factors
    if structure is None:
        raise ModelError(
            "The ICC needs a formula. For a model function, compute it from the draws for bv.summary."
        )
    (observed,), predictor = model.observed.values(), structure.predictors[""][0]
    moments, variances = RowMoments(observed), dict[str, Node]()
    for effect in predictor.random_effects:
        variance = moments.build_mean(effect.squared_scale) * effect.univariate_standard.variance()
        variances[effect.factor_name] = variances.get(effect.factor_name, as_node(0.0)) + variance
    groups = {name: variances.pop(name) for name in list(variances) if name in factor_names}
    if not groups:
        raise ModelError(
            "The formula of the mean has no group term, such as (1 | school), so there is no ICC."
        )
    residual, origin = _build_residual_variance(structure, observed.distribution, moments)
    values = evaluate_scalars(fit, [*groups.values(), sum(variances.values(), moments.build_mean(residual))])
    shares, notes = compute_shares(values[:, :-1], values[:, -1], "The ICC")
    names = list(groups)
    if len(names) > 1:
        shares = np.column_stack([shares, shares.sum(axis=1)])
        names.append("total of all factors" if "total" in names else "total")
    if any(effect.loadings.ndim > 1 for effect in predictor.random_effects):
        notes.append("A variance that differs between rows, as under varying slopes, is averaged over them.")
    description = (
        f"The share of the unexplained variance of `{observed.name}` that lies between groups, on the scale of the "
        f"{structure.link} link. The residual variance is {origin}."
    )
    draws = shares.reshape(*fit.shape, -1)
    return Icc(**vars(build_estimates(fit, draws, {"group": names}, description, level=level, notes=notes)))


def _build_residual_variance(
    structure: ResponseStructure, distribution: Distribution, moments: RowMoments
) -> tuple[Node, str]:
    """Return V_d, a scalar or one value for each row, and a phrase for how it is defined."""
    family, link, auxiliaries = structure.family, structure.link, structure.auxiliaries
    if family in _LOG_VARIANCES and link == ("identity" if family == "lognormal" else "log"):
        return _LOG_VARIANCES[family](auxiliaries), "that of the log response" + "'s cumulative hazard" * (
            family == "cox"
        )
    if family not in (*_LATENT_FAMILIES, *_MEAN_FAMILIES) or link == "cauchit":
        raise ModelError(
            f"The {family} family with the {link} link has no single residual variance on the link's scale, so it has "
            "no ICC. Report the sds of the groups, or compare the conditional and marginal R²."
        )
    while isinstance(distribution, Censored | Truncated):
        distribution = distribution.dist
    if family in _MEAN_FAMILIES and link == "identity":
        return distribution.variance(), "that of the response, given the groups"

    # Elsewhere the variance depends on the mean, so it is taken at the average row.
    eta, point = structure.predictors[""][0].fitted, variable("linear predictor")
    typical = log(moments.build_mean(exp(eta))) if link == "log" else moments.build_mean(eta)
    inverse = structure.inverse_link(point)
    mean, slope = substitute([inverse, *gradient(inverse, [point])], {point: typical})
    if family in _MEAN_FAMILIES:
        (variance,) = substitute([distribution.variance()], {eta: broadcast(typical, eta.shape)})
        if link == "log":
            return log1p(variance / square(mean)), "log(1 + variance / mean²) at the mean response"
        return variance / square(slope), "by the delta method, at the mean linear predictor"
    if link in _LATENT_VARIANCES:
        variance, origin = (
            _LATENT_VARIANCES[link] / square(auxiliaries.get("disc", 1.0)),
            "that of the latent response",
        )
    else:
        variance, origin = mean * (1 - mean) / square(slope), "that of one trial, by the delta method"
    if family == "beta_binomial":
        variance += mean * (1 - mean) / (1 + auxiliaries["phi"]) / square(slope)
        origin += ", plus the overdispersion"
    return variance, origin
