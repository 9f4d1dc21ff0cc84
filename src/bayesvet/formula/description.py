"""How a regression presents itself: its printed lines, and its table after the response was replaced."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bayesvet.formula.builder import RegressionBuilder
from bayesvet.formula.model_frame import ModelFrame
from bayesvet.formula.parsing.syntax import Name, list_column_names
from bayesvet.formula.prior_text import format_prior, has_constant_arguments
from bayesvet.formula.priors import ResolvedPrior
from bayesvet.models.model import Model, Observed
from bayesvet.results.formatting import format_number
from bayesvet.tables.columns import CategoricalColumn

_MAX_PRINTED_PRIORS = 60


def describe_likelihood(model: Model, builder: RegressionBuilder) -> list[str]:
    """Return the printed lines on the family and the data of the regression `model`."""
    family, (observed,) = builder.family, model.observed.values()
    links = [f"{family.find_link(builder.link_name).name} link"]
    links[0] += " for the mean of the log" if family.response_type.link_suffix else ""
    links += [
        f"{auxiliary.link.name} link for {auxiliary.name}"
        for auxiliary in family.auxiliaries
        if auxiliary.name in builder.predictors
    ]
    sizes = [f"{len(observed.value):,} rows"]
    if observed.survey_weights is not None:
        sizes[0] += " with survey weights"
    elif observed.weights is not None:
        sizes[0] += f" with frequency weights that sum to {format_number(observed.weights.sum())}"
    if (censoring := builder.response.censoring) is not None:
        counts = zip(
            ("left", "right", "interval"), censoring.classify_rows(observed.value).sum(axis=1), strict=True
        )
        sizes += [f"{count:,} {kind}-censored" for kind, count in counts if count]
    if observed.mask is not None:
        sizes.append(f"{(observed.mask == 0).sum():,} held out")
    for name, factor in model.metadata.grouping_factors.items():
        sizes.append(f"{len(factor.column.levels):,} groups of {name}")
    lines = [f"Family: {family.name}, {', '.join(links)}", f"Data: {', '.join(sizes)}"]
    if mean_name := observed.distribution.describe_mean():
        lines.append(f"Means: the {mean_name}")
    if observed.levels:
        lines.append(
            "Response: " + ", ".join(f"{code} = {level}" for code, level in enumerate(observed.levels))
        )
    return lines


def describe_priors(priors: Mapping[str, ResolvedPrior]) -> list[str]:
    printed, half_count = list(priors.items()), _MAX_PRINTED_PRIORS // 2
    if len(printed) > _MAX_PRINTED_PRIORS:
        printed = printed[:half_count] + printed[-half_count:]
    width = min(max(len(name) for name, _ in printed), 40)
    lines = [
        "Priors (* scaled to the data):" if any(entry.from_data for entry in priors.values()) else "Priors:"
    ]
    for name, entry in printed:
        text = format_prior(entry.prior, 3) if has_constant_arguments(entry.prior) else repr(entry.prior)
        lines.append(f"  {name:<{width}} ~ {text}{' *' if entry.from_data else ''} {entry.remark}".rstrip())
    if len(printed) < len(priors):
        lines.insert(-half_count, f"  ... and {len(priors) - len(printed):,} more in .priors")
    return lines


def replace_response_column(builder: RegressionBuilder, observed: Observed) -> ModelFrame:
    """Return the rows with the values of `observed` as their response, and without the columns that it replaces."""
    formula, rows = builder.formula, builder.evaluator.rows
    name = formula.response.name if isinstance(formula.response, Name) else observed.name
    used_names = {name, *list_column_names([*formula.get_variables(), *formula.get_grouping_factors()])}
    stale_names = set(list_column_names([formula.response])) - used_names
    columns = {key: column for key, column in rows.columns.items() if key not in stale_names}
    values, levels = observed.value, observed.levels
    columns[name] = CategoricalColumn(values.astype(np.int64), levels, True) if levels else values
    for modifier in formula.modifiers.values():
        columns |= modifier.compute_dependent_columns(replace(builder.response, values=values))
    return replace(rows, columns=columns, has_replaced_response=True)
