"""A posterior's curvature as a function of position, in the two forms that Riemannian HMC needs.

The matrix C is never a graph of its own, whose size would grow with the dimension. One kernel gives the product C b,
and another the gradient of a' C b for fixed a and b. Both take the inputs (position, centring, b, a).
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from bayesvet.compiler.kernel import Kernel
from bayesvet.graph.differentiate import gradient, pull_back
from bayesvet.graph.node import Node, as_node, substitute, variable
from bayesvet.graph.ops.elementwise import add, broadcast, broadcast_shapes, square
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.graph.passes.simplification import simplify
from bayesvet.graph.passes.weighted_sums import optimise_sum
from bayesvet.inference.hessian import build_hessian_product, create_position_variables
from bayesvet.models.evaluation import estimate_cost
from bayesvet.posterior.posterior import Posterior


@dataclass(frozen=True)
class Curvature:
    product: Kernel
    derivative: Kernel
    cost: float  # of one product, in operations

    @classmethod
    def compile(cls, posterior: Posterior, vector: list[Node], product: list[Node]) -> Curvature:
        """Compile the kernels from `product`, the graph of C `vector`."""
        left_vector = create_position_variables(posterior)
        quadratic_form = reduce(
            add, (reduce_sum(a * part) for a, part in zip(left_vector, product, strict=True))
        )
        inputs = [*posterior.inputs, *vector, *left_vector]
        derivative = gradient(quadratic_form, list(posterior.free.values()))
        return cls(Kernel(inputs, product), Kernel(inputs, derivative), estimate_cost(product))


def build_hessian_curvature(posterior: Posterior) -> Curvature:
    """Return the curvature for which C is minus the Hessian of the log density, which can be indefinite."""
    vector = create_position_variables(posterior)
    product = build_hessian_product(-posterior.log_density, posterior, vector)
    return Curvature.compile(posterior, vector, product)


def build_fisher_curvature(posterior: Posterior) -> Curvature | None:
    """Return the curvature C = sum of J' w J over `Distribution.information`'s coordinates, whose Jacobians are J.

    That is the Fisher information plus the priors' expected curvature (Girolami and Calderhead 2011).
    None if a family has no closed form for it, or the model has a factor.
    """
    model = posterior.model
    if model.factors:
        return None
    sources = [(parameter.prior, parameter.node, np.ones(())) for parameter in model.parameters.values()]
    sources += [(y.distribution, as_node(y.value), model.temper * y.powers) for y in model.observed.values()]

    free, vector = list(posterior.free.values()), create_position_variables(posterior)
    quadratic = as_node(0.0)  # vector' C vector
    for distribution, x, power in sources:
        if (information := distribution.information(x)) is None:
            return None
        power = np.reshape(power, np.shape(power) + (1,) * len(distribution.event_shape))
        for pair in information:
            coordinate, weight = simplify(posterior.substitute_parameters([as_node(value) for value in pair]))
            if not coordinate.is_constant:
                pointwise = weight * square(_build_jacobian_product(coordinate, free, vector))
                quadratic += optimise_sum(
                    broadcast(pointwise, broadcast_shapes(x.shape, distribution.shape)), power
                )
    return Curvature.compile(posterior, vector, gradient(0.5 * quadratic, vector))


def _build_jacobian_product(output: Node, inputs: list[Node], tangents: list[Node]) -> Node:
    """Return the Jacobian-vector product J t, as the derivative of t' J' c with respect to c, at any c."""
    cotangent = variable("cotangent", output.shape)
    change = pull_back(pull_back([output], [cotangent], inputs), tangents, [cotangent])
    return substitute(change, {cotangent: broadcast(1.0, output.shape)})[0]
