"""Rotates the rows of a mixed model, once, so that a gradient costs the number of distinct designs.

Rows are scaled to equal variance, and a rotation of independent normal errors leaves their density unchanged.

1. Gram-Schmidt within each lowest-level group leaves one row for each of its effects. What the higher levels add to
   the other rows is likewise moved to a few rows for each parent group. The rest is a plain sum of squares.
2. Groups with equal weights, sds and columns of effects form a *design*, and share a covariance matrix. Those that also
   have the same parent and the same sampled (crossed) effects form a *cell*.
3. The groups of a cell are rotated to their scaled mean and contrasts. The contrasts contain no effect of a parent
   or crossed factor, so a QR factorisation reduces all those of a design to a few.

Unlike Gram matrices, rotations do not square the condition number of uncentred predictors or responses.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesvet.graph.node import Node, as_node, constant, index_node
from bayesvet.graph.ops.elementwise import square
from bayesvet.graph.ops.structure import concatenate, gather, reduce_sum
from bayesvet.graph.passes.weighted_sums import optimise_sum
from bayesvet.posterior.marginalisation.detection import MixedModel, Partition
from bayesvet.posterior.marginalisation.matrices import Matrix, Vector, gather_entries, scatter_entries

_RANK_TOLERANCE = 1e-14  # relative to a column's norm; a smaller remainder is rounding error
_HASH_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # the mixer of SplitMix64
_MAX_CHUNK_WIDTH = 8
_MIN_SUBTRACTED_COST = 2e4  # operations
_MIN_RESIDUAL_FRACTION, _BACKFITTING_SWEEP_COUNT = 1e-3, 8


class Units(NamedTuple):
    """Groups, cells or contrasts: the `residuals` of their rotated rows, without effects, and their `designs`."""

    residuals: Vector
    designs: np.ndarray


@dataclass(frozen=True)
class ReducedRows:
    """`loadings[a, t]` is the coefficient, for each design, of column t (of all levels) in a group's rotated row a.

    A cell's loadings on higher levels are those times the square root of its size. `parent_loadings` and
    `parent_residuals` describe the further rows of each parent, and `sum_of_squares` the rows without effects.
    """

    loadings: Matrix
    groups: Units
    cells: Units
    contrasts: Units
    cell_groups: Partition  # of the groups
    design_groups: Partition
    parent_loadings: Matrix
    parent_residuals: Vector
    sum_of_squares: Node


class _Basis:
    """Vectors over the rows, each of which is a separate unit vector (or zero) within every one of its groups."""

    def __init__(self) -> None:
        self.vectors: list[tuple[np.ndarray, Partition]] = []

    def project_column(self, column: np.ndarray, pass_count: int = 2) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the coordinates of `column` in each group, and its remainder. Two passes make that orthogonal."""
        coordinates = [np.zeros(groups.count) for _, groups in self.vectors]
        for _ in range(pass_count):
            for total, (vector, groups) in zip(coordinates, self.vectors, strict=True):
                total += (projection := np.bincount(groups.codes, vector * column))
                column = column - vector * projection[groups.codes]
        return coordinates, column

    def add_column(self, column: np.ndarray, groups: Partition) -> list[np.ndarray]:
        """Extend the basis to span `column` within each of `groups`, and return its coordinates."""
        coordinates, remainder = self.project_column(column)
        norms = np.sqrt(np.bincount(groups.codes, remainder**2))
        norms[norms <= _RANK_TOLERANCE * np.sqrt(np.bincount(groups.codes, column**2))] = 0
        if self.vectors and not norms.any():
            return coordinates
        self.vectors.append((remainder / np.where(norms > 0, norms, np.inf)[groups.codes], groups))
        return [*coordinates, norms]


class _SampledTerm(NamedTuple):
    """`column * effects[groups]`, for effects that are not marginalised, or a nonlinear term with a group per row."""

    column: np.ndarray
    effects: Node
    groups: np.ndarray


