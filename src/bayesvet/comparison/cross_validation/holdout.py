"""Predictive densities of held-out rows, from refits.

The mean of p(y_i | theta) over a refit's draws is biased low for an outlier, or a row whose random effect is drawn
from its prior. Observation-level effects are therefore integrated by quadrature. Other such rows get Z(1) / Z(0) by
bridge sampling, where Z(t) normalises the posterior with the row's likelihood raised to the power t.
"""

import copy
import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bayesvet.comparison.cross_validation.marginalisation import (
    find_row_effects,
    integrate_likelihood,
    substitute_score,
)
from bayesvet.comparison.scoring.likelihood import Likelihood, evaluate_scores, log_sum_exp
from bayesvet.comparison.scoring.observations import Observations
from bayesvet.errors import InferenceError
from bayesvet.fits.fit import Fit
from bayesvet.fits.sources import ModelSource
from bayesvet.graph.elements import select_elements
from bayesvet.graph.node import substitute
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.inference.effect_draws import EFFECT_COST
from bayesvet.inference.normalising_constant import estimate_log_normaliser
from bayesvet.inference.refit import DEFAULT_DRAW_COUNT, WarmStart, has_converged, refit_model
from bayesvet.models.evaluation import BLOCK_ELEMENTS
from bayesvet.models.model import Model
from bayesvet.models.variables import Factor
from bayesvet.posterior.posterior import Posterior
from bayesvet.runtime.tasks import spawn_task_seeds
from bayesvet.runtime.threads import split_row_blocks
from bayesvet.stats.bridge import solve_bridge
from bayesvet.stats.mixing import compute_split_ess
from bayesvet.stats.row_blocks import select_evenly
from bayesvet.validation import validate_integer

TARGET_MCSE, MAX_MCSE = 0.1, 0.3  # of one row: refine above the first, unreliable above the second
MAX_BRIDGED_ROW_COUNT, _MAX_TEMPERATURE_COUNT = 8, 10  # per fold; per row
MAX_REFIT_COUNT = 200
_MAX_PAIRED_ROW_COUNT = 256  # a larger fold is split into blocks, whose pairs are a sample of all
_DRAW_MULTIPLIER = 8  # for a second refit, if many rows exceed TARGET_MCSE
_OPERATION_BUDGET = 4e10  # operations, about ten seconds on one core
_REFIT_OVERHEAD = 1e8
_LEAPFROG_COST, _DIAGNOSTIC_COST = 150, 3000  # per dimension: of a step; of R-hat and ESS per iteration


class FoldScores(NamedTuple):
    """Log predictive densities. `fold_error` is their error as LOO scores, from holding out the rest of the fold."""

    elpd: np.ndarray
    mcse: np.ndarray
    converged: bool
    fold_error: np.ndarray | float = 0.0

    @property
    def unreliable(self) -> np.ndarray:
        return ~(self.mcse <= MAX_MCSE) | (not self.converged)


def validate_count(value: int | None, name: str) -> int | None:
    return None if value is None else validate_integer(name, value, 0)


def compute_refit_budget(fit: Fit) -> int:
    """Return the number of refits within `_OPERATION_BUDGET`: at least 1, except for an approximate fit."""
    posterior = Posterior(fit.require_model("Refitting"), marginalise="marginalised" in fit.run.tuned)
    has_step_counts = fit.run.method == "nuts" and "n_steps" in fit.stats
    steps, size = float(np.mean(fit.stats["n_steps"])) if has_step_counts else 15, posterior.size
    iteration_cost = 1.2 * steps * (posterior.cost + _LEAPFROG_COST * size) + _DIAGNOSTIC_COST * size
    iteration_cost += EFFECT_COST * sum(node.size for node in posterior.noise)
    refit_count = _OPERATION_BUDGET / (_REFIT_OVERHEAD + DEFAULT_DRAW_COUNT * iteration_cost)
    return max(int(refit_count), 0 if "log_weight" in fit.stats else 1)


def condition_on_past(likelihood: Likelihood) -> Likelihood:
    """Return `likelihood` with each correlated row given its past, for holding out the ends of series."""
    if (model := likelihood.model) is None or not any(y.is_correlated for y in model.observed.values()):
        return likelihood
    sequential = copy.replace(model, observed={name: y.sequential for name, y in model.observed.items()})
    source = ModelSource(likelihood.source.fit, sequential)
    return replace(
        likelihood,
        source=source,
        observations=Observations.from_source(source, likelihood.observations.names),
    )


