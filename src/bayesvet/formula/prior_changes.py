"""How `with_priors` alters the specification of a regression."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bayesvet.distributions import Distribution
from bayesvet.errors import OptionError
from bayesvet.formula.coefficients import Coefficients
from bayesvet.formula.prior_text import has_constant_arguments
from bayesvet.formula.priors import ResolvedPrior
from bayesvet.formula.shifted_coefficients import strip_shift
from bayesvet.formula.shrinkage_priors import HYPERPRIOR_REMARK, SHRUNK_VECTOR, ShrinkagePrior
from bayesvet.formula.specification import RegressionSpec
from bayesvet.models.metadata import get_display_name, is_cholesky_name
from bayesvet.models.model import Parameter


def split_priors(
    spec: RegressionSpec, parameters: Mapping[str, Parameter], priors: Mapping[str, Distribution]
) -> tuple[RegressionSpec, dict[str, Distribution]]:
    """Return `spec` with those of `priors` that replace a whole parameter's, and the others by a key of `priors=`."""
    resolved, parameter_priors = dict(spec.resolved_priors), dict(spec.parameter_priors)
    keyed_priors: dict[str, Distribution] = {
        name: prior for name, prior in priors.items() if isinstance(prior, ShrinkagePrior)
    }
    if keyed_priors:
        resolved = {name: entry for name, entry in resolved.items() if entry.remark != HYPERPRIOR_REMARK}
    priors = {name: strip_shift(prior) for name, prior in priors.items() if name not in keyed_priors}
    for name, prior in list(priors.items()):  # The whole vector of coefficients includes its shrunk slopes.
        if (shrunk_name := name.replace("coefficients", SHRUNK_VECTOR)) in parameters and not prior.shape:
            priors.setdefault(shrunk_name, prior)
    for name, prior in priors.items():
        if (parameter := parameters.get(name)) is None:
            continue
        parameter_priors.pop(name, None)
        aliases = parameter.names or (get_display_name(name),)
        if isinstance(prior, Coefficients) and _has_same_centring(prior, strip_shift(parameter.prior)):
            for alias, element_prior in zip(aliases, prior.get_element_priors(), strict=True):
                resolved[alias] = replace(resolved[alias], prior=element_prior)
        elif (
            aliases[0] in resolved
            and has_constant_arguments(prior)
            and (is_cholesky_name(name) or not prior.shape)
        ):
            keyed_priors |= {
                "cutpoints" if resolved[alias].is_cutpoint else alias: prior for alias in aliases
            }
        else:
            parameter_priors[name] = prior
    keyed_priors |= {name: prior for name, prior in priors.items() if name not in parameters}
    return replace(spec, resolved_priors=resolved, parameter_priors=parameter_priors), keyed_priors


def check_joint_priors(
    before: RegressionSpec, after: RegressionSpec, parameters: Mapping[str, Parameter]
) -> None:
    """Raise `OptionError` if `after` changes the prior of one element of `parameters` that has a joint prior."""
    for name in before.parameter_priors.keys() & parameters.keys():
        for alias in parameters[name].names or [name]:
            resolved = after.resolved_priors.get(alias)
            if resolved and resolved.from_user and resolved is not before.resolved_priors[alias]:
                raise OptionError(f"{alias!r} has the joint prior of {name!r}; give {name!r} another prior.")


def list_priors(spec: RegressionSpec, parameters: Mapping[str, Parameter]) -> dict[str, ResolvedPrior]:
    """Return the prior in force by reported name."""
    priors = dict(spec.resolved_priors)
    for name, prior in spec.parameter_priors.items():
        aliases = parameters[name].names
        resolved = ResolvedPrior(prior, from_user=True, remark=f"for the vector `{name}`" if aliases else "")
        priors |= dict.fromkeys(aliases or [get_display_name(name)], resolved)
    return priors


def _has_same_centring(prior: Coefficients, other: Distribution) -> bool:
    return (
        isinstance(other, Coefficients)
        and np.array_equal(prior.intercept_signs, other.intercept_signs)
        and np.array_equal(prior.standardisation.means, other.standardisation.means)
    )
