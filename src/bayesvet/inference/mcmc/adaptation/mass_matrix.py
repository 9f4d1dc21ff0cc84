"""Mass matrix (metric) estimation from draws and their gradients. The metric is a linear change of coordinates.

The estimate minimises the Fisher divergence from the whitened posterior to a standard normal (Seyboldt, Carlson
and Carpenter, "Preconditioning Hamiltonian Monte Carlo by minimizing Fisher divergence"): the inverse metric S
solves S Cov(g) S = Cov(x). For a normal posterior that is its covariance, from any d + 1 points.
"""

import numpy as np

from bayesvet.fits.state import Metric
from bayesvet.inference.mcmc.transition import estimate_step_cost

MAX_SIZE_WITHOUT_HOLDOUT = 40  # up to this dimension, every direction is examined and no draws are held out
MAX_LOW_RANK = 32
MAX_DENSE_SIZE = 1000


def estimate_metric(
    positions: np.ndarray,
    gradients: np.ndarray,
    previous: Metric,
    kind: str = "auto",
    gradient_cost: float = 0.0,
    budget: float = np.inf,
    robust: bool = False,
) -> Metric:
    """Estimate the metric from (chain, draw, dimension) arrays, centred within chains to tolerate multimodality.

    `kind` is "diagonal", "dense", "low_rank" or "auto", which selects the rank by its cost per draw and uses at most
    about `budget` operations. With `robust`, for unconverged chains, all chains have equal weight.
    """
    centre = positions.mean(axis=(0, 1))
    x = positions - positions.mean(axis=1, keepdims=True)
    g = gradients - gradients.mean(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        scale = _estimate_diagonal_scale(x, g, previous.scale, robust)
        metric = Metric.diagonal(centre, scale)
        if kind == "diagonal" or len(scale) == 1:
            return metric
        x, g = x / scale, g * scale
        if robust:
            x, g = (np.nan_to_num(v / np.sqrt(np.mean(v**2, axis=(1, 2), keepdims=True))) for v in (x, g))
    if not (np.abs(x).max() < 1e100 and np.abs(g).max() < 1e100):
        return metric

    directions, variances = _estimate_principal_axes(x, g, kind, budget)
    order = np.argsort(-np.abs(np.log(variances)))
    rank = {"dense": len(order), "low_rank": MAX_LOW_RANK}.get(kind)
    selected = order[: _select_rank(variances[order], len(scale), gradient_cost) if rank is None else rank]
    return Metric(centre, scale, np.ascontiguousarray(directions[selected]), np.sqrt(variances[selected]))


def _estimate_diagonal_scale(x: np.ndarray, g: np.ndarray, previous: np.ndarray, robust: bool) -> np.ndarray:
    """Return (var x / var g)^(1/4); sd(x) where the gradient g is constant, and `previous` where x is."""
    x_variance, g_variance = (np.einsum("cti,cti->ci", v, v) / v.shape[1] for v in (x, g))
    if robust:
        ratios = np.sort(np.nan_to_num(x_variance / g_variance, nan=np.inf, posinf=np.inf), axis=0)
        ratio = ratios[(len(ratios) - 1) // 2]
    else:
        ratio = x_variance.sum(axis=0) / g_variance.sum(axis=0)
    sd = np.sqrt(x_variance.mean(axis=0))
    # A gradient that is constant up to rounding, as in a linear tail, would give an unbounded scale.
    max_scale = np.maximum(100 * sd, previous)
    scale = np.minimum(np.nan_to_num(ratio, nan=np.inf, posinf=np.inf) ** 0.25, max_scale)
    return np.where((scale > 1e-100) & (scale < 1e100), scale, previous)


def _estimate_principal_axes(
    x: np.ndarray, g: np.ndarray, kind: str, budget: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return orthonormal directions (rows), and the posterior variance along each."""
    size = x.shape[-1]
    if size <= MAX_SIZE_WITHOUT_HOLDOUT:
        return _solve_fisher_eigenpairs(x.reshape(-1, size), g.reshape(-1, size))

    # To avoid overfitting in high dimensions, half the chains select directions and the others estimate variances.
    x_train, x_test, g_train, g_test = (v[first::2].reshape(-1, size) for v in (x, g) for first in (0, 1))
    draw_count = len(x_train)
    is_affordable = draw_count > 2 * size and 10 * size**3 + draw_count * size**2 < budget
    if size <= MAX_DENSE_SIZE and (kind == "dense" or (kind == "auto" and is_affordable)):
        directions, _ = _solve_fisher_eigenpairs(x_train, g_train)
    else:
        rank_limit = int(np.clip(budget / (8 * draw_count * size), 4, MAX_LOW_RANK))
        subspaces = [_find_dominant_subspace(v, min(rank_limit, draw_count)) for v in (x_train, g_train)]
        basis, _ = np.linalg.qr(np.hstack(subspaces))
        directions = _solve_fisher_eigenpairs(x_train @ basis, g_train @ basis)[0] @ basis.T
    x_norms, g_norms = (np.square(v @ directions.T).sum(axis=0) + 1e-12 * len(v) for v in (x_test, g_test))
    return directions, np.sqrt(x_norms / g_norms)


def _find_dominant_subspace(rows: np.ndarray, rank_limit: int) -> np.ndarray:
    """Return columns that span the directions of largest variance of `rows`, by subspace iteration."""
    basis = rows[:: len(rows) // rank_limit][:rank_limit].T
    for _ in range(3):
        basis, _ = np.linalg.qr(rows.T @ (rows @ basis))
    return basis


def _solve_fisher_eigenpairs(x: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenpairs of S with S G S = X, for X = A'A and G = B'B: S = A' V D^-1 V' A, where B A' = U D V'.

    A and B come from QR factorisations, which do not square the condition number. A small ridge penalty gives
    variance 1 to directions in which the draws do not vary.
    """
    ridge = (1e-9 * np.hypot(np.linalg.norm(x), np.linalg.norm(g)) + 1e-150) * np.eye(x.shape[1])
    a, b = (np.asarray(np.linalg.qr(np.vstack([rows, ridge]), mode="r")) for rows in (x, g))
    _, singular_values, v = np.linalg.svd(b @ a.T)
    root = a.T @ v.T / np.sqrt(np.maximum(singular_values, 1e-18 * singular_values[0] + 1e-300))
    variances, directions = np.linalg.eigh(root @ root.T)
    return directions.T, np.clip(variances, 1e-12, 1e12)


def _select_rank(variances: np.ndarray, size: int, gradient_cost: float) -> int:
    """Return the rank that minimises the cost per draw, for `variances` in decreasing order of importance.

    Leapfrog steps per draw go as sd_max * (sum_i sd_i^-4)^(1/4) (Langmore et al. 2019, arXiv:1905.09813).
    """
    ranks = np.arange(len(variances) + 1)
    max_variance = np.append(np.maximum.accumulate(np.maximum(variances[::-1], 1))[::-1], 1)
    curvature_sum = np.append(np.cumsum(variances[::-1] ** -2.0)[::-1], 0) + size - len(variances) + ranks
    steps_per_draw = np.sqrt(max_variance) * curvature_sum**0.25
    return int(np.argmin(steps_per_draw * estimate_step_cost(gradient_cost, size, ranks)))
