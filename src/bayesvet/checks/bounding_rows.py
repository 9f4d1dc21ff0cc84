"""Rows that bound a parameter's support, such as the maximum in Uniform(0, theta). PSIS cannot leave them out."""

import numpy as np

from bayesvet.distributions.supports import get_bounds
from bayesvet.fits.fit import Fit
from bayesvet.models.implied_bounds import find_bounding_rows, find_implied_supports
from bayesvet.models.model import Model

_MAX_TESTED_ROW_COUNT = 200  # rows of one variable; if more lie on a bound, each is taken to set it alone


def find_sole_bounding_rows(fit: Fit) -> dict[str, np.ndarray]:
    """Return for each observed variable a mask of the rows that alone set a bound: untied, of weight at most 1."""
    if "bounding rows" not in fit.cache:
        model = fit.require_model("Leaving out rows")
        masks = find_bounding_rows(model, fit.parameter_draws)
        for name, mask in masks.items():
            observed = model.observed[name]
            mask &= observed.powers > 0
            if 1 < mask.sum() <= _MAX_TESTED_ROW_COUNT:
                bounds = _serialise_bounds(model)
                for row in np.flatnonzero(mask):
                    retained = np.ones(mask.shape) if observed.mask is None else observed.mask.copy()
                    retained.flat[row] = 0
                    mask.flat[row] = _serialise_bounds(model.with_mask({name: retained})) != bounds
            mask &= observed.powers <= 1
        fit.cache["bounding rows"] = masks
    return fit.cache["bounding rows"]


def _serialise_bounds(model: Model) -> dict[str, list[bytes]]:
    supports = find_implied_supports(model)
    return {name: [end.value.tobytes() for end in get_bounds(support)] for name, support in supports.items()}
