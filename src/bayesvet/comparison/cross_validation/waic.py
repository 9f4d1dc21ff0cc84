"""The widely applicable information criterion (Watanabe 2010)."""

from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from bayesvet.comparison.scoring.estimate import Estimate, format_rows
from bayesvet.comparison.scoring.likelihood import Likelihood, LikelihoodInput, check_score_coverage
from bayesvet.comparison.scoring.observations import Selection
from bayesvet.results.finding import Finding
from bayesvet.results.remedy import Advice
from bayesvet.validation import validate_types

MAX_PENALTY = 0.4  # of one row (Vehtari, Gelman and Gabry 2017, section 2.2)
_USE_LOO = Advice("Use bv.loo, which repairs them.")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Waic(Estimate):
    """`penalty` is each row's contribution to `p`, the effective number of parameters."""

    penalty: np.ndarray

    @property
    def p(self) -> float:
        return float(np.sum(self.weights * self.penalty.ravel()))

    @property
    def lppd(self) -> float:
        return self.elpd + self.p

    @property
    def deviance(self) -> float:
        return -2 * self.elpd

    def _get_extra_columns(self) -> dict[str, np.ndarray]:
        return {"p": self.penalty}

    def _format_details(self) -> str:
        return f", p {self.p:,.1f}, deviance {self.deviance:,.1f}"


def waic(fit: LikelihoodInput, *, variables: Selection = None, progress: bool | None = None) -> Waic:
    """Return the WAIC estimate sum_i [log mean_s p(y_i | theta_s) - eta var_s log p(y_i | theta_s)] of the elpd.

    The variance has divisor S - 1, and eta is 1 unless the fit is tempered. The result is unreliable if any row has
    a penalty above 0.4, or bounds a parameter. `fit`, `variables` and `progress` are as for `loo`.
    """
    validate_types(variables=variables, progress=progress)
    return estimate_waic(Likelihood.from_input(fit, variables), progress).warn_if_unreliable()


def estimate_waic(likelihood: Likelihood, progress: bool | None, executor: Executor | None = None) -> Waic:
    """Return the result of `waic` without warning. `executor` is unused, since there are no refits."""
    observations, terms = likelihood.observations, likelihood.compute_terms(progress=progress)
    penalty = likelihood.powers * terms.p_waic
    # The expansion is in the fitted likelihood, so its variance decides the accuracy for any score.
    unscored = likelihood.drop_scores()
    fitted_terms = unscored.compute_terms(progress=progress) if observations.is_rescored else terms
    diagnostic = np.maximum(penalty, likelihood.powers * fitted_terms.p_waic)
    unreliable, max_penalty = ~(diagnostic <= MAX_PENALTY), float(diagnostic.max())
    finding = Finding("waic.penalty", "ok", max_penalty, f"No row's penalty is above {MAX_PENALTY}.")
    if (rows := np.flatnonzero(unreliable)).size:
        labels = tuple(map(str, observations.get_labels(rows[np.argsort(-diagnostic[rows])])))
        headline = f"The WAIC penalty is above {MAX_PENALTY} in {format_rows(labels)}."
        finding = Finding("waic.penalty", "fail", max_penalty, headline, [_USE_LOO], subject=labels)
    findings = [finding]
    if (rows := np.flatnonzero(likelihood.is_bounding)).size:
        unreliable[rows], labels = True, tuple(map(str, observations.get_labels(rows)))
        headline = f"WAIC is too high where a row sets a bound on a parameter: {format_rows(labels)}."
        findings.append(Finding("waic.bound", "fail", None, headline, [_USE_LOO], subject=labels))
    draw_findings = likelihood.check_draws(terms, "waic")
    return Waic(
        criterion="WAIC",
        pointwise=(terms.lppd - penalty).reshape(observations.shape),
        mcse=terms.mcse.reshape(observations.shape),
        unreliable=unreliable.reshape(observations.shape),
        observations=observations,
        clusters=observations.sampling_units,
        findings=[*findings, *draw_findings, *check_score_coverage(likelihood.model, observations, "waic")],
        upper_bound=None if draw_findings else likelihood.compute_upper_bound(terms),
        likelihood=likelihood if likelihood.model else None,
        recompute=estimate_waic,
        penalty=penalty.reshape(observations.shape),
    )
