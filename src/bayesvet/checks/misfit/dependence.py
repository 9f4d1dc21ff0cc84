"""Candidates that correlate rows: clustering, varying slopes, serial correlation, and non-normal group effects.

The score of a variance of group effects is sum_g (sum_i z_i r_i)² (Lin 1997). The terms z_i² r_i² are left out of
it, so that unequal spread, heavy tails and overdispersion do not pass for clustering.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import numpy as np
from scipy import sparse
from scipy.special import ndtri

from bayesvet.checks.misfit.candidate import Candidate, Description
from bayesvet.checks.misfit.columns import MIN_GROUP_COUNT, Column, is_same_partition
from bayesvet.checks.misfit.linear_form import Block, build_group_matrix
from bayesvet.checks.misfit.mean_terms import rank_predictors
from bayesvet.checks.misfit.plot_data import (
    PlotData,
    Series,
    average_bins,
    build_quantile_plot,
    get_row_residuals,
)
from bayesvet.checks.misfit.projection import compute_inverse_root
from bayesvet.checks.misfit.scan_data import ScanData
from bayesvet.checks.misfit.scores import (
    ResidualSample,
    Score,
    Statistic,
    get_diagonal_scores,
    score_statistics,
)
from bayesvet.checks.misfit.spread import Dispersion
from bayesvet.checks.misfit.working_model import WorkingModel
from bayesvet.checks.predictive.sample import Groups
from bayesvet.results.formatting import format_number
from bayesvet.results.remedy import AddTerm

_TIME_NAME = re.compile(
    r"(?i)time|date|day|week|month|year|quarter|hour|minute|wave|visit|session|occasion|period|trial|age$|^(t|yr)$"
)
_MIN_DISTRIBUTION_GROUP_COUNT = 10
_MAX_NESTED_LEVEL_COUNT = 12
_MAX_PLOTTED_LAG = 6
_GROUP_EFFECT_DF = 3
_MAX_FIXED_VARIANCE_RATIO = 1.5


@dataclass(frozen=True, eq=False)
class GroupVariance(Candidate):
    """A varying intercept by the last of `columns`, or with two columns a varying slope of the first.

    The slope turns about the mean of its variable, or about the minimum unless `is_centred`.
    """

    is_centred: bool = True

    @property
    @override
    def label(self) -> str:
        return " | ".join(column.label for column in self.columns)

    @cached_property
    def _slopes(self) -> np.ndarray:
        if len(self.columns) == 1:
            return np.ones((len(self.data.y), 1))
        slopes = self.columns[0].encode()
        if self.columns[0].width > 1:  # Every level of a factor gets an effect of its own.
            slopes = np.column_stack([-slopes.sum(axis=1), slopes])
        return slopes if self.is_centred else slopes - slopes.min(axis=0)

    @cached_property
    def _matrix(self) -> sparse.csr_array:
        matrices = [build_group_matrix(self.columns[-1].groups.codes, slope) for slope in self._slopes.T]
        return self.data.model.stack_matrix(
            sparse.hstack(matrices, format="csr") if matrices[1:] else matrices[0]
        )

    def _build_trend_basis(self, model: WorkingModel) -> np.ndarray:
        """Return H with P - H H' free of a trend in a numeric grouping, which may be a predictor rather than labels."""
        grouping = self.columns[-1]
        if len(self.columns) > 1 or not grouping.is_numeric or grouping.has_identifier_name:
            return np.empty((len(model.response), 0))
        powers = grouping.encode() ** np.arange(1, 2 + (grouping.level_count >= 12))
        whitened = model.whitening @ model.stack_columns(powers)
        projected = model.projection.apply(whitened)
        return np.linalg.qr(projected @ compute_inverse_root(whitened, projected, 1e-7))[0]

    @override
    def evaluate(self, model: WorkingModel) -> Statistic:
        whitened, trend = model.whitening @ self._matrix, self._build_trend_basis(model)
        transpose, diagonal = whitened.T, whitened.power(2).sum(axis=1)

        def compute_score(sample: ResidualSample) -> np.ndarray:
            residuals, squares = sample.residuals, sample.squares
            if trend.size:
                squares = np.square(residuals := residuals - trend @ (trend.T @ residuals))
            return np.square(transpose @ residuals).sum(axis=0) - diagonal @ squares

        return Statistic(compute_score, "above", get_diagonal_scores)

    @override
    def expand_model(self, model: WorkingModel, score: Score) -> WorkingModel:
        information = (model.whitening @ self._matrix).power(2).sum() / self._matrix.shape[1]
        block = Block(self._matrix / np.sqrt(information))
        return replace(model, blocks=(*model.blocks, block)).refit()

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        grouping, name = self.columns[-1], self.data.name
        sd = expanded.scale * np.abs(expanded.blocks[-1].matrix.data).max() / np.abs(self._matrix.data).max()
        if len(self.columns) == 1:
            claim, terms = (
                f"rows with the same `{grouping.label}` have similar residuals",
                [f"(1 | {grouping.text})"],
            )
            advice, quantity = f"Add a random intercept for `{grouping.label}`.", "intercepts"
        else:
            slope = self.columns[0]
            claim = (
                f"the effect of `{slope.label}` on `{name}` differs between the levels of `{grouping.label}`"
            )
            varying = " + ".join(["1", *self._list_fitted_slopes(), slope.text])
            terms, quantity = [f"({varying} | {grouping.text})"], "slopes"
            advice = f"Add a random slope of `{slope.label}` by `{grouping.label}`."
            sd /= slope.numbers.std() if slope.is_numeric else 1
        evidence = (
            f"The sd of the {len(grouping.groups.levels):,} {quantity} would be about {format_number(sd)}."
        )
        remedies = self.data.offer_remedies([AddTerm(term) for term in terms], advice)
        return Description(claim, remedies, self._build_plot(model, quantity), evidence)

    def _list_fitted_slopes(self) -> list[str]:
        predictors = self.data.covariates.predictors
        return [column.text for column in predictors if _has_slope(self.data, column, self.columns[-1])]

    def _build_plot(self, model: WorkingModel, quantity: str) -> PlotData:
        codes, slope = self.columns[-1].groups.codes, self._slopes[:, -1]
        if len(self.columns) > 1:
            slope = slope - (np.bincount(codes, slope) / np.bincount(codes))[codes]
        norms = np.sqrt(np.bincount(codes, slope**2))
        scores = (np.bincount(codes, slope * get_row_residuals(model)) / np.maximum(norms, 1e-9))[
            norms > 1e-9
        ]
        caption = (
            f"Residual {quantity} by group, in standard errors. If the groups differed only by chance, they would lie "
            "along the line; a steeper trend shows variation that the model lacks."
        )
        return build_quantile_plot(scores, f"residual {quantity} by {self.columns[-1].label}", caption)


