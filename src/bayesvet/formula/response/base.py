"""A response, and the interfaces of its type and of its modifiers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from bayesvet.distributions import Distribution
from bayesvet.distributions.base import find_first_outside
from bayesvet.distributions.supports import REAL, Support
from bayesvet.errors import DataError, FormulaError
from bayesvet.formula.effect_sizes import PredictorScale
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.model_frame import Column
from bayesvet.formula.parsing.syntax import Call, Expression
from bayesvet.graph.node import Node, as_node
from bayesvet.models.model import Observed


class Censoring(NamedTuple):
    """Each row's left and right censoring point (or an infinity), and the upper end of its interval (or NaN)."""

    low: np.ndarray
    high: np.ndarray
    interval_end: np.ndarray

    @classmethod
    def create_empty(cls, row_count: int) -> Censoring:
        return cls(*(np.full(row_count, value) for value in (-np.inf, np.inf, np.nan)))

    def classify_rows(self, values: np.ndarray) -> np.ndarray:
        """Return a mask (3, row) of the `values` that are left-, right- and interval-censored."""
        return np.array([values <= self.low, values >= self.high, ~np.isnan(self.interval_end)])


@dataclass(frozen=True)
class Response:
    """The `values` of the expression `node`, which index `levels` if there are any.

    `arguments` are the data that modifiers pass to the family's distribution, and `constants` are further
    arguments that the fitted rows determine for all rows. `weights` are frequency weights, times any survey weights.
    """

    node: Expression
    values: np.ndarray
    levels: tuple[str, ...] = ()
    arguments: Mapping[str, np.ndarray] = field(default_factory=dict)
    weights: np.ndarray | None = None
    threshold_groups: tuple[str, ...] = ()  # The labels of the groups that have their own cutpoints.
    censoring: Censoring | None = None
    entry_times: np.ndarray | None = None  # Each row's lower bound of truncation.
    constants: Mapping[str, object] = field(default_factory=dict)
    support: Support = REAL

    @property
    def trial_counts(self) -> np.ndarray:
        return self.arguments.get("trials", np.ones(len(self.values)))

    @property
    def frequencies(self) -> np.ndarray:
        return np.ones(len(self.values)) if self.weights is None else self.weights

    def compute_mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))

    def compute_variance(self, values: np.ndarray) -> float:
        with np.errstate(over="ignore"):
            return self.compute_mean((values - self.compute_mean(values)) ** 2)


@dataclass(frozen=True)
class ResponseType(ABC):
    """How a response with values in `support` is read, and how it scales the default priors.

    With `allows_lower_bound`, a value may equal an open lower bound, as the start of a censoring interval does.
    """

    support: Support
    allows_lower_bound: bool = field(default=False, kw_only=True)
    has_mean_link: ClassVar[bool] = True  # Whether the inverse link of one linear predictor gives a mean.
    needs_imputation: ClassVar[bool] = True  # Whether `scale_predictors` takes every value as uncensored.
    link_suffix: ClassVar[str] = ""  # Follows the name of the link, if that acts on a transformed response.

    @abstractmethod
    def read_response(
        self, node: Expression, evaluator: Evaluator, arguments: Mapping[str, np.ndarray], family_name: str
    ) -> Response:
        """Evaluate and validate the response `node`, given the `arguments` from its modifiers."""

    @abstractmethod
    def scale_predictors(self, response: Response, offset: np.ndarray) -> list[PredictorScale]:
        """Return the scale, under the default link, of each linear predictor of the mean."""

    def compute_constants(self, response: Response, evaluator: Evaluator) -> Mapping[str, object]:
        """Return the arguments of the family's distribution that the fitted `response` determines, such as knots."""
        return {}

    def combine_predictors(self, predictors: Sequence[Node]) -> Node:
        return predictors[0]

    def get_level_mean(self, distribution: Distribution, level_values: np.ndarray) -> Node | None:
        """Return the expected response if it is predicted as `level_values`, and None if as plain numbers."""
        return None


class ResponseModifier(ABC):
    """A parsed, immutable addition to the response, as in `y | trials(n)`."""

    is_family_specific: ClassVar[bool] = False  # If true, a family must list it among its `modifiers`.
    applies_to_new_rows: ClassVar[bool] = True  # If false, prediction needs none of its columns.
    order: ClassVar[int] = 0  # Modifiers apply in increasing order, however the formula lists them.

    @abstractmethod
    def get_variables(self) -> Sequence[Expression]:
        """Return the expressions whose values the modifier uses."""

    def get_optional_variables(self) -> Sequence[Expression]:
        """Return those of `get_variables` that may be missing in a row."""
        return ()

    def evaluate_arguments(self, evaluator: Evaluator) -> dict[str, np.ndarray]:
        """Return the arguments that the modifier passes to the family's `build_distribution`."""
        return {}

    def modify_response(self, response: Response, evaluator: Evaluator) -> Response:
        """Validate the fitted `response`, and return it as the default priors should see it."""
        return response

    def modify_likelihood(self, observed: Observed, evaluator: Evaluator) -> Observed:
        """Return `observed` with, for example, a truncated distribution, or with weights."""
        return observed

    def compute_dependent_columns(self, response: Response) -> Mapping[str, Column]:
        """Return the table's columns that must change when the values of `response` have been replaced."""
        return {}


def validate_support(
    values: np.ndarray, support: Support, node: Expression, evaluator: Evaluator, subject: str
) -> None:
    """Raise `DataError` if the `values` of `node` lie outside the `support` that `subject` needs."""
    if outside := find_first_outside(as_node(values), support):
        (index,), value = outside
        raise DataError(
            f"{node.source} is {value} in row {evaluator.rows.index[index]}, but {subject} needs {support}. "
            "Correct the value, or choose another family."
        )


def require_rows(
    is_valid: np.ndarray, node: Expression, values: np.ndarray, evaluator: Evaluator, problem: str
) -> None:
    """Raise `DataError` for the first row that is not valid, with its value of `node` and then `problem`."""
    if not is_valid.all():
        index = int(np.argmin(is_valid))
        value = "missing" if np.isnan(values[index]) else f"{values[index]:.10g}"
        raise DataError(f"{node.source} is {value} in row {evaluator.rows.index[index]}, {problem}")


def bind_arguments(
    call: Call, names: tuple[str, ...], usage: str, positional_count: int | None = None
) -> list[Expression | None]:
    """Return the argument of `call`, or None, for each of `names`. Raise `FormulaError` unless one or more match."""
    bound, keywords = dict(zip(names[:positional_count], call.arguments, strict=False)), dict(call.keywords)
    is_matched = len(bound) == len(call.arguments) and keywords.keys() <= set(names) - bound.keys()
    if not (is_matched and call.get_children()):
        raise FormulaError(f"Cannot read {call.source}. Write {usage}.")
    return [(bound | keywords).get(name) for name in names]
