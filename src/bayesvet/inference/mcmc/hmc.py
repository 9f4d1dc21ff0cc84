"""Static Hamiltonian Monte Carlo (Neal 2011, arXiv:1206.1901): a trajectory of given length, then a Metropolis test.

The integrator and the warm-up are those of NUTS. Each trajectory takes from half to one and a half times `steps`
leapfrog steps, at random, so that no direction of the posterior can resonate with its length.
"""

from dataclasses import dataclass

from bayesvet.fits.state import State
from bayesvet.inference.mcmc.nuts import HamiltonianTransition, Options as NutsOptions
from bayesvet.inference.mcmc.sampler import McmcOptions
from bayesvet.inference.mcmc.synchronous import validate_step_count
from bayesvet.inference.mcmc.transition import Transition
from bayesvet.posterior.posterior import Posterior


@dataclass(frozen=True)
class Options(McmcOptions):
    """`steps` is the mean number of leapfrog steps in a trajectory."""

    steps: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_step_count(self.steps)

    def build_transition(self, posterior: Posterior, state: State) -> Transition:
        options = NutsOptions(target_accept=self.target_accept)
        return HamiltonianTransition(posterior, state, options, int(self.steps))
