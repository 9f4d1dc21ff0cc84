"""Selection of the parameters to show in a plot of posterior draws."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.errors import DataError
from bayesvet.plots.arrays import select_largest, to_numeric
from bayesvet.results.formatting import format_count
from bayesvet.stats.row_blocks import to_draws_array

type Draws = Mapping[str, ArrayLike]
"""Arrays shaped (chain, draw, ...) by variable name."""

type Labels = Mapping[str, Sequence[str]] | None
"""For any variable, the full names of its elements in C order. The default is like `theta[0, 1]`."""

type NamedDraws = tuple[str, np.ndarray]
type Scorer = Callable[[np.ndarray], np.ndarray]

_BLOCK_SIZE = 2_000_000


class ScalarParameters:
    """The scalar elements of the variables in `draws`, indexed consecutively."""

    def __init__(self, draws: Draws, labels: Labels = None) -> None:
        self._arrays = {name: to_draws_array(values, name) for name, values in draws.items()}
        self._labels = labels or {}
        self.sizes = [int(np.prod(array.shape[2:])) for array in self._arrays.values()]
        self.count = sum(self.sizes)
        if not self.count:
            raise DataError("There is no parameter to plot; pass a dict of arrays shaped (chain, draw, ...).")
        self.shape = next(iter(self._arrays.values())).shape[:2]
        for (name, array), size in zip(self._arrays.items(), self.sizes, strict=True):
            if array.shape[:2] != self.shape:
                raise DataError(
                    f"`{name}` has {array.shape[:2]} chains and draws, but the first variable has {self.shape}; "
                    "pass draws from one fit."
                )
            if name in self._labels and len(self._labels[name]) != size:
                raise DataError(f"`{name}` has {size} elements but {len(self._labels[name])} labels.")

    def compute_scores(self, score: Scorer) -> np.ndarray:
        """Concatenate `score(block)` over blocks (chain, draw, element) of all elements."""
        step = max(1, _BLOCK_SIZE // int(np.prod(self.shape)))
        parts = []
        with np.errstate(all="ignore"):
            for array, size in zip(self._arrays.values(), self.sizes, strict=True):
                flat = array.reshape(*self.shape, size)
                for start in range(0, size, step):
                    parts.append(score(flat[..., start : start + step].astype(float, copy=False)))
        return np.concatenate(parts)

    def get_elements(self, indices: np.ndarray) -> list[NamedDraws]:
        """Return the name and draws (chain, draw) of the elements at `indices`."""
        starts = np.cumsum([0, *self.sizes])
        variables = list(self._arrays.items())
        selected = []
        for index in indices:
            variable_index = np.searchsorted(starts, index, side="right") - 1
            name, array = variables[variable_index]
            multi_index = np.unravel_index(index - starts[variable_index], array.shape[2:])
            if name in self._labels:
                name = self._labels[name][index - starts[variable_index]]
            elif multi_index:
                name = f"{name}[{', '.join(map(str, multi_index))}]"
            selected.append((name, array[(..., *multi_index)].astype(float)))
        return selected

    def select_elements(
        self, max_count: int, score: Scorer | None = None, reason: str = "those whose chains differ most"
    ) -> tuple[list[NamedDraws], list[str]]:
        """Return up to `max_count` elements by `score` (default: worst mixing), and a note with the `reason`."""
        if self.count <= max_count:
            return self.get_elements(np.arange(self.count)), []
        note = f"{max_count} of {format_count(self.count, 'parameter')} shown: {reason}."
        return self.get_elements(select_largest(self.compute_scores(score or _score_mixing), max_count)), [
            note
        ]


def _score_mixing(block: np.ndarray) -> np.ndarray:
    """Return the ratio of between-chain to within-chain variance of each element's split chains.

    It ranks elements as classic split R-hat does, without sorting. Non-finite draws score highest, constants
    lowest.
    """
    halves = np.array_split(block, min(2, block.shape[1]), axis=1)
    between = np.concatenate([half.mean(axis=1) for half in halves]).var(axis=0)
    within = np.concatenate([half.var(axis=1) for half in halves]).mean(axis=0)
    ratio = np.where(np.ptp(block, axis=(0, 1)) == 0, -1.0, between / within)
    return np.where(np.isfinite(within), ratio, np.inf)


def to_divergence_mask(diverging: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray:
    """Convert `diverging` to a boolean mask (chain, draw), all false if it is None."""
    mask = (
        np.zeros(shape, bool) if diverging is None else np.atleast_2d(to_numeric(diverging, "diverging") != 0)
    )
    if mask.shape != shape:
        raise DataError(f"`diverging` has shape {mask.shape}; expected one flag per draw, shaped {shape}.")
    return mask
