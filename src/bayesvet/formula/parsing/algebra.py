"""The formula algebra: a right-hand side expands to products of factors, group terms and special calls.

Products expand by the rules of Wilkinson and Rogers (1973), and group terms as in lme4 (Bates et al. 2015,
table 2). The size of every expansion is checked before it is carried out.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from bayesvet.errors import FormulaError
from bayesvet.formula import limits
from bayesvet.formula.limits import check_limit
from bayesvet.formula.parsing.syntax import Call, Chain, Expression, ListLiteral, Literal, Name, Negation

_INTERACTION_ADVICE = {
    "mo": " For an interaction, use a factor, as in C(x) * g.",
    **{name: f" For an interaction with g, give {name}() the option by=g." for name in ("s", "t2", "gp")},
}
ALGEBRA_OPERATORS = ("+", "-", "*", "/", ":", "%in%")
# The spellings of R and of patsy. The evaluator refuses those that it lacks.
_CONTRAST_NAMES = {
    spelling: name
    for name in ("treatment", "sum", "helmert", "poly")
    for spelling in (name, name.title(), f"contr.{name}")
}

type Product = tuple[Expression, ...]  # The factors of a main effect or an interaction, in the order written.
type _Products = dict[frozenset[Expression], Product]


@dataclass(frozen=True)
class GroupSyntax:
    """`(products | factor)`: the coefficients of `products` vary between the levels of `factor`."""

    products: tuple[Product, ...]
    has_intercept: bool
    factor: Product
    is_correlated: bool
    is_student: bool = False


@dataclass(frozen=True)
class PredictorSyntax:
    """The expanded right-hand side of one formula. `calls` are special terms, such as `offset(x)`."""

    products: tuple[Product, ...]
    has_intercept: bool
    groups: tuple[GroupSyntax, ...]
    calls: tuple[Call, ...]


def format_product(product: Product) -> str:
    return ":".join(factor.source for factor in product)


def find_factors_without_margin(products: Sequence[Product], has_intercept: bool) -> set[Expression]:
    """Return the factors f of a product P such that P without f, its margin, is not among `products`."""
    margins = {frozenset(product) for product in (*products, ()) if product or has_intercept}
    return {
        factor for product in products for factor in product if frozenset(product) - {factor} not in margins
    }


def is_bar(node: Expression) -> bool:
    return isinstance(node, Chain) and node.operators[0] in ("|", "||")


def resolve_variable(node: Expression) -> Expression:
    """Return `node` for a position where data are expected, and where quoted text therefore names a column."""
    match node:
        case Literal(_, str(name)):
            return Name(name, name)
        case Call(_, "Q", (argument,), ()):
            return resolve_variable(argument)
        case Call():
            return resolve_call(node)
        case Chain(source, operands, operators):
            return Chain(source, tuple(map(_resolve_operand, operands)), operators)
        case Negation(source, operand):
            return Negation(source, _resolve_operand(operand))
    return node


def resolve_call(node: Call) -> Call:
    """Return `node`, with quoted text read as a column wherever it is the first argument of a call.

    `C(g, Sum)` and its other spellings become `C(g, contrasts="sum")`.
    """
    match node:
        case Call(
            source, "C", (data, Name(_, name) | Call(_, name, (), ()) | Literal(_, str(name))), keywords
        ):
            if name in _CONTRAST_NAMES:
                contrasts = Literal(name, _CONTRAST_NAMES[name])
                node = Call(source, "C", (data,), (*keywords, ("contrasts", contrasts)))
    arguments = (*map(resolve_variable, node.arguments[:1]), *map(_resolve_operand, node.arguments[1:]))
    return Call(node.source, node.function, arguments, node.keywords)


def _resolve_operand(node: Expression) -> Expression:
    return node if isinstance(node, Literal) else resolve_variable(node)


@dataclass
class _Sum:
    """What a right-hand side holds besides products. It is collected while those are expanded."""

    has_intercept: bool = True
    groups: list[GroupSyntax] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)


@dataclass
class Expander:
    """Expands the parts of one formula. `.` stands for `dot_columns`; calls of `term_functions` are special terms."""

    dot_columns: Sequence[str]
    term_functions: Collection[str]
    step_count: int = 0

    def expand_predictor(self, node: Expression) -> PredictorSyntax:
        total = _Sum()
        products = tuple(sorted(self._expand_sum(node, total, False).values(), key=len))
        return PredictorSyntax(
            products, total.has_intercept, tuple(total.groups), tuple(dict.fromkeys(total.calls))
        )

    def _expand_sum(self, node: Expression, total: _Sum, is_negated: bool) -> _Products:
        """Return the products of `node`, and add the rest to `total`. `is_negated` is the parity of minus signs.

        As in R, `-` removes terms only from its left operand, but a 0 or 1 at any depth sets the intercept.
        """
        products: _Products = {}
        match node:
            case Chain(_, operands, ("+" | "-", *_)):
                for operator, operand in zip(("+", *node.operators), operands, strict=True):
                    right = self._expand_sum(operand, total, is_negated != (operator == "-"))
                    products = _apply_operator(products, operator, right)
            case Negation(_, operand):
                self._expand_sum(operand, total, not is_negated)
            case Literal(_, float(value)) if value in (0, 1):
                total.has_intercept = (value == 1) != is_negated
            case Call(_, function) if function in self.term_functions and not is_negated:
                total.calls.append(resolve_call(node))
            case Chain() if is_bar(node) and not is_negated:
                total.groups.extend(self._expand_groups(node))
                check_limit(len(total.groups), limits.MAX_GROUP_TERMS, "group terms", "Use fewer.")
            case _:
                products = self.expand_products(node)
        return products

    def _expand_groups(self, node: Chain) -> list[GroupSyntax]:
        if len(node.operands) != 2:
            raise FormulaError(
                f"A group term has one | and its own brackets, as in (1 + x | g): {node.source!r}. Formulas have no "
                "|ID|: the group effects of different parameters are independent."
            )
        if Name(".", ".") in node.walk():
            raise FormulaError(f"A group term names its columns, so it cannot contain `.`: {node.source!r}.")
        left = self.expand_predictor(node.operands[0])
        if left.groups or left.calls or not (left.products or left.has_intercept):
            reason = f" {left.calls[0].source} cannot vary between groups." if left.calls else ""
            raise FormulaError(
                f"To the left of | must be 1 or predictors, as in (1 + x | g): {node.source!r}.{reason}"
            )
        grouping, is_correlated, is_student = _read_group_options(node.operands[1])
        if not (factors := self.expand_products(grouping).values()):
            raise FormulaError(
                f"To the right of | no grouping factor is left: {node.source!r}. Remove that term."
            )
        is_correlated &= node.operators[0] == "|"
        return [
            GroupSyntax(left.products, left.has_intercept, factor, is_correlated, is_student)
            for factor in factors
        ]

    def expand_products(self, node: Expression) -> _Products:
        match node:
            case Name(_, ".") if self.dot_columns:
                self._count_steps(len(self.dot_columns))
                return _extend_products({}, ((Name(name, name),) for name in self.dot_columns))
            case Name(_, "."):
                raise FormulaError("`.` stands for the table's other columns, but there are none.")
            case Chain(_, (base, exponent), ("^",)):
                return self._expand_power(node, self.expand_products(base), exponent)
            case Chain(_, operands, operators) if operators[0] in ALGEBRA_OPERATORS:
                products = self.expand_products(operands[0])
                for operator, operand in zip(operators, operands[1:], strict=True):
                    if not products and operator in ("*", "/"):
                        raise FormulaError(
                            f"In {node.source!r}, no term is left before {operator}. Remove that part."
                        )
                    right = self.expand_products(operand)
                    self._count_steps(len(right) * (1 if operator in ("+", "-") else len(products)))
                    products = _apply_operator(products, operator, right)
                return products
            case Chain() if is_bar(node):
                raise FormulaError(f"The group term ({node.source}) can only be added to a formula, with +.")
            case Call(_, function) if function in self.term_functions:
                advice = _INTERACTION_ADVICE.get(function, "")
                raise FormulaError(f"{node.source} can only be added to a formula, with +.{advice}")
            case Literal(_, float() | bool()) | Negation() | ListLiteral():
                raise FormulaError(
                    f"{node.source!r} is not a term. Arithmetic goes inside I(), as in I(2 * x), and a column "
                    "with such a name goes between `backticks`."
                )
        return _extend_products({}, [(resolve_variable(node),)])

    def _expand_power(self, node: Expression, base: _Products, exponent: Expression) -> _Products:
        """Expand `(a + b + c)^2` to all interactions up to that order."""
        if len(base) < 2:
            raise FormulaError(
                f"In a formula, ^ crosses terms, so {node.source} would change nothing. For a power, write "
                f"I({node.source})."
            )
        if not (
            isinstance(exponent, Literal) and exponent.value in range(1, limits.MAX_INTERACTION_ORDER + 1)
        ):
            raise FormulaError(
                f"The order in {node.source!r} must be from 1 to {limits.MAX_INTERACTION_ORDER}."
            )
        products = dict(base)
        for _ in range(int(exponent.value) - 1):
            self._count_steps(len(base) * len(products))
            products = _extend_products(products, _list_interactions(base, products))
        return products

    def _count_steps(self, count: int) -> None:
        self.step_count += count
        check_limit(self.step_count, limits.MAX_EXPANSION_STEPS, "steps to expand", "Use fewer interactions.")


def _read_group_options(node: Expression) -> tuple[Expression, bool, bool]:
    """Return the grouping, and whether its effects are correlated and Student t, as `gr(g, cor=, dist=)` sets."""
    if not (isinstance(node, Call) and node.function == "gr"):
        return node, True, False
    options = {name: value.value if isinstance(value, Literal) else None for name, value in node.keywords}
    is_correlated, family = options.pop("cor", True), options.pop("dist", "normal")
    is_student = family in ("student", "student_t")
    is_valid = isinstance(is_correlated, bool) and (is_student or family in ("normal", "gaussian"))
    is_membership = any(isinstance(part, Call) and part.function == "mm" for part in node.walk())
    if len(node.arguments) != 1 or options or not is_valid or is_membership:
        raise FormulaError(
            f'gr() takes a grouping factor, dist="student" and cor=False, but it is {node.source!r}. '
            "For an sd in each level of f, write (0 + f || g)."
        )
    return node.arguments[0], bool(is_correlated), is_student


def _extend_products(products: _Products, additions: Iterable[Product]) -> _Products:
    for product in additions:
        products.setdefault(frozenset(product), product)
    check_limit(len(products), limits.MAX_TERMS, "terms", "Use fewer interactions.")
    return products


def _list_interactions(left: _Products, right: _Products) -> list[Product]:
    products = [tuple(dict.fromkeys(a + b)) for b in right.values() for a in left.values()]
    order = max(map(len, products), default=0)
    check_limit(order, limits.MAX_INTERACTION_ORDER, "factors in one interaction", "Use fewer.")
    return products


def _apply_operator(left: _Products, operator: str, right: _Products) -> _Products:
    match operator:
        case "-":
            for key in right:
                left.pop(key, None)
            return left
        case "+":
            return _extend_products(left, right.values())
        case "*":
            return _extend_products(left, [*right.values(), *_list_interactions(left, right)])
        case "/":
            return _extend_products(left, _list_interactions(_merge_products(left), right))
    return _extend_products(
        {}, _list_interactions(left, _merge_products(right) if operator == "%in%" else right)
    )


def _merge_products(products: _Products) -> _Products:
    """Return the one interaction of all factors in `products`, within which `/` and `%in%` nest."""
    factors = (factor for product in products.values() for factor in product)
    return _extend_products({}, [tuple(dict.fromkeys(factors))])
