"""The passes that transform a model into terms of a log density over unconstrained coordinates.

A pass returns the transformed model and its *recovery*: each parameter that it removed, as a function (a graph) of
the new coordinates, the other parameters and, if it was marginalised, standard normal noise. Terms may refer to
removed parameters; `Posterior` substitutes all the recoveries at once. Samplers, warm starts, moment matching and
bridge sampling all see the model through `Posterior`.
"""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesvet.distributions.base import LocationScaleForm
from bayesvet.distributions.collinear import MAX_JOINT_SIZE, CollinearNormal
from bayesvet.distributions.real import Normal
from bayesvet.distributions.serial.autoregression import Autoregression
from bayesvet.distributions.supports import Interval, Support
from bayesvet.graph.node import Node, as_node, find_inputs, substitute, variable
from bayesvet.graph.ops.elementwise import broadcast, log, where
from bayesvet.graph.ops.linalg import diagonal, solve_triangular
from bayesvet.graph.passes.simplification import simplify
from bayesvet.models.implied_bounds import find_implied_supports
from bayesvet.models.model import Model, Parameter
from bayesvet.posterior.centring.joint import JointEffects, factorise_precision
from bayesvet.posterior.centring.non_centred_detection import find_non_centred
from bayesvet.posterior.centring.reparameterisation import (
    StandardisedEffects,
    build_effects_from_noise,
    build_effects_from_position,
    convert_to_correlated,
    get_centring_shape,
    is_adjustable,
    standardise_value,
)
from bayesvet.posterior.centring.shifts import find_shifts
from bayesvet.posterior.centring.sum_to_zero import (
    ZeroSumFactor,
    build_reflection,
    find_zero_sum_factors,
    move_factor_means,
    sum_offsets,
)
from bayesvet.posterior.marginalisation.detection import find_mixed_model
from bayesvet.posterior.marginalisation.elimination import Elimination
from bayesvet.posterior.processes import standardise_process


class TermKind(StrEnum):
    PRIOR = auto()
    PRIOR_ARGUMENTS = auto()  # minus infinity where they are invalid
    TRANSFORM = auto()  # the log Jacobian
    PRIOR_FACTOR = auto()
    LIKELIHOOD = auto()
    LIKELIHOOD_FACTOR = auto()


class TermKey(NamedTuple):
    kind: TermKind
    name: str  # of a parameter, an observed variable or a factor


class Term(NamedTuple):
    log_density: Node  # pointwise
    weights: np.ndarray | float = 1.0


@dataclass(frozen=True)
class Coordinates:
    """The unconstrained input `node` that replaces a parameter, and the `terms` of its prior density.

    `invert(centring)` is the graph of `node` over the parameters. A hierarchy also has its `effects` and, if it is
    adjustable, a `centring` input.
    """

    node: Node
    terms: dict[TermKind, Term]
    invert: Callable[[Node], Node]
    effects: StandardisedEffects | JointEffects | None = None
    centring: Node | None = None
    sums_to_zero: bool = False


@dataclass(frozen=True)
class TransformedModel:
    """A `model`, with the `narrowed_supports` and `coordinates` that the passes so far have given its parameters.

    `terms` replace or add to those of the model. `eliminations` describe, by observed variable, the marginalised
    effects, which `model` no longer has.
    """

    model: Model
    narrowed_supports: dict[str, Interval] = field(default_factory=dict)
    coordinates: dict[str, Coordinates] = field(default_factory=dict)
    terms: dict[TermKey, Term] = field(default_factory=dict)
    eliminations: dict[str, Elimination] = field(default_factory=dict)


type PassResult = tuple[TransformedModel, dict[Node, Node]]
type Pass = Callable[[TransformedModel], PassResult]


def select_passes(recentre: bool, marginalise: bool) -> list[Pass]:
    marginalising = [marginalise_effects] if marginalise else []
    reparameterise = partial(reparameterise_hierarchies, separate_means=marginalise)
    recentring: list[Pass] = [reparameterise, standardise_processes] if recentre else []
    return [narrow_supports, *marginalising, *recentring, unconstrain_parameters]


