"""A model's expected response as a function of the columns of a table, for effects and predictions."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from bayesvet.distributions import Distribution
from bayesvet.errors import OptionError
from bayesvet.models.expectation import Inverse
from bayesvet.models.integration import Integral, Latent, UndefinedMeanError
from bayesvet.models.metadata import Categories
from bayesvet.models.random_effects import RandomEffect
from bayesvet.models.variables import Parameter
from bayesvet.results.formatting import format_list
from bayesvet.validation import validate_types

if TYPE_CHECKING:
    import pandas as pd

type Columns = Mapping[str, np.ndarray | Categories]

GROUP_TREATMENTS = ("fitted", "marginal", "zero", "new")
SCALES = ("response", "link", "median")


def validate_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Raise `OptionError` unless `value`, the argument `name`, is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        listed = format_list(choices, "quoted", conjunction="or")
        raise OptionError(f"`{name}` is {reprlib.repr(value)}, but must be {listed}.")


@dataclass(frozen=True)
class Estimand:
    """The quantity of each row. The attributes are the arguments of `estimate_means`.

    With `scale=None` it is the response as the formula writes it: transformed, a count of successes, or a level's
    number. `is_simulated` says that outcomes will be drawn, so that "marginal" gives each row a group of its own.
    """

    groups: str = "fitted"
    scale: str | None = "response"
    parameter: str | None = None
    seed: int | None = None
    is_simulated: bool = False

    def __post_init__(self) -> None:
        validate_choice("groups", self.groups, GROUP_TREATMENTS)
        if self.scale is not None:
            validate_choice("scale", self.scale, SCALES)
        validate_types(seed=self.seed)
        if self.parameter is not None and self.scale == "median":
            raise OptionError(f'scale="median" applies to the response, not to parameter={self.parameter!r}.')


@dataclass(frozen=True)
class Slope:
    """The derivative in the column `name`. `is_refined` selects a slower rule, for rows that the first one defers."""

    name: str
    is_refined: bool = False


@dataclass(frozen=True)
class RowGraph:
    """The graphs of some rows.

    Attributes:
        value: the estimand or its slope, (row,) or (row, level).
        parameters: those of the fit, then any of new groups.
        random_effects: by the name of the distributional parameter, "" for the mean. Empty for fitted groups.
        latents: under groups="marginal", the inputs of `distribution` over which `build_integral` integrates.
        is_deferred: for each row, whether its slope is inaccurate, and must be refined.
    """

    value: Integral
    parameters: Mapping[str, Parameter]
    distribution: Distribution
    random_effects: Mapping[str, Sequence[RandomEffect]] = field(default_factory=dict)
    latents: Sequence[Latent] = ()
    is_deferred: np.ndarray | None = None


class ResponseSurface(ABC):
    """Builds the graph of an `estimand` for any rows.

    Attributes:
        columns: the fitted rows, whose `labels` are those of the table.
        input_names: the columns on which the estimand may depend.
        recorded_names: those that locate a row in a noise process, and so are needed even if a grid sets them.
        optional_names: those that other rows may lack.
        group_names: those that label groups.
        exposure_names: those that occur only in offsets, and so have no coefficient to extrapolate.
        predictor_names: those that have effects. Exposures, trials and grouping factors are not among them.
        factor_names: the grouping factors that `estimand.groups` governs.
        response_name: the variable that is estimated, such as "wage" for the response `log(wage)`.
        quantity: a noun phrase for the estimand, such as "expected `wage`".
        levels: the labels of the last axis of the value, if it has one.
        weights: the default weights of the fitted rows in an average, which `weight_description` names.
        inverse: maps the response of the likelihood to the variable `response_name`.
        is_per_trial: whether a binomial response is divided by its number of trials.
        is_bounded: whether the value is bounded, as a probability is.
        may_lack_posterior_mean: whether the value can grow like exp(sd²), which few posteriors of an sd outweigh.
        notes: remarks on the accuracy of the values that have been computed.
        is_rowwise: whether rows may be merged, reordered and split into blocks.
    """

    estimand: Estimand
    parameters: Mapping[str, Parameter]
    columns: Columns
    labels: pd.Index
    input_names: Sequence[str]
    recorded_names: Sequence[str] = ()
    optional_names: Sequence[str] = ()
    group_names: Sequence[str] = ()
    exposure_names: Sequence[str] = ()
    predictor_names: Sequence[str]
    factor_names: Sequence[str] = ()
    response_name: str
    quantity: str
    levels: Sequence[str] = ()
    weights: np.ndarray | None = None
    weight_description: str = "frequency weights"
    inverse: Inverse
    is_per_trial: bool = False
    is_bounded: bool = False
    may_lack_posterior_mean: bool = False
    is_rowwise: bool = True
    notes: list[str]

    @abstractmethod
    def read_columns(self, table: pd.DataFrame, names: Sequence[str]) -> Columns:
        """Return the columns `names` of `table`, with the types of the fitted ones. Fitted levels keep their codes."""

    def read_rows(self, source: object) -> tuple[Columns, pd.Index]:
        """Return the columns `input_names` of anything that `read_table` reads, and the labels of its rows."""
        raise NotImplementedError

    @abstractmethod
    def build_rows(
        self,
        columns: Columns,
        labels: pd.Index,
        recorded: Columns | None = None,
        slope: Slope | None = None,
    ) -> RowGraph:
        """Return the estimand in the rows of `columns`, or its `slope`.

        `recorded` holds the columns `recorded_names` as they were before a grid changed them.
        """

    def list_values(self, name: str) -> np.ndarray | None:
        """Return the codes or numbers of the column `name`, the reference first. None if it is continuous."""
        if isinstance(column := self.columns[name], np.ndarray):
            extremes = np.array([column.min(), column.max()])
            return extremes if np.ptp(extremes) and np.isin(column, extremes).all() else None
        return np.flatnonzero(np.bincount(column.codes + 1)[1:])

    @contextmanager
    def explain_undefined_mean(self) -> Iterator[None]:
        """Give an `UndefinedMeanError` from the block the name of the quantity, and the alternatives."""
        try:
            yield
        except UndefinedMeanError as error:
            remedies = ['scale="median" (for a symmetric family)', 'scale="link"']
            if self.estimand.groups == "marginal" and self.factor_names:
                remedies.insert(0, 'groups="zero" or "fitted"')
            raise UndefinedMeanError(
                f"The {self.quantity} does not exist under this model. {error.message} "
                f"Use {format_list(remedies, conjunction='or')}."
            ) from None


class SurfaceProvider(ABC):
    """The metadata of a model that knows its predictors, groups and link, as a regression does."""

    @abstractmethod
    def create_surface(self, estimand: Estimand) -> ResponseSurface: ...
