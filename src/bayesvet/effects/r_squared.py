"""`bv.compute_r2`: Bayesian R² (Gelman, Goodrich, Gabry and Vehtari 2019), its marginal form, and LOO-R²."""

import math
from dataclasses import dataclass
from typing import override

import numpy as np

from bayesvet.distributions import Categorical, Censored
from bayesvet.distributions.truncated import remove_censoring
from bayesvet.effects.estimates import Estimates, build_estimates
from bayesvet.effects.marginal_variance import compute_marginal_variances
from bayesvet.effects.variance_components import RowMoments, compute_shares, evaluate_scalars
from bayesvet.errors import BayesvetError, InferenceError, ModelError
from bayesvet.fits.fit import Fit, validate_fit
from bayesvet.fits.sources import ModelSource
from bayesvet.fits.survey import has_survey_weights
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.elementwise import broadcast
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.models.linear_predictors import ResponseStructure
from bayesvet.models.variables import Observed
from bayesvet.results.annotations import Axes, Panels
from bayesvet.results.formatting import format_count
from bayesvet.stats.psis import get_k_threshold, psis
from bayesvet.validation import validate_level, validate_types

_MAX_UNRELIABLE_FRACTION = 0.1  # of the rows, by their Pareto k

type _Result = tuple[np.ndarray, list[str]]  # the draws of one R², and notes


@dataclass(frozen=True, eq=False, repr=False)
class RSquared(Estimates):
    """The result of `compute_r2`. Its identifying columns are `kind` and, if there are several, `response`."""

    @override
    def plot(self, *, ax: Panels | None = None) -> Axes:
        """Plot the credible interval of each R² on `ax`."""
        return self._plot_rows("R²", ax, reference=0.0)


def compute_r2(fit: Fit, *, loo: bool = True, level: float = 0.95, seed: int | None = None) -> RSquared:
    """Compute the share of the response's variance that the model explains, V / (V + V_res), in each draw.

    Args:
        fit: A fit with its model.
        loo: Whether to include LOO-R², which takes about as long as `bv.loo`.
        level: The probability of the credible intervals.
        seed: The seed of LOO-R²'s Bayesian bootstrap; by default, that of the fit.

    Returns:
        A row of each `kind`. "conditional": V is the variance over rows of the expected response, and V_res the mean
        of its variance. "marginal", for a formula with group terms: the same with the groups integrated out, so that
        they count as residual. "loo": 1 - Var(y - leave-one-out prediction) / Var(y). A note explains any omission.
    """
    validate_fit(fit, "bv.compute_r2")
    validate_types(loo=loo, seed=seed)
    validate_level(level)
    model, rng = (
        fit.require_model("bv.compute_r2"),
        np.random.default_rng(fit.run.seed or 0 if seed is None else seed),
    )
    structure, notes = model.metadata.response_structure, list[str]()
    results: dict[tuple[str, str], np.ndarray] = {}
    for name, observed in model.observed.items():
        if observed.value.ndim != 1 or len(observed.value) < 2:
            raise ModelError(
                f"`{name}` has shape {observed.value.shape}, but R² needs one number in each of several rows."
            )
        has_groups = structure and any(
            x.random_effects for group in structure.predictors.values() for x in group
        )
        for kind in ["conditional", *["marginal"] * bool(has_groups), *["loo"] * bool(loo)]:
            try:
                if kind == "loo":
                    results[name, kind], new_notes = _compute_loo(fit, observed, rng)
                elif kind == "marginal" and structure:
                    results[name, kind], new_notes = _compute_marginal(fit, observed, structure)
                else:
                    results[name, kind], new_notes = _compute_conditional(fit, observed)
            except BayesvetError as error:
                if kind == "conditional":
                    raise
                new_notes = [f"The {kind.replace('loo', 'leave-one-out')} R² is left out. {error.message}"]
            notes += new_notes
        notes += _describe_scale(observed, model.metadata.responses[name].kind)
    if not results:
        raise ModelError("The model observes no data, so it has no R².")
    responses, kinds = zip(*results, strict=True)
    identifiers = {"response": responses, "kind": kinds} if len(model.observed) > 1 else {"kind": kinds}
    description = f"The share of the variance of `{'`, `'.join(model.observed)}` that the model explains" + (
        ": with the fitted groups (conditional), and by its predictors alone (marginal)."
        if "marginal" in kinds
        else "."
    )
    draws = np.stack(list(results.values()), axis=-1).reshape(*fit.shape, -1)
    estimates = build_estimates(
        fit, draws, identifiers, description, level=level, notes=list(dict.fromkeys(notes))
    )
    return RSquared(**vars(estimates))


