"""Design matrices, for the fitted rows and for new ones."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesvet.errors import DataError, FormulaError
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.limits import MAX_DESIGN_CELLS, MAX_DESIGN_COLUMNS, check_limit
from bayesvet.formula.model_frame import LOGICAL_LEVELS, Column
from bayesvet.formula.parsing.algebra import Product, find_factors_without_margin, format_product
from bayesvet.formula.parsing.syntax import Call, Expression, Literal
from bayesvet.tables.columns import CategoricalColumn

INTERCEPT = "Intercept"
_PLACEHOLDER = re.compile(r"f(\d+)(?:\[([TS]\.)?(\d+)\])?")


class _LogicalFactor(CategoricalColumn):
    """A logical coded as a factor. Its contrast has no level in its name."""


@dataclass(frozen=True)
class DesignMatrix:
    """`values` of shape (row, column), with the name of each column and the product from which it comes.

    The intercept's column of ones is not among them.
    """

    values: np.ndarray
    names: tuple[str, ...]
    products: tuple[Product, ...]
    has_intercept: bool

    def include_intercept(self) -> np.ndarray:
        return (
            np.column_stack([np.ones(len(self.values)), self.values]) if self.has_intercept else self.values
        )


def build_design_matrix(
    products: Sequence[Product], has_intercept: bool, evaluator: Evaluator
) -> DesignMatrix:
    """Return the columns of `products`, with contrasts wherever a full set of dummies would be redundant."""
    factors: dict[Expression, Column] = {}
    column_count = 0
    for product in products:
        factors.update(
            {factor: _evaluate_factor(factor, evaluator) for factor in product if factor not in factors}
        )
        column_count = _add_column_count(column_count, product, factors, len(evaluator.rows))
    # R codes a logical as a factor. Where its margin is in the model, that gives the same column as 0 and 1.
    main_factors = (factors[product[0]] for product in products if len(product) == 1)
    spans_constant = has_intercept or any(isinstance(values, CategoricalColumn) for values in main_factors)
    if logicals := set(filter(evaluator.is_logical, find_factors_without_margin(products, spans_constant))):
        for node in logicals:
            factors[node] = _LogicalFactor(np.asarray(factors[node], dtype=np.int64), LOGICAL_LEVELS, True)
        column_count = 0
        for product in products:
            column_count = _add_column_count(column_count, product, factors, len(evaluator.rows))
    if all(len(product) == 1 and not has_sum_contrasts(product[0]) for product in products):
        return _encode_main_effects(factors, has_intercept, len(evaluator.rows))
    matrix = _encode_interactions(products, has_intercept, factors)
    if not np.isfinite(matrix.values).all():
        name = matrix.names[int(np.argmin(np.isfinite(matrix.values).all(axis=0)))]
        raise DataError(f"The product {name} is too large for a float. Rescale its columns.")
    return matrix


def has_sum_contrasts(factor: Expression) -> bool:
    """Return whether `factor` is coded by deviations from the unweighted mean of its levels, as by R's contr.sum."""
    return isinstance(factor, Call) and ("contrasts", Literal("", "sum")) in factor.keywords


def _add_column_count(
    column_count: int, product: Product, factors: dict[Expression, Column], row_count: int
) -> int:
    """Return `column_count` plus the maximum for `product`. Raise `LimitError` past a limit."""
    column_count += math.prod(_count_columns(factors[factor]) for factor in product)
    remedy = f"The term {format_product(product)} exceeds it; a factor with many levels belongs in (1 | g)."
    check_limit(column_count, MAX_DESIGN_COLUMNS, "design columns", remedy)
    check_limit(column_count * row_count, MAX_DESIGN_CELLS, "design cells", remedy)
    return column_count


def _evaluate_factor(node: Expression, evaluator: Evaluator) -> Column:
    values = evaluator.evaluate_factor(node)
    if isinstance(values, CategoricalColumn) and len(values.levels) < 2:
        raise FormulaError(
            f"{node.source} is {values.levels[0]!r} in every row that is used, so it has no effect to "
            "estimate. Leave it out of the formula."
        )
    return values


def _count_columns(values: Column) -> int:
    return len(values.levels) if isinstance(values, CategoricalColumn) else values[0].size


def _format_column_name(factor: Expression, values: Column, index: int, is_contrast: bool) -> str:
    if is_contrast and isinstance(values, _LogicalFactor):
        return factor.source
    if isinstance(values, CategoricalColumn):
        prefix = "S." if has_sum_contrasts(factor) else "T."
        return f"{factor.source}[{prefix if is_contrast else ''}{values.levels[index]}]"
    return f"{factor.source}[{index + 1}]" if values.ndim == 2 else factor.source


def _encode_main_effects(
    factors: dict[Expression, Column], has_intercept: bool, row_count: int
) -> DesignMatrix:
    """Return what `_encode_interactions` would for main effects alone, without the cost of importing formulaic."""
    blocks, names, column_products = [np.empty((row_count, 0))], [], []
    spans_constant = has_intercept
    for factor, values in factors.items():
        start = int(spans_constant and isinstance(values, CategoricalColumn))
        indices = range(start, _count_columns(values))
        if isinstance(values, CategoricalColumn):
            blocks.append(values.codes[:, None] == np.array(indices))
            spans_constant = True
        else:
            blocks.append(values)
        names += [_format_column_name(factor, values, index, start == 1) for index in indices]
        column_products += [(factor,)] * len(indices)
    return DesignMatrix(np.column_stack(blocks), tuple(names), tuple(column_products), has_intercept)


def _encode_interactions(
    products: Sequence[Product], has_intercept: bool, factors: dict[Expression, Column]
) -> DesignMatrix:
    """Have formulaic code and multiply the factors. It sees placeholder names and integer levels, never text."""
    from formulaic import Formula, ModelSpec
    from formulaic.parser.types import Factor, Term
    from formulaic.transforms.contrasts import C, SumContrasts

    placeholders = {factor: f"f{index}" for index, factor in enumerate(factors)}
    context = {
        placeholders[factor]: pd.Series(pd.Categorical.from_codes(values.codes, range(len(values.levels))))
        if isinstance(values, CategoricalColumn)
        else values
        for factor, values in factors.items()
    }
    row_count = len(next(iter(context.values())))
    for factor in filter(has_sum_contrasts, factors):
        context[placeholders[factor]] = C(context[placeholders[factor]], SumContrasts())
    placeholder_terms = [
        Term([Factor(placeholders[factor], eval_method="lookup") for factor in product])
        for product in products
    ]
    constant = [Term([Factor("1", eval_method="literal")])] if has_intercept else []
    specification = ModelSpec(
        Formula(constant + placeholder_terms, _ordering="none"), na_action="ignore", output="numpy"
    )
    with np.errstate(all="ignore"):
        matrix = specification.get_model_matrix(pd.DataFrame(index=range(row_count)), context=context)
    entries = list(factors.items())

    def restore_name(placeholder: re.Match[str]) -> str:
        return _format_column_name(
            *entries[int(placeholder[1])], int(placeholder[3] or 0), bool(placeholder[2])
        )

    names = [
        _PLACEHOLDER.sub(restore_name, column) for column in matrix.model_spec.column_names[len(constant) :]
    ]
    columns = matrix.model_spec.term_indices
    column_products = [
        product
        for product, placeholder in zip(products, placeholder_terms, strict=True)
        for _ in columns[placeholder]
    ]
    values = np.ascontiguousarray(np.asarray(matrix)[:, len(constant) :], dtype=float)
    return DesignMatrix(values, tuple(names), tuple(column_products), has_intercept)
