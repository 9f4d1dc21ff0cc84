"""Traces a model function on other arguments than the fitted ones, and compares the traces numerically."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayesvet.distributions.base import Distribution
from bayesvet.errors import DataError, ModelError
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.node import Shape
from bayesvet.models.alignment import are_close
from bayesvet.models.evaluation import count_draws, get_input_values
from bayesvet.models.model import Draws, Model
from bayesvet.models.new_data import RowPool, copy_arguments, get_shape
from bayesvet.models.tracing import trace_model
from bayesvet.models.variables import Observed

type Values = dict[str, list[np.ndarray]]  # by variable, the arguments of its distribution as (draw, ...)


class ParameterMismatchError(DataError):
    """A trace declares parameters other than the fitted ones."""


@dataclass(frozen=True)
class Retracer:
    """`changes` are the new data, which replace arguments of the fitted `model`. Traces are compared at `draws`."""

    model: Model
    draws: Draws
    changes: Mapping[str, object]

    @property
    def changed_names(self) -> str:
        return ", ".join(f"`{name}`" for name in self.changes)

    @cached_property
    def fitted_trace(self) -> Model:
        return self.trace_arguments(self.model.arguments)

    @cached_property
    def new_trace(self) -> Model:
        """The trace of the new data alone. Only its labels are validated, since mixtures of rows repeat labels."""
        return self.trace_arguments({**self.model.arguments, **self.changes}, ignores_labels=False)

    def trace_rows(self, pool: RowPool, *rows: np.ndarray) -> Model:
        return self.trace_arguments(pool.select_arguments(np.concatenate(rows)))

    def trace_arguments(self, arguments: Mapping[str, object], ignores_labels: bool = True) -> Model:
        """Trace the function on `arguments`. Each observed value is NaN, in the shape of its prediction."""
        model = self.model
        target = Model(model.name, model.function, copy_arguments(arguments))
        try:
            with np.errstate(all="ignore"):
                traced = trace_model(target, predicting=True, ignores_labels=ignores_labels)
        except ModelError as error:
            arrays = (name for name, value in model.arguments.items() if get_shape(value))
            kept_names = ", ".join(name for name in arrays if name not in self.changes)
            hint = (
                f" The new data leaves {kept_names} as fitted, which may be the cause." if kept_names else ""
            )
            raise DataError(f"`{model.name}` fails on the new {self.changed_names}: {error}{hint}") from error
        self.require_fitted_parameters(traced)
        for name, observed in traced.observed.items():
            shape = _get_predicted_shape(observed, model.observed.get(name, observed))
            traced.observed[name] = replace(observed, value=np.broadcast_to(np.nan, shape))
        return traced

    def require_fitted_parameters(self, traced: Model) -> None:
        for name, parameter in traced.parameters.items():
            fitted = self.model.parameters.get(name)
            if fitted is None or fitted.shape != parameter.shape:
                raise ParameterMismatchError(
                    f"The shape of `{name}` depends on {self.changed_names}, and the fit has no draws for new rows or "
                    "new groups. Pass the number of groups to the model function as an argument, so that it stays "
                    "as it was. Write an effect of each row as part of the distribution of the observations."
                )
            has_other_labels = any(
                dim in traced.coords
                and not np.array_equal(traced.coords[dim], self.model.coords.get(dim, ()))
                for dim in traced.dims.get(name, ())
            )
            if has_other_labels or parameter.names != fitted.names:
                raise ParameterMismatchError(
                    f"With the new {self.changed_names}, `{name}` has other labels than the fitted ones. Pass the "
                    "labels to the model function as an argument, so that they stay as they were."
                )

    def require_fitted_priors(self, traced: Model, latent_only: bool) -> None:
        """Raise `DataError` if a prior differs from the fitted one; with `latent_only`, a latent or array prior."""
        for name, parameter in traced.parameters.items():
            if latent_only and not parameter.is_latent and not parameter.prior.shape:
                continue
            actual = self.evaluate_arguments(traced, parameter.prior)
            expected = self.evaluate_arguments(self.fitted_trace, self.fitted_trace.parameters[name].prior)
            if not all(map(are_close, actual, expected, strict=True)):
                raise DataError(
                    f"The new {self.changed_names} changes the prior of `{name}`, whose draws are those of the fitted "
                    "prior. Fit the model again; or write that effect in the distribution of the observations, as in "
                    "mean + scale * z."
                )

    def evaluate_trace(self, traced: Model) -> Values:
        return {name: self.evaluate_arguments(traced, y.distribution) for name, y in traced.observed.items()}

    def evaluate_arguments(self, traced: Model, distribution: Distribution) -> list[np.ndarray]:
        return evaluate_batch(
            distribution.get_argument_nodes(), get_input_values(traced, self.draws), count_draws(self.draws)
        )

    def has_prefix(self, traced: Model, prefix: Model) -> bool:
        """Return whether the leading rows of `traced` have the distributions of the rows of `prefix`."""
        return starts_with(self.evaluate_trace(traced), self.evaluate_trace(prefix))


def starts_with(values: Values, prefix: Values) -> bool:
    """Return whether the leading elements of each array of `values` equal those of `prefix`."""

    def is_prefix(long: np.ndarray, short: np.ndarray) -> bool:
        return long.ndim == short.ndim and are_close(long[tuple(map(slice, short.shape))], short)

    return all(
        name in values and all(map(is_prefix, values[name], arrays, strict=True))
        for name, arrays in prefix.items()
    )


def ends_with(values: Values, suffix: Values) -> bool:
    """As `starts_with`, for the trailing elements. A variable that a loop names by row may be matched by order."""
    flipped = {name: list(map(np.flip, arrays)) for name, arrays in values.items()}
    prefix = {name: list(map(np.flip, arrays)) for name, arrays in suffix.items()}
    by_order = dict(zip(reversed(prefix), reversed(flipped.values()), strict=False))
    return starts_with(flipped, prefix) or starts_with(by_order, prefix)


def _get_predicted_shape(new: Observed, fitted: Observed) -> Shape:
    """Return the shape of the new distribution, except on the axes along which it was broadcast to the data."""
    ndim, shape = fitted.value.ndim, new.distribution.shape
    if len(shape) > ndim:
        return shape
    data_shape = new.value.shape if new.value.ndim == ndim else fitted.value.shape
    new_shape, fitted_shape = ((1,) * (ndim - len(x)) + x for x in (shape, fitted.distribution.shape))
    is_broadcast = [
        axis < ndim - len(shape) or new_shape[axis] == fitted_shape[axis] == 1 != fitted.value.shape[axis]
        for axis in range(ndim)
    ]
    return tuple(data_shape[axis] if is_broadcast[axis] else new_shape[axis] for axis in range(ndim))
