"""The functions that a formula may call. Stateful ones keep the statistics of the fitted rows in `state`.

While they fit, `state["weights"]` holds the frequency weights or None. The statistics are those of the repeated rows.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bayesvet.errors import BayesvetWarning
from bayesvet.formula.limits import MAX_BASIS_COLUMNS, MAX_DESIGN_CELLS, check_limit

type State = dict[str, Any]

# name: (function, number of arguments). Each row's result depends on that row alone.
ROW_WISE_FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    "log": (np.log, 1),
    "log2": (np.log2, 1),
    "log10": (np.log10, 1),
    "log1p": (np.log1p, 1),
    "exp": (np.exp, 1),
    "expm1": (np.expm1, 1),
    "sqrt": (np.sqrt, 1),
    "square": (np.square, 1),
    "abs": (np.abs, 1),
    "sin": (np.sin, 1),
    "cos": (np.cos, 1),
    "tanh": (np.tanh, 1),
    "asinh": (np.arcsinh, 1),
    "logit": (lambda p: np.log(p) - np.log1p(-p), 1),
    "floor": (np.floor, 1),
    "ceil": (np.ceil, 1),
    "round": (np.rint, 1),
    "minimum": (np.minimum, 2),
    "maximum": (np.maximum, 2),
    "where": (lambda condition, x, y: np.where(condition != 0, x, y), 3),
}
# Other spellings, mostly R's.
SYNONYMS = {
    "arcsinh": "asinh",
    "ifelse": "where",
    "pmin": "minimum",
    "pmax": "maximum",
    "factor": "C",
    "as.factor": "C",
    "ordered": "C",
    "standardize": "scale",
    "cr": "ns",
}
# Advice for R functions that a formula cannot call.
REPLACEMENT_ADVICE = {
    "mean": "For x - mean(x), write center(x). A group's mean must be a column of the table.",
    "sd": "For (x - mean(x)) / sd(x), write scale(x).",
    "relevel": 'Write C(g, reference="level").',
    "cut": "Make the bands a column of the table, or write a threshold as I(x > 10), or a curve as ns(x, 3).",
}


def center(state: State, x: np.ndarray) -> np.ndarray:
    """Return `x` minus its mean in the fitted rows."""
    if "mean" not in state:
        state["mean"] = np.average(x, weights=state["weights"])
    return x - state["mean"]


def scale(state: State, x: np.ndarray) -> np.ndarray:
    """Return `x` in standard deviations (divisor n - 1) from its mean in the fitted rows."""
    if "sd" not in state:
        _check_distinct_count(state, x, 2)
        weights = np.ones(len(x)) if state["weights"] is None else state["weights"]
        # Weights that sum to less than 2 leave too few degrees of freedom for the divisor n - 1.
        state["sd"] = np.sqrt(
            np.sum(weights * center(state, x) ** 2) / max(weights.sum() - 1, weights.sum() / 2)
        )
    return center(state, x) / state["sd"]


def poly(state: State, x: np.ndarray, degree: float = 1, raw: bool = False) -> np.ndarray:
    """Return polynomials of degree 1 to `degree`, orthonormal over the fitted rows as R's are, or plain powers."""
    count = _validate_size(x, "degree", degree)
    if is_fitting := "recurrence" not in state:
        _check_distinct_count(state, x, count + 1)
        state["recurrence"] = []
    if raw:
        return np.column_stack([np.power(x, exponent) for exponent in range(1, count + 1)])
    x = scale(state, x)  # This leaves the orthonormal basis unchanged, and keeps high powers within range.
    weights = 1.0 if state["weights"] is None else state["weights"]
    # The three-term recurrence of monic orthogonal polynomials.
    previous, current, previous_norm, columns = np.zeros(len(x)), np.ones(len(x)), 1.0, []
    for order in range(count + 1):
        if is_fitting:
            squares = weights * current**2
            state["recurrence"].append((np.sum(x * squares) / np.sum(squares), np.sum(squares)))
        mean, norm = state["recurrence"][order]
        columns.append(current / np.sqrt(norm))
        previous, current, previous_norm = (
            current,
            (x - mean) * current - norm / previous_norm * previous,
            norm,
        )
    return np.column_stack(columns[1:])


