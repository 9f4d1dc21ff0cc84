"""Finds the normal effects in which a normal likelihood is affine, and the nested levels that they form.

A parameter u with a normal prior is loc + scale e, for a standard normal e. It qualifies if each term of e in the mean
is `column * scalar * e[group]`, and nothing else in the model depends on u but the prior means of other such effects.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesvet.distributions import LogNormal, MultivariateNormal, Normal
from bayesvet.distributions.base import LocationScaleForm
from bayesvet.graph.analysis.affine import AffineForm, decompose_affine
from bayesvet.graph.analysis.row_dependence import find_row_sources, find_unique_rows
from bayesvet.graph.elements import select_elements
from bayesvet.graph.node import Node, constant, find_inputs, substitute, variable
from bayesvet.graph.ops.elementwise import broadcast
from bayesvet.graph.passes.simplification import simplify
from bayesvet.models.model import Model, Observed, Parameter
from bayesvet.posterior.marginalisation.expansion import LinearTerm, expand_linear_terms, expand_products
from bayesvet.posterior.marginalisation.matrices import Matrix, sum_entries

MIN_EFFECT_COUNT = 12  # fewer are sampled in less time than their marginalisation takes to compile
# A varying sigma takes three passes over the distinct rows. Beyond the cache, only small groups repay that.
_MAX_CACHED_ROWS, _MAX_ROWS_PER_EFFECT = 20_000, 12
MAX_LEVEL_WIDTH, MAX_TOTAL_WIDTH = 8, 12  # effects per group; the generated code grows as their cube


class NormalEffects:
    """A `parameter` as the graph `value` of the standard normal input `standard`, which is e."""

    def __init__(self, parameter: Parameter, form: LocationScaleForm) -> None:
        self.parameter, self.form = parameter, form
        self.standard = e = variable(parameter.name, parameter.shape)
        self.value = form.loc + (
            e @ (form.scale * np.tri(len(form.scale))).T if form.matrix else form.scale * e
        )


class Partition:
    """A partition of rows into `count` groups. `codes` gives each row's group, and `rows` one row of each group."""

    def __init__(self, labels: np.ndarray) -> None:
        is_used = np.bincount(labels) > 0
        self.count, self.codes = int(is_used.sum()), (np.cumsum(is_used) - 1)[labels]
        self.rows = np.empty(self.count, np.intp)
        self.rows[self.codes] = np.arange(len(labels))

    def is_constant_within(self, labels: np.ndarray) -> bool:
        return np.array_equal(labels[self.rows][self.codes], labels)


@dataclass(frozen=True)
class Level:
    """The effects of one grouping factor, which add sum_tb columns[t] factor[t, b] e_b to the mean of each row.

    `sources[b]` holds the `standard` input of which e_b is a part, and the flat index of its element for each row.
    """

    groups: Partition
    columns: list[np.ndarray]
    factor: Matrix
    sources: list[tuple[Node, np.ndarray]]

    @property
    def width(self) -> int:
        return max(len(self.columns), len(self.sources))

    def join(self, other: Level) -> Level:
        """Return a level with the effects of both, which are independent, and the groups of this one."""
        shifted = {(t + len(self.columns), b + len(self.sources)): x for (t, b), x in other.factor.items()}
        return Level(
            self.groups, self.columns + other.columns, self.factor | shifted, self.sources + other.sources
        )


@dataclass(frozen=True)
class MixedModel:
    """The likelihood prod_i Normal(response_i | fixed_i + effects_i, sigma * relative_sds_i) ** powers_i.

    It covers `rows`, the flat indices of positive power. Each of `levels` is nested in the next. `log_jacobians`
    are those of `response` with respect to the recorded response.

    `sigma` is a scalar or, with `strata` that label its equal elements, a vector. The first level is then that of the
    rows themselves, which have no effects.
    """

    rows: np.ndarray
    response: np.ndarray
    log_jacobians: np.ndarray
    powers: np.ndarray
    relative_sds: np.ndarray
    sigma: Node
    fixed: AffineForm
    levels: list[Level]
    effects: dict[str, NormalEffects]
    strata: np.ndarray | None = None

    def select_sigma(self, indices: np.ndarray) -> Node:
        return self.sigma if self.strata is None else select_elements(self.sigma, indices)


