"""Replicated data sets, simulated or read by blocks of draws, so that they are never all in memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from bayesvet import distributions as d
from bayesvet.checks.predictive.frequency_weights import get_copy_counts
from bayesvet.checks.predictive.outcome import Outcome, describe_missing_values
from bayesvet.checks.predictive.sample import Sample
from bayesvet.compiler.ir import LANES
from bayesvet.distributions.categorical import LevelDistribution
from bayesvet.errors import DataError, ModelError, OptionError
from bayesvet.fits.fit import Fit
from bayesvet.fits.sources import StoredSource, get_source, take_draws
from bayesvet.fits.survey import refuse_survey_weights
from bayesvet.graph.node import Node
from bayesvet.graph.ops.elementwise import broadcast, square, where
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.models.evaluation import GraphFunction, count_draws, evaluate_at_draws, get_input_values
from bayesvet.models.model import Draws, Model
from bayesvet.models.simulation import sample_distribution
from bayesvet.results.remedy import Advice
from bayesvet.stats.row_blocks import select_evenly
from bayesvet.validation import convert_to_array, validate_integer

DEFAULT_DRAW_COUNT = 4000
ATTACH_MODEL = Advice(
    "Load the fit with model=.",
    "For this check, attach the model in Python, with bv.load(source, model=...).",
)
_EXAMPLE_COUNT_RANGE, _EXAMPLE_ELEMENT_COUNT = (40, 400), 2_000_000
_FIRST_STAGE_SIZE = 2**19  # draws times rows
_MIN_STAGE_DRAW_COUNT, _STAGE_GROWTH = 128, 4

type NodeValues = Mapping[Node, np.ndarray]


def create_seed_sequence(seed: int | None) -> np.random.SeedSequence:
    return np.random.SeedSequence(None if seed is None else validate_integer("seed", seed, 0))


def create_generator(seeds: np.random.SeedSequence, *key: int) -> np.random.Generator:
    """Return the generator of `key`, which does not depend on the order of the calls."""
    return np.random.default_rng(np.random.SeedSequence(seeds.entropy, spawn_key=(*seeds.spawn_key, *key)))


def thin_draws(shape: tuple[int, ...], max_draws: int) -> np.ndarray:
    """Return about `max_draws` evenly spaced flat indices into `shape` (chain, draw), as (chain, draw)."""
    chain_count, chain_length = shape
    thinned_length = math.ceil(validate_integer("draws", max_draws, 2) / chain_count)
    return np.arange(chain_count)[:, None] * chain_length + select_evenly(chain_length, thinned_length)


def plan_draw_counts(shape: tuple[int, ...], row_count: int) -> list[int]:
    """Return the increasing draw counts of a sequential check. The last is all of `shape` (chain, draw).

    Each is a multiple of the number of chains. Small data have only the last, since a pass over them is cheap.
    """
    chain_count, chain_length = shape
    length = math.ceil(max(_FIRST_STAGE_SIZE // max(row_count, 1), _MIN_STAGE_DRAW_COUNT) / chain_count)
    counts = []
    while 2 * length <= chain_length:
        counts.append(chain_count * length)
        length *= _STAGE_GROWTH
    return [*counts, chain_count * chain_length]


class Replicates(ABC):
    """One replicate of `outcome` for each draw. `draw_shape` is (chain, draw), and draws are indexed flat."""

    has_moments = False  # whether samples have a `mean` and an `sd`
    has_theta = True
    has_completed_data = False  # whether the data have imputed values, which differ between draws

    def __init__(self, outcome: Outcome, draw_shape: tuple[int, ...], seeds: np.random.SeedSequence) -> None:
        self.outcome, self.draw_shape, self.seeds = outcome, draw_shape, seeds
        self.draw_count = math.prod(draw_shape)
        self.notes = describe_missing_values(outcome.name, outcome.recorded)

    @abstractmethod
    def generate_samples(self, draw_indices: np.ndarray, rng: np.random.Generator) -> tuple[Sample, Sample]:
        """Return the data and their replicates at `draw_indices`."""

    @cached_property
    def fitted_values(self) -> np.ndarray | None:
        """The expected value of each observation, averaged over a few draws; None if it is unknown."""
        with np.errstate(all="ignore"):
            data, _ = self.generate_samples(
                select_evenly(self.draw_count, LANES), create_generator(self.seeds, 3)
            )
        shape = self.outcome.values.shape
        return None if data.mean is None else np.broadcast_to(data.mean.mean(axis=0), shape)

    @cached_property
    def examples(self) -> tuple[Sample, Sample]:
        """The data and their replicates at a few evenly spaced draws, for plots."""
        count = int(np.clip(_EXAMPLE_ELEMENT_COUNT // self.outcome.values.size, *_EXAMPLE_COUNT_RANGE))
        with np.errstate(all="ignore"):
            return self.generate_samples(
                select_evenly(self.draw_count, count), create_generator(self.seeds, 1)
            )


class StoredReplicates(Replicates):
    """Replicates that were saved with a fit, or that another program simulated."""

    def __init__(
        self, source: StoredSource, name: str, max_draws: int, seeds: np.random.SeedSequence
    ) -> None:
        outcome, shape = read_stored_outcome(source, name), source.get_replicate_shape(name)
        self._source, self._indices = source, thin_draws(shape, max_draws)
        self._theta = {key: values for key, values in source.fit.draws.items() if values.shape[:2] == shape}
        self.has_theta = bool(self._theta)
        super().__init__(outcome, self._indices.shape, seeds)

    def generate_samples(self, draw_indices: np.ndarray, rng: np.random.Generator) -> tuple[Sample, Sample]:
        outcome, indices = self.outcome, self._indices.ravel()[draw_indices]
        stored = self._source.read_replicates(outcome.name, indices).reshape(len(indices), -1)
        replicates = outcome.decode_levels(stored.take(outcome.indices, axis=1).astype(float))

        def read_theta() -> dict[str, np.ndarray]:
            return {name: take_draws(values, indices) for name, values in self._theta.items()}

        build_sample = partial(Sample, shape=outcome.shape, compute_theta=read_theta)
        return build_sample(outcome.values[None]), build_sample(replicates)


def read_stored_outcome(source: StoredSource, name: str) -> Outcome:
    """Return the observations of `name`. Raise unless each has a stored replicate of its own."""
    variable = source.get_variable(name)
    y, replicates = (
        convert_to_array(name, variable.values, DataError),
        source.find_array("posterior_predictive", name),
    )
    if replicates is not None:
        _validate_draws("replicates", replicates, name, y)
    if np.isinf(y).any() or np.isnan(y).all():
        raise DataError(f"`{name}` has infinite values or none; give finite numbers, or NaN if missing.")
    copy_counts = get_copy_counts(name, variable.weights)
    if copy_counts is not None and copy_counts.max() > 1:
        raise OptionError(
            f"`{name}` has frequency weights up to {copy_counts.max():,}, but the fit stores one replicate for "
            "each row.",
            ATTACH_MODEL,
        )
    return Outcome(name, np.atleast_1d(y).astype(float), None, copy_counts, variable.levels)


def build_array_source(
    name: str, observed: object, replicates: ArrayLike | None, log_likelihood: ArrayLike | None = None
) -> StoredSource:
    """Return the source of plain arrays. The last two are (draw, ...) or (chain, draw, ...), and are not copied."""
    y = np.atleast_1d(convert_to_array(name, observed, DataError))
    groups = {"observed_data": {name: y}}
    if replicates is not None:
        groups["posterior_predictive"] = {name: _validate_draws("replicates", replicates, name, y)}
    if log_likelihood is not None:
        groups["log_likelihood"] = {name: _validate_draws("log_likelihood", log_likelihood, name, y)}
    return StoredSource.from_groups(groups)


def _validate_draws(argument: str, values: object, name: str, y: np.ndarray) -> np.ndarray:
    """Return `values` as (chain, draw, *y.shape)."""
    array = convert_to_array(argument, values, DataError)
    draw_ndim = array.ndim - y.ndim
    has_valid_shape = draw_ndim in (1, 2) and array.shape[draw_ndim:] == y.shape
    if not has_valid_shape or math.prod(array.shape[:draw_ndim]) < 2:
        raise DataError(
            f"`{argument}` has shape {array.shape} and `{name}` has shape {y.shape}; `{argument}` needs at least "
            f"two draws, shaped (draw, ...) or (chain, draw, ...) with the shape of `{name}` last."
        )
    return array if draw_ndim == 2 else array[None]


class DistributionEvaluator:
    """Evaluates the arguments of a distribution and, if `moments`, its moments, in one function."""

    def __init__(
        self, distribution: d.Distribution, outcome: Outcome, call_count: int, moments: bool
    ) -> None:
        self.moments = _build_moments(distribution, outcome) if moments else []
        nodes = dict.fromkeys([*distribution.get_argument_nodes(), *self.moments])
        self._outputs = [node for node in nodes if not node.is_constant]
        self._function = GraphFunction(self._outputs, call_count)

    def evaluate_nodes(self, inputs: NodeValues, count: int) -> dict[Node, np.ndarray]:
        return dict(zip(self._outputs, self._function(inputs, count), strict=True))

    def get_mean_and_sd(self, values: NodeValues, count: int) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return them as (draw, observation), or (draw, 1) where all observations share them."""
        if not self.moments:
            return None, None
        mean, variance = (
            np.broadcast_to(node.value, (count, *node.shape)) if node.is_constant else values[node]
            for node in self.moments
        )
        return np.ascontiguousarray(mean.reshape(count, -1)), np.sqrt(variance.reshape(count, -1), order="C")


