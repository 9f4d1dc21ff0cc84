"""The arguments of cross-validation that give a label to each row: groups, strata and times."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.comparison.scoring.observations import Observations, ObservedVariable
from bayesvet.errors import DataError, OptionError
from bayesvet.models.model import Model
from bayesvet.results.formatting import format_list
from bayesvet.results.remedy import Advice

type RowLabels = ArrayLike | Mapping[str, ArrayLike]


def encode_labels(
    labels: RowLabels, argument: str, model: Model, observations: Observations
) -> tuple[np.ndarray, np.ndarray]:
    """Return a code per row, numbered by first appearance so that it is invariant to relabelling, and each label."""
    import pandas as pd

    parts = []
    for variable in observations.variables:
        if isinstance(labels, Mapping) and variable.name not in labels:
            raise OptionError(f"`{argument}` has no labels for the observed `{variable.name}`; add them.")
        variable_labels = labels[variable.name] if isinstance(labels, Mapping) else labels
        parts.append(_resolve_row_labels(variable_labels, argument, model, variable))
    codes, distinct = pd.factorize(np.concatenate(parts))
    if (codes < 0).any():
        row = observations.get_labels(np.flatnonzero(codes < 0)[:1])[0]
        raise DataError(f"`{argument}` is missing in row {row}; give every row a label.")
    factor = model.metadata.grouping_factors.get(labels) if isinstance(labels, str) else None
    return codes, distinct if factor is None else np.array(factor.column.levels)[distinct.astype(int)]


def rank_times(times: RowLabels | None, model: Model, observations: Observations) -> np.ndarray | None:
    """Return the rank of each row among the distinct `times`, by default those of a serial term; else None."""
    import pandas as pd

    index = model.metadata.responses[observations.names[0]].series_index
    if index is not None and (times is None or (isinstance(times, str) and times == index.time_name)):
        return np.unique(index.times, return_inverse=True)[1]
    if times is None:
        return None
    codes, distinct = encode_labels(times, "time", model, observations)
    values = pd.to_numeric(distinct, errors="coerce")
    if np.isnan(values).any():
        values = pd.to_datetime(distinct.astype(str), errors="coerce", format="ISO8601", utc=True)
    if pd.isna(values).any():
        raise DataError(f"`time` has the value {distinct[pd.isna(values)][0]!r}; give numbers or dates.")
    ranks = np.unique(values, return_inverse=True)[1][codes]
    if index is not None and (np.diff(ranks[np.lexsort((ranks, index.times))]) < 0).any():
        raise DataError(
            f"`time` orders the rows otherwise than {index.time_name}, the time of the model's series."
        )
    return ranks


def _resolve_row_labels(
    labels: object, argument: str, model: Model, variable: ObservedVariable
) -> np.ndarray:
    import pandas as pd

    if isinstance(labels, str):
        columns = model.metadata.data
        if labels not in columns:
            raise OptionError(
                f"`{argument}` is {labels!r}, but the model uses only {format_list(columns)}.",
                Advice(f"For another column, pass its values, as in {argument}=table[{labels!r}]."),
            )
        labels = columns[labels]
    elif isinstance(labels, pd.Series) and labels.index.is_unique:
        fitted_labels = model.metadata.responses[variable.name].row_labels  # without the dropped rows
        if fitted_labels is not None and fitted_labels.isin(labels.index).all():
            if len(fitted_labels) == len(labels) and not np.array_equal(
                labels.factorize()[0], labels.loc[fitted_labels].factorize()[0]
            ):
                raise DataError(
                    f"`{argument}` has the row labels of the fit in another order.",
                    Advice(
                        "Pass the column of the fitted table, or match the rows by position with .to_numpy()."
                    ),
                )
            labels = labels.loc[fitted_labels]
    values = np.asarray(labels, dtype=object)
    if not values.ndim or values.shape != variable.shape[: values.ndim]:
        raise DataError(
            f"`{argument}` has shape {values.shape}, but `{variable.name}` has rows of shape {variable.shape}; "
            "give one label a row. A pandas column of a regression's table may include the rows that it dropped."
        )
    return np.repeat(values.ravel(), variable.size // values.size)
