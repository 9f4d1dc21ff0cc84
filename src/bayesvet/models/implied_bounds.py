"""Bounds on parameters that the rest of a model implies, such as theta >= max(y) where y ~ Uniform(0, theta).

The density is zero beyond them, and a Hamiltonian trajectory that crosses one diverges. So the sampler's transform
is narrowed to them, which preserves the posterior. Only constant bounds on single elements are found.
"""

from collections.abc import Iterator

import numpy as np

from bayesvet.distributions.supports import Interval, get_bounds
from bayesvet.graph.evaluate import evaluate
from bayesvet.graph.node import INPUT, Node, get_scalar_value
from bayesvet.graph.ops import elementwise as e
from bayesvet.graph.ops.structure import MOVES, SUM, apply_movement
from bayesvet.models.model import Draws, Model

_INFINITY = np.array(np.inf)

type Bounds = tuple[Node, np.ndarray, np.ndarray]  # a node, its lower bound and its upper bound


def find_implied_supports(model: Model) -> dict[str, Interval]:
    """Return the narrowed support of each parameter whose prior allows values that the model excludes."""
    ranges = {
        p.node: [np.array(np.broadcast_to(end.value, p.shape)) for end in get_bounds(p.prior.support)]
        for p in model.parameters.values()
        if type(p.prior.support) is Interval and all(end.is_constant for end in get_bounds(p.prior.support))
    }
    narrowed = set()
    for condition, is_active in _find_constraints(model):
        for node, low, high in _derive_bounds(condition, is_active):
            if node in ranges and ((low > ranges[node][0]) | (high < ranges[node][1])).any():
                ranges[node] = [np.fmax(ranges[node][0], low), np.fmin(ranges[node][1], high)]
                narrowed.add(node)
    supports = {}
    for name, p in ((name, p) for name, p in model.parameters.items() if p.node in narrowed):
        low, high = ranges[p.node]
        # Random effects gain more from centring than from one common bound, such as that of a rate.
        is_centred = p.is_latent and low.size > 1 and low.min() == low.max() and high.min() == high.max()
        if (low < high).all() and not is_centred:  # initialisation reports an empty support
            supports[name] = Interval(low, high)
    return supports


def find_bounding_rows(model: Model, draws: Draws) -> dict[str, np.ndarray]:
    """Return, for each observed variable, a mask of the rows whose density is zero just outside an implied bound.

    Removing such a row extends the support beyond the draws, so importance sampling cannot leave it out.
    """
    inside = {p.node: draws[name][0] for name, p in model.parameters.items()}
    masks = {name: np.zeros(observed.shape, dtype=bool) for name, observed in model.observed.items()}
    terms = [observed.log_likelihood for observed in model.observed.values()]
    for name, support in find_implied_supports(model).items():
        node = model.parameters[name].node
        for end, prior_end in zip(
            get_bounds(support), get_bounds(model.parameters[name].prior.support), strict=True
        ):
            bound = np.where(end.value == prior_end.value, inside[node], end.value)
            outside = bound + 1e-9 * (np.abs(bound) + np.abs(inside[node])) * np.sign(bound - inside[node])
            for mask, values in zip(masks.values(), evaluate(terms, inside | {node: outside}), strict=True):
                if np.isfinite(values).any() or values.size == 1:  # ignore a bound that every row sets
                    mask |= ~np.isfinite(values)
    return masks


def _find_constraints(model: Model) -> Iterator[tuple[Node, np.ndarray]]:
    """Yield each condition that a non-zero density requires, and a mask of the elements to which it applies."""
    always, has_likelihood = np.array(True), np.array(model.temper > 0)
    terms = [(p.log_prior, always) for p in model.parameters.values()]
    terms += [(f.log_density, always) for f in model.factors.values() if f.is_prior]
    terms += [(node, has_likelihood & (powers > 0)) for node, powers in model.get_likelihood_terms().values()]
    seen: set[Node] = set()
    while terms:
        node, mask = terms.pop()
        if node.op is e.where.op and get_scalar_value(node.args[2]) == -np.inf:
            yield node.args[0], mask
        elif node not in seen and (node.op in (e.add.op, e.BROADCAST) or (node.op is SUM and mask.all())):
            seen.add(node)
            terms += [(arg, always if node.op is SUM else mask) for arg in node.args]


def _derive_bounds(condition: Node, is_active: np.ndarray) -> Iterator[Bounds]:
    if condition.op is e.multiply.op or condition.op is e.BROADCAST:
        for part in condition.args:
            yield from _derive_bounds(part, is_active)
    elif condition.op is e.less.op or condition.op is e.less_equal.op:
        smaller, larger = condition.args
        if smaller.is_constant:
            yield from _propagate_bounds(larger, np.where(is_active, smaller.value, -np.inf), _INFINITY)
        elif larger.is_constant:
            yield from _propagate_bounds(smaller, -_INFINITY, np.where(is_active, larger.value, np.inf))


def _propagate_bounds(node: Node, low: np.ndarray, high: np.ndarray) -> list[Bounds]:
    """Return the bounds on the inputs that `low` <= `node` <= `high` implies, by inverting each operation."""
    bounds, pending = [], [(node, low, high)]
    with np.errstate(all="ignore"):
        while pending:
            node, low, high = pending.pop()
            if node.is_constant or not (np.isfinite(low).any() or np.isfinite(high).any()):
                continue
            if node.op is INPUT:
                bounds.append(_intersect_bounds(node, np.arange(node.size).reshape(node.shape), low, high))
            elif node.op in MOVES:
                source = node.args[0]
                indices = apply_movement(node, np.arange(source.size).reshape(source.shape))
                pending.append(_intersect_bounds(source, indices, low, high))
            else:
                pending += _invert_operation(node, low, high)
    return bounds


def _intersect_bounds(source: Node, indices: np.ndarray, low: np.ndarray, high: np.ndarray) -> Bounds:
    indices, low, high = (item.ravel() for item in np.broadcast_arrays(indices, low, high))
    lower, upper = np.full(source.size, -np.inf), np.full(source.size, np.inf)
    np.fmax.at(lower, indices, low)
    np.fmin.at(upper, indices, high)
    return source, lower.reshape(source.shape), upper.reshape(source.shape)


def _invert_operation(node: Node, low: np.ndarray, high: np.ndarray) -> list[Bounds]:
    op, args = node.op, node.args
    if op is e.maximum.op:
        return [(arg, -_INFINITY, high) for arg in args]
    if op is e.minimum.op:
        return [(arg, low, _INFINITY) for arg in args]
    if op is e.negative.op:
        return [(args[0], -high, -low)]
    if op is e.exp.op:
        return [(args[0], np.log(np.maximum(low, 0)), np.log(high))]
    if op.partials is None or len(args) != 2 or not any(arg.is_constant for arg in args):
        return []
    inner, constant = (args[1], args[0].value) if args[0].is_constant else (args[0], args[1].value)
    if op is e.add.op:
        return [(inner, low - constant, high - constant)]
    if op is e.subtract.op:
        if inner is args[0]:
            return [(inner, low + constant, high + constant)]
        return [(inner, constant - high, constant - low)]
    if op is e.multiply.op or (op is e.divide.op and inner is args[0]):
        slope = constant if op is e.multiply.op else 1 / constant
        slope = np.where(np.isfinite(slope) & (slope != 0), slope, np.nan)  # NaN is no bound
        return [(inner, np.where(slope > 0, low, high) / slope, np.where(slope > 0, high, low) / slope)]
    return []
