"""The effects of predictors as the quantities of a sensitivity analysis."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from bayesvet.effects.headline import (
    HeadlineEffects,
    estimate_headline_effects,
    list_predictors,
    validate_effect_names,
)
from bayesvet.errors import InferenceError, OptionError
from bayesvet.fits.fit import Fit


@dataclass(frozen=True)
class EffectQuantities:
    """Maps `fit`, whose `effects` are known, or one of its refits or alternatives, to the draws of those effects."""

    fit: Fit
    effects: HeadlineEffects
    _derived: dict[Fit, Fit] = field(default_factory=dict)

    @classmethod
    def estimate(cls, fit: Fit, effects: Sequence[str] | str) -> Self:
        """Estimate the argument `effects` in `fit`. Raise an error if one of them cannot be estimated."""
        variables = validate_effect_names([fit.require_model("An effect")], effects)
        if not variables:
            raise OptionError("`effects` is empty, but must name a predictor.")
        result = estimate_headline_effects(fit, variables)
        if result.skipped:
            name, reason = next(iter(result.skipped.items()))
            raise InferenceError(f"The effect of {name!r} cannot be estimated. {reason}")
        return cls(fit, result)

    def __call__(self, fit: Fit) -> Fit:
        if fit is self.fit:
            return self.effects.to_fit()
        if fit not in self._derived:
            predictors = list_predictors(fit.model)
            variables = [name for name in dict.fromkeys(self.effects.row_variables) if name in predictors]
            self._derived[fit] = estimate_headline_effects(fit, variables).to_fit()
        return self._derived[fit]
