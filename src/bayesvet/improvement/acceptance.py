"""The rule by which a candidate replaces its parent."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from bayesvet.checks.repairs import INTERVAL_CHECKS, has_same_scale
from bayesvet.comparison.compare import compare
from bayesvet.comparison.cross_validation.loo import Loo, loo
from bayesvet.errors import InferenceError
from bayesvet.improvement.candidate import Candidate
from bayesvet.results.finding import Finding
from bayesvet.results.formatting import format_list
from bayesvet.results.remedy import ChangeFamily
from bayesvet.results.result import SkippedCheck

_MIN_CHANCE_SD = 1.0  # The gain of a needless parameter has an sd of about 0.7, and that of two about 1.
_MIN_SD_RATIO = 1.15  # of an interval that counts as corrected
_NEGLIGIBLE_LOSS = 2.0  # in elpd, whatever its standard error
_DEPENDENCE_CHECKS = tuple(
    f"misfit.{cause}" for cause in ("clustering", "varying_slope", "serial_correlation", "group_distribution")
)


def compute_gain(new: Loo | SkippedCheck, old: Loo | SkippedCheck) -> tuple[float, float]:
    """Return the elpd of `new` less that of `old`, on the same rows and measure, and its standard error."""
    if not (isinstance(new, Loo) and isinstance(old, Loo)):
        raise InferenceError((old if isinstance(new, Loo) else new).findings[0].message)
    comparison = compare({"new": new, "old": old}, progress=False)
    differences = comparison.table["elpd_diff"]
    if differences.isna().any():
        raise InferenceError(comparison.verdict)
    return float(differences["new"] - differences["old"]), float(comparison.table["se_diff"].max())


def score_candidate(candidate: Candidate) -> None:
    """Set the gain of `candidate`, and either `is_viable` or the `reason` why it is not."""
    assert candidate.parent
    if not candidate.diagnosis.ok:
        failures = [x.check for x in candidate.diagnosis.findings if x.level == "fail"]
        candidate.reason = f"Its draws cannot be trusted ({format_list(failures) or 'not diagnosed'})."
        return
    # Importance sampling errs on the high side, so a candidate that loses without refits needs none.
    estimate: Loo | SkippedCheck = loo(candidate.fit, repair=False, progress=False)
    candidate.gain, candidate.gain_se = compute_gain(estimate, candidate.parent.loo)
    if not _is_worse(candidate):
        estimate = candidate.loo
        candidate.gain, candidate.gain_se = compute_gain(estimate, candidate.parent.loo)
        if not (isinstance(estimate, Loo) and estimate.reliable):
            candidate.reason = "Its LOO is unreliable."
            return
        candidate.is_viable = True
    else:
        candidate.reason = f"It predicts worse: {describe_gain(candidate)}."


def _is_worse(candidate: Candidate) -> bool:
    return candidate.gain <= -max(candidate.gain_se, _NEGLIGIBLE_LOSS)


def compute_selection_bound(gains: Sequence[float], count: int) -> float:
    """Return the largest gain that chance explains among `count` candidates, of which `gains` show the scatter.

    It is s * Phi^-1(1 - 1 / (2 count)), where s is the root mean square of the upper half of the differences from
    the median model (McLatchie and Vehtari, arXiv:2309.03742). With so few models s is noisy, so it has a floor.
    """
    differences = np.maximum([0.0, *gains], 0)
    differences -= np.median(differences)
    sd = max(float(np.sqrt(2 * np.mean(np.maximum(differences, 0) ** 2))), _MIN_CHANCE_SD)
    return sd * float(ndtri(1 - 1 / (2 * count)))


def judge_gain(candidate: Candidate, scored: Sequence[Candidate]) -> bool:
    """Return whether the viable `candidate` is better than its parent, and set its `reason`.

    `scored` are all candidates of the search that have a gain. A gain above its standard error is no measure of
    chance, so it counts towards the selection bound but not towards its scatter.
    """
    chance_gains = [x.gain for x in scored if x is not candidate and x.gain <= x.gain_se]
    bound, gain = compute_selection_bound(chance_gains, len(scored) + 1), describe_gain(candidate)
    if candidate.gain > max(candidate.gain_se, bound):
        candidate.reason = f"It predicts better: {gain}."
        return True
    if not _is_worse(candidate) and (correction := _describe_corrected_interval(candidate)):
        candidate.reason = f"It corrects an interval: {correction}, and {gain}."
        return True
    limit = (
        "its standard error" if candidate.gain <= candidate.gain_se else f"the selection bound, {bound:,.1f}"
    )
    candidate.reason = f"Its gain is within {limit}: {gain}."
    return False


def describe_gain(candidate: Candidate) -> str:
    return f"the elpd changes by {candidate.gain:+z,.1f} (SE {candidate.gain_se:,.1f})"


def _describe_corrected_interval(candidate: Candidate) -> str:
    """Return the interval that a remedy of dependence or dispersion corrects, or "" if there is none."""
    parent, repair = candidate.parent, candidate.repair
    assert parent and repair
    if repair.finding.check in _DEPENDENCE_CHECKS and repair.finding.level == "fail":
        return "that of a new group or a later time, which the LOO of rows does not score"
    if repair.finding.check not in INTERVAL_CHECKS or not has_same_scale(parent.model, candidate.model):
        return ""
    names = [x.name for misfit in parent.screened.misfits for x in misfit.shifts]
    ratios = {
        name: float(candidate.fit[name].std() / parent.fit[name].std())
        for name in names
        if name in candidate.fit and name in parent.fit
    }
    name = max(ratios, key=ratios.__getitem__, default="")
    return (
        f"that of `{name}` is {ratios[name]:.1f} times as wide"
        if name and ratios[name] > _MIN_SD_RATIO
        else ""
    )


def select_winner(contenders: Sequence[Candidate], findings: Sequence[Finding]) -> Candidate:
    """Return the simplest of the best `contenders` for the first of `findings` that has any.

    The findings are in the order of causes. The remedy of a later one can absorb an earlier misfit and gain more, as
    autocorrelated errors absorb varying slopes, but it would hide that cause. A change of family absorbs no such
    structure, whereas the wrong family exaggerates the evidence for it, so that goes first if it gains more.
    """
    by_finding = ([x for x in contenders if x.repair and x.repair.finding is finding] for finding in findings)
    earliest = next(filter(None, by_finding))
    max_gain = max(candidate.gain for candidate in earliest)
    families = [
        x for x in contenders if x.repair and isinstance(x.repair.remedy, ChangeFamily) and x not in earliest
    ]
    return _select_simplest([x for x in families if x.gain > max_gain] or earliest)


def _select_simplest(contenders: Sequence[Candidate]) -> Candidate:
    """Return the one with the fewest parameters among the `contenders` within a standard error of the best."""
    best = max(contenders, key=lambda candidate: candidate.gain)
    simpler = [x for x in contenders if x.parameter_count < best.parameter_count and is_within(x, best, 1)]
    return min([best, *simpler], key=lambda candidate: (candidate.parameter_count, -candidate.gain))


def is_within(candidate: Candidate, best: Candidate, se_count: float) -> bool:
    """Return whether the elpd of `candidate` is at most `se_count` standard errors below that of `best`."""
    try:
        gain, se = compute_gain(candidate.loo, best.loo)
    except InferenceError:
        return False
    return gain >= -se_count * se
