"""Moment matching: affine maps of the draws that reduce the variance of leave-one-out importance weights.

Paananen, Piironen, Bürkner and Vehtari (2021), "Implicitly adaptive importance sampling", Statistics and
Computing 31, 16. The maps act on the sampler's unconstrained coordinates.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesvet.comparison.scoring.likelihood import estimate_by_psis
from bayesvet.graph.elements import select_elements
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.node import Node
from bayesvet.posterior.posterior import Posterior
from bayesvet.stats.psis import psis

_TARGET_PARETO_K = 0.5
_MAX_TRIAL_COUNT = 12


class AffineMap(NamedTuple):
    """x -> x @ scale + shift, where a vector `scale` stands for a diagonal matrix."""

    scale: np.ndarray
    shift: np.ndarray

    def apply(self, x: np.ndarray) -> np.ndarray:
        return (x * self.scale if self.scale.ndim == 1 else x @ self.scale) + self.shift

    def invert(self, x: np.ndarray) -> np.ndarray:
        x = x - self.shift
        return x / self.scale if self.scale.ndim == 1 else x @ np.linalg.inv(self.scale)

    @property
    def log_determinant(self) -> float:
        return float(np.log(self.scale if self.scale.ndim == 1 else np.diagonal(self.scale)).sum())


def _build_matching_map(x: np.ndarray, weights: np.ndarray, moment_order: int) -> AffineMap | None:
    """Return the map that gives `x` its weighted mean (`moment_order` 0), variances (1) and covariance (2)."""
    mean, target = x.mean(axis=0), weights @ x
    scale: np.ndarray = np.ones(len(mean))
    if moment_order == 1:
        scale = np.sqrt(weights @ (x - target) ** 2) / x.std(axis=0)
    elif moment_order == 2:
        try:
            L_source, L_target = (
                np.linalg.cholesky(np.cov(x.T, ddof=0, aweights=w)) for w in (None, weights)
            )
        except np.linalg.LinAlgError:
            return None
        scale = np.linalg.solve(L_source.T, L_target.T)
    affine_map = AffineMap(scale, target - AffineMap(scale, 0 * mean).apply(mean))
    return affine_map if np.isfinite(affine_map.log_determinant) else None


class _RowTarget:
    """The log posterior and the log likelihood of one row, at any positions."""

    def __init__(
        self, posterior: Posterior, centring: np.ndarray, name: str, position: int, power: float
    ) -> None:
        self.posterior, self.centring, self.power = posterior, centring, power
        log_likelihood = posterior.model.observed[name].log_likelihood
        self._positions = np.array([position])
        self._graph = posterior.substitute_parameters([select_elements(log_likelihood, self._positions)])

    def evaluate_score(self, score: Node, x: np.ndarray) -> np.ndarray:
        """Return the row's element of the graph `score` at the positions `x`; minus infinity where it is NaN."""
        graph = self.posterior.substitute_parameters([select_elements(score, self._positions)])
        values = evaluate_batch(graph, self.posterior.bind_inputs(x, self.centring), len(x))[0][:, 0]
        return np.where(np.isnan(values), -np.inf, values)

    def evaluate_log_posterior(self, x: np.ndarray) -> np.ndarray:
        values = self.posterior.value_and_gradient(x, self.centring)[0]
        return np.where(np.isfinite(values), values, -np.inf)

    def evaluate_log_likelihood(self, x: np.ndarray) -> np.ndarray:
        """Return the row's log likelihood at `x`; 0 where it is not finite, since the posterior is zero there."""
        values = evaluate_batch(self._graph, self.posterior.bind_inputs(x, self.centring), len(x))[0][:, 0]
        return np.where(np.isfinite(values), values, 0)


@dataclass(frozen=True)
class MomentMatcher:
    """Draws as `positions` (draw, dimension), chain after chain, with their log posterior density."""

    posterior: Posterior
    centring: np.ndarray
    positions: np.ndarray
    log_density: np.ndarray

    def estimate_elpd(
        self, name: str, position: int, power: float, r_eff: float, score: Node | None
    ) -> tuple[float, float, float]:
        """Return the elpd of one row of the observed `name`, its Monte Carlo error, and the final Pareto k.

        Unlike the paper, fit the maps on half of the draws and estimate on the rest: reuse overstates the elpd by
        0.1 or more per row in 50 dimensions, undetected by k. `score` is the log score's graph; None for the
        likelihood.
        """
        row = _RowTarget(self.posterior, self.centring, name, position, power)
        half = len(self.positions) // 2
        with np.errstate(all="ignore"):
            affine_maps = _find_affine_maps(row, self.positions[:half], self.log_density[:half], r_eff)
            if not affine_maps:
                return np.nan, np.inf, np.inf
            # The split proposal (section 3.3) mixes the transformed and the original draws.
            transformed = preimages = draws = self.positions[half:]
            for forward, backward in zip(affine_maps, reversed(affine_maps), strict=True):
                transformed, preimages = forward.apply(transformed), backward.invert(preimages)
            log_density = self.log_density[half:]
            log_posterior = np.r_[row.evaluate_log_posterior(transformed), log_density]
            log_preimage_density = np.r_[log_density, row.evaluate_log_posterior(preimages)]
            log_determinant = sum(affine_map.log_determinant for affine_map in affine_maps)
            log_proposal = np.logaddexp(log_posterior, log_preimage_density - log_determinant)
            log_likelihood = row.evaluate_log_likelihood(points := np.concatenate([transformed, draws]))
            log_score = log_likelihood if score is None else row.evaluate_score(score, points)
            log_ratios = log_posterior - power * log_likelihood - log_proposal
            elpd, mcse, k = estimate_by_psis(log_ratios, log_score, r_eff)
        return float(elpd), float(mcse), float(k)


def _find_affine_maps(
    row: _RowTarget, x: np.ndarray, log_density: np.ndarray, r_eff: float
) -> list[AffineMap]:
    """Return maps that each raise the ESS of the weights, trying low moments first, until k is acceptable."""
    smoothed = psis(-row.power * row.evaluate_log_likelihood(x), r_eff)
    affine_maps: list[AffineMap] = []
    moment_order = 0
    for _ in range(_MAX_TRIAL_COUNT):
        if moment_order == (3 if x.shape[1] > 1 else 2) or (
            affine_maps and not smoothed.pareto_k > _TARGET_PARETO_K
        ):
            break
        affine_map = _build_matching_map(x, np.exp(smoothed.log_weights), moment_order)
        moment_order += 1
        if affine_map is not None:
            transformed = affine_map.apply(x)
            log_likelihood = row.power * row.evaluate_log_likelihood(transformed)
            candidate = psis(row.evaluate_log_posterior(transformed) - log_likelihood - log_density, r_eff)
            if _compute_inverse_ess(candidate.log_weights) < _compute_inverse_ess(smoothed.log_weights):
                x, smoothed, moment_order = transformed, candidate, 0
                affine_maps.append(affine_map)
    return affine_maps


def _compute_inverse_ess(log_weights: np.ndarray) -> float:
    """Return 1 / ESS of normalised weights, a less noisy objective than Pareto k."""
    return float(np.nan_to_num(np.exp(2 * log_weights).sum(), nan=np.inf))
