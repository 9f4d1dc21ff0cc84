"""Each effect under the surviving models and their stacked mixture, and whether its conclusion survives."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from bayesvet.checks.diagnostics.diagnose import diagnose
from bayesvet.checks.repairs import get_regression
from bayesvet.comparison.compare import compare
from bayesvet.comparison.cross_validation.loo import Loo
from bayesvet.effects.defaults import estimate_default_effects
from bayesvet.effects.estimates import Estimates, build_estimates
from bayesvet.effects.headline import HeadlineEffects, select_variables, thin_fit
from bayesvet.effects.plotting import describe_quantity
from bayesvet.effects.presentation import mask_unreliable_moments
from bayesvet.effects.questions import create_surface
from bayesvet.errors import BayesvetError, InferenceError
from bayesvet.fits.fit import Fit
from bayesvet.improvement.candidate import ORIGINAL_NAME, Candidate, FitTask
from bayesvet.improvement.conclusions import Conclusion, Interval, draw_conclusion
from bayesvet.improvement.search import Search
from bayesvet.inference.refit import WarmStart
from bayesvet.models.surface import Estimand
from bayesvet.results.annotations import Axes
from bayesvet.results.formatting import format_list
from bayesvet.results.table import ResultTable
from bayesvet.stats.row_blocks import select_evenly
from bayesvet.workflow.paper_results import select_draws

type Role = Literal["original", "step", "final", "rival", "stacked", "without rows"]

_DRAW_COUNT = 4000
_QUADRATURE_COST = 20  # in passes over the rows
_STATISTICS = ["mean", "median", "sd", "lower", "upper", "p_positive"]
_MARGINAL_NOTE = (
    "A model has varying slopes, so all effects are for the population of groups, not the fitted ones."
)


class Analysis(NamedTuple):
    """The `estimates` of the effects under the model `name`, whose stacking weight is `weight`."""

    name: str
    role: Role
    estimates: Estimates
    weight: float = np.nan

    @property
    def title(self) -> str:
        """The name as it reads in a sentence."""
        if self.role == "without rows":
            return f"the {self.name}" if self.name.startswith(ORIGINAL_NAME) else self.name
        return "the final model" if self.role == "final" else f"model {self.name.partition(':')[0]}"

    def get_interval(self, index: int) -> Interval:
        return Interval(*self.estimates.intervals[index])


@dataclass(eq=False, repr=False)
class Robustness:
    """The same effects, in the same order, under each of `analyses`."""

    analyses: list[Analysis] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @cached_property
    def labels(self) -> list[str]:
        return HeadlineEffects(self.analyses[0].estimates, {}).labels if self.analyses else []

    @cached_property
    def conclusions(self) -> list[Conclusion]:
        """For each effect, its change from the original to the final model, or to another if that is greater."""
        others = [x for role in ("final", "rival", "without rows") for x in self.analyses if x.role == role]
        if not others or (original := self.analyses[0]).role != "original":
            return []

        def conclude(index: int, other: Analysis) -> Conclusion:
            old, new = original.get_interval(index), other.get_interval(index)
            return draw_conclusion(self.labels[index], old, new, other.title)

        return [
            max((conclude(index, other) for other in others), key=lambda conclusion: conclusion.severity)
            for index in range(len(self.labels))
        ]

    @cached_property
    def table(self) -> ResultTable:
        """One row for each effect and analysis."""
        if not self.analyses:
            return ResultTable(
                columns=["variable", "contrast", "model", "role", "weight", *_STATISTICS, "conclusion"]
            )
        conclusions = [x.kind for x in self.conclusions] or ""
        parts = []
        for x in self.analyses:
            identifiers = x.estimates.identifiers.rename(
                columns={name: f"{name}_" for name in ("model", "role", "weight", "conclusion")}
            )
            part = identifiers.assign(model=x.name, role=x.role, weight=x.weight).join(
                x.estimates.table[_STATISTICS]
            )
            parts.append(part.assign(conclusion=conclusions))
        return ResultTable(pd.concat(parts).sort_index(kind="stable").reset_index(drop=True))

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot each effect under each analysis, on `ax` if given. Return the axes."""
        from bayesvet.plots.effects import plot_estimates

        if not self.analyses or (first := self.analyses[0].estimates).question is None:
            raise InferenceError(f"There is no effect to plot. {' '.join(self.notes)}")
        return plot_estimates(
            self.labels * len(self.analyses),
            np.vstack([x.estimates.intervals for x in self.analyses]),
            describe_quantity(first.question, first.fit),
            series=[x.name for x in self.analyses for _ in self.labels],
            level=first.level,
            reference=0.0,
            ax=ax,
        )


