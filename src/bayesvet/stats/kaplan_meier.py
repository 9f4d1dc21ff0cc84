"""The Kaplan-Meier estimate of a survival function, for many data sets at once."""

import numpy as np


def estimate_kaplan_meier(
    times: np.ndarray, is_censored: np.ndarray, grid: np.ndarray, entries: np.ndarray | None = None
) -> np.ndarray:
    """Return S(t) = prod over events at or before t of (1 - 1 / number at risk), as (data set, point of `grid`).

    Args:
        times, is_censored: arrays (data set, row). An event precedes a censoring at the same time.
        entries: for delayed entry, the time from which each row is at risk.
    """
    origin = min(times.min(), grid.min())
    # The lowest bit of each non-negative double carries its status through the sort.
    keys = np.sort((times - origin).view(np.int64) & ~1 | is_censored, axis=-1)
    ordered, row_count = (keys & ~1).view(np.float64), times.shape[-1]
    at_risk = np.arange(row_count, 0, -1)
    if entries is not None:
        starts = (np.sort(np.maximum(entries - origin, 0)).view(np.int64) & ~1).view(np.float64)
        at_risk = np.searchsorted(starts, ordered, side="right") - np.arange(row_count)
    survival = np.ones((len(times), row_count + 1))
    np.cumprod(1 - (1 - (keys & 1)) / np.maximum(at_risk, 1), axis=-1, out=survival[:, 1:])
    counts = np.array([row.searchsorted(grid - origin, side="right") for row in ordered])
    return np.take_along_axis(survival, counts, axis=-1)
