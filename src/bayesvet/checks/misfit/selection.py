"""Selects the causes of misfit one at a time, each conditionally on its rivals and on those selected before."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from bayesvet.checks.misfit.candidate import Candidate, score_candidates
from bayesvet.checks.misfit.causes import CAUSES
from bayesvet.checks.misfit.influence import InfluenceCandidate
from bayesvet.checks.misfit.scan_data import ScanData
from bayesvet.checks.misfit.scores import Score
from bayesvet.checks.misfit.shape import is_skewness_likelier
from bayesvet.checks.misfit.spread import Heteroscedasticity, compare_count_models
from bayesvet.checks.misfit.working_model import WorkingModel

ERROR_RATE = 0.06  # of the whole scan, by a weighted Bonferroni bound
MAX_SUBJECT_COUNT = 60  # columns, pairs or groupings that are tested for one cause
MAX_CAUSE_COUNT = 4
_MAX_RIVAL_COUNT = 4
# These causes also need an effect to move, which chance seldom does, so they have error rates of their own.
_SEPARATE_ERROR_RATES = {"influential_rows": 0.005, "unused_column": 0.005}
_MEAN_CAUSES = ("nonlinearity", "interaction", "link")
_DEPENDENCE_CAUSES = {"clustering", "varying_slope", "serial_correlation"}
_SHAPE_CAUSES = ("skewness", "heavy_tails", "overdispersion", "zero_inflation", "group_distribution")
# The members of a set share one expansion of the working model, so only one of them is selected.
_EXCLUSIVE_CAUSES = ({"skewness", "heavy_tails"}, {"overdispersion", "underdispersion", "zero_inflation"})
_ORDER_BONUS = 1.0  # in log p, for the earlier of two causes
_MAX_SURVIVING_P_VALUE = 0.05
_MIN_CONFOUNDING_SHIFT = 3.0  # in sds under clustering, which chance imbalance between groups seldom reaches
_MIN_JOINT_GAIN = 5.0  # in log likelihood, for counts to need both overdispersion and zero inflation


@dataclass(frozen=True, eq=False)
class Detection:
    """A significant `score` of `candidate` in `model`. `log_multiplier` adjusts its p-value for the whole scan."""

    cause: str
    candidate: Candidate
    score: Score
    model: WorkingModel
    log_multiplier: float

    @property
    def adjusted_log_p(self) -> float:
        return self.score.log_p + self.log_multiplier

    @cached_property
    def expanded(self) -> WorkingModel:
        return self.candidate.expand_model(self.model, self.score)


class Selection:
    """The candidates of one response, from which `iterate_causes` selects once.

    Attributes:
        candidates: by cause, those that have a test.
        skip_reasons: by cause, why it has none.
        omitted_counts: by cause, the number of subjects beyond `MAX_SUBJECT_COUNT`.
        p_values: by cause, the smallest adjusted p-value in the fitted model.
    """

    def __init__(self, data: ScanData, variable_count: int = 1, cause_names: Iterable[str] = CAUSES) -> None:
        self.data = data
        self.candidates: dict[str, list[Candidate]] = {}
        self.skip_reasons: dict[str, str] = {}
        self.omitted_counts: dict[str, int] = {}
        for name in cause_names:
            if isinstance(candidates := CAUSES[name].list_candidates(data), str):
                self.skip_reasons[name] = candidates
                continue
            labels = list(dict.fromkeys(candidate.label for candidate in candidates))
            self.omitted_counts[name], kept = len(labels[MAX_SUBJECT_COUNT:]), set(labels[:MAX_SUBJECT_COUNT])
            self.candidates[name] = [candidate for candidate in candidates if candidate.label in kept]
        self._scores = score_candidates(data.model, [x for xs in self.candidates.values() for x in xs])
        for name, candidates in list(self.candidates.items()):
            self.candidates[name] = [candidate for candidate in candidates if candidate in self._scores]
            if not self.candidates[name]:
                self.skip_reasons[name] = "The model contains every such expansion, or has too few residuals."
                del self.candidates[name]
        self._log_multipliers = self._allocate_error_rate(variable_count)
        best = self._find_best(data.model, self._scores, self.candidates)
        self.p_values = {name: float(np.exp(min(x.adjusted_log_p, 0))) for name, x in best.items()}

    def _allocate_error_rate(self, variable_count: int) -> dict[Candidate, float]:
        """Return the log of the factor that adjusts each p-value. A cause's share grows as the root of its size."""
        sizes = {name: sum(candidate.weight for candidate in xs) for name, xs in self.candidates.items()}
        shares = {name: CAUSES[name].weight * np.sqrt(size) for name, size in sizes.items()}
        total = sum(share for name, share in shares.items() if name not in _SEPARATE_ERROR_RATES)
        multipliers: dict[Candidate, float] = {}
        for name, candidates in self.candidates.items():
            rate = _SEPARATE_ERROR_RATES.get(name)
            fraction = shares[name] / total if rate is None else rate / ERROR_RATE * np.sqrt(sizes[name])
            multipliers |= {
                x: np.log(variable_count * sizes[name] / (fraction * x.weight)) for x in candidates
            }
        return multipliers

    def _find_best(
        self, model: WorkingModel, scores: dict[Candidate, Score], candidates: dict[str, list[Candidate]]
    ) -> dict[str, Detection]:
        def build_detection(name: str, candidate: Candidate) -> Detection:
            count = (
                candidate.count_tests(scores[candidate]) if isinstance(candidate, InfluenceCandidate) else 1
            )
            return Detection(
                name, candidate, scores[candidate], model, self._log_multipliers[candidate] + np.log(count)
            )

        detections = {
            name: [build_detection(name, x) for x in xs if x in scores] for name, xs in candidates.items()
        }
        return {name: min(xs, key=lambda x: x.adjusted_log_p) for name, xs in detections.items() if xs}

    def iterate_causes(self) -> Iterator[Detection]:
        """Yield the selected causes, each significant after those before it are absorbed."""
        model, remaining = self.data.model, self.candidates
        for index in range(MAX_CAUSE_COUNT):
            if index:
                self._scores = score_candidates(model, [x for xs in remaining.values() for x in xs])
            if not (significant := self._select_significant(model, self._scores, remaining)):
                return
            companions = _resolve_exclusive_causes(significant, model)
            leader = self._select_leader(significant)
            yield leader
            yield from companions.get(leader.cause, [])
            model, remaining = leader.expanded, _remove_candidates(remaining, leader)
            # Ranks magnify estimation errors where a density ends sharply, so they only confirm.
            if model.is_ranked:
                suspects = {
                    x
                    for x, score in self._scores.items()
                    if score.log_p + self._log_multipliers[x] < np.log(ERROR_RATE)
                }
                remaining = {name: [x for x in xs if x in suspects] for name, xs in remaining.items()}

    def _select_significant(
        self, model: WorkingModel, scores: dict[Candidate, Score], candidates: dict[str, list[Candidate]]
    ) -> dict[str, Detection]:
        best = self._find_best(model, scores, candidates)
        return {name: x for name, x in best.items() if x.adjusted_log_p < np.log(ERROR_RATE)}

    def _test_given(self, detection: Detection, rival: Detection) -> Score:
        """Return the score of `detection` once `rival` is absorbed."""
        scores = score_candidates(rival.expanded, [detection.candidate], is_precise=False)
        return scores.get(detection.candidate, Score(0.0))

    def _remains_significant(self, detection: Detection, rival: Detection) -> bool:
        return bool(self._test_given(detection, rival).log_p + detection.log_multiplier < np.log(ERROR_RATE))

    def _select_leader(self, significant: dict[str, Detection]) -> Detection:
        """Return the cause that best survives its rivals."""
        if "censoring" in significant:
            return significant["censoring"]
        spread = significant.get("heteroscedasticity")
        if spread and isinstance(spread.candidate, Heteroscedasticity) and spread.candidate.is_pooled:
            # A variance for each of many groups can absorb any misfit, so it waits until it alone explains the data.
            others = [x for x in significant.values() if x is not spread]
            if not all(x.cause in _SHAPE_CAUSES and self._remains_significant(spread, x) for x in others):
                del significant["heteroscedasticity"]
        if (groups := significant.get("clustering")) and (dispersion := significant.get("overdispersion")):
            # Together these imitate slopes and serial correlation, which survive a test given either one alone.
            both = dispersion.candidate.expand_model(groups.expanded, dispersion.score)
            for name in significant.keys() & {"varying_slope", "serial_correlation"}:
                rival = significant[name]
                score = score_candidates(both, [rival.candidate], is_precise=False).get(rival.candidate)
                if score is None or score.log_p > np.log(_MAX_SURVIVING_P_VALUE):
                    del significant[name]
        influence = significant.pop("influential_rows", None)
        rivals = sorted(significant.values(), key=lambda detection: detection.adjusted_log_p)[
            :_MAX_RIVAL_COUNT
        ]
        if influence and not any(self._outranks_rows(rival, influence) for rival in rivals):
            return influence
        return reduce(self._choose_cause, rivals)

    def _choose_cause(self, first: Detection, second: Detection) -> Detection:
        """Return the earlier cause if it holds given the later one and explains most of it; else the stronger.

        The stronger is the one that is more significant once the other is absorbed.
        """
        earlier, later = sorted([first, second], key=lambda detection: list(CAUSES).index(detection.cause))
        earlier_score, later_score = self._test_given(earlier, later), self._test_given(later, earlier)
        if later.cause in _DEPENDENCE_CAUSES:
            if earlier.cause in _MEAN_CAUSES and earlier_score.log_p > np.log(0.02):
                return later  # Dependent rows make spurious terms significant, and a flexible term imitates them.
            if earlier.cause in _DEPENDENCE_CAUSES and self._has_distinct_support(earlier, later):
                return earlier
        if earlier_score.log_p < np.log(_MAX_SURVIVING_P_VALUE) and later_score.gain < later.score.gain / 3:
            return earlier
        earlier_log_p, later_log_p = (
            earlier_score.log_p + earlier.log_multiplier,
            later_score.log_p + later.log_multiplier,
        )
        if earlier_log_p < np.clip(
            later_log_p / 4, -10, np.log(ERROR_RATE)
        ):  # Both may be real, so their order decides.
            return earlier
        return earlier if earlier_log_p < later_log_p + _ORDER_BONUS else later

    def _has_distinct_support(self, groups: Detection, rival: Detection) -> bool:
        """Return whether group effects have the larger score, and weak evidence given `rival`, which imitates them.

        Of the scores of covariances, that of the true one has the largest expectation. Given the rival, slopes must
        fan out from the minimum of their variable (the last variant), which a stationary process does not.
        """
        variants = [x for x in self.candidates[groups.cause] if x.label == groups.candidate.label]
        if max(self._scores[x].gain for x in variants if x in self._scores) < 1.1 * rival.score.gain:
            return False
        log_ps = [score.log_p for score in score_candidates(rival.expanded, variants).values()]
        return bool(log_ps) and log_ps[-1] <= min(*log_ps, np.log(0.25))

    def _outranks_rows(self, rival: Detection, influence: Detection) -> bool:
        """Return whether `rival` holds without the influential rows, and can account for them."""
        log_p = self._test_given(rival, influence).log_p
        if rival.cause in _MEAN_CAUSES:
            if log_p < np.log(0.001) and rival.score.log_p < influence.score.log_p:
                return True
            is_dominant = influence.score.log_p < 0.8 * rival.score.log_p - 2
        else:
            is_dominant = influence.score.estimate >= 2 and rival.cause not in (
                "overdispersion",
                "zero_inflation",
            )
        threshold = 0.01 if rival.cause in _SHAPE_CAUSES else 0.05
        return not is_dominant and log_p < np.log(threshold)


