"""`bv.improve_model` and its result."""

import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import cached_property
from numbers import Real

from bayesvet.checks.misfit.scan import read_optional_table
from bayesvet.checks.repairs import get_regression
from bayesvet.effects.headline import validate_effect_names
from bayesvet.errors import BayesvetWarning, ModelError, OptionError
from bayesvet.fits.fit import Fit, validate_fit
from bayesvet.improvement.candidate import Candidate, Context
from bayesvet.improvement.robustness import assess_robustness
from bayesvet.improvement.search import (
    DEFAULT_BUDGET_IN_FITS,
    DEFAULT_MAX_OPERATIONS,
    Outcome,
    Search,
    count_operations,
)
from bayesvet.report.improvement_report import ImprovementReport
from bayesvet.report.improvement_tables import build_candidates_frame
from bayesvet.results.annotations import Axes
from bayesvet.results.remedy import Advice, Remedy
from bayesvet.results.table import ResultTable
from bayesvet.validation import validate_level, validate_types
from bayesvet.workflow.assessment import Request
from bayesvet.workflow.vet import generate_short_seed


class Improvement:
    """The result of `bv.improve_model`. It prints as its `report`.

    Attributes:
        fit, formula, family, link: of the model reached, which is the original if no step was accepted.
        steps: the accepted remedies, in order.
        outcome: "improved", "leave it", "no repair found", "budget reached" or "interrupted".
    """

    def __init__(self, search: Search) -> None:
        self._search, regression = search, get_regression(search.best.model)
        self.fit: Fit = search.best.fit
        self.formula, self.family, self.link = regression.formula, regression.family, regression.link
        self.steps: list[Remedy] = [x.repair.remedy for x in search.best.lineage if x.repair]
        self.outcome: Outcome = search.outcome

    @property
    def candidates(self) -> ResultTable:
        """Every model fitted, from the original on, with its LOO `elpd`, and whether and why it was `accepted`."""
        return build_candidates_frame(self._search)

    @property
    def effects(self) -> ResultTable:
        """Each effect under the original, every surviving model and their stacked mixture, with its `conclusion`."""
        return self.report.robustness.table

    @cached_property
    def report(self) -> ImprovementReport:
        """The report of `bv.vet` on the model reached, with the steps and the effects under each model."""
        with warnings.catch_warnings(action="ignore", category=BayesvetWarning):  # Each is also a finding.
            return ImprovementReport(self._search, assess_robustness(self._search))

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot `effects`, on `ax` if given. Return the axes."""
        return self.report.robustness.plot(ax=ax)

    def __repr__(self) -> str:
        return repr(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def improve_model(
    fit: Fit,
    *,
    effects: Sequence[str] | str | None = None,
    level: float = 0.95,
    data: object = None,
    max_operations: float | None = None,
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> Improvement:
    """Repair a regression's misfits one at a time, and show whether the conclusions about its effects survive.

    No step drops a term or a row, changes a prior that you set, or adds an unused column as a predictor. Ctrl-C ends
    the search, and returns the best model so far.

    Args:
        fit: A fit of `bv.regression`.
        effects: The predictors whose effects to follow. The default is every predictor, up to 12.
        level: The probability of the credible intervals.
        data: The table of the fitted rows. Without it, a fit loaded from a file has only the columns of its formula.
        max_operations: The sampler's arithmetic operations after which no more candidates are started. The default
            is 5e11, about two minutes of one core, or the cost of 20 fits of the original if that is more.
        seed: The seed of the candidates and the checks. The default is that of `fit`.
        executor: Fits the candidates of a step. By default, threads do. The result does not depend on it.
        progress: Whether to show progress. If None, only long runs in a terminal or notebook show it.

    Returns:
        The model reached, the steps to it, every model tried, and the effects under each that survived.
    """
    validate_types(effects=effects, seed=seed, executor=executor, progress=progress)
    validate_fit(fit, "bv.improve_model")
    if (model := fit.model) is None or model.metadata.regression is None:
        source = "has no model, like one from another sampler" if model is None else "is of a model function"
        advice = Advice("Run bv.vet(fit, data=table): its findings name each misfit, and the change to make.")
        raise ModelError(
            f"bv.improve_model changes the formula of a bv.regression, but this fit {source}.", advice
        )
    if max_operations is None:
        max_operations = max(DEFAULT_MAX_OPERATIONS, DEFAULT_BUDGET_IN_FITS * count_operations(fit))
    elif isinstance(max_operations, bool) or not (isinstance(max_operations, Real) and max_operations > 0):
        raise OptionError(
            f"`max_operations` is {max_operations!r}, but must be a positive number, such as 1e13."
        )
    request = Request(
        None if effects is None else validate_effect_names([model], effects), validate_level(level)
    )
    table = None if data is None else model.metadata.select_table_rows(read_optional_table(data))
    seed = next(x for x in (seed, fit.run.seed, generate_short_seed()) if x is not None)
    context = Context(request, table, int(seed), executor, progress)
    search = Search(Candidate(context, model, fit), float(max_operations))
    with warnings.catch_warnings(action="ignore", category=BayesvetWarning):
        _ = search.original.screened  # Before this there is nothing to keep, so Ctrl-C propagates.
        try:
            search.run()
            result = Improvement(search)
            _ = result.report
        except KeyboardInterrupt:
            search.record_interruption()
            result = Improvement(search)  # Its report is computed if it is asked for.
    context.executor = None  # The caller may now shut it down.
    return result
