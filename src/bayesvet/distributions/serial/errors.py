"""A response whose standardised errors follow a serial process.

Student t errors are multivariate t within each series: a Gaussian process divided by one gamma-distributed scale. Given
m values at the squared Mahalanobis distance d, a further value is t with df + m degrees of freedom, and its Gaussian
variance times (df + d) / (df + m) as its squared scale (Bürkner, Gabry and Vehtari 2021, Computational Statistics 36).
"""

import numpy as np

from bayesvet.distributions.base import Distribution
from bayesvet.distributions.positive import LogNormal, clip_to_positive
from bayesvet.distributions.real import Normal, StudentT
from bayesvet.distributions.serial.process import Conditional, SerialProcess
from bayesvet.graph.node import Node, Shape, index_node
from bayesvet.graph.ops.elementwise import broadcast, exp, log, sqrt, square
from bayesvet.graph.ops.scan import scan
from bayesvet.graph.ops.structure import scatter

type Marginal = Normal | LogNormal | StudentT


def standardise_response(marginal: Marginal, y: Node) -> Node:
    return ((log(y) if isinstance(marginal, LogNormal) else y) - marginal.loc) / marginal.scale


def restore_response(marginal: Marginal, errors: Node) -> Node:
    """Invert `standardise_response`."""
    value = marginal.loc + marginal.scale * errors
    return exp(value) if isinstance(marginal, LogNormal) else value


def apply_conditional(marginal: Marginal, errors: Conditional) -> Marginal:
    """Return `marginal` with the location and the scale of its standardised `errors` changed from 0 and 1."""
    return marginal._replace(
        loc=marginal.loc + marginal.scale * errors.mean, scale=marginal.scale * errors.sd
    )


def compute_series_distances(
    process: SerialProcess, errors: Node, is_known: np.ndarray
) -> tuple[np.ndarray, Node]:
    """Return, by series, the number of rows in the mask `is_known` and their squared Mahalanobis distance."""
    series = process.layout.series
    squares = _square_residuals(errors, process.condition_on_past(errors, is_known), is_known)
    counts = np.bincount(series, is_known)
    return counts, scatter([squares, index_node(series)], counts.shape)


def _square_residuals(errors: Node, conditional: Conditional, is_known: np.ndarray) -> Node:
    return broadcast(1.0 * is_known * square((errors - conditional.mean) / conditional.sd), is_known.shape)


class CorrelatedErrors(Distribution):
    """Rows with the `marginal` distribution, whose standardised errors have the correlations of `process`.

    `log_density` and `log_cdf` are those of each row given the earlier rows. The moments are marginal.
    """

    def __init__(self, marginal: Marginal, process: SerialProcess) -> None:
        self.marginal, self.process, self.support = marginal, process, marginal.support

    def condition_on_past(self, y: Node, is_known: np.ndarray | None = None) -> Marginal:
        """Return the distribution of each row in the mask `is_known` (default: all) given the earlier such rows."""
        layout, errors = self.process.layout, standardise_response(self.marginal, y)
        is_known = np.ones(len(layout), dtype=bool) if is_known is None else is_known
        conditional = self.process.condition_on_past(errors, is_known)
        if not isinstance(self.marginal, StudentT):
            return apply_conditional(self.marginal, conditional)
        order, squares = layout.order, _square_residuals(errors, conditional, is_known)
        distances = scan(
            lambda total, item: (total * item[0] + item[1], total * item[0]),
            0.0,
            (1.0 * (layout.positions[order] > 0), squares[order]),
        )
        totals = np.cumsum(is_known[order]) - is_known[order]
        counts = totals[layout.ranks] - totals[layout.ranks - layout.positions]
        return _condition_student_t(self.marginal, conditional, counts, distances[layout.ranks])

    def condition_on_others(self, y: Node, is_known: np.ndarray) -> Marginal:
        """Return the distribution of every row given all the other rows of the mask `is_known`."""
        errors, series = standardise_response(self.marginal, y), self.process.layout.series
        conditional = self.process.condition_on_others(errors, is_known)
        if not isinstance(self.marginal, StudentT):
            return apply_conditional(self.marginal, conditional)
        counts, distances = compute_series_distances(self.process, errors, is_known)
        other_distances = distances[series] - _square_residuals(errors, conditional, is_known)
        return _condition_student_t(self.marginal, conditional, counts[series] - is_known, other_distances)

    def log_density(self, x: Node) -> Node:
        return self.condition_on_past(x).log_density(x)

    def log_cdf(self, x: Node) -> Node:
        return self.condition_on_past(x).log_cdf(x)

    def mean(self) -> Node:
        return self.marginal.mean()

    def variance(self) -> Node:
        return self.marginal.variance()

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        marginal, errors, series = self.marginal, self.process.sample(rng, size), self.process.layout.series
        if isinstance(marginal, StudentT):
            precisions = rng.chisquare(marginal.df, (*size[:-1], series.max() + 1)) / marginal.df
            errors = errors / np.sqrt(precisions[..., series])
        values = marginal.loc + marginal.scale * errors
        return clip_to_positive(np.exp(values)) if isinstance(marginal, LogNormal) else values


def _condition_student_t(
    marginal: StudentT, conditional: Conditional, counts: np.ndarray, distances: Node
) -> Marginal:
    df = marginal.df + counts
    sd = conditional.sd * sqrt((marginal.df + distances) / df)
    return apply_conditional(marginal._replace(df=df), Conditional(conditional.mean, sd))
