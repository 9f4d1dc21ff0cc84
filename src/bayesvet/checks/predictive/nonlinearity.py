"""The test quantity `residual_correlation`, which detects nonlinearity and omitted variables."""

from dataclasses import replace
from functools import partial
from typing import override

import numpy as np

from bayesvet.checks.predictive.advice import suggest_for_nonlinearity, suggest_for_omitted_variable
from bayesvet.checks.predictive.quantity import Misfit, Quantity
from bayesvet.checks.predictive.replicates import Replicates
from bayesvet.checks.predictive.sample import Covariate, Groups, Sample, normalise
from bayesvet.errors import DataError


def compute_correlation(sample: Sample, x: Groups | np.ndarray) -> np.ndarray:
    """Return Pearson's correlation of the residuals with a normalised `x`, or with their means in its groups."""
    if isinstance(x, Groups):
        sums = np.add.reduceat(sample.centred_residuals[:, x.order], x.starts, axis=-1)
        return np.sqrt(np.vecdot(sums, sums / x.sizes) / sample.residual_sum_of_squares)
    return np.vecdot(sample.centred_residuals, x) / np.sqrt(sample.residual_sum_of_squares)


class ResidualCorrelation(Quantity):
    @override
    def bind_covariate(self, source: Replicates, by: object) -> Quantity:
        name, x, is_column = source.outcome.get_covariate(by)
        x = x.astype(float) if isinstance(x, np.ndarray) and x.dtype.kind in "biuf" else Groups.from_values(x)
        if not np.ptp(x.codes if isinstance(x, Groups) else x):
            raise DataError(f"`{name}` is the same in every row, so nothing can be correlated with it.")
        covariate = Covariate(name, x, is_column)
        predicate = f"depends on `{name}` in a way that the model misses"
        misfit = Misfit("Omitted variable", predicate, partial(suggest_for_omitted_variable, covariate))
        return self._bind(covariate, x, f"with `{name}`", misfit)

    @override
    def build_variants(self, source: Replicates) -> list[Quantity]:
        """Try the square of each numeric predictor of a regression, less its projection on the predictor."""
        variants = []
        for covariate in source.outcome.covariates if source.outcome.regression else []:
            name, x, _ = covariate
            if isinstance(x, np.ndarray):
                z = (x - x.mean()) / x.std()
                predicate = f"has a curvature in `{name}` that the model misses"
                misfit = Misfit("Nonlinearity", predicate, partial(suggest_for_nonlinearity, name))
                square = z**2 - z * np.mean(z**3)
                variants.append(self._bind(covariate, square, f"with the square of `{name}`", misfit))
        return variants

    def _bind(self, covariate: Covariate, x: Groups | np.ndarray, relation: str, misfit: Misfit) -> Quantity:
        compute = partial(compute_correlation, x=x if isinstance(x, Groups) else normalise(x))
        below = None if isinstance(x, Groups) else misfit  # Too equal group means show no omitted factor.
        bound = replace(self, compute=compute, covariate=covariate, relation=relation)
        return replace(bound, above=misfit, below=below)
