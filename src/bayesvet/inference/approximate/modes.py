"""Newton's method for the mode of a log density, in all its coordinates or with some of them integrated out."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bayesvet.inference.approximate.gaussians import Gaussian
from bayesvet.inference.density import Density
from bayesvet.inference.hessian import Hessian

_MAX_NEWTON_STEPS = 100
_MIN_CURVATURE = 1e-13  # of a Hessian scaled to a unit diagonal; smaller values are rounding error
_DIFFERENCE_STEP = 1e-3  # standard deviations


@dataclass
class NoModeError(Exception):
    """`reason` is a format string for the names of the parameters that dominate `direction`."""

    reason: str
    direction: np.ndarray


class LogDensity(Protocol):
    def evaluate(self, point: np.ndarray) -> float:
        """Return the log density at `point`, or minus infinity where it is undefined."""

    def differentiate(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the log density, its gradient and its Hessian at `point`."""


def fit_normal_at_mode(target: LogDensity, start: Gaussian, tolerance: float) -> Gaussian:
    """Return N(mode, (-Hessian)^-1), with the Hessian taken within `tolerance` standard deviations of the mode.

    Eigenvalues are replaced by their absolute values, so that every Newton step is an ascent direction.
    """
    point = start.mean
    for _ in range(_MAX_NEWTON_STEPS):
        lp, gradient, hessian = target.differentiate(point)
        if not math.isfinite(lp + gradient.sum() + hessian.sum()):
            is_non_finite = ~np.isfinite(gradient + np.diag(hessian))
            raise NoModeError("the second derivative is not finite in {}", is_non_finite.astype(float))
        factor, flat_direction = _compute_inverse_root(-hessian, start.sd)
        whitened = gradient @ factor
        step, decrement = factor @ whitened, float(whitened @ whitened)
        has_converged = decrement < tolerance**2
        next_point = None if has_converged else _search_line(target, point, step, lp, decrement)
        if next_point is not None:
            point = next_point
        elif flat_direction is not None:
            raise NoModeError("the log density has no negative curvature in {}", flat_direction)
        elif has_converged or decrement < 1e-4:  # the remaining gain is below rounding error
            return Gaussian(point + step, factor)
        else:
            raise NoModeError("the maximum is at a kink or boundary in {}", step / start.sd)
    raise NoModeError("there is no mode, as the density increases along {}", (point - start.mean) / start.sd)


