"""The prior of an intercept or of cutpoints, when some slopes are a parameter of their own."""

import numpy as np

from bayesvet.distributions import Distribution
from bayesvet.distributions.supports import Support, is_unbounded
from bayesvet.formula.coefficients import Coefficients
from bayesvet.graph.node import Node, Shape


class _ShiftedSupport(Support):
    def __init__(self, support: Support, shift: Node) -> None:
        self.support, self.shift = support, shift

    def contains(self, x: Node) -> Node:
        return self.support.contains(x)

    def constrain(self, free: Node) -> tuple[Node, Node]:
        values, log_jacobian = self.support.constrain(free)
        return values - self.shift, log_jacobian

    def unconstrain(self, x: Node) -> Node:
        return self.support.unconstrain(x + self.shift)

    def __str__(self) -> str:
        return str(self.support)


class ShiftedCoefficients(Distribution):
    """The prior `dist`, beside another vector of slopes that adds `offset` to the predictor at their columns' means."""

    def __init__(self, dist: Coefficients, offset: Node) -> None:
        self.dist, self.offset = dist, self.argument("offset", offset)
        self.proper, self.normalised = dist.proper, dist.normalised

    @property
    def support(self) -> Support:  # type: ignore[override]
        signs = self.dist.standardisation.intercept_signs.copy()
        for indices, block in zip(self.dist.positions, self.dist.blocks, strict=True):
            signs[indices] *= is_unbounded(
                block.support
            )  # A coefficient with bounds keeps the map of its prior.
        return _ShiftedSupport(self.dist.support, self.offset * signs)

    def rescale_prior(self, factor: float | np.ndarray) -> Distribution:
        return self._replace(dist=self.dist.rescale_prior(factor))

    def log_density(self, x: Node) -> Node:
        return self.dist.log_density(x + self.offset * self.dist.intercept_signs)

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.dist.sample(rng, size) - self.offset * self.dist.intercept_signs


def strip_shift(prior: Distribution) -> Distribution:
    return prior.dist if isinstance(prior, ShiftedCoefficients) else prior
