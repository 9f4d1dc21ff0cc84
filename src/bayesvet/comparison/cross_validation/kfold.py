"""K-fold cross-validation: at random, within strata, or by whole groups."""

import math
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np

from bayesvet.comparison.cross_validation.fold_assignment import Assignment, FoldDesign
from bayesvet.comparison.cross_validation.fold_estimate import KFold
from bayesvet.comparison.cross_validation.holdout import FoldScores, Holdout, validate_count
from bayesvet.comparison.cross_validation.joint_kfold import estimate_joint_kfold, separate_series
from bayesvet.comparison.cross_validation.row_labels import RowLabels, encode_labels
from bayesvet.comparison.scoring.estimate import (
    NEW_ROW_TARGET,
    build_refit_finding,
)
from bayesvet.comparison.scoring.likelihood import Likelihood, check_score_coverage
from bayesvet.comparison.scoring.observations import Selection
from bayesvet.errors import DataError, OptionError
from bayesvet.fits.fit import Fit, validate_fit
from bayesvet.fits.survey import refuse_survey_weights
from bayesvet.runtime.tasks import run_tasks, spawn_task_seeds
from bayesvet.stats.psis import get_k_threshold
from bayesvet.validation import validate_types

# The PSIS-LOO reference thins the draws to about this many log likelihoods, so that it costs less than the refits.
_REFERENCE_ELEMENT_COUNT, _MIN_REFERENCE_DRAW_COUNT = 2_000_000, 500


