"""A family as the response's modifiers change it, and the combinations that have no meaning."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from bayesvet.distributions import Distribution
from bayesvet.distributions.supports import Interval
from bayesvet.errors import FormulaError
from bayesvet.formula.families.base import Family
from bayesvet.formula.response.base import ResponseModifier
from bayesvet.formula.response.censoring import Cens
from bayesvet.formula.response.numeric import RealResponse
from bayesvet.formula.response.standard_errors import StandardErrors
from bayesvet.graph.node import Node
from bayesvet.graph.ops.elementwise import sqrt, square
from bayesvet.results.remedy import ChangeFamily

_SCALE_FAMILIES = ("normal", "student_t", "skew_normal")  # Their sigma is in the unit of the response.


def modify_family(family: Family, modifiers: Mapping[str, ResponseModifier]) -> Family:
    """Return `family` under `modifiers`. Raise `FormulaError` if they do not suit it or each other."""
    cens, response_type = modifiers.get("cens"), family.response_type
    if names := sorted(modifiers.keys() & {"cens", "event", "trunc"}):
        if not isinstance(response_type, RealResponse) or family.name == "bernoulli":
            raise FormulaError(
                f"{names[0]}() needs a response that is a number, but that of the {family.name} family is a category. "
                "Remove it, or choose another family."
            )
        if isinstance(response_type.support, Interval) and any(response_type.support.closed):
            raise FormulaError(
                f"The {family.name} family has point masses beside its density, so it does not take {names[0]}(). "
                "Model whether a value is at a point mass, and the other values, in two regressions."
            )
    if isinstance(cens, Cens) and cens.status and "event" in modifiers:
        raise FormulaError("cens() and event() both give the status of each row. Keep one of them.")
    if isinstance(cens, Cens) and cens.end:
        family = replace(family, response_type=replace(response_type, allows_lower_bound=True))
    if not isinstance(errors := modifiers.get("se"), StandardErrors):
        return family
    if family.name not in _SCALE_FAMILIES:
        raise FormulaError(
            f"se() gives the residual scale of a {', '.join(_SCALE_FAMILIES)} response, but the family is "
            f"{family.name}.",
            ChangeFamily("normal"),
        )
    return replace(
        family,
        auxiliaries=tuple(x for x in family.auxiliaries if x.name != "sigma" or errors.has_sigma),
        build_distribution=partial(_build_with_errors, family.build_distribution),
    )


def _build_with_errors(
    build_distribution: Callable[..., Distribution],
    se: np.ndarray,
    sigma: Node | None = None,
    **arguments: Node,
) -> Distribution:
    return build_distribution(sigma=se if sigma is None else sqrt(square(sigma) + se**2), **arguments)
