"""The evidence of a model whose likelihood is replaced by its scores, such as probabilities of intervals."""

import copy
import math

import numpy as np

from bayesvet.checks.sensitivity.power_scaling import refit_until_converged
from bayesvet.comparison.cross_validation.holdout import estimate_log_mean
from bayesvet.comparison.scoring.likelihood import NEGLIGIBLE_LOG_RANGE
from bayesvet.comparison.scoring.observations import Observations
from bayesvet.errors import InferenceError
from bayesvet.fits.fit import Fit
from bayesvet.graph.elements import select_elements
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.inference.normalising_constant import estimate_log_normaliser
from bayesvet.inference.refit import WarmStart
from bayesvet.models.evaluation import evaluate_at_draws
from bayesvet.models.implied_bounds import find_implied_supports
from bayesvet.models.model import Model
from bayesvet.models.variables import Factor
from bayesvet.results.remedy import Advice
from bayesvet.stats.psis import psis

_MAX_PARETO_K, _MAX_MCSE = 0.5, 0.02  # of importance sampling; above either, the model is refitted


def estimate_log_evidence(fit: Fit, observations: Observations | None, seed: int) -> tuple[float, float]:
    """Return the log evidence with the scores of `observations` as the likelihood, and its standard error.

    It is the ordinary evidence times the posterior mean of score / likelihood. Where a few draws dominate that
    mean, or the data bound a parameter, the model is refitted with the scores. Raise `InferenceError` if that fails.
    """
    if observations is None or not observations.is_rescored:
        return estimate_log_normaliser(fit, seed)
    model = fit.require_model("The evidence")
    log_score = _sum_scores(model, observations)
    if not find_implied_supports(model):
        difference = log_score - _sum_scores(model, observations.drop_scores())
        (log_ratios,) = evaluate_at_draws(model, [difference], fit.parameter_draws)
        (correction,), (error,) = estimate_log_mean(log_ratios[None], fit.shape)
        if np.ptp(log_ratios) < NEGLIGIBLE_LOG_RANGE or (
            error <= _MAX_MCSE and psis(log_ratios).pareto_k <= _MAX_PARETO_K
        ):
            log_value, se = estimate_log_normaliser(fit, seed)
            return log_value + float(correction), math.hypot(se, error if np.isfinite(error) else 0)
    name = next(iter(model.observed))
    rescored = copy.replace(model, observed={}, factors=model.factors | {name: Factor(name, log_score)})
    if (refit := refit_until_converged(WarmStart.from_fit(fit), rescored, seed)) is None:
        raise InferenceError(
            f"The refit of `{model.name}` with the probabilities of the recording intervals as its likelihood did "
            "not converge, so there is no evidence.",
            Advice("Use tighter priors, or bv.compare."),
        )
    return estimate_log_normaliser(refit, seed)


def _sum_scores(model: Model, observations: Observations) -> Node:
    """Return the graph of the weighted sum of the log scores."""
    result, rows = as_node(0.0), np.flatnonzero(observations.weights)
    for variable, indices, positions in observations.split_rows(rows):
        scores = select_elements(observations.get_score(model, variable.name), positions)
        result = result + reduce_sum(observations.weights[rows[indices]] * scores)
    return result