def kfold(
    fit: Fit,
    k: int | None = 10,
    by: RowLabels | None = None,
    *,
    stratify: RowLabels | None = None,
    joint: bool = False,
    variables: Selection = None,
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> KFold:
    """Return the K-fold cross-validation estimate of the elpd of `fit`. `mcse` includes fold assignment noise.

    Args:
        k: the number of folds. None, or more than there are rows or groups, leaves out one at a time.
        by: groups to hold out whole, with random effects marginalised and a clustered standard error: one label per
            row, the name of a regression column or model argument, or a dict of those by observed variable.
        stratify: labels, given as for `by`, to balance across the folds.
        joint: whether to score each group of `by` as a whole, by the joint density of its rows. The pointwise
            results are then by group. Otherwise each row is scored as if it were the only one of its group.
        seed: for the folds and the refits. The default is fixed, so models of the same data share their folds.
        variables, executor, progress: as for `loo`.
    """
    validate_types(joint=joint, variables=variables, seed=seed, executor=executor, progress=progress)
    validate_fit(fit, "bv.kfold")
    model = fit.require_model("bv.kfold")
    if k is not None and not (isinstance(k, int | np.integer) and k >= 2):
        raise OptionError(f"`k` is {k!r}, but must be a whole number of at least 2, or None.")
    if joint and by is None:
        raise OptionError('`joint=True` scores whole groups, so it needs `by`, as in by="subject".')
    seed, likelihood = validate_count(seed, "seed") or 0, Likelihood.from_input(fit, variables)
    observations = likelihood.observations
    clusters, group_labels = (
        (observations.sampling_units, None) if by is None else encode_labels(by, "by", model, observations)
    )
    strata = None if stratify is None else encode_labels(stratify, "stratify", model, observations)[0]
    rows = np.flatnonzero(observations.weights)
    if len(observations.variables) == 1 and len(observations.variables[0].shape) == 1:
        labels = observations.get_labels(rows)  # so that folds do not depend on the order of the table
        rows = rows[np.argsort(labels.astype(str) if labels.dtype == object else labels, kind="stable")]
    design = FoldDesign(rows, observations.weights, clusters, strata, k)
    if design.unit_count < 2:
        raise DataError(f"Cannot hold out the only {'row' if by is None else 'group in `by`'}.")
    if joint and clusters is not None and group_labels is not None:
        refuse_survey_weights(model, "The joint density of a group")
        likelihood = separate_series(likelihood, clusters)
        return estimate_joint_kfold(
            likelihood, design, group_labels, seed, executor, progress
        ).warn_if_unreliable()
    return _estimate_kfold(likelihood, design, seed, executor, progress).warn_if_unreliable()


def _estimate_kfold(
    likelihood: Likelihood, design: FoldDesign, seed: int, executor: Executor | None, progress: bool | None
) -> KFold:
    assert likelihood.fit is not None
    observations, rng = likelihood.observations, np.random.default_rng(seed)
    holdout, row_count = Holdout.from_fit(likelihood.fit, observations), observations.size

    def refit_folds(assignment: Assignment, folds: list[np.ndarray], seed: int) -> tuple[np.ndarray, int]:
        """Return the elpd, mcse and unreliability (3, entry) of the entries in `folds`, and the failure count."""
        held_out = design.compute_held_out(assignment)
        seeds = spawn_task_seeds(seed, len(folds))

        def score_fold(i: int) -> FoldScores:
            return holdout.score_fold(assignment.rows[folds[i]], seeds[i], held_out=held_out[folds[i]])

        results = run_tasks(score_fold, range(len(folds)), executor=executor, progress=progress)
        values = np.full((3, len(assignment.rows)), np.nan)
        for entries, result in zip(folds, results, strict=True):
            values[:, entries] = result.elpd, result.mcse, result.unreliable
        return values, sum(not result.converged for result in results)

    assignment = design.assign_rows(rng)
    (rows, folds, fractions), fold_entries = assignment, assignment.split_by_fold()
    (elpd, mcse, is_unreliable), failure_count = refit_folds(assignment, fold_entries, seed)
    unreliable = np.bincount(rows, is_unreliable, row_count) > 0

    deviations = np.zeros(len(rows))
    if design.is_random and not failure_count:
        reference, variance_ratio = _compute_loo_reference(likelihood, design, progress), np.ones(row_count)
        if (is_missing := np.isnan(reference) & (design.weights > 0) & ~unreliable).any():
            second = design.assign_rows(rng)
            required_folds = [fold for fold in second.split_by_fold() if is_missing[second.rows[fold]].any()]
            (second_elpd, *_), _ = refit_folds(second, required_folds, int(rng.integers(2**63)))
            second_scores = np.bincount(second.rows, second.fractions * second_elpd, row_count)
            reference = np.where(is_missing, second_scores, reference)
            variance_ratio += is_missing * np.bincount(second.rows, second.fractions**2, row_count)
            unreliable |= is_missing & ~np.isfinite(reference)
        differences = np.subtract(elpd, reference[rows], where=~unreliable[rows], out=deviations)
        deviations = _scale_deviations(differences / np.sqrt(variance_ratio[rows]), rows, design)

    def tabulate_entries(values: np.ndarray) -> np.ndarray:
        """Return `values` as (row, fold) if any row is split among folds, and else as (row, 1)."""
        columns = folds if fractions.min() < 1 else np.zeros_like(folds)
        table = np.zeros((row_count, columns.max() + 1))
        table[rows, columns] = values
        return table

    def average_entries(values: np.ndarray) -> np.ndarray:
        return np.bincount(rows, fractions * values, row_count).reshape(observations.shape)

    main_folds, order = np.full(row_count, -1), np.argsort(fractions, kind="stable")
    main_folds[rows[order]] = folds[order]
    unreliable_labels = observations.get_labels(np.flatnonzero(unreliable))
    verdict = build_refit_finding("kfold", len(fold_entries), failure_count, unreliable_labels)
    units = observations.sampling_units
    has_groups = design.clusters is not None and (units is None or not np.array_equal(design.clusters, units))
    return KFold(
        criterion="K-fold",
        pointwise=average_entries(elpd),
        mcse=np.sqrt(average_entries(mcse**2 + deviations**2)),
        unreliable=unreliable.reshape(observations.shape),
        observations=observations,
        findings=[verdict, *check_score_coverage(likelihood.model, observations, "kfold")],
        target="a row of a new group" if has_groups else NEW_ROW_TARGET,
        clusters=design.clusters,
        likelihood=likelihood,
        recompute=partial(_estimate_kfold, design=design, seed=seed),
        folds=main_folds.reshape(observations.shape),
        fold_count=len(fold_entries),
        fold_weights=tabulate_entries(design.weights[rows] * fractions),
        fold_scores=tabulate_entries(elpd),
        fold_errors=tabulate_entries(np.sqrt(fractions) * deviations),
    )


def _scale_deviations(deviations: np.ndarray, rows: np.ndarray, design: FoldDesign) -> np.ndarray:
    """Return errors whose weighted sum of squares estimates the variance of the elpd over assignments of folds.

    `deviations` are those of the scores of `rows` from a reference that does not depend on the folds. Each pair
    of rows in a fold changes both scores alike, so that variance is twice the sum of squares. The rows of a group
    deviate together, so they share the sum of their deviations.
    """
    if design.clusters is not None:
        codes, weights = design.clusters[rows], design.weights[rows]
        totals, sizes = np.bincount(codes, weights * deviations), np.bincount(codes, weights)
        deviations = totals[codes] / np.sqrt(sizes[codes])
    return math.sqrt(2) * deviations


def _compute_loo_reference(likelihood: Likelihood, design: FoldDesign, progress: bool | None) -> np.ndarray:
    """Return each row's PSIS-LOO score; NaN where that is unreliable, or where whole groups are held out."""
    fit, row_count = likelihood.fit, len(design.weights)
    if fit is None or design.clusters is not None:
        return np.full(row_count, np.nan)
    draw_count = max(_REFERENCE_ELEMENT_COUNT // row_count, _MIN_REFERENCE_DRAW_COUNT)
    step = max(likelihood.draw_count // draw_count, 1)
    draws, stats = ({name: x[:, ::step] for name, x in group.items()} for group in (fit.draws, fit.stats))
    thinned = Likelihood.from_input(Fit(draws, stats, fit.model), likelihood.observations.names)
    thinned = replace(thinned, observations=likelihood.observations)
    terms = thinned.compute_terms(progress=progress)
    # From few draws k is noisy, but weights whose logarithm hardly varies are sound whatever its estimate.
    is_unreliable = (terms.pareto_k > get_k_threshold(thinned.draw_count)) & (np.abs(terms.p_waic) > 0.1)
    is_unreliable |= thinned.is_bounding | bool(thinned.check_draws(terms, "kfold"))
    return np.where(is_unreliable, np.nan, terms.elpd_loo)
