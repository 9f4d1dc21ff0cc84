"""Merges the unpenalised parts of smooth terms with the population-level terms, so that no column occurs twice."""

from collections.abc import Sequence

from bayesvet.formula.functions import SYNONYMS
from bayesvet.formula.parsing.algebra import PredictorSyntax, Product
from bayesvet.formula.parsing.syntax import Call, Chain, Expression, Literal, Negation, format_expression
from bayesvet.formula.terms.base import Term
from bayesvet.formula.terms.basis import BasisTerm


def merge_implied_products(predictor: PredictorSyntax, terms: Sequence[Term]) -> tuple[Product, ...]:
    """Return the products of `predictor`, and those that `terms` imply and it lacks.

    The variable of a smooth is spelled as the formula already has it, as `x` or `scale(x)`. Otherwise it is
    `center(x)` wherever the fit would depend on its origin: in an interaction, or without an intercept.
    """
    smooths = [term for term in terms if isinstance(term, BasisTerm)]
    implied = [product for term in smooths for product in term.list_implied_products()]
    factors = [factor for product in predictor.products for factor in product]
    spellings = {}
    for variable in (variable for term in smooths for variable in term.variables):
        is_centred = not predictor.has_intercept or any(len(p) > 1 and variable in p for p in implied)
        centred = Call(f"center({format_expression(variable)})", "center", (variable,), ())
        matches = (factor for factor in factors if _is_affine(factor, variable))
        spellings[variable] = next(matches, centred if is_centred else variable)
    # Varying intercepts already give each level its mean, and a polynomial or a spline contains the line.
    covered = {group.factor for group in predictor.groups if group.has_intercept}
    covered -= {(variable,) for variable in spellings}
    for factor, *others in predictor.products:
        if isinstance(factor, Call) and SYNONYMS.get(factor.function, factor.function) in (
            "poly",
            "ns",
            "bs",
        ):
            covered.add((*factor.arguments[:1], *others))
    products = {frozenset(product): product for product in predictor.products}
    for product in implied:
        if product not in covered:
            spelled = tuple(spellings.get(factor, factor) for factor in product)
            products.setdefault(frozenset(spelled), spelled)
    return tuple(sorted(products.values(), key=len))


def _is_affine(node: Expression, variable: Expression) -> bool:
    """Return whether `node` is evidently `variable` with another origin or unit."""
    match node:
        case _ if node == variable:
            return True
        case Call(_, function, (argument,)) if SYNONYMS.get(function, function) in ("I", "center", "scale"):
            return _is_affine(argument, variable)
        case Negation(_, operand):
            return _is_affine(operand, variable)
        case Chain(_, operands, operators) if {*operators} <= {"+", "-", "*", "/"}:
            pairs = zip(("+", *operators), operands, strict=True)
            varying = [(operator, operand) for operator, operand in pairs if not isinstance(operand, Literal)]
            return len(varying) == 1 and varying[0][0] != "/" and _is_affine(varying[0][1], variable)
    return False
