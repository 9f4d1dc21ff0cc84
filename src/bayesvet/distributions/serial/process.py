"""The arrangement of rows in series, and the interface of a Gaussian process over them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from bayesvet.distributions.base import Distribution
from bayesvet.distributions.real import Normal
from bayesvet.graph.analysis.row_dependence import select_rows
from bayesvet.graph.node import Node, Shape, as_node


@dataclass(frozen=True, eq=False)
class SeriesLayout:
    """The `series` code and the time of each row. Rows are in any order, and no two agree in both."""

    series: np.ndarray
    times: np.ndarray

    def __len__(self) -> int:
        return len(self.series)

    def select_rows(self, rows: np.ndarray) -> SeriesLayout:
        return SeriesLayout(self.series[rows], self.times[rows])

    @cached_property
    def order(self) -> np.ndarray:
        """The row indices, sorted by series and then by time."""
        return np.lexsort((self.times, self.series))

    @cached_property
    def ranks(self) -> np.ndarray:
        """The index of each row in `order`."""
        return np.argsort(self.order)

    @cached_property
    def positions(self) -> np.ndarray:
        """The number of earlier rows in the series of each row."""
        return self.ranks - np.searchsorted(self.series[self.order], self.series)

    @cached_property
    def gaps(self) -> np.ndarray:
        """The time since the previous row of the same series; 0 for the first row of a series."""
        return np.where(self.positions > 0, self.times - self.times[self.shift_rows(-1)], 0)

    def shift_rows(self, offset: int) -> np.ndarray:
        """Return, for each row, the row that is `offset` later in `order`. The last row is followed by the first."""
        return self.order[(self.ranks + offset) % len(self)]

    def fill_gaps(self) -> tuple[SeriesLayout, np.ndarray]:
        """Return the sorted layout with a row at every unit of time in each series, and each row's index in it."""
        counts = np.maximum(self.gaps[self.order], 1).astype(np.intp)
        ends, rows = np.cumsum(counts) - 1, np.repeat(self.order, counts)
        times = self.times[rows] + np.arange(len(rows)) - np.repeat(ends, counts)
        return SeriesLayout(self.series[rows], times), ends[self.ranks]


class Conditional(NamedTuple):
    """The normal distribution of each row, given some of the other rows."""

    mean: Node
    sd: Node


class SerialProcess(Distribution):
    """A Gaussian process with mean 0 over the rows of `layout`. Different series are independent.

    `log_density` has one term for each row, given the earlier rows, so that the terms sum to the joint density.
    """

    layout: SeriesLayout

    @property
    def batch_shape(self) -> Shape:
        return (len(self.layout),)

    def with_layout(self, layout: SeriesLayout) -> Self:
        return self._replace(layout=layout)

    def condition_on_past(self, x: Node, is_known: np.ndarray) -> Conditional:
        """Condition each row in the mask `is_known` on `x` in the earlier such rows. Other results are arbitrary."""
        raise NotImplementedError

    def condition_on_others(self, x: Node, is_known: np.ndarray) -> Conditional:
        """Condition every row on `x` in all the other rows of the mask `is_known`."""
        raise NotImplementedError

    def log_density(self, x: Node) -> Node:
        return Normal(*self.condition_on_past(x, np.ones(len(self.layout), dtype=bool))).log_density(x)

    def mean(self) -> Node:
        return as_node(0.0)


def recompute_rows(x: Node, rows: np.ndarray) -> Node:
    """Return `x[rows]` from the data of `rows`, so that a block of the result does not evaluate the whole of `x`."""
    return select_rows([x], rows)[0]
