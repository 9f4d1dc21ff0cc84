"""The grammar shared by formulas and by priors written as text. No text is evaluated as Python.

Operators bind as in R, from lowest to highest precedence: `;`, `~`, `|` and `||`, `&`, comparisons, `+` and `-`,
`*` and `/`, `%in%`, `:`, a sign, `^` (also written `**`).
"""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple, NoReturn

from bayesvet.errors import FormulaError
from bayesvet.formula.limits import MAX_CHARACTERS, MAX_NESTING_DEPTH, check_limit

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_OPERATOR_GROUPS = (
    (";",),
    ("~",),
    ("|", "||"),
    ("&",),
    COMPARISONS,
    ("+", "-"),
    ("*", "/"),
    ("%in%",),
    (":",),
)
_PRECEDENCE = {operator: rank for rank, operators in enumerate(_OPERATOR_GROUPS) for operator in operators}
_BRACKET_PRECEDENCE = _PRECEDENCE["|"]  # The lowest that is allowed inside brackets.
BACKTICK_ADVICE = "A column name with spaces or punctuation goes between `backticks`."
_CONSTANTS = {"True": True, "TRUE": True, "False": False, "FALSE": False, "pi": math.pi}

# A name is a run of anything but spaces and ASCII punctuation, so every script and combining mark is allowed.
_NAME_CHARACTER = r"[^\s!-\-/:-@\[-^`{-~]"
_TOKEN = re.compile(
    rf"""(?P<space>\s+)
    | (?P<number>(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?(?!{_NAME_CHARACTER}))
    | (?P<name>{_NAME_CHARACTER}+)
    | `(?P<quoted>[^`]+)`
    | (?P<text>"[^"]*"|'[^']*')
    | (?P<operator>\*\*|\|\||[=!<>]=|%in%|[-+*/:^~|&<>=;,()\[\]])""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Expression:
    """A node of the syntax tree. Nodes that differ only in spacing are equal; `source` is the text as typed."""

    source: str = field(compare=False)

    def get_children(self) -> tuple[Expression, ...]:
        return ()

    def walk(self) -> Iterator[Expression]:
        yield self
        for child in self.get_children():
            yield from child.walk()


@dataclass(frozen=True)
class Name(Expression):
    name: str


@dataclass(frozen=True)
class Literal(Expression):
    value: float | str | bool


@dataclass(frozen=True)
class ListLiteral(Expression):
    """A list, written `[1, 2]` or `c(1, 2)`."""

    items: tuple[Expression, ...]

    def get_children(self) -> tuple[Expression, ...]:
        return self.items


@dataclass(frozen=True)
class Call(Expression):
    function: str
    arguments: tuple[Expression, ...]
    keywords: tuple[tuple[str, Expression], ...]

    def get_children(self) -> tuple[Expression, ...]:
        return (*self.arguments, *(value for _, value in self.keywords))


@dataclass(frozen=True)
class Negation(Expression):
    operand: Expression

    def get_children(self) -> tuple[Expression, ...]:
        return (self.operand,)


@dataclass(frozen=True)
class Chain(Expression):
    """Operands joined by operators of equal precedence. It is flat, so a long sum needs no deep recursion."""

    operands: tuple[Expression, ...]
    operators: tuple[str, ...]
    is_bracketed: bool = field(default=False, compare=False)

    def get_children(self) -> tuple[Expression, ...]:
        return self.operands


def split_operands(expression: Expression, *operators: str) -> tuple[Expression, ...]:
    """Return the operands of `expression` if it is a chain of `operators`, and otherwise `expression` alone."""
    is_chain = isinstance(expression, Chain) and set(expression.operators) <= set(operators)
    return expression.get_children() if is_chain else (expression,)


def list_column_names(expressions: Iterable[Expression]) -> list[str]:
    """Return the columns that `expressions` refer to, in order of first use."""
    nodes = (node for expression in expressions for node in expression.walk())
    return list(dict.fromkeys(node.name for node in nodes if isinstance(node, Name)))


def format_expression(node: Expression) -> str:
    """Return text that parses to `node`. Its `source` lacks the backticks of a name and the outer brackets."""
    if isinstance(node, Name):
        token = _TOKEN.fullmatch(node.name)
        is_plain = token is not None and token.lastgroup == "name" and node.name not in _CONSTANTS
        return node.name if is_plain else f"`{node.name}`"
    return f"({node.source})" if isinstance(node, Chain) and node.is_bracketed else node.source


def format_summand(node: Expression) -> str:
    """Return text that parses to `node` as an operand of `+`."""
    needs_brackets = (
        isinstance(node, Chain)
        and _PRECEDENCE.get(node.operators[0], len(_OPERATOR_GROUPS)) < _PRECEDENCE["+"]
    )
    return f"({node.source})" if needs_brackets else format_expression(node)


def parse_expression(text: str, columns: Collection[str] = ("pi",)) -> Expression:
    """Return the syntax tree of `text`. `pi` is a name if it is among `columns`, and otherwise the number."""
    check_limit(len(text), MAX_CHARACTERS, "characters", "Write `.` for all other columns.")
    parser = _Parser(text, columns)
    expression = parser.parse_chain(0)
    if parser.token.kind != "end":
        parser.raise_syntax_error("an operator such as +", BACKTICK_ADVICE)
    return expression


def fold_fraction(node: Expression) -> Expression:
    """Return a quotient of two numbers, such as 5/4, as one number, and any other `node` unchanged."""
    match node:
        case Chain(_, (Literal(_, float(numerator)), Literal(_, float(denominator))), ("/",)) if denominator:
            return Literal(node.source, numerator / denominator)
    return node


def list_called_functions(text: str) -> list[str]:
    """Return the names of the functions that `text` calls. It need not be a valid expression."""
    tokens = (match for match in _TOKEN.finditer(text, 0, MAX_CHARACTERS) if match.lastgroup != "space")
    return [
        name[0] for name, following in pairwise(tokens) if name.lastgroup == "name" and following[0] == "("
    ]


class _Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int

    def is_operator(self, operator: str) -> bool:
        return self.kind == "operator" and self.text == operator


def _tokenise(text: str) -> Iterator[_Token]:
    position = 0
    while position < len(text):
        match = _TOKEN.match(text, position)
        if match is None:
            character = text[position]
            advice = "It is empty or never closed." if character in "`'\"" else BACKTICK_ADVICE
            raise FormulaError(f"Cannot read {character!r} {_format_location(text, position)}. {advice}")
        kind = str(match.lastgroup)
        if kind != "space":
            yield _Token(kind, "^" if match[0] == "**" else match[kind], *match.span())
        position = match.end()
    yield _Token("end", "", position, position)


def _format_location(text: str, position: int) -> str:
    return f"at character {position + 1} of {text[max(0, position - 60) : position + 40]!r}"


class _Parser:
    """Precedence climbing over a list of tokens."""

    def __init__(self, text: str, columns: Collection[str]) -> None:
        self.text, self.columns = text, columns
        self.tokens = list(_tokenise(text))
        self.position = 0
        self.depth = 0

    @property
    def token(self) -> _Token:
        return self.tokens[self.position]

    def accept_operator(self, operator: str) -> bool:
        is_match = self.token.is_operator(operator)
        if is_match:
            self.position += 1
        return is_match

    def raise_syntax_error(self, expected: str, advice: str = "") -> NoReturn:
        actual = "the end" if self.token.kind == "end" else repr(self.token.text)
        location = _format_location(self.text, self.token.start)
        raise FormulaError(f"Expected {expected} but found {actual} {location}. {advice}".rstrip())

    def get_source(self, start: int) -> str:
        return self.text[start : self.tokens[self.position - 1].end]

    def get_precedence(self) -> int:
        return _PRECEDENCE.get(self.token.text, -1) if self.token.kind == "operator" else -1

    def parse_chain(self, min_precedence: int) -> Expression:
        start = self.token.start
        left = self.parse_unary()
        while (precedence := self.get_precedence()) >= min_precedence:
            operands, operators = [left], []
            while self.get_precedence() == precedence:
                operators.append(self.token.text)
                self.position += 1
                operands.append(self.parse_chain(precedence + 1))
            left = Chain(self.get_source(start), tuple(operands), tuple(operators))
        return left

    def parse_unary(self) -> Expression:
        self.depth += 1
        check_limit(self.depth, MAX_NESTING_DEPTH, "levels of nesting", "Compute the column beforehand.")
        start = self.token.start
        expression: Expression
        if self.accept_operator("-"):
            operand = self.parse_unary()
            expression = Negation(self.get_source(start), operand)
        elif self.accept_operator("+"):
            expression = self.parse_unary()
        else:
            expression = self.parse_atom()
            if self.accept_operator("^"):
                exponent = self.parse_unary()
                expression = Chain(self.get_source(start), (expression, exponent), ("^",))
        self.depth -= 1
        return expression

    def parse_atom(self) -> Expression:
        kind, text, start, _ = self.token
        if self.accept_operator("("):
            inner = self.parse_chain(_BRACKET_PRECEDENCE)
            if not self.accept_operator(")"):
                self.raise_syntax_error("')'", BACKTICK_ADVICE)
            return replace(inner, is_bracketed=True) if isinstance(inner, Chain) else inner
        if self.accept_operator("["):
            return self.parse_call("c", "]", start)
        if kind in ("operator", "end"):
            self.raise_syntax_error("a column, a number or '('")
        self.position += 1
        if kind == "number":
            return Literal(text, float(text))
        if kind == "text":
            return Literal(text, text[1:-1])
        if kind == "name" and self.accept_operator("("):
            return self.parse_call(text, ")", start)
        if kind == "name" and text in _CONSTANTS and not (text == "pi" and text in self.columns):
            return Literal(text, _CONSTANTS[text])
        return Name(text, text)

    def parse_call(self, function: str, closing: str, start: int) -> Expression:
        arguments: list[Expression] = []
        keywords: dict[str, Expression] = {}
        while not self.accept_operator(closing):
            if (arguments or keywords) and not self.accept_operator(","):
                self.raise_syntax_error(f"',' or '{closing}'")
            if self.token.kind == "name" and self.tokens[self.position + 1].is_operator("="):
                keyword = self.token.text
                if keyword in keywords or function == "c":
                    self.raise_syntax_error("another argument")
                self.position += 2
                keywords[keyword] = self.parse_chain(_BRACKET_PRECEDENCE)
            else:
                arguments.append(self.parse_chain(_BRACKET_PRECEDENCE))
        if function == "c":
            return ListLiteral(self.get_source(start), tuple(arguments))
        return Call(self.get_source(start), function, tuple(arguments), tuple(keywords.items()))
