"""Rewrites a formula from a fit saved in format 1, so that today's rules give the terms that were fitted.

Format 1 differs from R, and from today's rules, in four ways:

- `a %in% (b + c)` is `a:b + a:c`;
- a repeated offset counts each time;
- a minus sign inside a summand, as in `a + (b - a)` or `a + -a`, acts on the whole sum;
- `*` and `/` after an empty set of terms give their right operand, and a group term without a factor is dropped.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from bayesvet.errors import FormulaError
from bayesvet.formula.parsing.algebra import ALGEBRA_OPERATORS, Expander, is_bar, resolve_variable
from bayesvet.formula.parsing.equations import MEAN, create_expander, expand_formula, parse_equations
from bayesvet.formula.parsing.syntax import (
    Call,
    Chain,
    Expression,
    Negation,
    format_expression,
    parse_expression,
)

_TERM_FUNCTIONS = ("offset",)


def migrate_format_1_formula(text: str, columns: Sequence[str] = ()) -> str:
    """Return a formula that has today the terms, order and names that `text` had in format 1.

    `columns` are the table's, for which `.` stands. If the meaning of `text` is unchanged, return `text`.
    """
    equations = parse_equations(text, columns)
    dot_columns = create_expander(equations[MEAN], columns, _TERM_FUNCTIONS).dot_columns
    migrated = "; ".join(
        f"{_format_variable(left)} ~ {_format_sum(right, dot_columns)}" for left, right in equations.values()
    )
    with suppress(FormulaError):
        if expand_formula(text, columns, _TERM_FUNCTIONS) == expand_formula(
            migrated, columns, _TERM_FUNCTIONS
        ):
            return text
    return migrated


def _format_variable(node: Expression) -> str:
    return f"({node.source})" if isinstance(node, Chain) else format_expression(node)


def _has_products(text: str, dot_columns: Sequence[str]) -> bool:
    return bool(Expander(dot_columns, _TERM_FUNCTIONS).expand_products(parse_expression(text)))


def _flatten_sum(node: Expression, is_negated: bool = False) -> Iterator[tuple[bool, Expression]]:
    """Yield each summand that format 1 added to the whole sum, or with True removed from it."""
    match node:
        case Chain(_, operands, ("+" | "-", *_)) if not is_negated:
            for operator, operand in zip(("+", *node.operators), operands, strict=True):
                yield from _flatten_sum(operand, operator == "-")
        case Negation(_, operand):
            yield from _flatten_sum(operand, not is_negated)
        case _:
            yield is_negated, node


def _format_sum(node: Expression, dot_columns: Sequence[str]) -> str:
    text, offset_counts = "1", Counter[Expression]()
    for is_negated, summand in _flatten_sum(node):
        match summand:
            case Call(_, "offset", (argument,)):
                offset = resolve_variable(argument)
                depth = offset_counts[offset]  # I() makes each repeat a different expression
                offset_counts[offset] += 1
                part = f"offset({'I(' * depth}{_format_variable(argument)}{')' * depth})"
            case Chain(_, (varying, factors), (bar,)) if is_bar(summand):
                if not _has_products(factor_text := _format_products(factors, dot_columns), dot_columns):
                    continue
                part = f"({_format_sum(varying, dot_columns)} {bar} {factor_text})"
            case _:
                part = _format_products(summand, dot_columns)
        text += f" {'-' if is_negated else '+'} {part}"
    return text


def _format_products(node: Expression, dot_columns: Sequence[str]) -> str:
    if not isinstance(node, Chain) or node.operators[0] not in (*ALGEBRA_OPERATORS, "^"):
        return _format_variable(node)
    text, *right_texts = (_format_products(operand, dot_columns) for operand in node.operands)
    for operator, right in zip(node.operators, right_texts, strict=True):
        if operator in ("*", "/") and not _has_products(text, dot_columns):
            text = f"({text} + {right})"
        else:
            text += f" {':' if operator == '%in%' else operator} {right}"
    return f"({text})"
