"""The standard distributions whose CDFs map a linear predictor to a probability. `PROBABILITY_LINKS` lists them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesvet.distributions.real import Cauchy
from bayesvet.distributions.special import LOG_EPSILON
from bayesvet.graph.node import Node, Shape
from bayesvet.graph.ops.elementwise import exp, log_ndtr, minimum, softplus, where
from bayesvet.graph.ops.functions import log1mexp

_MAX_LOG_HAZARD = 300.0  # Beyond it the probability is 0 or 1 in any case, and gradients would overflow.


@dataclass(frozen=True)
class ProbabilityLink:
    """A CDF F. `asymmetric_log_survival` is log(1 - F), or None if that is `log_cdf` at minus its argument."""

    log_cdf: Callable[[Node], Node]
    compute_quantile: Callable[[np.ndarray], np.ndarray]
    draw: Callable[[np.random.Generator, Shape], np.ndarray]
    asymmetric_log_survival: Callable[[Node], Node] | None = None

    def log_tail(self, z: Node, is_upper: Node | int) -> Node:
        """Return log(1 - F(z)) where `is_upper` is 1, and log F(z) where it is 0."""
        if self.asymmetric_log_survival is None:
            return self.log_cdf((1 - 2 * is_upper) * z)
        return where(is_upper, self.asymmetric_log_survival(z), self.log_cdf(z))


def _compute_normal_quantile(p: np.ndarray) -> np.ndarray:
    from scipy.special import ndtri

    return np.asarray(ndtri(p))


def _log_extreme_value_survival(z: Node) -> Node:
    return -exp(minimum(z, _MAX_LOG_HAZARD))


PROBABILITY_LINKS = {
    "logit": ProbabilityLink(
        lambda z: -softplus(-z), lambda p: np.log(p / (1 - p)), lambda rng, size: rng.logistic(size=size)
    ),
    "probit": ProbabilityLink(log_ndtr, _compute_normal_quantile, np.random.Generator.standard_normal),
    "cloglog": ProbabilityLink(
        lambda z: where(z < LOG_EPSILON, z, log1mexp(_log_extreme_value_survival(z))),
        lambda p: np.log(-np.log1p(-p)),
        lambda rng, size: -rng.gumbel(size=size),
        _log_extreme_value_survival,
    ),
    "cauchit": ProbabilityLink(
        lambda z: Cauchy(0, 1).log_cdf(z),
        lambda p: np.where(p < 1, -1 / np.tan(math.pi * p), np.inf),
        np.random.Generator.standard_cauchy,
    ),
}
