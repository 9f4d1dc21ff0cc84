"""Candidates that delete rows or a group: those that are outlying, and that alone move an effect by much of its sd."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import override

import numpy as np

from bayesvet.checks.misfit.candidate import Candidate, Description
from bayesvet.checks.misfit.dependence import list_block_indices
from bayesvet.checks.misfit.plot_data import MAX_POINT_COUNT, PlotData, Series
from bayesvet.checks.misfit.scan_data import ScanData
from bayesvet.checks.misfit.scores import ColumnTest, Score, compute_log_p
from bayesvet.checks.misfit.working_model import WorkingModel
from bayesvet.results.formatting import format_list
from bayesvet.results.remedy import Advice, ChangeFamily, Remedy
from bayesvet.stats.row_blocks import select_evenly

MIN_SHIFT = 0.7  # in posterior sds
_MAX_SET_SIZE = 10
_LEVERAGE_GAP = 2.0  # the ratio of leverages that isolates a set of rows
_LEVERAGE_POINT_COUNT = 3  # typical of the small samples in which one row can move an effect by a whole sd
_MIN_GROUP_COUNT = 6


class InfluenceCandidate(Candidate):
    """Its scores hold the `rows` to delete, and as their `estimate` the largest shift of an effect, in sds."""

    @override
    def expand_model(self, model: WorkingModel, score: Score) -> WorkingModel:
        return model.delete_rows(score.rows)

    def count_tests(self, score: Score) -> float:
        """Return the number of tests for which the p-value of `score` is adjusted."""
        return len(self.data.y)

    def offer_remedies(self, noun: str) -> list[Remedy]:
        check = Advice(f"Check {noun} for errors, and report the effects with and without those data.")
        if self.data.family != "normal":
            return [check]
        return [
            check,
            *self.data.offer_remedies([ChangeFamily("student_t", condition="if the values are correct")], ""),
        ]


def _get_standardised_loadings(model: WorkingModel) -> np.ndarray:
    errors = model.estimate_effects()[1]
    return model.effect_loadings / np.where(errors > 0, errors, np.inf)[:, None]


def _compute_dfbetas(model: WorkingModel) -> np.ndarray:
    """Return the shift of each effect in sds if each row were deleted, as (row, effect)."""
    deleted_residuals = (
        model.residuals / np.maximum(model.residual_variances, 1e-4) * (model.residual_variances > 1e-4)
    )
    return -(model.projection.basis @ _get_standardised_loadings(model).T) * deleted_residuals[:, None]


class InfluentialRows(InfluenceCandidate):
    """The row that moves an effect most, or a set of rows that mask each other far out among the predictors."""

    @property
    @override
    def label(self) -> str:
        return "rows"

    @override
    def get_subject(self, score: Score) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.data.get_row_labels(score.rows)))

    @override
    def count_tests(self, score: Score) -> float:
        """Few rows could move an effect by a whole sd, so those need not be the most outlying of all.

        More rows could if the scores are skewed, as those of rare events are.
        """
        if score.estimate < 1:
            return len(self.data.y)
        count = 1 if len(score.rows) > 1 else _LEVERAGE_POINT_COUNT
        return count if self.data.model.is_quadratic else max(len(self.data.y) / 10, count)

    def _iterate_sets(self, model: WorkingModel) -> Iterator[np.ndarray]:
        dfbetas = _compute_dfbetas(model)
        row, effect = np.unravel_index(np.abs(dfbetas).argmax(), dfbetas.shape)
        yield np.array([row])
        max_size = min(_MAX_SET_SIZE, len(dfbetas) // 8)
        shifts = dfbetas[:, effect] * np.sign(dfbetas[row, effect])
        leverages = np.vecdot(model.projection.basis, model.projection.basis) * (
            model.residual_variances > 1e-4
        )
        for values in (leverages, shifts):
            order = np.argsort(-values, kind="stable")[: max_size + 1]
            for size in range(2, max_size + 1):
                if values[order[size - 1]] > _LEVERAGE_GAP * values[order[size]] * (
                    1 if values is leverages else 1.5
                ):
                    yield order[:size]

    def _score_rows(self, model: WorkingModel, rows: np.ndarray) -> Score:
        """Return the test of the mean-shift outlier model of `rows`."""
        test = ColumnTest(model, (np.arange(len(self.data.y))[:, None] == rows).astype(float))
        score, errors = test.compute_score(is_robust=False), model.estimate_effects()[1]
        shift = float(np.max(np.abs(test.effect_shifts) / np.where(errors > 0, errors, np.inf)))
        if (
            model.has_free_scale
        ):  # In the sd without the rows, which may also move the ends of every interval.
            remainder = max(1 - test.statistic / model.sum_of_squares, 1e-12)
            ratio = np.sqrt(max(1 - test.df / model.degrees_of_freedom, 0) / remainder)
            shift = max(shift * ratio, 2 * (ratio - 1))
        if score is None or shift < MIN_SHIFT or score.log_p > np.log(0.02):
            return Score(0.0)
        if model.is_quadratic:
            return replace(score, estimate=shift, rows=rows)
        # A skewed score overstates the evidence. The deviance has the rows' own part, and the gain of the others.
        deleted, likelihood = model.delete_rows(rows), model.likelihood
        normal_scores = likelihood.compute_normal_scores(model.linearisation.eta, is_randomised=False)
        if normal_scores is None:
            return Score(0.0)
        old, new = (likelihood.compute_log_density(x.linearisation.eta)[:, 0] for x in (model, deleted))
        gain = np.delete((new - old) * model.is_active, rows).sum()
        statistic = np.square(normal_scores[rows]).sum() + 2 * max(gain, 0)
        statistic /= model.scale**2 if likelihood.is_discrete else 1
        shifts = np.abs(self.predict_effects(model, deleted)[0]) / np.where(errors > 0, errors, np.inf)
        log_p = max(score.log_p, compute_log_p(float(statistic), len(rows)))
        return (
            Score(log_p, score.gain, float(shifts.max()), rows) if shifts.max() >= MIN_SHIFT else Score(0.0)
        )

    @override
    def evaluate(self, model: WorkingModel) -> Score | None:
        def penalise_selection(rows: np.ndarray) -> Score:
            score = self._score_rows(model, rows)
            return replace(score, log_p=min(score.log_p + 2.5 * (len(rows) > 1), 0))

        best = min(map(penalise_selection, self._iterate_sets(model)), key=lambda score: score.log_p)
        return self._extend_rows(model, best) if best.log_p < np.log(0.005) else best

    def _extend_rows(self, model: WorkingModel, score: Score) -> Score:
        """Return `score` with the further rows that, once its own are deleted, move the same effect the same way."""
        for _ in range(3):
            deleted = model.delete_rows(score.rows)
            shifts = self.predict_effects(model, deleted)[0] / np.maximum(model.estimate_effects()[1], 1e-300)
            effect = np.abs(shifts).argmax()
            further_shifts = _compute_dfbetas(deleted)[:, effect] * np.sign(shifts[effect])
            row = further_shifts.argmax()
            if (
                further_shifts[row] < 1
                or abs(deleted.residuals[row] * deleted.standardisers[row]) < 2 * deleted.scale
            ):
                break
            score = replace(score, rows=np.append(score.rows, row))
        return score

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        labels = self.get_subject(score)
        noun = f"row{'s' * (len(labels) > 1)} {format_list(labels)}"
        leverages, residuals = (
            1 - model.residual_variances,
            expanded.residuals * expanded.standardisers / expanded.scale,
        )
        deletion = ColumnTest(model, (np.arange(len(self.data.y))[:, None] == score.rows).astype(float))
        residuals[score.rows] = (
            deletion.coefficients * model.whitening.diagonal()[score.rows] / expanded.scale
        )
        kept = np.argsort(leverages)[select_evenly(len(leverages), MAX_POINT_COUNT)]
        annotations = {
            label: (float(leverages[row]), float(residuals[row]))
            for label, row in zip(self.data.get_row_labels(score.rows), score.rows, strict=True)
        }
        caption = (
            "Residuals from a fit without the labelled rows, against leverage. A row with a large residual and a high "
            "leverage decides an estimate alone."
        )
        series = [Series("rows", leverages[kept], residuals[kept])]
        plot = PlotData(caption, "leverage", "standardised residual", series, 0.0, (), annotations, False)
        claim = f"{noun} alone move{'s' * (len(labels) == 1)} an effect by much of its sd"
        return Description(claim, self.offer_remedies(noun), plot)


@dataclass(frozen=True, eq=False)
class InfluentialGroup(InfluenceCandidate):
    """The level of a grouping factor that moves an effect most, if its effects are outlying among the others'."""

    @override
    def get_subject(self, score: Score) -> tuple[str, ...]:
        groups = self.columns[0].groups
        return (*self.columns[0].names, groups.levels[groups.codes[score.rows[0]]])

    @override
    def count_tests(self, score: Score) -> float:
        return self.columns[0].level_count

    def _compute_shifts(self, model: WorkingModel) -> np.ndarray:
        """Return the first-order shift of each effect in sds if each group were deleted, as (group, effect)."""
        weights = (
            (model.whitening @ model.fixed) @ model.projection.root @ _get_standardised_loadings(model).T
        )
        groups = self.columns[0].groups
        return -np.add.reduceat((weights * model.residuals[:, None])[groups.order], groups.starts)

    @override
    def evaluate(self, model: WorkingModel) -> Score | None:
        grouping, shifts = self.columns[0], np.abs(self._compute_shifts(model)).max(axis=1)
        if shifts.max() < 0.8 * MIN_SHIFT:
            return Score(0.0)
        is_member = grouping.groups.codes == shifts.argmax()
        slopes = [self.data.model.blocks[index].slope for index in list_block_indices(self.data, grouping)]
        columns = np.column_stack([is_member * slope for slope in slopes if slope is not None])
        if (screen := ColumnTest(model, columns)).statistic < min(
            0.45 * grouping.level_count, 8
        ) * model.scale**2:
            return Score(0.0)
        expanded = screen.expand_model()  # The variances are now those of the other groups.
        test = ColumnTest(replace(expanded, fixed=model.fixed), columns)
        deleted = model.delete_rows(rows := np.flatnonzero(is_member))
        errors = np.maximum(model.estimate_effects()[1], 1e-300)
        shift = float(np.max(np.abs(self.predict_effects(model, deleted)[0]) / errors))
        if shift < MIN_SHIFT or not test.df:
            return Score(0.0)
        log_p = compute_log_p(test.statistic / expanded.scale**2, test.df, grouping.level_count - 3)
        return Score(log_p, test.statistic, shift, rows)

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        (grouping,), level, shifts = self.columns, self.get_subject(score)[-1], self._compute_shifts(model)
        code = grouping.groups.codes[score.rows[0]]
        effect = np.abs(shifts[code]).argmax()
        order = np.argsort(shifts[:, effect])
        ranks = select_evenly(len(order), MAX_POINT_COUNT)
        series = [Series("groups", ranks + 1, shifts[order[ranks], effect])]
        annotations = {level: (float(np.flatnonzero(order == code)[0] + 1), float(shifts[code, effect]))}
        caption = (
            "The shift of the effect if each group were left out. If no group dominates, none stands apart."
        )
        y_label = f"shift of {self.data.effects[effect].name}, in sds"
        plot = PlotData(caption, f"rank of {grouping.label}", y_label, series, 0.0, (), annotations, False)
        noun = f"the level {level!r} of `{grouping.label}`"
        return Description(
            f"{noun} alone moves an effect by much of its sd", self.offer_remedies(noun)[:1], plot
        )


def list_influences(data: ScanData) -> list[Candidate] | str:
    if not data.effects:
        return "The model has no named coefficient that a row could move."
    if data.model.channel_count > 1:
        return "The response is categorical."
    groupings = [x for x in data.covariates.groupings if _MIN_GROUP_COUNT <= x.level_count < len(data.y)]
    groups = [InfluentialGroup(data, (x,)) for x in groupings if list_block_indices(data, x)]
    return [InfluentialRows(data), *groups]
