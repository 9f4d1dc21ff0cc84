"""The penalised blocks of a smooth of one or more variables (Wood, Scheipl and Faraway 2013).

Each block is a product of the unpenalised or the penalised columns of every margin, and has one sd. Its columns are
rotated to be orthogonal over the rows, which leaves the prior unchanged and makes the coefficients nearly
independent given the sd, so that each can be centred by itself.
"""

import itertools
from collections.abc import Sequence
from functools import reduce

import numpy as np

from bayesvet.formula.smoothing.splines import Margin

_ANCHOR_WEIGHT = 1e-3  # of all anchor points together, relative to the rows
_CHUNK_ROWS = 2048  # A QR factorisation is faster in pieces that fit the cache.
_IRRATIONAL_STEPS = np.sqrt([2.0, 3.0, 5.0, 7.0])


def evaluate_product(margins: Sequence[Margin], variables: Sequence[np.ndarray]) -> np.ndarray:
    """Return the row-wise Kronecker product of the bases of `margins` at `variables`."""
    bases = (margin.evaluate_basis(x) for margin, x in zip(margins, variables, strict=True))
    return reduce(lambda left, right: (left[:, :, None] * right[:, None]).reshape(len(left), -1), bases)


def build_block_transforms(
    margins: Sequence[Margin], basis: np.ndarray, weights: np.ndarray, level_weights: Sequence[np.ndarray]
) -> list[dict[str, np.ndarray]]:
    """Return, for each of `level_weights`, the map from the product `basis` to each penalised block.

    A block's key has an `r` for each penalised margin and an `n` for each other. It is orthogonal to the
    unpenalised columns under the level's weights. Under `weights`, its squared row norms average 1, so its sd is the
    typical departure from those columns.

    A singular vector has an arbitrary sign, and an arbitrary direction where singular values tie, as they do on a
    regular grid. Irregular anchor points of small weight fix both, so a saved fit has the same basis on any machine.
    """
    sequence = np.arange(1, 4 * basis.shape[1] + 1)[:, None] * _IRRATIONAL_STEPS % 1
    points = [margin.compute_quantiles(column) for margin, column in zip(margins, sequence.T, strict=False)]
    anchors = evaluate_product(margins, points) * np.sqrt(_ANCHOR_WEIGHT / len(sequence))
    sign_probe = np.sin(np.arange(len(anchors)) ** 2.0)
    margin_kinds = ("n" * margin.null_count + "r" * (margin.size - margin.null_count) for margin in margins)
    kinds = np.array(["".join(letters) for letters in itertools.product(*margin_kinds)])
    is_null = kinds == kinds[0]

    def project_blocks(row_weights: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return the map to each block's residuals, and a matrix whose cross product is theirs."""
        rows, total_weight = np.flatnonzero(row_weights), row_weights.sum()
        root = np.empty((0, len(kinds)))
        for chunk in np.array_split(rows, len(rows) // _CHUNK_ROWS + 1):
            scaled = basis[chunk] * np.sqrt(row_weights[chunk, None] / total_weight)
            root = np.asarray(np.linalg.qr(np.vstack([root, scaled]), mode="r"))
        residual_map = np.eye(len(kinds))
        residual_map[is_null] -= np.linalg.lstsq(root[:, is_null], root, rcond=1e-6)[0]
        maps = {str(kind): residual_map[:, kinds == kind] for kind in np.unique(kinds[~is_null])}
        return {kind: (block_map, np.vstack([root, anchors]) @ block_map) for kind, block_map in maps.items()}

    pooled = project_blocks(weights)
    norms = {kind: np.linalg.norm(root) for kind, (_, root) in pooled.items()}
    transforms: list[dict[str, np.ndarray]] = []
    for row_weights in level_weights:
        transforms.append({})
        blocks = project_blocks(row_weights) if len(level_weights) > 1 else pooled
        for kind, (block_map, root) in blocks.items():
            rotated = block_map @ np.linalg.svd(root, full_matrices=False)[2].T
            transforms[-1][kind] = rotated * np.copysign(1 / norms[kind], sign_probe @ anchors @ rotated)
    return transforms
