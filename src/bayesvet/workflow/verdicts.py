"""The answers to the four questions, derived from the findings of the checks."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from bayesvet.checks.misfit.results import Misfit
from bayesvet.checks.sensitivity.analysis import Sensitivity
from bayesvet.comparison.compare import Comparison
from bayesvet.results.finding import Finding, Level
from bayesvet.results.formatting import format_count, format_list
from bayesvet.results.result import SkippedCheck
from bayesvet.stats.power_scaling import SENSITIVITY_THRESHOLD
from bayesvet.workflow.checked_fit import CheckedFit, Question, list_titles

_LEVELS_BY_SEVERITY = ("fail", "warn", "skipped", "ok")
_MAX_LISTED_TITLES = 4


@dataclass(frozen=True)
class Verdict:
    """The answer to `question` for the model named `model`, or for all models if that is None."""

    question: Question
    model: str | None
    level: Level
    message: str


def decide_verdict(model: CheckedFit, question: Question) -> Verdict:
    """Return the answer to `question` for `model`. It is never "ok" if the diagnosis of the draws is not."""
    findings = [entry.finding for entry in model.entries if entry.question == question]
    if question == "assumptions":
        level, message = _summarise_sensitivity(model, findings)
    else:
        level, message = _summarise_checks(model, question, findings)
    if not model.diagnosis.ok:
        if level == "ok" and question == "draws":
            level, message = "skipped", "Unknown: convergence could not be checked."
        elif level == "ok":
            level, message = "warn", "Unknown until the draws can be trusted."
        elif level != "skipped" and question != "draws":
            message += " This rests on draws that cannot be trusted."
    return Verdict(question, model.name, level, message)


def decide_comparison_verdict(
    models: Mapping[str, CheckedFit], comparison: Comparison | SkippedCheck
) -> Verdict:
    """Return the verdict of `comparison`, qualified if its winner misfits or the only model's LOO is unreliable."""
    level, message = comparison.findings[0].level, comparison.findings[0].message
    if isinstance(comparison, Comparison) and comparison.winner is not None:
        if decide_verdict(models[comparison.winner], "fit").level == "fail":
            level, message = "warn", f"{message} Even so, it does not describe the data."
    elif len(models) == 1:
        (model,) = models.values()
        if any(finding.level == "fail" for finding in model.loo.findings):
            level, message = "fail", f"{message} Its LOO estimate is unreliable."
    return Verdict("comparison", None, level, message)


def _summarise_checks(model: CheckedFit, question: Question, findings: list[Finding]) -> tuple[Level, str]:
    problems = [entry for entry in model.problems if entry.question == question]
    counts = Counter(finding.level for finding in findings)
    skipped_note = f" {counts['skipped']} could not run." if counts["skipped"] else ""
    causes = [entry for entry in problems if not entry.is_symptom]
    if list_titles(problems, "fail"):
        titles = (
            list_titles(causes, "fail")
            if len(causes) == len(problems)
            else list_titles(causes, "fail", "warn")
        )
        return "fail", f"No. It fails on {format_list(titles, max_count=_MAX_LISTED_TITLES)}."
    if problems and all(
        isinstance(entry.result, Misfit) and entry.result.is_negligible for entry in problems
    ):
        return (
            "warn",
            f"Nearly. The misfit is too small to matter: {format_list(list_titles(problems, 'warn'))}.",
        )
    if titles := list_titles(causes, "warn"):
        warned = format_list(titles, max_count=_MAX_LISTED_TITLES)
        return "warn", f"No check failed, but see {warned}.{skipped_note}"
    # Finite draws alone are no evidence of convergence.
    if all(finding.level == "skipped" or finding.check == "non_finite" for finding in findings):
        return "skipped", "Unknown: the checks could not run."
    if any(finding.check == "ppc" for finding in findings):  # An observed variable has no replicates.
        passed = format_count(counts["ok"], "other check")
        return "skipped", f"Unknown: some data could not be replicated; {passed} found no misfit."
    subject = "No problem" if question == "draws" else "No misfit"
    return "ok", f"{subject} found in {format_count(counts['ok'], 'check')}.{skipped_note}"


def _summarise_sensitivity(model: CheckedFit, findings: list[Finding]) -> tuple[Level, str]:
    """Return the answer for the effects of `model`, or for its parameters if the effects' sensitivity is unknown."""
    worst = min(findings, key=lambda finding: _LEVELS_BY_SEVERITY.index(finding.level))
    result = model.effect_sensitivity
    if worst.level == "skipped":
        is_alternative = worst.check == "sensitivity.alternatives"
        return "skipped", worst.headline if is_alternative else "Unknown: the priors could not be tested."
    if not isinstance(result, Sensitivity) or result.findings[0].level == "skipped":
        return worst.level, "The priors have little influence." if worst.level == "ok" else worst.headline

    variables = model.results.effects.row_variables
    effects = _name_effects(variables)
    is_sensitive = result.table["prior"] >= SENSITIVITY_THRESHOLD
    sensitive = [name for name, flag in zip(variables, is_sensitive, strict=True) if flag]
    shifted = [x for x in result.findings[1:] if x.level == "warn"]
    if shifted and worst.level != "fail":
        rows = zip(variables, result.table.index, strict=True)
        names = [name for name, label in rows if any(label in finding.subject for finding in shifted)]
        return "warn", f"{shifted[0].headline} This concerns {_name_effects(names)}."
    message = f"The priors{' and the alternatives' * bool(result.fits)} have little influence on {effects}"
    if worst.level == "ok":
        return "ok", f"{message}."
    if sensitive:
        return worst.level, f"{worst.headline} This concerns {_name_effects(sensitive)}."
    # Power-scaling does not reveal that only a flat prior limits a coefficient, so that warning stands.
    slopes = {x.name for x in model.fit.model.metadata.coefficients} if model.fit.model else set()
    if worst.level == "fail" or not slopes or slopes.intersection(worst.subject):
        return worst.level, f"{worst.headline} Slightly weaker or stronger priors hardly change {effects}."
    if skipped := [x for x in result.findings if x.level == "skipped"]:
        return "skipped", skipped[0].headline
    return "ok", f"{message}. Other estimates depend on the prior of {_format_names(worst.subject)}."


def _format_names(names: Iterable[str]) -> str:
    return format_list(dict.fromkeys(names), "code", max_count=_MAX_LISTED_TITLES)


def _name_effects(variables: list[str]) -> str:
    return f"the effect{'s' * (len(set(variables)) > 1)} of {_format_names(variables)}"
