"""Marginalisation of observation-level random effects, on which only one fitted row depends.

Given the other parameters phi, such an effect u follows its prior once the row is left out, so

    p(y_i | phi) = integral of p(y_i | u, phi) p(u | phi) du

replaces the likelihood, with far lower variance over draws (Vehtari et al. 2016, JMLR 17, section 3.6).
Such effects are detected from the graph, whatever the parameterisation.
"""

from dataclasses import dataclass, replace

import numpy as np

from bayesvet.comparison.cross_validation.quadrature import Quadrature
from bayesvet.comparison.scoring.observations import Observations
from bayesvet.distributions.real import Normal
from bayesvet.distributions.serial.process import SerialProcess
from bayesvet.distributions.supports import Interval
from bayesvet.graph.elements import find_used_elements, gather_elements, push_down_indices
from bayesvet.graph.node import Node, find_dependents, find_inputs, sort_nodes, substitute, variable
from bayesvet.graph.ops.elementwise import broadcast
from bayesvet.models.evaluation import count_draws, evaluate_at_draws
from bayesvet.models.model import Draws, Model
from bayesvet.models.variables import Parameter


@dataclass(frozen=True)
class RowEffect:
    """A parameter with independent elements, or a serial process, of which each row of `variable` uses one.

    `elements` is its index by row. `log_prior` and `log_likelihood` are graphs over `unconstrained`.
    """

    parameter: Parameter
    variable: str
    elements: np.ndarray
    unconstrained: Node
    log_prior: Node
    log_likelihood: Node


def find_effects(model: Model, name: str) -> list[RowEffect]:
    """Return the parameters that enter the posterior only through their prior and, elementwise, rows of `name`."""
    other_terms = [
        node for parameter in model.parameters.values() for node in parameter.prior.get_argument_nodes()
    ]
    other_terms += [factor.log_density for factor in model.factors.values()]
    other_terms += [observed.log_likelihood for other, observed in model.observed.items() if other != name]
    shared, log_likelihood = set(find_inputs(other_terms)), model.observed[name].log_likelihood
    effects = []
    for parameter in model.parameters.values():
        prior = parameter.prior
        is_supported = isinstance(prior.support, Interval) and prior.proper and prior.normalised
        if not is_supported or parameter.node in shared or parameter.node.size < 2:
            continue
        unconstrained = variable(parameter.name, parameter.shape)
        value, log_jacobian = prior.support.constrain(unconstrained)
        graphs = substitute([parameter.log_prior, log_likelihood], {parameter.node: value})
        log_prior = graphs[0] + log_jacobian
        if isinstance(
            prior, SerialProcess
        ):  # The other values of a process count among the other parameters.
            conditional = prior.condition_on_others(parameter.node, np.ones(parameter.shape, dtype=bool))
            log_prior = Normal(*conditional).log_density(unconstrained)
        elements, prior_elements = (find_used_elements(x, unconstrained) for x in (graphs[1], log_prior))
        is_independent = prior_elements is not None and np.array_equal(prior_elements, np.arange(value.size))
        if is_independent and elements is not None:
            effects.append(RowEffect(parameter, name, elements, unconstrained, log_prior, graphs[1]))
    return sorted(effects, key=lambda effect: -effect.unconstrained.size)


def substitute_score(effect: RowEffect, observations: Observations) -> RowEffect | None:
    """Return `effect` with the log score as its integrand, or None if the score is not elementwise in the effect."""
    if (score := observations.variables[observations.names.index(effect.variable)].score) is None:
        return effect
    value, _ = effect.parameter.prior.support.constrain(effect.unconstrained)
    (integrand,) = substitute([score], {effect.parameter.node: value})
    elements = find_used_elements(integrand, effect.unconstrained)
    is_elementwise = elements is not None and np.array_equal(elements, effect.elements)
    return replace(effect, log_likelihood=integrand) if is_elementwise else None


def find_row_effects(
    model: Model, observations: Observations, rows: np.ndarray, *, is_held_out: bool
) -> list[tuple[RowEffect, np.ndarray, np.ndarray]]:
    """Return each effect with the `rows` that use an element exclusively: indices in `rows`, and flat indices.

    If `is_held_out`, no fitted row may use the element. Otherwise the row is its only user, with a weight in (0, 1].
    """
    matches = []
    for observed, indices, positions in observations.split_rows(rows):
        copy_counts = np.ceil(np.broadcast_to(model.observed[observed.name].powers, observed.shape).ravel())
        for effect in find_effects(model, observed.name):
            counts = np.bincount(effect.elements, copy_counts, effect.unconstrained.size)
            use_counts, is_single = counts[effect.elements[positions]], copy_counts[positions] == 1
            is_exclusive = use_counts == 0 if is_held_out else (use_counts == 1) & is_single
            if is_exclusive.any():
                matches.append((effect, indices[is_exclusive], positions[is_exclusive]))
                indices, positions = indices[~is_exclusive], positions[~is_exclusive]
    return matches


def integrate_likelihood(
    model: Model, effect: RowEffect, positions: np.ndarray, draws: Draws, powers: np.ndarray | float = 1.0
) -> np.ndarray:
    """Return log of the integral of p(y_i | u, phi)^power p(u | phi) du as (row, draw); NaN if quadrature fails."""
    x, count, elements = variable("effect"), count_draws(draws), effect.elements[positions]
    active = find_dependents(sort_nodes([effect.log_prior, effect.log_likelihood]), [effect.unconstrained])
    leaves: dict[Node, Node] = {}  # each scalar input of the integrand, and its values in these rows

    def build_leaf(node: Node, indices: np.ndarray) -> Node:
        if node is effect.unconstrained:
            return x
        if node.is_constant and not node.shape:
            return node
        leaves[scalar := variable("leaf")] = gather_elements(node, indices)
        return scalar

    log_prior = push_down_indices(effect.log_prior, elements, active.__contains__, build_leaf)
    log_likelihood = push_down_indices(effect.log_likelihood, positions, active.__contains__, build_leaf)
    parameter, power = effect.parameter, variable("power")
    effect_draws = gather_elements(parameter.prior.support.unconstrain(parameter.node), elements)
    outputs = [broadcast(node, positions.shape) for node in (effect_draws, *leaves.values())]
    start, *values = (np.ascontiguousarray(array.T) for array in evaluate_at_draws(model, outputs, draws))
    inputs = {node: array.ravel() for node, array in zip(leaves, values, strict=True)}
    inputs[power] = np.repeat(np.broadcast_to(powers, len(positions)), count)

    # Initialise the centre and scale of the quadrature from each row's draws of the effect.
    low, middle, high = np.quantile(np.clip(start, -1e100, 1e100), [0.16, 0.5, 0.84], axis=1)
    scale = np.repeat(np.maximum(0.75 * (high - low), 1e-12), count)
    centre = np.where(np.isfinite(start), (start + middle[:, None]) / 2, middle[:, None]).ravel()
    quadrature = Quadrature(log_prior + power * log_likelihood, x, start.size)
    with np.errstate(all="ignore"):
        return quadrature(inputs, centre, scale).reshape(start.shape)
