"""`bv.diagnose`: all convergence diagnostics of a fit, and the pathologies that explain their failures."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from bayesvet.checks.diagnostics import hamiltonian
from bayesvet.checks.diagnostics.convergence import ConvergenceDiagnostics, check_finite_draws
from bayesvet.checks.diagnostics.elements import resolve_names
from bayesvet.checks.diagnostics.pathologies import (
    detect_high_correlation,
    detect_improper_posterior,
    detect_multimodality,
    detect_non_identifiability,
    detect_separation,
    detect_unbounded_chains,
)
from bayesvet.errors import OptionError
from bayesvet.fits.fit import Fit, validate_fit
from bayesvet.results.annotations import Axes, Panels
from bayesvet.results.finding import Finding
from bayesvet.results.remedy import Advice, Remedy
from bayesvet.results.result import CheckResult
from bayesvet.stats.convergence import MAX_RHAT, MIN_ESS
from bayesvet.validation import validate_types

PLOT_KINDS = ("trace", "rank", "autocorrelation", "energy", "pairs", "forest", "elbo")
_VERDICTS = {  # by the most severe level, in decreasing order
    "fail": "These draws cannot be trusted.",
    "warn": "No check failed, but there are warnings.",
    "ok": "No check found a problem with these draws.",
    "skipped": "Convergence could not be checked.",
}


@dataclass(frozen=True, repr=False)
class Diagnosis(CheckResult):
    """`findings` has any pathologies, then one entry for each check. `diagnosis["rhat"]` selects one."""

    findings: list[Finding]
    fit: Fit

    @property
    def ok(self) -> bool:
        """Whether convergence was checked and no check failed. There may still be warnings."""
        return self._is_convergence_checked and all(finding.level != "fail" for finding in self.findings)

    @property
    def _is_convergence_checked(self) -> bool:
        if self.fit.approximate:
            return any(finding.level != "skipped" for finding in self.fit.run.findings)
        return self["rhat"].level != "skipped"

    def __getitem__(self, check: str) -> Finding:
        for finding in self.findings:
            if finding.check == check:
                return finding
        checks = ", ".join(finding.check for finding in self.findings)
        raise OptionError(f"This diagnosis has no finding {check!r}; it has {checks}.")

    def _format_sentences(self) -> list[str]:
        findings = sorted(self.findings, key=lambda finding: list(_VERDICTS).index(finding.level))
        has_verdict = findings[0].level == "fail" or self._is_convergence_checked
        return [_VERDICTS[findings[0].level if has_verdict else "skipped"], *map(str, findings)]

    def plot(
        self, kind: str = "trace", names: str | Iterable[str] | None = None, *, ax: Axes | None = None
    ) -> Panels:
        """Plot the draws or the sampler's statistics, and return the axes.

        Args:
            kind: "trace", "rank", "autocorrelation", "energy", "pairs", "forest" or, for ADVI, "elbo".
            names: The variables; by default, all. Of too many elements, those that mix worst are shown.
            ax: The axes to draw on, which are subdivided into panels. By default, a new figure.
        """
        from bayesvet.plots import posterior, sampler

        validate_types(kind=kind)
        fit = self.fit
        if kind not in PLOT_KINDS:
            raise OptionError(f"`kind` is {kind!r}; use one of {', '.join(PLOT_KINDS)}.")
        if kind == "energy":
            if (energy := fit.stats.get("energy")) is None:
                raise OptionError("This fit has no record of the energy; choose another kind of plot.")
            return sampler.plot_energy(energy, bfmi=hamiltonian.compute_ebfmi(energy), ax=ax)
        if kind == "elbo":
            if "elbo" not in fit.run.tuned:
                raise OptionError("Only a fit by ADVI has a record of the ELBO; choose another kind of plot.")
            return sampler.plot_elbo(fit.run.tuned["elbo"], fit.run.tuned["elbo_steps"], ax=ax)
        draws = {name: fit[name] for name in resolve_names(fit, names)}
        labels = {name: fit.labels(name) for name in draws}
        if kind in ("trace", "pairs"):
            plot_with_divergences = sampler.plot_trace if kind == "trace" else posterior.plot_pairs
            return plot_with_divergences(draws, fit.stats.get("diverging"), labels=labels, ax=ax)
        if kind == "forest":
            return posterior.plot_forest(draws, labels=labels, ax=ax)
        plot_chains = sampler.plot_rank if kind == "rank" else sampler.plot_autocorrelation
        return plot_chains(draws, labels=labels, ax=ax)


def diagnose(fit: Fit) -> Diagnosis:
    """Check R-hat, effective sample size, divergent transitions, E-BFMI, tree depth and non-finite draws.

    Args:
        fit: A result of `bv.fit` or `bv.load`. A check is "skipped" if the fit lacks its statistic.

    Returns:
        The diagnosis, which includes the findings of the inference method itself. The findings "modes",
        "improper", "separation", "identifiability" and "incomplete" appear only where they apply.
    """
    validate_fit(fit, "bv.diagnose")
    with np.errstate(all="ignore"):
        findings = _diagnose_approximation(fit) if fit.approximate else _diagnose_chains(fit)
        findings.append(check_finite_draws(fit))
    if not fit.run.complete:
        value = float(fit.shape[1])
        headline = f"The run is incomplete: it was stopped after {fit.shape[1]:,} draws in each chain."
        evidence = "These are valid draws from after the warm-up."
        advice = Advice("Make more with bv.extend(fit, draws).", "Fit again to make more.")
        findings.append(Finding("incomplete", "warn", value, headline, [advice], evidence=evidence))
    return Diagnosis([*findings, *fit.run.findings], fit)


def _diagnose_approximation(fit: Fit) -> list[Finding]:
    has_symptom = any(finding.level in ("warn", "fail") for finding in fit.run.findings)
    improper = detect_improper_posterior(fit) if has_symptom else None
    pathology = improper or detect_separation(fit) or detect_non_identifiability(fit)
    skipped = [
        Finding(check, "skipped", None, f"{title} is for Markov chains, and this fit is an approximation.")
        for check, title in (("rhat", "R-hat"), ("ess", "The effective sample size"))
    ]
    return [pathology, *skipped] if pathology else skipped


def _diagnose_chains(fit: Fit) -> list[Finding]:
    mixing, tree_depth = ConvergenceDiagnostics(fit), hamiltonian.check_tree_depth(fit)
    pathologies = _detect_pathologies(mixing, is_saturated=tree_depth.level == "warn")
    sampler_findings = [hamiltonian.check_divergences(fit), hamiltonian.check_ebfmi(fit), tree_depth]
    match next((finding.check for finding in pathologies if finding.level == "fail"), None):
        case None:
            remedies = _recommend_better_mixing(mixing)
        case "modes":
            remedies = [Advice("This follows from the multimodality; more draws will not help.")]
        case _:
            remedies = [Advice("This follows from the improper posterior; more draws will not help.")]
            sampler_findings = [replace(f, remedies=remedies) if f.remedies else f for f in sampler_findings]
    return [*pathologies, mixing.check_rhat(remedies), mixing.check_ess(remedies), *sampler_findings]


def _detect_pathologies(mixing: ConvergenceDiagnostics, is_saturated: bool) -> list[Finding]:
    """Always test for separation and non-identifiability, which can be sampled well; for the rest, after a symptom."""
    fit, improper = mixing.fit, None
    is_slow = is_saturated or (mixing.rhat >= MAX_RHAT).any() or (mixing.ess < MIN_ESS).any()
    if is_slow or np.any(fit.stats.get("diverging", False)) or mixing.non_finite_count.any():
        improper = detect_improper_posterior(fit) if fit.model else detect_unbounded_chains(mixing)
    if improper:
        return [improper]
    modes = detect_multimodality(mixing) if is_slow else None
    ridge = None if modes else detect_non_identifiability(fit)
    if is_slow and not ridge:
        ridge = detect_high_correlation(mixing)
    return [finding for finding in (modes, detect_separation(fit), ridge) if finding]


def _recommend_better_mixing(mixing: ConvergenceDiagnostics) -> list[Remedy]:
    fit = mixing.fit
    for element in mixing.worst(1):
        if stuck_count := int((np.ptp(element.draws, axis=1) == 0).sum()):
            stuck = f"`{element.label}` never moved in {stuck_count} of the {fit.shape[0]} chains."
            return [Advice(f"{stuck} Look for a discontinuous or zero density, and lengthen the warm-up.")]
        if fit.run.options.get("recentre") is False and hamiltonian.get_scaled_effects(element):
            funnel = Advice(f"`{element.name}` is a scale, so the posterior may be a funnel.")
            return [funnel, hamiltonian.recommend_reparameterisation(element)]
    if fit.state is None:
        return [Advice("Make more draws. If that does not help, use tighter priors or a simpler model.")]
    if fit.run.options.get("draws") is None and fit.run.complete:
        return [
            Advice("The sampler reached its limit on draws. Use tighter priors or a simpler model."),
            Advice(
                "bv.diagnose(fit).plot() shows the chains, and bv.extend(fit, draws) continues them.",
                "--report shows the chains, and --draws sets their length.",
            ),
        ]
    python_text = "Make more draws with bv.extend(fit, draws), or leave out `draws=` for an automatic number."
    return [Advice(python_text, "Raise --draws, or leave it out for an automatic number.")]
