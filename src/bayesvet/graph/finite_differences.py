"""Derivatives of arrays that were computed outside the graph, by one-sided Richardson extrapolation.

A spline has no third derivative at a knot, and `maximum` no first. Each side of a point is therefore extrapolated by
itself, from five steps at a time, which is exact for a quintic. Each element takes the most accurate estimate.
"""

import numpy as np

WINDOW_LENGTH = 5
TOLERANCE = 5e-11
_MIN_KINK = 1e-6
_ROUNDING_MULTIPLIER = 8 * np.finfo(float).eps


def list_offsets(scale: float, exponents: range) -> np.ndarray:
    """Return 0, then the steps `scale` / 2^exponent rounded to powers of 2, then their negatives."""
    steps = 2.0 ** (np.floor(np.log2(scale)) - np.array(exponents))
    return np.concatenate([[0.0], steps, -steps])


def differentiate_stencil(
    values: np.ndarray, offsets: np.ndarray, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the derivative at offset 0, and an estimate of its error, each (row, column).

    A kink has its derivative from the right.

    Args:
        values: (offset, row, column), NaN where a point is outside the function's domain.
        offsets: (offset, row), in the order of `list_offsets`.
        scale: the distance over which the values typically change by their own size.
    """
    (right, right_error), (left, left_error) = (
        _extrapolate_side(values[0], values[side], offsets[side, :, None])
        for side in np.split(np.arange(1, len(values)), 2)
    )
    sizes = np.abs(values[0]) / scale + np.maximum(np.abs(left), np.abs(right))
    is_kink = (right_error <= TOLERANCE * sizes) & (np.abs(left - right) > _MIN_KINK * sizes)
    is_right = is_kink | (right_error <= left_error)
    return np.where(is_right, right, left), np.where(is_right, right_error, left_error)


def _extrapolate_side(
    centre: np.ndarray, values: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the best extrapolation to a step of 0, by Neville's algorithm, and its error. That is inf if none is."""
    with np.errstate(all="ignore"):
        estimates = lower_order = (values - centre) / steps
        for order in range(1, WINDOW_LENGTH):
            lower_order, ratios = estimates[1:], steps[:-order] / steps[order:]
            estimates = lower_order + (lower_order - estimates[:-1]) / (ratios - 1)
        errors = np.abs(estimates - lower_order) + _ROUNDING_MULTIPLIER * np.abs(
            centre / steps[WINDOW_LENGTH - 1 :]
        )
    derivative, error = np.zeros(centre.shape), np.full(centre.shape, np.inf)
    for estimate, estimate_error in zip(estimates, errors, strict=True):
        is_better = (estimate_error < error) & (error > TOLERANCE * np.abs(derivative))
        np.copyto(derivative, estimate, where=is_better)
        np.copyto(error, estimate_error, where=is_better)
    return derivative, error
