"""Runs every check that suits a fit, and compares several fits."""

import secrets
import warnings
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import TypedDict

import pandas as pd

from bayesvet.checks.diagnostics.diagnose import diagnose
from bayesvet.checks.sensitivity.alternatives import build_automatic_alternatives
from bayesvet.checks.sensitivity.analysis import Sensitivity, analyse_sensitivity, sensitivity
from bayesvet.checks.sensitivity.effects import EffectQuantities
from bayesvet.comparison.clustered_winner import check_winner_clustering
from bayesvet.comparison.compare import Comparison, compare
from bayesvet.comparison.cross_validation.loo import Loo, loo
from bayesvet.comparison.scoring.likelihood import check_likelihood_factors
from bayesvet.errors import BayesvetWarning
from bayesvet.fits.fit import Fit
from bayesvet.results.finding import Finding
from bayesvet.results.result import SkippedCheck
from bayesvet.runtime.progress import Progress
from bayesvet.workflow.assessment import Assessment, Request
from bayesvet.workflow.checked_fit import CheckedFit
from bayesvet.workflow.model_checks import check_model_fit, run_or_skip
from bayesvet.workflow.paper_results import PaperResults, compute_paper_results


class RunOptions(TypedDict):
    seed: int
    executor: Executor | None
    progress: bool | None


def generate_short_seed() -> int:
    """Return a random seed that is short enough to type."""
    return secrets.randbelow(100_000)


def assess_fits(
    fits: Mapping[str, Fit],
    request: Request,
    table: pd.DataFrame | None,
    seed: int | None,
    executor: Executor | None,
    progress: bool | None,
) -> Assessment:
    """Check each of `fits`, and compare them. See `bv.vet` for the parameters."""
    if seed is None:
        seed = next(
            (fit.run.seed for fit in fits.values() if fit.run.seed is not None), generate_short_seed()
        )
    options = RunOptions(seed=int(seed), executor=executor, progress=progress)
    with warnings.catch_warnings(action="ignore", category=BayesvetWarning):  # Each is also a finding.
        models = {name: _check_fit(name, fit, request, table, options) for name, fit in fits.items()}
        return Assessment(models, _compare_models(models, table, options), int(seed), request=request)


def _check_fit(
    name: str, fit: Fit, request: Request, table: pd.DataFrame | None, options: RunOptions
) -> CheckedFit:
    with Progress(options["progress"]) as progress_bar:
        progress_bar.update("Diagnosing", 0, None)
        diagnosis = diagnose(fit)
        progress_bar.update("Scanning for misfit", 0, None)
        predictive = check_model_fit(fit, table, **options)
        checked = CheckedFit(name, fit, diagnosis, predictive, check_loo(fit, options))
        progress_bar.update("Estimating effects and sensitivity", 0, None)
        return complete_checks(checked, request, table, options)


def complete_checks(
    checked: CheckedFit, request: Request, table: pd.DataFrame | None, options: RunOptions
) -> CheckedFit:
    """Return `checked` with its effects and its sensitivity analyses."""
    results = compute_paper_results(checked.fit, request.effects, request.level)
    if isinstance(request.alternatives, str) and (model := checked.fit.model):  # This reuses the misfit scan.
        is_for_effects = results.effects.estimates is not None
        if models := build_automatic_alternatives(model, checked.misfits, table, is_for_effects):
            request = replace(request, alternatives=models)
    of_parameters, of_effects = _check_sensitivity(checked.fit, results, request, options)
    return replace(checked, sensitivity=of_parameters, results=results, effect_sensitivity=of_effects)


def check_loo(fit: Fit, options: RunOptions) -> Loo | SkippedCheck:
    """Skip LOO if part of the likelihood is a factor, since it would score only the other rows."""
    if fit.model and fit.model.observed and (findings := check_likelihood_factors(fit.model, "loo")):
        return SkippedCheck("loo.factor", findings[0].headline, findings[0].remedies)
    return run_or_skip("loo", "LOO", lambda: loo(fit, **options))


def _check_sensitivity(
    fit: Fit, results: PaperResults, request: Request, options: RunOptions
) -> tuple[Sensitivity | SkippedCheck, Sensitivity | SkippedCheck | None]:
    """Return the sensitivity of the parameters, and of any effects, to which the alternatives then apply."""
    estimates, alternatives = results.effects.estimates, request.alternatives
    run = partial(sensitivity, fit, alternatives=alternatives if estimates is None else None, **options)
    of_parameters = run_or_skip("sensitivity.prior", "The prior sensitivity analysis", run)
    if estimates is None or (alternatives is None and of_parameters.findings[0].level == "skipped"):
        return of_parameters, None
    quantities = EffectQuantities(estimates.fit, results.effects)
    run = partial(analyse_sensitivity, estimates.fit, quantities, alternatives, **options)
    return of_parameters, run_or_skip("sensitivity.effects", "The sensitivity analysis of the effects", run)


def _compare_models(
    models: Mapping[str, CheckedFit], table: pd.DataFrame | None, options: RunOptions
) -> Comparison | SkippedCheck:
    if len(models) == 1:
        return SkippedCheck("compare", "There is only one model, so nothing to compare it with.")
    estimates = {name: model.loo for name, model in models.items() if isinstance(model.loo, Loo)}
    if len(estimates) < 2:
        return SkippedCheck("compare", "The comparison needs LOO for at least two of the models.")
    comparison = run_or_skip("compare", "The comparison", lambda: compare(estimates, **options))
    if isinstance(comparison, SkippedCheck):
        return comparison
    comparison = replace(comparison, fits={name: models[name].fit for name in estimates})
    if unranked := [name for name in models if name not in estimates]:
        return _remove_winner(comparison, f"`{unranked[0]}` has no LOO, so it could not be ranked")
    best_name = next(iter(comparison.estimates))
    if not models[best_name].diagnosis.ok:
        return _remove_winner(comparison, f"`{best_name}` ranks first, but its draws cannot be trusted")
    if comparison.winner and (
        verdict := check_winner_clustering(comparison.estimates, models[best_name].fit, table)
    ):
        return replace(comparison, winner=None, findings=[verdict, *comparison.findings[1:]])
    return comparison


def _remove_winner(comparison: Comparison, reason: str) -> Comparison:
    verdict = Finding("compare", "warn", comparison.findings[0].value, f"No winner: {reason}.")
    return replace(comparison, winner=None, findings=[verdict, *comparison.findings[1:]])
