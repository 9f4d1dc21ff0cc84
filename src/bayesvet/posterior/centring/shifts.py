"""Hierarchical centring: finds the shift that the linear predictor adds to each random effect.

In `a + u[g]` with u ~ Normal(0, s), ample data fixes only a + u, which leaves a and u highly correlated. Sampling a + u
instead of u removes that (Gelfand, Sahu and Carlin 1995). The shift of a group is the
regression, within that group, of the rest of the linear predictor on the effect's own columns. Any shift that
depends only on other parameters gives the same posterior, so a poor one can cost time but not accuracy.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bayesvet.distributions.array_supports import RealVectors
from bayesvet.distributions.supports import is_unbounded
from bayesvet.graph.analysis.affine import AffineForm, decompose_affine
from bayesvet.graph.evaluate import evaluate
from bayesvet.graph.node import (
    INDEX,
    INPUT,
    Node,
    as_node,
    constant,
    find_inputs,
    index_node,
    sort_nodes,
    substitute,
)
from bayesvet.graph.ops import elementwise as e
from bayesvet.graph.ops.structure import CONTRACT, RESHAPE, SUM, TAKE, TRANSPOSE, gather, reshape, scatter
from bayesvet.models.model import Model, Parameter

_INDEXING_OPS = (INPUT, INDEX, TAKE, RESHAPE, TRANSPOSE)


@dataclass
class _EffectTerm:
    """`column * effects[groups]`, where `effects[k]` is the element `elements[k]` of a parameter."""

    column: np.ndarray
    effects: Node
    groups: np.ndarray
    elements: np.ndarray


class Grouping:
    """The terms of one parameter that share a partition of the rows into groups."""

    def __init__(self, parameter: Parameter, term: _EffectTerm) -> None:
        self.parameter, self.terms = parameter, [term]
        _, self.first_rows, self.codes = np.unique(term.groups, return_index=True, return_inverse=True)

    def is_constant_within(self, groups: np.ndarray) -> bool:
        return np.array_equal(groups[self.first_rows][self.codes], groups)

    def regress_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return each group's least-squares coefficients of `columns` (n, p) on the terms, as (group, term, p)."""
        design = [term.column for term in self.terms]
        gram, moments = (
            np.array([[np.bincount(self.codes, z * x) for x in right] for z in design]).transpose(2, 0, 1)
            for right in (design, columns.T)
        )
        if len(design) == 1:
            return moments / np.where(gram > 0, gram, 1)
        return np.linalg.pinv(gram, rcond=1e-12, hermitian=True) @ moments

    def compute_residuals(self, columns: np.ndarray) -> np.ndarray:
        weights = self.regress_columns(columns)
        return columns - sum(x.column[:, None] * weights[self.codes, k] for k, x in enumerate(self.terms))


def find_shifts(
    model: Model, arguments: Sequence[Node], names: Sequence[str], effects: Mapping[str, Node]
) -> tuple[dict[str, Node], set[str]]:
    """Return the shift of each of `names`, and the names that add several effects of a group to one row.

    A shift is a graph over top-level parameters and earlier names, or zero. `arguments` are those of the observed
    variables. For a hierarchy that is written non-centred, `effects` holds the graph of u.
    """
    result: dict[str, Node] = defaultdict(lambda: as_node(0.0))
    coupled: set[str] = set()
    candidates = {model.parameters[name].node: model.parameters[name] for name in names}
    top_level = {p.node for p in model.parameters.values() if not p.is_latent and p.node not in candidates}
    candidates = {node: parameter for node, parameter in candidates.items() if _is_unconstrained(parameter)}
    order = {name: position for position, name in enumerate(names)}
    substitutions = {effect: model.parameters[name].node for name, effect in effects.items()}
    for form in find_linear_predictors(substitute(arguments, substitutions)) if candidates else ():
        shared = [(x, b) for x, b in form.shared if top_level.issuperset(find_inputs([b]))]
        factors = find_grouping_factors(form, {x: p for x, p in candidates.items() if p.name not in result})
        factors.sort(key=lambda factor: (len(factor.first_rows), order[factor.parameter.name]))
        coupled.update(factor.parameter.name for factor in factors if len(factor.terms) > 1)
        for rank, factor in enumerate(factors):
            earlier = [x for x in factors[:rank] if order[x.parameter.name] < order[factor.parameter.name]]
            parents = [other for other in earlier if factor.is_constant_within(other.codes)]
            crossed = [other for other in factors[:rank] if other not in parents]
            shifts = _build_shifts(factor, shared, parents, crossed)
            for term, shift in zip(factor.terms, shifts, strict=True):
                indices = index_node(term.elements[term.groups[factor.first_rows]])
                flat = scatter([e.broadcast(shift, indices.shape), indices], (factor.parameter.node.size,))
                (flat,) = substitute([flat], {node: effect for effect, node in substitutions.items()})
                result[factor.parameter.name] += reshape(flat, factor.parameter.shape)
    return result, coupled


def _is_unconstrained(parameter: Parameter) -> bool:
    return is_unbounded(parameter.prior.support) or type(parameter.prior.support) is RealVectors


def find_linear_predictors(arguments: Sequence[Node]) -> list[AffineForm]:
    """Return the outermost sums of vectors, those with more terms first, as they may contain the others."""
    vectors = [node for node in sort_nodes(arguments) if node.ndim == 1 and node.size > 1]
    sums = [node for node in vectors if node.op in (e.add.op, e.subtract.op)]
    inner = {arg for node in sums for arg in node.args}
    sums += [node for node in vectors if node.op in (SUM, CONTRACT)]
    forms = [form for node in sums if node not in inner and (form := decompose_affine(node, expand=True))]
    return sorted(forms, key=lambda form: -len(form.grouped) - len(form.shared))


def find_grouping_factors(form: AffineForm, candidates: dict[Node, Parameter]) -> list[Grouping]:
    """Return the grouping factors of `form` whose effects are elements of one of `candidates`."""
    factors: list[Grouping] = []
    for column, effects, groups in form.grouped:
        path = sort_nodes([effects])
        if path[0] not in candidates or any(node.op not in _INDEXING_OPS for node in path):
            continue
        (elements,) = evaluate([effects], {path[0]: np.arange(path[0].size).reshape(path[0].shape)})
        new = Grouping(candidates[path[0]], _EffectTerm(column, effects, groups, elements.astype(np.intp)))
        for old in factors:
            is_alike = old.parameter is new.parameter and len(old.first_rows) == len(new.first_rows)
            if is_alike and old.is_constant_within(new.codes):
                old.terms += new.terms
                break
        else:
            factors.append(new)
    return factors


def _build_shifts(
    factor: Grouping,
    shared: list[tuple[np.ndarray, Node]],
    parents: list[Grouping],
    crossed: list[Grouping],
) -> list[Node]:
    """Return one vector over the groups for each term, after projecting out the `crossed` factors."""
    results = [as_node(0.0)] * len(factor.terms)
    for columns, coefficients in shared:
        for other in crossed:
            columns = other.compute_residuals(columns)
        weights = factor.regress_columns(columns)
        results = [result + constant(weights[:, k].copy()) @ coefficients for k, result in enumerate(results)]
    for term in (term for parent in parents for term in parent.terms):
        weights = factor.regress_columns(term.column[:, None])[:, :, 0]
        effects = gather(term.effects, index_node(term.groups[factor.first_rows]))
        results = [result + constant(weights[:, k].copy()) * effects for k, result in enumerate(results)]
    return results
