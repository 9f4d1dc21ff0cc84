"""The models that the remedies of findings lead to, for `improve_model` and for `alternatives="auto"`."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from bayesvet.errors import BayesvetError
from bayesvet.models.metadata import RegressionDescription
from bayesvet.models.model import Model
from bayesvet.results.finding import Finding
from bayesvet.results.remedy import AddModifier, AddTerm, ChangeFamily, ChangeLink, Remedy

if TYPE_CHECKING:
    import pandas as pd

MAX_REPAIR_COUNT = 6  # that are fitted side by side
# The remedies of these leave each coefficient its meaning, and mostly change its interval.
INTERVAL_CHECKS = tuple(
    f"misfit.{cause}"
    for cause in ("clustering", "varying_slope", "serial_correlation", "heteroscedasticity", "overdispersion")
)


class Repair(NamedTuple):
    """The `model` that `remedy` of `finding` leads to."""

    finding: Finding
    remedy: Remedy
    model: Model


def get_regression(model: Model | None) -> RegressionDescription:
    assert model is not None and model.metadata.regression is not None
    return model.metadata.regression


def get_model_key(model: Model) -> tuple[str, str, str]:
    regression = get_regression(model)
    return regression.formula, regression.family, regression.link


def format_change(remedy: Remedy) -> str:
    """Return a short name for `remedy`, such as "+ s(x)", or "" unless it changes the structure of a regression."""
    match remedy:
        case AddTerm(term, parameter):
            return f"+ {term}" if parameter is None else f"{parameter} ~ {term}"
        case AddModifier(modifier):
            return f"| {modifier}"
        case ChangeFamily(family):
            return f"{family} likelihood"
        case ChangeLink(link):
            return f"{link} link"
    return ""


def build_repairs(
    model: Model,
    findings: Iterable[Finding],
    table: pd.DataFrame | None,
    excluded_keys: Iterable[tuple[str, str, str]] = (),
) -> tuple[list[Repair], dict[str, str]]:
    """Return the distinct repairs of the regression `model`, and by name the reason why each other one is refused.

    Every finding's first remedy precedes any second one, up to `MAX_REPAIR_COUNT`. A model whose `get_model_key` is
    among `excluded_keys` is left out.
    """
    repairs: list[Repair] = []
    refusals: dict[str, str] = {}
    keys = {get_model_key(model), *excluded_keys}
    by_finding = ([(x, remedy) for remedy in x.remedies if format_change(remedy)] for x in findings)
    for finding, remedy in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_finding))):
        try:
            repaired = model.build_repair(remedy, table)
        except BayesvetError as error:
            refusals[format_change(remedy)] = error.message
            continue
        if (key := get_model_key(repaired)) not in keys:
            keys.add(key)
            repairs.append(Repair(finding, replace(remedy, condition=""), repaired))
        if len(repairs) == MAX_REPAIR_COUNT:
            break
    return repairs, refusals


def has_same_scale(first: Model, second: Model) -> bool:
    """Return whether the linear predictors of two regressions are on one scale, so that coefficients carry over."""
    return get_regression(first).predictor_scale == get_regression(second).predictor_scale
