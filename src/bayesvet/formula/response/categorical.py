"""Responses that are levels, with or without an order."""

import itertools
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bayesvet.distributions import Categorical, Distribution
from bayesvet.distributions.categorical import LevelDistribution
from bayesvet.errors import DataError
from bayesvet.formula.effect_sizes import PredictorScale, Thresholds
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.limits import MAX_CATEGORIES, check_limit
from bayesvet.formula.parsing.syntax import Expression
from bayesvet.formula.pilot import PilotModel
from bayesvet.formula.response.base import Response, ResponseType
from bayesvet.graph.node import Node
from bayesvet.graph.ops.elementwise import broadcast
from bayesvet.graph.ops.structure import stack
from bayesvet.tables.columns import CategoricalColumn


class NominalResponse(ResponseType):
    """Each level but the first has a linear predictor: its log odds against the first."""

    has_mean_link = False

    def read_response(
        self, node: Expression, evaluator: Evaluator, arguments: Mapping[str, np.ndarray], family_name: str
    ) -> Response:
        column = evaluator.evaluate_categories(node)
        # Replaced values may lack a level that the model has.
        return _encode_levels(
            node, column if evaluator.rows.has_replaced_response else column.drop_unused_levels()
        )

    def scale_predictors(self, response: Response, offset: np.ndarray) -> list[PredictorScale]:
        scales, centre = [], 0.0 - response.compute_mean(offset)
        for code, level in enumerate(response.levels[1:], start=1):
            is_level = response.values == code
            frequencies = response.frequencies * (is_level | (response.values == 0))
            pilot = PilotModel("logit", is_level[:, None], offset, frequencies)
            scales.append(PredictorScale(centre, 1.0, pilot, prefix=f"{level}_"))
        return scales

    def combine_predictors(self, predictors: Sequence[Node]) -> Node:
        return stack([broadcast(0.0, predictors[0].shape), *predictors], -1)

    def get_level_mean(self, distribution: Distribution, level_values: np.ndarray) -> Node:
        """Return the probability of each level, along a last axis."""
        assert isinstance(distribution, Categorical)
        return distribution.probabilities()


@dataclass(frozen=True)
class OrdinalResponse(ResponseType):
    """One linear predictor, with a cutpoint between each pair of adjacent levels in place of an intercept."""

    has_ordered_cutpoints: bool = True
    has_mean_link = False

    def read_response(
        self, node: Expression, evaluator: Evaluator, arguments: Mapping[str, np.ndarray], family_name: str
    ) -> Response:
        response = _encode_levels(node, column := evaluator.evaluate_categories(node).sort_numerically())
        if not column.ordered:
            levels = reprlib.Repr(maxlist=12, maxstring=200).repr(list(map(str, column.levels)))
            raise DataError(
                f"The order of {node.source}'s levels is not known. List them from lowest to highest, by "
                f"rearranging C({node.source}, levels={levels}) ~ ..., or use an ordered Categorical."
            )
        return response

    def scale_predictors(self, response: Response, offset: np.ndarray) -> list[PredictorScale]:
        labels = label_thresholds(response.levels)
        prefixes = [f"{group}, " for group in response.threshold_groups] or [""]
        names = tuple(f"cutpoint[{prefix}{label}]" for prefix in prefixes for label in labels)
        codes = response.arguments.get("threshold_group", np.zeros(len(offset), dtype=int))
        thresholds = Thresholds(labels, self.has_ordered_cutpoints, codes)
        pilot = PilotModel(
            "logit", response.values[:, None] > np.arange(len(labels)), offset, response.frequencies
        )
        return [
            PredictorScale(
                0.0 - response.compute_mean(offset), 1.0, pilot, cutpoint_names=names, thresholds=thresholds
            )
        ]

    def get_level_mean(self, distribution: Distribution, level_values: np.ndarray) -> Node:
        assert isinstance(distribution, LevelDistribution)
        return distribution.probabilities() @ level_values


def label_thresholds(levels: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"{low}|{high}" for low, high in itertools.pairwise(levels))


def _encode_levels(node: Expression, column: CategoricalColumn) -> Response:
    check_limit(len(column.levels), MAX_CATEGORIES, "response categories", "Use a family for numbers.")
    if len(column.levels) < 2:
        raise DataError(f"The response {node.source} is {column.levels[0]!r} in every row that is used.")
    return Response(node, column.codes * 1.0, column.levels)
