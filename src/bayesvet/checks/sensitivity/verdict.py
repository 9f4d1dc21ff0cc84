"""The findings `sensitivity.prior` and `sensitivity.effects`, from the results of power-scaling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from bayesvet.checks.diagnostics.pathologies import find_separated_labels
from bayesvet.checks.sensitivity.power_scaling import PowerScaler, ScalingResult
from bayesvet.checks.sensitivity.prior_conflict import find_conflicts, find_influential_priors
from bayesvet.checks.sensitivity.prior_only import find_prior_only
from bayesvet.fits.record import ATTACH_MODEL
from bayesvet.results.finding import Finding
from bayesvet.results.formatting import format_list, format_number
from bayesvet.results.remedy import Advice, Remedy, RescalePrior
from bayesvet.stats.power_scaling import SENSITIVITY_THRESHOLD

CHECK, EFFECTS_CHECK = "sensitivity.prior", "sensitivity.effects"
WARNING_THRESHOLD = 0.1  # A weak prior on the sd of ten random effects often exceeds the table's 0.05.
_MAX_ATTRIBUTED_QUANTITIES = 50
_MAX_LISTED_NAMES = 4
_PRIOR_OPTION = "other priors (--prior, for a formula)"

format_names = partial(format_list, style="code", max_count=_MAX_LISTED_NAMES)


def build_skipped_finding(reason: str, remedy: Remedy = ATTACH_MODEL, value: float | None = None) -> Finding:
    return Finding(CHECK, "skipped", value, f"Prior sensitivity is unknown: {reason}.", [remedy])


def judge_priors(scaler: PowerScaler, scaling: ScalingResult, table: pd.DataFrame) -> Finding:
    """Return the finding of power-scaling, unless it overlooks a prior-only parameter or needs the missing model."""
    finding = _judge_sensitivities(scaler, scaling, table)
    if scaler.derive is not None:
        return replace(finding, check=EFFECTS_CHECK)
    if scaler.fit.model is None and (reason := _explain_need_for_model(scaler, finding)):
        return build_skipped_finding(reason)
    if finding.level in ("warn", "fail"):
        return finding
    prior_only, undecided = find_prior_only(scaler, table)
    if prior_only:
        subject = _describe_priors(prior_only, "shape")
        advice = Advice(
            "Look for an unused parameter, a constant or collinear predictor, or parameters that act only through "
            "their sum or product; remove the redundancy, or report that the prior sets these estimates."
        )
        headline = (
            f"Non-identifiability: {subject} the posterior in a direction that the data do not identify."
        )
        evidence = "The likelihood is nearly constant along it, so only the prior limits the draws."
        return Finding(
            CHECK, "warn", finding.value, headline, [advice], evidence=evidence, subject=tuple(prior_only)
        )
    if undecided and finding.level == "ok":
        return build_skipped_finding(
            f"without the model, the draws do not show whether the data identify {format_names(undecided)}"
        )
    return finding


def _explain_need_for_model(scaler: PowerScaler, finding: Finding) -> str:
    """Return why `finding`, which rests on stored log densities, may differ from the model's; or "" if it cannot."""
    fit, components = scaler.fit, scaler.components
    if (finding.value or 0) < SENSITIVITY_THRESHOLD:
        return ""
    if components.unclassified:
        names = format_names(components.unclassified)
        return (
            f"the stored log prior does not show whether {names} has a top-level prior or is a random effect"
        )
    if fit.provenance is None:  # Another sampler's fit has no verdict from a model to agree with.
        return ""
    if totals := [prior.name for prior in components.priors if not prior.is_elementwise]:
        return f"only the total log prior of {format_names(totals)} is stored, which cannot show a prior-data conflict"
    outcomes = fit.groups.get("observed_data", {}).values()
    if finding.level == "fail" and any(np.all(values % 1 == 0) for values in outcomes):
        return "a prior seems to conflict with the data, but without the model separation cannot be ruled out"
    return ""


