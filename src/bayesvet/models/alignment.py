"""Restores the fitted statistics in the graph of a model function that was traced on fitted and new rows together.

A mean, an sd or a maximum changes when rows are added, and with it the data columns of the graph. The fitted rows
show how: where the fitted values of a column are exactly a linear function of the changed columns or of the
arguments, that function restores the column in the new rows too. Nothing is assumed about the code that computed the
columns. The caller verifies the result.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from bayesvet.errors import DataError
from bayesvet.graph.node import CONSTANT, INDEX, INPUT, Node, constant, substitute
from bayesvet.graph.ops.scan import SCAN
from bayesvet.graph.ops.structure import SCATTER, TAKE
from bayesvet.models.model import Model
from bayesvet.models.new_data import get_columns

MAX_BASIS_COLUMNS = 200


def are_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether the arrays differ only by rounding, relative to both the size and the range of `expected`."""
    if actual.shape != expected.shape:
        return False
    finite = expected[np.isfinite(expected)]
    size, width = (np.abs(finite).max(), np.ptp(finite)) if finite.size else (0.0, 0.0)
    with np.errstate(all="ignore"):
        tolerance = np.minimum(1e-7 * np.abs(expected) + 1e-9 * size, 1e-7 * width + 1e-12 * size)
        is_close = (np.abs(actual - expected) <= tolerance) | (actual == expected)
    return bool(np.all(is_close | (np.isnan(actual) & np.isnan(expected))))


def find_row_axis(first: Sequence[int], second: Sequence[int]) -> int | None:
    """Return the one axis along which two shapes differ, or None if there is not exactly one."""
    axes = [axis for axis, lengths in enumerate(zip(first, second, strict=False)) if lengths[0] != lengths[1]]
    return axes[0] if len(axes) == 1 and len(first) == len(second) else None


def zip_trailing_data(*traces: Model) -> Iterator[list[np.ndarray]]:
    """Yield the corresponding data of `traces` of series that end with the same rows; the first is the shortest.

    Variables, stacked elements and rows are matched from the end, so the graph may be vectorised or a Python loop.
    """
    variables = zip(*(reversed(trace.observed.values()) for trace in traces), strict=False)
    roots = (
        zip(*(y.distribution.get_argument_nodes() for y in observed), strict=False) for observed in variables
    )
    stack, visited = list(chain.from_iterable(roots)), set()
    while stack:
        shortest, *others = nodes = stack.pop()
        if (key := tuple(map(id, nodes))) in visited or any(node.op is not shortest.op for node in others):
            continue
        visited.add(key)
        if shortest.op in (CONSTANT, INDEX) and shortest.size and others[0].shape == others[1].shape:
            if shortest.shape == others[0].shape:
                yield [node.value for node in nodes]
            elif (axis := find_row_axis(shortest.shape, others[0].shape)) is not None:
                # The first of several rows is left out, since it may be padding for a lag.
                row_count = min(max(shortest.shape[axis] - 1, 1), others[0].shape[axis])
                yield [node.value.take(np.arange(-row_count, 0), axis) for node in nodes]
        else:
            stack += zip(*(reversed(_get_data_args(node, nodes)) for node in nodes), strict=False)


def _get_data_args(node: Node, counterparts: Sequence[Node]) -> Sequence[Node]:
    """Return the arguments of `node`, less initial carries and indices into an axis whose length varies by trace."""
    if node.op is SCAN:
        return node.args[len(node.attr.carries) :]
    if node.op is SCATTER and len({other.shape for other in counterparts}) > 1:
        return node.args[::2]
    if node.op is TAKE and len({other.args[0].shape for other in counterparts}) > 1:
        return node.args[:1]
    return node.args


def _pair_nodes(first: Model, second: Model) -> Iterator[tuple[Node, Node]]:
    """Yield the corresponding nodes of two traces: their data, and the largest subgraphs without a row axis.

    Subgraphs that differ in structure, and the initial carries of a scan, are left out.
    """
    stack = [
        pair
        for name, observed in first.observed.items()
        if name in second.observed
        for pair in zip(
            observed.distribution.get_argument_nodes(),
            second.observed[name].distribution.get_argument_nodes(),
            strict=False,
        )
    ]
    visited = set()
    while stack:
        left, right = stack.pop()
        if (key := (id(left), id(right))) in visited or left.op is not right.op or left.op is INPUT:
            continue
        visited.add(key)
        if not left.args or (left.shape == right.shape and left.op is not SCAN):
            yield left, right
        elif len(left.args) == len(right.args):
            stack += zip(*(_get_data_args(node, (left, right)) for node in (left, right)), strict=True)


