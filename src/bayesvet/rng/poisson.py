"""Vectorised Poisson sampling by inversion, with one mean per draw. It is several times as fast as NumPy's."""

import numpy as np

from bayesvet.runtime.numba_cache import native

MAX_INVERSION_MEAN = 64.0  # inversion takes time linear in the mean, so NumPy draws larger ones
_MAX_COUNT = 200  # reached only if rounding keeps the CDF below the uniform draw
_TILE_SIZE = 128


def sample_poisson(rng: np.random.Generator, mean: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Return Poisson draws of shape `size` as floats. `mean` must be in the range that NumPy accepts."""
    means = np.broadcast_to(mean, size).ravel()
    is_large = means >= MAX_INVERSION_MEAN
    small_means = np.where(is_large, 0.0, means)
    counts = np.zeros(len(means))
    _invert_cdf(small_means, np.exp(-small_means), rng.random(len(means)), counts)
    fallback = np.flatnonzero(is_large | (counts == _MAX_COUNT))
    counts[fallback] = rng.poisson(means[fallback])
    return counts.reshape(size)


@native()
def _invert_cdf(means: np.ndarray, masses: np.ndarray, uniforms: np.ndarray, counts: np.ndarray) -> None:
    """Subtract the probabilities of 0, 1, 2, ... from each uniform until it is negative, one tile at a time."""
    for start in range(0, len(means), _TILE_SIZE):
        tile = slice(start, start + _TILE_SIZE)
        mean, mass, residual, count = means[tile], masses[tile], uniforms[tile], counts[tile]
        for k in range(1, _MAX_COUNT + 1):
            active_count = 0
            for i in range(len(mean)):
                residual[i] -= mass[i]
                is_active = residual[i] >= 0
                count[i] += 1.0 if is_active else 0.0
                mass[i] = mass[i] * mean[i] * (1 / k) if is_active else 0.0
                active_count += is_active
            if not active_count:
                break