def reduce_rows(mixed: MixedModel) -> ReducedRows:
    root_weights = np.sqrt(mixed.powers) / mixed.relative_sds
    groups, basis = mixed.levels[0].groups, _Basis()
    parents = mixed.levels[1].groups if len(mixed.levels) > 1 else Partition(np.zeros_like(groups.codes))
    columns = [root_weights * column for level in mixed.levels for column in level.columns]
    own_count = len(mixed.levels[0].columns)
    loadings = {
        (a, t): coordinate
        for t, column in enumerate(columns)
        for a, coordinate in enumerate(basis.add_column(column, groups if t < own_count else parents))
    }
    row_count = sum(partition is groups for _, partition in basis.vectors)  # of each group

    dense_columns, coefficients, terms = _split_fixed_part(mixed)
    projections = [basis.project_column(root_weights * column) for column in dense_columns]
    dense = [np.column_stack([x[a] for x, _ in projections]) for a in range(len(basis.vectors))]
    keys = columns if mixed.strata is None else [*columns, mixed.strata]
    designs = _partition_groups(groups, keys)
    crossed_data = [x for term in terms for x in (root_weights * term.column, term.groups)]
    cells = (
        _partition_groups(groups, [*keys, parents.codes, *crossed_data])
        if terms or parents.count > 1
        else designs
    )
    root_sizes = np.sqrt(np.bincount(cells.codes))
    means, contrasts, contrast_designs = _rotate_cells(np.stack(dense[:row_count], 1), cells, designs)

    def build_residuals(rows: np.ndarray) -> Node:
        offset = constant(rows[:, -1].copy())
        return offset if coefficients is None else offset - constant(rows[:, :-1].copy()) @ coefficients

    # The coordinates of the sampled terms, for each cell or parent, and the coefficient of those in each row.
    cell_codes, crossed, transposed = cells.codes[groups.codes], {}, []
    for a, (vector, _) in enumerate(basis.vectors if terms else ()):
        weights, codes = (
            (vector / root_sizes[cell_codes], cell_codes) if a < row_count else (vector, parents.codes)
        )
        crossed[a] = sum((_sum_term(term, weights * root_weights, codes) for term in terms), as_node(0.0))
        transposed.append(_SampledTerm(-weights / root_weights, crossed[a], codes))

    remainders = np.column_stack([remainder for _, remainder in projections])

    def sum_squares(terms: list[_SampledTerm]) -> Node:
        residuals = build_residuals(remainders / root_weights[:, None])
        for column, effects, indices in terms:
            residuals = residuals - constant(column) * gather(effects, index_node(indices))
        return optimise_sum(square(residuals), root_weights**2)

    # By Pythagoras's theorem the coordinates can be subtracted after squaring, which merges far more rows.
    is_costly = bool(terms) and len(remainders) * (len(dense_columns) + len(terms)) > _MIN_SUBTRACTED_COST
    if mixed.strata is not None:  # every row is a group
        sum_of_squares = as_node(0.0)
    elif is_costly and _has_large_residuals(basis, remainders, terms, root_weights, mixed.response):
        sum_of_squares = sum_squares(terms) - sum(reduce_sum(square(x)) for x in crossed.values())
    else:
        sum_of_squares = sum_squares(terms + transposed)

    own, zero = range(row_count), as_node(0.0)
    by_group = gather_entries({a: crossed.get(a, zero) * (1 / root_sizes) for a in own}, cells.codes)
    return ReducedRows(
        loadings={
            (a, t): constant(x[designs.rows]) for (a, t), x in loadings.items() if a in own and x.any()
        },
        groups=Units({a: build_residuals(dense[a]) - by_group[a] for a in own}, designs.codes),
        cells=Units(
            {a: build_residuals(means[:, a]) - crossed.get(a, zero) for a in own}, designs.codes[cells.rows]
        ),
        contrasts=Units(
            {a: build_residuals(contrasts[:, a]) for a in own if len(contrasts)}, contrast_designs
        ),
        cell_groups=cells,
        design_groups=designs,
        parent_loadings={(a, t): constant(x) for (a, t), x in loadings.items() if a not in own},
        parent_residuals={
            a: build_residuals(dense[a]) - crossed.get(a, zero) for a in range(row_count, len(dense))
        },
        sum_of_squares=sum_of_squares,
    )


def _split_fixed_part(mixed: MixedModel) -> tuple[list[np.ndarray], Node | None, list[_SampledTerm]]:
    """Return the dense columns (the last is the response), their coefficients, and the sampled terms.

    One effect of each term becomes a dense coefficient, so that a large common value does not cancel in its sums.
    """
    shared, terms = list(mixed.fixed.shared), []
    for column, effects, groups in _join_nested_terms([_SampledTerm(*term) for term in mixed.fixed.grouped]):
        reference = effects[int(groups[0]) : int(groups[0]) + 1]
        shared.append((column[:, None], reference))
        if groups.min() < groups.max():
            terms.append(_SampledTerm(column, effects - reference[0], groups))
    columns = [column for matrix, _ in shared for column in matrix.T] + [mixed.response - mixed.fixed.offset]
    vectors = [vector for _, vector in shared]
    return columns, concatenate(vectors) if len(vectors) > 1 else next(iter(vectors), None), terms


def _join_nested_terms(terms: list[_SampledTerm]) -> list[_SampledTerm]:
    """Add the effects of each term to those of a finer term that has the same column, where there is one."""
    joined: list[_SampledTerm] = []
    for term in sorted(terms, key=lambda term: -len(term.effects)):
        for index, fine in enumerate(joined):
            parents = np.full(len(fine.effects), term.groups[0])
            parents[fine.groups] = term.groups
            if np.array_equal(parents[fine.groups], term.groups) and np.array_equal(fine.column, term.column):
                joined[index] = fine._replace(
                    effects=fine.effects + gather(term.effects, index_node(parents))
                )
                break
        else:
            joined.append(term)
    return joined


