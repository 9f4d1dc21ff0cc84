"""The cutpoints of an ordinal response: their priors, and their scales for the sampler."""

import numpy as np

from bayesvet.distributions import Normal, Ordered
from bayesvet.distributions.supports import is_unbounded
from bayesvet.errors import OptionError
from bayesvet.formula.effect_sizes import PredictorScale
from bayesvet.formula.priors import ResolvedPrior
from bayesvet.formula.terms.base import TermContext
from bayesvet.graph.node import Node

MIN_CUTPOINT_SD = 5.0  # On the logit scale.
_INITIAL_SPAN = 4.0  # Of ordered cutpoints, in the unit of the predictor.


def resolve_cutpoint_priors(context: TermContext, sd: float, remark: str) -> list[ResolvedPrior]:
    """Return the prior of each cutpoint. They share one, whose default has at least the standard deviation `sd`."""
    scale, prior = context.scale, context.priors.find_user_prior("cutpoints")
    assert scale.thresholds is not None
    order = "ordered" if scale.thresholds.is_ordered else "unordered"
    prior = prior.dist if isinstance(prior, Ordered) else prior
    if prior is None:
        min_sd = MIN_CUTPOINT_SD * min(scale.unit, 1)
        default, from_data = Normal(-scale.centre, max(sd, min_sd)), bool(scale.centre or sd > min_sd)
        entry = ResolvedPrior(default, from_data=from_data, remark=f"{order} {remark}".strip())
    elif prior.shape or prior.support.discrete or not is_unbounded(prior.support):
        raise OptionError(f"The cutpoints need one prior over all real numbers, not {prior!r}.")
    else:
        entry = ResolvedPrior(prior, from_user=True, remark=order)
    return [context.priors.record_prior(name, entry) for name in scale.cutpoint_names]


def select_cutpoints(vector: Node, scale: PredictorScale) -> Node:
    """Return the cutpoints with which `vector` starts: with thresholds by group, one row for each group."""
    assert scale.thresholds is not None
    cutpoints, length = vector[: len(scale.cutpoint_names)], len(scale.thresholds.labels)
    return cutpoints if len(cutpoints) == length else cutpoints.reshape(-1, length)


def standardise_cutpoints(scale: PredictorScale) -> tuple[np.ndarray, np.ndarray]:
    """Return a typical value of each cutpoint, and the scale of its coordinate: in an ordered run, of its gap."""
    assert scale.thresholds is not None
    length = scale.thresholds.run_length
    ranks, gap = np.arange(len(scale.cutpoint_names)) % length, _INITIAL_SPAN * scale.unit / length
    return gap * (ranks - (length - 1) / 2) - scale.centre, np.where(ranks, gap, scale.unit)
