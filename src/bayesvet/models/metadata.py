"""What checks, comparisons and reports need to know about the structure of a model, however it was written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Protocol, Self

import numpy as np

from bayesvet.distributions import Categorical, Distribution
from bayesvet.distributions.categorical import LevelDistribution
from bayesvet.graph.node import Node
from bayesvet.models.linear_predictors import ResponseStructure
from bayesvet.models.roles import ParameterMetadata, Role, infer_roles
from bayesvet.models.variables import Factor, Observed, Parameter
from bayesvet.results.remedy import Remedy

if TYPE_CHECKING:
    import pandas as pd

type ResponseKind = Literal["real", "bounded", "count", "bounded count", "binary", "ordinal", "categorical"]
type Transformation = Callable[[np.ndarray], np.ndarray]

# A formula samples the correlations `cor(...)` of a group term as a Cholesky factor, whose name has this prefix.
CHOLESKY_PREFIX = "_cholesky_"
CURVE_PREFIX = "_curve("  # of the derived values of a smooth or a Gaussian process at a few rows


def is_cholesky_name(name: str) -> bool:
    """Return whether `name` is that of a formula's Cholesky factor, which no message should show."""
    return name.startswith(f"{CHOLESKY_PREFIX}cor(")


def get_display_name(name: str) -> str:
    """Return the name under which the user gives the parameter `name` its prior."""
    return name.removeprefix(CHOLESKY_PREFIX) if is_cholesky_name(name) else name


def get_response_kind(distribution: Distribution) -> ResponseKind:
    if isinstance(distribution, LevelDistribution):
        return "categorical" if isinstance(distribution, Categorical) else "ordinal"
    support = distribution.support
    if not support.discrete:
        return "real" if support.low is None and support.high is None else "bounded"
    if support.high is None:
        return "bounded count" if support.event_ndim else "count"
    return "binary" if support.high.is_constant and support.high.value.max() <= 1 else "bounded count"


class Categories(Protocol):
    """A categorical column, whose `codes` index its `levels`."""

    @property
    def codes(self) -> np.ndarray: ...
    @property
    def levels(self) -> tuple[str, ...]: ...
    def select_rows(self, rows: np.ndarray) -> Self: ...
    def drop_unused_levels(self) -> Self: ...


@dataclass(frozen=True)
class GroupingFactor:
    """The group of each row, and the group effects, which have one row for each level."""

    column: Categories
    parameter_names: tuple[str, ...]


@dataclass(frozen=True)
class SeriesIndex:
    """The code of the series of each row of a serial term, and its value of the variable `time_name`."""

    time_name: str
    series: np.ndarray
    times: np.ndarray


@dataclass(frozen=True)
class ResponseMetadata:
    """An observed variable. Its levels, weights and mask are attributes of `Observed`.

    `covariates`: the data with one value for each row. They may include the response, or a function of it.
    `row_labels`: the table's index, without the dropped rows.
    `transformation`: maps recorded values to observed ones, if that function is known.
    `series`: the arguments whose last values are the observed ones, so that earlier values can serve as lags.
    `row_positions`: the rows' indices in the table. They are its only labels if `are_labels_withheld` by a saved fit.
    """

    kind: ResponseKind
    covariates: Mapping[str, np.ndarray | Categories]
    series: Mapping[str, np.ndarray]
    row_labels: pd.Index | None = None
    transformation: Transformation | None = None
    row_positions: np.ndarray | None = None
    are_labels_withheld: bool = False
    series_index: SeriesIndex | None = None


@dataclass(frozen=True)
class Coefficient:
    """The slope `name` of the formula's `term`, in the linear predictor whose names begin with `prefix`.

    `ratio` is what its exponential is called, and `reference` the levels that it is a contrast with; each may be "".
    `column_names` are the columns of the table that `term` uses.
    """

    name: str
    term: str
    prefix: str
    ratio: str
    reference: str
    column_names: tuple[str, ...]


@dataclass(frozen=True)
class PredictorVariable:
    """A variable of a linear predictor: its formula `text`, the columns that it uses, and its value in each row."""

    text: str
    column_names: tuple[str, ...]
    values: np.ndarray | Categories


@dataclass(frozen=True)
class PredictorMetadata:
    """The linear predictor of a response's mean, whose `variables` are sorted by their columns.

    `nodes` occur in the arguments of the response's distribution. A categorical response has one for each level but
    the first. `has_noise_process` says that a term such as `ar` makes the rows dependent.
    """

    nodes: tuple[Node, ...]
    variables: tuple[PredictorVariable, ...]
    has_noise_process: bool = False


@dataclass(frozen=True)
class Curve:
    """The arguments of `estimate_means` that show one smooth. `data` is a sample of the rows, if they are many."""

    grid: Mapping[str, object]
    parameter: str | None
    data: pd.DataFrame | None


