"""`regression`: a formula and a table make an ordinary model."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Self, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesvet.distributions import Distribution
from bayesvet.distributions.truncated import remove_censoring
from bayesvet.errors import BayesvetWarning, OptionError
from bayesvet.formula.brms_spellings import validate_spellings
from bayesvet.formula.builder import RegressionBuilder
from bayesvet.formula.description import describe_likelihood, describe_priors, replace_response_column
from bayesvet.formula.effect_sizes import EffectSizeRule, estimate_effect_sizes
from bayesvet.formula.families import find_family
from bayesvet.formula.metadata import RegressionMetadata
from bayesvet.formula.model_formula import Formula, parse_formula
from bayesvet.formula.model_frame import ModelFrame, build_model_frame
from bayesvet.formula.parsing.syntax import list_column_names
from bayesvet.formula.prior_changes import check_joint_priors, list_priors, split_priors
from bayesvet.formula.prior_text import parse_prior, parse_priors
from bayesvet.formula.priors import PriorResolver, ResolvedPrior
from bayesvet.formula.repairs import validate_same_question
from bayesvet.formula.row_origin import RowOrigin, locate_rows, read_same_rows
from bayesvet.formula.shrinkage_priors import SHRUNK_VECTOR
from bayesvet.formula.specification import Functions, RegressionSpec
from bayesvet.formula.terms.serial.forecast import forecast_response
from bayesvet.graph.node import substitute
from bayesvet.models.evaluation import evaluate_at_draws
from bayesvet.models.model import ALTERNATIVE_WIDTH, Draws, Model
from bayesvet.models.new_groups import draw_new_groups
from bayesvet.models.simulation import resample_parameters, simulate_responses
from bayesvet.results.escaping import escape_control_characters
from bayesvet.results.remedy import AddTerm, ChangeFamily, Remedy, RescalePrior
from bayesvet.tables.read import read_table


class Regression(Model):
    """The model that `regression` builds. It keeps its rows, so that checks and predictions can use them."""

    spec: RegressionSpec
    origin: RowOrigin
    has_replaced_values = False  # Whether `with_values` has replaced the table's response.
    _builder: RegressionBuilder

    @property
    def formula(self) -> str:
        return self.spec.formula

    @property
    def family(self) -> str:
        return self.spec.family

    @property
    def link(self) -> str:
        """The name of the link of the mean."""
        return self._builder.family.find_link(self.spec.link).name

    @property
    def priors(self) -> dict[str, ResolvedPrior]:
        """The prior in force for each reported name."""
        return list_priors(self.spec, self.parameters)

    @property
    def data_scaled_priors(self) -> tuple[str, ...]:
        """The reported names whose priors were scaled from the data."""
        return self.metadata.data_scaled_priors

    @property
    def rows(self) -> ModelFrame:
        """The columns from which the model was built."""
        return self._builder.evaluator.rows

    @property
    def table(self) -> pd.DataFrame:
        """The columns that the formula uses, in the rows that were kept."""
        return self.current_rows.to_frame().set_axis(self.row_labels)

    @property
    def current_rows(self) -> ModelFrame:
        """`rows`, with the response that `with_values` has set in place of the original."""
        (observed,) = self.observed.values()
        return replace_response_column(self._builder, observed) if self.has_replaced_values else self.rows

    @property
    def row_labels(self) -> pd.Index:
        """The table's label of each row. Withheld labels are text, so that they match no integer index by chance."""
        if self.origin.are_labels_withheld:
            return pd.Index([f"position {position}" for position in self.origin.positions])
        return self.rows.index

    @property
    def response_levels(self) -> tuple[str, ...]:
        """The levels that the observed values 0, 1, ... stand for, if the response is categorical."""
        return self._builder.response.levels

    def _build_metadata(self) -> RegressionMetadata:
        return RegressionMetadata(copy.replace(self), self._builder)  # The copy avoids a reference cycle.

    def alternatives(self) -> dict[str, Model]:
        """Return other defensible models of the same rows: wider and narrower priors, and a robust family."""
        models: dict[str, Model] = {
            "wider priors": self.with_spec(self.spec.scale_priors(ALTERNATIVE_WIDTH)),
            "narrower priors": self.with_spec(self.spec.scale_priors(1 / ALTERNATIVE_WIDTH)),
        }
        family, trial_counts = (
            self._builder.family.robust_family,
            self._builder.response.arguments.get("trials"),
        )
        if family is not None and (
            trial_counts is None or trial_counts.max() > 1
        ):  # Else it is not identified.
            robust = self.apply_remedy(ChangeFamily(family))
            # One series of correlated errors would become a latent process, whose parameters mean something else.
            if all(
                y.is_correlated == robust.observed[name].is_correlated for name, y in self.observed.items()
            ):
                models[f"{family} likelihood"] = robust
        return models

    def apply_remedy(self, remedy: Remedy, table: object = None) -> Regression:
        """Return the model that `RegressionSpec.apply_remedy` specifies, with the same rows, weights and mask.

        `AddTerm` reads the `table` from which this model was built, which only a loaded model must be given. Raise
        `DataError` if the term lacks a value there.
        """
        spec, rows = self.spec.apply_remedy(remedy), self.rows
        if isinstance(remedy, RescalePrior):
            vector_name, _ = self.aliases.get(remedy.parameter, (None, 0))
            if vector_name in spec.parameter_priors:
                raise OptionError(
                    f"{remedy.parameter!r} has the joint prior of {vector_name!r}; rescale that."
                )
            return self.with_spec(spec)
        if spec.formula != self.formula:
            formula = parse_formula(spec.formula, spec.dot_columns)
            table = self.origin.source.table if table is None else table
            if table is not None:
                rows = read_same_rows(formula, read_table(table), rows, self.origin)
            elif isinstance(remedy, AddTerm) or set(list_column_names(formula.get_variables())) - set(
                rows.columns
            ):
                raise OptionError(
                    "To add a term or a column, pass the `table` from which the model was built."
                )
        return self._rebuild(spec, rows, self._builder.response.weights, estimate_effect_sizes)

    def build_repair(self, remedy: Remedy, table: object) -> Regression:
        """Without a `table`, use the one in memory or, for a loaded model, the columns of the formula."""
        table = self.origin.source.table if table is None else table
        model = self.apply_remedy(remedy, self.rows.to_frame() if table is None else table)
        validate_same_question(self, model)
        return model

    def adopt_table(self, source: Self) -> Self:
        return self.__replace__(origin=source.origin)

    def with_spec(self, spec: RegressionSpec, rule: EffectSizeRule = estimate_effect_sizes) -> Self:
        """Return a copy with the priors of `spec`. The defaults, by `rule`, fill in those that it does not resolve."""
        return self._resolve_priors(spec, {}, self._builder, rule)

    def with_spec_rebuilt(self, spec: RegressionSpec) -> Self:
        """Return the model of `spec`, whose formula may differ, for the same rows, weights, mask and values."""
        return self._rebuild(spec, self.rows, self._builder.response.weights, estimate_effect_sizes)

    def with_weights(self, weights: Mapping[str, ArrayLike]) -> Self:
        """Return a copy with frequency `weights`, and the default priors, centring and knots of repeated rows."""
        model = super().with_weights(weights)
        (observed,) = model.observed.values()
        if weights and observed.survey_weights is not None:
            raise OptionError(
                "This model has survey weights. Add frequencies in its formula, as `+ weights(n)`."
            )
        return model.reset_default_priors(observed.weights) if weights else model

    def reset_default_priors(
        self, weights: np.ndarray | None, rule: EffectSizeRule = estimate_effect_sizes
    ) -> Self:
        """Return a copy with the default priors (by `rule`), centring and knots of rows with `weights`."""
        if self._builder.evaluator.uses_weights:
            return self._rebuild(self.spec.drop_default_priors(), self.rows, weights, rule)
        response = replace(self._builder.response, weights=self._builder.select_weights(weights))
        builder = replace(self._builder, response=response)
        return self._resolve_priors(self.spec.drop_default_priors(), {}, builder, rule)

    def with_values(self, values: Mapping[str, ArrayLike]) -> Self:
        """Return a copy with other `values` of the response, on the scale of the formula, and the same priors."""
        return (
            super()
            .with_values(values)
            .__replace__(has_replaced_values=self.has_replaced_values or bool(values))
        )

    def with_priors(self, priors: Mapping[str, Distribution | str]) -> Self:
        """Return a copy with other `priors`, by a parameter's name or a key of `priors=`. They are not rescaled.

        Here `coefficients` is the whole vector, with its intercept.
        """
        if not isinstance(priors, Mapping):
            raise OptionError(f"`with_priors` takes a dict by parameter name, not a {type(priors).__name__}.")
        parsed = {
            name: parse_prior(prior) if isinstance(prior, str) else prior for name, prior in priors.items()
        }
        # These two calls validate the priors.
        parse_priors({name: prior for name, prior in parsed.items() if name not in self.parameters})
        Model.with_priors(self, {name: prior for name, prior in parsed.items() if name in self.parameters})
        spec, keyed_priors = split_priors(self.spec, self.parameters, parsed)
        model = self._resolve_priors(spec, keyed_priors, self._builder, estimate_effect_sizes)
        check_joint_priors(
            spec, model.spec, {name: p for name, p in self.parameters.items() if name not in parsed}
        )
        return model.__replace__(spec=replace(model.spec, priors={**spec.priors, **keyed_priors}))

    def _resolve_priors(
        self,
        spec: RegressionSpec,
        priors: Mapping[str, Distribution],
        builder: RegressionBuilder,
        rule: EffectSizeRule,
    ) -> Self:
        """Declare the model again, and give its top-level priors to a copy of this one, which keeps its graph."""
        prior_scale = 1 if priors else spec.prior_scale
        resolver = PriorResolver(
            priors, prior_scale, spec.resolved_priors, spec.predictor_means, is_strict=True
        )
        notes = builder.declare_model(declared := Model(), resolver, rule).notes
        spec = replace(spec, resolved_priors=resolver.recorded, predictor_means=resolver.predictor_means)
        if any(name.endswith(SHRUNK_VECTOR) for name in (*declared.parameters, *self.parameters)):
            return self._rebuild(
                spec, self.rows, builder.response.weights, rule
            )  # A shrinkage prior is in the graph.
        top_level = {
            name: parameter.prior
            for name, parameter in declared.parameters.items()
            if not parameter.is_latent
        }
        return Model.with_priors(self, {**top_level, **spec.parameter_priors}).__replace__(
            spec=spec, _builder=replace(builder, notes=notes)
        )

    def _rebuild(
        self, spec: RegressionSpec, rows: ModelFrame, weights: np.ndarray | None, rule: EffectSizeRule
    ) -> Self:
        """Build the model of `spec`, and carry over what the `with_` methods have changed in this one."""
        model = build_regression(replace(spec, parameter_priors={}), rows, self.origin, weights, rule=rule)
        ((name, old),), (new,) = self.observed.items(), model.observed.values()
        nodes = {
            p.node: model.parameters[key].node
            for key, p in self.parameters.items()
            if key in model.parameters
        }
        priors = {
            key: prior.map_arguments(lambda node, _: substitute([node], nodes)[0])
            for key, prior in spec.parameter_priors.items()
            if key in model.parameters
        }
        weights = new.weights if old.weights is None or new.survey_weights is not None else old.weights
        model = copy.replace(
            Model.with_priors(model, priors),
            spec=replace(model.spec, parameter_priors=priors),
            observed={name: replace(new, weights=weights, mask=old.mask)},
            temper=self.temper,
        )
        if self.has_replaced_values and new.levels != old.levels:
            raise OptionError(f"The replaced values of `{name}` have no meaning in the {spec.family} family.")
        return cast(Self, model.with_values({name: old.value}) if self.has_replaced_values else model)

    def predict(
        self, draws: Draws, new_data: object, *, mean: bool, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Return outcomes for the rows of a table. A new group has one effect in each draw, the same in every call.

        Levels that are numbers are given as those numbers, and others by their index in `response_levels`.
        The mean of a categorical response is the probability of each level, along a last axis. A censored response is
        predicted as it would be without censoring.
        """
        uncensored = {
            k: replace(y, distribution=remove_censoring(y.distribution)) for k, y in self.observed.items()
        }
        model: Model = copy.replace(self, observed=uncensored)
        if new_data is not None:
            model = self._builder.extend_model(self, table := read_table(new_data))
            named = {key: p for key, p in model.parameters.items() if p.names or key in self.parameters}
            draws = draw_new_groups(named, draws)
            draws = resample_parameters(model, model.parameters.keys() - named.keys(), draws, rng)
            ((name, fitted),) = self.observed.items()
            if fitted.is_correlated and (serial := self._builder.find_serial_term(table)):
                return {name: forecast_response(fitted, model, serial[1], draws, mean=mean, rng=rng)}
        ((name, observed),) = model.observed.items()
        level_values = self.observed[name].level_values
        level_mean = self._builder.family.response_type.get_level_mean(observed.distribution, level_values)
        if level_mean is None:
            return simulate_responses(model, draws, mean=mean, rng=rng)
        if mean:
            return {name: evaluate_at_draws(model, [level_mean], draws)[0]}
        return {name: level_values[simulate_responses(model, draws, mean=False, rng=rng)[name].astype(int)]}

    def __repr__(self) -> str:
        lines = [f"Regression {self.name}", *describe_likelihood(self, self._builder), *self.metadata.notes]
        if self.has_replaced_values:
            lines.append("The values of the response were replaced.")
        lines += describe_priors(self.priors)
        return "\n  ".join(escape_control_characters(line, multiline=False) for line in lines)


def regression(
    formula: str,
    table: object,
    family: str = "normal",
    *,
    link: str | None = None,
    priors: Mapping[str, Distribution | str] | None = None,
    prior_scale: float = 1.0,
    functions: Functions | None = None,
) -> Regression:
    """Build a GLM or a mixed model from an lme4-style formula, such as `"score ~ hours + (1 + hours | school)"`.

    Rows that lack a value in a column that the formula uses are dropped, with a warning.

    Args:
        formula: the response, `~` and the terms. After a `;` may follow formulas for the family's other
            parameters, as in `"y ~ x; sigma ~ group"`.
        table: anything that `read_table` reads.
        family: such as normal, student_t, lognormal, gamma, beta, bernoulli, binomial, poisson,
            negative_binomial, ordinal or categorical. The error for an unknown name lists them all.
        link: identity, log, logit, probit, cloglog, cauchit, inverse, sqrt or softplus, where it suits the family.
            None selects the family's default.
        priors: distributions, or text such as `"Normal(0, 1)"`, by the name of a parameter or a term. They apply
            to the parameters as reported.
        prior_scale: multiplies the scale of every prior that has one.
        functions: further functions that the formula may call, by name. They receive NumPy arrays.

    Returns:
        A model that every fitting method and every check accepts. Print it to see its priors.
    """
    if not (isinstance(prior_scale, int | float) and 0 < prior_scale < np.inf):
        raise OptionError(f"prior_scale={prior_scale!r} must be a positive number.")
    if not isinstance(functions, Mapping | None) or not all(map(callable, (functions or {}).values())):
        raise OptionError('functions= is a dict from names to functions, such as {"cube": lambda x: x**3}.')
    family_name, link_name = find_family(family).name, find_family(family).normalise_link(link)
    user_priors, frame = parse_priors(priors), read_table(table)
    validate_spellings(str(formula), functions or ())
    parsed = parse_formula(formula, list(frame.columns))
    rows, note = build_model_frame(parsed, frame)
    dot_columns = tuple(name for name in frame.columns if name in rows.columns)
    spec = RegressionSpec(
        formula, family_name, user_priors, prior_scale, dict(functions or {}), dot_columns, link=link_name
    )
    model = build_regression(spec, rows, locate_rows(parsed, frame, rows, note), parsed=parsed)
    for note in model.metadata.notes:
        warnings.warn(note, BayesvetWarning, stacklevel=2)
    return model


def build_regression(
    spec: RegressionSpec,
    rows: ModelFrame,
    origin: RowOrigin,
    weights: np.ndarray | None = None,
    *,
    parsed: Formula | None = None,
    rule: EffectSizeRule = estimate_effect_sizes,
) -> Regression:
    """Return the model of `spec` for `rows`. `weights` and `rule` scale the default priors that it leaves open."""
    builder = RegressionBuilder.read(
        parsed or parse_formula(spec.formula, spec.dot_columns), spec, rows, weights
    )
    resolver = PriorResolver(
        spec.priors,
        spec.prior_scale,
        spec.resolved_priors,
        spec.predictor_means,
        is_strict=not spec.resolved_priors,
    )
    builder = builder.declare_model(model := Regression(spec.formula), resolver, rule)
    spec = replace(spec, resolved_priors=resolver.recorded, predictor_means=resolver.predictor_means)
    return copy.replace(
        Model.with_priors(model, spec.parameter_priors), spec=spec, origin=origin, _builder=builder
    )
