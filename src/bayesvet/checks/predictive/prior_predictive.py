"""Prior predictive checks (Box 1980; Gabry et al. 2019, section 3)."""

from dataclasses import dataclass

import numpy as np

from bayesvet.checks.predictive.evaluation import Statistic, choose_quantity, run_checks
from bayesvet.checks.predictive.outcome import choose_variable
from bayesvet.checks.predictive.quantities import QUANTITIES
from bayesvet.checks.predictive.replicates import SimulatedReplicates, create_generator, create_seed_sequence
from bayesvet.checks.predictive.results import DecisionThresholds, PredictiveCheck, select_most_extreme
from bayesvet.errors import OptionError
from bayesvet.fits.fit import Fit
from bayesvet.models.model import Model
from bayesvet.models.simulation import sample_prior
from bayesvet.results.annotations import Axes, DataFrame, Panels
from bayesvet.results.finding import Finding
from bayesvet.results.formatting import format_number
from bayesvet.results.remedy import Advice
from bayesvet.results.result import CheckResult
from bayesvet.validation import validate_integer, validate_types

MAX_RANGE_MULTIPLE = 100  # of the range of the data
_MAX_CLASS_FRACTION = 0.98  # of a binary outcome


@dataclass(eq=False, repr=False)
class PriorCheck(CheckResult):
    """`checks[variable][name]` compares a test quantity of the data with its prior predictive distribution.

    `draws` holds the parameters drawn from the prior, with shape (draw, ...).
    """

    checks: dict[str, dict[str, PredictiveCheck]]
    draws: dict[str, np.ndarray]
    notes: list[str]

    @property
    def table(self) -> DataFrame:
        """Each test quantity of the data, its prior predictive quantiles, and both tail probabilities."""
        import pandas as pd

        rows = {
            check.subject: [np.median(check.observed), *_get_quantiles(check), check.p_value, check.p_lower]
            for checks in self.checks.values()
            for check in checks.values()
        }
        columns = ["observed", "q05", "q50", "q95", "p_value", "p_lower"]
        return pd.DataFrame.from_dict(rows, orient="index", columns=columns)

    @property
    def findings(self) -> list[Finding]:
        return [test(checks) for checks in self.checks.values() for test in (_check_conflict, _check_width)]

    def _format_table(self) -> DataFrame:
        return self.table

    def _format_sentences(self) -> list[str]:
        return [*map(str, self.findings), *self.notes]

    def plot(self, kind: str | None = None, *, variable: str | None = None, ax: Axes | None = None) -> Panels:
        """Plot the observed `variable` against simulated data on `ax`, and return the axes.

        `kind` is the name of a test quantity, or a kind of plot of `bv.ppc`; by default, "ecdf".
        """
        checks = self.checks[choose_variable(self.checks, variable)]
        if kind in checks:
            return checks[kind].plot(ax=ax)
        return checks["mean"].plot(kind or "ecdf", ax=ax)


def _get_quantiles(check: PredictiveCheck) -> np.ndarray:
    if not (values := check.replicated[~np.isnan(check.replicated)]).size:
        return np.full(3, np.nan)
    return np.quantile(values, [0.05, 0.5, 0.95], method="inverted_cdf")


def _check_conflict(checks: dict[str, PredictiveCheck]) -> Finding:
    check, worst = "prior.conflict", select_most_extreme(list(checks.values()))
    name, subject = worst.variable, (worst.variable,)
    if not worst.is_defined:
        headline = f"Prior predictive draws of `{name}` overflow or are undefined."
        return Finding(check, "skipped", None, headline, [Advice("Narrow the priors.")], subject=subject)
    low, _, high = _get_quantiles(worst)
    evidence = (
        f"The {worst.subject} is {format_number(np.median(worst.observed))} in the data; 90% of simulated "
        f"data sets give {format_number(low)} to {format_number(high)}."
    )
    if not worst.extreme:
        headline = f"No prior-data conflict: the priors allow data like `{name}`."
        return Finding(check, "ok", worst.p_value, headline, evidence=evidence, subject=subject)
    headline = f"Prior-data conflict: `{name}` is improbable under the priors."
    advice = Advice("Check the units and the priors' locations and scales, or try another family.")
    return Finding(check, worst.level, worst.p_value, headline, [advice], evidence=evidence, subject=subject)


