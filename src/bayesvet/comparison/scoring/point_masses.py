"""Point masses: the rows whose likelihood is a probability rather than a density."""

from typing import NamedTuple

import numpy as np

from bayesvet.comparison.scoring.response_transformation import (
    find_direction,
    fit_affine_map,
    invert_transformation,
)
from bayesvet.distributions.base import Distribution
from bayesvet.distributions.supports import get_bounds
from bayesvet.distributions.truncated import Censored, IntervalCensored
from bayesvet.fits.sources import ModelSource, ObservedData, Source, StoredSource
from bayesvet.graph.node import Node, constant
from bayesvet.models.evaluation import evaluate_at_draws
from bayesvet.models.model import Model
from bayesvet.models.variables import Observed

_MAX_REPLICATE_COUNT = 1000


class PointMasses(NamedTuple):
    """Flat arrays by row, on the recorded scale. The last four are (2, row): the lower side, then the upper.

    `has_mass`: the likelihood of the row is a probability. `is_discrete`: so is that of every possible value.
    `gaps`: the distance to the next value of a discrete support; infinite at its end, and NaN if unknown.
    `is_censored`: the value stands for all values beyond it. `is_at_end`: the support has no value beyond it.
    `extents`: the distance to the end of the interval for which the value stands, or 0.
    """

    has_mass: np.ndarray
    is_discrete: np.ndarray
    gaps: np.ndarray
    is_censored: np.ndarray
    is_at_end: np.ndarray
    extents: np.ndarray

    @classmethod
    def create_empty(cls, row_count: int) -> PointMasses:
        """Return the description of `row_count` densities."""
        rows, sides = np.broadcast_to(False, row_count), np.broadcast_to(False, (2, row_count))
        return cls(
            rows,
            rows,
            np.broadcast_to(np.nan, (2, row_count)),
            sides,
            sides,
            np.broadcast_to(0.0, sides.shape),
        )

    @classmethod
    def create_discrete(cls, gaps: np.ndarray) -> PointMasses:
        """Return the description of uncensored discrete values with these `gaps`."""
        rows = np.broadcast_to(True, gaps.shape[1])
        return cls(
            rows,
            rows,
            gaps,
            np.broadcast_to(False, gaps.shape),
            np.isinf(gaps),
            np.broadcast_to(0.0, gaps.shape),
        )


def compute_gaps(values: np.ndarray, support: np.ndarray) -> np.ndarray:
    """Return the distances (2, row) from `values` to their neighbours in the finite set `support`."""
    padded = np.r_[-np.inf, np.unique(support), np.inf]
    indices = np.searchsorted(padded, values).clip(1, len(padded) - 2)
    return np.array([values - padded[indices - 1], padded[indices + 1] - values])


def find_point_masses(source: Source, data: ObservedData) -> PointMasses | None:
    """Return the point masses of `data`, or None if `source` has neither a model nor replicates to show them."""
    if isinstance(source, ModelSource):
        return _derive_from_model(source, data.name)
    assert isinstance(source, StoredSource)
    values, replicates = data.values, source.find_array("posterior_predictive", data.name)
    if values is None or values.shape != data.shape or values.dtype.kind not in "biuf":
        return None
    if data.levels:
        return PointMasses.create_discrete(np.full((2, data.size), np.nan))
    if replicates is None or replicates.shape[2:] != data.shape or not replicates.size:
        return None
    return _infer_from_replicates(values, replicates)


