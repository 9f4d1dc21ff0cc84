"""The expected value of a response, as a graph: on the original scale if the response was transformed."""

import math
from collections.abc import Callable, Sequence

from bayesvet.distributions import Distribution, Exponential, LogLogistic, StudentT, Weibull
from bayesvet.distributions.categorical import LevelDistribution
from bayesvet.distributions.real import SymmetricLocationScale
from bayesvet.errors import OptionError
from bayesvet.graph.node import Node, variable
from bayesvet.graph.ops.elementwise import broadcast, exp, guarded_multiply, sqrt, where
from bayesvet.models.integration import Integral, Latent, build_integral, evaluate_sinh, is_affine

type Inverse = Callable[[Node], Node]  # from the response that the likelihood describes to the recorded one


def build_expected_value(
    distribution: Distribution, row_count: int, inverse: Inverse, latents: Sequence[Latent]
) -> Integral:
    """Return E inverse(Y) for each row, or the probability of each level along a last axis, over `latents` too."""
    if isinstance(distribution, LevelDistribution):
        probabilities = distribution.probabilities()
        return build_integral(broadcast(probabilities, (row_count, probabilities.shape[-1])), latents)
    error, support = variable("error"), distribution.support
    if is_affine(inverse):
        value = inverse(distribution.mean())
    elif (form := distribution.hierarchy()) is not None and _is_symmetric(form.standard):
        value = inverse(support.constrain(form.loc + form.scale * error)[0])
        latents = [Latent(error, form.standard), *latents]
    elif support.discrete or support.mixed:
        raise OptionError(
            "A transformed response with point masses has no expected value on its original scale here. Fit the "
            'recorded response, or use scale="link".'
        )
    else:
        value, latents = _weight_by_density(distribution, inverse, error), [Latent(error, None), *latents]
    return build_integral(broadcast(value, (row_count, *distribution.event_shape)), latents)


def build_median(distribution: Distribution, inverse: Inverse) -> Node:
    """Return the median of inverse(Y), for a monotone `inverse`."""
    match distribution:
        case LogLogistic():
            return inverse(distribution.scale)
        case Weibull():
            return inverse(distribution.scale * exp(math.log(math.log(2)) / distribution.shape_))
        case Exponential():
            return inverse(math.log(2) / distribution.rate)
    if (form := distribution.hierarchy()) is None or not _is_symmetric(form.standard):
        raise OptionError(
            f'scale="median" needs a symmetric, lognormal or accelerated failure time family, not '
            f"{type(distribution).__name__}. Use "
            'scale="response" or "link".'
        )
    return inverse(distribution.support.constrain(form.loc)[0])


def _is_symmetric(standard: Distribution) -> bool:
    return isinstance(standard, SymmetricLocationScale | StudentT)


def _weight_by_density(distribution: Distribution, inverse: Inverse, t: Node) -> Node:
    """Return inverse(y) p(y) dy/dt. In the support's free coordinate, y is about sinh t sds from the mean."""
    support = distribution.support
    centre = support.unconstrain(distribution.mean())
    scale = sqrt(distribution.variance()) * exp(-support.constrain(centre)[1])
    offset, derivative = evaluate_sinh(t)
    y, log_jacobian = support.constrain(centre + scale * offset)
    weight = exp(distribution.log_density(y) + log_jacobian) * scale * derivative
    return guarded_multiply(where(weight < float("inf"), weight, 0), inverse(y))  # y may round to a bound.