def _check_width(checks: dict[str, PredictiveCheck]) -> Finding:
    """Check how many simulated data sets far exceed the range of the data or, if binary, are nearly constant."""
    check, outcome = "prior.width", checks["mean"].source.outcome
    if outcome.kind == "binary":
        max_imbalance = _MAX_CLASS_FRACTION - 0.5
        fraction = float(np.mean(np.abs(checks["mean"].replicated - 0.5) > max_imbalance))
        criterion = f"are at least {_MAX_CLASS_FRACTION:.0%} zeros or {_MAX_CLASS_FRACTION:.0%} ones"
        is_diffuse = fraction > 0.5 and abs(checks["mean"].observed - 0.5) <= max_imbalance
    else:
        low, high = float(checks["min"].observed), float(checks["max"].observed)
        margin = MAX_RANGE_MULTIPLE * (high - low or max(abs(high), 1))
        is_inside = (checks["min"].replicated >= low - margin) & (checks["max"].replicated <= high + margin)
        fraction = float(np.mean(~is_inside))
        criterion, is_diffuse = f"exceed {MAX_RANGE_MULTIPLE} times the range of the data", fraction > 0.25
    evidence = f"{fraction:.0%} of the data sets simulated for `{outcome.name}` {criterion}."
    subject = (outcome.name,)
    if not is_diffuse:
        return Finding(check, "ok", fraction, evidence, subject=subject)
    headline = f"Diffuse priors: they predict extreme values of `{outcome.name}`."
    advice = Advice("Narrow the priors, unless such data are plausible.")
    return Finding(check, "warn", fraction, headline, [advice], evidence=evidence, subject=subject)


def prior_check(
    model: Model | Fit,
    statistic: Statistic | None = None,
    *,
    variable: str | None = None,
    draws: int = 4000,
    seed: int | None = None,
) -> PriorCheck:
    """Compare the mean, sd, minimum and maximum of the data with their prior predictive distributions.

    Args:
        model: A model whose priors are all proper, or a fit of one.
        statistic: A further test quantity, as for `bv.ppc`.
        variable: The observed variable; by default, all.
        draws: The number of simulated data sets.
        seed: Makes the result reproducible.

    Returns:
        The checks, with the findings "prior.conflict" and "prior.width" for each variable.
    """
    validate_types(variable=variable, seed=seed)
    model = model.require_model("A prior check") if isinstance(model, Fit) else model
    if not isinstance(model, Model):
        raise OptionError(
            f"bv.prior_check needs a Model, not {type(model).__name__}; call the function with its data."
        )
    checks_all = variable is None and len(model.observed) > 1
    names = list(model.observed) if checks_all else [choose_variable(model.observed, variable)]
    seeds = create_seed_sequence(seed)
    values = sample_prior(model, validate_integer("draws", draws, 2), create_generator(seeds, 2))
    checks = {}
    for name, child_seed in zip(names, seeds.spawn(len(names)), strict=True):
        source = SimulatedReplicates(
            model, name, values, (1, draws), child_seed, residuals=isinstance(statistic, str)
        )
        quantities = {key: QUANTITIES[key] for key in ("mean", "sd", "min", "max")}
        if statistic is not None:
            quantity = choose_quantity(source, statistic, None, None)[0]
            quantities[quantity.name] = quantity
        results = run_checks(
            source, list(quantities.values()), DecisionThresholds(test_count=len(quantities))
        )
        checks[name] = dict(zip(quantities, results, strict=True))
    note = "Some priors were scaled to these data, so agreement with them is no evidence."
    return PriorCheck(
        checks, model.split_named_elements(values), [note] if model.metadata.data_scaled_priors else []
    )
