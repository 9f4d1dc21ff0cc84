"""Re-estimation of rows with high Pareto k: by integration of effects, then moment matching, then refits."""

import math
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.checks.diagnostics.convergence import has_failed_chains
from bayesvet.comparison.cross_validation.holdout import (
    MAX_REFIT_COUNT,
    TARGET_MCSE,
    Holdout,
    compute_refit_budget,
)
from bayesvet.comparison.cross_validation.marginalisation import (
    find_row_effects,
    integrate_likelihood,
    substitute_score,
)
from bayesvet.comparison.cross_validation.moment_matching import MomentMatcher
from bayesvet.comparison.scoring.likelihood import (
    INFINITE_VARIANCE_K,
    Likelihood,
    estimate_by_psis,
    evaluate_scores,
)
from bayesvet.inference.refit import WarmStart
from bayesvet.models.evaluation import evaluate_at_draws
from bayesvet.posterior.marginalisation.elimination import Elimination
from bayesvet.posterior.marginalisation.leave_out import build_leave_out_terms, build_leverages
from bayesvet.posterior.posterior import Posterior
from bayesvet.runtime.tasks import run_tasks, spawn_task_seeds
from bayesvet.runtime.threads import one_blas_thread, split_row_blocks
from bayesvet.stats.mixing import compute_split_ess
from bayesvet.stats.psis import PointwiseLoo, get_k_threshold
from bayesvet.stats.row_blocks import select_evenly

METHODS = ("psis", "integration", "moment matching", "refit", "k-fold")
_MAX_DRAW_COUNT = 4000  # for integration and matching, whose weights vary far less than the raw ones
_MAX_MATCHING_DIMENSION = 50  # beyond this, the noise in the weighted moments outweighs the shift
_NEGLIGIBLE_MCSE = 0.025
_MIN_MATCHING_BUDGET = 20  # rows, however small the budget
_MAX_FOLD_FRACTION = 0.01  # of all rows; holding out fewer hardly changes the posterior
_LEVERAGE_DRAW_COUNT = 8
_MAX_CACHED_ROW_COUNT = 2000  # whose log likelihoods in the fit are held in memory


@dataclass
class RowEstimates:
    """The current estimate of each row, flat. `method` holds indices in `METHODS`."""

    elpd: np.ndarray
    mcse: np.ndarray
    unreliable: np.ndarray
    method: np.ndarray
    refits: int = 0
    failed_refit_count: int = 0
    are_refits_skipped: bool = False  # because the chains of the fit have failed

    @classmethod
    def from_psis(cls, terms: PointwiseLoo, threshold: float) -> RowEstimates:
        method = np.zeros(len(terms.elpd_loo), dtype=np.int8)
        return cls(terms.elpd_loo.copy(), terms.mcse.copy(), terms.pareto_k > threshold, method)

    def update(
        self, rows: np.ndarray, method: str, elpd: ArrayLike, mcse: ArrayLike, unreliable: ArrayLike = False
    ) -> None:
        self.elpd[rows], self.mcse[rows], self.unreliable[rows] = elpd, mcse, unreliable
        self.method[rows] = METHODS.index(method)


