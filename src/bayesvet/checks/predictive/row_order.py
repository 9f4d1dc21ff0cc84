"""Detects a row order that was derived from the response, in which lag-1 autocorrelation is no sign of misfit.

Sorting and tabulation leave patterns that a serially correlated series does not: steps of one sign, equal values
in one run each, and exact copies of a row. Each is looked for in the whole table, and within runs of adjacent rows
that share a predictor's value. Two more are looked for in the whole table: blocks with disjoint ranges, and sorted
segments with equal means. An order that a numeric predictor determines, such as time, is exempt.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from bayesvet.checks.predictive.outcome import Outcome
from bayesvet.checks.predictive.replicates import Replicates, create_generator
from bayesvet.checks.predictive.sample import Groups
from bayesvet.stats.row_blocks import select_evenly

_MIN_EVIDENCE = 8  # steps or runs, pooled over cells
_MIN_CELL_EVIDENCE = 20  # steps or runs in a single cell
_MONOTONE_FRACTION = 0.8  # of steps with the same sign, as after sorting within unknown groups of 5 or more
_MAX_RUN_FRACTION = 0.05  # of the surplus runs that a random order gives
_MIN_COPY_FRACTION = 0.25  # of the adjacent pairs that would differ under the model
_MIN_Z_SCORE = 2.5
_REPLICATE_COUNT = 8
_MIN_BLOCK_FRACTION = 0.05  # of the rows, outside the largest block
_MAX_STEP_FRACTION = 0.3  # of the nonzero steps that a random order gives
_MIN_HOMOGENEITY_P_VALUE = 0.005


def is_ordered_by_response(source: Replicates) -> bool:
    """Return whether the rows of `source.outcome` are sorted by it, or are copies from a frequency table."""
    outcome, rng = source.outcome, create_generator(source.seeds, 6)
    if (counts := outcome.copy_counts) is not None and counts.sum() > 1.05 * np.count_nonzero(counts):
        return True
    with np.errstate(all="ignore"):
        replicates = source.generate_samples(select_evenly(source.draw_count, _REPLICATE_COUNT), rng)[1]
    y = outcome.values.reshape(outcome.shape[0], -1)
    factors, numeric = _get_row_variables(outcome)
    divisors = [column for column in numeric if (column > 0).all()]
    residuals = y[:, 0]
    if source.fitted_values is not None and np.isfinite(source.fitted_values).all():
        fitted = source.fitted_values.reshape(y.shape).mean(axis=1)
        residuals = residuals - fitted
        numeric.append(np.round((fitted - fitted[0]) / (np.ptp(fitted) or 1), 10))
    ties = [np.diff(column) == 0 for column in (*factors, *numeric)]
    all_pairs = np.ones(len(y) - 1, dtype=bool)
    same_row = np.logical_and.reduce([all_pairs, *ties])
    same_factors = np.logical_and.reduce([all_pairs, *ties[: len(factors)]])
    cells = {
        is_same_cell.tobytes(): is_same_cell
        for is_same_cell in (all_pairs, same_row, same_factors, *ties)
        if is_same_cell.any()
    }
    sort_keys = [(key, is_same_cell) for key in _get_sort_keys(y) for is_same_cell in cells.values()]
    if (limits := outcome.censoring_limits) is not None and y.shape[1] == 1:
        status = 1.0 * (y[:, 0] >= limits[1]) - (y[:, 0] <= limits[0])
        if outcome.has_unknown_limits and _has_long_runs(status):
            return True
        sort_keys += [(status, is_same_cell) for is_same_cell in cells.values()]
    if y.shape[1] == 1:  # rates and proportions
        sort_keys += [(y[:, 0] / divisor, all_pairs) for divisor in divisors]
        if not any(map(_is_time_index, numeric)) and (
            _has_disjoint_blocks(y[:, 0]) or _has_sorted_segments(y[:, 0], residuals)
        ):
            return True
    return _has_copied_rows(y, replicates.values.reshape(-1, *y.shape), same_row) or any(
        _is_sorted(key, is_same_cell, numeric, rng) for key, is_same_cell in sort_keys
    )


def _has_long_runs(status: np.ndarray) -> bool:
    """Return whether `status` changes far less often than in a random order, as in a table that lists events first."""
    counts = np.unique(status, return_counts=True)[1]
    expected_step_count = len(status) - counts @ counts / len(status)
    max_step_count = _MAX_STEP_FRACTION * expected_step_count
    return bool(
        expected_step_count >= _MIN_CELL_EVIDENCE and np.count_nonzero(np.diff(status)) < max_step_count
    )


def _get_row_variables(outcome: Outcome) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the codes of the categorical variables and the values of the numeric ones, one for each row."""
    factors, numeric, stride = [], [], outcome.values.size // outcome.shape[0]
    for _, column, _ in outcome.covariates:
        if isinstance(column, Groups):
            factors.append(column.codes[::stride])
        else:
            numeric.append(column[::stride])
    distribution = outcome.distribution
    if distribution is not None and outcome.kind == "bounded count" and len(outcome.shape) == 1:
        trials = distribution.support.high
        if trials is not None and trials.is_constant:
            numeric.append(np.broadcast_to(trials.value, outcome.shape))
    return factors, numeric


