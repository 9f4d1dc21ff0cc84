"""The observations that a score covers: names, labels, weights and recorded values, in one flat order."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayesvet.comparison.scoring.point_masses import PointMasses, find_point_masses
from bayesvet.errors import OptionError
from bayesvet.fits.sources import ObservedData, Source
from bayesvet.graph.node import Node
from bayesvet.models.model import Model

type Selection = str | Sequence[str] | None


@dataclass(frozen=True, eq=False)
class ObservedVariable(ObservedData):
    """An observed variable, and how it is scored.

    Attributes:
        masses: its point masses, or None if they are unknown.
        score: the graph of the pointwise log score, or None if that is the log likelihood.
        has_events: whether other models determined `score`.
        lacks_jacobian: whether the likelihood is a density of `values` that cannot be made one of `original`.
        survey_weights: the factor of its weights that corrects for unequal sampling, or None.
    """

    masses: PointMasses | None = None
    score: Node | None = None
    has_events: bool = False
    lacks_jacobian: bool = False
    survey_weights: np.ndarray | None = None

    @classmethod
    def from_source(cls, source: Source, name: str) -> ObservedVariable:
        data = source.get_variable(name)
        masses, score = find_point_masses(source, data), None
        if source.model is not None and masses is not None and masses.has_mass.any():
            observed = source.model.observed[name]
            log_jacobian = 0.0 if observed.log_jacobian is None else observed.log_jacobian
            excess = np.where(masses.has_mass.reshape(data.shape), log_jacobian, 0.0)
            score = (
                observed.log_likelihood - excess if excess.any() else None
            )  # a probability has no Jacobian
        lacks_jacobian = False
        if source.model is not None and masses is not None and data.original is not None:
            lacks_jacobian = source.model.observed[name].log_jacobian is None and not masses.has_mass.all()
        weights = None if source.model is None else source.model.observed[name].survey_weights
        return cls(
            **vars(data), masses=masses, score=score, lacks_jacobian=lacks_jacobian, survey_weights=weights
        )

    @cached_property
    def recorded(self) -> np.ndarray | None:
        """The response before any transformation, with `level_values` for levels; None if it is unknown."""
        values = self.values if self.original is None else self.original
        return self.level_values[values.astype(int)] if self.levels and values is not None else values

    @cached_property
    def axes(self) -> list[np.ndarray]:
        """The labels along each axis; by default, the indices."""
        return [np.arange(n) if x is None else x for x, n in zip(self.labels, self.shape, strict=True)]

    @property
    def has_labels(self) -> bool:
        is_automatic = any("_dim_" in dim for dim in self.dims)  # ArviZ's name for an axis that it numbered
        return bool(self.shape) and all(x is not None for x in self.labels) and not is_automatic

    @property
    def level_values(self) -> np.ndarray:
        return parse_levels(self.levels) if not self.has_text else np.arange(len(self.levels), dtype=float)

    @property
    def has_text(self) -> bool:
        """Whether the levels are non-numeric, so that `recorded` holds their indices."""
        return not np.isfinite(parse_levels(self.levels)).all()


def parse_levels(levels: tuple[str, ...]) -> np.ndarray:
    """Return `levels` as numbers; all NaN unless every one is a number."""
    try:
        return np.array(levels, dtype=float)
    except ValueError:
        return np.full(len(levels), np.nan)


@dataclass(frozen=True, eq=False)
class Observations:
    """Variables, joined end to end in the order of their names. A *row* is a position in that flat order."""

    variables: tuple[ObservedVariable, ...]

    @classmethod
    def from_source(cls, source: Source, names: Selection = None) -> Observations:
        """Return the observed variables `names` (default: all) of `source`."""
        selected = select_variable_names(source.likelihood_names, names)
        return cls(tuple(ObservedVariable.from_source(source, name) for name in selected))

    @cached_property
    def weights(self) -> np.ndarray:
        """The frequency weight of each row, flat."""
        return np.concatenate(
            [variable.effective_weights.ravel() for variable in self.variables], dtype=float
        )

    @property
    def has_survey_weights(self) -> bool:
        return (
            self.variables[0].survey_weights is not None
        )  # Only a regression has them, on its one variable.

    @property
    def unit_weights(self) -> np.ndarray:
        """The weight that leaving out one observation removes from each row: one copy, or one sampled unit."""
        survey_weights = self.variables[0].survey_weights
        return np.minimum(self.weights, 1 if survey_weights is None else survey_weights)

    @property
    def sampling_units(self) -> np.ndarray | None:
        """With survey weights, a cluster for each row, which makes standard errors design-based; otherwise None."""
        return np.arange(self.size) if self.has_survey_weights else None

    @property
    def recorded(self) -> np.ndarray | None:
        """The recorded values of all variables, flat; None unless all are known."""
        parts = [variable.recorded.ravel() for variable in self.variables if variable.recorded is not None]
        return np.concatenate(parts) if len(parts) == len(self.variables) else None

    @property
    def is_weighted(self) -> bool:
        return bool((self.weights != 1).any())

    @property
    def is_rescored(self) -> bool:
        """Whether any variable's score differs from its log likelihood."""
        return any(variable.score is not None for variable in self.variables)

    @property
    def has_events(self) -> bool:
        return any(variable.has_events for variable in self.variables)

    @property
    def has_known_masses(self) -> bool:
        return all(variable.masses is not None for variable in self.variables)

    @property
    def has_point_masses(self) -> bool:
        """Whether the likelihood of any row is known to be a probability."""
        return any(v.masses is not None and v.masses.has_mass.any() for v in self.variables)

    def get_score(self, model: Model, name: str) -> Node:
        """Return the graph of the pointwise log score of the variable `name` of `model`."""
        score = self.variables[self.names.index(name)].score
        return model.observed[name].log_likelihood if score is None else score

    def drop_scores(self) -> Observations:
        """Return a copy that is scored by its log likelihood."""
        return Observations(tuple(replace(variable, score=None) for variable in self.variables))

    def label_by_position(self) -> Observations:
        """Return a copy whose rows are labelled by their positions in a regression's table, or else unlabelled."""
        return Observations(
            tuple(replace(v, labels=(v.row_positions,) * len(v.shape)) for v in self.variables)
        )

    def reorder_rows(self, order: np.ndarray) -> Observations:
        """Return a copy of a single vector with its rows in `order`, without its score."""
        (variable,) = self.variables
        reordered = replace(
            variable,
            labels=(variable.axes[0][order],),
            values=None if variable.values is None else variable.values[order],
            original=None if variable.original is None else variable.original[order],
            weights=self.weights[order],
            survey_weights=None if variable.survey_weights is None else variable.survey_weights[order],
            mask=None,
            masses=variable.masses and PointMasses(*(field[..., order] for field in variable.masses)),
            score=None,
        )
        return Observations((reordered,))

    @property
    def names(self) -> list[str]:
        return [variable.name for variable in self.variables]

    @property
    def size(self) -> int:
        return sum(variable.size for variable in self.variables)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of pointwise results: that of a single variable, or else flat."""
        return (self.variables[0].shape or (1,)) if len(self.variables) == 1 else (self.size,)

    def split_rows(self, rows: np.ndarray) -> Iterator[tuple[ObservedVariable, np.ndarray, np.ndarray]]:
        """Yield each variable that has any of `rows`, their indices in `rows`, and their flat indices in it."""
        start = 0
        for variable in self.variables:
            indices = np.flatnonzero((rows >= start) & (rows < start + variable.size))
            if indices.size:
                yield variable, indices, rows[indices] - start
            start += variable.size

    def get_label(self, row: int) -> object:
        return self.get_labels(np.array([row]))[0]

    def get_labels(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Return the labels of `rows` (default: all): those of a single vector, or else text such as `y[2, 0]`."""
        rows = np.arange(self.size) if rows is None else rows
        if len(self.variables) == 1 and len(self.variables[0].axes) == 1:
            return self.variables[0].axes[0][rows]
        labels = np.empty(len(rows), dtype=object)
        for variable, indices, positions in self.split_rows(rows):
            index = np.unravel_index(positions, variable.shape) if variable.shape else ()
            columns = [axis[i].astype(str) for axis, i in zip(variable.axes, index, strict=True)]
            texts = [f"{variable.name}[{', '.join(parts)}]" for parts in zip(*columns, strict=True)]
            labels[indices] = texts or variable.name
        return labels


def select_variable_names(available: Collection[str], names: Selection) -> list[str]:
    """Return `names` (default: all of `available`), sorted so that all models use the same order."""
    selected = list(available) if names is None else [names] if isinstance(names, str) else list(names)
    if not selected or any(name not in available for name in selected):
        raise OptionError(f"`variables` is {names!r}, but the observed variables are {', '.join(available)}.")
    return sorted(set(selected))
