"""Link functions. `LINKS` registers them."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial

import numpy as np

from bayesvet.distributions.probability_links import PROBABILITY_LINKS
from bayesvet.distributions.special import LOG_EPSILON
from bayesvet.distributions.supports import POSITIVE, REAL, Interval, get_bounds
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.elementwise import exp, expit, log, log1p, maximum, softplus, sqrt, square, where
from bayesvet.graph.ops.functions import log1mexp, logit

UNIT_INTERVAL = Interval(0, 1)
_BARRIER_SLOPE = 1e150  # Initialisation rejects a point with so large a gradient.


@dataclass(frozen=True)
class Link:
    """`forward` maps a constant mean in `domain` to the linear predictor, and `inverse` maps any predictor back.

    Attributes:
        log_mean, log_complement: log(mean) and log(1 - mean) of a predictor, where `inverse` would lose the tails.
            A mean that the predictor puts outside its range is at the bound.
        other_domains: the ranges of a mean, besides `domain`, that the link suits.
    """

    name: str
    domain: Interval
    forward: Callable[[Node], Node]
    inverse: Callable[[Node], Node]
    _: KW_ONLY
    log_mean: Callable[[Node], Node] | None = None
    log_complement: Callable[[Node], Node] | None = None
    other_domains: tuple[Interval, ...] = ()

    def convert_predictor(self, predictor: Node, target: Link) -> Node:
        """Return the linear predictor that gives, under `target`, the mean that `predictor` gives under this link."""
        if target is self:
            return predictor
        mean = self.inverse(predictor)
        log_mean = self.log_mean(predictor) if self.log_mean else log(mean)
        if target.name == "logit":
            return log_mean - (self.log_complement(predictor) if self.log_complement else log1p(-mean))
        return log_mean if target.name == "log" else target.forward(mean)

    def compute_predictor(self, mean: np.ndarray | float) -> np.ndarray:
        """Return `forward(mean)` as an array, which is not finite outside `domain`."""
        low, high = (bound.value for bound in get_bounds(self.domain))
        with np.errstate(all="ignore"):
            return np.where((low <= mean) & (mean <= high), self.forward(as_node(mean)).value, np.nan)

    def compute_range(self, mean_domain: Interval) -> tuple[float, float]:
        """Return the bounds of the predictors that give a mean in `mean_domain`."""
        bounds = np.array([[bound.value for bound in get_bounds(x)] for x in (mean_domain, self.domain)])
        low, high = np.sort(self.compute_predictor(np.array([bounds[:, 0].max(), bounds[:, 1].min()])))
        return float(low), float(high)


def _apply_barrier(distance: Node, log_value: Node) -> Node:
    """Return `log_value` where `distance` is positive, and else log 0 as a finite number, so that 0 log 0 is 0."""
    return where(distance > 0, log_value, _BARRIER_SLOPE * (distance - 1))


def _log_positive_part(x: Node) -> Node:
    return _apply_barrier(x, log(x))


def _create_probability_link(name: str) -> Link:
    link = PROBABILITY_LINKS[name]
    return Link(
        name,
        UNIT_INTERVAL,
        lambda mean: as_node(link.compute_quantile(mean.value)),
        lambda eta: exp(link.log_cdf(eta)),
        log_mean=link.log_cdf,
        log_complement=partial(link.log_tail, is_upper=1),
    )


LINKS = {
    link.name: link
    for link in (
        Link("logit", UNIT_INTERVAL, logit, expit),
        *map(_create_probability_link, ("probit", "cloglog", "cauchit")),
        Link(
            "log",
            POSITIVE,
            log,
            exp,
            log_complement=lambda eta: _apply_barrier(-eta, log1mexp(eta)),
            other_domains=(REAL, UNIT_INTERVAL),
        ),
        Link(
            "identity",
            REAL,
            as_node,
            as_node,
            log_mean=_log_positive_part,
            log_complement=lambda eta: _apply_barrier(1 - eta, log1p(-eta)),
            other_domains=(POSITIVE, UNIT_INTERVAL),
        ),
        Link(
            "inverse",
            POSITIVE,
            lambda mean: 1 / mean,
            lambda eta: where(eta > 0, 1 / eta, np.inf),
            log_mean=lambda eta: -_log_positive_part(eta),
            other_domains=(REAL,),
        ),
        Link(
            "sqrt",
            POSITIVE,
            sqrt,
            lambda eta: square(maximum(eta, 0)),
            log_mean=lambda eta: 2 * _log_positive_part(eta),
            other_domains=(REAL,),
        ),
        Link(
            "softplus",
            POSITIVE,
            lambda mean: mean + log1mexp(-mean),
            softplus,
            log_mean=lambda eta: where(eta < LOG_EPSILON, eta, log(softplus(eta))),
            other_domains=(REAL,),
        ),
    )
}
