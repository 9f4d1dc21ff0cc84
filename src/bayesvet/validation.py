"""Validation of the arguments that public functions share. A parameter name has the same type in all of them."""

import inspect
import reprlib
from annotationlib import Format
from collections.abc import Callable, Collection
from concurrent.futures import Executor
from numbers import Integral, Real
from os import PathLike
from typing import TypeIs

import numpy as np

from bayesvet.errors import BayesvetError, OptionError


def _is_integer(value: object) -> TypeIs[int]:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_name_collection(value: object) -> bool:
    return isinstance(value, Collection) and all(isinstance(name, str) for name in value)


type _Rule = tuple[Callable[[object], bool], str]  # A predicate, and the description of what it accepts.
_BOOLEAN: _Rule = (lambda value: isinstance(value, bool | np.bool_), "True or False")
_STRING: _Rule = (lambda value: isinstance(value, str), "a string")
_NAMES: _Rule = (_is_name_collection, "a name or a list of names")
_RULES: dict[str, _Rule] = {
    "seed": (lambda value: _is_integer(value) and value >= 0, "a whole number of at least 0"),
    "executor": (lambda value: isinstance(value, Executor), "a concurrent.futures.Executor"),
    "path": (lambda value: isinstance(value, str | PathLike), "the path of a file"),
    **dict.fromkeys(["calibrate", "joint", "loo", "mean", "progress", "recentre", "repair"], _BOOLEAN),
    **dict.fromkeys(["effects", "groups", "names", "priors", "variables"], _NAMES),
    **dict.fromkeys(
        ["component", "criterion", "factor", "kind", "method", "metric", "name", "observed"], _STRING
    ),
    **dict.fromkeys(["decimal", "delimiter", "encoding", "past", "posterior", "variable"], _STRING),
}
_REQUIRED_NAMES = {"component", "criterion", "groups", "method", "name", "past", "path"}


def validate_types(**arguments: object) -> None:
    """Raise `OptionError` if one of `arguments` has the wrong type for its name. Most may be None."""
    for name, value in arguments.items():
        is_valid, expected = _RULES[name]
        if not is_valid(value) and (value is not None or name in _REQUIRED_NAMES):
            raise OptionError(f"`{name}` is {reprlib.repr(value)}, but must be {expected}.")


def validate_integer(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """Return `value`, the argument `name`, as an int. Raise `OptionError` unless it is an integer in the range."""
    if not (_is_integer(value) and value >= minimum and (maximum is None or value <= maximum)):
        limits = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
        raise OptionError(f"`{name}` is {reprlib.repr(value)}, but must be a whole number {limits}.")
    return int(value)


def validate_level(level: object) -> float:
    """Return `level`, the probability of a credible interval. Raise `OptionError` unless it is in (0, 1)."""
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise OptionError(f"`level` is {reprlib.repr(level)}, but must be between 0 and 1, such as 0.95.")
    return float(level)


def convert_to_array(name: str, values: object, error_type: type[BayesvetError] = OptionError) -> np.ndarray:
    """Return `values`, the argument `name`, as an array, with NaN where it is masked. A numeric array is not copied."""
    try:
        if isinstance(values, np.ma.MaskedArray):
            return np.ma.filled(values.astype(float), np.nan)
        array = np.asarray(values)
        return array if array.dtype.kind in "biuf" else array.astype(float)
    except TypeError, ValueError:
        raise error_type(f"`{name}` is {reprlib.repr(values)}, but must be an array of numbers.") from None


def get_signature(function: Callable[..., object]) -> inspect.Signature:
    """Return the signature of a user's `function`, whose annotations may name types that are undefined at run time."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)
