"""Escapes the characters in users' text that a terminal, a spreadsheet, LaTeX or Markdown would interpret."""

import re

# C0 except the line feed, DEL and C1; line and paragraph separators; Unicode's Bidi_Control; surrogates; noncharacters.
_CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"
    r"\ud800-\udfff\ufdd0-\ufdef\ufffe\uffff]"
)
# An underscore between two letters or digits is no emphasis.
_MARKDOWN_CHARACTERS = re.compile(r"[\\`*\[\]<>|&~$^]|(?<![^\W_])_|_(?![^\W_])")
# A leading [ or * would be an argument of the preceding row's \\, and -- is a ligature.
_LATEX_REPLACEMENTS = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
    }
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
_SPREADSHEET_FORMULA = re.compile(r"(?!-\Z|[-+][0-9]+(\.[0-9]+)?\Z)\s*[-+=@＝＋－＠]")


def escape_control_characters(text: object, *, multiline: bool = True) -> str:
    """Return `str(text)` with each control character replaced by its Python escape sequence.

    Line feeds are kept only if `multiline` is set. Escaping the result again does not change it.
    """
    escaped = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))
    return escaped if multiline else escaped.replace("\n", "\\n")


def blank_control_characters(text: object) -> str:
    """Return `str(text)` with a space for each control character and line feed, for labels with little room."""
    return _CONTROL_CHARACTERS.sub(" ", str(text)).replace("\n", " ")


def escape_markdown(text: str) -> str:
    """Return `text` as the content of one cell of a Markdown table."""
    return _MARKDOWN_CHARACTERS.sub(r"\\\g<0>", escape_control_characters(text, multiline=False))


def escape_latex(text: str) -> str:
    """Return `text` as the content of one cell of a LaTeX table."""
    return re.sub(
        "-(?=-)", "-{}", escape_control_characters(text, multiline=False).translate(_LATEX_REPLACEMENTS)
    )


def escape_spreadsheet_formula(text: str) -> str:
    """Return `text` on one line, after an apostrophe if it starts as a formula does and is not just a number."""
    text = escape_control_characters(text, multiline=False)
    return f"'{text}" if _SPREADSHEET_FORMULA.match(text) else text
