"""A model's effects, R² and ICC: as a table for the terminal and the page, and as data for the JSON."""

from collections.abc import Sequence
from contextlib import suppress

from bayesvet.effects.coefficients import compute_ratios
from bayesvet.effects.estimates import Estimates
from bayesvet.errors import BayesvetError
from bayesvet.report.tables import MAX_PAGE_ROWS, Table, format_interval_header
from bayesvet.results.formatting import format_count, format_list, format_probability
from bayesvet.results.table import format_estimates
from bayesvet.workflow.checked_fit import CheckedFit

MAX_SUMMARY_EFFECTS = 24  # in a terminal or a notebook


def _format_rows(labels: Sequence[str], estimates: Estimates | None, has_sign: bool) -> list[list[str]]:
    records = [] if estimates is None else estimates.table.to_dict("records")
    return [
        [
            label,
            *format_estimates({key: row[key] for key in ("median", "lower", "upper", "sd")})[:3],
            format_probability(row["p_positive"]) if has_sign else "",
        ]
        for label, row in zip(labels, records, strict=True)
    ]


def build_effects_table(model: CheckedFit, level: float, max_rows: int = MAX_SUMMARY_EFFECTS) -> Table:
    """Return up to `max_rows` effects, then R² and the ICCs. The note defines them, and names what is left out."""
    results, effects = model.results, model.results.effects.estimates
    rows = _format_rows(results.effects.labels, effects, True)
    notes = [] if effects is None else [effects.description, *effects.notes]
    if len(rows) > max_rows:
        notes.append(f"Not shown: {format_count(len(rows) - max_rows, 'more effect')}, which the JSON has.")
        del rows[max_rows:]
    if results.r2 is not None:
        kinds = list(results.r2.table["kind"])
        rows += _format_rows([f"R², {x}" if len(kinds) > 1 else "R²" for x in kinds], results.r2, False)
        notes += results.r2.notes
    if results.icc is not None:
        rows += _format_rows([f"ICC, {x}" for x in results.icc.table["group"]], results.icc, False)
        notes += results.icc.notes
    draw_counts = [x.draws[..., 0].size for x in (effects, results.r2) if x and x.fit is not model.fit]
    if draw_counts:
        counts = format_list((f"{x:,}" for x in dict.fromkeys(sorted(draw_counts))), conjunction="to")
        notes.append(f"To save time, {counts} of the draws were used.")
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in results.skipped.items():
        names_by_reason.setdefault(reason, []).append(name)
    notes += [
        f"Skipped {format_list(x, 'code', max_count=8)}: {reason}" for reason, x in names_by_reason.items()
    ]
    return Table(
        ["", "median", *format_interval_header(level), "Pr(> 0)"], rows, " ".join(dict.fromkeys(notes))
    )


def build_ratios_table(model: CheckedFit, level: float) -> Table | None:
    """Return the coefficients as ratios, or None if the link does not make them any."""
    with suppress(BayesvetError):
        ratios = compute_ratios(model.fit, level=level)
        labels = [
            f"{name}: {ratio}" + (f" against {reference}" if "[" in name and " = " in reference else "")
            for name, ratio, reference in ratios.identifiers.itertuples(index=False)
        ]
        rows = _format_rows(labels, ratios, True)
        note = ratios.description + f" The first {MAX_PAGE_ROWS} are shown." * (len(rows) > MAX_PAGE_ROWS)
        return Table(["", "median", *format_interval_header(level), "Pr(> 1)"], rows[:MAX_PAGE_ROWS], note)
    return None


def serialise_results(model: CheckedFit) -> dict[str, object]:
    """Return the keys of a model's JSON that hold its effects, R² and ICC."""
    results = model.results
    parts = {"effects": results.effects.estimates, "r2": results.r2, "icc": results.icc}
    data: dict[str, object] = {
        key: [] if x is None else x.table.to_dict("records") for key, x in parts.items()
    }
    sentences = (text for x in parts.values() if x is not None for text in (x.description, *x.notes))
    return data | {"effect_notes": list(dict.fromkeys(sentences)), "skipped_effects": dict(results.skipped)}
