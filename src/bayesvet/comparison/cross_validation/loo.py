"""Leave-one-out cross-validation by Pareto smoothed importance sampling, with repair of the rows where it fails."""

from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.comparison.cross_validation.holdout import validate_count
from bayesvet.comparison.cross_validation.loo_repair import (
    METHODS,
    LooRepair,
    RowEstimates,
)
from bayesvet.comparison.scoring.estimate import TIGHTER_PRIORS, Estimate, format_rows
from bayesvet.comparison.scoring.likelihood import (
    INFINITE_VARIANCE_K,
    MORE_DRAWS,
    Likelihood,
    LikelihoodInput,
    check_score_coverage,
)
from bayesvet.comparison.scoring.observations import Selection
from bayesvet.results.annotations import Axes
from bayesvet.results.finding import Finding
from bayesvet.results.formatting import format_count, format_list
from bayesvet.results.remedy import Advice
from bayesvet.stats.psis import PointwiseLoo, get_k_threshold, has_enough_draws
from bayesvet.validation import validate_types


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Loo(Estimate):
    """`pareto_k` is the diagnostic before repair (or NaN), `method` each row's estimator, `refits` the refit count."""

    lppd: float
    pareto_k: np.ndarray
    threshold: float
    method: np.ndarray
    refits: int = 0

    @property
    def p(self) -> float:
        """The effective number of parameters."""
        return self.lppd - self.elpd

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot each row's Pareto k on `ax`, marked by repair method, and return the axes."""
        from bayesvet.plots.comparison import plot_pareto_k

        repairs = np.where((self.method == "psis") | self.unreliable, "", self.method)
        return plot_pareto_k(self.pareto_k.ravel(), self.threshold, repairs=repairs, rows=self.labels, ax=ax)

    def _get_extra_columns(self) -> dict[str, np.ndarray]:
        return {"pareto_k": self.pareto_k, "method": self.method}

    def _format_details(self) -> str:
        return f", p {self.p:,.1f}"


