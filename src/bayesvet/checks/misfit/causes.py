"""The table of causes, in the order in which one tends to produce the next as its symptom."""

from collections.abc import Callable
from typing import NamedTuple

from bayesvet.checks.misfit import dependence, influence, mean_terms, ordinal, shape, spread
from bayesvet.checks.misfit.candidate import Candidate
from bayesvet.checks.misfit.scan_data import ScanData


class Cause(NamedTuple):
    """A kind of misfit.

    Attributes:
        title: its statistical term, in lower case.
        list_candidates: returns its expansions, most plausible first, or the reason why there are none.
        weight: sets its share of the scan's error rate.
        can_recur: whether other candidates of the cause are still tested after one is accepted.
    """

    title: str
    list_candidates: Callable[[ScanData], list[Candidate] | str]
    weight: float = 1.0
    can_recur: bool = False


CAUSES: dict[str, Cause] = {
    "censoring": Cause("censoring", shape.list_censorings, 0.2, can_recur=True),
    "influential_rows": Cause("influential rows", influence.list_influences),
    "proportional_odds": Cause("non-proportional odds", ordinal.list_proportional_odds),
    "nonlinearity": Cause("nonlinearity", mean_terms.list_curves, 1.3, can_recur=True),
    "interaction": Cause("interaction", mean_terms.list_interactions, can_recur=True),
    "link": Cause("wrong link", mean_terms.list_links, 0.7),
    "clustering": Cause("clustering", dependence.list_clusterings, can_recur=True),
    "varying_slope": Cause("varying slope", dependence.list_varying_slopes, 1.2, can_recur=True),
    "serial_correlation": Cause("serial correlation", dependence.list_serial_correlations),
    "unused_column": Cause("unused column", mean_terms.list_unused_columns),
    "group_distribution": Cause("non-normal group effects", dependence.list_group_distributions, 0.8),
    "heteroscedasticity": Cause("heteroscedasticity", spread.list_heteroscedasticities),
    "overdispersion": Cause("overdispersion", spread.list_overdispersions),
    "underdispersion": Cause("underdispersion", spread.list_underdispersions, 0.6),
    "zero_inflation": Cause("zero inflation", spread.list_zero_counts, 0.8),
    "skewness": Cause("skewness", shape.list_skewnesses, 0.7),
    "heavy_tails": Cause("heavy tails", shape.list_heavy_tails, 0.7),
}
