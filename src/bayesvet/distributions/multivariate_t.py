"""The multivariate Student t distribution."""

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.array_supports import RealVectors
from bayesvet.distributions.base import Distribution, LocationScaleForm
from bayesvet.distributions.multivariate import MultivariateNormal
from bayesvet.distributions.special import log_scaled_pochhammer
from bayesvet.distributions.supports import POSITIVE
from bayesvet.graph.node import Node, Shape
from bayesvet.graph.ops.elementwise import log1p, where


class MultivariateStudentT(Distribution):
    """Multivariate t distribution: `loc` + L z / sqrt(w), with z standard normal and one w ~ chi-square(df) / df.

    Args:
        df: the degrees of freedom, which are positive.
        loc: the location vector, or a scalar for all elements.
        cholesky: the lower triangular L with scale matrix L L', or a stack of them.
    """

    support = RealVectors()

    def __init__(self, df: ArrayLike, loc: ArrayLike, *, cholesky: ArrayLike) -> None:
        self.df = self.argument("df", df, POSITIVE)
        self.normal = MultivariateNormal(loc, cholesky=cholesky)

    @property
    def event_shape(self) -> Shape:
        return self.normal.event_shape

    def log_density(self, x: Node) -> Node:
        (size,), log_peak = self.event_shape, self.normal.log_density(self.normal.loc)
        mahalanobis = 2 * (log_peak - self.normal.log_density(x))
        kernel = -0.5 * (self.df + size) * log1p(mahalanobis / self.df)
        return log_peak + log_scaled_pochhammer(0.5 * self.df, 0.5 * size) + kernel

    def mean(self) -> Node:
        return where(self.df[..., None] > 1, self.normal.loc, np.nan)

    def variance(self) -> Node:
        df = self.df[..., None]
        return where(df > 2, self.normal.variance() * df / (df - 2), np.inf)

    def hierarchy(self) -> LocationScaleForm | None:
        if (form := self.normal.hierarchy()) is None:
            return None
        standard = MultivariateStudentT(self.df, 0, cholesky=np.eye(len(form.scale)))
        return LocationScaleForm(form.loc, form.scale, standard, matrix=True)

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        precision = rng.chisquare(self.df, size[:-1]) / self.df
        return (
            self.normal.loc
            + (self.normal.sample(rng, size) - self.normal.loc) / np.sqrt(precision)[..., None]
        )

    def __repr__(self) -> str:
        return f"MultivariateStudentT(df={self.df!r}, {repr(self.normal).partition('(')[2]}"
