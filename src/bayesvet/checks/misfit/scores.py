"""Score tests in a working model: exact ones for added columns, and simulated ones for any other statistic.

A simulated statistic is computed on the data's residuals and on residuals of the null model, which pass through
the same projection. Its regression on the scores of the fitted variances is removed (Neyman's C(alpha) test), and
its tail probability is that of a gamma distribution with the same first three moments.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc, log_ndtr

from bayesvet.checks.misfit.projection import compute_inverse_root
from bayesvet.checks.misfit.working_model import WorkingModel
from bayesvet.runtime.progress import report_progress

_SCREENING_REPLICATE_COUNT = 128
_MAX_REPLICATE_COUNT = 1536
_MAX_REFINEMENT_ELEMENTS = 2**22
_BLOCK_ELEMENTS, _MAX_BATCH_ELEMENTS, _MIN_BATCH_SIZE = 2**18, 2**22, 32
_REFINED_LOG_P_RANGE = (-25.0, np.log(0.04))
_MAX_P_VALUE_WITHOUT_ONE_ROW = 0.1

type RowScore = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of eta and responses, as (row, batch)


@dataclass(frozen=True)
class Score:
    """The result of one test.

    Attributes:
        log_p: the logarithm of the p-value.
        gain: about twice the log likelihood that the expansion would gain.
        estimate: the one-step estimate of the new parameter, s / I. Only its sign is meaningful unless the statistic
            is the score itself.
        rows: the rows that the test has selected.
    """

    log_p: float
    gain: float = 0.0
    estimate: float = 0.0
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.intp))


def compute_log_p(statistic: float, df: float, residual_df: float = np.inf) -> float:
    """Return the log tail probability of a chi-squared `statistic`, or of `statistic / df` under an F distribution."""
    if np.isfinite(residual_df):
        p_value = fdtrc(df, residual_df, statistic / df)
        statistic = residual_df * np.log1p(statistic / residual_df)
    else:
        p_value = chdtrc(df, statistic)
    if p_value > 1e-280:
        return float(np.log(p_value))
    return float((df - statistic + df * np.log(statistic / df)) / 2)  # Chernoff's bound


class ColumnTest:
    """The score test of further `columns` (row, column) in the linear predictor of `model`."""

    def __init__(self, model: WorkingModel, columns: np.ndarray) -> None:
        self._columns = model.stack_columns(columns)
        whitened = model.whitening @ self._columns
        projected = model.projection.apply(whitened)
        self._root = root = compute_inverse_root(whitened, projected, 1e-7)
        self.model, self.basis, self.df = model, projected @ root, root.shape[1]
        self.components = self.basis.T @ model.response
        self.coefficients, self.statistic = root @ self.components, float(self.components @ self.components)
        self.effect_shifts = -model.effect_loadings @ (
            model.projection.basis.T @ (whitened @ self.coefficients)
        )

    def expand_model(self) -> WorkingModel:
        """Return the model with those combinations of the columns that it does not span already."""
        return self.model.add_columns(self._columns @ self._root)

    def compute_log_p(self, statistic: float) -> float:
        model, residual_df = self.model, self.model.degrees_of_freedom - self.df
        if not model.has_free_scale:
            return compute_log_p(statistic, self.df)
        variance = max(model.sum_of_squares - self.statistic, 1e-12 * model.sum_of_squares) / residual_df
        return compute_log_p(statistic / variance, self.df, residual_df)

    def compute_score(self, is_robust: bool = True) -> Score | None:
        """Return None if the columns add nothing. If `is_robust`, evidence that one row supplies is discounted."""
        model = self.model
        if not self.df or (model.has_free_scale and model.degrees_of_freedom - self.df < 2):
            return None
        log_p = self.compute_log_p(self.statistic)
        if is_robust and log_p < np.log(0.05):
            log_p_without_row = self.compute_log_p(max(self._delete_each_row().min(), 0))
            log_p = log_p_without_row if log_p_without_row > np.log(_MAX_P_VALUE_WITHOUT_ONE_ROW) else log_p
        return Score(log_p, max(self.statistic / model.scale**2 - self.df, 0), float(self.coefficients[0]))

    def compute_likelihood_ratio_log_p(self) -> float:
        """Return the log p-value of the likelihood ratio, with Bartlett's factor of the linear model."""
        basis = np.hstack([self.model.projection.basis, self.basis])
        gain = self.model.maximise_likelihood(basis) - self.model.maximum_log_likelihood
        factor = (self.model.degrees_of_freedom - self.df / 2 - 1) / len(self.model.response)
        return compute_log_p(max(2 * gain * factor, 0), self.df)

    def _delete_each_row(self) -> np.ndarray:
        """Return the statistic without each row, from the row's deletion residuals under both models."""
        model = self.model
        residuals = model.residuals - self.basis @ self.components
        variances = model.residual_variances - np.vecdot(self.basis, self.basis)
        expanded = np.where(variances > 1e-6, residuals**2 / np.maximum(variances, 1e-6), 0)
        return self.statistic - model.residuals**2 / np.maximum(model.residual_variances, 1e-6) + expanded


