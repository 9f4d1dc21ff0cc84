"""The prior that fixes a parameter."""

from numpy.typing import ArrayLike

from bayesvet.distributions.base import Distribution
from bayesvet.distributions.supports import Interval
from bayesvet.errors import ModelError
from bayesvet.graph.node import Node


class Constant(Distribution):
    """A prior that fixes a parameter at `value`. The fit reports it as a derived quantity, and does not sample it."""

    def __init__(self, value: ArrayLike) -> None:
        self.value = self.argument("value", value)

    @property
    def support(self) -> Interval:  # type: ignore[override]
        return Interval(self.value, self.value, closed=True)

    def log_density(self, x: Node) -> Node:
        raise ModelError(f"{self!r} has no density. Use it only as the prior in bv.param or in priors=.")