def _resolve_exclusive_causes(
    significant: dict[str, Detection], model: WorkingModel
) -> dict[str, list[Detection]]:
    """Remove from `significant` the less likely of two causes that mimic each other.

    Return, by the cause that remains, any removed one that the data need as well.
    """
    if {"skewness", "heavy_tails"} <= significant.keys():
        del significant["heavy_tails" if is_skewness_likelier(model) else "skewness"]
    if {"underdispersion", "zero_inflation"} <= significant.keys():
        del significant[
            max("underdispersion", "zero_inflation", key=lambda name: significant[name].adjusted_log_p)
        ]
    companions = {}
    if {"overdispersion", "zero_inflation"} <= significant.keys():
        dispersed, inflated, both = compare_count_models(model) or (1, 0, 0)
        kept, removed = ("overdispersion", "zero_inflation")[:: 1 if dispersed > inflated else -1]
        companion = significant.pop(removed)
        # Group effects that were fitted to the same rows distort the other counts, in proportion to their number.
        min_gain = _MIN_JOINT_GAIN + 0.01 * len(model.response) * bool(model.blocks)
        companions[kept] = [companion] if both - max(dispersed, inflated) > min_gain else []
    clustering, unused = significant.get("clustering"), significant.get("unused_column")
    if clustering and unused and clustering.candidate.label == unused.candidate.label:
        shifts = (
            unused.candidate.predict_effects(model, unused.expanded)[0]
            / clustering.expanded.estimate_effects()[1]
        )
        companions["clustering"] = [unused] if np.abs(shifts).max() > _MIN_CONFOUNDING_SHIFT else []
        del significant["unused_column"]
    return companions


def _remove_candidates(
    candidates: dict[str, list[Candidate]], leader: Detection
) -> dict[str, list[Candidate]]:
    """Return the `candidates` that can still be tested once `leader` is selected."""
    removed = {name for names in _EXCLUSIVE_CAUSES if leader.cause in names for name in names}
    if (
        leader.cause == "censoring"
    ):  # It is not absorbed, and distorts every test of the mean, spread and shape.
        removed = CAUSES.keys() - {"censoring", "clustering", "serial_correlation"}
    elif leader.cause == "proportional_odds":  # Nor is this, which mimics another link.
        removed = {"link"}
    elif leader.cause == "serial_correlation" and leader.expanded.has_free_scale:
        removed = {"zero_inflation"}  # The variance of a latent process also adds zeros.
    if not CAUSES[leader.cause].can_recur:
        removed.add(leader.cause)
    # An unabsorbed effect on the thresholds also mimics a curve in the same column.
    overlapping = {leader.cause, "nonlinearity" if leader.cause == "proportional_odds" else "unused_column"}
    return {
        name: [x for x in xs if name not in overlapping or x.label != leader.candidate.label]
        for name, xs in candidates.items()
        if name not in removed
    }
