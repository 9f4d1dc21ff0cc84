"""The sentences and tables that tell a search, for the terminal, the page and the JSON."""

import shlex

from bayesvet.checks.repairs import format_change, get_regression
from bayesvet.improvement.candidate import Candidate
from bayesvet.improvement.robustness import Robustness
from bayesvet.improvement.search import MAX_STEP_COUNT, Search
from bayesvet.report.tables import Table, format_interval_header
from bayesvet.results.finding import Level
from bayesvet.results.formatting import format_code, format_count, format_list, format_with_common_precision
from bayesvet.results.table import ResultTable
from bayesvet.workflow.checked_fit import list_titles


def build_candidates_frame(search: Search) -> ResultTable:
    steps = search.best.lineage[1:]
    return ResultTable(
        [
            {
                "model": candidate.name,
                "formula": (regression := get_regression(candidate.model)).formula,
                "family": regression.family,
                "link": regression.link,
                "parent": candidate.parent.name if candidate.parent else "",
                "elpd": candidate.elpd,
                "gain": candidate.gain,
                "gain_se": candidate.gain_se,
                "accepted": candidate in steps,
                "reason": candidate.reason,
            }
            for candidate in search.candidates
        ]
    )


def describe_outcome(search: Search) -> tuple[Level, str]:
    """Return the answer to "Is it better than another model?" for the model reached."""
    best, step_count = search.best, len(search.best.lineage) - 1
    tried = format_count(len(search.candidates) - 1, "model")
    gain = f"{format_count(step_count, 'step')} changed the LOO elpd by {best.elpd - search.original.elpd:+z,.1f}"
    progress = f"So far, {gain}." if step_count else "No step was accepted."
    match search.outcome:
        case "improved":
            failures = format_list(list_titles(best.screened.leading_entries, "fail"))
            remainder = failures and f" No repair was found for {failures}."
            return "ok", f"Yes, than the original: {gain}, with {tried} tried.{remainder}"
        case "leave it" if len(search.candidates) > 1:
            return "ok", f"Leave it: no check fails, and no clear gain came from the {tried} tried."
        case "leave it":
            return "ok", "Leave it: the checks found no misfit that a change of the model should repair."
        case "budget reached" if step_count == MAX_STEP_COUNT:
            return "warn", f"The limit of steps was reached. {progress} Improve the result to go on."
        case "budget reached":
            return "warn", f"The budget of {search.max_operations:.2g} operations was reached. {progress}"
        case "interrupted":
            return "warn", f"The search was interrupted. {progress}"
    titles = list_titles(best.screened.leading_entries, "fail", "warn")
    reason = (
        f"no step was accepted among the {tried} tried"
        if len(search.candidates) > 1
        else "no remedy can be applied"
    )
    return "warn", f"No repair found{' for ' * bool(titles)}{format_list(titles)}: {reason}."


def describe_step(step: Candidate) -> str:
    """Return the finding that prompted `step`, its remedy, and why that was accepted."""
    assert step.repair
    change = format_code(format_change(step.repair.remedy))
    return f"{step.repair.finding.headline} Remedy: {change}. {step.reason}"


def list_refusals(search: Search) -> list[str]:
    return [f"Not tried: `{name}`. {reason}" for name, reason in search.refusals.items()]


def build_robustness_table(robustness: Robustness, level: float, max_effect_count: int) -> Table:
    """Return a heading row for each effect, and below it a row for each analysis."""
    rows = []
    for index, label in enumerate(robustness.labels[:max_effect_count]):
        intervals = [analysis.get_interval(index) for analysis in robustness.analyses]
        scale = min(interval.width for interval in intervals) / 4
        rows.append([label, "", "", "", ""])
        for analysis, interval in zip(robustness.analyses, intervals, strict=True):
            weight = f"{analysis.weight:.2f}" if analysis.weight >= 0 else ""
            name = f"· {analysis.name}{' (final)' * (analysis.role == 'final')}"
            rows.append([name, *format_with_common_precision(interval, scale), weight])
    notes = list(robustness.notes)
    if (omitted_count := len(robustness.labels) - max_effect_count) > 0:
        notes.append(f"Not shown: {format_count(omitted_count, 'more effect')}, which the JSON has.")
    return Table(["", "median", *format_interval_header(level), "weight"], rows, " ".join(notes))


def format_final_command(command: str, formula: str, final: Candidate) -> str:
    """Return `command`, a `bayesvet check --improve` of `formula`, changed to check the `final` model."""
    new = get_regression(final.model)
    words, arguments = [], iter(shlex.split(command))
    for word in arguments:
        if word in ("--family", "--link"):
            next(arguments)
        elif word != "--improve" and not word.startswith(("--family=", "--link=")):
            words.append(new.formula if word == formula else word)
    options = ["--family", new.family, *["--link", new.link] * (new.link != new.family_links[0])]
    end = words.index("--") if "--" in words else len(words)
    return shlex.join([*words[:end], *options, *words[end:]])
