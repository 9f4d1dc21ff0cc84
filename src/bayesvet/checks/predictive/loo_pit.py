"""LOO-PIT: the probability integral transform of each observation under its leave-one-out predictive distribution.

    PIT_i = Pr(y_rep_i < y_i | y_-i) + u_i Pr(y_rep_i = y_i | y_-i),  u_i uniform on (0, 1)

is uniform if the predictions are calibrated (Gelfand, Dey and Chang 1992; for discrete data, Czado, Gneiting and
Held 2009). The probabilities are PSIS-weighted fractions of replicates, so any family that can be simulated serves.
"""

import math
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.checks.bounding_rows import find_sole_bounding_rows
from bayesvet.checks.predictive.coefficient_bias import (
    bound_bias,
    get_simulated_refits,
    has_many_coefficients,
)
from bayesvet.checks.predictive.frequency_weights import expand_weights, repeat_rows
from bayesvet.checks.predictive.omitted_factors import describe_omitted_factor
from bayesvet.checks.predictive.outcome import choose_variable, describe_missing_values
from bayesvet.checks.predictive.replicates import (
    DEFAULT_DRAW_COUNT,
    build_array_source,
    create_generator,
    create_seed_sequence,
    get_replicable_names,
    plan_draw_counts,
    read_stored_outcome,
    thin_draws,
)
from bayesvet.checks.predictive.results import FAIL_BELOW
from bayesvet.errors import OptionError
from bayesvet.fits.fit import Fit
from bayesvet.fits.sources import ModelSource, Source, StoredSource
from bayesvet.models.evaluation import BLOCK_ELEMENTS, split_rows_evenly
from bayesvet.results.annotations import Axes
from bayesvet.results.finding import Finding, Level
from bayesvet.results.remedy import Advice
from bayesvet.results.result import CheckResult
from bayesvet.runtime.threads import map_with_progress, one_blas_thread, split_row_blocks
from bayesvet.stats.psis import get_k_threshold, psis
from bayesvet.stats.row_blocks import select_evenly
from bayesvet.stats.uniformity import UniformityTest, check_uniformity
from bayesvet.validation import validate_types

_WARN_BELOW = 0.01
_MAX_UNRELIABLE_FRACTION = 0.1
_NEGLIGIBLE_DEVIATION = 0.015  # of the ECDF from the diagonal; about that of a variance that is 10% off


@dataclass(frozen=True)
class PitOptions:
    """If `is_sequential`, large data start with few draws, and only rows with uneven weights get `max_draws`."""

    max_draws: int = DEFAULT_DRAW_COUNT
    seed: int | None = None
    progress: bool | None = None
    is_sequential: bool = False
    test_count: int = 1


