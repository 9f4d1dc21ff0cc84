"""The families of survival times: three accelerated failure time models, and proportional hazards."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from bayesvet import distributions as d
from bayesvet.distributions.supports import POSITIVE
from bayesvet.distributions.survival import SPLINE_ORDER, HazardBasis, ProportionalHazards
from bayesvet.errors import DataError
from bayesvet.formula.effect_sizes import PredictorScale
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.families.auxiliary import AuxiliaryParameter
from bayesvet.formula.families.base import Family
from bayesvet.formula.pilot import PilotModel
from bayesvet.formula.priors import PriorResolver
from bayesvet.formula.response.base import Response
from bayesvet.formula.response.numeric import LogResponse, RealResponse
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.elementwise import exp
from bayesvet.models.statements import param

_SPLINE_COUNT_RANGE = (6, 30)
_TREND_MULTIPLE = (
    10  # of one step; strong predictors make the baseline hazard steep at the quantiles of the events
)


class FailureTimeResponse(LogResponse):
    """The linear predictor is the logarithm of a scale of time, as in R's `survreg`."""

    has_mean_link = False
    link_suffix = ""


class HazardResponse(RealResponse):
    """The linear predictor is the log cumulative hazard at the median event time."""

    has_mean_link = False
    needs_imputation = False

    def compute_constants(self, response: Response, evaluator: Evaluator) -> Mapping[str, object]:
        """Place the knots at quantiles of the event times, from the first event to the last."""
        evaluator.get_weighted_state(response.node)
        times, is_event = _get_times(response)
        distinct, codes = np.unique(times[is_event & (response.frequencies > 0)], return_inverse=True)
        if len(distinct) < 2:
            raise DataError(
                f"The events of {response.node.source} occur at fewer than two distinct times, which cannot "
                "determine a baseline hazard. Use the exponential family, or a bernoulli model of the events."
            )
        counts = np.bincount(codes, response.frequencies[is_event & (response.frequencies > 0)])
        size = min(np.clip(round(2 * counts.sum() ** (1 / 3)), *_SPLINE_COUNT_RANGE), len(distinct) + 2)
        ranks, levels = np.cumsum(counts) - counts / 2, np.linspace(0, 1, size - SPLINE_ORDER + 2)
        # Interpolating between mid-ranks gives distinct knots, however many times are tied.
        *knots, median = np.interp([*levels, 0.5], (ranks - ranks[0]) / np.ptp(ranks), distinct)
        shape = np.pi / np.sqrt(6 * np.cov(np.log(distinct), aweights=counts, ddof=0))  # as of a Weibull
        is_used = response.frequencies > 0
        origin = float(_get_entry_times(response)[is_used].min())
        basis = HazardBasis(np.array(knots), times[is_used].max(), min(float(shape), 1), origin)
        return {"basis": basis, "median": median}

    def scale_predictors(self, response: Response, offset: np.ndarray) -> list[PredictorScale]:
        """The pilot is a Poisson model of the events, with the Nelson-Aalen estimate as their exposure."""
        (times, is_event), weights = _get_times(response), response.frequencies
        distinct, codes = np.unique(times, return_inverse=True)
        entry_codes = np.minimum(np.searchsorted(distinct, _get_entry_times(response), side="right"), codes)
        exits, entries = (np.bincount(x, weights, len(distinct) + 1) for x in (codes + 1, entry_codes))
        at_risk = np.cumsum(entries - exits)[:-1]
        hazard = np.cumsum(np.bincount(codes, weights * is_event) / np.maximum(at_risk, 1e-300))
        reference = np.interp(np.asarray(response.constants["median"]), np.r_[0, distinct], np.r_[0, hazard])
        reference = max(reference, hazard[hazard > 0].min(initial=1))
        log_exposure = (
            np.log(np.maximum((hazard[codes] - np.r_[0, hazard][entry_codes]) / reference, 1e-9)) + offset
        )
        centre = float(np.log(reference)) - response.compute_mean(offset)
        return [
            PredictorScale(centre, 1.0, PilotModel("log", 1.0 * is_event[:, None], log_exposure, weights))
        ]


def _get_times(response: Response) -> tuple[np.ndarray, np.ndarray]:
    """Return the last time at which each row was seen, and whether its event had occurred by then."""
    if (censoring := response.censoring) is None:
        return response.values, np.ones(len(response.values), dtype=bool)
    return np.fmax(response.values, censoring.interval_end), response.values < censoring.high


def _get_entry_times(response: Response) -> np.ndarray:
    entry_times = response.entry_times
    return np.zeros(len(response.values)) if entry_times is None else np.maximum(entry_times, 0)


class _BaselineParameter(AuxiliaryParameter):
    """The trend, then the steps, of a random walk in the log weights of `estimate` splines. Summaries omit them."""

    takes_formula = False

    def declare_parameter(self, estimate: float, priors: PriorResolver) -> Node:
        remark = "for each step between the log weights of adjacent splines"
        resolved = priors.resolve_prior((self.name,), partial(self.create_prior, estimate), remark=remark)
        return param(f"_{self.name}", resolved.prior, int(estimate))


def _build_cox(log_hazard: Node, baseline: Node, basis: HazardBasis, median: float) -> d.Distribution:
    """If `baseline` is 0, each spline has a weight in proportion to the number of knot intervals that it spans."""
    spans = np.convolve(np.ones(basis.size - SPLINE_ORDER + 1), np.ones(SPLINE_ORDER))
    walk = np.tri(basis.size)
    walk[:, 0] = np.linspace(0, _TREND_MULTIPLE, basis.size)
    weights = spans * exp(as_node(walk) @ baseline)
    integrals, _ = basis.evaluate_splines(np.asarray(median))
    return ProportionalHazards(log_hazard, weights / (as_node(integrals) @ weights), basis)


# Without predictors the shape is 1.3 (Weibull) or 1.8 (log-logistic) over the sd of log time. They can only raise it.
_SHAPE = AuxiliaryParameter(
    "shape",
    lambda y: 2.5 / y.unit,
    lambda median: d.LogNormal(np.log(median), 1.5),
    from_data=True,
    sd_exponent=-1,
)
_BASELINE = _BaselineParameter(
    "baseline", lambda y: cast(HazardBasis, y.constants["basis"]).size, lambda _: d.StudentT(4, 0, 0.7)
)
_WEIBULL = Family(
    "weibull",
    FailureTimeResponse(POSITIVE),
    {"log": "log_scale"},
    lambda log_scale, shape: d.Weibull(shape=shape, scale=exp(log_scale)),
    (_SHAPE,),
    is_least_squares=True,
)
SURVIVAL_FAMILIES = (
    _WEIBULL,
    replace(
        _WEIBULL,
        name="exponential",
        build_distribution=lambda log_scale: d.Exponential(rate=exp(-log_scale)),
        auxiliaries=(),
        robust_family="weibull",
    ),
    replace(
        _WEIBULL,
        name="loglogistic",
        build_distribution=lambda log_scale, shape: d.LogLogistic(shape=shape, scale=exp(log_scale)),
    ),
    Family("cox", HazardResponse(POSITIVE), {"log": "log_hazard"}, _build_cox, (_BASELINE,)),
)
