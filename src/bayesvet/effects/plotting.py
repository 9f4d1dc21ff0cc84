"""Selects the plot of an effect, and pairs its curves with the observed data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayesvet.distributions import BetaBinomial, Binomial, Censored, ZeroInflated
from bayesvet.effects.effect_question import Question
from bayesvet.fits.fit import Fit
from bayesvet.models.metadata import Categories
from bayesvet.plots.effects import MAX_PANELS, MAX_SERIES, Curve, plot_curves, plot_estimates
from bayesvet.plots.style import SERIES_STYLES, Panels
from bayesvet.tables.levels import format_label

_MIN_CURVE_POINTS = 3
_BIN_COUNT = 15
_REFERENCES = {"difference": 0.0, "slope": 0.0, "ratio": 1.0, "odds_ratio": 1.0}


def format_row_labels(
    identifiers: pd.DataFrame, columns: Sequence[str], named: Sequence[str] = ()
) -> list[str]:
    """Return a label for each row of `identifiers` from its `columns`. Those in `named` read "name = value"."""
    cells = [
        [
            f"{name} = " * (name in named) + (f"{x:.6g}" if isinstance(x, float) else str(x))
            for x in identifiers[name]
        ]
        for name in columns
    ]
    return [", ".join(filter(None, row)) for row in zip(*cells, strict=True)] or [""] * len(identifiers)


def describe_quantity(question: Question, fit: Fit) -> str:
    """Return a short name for what `question` estimates, such as "difference in score"."""
    metadata = fit.model.metadata.responses.get(question.response) if fit.model else None
    is_binary = metadata is not None and metadata.kind == "binary"
    is_mean = question.scale == "response" and question.parameter is None
    is_probability = is_mean and (is_binary or question.is_per_trial or question.level_column is not None)
    response = f"Pr({question.response})" if is_probability else question.response
    response += {"link": " (link scale)", "median": " (median)"}.get(question.scale, "")
    return {
        "mean": f"expected {response}" if is_mean and not is_probability else response,
        "difference": f"difference in {response}",
        "ratio": f"ratio of {response}",
        "odds_ratio": f"odds ratio of {question.response}",
        "survival": "survival probability",
        "slope": f"slope of {response} in {question.variable}",
    }[question.quantity]


def plot_effect(
    identifiers: pd.DataFrame, intervals: np.ndarray, question: Question, fit: Fit, level: float, ax: Panels
) -> Axes | np.ndarray:
    """Plot curves if a numeric column of `identifiers` has several values, and otherwise one interval for each row."""
    counts = identifiers.nunique()
    columns = [name for name in identifiers if counts[name] > 1] or list(identifiers)
    label, reference = describe_quantity(question, fit), _REFERENCES.get(question.quantity)
    if "contrast" in set(identifiers) - {*columns, *question.grid, *question.by}:
        label += f", {identifiers['contrast'].iloc[0]}"
    format_labels = partial(format_row_labels, identifiers, named=(*question.grid, *question.by))
    numeric = [
        name
        for name in columns
        if name != question.level_column
        and identifiers[name].dtype.kind in "iuf"
        and counts[name] >= _MIN_CURVE_POINTS
        and not (fit.model and name in fit.model.metadata.grouping_factors)
    ]
    if not numeric:
        last = question.level_column if question.quantity != "mean" else None
        columns.sort(key=lambda name: (name == last, name != question.level_column))
        series = columns[-1:] if len(columns) > 1 and counts[columns[-1]] <= len(SERIES_STYLES) else []
        labels = format_labels(columns[: len(columns) - len(series)])
        series_names = format_labels(series)
        return plot_estimates(
            labels, intervals, label, series=series_names, level=level, reference=reference, ax=ax
        )

    x_name = max(numeric, key=lambda name: (name in question.grid, counts[name]))
    others = sorted((x for x in columns if x != x_name), key=lambda name: name != question.level_column)
    max_series_count = MAX_SERIES if question.level_column else len(SERIES_STYLES)
    series = others[:1] if others and counts[others[0]] <= max_series_count else []
    titles, names = (np.array(format_labels(x)) for x in (others[len(series) :], series))
    data = _ObservedData.read(fit, question, x_name)
    panels: dict[str, dict[str, Curve]] = {title: {} for title in titles}
    for title in list(panels)[:MAX_PANELS]:
        for name in dict.fromkeys(names[titles == title]):
            rows = np.flatnonzero((titles == title) & (names == name))
            curve = Curve(identifiers[x_name].to_numpy(float)[rows], intervals[rows])
            values = {key: identifiers[key].iloc[rows[0]] for key in identifiers if key != x_name}
            panels[title][name] = (
                curve._replace(points=data.select_points(values, curve.x)) if data else curve
            )
    point_label = "binned data" if data and data.is_binned else "data"
    return plot_curves(
        panels, x_name, label, level=level, reference=reference, point_label=point_label, ax=ax
    )


def _find_covariate(
    covariates: Mapping[str, np.ndarray | Categories], name: str
) -> np.ndarray | Categories | None:
    """Return the covariate of the identifying column `name`, which has a final underscore if its name was in use."""
    return covariates.get(name, covariates.get(name.removesuffix("_")))


@dataclass(frozen=True)
class _ObservedData:
    """The fitted rows: their response `y` and predictor `x`. Indicators of an outcome are shown as binned means."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    levels: tuple[str, ...]
    covariates: Mapping[str, np.ndarray | Categories]
    question: Question
    is_binned: bool

    @classmethod
    def read(cls, fit: Fit, question: Question, x_name: str) -> Self | None:
        """Return the data of `fit`, or None if they are not on the scale of `question`."""
        is_response = question.quantity == "mean" and question.scale != "link" and not question.parameter
        if fit.model is None or not is_response or len(fit.model.observed) != 1:
            return None
        ((name, observed),) = fit.model.observed.items()
        response = fit.model.metadata.responses[name]
        x, y = (
            _find_covariate(response.covariates, x_name),
            observed.value if observed.original is None else observed.original,
        )
        if not (isinstance(x, np.ndarray) and x.shape == y.shape and x.dtype.kind in "biuf"):
            return None
        if isinstance(observed.distribution, Censored):  # The curves are of the uncensored response.
            return None
        is_binned = response.kind == "binary" or question.level_column is not None
        weights, trials = np.broadcast_to(observed.powers, y.shape), observed.distribution.support.high
        if fit.model.metadata.regression and response.kind == "bounded count" and trials is not None:
            if not isinstance(observed.distribution, Binomial | BetaBinomial | ZeroInflated):
                return None
            y, weights = (
                y / np.maximum(trials.value, 1),
                weights * trials.value,
            )  # The estimates are per trial.
        return cls(x, y, weights, observed.levels, response.covariates, question, is_binned)

    def select_points(self, values: Mapping[str, object], curve_x: np.ndarray) -> np.ndarray:
        """Return the points (row, 2) of the rows that have `values`, by column, within the range of `curve_x`."""
        weights, y = self.weights, self.y
        is_selected = (weights > 0) & (self.x >= curve_x.min()) & (self.x <= curve_x.max())
        for name, value in values.items():
            column = _find_covariate(self.covariates, name)
            if name == self.question.level_column:
                y = np.array([level == format_label(value) for level in self.levels])[y.astype(int)]
            elif isinstance(column, np.ndarray):
                is_selected &= column == value
            elif column is not None:
                is_selected &= np.array([level == format_label(value) for level in column.levels])[
                    column.codes
                ]
        x, y, weights = self.x[is_selected], y[is_selected], weights[is_selected]
        if not self.is_binned or not len(x):
            return np.column_stack([x, y])
        edges = np.quantile(x, np.linspace(0, 1, min(_BIN_COUNT, len(x) // 10 + 1) + 1)[1:-1])
        bins = np.unique(np.searchsorted(edges, x), return_inverse=True)[1]
        return np.column_stack([np.bincount(bins, weights * z) / np.bincount(bins, weights) for z in (x, y)])
