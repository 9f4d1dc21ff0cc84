"""A parsed formula: its response, the response's modifiers, and the terms of each linear predictor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bayesvet.errors import FormulaError
from bayesvet.formula.functions import SYNONYMS
from bayesvet.formula.parsing.equations import expand_formula
from bayesvet.formula.parsing.syntax import Call, Expression, list_column_names
from bayesvet.formula.response import create_modifier
from bayesvet.formula.response.base import ResponseModifier
from bayesvet.formula.terms import TERM_TYPES, create_terms
from bayesvet.formula.terms.base import Term


@dataclass(frozen=True)
class Formula:
    """`predictors` holds the terms of the mean under `MEAN`, and those of an auxiliary parameter under its name."""

    response: Expression
    modifiers: Mapping[str, ResponseModifier]
    predictors: Mapping[str, tuple[Term, ...]]

    @property
    def response_name(self) -> str:
        """The response as written, without a call that only marks it as categorical."""
        match self.response:
            case Call(_, function, (column, *_)) if SYNONYMS.get(function, function) == "C":
                return column.source
        return self.response.source

    @property
    def terms(self) -> list[Term]:
        return [term for terms in self.predictors.values() for term in terms]

    def get_covariates(self) -> list[Expression]:
        return [variable for term in self.terms for variable in term.get_variables()]

    def get_variables(self) -> list[Expression]:
        """Return the expressions that the modifiers and the terms evaluate, apart from grouping factors."""
        variables = [
            variable for modifier in self.modifiers.values() for variable in modifier.get_variables()
        ]
        return [*variables, *self.get_covariates()]

    def get_grouping_factors(self) -> list[Expression]:
        return [factor for term in self.terms for factor in term.get_grouping_factors()]

    def find_optional_columns(self) -> set[str]:
        """Return the columns in which a missing value is allowed by every part that uses them."""
        required, optional = [self.response, *self.get_covariates()], self.get_grouping_factors()
        for modifier in self.modifiers.values():
            optional += modifier.get_optional_variables()
            required += set(modifier.get_variables()) - set(modifier.get_optional_variables())
        for term in self.terms:
            required += set(term.get_grouping_factors()) - set(term.get_optional_factors())
        return set(list_column_names(optional)) - set(list_column_names(required))

    def find_full_rank_factors(self) -> set[Expression]:
        return {factor for term in self.terms for factor in term.find_full_rank_factors()}


def parse_formula(text: str, columns: Sequence[str] = ()) -> Formula:
    """Parse `text`, in which `.` stands for the table's `columns`."""
    syntax = expand_formula(text, columns, TERM_TYPES)
    formula = Formula(
        syntax.response,
        {call.function: create_modifier(call) for call in syntax.modifiers},
        {key: create_terms(predictor) for key, predictor in syntax.predictors.items()},
    )
    if formula.response in formula.get_covariates():
        raise FormulaError(f"{formula.response.source!r} is the response, so it cannot also be a predictor.")
    return formula
