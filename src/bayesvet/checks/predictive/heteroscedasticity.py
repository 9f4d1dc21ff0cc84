"""The test quantity `variance_ratio`: the largest over the smallest residual variance among groups."""

from dataclasses import replace
from functools import partial
from typing import override

import numpy as np

from bayesvet.checks.predictive.advice import suggest_for_heteroscedasticity
from bayesvet.checks.predictive.outcome import MIN_GROUP_SIZE
from bayesvet.checks.predictive.quantity import Misfit, Quantity
from bayesvet.checks.predictive.replicates import Replicates
from bayesvet.checks.predictive.sample import Covariate, Groups, Sample
from bayesvet.errors import DataError, OptionError
from bayesvet.stats.row_blocks import select_evenly

_FITTED_TOLERANCE = 1e-10  # relative; rounding can separate the expected values of equal rows
_TERTILE_ROW_COUNT = 1000


def compute_variance_ratio(groups: Groups, sample: Sample) -> np.ndarray:
    """Return the ratio across `groups`. Groups of one observation are ignored."""
    from bayesvet.checks.predictive.group_moments import compute_group_moments

    return _compute_ratio(*compute_group_moments(sample.residuals, groups.order, groups.sizes))


def compute_fitted_variance_ratio(sample: Sample, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Return the ratio across the thirds of each draw's expected values, cut at the tertiles of `rows`."""
    from bayesvet.checks.predictive.group_moments import compute_tail_moments

    assert sample.mean is not None
    residuals = sample.centred_residuals
    fitted = np.broadcast_to(sample.mean, (len(sample.mean), residuals.shape[1]))
    ordered = np.sort(fitted[:, rows], axis=-1)
    rank = (ordered.shape[1] - 1) // 3
    tertiles = ordered[:, [rank, -1 - rank]]
    margin = _FITTED_TOLERANCE * (ordered[:, -1:] - ordered[:, :1]) + 8 * np.spacing(np.abs(tertiles[:, :1]))
    is_tied = np.diff(tertiles) <= 2 * margin  # The tied value is then a group of its own.
    tails = compute_tail_moments(residuals, fitted, tertiles + np.where(is_tied, -margin, margin) * [1, -1])
    totals = np.array(np.broadcast_arrays(residuals.shape[1], 0, sample.residual_sum_of_squares))
    return _compute_ratio(*np.dstack([tails, totals - tails.sum(axis=-1)]))


def _compute_ratio(sizes: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> np.ndarray:
    variances = np.maximum(squares - sums**2 / sizes, 0) / (sizes - 1)
    is_defined = np.broadcast_to(sizes > 1, variances.shape)
    largest = variances.max(axis=-1, where=is_defined, initial=0)
    smallest = variances.min(axis=-1, where=is_defined, initial=np.inf)
    return np.where(is_defined.sum(axis=-1) > 1, largest / smallest, np.nan)


class VarianceRatio(Quantity):
    @override
    def bind_covariate(self, source: Replicates, by: object) -> Quantity:
        if isinstance(by, str) and by == "fitted" and by not in source.outcome.columns:
            return self._bind_fitted_values(source)
        covariate = source.outcome.get_covariate(by)
        x = covariate.values
        if isinstance(x, np.ndarray) and x.dtype.kind in "iuf" and len(np.unique(x)) > len(x) / 2:
            groups = Groups.from_tertiles(x)
        else:
            covariate = covariate._replace(values=(groups := Groups.from_values(x)))
        if np.count_nonzero(groups.sizes > 1) < 2:
            raise DataError(f"{self.name} needs two groups of two rows, which `{covariate.name}` lacks.")
        return self._bind_groups(covariate, groups)

    @override
    def build_variants(self, source: Replicates) -> list[Quantity]:
        """Try the fitted values, the groups of each factor, and the thirds of each numeric predictor."""
        outcome, fitted, variants = source.outcome, source.fitted_values, []
        is_varying = fitted is not None and np.ptp(fitted) > 1e-12 * abs(fitted[0])
        if is_varying and outcome.values.size >= 3 * MIN_GROUP_SIZE:
            variants.append(self._bind_fitted_values(source))
        for covariate in outcome.covariates:
            values = covariate.values
            if isinstance(values, Groups) or outcome.regression:
                groups = values if isinstance(values, Groups) else Groups.from_tertiles(values)
                groups = _pool_small_groups(groups, MIN_GROUP_SIZE * (4 if outcome.is_discrete else 1))
                if np.count_nonzero(groups.sizes > 1) > 1:
                    variants.append(self._bind_groups(covariate, groups))
        return variants

    def _bind_groups(self, covariate: Covariate, groups: Groups) -> Quantity:
        relation = f"across {'' if isinstance(covariate.values, Groups) else 'thirds of '}`{covariate.name}`"
        return replace(
            self,
            compute=partial(compute_variance_ratio, groups),
            covariate=covariate._replace(values=groups),
            relation=relation,
            above=_build_misfit(relation, covariate),
        )

    def _bind_fitted_values(self, source: Replicates) -> Quantity:
        """The tertiles are those of rows evenly spaced in rank, so they do not depend on the row order."""
        if (fitted := source.fitted_values) is None:
            raise OptionError('by="fitted" needs the expected values, which only a model gives; pass groups.')
        rows = np.argsort(fitted)[select_evenly(len(fitted), _TERTILE_ROW_COUNT)]
        compute = partial(compute_fitted_variance_ratio, rows=rows)
        relation = "across thirds of the fitted values"
        return replace(self, compute=compute, relation=relation, above=_build_misfit(relation, None))


def _build_misfit(relation: str, covariate: Covariate | None) -> Misfit:
    suggest_remedies = partial(suggest_for_heteroscedasticity, covariate)
    return Misfit("Heteroscedasticity", f"has unequal residual variances {relation}", suggest_remedies)


def _pool_small_groups(groups: Groups, min_size: int) -> Groups:
    """Merge the groups under `min_size`, since their noisy variances would decide the ratio."""
    is_small = groups.sizes < min_size
    if np.count_nonzero(is_small) < 2:
        return groups
    return Groups.from_values(np.where(is_small, "(small groups)", groups.levels)[groups.codes])
