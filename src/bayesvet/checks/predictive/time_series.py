"""Time series replicated recursively, each from its own past.

In a fit, the lags of a series are constants. So the model function is traced again with a graph variable in place of
the argument that holds the series, and the rows are simulated in order.
"""

from dataclasses import dataclass

import numpy as np

from bayesvet.checks.predictive.replicates import DistributionEvaluator, NodeValues, SimulatedReplicates
from bayesvet.checks.predictive.sample import Sample
from bayesvet.distributions.base import Distribution
from bayesvet.errors import BayesvetError, LimitError, ModelError
from bayesvet.graph.evaluate import evaluate
from bayesvet.graph.node import Node, constant, find_inputs, substitute, variable
from bayesvet.models.evaluation import count_draws, get_input_values
from bayesvet.models.model import Draws, Model
from bayesvet.models.simulation import sample_distribution
from bayesvet.models.tracing import trace_model

MAX_STEP_COUNT = 1000
_RELATIVE_TOLERANCE = 1e-13


@dataclass(frozen=True, eq=False)
class Series:
    """`distribution` depends on the parameters and on `node`, the series, which is observed from `start` on."""

    node: Node
    values: np.ndarray
    start: int
    distribution: Distribution


def find_series(model: Model, name: str) -> Series | None:
    """Return the argument that ends with the observed values of `name`, if their distribution depends on it."""
    for argument, values in model.metadata.responses[name].series.items():
        node = variable(argument, values.shape)
        try:
            distribution = _trace_distribution(model, name, {argument: node})
        except BayesvetError:
            continue
        if node in set(find_inputs(distribution.get_argument_nodes())):
            return Series(node, values, len(values) - len(model.observed[name].value), distribution)
    return None


def _trace_distribution(model: Model, name: str, arguments: dict[str, Node]) -> Distribution:
    """Return the distribution of `name` with `arguments` replaced, in terms of the parameters of `model`."""
    traced = Model(model.name, function=model.function, arguments=model.arguments | arguments)
    traced = trace_model(traced, predicting=True)
    parameters = {parameter.node: model.parameters[key].node for key, parameter in traced.parameters.items()}
    return traced.observed[name].distribution.map_arguments(lambda node, _: substitute([node], parameters)[0])


class RecursiveReplicates(SimulatedReplicates):
    """Values of the series before its first observed row are kept."""

    def _prepare_simulation(self) -> None:
        name, step_count = self.outcome.name, self.outcome.shape[0] if self.outcome.shape else 0
        if self.outcome.copy_counts is not None:
            raise ModelError(f'`{name}` has weights other than 1, so it is no series; use past="observed".')
        if (series := find_series(self.model, name)) is None:
            raise ModelError(
                f"`{name}` has no traceable dependence on its own past. Pass the whole series as one argument of a "
                "model function, and compute the lags there, by slices or bv.scan."
            )
        self._series = series
        self._validate_causality({node: x[0] for node, x in get_input_values(self.model, self.draws).items()})
        hierarchy = series.distribution.hierarchy()
        noise_inputs = (
            None if hierarchy is None else set(find_inputs(hierarchy.standard.get_argument_nodes()))
        )
        self._is_location_scale = noise_inputs is not None and series.node not in noise_inputs
        if not self._is_location_scale and step_count > MAX_STEP_COUNT:
            raise LimitError(
                f"`{name}` has {step_count:,} steps, and the limit for replicating such a series from its own past "
                f'is {MAX_STEP_COUNT:,}; use past="observed".'
            )
        self._series_evaluator = DistributionEvaluator(
            series.distribution, self.outcome, self.draw_count * step_count, self.has_moments
        )

    def _validate_causality(self, draw: NodeValues) -> None:
        """Raise `ModelError` if shifting the second half of the series changes the density of the first."""
        series, middle = self._series, len(self.outcome.recorded) // 2
        shifted = series.values.copy()
        shifted[series.start + middle :] += 1
        density = series.distribution.log_density(constant(self.outcome.recorded))
        before, after = (evaluate([density], {**draw, series.node: x})[0] for x in (series.values, shifted))
        if not np.allclose(before[: middle + 1], after[: middle + 1], rtol=1e-10, equal_nan=True):
            raise ModelError(
                f"The distribution of a row of `{self.outcome.name}` depends on that row or on later ones, as through "
                "the mean of the series; pass such a summary as a separate argument."
            )

    def _simulate(self, draws: Draws, values: NodeValues, data: Sample, rng: np.random.Generator) -> Sample:
        series, count, evaluator = self._series, count_draws(draws), self._series_evaluator
        paths = np.repeat(series.values[None], count, axis=0)
        inputs, rows = get_input_values(self.model, draws) | {series.node: paths}, paths[:, series.start :]
        (self._iterate_to_fixed_point if self._is_location_scale else self._simulate_steps)(inputs, rows, rng)
        mean, sd = evaluator.get_mean_and_sd(evaluator.evaluate_nodes(inputs, count), count)
        return Sample(self._flatten_replicates(rows), data.shape, mean, sd, data.compute_theta)

    def _simulate_steps(self, inputs: NodeValues, rows: np.ndarray, rng: np.random.Generator) -> None:
        """Fill `rows`, a view of the series in `inputs`, one step at a time."""
        distribution, (count, step_count) = self._series.distribution, rows.shape[:2]
        batch_ndim = rows.ndim - 1 - distribution.support.event_ndim
        rowwise: list[Node] = []

        def collect_rowwise(node: Node, event_ndim: int) -> None:
            if node.ndim - event_ndim == batch_ndim and len(node) == step_count:
                rowwise.append(node)

        distribution.map_arguments(collect_rowwise)
        constants = {node: node.value[None] for node in rowwise if node.is_constant}
        for step in range(step_count):
            values = self._series_evaluator.evaluate_nodes(inputs, count) | constants
            values |= {node: values[node][:, step : step + 1] for node in rowwise}
            rows[:, step] = sample_distribution(distribution, values, (count, 1, *rows.shape[2:]), rng)[:, 0]

    def _iterate_to_fixed_point(self, inputs: NodeValues, rows: np.ndarray, rng: np.random.Generator) -> None:
        """Fill `rows` for a location-scale family, by solving y = loc(y) + scale(y) e with the noise e fixed.

        After k iterations the first k rows are exact, and a series with a short memory converges much sooner.
        """
        seed = rng.integers(2**63)
        for _ in range(rows.shape[1]):
            values = self._series_evaluator.evaluate_nodes(inputs, len(rows))
            updated = sample_distribution(
                self._series.distribution, values, rows.shape, np.random.default_rng(seed)
            )
            change = np.abs(updated - rows).max()
            rows[:] = updated
            if change <= _RELATIVE_TOLERANCE * np.abs(updated).max(axis=1).min():
                break
