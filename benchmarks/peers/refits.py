"""Refits for ArviZ's cross-validation, by nutpie, which accepts new data without recompiling."""

import arviz as az
import numpy as np
import nutpie
import xarray as xr

from peers import with_nutpie

ROW_VARIABLES = ("X", "y", "group")


class Refits(az.SamplingWrapper):
    """Refits of `pymc_models.logistic`. `fitted` is the fit to the full data."""

    def __init__(self, data):
        model = with_nutpie.build_model("logistic", data | {"mutable": True})
        super().__init__(nutpie.compile_pymc_model(model))
        self.data = data
        self.fitted = self.sample({})
        self.fitted["observed_data"] = xr.Dataset({"y": ("row", data["y"])})

    def copy_with_log_likelihood(self):
        """Return a copy of `fitted` with a log-likelihood group."""
        tree = self.fitted.copy()
        rows = np.arange(len(self.data["y"]))
        tree["log_likelihood"] = xr.Dataset({"y": self.log_likelihood__i(rows, tree)})
        return tree

    def sel_observations(self, idx):
        names = ROW_VARIABLES if self.data["groups"] else ROW_VARIABLES[:2]
        return {name: np.delete(self.data[name], idx, axis=0) for name in names}, idx

    def sample(self, modified_observed_data):
        model = self.model.with_data(**modified_observed_data)
        return nutpie.sample(model, chains=4, seed=1, progress_bar=False, save_warmup=False)

    def get_inference_data(self, fitted_model):
        return fitted_model

    def log_likelihood__i(self, excluded_obs, idata__i):
        X, y, group = (self.data[name][excluded_obs] for name in ROW_VARIABLES)
        draws = idata__i["posterior"]
        logit = draws["alpha"].values[..., None] + draws["beta"].values @ X.T
        if self.data["groups"]:
            logit += draws["effects"].values[..., group]
        values = -np.logaddexp(0, (1 - 2 * y) * logit)
        return xr.DataArray(values, dims=["chain", "draw", "row"], coords={"row": excluded_obs})
