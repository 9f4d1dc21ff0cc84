"""Checks of R-hat, effective sample size (ESS) and non-finite draws, over all the elements of a fit."""

import math
from collections.abc import Sequence

import numpy as np

from bayesvet.checks.diagnostics.elements import Element, count_elements, format_labels
from bayesvet.fits.fit import Fit
from bayesvet.models.metadata import is_cholesky_name
from bayesvet.results.finding import Finding, Level
from bayesvet.results.formatting import format_count
from bayesvet.results.remedy import Advice, Remedy, SetOption
from bayesvet.stats.convergence import MAX_RHAT, MIN_ESS, compute_convergence
from bayesvet.stats.screening import screen_convergence

FAILING_RHAT, FAILING_ESS = 1.05, 100
# Among hundreds of elements, this fraction may have an R-hat between `MAX_RHAT` and this value.
_MAX_OUTLIER_FRACTION, _MAX_OUTLIER_RHAT = 0.01, 1.02
_RAISE_DRAWS = SetOption("draws", verb="raise", purpose="for longer chains")


class ConvergenceDiagnostics:
    """Convergence diagnostics of all elements, as flat arrays. Constant and non-finite elements are not checked."""

    def __init__(self, fit: Fit) -> None:
        self.fit, marginalised = fit, fit.run.tuned.get("marginalised", ())
        known = fit.cache.get("convergence", {})  # from the sampler's stopping rule
        fit.cache["convergence"] = cached = {
            name: known.get(name)
            or (screen_convergence if name in marginalised else compute_convergence)(values)
            for name, values in fit.draws.items()
        }
        for name in filter(cached.__contains__, marginalised):  # a failure is counted over all the elements
            if np.isnan(cached[name].rhat).any() and (cached[name].rhat >= MAX_RHAT).any():
                cached[name] = compute_convergence(fit[name])
        by_name = {name: entry for name, entry in cached.items() if not is_cholesky_name(name)}
        self._names = list(by_name)
        self._constant_names = [name for name in fit.names if np.any(cached[name].constant)]
        self._offsets = np.cumsum([0, *(count_elements(fit, name) for name in by_name)])
        self.rhat, self.ess_bulk, self.ess_tail, self.is_constant, self.non_finite_count = (
            np.concatenate(column, axis=None) for column in zip(*by_name.values(), strict=True)
        )
        self.ess = np.fmin(self.ess_bulk, self.ess_tail)
        self.is_checked = ~self.is_constant & (self.non_finite_count == 0)

    def _get_element(self, index: int) -> Element:
        variable = int(np.searchsorted(self._offsets, index, side="right")) - 1
        return Element(self.fit, self._names[variable], int(index - self._offsets[variable]))

    def worst(self, max_count: int, above: float = MAX_RHAT) -> list[Element]:
        """Return up to `max_count` elements whose R-hat is at least `above`, in decreasing order of R-hat."""
        indices = np.flatnonzero(self.rhat >= above)
        return [self._get_element(index) for index in indices[np.argsort(-self.rhat[indices])[:max_count]]]

    def _check_defined(self, check: str, title: str, values: np.ndarray) -> Finding | None:
        if self.fit.shape == (1, 1):
            return Finding(check, "skipped", None, f"{title} is undefined for one draw.", [_RAISE_DRAWS])
        if not self.is_checked.any():
            reason = "constant" if self.is_constant.all() else "constant or has non-finite draws"
            return Finding(check, "skipped", None, f"{title} is undefined: every variable is {reason}.")
        if np.isnan(values[self.is_checked]).all():
            headline = f"{title} cannot be computed from chains of {format_count(self.fit.shape[1], 'draw')}."
            return Finding(check, "fail", None, headline, [_RAISE_DRAWS])
        return None

    def check_rhat(self, remedies: Sequence[Remedy]) -> Finding:
        """Pass an R-hat under 1.01. A larger one is a warning if Monte Carlo error explains it, and otherwise fails."""
        if undefined := self._check_defined("rhat", "R-hat", self.rhat):
            return undefined
        value = float(np.fmax.reduce(self.rhat))
        chains = "the halves of the only chain" if self.fit.shape[0] == 1 else "the chains"
        if value < MAX_RHAT:
            evidence = f"The largest R-hat is {math.floor(value * 1000) / 1000:.3f}. "
            evidence += "That cannot rule out a mode that no chain found."
            if self._constant_names:
                evidence += (
                    f" It is undefined for the constant values in {format_labels(self._constant_names)}."
                )
            return Finding("rhat", "ok", value, f"Convergence: {chains} agree.", evidence=evidence)
        is_high, label = self.rhat >= MAX_RHAT, self.worst(1)[0].label
        evidence = f"R-hat is {value:.3f} for `{label}`"
        if (count := is_high.sum()) > 1:
            evidence += f", and {MAX_RHAT} or more for {count:,} of {self.is_checked.sum():,} quantities"
        level: Level = "fail"
        headline = f"Non-convergence: {chains} disagree."
        if self._is_within_chance(is_high):
            level = "warn"
            headline = "High R-hat: chance can explain it, given the chain length and the model size."
            remedies = [SetOption("draws", verb="raise", purpose=f"to bring R-hat under {MAX_RHAT}")]
        return Finding("rhat", level, value, headline, remedies, evidence=f"{evidence}.", subject=(label,))

    def _is_within_chance(self, is_high: np.ndarray) -> bool:
        """For m half chains that have converged, R-hat² - 1 is about (m / ESS) chi²(k) / k, with k = m - 1.

        chi²(k) / k exceeds 1 + 2 sqrt(x / k) + 2 x / k with probability under exp(-x) (Laurent and Massart 2000,
        lemma 1), which is set to 1% over all elements. Unmixed chains lower the ESS, so it must reach `MIN_ESS` too.
        """
        half_chain_count, element_count = 2 * self.fit.shape[0], int(self.is_checked.sum())
        x_over_k = math.log(100 * element_count) / (half_chain_count - 1)
        rhat, ess = self.rhat[is_high], self.ess[is_high]
        bound = np.sqrt(1 + half_chain_count / ess * (1 + 2 * math.sqrt(x_over_k) + 2 * x_over_k))
        outliers = rhat[~((rhat < np.minimum(bound, FAILING_RHAT)) & (ess >= MIN_ESS))]
        return len(outliers) <= _MAX_OUTLIER_FRACTION * element_count and all(outliers < _MAX_OUTLIER_RHAT)

    def check_ess(self, remedies: Sequence[Remedy]) -> Finding:
        """Check the smaller of the bulk and tail ESS: under 400 is a warning, and under 100 fails."""
        if undefined := self._check_defined("ess", "The effective sample size", self.ess):
            return undefined
        index = int(np.nan_to_num(self.ess, nan=np.inf).argmin())
        value, label = float(self.ess[index]), self._get_element(index).label
        if value >= MIN_ESS:
            return Finding("ess", "ok", value, f"The smallest effective sample size is {value:,.0f}.")
        headline = "Low effective sample size: means and credible intervals are imprecise."
        kind = "bulk" if self.ess_bulk[index] == value else "tail"
        evidence = f"The {kind} ESS of `{label}` is {np.floor(value):.0f}, and {MIN_ESS} are needed."
        level: Level = "warn" if value >= FAILING_ESS else "fail"
        return Finding("ess", level, value, headline, remedies, evidence=evidence, subject=(label,))


