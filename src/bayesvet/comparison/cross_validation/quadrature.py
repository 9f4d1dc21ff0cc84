"""Vectorised adaptive quadrature of one-dimensional integrands, given as graphs of their logarithm.

The rule is the trapezoid rule in t for x = centre + scale sinh(t), which copes with heavy tails and a poor scale.
Centre and scale follow the integrand's mean and standard deviation in t, which exist whatever its tails, until
every second node gives the same answer as all of them.
"""

from collections.abc import Mapping

import numpy as np

from bayesvet.graph.node import Node, substitute, variable
from bayesvet.graph.ops.elementwise import exp, log, where
from bayesvet.graph.ops.structure import reduce_max, reduce_sum
from bayesvet.models.evaluation import GraphFunction

# The step in t, the number of nodes on each side, and the attempts. The second rule is the fallback.
_RULES = ((0.3, 12, 8), (0.05, 240, 12))
_MAX_HALF_RULE_ERROR = 0.01  # the error of the whole rule is about the square of this
_MAX_END_WEIGHT, _MAX_NODE_WEIGHT = 1e-4, 0.3


class Quadrature:
    """For a scalar `log_integrand` of the scalar `x` and other scalar inputs. `calls` is as in `GraphFunction`."""

    def __init__(self, log_integrand: Node, x: Node, calls: int) -> None:
        self._log_integrand, self._x, self._calls = log_integrand, x, calls
        self._centre, self._scale = variable("centre"), variable("scale")
        self._functions: dict[int, GraphFunction] = {}

    def _compile_rule(self, step: float, half_width: int) -> GraphFunction:
        if half_width not in self._functions:
            t = step * np.arange(-half_width, half_width + 1)
            nodes = np.sinh(t)
            (values,) = substitute([self._log_integrand], {self._x: self._centre + self._scale * nodes})
            values = where(values > -1e300, values, -1e300) + np.log(step * np.cosh(t))
            maximum = reduce_max(values)
            terms = exp(values - maximum)
            mass = reduce_sum(terms)
            columns = [t, t**2, (-1.0) ** np.arange(len(t)), 1.0 * (np.abs(t) == t[-1])]
            moments = [reduce_sum(terms * column) / mass for column in columns]
            outputs = [maximum + log(mass * self._scale), 1 / mass, *moments]
            self._functions[half_width] = GraphFunction(outputs, self._calls)
        return self._functions[half_width]

    def __call__(
        self, values: Mapping[Node, np.ndarray], centre: np.ndarray, scale: np.ndarray
    ) -> np.ndarray:
        """Return each log integral, starting from `centre` and `scale`; NaN where no rule converges."""
        result, pending = np.full(len(centre), np.nan), np.arange(len(centre))
        for step, half_width, attempt_count in _RULES:
            for _ in range(attempt_count):
                if not pending.size:
                    return result
                inputs = {**values, self._centre: centre, self._scale: scale}
                outputs = self._compile_rule(step, half_width).flat(inputs, len(pending))
                log_integral, max_weight, mean, second_moment, half_rule_error, end_weight = outputs.T
                has_converged = np.abs(half_rule_error) < _MAX_HALF_RULE_ERROR
                has_converged &= (end_weight < _MAX_END_WEIGHT) & (max_weight < _MAX_NODE_WEIGHT)
                result[pending[has_converged]] = log_integral[has_converged]
                remaining = np.flatnonzero(~has_converged)
                pending, mean, scale = pending[remaining], mean[remaining], scale[remaining]
                values = {node: array[remaining] for node, array in values.items()}
                # A peak concentrated on one node is known only to be narrower than the step.
                sd = np.sqrt(np.maximum(second_moment[remaining] - mean**2, step**2 / 9))
                centre = centre[remaining] + scale * np.sinh(mean)
                scale = 1.5 * scale * np.cosh(mean) * np.sinh(sd)
        return result
