"""Writes a fit as a DataTree in ArviZ's layout, or as a netCDF file.

The root attribute `bayesvet` is JSON with the run and with the exact names, dims and labels, which netCDF cannot
always hold. The groups `sampler_state` and `regression_table` hold plain arrays. Nothing is pickled.
"""

import itertools
import json
import math
import os
import warnings

import h5netcdf
import numpy as np
import xarray as xr

from bayesvet.errors import BayesvetWarning, ModelError
from bayesvet.fits.io.deferred_errors import DeferredErrorFile
from bayesvet.fits.io.layout import POINTWISE_GROUPS, Layout, build_plain_dataset, convert_labels
from bayesvet.fits.io.regressions import get_row_dim, serialise_regression
from bayesvet.fits.io.serialisation import Json, serialise_run, serialise_state
from bayesvet.fits.record import FORMAT_VERSION, VERIFIED_DRAW_COUNT, FitRecord, Groups
from bayesvet.fits.sources import JOINT_LIKELIHOOD, DrawBlocks, ModelSource
from bayesvet.formula.regression import Regression
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.models.evaluation import evaluate_at_draws
from bayesvet.runtime.atomic_write import open_atomic_path

# For each of log_likelihood and posterior_predictive. The lower limit is for a file that rebuilds its model.
MAX_POINTWISE_BYTES, MAX_REDUNDANT_BYTES = 4 * 2**30, 256 * 2**20

type LazyVariables = dict[tuple[str, str], DrawBlocks]  # by group and name


def write_netcdf(fit: FitRecord, path: str | os.PathLike[str], row_labels: bool) -> None:
    """xarray writes whole arrays, so the draws-by-rows variables are appended afterwards, a block at a time."""
    tree, lazy_variables = _build_lazy_tree(fit, row_labels, is_file=True)
    dims = {(group, name): tree[group][name].dims for group, name in lazy_variables}
    for group, name in lazy_variables:
        tree[group].dataset = tree[group].to_dataset().drop_vars(name)
    with open_atomic_path(path, "the fit") as temporary_path, DeferredErrorFile(temporary_path) as stream:
        tree.to_netcdf(stream, engine="h5netcdf")
        stream.raise_deferred_error()
        with h5netcdf.File(stream, "r+") as file:
            for (group, name), blocks in lazy_variables.items():
                variable = file[group].create_variable(name, dims[group, name], float)
                _write_blocks(variable, itertools.takewhile(lambda _: stream.error is None, blocks))
        stream.raise_deferred_error()


def build_datatree(fit: FitRecord, row_labels: bool) -> xr.DataTree:
    tree, lazy_variables = _build_lazy_tree(fit, row_labels, is_file=False)
    for (group, name), blocks in lazy_variables.items():
        placeholder = tree[group][name].variable
        _write_blocks(values := np.empty(placeholder.shape), blocks)
        tree[group][name] = placeholder.copy(data=values)
    return tree