@dataclass(frozen=True, eq=False)
class ResidualSample:
    """The residuals of the data or of a batch of replicates, as (row, batch), in units of their scale.

    Discrete replicates also have their `responses`, and the whitened `errors` before projection.
    """

    model: WorkingModel
    residuals: np.ndarray
    shape_residuals: np.ndarray
    responses: np.ndarray | None = None
    errors: np.ndarray | None = None

    @classmethod
    def from_data(cls, model: WorkingModel) -> ResidualSample:
        return cls(model, model.residuals[:, None] / model.scale, model.shape_residuals[:, None])

    @classmethod
    def simulate(cls, model: WorkingModel, count: int, rng: np.random.Generator) -> ResidualSample:
        responses, linearisation, random = None, model.linearisation, model.projection.random
        if model.likelihood.is_discrete:
            responses = model.likelihood.simulate(linearisation.eta, count, rng)
            errors = linearisation.whiten_replicates(responses)
        else:
            errors = rng.standard_normal((len(model.response), count))
        errors[~model.is_active] = 0
        response = (
            errors if random is None else errors + random @ rng.standard_normal((random.shape[1], count))
        )
        residuals = model.projection.apply(response)
        if model.has_free_scale:
            residuals /= np.sqrt(np.einsum("ib,ib->b", residuals, response) / model.degrees_of_freedom)
        return cls(model, residuals, residuals, responses, errors)

    @cached_property
    def squares(self) -> np.ndarray:
        return np.square(self.residuals)

    @cached_property
    def effects(self) -> np.ndarray:
        """The posterior means of the standardised group effects."""
        return self.model.projection.sum_by_effect(self.residuals)

    @cached_property
    def standardised(self) -> np.ndarray:
        """The `shape_residuals` of the rows that the model does not interpolate, with a mean square of 1."""
        is_used = self.model.standardisers > 0
        values = self.shape_residuals[is_used] * self.model.standardisers[is_used, None]
        return values / np.sqrt(np.einsum("ib,ib->b", values, values) / len(values))

    @cached_property
    def magnitudes(self) -> np.ndarray:
        """|standardised|^1.5, which measures a scale almost as well as a square does, but has lighter tails."""
        absolute = np.abs(self.standardised)
        return absolute * np.sqrt(absolute)

    def sum_row_scores(self, compute_scores: RowScore) -> np.ndarray:
        """Return the sum of a score of a discrete response, allowing for the estimation of eta.

        The data's score is averaged over the posterior. A replicate's is taken at the true eta, so its regression
        on the error that estimation would make is subtracted.
        """
        linearisation, is_active = self.model.linearisation, self.model.is_active
        if self.responses is None or self.errors is None:
            scores = compute_scores(linearisation.quadrature_points, self.model.likelihood.y[:, None])
            return scores[is_active].mean(axis=1).sum(keepdims=True)
        scores = compute_scores(linearisation.eta, self.responses) * is_active[:, None]
        slopes = np.vecdot(scores, self.errors) / scores.shape[1]
        return scores.sum(axis=0) - slopes @ (self.errors - self.residuals)

    @cached_property
    def variance_scores(self) -> list[np.ndarray]:
        """Up to constants, the scores of the variances of the group effects and of a free scale."""
        scores = [np.square(self.effects[block]).sum(axis=0) for block in self.model.block_slices]
        return [*scores, self.squares.sum(axis=0)] if scores and self.model.has_free_scale else scores

    @cached_property
    def diagonal_scores(self) -> list[np.ndarray]:
        """The part of each of `variance_scores` that single rows supply, which the approximation gets least right."""
        return [weights @ self.squares for weights in self.model.block_diagonals]

    @cached_property
    def auxiliary_scores(self) -> list[np.ndarray]:
        """The scores of a count distribution's scalar auxiliaries, by finite differences."""
        likelihood = self.model.likelihood
        if not likelihood.is_discrete or likelihood.level_count:
            return []

        def compute_scores(index: int, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
            shifted = likelihood.scale_auxiliary(likelihood.list_scalar_auxiliaries()[index], 1 - 1e-4)
            return np.nan_to_num(likelihood.compute_log_density(eta, y) - shifted.compute_log_density(eta, y))

        count = len(likelihood.list_scalar_auxiliaries())
        return [self.sum_row_scores(partial(compute_scores, index)) for index in range(count)]


def get_auxiliary_scores(sample: ResidualSample) -> list[np.ndarray]:
    return sample.auxiliary_scores


def get_diagonal_scores(sample: ResidualSample) -> list[np.ndarray]:
    return [] if sample.model.is_quadratic else sample.diagonal_scores


class Statistic(NamedTuple):
    """`compute` gives one value for each member of a batch. `side` is the tail that shows misfit.

    Every test is conditional on the scores of the variances, and on any further ones that `get_nuisances` returns.
    """

    compute: Callable[[ResidualSample], np.ndarray]
    side: Literal["above", "below", "both"] = "above"
    get_nuisances: Callable[[ResidualSample], list[np.ndarray]] = lambda sample: []


def score_statistics(
    model: WorkingModel, statistics: Sequence[Statistic], is_precise: bool = True
) -> list[Score | None]:
    """Return the score of each of `statistics`. If `is_precise`, those near a threshold get more replicates."""
    if not statistics:
        return []
    scores = _run_simulation(model, statistics, _SCREENING_REPLICATE_COUNT, seed=0)
    low, high = _REFINED_LOG_P_RANGE
    indices = [index for index, score in enumerate(scores) if score and low < score.log_p < high]
    if indices and is_precise:
        count = int(np.clip(_MAX_REFINEMENT_ELEMENTS // len(model.response), 256, _MAX_REPLICATE_COUNT))
        refined = _run_simulation(model, [statistics[index] for index in indices], count, seed=1)
        for index, score in zip(indices, refined, strict=True):
            scores[index] = score
    return scores


def _iterate_samples(model: WorkingModel, count: int, seed: int) -> Iterator[ResidualSample]:
    """Yield the data, then `count` replicates in batches."""
    yield ResidualSample.from_data(model)
    rng, row_count, min_size = np.random.default_rng(seed), len(model.response), _MIN_BATCH_SIZE
    if not model.likelihood.is_discrete:  # Only `sum_row_scores` needs many replicates in one batch.
        min_size = min(max(_MAX_BATCH_ELEMENTS // row_count, 2), min_size)
    batch_size = max(_BLOCK_ELEMENTS // row_count, min_size)
    for start in range(0, count, batch_size):
        report_progress("Scanning for misfit", start, count)
        yield ResidualSample.simulate(model, max(min(batch_size, count - start), min_size), rng)


def _run_simulation(
    model: WorkingModel, statistics: Sequence[Statistic], count: int, seed: int
) -> list[Score | None]:
    batches: list[list[np.ndarray]] = [[] for _ in statistics]
    for sample in _iterate_samples(model, count, seed):
        shared = [np.ones(sample.residuals.shape[1]), *sample.variance_scores]
        for statistic, parts in zip(statistics, batches, strict=True):
            parts.append(np.array([statistic.compute(sample), *shared, *statistic.get_nuisances(sample)]))
    tables = map(np.hstack, batches)
    return [_calibrate(table[0], table[1:], x) for x, table in zip(statistics, tables, strict=True)]


def _calibrate(values: np.ndarray, nuisances: np.ndarray, statistic: Statistic) -> Score | None:
    """Return the score of `values[0]` among the others, given `nuisances` (score, value). None if it is constant."""
    is_finite = np.isfinite(values) & np.isfinite(nuisances).all(axis=0)
    if not is_finite[0] or is_finite.sum() < 32 + 2 * len(nuisances):
        return None
    values, design = values[is_finite], nuisances[:, is_finite].T
    design = design / np.maximum(np.abs(design[1:]).mean(axis=0), 1e-300)
    residuals = values - design @ np.linalg.lstsq(design[1:], values[1:], rcond=1e-9)[0]
    sd = residuals[1:].std(ddof=design.shape[1])
    if sd <= 1e-9 * np.abs(values[1:]).mean() or sd < 0.1 * values[1:].std():
        return None
    sign = {"above": 1, "below": -1, "both": np.sign(residuals[0])}[statistic.side]
    z = sign * residuals / sd
    # Far beyond the replicates their skewness is too noisy to extrapolate, so it has a floor that grows with z.
    skewness = float(np.clip(np.mean(z[1:] ** 3), np.clip(0.15 * (z[0] - 3.5), 1e-3, 0.5), 3))
    normal_z = (
        6 / skewness * (np.cbrt(1 + skewness * z[0] / 2) - 1) + skewness / 6
    )  # Wilson and Hilferty (1931)
    score = Score(float(log_ndtr(-normal_z)), max(float(z[0]), 0) ** 2, float(residuals[0] / sd**2))
    return replace(score, log_p=min(score.log_p + np.log(2), 0)) if statistic.side == "both" else score