def assess_robustness(search: Search) -> Robustness:
    """Estimate the effects that `search` asks for under its survivors, their mixture, and without influential rows."""
    final, survivors = search.best, search.list_survivors()
    value_counts, skipped = select_variables(search.original.model, final.context.request.effects)
    skipped |= {name: text for name, text in final.vetted.results.skipped.items() if name in value_counts}
    notes = [f"No effect of `{name}`: {reason}" for name, reason in skipped.items()]
    value_counts = {name: count for name, count in value_counts.items() if name not in skipped}
    if not value_counts:
        return Robustness([], notes)
    estimator, estimates = _estimate_alike(survivors, final, value_counts, notes)
    weights = _compute_weights(list(estimates))
    roles: dict[Candidate, Role] = dict.fromkeys(final.lineage, "step")
    roles[final] = "final"
    roles[search.original] = "original"
    analyses = [
        Analysis(x.name, roles.get(x, "rival"), estimates[x], weights.get(x, np.nan)) for x in estimates
    ]
    if weights:
        analyses.append(Analysis("stacked", "stacked", _mix_estimates(analyses, final.context.seed)))
    if analyses:
        reference = estimates.get(final, analyses[0].estimates)
        marginal_notes = [_MARGINAL_NOTE] * (estimator.groups == "marginal")
        notes[:0] = [reference.description, *marginal_notes, *reference.notes]
        analyses += _omit_influential_rows(final, estimator, reference, notes)
    return Robustness(analyses, notes)


class _Estimator(NamedTuple):
    """One definition of the effects, for all models. `value_counts` holds the number of values of each variable."""

    value_counts: dict[str, int]
    grid: dict[str, np.ndarray]
    groups: str
    scale: str
    level: float

    def estimate(self, fit: Fit) -> Estimates:
        pass_count = sum(self.value_counts.values()) * (_QUADRATURE_COST if self.groups == "marginal" else 1)
        fit = thin_fit(select_draws(fit, pass_count), _DRAW_COUNT)
        return estimate_default_effects(
            fit,
            list(self.value_counts),
            level=self.level,
            scale=self.scale,
            groups=self.groups,
            grid=self.grid,
        )


def _estimate_alike(
    survivors: Sequence[Candidate], final: Candidate, value_counts: dict[str, int], notes: list[str]
) -> tuple[_Estimator, dict[Candidate, Estimates]]:
    """Return the first definition under which the original and `final` have effects, and those of all `survivors`.

    With the groups' fitted slopes, an average effect is that of these groups alone, and a varying slope would leave
    its interval unchanged. So the groups are then integrated out. Add to `notes` why any model has no effects.
    """
    original, reported = survivors[0], final.vetted.results.effects.estimates
    surfaces = [create_surface(x.model, {}, Estimand()) for x in survivors]
    grid = {  # A number that one model treats as a factor is compared by level in all.
        name: values
        for name in value_counts
        for surface in surfaces[1:]
        if surfaces[0].list_values(name) is None and (values := surface.list_values(name)) is not None
    }
    has_slopes = any(get_regression(x.model).has_varying_slopes for x in survivors)
    definitions = [("marginal", "response")] * has_slopes + [("fitted", x) for x in ("response", "median")]
    estimates: dict[Candidate, Estimates] = {}
    for groups, scale in definitions:
        estimator = _Estimator(value_counts, grid, groups, scale, final.context.request.level)
        is_reported = (
            reported and reported.question and (groups, scale) == ("fitted", reported.question.scale)
        )
        estimates = {final: reported} if reported and is_reported and not grid else {}
        with suppress(BayesvetError):
            estimates |= {
                x: estimator.estimate(x.fit) for x in dict.fromkeys([final, original]) if x not in estimates
            }
            break
    else:
        notes += ["The original and the final model have no effects on a common scale."] * (
            final is not original
        )
        return estimator, {final: reported} if reported else {}
    aligned = {}
    for x in survivors:
        try:
            aligned[x] = _align_rows(estimates.get(x) or estimator.estimate(x.fit), estimates[original])
        except BayesvetError as error:
            notes.append(f"No effects under model {x.number}: {error.message}")
    return estimator, aligned


