"""Detection of summary rows: totals, subtotals and means, identified by their labels and their numbers.

A row of data can equal a sum by chance, so a match is scored: one point for each non-zero addend, and one for
each digit of an exact sum. The less the label says, the higher the score that is required.
"""

import re
import warnings

import numpy as np
import pandas as pd

from bayesvet.results.formatting import format_list
from bayesvet.tables.cells import match_values
from bayesvet.tables.layout import Grid, TableWarning

_TOTAL_WORD = r"(?:sub-?)?tota(?:l|ls|le|al)|sum|summe|(?:ins)?gesamt\w*|overall"
_TOTAL_LABEL = rf"(?i).*(?:\b(?:{_TOTAL_WORD}|all)\b|[合总小]计).*"
_BARE_TOTAL_LABEL = rf"(?i)(?:{_TOTAL_WORD}):?"
_GRAND_TOTAL_LABEL = r"(?i)(?:grand total|totals|(?:ins)?gesamt(?:ergebnis)?|合计|总计):?"
_MEAN_LABEL = (
    r"(?i)(?:overall |grand )?(?:(?P<bare>mean|mittelwert|平均值)|average|avg|moyenne|平均|total)[.:]?"
)
_STATISTIC_LABEL = (
    r"(?i)(?:median|s\.?d|std\.? ?(?:dev)?|standard deviation|sem?|(?:min|max)(?:imum)?|count|n)[.:]?"
)
_FOOTER_LABELS = (_BARE_TOTAL_LABEL, _GRAND_TOTAL_LABEL, _MEAN_LABEL, _STATISTIC_LABEL)
_MAX_NESTED_BLOCK_COUNT = 30
_TOTAL_TOLERANCE = 0.02  # For rounded or suppressed cells.
_MIN_LABELLED_SCORE, _MIN_UNLABELLED_SCORE = 10, 15
_MIN_MEAN_DIGIT_COUNT = 3


def drop_summary_rows(body: Grid) -> Grid:
    """Return `body` without its summary rows, with a warning that lists their lines."""
    columns = [parser.parse_leniently() for parser in body.parsers if parser.is_numeric]
    if len(body) < 3 or len(body.columns) < 2 or not columns:
        return body
    values = np.array(columns).T
    labels = [parser for parser in body.parsers if not np.all(parser.is_number | parser.is_missing)]
    is_labelled = np.any(
        [np.zeros(len(body)), *(parser.match_rows(_TOTAL_LABEL) for parser in labels)], axis=0
    )
    is_blank = [match_values(parser.text, frozenset({""})) for parser in labels]
    with np.errstate(all="ignore"):
        is_data = np.arange(len(body)) < _find_footer(body, values)
        for is_candidate in (is_labelled, *is_blank):
            is_data[_find_subtotals(values, is_data, np.flatnonzero(is_candidate & is_data))] = False
        is_data[_find_total(body, values, is_data, np.flatnonzero(is_labelled & is_data))] = False
    if is_data[-1] and (label := _get_label(body, len(body) - 1)).casefold() == "total":
        message = (
            f"Line {body.line_numbers[-1]} of {body.file_name} is labelled {label!r}, but its numbers are not "
            "the sums or means of the other rows, so it is read as data. Delete it if it is a summary row."
        )
        warnings.warn(message, TableWarning, stacklevel=3)
    if len(line_numbers := body.line_numbers[~is_data]):
        lines = format_list(line_numbers, max_count=12) + f" of {body.file_name}"
        subject = (
            f"Lines {lines} are summary rows" if len(line_numbers) > 1 else f"Line {lines} is a summary row"
        )
        message = f"{subject} (a total or a mean), and left out. To keep every row, pass a data frame."
        warnings.warn(message, TableWarning, stacklevel=3)
    return body.select_rows(is_data)


def _get_label(body: Grid, index: int) -> str:
    return next(cell for cell in body.get_rows(index)[0] if cell)


def _has_unique_label(body: Grid, index: int, pattern: str = ".*") -> bool:
    """Return whether row `index` has text that matches `pattern` and occurs nowhere else in its column."""
    return any(
        not parser.is_number[index]
        and re.fullmatch(pattern, cell)
        and match_values(parser.text, frozenset({cell})).sum() == 1
        for cell, parser in zip(body.get_rows(index)[0], body.parsers, strict=True)
    )


def _find_footer(body: Grid, values: np.ndarray) -> int:
    """Return the index from which all rows are labelled as statistics, one of them a verified sum or mean."""
    footer_start, labels = len(body), {}
    for start in range(len(body) - 1, 1, -1):
        label = labels[start] = _get_label(body, start)
        is_statistic = any(re.fullmatch(pattern, label) for pattern in _FOOTER_LABELS)
        if not is_statistic or not _has_unique_label(body, start, re.escape(label)):
            break
        if re.fullmatch(_GRAND_TOTAL_LABEL, label) or any(
            _is_statistic(text, values[index], values[:start]) for index, text in labels.items()
        ):
            footer_start = start
    return footer_start