@np.errstate(all="ignore")
def find_mixed_model(
    model: Model, observed: Observed, excluded: Collection[str], other_terms: Sequence[Node] = ()
) -> MixedModel | None:
    """Return `observed` as a mixed model with the most effects that can be marginalised, or None if too few can.

    The parameters `excluded`, and those on which `other_terms` of the density depend, are not marginalised.
    """
    distribution = observed.distribution
    if not (type(distribution) is Normal or type(distribution) is LogNormal):
        return None
    candidates = {
        name: NormalEffects(x, form)
        for name, x in model.parameters.items()
        if type(x.prior) in (Normal, MultivariateNormal) and x.node.size > 1 and name not in excluded
        if (form := x.prior.hierarchy())
    }
    if _count_effects(candidates) < MIN_EFFECT_COUNT:
        return None
    powers = np.broadcast_to(model.temper * observed.powers, observed.shape).ravel()
    rows = np.flatnonzero(powers)
    if not rows.size:
        return None
    sds = expand_products(scale := broadcast(distribution.scale, observed.shape), rows)
    if sds is None or len(sds) > 1 or not sds[0][0].min() > 0:
        sds = [(np.ones(len(rows)), select_elements(scale, rows))]

    (mean,) = simplify([broadcast(distribution.loc, observed.shape)])
    others = [
        x for y in model.observed.values() if y is not observed for x in y.distribution.get_argument_nodes()
    ]
    others += [distribution.scale, *other_terms, *(factor.log_density for factor in model.factors.values())]
    while _count_effects(candidates) >= MIN_EFFECT_COUNT:
        if not (rejected := _find_other_uses(model, candidates, others)):
            rejected, levels, offsets = _find_levels(mean, rows, candidates)
        if not rejected:
            is_logarithmic, values = type(distribution) is LogNormal, observed.value.ravel()[rows]
            response = np.log(values) if is_logarithmic else values
            log_jacobians = 0.0 if observed.log_jacobian is None else observed.log_jacobian
            log_jacobians = (
                np.broadcast_to(log_jacobians, observed.shape).ravel()[rows] - is_logarithmic * response
            )
            fixed = _collect_offsets(offsets, len(rows))
            mixed = MixedModel(
                rows, response, log_jacobians, powers[rows], *sds[0], fixed, levels, candidates
            )
            if not _is_usable(mixed, model):
                return None
            return _add_row_level(mixed) if mixed.sigma.shape else mixed
        candidates = {
            name: effects for name, effects in candidates.items() if effects.standard not in rejected
        }
    return None


def _add_row_level(mixed: MixedModel) -> MixedModel | None:
    """Prepare `mixed` for its vector `sigma`. Return None if the passes over its distinct rows would cost too much."""
    all_rows, sources = np.arange(len(mixed.rows)), find_row_sources(mixed.sigma)
    has_data = sources and all(source.is_constant for source in sources)
    strata = find_unique_rows([source.value for source in sources])[1] if has_data else all_rows
    lowest = mixed.levels[0]
    distinct_rows, _ = find_unique_rows([strata, lowest.groups.codes, *lowest.columns])
    if len(distinct_rows) > max(_MAX_CACHED_ROWS, _MAX_ROWS_PER_EFFECT * _count_effects(mixed.effects)):
        return None
    level = Level(Partition(all_rows), [np.ones(len(all_rows))], {}, [])
    return replace(mixed, levels=[level, *mixed.levels], strata=strata)


def _count_effects(candidates: dict[str, NormalEffects]) -> int:
    return sum(effects.standard.size for effects in candidates.values())


def _is_usable(mixed: MixedModel, model: Model) -> bool:
    """Return whether something is left to sample, and all the data are finite."""
    arrays = [mixed.response, mixed.relative_sds, mixed.fixed.offset, *(x for x, _ in mixed.fixed.shared)]
    arrays += [x for x, _, _ in mixed.fixed.grouped] + [x for level in mixed.levels for x in level.columns]
    remaining = [parameter for name, parameter in model.parameters.items() if name not in mixed.effects]
    has_coordinates = any(math.prod(x.prior.support.get_free_shape(x.shape)) for x in remaining)
    return has_coordinates and all(np.isfinite(array).all() for array in arrays)


