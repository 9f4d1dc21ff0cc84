"""The results of all checks on a set of fits, as data."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from bayesvet.checks.sensitivity.alternatives import Alternatives
from bayesvet.comparison.compare import Comparison
from bayesvet.results.finding import Finding
from bayesvet.results.remedy import Interface
from bayesvet.results.result import SkippedCheck
from bayesvet.workflow.checked_fit import QUESTIONS, CheckedFit
from bayesvet.workflow.verdicts import Verdict, decide_comparison_verdict, decide_verdict


@dataclass(frozen=True)
class Request:
    """The arguments of `bv.vet` that select what is reported."""

    effects: list[str] | None = None
    level: float = 0.95
    alternatives: Alternatives | None = None
    has_data: bool = False


@dataclass(eq=False, repr=False)
class Assessment:
    """Checked fits and their comparison.

    Attributes:
        models: by name, each fit with the results of its checks.
        comparison: their ranking by LOO.
        seed: the seed of the replicates and refits.
        command: the command line that made the assessment, if one did.
        notes: remarks that apply to all models.
        request: the effects and alternatives that were asked for, and the probability of the credible intervals.
    """

    models: dict[str, CheckedFit]
    comparison: Comparison | SkippedCheck
    seed: int
    command: str | None = None
    notes: list[str] = field(default_factory=list)
    request: Request = field(default_factory=Request)

    @property
    def interface(self) -> Interface:
        """The interface for which advice is rendered."""
        return "python" if self.command is None else "command_line"

    def adapt_finding(self, finding: Finding) -> Finding:
        """Return `finding` with its advice in the terms of `interface`."""
        return replace(finding, interface=self.interface)

    @property
    def findings(self) -> list[Finding]:
        """The findings of every model, then of the comparison. With several models, each message names its model."""
        findings = [
            replace(finding, model_name=name) if len(self.models) > 1 else finding
            for name, model in self.models.items()
            for finding in model.findings
        ]
        return findings + self.comparison.findings

    @property
    def ok(self) -> bool:
        """Whether no check failed, and the draws of every model could be judged. Other checks may be skipped."""
        are_draws_ok = all(model.diagnosis.ok for model in self.models.values())
        return are_draws_ok and all(finding.level != "fail" for finding in self.findings)

    @property
    def winner(self) -> str | None:
        """The name of the model that predicts best, or None if none clearly does."""
        return self.comparison.winner if isinstance(self.comparison, Comparison) else None

    @property
    def summarised_models(self) -> list[CheckedFit]:
        """The models whose estimates a summary shows: the winner, or all if there is none."""
        return [model for model in self.models.values() if self.winner in (None, model.name)]

    @cached_property
    def verdicts(self) -> list[Verdict]:
        """The answers to the four questions, in order."""
        verdicts = []
        for question in QUESTIONS:
            if question == "comparison":
                verdicts.append(decide_comparison_verdict(self.models, self.comparison))
            else:
                verdicts += [decide_verdict(model, question) for model in self.models.values()]
        return verdicts

    @property
    def ranking(self) -> list[dict[str, Any]]:
        """The rows of the comparison's table, best first; empty without a comparison."""
        if isinstance(self.comparison, SkippedCheck):
            return []
        return self.comparison.table.reset_index().to_dict("records")

    @property
    def comparison_warnings(self) -> list[Finding]:
        """The comparison's findings, except its verdict and those that repeat a model's finding."""
        return [finding for finding in self.comparison.findings[1:] if finding.check != "compare.reliable"]

    @property
    def all_notes(self) -> list[str]:
        """`notes`, then the distinct notes of the models. A note names its model unless all models share it."""
        models = self.models.values()
        model_notes = [
            note if all(note in other.notes for other in models) else f"`{model.name}`: {note}"
            for model in models
            for note in model.notes
        ]
        return list(dict.fromkeys(self.notes + model_notes))
