"""The Kalman filter and smoother of an autoregression that is observed without noise at some of its times.

The state holds the last p values. The smoother is that of de Jong (1989), JASA 84, 1085-1088, whose deletion
residuals give the distribution of each value given all the others.
"""

from typing import NamedTuple

import numpy as np

from bayesvet.distributions.serial.process import Conditional
from bayesvet.graph.node import Node
from bayesvet.graph.ops.elementwise import sqrt, square, where
from bayesvet.graph.ops.scan import scan
from bayesvet.graph.ops.structure import concatenate

type State = tuple[Node, Node]  # a vector of length p, and a symmetric p x p matrix


class Recurrence(NamedTuple):
    """x[t] ~ Normal(sum_k coefficients[t, k] x[t - 1 - k], variances[t]). A new series has coefficients of 0."""

    coefficients: Node
    variances: Node


def build_transition(coefficients: Node) -> Node:
    """Return the companion matrix of one row of `Recurrence.coefficients`."""
    size = len(coefficients)
    return coefficients * np.eye(size)[:, :1] + np.eye(size, k=-1)


def run_filter(recurrence: Recurrence, x: Node, is_known: np.ndarray) -> tuple[Node, Node, Node]:
    """Return the mean and the variance of each value given the earlier known values, and the Kalman gains."""
    size = recurrence.coefficients.shape[1]
    first = np.eye(size)[0]

    def update_state(state: State, item: tuple[Node, ...]) -> tuple[State, tuple[Node, Node, Node]]:
        coefficients, variance, value, weight = item
        T = build_transition(coefficients)
        mean, P = T @ state[0], T @ state[1] @ T.T + variance * np.outer(first, first)
        gain = P[0] / P[0, 0]
        updated = mean + weight * (value - mean[0]) * gain, P - weight * gain[:, None] * P[0]
        return updated, (mean[0], P[0, 0], gain)

    return scan(update_state, (np.zeros(size), np.zeros((size, size))), (*recurrence, x, 1.0 * is_known))


def run_smoother(recurrence: Recurrence, x: Node, is_known: np.ndarray) -> Conditional:
    """Return the distribution of each value given all the other known values."""
    means, variances, gains = run_filter(recurrence, x, is_known)
    size = recurrence.coefficients.shape[1]
    first = np.eye(size)[0]

    def update_adjoint(adjoint: State, item: tuple[Node, ...]) -> tuple[State, Node]:
        """`r` and `N` are the gradient and the curvature, in the state, of the log density of the later values."""
        (r, N), (coefficients, error, variance, gain, weight) = adjoint, item
        T, L = build_transition(coefficients), np.eye(size) - weight * gain[:, None] * first
        earlier_r = L.T @ r + weight * error / variance * first
        earlier_N = L.T @ N @ L + weight / variance * np.outer(first, first)
        return (T.T @ earlier_r, T.T @ earlier_N @ T), concatenate(
            [(gain @ r)[None], (gain @ N @ gain)[None]]
        )

    items = recurrence.coefficients, x - means, variances, gains, 1.0 * is_known
    initial = np.zeros(size), np.zeros((size, size))
    score, information = scan(update_adjoint, initial, tuple(item[::-1] for item in items))[::-1].T
    precision = 1 / variances + information
    return Conditional(
        where(is_known, x - ((x - means) / variances - score) / precision, means + variances * score),
        sqrt(where(is_known, 1 / precision, variances - square(variances) * information)),
    )
