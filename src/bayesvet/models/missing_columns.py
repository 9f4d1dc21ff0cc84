"""Prediction from a table or dict that lacks columns which the model function reads, such as the response.

Those columns are filled with placeholders, and a prediction is given only if it does not depend on them.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import numpy as np

from bayesvet.errors import BayesvetError, DataError
from bayesvet.models.model import Model
from bayesvet.models.new_data import get_column_names, get_shape, is_table, resolve_arguments
from bayesvet.models.retracing import Retracer

type Column = tuple[str, Any]  # the name of an argument, and the name of a column in it


def predict_with_placeholders(retracer: Retracer, predict: Callable[[dict[str, Any]], Model]) -> Model:
    """Return `predict(retracer.changes)`, after filling the missing columns that the function reads."""
    model, changes = retracer.model, dict(retracer.changes)
    columns = []
    for argument, new in changes.items():
        if present := get_column_names(new):
            missing = [
                name for name in get_column_names(model.arguments.get(argument)) if name not in present
            ]
            columns += [(argument, name) for name in _find_required_columns(retracer, argument, missing)]
    if not columns:
        return predict(changes)
    if predictors := [column for column in columns if _is_predictor(retracer, column)]:
        raise _describe_missing_columns(model, predictors)

    def predict_filled(direction: int, is_extreme: bool = False) -> Model:
        filled = dict(changes)
        for argument, name in columns:
            fitted = model.arguments[argument]
            row_count = _get_row_count(fitted, changes[argument], name)
            if row_count is None:
                raise _describe_missing_columns(model, [(argument, name)])
            values = _create_placeholders(fitted[name], row_count, direction, is_extreme)
            filled[argument] = _assign_column(filled[argument], name, values, fitted)
        return predict(resolve_arguments(model, filled, list(filled)))

    result = predict_filled(0)
    alternatives = [predict_filled(-1), predict_filled(1)]
    for direction in (-1, 1):
        with suppress(BayesvetError):  # The function may reject values outside the fitted range.
            alternatives.append(predict_filled(direction, is_extreme=True))
    if not all(_are_equivalent(retracer, result, other) for other in alternatives):
        raise _describe_missing_columns(model, columns)
    return result


def _are_equivalent(retracer: Retracer, first: Model, second: Model) -> bool:
    return retracer.has_prefix(first, second) and retracer.has_prefix(second, first)


def _preserves_fitted_trace(retracer: Retracer, argument: str, value: object) -> bool:
    """Return whether the fitted distributions are unchanged when `value` replaces the fitted `argument`."""
    try:
        traced = retracer.trace_arguments({**retracer.model.arguments, argument: value})
    except Exception:  # Each table library has its own exception for a missing column.
        return False
    return _are_equivalent(retracer, traced, retracer.fitted_trace)


def _find_required_columns(retracer: Retracer, argument: str, names: list[Hashable]) -> list[Hashable]:
    """Return those of `names` that the function reads from `argument`, by bisection."""
    fitted = retracer.model.arguments[argument] if names else {}
    kept = [name for name in get_column_names(fitted) if name not in names]
    subset = fitted[kept] if is_table(fitted) else {name: fitted[name] for name in kept}
    if not names or _preserves_fitted_trace(retracer, argument, subset):
        return []
    if len(names) == 1:
        return names
    halves = names[: len(names) // 2], names[len(names) // 2 :]
    return [name for half in halves for name in _find_required_columns(retracer, argument, half)]


def _is_predictor(retracer: Retracer, column: Column) -> bool:
    """Return whether permuting `column` changes the fitted distributions, or it is constant and cannot be tested."""
    argument, name = column
    fitted = retracer.model.arguments[argument]
    if not get_shape(fitted[name]):
        return True
    rows = _find_complete_rows(fitted[name])
    values = np.asarray(fitted[name])[rows]
    if np.all(values == values[:1]):
        return True
    for permuted in (np.roll(rows, 1), np.random.default_rng(0).permutation(rows)):
        indices = np.arange(len(fitted[name]))
        indices[rows] = permuted
        changed = _assign_column(fitted, name, _take_values(fitted[name], indices), fitted)
        (converted,) = resolve_arguments(retracer.model, {argument: changed}, [argument]).values()
        if not _preserves_fitted_trace(retracer, argument, converted):
            return True
    return False


def _find_complete_rows(column: Any) -> np.ndarray:
    import pandas as pd

    return np.flatnonzero(pd.notna(np.asarray(column)).reshape(len(column), -1).all(axis=1))


def _take_values(column: Any, indices: np.ndarray) -> Any:
    """Return rows of `column` without their index labels. A pandas column keeps its dtype."""
    import pandas as pd

    return (column.array if isinstance(column, pd.Series) else np.asarray(column))[indices]


def _get_row_count(fitted: Any, new: Any, name: Hashable) -> int | None:
    """Return the new length of the columns that had the length of `name`, or None if there are none."""
    shared = (key for key in get_column_names(new) if key in get_column_names(fitted) and get_shape(new[key]))
    return next((len(new[key]) for key in shared if get_shape(fitted[key])[:1] == (len(fitted[name]),)), None)


def _create_placeholders(column: Any, row_count: int, direction: int, is_extreme: bool) -> Any:
    """Repeat the fitted values of `column` if `direction` is 0, its minimum if -1, and its maximum if 1.

    With `is_extreme`, numbers are moved far outside the fitted range in that direction.
    """
    rows = _find_complete_rows(column)
    values = np.asarray(_take_values(column, rows))
    is_numeric = values.dtype.kind in "iuf"
    if direction:
        keys = (values if is_numeric else values.astype(str)).reshape(len(rows), -1)[:, 0]
        rows = rows[np.argsort(keys)[-1 if direction > 0 else 0]]
    placeholders = _take_values(column, np.resize(rows, row_count))
    if is_extreme and is_numeric:
        return np.asarray(placeholders, float) + direction * 1000 * np.abs(values.astype(float)).max()
    return placeholders


def _assign_column(container: Any, name: Any, values: Any, fitted: Any) -> Any:
    """Return a copy of the table or dict `container` with `values` as `name`, in the column order of `fitted`."""
    import narwhals as nw
    import pandas as pd

    present = [*get_column_names(container), name]
    order = list(dict.fromkeys([key for key in get_column_names(fitted) if key in present] + present))
    if isinstance(container, dict):
        return {key: values if key == name else container[key] for key in order}
    if isinstance(container, pd.DataFrame):
        table = container.copy()
        table[name] = values
        return table[order]
    frame, array = nw.from_native(container, eager_only=True), np.asarray(values)
    series = nw.new_series(
        name, array.tolist() if array.dtype == object else array, backend=frame.implementation
    )
    return frame.with_columns(series).select(order).to_native()


def _describe_missing_columns(model: Model, columns: list[Column]) -> DataError:
    names = ", ".join(f"`{name}` of `{argument}`" for argument, name in columns)
    return DataError(
        f"The new data lacks the column{'s' * (len(columns) > 1)} {names}, which `{model.name}` needs for its "
        "predictions. Include every predictor; only the response and unused columns may be omitted."
    )
