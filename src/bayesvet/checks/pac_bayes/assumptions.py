"""Tests the assumptions of a PAC-Bayes bound: priors that do not depend on the data, and independent rows."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bayesvet.distributions import Distribution
from bayesvet.errors import BayesvetError, ModelError
from bayesvet.graph.node import sort_nodes
from bayesvet.graph.ops.scan import SCAN
from bayesvet.models.model import Model
from bayesvet.models.roles import Role
from bayesvet.models.tracing import trace_model
from bayesvet.models.variables import Observed


def validate_data_independent_priors(model: Model, observed: Observed) -> None:
    """Raise ModelError if a prior is known, or is found, to have been computed from the rows."""
    if names := [
        *model.metadata.data_scaled_priors,
        *_find_data_dependent_priors(model, len(observed.value)),
    ]:
        raise ModelError(
            f"The prior of `{names[0]}` is scaled from the same data, and a PAC-Bayes bound holds only for a prior "
            "fixed in advance. State every prior in numbers; a regression takes them in `priors=`."
        )


def validate_independent_rows(model: Model, observed: Observed) -> None:
    """Raise ModelError if the rows are found to be a time series, or to have observation-level random effects."""
    series = model.metadata.responses[observed.name].series.values()
    has_lags = any(len(values) > len(observed.value) for values in series)
    is_serial = has_lags or model.metadata.responses[observed.name].series_index is not None
    if is_serial or any(node.op is SCAN for node in sort_nodes(observed.distribution.get_argument_nodes())):
        raise ModelError(
            f"Each value of `{observed.name}` is predicted from earlier ones, and a PAC-Bayes bound needs "
            "independent rows. For a time series, use bv.leave_future_out."
        )
    for name in model.metadata.get_names(Role.GROUP_EFFECT, Role.LATENT_PROCESS):
        if model.parameters[name].shape[:1] == observed.shape[:1] and observed.value.ndim == 1:
            raise ModelError(
                f"`{name}` has one value for each row, which a new row would not share, so a PAC-Bayes bound would "
                "say nothing about new data. Use bv.loo."
            )


def _find_data_dependent_priors(model: Model, row_count: int) -> Iterable[str]:
    """Yield the parameters whose priors change when the model function is traced on the even or the odd rows."""
    if model.function is None:
        return
    for parity in (0, 1):
        rows = np.minimum(np.arange(row_count) // 2 * 2 + parity, row_count - 1)
        try:
            with np.errstate(all="ignore"):
                arguments = _select_rows(model.arguments, rows)
                resampled = trace_model(Model(model.name, function=model.function, arguments=arguments))
        except BayesvetError:  # the function does not accept repeated rows
            continue
        for name, parameter in model.parameters.items():
            other = resampled.parameters.get(name, parameter)
            if not np.array_equal(_get_constants(parameter.prior), _get_constants(other.prior)):
                yield name


def _select_rows(value: Any, rows: np.ndarray) -> Any:
    """Index a user's argument by `rows`, if it has that many: a list, an array, a pandas object or a dict of them."""
    if isinstance(value, dict):
        return {key: _select_rows(item, rows) for key, item in value.items()}
    if isinstance(value, list):
        return [value[row] for row in rows] if len(value) == len(rows) else value
    if tuple(getattr(value, "shape", ()))[:1] != rows.shape:
        return value
    return getattr(value, "iloc", value)[rows]


def _get_constants(prior: Distribution) -> np.ndarray:
    """Return the distinct constants in the graphs of the arguments of `prior`."""
    constants = [
        np.ravel(node.value) for node in sort_nodes(list(prior.get_argument_nodes())) if node.is_constant
    ]
    return np.unique(np.concatenate([np.empty(0), *constants]))
