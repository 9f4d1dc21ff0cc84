"""Arranges arrays as datasets in ArviZ's layout, under names and labels that netCDF can hold."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bayesvet.fits.record import Groups

SAMPLE_DIMS = ("chain", "draw")
POINTWISE_GROUPS = ("log_likelihood", "posterior_predictive")
DATA_GROUPS = ("observed_data", "weights", "masks")  # These have no chain and draw.


class Layout:
    """`names` and `dim_names` give the stored name of each variable of `groups` and of each dimension in `dims`."""

    def __init__(
        self, groups: Groups, dims: Mapping[str, tuple[str, ...]], coords: Mapping[str, np.ndarray]
    ) -> None:
        self.dims, self.coords = dims, coords
        self._taken_names = set(SAMPLE_DIMS)
        self.names = self._assign_names(name for variables in groups.values() for name in variables)
        self.dim_names = self._assign_names(dim for variable_dims in dims.values() for dim in variable_dims)

    def _assign_names(self, names: Iterable[str]) -> dict[str, str]:
        stored_names = {}
        for name in dict.fromkeys(names):
            stored_names[name] = self._find_free_name(name)
            self._taken_names.add(stored_names[name])
        return stored_names

    def _find_free_name(self, name: str) -> str:
        """Return `name` with `_` for what netCDF forbids, made distinct from the names already taken."""
        stored_name = re.sub(r"[/\x00-\x1f\ud800-\udfff]|^\.\.?$", "_", name) or "_"
        while stored_name in self._taken_names:
            stored_name += "_"
        return stored_name

    def build_dataset(self, group: str, variables: Mapping[str, np.ndarray]) -> xr.Dataset:
        sample_dims = () if group in DATA_GROUPS else SAMPLE_DIMS
        coords: dict[str, np.ndarray] = {}
        arrays = {}
        for name, values in variables.items():
            variable_dims = () if group == "sample_stats" else self.dims.get(name, ())
            coords |= {dim: np.arange(length) for dim, length in zip(sample_dims, values.shape, strict=False)}
            axes = self._label_axes(name, variable_dims, values.shape[len(sample_dims) :])
            coords |= axes
            arrays[self.names[name]] = ((*sample_dims, *axes), values)
        return xr.Dataset(arrays, coords, {"inference_library": "bayesvet"})

    def _label_axes(self, name: str, dims: tuple[str, ...], shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        """Return the labels of each axis of the variable `name`, by the stored name of its dimension."""
        axes = {}
        for axis, length in enumerate(shape):
            dim = dims[axis] if axis < len(dims) else ""
            is_named = dim in self.coords and dim not in dims[:axis]
            stored_dim = (
                self.dim_names[dim] if is_named else self._find_free_name(f"{self.names[name]}_dim_{axis}")
            )
            labels = self.coords.get(dim, ())
            axes[stored_dim] = _escape_labels(labels) if len(labels) == length else np.arange(length)
        return axes


def convert_labels(labels: ArrayLike) -> np.ndarray:
    """Return `labels` as numbers or text."""
    labels = np.asarray(labels)
    return labels if labels.dtype.kind in "iufU" else np.array([str(label) for label in labels], dtype=str)


def _escape_labels(labels: ArrayLike) -> np.ndarray:
    """Return `labels` with escape sequences for NUL and lone surrogates, which HDF5 strings cannot hold."""
    labels = convert_labels(labels)
    if labels.dtype.kind != "U":
        return labels
    texts = (
        label.replace("\0", r"\x00").encode(errors="backslashreplace").decode() for label in labels.tolist()
    )
    return np.array(list(texts), dtype=str)


def build_plain_dataset(arrays: Mapping[str, np.ndarray]) -> xr.Dataset:
    """Return numeric `arrays` as a dataset in which no two share a dimension."""
    return xr.Dataset(
        {
            name: ([f"{name}_dim_{axis}" for axis in range(array.ndim)], array)
            for name, array in arrays.items()
        }
    )
