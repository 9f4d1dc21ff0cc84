"""The distribution interface. A family defines its density once, in graph operations, beside its NumPy generator."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import wraps
from types import FunctionType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.supports import REAL, Support, get_bounds
from bayesvet.errors import DataError, ModelError
from bayesvet.graph.frontend.operators import active_tracker, mark_new_array
from bayesvet.graph.node import Node, Shape, as_node
from bayesvet.graph.ops.elementwise import broadcast_shapes, floor, maximum, where
from bayesvet.graph.ops.functions import log1mexp
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.validation import get_signature

type FisherMetric = list[tuple[Node, Any]]


@dataclass(frozen=True)
class ArgumentSpec:
    """The domain of a distribution argument, and the number of trailing axes of one value."""

    domain: Support
    ndim: int


@dataclass(frozen=True)
class LocationScaleForm:
    """A prior of the form x = constrain(loc + scale * e), where e follows `standard` whatever loc and scale.

    `constrain` is the support's map, so a log-normal prior is a normal hierarchy. With `matrix`, `scale` is a
    lower triangular factor that multiplies e along `axis`. The sampler uses it for reparameterisation.
    """

    loc: Node
    scale: Node
    standard: Distribution
    matrix: bool = False
    axis: int = -1


class SignatureError(ModelError, TypeError):
    """A family was called with arguments that do not match its signature."""


_VALUE_METHODS = ("log_density", "log_cdf", "log_survival", "log_tails", "log_mass", "information")


def _coerce_to_nodes(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method that is written for a node `x`, so that it accepts any array-like."""

    @wraps(method)
    def call(self: Distribution, *args: Any, **keywords: Any) -> Any:
        has_node_value = args and type(args[0]) is Node
        # Inside `sample` the arguments are arrays, and a user's family computes with NumPy alone.
        if not has_node_value and all(isinstance(getattr(self, name), Node) for name in self.arguments):
            args = (*map(as_node, args[:1]), *args[1:])
            keywords = {name: as_node(value) if name == "x" else value for name, value in keywords.items()}
        return method(self, *args, **keywords)

    return call


class _DistributionMeta(type):
    """Reports an invalid call, such as Gamma(2, 1), with the family's signature."""

    def __call__(cls, *args: Any, **keywords: Any) -> Any:
        try:
            return super().__call__(*args, **keywords)
        except TypeError:
            signature = get_signature(cls.__init__)  # type: ignore[misc]
            try:
                signature.bind(None, *args, **keywords)
            except TypeError as error:
                parameters = list(signature.parameters.values())[1:]
                usage = ", ".join(f"{p.name}=..." if p.kind is p.KEYWORD_ONLY else p.name for p in parameters)
                raise SignatureError(f"{cls.__name__}: {error}. Write {cls.__name__}({usage}).") from None
            raise


