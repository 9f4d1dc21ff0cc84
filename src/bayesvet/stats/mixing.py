"""R-hat and effective sample size of rows laid out (row, chain, draw), before any rank transformation.

Equation numbers are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), "Rank-normalization,
folding, and localization", Bayesian Analysis 16, 667-718.
"""

import math

import numpy as np

from bayesvet.runtime.numba_cache import native

# Above about this many lags, one FFT is cheaper than a dot product per lag.
_MAX_DIRECT_LAGS = 96


def split_chains(rows: np.ndarray) -> np.ndarray:
    """Split each chain into two halves, dropping the middle draw of an odd length."""
    row_count, chain_count, draw_count = rows.shape
    if draw_count % 2:
        rows = np.delete(rows, draw_count // 2, axis=2)
    return rows.reshape(row_count, 2 * chain_count, draw_count // 2)


def compute_rhat_and_ess(halves: np.ndarray, *, with_ess: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Compute R-hat = sqrt(var+ / W) (equation 4) and ESS = S / tau (equation 11) of split chains.

    Both are NaN for a constant row. R-hat needs two draws per half chain and the ESS three. `halves` is
    used as scratch space if it is a contiguous float64 array.
    """
    row_count, chain_count, draw_count = halves.shape
    undefined = np.full(row_count, np.nan)
    if draw_count < 2:
        return undefined, undefined
    centred = np.ascontiguousarray(halves, dtype=np.float64)
    within, var_plus = np.empty(row_count), np.empty(row_count)
    lag_count = 2 * (max(draw_count - 4, 0) // 2 + 1) if with_ess and draw_count >= 3 else 0
    rho = np.zeros((row_count, min(lag_count, _MAX_DIRECT_LAGS)))
    _fill_autocorrelations(centred, within, var_plus, rho)
    rhat = np.sqrt(var_plus / within)
    if not lag_count:
        return rhat, undefined

    tau = _compute_autocorrelation_time(rho)
    if lag_count > _MAX_DIRECT_LAGS:
        slow_rows = np.flatnonzero(rho[:, -2] + rho[:, -1] > 0)
        if slow_rows.size:
            covariance = compute_autocovariance(centred[slow_rows], pooled=True)[:, :lag_count]
            rho = 1 - (within[slow_rows, None] - covariance) / var_plus[slow_rows, None]
            tau[slow_rows] = _compute_autocorrelation_time(rho)
    size = chain_count * draw_count
    return rhat, np.where(var_plus > 0, size / np.maximum(tau, 1 / np.log10(size)), np.nan)


def compute_split_ess(rows: np.ndarray) -> np.ndarray:
    """Compute the ESS of the mean of each row from split chains. Float64 `rows` may be overwritten."""
    return compute_rhat_and_ess(split_chains(rows))[1]


def compute_autocovariance(centred: np.ndarray, *, pooled: bool) -> np.ndarray:
    """Compute the autocovariance at every lag by FFT, with divisor N; average over chains if `pooled`."""
    draw_count = centred.shape[-1]
    step = 1 << max(draw_count.bit_length() - 2, 0)
    fft_length = math.ceil(2 * draw_count / step) * step  # At least 2N, with small prime factors.
    spectrum = np.fft.rfft(centred, fft_length)
    power = spectrum.real**2 + spectrum.imag**2
    return np.fft.irfft(power.mean(axis=1) if pooled else power, fft_length)[..., :draw_count] / draw_count


def _compute_autocorrelation_time(rho: np.ndarray) -> np.ndarray:
    """Compute tau from `rho` (row, lag) by Geyer's initial monotone sequence (equations 12 and 13).

    Sums of adjacent lags are accumulated up to the first non-positive one, each capped by its predecessor. As
    in Stan and R's posterior, the next even lag is added once, which reduces variance for antithetic chains.
    """
    rho[:, 0] = 1
    pairs = rho[:, ::2] + rho[:, 1::2]
    is_terminal = ~(pairs > 0)
    is_terminal[:, -1] = True
    end, row = is_terminal.argmax(axis=1), np.arange(len(rho))
    is_included = np.arange(pairs.shape[1]) < end[:, None]
    pair_total = np.minimum.accumulate(pairs, axis=1).sum(axis=1, where=is_included)
    last_even = rho[row, 2 * end]
    last_even = np.where(pairs[row, end] >= 0, last_even, np.maximum(last_even, 0))
    return -1 + 2 * np.where(end > 0, pair_total, 1) + last_even


@native(fastmath={"reassoc", "contract"})
def _fill_autocorrelations(
    halves: np.ndarray, within: np.ndarray, var_plus: np.ndarray, rho: np.ndarray
) -> None:
    """Centre each chain in place, and fill in W, var+ (equation 3) and rho (equation 10) for each row.

    A row of `rho` is filled only up to the first pair of lags whose sum is not positive.
    """
    row_count, chain_count, draw_count = halves.shape
    for row in range(row_count):
        # The within-chain and between-chain sums of squares, the latter by Welford's algorithm.
        within_ss = grand_mean = between_ss = 0.0
        for chain in range(chain_count):
            values = halves[row, chain]
            first, offset = values[0], 0.0
            for draw in range(draw_count):  # Subtracting `first` makes a constant chain exactly zero.
                offset += values[draw] - first
            mean = first + offset / draw_count
            for draw in range(draw_count):
                values[draw] -= mean
                within_ss += values[draw] * values[draw]
            delta = mean - grand_mean
            grand_mean += delta / (chain + 1)
            between_ss += delta * delta * chain / (chain + 1)
        within[row] = within_ss / (chain_count * (draw_count - 1))
        var_plus[row] = within_ss / (chain_count * draw_count) + between_ss / (chain_count - 1)

        previous = 1.0
        for lag in range(1, rho.shape[1]):
            product_sum = 0.0
            for chain in range(chain_count):
                values, lagged = halves[row, chain], halves[row, chain, lag:]
                for draw in range(draw_count - lag):
                    product_sum += values[draw] * lagged[draw]
            rho[row, lag] = 1 - (within[row] - product_sum / (chain_count * draw_count)) / var_plus[row]
            if lag % 2 == 1 and not previous + rho[row, lag] > 0:
                break
            previous = rho[row, lag]