def bs(
    state: State,
    x: np.ndarray,
    df: float | None = None,
    knots: Sequence[float] | None = None,
    degree: float = 3,
) -> np.ndarray:
    """Return R's B-spline basis without its constant: `df` columns, with inner knots at quantiles, or at `knots`."""
    from formulaic.transforms import basis_spline

    order = _validate_size(x, "degree", degree)
    inner = _get_inner_knots(state, x, df, knots, order)
    fitted_x = state.setdefault("x", x)  # Its rows of weight 0 may lie outside the range.
    low, high = state["range"]
    if np.any((x < low) | (x > high)) and not np.array_equal(x, fitted_x):
        warnings.warn(
            f"A spline fitted from {low:g} to {high:g} is extended to values from {x.min():g} to "
            f"{x.max():g}. Predictions outside the fitted range are unreliable.",
            BayesvetWarning,
            stacklevel=2,
        )
    basis = basis_spline(
        x, knots=inner, degree=order, lower_bound=low, upper_bound=high, extrapolation="extend", _state={}
    )
    return np.column_stack(list(basis.values()))


def ns(
    state: State, x: np.ndarray, df: float | None = None, knots: Sequence[float] | None = None
) -> np.ndarray:
    """Return a natural cubic spline, linear beyond the fitted range, that spans the same curves as R's `ns`.

    Coefficient j is the height of the curve at knot j + 1 above its height at the smallest fitted value.
    """
    from formulaic.transforms import natural_cubic_spline

    inner = _get_inner_knots(state, x, df, knots, 1)
    low, high = state["range"]
    if not inner:
        raise ValueError("it needs df of 2 or more, or knots")
    basis = natural_cubic_spline(
        x, knots=inner, lower_bound=low, upper_bound=high, extrapolation="extend", _state={}
    )
    return np.column_stack(list(basis.values())[1:])


STATEFUL_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    function.__name__: function for function in (center, scale, poly, bs, ns)
}


def _validate_size(x: np.ndarray, name: str, value: object) -> int:
    if not (isinstance(value, float | int) and value >= 1 and float(value).is_integer()):
        raise ValueError(f"{name} must be an integer of at least 1")
    check_limit(int(value), MAX_BASIS_COLUMNS, "columns in one basis", f"Lower {name}.")
    check_limit(int(value) * len(x), MAX_DESIGN_CELLS, "cells in one basis", f"Lower {name}.")
    return int(value)


def _select_weighted_rows(state: State, x: np.ndarray) -> np.ndarray:
    return x if state["weights"] is None else x[state["weights"] > 0]


def _compute_quantiles(x: np.ndarray, probabilities: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Return R's default quantiles of `x`, with each value repeated by its positive weight.

    If the smallest weight is below 1, that weight counts as one row.
    """
    if weights is None:
        return np.quantile(x, probabilities)
    order = np.argsort(x)
    counts = weights[order] / min(weights.min(), 1)
    last_ranks = np.cumsum(counts) - 1
    ranks = np.column_stack([last_ranks - counts + 1, last_ranks]).ravel()
    return np.interp(probabilities * last_ranks[-1], ranks, np.repeat(x[order], 2))


def _check_distinct_count(state: State, x: np.ndarray, count: int) -> None:
    distinct_count = len(np.unique(_select_weighted_rows(state, x)))
    if distinct_count < count:
        raise ValueError(f"it needs {count} different values, and the column has {distinct_count}")


def _get_inner_knots(
    state: State, x: np.ndarray, df: float | None, knots: Sequence[float] | None, base_column_count: int
) -> list[float]:
    """Return the inner knots of a spline that has `base_column_count` columns without any."""
    if "knots" not in state:
        _check_distinct_count(state, x, 2)
        x = _select_weighted_rows(state, x)
        if knots is None:
            count = 0 if df is None else _validate_size(x, "df", df) - base_column_count
            if count < 0:
                raise ValueError(f"df must be at least {base_column_count}")
            weights = None if state["weights"] is None else _select_weighted_rows(state, state["weights"])
            inner = _compute_quantiles(x, np.linspace(0, 1, count + 2)[1:-1], weights)
        elif df is None:
            inner = np.sort(np.asarray(knots, dtype=float).ravel())
            _validate_size(x, "the number of knots", len(inner))
        else:
            raise ValueError("give df or knots, not both")
        if np.any(np.diff([x.min(), *inner, x.max()]) <= 0):
            raise ValueError(
                f"the knots must differ and lie between {x.min():g} and {x.max():g}, but they are "
                f"{inner[:12].tolist()}. Lower df, or give other knots"
            )
        state.update(knots=inner.tolist(), range=(float(x.min()), float(x.max())))
    return state["knots"]
