"""Detects the bases that are too small for a fitted regression, and writes larger ones into its formula.

A basis is too small if the posterior uses all of it (see `BasisTerm.propose_options`), or if the residuals follow
functions that only a larger one has. The second is a score test, so it serves every family and every parameter.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from bayesvet.distributions import LogNormal
from bayesvet.errors import LimitError
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.model_formula import parse_formula
from bayesvet.formula.parsing.algebra import resolve_call
from bayesvet.formula.parsing.equations import parse_equations
from bayesvet.formula.parsing.syntax import Call, Chain, Expression, format_expression, format_summand
from bayesvet.formula.regression import Regression
from bayesvet.formula.terms.base import Nodes
from bayesvet.formula.terms.basis import BasisDesign, BasisTerm, SizeOptions
from bayesvet.graph.analysis.matrix_product import find_matrix_product
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.node import Node, variable
from bayesvet.models.evaluation import count_draws, evaluate_at_draws, get_input_values
from bayesvet.models.model import Draws, Model

type _Information = Callable[[np.ndarray], np.ndarray]  # columns X -> X' Cov(scores)

SIGNIFICANCE_LEVEL = 1e-3  # of each score test
_MAX_TESTED_SIZES = 3
_MAX_TESTED_CELLS = 8_000_000  # of the scores, and of a tested basis after the first
_MAX_DRAWS, _MAX_SCORE_DRAWS = 1000, 100

type TermKey = tuple[str, int]  # the key of a predictor, and the index of one of its terms


def find_shortfalls(model: Regression, draws: Draws) -> dict[TermKey, SizeOptions]:
    """Return larger options for each basis that is too small for the posterior `draws`: none, if it is at its limit."""
    shortfalls: dict[TermKey, SizeOptions] = {}
    draws = _thin_draws(draws, _MAX_DRAWS)
    for key, term, design, nodes in _iterate_bases(model):
        options = term.propose_options(design, nodes, lambda node: evaluate_at_draws(model, [node], draws)[0])
        if (size := _test_larger_bases(model, term, design, nodes, draws)) is not None:
            options = {"k": size}  # The posterior has missed a signal, so it says little about other options.
        if options is not None:
            # The levels of a categorical response share a term, which takes the largest of their options.
            earlier = shortfalls.get(key, {})
            merged = {name: max(value, earlier.get(name, value)) for name, value in options.items()}
            shortfalls[key] = {**earlier, **merged}
    return shortfalls


def build_pilot_model(model: Regression) -> Model | None:
    """Return `model` with the scales of its large bases held where they allow rough curves, or None if it has none.

    A rapid oscillation gives the posterior a minor mode in which it is noise. Chains that start from smooth curves
    can all stay there, whereas those that start from a fit of this model become smooth if the data are.
    """
    names = {parameter.node: name for name, parameter in model.parameters.items()}
    priors = {
        names[node]: LogNormal(math.log(value), 0.05)
        for _, term, design, nodes in _iterate_bases(model)
        for node, value in term.find_rough_scales(design, nodes).items()
        if node in names
    }
    return Model.with_priors(model, priors) if priors else None


def _iterate_bases(model: Regression) -> Iterator[tuple[TermKey, BasisTerm, BasisDesign, Nodes]]:
    for name, predictors in model._builder.predictors.items():
        for predictor in predictors:
            for index, (term, design, nodes) in enumerate(predictor):
                if isinstance(term, BasisTerm) and isinstance(design, BasisDesign) and design.blocks:
                    yield (name, index), term, design, nodes


def _thin_draws(draws: Draws, max_count: int) -> Draws:
    stride = math.ceil(count_draws(draws) / max_count)
    return {name: values[::stride] for name, values in draws.items()}


def _test_larger_bases(
    model: Regression, term: BasisTerm, design: BasisDesign, nodes: Nodes, draws: Draws
) -> tuple[float, ...] | None:
    """Return the largest `k` whose additional functions are significant in the residuals, or None."""
    if not (sizes := term.list_larger_sizes(design)[:_MAX_TESTED_SIZES]):
        return None
    scores, information = _compute_scores(model, nodes[next(iter(design.blocks))], draws)
    fitted, result = model._builder.evaluator, None
    for size in sizes:
        larger_term = term.with_options({"k": size})
        if (
            size != sizes[0]
            and larger_term.count_functions() * len(design.multipliers) * len(scores) > _MAX_TESTED_CELLS
        ):
            break
        try:
            larger = larger_term.build_design(Evaluator(fitted.rows, fitted.functions, fitted.weights), None)
        except LimitError:
            break
        # A block's columns run from smooth to rough, so the additional functions are the last.
        bands = [larger.blocks[suffix][:, block.shape[1] :] for suffix, block in design.blocks.items()]
        if (
            len(bands) * min(_compute_p_value(band, scores, information) for band in bands)
            < SIGNIFICANCE_LEVEL
        ):
            result = size
        design = larger
    return result


def _compute_scores(model: Regression, coefficients: Node, draws: Draws) -> tuple[np.ndarray, _Information]:
    """Return the posterior mean, and the covariance, of the rows' scores for the predictor that has `coefficients`."""
    (observed,) = model.observed.values()
    _, summand = find_matrix_product(log_likelihood := observed.sequential.log_likelihood, coefficients)
    derivative = gradient(log_likelihood * observed.powers, [summand])[0].reshape(-1)
    count = int(np.clip(_MAX_TESTED_CELLS // summand.size, 8, _MAX_SCORE_DRAWS))
    (values,) = evaluate_at_draws(model, [derivative], _thin_draws(draws, count))
    values[~np.isfinite(values)] = 0
    if not observed.is_correlated:
        variances = np.mean(values**2, axis=0)
        if not observed.distribution.support.discrete:
            # Repeats of a continuous value are one cluster. As independent rows, they would ask for interpolation.
            _, codes, counts = np.unique(values[0], return_inverse=True, return_counts=True)
            variances *= counts[codes]
        elif observed.weights is not None and observed.survey_weights is None:
            variances /= np.where(observed.weights > 0, observed.weights, 1)
        return values.mean(axis=0), lambda columns: columns.T * variances
    # The covariance of correlated scores is minus the Hessian.
    direction = variable("direction", derivative.shape)
    product = gradient(-derivative * direction, [summand])[0].reshape(-1)
    typical = {
        node: np.median(x, axis=0, keepdims=True) for node, x in get_input_values(model, draws).items()
    }
    return values.mean(axis=0), lambda x: evaluate_batch([product], typical | {direction: x.T}, x.shape[1])[0]


def _compute_p_value(columns: np.ndarray, scores: np.ndarray, information: _Information) -> float:
    """Test that the coefficients of `columns` are 0. Ignoring the estimated parameters makes this conservative."""
    from scipy.special import chdtrc

    eigenvalues, eigenvectors = np.linalg.eigh(information(columns) @ columns)
    if not (is_kept := eigenvalues > 1e-6 * eigenvalues.max(initial=0)).any():
        return 1.0
    return float(
        chdtrc(
            is_kept.sum(), np.sum((scores @ columns @ eigenvectors[:, is_kept]) ** 2 / eigenvalues[is_kept])
        )
    )


def list_basis_terms(model: Regression, formula: str | None = None) -> dict[TermKey, BasisTerm]:
    """Return the terms with a basis in `formula`, which defaults to that of `model`."""
    predictors = parse_formula(formula or model.formula, model.spec.dot_columns).predictors
    return {
        (name, index): term
        for name, terms in predictors.items()
        for index, term in enumerate(terms)
        if isinstance(term, BasisTerm)
    }


def enlarge_bases(model: Regression, options: Mapping[TermKey, SizeOptions]) -> Regression:
    """Return `model` with `options` written into those terms of its formula that have no `k`."""
    return model.with_spec_rebuilt(replace(model.spec, formula=_format_formula(model, options)))


def adopt_bases(model: Regression, formula: str) -> Regression:
    """Return `model` with `formula`, if that differs only by sizes that `model` leaves open, and else `model`."""
    terms = list_basis_terms(model)
    others = list_basis_terms(model, formula) if terms and formula != model.formula else {}
    options = {key: others[key].get_size_options() for key in terms.keys() & others.keys()}
    if not options:
        return model
    columns = model.spec.dot_columns
    is_enlargement = parse_formula(_format_formula(model, options), columns) == parse_formula(
        formula, columns
    )
    return model.with_spec_rebuilt(replace(model.spec, formula=formula)) if is_enlargement else model


def _format_formula(model: Regression, options: Mapping[TermKey, SizeOptions]) -> str:
    terms, equations = list_basis_terms(model), []
    for name, (left, right) in parse_equations(model.formula, model.spec.dot_columns).items():
        calls = {
            term.call: term.with_options({**options[key], **term.get_size_options()}).call
            for key, term in terms.items()
            if key[0] == name and options.get(key) and "k" not in term.get_size_options()
        }
        equations.append(f"{format_expression(left)} ~ {_replace_calls(right, calls)}")
    return "; ".join(equations)


def _replace_calls(node: Expression, calls: Mapping[Call, Call]) -> str:
    """Return the text of the sum `node`, with each of `calls` replaced."""
    match node:
        case Call() if resolve_call(node) in calls:
            return calls[resolve_call(node)].source
        case Chain(_, (first, *others), ("+" | "-", *_) as operators):
            text = _replace_calls(first, calls)
            for operator, operand in zip(operators, others, strict=True):
                text += f" {operator} {_replace_calls(operand, calls)}"
            return f"({text})" if node.is_bracketed else text
    return format_summand(node)
