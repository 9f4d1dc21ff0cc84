"""Continues a Gaussian process beyond its data, where a Hilbert-space basis would bend to 0 and then repeat.

By Matheron's rule (Wilson et al. 2020, arXiv:2002.09309), f(x) = g(x) + k(x, u) K(u, u)^-1 (f(u) - g(u)), for a
draw g from the prior and inducing points u just inside the edge of the data. Far from it, f is the prior's g.
g is a sum of sinusoids with random frequencies, so over draws it has the exact kernel at any distance.
"""

import math

import numpy as np

from bayesvet.distributions import Normal, StudentT
from bayesvet.formula.smoothing.kernels import HilbertBasis, Kernel
from bayesvet.graph.node import Node, as_node, variable
from bayesvet.graph.ops.elementwise import cos, sin
from bayesvet.graph.ops.structure import concatenate
from bayesvet.models.model import Parameter

_FREQUENCY_COUNT = 16
_INDUCING_OFFSETS = np.array([0, 0.1, 0.25, 0.5, 0.9, 1.4, 2.0])  # inwards from the edge, in length scales
_JITTER = 1e-4  # The edge itself has none, so that f is continuous there.


def declare_prior_draw(name: str, kernel: Kernel, parameters: dict[str, Parameter]) -> Node:
    """Add the parameters of g to `parameters`. Return its frequencies, sine and cosine amplitudes, and noise."""
    spectrum = Normal(0, 1) if kernel.smoothness == math.inf else StudentT(2 * kernel.smoothness, 0, 1)
    amplitude, nodes = Normal(0, _FREQUENCY_COUNT**-0.5), []
    priors = {"frequencies": spectrum, "sines": amplitude, "cosines": amplitude, "noise": Normal(0, 1)}
    for part, prior in priors.items():
        nodes.append(variable(key := f"{name} {part}", (_FREQUENCY_COUNT,)))
        parameters[key] = Parameter(key, nodes[-1], prior)
    return concatenate([node[None] for node in nodes])


def extrapolate_process(
    positions: np.ndarray,
    basis: HilbertBasis,
    kernel: Kernel,
    coefficients: Node,
    sd: Node,
    length_scale: Node,
    prior_draw: Node,
) -> Node:
    """Return f at the standardised `positions`, where they are beyond an edge of `basis`. Others are meaningless."""

    def evaluate_prior_draw(points: Node) -> Node:
        phases = (points / length_scale)[:, None] * prior_draw[0]
        return sd * (sin(phases) @ prior_draw[1] + cos(phases) @ prior_draw[2])

    jitter = _JITTER * (_INDUCING_OFFSETS > 0)  # It is the variance of noise in both f(u) and g(u).
    noise = sd * np.sqrt(2 * jitter) * prior_draw[3, : len(jitter)]
    gram = kernel.compute_correlation(as_node(np.abs(_INDUCING_OFFSETS[:, None] - _INDUCING_OFFSETS))).value
    precision = as_node(np.linalg.inv(gram + np.diag(jitter)))
    distances = (as_node(np.maximum(np.abs(positions) - basis.edge, 0)) / length_scale)[
        :, None
    ] + _INDUCING_OFFSETS
    values, correlations = evaluate_prior_draw(as_node(positions)), kernel.compute_correlation(distances)
    for side in (-1, 1):
        inducing = side * (basis.edge - length_scale * _INDUCING_OFFSETS)
        residuals = basis.evaluate_basis(inducing) @ coefficients - evaluate_prior_draw(inducing) + noise
        values = values + as_node(1.0 * (side * positions > 0.5)) * (correlations @ (precision @ residuals))
    return values
