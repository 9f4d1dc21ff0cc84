"""Automatic differentiation variational inference (Kucukelbir et al. 2017, arXiv:1603.00788).

The posterior of the unconstrained parameters is approximated by the normal distribution of largest ELBO.
"""

import math
from dataclasses import dataclass

from bayesvet.errors import LimitError, OptionError
from bayesvet.fits.record import Run
from bayesvet.inference.approximate.approximation import ApproximationOptions
from bayesvet.inference.approximate.gaussians import Gaussian
from bayesvet.inference.approximate.variational import ElboOptimiser
from bayesvet.posterior.posterior import Posterior
from bayesvet.stats.row_blocks import select_evenly
from bayesvet.validation import validate_integer

DEFAULT_FULL_RANK_SIZE, CHEAP_FULL_RANK_SIZE, MAX_FULL_RANK_SIZE = 100, 500, 1000  # dimensions
_MAX_STEP_COST = 1e9  # operations
_TRACE_LENGTH = 200


@dataclass(frozen=True)
class Options(ApproximationOptions):
    """`family` "auto" is full-rank where two gradients per dimension and an eigendecomposition per step are cheap."""

    family: str = "auto"
    max_steps: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.family not in ("auto", "mean_field", "full_rank"):
            raise OptionError(f"`family` is {self.family!r}; use 'auto', 'mean_field' or 'full_rank'.")
        validate_integer("max_steps", self.max_steps, 1, 10**6)

    def validate_size(self, posterior: Posterior) -> None:
        if self.family == "full_rank" and posterior.size > MAX_FULL_RANK_SIZE:
            raise LimitError(
                f"Full-rank ADVI is limited to {MAX_FULL_RANK_SIZE:,} dimensions, and `{posterior.model.name}` has "
                f"{posterior.size:,}; use family='mean_field' or MCMC."
            )

    def fit_gaussian(self, optimiser: ElboOptimiser, run: Run) -> Gaussian:
        size, full_rank = optimiser.posterior.size, self.family == "full_rank"
        if self.family == "auto" and size <= CHEAP_FULL_RANK_SIZE:
            full_rank = size <= DEFAULT_FULL_RANK_SIZE or size * optimiser.posterior.cost < _MAX_STEP_COST
        q = optimiser.refine_approximation(optimiser.find_initial(full_rank), self.max_steps)
        trace = [elbo for elbo in optimiser.trace if math.isfinite(elbo)]
        steps = select_evenly(len(trace), _TRACE_LENGTH)
        run.tuned |= {
            "family": "full_rank" if full_rank else "mean_field",
            "elbo": [trace[step] for step in steps],
            "elbo_steps": steps.tolist(),
            "samples": optimiser.sample_count,
            "minibatches": optimiser.batch_rows,
            "gradients": optimiser.full_density.gradient_count,
        }
        family = "full-rank" if full_rank else "mean-field"
        run.notes.append(f"The draws come from a {family} normal approximation, and may understate variance.")
        if optimiser.batch_rows:
            sizes = " and ".join(f"{rows:,}" for rows in optimiser.batch_rows)
            run.notes.append(f"It was fitted to minibatches of {sizes} rows, then to all the data.")
        return q
