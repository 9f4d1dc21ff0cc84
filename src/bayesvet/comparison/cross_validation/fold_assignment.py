"""Assigns rows, whole groups, or the copies of weighted rows to folds."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesvet.errors import DataError

_MAX_SHUFFLED_COPIES = 10**6  # above this, copies get independent folds, whose sizes are then nearly equal


class Assignment(NamedTuple):
    """The fraction `fractions[i]` of the weight of row `rows[i]` is held out in fold `folds[i]`."""

    rows: np.ndarray
    folds: np.ndarray
    fractions: np.ndarray

    def split_by_fold(self) -> list[np.ndarray]:
        """Return the indices of the entries of each fold that has any."""
        order = np.argsort(self.folds, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.folds[order])) + 1)


@dataclass(frozen=True)
class FoldDesign:
    """The rows of positive weight, in an order that does not depend on the table's, and how to assign them.

    `weights`, `clusters` and `strata` are by row of the model. A row of weight w consists of ceil(w) equal copies.
    """

    rows: np.ndarray
    weights: np.ndarray
    clusters: np.ndarray | None
    strata: np.ndarray | None
    k: int | None

    @property
    def unit_count(self) -> int:
        """The number of groups, or else of copies."""
        if self.clusters is None:
            return int(np.ceil(self.weights).sum())
        return len(np.unique(self.clusters[self.rows]))

    @property
    def is_random(self) -> bool:
        """Whether units share folds. Otherwise each is held out alone, and there is only one assignment."""
        return self.k is not None and self.k < self.unit_count

    def assign_rows(self, rng: np.random.Generator) -> Assignment:
        """Return a random assignment. With whole-number weights it is that of the table of repeated rows."""
        import pandas as pd

        rows, copy_counts = self.rows, np.ceil(self.weights[self.rows]).astype(np.int64)
        strata = None if self.strata is None else pd.factorize(self.strata[rows])[0]
        if self.clusters is not None or copy_counts.max() == 1:
            units = np.arange(len(rows)) if self.clusters is None else pd.factorize(self.clusters[rows])[0]
            return Assignment(rows, assign_folds(units, strata, self.k, rng), np.ones(len(rows)))
        if self.k is None or not self.is_random:  # the copies of a row all have the same score
            return Assignment(rows, np.arange(len(rows)), np.ones(len(rows)))
        if self.unit_count > _MAX_SHUFFLED_COPIES:
            table = rng.multinomial(copy_counts, np.full(self.k, 1 / self.k)).ravel()
            cells, counts = np.flatnonzero(table), table[table > 0]
        else:
            copy_rows = np.repeat(np.arange(len(rows)), copy_counts)
            copy_strata = None if strata is None else strata[copy_rows]
            folds = assign_folds(np.arange(len(copy_rows)), copy_strata, self.k, rng)
            cells, counts = np.unique(copy_rows * self.k + folds, return_counts=True)
        indices, folds = np.divmod(cells, self.k)
        return Assignment(rows[indices], folds, counts / copy_counts[indices])

    def compute_held_out(self, assignment: Assignment) -> np.ndarray:
        """Return the weight that each entry of `assignment` removes from its refit."""
        weights = self.weights[assignment.rows] * assignment.fractions
        return weights if self.is_random or self.clusters is not None else np.minimum(weights, 1)


def assign_folds(
    units: np.ndarray, strata: np.ndarray | None, k: int | None, rng: np.random.Generator
) -> np.ndarray:
    """Return the fold index of each row. Shuffle `units` (codes from 0), sort by `strata`, and assign round-robin."""
    count = int(units.max()) + 1
    order = rng.permutation(count)
    if strata is not None:
        unit_strata = np.empty(count, dtype=int)
        unit_strata[units] = strata
        if (unit_strata[units] != strata).any():
            raise DataError("`stratify` varies within a group of `by`; give each group one label.")
        order = order[np.argsort(unit_strata[order], kind="stable")]
    return (np.argsort(order) % (k or count))[units]
