"""Runs a model function on graph nodes in place of parameters, and translates the errors that it raises."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from bayesvet.errors import BayesvetError, DataError, LimitError, ModelError
from bayesvet.graph.frontend.operators import MutationTracker, active_tracker
from bayesvet.graph.node import limit_node_count, sort_nodes
from bayesvet.models.labels import LabelMismatchError, LabelTracker
from bayesvet.models.model import Model
from bayesvet.models.statements import TraceState, active_trace
from bayesvet.validation import get_signature

MAX_OPERATIONS = 6000
# Prediction traces several copies of the fitted rows together with the new rows.
_PREDICTION_BUDGET_MULTIPLIER = 5
# A longer stack suggests that NumPy worked element by element, as in X @ np.array([a, b]).
_MAX_STACK_LENGTH = 16
_LIBRARY_HINTS = {
    "scipy.sparse": " Call .toarray() on a sparse matrix, or index with the positions of its entries.",
    "scipy.stats": " For a density, write bv.Gamma(...).log_probability(x) rather than use scipy.stats.",
    "scipy": " This function of SciPy takes no parameters; see bv.logsumexp, bv.softmax and bv.solve_triangular.",
    "pandas": " If a column or table is combined with a parameter here, call .to_numpy() on it first.",
    "polars": " If a column or table is combined with a parameter here, call .to_numpy() on it first.",
}


def trace_model(
    model: Model,
    body: Callable[[], object] | None = None,
    predicting: bool = False,
    ignores_labels: bool = False,
) -> Model:
    """Fill the empty `model` with what `body` declares, or else return the trace of its function on its arguments.

    With `predicting`, observed values may be missing or of another length. With `ignores_labels`, pandas and xarray
    operands need not be aligned.
    """
    if body is not None:
        return _run_body(model, body, predicting, MutationTracker())

    def create_tracker() -> MutationTracker:
        return MutationTracker() if ignores_labels else LabelTracker(model.arguments)

    def run_function(has_overrides: bool, tracker: MutationTracker, arguments: Mapping[str, object]) -> Model:
        target = type(model)(model.name, model.function, arguments)
        return _run_body(target, lambda: _call_function(target, has_overrides), predicting, tracker)

    has_overrides, traced = False, None
    with suppress(ModelError, LimitError):
        traced = run_function(has_overrides, tracker := create_tracker(), model.arguments)
    if traced is None:
        traced = run_function(has_overrides := True, tracker := create_tracker(), model.arguments)
    elif _get_max_stack_length(traced) > _MAX_STACK_LENGTH:
        try:
            retraced = run_function(True, create_tracker(), model.arguments)
        except BayesvetError as error:
            if isinstance(error, LabelMismatchError):
                raise
        else:
            traced = min(traced, retraced, key=_get_max_stack_length)
    if tracker.has_mutation and not predicting:
        from bayesvet.graph.frontend.aliasing import AliasTracker

        copies = {
            name: value.copy()
            for name, value in model.arguments.items()
            if isinstance(value, np.ndarray) and value.dtype.kind == "f"
        }
        try:
            run_function(has_overrides, AliasTracker(list(copies.values())), model.arguments | copies)
        except (ModelError, DataError) as error:
            raise ModelError(
                f"The model `{model.name}` changes an array in place, as in `a += ...`, and then reads it under "
                f"another name or through a view{_format_source_line(error, model)}. NumPy would show the change "
                "there, and an expression in parameters cannot. Write `a = a + ...`, and use the old or the new "
                "value by its name."
            ) from None
    return traced


def _call_function(model: Model, has_overrides: bool) -> object:
    assert model.function is not None
    function = getattr(model.function, "model_function", model.function)
    call = inspect.BoundArguments(get_signature(function), model.arguments)
    if not has_overrides:
        return function(*call.args, **call.kwargs)
    from bayesvet.models.library_overrides import call_with_overrides

    return call_with_overrides(function, call.args, call.kwargs)


def _get_max_stack_length(model: Model) -> int:
    """Return the largest number of arrays that one operation joins. Each is two arguments: the array and its index."""
    roots = [
        node for observed in model.observed.values() for node in observed.distribution.get_argument_nodes()
    ]
    roots += [factor.log_density for factor in model.factors.values()]
    return max((len(node.args) // 2 for node in sort_nodes(roots)), default=0)


def _run_body(model: Model, body: Callable[[], object], predicting: bool, tracker: MutationTracker) -> Model:
    budget = MAX_OPERATIONS * (_PREDICTION_BUDGET_MULTIPLIER if predicting else 1)
    budget_error = LimitError(
        f"The model `{model.name}` makes more than {MAX_OPERATIONS:,} operations, probably in a long Python loop. "
        "Work on whole arrays, and write a recurrence with bv.scan."
    )
    try:
        with (
            active_trace.set(TraceState(model, predicting, tracker)),
            active_tracker.set(tracker),
            limit_node_count(budget, budget_error),
        ):
            body()
    except ModelError as error:
        if hint := _get_library_hint(error):
            raise ModelError(f"{error}{hint}") from error
        raise
    except BayesvetError:
        raise
    except MemoryError as error:
        raise LimitError(f"The model `{model.name}` allocates too large an array: {error}.") from None
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise _translate_error(error, model) from error
    if not model.parameters:
        raise ModelError(f"The model `{model.name}` has no parameters; declare one with bv.param.")
    return model


def _translate_error(error: Exception, model: Model) -> BayesvetError:
    """Return the error of ours that NumPy or SciPy wrapped in `error`, or else a `ModelError` that quotes it."""
    if isinstance(error.__cause__, BayesvetError):
        return error.__cause__
    hint = _get_library_hint(error)
    if not hint and "ufunc" in str(error):
        hint = " Join parameters into an array with np.stack rather than np.array."
    source_line = _format_source_line(error, model)
    return ModelError(f"The model `{model.name}` failed{source_line}: {type(error).__name__}: {error}.{hint}")


def _format_source_line(error: Exception, model: Model) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.line for frame in frames if frame.name == model.name and frame.line]
    return f" at `{lines[-1]}`" if lines else ""


def _get_library_hint(error: Exception) -> str:
    """Return the advice for an `error` raised inside a library that received a parameter, or an empty string."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for library, hint in _LIBRARY_HINTS.items():
            if frame.f_globals.get("__name__", "").startswith(library):
                return hint
    return ""