def _describe_scale(observed: Observed, kind: str) -> list[str]:
    notes = {
        "ordinal": [f"R² scores the levels of `{observed.name}` as 0, 1, 2, ..."],
        "categorical": [f"R² sums the variances of the indicators of the levels of `{observed.name}`."],
    }.get(kind, [])
    return notes + ["R² is that of the uncensored response."] * isinstance(observed.distribution, Censored)


def _build_moments(observed: Observed) -> tuple[Node, Node]:
    """Return the mean, (row,) or (row, level) for unordered levels, and the variance (row,) of the response."""
    distribution = remove_censoring(observed.distribution)
    if isinstance(distribution, Categorical):
        mean = broadcast(distribution.probabilities(), (*observed.shape, distribution.category_count))
        return mean, reduce_sum(mean * (1 - mean), -1)
    return broadcast(distribution.mean(), observed.shape), broadcast(distribution.variance(), observed.shape)


def _compute_conditional(fit: Fit, observed: Observed) -> _Result:
    moments, (mean, variance) = RowMoments(observed), _build_moments(observed)
    columns = [mean] if mean.ndim == 1 else [mean[:, index] for index in range(mean.shape[1])]
    explained = sum(map(moments.build_variance, columns), as_node(0.0))
    values = evaluate_scalars(fit, [explained, moments.build_mean(variance)])
    shares, notes = compute_shares(values[:, :1], values[:, 1], "R²")
    return shares[:, 0], notes


def _compute_marginal(fit: Fit, observed: Observed, structure: ResponseStructure) -> _Result:
    explained, residual = compute_marginal_variances(fit, observed, structure, *_build_moments(observed))
    shares, notes = compute_shares(explained[:, None], residual, "It")
    return shares[:, 0], notes


def _compute_loo(fit: Fit, observed: Observed, rng: np.random.Generator) -> _Result:
    """Return 1 - Var(e) / Var(y) under Dirichlet weights, where e is y minus its PSIS leave-one-out mean."""
    if isinstance(observed.distribution, Censored):
        raise InferenceError("Censored values have no residuals.")
    if has_survey_weights(fit):
        raise InferenceError("A bootstrap of the rows does not reflect the survey design.")
    source, draw_count, mean = ModelSource(fit), math.prod(fit.shape), _build_moments(observed)[0]
    frequencies, level_count = RowMoments(observed).frequencies, mean.size // len(mean)
    outcomes = (
        observed.value[:, None] if mean.ndim == 1 else observed.value[:, None] == np.arange(level_count)
    )
    likelihood = source.build_likelihood_reader(observed.name)
    readers = [source.build_graph_reader(mean if mean.ndim == 1 else mean[:, k]) for k in range(level_count)]
    centre = np.average(outcomes, 0, frequencies)
    sums, unreliable_count = np.zeros((3 + 2 * level_count, draw_count)), 0
    for block in likelihood.blocks:
        is_used = frequencies[block] > 0
        powers = fit.temper * np.minimum(frequencies[block][is_used, None], 1)  # of one observation
        log_ratios = -powers * likelihood.read(block)[is_used] + (
            0 if source.log_ratios is None else source.log_ratios
        )
        log_weights, pareto_k = psis(log_ratios.T[None])
        unreliable_count += int(np.sum(pareto_k > get_k_threshold(draw_count)))
        weights = np.exp(log_weights[0].T)
        predictions = np.column_stack(
            [np.einsum("rs,rs->r", weights, x.read(block)[is_used]) for x in readers]
        )
        y, errors = outcomes[block][is_used] - centre, outcomes[block][is_used] - predictions
        terms = np.column_stack([np.ones(len(y)), (y**2).sum(axis=1), (errors**2).sum(axis=1), y, errors])
        sums += terms.T @ rng.standard_gamma(frequencies[block][is_used, None], (len(y), draw_count))
    reason = f"Importance sampling is unreliable (a high Pareto k) in {format_count(unreliable_count)}"
    if unreliable_count > _MAX_UNRELIABLE_FRACTION * np.count_nonzero(frequencies) or np.isnan(sums).any():
        raise InferenceError(f"{reason}.")
    squares, means = sums[1:3] / sums[0], (sums[3:] / sums[0]).reshape(2, level_count, -1)
    total, residual = squares - (means**2).sum(axis=1)
    if not np.all(total > 0):
        raise InferenceError(f"`{observed.name}` is constant.")
    return 1 - residual / total, [f"{reason}, so the leave-one-out R² may be too high."] * bool(
        unreliable_count
    )
