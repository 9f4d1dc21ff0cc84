"""One model of a search, with its checks. Each check runs when it is first needed, and only once."""

import warnings
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from bayesvet.checks.diagnostics.diagnose import Diagnosis, diagnose
from bayesvet.checks.misfit.results import MisfitScan
from bayesvet.checks.repairs import Repair, format_change
from bayesvet.comparison.cross_validation.loo import Loo, loo
from bayesvet.errors import BayesvetError, BayesvetWarning
from bayesvet.fits.fit import Fit
from bayesvet.inference.nested_start import build_nested_start
from bayesvet.inference.refit import WarmStart
from bayesvet.models.model import Model
from bayesvet.results.result import SkippedCheck
from bayesvet.workflow import fitting
from bayesvet.workflow.assessment import Request
from bayesvet.workflow.checked_fit import CheckedFit, Entry
from bayesvet.workflow.model_checks import check_model_fit
from bayesvet.workflow.vet import RunOptions, check_loo, complete_checks

ORIGINAL_NAME = "original"


@dataclass
class Context:
    """The arguments of `improve_model` that all candidates share."""

    request: Request
    table: pd.DataFrame | None
    seed: int
    executor: Executor | None
    progress: bool | None

    @property
    def options(self) -> RunOptions:
        return RunOptions(seed=self.seed, executor=self.executor, progress=self.progress)


class FitTask(NamedTuple):
    """A `model` to fit in any process, from `start` unless that is None."""

    model: Model
    start: WarmStart | None
    seed: int
    progress: bool | None

    def fit_model(self) -> Fit:
        start = None if self.start is None else build_nested_start(self.start, self.model, self.seed)
        return fitting.fit(self.model, seed=self.seed, start=start, progress=self.progress)

    def run(self) -> Fit | str:
        """Return the fit, with its unrepaired LOO cached, or the reason why there is none."""
        try:
            with warnings.catch_warnings(action="ignore", category=BayesvetWarning):
                if diagnose(fit := self.fit_model()).ok:
                    loo(fit, repair=False, progress=False)
                return fit
        except Exception as error:  # No failure of one candidate may end the search.
            return describe_error(error)


def describe_error(error: Exception) -> str:
    return error.message if isinstance(error, BayesvetError) else f"{type(error).__name__}: {error}"


@dataclass(eq=False, repr=False)
class Candidate:
    """The original model, or the `repair` of `parent`.

    Attributes:
        number: its position in the order of fitting, where the original is 0.
        gain: its LOO elpd less that of `parent`, on a common measure, with the standard error `gain_se`.
        reason: why it was accepted or rejected.
        is_viable: whether it meets every part of the acceptance rule that has been applied to it.
    """

    context: Context
    model: Model
    result: Fit | None = None
    parent: Candidate | None = None
    repair: Repair | None = None
    number: int = 0
    gain: float = field(default=float("nan"), init=False)
    gain_se: float = field(default=float("nan"), init=False)
    reason: str = field(default="", init=False)
    is_viable: bool = field(default=False, init=False)

    @property
    def name(self) -> str:
        return ORIGINAL_NAME if self.repair is None else f"{self.number}: {format_change(self.repair.remedy)}"

    @property
    def fit(self) -> Fit:
        assert self.result is not None
        return self.result

    @property
    def lineage(self) -> list[Candidate]:
        """The models from the original to this one."""
        return [*(self.parent.lineage if self.parent else []), self]

    @property
    def elpd(self) -> float:
        """The original's LOO elpd plus the gains since, each of which is on a measure common to its two models."""
        if self.parent:
            return self.parent.elpd + self.gain
        return self.loo.elpd if isinstance(self.loo, Loo) else float("nan")

    @property
    def parameter_count(self) -> int:
        return sum(parameter.node.size for parameter in self.model.parameters.values())

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return diagnose(self.fit)

    @cached_property
    def loo(self) -> Loo | SkippedCheck:
        return check_loo(self.fit, self.context.options)

    @cached_property
    def screened(self) -> CheckedFit:
        """The checks of the draws, the model's fit and LOO, without the effects and the sensitivity."""
        predictive = check_model_fit(self.fit, self.context.table, **self.context.options)
        return CheckedFit(self.name, self.fit, self.diagnosis, predictive, self.loo)

    @cached_property
    def vetted(self) -> CheckedFit:
        """Every check of `bv.vet`."""
        return complete_checks(self.screened, self.context.request, self.context.table, self.context.options)

    @property
    def passes_screen(self) -> bool:
        return self.diagnosis.ok and all(finding.level != "fail" for finding in self.screened.findings)

    def attach_result(self, fit: Fit) -> None:
        """Keep `fit`, whose model may have larger bases, and has lost its table if another process made it."""
        model = fit.require_model("A candidate").adopt_table(self.model)
        self.model, self.result = model, replace(fit, model=model)


def list_new_failures(checked: CheckedFit, earlier: CheckedFit) -> list[Entry]:
    """Return the failures of `checked` in checks that gave `earlier` no failure, warning or symptom."""
    flagged = {entry.finding.check for entry in earlier.problems}
    scans = [result for result in earlier.predictive if isinstance(result, MisfitScan)]
    flagged |= {f"misfit.{cause}" for scan in scans for cause in scan.symptoms}
    return [x for x in checked.problems if x.finding.level == "fail" and x.finding.check not in flagged]
