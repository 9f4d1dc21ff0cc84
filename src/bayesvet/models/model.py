"""A model: named parameters and observations, as graphs over the parameters on the user's scale."""

import copy
import pickle
from collections.abc import Callable, Collection, ItemsView, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.base import Distribution, find_first_outside, format_position
from bayesvet.distributions.constant import Constant
from bayesvet.errors import DataError, OptionError
from bayesvet.graph.node import Node, Shape, constant, sort_nodes
from bayesvet.models.metadata import ModelMetadata
from bayesvet.models.variables import Factor, Observed, Parameter
from bayesvet.results.escaping import escape_control_characters
from bayesvet.results.remedy import Remedy

type Draws = Mapping[str, np.ndarray]  # parameter name -> (draw, *shape)
ALTERNATIVE_WIDTH = 3.0  # the multiplier of prior scales in `Model.alternatives`


def _get_variable[Variable](variables: Mapping[str, Variable], name: str, method: str) -> Variable:
    if name not in variables:
        raise OptionError(f"`{method}` was given {name!r}, but its keys must be among {list(variables)}.")
    return variables[name]


def _validate_weights(observed: Observed, weights: ArrayLike) -> np.ndarray:
    """Return `weights` broadcast to the rows of `observed`. Raise `DataError` unless all are finite and at least 0."""
    try:
        values = np.broadcast_to(np.asarray(weights, dtype=float), observed.shape).copy()
    except TypeError, ValueError:
        raise DataError(
            f"The weights of `{observed.name}` have shape {np.shape(weights)}, but must be numbers of shape "
            f"{observed.shape}: one for each row that the model uses, after rows with missing values are dropped."
        ) from None
    if (is_invalid := ~np.isfinite(values) | (values < 0)).any():
        index = tuple(np.argwhere(is_invalid)[0].tolist())
        raise DataError(
            f"The weight of `{observed.name}` is {values[index]:g}{format_position(index)}, but a frequency weight "
            "must be finite and at least 0. Correct it, or use 0 to leave the row out."
        )
    return values


def _get_items[Value](argument: Mapping[str, Value], method: str) -> ItemsView[str, Value]:
    if not isinstance(argument, Mapping):
        raise OptionError(f"`{method}` takes a dict by variable name, not a {type(argument).__name__}.")
    return argument.items()


def _validate_values(observed: Observed, values: ArrayLike) -> np.ndarray:
    """Return `values` as floats. Raise `DataError` unless they have the shape and the support of `observed`."""
    try:
        array = np.array(values, dtype=float)
    except TypeError, ValueError:
        raise DataError(
            f"The values of `{observed.name}` must be numbers; give a level as its index."
        ) from None
    if array.shape != observed.value.shape:
        raise DataError(
            f"The values of `{observed.name}` have shape {array.shape}, but must have shape {observed.value.shape}."
        )
    support = observed.distribution.support
    # A replicate may round to an end of its support. Fitting refuses that, and calibration counts the failure.
    is_rounded = np.isinf(array) | (
        not support.discrete and np.isin(array, (0, 1)) & (support.event_ndim == 0)
    )
    if outside := find_first_outside(constant(np.where(is_rounded, observed.value, array)), support):
        raise DataError(
            f"`{observed.name}` is {outside[1]}{format_position(outside[0])}, but "
            f"{type(observed.distribution).__name__} needs {support}; correct the value."
        )
    return array


def _validate_prior(parameter: Parameter, prior: Distribution) -> Distribution:
    """Return `prior`. Raise `OptionError` unless it is a continuous distribution that fits `parameter`."""
    if not isinstance(prior, Distribution) or prior.support.discrete:
        raise OptionError(
            f"The prior for {parameter.name!r} must be a continuous distribution, not {prior!r}."
        )
    if isinstance(prior, Constant):
        raise OptionError(f"To fix {parameter.name!r}, give it the prior {prior!r} where it is declared.")
    lengths = zip(prior.shape[::-1], parameter.shape[::-1], strict=False)
    if len(prior.shape) > len(parameter.shape) or any(
        length not in (1, expected) for length, expected in lengths
    ):
        raise OptionError(
            f"The prior for {parameter.name!r} has shape {prior.shape}, but the parameter has shape {parameter.shape}."
        )
    return prior


