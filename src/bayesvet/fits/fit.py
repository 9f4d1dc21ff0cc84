"""The result of every inference method, and of loading another sampler's output."""

import reprlib
from dataclasses import replace
from os import PathLike

import numpy as np

from bayesvet.errors import OptionError
from bayesvet.fits.record import FitRecord
from bayesvet.results.annotations import DataTree
from bayesvet.results.escaping import escape_control_characters
from bayesvet.validation import validate_types

_MAX_LISTED_NAMES = 12


class Fit(FitRecord):
    """Draws from a posterior: `fit["theta"]` is an array (chain, draw, ...) on the scale that the user wrote."""

    def predict(
        self,
        new_data: object = None,
        *,
        mean: bool = False,
        seed: int | None = None,
        groups: str = "fitted",
        scale: str | None = None,
        parameter: str | None = None,
    ) -> dict[str, np.ndarray]:
        """Draw from the posterior predictive distribution.

        Args:
            new_data: A table for a regression, and otherwise a dict of some of the model function's arguments.
                The default is the fitted data.
            mean: Return expected values rather than simulated outcomes.
            seed: The seed of the simulation. The effects of a regression's new groups do not depend on it.
            groups: A regression's group effects: "fitted", "marginal", "zero" or "new", as in `estimate_means`.
            scale: None gives the response as the formula writes it. "response" undoes its transformation and, with
                `mean`, gives the probability of each level, or of success in one trial. "link" and "median" imply
                `mean`.
            parameter: A distributional parameter, such as "sigma", to return in place of the response.

        Returns:
            For each observed variable, an array (chain, draw, row, ...).
        """
        validate_types(mean=mean, seed=seed)
        model = self.require_model("Prediction")
        draws, rng = self.parameter_draws, np.random.default_rng(seed)
        if scale is None and parameter is None and isinstance(groups, str) and groups == "fitted":
            results = model.predict(draws, new_data, mean=mean, rng=rng)
        else:
            from bayesvet.models.surface import Estimand
            from bayesvet.models.surface_prediction import predict_estimand

            estimand = Estimand(groups, scale, parameter)
            if not mean and parameter is None and scale in (None, "response"):
                estimand = replace(estimand, is_simulated=True)
            results = predict_estimand(model, estimand, new_data, draws, rng)
        return {name: values.reshape(*self.shape, *values.shape[1:]) for name, values in results.items()}

    def to_datatree(self, *, row_labels: bool = False) -> DataTree:
        """Return the fit as an xarray DataTree in ArviZ's layout, which `bv.load` reads.

        Args:
            row_labels: Label a regression's rows by its table's index, rather than by their positions in the table.
        """
        from bayesvet.fits.io.save import build_datatree

        return build_datatree(self, _validate_row_labels(row_labels))

    def save(self, path: str | PathLike[str], *, row_labels: bool = False) -> None:
        """Write `to_datatree(row_labels=row_labels)` to the netCDF file `path`, which is replaced atomically."""
        from bayesvet.fits.io.save import write_netcdf

        validate_types(path=path)
        write_netcdf(self, path, _validate_row_labels(row_labels))

    def __repr__(self) -> str:
        chain_count, draw_count = self.shape
        status = "" if self.run.complete else "INCOMPLETE "
        names = [f"{name}{list(self[name].shape[2:]) or ''}" for name in self.names]
        listed = ", ".join(names[:_MAX_LISTED_NAMES]) + (", ..." if len(names) > _MAX_LISTED_NAMES else "")
        title = f"{status}Fit by {self.run.method}: {chain_count} chains of {draw_count:,} draws of {listed}"
        lines = (escape_control_characters(line, multiline=False) for line in [title, *self.run.notes])
        return "\n  ".join(lines)


def validate_fit(fit: object, function_name: str) -> None:
    if not isinstance(fit, Fit):
        raise OptionError(
            f"{function_name} needs a fit, not a {type(fit).__name__}; get one from bv.fit or bv.load."
        )


def _validate_row_labels(row_labels: bool) -> bool:
    if not isinstance(row_labels, bool | np.bool_):
        raise OptionError(f"`row_labels` is {reprlib.repr(row_labels)}, but must be True or False.")
    return bool(row_labels)
