"""Scans a fit for the causes of misfit, and states each as a finding."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from bayesvet.checks.misfit.candidate import Candidate
from bayesvet.checks.misfit.causes import CAUSES
from bayesvet.checks.misfit.influence import InfluenceCandidate
from bayesvet.checks.misfit.results import EffectShift, Misfit, MisfitScan
from bayesvet.checks.misfit.scan_data import ScanData, read_model_data
from bayesvet.checks.misfit.selection import ERROR_RATE, Detection, Selection
from bayesvet.checks.misfit.stored import read_stored_data
from bayesvet.checks.predictive.outcome import choose_variable
from bayesvet.checks.predictive.replicates import get_replicable_names
from bayesvet.errors import BayesvetError, DataError
from bayesvet.fits.fit import Fit, validate_fit
from bayesvet.results.finding import Finding, Level
from bayesvet.results.formatting import format_code, format_list
from bayesvet.results.remedy import Advice, Remedy
from bayesvet.runtime.threads import one_blas_thread
from bayesvet.validation import validate_types

if TYPE_CHECKING:
    import pandas as pd

_FAIL_BELOW = 0.008  # the adjusted p-value
_NEGLIGIBLE_GAIN = 0.005  # for each row; a partial correlation of 0.07
_MIN_DEGREES_OF_FREEDOM = 3
_MAX_DESCRIBED_EFFECT_COUNT = 2
_NEEDS_TABLE = ("clustering", "unused_column")
_GIVE_TABLE = Advice("Pass the table as data=.", "Give the table with --data.")


def scan_misfit(fit: Fit, *, data: object = None, variable: str | None = None) -> MisfitScan:
    """Score the plausible expansions of a model without refitting it, and return the causes of any misfit.

    A correct model gets a finding with a probability of at most about 0.06, over the whole scan.

    Args:
        fit: a fit with its model, or with stored replicates and `data`.
        data: the table of the fitted rows, whose other columns are tried as groupings, times and predictors. A
            regression remembers its own, unless it was loaded from a file.
        variable: the observed variable, if there are several.
    """
    validate_types(variable=variable)
    validate_fit(fit, "bv.scan_misfit")
    name = choose_variable(get_replicable_names(fit), variable)
    return scan_variable(fit, name, read_optional_table(data))


def read_optional_table(data: object) -> pd.DataFrame | None:
    if data is None:
        return None
    from bayesvet.tables.read import read_table

    return read_table(data)


def scan_variable(fit: Fit, name: str, table: pd.DataFrame | None, variable_count: int = 1) -> MisfitScan:
    """Return the scan of `name`, with the error rate divided among `variable_count` observed variables."""
    with one_blas_thread, np.errstate(all="ignore"):
        data = read_stored_data(fit, name, table) if fit.model is None else read_model_data(fit, name, table)
        if data.model.degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM:
            raise DataError(
                f"The model of `{name}` is saturated, or nearly so, which leaves no residuals to test."
            )
        selection = Selection(data, variable_count)
        by_cause: dict[str, list[Detection]] = {}
        for detection in selection.iterate_causes():
            by_cause.setdefault(detection.cause, []).append(detection)
        misfits = _add_joint_formulas(data, [_build_misfit(data, xs) for xs in by_cause.values()])
    scanned = {cause: tuple(dict.fromkeys(x.label for x in xs)) for cause, xs in selection.candidates.items()}
    findings = [
        _build_passed_finding(selection, cause, labels, misfits)
        for cause, labels in scanned.items()
        if cause not in by_cause
    ]
    skipped = dict(selection.skip_reasons)
    if data.regression and not data.covariates.has_table:
        reason = "The table's unused columns are not kept in a saved or pickled fit."
        skipped |= dict.fromkeys(_NEEDS_TABLE, reason)
        headline = "The unused columns could not be scanned for clustering or confounding."
        findings.append(
            Finding("misfit.unused_column", "skipped", None, headline, [_GIVE_TABLE], evidence=reason)
        )
    symptoms = tuple(
        x for x, p_value in selection.p_values.items() if p_value < ERROR_RATE and x not in by_cause
    )
    return MisfitScan(name, misfits, findings, scanned, skipped, symptoms)


def find_unmodelled_clusters(fit: Fit, table: pd.DataFrame | None) -> tuple[Finding, np.ndarray] | None:
    """Return the finding of a scan for clustering alone, with the cluster of each row; or None if it finds none."""
    if fit.model is None or len(fit.model.observed) != 1:
        return None
    (name,), metadata = fit.model.observed, fit.model.metadata
    with one_blas_thread, np.errstate(all="ignore"), suppress(BayesvetError):
        rows = metadata.select_table_rows(table)
        if rows is None or (
            metadata.regression and set(rows.columns) <= set(metadata.regression.column_names)
        ):
            return None
        data = read_model_data(fit, name, table)
        if data.model.degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM:
            return None
        # As in a whole scan, clustering has about a fifth of the error rate.
        for detection in Selection(data, variable_count=5, cause_names=["clustering"]).iterate_causes():
            codes = np.zeros(len(rows), dtype=np.intp)
            codes[data.rows] = detection.candidate.columns[0].groups.codes
            return _build_misfit(data, [detection]).finding, codes
    return None


def _build_passed_finding(
    selection: Selection, cause: str, labels: Sequence[str], misfits: Sequence[Misfit]
) -> Finding:
    name, p_value = selection.data.name, selection.p_values[cause]
    tested = "" if list(labels) == [name] else f" Tested: {format_list(labels, 'code', max_count=8)}."
    if omitted_count := selection.omitted_counts[cause]:
        tested += f" Another {omitted_count:,} candidates exceed the limit, and were not tested."
    headline = f"No sign of {CAUSES[cause].title} for `{name}`."
    if p_value < ERROR_RATE and misfits:
        headline = f"The sign of {CAUSES[cause].title} for `{name}` may be a symptom of {misfits[0].title}."
    return Finding(f"misfit.{cause}", "ok", p_value, headline, evidence=tested.strip(), subject=(name,))


def _build_misfit(data: ScanData, detections: Sequence[Detection]) -> Misfit:
    """Return the misfit of the first of `detections`, which share a cause. The others add to its finding."""
    first, title = detections[0], CAUSES[detections[0].cause].title
    descriptions = [x.candidate.describe(x.model, x.expanded, x.score) for x in detections]
    predictions = np.array([x.candidate.predict_effects(x.model, x.expanded) for x in detections])
    changes, ratios = predictions[:, 0].sum(axis=0), predictions[:, 1].prod(axis=0)
    earlier_changes, earlier_ratios = Candidate.predict_effects(first.candidate, data.model, first.model)
    means = np.array([effect.mean for effect in data.effects]) + earlier_changes
    sds = np.array([effect.sd for effect in data.effects]) * earlier_ratios
    rows = zip(data.effects, np.column_stack([means, sds, means + changes, sds * ratios]), strict=True)
    shifts = tuple(
        EffectShift(x.name, *row.tolist())
        for x, row in rows
        if np.isfinite(row).all() and row[1] * row[3] > 0
    )
    is_negligible = _is_small(data, detections) and not any(x.is_material or x.conclusion for x in shifts)
    log_p = first.adjusted_log_p
    if isinstance(first.candidate, InfluenceCandidate):  # To fail, a row must be outlying among all rows.
        is_negligible = False
        log_p += (
            np.log(len(data.y) / first.candidate.count_tests(first.score))
            if not first.candidate.columns
            else 0
        )
    can_fail = not is_negligible and first.cause != "unused_column"
    level: Level = "fail" if can_fail and log_p < np.log(_FAIL_BELOW) else "warn"
    p_value = float(np.exp(first.adjusted_log_p))
    p_text = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
    headline = f"{title.capitalize()}{', too small to matter' * is_negligible}: {descriptions[0].claim}."
    sentences = [
        descriptions[0].evidence,
        *(f"Also, {description.claim}." for description in descriptions[1:]),
        _describe_shifts(shifts, is_negligible, is_first=first.model is data.model),
        f"Score test, adjusted for the whole scan: {p_text}.",
    ]
    finding = Finding(
        f"misfit.{first.cause}",
        level,
        p_value,
        headline,
        list(dict.fromkeys(remedy for description in descriptions for remedy in description.remedies)),
        evidence=" ".join(filter(None, sentences)),
        subject=tuple(dict.fromkeys(name for x in detections for name in x.candidate.get_subject(x.score))),
    )
    positions = np.unique(data.rows[first.score.rows]).tolist() if first.cause == "influential_rows" else []
    return Misfit(finding, title, shifts, is_negligible, descriptions[0].plot, tuple(positions))


def _add_joint_formulas(data: ScanData, misfits: Sequence[Misfit]) -> list[Misfit]:
    """Return `misfits`. Each one that needs further terms also gives the formula with all the terms up to its own.

    A remedy's own formula starts from the fitted one, so to paste a second would undo the first.
    """
    results, terms = list[Misfit](), list[Remedy]()
    for misfit in misfits:
        remedies = misfit.finding.remedies
        own_terms = [remedy for remedy in remedies if remedy.formula and not remedy.condition]
        terms += own_terms
        if own_terms and len(terms) > 1 and data.metadata:
            formula = data.metadata.combine_remedies(terms)
            if formula != own_terms[-1].formula:
                scope = "the terms above" if len(terms) > len(own_terms) else "each of these"
                advice = Advice(f"With {scope}: {format_code(formula)}.")
                results.append(replace(misfit, finding=replace(misfit.finding, remedies=[*remedies, advice])))
                continue
        results.append(misfit)
    return results


def _is_small(data: ScanData, detections: Sequence[Detection]) -> bool:
    """Return whether the gain is negligible for each row, or for each ten units of information of large counts."""
    model = data.model
    information = model.linearisation.information.sum() / 10 if model.likelihood.is_discrete else 0
    row_count = (
        max(len(data.y), information)
        if detections[0].cause in ("nonlinearity", "interaction", "link")
        else len(data.y)
    )
    return bool(sum(detection.score.gain for detection in detections) < _NEGLIGIBLE_GAIN * row_count)


def _describe_shifts(shifts: Sequence[EffectShift], is_negligible: bool, is_first: bool) -> str:
    changed = sorted((x for x in shifts if x.change > 0.5), key=lambda x: (not x.conclusion, -x.change))
    if is_negligible:
        consequence = ", and no effect would change materially" if shifts else ""
        return f"It is detectable only because there are so many rows{consequence}."
    if shifts and not changed:
        return "No average effect would change by much, but predictions would."
    text = " ".join(shift.describe() for shift in changed[:_MAX_DESCRIBED_EFFECT_COUNT])
    return text if is_first or not text else f"After the remedies above, {text}"
