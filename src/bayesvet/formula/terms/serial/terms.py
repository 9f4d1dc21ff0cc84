"""`ar(time, subject)` and `unstr(time, subject)`: correlation between the rows of a series.

A normal, lognormal or Student t response gets correlated errors. Other families get a latent process in the mean.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, cast

import numpy as np

from bayesvet.distributions import LKJ, Distribution, LKJCholesky, Normal, Uniform
from bayesvet.distributions.correlations import SharedCorrelation
from bayesvet.distributions.serial.autoregression import Autoregression, run_durbin_levinson
from bayesvet.distributions.serial.errors import CorrelatedErrors, Marginal
from bayesvet.distributions.serial.process import SeriesLayout
from bayesvet.distributions.serial.unstructured import Unstructured
from bayesvet.distributions.supports import POSITIVE, Interval
from bayesvet.errors import DataError, FormulaError, OptionError
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.limits import check_limit
from bayesvet.formula.parsing.algebra import GroupSyntax, resolve_variable
from bayesvet.formula.parsing.equations import MEAN
from bayesvet.formula.parsing.syntax import Call, Expression, Literal, Name, split_operands
from bayesvet.formula.priors import ResolvedPrior, create_sd_prior
from bayesvet.formula.terms.base import Nodes, Term, TermContext
from bayesvet.formula.terms.group import GroupDesign, GroupTerm
from bayesvet.formula.terms.serial.design import SerialDesign, require_distinct_times
from bayesvet.formula.terms.serial.forecast import ConditionalProcess, add_parameter
from bayesvet.formula.terms.serial.time_axis import TimeAxis, read_times
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.elementwise import sqrt, where
from bayesvet.graph.ops.structure import stack
from bayesvet.models.metadata import CHOLESKY_PREFIX
from bayesvet.models.model import Parameter
from bayesvet.models.random_effects import RandomEffect
from bayesvet.models.roles import Role
from bayesvet.models.statements import derived, param

MAX_LAG_COUNT, MAX_VISIT_COUNT = 24, 20
MAX_SWEEP_SIZE = 4_000_000  # patterns of missing visits, times the cube of the visit count
_CORRELATED_FAMILIES = ("normal", "lognormal", "student_t")


@dataclass(frozen=True)
class SerialTerm(Term[SerialDesign]):
    """The arguments that both terms share. They have the names and the order of brms."""

    call: Call

    is_noise_process = True
    argument_names: ClassVar[tuple[str, ...]] = ("time", "gr")

    def __post_init__(self) -> None:
        names = [*self.argument_names[: len(self.call.arguments)], *(name for name, _ in self.call.keywords)]
        is_valid = len(set(names) & set(self.argument_names)) == len(self.call.get_children())
        if not is_valid or "time" not in names or not isinstance(self.time, Name | Call):
            raise FormulaError(
                f"Write {self.call.function}(time, subject) with the columns of the time and the series, not "
                f"{self.call.source}. The arguments are {', '.join(self.argument_names)}; the order of the rows is "
                "never taken as the time."
            )

    @cached_property
    def arguments(self) -> dict[str, Expression]:
        return dict(zip(self.argument_names, self.call.arguments, strict=False)) | dict(self.call.keywords)

    @property
    def time(self) -> Expression:
        return resolve_variable(self.arguments["time"])

    @property
    def subject(self) -> tuple[Expression, ...]:
        factors = split_operands(self.arguments["gr"], ":") if "gr" in self.arguments else ()
        return tuple(map(resolve_variable, factors))

    def get_variables(self) -> Sequence[Expression]:
        return ()

    def get_grouping_factors(self) -> Sequence[Expression]:
        """The time is read as labels too, so that it can be a date."""
        return (self.time, *self.subject)

    def evaluate_rows(self, design: SerialDesign, nodes: Nodes) -> list[Node]:
        return []

    def _read_subjects(self, evaluator: Evaluator, fitted: SerialDesign | None) -> GroupDesign | None:
        term = GroupTerm(GroupSyntax((), True, self.subject, True))
        return term.build_design(evaluator, fitted.subjects if fitted else None) if self.subject else None

    def _find_gaps(self, design: SerialDesign) -> np.ndarray:
        """Return the gaps between the fitted rows of each series. Raise `DataError` if any is 0, or there is none."""
        layout = SeriesLayout(design.series, design.times)
        require_distinct_times(design.source, layout, design.labels)
        if not layout.positions.any():
            raise DataError(
                f"No series of {design.source} has two rows. Name the time first, and then the subject."
            )
        return layout.gaps[layout.positions > 0]


@dataclass(frozen=True)
class AutoregressiveTerm(SerialTerm):
    """AR(p) errors, whose innovations have the sd `sigma`. brms's `cov=` changes nothing: the likelihood is exact."""

    argument_names = ("time", "gr", "p", "cov")

    @property
    def lag_count(self) -> int:
        match self.arguments.get("p", Literal("1", 1.0)):
            case Literal(_, float(count)) if count >= 1 and count.is_integer():
                check_limit(
                    int(count), MAX_LAG_COUNT, f"lags in {self.call.source}", "Model seasons in the mean."
                )
                return int(count)
        raise FormulaError(f"The order p of {self.call.source} must be a whole number of at least 1.")

    def build_design(self, evaluator: Evaluator, fitted: SerialDesign | None) -> SerialDesign:
        column, axis = evaluator.evaluate_column(self.time), fitted.axis if fitted else None
        times, unit = read_times(column, self.time.source, axis.unit if axis else None)
        subjects, labels = self._read_subjects(evaluator, fitted), evaluator.rows.index
        design = SerialDesign(self.call.source, times, subjects, labels, axis, self.lag_count, fitted=fitted)
        if fitted is not None:
            return design
        axis = TimeAxis.from_gaps(gaps := self._find_gaps(design), unit, self.lag_count)
        if not axis.is_regular and self.lag_count > 1:
            raise DataError(
                f"{self.call.source} needs gaps in {self.time.source} that are multiples of the shortest, "
                f"{gaps.min():g}. Use p=1, which allows any spacing, or round the times."
            )
        return replace(design, axis=axis)

    def declare_parameters(self, design: SerialDesign, context: TermContext) -> Nodes:
        """Declare `ar[1]` or, for p > 1, the partial autocorrelations `pacf[k]`, from which `ar[k]` are derived."""
        assert design.axis is not None
        low = -1 if design.axis.is_regular else 0
        key = context.format_name("ar" if design.lag_count == 1 else "pacf")
        lags = range(1, design.lag_count + 1)
        remarks = (
            f"at a lag of {replace(design.axis, step=k * design.axis.step).describe_step()}" for k in lags
        )
        partials = stack(
            [
                _declare_scalar(context, (f"{key}[{lag}]", key), Uniform(low, 1), Interval(low, 1), remark)
                for lag, remark in zip(lags, remarks, strict=True)
            ]
        )
        if design.lag_count > 1:
            coefficients = run_durbin_levinson(partials)[0][-1]
            for lag in lags:
                derived(context.format_name(f"ar[{lag}]"), coefficients[lag - 1])
        return {"partials": partials}

    def modify_arguments(self, arguments: Nodes, design: SerialDesign, nodes: Nodes) -> Nodes:
        """Replace the sd of an innovation by the stationary sd."""
        innovation_variance = run_durbin_levinson(nodes["partials"])[1][-1]
        return {**arguments, "sigma": arguments["sigma"] * (1 / sqrt(innovation_variance))}

    def correlate_rows(self, distribution: Distribution, design: SerialDesign, nodes: Nodes) -> Distribution:
        return CorrelatedErrors(
            cast(Marginal, distribution), Autoregression(nodes["partials"], design.layout)
        )


