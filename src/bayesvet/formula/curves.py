"""The grids on which a report draws the smooths and Gaussian processes of a regression."""

import numpy as np
import pandas as pd

from bayesvet.formula.builder import RegressionBuilder
from bayesvet.formula.parsing.equations import MEAN
from bayesvet.formula.parsing.syntax import list_column_names
from bayesvet.formula.terms.basis import BasisTerm
from bayesvet.models.metadata import Curve

MAX_AVERAGED_ROWS = 300
_POINT_COUNT = 80
_MAX_LEVEL_COUNT = 8


def list_curves(builder: RegressionBuilder, table: pd.DataFrame) -> list[Curve]:
    """Return a curve in the first column of each term, at a few values of its second column or its `by=`."""
    columns, curves = builder.evaluator.rows.columns, {}
    for key, terms in builder.formula.predictors.items():
        for term in terms:
            names = list_column_names(term.get_variables())[:2] if isinstance(term, BasisTerm) else []
            if names and isinstance(x := columns[names[0]], np.ndarray):
                grid: dict[str, object] = {names[0]: np.linspace(x.min(), x.max(), _POINT_COUNT)}
                for name in names[1:]:
                    if isinstance(column := columns[name], np.ndarray):
                        grid[name] = np.unique(np.quantile(column, [0.1, 0.5, 0.9], method="inverted_cdf"))
                    else:
                        grid[name] = list(column.levels[:_MAX_LEVEL_COUNT])
                curves[key, *names] = (grid, None if key == MEAN else key)
    rows = None
    if curves and len(table) > MAX_AVERAGED_ROWS:
        rows = table.sample(MAX_AVERAGED_ROWS, replace=True, weights=builder.response.weights, random_state=0)
    return [Curve(grid, parameter, rows) for grid, parameter in curves.values()]
