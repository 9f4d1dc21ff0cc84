"""A normal prior that also tells the sampler how to parameterise it."""

from bayesvet.distributions.real import Normal

MAX_JOINT_SIZE = 100  # Each gradient factorises a matrix with this many rows.
MAX_CHEAP_JOINT_SIZE = (
    40  # Up to this, the factorisation costs about as much as the leapfrog steps that it saves.
)


class CollinearNormal(Normal):
    """The prior, with mean 0, of a vector of coefficients that the likelihood makes highly correlated."""
