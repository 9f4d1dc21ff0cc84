"""Finds chains that warm-up has left in a region of negligible posterior mass, and restarts them from others."""

import numpy as np

from bayesvet.fits.state import State
from bayesvet.inference.collector import Window


def find_stuck_chains(state: State, window: Window) -> np.ndarray:
    """Return a mask of the chains far below the best in both log density and log mass (density times volume).

    A second mode of low density and large volume therefore keeps its chains.
    """
    mean_lp = np.nan_to_num(window.stats["lp"].mean(axis=1), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
    margin = 15 + 6 * np.sqrt(state.positions.shape[1] / 2)
    is_stuck = mean_lp < mean_lp.max() - margin
    if not is_stuck.any():
        return is_stuck
    assert window.gradients is not None
    with np.errstate(all="ignore"):
        sd = window.positions.std(axis=1)
        widths = np.fmin(np.sqrt(sd / window.gradients.std(axis=1)), np.maximum(10 * sd, state.metric.scale))
        log_mass = mean_lp + np.log(np.where(widths > 0, widths, state.metric.scale)).sum(axis=1)
    return is_stuck & (log_mass < log_mass[~is_stuck].max() - margin)


def replace_chains(is_replaced: np.ndarray, state: State, window: Window) -> None:
    source_chains = np.resize(np.flatnonzero(~is_replaced), is_replaced.sum())
    for array in (state.positions, state.step_sizes, window.positions, window.gradients, window.stats["lp"]):
        if array is not None:
            array[is_replaced] = array[source_chains]
