"""The bias of predictive checks in a model with many unpooled coefficients.

Under wide priors a posterior draw differs from the true coefficients by twice the posterior covariance, so replicates
are more dispersed than data from the true model. In a linear model with p coefficients and n rows their variance is
too large by 2 p sigma² / n, which is p / sqrt(n) of its standard deviation. For other quantities and families the
bias has no closed form. It is estimated by a parametric bootstrap: the model is refitted to data simulated from it,
and the same checks are run on each refit.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np

from bayesvet.checks.diagnostics.convergence import has_failed_chains
from bayesvet.checks.predictive.outcome import build_replicable_model
from bayesvet.checks.predictive.replicates import Replicates, create_generator
from bayesvet.checks.predictive.replication import build_replicates
from bayesvet.checks.predictive.results import PredictiveCheck
from bayesvet.errors import BayesvetError
from bayesvet.fits.fit import Fit
from bayesvet.inference.refit import WarmStart, refit_model
from bayesvet.models.model import Draws, Model
from bayesvet.models.simulation import simulate_responses
from bayesvet.runtime.tasks import run_tasks, spawn_task_seeds
from bayesvet.stats.row_blocks import select_evenly

_REFIT_COUNT = 8
_REFIT_DRAW_COUNT = 256  # at which a refit's checks are computed
_MIN_COEFFICIENT_COUNT = 8
_DRAWS_PER_CHAIN = 125
_CAUSE = "With this many coefficients, replicates of a correct model"


def correct_coefficient_bias(
    fit: Fit,
    checks: list[PredictiveCheck],
    compute_checks: Callable[[Replicates], Sequence[PredictiveCheck]],
    executor: Executor | None,
    progress: bool | None,
) -> list[PredictiveCheck]:
    """Return `checks` with the `bias` of the extreme ones, if `fit` has many unpooled coefficients.

    `compute_checks` computes the same checks, in the same order, from other replicates. If there can be no refits,
    a check that the bias could explain is skipped.
    """
    name, row_count = checks[0].variable, checks[0].source.outcome.values.size
    if not any(check.extreme for check in checks) or not has_many_coefficients(fit, row_count):
        return checks
    max_z_score = 4 + 3 * _count_coefficients(fit, row_count) / math.sqrt(row_count)
    reason = f"{_CAUSE} reach the upper bound more often than its data do."
    checks = [replace(check, skip_reason=reason) if _is_at_upper_bound(check) else check for check in checks]
    indices = [i for i, check in enumerate(checks) if check.extreme and abs(check.z_score) < max_z_score]
    refits = get_simulated_refits(fit, executor, progress) if indices else []
    sources = (
        build_replicates(simulated_fit, name, _REFIT_DRAW_COUNT, np.random.SeedSequence(seed))
        for seed, simulated_fit in enumerate(refits)
    )
    z_scores = [[check.z_score for check in compute_checks(source)] for source in sources]
    for index in indices:
        checks[index] = _correct_check(checks[index], np.array([scores[index] for scores in z_scores]))
    return checks


def _correct_check(check: PredictiveCheck, refit_z_scores: np.ndarray) -> PredictiveCheck:
    if refit_z_scores.size:
        check = replace(check, bias=float(bound_bias(refit_z_scores, check.z_score)))
        remark = f"{_CAUSE} differ as much, as {len(refit_z_scores)} refits to simulated data show."
        return check if check.extreme else replace(check, remarks=(*check.remarks, remark))
    if check.quantity.bias_side != ("above" if check.is_above else "below"):
        return check
    return replace(check, skip_reason=f"{_CAUSE} can differ as much, and no refits could test that.")


def has_many_coefficients(fit: Fit, row_count: int) -> bool:
    """Return whether the bias can reach half a standard deviation of a test quantity."""
    return _count_coefficients(fit, row_count) >= max(_MIN_COEFFICIENT_COUNT, math.sqrt(row_count) / 2)


def _count_coefficients(fit: Fit, row_count: int) -> int:
    """Count the free elements of the top-level parameters or, without a model, of the variables below `row_count`."""
    if fit.model is not None:
        parameters = (fit.model.parameters[name] for name in fit.model.metadata.top_level_names)
        return sum(math.prod(x.prior.support.get_free_shape(x.shape)) for x in parameters)
    return sum(size for name in fit.names if (size := fit[name][0, 0].size) < row_count)


def _is_at_upper_bound(check: PredictiveCheck) -> bool:
    """Return whether an extreme maximum is below a bound that most replicates reach, as the refits' data would too."""
    is_bounded_maximum = check.name == "max" and check.source.outcome.kind == "bounded count"
    is_too_low = is_bounded_maximum and check.extreme and not check.is_above
    return is_too_low and np.median(check.replicated) == check.replicated.max()


def bound_bias(refit_deviations: np.ndarray, deviation: np.ndarray | float) -> np.ndarray:
    """Return the largest plausible bias in the direction of `deviation`, or 0 where the refits show the opposite.

    `refit_deviations` is (refit, ...). The refits simulate from posterior draws, which are overdispersed already and
    so understate the bias for a discrete response. The part that exceeds two standard errors therefore counts twice.
    """
    aligned = np.sign(deviation) * np.nan_to_num(refit_deviations, posinf=0, neginf=0)
    mean, standard_error = aligned.mean(axis=0), aligned.std(axis=0, ddof=1) / math.sqrt(len(aligned))
    return np.sign(deviation) * (np.maximum(mean, 0) + np.maximum(mean - 2 * standard_error, 0))


def get_simulated_refits(fit: Fit, executor: Executor | None, progress: bool | None) -> list[Fit]:
    """Return fits to data simulated from `fit`, or none if it or most of them fail. The seeds are fixed."""
    if fit.model is None or has_failed_chains(fit):
        return []
    if "simulated refits" not in fit.cache:
        draws, indices = fit.parameter_draws, select_evenly(math.prod(fit.shape), _REFIT_COUNT)
        true_draws = [{name: values[[index]] for name, values in draws.items()} for index in indices]
        tasks = list(zip(true_draws, spawn_task_seeds(0, len(true_draws)), strict=True))
        try:
            model = build_replicable_model(fit.model)
        except BayesvetError:  # another observed variable has weights that cannot be simulated
            return []
        refit_task = partial(_refit_simulated_data, WarmStart.from_fit(fit), model)
        results = run_tasks(refit_task, tasks, executor=executor, progress=progress, label="Calibrating")
        refits = [Fit(draws, model=model.with_values(data)) for data, draws in filter(None, results)]
        fit.cache["simulated refits"] = refits if len(refits) >= _REFIT_COUNT / 2 else []
    return fit.cache["simulated refits"]


def _refit_simulated_data(
    start: WarmStart, model: Model, task: tuple[Draws, int]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]] | None:
    """Return data simulated at the draw and seed of `task`, and the draws fitted to them; None on failure."""
    draw, seed = task
    try:
        simulated = simulate_responses(
            model, draw, mean=False, rng=create_generator(np.random.SeedSequence(seed), 5)
        )
        data = {name: values[0] for name, values in simulated.items()}
        fit = refit_model(start, model.with_values(data), seed, draws=_DRAWS_PER_CHAIN, max_doublings=0)
    except BayesvetError:
        return None
    return data, {name: values for name, values in fit.draws.items() if name not in model.derived}