def check_finite_draws(fit: Fit) -> Finding:
    """Check for NaN and infinity. The value is the largest number of affected draws of any variable."""
    cached = fit.cache.get("convergence")
    counts = {
        name: int((~np.isfinite(fit[name])).reshape(*fit.shape, -1).any(axis=2).sum())
        for name in fit.draws
        if not is_cholesky_name(name) and (cached is None or cached[name].non_finite.any())
    }
    names = tuple(sorted((name for name in counts if counts[name]), key=lambda name: -counts[name]))
    if not names:
        return Finding("non_finite", "ok", 0.0, "Every draw is finite.")
    count = counts[names[0]]
    headline = f"Non-finite draws: the summaries and diagnostics of {format_labels(names)} are undefined."
    evidence = f"NaN or infinity occurs in {format_count(count, 'draw')} of `{names[0]}`."
    advice = Advice("Look for an overflow, a division by zero, or the log or root of a negative number.")
    return Finding("non_finite", "fail", float(count), headline, [advice], evidence=evidence, subject=names)


@np.errstate(all="ignore")
def has_failed_chains(fit: Fit) -> bool:
    """Return whether the chains disagree so much that no refit could make a check of `fit` reliable."""
    if fit.approximate:
        return False
    finding = ConvergenceDiagnostics(fit).check_rhat([])
    return finding.level == "fail" and (finding.value or 0) >= FAILING_RHAT
