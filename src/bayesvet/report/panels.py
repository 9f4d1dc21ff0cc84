"""Pairs findings with the plots that show them, and gives each plot its caption."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from markupsafe import Markup

from bayesvet.checks.diagnostics.convergence import ConvergenceDiagnostics
from bayesvet.checks.diagnostics.diagnose import Diagnosis
from bayesvet.checks.diagnostics.elements import count_elements, select_leading_elements
from bayesvet.checks.misfit.results import Misfit, MisfitScan
from bayesvet.checks.predictive.loo_pit import LooPit
from bayesvet.checks.predictive.results import PredictiveCheck
from bayesvet.checks.sensitivity.analysis import Sensitivity
from bayesvet.comparison.compare import Comparison
from bayesvet.comparison.cross_validation.loo import Loo
from bayesvet.effects.coefficients import estimate_group_effects
from bayesvet.effects.headline import thin_fit
from bayesvet.effects.plotting import describe_quantity
from bayesvet.effects.questions import estimate_means
from bayesvet.errors import BayesvetError
from bayesvet.models.metadata import Curve
from bayesvet.plots.effects import plot_estimates
from bayesvet.plots.posterior import MAX_PAIRED, plot_forest
from bayesvet.plots.sampler import plot_trace
from bayesvet.plots.sensitivity import plot_power_scaling
from bayesvet.plots.svg import to_svg
from bayesvet.results.annotations import Axes
from bayesvet.results.finding import Finding
from bayesvet.results.remedy import Interface
from bayesvet.stats.power_scaling import SENSITIVITY_THRESHOLD
from bayesvet.workflow.checked_fit import CheckedFit, Entry, Question

MAX_SVG_BYTES = 2_300_000  # With the last plot and the text, the page stays under 3 MB.
_PLOT_WIDTH_INCHES = 5.6
_CAPTIONS = {
    "statistic": "Posterior predictive check: the bars show the test statistic in data simulated from the model, and "
    "the line shows it in the observed data. A line outside the bars means that the model rarely produces such data.",
    "scatter": "Realised discrepancy: each point is one draw, with the discrepancy of the observed data against that "
    "of a replicate. If the model fits, the points lie on both sides of the diagonal.",
    "qq": "Normal Q-Q plot of the residuals. If the model fits, they stay in the band that replicates give; ends that "
    "bend away mean heavier or lighter tails.",
    "residuals": "Residual plot: if the model fits, the residuals scatter about zero with constant variance. Look for "
    "a fan (heteroscedasticity), a curve (nonlinearity), or a group unlike the others.",
    "data": "Posterior predictive distribution: if the model fits, the observed data look like one more replicate.",
    "pit": "LOO-PIT: each value is predicted from all the others. If those predictions are calibrated, the curve "
    "stays inside the band.",
    "trace": "Trace plot of the parameters that mix worst, chain after chain. Converged chains form one even band, "
    "with no steps or drift. In long chains the line joins the medians of short segments, and should be level.",
    "pairs": "Pairs plot: each point is one draw. Look for clustered divergences, a narrow ridge "
    "(non-identifiability), or separate clouds (multimodality).",
    "energy": "Energy plot: if the sampler explores well, the two distributions are about equally wide.",
    "pareto_k": "Pareto k of each row. Above the line, a row is so influential that importance sampling cannot "
    "estimate its leave-one-out prediction, and another method must.",
    "sensitivity": "Power-scaling sensitivity: how far the most sensitive estimates move when the prior or the "
    "likelihood gets slightly more or less weight. A prior's mark to the right of the line means that it matters.",
    "forest": "Forest plot: each point is a posterior median. The thick line is the 50% credible interval, and the "
    "thin line the credible interval of the table.",
    "effects": "An effect is the change in the prediction when one predictor changes and all others keep their values. "
    "It is causal only if the design of the study makes it so.",
    "curve": "A smooth term: the prediction as one predictor varies, averaged over the others in up to 300 rows, with "
    "its credible band.",
    "caterpillar": "Caterpillar plot of the random effects of the first grouping factor, in order. A group whose "
    "interval excludes zero differs clearly from the average group.",
    "comparison": "Each model's elpd minus that of the best, with two standard errors. A bar that crosses zero means "
    "that these data do not distinguish the two.",
}
_PAIRS_PLOT_CHECKS = ("divergences", "identifiability", "separation", "modes")
_MAX_CURVES, _CURVE_DRAW_COUNT = 6, 800
_MAX_LABELLED_ROWS = 30
_MAX_TRACED_ELEMENTS = 2
_MAX_SENSITIVITY_ROWS = 10


@dataclass(frozen=True)
class Plot:
    """A plot that is not yet drawn. `draw` takes the keyword `ax`."""

    draw: Callable[..., object]
    kind: str
    height_inches: float = 2.9
    own_caption: str = ""

    @property
    def caption(self) -> str:
        return self.own_caption or _CAPTIONS.get(self.kind, "")


@dataclass(frozen=True)
class Panel:
    findings: list[Finding]
    plot: Plot | None


class SvgRenderer:
    """Renders plots in page order, which has the most important first, until they total `MAX_SVG_BYTES`."""

    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._byte_count = 0

    def __call__(self, plot: Plot) -> tuple[Markup, str]:
        """Return the SVG of `plot` and its caption, or no SVG and the reason."""
        if self._byte_count > MAX_SVG_BYTES:
            return Markup(), "This plot is left out to keep the file small; vet fewer models to see it."
        try:
            size = (_PLOT_WIDTH_INCHES, plot.height_inches)
            svg = to_svg(lambda ax: plot.draw(ax=ax), size, key=str(self._byte_count))
        except BayesvetError as error:
            return Markup(), f"No plot could be drawn. {error.render(self._interface)}"
        self._byte_count += len(svg.encode(errors="backslashreplace"))
        return Markup(svg), plot.caption


def _compute_height(row_count: int) -> float:
    return 1.3 + 0.19 * min(max(row_count, 3), _MAX_LABELLED_ROWS)


def _select_diagnostic_plot(diagnosis: Diagnosis, check: str) -> Plot | None:
    fit = diagnosis.fit
    element_count = len(select_leading_elements(fit, fit.names, MAX_PAIRED))
    if check in _PAIRS_PLOT_CHECKS and element_count > 1:
        return Plot(partial(diagnosis.plot, "pairs"), "pairs", 2.6 + 0.8 * (element_count - 1))
    if check == "ebfmi":
        return Plot(partial(diagnosis.plot, "energy"), "energy")
    if fit.approximate:
        return None
    elements = ConvergenceDiagnostics(fit).worst(_MAX_TRACED_ELEMENTS, above=0)
    elements = elements or select_leading_elements(fit, fit.names, _MAX_TRACED_ELEMENTS)
    draws = {element.label: element.draws for element in elements}
    return Plot(partial(plot_trace, draws, fit.stats.get("diverging")), "trace", 1.3 + 0.85 * len(draws))


def _select_plot(entry: Entry) -> Plot | None:
    finding, result = entry.finding, entry.result
    match result:
        case Diagnosis():
            return _select_diagnostic_plot(result, finding.check)
        case _ if finding.level == "skipped":
            return None
        case Misfit():
            return Plot(result.plot, "misfit", 3.2, result.plot_data.caption)
        case PredictiveCheck() | LooPit():
            return Plot(
                result.plot, result.plot_kind, {"statistic": 2.7, "pit": 2.9}.get(result.plot_kind, 3.6)
            )
        case Loo() if finding.check == "loo.pareto_k" and np.isfinite(result.pareto_k).any():
            return Plot(result.plot, "pareto_k")
        case Sensitivity():
            rows = result.table.sort_values("prior", ascending=False, kind="stable").head(
                _MAX_SENSITIVITY_ROWS
            )
            draw = partial(plot_power_scaling, list(rows.index), rows["prior"], rows["likelihood"])
            return Plot(
                partial(draw, threshold=SENSITIVITY_THRESHOLD), "sensitivity", _compute_height(len(rows))
            )
    return None


def build_leading_panels(model: CheckedFit) -> list[Panel]:
    """Return the panels of the leading findings. Consecutive ones with the same trace or pairs plot share it."""
    panels: list[Panel] = []
    for entry in model.leading_entries:
        plot = _select_plot(entry)
        previous = panels[-1].plot if panels else None
        if plot and previous and plot.kind == previous.kind and plot.kind in ("trace", "pairs"):
            panels[-1].findings.append(entry.finding)
        else:
            panels.append(Panel([entry.finding], plot))
    return panels


def build_question_panels(model: CheckedFit, question: Question) -> list[Panel]:
    """Return the panels of the other findings on `question`.

    The diagnostics share one plot, as do the predictive checks of one variable that passed. The scans that found
    nothing share a panel without one.
    """
    entries = [entry for entry in model.entries if entry.question == question]
    if question == "draws":
        findings = [entry.finding for entry in entries if entry.finding not in model.leading]
        return [Panel(findings, _select_diagnostic_plot(model.diagnosis, "rhat"))]
    variable_panels = {
        entry.result.variable: Panel([], Plot(partial(entry.result.plot, "data"), "data", 3.3))
        for entry in entries
        if isinstance(entry.result, PredictiveCheck)
    }
    scan_panel, other_panels = Panel([], None), []
    for entry in sorted(entries, key=lambda entry: entry.finding.level == "skipped"):
        if entry.finding in model.leading:
            continue
        if isinstance(entry.result, PredictiveCheck) and not entry.result.extreme:
            variable_panels[entry.result.variable].findings.append(entry.finding)
        elif isinstance(entry.result, MisfitScan):
            scan_panel.findings.append(entry.finding)
        else:
            other_panels.append(Panel([entry.finding], _select_plot(entry)))
    return [*variable_panels.values(), *other_panels, *([scan_panel] if scan_panel.findings else [])]


def build_effects_plot(model: CheckedFit) -> Plot | None:
    effects = model.results.effects
    if (estimates := effects.estimates) is None:
        return None
    label = (
        "average effect" if estimates.question is None else describe_quantity(estimates.question, model.fit)
    )
    draw = partial(
        plot_estimates, effects.labels, estimates.intervals, label, level=estimates.level, reference=0.0
    )
    return Plot(draw, "effects", _compute_height(len(effects.labels)))


def build_curve_plots(model: CheckedFit, level: float) -> list[Plot]:
    """Return a plot of each of the first few smooths and Gaussian processes."""

    def draw_curve(curve: Curve, ax: Axes) -> object:
        fit = thin_fit(model.fit, _CURVE_DRAW_COUNT)
        means = estimate_means(fit, grid=curve.grid, data=curve.data, parameter=curve.parameter, level=level)
        return means.plot(ax=ax)

    curves = model.fit.model.metadata.curves if model.fit.model else []
    return [Plot(partial(draw_curve, curve), "curve") for curve in curves[:_MAX_CURVES]]


def build_caterpillar_plot(model: CheckedFit, level: float) -> Plot | None:
    """Return a plot of the random effects of the first grouping factor, if there is one."""
    factors = model.fit.model.metadata.grouping_factors if model.fit.model else {}
    if not factors:
        return None
    name, factor = next(iter(factors.items()))
    height = (
        _compute_height(len(factor.column.levels)) if len(factor.column.levels) <= _MAX_LABELLED_ROWS else 4.0
    )
    return Plot(
        lambda ax: estimate_group_effects(model.fit, name, level=level).plot(ax=ax), "caterpillar", height
    )


def build_forest_plot(model: CheckedFit, level: float) -> Plot | None:
    """Return a plot of the estimates; for a regression, of its slopes, since the others are in other units."""
    fit, names = model.fit, model.fit.names
    if fit.model and model.regression:
        coefficients = fit.model.aliases
        names = [name for name in names if name in coefficients and "Intercept" not in name]
    row_count = sum(count_elements(fit, name) for name in names)
    if row_count < 2:
        return None
    draws, labels = {name: fit[name] for name in names}, {name: fit.labels(name) for name in names}
    return Plot(partial(plot_forest, draws, labels=labels, level=level), "forest", _compute_height(row_count))


def build_comparison_plot(comparison: Comparison) -> Plot:
    return Plot(comparison.plot, "comparison", _compute_height(len(comparison.estimates)))
