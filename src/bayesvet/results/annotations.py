"""Annotations for public signatures that do not load pandas, xarray or Matplotlib.

`inspect.signature` evaluates annotations, so it raises NameError for a name imported only under TYPE_CHECKING. It
does not evaluate the value of a `type` alias.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import matplotlib.axes
    import pandas as pd
    import xarray

type DataFrame = pd.DataFrame
type DataTree = xarray.DataTree
type Axes = matplotlib.axes.Axes
type Panels = Axes | Sequence[Axes] | np.ndarray