def narrow_supports(source: TransformedModel) -> PassResult:
    """Narrow the support of each parameter to the bounds that the rest of the model implies."""
    return replace(source, narrowed_supports=find_implied_supports(source.model)), {}


def marginalise_effects(source: TransformedModel) -> PassResult:
    """Integrate out the normal effects in which a normal likelihood is affine; see `marginalisation`.

    The model keeps them at their prior means, so that later passes can still analyse its linear predictor.
    """
    recovery: dict[Node, Node] = {}
    for name in source.model.observed:
        model, observed = source.model, source.model.observed[name]
        other_terms = [term.log_density for term in source.terms.values()]
        if (mixed := find_mixed_model(model, observed, source.narrowed_supports, other_terms)) is None:
            continue
        elimination, terms = Elimination(mixed), dict(source.terms)
        terms[TermKey(TermKind.LIKELIHOOD, name)] = Term(elimination.log_likelihood)
        means: dict[Node, Node] = {}
        for effects in mixed.effects.values():
            parameter = effects.parameter
            mean, is_valid = substitute([effects.form.loc, parameter.prior.compute_validity()], means)
            means[parameter.node] = broadcast(mean, parameter.shape)
            terms[TermKey(TermKind.PRIOR_ARGUMENTS, parameter.name)] = Term(where(is_valid, 0, -np.inf))
        distribution = observed.distribution.map_arguments(lambda x, _: substitute([x], means)[0])  # noqa: B023
        model = copy.replace(
            model,
            parameters={key: x for key, x in model.parameters.items() if key not in mixed.effects},
            observed=model.observed | {name: replace(observed, distribution=distribution)},
        )
        source = replace(
            source, model=model, terms=terms, eliminations=source.eliminations | {name: elimination}
        )
        recovery |= elimination.build_draws()
    return source, recovery


def reparameterise_hierarchies(source: TransformedModel, separate_means: bool) -> PassResult:
    """Replace the effects of each location-scale hierarchy by partially non-centred coordinates.

    With `separate_means`, crossed factors of few levels get sum-to-zero coordinates.
    """
    model, hierarchies = source.model, {}
    for name, parameter in model.parameters.items():
        is_effect = parameter.is_latent and name not in source.narrowed_supports
        form = parameter.prior.hierarchy() if is_effect else None
        if form is not None and not (form.loc.is_constant and form.scale.is_constant):
            hierarchies[name] = form
    joint = {
        name: hierarchies.pop(name)
        for name in list(hierarchies)
        if isinstance(model.parameters[name].prior, CollinearNormal)
        and model.parameters[name].node.size <= MAX_JOINT_SIZE
    }
    arguments = simplify(
        [node for y in model.observed.values() for node in y.distribution.get_argument_nodes()]
    )
    other_uses = [
        node for parameter in model.parameters.values() for node in parameter.prior.get_argument_nodes()
    ]
    other_uses += [factor.log_density for factor in model.factors.values()]
    non_centred = {}
    for name, match in find_non_centred(model, arguments + other_uses).items():
        if name not in source.narrowed_supports:
            hierarchies[name], non_centred[name] = match.hierarchy, match.effect
    adjustable = [x for x in _sort_effects(model, hierarchies) if is_adjustable(hierarchies[x])]
    shifts, coupled = find_shifts(model, arguments, adjustable, non_centred)

    factors = (
        find_zero_sum_factors(model, hierarchies, non_centred, source.narrowed_supports, source.eliminations)
        if separate_means
        else {}
    )
    if moved := move_factor_means(model, factors):
        for name in adjustable:
            loc = hierarchies[name].loc
            shifts[name] = substitute([loc + shifts[name]], moved)[0] - loc

    coordinates, recovery = dict(source.coordinates), {}
    for name, form in hierarchies.items():
        parameter = model.parameters[name]
        form = convert_to_correlated(form, parameter.shape) if name in coupled else form
        build = _build_zero_sum_coordinates if name in factors else _build_coordinates
        coordinates[name], recovery[parameter.node] = build(parameter, form, shifts[name])
    for name, form in joint.items():
        coordinates[name], recovery[model.parameters[name].node] = _build_joint_coordinates(
            model.parameters[name], form
        )
    result = replace(source, coordinates=coordinates)
    return _absorb_factor_means(result, recovery, factors) if factors else (result, recovery)


