"""What `s`, `t2` and `gp` share: their options, `by=`, and blocks of basis functions with normal coefficients."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from bayesvet.distributions import Distribution, HalfStudentT, Normal
from bayesvet.distributions.supports import POSITIVE
from bayesvet.errors import DataError, FormulaError
from bayesvet.formula.brms_spellings import SPLINE_ADVICE
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.limits import MAX_SMOOTH_CELLS, MAX_SMOOTH_COLUMNS, check_limit
from bayesvet.formula.parsing.algebra import Product, resolve_call, resolve_variable
from bayesvet.formula.parsing.syntax import (
    Call,
    Expression,
    ListLiteral,
    Literal,
    fold_fraction,
    format_expression,
    parse_expression,
)
from bayesvet.formula.priors import set_sampler_origin
from bayesvet.formula.terms.base import Nodes, Term, TermContext
from bayesvet.graph.node import Node, as_node
from bayesvet.models.metadata import CURVE_PREFIX
from bayesvet.models.roles import Role
from bayesvet.models.statements import derived, param
from bayesvet.runtime.threads import one_blas_thread
from bayesvet.tables.columns import CategoricalColumn
from bayesvet.tables.levels import listing

_CURVE_QUANTILES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])  # of the distinct values of the first variable
SD_PRIOR_DF = 3  # A rapid oscillation needs an sd many times its amplitude, so the prior has a heavy tail.

type SizeOptions = Mapping[str, tuple[float, ...]]  # `k` and `c`, each with a value for every variable
type DrawEvaluator = Callable[[Node], np.ndarray]  # gives a node at the posterior draws, as (draw, ...)


@dataclass(frozen=True)
class BasisDesign[Basis]:
    """The `basis` of the fitted rows, and its `blocks` (row, function) by the suffix of their names.

    `variables` and `multipliers` (see `evaluate_by`) are the values from which the blocks were computed. `by_scale` is
    the root mean square of a numeric `by=` in the fitted rows.
    """

    basis: Basis
    blocks: Mapping[str, np.ndarray]
    variables: Sequence[np.ndarray]
    multipliers: Mapping[str, np.ndarray]
    by_scale: float


@dataclass(frozen=True)
class BasisTerm[Basis](Term[BasisDesign[Basis]]):
    """A term sum_j u_j z_j(x) with normal u. The coefficients of the block `label` are the parameter `_label`."""

    call: Call
    option_names: ClassVar[tuple[str, ...]]
    max_variable_count: ClassVar[int]

    def __post_init__(self) -> None:
        call, limit = self.call, self.max_variable_count
        if not 1 <= len(call.arguments) <= limit or any(
            isinstance(x, Literal | ListLiteral) for x in self.variables
        ):
            count = "one column" if limit == 1 else f"1 to {limit} columns"
            raise FormulaError(f"{call.source} must have {count}, then named options such as k=20.")
        if len({*self.get_variables()}) < len(self.get_variables()):
            raise FormulaError(f"{call.source} has the same variable twice. Remove one.")
        for name, _ in call.keywords:
            if name not in self.option_names:
                raise FormulaError(
                    f"{call.source} has no option {name!r}. Its options are {listing(self.option_names)}."
                )

    @property
    def variables(self) -> tuple[Expression, ...]:
        return tuple(map(resolve_variable, self.call.arguments))

    @property
    def by(self) -> Expression | None:
        by = dict(self.call.keywords).get("by")
        return by and resolve_variable(by)

    @property
    def label(self) -> str:
        """The call without its options, so that names do not depend on the size of the basis."""
        return f"{self.call.function}({','.join(variable.source for variable in self.variables)})"

    def get_variables(self) -> Sequence[Expression]:
        return [*self.variables, *filter(None, [self.by])]

    def find_full_rank_factors(self) -> set[Expression]:
        return set(filter(None, [self.by]))

    def list_implied_products(self) -> list[Product]:
        """Return the population-level terms that belong to this one. The basis alone gives no level its own mean."""
        return [] if self.by is None else [(self.by,)]

    def has_scalar_option(self, name: str) -> bool:
        return isinstance(dict(self.call.keywords).get(name), Literal)

    def read_option(self, name: str) -> list[float | str | bool | None]:
        """Return the option `name` for each variable, or None if it is absent. One value applies to all."""
        node, count = dict(self.call.keywords).get(name), len(self.variables)
        if node is None:
            return [None] * count
        items = node.items if isinstance(node, ListLiteral) else (node,) * count
        items = tuple(map(fold_fraction, items))
        if (
            len(values := [item.value for item in items if isinstance(item, Literal)]) != count
            or len(items) != count
        ):
            raise FormulaError(
                f"In {self.call.source}, {name}={node.source} must be a positive number or quoted text, or a list "
                "with one for each variable."
            )
        return [*values]

    def read_numbers(
        self, name: str, low: float, high: float, *, is_integer: bool = False
    ) -> list[float | None]:
        """Return `read_option(name)`. Raise `FormulaError` unless each value is from `low` to `high`."""
        values = self.read_option(name)
        for value in filter(lambda value: value is not None, values):
            if not (
                isinstance(value, float) and low <= value <= high and (value.is_integer() or not is_integer)
            ):
                kind = "an integer" if is_integer else "a number"
                raise FormulaError(
                    f"In {self.call.source}, {name} is {str(value).removesuffix('.0')}, but must be {kind} from "
                    f"{low:g} to {high:g}."
                )
        return [None if value is None else float(value) for value in values]

    def read_choices(self, name: str, choices: Sequence[str], default: str) -> list[str]:
        """Return `read_option(name)`, with `default` if it is absent. Raise `FormulaError` if not among `choices`."""
        values = [default if value is None else str(value) for value in self.read_option(name)]
        if unknown := [value for value in values if value not in choices]:
            advice = f" {SPLINE_ADVICE[unknown[0]]}" if name == "bs" and unknown[0] in SPLINE_ADVICE else ""
            raise FormulaError(
                f"In {self.call.source}, {name} is {unknown[0]!r}; use one of {listing(choices)}.{advice}"
            )
        return values

    def evaluate_by(self, evaluator: Evaluator, column_count: int) -> dict[str, np.ndarray]:
        """Return the multiplier of each copy of the basis, by its suffix: 1, a number, or a level's indicator.

        Raise `LimitError` if the copies of `column_count` columns are too large.
        """
        by, row_count = self.by, len(evaluator.rows)
        values = np.ones(row_count) if by is None else evaluator.evaluate_factor(by)
        if by is not None and not isinstance(values, CategoricalColumn):
            values = evaluator.evaluate_vector(by)
            if evaluator.is_logical(by):
                values = CategoricalColumn(values.astype(np.int64), ("FALSE", "TRUE"), True)
        column_count *= len(values.levels) if isinstance(values, CategoricalColumn) else 1
        remedy = f"Give {self.call.source} a smaller k, or fewer levels of by=."
        check_limit(column_count, MAX_SMOOTH_COLUMNS, "basis functions in one term", remedy)
        if evaluator.is_fitting:
            check_limit(column_count * row_count, MAX_SMOOTH_CELLS, "basis cells in one term", remedy)
        suffix = "" if by is None else f":{by.source}"
        if isinstance(values, CategoricalColumn):
            return {f"{suffix}[{level}]": values.codes == code for code, level in enumerate(values.levels)}
        return {suffix: values}

    def build_design(self, evaluator: Evaluator, fitted: BasisDesign[Basis] | None) -> BasisDesign[Basis]:
        variables = [evaluator.evaluate_vector(variable) for variable in self.variables]
        multipliers = self.evaluate_by(evaluator, self.count_functions())
        if fitted is not None:
            basis, by_scale = fitted.basis, fitted.by_scale
        else:
            weights = evaluator.get_weighted_state(self.call)["weights"]
            weights = np.ones(len(evaluator.rows)) if weights is None else weights
            # A row's information about the curve is proportional to its squared multiplier.
            information = {suffix: weights * values**2 for suffix, values in multipliers.items()}
            total = np.sum(list(information.values()), axis=0)
            for variable, values in zip(self.variables, variables, strict=True):
                if not total.any() or not 0 < np.ptp(values[total > 0]) < np.inf:
                    raise DataError(
                        f"{variable.source} does not vary in the rows that {self.call.source} uses, so there is no "
                        "curve to estimate. Remove the term."
                    )
            with one_blas_thread:  # Threads slow these small factorisations, and change their rounding.
                basis = self.build_basis(variables, total, information)
            by_scale = float(np.sqrt(total.sum() / weights.sum()))
        return BasisDesign(
            basis, self.evaluate_blocks(basis, variables, multipliers), variables, multipliers, by_scale
        )

    @abstractmethod
    def count_functions(self) -> int:
        """Return the maximum number of basis functions for one level of `by=`."""

    @abstractmethod
    def build_basis(
        self, variables: Sequence[np.ndarray], weights: np.ndarray, level_weights: Mapping[str, np.ndarray]
    ) -> Basis:
        """Return the basis for the fitted `variables`. `weights` is the sum of `level_weights`."""

    @abstractmethod
    def evaluate_blocks(
        self, basis: Basis, variables: Sequence[np.ndarray], multipliers: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Return the blocks at `variables`, times the `multipliers` of `evaluate_by`."""

    @abstractmethod
    def list_larger_sizes(self, design: BasisDesign[Basis]) -> list[tuple[float, ...]]:
        """Return the values of `k`, in increasing order, to which the basis may be enlarged automatically."""

    @abstractmethod
    def propose_options(
        self, design: BasisDesign[Basis], nodes: Nodes, evaluate: DrawEvaluator
    ) -> SizeOptions | None:
        """Return None if the posterior does not exhaust the basis, and else larger options, if there are any."""

    @abstractmethod
    def find_rough_scales(self, design: BasisDesign[Basis], nodes: Nodes) -> Mapping[Node, float]:
        """Return the values of the term's parameters at which its curves are rough, if its basis is large."""

    def get_size_options(self) -> SizeOptions:
        """Return the sizes that the call states."""
        names = [name for name, _ in self.call.keywords if name in ("k", "c")]
        return {name: tuple(map(float, filter(None, self.read_option(name)))) for name in names}

    def with_options(self, options: SizeOptions) -> Self:
        """Return the term whose call states `options`. A `k` list is by variable, even in `s(x, z)`."""
        keywords = {
            name: format_expression(value) for name, value in self.call.keywords if name not in options
        }
        for name, values in sorted(options.items(), reverse=True):
            text = ", ".join(f"{value:g}" for value in values)
            keywords[name] = f"[{text}]" if values[1:] else text
        arguments = [
            *map(format_expression, self.variables),
            *(f"{name}={text}" for name, text in keywords.items()),
        ]
        call = parse_expression(f"{self.call.function}({', '.join(arguments)})")
        assert isinstance(call, Call)
        return replace(self, call=resolve_call(call))

    def count_cells(self, design: BasisDesign[Basis]) -> int:
        return sum(block.size for block in design.blocks.values())

    def compute_unit(self, design: BasisDesign[Basis], context: TermContext) -> float:
        """Return the height of a curve that changes the linear predictor by its unit."""
        return context.scale.unit / design.by_scale

    def declare_sds(self, design: BasisDesign[Basis], context: TermContext, kind: str) -> dict[str, Node]:
        """Declare `kind(label)` for each block, and return them by label. A second term of one label gets `#2`."""
        scale = self.compute_unit(design, context)
        for label in (self.label + (f"#{count}" if count > 1 else "") for count in itertools.count(1)):
            labels = [context.format_name(label + suffix) for suffix in design.blocks]
            if not any(f"{kind}({name})" in context.priors.recorded for name in labels):
                break
        default = set_sampler_origin(HalfStudentT(SD_PRIOR_DF, scale), scale)
        return {
            name: self.declare_scale(kind, name, default, context, from_data=scale != 1) for name in labels
        }

    def declare_scale(
        self, kind: str, label: str, default: Distribution, context: TermContext, *, from_data: bool = True
    ) -> Node:
        """Declare `kind(label)`. Its prior is under that key, or that of all the term's blocks, or `kind`."""
        keys = (f"{kind}({label})", f"{kind}({context.format_name(self.label)})", context.scale.prefix + kind)
        resolved = context.priors.resolve_prior(keys, lambda: default, support=POSITIVE, from_data=from_data)
        context.roles[keys[0]] = Role.SMOOTHING
        return param(keys[0], resolved.prior)

    def declare_coefficients(
        self, design: BasisDesign[Basis], suffix: str, label: str, prior: Normal, context: TermContext
    ) -> Node:
        """Declare the coefficients of the block `suffix`, and its curve at a few rows for checks to examine."""
        block = design.blocks[suffix]
        context.roles[f"_{label}"] = Role.BASIS_COEFFICIENTS
        coefficients = param(f"_{label}", prior, block.shape[1])
        rows = np.flatnonzero(block.any(axis=1) * (1 if context.weights is None else context.weights))
        rows = rows[np.lexsort([values[rows] for values in (block[:, 0], *design.variables[::-1])])]
        rows = rows[np.unique(design.variables[0][rows], return_index=True)[1]]
        if len(rows):
            derived(
                f"{CURVE_PREFIX}{label})",
                as_node(block[rows[(_CURVE_QUANTILES * len(rows)).astype(int)]]) @ coefficients,
            )
        return coefficients

    def evaluate_rows(self, design: BasisDesign[Basis], nodes: Nodes) -> list[Node]:
        """`nodes` has the coefficients of each block under its suffix."""
        return [as_node(block) @ nodes[suffix] for suffix, block in design.blocks.items()]
