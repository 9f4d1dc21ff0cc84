"""The marginal likelihood of a mixed model, and the conditional distribution of its effects, as graphs.

The effects are Λ e, for standard normal e. A lowest-level group's rotated rows t (see `reduction`) have the covariance
V = σ² I + G G', where G = R Λ holds their loadings on its own e. Whitened by V, they are observations of the higher
levels' e, whose precision is then I + B'B. Its Cholesky factorisation goes up the levels without fill-in, and back
substitution comes down again: without noise it gives the conditional mode, and with noise an exact draw. So

    -2 log p(y) = log |V| + log |I + B'B| + |V^-1/2 t - B mode|² + |mode|²,

plus the terms of the rows without effects (Bates, Mächler, Bolker and Walker 2015, "Fitting linear mixed-effects
models using lme4", section 3). Every square is added and no sd is inverted, so an sd near 0 is harmless.
Only the Schur complement of a middle level cancels: its relative error is about 1e-16 n (sd / σ)² for n rows.
"""

import itertools
from functools import cached_property, reduce

import numpy as np

from bayesvet.graph.node import Node, as_node, constant, index_node, substitute, variable
from bayesvet.graph.ops.elementwise import LOG_SQRT_2PI, broadcast, log, square
from bayesvet.graph.ops.structure import reduce_sum, reshape, scatter
from bayesvet.graph.passes.weighted_sums import sum_weighted
from bayesvet.posterior.marginalisation.detection import Level, MixedModel
from bayesvet.posterior.marginalisation.matrices import (
    Matrix,
    Vector,
    compute_gram_matrix,
    factorise_matrix,
    gather_entries,
    multiply_matrices,
    multiply_vector,
    scatter_entries,
    solve_triangular,
    subtract_vectors,
    sum_entries,
    transpose_matrix,
)
from bayesvet.posterior.marginalisation.reduction import Units, reduce_rows


