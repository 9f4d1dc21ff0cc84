"""Model comparison by expected log predictive density (elpd), with stacking and pseudo-BMA+ weights."""

from collections.abc import Hashable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesvet.comparison.clustered_winner import check_winner_clustering
from bayesvet.comparison.cross_validation.leave_future_out import LeaveFutureOut
from bayesvet.comparison.cross_validation.loo import Loo, estimate_loo
from bayesvet.comparison.cross_validation.waic import Waic, estimate_waic
from bayesvet.comparison.scoring.common_measure import (
    ATTACH_MODELS,
    MeasureError,
    apply_events,
    find_common_events,
)
from bayesvet.comparison.scoring.estimate import Estimate
from bayesvet.comparison.scoring.likelihood import Likelihood, LikelihoodInput
from bayesvet.comparison.scoring.observations import Observations, Selection
from bayesvet.comparison.scoring.pairing import pair_rows
from bayesvet.comparison.scoring.unknown_measure import check_unknown_measures
from bayesvet.comparison.stacking import predict_stacked
from bayesvet.comparison.verdict import PairedScores, decide_winner
from bayesvet.errors import DataError, OptionError
from bayesvet.fits.fit import Fit
from bayesvet.results.annotations import Axes
from bayesvet.results.finding import Finding
from bayesvet.results.formatting import format_count, format_list
from bayesvet.results.remedy import Advice
from bayesvet.results.result import CheckResult
from bayesvet.stats.weights import compute_pseudo_bma_weights, compute_stacking_weights
from bayesvet.validation import validate_integer, validate_types

