"""Posterior predictive checks.

Gelman, Meng and Stern (1996), "Posterior predictive assessment of model fitness via realized discrepancies",
Statistica Sinica 6, 733-807.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

from numpy.typing import ArrayLike

from bayesvet.checks.predictive.calibration import calibrate_check
from bayesvet.checks.predictive.coefficient_bias import correct_coefficient_bias
from bayesvet.checks.predictive.evaluation import (
    Discrepancy,
    Statistic,
    choose_quantity,
    run_checks,
    run_group_checks,
)
from bayesvet.checks.predictive.omitted_factors import skip_misfits_of_factors
from bayesvet.checks.predictive.quantities import QUANTITIES
from bayesvet.checks.predictive.replicates import (
    DEFAULT_DRAW_COUNT,
    Replicates,
    StoredReplicates,
    build_array_source,
    create_seed_sequence,
)
from bayesvet.checks.predictive.replication import build_replicates
from bayesvet.checks.predictive.results import GroupChecks, PredictiveCheck
from bayesvet.checks.predictive.sample import Groups
from bayesvet.errors import InferenceError, OptionError
from bayesvet.fits.fit import Fit
from bayesvet.validation import validate_types


def ppc(
    fit: Fit | ArrayLike,
    statistic: Statistic | None = None,
    *,
    discrepancy: Discrepancy | None = None,
    by: str | ArrayLike | None = None,
    variable: str | None = None,
    replicates: ArrayLike | None = None,
    groups: str | Sequence[str] = "fitted",
    past: str = "observed",
    draws: int = DEFAULT_DRAW_COUNT,
    calibrate: bool = False,
    refits: int = 200,
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> PredictiveCheck | GroupChecks:
    """Compare a test quantity T of the data with that of one replicate for each draw.

        p_value = (1 / S) sum_s 1[T(y_rep_s, theta_s) >= T(y, theta_s)]

    Args:
        fit: a fit, or with `replicates` the observed values.
        statistic: a function of y, or one of mean, sum, median, variance, sd, max, min, zeros, skewness, chi2,
            normality, autocorrelation, variance_ratio, residual_correlation and survival.
        discrepancy: instead, a function of y and one draw, a dict of parameters and derived quantities.
        by: a value for each row, or the name of a predictor, grouping factor or argument of the model. It holds the
            groups of survival and of variance_ratio (or is "fitted"), and the variable of residual_correlation. Any
            other quantity is checked within each of its groups.
        variable: the observed variable, if there are several.
        replicates: an array (draw, ...) or (chain, draw, ...) from any program.
        groups: "fitted" keeps the fitted group effects, and "new" redraws them for each replicate. Names of
            parameters or grouping factors redraw only those.
        past: a time series is replicated one step ahead of the "observed" past, or from its own "replicated" one.
        draws: the approximate maximum number of evenly spaced draws to use.
        calibrate: whether to compute the calibrated p-value too, from `refits` fits to replicates.
        seed: makes the replicates reproducible.
        executor: runs those refits, and those that correct an extreme check of a model with many coefficients.
        progress: whether to show the progress of refits; by default, only in a terminal or notebook.

    Returns:
        A `PredictiveCheck`, or `GroupChecks` if `by` splits the data. A p-value near 0 or 1 shows misfit.
    """
    validate_types(variable=variable, groups=groups, past=past, calibrate=calibrate)
    validate_types(seed=seed, executor=executor, progress=progress)
    groups, seeds = groups if isinstance(groups, str) else list(groups), create_seed_sequence(seed)
    is_plain = not calibrate and past == "observed" and groups in ("fitted", [])
    _validate_inputs(fit, replicates, is_plain)
    source: Replicates
    if isinstance(fit, Fit):
        uses_residuals = (
            isinstance(statistic, str) and statistic in QUANTITIES and QUANTITIES[statistic].uses_residuals
        )
        source = build_replicates(fit, variable, draws, seeds, uses_residuals, groups, past)
    else:
        name = variable or "y"
        source = StoredReplicates(build_array_source(name, fit, replicates), name, draws, seeds)
    quantity, split = choose_quantity(source, statistic, discrepancy, by)
    if calibrate and (split or past != "observed"):
        raise OptionError(
            '`calibrate` works on a single p-value with past="observed"; for one group, use a function that '
            "selects its rows."
        )
    compute_checks = partial(run_checks, quantities=[quantity])
    if split:
        compute_checks = partial(run_group_checks, quantity=quantity, by=split)
    checks = skip_misfits_of_factors(compute_checks(source))
    if isinstance(fit, Fit) and is_plain:
        checks = correct_coefficient_bias(fit, checks, compute_checks, executor, progress)
    if split:
        return GroupChecks(dict(zip(Groups.from_values(split.values).levels, checks, strict=True)))
    check = _finalise_check(*checks)
    if calibrate and isinstance(fit, Fit):
        return calibrate_check(check, fit, groups, refits, executor, progress)
    return check


def _validate_inputs(fit: object, replicates: object, is_plain: bool) -> None:
    if isinstance(fit, Fit) != (replicates is None):
        raise OptionError(
            "bv.ppc takes either a fit, or the observed values with `replicates=`; it got "
            f"{type(fit).__name__} {'without' if replicates is None else 'with'} replicates."
        )
    if replicates is not None and not is_plain:
        raise OptionError("`calibrate`, `groups` and `past` need a fit with its model, not plain arrays.")


def _finalise_check(check: PredictiveCheck) -> PredictiveCheck:
    """Raise `InferenceError` if `check` is undefined, and add any artefact that makes it extreme to its remarks."""
    if not check.is_defined:
        raise InferenceError(check.findings[0].message, *check.findings[0].remedies)
    if check.extreme and (artefacts := check.quantity.find_artefacts(check.source)):
        return replace(check, remarks=(*check.remarks, *artefacts))
    return check
