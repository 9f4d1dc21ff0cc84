"""Maximises the evidence lower bound, ELBO = E_q[log p(x)] + entropy(q), over normal distributions q.

The expectation is an average over fixed draws z, with x = mean + factor z (Giordano, Ingram and Broderick 2024,
arXiv:2304.05527). That makes the objective smooth and deterministic, so line searches replace learning rates.
With g = factor' grad log p(x), the optimum has E[g] = 0 and -E[g z'] = I. By Stein's lemma -E[g z'] is the mean
curvature of -log p in units of q, which gives Newton steps that do not depend on the parameters' scales.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesvet.inference.approximate.gaussians import Gaussian, order_by_size
from bayesvet.inference.density import Density

_MIN_CURVATURE = math.exp(-3)  # in one step, a standard deviation grows by a factor of at most exp(1.5)
_MAX_UNCHECKED_SLOPE = 0.05
_HISTORY_LENGTH = 30
_MAX_BLOCK_SIZE = 150


@dataclass(frozen=True)
class ElboEstimate:
    """The ELBO of `q`, minus infinity if it is not finite at some draw, and the gradients of log p at the draws."""

    q: Gaussian
    elbo: float
    gradients: np.ndarray


@dataclass(frozen=True)
class AscentResult:
    """The final `q`, the ELBO before and after each step, and whether the predicted gain fell below tolerance."""

    q: Gaussian
    trace: list[float]
    is_stationary: bool


def maximise_elbo(
    density: Density,
    q: Gaussian,
    noise: np.ndarray,
    tolerance: float,
    steps: int,
    preconditioner: Preconditioner | None,
) -> AscentResult:
    """Ascend from `q` until the predicted gain is below `tolerance` nats. A mean field needs a `preconditioner`.

    A short final step is accepted without evaluation, which saves a pass over the data.
    """
    objective = _Objective(density, noise)
    current = objective.find_finite_start(q)
    if current.elbo == -math.inf:
        return AscentResult(q, [-math.inf], False)
    method = _NaturalGradient(noise) if preconditioner is None else _QuasiNewton(noise, preconditioner)
    trace = [current.elbo]
    for _ in range(steps):
        slope, path = method.compute_direction(current)
        if slope / 2 < tolerance:
            return AscentResult(path(1) if slope < _MAX_UNCHECKED_SLOPE else current.q, trace, True)
        improved = objective.search_line(current, slope, path)
        has_stalled = improved is None or improved.elbo - current.elbo < slope / 100
        if has_stalled and slope < 2 * _MAX_UNCHECKED_SLOPE:
            return AscentResult(current.q, trace, True)  # the slope stays positive at a kink
        if improved is None and not method.clear_history():
            break
        if improved is not None:
            current = improved
            trace.append(current.elbo)
    return AscentResult(current.q, trace, False)


@dataclass(frozen=True)
class Preconditioner:
    """The inverse of the block of -Hessian at `indices`, scaled to a unit diagonal, and where it was estimated."""

    indices: np.ndarray
    inverse: np.ndarray
    density: Density
    centring: np.ndarray
    q: Gaussian

    @classmethod
    def estimate(cls, density: Density, q: Gaussian) -> Preconditioner:
        """Estimate the block of the smallest parameters by finite differences of gradients at `q.mean`."""
        ends = np.cumsum(sorted(node.size for node in density.posterior.free.values()))
        indices = order_by_size(density.posterior)[: ends[ends <= _MAX_BLOCK_SIZE].max(initial=0)]
        points, steps = np.tile(q.mean, (len(indices) + 1, 1)), 1e-3 * q.sd[indices]
        points[np.arange(len(indices)), indices] += steps
        gradients = density.value_and_gradient(points)[1][:, indices]
        hessian = (gradients[-1] - gradients[:-1]) / steps[:, None]
        scale = np.sqrt(np.abs(np.diag(hessian)))
        normalised = np.nan_to_num((hessian + hessian.T) / 2 / np.outer(scale, scale), posinf=0, neginf=0)
        np.fill_diagonal(normalised, 1)
        values, eigenvectors = np.linalg.eigh(normalised)
        inverse = eigenvectors / np.maximum(np.abs(values), 1e-8) @ eigenvectors.T
        return cls(indices, inverse, density, density.centring, q)


type Path = Callable[[float], Gaussian]  # from the current q at 0 to the end of a full step at 1


class _Objective:
    def __init__(self, density: Density, noise: np.ndarray) -> None:
        self.density, self.noise = density, noise

    def evaluate(self, q: Gaussian) -> ElboEstimate:
        values, gradients = self.density.value_and_gradient(q.transform(self.noise))
        elbo = float(values.mean()) + q.entropy
        is_finite = math.isfinite(elbo) and np.abs(gradients).max() < 1e100 and q.sd.max() < 1e50
        return ElboEstimate(q, elbo if is_finite else -math.inf, gradients)

    def find_finite_start(self, q: Gaussian) -> ElboEstimate:
        """Evaluate `q`, shrinking its scale until all draws have a finite density."""
        for multiplier in (1, 0.7, 0.3, 0.1, 1e-2, 1e-4, 1e-8):
            if (result := self.evaluate(q.rescale(multiplier))).elbo > -math.inf:
                break
        return result

    def search_line(self, start: ElboEstimate, slope: float, path: Path) -> ElboEstimate | None:
        """Backtrack by quadratic interpolation until the Armijo condition holds, with coefficient 0.1."""
        length = 1.0
        for _ in range(25):
            trial = self.evaluate(path(length))
            gain = trial.elbo - start.elbo
            if gain > 0.1 * length * slope:
                return trial
            length *= float(np.clip(0.5 * length * slope / (length * slope - gain), 0.1, 0.6))
        return None


def _compute_log_sd_step(curvature: np.ndarray) -> np.ndarray:
    """Return the change of a log standard deviation that brings `curvature`, in units of q, to 1."""
    return -0.5 * np.log(np.maximum(curvature, _MIN_CURVATURE))


class _NaturalGradient:
    """Full rank: with C = -E[g z'], factor <- factor C^(-1/2) and mean <- mean + factor C^(-1) E[g].

    For a normal posterior, one such step is exact.
    """

    def __init__(self, noise: np.ndarray) -> None:
        self._noise = noise

    def compute_direction(self, current: ElboEstimate) -> tuple[float, Path]:
        """Return the directional derivative of the ELBO, and the search path."""
        q, whitened = current.q, current.gradients @ current.q.factor
        moments = whitened.T @ self._noise / len(whitened)
        curvatures, eigenvectors = np.linalg.eigh(-(moments + moments.T) / 2)
        gradient = whitened.mean(axis=0) @ eigenvectors
        shift = gradient / np.maximum(np.abs(curvatures), _MIN_CURVATURE)
        log_step, factor = _compute_log_sd_step(curvatures), q.factor @ eigenvectors

        def path(t: float) -> Gaussian:
            return Gaussian(q.mean + t * (factor @ shift), (factor * np.exp(t * log_step)) @ eigenvectors.T)

        return float(gradient @ shift + (1 - curvatures) @ log_step), path

    def clear_history(self) -> bool:
        return False


class _QuasiNewton:
    """Mean field: L-BFGS in the means and log sds (Nocedal and Wright 2006, algorithm 7.4).

    Its initial inverse Hessian is renewed at each step from the diagonal of -E[g z']. The means of the smallest
    parameters, among which collinear predictors make narrow ridges, also get their correlations.
    """

    def __init__(self, noise: np.ndarray, preconditioner: Preconditioner) -> None:
        self._noise, self._preconditioner = noise, preconditioner
        self._history: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_HISTORY_LENGTH)
        self._previous: tuple[np.ndarray, np.ndarray] | None = None

    def compute_direction(self, current: ElboEstimate) -> tuple[float, Path]:
        """Return the directional derivative of the ELBO, and the search path."""
        q, size = current.q, len(current.q.mean)
        curvature = -np.einsum("si,si->i", current.gradients, self._noise) * q.factor / len(self._noise)
        point = np.concatenate([q.mean, np.log(q.factor)])
        gradient = np.concatenate([current.gradients.mean(axis=0), 1 - curvature])
        self._update_history(point, gradient)

        step, alphas = gradient.copy(), []
        for displacement, change, product in reversed(self._history):
            alphas.append(displacement @ step / product)
            step -= alphas[-1] * change
        step = self._precondition(step, q, curvature)
        for (displacement, change, product), alpha in zip(self._history, reversed(alphas), strict=True):
            step += (alpha - change @ step / product) * displacement
        step /= max(1, step[size:].max() / 2)

        def path(t: float) -> Gaussian:
            return Gaussian(q.mean + t * step[:size], q.factor * np.exp(t * step[size:]))

        slope = float(gradient @ step)
        return slope if slope >= 0 else math.inf, path

    def _precondition(self, vector: np.ndarray, q: Gaussian, curvature: np.ndarray) -> np.ndarray:
        mean_part, sd_part = np.split(vector, 2)
        scale = q.factor / np.sqrt(np.maximum(np.abs(curvature), 1))
        shift = scale * mean_part
        indices = self._preconditioner.indices
        shift[indices] = self._preconditioner.inverse @ shift[indices]
        excess = 1 - curvature
        gains = np.where(np.abs(excess) > 1e-6, _compute_log_sd_step(curvature) / excess, 0.5)
        return np.concatenate([scale * shift, gains * sd_part])

    def _update_history(self, point: np.ndarray, gradient: np.ndarray) -> None:
        if self._previous is not None:
            displacement, change = point - self._previous[0], self._previous[1] - gradient
            if np.abs(np.split(displacement, 2)[1]).max() > 1:  # the stored curvature is stale
                self._history.clear()
            elif (product := float(displacement @ change)) > 0:
                self._history.append((displacement, change, product))
        self._previous = point, gradient

    def clear_history(self) -> bool:
        """Clear the L-BFGS history, and return whether it had any entries."""
        had_history = bool(self._history)
        self._history.clear()
        return had_history