@dataclass(frozen=True)
class RegressionDescription:
    """`priors` are those in force, by reported name. `call` is Python code that builds the model from `table`.

    `link` is one of `family_links`, the links that the family accepts, of which the first is its default.
    `predictor_scale` also names any transformation by the family, as in "identity of log".
    """

    formula: str
    family: str
    priors: Mapping[str, Distribution]
    column_names: tuple[str, ...]
    call: str
    has_replaced_values: bool
    family_links: tuple[str, ...]
    link: str
    has_replaced_weights: bool
    predictor_scale: str
    has_varying_slopes: bool


@dataclass(eq=False)
class ModelMetadata:
    """The metadata of a traced model. Each property is computed on first use; a regression overrides some."""

    _parameters: Mapping[str, Parameter]
    _observed: Mapping[str, Observed]
    _factors: Mapping[str, Factor]
    _arguments: Mapping[str, object]

    @cached_property
    def parameters(self) -> Mapping[str, ParameterMetadata]:
        return infer_roles(self._parameters, self._observed, self._factors)

    def get_names(self, *roles: Role) -> list[str]:
        """Return the names of the parameters that have one of `roles`."""
        return [name for name, metadata in self.parameters.items() if metadata.role in roles]

    @property
    def top_level_names(self) -> list[str]:
        return [name for name, metadata in self.parameters.items() if metadata.is_top_level]

    def get_element_priors(self, name: str) -> Mapping[str, Distribution]:
        """Return the priors of the parameter `name`, by reported name. Elements with a joint prior share it."""
        parameter = self._parameters[name]
        return dict.fromkeys(parameter.names or [name], parameter.prior)

    @cached_property
    def scalable_priors(self) -> list[str]:
        """The reported names of the top-level priors that `Model.with_prior_width` changes."""
        return [
            reported_name
            for name in self.top_level_names
            for reported_name, prior in self.get_element_priors(name).items()
            if any(
                a is not b
                for a, b in zip(
                    prior.get_argument_nodes(), prior.rescale_prior(2.0).get_argument_nodes(), strict=True
                )
            )
        ]

    @cached_property
    def responses(self) -> Mapping[str, ResponseMetadata]:
        arrays = {
            name: array for name, value in self._arguments.items() if (array := _to_array(value)) is not None
        }
        return {
            name: ResponseMetadata(
                get_response_kind(observed.distribution),
                {key: array for key, array in arrays.items() if array.shape == observed.value.shape[:1]},
                {key: array.astype(float) for key, array in arrays.items() if _ends_with(array, observed)},
            )
            for name, observed in self._observed.items()
        }

    @property
    def data(self) -> Mapping[str, object]:
        """The arguments of the model function, or the columns of a regression and the codes of its groups."""
        return self._arguments

    @property
    def grouping_factors(self) -> Mapping[str, GroupingFactor]:
        """The grouping factors of a formula. Those of a model function are not known by name."""
        return {}

    @property
    def response_structure(self) -> ResponseStructure | None:
        """The linear predictors, random effects and other parameters of a formula's response."""
        return None

    @property
    def coefficients(self) -> list[Coefficient]:
        """The population-level slopes of a formula."""
        return []

    @property
    def predictors(self) -> Mapping[str, PredictorMetadata]:
        """By response, the linear predictor that a formula states."""
        return {}

    def select_table_rows(self, table: pd.DataFrame | None) -> pd.DataFrame | None:
        """Return the model's rows of `table`, with every column. None stands for a regression's own table.

        That table is kept only in memory, so the result is None for a model that was loaded or unpickled.
        """
        return table

    def complete_remedy(self, remedy: Remedy) -> Remedy | None:
        """Return `remedy` with the whole formula to which it leads, or None if it does not apply to this model."""
        return None

    def combine_remedies(self, remedies: Sequence[Remedy]) -> str:
        """Return the formula to which `remedies` lead when applied in order, or "" if the model has no formula."""
        return ""

    @property
    def notes(self) -> list[str]:
        """How the data were changed on their way into the model, for example by dropping incomplete rows."""
        return []

    @property
    def data_scaled_priors(self) -> tuple[str, ...]:
        """The reported names whose default priors were scaled from the data."""
        return ()

    @property
    def curves(self) -> list[Curve]:
        """The smooths and Gaussian processes of a formula."""
        return []

    @property
    def regression(self) -> RegressionDescription | None:
        return None


def _to_array(value: object) -> np.ndarray | None:
    """Return `value` as an array with at least one axis, or None if it is not one."""
    try:
        array = np.asarray(value)
    except TypeError, ValueError:
        return None
    return array if array.ndim else None


def _ends_with(array: np.ndarray, observed: Observed) -> bool:
    if not observed.value.ndim or array.dtype.kind not in "biuf":
        return False
    return np.array_equal(array[-len(observed.value) :], observed.value)
