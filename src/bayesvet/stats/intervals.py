"""Central credible intervals of draws shaped (chain, draw, ...)."""

import numpy as np

from bayesvet.stats.row_blocks import map_rows


def compute_credible_interval(draws: np.ndarray, level: float) -> list[np.ndarray]:
    """Return the quantiles (1 - `level`) / 2 and (1 + `level`) / 2 of each quantity, as arrays of its shape."""
    probabilities = (1 - level) / 2, (1 + level) / 2
    return map_rows(lambda rows, _: list(np.quantile(rows, probabilities, axis=(1, 2))), draws)