def _find_other_uses(model: Model, candidates: dict[str, NormalEffects], others: list[Node]) -> set[Node]:
    """Return the e of the `candidates` on which `others`, or any prior other than a candidate's mean, depends."""
    uses = list(others)
    for name, parameter in model.parameters.items():
        uses += [candidates[name].form.scale] if name in candidates else parameter.prior.get_argument_nodes()
    inputs = set(find_inputs(uses))
    return {effects.standard for effects in candidates.values() if effects.parameter.node in inputs}


def _find_levels(
    mean: Node, rows: np.ndarray, candidates: dict[str, NormalEffects]
) -> tuple[set[Node], list[Level], list[LinearTerm]]:
    """Return the e of each rejected candidate. If there is none, also return the levels and the rest of `mean`."""
    values: dict[Node, Node] = {}
    for effects in candidates.values():
        (values[effects.parameter.node],) = substitute([effects.value], values)
    inputs = [effects.standard for effects in candidates.values()]
    expansion = expand_linear_terms(substitute([mean], values)[0], rows, inputs)
    if expansion.nonlinear_inputs:
        return expansion.nonlinear_inputs, [], []
    built = (_build_level([term for term in expansion.terms if term.node is node]) for node in inputs)
    levels = _select_levels([level for level in built if level])
    return set(inputs) - {node for level in levels for node, _ in level.sources}, levels, expansion.offsets


def _collect_offsets(offsets: list[LinearTerm], row_count: int) -> AffineForm:
    """Return the sum of `offsets`. One that has too many terms to decompose has a group for each row."""
    fixed, all_rows = AffineForm(np.zeros(row_count)), np.arange(row_count)
    for node, elements, column, scalar in offsets:
        is_whole = node.shape == elements.shape and np.array_equal(elements, all_rows)
        vector = scalar * (node if is_whole else select_elements(node, elements))
        form = decompose_affine(constant(column) * vector, expand=True)
        form = form or AffineForm(np.zeros(row_count), grouped=[(column, vector, all_rows)])
        fixed = AffineForm(
            fixed.offset + form.offset, fixed.shared + form.shared, fixed.grouped + form.grouped
        )
    return fixed


def _find_or_append(arrays: list[np.ndarray], array: np.ndarray) -> int:
    index = next((i for i, other in enumerate(arrays) if np.array_equal(other, array)), len(arrays))
    arrays[index : index + 1] = [array]
    return index


def _build_level(terms: list[LinearTerm]) -> Level | None:
    """Return the level of the `terms` of one e, or None unless each element has one role in one of the groups."""
    if not terms or (groups := Partition(terms[0].elements)).count < 2:
        return None
    columns: list[np.ndarray] = []
    sources: list[np.ndarray] = []
    factor = sum_entries(
        ((_find_or_append(columns, term.column), _find_or_append(sources, term.elements)), term.scalar)
        for term in terms
    )
    is_disjoint = np.bincount(np.concatenate([elements[groups.rows] for elements in sources])).max() == 1
    if not (is_disjoint and all(map(groups.is_constant_within, sources))):
        return None
    return Level(groups, columns, factor, [(terms[0].node, elements) for elements in sources])


def _select_levels(levels: list[Level]) -> list[Level]:
    """Join the levels that have equal groups, and return the nested sequence that has the most effects."""
    joined: list[Level] = []
    for level in sorted(levels, key=lambda level: -level.groups.count):
        for index, other in enumerate(joined):
            if other.groups.count == level.groups.count and other.groups.is_constant_within(
                level.groups.codes
            ):
                joined[index] = other.join(level)
                break
        else:
            joined.append(level)
    joined = [level for level in joined if level.width <= MAX_LEVEL_WIDTH]
    sequences = [[level] for level in joined]
    for start, sequence in enumerate(sequences):
        for level in joined[start + 1 :]:
            total_width = level.width + sum(lower.width for lower in sequence)
            if total_width <= MAX_TOTAL_WIDTH and sequence[-1].groups.is_constant_within(level.groups.codes):
                sequence.append(level)
    return max(sequences, key=lambda chosen: sum(x.groups.count * len(x.sources) for x in chosen), default=[])
