"""One fit with the results of its checks, and its findings in order of importance."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from bayesvet.checks.diagnostics.diagnose import Diagnosis
from bayesvet.checks.misfit.results import Misfit, MisfitScan
from bayesvet.checks.predictive.loo_pit import LooPit
from bayesvet.checks.predictive.results import PredictiveCheck
from bayesvet.checks.sensitivity.analysis import Sensitivity
from bayesvet.comparison.cross_validation.loo import Loo
from bayesvet.fits.fit import Fit
from bayesvet.models.metadata import RegressionDescription
from bayesvet.results.finding import Finding, Level
from bayesvet.results.result import SkippedCheck
from bayesvet.workflow.model_checks import ModelCheck, find_cause, mark_symptom
from bayesvet.workflow.paper_results import PaperResults

type Question = Literal["draws", "fit", "comparison", "assumptions"]
type AnyResult = Diagnosis | Misfit | ModelCheck | Loo | Sensitivity

QUESTIONS: dict[Question, str] = {
    "draws": "Can the draws be trusted?",
    "fit": "Does the model describe the data?",
    "comparison": "Is it better than another model?",
    "assumptions": "How much do the conclusions depend on the assumptions?",
}
# In order of priority: causes precede their symptoms. Predictive results state their own title and priority.
_TITLES = {
    "improper": "improper posterior",
    "modes": "multimodality",
    "separation": "separation",
    "identifiability": "non-identifiability",
    "non_finite": "non-finite draws",
    "divergences": "divergences",
    "rhat": "R-hat",
    "ess": "effective sample size",
    "ebfmi": "energy (E-BFMI)",
    "tree_depth": "tree depth",
    "advi.convergence": "ADVI's convergence",
    "approximation.pareto_k": "the approximation's Pareto k",
    "approximation.moments": "the approximation's moments",
    "approximation.variance": "the approximation's variance",
    "approximation.support": "the approximation's support",
    "misfit": "the misfit scan",
    "sensitivity.prior": "prior sensitivity",
    "sensitivity.effects": "the effects' prior sensitivity",
    "sensitivity.alternatives": "sensitivity to the alternatives",
    "ppc": "predictive checks",
    "loo.pareto_k": "Pareto k",
    "loo": "LOO",
}
_RANKS = {check: rank for rank, check in enumerate(_TITLES)}
MAX_LEADING_FINDINGS = 3
_UNANALYSED = SkippedCheck("sensitivity.prior", "The prior sensitivity was not analysed.")


class Entry(NamedTuple):
    """A `finding`, the `result` that holds it, and the `question` that it bears on.

    `is_symptom` says that a misfit found by the scan is likely to explain it.
    """

    finding: Finding
    result: AnyResult
    question: Question
    is_symptom: bool = False

    @property
    def title(self) -> str:
        """A noun phrase for the check, for use in a list."""
        if isinstance(self.result, Misfit | PredictiveCheck | LooPit):
            return self.result.title
        check = self.finding.check
        return _TITLES.get(check, check.replace(".", " ").replace("_", " "))

    @property
    def priority(self) -> tuple[int, int]:
        """A sort key that puts the likeliest cause first."""
        if isinstance(self.result, PredictiveCheck | LooPit):
            return _RANKS["ppc"], self.result.priority
        if isinstance(self.result, Misfit):
            return _RANKS["misfit"], 0
        return _RANKS.get(self.finding.check, len(_RANKS)), 0


def list_titles(entries: Iterable[Entry], *levels: Level) -> list[str]:
    """Return the distinct titles of those `entries` whose finding has one of `levels`."""
    return list(dict.fromkeys(entry.title for entry in entries if entry.finding.level in levels))


@dataclass(frozen=True, eq=False)
class CheckedFit:
    """A named fit and the results of its checks.

    `predictive` holds the misfit scans, the predictive checks and LOO-PIT. `sensitivity` is that of the
    parameters, and `effect_sensitivity` that of the effects among `results`, or None if there are none.
    """

    name: str
    fit: Fit
    diagnosis: Diagnosis
    predictive: Sequence[ModelCheck]
    loo: Loo | SkippedCheck
    sensitivity: Sensitivity | SkippedCheck = _UNANALYSED
    results: PaperResults = field(default_factory=PaperResults)
    effect_sensitivity: Sensitivity | SkippedCheck | None = None

    @cached_property
    def entries(self) -> list[Entry]:
        results: dict[Question, Sequence[AnyResult]] = {
            "draws": [self.diagnosis],
            "fit": self.predictive,
            "comparison": [self.loo],
            "assumptions": [self.sensitivity, *filter(None, [self.effect_sensitivity])],
        }
        return [
            entry
            for question in QUESTIONS
            for result in results[question]
            for entry in self._list_entries(result, question)
        ]

    def _list_entries(self, result: AnyResult, question: Question) -> list[Entry]:
        if isinstance(result, MisfitScan):
            entries = [Entry(misfit.finding, misfit, question) for misfit in result.misfits]
            return entries + [Entry(finding, result, question) for finding in result.other_findings]
        if cause := find_cause(result, self.predictive):
            return [
                Entry(mark_symptom(finding, cause), result, question, True) for finding in result.findings
            ]
        return [Entry(finding, result, question) for finding in result.findings]

    @property
    def misfits(self) -> list[Misfit]:
        """The causes of misfit that the scan found, in order of priority."""
        return [entry.result for entry in self.entries if isinstance(entry.result, Misfit)]

    @property
    def findings(self) -> list[Finding]:
        return [entry.finding for entry in self.entries]

    @cached_property
    def problems(self) -> list[Entry]:
        """Failures, then warnings, each by priority. Those of the draws come first, since all others rest on them.

        If the fit fails any later check, a cause of misfit that matters ranks as a failure, so that it leads.
        """
        problems = [entry for entry in self.entries if entry.finding.level in ("fail", "warn")]
        has_failure = any(entry.finding.level == "fail" and entry.question != "draws" for entry in problems)

        def compute_rank(entry: Entry) -> tuple[bool, bool, tuple[int, int]]:
            is_cause = isinstance(entry.result, Misfit) and not entry.result.is_negligible
            is_failure = has_failure if is_cause else entry.finding.level == "fail"
            return not is_failure, entry.question != "draws", entry.priority

        return sorted(problems, key=compute_rank)

    @cached_property
    def leading_entries(self) -> list[Entry]:
        """The first few `problems` that have distinct headlines, and are not symptoms of another."""
        by_headline: dict[str, Entry] = {}
        for entry in self.problems:
            if not entry.is_symptom:
                by_headline.setdefault(entry.finding.headline, entry)
        return list(by_headline.values())[:MAX_LEADING_FINDINGS]

    @property
    def leading(self) -> list[Finding]:
        """The most important failures and warnings."""
        return [entry.finding for entry in self.leading_entries]

    @property
    def regression(self) -> RegressionDescription | None:
        return self.fit.model.metadata.regression if self.fit.model else None

    @property
    def notes(self) -> list[str]:
        """How the data were changed on their way into the model, and how Stan's indices are shifted."""
        fit = self.fit
        notes = list(fit.model.metadata.notes) if fit.model else []
        vectors = [name for name in fit.names if fit[name].ndim == 3 and name not in fit.dims]
        if fit.run.method == "CmdStan" and vectors:
            notes.append(f"Indices count from 0, so `{vectors[0]}[0]` is Stan's `{vectors[0]}[1]`.")
        return notes
