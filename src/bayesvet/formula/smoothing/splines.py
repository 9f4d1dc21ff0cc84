"""Penalised cubic splines of one variable, as mixed models (Wood 2017, "Generalized Additive Models", chapter 5).

Each `build_` function returns functions z_j whose penalty, the integral of the squared second derivative of
sum_j u_j z_j, is sum_j u_j^2. Independent normal u_j are then the smoothing prior.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    from scipy.interpolate import PPoly

type SplineKind = Literal["tp", "cr", "cc"]

MAX_KNOTS = 500
_KNOT_DECIMALS = 12  # Values that differ by less than this, relative to their range, are one knot.
_MIN_RELATIVE_EIGENVALUE = 1e-12
# The counts of quarters, weekdays, months, hours, weeks and days of the year.
_CALENDAR_PERIODS = (4, 7, 12, 24, 52, 53, 365, 366)


@dataclass(frozen=True)
class Margin:
    """The basis of one variable x: `null_count` unpenalised columns, 1 and perhaps x, then the penalised ones.

    The columns are [1, t, `functions`(t)] @ `transform`, for t = (x - `origin`) / `width`. `positions` are the
    distinct fitted values of t.
    """

    origin: float
    width: float
    positions: np.ndarray
    functions: PPoly
    transform: np.ndarray
    null_count: int

    @property
    def size(self) -> int:
        return self.transform.shape[1]

    def evaluate_basis(self, x: np.ndarray) -> np.ndarray:
        t = (x - self.origin) / self.width
        return np.column_stack([np.ones(len(t)), t, self.functions(t)]) @ self.transform

    def compute_quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        """Return quantiles of the distinct fitted values of x."""
        return self.origin + self.width * np.quantile(self.positions, probabilities)


def infer_period(x: np.ndarray) -> float:
    """Return the range of `x`, so that its ends are one point, or the count of calendar codes such as 1 to 12."""
    span = float(np.ptp(x))
    return span + 1 if span + 1 in _CALENDAR_PERIODS and np.all(x == np.round(x)) else span


def build_margin(
    x: np.ndarray, weights: np.ndarray, kind: SplineKind, size: int, period: float | None = None
) -> Margin:
    """Return a basis of at most `size` knots or eigenvectors for the non-constant `x`, with positive `weights`.

    Over those rows, the unpenalised columns are orthonormal, and the penalised ones are orthogonal to them.
    """
    origin, width = float(x.min()), float(period or np.ptp(x))
    t = (x - origin) / width
    positions = np.unique(np.round(t, _KNOT_DECIMALS))
    if kind == "cc":
        positions = np.append(np.unique(np.round(positions % 1, _KNOT_DECIMALS)), 1)
    size = min(size, len(positions))
    knot_count = min(MAX_KNOTS, len(positions)) if kind == "tp" else size
    knots = np.quantile(positions, np.linspace(0, 1, knot_count))
    functions = build_cyclic_spline(knots) if kind == "cc" else build_thin_plate_spline(knots, size)

    weights, penalised = weights / weights.sum(), functions(t)
    mean = weights @ t
    null_map = np.array([[1.0], [0.0]])
    if kind != "cc":
        null_map = np.column_stack([null_map, np.array([-mean, 1]) / np.sqrt(weights @ (t - mean) ** 2)])
    projection = (np.column_stack([weights, weights * t]) @ null_map).T @ penalised
    count = penalised.shape[1]
    transform = np.block(
        [[null_map, -null_map @ projection], [np.zeros((count, null_map.shape[1])), np.eye(count)]]
    )
    return Margin(origin, width, positions, functions, transform, null_map.shape[1])


def build_thin_plate_spline(knots: np.ndarray, rank: int) -> PPoly:
    """Return the thin plate regression spline of Wood (2003): a natural cubic spline, if `rank` counts all `knots`.

    With E = |x_i - x_j|^3 / 12 and its `rank` leading eigenpairs (V, D), the weights of the radial functions are
    V N, where N spans the null space of [1, x]'V. Their penalty is N'DN.
    """
    from scipy.interpolate import PPoly

    distances = knots[:, None] - knots
    eigenvalues, eigenvectors = _decompose_radial_matrix(tuple(knots))
    leading = np.argsort(-np.abs(eigenvalues))[:rank]
    vectors = eigenvectors[:, leading]
    null_basis = np.linalg.qr(vectors.T @ np.vander(knots, 2), mode="complete")[0][:, 2:]
    weights = vectors @ null_basis @ _invert_penalty(null_basis.T * eigenvalues[leading] @ null_basis)
    # The Taylor coefficients to the right of each knot. Interpolation would be unstable between close knots.
    signs = np.where(distances >= 0, 1 / 12, -1 / 12)
    pieces = np.stack(
        [count * signs * distances**power @ weights for power, count in enumerate((1, 3, 3, 1))]
    )
    pieces[:2, -1] = 0  # The spline is linear beyond its knots.
    left = np.zeros_like(pieces[:, :1])
    left[2], left[3] = pieces[2, 0], pieces[3, 0] - pieces[2, 0]
    return PPoly(
        np.concatenate([left, pieces], axis=1), np.concatenate([[knots[0] - 1], knots, [knots[-1] + 1]])
    )


@lru_cache(maxsize=4)  # Tests of larger bases, and refits, have the same knots.
def _decompose_radial_matrix(knots: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    return np.linalg.eigh(np.abs(np.subtract.outer(knots, knots)) ** 3 / 12)


def build_cyclic_spline(knots: np.ndarray) -> PPoly:
    """Return the periodic cubic splines on `knots`, of which the first and last are the same point."""
    from scipy.interpolate import CubicSpline, PPoly

    values = np.eye(len(knots))[:, 1:-1]  # Fixing the value at the ends removes the unpenalised constant.
    spline = CubicSpline(knots, values, bc_type="periodic")
    curvatures, gaps = spline(knots, 2), np.diff(knots)[:, None]
    means, changes = (curvatures[1:] + curvatures[:-1]) / 2, np.diff(curvatures, axis=0)
    penalty = (
        means.T @ (gaps * means) + changes.T @ (gaps * changes) / 12
    )  # The curvature is piecewise linear.
    return PPoly(spline.c @ _invert_penalty(penalty), knots, extrapolate="periodic")


def _invert_penalty(penalty: np.ndarray) -> np.ndarray:
    """Return A with A' `penalty` A = I, without the directions whose eigenvalues are rounding error."""
    eigenvalues, eigenvectors = np.linalg.eigh(penalty)
    is_kept = eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues.max(initial=0)
    return eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])