class Distribution(metaclass=_DistributionMeta):
    """Base class of distribution families. A subclass sets `support` and implements `log_density` and `sample`.

    `__init__` passes each argument through `self.argument`. `mean`, `variance` and `log_cdf` are optional; a check or
    wrapper that needs a missing one raises `ModelError`.
    """

    support: Support = REAL
    proper = True  # False if the density has no finite integral
    normalised = True  # False if the normalising constant is omitted

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in _VALUE_METHODS:
            if isinstance(method := vars(cls).get(name), FunctionType):
                setattr(cls, name, _coerce_to_nodes(method))

    def argument(
        self, name: str, value: ArrayLike | None, domain: Support = REAL, ndim: int | None = None
    ) -> Any:
        """Register an argument of the family, validate it if it is constant, and return it as a node.

        Args:
            name: the attribute that stores it. A trailing underscore, as in `mean_`, is omitted from messages.
            value: numbers or an expression in parameters.
            domain: the set of valid values.
            ndim: the number of trailing axes of one value; by default, that of `domain`.
        """
        spec = ArgumentSpec(domain, domain.event_ndim if ndim is None else ndim)
        self.__dict__.setdefault("_arguments", {})[name] = spec
        return self._validate_argument(name.rstrip("_"), value, spec)

    def _validate_argument(self, name: str, value: Any, spec: ArgumentSpec) -> Node:
        label = f"The `{name}` of {type(self).__name__}"
        if value is None or isinstance(value, Distribution):
            raise ModelError(f"{label} is {value!r}, but needs numbers or a parameter made by bv.param.")
        node = as_node(value)
        if node.ndim < spec.ndim:
            expected = "a vector" if spec.ndim == 1 else "a matrix"
            raise ModelError(f"{label} must be {expected}, but `{node!r}` has shape {node.shape}.")
        if node.is_constant and (violation := find_first_outside(node, spec.domain)):
            position, text = violation
            raise DataError(f"{label} is {text}{format_position(position)}, but needs {spec.domain}.")
        if tracker := active_tracker.get():
            tracker.record_argument(node, value)
        return node

    def _validate_component(self, dist: object, univariate: bool = True, mixed: bool = False) -> Distribution:
        """Return `dist`, or raise `ModelError` if this family cannot wrap it."""
        name = type(self).__name__
        if not isinstance(dist, Distribution):
            raise ModelError(f"{name} wraps a distribution, such as bv.Normal(0, 1), but got {dist!r}.")
        if univariate and dist.event_shape:
            raise ModelError(f"{name} wraps a univariate distribution, which {dist!r} is not.")
        if dist.support.mixed and not mixed:
            raise ModelError(f"{name} cannot wrap {dist!r}; put {name} inside {type(dist).__name__} instead.")
        return dist

    def _require_one_of(self, **alternatives: object) -> None:
        """Raise `SignatureError` unless exactly one of `alternatives` is not None."""
        if sum(value is not None for value in alternatives.values()) != 1:
            names = " and ".join(f"`{name}=`" for name in alternatives)
            raise SignatureError(f"{type(self).__name__} needs exactly one of {names}.")

    # Methods for subclasses to implement. `x` arrives as a node; it and the arguments may be assumed valid.

    def log_density(self, x: Node) -> Node:
        """Return the normalised log density, or log probability mass, of each value in `x`."""
        raise self._make_missing_error("log_density")

    def log_cdf(self, x: Node) -> Node:
        """Return log Pr(X <= x)."""
        raise self._make_missing_error("log_cdf")

    def log_survival(self, x: Node) -> Node:
        """Return log Pr(X > x)."""
        return log1mexp(self.log_cdf(x))

    def mean(self) -> Node:
        """Return the mean of each value."""
        raise self._make_missing_error("mean")

    def describe_mean(self) -> str:
        """Return the name of the quantity that `mean` returns in place of the expected value; empty if none."""
        return ""

    def variance(self) -> Node:
        """Return the variance of each value."""
        raise self._make_missing_error("variance")

    def hierarchy(self) -> LocationScaleForm | None:
        """Return the location-scale form of this prior, or None if it has none."""
        return None

    def information(self, x: Node) -> FisherMetric | None:
        """Return pairs (c, w) such that the Fisher metric is the sum of w (dc)², or None if it has no such form.

        Where `x` is data, that is the Fisher information about the arguments. Where it is a parameter, it includes
        the expected curvature of the log density in `x` itself. Riemannian HMC builds its metric from this.
        """
        return None

    def parts(self) -> list[tuple[Node, Distribution]]:
        """Return the log weight and the distribution of each mixture component; empty unless this is a mixture."""
        return []

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        """Draw an array of shape `size`, event axes included, from `rng`. Here the arguments are NumPy arrays."""
        raise self._make_missing_error("sample")

    def _make_missing_error(self, method: str) -> ModelError:
        return ModelError(f"{type(self).__name__} has no `{method}`; implement it or use another family.")

    # Derived methods.

    @property
    def arguments(self) -> dict[str, ArgumentSpec]:
        return dict(self.__dict__.get("_arguments", {}))

    @property
    def components(self) -> Iterator[Distribution]:
        """The wrapped distributions: every attribute that is a distribution or a list of them."""
        for value in vars(self).values():
            items = value if isinstance(value, list) else [value]
            yield from (item for item in items if isinstance(item, Distribution))

    @property
    def batch_shape(self) -> Shape:
        """The shape of the array of independent values that the arguments describe."""
        shapes = [getattr(self, name).shape[: -spec.ndim or None] for name, spec in self.arguments.items()]
        return broadcast_shapes(*shapes, *(component.batch_shape for component in self.components))

    @property
    def event_shape(self) -> Shape:
        """The shape of one value; multivariate families override it."""
        return ()

    @property
    def shape(self) -> Shape:
        return self.batch_shape + self.event_shape

    def map_arguments(self, function: Callable[[Any, int], Any]) -> Self:
        """Return a copy with each argument replaced by `function(argument, event_ndim)`, recursively."""
        mapped = copy.copy(self)
        for name, value in self.__dict__.items():
            if name in self.arguments:
                setattr(mapped, name, function(value, self.arguments[name].ndim))
            elif isinstance(value, Distribution):
                setattr(mapped, name, value.map_arguments(function))
            elif isinstance(value, list) and value and isinstance(value[0], Distribution):
                setattr(mapped, name, [component.map_arguments(function) for component in value])
        return mapped

    def select_batch(self, batch: Shape, rows: np.ndarray | slice) -> Self:
        """Return a copy for `sample` whose array arguments are broadcast to `batch` and indexed by `rows`."""
        return self.map_arguments(
            lambda array, ndim: np.broadcast_to(array, batch + np.shape(array)[np.ndim(array) - ndim :])[rows]
        )

    def get_argument_nodes(self) -> list[Node]:
        """Return every argument, including those of wrapped distributions."""
        arguments: list[Node] = []
        self.map_arguments(lambda node, ndim: arguments.append(node))
        return arguments

    def rescale_prior(self, factor: float | np.ndarray) -> Distribution:
        """Return this prior with its scale multiplied by `factor`, a positive number or one per element.

        A family without a `scale` argument, or with a `shape` argument, is returned unchanged.
        """
        if np.all(factor == 1) or "scale" not in self.arguments or "shape_" in self.arguments:
            return self
        return self._replace(scale=vars(self)["scale"] * factor)

    def _replace(self, **attributes: object) -> Self:
        replaced = copy.copy(self)
        vars(replaced).update(attributes)
        return replaced

    def compute_validity(self) -> Node:
        """Return 1 for each batch element whose arguments lie in their domains, else 0."""
        result = as_node(1.0)
        for name, spec in self.arguments.items():
            node = getattr(self, name)
            if not node.is_constant:
                is_valid = spec.domain.contains(node)
                if extra_ndim := spec.ndim - spec.domain.event_ndim:
                    is_valid = reduce_sum(1 - is_valid, range(-extra_ndim, 0)) == 0
                result = result * is_valid
        for component in self.components:
            result = result * component.compute_validity()
        return result

    def log_probability(self, x: ArrayLike) -> Node:
        """Return `log_density(x)`, or minus infinity where `x` is outside the support or an argument is invalid."""
        x = as_node(x)
        return mark_new_array(
            where(self.compute_validity() * self.support.contains(x), self.log_density(x), -np.inf)
        )

    def log_tail_probabilities(self, x: ArrayLike) -> tuple[Node, Node]:
        """Return `log_cdf` and `log_survival` for any `x`: outside the support, infinite, or non-integer."""
        low, high = get_bounds(self.support)
        x = floor(x) if self.support.discrete else as_node(x)
        is_below = x < low if self.support.discrete or self.support.mixed else x <= low
        is_below, is_above = maximum(is_below, x == -np.inf), x >= high
        is_outside = maximum(is_below, is_above)
        if is_outside.is_constant and is_outside.value.all():
            return where(is_below, -np.inf, 0), where(is_below, 0, -np.inf)
        log_cdf = where(is_below, -np.inf, where(is_above, 0, self.log_cdf(x)))
        return log_cdf, where(is_below, 0, where(is_above, -np.inf, self.log_survival(x)))

    def log_mass(self, x: Node) -> Node:
        """Return log Pr(X = x), the jump of the CDF at any `x`: minus infinity for a continuous family."""
        return self.log_density_within_support(x) if self.support.discrete else as_node(-np.inf)

    def log_density_within_support(self, x: ArrayLike) -> Node:
        x = as_node(x)
        return where(self.support.contains(x), self.log_density(x), -np.inf)

    def __repr__(self) -> str:
        arguments = [f"{name.rstrip('_')}={getattr(self, name)!r}" for name in self.arguments]
        return f"{type(self).__name__}({', '.join([*map(repr, self.components), *arguments])})"


class JointTailDistribution(Distribution):
    """A family that computes both tail probabilities together."""

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        """Return log Pr(X <= x) and log Pr(X > x)."""
        raise NotImplementedError

    def log_cdf(self, x: Node) -> Node:
        return self.log_tails(x)[0]

    def log_survival(self, x: Node) -> Node:
        return self.log_tails(x)[1]


def find_first_outside(x: Node, support: Support) -> tuple[tuple[int, ...], str] | None:
    """Return the index and the formatted value of the first element of the constant `x` outside `support`."""
    is_inside = support.contains(x)
    if not is_inside.is_constant:  # a bound depends on parameters
        return find_first_outside(x, support.drop_parameter_bounds())
    if is_inside.value.all():
        return None
    index = tuple(int(i) for i in np.argwhere(np.atleast_1d(is_inside.value) == 0)[0][: is_inside.ndim])
    value = np.broadcast_to(x.value, is_inside.shape + x.shape[x.ndim - support.event_ndim :])[index]
    return index, np.array2string(np.asarray(value), formatter={"all": "{:.10g}".format}, threshold=12)


def format_position(index: tuple[int | np.integer, ...]) -> str:
    return f" at position {', '.join(map(str, index))}" if index else ""