# Below these, the standard error of a difference is too small too often (Sivula et al., arXiv:2008.10296).
MIN_UNIT_COUNT, MIN_ELPD_DIFFERENCE = 100, 4.0
_SCORE_ALIKE = Advice("Score every model in the same way.")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(CheckResult):
    """The result of `compare`. `winner` is a model name or None, and `verdict` gives the reason.

    `table` has one row per model, by descending elpd. `estimates` has the same order, a common measure, and the row
    order of the first input. Without a common measure, the input order is kept and differences and weights are NaN.
    """

    table: pd.DataFrame
    winner: str | None
    findings: list[Finding]
    estimates: dict[str, Estimate]
    fits: dict[str, Fit]

    @property
    def verdict(self) -> str:
        return self.findings[0].message

    def influential(
        self, first: str | None = None, second: str | None = None, *, count: int = 10
    ) -> pd.DataFrame:
        """Return the `count` rows where models `first` and `second` (default: the best two) differ most in elpd."""
        names = self._resolve_pair(first, second)
        a, b = (self.estimates[name].pointwise.ravel() for name in names)
        influence = np.abs(a - b) * self.estimates[names[0]].weights
        rows = np.argsort(-influence, kind="stable")[: validate_integer("count", count, 1)]
        index = pd.Index(self.estimates[names[0]].labels[rows], name="row")
        return pd.DataFrame(np.column_stack([a, b, a - b])[rows], index, [*names, "difference"])

    def predict(
        self, new_data: object = None, *, mean: bool = False, seed: int | None = None
    ) -> dict[str, np.ndarray]:
        """Return draws (1, draw, row) from the stacking mixture of the models. See `Fit.predict` for parameters."""
        validate_types(mean=mean, seed=seed)
        self._require_common_measure()
        weights = dict(zip(self.estimates, self.table["weight"], strict=True))
        return predict_stacked(self.fits, weights, new_data, mean=mean, seed=seed)

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot each model's elpd difference from the best, with two standard errors, on `ax`. Return the axes."""
        from bayesvet.plots.comparison import plot_comparison

        table, names = self.table, list(map(str, self.estimates))
        return plot_comparison(names, table["elpd_diff"], table["se_diff"], reliable=table["reliable"], ax=ax)

    def plot_pointwise(
        self,
        first: str | None = None,
        second: str | None = None,
        *,
        x: ArrayLike | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Plot the pointwise elpd of `first` minus `second` (default: the best two) against `x`. Return `ax`."""
        from bayesvet.plots.comparison import plot_pointwise

        first, second = self._resolve_pair(first, second)
        a, b = self.estimates[first], self.estimates[second]
        difference, label = a.pointwise.ravel() - b.pointwise.ravel(), str(getattr(x, "name", None) or "x")
        return plot_pointwise(difference, (str(first), str(second)), x, x_label=label, rows=a.labels, ax=ax)

    def _require_common_measure(self) -> None:
        if self.table["elpd_diff"].isna().any():
            raise DataError(self.verdict)

    def _resolve_pair(self, first: str | None, second: str | None) -> tuple[str, str]:
        self._require_common_measure()
        for name in (first, second):
            if name is not None and not (isinstance(name, Hashable) and name in self.estimates):
                raise OptionError(f"There is no model {name!r}; use {', '.join(map(str, self.estimates))}.")
        others = (name for name in self.estimates if name not in (first, second))
        return next(others) if first is None else first, next(others) if second is None else second

    def _format_table(self) -> pd.DataFrame:
        formatted = self.table.drop(columns="p") if self.table["p"].isna().any() else self.table.copy()
        for name in formatted.columns.drop("reliable"):
            digits = 2 if name in ("weight", "pseudo_bma") else 1
            formatted[name] = ["-" if np.isnan(x) else f"{x:z,.{digits}f}" for x in formatted[name]]
        return formatted

    def _format_sentences(self) -> list[str]:
        return [finding.text for finding in self.findings]


def compare(
    models: Mapping[str, LikelihoodInput | Estimate],
    *,
    criterion: str = "loo",
    variables: Selection = None,
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Rank models of the same data by elpd on a common measure, and return a `Comparison`.

    The winner must lead all others by 2 standard errors and 4 Monte Carlo errors, without relying on unreliable
    rows.

    Args:
        models: by name, fits, log likelihoods, or results of `loo`, `waic`, `kfold` or `leave_future_out`.
        criterion: "loo" or "waic", for scoring fits and log likelihoods.
        variables, seed, executor, progress: as for `loo`.
    """
    validate_types(criterion=criterion, variables=variables, seed=seed, executor=executor, progress=progress)
    if not isinstance(models, Mapping) or len(models) < 2:
        raise OptionError('bv.compare needs a dict of two or more models, such as {"a": fit_a, "b": fit_b}.')
    if criterion not in ("loo", "waic"):
        raise OptionError(
            f"`criterion` is {criterion!r}; use 'loo' or 'waic', or pass the results of bv.kfold as the models."
        )
    sources = {
        name: model if isinstance(model, Estimate) else Likelihood.from_input(model, variables)
        for name, model in models.items()
    }
    orders = pair_rows({name: source.observations for name, source in sources.items()})
    fits = {name: model for name, model in models.items() if isinstance(model, Fit)}

    def compute_estimate(name: str, likelihood: Likelihood | None) -> Estimate:
        """Return the estimate of model `name` in the common row order, scored by `likelihood` if one is given."""
        source = sources[name]
        if isinstance(source, Estimate):
            if likelihood is not None and source.recompute is not None:
                source = source.recompute(likelihood, executor=executor, progress=progress)
        elif criterion == "waic":
            source = estimate_waic(likelihood or source, progress)
        else:
            source = estimate_loo(likelihood or source, seed=seed, executor=executor, progress=progress)
        return source.reorder_rows(orders[name])

    def compute_estimates(rescored: Mapping[str, Likelihood]) -> dict[str, Estimate]:
        estimates = {name: compute_estimate(name, rescored.get(name)) for name in sources}
        _require_same_target(estimates)
        return estimates

    estimates = None
    try:
        estimates = compute_estimates(_rescore_sources(sources, orders))
        assumption = check_unknown_measures(estimates)
    except MeasureError as error:
        estimates = estimates or compute_estimates({})
        headline = "No winner: the scores have no common measure."
        verdict = Finding("compare", "warn", None, headline, error.remedies, evidence=error.message)
        return Comparison(_build_table(estimates, None), None, [verdict], estimates, fits)
    estimates = dict(sorted(estimates.items(), key=lambda item: -item[1].elpd))
    scores = PairedScores.collect(list(estimates.values()))
    winner, verdict = decide_winner(estimates, scores, assumption)
    if winner and variables is None and (abstention := check_winner_clustering(estimates, fits.get(winner))):
        winner, verdict = None, abstention
    findings = [verdict, *_build_cautions(estimates)]
    return Comparison(_build_table(estimates, scores), winner, findings, estimates, fits)


def _rescore_sources(
    sources: Mapping[str, Estimate | Likelihood], orders: Mapping[str, np.ndarray]
) -> dict[str, Likelihood]:
    """Return a likelihood that is scored on the common measure, for each model that needs one."""
    rescored = {}
    observations = {name: source.observations for name, source in sources.items()}
    events = find_common_events(observations, orders)
    for name, source in sources.items():
        # An estimate from an earlier comparison may be scored on the events of other models.
        if name not in events and not source.observations.has_events:
            continue
        likelihood = source.likelihood if isinstance(source, Estimate) else source
        if likelihood is None or likelihood.model is None:
            raise MeasureError(
                f"`{name}` is not on the same measure as the others, as a density is not with a probability, and "
                "without its model it cannot be scored again.",
                ATTACH_MODELS,
            )
        scored = Observations.from_source(likelihood.source, source.observations.names)
        if name in events:
            scored = apply_events(name, likelihood.model, scored, events[name])
        rescored[name] = replace(likelihood, observations=scored)
    return rescored


def _require_same_target(estimates: Mapping[str, Estimate]) -> None:
    (first, a), *others = estimates.items()
    for name, b in others:
        if a.target != b.target:
            raise DataError(
                f"`{first}` is scored on predicting {a.target}, and `{name}` on predicting {b.target}.",
                _SCORE_ALIKE,
            )
        codes = [None if e.row_groups is None else e.row_groups.tolist() for e in (a, b)]
        if codes[0] != codes[1]:
            if isinstance(a, LeaveFutureOut):
                raise DataError(
                    f"`{first}` and `{name}` order their rows differently, so they forecast different series; "
                    "give both the same `time`."
                )
            raise DataError(f"`{first}` and `{name}` hold out different groups; give both the same `by`.")
    for name, estimate in estimates.items():
        if not np.isfinite(estimate.pointwise).all():
            row = estimate.labels[np.argmin(np.isfinite(estimate.pointwise.ravel()))]
            raise DataError(
                f"`{name}` gives row {row} no finite predictive density, so it cannot be ranked. "
                "Widen the support of its likelihood."
            )


def _build_table(estimates: Mapping[str, Estimate], scores: PairedScores | None) -> pd.DataFrame:
    """Return the table. Without `scores` on a common measure, the columns that relate models are NaN."""
    columns: dict[str, object] = {
        "elpd": [estimate.elpd for estimate in estimates.values()],
        "se": [estimate.se for estimate in estimates.values()],
        **dict.fromkeys(["elpd_diff", "se_diff", "weight", "pseudo_bma"], np.nan),
        "p": [x.p if isinstance(x, Loo | Waic) else np.nan for x in estimates.values()],
        "reliable": [estimate.reliable and scores is not None for estimate in estimates.values()],
    }
    if scores is not None:
        differences, errors = np.array([(0, 0), *map(scores.compute_difference, range(1, len(estimates)))]).T
        columns |= {
            "elpd_diff": 0 - differences,
            "se_diff": errors,
            "weight": compute_stacking_weights(scores.values, scores.weights),
            "pseudo_bma": compute_pseudo_bma_weights(*scores.sum_clusters()),
        }
    return pd.DataFrame(columns, index=pd.Index(list(estimates), name="model"))


def _build_cautions(estimates: Mapping[str, Estimate]) -> list[Finding]:
    best, second = list(estimates.values())[:2]
    findings = [
        replace(finding, check="compare.reliable", level="warn", model_name=name)
        for name, estimate in estimates.items()
        for finding in estimate.findings
        if finding.level in ("fail", "skipped")
    ]
    unit_count, noun = round(best.unit_count), best.unit_name
    if unit_count < MIN_UNIT_COUNT:
        headline = (
            f"Small sample: with only {format_count(unit_count, noun)}, the standard errors may be too small."
        )
        findings.append(Finding("compare.small_n", "warn", float(unit_count), headline))
    if (difference := best.elpd - second.elpd) < MIN_ELPD_DIFFERENCE:
        headline = f"An elpd difference under {MIN_ELPD_DIFFERENCE:.0f} is tiny: the best two predict alike."
        findings.append(Finding("compare.tiny_difference", "warn", difference, headline))
    if rescored := [name for name, estimate in estimates.items() if estimate.observations.has_events]:
        names = format_list(rescored, "code")
        headline = f"Common measure: the elpd of {names} is from the probabilities of recording intervals."
        findings.append(Finding("compare.discrete", "ok", None, headline))
    if len(criteria := {estimate.criterion for estimate in estimates.values()}) > 1:
        headline = f"Mixed criteria ({format_list(sorted(criteria))}) bias the elpd differences."
        findings.append(Finding("compare.criteria", "warn", None, headline, [_SCORE_ALIKE]))
    if any(estimate.observations.recorded is None for estimate in estimates.values()):
        headline = "Without the observed values, only the number of rows shows that the data are the same."
        findings.append(Finding("compare.same_data", "skipped", None, headline))
    elif not all(estimate.observations.has_known_masses for estimate in estimates.values()):
        headline = "Without models or replicates, it is unchecked that the log likelihoods share one measure."
        findings.append(Finding("compare.measure", "skipped", None, headline, [ATTACH_MODELS]))
    return findings
