"""The report of `bv.improve_model`: that of the model reached, with the search and the effects under each model."""

from dataclasses import replace
from functools import cached_property
from typing import Any, override

from bayesvet.checks.repairs import format_change, get_regression
from bayesvet.improvement.conclusions import KINDS
from bayesvet.improvement.robustness import Robustness
from bayesvet.improvement.search import Search
from bayesvet.report import improvement_tables as texts
from bayesvet.report.provenance import format_fit_call
from bayesvet.report.report import Report, convert_to_json_types
from bayesvet.report.terminal import TextWriter, render_text
from bayesvet.results.formatting import format_list
from bayesvet.results.result import SkippedCheck
from bayesvet.workflow.verdicts import Verdict

_MAX_SUMMARY_EFFECTS = 8  # in a terminal or a notebook
_PLURALS = {"holds": "hold", "changes in size": "change in size", "reverses": "reverse"}


class ImprovementReport(Report):
    """A `Report` whose one model is `search.best`, so that `ok` says whether the model reached passes."""

    formula_argument = ""  # as it stands in `command`

    def __init__(self, search: Search, robustness: Robustness) -> None:
        best, context = search.best, search.best.context
        name = get_regression(best.model).family
        comparison = SkippedCheck("compare", "The models of the search are compared step by step.")
        super().__init__(
            {name: replace(best.vetted, name=name)}, comparison, context.seed, request=context.request
        )
        self.search, self.robustness = search, robustness

    @cached_property
    @override
    def verdicts(self) -> list[Verdict]:
        """The third answer is the outcome of the search, and the fourth begins with what became of the effects."""
        draws, fit, _, assumptions = super().verdicts
        comparison = Verdict("comparison", None, *texts.describe_outcome(self.search))
        if summary := self._summarise_conclusions():
            has_changed = any(conclusion.severity for conclusion in self.robustness.conclusions)
            level = "warn" if has_changed and assumptions.level != "fail" else assumptions.level
            assumptions = replace(assumptions, level=level, message=f"{summary} {assumptions.message}")
        return [draws, fit, comparison, assumptions]

    def _summarise_conclusions(self) -> str:
        conclusions = self.robustness.conclusions
        if len(conclusions) == 1:
            return conclusions[0].sentence
        clauses = []
        for kind in reversed(KINDS):
            if labels := [x.label for x in conclusions if x.kind == kind]:
                subject = (
                    "all effects"
                    if len(labels) == len(conclusions)
                    else format_list(labels, "code", max_count=3)
                )
                clauses.append(f"{subject} {_PLURALS[kind] if len(labels) > 1 else kind}")
        return f"Against the original model, {'; '.join(clauses)}." if clauses else ""

    @property
    def final_call(self) -> str:
        """The command or the Python call that fits the model reached."""
        if self.command:
            return texts.format_final_command(self.command, self.formula_argument, self.search.best)
        return f"fit = {format_fit_call(self.search.best.screened, is_brief=True)}"

    @property
    def search_call(self) -> str:
        """The Python code that repeats the search."""
        arguments = f"effects={self.request.effects!r}, level={self.request.level!r}, seed={self.seed}"
        budget = f"max_operations={self.search.max_operations:g}"
        call = format_fit_call(self.search.original.screened)
        return f"fit = {call}\nresult = bv.improve_model(fit, {arguments}, {budget})"

    @override
    def to_dict(self) -> dict[str, Any]:
        search, regression = self.search, get_regression(self.search.best.model)
        steps = [
            {
                "model": step.name,
                "finding": self.adapt_finding(step.repair.finding).to_dict(),
                "remedy": format_change(step.repair.remedy),
                "reason": step.reason,
            }
            for step in search.best.lineage
            if step.repair
        ]
        improvement = {
            "outcome": search.outcome,
            "formula": regression.formula,
            "family": regression.family,
            "link": regression.link,
            "call": self.final_call,
            "steps": steps,
            "candidates": texts.build_candidates_frame(search).to_dict("records"),
            "not_tried": dict(search.refusals),
            "effects": self.robustness.table.to_dict("records"),
            "conclusions": [conclusion._asdict() for conclusion in self.robustness.conclusions],
            "effect_notes": list(self.robustness.notes),
            "operations": search.operation_count,
            "max_operations": search.max_operations,
        }
        return super().to_dict() | {"improvement": convert_to_json_types(improvement)}

    @override
    def to_html(self) -> str:
        from bayesvet.report import improvement_plots
        from bayesvet.report.html import render_page

        return render_page(self, "improvement_page.html", texts=texts, plots=improvement_plots)

    @override
    def _repr_html_(self) -> str:
        from bayesvet.report.html import render_notebook

        return render_notebook(
            self, "improvement_notebook.html", texts=texts, max_effect_count=_MAX_SUMMARY_EFFECTS
        )

    @override
    def format_summary(self, *, width: int = 100, use_colour: bool = False) -> str:
        return render_text(self, width=width, use_colour=use_colour, write_sections=self._write_search)

    def _write_search(self, writer: TextWriter) -> None:
        search, lineage = self.search, self.search.best.lineage
        if len(lineage) > 1:
            original = get_regression(search.original.model)
            writer.write_heading(f"Steps from {original.formula} ({original.family})")
        for number, step in enumerate(lineage[1:], 1):
            writer.write_paragraph(texts.describe_step(step), f"  {number}. ")
        others = [f"Model {x.name}. {x.reason}" for x in search.candidates if x not in lineage]
        if others := others + texts.list_refusals(search):
            writer.write_heading("Not accepted")
        for text in others:
            writer.write_paragraph(text, "  - ")
        if len(self.robustness.analyses) > 1:
            writer.write_heading("Effects under each model")
            writer.write_table(
                texts.build_robustness_table(self.robustness, self.request.level, _MAX_SUMMARY_EFFECTS)
            )
            conclusions = self.robustness.conclusions
            for conclusion in sorted(conclusions, key=lambda x: -x.severity)[
                : _MAX_SUMMARY_EFFECTS * (len(conclusions) > 1)
            ]:
                writer.write_tagged("warn" if conclusion.severity else "ok", conclusion.sentence)
        if len(lineage) > 1:
            writer.write_heading("To fit the final model")
            writer.write_verbatim(self.final_call)