def _absorb_factor_means(
    source: TransformedModel, recovery: dict[Node, Node], factors: dict[str, ZeroSumFactor]
) -> PassResult:
    """Shear the intercepts by the means of `factors`, and resolve their placeholders in both directions."""
    coordinates, recovery = dict(source.coordinates), dict(recovery)
    for name, offset in sum_offsets(factors).items():
        parameter = source.model.parameters[name]
        coordinates[name], recovery[parameter.node] = _build_free_coordinates(
            parameter, parameter.prior.support, offset
        )
    for name, factor in factors.items():
        part, form = coordinates[name], LocationScaleForm(as_node(0.0), factor.scale, Normal(0, 1))
        assert part.centring is not None
        # This is built apart from the contrasts, whose shifts depend on the intercepts.
        first, _ = build_effects_from_position(form, as_node(0.0), part.node[0], part.centring[:, 0])
        recovery[factor.mean] = first / part.node.size**0.5
    means = {factor.mean: factor.compute_mean() for factor in factors.values()}
    resolved = {
        name: replace(x, invert=partial(_invert_with_means, x.invert, means))
        for name, x in coordinates.items()
    }
    return replace(source, coordinates=resolved), recovery


def _invert_with_means(invert: Callable[[Node], Node], means: dict[Node, Node], centring: Node) -> Node:
    return substitute([invert(centring)], means)[0]


def _sort_effects(model: Model, names: Collection[str]) -> list[str]:
    """Sort `names` by number of groups, but after their priors' parameters, so nested effects follow their parents."""
    ranks: dict[Node, int] = {}
    for name, parameter in model.parameters.items():
        group_count = max(parameter.shape, default=0) if name in names else 0
        parents = find_inputs(parameter.prior.get_argument_nodes()) if parameter.is_latent else []
        ranks[parameter.node] = max([group_count, *(ranks.get(parent, 0) for parent in parents)])
    declared = [name for name in model.parameters if name in names]
    return sorted(declared, key=lambda name: ranks[model.parameters[name].node])


def _build_coordinates(
    parameter: Parameter, form: LocationScaleForm, shift: Node
) -> tuple[Coordinates, Node]:
    """Return the coordinates and the value of `parameter`: the effect if it is latent, and otherwise its noise."""
    support, has_centring = parameter.prior.support, is_adjustable(form)
    node = variable(parameter.name, support.get_free_shape(parameter.shape))
    shape = get_centring_shape(form, node.shape)
    centring = variable("centring", shape) if has_centring else as_node(np.zeros(2))
    unconstrained, effects = build_effects_from_position(form, shift, node, centring)
    noise = effects.join_columns(effects.noise)
    log_precision = sum(map(log, effects.compute_precisions(centring)))
    terms = {
        TermKind.PRIOR: Term(form.standard.log_density(noise)),
        TermKind.PRIOR_ARGUMENTS: Term(where(parameter.prior.compute_validity(), 0, -np.inf)),
        TermKind.TRANSFORM: Term(broadcast(log_precision, effects.noise[0].shape), -0.5),
    }
    invert = partial(_invert_hierarchy, parameter, form, shift)
    coordinates = Coordinates(node, terms, invert, effects, centring if has_centring else None)
    return coordinates, support.constrain(unconstrained)[0] if parameter.is_latent else noise


def _invert_hierarchy(parameter: Parameter, form: LocationScaleForm, shift: Node, centring: Node) -> Node:
    value = parameter.prior.support.unconstrain(parameter.node)
    noise = standardise_value(form, value) if parameter.is_latent else value
    return build_effects_from_noise(form, shift, noise).compute_position(centring)


