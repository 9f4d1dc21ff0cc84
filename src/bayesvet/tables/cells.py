"""Parsing of cell text as numbers, with a decimal point or a decimal comma."""

import re
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayesvet.tables.missing import NUMERIC_MISSING_MARKERS

YES = frozenset({"yes", "y", "true", "t", "ja", "oui", "sí", "si", "是"})
NO = frozenset({"no", "n", "false", "f", "nein", "non", "否"})

_DIGIT_SEPARATORS = " \u00a0\u202f\u2009'’"
_CURRENCY_SIGNS = "$€£¥₹"
_EXPONENT = "(?:[eE][+-]?[0-9]+)?"
_MAX_EXACT_DIGIT_COUNT = 15
# An integer below the minimum for its length has a leading zero.
_MIN_VALUES_BY_LENGTH = np.array([0, 0, *10.0 ** np.arange(1, _MAX_EXACT_DIGIT_COUNT + 1)])
_SAMPLE_SIZE = 100
_MAX_DECIMAL_CODE_COUNT = 1000
_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}


def _build_number_pattern(decimal_mark: str, thousands_mark: str) -> str:
    grouped = f"[1-9][0-9]{{0,2}}(?:[{thousands_mark}{_DIGIT_SEPARATORS}][0-9]{{3}})+"
    digits = f"(?:(?:{grouped}|[0-9]+)(?:[{decimal_mark}][0-9]*)?|[{decimal_mark}][0-9]+){_EXPONENT}"
    sign, space = "[+−-]?", "[ \u00a0\u202f]?"
    prefix, suffix = f"(?:[{_CURRENCY_SIGNS}]{space}{sign})?", f"(?:{space}[%{_CURRENCY_SIGNS}])?"
    return f"{sign}(?:{prefix}{digits}{suffix}|[Ii]nf)"


_NUMBER_PATTERNS = {".": _build_number_pattern(".", ","), ",": _build_number_pattern(",", ".")}
_ANY_NUMBER = re.compile("|".join(_NUMBER_PATTERNS.values()))


class CellError(Exception):
    """The cell at `row_index` cannot be parsed as a number. The message is a clause that gives the cause."""

    def __init__(self, row_index: int, reason: str, *, is_ambiguous: bool = False) -> None:
        super().__init__(reason)
        self.row_index, self.is_ambiguous = row_index, is_ambiguous


def is_number(text: str) -> bool:
    """Return whether `text` is a number under either decimal mark."""
    return _ANY_NUMBER.fullmatch(text) is not None


