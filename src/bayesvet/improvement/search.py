"""A forward search: fit the repairs of the leading findings side by side, accept the best, and repeat."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from bayesvet.checks.misfit.results import Misfit
from bayesvet.checks.repairs import Repair, build_repairs, format_change, get_model_key, has_same_scale
from bayesvet.fits.fit import Fit
from bayesvet.improvement.acceptance import is_within, judge_gain, score_candidate, select_winner
from bayesvet.improvement.candidate import Candidate, FitTask, describe_error, list_new_failures
from bayesvet.inference.refit import WarmStart
from bayesvet.results.finding import Finding
from bayesvet.results.formatting import format_count, format_list
from bayesvet.runtime.progress import Progress
from bayesvet.runtime.tasks import run_tasks
from bayesvet.workflow.checked_fit import MAX_LEADING_FINDINGS, CheckedFit, Entry, list_titles

type Outcome = Literal["improved", "leave it", "no repair found", "budget reached", "interrupted"]

MAX_STEP_COUNT = 8
DEFAULT_MAX_OPERATIONS = 5e11  # about two minutes of one core
DEFAULT_BUDGET_IN_FITS = 20  # of the original's cost, if that allows more
_MAX_P_VALUE = 0.04  # of a misfit that is repaired, so that under 5% of correct models get a step


@dataclass(eq=False, repr=False)
class Search:
    """The state of a search, which is valid whenever it is interrupted.

    Attributes:
        best: the model reached.
        candidates: every model fitted, in order, beginning with the original.
        refusals: by name, why a remedy was not tried.
        operation_count: the sampler's arithmetic operations, over all candidates.
        stop_reason: why the search ended early, if it did.
    """

    best: Candidate
    max_operations: float
    candidates: list[Candidate] = field(default_factory=list)
    refusals: dict[str, str] = field(default_factory=dict)
    operation_count: float = 0.0
    stop_reason: Outcome | None = None

    def __post_init__(self) -> None:
        self.best.reason = "The starting point."
        self.candidates.append(self.best)

    @property
    def original(self) -> Candidate:
        return self.candidates[0]

    @property
    def outcome(self) -> Outcome:
        if self.stop_reason:
            return self.stop_reason
        if self.best is not self.original:
            return "improved"
        return "leave it" if self.best.passes_screen and not self.refusals else "no repair found"

    def run(self) -> None:
        """Take steps until no finding is left, no repair helps, or the budget is spent."""
        with Progress(self.best.context.progress) as progress_bar:
            while step := self._find_step(progress_bar):
                self.best = step
        self.retract_steps(includes_sensitivity=True)

    def retract_steps(self, *, includes_sensitivity: bool) -> None:
        """Undo the last steps for as long as the model reached fails a check that the original did not.

        One repair can expose a second misfit, so such a step stands until no later one has removed the failure.
        """
        while self.best.parent:
            failures = list_new_failures(self.best.screened, self.original.screened)
            if (
                not failures
                and includes_sensitivity
                and list_new_failures(self.best.vetted, self.best.screened)
            ):
                failures = list_new_failures(self.best.vetted, self.original.vetted)
            if not failures:
                return
            _reject_for_failures(self.best, failures)
            self.best = self.best.parent

    def record_interruption(self) -> None:
        """End the search at the best model so far. A candidate whose checks had not finished is not accepted."""
        self.stop_reason = "interrupted"
        for candidate in self.candidates:
            if candidate.parent is self.best:
                candidate.reason = f"{candidate.reason} The search was interrupted.".lstrip()
        self.retract_steps(includes_sensitivity=False)

    def list_survivors(self) -> list[Candidate]:
        """Return the original, the accepted models, and the viable rivals within 2 standard errors of the best."""
        lineage = self.best.lineage
        return [
            candidate
            for candidate in self.candidates
            if candidate in lineage
            or (candidate.is_viable and candidate.parent in lineage and is_within(candidate, self.best, 2))
        ]

    def _find_step(self, progress_bar: Progress) -> Candidate | None:
        parent = self.best
        for findings in _iterate_targets(parent.screened):
            keys = [get_model_key(x.repair.model) for x in self.candidates if x.repair]
            repairs, refusals = build_repairs(parent.model, findings, parent.context.table, keys)
            self.refusals |= refusals
            if not repairs:
                continue
            remaining = max(self.max_operations - self.operation_count, 0)
            count = int(min(np.ceil(remaining / max(count_operations(parent.fit), 1)), len(repairs)))
            if count and (step_number := len(parent.lineage)) <= MAX_STEP_COUNT:
                spent_percent = 100 * min(self.operation_count / self.max_operations, 1)
                label = f"Step {step_number}: fitting {format_count(count, 'model')}; % of the budget spent"
                progress_bar.update(label, round(spent_percent), 100)
                if step := self._select_step(self._fit_repairs(repairs[:count]), findings):
                    return step
                if count == len(repairs):
                    continue
            self.stop_reason = "budget reached"
            break
        return None

    def _fit_repairs(self, repairs: Sequence[Repair]) -> list[Candidate]:
        parent, context = self.best, self.best.context
        start = WarmStart(WarmStart.from_fit(parent.fit).draws) if parent.diagnosis.ok else None
        progress = context.progress if len(repairs) == 1 and context.executor is None else False
        tasks = [
            FitTask(x.model, start if has_same_scale(parent.model, x.model) else None, context.seed, progress)
            for x in repairs
        ]
        results = run_tasks(
            FitTask.run, tasks, executor=context.executor, progress=context.progress, label="Fitting"
        )
        first_number = len(self.candidates)
        for repair, result in zip(repairs, results, strict=True):
            candidate = Candidate(context, repair.model, None, parent, repair, len(self.candidates))
            self.candidates.append(candidate)
            if isinstance(result, str):
                candidate.reason = f"It could not be fitted. {result}"
                continue
            candidate.attach_result(result)
            self.operation_count += count_operations(result)
            try:
                score_candidate(candidate)
            except Exception as error:
                candidate.reason = f"It could not be scored. {describe_error(error)}"
        return self.candidates[first_number:]

    def _select_step(self, rivals: Sequence[Candidate], findings: Sequence[Finding]) -> Candidate | None:
        """Return the simplest of the best `rivals` that adds no failure. Only those in line to win are checked."""
        scored = [candidate for candidate in self.candidates if np.isfinite(candidate.gain)]
        for rival in rivals:
            rival.is_viable = rival.is_viable and judge_gain(rival, scored)
        contenders = [rival for rival in rivals if rival.is_viable]
        while contenders:
            contenders.remove(winner := select_winner(contenders, findings))
            try:
                failures = list_new_failures(winner.screened, self.best.screened)
            except Exception as error:
                winner.reason, winner.is_viable = f"It could not be checked. {describe_error(error)}", False
                continue
            if not all(map(_is_repairable, failures)):
                _reject_for_failures(winner, failures)
                continue
            for rival in contenders:
                is_same_cause = (
                    rival.repair and winner.repair and rival.repair.finding is winner.repair.finding
                )
                merit = (
                    "is simpler, and about as good" if is_same_cause else "repairs a more fundamental cause"
                )
                rival.reason += (
                    f" But model {winner.number} {'is ahead' if winner.gain > rival.gain else merit}."
                )
            return winner
        return None


def count_operations(fit: Fit) -> float:
    """Return the operations that the sampler spent on `fit`, or 0 if they were not recorded."""
    return float(fit.run.tuned.get("operations", 0))


def _iterate_targets(checked: CheckedFit) -> Iterator[list[Finding]]:
    """Yield the leading causes of misfit. Then, in case no repair of those helps, the other failures."""

    def is_worth_repair(entry: Entry) -> bool:
        if not isinstance(entry.result, Misfit):
            return entry.finding.level == "fail"
        is_clear = has_failure or (entry.finding.value or 0) < _MAX_P_VALUE
        return is_clear and not entry.result.is_negligible and entry.finding.check != "misfit.unused_column"

    problems = [entry for entry in checked.problems if entry.question == "fit"]
    has_failure = any(entry.finding.level == "fail" for entry in problems)
    entries = list(filter(is_worth_repair, problems))
    causes = [entry.finding for entry in entries if not entry.is_symptom]
    yield causes[:MAX_LEADING_FINDINGS]
    symptoms = [
        x for entry in entries if entry.is_symptom for x in entry.result.findings if x.level == "fail"
    ]
    yield causes + symptoms


def _is_repairable(entry: Entry) -> bool:
    return any(map(format_change, entry.finding.remedies))


def _reject_for_failures(candidate: Candidate, failures: Sequence[Entry]) -> None:
    candidate.reason = f"It adds a failure: {format_list(list_titles(failures, 'fail'), max_count=3)}."
    candidate.is_viable = False