@dataclass(frozen=True)
class LatentAutoregressiveTerm(AutoregressiveTerm):
    """An AR(p) process `ar_process`, sorted by series and time, with the stationary sd `ar_sd`."""

    def declare_parameters(self, design: SerialDesign, context: TermContext) -> Nodes:
        unit, name = float(context.scale.unit), context.format_name("ar_sd")
        nodes = super().declare_parameters(design, context)
        return {
            **nodes,
            "sd": _declare_scalar(context, (name,), create_sd_prior(unit), POSITIVE, from_data=unit != 1),
        }

    def declare_latent_parameters(self, design: SerialDesign, nodes: Nodes, context: TermContext) -> Nodes:
        prior, indices = Autoregression(nodes["partials"], design.layout, nodes["sd"]).build_grid()
        context.roles[name := context.format_name("ar_process")] = Role.LATENT_PROCESS
        if not nodes["sd"].is_constant:
            context.roles[context.format_name("ar_sd")] = Role.SCALE
        process = param(name, prior)
        return {**nodes, "process": process, "rows": process[indices]}

    def extend_parameters(
        self, design: SerialDesign, nodes: Nodes, parameters: dict[str, Parameter]
    ) -> Nodes:
        """A fitted time keeps its fitted value. Other times are drawn given the fitted values of their series."""
        assert design.fitted is not None
        process = Autoregression(nodes["partials"], design.fitted.layout, nodes["sd"])
        is_known = np.ones(len(process.layout), dtype=bool)
        series, indices = ConditionalProcess.extend_process(
            process, nodes["rows"], is_known, design.fitted.times, design
        )
        series, indices = series.drop_distant_past(indices)
        values = series.values
        if not series.is_known.all():
            name = f"unconditional {nodes['process'].attr}"
            noise = add_parameter(parameters, name, series.process, series.is_known.shape)
            values = where(
                series.is_known, values, series.conditional.mean + series.compute_deviations(noise)
            )
        return {**nodes, "rows": values[indices]}

    def evaluate_rows(self, design: SerialDesign, nodes: Nodes) -> list[Node]:
        return [nodes["rows"]]

    def get_random_effects(
        self, design: SerialDesign, nodes: Nodes, parameters: Mapping[str, Parameter]
    ) -> Sequence[RandomEffect]:
        return [RandomEffect(self.call.source, nodes["sd"][None], Normal(0, 1))]

    def modify_arguments(self, arguments: Nodes, design: SerialDesign, nodes: Nodes) -> Nodes:
        return arguments

    def correlate_rows(self, distribution: Distribution, design: SerialDesign, nodes: Nodes) -> Distribution:
        return distribution


