"""A test of uniformity for PIT values and calibration ranks, with simultaneous bands for their ECDF.

Säilynoja, Bürkner and Vehtari (2022), "Graphical test for discrete uniformity and its applications in
goodness-of-fit evaluation and multiple sample comparison", Statistics and Computing 32, 32.

Of n independent uniform values, the number at or below z is Binomial(n, z). The statistic gamma is the
smallest two-sided tail probability of these counts over a grid of z. Its distribution is computed exactly,
not simulated, at a cost that grows with the square root of n.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.errors import DataError, OptionError

GRID_INTERVALS = 100

# Below this gamma, one minus the coverage is lost in rounding, and the Bonferroni bound is reported.
_MIN_GAMMA = 1e-8


class UniformityTest(NamedTuple):
    """The test's `p_value`, and the `ecdf` of the `size` values on a `grid` that runs from 0 to 1."""

    p_value: float
    grid: np.ndarray
    ecdf: np.ndarray
    size: int

    def band(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """Return simultaneous limits that contain the ECDF of a uniform sample with probability at least `level`.

        The ECDF leaves the band when `p_value` is under 1 - `level`.
        """
        if not (isinstance(level, float) and 0 < level < 1):
            raise OptionError(f"`level` is {level!r}: it must lie between 0 and 1, such as 0.95.")
        lower, upper = _find_band(self.size, tuple(self.grid.tolist()), level)
        return lower / self.size, upper / self.size


def check_uniformity(values: ArrayLike) -> UniformityTest:
    """Test whether independent `values` of any shape are uniform on [0, 1]."""
    sample = _validate_sample(values, "values", 1)
    interval_count = int(np.clip(sample.size, 10, GRID_INTERVALS))
    grid = np.arange(interval_count + 1) / interval_count
    return _test_counts(np.searchsorted(np.sort(sample), grid[1:], side="right"), grid)


def check_rank_uniformity(ranks: ArrayLike, max_rank: int) -> UniformityTest:
    """Test whether independent `ranks` are uniform on the integers 0, 1, ..., `max_rank`.

    The rank r maps to (r + 1) / (`max_rank` + 1), and the grid contains only such points.
    """
    if max_rank < 1:
        raise OptionError(f"`max_rank` is {max_rank}: ranks must be among at least 1 draw.")
    sample = _validate_sample(ranks, "ranks", max_rank)
    if (sample % 1).any():
        raise DataError(f"`ranks` has the value {sample[sample % 1 != 0][0]}: ranks must be integers.")
    cuts = np.unique(np.round(np.linspace(0, max_rank + 1, GRID_INTERVALS + 1)))
    return _test_counts(np.searchsorted(np.sort(sample), cuts[1:], side="left"), cuts / (max_rank + 1))


def _validate_sample(values: ArrayLike, name: str, maximum: int) -> np.ndarray:
    sample = np.asarray(values, dtype=np.float64).ravel()
    if not sample.size:
        raise DataError(f"`{name}` is empty: the test needs at least one value.")
    outside = np.flatnonzero(~((sample >= 0) & (sample <= maximum)))
    if outside.size:
        raise DataError(
            f"`{name}[{outside[0]}]` is {sample[outside[0]]}, but must lie between 0 and {maximum}. "
            "Remove missing values."
        )
    return sample


def _test_counts(counts: np.ndarray, grid: np.ndarray) -> UniformityTest:
    """Run the test on the cumulative `counts` at each point of `grid` after 0."""
    size, inner = int(counts[-1]), grid[1:-1]
    tails = _BinomialTails.tabulate(size, inner)
    gamma = 2 * float(tails.get_min_tail(counts[:-1]).min())
    if gamma < _MIN_GAMMA:
        p_value = gamma * len(inner)
    else:  # The tolerance includes counts that are as extreme as the observed one up to rounding.
        p_value = 1 - _compute_coverage(size, grid, *tails.find_limits(gamma * (1 + 1e-9)))
    return UniformityTest(min(max(p_value, 0.0), 1.0), grid, np.append(0, counts) / size, size)


class _BinomialTails(NamedTuple):
    """Pr(X <= count) and Pr(X >= count) for X ~ Binomial(size, z), as (z, count), from `min_count` upward."""

    size: int
    min_count: np.ndarray
    cdf: np.ndarray
    survival: np.ndarray

    @classmethod
    def tabulate(cls, size: int, z: np.ndarray) -> _BinomialTails:
        """Tabulate the tails. By Hoeffding's inequality, omitted counts have probability under exp(-72) = 1e-31."""
        width = min(2 * math.ceil(6 * math.sqrt(size)) + 1, size + 1)
        min_count = np.clip(np.round(size * z).astype(np.int64) - width // 2, 0, size + 1 - width)
        counts = min_count[:, None] + np.arange(width - 1)
        ratios = (size - counts) / (counts + 1) * (z / (1 - z))[:, None]  # of successive probabilities
        logs = np.pad(np.log(ratios).cumsum(axis=1), ((0, 0), (1, 0)))
        mass = np.exp(logs - logs.max(axis=1, keepdims=True))
        mass /= mass.sum(axis=1, keepdims=True)
        return cls(size, min_count, mass.cumsum(axis=1), mass[:, ::-1].cumsum(axis=1)[:, ::-1])

    def get_min_tail(self, counts: np.ndarray) -> np.ndarray:
        """Return the smaller tail probability of `counts` at each z, clipping them to the tabulated range."""
        index = np.arange(len(counts)), np.clip(counts - self.min_count, 0, self.cdf.shape[1] - 1)
        return np.minimum(self.cdf[index], self.survival[index])

    def find_limits(self, gamma: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the minimum and maximum counts whose tails exceed `gamma` / 2: at 0, at each z, and at 1."""
        lower = self.min_count + (self.cdf <= gamma / 2).sum(axis=1)
        upper = self.min_count + (self.survival > gamma / 2).sum(axis=1) - 1
        return np.r_[0, lower, self.size], np.r_[0, upper, self.size]


def _compute_coverage(size: int, grid: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> float:
    """Return the probability that all cumulative counts of a uniform sample lie within their limits.

    The counts in the grid's intervals are independent Poisson variables, conditioned on summing to n. So
    the distribution of the running count, among paths still within the limits, advances by a convolution.
    """
    if (lower > upper).any():
        return 0.0
    mass = np.ones(1)
    for point, mean in enumerate(size * np.diff(grid), start=1):
        increments = range(lower[point] - upper[point - 1], upper[point] - lower[point - 1] + 1)
        mass = _convolve_valid(_compute_poisson_pmf(increments, mean), mass)
    return float(mass[0] / _compute_poisson_pmf(range(size, size + 1), size)[0])


def _compute_poisson_pmf(counts: range, mean: float) -> np.ndarray:
    support = np.arange(max(counts.start, 0), counts.stop)
    log_first = support[0] * math.log(mean) - mean - math.lgamma(support[0] + 1)
    mass = np.zeros(len(counts))
    mass[-len(support) :] = np.exp(np.append(log_first, np.log(mean / support[1:])).cumsum())
    return mass


def _convolve_valid(longer: np.ndarray, shorter: np.ndarray) -> np.ndarray:
    if len(shorter) < 500:
        return np.convolve(longer, shorter, "valid")
    fft_length = 1 << len(longer).bit_length()
    circular = np.fft.irfft(np.fft.rfft(longer, fft_length) * np.fft.rfft(shorter, fft_length), fft_length)
    return circular[len(shorter) - 1 : len(longer)]


@lru_cache(maxsize=32)
def _find_band(size: int, points: tuple[float, ...], level: float) -> tuple[np.ndarray, np.ndarray]:
    """Find the narrowest limits with coverage `level`, by bisection on gamma upward from the Bonferroni value."""
    grid = np.array(points)
    tails = _BinomialTails.tabulate(size, grid[1:-1])
    low_gamma, high_gamma = (1 - level) / len(grid), 1.0
    for _ in range(16):
        gamma = (low_gamma * high_gamma) ** 0.5
        if _compute_coverage(size, grid, *tails.find_limits(gamma)) >= level:
            low_gamma = gamma
        else:
            high_gamma = gamma
    return tails.find_limits(low_gamma)
