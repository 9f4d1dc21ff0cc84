"""Effect size limits, under which a misfit is negligible for most purposes.

With enough rows every model is detectably wrong, so a tail probability alone cannot fail a check. The limits are
free of the data's units, and are at or under what Cohen (1988) calls a small effect. Each function takes the median
quantity of the data and of the replicates, and the data `y`. It returns the limit in words if they are within it.
"""

import math
from collections.abc import Callable

import numpy as np

type EffectSizeLimit = Callable[[float, float, np.ndarray], str | None]

_MAX_EXTREME_RATIO = 1.1
_MAX_STANDARDISED_SHIFT = 0.05


def compare_ratio(limit: float, observed: float, replicated: float, y: np.ndarray) -> str | None:
    is_within_limit = replicated != 0 and 1 / limit < observed / replicated < limit
    return f"under {limit - 1:.0%}" if is_within_limit else None


def compare_difference(limit: float, observed: float, replicated: float, y: np.ndarray) -> str | None:
    return f"under {limit:g}" if abs(observed - replicated) < limit else None


def compare_extremes(observed: float, replicated: float, y: np.ndarray) -> str | None:
    median = float(np.median(y))
    limit = compare_ratio(_MAX_EXTREME_RATIO, observed - median, replicated - median, y)
    return limit and f"{limit} of the distance from the median"


def compare_locations(observed: float, replicated: float, y: np.ndarray) -> str | None:
    robust_sd = float(np.ptp(np.quantile(y, [0.16, 0.84]))) / 2
    return _compare_shift(observed - replicated, min(float(y.std()), robust_sd or math.inf))


def compare_proportions(observed: float, replicated: float, y: np.ndarray) -> str | None:
    """Compare by Cohen's h, the difference of the arcsine-transformed proportions."""
    return _compare_shift(2 * (math.asin(math.sqrt(observed)) - math.asin(math.sqrt(replicated))), 1)


def _compare_shift(shift: float, sd: float) -> str | None:
    is_within_limit = abs(shift) < _MAX_STANDARDISED_SHIFT * sd
    return f"under {_MAX_STANDARDISED_SHIFT:g} standard deviations" if is_within_limit else None
