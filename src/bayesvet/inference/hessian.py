"""Exact second derivatives of a log density, by differentiating the graph of its gradient."""

import numpy as np

from bayesvet.compiler.kernel import Kernel
from bayesvet.graph.differentiate import gradient, pull_back
from bayesvet.graph.node import Node, variable
from bayesvet.inference.density import Density
from bayesvet.posterior.posterior import Posterior


def create_position_variables(posterior: Posterior) -> list[Node]:
    """Return new input nodes with the shapes of the parts of a position."""
    return [variable(name, free.shape) for name, free in posterior.free.items()]


def build_hessian_product(scalar: Node, posterior: Posterior, vector: list[Node]) -> list[Node]:
    """Return the graph of H `vector`, where H is the Hessian of `scalar` with respect to the position."""
    free = list(posterior.free.values())
    return pull_back(gradient(scalar, free), vector, free)


class Hessian:
    def __init__(self, density: Density) -> None:
        posterior, vector = density.posterior, create_position_variables(density.posterior)
        product = build_hessian_product(posterior.log_density, posterior, vector)
        self._density, self._kernel = density, Kernel([*vector, *posterior.inputs], product)

    def multiply_rows(self, vectors: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return H(x) v for each row v of `vectors`. `positions` holds one x, or one per row."""
        points = np.hstack([vectors, np.broadcast_to(positions, vectors.shape)])
        return self._density.evaluate_kernel(self._kernel, points)

    def compute_matrix(self, position: np.ndarray) -> np.ndarray:
        """Return the symmetrised Hessian at `position`, from its products with the unit vectors."""
        columns = self.multiply_rows(np.eye(len(position)), position)
        return (columns + columns.T) / 2
