"""The final state of Markov chains, which a fit retains in memory and on disk, to be extended and refitted."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Metric:
    """The inverse mass matrix, as an affine map from whitened coordinates z to positions x.

    x = centre + scale * (z + sum_k (stretches[k] - 1) u_k (u_k . z)), for orthonormal `directions` u_k.
    """

    centre: np.ndarray
    scale: np.ndarray
    directions: np.ndarray
    stretches: np.ndarray

    @classmethod
    def diagonal(cls, centre: np.ndarray, scale: np.ndarray) -> Metric:
        return cls(centre, scale, np.empty((0, len(scale))), np.empty(0))

    @property
    def kind(self) -> str:
        rank = len(self.stretches)
        return "diagonal" if rank == 0 else "dense" if rank == len(self.scale) else f"low-rank ({rank})"

    def _apply_stretches(self, vectors: np.ndarray, stretches: np.ndarray) -> np.ndarray:
        if not len(stretches):
            return vectors
        return vectors + (vectors @ self.directions.T * (stretches - 1)) @ self.directions

    def to_position(self, whitened: np.ndarray) -> np.ndarray:
        return self.centre + self.scale * self._apply_stretches(whitened, self.stretches)

    def to_whitened(self, positions: np.ndarray) -> np.ndarray:
        return self._apply_stretches((positions - self.centre) / self.scale, 1 / self.stretches)

    def to_gradient(self, whitened_gradients: np.ndarray) -> np.ndarray:
        return self._apply_stretches(whitened_gradients, 1 / self.stretches) / self.scale

    def to_whitened_gradient(self, gradients: np.ndarray) -> np.ndarray:
        return self._apply_stretches(gradients * self.scale, self.stretches)


@dataclass
class State:
    """The state that persists between runs of the chains, whose number is a multiple of eight."""

    positions: np.ndarray  # (chain, dimension)
    centring: np.ndarray
    metric: Metric
    step_sizes: np.ndarray  # (chain,)
    generators: list[np.random.Generator]  # one for each batch of eight chains
    tuning: dict[str, float] = field(default_factory=dict)  # method-specific adapted values
