"""The tables and captions that the terminal and the HTML page share."""

import math
from dataclasses import dataclass

from bayesvet.checks.diagnostics.elements import count_elements
from bayesvet.checks.diagnostics.summary import compute_summary_rows
from bayesvet.comparison.cross_validation.loo import Loo
from bayesvet.fits.fit import Fit
from bayesvet.inference.methods import METHODS
from bayesvet.models.metadata import RegressionDescription
from bayesvet.results.formatting import format_count, format_level, format_list, format_with_common_precision
from bayesvet.workflow.assessment import Assessment

MAX_SUMMARY_ROWS = 16  # in a terminal or a notebook
MAX_PAGE_ROWS = 100  # in each of a model's two tables
_MAX_SMALL_VARIABLE_SIZE = 8
_MAX_LISTED_NAMES = 4


@dataclass(frozen=True)
class Table:
    """Formatted cells. The first column holds names, and the others numbers."""

    header: list[str]
    rows: list[list[str]]
    note: str = ""


def _format_cell(value: float, format_spec: str) -> str:
    return format(value, format_spec) if math.isfinite(value) else "-"


def _allocate_rows(sizes: dict[str, int], max_rows: int) -> dict[str, int]:
    """Return how many rows each variable gets: all of them, smallest variable first, within `max_rows` in total.

    If even the smallest variable is too large, it is truncated.
    """
    row_counts: dict[str, int] = {}
    for name in sorted(sizes, key=sizes.__getitem__):
        if row_counts and sum(row_counts.values()) + sizes[name] > max_rows:
            break
        row_counts[name] = min(sizes[name], max_rows)
    return row_counts


def format_interval_header(level: float) -> list[str]:
    """Return the names of the quantiles that bound a central interval of probability `level`."""
    return [format_level((1 - level) / 2), format_level((1 + level) / 2)]


def build_estimates_table(
    fit: Fit, names: list[str], level: float, max_rows: int = MAX_SUMMARY_ROWS
) -> Table:
    """Return the posterior summary of the variables `names`, with a note on those that exceed `max_rows`."""
    sizes = {name: count_elements(fit, name) for name in names}
    row_counts = _allocate_rows(sizes, max_rows)
    summaries = compute_summary_rows(fit, [name for name in names if name in row_counts], level)
    diagnostics = {} if fit.approximate else {"ESS": ("ess_bulk", ",.0f"), "R-hat": ("rhat", ".3f")}
    rows = [
        [
            label,
            *format_with_common_precision(
                [summary[column] for column in ("mean", "sd", "lower", "upper")], summary["sd"]
            ),
            *(_format_cell(summary[column], format_spec) for column, format_spec in diagnostics.values()),
        ]
        for label, summary in list(summaries.items())[:max_rows]
    ]
    omitted = [
        f"`{name}`" + (f" ({count:,} values)" if count > 1 else "")
        for name, size in sizes.items()
        if (count := size - row_counts.get(name, 0))
    ]
    note = f"Not shown: {format_list(omitted, max_count=_MAX_LISTED_NAMES)}." if omitted else ""
    return Table(["", "mean", "sd", *format_interval_header(level), *diagnostics], rows, note)


def build_page_estimates(fit: Fit, level: float) -> list[Table]:
    """Return a table of the small variables and, if there are any, one of the large ones, such as random effects."""
    small = [name for name in fit.names if count_elements(fit, name) <= _MAX_SMALL_VARIABLE_SIZE]
    large = [name for name in fit.names if count_elements(fit, name) > _MAX_SMALL_VARIABLE_SIZE]
    return [build_estimates_table(fit, names, level, MAX_PAGE_ROWS) for names in (small, large) if names] or [
        Table([], [])
    ]


def build_comparison_table(assessment: Assessment) -> Table:
    ranking = assessment.ranking
    rows = [
        [
            row["model"] if row["reliable"] else f"{row['model']} *",
            *(_format_cell(row[column], "z,.1f") for column in ("elpd", "se", "p")),
            *(_format_cell(row[column], "z,.1f") if rank else "" for column in ("elpd_diff", "se_diff")),
            _format_cell(row["weight"], ".2f"),
        ]
        for rank, row in enumerate(ranking)
    ]
    note = "" if all(row["reliable"] for row in ranking) else "* This estimate is unreliable."
    return Table(["", "elpd", "SE", "p_loo", "difference", "SE", "weight"], rows, note)


def _get_common_text(texts: list[str]) -> str:
    """Return the one value of `texts`, or "" if they differ."""
    return texts[0] if len(set(texts)) == 1 else ""


def format_title(assessment: Assessment) -> str:
    """Return the formula that the models share, or else the model's name or the number of models."""
    models = list(assessment.models.values())
    if formula := _get_common_text(
        [model.regression.formula if model.regression else "" for model in models]
    ):
        return formula
    if len(models) == 1:
        return models[0].name
    response_names = [model.fit.model.observed if model.fit.model else [] for model in models]
    responses = _get_common_text(
        [format_list(names, max_count=_MAX_LISTED_NAMES) for names in response_names]
    )
    return f"{len(models)} models" + (f" of {responses}" if responses else "")


def list_subtitle_items(assessment: Assessment) -> list[str]:
    """Return the family and the sample size, each if all models share it, and the seed."""
    models = assessment.models.values()
    families = [_describe_family(model.regression) if model.regression else "" for model in models]
    sizes = [_format_sample_size(model.loo) if isinstance(model.loo, Loo) else "" for model in models]
    return [*filter(None, map(_get_common_text, [families, sizes])), f"seed {assessment.seed}"]


def _describe_family(regression: RegressionDescription) -> str:
    has_default_link = regression.link == regression.family_links[0]
    return f"{regression.family} family" + ("" if has_default_link else f", {regression.link} link")


def _format_sample_size(loo: Loo) -> str:
    if (loo.weights == 1).all():
        return format_count(loo.weights.size)
    return f"{loo.weights.sum():,.10g} observations in {format_count(loo.weights.size, 'weighted row')}"


def describe_run(fit: Fit) -> str:
    """Return the number of draws, the inference method and its notes."""
    chain_count, draw_count = fit.shape
    text = f"{draw_count:,} draws" if chain_count == 1 else f"{chain_count} chains of {draw_count:,} draws"
    if fit.run.method != "unknown":
        text += f" by {METHODS[fit.run.method].title if fit.run.method in METHODS else fit.run.method}"
    return " ".join([f"{text}.", *fit.run.notes])
