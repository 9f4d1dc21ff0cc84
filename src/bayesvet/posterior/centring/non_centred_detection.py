"""Recognises hierarchies that the user wrote non-centred, as `m + s * e`, `e @ L.T` or `L @ e` with e ~ Normal(0, 1).

That form is efficient only for weak data. It is reparameterised like any other hierarchy, and e is still reported.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

from bayesvet.distributions.base import LocationScaleForm
from bayesvet.graph.node import Node, as_node, find_inputs, sort_nodes
from bayesvet.graph.ops.elementwise import add, broadcast_shapes, multiply
from bayesvet.graph.ops.structure import CONTRACT, RESHAPE, reshape
from bayesvet.models.model import Model, Parameter
from bayesvet.posterior.centring.reparameterisation import MAX_CORRELATED_SIZE


@dataclass(frozen=True)
class NonCentredEffect:
    hierarchy: LocationScaleForm
    effect: Node  # the node of m + s * e


def find_non_centred(model: Model, outputs: list[Node]) -> dict[str, NonCentredEffect]:
    """Return the standardised parameters that `outputs` use only as m + s * e, with top-level m and s."""
    users: dict[Node, list[Node]] = defaultdict(list, {output: [output] for output in outputs})
    for node in sort_nodes(outputs):
        for arg in node.args:
            users[arg].append(node)
    matches = {name: match for name, p in model.parameters.items() if (match := _match_non_centred(p, users))}
    top_level = {p.node for name, p in model.parameters.items() if not p.is_latent and name not in matches}
    result = {}
    for name, match in matches.items():
        if top_level.issuperset(find_inputs([match.hierarchy.scale])):
            has_top_level_loc = top_level.issuperset(find_inputs([match.hierarchy.loc]))
            result[name] = _match_non_centred(model.parameters[name], users, with_loc=has_top_level_loc)
    return {name: match for name, match in result.items() if match}


def _match_non_centred(
    parameter: Parameter, users: dict[Node, list[Node]], with_loc: bool = True
) -> NonCentredEffect | None:
    prior_form = None if parameter.is_latent else parameter.prior.hierarchy()
    if prior_form is None or prior_form.matrix or type(prior_form.standard) is not type(parameter.prior):
        return None
    if prior_form.loc.value.any() or (prior_form.scale.value != 1).any():
        return None

    def get_other_operand(node: Node, op: object) -> Node | None:
        """Return the other argument of the only user of `node`, if that is an `op` which preserves the shape."""
        if len(users[node]) != 1 or users[node][0] is node or users[node][0].op is not op:
            return None
        other = next(arg for arg in users[node][0].args if arg is not node)
        return other if broadcast_shapes(other.shape, node.shape) == node.shape else None

    standard = LocationScaleForm(as_node(0.0), as_node(1.0), parameter.prior)
    effect, form = _match_correlated(parameter, users) or (parameter.node, standard)
    while (multiplier := get_other_operand(effect, multiply.op)) is not None:
        if form.matrix:  # only a multiplier shared by all groups is part of L
            if multiplier.size > 1 and (1, *multiplier.shape)[form.axis] != multiplier.size:
                break
            multiplier = reshape(multiplier, (-1, 1))
        effect, form = users[effect][0], replace(form, scale=form.scale * multiplier)
    if with_loc and (term := get_other_operand(effect, add.op)) is not None:
        effect, form = users[effect][0], replace(form, loc=term)
    return None if form.scale.is_constant else NonCentredEffect(form, effect)


def _match_correlated(
    parameter: Parameter, users: dict[Node, list[Node]]
) -> tuple[Node, LocationScaleForm] | None:
    """Match `e @ L.T` or `L @ e`, for a matrix e. A non-triangular L makes the centring less efficient, not wrong."""
    e = parameter.node
    if e.ndim != 2 or len(users[e]) != 1:
        return None
    (user,) = users[e]
    if on_left := user.op is RESHAPE and len(users[user]) == 1:
        (user,) = users[user]
    axis = -1 if on_left else -2
    size = e.shape[axis]
    if user.op is not CONTRACT or size > MAX_CORRELATED_SIZE or user.args[on_left].size != size**2:
        return None
    other = reshape(user.args[on_left], (size, size))
    if user is not (e @ other if on_left else other @ e):
        return None
    return user, LocationScaleForm(as_node(0.0), other.T if on_left else other, parameter.prior, True, axis)
