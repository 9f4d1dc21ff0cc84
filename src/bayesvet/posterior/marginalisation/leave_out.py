"""Leave-one-out densities with the normal effects integrated out, in closed form.

Given all the data and the sampled parameters, the mean of a row is normal, with residual r and variance v. Leaving out
the power c of its likelihood, whose sd is s, makes those r / q and v / q, where 1 - q = c v / s² is the leverage. The
importance ratio of the sampled parameters is the conditional expectation of the likelihood to the power -c.
"""

import numpy as np

from bayesvet.graph.node import Node, constant
from bayesvet.graph.ops.elementwise import LOG_SQRT_2PI, log, square, where
from bayesvet.posterior.marginalisation.elimination import Elimination

_MIN_RETAINED_FRACTION = 1e-10  # a smaller q has too few correct digits


def build_leverages(elimination: Elimination) -> Node:
    """Return v / s² for each row of `elimination.mixed`."""
    mixed = elimination.mixed
    _, variances = elimination.build_row_moments(np.arange(len(mixed.rows)))
    return variances / square(mixed.sigma * mixed.relative_sds)


def build_leave_out_terms(
    elimination: Elimination, indices: np.ndarray, powers: np.ndarray
) -> tuple[Node, Node]:
    """Return the log importance ratios and log predictive densities of `mixed.rows[indices]`, less `powers` of each.

    Both are NaN where rounding prevents their calculation.
    """
    mixed, c, sigma = elimination.mixed, constant(powers), elimination.mixed.select_sigma(indices)
    r, v = elimination.build_row_moments(indices)
    s2 = square(sigma * mixed.relative_sds[indices])
    q = 1 - c * v / s2
    q = where(q > _MIN_RETAINED_FRACTION, q, np.nan)
    log_ratios = c * log(sigma) + 0.5 * (c * square(r) / (s2 * q) - log(q))
    variances = s2 + v / q
    log_densities = -0.5 * (square(r / q) / variances + log(variances))
    return log_ratios, log_densities + (mixed.log_jacobians[indices] - LOG_SQRT_2PI)
