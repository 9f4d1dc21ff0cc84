"""The summary of a report, as text."""

from collections.abc import Callable
from itertools import zip_longest

from rich.cells import cell_len, chop_cells, set_cell_size

from bayesvet.report import tables
from bayesvet.report.effect_tables import build_effects_table
from bayesvet.results.escaping import escape_control_characters
from bayesvet.results.finding import Finding
from bayesvet.results.formatting import format_list
from bayesvet.workflow.assessment import Assessment
from bayesvet.workflow.checked_fit import QUESTIONS, CheckedFit, list_titles

_MAX_ALIGNED_NAME_WIDTH = 32
_TAGS = {"ok": "ok", "warn": "WARN", "fail": "FAIL", "skipped": "skip"}
_ANSI_CODES = {"ok": "32", "warn": "1;33", "fail": "1;31", "skipped": "2", "bold": "1", "dim": "2"}
_TAG_INDENT = " " * 8


class TextWriter:
    """Collects lines of at most `width` terminal cells. All text is escaped before it is styled.

    Rich's console and tables are not used, because importing them would slow every run of the command.
    """

    def __init__(self, width: int, use_colour: bool) -> None:
        self.width, self.use_colour = width, use_colour
        self.lines: list[str] = []

    def apply_style(self, text: str, style: str | None) -> str:
        return f"\x1b[{_ANSI_CODES[style]}m{text}\x1b[0m" if self.use_colour and style else text

    def write_heading(self, text: str) -> None:
        self.lines.append("")
        self.write_paragraph(text, style="bold")

    def write_paragraph(
        self, text: str, prefix: str = "", style: str | None = None, indent: int | None = None
    ) -> None:
        """Wrap `text` after `prefix`. `indent` is the width of `prefix`, which is needed if that is styled."""
        indent = len(prefix) if indent is None else indent
        for index, line in enumerate(_wrap_text(text, self.width - indent)):
            self.lines.append((" " * indent if index else prefix) + self.apply_style(line, style))

    def write_verbatim(self, code: str) -> None:
        """Write `code` on one line, whatever its length, so that it can be copied."""
        self.lines.append(f"  {escape_control_characters(code, multiline=False)}")

    def write_tagged(self, level: str, text: str, name: str | None = None, name_width: int = 0) -> None:
        """Write the tag of `level`, then `name`, in a column if `name_width` is positive, then `text`."""
        name_column = set_cell_size(_flatten_text(name), name_width + 2) if name and name_width else ""
        if name and not name_width:
            text = f"{name}: {text}"
        prefix = f"  {self.apply_style(_TAGS[level].ljust(4), level)}  {name_column}"
        self.write_paragraph(text, prefix, indent=len(_TAG_INDENT) + cell_len(name_column))

    def write_table(self, table: tables.Table) -> None:
        rows = [[_flatten_text(cell) for cell in row] for row in [table.header, *table.rows]]
        name_width, *widths = (max(map(cell_len, column)) + 2 for column in zip(*rows, strict=True))
        name_width = max(min(name_width, self.width - sum(widths)) - 2, 8)
        for index, (name, *cells) in enumerate(rows if table.rows else []):
            *first_lines, last_line = _wrap_text(name, name_width) or [""]
            numbers = "".join(map(str.rjust, cells, widths, strict=True))
            self.lines += [f"  {line}" for line in first_lines]
            line = f"  {set_cell_size(last_line, name_width)}{numbers}".rstrip()
            self.lines.append(self.apply_style(line, None if index else "dim"))
        self.write_paragraph(table.note, "  ", "dim")


def _flatten_text(text: str) -> str:
    """Return `text` escaped, on one line, with single spaces."""
    return " ".join(escape_control_characters(text.replace("\t", " ")).split())


def _wrap_text(text: str, width: int) -> list[str]:
    """Return the lines of `text`, broken between words where possible. A wide character counts as two cells."""
    lines: list[str] = []
    for word in _flatten_text(text).split():
        if lines and cell_len(lines[-1]) + 1 + cell_len(word) <= width:
            lines[-1] += f" {word}"
        else:
            lines += chop_cells(word, width)
    return lines


