"""Forward-mode differentiation, as the transpose of reverse mode."""

from collections.abc import Mapping

import numpy as np

from bayesvet.graph.differentiate import pull_back
from bayesvet.graph.node import CONSTANT, Node, rewrite_graph, sort_nodes, substitute, variable
from bayesvet.graph.ops.elementwise import broadcast, guarded_multiply, multiply, where


def push_forward(output: Node, tangents: Mapping[Node, Node]) -> Node:
    """Return the Jacobian-vector product of `output` with the `tangents` of its inputs; NaN where it is not finite."""
    if output.op is where.op and not output.args[0].shape and output.args[2].is_constant:
        condition, value, other = (
            output.args
        )  # A condition on all rows stays outside, so the rest may stay linear.
        return where(condition, push_forward(value, tangents), 0 * other)
    cotangent = variable("cotangent", output.shape)
    gradients = pull_back([output], [cotangent], list(tangents))
    (product,) = pull_back(gradients, list(tangents.values()), [cotangent])
    (product,) = substitute([product], {cotangent: broadcast(1.0, output.shape)})
    nodes = sort_nodes([output])
    if all(np.isfinite(node.value).all() for node in nodes if node.op is CONSTANT):
        return product
    (product,) = rewrite_graph([product], _absorb_infinity, {node: node for node in nodes})
    return where(abs(output) < np.inf, product, np.nan)


def _absorb_infinity(node: Node) -> Node:
    """Let 0 times infinity be 0, as it is in the derivative of a density at an infinite bound."""
    if node.op is not multiply.op and node.op is not guarded_multiply.op:
        return node
    return where(node.args[1] == 0, 0, guarded_multiply(*node.args))
