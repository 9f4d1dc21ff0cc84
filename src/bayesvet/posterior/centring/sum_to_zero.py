"""Sum-to-zero coordinates for crossed factors of few levels.

The likelihood sees only the sum of an intercept and the mean of each factor's effects. With few levels the sd of such
a mean is uncertain, so that ridge is a funnel, which no mass matrix removes. The standardised effects are therefore
reflected to their scaled mean and J - 1 contrasts, which are again independent standard normal. The intercept's
coordinate is sheared to absorb the mean, whose centring then depends only on the precision of the intercept's prior.
Both maps have determinant 1, so a poor choice can cost time but not accuracy.
"""

from collections.abc import Collection, Mapping

import numpy as np

from bayesvet.distributions import Normal
from bayesvet.distributions.base import LocationScaleForm
from bayesvet.graph.analysis.affine import AffineForm
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.node import Node, find_inputs, substitute, variable
from bayesvet.graph.ops.elementwise import strip_broadcast
from bayesvet.graph.ops.structure import reduce_sum, reshape
from bayesvet.graph.passes.simplification import simplify
from bayesvet.models.model import Model, Parameter
from bayesvet.posterior.centring.shifts import find_grouping_factors, find_linear_predictors
from bayesvet.posterior.marginalisation.matrices import sum_entries

MAX_LEVEL_COUNT = 12
_MAX_COEFFICIENT_COUNT = 200


class ZeroSumFactor:
    """The effects `parameter`, for which `mean` is a placeholder of the mean deviation from their prior means.

    Adding t to all of them equals adding t times `directions` to the unconstrained values of those parameters.
    """

    def __init__(
        self, parameter: Parameter, form: LocationScaleForm, directions: dict[str, np.ndarray]
    ) -> None:
        self.parameter, self.loc, self.directions = parameter, form.loc, directions
        self.scale, self.mean = reshape(strip_broadcast(form.scale), ()), variable(parameter.name)

    def compute_mean(self) -> Node:
        """Return `mean` as a graph over the parameters."""
        node = self.parameter.node
        return reduce_sum(node - self.loc if self.parameter.is_latent else self.scale * node) / node.size


def sum_offsets(factors: Mapping[str, ZeroSumFactor]) -> dict[str, Node]:
    """Return what the means of `factors` add to the unconstrained value of each parameter that absorbs any."""
    return sum_entries((name, x.mean * step) for x in factors.values() for name, step in x.directions.items())


def move_factor_means(model: Model, factors: Mapping[str, ZeroSumFactor]) -> dict[Node, Node]:
    """Return the substitution that moves the means from the `factors` to the intercepts, as the sampler sees them."""
    moved: dict[Node, Node] = {}
    offsets = sum_offsets(factors)
    for name, parameter in model.parameters.items():
        node, support = parameter.node, parameter.prior.support
        if name in offsets:
            moved[node] = support.constrain(support.unconstrain(node) + offsets[name])[0]
        elif (factor := factors.get(name)) and parameter.is_latent:
            moved[node] = node - factor.mean + (substitute([factor.loc], moved)[0] - factor.loc)
        elif factor:
            moved[node] = node - factor.mean / factor.scale
    return moved


def build_reflection(size: int) -> np.ndarray:
    """Return the symmetric orthogonal matrix whose first row is constant."""
    normal = np.eye(size)[0] - size**-0.5
    return np.eye(size) - 2 * np.outer(normal, normal) / (normal @ normal)


