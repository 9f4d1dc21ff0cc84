"""Prediction for new data, by running the model function again with some of its arguments replaced.

A model function may compute anything from its rows, so it is treated as a black box and traced on several mixtures
of fitted and new rows. A prediction is given only if the fitted rows keep their fitted distribution beside the new
rows, and a new row has one distribution whatever other new rows there are. In a series it may depend on earlier rows.
"""

import copy
import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bayesvet.errors import BayesvetError, DataError
from bayesvet.graph.analysis.row_dependence import select_rows
from bayesvet.graph.node import Node, Shape
from bayesvet.models.alignment import align_model, are_close, find_row_axis, zip_trailing_data
from bayesvet.models.labels import LabelMismatchError
from bayesvet.models.missing_columns import predict_with_placeholders
from bayesvet.models.model import Draws, Model
from bayesvet.models.new_data import (
    MAX_LAG_COUNT,
    RowPool,
    build_pools,
    get_leaves,
    get_shape,
    resolve_arguments,
)
from bayesvet.models.retracing import ParameterMismatchError, Retracer, ends_with, starts_with
from bayesvet.models.variables import Observed
from bayesvet.validation import get_signature

_SUBSET_COUNT = 4  # the new rows are split into this many subsets, each of which is predicted by itself
_PROBE_ROW_COUNT = 4
_PROBE_ERRORS = (BayesvetError, TypeError, ValueError, LookupError, AttributeError, AssertionError)


def build_prediction_model(model: Model, draws: Draws, new_data: object) -> Model:
    """Return the model whose observed variables are the rows of `new_data`, over the parameters of `model`."""
    if model.function is None:
        raise DataError(f"The function of `{model.name}` was not kept with it; load the fit with `model=`.")
    call = inspect.BoundArguments(signature := get_signature(model.function), dict(model.arguments))
    call.apply_defaults()  # A default value is fitted data too.
    model = copy.replace(model, arguments=call.arguments)
    test_draws = {name: values[[0, -1]] for name, values in draws.items()}
    predictor = _Predictor(model, test_draws, resolve_arguments(model, new_data, list(signature.parameters)))
    if not predictor.has_prefix(predictor.fitted_trace, model):
        raise DataError(
            f"`{model.name}` no longer gives the fitted model for the fitted arguments: it reads a variable "
            "that has changed, or draws random numbers. Pass those values as arguments, and fit again."
        )

    def predict_changes(changes: Mapping[str, object]) -> Model:
        changed = copy.copy(predictor)  # A copy shares the cached `fitted_trace`.
        vars(changed)["changes"] = changes
        return changed.build_model(may_keep_rows=isinstance(new_data, Mapping))

    return predict_with_placeholders(predictor, predict_changes)


