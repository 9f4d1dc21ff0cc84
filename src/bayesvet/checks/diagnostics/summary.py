"""`bv.summary`: the posterior summary, with one row for each element of each variable."""

import reprlib
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.checks.diagnostics.elements import format_labels, resolve_names
from bayesvet.checks.diagnostics.term_names import find_term_variables
from bayesvet.errors import DataError, OptionError
from bayesvet.fits.fit import Fit
from bayesvet.results.annotations import DataFrame
from bayesvet.results.formatting import format_level
from bayesvet.stats.convergence import SUMMARY_COLUMNS, summarise_draws
from bayesvet.stats.intervals import compute_credible_interval
from bayesvet.stats.row_blocks import to_draws_array
from bayesvet.validation import validate_level

_MIN_DERIVED_DRAW_COUNT = 4  # in each chain, which R-hat needs
_MCMC_COLUMNS = ("mcse_mean", "ess_bulk", "ess_tail", "rhat")


def summary(
    fit: Fit | ArrayLike | Mapping[str, ArrayLike],
    names: str | Iterable[str] | None = None,
    *,
    level: float | None = None,
) -> DataFrame:
    """Summarise the posterior: means, credible intervals and convergence diagnostics.

    Args:
        fit: A result of `bv.fit` or `bv.load`; or derived draws, as an array (chain, draw, ...) or a dict of them.
        names: The variables, or the terms of a formula, such as "format" or "(1 | school)"; by default, all.
        level: The probability of a central credible interval, such as 0.95, which adds `lower` and `upper`.

    Returns:
        A pandas DataFrame with a row for each element, and the columns mean, sd, q05, q50, q95, mcse_mean,
        ess_bulk, ess_tail and rhat. The last four are NaN for an approximate fit, a constant or non-finite draws;
        `.attrs["notes"]`, printed below the table, gives the reason.
    """
    from bayesvet.results.table import ResultTable

    fit = _convert_to_fit(fit)
    labels, columns = _compute_columns(fit, names, None if level is None else validate_level(level))
    table = ResultTable(columns, index=labels)
    table.attrs["notes"] = _build_notes(fit, labels, columns)
    if level is not None:
        table.attrs["notes"].insert(
            0, f"`lower` and `upper` bound the {format_level(level)} credible interval."
        )
    return table


def compute_summary_rows(
    fit: Fit, names: str | Iterable[str] | None = None, level: float | None = None
) -> dict[str, dict[str, float]]:
    """Return the rows of `summary` as {label: {column: value}}, without loading pandas."""
    labels, columns = _compute_columns(fit, names, level)
    rows = np.column_stack(list(columns.values())).tolist()
    return {label: dict(zip(columns, row, strict=True)) for label, row in zip(labels, rows, strict=True)}


def _convert_to_fit(source: object) -> Fit:
    """Return `source`, or a fit that holds its derived draws. An array without a name is called "value"."""
    if isinstance(source, Fit):
        return source
    if not (isinstance(source, np.ndarray) or (isinstance(source, Mapping | list) and source)):
        actual = reprlib.repr(source) if isinstance(source, str | Mapping | list) else type(source).__name__
        raise OptionError(
            f"bv.summary needs a fit, an array (chain, draw, ...) or a dict of arrays, not {actual}. "
            "For a result such as an effect, pass its `.draws`."
        )
    arrays = source if isinstance(source, Mapping) else {"value": source}
    draws = {str(name): to_draws_array(values, str(name)) for name, values in arrays.items()}
    for name, values in draws.items():
        if values.shape[1] < _MIN_DERIVED_DRAW_COUNT:
            raise DataError(
                f"`{name}` has shape {values.shape}, which means {values.shape[1]} draws in each chain; expected "
                f"(chain, draw, ...) with at least {_MIN_DERIVED_DRAW_COUNT}. For one chain, pass `values[None]`."
            )
    return Fit(draws)


def _resolve_variables(fit: Fit, names: str | Iterable[str] | None) -> list[str]:
    """Return `names`, with each term replaced by its variables. An unknown name is kept, for `fit` to refuse."""
    groups = ([x] if x in fit else find_term_variables(fit, x) or [x] for x in resolve_names(fit, names))
    return list(dict.fromkeys(name for group in groups for name in group))


def _compute_columns(
    fit: Fit, names: str | Iterable[str] | None, level: float | None
) -> tuple[list[str], dict[str, np.ndarray]]:
    names = _resolve_variables(fit, names)
    summaries = fit.cache.setdefault("described", {})
    summaries |= {name: summarise_draws(fit[name]) for name in names if name not in summaries}
    columns = {
        column: _join_elements(summaries[name][column] for name in names) for column in SUMMARY_COLUMNS
    }
    if fit.approximate:
        columns |= {column: np.full_like(columns[column], np.nan) for column in _MCMC_COLUMNS}
    if level is not None:
        intervals = [compute_credible_interval(fit[name], level) for name in names]
        columns |= {
            key: _join_elements(x[side] for x in intervals) for side, key in enumerate(("lower", "upper"))
        }
    return [label for name in names for label in fit.labels(name)], columns


def _join_elements(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0), *map(np.ravel, arrays)])


def _build_notes(fit: Fit, labels: list[str], columns: dict[str, np.ndarray]) -> list[str]:
    notes = [] if fit.run.complete else ["The run was interrupted, so this fit is incomplete."]
    if fit.approximate:
        notes.append(
            f"These draws come from an approximation ({fit.run.method}), so R-hat, ESS and MCSE do not apply; "
            "bv.diagnose checks its accuracy."
        )
    masks = {"constant": columns["sd"] == 0, "non-finite": ~np.isfinite(columns["mean"])}
    for reason, mask in masks.items():
        if affected := [labels[row] for row in np.flatnonzero(mask)]:
            notes.append(f"R-hat, ESS and MCSE are undefined for {reason} draws: {format_labels(affected)}.")
    return notes
