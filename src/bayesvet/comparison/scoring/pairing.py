"""Pairs the rows of several models, and refuses models of different data."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np

from bayesvet.comparison.scoring.observations import Observations
from bayesvet.comparison.scoring.response_transformation import fit_affine_map
from bayesvet.errors import DataError
from bayesvet.results.remedy import Advice

_JACOBIAN_RULE = (
    "Give every model the same response. A transformation in the formula is allowed for a continuous family, if it "
    "is built in and has a finite nonzero derivative at every value: with zeros, use log1p(y) or sqrt(y + 0.5)."
)
_STATE_JACOBIAN = Advice(
    f"{_JACOBIAN_RULE} In a model function, pass `original` and `log_jacobian` to bv.observe.", _JACOBIAN_RULE
)
_SAME_ROWS = Advice("Fit every model to the same rows.")
_DROP_ROWS = Advice("If rows were dropped for missing values, drop them for every model.")

type _Mismatch = tuple[str, Advice] | None  # how two data sets differ, and the remedy


def pair_rows(observations: Mapping[str, Observations]) -> dict[str, np.ndarray]:
    """Return for each model the indices that put its rows in a common order: by label, or else by position.

    The common order is that of the first model. Raise `DataError` unless the paired rows have the same labels,
    recorded values and weights, as far as those are known.
    """
    (first, reference), *others = observations.items()
    for name, other in others:
        if other.size != reference.size:
            raise DataError(
                f"`{first}` scores {reference.size:,} rows and `{name}` scores {other.size:,}, so they are not "
                "fits to the same data.",
                _DROP_ROWS,
            )
    if any(v.are_labels_withheld for rows in observations.values() for v in rows.variables):
        observations = {name: rows.label_by_position() for name, rows in observations.items()}
    labelled = [rows for rows in observations.values() if all(v.has_labels for v in rows.variables)]
    orders, aligned = {}, dict(observations)
    for name, rows in observations.items():
        order = _match_labels(labelled[0], rows) if rows in labelled[1:] else None
        orders[name] = np.arange(rows.size) if order is None else order
        aligned[name] = rows if order is None else rows.reorder_rows(order)
    for (first, a), (second, b) in combinations(aligned.items(), 2):
        mismatch = (
            _compare_axes(first, a, second, b)
            or _compare_responses(first, a, second, b)
            or _compare_labels(first, a, second, b)
            or _compare_weights(a, b)
        )
        if mismatch:
            difference, remedy = mismatch
            raise DataError(f"`{first}` and `{second}` are not fits to the same data: {difference}.", remedy)
    return orders


def _match_labels(reference: Observations, other: Observations) -> np.ndarray | None:
    """Return the permutation that gives `other` the labels and responses of `reference`, or None."""
    import pandas as pd

    if any(len(rows.variables) > 1 or len(rows.variables[0].shape) > 1 for rows in (reference, other)):
        return None
    expected, actual = pd.Index(reference.get_labels()), pd.Index(other.get_labels())
    if expected.equals(actual) or not (expected.is_unique and actual.is_unique):
        return None
    order = actual.get_indexer(expected)
    is_valid = (order >= 0).all() and not _compare_responses("", reference, "", other.reorder_rows(order))
    return order if is_valid else None


def _compare_axes(first: str, a: Observations, second: str, b: Observations) -> _Mismatch:
    """Return how dimension names or shapes show that equal flat indices are different rows, or None."""
    remedy = Advice("Give the log likelihoods the same axes in the same order.")
    for x, y in zip(a.variables, b.variables, strict=False):
        x_dims, y_dims = ([dim for dim, n in zip(v.dims, v.shape, strict=False) if n > 1] for v in (x, y))
        if any(dim in y_dims and x_dims.index(dim) != y_dims.index(dim) for dim in x_dims):
            return f"the dimensions are {x.dims} in `{first}`, and {y.dims} in `{second}`", remedy
    shapes = [[tuple(n for n in v.shape if n > 1) for v in rows.variables] for rows in (a, b)]
    if shapes[0] != shapes[1] and [(a.size,)] not in shapes and (a.recorded is None or b.recorded is None):
        return f"their log likelihoods have the shapes {shapes[0]} and {shapes[1]}", remedy
    return None


def _compare_labels(first: str, a: Observations, second: str, b: Observations) -> _Mismatch:
    """Return how the labels show that rows with equal responses are different rows; None if they do not."""
    if [v.shape for v in a.variables] != [v.shape for v in b.variables]:
        return None
    for x, y in zip(a.variables, b.variables, strict=True):
        if not (x.has_labels and y.has_labels):
            continue
        for axis, labels in enumerate(zip(x.axes, y.axes, strict=True)):
            if (
                np.array_equal(*labels)
                or not (differs := np.not_equal(*(v.astype(str) for v in labels))).any()
            ):
                continue
            # Indices in place of text labels identify no row.
            is_text = [values.dtype.kind not in "iuf" for values in labels]
            if is_text[0] != is_text[1] and np.array_equal(labels[is_text[0]], np.arange(len(differs))):
                continue
            # A response that occurs once identifies its row, so two labels for it mean that rows were renumbered.
            if x.recorded is not None and y.recorded is not None:
                _, indices, counts = np.unique(x.recorded, return_index=True, return_counts=True)
                if differs[np.unravel_index(indices[counts == 1], x.recorded.shape)[axis]].any():
                    continue
            index = int(differs.argmax())
            return (
                f"position {index} holds the row labelled {labels[0][index]} in `{first}`, and {labels[1][index]} "
                f"in `{second}`",
                Advice(f"Fit every model to the same rows with the same labels. {_DROP_ROWS.text}"),
            )
    return None


def _compare_weights(a: Observations, b: Observations) -> _Mismatch:
    if not (a.is_weighted or b.is_weighted) or (is_equal := np.isclose(a.weights, b.weights, 2e-7, 0)).all():
        return None
    row = int(is_equal.argmin())
    return (
        f"they hold out or weight different rows: row {a.get_label(row)} has the weights "
        f"{a.weights[row]:g} and {b.weights[row]:g}",
        Advice("Give every model the same weights."),
    )


def _compare_responses(first: str, a: Observations, second: str, b: Observations) -> _Mismatch:
    """Return how the recorded responses differ; None if they agree or are unknown.

    Text levels agree with the same text in any level order, and with any one-to-one numeric coding. Numeric
    levels agree with any affine map of them.
    """
    x, y = a.recorded, b.recorded
    if x is None or y is None:
        return None
    levels = [v[0].levels for v in (a.variables, b.variables) if len(v) == 1 and v[0].has_text]
    if len(levels) == 2:
        text = [np.array(names)[codes.astype(int)] for names, codes in zip(levels, (x, y), strict=True)]
        if np.array_equal(*text) or (np.array_equal(x, y) and set(levels[0]) != set(levels[1])):
            return None
        row = int(np.argmax(text[0] != text[1]))
        return f"at position {row} the responses are '{text[0][row]}' and '{text[1][row]}'", _SAME_ROWS
    if x.shape == y.shape and {x.dtype.kind, y.dtype.kind} <= set("biuf"):
        has_levels = any(len(v) == 1 and v[0].levels for v in (a.variables, b.variables))
        is_coded = levels or (has_levels and fit_affine_map(x.astype(float), y.astype(float)))
        if is_coded and np.unique([x, y], axis=1).shape[1] == len(np.unique(x)) == len(np.unique(y)):
            return None
    return _describe_difference(first, x, second, y)


def _describe_difference(first: str, a: np.ndarray, second: str, b: np.ndarray) -> _Mismatch:
    """Return how two responses differ, and the remedy; None if they agree to single precision."""
    if a.shape != b.shape:
        return f"their responses hold {a.size:,} and {b.size:,} values", _SAME_ROWS
    if a.dtype.kind not in "biuf" or b.dtype.kind not in "biuf":
        return None if np.array_equal(a, b) else ("their responses differ", _SAME_ROWS)
    a, b = a.astype(float), b.astype(float)

    def are_close(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.isclose(x, y, rtol=2e-7, atol=0, equal_nan=True)

    if (is_equal := are_close(a, b)).all():
        return None
    if are_close(np.sort(a), np.sort(b)).all():
        return "they have the same values in another order", Advice("Sort the rows alike.")
    note = "Densities on different scales differ by a Jacobian"
    with np.errstate(all="ignore"):
        for (name, x), (other, y) in (((first, a), (second, b)), ((second, b), (first, a))):
            for scale, values in (("logarithm", np.log(y)), ("square root", np.sqrt(y))):
                if np.allclose(x, values, rtol=1e-6, atol=1e-6):
                    return (
                        f"the response of `{name}` is the {scale} of that of `{other}`. {note}",
                        _STATE_JACOBIAN,
                    )
    index = int(np.argmin(is_equal))
    detail = f"at position {index} the responses are {a[index]:.8g} and {b[index]:.8g}"
    if np.all(np.diff(b[np.lexsort((b, a))]) >= 0):
        return f"{detail}. They may be other rows, or one response on two scales. {note}", _STATE_JACOBIAN
    return detail, _SAME_ROWS
