"""Evaluation of a posterior's log density at many points, and the description of a non-finite value."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from bayesvet.compiler.ir import LANES
from bayesvet.compiler.kernel import Kernel
from bayesvet.distributions.base import format_position
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.passes.simplification import fuse_log_sums
from bayesvet.posterior.passes import TermKind
from bayesvet.posterior.posterior import Posterior
from bayesvet.runtime.threads import get_usable_thread_count, thread_map

_OPERATIONS_PER_TASK = 1e8  # summed over points
_MIN_OPERATIONS_PER_KERNEL = 1e9
_TERM_LABELS = {
    TermKind.PRIOR: "the prior of `{}`",
    TermKind.PRIOR_ARGUMENTS: "the arguments of `{}`'s prior",
    TermKind.TRANSFORM: "the transform of `{}`",
    TermKind.LIKELIHOOD: "the likelihood of `{}`",
} | dict.fromkeys([TermKind.PRIOR_FACTOR, TermKind.LIKELIHOOD_FACTOR], "the factor `{}`")


def build_density_kernel(posterior: Posterior) -> Kernel:
    """Compile the map from (position, centring) to the log density, without its gradient."""
    return Kernel(posterior.inputs, [fuse_log_sums(posterior.log_density)])


class Density:
    """Evaluates a posterior in slices on all cores. Ctrl-C takes effect between slices, in `report_progress`.

    `row_count` is the size of the minibatch, or 0 for all the data.
    """

    def __init__(self, posterior: Posterior, report_progress: Callable[[], None], row_count: int = 0) -> None:
        self.posterior, self.report_progress, self.row_count = posterior, report_progress, row_count
        self.centring = np.zeros(posterior.centring_size)
        self.gradient_count = 0

    @property
    def cost(self) -> float:
        """The operations per point, including those that the caller spends on each coordinate."""
        return self.posterior.cost + 200 * self.posterior.size

    def value_and_gradient(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.gradient_count += len(positions)
        results = self.evaluate_kernel(self.posterior.kernel, positions)
        return results[:, 0], results[:, 1:]

    def evaluate_log_density(self, positions: np.ndarray) -> np.ndarray:
        """Return the log density at each of `positions`; minus infinity where it is undefined."""
        is_large = len(positions) * self.posterior.cost > _MIN_OPERATIONS_PER_KERNEL
        kernel = self._value_kernel if is_large else self.posterior.kernel
        values = self.evaluate_kernel(kernel, positions)[:, 0]
        return np.where(np.isnan(values), -np.inf, values)

    @cached_property
    def _value_kernel(self) -> Kernel:
        return build_density_kernel(self.posterior)

    def evaluate_kernel(self, kernel: Kernel, points: np.ndarray) -> np.ndarray:
        """Evaluate `kernel`, whose last inputs are the centring, at each row of `points`."""
        results = np.empty((len(points), kernel.output_size))

        def evaluate_slice(rows: slice) -> None:
            centrings = np.broadcast_to(self.centring, (len(points[rows]), len(self.centring)))
            results[rows] = kernel(np.hstack([points[rows], centrings]))

        length = LANES * max(1, int(_OPERATIONS_PER_TASK / (LANES * self.cost)))
        slices = [slice(start, start + length) for start in range(0, len(points), length)]
        slices_per_round = get_usable_thread_count() * max(
            1, int(20 * _OPERATIONS_PER_TASK / (length * self.cost))
        )
        for first in range(0, len(slices), slices_per_round):
            self.report_progress()
            thread_map(evaluate_slice, slices[first : first + slices_per_round])
        return results


def describe_non_finite_term(posterior: Posterior, position: np.ndarray, centring: np.ndarray) -> str:
    """Name the first term whose value at `position` is not finite, or else the first whose gradient is not."""
    inputs = posterior.bind_inputs(position[None], centring)
    terms = {_TERM_LABELS[key.kind].format(key.name): term for key, term in posterior.terms.items()}
    for label, (node, weights) in terms.items():
        value = np.where(np.asarray(weights) != 0, evaluate_batch([node], inputs, 1)[0][0], 0)
        if not np.isfinite(value).all():
            index = tuple(np.argwhere(~np.isfinite(value))[0].tolist())
            return f"{label} has log density {value[index]}{format_position(index)}"
    for label, term in terms.items():
        derivatives = evaluate_batch(gradient(term.log_density, list(posterior.free.values())), inputs, 1)
        for name, derivative in zip(posterior.free, derivatives, strict=True):
            if not np.isfinite(derivative).all():
                return f"{label} has no finite derivative with respect to `{name}`"
    return "the log density overflows"
