"""The filter that turns a model's serially correlated errors into independent ones."""

import numpy as np
from scipy import sparse

from bayesvet.distributions.serial.errors import CorrelatedErrors
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.node import variable
from bayesvet.graph.ops.elementwise import broadcast
from bayesvet.models.evaluation import get_input_values
from bayesvet.models.model import Draws, Model

_MAX_LAG = 24  # Beyond it, the weight of an earlier error is taken as zero.
_DRAW_COUNT = 64


def build_innovation_filter(model: Model, distribution: CorrelatedErrors, draws: Draws) -> sparse.csr_array:
    """Return the matrix that maps standardised errors to their innovations, averaged over some of `draws`.

    The one-step mean is linear in the earlier errors, so its weights are its values at indicators of their positions.
    """
    layout = distribution.process.layout
    errors, period = variable("errors", (len(layout),)), min(int(layout.positions.max()) + 1, _MAX_LAG + 1)
    conditional = distribution.process.condition_on_past(errors, np.ones(len(layout), dtype=bool))
    outputs = [broadcast(node, errors.shape) for node in conditional]
    step = max(len(next(iter(draws.values()))) // _DRAW_COUNT, 1)
    values = get_input_values(model, draws, slice(None, None, step))
    count, rows = len(next(iter(values.values()))), np.arange(len(layout))
    matrix = sparse.eye_array(len(layout), format="csr")
    for position in range(period):
        probe = (layout.positions % period == position).astype(float)
        means, sds = (x.mean(axis=0) for x in evaluate_batch(outputs, values | {errors: probe[None]}, count))
        lags = (layout.positions - position) % period
        is_used = (lags > 0) & (lags <= layout.positions) & (np.abs(means) > 1e-4)
        earlier = layout.order[(layout.ranks - lags)[is_used]]
        matrix -= sparse.csr_array((means[is_used], (rows[is_used], earlier)), shape=matrix.shape)
    return sparse.csr_array(sparse.diags_array(1 / sds) @ matrix)
