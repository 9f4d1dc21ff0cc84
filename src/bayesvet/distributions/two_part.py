"""Two-part distributions, whose point masses supply every value at a bound: hurdles and proportions with 0 and 1."""

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.array_supports import Increasing
from bayesvet.distributions.base import Distribution, JointTailDistribution
from bayesvet.distributions.bounded import Beta
from bayesvet.distributions.categorical import stack_categories
from bayesvet.distributions.counts import Binomial
from bayesvet.distributions.mixtures import ZeroInflated
from bayesvet.distributions.supports import POSITIVE, PROBABILITY, MixedInterval, get_bounds
from bayesvet.distributions.truncated import Truncated
from bayesvet.errors import ModelError
from bayesvet.graph.node import Node, Shape, as_node
from bayesvet.graph.ops.elementwise import exp, expit, log, log1p, logaddexp, minimum, softplus, square, where
from bayesvet.graph.ops.functions import log1mexp


class Hurdle(ZeroInflated):
    """Hurdle distribution: 0 with the probability `p` (or log odds `logit`), else a value of `dist` other than 0."""

    def __init__(
        self, dist: Distribution, *, p: ArrayLike | None = None, logit: ArrayLike | None = None
    ) -> None:
        low, _ = get_bounds(self._validate_component(dist).support)
        if dist.support.discrete and not (low.is_constant and (low.value > 0).all()):
            if not (low.is_constant and (low.value >= 0).all()):
                raise ModelError(f"Hurdle needs counts of at least 0, but {dist!r} has {dist.support}.")
            dist = Truncated(dist, low=1)
        super().__init__(dist, p=p, logit=logit)

    def log_density(self, x: Node) -> Node:
        # A valid value in place of each 0 keeps the unused branch finite.
        return where(
            x == 0,
            self._log_bernoulli(1),
            self._log_bernoulli(0) + self.dist.log_density(where(x == 0, 1, x)),
        )


class _EndpointMixture(JointTailDistribution):
    """Point masses at 0 and 1, with a density between them."""

    support = MixedInterval(0, 1, closed=True)

    def _log_weights(self) -> tuple[Node, Node, Node]:
        """Return the log probabilities of 0, of 1, and of the values between them."""
        raise NotImplementedError

    def _get_interior(self) -> Distribution:
        raise NotImplementedError

    def parts(self) -> list[tuple[Node, Distribution]]:
        distributions = Binomial(0, p=0), Binomial(1, p=1), self._get_interior()
        return list(zip(self._log_weights(), distributions, strict=True))

    def _select_by_value(self, x: Node, interior: Node | float) -> Node:
        log_zero, log_one, _ = self._log_weights()
        return where(x == 0, log_zero, where(x == 1, log_one, interior))

    def log_mass(self, x: Node) -> Node:
        return self._select_by_value(x, -np.inf)

    def log_density(self, x: Node) -> Node:
        log_interior = self._get_interior().log_density(where((x == 0) + (x == 1), 0.5, x))
        return self._select_by_value(x, self._log_weights()[2] + log_interior)

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        log_zero, log_one, log_between = self._log_weights()
        log_lower, log_upper = self._get_interior().log_tail_probabilities(x)
        log_lower, log_upper = (
            logaddexp(log_zero, log_between + log_lower),
            logaddexp(log_one, log_between + log_upper),
        )
        return where(x < 1, log_lower, 0), where(x < 1, log_upper, -np.inf)

    def mean(self) -> Node:
        _, one, between = map(exp, self._log_weights())
        return one + between * self._get_interior().mean()

    def variance(self) -> Node:
        (zero, one, between), interior, mean = (
            map(exp, self._log_weights()),
            self._get_interior(),
            self.mean(),
        )
        within = interior.variance() + square(interior.mean() - mean)
        return zero * square(mean) + one * square(1 - mean) + between * within

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        symbolic = self.map_arguments(lambda array, ndim: as_node(array))
        zero, one, _ = (np.exp(node.value) for node in symbolic._log_weights())
        interior = symbolic._get_interior().map_arguments(lambda node, ndim: node.value).sample(rng, size)
        uniform = rng.random(size)
        return np.where(uniform < zero, 0.0, np.where(uniform < zero + one, 1.0, interior))


class ZeroOneInflated(_EndpointMixture):
    """0 or 1 with the probability `zoi`, and then 1 with the probability `coi`; else a value of `dist`."""

    def __init__(self, dist: Distribution, *, zoi: ArrayLike, coi: ArrayLike) -> None:
        self.dist = self._validate_component(dist)
        low, high = get_bounds(dist.support)
        is_inside = (
            low.is_constant and high.is_constant and (low.value >= 0).all() and (high.value <= 1).all()
        )
        if dist.support.discrete or not (dist.proper and is_inside):
            raise ModelError(
                f"ZeroOneInflated needs a density between 0 and 1, such as bv.Beta, not {dist!r}."
            )
        self.zoi = self.argument("zoi", zoi, PROBABILITY)
        self.coi = self.argument("coi", coi, PROBABILITY)

    def _log_weights(self) -> tuple[Node, Node, Node]:
        return log(self.zoi) + log1p(-self.coi), log(self.zoi) + log(self.coi), log1p(-self.zoi)

    def _get_interior(self) -> Distribution:
        return self.dist


class OrderedBeta(_EndpointMixture):
    """Ordered beta distribution on [0, 1]: Pr(0) = expit(cutpoints[0] - eta) and Pr(1) = expit(eta - cutpoints[1]).

    Args:
        eta: the linear predictor. The values between 0 and 1 follow a beta distribution with the mean expit(eta).
        cutpoints: two increasing thresholds along the last axis.
        phi: the precision of that beta distribution, which is the sum of its shapes.
    """

    def __init__(self, eta: ArrayLike, cutpoints: ArrayLike, *, phi: ArrayLike) -> None:
        self.eta = self.argument("eta", eta)
        self.cutpoints = self.argument("cutpoints", stack_categories(cutpoints), Increasing())
        self.phi = self.argument("phi", phi, POSITIVE)
        if self.cutpoints.shape[-1] != 2:
            raise ModelError(
                f"OrderedBeta needs 2 `cutpoints` on the last axis, but they have shape {self.cutpoints.shape}."
            )

    def _log_weights(self) -> tuple[Node, Node, Node]:
        low, high = self.cutpoints[..., 0], self.cutpoints[..., 1]
        penalty = where(low <= high, 0, -np.inf)
        log_between = log1mexp(minimum(low - high, 0)) - softplus(self.eta - high) - softplus(low - self.eta)
        return penalty - softplus(self.eta - low), penalty - softplus(high - self.eta), log_between

    def _get_interior(self) -> Distribution:
        # A constant shape may have underflowed to 0, so the arguments bypass validation.
        return Beta(1, 1)._replace(a=self.phi * expit(self.eta), b=self.phi * expit(-self.eta))