class _Predictor(Retracer):
    """Each `predict_` method covers one kind of dependence between rows, and verifies that it applies."""

    def build_model(self, may_keep_rows: bool) -> Model:
        """With `may_keep_rows`, as many new rows as fitted rows may stand for the fitted units."""
        pools = build_pools(self.model, self.changes)
        try:
            _ = self.new_trace
        except _PROBE_ERRORS as error:  # The new rows may be valid only beside the fitted rows.
            if isinstance(error, LabelMismatchError):
                raise
        if len(pools) == 1:
            return self.predict_rows(pools[0], may_keep_rows, is_only_pool=True)
        self.require_fitted_priors(self.new_trace, latent_only=bool(pools))
        for pool in pools:
            verified = self.predict_rows(pool, may_keep_rows, is_only_pool=False)
            if not self.has_prefix(verified, self.new_trace):
                raise self.describe_dependence(pool)
        return self.new_trace

    def predict_rows(self, pool: RowPool, may_keep_rows: bool, is_only_pool: bool) -> Model:
        if not pool.new_count:
            return self.new_trace
        fitted = self.trace_arguments(pool.get_fitted_arguments())
        if is_only_pool:
            self.require_fitted_priors(fitted, latent_only=False)
        try:
            joint = self.trace_rows(pool, pool.fitted_rows, pool.new_rows)
        except ParameterMismatchError:
            raise
        except _PROBE_ERRORS as error:
            return self.predict_fitted_units(pool, fitted, may_keep_rows, error)
        if _get_shapes(joint) == _get_shapes(fitted):
            alone = self.new_trace
            is_ignored = self.has_prefix(alone, fitted)
            if is_ignored and not is_only_pool:
                return alone
            if not is_ignored and pool.new_count == pool.fitted_count:  # as for a covariate of the groups
                return self.verify_row_replacement(pool, fitted, alone)
            raise DataError(
                f"No observed variable of `{self.model.name}` has one prediction for each row of {pool.names}, so "
                "the new rows would be ignored or aggregated. Replace the arguments from which the distribution of "
                "each row is computed; the function must not read them from outer variables."
            )
        for method in (self.predict_independent_rows, self.predict_aligned_rows, self.predict_series):
            with suppress(*_PROBE_ERRORS):
                if (result := method(pool, fitted, joint)) is not None:
                    return result
        raise self.describe_dependence(pool)

    def predict_independent_rows(self, pool: RowPool, fitted: Model, joint: Model) -> Model | None:
        """Return the trace of the new rows alone, if neither set of rows affects the other in either order."""
        alone = self.new_trace
        swapped = self.trace_rows(pool, pool.new_rows, np.zeros(pool.fitted_count, int), pool.fitted_rows)
        old, new, forward, backward = map(self.evaluate_trace, (fitted, alone, joint, swapped))
        orders = ((forward, old, new), (backward, new, old))
        is_valid = all(starts_with(both, first) and ends_with(both, last) for both, first, last in orders)
        return alone if is_valid else None

    def predict_aligned_rows(self, pool: RowPool, fitted: Model, joint: Model) -> Model | None:
        """Return the new rows of `joint` under the fitted statistics, if they are the same in other mixtures.

        Each mixture repeats one fitted row many times, which moves any statistic, and repeats all fitted rows at
        other positions.
        """
        aligned = align_model(joint, fitted)
        expected = self.evaluate_trace(aligned)
        if expected.keys() != fitted.observed.keys() or not starts_with(
            expected, self.evaluate_trace(fitted)
        ):
            return None
        rng = np.random.default_rng(0)
        for subset in np.array_split(rng.permutation(pool.new_rows), _SUBSET_COUNT):
            repeated = np.full(pool.fitted_count + pool.new_count, rng.choice(pool.fitted_rows))
            rows = np.r_[pool.fitted_rows, subset, repeated, rng.permutation(pool.fitted_rows)]
            actual = self.evaluate_trace(align_model(self.trace_rows(pool, rows), fitted))
            for name, arrays in expected.items():
                for array, other in zip(arrays, actual[name], strict=True):
                    axis = find_row_axis(array.shape, other.shape)
                    if not are_close(other, array if axis is None else array.take(rows, axis)):
                        return None
        observed = {name: _drop_fitted_rows(y, fitted.observed[name]) for name, y in aligned.observed.items()}
        return copy.replace(aligned, observed=observed)

    def predict_series(self, pool: RowPool, fitted: Model, joint: Model) -> Model | None:
        """Return the new rows as a series that starts at the first of them, if no row depends on later rows."""
        alone, padding = self.new_trace, np.zeros(pool.fitted_count, int)
        padded = self.trace_rows(pool, pool.new_rows, padding, pool.fitted_rows)
        if pool.extends_fitted_rows():
            joint = alone = align_model(alone, fitted)
            padded = align_model(padded, fitted)
        elif not self.has_prefix(alone, fitted) and self.depends_on_origin(pool):
            return None
        return alone if self.has_prefix(joint, fitted) and self.has_prefix(padded, alone) else None

    def depends_on_origin(self, pool: RowPool) -> bool:
        """Return whether the new rows have data that change after the fitted rows, but not by a recurrence.

        `t - t[0]`, row numbers and codes of labels do. Unlike a running sum, they ignore what the recent rows hold.
        """
        # In a loop, the first rows are simplified (by a row number of 0 or 1, say), so further rows are appended.
        rows = np.r_[pool.new_rows, np.resize(pool.fitted_rows, _PROBE_ROW_COUNT)]
        histories = (pool.fitted_rows, np.zeros(pool.fitted_count, int))
        continued = [self.trace_rows(pool, pool.fitted_rows, history, rows) for history in histories]
        return any(
            np.any(~np.isclose(restarted, first, rtol=1e-12, atol=0) & (first == second))
            for restarted, first, second in zip_trailing_data(self.trace_rows(pool, rows), *continued)
        )

    def predict_fitted_units(
        self, pool: RowPool, fitted: Model, may_keep_rows: bool, error: Exception
    ) -> Model:
        """Predict for a function that accepts no other number of rows, so that new row i is fitted unit i."""
        alone, count = self.new_trace, pool.fitted_count
        others = {path: leaf for path, leaf in get_leaves(pool.arguments).items() if path not in pool.fitted}
        kept = {path: leaf for path, leaf in others.items() if get_shape(leaf)[:1] == (count,)}
        shapes = [parameter.shape for parameter in self.model.parameters.values()]
        has_row_parameter = any(count in shape for shape in shapes)
        has_lags = not kept and any(
            abs(get_shape(leaf)[0] - count) <= min(MAX_LAG_COUNT, count // 2)
            for leaf in others.values()
            if get_shape(leaf)
        )
        if pool.new_count == count:
            if may_keep_rows and (has_row_parameter or has_lags):
                return self.verify_row_replacement(pool, fitted, alone)
            repeated = {path: leaf for path, leaf in kept.items() if may_keep_rows or path[0] in self.changes}
            if repeated:
                return self.predict_rows(
                    replace(pool, fitted=pool.fitted | repeated), may_keep_rows, is_only_pool=False
                )
        kept_names = ", ".join(dict.fromkeys(str(path[0]) for path in kept))
        raise DataError(
            f"`{self.model.name}` fails on the fitted and new rows of {pool.names} together: {error} "
            + (f"The new data leaves {kept_names} as fitted. " if kept else "")
            + "Replace every array that has one value for each row, none of which may be an outer variable. To "
            f"predict the {count:,} fitted units under other values, pass a dict of arrays of that length."
        ) from error

    def verify_row_replacement(self, pool: RowPool, fitted: Model, alone: Model) -> Model:
        """Return `alone` if, when only some rows are replaced, each prediction is either the new or the fitted one."""
        self.require_fitted_priors(alone, latent_only=True)
        old, new = self.flatten_trace(fitted), self.flatten_trace(alone)
        expected, tolerance = (
            np.sort([old, new], axis=0),
            np.nan_to_num(1e-9 * np.abs(old) + 1e-9 * np.abs(new)),
        )
        indices, rng = pool.fitted_rows, np.random.default_rng(0)
        for is_new in (indices == 0, indices < len(indices) // 2, rng.random(len(indices)) < 0.5):
            is_separable = False
            with suppress(*_PROBE_ERRORS):
                traces = [self.trace_rows(pool, indices + len(indices) * mask) for mask in (is_new, ~is_new)]
                mixed = np.sort(list(map(self.flatten_trace, traces)), axis=0)
                is_separable = np.allclose(mixed, expected, rtol=0, atol=tolerance, equal_nan=True)
            if not is_separable:
                raise self.describe_dependence(pool)
        return alone

    def describe_dependence(self, pool: RowPool) -> DataError:
        return DataError(
            f"`{self.model.name}` computes a row from other rows of {pool.names}, or from its position, as ranks, "
            "sorting, quantile bins, spline knots, codes of unseen labels and a latent process do. With new data its "
            "parameters would mean something else. Compute that outside the model function, and pass the result as "
            "an argument. To continue a series, pass the fitted rows followed by the new rows."
        )

    def flatten_trace(self, traced: Model) -> np.ndarray:
        return np.concatenate(
            [array.ravel() for arrays in self.evaluate_trace(traced).values() for array in arrays]
        )


def _get_shapes(model: Model) -> dict[str, Shape]:
    return {name: observed.value.shape for name, observed in model.observed.items()}


def _drop_fitted_rows(joint: Observed, fitted: Observed) -> Observed:
    """Return `joint` without its leading rows, which are those of `fitted`."""
    fitted_shapes = iter(node.shape for node in fitted.distribution.get_argument_nodes())

    def drop_rows(node: Node, event_ndim: int) -> Node:
        shape = next(fitted_shapes)
        if (axis := find_row_axis(shape, node.shape)) is None:
            return node
        rows = np.arange(shape[axis], node.shape[axis])
        return node[(*[slice(None)] * axis, rows)] if axis else select_rows([node], rows)[0]

    lengths = zip(joint.value.shape, fitted.value.shape, strict=True)
    value = np.broadcast_to(np.nan, tuple(total - count or total for total, count in lengths))
    return replace(joint, distribution=joint.distribution.map_arguments(drop_rows), value=value)
