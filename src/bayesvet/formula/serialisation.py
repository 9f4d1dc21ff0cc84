"""A regression's specification and columns as plain data. The keys here are part of the saved-fit format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bayesvet.distributions import Distribution, Normal
from bayesvet.errors import BayesvetError, OptionError
from bayesvet.formula.families import find_family
from bayesvet.formula.model_frame import Column
from bayesvet.formula.prior_text import (
    format_prior,
    has_constant_arguments,
    is_built_in,
    parse_prior,
    parse_priors,
)
from bayesvet.formula.priors import ResolvedPrior
from bayesvet.formula.specification import RegressionSpec
from bayesvet.tables.columns import CategoricalColumn
from bayesvet.tables.levels import listing

type Json = dict[str, Any]


def serialise_prior(prior: Distribution) -> str | None:
    """Return the exact text of `prior`, or None if it needs the user's code or depends on a parameter."""
    if not is_built_in(prior) or not has_constant_arguments(prior):
        return None
    text = format_prior(prior)
    try:
        return text if type(prior) is Normal or format_prior(parse_prior(text)) == text else None
    except BayesvetError:
        return None


def serialise_spec(spec: RegressionSpec) -> Json:
    """Return `spec` as data that JSON can hold. Functions appear by name, and a prior without text as None."""
    return {
        "formula": spec.formula,
        "family": spec.family,
        "priors": {name: serialise_prior(prior) for name, prior in spec.priors.items()},
        "prior_scale": spec.prior_scale,
        "functions": sorted(spec.functions),
        "dot_columns": list(spec.dot_columns),
        "resolved_priors": {
            name: {
                "prior": serialise_prior(entry.prior),
                "from_user": bool(entry.from_user),
                "from_data": bool(entry.from_data),
                "remark": entry.remark,
            }
            for name, entry in spec.resolved_priors.items()
        },
        "predictor_means": {name: list(means) for name, means in spec.predictor_means.items()},
        "parameter_priors": {name: serialise_prior(prior) for name, prior in spec.parameter_priors.items()},
    } | ({} if spec.link is None else {"link": spec.link})


def find_user_code(description: Json) -> list[str]:
    """Return the names of the functions and priors that `description` could not hold."""
    texts = description["priors"] | description["parameter_priors"]
    texts |= {name: entry["prior"] for name, entry in description["resolved_priors"].items()}
    return [*description["functions"], *(name for name, text in texts.items() if text is None)]


def parse_resolved_priors(description: Json) -> dict[str, ResolvedPrior]:
    """Return the priors in force in `description`, apart from those without text."""
    return {
        name: ResolvedPrior(
            parse_prior(entry["prior"]), entry["from_user"], entry["from_data"], entry["remark"]
        )
        for name, entry in description["resolved_priors"].items()
        if entry["prior"] is not None
    }


def parse_spec(description: Json) -> RegressionSpec:
    """Invert `serialise_spec`. Raise `OptionError` if the regression needs the user's code."""
    if missing_names := find_user_code(description):
        raise OptionError(f"The saved regression uses your own code for {listing(missing_names)}.")
    return RegressionSpec(
        formula=description["formula"],
        family=find_family(description["family"]).name,
        priors=parse_priors(description["priors"]),
        prior_scale=description["prior_scale"],
        dot_columns=tuple(description["dot_columns"]),
        resolved_priors=parse_resolved_priors(description),
        predictor_means={name: tuple(means) for name, means in description["predictor_means"].items()},
        parameter_priors=parse_priors(description["parameter_priors"]),
        link=description.get("link"),
    )


def serialise_columns(columns: Mapping[str, Column]) -> tuple[list[Json], dict[str, np.ndarray]]:
    """Return a description of each of `columns`, and its numbers or codes under a name that netCDF accepts."""
    descriptions: list[Json] = []
    arrays = {}
    for index, (name, values) in enumerate(columns.items()):
        if isinstance(values, CategoricalColumn):
            descriptions.append({"name": name, "levels": list(values.levels), "ordered": values.ordered})
        else:
            descriptions.append({"name": name})
        arrays[f"column_{index}"] = values.codes if isinstance(values, CategoricalColumn) else values
    return descriptions, arrays


def parse_columns(descriptions: list[Json], arrays: Mapping[str, np.ndarray]) -> dict[str, Column]:
    """Invert `serialise_columns`."""
    columns: dict[str, Column] = {}
    for index, column in enumerate(descriptions):
        values = arrays[f"column_{index}"]
        columns[column["name"]] = (
            CategoricalColumn(values.astype(np.int64), tuple(column["levels"]), column["ordered"])
            if "levels" in column
            else values.astype(float)
        )
    return columns
