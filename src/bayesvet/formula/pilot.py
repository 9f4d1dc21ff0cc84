"""A quick maximum-likelihood fit of the population coefficients, which sets lower bounds on default prior widths.

It is a generalised linear model with a canonical link and no group effects. Only the magnitude of its estimates
matters, so it also serves for overdispersed, zero-inflated and heavy-tailed families.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from bayesvet.formula.column_scales import MIN_EIGENVALUE, compute_gram_matrix

_MAX_ITERATIONS = 50
_MAX_HALVINGS = 30
# Of the squared Newton decrement. Under separation, this stops where the standard error far exceeds the estimate.
_TOLERANCE = 1e-3
_RIDGE = 1e-14
_REWEIGHTING_COUNT = 4
_MIN_RESIDUAL = 1e-6  # Relative to the sd of the response. An exact fit would have an infinite logarithm.
_MEAN_LOG_ABSOLUTE_NORMAL = -0.635

type CanonicalLink = Literal["identity", "log", "logit"]


@dataclass(frozen=True)
class PilotModel:
    """E[`outcomes`[i, k]] = inverse `link`(`offset`[i] + intercept[k] + slopes @ columns[i]).

    An ordinal response has one outcome for each cutpoint, and any other response has one. With a logit link the
    outcomes are proportions of `trials`. `weights` are frequency weights.
    """

    link: CanonicalLink
    outcomes: np.ndarray
    offset: np.ndarray
    weights: np.ndarray
    trials: np.ndarray | float = 1.0

    def select_rows(self, rows: np.ndarray) -> PilotModel:
        trials = np.broadcast_to(self.trials, self.weights.shape)[rows]
        return PilotModel(self.link, self.outcomes[rows], self.offset[rows], self.weights[rows], trials)

    def standardise(self, centre: float, unit: float) -> PilotModel:
        """Return the model whose intercepts are relative to `centre`, with coefficients in multiples of `unit`."""
        offset = centre + self.offset
        if self.link != "identity":
            return replace(self, offset=offset)
        return replace(self, outcomes=(self.outcomes - offset[:, None]) / unit, offset=np.zeros(len(offset)))


@dataclass(frozen=True)
class PilotEstimate:
    """Intercepts, then slopes. `null_errors` are the standard errors if all were 0, with the dispersion there."""

    values: np.ndarray
    errors: np.ndarray
    null_errors: np.ndarray


def _evaluate_link(link: CanonicalLink, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the cumulant function at `eta` and its two derivatives, which are the mean and the variance."""
    if link == "identity":
        return eta**2 / 2, eta, np.ones_like(eta)
    if link == "log":
        return (mean := np.exp(eta)), mean, mean
    odds = np.exp(-np.abs(eta))
    return (
        np.maximum(eta, 0) + np.log1p(odds),
        np.where(eta > 0, 1, odds) / (1 + odds),
        odds / (1 + odds) ** 2,
    )


def _compute_information(columns: np.ndarray, row_weights: np.ndarray, intercept_count: int) -> np.ndarray:
    """Return the Fisher information of the intercepts and slopes, from `row_weights` of shape (row, outcome)."""
    intercept_weights = row_weights[:, :intercept_count]
    cross_products = intercept_weights.T @ columns
    return np.block(
        [
            [np.diag(intercept_weights.sum(axis=0)), cross_products],
            [cross_products.T, compute_gram_matrix(columns, row_weights.sum(axis=1))],
        ]
    )


def _find_null_projector(information: np.ndarray) -> np.ndarray:
    """Return the projection onto the eigenvectors of `information` with eigenvalues below `MIN_EIGENVALUE`."""
    try:
        np.linalg.cholesky(information - MIN_EIGENVALUE * np.eye(len(information)))
    except np.linalg.LinAlgError:
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        null_basis = eigenvectors[:, eigenvalues < MIN_EIGENVALUE]
        return null_basis @ null_basis.T
    return np.zeros_like(information)