def _build_moments(distribution: d.Distribution, outcome: Outcome) -> list[Node]:
    """Return the mean and variance, if known. A t distribution without them gives its location and squared scale."""
    try:
        if isinstance(distribution, d.Cauchy):
            mean, variance = distribution.loc, distribution.scale**2
        elif isinstance(distribution, d.StudentT):
            mean = distribution.loc
            variance = where(distribution.df > 2, distribution.variance(), distribution.scale**2)
        elif isinstance(distribution, LevelDistribution) and outcome.level_values is not None:
            probabilities = distribution.probabilities()
            mean = reduce_sum(probabilities * outcome.level_values, -1)
            variance = reduce_sum(probabilities * square(outcome.level_values - mean[..., None]), -1)
        else:
            mean, variance = distribution.mean(), distribution.variance()
    except ModelError:
        return []
    return [node if node.size == 1 else broadcast(node, outcome.shape) for node in (mean, variance)]


class SimulatedReplicates(Replicates):
    """Replicates simulated from `model` at `draws`, or at `new_group_draws` if those are given.

    Without `residuals`, the moments are not computed.
    """

    def __init__(
        self,
        model: Model,
        name: str,
        draws: Draws,
        draw_shape: tuple[int, ...],
        seeds: np.random.SeedSequence,
        *,
        residuals: bool = True,
        new_group_draws: Draws | None = None,
    ) -> None:
        super().__init__(outcome := Outcome.from_model(model, name), draw_shape, seeds)
        assert outcome.distribution is not None
        self.model, self.draws, self.new_group_draws = model, draws, new_group_draws
        self._distribution = outcome.distribution
        self._evaluator = DistributionEvaluator(self._distribution, outcome, self.draw_count, residuals)
        self.has_moments = bool(self._evaluator.moments)
        self._prepare_simulation()

    def _prepare_simulation(self) -> None:
        """Set up whatever else a subclass needs for `_simulate`."""

    def generate_samples(self, draw_indices: np.ndarray, rng: np.random.Generator) -> tuple[Sample, Sample]:
        draws, values, data = self._evaluate_data(self.draws, draw_indices)
        if self.new_group_draws is None:
            return data, self._simulate(draws, values, data, rng)
        return data, self._simulate(*self._evaluate_data(self.new_group_draws, draw_indices), rng)

    def _evaluate_data(self, all_draws: Draws, indices: np.ndarray) -> tuple[Draws, NodeValues, Sample]:
        """Return the draws at `indices`, the distribution's arguments there, and the data with their moments."""
        draws = {name: values[indices] for name, values in all_draws.items()}
        values = self._evaluator.evaluate_nodes(get_input_values(self.model, draws), len(indices))
        mean, sd = self._evaluator.get_mean_and_sd(values, len(indices))
        compute_theta = partial(self._compute_theta, draws)
        return draws, values, Sample(self.outcome.values[None], self.outcome.shape, mean, sd, compute_theta)

    def _simulate(self, draws: Draws, values: NodeValues, data: Sample, rng: np.random.Generator) -> Sample:
        simulated = sample_distribution(self._distribution, values, (count_draws(draws), *data.shape), rng)
        return Sample(self._flatten_replicates(simulated), data.shape, data.mean, data.sd, data.compute_theta)

    def _flatten_replicates(self, simulated: np.ndarray) -> np.ndarray:
        return self.outcome.decode_levels(np.ascontiguousarray(simulated.reshape(len(simulated), -1), float))

    def _compute_theta(self, draws: Draws) -> dict[str, np.ndarray]:
        derived = self.model.derived
        values = evaluate_at_draws(self.model, list(derived.values()), draws) if derived else []
        return self.model.split_named_elements(draws) | dict(zip(derived, values, strict=True))


def get_replicable_names(fit: Fit) -> list[str]:
    """Return the variables of `fit` that can be replicated. Raise `OptionError` if it stores no such pair."""
    refuse_survey_weights(fit, "A predictive check")
    if (names := get_source(fit).replicate_names) or fit.model is not None:
        return names
    if replicated := fit.groups.get("posterior_predictive"):
        raise OptionError(
            f"This fit has replicates of {', '.join(replicated)} but no observed data under those names.",
            Advice("Give bv.load the observed values.", "Give them with --observed."),
        )
    alternative = "or save the fit with posterior predictive draws."
    raise OptionError(
        "This fit has neither its model nor replicates of the data.",
        Advice(f"Load it with model=, {alternative}", f"Name them with --replicates, {alternative}"),
    )
