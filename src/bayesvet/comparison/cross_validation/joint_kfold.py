"""K-fold cross-validation that scores each held-out group as a whole."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from bayesvet.comparison.cross_validation.fold_assignment import FoldDesign
from bayesvet.comparison.cross_validation.fold_estimate import KFold
from bayesvet.comparison.cross_validation.holdout import Holdout, condition_on_past
from bayesvet.comparison.cross_validation.joint_scores import JointFold
from bayesvet.comparison.scoring.estimate import build_refit_finding, renumber_groups
from bayesvet.comparison.scoring.likelihood import Likelihood, check_score_coverage
from bayesvet.inference.refit import WarmStart
from bayesvet.results.formatting import format_count
from bayesvet.runtime.tasks import run_tasks, spawn_task_seeds
from bayesvet.stats.row_blocks import select_evenly

_PROPOSAL_DRAW_COUNT = 4000  # of the full posterior


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class JointKFold(KFold):
    """One score for each of `group_labels`, in order of first appearance. `groups` gives each row's index in them."""

    groups: np.ndarray
    group_labels: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        return 1.0 * (self.folds >= 0)

    @property
    def labels(self) -> np.ndarray:
        return self.group_labels

    @property
    def row_groups(self) -> np.ndarray:
        return self.groups

    @property
    def unit_name(self) -> str:
        return "group"

    def _get_extra_columns(self) -> dict[str, np.ndarray]:
        return super()._get_extra_columns() | {"rows": np.bincount(self.groups, self.observations.weights)}

    def reorder_rows(self, order: np.ndarray) -> Self:
        if (np.diff(order) > 0).all():
            return self
        groups = renumber_groups(self.groups[order])
        previous = self.groups[order][np.unique(groups, return_index=True)[1]]
        arrays: dict[str, Any] = {k: x[previous] for k, x in vars(self).items() if isinstance(x, np.ndarray)}
        arrays["groups"] = groups
        return replace(self, **arrays, observations=self.observations.reorder_rows(order), likelihood=None)

    def _format_sentences(self) -> list[str]:
        groups = format_count(int(self.unit_count), "group")
        summary = f"elpd {self.elpd:,.1f} (SE {self.se:,.1f}) over {groups}, each scored jointly"
        return [f"{self.criterion}: {summary}{self._format_details()}.", *map(str, self.findings)]


def separate_series(likelihood: Likelihood, groups: np.ndarray) -> Likelihood:
    """Return `likelihood` with each row given its past, if no correlated series is split among `groups`."""
    assert likelihood.model is not None
    observations = likelihood.observations
    for variable, rows, _ in observations.split_rows(np.arange(observations.size)):
        index = likelihood.model.metadata.responses[variable.name].series_index
        if index and np.unique([index.series, groups[rows]], axis=1).shape[1] > len(np.unique(index.series)):
            return likelihood
    return condition_on_past(likelihood)


def estimate_joint_kfold(
    likelihood: Likelihood,
    design: FoldDesign,
    group_labels: np.ndarray,
    seed: int,
    executor: Executor | None,
    progress: bool | None,
) -> JointKFold:
    """Return the estimate of sum_g log p(y_g | the other folds), for the `clusters` of `design`."""
    fit, observations, groups = likelihood.fit, likelihood.observations, design.clusters
    assert fit is not None and likelihood.model is not None and groups is not None
    holdout = Holdout(likelihood.model, observations, WarmStart.from_fit(fit))
    indices, rng = select_evenly(likelihood.draw_count, _PROPOSAL_DRAW_COUNT), np.random.default_rng(seed)
    draws = {name: values[indices] for name, values in fit.parameter_draws.items()}

    def score_assignment(seed: int) -> tuple[np.ndarray, int]:
        """Return the fold, elpd, mcse and unreliability (4, group) in a new assignment, and the failure count."""
        assignment = design.assign_rows(rng)
        folds = [assignment.rows[entries] for entries in assignment.split_by_fold()]
        members = [np.unique(groups[rows], return_inverse=True) for rows in folds]
        seeds = spawn_task_seeds(seed, len(folds))
        results = run_tasks(
            lambda i: JointFold(holdout, folds[i], members[i][1], draws).score_groups(seeds[i]),
            range(len(folds)),
            executor=executor,
            progress=progress,
        )
        values = np.zeros((4, len(group_labels)))
        values[0] = -1
        for fold, ((codes, _), result) in enumerate(zip(members, results, strict=True)):
            values[0, codes], values[1:, codes] = fold, (result.elpd, result.mcse, result.unreliable)
        return values, sum(not result.converged for result in results)

    (folds, elpd, mcse, is_unreliable), failure_count = score_assignment(seed)
    unreliable, deviations = is_unreliable > 0, np.zeros(len(elpd))
    if design.is_random and not failure_count:  # a second assignment measures the noise of assigning folds
        (_, second_elpd, *_), _ = score_assignment(int(rng.integers(2**63)))
        unreliable |= ~np.isfinite(second_elpd)
        np.subtract(elpd, second_elpd, where=~unreliable, out=deviations)
    fold_count = int(folds.max()) + 1
    verdict = build_refit_finding("kfold", fold_count, failure_count, group_labels[unreliable], "group")
    return JointKFold(
        criterion="K-fold",
        pointwise=elpd,
        mcse=np.hypot(mcse, deviations),
        unreliable=unreliable,
        observations=observations,
        findings=[verdict, *check_score_coverage(likelihood.model, observations, "kfold")],
        target="a whole new group",
        likelihood=likelihood,
        recompute=partial(estimate_joint_kfold, design=design, group_labels=group_labels, seed=seed),
        folds=folds.astype(int),
        fold_count=fold_count,
        fold_weights=1.0 * (folds >= 0)[:, None],
        fold_scores=elpd[:, None],
        fold_errors=deviations[:, None],
        groups=groups,
        group_labels=group_labels,
    )