@dataclass(frozen=True)
class UnstructuredTerm(SerialTerm):
    """Errors with the sd `sigma`, and a correlation `cor(a,b|time)` between each pair of visits."""

    def build_design(self, evaluator: Evaluator, fitted: SerialDesign | None) -> SerialDesign:
        if not self.subject:
            raise FormulaError(f"{self.call.source} needs the column of the subjects: unstr(time, subject).")
        column = evaluator.evaluate_categories(self.time).drop_unused_levels()
        visits = fitted.visits if fitted else column.levels
        codes, labels = column.recode(visits, ordered=True).codes, evaluator.rows.index
        if (codes < 0).any():
            row = int(codes.argmin())
            raise DataError(
                f"{self.time.source} is {column.get_row_labels()[row].item()!r} in row {labels[row]}, but "
                f"{self.call.source} has correlations only for {', '.join(visits)}. For other times, use ar()."
            )
        subjects = self._read_subjects(evaluator, fitted)
        design = SerialDesign(self.call.source, 1.0 * codes, subjects, labels, visits=visits, fitted=fitted)
        if fitted is None:
            remedy = "Use ar(), or fewer distinct times."
            check_limit(len(visits), MAX_VISIT_COUNT, f"distinct times in {self.call.source}", remedy)
            self._find_gaps(design)
            pattern_count = len(np.unique(np.bincount(design.series, 2.0**codes)))
            check_limit(
                pattern_count, MAX_SWEEP_SIZE // len(visits) ** 3, "patterns of missing visits", remedy
            )
        return design

    def declare_parameters(self, design: SerialDesign, context: TermContext) -> Nodes:
        name, size = f"cor({self.time.source})", len(design.visits)
        user_prior = context.priors.find_user_prior(name, "unstr", "cor")
        if not isinstance(user_prior, LKJ | LKJCholesky | None):
            raise OptionError(f'The prior for {name} must be an LKJ, such as "LKJ(2)", not {user_prior!r}.')
        prior: LKJ | LKJCholesky = SharedCorrelation(size)
        if user_prior is not None and not isinstance(user_prior, SharedCorrelation):
            prior = LKJ(size, user_prior.eta)
        resolved = context.priors.record_prior(name, ResolvedPrior(prior, from_user=bool(user_prior))).prior
        prior = LKJCholesky(size, resolved.eta) if isinstance(resolved, LKJ) else SharedCorrelation(size)
        cholesky = param(CHOLESKY_PREFIX + name, prior)
        correlations = cholesky @ cholesky.T
        for (i, first), (j, second) in itertools.combinations(enumerate(design.visits), 2):
            derived(f"cor({first},{second}|{self.time.source})", correlations[j, i])
        return {"cholesky": cholesky}

    def correlate_rows(self, distribution: Distribution, design: SerialDesign, nodes: Nodes) -> Distribution:
        return CorrelatedErrors(cast(Marginal, distribution), Unstructured(nodes["cholesky"], design.layout))


