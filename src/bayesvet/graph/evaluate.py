"""The NumPy evaluator: the reference semantics against which compiled and rewritten graphs are tested."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.errors import ModelError
from bayesvet.graph.node import Node, sort_nodes


def evaluate_lanes(outputs: Sequence[Node], inputs: Mapping[Node, np.ndarray]) -> list[Any]:
    """Evaluate `outputs` with a trailing batch axis, which has length 1 for batch-invariant values."""
    values: dict[Node, Any] = dict(inputs)
    order = sort_nodes(outputs, values)
    use_counts = Counter([*outputs, *(arg for node in order for arg in node.args)])
    with np.errstate(all="ignore"):
        for node in order:
            if node.op.evaluate is None:
                raise ModelError(
                    f"`{node!r}` has no value here; a parameter cannot be shared between models."
                )
            values[node] = node.op.evaluate(node, *(values[arg] for arg in node.args))
            for arg in node.args:
                use_counts[arg] -= 1
                if not use_counts[arg]:
                    del values[arg]
    return [values[node] for node in outputs]


def evaluate(outputs: Sequence[Node], inputs: Mapping[Node, ArrayLike]) -> list[np.ndarray]:
    """Evaluate `outputs` at the single point `inputs`."""
    lanes = {node: np.asarray(value, dtype=np.float64)[..., None] for node, value in inputs.items()}
    return [value[..., 0] for value in evaluate_lanes(outputs, lanes)]


def evaluate_batch(outputs: Sequence[Node], inputs: Mapping[Node, np.ndarray], size: int) -> list[np.ndarray]:
    """Evaluate `outputs` at `size` points. Inputs and results have a leading batch axis."""
    values = evaluate_lanes(outputs, {node: np.moveaxis(value, 0, -1) for node, value in inputs.items()})
    return [np.broadcast_to(np.moveaxis(value, -1, 0), (size, *value.shape[:-1])) for value in values]
