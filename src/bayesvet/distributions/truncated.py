"""Truncation, which discards the values beyond a bound, and censoring, which records them at the bound."""

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.base import Distribution, JointTailDistribution, format_position
from bayesvet.distributions.bounded import Bounded
from bayesvet.distributions.supports import EXTENDED_REALS, Support, get_bounds, restrict_support
from bayesvet.distributions.truncated_moments import (
    compute_moments,
    log_mass_between,
    pool_moments,
    to_exclusive_bound,
)
from bayesvet.distributions.truncated_sampling import draw_truncated
from bayesvet.errors import DataError, ModelError
from bayesvet.graph.node import Node, Shape, as_node
from bayesvet.graph.ops.elementwise import broadcast, exp, where


class _BoundedWrapper(Bounded, JointTailDistribution):
    """A distribution `dist` with the bounds `low` and `high`."""

    dist: Distribution

    def limits(self) -> tuple[Node, Node]:
        low, high = self.get_limits()
        return as_node(low), as_node(high)

    def describe_mean(self) -> str:
        return self.dist.describe_mean()

    def _validate_overlap(self) -> None:
        low, high = get_bounds(self.support)
        is_empty = low > high if self.support.discrete else low >= high
        if is_empty.is_constant and is_empty.value.any():
            index = np.unravel_index(is_empty.value.argmax(), is_empty.shape)
            low, high = (broadcast(bound, is_empty.shape)[index] for bound in self.limits())
            raise DataError(
                f"{type(self).__name__} has low={low!r} and high={high!r}{format_position(index)}, between "
                f"which {type(self.dist).__name__} has no probability; its values are {self.dist.support}."
            )


class Truncated(_BoundedWrapper):
    """Truncated distribution: `dist` given that low <= X <= high. A truncated Flat keeps the log density 0.

    Args:
        dist: a univariate distribution with a CDF.
        low, high: the bounds, which may be arrays or parameters. None or an infinity means no bound.
    """

    def __init__(
        self, dist: Distribution, *, low: ArrayLike | None = None, high: ArrayLike | None = None
    ) -> None:
        self.dist = self._validate_component(dist)
        self._set_bounds(low, high, allow_equal=dist.support.discrete)
        self.proper, self.normalised = dist.proper, dist.normalised
        self._validate_overlap()

    @property
    def support(self) -> Support:  # type: ignore[override]
        return restrict_support(self.dist.support, self.low, self.high)

    def _get_half_open_range(self) -> tuple[Node, Node]:
        """Return a and b such that the retained values are a < X <= b."""
        low, high = self.limits()
        return to_exclusive_bound(self.dist, low), high

    def log_density(self, x: Node) -> Node:
        if not self.proper:
            return self.dist.log_density(x) - broadcast(0.0, self.shape)
        return self.dist.log_density(x) - log_mass_between(self.dist, *self._get_half_open_range())

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        start, end = self._get_half_open_range()
        log_normaliser = log_mass_between(self.dist, start, end)
        log_lower, log_upper = log_mass_between(self.dist, start, x), log_mass_between(self.dist, x, end)
        return log_lower - log_normaliser, log_upper - log_normaliser

    def mean(self) -> Node:
        return compute_moments(self.dist, *self._get_half_open_range())[0]

    def variance(self) -> Node:
        return compute_moments(self.dist, *self._get_half_open_range())[1]

    def rescale_prior(self, factor: float | np.ndarray) -> Distribution:
        return self._replace(dist=self.dist.rescale_prior(factor))

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        low, high = self.get_limits()
        return draw_truncated(rng, self.dist, np.broadcast_to(low, size), np.broadcast_to(high, size))


