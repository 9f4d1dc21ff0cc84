"""Stationary autoregressive processes, parameterised by their partial autocorrelations.

Any partial autocorrelations in (-1, 1) give a stationary process (Barndorff-Nielsen and Schou 1973). If p = 1, or no
series has a gap, each value depends on the p rows before it alone, and the precision matrix is banded. Otherwise the
missing times are integrated out by the Kalman filter.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.distributions.serial.kalman import Recurrence, run_filter, run_smoother
from bayesvet.distributions.serial.process import Conditional, SerialProcess, SeriesLayout, recompute_rows
from bayesvet.distributions.supports import POSITIVE, Interval
from bayesvet.graph.node import Node, Shape, as_node
from bayesvet.graph.ops.elementwise import sqrt, square
from bayesvet.graph.ops.structure import concatenate

type Array = Any  # a graph node or an array: the algebra is the same for both

CORRELATION = Interval(-1, 1)


def run_durbin_levinson(partials: Array) -> tuple[Array, Array]:
    """Return the best linear predictors from 0, 1, ..., p lags of a process of variance 1 with `partials` (..., p).

    The results are the coefficients (..., p + 1, p), padded with zeros, and the residual variances (..., p + 1).
    """
    lags = np.arange(partials.shape[-1])
    coefficients, variances = [0 * partials], [1 + 0 * partials[..., 0]]
    for k in range(len(lags)):
        reflected = coefficients[-1][..., np.maximum(k - 1 - lags, 0)] * (1.0 * (lags < k))
        coefficients.append(coefficients[-1] + partials[..., k, None] * (1.0 * (lags == k) - reflected))
        variances.append(variances[-1] * (1 - partials[..., k] ** 2))
    return np.stack(coefficients, -2), np.stack(variances, -1)


def _raise_to_powers(base: Array, exponents: np.ndarray) -> Array:
    """Return `base ** exponents`. Whole `exponents` use repeated squaring, which is smooth for a `base` <= 0."""
    if (exponents % 1).any():
        return np.exp(exponents * np.log(base))
    result, remaining = np.ones(len(exponents)), exponents.astype(np.int64)
    while remaining.any():
        result, base, remaining = result * np.where(remaining % 2, base, 1.0), base * base, remaining // 2
    return result


class Autoregression(SerialProcess):
    """The AR(p) process with the partial autocorrelations `partials` and the stationary standard deviation `sd`.

    The times of `layout` are in steps. They differ by whole numbers, unless p = 1 and the autocorrelation is positive.
    """

    def __init__(self, partials: ArrayLike, layout: SeriesLayout, sd: ArrayLike = 1.0) -> None:
        self.partials = self.argument("partials", partials, CORRELATION, ndim=1)
        self.sd = self.argument("sd", sd, POSITIVE)
        self.layout = layout

    @property
    def lag_count(self) -> int:
        return int(self.partials.shape[-1])

    @property
    def is_banded(self) -> bool:
        return self.lag_count == 1 or not (self.layout.gaps > 1).any()

    def build_grid(self) -> tuple[Autoregression, np.ndarray]:
        """Return a banded process whose rows are sorted and include those of this one, and their indices in it."""
        layout = self.layout
        grid, indices = (
            (layout.select_rows(layout.order), layout.ranks) if self.is_banded else layout.fill_gaps()
        )
        return self.with_layout(grid), indices

    def _tabulate_predictors(self, partials: Array) -> tuple[Array, Array, np.ndarray]:
        """Return the distinct coefficients and variances (for `sd` = 1) of a banded process, and each row's entry."""
        if self.lag_count > 1 or np.isin(self.layout.gaps, (0, 1)).all():
            return *run_durbin_levinson(partials), np.minimum(self.layout.positions, self.lag_count)
        gaps, entries = np.unique(self.layout.gaps, return_inverse=True)
        correlations = _raise_to_powers(partials, gaps) * (1.0 * (gaps > 0))
        return correlations[..., None], 1 - correlations**2, entries

    def build_recurrence(self) -> Recurrence:
        """Return the recurrence of a process from `build_grid`."""
        coefficients, variances, entries = self._tabulate_predictors(self.partials)
        return Recurrence(as_node(coefficients)[entries], (square(self.sd) * variances)[entries])

    def _expand_to_grid(
        self, x: Node, is_known: np.ndarray
    ) -> tuple[tuple[Recurrence, Node, np.ndarray], np.ndarray]:
        """Return the arguments of the Kalman filter, and the index of each row in its results."""
        grid, indices = self.build_grid()
        rows = np.full(len(grid.layout), len(x))
        rows[indices[is_known]] = np.flatnonzero(is_known)
        return (grid.build_recurrence(), concatenate([x, np.zeros(1)])[rows], rows < len(x)), indices

    def condition_on_past(self, x: Node, is_known: np.ndarray) -> Conditional:
        if not is_known.any():
            return Conditional(as_node(0.0), self.sd)
        if not is_known.all():
            rows, indices = np.flatnonzero(is_known), np.maximum(np.cumsum(is_known) - 1, 0)
            known = self.with_layout(self.layout.select_rows(rows))
            mean, sd = known.condition_on_past(x[rows], is_known[rows])
            return Conditional(mean[indices], sd[indices])
        if not self.is_banded:
            arguments, indices = self._expand_to_grid(x, is_known)
            means, variances, _ = run_filter(*arguments)
            return Conditional(means[indices], sqrt(variances[indices]))
        coefficients, variances, entries = self._tabulate_predictors(self.partials)
        terms = (
            coefficients[:, k][entries] * x[self.layout.shift_rows(-1 - k)] for k in range(self.lag_count)
        )
        return Conditional(sum(terms, as_node(0.0)), (self.sd * sqrt(variances))[entries])

    def condition_on_others(self, x: Node, is_known: np.ndarray) -> Conditional:
        """For the precision Q, row i has the mean x_i - (Qx)_i / Q_ii and the variance 1 / Q_ii."""
        if not (self.is_banded and is_known.all()):
            arguments, indices = self._expand_to_grid(x, is_known)
            mean, sd = run_smoother(*arguments)
            return Conditional(mean[indices], sd[indices])
        coefficients, variances, entries = self._tabulate_predictors(self.partials)
        # Q = W'W, where the row of W at time t has whitening[entries[t], k] in the column of time t - k.
        whitening = concatenate([np.ones((len(variances), 1)), -coefficients], 1) / sqrt(variances)[:, None]
        lags = range(self.lag_count + 1)
        band: dict[int, Node] = {}
        for k in lags:
            later_entries = entries[self.layout.shift_rows(k)]
            for j in lags:
                band[k - j] = band.get(k - j, 0.0) + (whitening[:, k] * whitening[:, j])[later_entries]
        diagonal = band.pop(0)
        total = sum(
            entry * recompute_rows(x, self.layout.shift_rows(offset)) for offset, entry in band.items()
        )
        return Conditional(-total / diagonal, self.sd / sqrt(diagonal))

    def variance(self) -> Node:
        return square(self.sd)

    def sample(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        """Solve the recurrences of all draws as one banded triangular system."""
        from scipy.linalg.lapack import dtbtrs

        grid, indices = self.build_grid()
        partials = np.broadcast_to(self.partials, (*size[:-1], 1, self.lag_count)).reshape(-1, self.lag_count)
        coefficients, variances, entries = grid._tabulate_predictors(partials)
        noise = np.sqrt(variances)[:, entries] * rng.standard_normal((len(partials), len(entries)))
        rows = np.concatenate([-coefficients[..., ::-1], np.ones((*variances.shape, 1))], axis=-1)
        bands = rows.take(entries, axis=1).reshape(noise.size, -1)
        values, _ = dtbtrs(bands.T, noise.reshape(-1, 1), trans="T", diag="U")
        return self.sd * values.reshape(noise.shape)[:, indices].reshape(size)
