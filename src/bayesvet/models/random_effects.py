"""The distribution of what a random effect adds to a linear predictor in an unseen group."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bayesvet.distributions import Distribution, StudentT
from bayesvet.distributions.multivariate_t import MultivariateStudentT
from bayesvet.distributions.supports import is_unbounded
from bayesvet.errors import ModelError
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.elementwise import square
from bayesvet.graph.ops.structure import reduce_sum


@dataclass(frozen=True)
class RandomEffect:
    """The summand `loadings @ e`, where the vector e follows the spherical distribution `standard`.

    Attributes:
        factor_name: the grouping factor, or the name of a latent process.
        loadings: (row, k), or (k,) if all rows have the same. For effects with covariance LL' and columns Z, it is ZL.
        standard: `Normal(0, 1)` or a standard multivariate t; for k = 1, any symmetric distribution.
    """

    factor_name: str
    loadings: Node
    standard: Distribution

    @classmethod
    def from_prior(cls, factor_name: str, columns: np.ndarray, prior: Distribution) -> Self:
        """Return the effect of `columns`, (row, k) or (k,), whose k coefficients in a group follow `prior`."""
        form = prior.hierarchy() if is_unbounded(prior.support) or prior.event_shape else None
        is_centred = form is not None and form.loc.is_constant and not form.loc.value.any()
        if form is None or not is_centred or (form.scale.size > 1 and not form.matrix):
            raise ModelError(
                f"The effects of {factor_name} have the prior {prior!r}, which is not one location-scale "
                'distribution with centre 0 for all groups. Use groups="fitted".'
            )
        loadings = as_node(columns) @ form.scale if form.matrix else as_node(columns) * form.scale
        return cls(factor_name, loadings, form.standard)

    @property
    def squared_scale(self) -> Node:
        """The squared scale of the summand, (row,) or a scalar. For normal effects it is the variance z'Σz."""
        return reduce_sum(square(self.loadings), -1)

    @property
    def univariate_standard(self) -> Distribution:
        """The distribution of the summand divided by its scale."""
        is_multivariate = isinstance(self.standard, MultivariateStudentT)
        return StudentT(vars(self.standard)["df"], 0, 1) if is_multivariate else self.standard
