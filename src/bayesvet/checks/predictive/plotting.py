"""Prepares the arrays for each kind of plot of a predictive check."""

from collections.abc import Callable

import numpy as np

from bayesvet.checks.predictive.p_values import PValues
from bayesvet.checks.predictive.replicates import Replicates
from bayesvet.checks.predictive.sample import Covariate, Groups
from bayesvet.checks.predictive.survival import build_cohorts
from bayesvet.errors import OptionError
from bayesvet.models.roles import Role
from bayesvet.plots import predictive, quantities, residuals, survival
from bayesvet.results.annotations import Axes, Panels
from bayesvet.stats.row_blocks import select_evenly
from bayesvet.validation import validate_types

_QUANTITY_PLOTS = {
    "statistic": quantities.plot_statistic,
    "scatter": quantities.plot_scatter,
    "difference": quantities.plot_difference,
    "ratio": quantities.plot_ratio,
}
_DISTRIBUTION_PLOTS: dict[str, Callable[..., Axes | Panels]] = {
    "replicates": predictive.plot_replicates,
    "density": predictive.plot_density,
    "ecdf": predictive.plot_ecdf,
    "rootogram": predictive.plot_rootogram,
}
_KINDS = (*_QUANTITY_PLOTS, "data", *_DISTRIBUTION_PLOTS, "bars", "intervals", "residuals", "qq", "survival")
_SURVIVAL_TIME_COUNT, _SURVIVAL_REPLICATE_COUNT = 200, 30


def plot_check(check: PValues, kind: str, group: str | None, by: object, ax: Axes | None) -> Axes | Panels:
    validate_types(kind=kind)
    if kind not in _KINDS:
        raise OptionError(f"`kind` is {kind!r}; use one of {', '.join(_KINDS)}.")
    if kind in _QUANTITY_PLOTS:
        label = check.quantity.label + (f" in {group}" if group else "")
        tails = {"p_value": check.p_value, "p_lower": check.p_lower}
        return _QUANTITY_PLOTS[kind](check.observed, check.replicated, label=label, ax=ax, **tails)
    outcome = check.source.outcome
    covariate = check.quantity.get_plot_covariate(outcome) if by is None else outcome.get_covariate(by)
    return _plot_data(check.source, kind, covariate, ax)


def _plot_data(source: Replicates, kind: str, covariate: Covariate | None, ax: Axes | None) -> Axes | Panels:
    outcome, (data, replicates) = source.outcome, source.examples
    y, label = data.values[-1] if source.has_completed_data else outcome.values, outcome.name
    if kind == "data" and outcome.has_unknown_limits:
        kind, covariate = "survival", None
    elif kind == "data":
        kind = "rootogram" if "count" in outcome.kind else "bars" if outcome.is_discrete else "density"
    match kind, covariate:
        case "bars", _:
            codes = outcome.encode_levels(y), outcome.encode_levels(replicates.values)
            return predictive.plot_bars(*codes, categories=outcome.levels or None, label=label, ax=ax)
        case "qq", _:
            with np.errstate(all="ignore"):
                observed, replicated = data.residuals, replicates.residuals
            label = "standardised residual" if source.has_moments else label
            observed = observed[0] if len(observed) == 1 else observed
            return residuals.plot_qq(observed, replicated, label=label, ax=ax)
        case "intervals", Covariate(name, np.ndarray() as x):
            return predictive.plot_intervals(y, replicates.values, x, label=label, x_label=name, ax=ax)
        case "intervals", _:
            return predictive.plot_intervals(y, replicates.values, label=label, ax=ax)
        case "survival", _:
            return _plot_survival(source, covariate, ax)
        case "residuals", _:
            return _plot_residuals(source, covariate, ax)
    return _DISTRIBUTION_PLOTS[kind](y, replicates.values, label=label, ax=ax)


def _plot_survival(source: Replicates, covariate: Covariate | None, ax: Axes | None) -> Axes:
    """Plot each Kaplan-Meier curve up to the last time of its data."""
    (data, replicates), curves = source.examples, {}
    data, y, cohorts = data.select_draws(slice(1)), data.values[0], build_cohorts(source, covariate)
    last = np.quantile(y, 0.99) if source.has_completed_data else y.max()
    times = np.linspace(
        0 if 0 < y.min() < np.ptp(y) else y.min() - np.ptp(y) / 50, last, _SURVIVAL_TIME_COUNT
    )
    shown = select_evenly(len(replicates.values), max(_SURVIVAL_REPLICATE_COUNT // len(cohorts), 10))
    for cohort in cohorts:
        survival_probabilities = np.vstack(
            [cohort.estimate_survival(data, times), cohort.estimate_survival(replicates, times)[shown]]
        )
        label = f"{covariate.name} {cohort.label}" if covariate else ""
        curves[label] = np.where(times <= y[cohort.rows].max(), survival_probabilities, np.nan)
    notes = ["The data's censored values are imputed at one draw."] if source.has_completed_data else []
    return survival.plot_kaplan_meier(times, curves, label=source.outcome.name, notes=notes, ax=ax)


def _plot_residuals(source: Replicates, covariate: Covariate | None, ax: Axes | None) -> Axes:
    """Plot the Pearson residuals from the mean prediction, or the quantile residuals of a censored response.

    With group effects, they are those of one draw: the shrinkage of posterior means would show as a false trend.
    """
    outcome, (data, replicates), label = source.outcome, source.examples, "standardised residual"
    if data.mean is None or data.sd is None:
        fitted, sd = replicates.values.mean(axis=0), replicates.values.std(axis=0)
    elif outcome.model and outcome.model.metadata.get_names(Role.GROUP_EFFECT, Role.LATENT_PROCESS):
        fitted, sd, label = data.mean[-1], data.sd[-1], "residual at one draw"
    else:
        fitted, sd = data.mean.mean(axis=0), np.sqrt(np.square(data.sd).mean(axis=0))
    errors = outcome.values - fitted
    standardised = np.divide(errors, sd, out=np.zeros_like(errors), where=sd > 0)
    if data.quantile_residuals is not None:
        standardised, label = data.quantile_residuals[-1], "quantile residual at one draw"
    name, x, _ = covariate or Covariate("fitted value", np.broadcast_to(fitted, errors.shape))
    if isinstance(x, Groups) or x.dtype.kind not in "biuf":
        groups = Groups.from_values(x)
        row_labels = np.array(groups.levels)[groups.codes]
        return residuals.plot_group_residuals(row_labels, standardised, group_label=name, label=label, ax=ax)
    if outcome.is_discrete:
        return residuals.plot_binned_residuals(x, standardised, 1.0, x_label=name, label=label, ax=ax)
    return residuals.plot_residuals(x, standardised, x_label=name, label=label, ax=ax)
