"""`bv.fit`: runs an inference method, then always its diagnostics."""

import secrets
import time
import warnings
from collections.abc import Callable
from copy import deepcopy, replace
from dataclasses import asdict
from functools import partial
from numbers import Real

import numpy as np

from bayesvet.checks.diagnostics.diagnose import diagnose
from bayesvet.errors import BayesvetWarning, InferenceError, OptionError
from bayesvet.fits.fit import Fit, validate_fit
from bayesvet.fits.record import Run
from bayesvet.fits.survey import get_unadjusted_fit, refuse_survey_weights
from bayesvet.inference.mcmc.sampler import Interrupted, McmcOptions, Sampler
from bayesvet.inference.methods import METHODS
from bayesvet.inference.survey_adjustment import adjust_for_survey_design
from bayesvet.models.model import Model
from bayesvet.runtime.progress import Progress
from bayesvet.runtime.threads import one_blas_thread, share_thread_pool
from bayesvet.validation import validate_integer, validate_types

_interrupted_fits: list[Fit] = []  # at most one


def fit(
    model: Model,
    *,
    method: str = "nuts",
    seed: int | None = None,
    temper: float | str = 1.0,
    start: Fit | None = None,
    progress: bool | None = None,
    **options: object,
) -> Fit:
    """Draw from the posterior of `model`, and warn if the draws fail their diagnostics.

    Args:
        model: The result of `bv.regression`, or of calling a `bv.model` function with its data.
        method: "nuts", "hmc", "metropolis", "gibbs" or "rmhmc" (MCMC); "advi" or "laplace" (approximations).
        seed: Makes the draws reproducible. If None, one is generated and stored in `fit.run.seed`.
        temper: The power of the likelihood, or "auto" to select it from the data.
        start: For MCMC, a fit at whose draws the chains start.
        progress: Whether to show progress. If None, only long runs in a terminal or notebook show it.
        **options: `draws` (per chain) and `recentre`. MCMC also has `chains`, `warmup`, `target_accept` and
            `metric` (the mass matrix); NUTS `max_tree_depth`; HMC, Riemannian HMC and Metropolis `steps`; and ADVI
            `family` and `max_steps`.

    Returns:
        The fit. Without `draws`, MCMC makes at least 4,000, and continues until R-hat and ESS pass.
    """
    validate_types(method=method, seed=seed, progress=progress)
    _validate_arguments(model, method, temper, start)
    validate_types(metric=options.get("metric"), recentre=options.get("recentre"))
    method_options = METHODS[method].parse_options(options)
    if temper != 1:
        refuse_survey_weights(model, "Tempering")
    run_seed = secrets.randbits(32) if seed is None else int(seed)

    def run_method(model: Model, start: Fit | None) -> Fit:
        run = Run(method, run_seed, {**asdict(method_options), **METHODS[method].ignored_options})
        return method_options.fit_model(model, run, start, progress)

    def fit_model(model: Model) -> Fit:
        if model.metadata.regression is None:
            return run_method(model, start)
        from bayesvet.workflow.basis_enlargement import fit_with_sufficient_bases

        return fit_with_sufficient_bases(model, method, run_seed, start, run_method)

    if temper == "auto":
        from bayesvet.checks.sensitivity.tempering import fit_with_selected_temperature

        return _run_and_diagnose(lambda: fit_with_selected_temperature(model, fit_model))
    return _run_and_diagnose(
        lambda: fit_model(model if temper == 1 else replace(model, temper=float(temper)))
    )


def _validate_arguments(model: object, method: str, temper: object, start: object) -> None:
    if not isinstance(model, Model):
        hint = "call it with its data first" if callable(model) else "see bv.model and bv.regression"
        raise OptionError(f"bv.fit needs a Model, not {type(model).__name__}; {hint}.")
    if method not in METHODS:
        raise OptionError(f"`method` is {method!r}; use one of {', '.join(sorted(METHODS))}.")
    if not (0 <= float(temper) < np.inf if isinstance(temper, Real) else str(temper) == "auto"):
        raise OptionError(f"`temper` is {temper!r}, but must be a number of at least 0, or 'auto'.")
    if start is not None and not isinstance(start, Fit):
        raise OptionError(f"`start` is a {type(start).__name__}, but must be a fit, such as one by ADVI.")
    if start is not None and METHODS[method].is_approximate:
        raise OptionError(f"`start` is for the Markov chain methods, not {method}; leave it out.")


def extend(fit: Fit, draws: int, *, progress: bool | None = None) -> Fit:
    """Return a new fit that continues each Markov chain of `fit` for `draws` more draws. `progress` is as in `fit`."""
    validate_fit(fit, "bv.extend")
    validate_types(progress=progress)
    validate_integer("draws", draws, 1)
    model, method = fit.require_model("Extending a fit"), METHODS.get(fit.run.method)
    if fit.state is None or method is None or method.is_approximate:
        raise InferenceError("This fit holds no Markov chain state, so it cannot be extended; fit again.")
    options = method.parse_options(fit.run.options | {"draws": draws})
    assert isinstance(options, McmcOptions)
    fit = get_unadjusted_fit(fit)
    build_sampler = partial(Sampler, model, options, fit.run, deepcopy(fit.state), fit, progress)
    return _run_and_diagnose(lambda: build_sampler().extend_fit(fit, draws))


def recover() -> Fit:
    """Return the draws that the last fit had made when Ctrl-C stopped it, marked incomplete."""
    if not _interrupted_fits:
        raise InferenceError("There are no draws to recover: the last fit was not interrupted after warm-up.")
    return adjust_for_survey_design(_interrupted_fits[-1])


def _run_and_diagnose(run_method: Callable[[], Fit]) -> Fit:
    start_time = time.perf_counter()
    _interrupted_fits.clear()
    try:
        with (
            one_blas_thread,
            Progress(False),
            share_thread_pool(),
        ):  # `Progress` ensures that Ctrl-C is delivered
            result = adjust_for_survey_design(run_method())
    except Interrupted as interrupt:
        _interrupted_fits[:] = [interrupt.fit] if interrupt.fit else []
        raise
    if result.model is not None and result.model.temper != 1:
        result.run.tuned["temper"] = result.model.temper  # LOO needs it even if the model is not saved
    if failures := [finding for finding in diagnose(result).findings if finding.level == "fail"]:
        reasons = "".join(f"\n- {finding.text}" for finding in failures)
        warnings.warn(f"These draws cannot be trusted:{reasons}", BayesvetWarning, stacklevel=3)
    result.run.seconds = time.perf_counter() - start_time
    return result