def _build_zero_sum_coordinates(
    parameter: Parameter, form: LocationScaleForm, shift: Node
) -> tuple[Coordinates, Node]:
    """Return the same for the reflected effects. The first is their scaled mean, which has no shift."""
    reflection, is_contrast = build_reflection(parameter.node.size), np.arange(parameter.node.size) > 0
    reflected = replace(form, loc=as_node(0.0))
    shift = as_node(reflection * is_contrast[:, None]) @ broadcast(form.loc + shift, parameter.shape)
    part, _ = _build_coordinates(parameter, reflected, shift)
    assert part.effects is not None
    noise = part.effects.noise[0] @ reflection
    standardised = standardise_value(form, parameter.node) if parameter.is_latent else parameter.node
    invert = build_effects_from_noise(reflected, shift, standardised @ reflection).compute_position
    return replace(
        part, invert=invert, sums_to_zero=True
    ), form.loc + form.scale * noise if parameter.is_latent else noise


def _build_joint_coordinates(parameter: Parameter, form: LocationScaleForm) -> tuple[Coordinates, Node]:
    node, scale = variable(parameter.name, parameter.shape), broadcast(form.scale, parameter.shape)
    centring = variable("centring", (node.size + 1, node.size))
    factor, offset = factorise_precision(scale, centring)
    noise = solve_triangular(factor.T, node + offset, lower=False)
    terms = {
        TermKind.PRIOR: Term(form.standard.log_density(noise)),
        TermKind.PRIOR_ARGUMENTS: Term(where(parameter.prior.compute_validity(), 0, -np.inf)),
        TermKind.TRANSFORM: Term(log(diagonal(factor)), -1.0),
    }
    invert = partial(_invert_joint, parameter.node / scale, scale)
    return Coordinates(node, terms, invert, JointEffects(scale, noise), centring), scale * noise


def _invert_joint(noise: Node, scale: Node, centring: Node) -> Node:
    factor, offset = factorise_precision(scale, centring)
    return noise @ factor - offset


def standardise_processes(source: TransformedModel) -> PassResult:
    """Replace each latent autoregressive process by its standardised innovations."""
    coordinates, recovery = dict(source.coordinates), {}
    for name, parameter in source.model.parameters.items():
        if isinstance(parameter.prior, Autoregression):
            process, node = standardise_process(source.model, parameter), variable(name, parameter.shape)
            recovery[parameter.node], innovations = process.build_values(node)
            terms = {
                TermKind.PRIOR: Term(Normal(0, 1).log_density(innovations)),
                TermKind.TRANSFORM: Term(log(process.precisions), -0.5),
            }
            coordinates[name] = Coordinates(node, terms, partial(process.compute_position, parameter.node))
    return replace(source, coordinates=coordinates), recovery


def unconstrain_parameters(source: TransformedModel) -> PassResult:
    """Replace each remaining parameter by the unconstrained coordinates of its support."""
    coordinates, recovery = dict(source.coordinates), {}
    for name, parameter in source.model.parameters.items():
        if name not in coordinates:
            support = source.narrowed_supports.get(name, parameter.prior.support)
            coordinates[name], recovery[parameter.node] = _build_free_coordinates(parameter, support)
    return replace(source, coordinates=coordinates), recovery


def _build_free_coordinates(
    parameter: Parameter, support: Support, offset: Node | float = 0.0
) -> tuple[Coordinates, Node]:
    """Return coordinates that are the unconstrained `parameter` plus `offset`, and its value."""
    node = variable(parameter.name, support.get_free_shape(parameter.shape))
    value, log_jacobian = support.constrain(node - offset)
    terms = {TermKind.PRIOR: Term(parameter.log_prior), TermKind.TRANSFORM: Term(log_jacobian)}
    return Coordinates(node, terms, partial(_invert_support, support, parameter.node, offset)), value


def _invert_support(support: Support, value: Node, offset: Node | float, _centring: Node) -> Node:
    return support.unconstrain(value) + offset
