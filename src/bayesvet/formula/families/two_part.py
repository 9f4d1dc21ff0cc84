"""Families with point masses beside a distribution for the other values: hurdles, and proportions with 0 and 1."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from bayesvet import distributions as d
from bayesvet.distributions.supports import NON_NEGATIVE, PROBABILITY
from bayesvet.formula.families import auxiliary
from bayesvet.formula.families.auxiliary import AuxiliaryParameter, create_probability_parameter
from bayesvet.formula.families.base import Family
from bayesvet.formula.families.links import LINKS
from bayesvet.formula.response.numeric import ProportionResponse
from bayesvet.graph.node import Node
from bayesvet.graph.ops.elementwise import exp, expit
from bayesvet.graph.ops.structure import stack


class _LatentProportionResponse(ProportionResponse):
    """The predictor sets the point masses as well as the mean between them, so it has only its own link."""

    has_mean_link = False


def _detect_zero(y: np.ndarray) -> np.ndarray:
    return np.equal(y, 0)


def _detect_endpoint(y: np.ndarray) -> np.ndarray:
    return np.isin(y, (0, 1))


_HURDLE = create_probability_parameter("hu", _detect_zero)
_ENDPOINT = create_probability_parameter("zoi", _detect_endpoint)
_ONE_GIVEN_ENDPOINT = create_probability_parameter("coi", lambda y: y == 1)
_LOWER_CUTPOINT = AuxiliaryParameter(
    "cutzero", lambda y: -2, partial(d.Normal, scale=4), link=LINKS["identity"], unit=1.6
)
_LOG_CUTPOINT_GAP = AuxiliaryParameter(
    "cutone", lambda y: 1.5, partial(d.Normal, scale=1.25), link=LINKS["identity"], unit=0.5
)


def _build_hurdle(
    build_positive: Callable[..., d.Distribution], hu: Node, **arguments: Node
) -> d.Distribution:
    return d.Hurdle(build_positive(**arguments), p=hu)


def add_hurdle(family: Family, robust_family: str | None = None) -> Family:
    """Return the family that has the probability `hu` of 0, and else a value of `family` other than 0."""
    response_type = family.response_type
    return replace(
        family,
        name=f"hurdle_{family.name}",
        response_type=response_type
        if response_type.support.discrete
        else replace(response_type, support=NON_NEGATIVE),
        build_distribution=partial(_build_hurdle, family.build_distribution),
        auxiliaries=(*family.auxiliaries, _HURDLE),
        robust_family=robust_family,
        is_least_squares=False,
        detect_point_mass=_detect_zero,
    )


def _build_inflated_beta(logit: Node, phi: Node, zoi: Node, coi: Node) -> d.Distribution:
    return d.ZeroOneInflated(d.Beta(phi * expit(logit), phi * expit(-logit)), zoi=zoi, coi=coi)


def _build_ordered_beta(logit: Node, phi: Node, cutzero: Node, cutone: Node) -> d.Distribution:
    return d.OrderedBeta(logit, stack([cutzero, cutzero + exp(cutone)], -1), phi=phi)


ENDPOINT_FAMILIES = (
    Family(
        "zero_one_inflated_beta",
        ProportionResponse(PROBABILITY),
        {"logit": "logit"},
        _build_inflated_beta,
        (auxiliary.BETA_PHI, _ENDPOINT, _ONE_GIVEN_ENDPOINT),
        detect_point_mass=_detect_endpoint,
    ),
    Family(
        "ordered_beta",
        _LatentProportionResponse(PROBABILITY),
        {"logit": "logit"},
        _build_ordered_beta,
        (auxiliary.BETA_PHI, _LOWER_CUTPOINT, _LOG_CUTPOINT_GAP),
        detect_point_mass=_detect_endpoint,
    ),
)