class Elimination:
    """Eliminates the effects of `mixed`. The columns of e are numbered through all its levels, from the lowest.

    `noise` are standard normal inputs, which `build_draws` maps to a draw of the effects given the other parameters.
    """

    def __init__(self, mixed: MixedModel) -> None:
        self.mixed, self._rows = mixed, reduce_rows(mixed)
        rows, levels = self._rows, mixed.levels
        self._joined = reduce(Level.join, levels)
        ends = np.cumsum([len(level.sources) for level in levels]).tolist()
        self._columns = [
            range(end - len(level.sources), end) for level, end in zip(levels, ends, strict=True)
        ]
        self._parents = [upper.groups.codes[lower.groups.rows] for lower, upper in itertools.pairwise(levels)]
        self._response_column = ends[-1]

        self._loadings = multiply_matrices(rows.loadings, self._joined.factor)
        self._own_loadings = {(a, b): x for (a, b), x in self._loadings.items() if b in self._columns[0]}
        self._sigma = mixed.select_sigma(rows.design_groups.rows)
        self._covariance_factor = {(0, 0): 1 / self._sigma}  # for a level of rows
        if mixed.strata is None:
            covariance = compute_gram_matrix(transpose_matrix(self._own_loadings))
            pivots = range(len(rows.cells.residuals))
            self._covariance_factor, _ = factorise_matrix(covariance, square(self._sigma), pivots)
        self._factors: list[Matrix] = []  # of the precision of each higher level
        self._observations = self._eliminate_higher_levels() if self._parents else []

    def _whiten_units(self, units: Units) -> Vector:
        return solve_triangular(gather_entries(self._covariance_factor, units.designs), units.residuals)

    def _eliminate_higher_levels(self) -> list[tuple[Matrix, Vector, np.ndarray]]:
        """Set `_factors`. Return the observations of those levels, as (loadings B, whitened residuals, parents)."""
        rows, levels, last = self._rows, self.mixed.levels, self._response_column
        whitened: Matrix = {}
        for b in range(self._columns[0].stop, last):
            column = {a: x for (a, k), x in self._loadings.items() if k == b}
            whitened |= {(a, b): x for a, x in solve_triangular(self._covariance_factor, column).items()}
        sizes, count = np.bincount(rows.cell_groups.codes).astype(float), levels[1].groups.count
        root_sizes, reciprocal = constant(np.sqrt(sizes)), 1 / self.mixed.sigma
        cell_loadings = {
            key: root_sizes * x for key, x in gather_entries(whitened, rows.cells.designs).items()
        }
        parent_factor = {key: reciprocal * x for key, x in self._joined.factor.items()}
        parent_residuals = {a: reciprocal * x for a, x in rows.parent_residuals.items()}
        observations = [
            (cell_loadings, self._whiten_units(rows.cells), self._parents[0][rows.cell_groups.rows]),
            (multiply_matrices(rows.parent_loadings, parent_factor), parent_residuals, np.arange(count)),
        ]

        # The residuals are a last column, so that the factor's last row is the forward substitution.
        entries: list[tuple[tuple[int, int], Node]] = []
        for loadings, residuals, parents in observations:
            gram = compute_gram_matrix(loadings | {(a, last): x for a, x in residuals.items()})
            entries += scatter_entries(gram, parents, count).items()
        precision = sum_entries(entries)
        for index, columns in enumerate(self._columns[1:], start=1):
            if index > 1:
                precision = scatter_entries(precision, self._parents[index - 1], levels[index].groups.count)
            factor, precision = factorise_matrix(precision, as_node(1.0), columns)
            self._factors.append(factor)
        return observations

    def _substitute_back(self, noise: Vector) -> tuple[Vector, Vector]:
        """Return the higher levels' e for `noise`: by their own groups, and by those of the second level."""
        values: Vector = {}
        inherited: Vector = {}
        for index, factor in reversed(list(enumerate(self._factors, start=1))):
            inherited = gather_entries(inherited, self._parents[index]) if inherited else {}
            known = inherited | {self._response_column: as_node(-1.0)}
            right = multiply_vector(transpose_matrix(factor), known)
            right = {b: noise.get(b, as_node(0.0)) - right.get(b, 0.0) for b in self._columns[index]}
            solution = solve_triangular(factor, right, is_transposed=True)
            values, inherited = values | solution, inherited | solution
        return values, inherited

    @cached_property
    def log_likelihood(self) -> Node:
        """The log density of the recorded response, with its powers, given the parameters that are not marginalised."""
        mixed, rows = self.mixed, self._rows
        modes, by_parent = self._substitute_back({})
        residuals = [self._whiten_units(rows.contrasts)] if rows.contrasts.residuals else []
        residuals += [
            subtract_vectors(observed, multiply_vector(loadings, gather_entries(by_parent, parents)))
            for loadings, observed, parents in self._observations
        ] or [self._whiten_units(rows.cells)]
        squares = sum(reduce_sum(square(x)) for vector in [modes, *residuals] for x in vector.values())
        result = -0.5 * squares
        factors = [
            (x, np.ones(level.groups.count)) for x, level in zip(self._factors, mixed.levels[1:], strict=True)
        ]
        if mixed.strata is None:
            factors.append((self._covariance_factor, np.bincount(rows.groups.designs).astype(float)))
            # The σ of the whitened rows is part of log |V|.
            whitened_count = len(rows.groups.designs) * len(rows.groups.residuals)
            result -= (float(mixed.powers.sum()) - whitened_count) * log(mixed.sigma)
            result -= 0.5 * rows.sum_of_squares / square(mixed.sigma)
        else:
            result -= sum_weighted(log(self._sigma), np.bincount(rows.groups.designs, mixed.powers))
        for factor, counts in factors:
            diagonal = (broadcast(x, counts.shape) for (i, j), x in factor.items() if i == j)
            result += sum(sum_weighted(log(x), counts) for x in diagonal)
        log_constants = mixed.log_jacobians - np.log(mixed.relative_sds) - LOG_SQRT_2PI
        return result + float(mixed.powers @ log_constants)

    @cached_property
    def _precision_factor(self) -> Matrix:
        """The factor of I + G'G / σ², the precision of a lowest-level group's e given all else, for each group."""
        scaled = {key: x * (1 / self.mixed.sigma) for key, x in self._own_loadings.items()}
        factor, _ = factorise_matrix(compute_gram_matrix(scaled), as_node(1.0), self._columns[0])
        return gather_entries(factor, self._rows.groups.designs)

    @cached_property
    def _column_noise(self) -> Vector:
        pairs = zip(self.mixed.levels, self._columns, strict=True)
        return {b: variable("noise", (level.groups.count,)) for level, columns in pairs for b in columns}

    def _solve_effects(self, noise: Vector) -> Vector:
        """Return each column of e, by group, for `noise`. Missing noise is 0."""
        groups = self._rows.groups
        values, by_parent = self._substitute_back(noise)
        inherited = gather_entries(by_parent, self._parents[0]) if by_parent else {}
        loadings = gather_entries(self._loadings, groups.designs)
        residuals = subtract_vectors(groups.residuals, multiply_vector(loadings, inherited))
        scaled = {(b, a): x * (1 / square(self.mixed.sigma)) for (a, b), x in self._own_loadings.items()}
        potential = multiply_vector(gather_entries(scaled, groups.designs), residuals)
        forward = solve_triangular(self._precision_factor, potential)
        right = {b: forward.get(b, as_node(0.0)) + noise.get(b, 0.0) for b in self._columns[0]}
        return values | solve_triangular(self._precision_factor, right, is_transposed=True)

    def build_row_moments(self, indices: np.ndarray) -> tuple[Node, Node]:
        """Return the conditional residual, and variance of the mean, of each of `mixed.rows[indices]`."""
        mixed, zero = self.mixed, as_node(0.0)
        codes = [level.groups.codes[indices] for level in mixed.levels]
        columns = {t: constant(column[indices]) for t, column in enumerate(self._joined.columns)}
        loadings = multiply_vector(transpose_matrix(self._joined.factor), columns)
        modes = self._solve_effects({})
        summands = [constant(x[indices]) @ coefficients for x, coefficients in mixed.fixed.shared]
        summands += [constant(x[indices]) * u[groups[indices]] for x, u, groups in mixed.fixed.grouped]
        for level_codes, level_columns in zip(codes, self._columns, strict=True):
            summands += [
                loadings[b] * broadcast(modes[b], self._column_noise[b].shape)[level_codes]
                for b in level_columns
            ]

        # The variance is |L^-1 loadings|², for the factor L of the precision of all e. Its first block below
        # the diagonal is G_higher' G L_1^-T / σ².
        factor = gather_entries(self._precision_factor, codes[0])
        whitened = solve_triangular(factor, loadings)
        group_loadings = gather_entries(self._loadings, self._rows.groups.designs[codes[0]])
        rows = multiply_vector(group_loadings, solve_triangular(factor, whitened, is_transposed=True))
        explained = multiply_vector(
            transpose_matrix(group_loadings), {a: x / square(mixed.sigma) for a, x in rows.items()}
        )
        for level_codes, level_factor in zip(codes[1:], self._factors, strict=True):
            factor = gather_entries(level_factor, level_codes)
            loadings = subtract_vectors(loadings, explained)
            whitened |= (solution := solve_triangular(factor, loadings))
            explained = multiply_vector(factor, solution)
        residuals = constant((mixed.response - mixed.fixed.offset)[indices]) - sum(summands, zero)
        return residuals, broadcast(sum(map(square, whitened.values()), zero), indices.shape)

    def _list_elements(self, name: str) -> dict[int, np.ndarray]:
        """Return, for each column of e that belongs to the parameter `name`, its element in each group."""
        return {
            b: elements[level.groups.rows]
            for level, columns in zip(self.mixed.levels, self._columns, strict=True)
            for b, (source, elements) in zip(columns, level.sources, strict=True)
            if source is self.mixed.effects[name].standard
        }

    def _assemble_array(self, name: str, columns: Vector, others: Node | None = None) -> Node:
        """Return an array like the parameter `name` from `columns`, and `others` (or 0) where no row depends on it."""
        parameter, elements = self.mixed.effects[name].parameter, self._list_elements(name)
        parts = [(broadcast(columns[b], indices.shape), indices) for b, indices in elements.items()]
        if others is not None:
            parts.append(
                (others, np.delete(np.arange(parameter.node.size), np.concatenate([*elements.values()])))
            )
        arguments = [x for values, indices in parts if indices.size for x in (values, index_node(indices))]
        return reshape(scatter(arguments, (parameter.node.size,)), parameter.shape)

    @cached_property
    def _prior_noise(self) -> dict[str, Node]:
        """For each parameter, the e of its elements on which no row depends, such as those of held-out groups."""
        counts = {
            name: effects.parameter.node.size - sum(map(len, self._list_elements(name).values()))
            for name, effects in self.mixed.effects.items()
        }
        return {name: variable("noise", (count,)) for name, count in counts.items() if count}

    @property
    def noise(self) -> list[Node]:
        return [*self._column_noise.values(), *self._prior_noise.values()]

    def build_draws(self) -> dict[Node, Node]:
        """Return each marginalised parameter as a graph over `noise` and the parameters of its prior and likelihood."""
        columns, draws = self._solve_effects(self._column_noise), {}
        for name, effects in self.mixed.effects.items():
            standard = self._assemble_array(name, columns, self._prior_noise.get(name))
            (draws[effects.parameter.node],) = substitute([effects.value], {effects.standard: standard})
        return draws

    def build_fractions(self) -> dict[str, Node]:
        """Return, by parameter, the fraction of each element's conditional precision that is due to the data."""
        factors = [self._precision_factor, *self._factors]
        fractions = {i: 1 - square(x) for factor in factors for (i, j), x in factor.items() if i == j}
        return {name: self._assemble_array(name, fractions) for name in self.mixed.effects}
