"""Evaluates a model's log likelihood and log prior at points far from the draws."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from bayesvet.checks.diagnostics.elements import Element, select_elements
from bayesvet.compiler.ir import LANES
from bayesvet.fits.fit import Fit
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.elementwise import add
from bayesvet.graph.passes.weighted_sums import sum_weighted
from bayesvet.models.evaluation import BLOCK_ELEMENTS, GraphFunction, get_input_values
from bayesvet.models.variables import Observed
from bayesvet.runtime.threads import split_row_blocks, thread_map

MAX_FREE_ELEMENTS = 60


def select_free_elements(fit: Fit) -> list[Element]:
    """Return elements of top-level parameters that no joint constraint binds, so that each can vary alone."""
    model = fit.model
    parameters = [model.parameters[name] for name in model.metadata.top_level_names] if model else []
    free = [parameter for parameter in parameters if not parameter.prior.support.event_ndim]
    names = [name for parameter in free for name in parameter.names or [parameter.name]]
    return select_elements(fit, names, MAX_FREE_ELEMENTS)


class DensityProbe:
    """Log densities at `points` (point, element). All other elements are fixed at the first chain's last draw."""

    def __init__(self, fit: Fit, elements: Sequence[Element]) -> None:
        self.model, self.elements = fit.require_model("This diagnosis"), elements
        self._draw = {name: fit[name][0, -1] for name in fit.draws if name not in self.model.derived}

    def compute_log_likelihood(self, points: np.ndarray) -> np.ndarray:
        """Return the log likelihood as it enters the posterior: weighted, tempered, and with non-prior factors."""
        terms = self.model.get_likelihood_terms().values()
        return self._sum_terms([(node, self.model.temper * powers) for node, powers in terms], points)

    def sum_log_likelihoods(self, observed: Sequence[Observed], points: np.ndarray) -> np.ndarray:
        return self._sum_terms([(variable.sequential.log_likelihood, 1.0) for variable in observed], points)

    def compute_log_prior(self, points: np.ndarray) -> np.ndarray:
        terms = [(parameter.log_prior, 1.0) for parameter in self.model.parameters.values()]
        terms += [(factor.log_density, 1.0) for factor in self.model.factors.values() if factor.is_prior]
        return self._sum_terms(terms, points)

    def compute_log_posterior(self, points: np.ndarray) -> np.ndarray:
        return self.compute_log_likelihood(points) + self.compute_log_prior(points)

    def _sum_terms(self, terms: Sequence[tuple[Node, np.ndarray | float]], points: np.ndarray) -> np.ndarray:
        """Sum within the graph, so that no (point, row) array is allocated. A weight of 0 drops its row."""
        sums = [sum_weighted(node, np.asarray(weights)) for node, weights in terms]
        function = GraphFunction([reduce(add, sums, as_node(0.0))], len(points))

        def evaluate_block(block: slice) -> np.ndarray:
            with np.errstate(all="ignore"):
                return function(self._build_inputs(points[block]), block.stop - block.start)[0]

        block_size = LANES * max(BLOCK_ELEMENTS // LANES // (1 + sum(node.size for node, _ in terms)), 1)
        return np.concatenate(thread_map(evaluate_block, split_row_blocks(len(points), 1, block_size)))

    def _build_inputs(self, points: np.ndarray) -> dict[Node, np.ndarray]:
        values = {name: np.repeat(value[None], len(points), axis=0) for name, value in self._draw.items()}
        for element, column in zip(self.elements, points.T, strict=True):
            values[element.name].reshape(len(points), -1)[:, element.index] = column
        return get_input_values(self.model, self.model.join_named_elements(values))