@dataclass
class _RefitBudget:
    """The number of sampler runs that remain for a fold after its first."""

    runs: float = math.inf

    def consume(self, runs: int) -> bool:
        if is_granted := runs <= self.runs:
            self.runs -= runs
        return is_granted


def estimate_log_mean(log_scores: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return log mean_s p(y_i | theta_s) for (row, draw), and its autocorrelation-adjusted Monte Carlo error."""
    count = log_scores.shape[1]
    elpd = log_sum_exp(log_scores) - np.log(count)
    with np.errstate(all="ignore"):
        ratios = np.exp(log_scores - elpd[:, None])
        variance = ratios.var(axis=1)
        ess = np.fmin(compute_split_ess(ratios.reshape(len(ratios), *shape)), count)
    return elpd, np.nan_to_num(np.sqrt(variance / ess), nan=np.inf)


def _compute_pair_variances(log_scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each row's contribution to the variance that holding out these rows together adds to their total score.

    `log_scores` (row, draw) is from a refit without them. Restoring row j changes the score of row i by
    D_ij = log E[p_i p_j] - log E[p_i] - log E[p_j], and that of j by as much, so the pair adds ((w_i + w_j) D_ij)^2.
    D is estimated from each half of the draws, since the square of one estimate would add its Monte Carlo variance.
    """
    products = np.add.outer(weights, weights) ** 2 / (2 * weights[:, None])
    for half in np.array_split(log_scores, 2, axis=1):
        with np.errstate(all="ignore"):
            ratios = np.nan_to_num(np.exp(half - log_sum_exp(half)[:, None]))
        products *= np.log(np.maximum(half.shape[1] * ratios @ ratios.T, 1 / half.shape[1]))
    np.fill_diagonal(products, 0)
    return np.maximum(products.sum(axis=1), 0)


@dataclass(frozen=True)
class Holdout:
    """Refits of `model` without some of its `observations`. It is small enough to send with every task."""

    model: Model
    observations: Observations
    start: WarmStart

    @classmethod
    def from_fit(cls, fit: Fit, observations: Observations) -> Holdout:
        return cls(fit.require_model("Refitting"), observations, WarmStart.from_fit(fit))

    def add_weights(self, rows: np.ndarray, changes: np.ndarray) -> Holdout:
        """Return a copy whose mask adds `changes` to the retained weights of `rows`. Negative changes hold out."""
        masks = {}
        for variable, indices, positions in self.observations.split_rows(rows):
            observed = self.model.observed[variable.name]
            retained = np.broadcast_to(observed.powers, variable.shape).flatten()
            retained[positions] = np.maximum(retained[positions] + changes[indices], 0)
            weights = 1.0 if observed.weights is None else np.where(observed.weights > 0, observed.weights, 1)
            masks[variable.name] = retained.reshape(variable.shape) / weights
        return replace(self, model=self.model.with_mask(masks))

    def _hold_out(self, rows: np.ndarray, weights: np.ndarray, is_leave_one_out: bool) -> Holdout:
        """Return a copy without `weights` of `rows`, in which correlated rows are scored given the retained ones.

        If `is_leave_one_out`, they are scored given all other rows, and only the posterior lacks the rest of `rows`.
        """
        training, variables = self.add_weights(rows, -weights), []
        for variable in self.observations.variables:
            if self.model.observed[variable.name].is_correlated:
                before, after = (
                    holdout.model.observed[variable.name].conditional_distribution.get_argument_nodes()
                    for holdout in (self, self if is_leave_one_out else training)
                )
                score = self.observations.get_score(self.model, variable.name)
                variable = replace(
                    variable, score=substitute([score], dict(zip(before, after, strict=True)))[0]
                )
            variables.append(variable)
        return replace(training, observations=Observations(tuple(variables)))

    def _multiply_by_scores(self, rows: np.ndarray, powers: np.ndarray) -> Model:
        """Return the model whose posterior is this one times the scores of `rows` raised to `powers`."""
        if not self.observations.is_rescored:
            return self.add_weights(rows, powers / self.model.temper).model
        factors = dict(self.model.factors)
        for variable, indices, positions in self.observations.split_rows(rows):
            scores = select_elements(self.observations.get_score(self.model, variable.name), positions)
            name = f"score of {variable.name}"
            factors[name] = Factor(
                name, reduce_sum(powers[indices] * scores), is_prior=True
            )  # never tempered
        return copy.replace(self.model, factors=factors)

    def score_fold(
        self,
        rows: np.ndarray,
        seed: int,
        full_log_likelihood: np.ndarray | None = None,
        extra_run_count: float = math.inf,
        held_out: np.ndarray | None = None,
    ) -> FoldScores:
        """Return the predictive densities of `rows`, from one refit without them and at most `extra_run_count` more.

        `full_log_likelihood` (row, chain, draw), from the full posterior, is the endpoint t = 1 of each row's
        bridge; it is valid for small folds. `held_out` is the weight to remove per row; by default one copy, with
        `fold_error`.
        """
        first_seed, second_seed, *seeds = spawn_task_seeds(seed, 2 + MAX_BRIDGED_ROW_COUNT)
        is_leave_one_out = held_out is None
        held_out = self.observations.unit_weights[rows] if held_out is None else held_out
        training, budget = self._hold_out(rows, held_out, is_leave_one_out), _RefitBudget(extra_run_count)
        fit = refit_model(self.start, training.model, first_seed)
        elpd, mcse = training._average_over_draws(fit, rows)
        if not has_converged(fit):
            return FoldScores(elpd, mcse, False)

        def refine_by_bridge(index: int, task_seed: int, runs: _RefitBudget) -> None:
            endpoint = None if full_log_likelihood is None else full_log_likelihood[index]
            bridged = training.estimate_by_bridge(fit, rows[[index]], task_seed, endpoint, runs)
            if bridged[1] < mcse[index]:
                elpd[index], mcse[index] = bridged

        if full_log_likelihood is not None:
            for index in np.flatnonzero(mcse > TARGET_MCSE / 5):
                refine_by_bridge(int(index), first_seed, _RefitBudget(0))
        elif np.sum(mcse > TARGET_MCSE) > MAX_BRIDGED_ROW_COUNT and budget.consume(_DRAW_MULTIPLIER):
            fit = refit_model(
                fit, training.model, second_seed, draws=_DRAW_MULTIPLIER * DEFAULT_DRAW_COUNT, max_doublings=0
            )
            elpd, mcse = training._average_over_draws(fit, rows)
        for index, task_seed in zip(np.argsort(-mcse, kind="stable"), seeds, strict=False):
            if mcse[index] > TARGET_MCSE and has_converged(fit):
                refine_by_bridge(index, task_seed, budget)
        fold_error = training._estimate_fold_error(fit, rows) if is_leave_one_out and len(rows) > 1 else 0.0
        return FoldScores(elpd, mcse, has_converged(fit), fold_error)

    def _estimate_fold_error(self, fit: Fit, rows: np.ndarray) -> np.ndarray:
        """Return the `fold_error` of `rows` from `fit`, a refit without them."""
        variances, block_count = np.empty(len(rows)), math.ceil(len(rows) / _MAX_PAIRED_ROW_COUNT)
        for block in np.array_split(np.random.default_rng(0).permutation(len(rows)), block_count):
            scores = evaluate_scores(self.model, self.observations, rows[block], fit.parameter_draws)
            variances[block] = _compute_pair_variances(scores, self.observations.weights[rows[block]])
            variances[block] *= (len(rows) - 1) / (len(block) - 1)
        return np.sqrt(variances)

    def _average_over_draws(self, fit: Fit, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        draws, count = fit.parameter_draws, fit.shape[0] * fit.shape[1]
        elpd, mcse = np.empty(len(rows)), np.empty(len(rows))
        for block in split_row_blocks(len(rows), count, BLOCK_ELEMENTS):
            values = evaluate_scores(self.model, self.observations, rows[block], draws)
            elpd[block], mcse[block] = estimate_log_mean(values, fit.shape)
        noisy = np.flatnonzero(mcse > TARGET_MCSE / 3)
        effects = find_row_effects(self.model, self.observations, rows[noisy], is_held_out=True)
        for effect, indices, positions in effects:
            if (scored := substitute_score(effect, self.observations)) is None:
                continue
            for block in split_row_blocks(len(indices), count):
                values = integrate_likelihood(self.model, scored, positions[block], draws)
                is_integrated = ~np.isnan(values).any(axis=1)
                improved = noisy[indices[block]][is_integrated]
                estimates = np.array(estimate_log_mean(values, fit.shape))
                elpd[improved], mcse[improved] = estimates[:, is_integrated]
        return elpd, mcse

    def estimate_by_bridge(
        self,
        fit: Fit,
        rows: np.ndarray,
        seed: int,
        full_log_likelihood: np.ndarray | None = None,
        budget: _RefitBudget | None = None,
        copy_counts: np.ndarray | None = None,
    ) -> tuple[float, float]:
        """Return the joint log score of `copy_counts` (default: 1) more copies of `rows` given `fit`, and its error."""
        counts = np.ones(len(rows)) if copy_counts is None else copy_counts
        if not self.model.temper:
            return np.nan, np.inf

        def evaluate_joint_score(fit: Fit) -> np.ndarray:
            values = evaluate_scores(self.model, self.observations, rows, fit.parameter_draws)
            return (counts @ values).reshape(fit.shape)

        ladder = {0.0: evaluate_joint_score(fit)}
        if full_log_likelihood is not None:
            ladder[1.0] = full_log_likelihood
        if np.isneginf(ladder[0.0]).any():  # the rows truncate the posterior at any positive power
            if budget and not budget.consume(1):
                return np.nan, np.inf
            return self._estimate_normaliser_ratio(fit, self._multiply_by_scores(rows, counts), seed)
        power, estimate = 1.0, (np.nan, np.inf)
        for task_seed in spawn_task_seeds(seed, _MAX_TEMPERATURE_COUNT):
            if power not in ladder:
                if budget and not budget.consume(1):
                    break
                model = self._multiply_by_scores(rows, power * counts)
                if not has_converged(tempered_fit := refit_model(self.start, model, task_seed)):
                    break
                ladder[power] = evaluate_joint_score(tempered_fit)
            intervals = list(pairwise(sorted(ladder)))
            steps, errors = np.array([_estimate_log_ratio(ladder, *interval) for interval in intervals]).T
            estimate = float(steps.sum()), float(np.sqrt(np.sum(errors**2)))
            if estimate[1] <= TARGET_MCSE:
                break
            low, high = intervals[int(np.argmax(errors))]
            # Adjacent posteriors overlap if the step in power times the sd of the log likelihood is about 1.
            with np.errstate(all="ignore"):
                power = float(np.sqrt(max(low, np.fmin(1 / ladder[low].std(), high / 4)) * high))
        return estimate

    def _estimate_normaliser_ratio(self, fit: Fit, full_model: Model, seed: int) -> tuple[float, float]:
        """Return log Z(1) - log Z(0) and its error, from separate estimates of the two marginal likelihoods."""
        seeds = spawn_task_seeds(seed, 3)
        if not has_converged(full_fit := refit_model(self.start, full_model, seeds[0])):
            return np.nan, np.inf
        try:
            upper, upper_error = estimate_log_normaliser(full_fit, seeds[1])
            lower, lower_error = estimate_log_normaliser(fit, seeds[2])
        except InferenceError:
            return np.nan, np.inf
        return upper - lower, math.hypot(upper_error, lower_error)


def _estimate_log_ratio(ladder: dict[float, np.ndarray], low: float, high: float) -> tuple[float, float]:
    """Return log Z(high) - log Z(low) and its error. `ladder` has log likelihoods (chain, draw) by power."""
    lower, upper, power_step = ladder[low], ladder[high], high - low
    with np.errstate(all="ignore"):
        ranks = lower.ravel().argsort().argsort().reshape(1, *lower.shape).astype(float)
        ess = int(np.fmin(compute_split_ess(ranks)[0], lower.size))
        independent = lower.ravel()[select_evenly(lower.size, max(ess, 2))]
        try:
            return solve_bridge(power_step * upper, power_step * independent)
        except InferenceError:
            return np.nan, np.inf