@dataclass
class LooRepair:
    """Updates `rows` in place. `has_valid_draws` is whether the fit's draws represent its posterior."""

    likelihood: Likelihood
    terms: PointwiseLoo
    rows: RowEstimates
    has_valid_draws: bool
    executor: Executor | None
    progress: bool | None

    def __post_init__(self) -> None:
        likelihood = self.likelihood
        assert likelihood.fit is not None and likelihood.model is not None
        self.fit, self.model, self.observations = likelihood.fit, likelihood.model, likelihood.observations
        self.run_tasks = partial(run_tasks, executor=self.executor, progress=self.progress)
        thinning = max(likelihood.draw_count // _MAX_DRAW_COUNT, 1)
        self.draw_indices = np.arange(likelihood.draw_count).reshape(likelihood.shape)[:, ::thinning]
        self.threshold = get_k_threshold(self.draw_indices.size)

    @cached_property
    def draws(self) -> dict[str, np.ndarray]:
        is_thinned = self.draw_indices.size < self.likelihood.draw_count
        indices = self.draw_indices.ravel() if is_thinned else slice(None)
        return {name: values[indices] for name, values in self.fit.parameter_draws.items()}

    def run(self, max_refits: int | None, seed: int) -> None:
        with one_blas_thread:
            if self.has_valid_draws:
                self.integrate_normal_effects()
                self.integrate_effects()
            if not self.rows.unreliable.any():
                return
            affordable_count = compute_refit_budget(self.fit)
            default_budget = min(affordable_count, MAX_REFIT_COUNT)
            if max_refits is None and has_failed_chains(self.fit):
                self.rows.are_refits_skipped = True
                return
            budget = default_budget if max_refits is None else max_refits
            is_exact = self.has_valid_draws and self.likelihood.source.log_ratios is None
            rows = np.r_[np.flatnonzero(self.rows.unreliable), self._select_borderline_rows(budget)]
            if is_exact and len(rows) <= max(2 * default_budget, 2 * budget, _MIN_MATCHING_BUDGET):
                is_bounding = self.likelihood.is_bounding[rows]
                unmatched = self.match_moments(rows[~is_bounding], can_refit=len(rows) <= budget)
                rows = np.concatenate([rows[is_bounding], unmatched])
            if budget and rows.size:
                extra_run_count = affordable_count if budget <= default_budget else math.inf
                self.refit_rows(rows, budget, extra_run_count, seed, is_exact)

    def _select_borderline_rows(self, budget: int) -> np.ndarray:
        """Return the noisiest rows with k above 0.5 that fit in `budget`. Near failing rows they are biased high."""
        rows, failure_count = self.rows, int(self.rows.unreliable.sum())
        is_unrepaired = (rows.method == METHODS.index("psis")) & ~rows.unreliable
        is_noisy = (self.terms.pareto_k > INFINITE_VARIANCE_K) & (rows.mcse > _NEGLIGIBLE_MCSE)
        borderline = np.flatnonzero(is_unrepaired & is_noisy)
        capacity = min(max(failure_count, budget // 10), max(budget - failure_count, 0))
        return borderline[np.argsort(-rows.mcse[borderline], kind="stable")[:capacity]]

    def integrate_normal_effects(self) -> None:
        """Marginalise normal effects in closed form, in the rows whose k, or leverage, is above 0.5."""
        eliminations = Posterior(self.model, marginalise=True).eliminations
        for variable, rows, _ in self.observations.split_rows(np.arange(self.observations.size)):
            if variable.name in eliminations and variable.score is None and variable.survey_weights is None:
                elimination = eliminations[variable.name]
                rows, selected = (
                    rows[elimination.mixed.rows],
                    select_evenly(self.draw_indices.size, _LEVERAGE_DRAW_COUNT),
                )
                draws = {name: values[selected] for name, values in self.draws.items()}
                (leverages,) = evaluate_at_draws(self.model, [build_leverages(elimination)], draws)
                k = np.fmax(self.terms.pareto_k[rows], self.likelihood.powers[rows] * leverages.mean(axis=0))
                indices = np.flatnonzero(k > INFINITE_VARIANCE_K)
                for block in split_row_blocks(len(indices), 1, _MAX_CACHED_ROW_COUNT):
                    self._integrate_rows(elimination, indices[block], rows[indices[block]])

    def _integrate_rows(self, elimination: Elimination, indices: np.ndarray, rows: np.ndarray) -> None:
        terms = build_leave_out_terms(elimination, indices, self.likelihood.powers[rows])
        log_ratios, log_scores = evaluate_at_draws(self.model, terms, self.draws)
        blocks = split_row_blocks(len(rows), self.draw_indices.size)

        def estimate_block(block: slice) -> None:
            self._update_integrated(
                rows[block], *(np.ascontiguousarray(x[:, block].T) for x in (log_ratios, log_scores))
            )

        run_tasks(estimate_block, blocks, progress=self.progress, label="Marginalising")

    def _update_integrated(self, rows: np.ndarray, log_ratios: np.ndarray, log_scores: np.ndarray) -> None:
        """Estimate `rows` from arrays (row, draw), and keep each estimate unless it is worse than the current one."""
        if (correction := self.likelihood.source.log_ratios) is not None:
            log_ratios = log_ratios + correction[self.draw_indices.ravel()]
        with np.errstate(all="ignore"):
            scaled = np.exp(log_scores - log_scores.max(axis=1, keepdims=True))
            ess = compute_split_ess(scaled.reshape(len(rows), *self.draw_indices.shape))
        elpd, mcse, k = estimate_by_psis(
            log_ratios, log_scores, np.nan_to_num(ess / log_scores.shape[1], nan=1.0)
        )
        is_high = k > self.threshold
        mask = (
            np.isfinite(elpd) & ~self.likelihood.is_bounding[rows] & (~is_high | self.rows.unreliable[rows])
        )
        self.rows.update(rows[mask], "integration", elpd[mask], mcse[mask], is_high[mask])

    def integrate_effects(self) -> None:
        """Marginalise observation-level effects in all their rows, since PSIS has the same bias in each."""
        model, draws, powers = self.model, self.draws, self.likelihood.powers
        pending = np.flatnonzero((self.rows.method == METHODS.index("psis")) | self.rows.unreliable)
        tasks = [
            (pending[indices[block]], positions[block], effect, scored)
            for effect, indices, positions in find_row_effects(
                model, self.observations, pending, is_held_out=False
            )
            if (self.terms.pareto_k[pending[indices]] > INFINITE_VARIANCE_K).any()
            and (scored := substitute_score(effect, self.observations))
            for block in split_row_blocks(len(indices), self.draw_indices.size)
        ]

        def integrate_block(index: int) -> None:
            rows, positions, effect, scored = tasks[index]
            values = fitted = integrate_likelihood(model, scored, positions, draws)
            if (powers[rows] != 1).any() or scored is not effect:
                fitted = integrate_likelihood(model, effect, positions, draws, powers[rows])
            self._update_integrated(rows, -fitted, values)

        # No executor: these tasks need the draws, and make no refit.
        run_tasks(integrate_block, range(len(tasks)), progress=self.progress, label="Marginalising")

    def match_moments(self, rows: np.ndarray, can_refit: bool) -> np.ndarray:
        """Apply moment matching, and return the rows that remain. The tolerance is stricter if `can_refit`."""
        start = WarmStart.from_fit(self.fit)
        posterior = Posterior(self.model, start.recentre)
        if not rows.size or posterior.size > _MAX_MATCHING_DIMENSION:
            return rows
        centring = np.zeros(posterior.centring_size)
        if start.state is not None and len(start.state.centring) == len(centring):
            centring = start.state.centring
        positions = posterior.unconstrain(self.draws, centring)
        if (
            centring.size and not centring.any()
        ):  # the sampler had other coordinates, as after marginalisation
            centring, positions = posterior.recentre_positions(
                positions, centring, slice(len(positions) // 2)
            )
        log_density = posterior.value_and_gradient(positions, centring)[0]
        if not np.isfinite(log_density).all():
            return rows
        matcher = MomentMatcher(posterior, centring, positions, log_density)
        rows = np.sort(rows)
        r_eff = np.minimum(self.terms.r_eff * self.likelihood.draw_count / self.draw_indices.size, 1)
        tasks = [
            (variable.name, position, self.likelihood.powers[row], r_eff[row], variable.score)
            for variable, indices, positions in self.observations.split_rows(rows)
            for row, position in zip(rows[indices], positions, strict=True)
        ]
        results = self.run_tasks(lambda task: matcher.estimate_elpd(*task), tasks, label="Matching moments")
        max_k, max_mcse = (INFINITE_VARIANCE_K, TARGET_MCSE / 2) if can_refit else (1.0, TARGET_MCSE)
        for row, (elpd, mcse, k) in zip(rows, results, strict=True):
            if not k > min(max_k, self.threshold) and mcse <= max_mcse:
                self.rows.update(row, "moment matching", elpd, mcse)
        return rows[self.rows.method[rows] != METHODS.index("moment matching")]

    def refit_rows(
        self, rows: np.ndarray, budget: int, extra_run_count: float, seed: int, is_exact: bool
    ) -> None:
        """Refit once per row, or in `budget` folds. The folds share `extra_run_count` runs for noisy rows."""
        rows = np.random.default_rng(seed).permutation(rows)
        if len(rows) > budget and len(rows) / budget > self.observations.weights.sum() / 5:
            # Folds this large would not approximate leave-one-out, so repair only the rows of highest k.
            rows = rows[np.argsort(-self.terms.pareto_k[rows], kind="stable")[:budget]]
        folds = [np.sort(fold) for fold in np.array_split(rows, min(budget, len(rows)))]
        holdout = Holdout.from_fit(self.fit, self.observations)
        run_count = np.ceil(extra_run_count / len(folds))
        has_endpoints = is_exact and not self.observations.is_rescored
        endpoints = self._evaluate_full_fit(folds) if has_endpoints else [None] * len(folds)
        tasks = zip(
            folds, spawn_task_seeds(seed, len(folds)), endpoints, [run_count] * len(folds), strict=True
        )
        results = self.run_tasks(lambda task: holdout.score_fold(*task), tasks)
        self.rows.refits = len(folds)
        for fold, result in zip(folds, results, strict=True):
            self.rows.failed_refit_count += not result.converged
            mask = np.isfinite(result.elpd) & result.converged
            mcse = np.hypot(result.mcse, result.fold_error)
            mask &= self.rows.unreliable[fold] | (mcse <= TARGET_MCSE)
            method = "refit" if len(fold) == 1 else "k-fold"
            self.rows.update(fold[mask], method, result.elpd[mask], mcse[mask], result.unreliable[mask])

    def _evaluate_full_fit(self, folds: list[np.ndarray]) -> list[np.ndarray | None]:
        """Return each fold's log likelihood (row, chain, draw) in the full fit; None if not a bridge endpoint."""
        size_limit = min(
            _MAX_FOLD_FRACTION * self.observations.weights.sum(), _MAX_CACHED_ROW_COUNT / len(folds)
        )
        has_unit_power = self.likelihood.powers == 1
        is_eligible = [len(fold) <= max(size_limit, 1) and has_unit_power[fold].all() for fold in folds]
        if not (selected := list(compress(folds, is_eligible))):
            return [None] * len(folds)
        values = evaluate_scores(
            self.model, self.observations.drop_scores(), np.concatenate(selected), self.draws
        )
        ends = np.cumsum([len(fold) for fold in selected])
        blocks = iter(np.split(values.reshape(-1, *self.draw_indices.shape), ends[:-1]))
        return [next(blocks) if is_selected else None for is_selected in is_eligible]
