"""Likelihood tempering: selects the power eta at which 95% credible intervals have nominal coverage.

This is the calibration of Syring and Martin (2019), Biometrika 106, 479-486, which solves coverage(eta) = 0.95
with the coverage measured by the bootstrap. In place of a fit to each bootstrap sample we use the infinitesimal
jackknife of Giordano and Broderick, which needs only the draws: the weight of row i moves the posterior mean of
theta at the rate psi_i = cov(theta, eta log p(y_i | theta)), so its bootstrap variance is sum (psi_i - mean psi)^2.
If that is r times the posterior variance, an interval of z posterior sds covers with probability 2 Phi(z / sqrt r) - 1.

Cross-validated losses are unsuitable: the Gibbs loss decreases monotonically in eta, and the predictive loss is
minimal where credible intervals for parameters are wide enough to contain single observations.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import erf, ndtri

from bayesvet.checks.diagnostics.diagnose import diagnose
from bayesvet.checks.sensitivity.log_components import standardise_columns
from bayesvet.errors import InferenceError, ModelError, OptionError
from bayesvet.fits.fit import Fit, validate_fit
from bayesvet.models.evaluation import RowFunction, flatten_points, split_rows_evenly
from bayesvet.models.model import Model
from bayesvet.results.annotations import Axes
from bayesvet.results.finding import Finding
from bayesvet.results.formatting import format_number
from bayesvet.results.remedy import Advice
from bayesvet.results.result import CheckResult
from bayesvet.stats.convergence import rhat

NOMINAL_COVERAGE = 0.95
_MIN_ETA = 1e-6
_MIN_ROW_COUNT = 10
_MAX_FIT_COUNT = 6
_LOG_ETA_TOLERANCE = 0.1  # in log eta: 5% of an interval's width
_MAX_DRAW_COUNT = 8000
_MAX_RHAT = 1.1


@dataclass(frozen=True)
class _VarianceRatios:
    """At `eta`, each parameter's bootstrap variance over its posterior variance, and the sd of their mean's log."""

    eta: float
    ratios: np.ndarray
    log_se: float

    def propose_eta(self) -> float:
        """Return the eta, at most 1, that gives nominal coverage if the ratios are proportional to eta."""

        def compute_excess_coverage(log_eta: float) -> float:
            return _compute_coverage(self.ratios * math.exp(log_eta) / self.eta) - NOMINAL_COVERAGE

        if compute_excess_coverage(0) >= 0:
            return 1.0
        if compute_excess_coverage(min_log_eta := math.log(_MIN_ETA)) <= 0:
            return _MIN_ETA
        return math.exp(brentq(compute_excess_coverage, min_log_eta, 0))

    def choose_eta(self) -> float:
        """Return the proposed eta, or 1 if that is within a standard error of it."""
        eta = self.propose_eta()
        return 1.0 if self.eta == 1 and -math.log(eta) < max(self.log_se, _LOG_ETA_TOLERANCE) else eta


@dataclass(eq=False, repr=False)
class Temperature(CheckResult):
    """The selected `eta`, and the estimated `coverage` of 95% credible intervals, with its `se`, at each of `etas`.

    The curve is interpolated between the `fitted` powers, and extrapolated in proportion. `used` is the fit's power.
    """

    eta: float
    used: float
    fitted: list[float]
    etas: list[float]
    coverage: list[float]
    se: list[float]

    @property
    def findings(self) -> list[Finding]:
        untempered = f"Without tempering, 95% credible intervals have about {self.coverage[-1]:.0%} coverage"
        if self.eta == self.used == 1:
            return [Finding("temper", "ok", 1.0, f"{untempered}, so the likelihood keeps the power 1.")]
        if self.used <= self.eta * math.exp(_LOG_ETA_TOLERANCE):
            headline = f"{untempered}; the likelihood was raised to the power {format_number(self.used)}."
            return [Finding("temper", "ok", self.eta, headline)]
        headline = "Undercoverage: the credible intervals are too narrow."
        evidence = f"{untempered}; the power {format_number(self.eta)} would correct it."
        remedy = Advice('Look for the misfit with bv.ppc, or fit with temper="auto".')
        return [Finding("temper", "warn", self.eta, headline, [remedy], evidence=evidence)]

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the coverage against eta on `ax`, and return the axes."""
        from bayesvet.plots import style
        from bayesvet.plots.sensitivity import plot_temperature

        label = "coverage of 95% intervals"
        ax = plot_temperature(self.etas, self.coverage, self.se, chosen=self.eta, label=label, ax=ax)
        style.draw_reference(ax, y=NOMINAL_COVERAGE, style=":")
        return ax


def temperature(fit: Fit) -> Temperature:
    """Return the `Temperature` that `temper="auto"` selected for `fit`, or else one estimated from its draws."""
    validate_fit(fit, "bv.temperature")
    if "temperature" in fit.run.tuned:
        return Temperature(**fit.run.tuned["temperature"])
    _require_rows(fit.require_model("Choosing a temperature"))
    if not diagnose(fit).ok:
        raise InferenceError(
            "This fit fails its diagnosis, so it gives no temperature.", Advice("See bv.diagnose.")
        )
    estimate = _estimate_variance_ratios(fit)
    return _build_coverage_curve([estimate], estimate.choose_eta())


