"""The residual projection P of a whitened linear mixed model, applied without forming it."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy import sparse

_MAX_EXACT_EFFECT_COUNT = 300
_PROBE_COUNT = 128
_BLOCK_ELEMENTS = 2**21


def orthonormalise(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an orthonormal basis of `columns`, and the matrix that maps its coefficients to theirs."""
    norms = np.linalg.norm(columns, axis=0)
    norms[norms == 0] = 1
    basis, singular_values, vectors = np.linalg.svd(columns / norms, full_matrices=False)
    is_kept = singular_values > 1e-11 * singular_values.max(initial=0)
    return basis[:, is_kept], vectors[is_kept].T / singular_values[is_kept] / norms[:, None]


def compute_inverse_root(columns: np.ndarray, projected: np.ndarray, tolerance: float) -> np.ndarray:
    """Return R with R'(columns' projected)R = I, over the directions that keep `tolerance` of their squared norm."""
    norms = np.linalg.norm(columns, axis=0)
    norms[norms == 0] = 1
    eigenvalues, vectors = np.linalg.eigh(columns.T @ projected / np.outer(norms, norms))
    is_kept = eigenvalues > tolerance
    return vectors[:, is_kept] / np.sqrt(eigenvalues[is_kept]) / norms[:, None]


class Projection:
    """P = V⁻¹ - G G', where V = I + Z Z', G = V⁻¹X R and R R' = (X'V⁻¹X)⁺.

    V⁻¹ = I - Z A⁻¹Z' with the sparse A = Z'Z + I, so the cost is linear in the rows.

    Attributes:
        random: Z, or None.
        root, basis: R and G.
    """

    def __init__(self, fixed: np.ndarray, random: sparse.csr_array | None) -> None:
        self.random = random
        if random is not None:
            self._transpose = sparse.csr_array(random.T)
            precision = self._transpose @ random
            if random.shape[1] <= _MAX_EXACT_EFFECT_COUNT:
                self._solve = np.linalg.inv(precision.toarray() + np.eye(random.shape[1])).__matmul__
            else:
                from scipy.sparse.linalg import splu

                precision = sparse.csc_array(precision + sparse.eye_array(random.shape[1]))
                options = {"SymmetricMode": True}
                self._solve = splu(precision, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options).solve
        projected = self._apply_inverse_covariance(fixed)
        self.root = compute_inverse_root(fixed, projected, 1e-12)
        self.basis = projected @ self.root

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    def _apply_inverse_covariance(self, values: np.ndarray) -> np.ndarray:
        return values if self.random is None else values - self.random @ self._solve(self._transpose @ values)

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Return P `values`."""
        return self._apply_inverse_covariance(values) - self.basis @ (self.basis.T @ values)

    def sum_by_effect(self, values: np.ndarray) -> np.ndarray:
        """Return Z' `values`. For residuals, that is the posterior mean of u."""
        return self._transpose @ values

    def _split_columns(self, count: int) -> Iterator[slice]:
        assert self.random is not None
        width = max(_BLOCK_ELEMENTS // self.random.shape[0], 1)
        return (slice(start, min(start + width, count)) for start in range(0, count, width))

    @cached_property
    def _covariance_root(self) -> np.ndarray:
        """F with F F' = A⁻¹: exactly, or for many effects in expectation, from draws of their posterior."""
        assert self.random is not None
        row_count, count = self.random.shape
        if count <= _MAX_EXACT_EFFECT_COUNT:
            return np.linalg.cholesky(self._solve(np.eye(count)) + 1e-14 * np.eye(count))
        rng = np.random.default_rng(0)
        probes = rng.standard_normal((count, _PROBE_COUNT))
        for block in self._split_columns(_PROBE_COUNT):
            probes[:, block] += self._transpose @ rng.standard_normal((row_count, block.stop - block.start))
        return self._solve(probes) / np.sqrt(_PROBE_COUNT)

    def compute_random_variances(self, design: sparse.csr_array) -> np.ndarray:
        """Return the posterior variance of each row of `design` @ u, given b."""
        root = self._covariance_root
        products = (design @ root[:, block] for block in self._split_columns(root.shape[1]))
        return sum((np.vecdot(x, x) for x in products), start=np.zeros(design.shape[0]))

    def compute_random_traces(self) -> np.ndarray:
        """Return the diagonal of Z'P Z: the fraction of each effect's prior variance that the data resolve."""
        root, coupling = self._covariance_root, self._transpose @ self.basis
        return 1 - np.vecdot(root, root) - np.vecdot(coupling, coupling)

    @cached_property
    def diagonal(self) -> np.ndarray:
        random_leverages = 0 if self.random is None else self.compute_random_variances(self.random)
        return 1 - random_leverages - np.vecdot(self.basis, self.basis)
