"""Observed data, log likelihoods, replicates and log priors of a fit: computed by its model, or read from arrays.

Draws are indexed flat, with the chains concatenated. No method returns a whole draws-by-rows matrix. Pointwise log
likelihoods are those of one observation, without weights or tempering.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from bayesvet.errors import DataError, OptionError
from bayesvet.fits.record import FitRecord, Groups
from bayesvet.graph.elements import select_elements
from bayesvet.graph.node import Node, Shape, as_node
from bayesvet.graph.ops.elementwise import add
from bayesvet.graph.passes.simplification import fuse_log_sums, simplify
from bayesvet.graph.passes.weighted_sums import optimise_sum
from bayesvet.models.censoring import impute_censoring_limits
from bayesvet.models.evaluation import (
    BLOCK_ELEMENTS,
    RowFunction,
    Rows,
    evaluate_at_draws,
    evaluate_in_blocks,
    evaluate_log_priors,
    split_rows_evenly,
)
from bayesvet.models.model import Draws, Model
from bayesvet.models.simulation import sample_blocks, sample_distribution
from bayesvet.stats.row_blocks import copy_rows

# The stored group, and its variable, for correlated rows, whose pointwise log likelihoods do not sum to the total.
JOINT_LIKELIHOOD = "joint_log_likelihood"

type DrawBlocks = Iterator[tuple[slice, np.ndarray]]  # consecutive draws, and values (draw, ...) at them


@dataclass(frozen=True, eq=False)
class ObservedData:
    """The description of one observed variable.

    Attributes:
        shape: that of the pointwise log likelihood. A vector outcome's `values` have further axes.
        values: the data as modelled (indices into `levels`, if there are any), or None if they are not stored.
        original: the response before its transformation to `values`, or None if there is none.
        weights: the frequency weights, or None.
        mask: the fraction of each weight that cross-validation retains, or None.
        labels: for each axis of `shape`, its coordinate labels, or None if it has none.
        row_positions: the indices of a regression's rows in its table, or None.
        are_labels_withheld: whether a saved fit has replaced the table's labels by `row_positions`.
    """

    name: str
    shape: Shape
    values: np.ndarray | None
    original: np.ndarray | None
    levels: tuple[str, ...]
    weights: np.ndarray | None
    mask: np.ndarray | None
    temper: float
    dims: tuple[str, ...]
    labels: tuple[np.ndarray | None, ...]
    row_positions: np.ndarray | None
    are_labels_withheld: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def effective_weights(self) -> np.ndarray:
        """`weights * mask`, broadcast to `shape`."""
        return np.broadcast_to(
            math.prod(x for x in (self.weights, self.mask, 1.0) if x is not None), self.shape
        )

    @property
    def powers(self) -> np.ndarray:
        """The exponent of each element's likelihood in the posterior: `temper * weights * mask`."""
        return self.temper * self.effective_weights


class ElementReader(NamedTuple):
    """`read` maps a slice of flat indices to a new array (element, draw). `blocks` partition the indices."""

    read: Callable[[slice], np.ndarray]
    blocks: list[slice]


class PredictiveBlock(NamedTuple):
    log_likelihood: np.ndarray  # (draw, element)
    replicates: np.ndarray  # (draw, element, component); only a vector outcome has several components


type PredictiveReader = Callable[[Rows, np.random.Generator], PredictiveBlock]


