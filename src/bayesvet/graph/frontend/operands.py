"""Rejects array types whose operators differ from those of `np.ndarray`, the only semantics that nodes have."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from bayesvet.errors import DataError

_OPERATOR_METHODS = ("__add__", "__mul__", "__rmul__", "__matmul__", "__pow__", "__array_ufunc__")


def validate_operands(operands: Iterable[Any], allow_masked: bool = False) -> None:
    """Raise `DataError` if an operand, or an item of a nested list, would lose its semantics as a node."""
    for operand in operands:
        if type(operand) is np.ndarray or isinstance(operand, float | int):
            continue
        if isinstance(operand, list | tuple):
            validate_operands(operand, allow_masked)
        elif isinstance(operand, np.ndarray):
            _validate_subclass(operand, allow_masked)
        elif (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(operand):
            raise DataError(
                f"Cannot combine a sparse {type(operand).__name__} of shape {operand.shape} with a parameter. "
                "Call .toarray() on it, and write a matrix product with @."
            )


def _validate_subclass(array: np.ndarray, allow_masked: bool) -> None:
    if isinstance(array, np.ma.MaskedArray):
        if not allow_masked and (masked_count := np.ma.count_masked(array)):
            raise DataError(
                f"Cannot combine a masked array of shape {array.shape} with a parameter: {masked_count} of its "
                "elements are masked. Drop them with .compressed(), or replace them with .filled(value)."
            )
        validate_operands([array.data])
    elif any(getattr(type(array), name) is not getattr(np.ndarray, name) for name in _OPERATOR_METHODS):
        raise DataError(
            f"Cannot combine the {type(array).__name__} of shape {array.shape} with a parameter: its operators "
            "differ from those of a plain array. Convert it with np.asarray, and write a matrix product with @."
        )
