"""What the data and the scores reveal about the measure of a log likelihood that has no model and no replicates.

A log score above 0 is that of a density. Probabilities are plausible only for whole numbers, or for a spike at the
minimum or maximum. A calibrated point mass gives the rows of a spike a mean probability of at least their relative
frequency, whereas a density there can have any size, depending on the unit.
"""

from collections.abc import Mapping

import numpy as np

from bayesvet.comparison.scoring.common_measure import ATTACH_MODELS, MeasureError
from bayesvet.comparison.scoring.estimate import Estimate
from bayesvet.results.formatting import format_number

_MAX_LOG_PROBABILITY = 1e-6  # allows for rounding
_MIN_SPIKE_RATIO = 2  # a spike is more than this many times as frequent as any value between the extremes
_MAX_MISCALIBRATION = 3  # the relative frequency of a spike over its mean probability
_ABOVE_ZERO = "exceeds 0, so it is a density"
_ASSUMPTION = "This assumes that the likelihoods are all probabilities or all densities, which is unchecked"


def check_unknown_measures(estimates: Mapping[str, Estimate]) -> str:
    """Return the unchecked assumption on which a ranking of `estimates` rests; empty if the data suggest none.

    Raise `MeasureError` if one model appears to give densities to rows to which another may give probabilities.
    """
    unknown = [name for name, estimate in estimates.items() if not estimate.observations.has_known_masses]
    if not unknown:
        return ""

    def find_positive_scores(rows: np.ndarray | slice) -> list[str]:
        return [
            name for name, x in estimates.items() if (x.pointwise.flat[rows] > _MAX_LOG_PROBABILITY).any()
        ]

    densities = [name for name in find_positive_scores(slice(None)) if name in unknown]
    _require_one_measure(
        densities, [name for name, x in estimates.items() if x.observations.has_point_masses]
    )
    reference = max((x.observations for x in estimates.values()), key=lambda rows: rows.recorded is not None)
    reasons = []
    for variable, indices, positions in reference.split_rows(present := np.flatnonzero(reference.weights)):
        if variable.recorded is None or variable.recorded.dtype.kind not in "biuf":
            continue
        rows, weights = present[indices], reference.weights[present[indices]]
        is_scalar = variable.recorded.size == variable.size
        values = variable.recorded.flat[positions] if is_scalar else variable.recorded
        if not (values % 1.0).any():
            densities = find_positive_scores(rows)
            if undecided := [name for name in unknown if name not in densities]:
                _require_one_measure(densities, undecided)
                reasons.append("the data are whole numbers")
            continue
        for value in _find_spikes(values, weights) if is_scalar else ():
            frequency = weights[values == value].sum() / weights.sum()
            spike = f"{frequency:.0%} of the data equal {format_number(value)}"
            masses = [
                name for name, x in estimates.items() if _may_have_mass(x, rows[values == value], frequency)
            ]
            densities = [name for name in estimates if name not in masses]
            _require_one_measure(densities, masses, f"appears to be a density, although {spike}")
            reasons += [spike] if masses else []
    return f"{_ASSUMPTION}: {reasons[0]}, so they could be either." if reasons else ""


def _find_spikes(values: np.ndarray, weights: np.ndarray) -> list[float]:
    """Return the minimum and the maximum of `values`, each only if it is far more frequent than the others."""
    distinct, codes = np.unique(values, return_inverse=True)
    counts = np.bincount(codes, weights)
    return [distinct[end] for end in (0, -1) if counts[end] > _MIN_SPIKE_RATIO * counts[1:-1].max(initial=1)]


def _may_have_mass(estimate: Estimate, rows: np.ndarray, frequency: float) -> bool:
    """Return whether the scores of `rows`, a spike with this relative `frequency`, can be log probabilities."""
    observations, scores = estimate.observations, estimate.pointwise.flat[rows]
    if observations.has_known_masses:
        has_mass = np.concatenate([v.masses.has_mass for v in observations.variables if v.masses is not None])
        return observations.has_events or bool(has_mass[rows].any())
    if scores.max() > _MAX_LOG_PROBABILITY:
        return False
    return bool(np.average(np.exp(scores), weights=estimate.weights[rows]) > frequency / _MAX_MISCALIBRATION)


def _require_one_measure(densities: list[str], probabilities: list[str], reason: str = _ABOVE_ZERO) -> None:
    if densities and probabilities:
        raise MeasureError(
            f"The log likelihood of `{densities[0]}` {reason}. That is not comparable with the probabilities that "
            f"`{probabilities[0]}` may give.",
            ATTACH_MODELS,
        )
