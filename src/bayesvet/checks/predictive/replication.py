"""Chooses how a fit's data are replicated: from stored arrays, with new groups, or from their own past."""

from collections.abc import Sequence

import numpy as np

from bayesvet.checks.predictive.censored_replicates import CensoredReplicates
from bayesvet.checks.predictive.outcome import choose_variable
from bayesvet.checks.predictive.replicates import (
    Replicates,
    SimulatedReplicates,
    StoredReplicates,
    create_generator,
    get_replicable_names,
    thin_draws,
)
from bayesvet.checks.predictive.time_series import RecursiveReplicates, find_series
from bayesvet.distributions.serial.process import SerialProcess
from bayesvet.errors import OptionError
from bayesvet.fits.fit import Fit
from bayesvet.fits.sources import ModelSource, StoredSource
from bayesvet.models.censoring import get_constant_limits
from bayesvet.models.model import Model
from bayesvet.models.roles import Role
from bayesvet.models.simulation import resample_parameters


def get_redrawn_parameters(model: Model, groups: str | Sequence[str]) -> list[str]:
    """Return the parameters that the argument `groups` of `ppc` redraws for each replicate."""
    if groups == "fitted":
        return []
    if groups == "new":
        processes = [name for name, p in model.parameters.items() if isinstance(p.prior, SerialProcess)]
        if names := [*model.metadata.get_names(Role.GROUP_EFFECT), *processes]:
            return names
        raise OptionError('The model has no group effects; name parameters to redraw, as in groups=["z"].')
    factors, names = model.metadata.grouping_factors, []
    for name in [groups] if isinstance(groups, str) else groups:
        if name not in model.parameters and name not in factors:
            choices = ", ".join(factors or model.parameters)
            raise OptionError(f'`groups` has {name!r}; use "fitted", "new", or some of {choices}.')
        names += factors[name].parameter_names if name in factors else [name]
    return names


def build_replicates(
    fit: Fit,
    variable: str | None,
    max_draws: int,
    seeds: np.random.SeedSequence,
    uses_residuals: bool = True,
    groups: str | Sequence[str] = "fitted",
    past: str = "observed",
) -> Replicates:
    """Return replicates simulated by the model of `fit`, or else its stored ones. See `ppc` for the arguments."""
    if past not in ("observed", "replicated"):
        raise OptionError(f'`past` is {past!r}; use "observed" for one step ahead, or "replicated".')
    name = choose_variable(get_replicable_names(fit), variable)
    if fit.model is None and past == "observed" and groups == "fitted":
        return StoredReplicates(StoredSource(fit), name, max_draws, seeds)
    model, indices = fit.require_model("Simulating replicates"), thin_draws(fit.shape, max_draws)
    if model.observed[name].is_correlated:  # Its replicates are always whole series.
        past = "observed"
    draws, redrawn = ModelSource(fit).select_draws(indices.ravel()), get_redrawn_parameters(model, groups)
    new_group_draws = (
        resample_parameters(model, redrawn, draws, create_generator(seeds, 2)) if redrawn else None
    )
    replicates_class: type[SimulatedReplicates] = SimulatedReplicates
    if past == "replicated":
        replicates_class = RecursiveReplicates
    elif get_constant_limits(model.observed[name]) is not None:
        replicates_class, uses_residuals = CensoredReplicates, False  # It needs no moments for its residuals.
    replicates = replicates_class(
        model, name, draws, indices.shape, seeds, residuals=uses_residuals, new_group_draws=new_group_draws
    )
    if past == "replicated":
        replicates.notes.append("Each replicate of the series is simulated from its own replicated past.")
    elif not replicates.outcome.has_unknown_limits and find_series(model, name) is not None:
        replicates.notes.append(
            'The series is replicated one step ahead, from the observed past; past="replicated" simulates it whole.'
        )
    if redrawn:
        replicates.notes.append(f"Replicates have new groups: {', '.join(redrawn)} redrawn for each.")
    return replicates
