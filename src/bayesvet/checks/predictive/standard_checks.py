"""The predictive checks of a report, from one pass of replicates for each observed variable.

A report runs about ten checks, so it has stricter thresholds than `ppc`. Where a quantity is tried with several
covariates or observed variables, the thresholds are divided among all the variants (Bonferroni), and only the most
extreme for each observed variable is kept. On large data the checks start with few draws, and only those whose verdict
is still open are repeated with more.
"""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np

from bayesvet.checks.predictive.coefficient_bias import correct_coefficient_bias
from bayesvet.checks.predictive.evaluation import run_checks
from bayesvet.checks.predictive.omitted_factors import skip_misfits_of_factors
from bayesvet.checks.predictive.quantities import QUANTITIES
from bayesvet.checks.predictive.quantity import Quantity
from bayesvet.checks.predictive.replicates import (
    DEFAULT_DRAW_COUNT,
    Replicates,
    create_seed_sequence,
    get_replicable_names,
    plan_draw_counts,
)
from bayesvet.checks.predictive.replication import build_replicates
from bayesvet.checks.predictive.results import DecisionThresholds, PredictiveCheck, select_most_extreme
from bayesvet.errors import BayesvetError
from bayesvet.fits.fit import Fit
from bayesvet.results.result import SkippedCheck

_MAX_VARIANT_COUNT = 8  # of one quantity, computed at every draw
_SCREENING_DRAW_COUNT = 64

type Adjustment = Callable[[PredictiveCheck], PredictiveCheck]


def run_standard_checks(
    fit: Fit,
    *,
    draws: int = DEFAULT_DRAW_COUNT,
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    adjust_thresholds: Adjustment = lambda check: check,
) -> list[PredictiveCheck | SkippedCheck]:
    """Return one result for each quantity that suits each observed variable, with one finding `ppc.<quantity>`.

    `adjust_thresholds` is what the caller will apply to each result. No draws or refits are spent on a check that
    passes under those thresholds.
    """
    seeds = create_seed_sequence(seed)
    try:
        names = get_replicable_names(fit)
    except BayesvetError as error:
        return [SkippedCheck.from_error("ppc", "No predictive check could run.", error)]
    results: list[PredictiveCheck | SkippedCheck] = []
    for name, variable_seeds in zip(names, seeds.spawn(len(names)), strict=True):
        try:
            source = build_replicates(fit, name, draws, variable_seeds)
            results += _check_variable(fit, source, len(names), adjust_thresholds, executor, progress)
        except BayesvetError as error:
            results.append(SkippedCheck.from_error("ppc", f"`{name}` could not be replicated.", error))
    return results or [SkippedCheck("ppc", "The model observes nothing, so there is no data to replicate.")]


def _check_variable(
    fit: Fit,
    source: Replicates,
    variable_count: int,
    adjust_thresholds: Adjustment,
    executor: Executor | None,
    progress: bool | None,
) -> list[PredictiveCheck | SkippedCheck]:
    quantities, variant_counts, skipped = [], {}, []
    for name, quantity in QUANTITIES.items():
        variants = quantity.build_variants(source) if quantity.suits_outcome(source.outcome) else []
        if isinstance(variants, SkippedCheck):
            skipped.append(variants)
        elif variants:
            variant_counts[name] = len(variants)
            quantities += _screen_variants(source, variants)
    standards = [
        DecisionThresholds(x.warn_below, variant_counts[x.name] * variable_count, x.side) for x in quantities
    ]
    checks = _run_sequentially(source, quantities, standards, adjust_thresholds, progress)
    checks = skip_misfits_of_factors(checks)
    if any(adjust_thresholds(check).extreme for check in checks):
        compute_checks = partial(run_checks, quantities=quantities)
        checks = correct_coefficient_bias(fit, checks, compute_checks, executor, progress)
    results = []
    for name, count in variant_counts.items():
        check = select_most_extreme(check for check in checks if check.name == name)
        remark = f"This is the most extreme of {count:,} such checks."
        results.append(replace(check, remarks=(*check.remarks, remark)) if count > 1 else check)
    return [*results, *skipped]


def _run_sequentially(
    source: Replicates,
    quantities: list[Quantity],
    standards: list[DecisionThresholds],
    adjust_thresholds: Adjustment,
    progress: bool | None,
) -> list[PredictiveCheck]:
    """Return the check of each of `quantities`, from the fewest draws that make it conclusive."""
    checks: dict[int, PredictiveCheck] = {}
    for draw_count in plan_draw_counts(source.draw_shape, source.outcome.values.size):
        pending = [
            i
            for i in range(len(quantities))
            if i not in checks or not adjust_thresholds(checks[i]).is_conclusive
        ]
        if not pending:
            break
        results = run_checks(source, [quantities[i] for i in pending], None, draw_count, progress)
        checks |= {i: replace(x, standard=standards[i]) for i, x in zip(pending, results, strict=True)}
    return list(checks.values())


def _screen_variants(source: Replicates, variants: list[Quantity]) -> list[Quantity]:
    """Return the `variants` that are most extreme at a few draws, which does not depend on their order."""
    if len(variants) <= _MAX_VARIANT_COUNT:
        return variants
    checks = run_checks(source, variants, max_draws=_SCREENING_DRAW_COUNT)
    z_scores = np.array([check.z_score for check in checks])
    scores = {"above": z_scores, "below": -z_scores, "both": np.abs(z_scores)}[variants[0].side]
    return [variants[index] for index in np.argsort(-scores)[:_MAX_VARIANT_COUNT]]