def _partition_groups(groups: Partition, columns: list[np.ndarray]) -> Partition:
    """Partition `groups` by the multiset of their rows of `columns`, compared by the sum of 64-bit row hashes."""
    row_hashes, hashes = np.ones(len(groups.codes), np.uint64), np.zeros(groups.count, np.uint64)
    for column in columns:
        row_hashes += (column + 0.0).view(np.uint64)
        for shift, multiplier in _HASH_ROUNDS:
            row_hashes ^= row_hashes >> np.uint64(shift)
            row_hashes *= np.uint64(multiplier)
    np.add.at(hashes, groups.codes, row_hashes)
    _, first_groups, codes = np.unique(hashes, return_index=True, return_inverse=True)
    return Partition(first_groups[codes])


def _rotate_cells(rows: np.ndarray, cells: Partition, designs: Partition) -> tuple[np.ndarray, ...]:
    """Rotate `rows` (group, row, column). Return each cell's scaled mean, the contrasts, and their designs.

    The rotation is the Householder reflection that maps a cell's constant vector to its representative group.
    """
    flat, root_sizes = rows.reshape(len(rows), -1), np.sqrt(np.bincount(cells.codes))[:, None]
    deviations = flat - flat[cells.rows][cells.codes]
    sums = np.column_stack([np.bincount(cells.codes, column) for column in deviations.T]) / root_sizes
    others = np.delete(np.arange(len(flat)), cells.rows)
    others = others[np.argsort(designs.codes[others], kind="stable")]
    contrasts = deviations[others] - (sums / (root_sizes + 1))[cells.codes[others]]

    counts = np.bincount(designs.codes[others], minlength=designs.count)
    starts, is_kept = np.cumsum(counts) - counts, np.ones(len(others), bool)
    for design in np.flatnonzero(counts > rows.shape[1]):
        block = slice(starts[design], starts[design] + counts[design])
        is_varying = np.abs(contrasts[block]).max(0) > _RANK_TOLERANCE * np.abs(flat[others[block]]).max(0)
        upper = np.linalg.qr(contrasts[block, is_varying], mode="r")
        contrasts[block] = 0
        contrasts[block][: len(upper), is_varying] = upper
        is_kept[block][len(upper) :] = False
    shape = (-1, *rows.shape[1:])
    means = root_sizes * flat[cells.rows] + sums
    return means.reshape(shape), contrasts[is_kept].reshape(shape), designs.codes[others[is_kept]]


def _sum_term(term: _SampledTerm, weights: np.ndarray, codes: np.ndarray) -> Node:
    """Return the sum of `weights` times `term` over the rows of each of `codes`, with one product per distinct pair.

    The products of each code are padded to chunks of equal width, which are summed in registers.
    """
    pairs, inverse = np.unique(codes * len(term.effects) + term.groups, return_inverse=True)
    targets, sources = np.divmod(pairs, len(term.effects))
    counts = np.bincount(targets)
    width = min(
        range(1, _MAX_CHUNK_WIDTH + 1),
        key=lambda w: np.ceil(counts / w).sum() * (w + (counts.max() > w) * 1.5),
    )
    chunk_counts = -(-counts // width)
    first_slots = width * (np.cumsum(chunk_counts) - chunk_counts) - (np.cumsum(counts) - counts)
    slots = first_slots[targets] + np.arange(len(pairs))
    chunk_targets = np.repeat(np.arange(len(counts)), chunk_counts)
    values = np.zeros((len(chunk_targets), width))
    indices = np.resize(
        sources, values.shape
    )  # padding reads various effects, as additions to one would serialise
    values.flat[slots], indices.flat[slots] = np.bincount(inverse, weights * term.column), sources
    sums = reduce_sum(constant(values) * gather(term.effects, index_node(indices)), 1)
    return scatter_entries({0: sums}, chunk_targets, len(counts))[0]


def _has_large_residuals(
    basis: _Basis,
    remainders: np.ndarray,
    terms: list[_SampledTerm],
    root_weights: np.ndarray,
    response: np.ndarray,
) -> bool:
    """Return whether backfitting leaves so much of the response that a difference of sums of squares is accurate."""
    term_bases = [_Basis() for _ in terms]
    for term_basis, term in zip(term_bases, terms, strict=True):
        term_basis.add_column(root_weights * term.column, Partition(term.groups))
    dense_basis, residuals = np.linalg.qr(remainders[:, :-1])[0], remainders[:, -1]
    for _ in range(_BACKFITTING_SWEEP_COUNT):
        for other in [*term_bases, basis]:
            residuals = other.project_column(residuals, pass_count=1)[1]
        residuals = residuals - dense_basis @ (residuals @ dense_basis)
    deviations = root_weights * (response - np.average(response, weights=root_weights**2))
    return bool(residuals @ residuals > _MIN_RESIDUAL_FRACTION * (deviations @ deviations))
