"""Fits a regression again, with larger bases, until those of its smooths and Gaussian processes suffice."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

from bayesvet.errors import LimitError
from bayesvet.fits.fit import Fit
from bayesvet.fits.record import Run
from bayesvet.formula.basis_enlargement import (
    TermKey,
    adopt_bases,
    build_pilot_model,
    enlarge_bases,
    find_shortfalls,
    list_basis_terms,
)
from bayesvet.formula.regression import Regression
from bayesvet.formula.terms.basis import BasisTerm, SizeOptions
from bayesvet.formula.terms.gaussian_process import GaussianProcessTerm
from bayesvet.inference.methods import METHODS
from bayesvet.models.model import Model
from bayesvet.results.finding import Finding
from bayesvet.results.remedy import Advice

MAX_REFIT_COUNT = 5
_PILOT_OPTIONS = {"chains": 8, "draws": 10, "warmup": 60}
_SIZING_OPTIONS = {"chains": 8, "draws": 100, "warmup": 100}

type Method = Callable[[Model, Fit | None], Fit]  # fits a model, from an optional start


def fit_with_sufficient_bases(
    model: Model, method: str, seed: int, start: Fit | None, run_method: Method
) -> Fit:
    """Return `run_method(model, start)`, or that of `model` with larger bases where its formula sets no `k`."""
    if not isinstance(model, Regression) or not (terms := list_basis_terms(model)):
        return run_method(model, start)
    is_mcmc = not METHODS[method].is_approximate

    def run_short_chains(options: Mapping[str, object], model: Model, start: Fit | None) -> Fit:
        return METHODS["nuts"].parse_options(options).fit_model(model, Run("nuts", seed), start, False)

    def fit_model(run: Method, candidate: Regression) -> Fit:
        if candidate is initial and start is not None:
            return run(candidate, start)
        pilot = build_pilot_model(candidate) if is_mcmc else None
        return run(candidate, None if pilot is None else run_short_chains(_PILOT_OPTIONS, pilot, None))

    formula = start.model.formula if start and isinstance(start.model, Regression) else model.formula
    candidate = initial = adopt_bases(model, formula)
    # A Gaussian process with the wrong domain is slow to sample, so short chains find its size first.
    if is_mcmc and any(
        isinstance(x, GaussianProcessTerm) and "k" not in x.get_size_options() for x in terms.values()
    ):
        run_sizing = partial(run_short_chains, _SIZING_OPTIONS)
        _, candidate, _ = _enlarge_until_sufficient(model, candidate, partial(fit_model, run_sizing))
    fit, candidate, shortfalls = _enlarge_until_sufficient(model, candidate, partial(fit_model, run_method))
    for key, term in list_basis_terms(candidate).items():
        _record_basis(fit.run, terms[key], term, is_sufficient=key not in shortfalls)
    return fit


def _enlarge_until_sufficient(
    model: Regression, candidate: Regression, fit_model: Callable[[Regression], Fit]
) -> tuple[Fit, Regression, Collection[TermKey]]:
    """Fit `candidate`, which is `model` or an enlargement. Return the last fit, its model, and its small bases."""
    terms = list_basis_terms(model)
    for refit_count in range(MAX_REFIT_COUNT + 1):
        fit = fit_model(candidate)
        shortfalls = find_shortfalls(candidate, fit.parameter_draws) if fit.temper else {}
        current = {key: term.get_size_options() for key, term in list_basis_terms(candidate).items()}
        options: dict[TermKey, SizeOptions] = dict(current)
        for key, shortfall in shortfalls.items():
            if "k" not in (fixed := terms[key].get_size_options()):
                options[key] = {**current[key], **shortfall, **fixed}
        if options == current or refit_count == MAX_REFIT_COUNT:
            break
        try:
            candidate = enlarge_bases(model, options)
        except LimitError:
            break
    return fit, candidate, shortfalls


def _record_basis(run: Run, written: BasisTerm, fitted: BasisTerm, *, is_sufficient: bool) -> None:
    source = fitted.call.source
    if fitted != written:
        run.notes.append(f"The basis of {written.call.source} was too small, and is now {source}.")
    if not is_sufficient and written.get_size_options():
        run.notes.append(f"The basis of {source} limits the curve. Leave out its size to have it enlarged.")
    elif not is_sufficient:
        headline = f"Insufficient basis: {source} is too small for the data, and is not enlarged further."
        advice = Advice(
            "Model any jump, cycle or serial correlation by a term of its own, transform a skewed predictor, or set "
            "a larger k."
        )
        run.findings.append(Finding("basis", "warn", None, headline, [advice], subject=(fitted.label,)))
