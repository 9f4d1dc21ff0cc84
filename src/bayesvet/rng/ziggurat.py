"""Bulk normal sampling, several times as fast as NumPy's, for replicates of large data sets and for momenta.

The method is exact: Marsaglia and Tsang (2000), "The ziggurat method for generating random variables", Journal of
Statistical Software 5(8). Its bits come from Doty-Humphrey's SFC64 generator, as `numpy.random.SFC64` gives them.
"""

import math

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from bayesvet.runtime.numba_cache import native

LAYER_COUNT = 1024
TAIL_START = 4.038849846109504  # chosen so that the equal-area layers end exactly at the mode


def compute_layer_edges() -> np.ndarray:
    """Return the half widths of the layers under exp(-x² / 2), from the base layer (with the tail) up to 0."""
    height = math.exp(-(TAIL_START**2) / 2)
    area = TAIL_START * height + math.sqrt(math.pi / 2) * math.erfc(TAIL_START / math.sqrt(2))
    edges = [area / height, TAIL_START]
    for _ in range(LAYER_COUNT - 2):
        height += area / edges[-1]
        edges.append(math.sqrt(-2 * math.log(height)))
    return np.array([*edges, 0.0])


_EDGES = compute_layer_edges()
_HEIGHTS = np.exp(-(_EDGES**2) / 2)


def create_state(rng: Generator) -> np.ndarray:
    """Return an SFC64 state seeded from `rng`, which compiled code can advance without calling NumPy."""
    return rng.integers(2**64, size=4, dtype=np.uint64)


def sample_normal(rng: Generator, loc: ArrayLike, scale: ArrayLike, size: tuple[int, ...]) -> np.ndarray:
    """Return `loc` + `scale` * z of shape `size`, for independent standard normal z."""
    result = np.empty(size)
    next_normals(create_state(rng), result.reshape(-1))
    result *= np.asarray(scale)
    result += np.asarray(loc)
    return result


@native()
def next_bits(state: tuple) -> tuple:
    """Return 64 random bits and the next state."""
    a, b, c, counter = state
    bits = a + b + counter
    rotated = (c << np.uint64(24)) | (c >> np.uint64(40))
    return bits, (b ^ (b >> np.uint64(11)), c + (c << np.uint64(3)), rotated + bits, counter + np.uint64(1))


@native()
def _draw_uniform(state: tuple) -> tuple:
    """Return a uniform draw on (0, 1] and the next state."""
    bits, state = next_bits(state)
    return (np.int64(bits >> np.uint64(11)) + 1) * 2.0**-53, state


@native()
def _draw_point(state: tuple) -> tuple:
    """Return a layer (from the low bits), an abscissa in it (from the high 53), and the next state."""
    bits, state = next_bits(state)
    layer = bits & np.uint64(LAYER_COUNT - 1)
    return layer, (np.int64(bits) >> 11) * 2.0**-52 * _EDGES[layer], state


@native()
def _sample_wedge_or_tail(layer: int, z: float, state: tuple) -> tuple:
    """Complete a draw whose abscissa `z` is outside the rectangle that lies wholly under the density."""
    while abs(z) >= _EDGES[np.int64(layer) + 1]:
        u, state = _draw_uniform(state)
        if layer == 0:
            v, state = _draw_uniform(state)
            excess = -math.log(u) / TAIL_START
            if -2 * math.log(v) > excess * excess:
                return math.copysign(TAIL_START + excess, z), state
        elif (1 - u) * _HEIGHTS[layer] + u * _HEIGHTS[np.int64(layer) + 1] < math.exp(-z * z / 2):
            break
        else:
            layer, z, state = _draw_point(state)
    return z, state


@native(forceinline=True)
def next_uniform(state: np.ndarray) -> float:
    """Return a uniform draw on (0, 1], advancing `state` in place."""
    u, (state[0], state[1], state[2], state[3]) = _draw_uniform((state[0], state[1], state[2], state[3]))
    return u


@native(forceinline=True)
def next_normals(state: np.ndarray, result: np.ndarray) -> None:
    """Fill the vector `result` with standard normal draws, advancing `state` in place."""
    current = (state[0], state[1], state[2], state[3])
    for i in range(len(result)):
        layer, z, current = _draw_point(current)
        if abs(z) >= _EDGES[layer + np.uint64(1)]:
            z, current = _sample_wedge_or_tail(layer, z, current)
        result[i] = z
    state[0], state[1], state[2], state[3] = current
