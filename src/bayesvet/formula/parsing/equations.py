"""The equations of a formula, `response | modifiers ~ predictor; parameter ~ predictor`, and edits to them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bayesvet.errors import FormulaError
from bayesvet.formula.parsing.algebra import (
    Expander,
    GroupSyntax,
    PredictorSyntax,
    is_bar,
    resolve_call,
    resolve_variable,
)
from bayesvet.formula.parsing.syntax import (
    Call,
    Chain,
    Expression,
    Name,
    format_expression,
    format_summand,
    list_column_names,
    parse_expression,
    split_operands,
)

MEAN = ""  # The key of the main predictor, beside the names of auxiliary parameters.


class Equation(NamedTuple):
    left: Expression
    right: Expression


@dataclass(frozen=True)
class FormulaSyntax:
    response: Expression
    modifiers: tuple[Call, ...]
    predictors: dict[str, PredictorSyntax]


def parse_equations(text: str, columns: Sequence[str]) -> dict[str, Equation]:
    """Return the equations of `text` over `columns`: the response's under `MEAN`, then the others by parameter."""
    if not isinstance(text, str):
        raise FormulaError(f'A formula is text, such as "y ~ x", not a {type(text).__name__}.')
    equations: dict[str, Equation] = {}
    for part in split_operands(parse_expression(text.rstrip().rstrip(";"), columns), ";"):
        if len(sides := split_operands(part, "~")) != 2:
            raise FormulaError(
                f'A formula has a response, one ~ and predictors, as in "y ~ x" or "y ~ x; sigma ~ z". '
                f"Found {text[:200]!r}."
            )
        left, right = sides
        # Without its brackets, `x + 1 | g` would be read as a varying slope with no population slope.
        if isinstance(right, Chain) and is_bar(right) and not right.is_bracketed:
            raise FormulaError(f"Put brackets around each group term, as in x + (1 | g): {right.source!r}.")
        if not equations:
            equations[MEAN] = Equation(left, right)
        elif isinstance(left, Name) and left.name not in equations:
            equations[left.name] = Equation(left, right)
        else:
            raise FormulaError(
                f"After ';' comes one formula a parameter, as in sigma ~ z, not {left.source!r}."
            )
    return equations


def expand_formula(text: str, columns: Sequence[str], term_functions: Collection[str]) -> FormulaSyntax:
    """Parse and expand `text`. `.` stands for `columns`, and calls of `term_functions` are special terms."""
    equations = parse_equations(text, columns)
    expander = create_expander(equations[MEAN], columns, term_functions)
    predictors = {key: expander.expand_predictor(equation.right) for key, equation in equations.items()}
    return FormulaSyntax(*_split_response(equations[MEAN].left), predictors)


def create_expander(main: Equation, columns: Sequence[str], term_functions: Collection[str]) -> Expander:
    """In it, `.` leaves out the left side of `main`, its grouping factors and the columns of its special terms."""
    response, modifiers = _split_response(main.left)
    excluded = [response, *modifiers]
    for node in main.right.walk():
        if is_bar(node):
            excluded.append(resolve_variable(node.get_children()[-1]))
        elif isinstance(node, Call) and node.function in term_functions:
            excluded.append(resolve_call(node))
    excluded_names = set(list_column_names(excluded))
    return Expander([name for name in columns if name not in excluded_names], term_functions)


def _split_response(left: Expression) -> tuple[Expression, tuple[Call, ...]]:
    """Return the response and its modifiers. `cbind(a, b)` is `a | trials(a + b)`."""
    response, *additions = left.get_children() if is_bar(left) else (left,)
    summands = [summand for addition in additions for summand in split_operands(addition, "+")]
    modifiers = [resolve_call(summand) for summand in summands if isinstance(summand, Call)]
    if isinstance(response, Call) and response.function == "cbind":
        if len(response.arguments) != 2 or response.keywords:
            raise FormulaError(f"Write cbind(successes, failures), not {response.source!r}.")
        counts = tuple(map(resolve_variable, response.arguments))
        total = Chain(" + ".join(count.source for count in counts), counts, ("+",))
        response, modifiers = counts[0], [Call(response.source, "trials", (total,), ()), *modifiers]
    has_repeats = len({modifier.function for modifier in modifiers}) < len(modifiers)
    if len(additions) > 1 or has_repeats or not all(isinstance(summand, Call) for summand in summands):
        raise FormulaError(
            f"After one | come different modifiers, such as trials(n), but it is {left.source!r}."
        )
    if not list_column_names([response := resolve_variable(response)]):
        raise FormulaError(f"The response {response.source!r} names no column. A name may need `backticks`.")
    return response, tuple(modifiers)