def _align_rows(estimates: Estimates, reference: Estimates) -> Estimates:
    """Return `estimates` in the row order of `reference`. Two families may order a response's levels differently."""
    labels, expected = (HeadlineEffects(x, {}).labels for x in (estimates, reference))
    if set(labels) != set(expected):
        raise InferenceError("Its contrasts differ from those of the original.")
    order = [labels.index(label) for label in expected]
    table = ResultTable(estimates.table.iloc[order].reset_index(drop=True))
    return replace(estimates, table=table, draws=estimates.draws[..., order])


def _compute_weights(candidates: Sequence[Candidate]) -> dict[Candidate, float]:
    """Return the stacking weights of two or more `candidates`, or nothing if they have none."""
    scores = {x.name: x.loo for x in candidates if isinstance(x.loo, Loo)}
    if len(scores) == len(candidates) > 1:
        with suppress(BayesvetError):
            if (weights := compare(scores, progress=False).table["weight"]).notna().all():
                return {x: round(float(weights[x.name]), 6) for x in candidates}
    return {}


def _mix_estimates(analyses: Sequence[Analysis], seed: int) -> Estimates:
    """Return draws from the mixture of `analyses`, each in proportion to its weight."""
    draws = [x.estimates.draws.reshape(-1, x.estimates.draws.shape[2]) for x in analyses]
    counts = np.diff(
        np.round(min(map(len, draws)) * np.cumsum([0, *(x.weight for x in analyses)])).astype(int)
    )
    mixed = np.vstack(
        [x[select_evenly(len(x), count)] for x, count in zip(draws, counts, strict=True) if count]
    )
    first, mixed = analyses[0].estimates, np.random.default_rng(seed).permutation(mixed)
    result = build_estimates(
        first.fit, mixed[None], dict(first.identifiers.items()), first.description, level=first.level
    )
    is_heavy_tailed = any(x.estimates.table["mean"].isna().any() for x in analyses)
    return mask_unreliable_moments(result) if is_heavy_tailed else result


def _name_rows(candidate: Candidate, subject: Sequence[str]) -> str:
    """Return `subject`, which holds row labels, or else the columns of a grouping factor and one of its levels."""
    if len(subject) > 1 and subject[0] in get_regression(candidate.model).column_names:
        return f"{':'.join(subject[:-1])} {subject[-1]}"
    return f"row{'s' * (len(subject) > 1)} {format_list(subject, max_count=3)}"


def _omit_influential_rows(
    final: Candidate, estimator: _Estimator, reference: Estimates, notes: list[str]
) -> list[Analysis]:
    """Refit the last accepted model that has influential rows without them, and name them in `notes`."""
    flagged = [(x, misfit) for x in final.lineage for misfit in x.screened.misfits if misfit.rows]
    if not flagged:
        return []
    candidate, misfit = flagged[-1]
    ((name, observed),) = candidate.model.observed.items()
    mask = np.ones(observed.shape) if observed.mask is None else observed.mask.copy()
    mask[list(misfit.rows)] = 0
    model_name = f"model {candidate.number}" if candidate.number else f"{ORIGINAL_NAME} model"
    notes.append(f"{misfit.finding.headline} Only one analysis leaves them out.")
    try:
        start = WarmStart(WarmStart.from_fit(candidate.fit).draws)
        fit = FitTask(
            candidate.model.with_mask({name: mask}), start, final.context.seed, final.context.progress
        ).fit_model()
        if not diagnose(fit).ok:
            raise InferenceError("Its draws cannot be trusted.")
        label = f"{model_name} without {_name_rows(candidate, misfit.finding.subject)}"
        return [Analysis(label, "without rows", _align_rows(estimator.estimate(fit), reference))]
    except BayesvetError as error:
        notes.append(f"The fit without those rows has no effects. {error.message}")
        return []
