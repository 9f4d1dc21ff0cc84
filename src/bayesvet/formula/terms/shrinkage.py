"""Declares the slopes that have a shrinkage prior. They form a vector of their own, which is sampled as a hierarchy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayesvet.distributions import Distribution
from bayesvet.distributions.collinear import CollinearNormal
from bayesvet.distributions.supports import Interval
from bayesvet.errors import OptionError
from bayesvet.formula.prior_text import format_prior
from bayesvet.formula.priors import ResolvedPrior
from bayesvet.formula.shrinkage_priors import HYPERPRIOR_REMARK, SHRUNK_VECTOR, ShrinkagePrior
from bayesvet.formula.terms.base import TermContext
from bayesvet.graph.node import Node, as_node
from bayesvet.models.roles import Role
from bayesvet.models.statements import param


@dataclass(frozen=True)
class _Hyperparameters:
    context: TermContext
    slope_count: int
    row_count: float
    unit: float

    def declare_global(self, name: str, default: Distribution, support: Interval) -> Node:
        name = self.context.format_name(name)
        resolved = self.context.priors.resolve_prior(
            (name,), lambda: default, support=support, remark=HYPERPRIOR_REMARK
        )
        self.context.roles[name] = Role.SMOOTHING
        return param(name, resolved.prior)

    def declare_local(self, name: str, prior: Distribution) -> Node:
        name = f"_{self.context.format_name(name)}"
        self.context.roles[name] = Role.LOCAL_SCALE
        return param(name, prior)


def find_shrinkage_prior(
    keys: Sequence[tuple[str, ...]], context: TermContext
) -> tuple[ShrinkagePrior | None, np.ndarray]:
    """Return the shrinkage prior among those of the slopes that have `keys`, and whether each slope has it."""
    priors = [context.priors.find_current_prior(*slope_keys) for slope_keys in keys]
    distinct = {format_prior(prior): prior for prior in {*priors} if isinstance(prior, ShrinkagePrior)}
    if len(distinct) > 1:
        raise OptionError(
            f"One formula has the shrinkage priors {' and '.join(sorted(distinct))}. Use one for all."
        )
    return next(iter(distinct.values()), None), np.array(
        [isinstance(x, ShrinkagePrior) for x in priors], dtype=bool
    )


def declare_shrunk_slopes(
    prior: ShrinkagePrior,
    names: Sequence[str],
    columns: np.ndarray,
    has_intercept: bool,
    context: TermContext,
) -> tuple[Node, Node]:
    """Declare the slopes `names` of `columns`. Return them, and what they add to the predictor at the columns' means.

    `prior` applies to the standardised columns. A family without a residual sd has that of its working response.
    """
    means = np.average(columns, 0, context.weights) * has_intercept
    sds = np.sqrt(np.average((columns - means) ** 2, 0, context.weights))
    sds = np.where(sds > 1e-13 * np.abs(means), sds, np.where(means == 0, 1, np.abs(means)))
    for name in names:
        context.priors.record_prior(name, ResolvedPrior(prior, from_user=True, remark="jointly"))
    scale = context.scale
    residual_sd = context.mean.declare_residual_sd() if context.mean else None
    if residual_sd is None:
        residual_sd = as_node(scale.unit * (2.0 if scale.pilot and scale.pilot.link == "logit" else 1.0))
    row_count = len(columns) if context.weights is None else float(context.weights.sum())
    scales = prior.declare_scales(_Hyperparameters(context, len(names), row_count, scale.unit), residual_sd)
    slopes = param(name := scale.prefix + SHRUNK_VECTOR, CollinearNormal(0, scales / sds), names=names)
    context.roles[name] = Role.COEFFICIENTS
    return slopes, slopes @ means
