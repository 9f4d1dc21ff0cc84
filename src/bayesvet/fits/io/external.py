"""Reads another sampler's DataTree, pairing its groups by dimension name and coordinate label."""

import re
from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from bayesvet.errors import DataError
from bayesvet.fits.fit import Fit
from bayesvet.fits.io.layout import SAMPLE_DIMS
from bayesvet.fits.io.sampler_statistics import normalise_stats
from bayesvet.fits.record import Run

_OUTCOME_GROUPS = ("observed_data", "posterior_predictive", "log_likelihood")
_GROUPS = ("posterior", "sample_stats", "log_prior", *_OUTCOME_GROUPS)
_GENERATED_DIM_NAME = re.compile(r"_dim_\d+$")

type Variables = dict[str, xr.DataArray]


def read_foreign_fit(tree: xr.DataTree, source: str) -> Fit:
    """Return the fit in `tree`, whose `posterior` has the dims chain and draw. `source` names it in errors."""
    groups: dict[str, dict[str, np.ndarray]] = {}
    dims: dict[str, tuple[str, ...]] = {}
    coords: dict[str, np.ndarray] = {}
    for group, variables in align_groups(tree, source).items():
        for name, variable in variables.items():
            if variable.dtype.kind not in "biuf":
                continue
            if group != "observed_data" and variable.dims[:2] != SAMPLE_DIMS:
                continue
            groups.setdefault(group, {})[name] = variable.to_numpy()
            if group == "sample_stats" or (group != "posterior" and name in groups.get("posterior", ())):
                continue
            # The last group decides: the log likelihood of a vector outcome has fewer axes than its values.
            dims[name] = tuple(map(str, _get_data_dims(variable)))
            coords = {dim: variable[dim].to_numpy() for dim in dims[name] if dim in variable.coords} | coords
    attrs = dict(tree.attrs)
    for group in ("posterior", "sample_stats"):
        attrs |= tree[group].attrs if group in tree.children else {}
    run = Run(str(attrs.get("inference_library", "another sampler")))
    stats = normalise_stats(groups.pop("sample_stats", {}))
    return Fit(groups.pop("posterior", {}), stats, None, run, dims, coords, groups)


def align_groups(tree: xr.DataTree, source: str) -> dict[str, Variables]:
    """Return the variables of each ArviZ group of `tree`, such that equal indices refer to equal labels.

    Chain and draw come first, and are those of `posterior`; only `posterior_predictive` may have a subset of them.
    Data that is on disk is not read. Raises a DataError, naming `source`, if a group cannot be aligned.
    """
    references: dict[Hashable, tuple[str, xr.DataArray]] = {}
    groups = {}
    for group in _sort_groups(tree):
        dataset = select_draws(tree, group, source)
        if group != "sample_stats":
            dataset = _align_data_dims(dataset, references, group, source)
        groups[group] = get_variables(dataset)
    _align_axes(groups)
    return {group: groups[group] for group in _GROUPS if group in groups}


def get_variables(dataset: xr.Dataset) -> Variables:
    """Return the variables of `dataset`, with chain and draw as their first axes."""
    return {str(name): x.transpose(*SAMPLE_DIMS, ..., missing_dims="ignore") for name, x in dataset.items()}


def _sort_groups(tree: xr.DataTree) -> list[str]:
    """Return the ArviZ groups of `tree` in order of precedence: the first to have a dimension decides its order.

    `observed_data` precedes the other outcome groups, unless those two agree on their axes and labels.
    """

    def get_layout(group: str) -> tuple[set[tuple[Hashable, ...]], dict[Hashable, list[object]]]:
        dataset = tree[group].to_dataset()
        labels = {dim: dataset[dim].values.tolist() for dim in dataset.dims if dim not in SAMPLE_DIMS}
        return {tuple(_get_data_dims(variable)) for variable in dataset.values()}, labels

    groups = [group for group in _GROUPS if group in tree.children]
    if set(_OUTCOME_GROUPS) <= set(groups) and get_layout("posterior_predictive") == get_layout(
        "log_likelihood"
    ):
        groups.sort(key=lambda group: group == "observed_data")
    return groups


def _get_data_dims(variable: xr.DataArray) -> list[Hashable]:
    return [dim for dim in variable.dims if dim not in SAMPLE_DIMS]


def _find_indexer(coordinate: xr.DataArray, reference: xr.DataArray) -> np.ndarray | slice | None:
    """Return the index in `coordinate` of each label of `reference`, with -1 for an absent label.

    Without labels on both, equal lengths are paired by index. Return None if the pairing is ambiguous.
    """
    if not (coordinate.indexes and reference.indexes):
        return slice(None) if coordinate.size == reference.size else None
    labels, expected = (pd.Index(array.to_numpy()) for array in (coordinate, reference))
    if labels.equals(expected):
        return slice(None)
    return labels.get_indexer(expected) if labels.is_unique and expected.is_unique else None


def _is_complete(indexer: np.ndarray | slice | None) -> bool:
    return isinstance(indexer, slice) or (indexer is not None and bool((indexer >= 0).all()))


