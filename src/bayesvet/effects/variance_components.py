"""What R² and the ICC share: moments over the rows as graphs, and shares of a total variance."""

import numpy as np

from bayesvet.errors import InferenceError
from bayesvet.fits.fit import Fit
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.elementwise import broadcast, square
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.models.evaluation import evaluate_at_draws
from bayesvet.models.variables import Observed


class RowMoments:
    """Means and variances over the rows of `observed`, with its weights. A last axis of levels is summed."""

    def __init__(self, observed: Observed) -> None:
        self.frequencies = np.broadcast_to(observed.powers, observed.shape)
        total = self.frequencies.sum()
        self.weights = self.frequencies / total
        # The divisor is n - 1, unless the weights sum to less than 2.
        self.bessel_factor = total / max(total - 1, total / 2)

    def build_mean(self, values: Node) -> Node:
        if not values.ndim:
            return values
        return reduce_sum(as_node(self.weights) * broadcast(values, self.weights.shape))

    def build_variance(self, values: Node) -> Node:
        return self.bessel_factor * self.build_mean(square(values - self.build_mean(values)))


def evaluate_scalars(fit: Fit, nodes: list[Node]) -> np.ndarray:
    """Return the scalars `nodes` at the draws of `fit`, as (draw, node)."""
    return np.column_stack(evaluate_at_draws(fit.require_model("This"), nodes, fit.parameter_draws))


def compute_shares(parts: np.ndarray, remainder: np.ndarray, quantity: str) -> tuple[np.ndarray, list[str]]:
    """Return `parts` (draw, k) divided by their sum plus `remainder` (draw,), and a note on infinite variances.

    A variance is infinite in a draw whose Student t has at most 2 degrees of freedom. It then takes the whole share.
    """
    variances = np.column_stack([parts, remainder])
    if nan_count := np.isnan(variances).any(axis=1).sum():
        raise InferenceError(f"{quantity} is undefined: in {nan_count:,} draws the response has no variance.")
    is_infinite = np.isinf(variances)
    has_infinite = is_infinite.any(axis=1, keepdims=True)
    if has_infinite.mean() > 0.5:
        raise InferenceError(
            f"{quantity} is undefined: a variance is infinite in {has_infinite.mean():.0%} of the draws, as that of a "
            "Student t with at most 2 degrees of freedom is."
        )
    variances = np.where(has_infinite, is_infinite, variances)
    note = f"A variance is infinite in {has_infinite.sum():,} draws, where it takes the whole share."
    return variances[:, :-1] / variances.sum(axis=1, keepdims=True), [note] * bool(has_infinite.any())
