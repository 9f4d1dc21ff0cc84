"""The statements of a model function: `param`, `observe`, `derived` and `factor`, and their validation."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.base import Distribution, find_first_outside, format_position
from bayesvet.distributions.constant import Constant
from bayesvet.errors import DataError, LimitError, ModelError
from bayesvet.graph.frontend.operators import MutationTracker, get_base_array, mark_new_array
from bayesvet.graph.node import CONSTANT, Node, Shape, as_node, sort_nodes, variable
from bayesvet.graph.ops.elementwise import broadcast, broadcast_shapes
from bayesvet.graph.traits import Trait
from bayesvet.models.labels import LabelTracker
from bayesvet.models.model import Model
from bayesvet.models.variables import Factor, Observed, Parameter

type Dims = str | Sequence[str] | Mapping[str, ArrayLike] | None
MAX_PARAMETERS = 1_000_000
MAX_VARIABLES = 2000


@dataclass
class TraceState:
    """The `model` that the statements fill. With `predicting`, observed values are ignored, apart from their shape."""

    model: Model
    predicting: bool
    tracker: MutationTracker
    validated_nodes: set[Node] = field(default_factory=set)  # known to depend on no missing data


active_trace: ContextVar[TraceState | None] = ContextVar("bayesvet trace", default=None)


def is_tracing() -> bool:
    """Return whether a model function is running. Callers that read `active_trace` itself could not be pickled."""
    return active_trace.get() is not None


def param(
    name: str,
    prior: Distribution,
    shape: int | Sequence[int] | None = None,
    *,
    dims: Dims = None,
    names: Sequence[str] = (),
) -> Node:
    """Declare a parameter, and return it as a symbolic array.

    Args:
        name: its name in the fit. Summaries omit a name that begins with an underscore.
        prior: a continuous distribution, whose support determines the parameter's constraint.
        shape: defaults to that of the labels, or else of `prior`.
        dims: the names of the axes, or a dict that also labels them, as in `dims={"school": schools}`.
        names: for a vector, the name under which each element is reported.
    """
    state = _begin_statement("param", name, prior)
    model = state.model
    if prior.support.discrete:
        raise ModelError(f"`{name}` has the discrete prior {prior!r}; marginalise it, as bv.Mixture does.")
    labelled_shape = _record_dims(model, name, dims) or ((len(names),) if names else None)
    lengths = np.atleast_1d((labelled_shape or prior.shape) if shape is None else shape)
    if lengths.size and (lengths.ndim != 1 or lengths.dtype.kind not in "iu" or lengths.min() < 0):
        raise ModelError(
            f"The shape of `{name}` is {shape!r}, but must be a non-negative integer or a tuple of them."
        )
    node = variable(name, tuple(lengths.tolist()))
    if not _has_compatible_shape(prior, node):
        raise ModelError(
            f"`{name}` has shape {node.shape}, but its prior has shape {prior.shape}; set `shape=`."
        )
    if names and (node.shape != (len(names),) or len(set(names)) != len(names)):
        raise ModelError(
            f"`{name}` has shape {node.shape}, so `names` must hold one distinct name per element."
        )
    if node.size + sum(other.node.size for other in model.parameters.values()) > MAX_PARAMETERS:
        raise LimitError(
            f"With `{name}`, of shape {node.shape}, the model exceeds {MAX_PARAMETERS:,} parameters."
        )
    _validate_dims(model, name, node.shape)
    if isinstance(prior, Constant):
        model.derived[name] = node = broadcast(prior.value, node.shape)
        return mark_new_array(node)
    _validate_no_missing_data(state, name, prior.get_argument_nodes())
    _validate_labels(state, prior)
    model.parameters[name] = Parameter(name, node, prior, tuple(names))
    return mark_new_array(node)


def observe(
    name: str,
    distribution: Distribution,
    value: ArrayLike,
    *,
    dims: Dims = None,
    original: ArrayLike | None = None,
    log_jacobian: ArrayLike | None = None,
) -> None:
    """Declare that the data `value` follow `distribution`.

    Args:
        name: the name of the observed variable.
        distribution: its likelihood, which must broadcast to the shape of `value`.
        value: numbers in the support of `distribution`.
        dims: as for `param`.
        original: the recorded response, if `value` is a transformation of it. With `log_jacobian`, it makes the
            model comparable with other models of that response.
        log_jacobian: log |d value / d original|.
    """
    state = _begin_statement("observe", name, distribution)
    model = state.model
    _validate_no_missing_data(state, name, distribution.get_argument_nodes())
    _validate_integer_arguments(name, distribution)
    if state.predicting:
        _validate_labels(state, distribution)
        model.observed[name] = Observed(name, distribution, np.broadcast_to(np.nan, np.shape(value)))
        return
    data = _convert_observed_value(name, distribution, value)
    _validate_labels(state, distribution, value)
    if (original is None) != (log_jacobian is None):
        raise ModelError(f"`{name}` needs both `original` and `log_jacobian`, or neither.")
    _record_dims(model, name, dims)
    _validate_dims(model, name, data.shape)
    recorded, jacobian = (None if x is None else as_node(x).value for x in (original, log_jacobian))
    model.observed[name] = Observed(name, distribution, data, recorded, jacobian)


def derived(name: str, value: ArrayLike, *, dims: Dims = None) -> Node:
    """Record `value`, a function of the parameters, in the fit as `name`, and return it. `dims` is as for `param`."""
    model = _begin_statement("derived", name).model
    model.derived[name] = node = as_node(value)
    _record_dims(model, name, dims)
    _validate_dims(model, name, node.shape)
    return mark_new_array(node)


def factor(name: str, log_density: ArrayLike, *, prior: bool = False) -> None:
    """Add the sum of `log_density`, under `name`, to the log likelihood or, with `prior=True`, to the log prior."""
    state = _begin_statement("factor", name)
    state.model.factors[name] = term = Factor(name, as_node(log_density), prior)
    _validate_no_missing_data(state, name, [term.log_density])


def _begin_statement(statement: str, name: str, distribution: object = None) -> TraceState:
    """Validate what all statements share, and return the active trace."""
    if (state := active_trace.get()) is None:
        raise ModelError(f"bv.{statement} works only inside a function decorated with @bv.model.")
    if not isinstance(name, str) or not name:
        raise ModelError(f"The first argument of bv.{statement} is a name in quotes, not {name!r}.")
    _validate_no_stale_arrays(state)
    model = state.model
    names = [*model.parameters, *model.observed, *model.derived, *model.factors]
    if len(names) >= MAX_VARIABLES:
        raise LimitError(
            f"With `{name}` the model exceeds {MAX_VARIABLES:,} named variables. Declare arrays with `shape=`, and "
            "observe whole arrays."
        )
    if name in names:
        raise ModelError(f"The name `{name}` is declared twice; use `shape=` for an array, or another name.")
    if statement in ("param", "observe") and not isinstance(distribution, Distribution):
        raise ModelError(f"`{name}` needs a distribution such as bv.Normal(0, 1), not {distribution!r}.")
    return state


def _validate_labels(state: TraceState, distribution: Distribution, value: object = None) -> None:
    if isinstance(state.tracker, LabelTracker):
        state.tracker.validate_distribution(distribution, value)


def _validate_no_stale_arrays(state: TraceState) -> None:
    """Raise `ModelError` if an ndarray that `+=` should have mutated is still alive, with its old values."""
    if not state.tracker.replaced:
        return
    arguments = [
        get_base_array(value) for value in state.model.arguments.values() if isinstance(value, np.ndarray)
    ]
    for reference in state.tracker.replaced:
        array = reference()
        if array is not None and not any(array is argument for argument in arguments):
            raise ModelError(
                f"An array of shape {array.shape} is changed in place by a parameter, as in `a += ...`, while it "
                "has another name or is part of a larger array. Write `a = a + ...`, and use that result."
            )


def _convert_observed_value(name: str, distribution: Distribution, value: ArrayLike) -> np.ndarray:
    """Return a copy of `value` as floats. It must be data, with the shape and the support of `distribution`."""
    try:
        data = as_node(value)
    except DataError as error:
        raise DataError(f"`{name}` cannot be observed. {error}") from None
    if not data.is_constant:
        raise ModelError(
            f"The observed `{name}` depends on parameters; move them into its distribution or, for a shift or "
            f"imputed values, write bv.factor({name!r}, distribution.log_probability(value))."
        )
    if not _has_compatible_shape(distribution, data):
        raise DataError(
            f"`{name}` has shape {data.shape}, but its distribution has shape {distribution.shape}; "
            "make them agree, for example with ravel()."
        )
    if outside := find_first_outside(data, distribution.support):
        index, text = outside
        remedy = (
            "drop the rows with missing values" if "nan" in text else "correct it or choose another family"
        )
        raise DataError(
            f"`{name}` is {text}{format_position(index)}, but {type(distribution).__name__} needs "
            f"{distribution.support}; {remedy}."
        )
    return data.value


def _record_dims(model: Model, name: str, dims: Dims) -> Shape | None:
    """Record the names and labels of the axes of variable `name`. Return their lengths if all are labelled."""
    if dims is None:
        return None
    model.dims[name] = (dims,) if isinstance(dims, str) else tuple(dims)
    if isinstance(dims, Mapping):
        for dim, labels in zip(dims, map(np.asarray, dims.values()), strict=True):
            if labels.ndim != 1 or not np.array_equal(model.coords.setdefault(dim, labels), labels):
                raise ModelError(
                    f"The labels of `{dim}` in `{name}` must be one list, the same wherever it is given."
                )
    is_labelled = all(dim in model.coords for dim in model.dims[name])
    return tuple(len(model.coords[dim]) for dim in model.dims[name]) if is_labelled else None


def _validate_dims(model: Model, name: str, shape: Shape) -> None:
    if (dims := model.dims.get(name)) is not None:
        lengths = [
            len(model.coords.get(dim, range(length))) for dim, length in zip(dims, shape, strict=False)
        ]
        if len(dims) != len(shape) or tuple(lengths) != shape:
            raise ModelError(
                f"`{name}` has shape {shape}, which does not match its dims {dims} and their labels."
            )


def _has_compatible_shape(distribution: Distribution, value: Node) -> bool:
    """Return whether `distribution` broadcasts to the shape of `value`."""
    try:
        is_broadcastable = broadcast_shapes(distribution.shape, value.shape) == value.shape
    except ModelError:
        return False
    return is_broadcastable and value.ndim >= distribution.support.event_ndim


def _validate_no_missing_data(state: TraceState, name: str, nodes: Sequence[Node]) -> None:
    for node in sort_nodes(nodes, state.validated_nodes):
        state.validated_nodes.add(node)
        if node.op is CONSTANT and node.shape and np.isnan(node.attr).any():
            index = tuple(np.argwhere(np.isnan(node.attr))[0].tolist())
            raise DataError(
                f"An array of shape {node.shape} that `{name}` depends on is NaN{format_position(index)}; "
                "drop or fill the rows with missing values."
            )


def _validate_integer_arguments(name: str, distribution: Distribution) -> None:
    """Refuse a continuous expression as a count, although it is an integer by rounding above 2^53."""
    for argument_name, argument in distribution.arguments.items():
        node = getattr(distribution, argument_name)
        if not argument.domain.discrete or node.is_constant:
            continue
        if not any(Trait.PIECEWISE_CONSTANT in ancestor.op.traits for ancestor in sort_nodes([node])):
            raise ModelError(
                f"The `{argument_name}` of `{name}` must be an integer, but `{node!r}` is continuous. Marginalise "
                "it with bv.logsumexp, in a bv.factor."
            )
    for component in distribution.components:
        _validate_integer_arguments(name, component)
