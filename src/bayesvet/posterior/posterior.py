"""A model's posterior as a log density over one unconstrained vector, which is the only input of a sampler."""

import math
from collections.abc import Sequence
from functools import cached_property
from graphlib import TopologicalSorter

import numpy as np

from bayesvet.compiler.kernel import Kernel
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.node import Node, as_node, find_inputs, substitute
from bayesvet.graph.passes.simplification import fuse_log_sums, simplify
from bayesvet.graph.passes.weighted_sums import sum_terms
from bayesvet.models.evaluation import (
    GraphFunction,
    count_draws,
    estimate_cost,
    evaluate_at_draws,
    flatten_points,
)
from bayesvet.models.model import Draws, Model
from bayesvet.posterior.centring_adaptation import CentringAdapter, DensityValues, Layout, split_vector
from bayesvet.posterior.passes import Term, TermKey, TermKind, TransformedModel, select_passes

_MAX_CURVATURE_POINTS = 64


class Posterior(Layout):
    """The unnormalised posterior density of a position: the coordinates that the passes give to `model`.

    With `recentre`, each element of a hierarchy has its own centring. The centring vector is a second input of every
    graph, so changing it needs no compilation. `values` (the parameters) and `terms` are graphs over both inputs.

    With `marginalise`, the density is that of the other parameters than `marginalised_names`. The `values` of those
    also depend on the standard normal inputs `noise`, and are exact draws given the position. It also gives
    crossed factors sum-to-zero coordinates.
    """

    def __init__(self, model: Model, recentre: bool = True, marginalise: bool = False) -> None:
        self.model, transformed = model, TransformedModel(model)
        recovery: dict[Node, Node] = {}
        for apply_pass in select_passes(recentre, marginalise):
            transformed, removed = apply_pass(transformed)
            recovery |= removed
        super().__init__({name: transformed.coordinates[name] for name in transformed.model.parameters})
        self.variables = {
            name: parameter.node for name, parameter in model.parameters.items()
        } | model.derived
        self.eliminations = transformed.eliminations
        self.marginalised_names = [name for x in self.eliminations.values() for name in x.mixed.effects]
        self.noise = [node for elimination in self.eliminations.values() for node in elimination.noise]
        self._recovery: dict[Node, Node] = {}
        parents = {
            node: [x for x in find_inputs([value]) if x in recovery] for node, value in recovery.items()
        }
        for node in TopologicalSorter(parents).static_order():
            (self._recovery[node],) = self.substitute_parameters([recovery[node]])
        self.values = {name: self._recovery[parameter.node] for name, parameter in model.parameters.items()}
        parts = self.coordinates.items()
        terms = {TermKey(kind, name): term for name, part in parts for kind, term in part.terms.items()}
        terms |= _get_model_terms(transformed.model) | transformed.terms
        nodes = simplify(self.substitute_parameters([term.log_density for term in terms.values()]))
        self.terms = {key: Term(node, terms[key].weights) for key, node in zip(terms, nodes, strict=True)}

    def __getstate__(self) -> dict[str, object]:
        """Omit the cached graphs and machine code, which cannot be sent to another process. A copy rebuilds them."""
        cached = {name for name, member in vars(Posterior).items() if isinstance(member, cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached}

    def substitute_parameters(self, outputs: Sequence[Node]) -> list[Node]:
        """Rewrite `outputs`, which are graphs over the model's parameters, over the position and the centring."""
        return substitute(outputs, self._recovery)

    @cached_property
    def centring_adapter(self) -> CentringAdapter:
        return CentringAdapter(self.coordinates, self._recovery)

    @cached_property
    def nonlinear_mask(self) -> np.ndarray:
        """Which coordinates are a nonlinear transform, such as a logarithm or logit, of a constrained parameter."""
        is_nonlinear = [
            part.effects is None and not self.terms[TermKey(TermKind.TRANSFORM, name)].log_density.is_constant
            for name, part in self.coordinates.items()
        ]
        return np.repeat(is_nonlinear, [node.size for node in self.free.values()])

    @cached_property
    def log_density(self) -> Node:
        """The sum of `terms`, with all constants and Jacobians, so that its integral is the marginal likelihood."""
        return sum_terms(list(self.terms.values()))

    @cached_property
    def log_prior(self) -> Node:
        """The part of `log_density` that does not come from the likelihood, prior factors included."""
        likelihood_kinds = (TermKind.LIKELIHOOD, TermKind.LIKELIHOOD_FACTOR)
        return sum_terms([term for key, term in self.terms.items() if key.kind not in likelihood_kinds])

    @cached_property
    def _value_and_gradient(self) -> list[Node]:
        log_density = self.log_density
        return [fuse_log_sums(log_density), *gradient(log_density, list(self.free.values()))]

    @cached_property
    def kernel(self) -> Kernel:
        """From (position, centring) to (log density, gradient). NaN, like minus infinity, means zero density."""
        return Kernel(self.inputs, self._value_and_gradient)

    @cached_property
    def cost(self) -> float:
        """The approximate operations per gradient. Decisions use this rather than timings, to be reproducible."""
        return estimate_cost(self._value_and_gradient)

    def value_and_gradient(self, positions: np.ndarray, centring: np.ndarray) -> DensityValues:
        """Return the log density and its gradient at each row of `positions`."""
        centrings = np.broadcast_to(centring, (len(positions), len(centring)))
        results = self.kernel(np.hstack([positions, centrings]))
        return results[:, 0], results[:, 1:]

    def build_outputs(self, nodes: Sequence[Node], centring: np.ndarray) -> list[Node]:
        """Rewrite `nodes`, which are graphs over the parameters, over the position and `noise`, for one `centring`."""
        parts = split_vector(centring, self.centrings)
        constants = {self.centrings[name]: as_node(part) for name, part in parts.items()}
        return substitute(self.substitute_parameters(nodes), constants)

    def constrain(
        self, positions: np.ndarray, centring: np.ndarray, rng: np.random.Generator | None = None
    ) -> dict[str, np.ndarray]:
        """Return the parameters and derived quantities at each row of `positions`.

        Marginalised effects are drawn with `rng`. Without it, they are at their conditional means.
        """
        count, draw_noise = len(positions), np.zeros if rng is None else rng.standard_normal
        inputs = self.bind_inputs(positions, centring) | {
            x: draw_noise((count, *x.shape)) for x in self.noise
        }
        values = GraphFunction(self.build_outputs(list(self.variables.values()), centring), count)(
            inputs, count
        )
        return dict(zip(self.variables, values, strict=True))

    def unconstrain(self, draws: Draws, centring: np.ndarray) -> np.ndarray:
        """Return the position of each of `draws`."""
        parts = split_vector(centring, self.centrings)
        outputs = [x.invert(as_node(parts.get(name, np.zeros(2)))) for name, x in self.coordinates.items()]
        return flatten_points(evaluate_at_draws(self.model, outputs, draws), count_draws(draws))

    def compute_fractions(self, positions: np.ndarray, centring: np.ndarray) -> dict[str, np.ndarray]:
        """Return, for each hierarchy, the mean fraction of each element's precision that is due to the data."""
        nodes = {name: x for y in self.eliminations.values() for name, x in y.build_fractions().items()}
        inputs = self.bind_inputs(positions, centring)
        values = evaluate_batch(self.substitute_parameters(list(nodes.values())), inputs, len(positions))
        marginalised = {name: value.mean(axis=0) for name, value in zip(nodes, values, strict=True)}
        return self.centring_adapter.compute_fractions(positions, centring) | marginalised

    def recentre_positions(
        self, positions: np.ndarray, centring: np.ndarray, sample: slice
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the centring estimated from `positions[sample]`, and all `positions` converted to it."""
        points = positions[sample][:: math.ceil(len(positions[sample]) / _MAX_CURVATURE_POINTS)]
        estimate = self.centring_adapter.estimate_centring(points, centring, self.value_and_gradient)
        return estimate, self.centring_adapter.convert_positions(positions, centring, estimate)


def _get_model_terms(model: Model) -> dict[TermKey, Term]:
    """Return the terms of the observed variables and the factors, with the likelihood tempered."""
    likelihood, terms = model.get_likelihood_terms(), {}
    for name in [*model.observed, *model.factors]:
        if name in likelihood:
            kind = TermKind.LIKELIHOOD if name in model.observed else TermKind.LIKELIHOOD_FACTOR
            log_density, powers = likelihood[name]
            terms[TermKey(kind, name)] = Term(log_density, model.temper * powers)
        else:
            terms[TermKey(TermKind.PRIOR_FACTOR, name)] = Term(model.factors[name].log_density)
    return terms