def add_term(text: str, term: str, key: str, columns: Sequence[str], term_functions: Collection[str]) -> str:
    """Return the formula `text` with `term` added to the predictor `key`, which is created if it is absent.

    A summand that the predictor has already is left out. A group term replaces those that it contains, and takes the
    slopes of one whose intercept it shares: `(1 + x | g)` turns `(1 + z | g)` into `(1 + x + z | g)`.
    """
    equations = parse_equations(text, columns)
    expander = create_expander(equations[MEAN], columns, term_functions)
    addition = parse_expression(term, columns)
    if any(isinstance(node, Chain) and node.operators[0] in (";", "~") for node in addition.walk()):
        raise FormulaError(f"{term!r} is not a term, since it contains ~ or ;.")
    right_sides = {name: format_expression(equation.right) for name, equation in equations.items()}
    if key not in equations:
        right_sides[key] = format_summand(addition)
    for summand in split_operands(addition, "+") if key in equations else ():
        right = parse_expression(right_sides[key], columns)
        merged = parse_expression(_merge_slopes(summand, right, expander), columns)
        summands = _list_summands(right, expander, expander.expand_predictor(merged).groups)
        extended = " ".join([*summands, f"+ {format_summand(merged)}"]).removeprefix("+ ")
        if expander.expand_predictor(parse_expression(extended, columns)) != expander.expand_predictor(right):
            right_sides[key] = extended
    left_sides = {key: key} | {name: format_expression(equation.left) for name, equation in equations.items()}
    return "; ".join(f"{left_sides[name]} ~ {right}" for name, right in right_sides.items())


def add_modifier(text: str, modifier: str, columns: Sequence[str]) -> str:
    """Return the formula `text` with `modifier` on its response. One of the same name keeps its other arguments."""
    equations, addition = parse_equations(text, columns), parse_expression(modifier)
    if not isinstance(addition, Call):
        raise FormulaError(f"{modifier!r} is not a modifier, such as cens(lower=0).")
    response, *additions = left.get_children() if is_bar(left := equations[MEAN].left) else (left,)
    calls = {x.function: x for part in additions for x in split_operands(part, "+") if isinstance(x, Call)}
    old = calls.get(addition.function, addition)
    arguments = [format_expression(argument) for argument in addition.arguments or old.arguments]
    arguments += [
        f"{key}={format_expression(x)}" for key, x in dict(old.keywords + addition.keywords).items()
    ]
    texts = {name: call.source for name, call in calls.items()}
    texts[addition.function] = f"{addition.function}({', '.join(arguments)})"
    left_sides = {name: format_expression(equation.left) for name, equation in equations.items()}
    left_sides[MEAN] = f"{format_expression(response)} | {' + '.join(texts.values())}"
    return "; ".join(f"{left_sides[name]} ~ {format_expression(x.right)}" for name, x in equations.items())


def _merge_slopes(addition: Expression, right: Expression, expander: Expander) -> str:
    """Return the text of `addition`. A group term gains the slopes and distribution of its intercept in `right`."""
    groups = expander.expand_predictor(addition).groups
    if not is_bar(addition) or len(groups) != 1 or not (new := groups[0]).has_intercept:
        return format_summand(addition)
    old_groups = [
        old
        for old in expander.expand_predictor(right).groups
        if old.has_intercept and set(old.factor) == set(new.factor)
    ]
    slopes = [
        ":".join(map(format_summand, product))
        for old in old_groups
        for product in old.products
        if set(product) not in map(set, new.products)
    ]
    becomes_student = not new.is_student and any(old.is_student for old in old_groups)
    if not slopes and not becomes_student:
        return format_summand(addition)
    varying, factor = map(format_summand, addition.get_children())
    if becomes_student:
        factor = f'gr({factor}, dist="student")'
    return f"({' + '.join([varying, *slopes])} {'|' if new.is_correlated else '||'} {factor})"


def _list_summands(node: Expression, expander: Expander, new_groups: Sequence[GroupSyntax]) -> list[str]:
    """Return each summand of `node` with its sign, leaving out the group terms that `new_groups` contain."""
    operands = split_operands(node, "+", "-")
    signs = ("+", *node.operators) if isinstance(node, Chain) and len(operands) > 1 else ("+",)
    summands = []
    for sign, operand in zip(signs, operands, strict=True):
        groups = expander.expand_predictor(operand).groups if is_bar(operand) else ()
        kept = [group for group in groups if not any(_contains_group(new, group) for new in new_groups)]
        if len(kept) == len(groups):
            summands.append(f"{sign} {format_summand(operand)}")
            continue
        for group in kept:
            varying, bar = format_summand(operand.get_children()[0]), "|" if group.is_correlated else "||"
            summands.append(f"+ ({varying} {bar} {':'.join(map(format_summand, group.factor))})")
    return summands


def _contains_group(group: GroupSyntax, other: GroupSyntax) -> bool:
    return (
        set(group.factor) == set(other.factor)
        and group.has_intercept >= other.has_intercept
        and set(map(frozenset, group.products)) >= set(map(frozenset, other.products))
    )
