"""Bridge sampling estimate of a density's log normalising constant (the log marginal likelihood).

The estimator is the optimal bridge of Meng and Wong (1996), Statistica Sinica 6, 831-860, between the target
and a normal proposal. Warping is Warp-III of Meng and Schilling (2002), JCGS 11, 552-586. The error follows
Frühwirth-Schnatter (2004), Econometrics Journal 7, 143-167.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.errors import DataError, InferenceError, OptionError
from bayesvet.runtime.threads import split_row_blocks
from bayesvet.stats.convergence import compute_convergence, ess
from bayesvet.stats.row_blocks import to_draws_array

type LogDensity = Callable[[np.ndarray], ArrayLike]

MAX_SE = 0.25
"""Above this standard error, too few draws overlap the proposal to estimate the error itself."""
MAX_RHAT = 1.1
MIN_DRAWS = 200
MIN_ESS = 50


class Evidence(NamedTuple):
    """The log normalising constant and its Monte Carlo standard error."""

    log_value: float
    se: float


class Proposal(NamedTuple):
    """The normal distribution of `mean + z @ colour` for standard normal z; `whitening` is the inverse matrix."""

    mean: np.ndarray
    colour: np.ndarray
    whitening: np.ndarray
    log_normaliser: float


def run_bridge_sampling(
    draws: ArrayLike,
    log_density: LogDensity,
    *,
    method: str = "warp",
    proposals: int | None = None,
    seed: int | np.random.Generator | None = None,
) -> Evidence:
    """Estimate the log integral of exp(`log_density`) from its `draws` (chain, draw, d).

    `log_density` maps points (n, d) to (n,), and is called on this thread, on blocks of bounded size. It must
    be on an unconstrained scale and include Jacobians and constants. NaN at a proposed point counts as zero
    density. `method="warp"` symmetrises the density about its mean, which removes skew at twice the
    evaluations of `"normal"`. `proposals`, the proposal sample size, defaults to 4 S.

    Half of the chains (or of a single chain) fit the proposal and the others enter the estimate, because
    reusing draws biases it. The standard error accounts for autocorrelation, but not for an unvisited mode.
    Raises InferenceError if the draws are too few, have not converged, or overlap the proposal too little.
    """
    if method not in ("warp", "normal"):
        raise OptionError(f"`method` is {method!r}: choose 'warp' or 'normal'.")
    if proposals is not None and proposals < MIN_DRAWS:
        raise OptionError(f"`proposals` is {proposals}: use at least {MIN_DRAWS}.")
    points = to_draws_array(draws, "draws").astype(np.float64, copy=False)
    if points.ndim != 3 or not points.shape[2]:
        raise DataError(f"`draws` has shape {points.shape}: expected (chain, draw, dimension).")
    chain_count, draw_count, dimension = points.shape
    split_axis = 0 if chain_count > 1 else 1
    training, held_out = np.split(points, [points.shape[split_axis] // 2], split_axis)
    _validate_draws(points, training.shape[0] * training.shape[1])
    proposal = fit_proposal(training.reshape(-1, dimension))

    def compute_log_ratios(x: np.ndarray, z: np.ndarray, *, is_draw: bool) -> np.ndarray:
        target = _evaluate_density(log_density, x, must_be_finite=is_draw)
        if method == "warp":
            reflected = _evaluate_density(log_density, 2 * proposal.mean - x, must_be_finite=False)
            target = np.logaddexp(target, reflected) - math.log(2)
        return target + np.einsum("nd,nd->n", z, z) / 2 + proposal.log_normaliser

    draw_blocks, proposal_blocks = [], []
    pooled = held_out.reshape(-1, dimension)
    for block in split_row_blocks(len(pooled), dimension, 2**20):
        z = (pooled[block] - proposal.mean) @ proposal.whitening
        draw_blocks.append(compute_log_ratios(pooled[block], z, is_draw=True))
    rng = np.random.default_rng(seed)
    for block in split_row_blocks(proposals or 4 * chain_count * draw_count, dimension, 2**20):
        z = rng.standard_normal((block.stop - block.start, dimension))
        proposal_blocks.append(compute_log_ratios(proposal.mean + z @ proposal.colour, z, is_draw=False))
    draw_ratios = np.concatenate(draw_blocks).reshape(held_out.shape[:2])
    return solve_bridge(draw_ratios, np.concatenate(proposal_blocks))


def _validate_draws(points: np.ndarray, training_size: int) -> None:
    size, dimension = points.shape[0] * points.shape[1], points.shape[2]
    if size < MIN_DRAWS or points.shape[1] < 6 or training_size <= dimension:
        raise InferenceError(
            f"{size:,} draws in chains of {points.shape[1]:,} are too few for bridge sampling in "
            f"{dimension:,} dimensions. Fit again with at least {max(4000, 40 * dimension):,} draws in all."
        )
    diagnostics = compute_convergence(points)
    invalid = np.flatnonzero(diagnostics.constant | (diagnostics.non_finite > 0))
    if invalid.size:
        reason = "constant" if diagnostics.constant[invalid[0]] else "not finite"
        raise InferenceError(
            f"The draws of dimension {invalid[0]} are {reason}. Bridge sampling needs finite draws of the "
            "free parameters only, on an unconstrained scale."
        )
    if not diagnostics.rhat.max() <= MAX_RHAT:
        raise InferenceError(
            f"The chains have not converged (R-hat {diagnostics.rhat.max():.2f}). "
            "Bridge sampling needs a fit that passes its convergence diagnostics."
        )


def fit_proposal(points: np.ndarray) -> Proposal:
    """Fit a normal distribution to `points` (n, d), with the correlations shrunk towards zero.

    The shrinkage maximises the likelihood of the second half of `points` under the estimate from the first.
    Shrinking correlations instead of covariances makes the result invariant to the parameters' scales.
    """
    mean, sd = points.mean(axis=0), points.std(axis=0, ddof=1)
    z = (points - mean) / sd
    first, second = np.array_split(z, 2)
    eigenvalues, basis = np.linalg.eigh(first.T @ first / len(first))
    held_out_variances = ((second @ basis) ** 2).mean(axis=0)
    candidates = np.concatenate([np.logspace(-14, -1.25, 52), np.linspace(0.1, 1, 19)])[:, None]
    shrunk = (1 - candidates) * np.maximum(eigenvalues, 0) + candidates
    shrinkage = candidates[np.argmin((np.log(shrunk) + held_out_variances / shrunk).sum(axis=1)), 0]
    shrinkage /= 2 - shrinkage  # Doubling the sample size halves the noise-to-signal ratio.

    eigenvalues, basis = np.linalg.eigh(z.T @ z / (len(z) - 1))
    scales = np.sqrt((1 - shrinkage) * np.maximum(eigenvalues, 0) + shrinkage)
    log_normaliser = np.log(sd).sum() + np.log(scales).sum() + len(mean) * math.log(2 * math.pi) / 2
    return Proposal(mean, (basis * scales).T * sd, basis / scales / sd[:, None], float(log_normaliser))


def _evaluate_density(log_density: LogDensity, points: np.ndarray, *, must_be_finite: bool) -> np.ndarray:
    with np.errstate(all="ignore"):
        values = np.asarray(log_density(points), dtype=np.float64)
    if values.shape != points.shape[:1]:
        raise DataError(f"`log_density` returned shape {values.shape}, not one per point ({len(points)}).")
    is_invalid = ~np.isfinite(values) if must_be_finite else np.isposinf(values)
    if is_invalid.any():
        location = "a posterior draw" if must_be_finite else "a proposed point"
        raise InferenceError(
            f"The log density is {values[is_invalid][0]} at {location}. Check that the draws come from "
            "this density and that it is bounded."
        )
    return np.where(np.isnan(values), -np.inf, values)


class _LogMeanExpit(NamedTuple):
    """log mean(expit(x)), its derivative with respect to a shift of x, and each term divided by the mean."""

    log_mean: float
    slope: float
    relative_terms: np.ndarray

    @classmethod
    def from_logits(cls, x: np.ndarray) -> _LogMeanExpit:
        log_terms = np.minimum(x, 0) - np.log1p(np.exp(-np.abs(x)))
        if (max_log := log_terms.max()) == -math.inf:
            return cls(max_log, 1.0, np.ones_like(x))
        terms = np.exp(log_terms - max_log)
        relative_terms = terms / terms.mean()
        slope = float(np.mean(relative_terms * -np.expm1(log_terms)))
        return cls(max_log + math.log(terms.mean()), slope, relative_terms)


def _find_root(function: Callable[[float], tuple[float, float]], bound: float) -> float:
    """Find the root in [-bound, bound] of a decreasing `function` that returns its value and derivative.

    Newton's method, safeguarded by bisection. Importing SciPy's solvers costs more than a small refit.
    """
    low, high, x, step = -bound, bound, 0.0, bound
    while abs(step) > 1e-10 * max(1, abs(x)):
        value, slope = function(x)
        low, high = (x, high) if value > 0 else (low, x)
        accept_newton = abs(value) < -slope * abs(step) / 2 and low <= x - value / slope <= high
        step = -value / slope if accept_newton else (low + high) / 2 - x
        x += step
    return x


def solve_bridge(draw_ratios: np.ndarray, proposal_ratios: np.ndarray) -> Evidence:
    """Solve for log Z from l = log target - log proposal at the draws and at the proposed points.

    With odds s = ESS / proposals, and expit(l - log Z + log s) the probability that a point is a draw,
    Z solves mean(that probability at proposals) = s mean(its complement at draws). The two sides are monotone
    in Z in opposite directions, so bracketing finds the root where fixed-point iteration can stall.
    """
    centre = float(np.median(draw_ratios))
    draw_ratios, proposal_ratios = draw_ratios - centre, proposal_ratios - centre
    ratio_ess = float(np.fmin(ess(draw_ratios), draw_ratios.size))
    if ratio_ess < MIN_ESS:
        raise InferenceError(
            f"The draws are too few for bridge sampling: their effective sample size is {ratio_ess:.0f}, "
            f"below the minimum of {MIN_ESS}. Fit again with more draws."
        )
    log_odds = math.log(ratio_ess / proposal_ratios.size)

    def compute_sides(log_z: float) -> tuple[_LogMeanExpit, _LogMeanExpit]:
        left, right = proposal_ratios - log_z + log_odds, log_z - draw_ratios - log_odds
        return _LogMeanExpit.from_logits(left), _LogMeanExpit.from_logits(right)

    def compute_residual(log_value: float) -> tuple[float, float]:
        left, right = compute_sides(log_value)
        return left.log_mean - right.log_mean - log_odds, -left.slope - right.slope

    se = log_value = math.inf
    bound = np.abs(draw_ratios).max() + 100
    if compute_residual(-bound)[0] > 0 > compute_residual(bound)[0]:
        log_value = _find_root(compute_residual, bound)
        left, right = (side.relative_terms for side in compute_sides(log_value))
        right_ess = np.fmin(ess(right, "mean"), right.size)
        se = math.sqrt(left.var(ddof=1) / left.size + right.var(ddof=1) / right_ess)
    if not se <= MAX_SE:
        raise InferenceError(
            "The draws are too few for bridge sampling: the posterior is so far from normal, for its "
            f"dimension, that the standard error of the log marginal likelihood exceeds {MAX_SE}. "
            "Fit again with many more draws, or compare the models by cross-validation."
        )
    return Evidence(centre + log_value, se)
