"""The likelihood of each row as a function of its linear predictor eta, with the other parameters held fixed.

Derivatives come from the graph, so every family and link has them. Arrays have a trailing batch axis: eta is
(row, channel, batch), where only a categorical response has several channels, and responses are (row, batch).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import ndtri

from bayesvet.distributions import Distribution
from bayesvet.errors import ModelError
from bayesvet.graph.analysis.row_dependence import select_rows
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.evaluate import evaluate_lanes
from bayesvet.graph.node import Node, constant, find_dependents, sort_nodes, substitute, variable
from bayesvet.graph.ops.elementwise import broadcast, strip_broadcast
from bayesvet.models.evaluation import evaluate_in_blocks
from bayesvet.models.metadata import ResponseKind, get_response_kind
from bayesvet.models.model import Draws, Model
from bayesvet.models.simulation import sample_distribution

# The arguments that can set the mean, in order of preference.
MEAN_ARGUMENTS = ("loc", "log_mean", "logit", "eta", "mean_", "p", "rate", "a")
_INFORMATION_REPLICATE_COUNT = 48
_MAX_NORMAL_SCORE = 8.0
_AUXILIARY_MULTIPLIERS = 2.0 ** np.array([0, -0.1, 0.1, -0.2, 0.2, -0.35, 0.35, -0.6, 0.6, -1, 1, 2])


def unwrap_distribution(distribution: Distribution) -> Distribution:
    """Return the distribution inside any censoring, truncation, inflation or hurdle."""
    while len(components := list(distribution.components)) == 1:
        distribution = components[0]
    return distribution


class _Graphs:
    """The graphs of `distribution` in the input nodes `predictors`. Each is built on first use."""

    def __init__(self, distribution: Distribution, predictors: Sequence[Node], y: np.ndarray) -> None:
        self.distribution, self.predictors = distribution, list(predictors)
        self.y, self.response = constant(y), variable("y", y.shape)
        self.observed_density = broadcast(distribution.log_density(self.y), y.shape)
        self.observed_scores = gradient(self.observed_density, self.predictors)

    @cached_property
    def density(self) -> Node:
        return broadcast(self.distribution.log_density(self.response), self.y.shape)

    @cached_property
    def accepts_responses(self) -> bool:
        """Whether `density` exists. A baseline hazard, for example, is tabulated at the observed times alone."""
        try:
            return self.density is not None
        except ModelError:
            return False

    @cached_property
    def scores(self) -> list[Node]:
        return gradient(self.density, self.predictors)

    @cached_property
    def curvature(self) -> Node:
        return gradient(self.scores[0], self.predictors[:1])[0]

    @cached_property
    def observed_curvature(self) -> Node:
        return gradient(self.observed_scores[0], self.predictors[:1])[0]

    @cached_property
    def tails(self) -> list[Node]:
        """log Pr(Y <= y), log Pr(Y > y) and log Pr(Y = y); empty if the distribution has no CDF."""
        try:
            return [*self.distribution.log_tail_probabilities(self.y), self.distribution.log_mass(self.y)]
        except ModelError:
            return []


@dataclass(frozen=True, eq=False)
class RowLikelihood:
    """`auxiliaries` holds the value of each input of the distribution apart from eta, such as sigma."""

    graphs: _Graphs
    auxiliaries: Mapping[Node, np.ndarray]

    @classmethod
    def from_model(
        cls,
        model: Model,
        name: str,
        distribution: Distribution,
        nodes: Sequence[Node],
        draws: Draws,
        rows: np.ndarray,
    ) -> Self:
        """Return the likelihood of the `rows` of the response `name`, whose linear predictors are `nodes`.

        Scalar auxiliaries are fixed at their posterior medians, and arrays at their means.
        """
        y = model.observed[name].value
        predictors = [variable("eta", y.shape) for _ in nodes]
        distribution = _substitute(
            distribution, dict(zip(map(strip_broadcast, nodes), predictors, strict=True))
        )
        arguments = distribution.get_argument_nodes()
        dependents = find_dependents(order := sort_nodes(arguments), predictors)
        if dependents.isdisjoint(arguments):
            raise ModelError(
                f"The likelihood of `{name}` does not depend on its linear predictor row by row."
            )
        operands = [*arguments, *(arg for node in order if node in dependents for arg in node.args)]
        fixed = [
            strip_broadcast(node) for node in operands if not node.is_constant and node not in dependents
        ]
        values = _summarise_nodes(model, list(dict.fromkeys(fixed)), draws)
        inputs = {node: variable("auxiliary", node.shape) for node in values}
        selected = {node: variable("eta", rows.shape) for node in predictors}
        auxiliaries = {}
        for node, value in values.items():
            key = inputs[node]
            if node.shape[:1] == y.shape:
                value = value[rows]
                key = selected[inputs[node]] = variable("auxiliary", value.shape)
            auxiliaries[key] = value
        distribution = _substitute(distribution, inputs).map_arguments(
            lambda node, event_ndim: (
                select_rows([node], rows, selected)[0]
                if node.ndim > event_ndim and len(node) == len(y)
                else node
            )
        )
        return cls(_Graphs(distribution, [selected[node] for node in predictors], y[rows]), auxiliaries)

    @classmethod
    def from_distribution(cls, distribution: Distribution, predictor: Node, y: np.ndarray) -> Self:
        """Return the likelihood of a `distribution` whose only input is `predictor`."""
        return cls(_Graphs(distribution, [predictor], y), {})

    @property
    def distribution(self) -> Distribution:
        return self.graphs.distribution

    @property
    def y(self) -> np.ndarray:
        return self.graphs.y.value

    @cached_property
    def kind(self) -> ResponseKind:
        return get_response_kind(self.distribution)

    @property
    def is_discrete(self) -> bool:
        return self.distribution.support.discrete

    @property
    def level_count(self) -> int:
        """The number of levels of a binary, ordinal or categorical response, and otherwise 0."""
        high = self.distribution.support.high
        has_levels = self.kind in ("binary", "ordinal", "categorical") and high is not None
        return int(high.value.max()) + 1 if has_levels and high is not None else 0

    @property
    def has_dispersion(self) -> bool:
        """Whether the innermost distribution has a free parameter besides its mean."""
        inner = unwrap_distribution(self.distribution)
        return not self.level_count and sum(not node.is_constant for node in inner.get_argument_nodes()) > 1

    def _bind(self, eta: np.ndarray) -> dict[Node, np.ndarray]:
        inputs = {node: value[..., None] for node, value in self.auxiliaries.items()}
        return inputs | {node: eta[:, index] for index, node in enumerate(self.graphs.predictors)}

    def _evaluate(self, outputs: Sequence[Node], eta: np.ndarray, y: np.ndarray | None = None) -> np.ndarray:
        """Return the row-shaped `outputs` as (row, output, batch)."""
        inputs = self._bind(eta)
        shape = len(eta), eta.shape[-1] if y is None else max(eta.shape[-1], y.shape[-1])
        values = evaluate_lanes(outputs, inputs if y is None else inputs | {self.graphs.response: y})
        return np.stack([np.broadcast_to(value, shape) for value in values], axis=1)

    def compute_log_density(self, eta: np.ndarray, y: np.ndarray | None = None) -> np.ndarray:
        """Return the log likelihood of `y`, or of the data, as (row, batch)."""
        return self._evaluate([self.graphs.observed_density if y is None else self.graphs.density], eta, y)[
            :, 0
        ]

    def compute_scores(self, eta: np.ndarray, y: np.ndarray | None = None) -> np.ndarray:
        """Return d, the derivative in eta of the log likelihood of `y` or of the data, as (row, channel, batch)."""
        return self._evaluate(self.graphs.observed_scores if y is None else self.graphs.scores, eta, y)

    def compute_mean(self, eta: np.ndarray) -> np.ndarray:
        """Return the expected response at one `eta`."""
        return self._evaluate([broadcast(self.distribution.mean(), self.y.shape)], eta)[:, 0, 0]

    def compute_level_probabilities(self, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each level's probability (row, level) and score (row, channel, level), at one `eta`."""
        levels = np.broadcast_to(np.arange(float(self.level_count)), (len(eta), self.level_count))
        values = self._evaluate([self.graphs.density, *self.graphs.scores], eta, levels)
        return np.exp(values[:, 0]), np.nan_to_num(values[:, 1:], posinf=0, neginf=0)

    def compute_information(self, eta: np.ndarray) -> np.ndarray:
        """Return the expected information about one `eta`, as (row, channel, channel).

        It is a sum over the levels if there are any, and otherwise the mean of -h over simulated responses. Where
        other responses have no density, it is the observed -h, averaged over rows of similar eta.
        """
        if self.level_count:
            probabilities, scores = self.compute_level_probabilities(eta)
            return np.einsum("il,ijl,ikl->ijk", probabilities, scores, scores)
        if not self.graphs.accepts_responses:
            observed, order = (
                -self._evaluate([self.graphs.observed_curvature], eta).ravel(),
                np.argsort(eta.ravel()),
            )
            bins = np.array_split(order, int(np.clip(len(eta) // 100, 1, 10)))
            centres, averages = ([values[rows].mean() for rows in bins] for values in (eta, observed))
            return np.interp(eta, centres, averages)
        rng, curvature = np.random.default_rng(0), [self.graphs.curvature]
        pair = -self._evaluate(curvature, eta, np.column_stack([self.y, self.simulate(eta, 1, rng)]))
        if np.allclose(pair[..., 0], pair[..., 1], rtol=1e-9, atol=0):  # as under a canonical link
            return pair[..., :1]
        replicates = self.simulate(eta, _INFORMATION_REPLICATE_COUNT, rng)
        values = self._evaluate([*curvature, *self.graphs.scores], eta, replicates)
        values = np.nan_to_num(values, posinf=0, neginf=0)
        means, noise = (
            -values[:, 0].mean(axis=1),
            values[:, 0].var(axis=1, ddof=1).mean() / replicates.shape[1],
        )
        if means.var() < 1.3 * noise:  # The information of a location family is the same in every row.
            return np.full((len(eta), 1, 1), means.mean())
        return np.maximum(means, 0.5 * np.square(values[:, 1]).mean(axis=1))[:, None, None]

    def simulate(self, eta: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` responses for each row at one `eta`, as (row, count)."""
        nodes = [node for node in self.distribution.get_argument_nodes() if not node.is_constant]
        inputs = self._bind(eta)
        values = {
            node: np.broadcast_to(value[..., 0], node.shape)[None]
            for node, value in zip(nodes, evaluate_lanes(nodes, inputs), strict=True)
        }
        replicates = sample_distribution(self.distribution, values, (count, len(eta)), rng)
        return np.ascontiguousarray(replicates.T, dtype=float)

    def compute_normal_scores(self, eta: np.ndarray, is_randomised: bool = True) -> np.ndarray | None:
        """Return the quantile residuals (Dunn and Smyth 1996) at one `eta`, or None if there is no CDF.

        Where the response has a point mass, they are randomised, or else those of the mid-p-value.
        """
        if not self.graphs.tails:
            return None
        lower, upper, mass = np.exp(self._evaluate(self.graphs.tails, eta)[..., 0].T)
        moved_mass = mass * (np.random.default_rng(0).random(len(eta)) if is_randomised else 0.5)
        lower, upper = np.maximum(lower - moved_mass, 0), upper + moved_mass
        scores = np.where(lower < upper, ndtri(lower), -ndtri(upper))
        return np.nan_to_num(scores, posinf=_MAX_NORMAL_SCORE, neginf=-_MAX_NORMAL_SCORE)

    def list_scalar_auxiliaries(self) -> list[Node]:
        return [node for node in self.auxiliaries if node.size == 1]

    def scale_auxiliary(self, node: Node, multiplier: float) -> Self:
        return replace(self, auxiliaries={**self.auxiliaries, node: self.auxiliaries[node] * multiplier})

    def update_auxiliaries(self, eta: np.ndarray, is_active: np.ndarray) -> tuple[Self, float]:
        """Return a copy whose scalar auxiliaries better fit the active rows, and its log likelihood.

        The log likelihood is averaged over the batch of `eta`.
        """
        likelihood, point_count, total = self, eta.shape[-1], None
        points = np.tile(eta, len(_AUXILIARY_MULTIPLIERS))
        for node in self.list_scalar_auxiliaries():
            values = likelihood.auxiliaries[node][..., None] * np.repeat(_AUXILIARY_MULTIPLIERS, point_count)
            (densities,) = evaluate_lanes(
                [self.graphs.observed_density], likelihood._bind(points) | {node: values}
            )
            totals = (
                np.nan_to_num(densities[is_active].sum(axis=0), nan=-np.inf)
                .reshape(-1, point_count)
                .mean(axis=1)
            )
            likelihood, total = (
                likelihood.scale_auxiliary(node, _AUXILIARY_MULTIPLIERS[totals.argmax()]),
                totals.max(),
            )
        return likelihood, float(
            self.compute_log_density(eta)[is_active].sum() / point_count if total is None else total
        )


def _substitute(distribution: Distribution, replacements: Mapping[Node, Node]) -> Distribution:
    arguments = distribution.get_argument_nodes()
    replaced = dict(zip(arguments, substitute(arguments, replacements), strict=True))
    return distribution.map_arguments(lambda node, _: replaced[node])


def _summarise_nodes(model: Model, nodes: Sequence[Node], draws: Draws) -> dict[Node, np.ndarray]:
    """Return the posterior median of each scalar of `nodes`, and the mean of each array."""
    parts: dict[Node, list[np.ndarray]] = {node: [] for node in nodes}
    draw_count = 0
    for block, values in evaluate_in_blocks(model, nodes, draws) if nodes else ():
        draw_count = block.stop
        for node, value in zip(nodes, values, strict=True):
            parts[node] = [*parts[node], value] if node.size == 1 else [value.sum(axis=0) + sum(parts[node])]
    return {
        node: np.asarray(np.median(np.concatenate(part), axis=0) if node.size == 1 else part[0] / draw_count)
        for node, part in parts.items()
    }
