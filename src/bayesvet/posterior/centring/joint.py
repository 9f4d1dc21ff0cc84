"""Joint standardisation of a normal vector whose columns in the linear predictor are collinear.

The vector is u = s e, for a vector of scales s and standard normal e. If the log likelihood is about
h'u - u'Qu / 2, then e given s is normal with precision I + diag(s) Q diag(s) = LL' and mean (LL')^-1 (s h). The sampler
moves z = L'e - L^-1 (s h). This is `reparameterisation` with a full Q, at a cost that is cubic in the length of u.

The *centring* holds the rows of Q, then h. Zeros mean non-centred, and any Q >= 0 gives the same posterior.
"""

from dataclasses import dataclass

import numpy as np

from bayesvet.graph.node import Node
from bayesvet.graph.ops.linalg import cholesky, solve_triangular
from bayesvet.posterior.centring.estimation import GradientFunction
from bayesvet.posterior.centring.reparameterisation import Entry

_DIFFERENCE_STEP = 1e-5  # in u, relative to the largest scale


def factorise_precision(scale: Node, centring: Node) -> tuple[Node, Node]:
    """Return L and L^-1 (s h)."""
    factor = cholesky(np.eye(len(scale)) + scale[:, None] * centring[:-1] * scale)
    return factor, solve_triangular(factor, scale * centring[-1], lower=True)


@dataclass(frozen=True)
class JointEffects:
    """The `scale` s and the `noise` e: graphs or, for the methods that compute, arrays of shape (point, element)."""

    scale: Entry
    noise: Entry

    @property
    def entries(self) -> list[Entry]:
        return [self.scale, self.noise]

    def with_entries(self, entries: list[Entry]) -> JointEffects:
        return JointEffects(*np.broadcast_arrays(*entries))

    def compute_fraction(self, centring: np.ndarray) -> np.ndarray:
        """Return the fraction of each element's conditional precision that is due to the data."""
        return 1 - np.mean(1 / (1 + self.scale**2 * np.diag(centring[:-1])), axis=0)

    def compute_position(self, centring: np.ndarray) -> np.ndarray:
        precision = np.eye(len(centring) - 1) + self.scale[:, :, None] * centring[:-1] * self.scale[:, None]
        try:
            factor = np.linalg.cholesky(precision)
        except np.linalg.LinAlgError:  # The scales have overflowed, so warm-up keeps its previous centring.
            return np.full(self.noise.shape, np.nan)
        offset = np.linalg.solve(factor, (self.scale * centring[-1])[..., None])[..., 0]
        return np.einsum("pji,pj->pi", factor, self.noise) - offset

    def estimate_centring(self, centring: np.ndarray, compute_gradient: GradientFunction) -> np.ndarray:
        """Return the Q and h that match the mean curvature and gradient of the likelihood, or else `centring`."""

        def compute_score(noise: np.ndarray) -> np.ndarray:
            return (compute_gradient(noise, np.zeros_like(centring)) + noise) / self.scale

        score, step = compute_score(self.noise), _DIFFERENCE_STEP * self.scale.max(axis=1, keepdims=True)
        changes = [
            compute_score(self.noise + unit * step / self.scale) - score for unit in np.eye(len(centring) - 1)
        ]
        curvature = -np.mean(np.array(changes) / step, axis=1)
        if not np.isfinite(curvature).all():
            return centring
        eigenvalues, eigenvectors = np.linalg.eigh((curvature + curvature.T) / 2)
        information = eigenvectors * np.maximum(eigenvalues, 0) @ eigenvectors.T
        return np.vstack([information, np.mean(score + self.scale * self.noise @ information, axis=0)])