def _find_permutation(coordinate: xr.DataArray, reference: xr.DataArray) -> np.ndarray | slice | None:
    """Return the indexer that orders `coordinate` as `reference`, or None unless they have the same labels."""
    indexer = _find_indexer(coordinate, reference)
    return indexer if coordinate.size == reference.size and _is_complete(indexer) else None


def _describe_coordinate(coordinate: xr.DataArray) -> str:
    if not coordinate.indexes:
        return f"length {coordinate.size:,}, no labels"
    labels = ", ".join(map(str, coordinate.to_numpy()[:3])) + (", ..." if coordinate.size > 3 else "")
    duplicates = "" if pd.Index(coordinate.to_numpy()).is_unique else ", with duplicates"
    return f"length {coordinate.size:,}, labels {labels}{duplicates}"


def _build_mismatch_error(
    source: str, group: str, coordinate: xr.DataArray, reference_group: str, reference: xr.DataArray
) -> DataError:
    return DataError(
        f"{source} cannot be aligned: the dimension `{coordinate.name}` of `{group}` "
        f"({_describe_coordinate(coordinate)}) does not match that of `{reference_group}` "
        f"({_describe_coordinate(reference)}). Select the same labels in both groups, or remove `{group}`."
    )


def select_draws(tree: xr.DataTree, group: str, source: str) -> xr.Dataset:
    """Return `group` at the chains and draws of the group `posterior`."""
    dataset, posterior = tree[group].to_dataset(), tree["posterior"].to_dataset()
    for dim in (dim for dim in SAMPLE_DIMS if dim in dataset.dims):
        indexer = _find_indexer(dataset[dim], posterior[dim])
        if group == "posterior_predictive":  # Thinned replicates are valid without their parameters.
            if isinstance(indexer, np.ndarray) and (indexer >= 0).any():
                indexer = indexer[indexer >= 0]
            elif indexer is None and dataset.sizes[dim] < posterior.sizes[dim]:
                continue
        if not _is_complete(indexer):
            raise _build_mismatch_error(source, group, dataset[dim], "posterior", posterior[dim])
        dataset = dataset.isel({dim: indexer})
    return dataset


def _align_data_dims(
    dataset: xr.Dataset, references: dict[Hashable, tuple[str, xr.DataArray]], group: str, source: str
) -> xr.Dataset:
    """Return `dataset` with each data dimension ordered as in `references`, to which new dimensions are added.

    Outcomes may cover other labels than the parameters do (units without data). Their dimension is then renamed.
    """
    for dim in [dim for dim in dataset.dims if dim not in SAMPLE_DIMS]:
        coordinate, alias = dataset[dim], f"observed_{dim}"
        reference_group, reference = references.setdefault(dim, (group, coordinate))
        is_first_outcome = group in _OUTCOME_GROUPS and reference_group not in _OUTCOME_GROUPS
        if is_first_outcome and (alias in references or _find_permutation(coordinate, reference) is None):
            dataset, dim = dataset.rename({dim: alias}), alias
            reference_group, reference = references.setdefault(dim, (group, coordinate))
        if (indexer := _find_permutation(coordinate, reference)) is None:
            raise _build_mismatch_error(source, group, coordinate, reference_group, reference)
        dataset = dataset.isel({dim: indexer})
        references[dim] = group, reference if reference.indexes else coordinate
    return dataset


def _align_axes(groups: dict[str, Variables]) -> None:
    """Give the arrays of one variable the same axis order in all `groups`, in place.

    `y_rep` counts as `y`, and so does Stan's `log_lik` or a single log likelihood if `y` is the only outcome.
    """
    observed, likelihoods = (list(groups.get(group, ())) for group in ("observed_data", "log_likelihood"))
    outcome_names = {}
    if len(observed) == 1:
        outcome_names = dict.fromkeys(
            ["log_lik", *(likelihoods if len(likelihoods) == 1 else ())], observed[0]
        )
    references: dict[str, xr.DataArray] = {}
    for group, variables in groups.items():
        for name, variable in variables.items() if group != "sample_stats" else ():
            key = outcome_names.get(name, name.removesuffix("_rep"))
            reference = references.setdefault(key, variable)
            if group != "posterior":
                variables[name] = _match_axes(variable, reference)


def _match_axes(variable: xr.DataArray, reference: xr.DataArray) -> xr.DataArray:
    """Return `variable` with the axis order of `reference`. Dimensions with different names are paired in order."""
    unpaired = [dim for dim in _get_data_dims(variable) if dim not in reference.dims]
    order = []
    for expected in _get_data_dims(reference):
        if expected in variable.dims:
            order.append(expected)
        elif unpaired:
            order.append(dim := unpaired.pop(0))
            # ArviZ labels a dimension such as `y_dim_0` with indices, which are not comparable with a user's labels.
            is_generated = {bool(_GENERATED_DIM_NAME.search(str(name))) for name in (dim, expected)}
            indexer = _find_permutation(variable[dim], reference[expected])
            if len(is_generated) == 1 and indexer is not None:
                variable = variable.isel({dim: indexer})
    return variable.transpose(*SAMPLE_DIMS, *order, ..., missing_dims="ignore")
