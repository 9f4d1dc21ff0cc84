"""Predictive p-values, their Monte Carlo errors, and the tail probability on which a verdict rests."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesvet.checks.predictive.quantity import Quantity
from bayesvet.checks.predictive.replicates import Replicates
from bayesvet.stats.convergence import mcse

_MAX_UNDEFINED_FRACTION = 0.2
_TAIL_DRAW_COUNT = 40


@dataclass(frozen=True, eq=False, repr=False)
class PValues:
    """A test quantity T of the data, compared with that of their replicates.

    Attributes:
        observed: T(y), or if T depends on the parameters, T(y, theta_s) for each draw s.
        replicated: T(y_rep_s, theta_s) for each draw s. Draws at which T is undefined count in neither tail.
    """

    quantity: Quantity
    source: Replicates
    observed: float | np.ndarray
    replicated: np.ndarray

    @cached_property
    def _differences(self) -> np.ndarray:
        """Replicated minus observed, exactly 0 where they differ by rounding alone."""
        with np.errstate(invalid="ignore"):
            differences = np.where(self.replicated == self.observed, 0, self.replicated - self.observed)
        finite = np.abs(differences[np.isfinite(differences)])
        tolerance = np.maximum(1e-13 * np.abs(self.observed), 1e-10 * np.median(finite) if finite.size else 0)
        return np.where(np.isfinite(differences) & (np.abs(differences) <= tolerance), 0, differences)

    @cached_property
    def draws(self) -> int:
        """The number of draws at which T is defined."""
        return int(np.count_nonzero(~np.isnan(self._differences)))

    @property
    def is_defined(self) -> bool:
        return self.draws >= (1 - _MAX_UNDEFINED_FRACTION) * len(self.replicated)

    def _estimate_probability(self, indicators: np.ndarray) -> float:
        return np.count_nonzero(indicators) / self.draws if self.is_defined else np.nan

    @cached_property
    def p_value(self) -> float:
        """Pr(replicated >= observed)."""
        return self._estimate_probability(self._differences >= 0)

    @cached_property
    def p_lower(self) -> float:
        """Pr(replicated <= observed)."""
        return self._estimate_probability(self._differences <= 0)

    @property
    def p_tie(self) -> float:
        return self._estimate_probability(self._differences == 0)

    @property
    def mid_p(self) -> float:
        return self.p_value - self.p_tie / 2

    def _estimate_mcse(self, indicators: np.ndarray, p: float) -> float:
        """Return the Monte Carlo error of `p`, allowing for autocorrelation. It is at least 1 / S, even if p is 0."""
        if not self.is_defined:
            return np.nan
        filled = np.where(np.isnan(self._differences), p, indicators).reshape(self.source.draw_shape[0], -1)
        error = float(mcse(filled)) * len(self.replicated) / self.draws
        return max(error if np.isfinite(error) else np.sqrt(p * (1 - p) / self.draws), 1 / self.draws)

    @cached_property
    def mcse(self) -> float:
        return self._estimate_mcse(self._differences >= 0, self.p_value)

    @cached_property
    def mcse_lower(self) -> float:
        return self._estimate_mcse(self._differences <= 0, self.p_lower)

    def compute_quantile(self, values: float | np.ndarray, probability: float) -> float:
        """Return a quantile of `observed` or `replicated`, over the draws at which T is defined."""
        defined_values = np.broadcast_to(values, self.replicated.shape)[~np.isnan(self._differences)]
        return float(np.quantile(defined_values, probability, method="inverted_cdf"))

    @cached_property
    def _standardised_differences(self) -> np.ndarray:
        """The defined differences, sorted, in units of their robust standard deviation. Ratios are taken in logs."""
        differences = self._differences
        with np.errstate(all="ignore"):
            if self.quantity.is_ratio:
                differences = np.where(differences == 0, 0, np.log(self.replicated) - np.log(self.observed))
            ordered = np.sort(differences[~np.isnan(self._differences)])
            scale = np.ptp(np.quantile(ordered, [0.16, 0.84], method="inverted_cdf")) / 2 or ordered.std()
            return ordered / scale if 0 < scale < np.inf else ordered

    @property
    def z_score(self) -> float:
        """The distance of the data above the median replicate, in robust standard deviations."""
        return -float(self._standardised_differences[self.draws // 2]) if self.is_defined else np.nan


def estimate_tail_probability(margins: np.ndarray, may_extrapolate: bool) -> float:
    """Return (k + 1) / (S + 1), if k of the S sorted `margins` are not negative.

    Among many tests, 1 / (S + 1) is too large to fail. So if k is 0 and `may_extrapolate` is set, an exponential
    tail is fitted to the largest margins.
    """
    extreme_count, largest = np.count_nonzero(margins >= 0), margins[-1 - _TAIL_DRAW_COUNT :]
    probability = (extreme_count + 1) / (len(margins) + 1)
    if extreme_count or not may_extrapolate or len(margins) < 10 * _TAIL_DRAW_COUNT:
        return probability
    if not np.isfinite(largest).all() or not np.diff(largest).all():
        return probability
    mean_excess = np.mean(largest[1:] - largest[0])
    return min(probability, _TAIL_DRAW_COUNT / len(margins) * float(np.exp(largest[0] / mean_excess)))


def is_beyond_replicates(margins: np.ndarray) -> bool:
    """Return whether the data lie over half the replicates' range beyond them all, which few draws can show too."""
    return bool(len(margins) >= 100 and np.isfinite(margins).all() and -margins[-1] > np.ptp(margins) / 2)
