"""Maps intervals of the recorded response to the scale of the values that a model observes."""

import numpy as np

from bayesvet.models.metadata import Transformation
from bayesvet.models.model import Model
from bayesvet.models.variables import Observed

_BISECTION_COUNT = 70
# Each function, and the logarithm of its derivative.
_STANDARD_FUNCTIONS: tuple[tuple[Transformation, Transformation], ...] = (
    (np.positive, np.zeros_like),
    (np.log, lambda y: -np.log(y)),
    (np.log1p, lambda y: -np.log1p(y)),
    (np.sqrt, lambda y: -np.log(4 * y) / 2),
)


def fit_affine_map(x: np.ndarray, y: np.ndarray) -> tuple[float, float] | None:
    """Return (intercept, slope) if y = intercept + slope * x holds to rounding with a nonzero slope, else None."""
    low, high = np.argmin(x), np.argmax(x)
    if not (np.isfinite(x).all() and x[low] < x[high] and y[low] != y[high]):
        return None
    slope = (y[high] - y[low]) / (x[high] - x[low])
    intercept = y[low] - slope * x[low]
    is_exact = np.allclose(intercept + slope * x, y, rtol=0, atol=1e-6 * abs(y[high] - y[low]))
    return (float(intercept), float(slope)) if is_exact else None


def find_direction(observed: Observed) -> int:
    """Return 1 if `value` increases with `original` across the rows, -1 if it decreases, and otherwise 0."""
    if observed.original is None:
        return 1
    if observed.original.shape != observed.value.shape:
        return 0
    signs = np.sign(np.diff(observed.value.ravel()[np.argsort(observed.original.ravel())]))
    return int(np.sign(signs.sum())) if abs(signs.sum()) == np.abs(signs).sum() else 0


def transform_bounds(model: Model, name: str, bounds: np.ndarray) -> np.ndarray:
    """Return `bounds` (2, row) around the recorded values of `name` as increasing bounds around its `value`.

    A bound is NaN where the transformation is unknown, or is not monotone between the bound and the value. A bound
    outside the domain of the transformation becomes infinite.
    """
    observed = model.observed[name]
    if observed.original is None:
        return bounds
    if observed.original.shape != observed.value.shape:
        return np.full_like(bounds, np.nan)
    recorded, value = observed.original.ravel(), observed.value.ravel()
    infinities = np.array([[-np.inf], [np.inf]])
    with np.errstate(all="ignore"):
        if function := model.metadata.responses[name].transformation or _identify_transformation(observed):
            step = 1e-6 * np.where(recorded == 0, np.ptp(recorded), np.abs(recorded))
            direction = np.sign(np.nansum(np.sign(function(recorded + step) - value)))
            mapped = np.array([function(bound) for bound in bounds])
            mapped = np.where(np.isnan(mapped) & ~np.isnan(bounds), direction * infinities, mapped)
        else:
            direction, mapped = find_direction(observed), np.full_like(bounds, np.nan)
        mapped = np.where(np.isinf(bounds), direction * bounds, np.where(bounds == recorded, value, mapped))
        mapped = mapped[::-1] if direction < 0 else mapped
        return np.where((mapped[0] <= value) & (value <= mapped[1]), mapped, np.nan)


def invert_transformation(model: Model, observed: Observed, targets: np.ndarray) -> np.ndarray:
    """Return the recorded values that the formula of `observed` maps to `targets`, none of which is below its value."""
    function, recorded = model.metadata.responses[observed.name].transformation, observed.original
    assert function is not None and recorded is not None
    low, high = np.zeros(recorded.shape), np.full(recorded.shape, np.inf)  # distances from `recorded`
    with np.errstate(all="ignore"):
        for _ in range(_BISECTION_COUNT):
            middle = np.where(np.isinf(high), 16 * low + np.ptp(recorded), (low + high) / 2)
            is_short = function(recorded + find_direction(observed) * middle) < targets
            low, high = np.where(is_short, (middle, high), (low, middle))
    return recorded + find_direction(observed) * high


def _identify_transformation(observed: Observed) -> Transformation | None:
    """Return an affine map of a standard function that gives `value` and `log_jacobian` in every row, else None."""
    assert observed.original is not None
    if observed.log_jacobian is None:
        return None
    recorded, log_jacobian = observed.original.ravel(), np.broadcast_to(observed.log_jacobian, observed.shape)
    for function, log_derivative in _STANDARD_FUNCTIONS:
        if affine_map := fit_affine_map(function(recorded), observed.value.ravel()):
            intercept, slope = affine_map
            expected = np.log(abs(slope)) + log_derivative(recorded)
            is_discrete = observed.distribution.support.discrete
            if is_discrete or np.allclose(expected, log_jacobian.ravel(), atol=1e-6):
                return lambda y: intercept + slope * function(y)
    return None
