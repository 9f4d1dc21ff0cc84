"""Formatting of numbers, lists and results, as text for a terminal and as HTML for a notebook."""

import math
import re
from collections.abc import Callable, Iterable
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any, Literal

from bayesvet.results.escaping import escape_control_characters

if TYPE_CHECKING:
    import pandas as pd


def format_number(value: float) -> str:
    """Return `value` to three significant digits, or as an integer from 100 to 1e9."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


CODE_SPAN = re.compile(r"(?<!`)(?P<delimiter>`+)(?P<code>[^`]|[^`].*?[^`])(?P=delimiter)(?!`)", re.DOTALL)
_TABLE_OPTIONS = {"float_format": format_number, "max_rows": 40, "na_rep": "-"}


def format_count(count: int, noun: str = "row") -> str:
    """Return `count` with `noun` in the singular or plural, as in "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_code(text: str) -> str:
    """Return `text` as a Markdown code span. If it has backticks, as a formula may, the delimiters are longer."""
    if "`" not in text:
        return f"`{text}`"
    delimiter = "`" * (max(map(len, re.findall("`+", text))) + 1)
    return f"{delimiter} {text} {delimiter}"


def format_list(
    items: Iterable[object],
    style: Literal["plain", "code", "quoted"] = "plain",
    *,
    max_count: int | None = None,
    conjunction: str = "and",
) -> str:
    """Return `items` as "a, b and c", or as "a, b and 12 more" if there are more than `max_count`.

    The `style` "code" sets each item in backticks, for names; "quoted" gives its string literal, for data values.
    """
    template = {"plain": "{}", "code": "`{}`", "quoted": "{!r}"}[style]
    items = list(items)
    words = [template.format(str(item)) for item in items[:max_count]]
    if len(words) < len(items):
        words.append(f"{len(items) - len(words):,} more")
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)


def format_with_common_precision(values: Iterable[float], scale: float) -> list[str]:
    """Return `values`, all rounded at the second significant digit of `scale`, such as their standard deviation."""
    if not 0 < scale < math.inf:
        return [format_number(value) if math.isfinite(value) else "-" for value in values]
    exponent = math.floor(math.log10(float(f"{scale:.2g}"))) - 1

    def format_value(value: float) -> str:
        if not math.isfinite(value):
            return "-"
        if -7 <= exponent < 8:
            return f"{value:z,.{max(-exponent, 0)}f}"
        decimals = math.floor(math.log10(abs(value))) - exponent if value else 0
        return f"{value:.{min(max(decimals, 0), 16)}e}"

    return [format_value(value) for value in values]


def format_probability(value: float) -> str:
    """Return a fraction of the draws to three decimals."""
    return f"{value:.3f}"


def format_level(level: float) -> str:
    """Return the probability `level` of a credible interval as a percentage, such as "95%" or "97.5%"."""
    return f"{100 * level:.10g}%"


def map_text(table: pd.DataFrame, function: Callable[[str], str]) -> pd.DataFrame:
    """Return a plain copy of `table`, with `function` applied to its labels, axis names and text cells."""
    import pandas as pd

    def map_cell(value: object) -> object:
        return function(value) if isinstance(value, str) else value

    table = pd.DataFrame(table).rename(index=map_cell, columns=map_cell)
    table = table.rename_axis(index=map_cell, columns=map_cell)
    for index, dtype in enumerate(table.dtypes):
        if dtype.kind == "O":
            table.isetitem(index, table.iloc[:, index].map(map_cell))
    return table


def _escape_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with its text escaped, so that its columns stay aligned."""
    return map_text(table, partial(escape_control_characters, multiline=False))


def format_text(table: pd.DataFrame | None, sentences: Iterable[str], **options: Any) -> str:
    """Return `table` (or None) above `sentences`, for a terminal. `options` go to `to_string`."""
    lines = [] if table is None else [_escape_table(table).to_string(**_TABLE_OPTIONS | options)]
    return escape_control_characters("\n".join([*lines, *sentences]))


def format_html(table: pd.DataFrame | None, sentences: Iterable[str], **options: Any) -> str:
    """Return `table` (or None) above `sentences`, for a notebook. `options` go to `to_html`."""
    html = "" if table is None else _escape_table(table).to_html(**_TABLE_OPTIONS | options)
    paragraphs = "".join(f"<p>{escape(sentence)}</p>" for sentence in sentences)
    return escape_control_characters(f"<div>{html}{paragraphs}</div>")
