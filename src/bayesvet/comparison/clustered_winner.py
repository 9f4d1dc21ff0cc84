"""Checks whether the winner of a comparison owes its lead to clustering that it does not model.

Leaving out one row keeps the rest of its cluster in the fit, so any term that varies between clusters is rewarded
for memorising them, and the standard error of a difference counts dependent rows as independent.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from bayesvet.comparison.scoring.estimate import Estimate, compute_standard_error
from bayesvet.comparison.scoring.likelihood import Likelihood
from bayesvet.comparison.scoring.pairing import pair_rows
from bayesvet.fits.fit import Fit
from bayesvet.results.finding import Finding


def check_winner_clustering(
    estimates: Mapping[str, Estimate], fit: Fit | None, table: pd.DataFrame | None = None
) -> Finding | None:
    """Return a verdict without a winner if the first of `estimates`, that of `fit`, needs its rows independent to win.

    `table` is as the `data` of `scan_misfit`.
    """
    from bayesvet.checks.misfit.scan import find_unmodelled_clusters

    (name, best), *others = estimates.items()
    if (
        fit is None
        or best.clusters is not None
        or (clustering := find_unmodelled_clusters(fit, table)) is None
    ):
        return None
    cause, codes = clustering
    own_rows = Likelihood.from_input(fit, None).observations
    clusters = codes[pair_rows({"compared": best.observations, name: own_rows})[name]]
    for other_name, other in others:
        differences = best.pointwise.ravel() - other.pointwise.ravel()
        lead, se = (
            float(np.sum(best.weights * differences)),
            compute_standard_error(differences, clusters, best.weights),
        )
        if not lead > 2 * se:
            grouping = ":".join(cause.subject)
            headline = (
                f"No winner: `{name}` ranks first, but that rests on unmodelled clustering by `{grouping}`."
            )
            evidence = f"It leads `{other_name}` by {lead:,.1f} elpd, but the SE by cluster is {se:,.1f}."
            return Finding(
                "compare", "warn", lead, headline, cause.remedies, evidence=evidence, subject=cause.subject
            )
    return None
