"""Forecasts and interpolations of a serial process, given its values in the fitted rows.

A conditional draw is an unconditional draw u, plus the conditional mean of x - u given the known rows of x (Matheron's
rule; Durbin and Koopman 2002, Biometrika 89, 603-616). It is independent of u in the known rows.
"""

import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesvet.distributions import Distribution, Gamma, StudentT
from bayesvet.distributions.serial.autoregression import Autoregression
from bayesvet.distributions.serial.errors import (
    CorrelatedErrors,
    Marginal,
    apply_conditional,
    compute_series_distances,
    restore_response,
    standardise_response,
)
from bayesvet.distributions.serial.process import Conditional, SerialProcess
from bayesvet.formula.terms.serial.design import SerialDesign
from bayesvet.graph.node import Node, Shape, constant, variable
from bayesvet.graph.ops.elementwise import broadcast, sqrt, where
from bayesvet.graph.ops.structure import concatenate, stack
from bayesvet.models.evaluation import count_draws, evaluate_at_draws
from bayesvet.models.model import Draws, Model
from bayesvet.models.simulation import resample_parameters, validate_size
from bayesvet.models.variables import Observed, Parameter
from bayesvet.runtime.threads import split_row_blocks

_BLOCK_ELEMENT_COUNT = 2**23


def add_parameter(parameters: dict[str, Parameter], name: str, prior: Distribution, shape: Shape) -> Node:
    """Add to `parameters` one that is drawn from `prior` for each prediction, and return its node."""
    parameters[name] = Parameter(name, variable(name, shape), prior)
    return parameters[name].node


@dataclass(frozen=True)
class ConditionalProcess:
    """A `process` whose rows in the mask `is_known` have the `values`. The other `values` are arbitrary."""

    process: SerialProcess
    values: Node
    is_known: np.ndarray

    @classmethod
    def extend_process(
        cls,
        process: SerialProcess,
        values: Node,
        is_known: np.ndarray,
        times: np.ndarray,
        design: SerialDesign,
    ) -> tuple[ConditionalProcess, np.ndarray]:
        """Return the fitted `process`, at `times`, joined with the new rows of `design`, and the indices of those."""
        layout, rows, indices = design.merge_rows(process.layout, times)
        padding = np.zeros(len(layout) - len(rows))
        values = (
            concatenate([x for x in (values[rows], padding) if len(x)]) if len(rows) else constant(padding)
        )
        return cls(process.with_layout(layout), values, np.r_[is_known[rows], padding > 0]), indices

    def drop_distant_past(self, indices: np.ndarray) -> tuple[ConditionalProcess, np.ndarray]:
        """Return the rows on which those at `indices` depend, and the new indices of the latter.

        p consecutive known values of a Gaussian AR(p) process separate the later values from the earlier ones.
        """
        if not isinstance(self.process, Autoregression):
            return self, indices
        layout, p = self.process.layout, self.process.lag_count
        ends_run = self.is_known.copy()
        for k in range(1, p):
            ends_run &= self.is_known[layout.shift_rows(-k)] & (layout.gaps[layout.shift_rows(1 - k)] == 1)
        first_new, first_kept = (
            np.full(layout.series.max() + 1, len(layout)),
            np.zeros(layout.series.max() + 1, int),
        )
        np.minimum.at(first_new, layout.series[indices], layout.positions[indices])
        ends_run &= layout.positions < first_new[layout.series]
        np.maximum.at(first_kept, layout.series[ends_run], layout.positions[ends_run] - p + 1)
        rows = np.flatnonzero(layout.positions >= first_kept[layout.series])
        process = self.process.with_layout(layout.select_rows(rows))
        return ConditionalProcess(process, self.values[rows], self.is_known[rows]), np.searchsorted(
            rows, indices
        )

    @cached_property
    def conditional(self) -> Conditional:
        """The distribution of each unknown row."""
        return self.process.condition_on_others(self.values, self.is_known)

    def compute_deviations(self, unconditional: Node) -> Node:
        """Return, for the unknown rows, the deviations from their conditional means that a draw of `process` gives."""
        return unconditional - self.process.condition_on_others(unconditional, self.is_known).mean


def forecast_response(
    fitted: Observed,
    model: Model,
    design: SerialDesign,
    draws: Draws,
    *,
    mean: bool,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the response (draw, row) of `model`, whose rows are those of `design`, given the `fitted` response.

    A row at a time that its series has observed is a replicate: its error is new, and conditional on nothing.
    """
    source, marginal = fitted.distribution, model.observed[fitted.name].distribution
    assert isinstance(source, CorrelatedErrors) and isinstance(marginal, Marginal.__value__) and design.fitted
    errors = standardise_response(source.marginal, constant(fitted.value))
    series, indices = ConditionalProcess.extend_process(
        source.process, errors, fitted.is_retained, design.fitted.times, design
    )
    if not isinstance(marginal, StudentT):  # whose scale depends on the whole series
        series, indices = series.drop_distant_past(indices)
    is_known, parameters = series.is_known, dict(model.parameters)
    centre = where(is_known, 0, series.conditional.mean)[indices]
    if mean:
        sd = where(is_known, 1, series.conditional.sd)[indices]
        output = apply_conditional(marginal, Conditional(centre, sd)).mean()
    else:
        noise = add_parameter(parameters, "unconditional errors", series.process, is_known.shape)
        deviations = where(is_known, noise, series.compute_deviations(noise))
        if isinstance(marginal, StudentT):
            deviations = deviations / sqrt(_add_precisions(parameters, series, marginal.df))
        output = restore_response(marginal, centre + deviations[indices])
    names, extended = parameters.keys() - model.parameters.keys(), copy.replace(model, parameters=parameters)
    validate_size(count_draws(draws), indices.shape)
    result = np.empty((count_draws(draws), len(indices)))
    for block in split_row_blocks(len(result), len(is_known), _BLOCK_ELEMENT_COUNT):
        block_draws = resample_parameters(extended, names, {k: x[block] for k, x in draws.items()}, rng)
        (result[block],) = evaluate_at_draws(extended, [broadcast(output, indices.shape)], block_draws)
    return result


def _add_precisions(parameters: dict[str, Parameter], series: ConditionalProcess, df: Node) -> Node:
    """Return the gamma variable of each row of a multivariate t: from its posterior, or its prior for a replicate."""
    counts, distances = compute_series_distances(series.process, series.values, series.is_known)
    prior = Gamma(shape=stack([df + counts, df]) / 2, rate=stack([df + distances, df]) / 2)
    precisions = add_parameter(parameters, "precisions of the series", prior, prior.shape)
    return precisions[series.is_known.astype(np.intp), series.process.layout.series]
