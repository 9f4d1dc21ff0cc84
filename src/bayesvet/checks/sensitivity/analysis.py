"""`bv.sensitivity`: prior and likelihood sensitivity by power-scaling, and shifts under alternative models."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real

import numpy as np
import pandas as pd

from bayesvet.checks.sensitivity.alternatives import LARGE_SHIFT, Alternatives, compare_alternatives
from bayesvet.checks.sensitivity.effects import EffectQuantities
from bayesvet.checks.sensitivity.log_components import (
    compute_log_components,
    has_log_components,
    validate_choices,
)
from bayesvet.checks.sensitivity.power_scaling import Component, PowerScaler, ScalingResult
from bayesvet.checks.sensitivity.verdict import (
    WARNING_THRESHOLD,
    build_skipped_finding,
    format_names,
    judge_priors,
)
from bayesvet.errors import OptionError
from bayesvet.fits.fit import Fit, validate_fit
from bayesvet.fits.record import ATTACH_MODEL
from bayesvet.fits.survey import get_unadjusted_fit, has_survey_weights
from bayesvet.models.metadata import CURVE_PREFIX
from bayesvet.models.roles import Role
from bayesvet.results.annotations import Axes
from bayesvet.results.finding import Finding
from bayesvet.results.result import CheckResult
from bayesvet.stats.power_scaling import SENSITIVITY_THRESHOLD
from bayesvet.validation import validate_types

MAX_DISPLAYED_ROWS = 12


@dataclass(eq=False, repr=False)
class Sensitivity(CheckResult):
    """The result of `sensitivity`.

    Attributes:
        table: for each quantity, its sensitivity to the `prior` and to the `likelihood`, and the `diagnosis`.
        shifts: for each quantity and alternative, the change in its mean in posterior sds; or None.
        sign_changes: for each quantity and alternative, whether its mean changes sign; or None.
        fits: the converged fits of the alternatives; or None.
    """

    table: pd.DataFrame
    findings: list[Finding] = field()
    notes: list[str]
    _scaler: PowerScaler | None
    shifts: pd.DataFrame | None = None
    sign_changes: pd.DataFrame | None = None
    fits: dict[str, Fit] | None = None

    @cached_property
    def by_prior(self) -> pd.DataFrame:
        """The sensitivity of each quantity (row) to each prior (column) alone."""
        priors = self._get_priors()
        if self._scaler is None or not priors:
            return pd.DataFrame(index=self.table.index)
        scaling = self._scaler.compute_sensitivity(list(priors.values()))
        return pd.DataFrame(scaling.sensitivity, self.table.index, list(priors))

    def power_scaled(self, component: str, alpha: float) -> pd.DataFrame:
        """Return the posterior `mean` and `sd` of each quantity, with a component raised to a power.

        Args:
            component: "prior", "likelihood" or the name of one prior.
            alpha: The power, a positive number.
        """
        validate_types(component=component)
        if self._scaler is None:
            raise OptionError("This fit has no log prior to scale.", ATTACH_MODEL)
        components = self._get_priors() | {"prior": self._scaler.components.priors, "likelihood": None}
        validate_choices(component, list(components), "component")
        if not (isinstance(alpha, Real) and 0 < alpha < math.inf):
            raise OptionError(f"`alpha` is {alpha!r}, but must be a positive number.")
        mean, sd = self._scaler.compute_moments(components[component], alpha)
        return pd.DataFrame({"mean": mean, "sd": sd}, self.table.index)

    def plot(self, kind: str | None = None, *, ax: Axes | None = None) -> Axes:
        """Plot `kind` on `ax`: "shifts" (the default if there are alternatives) or "power_scaling"."""
        from bayesvet.plots.sensitivity import plot_power_scaling, plot_shifts

        validate_types(kind=kind)
        names = list(self.table.index)
        validate_choices(
            kind, ["power_scaling"] if self.shifts is None else ["power_scaling", "shifts"], "kind"
        )
        if self.shifts is None or self.sign_changes is None or kind == "power_scaling":
            prior, likelihood = self.table["prior"], self.table["likelihood"]
            return plot_power_scaling(names, prior, likelihood, threshold=SENSITIVITY_THRESHOLD, ax=ax)
        shifts, sign_changes = dict(self.shifts.items()), dict(self.sign_changes.astype(float).items())
        return plot_shifts(names, shifts, sign_changes=sign_changes, threshold=LARGE_SHIFT, ax=ax)

    def _get_priors(self) -> dict[str, Component]:
        return {prior.name: [prior] for prior in self._scaler.components.named_priors} if self._scaler else {}

    def _format_table(self) -> pd.DataFrame:
        """The most sensitive rows, in their original order."""
        table, scores = self.table, self.table["prior"].fillna(0).to_numpy() / WARNING_THRESHOLD
        if self.shifts is not None:
            cells = self.shifts.map(lambda shift: "-" if np.isnan(shift) else f"{shift:+.2f} sd")
            table = pd.concat([table, cells.mask(self.sign_changes, cells + ", other sign")], axis=1)
            scores = np.fmax(scores, self.shifts.abs().max(axis=1).to_numpy() / LARGE_SHIFT)
        return table.iloc[np.sort(np.argsort(-scores, kind="stable")[:MAX_DISPLAYED_ROWS])]

    def _format_sentences(self) -> list[str]:
        sentences = [*map(str, self.findings), *self.notes]
        if (row_count := len(self.table)) <= MAX_DISPLAYED_ROWS:
            return sentences
        return [
            f"These are the {MAX_DISPLAYED_ROWS} most sensitive of {row_count:,} quantities; `.table` has all.",
            *sentences,
        ]


def sensitivity(
    fit: Fit,
    *,
    alternatives: Alternatives | None = None,
    names: Sequence[str] | str | None = None,
    effects: Sequence[str] | str | None = None,
    priors: Sequence[str] | str | None = None,
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> Sensitivity:
    """Measure how far the posterior moves when the prior or the likelihood is raised to a power near 1.

    The sensitivity is the distance that a marginal posterior moves for each doubling of the power, and is notable
    from 0.05 (Kallioinen et al. 2023). The check warns from 0.1, or if only its prior identifies a parameter. It
    fails for a prior-data conflict.

    Args:
        fit: A fit with a model, or with the groups `log_prior` and `log_likelihood`.
        alternatives: By name, other models, their fits, or masks that are True for the rows to keep. "auto" tries
            wider and narrower priors and, for a regression, a robust family and the remedies of its misfits.
        names: The variables of interest; by default all, with the curves of smooths in place of their sds.
        effects: Predictors whose average contrasts, on the response's scale, take the place of `names`.
        priors: The priors to scale; by default, all but the distributions of random effects.
        seed: The seed of any refits; by default, that of the fit.
        executor: Runs any refits; by default, one thread for each core does.
        progress: Whether to show the progress of refits.

    Returns:
        The sensitivities, the shifts under the alternatives, and the findings.
    """
    validate_types(
        names=names, effects=effects, priors=priors, seed=seed, executor=executor, progress=progress
    )
    validate_fit(fit, "bv.sensitivity")
    quantities: list[str] | EffectQuantities
    if effects is None:
        quantities = validate_choices(names, fit.names, "names") or _list_default_names(fit)
    elif names is None:
        quantities = EffectQuantities.estimate(fit, effects)
    else:
        raise OptionError("`names` and `effects` both select the quantities; give one of them.")
    return analyse_sensitivity(
        fit, quantities, alternatives, priors, seed=seed, executor=executor, progress=progress
    )


def _list_default_names(fit: Fit) -> list[str]:
    """Return the reported variables, with curves in place of smoothing scales, which the data seldom pin down."""
    if fit.model is None:
        return [name for name in fit.names if name != "lprior"]
    scales = fit.model.metadata.get_names(Role.SMOOTHING)
    curves = [name for name in fit.draws if name.startswith(CURVE_PREFIX)]
    return [name for name in fit.names if name not in scales] + curves


def analyse_sensitivity(
    fit: Fit,
    quantities: list[str] | EffectQuantities,
    alternatives: Alternatives | None,
    priors: Sequence[str] | str | None = None,
    *,
    seed: int | None,
    executor: Executor | None,
    progress: bool | None,
) -> Sensitivity:
    """Return `sensitivity` for `quantities`: the names of variables of `fit`, or effects."""
    if isinstance(quantities, EffectQuantities):
        names, labels, derive = quantities.effects.labels, quantities.effects.labels, quantities
    else:
        names, labels, derive = quantities, [label for name in quantities for label in fit.labels(name)], None
    seed = fit.run.seed if seed is None else seed
    if alternatives is None or has_log_components(fit):
        sampled = get_unadjusted_fit(fit)
        scaler = PowerScaler(sampled, compute_log_components(sampled, priors), names, seed, derive)
        scaling = scaler.compute_sensitivity([scaler.components.priors, None], executor, progress)
        table = _build_table(scaling.sensitivity, labels)
        result = Sensitivity(
            table, [judge_priors(scaler, scaling, table)], _build_notes(scaler, scaling), scaler
        )
    else:
        result = Sensitivity(_build_table(np.full((len(labels), 2), np.nan), labels), [], [], None)
    if alternatives is not None:
        comparison = compare_alternatives(fit, alternatives, names, seed, executor, progress, derive)
        result.shifts, result.sign_changes, result.fits, findings = comparison
        result.findings += findings
    if result._scaler is None:
        result.findings.append(
            build_skipped_finding("the fit has no log prior and log likelihood to power-scale")
        )
    return result


def _build_table(sensitivities: np.ndarray, labels: list[str]) -> pd.DataFrame:
    prior, likelihood = sensitivities.T
    diagnosis = np.select(
        [prior < SENSITIVITY_THRESHOLD, np.isnan(prior + likelihood), likelihood >= SENSITIVITY_THRESHOLD],
        ["-", "unknown", "potential prior-data conflict"],
        "potential strong prior / weak likelihood",
    )
    return pd.DataFrame({"prior": prior, "likelihood": likelihood, "diagnosis": diagnosis}, labels)


def _build_notes(scaler: PowerScaler, scaling: ScalingResult) -> list[str]:
    components, notes = scaler.components, []
    if components.unscaled:
        notes.append(f"Not scaled: the distribution of {format_names(components.unscaled)}; see `priors=`.")
    if components.unclassified:
        notes.append(
            f"If {format_names(components.unclassified)} is a random effect, leave it out of `priors=`."
        )
    flat_names = [
        x.name for x in components.named_priors if x.log_density.size and not np.ptp(x.log_density, 0).any()
    ]
    if flat_names and not scaling.is_flat[0]:
        notes.append(f"Power-scaling cannot test the flat prior of {format_names(flat_names)}.")
    for index, component in enumerate(("prior", "likelihood")):
        if scaling.has_failed[index]:
            outcome = "is unknown" if np.isnan(scaling.sensitivity[:, index]).all() else "comes from refits"
            notes.append(f"The importance weights failed, so the sensitivity to the {component} {outcome}.")
    if has_survey_weights(scaler.fit):
        notes.append(
            "Power-scaling applies to the weighted posterior, before its adjustment for the survey design."
        )
    if scaler.fit.approximate:
        notes.append("The draws come from an approximation, so these sensitivities are approximate.")
    return notes
