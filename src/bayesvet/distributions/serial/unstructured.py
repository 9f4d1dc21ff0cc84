"""A process with a free correlation between each pair of a few visits, any of which a series may miss.

The conditional distributions come from the sweep operator (Goodnight 1979, The American Statistician 33, 149-158),
which is applied once for each distinct pattern of known visits.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.array_supports import CorrelationFactors
from bayesvet.distributions.serial.process import Conditional, SerialProcess, SeriesLayout, recompute_rows
from bayesvet.graph.node import Node, Shape, as_node
from bayesvet.graph.ops.elementwise import broadcast, sqrt, where
from bayesvet.graph.ops.structure import reduce_sum, reshape, stack


class Unstructured(SerialProcess):
    """The process of variance 1 whose correlation matrix has the factor `cholesky`. Times are indices of its rows."""

    def __init__(self, cholesky: ArrayLike, layout: SeriesLayout) -> None:
        self.cholesky = self.argument("cholesky", cholesky, CorrelationFactors())
        self.layout = layout

    def _tabulate_rows(self, is_known: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the known row at each (series, visit), or -1, and the series and the visit of every row."""
        series, visits = self.layout.series, self.layout.times.astype(np.intp)
        rows = np.full((series.max() + 1, self.cholesky.shape[-1]), -1)
        rows[series[is_known], visits[is_known]] = np.flatnonzero(is_known)
        return rows, series, visits

    def _iterate_sweeps(self, patterns: np.ndarray) -> Iterator[Node]:
        """Yield the matrices (pattern, visit, visit) swept on the known ones of the first 0, 1, ..., K visits.

        Between swept visits a matrix holds minus the precision. The row of any other visit holds its regression
        coefficients on the swept ones and, on the diagonal, its residual variance.
        """
        yield (matrices := broadcast(self.cholesky @ self.cholesky.T, (len(patterns), *self.cholesky.shape)))
        for visit, unit in enumerate(np.eye(patterns.shape[1])):
            row, is_swept = matrices[:, visit] - unit, 1.0 * patterns[:, visit, None]
            scaled = row * (is_swept / matrices[:, visit, visit, None])
            matrices = matrices - scaled[..., None] * row[:, None] - 2 * is_swept[..., None] * np.diag(unit)
            yield matrices

    def condition_on_past(self, x: Node, is_known: np.ndarray) -> Conditional:
        rows, series, visits = self._tabulate_rows(is_known)
        size = rows.shape[1]
        # Visits after the last known one affect no result, so all series that only drop out share one pattern.
        is_trailing = np.cumsum(rows[:, ::-1] >= 0, axis=1)[:, ::-1] == 0
        patterns, pattern_codes = np.unique((rows >= 0) | is_trailing, axis=0, return_inverse=True)
        sweeps = zip(range(size), self._iterate_sweeps(patterns), strict=False)
        table = stack([matrices[:, visit] for visit, matrices in sweeps], 1)
        weights = reshape(table * (patterns[:, None] * np.tri(size, k=-1)), (-1, size))
        sds, entries = sqrt(reshape(_get_diagonals(table), -1)), pattern_codes[series] * size + visits
        terms = (weights[:, j][entries] * x[np.maximum(rows[series, j], 0)] for j in range(size - 1))
        return Conditional(sum(terms, as_node(0.0)), sds[entries])

    def condition_on_others(self, x: Node, is_known: np.ndarray) -> Conditional:
        rows, series, visits = self._tabulate_rows(is_known)
        size = rows.shape[1]
        patterns, pattern_codes = np.unique(rows >= 0, axis=0, return_inverse=True)
        *_, matrices = self._iterate_sweeps(patterns)
        diagonals = _get_diagonals(matrices)
        variances = where(patterns, -1 / diagonals, diagonals)
        table = matrices * where(patterns, variances, 1)[..., None] * (patterns[:, None] * (1 - np.eye(size)))
        weights, entries = reshape(table, (-1, size)), pattern_codes[series] * size + visits
        terms = (
            weights[:, j][entries] * recompute_rows(x, np.maximum(rows[series, j], 0)) for j in range(size)
        )
        return Conditional(sum(terms, as_node(0.0)), sqrt(reshape(variances, -1))[entries])

    def compute_validity(self) -> Node:
        """The factor is a parameter with this support, so it needs no check."""
        return as_node(1.0)

    def variance(self) -> Node:
        return as_node(1.0)

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        rows, series, visits = self._tabulate_rows(np.ones(len(self.layout), dtype=bool))
        factors = np.swapaxes(self.cholesky[..., 0, :, :], -1, -2)
        return (rng.standard_normal((*size[:-1], *rows.shape)) @ factors)[..., series, visits]


def _get_diagonals(matrices: Node) -> Node:
    return reduce_sum(matrices * np.eye(matrices.shape[-1]), -1)
