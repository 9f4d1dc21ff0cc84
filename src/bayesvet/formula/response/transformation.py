"""A transformed response, such as `log(y)`, as a function of the first column that it refers to."""

from dataclasses import replace

import numpy as np

from bayesvet.distributions.supports import get_bounds
from bayesvet.errors import BayesvetError
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.parsing.syntax import Call, Expression, Name, list_column_names
from bayesvet.models.model import Observed
from bayesvet.tables.columns import CategoricalColumn


def transform_response(node: Expression, evaluator: Evaluator, recorded: np.ndarray) -> np.ndarray:
    """Return the response `node` with `recorded` in place of its column. It is NaN outside its domain."""
    columns = evaluator.rows.columns | {list_column_names([node])[0]: recorded}
    return evaluator.with_rows(replace(evaluator.rows, columns=columns)).evaluate_operand(node)


def attach_jacobian(observed: Observed, node: Expression, evaluator: Evaluator) -> Observed:
    """Return `observed` with the recorded response y and log |f'(y)|, where f is the response `node`.

    The derivative is Im f(y + ih) / h (Squire and Trapp 1998), exact to rounding for a small step h. If f is not
    differentiable and strictly monotone at the data, the transformed values count as the data. If f' is only
    infinite in some rows, as for sqrt at 0, y has interval probabilities but no density: there is no `log_jacobian`.
    The point mass at an end of the support, such as the 0 of a hurdle, is a probability, which has no Jacobian.
    """
    recorded = evaluator.rows.columns[list_column_names([node])[0]]
    has_user_function = any(
        isinstance(child, Call) and child.function in evaluator.functions for child in node.walk()
    )
    if isinstance(node, Name) or isinstance(recorded, CategoricalColumn) or has_user_function:
        return observed
    steps = [size * np.where(recorded == 0, 1, np.abs(recorded)) for size in (1e-20, 1e-30)]
    try:
        with np.errstate(all="ignore"):
            slopes, finer_slopes = (
                transform_response(node, evaluator, recorded + 1j * step).imag / step for step in steps
            )
    except TypeError, BayesvetError:  # floor, for example, takes no complex numbers.
        return observed
    if (support := observed.distribution.support).mixed:
        has_mass = np.isin(observed.value, [bound.value for bound in get_bounds(support)])
        slopes, finer_slopes = (np.where(has_mass, np.sign(x), x) for x in (slopes, finer_slopes))
    is_infinite = np.abs(finer_slopes) > 10 * np.abs(slopes)
    is_smooth = np.isfinite(slopes) & np.isclose(slopes, finer_slopes, atol=0)
    if not (np.all(is_smooth | is_infinite) and (np.all(slopes > 0) or np.all(slopes < 0))):
        return observed
    return replace(
        observed, original=recorded, log_jacobian=None if is_infinite.any() else np.log(np.abs(slopes))
    )