class Source(ABC):
    """The interface of `ModelSource` and `StoredSource`. Its readers may be called from several threads.

    Attributes:
        likelihood_names: the variables that have a pointwise log likelihood.
        replicate_names: the variables that have both observed values and replicates.
        log_ratios: log posterior - log approximation at each draw of an approximate fit; otherwise None.
    """

    model: Model | None = None
    likelihood_names: list[str]
    replicate_names: list[str]

    def __init__(self, fit: FitRecord) -> None:
        self.fit, self.temper = fit, fit.temper
        self.log_ratios = np.ravel(fit.stats["log_weight"]) if "log_weight" in fit.stats else None

    @abstractmethod
    def get_variable(self, name: str) -> ObservedData:
        """Describe one of `likelihood_names` or `replicate_names`."""

    def get_replicate_shape(self, name: str) -> tuple[int, int]:
        """Return (chain, draw) of the replicates of `name`. Stored replicates may be thinned."""
        return self.fit.shape

    @abstractmethod
    def build_likelihood_reader(self, name: str) -> ElementReader:
        """Return a reader of the pointwise log likelihood of `name` at all draws."""

    @abstractmethod
    def build_predictive_reader(
        self, name: str, draw_indices: np.ndarray, row_count: int
    ) -> PredictiveReader:
        """Return a reader, at `draw_indices`, of at most `row_count` indices along the first axis of `name`."""

    @abstractmethod
    def iterate_log_likelihood(self, name: str) -> DrawBlocks:
        """Yield the pointwise log likelihood of `name`, by blocks of draws."""

    @abstractmethod
    def compute_total_log_likelihood(self) -> np.ndarray:
        """Return the log likelihood of all the data at each draw, weighted and tempered as in the posterior."""

    @abstractmethod
    def compute_log_priors(self) -> dict[str, np.ndarray]:
        """Return the available log priors as (draw, term). A single term may be the sum over a prior's elements."""


class ModelSource(Source):
    model: Model

    def __init__(self, fit: FitRecord, model: Model | None = None) -> None:
        """`model` replaces that of `fit`, and must have the same posterior, as it does with weights expanded."""
        super().__init__(fit)
        self.model = model or fit.require_model("This")
        self.likelihood_names = self.replicate_names = list(self.model.observed)

    def select_draws(self, draw_indices: np.ndarray) -> Draws:
        """Return the draws at the increasing `draw_indices`. If those are all, they are not copied."""
        selection = slice(None) if len(draw_indices) == math.prod(self.fit.shape) else draw_indices
        return {name: values[selection] for name, values in self.fit.parameter_draws.items()}

    def get_variable(self, name: str) -> ObservedData:
        y = self.model.observed[name]
        axes, response = _get_axes(self.model, name, y.shape), self.model.metadata.responses[name]
        origin = response.row_positions, response.are_labels_withheld
        return ObservedData(
            name, y.shape, y.value, y.original, y.levels, y.weights, y.mask, self.temper, *axes, *origin
        )

    def build_likelihood_reader(self, name: str) -> ElementReader:
        return self.build_graph_reader(self.model.observed[name].log_likelihood)

    def build_graph_reader(self, graph: Node) -> ElementReader:
        """Return a reader of any `graph` over the parameters, such as a pointwise score."""
        model, draws = self.model, self.fit.parameter_draws
        blocks = split_rows_evenly(graph.size, math.prod(self.fit.shape))
        if graph.ndim == 1 and blocks:
            return ElementReader(RowFunction(model, graph, draws, blocks[0].stop), blocks)

        def read_elements(block: slice) -> np.ndarray:
            selected = select_elements(graph, np.arange(block.start, block.stop))
            return RowFunction(model, selected, draws)(slice(None))

        return ElementReader(read_elements, blocks)

    def build_predictive_reader(
        self, name: str, draw_indices: np.ndarray, row_count: int
    ) -> PredictiveReader:
        observed, draws, draw_count = (
            self.model.observed[name],
            self.select_draws(draw_indices),
            len(draw_indices),
        )
        distribution, shape = observed.conditional_distribution, observed.shape or (1,)
        is_rowwise: dict[Node, bool] = {}

        def classify_argument(node: Node, event_ndim: int) -> None:
            is_rowwise[node] = node.ndim - event_ndim == len(shape) and node.shape[0] == shape[0]

        distribution.map_arguments(classify_argument)
        build_function = partial(RowFunction, self.model, draws=draws, block_length=row_count)
        read_log_likelihood = build_function(observed.log_likelihood)
        shared = [node for node in is_rowwise if not is_rowwise[node] and not node.is_constant]
        shared_values = (
            dict(zip(shared, evaluate_at_draws(self.model, shared, draws), strict=True)) if shared else {}
        )
        functions = {
            node: build_function(node) for node in is_rowwise if is_rowwise[node] and not node.is_constant
        }
        constants = [node for node in is_rowwise if is_rowwise[node] and node.is_constant]

        row_indices = np.arange(shape[0])

        def read_rows(rows: Rows, rng: np.random.Generator) -> PredictiveBlock:
            leading_shape = (draw_count, len(row_indices[rows]))
            values = shared_values | {node: node.value[None, rows] for node in constants}
            for node, function in functions.items():
                values[node] = function(rows).T.reshape(*leading_shape, *node.shape[1:])
            log_likelihood = read_log_likelihood(rows).T
            replicates = sample_distribution(
                distribution, values, leading_shape + shape[1:] + distribution.event_shape, rng
            )
            return PredictiveBlock(log_likelihood, replicates.reshape(*log_likelihood.shape, -1))

        return read_rows

    def iterate_log_likelihood(self, name: str) -> DrawBlocks:
        blocks = evaluate_in_blocks(
            self.model, [self.model.observed[name].log_likelihood], self.fit.parameter_draws
        )
        return ((block, values) for block, (values,) in blocks)

    def iterate_replicates(self, name: str, rng: np.random.Generator) -> DrawBlocks:
        """Yield one replicate of `name` for each draw, by blocks of draws."""
        y = impute_censoring_limits(self.model).observed[name]
        blocks = sample_blocks(self.model, y.distribution, y.value.shape, self.fit.parameter_draws, rng)
        return ((block, values) for block, values, _ in blocks)

    def compute_total_log_likelihood(self) -> np.ndarray:
        terms = self.model.get_likelihood_terms().values()
        sums = (optimise_sum(simplify([term.log_density])[0], term.powers) for term in terms)
        graph = self.temper * fuse_log_sums(reduce(add, sums, as_node(0.0)))
        return evaluate_at_draws(self.model, [graph], self.fit.parameter_draws)[0]

    def compute_log_priors(self) -> dict[str, np.ndarray]:
        return {
            name: total[:, None]
            for name, total in evaluate_log_priors(self.model, self.fit.parameter_draws).items()
        }


