"""The variance of a response between and within rows, with its normal random effects integrated out."""

import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np

from bayesvet.compiler.ir import LANES
from bayesvet.distributions import Normal
from bayesvet.effects.variance_components import RowMoments, evaluate_scalars
from bayesvet.errors import ModelError
from bayesvet.fits.fit import Fit
from bayesvet.graph.node import Node, as_node, find_inputs, sort_nodes, substitute, variable
from bayesvet.graph.ops.elementwise import sqrt, square
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.models.evaluation import BLOCK_ELEMENTS, GraphFunction, get_input_values
from bayesvet.models.integration import Latent, build_integral
from bayesvet.models.linear_predictors import ResponseStructure
from bayesvet.models.metadata import get_response_kind
from bayesvet.models.variables import Observed
from bayesvet.runtime.threads import split_row_blocks

# A share of variance needs few digits, so a fixed Gauss-Hermite rule replaces the much slower adaptive one of effects.
_NODES_PER_SD = 10
_MIN_NODE_COUNT = 12
_MAX_NODE_COUNTS = (1, 64, 16)  # along each axis, by the dimension of the integral


def compute_marginal_variances(
    fit: Fit, observed: Observed, structure: ResponseStructure, mean: Node, variance: Node
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each draw, Var(m) and the mean of Var(y | x) over the rows, where m = E(y | x) over all groups.

    `mean`, (row,) or (row, level), and `variance` (row,) are the moments of `observed` given its fitted groups.
    """
    moments, latents, replacements, squared_scales = RowMoments(observed), list[Node](), {}, []
    is_linear = structure.link == "identity" and structure.family in ("normal", "student_t")
    for key, group in structure.predictors.items():
        for predictor in (x for x in group if x.random_effects):
            effects = predictor.random_effects
            # In a linear model only the variance of the effects matters.
            if not (is_linear and not key) and not all(isinstance(x.standard, Normal) for x in effects):
                raise ModelError("It needs normal group effects, or a linear model.")
            total = sum((x.squared_scale * x.univariate_standard.variance() for x in effects), as_node(0.0))
            if mean is predictor.fitted and not _depends_on_effects(variance, structure):
                nodes = [moments.build_variance(predictor.population), moments.build_mean(variance + total)]
                explained, residual = evaluate_scalars(fit, nodes).T
                return explained, residual
            latents.append(variable(f"group effect {len(latents)}"))
            replacements[predictor.fitted] = predictor.population + sqrt(total) * latents[-1]
            squared_scales.append(moments.build_mean(total))
    mean, variance = substitute([mean, variance], replacements)
    if not set(latents) <= set(find_inputs([mean, variance])):
        raise ModelError("The group effects cannot be separated from the rest of this model.")
    is_indicator = get_response_kind(observed.distribution) in ("binary", "categorical")
    if structure.link == "identity" and not is_indicator:
        mean = mean - float(observed.value.mean())  # A large mean would cancel in the variance.

    largest_sd = math.sqrt(np.quantile(np.fmin(evaluate_scalars(fit, squared_scales), 1e4).max(axis=1), 0.9))
    node_count, draw_count = max(math.ceil(_NODES_PER_SD * largest_sd), _MIN_NODE_COUNT), math.prod(fit.shape)
    expect_mean = _build_expectation(mean, latents, node_count, draw_count)
    if not is_indicator:
        second_moment = variance + (square(mean) if mean.ndim == 1 else reduce_sum(square(mean), -1))
        expect_square = _build_expectation(second_moment, latents, node_count, draw_count, moments.build_mean)
    explained, residual = np.empty((2, draw_count))
    for batches in split_row_blocks(math.ceil(draw_count / LANES), LANES * mean.size, BLOCK_ELEMENTS // 8):
        block = slice(batches.start * LANES, min(batches.stop * LANES, draw_count))
        values = get_input_values(fit.require_model("R²"), fit.parameter_draws, block)
        count = block.stop - block.start
        with np.errstate(all="ignore"):
            means = expect_mean(values, count).reshape(count, len(mean), -1)
            # An indicator equals its square.
            squares = means.sum(axis=2) @ moments.weights if is_indicator else expect_square(values, count)
            deviations = means - (moments.weights @ means)[:, None]
            explained[block] = moments.bessel_factor * (deviations**2).sum(axis=2) @ moments.weights
            residual[block] = squares - (means**2).sum(axis=2) @ moments.weights
    return explained, residual


def _depends_on_effects(node: Node, structure: ResponseStructure) -> bool:
    predictors = (x for group in structure.predictors.values() for x in group if x.random_effects)
    return not {x.fitted for x in predictors}.isdisjoint(sort_nodes([node]))


def _build_expectation(
    value: Node,
    latents: list[Node],
    node_count: int,
    draw_count: int,
    reduce: Callable[[Node], Node] = as_node,
) -> Callable[[Mapping[Node, np.ndarray], int], np.ndarray]:
    """Return a function of a block of draws and its length: the linear `reduce` of E `value` over normal `latents`."""
    integral = build_integral(value, [Latent(node, Normal(0, 1)) for node in latents])
    if (dimension := len(integral.abscissae)) >= len(_MAX_NODE_COUNTS):
        raise ModelError(f"It needs an integral over the group effects of {dimension} linear predictors.")
    nodes, weights = np.polynomial.hermite_e.hermegauss(min(node_count, _MAX_NODE_COUNTS[dimension]))
    weights *= np.exp(nodes**2 / 2)  # The integrand includes the normal density.
    function = GraphFunction([reduce(integral.integrand)], draw_count * len(nodes) ** dimension)

    def integrate_block(values: Mapping[Node, np.ndarray], count: int) -> np.ndarray:
        total = np.zeros((count, *function.outputs[0].shape))
        for indices in itertools.product(range(len(nodes)), repeat=dimension):
            point = {x: np.full(count, nodes[i]) for x, i in zip(integral.abscissae, indices, strict=True)}
            total += weights[list(indices)].prod() * function({**values, **point}, count)[0]
        return total

    return integrate_block
