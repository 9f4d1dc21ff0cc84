"""Other samplers' statistics, under the names that ArviZ and bayesvet use."""

from collections.abc import Mapping

import numpy as np

_ALIASES = {
    "diverging": ("divergent__", "n_divergent__", "divergent", "is_divergent", "numerical_error"),
    "reached_max_treedepth": ("maxdepth_reached", "reached_max_tree_depth"),
    "tree_depth": ("treedepth__", "treedepth", "depth"),
    "n_steps": ("n_leapfrog__", "n_leapfrog", "num_steps", "tree_size"),
    "energy": ("energy__", "hamiltonian_energy"),
    "lp": ("lp__", "logp", "log_density"),
    "acceptance_rate": ("accept_stat__", "accept_stat", "mean_tree_accept", "accept_prob"),
    "step_size": ("stepsize__", "stepsize"),
}
_CANONICAL_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases}
_FLAG_NAMES = ("diverging", "reached_max_treedepth")


def normalise_stats(stats: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the statistics with one number for each draw. A flag with one value for each step method is their OR."""
    result = {}
    for stored_name, values in stats.items():
        name = _CANONICAL_NAMES.get(stored_name, stored_name)
        if values.dtype.kind not in "biuf" or values.ndim < 2 or (name != stored_name and name in stats):
            continue
        if name in _FLAG_NAMES:
            result[name] = np.asarray((values > 0).any(axis=tuple(range(2, values.ndim))))
        elif values.ndim == 2:
            result[name] = values
    return result