def _judge_sensitivities(scaler: PowerScaler, scaling: ScalingResult, table: pd.DataFrame) -> Finding:
    sensitivities = table["prior"].to_numpy()
    try_others = Advice("Try other priors with `alternatives=`.", f"Try {_PRIOR_OPTION}.")
    if scaling.is_flat[0]:
        return build_skipped_finding("power-scaling cannot test a flat prior", try_others, 0.0)
    if np.isnan(sensitivities).all():
        return build_skipped_finding(
            "the importance weights failed, and no refit could replace them", try_others
        )
    maximum = float(np.nanmax(sensitivities))
    if maximum < SENSITIVITY_THRESHOLD:
        evidence = f"The largest sensitivity is {format_number(maximum)}, under {SENSITIVITY_THRESHOLD}."
        headline = f"No {'effect' if scaler.derive else 'quantity'} is sensitive to the priors."
        return Finding(CHECK, "ok", maximum, headline, evidence=evidence)

    order = np.argsort(-np.nan_to_num(sensitivities), kind="stable")
    order = order[sensitivities[order] >= SENSITIVITY_THRESHOLD]
    quantities = scaler.stack_quantities(scaler.fit).reshape(-1, len(table))[
        :, order[:_MAX_ATTRIBUTED_QUANTITIES]
    ]
    evidence = (
        f"This affects {format_names(table.index[order])} (sensitivity up to {format_number(maximum)})."
    )
    # Under separation the likelihood increases without limit, which is no evidence against any prior.
    exempt = {
        name for label in find_separated_labels(scaler.fit) for name in (label, label.partition("[")[0])
    }
    conflicts = {
        name: z
        for name, z in find_conflicts(scaler.components.priors, quantities).items()
        if name not in exempt
    }
    if names := tuple(conflicts):
        headline = f"Prior-data conflict: {_describe_priors(names, 'conflict')} with the data."
        remedies = _suggest_wider_priors(scaler, conflicts)
        return Finding(CHECK, "fail", maximum, headline, remedies, evidence=evidence, subject=names)

    names = tuple(find_influential_priors(scaler.components.named_priors, quantities))
    if maximum < WARNING_THRESHOLD:
        headline = (
            f"Prior sensitivity is low: {_describe_priors(names, 'affect')} the posterior only slightly."
        )
        return Finding(CHECK, "ok", maximum, headline, evidence=evidence, subject=names)
    if exempt.intersection(names):
        reason = "under separation the data set no limit"
    elif table["likelihood"].iloc[order[0]] < SENSITIVITY_THRESHOLD:
        reason = "the likelihood is weak"
    else:
        reason = "the data are weakly informative or in mild conflict with the prior"
    headline = f"Prior sensitivity: {_describe_priors(names, 'shape')} the posterior, since {reason}."
    action = "Justify your choice, and see how far the conclusions move"
    advice = Advice(f'{action} with alternatives="auto".', f"{action} under {_PRIOR_OPTION}.")
    return Finding(CHECK, "warn", maximum, headline, [advice], evidence=evidence, subject=names)


def _suggest_wider_priors(scaler: PowerScaler, conflicts: dict[str, float]) -> list[Remedy]:
    """Suggest multiplying the scale of each prior by its conflict score, which is a z-score."""
    scalable = scaler.fit.model.metadata.scalable_priors if scaler.fit.model else []
    names = [name for name in conflicts if name in scalable][:_MAX_LISTED_NAMES]
    return [
        Advice(
            "Check the prior's location, scale and units; then correct it, give it heavier tails, or justify it."
        ),
        *(RescalePrior(name, math.ceil(conflicts[name])) for name in names),
    ]


def _describe_priors(names: Sequence[str], verb: str) -> str:
    """Return "the prior of `a` <verb>s", or its plural."""
    listed = format_names(names)
    return f"the priors of {listed} {verb}" if len(names) > 1 else f"the prior of {listed} {verb}s"
