"""Replicates and residuals of a censored response.

A censored row has no Pearson residual. Its randomised quantile residual (Dunn and Smyth 1996) is Phi⁻¹(u), for u
uniform over the row's range of the CDF. Under the model these are independent standard normal values, whatever the
censoring times.
"""

from dataclasses import replace
from typing import override

import numpy as np

from bayesvet import distributions as d
from bayesvet.checks.predictive.replicates import NodeValues, SimulatedReplicates
from bayesvet.checks.predictive.sample import Sample
from bayesvet.distributions.real import draw_normal
from bayesvet.distributions.survival import ProportionalHazards
from bayesvet.distributions.truncated import IntervalCensored, remove_censoring
from bayesvet.errors import ModelError
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.elementwise import broadcast, exp, where
from bayesvet.models.censoring import has_unknown_inspections
from bayesvet.models.evaluation import GraphFunction, count_draws, get_input_values
from bayesvet.models.model import Draws
from bayesvet.models.simulation import sample_distribution

_TINY = np.finfo(float).tiny


class CensoredReplicates(SimulatedReplicates):
    """Replicates that are censored at the limits of `Outcome.distribution`.

    If the times of inspection are unknown, as for interval-censored data, replicates cannot be censored alike. They
    are then uncensored, and each draw completes the data with values from the model within the recorded ranges.
    """

    @override
    def _prepare_simulation(self) -> None:
        outcome, censored = self.outcome, self._distribution
        assert outcome.censoring_limits is not None
        y, inner = outcome.values.reshape(outcome.shape), remove_censoring(censored)
        is_left, is_right = (
            outcome.values <= outcome.censoring_limits[0],
            outcome.values >= outcome.censoring_limits[1],
        )
        is_left, is_right, ends = is_left.reshape(y.shape), is_right.reshape(y.shape), y
        if isinstance(censored, IntervalCensored):
            ends = np.where(y == censored.recorded.value, censored.end.value, y)
        cdf_start, survival_start = inner.log_tail_probabilities(y - inner.support.discrete)
        cdf_end, survival_end = inner.log_tail_probabilities(ends)
        tails = (
            where(is_left, 0, exp(cdf_start)),
            where(is_right, 1, exp(cdf_end)),
            where(is_left, 1, exp(survival_start)),
            where(is_right, 0, exp(survival_end)),
        )
        nodes = [broadcast(node, y.shape) for node in (*tails, _get_location(inner))]
        self._evaluate_tails, self.has_moments = GraphFunction(nodes, self.draw_count), True
        self.has_completed_data = has_unknown_inspections(self.model.observed[outcome.name])
        if self.has_completed_data:
            self._is_censored = is_left | is_right | (ends > y)
            low = np.where(self._is_censored & ~is_left, y, -np.inf)
            high = np.where(self._is_censored & ~is_right, ends, np.inf)
            self._distribution, self._completion = inner, d.Truncated(inner, low=low, high=high)
            self.notes.append(
                "Each draw imputes the censored values within their ranges; replicates are uncensored."
            )
        elif outcome.has_unknown_limits:
            self.notes.append(
                "Rows without a recorded censoring limit have one drawn from its Kaplan-Meier estimate."
            )

    @override
    def generate_samples(self, draw_indices: np.ndarray, rng: np.random.Generator) -> tuple[Sample, Sample]:
        from scipy.special import ndtri

        draws, values, data = self._evaluate_data(self.draws, draw_indices)
        tails = self._evaluate_tails(get_input_values(self.model, draws), count := len(draw_indices))
        cdf_start, cdf_end, survival_start, survival_end, location = (x.reshape(count, -1) for x in tails)
        levels = rng.random(location.shape)
        lower = cdf_start + levels * (cdf_end - cdf_start)
        upper = survival_start + levels * (survival_end - survival_start)
        residuals = np.copysign(ndtri(np.maximum(np.minimum(lower, upper), _TINY)), lower - upper)
        data = replace(data, mean=location, sd=np.ones((1, 1)), quantile_residuals=residuals)
        if self.new_group_draws is None:
            replicates = self._simulate(draws, values, data, rng)
        else:
            replicates = self._simulate(*self._evaluate_data(self.new_group_draws, draw_indices), rng)
        normal = draw_normal(rng, np.zeros(()), np.ones(()), location.shape)
        replicates = replace(replicates, mean=data.mean, sd=data.sd, quantile_residuals=normal)
        return self._complete_data(draws, values, data, rng) if self.has_completed_data else data, replicates

    def _complete_data(
        self, draws: Draws, values: NodeValues, data: Sample, rng: np.random.Generator
    ) -> Sample:
        imputed = sample_distribution(self._completion, values, (count_draws(draws), *data.shape), rng)
        return replace(
            data, values=np.where(self._is_censored.ravel(), imputed.reshape(len(imputed), -1), data.values)
        )


def _get_location(distribution: d.Distribution) -> Node:
    """Return a typical uncensored value of each row, or a quantity that increases with it, to serve as fitted value."""
    match distribution:
        case d.Truncated():
            return _get_location(distribution.dist)
        case ProportionalHazards():
            return -distribution.log_ratio
        case d.LogLogistic() | d.Weibull():
            return distribution.scale
        case d.StudentT() | d.Cauchy():
            return distribution.loc
    try:
        return distribution.mean()
    except ModelError:
        return as_node(0.0)
