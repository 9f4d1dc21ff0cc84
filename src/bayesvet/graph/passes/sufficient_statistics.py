"""Sufficient statistics for a sum of squares that is linear in the parameters.

sum_i w_i (c_i + x_i'b + sum_k z_ik u_k[g_k(i)])^2 does not change when the rows of one cell (one combination of
the groups g_k) are rotated. Gram-Schmidt within each cell leaves one row per cell and group term, and a QR
factorisation reduces what remains to p + 1 rows. Unlike a Gram matrix, this does not square the condition number.
"""

import numpy as np

from bayesvet.graph.analysis.affine import decompose_affine
from bayesvet.graph.analysis.row_dependence import find_unique_rows
from bayesvet.graph.node import Node, as_node, constant, index_node
from bayesvet.graph.ops import elementwise as e
from bayesvet.graph.ops.structure import concatenate, gather, reduce_sum


def reduce_sum_of_squares(residual: Node, weights: np.ndarray) -> Node | None:
    """Return sum(weights * residual**2) from fewer rows, for `weights` >= 0; None if impossible or no cheaper."""
    form = decompose_affine(residual) if residual.ndim == 1 else None
    if form is None or any(len(effects) >= len(residual) for _, effects, _ in form.grouped):
        return None
    group_term_count = len(form.grouped)
    blocks = [z[:, None] for z, _, _ in form.grouped] + [x for x, _ in form.shared] + [form.offset[:, None]]
    first_rows = cells = np.empty(0, dtype=np.intp)
    if group_term_count:
        first_rows, cells = find_unique_rows([groups for _, _, groups in form.grouped])
    if group_term_count * len(first_rows) + sum(block.shape[1] for block in blocks) > len(residual) / 2:
        return None

    columns = np.vstack([block.T for block in blocks]) * np.sqrt(weights)
    if not np.isfinite(columns).all():  # as in a row that np.where discards
        return None
    coefficients = concatenate([b for _, b in form.shared]) if form.shared else None

    def build_fixed_part(rows: np.ndarray) -> Node:
        offset = constant(rows[:, -1])
        return offset if coefficients is None else constant(rows[:, :-1]) @ coefficients + offset

    effects = [gather(u, index_node(groups[first_rows])) for _, u, groups in form.grouped]
    result = as_node(0.0)
    for j in range(group_term_count):
        norms = np.sqrt(np.bincount(cells, columns[j] ** 2))
        unit = columns[j] / np.where(norms > 0, norms, 1)[cells]
        projections = np.array([np.bincount(cells, unit * column) for column in columns[j:]])
        columns[j:] -= unit * projections[:, cells]
        row = build_fixed_part(projections[group_term_count - j :].T)
        for slope, effect in zip(projections, effects[j:], strict=False):
            row = row + constant(slope) * effect
        result = result + reduce_sum(e.square(row))
    upper = np.asarray(np.linalg.qr(columns[group_term_count:].T, mode="r"))
    return result + reduce_sum(e.square(build_fixed_part(upper)))