def _compute_inverse_root(
    precision: np.ndarray, fallback_sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return F with F F' = |precision|^-1, and a direction of non-positive curvature if there is one."""
    diagonal = np.abs(np.diag(precision))
    scale = np.where(diagonal > 0, diagonal**-0.5, fallback_sd)
    scaled = precision * scale * scale[:, None]
    try:
        lower = np.linalg.cholesky(scaled)
        if np.diag(lower).min() ** 2 > _MIN_CURVATURE:
            return scale[:, None] * np.linalg.inv(lower.T), None
    except np.linalg.LinAlgError:
        pass
    eigenvalues, eigenvectors = np.linalg.eigh(scaled)
    roots = np.sqrt(np.maximum(np.abs(eigenvalues), _MIN_CURVATURE))
    return scale[:, None] * eigenvectors / roots, eigenvectors[:, 0]


def _search_line(
    target: LogDensity, point: np.ndarray, step: np.ndarray, lp: float, decrement: float
) -> np.ndarray | None:
    """Backtrack until the Armijo condition holds. If `decrement` is near rounding error, accept the full step."""
    if decrement < 1e-8:
        return point + step
    for length in 0.4 ** np.arange(30):
        if lp + 0.01 * length * decrement < target.evaluate(point + length * step) < math.inf:
            return point + length * step
    return None


def validate_mode(target: LogDensity, q: Gaussian) -> None:
    """Raise `NoModeError` unless the density decreases around `q.mean`; derivatives also vanish at an asymptote."""
    mode_lp, max_z_score = target.evaluate(q.mean), np.abs(q.mean / q.sd).max()
    for step in [*q.factor.T, *-q.factor.T, *([q.mean / max_z_score] if max_z_score > 0 else [])]:
        if target.evaluate(q.mean + step) > mode_lp - 1e-3:
            raise NoModeError("there is no mode, as the density does not decrease along {}", step / q.sd)


class ConditionalDensity:
    """The log density in the coordinates `indices`, with the others fixed at `position`."""

    def __init__(self, density: Density, hessian: Hessian, position: np.ndarray, indices: np.ndarray) -> None:
        self._density, self._hessian, self._position, self._indices = density, hessian, position, indices

    def embed_point(self, point: np.ndarray) -> np.ndarray:
        position = self._position.copy()
        position[self._indices] = point
        return position

    def evaluate(self, point: np.ndarray) -> float:
        return float(self._density.evaluate_log_density(self.embed_point(point)[None])[0])

    def differentiate(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        position, indices = self.embed_point(point), self._indices
        (lp,), (gradient,) = self._density.value_and_gradient(position[None])
        return (lp, gradient[indices], self._hessian.compute_matrix(position)[np.ix_(indices, indices)])


@dataclass(frozen=True)
class _Profile:
    """The conditional mode and covariance factor of the latent coordinates, and the mode's derivative."""

    position: np.ndarray
    factor: np.ndarray  # (dimension, latent)
    tangents: np.ndarray  # (dimension, outer): d position / d outer
    lp: float


class MarginalDensity:
    """The log density of the outer coordinates t, with the `latent` ones u integrated out by Laplace's method:

        M(t) = log p(t, u*) - log det(-H_uu) / 2 + constant,  at the mode u* given t

    (Tierney and Kadane 1986). A hierarchy's joint density has no mode, or one far from its mass; M has a good one.
    """

    def __init__(self, density: Density, hessian: Hessian, start: Gaussian, latent: np.ndarray) -> None:
        self._density, self._hessian, self._sd, self._latent = density, hessian, start.sd, latent
        self._identity = np.eye(len(start.mean))
        self.outer = np.setdiff1d(np.arange(len(start.mean)), latent)
        self._base = _Profile(start.mean, self._identity[:, latent], self._identity[:, self.outer], -math.inf)

    def _compute_profile(self, point: np.ndarray) -> _Profile:
        """Find the conditional mode u* at `point`, starting from its linear prediction from the last expansion."""
        base, latent = self._base, self._latent
        initial = base.position + base.tangents @ (point - base.position[self.outer])
        conditional = ConditionalDensity(self._density, self._hessian, initial, latent)
        try:
            inner = fit_normal_at_mode(conditional, Gaussian(initial[latent], self._sd[latent]), 1e-5)
        except NoModeError as error:
            raise NoModeError(error.reason, self._identity[:, latent] @ error.direction) from None
        position, factor = conditional.embed_point(inner.mean), np.zeros((len(initial), len(latent)))
        factor[latent] = inner.factor
        axes = self._identity[self.outer]
        tangents = axes.T + factor @ (self._hessian.multiply_rows(axes, position) @ factor).T
        return _Profile(position, factor, tangents, conditional.evaluate(inner.mean) + inner.entropy)

    def _compute_gradient(self, profile: _Profile) -> np.ndarray:
        """Return the gradient of M. That of -log det(-H_uu) / 2 is half the sum of d(H v)/dv over columns v."""
        columns = profile.factor.T
        forward = self._hessian.multiply_rows(columns, profile.position + _DIFFERENCE_STEP * columns)
        backward = self._hessian.multiply_rows(columns, profile.position - _DIFFERENCE_STEP * columns)
        gradient = self._density.value_and_gradient(profile.position[None])[1][0]
        return (gradient + (forward - backward).sum(axis=0) / (4 * _DIFFERENCE_STEP)) @ profile.tangents

    def evaluate(self, point: np.ndarray) -> float:
        try:
            return self._compute_profile(point).lp
        except NoModeError:
            return -math.inf

    def differentiate(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return M, its gradient, and its Hessian by finite differences, which avoids fourth derivatives."""
        self._base = self._compute_profile(point)
        gradient, steps = self._compute_gradient(self._base), _DIFFERENCE_STEP * self._sd[self.outer]
        perturbed = [self._compute_gradient(self._compute_profile(point + step)) for step in np.diag(steps)]
        hessian = (np.array(perturbed) - gradient) / steps[:, None]
        return self._base.lp, gradient, (hessian + hessian.T) / 2

    def build_joint(self, outer: Gaussian) -> Gaussian:
        """Return the normal in all coordinates: u given t has the covariance at the mode, and a mean linear in t."""
        profile = self._compute_profile(outer.mean)
        return Gaussian(profile.position, np.hstack([profile.tangents @ outer.factor, profile.factor]))
