"""What a mean, a contrast or a slope estimates, as data from which its plot is selected."""

from dataclasses import dataclass
from typing import Literal

type Quantity = Literal["mean", "difference", "ratio", "odds_ratio", "slope", "survival"]


@dataclass(frozen=True)
class Question:
    """What an effect estimates. The names in `grid`, `by` and `level_column` are identifying columns of its table.

    Attributes:
        response: the name of the estimated variable on `scale`, such as "wage" for `log(wage)`, or "sigma".
        variable: the focal column of a contrast or a slope. The table of a contrast has the column "contrast".
        level_column: the column that holds the levels of an ordinal or categorical response.
        is_per_trial: whether a binomial response is divided by its number of trials.
    """

    quantity: Quantity
    response: str
    variable: str | None = None
    grid: tuple[str, ...] = ()
    by: tuple[str, ...] = ()
    level_column: str | None = None
    scale: str = "response"
    groups: str = "fitted"
    parameter: str | None = None
    is_per_trial: bool = False
