"""Finds where a graph multiplies a vector of coefficients by a constant matrix."""

import numpy as np

from bayesvet.graph.node import Node, find_dependents, sort_nodes
from bayesvet.graph.ops.structure import CONTRACT


def find_matrix_product(output: Node, coefficients: Node) -> tuple[np.ndarray, Node]:
    """Return X, and the node that has the elements of X @ `coefficients`. `output` must contain such a product."""
    order = sort_nodes([output])
    dependents = find_dependents(order, [coefficients])
    product = next(node for node in order if node.op is CONTRACT and node in dependents)
    matrix = next(argument for argument in product.args if argument.is_constant)
    return matrix.value.reshape(-1, coefficients.size), product