def fit_pilot(model: PilotModel, columns: np.ndarray, has_intercept: bool) -> PilotEstimate:
    """Maximise the likelihood by Newton's method with step halving. `columns` must be standardised.

    If the columns are collinear, return the solution of least norm, which does not depend on their order.
    """
    is_used = model.weights * model.trials > 0
    rows = slice(None) if is_used.all() else is_used
    columns, y, offset = columns[rows], model.outcomes[rows], model.offset[rows, None]
    counts = (model.weights * model.trials)[rows, None]
    intercept_count = y.shape[1] if has_intercept else 0
    values = np.zeros(intercept_count + columns.shape[1])

    def evaluate_likelihood(values: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        eta = offset + (columns @ values[intercept_count:])[:, None]
        eta = eta + (values[:intercept_count] if has_intercept else 0)
        cumulant, mean, variance = _evaluate_link(model.link, eta)
        return float(np.sum(counts * (y * eta - cumulant))), counts * (y - mean), counts * variance

    log_likelihood, scores, row_weights = evaluate_likelihood(values)
    information = _compute_information(columns, row_weights, intercept_count)
    if not (np.isfinite(information).all() and information.any()):
        return PilotEstimate(values, values, values)
    dispersion = np.nansum(scores**2 / row_weights) / model.weights[rows].sum()
    scale = information.diagonal().max()
    projector = _find_null_projector(information / scale)
    # The score is 0 along the null space, so this makes the information invertible and changes no step.
    penalty = scale * (projector + _RIDGE * np.eye(len(values)))

    def compute_errors(information: np.ndarray) -> np.ndarray:
        return np.sqrt(np.abs(np.diag(np.linalg.inv(information + penalty) - projector / scale)))

    errors = compute_errors(information)
    null_errors = np.sqrt(dispersion) * errors
    for _ in range(_MAX_ITERATIONS):
        gradient = np.concatenate([scores[:, :intercept_count].sum(axis=0), scores.sum(axis=1) @ columns])
        step = np.linalg.solve(information + penalty, gradient)
        if not gradient @ step > _TOLERANCE:
            break
        for halving_count in range(_MAX_HALVINGS):
            proposal = values + step / 2**halving_count
            if (result := evaluate_likelihood(proposal))[0] > log_likelihood:
                break
        else:
            break
        values, (log_likelihood, scores, row_weights) = proposal, result
        if model.link != "identity":
            information = _compute_information(columns, row_weights, intercept_count)
    return PilotEstimate(
        values, errors if model.link == "identity" else compute_errors(information), null_errors
    )


def _fit_residuals(model: PilotModel, columns: np.ndarray) -> np.ndarray:
    """Return the Pearson residuals of `model`, which has one outcome, fitted with an intercept and `columns`."""
    values = fit_pilot(model, columns, has_intercept=True).values
    _, mean, variance = _evaluate_link(model.link, model.offset + values[0] + columns @ values[1:])
    return np.asarray((model.outcomes[:, 0] - mean) * np.sqrt(model.trials / variance))


@np.errstate(all="ignore")
def estimate_log_residual_sds(model: PilotModel, columns: np.ndarray, sd_columns: np.ndarray) -> np.ndarray:
    """Return a noisy estimate of each row's log residual sd, relative to the sd of the model without `columns`.

    It is the log absolute residual. Errors in the fitted mean would hide the smallest sds, so the mean is fitted
    again with the weights that a regression of those logarithms on `sd_columns` gives.
    """
    total_sd = np.sqrt(np.average(_fit_residuals(model, columns[:, :0]) ** 2, weights=model.weights))
    weighted, zeros = model, np.zeros(len(columns))
    for _ in range(_REWEIGHTING_COUNT if model.link == "identity" else 1):
        ratios = np.abs(_fit_residuals(weighted, columns)) / total_sd
        log_sds = np.log(np.maximum(ratios, _MIN_RESIDUAL)) - _MEAN_LOG_ABSOLUTE_NORMAL
        fitted = log_sds - _fit_residuals(
            PilotModel("identity", log_sds[:, None], zeros, model.weights), sd_columns
        )
        weighted = replace(model, weights=model.weights / np.maximum(np.exp(fitted), _MIN_RESIDUAL) ** 2)
    return np.asarray(log_sds)
