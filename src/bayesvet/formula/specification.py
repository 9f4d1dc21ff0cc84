"""What defines a regression apart from its data, and how remedies change it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from bayesvet.distributions import Distribution
from bayesvet.errors import OptionError
from bayesvet.formula.families import find_family
from bayesvet.formula.model_formula import parse_formula
from bayesvet.formula.parsing.equations import MEAN, add_modifier, add_term
from bayesvet.formula.prior_text import has_constant_arguments
from bayesvet.formula.priors import ResolvedPrior, apply_prior_scale, normalise_key
from bayesvet.formula.terms import TERM_TYPES
from bayesvet.results.remedy import AddModifier, AddTerm, ChangeFamily, ChangeLink, Remedy, RescalePrior
from bayesvet.tables.levels import listing

type Functions = Mapping[str, Callable[..., object]]


@dataclass(frozen=True)
class RegressionSpec:
    """The arguments of `regression`, and the priors that they resolved to.

    Attributes:
        dot_columns: the columns for which `.` stands in the formula.
        resolved_priors: the prior in force by reported name, with `prior_scale` applied. A name that is absent takes
            its prior from `priors` or the defaults when the model is built.
        predictor_means: by the name of a coefficient vector, the column values at which a default prior of its
            intercept or cutpoints applies.
        parameter_priors: priors that replace those of whole parameters, such as the distribution of group effects.
        link: the link of the mean, or None for the family's default.
    """

    formula: str
    family: str
    priors: Mapping[str, Distribution] = field(default_factory=dict)
    prior_scale: float = 1.0
    functions: Functions = field(default_factory=dict)
    dot_columns: tuple[str, ...] = ()
    resolved_priors: Mapping[str, ResolvedPrior] = field(default_factory=dict)
    predictor_means: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    parameter_priors: Mapping[str, Distribution] = field(default_factory=dict)
    link: str | None = None

    def apply_remedy(self, remedy: Remedy) -> Self:
        """Return the specification that `remedy` leads to. `Regression.apply_remedy` also builds its model.

        A new term, family or link has its default priors derived again, except for the robust version of a family.
        The user's priors are kept where their parameters remain, unless the link, and so their scale, changes.
        """
        match remedy:
            case AddTerm(term, parameter):
                formula = add_term(self.formula, term, parameter or MEAN, self.dot_columns, TERM_TYPES)
                if parse_formula(formula, self.dot_columns) == parse_formula(self.formula, self.dot_columns):
                    raise OptionError(f"The formula {self.formula!r} already has the term {term!r}.")
                return replace(self.drop_default_priors(), formula=formula)
            case AddModifier(modifier):
                formula = add_modifier(self.formula, modifier, self.dot_columns)
                if parse_formula(formula, self.dot_columns) == parse_formula(self.formula, self.dot_columns):
                    raise OptionError(f"The formula {self.formula!r} already has {modifier!r}.")
                return replace(self.drop_default_priors(), formula=formula)
            case ChangeFamily(name):
                family = find_family(name)
                return self._change_likelihood(
                    family.name, self.link if self.link in family.list_links() else None
                )
            case ChangeLink(link):
                return self._change_likelihood(self.family, link)
            case RescalePrior(parameter, multiplier):
                return self._rescale_prior(parameter, multiplier)
        raise OptionError(f"The remedy {remedy!r} does not change a regression, so it cannot be applied.")

    def drop_default_priors(self) -> Self:
        user_priors = {
            name: resolved for name, resolved in self.resolved_priors.items() if resolved.from_user
        }
        return replace(self, resolved_priors=user_priors, predictor_means={})

    def scale_priors(self, multiplier: float) -> Self:
        """Return a copy with `prior_scale`, and so the scale of every top-level prior, multiplied by `multiplier`."""
        return replace(
            self,
            prior_scale=self.prior_scale * multiplier,
            resolved_priors={
                name: replace(resolved, prior=apply_prior_scale(resolved.prior, multiplier))
                for name, resolved in self.resolved_priors.items()
            },
            parameter_priors={
                name: apply_prior_scale(prior, multiplier) if has_constant_arguments(prior) else prior
                for name, prior in self.parameter_priors.items()
            },
        )

    def _change_likelihood(self, family_name: str, link_name: str | None) -> Self:
        old_family, family = find_family(self.family), find_family(family_name)
        spec = replace(self, family=family.name, link=family.normalise_link(link_name))
        if family.describe_link(spec.link) != old_family.describe_link(self.link):
            return replace(spec, priors={}, resolved_priors={}, predictor_means={}, parameter_priors={})
        return (
            spec if family.name in (old_family.name, old_family.robust_family) else spec.drop_default_priors()
        )

    def _rescale_prior(self, parameter: str, multiplier: float) -> Self:
        if not 0 < multiplier < np.inf:
            raise OptionError(
                f"The multiplier for the prior of {parameter!r} is {multiplier}, but must be positive."
            )
        if parameter in self.parameter_priors:
            prior = _rescale_strictly(self.parameter_priors[parameter], parameter, multiplier)
            return replace(self, parameter_priors={**self.parameter_priors, parameter: prior})
        priors = dict(self.resolved_priors)
        names = [name for name in priors if normalise_key(name) == normalise_key(parameter)]
        if parameter == "cutpoints" or any(
            priors[name].is_cutpoint for name in names
        ):  # They share one prior.
            names = [name for name in priors if priors[name].is_cutpoint]
        if not names:
            raise OptionError(
                f"There is no prior for {parameter!r}. The priors are for {listing(priors, most=40)}."
            )
        for name in names:
            priors[name] = replace(
                priors[name], prior=_rescale_strictly(priors[name].prior, name, multiplier)
            )
        return replace(self, resolved_priors=priors)


def _rescale_strictly(prior: Distribution, name: str, multiplier: float) -> Distribution:
    if all(
        old is new
        for old, new in zip(
            prior.get_argument_nodes(), prior.rescale_prior(2.0).get_argument_nodes(), strict=True
        )
    ):
        raise OptionError(f"The prior of {name!r}, {prior!r}, has no scale to change. Give it another prior.")
    return prior.rescale_prior(multiplier)