def list_block_indices(data: ScanData, grouping: Column) -> list[int]:
    """Return the indices of the model's blocks of group effects by `grouping`."""
    return [
        index
        for index, block in enumerate(data.model.blocks)
        if block.codes is not None and is_same_partition(block.codes, grouping.groups.codes)
    ]


def _has_slope(data: ScanData, column: Column, grouping: Column) -> bool:
    """Return whether the model's group effects by `grouping` span the slope of `column`."""
    blocks = (data.model.blocks[index] for index in list_block_indices(data, grouping))
    slopes = np.column_stack(
        [np.ones(len(data.y)), *(block.slope for block in blocks if block.slope is not None)]
    )
    encoded = column.encode()
    residuals = encoded - slopes @ np.linalg.lstsq(slopes, encoded)[0]
    return bool(np.square(residuals).sum() < 1e-6 * np.square(encoded).sum())


def _list_new_groupings(data: ScanData) -> list[Column]:
    """Return the unused columns that partition the rows in a new way. Of equivalent ones, labels come first."""
    groupings, known = list[Column](), [*data.covariates.groupings]
    known += [column for column in data.covariates.predictors if not column.is_numeric]
    for column in sorted(data.covariates.unused, key=lambda column: column.is_numeric):
        if column.is_grouping and not any(
            column.level_count == other.level_count
            and is_same_partition(column.groups.codes, other.groups.codes)
            for other in [*known, *groupings]
        ):
            groupings.append(column)
    return groupings


def _list_known_groupings(data: ScanData) -> list[Column]:
    """Return the model's grouping factors, and those of its factors that have many levels."""
    factors = [
        x for x in data.covariates.predictors if not x.is_numeric and x.level_count > _MAX_NESTED_LEVEL_COUNT
    ]
    return [column for column in [*data.covariates.groupings, *factors] if column.is_grouping]


