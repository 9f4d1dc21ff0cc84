"""The scales of the columns of a design matrix, from which the default priors take their widths."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from bayesvet.errors import DataError
from bayesvet.formula.design import DesignMatrix
from bayesvet.formula.parsing.algebra import format_product
from bayesvet.formula.parsing.syntax import list_column_names

# A column is redundant if the earlier ones leave less than this fraction of its variance unexplained.
MIN_EIGENVALUE = 1e-9
_RIDGE = 1e-12
_BLOCK_ELEMENTS = 2**21


@dataclass(frozen=True)
class ColumnScales:
    """For each column of a design matrix:

    - `is_indicator`: whether it is one of a full set of dummies that replace the intercept;
    - `mean`: its mean, or 0 if it is such a dummy or the model has nothing to absorb a mean;
    - `sd`: its root mean square about that;
    - `partial_sd`: the part of `sd` that the columns made from the same variables do not explain;
    - `is_redundant`: whether it is a linear combination of earlier columns;
    - `correlation`: its correlation with each column, about those means.
    """

    is_indicator: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    partial_sd: np.ndarray
    is_redundant: np.ndarray
    correlation: np.ndarray


def compute_gram_matrix(columns: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Return X' diag(`weights`) X for X = `columns`, without a weighted copy of all rows."""
    if weights is None:
        return columns.T @ columns
    gram = np.zeros((columns.shape[1],) * 2)
    block_length = max(_BLOCK_ELEMENTS // max(len(gram), 1), len(gram))
    for start in range(0, len(columns), block_length):
        rows = slice(start, start + block_length)
        block = columns[rows] * np.sqrt(weights[rows, None])
        gram += block.T @ block
    return gram


def compute_variance_inflation(correlation: np.ndarray, is_redundant: np.ndarray) -> np.ndarray:
    """Return each column's variance inflation factor, at least 1. Exact collinearity does not count.

    `is_redundant` marks the columns that make `correlation` singular.
    """
    if not is_redundant.any():
        return np.diag(np.linalg.inv(correlation))
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    is_identified = eigenvalues > MIN_EIGENVALUE
    return np.maximum(eigenvectors[:, is_identified] ** 2 @ (1 / eigenvalues[is_identified]), 1)


def compute_column_scales(matrix: DesignMatrix, weights: np.ndarray | None) -> ColumnScales:
    """Measure the columns of `matrix`, whose rows have the frequency `weights`.

    `partial_sd` is what a default prior divides by. With `sd` instead, the prior would shrink the main
    effect of g in `year * g`, which must be large to cancel the interaction at year 0.
    """
    values = matrix.values
    is_indicator = (
        np.zeros(values.shape[1], dtype=bool) if matrix.has_intercept else _find_indicator_columns(matrix)
    )
    with np.errstate(all="ignore"):
        mean = values.mean(axis=0) if weights is None else weights @ values / weights.sum()
        mean = mean * ~is_indicator * (matrix.has_intercept or is_indicator.any())
        centred = values - mean
        covariance = compute_gram_matrix(centred, weights) / (
            len(values) if weights is None else weights.sum()
        )
    if not np.isfinite(covariance).all():
        name = matrix.names[int(np.argmax(np.abs(values).max(axis=0)))]
        raise DataError(f"{name} is too large to be squared as a float. Rescale it.")
    sd = np.sqrt(np.diag(covariance))
    is_constant = sd <= 1e-13 * np.abs(mean)
    sd = np.where(is_constant, np.where(mean == 0, 1, np.abs(mean)), sd)
    correlation = covariance / sd / sd[:, None] + _RIDGE * np.eye(len(sd))
    is_redundant = is_constant | (np.diag(np.linalg.cholesky(correlation)) ** 2 < MIN_EIGENVALUE)
    partial_sd = sd.copy()
    for related in find_related_columns(matrix):
        related = related[~is_constant[related] & ~is_indicator[related]]
        inflation = compute_variance_inflation(correlation[np.ix_(related, related)], is_redundant[related])
        partial_sd[related] /= np.sqrt(inflation)
    return ColumnScales(is_indicator, mean, sd, partial_sd, is_redundant, correlation)


def _find_indicator_columns(matrix: DesignMatrix) -> np.ndarray:
    terms = np.array([format_product(term) for term in matrix.products])
    for term in dict.fromkeys(terms):
        block = matrix.values[:, terms == term]
        if np.all(block.sum(axis=1) == 1) and np.all((block == 0) | (block == 1)):
            return terms == term
    return np.zeros(len(terms), dtype=bool)


def find_related_columns(matrix: DesignMatrix) -> list[np.ndarray]:
    """Return the sets of two or more columns that are connected by the variables from which they are computed."""
    parents: dict[str, str] = {}

    def find_root(name: str) -> str:
        while parents.setdefault(name, name) != name:
            parents[name] = name = parents[parents[name]]
        return name

    variables = [list_column_names(product) for product in matrix.products]
    for names in variables:
        for name in names[1:]:
            parents[find_root(name)] = find_root(names[0])
    components = defaultdict(list)
    for index, names in enumerate(variables):
        if names:
            components[find_root(names[0])].append(index)
    return [np.array(indices) for indices in components.values() if len(indices) > 1]
