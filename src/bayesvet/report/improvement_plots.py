"""The plots of a search: the effects under each model, and the residuals before and after each step."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.special import ndtri

from bayesvet.checks.misfit.columns import Column
from bayesvet.checks.misfit.plot_data import (
    PlotData,
    assign_bins,
    average_bins,
    bin_residuals,
    build_quantile_plot,
    choose_bin_count,
)
from bayesvet.checks.predictive.loo_pit import LooPit
from bayesvet.checks.repairs import format_change
from bayesvet.improvement.candidate import Candidate
from bayesvet.improvement.robustness import Robustness
from bayesvet.plots.misfit import plot_series
from bayesvet.report.panels import Plot
from bayesvet.results.annotations import Axes

MAX_PAGE_EFFECTS = 24
_MAX_RESIDUAL = 4.0  # Beyond this, the draws do not resolve a LOO-PIT value.
_SOURCE = (
    "Residuals here are normal scores of the leave-one-out predictions, which any family makes comparable."
)
_QUANTILE_CAPTION = "Normal Q-Q plot. If the model fits, the points lie along the line."
# The residuals above do not show these misfits, so "before" is the scan's plot.
_SCAN_PLOT_CHECKS = (
    "misfit.serial_correlation",
    "misfit.proportional_odds",
    "misfit.link",
    "misfit.group_distribution",
)


def build_robustness_plot(robustness: Robustness) -> Plot:
    interval_count = len(robustness.labels) * (len(robustness.analyses) + 1)
    caption = (
        "The stacked mixture weights each model by how it helps to predict. An effect is causal only if the design of "
        "the study makes it so."
    )
    return Plot(robustness.plot, "robustness", min(1.9 + 0.13 * interval_count, 12), caption)


def build_step_plots(step: Candidate) -> list[Plot]:
    """Return plots of the residuals before and after `step`, on the same axes; or none if there are no residuals."""
    assert step.parent and step.repair
    before, after = _compute_residuals(step.parent), _compute_residuals(step)
    if before is None or after is None:
        return []
    finding, change = step.repair.finding, format_change(step.repair.remedy)
    (response,) = step.model.metadata.responses.values()
    columns = [
        Column.from_values(name, response.covariates[name])
        for name in finding.subject
        if name in response.covariates and name in change
    ]
    views = [_build_view(residuals, finding.check, columns) for residuals in (before, after)]
    values = np.concatenate(
        [
            x.y + sign * 2 * (0 if x.errors is None else x.errors)
            for view in views
            for x in view.series
            for sign in (-1, 1)
        ]
    )
    margin = 0.06 * np.ptp(values)
    limits = values.min() - margin, values.max() + margin
    plots = [Plot(partial(_draw_view, x, limits), "step", 3.0, f"{x.caption} {_SOURCE}") for x in views]
    if finding.check in _SCAN_PLOT_CHECKS:
        misfit = next(x for x in step.parent.screened.misfits if x.finding.check == finding.check)
        plots[0] = Plot(misfit.plot, "step", 3.0, misfit.plot_data.caption)
    return plots


def _compute_residuals(candidate: Candidate) -> np.ndarray | None:
    pit = next((x.pit for x in candidate.screened.predictive if isinstance(x, LooPit)), None)
    return (
        None if pit is None or np.isnan(pit).all() else ndtri(pit.ravel()).clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)
    )


def _build_view(residuals: np.ndarray, check: str, columns: Sequence[Column]) -> PlotData:
    """Return the summary of `residuals` that shows the misfit `check` in `columns`."""
    is_by_row = bool(columns) and len(columns[0].numbers) == len(residuals) and np.isfinite(residuals).all()
    match check.removeprefix("misfit.") if is_by_row else "":
        case "nonlinearity":
            return bin_residuals(residuals, columns[0])
        case "interaction" if len(columns) > 1:
            by, column = sorted(columns[:2], key=lambda column: column.level_count)
            return bin_residuals(residuals, column, by)
        case "heteroscedasticity":
            bins, positions, tick_labels = assign_bins(columns[0], choose_bin_count(len(residuals) // 3))
            variances = average_bins("data", bins, positions, residuals**2, np.sqrt(0.5))
            series = variances._replace(y=np.sqrt(variances.y))
            caption = "The sd of the residuals, with two standard errors. If the model fits, it is near 1."
            return PlotData(
                caption,
                columns[0].label,
                "residual sd",
                [series],
                1.0,
                tick_labels,
                {},
                columns[0].is_numeric,
            )
        case "clustering":
            return _build_group_view(residuals, np.ones(len(residuals)), columns[-1], "mean")
        case "varying_slope" if len(columns) > 1:
            x, codes = columns[0].encode()[:, 0], columns[-1].groups.codes
            centred = x - (np.bincount(codes, x) / np.bincount(codes))[codes]
            return _build_group_view(residuals, centred, columns[-1], f"slope in {columns[0].label}")
    return build_quantile_plot(residuals[np.isfinite(residuals)], "residual", _QUANTILE_CAPTION)


def _build_group_view(residuals: np.ndarray, x: np.ndarray, grouping: Column, noun: str) -> PlotData:
    """Return a Q-Q plot of the z-score of the coefficient of `x` in the `residuals` of each group."""
    sums, squares = (np.bincount(grouping.groups.codes, values) for values in (x * residuals, x * x))
    caption = (
        f"The residuals' {noun} in each level of `{grouping.label}`, in standard errors. Points steeper than the line "
        "show differences between groups that the model misses; flatter ones, that it has absorbed them."
    )
    scores = sums[squares > 1e-12] / np.sqrt(squares[squares > 1e-12])
    return build_quantile_plot(scores, f"residual {noun}, by {grouping.label}", caption)


def _draw_view(view: PlotData, limits: tuple[float, float], ax: Axes) -> None:
    plot_series(**{name: value for name, value in vars(view).items() if name != "caption"}, ax=ax).set_ylim(
        limits
    )
