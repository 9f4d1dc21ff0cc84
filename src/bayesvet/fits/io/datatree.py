"""Reads a DataTree in ArviZ's layout, whether bayesvet or another sampler wrote it."""

import json
from pathlib import Path
from types import EllipsisType

import numpy as np
import xarray as xr

from bayesvet.errors import DataError
from bayesvet.fits.fit import Fit
from bayesvet.fits.io.external import get_variables, read_foreign_fit, select_draws
from bayesvet.fits.io.layout import DATA_GROUPS, POINTWISE_GROUPS, SAMPLE_DIMS
from bayesvet.fits.io.migrations import migrate_format_1
from bayesvet.fits.io.regressions import restore_regression
from bayesvet.fits.io.serialisation import Json, parse_run, parse_state
from bayesvet.fits.record import FORMAT_VERSION, VERIFIED_DRAW_COUNT, Provenance
from bayesvet.fits.sources import JOINT_LIKELIHOOD


def open_tree(path: Path) -> xr.DataTree:
    """Open `path` lazily. A variable whose `units` are "days" is read as numbers, and not as durations."""
    try:
        return xr.open_datatree(
            path.resolve(), engine="h5netcdf", phony_dims="access", decode_timedelta=False
        )
    except ValueError as error:  # for example, if the dimensions of a group contradict its parent's
        raise DataError(f"{path} holds no fit in ArviZ's layout: {str(error).splitlines()[0]}") from None


def read_tree(tree: xr.DataTree, source: str, should_rebuild: bool) -> Fit:
    """Return the fit in `tree`, which `source` names in errors. Unless `should_rebuild`, the caller has a model.

    A model computes the draws-by-rows groups, so with one only the draws that verify it are read.
    """
    if "posterior" not in tree.children or not set(SAMPLE_DIMS) <= set(tree["posterior"].dims):
        raise DataError(f"{source} holds no fit: it has no group `posterior` with the dims chain and draw.")
    if "bayesvet_format" not in tree.attrs:
        return read_foreign_fit(tree, source)
    if (version := tree.attrs["bayesvet_format"]) not in range(1, FORMAT_VERSION + 1):
        raise DataError(
            f"{source} is in format {version}, and this bayesvet reads up to format {FORMAT_VERSION}; upgrade it."
        )
    if 0 in (tree["posterior"].sizes[dim] for dim in SAMPLE_DIMS):
        raise DataError(f"{source} holds no draws of any parameter.")
    try:
        return _read_saved_fit(tree, int(version), source, should_rebuild)
    except (KeyError, TypeError, IndexError, json.JSONDecodeError) as error:
        raise DataError(f"{source} is damaged ({error!r}); save the fit again.") from None


def _read_saved_fit(tree: xr.DataTree, version: int, source: str, should_rebuild: bool) -> Fit:
    description = json.loads(tree.attrs["bayesvet"])

    def read_group(group: str, selection: tuple[slice, slice] | EllipsisType = ...) -> dict[str, np.ndarray]:
        variables = get_variables(select_draws(tree, group, source)) if group in tree.children else {}
        return {
            description["names"].get(name, name): x[selection].to_numpy() for name, x in variables.items()
        }

    groups = {
        group: read_group(group)
        for group in (*DATA_GROUPS, "log_prior", JOINT_LIKELIHOOD)
        if group in tree.children
    }
    table = _read_arrays(tree, "regression_table")
    if version == 1 and "regression" in description:
        row_dim = description["dims"][next(iter(groups["observed_data"]))][0]
        description, table = migrate_format_1(description, table, row_dim)
    fit = Fit(
        read_group("posterior"),
        read_group("sample_stats"),
        run=parse_run(description["run"]),
        dims={name: tuple(dims) for name, dims in description["dims"].items()},
        coords=_read_coords(tree, description),
        groups=groups,
        top_level_names=None if (names := description.get("top_level_names")) is None else tuple(names),
        levels={name: tuple(levels) for name, levels in description.get("levels", {}).items()},
        # Format 1 has the power only in `tuned` if the fit was saved without its model.
        temper=description["run"]["tuned"].get("temper", description["temper"]),
        provenance=_read_provenance(tree, description, version),
        unadjusted_draws=read_group("unadjusted_posterior"),
    )
    if "generators" in description:
        fit.state = parse_state(description, _read_arrays(tree, "sampler_state"))
    if "chains" in fit.run.options:  # The tree may hold a selection of the chains.
        fit.run.options["chains"] = fit.shape[0]
    for group in (group for group in POINTWISE_GROUPS if group in tree.children):
        groups[group] = read_group(group, np.s_[:1, :VERIFIED_DRAW_COUNT])
    if should_rebuild and "regression" in description:
        restore_regression(fit, table)
    if should_rebuild and fit.model is None:
        groups |= {group: read_group(group) for group in POINTWISE_GROUPS if group in groups}
    return fit


def _read_arrays(tree: xr.DataTree, group: str) -> dict[str, np.ndarray]:
    variables = tree[group].data_vars if group in tree.children else {}
    return {str(name): variable.to_numpy() for name, variable in variables.items()}


def _read_coords(tree: xr.DataTree, description: Json) -> dict[str, np.ndarray]:
    """Return the description's labels, which are exact, or the tree's along a dimension that was sliced or sorted."""
    coords = {dim: np.array(labels) for dim, labels in description["coords"].items()}
    for dim, stored_dim in description.get("stored_dims", {}).items():
        groups = [group for group in tree.children.values() if stored_dim in group.coords]
        if groups and dim in coords:
            labels = groups[0][stored_dim].to_numpy()
            is_reordered = len(labels) == len(coords[dim]) and set(labels) == set(coords[dim])
            if is_reordered or len(labels) != len(coords[dim]):
                coords[dim] = np.array(labels.tolist())
    return coords


def _read_provenance(tree: xr.DataTree, description: Json, version: int) -> Provenance:
    chains, draws = (
        tree["posterior"].to_dataset().get_index(dim)[:VERIFIED_DRAW_COUNT] for dim in SAMPLE_DIMS
    )
    has_first_draws = chains[0] == 0 and draws.tolist() == list(range(len(draws)))
    return Provenance(
        version,
        description.get("log_likelihood_totals", {}) if has_first_draws else {},
        {dim: np.array(positions) for dim, positions in description.get("row_positions", {}).items()},
        description.get("regression"),
        description.get("has_weights", False),
    )
