"""The checks of whether a model describes its data, under one error rate, with symptoms traced to their causes."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from bayesvet.checks.misfit.results import Misfit, MisfitScan
from bayesvet.checks.misfit.scan import scan_variable
from bayesvet.checks.predictive.loo_pit import LooPit, PitOptions, check_calibration
from bayesvet.checks.predictive.replicates import get_replicable_names
from bayesvet.checks.predictive.results import PredictiveCheck
from bayesvet.checks.predictive.standard_checks import run_standard_checks
from bayesvet.errors import BayesvetError
from bayesvet.fits.fit import Fit
from bayesvet.results.finding import Finding
from bayesvet.results.result import SkippedCheck

if TYPE_CHECKING:
    import pandas as pd

type ModelCheck = MisfitScan | PredictiveCheck | LooPit | SkippedCheck

# The scan takes most of the error rate, so the checks that it overlaps divide their thresholds by this, unless
# it has found a cause of which they may be symptoms.
_THRESHOLD_DIVISOR = 10
_ROW_ORDER_THRESHOLD_DIVISOR = 4  # The scan ignores the order of the rows.


def run_or_skip[Result](check: str, title: str, run_check: Callable[[], Result]) -> Result | SkippedCheck:
    try:
        return run_check()
    except BayesvetError as error:
        return SkippedCheck.from_error(check, f"{title} could not run.", error)


def check_model_fit(
    fit: Fit, table: pd.DataFrame | None, seed: int, executor: Executor | None, progress: bool | None
) -> list[ModelCheck]:
    """Return the misfit scan of each observed variable, then the predictive checks, then LOO-PIT."""
    names = run_or_skip("loo_pit", "LOO-PIT", lambda: get_replicable_names(fit))
    if isinstance(names, SkippedCheck):
        return [*run_standard_checks(fit), names]
    scans = [
        run_or_skip(
            "misfit",
            f"The misfit scan of `{name}`",
            partial(scan_variable, fit, name, table, len(names)),
        )
        for name in names
    ]
    scanned_names = {
        scan.variable
        for scan in scans
        if isinstance(scan, MisfitScan) and scan.scanned and all(x.is_negligible for x in scan.misfits)
    }
    divide = partial(_divide_thresholds, scanned_names=scanned_names)
    predictive = run_standard_checks(
        fit, seed=seed, executor=executor, progress=progress, adjust_thresholds=divide
    )

    def run_loo_pit(name: str | None) -> LooPit:
        test_count = len(names) * (_THRESHOLD_DIVISOR if name in scanned_names else 1)
        options = PitOptions(seed=seed, progress=progress, is_sequential=True, test_count=test_count)
        return check_calibration(fit, name, options, executor)

    variables: Sequence[str | None] = names or [None]  # With none, `check_calibration` gives the reason.
    calibration = [run_or_skip("loo_pit", "LOO-PIT", partial(run_loo_pit, name)) for name in variables]
    return [*scans, *(x if isinstance(x, SkippedCheck) else divide(x) for x in predictive), *calibration]


def _divide_thresholds(result: PredictiveCheck, scanned_names: set[str]) -> PredictiveCheck:
    if result.variable not in scanned_names:
        return result
    if result.tail <= 1 / len(result.replicated):  # The draws can show no more.
        return result
    divisor = _ROW_ORDER_THRESHOLD_DIVISOR if result.name == "autocorrelation" else _THRESHOLD_DIVISOR
    return replace(result, standard=replace(result.standard, test_count=result.standard.test_count * divisor))


def find_cause(result: object, checks: Sequence[ModelCheck]) -> Misfit | None:
    """Return the leading misfit of the variable of `result`, if that is a predictive check or LOO-PIT."""
    if not isinstance(result, PredictiveCheck | LooPit):
        return None
    scans = (scan for scan in checks if isinstance(scan, MisfitScan) and scan.variable == result.variable)
    return next((misfit for scan in scans for misfit in scan.misfits if not misfit.is_negligible), None)


def mark_symptom(finding: Finding, cause: Misfit) -> Finding:
    """Return a warning or failure as a symptom of `cause`, with the remedies of that cause in place of its own."""
    if finding.level not in ("warn", "fail"):
        return finding
    observation = finding.headline.partition(": ")[2] or finding.headline
    return replace(
        finding, headline=f"A likely symptom of {cause.title}: {observation}", remedies=cause.finding.remedies
    )
