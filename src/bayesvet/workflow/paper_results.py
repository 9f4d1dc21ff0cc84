"""The numbers that a paper reports of one fit: its effects, R² and ICC."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from bayesvet.effects.estimates import Estimates
from bayesvet.effects.headline import HeadlineEffects, estimate_headline_effects, select_variables, thin_fit
from bayesvet.effects.icc import compute_icc
from bayesvet.effects.r_squared import compute_r2
from bayesvet.errors import BayesvetError
from bayesvet.fits.fit import Fit
from bayesvet.models.evaluation import estimate_cost

# All rows are used, since the error of a sample of rows would exceed the posterior sd. So the draws are thinned.
_MAX_EVALUATION_COUNT = 50_000_000  # of one row in one draw
_MIN_EFFECT_DRAW_COUNT = 1000
_MIN_VARIANCE_DRAW_COUNT = 200
# A nonlinear mean's integral can cost more than the fit, and R² needs two digits.
_MAX_MARGINAL_DRAW_COUNT = 500
_QUADRATURE_COST = 50  # of an integral over group effects, in such evaluations
_TYPICAL_ROW_COST = 50  # additions in one row's log likelihood; a costlier row counts as several


@dataclass(frozen=True)
class PaperResults:
    """The `effects`, `r2` and `icc` of a fit. `skipped` holds, by name, why an effect, "R²" or "ICC" is absent."""

    effects: HeadlineEffects = field(default_factory=lambda: HeadlineEffects(None, {}))
    r2: Estimates | None = None
    icc: Estimates | None = None
    skipped: dict[str, str] = field(default_factory=dict)


def select_draws(fit: Fit, pass_count: int, min_count: int = _MIN_EFFECT_DRAW_COUNT) -> Fit:
    """Return `fit`, thinned to no fewer than `min_count` draws if `pass_count` passes over its rows are costly."""
    observed = fit.require_model("An effect").observed.values()
    cost = estimate_cost([y.log_likelihood for y in observed]) / _TYPICAL_ROW_COST
    row_count = max(sum(y.value.size for y in observed), int(cost), 1)
    return thin_fit(fit, max(_MAX_EVALUATION_COUNT // (row_count * pass_count), min_count))


def compute_paper_results(fit: Fit, effects: Sequence[str] | None, level: float) -> PaperResults:
    """Return the results for the variables `effects`, or for the default ones if it is None."""
    model, skipped = fit.model, dict[str, str]()
    if model is None:
        return PaperResults(skipped=dict.fromkeys(effects or [], "The fit was loaded without its model."))

    def run_or_skip[Result](names: Sequence[str], compute: Callable[[], Result]) -> Result | None:
        try:
            return compute()
        except BayesvetError as error:
            skipped.update(dict.fromkeys(names, error.message))
            return None

    value_counts, omitted = run_or_skip(effects or ["effects"], lambda: select_variables(model, effects)) or (
        {},
        {},
    )
    regression, has_groups = model.metadata.regression, bool(model.metadata.grouping_factors)
    needs_quadrature = has_groups and regression is not None and regression.link not in ("identity", "log")
    thinned = select_draws(
        fit, max(sum(value_counts.values()), 1) * (_QUADRATURE_COST if needs_quadrature else 1)
    )
    headline = estimate_headline_effects(thinned, list(value_counts), level)
    skipped |= omitted | headline.skipped
    if regression is None:
        return PaperResults(headline, skipped=skipped)
    thinned = select_draws(fit, _QUADRATURE_COST if needs_quadrature else 10, _MIN_VARIANCE_DRAW_COUNT)
    if has_groups and not (regression.link == "identity" and regression.family in ("normal", "student_t")):
        thinned = thin_fit(thinned, _MAX_MARGINAL_DRAW_COUNT)
    r2 = run_or_skip(["R²"], lambda: compute_r2(thinned, loo=False, level=level))
    icc = run_or_skip(["ICC"], lambda: compute_icc(thinned, level=level)) if has_groups else None
    return PaperResults(headline, r2, icc, skipped)
