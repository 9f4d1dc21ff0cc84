"""Text on plots: users' labels as plain text, fonts, and numbers on axes."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.ticker import Formatter

from bayesvet.results.escaping import blank_control_characters

TEXT_COLOUR = "#2b2f33"
NOTE_COLOUR = "#5f666d"
LABEL_SIZE = 9.5
TICK_SIZE = 8.5
NOTE_SIZE = 8.0

_BASE_FONT = "DejaVu Sans"
_CJK_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans SC",
    "Source Han Sans SC",
    "PingFang SC",
    "Hiragino Sans GB",
    "Microsoft YaHei",
    "SimHei",
    "WenQuanYi Zen Hei",
    "WenQuanYi Micro Hei",
    "Noto Sans CJK JP",
    "Arial Unicode MS",
    "Droid Sans Fallback",
)
_BREAK_CHARACTERS = re.compile(r"[\[|:]")


@cache
def get_font_families() -> tuple[str, ...]:
    """Return Matplotlib's default font, then an installed CJK font if there is one."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return (_BASE_FONT, *[name for name in _CJK_FONTS if name in installed][:1])


def get_text_properties(size: float, colour: str = TEXT_COLOUR, **properties: Any) -> dict[str, Any]:
    """Return text properties under which `$`, `_` and `\\` are ordinary characters."""
    return {
        "fontsize": size,
        "color": colour,
        "fontfamily": list(get_font_families()),
        "parse_math": False,
        "usetex": False,
        **properties,
    }


def estimate_text_width(text: str, size: float) -> float:
    """Return a slight overestimate of the width of one line, in points, without loading a font."""
    return size * sum(map(_estimate_character_width, text))


def _estimate_character_width(character: str) -> float:
    if character in "mwMW@%" or unicodedata.east_asian_width(character) in "WF":
        return 1.0
    if character in " .,:;'|!()[]-/fijlrtI":
        return 0.37
    return 0.73 if character.isupper() else 0.64


def truncate_label(label: object, ems: float = 18) -> str:
    """Return `label` on one line, with an ellipsis in the middle if it is wider than `ems` times the font size."""
    text = blank_control_characters(label)
    if len(text) <= 3 * ems and estimate_text_width(text, 1) <= ems:
        return text
    end_length = min(len(text) // 2, int(1.5 * ems))
    while end_length > 1 and estimate_text_width(text[:end_length] + text[-end_length:], 1) > ems - 1:
        end_length -= 1
    return f"{text[:end_length]}…{text[-end_length:]}"


def wrap_label(label: object, ems: float) -> str:
    """As `truncate_label`, but break a long name over two lines, at its index or grouping factor, or a space."""
    text = blank_control_characters(label)
    breaks = [match.start() for match in _BREAK_CHARACTERS.finditer(text, 1)]
    breaks = breaks or [match.end() for match in re.finditer(r" (?=\S)", text)]
    if not breaks or truncate_label(text, ems) == text:
        return truncate_label(text, ems)
    index = min(breaks, key=lambda i: (text[i] != "[" or i < len(text) / 3, abs(i - len(text) / 2)))
    return f"{truncate_label(text[:index].rstrip(), ems)}\n{truncate_label(text[index:], ems)}"


def wrap_text(text: str, size: float, width: float) -> str:
    """Return `text` wrapped between words into lines of at most `width` points."""
    lines: list[str] = []
    for word in blank_control_characters(text).split():
        if lines and estimate_text_width(f"{lines[-1]} {word}", size) <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return "\n".join(lines)


def format_plot_number(value: float, digits: int = 3) -> str:
    """Format `value` to `digits` significant digits, without an exponent up to ten million."""
    is_integer = abs(value) < 1e7 and (abs(value) >= 10 ** (digits - 1) or value == round(value))
    text = f"{value + 0.0:,.0f}" if is_integer else f"{value:.{digits}g}"
    return re.sub(r"e\+?(-?)0*", r"e\1", text).replace("-", "−")


class NumberFormatter(Formatter):
    """Self-contained tick labels: no shared offset or multiplier, and no mathtext."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return format_plot_number(x, 6)

    def format_ticks(self, values: Sequence[float]) -> list[str]:
        ticks = np.asarray(values, dtype=float)
        gaps = np.abs(np.diff(ticks))
        if not gaps.size or not gaps.min() > 0 or not np.allclose(gaps, gaps[0], rtol=1e-3, atol=0):
            return [format_plot_number(tick) for tick in ticks]
        decimals = -int(np.floor(np.log10(gaps[0] * 1.001)))
        if not np.allclose(np.round(ticks, decimals), ticks, rtol=0, atol=gaps[0] / 100):
            decimals += 1
        ticks = np.round(ticks, decimals) + 0.0
        if 1e-4 <= np.abs(ticks).max() < 1e7:
            return [f"{tick:,.{max(decimals, 0)}f}".replace("-", "−") for tick in ticks]
        digits = int(np.log10(np.abs(ticks).max() / gaps[0])) + 2
        return [format_plot_number(tick, digits) for tick in ticks]
