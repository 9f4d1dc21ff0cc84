"""The shifts of posterior means under other priors, likelihoods or subsets of the data."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesvet.checks.diagnostics.diagnose import diagnose
from bayesvet.checks.misfit.results import Misfit
from bayesvet.checks.misfit.scan import scan_misfit
from bayesvet.checks.repairs import (
    INTERVAL_CHECKS,
    build_repairs,
    format_change,
    get_model_key,
    has_same_scale,
)
from bayesvet.checks.sensitivity.power_scaling import refit_models
from bayesvet.errors import BayesvetError, OptionError
from bayesvet.fits.fit import Fit
from bayesvet.inference.survey_adjustment import adjust_for_survey_design
from bayesvet.models.model import Model
from bayesvet.results.finding import Finding
from bayesvet.results.formatting import format_list, format_number
from bayesvet.results.remedy import Advice

CHECK = "sensitivity.alternatives"
LARGE_SHIFT = 1.0  # posterior standard deviations
_MIN_SIGN_CHANGE_SHIFT = 0.25  # A mean near zero changes sign by Monte Carlo error alone.
_MIN_SIGN_PROBABILITY = 0.95

type Alternatives = Mapping[str, Model | Fit | ArrayLike] | Literal["auto"]


class AlternativeShifts(NamedTuple):
    """Tables with one row for each quantity and one column for each alternative, and the `fits` that converged."""

    shifts: pd.DataFrame
    sign_changes: pd.DataFrame
    fits: dict[str, Fit]
    findings: list[Finding]


def compare_alternatives(
    fit: Fit,
    alternatives: Alternatives,
    names: list[str],
    seed: int | None,
    executor: Executor | None,
    progress: bool | None,
    derive: Callable[[Fit], Fit] | None = None,
) -> AlternativeShifts:
    """Return (alternative's posterior mean - that of `fit`) / posterior sd of `fit`, for the variables `names`.

    `derive` is as in `PowerScaler`.
    """
    resolved = _resolve_alternatives(fit, alternatives, derive is not None)
    models = {name: model for name, model in resolved.items() if isinstance(model, Model)}
    refits = dict(
        zip(models, refit_models(fit, list(models.values()), seed, executor, progress), strict=True)
    )
    fits = {name: other for name, other in resolved.items() if isinstance(other, Fit) and diagnose(other).ok}
    source = derive(fit) if derive else fit
    base = _summarise_draws(source, names)
    shifts = pd.DataFrame(np.nan, base.index, list(resolved))
    result = AlternativeShifts(shifts, pd.DataFrame(False, base.index, list(resolved)), {}, [])
    for name in resolved:
        if (other := refits.get(name) or fits.get(name)) is None:
            headline = f'The alternative "{name}" has no shifts: its fit did not converge, or could not be diagnosed.'
            result.findings.append(
                Finding(CHECK, "skipped", None, headline, [Advice("Fit it alone, and diagnose it.")])
            )
            continue
        other = adjust_for_survey_design(other)
        other_source = derive(other) if derive else other
        shared_names = [x for x in names if _is_comparable(x, source, other_source)]
        summary = _summarise_draws(other_source, shared_names).reindex(base.index)
        shifts[name] = (summary["mean"] - base["mean"]) / base["sd"].where(base["sd"] > 0)
        changes_sign = (summary["mean"] * base["mean"] < 0) & (shifts[name].abs() >= _MIN_SIGN_CHANGE_SHIFT)
        has_certain_sign = (
            np.fmax(base["sign_probability"], summary["sign_probability"]) >= _MIN_SIGN_PROBABILITY
        )
        result.fits[name], result.sign_changes[name] = other, changes_sign
        result.findings.append(
            _judge_shifts(name, shifts[name], list(base.index[changes_sign & has_certain_sign]))
        )
    return result


def validate_alternatives(alternatives: object) -> None:
    """Raise `OptionError` unless `alternatives` is "auto" or a mapping that is not empty."""
    is_auto = isinstance(alternatives, str) and alternatives == "auto"
    if not is_auto and not (isinstance(alternatives, Mapping) and alternatives):
        raise OptionError(
            f'`alternatives` is {alternatives!r:.60}, but must be "auto" or a dict such as {{"wide": other_model}}.'
        )


def build_automatic_alternatives(
    model: Model, misfits: Sequence[Misfit], table: pd.DataFrame | None, is_for_effects: bool
) -> dict[str, Model]:
    """Return `model.alternatives()` and, for a regression, the repairs of `misfits` that `improve_model` would fit.

    Effects can be compared across all of those, but parameters only across those that keep their meaning.
    """
    models = dict(model.alternatives())
    if model.metadata.regression is None:
        return models
    findings = [x.finding for x in misfits if is_for_effects or x.finding.check in INTERVAL_CHECKS]
    repairs, _ = build_repairs(model, findings, table, map(get_model_key, models.values()))
    return models | {
        format_change(x.remedy): x.model for x in repairs if is_for_effects or has_same_scale(model, x.model)
    }


def _scan_regression(fit: Fit) -> Sequence[Misfit]:
    if fit.model and fit.model.metadata.regression:
        with suppress(BayesvetError):
            return scan_misfit(fit).misfits
    return []


def _resolve_alternatives(
    fit: Fit, alternatives: Alternatives, is_for_effects: bool
) -> Mapping[str, Model | Fit]:
    validate_alternatives(alternatives)
    if isinstance(alternatives, str):
        model = fit.require_model('alternatives="auto"')
        if models := build_automatic_alternatives(model, _scan_regression(fit), None, is_for_effects):
            return models
        raise OptionError(
            f"No prior of `{model.name}` has a scale to change; give `alternatives` as a dict of your own models."
        )
    return {
        str(name): value if isinstance(value, Model | Fit) else _select_rows(fit, str(name), value)
        for name, value in alternatives.items()
    }


def _select_rows(fit: Fit, name: str, rows: object) -> Model:
    """Return the model of the rows in which the mask `rows` is true."""
    mask = np.asarray(rows) if isinstance(rows, np.ndarray | pd.Series | list) else None
    if mask is None or mask.dtype != bool:
        raise OptionError(
            f'The alternative "{name}" is a {type(rows).__name__}, but must be a model bound to its data, a fit, '
            "or an array that is True for each row to keep."
        )
    model = fit.require_model("Refitting to some of the rows")
    shapes = {y.name: y.shape for y in model.observed.values()}
    if set(shapes.values()) != {mask.shape} or not any(
        (mask * y.powers).any() for y in model.observed.values()
    ):
        raise OptionError(
            f'The alternative "{name}" keeps {mask.sum():,} rows of an array of shape {mask.shape}, but the '
            f"observations have shapes {shapes}. Give one value for each row that the model uses, and keep some "
            "that have a positive weight."
        )
    return model.with_mask(
        {y.name: mask if y.mask is None else mask * y.mask for y in model.observed.values()}
    )


def _is_comparable(name: str, fit: Fit, other: Fit) -> bool:
    """Return whether `name` has one meaning in both fits. The scale of a Student t is no standard deviation."""
    if name not in other:
        return False
    has_labels = all(dim in owner.coords for owner in (fit, other) for dim in owner.dims.get(name, [""]))
    if fit[name].shape[2:] != other[name].shape[2:] and not has_labels:
        return False
    if fit.model is None or other.model is None or name not in fit.model.parameters:
        return True
    return not any(
        (
            vars(first.distribution).get("scale") is fit.model.parameters[name].node
            or (first.is_correlated and name == "sigma")
        )
        and type(first.marginal_distribution) is not type(second.marginal_distribution)
        for first, second in zip(fit.model.observed.values(), other.model.observed.values(), strict=False)
    )


def _summarise_draws(fit: Fit, names: list[str]) -> pd.DataFrame:
    """Return the mean, the sd and the probability of the more probable sign, by label."""
    variables = (fit[name].reshape(math.prod(fit.shape), -1) for name in names)
    rows = [np.column_stack([x.mean(0), x.std(0), 0.5 + np.abs((x > 0).mean(0) - 0.5)]) for x in variables]
    labels = [label for name in names for label in fit.labels(name)]
    return pd.DataFrame(np.vstack([np.empty((0, 3)), *rows]), labels, ["mean", "sd", "sign_probability"])


def _judge_shifts(name: str, shifts: pd.Series, sign_changes: list[str]) -> Finding:
    if shifts.isna().all():
        headline = f'The alternative "{name}" shares no quantity with the fit.'
        return Finding(
            CHECK, "skipped", None, headline, [Advice("Give both models a bv.derived of the same name.")]
        )
    label = shifts.abs().idxmax()
    size, direction = float(abs(shifts[label])), "up" if shifts[label] > 0 else "down"
    evidence = f"The largest shift is that of `{label}`: {format_number(size)} posterior sd {direction}."
    if sign_changes:
        evidence += f" The sign of {format_list(sign_changes, 'code', max_count=4)} changes."
    elif size < LARGE_SHIFT:
        return Finding(
            CHECK, "ok", size, f'The estimates are robust to the alternative "{name}".', evidence=evidence
        )
    headline = f'The estimates are sensitive to the alternative "{name}".'
    advice = Advice("Report both analyses, or give a reason to prefer one.")
    subject = tuple(dict.fromkeys([label, *sign_changes]))
    return Finding(CHECK, "warn", size, headline, [advice], evidence=evidence, subject=subject)
