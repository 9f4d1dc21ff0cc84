"""Leave-future-out cross-validation for time series.

Bürkner, Gabry and Vehtari (2020), "Approximate leave-future-out cross-validation for Bayesian time series models",
Journal of Statistical Computation and Simulation 90, 2499-2523. The forecast origins are split into a fixed
number of segments, which are scored in parallel, each starting from a refit.
"""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from bayesvet.comparison.cross_validation.holdout import (
    MAX_MCSE,
    TARGET_MCSE,
    Holdout,
    condition_on_past,
    estimate_log_mean,
    validate_count,
)
from bayesvet.comparison.cross_validation.row_labels import RowLabels, rank_times
from bayesvet.comparison.scoring.estimate import Estimate, build_refit_finding
from bayesvet.comparison.scoring.likelihood import (
    Likelihood,
    check_score_coverage,
    estimate_by_psis,
    evaluate_scores,
)
from bayesvet.comparison.scoring.observations import Observations
from bayesvet.errors import DataError, OptionError
from bayesvet.fits.fit import Fit, validate_fit
from bayesvet.fits.survey import refuse_survey_weights
from bayesvet.inference.refit import WarmStart, has_converged, refit_model
from bayesvet.results.formatting import format_count
from bayesvet.runtime.tasks import run_tasks, spawn_task_seeds
from bayesvet.runtime.threads import split_row_blocks
from bayesvet.validation import validate_types

_SEGMENT_COUNT = 8
_MAX_PARETO_K = 0.5  # a refit is cheap, and the errors of consecutive steps add up
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 16, 256  # forecasts per PSIS call


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LeaveFutureOut(Estimate):
    """One score per forecast. `origins` is the length of each training series; `refitted` marks exact refits.

    `forecast_weights` is the mean frequency weight of each forecast's rows, by which `pointwise` is divided.
    `times` is the index of each row's time point, and `origin_labels` the label of each forecast's first one.
    """

    origins: np.ndarray
    horizon: int
    refitted: np.ndarray
    forecast_weights: np.ndarray
    times: np.ndarray
    origin_labels: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        return self.forecast_weights

    @property
    def labels(self) -> np.ndarray:
        return self.origin_labels

    @property
    def row_groups(self) -> np.ndarray:
        return self.times

    def reorder_rows(self, order: np.ndarray) -> Self:
        if (np.diff(order) > 0).all():
            return self
        observations = self.observations.reorder_rows(order)
        return replace(self, times=self.times[order], observations=observations, likelihood=None)

    def _get_extra_columns(self) -> dict[str, np.ndarray]:
        return {"refitted": self.refitted}

    def _format_details(self) -> str:
        return f", each a forecast of {format_count(self.horizon, 'time point')}"