def loo(
    fit: LikelihoodInput,
    *,
    r_eff: ArrayLike | None = None,
    repair: bool = True,
    max_refits: int | None = None,
    variables: Selection = None,
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> Loo:
    """Return the leave-one-out cross-validation (PSIS-LOO) estimate of the elpd, sum_i log p(y_i | y_-i).

    Of a row with frequency weight w, min(w, 1) is left out, and its score counts w times.

    Args:
        fit: a fit, or pointwise log likelihoods (chain, draw, ...).
        r_eff: the relative efficiency ESS / S of the likelihood, a number or one per row; estimated by default.
        repair: whether to re-estimate rows with Pareto k above min(1 - 1 / log10 S, 0.7) by integration, moment
            matching or refits. This needs the model. Rows that stay unreliable cause a warning.
        max_refits: by default as many as take about ten seconds, at most 200, and none if the chains disagree.
            Further rows share refits.
        variables: the observed variables to score; by default all, concatenated.
        seed: for the refits; by default that of the fit.
        executor: runs the refits; by default a thread pool.
        progress: whether to display progress; None decides automatically.
    """
    validate_types(repair=repair, variables=variables, seed=seed, executor=executor, progress=progress)
    likelihood = Likelihood.from_input(fit, variables)
    return estimate_loo(likelihood, r_eff, repair, max_refits, seed, executor, progress).warn_if_unreliable()


def estimate_loo(
    likelihood: Likelihood,
    r_eff: ArrayLike | None = None,
    repair: bool = True,
    max_refits: int | None = None,
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> Loo:
    """Return the result of `loo` without warning. It is cached with the fit unless `r_eff` is given."""
    observations, fit = likelihood.observations, likelihood.fit
    max_refits, seed = validate_count(max_refits, "max_refits"), validate_count(seed, "seed")
    seed = fit.run.seed if fit and seed is None else seed
    cache = likelihood.cache if r_eff is None else {}
    key = f"loo of {observations.names}, {repair}, {max_refits}, {seed}"
    if key in cache and (cache[key].likelihood or not likelihood.model):  # pickling drops it
        return cache[key]

    terms, threshold = likelihood.compute_terms(r_eff, progress), get_k_threshold(likelihood.draw_count)
    should_check_draws = r_eff is None or likelihood.source.log_ratios is not None
    draw_findings = likelihood.check_draws(terms, "loo") if should_check_draws else []
    rows = RowEstimates.from_psis(terms, threshold)
    if repair and fit and fit.model and (terms.pareto_k > min(threshold, INFINITE_VARIANCE_K)).any():
        has_valid_draws = all(finding.level != "fail" for finding in draw_findings)
        LooRepair(likelihood, terms, rows, has_valid_draws, executor, progress).run(max_refits, seed or 0)
    is_refitted = np.isin(rows.method, [METHODS.index("refit"), METHODS.index("k-fold")])
    applicable_findings = [] if is_refitted[observations.weights > 0].all() else draw_findings
    cache[key] = Loo(
        criterion="LOO",
        pointwise=rows.elpd.reshape(observations.shape),
        mcse=rows.mcse.reshape(observations.shape),
        unreliable=rows.unreliable.reshape(observations.shape),
        observations=observations,
        clusters=observations.sampling_units,
        findings=[
            _build_pareto_k_finding(likelihood, terms, rows, threshold, repair),
            *applicable_findings,
            *check_score_coverage(likelihood.model, observations, "loo"),
        ],
        upper_bound=None if draw_findings else likelihood.compute_upper_bound(terms),
        likelihood=likelihood if likelihood.model else None,
        recompute=partial(estimate_loo, r_eff=r_eff, repair=repair, max_refits=max_refits, seed=seed),
        lppd=float(np.sum(observations.weights * terms.lppd)),
        pareto_k=terms.pareto_k.reshape(observations.shape),
        threshold=threshold,
        method=np.array(METHODS, dtype=object)[rows.method].reshape(observations.shape),
        refits=rows.refits,
    )
    return cache[key]


def _build_pareto_k_finding(
    likelihood: Likelihood, terms: PointwiseLoo, rows: RowEstimates, threshold: float, repair: bool
) -> Finding:
    is_high = terms.pareto_k > threshold
    max_k = float(np.fmax.reduce(terms.pareto_k))
    value = max_k if np.isfinite(max_k) else None
    if not is_high.any():
        return Finding("loo.pareto_k", "ok", value, f"No row's Pareto k is above {threshold:.2f}.")

    headline = f"Pareto k is above {threshold:.2f} in {is_high.sum():,} of {format_count(is_high.size)}."
    if has_too_few_draws := not has_enough_draws(likelihood.draw_count, terms.r_eff).any():
        headline = (
            f"{likelihood.draw_count} draws are too few to estimate Pareto k, or to smooth the weights."
        )
    evidence = []
    if bounding_count := int(likelihood.is_bounding.sum()):
        evidence.append(
            f"It is infinite where a row sets a bound on a parameter ({format_count(bounding_count)})."
        )
    counts = np.bincount(rows.method[is_high & ~rows.unreliable], minlength=len(METHODS))
    if repairs := [f"{counts[i]:,} by {METHODS[i]}" for i in np.flatnonzero(counts)]:
        evidence.append(f"Repaired: {format_list(repairs)}.")
    if not (unrepaired := np.flatnonzero(rows.unreliable)).size:
        return Finding("loo.pareto_k", "ok", value, headline, evidence=" ".join(evidence))

    worst_first = unrepaired[np.argsort(-terms.pareto_k[unrepaired], kind="stable")]
    labels = tuple(map(str, likelihood.observations.get_labels(worst_first)))
    evidence.append(f"Unreliable: {format_rows(labels)}.")
    if has_too_few_draws:
        remedy = MORE_DRAWS
    elif likelihood.model is None:
        action = "bv.load(source, model=...), or refit without these rows."
        remedy = Advice(
            f"Repairs need the model: use {action}", f"For repairs, attach the model in Python, with {action}"
        )
    elif not repair:
        remedy = Advice("Leave `repair` on, to estimate these rows another way.")
    elif rows.are_refits_skipped:
        remedy = Advice("The fit's chains disagree, so it was not refitted; resolve that first.")
    elif rows.failed_refit_count:
        evidence.append(f"{format_count(rows.failed_refit_count, 'refit')} did not converge.")
        remedy = TIGHTER_PRIORS
    else:
        action = "or use a likelihood with heavier tails."
        remedy = Advice(f"Raise `max_refits`, {action}", f"Raise `max_refits` of bv.loo in Python, {action}")
    return Finding(
        "loo.pareto_k", "fail", value, headline, [remedy], evidence=" ".join(evidence), subject=labels
    )