def align_model(extended: Model, fitted: Model) -> Model:
    """Return `extended`, whose first rows are those of `fitted`, with the statistics of `fitted`.

    Raise `DataError` if a column cannot be restored.
    """
    inputs = {parameter.node: extended.parameters[name].node for name, parameter in fitted.parameters.items()}
    replacements, changed = {}, []
    for before, after in _pair_nodes(fitted, extended):
        if before.shape == after.shape:
            (replacements[after],) = substitute([before], inputs)
        elif before.op is CONSTANT and (axis := find_row_axis(before.shape, after.shape)) is not None:
            target, source = (np.moveaxis(node.value, axis, 0) for node in (before, after))
            if target.size and len(source) > len(target) and not are_close(source[: len(target)], target):
                changed.append((after, axis, target.reshape(len(target), -1), source))
    for node, axis, target, source in changed:
        siblings = [other.reshape(len(source), -1) for *_, other in changed if len(other) == len(source)]
        columns = zip(target.T, source.reshape(len(source), -1).T, strict=True)
        restored = np.column_stack([_restore_column(*pair, siblings, extended) for pair in columns])
        replacements[node] = constant(np.moveaxis(restored.reshape(source.shape), 0, axis).copy())

    def replace_argument(node: Node, event_ndim: int) -> Node:
        return substitute([node], replacements)[0]

    observed = {
        name: replace(y, distribution=y.distribution.map_arguments(replace_argument))
        for name, y in extended.observed.items()
    }
    return copy.replace(extended, observed=observed)


def _restore_column(
    target: np.ndarray, column: np.ndarray, siblings: list[np.ndarray], trace: Model
) -> np.ndarray:
    """Return the continuation of `target`, the fitted values of the changed `column` of `trace`.

    A basis qualifies only if the same regression on the fitted rows also predicts the new rows of `column`.
    """
    head = column[: len(target)]
    if are_close(head, target):
        return column
    for basis, groups in _iterate_bases(column, siblings, trace):
        if (restored := _extrapolate_linearly(target, basis, groups)) is not None:
            control = _extrapolate_linearly(head, basis, groups)
            if control is not None and are_close(control, column):
                return restored
    raise DataError("The fitted values of a column are not a linear function of the data.")


def _iterate_bases(
    column: np.ndarray, siblings: list[np.ndarray], trace: Model
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the regressors that may restore `column`, with the group codes that each get an intercept."""
    one_group = np.zeros(len(column), int)
    yield column[:, None], one_group
    # Products and powers: (x - a)^2 is linear in x - b and (x - b)^2.
    yield _stack_distinct([values for sibling in siblings for values in sibling.T]), one_group
    # Sums of z-scores, and then group-mean centring.
    columns = get_columns(trace.arguments, len(column))
    numeric = _stack_distinct(
        [x.astype(float) for x in columns if x.dtype.kind in "biuf" and np.isfinite(x).all()]
    )
    yield numeric, one_group
    for labels in columns:
        yield (
            numeric,
            np.unique(labels.astype(str) if labels.dtype == object else labels, return_inverse=True)[1],
        )


def _stack_distinct(columns: list[np.ndarray]) -> np.ndarray:
    """Return the distinct `columns` as a matrix. It is empty if there are more than `MAX_BASIS_COLUMNS`."""
    distinct = list({column.tobytes(): column for column in columns}.values())
    return np.column_stack(distinct) if 0 < len(distinct) <= MAX_BASIS_COLUMNS else np.empty((0, 0))


def _extrapolate_linearly(target: np.ndarray, basis: np.ndarray, groups: np.ndarray) -> np.ndarray | None:
    """Regress `target` on the first rows of `basis`, with an intercept for each of the codes `groups`.

    Return the predictions for all rows if the fit is exact and determines them uniquely, and otherwise None.
    """
    head = slice(len(target))
    counts = np.bincount(groups[head], minlength=groups.max() + 1)
    if not (basis.size and counts.all() and np.isfinite(basis).all() and np.isfinite(target).all()):
        return None

    def get_group_means(values: np.ndarray) -> np.ndarray:
        return (np.bincount(groups[head], values[head]) / counts)[groups]

    centred = basis - np.column_stack([get_group_means(column) for column in basis.T])
    scales = centred[head].std(axis=0)
    is_varying = scales > 1e-13 * np.abs(basis[head]).max(axis=0)
    design, intercepts = centred[:, is_varying] / scales[is_varying], get_group_means(target)
    slopes, _, rank, _ = np.linalg.lstsq(design[head], target - intercepts[head], rcond=1e-9)
    is_estimable = rank == design.shape[1] or rank == np.linalg.matrix_rank(design, rtol=1e-9)
    predictions = intercepts + design @ slopes
    return predictions if is_estimable and are_close(predictions[head], target) else None
