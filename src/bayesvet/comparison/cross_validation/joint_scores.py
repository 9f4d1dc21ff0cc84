"""The joint predictive density of each held-out group, with the group's own effects u integrated out.

A refit draws u from its prior, where the likelihood of a whole group is rarely large. So at each of its draws phi,

    p(y_g | phi) = integral of p(y_g | u, phi) p(u | phi) du

is estimated by multiple importance sampling with the balance heuristic (Veach and Guibas 1995). The refit's own u
is one sample, which bounds the weights. The others come from a Student t fitted to u given phi in the full posterior,
which is the ideal proposal. The estimate is unbiased for any proposal, so the held-out data do not leak through it.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from bayesvet.comparison.cross_validation.group_effects import ABSENT, SHARED, find_group_effects
from bayesvet.comparison.cross_validation.holdout import (
    MAX_BRIDGED_ROW_COUNT,
    TARGET_MCSE,
    FoldScores,
    Holdout,
    estimate_log_mean,
)
from bayesvet.comparison.scoring.likelihood import log_sum_exp
from bayesvet.errors import DataError
from bayesvet.fits.fit import Fit
from bayesvet.graph.elements import select_elements
from bayesvet.graph.node import Node, as_node, index_node
from bayesvet.graph.ops.structure import scatter, stack
from bayesvet.graph.passes.weighted_sums import sum_weighted
from bayesvet.inference.refit import DEFAULT_DRAW_COUNT, has_converged, refit_model
from bayesvet.models.evaluation import GraphFunction, count_draws, flatten_points, get_input_values
from bayesvet.models.model import Draws
from bayesvet.results.remedy import Advice
from bayesvet.runtime.tasks import spawn_task_seeds
from bayesvet.stats.psis import get_k_threshold, psis

_PROPOSAL_DF = 10
_STAGES = ((1, 4), (4, 16))  # the refit's length in multiples of the default, and the proposals at each draw
_MIN_DRAWS_PER_COLUMN = 10  # of the regression on the other parameters
_PROBE_DRAW_COUNT = 4
_NEGLIGIBLE_MCSE = 0.02  # below this, a high Pareto k describes weights that hardly vary


@dataclass(frozen=True)
class _Proposal:
    """A multivariate t for the `columns` of one group, with the scale matrix `cholesky @ cholesky.T`."""

    columns: np.ndarray
    cholesky: np.ndarray

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        scales = np.sqrt(_PROPOSAL_DF / rng.chisquare(_PROPOSAL_DF, (count, 1)))
        return scales * rng.standard_normal((count, len(self.columns))) @ self.cholesky.T

    def compute_log_density(self, deviations: np.ndarray) -> np.ndarray:
        df, size = _PROPOSAL_DF, len(self.columns)
        distances = np.square(deviations[:, self.columns] @ np.linalg.inv(self.cholesky).T).sum(axis=1)
        constant = gammaln((df + size) / 2) - gammaln(df / 2) - size / 2 * math.log(df * math.pi)
        return constant - np.log(np.diag(self.cholesky)).sum() - (df + size) / 2 * np.log1p(distances / df)


@dataclass(frozen=True)
class JointFold:
    """The `rows` of one fold of `holdout`, with their `groups` from 0. `full_draws` are from the full posterior."""

    holdout: Holdout
    rows: np.ndarray
    groups: np.ndarray
    full_draws: Draws

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1

    @cached_property
    def training(self) -> Holdout:
        return self.holdout.add_weights(self.rows, -self.holdout.observations.weights[self.rows])

    def score_groups(self, seed: int) -> FoldScores:
        """Return the log density of each group, from a refit without them all and further runs if it is noisy."""
        seeds = iter(spawn_task_seeds(seed, 2 * len(_STAGES) + MAX_BRIDGED_ROW_COUNT))
        for multiplier, proposal_count in _STAGES:
            fit = refit_model(
                self.holdout.start, self.training.model, next(seeds), draws=multiplier * DEFAULT_DRAW_COUNT
            )
            log_scores = self._integrate_effects(fit, proposal_count, np.random.default_rng(next(seeds)))
            elpd, mcse = _summarise_scores(log_scores, fit.shape)
            if not has_converged(fit) or (mcse <= TARGET_MCSE).all():
                return FoldScores(elpd, mcse, has_converged(fit))
        for group, task_seed in zip(np.argsort(-mcse, kind="stable"), seeds, strict=False):
            if mcse[group] > TARGET_MCSE and not self.is_correlated:
                rows = self.rows[self.groups == group]
                counts = self.holdout.observations.weights[rows]
                bridged = self.training.estimate_by_bridge(fit, rows, task_seed, copy_counts=counts)
                elpd[group], mcse[group] = bridged if bridged[1] < mcse[group] else (elpd[group], mcse[group])
        return FoldScores(elpd, mcse, True)

    @property
    def is_correlated(self) -> bool:
        return any(observed.is_correlated for observed in self.holdout.model.observed.values())

    def _build_scores(self) -> Node:
        """Return the graph of each group's log density, given the parameters and the training rows."""
        model, observations = self.holdout.model, self.holdout.observations
        if not self.is_correlated:
            total = as_node(0.0)
            for variable, indices, positions in observations.split_rows(self.rows):
                scores = select_elements(observations.get_score(model, variable.name), positions)
                weighted = observations.weights[self.rows[indices]] * scores
                total = total + scatter([weighted, index_node(self.groups[indices])], (self.group_count,))
            return total
        if observations.is_rescored:
            raise DataError(
                "A group that is part of a correlated series has no joint probability of recording intervals.",
                Advice("Hold out whole series, or compare continuous families only."),
            )

        def sum_likelihood(rows: np.ndarray) -> Node:
            terms = self.training.add_weights(rows, observations.weights[rows]).model.get_likelihood_terms()
            powers = {
                name: np.broadcast_to(terms[name].powers, terms[name].log_density.shape) for name in terms
            }
            return sum(
                (sum_weighted(terms[x].log_density, powers[x]) for x in observations.names), as_node(0.0)
            )

        totals = [sum_likelihood(self.rows[self.groups == group]) for group in range(self.group_count)]
        return stack(totals) - sum_likelihood(self.rows[:0])

    @cached_property
    def _effect_groups(self) -> dict[str, np.ndarray]:
        """By parameter name, the group of each term of its prior, or a negative code."""
        model = self.training.model
        terms = [
            (y.sequential.log_likelihood, np.where(y.is_retained, SHARED, ABSENT))
            for y in model.observed.values()
        ]
        terms.append((self._scores, np.arange(self.group_count)))
        step = max(count_draws(self.full_draws) // _PROBE_DRAW_COUNT, 1)
        return find_group_effects(
            model, terms, self.group_count, {k: x[::step] for k, x in self.full_draws.items()}
        )

    @cached_property
    def _scores(self) -> Node:
        return self._build_scores()

    def _build_log_priors(self) -> Node:
        """Return the graph of the log prior density of each group's effects."""
        total = as_node(np.zeros(self.group_count))
        for name, groups in self._effect_groups.items():
            parameter, positions = self.holdout.model.parameters[name], np.flatnonzero(groups >= 0)
            terms = select_elements(parameter.prior.log_probability(parameter.node), positions)
            total = total + scatter([terms, index_node(groups.flat[positions])], total.shape)
        return total

    def _integrate_effects(self, fit: Fit, proposal_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return an unbiased estimate of p(y_g | phi) at each draw of `fit`, as its logarithm (group, draw)."""
        model, draws, count = self.holdout.model, dict(fit.parameter_draws), math.prod(fit.shape)
        function = GraphFunction([self._scores, self._build_log_priors()], count * (1 + proposal_count))
        if not self._effect_groups:
            return function(get_input_values(model, draws), count)[0].T
        element_groups = {
            name: np.repeat(groups.ravel(), draws[name][0].size // groups.size)
            for name, groups in self._effect_groups.items()
        }
        columns = {name: np.flatnonzero(groups >= 0) for name, groups in element_groups.items()}
        centres, proposals = self._fit_proposals(draws, columns, element_groups)
        draws |= {name: draws[name].copy() for name in columns}
        deviations, log_terms = _select_columns(draws, columns) - centres, []
        for sample_index in range(1 + proposal_count):
            if sample_index:
                for proposal in proposals.values():
                    deviations[:, proposal.columns] = proposal.sample(rng, count)
                parts = np.split(
                    centres + deviations, np.cumsum([len(x) for x in columns.values()])[:-1], axis=1
                )
                for (name, indices), part in zip(columns.items(), parts, strict=True):
                    draws[name].reshape(count, -1)[:, indices] = part
            scores, log_priors = (x.T for x in function(get_input_values(model, draws), count))
            log_proposals = np.zeros(scores.shape)
            for group, proposal in proposals.items():
                log_proposals[group] = proposal.compute_log_density(deviations)
            with np.errstate(invalid="ignore"):
                terms = (
                    scores + log_priors - np.logaddexp(log_priors, math.log(proposal_count) + log_proposals)
                )
            log_terms.append(np.where(np.isnan(terms), -np.inf, terms))
        return log_sum_exp(np.stack(log_terms, axis=-1))

    def _fit_proposals(
        self, draws: Draws, columns: dict[str, np.ndarray], element_groups: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, dict[int, _Proposal]]:
        """Regress the effects on the other parameters. Return the fitted values at `draws`, and each group's errors."""
        full_count = count_draws(self.full_draws)
        remaining_count = full_count // _MIN_DRAWS_PER_COLUMN
        predictors: dict[str, np.ndarray] = {}
        for name in sorted(draws, key=lambda name: draws[name][0].size):
            if name not in columns and (remaining_count := remaining_count - draws[name][0].size) >= 0:
                predictors[name] = np.arange(draws[name][0].size)
        effects, X = _select_columns(self.full_draws, columns), _select_columns(self.full_draws, predictors)
        means, sds = X.mean(axis=0), np.where(X.std(axis=0) > 0, X.std(axis=0), np.inf)
        coefficients = np.linalg.lstsq((X - means) / sds, effects - effects.mean(axis=0), rcond=1e-6)[0]
        residuals = effects - effects.mean(axis=0) - (X - means) / sds @ coefficients
        groups, proposals = np.concatenate([element_groups[name][x] for name, x in columns.items()]), {}
        for group in np.unique(groups).tolist():
            indices = np.flatnonzero(groups == group)
            covariance = residuals[:, indices].T @ residuals[:, indices] / (full_count - X.shape[1])
            shrinkage = min(len(indices) / full_count, 1)  # which keeps the matrix positive definite
            covariance += shrinkage * (np.diag(np.diag(covariance) + 1e-300) - covariance)
            proposals[group] = _Proposal(indices, np.linalg.cholesky(covariance))
        return effects.mean(axis=0) + (
            _select_columns(draws, predictors) - means
        ) / sds @ coefficients, proposals


def _select_columns(draws: Draws, columns: dict[str, np.ndarray]) -> np.ndarray:
    count = count_draws(draws)
    return flatten_points(
        [draws[name].reshape(count, -1)[:, indices] for name, indices in columns.items()], count
    )


def _summarise_scores(log_scores: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the log mean of each row of `log_scores` (group, draw), and errors whose squares sum to the total's.

    The groups share their draws, so their errors can be correlated. An error is infinite if the tail is too heavy.
    """
    elpd, mcse = estimate_log_mean(log_scores, shape)
    with np.errstate(all="ignore"):
        pareto_k = psis(np.nan_to_num(log_scores, neginf=-1e300).T[None]).pareto_k
        mcse[(pareto_k > get_k_threshold(log_scores.shape[1])) & (mcse > _NEGLIGIBLE_MCSE)] = np.inf
        if (is_valid := np.isfinite(mcse) & (mcse > 0)).any():
            total = log_sum_exp((log_scores - elpd[:, None])[is_valid].T)
            total_error = is_valid.sum() * estimate_log_mean(total[None], shape)[1][0]
            mcse *= max(total_error / np.linalg.norm(mcse[is_valid]), 1)
    return elpd, mcse