def render_text(
    assessment: Assessment,
    *,
    width: int = 100,
    use_colour: bool = False,
    write_sections: Callable[[TextWriter], None] | None = None,
) -> str:
    """Return the verdicts, the effects, the leading findings, the skipped checks, the estimates and the comparison.

    `write_sections` adds further sections after the verdicts.
    """
    writer = TextWriter(width, use_colour)
    writer.write_paragraph(tables.format_title(assessment), style="bold")
    writer.write_paragraph(", ".join(tables.list_subtitle_items(assessment)), style="dim")
    for note in assessment.all_notes:
        writer.write_paragraph(note, "Note: ")
    _write_verdicts(writer, assessment)
    if write_sections:
        write_sections(writer)
    level = assessment.request.level
    for model in assessment.summarised_models:
        if (table := build_effects_table(model, level)).rows or table.note:
            writer.write_heading(_format_heading("Effects", "in", assessment, model))
            writer.write_table(table)
    for model in assessment.models.values():
        if model.problems:
            _write_problems(writer, assessment, model)
    _write_skipped_checks(writer, assessment)
    for model in assessment.summarised_models:
        writer.write_heading(_format_heading("Estimates", "of", assessment, model))
        writer.write_table(tables.build_estimates_table(model.fit, model.fit.names, level))
    if assessment.ranking:
        writer.write_heading("Comparison by leave-one-out cross-validation (a higher elpd is better)")
        writer.write_table(tables.build_comparison_table(assessment))
        for finding in assessment.comparison_warnings:
            writer.write_tagged(finding.level, assessment.adapt_finding(finding).text)
    return "\n".join(writer.lines)


def _format_heading(noun: str, preposition: str, assessment: Assessment, model: CheckedFit) -> str:
    heading = f"{noun} {preposition} {model.name}" if len(assessment.models) > 1 else noun
    return heading + ("" if model.diagnosis.ok else " (from draws that cannot be trusted)")


def _write_verdicts(writer: TextWriter, assessment: Assessment) -> None:
    name_width = max(cell_len(_flatten_text(name)) for name in assessment.models)
    if name_width > min(_MAX_ALIGNED_NAME_WIDTH, writer.width // 3):
        name_width = 0
    writer.lines.append("")
    for number, (question, wording) in enumerate(QUESTIONS.items(), 1):
        writer.write_paragraph(f"{number}. {wording}", style="bold")
        for verdict in assessment.verdicts:
            if verdict.question == question:
                name = verdict.model if len(assessment.models) > 1 else None
                writer.write_tagged(verdict.level, verdict.message, name, name_width)


def _write_problems(writer: TextWriter, assessment: Assessment, model: CheckedFit) -> None:
    writer.write_heading("What needs attention" + (f" in {model.name}" if len(assessment.models) > 1 else ""))
    findings = [assessment.adapt_finding(finding) for finding in model.leading]
    for finding, following in zip_longest(findings, findings[1:]):
        writer.write_tagged(finding.level, finding.headline)
        writer.write_paragraph(finding.evidence, _TAG_INDENT, "dim")
        if following is None or finding.advice != following.advice:
            writer.write_paragraph(finding.advice, f"{_TAG_INDENT}Next: ")
    shown_titles = {entry.title for entry in model.leading_entries}
    others = [
        entry
        for entry in model.problems
        if entry.finding not in model.leading and not (entry.is_symptom and entry.title in shown_titles)
    ]
    for verb, titles in (("failed", list_titles(others, "fail")), ("warned", list_titles(others, "warn"))):
        if titles:
            writer.write_paragraph(f"Also {verb}: {format_list(titles, max_count=8)}.", "  ")


def _write_skipped_checks(writer: TextWriter, assessment: Assessment) -> None:
    model_names: dict[Finding, list[str]] = {}
    for model in assessment.models.values():
        for finding in model.findings:
            if finding.level == "skipped":
                model_names.setdefault(finding, []).append(model.name)
    if model_names:
        writer.write_heading("Skipped, so not passed")
    for finding, names in model_names.items():
        name = None if len(names) == len(assessment.models) else format_list(names, max_count=4)
        writer.write_tagged("skipped", assessment.adapt_finding(finding).text, name)
