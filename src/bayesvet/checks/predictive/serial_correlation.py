"""The test quantity `autocorrelation`: the lag-1 correlation of the residuals, in row order or by series."""

import math
from dataclasses import replace
from functools import partial
from typing import override

import numpy as np

from bayesvet.checks.predictive.outcome import Outcome
from bayesvet.checks.predictive.quantity import MIN_OBSERVATION_COUNT, Quantity
from bayesvet.checks.predictive.replicates import Replicates
from bayesvet.checks.predictive.row_order import is_ordered_by_response
from bayesvet.checks.predictive.sample import Covariate, Sample
from bayesvet.results.result import SkippedCheck


def compute_autocorrelation(sample: Sample) -> np.ndarray:
    """Return sum_i e_i e_(i+1) / sum_i e_i², of the centred residuals e. In a matrix, each column is a series."""
    residuals, lag = sample.centred_residuals, math.prod(sample.shape[1:])
    return np.vecdot(residuals[..., lag:], residuals[..., :-lag]) / sample.residual_sum_of_squares


def _compute_pair_correlation(earlier: np.ndarray, later: np.ndarray, sample: Sample) -> np.ndarray:
    residuals = sample.centred_residuals
    return np.vecdot(residuals[..., earlier], residuals[..., later]) / sample.residual_sum_of_squares


class Autocorrelation(Quantity):
    @override
    def bind_source(self, source: Replicates) -> Quantity:
        """With an `ar` or `unstr` term, pair each row with the next of its series."""
        if (index := source.outcome.series_index) is None:
            return self
        rows = np.unique(source.outcome.indices, return_index=True)[1]  # one copy of a weighted row
        series, times = (values[source.outcome.indices[rows]] for values in (index.series, index.times))
        order = np.lexsort((times, series))
        is_pair = np.diff(series[order]) == 0
        earlier, later = rows[order[:-1][is_pair]], rows[order[1:][is_pair]]
        return replace(self, compute=partial(_compute_pair_correlation, earlier, later))

    @override
    def suits_outcome(self, outcome: Outcome) -> bool:
        return outcome.values.size >= MIN_OBSERVATION_COUNT and outcome.shape[0] >= MIN_OBSERVATION_COUNT

    @override
    def build_variants(self, source: Replicates) -> list[Quantity] | SkippedCheck:
        artefacts = self.find_artefacts(source)
        return SkippedCheck(f"ppc.{self.name}", artefacts[0]) if artefacts else [self]

    @override
    def find_artefacts(self, source: Replicates) -> list[str]:
        cause = f"The rows are sorted by `{source.outcome.name}` or are repeated"
        sentence = f"{cause}, so their order says nothing of serial correlation."
        return [sentence] if source.outcome.series_index is None and is_ordered_by_response(source) else []

    @override
    def get_plot_covariate(self, outcome: Outcome) -> Covariate:
        if (index := outcome.series_index) is not None:
            return Covariate(index.time_name, index.times[outcome.indices], is_column=False)
        return Covariate("row", np.arange(outcome.values.size), is_column=False)
