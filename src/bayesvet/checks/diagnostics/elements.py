"""Scalar elements of a fit's variables: their selection for diagnostics, and their labels in messages."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from types import EllipsisType

import numpy as np

from bayesvet.fits.fit import Fit
from bayesvet.graph.node import find_inputs
from bayesvet.models.metadata import is_cholesky_name
from bayesvet.models.model import Model
from bayesvet.models.variables import Parameter
from bayesvet.results.formatting import format_list
from bayesvet.stats.row_blocks import select_evenly
from bayesvet.validation import validate_types

_SCORED_VALUE_COUNT = 4_000_000  # draws times elements
_MAX_INFLATION_COUNT = 1000  # elements whose correlation matrix is inverted


@dataclass(frozen=True)
class Element:
    """The element of variable `name` at the flat `index`, in C order."""

    fit: Fit
    name: str
    index: int

    @property
    def label(self) -> str:
        return self.fit.labels(self.name, [self.index])[0]

    @property
    def draws(self) -> np.ndarray:
        """Shape (chain, draw)."""
        values = self.fit[self.name]
        index: tuple[EllipsisType | np.intp, ...] = (..., *np.unravel_index(self.index, values.shape[2:]))
        return np.asarray(values[index], dtype=float)

    @property
    def parameter(self) -> Parameter | None:
        return get_parameter(self.fit.model, self.name) if self.fit.model else None


def get_parameter(model: Model, name: str) -> Parameter | None:
    """Return the parameter that `name` reports. Of derived quantities, only a formula's correlations have one."""
    if name not in model.derived:
        return model.parameters.get(model.aliases.get(name, (name,))[0])
    factors = (parameter for key, parameter in model.parameters.items() if is_cholesky_name(key))
    return next((factor for factor in factors if factor.node in find_inputs([model.derived[name]])), None)


def count_elements(fit: Fit, name: str) -> int:
    return fit[name][0, 0].size


def get_parameter_names(fit: Fit) -> list[str]:
    """Return the variables that report parameters. Without a model, derived quantities are included."""
    model, names = fit.model, [name for name in fit.draws if not is_cholesky_name(name)]
    return [name for name in names if not model or name not in model.derived or get_parameter(model, name)]


def select_leading_elements(fit: Fit, names: Iterable[str], max_count: int) -> list[Element]:
    """Return up to `max_count` elements to plot, from the smallest variables first."""
    elements: list[Element] = []
    for name in sorted(names, key=partial(count_elements, fit)):
        count = min(count_elements(fit, name), max_count - len(elements))
        elements += [Element(fit, name, index) for index in range(count)]
    return elements


def select_elements(fit: Fit, names: Iterable[str], max_count: int) -> list[Element]:
    """Return up to `max_count` elements to diagnose, by a rule that does not depend on the order of the terms.

    Small variables come first. Where variables of one size exceed the limit, `_rank_elements` decides.
    """
    elements: list[Element] = []
    get_size = partial(count_elements, fit)
    for size, group in groupby(sorted(names, key=get_size), get_size):
        equal_sized, remaining = list(group), max_count - len(elements)
        indices = np.arange(size * len(equal_sized))
        if len(indices) > remaining:
            indices = np.sort(_rank_elements(fit, equal_sized)[:remaining]) if remaining else indices[:0]
        elements += [Element(fit, equal_sized[index // size], index % size) for index in indices.tolist()]
    return elements


def _rank_elements(fit: Fit, names: list[str]) -> np.ndarray:
    """Order the elements by their best rank in skewness, lag-1 autocorrelation and variance inflation.

    These indicate separation, an improper posterior and non-identifiability, respectively.
    """
    element_count = sum(count_elements(fit, name) for name in names)
    indices = select_evenly(fit.shape[0] * fit.shape[1], max(_SCORED_VALUE_COUNT // element_count, 32))
    positions = np.divmod(indices, fit.shape[1])
    z = np.hstack([fit[name][positions].reshape(len(indices), -1) for name in names], dtype=float)
    with np.errstate(all="ignore"):
        z -= z.mean(axis=0)
        sds = np.sqrt(np.einsum("ij,ij->j", z, z) / len(z))
        z /= sds
    z[:, ~(np.isfinite(sds) & (sds > 0))] = 0
    scores = [np.abs(np.einsum("ij,ij,ij->j", z, z, z)), np.einsum("ij,ij->j", z[1:], z[:-1])]
    if element_count <= min(_MAX_INFLATION_COUNT, len(z) / 2):
        scores.append(compute_variance_inflation(z.T @ z / len(z)))
    return np.argsort(np.min([np.argsort(np.argsort(-score)) for score in scores], axis=0), kind="stable")


def compute_variance_inflation(correlation: np.ndarray) -> np.ndarray:
    """Return the diagonal of the inverse of a `correlation` matrix, at most about 1e10; 1 if it is undefined."""
    if not np.isfinite(correlation).all():
        return np.ones(len(correlation))
    return np.diag(np.linalg.inv(correlation + 1e-10 * np.eye(len(correlation)))) * np.diag(correlation)


def resolve_names(fit: Fit, names: str | Iterable[str] | None) -> list[str]:
    """Return the argument `names` as a list without duplicates. None means all variables."""
    validate_types(names=names)
    if names is None:
        return fit.names
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def format_labels(labels: Iterable[str]) -> str:
    """Return up to four `labels` in backticks, and the number of any others."""
    return format_list(labels, "code", max_count=4)
