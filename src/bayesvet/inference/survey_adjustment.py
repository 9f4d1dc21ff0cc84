"""Gives the draws of a survey-weighted posterior their design-based covariance.

Weights of mean 1 centre the posterior correctly, but its covariance is about H⁻¹, where that of the estimate is the
sandwich H⁻¹ J H⁻¹, with J the sum of the squared weighted scores (Binder 1983). Following Williams and Savitsky
(2021), the unconstrained draws are mapped linearly about their mean. In coordinates that whiten them, the target is

    M = I - H + J,

so a direction that only the prior determines keeps its variance. J is averaged over draws. That adds each row's
leverage, without which a coefficient that few rows determine would get a variance near 0.
"""

import math
from dataclasses import replace

import numpy as np

from bayesvet.fits.fit import Fit
from bayesvet.fits.survey import has_survey_weights
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.node import Node, substitute, variable
from bayesvet.graph.passes.simplification import simplify
from bayesvet.graph.passes.weighted_sums import optimise_sum
from bayesvet.models.evaluation import GraphFunction, evaluate_at_draws, flatten_points, unflatten_points
from bayesvet.models.model import Model
from bayesvet.models.variables import Observed
from bayesvet.results.formatting import format_number
from bayesvet.runtime.threads import one_blas_thread
from bayesvet.stats.row_blocks import select_evenly

_MIN_DRAWS_PER_DIMENSION = 10  # with fewer, only the top-level parameters are whitened
_SCORE_DRAW_RANGE, _SCORE_OPERATION_COUNT = (4, 64), 2e7
_STEP = 1e-5  # of the finite differences, in posterior sds
_MAX_HALVINGS = 20


class _UnconstrainedModel:
    """The parameters of `model` as functions of one flat vector, by the maps of their supports."""

    def __init__(self, model: Model) -> None:
        self.free: dict[str, Node] = {}
        self.values: dict[Node, Node] = {}
        for name, parameter in model.parameters.items():
            support = parameter.prior.support
            self.free[name] = variable(f"unconstrained {name}", support.get_free_shape(parameter.shape))
            (self.values[parameter.node],) = substitute([support.constrain(self.free[name])[0]], self.values)

    def build_function(self, outputs: list[Node], point_count: int) -> GraphFunction:
        return GraphFunction(substitute(outputs, self.values), point_count)

    def bind_inputs(self, points: np.ndarray) -> dict[Node, np.ndarray]:
        return dict(zip(nodes := list(self.free.values()), unflatten_points(points, nodes), strict=True))


def adjust_for_survey_design(fit: Fit) -> Fit:
    """Return `fit` with adjusted draws, and its own as `unadjusted_draws`; or `fit` itself without survey weights."""
    if (model := fit.model) is None or not has_survey_weights(model) or fit.unadjusted_draws:
        return fit
    (observed,), space, count = model.observed.values(), _UnconstrainedModel(model), math.prod(fit.shape)
    inverses = [
        parameter.prior.support.unconstrain(parameter.node) for parameter in model.parameters.values()
    ]
    points = flatten_points(evaluate_at_draws(model, inverses, fit.parameter_draws), count)
    is_top_level = [name in model.metadata.top_level_names for name in space.free]
    is_whitened = np.repeat(is_top_level, [node.size for node in space.free.values()])
    is_whitened |= points.shape[1] * _MIN_DRAWS_PER_DIMENSION <= count
    (log_likelihood,) = simplify(substitute([observed.log_likelihood], space.values))
    total = optimise_sum(log_likelihood, model.temper * observed.powers)
    with one_blas_thread, np.errstate(all="ignore"):
        whitened = _whiten_columns(points[:, is_whitened])
        directions = whitened.T @ points / count  # The regression of every coordinate on the whitened ones.
        gradients = GraphFunction(gradient(total, list(space.free.values())), count)
        hessian = -whitened.T @ (gradients.flat(space.bind_inputs(points), count) @ directions.T) / count
        meat = model.temper**2 * _sum_squared_scores(space, observed, points, directions)
        shifts = whitened @ (_compute_stretch(hessian, meat) - np.eye(len(meat))) @ directions
        compute_total = GraphFunction([total], count)
        for _ in range(_MAX_HALVINGS):  # A link may confine the coefficients to a region that a shift leaves.
            if (is_valid := np.isfinite(compute_total(space.bind_inputs(points + shifts), count)[0])).all():
                break
            shifts[~is_valid] /= 2
        else:
            shifts[~is_valid] = 0
    outputs = {name: parameter.node for name, parameter in model.parameters.items()} | model.derived
    values = space.build_function(list(outputs.values()), count)(space.bind_inputs(points + shifts), count)
    draws = model.split_named_elements(
        {name: np.array(x).reshape(*fit.shape, *x.shape[1:]) for name, x in zip(outputs, values, strict=True)}
    )
    ratios = (points + shifts)[:, is_whitened].std(axis=0) / points[:, is_whitened].std(axis=0)
    note = (
        f"The draws are adjusted for the survey weights: their sds are {format_number(np.nanmin(ratios))} to "
        f"{format_number(np.nanmax(ratios))} times those of the weighted posterior."
    )
    notes = [
        text for text in fit.run.notes if not text.startswith(note[:40])
    ]  # An extended fit has an earlier one.
    run = replace(fit.run, notes=[*notes, note])
    return replace(fit, draws=fit.draws | draws, unadjusted_draws=fit.draws, run=run, cache={})


def _whiten_columns(values: np.ndarray) -> np.ndarray:
    """Return linear combinations of the centred columns of `values`, with the identity as their covariance."""
    centred = values - values.mean(axis=0)
    sds = centred.std(axis=0)
    basis, singular_values, _ = np.linalg.svd(centred / np.where(sds > 0, sds, 1), full_matrices=False)
    return math.sqrt(len(values)) * basis[:, singular_values > 1e-10 * singular_values[0]]


def _sum_squared_scores(
    space: _UnconstrainedModel, observed: Observed, points: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Return J along `directions`. A row of frequency n and survey weight w adds n w² times its squared score."""
    assert observed.survey_weights is not None
    point_count = len(directions) + 1
    count = int(np.clip(_SCORE_OPERATION_COUNT / (point_count * observed.value.size), *_SCORE_DRAW_RANGE))
    function = space.build_function([observed.log_likelihood], count * point_count)
    root_weights, steps = (
        np.sqrt(observed.powers * observed.survey_weights),
        np.pad(directions, [(1, 0), (0, 0)]),
    )
    meat = np.zeros((len(directions), len(directions)))
    for point in (selected := points[select_evenly(len(points), count)]):
        (values,) = function(space.bind_inputs(point + _STEP * steps), point_count)
        scores = np.nan_to_num((values[1:] - values[0]) / _STEP, posinf=0, neginf=0) * root_weights
        meat += scores @ scores.T / len(selected)
    return meat


def _compute_stretch(hessian: np.ndarray, meat: np.ndarray) -> np.ndarray:
    """Return the symmetric square root of M.

    The eigenvalues of the whitened `hessian` are the likelihood's fractions of the precision. Where noise or curvature
    puts one above 1, both it and the `meat` are scaled down to that.
    """
    fractions, basis = np.linalg.eigh((hessian + hessian.T) / 2)
    scaled = basis / np.sqrt(np.maximum(fractions, 1))
    variances, axes = np.linalg.eigh(np.diag(1 - fractions.clip(0, 1)) + scaled.T @ meat @ scaled)
    return basis @ (axes * np.sqrt(variances.clip(0))) @ (basis @ axes).T