def convert_to_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def match_pattern(text: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the cells of `text` that `pattern` matches in full."""
    return convert_to_numpy(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def match_values(text: pa.Array, values: frozenset[str]) -> np.ndarray:
    """Return a mask of the cells of `text` that are in `values`."""
    return convert_to_numpy(pc.is_in(text, pa.array(values, text.type)))


def strip_cells(text: pa.Array) -> pa.Array:
    """Return `text` without surrounding whitespace. Visible ASCII, the usual content, is not copied."""
    signed_bytes = np.frombuffer(text.buffers()[2] or b"", np.int8)
    return text if signed_bytes.min(initial=127) > ord(" ") else pc.utf8_trim_whitespace(text)


def _cast_to_float(text: pa.Array) -> np.ndarray | None:
    try:
        text[:_SAMPLE_SIZE].cast(pa.float64())  # A failing cast is slow, so a sample is tried first.
        return convert_to_numpy(text.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


class NumberParser:
    """One column of stripped text that may hold numbers, in which `missing_spellings` are missing too.

    Plain numbers, as programs write them, are cast by Arrow. Other text is matched once per distinct value.
    """

    def __init__(self, text: pa.Array, missing_spellings: frozenset[str] = frozenset()) -> None:
        self.text = text
        self._plain_values = None if missing_spellings else _cast_to_float(text)
        if self._plain_values is None:
            self.is_missing = match_values(text, NUMERIC_MISSING_MARKERS | missing_spellings)
            self._plain_values = _cast_to_float(pc.if_else(self.is_missing, None, text))
        if self._plain_values is not None:
            self.is_missing = np.isnan(self._plain_values)

    @cached_property
    def _encoded(self) -> tuple[pa.Array, np.ndarray]:
        """The distinct cells, with full-width digits as ASCII, and each row's index among them."""
        encoded = self.text.dictionary_encode()
        cells = encoded.dictionary
        if self._plain_values is None and match_pattern(cells, ".*[０-９].*").any():
            cells = pa.array([cell.translate(_FULL_WIDTH_TO_ASCII) for cell in cells.to_pylist()], cells.type)
        return cells, convert_to_numpy(encoded.indices)

    def match_rows(self, pattern: str) -> np.ndarray:
        """Return a mask of the rows that are not missing and that `pattern` matches in full."""
        cells, indices = self._encoded
        return match_pattern(cells, pattern)[indices] & ~self.is_missing

    def _match_all(self, pattern: str) -> bool:
        if self._plain_values is not None:  # The sample usually fails, which avoids hashing the column.
            sample = match_pattern(self.text[:_SAMPLE_SIZE], pattern) | self.is_missing[:_SAMPLE_SIZE]
            if not sample.all():
                return False
        return bool(np.all(self.match_rows(pattern) | self.is_missing))

    @cached_property
    def _has_only_digits(self) -> bool:
        return self._plain_values is not None and all(
            np.all(convert_to_numpy(pc.ascii_is_decimal(self.text[:count])) | self.is_missing[:count])
            for count in (_SAMPLE_SIZE, None)
        )

    @cached_property
    def is_number(self) -> np.ndarray:
        """A mask of the rows that are numbers under either decimal mark."""
        return self.match_rows(_ANY_NUMBER.pattern) if self._plain_values is None else ~self.is_missing

    @cached_property
    def is_numeric(self) -> bool:
        """Whether more than half of the cells that are not missing are numbers."""
        return bool(2 * np.count_nonzero(self.is_number) > np.count_nonzero(~self.is_missing))

    @cached_property
    def decimal_marks(self) -> list[str]:
        """The decimal marks under which every cell parses."""
        return [
            mark
            for mark, pattern in _NUMBER_PATTERNS.items()
            if (self._plain_values is not None and (mark == "." or self._has_only_digits))
            or self._match_all(pattern)
        ]

    def parse(self, decimal: str | None = None, *, prefer_point: bool = True) -> np.ndarray:
        """Return the cells as floats, NaN where missing, or raise `CellError` for the first invalid one.

        Args:
            decimal: the decimal mark. By default it is inferred from the cells.
            prefer_point: whether a column that parses under both marks (1.234) may take the point.
        """
        mark = decimal or self._infer_decimal_mark(prefer_point)
        if mark not in self.decimal_marks:
            row_index = int(np.argmin(self.match_rows(_NUMBER_PATTERNS[mark]) | self.is_missing))
            if self.is_number[row_index]:
                raise CellError(row_index, f"but the decimal mark is {mark!r}. Use one decimal mark")
            raise CellError(row_index, "which is not a number. Correct it, or leave it empty if missing")
        if self._plain_values is not None and (mark == "." or self._has_only_digits):
            return self._plain_values
        is_percent = self.match_rows(".*%")
        if is_percent.any() and not np.all(is_percent | self.is_missing):
            raise CellError(int(np.argmax(is_percent)), "but other cells have no % sign. Use one unit")
        return self._convert(mark) / (100 if is_percent.any() else 1)

    def parse_leniently(self) -> np.ndarray:
        """Return the cells as floats under the mark that parses the most of them, and NaN for the rest."""
        return self._convert(self._find_majority_mark()) if self._plain_values is None else self._plain_values

    def _convert(self, mark: str) -> np.ndarray:
        cells, indices = self._encoded
        cells = pc.if_else(match_pattern(cells, _NUMBER_PATTERNS[mark]), cells, None)
        ignored = f"[{',' if mark == '.' else '.'}{_DIGIT_SEPARATORS}{_CURRENCY_SIGNS}%+]"
        for pattern, replacement in ((ignored, ""), (",", "."), ("[−-]+", "-")):
            cells = pc.replace_substring_regex(cells, pattern, replacement)
        return np.where(self.is_missing, np.nan, convert_to_numpy(cells.cast(pa.float64()))[indices])

    def _find_majority_mark(self) -> str:
        return max(_NUMBER_PATTERNS, key=lambda mark: self.match_rows(_NUMBER_PATTERNS[mark]).sum())

    def _infer_decimal_mark(self, prefer_point: bool) -> str:
        if len(self.decimal_marks) < 2:
            return self.decimal_marks[0] if self.decimal_marks else self._find_majority_mark()
        if self._has_only_digits or not (has_mark := self.match_rows(".*[.,].*")).any():
            return "."
        # No format prints both 950 and 1.200, unless the point separates thousands.
        is_inconsistent = self.match_rows("[^.]+").any() and self.match_rows(r".*\.[0-9][0-9]0\D*").any()
        if prefer_point and not is_inconsistent and not self.match_rows(".*,.*").any():
            return "."
        raise CellError(
            int(np.argmax(has_mark)),
            "in which the mark may be a decimal mark or may separate thousands",
            is_ambiguous=True,
        )

    def has_long_integers(self, values: np.ndarray) -> bool:
        """Return whether the column, parsed as `values`, has integers with more digits than a float holds."""
        is_large = np.any(np.abs(values) >= 10.0**_MAX_EXACT_DIGIT_COUNT)
        return bool(is_large) and self._match_all(r"-?[0-9]+(\.0)?")

    def has_significant_spelling(self, values: np.ndarray) -> bool:
        """Return whether the column may hold codes that `values` do not preserve: 007, 1e3, 1.1 and 1.10."""
        if self._has_only_digits:
            lengths = convert_to_numpy(pc.binary_length(self.text))
            return bool(np.any(values < _MIN_VALUES_BY_LENGTH.take(lengths, mode="clip")))
        if np.any(values < 0):
            return False
        numbers = np.sort(values[~self.is_missing])
        if np.all(numbers == np.rint(numbers)):
            return bool(self.match_rows("0[0-9]+|[0-9]+[eE][0-9]+").any())
        distinct_count = 1 + np.count_nonzero(numbers[1:] != numbers[:-1])
        if distinct_count == len(numbers):
            return False
        spelling_count = np.count_nonzero(np.bincount(self._encoded[1][~self.is_missing]))
        return bool(spelling_count > distinct_count) and self._match_all("[0-9]+([.,][0-9]+)?")

    def list_padded_codes(self) -> list[str] | None:
        """Return the cells such as 1.10 that a float spells differently, or None unless all may be codes."""
        if not self._match_all(r"[0-9]+(\.[0-9]{1,3})?") or len(self._encoded[0]) > _MAX_DECIMAL_CODE_COUNT:
            return None
        return self.text.filter(self.match_rows(r".*\.[0-9]*0")).unique().to_pylist()