def leave_future_out(
    fit: Fit,
    first: int | None = None,
    *,
    horizon: int = 1,
    time: RowLabels | None = None,
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> LeaveFutureOut:
    """Return the leave-future-out estimate of sum_t log p(y[t : t + horizon] | y[:t]).

    Args:
        fit: a fit with its model. Each row's likelihood depends on earlier rows only. The rows of one time point,
            and the copies of a weighted row, are forecast jointly.
        first: the number of time points before the first forecast; by default a quarter of them.
        horizon: the time points per forecast. Above 1, the standard error is clustered in blocks of 3 horizons.
        time: each row's time, given as `by` of `kfold` is. The default is the time of an `ar` or `unstr` term, or
            else the position along the first axis of each observed variable.
        seed, executor, progress: as for `kfold`.
    """
    validate_types(seed=seed, executor=executor, progress=progress)
    validate_fit(fit, "bv.leave_future_out")
    refuse_survey_weights(fit.require_model("bv.leave_future_out"), "A forecast of later rows")
    seed, likelihood = validate_count(seed, "seed") or 0, condition_on_past(Likelihood.from_input(fit))
    assert likelihood.model is not None
    times = rank_times(time, likelihood.model, likelihood.observations)
    times = _get_positions(likelihood.observations) if times is None else times
    length = int(times.max()) + 1
    first = max(length // 4, 1) if first is None else first
    for name, value in (("first", first), ("horizon", horizon)):
        maximum = length - (1 if name == "first" else first)
        if not (isinstance(value, int | np.integer) and 1 <= value <= maximum):
            raise OptionError(f"`{name}` is {value!r}, but must be a whole number from 1 to {maximum}.")
    origins = np.arange(first, length - horizon + 1)
    estimate = _estimate_future(likelihood, times, origins, horizon, seed, executor, progress)
    return estimate.warn_if_unreliable()


def _estimate_future(
    likelihood: Likelihood,
    times: np.ndarray,
    origins: np.ndarray,
    horizon: int,
    seed: int,
    executor: Executor | None,
    progress: bool | None,
) -> LeaveFutureOut:
    fit, observations, first = likelihood.fit, likelihood.observations, origins[0]
    assert fit is not None and likelihood.model is not None
    time_weights = np.bincount(times, observations.weights) / np.bincount(times)
    weights = np.lib.stride_tricks.sliding_window_view(time_weights, horizon).mean(axis=1)[origins]
    if not weights.any():
        raise DataError(f"Every row from `first`={first} on has weight 0, so there is nothing to forecast.")
    divisors = np.where(weights > 0, weights, np.inf)
    segments = np.array_split(origins, min(_SEGMENT_COUNT, len(origins)))
    tasks = zip(segments, spawn_task_seeds(seed, len(segments)), strict=True)
    score = partial(
        _score_segment, Holdout(likelihood.model, observations, WarmStart.from_fit(fit)), times, horizon
    )
    results = run_tasks(score, tasks, executor=executor, progress=progress, label="Forecasting")
    elpd, mcse, refitted, has_converged = np.concatenate(results, axis=1)
    unreliable = ~(mcse <= MAX_MCSE) | (has_converged == 0)
    variable, first_rows = observations.variables[0], np.unique(times, return_index=True)[1][origins]
    has_labels = first_rows.max() < variable.size and variable.shape
    labels = variable.axes[0][first_rows * variable.shape[0] // variable.size] if has_labels else origins
    verdict = build_refit_finding(
        "lfo", int(refitted.sum()), int(np.sum(has_converged == 0)), labels[unreliable]
    )
    return LeaveFutureOut(
        criterion="Leave-future-out",
        pointwise=elpd / divisors,
        mcse=mcse / np.sqrt(divisors),
        unreliable=unreliable,
        observations=observations,
        findings=[verdict, *check_score_coverage(fit.model, observations, "lfo")],
        target=f"{format_count(horizon, 'time point')} ahead, from {first} on",
        clusters=(origins - first) // (3 * horizon) if horizon > 1 else None,
        origins=origins,
        horizon=horizon,
        refitted=refitted == 1,
        forecast_weights=weights,
        times=times,
        origin_labels=labels,
        likelihood=likelihood,
        recompute=partial(_estimate_future, times=times, origins=origins, horizon=horizon, seed=seed),
    )


def _get_positions(observations: Observations) -> np.ndarray:
    """Return the position of each flat row along the first axis of its variable."""
    if len(lengths := {variable.shape[:1] for variable in observations.variables}) > 1 or () in lengths:
        shapes = ", ".join(f"`{v.name}` has shape {v.shape}" for v in observations.variables)
        raise DataError(f"Every observed variable needs one row for each time point, but {shapes}.")
    return np.concatenate([np.arange(v.size) * v.shape[0] // v.size for v in observations.variables])


def _score_segment(
    holdout: Holdout, times: np.ndarray, horizon: int, task: tuple[np.ndarray, int]
) -> np.ndarray:
    """Return (elpd, mcse, is_refitted, has_converged) by origin, for a `task` of consecutive origins and a seed."""
    origins, seed = task
    model, observations = holdout.model, holdout.observations
    order, weights = np.argsort(times, kind="stable"), observations.weights
    starts = np.r_[0, np.cumsum(np.bincount(times))]  # of each time point in `order`
    seeds = np.reshape(np.array(spawn_task_seeds(seed, 2 * len(origins)), dtype=object), (-1, 2))
    result = np.array([[np.nan], [np.inf], [0], [1]]).repeat(len(origins), axis=1)

    def evaluate_windows(fit: Fit, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the log scores of `count` forecasts, and the cumulative log likelihood of their first points."""
        window_rows, draws = order[starts[start] : starts[start + count + horizon - 1]], fit.parameter_draws
        totals_by_time = np.zeros((2, count + horizon - 1, fit.shape[0] * fit.shape[1]))
        for block in split_row_blocks(len(window_rows), totals_by_time.shape[2], 2**21):
            values = scores = evaluate_scores(model, observations.drop_scores(), window_rows[block], draws)
            if observations.is_rescored:
                scores = evaluate_scores(model, observations, window_rows[block], draws)
            counts = weights[window_rows[block], None]
            steps = times[window_rows[block]] - start
            np.add.at(totals_by_time[0], steps, counts * np.where(counts > 0, scores, 0))
            np.add.at(totals_by_time[1], steps, model.temper * counts * np.where(counts > 0, values, 0))
        log_scores = np.lib.stride_tricks.sliding_window_view(totals_by_time[0], horizon, axis=0).sum(axis=-1)
        return log_scores, np.cumsum(totals_by_time[1, :count], axis=0)

    step = 0
    while step < len(origins):
        origin = origins[step]
        future = order[starts[origin] :]
        training = holdout.add_weights(future, -weights[future])
        fit = refit_model(holdout.start, training.model, seeds[step, 0])
        log_scores, log_ratios = evaluate_windows(fit, origin, 1)
        (elpd,), (mcse,) = estimate_log_mean(log_scores, fit.shape)
        if mcse > TARGET_MCSE and has_converged(fit):
            window = order[starts[origin] : starts[origin + horizon]]
            window = window[weights[window] > 0]
            bridged = training.estimate_by_bridge(fit, window, seeds[step, 1], copy_counts=weights[window])
            elpd, mcse = bridged if bridged[1] < mcse else (elpd, mcse)
        result[:, step] = elpd, mcse, 1, has_converged(fit)
        step, batch_size = step + 1, _MIN_BATCH_SIZE
        while has_converged(fit) and (count := min(batch_size, len(origins) - step)):
            log_scores, increments = evaluate_windows(fit, origins[step], count)
            log_ratios = np.concatenate([log_ratios[-1:], log_ratios[-1] + increments])
            estimates, errors, k = estimate_by_psis(log_ratios[:-1], log_scores, 0.5)
            accepted_count = int(np.cumprod(~(k > _MAX_PARETO_K) & (errors <= TARGET_MCSE)).sum())
            result[:2, step : step + accepted_count] = estimates[:accepted_count], errors[:accepted_count]
            step, batch_size = step + accepted_count, min(2 * batch_size, _MAX_BATCH_SIZE)
            if accepted_count < count:
                break
    return result