class Censored(_BoundedWrapper):
    """Censored distribution: a value of `dist` clipped to [low, high], with a point mass at each bound.

    Args:
        dist: a proper univariate distribution with a CDF.
        low, high: the censoring points, which may be arrays. None or an infinity means no censoring.
    """

    def __init__(
        self, dist: Distribution, *, low: ArrayLike | None = None, high: ArrayLike | None = None
    ) -> None:
        self.dist = self._validate_component(dist)
        if not dist.proper:
            raise ModelError(f"Censored needs a density that integrates to 1, unlike {dist!r}.")
        self._set_bounds(low, high)
        for bound in self.limits() if dist.support.discrete else ():
            if bound.is_constant and (fractions := bound.value[np.floor(bound.value) != bound.value]).size:
                raise DataError(f"Censored counts need whole numbers as bounds, but one is {fractions[0]:g}.")
        self._validate_overlap()

    @property
    def support(self) -> Support:  # type: ignore[override]
        return restrict_support(self.dist.support, self.low, self.high, mixed=True)

    def _log_censored_masses(self, low: Node, high: Node) -> tuple[Node, Node]:
        """Return log Pr(X <= low) and log Pr(X >= high) under `dist`."""
        tails = self.dist.log_tail_probabilities
        return tails(low)[0], tails(to_exclusive_bound(self.dist, high))[1]

    def _insert_point_masses(self, x: Node, interior: Node) -> Node:
        # A mass is used only where `x` equals its limit. Evaluated at `x`, it shares terms with the density.
        limits = (x if limit.shape == x.shape else limit for limit in self.limits())
        log_mass_low, log_mass_high = self._log_censored_masses(*limits)
        if self.high is not None:
            interior = where(x == self.high, log_mass_high, interior)
        return interior if self.low is None else where(x == self.low, log_mass_low, interior)

    def log_density(self, x: Node) -> Node:
        return self._insert_point_masses(x, self.dist.log_density(x))

    def log_mass(self, x: Node) -> Node:
        return self._insert_point_masses(x, where(self.support.contains(x), self.dist.log_mass(x), -np.inf))

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        log_lower, log_upper = self.dist.log_tail_probabilities(x)
        if self.high is None:
            return log_lower, log_upper
        return where(x >= self.high, 0, log_lower), where(x >= self.high, -np.inf, log_upper)

    def _compute_moments(self) -> tuple[Node, Node]:
        """Pool the moments of the two point masses and of the interior."""
        (low, high), (log_mass_low, log_mass_high) = self.limits(), self._log_censored_masses(*self.limits())
        end, zero = to_exclusive_bound(self.dist, high), as_node(0.0)
        interior = exp(log_mass_between(self.dist, low, end)), *compute_moments(self.dist, low, end)
        return pool_moments([(exp(log_mass_low), low, zero), interior, (exp(log_mass_high), high, zero)])

    def mean(self) -> Node:
        return self._compute_moments()[0]

    def variance(self) -> Node:
        return self._compute_moments()[1]

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return np.clip(self.dist.sample(rng, size), *self.get_limits())


class IntervalCensored(Censored):
    """A censored distribution in which every value in (start, end] is recorded as one value.

    `recorded` is that value: the start for a continuous `dist`, and the least count of the interval for a discrete
    one. Both it and `end` are infinite in a row without an interval.
    """

    def __init__(
        self,
        dist: Distribution,
        recorded: ArrayLike,
        end: ArrayLike,
        *,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> None:
        super().__init__(dist, low=low, high=high)
        self.recorded = self.argument("recorded", recorded, EXTENDED_REALS)
        self.end = self.argument("end", end, EXTENDED_REALS)

    def _insert_point_masses(self, x: Node, interior: Node) -> Node:
        is_recorded = x == self.recorded
        start, end = (
            where(is_recorded, to_exclusive_bound(self.dist, x), x),
            where(is_recorded, self.end, np.inf),
        )
        log_mass = where(is_recorded, log_mass_between(self.dist, start, end), interior)
        return super()._insert_point_masses(x, log_mass)

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        return super().log_tails(where((x >= self.recorded) * (x < self.end), self.end, x))

    def _compute_moments(self) -> tuple[Node, Node]:
        raise ModelError("An interval-censored value has no mean or variance.")

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        values = super().sample(rng, size)
        return np.where((self.recorded <= values) & (values <= self.end), self.recorded, values)


def remove_censoring(distribution: Distribution) -> Distribution:
    """Return the distribution of the values before any censoring."""
    return distribution.dist if isinstance(distribution, Censored) else distribution