def _derive_from_model(source: ModelSource, name: str) -> PointMasses:
    observed = source.model.observed[name]
    distribution, value, row_count = observed.distribution, observed.value, int(np.prod(observed.shape))
    support = distribution.support
    if not (support.discrete or support.mixed) or not row_count:
        return PointMasses.create_empty(row_count)
    if support.event_ndim:
        return PointMasses.create_discrete(np.full((2, row_count), np.nan))
    sides = slice(None, None, find_direction(observed) or 1)
    is_at_end = _match_bounds(value, get_bounds(support))[sides]
    is_censored = _find_censored_rows(distribution, value)[sides]
    extents = _find_interval_extents(source.model, observed)[sides]
    if support.discrete:
        spacing = 1.0
        if observed.original is not None:
            is_paired = observed.original.shape == value.shape
            affine_map = fit_affine_map(value.ravel(), observed.original.ravel()) if is_paired else None
            spacing = abs(affine_map[1]) if affine_map else np.nan
        masses = PointMasses.create_discrete(np.where(is_at_end, np.inf, spacing))
        return masses._replace(is_censored=is_censored, extents=extents)
    draws = {key: values[:8] for key, values in source.fit.parameter_draws.items()}
    (log_mass,) = evaluate_at_draws(source.model, [distribution.log_mass(constant(value))], draws)
    has_mass = np.broadcast_to((log_mass > -np.inf).any(axis=0), value.shape).ravel()
    masses = PointMasses.create_empty(row_count)
    return masses._replace(has_mass=has_mass, is_censored=is_censored, is_at_end=is_at_end, extents=extents)


def _infer_from_replicates(value: np.ndarray, replicates: np.ndarray) -> PointMasses:
    """Return the point masses at `value` that `replicates` (chain, draw, ...) show, for a fit without its model.

    The model is discrete if its replicates are whole numbers. Otherwise a value has mass if replicates repeat it.
    """
    value, indices = value.ravel(), list(np.ndindex(*replicates.shape[:2]))[:_MAX_REPLICATE_COUNT]
    sample = np.array([replicates[index].ravel() for index in indices[:20]])
    # Every floating-point number is whole above 2 to the power of its mantissa's length.
    limit = 2.0 ** (np.finfo(sample.dtype).nmant - 4) if sample.dtype.kind == "f" else np.inf
    if (sample == np.round(sample)).all() and np.abs(sample).min() < limit:
        is_lowest = (value == 0) & (min(sample.min(), value.min()) >= 0)
        is_at_end, is_binary = np.ones((2, len(value)), dtype=bool), np.isin(value, (0, 1)).all()
        for replicate in (replicates[index].ravel() for index in indices):
            is_at_end &= [replicate >= value, replicate <= value]
            is_binary = is_binary and replicate.min() >= 0 and replicate.max() <= 1
        gaps = np.where([is_lowest, is_binary & (value == 1)], np.inf, 1)
        # An outlier also has no replicate beyond it, so `is_at_end` does not widen the events of other models.
        return PointMasses.create_discrete(gaps)._replace(is_at_end=is_at_end | np.isinf(gaps))
    match_counts = sum((replicates[index].ravel() == value for index in indices), np.zeros(len(value)))
    has_mass = np.isin(value, value[match_counts > 1])
    return PointMasses.create_empty(len(value))._replace(has_mass=has_mass)


def _match_bounds(value: np.ndarray, bounds: tuple[Node, Node]) -> np.ndarray:
    """Return whether each value equals each bound, as (2, row). A bound that depends on parameters equals none."""
    return np.array([(value == (bound.value if bound.is_constant else np.nan)).ravel() for bound in bounds])


def _find_censored_rows(distribution: Distribution, value: np.ndarray) -> np.ndarray:
    """Return a mask (2, row) of the values at a censoring point of `distribution`, or of all its components."""
    masks = [_find_censored_rows(component, value) for component in distribution.components]
    mask = np.all(masks, axis=0) if masks else np.zeros((2, value.size), dtype=bool)
    return mask | _match_bounds(value, distribution.limits()) if isinstance(distribution, Censored) else mask


def _find_interval_extents(model: Model, observed: Observed) -> np.ndarray:
    """Return `PointMasses.extents`, with the side on which the modelled value is lower first."""
    extents, distribution = np.zeros((2, observed.value.size)), observed.distribution
    if isinstance(distribution, IntervalCensored):
        is_interval, value = observed.value == distribution.recorded.value, observed.value
        ends = np.where(is_interval, distribution.end.value, value)
        if distribution.support.discrete:
            ends = np.floor(ends) + 0.5
        if observed.original is not None:
            value, ends = observed.original, invert_transformation(model, observed, ends)
        extents[1] = np.where(is_interval, np.abs(ends - value), 0)
    return extents