def find_zero_sum_factors(
    model: Model,
    hierarchies: Mapping[str, LocationScaleForm],
    effects: Mapping[str, Node],
    excluded: Collection[str],
    marginalised: Collection[str],
) -> dict[str, ZeroSumFactor]:
    """Return the normal `hierarchies` of few levels that are crossed with another factor, and have an intercept.

    `effects` holds the graph of each that is written non-centred. The parameters `excluded` absorb no mean. Every
    factor of the observed variables `marginalised` counts as crossed.
    """
    parameters = {name: model.parameters[name] for name in hierarchies}
    eligible = {
        name
        for name, form in hierarchies.items()
        if type(parameters[name].prior) is Normal and len(parameters[name].shape) == 1
        if 1 < parameters[name].node.size <= MAX_LEVEL_COUNT and not form.matrix
        if strip_broadcast(form.scale).size == 1
    }
    if not eligible or len(hierarchies) + len(marginalised) < 2:
        return {}
    top_level = {
        x.node: x for name, x in model.parameters.items() if not x.is_latent and name not in hierarchies
    }
    eligible = {name for name in eligible if top_level.keys() >= set(find_inputs([hierarchies[name].scale]))}
    scales = set(find_inputs(form.scale for form in hierarchies.values()))
    absorbers = {node: x for node, x in top_level.items() if node not in scales and x.name not in excluded}
    deviations: dict[Node, Node] = {}  # in which each parameter stands for its deviation from the prior mean
    for name, parameter in model.parameters.items():
        if name in hierarchies and not hierarchies[name].matrix:
            (loc,) = substitute([hierarchies[name].loc], deviations)
            deviations[effects.get(name, parameter.node)] = loc + parameter.node

    result: dict[str, ZeroSumFactor] = {}
    for observed in model.observed.values():
        arguments = substitute(simplify(observed.distribution.get_argument_nodes()), deviations)
        for form in find_linear_predictors(arguments):
            factors = find_grouping_factors(form, {x.node: x for x in parameters.values()})
            powers = model.temper * (observed.powers if observed.shape == form.offset.shape else 1.0)
            for factor in factors:
                name, column = factor.parameter.name, factor.terms[0].column
                if name not in eligible or name in result or len(factor.terms) > 1:
                    continue
                is_crossed = observed.name in marginalised or not all(
                    factor.is_constant_within(other.codes) or other.is_constant_within(factor.codes)
                    for other in factors
                )
                sizes = np.bincount(factor.codes, np.broadcast_to(powers, column.shape))
                has_data = np.count_nonzero(sizes) == factor.parameter.node.size <= sizes.sum()
                if is_crossed and has_data and (directions := _find_directions(form, column, absorbers)):
                    result[name] = ZeroSumFactor(factor.parameter, hierarchies[name], directions)
    return result


@np.errstate(all="ignore")
def _find_directions(
    form: AffineForm, column: np.ndarray, absorbers: dict[Node, Parameter]
) -> dict[str, np.ndarray]:
    """Return the shortest step in the unconstrained `absorbers` that adds `column` to `form`, if there is one."""
    columns: dict[Parameter, np.ndarray] = {}
    for design, coefficients in form.shared:
        inputs = find_inputs([coefficients])
        if len(inputs) != 1 or inputs[0] not in absorbers or inputs[0].size > _MAX_COEFFICIENT_COUNT:
            continue
        parameter = absorbers[inputs[0]]
        free = variable(parameter.name, parameter.prior.support.get_free_shape(parameter.shape))
        outputs = substitute([coefficients], {parameter.node: parameter.prior.support.constrain(free)[0]})
        steps = np.vstack([np.zeros(free.size), np.eye(free.size), -np.eye(free.size)])
        (values,) = evaluate_batch(outputs, {free: steps.reshape(len(steps), *free.shape)}, len(steps))
        up, down = (values[1:] - values[0]).reshape(2, free.size, -1)
        is_linear = np.abs(up + down).max(axis=1) < 1e-6 * np.abs(up).max(axis=1)
        columns[parameter] = columns.get(parameter, 0) + design @ np.where(is_linear[:, None], up, 0).T
    if not columns or not np.isfinite(matrix := np.hstack([*columns.values(), column[:, None]])).all():
        return {}
    step = np.linalg.lstsq(matrix[:, :-1], column, rcond=1e-10)[0]
    if not np.linalg.norm(matrix[:, :-1] @ step - column) < 1e-6 * np.linalg.norm(column):
        return {}
    parts = np.split(step, np.cumsum([x.shape[1] for x in columns.values()]))
    return {
        x.name: part.reshape(x.prior.support.get_free_shape(x.shape))
        for x, part in zip(columns, parts, strict=False)
    }
