"""Dynamic standardisation of a latent autoregressive process (Kleppe 2019), in time linear in its length.

The likelihood of each value u[t] is approximated by exp(h u - q u² / 2), where q and h may depend on the other
parameters. Given those, the process is Gaussian. A backward information filter gives the distribution of each
innovation given the earlier values, and the sampler moves the innovations standardised by it. That is the non-centred
form where the data are weak, and the centred form where they are ample. Any q >= 0 and h give the same posterior.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bayesvet.distributions.serial.autoregression import Autoregression
from bayesvet.distributions.serial.kalman import Recurrence, State, build_transition
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.elements import find_used_elements
from bayesvet.graph.evaluate import evaluate
from bayesvet.graph.node import Node, as_node, index_node, sort_nodes, substitute, variable
from bayesvet.graph.ops.elementwise import add, broadcast, sqrt, where
from bayesvet.graph.ops.scan import scan
from bayesvet.graph.ops.structure import TAKE, reduce_sum, scatter
from bayesvet.models.model import Model, Parameter

_SEARCH_RADIUS, _BISECTION_COUNT = 20, 28  # the radius is in sds of the process


class StandardisedProcess(NamedTuple):
    """The innovation at t, given the `lags` before it, is Normal(`means` - `slopes` @ lags, `precisions`^-1/2)."""

    prior: Autoregression
    recurrence: Recurrence
    means: Node
    slopes: Node
    precisions: Node

    def build_values(self, position: Node) -> tuple[Node, Node]:
        """Return the process at the sampler's `position`, and its standard normal innovations."""
        sds, noise = sqrt(self.recurrence.variances), self.means + position / sqrt(self.precisions)

        def advance_lags(lags: Node, item: tuple[Node, Node]) -> tuple[Node, Node]:
            return build_transition(item[0]) @ lags + item[1] * np.eye(len(lags))[0], lags

        coefficients = self.recurrence.coefficients
        lags = scan(
            advance_lags,
            np.zeros(self.prior.lag_count),
            (coefficients - sds[:, None] * self.slopes, sds * noise),
        )
        innovations = noise - reduce_sum(self.slopes * lags, 1)
        return reduce_sum(coefficients * lags, 1) + sds * innovations, innovations

    def compute_position(self, values: Node, _centring: Node) -> Node:
        """Invert `build_values`. A process has no tuned centring."""
        lags = values[
            np.stack([self.prior.layout.shift_rows(-1 - k) for k in range(self.prior.lag_count)], 1)
        ]
        innovations = (values - reduce_sum(self.recurrence.coefficients * lags, 1)) / sqrt(
            self.recurrence.variances
        )
        return (innovations - self.means + reduce_sum(self.slopes * lags, 1)) * sqrt(self.precisions)


def standardise_process(model: Model, parameter: Parameter) -> StandardisedProcess:
    """Run the backward filter for the process `parameter` of `model`."""
    prior = parameter.prior
    assert isinstance(prior, Autoregression)
    recurrence, size = prior.build_recurrence(), prior.lag_count
    first = np.eye(size)[0]

    def update_message(message: State, item: tuple[Node, ...]) -> tuple[State, tuple[Node, Node, Node]]:
        """The message is the potential and the precision that the later data give to the last p values."""
        coefficients, variance, q, h = item
        potential, J = message[0] + h * first, message[1] + q * np.outer(first, first)
        T, precision = build_transition(coefficients), 1 + variance * J[0, 0]
        gain = J[0] * (variance / precision)
        earlier = T.T @ (potential - gain * potential[0]), T.T @ (J - gain[:, None] * J[0]) @ T
        return earlier, (potential[0], T.T @ J[0], precision)

    items = tuple(item[::-1] for item in (*recurrence, *_approximate_likelihood(model, parameter)))
    outputs = scan(update_message, (np.zeros(size), np.zeros((size, size))), items)
    potentials, loadings, precisions = (output[::-1] for output in outputs)
    multipliers = sqrt(recurrence.variances) / precisions
    return StandardisedProcess(
        prior, recurrence, multipliers * potentials, multipliers[:, None] * loadings, precisions
    )


def _approximate_likelihood(model: Model, parameter: Parameter) -> tuple[Node, Node]:
    """Return q and h, from the second-order expansion of each row's log likelihood in its linear predictor."""
    q = h = broadcast(0.0, parameter.shape)
    # The coordinates of two processes cannot depend on each other.
    zeros = {
        p.node: broadcast(0.0, p.shape) for p in model.parameters.values() if type(p.prior) is Autoregression
    }
    origin = _evaluate_origin(model)
    assert isinstance(parameter.prior, Autoregression)
    (sd,) = evaluate([parameter.prior.sd], origin)
    for observed in model.observed.values():
        predictor = _find_predictor(observed.log_likelihood, parameter.node)
        elements = find_used_elements(predictor, parameter.node)
        if elements is None or predictor.shape != observed.shape:
            continue
        x = variable("predictor", predictor.shape)
        (log_likelihood,) = substitute([observed.log_likelihood], {predictor: x})
        log_likelihood, remainder = substitute([log_likelihood, predictor], zeros)
        (slope,) = gradient(reduce_sum(log_likelihood), [x])
        point = as_node(_find_expansion_point(slope, x, origin, evaluate([remainder], origin)[0], sd))
        derivatives = substitute([slope, *gradient(reduce_sum(slope), [x])], {x: point})
        weights, is_concave = model.temper * observed.powers, derivatives[1] < 0
        row_q = where(is_concave, -weights * derivatives[1], 0)
        row_h = where(is_concave, weights * derivatives[0], 0) + row_q * (point - remainder)
        q, h = (
            total + scatter([broadcast(rows, x.shape), index_node(elements)], parameter.shape)
            for total, rows in ((q, row_q), (h, row_h))
        )
    return q, h


def _find_predictor(log_likelihood: Node, process: Node) -> Node:
    """Return the outermost sum through which alone `process` enters `log_likelihood`."""
    order, predictor = sort_nodes([log_likelihood]), process
    use_counts = Counter(arg for node in order for arg in node.args)
    for node in order:
        is_next = any(arg is predictor for arg in node.args) and use_counts[predictor] == 1
        if is_next and (node.op is add.op or (node.op is TAKE and predictor is process)):
            predictor = node
    return predictor


def _evaluate_origin(model: Model) -> dict[Node, np.ndarray]:
    """Return the parameters where their unconstrained coordinates are 0. A formula puts typical values there."""
    values: dict[Node, np.ndarray] = {}
    for parameter in model.parameters.values():
        support = parameter.prior.support
        value, _ = support.constrain(as_node(np.zeros(support.get_free_shape(parameter.shape))))
        (values[parameter.node],) = evaluate([value], values)
    return values


def _find_expansion_point(
    slope: Node, x: Node, origin: Mapping[Node, np.ndarray], centre: np.ndarray, sd: np.ndarray
) -> np.ndarray:
    """Return the root of `slope` in `x`. Where it has none, as for a count of 0, add a Normal(`centre`, `sd`) prior."""

    def evaluate_slope(point: np.ndarray) -> np.ndarray:
        return evaluate([slope], {**origin, x: point})[0]

    low, high = centre - _SEARCH_RADIUS * sd, centre + _SEARCH_RADIUS * sd
    precision = ((evaluate_slope(low) <= 0) | (evaluate_slope(high) >= 0)) / sd**2
    for _ in range(_BISECTION_COUNT):
        middle = (low + high) / 2
        is_root_above = evaluate_slope(middle) > precision * (middle - centre)
        low, high = np.where(is_root_above, middle, low), np.where(is_root_above, high, middle)
    return middle
