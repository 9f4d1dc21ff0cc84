"""The ordinal families."""

from functools import partial
from itertools import accumulate

import numpy as np

from bayesvet.distributions import AdjacentCategory, Constant, Cumulative, OrderedLogistic, Sequential
from bayesvet.distributions.ordinal import OrdinalDistribution
from bayesvet.distributions.probability_links import PROBABILITY_LINKS
from bayesvet.distributions.supports import COUNTS
from bayesvet.formula.families.auxiliary import AuxiliaryParameter
from bayesvet.formula.families.base import Family
from bayesvet.formula.response.categorical import OrdinalResponse
from bayesvet.formula.response.thresholds import GroupedThresholds
from bayesvet.graph.node import Node, get_scalar_value
from bayesvet.graph.ops.elementwise import maximum
from bayesvet.graph.ops.structure import stack

_DISCRIMINATION = AuxiliaryParameter("disc", lambda y: 1, Constant, unit=0.4, is_relative=True)


def _build_distribution(
    kind: type[OrdinalDistribution],
    cutpoints: Node,
    disc: Node,
    threshold_group: np.ndarray | None = None,
    specific_effects: Node | None = None,
    **predictor_by_link: Node,
) -> OrdinalDistribution:
    """With thresholds by group, `cutpoints` has a row for each, which `threshold_group` indexes."""
    ((link, eta),) = predictor_by_link.items()
    thresholds = cutpoints if cutpoints.ndim == 1 else cutpoints[threshold_group]
    if specific_effects is not None:
        thresholds = thresholds - specific_effects
        if (
            kind is Cumulative
        ):  # Outside the fitted rows they may cross. The level between them then has no mass.
            columns = (thresholds[:, k] for k in range(thresholds.shape[1]))
            thresholds = stack(list(accumulate(columns, maximum)), -1)
    if kind is Cumulative and link == "logit" and get_scalar_value(disc) == 1:
        return OrderedLogistic(eta, thresholds)
    return kind(eta, thresholds, disc=disc, link=link)


ORDINAL_FAMILIES = tuple(
    Family(
        name,
        OrdinalResponse(COUNTS, has_ordered_cutpoints=kind is Cumulative),
        {link: link for link in PROBABILITY_LINKS},
        partial(_build_distribution, kind),
        (_DISCRIMINATION,),
        modifiers={"thres": GroupedThresholds()},
    )
    for name, kind in (
        ("ordinal", Cumulative),
        ("sequential", Sequential),
        ("adjacent_category", AdjacentCategory),
    )
)
