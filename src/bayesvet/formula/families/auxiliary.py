"""The distributional parameters of a family besides its mean, with their default priors."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from bayesvet.distributions import Beta, Distribution, Gamma, LogNormal, Normal, Truncated
from bayesvet.formula.families.links import LINKS, Link
from bayesvet.formula.priors import PriorResolver, create_sd_prior
from bayesvet.graph.node import Node, as_node
from bayesvet.models.statements import param


class Moments(NamedTuple):
    """The `mean` and `variance` of the response, the `unit` of its linear predictor, and its `constants`."""

    mean: float
    variance: float
    unit: float
    constants: Mapping[str, object]


@dataclass(frozen=True)
class AuxiliaryParameter:
    """A parameter whose default prior is `create_prior(estimate_value(moments))`, unless it has a formula.

    `from_data` says that the estimate depends on the moments. If the parameter is the probability of an event,
    `detect_event` maps the response to its indicator, from which the priors of a formula are scaled. If it measures
    dispersion, it is about proportional to the residual sd to the power `sd_exponent`. `unit` is that of its linear
    predictor. If it `is_relative`, it is 1 unless it has a formula, which then has no intercept.
    """

    name: str
    estimate_value: Callable[[Moments], float]
    create_prior: Callable[[float], Distribution]
    from_data: bool = False
    link: Link = LINKS["log"]
    detect_event: Callable[[np.ndarray], np.ndarray] | None = None
    sd_exponent: float = 0
    unit: float = 1.0
    is_relative: bool = False
    takes_formula: ClassVar[bool] = True

    def declare_parameter(self, estimate: float, priors: PriorResolver) -> Node:
        if self.is_relative:
            return as_node(1.0)
        resolved = priors.resolve_prior(
            (self.name,),
            partial(self.create_prior, estimate),
            support=self.link.domain,
            from_data=self.from_data,
        )
        return param(self.name, resolved.prior)


def create_probability_parameter(
    name: str, detect_event: Callable[[np.ndarray], np.ndarray]
) -> AuxiliaryParameter:
    return AuxiliaryParameter(
        name, lambda y: 0.5, lambda _: Beta(1, 1), link=LINKS["logit"], detect_event=detect_event
    )


def _create_precision_prior(median: float) -> Distribution:
    return LogNormal(np.log(median), 2)


SIGMA = AuxiliaryParameter("sigma", lambda y: y.unit, create_sd_prior, from_data=True, sd_exponent=1)
NU = AuxiliaryParameter("nu", lambda y: 10, lambda _: Truncated(Gamma(shape=2, rate=0.1), low=1))
COUNT_SHAPE = AuxiliaryParameter("shape", lambda y: math.e, _create_precision_prior, sd_exponent=-2)
BINOMIAL_PHI = AuxiliaryParameter("phi", lambda y: math.e**2, _create_precision_prior, sd_exponent=-2)
# Predictors can only raise a precision above its moment estimate, so these two are e times that.
GAMMA_SHAPE = AuxiliaryParameter(
    "shape",
    lambda y: math.e * y.mean**2 / y.variance,
    _create_precision_prior,
    from_data=True,
    sd_exponent=-2,
)
BETA_PHI = AuxiliaryParameter(
    "phi",
    lambda y: math.e * y.mean * (1 - y.mean) / y.variance,
    _create_precision_prior,
    from_data=True,
    sd_exponent=-2,
)
ZERO_INFLATION = create_probability_parameter("zi", lambda y: y == 0)
ALPHA = AuxiliaryParameter("alpha", lambda y: 0, partial(Normal, scale=4), link=LINKS["identity"], unit=1.6)
EXPONENTIAL_MEAN = replace(SIGMA, name="beta")
COM_POISSON_SHAPE = AuxiliaryParameter("shape", lambda y: 1, lambda _: LogNormal(0, 1.5), sd_exponent=-2)
