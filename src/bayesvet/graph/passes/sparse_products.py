"""Rewrites the product of a vector and a data matrix of many sparse columns, such as dummies, as indexing."""

import numpy as np

from bayesvet.graph.node import CONSTANT, Node, as_node, constant, index_node
from bayesvet.graph.ops.structure import CONTRACT, gather

_MIN_SPARSE_COUNT = 48  # columns
_MAX_DENSITY = 0.125  # of a sparse column, and of the sparse part of every row
_MAX_GATHER_COUNT = 16


def index_sparse_product(node: Node) -> Node:
    """Return `X @ b` as its dense columns' product, plus a gather from b for each further nonzero of a row.

    The value differs only where b is not finite. Any other `node` is returned unchanged.
    """
    if node.op is not CONTRACT or node.attr != (1,):
        return node
    matrix, vector = node.args
    if matrix.op is not CONSTANT or matrix.ndim != 2 or vector.shape != matrix.shape[1:]:
        return node
    if len(vector) < _MIN_SPARSE_COUNT:
        return node
    is_nonzero = matrix.value != 0
    is_sparse = np.count_nonzero(is_nonzero, axis=0) <= _MAX_DENSITY * len(matrix)
    if (sparse_count := int(is_sparse.sum())) < _MIN_SPARSE_COUNT:
        return node
    rows, columns = np.divmod(np.flatnonzero(is_nonzero & is_sparse), len(vector))
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    if (
        not 0
        < (gather_count := ranks.max(initial=-1) + 1)
        <= min(_MAX_GATHER_COUNT, _MAX_DENSITY * sparse_count)
    ):
        return node
    values, indices = np.zeros((gather_count, len(matrix))), np.full((gather_count, len(matrix)), columns[0])
    values[ranks, rows], indices[ranks, rows] = matrix.value[rows, columns], columns
    dense = np.flatnonzero(~is_sparse)
    result = (
        constant(matrix.value[:, dense]) @ gather(vector, index_node(dense)) if dense.size else as_node(0.0)
    )
    return sum(
        (constant(x) * gather(vector, index_node(i)) for x, i in zip(values, indices, strict=True)), result
    )
