"""The result of K-fold cross-validation."""

import math
from dataclasses import dataclass

import numpy as np

from bayesvet.comparison.scoring.estimate import Estimate, compute_standard_error
from bayesvet.results.formatting import format_count


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class KFold(Estimate):
    """`folds` gives the fold in which each row, or most of its weight, was held out; -1 for a weight of 0.

    The last three fields are (row, fold) if the copies of any row are in several folds, and else (row, 1): the
    weight held out, the score of one copy, and the signed part of `mcse` that comes from assigning the folds.
    """

    folds: np.ndarray
    fold_count: int
    fold_weights: np.ndarray
    fold_scores: np.ndarray
    fold_errors: np.ndarray

    @property
    def se(self) -> float:
        return compute_standard_error(self.fold_scores, self.clusters, self.fold_weights)

    def _get_extra_columns(self) -> dict[str, np.ndarray]:
        return {"fold": self.folds}

    def _format_details(self) -> str:
        groups = "" if self.clusters is None else f" of {format_count(int(self.unit_count), 'whole group')}"
        error = math.sqrt(self.weights @ self.mcse.ravel() ** 2)
        return f", in {self.fold_count:,} folds{groups}, with a Monte Carlo error of {error:.2g}"
