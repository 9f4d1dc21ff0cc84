"""The Cholesky factorisation and triangular solves."""

from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.errors import LimitError, ModelError
from bayesvet.graph.node import Node, Op, as_node, make_node
from bayesvet.graph.ops.elementwise import log, sqrt, where
from bayesvet.graph.ops.structure import reduce_sum, stack, take
from bayesvet.graph.traits import Trait

MAX_FACTORISED_ROWS = 2000  # for a matrix that is factorised at every sampler step


def _evaluate_cholesky(node: Node, matrix: np.ndarray) -> np.ndarray:
    """Factorise the batch column by column, so that an indefinite matrix gives NaN rather than an exception."""
    if matrix.shape[-1] == 1:
        with suppress(np.linalg.LinAlgError):
            return np.linalg.cholesky(matrix[..., 0])[..., None]
    factor = np.zeros(matrix.shape)
    for j in range(len(matrix)):
        column = matrix[j:, j] - np.einsum("ikb,kb->ib", factor[j:, :j], factor[j, :j])
        factor[j:, j] = column / np.sqrt(column[0])
    return factor


def _pull_back_cholesky(node: Node, cotangent: Node) -> list[Node]:
    """Murray (2016), arXiv:1602.07527, equation 9, for a matrix of which only the lower triangle is read."""
    halved_diagonal = as_node(np.tri(len(node)) - 0.5 * np.eye(len(node)))
    inner = halved_diagonal * (node.T @ _tril(cotangent))
    outer = _solve(node, _solve(node, inner, transposed=True).T, transposed=True)
    return [halved_diagonal * (outer + outer.T)]


def _evaluate_solve(node: Node, factor: np.ndarray, right: np.ndarray) -> np.ndarray:
    size = len(factor)
    solution = np.zeros((*node.shape, max(factor.shape[-1], right.shape[-1])))
    for i in reversed(range(size)) if node.attr else range(size):
        solved = slice(i + 1, size) if node.attr else slice(i)
        row = factor[solved, i] if node.attr else factor[i, solved]
        solution[i] = (right[i] - (row[:, None] * solution[solved]).sum(axis=0)) / factor[i, i]
    return solution


def _pull_back_solve(node: Node, cotangent: Node) -> list[Node]:
    right_cotangent = _solve(node.args[0], cotangent, transposed=not node.attr)
    return [-_tril(node @ right_cotangent.T if node.attr else right_cotangent @ node.T), right_cotangent]


CHOLESKY = Op(
    "cholesky", lambda _, args: cholesky(*args), _evaluate_cholesky, _pull_back_cholesky, traits=Trait.CUBIC
)
SOLVE = Op(
    "solve_lower",
    lambda node, args: _solve(args[0], args[1], node.attr),
    _evaluate_solve,
    _pull_back_solve,
    traits=Trait.CUBIC,
)


def _tril(matrix: Node) -> Node:
    return where(np.tri(len(matrix)), matrix, 0)


def _validate_square(matrix: ArrayLike, function_name: str) -> Node:
    node = as_node(matrix)
    if node.ndim != 2 or node.shape[0] != node.shape[1]:
        raise ModelError(f"`{function_name}` needs one square matrix, but `{node!r}` has shape {node.shape}.")
    return node


def validate_factorisable(matrix: ArrayLike, function_name: str) -> Node:
    node = _validate_square(matrix, function_name)
    if len(node) > MAX_FACTORISED_ROWS and not node.is_constant:
        raise LimitError(
            f"`{function_name}` of `{node!r}` would factorise {len(node):,} rows at every step, and the "
            f"limit is {MAX_FACTORISED_ROWS:,}; use a basis of fewer functions, or bv.scan for a series."
        )
    return node


def _solve(factor: Node, right: Node, transposed: bool) -> Node:
    """Solve L X = B, or L' X = B if `transposed`, for lower triangular L = `factor` and B = `right`."""
    return make_node(SOLVE, [factor, right], right.shape, transposed)


def cholesky(matrix: ArrayLike) -> Node:
    """Return the lower triangular L with L L' = `matrix` (or a stack of them); NaN if not positive definite."""
    if (remainder := as_node(matrix)).ndim > 2 and remainder.shape[-1] == remainder.shape[-2]:
        columns = []
        for j in range(remainder.shape[-1]):  # for all the matrices at once
            scaled = remainder[..., j] / sqrt(remainder[..., j, j, None])
            column = where(np.arange(remainder.shape[-1]) >= j, scaled, 0)
            columns.append(column)
            remainder = remainder - column[..., None] * column[..., None, :]
        return stack(columns, -1)
    node = validate_factorisable(matrix, "cholesky")
    return make_node(CHOLESKY, [node], node.shape)


def solve_triangular(matrix: ArrayLike, right: ArrayLike, *, lower: bool) -> Node:
    """Return the solution x of `matrix @ x = right`, in the shape of `right`.

    Args:
        matrix: a square triangular matrix.
        right: a vector or a matrix.
        lower: whether to read the lower or the upper triangle of `matrix`.
    """
    factor, right = _validate_square(matrix, "solve_triangular"), as_node(right)
    if right.ndim not in (1, 2) or len(right) != len(factor):
        raise ModelError(f"A system of shape {factor.shape} cannot have a right side of shape {right.shape}.")
    columns = right if right.ndim == 2 else right[:, None]
    return _solve(factor if lower else factor.T, columns, transposed=not lower).reshape(right.shape)


def diagonal(matrix: ArrayLike) -> Node:
    node = _validate_square(matrix, "diagonal")
    return take(node, slice(None, None, len(node) + 1))


def log_triangular_determinant(factor: Node) -> Node:
    return reduce_sum(log(diagonal(factor)))
