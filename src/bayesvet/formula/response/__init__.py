"""The types of response, and the modifiers that follow `|` on the left side. `MODIFIER_TYPES` registers those."""

from collections.abc import Callable

from bayesvet.errors import FormulaError
from bayesvet.formula.parsing.syntax import Call
from bayesvet.formula.response.base import ResponseModifier
from bayesvet.formula.response.censoring import Cens, Event
from bayesvet.formula.response.standard_errors import StandardErrors
from bayesvet.formula.response.thresholds import GroupedThresholds
from bayesvet.formula.response.trials import Trials
from bayesvet.formula.response.truncation import Trunc
from bayesvet.formula.response.weights import FrequencyWeights, SurveyWeights

MODIFIER_TYPES: dict[str, Callable[[Call], ResponseModifier]] = {
    "trials": Trials.from_call,
    "thres": GroupedThresholds.from_call,
    "cens": Cens.from_call,
    "event": Event.from_call,
    "trunc": Trunc.from_call,
    "se": StandardErrors.from_call,
    "weights": FrequencyWeights.from_call,
    "survey_weights": SurveyWeights.from_call,
}


def create_modifier(call: Call) -> ResponseModifier:
    if call.function not in MODIFIER_TYPES:
        names = ", ".join(f"{name}()" for name in MODIFIER_TYPES)
        raise FormulaError(f"After | the response takes only {names}, not {call.source!r}.")
    return MODIFIER_TYPES[call.function](call)
