"""`bv.evaluate_hypothesis`: the posterior probability of a statement about the parameters."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Real
from typing import NamedTuple, override

import numpy as np

from bayesvet.effects.coefficients import split_group_effects
from bayesvet.effects.estimates import Estimates, build_estimates
from bayesvet.effects.parameter_expressions import ParameterExpression
from bayesvet.errors import FormulaError, OptionError
from bayesvet.fits.fit import Fit, validate_fit
from bayesvet.formula.parsing.syntax import COMPARISONS, Chain, Expression, Literal, format_summand
from bayesvet.results.annotations import Axes, Panels
from bayesvet.results.formatting import format_list, format_number, format_probability

type Rope = tuple[float, float]

_TESTS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}


@dataclass(frozen=True, eq=False, repr=False)
class Hypothesis(Estimates):
    """The result of `evaluate_hypothesis`: the `probability` that the whole statement is true.

    `table` and `draws` have a row for each comparison, which summarises its left side minus its right side. After the
    usual columns come its `probability`, its `evidence_ratio` (the posterior odds) and, with a `rope`, `p_rope`.
    """

    probability: float = np.nan
    rope: Rope | None = None

    @override
    def plot(self, *, ax: Panels | None = None) -> Axes:
        """Plot the credible interval of each difference, with the ROPE, on `ax`."""
        return self._plot_rows("left side minus right side", ax, reference=0.0, region=self.rope)


class _Comparison(NamedTuple):
    text: str
    difference: np.ndarray
    is_true: np.ndarray


def evaluate_hypothesis(
    fit: Fit | Estimates, hypothesis: str | Sequence[str], *, rope: Rope | None = None, level: float = 0.95
) -> Hypothesis:
    """Compute the posterior probability of `hypothesis`, such as "Days > 5" or "exp(a:b) < 2 & theta[0] > 0".

    Args:
        fit: A result of `bv.fit` or `bv.load`; or one such as `bv.estimate_contrasts` returns, whose quantities are
            then `row[0]`, `row[1]`, ..., by the index of its table.
        hypothesis: Comparisons of arithmetic in the parameters, named as `bv.summary` names them, joined by `&` or
            `|`. A list is joined by `&`. It is parsed, and never run as Python.
        rope: A region of practical equivalence (low, high) for the left side minus the right side. An equality of
            continuous quantities needs one, and is true inside it.
        level: The probability of the credible intervals.

    Returns:
        The probability, and a summary of each comparison.
    """
    if isinstance(hypothesis, list | tuple) and hypothesis and all(isinstance(x, str) for x in hypothesis):
        hypothesis = " & ".join(f"({statement})" for statement in hypothesis)
    if not isinstance(hypothesis, str):
        raise OptionError(
            f'`hypothesis` is {reprlib.repr(hypothesis)}, but must be a string, such as "x > 0".'
        )
    if isinstance(fit, Estimates):
        variables, notes = Fit({"row": fit.draws}), _describe_rows(fit, hypothesis)
        fit = fit.fit
    else:
        validate_fit(fit, "bv.evaluate_hypothesis")
        variables, notes = _add_group_effects(fit), []
    rope, expression = _validate_rope(rope), ParameterExpression(variables, hypothesis)
    comparisons: list[_Comparison] = []
    is_true = _evaluate_statement(expression.root, expression, rope, comparisons)
    probability, draws = float(is_true.mean()), np.stack([x.difference for x in comparisons], axis=-1)
    statement = comparisons[0].text if len(comparisons) == 1 else " ".join(hypothesis.split())
    description = (
        f"Pr({statement}) = {format_probability(probability)}: it is true in "
        f"{is_true.sum():,} of {is_true.size:,} draws. The table summarises the left side minus the right side."
    )
    if rope is not None:
        notes.append(f"The ROPE is from {format_number(rope[0])} to {format_number(rope[1])}.")
    identifiers = {"hypothesis": [comparison.text for comparison in comparisons]}
    estimates = build_estimates(fit, draws, identifiers, description, level=level, notes=notes)
    probabilities = np.array([comparison.is_true.mean() for comparison in comparisons])
    with np.errstate(divide="ignore"):
        estimates.table["probability"] = probabilities
        estimates.table["evidence_ratio"] = probabilities / (1 - probabilities)
    if rope is not None:
        estimates.table["p_rope"] = _is_inside(draws, rope).mean(axis=(0, 1))
    return Hypothesis(**vars(estimates), probability=probability, rope=rope)


def _add_group_effects(fit: Fit) -> Fit:
    """Return `fit` with each correlated group effect as a variable, named as `estimate_group_effects` names it."""
    factors = fit.model.metadata.grouping_factors if fit.model else {}
    effects = [x for x in split_group_effects(fit, factors) if x[0] not in fit] if factors else []
    if not effects:
        return fit
    draws, dims = {name: values for name, _, values in effects}, {name: (dim,) for name, dim, _ in effects}
    return replace(fit, draws={**fit.draws, **draws}, dims={**fit.dims, **dims}, cache={})


def _describe_rows(estimates: Estimates, hypothesis: str) -> list[str]:
    """Return sentences that identify the rows of `estimates` that `hypothesis` names."""
    rows = estimates.identifiers.to_dict("records")
    indices = sorted(
        {int(x) for x in re.findall(r"row\s*\[\s*(\d{1,9})", hypothesis)} & set(range(len(rows)))
    )
    if not re.search(r"row\s*\[", hypothesis):
        raise OptionError(
            f"`hypothesis` is {reprlib.repr(hypothesis)}, but must name rows of the result's table, from `row[0]` to "
            f"`row[{len(estimates.table) - 1}]`."
        )
    labels = {index: format_list(f"{key} = {x}" for key, x in rows[index].items()) for index in indices}
    return [
        *(f"`row[{index}]` has {x}." for index, x in labels.items() if x),
        f"Each row: {estimates.description}",
    ]


def _validate_rope(rope: object) -> Rope | None:
    if rope is None:
        return None
    is_pair = isinstance(rope, tuple | list) or (isinstance(rope, np.ndarray) and rope.ndim == 1)
    match list(rope) if is_pair else None:  # type: ignore[call-overload]
        case [Real() as low, Real() as high] if low < high:
            return float(low), float(high)
    raise OptionError(f"`rope` is {reprlib.repr(rope)}, but must be two numbers (low, high) with low < high.")


def _is_inside(values: np.ndarray, rope: Rope) -> np.ndarray:
    return (values >= rope[0]) & (values <= rope[1])


def _evaluate_statement(
    node: Expression, expression: ParameterExpression, rope: Rope | None, comparisons: list[_Comparison]
) -> np.ndarray:
    """Return whether `node` is true in each draw, and append its comparisons to `comparisons`."""
    match node:
        case Chain(operands=operands, operators=("&" | "|" | "||" as operator, *_)):
            combine = np.all if operator == "&" else np.any
            return combine([_evaluate_statement(x, expression, rope, comparisons) for x in operands], axis=0)
        case Chain(operands=operands, operators=operators) if operators[0] in COMPARISONS:
            pairs = zip(pairwise(operands), operators, strict=True)
            parts = [_compare_sides(*sides, operator, expression, rope) for sides, operator in pairs]
        case _ if rope is not None:
            parts = [_compare_sides(node, Literal("0", 0.0), "==", expression, rope)]
        case _:
            text = expression.restore_names(format_summand(node))
            raise FormulaError(f'{text!r} is no comparison. Write "{text} > 0", or give `rope=(low, high)`.')
    comparisons += parts
    return np.all([part.is_true for part in parts], axis=0)


def _compare_sides(
    left: Expression, right: Expression, operator: str, expression: ParameterExpression, rope: Rope | None
) -> _Comparison:
    text = expression.restore_names(f"{format_summand(left)} {operator} {format_summand(right)}")
    difference = expression.evaluate(Chain(f"{left.source} - ({right.source})", (left, right), ("-",)))
    if operator in _TESTS:
        return _Comparison(text, difference, _TESTS[operator](difference, 0))
    if rope is None and not (np.all(difference % 1 == 0) or np.mean(difference == 0) > 0.01):
        raise OptionError(
            f"{text!r} tests the equality of continuous quantities, whose posterior probability is 0. Give a region "
            "of practical equivalence as `rope=(low, high)`, test a direction with < or >, or compare the models "
            "with and without the parameter by bv.bayes_factor."
        )
    return _Comparison(text, difference, _is_inside(difference, rope or (0, 0)) == (operator == "=="))
