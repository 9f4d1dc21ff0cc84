"""Candidates that add columns to the linear predictor: curves, interactions, another link, and unused columns."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import override

import numpy as np

from bayesvet.checks.misfit.candidate import Candidate, Description, score_candidates
from bayesvet.checks.misfit.columns import MIN_GROUP_COUNT, Column
from bayesvet.checks.misfit.plot_data import (
    PlotData,
    Series,
    assign_bins,
    bin_residuals,
    choose_bin_count,
    get_row_residuals,
)
from bayesvet.checks.misfit.scan_data import ScanData
from bayesvet.checks.misfit.scores import ColumnTest, Score
from bayesvet.checks.misfit.working_model import WorkingModel, rank_values
from bayesvet.results.formatting import format_count, format_list
from bayesvet.results.remedy import AddTerm, Advice, ChangeFamily, ChangeLink, Remedy

_MAX_COLUMN_COUNT = 60
_MAX_THREE_WAY_VARIABLE_COUNT = 5
_MIN_SMOOTH_LEVEL_COUNT = 10
_MIN_ROWS_PER_COLUMN = 4
# By the present link, the alternatives if the mean is convex in its predictor, and if it is concave.
_ALTERNATIVE_LINKS = {
    "identity": (("log",), ()),
    "log": (("inverse",), ("identity", "sqrt")),
    "sqrt": (("log",), ("identity",)),
    "inverse": (("log",), ("log",)),
    "logit": (("cloglog",), ()),
    "probit": (("cloglog",), ()),
    "cloglog": ((), ("logit", "probit")),
}


class ColumnCandidate(Candidate):
    """Its columns are centred so that a coefficient of the model remains the average effect of its variable."""

    @abstractmethod
    def build_columns(self, model: WorkingModel) -> np.ndarray:
        """Return the new columns, as (row, column)."""

    @override
    def evaluate(self, model: WorkingModel) -> Score | None:
        test = ColumnTest(model, self.build_columns(model))
        score = test.compute_score()
        # A missing term inflates a fitted dispersion, which weakens the score test, so close cases are refitted.
        is_weak = model is self.data.model and model.likelihood.has_dispersion and not model.is_quadratic
        if (
            score
            and is_weak
            and not model.blocks
            and model.innovation_filter is None
            and np.log(1e-4) < score.log_p < np.log(0.05)
        ):
            return replace(score, log_p=min(score.log_p, test.compute_likelihood_ratio_log_p()))
        return score

    @override
    def expand_model(self, model: WorkingModel, score: Score) -> WorkingModel:
        return ColumnTest(model, self.build_columns(model)).expand_model()

    def get_residuals(self, model: WorkingModel) -> np.ndarray:
        return get_row_residuals(model, self.build_columns(model))


def _remove_average_slope(build_basis: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """Return the basis at the standardised `x`, less its mean and its average derivative times `x`."""
    basis, sample = build_basis(x), np.sort(x)[:: max(len(x) // 2000, 1)]
    high, low = np.minimum(sample + 0.2, x.max()), np.maximum(sample - 0.2, x.min())
    slopes = ((build_basis(high) - build_basis(low)) / (high - low)[:, None]).mean(axis=0)
    return basis - basis.mean(axis=0) - np.outer(x, slopes)


@dataclass(frozen=True, eq=False)
class Curve(ColumnCandidate):
    """A polynomial up to `degree`, or `frequency_count` cosines of the ranks, which follow a curve of any shape."""

    degree: int = 2
    frequency_count: int = 0

    @override
    def build_columns(self, model: WorkingModel) -> np.ndarray:
        x = self.columns[0].encode()[:, 0]
        if not self.frequency_count:
            return _remove_average_slope(lambda t: np.vander(t, self.degree + 1, increasing=True)[:, 2:], x)
        knots, indices = np.unique(x, return_index=True)
        ranks, frequencies = rank_values(x)[indices], np.pi * np.arange(1, self.frequency_count + 1)
        return _remove_average_slope(lambda t: np.cos(np.outer(np.interp(t, knots, ranks), frequencies)), x)

    @override
    def expand_model(self, model: WorkingModel, score: Score) -> WorkingModel:
        """Absorb a flexible curve too if this one leaves some of the shape, which would pass for another misfit."""
        expanded = super().expand_model(model, score)
        for count in (6, 14):
            if self.frequency_count < count <= len(self.data.y) / _MIN_ROWS_PER_COLUMN:
                test = ColumnTest(expanded, replace(self, frequency_count=count).build_columns(model))
                if (remainder := test.compute_score()) and remainder.log_p < np.log(0.02):
                    expanded = test.expand_model()
        return expanded

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        (column,), added_count = self.columns, expanded.projection.rank - model.projection.rank
        terms = (
            [f"s({column.text})"] if column.level_count >= _MIN_SMOOTH_LEVEL_COUNT else [f"C({column.text})"]
        )
        is_name = column.text.isidentifier() or column.names == (column.label,)
        square = f"I({column.text}^2)" if is_name else f"I(({column.text})^2)"
        if added_count <= model.channel_count and not self.frequency_count and self.degree == 2:
            terms.insert(0, square)
        advice = f"Give `{column.label}` a more flexible curve, such as a spline with more basis functions."
        if self.data.regression is None:
            advice = f"Change how the mean depends on `{column.label}`, for example by a square or a spline."
        remedies = self.data.offer_remedies([AddTerm(term) for term in terms], advice)
        claim = f"`{self.data.name}` depends on `{column.label}` through a curve that the model misses"
        return Description(claim, remedies, bin_residuals(self.get_residuals(model), column))


def rank_predictors(data: ScanData) -> list[Column]:
    """Return the predictors by decreasing association with the fitted values, so that a cap keeps the strongest."""
    fitted = data.model.fixed_predictor - data.model.fixed_predictor.mean(axis=0)

    def compute_explained_variance(column: Column) -> float:
        if column.is_numeric:
            return float(np.square(column.encode().T @ fitted).sum() / len(fitted))
        return float(sum((np.bincount(column.numbers, x) ** 2 / column.groups.sizes).sum() for x in fitted.T))

    return sorted(data.covariates.predictors, key=compute_explained_variance, reverse=True)


def list_curves(data: ScanData) -> list[Candidate] | str:
    candidates: list[Candidate] = []
    for column in rank_predictors(data):
        if column.is_numeric and column.level_count > 2:
            max_count = min(column.level_count - 1, len(data.y) // _MIN_ROWS_PER_COLUMN)
            candidates.append(Curve(data, (column,), 0.6))
            if max_count > 2:
                candidates.append(Curve(data, (column,), 0.15, degree=3))
                candidates.append(Curve(data, (column,), 0.25, frequency_count=min(max_count, 6)))
            if max_count > 20:
                candidates.append(Curve(data, (column,), 0.05, frequency_count=14))
    if data.is_nonlinear and not isinstance(links := _list_predictor_powers(data), str):
        candidates += [FittedCurve(data, weight=link.weight, degree=link.degree) for link in links]
    return candidates or "No predictor is numeric with three or more values."


def _multiply_columns(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)


@dataclass(frozen=True, eq=False)
class Interaction(ColumnCandidate):
    """All products of two to `order` of the columns."""

    order: int = 2

    @property
    @override
    def label(self) -> str:
        return super().label if self.order == len(self.columns) else "all pairs"

    @override
    def build_columns(self, model: WorkingModel) -> np.ndarray:
        encoded = [column.encode() for column in self.columns]
        subsets = (itertools.combinations(encoded, size) for size in range(2, self.order + 1))
        products = np.hstack([reduce(_multiply_columns, subset) for subset in itertools.chain(*subsets)])
        return products - products.mean(axis=0)

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        texts, name = [column.text for column in self.columns], self.data.name
        labels = format_list([column.label for column in self.columns], "code")
        pairs = [replace(self, columns=pair, order=2) for pair in itertools.combinations(self.columns, 2)]
        best = min(pairs, key=lambda pair: (pair.evaluate(model) or Score(0)).log_p)
        terms = [":".join(column.text for column in best.columns)]
        if len(texts) > 2:
            terms = [*[" * ".join(texts)] * (self.order > 2), f"({' + '.join(texts)})^2", *terms]
        remedies = self.data.offer_remedies(
            [AddTerm(term) for term in terms], f"Add the products of {labels}."
        )
        by, column = sorted(best.columns, key=lambda column: column.level_count)
        plot = bin_residuals(best.get_residuals(model), column, by)
        return Description(f"the effects of {labels} on `{name}` depend on each other", remedies, plot)


def list_interactions(data: ScanData) -> list[Candidate] | str:
    ranked = rank_predictors(data)
    max_width = min(_MAX_COLUMN_COUNT, len(data.y) // 2) / data.model.channel_count

    def sort_columns(columns: tuple[Column, ...]) -> tuple[Column, ...]:
        return tuple(sorted(columns, key=lambda column: column.names))

    pairs = [(left, right) for index, right in enumerate(ranked[:40]) for left in ranked[:index]]
    candidates: list[Candidate] = [
        Interaction(data, sort_columns(pair))
        for pair in pairs
        if pair[0].width * pair[1].width <= max_width and set(pair[0].names).isdisjoint(pair[1].names)
    ]
    if 3 <= len(ranked) <= _MAX_THREE_WAY_VARIABLE_COUNT:
        if sum(left.width * right.width for left, right in pairs) <= max_width:
            candidates.append(Interaction(data, sort_columns(tuple(ranked)), 0.1 * len(pairs)))
        cell_count = math.prod(column.width + 1 for column in ranked)
        if len(ranked) > 3 and all(x.level_count == x.width + 1 for x in ranked) and cell_count <= max_width:
            candidates.append(
                Interaction(data, sort_columns(tuple(ranked)), order=len(ranked))
            )  # the saturated model
        for triple in itertools.combinations(ranked, 3):
            if math.prod(column.width + 1 for column in triple) <= max_width:
                candidates.append(Interaction(data, sort_columns(triple), 0.15, order=3))
    return candidates or "The mean has no two predictors whose product could be estimated."


@dataclass(frozen=True, eq=False)
class Link(ColumnCandidate):
    """Powers of the linear predictor up to `degree` (Pregibon 1980), without its group effects."""

    degree: int = 2

    @override
    def build_columns(self, model: WorkingModel) -> np.ndarray:
        return Curve(self.data, (self._get_predictor(),), degree=self.degree).build_columns(model)

    def _get_predictor(self) -> Column:
        return Column("linear predictor", (), self.data.model.fixed_predictor[:, 0])

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        data = self.data
        coefficients = ColumnTest(model, self.build_columns(model)).coefficients
        is_convex, link = coefficients[0] > 0, data.regression.link if data.regression else ""
        links = _ALTERNATIVE_LINKS.get(link, ((), ()))[0 if is_convex else 1]
        if self.degree == 3 and link in ("logit", "probit"):
            links = ("cauchit" if coefficients[1] < 0 else "probit", *links)
        remedies: list[Remedy] = [ChangeLink(name) for name in links if name != link]
        if (
            data.family in ("normal", "student_t")
            and is_convex
            and data.y.min() > 0
            and not data.is_transformed
        ):
            remedies += [ChangeFamily("lognormal"), ChangeFamily("gamma")]
        remedies = remedies or self._suggest_terms(model)
        advice = "Try another link function or a transformation, or add curves and interactions."
        claim = f"the mean of `{data.name}` is not the assumed function of the linear predictor"
        return Description(claim, data.offer_remedies(remedies, advice), self._build_plot(model))

    def _suggest_terms(self, model: WorkingModel) -> list[Remedy]:
        """Return the best curve and the best interaction that are significant, since they imitate a link."""
        best: list[tuple[Candidate, Score]] = []
        for candidates in (
            (list_curves(self.data), list_interactions(self.data)) if self.data.regression else ()
        ):
            scores = (
                {} if isinstance(candidates, str) else score_candidates(model, candidates[:_MAX_COLUMN_COUNT])
            )
            best += sorted(scores.items(), key=lambda item: item[1].log_p)[:1]
        return [
            candidate.describe(model, candidate.expand_model(model, score), score).remedies[0]
            for candidate, score in sorted(best, key=lambda item: item[1].log_p)
            if score.log_p < np.log(0.05)
        ]

    def _build_plot(self, model: WorkingModel) -> PlotData:
        if model.likelihood.kind != "binary":
            return bin_residuals(self.get_residuals(model), self._get_predictor())
        predicted = model.likelihood.compute_mean(model.linearisation.eta)
        bins, positions, _ = assign_bins(Column("", (), predicted), choose_bin_count(len(predicted)))
        counts = np.bincount(bins)
        errors = np.sqrt(positions * (1 - positions) / counts)
        series = Series("observed", positions, np.bincount(bins, self.data.y) / counts, errors)
        caption = "Reliability diagram: if the model fits, the observed proportions lie along the diagonal."
        diagonal = Series("model", positions[[0, -1]], positions[[0, -1]])
        return PlotData(caption, "predicted probability", "observed proportion", [series], diagonal)


class FittedCurve(Link):
    """The same powers, for a mean that is not linear in its parameters and so has no link to change."""

    @override
    def _get_predictor(self) -> Column:
        return replace(super()._get_predictor(), text="fitted value")

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        claim = f"the residuals of `{self.data.name}` follow a curve in its fitted value"
        advice = Advice(
            "Change the function of the mean, for example by a further parameter for its shape or offset."
        )
        return Description(claim, [advice], self._build_plot(model))


def list_links(data: ScanData) -> list[Candidate] | str:
    if data.is_nonlinear:
        return "The mean is not linear in its parameters, so it has no link."
    return links if isinstance(links := _list_predictor_powers(data), str) else [*links]


def _list_predictor_powers(data: ScanData) -> list[Link] | str:
    model = data.model
    if model.channel_count > 1:
        return "A categorical response has one link."
    if len(data.covariates.predictors) < 2:
        return "With one predictor, another link is the same as a curve."
    if model.likelihood.kind == "real" and data.y.min() <= 0:
        return "A response of both signs has no other link."
    if model.likelihood.level_count or model.likelihood.kind == "bounded count":
        return [Link(data, weight=0.75), Link(data, weight=0.25, degree=3)]
    return [Link(data, weight=0.3 if model.is_quadratic else 1)]


class UnusedColumn(ColumnCandidate):
    """It counts only if it would move an effect by more than its sd, and by more than chance imbalance would."""

    @override
    def build_columns(self, model: WorkingModel) -> np.ndarray:
        return self.columns[0].encode()

    @override
    def evaluate(self, model: WorkingModel) -> Score | None:
        test = ColumnTest(model, self.build_columns(model))
        # A factor that contains a predictor's levels leaves the effect of that predictor undefined.
        if test.df < self.columns[0].width * model.channel_count or (score := test.compute_score()) is None:
            return None
        explained_fraction = min(test.statistic / model.sum_of_squares, 1)
        if self.columns[0].is_numeric and explained_fraction > 0.97 and model.degrees_of_freedom > 20:
            return None  # The column was computed from the response, as a gain score is.
        shifts = np.abs(test.effect_shifts) / model.estimate_effects()[1]
        chance_sd = np.sqrt(test.statistic / model.scale**2 / model.degrees_of_freedom)
        chance_sd *= (
            model.degrees_of_freedom > 20
        )  # A few rows are the cells of a table, which are not sampled.
        return score if shifts.max() > max(1, 2.5 * chance_sd) else Score(0.0)

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        (column,), condition = self.columns, "if it is a confounder rather than a mediator"
        remedies = [AddTerm(column.text, condition=condition)]
        missing = f"It is missing in {format_count(column.missing_count)}." if column.missing_count else ""
        return Description(
            f"`{column.label}` predicts `{self.data.name}`, and adjusting for it would move an effect",
            self.data.offer_remedies(remedies, f"Add `{column.label}` to the model {condition}."),
            bin_residuals(self.get_residuals(model), column),
            missing,
        )


def list_unused_columns(data: ScanData) -> list[Candidate] | str:
    if not data.effects:
        return "The model has no named coefficient that a column could move."
    max_width = min(_MAX_COLUMN_COUNT, len(data.y) / 2)
    candidates: list[Candidate] = [
        UnusedColumn(data, (column,))
        for column in data.covariates.unused
        if column.width <= max_width and not column.is_date and not _is_identifier(column)
    ]
    return candidates or "No unused column could be a predictor."


def _is_identifier(column: Column) -> bool:
    """Return whether `column` is named as an identifier of many units, or numbers the rows."""
    if column.has_identifier_name:
        return column.level_count >= MIN_GROUP_COUNT
    row_count = len(column.numbers)
    is_integer = column.is_numeric and bool((column.numbers % 1 == 0).all())
    return is_integer and column.level_count == row_count and np.ptp(column.numbers) < 1.2 * row_count
