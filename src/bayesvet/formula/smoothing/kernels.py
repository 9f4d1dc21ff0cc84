"""Stationary kernels, and their Hilbert-space approximation (Riutort-Mayol et al. 2023, arXiv:2004.11408).

On [-L, L], a process with spectral density S is about sum_j u_j sin(w_j (x + L)) / sqrt(L), for frequencies
w_j = j pi / (2 L) and independent u_j ~ Normal(0, sqrt(S(w_j))).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bayesvet.graph.node import Node
from bayesvet.graph.ops.elementwise import exp, sin


@dataclass(frozen=True)
class Kernel:
    """The Matern kernel of `smoothness` 3/2 or 5/2, or its limit at infinity, the squared exponential.

    With length scale l, the basis needs `functions_per_length_scale` * L / l functions, and a boundary
    `margin` * l beyond the data. It then loses about 2% of the variance at the ends of the data.
    """

    smoothness: float
    functions_per_length_scale: float
    margin: float

    def compute_correlation(self, distance: Node) -> Node:
        """`distance` is not negative, and is in length scales."""
        if self.smoothness == math.inf:
            return exp(-0.5 * distance**2)
        r = math.sqrt(2 * self.smoothness) * distance
        return (1 + r + r**2 / 3 if self.smoothness > 2 else 1 + r) * exp(-r)

    def compute_spectral_density(self, frequencies: np.ndarray, length_scale: Node) -> Node:
        """Return S at `frequencies`, for variance 1."""
        squares, nu = length_scale**2 * frequencies**2, self.smoothness
        if nu == math.inf:
            return math.sqrt(2 * math.pi) * length_scale * exp(-0.5 * squares)
        constant = math.sqrt(2 * math.pi / nu) * math.gamma(nu + 0.5) / math.gamma(nu)
        return constant * length_scale / (1 + squares / (2 * nu)) ** round(nu + 0.5)


KERNELS = {
    "exp_quad": Kernel(math.inf, 1.75, 1.4),
    "matern52": Kernel(2.5, 2.65, 1.6),
    "matern32": Kernel(1.5, 3.42, 1.7),
}


@dataclass(frozen=True)
class HilbertBasis:
    """`size` sines for data from `low` to `low + width`.

    `boundary` (L), `edge` and positions are measured from the centre of the data, in multiples of `width`. So is
    `weighted_range`, the range of the rows with a positive weight.
    """

    low: float
    width: float
    weighted_range: float
    boundary: float
    size: int
    means: Mapping[str, np.ndarray]  # to subtract from the sines, by level of `by=`

    @property
    def edge(self) -> float:
        """The position, just beyond the data, up to which the basis represents the process."""
        return 0.5 + (self.boundary - 0.5) / 47

    @property
    def frequencies(self) -> np.ndarray:
        return np.arange(1, self.size + 1) * np.pi / (2 * self.boundary)

    def standardise_values(self, x: np.ndarray) -> np.ndarray:
        return (x - self.low) / self.width - 0.5

    def evaluate_basis(self, positions: Node) -> Node:
        return sin((positions[:, None] + self.boundary) * self.frequencies) / math.sqrt(self.boundary)
