"""The interface of a candidate: one expansion of the model, with its test, its absorption and its description."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesvet.checks.misfit.columns import Column
from bayesvet.checks.misfit.plot_data import PlotData
from bayesvet.checks.misfit.scan_data import ScanData
from bayesvet.checks.misfit.scores import Score, Statistic, score_statistics
from bayesvet.checks.misfit.working_model import WorkingModel
from bayesvet.results.remedy import Remedy
from bayesvet.runtime.progress import report_progress


class Description(NamedTuple):
    """`claim` completes the headline "Term: ...", and `evidence` holds any further sentences."""

    claim: str
    remedies: Sequence[Remedy]
    plot: PlotData
    evidence: str = ""


@dataclass(frozen=True, eq=False)
class Candidate(ABC):
    """An expansion that involves `columns`. Its share of its cause's error rate is proportional to `weight`."""

    data: ScanData
    columns: tuple[Column, ...] = ()
    weight: float = 1.0

    @property
    def label(self) -> str:
        """The name under which a scan lists this candidate. Variants of one expansion share it."""
        return ":".join(column.label for column in self.columns) or self.data.name

    def get_subject(self, score: Score) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for column in self.columns for name in column.names)) or (
            self.data.name,
        )

    @abstractmethod
    def evaluate(self, model: WorkingModel) -> Score | Statistic | None:
        """Return the score in `model`, or a statistic to be calibrated by simulation. None if there is no test."""

    @abstractmethod
    def expand_model(self, model: WorkingModel, score: Score) -> WorkingModel:
        """Return `model` with the expansion absorbed, so that its rivals can be tested conditionally on it."""

    def predict_effects(self, model: WorkingModel, expanded: WorkingModel) -> tuple[np.ndarray, np.ndarray]:
        """Return the shift of each effect from `model` to `expanded`, and the ratio of its standard errors."""
        (old, old_errors), (new, new_errors) = model.estimate_effects(), expanded.estimate_effects()
        return new - old, new_errors / np.maximum(old_errors, 1e-300)

    @abstractmethod
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        """Return the description of a significant `score` in `model`."""


def score_candidates(
    model: WorkingModel, candidates: Sequence[Candidate], is_precise: bool = True
) -> dict[Candidate, Score]:
    """Return the scores in `model` of those `candidates` that have a test. Simulated ones share their replicates."""
    results = {}
    for index, candidate in enumerate(candidates):
        report_progress("Scanning for misfit", index, len(candidates))
        results[candidate] = candidate.evaluate(model)
    statistics = {candidate: x for candidate, x in results.items() if isinstance(x, Statistic)}
    results |= zip(statistics, score_statistics(model, list(statistics.values()), is_precise), strict=True)
    return {
        candidate: x for candidate, x in results.items() if isinstance(x, Score) and not np.isnan(x.log_p)
    }
