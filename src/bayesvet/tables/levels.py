"""The labels of categories: one spelling for each value, and the matching of other spellings to it."""

import datetime
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesvet.errors import DataError
from bayesvet.results.formatting import format_list

_DECIMAL = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?")
_YEAR, _MONTH, _DAY = "[12][0-9]{3}", "(?:0?[1-9]|1[0-2])", "(?:0?[1-9]|[12][0-9]|3[01])"
_MONTH_NAME = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_TIME = r"(?:(?:[T :]|, )[0-9]{1,2}:[0-9]{2}[0-9:.]*(?: ?[ap]m)?(?: ?(?:Z|UTC|[+-][0-9:]{2,5}))?)?"
_YEAR_FIRST = f"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}"
_DAY_FIRST = rf"{_DAY}\. ?{_MONTH}\. ?{_YEAR}"
_NAMED_MONTH = rf"{_DAY}\.?[ -]?{_MONTH_NAME},?[ -]?{_YEAR}|{_MONTH_NAME} {_DAY},? {_YEAR}"
_UNAMBIGUOUS_DATE = re.compile(f"(?:{_YEAR_FIRST}|(?P<day_first>{_DAY_FIRST})|{_NAMED_MONTH}){_TIME}", re.I)
# The order of the fields, the century or the day is not determined by these.
_OTHER_DATE = re.compile(
    rf"(?:{_DAY}[-/.]{_DAY}[-/.]{_YEAR}|{_DAY}/{_DAY}/[0-9]{{2}}|[0-3][0-9][-.][0-3][0-9][-.][0-9]{{2}}"
    rf"|{_DAY}[ -]?{_MONTH_NAME}[ -]?[0-9]{{2}}|{_YEAR}年{_MONTH}月(?:{_DAY}日)?){_TIME}"
    rf"|{_YEAR}-(?:0[1-9]|1[0-2])|{_MONTH}/{_YEAR}|{_MONTH_NAME}[ -](?:{_YEAR}|[0-9]{{2}})",
    re.I,
)
_STRAIGHT_QUOTES = str.maketrans("‘’“”–", "''\"\"-")
_BOOLEANS = {"false": Decimal(0), "true": Decimal(1)}


def listing(items: Iterable[object], most: int = 12) -> str:
    """Return the first `most` of `items`, quoted and joined for a message."""
    return format_list(items, "quoted", max_count=most)


def format_label(value: object) -> str:
    """Return the label of `value`. It is the same for 3, 3.0 and " 3", and for a date and its midnight."""
    if isinstance(value, float | np.floating) and float(value).is_integer() and abs(float(value)) < 2**53:
        return str(int(value))
    if isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return unicodedata.normalize("NFC", " ".join(str(value).split()))


def fold_label(label: str) -> str:
    """Return `label` without the differences that are often accidental: case, width, quotes and a final point."""
    return unicodedata.normalize("NFKC", label).casefold().translate(_STRAIGHT_QUOTES).removesuffix(".")


def parse_decimal(label: str) -> Decimal | None:
    """Return the exact number that `label` spells, or None."""
    return Decimal(label) if _DECIMAL.fullmatch(label) else None


def is_date(label: str) -> bool:
    return bool(_UNAMBIGUOUS_DATE.fullmatch(label) or _OTHER_DATE.fullmatch(label))


def parse_date(label: str) -> pd.Timestamp | None:
    """Return the date and time that `label` spells unambiguously, or None."""
    if not (match := _UNAMBIGUOUS_DATE.fullmatch(label)):
        return None
    try:
        return pd.Timestamp(
            re.sub(r"^(\d+)\. ?(\d+)\. ?(\d+)", r"\3-\2-\1", label) if match["day_first"] else label
        )
    except ValueError:
        return None


class _LevelKey(NamedTuple):
    """What a label denotes. Dates are comparable only if their `date_format` is equal."""

    value: Hashable
    date_format: str = ""


def _compute_key(label: str) -> _LevelKey:
    if (number := _BOOLEANS.get(label.casefold(), parse_decimal(label))) is not None:
        return _LevelKey(number)
    if (timestamp := parse_date(label)) is not None:
        return _LevelKey(timestamp, "local" if timestamp.tzinfo is None else "zoned")
    if is_date(label):
        fields = tuple(field.lstrip("0") for field in re.findall(r"\d+|\D+", label.casefold()))
        return _LevelKey(fields, re.sub("[a-z]+", "a", re.sub(r"\d{1,2}", "0", label.casefold())))
    return _LevelKey(fold_label(label))


def match_levels(labels: Sequence[str], levels: Sequence[str], name: str, *, is_text: bool) -> list[str]:
    """Return each of `labels` as `levels` spells it: "2" for "2.0", "07" for "7", "2024-03-01" for "1.3.2024".

    A label that denotes none of `levels` is returned unchanged. One that may or may not denote a level raises
    `DataError`, since either choice could be wrong.

    Args:
        name: the variable, for the error message.
        is_text: whether `labels` were typed as text. Otherwise 1.1 may have been spelled 1.10.
    """
    exact_levels = set(levels)
    if exact_levels.issuperset(labels) and (is_text or not any("." in label for label in labels)):
        return list(labels)
    levels_by_key = defaultdict(list)
    for level in levels:
        levels_by_key[_compute_key(level)].append(level)
    date_examples = {key.date_format: group[0] for key, group in levels_by_key.items() if key.date_format}
    # Levels such as 1.1 and 1.10, or AA and Aa, show that every spelling is a different category.
    is_spelling_significant = len(levels_by_key) < len(levels)

    def match_label(label: str) -> str:
        if label in exact_levels and (is_text or "." not in label):
            return label
        key = _compute_key(label)
        candidates = levels_by_key.get(key, [])
        if not candidates and key.date_format and date_examples and key.date_format not in date_examples:
            example = next(iter(date_examples.values()))
            raise DataError(
                f"{name} has the date {label!r}, which cannot be compared with levels such as {example!r}. "
                "Use the same format and time zone."
            )
        if not candidates or (is_text and is_spelling_significant):
            return label
        is_decimal_code = is_text and isinstance(key.value, Decimal) and key.value != round(key.value)
        if len(candidates) > 1 or is_decimal_code or isinstance(key.value, str):
            raise DataError(
                f"{name} has {label!r}, which may or may not be the level {listing(candidates)}. Give it as "
                "text with the spelling of that level, or rename it if it is another category."
            )
        return candidates[0]

    return [match_label(label) for label in labels]
