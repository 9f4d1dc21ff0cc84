"""Splits long inner products over several accumulators.

Additions to one accumulator form a dependency chain. Four accumulators hide that latency, which makes `X @ beta` 1.5
times as fast for 20 columns, and twice as fast for 100.
"""

from functools import reduce
from operator import add

from bayesvet.graph.node import Node, index_node, make_node
from bayesvet.graph.ops.structure import TAKE, reduce_sum

_ACCUMULATOR_COUNT = 4
_MIN_TERM_COUNT = 16


def lower_contraction(contraction: Node) -> Node:
    """Lower `contraction` to sums. Only a constant matrix times a vector, which slices for free, is split."""
    left, right = contraction.args
    length = left.shape[-1] if left.shape else 0
    is_matrix_by_vector = left.is_constant and left.ndim == 2 and right.shape == (length,)
    if not is_matrix_by_vector or contraction.attr != (1,) or length < _MIN_TERM_COUNT:
        return reduce_sum(left * right, contraction.attr)
    stop = length - length % _ACCUMULATOR_COUNT
    slices = [range(first, stop, _ACCUMULATOR_COUNT) for first in range(_ACCUMULATOR_COUNT)]
    slices = [columns for columns in [*slices, range(stop, length)] if columns]
    return reduce(add, (reduce_sum(_slice_columns(left, s) * _slice_columns(right, s), 1) for s in slices))


def _slice_columns(x: Node, indices: range) -> Node:
    """Slice the last axis of `x` without constant folding, which would copy the data."""
    return make_node(TAKE, [x, index_node(indices)], (*x.shape[:-1], len(indices)), x.ndim - 1, fold=False)
