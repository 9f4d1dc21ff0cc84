"""The draws of marginalised effects, and of the derived quantities that depend on them."""

import math

import numpy as np
from numpy.random import Generator

from bayesvet.compiler.ir import LANES
from bayesvet.compiler.kernel import Kernel, to_lanes
from bayesvet.graph.node import Node
from bayesvet.graph.passes.simplification import simplify
from bayesvet.models.evaluation import GraphFunction, unflatten_points
from bayesvet.posterior.posterior import Posterior
from bayesvet.rng.ziggurat import create_state, next_normals
from bayesvet.runtime.threads import split_row_blocks, thread_map
from bayesvet.stats.row_blocks import transpose_tiled

EFFECT_COST = 100  # operations to draw and store one effect
_MIN_LANE_ELEMENTS = 2**19  # of noise in the whole run, from which it is generated in the kernel's own layout
_ELEMENTS_PER_TASK, _ELEMENTS_PER_CALL = 2**20, 2**16


class EffectDraws:
    """The variables `nodes` as `values` (chain, draw, element), for the leading draws of `positions`.

    They can be thousands of times as large as the positions, so they are drawn only when they are needed.
    """

    def __init__(self, posterior: Posterior, nodes: dict[str, Node], chain_count: int) -> None:
        self.posterior, self.nodes = posterior, nodes
        self.positions = np.empty((chain_count, 0, posterior.size))
        self.values = np.empty((chain_count, 0, sum(node.size for node in nodes.values())))
        self._inputs = [*posterior.free.values(), *posterior.noise]
        self._input_size = sum(node.size for node in self._inputs)
        self._function: Kernel | GraphFunction | None = None

    def select_draws(self, draws: slice) -> None:
        self.positions, self.values = self.positions[:, draws].copy(), self.values[:, draws].copy()

    def restore_values(self, values: np.ndarray) -> None:
        """Replace the draws by `values`, whose positions are never needed."""
        self.positions, self.values = np.zeros((*values.shape[:2], self.posterior.size)), values

    def complete_draws(self, draw_count: int, centring: np.ndarray, rng: Generator) -> None:
        """Extend `values` to `draw_count` draws. Each task has its own generator, whatever the number of threads."""
        (chain_count, old_count, element_count), size = self.values.shape, self.posterior.size
        if old_count >= draw_count:
            return
        positions = self.positions[:, old_count:draw_count].reshape(-1, size)
        if self._function is None:
            outputs = self.posterior.build_outputs(list(self.nodes.values()), centring)
            is_large = len(positions) * (self._input_size - size) >= _MIN_LANE_ELEMENTS
            self._function = (
                Kernel(self._inputs, simplify(outputs))
                if is_large
                else GraphFunction(outputs, len(positions))
            )
        rows = np.empty((len(positions), element_count))
        task_length = LANES * math.ceil(_ELEMENTS_PER_TASK / (LANES * element_count))
        tasks = [
            (positions[x], rows[x], create_state(rng)) for x in split_row_blocks(len(rows), 1, task_length)
        ]
        thread_map(lambda task: self._draw_rows(*task), tasks)
        values = rows.reshape(chain_count, -1, element_count)
        self.values = np.hstack([self.values, values]) if old_count else values

    def _draw_rows(self, positions: np.ndarray, rows: np.ndarray, state: np.ndarray) -> None:
        if not isinstance(self._function, Kernel):
            assert self._function is not None
            points = np.empty((len(positions), self._input_size))
            next_normals(state, points.reshape(-1))
            points[:, : self.posterior.size] = positions
            inputs = dict(zip(self._inputs, unflatten_points(points, self._inputs), strict=True))
            rows[...] = self._function.flat(inputs, len(points))
            return
        position_lanes = to_lanes(positions)
        for block in split_row_blocks(len(position_lanes), LANES * rows.shape[1], _ELEMENTS_PER_CALL):
            lanes = np.empty((block.stop - block.start, self._input_size, LANES))
            next_normals(state, lanes.reshape(-1))
            lanes[:, : self.posterior.size] = position_lanes[block]
            for batch, results in enumerate(self._function.evaluate_lanes(lanes), start=block.start):
                target = rows[batch * LANES : (batch + 1) * LANES]
                transpose_tiled(results[None, :, : len(target)], target.reshape(len(target), 1, -1))