def _declare_scalar(
    context: TermContext,
    keys: tuple[str, ...],
    default: Distribution,
    support: Interval,
    remark: str = "",
    from_data: bool = False,
) -> Node:
    if (value := context.priors.find_constant(*keys)) is not None:
        if not support.contains(as_node(value)).value:
            raise OptionError(f"The constant for {keys[0]!r} is {value:g}, but it takes only {support}.")
        return derived(keys[0], value)
    resolved = context.priors.resolve_prior(
        keys, lambda: default, support=support, from_data=from_data, remark=remark
    )
    return param(keys[0], resolved.prior)


def bind_serial_terms(
    predictors: Mapping[str, tuple[Term, ...]], family_name: str, modifier_names: Sequence[str]
) -> dict[str, tuple[Term, ...]]:
    """Return `predictors` with each `ar` made latent unless it correlates errors. Refuse what has no likelihood."""

    def bind_term(key: str, term: Term) -> Term:
        if not isinstance(term, SerialTerm):
            return term
        source, has_errors = term.call.source, family_name in _CORRELATED_FAMILIES
        if key != MEAN:
            raise FormulaError(f"{source} belongs in the formula of the response, not in that of {key}.")
        if sum(isinstance(other, SerialTerm) for other in predictors[key]) > 1:
            raise FormulaError(
                f"A predictor takes one ar() or unstr() term, but there is another beside {source}."
            )
        # A multivariate t has one scale for each series, so a single series would say nothing about its tails.
        if isinstance(term, AutoregressiveTerm) and (
            not has_errors or (family_name == "student_t" and not term.subject)
        ):
            return LatentAutoregressiveTerm(term.call)
        if not has_errors:
            subject = ":".join(factor.source for factor in term.subject) or "subject"
            raise FormulaError(
                f"{source} correlates the errors of a normal, lognormal or student_t response. "
                f"Here, write correlated effects: (0 + C({term.time.source}) | {subject})."
            )
        if modifier_names:
            raise FormulaError(
                f"{modifier_names[0]}() changes the likelihood of each row, but with {source} the rows have only a "
                "joint likelihood. Remove one of the two; group effects can describe the dependence instead."
            )
        if "nu" in predictors:
            raise FormulaError(
                f"With {source} each series is one multivariate t, so nu cannot have a formula."
            )
        return term

    return {key: tuple(bind_term(key, term) for term in terms) for key, terms in predictors.items()}
