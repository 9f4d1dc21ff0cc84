"""`bv.load`: a saved fit, or another sampler's output."""

import copy
import json
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.errors import DataError, OptionError
from bayesvet.fits.fit import Fit
from bayesvet.fits.io.stan_csv import read_cmdstan
from bayesvet.fits.io.verification import require_matching_model
from bayesvet.models.model import Model
from bayesvet.results.remedy import Advice

if TYPE_CHECKING:
    from xarray import DataTree

type FilePath = str | PathLike[str]
type FitSource = FilePath | Iterable[FilePath] | DataTree
type ObservedValues = ArrayLike | Mapping[str, ArrayLike] | FilePath

_CORRECT_OBSERVED = Advice("Correct `observed`.", "Correct --observed.")


def load(
    source: FitSource,
    model: Model | None = None,
    *,
    log_likelihood: str | None = None,
    replicates: str | None = None,
    observed: ObservedValues | None = None,
) -> Fit:
    """Read a saved fit, or the output of another sampler.

    Args:
        source: A netCDF file, an ArviZ DataTree, or the CSV files of one Stan run (a path or a list of them).
        model: A model to attach, after verifying it against the saved draws and data. A saved regression is
            rebuilt without it.
        log_likelihood: The generated quantity that holds the pointwise log likelihood; by default, `log_lik`.
        replicates: The generated quantity that holds the posterior predictive draws; by default, `y_rep`.
        observed: The observed values: an array, or a dict or Stan JSON file that has them under the replicates'
            name without `_rep`.

    Returns:
        The fit, with its model if one was given or could be rebuilt.
    """
    if model is not None and not isinstance(model, Model):
        raise OptionError(
            f"`model` is a {type(model).__name__}; call the model function with its data first."
        )
    fit = _read_source(source, should_rebuild=model is None)
    if fit.provenance is None:
        _group_generated_quantities(fit, log_likelihood, replicates)
    if observed is not None:
        _add_observed(fit, observed)
    if not fit.draws or 0 in fit.shape:
        raise DataError("This fit holds no draws of any parameter.")
    if candidate := model or fit.model:
        is_verified = model is None and observed is None
        model = candidate if is_verified else _match_model(fit, candidate)
        has_other_temper = fit.provenance is not None and fit.temper != model.temper
        fit.attach_model(copy.replace(model, temper=fit.temper) if has_other_temper else model)
        fit.groups, fit.dims, fit.coords = {}, fit.dims | model.dims, fit.coords | model.coords
    return fit


def _read_source(source: FitSource, should_rebuild: bool) -> Fit:
    import xarray as xr

    from bayesvet.fits.io.datatree import open_tree, read_tree

    if isinstance(source, xr.DataTree):
        return read_tree(source, "The DataTree", should_rebuild)
    items = [source] if isinstance(source, str | PathLike) or not np.iterable(source) else list(source)
    if not items or not all(isinstance(item, str | PathLike) for item in items):
        raise OptionError(
            f"bv.load needs a netCDF path, CmdStan CSV paths or a DataTree, not this {type(source).__name__}."
        )
    paths = [Path(item) for item in items]
    if missing := [path for path in paths if not path.is_file()]:
        raise DataError(f"There is no file {missing[0]}; check the path.")
    try:
        if all(path.suffix.lower() == ".csv" for path in paths):
            return read_cmdstan(paths)
        if len(paths) > 1:
            raise OptionError(
                "Several files make one fit only if all are CmdStan's .csv; load one at a time."
            )
        with open_tree(paths[0]) as tree:
            return read_tree(tree, str(paths[0]), should_rebuild)
    except OSError as error:
        raise DataError(
            f"{paths[0]} cannot be read: it is truncated, or is not a netCDF-4 file ({error})."
        ) from None


def _group_generated_quantities(fit: Fit, log_likelihood: str | None, replicates: str | None) -> None:
    """Move generated quantities from the draws to their groups, under the name of the outcome."""
    outcome = (replicates or "y_rep").removesuffix("rep").removesuffix("_") or "y"
    for group, name, default in (
        ("log_likelihood", log_likelihood, "log_lik"),
        ("posterior_predictive", replicates, "y_rep"),
    ):
        if name is not None or (default in fit and group not in fit.groups):
            fit.groups[group] = {outcome: fit[name or default]}
            del fit.draws[name or default]
    predicted, data = fit.groups.get("posterior_predictive", {}), fit.groups.get("observed_data", {})
    for name in data.keys() - predicted.keys():
        if f"{name}_rep" in predicted:
            predicted[name] = predicted.pop(f"{name}_rep")


def _add_observed(fit: Fit, observed: ObservedValues) -> None:
    stored = fit.groups.get("posterior_predictive") or fit.groups.get("log_likelihood", {})
    try:
        content = (
            json.loads(Path(observed).read_bytes()) if isinstance(observed, str | PathLike) else observed
        )
        by_name = content if isinstance(content, Mapping) else dict.fromkeys(list(stored)[:1], content)
        data = {name: np.asarray(by_name[name], dtype=float) for name in stored if name in by_name}
    except (OSError, ValueError, TypeError) as error:
        message = f"The observed data cannot be read as numbers or as a JSON file of them ({error})."
        raise DataError(message, _CORRECT_OBSERVED) from None
    if not data:
        message = (
            f"The observed data have none of this fit's outcomes ({', '.join(stored) or 'it stores none'})."
        )
        raise DataError(message, _CORRECT_OBSERVED)
    for name, values in data.items():
        if "posterior_predictive" in fit.groups and values.shape != stored[name].shape[2:]:
            raise DataError(
                f"The observed `{name}` has shape {values.shape}, but its replicates have {stored[name].shape[2:]}."
            )
    fit.groups.setdefault("observed_data", {}).update(data)


def _match_model(fit: Fit, model: Model) -> Model:
    if fit.provenance is not None and fit.provenance.regression is not None:
        from bayesvet.fits.io.regressions import Regression, match_regression

        if isinstance(model, Regression):
            return match_regression(fit, model)
    require_matching_model(fit, model)
    return model
