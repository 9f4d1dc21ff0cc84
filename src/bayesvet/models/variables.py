"""The variables of a model: parameters, observed data and factors of the density."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayesvet.distributions.base import Distribution
from bayesvet.distributions.serial.errors import CorrelatedErrors
from bayesvet.errors import DataError
from bayesvet.graph.node import Node, Shape, constant, find_inputs
from bayesvet.graph.ops.elementwise import broadcast, where


def _get_batch_shape(shape: Shape, distribution: Distribution) -> Shape:
    return shape[: len(shape) - distribution.support.event_ndim]


@dataclass(frozen=True, eq=False)
class Parameter:
    """`names`, if given, are the names under which the elements of a vector are reported."""

    name: str
    node: Node
    prior: Distribution
    names: tuple[str, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @cached_property
    def log_prior(self) -> Node:
        """One element for each independent value, constants included."""
        log_density = where(self.prior.compute_validity(), self.prior.log_density(self.node), -np.inf)
        return broadcast(log_density, _get_batch_shape(self.shape, self.prior))

    @cached_property
    def is_latent(self) -> bool:
        """Whether the prior depends on other parameters, as that of a group effect does."""
        return bool(find_inputs(self.prior.get_argument_nodes()))


@dataclass(frozen=True, eq=False)
class Observed:
    """Data and its distribution.

    If `value` is a transformation of the recorded response `original`, `log_jacobian` is
    log |d value / d original|. If `levels` is not empty, `value` holds indices into it.

    `weights` are the user's frequency weights: a row of weight w stands for w equal observations. `mask` belongs to
    cross-validation: it is the fraction of each row's weight that remains in the likelihood, so 0 holds a row out.
    `survey_weights`, which have a mean of 1, are a factor of `weights` that corrects for unequal sampling.
    """

    name: str
    distribution: Distribution
    value: np.ndarray
    original: np.ndarray | None = None
    log_jacobian: np.ndarray | None = None
    weights: np.ndarray | None = None
    mask: np.ndarray | None = None
    levels: tuple[str, ...] = ()
    survey_weights: np.ndarray | None = None

    def __post_init__(self) -> None:
        has_weights = self.weights is not None and (self.weights != 1).any()
        if self.is_correlated and (has_weights or not np.isin(self.powers, (0, 1)).all()):
            raise DataError(
                f"`{self.name}` has correlated errors, so its rows have only a joint likelihood and take no "
                "weights. To leave a row out, drop it from the table."
            )

    @property
    def shape(self) -> Shape:
        """The shape of the pointwise log likelihood."""
        return _get_batch_shape(self.value.shape, self.distribution)

    @property
    def powers(self) -> np.ndarray:
        """The exponent of each row's likelihood before tempering, `weights * mask`; a scalar 1 if neither is set."""
        return np.asarray(math.prod((x for x in (self.weights, self.mask) if x is not None), start=1.0))

    @property
    def level_values(self) -> np.ndarray:
        """The number that each of `levels` stands for: its label if all labels are numbers, and else its index."""
        try:
            return np.array(self.levels, dtype=float)
        except ValueError:
            return np.arange(len(self.levels), dtype=float)

    @property
    def is_correlated(self) -> bool:
        """Whether the rows depend on each other, given all parameters."""
        return isinstance(self.distribution, CorrelatedErrors)

    @property
    def is_retained(self) -> np.ndarray:
        """A mask of the rows that are in the likelihood."""
        return np.broadcast_to(self.powers > 0, self.shape)

    @property
    def marginal_distribution(self) -> Distribution:
        """The distribution of each row by itself."""
        return (
            self.distribution.marginal
            if isinstance(self.distribution, CorrelatedErrors)
            else self.distribution
        )

    @cached_property
    def conditional_distribution(self) -> Distribution:
        """The distribution of each row given all the other retained rows."""
        if isinstance(self.distribution, CorrelatedErrors):
            return self.distribution.condition_on_others(constant(self.value), self.is_retained)
        return self.distribution

    @property
    def sequential(self) -> Observed:
        """This variable with each retained row given the earlier ones, so that its `log_likelihood` can be summed."""
        return self._sequential or self

    @cached_property
    def _sequential(self) -> Observed | None:
        if not isinstance(self.distribution, CorrelatedErrors):
            return None
        return replace(
            self, distribution=self.distribution.condition_on_past(constant(self.value), self.is_retained)
        )

    @cached_property
    def log_likelihood(self) -> Node:
        """The density of each recorded value given the other rows, constants included and `powers` left out."""
        pointwise = broadcast(self.conditional_distribution.log_probability(constant(self.value)), self.shape)
        return pointwise if self.log_jacobian is None else pointwise + self.log_jacobian


@dataclass(frozen=True, eq=False)
class Factor:
    """A term added to the log posterior, counted with the likelihood unless `is_prior`."""

    name: str
    log_density: Node
    is_prior: bool = False
