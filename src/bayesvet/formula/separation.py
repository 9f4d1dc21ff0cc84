"""Detects separation, which makes the posterior of a binary regression with flat priors improper."""

from collections.abc import Mapping

import numpy as np

from bayesvet.distributions import Flat
from bayesvet.errors import ModelError
from bayesvet.formula.design import INTERCEPT, DesignMatrix
from bayesvet.formula.priors import ResolvedPrior
from bayesvet.formula.response.base import Response
from bayesvet.tables.levels import listing


def check_separation(design: DesignMatrix, response: Response, priors: Mapping[str, ResolvedPrior]) -> None:
    """Raise `ModelError` if the coefficients with flat priors have a direction b with x'b >= 0 at every success and
    x'b <= 0 at every failure, not all with equality (Albert and Anderson 1984). That is a linear programme.
    """
    names = (INTERCEPT, *design.names) if design.has_intercept else design.names
    flat_indices = []
    for index, name in enumerate(names):
        prior = priors[name].prior if name in priors else None
        if isinstance(prior, Flat) and prior.low is None and prior.high is None:
            flat_indices.append(index)
    if not flat_indices:
        return
    from scipy.optimize import linprog

    columns = design.include_intercept()[:, flat_indices]
    columns = columns / np.maximum(np.abs(columns).max(axis=0), 1e-300)
    y, is_used = response.values, response.frequencies > 0
    signed = np.vstack([columns[(y > 0) & is_used], -columns[(y < response.trial_counts) & is_used]])
    solution = linprog(-signed.sum(axis=0), A_ub=-signed, b_ub=np.zeros(len(signed)), bounds=(-1, 1))
    if solution.success and -solution.fun > 1e-6:
        separating = listing(names[index] for index in np.array(flat_indices)[np.abs(solution.x) > 1e-9])
        raise ModelError(
            f"There is separation: {separating} can predict some outcomes perfectly, so with a flat prior the "
            "posterior is improper. Use a proper prior, such as the default."
        )
