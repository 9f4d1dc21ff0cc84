"""The additive terms of a linear predictor, one kind in each file. `TERM_TYPES` registers those written as calls."""

from collections.abc import Callable
from dataclasses import replace

from bayesvet.formula.parsing.algebra import GroupSyntax, PredictorSyntax
from bayesvet.formula.parsing.syntax import Call
from bayesvet.formula.terms.base import Term
from bayesvet.formula.terms.gaussian_process import GaussianProcessTerm
from bayesvet.formula.terms.group import GroupTerm
from bayesvet.formula.terms.implied_products import merge_implied_products
from bayesvet.formula.terms.membership import MembershipTerm
from bayesvet.formula.terms.monotonic import MonotonicTerm
from bayesvet.formula.terms.offset import OffsetTerm
from bayesvet.formula.terms.ordinal import CategorySpecificTerm
from bayesvet.formula.terms.population import PopulationTerm
from bayesvet.formula.terms.serial.terms import AutoregressiveTerm, UnstructuredTerm
from bayesvet.formula.terms.smooth import SmoothTerm

TERM_TYPES: dict[str, Callable[[Call], Term]] = {
    "offset": OffsetTerm,
    "mo": MonotonicTerm,
    "cs": CategorySpecificTerm.from_call,
    "s": SmoothTerm,
    "t2": SmoothTerm,
    "ar": AutoregressiveTerm,
    "unstr": UnstructuredTerm,
    "gp": GaussianProcessTerm,
}


def create_terms(predictor: PredictorSyntax) -> tuple[Term, ...]:
    """Return the terms of `predictor`, in the order in which they declare their parameters."""
    special_terms = [TERM_TYPES[call.function](call) for call in predictor.calls]
    special_terms = [
        replace(term, has_intercept=predictor.has_intercept)
        if isinstance(term, GaussianProcessTerm)
        else term
        for term in special_terms
    ]
    return (
        PopulationTerm(merge_implied_products(predictor, special_terms), predictor.has_intercept),
        *map(_create_group_term, predictor.groups),
        *special_terms,
    )


def _create_group_term(syntax: GroupSyntax) -> Term:
    match syntax.factor:
        case (Call(_, "mm") as call,):
            return MembershipTerm.from_call(call, syntax)
    return GroupTerm(syntax)
