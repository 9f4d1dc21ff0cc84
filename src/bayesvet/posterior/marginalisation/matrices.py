"""Linear algebra on a small matrix for each of many groups. An entry is a graph over the groups; a missing one is 0."""

from collections.abc import Iterable

import numpy as np

from bayesvet.graph.node import Node, as_node, index_node
from bayesvet.graph.ops.elementwise import broadcast, sqrt
from bayesvet.graph.ops.structure import gather, scatter

type Matrix = dict[tuple[int, int], Node]
type Vector = dict[int, Node]


def sum_entries[Key](entries: Iterable[tuple[Key, Node]]) -> dict[Key, Node]:
    """Return the sum of the `entries` of each key."""
    sums: dict[Key, Node] = {}
    for key, entry in entries:
        sums[key] = sums[key] + entry if key in sums else entry
    return sums


def transpose_matrix(matrix: Matrix) -> Matrix:
    return {(j, i): entry for (i, j), entry in matrix.items()}


def multiply_matrices(left: Matrix, right: Matrix) -> Matrix:
    return sum_entries(((i, j), a * b) for (i, k), a in left.items() for (m, j), b in right.items() if k == m)


def multiply_vector(matrix: Matrix, vector: Vector) -> Vector:
    """Return `matrix @ vector`. Columns that `vector` lacks are ignored."""
    return sum_entries((i, entry * vector[j]) for (i, j), entry in matrix.items() if j in vector)


def subtract_vectors(left: Vector, right: Vector) -> Vector:
    return {i: entry - right[i] if i in right else entry for i, entry in left.items()}


def compute_gram_matrix(matrix: Matrix) -> Matrix:
    """Return the lower triangle of `matrix' matrix`."""
    pairs = (
        (i, j, a, b) for (k, i), a in matrix.items() for (m, j), b in matrix.items() if k == m and j <= i
    )
    return sum_entries(((i, j), a * b) for i, j, a, b in pairs)


def factorise_matrix(matrix: Matrix, diagonal: Node, pivots: range) -> tuple[Matrix, Matrix]:
    """Add `diagonal` to the `pivots` of the lower triangle `matrix`, and eliminate them.

    Return those columns of the Cholesky factor, with reciprocals on its diagonal, and the Schur complement.
    """
    factor, remainder = {}, dict(matrix)
    for j in pivots:
        factor[j, j] = reciprocal = 1 / sqrt(diagonal + remainder.pop((j, j), as_node(0.0)))
        column = {i: remainder.pop((i, k)) * reciprocal for i, k in list(remainder) if k == j}
        factor |= {(i, j): entry for i, entry in column.items()}
        updates = (((i, k), -(a * b)) for i, a in column.items() for k, b in column.items() if k <= i)
        remainder = sum_entries([*remainder.items(), *updates])
    return factor, remainder


def solve_triangular(factor: Matrix, vector: Vector, *, is_transposed: bool = False) -> Vector:
    """Solve L x = `vector`, or L' x = `vector`, for the leading square block L of a `factorise_matrix` factor."""
    triangle = transpose_matrix(factor) if is_transposed else factor
    solution: Vector = {}
    for i in sorted((i for i, j in factor if i == j), reverse=is_transposed):
        products = [triangle[i, j] * entry for j, entry in solution.items() if (i, j) in triangle]
        if i in vector or products:
            solution[i] = (vector.get(i, as_node(0.0)) - sum(products)) * factor[i, i]
    return solution


def _build_index(indices: np.ndarray) -> Node:
    """Return an index node. The identity is a range, through which the compiler fuses loops."""
    is_identity = np.array_equal(indices, np.arange(len(indices)))
    return index_node(range(len(indices)) if is_identity else indices)


def gather_entries[Key](entries: dict[Key, Node], indices: np.ndarray) -> dict[Key, Node]:
    index = _build_index(indices)
    return {key: gather(entry, index) for key, entry in entries.items()}


def scatter_entries[Key](entries: dict[Key, Node], indices: np.ndarray, count: int) -> dict[Key, Node]:
    """Return, for each entry, its sums over the elements that have each of `count` `indices`."""
    index = _build_index(indices)
    vectors = {key: broadcast(entry, indices.shape) for key, entry in entries.items()}
    if isinstance(index.attr, range) and len(indices) == count:
        return vectors
    return {key: scatter([vector, index], (count,)) for key, vector in vectors.items()}
