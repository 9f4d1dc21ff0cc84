"""Responses that are numbers, by the default link of their mean."""

import math
from collections.abc import Mapping

import numpy as np

from bayesvet.distributions.supports import Interval
from bayesvet.errors import DataError
from bayesvet.formula.effect_sizes import PredictorScale
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.parsing.syntax import Expression
from bayesvet.formula.pilot import PilotModel
from bayesvet.formula.response.base import Response, ResponseType, validate_support
from bayesvet.formula.response.family_suggestions import suggest_families
from bayesvet.results.remedy import SetOption
from bayesvet.tables.cells import NO, YES
from bayesvet.tables.columns import CategoricalColumn
from bayesvet.tables.levels import listing, parse_decimal

# Labels that say by themselves which outcome is the success.
_SUCCESS_AND_FAILURE_LABELS = (
    (YES, NO),
    ({"pass", "passed", "success"}, {"fail", "failed", "failure"}),
    ({"correct", "right"}, {"incorrect", "wrong"}),
    ({"1"}, {"0"}),
)


class RealResponse(ResponseType):
    """The linear predictor is a location, in the unit of the response."""

    def read_response(
        self, node: Expression, evaluator: Evaluator, arguments: Mapping[str, np.ndarray], family_name: str
    ) -> Response:
        column = evaluator.evaluate_column(node)
        if (
            isinstance(column, CategoricalColumn)
            and not column.ordered
            and None in map(parse_decimal, column.levels)
        ):
            raise DataError(
                f"The response {node.source} holds text ({listing(column.levels, most=4)}), but the {family_name} "
                "family needs numbers.",
                SetOption("family", ("bernoulli", "ordinal", "categorical")),
            )
        values = evaluator.evaluate_vector(node)
        support = self.support
        if self.allows_lower_bound and isinstance(support, Interval):
            support = Interval(support.low, support.high, closed=(True, support.closed[1]))
        try:
            validate_support(values, support, node, evaluator, f"the {family_name} family")
        except DataError as error:
            raise DataError(error.message, *suggest_families(family_name, values)) from None
        if not self.support.discrete and np.ptp(values) == 0:
            raise DataError(f"The response {node.source} is {values[0]:g} in every row that is used.")
        return Response(node, values)

    def transform_values(self, values: np.ndarray) -> np.ndarray:
        return values

    def scale_predictors(self, response: Response, offset: np.ndarray) -> list[PredictorScale]:
        values, row_count = self.transform_values(response.values), response.frequencies.sum()
        with np.errstate(over="ignore"):
            centre, variance = (
                response.compute_mean(values - offset),
                response.compute_variance(values - offset),
            )
            # Weights that sum to less than 2 leave too few degrees of freedom for the divisor n - 1.
            sd = math.sqrt(variance * row_count / max(row_count - 1, row_count / 2))
        if not 0 < sd < np.inf:
            raise DataError(
                f"The sd of {response.node.source}, less any offset, is {sd} as a float. Rescale it."
            )
        return [
            PredictorScale(centre, sd, PilotModel("identity", values[:, None], offset, response.frequencies))
        ]


class LogResponse(RealResponse):
    """The linear predictor is a location of the logarithm of the response."""

    link_suffix = " of log"

    def transform_values(self, values: np.ndarray) -> np.ndarray:
        return np.log(values)


class PositiveResponse(RealResponse):
    """The linear predictor is the logarithm of the mean."""

    def scale_predictors(self, response: Response, offset: np.ndarray) -> list[PredictorScale]:
        y, frequencies = response.values, response.frequencies
        log_exposure = np.log(response.compute_mean(np.exp(offset - offset.max()))) + offset.max()
        with np.errstate(over="ignore"):
            centre = float(np.log(response.compute_mean(y) or 0.5 / frequencies.sum()) - log_exposure)
        if self.support.discrete:
            return [PredictorScale(centre, 1.0, PilotModel("log", y[:, None], offset, frequencies))]
        return [PredictorScale(centre, 1.0, PilotModel("identity", np.log(y)[:, None], offset, frequencies))]


class ProportionResponse(RealResponse):
    """The linear predictor is the logit of a proportion, or of the probability of success in each trial."""

    def read_response(
        self, node: Expression, evaluator: Evaluator, arguments: Mapping[str, np.ndarray], family_name: str
    ) -> Response:
        is_binary = self.support.discrete and np.all(arguments.get("trials", 1) == 1)
        if is_binary and isinstance(column := evaluator.evaluate_column(node), CategoricalColumn):
            return _read_binary_response(node, column.sort_numerically())
        return super().read_response(node, evaluator, arguments, family_name)

    def scale_predictors(self, response: Response, offset: np.ndarray) -> list[PredictorScale]:
        y, trials, frequencies = response.values, response.trial_counts, response.frequencies
        success_count, trial_count = np.sum(frequencies * y), np.sum(frequencies * trials)
        log_odds = float(np.log((success_count + 0.5) / (trial_count - success_count + 0.5)))
        pilot = PilotModel("logit", (y / np.maximum(trials, 1))[:, None], offset, frequencies, trials)
        return [PredictorScale(log_odds - response.compute_mean(offset), 1.0, pilot)]


def _read_binary_response(node: Expression, column: CategoricalColumn) -> Response:
    if len(column.levels) > 2:
        column = column.drop_unused_levels()
    labels = [level.casefold() for level in column.levels]
    for success_labels, failure_labels in _SUCCESS_AND_FAILURE_LABELS:
        if set(labels) <= success_labels | failure_labels:
            is_success = np.array([label in success_labels for label in labels])
            names = [listing(np.array(column.levels)[is_success == outcome]) for outcome in (False, True)]
            return Response(
                node, is_success[column.codes] * 1.0, tuple(name.replace("'", "") for name in names)
            )
    if len(labels) == 2 and column.ordered:
        return Response(node, column.codes * 1.0, column.levels)
    raise DataError(
        f"The response {node.source} is {listing(column.levels)}. Say which value is the success, as in "
        f'{node.source} == "{column.levels[-1]}" ~ ...'
    )
