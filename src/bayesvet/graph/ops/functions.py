"""Composite array functions, defined in terms of the primitive operations."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.graph.frontend.operators import mark_new_array
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops import elementwise as e, structure as s
from bayesvet.graph.ops.scan import scan
from bayesvet.graph.ops.structure import Axes, reduce_sum, reshape, take

_MAX_UNROLLED_LENGTH = 10


def logsumexp(x: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Node:
    """Return log(sum(exp(x))) without overflow; minus infinity where every term is.

    Args:
        x: an array or an expression in parameters.
        axis: the axis or axes to reduce; None for all.
        keepdims: whether reduced axes are kept with length 1.
    """
    x = as_node(x)
    axes = s.normalise_axes(axis, x)
    if len(axes) == 1 and x.shape[axes[0]] == 2 and not keepdims:
        return mark_new_array(e.logaddexp(take(x, 0, axes[0]), take(x, 1, axes[0])))
    maximum = e.floor(s.reduce_max(x, axes, keepdims=True))  # any shift is exact; floor has zero derivative
    shift = e.where(e.absolute(maximum) < np.inf, maximum, 0)
    result = e.log(reduce_sum(e.exp(x - shift), axes, keepdims=True)) + shift
    return result if keepdims else result.reshape(s.drop_axes(x.shape, axes))


def log_softmax(x: ArrayLike, axis: Axes = -1) -> Node:
    """Return x - logsumexp(x) along `axis`, in the shape of `x`: the log of `softmax`, without underflow."""
    x = as_node(x)
    return x - logsumexp(x, axis, keepdims=True)


def softmax(x: ArrayLike, axis: Axes = -1) -> Node:
    """Return the probabilities exp(x) / sum(exp(x)) along `axis`, in the shape of `x`."""
    return log_softmax(x, axis).exp()


def _accumulate(combine: Callable[..., Node], identity: float, x: Any, axis: int | None) -> Node:
    x = reshape(x, -1) if axis is None else as_node(x)
    (axis,) = s.normalise_axes(axis or 0, x)
    if axis and 0 < x.shape[axis] <= _MAX_UNROLLED_LENGTH:  # unrolled, it fuses with the row loop
        return s.stack(list(accumulate((take(x, k, axis) for k in range(x.shape[axis])), combine)), axis)
    accumulated = scan(lambda carry, item: (combine(carry, item),) * 2, identity, s.moveaxis(x, axis, 0))
    return s.moveaxis(accumulated, 0, axis)


def cumsum(x: ArrayLike, axis: int | None = None) -> Node:
    """Return the cumulative sum of `x` along `axis`, or of the flattened `x` if it is None, as `np.cumsum`."""
    return _accumulate(e.add, 0.0, x, axis)


def cumprod(x: ArrayLike, axis: int | None = None) -> Node:
    return _accumulate(e.multiply, 1.0, x, axis)


def log_cumsum_exp(x: ArrayLike, axis: int | None = 0) -> Node:
    return _accumulate(e.logaddexp, -np.inf, x, axis)


def prod(x: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Node:
    result = x = as_node(x)
    for i in (axes := s.normalise_axes(axis, x)):
        ones = e.broadcast(1.0, s.collapse_axes(result.shape, [i]))
        result = take(cumprod(result, i), slice(-1, None), i) if x.shape[i] else ones
    return result if keepdims else reshape(result, s.drop_axes(x.shape, axes))


def mean(x: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Node:
    x = as_node(x)
    return reduce_sum(x, axis, keepdims) / _count_reduced(x, axis)


def var(x: ArrayLike, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Node:
    x = as_node(x)
    squares = e.square(x - mean(x, axis, keepdims=True))
    return reduce_sum(squares, axis, keepdims) / (_count_reduced(x, axis) - ddof)


def _count_reduced(x: Node, axis: Axes) -> float:
    return float(np.prod([x.shape[i] for i in s.normalise_axes(axis, x)]))


def logit(p: ArrayLike) -> Node:
    return e.log(p) - e.log1p(e.negative(p))


def log1mexp(x: ArrayLike) -> Node:
    """Return log(1 - exp(x)) for x <= 0 (Maechler 2012, "Accurately computing log(1 - exp(-|a|))")."""
    x = as_node(x)
    return e.where(x > -np.log(2), e.log(-e.expm1(x)), e.log1p(-e.exp(x)))


def log_beta(a: ArrayLike, b: ArrayLike) -> Node:
    return e.lgamma(a) + e.lgamma(b) - e.lgamma(e.add(a, b))


def ndtr(x: ArrayLike) -> Node:
    """Return the normal CDF, with a finite gradient at infinity (the outer cutpoints of an ordered probit)."""
    limit = e.where(e.less(0, x), 0, -np.inf)
    return e.exp(e.where(e.equal(e.absolute(x), np.inf), limit, e.log_ndtr(x)))


def clip(x: ArrayLike, a_min: ArrayLike | None = None, a_max: ArrayLike | None = None) -> Node:
    clipped = as_node(x) if a_min is None else e.maximum(x, a_min)
    return clipped if a_max is None else e.minimum(clipped, a_max)
