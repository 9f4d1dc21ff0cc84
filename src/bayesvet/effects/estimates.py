"""The result of every derived quantity: its draws, their summary, and what they estimate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesvet.effects.effect_question import Question
from bayesvet.fits.fit import Fit
from bayesvet.results.annotations import Axes, Panels
from bayesvet.results.formatting import format_count, format_level
from bayesvet.results.table import ResultTable
from bayesvet.stats.convergence import MAX_RHAT, compute_convergence
from bayesvet.validation import validate_level

STATISTIC_COLUMNS = ("mean", "median", "sd", "lower", "upper", "p_positive", "ess_bulk", "rhat")


@dataclass(frozen=True, eq=False, repr=False)
class Estimates:
    """Posterior draws of derived quantities, and their summary.

    Attributes:
        table: the identifying columns, then `STATISTIC_COLUMNS`. `lower` and `upper` bound the central credible
            interval of probability `level`, and `p_positive` is the posterior probability of a value above 0,
            or of a ratio above 1.
            Its `to_markdown`, `to_latex`, `to_csv` and `to_excel` keep text as text.
        draws: (chain, draw, row of `table`).
        description: a sentence that states the quantity, its rows, scale, weights and treatment of groups.
        question: None unless the quantities are means, contrasts or slopes.
    """

    table: ResultTable
    draws: np.ndarray
    description: str
    notes: tuple[str, ...]
    level: float
    fit: Fit
    question: Question | None = None

    @property
    def identifiers(self) -> pd.DataFrame:
        """The identifying columns of `table`."""
        return self.table.iloc[:, : list(self.table).index(STATISTIC_COLUMNS[0])]

    @property
    def intervals(self) -> np.ndarray:
        """The median and the bounds of the credible interval, as (row, 3)."""
        return self.table[["median", "lower", "upper"]].to_numpy()

    def plot(self, *, ax: Panels | None = None) -> Axes | np.ndarray:
        """Plot the estimates on `ax`: curves with bands if a numeric column has three or more values, else intervals.

        Curves of the expected response are drawn over the data. A plot with several panels returns an array of axes.
        """
        from bayesvet.effects.plotting import plot_effect

        if self.question is None:
            return self._plot_rows("estimate", ax)
        return plot_effect(self.identifiers, self.intervals, self.question, self.fit, self.level, ax)

    def _plot_rows(
        self,
        axis_label: str,
        ax: Panels | None,
        *,
        columns: Sequence[str] = (),
        reference: float | None = None,
        region: tuple[float, float] | None = None,
    ) -> Axes:
        """Plot one interval for each row, labelled by `columns` (by default, all identifying columns)."""
        from bayesvet.effects.plotting import format_row_labels
        from bayesvet.plots.effects import plot_estimates

        labels = format_row_labels(self.table, columns or list(self.identifiers))
        return plot_estimates(
            labels, self.intervals, axis_label, level=self.level, reference=reference, region=region, ax=ax
        )

    def _annotate_table(self) -> ResultTable:
        table = ResultTable(self.table)
        interval = f"`lower` and `upper` bound the {format_level(self.level)} credible interval."
        table.attrs["notes"] = [self.description, *self.notes, interval]
        return table

    def __repr__(self) -> str:
        return repr(self._annotate_table())

    def _repr_html_(self) -> str:
        return self._annotate_table()._repr_html_()


def build_estimates(
    fit: Fit,
    draws: np.ndarray,
    identifiers: Mapping[str, ArrayLike],
    description: str,
    *,
    level: float = 0.95,
    notes: Sequence[str] = (),
    question: Question | None = None,
    is_ratio: bool = False,
) -> Estimates:
    """Summarise `draws` (chain, draw, row) of `fit`. `identifiers` holds columns with one value for each row."""
    level = validate_level(level)
    flat = draws.reshape(draws.shape[0] * draws.shape[1], draws.shape[2])
    with np.errstate(all="ignore"):
        lower, median, upper = np.quantile(flat, [(1 - level) / 2, 0.5, (1 + level) / 2], axis=0)
        mean, sd = flat.mean(axis=0), flat.std(axis=0, ddof=int(len(flat) > 1))
    ess_bulk = rhat = np.full(flat.shape[1], np.nan)
    if fit.approximate:
        notes = [*notes, f"R-hat and ESS do not apply to draws from an approximation ({fit.run.method})."]
    else:
        rhat, ess_bulk, *_ = compute_convergence(draws)
    # In very short chains, such as thinned ones, even independent draws often exceed `MAX_RHAT`.
    if unconverged_count := int(np.sum(rhat > max(MAX_RHAT, 1 + 2 / draws.shape[1]))):
        rows = format_count(unconverged_count)
        notes = [
            *notes,
            f"R-hat exceeds {MAX_RHAT} in {rows}: those estimates need more draws.",
        ]
    if not fit.run.complete:
        notes = [*notes, "The run was interrupted, so this fit is incomplete."]
    if is_ratio:
        notes = ["`p_positive` is the probability of a ratio above 1.", *notes]
    p_positive = np.where(np.isnan(median), np.nan, np.mean(flat > float(is_ratio), axis=0))
    statistics = (mean, median, sd, lower, upper, p_positive, ess_bulk, rhat)
    columns = {_rename_identifier(name): values for name, values in identifiers.items()}
    table = ResultTable(columns | dict(zip(STATISTIC_COLUMNS, statistics, strict=True)))
    return Estimates(table, draws, description, tuple(notes), level, fit, question)


def _rename_identifier(name: str) -> str:
    """Return `name`, with a trailing underscore if a statistic has that name."""
    return f"{name}_" if name in STATISTIC_COLUMNS else name
