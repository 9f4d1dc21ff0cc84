"""Calibrated predictive p-values.

A posterior predictive p-value uses the data twice, so under a true model it concentrates around 1/2. Its calibrated
form is its rank among the p-values of replicates, each treated as data and refitted (Hjort, Dahl and Steinbakk 2006;
with replicates from the posterior, Paganin and de Valpine 2025).
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np

from bayesvet.checks.predictive.evaluation import run_checks
from bayesvet.checks.predictive.outcome import build_replicable_model
from bayesvet.checks.predictive.quantity import Quantity
from bayesvet.checks.predictive.replicates import create_generator
from bayesvet.checks.predictive.replication import build_replicates, get_redrawn_parameters
from bayesvet.checks.predictive.results import PredictiveCheck
from bayesvet.compiler.ir import LANES
from bayesvet.errors import InferenceError
from bayesvet.fits.fit import Fit
from bayesvet.inference.refit import DEFAULT_DRAW_COUNT, WarmStart, has_converged, refit_model
from bayesvet.models.model import Draws, Model
from bayesvet.models.simulation import resample_parameters, simulate_responses
from bayesvet.runtime.tasks import run_tasks
from bayesvet.validation import validate_integer

_MAX_FAILURE_FRACTION = 0.2


def calibrate_check(
    check: PredictiveCheck,
    fit: Fit,
    groups: str | Sequence[str],
    refit_count: int,
    executor: Executor | None,
    progress: bool | None,
) -> PredictiveCheck:
    """Return `check` with its calibrated p-value, (k + 1/2) / (M + 1) if k of M reference p-values are lower.

    Mid-p-values are compared, and ties among them count half. The error combines the binomial one with the shift
    that one Monte Carlo error of the plain p-value would cause.
    """
    model, rng = (
        build_replicable_model(fit.require_model("Calibration")),
        create_generator(check.source.seeds, 4),
    )
    tasks = [
        ({name: values[[index]] for name, values in fit.parameter_draws.items()}, int(rng.integers(2**63)))
        for index in rng.integers(
            fit.shape[0] * fit.shape[1], size=validate_integer("refits", refit_count, 10)
        )
    ]
    arguments = (
        WarmStart.from_fit(fit),
        model,
        check.variable,
        check.quantity,
        groups,
        check.source.draw_count,
    )
    run_task = partial(_compute_reference_p_value, *arguments)
    results = np.array(run_tasks(run_task, tasks, executor=executor, progress=progress, label="Calibrating"))
    reference = results[~np.isnan(results)]
    failure_count = refit_count - len(reference)
    failures = f"{failure_count} of {refit_count} refits to replicates did not converge or gave no p-value"
    if failure_count > _MAX_FAILURE_FRACTION * refit_count:
        raise InferenceError(f"{failures}; see bv.diagnose for this model, and use the plain p-value.")
    rank = np.count_nonzero(reference < check.mid_p) + np.count_nonzero(reference == check.mid_p) / 2
    p_value = float(rank + 0.5) / (len(reference) + 1)
    shift = np.mean(np.abs(reference - check.mid_p) < check.mcse) / 2
    mcse = float(np.sqrt(p_value * (1 - p_value) / len(reference) + shift**2))
    remarks = (f"The calibrated p-value is {p_value:.3f} ± {mcse:.3f}.", *check.remarks)
    remarks = (*remarks, f"{failures}, and are left out.") if failure_count else remarks
    check = replace(check, remarks=remarks, reference_p_values=reference)
    return replace(check, calibrated_p_value=p_value, calibrated_mcse=mcse)


def _compute_reference_p_value(
    start: WarmStart,
    model: Model,
    variable: str,
    quantity: Quantity,
    groups: str | Sequence[str],
    draw_count: int,
    task: tuple[Draws, int],
) -> float:
    """Return the mid-p-value of data simulated at the draw and seed of `task`, or NaN if their refit fails."""
    draw, seed = task
    rng = create_generator(seeds := np.random.SeedSequence(seed), 5)
    draw = resample_parameters(model, get_redrawn_parameters(model, groups), draw, rng)
    simulated = simulate_responses(model, draw, mean=False, rng=rng)
    simulated_model = model.with_values({name: values[0] for name, values in simulated.items()})
    try:  # with as many draws as the data's p-value had, for the same Monte Carlo error
        fit = refit_model(start, simulated_model, seed, draws=max(draw_count // LANES, DEFAULT_DRAW_COUNT))
    except InferenceError:
        return np.nan
    if not has_converged(fit):
        return np.nan
    source = build_replicates(fit, variable, draw_count, seeds, quantity.uses_residuals, groups)
    return run_checks(source, [quantity])[0].mid_p
