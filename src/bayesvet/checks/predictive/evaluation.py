"""Evaluates test quantities for the data and their replicates, in one pass over the draws."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.checks.predictive.quantities import QUANTITIES
from bayesvet.checks.predictive.quantity import Quantity
from bayesvet.checks.predictive.replicates import Replicates, create_generator
from bayesvet.checks.predictive.results import DecisionThresholds, PredictiveCheck
from bayesvet.checks.predictive.sample import Covariate, Groups, Sample
from bayesvet.compiler.ir import LANES
from bayesvet.errors import DataError, LimitError, OptionError
from bayesvet.results.formatting import format_list
from bayesvet.runtime.threads import map_with_progress, one_blas_thread, split_row_blocks
from bayesvet.stats.row_blocks import select_evenly

type Statistic = str | Callable[[np.ndarray], ArrayLike]
type Discrepancy = Callable[[np.ndarray, dict[str, np.ndarray]], ArrayLike]

MAX_GROUP_COUNT = 2000
# In elements. Larger blocks hold the interpreter lock less, provided that there are enough for all threads.
_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE, _TARGET_BLOCK_COUNT = 2**17, 2**19, 64


def choose_quantity(
    source: Replicates, statistic: Statistic | None, discrepancy: Discrepancy | None, by: object
) -> tuple[Quantity, Covariate | None]:
    """Return the quantity that these arguments of `ppc` describe, and any covariate that splits the data."""
    names = ", ".join(QUANTITIES)
    if (statistic is None) == (discrepancy is None):
        raise OptionError(f"Give either a statistic ({names}, or a function of y) or `discrepancy=`.")
    function, uses_theta = (statistic, False) if discrepancy is None else (discrepancy, True)
    if callable(function):
        label = getattr(function, "__name__", "<lambda>").replace("<lambda>", "test quantity")
        compute = partial(_apply_function, function, uses_theta)
        quantity = Quantity("custom", label, compute, uses_theta=uses_theta, is_thread_safe=False)
    elif isinstance(statistic, str) and statistic in QUANTITIES:
        quantity = QUANTITIES[statistic]
    else:
        raise OptionError(f"There is no test quantity {function!r}; use one of {names}, or a function.")
    if quantity.uses_theta and not source.has_theta:
        raise OptionError("A discrepancy needs each replicate's draw; pass a fit, or a function of y.")
    if quantity.requires_moments and not source.has_moments:
        raise OptionError(
            f"{quantity.name} needs the mean and variance of `{source.outcome.name}` at each draw, which only a model "
            'with those methods gives; attach it with bv.load(source, model=...), or check "variance".'
        )
    if by is None:
        return quantity, None
    bound = quantity.bind_covariate(source, by)
    return (bound, None) if bound else (quantity, source.outcome.get_covariate(by))


class _Theta(dict[str, np.ndarray]):
    def __missing__(self, name: str) -> NoReturn:
        names = format_list(self, max_count=30)
        raise OptionError(f"The discrepancy asks for theta[{name!r}], but the fit has {names}.")


def _apply_function(function: Callable[..., ArrayLike], uses_theta: bool, sample: Sample) -> np.ndarray:
    """Apply a user's `function` to each data set of `sample`, and to its draw if `uses_theta` is set."""
    theta = sample.theta if uses_theta else {}
    draw_count = max([len(sample.values), *map(len, theta.values())])
    values = np.broadcast_to(sample.values, (draw_count, *sample.values.shape[1:]))
    results = np.empty(values.shape[:-1])
    for index in np.ndindex(*results.shape):
        y = values[index].reshape(sample.shape).copy()  # The function may sort it in place.
        draw = _Theta((name, draws[index[0]]) for name, draws in theta.items())
        result = function(y, draw) if uses_theta else function(y)
        if (array := np.asarray(result)).size != 1 or array.dtype.kind not in "biuf":
            raise DataError(
                f"The test quantity returned {type(result).__name__} of shape {array.shape}, but must return one "
                "number for a data set; sum it, or use `by=` for one number a group."
            )
        results[index] = array.item()
    return results


class _Values(NamedTuple):
    """A quantity as (draw, ...). If it is the same for the data at all draws, `observed` has it at most once."""

    observed: np.ndarray
    replicated: np.ndarray

    def build_check(
        self, quantity: Quantity, source: Replicates, standard: DecisionThresholds
    ) -> PredictiveCheck:
        observed = float(self.observed[0]) if len(self.observed) == 1 else self.observed
        standard = replace(standard, side="above") if quantity.is_distance else standard
        return PredictiveCheck(quantity, source, observed, self.replicated, standard)


