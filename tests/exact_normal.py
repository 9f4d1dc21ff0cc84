"""Normal models with known variances, whose predictive densities have closed forms."""

import numpy as np
from scipy import stats

import bayesvet as bv


@bv.model
def linear(y, X):
    beta = bv.param("beta", bv.Normal(0, 3), shape=X.shape[1])
    bv.observe("y", bv.Normal(X @ beta, 1), y)


@bv.model
def grouped(y, group, sd, noise):
    mu = bv.param("mu", bv.Normal(0, 3))
    effect = bv.param("effect", bv.Normal(mu, sd), shape=group.max() + 1)
    bv.observe("y", bv.Normal(effect[group], noise), y)


def simulate_line(rows=30, outliers=(), seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(rows), rng.normal(size=rows)])
    y = X @ [1, 2] + rng.normal(size=rows)
    for row, (x, residual) in enumerate(outliers):
        X[row, 1], y[row] = x, 1 + 2 * x + residual
    return y, X


def build_linear_covariance(X):
    return 9 * X @ X.T + np.eye(len(X))


def build_grouped_covariance(group, sd, noise):
    return 9 + sd**2 * (group[:, None] == group) + noise**2 * np.eye(len(group))


def compute_conditional_log_density(y, covariance, rows, given):
    """log p(y[rows] | y[given]) for y ~ Normal(0, covariance)."""

    def compute_log_marginal(index):
        return stats.multivariate_normal.logpdf(y[index], cov=covariance[np.ix_(index, index)])

    return compute_log_marginal(np.r_[given, rows].astype(int)) - compute_log_marginal(np.asarray(given))


def compute_held_out_log_density(y, covariance, folds=None):
    """Return each row's log density given the other folds; by default, given the other rows."""
    folds = np.arange(len(y)) if folds is None else folds
    return np.array(
        [
            compute_conditional_log_density(y, covariance, [row], np.flatnonzero(folds != fold))
            for row, fold in enumerate(folds)
        ]
    )


def compute_fold_scores(y, covariance, folds):
    """Return the same as `compute_held_out_log_density`, from one inverse of `covariance`."""
    precision, scores = np.linalg.inv(covariance), np.empty(len(y))
    for fold in np.unique(folds):
        rows = np.flatnonzero(folds == fold)
        variance = np.linalg.inv(precision[np.ix_(rows, rows)])
        scores[rows] = stats.norm.logpdf(variance @ (precision @ y)[rows], 0, np.sqrt(variance.diagonal()))
    return scores
