"""Normal approximations to a posterior on its unconstrained scale, and the draws that estimate their ELBO."""

import math
from dataclasses import dataclass

import numpy as np

from bayesvet.posterior.posterior import Posterior


@dataclass(frozen=True)
class Gaussian:
    """x = mean + factor z for standard normal z. `factor` is a square matrix or, for a mean field, its diagonal."""

    mean: np.ndarray
    factor: np.ndarray

    @property
    def is_full_rank(self) -> bool:
        return self.factor.ndim == 2

    @property
    def sd(self) -> np.ndarray:
        return np.linalg.norm(self.factor, axis=1) if self.is_full_rank else self.factor

    @property
    def entropy(self) -> float:
        factor = self.factor
        log_determinant = np.linalg.slogdet(factor)[1] if self.is_full_rank else np.log(factor).sum()
        return float(log_determinant) + 0.5 * len(self.mean) * (1 + math.log(2 * math.pi))

    def transform(self, noise: np.ndarray) -> np.ndarray:
        """Return x for each row z of `noise`."""
        return self.mean + (noise @ self.factor.T if self.is_full_rank else noise * self.factor)

    def log_density(self, noise: np.ndarray) -> np.ndarray:
        """Return log q(x) at `transform(noise)`."""
        return 0.5 * (len(self.mean) - np.einsum("si,si->s", noise, noise)) - self.entropy

    def rescale(self, multiplier: float) -> Gaussian:
        return Gaussian(self.mean, multiplier * self.factor)


def get_hierarchy_indices(posterior: Posterior) -> list[np.ndarray]:
    """Return the indices of each parameter that has a centring, in the order of the centring vector."""
    return [indices for name, indices in posterior.indices.items() if name in posterior.centrings]


def order_by_size(posterior: Posterior) -> np.ndarray:
    """Return all indices, those of the smallest parameters first: these tend to correlate with all the others."""
    return np.concatenate(sorted(posterior.indices.values(), key=len))


def draw_antithetic_noise(pair_count: int, order: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return 2 `pair_count` draws, in antithetic pairs z and -z, with mean 0 and variance 1 exactly.

    With as many pairs as dimensions the coordinates are exactly uncorrelated, so that averages of cubic
    polynomials are exact, and with them the ELBO of a normal posterior. With fewer, the first `pair_count / 2`
    coordinates of `order` are uncorrelated with all others.
    """
    size = len(order)
    orthogonal_count = size if size <= pair_count else pair_count // 2
    half = rng.standard_normal((pair_count, size))
    basis, triangle = np.linalg.qr(half[:, order[:orthogonal_count]])
    half -= basis @ (basis.T @ half)
    half[:, order[:orthogonal_count]] = basis * np.sign(np.diag(triangle))
    half /= np.sqrt(np.mean(half**2, axis=0))
    return np.vstack([half, -half])
