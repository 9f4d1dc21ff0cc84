"""Decides whether an elpd difference exceeds its sampling error and its Monte Carlo error."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bayesvet.comparison.cross_validation.fold_estimate import KFold
from bayesvet.comparison.scoring.estimate import Estimate, compute_standard_error
from bayesvet.results.finding import Finding, Level


class PairedScores(NamedTuple):
    """Scores (model, observation), with the frequency weight and the cluster of each observation."""

    values: np.ndarray
    weights: np.ndarray
    clusters: np.ndarray | None

    @classmethod
    def collect(cls, estimates: Sequence[Estimate]) -> PairedScores:
        """Return the rows of positive weight or, if all estimates split rows among folds alike, those parts."""
        weights, clusters = estimates[0].weights, estimates[0].clusters
        values = [estimate.pointwise.ravel() for estimate in estimates]
        splits = [e for e in estimates if isinstance(e, KFold) and e.fold_weights.shape[1] > 1]
        if len(splits) == len(estimates) and all(
            np.array_equal(split.fold_weights, splits[0].fold_weights) for split in splits
        ):
            weights, values = splits[0].fold_weights.ravel(), [split.fold_scores.ravel() for split in splits]
        is_present = weights > 0
        clusters = None if clusters is None else clusters[is_present]
        return cls(np.array(values)[:, is_present], weights[is_present], clusters)

    def compute_difference(self, index: int) -> tuple[float, float]:
        """Return the elpd of the first model less that of model `index`, and its standard error."""
        difference = self.values[0] - self.values[index]
        se = compute_standard_error(difference, self.clusters, self.weights)
        return float(np.sum(self.weights * difference)), se

    def sum_clusters(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the scores (model, unit) of the independent units, and their frequencies."""
        if self.clusters is None:
            return self.values, self.weights
        codes = np.unique(self.clusters, return_inverse=True)[1]
        return np.array([np.bincount(codes, self.weights * values) for values in self.values]), None


def compute_monte_carlo_error(a: Estimate, b: Estimate) -> float:
    """Return the Monte Carlo error of the difference in elpd, over the reliable rows.

    The rows of one cluster share their draws, so their errors add. The noise of assigning folds is paired, since
    much of it cancels between models that share their folds.
    """
    variance, fold_errors = 0.0, []
    for estimate in (a, b):
        errors = estimate.fold_errors if isinstance(estimate, KFold) else np.zeros((len(estimate.weights), 1))
        is_reliable = ~estimate.unreliable.ravel()
        fold_errors.append(np.where(is_reliable[:, None], errors, 0))
        squares = np.where(is_reliable, estimate.mcse.ravel() ** 2 - (errors**2).sum(axis=1), 0).clip(0)
        if estimate.clusters is None:
            variance += estimate.weights @ squares
        else:
            variance += np.sum(np.bincount(estimate.clusters, estimate.weights * np.sqrt(squares)) ** 2)
    is_paired = fold_errors[0].shape == fold_errors[1].shape
    differences = fold_errors[0] - fold_errors[1] if is_paired else np.hstack(fold_errors)
    return float(np.sqrt(variance + a.weights @ (differences**2).sum(axis=1)))


def decide_winner(
    estimates: Mapping[str, Estimate], scores: PairedScores, assumption: str
) -> tuple[str | None, Finding]:
    """Return the winner among `estimates`, which are best first, or None; and the finding that says why.

    `assumption`, unless empty, is a sentence that qualifies a winner.
    """
    (first, best), *others = estimates.items()
    second, (margin, se) = others[0][0], scores.compute_difference(1)

    def abstain(level: Level, reason: str) -> tuple[None, Finding]:
        return None, Finding("compare", level, margin, f"No winner: {reason}.")

    if not best.reliable:
        return abstain("warn", f"`{first}` ranks first, but its estimate is unreliable")
    for index, (name, other) in enumerate(others, 1):
        difference, se_diff = scores.compute_difference(index)
        summary = f"`{first}` leads `{name}` by {difference:,.1f} elpd"
        if not difference > 2 * se_diff:
            return abstain("ok", f"{summary}, which is within 2 standard errors (SE {se_diff:,.1f})")
        if not difference > 4 * (mcse := compute_monte_carlo_error(best, other)):
            return abstain("ok", f"{summary}, which is within Monte Carlo error (4 times {mcse:.2g})")
        if not other.reliable and not _exceeds_upper_bound(best, other):
            return abstain("warn", f"{summary}, but that rests on the unreliable estimate for `{name}`")
    competitors = f"`{second}`" if len(others) == 1 else f"every other model, and `{second}`"
    headline = f"`{first}` predicts best: it leads {competitors} by {margin:,.1f} elpd (SE {se:,.1f})."
    return first, Finding("compare", "warn" if assumption else "ok", margin, headline, evidence=assumption)


def _exceeds_upper_bound(best: Estimate, other: Estimate) -> bool:
    """Return whether the lead survives when the unreliable rows of `other` are given their upper bound."""
    if other.upper_bound is None or any(finding.check.endswith(".factor") for finding in other.findings):
        return False
    bound = np.where(other.unreliable.ravel(), other.upper_bound, other.pointwise.ravel())
    scores = PairedScores(np.array([best.pointwise.ravel(), bound]), best.weights, best.clusters)
    difference, se = scores.compute_difference(1)
    return difference > 2 * se
