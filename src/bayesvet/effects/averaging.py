"""Weighted averages of a response surface over rows, in each draw, without a draws-by-rows matrix."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bayesvet.effects.rows import Population, get_codes, replace_codes
from bayesvet.errors import BayesvetWarning
from bayesvet.graph.analysis.affine import decompose_affine
from bayesvet.graph.node import CONSTANT, Node, as_node, constant, index_node, sort_nodes
from bayesvet.graph.ops.elementwise import where
from bayesvet.graph.ops.structure import gather, scatter
from bayesvet.models.evaluation import count_draws
from bayesvet.models.model import Draws
from bayesvet.models.surface import ResponseSurface, RowGraph, Slope
from bayesvet.models.surface_prediction import evaluate_graph

_BLOCK_CELL_COUNT = (
    2**18
)  # of a block's design, which then stays in the CPU cache while the draws pass over it
_MIN_BLOCK_LENGTH, _MAX_BLOCK_LENGTH = 2**7, 2**15
_MAX_NEW_EFFECT_COUNT = 2**23  # in the draws of one block
_PROBE_LENGTH = 7


@dataclass(frozen=True)
class Scenario:
    """A change to every row. The columns of `values` take those codes or numbers; then `shifts` are added."""

    values: Mapping[str, float] = field(default_factory=dict)
    shifts: Mapping[str, float] = field(default_factory=dict)


def compute_averages(
    surface: ResponseSurface,
    draws: Draws,
    population: Population,
    scenarios: Sequence[Scenario],
    slope_name: str | None = None,
) -> np.ndarray:
    """Return the average value, or its slope in the column `slope_name`, as (draw, scenario, subgroup, level)."""
    if surface.is_rowwise:
        set_names = set.intersection(*(set(scenario.values) for scenario in scenarios))
        names = [
            name for name in population.columns if name not in set_names or name in surface.recorded_names
        ]
        population = population.merge_rows(names)
    table = StackedTable(surface, population, scenarios, None if slope_name is None else Slope(slope_name))
    shape = (count_draws(draws), len(scenarios), population.subgroup_count, len(surface.levels) or 1)
    totals = np.zeros((shape[0], shape[1] * shape[2], shape[3]))
    for graph, cells, weights in table.build_blocks(shape[0]):
        unique_cells, indices = np.unique(cells, return_inverse=True)
        # Blocks share their machine code if their shapes are equal.
        cell_count = 1 << (len(unique_cells) - 1).bit_length()
        sums = sum_by_cell(graph.value.integrand, indices, weights, cell_count)
        values = evaluate_graph(surface, graph, replace(graph.value, integrand=sums), draws)
        totals[:, unique_cells] += values.reshape(shape[0], cell_count, -1)[:, : len(unique_cells)]
    return totals.reshape(shape)


@dataclass(frozen=True)
class StackedTable:
    """The rows of `population` once under each of `scenarios`. Only one block of them exists at a time."""

    surface: ResponseSurface
    population: Population
    scenarios: Sequence[Scenario]
    slope: Slope | None = None

    def build_blocks(
        self, draw_count: int, selection: np.ndarray | None = None
    ) -> Iterator[tuple[RowGraph, np.ndarray, np.ndarray]]:
        """Yield the graph of each block, with the cell (scenario and subgroup) and the weight of each row.

        `selection` holds increasing indices of the stacked rows; by default, all. The last block is padded.
        """
        population, row_count = self.population, len(self.population.labels)
        total = row_count * len(self.scenarios) if selection is None else len(selection)
        length = self._choose_block_length(total) if self.surface.is_rowwise else row_count
        start, deferred = 0, []
        while start < total:
            positions = np.arange(start, start + length)
            indices, is_counted = np.minimum(positions, total - 1), positions < total
            indices = indices if selection is None else selection[indices]
            scenario_indices, rows = np.divmod(indices, row_count)
            graph = self.build_graph(scenario_indices, rows)
            new_names = graph.parameters.keys() - self.surface.parameters.keys()
            new_count = draw_count * sum(graph.parameters[name].node.size for name in new_names)
            if new_count > _MAX_NEW_EFFECT_COUNT and length > _MIN_BLOCK_LENGTH:
                length //= 2
                continue
            if graph.is_deferred is not None:
                deferred += indices[is_counted & graph.is_deferred].tolist()
                is_counted &= ~graph.is_deferred
            cells = scenario_indices * population.subgroup_count + population.subgroups[rows]
            yield graph, cells, population.weights[rows] * is_counted
            start += length
        if deferred and self.slope is not None:
            refined = replace(self, slope=replace(self.slope, is_refined=True))
            yield from refined.build_blocks(draw_count, np.array(deferred))

    def build_graph(self, scenario_indices: np.ndarray, rows: np.ndarray) -> RowGraph:
        """Return the graph of the `rows` of the population, each under its scenario. Those are in increasing order."""
        block = self.population.select_rows(rows, self.population.weights[rows])
        codes = {name: get_codes(column).copy() for name, column in block.columns.items()}
        indices, starts, counts = np.unique(scenario_indices, return_index=True, return_counts=True)
        for index, start, count in zip(indices, starts, counts, strict=True):
            for name, value in self.scenarios[index].values.items():
                if name in codes:
                    codes[name][start : start + count] = value
            for name, shift in self.scenarios[index].shifts.items():
                codes[name][start : start + count] += shift
        columns = {name: replace_codes(column, codes[name]) for name, column in block.columns.items()}
        recorded = {name: block.columns[name] for name in self.surface.recorded_names}
        # A note reports extrapolation, in place of the warnings of splines.
        with (
            warnings.catch_warnings(action="ignore", category=BayesvetWarning),
            self.surface.explain_undefined_mean(),
        ):
            return self.surface.build_rows(columns, block.labels, recorded, self.slope)

    def _count_design_columns(self) -> int:
        """Return the number of constants that the graph holds for each row."""
        indices = np.zeros(_PROBE_LENGTH, dtype=np.intp)
        nodes = sort_nodes([replace(self, slope=None).build_graph(indices, indices).value.integrand])
        sizes = (node.size for node in nodes if node.op is CONSTANT and node.shape[:1] == (_PROBE_LENGTH,))
        return sum(sizes) // _PROBE_LENGTH + 1

    def _choose_block_length(self, total: int) -> int:
        if total <= _MIN_BLOCK_LENGTH:
            return total
        cell_count = self._count_design_columns() * (
            1 if self.slope is None else 16 if self.slope.is_refined else 4
        )
        max_length = int(np.clip(_BLOCK_CELL_COUNT // cell_count, _MIN_BLOCK_LENGTH, _MAX_BLOCK_LENGTH))
        return math.ceil(total / math.ceil(total / max_length))


def sum_by_cell(value: Node, cells: np.ndarray, weights: np.ndarray, cell_count: int) -> Node:
    """Return the sum of `weights` times `value` (row, ...) in each of the `cells`, as (cell, ...).

    The summands that are linear in the parameters are summed before any draw is seen.
    """
    if value.op is where.op and not value.args[0].shape and not value.args[2].shape:
        return where(value.args[0], sum_by_cell(value.args[1], cells, weights, cell_count), value.args[2])

    def sum_rows(node: Node, multipliers: np.ndarray) -> Node:
        products = constant(multipliers.reshape(-1, *(1,) * (node.ndim - 1))) * node
        return scatter([products, index_node(cells)], (cell_count, *node.shape[1:]))

    if value.ndim > 1 or (form := decompose_affine(value)) is None:
        return sum_rows(value, weights)
    total = as_node(np.bincount(cells, weights * form.offset, cell_count))
    for columns, coefficients in form.shared:
        sums = np.column_stack([np.bincount(cells, weights * column, cell_count) for column in columns.T])
        total = total + constant(sums) @ coefficients
    for column, effects, groups in form.grouped:
        if np.array_equal(groups, np.arange(len(effects))):
            total = total + sum_rows(effects, weights * column)
        elif cell_count * len(effects) <= 4 * len(cells):
            sums = np.bincount(cells * len(effects) + groups, weights * column, cell_count * len(effects))
            total = total + constant(sums.reshape(cell_count, -1)) @ effects
        else:
            total = total + sum_rows(gather(effects, index_node(groups)), weights * column)
    return total