def list_clusterings(data: ScanData) -> list[Candidate] | str:
    candidates: list[Candidate] = [GroupVariance(data, (column,)) for column in _list_new_groupings(data)]
    inner_columns = [x for x in data.covariates.unused if x.level_count <= _MAX_NESTED_LEVEL_COUNT]
    for outer in data.covariates.groupings:  # Labels such as class 1, 2, 3 may repeat in every school.
        for inner in inner_columns:
            _, codes = np.unique(
                outer.groups.codes * inner.level_count + inner.groups.codes, return_inverse=True
            )
            groups = Groups(codes, tuple(map(str, range(codes.max() + 1))))
            column = Column(f"{outer.text}:{inner.text}", outer.names + inner.names, groups)
            if column.is_grouping and column.level_count > 1.5 * max(outer.level_count, inner.level_count):
                candidates.append(GroupVariance(data, (column,), 0.3))
    return candidates or "No unused column looks like a grouping."


def list_varying_slopes(data: ScanData) -> list[Candidate] | str:
    candidates: list[Candidate] = []
    known = _list_known_groupings(data)
    for column in rank_predictors(data):
        for grouping in [*known, *_list_new_groupings(data)] if column.width < MIN_GROUP_COUNT else []:
            groups, values = grouping.groups, column.numbers[grouping.groups.order]
            ranges = np.maximum.reduceat(values, groups.starts) - np.minimum.reduceat(values, groups.starts)
            # With one row for each effect, a slope is the same as overdispersion.
            is_replicated = (
                np.count_nonzero((ranges > 0) & (groups.sizes > column.width + 1)) >= MIN_GROUP_COUNT
            )
            if is_replicated and not _has_slope(data, column, grouping):
                candidates.append(GroupVariance(data, (column, grouping), 0.7 if grouping in known else 0.1))
                if grouping in known and column.width == 1 and column.numbers.min() >= 0:
                    candidates.append(GroupVariance(data, (column, grouping), 0.3, is_centred=False))
    return candidates or "No predictor varies within five groups, or every such slope varies already."