def _is_statistic(label: str, row: np.ndarray, block: np.ndarray) -> bool:
    """Return whether `row` is the sum or the mean of `block`, as `label` states."""
    if match := re.fullmatch(_MEAN_LABEL, label):
        # The rounding must be fine relative to the sd. "Average" is also a rating, so it needs more digits.
        frame, unit = pd.DataFrame(block), _get_rounding_units(row)
        tolerance = np.minimum(unit * 0.500001, np.where(unit == 1, 0.01, 0.1) * frame.std())
        means = row[np.abs(row - frame.mean()) < tolerance]
        if _count_digits(means) >= (1 if match["bare"] else _MIN_MEAN_DIGIT_COUNT):
            return True
    return bool(re.fullmatch(_TOTAL_LABEL, label)) and _score_sum(row, block, _TOTAL_TOLERANCE) > 0


def _find_subtotals(values: np.ndarray, is_data: np.ndarray, candidates: np.ndarray) -> list[int]:
    """Return the `candidates` that sum the block of `values` above or below, if most of them do."""
    if len(candidates) < 2:
        return []
    is_data = is_data.copy()
    is_data[candidates] = False
    bounds = np.r_[-1, candidates, len(values)]
    subtotals, total_score = [], 0
    for position, index in enumerate(candidates, start=1):
        # A total that directly follows another one sums several blocks.
        depth = _MAX_NESTED_BLOCK_COUNT if bounds[position - 1] == index - 1 else 1
        spans = [slice(start + 1, index) for start in bounds[max(0, position - depth) : position]]
        blocks = [values[span][is_data[span]] for span in [*spans, slice(index + 1, bounds[position + 1])]]
        row = values[index]
        score = max(_score_sum(row, block) for block in blocks)
        # A block with one non-zero row verifies its subtotal, but scores nothing.
        if score or any(
            np.all((np.nansum(block, 0) == row) | np.isnan(row)) for block in blocks if len(block)
        ):
            subtotals.append(index)
            total_score += score
        elif position - len(subtotals) > 1 + len(subtotals) // 2:  # One may be the grand total.
            return []
    return subtotals if len(subtotals) > 1 and total_score >= _MIN_LABELLED_SCORE else []


def _find_total(body: Grid, values: np.ndarray, is_data: np.ndarray, labelled: np.ndarray) -> list[int]:
    """Return the row that sums all others: the first or last of the `labelled` rows, or of all rows."""
    indices = np.flatnonzero(is_data)
    for index in dict.fromkeys([*labelled[-1:], *labelled[:1], *indices[[-1, 0]]]):
        if index not in labelled and not np.any(values[index] >= np.fmax.reduce(values)):
            continue
        tolerance = _TOTAL_TOLERANCE if index in labelled else 0
        if not (score := _score_sum(values[index], values[indices[indices != index]], tolerance)):
            continue
        is_blank = index == indices[-1] and indices[~body.is_filled[indices, 0]].tolist() == [index]
        if (
            _has_unique_label(body, index, _BARE_TOTAL_LABEL)
            or (score >= _MIN_LABELLED_SCORE and (is_blank or _has_unique_label(body, index, _TOTAL_LABEL)))
            or (score >= _MIN_UNLABELLED_SCORE and _has_unique_label(body, index))
        ):
            return [index]
    return []


def _score_sum(row: np.ndarray, block: np.ndarray, tolerance: float = 0) -> int:
    """Return the score of `row` as the column sums of `block`, to the relative `tolerance`; 0 if none matches."""
    addend_counts, errors = np.sum(np.abs(block) > 0, axis=0), np.abs(row - np.nansum(block, axis=0))
    is_candidate = (addend_counts > 1) & (np.abs(row) > 0) & np.isfinite(row)
    unit = _get_rounding_units(row)
    rounding_errors = np.minimum(unit * np.sqrt(addend_counts) / 2, np.abs(row) / 1000) * (unit < 1)
    is_exact = is_candidate & (errors <= rounding_errors + 1e-12 * np.abs(row))
    # Signed values cancel and small counts coincide, so the number of such addends is no evidence.
    is_informative = ~np.any(block < 0, axis=0) & (row >= 10 * unit)
    is_match = is_exact | (is_candidate & (errors <= tolerance * row))
    return int(addend_counts[is_match & is_informative].sum()) + _count_digits(row[is_exact])


def _get_rounding_units(row: np.ndarray) -> np.ndarray:
    """Return the place value of the last decimal digit of each number in `row`."""
    return np.array([10.0 ** -len(np.format_float_positional(value).partition(".")[2]) for value in row])


def _count_digits(numbers: np.ndarray) -> int:
    """Return the total number of significant digits in `numbers`."""
    return sum(len(np.format_float_positional(value).replace(".", "").strip("-0")) for value in numbers)
