"""Finds the top-level parameters that the likelihood does not identify, whatever the distributions of their priors.

A parameter is locally non-identifiable if it takes part in a direction along which no observation's distribution
changes: a null vector of the Jacobian of the distributions' arguments. Random combinations of the Jacobian's rows
have the same null space, and cost one reverse pass each.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from bayesvet.distributions.supports import REAL
from bayesvet.fits.fit import Fit
from bayesvet.graph.differentiate import gradient, pull_back
from bayesvet.graph.evaluate import evaluate_batch, evaluate_lanes
from bayesvet.graph.node import Node, find_inputs, sort_nodes, substitute, variable
from bayesvet.graph.ops.elementwise import broadcast
from bayesvet.graph.ops.scan import SCAN
from bayesvet.graph.traits import Trait
from bayesvet.models.evaluation import (
    BLOCK_ELEMENTS,
    count_draws,
    flatten_points,
    get_input_values,
    unflatten_points,
)
from bayesvet.models.model import Model
from bayesvet.models.variables import Observed

MAX_RANK_ELEMENTS = 1000  # with more elements than this, only those without any effect are found
_POINT_COUNT = 3  # a direction must be null at this many draws
_RANK_TOLERANCE = 1e-10  # for the singular values of a matrix whose columns have norm 1
_MIN_LOADING = 1e-6  # an element's squared projection on the null space


def find_unidentified(fit: Fit, model: Model, names: Sequence[str]) -> list[str]:
    """Return the labels of the elements of the parameters `names` that only their priors identify."""
    replacements, coordinates, arguments = _reparameterise(model, names)
    arguments += [node for observed in model.observed.values() for node in _get_used_arguments(observed)]
    arguments = substitute([node for node in arguments if not node.is_constant], replacements)
    factors = substitute([factor.log_density for factor in model.factors.values()], replacements)
    thresholds = _find_threshold_inputs([*arguments, *factors])
    tested = {name: coordinates[name][0] for name in names if coordinates[name][0] not in thresholds}
    inputs, draws = list(tested.values()), fit.parameter_draws
    if not (element_count := sum(node.size for node in inputs)):
        return []
    tests_rank = element_count <= min(MAX_RANK_ELEMENTS, count_draws(draws) // 4)
    row_count = _POINT_COUNT + (element_count if tests_rank else 0)
    indices = np.linspace(0, count_draws(draws) - 1, row_count).astype(int)
    values = get_input_values(model, {name: array[indices] for name, array in draws.items()})
    nodes, expressions = zip(*coordinates.values(), strict=True)
    points = dict(zip(nodes, evaluate_batch(expressions, values, row_count), strict=True))
    # A factor has no arguments, so its gradients at many draws replace their Jacobian.
    factor_rows = [
        flatten_points(evaluate_batch(gradient(factor, inputs), points, row_count), row_count)
        for factor in factors
    ]
    is_null = np.ones(element_count, dtype=bool)
    for index in np.linspace(0, row_count - 1, _POINT_COUNT).astype(int):
        point = {node: value[index][..., None] for node, value in points.items()}
        rows = np.vstack([_sketch_jacobian(arguments, inputs, point, row_count), *factor_rows])
        if not np.isfinite(rows).all():
            return []
        is_null &= _find_null_elements(rows) if tests_rank else ~rows.any(axis=0)
        if not is_null.any():
            return []
    labels: list[str] = []
    for (name, node), flags in zip(tested.items(), unflatten_points(is_null, inputs), strict=True):
        parameter = model.parameters[name]
        element_labels = parameter.names or fit.labels(name)
        # The elements of an unconstrained form do not correspond to those of the parameter.
        if node is parameter.node:
            labels += compress(element_labels, flags.ravel())
        elif flags.any():
            labels += element_labels
    return labels


def _reparameterise(
    model: Model, names: Sequence[str]
) -> tuple[dict[Node, Node], dict[str, tuple[Node, Node]], list[Node]]:
    """Write constrained arrays in unconstrained form, and location-scale random effects in non-centred form.

    Return the replacements of the parameters; by name, each new input and its value in the old parameters; and the
    prior arguments that still count as observed, since they govern latent values.
    """
    replacements: dict[Node, Node] = {}
    coordinates, arguments = {}, []
    for name, parameter in model.parameters.items():
        node, support, form = parameter.node, parameter.prior.support, parameter.prior.hierarchy()
        coordinates[name] = node, node
        if name in names and support.event_ndim:
            free = variable(name, support.get_free_shape(node.shape))
            replacements[node] = support.constrain(free)[0]
            coordinates[name] = free, support.unconstrain(node)
        elif parameter.is_latent and form is not None and not form.matrix and support is REAL:
            standard = variable(name, node.shape)
            (replacements[node],) = substitute([form.loc + form.scale * standard], replacements)
            coordinates[name] = standard, (node - form.loc) / form.scale
            arguments += form.standard.get_argument_nodes()
        else:
            arguments += parameter.prior.get_argument_nodes()
    return replacements, coordinates, arguments


def _get_used_arguments(observed: Observed) -> list[Node]:
    """Return the arguments of the distribution, with 0 in the rows that have no weight."""
    is_used = observed.powers > 0
    if is_used.all():
        return observed.distribution.get_argument_nodes()

    def mask_rows(node: Node, event_ndim: int) -> Node:
        return node * broadcast(is_used, observed.shape).reshape(observed.shape + (1,) * event_ndim)

    return observed.distribution.map_arguments(mask_rows).get_argument_nodes()


def _find_threshold_inputs(outputs: Sequence[Node]) -> set[Node]:
    """Return the inputs that reach a step function, as a change point does. The data may identify them there."""
    steps = [
        node
        for node in sort_nodes(outputs)
        if Trait.PIECEWISE_CONSTANT in node.op.traits
        or (node.op is SCAN and _find_threshold_inputs(node.attr.updates + node.attr.outputs))
    ]
    return set(find_inputs(steps))


def _sketch_jacobian(
    outputs: Sequence[Node], inputs: Sequence[Node], point: dict[Node, np.ndarray], row_count: int
) -> np.ndarray:
    """Return `row_count` standard normal combinations of the rows of d `outputs` / d `inputs`, as (row, element)."""
    cotangents = [variable("cotangent", node.shape) for node in outputs]
    products, rng = pull_back(outputs, cotangents, inputs), np.random.default_rng(0)
    block_size = max(
        BLOCK_ELEMENTS // max((node.size for node in sort_nodes(products) if node.args), default=1), 1
    )
    blocks = []
    for start in range(0, row_count, block_size):
        count = min(block_size, row_count - start)
        lanes = point | {node: rng.standard_normal((*node.shape, count)) for node in cotangents}
        results = (np.broadcast_to(x, (*x.shape[:-1], count)) for x in evaluate_lanes(products, lanes))
        blocks.append(np.vstack([result.reshape(-1, count) for result in results]).T)
    return np.vstack(blocks)


def _find_null_elements(rows: np.ndarray) -> np.ndarray:
    """Return whether each column of `rows` takes part in a linear dependence."""
    norms = np.linalg.norm(rows, axis=0)
    _, singular_values, directions = np.linalg.svd(rows / np.where(norms > 0, norms, 1), full_matrices=False)
    return np.square(directions[singular_values < _RANK_TOLERANCE]).sum(axis=0) > _MIN_LOADING
