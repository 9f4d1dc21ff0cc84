"""`bv.evidence` and `bv.bayes_factor`: marginal likelihoods by bridge sampling, and their ratio."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from bayesvet.checks.diagnostics.posterior_draws import require_posterior_draws
from bayesvet.checks.sensitivity.log_components import validate_choices
from bayesvet.checks.sensitivity.power_scaling import refit_until_converged
from bayesvet.comparison.interval_evidence import estimate_log_evidence
from bayesvet.comparison.scoring.common_measure import MeasureError, apply_events, find_common_events
from bayesvet.comparison.scoring.observations import Observations, Selection
from bayesvet.comparison.scoring.pairing import pair_rows
from bayesvet.errors import DataError, InferenceError, ModelError, OptionError
from bayesvet.fits.fit import Fit, validate_fit
from bayesvet.fits.sources import ModelSource
from bayesvet.fits.survey import refuse_survey_weights
from bayesvet.inference.normalising_constant import require_normalised_priors
from bayesvet.inference.refit import WarmStart
from bayesvet.models.model import Model
from bayesvet.results.annotations import Axes
from bayesvet.results.finding import Finding
from bayesvet.results.formatting import format_list, format_number
from bayesvet.results.remedy import Advice
from bayesvet.results.result import CheckResult
from bayesvet.runtime.progress import Progress
from bayesvet.runtime.tasks import run_tasks, spawn_task_seeds
from bayesvet.validation import convert_to_array, validate_types

DEFAULT_WIDTHS = (0.1, 0.3, 1.0, 3.0, 10.0)
_MIN_LOG_BAYES_FACTOR = math.log(3)  # the first step on the scale of Kass and Raftery (1995)
_PLAUSIBLE_WIDTH_RATIO = 3.0  # a prior this many times wider or narrower is usually just as defensible
_MODEL_NAMES = ("the first model", "the second model")
_format_names = partial(format_list, style="code", max_count=4)


@dataclass(eq=False, repr=False)
class Evidence(CheckResult):
    """The natural logarithm of the marginal likelihood, and its Monte Carlo standard error."""

    log_value: float
    se: float
    findings: list[Finding]

    def _format_sentences(self) -> list[str]:
        summary = f"Log marginal likelihood (evidence): {self.log_value:,.3f}, Monte Carlo SE {self.se:.2g}."
        return [summary, *map(str, self.findings)]


@dataclass(eq=False, repr=False)
class BayesFactor(CheckResult):
    """The log Bayes factor of the first model over the second, and its Monte Carlo standard error.

    `curve` has `log_value` and `se` for each multiplier of the width of the `widened` priors.
    """

    log_value: float
    se: float
    evidences: tuple[Evidence, Evidence]
    curve: pd.DataFrame
    widened: list[str]
    findings: list[Finding]

    @property
    def value(self) -> float:
        """The Bayes factor itself; infinite past the range of floats."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_value))

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the Bayes factor against the prior width on `ax`, and return the axes."""
        from bayesvet.plots.comparison import plot_bayes_factor

        return plot_bayes_factor(self.curve.index, self.curve["log_value"], self.curve["se"], ax=ax)

    def _format_table(self) -> pd.DataFrame | None:
        if len(self.curve) < 2:
            return None
        return self.curve.assign(bayes_factor=self.curve["log_value"].map(_format_ratio))


def evidence(fit: Fit, *, seed: int | None = None) -> Evidence:
    """Return the log marginal likelihood of `fit`, log of the integral of p(y | theta) p(theta), by bridge sampling.

    `seed` defaults to that of the fit. Unnormalised priors and tempered, approximate or unconverged fits are errors.
    """
    validate_types(seed=seed)
    model = _require_normalised_model(fit, "the evidence")
    return _compute_evidence(
        fit, Observations.from_source(ModelSource(fit)) if model.observed else None, seed
    )


def _compute_evidence(fit: Fit, observations: Observations | None, seed: int | None) -> Evidence:
    require_posterior_draws(fit, "the evidence")
    (seed,) = spawn_task_seeds(fit.run.seed if seed is None else seed, 1)
    log_value, se = estimate_log_evidence(fit, observations, seed)
    return Evidence(log_value, se, _build_cautions(fit.require_model("The evidence")))


def bayes_factor(
    fit_a: Fit,
    fit_b: Fit,
    *,
    widths: Sequence[float] | None = DEFAULT_WIDTHS,
    priors: Selection = None,
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> BayesFactor:
    """Return the `BayesFactor` p(y | a) / p(y | b) on a common measure, with its sensitivity to the prior width.

    Args:
        fit_a, fit_b: fits to the same data. `DataError` is raised if they have no common measure.
        widths: the multipliers of the prior scales at which to refit; None for no curve.
        priors: the priors to widen; by default those that only one model has or, if none, all top-level priors.
        seed, executor, progress: as for `loo`.
    """
    validate_types(priors=priors, seed=seed, executor=executor, progress=progress)
    fits = (fit_a, fit_b)
    models = [_require_normalised_model(fit, "a Bayes factor") for fit in fits]
    multipliers = _validate_widths(widths)
    widened = _select_priors_to_widen(fits, models, priors)
    rescored, data_findings = _find_common_measure(*fits)
    jobs = [(i, width) for width in multipliers if width != 1 for i in (0, 1) if widened[i]]
    seeds = spawn_task_seeds(fit_a.run.seed if seed is None else seed, 2 + len(jobs))
    with Progress(False):  # keeps KeyboardInterrupt from being swallowed
        first, second = map(_compute_evidence, fits, rescored, seeds[:2], strict=True)
        starts = [WarmStart.from_fit(fit) for fit in fits]
        tasks = [
            (starts[i], models[i].with_prior_width(width, widened[i]), rescored[i], task_seed)
            for (i, width), task_seed in zip(jobs, seeds[2:], strict=True)
        ]
        results = run_tasks(lambda t: _refit_log_evidence(*t), tasks, executor=executor, progress=progress)

    refits = dict(zip(jobs, results, strict=True))
    curve = pd.DataFrame(columns=["log_value", "se"], index=pd.Index([], float, name="width"), dtype=float)
    for width in multipliers if jobs else [1.0]:
        log_a, se_a = refits.get((0, width), (first.log_value, first.se))
        log_b, se_b = refits.get((1, width), (second.log_value, second.se))
        curve.loc[width] = log_a - log_b, math.hypot(se_a, se_b)
    log_value, se = map(float, curve.loc[1.0])
    names = list(dict.fromkeys(widened[0] + widened[1]))
    findings = [_build_verdict(log_value, se), *data_findings, *_build_cautions(*models)]
    if len(multipliers) > 1:
        findings.insert(1, _build_width_finding(curve["log_value"], names))
    return BayesFactor(log_value, se, (first, second), curve, names, findings)


def _find_common_measure(fit_a: Fit, fit_b: Fit) -> tuple[list[Observations | None], list[Finding]]:
    """Return for each fit its observations scored on the common measure (None if unknown), and any findings.

    Raise `DataError` if the data differ or have no common measure.
    """
    check, fits = "bayes_factor.data", {"fit_a": fit_a, "fit_b": fit_b}
    if not all(fit.model and fit.model.observed for fit in fits.values()):
        headline = "A model has its data in a factor, so equality of the two data sets is unchecked."
        return [None, None], [Finding(check, "warn", None, headline)]
    observations = {name: Observations.from_source(ModelSource(fit)) for name, fit in fits.items()}
    try:
        events = find_common_events(observations, pair_rows(observations))
        for name, model_events in events.items():
            model = fits[name].require_model("A Bayes factor")
            observations[name] = apply_events(name, model, observations[name], model_events)
    except MeasureError as error:
        raise DataError(f"There is no Bayes factor. {error.message}", *error.remedies) from None
    headline = "The evidence of `{}` is its probability of the recording intervals, as the other model's is."
    findings = [Finding(check, "ok", None, headline.format(name)) for name in events]
    return list(observations.values()), findings


def _require_normalised_model(fit: Fit, purpose: str) -> Model:
    validate_fit(fit, f"Computing {purpose}")
    model = fit.require_model(f"A stored log density may lack constants, so {purpose}")
    refuse_survey_weights(model, f"Computing {purpose}")
    require_normalised_priors(model, purpose)
    if model.temper != 1:
        raise ModelError(
            f"This fit has temper={format_number(model.temper)}, and a tempered likelihood is no distribution of the "
            f"data, so it cannot give {purpose}.",
            Advice("Fit with temper=1, or compare by bv.loo."),
        )
    for name, observed in model.observed.items():
        if not (observed.distribution.proper and observed.distribution.normalised):
            raise ModelError(
                f"The distribution of `{name}` lacks its normalising constant, which {purpose} needs; use another."
            )
    return model


def _build_cautions(*models: Model) -> list[Finding]:
    findings = []
    if names := tuple(dict.fromkeys(name for model in models for name in model.metadata.data_scaled_priors)):
        headline = f"The evidence depends on default priors scaled to these data: {_format_names(names)}."
        remedy = Advice("For a result to report, state your own with `priors=`.")
        findings.append(Finding("evidence.priors", "warn", None, headline, [remedy], subject=names))
    if names := tuple(dict.fromkeys(name for model in models for name in model.factors)):
        headline = f"The evidence is right only if each factor ({_format_names(names)}) omits no constant."
        findings.append(Finding("evidence.constants", "warn", None, headline, subject=names))
    return findings


def _validate_widths(widths: Sequence[float] | None) -> list[float]:
    values = [] if widths is None else list(convert_to_array("widths", widths).ravel())
    if not all(0 < width < math.inf for width in values):
        raise OptionError(f"`widths` is {widths!r}; use positive numbers, such as [0.5, 1, 2], or None.")
    return sorted({1.0, *map(float, values)})


def _select_priors_to_widen(
    fits: Sequence[Fit], models: list[Model], requested: Selection
) -> list[list[str]]:
    """Return for each model the reported names of the parameters whose priors the curve widens."""
    candidates = [model.metadata.scalable_priors for model in models]
    if names := validate_choices(requested, list(dict.fromkeys(candidates[0] + candidates[1]))):
        return [[name for name in model_priors if name in names] for model_priors in candidates]
    unshared = [
        [name for name in model_priors if name not in other or other[name].shape[2:] != fit[name].shape[2:]]
        for model_priors, fit, other in zip(candidates, fits, fits[::-1], strict=True)
    ]
    return unshared if any(unshared) else candidates


def _refit_log_evidence(
    start: WarmStart, model: Model, observations: Observations | None, seed: int
) -> tuple[float, float]:
    """Return the log evidence of `model` and its standard error; NaN if the refit or bridge sampling fails."""
    fit, seed = refit_until_converged(start, model, seed), spawn_task_seeds(seed, 1)[0]
    try:
        return (math.nan, math.nan) if fit is None else estimate_log_evidence(fit, observations, seed)
    except InferenceError:
        return math.nan, math.nan


def _format_ratio(log_value: float) -> str:
    """Format exp(`log_value`) to three significant digits, the precision that Monte Carlo error allows."""
    if math.isnan(log_value):
        return "-"
    return f"{math.exp(log_value):.3g}" if abs(log_value) < 700 else f"10^{log_value / math.log(10):.0f}"


def _build_verdict(log_value: float, se: float) -> Finding:
    headline = f"The Bayes factor is {_format_ratio(log_value)} (log {log_value:.3f}, SE {se:.2g}): "
    if abs(log_value) < max(_MIN_LOG_BAYES_FACTOR, 2 * se):
        headline += "the evidence is inconclusive."
    else:
        favoured, other = _MODEL_NAMES if log_value > 0 else _MODEL_NAMES[::-1]
        headline += f"the data are {_format_ratio(abs(log_value))} times as probable under {favoured} as under {other}."
    return Finding("bayes_factor", "ok", log_value, headline)


def _build_width_finding(log_values: pd.Series, names: list[str]) -> Finding:
    check, known = "bayes_factor.prior_width", log_values.dropna()
    if len(known) < 2:
        reason = "No refit with other widths gave an evidence" if names else "No prior has a scale to widen"
        headline = f"{reason}, so there is no curve against prior width."
        return Finding(
            check, "skipped", None, headline, [Advice("Fit other priors yourself, and compare again.")]
        )
    evidence = (
        f"With the prior of {_format_names(names)} from {known.index[0]:g} to {known.index[-1]:g} times as wide, "
        f"the Bayes factor lies between {_format_ratio(known.min())} and {_format_ratio(known.max())}."
    )
    if failed_widths := [f"{width:g}" for width in log_values.index[log_values.isna()]]:
        evidence += f" At the widths {format_list(failed_widths)} the evidence could not be estimated."
    verdicts = np.sign(known) * (known.abs() >= _MIN_LOG_BAYES_FACTOR)
    nearby = verdicts[np.abs(np.log(known.index)) < math.log(_PLAUSIBLE_WIDTH_RATIO) + 0.2]
    log_range, subject = float(known.max() - known.min()), tuple(names)
    if nearby.nunique() == 1:
        headline = "Prior sensitivity: no tested width within a factor of about 3 changes the verdict."
        return Finding(check, "ok", log_range, headline, evidence=evidence, subject=subject)
    headline = "Prior sensitivity: the verdict changes within a factor of about 3 in width."
    remedy = Advice("Report the curve, and justify the width that you chose.")
    return Finding(check, "warn", log_range, headline, [remedy], evidence=evidence, subject=subject)
