"""Joint priors that shrink many slopes towards 0. Given their hyperparameters, the slopes are independent normals."""

from typing import Protocol

import numpy as np

from bayesvet.distributions import Beta, Dirichlet, Distribution, HalfCauchy, InverseGamma
from bayesvet.distributions.supports import POSITIVE, PROBABILITY, Interval
from bayesvet.errors import ModelError, OptionError
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.elementwise import sqrt, square

SHRUNK_VECTOR = "shrunk_coefficients"
HYPERPRIOR_REMARK = "of the shrinkage prior"


class Hyperparameters(Protocol):
    """Declares the hyperparameters of the slopes of one linear predictor, whose unit is `unit`."""

    @property
    def slope_count(self) -> int: ...
    @property
    def row_count(self) -> float: ...
    @property
    def unit(self) -> float: ...
    def declare_global(self, name: str, default: Distribution, support: Interval) -> Node: ...
    def declare_local(self, name: str, prior: Distribution) -> Node: ...


class ShrinkagePrior(Distribution):
    """A prior in `priors=` of a regression, for several slopes together. Its arguments are numbers."""

    def _register_number(self, name: str, value: float, domain: Interval = POSITIVE) -> Node:
        node: Node = self.argument(name, value, domain)
        if node.shape or not node.is_constant or not np.isfinite(node.value):
            raise OptionError(
                f"The `{name}` of {type(self).__name__} is {value!r}, but must be one finite number."
            )
        return node

    def declare_scales(self, hyperparameters: Hyperparameters, residual_sd: Node) -> Node:
        """Declare the hyperparameters, and return the prior sd of each slope on a standardised column."""
        raise NotImplementedError

    def log_density(self, x: Node) -> Node:
        raise ModelError(f"{self!r} is a joint prior of slopes. Give it to `coefficients`, or to a term.")


class Horseshoe(ShrinkagePrior):
    """The regularised horseshoe (Piironen and Vehtari 2017, arXiv:1707.01694, equations 2.8, 2.11 and 3.12).

    About `expected_count` slopes are far from 0: by default a tenth of them, or one. Those are StudentT(`slab_df`, 0,
    `slab_scale`), in units of the linear predictor per sd of their columns. The arguments are keyword-only, since
    the first one of brms's `horseshoe(1)` is the degrees of freedom of the local scales.
    """

    def __init__(
        self, *, expected_count: float | None = None, slab_scale: float = 2, slab_df: float = 4
    ) -> None:
        self.expected_count = (
            None if expected_count is None else self._register_number("expected_count", expected_count)
        )
        self.slab_scale = self._register_number("slab_scale", slab_scale)
        self.slab_df = self._register_number("slab_df", slab_df)

    def declare_scales(self, hyperparameters: Hyperparameters, residual_sd: Node) -> Node:
        count = hyperparameters.slope_count
        expected = (
            min(max(count / 10, 1), count / 2)
            if self.expected_count is None
            else float(self.expected_count.value)
        )
        if expected >= count:
            raise OptionError(
                f"The `expected_count` of Horseshoe is {expected:g}, but must be less than the number of slopes that "
                f"it covers, {count}. Lower it, or use the default priors."
            )
        global_prior = HalfCauchy(expected / (count - expected) / np.sqrt(hyperparameters.row_count))
        global_scale = residual_sd * hyperparameters.declare_global("hs_global", global_prior, POSITIVE)
        slab_scale = float(self.slab_scale.value) * hyperparameters.unit
        slab_prior = InverseGamma(shape=self.slab_df / 2, scale=self.slab_df / 2)
        slab_variance = slab_scale**2 * hyperparameters.declare_local("hs_slab", slab_prior)
        scales = global_scale * hyperparameters.declare_local("hs_local", HalfCauchy(np.ones(count)))
        return 1 / sqrt(1 / square(scales) + 1 / slab_variance)


class R2D2(ShrinkagePrior):
    """The R2-D2 prior (Zhang, Naughton, Bondell and Reich 2022), with the normal kernel of brms.

    R² is beta with mean `mean_r2` and precision `precision_r2`. The slopes divide it in Dirichlet proportions, and a
    lower `concentration` gives it to fewer of them.
    """

    def __init__(self, mean_r2: float = 0.5, precision_r2: float = 2, concentration: float = 0.5) -> None:
        self.mean_r2 = self._register_number("mean_r2", mean_r2, Interval(0, 1))
        self.precision_r2 = self._register_number("precision_r2", precision_r2)
        self.concentration = self._register_number("concentration", concentration)

    def declare_scales(self, hyperparameters: Hyperparameters, residual_sd: Node) -> Node:
        prior = Beta(self.mean_r2 * self.precision_r2, (1 - self.mean_r2) * self.precision_r2)
        r2, proportions = hyperparameters.declare_global("R2D2_R2", prior, PROBABILITY), as_node(np.ones(1))
        if (count := hyperparameters.slope_count) > 1:
            proportions = hyperparameters.declare_local(
                "R2D2_phi", Dirichlet(self.concentration * np.ones(count))
            )
        return residual_sd * sqrt(proportions * (r2 / (1 - r2)))
