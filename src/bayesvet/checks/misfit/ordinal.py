"""The candidate for non-proportional odds: an effect that differs between the thresholds of an ordinal response."""

from dataclasses import dataclass
from typing import override

import numpy as np

from bayesvet.checks.misfit.candidate import Candidate, Description
from bayesvet.checks.misfit.mean_terms import rank_predictors
from bayesvet.checks.misfit.plot_data import PlotData, assign_bins, average_bins, choose_bin_count
from bayesvet.checks.misfit.projection import compute_inverse_root, orthonormalise
from bayesvet.checks.misfit.scan_data import ScanData
from bayesvet.checks.misfit.scores import Score, compute_log_p
from bayesvet.checks.misfit.working_model import WorkingModel
from bayesvet.results.remedy import AddTerm, ChangeFamily
from bayesvet.stats.row_blocks import select_evenly

_MAX_WIDTH = 12


def _compute_probabilities(model: WorkingModel) -> tuple[np.ndarray, np.ndarray]:
    """Return the probability of each level and its derivative in eta, as (row, level), averaged over group effects."""
    points = model.linearisation.quadrature_points
    pairs = [
        model.likelihood.compute_level_probabilities(points[..., [index]])
        for index in range(points.shape[-1])
    ]
    probabilities = np.mean([p for p, _ in pairs], axis=0)
    return np.maximum(probabilities, 1e-12), np.mean([p * scores[:, 0] for p, scores in pairs], axis=0)


@dataclass(frozen=True, eq=False)
class ProportionalOdds(Candidate):
    """The cumulative logits change by the column times a polynomial of `degree` in the threshold's index.

    In each row, the change is made orthogonal to that which eta causes, so the test is free of all terms of the mean.
    """

    degree: int = 1

    def _fit_thresholds(self, model: WorkingModel) -> tuple[float, int, np.ndarray]:
        """Return the score statistic, its degrees of freedom, and the changes of the logits (column, threshold)."""
        probabilities, derivatives = _compute_probabilities(model)
        row_count, level_count = probabilities.shape
        roots, cumulative = np.sqrt(probabilities), np.cumsum(probabilities, axis=1)[:, :-1]
        steps = -np.diff(np.eye(level_count), axis=1)  # (level, threshold)
        directions = steps * (cumulative * (1 - cumulative))[:, None] / roots[..., None]
        mean_direction = derivatives / roots
        mean_direction /= np.maximum(np.linalg.norm(mean_direction, axis=1, keepdims=True), 1e-300)
        directions -= mean_direction[..., None] * np.einsum("il,ilt->it", mean_direction, directions)[:, None]
        directions *= model.is_active[:, None, None]
        contrasts = np.linspace(-1, 1, level_count - 1)[:, None] ** np.arange(1, self.degree + 1)
        contrasts -= contrasts.mean(axis=0)
        encoded = self.columns[0].encode()
        design = np.einsum("ij,ilc->iljc", encoded, directions @ contrasts).reshape(
            row_count * level_count, -1
        )
        nuisance = orthonormalise(directions.reshape(len(design), -1))[0]
        projected = design - nuisance @ (nuisance.T @ design)
        root = compute_inverse_root(design, projected, 1e-7)
        residuals = ((self.data.y[:, None] == np.arange(level_count)) - probabilities) / roots
        components = root.T @ (projected.T @ residuals.ravel())
        changes = (root @ components).reshape(encoded.shape[1], -1) @ contrasts.T
        return float(components @ components), root.shape[1], changes

    @override
    def evaluate(self, model: WorkingModel) -> Score | None:
        statistic, df, _ = self._fit_thresholds(model)
        return Score(compute_log_p(statistic, df), max(statistic - df, 0)) if df else None

    @override
    def expand_model(self, model: WorkingModel, score: Score) -> WorkingModel:
        return model

    @override
    def predict_effects(self, model: WorkingModel, expanded: WorkingModel) -> tuple[np.ndarray, np.ndarray]:
        """Return the shift of each effect at the threshold where it is largest."""
        basis = model.fixed[:, : model.effect_map.shape[1]]
        shifts = -model.effect_map @ (basis.T @ self.columns[0].encode()) @ self._fit_thresholds(model)[2]
        return shifts[np.arange(len(shifts)), np.abs(shifts).argmax(axis=1)], np.ones(len(shifts))

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        (column,), data = self.columns, self.data
        cumulative = np.cumsum(_compute_probabilities(model)[0], axis=1)[:, :-1]
        bins, positions, tick_labels = assign_bins(column, choose_bin_count(len(data.y) // 9))
        series = []
        for index in select_evenly(cumulative.shape[1], 4):
            expected, level = cumulative[:, index], data.levels[index] if data.levels else index
            sd = float(np.sqrt(np.mean(expected * (1 - expected))))
            series.append(average_bins(f"up to {level}", bins, positions, (data.y <= index) - expected, sd))
        caption = (
            "Observed less predicted cumulative proportions, with two standard errors. If the effect is the same at "
            "every threshold, all series scatter about zero."
        )
        remedies = [AddTerm(f"cs({column.text})"), AddTerm(column.text, "disc"), ChangeFamily("categorical")]
        return Description(
            f"the effect of `{column.label}` differs between the thresholds of `{data.name}`",
            data.offer_remedies(remedies, f"Let the cutpoints depend on `{column.label}`."),
            PlotData(caption, column.label, "observed − predicted", series, tick_labels=tick_labels),
            "The predicted estimates are those at the threshold that differs most." if data.effects else "",
        )


def list_proportional_odds(data: ScanData) -> list[Candidate] | str:
    likelihood = data.model.likelihood
    if likelihood.kind != "ordinal" or likelihood.level_count < 3:
        return "The response is not ordinal with three or more levels."
    degree, candidates = min(likelihood.level_count - 2, 3), list[Candidate]()
    for column in (column for column in rank_predictors(data) if column.width <= _MAX_WIDTH):
        candidates.append(ProportionalOdds(data, (column,), 0.6 if degree > 1 else 1))
        if degree > 1:
            candidates.append(ProportionalOdds(data, (column,), 0.4, degree))
    return candidates or "The model has no predictor."