@dataclass(frozen=True, eq=False)
class SerialCorrelation(Candidate):
    """AR(1) errors in the first of `columns`, within the levels of any second. The score is sum_t r_t r_(t-1)."""

    @property
    @override
    def label(self) -> str:
        return " within ".join(column.label for column in self.columns)

    def find_pairs(self, lag: int = 1) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rows that are `lag` apart in a series, earlier and later, and the time between them."""
        times = _read_times(self.columns[0])
        assert times is not None
        codes = self.columns[1].groups.codes if self.columns[1:] else np.zeros(len(times), dtype=int)
        order = np.lexsort((times, codes))
        is_pair = codes[order[lag:]] == codes[order[:-lag]]
        earlier, later = order[:-lag][is_pair], order[lag:][is_pair]
        return earlier, later, times[later] - times[earlier]

    def _build_lag_matrix(self, correlation: float) -> sparse.csr_array:
        """Return the matrix that maps each row to its predecessor, times `correlation` to the power of their gap."""
        earlier, later, gaps = self.find_pairs()
        values = np.sign(correlation) * abs(correlation) ** np.maximum(gaps / np.median(gaps), 0.3)
        matrix = sparse.csr_array((values, (later, earlier)), shape=(len(self.data.y),) * 2)
        return self.data.model.stack_matrix(matrix)

    @override
    def evaluate(self, model: WorkingModel) -> Statistic:
        lags = self._build_lag_matrix(0.4) / 0.4
        if not model.is_quadratic:  # The score of a latent process is sum_t d_t d_(t-1).
            information = model.linearisation.information
            weights = sparse.diags_array(np.sqrt(information / information.mean()))
            lags = weights @ lags @ weights
        return Statistic(
            lambda sample: np.einsum("ib,ib->b", sample.residuals, lags @ sample.residuals),
            "both",
            get_diagonal_scores,
        )

    @override
    def expand_model(self, model: WorkingModel, score: Score) -> WorkingModel:
        correlation, expanded, remainder, is_dispersion_separate = 0.0, model, score, False
        # The lag product estimates a correlation only if the residuals have unit variance. Where the family fixes the
        # variance, a latent process adds to it, so that is absorbed first.
        variance_ratio = model.residuals @ model.residuals / model.residual_variances.sum()
        if not model.has_free_scale and variance_ratio > _MAX_FIXED_VARIANCE_RATIO:
            expanded = Dispersion(self.data).expand_model(model, score)
            remainder = self._compute_score(expanded)
            # With weak evidence of a process, the excess variance remains a cause of its own.
            is_dispersion_separate = remainder.log_p > np.log(0.001)
        for _ in range(3):
            correlation = float(np.clip(correlation + remainder.estimate * (1 - correlation**2), -0.9, 0.95))
            lags = self._build_lag_matrix(correlation)
            scales = sparse.diags_array(1 / np.sqrt(1 - lags.power(2).sum(axis=1)))
            innovation_filter = sparse.csr_array(scales @ (sparse.eye_array(lags.shape[0]) - lags))
            expanded = replace(expanded, innovation_filter=innovation_filter).refit()
            if (remainder := self._compute_score(expanded)).gain < 1:
                break
        if is_dispersion_separate:
            return replace(model, innovation_filter=expanded.innovation_filter).refit()
        return expanded

    def _compute_score(self, model: WorkingModel) -> Score:
        return score_statistics(model, [self.evaluate(model)], is_precise=False)[0] or Score(0)

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        residuals, lags = get_row_residuals(model), np.arange(1, _MAX_PLOTTED_LAG + 1)
        replicate_count = int(np.clip(2**18 // len(model.response), 2, 100))
        replicates = ResidualSample.simulate(model, replicate_count, np.random.default_rng(0)).residuals
        pairs = [self.find_pairs(lag)[:2] for lag in lags.tolist()]
        bins = np.repeat(lags - 1, [len(earlier) for earlier, _ in pairs])
        earlier, later = np.hstack(pairs)

        def correlate_lags(label: str, values: np.ndarray) -> Series:
            return average_bins(
                label, bins, lags, (values[earlier] * values[later]).mean(axis=1) / values.var(), 1
            )

        series = correlate_lags("residuals", residuals[:, None])
        expected = correlate_lags("model", replicates[:: model.channel_count])
        caption = (
            "Autocorrelation of the residuals, with two standard errors. If the model fits, it follows the line, which "
            "is below zero where each series has effects of its own."
        )
        time, within = self.columns[0].label, f" within `{self.columns[1].label}`" if self.columns[1:] else ""
        sign = "positively" if score.estimate > 0 else "negatively"
        term = AddTerm(f"ar({', '.join(column.text for column in self.columns)})")
        return Description(
            f"residuals at adjacent values of `{time}`{within} are {sign} correlated",
            self.data.offer_remedies([term], f"Model the errors as autoregressive in `{time}`{within}."),
            PlotData(caption, f"lag in {time}", "autocorrelation", [series], expected),
        )


def _read_times(column: Column) -> np.ndarray | None:
    """Return the numbers of `column`, or those in its labels, such as "week 3". None if the labels have none."""
    if not isinstance(column.values, Groups):
        return column.values
    matches = [
        re.fullmatch(r"\D*?(-?\d+\.?\d*)\D*|(\d{4})-(\d\d)-(\d\d)", level) for level in column.values.levels
    ]
    times = [float(x[1] or np.dot([365.25, 30.44, 1], list(map(int, x.groups()[1:])))) for x in matches if x]
    return np.array(times)[column.values.codes] if len(set(times)) == len(matches) else None


def list_serial_correlations(data: ScanData) -> list[Candidate] | str:
    if data.has_noise_process:
        return "The model has a serial term already."
    candidates: list[Candidate] = []
    subjects, row_count = [*_list_known_groupings(data), *_list_new_groupings(data)], len(data.y)
    subjects += [x for x in data.covariates.predictors if not x.is_numeric and x not in subjects]
    for time in data.covariates:
        is_named = time.is_date or bool(_TIME_NAME.search(time.label))
        if time.has_identifier_name or time.level_count < 3 or not (is_named or time.is_numeric):
            continue
        if (times := _read_times(time)) is None:
            continue
        gaps = np.diff(np.unique(times))
        if (
            not is_named
            and time.level_count > row_count / 2
            and np.ptp(np.quantile(gaps, [0, 0.7])) > 1e-6 * gaps.min()
        ):
            continue  # These are measurements, not occasions.
        is_one_series = time.level_count > 0.95 * row_count
        within = [(time, x) for x in subjects if x is not time and x.level_count <= row_count / 2.5]
        for columns in [(time,), *within] if is_one_series else within:
            candidate = SerialCorrelation(data, columns, 1 if is_named else 0.4)
            gaps = candidate.find_pairs()[2]
            is_series = len(gaps) >= 8 and np.count_nonzero(gaps) > 0.95 * len(gaps)
            if is_series and (len(columns) == 1 or not is_one_series or columns[1].is_grouping):
                candidates.append(candidate)
    return candidates or "No column orders the rows in time, overall or within groups."


@dataclass(frozen=True, eq=False)
class GroupDistribution(Candidate):
    """Heavy tails in the standardised effects of one block, or any departure from normality if `is_omnibus`."""

    block_index: int = 0
    is_omnibus: bool = False

    def compute_reliabilities(self, model: WorkingModel) -> np.ndarray:
        """Return the variance of each group's estimated effect, as a fraction of the prior variance."""
        return model.projection.compute_random_traces()[model.block_slices[self.block_index]]

    def _standardise(self, sample: ResidualSample, reliabilities: np.ndarray) -> np.ndarray:
        effects = sample.effects[sample.model.block_slices[self.block_index]]
        effects = effects / np.sqrt(np.maximum(reliabilities, 0.05))[:, None]
        return (effects - effects.mean(axis=0)) / effects.std(axis=0)

    @override
    def evaluate(self, model: WorkingModel) -> Statistic:
        reliabilities = self.compute_reliabilities(model)
        quantiles = ndtri((np.arange(len(reliabilities)) + 0.625) / (len(reliabilities) + 0.25))

        def compute_statistic(sample: ResidualSample) -> np.ndarray:
            effects = self._standardise(sample, reliabilities)
            if not self.is_omnibus:
                return np.log(np.square(np.square(effects)).mean(axis=0))
            correlations = quantiles @ np.sort(effects, axis=0) / (len(effects) * quantiles.std())
            return np.log1p(-np.square(correlations))  # Shapiro and Francia (1972), as Royston normalises it

        return Statistic(compute_statistic)

    @override
    def expand_model(self, model: WorkingModel, score: Score) -> WorkingModel:
        """Give each group the variance that one EM step of a t distribution would."""
        effects = self._standardise(ResidualSample.from_data(model), self.compute_reliabilities(model))[:, 0]
        effects = (effects - np.median(effects)) / (np.ptp(np.quantile(effects, [0.16, 0.84])) / 2 or 1)
        variances = (_GROUP_EFFECT_DF + effects**2) / (_GROUP_EFFECT_DF + 1)
        blocks, block = list(model.blocks), model.blocks[self.block_index]
        matrix = sparse.csr_array(block.matrix @ sparse.diags_array(np.sqrt(variances / variances.mean())))
        blocks[self.block_index] = replace(block, matrix=matrix)
        return replace(model, blocks=tuple(blocks)).refit()

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        (grouping,) = self.columns
        effects = self._standardise(ResidualSample.from_data(model), self.compute_reliabilities(model))[:, 0]
        kurtosis = float(np.mean(effects**4))
        slopes = [x.text for x in self.data.covariates.predictors if _has_slope(self.data, x, grouping)]
        term = AddTerm(f'({" + ".join(["1", *slopes])} | gr({grouping.text}, dist="student"))')
        advice = (
            f"Give the effects of `{grouping.label}` a t distribution, or look for a predictor of the groups."
        )
        if kurtosis < 3:
            advice = f"Look for a predictor that divides the levels of `{grouping.label}` into classes."
        caption = (
            "Normal Q-Q plot of the standardised group effects. If they are normal, they lie along the line."
        )
        return Description(
            f"the effects of `{grouping.label}` are not normally distributed",
            self.data.offer_remedies([term] if kurtosis > 3 else [], advice),
            build_quantile_plot(effects, f"effect of {grouping.label}", caption),
            f"Their skewness is {np.mean(effects**3):.2g} and their kurtosis {kurtosis:.3g} (normal: 0 and 3).",
        )


def list_group_distributions(data: ScanData) -> list[Candidate] | str:
    candidates: list[Candidate] = []
    for grouping in data.covariates.groupings:
        for index in list_block_indices(data, grouping):
            block, candidate = data.model.blocks[index], GroupDistribution(data, (grouping,), 0.5, index)
            if not block.is_normal or not _MIN_DISTRIBUTION_GROUP_COUNT <= grouping.level_count < len(data.y):
                continue
            reliabilities = candidate.compute_reliabilities(data.model)
            if np.median(reliabilities) > 0.2:
                candidates.append(candidate)
                # Where a group has little information, the skewness of its likelihood distorts its estimate.
                if data.model.is_quadratic or np.quantile(reliabilities, 0.05) > 0.6:
                    candidates.append(replace(candidate, is_omnibus=True))
    return candidates or "The model has no normal effects of ten or more groups that the data resolve."
