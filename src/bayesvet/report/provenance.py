"""What reproduces a report: the versions of the libraries, and the Python call."""

import platform
from contextlib import suppress
from importlib import import_module

import numpy as np

from bayesvet import __version__
from bayesvet.distributions import Distribution
from bayesvet.errors import BayesvetError
from bayesvet.inference.methods import METHODS
from bayesvet.models.model import Model
from bayesvet.models.new_data import copy_arguments
from bayesvet.models.tracing import trace_model
from bayesvet.workflow.assessment import Assessment, Request
from bayesvet.workflow.checked_fit import CheckedFit


def get_versions() -> dict[str, str]:
    libraries = {name: import_module(name).__version__ for name in ("numpy", "scipy", "numba", "llvmlite")}
    return {"bayesvet": __version__, "python": platform.python_version(), **libraries}


def format_python_call(assessment: Assessment) -> str:
    """Return code that repeats `assessment`. Variables stand for the data, which the code does not contain."""
    lines = [f"    {name!r}: {format_fit_call(model)}," for name, model in assessment.models.items()]
    request, arguments = assessment.request, ["fits"]
    if request.effects is not None:
        arguments.append(f"effects={request.effects!r}")
    if request.level != Request.level:
        arguments.append(f"level={request.level!r}")
    if request.alternatives is not None:
        arguments.append(
            "alternatives=" + ("'auto'" if isinstance(request.alternatives, str) else "alternatives")
        )
    if request.has_data:
        arguments.append("data=table")
    call = f"report = bv.vet({', '.join(arguments)}, seed={assessment.seed})"
    return "\n".join(["fits = {", *lines, "}", call])


def format_fit_call(checked: CheckedFit, *, is_brief: bool = False) -> str:
    """Return the call that makes the fit. If `is_brief`, it leaves the options of the method at their defaults."""
    model, run = checked.fit.model, checked.fit.run
    if model is None or run.method not in METHODS or run.seed is None:
        return "bv.load(source)"
    call = checked.regression.call if checked.regression else f"{model.name}({', '.join(model.arguments)})"
    call += "".join(f".with_{change}({change}[{checked.name!r}])" for change in _detect_changes(model))
    temper = None if model.temper == 1 else model.temper
    options: dict[str, object] = (
        {"seed": run.seed} if is_brief else {"method": run.method, "seed": run.seed, **run.options}
    )
    options["temper"] = temper
    keywords = ", ".join(f"{key}={value!r}" for key, value in options.items() if value is not None)
    return f"bv.fit({call}, {keywords})"


def _detect_changes(model: Model) -> list[str]:
    """Return those of "weights", "values" and "priors" that a `with_` method changed after `model` was built."""
    regression = model.metadata.regression
    has_weights = any(observed.weights is not None for observed in model.observed.values())
    is_changed = {
        "weights": has_weights if regression is None else regression.has_replaced_weights,
        "values": regression is not None and regression.has_replaced_values,
    }
    if model.function is not None:
        # The function may read global variables that have since changed.
        with suppress(BayesvetError, KeyError):
            original = trace_model(Model(model.name, model.function, copy_arguments(model.arguments)))
            is_changed["values"] = any(
                not np.array_equal(observed.value, original.observed[name].value)
                for name, observed in model.observed.items()
            )
            is_changed["priors"] = any(
                _compute_prior_key(parameter.prior) != _compute_prior_key(original.parameters[name].prior)
                for name, parameter in model.parameters.items()
            )
    return [change for change in is_changed if is_changed[change]]


def _compute_prior_key(prior: Distribution) -> tuple[str, list[bytes]]:
    """Return a value that is equal in two traces of one prior, whose graphs have distinct input nodes."""
    return repr(prior), [node.value.tobytes() for node in prior.get_argument_nodes() if node.is_constant]
