"""Describes the linear predictor of a formula's mean, for checks that score expansions of it."""

from collections.abc import Sequence

import numpy as np

from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.parsing.syntax import Expression, Name, format_expression, list_column_names
from bayesvet.formula.predictor import LinearPredictor
from bayesvet.formula.terms.offset import OffsetTerm
from bayesvet.models.metadata import PredictorMetadata, PredictorVariable


def describe_predictor(predictors: Sequence[LinearPredictor], evaluator: Evaluator) -> PredictorMetadata:
    """Return the metadata of the mean's `predictors`: one, or one for each level of a categorical response."""
    terms = [term for term in predictors[0].terms if not isinstance(term, OffsetTerm)]
    expressions = [x for term in terms if not term.is_noise_process for x in term.get_variables()]
    variables: dict[tuple[str, ...], PredictorVariable] = {}
    # Of several functions of one column, such as x and I(x^2), the shortest stands for it.
    for expression in sorted(set(expressions), key=lambda node: (len(node.source), node.source)):
        names = tuple(sorted(list_column_names([expression])))
        if names and names not in variables and (variable := _describe_variable(expression, evaluator)):
            variables[names] = variable
    return PredictorMetadata(
        tuple(predictor.node for predictor in predictors),
        tuple(variables[names] for names in sorted(variables)),
        has_noise_process=any(term.is_noise_process for term in terms),
    )


def _describe_variable(expression: Expression, evaluator: Evaluator) -> PredictorVariable | None:
    """Return `expression` as a variable. A basis such as poly(x, 2) is replaced by its column, if it has one."""
    names, values = tuple(list_column_names([expression])), evaluator.evaluate_column(expression)
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return _describe_variable(Name(names[0], names[0]), evaluator) if len(names) == 1 else None
    return PredictorVariable(format_expression(expression), names, values)
