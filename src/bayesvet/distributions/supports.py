"""Supports of distributions, and their bijections from unconstrained space."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.errors import ModelError
from bayesvet.graph.node import Node, Shape, as_node
from bayesvet.graph.ops import elementwise as e
from bayesvet.graph.ops.elementwise import broadcast, equal, exp, expit, floor, log, softplus, where


class Support:
    """A set of values, each of which occupies the last `event_ndim` axes of an array."""

    event_ndim = 0
    discrete = False
    mixed = False  # True if the distribution has both point masses and a density
    low: Node | None = None
    high: Node | None = None

    def contains(self, x: Node) -> Node:
        """Return 1 for each value of `x` in the set, else 0."""
        raise NotImplementedError

    def drop_parameter_bounds(self) -> Support:
        """Return this set without its parameter-dependent bounds, for validating data before sampling."""
        return REAL

    def get_free_shape(self, shape: Shape) -> Shape:
        """Return the unconstrained shape of an array of `shape`."""
        return shape

    def constrain(self, free: Node) -> tuple[Node, Node]:
        """Map `free` into the set. Return the values, and an array that sums to the log Jacobian determinant."""
        raise ModelError(f"A parameter cannot range over {self}; marginalise it, as bv.Mixture does.")

    def unconstrain(self, x: Node) -> Node:
        raise NotImplementedError


def is_unbounded(support: Support) -> bool:
    return isinstance(support, Interval) and support.low is None and support.high is None


class Interval(Support):
    """Real numbers between `low` and `high`, each of which may be None, an array or a parameter.

    `closed`, one flag or a pair, says whether data may equal the bounds. A parameter reaches a bound only by rounding,
    so the interval is always closed for non-constant values, which lets the compiler eliminate the test.
    """

    def __init__(
        self,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
        closed: bool | tuple[Any, Any] = False,
    ) -> None:
        self.low, self.high = _to_bound(low), _to_bound(high)
        self.closed = closed if isinstance(closed, tuple) else (closed, closed)

    def contains(self, x: Node) -> Node:
        is_inside = abs(x) < np.inf if x.is_constant else broadcast(1.0, x.shape)
        closed_low, closed_high = self.closed if x.is_constant else (True, True)
        if self.low is not None:
            is_inside = is_inside * where(closed_low, x >= self.low, x > self.low)
        if self.high is not None:
            is_inside = is_inside * where(closed_high, x <= self.high, x < self.high)
        return is_inside

    def drop_parameter_bounds(self) -> Support:
        return Interval(_keep_if_constant(self.low), _keep_if_constant(self.high), self.closed)

    def constrain(self, free: Node) -> tuple[Node, Node]:
        low, high = get_bounds(self)
        cases = (
            lambda: (free, as_node(0.0)),
            lambda: (low + exp(free), free),
            lambda: (high - exp(free), free),
            lambda: (low + (high - low) * expit(free), log(high - low) - softplus(free) - softplus(-free)),
        )
        return _select_by_bounds(low, high, cases)

    def unconstrain(self, x: Node) -> Node:
        low, high = get_bounds(self)
        cases = (
            lambda: (x,),
            lambda: (log(x - low),),
            lambda: (log(high - x),),
            lambda: (log(x - low) - log(high - x),),
        )
        return _select_by_bounds(low, high, cases)[0]

    def __str__(self) -> str:
        above = "of at least" if np.all(self.closed[0]) else "above"
        below = "of at most" if np.all(self.closed[1]) else "below"
        sides = (above, self.low), (below, self.high)
        limits = [f"{relation} {bound!r}" for relation, bound in sides if bound is not None]
        return f"numbers {' and '.join(limits)}" if limits else "finite numbers"


def _to_bound(value: ArrayLike | None) -> Node | None:
    node = None if value is None else as_node(value)
    return None if node is None or (node.is_constant and np.isinf(node.value).all()) else node


def _keep_if_constant(bound: Node | None) -> Node | None:
    return bound if bound is not None and bound.is_constant else None


def _select_by_bounds(low: Node, high: Node, cases: Sequence[Callable[[], Any]]) -> Any:
    """Take each element from the one of `cases` for its finite bounds: none, `low` only, `high` only, or both."""
    has_low, has_high = (np.isfinite(bound.value) if bound.is_constant else np.True_ for bound in (low, high))
    case_ids = has_low + 2 * has_high
    first, *others = (case for case in range(4) if (case_ids == case).any() or not case_ids.size)
    results = cases[first]()
    for case in others:
        results = tuple(where(case_ids == case, *pair) for pair in zip(cases[case](), results, strict=True))
    return results


class Integers(Support):
    """Integers from `low` to `high`, inclusive. `high` may be None."""

    discrete = True

    def __init__(self, low: ArrayLike | None = 0, high: ArrayLike | None = None) -> None:
        self.range = Interval(low, high, closed=True)
        self.low, self.high = self.range.low, self.range.high

    def contains(self, x: Node) -> Node:
        return self.range.contains(x) * equal(floor(x), x)

    def drop_parameter_bounds(self) -> Support:
        return Integers(_keep_if_constant(self.low), _keep_if_constant(self.high))

    def __str__(self) -> str:
        return f"whole {self.range}".replace("whole finite", "whole")


class MixedInterval(Interval):
    """An interval with point masses, such as at a censoring point."""

    mixed = True

    def constrain(self, free: Node) -> tuple[Node, Node]:
        raise ModelError("A parameter cannot be censored or zero-inflated; use bv.Truncated or bv.Mixture.")


def get_bounds(support: Support) -> tuple[Node, Node]:
    """Return the lower and upper bounds of a scalar `support`, infinite where it has none."""
    low, high = support.low, support.high
    return as_node(-np.inf if low is None else low), as_node(np.inf if high is None else high)


def _combine_bounds(
    supports: Sequence[Support], is_union: bool
) -> tuple[Node | None, Node | None, tuple[Any, Any]]:
    """Return the bounds of the union or intersection of `supports`, and whether each bound is closed."""
    bounds, closed = [], []
    for side, combine in enumerate((e.minimum, e.maximum) if is_union else (e.maximum, e.minimum)):
        candidates = [(support.low, support.high)[side] for support in supports]
        finite_bounds = list(dict.fromkeys(bound for bound in candidates if bound is not None))
        is_unbounded_side = not finite_bounds or (is_union and any(bound is None for bound in candidates))
        bound = None if is_unbounded_side else reduce(combine, finite_bounds)
        is_closed: Any = not is_union
        for support, candidate in zip(supports, candidates, strict=True):
            if bound is not None and candidate is not None:
                binds = candidate.value == bound.value if bound.is_constant else np.True_
                includes = support.closed[side] if isinstance(support, Interval) else True
                is_closed = is_closed | (binds & includes) if is_union else is_closed & (~binds | includes)
        bounds.append(bound)
        closed.append(is_closed)
    return bounds[0], bounds[1], (closed[0], closed[1])


def unite_supports(supports: Sequence[Support], discrete: bool, mixed: bool = False) -> Support:
    """Return the smallest interval that contains all the scalar `supports`."""
    low, high, closed = _combine_bounds(supports, is_union=True)
    return Integers(low, high) if discrete else (MixedInterval if mixed else Interval)(low, high, closed)


def restrict_support(support: Support, low: Node | None, high: Node | None, mixed: bool = False) -> Support:
    """Return the intersection of the scalar `support` with [low, high]."""
    low, high, closed = _combine_bounds([support, Interval(low, high, closed=True)], is_union=False)
    if support.discrete:
        return Integers(None if low is None else -floor(-low), None if high is None else floor(high))
    return (MixedInterval if mixed else Interval)(low, high, closed)


class ExtendedReals(Support):
    """The domain of a bound: any real number, or an infinity."""

    def contains(self, x: Node) -> Node:
        return equal(x, x) if x.is_constant else broadcast(1.0, x.shape)

    def __str__(self) -> str:
        return "numbers, with an infinity for no bound"


REAL = Interval()
EXTENDED_REALS = ExtendedReals()
POSITIVE = Interval(0)
NON_NEGATIVE = Interval(0, closed=True)
PROBABILITY = Interval(0, 1, closed=True)
COUNTS = Integers()