def _evaluate_quantities(
    source: Replicates, quantities: Sequence[Quantity], max_draws: int, progress: bool | None = False
) -> list[_Values]:
    """Blocks and their generators are fixed, so the result does not depend on the number of threads."""
    size, indices = source.outcome.values.size, select_evenly(source.draw_count, max_draws)
    block_size = min(max(len(indices) * size // _TARGET_BLOCK_COUNT, _MIN_BLOCK_SIZE), _MAX_BLOCK_SIZE)
    block_length = max(block_size // size // LANES, 1) * LANES
    # The mean replicate stands in for unknown expected values. Without it, a series replicated one step ahead
    # would always seem to have too little autocorrelation.
    mean = None
    if not source.has_moments and any(quantity.uses_residuals for quantity in quantities):
        mean = np.ma.masked_invalid(source.examples[1].values).mean(axis=0, keepdims=True).filled(0.0)

    def evaluate_samples(data: Sample, replicates: Sample, is_first: bool) -> list[_Values]:
        results = []
        for quantity in quantities:
            replicated = quantity.compute(replicates)
            varies = quantity.uses_theta or (quantity.uses_residuals and source.has_moments)
            varies = varies or source.has_completed_data
            observed = quantity.compute(data) if varies or is_first else replicated[:0]
            results.append(_Values(observed, replicated))
        return results

    def evaluate_block(start: int) -> list[list[_Values]]:
        """A block is simulated whole, but evaluated in parts that fit the processor's cache."""
        draw_indices = indices[start : start + block_length]
        with np.errstate(all="ignore"):
            data, replicates = source.generate_samples(draw_indices, create_generator(source.seeds, 0, start))
            if mean is not None:
                data, replicates = (replace(x, mean=mean, sd=np.ones((1, 1))) for x in (data, replicates))
            return [
                evaluate_samples(
                    data.select_draws(part), replicates.select_draws(part), start + part.start == 0
                )
                for part in split_row_blocks(len(draw_indices), size, _MIN_BLOCK_SIZE)
            ]

    starts = range(0, len(indices), block_length)
    with one_blas_thread:
        if all(quantity.is_thread_safe for quantity in quantities):
            blocks = map_with_progress(evaluate_block, starts, "Replicating", progress)
        else:
            blocks = list(map(evaluate_block, starts))
    return [
        _Values(np.concatenate([x.observed for x in parts]), np.concatenate([x.replicated for x in parts]))
        for parts in zip(*chain.from_iterable(blocks), strict=True)
    ]


def run_checks(
    source: Replicates,
    quantities: Sequence[Quantity],
    standard: DecisionThresholds | None = None,
    max_draws: int | None = None,
    progress: bool | None = False,
) -> list[PredictiveCheck]:
    """Return one check for each of `quantities`, all from the same replicates at up to `max_draws` draws."""
    quantities = [quantity.bind_source(source) for quantity in quantities]
    results = _evaluate_quantities(source, quantities, max_draws or source.draw_count, progress)
    pairs = zip(quantities, results, strict=True)
    return [
        values.build_check(quantity, source, standard or DecisionThresholds()) for quantity, values in pairs
    ]


def run_group_checks(source: Replicates, quantity: Quantity, by: Covariate) -> list[PredictiveCheck]:
    """Return one check of `quantity` within each group of `by`, in the order of its levels."""
    name, groups = by.name, Groups.from_values(by.values)
    if (count := len(groups.levels)) > MAX_GROUP_COUNT:
        raise LimitError(f"`{name}` has {count:,} groups; merge some, as the limit is {MAX_GROUP_COUNT:,}.")
    grouped = replace(quantity, compute=partial(groups.compute_by_group, quantity.compute))
    ((observed, replicated),) = _evaluate_quantities(source, [grouped], source.draw_count)
    checks = []
    for index, level in enumerate(groups.levels):
        values = _Values(observed[:, index], replicated[:, index])
        check = values.build_check(quantity, source, DecisionThresholds(test_count=count))
        checks.append(replace(check, group=f"{'group' if name == 'by' else name} {level}"))
    return checks