def _get_sort_keys(y: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the functions of the response `y` (row, column) by which its rows may be sorted."""
    if y.shape[1] > 1:
        yield np.unique(y, axis=0, return_inverse=True)[1].ravel()
        yield y.sum(axis=1)
        steps = np.diff(y, axis=0)
        yield from y.T[(steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)]
    else:
        yield y[:, 0]


def _is_sorted(
    key: np.ndarray, is_same_cell: np.ndarray, numeric: Sequence[np.ndarray], rng: np.random.Generator
) -> bool:
    """Return whether `key` is sorted within cells. `is_same_cell[i]` compares rows i and i + 1."""
    cells, steps = np.append(0, np.cumsum(~is_same_cell)), np.sign(np.diff(key)) * is_same_cell
    if not steps.any() or not (_is_monotone(steps, cells) or _has_single_runs(key, cells, rng)):
        return False
    # A variable that increases with the row index at least as regularly explains the order.
    min_agreement = 0.5 + abs(steps.sum()) / np.count_nonzero(steps) / 2
    min_agreement = max(min_agreement, _MONOTONE_FRACTION) - 0.05
    for column in numeric:
        signs = np.sign(np.diff(column))
        agrees = signs == (1 if signs[is_same_cell].sum() > 0 else -1)
        if min(agrees[is_same_cell].mean(), agrees[steps != 0].mean()) >= min_agreement:
            return False
    return True


def _is_monotone(steps: np.ndarray, cells: np.ndarray) -> bool:
    """Return whether the nonzero `steps` have one sign: all of them, all in one long cell, or far more than half."""
    net_steps, counts = np.abs(np.bincount(cells[1:], steps)), np.bincount(cells[1:], np.abs(steps))
    net_step, count = abs(steps.sum()), counts.sum()
    return bool(
        (net_step == count and (count >= _MIN_EVIDENCE or not cells[-1]))
        or ((net_steps == counts) & (counts >= _MIN_CELL_EVIDENCE)).any()
        or net_step >= max((2 * _MONOTONE_FRACTION - 1) * count, _MIN_Z_SCORE * np.sqrt(count))
    )


def _has_single_runs(key: np.ndarray, cells: np.ndarray, rng: np.random.Generator) -> bool:
    """Return whether equal values of `key` are adjacent within `cells`, in any order of the values."""

    def count_runs(values: np.ndarray) -> np.ndarray:
        return np.bincount(cells[1:], (np.diff(values) != 0) & (np.diff(cells) == 0))

    minimum = count_runs(key[np.lexsort((key, cells))])
    surplus = count_runs(key) - minimum
    expected = count_runs(key[np.argsort(cells + rng.random(len(key)))]) - minimum
    return bool(
        (expected.sum() >= _MIN_EVIDENCE and surplus.sum() <= _MAX_RUN_FRACTION * expected.sum())
        or ((surplus == 0) & (expected >= _MIN_CELL_EVIDENCE)).any()
    )


def _is_time_index(column: np.ndarray) -> bool:
    """Return whether `column` is monotone in the row index and changes in most rows."""
    signs = np.sign(np.diff(column))
    return bool(abs(signs.sum()) == np.count_nonzero(signs) > len(signs) / 2)


def _has_disjoint_blocks(y: np.ndarray) -> bool:
    """Return whether `y` is sorted by a binned copy of itself, such as its sign or its rounded value.

    The ranges of consecutive blocks are then disjoint. Unlike a level shift they leave no wide gap, and unlike a
    trend or a random walk the values within a block are uncorrelated.
    """
    for key in (y, -y):
        gaps = np.minimum.accumulate(key[::-1])[-2::-1] - np.maximum.accumulate(key)[:-1]
        blocks = np.append(0, np.cumsum(gaps > 0))
        sizes = np.bincount(blocks)
        if len(y) - sizes.max() < max(_MIN_EVIDENCE, _MIN_BLOCK_FRACTION * len(y)):
            continue
        deviations = key - (np.bincount(blocks, key) / sizes)[blocks]
        variance = deviations.var()
        max_gap = max(np.sqrt(variance), np.diff(np.unique(key)).min())
        is_uncorrelated = deviations[1:] @ deviations[:-1] < _MIN_Z_SCORE * np.sqrt(len(y)) * variance
        if is_uncorrelated and np.median(gaps[gaps > 0]) <= max_gap:
            return True
    return False


def _has_sorted_segments(y: np.ndarray, residuals: np.ndarray) -> bool:
    """Return whether a discrete `y` is sorted within groups that have no effect on it.

    Each step against the sort direction starts a segment. Sorting leaves the segments' mean `residuals` equal up to
    sampling error (a chi-squared test), whereas the random run lengths of a correlated series overdisperse them.
    """
    steps, counts = np.diff(y), np.unique(y, return_counts=True)[1]
    expected_step_count = len(y) - counts @ counts / len(y)
    if np.count_nonzero(steps) >= _MAX_STEP_FRACTION * expected_step_count:
        return False
    from scipy.special import chdtrc

    residuals = residuals - residuals.mean()
    for is_reset in (steps < 0, steps > 0):
        segments = np.append(0, np.cumsum(is_reset))
        sum_of_squares = (np.bincount(segments, residuals) ** 2 / np.bincount(segments)).sum()
        if segments[-1] and chdtrc(segments[-1], sum_of_squares / residuals.var()) > _MIN_HOMOGENEITY_P_VALUE:
            return True
    return False


def _has_copied_rows(y: np.ndarray, replicates: np.ndarray, same_row: np.ndarray) -> bool:
    """Return whether adjacent responses tie more often than in `replicates`, but only where all covariates tie too."""
    is_tie = (y[1:] == y[:-1]).all(axis=-1)
    tie_probability = (replicates[:, 1:] == replicates[:, :-1]).all(axis=-1).mean(axis=0)

    def compute_excess_fraction(is_selected: np.ndarray) -> float:
        excess = (is_tie - tie_probability)[is_selected].sum()
        return float(excess / max((1 - tie_probability)[is_selected].sum(), 1))

    if min(same_row.sum(), (~same_row).sum()) < _MIN_EVIDENCE:
        return False
    excess = compute_excess_fraction(same_row)
    return excess >= _MIN_COPY_FRACTION and compute_excess_fraction(~same_row) < excess / 3