@dataclass(frozen=True, eq=False, repr=False)
class LooPit(CheckResult):
    """LOO-PIT values, with a test of their uniformity.

    Rows with a high Pareto k stay in the test, since dropping them would drop the tails, but a deviation counts only
    if it is larger than they could have caused. The test treats the values as independent; they share fitted
    parameters, which mostly makes it conservative.

    Attributes:
        pit, pareto_k: one value for each observation, NaN where it is missing. A row of weight w has w values.
        k_limit: the largest reliable Pareto k.
        try_count: the number of such tests among which the thresholds are divided.
        bias: that of the ECDF, as a correct model with many coefficients would show it.
        skip_reason: why a deviation would have no verdict.
    """

    title = "calibration (LOO-PIT)"
    priority = 100
    plot_kind = "pit"

    variable: str
    pit: np.ndarray
    pareto_k: np.ndarray
    k_limit: float
    test_count: int = 1
    bias: np.ndarray | None = None
    skip_reason: str = ""

    @cached_property
    def test(self) -> UniformityTest:
        return check_uniformity(self.pit[~np.isnan(self.pit)])

    @property
    def unreliable_count(self) -> int:
        return int(np.count_nonzero(self.pareto_k > self.k_limit))

    @property
    def p_value(self) -> float:
        """The p-value of uniformity; NaN if too many rows are unreliable."""
        is_reliable = self.unreliable_count <= max(_MAX_UNRELIABLE_FRACTION * self.test.size, 2)
        return self.test.p_value if is_reliable else np.nan

    def band(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper limits that hold the whole ECDF, at `test.grid`, with probability `level`."""
        return self.test.band(level)

    def _rejects_uniformity(self, threshold: float) -> bool:
        threshold /= self.test_count
        if self.p_value >= threshold or (not self.unreliable_count and self.bias is None):
            return self.p_value < threshold
        (lower, upper), ecdf = self.band(1 - threshold), self.test.ecdf
        if self.bias is not None:
            ecdf = ecdf - np.clip(ecdf - self.test.grid, -np.abs(self.bias), np.abs(self.bias))
        return bool(np.maximum(lower - ecdf, ecdf - upper).max() > self.unreliable_count / self.test.size)

    @cached_property
    def findings(self) -> list[Finding]:
        name, size, subject = f"`{self.variable}`", self.test.size, (self.variable,)
        if np.isnan(self.p_value):
            rows = f"{self.unreliable_count:,} of the {size:,} rows of {name}"
            headline = f"LOO-PIT is unreliable: {rows} have a high Pareto k."
            advice = Advice("Rely on the predictive checks and bv.kfold.", "Rely on the predictive checks.")
            return [Finding("loo_pit", "skipped", None, headline, [advice], subject=subject)]
        values = self.pit[~np.isnan(self.pit)]
        coverage_50, coverage_90 = (float(np.mean(np.abs(values - 0.5) <= width / 2)) for width in (0.5, 0.9))
        p_value = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        sentences = [
            f"Leave-one-out 50% and 90% intervals cover {coverage_50:.0%} and {coverage_90:.0%} of the {size:,} "
            f"values of {name} (uniformity of LOO-PIT: {p_value})."
        ]
        if self.unreliable_count:
            sentences.append(f"The verdict allows for a high Pareto k in {self.unreliable_count:,} of them.")
        if self.bias is not None:
            sentences.append("With this many coefficients, it is judged against refits to simulated data.")
        level: Level = "ok"
        remedies = []
        if self.skip_reason and self._rejects_uniformity(_WARN_BELOW):
            return [
                Finding("loo_pit", "skipped", None, sentences[0], evidence=self.skip_reason, subject=subject)
            ]
        if self._rejects_uniformity(_WARN_BELOW):
            predicate, advice = _describe_deviation(values, coverage_50, coverage_90)
            sentences.insert(0, f"Miscalibration: the predictions of {name} {predicate}.")
            level, remedies = "fail" if self._rejects_uniformity(FAIL_BELOW) else "warn", [advice]
            if np.abs(self.test.ecdf - self.test.grid).max() < _NEGLIGIBLE_DEVIATION:
                level = "warn"
                sentences.append(
                    f"The difference is small (no predicted probability is off by {_NEGLIGIBLE_DEVIATION}), and may "
                    "not matter in practice."
                )
        headline, evidence, p = sentences[0], " ".join(sentences[1:]), self.p_value
        return [Finding("loo_pit", level, p, headline, remedies, evidence=evidence, subject=subject)]

    def _format_sentences(self) -> list[str]:
        return [*super()._format_sentences(), *describe_missing_values(self.variable, self.pit)]

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the ECDF's deviation from uniformity with its simultaneous band, on `ax` if given. Return the axes."""
        from bayesvet.plots.residuals import plot_pit

        level = 1 - _WARN_BELOW / self.test_count
        lower, upper = self.band(level)
        return plot_pit(self.pit, self.test.grid, lower, upper, probability=level, label="LOO-PIT", ax=ax)


def _describe_deviation(values: np.ndarray, coverage_50: float, coverage_90: float) -> tuple[str, Advice]:
    """Describe the largest deviation of the median and the two coverages, if it exceeds two standard errors."""
    median_deviation = (np.mean(values < 0.5) - 0.5) / 0.5
    coverage_deviation = max((coverage_50 - 0.5) / 0.5, (coverage_90 - 0.9) / 0.3, key=abs)
    if max(abs(median_deviation), abs(coverage_deviation)) * math.sqrt(len(values)) < 2:
        return "have the wrong shape", Advice("See where the plot leaves its band, and try another family.")
    if abs(median_deviation) > abs(coverage_deviation):
        predicate = f"have medians that are too {'high' if median_deviation > 0 else 'low'}"
        return predicate, Advice("Try a family with a different skewness.")
    if coverage_deviation < 0:
        return "are too narrow", Advice("Try a family with more dispersion, or a group effect.")
    advice = Advice("A few outliers may inflate the scale: try heavier tails, or a scale that varies.")
    return "are too wide for most rows", advice


def loo_pit(
    fit: Fit | ArrayLike,
    *,
    variable: str | None = None,
    replicates: ArrayLike | None = None,
    log_likelihood: ArrayLike | None = None,
    draws: int = DEFAULT_DRAW_COUNT,
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> LooPit:
    """Return the LOO-PIT values, with a test of their uniformity and its simultaneous band.

    A vector outcome is left out whole, and gives the PIT of one component chosen at random.

    Args:
        fit: a fit, or the observed values with `replicates` and `log_likelihood`, both (chain, draw, ...).
        variable: the observed variable, if there are several.
        draws: the approximate maximum number of evenly spaced draws to use.
        seed: makes the replicates and the randomisation of ties reproducible.
        executor: runs the refits that correct a deviation in a model with many coefficients.
        progress: whether to show progress; by default, only in a terminal or notebook.
    """
    validate_types(variable=variable, seed=seed, executor=executor, progress=progress)
    options = PitOptions(draws, seed, progress)
    if not isinstance(fit, Fit):
        source = build_array_source(name := variable or "y", fit, replicates, log_likelihood)
        return _compute_stored_pit(source, name, options)
    if replicates is not None or log_likelihood is not None:
        raise OptionError("`replicates` and `log_likelihood` go with the observed values, not with a fit.")
    return check_calibration(fit, variable, options, executor)


def check_calibration(
    fit: Fit, variable: str | None, options: PitOptions, executor: Executor | None
) -> LooPit:
    """Return `loo_pit` of a fit."""
    name = choose_variable(get_replicable_names(fit), variable)
    result = _compute_fit_pit(fit, name, options)
    result = replace(result, skip_reason=describe_omitted_factor(fit.model, name))
    if result.findings[0].level in ("warn", "fail") and has_many_coefficients(fit, result.test.size):
        refits = get_simulated_refits(fit, executor, options.progress)
        if tests := [_compute_fit_pit(x, name, replace(options, seed=i)).test for i, x in enumerate(refits)]:
            deviations = np.array([test.ecdf - test.grid for test in tests])
            return replace(result, bias=bound_bias(deviations, result.test.ecdf - result.test.grid))
    return result


def _compute_fit_pit(fit: Fit, name: str, options: PitOptions) -> LooPit:
    if fit.model is None:
        return _compute_stored_pit(StoredSource(fit), name, options)
    if (model := expand_weights(fit.model, [name])) is not fit.model:
        fit = replace(fit, model=model, cache={})
    result = _compute_pit(ModelSource(fit), name, options)
    result.pareto_k[find_sole_bounding_rows(fit)[name]] = np.inf
    return result


def _compute_stored_pit(source: StoredSource, name: str, options: PitOptions) -> LooPit:
    if name not in source.replicate_names:
        raise OptionError(f"LOO-PIT of `{name}` needs a fit, or both `replicates` and `log_likelihood`.")
    copy_counts = read_stored_outcome(source, name).copy_counts
    result = _compute_pit(source, name, options)
    if copy_counts is None:
        return result
    pit, pareto_k = (repeat_rows(values, copy_counts) for values in (result.pit, result.pareto_k))
    return replace(result, pit=pit, pareto_k=pareto_k)


def _compute_pit(source: Source, name: str, options: PitOptions) -> LooPit:
    variable, seeds = source.get_variable(name), create_seed_sequence(options.seed)
    all_indices, shape = (
        thin_draws(source.get_replicate_shape(name), options.max_draws),
        variable.shape or (1,),
    )
    values = np.asarray(variable.values, dtype=float).reshape(*shape, -1)
    powers, pit, pareto_k = variable.powers.reshape(shape), np.empty(shape), np.empty(shape)

    def compute_rows(pending: np.ndarray, draw_count: int) -> np.ndarray:
        """Fill in the rows `pending` from `draw_count` draws, and return those that need more."""
        indices = all_indices.ravel()[select_evenly(all_indices.size, draw_count)]
        is_last = draw_count == all_indices.size
        blocks = split_rows_evenly(len(pending), math.prod(shape[1:]) * draw_count, BLOCK_ELEMENTS // 2)
        read_block = source.build_predictive_reader(name, indices, blocks[0].stop)
        log_correction = np.zeros(1) if source.log_ratios is None else source.log_ratios[indices]
        max_variance = None if is_last else min(draw_count / (2 * math.sqrt(pit.size)), 1)

        def compute_block(block: slice) -> None:
            rows, rng = pending[block], create_generator(seeds, block.start, *[draw_count] * (not is_last))
            log_likelihood, replicates = read_block(block if len(pending) == len(pit) else rows, rng)
            _, element_count, component_count = replicates.shape
            selection: tuple[slice | np.ndarray, int | np.ndarray] = slice(None), 0
            if component_count > 1:
                selection = np.arange(element_count), rng.integers(component_count, size=(element_count,))
            y = values[rows].reshape(element_count, -1)[selection]
            with np.errstate(
                invalid="ignore"
            ):  # A stored row of weight 0 may have an infinite log likelihood.
                log_ratios = -powers[rows].ravel() * log_likelihood
            results = _compute_weighted_ranks(
                y, replicates[:, *selection], log_ratios, log_correction, rng, max_variance
            )
            pit[rows], pareto_k[rows] = (x.reshape(-1, *shape[1:]) for x in results)

        map_with_progress(compute_block, blocks, "LOO-PIT", options.progress)
        return pending[np.isinf(pareto_k[pending]).reshape(len(pending), -1).any(axis=1)]

    pending, draw_counts = np.arange(shape[0]), plan_draw_counts(all_indices.shape, pit.size)
    with one_blas_thread:
        for draw_count in draw_counts if options.is_sequential else draw_counts[-1:]:
            if not (pending := compute_rows(pending, draw_count)).size:
                break
    pit, pareto_k = pit.reshape(variable.shape), pareto_k.reshape(variable.shape)
    return LooPit(name, pit, pareto_k, get_k_threshold(all_indices.size), options.test_count)


def _compute_weighted_ranks(
    y: np.ndarray,
    replicates: np.ndarray,
    log_ratios: np.ndarray,
    log_correction: np.ndarray,
    rng: np.random.Generator,
    max_variance: float | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the PIT and Pareto k of `y`, from arrays (draw, element) and an approximation's `log_correction`.

    The observation counts as one more draw, tied with itself, which keeps its rank uniform among few draws. With
    `max_variance`, the weights are those of `_test_weights`.
    """
    is_below, is_tied = (np.ascontiguousarray(mask.T) for mask in (replicates < y, replicates == y))

    def sum_weights(block: slice) -> np.ndarray:
        ratios = log_ratios[:, block] + log_correction[:, None]
        weights, pareto_k = (
            _smooth_weights(ratios) if max_variance is None else _test_weights(ratios, max_variance)
        )
        sums = [np.vecdot(weights, terms) for terms in (is_below[block], is_tied[block], weights)]
        return np.array([*sums, pareto_k])

    blocks = split_row_blocks(len(y), len(replicates))
    below, tied, self_weight, pareto_k = np.hstack([sum_weights(block) for block in blocks])
    pit = np.clip((below + rng.random(len(y)) * (tied + self_weight)) / (1 + self_weight), 0, 1)
    return np.where(np.isnan(y), np.nan, pit), np.where(np.isnan(y), np.nan, pareto_k)


def _smooth_weights(log_ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the PSIS weights (element, draw) of `log_ratios` (draw, element), and Pareto k."""
    log_weights, pareto_k = psis(log_ratios[None])
    weights = np.exp(log_weights[0].T, order="C")
    weights[np.isnan(weights[:, 0])] = 1 / len(log_ratios)  # These elements keep an infinite k.
    return weights, pareto_k


@np.errstate(invalid="ignore")
def _test_weights(log_ratios: np.ndarray, max_variance: float) -> tuple[np.ndarray, np.ndarray]:
    """Return unsmoothed weights, with a k of NaN if their relative variance v is below `max_variance`, else infinity.

    From S draws the bias of a PIT value is of order v / S, which must be small beside the ECDF's error, 1 / sqrt(n).
    """
    weights = np.exp((log_ratios - log_ratios.max(axis=0)).T, order="C")
    weights /= weights.sum(axis=1, keepdims=True)
    variances = len(log_ratios) * np.vecdot(weights, weights) - 1
    return weights, np.where(variances < max_variance, np.nan, np.inf)