class LikelihoodTerm(NamedTuple):
    """The pointwise `log_density` of an observed variable or a factor, and its `powers` before tempering."""

    log_density: Node
    powers: np.ndarray


class Model:
    """A joint distribution and its data, from a function or a formula. It is immutable: `with_` methods return copies.

    `dims` names the axes of variables, and `coords` labels the positions along a named axis.
    """

    def __init__(
        self,
        name: str = "model",
        function: Callable[..., object] | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.function, self.arguments = name, function, dict(arguments or {})
        self.parameters: dict[str, Parameter] = {}
        self.observed: dict[str, Observed] = {}
        self.derived: dict[str, Node] = {}
        self.factors: dict[str, Factor] = {}
        self.dims: dict[str, tuple[str, ...]] = {}
        self.coords: dict[str, np.ndarray] = {}
        self.temper = 1.0  # the exponent of the likelihood

    def __replace__(self, **changes: object) -> Self:
        """Support `copy.replace`. The copy shares all other attributes, except the cached `metadata`."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self) | changes)
        vars(changed).pop("metadata", None)
        return changed

    @cached_property
    def metadata(self) -> ModelMetadata:
        """The structure of the model: parameter roles, responses, covariates and grouping factors."""
        return self._build_metadata()

    def _build_metadata(self) -> ModelMetadata:
        return ModelMetadata(self.parameters, self.observed, self.factors, self.arguments)

    def __getstate__(self) -> tuple[list[Node], dict[str, Any], bytes]:
        """Put the nodes first, in topological order, so that pickle never recurses down a deep graph.

        The model function serves only to predict for new data. It is omitted if it cannot be pickled.
        """
        import cloudpickle

        distributions = [p.prior for p in self.parameters.values()]
        distributions += [observed.distribution for observed in self.observed.values()]
        roots = [node for distribution in distributions for node in distribution.get_argument_nodes()]
        roots += [*self.derived.values(), *(factor.log_density for factor in self.factors.values())]
        source = b""
        with suppress(Exception):
            source = cloudpickle.dumps((self.function, self.arguments))
        return sort_nodes(roots), vars(copy.replace(self, function=None, arguments={})), source

    def __setstate__(self, state: tuple[list[Node], dict[str, Any], bytes]) -> None:
        _, attributes, source = state
        vars(self).update(attributes)
        with suppress(Exception):
            self.function, self.arguments = pickle.loads(source)

    def get_likelihood_terms(self) -> dict[str, LikelihoodTerm]:
        """Return, by name, the terms of the log likelihood: the observed variables, then the non-prior factors."""
        terms = {
            name: LikelihoodTerm(y.sequential.log_likelihood, y.powers) for name, y in self.observed.items()
        }
        return terms | {
            name: LikelihoodTerm(factor.log_density, np.asarray(1.0))
            for name, factor in self.factors.items()
            if not factor.is_prior
        }

    def with_weights(self, weights: Mapping[str, ArrayLike]) -> Self:
        """Return a copy with frequency `weights` by variable name: a row of weight w counts as w equal rows."""
        changed = {}
        for name, row_weights in _get_items(weights, "with_weights"):
            observed = _get_variable(self.observed, name, "with_weights")
            changed[name] = replace(observed, weights=_validate_weights(observed, row_weights))
        return self.__replace__(observed=self.observed | changed)

    def with_mask(self, masks: Mapping[str, ArrayLike]) -> Self:
        """Return a copy whose likelihood keeps the fraction `masks[name]` of each row's weight."""
        changed = {
            name: replace(
                self.observed[name], mask=np.broadcast_to(mask, self.observed[name].shape).astype(float)
            )
            for name, mask in masks.items()
        }
        return self.__replace__(observed=self.observed | changed)

    def with_values(self, values: Mapping[str, ArrayLike]) -> Self:
        """Return a copy with other observed `values`, such as replicates, and the same covariates and priors."""
        changed = {}
        for name, new_values in _get_items(values, "with_values"):
            observed = _get_variable(self.observed, name, "with_values")
            array = _validate_values(observed, new_values)
            changed[name] = replace(observed, value=array, original=None, log_jacobian=None)
        return self.__replace__(observed=self.observed | changed)

    def with_priors(self, priors: Mapping[str, Distribution]) -> Self:
        """Return a copy with other `priors` by parameter name."""
        changed = {}
        for name, prior in _get_items(priors, "with_priors"):
            parameter = _get_variable(self.parameters, name, "with_priors")
            changed[name] = replace(parameter, prior=_validate_prior(parameter, prior))
        return self.__replace__(parameters=self.parameters | changed)

    def with_prior_width(self, factor: float, names: Collection[str]) -> Self:
        """Return a copy in which the prior scales of `names` (parameters or named elements) are times `factor`."""
        priors = {}
        for name, parameter in self.parameters.items():
            is_selected = np.array([name in names or alias in names for alias in parameter.names or [name]])
            if is_selected.any():
                factors = factor if is_selected.all() else np.where(is_selected, factor, 1.0)
                priors[name] = parameter.prior.rescale_prior(factors)
        return self.with_priors(priors)

    def alternatives(self) -> Mapping[str, Model]:
        """Return, by description, models for a sensitivity analysis. It is empty if no top-level prior has a scale."""
        if not (names := self.metadata.scalable_priors):
            return {}
        return {
            "wider priors": self.with_prior_width(ALTERNATIVE_WIDTH, names),
            "narrower priors": self.with_prior_width(1 / ALTERNATIVE_WIDTH, names),
        }

    def build_repair(self, remedy: Remedy, table: object) -> Model:
        """Return the model that `remedy` leads to. Raise a `BayesvetError` if that would change the user's question."""
        raise OptionError("Only a regression can apply a remedy.")

    def adopt_table(self, source: Self) -> Self:
        """Return a copy that holds the in-memory table of `source`, a model of the same rows. Pickling drops it."""
        return self

    @property
    def aliases(self) -> dict[str, tuple[str, int]]:
        """The parameter name and the index of each element that is reported under its own name."""
        return {alias: (p.name, i) for p in self.parameters.values() for i, alias in enumerate(p.names)}

    def split_named_elements(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return `values` by reported name: a vector whose elements have names is split into them."""
        result: dict[str, np.ndarray] = {}
        for name, value in values.items():
            names = self.parameters[name].names if name in self.parameters else ()
            result |= {alias: value[..., i] for i, alias in enumerate(names)} if names else {name: value}
        return result

    def join_named_elements(self, draws: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Invert `split_named_elements`, for the parameters alone."""
        if missing := [n for p in self.parameters.values() for n in p.names or [p.name] if n not in draws]:
            raise OptionError(
                f"The draws have no `{missing[0]}`, which this model needs; is it the right model?"
            )
        return {
            name: np.stack([draws[alias] for alias in p.names], axis=-1) if p.names else draws[name]
            for name, p in self.parameters.items()
        }

    def predict(
        self, draws: Draws, new_data: object, *, mean: bool, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Return, for each observed variable, a simulated or expected value at each draw. See `Fit.predict`."""
        raise NotImplementedError

    def __repr__(self) -> str:
        def format_label(name: str, shape: Shape) -> str:
            return f"{name}{list(shape)}" if shape else name

        lines = [f"{format_label(p.name, p.shape)} ~ {p.prior!r}" for p in self.parameters.values()]
        lines += [f"{format_label(name, node.shape)} = {node!r}" for name, node in self.derived.items()]
        lines += [
            f"{format_label(o.name, o.value.shape)} ~ {o.distribution!r}, observed"
            for o in self.observed.values()
        ]
        lines += [f"{name}: a term added to the log density" for name in self.factors]
        return "\n  ".join(
            escape_control_characters(line, multiline=False) for line in [f"Model {self.name}", *lines]
        )