def _write_blocks(target: np.ndarray | h5netcdf.Variable, blocks: DrawBlocks) -> None:
    """Write `blocks`, which may span chains, to `target` (chain, draw, ...)."""
    length = target.shape[1]
    for block, values in blocks:
        for chain in range(block.start // length, math.ceil(block.stop / length)):
            offset = chain * length
            start, stop = max(block.start, offset), min(block.stop, offset + length)
            target[chain, start - offset : stop - offset] = values[start - block.start : stop - block.start]


def _build_lazy_tree(fit: FitRecord, row_labels: bool, is_file: bool) -> tuple[xr.DataTree, LazyVariables]:
    """Return the tree with placeholders for the draws-by-rows variables, and those variables by stored name."""
    description = _describe_fit(fit)
    plain_groups: Groups = {}
    positions = fit.provenance.row_positions if fit.provenance else {}
    if fit.state is not None:
        entries, plain_groups["sampler_state"] = serialise_state(fit.state)
        description |= entries
    if isinstance(model := fit.model, Regression):
        description["regression"], plain_groups["regression_table"] = serialise_regression(model, row_labels)
        positions = {get_row_dim(model): model.origin.positions}

    groups: Groups = {"posterior": fit.draws, "sample_stats": fit.stats} | fit.groups
    groups["unadjusted_posterior"] = fit.unadjusted_draws
    lazy_variables: LazyVariables = {}
    if model is not None:
        source, is_redundant = ModelSource(fit), is_file and bool(plain_groups.get("regression_table"))
        lazy_variables, description["left_out"] = _build_lazy_variables(source, is_redundant)
        groups |= _compute_model_groups(source, lazy_variables)
        description |= _describe_model(source)

    layout = Layout(groups, fit.dims, fit.coords if row_labels else fit.coords | positions)
    description |= {
        "names": {stored_name: name for name, stored_name in layout.names.items()},
        "stored_dims": layout.dim_names,
        "coords": {dim: convert_labels(labels) for dim, labels in layout.coords.items()},
        "row_positions": positions if row_labels else {},
    }
    text = json.dumps(description, default=lambda value: value.tolist())
    datasets = {"/": xr.Dataset(attrs={"bayesvet_format": FORMAT_VERSION, "bayesvet": text})}
    datasets |= {group: layout.build_dataset(group, arrays) for group, arrays in groups.items() if arrays}
    datasets |= {group: build_plain_dataset(arrays) for group, arrays in plain_groups.items() if arrays}
    by_stored_name = {(group, layout.names[name]): blocks for (group, name), blocks in lazy_variables.items()}
    return xr.DataTree.from_dict(datasets), by_stored_name


def _describe_fit(fit: FitRecord) -> Json:
    return {
        "run": serialise_run(fit.run),
        "dims": fit.dims,
        "left_out": [],
        "levels": fit.levels,
        "temper": fit.temper,
        "top_level_names": fit.top_level_names,
        "log_likelihood_totals": fit.provenance.log_likelihood_totals if fit.provenance else {},
        "has_weights": fit.provenance.has_weights if fit.provenance else False,
    }


def _describe_model(source: ModelSource) -> Json:
    """Return the entries of the description that the model determines."""
    model = source.model
    first_draws = source.select_draws(np.arange(min(VERIFIED_DRAW_COUNT, source.fit.shape[1])))
    return {
        "top_level_names": [
            *model.metadata.top_level_names,
            *(name for name, x in model.factors.items() if x.is_prior),
        ],
        "log_likelihood_totals": {
            name: evaluate_at_draws(model, [reduce_sum(observed.log_likelihood)], first_draws)[0]
            for name, observed in model.observed.items()
        },
        "has_weights": True,
    }


def _compute_model_groups(source: ModelSource, lazy_variables: LazyVariables) -> Groups:
    """Return the groups that the model determines, with placeholders for `lazy_variables`."""
    draw_shape, variables = source.fit.shape, source.model.observed
    groups: Groups = {group: {} for group in POINTWISE_GROUPS} | {
        "log_prior": {
            name: values.reshape(draw_shape) for name, values in source.compute_log_priors().items()
        },
        "observed_data": {name: y.value for name, y in variables.items()},
        "weights": {name: y.weights for name, y in variables.items() if y.weights is not None},
        "masks": {name: y.mask for name, y in variables.items() if y.mask is not None},
    }
    if any(y.is_correlated for y in variables.values()):
        groups[JOINT_LIKELIHOOD] = {
            JOINT_LIKELIHOOD: source.compute_total_log_likelihood().reshape(draw_shape)
        }
    for group, name in lazy_variables:
        shape = variables[name].shape if group == "log_likelihood" else variables[name].value.shape
        groups[group][name] = np.broadcast_to(np.nan, (*draw_shape, *shape))
    return groups


def _build_lazy_variables(source: ModelSource, is_redundant: bool) -> tuple[LazyVariables, list[str]]:
    """Return the draws-by-rows variables, and the paths of those that are omitted."""
    limit = MAX_REDUNDANT_BYTES if is_redundant else MAX_POINTWISE_BYTES
    byte_count = 8 * math.prod(source.fit.shape) * sum(y.value.size for y in source.model.observed.values())
    if byte_count > limit:
        remedy = "On loading," if is_redundant else "Load it with bv.load(..., model=model), and"
        message = (
            f"log_likelihood and posterior_predictive are left out, since each would take {byte_count / 2**20:,.0f} "
            f"MB and the limit is {limit // 2**20:,} MB. {remedy} bayesvet computes them from the model."
        )
        warnings.warn(message, BayesvetWarning, stacklevel=5)
        return {}, list(POINTWISE_GROUPS)
    rng = np.random.default_rng([source.fit.run.seed or 0, 1])
    variables: LazyVariables = {}
    omitted = []
    for name in source.likelihood_names:
        variables["log_likelihood", name] = source.iterate_log_likelihood(name)
        replicates = source.iterate_replicates(name, rng)
        try:
            variables["posterior_predictive", name] = itertools.chain([next(replicates)], replicates)
        except ModelError:  # A user-defined distribution may have no sampler.
            omitted.append(f"posterior_predictive/{name}")
    return variables, omitted