class StoredSource(Source):
    """Reads `fit.groups`: `observed_data`, `weights` and `masks`, and the groups (chain, draw, ...) of ArviZ."""

    def __init__(self, fit: FitRecord) -> None:
        super().__init__(fit)
        self.likelihood_names = list(self._get_group("log_likelihood"))
        observed_data = self._get_group("observed_data")
        self.replicate_names = [
            name for name in self._get_group("posterior_predictive") if name in observed_data
        ]

    @classmethod
    def from_groups(cls, groups: Groups) -> StoredSource:
        """Return the source of plain arrays, which belong to no fit."""
        return cls(FitRecord({}, groups=groups))

    def _get_group(self, group: str) -> dict[str, np.ndarray]:
        return self.fit.groups.get(group, {})

    def find_array(self, group: str, name: str) -> np.ndarray | None:
        """Return the array `name` of `group`, or None.

        A single log likelihood, such as Stan's `log_lik`, is paired with the only outcome of its shape.
        """
        if name not in self._get_group(group) and len(self.likelihood_names) == 1:
            ((likelihood_name, log_likelihood),) = self._get_group("log_likelihood").items()
            outcomes = self._get_group("observed_data")
            matches = [
                key for key, values in outcomes.items() if np.shape(values) == log_likelihood.shape[2:]
            ]
            if len(matches) == 1 and likelihood_name not in outcomes:
                name = {likelihood_name: matches[0], matches[0]: likelihood_name}.get(name, name)
        return self._get_group(group).get(name)

    def get_variable(self, name: str) -> ObservedData:
        values, weights, mask = (
            self.find_array(group, name) for group in ("observed_data", "weights", "masks")
        )
        log_likelihood = self.find_array("log_likelihood", name)
        shape = np.shape(np.asarray(values)) if log_likelihood is None else log_likelihood.shape[2:]
        levels, axes = tuple(self.fit.levels.get(name, ())), _get_axes(self.fit, name, shape)
        origin: tuple[np.ndarray | None, bool] = None, False
        if (provenance := self.fit.provenance) and (regression := provenance.regression):
            positions = (self.fit.coords | provenance.row_positions)[regression["row_dim"]]
            origin = positions, regression["are_labels_withheld"]
        return ObservedData(name, shape, values, None, levels, weights, mask, self.temper, *axes, *origin)

    def get_replicate_shape(self, name: str) -> tuple[int, int]:
        return self._get_group("posterior_predictive")[name].shape[:2]

    def read_replicates(self, name: str, draw_indices: np.ndarray) -> np.ndarray:
        """Return the replicates of `name` as (draw, ...)."""
        return take_draws(self._get_group("posterior_predictive")[name], draw_indices)

    def build_likelihood_reader(self, name: str) -> ElementReader:
        array = self._get_group("log_likelihood")[name]
        draw_count = math.prod(array.shape[:2])
        blocks = split_rows_evenly(math.prod(array.shape[2:]), draw_count, BLOCK_ELEMENTS // 8)
        return ElementReader(lambda block: copy_rows(array, block).reshape(-1, draw_count), blocks)

    def build_predictive_reader(
        self, name: str, draw_indices: np.ndarray, row_count: int
    ) -> PredictiveReader:
        replicates, log_likelihood = (
            self.find_array(x, name) for x in ("posterior_predictive", "log_likelihood")
        )
        if self._get_group(JOINT_LIKELIHOOD):
            raise OptionError(
                f"`{name}` has correlated errors, so its LOO-PIT needs the model; load it with model=."
            )
        if replicates is None or log_likelihood is None:
            raise OptionError(
                f"LOO-PIT of `{name}` needs a fit with its model, or else both replicates and a pointwise log "
                "likelihood."
            )
        if replicates.shape[: log_likelihood.ndim] != log_likelihood.shape:
            raise DataError(
                f"The replicates have shape {replicates.shape} and the log likelihood {log_likelihood.shape}; "
                "both must come from the same draws and rows."
            )
        arrays = [x[:, :, None] if log_likelihood.ndim == 2 else x for x in (log_likelihood, replicates)]

        def read_rows(rows: Rows, rng: np.random.Generator) -> PredictiveBlock:
            pointwise, values = (take_draws(array[:, :, rows], draw_indices) for array in arrays)
            pointwise = pointwise.reshape(len(draw_indices), -1)
            return PredictiveBlock(pointwise, values.reshape(*pointwise.shape, -1))

        return read_rows

    def iterate_log_likelihood(self, name: str) -> DrawBlocks:
        array = self._get_group("log_likelihood")[name]
        for block in split_rows_evenly(math.prod(array.shape[:2]), math.prod(array.shape[2:])):
            yield block, take_draws(array, np.arange(block.start, block.stop))

    def compute_total_log_likelihood(self) -> np.ndarray:
        if joint := self._get_group(JOINT_LIKELIHOOD):
            return joint[JOINT_LIKELIHOOD].ravel()
        totals = []
        for name in self.likelihood_names:
            powers = self.get_variable(name).powers.ravel()
            is_used = powers > 0  # Any other element may have a log likelihood of minus infinity.
            blocks = (values.reshape(len(values), -1) for _, values in self.iterate_log_likelihood(name))
            totals.append(np.concatenate([np.where(is_used, values, 0) @ powers for values in blocks]))
        return np.sum(totals, axis=0)

    def compute_log_priors(self) -> dict[str, np.ndarray]:
        """Without the group `log_prior`, use the total that brms saves as `lprior`."""
        stored = self._get_group("log_prior") or {
            name: self.fit[name] for name in ["lprior"] if name in self.fit
        }
        return {
            name: np.asarray(x, dtype=float).reshape(math.prod(x.shape[:2]), -1) for name, x in stored.items()
        }


def get_source(fit: FitRecord) -> ModelSource | StoredSource:
    """Return the source of `fit`: its model if it has one, and otherwise its stored groups."""
    return StoredSource(fit) if fit.model is None else ModelSource(fit)


def take_draws(values: np.ndarray, draw_indices: np.ndarray) -> np.ndarray:
    """Return `values` (chain, draw, ...) at the flat `draw_indices`, as (draw, ...)."""
    return values[np.divmod(draw_indices.ravel(), values.shape[1])]


def _get_axes(
    owner: Model | FitRecord, name: str, shape: Shape
) -> tuple[tuple[str, ...], tuple[np.ndarray | None, ...]]:
    """Return the dimension names of the variable `name`, and the labels (or None) of each axis of `shape`."""
    dims = tuple(owner.dims.get(name, ()))
    coords = {axis: np.asarray(owner.coords[dim]) for axis, dim in enumerate(dims) if dim in owner.coords}
    return dims, tuple(
        coords.get(axis) if len(coords.get(axis, ())) == n else None for axis, n in enumerate(shape)
    )
