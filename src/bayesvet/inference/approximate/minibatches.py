"""Posteriors of random minibatches of the rows, on which variational inference starts."""

import copy
from collections.abc import Iterator

import numpy as np

from bayesvet.graph.analysis.row_dependence import select_rows
from bayesvet.graph.node import Node
from bayesvet.inference.density import Density
from bayesvet.posterior.passes import Term, TermKind

MIN_BATCH_ROW_COUNT, BATCH_GROWTH_FACTOR = 4000, 8
_MIN_GRADIENT_COST = 1e6  # operations; below this, compiling for a minibatch takes longer than it saves


def generate_minibatches(full_density: Density, rng: np.random.Generator) -> Iterator[Density]:
    """Yield the posteriors of nested random subsets of the rows, growing eightfold, then `full_density`.

    A subset's likelihood is not rescaled to the size of the data: that would replicate its few rows of each group,
    and inflate the variance of the random effects.
    """
    posterior = full_density.posterior
    likelihoods = {key: node for key, (node, _) in posterior.terms.items() if key.kind is TermKind.LIKELIHOOD}
    row_count = max((len(node) for node in likelihoods.values() if node.shape), default=0)
    sizes = [row_count // BATCH_GROWTH_FACTOR**power for power in range(10, 0, -1)]
    sizes = [size for size in sizes if size >= MIN_BATCH_ROW_COUNT and posterior.cost > _MIN_GRADIENT_COST]
    sampled_rows = rng.choice(row_count, sizes[-1], replace=False) if sizes else np.empty(0, dtype=int)
    for size in sizes:
        rows, subset = np.sort(sampled_rows[:size]), copy.copy(posterior)  # a copy has no cached graphs
        subset.terms = dict(posterior.terms)
        cache: dict[Node, Node] = {}
        for key, node in likelihoods.items():
            if node.shape[:1] == (row_count,):
                weights = np.broadcast_to(posterior.terms[key].weights, node.shape)[rows]
                subset.terms[key] = Term(select_rows([node], rows, cache)[0], weights)
        if subset.cost < posterior.cost / 2:  # false if, for example, a recursion needs all rows
            yield Density(subset, full_density.report_progress, size)
    yield full_density
