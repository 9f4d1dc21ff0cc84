"""The arrays from which a test quantity is computed, and the covariates that partition them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True, eq=False)
class Sample:
    """The data or a block of replicates, flattened to (draw, observation). An axis of length 1 is broadcast.

    Attributes:
        shape: that of one data set.
        mean, sd: E[y | theta] and sd[y | theta], or None if they are unknown.
        compute_theta: returns the parameters and derived quantities of the block's draws, as (draw, ...).
        quantile_residuals: the residuals of a censored response, whose `mean` then only orders the rows.
    """

    values: np.ndarray
    shape: tuple[int, ...]
    mean: np.ndarray | None = None
    sd: np.ndarray | None = None
    compute_theta: Callable[[], Mapping[str, np.ndarray]] = dict
    quantile_residuals: np.ndarray | None = None

    @cached_property
    def theta(self) -> Mapping[str, np.ndarray]:
        return self.compute_theta()

    @cached_property
    def residuals(self) -> np.ndarray:
        """Pearson residuals (y - mean) / sd, with 0 / 0 = 0; or the `values`, if the moments are unknown."""
        if self.quantile_residuals is not None:
            return self.quantile_residuals
        if self.mean is None or self.sd is None:
            return self.values
        residuals = self.values - self.mean
        return residuals / self.sd if self.sd.all() else np.where(residuals == 0, 0, residuals / self.sd)

    @cached_property
    def centred_values(self) -> np.ndarray:
        return self.values - self.values.mean(axis=-1, keepdims=True)

    @cached_property
    def centred_residuals(self) -> np.ndarray:
        return self.residuals - self.residuals.mean(axis=-1, keepdims=True)

    @cached_property
    def residual_sum_of_squares(self) -> np.ndarray:
        return np.vecdot(self.centred_residuals, self.centred_residuals)

    def select_draws(self, draws: slice) -> Sample:
        def select_theta() -> dict[str, np.ndarray]:
            return {name: values[draws] for name, values in self.theta.items()}

        mean, sd, residuals = (
            x if x is None or len(x) == 1 else x[draws] for x in (self.mean, self.sd, self.quantile_residuals)
        )
        values = self.values if len(self.values) == 1 else self.values[draws]
        return Sample(values, self.shape, mean, sd, select_theta, residuals)

    def select_groups(self, indices: np.ndarray) -> Sample:
        """Return the observations at `indices` (group, member), as (draw, group, member)."""
        mean, sd, residuals = (
            None if x is None else x[:, indices] if x.shape[1] > 1 else x[..., None]
            for x in (self.mean, self.sd, self.quantile_residuals)
        )
        return Sample(self.values[:, indices], indices.shape[1:], mean, sd, self.compute_theta, residuals)


@dataclass(frozen=True, eq=False)
class Groups:
    """A partition of the observations, indexed for reductions within groups. `codes` index `levels`."""

    codes: np.ndarray
    levels: tuple[str, ...]

    @classmethod
    def from_values(cls, values: Groups | np.ndarray) -> Groups:
        """Return one group for each distinct value."""
        if isinstance(values, Groups):
            return values
        values = values.astype(str) if values.dtype == object else values
        levels, codes = np.unique(values, return_inverse=True)
        return cls(codes, tuple(f"{x:.15g}" if isinstance(x, float) else str(x) for x in levels))

    @classmethod
    def from_tertiles(cls, values: np.ndarray) -> Groups:
        """Return the lower, middle and upper third of `values`. Tied values share a group."""
        _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        tertiles = ((np.cumsum(counts) - counts / 2) * 3 // len(values)).astype(int)
        return cls(tertiles[codes], ("1 (low)", "2 (middle)", "3 (high)")).drop_unused_levels()

    def drop_unused_levels(self) -> Groups:
        used_codes, codes = np.unique(self.codes, return_inverse=True)
        return Groups(codes, tuple(self.levels[code] for code in used_codes))

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.levels))

    @cached_property
    def order(self) -> np.ndarray:
        """The indices of the observations, sorted by group."""
        return np.argsort(self.codes, kind="stable")

    @cached_property
    def starts(self) -> np.ndarray:
        """The index in `order` of each group's first member."""
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def _members_by_size(self) -> list[np.ndarray]:
        """For each size in increasing order, the indices (group, member) of the groups that have it."""
        starts = {size: self.starts[self.sizes == size, None] for size in np.unique(self.sizes)}
        return [self.order[start + np.arange(size)] for size, start in starts.items()]

    def compute_by_group(self, compute: Callable[[Sample], np.ndarray], sample: Sample) -> np.ndarray:
        """Return `compute` of each group, as (draw, group). Groups of equal size are computed together."""
        parts = [compute(sample.select_groups(indices)) for indices in self._members_by_size]
        return np.concatenate(parts, axis=1)[:, np.argsort(np.argsort(self.sizes, kind="stable"))]


class Covariate(NamedTuple):
    """A value or a group for each observation. If `is_column`, `name` identifies it in the user's data."""

    name: str
    values: Groups | np.ndarray
    is_column: bool = True


def normalise(values: np.ndarray) -> np.ndarray:
    """Return `values` centred and scaled to a Euclidean norm of 1."""
    centred = values - values.mean()
    return centred / np.linalg.norm(centred)
