"""The inverse and the determinant of any square matrix.

Both come from a QR factorisation by Householder reflections (Golub and Van Loan 2013, section 5.2), which needs no
pivoting and so has no data-dependent branch. It is a scan that is never differentiated: the derivatives have
closed forms (Giles 2008, "Collected matrix derivative results for forward and reverse mode algorithmic
differentiation"). For a positive definite matrix the Cholesky factor is many times cheaper.
"""

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.graph.node import Node, Op, as_node, make_node, variable
from bayesvet.graph.ops import elementwise as e
from bayesvet.graph.ops.functions import prod
from bayesvet.graph.ops.linalg import diagonal, solve_triangular, validate_factorisable
from bayesvet.graph.ops.scan import build_scan
from bayesvet.graph.ops.structure import concatenate, reduce_max, reduce_sum, stack

# Custom derivatives: the arguments are the matrix to differentiate by and the precomputed value.
INVERSE: Op = Op(
    "inverse",
    build=lambda node, args: make_node(INVERSE, args, node.shape),
    evaluate=lambda node, matrix, value: value,
    pull_back=lambda node, cotangent: [-(node.T @ cotangent @ node.T), None],
)
LOG_DETERMINANT: Op = Op(
    "log_determinant",
    build=lambda node, args: make_node(LOG_DETERMINANT, args, ()),
    evaluate=lambda node, matrix, value: value,
    pull_back=lambda node, cotangent: [cotangent * inverse(node.args[0]).T, None],
)


def _factorise_qr(matrix: Node, right: np.ndarray) -> tuple[Node, Node, Node]:
    """Return R, Q' right and d, where Q R is `matrix` with each row divided by its largest magnitude d."""
    size = len(matrix)
    scales = reduce_max(e.absolute(matrix), axis=1)
    initial = concatenate([matrix / scales[:, None], right], axis=1)
    augmented, k = variable("reflected", initial.shape), variable("column")
    unit = e.equal(np.arange(size), k)
    column = e.less_equal(k, np.arange(size)) * (augmented[:, :size] @ unit)
    norm, pivot = e.sqrt(column @ column), column @ unit
    reflector = column + e.where(pivot < 0, -norm, norm) * unit
    reflected = augmented - reflector[:, None] * ((reflector @ augmented) / (norm * (norm + abs(pivot))))
    (final,), _ = build_scan(size, {augmented: initial}, {k: as_node(np.arange(size))}, [reflected])
    return final[:, :size], final[:, size:], scales


def inverse(matrix: ArrayLike) -> Node:
    """Implement `np.linalg.inv`. The result is not finite if `matrix` is singular."""
    a = validate_factorisable(matrix, "inv")
    if a.is_constant:
        return as_node(np.linalg.inv(a.value))
    if len(a) <= 1:
        return 1 / a
    if len(a) == 2:
        return stack([stack([a[1, 1], -a[0, 1]]), stack([-a[1, 0], a[0, 0]])]) / determinant(a)
    upper, rotation, scales = _factorise_qr(a, np.eye(len(a)))
    return make_node(INVERSE, [a, solve_triangular(upper, rotation, lower=False) / scales], a.shape)


def solve(a: ArrayLike, b: ArrayLike) -> Node:
    return inverse(a) @ b


def slogdet(matrix: ArrayLike) -> tuple[Node, Node]:
    """Return the sign and the log absolute determinant of `matrix`, as `np.linalg.slogdet`."""
    a = validate_factorisable(matrix, "slogdet")
    upper, _, scales = _factorise_qr(a, np.empty((len(a), 0)))
    pivots = diagonal(upper)
    sign = prod(1 - 2 * (pivots > 0))  # each reflection changes the sign
    return sign, make_node(LOG_DETERMINANT, [a, reduce_sum(e.log(e.absolute(pivots)) + e.log(scales))], ())


def determinant(matrix: ArrayLike) -> Node:
    a = validate_factorisable(matrix, "det")
    if len(a) == 2:
        return a[0, 0] * a[1, 1] - a[0, 1] * a[1, 0]
    sign, log_absolute = slogdet(a)
    return sign * e.exp(log_absolute)
