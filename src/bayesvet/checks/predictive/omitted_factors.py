"""Likelihood factors, which replicates omit, so that the data may differ from them without any misfit."""

from collections.abc import Iterable
from dataclasses import replace

from bayesvet.checks.predictive.results import PredictiveCheck
from bayesvet.graph.node import find_inputs
from bayesvet.models.model import Model


def describe_omitted_factor(model: Model | None, name: str) -> str:
    """Return why a misfit of the variable `name` has no verdict, if a likelihood factor shares its parameters."""
    if model is None:
        return ""
    inputs = set(find_inputs(model.observed[name].distribution.get_argument_nodes()))
    for factor in model.factors.values():
        if not factor.is_prior and not inputs.isdisjoint(find_inputs([factor.log_density])):
            return (
                f"Replicates of `{name}` omit the factor `{factor.name}`. If that censors, truncates or selects rows, "
                "a correct model differs too; write it with bv.Censored or bv.Truncated to check it."
            )
    return ""


def skip_misfits_of_factors(checks: Iterable[PredictiveCheck]) -> list[PredictiveCheck]:
    """Return `checks`, with no verdict on the extreme ones that an omitted factor could explain."""
    return [
        replace(check, skip_reason=reason)
        if check.extreme and (reason := describe_omitted_factor(check.source.outcome.model, check.variable))
        else check
        for check in checks
    ]
