"""The effects that a report leads with: the average contrast of each predictor, at a bounded cost."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from bayesvet.effects.defaults import estimate_default_effects
from bayesvet.effects.estimates import Estimates
from bayesvet.effects.questions import create_surface
from bayesvet.errors import BayesvetError, OptionError
from bayesvet.fits.fit import Fit
from bayesvet.models.model import Model
from bayesvet.models.surface import Estimand
from bayesvet.results.formatting import format_list
from bayesvet.stats.row_blocks import select_evenly

MAX_DEFAULT_PREDICTORS = 12
MAX_DEFAULT_LEVELS = 12


@dataclass(frozen=True)
class HeadlineEffects:
    """The contrasts `estimates`, or None if there is none, and the reason why each `skipped` variable has none."""

    estimates: Estimates | None
    skipped: dict[str, str]

    @property
    def row_variables(self) -> list[str]:
        """The variable of each row of `estimates`."""
        return [] if self.estimates is None else list(self.estimates.table["variable"])

    @property
    def labels(self) -> list[str]:
        """A label for each row of `estimates`, such as "format: seminar - lecture"."""
        rows = [] if self.estimates is None else self.estimates.identifiers.to_dict("records")
        return [
            f"{row.pop('variable')}: {row.pop('contrast')}"
            + "".join(f", Pr({key} = {x})" for key, x in row.items())
            for row in rows
        ]

    def to_fit(self) -> Fit:
        """Return a fit without a model whose variables are the effects, by their `labels`."""
        draws = () if self.estimates is None else self.estimates.draws.transpose(2, 0, 1)
        return Fit(dict(zip(self.labels, draws, strict=True)))


def list_predictors(model: Model | None) -> list[str]:
    """Return the columns of a regression, or the arguments of a model function, that can have an effect."""
    if model is None or model.metadata.regression is None:
        return [] if model is None else list(model.arguments)
    return list(create_surface(model, {}, Estimand()).predictor_names)


def validate_effect_names(models: Iterable[Model | None], effects: Sequence[str] | str) -> list[str]:
    """Return `effects` as a list. Raise `OptionError` for one that is a predictor of none of `models`."""
    names = [effects] if isinstance(effects, str) else list(dict.fromkeys(effects))
    known = list(dict.fromkeys(name for model in models for name in list_predictors(model)))
    if unknown := [name for name in names if name not in known and known]:
        choices = format_list(known, "quoted", max_count=20)
        raise OptionError(f"There is no effect of {unknown[0]!r}: the predictors are {choices}.")
    return names


def select_variables(model: Model, effects: Sequence[str] | None) -> tuple[dict[str, int], dict[str, str]]:
    """Return the variables whose effects to report, each with the number of its values, and those skipped, with why.

    With `effects=None`, they are the first `MAX_DEFAULT_PREDICTORS` predictors of a formula.
    """
    if model.metadata.regression is None:
        return dict.fromkeys(effects or [], 2), {}
    surface = create_surface(model, {}, Estimand())
    counts: dict[str, int] = {}
    skipped: dict[str, str] = {}
    for name in surface.predictor_names if effects is None else effects:
        if name not in surface.predictor_names:
            skipped[name] = "The model has no such predictor."
        elif effects is None and len(counts) == MAX_DEFAULT_PREDICTORS:
            skipped[name] = f"By default, only the first {MAX_DEFAULT_PREDICTORS} predictors are reported."
        elif (values := surface.list_values(name)) is None:
            counts[name] = 2
        elif effects is None and len(values) > MAX_DEFAULT_LEVELS:
            skipped[name] = f"By default, only factors of up to {MAX_DEFAULT_LEVELS} levels are reported."
        else:
            counts[name] = len(values)
    return counts, skipped


def estimate_headline_effects(fit: Fit, variables: Sequence[str], level: float = 0.95) -> HeadlineEffects:
    """Return the contrasts of `variables`, averaged over all rows. One that fails does not affect the others."""

    def estimate(names: Sequence[str]) -> Estimates | None:
        return estimate_default_effects(fit, names, level=level) if names else None

    try:
        return HeadlineEffects(estimate(variables), {})
    except BayesvetError:
        skipped = {}
    for name in variables:
        try:
            estimate([name])
        except BayesvetError as error:
            skipped[name] = error.message
    return HeadlineEffects(estimate([name for name in variables if name not in skipped]), skipped)


def thin_fit(fit: Fit, draw_count: int) -> Fit:
    """Return `fit` with about `draw_count` evenly spaced draws in all, or itself unless that halves their number."""
    chain_count, length = fit.shape
    indices = select_evenly(length, max(math.ceil(draw_count / chain_count), 8))
    if 2 * len(indices) > length:
        return fit
    draws, stats, unadjusted = (
        {name: x[:, indices] for name, x in group.items()}
        for group in (fit.draws, fit.stats, fit.unadjusted_draws)
    )
    return replace(fit, draws=draws, stats=stats, unadjusted_draws=unadjusted, groups={}, cache={})