def fit_with_selected_temperature(model: Model, run: Callable[[Model], Fit]) -> Fit:
    """Fit `model` with `run` at eta = 1, then at each proposed eta until convergence. Return the last fit."""
    _require_rows(model)
    estimates: list[_VarianceRatios] = []
    eta, has_converged = 1.0, False
    while not has_converged and len(estimates) < _MAX_FIT_COUNT:
        fit = run(copy.replace(model, temper=eta))
        if (
            not fit.approximate
            and np.nanmax(rhat(_standardise_top_level(fit).reshape(*fit.shape, -1))) > _MAX_RHAT
        ):
            raise InferenceError(
                f"The chains have not mixed at temper={format_number(eta)}, so no temperature can be chosen.",
                Advice("Fit with that number, and follow the advice of bv.diagnose."),
            )
        estimates.append(_estimate_variance_ratios(fit))
        eta = estimates[-1].choose_eta()
        has_converged = abs(math.log(eta / estimates[-1].eta)) < _LOG_ETA_TOLERANCE
    curve = _build_coverage_curve(estimates, estimates[-1].eta)
    fit.run.tuned |= {"temper": curve.eta, "temperature": vars(curve)}
    fit.run.notes.append(curve.findings[0].message)
    if not has_converged:
        headline = (
            f"The temperature did not converge in {_MAX_FIT_COUNT} fits; the next is {format_number(eta)}."
        )
        fit.run.findings.append(
            Finding("temper", "warn", curve.eta, headline, [Advice("Try that, or more draws.")])
        )
    return fit


def _require_rows(model: Model) -> None:
    row_count = sum(np.broadcast_to(term.powers, term.shape).sum() for term in model.observed.values())
    if factors := [name for name, term in model.factors.items() if not term.is_prior]:
        raise ModelError(
            f"Choosing a temperature resamples the observations, and the factor `{factors[0]}` is not one of "
            "them.",
            Advice("Write it with bv.observe, or give `temper` a number."),
        )
    if row_count < _MIN_ROW_COUNT:
        raise ModelError(
            f"Choosing a temperature needs at least {_MIN_ROW_COUNT} observations, and the model has {row_count:g}.",
            Advice("Give `temper` a number."),
        )


def _standardise_top_level(fit: Fit) -> np.ndarray:
    """Return the standardised top-level parameters (draw, element). Random effects are partially pooled."""
    model, draws = fit.require_model("Choosing a temperature"), fit.parameter_draws
    names = model.metadata.top_level_names or draws
    values = standardise_columns(flatten_points([draws[name] for name in names], math.prod(fit.shape)))
    return values[:, values.any(axis=0)]


def _estimate_variance_ratios(fit: Fit) -> _VarianceRatios:
    """Return the variance ratios. psi^2 is the product of estimates from two halves of the draws, to avoid bias."""
    model = fit.require_model("Choosing a temperature")
    if not model.temper:
        raise OptionError("With temper=0 the draws do not depend on the data; fit with a positive power.")
    thinning = slice(None, None, math.ceil(math.prod(fit.shape) / _MAX_DRAW_COUNT))
    draws = {name: values[thinning] for name, values in fit.parameter_draws.items()}
    if not np.ptp(parameters := _standardise_top_level(fit), axis=0).any():
        raise InferenceError("Cannot choose a temperature: the draws are all constant. Fit again.")
    first, second = (half - half.mean(axis=0) for half in np.array_split(parameters[thinning], 2))
    ratios, contributions, frequencies = np.zeros(first.shape[1]), [], []
    for observed in model.observed.values():
        log_likelihood = RowFunction(model, observed.sequential.log_likelihood, draws)
        weights = np.broadcast_to(observed.powers, observed.shape or (1,))
        sums = np.zeros((2, len(ratios)))
        for rows in split_rows_evenly(len(weights), weights[:1].size * log_likelihood.count):
            is_present = weights[rows].ravel() > 0
            values, counts = log_likelihood(rows)[is_present], weights[rows].ravel()[is_present]
            psi = [  # of one copy of each row
                model.temper * (part @ half) / len(half)
                for part, half in zip(np.split(values, [len(first)], axis=1), (first, second), strict=True)
            ]
            ratios += counts @ (psi[0] * psi[1])
            sums += [counts @ influence for influence in psi]
            frequencies.append(counts)
            contributions.append((psi[0] * psi[1]).mean(axis=1))
        ratios -= sums[0] * sums[1] / (weights.sum() or 1)
    by_row, counts = np.concatenate(contributions), np.concatenate(frequencies)
    count, total = counts.sum(), counts @ by_row
    log_se = math.sqrt(counts @ (by_row - total / count) ** 2) / abs(total) if total else math.inf
    # Fitted rows lie closer to the model than new ones do, as in the divisor n - p of a residual variance.
    ratios *= count / (count - min(len(ratios), count / 2))
    return _VarianceRatios(model.temper, np.maximum(ratios, 1e-12), float(min(log_se, 3)))


def _compute_coverage(ratios: np.ndarray) -> float:
    return float(erf(ndtri((1 + NOMINAL_COVERAGE) / 2) / np.sqrt(2 * ratios)).mean())


def _build_coverage_curve(estimates: list[_VarianceRatios], eta: float) -> Temperature:
    ordered = sorted(estimates, key=lambda estimate: estimate.eta)
    log_etas = np.log([estimate.eta for estimate in ordered])
    log_slopes = np.log([estimate.ratios / estimate.eta for estimate in ordered])
    etas = np.geomspace(eta / 4, 1, 13)
    coverage, se = [], []
    for power in etas:
        ratios = power * np.exp([np.interp(math.log(power), log_etas, column) for column in log_slopes.T])
        multiplier = math.exp(estimates[-1].log_se)
        coverage.append(_compute_coverage(ratios))
        se.append((_compute_coverage(ratios / multiplier) - _compute_coverage(ratios * multiplier)) / 2)
    fitted = [estimate.eta for estimate in estimates]
    return Temperature(eta, fitted[-1], fitted, etas.tolist(), coverage, se)
