"""Simulation-based calibration (SBC).

Draw theta from the prior, simulate data, and fit. If the fit is correct, the rank of theta among independent draws
is uniform (Talts et al. 2018). The log likelihood is ranked too, since it detects errors that leave every
parameter's ranks uniform, such as ignoring some of the data (Modrák et al. 2025).
"""

from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from bayesvet.checks.diagnostics.elements import get_parameter
from bayesvet.checks.predictive.outcome import build_replicable_model
from bayesvet.checks.predictive.replicates import create_generator, create_seed_sequence
from bayesvet.errors import InferenceError, ModelError, OptionError
from bayesvet.fits.fit import Fit
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.inference.refit import WarmStart, has_converged, refit_model
from bayesvet.models.evaluation import evaluate_at_draws, flatten_points
from bayesvet.models.metadata import is_cholesky_name
from bayesvet.models.model import Draws, Model
from bayesvet.models.simulation import sample_prior, simulate_responses
from bayesvet.results.annotations import Axes, DataFrame
from bayesvet.results.finding import Finding, Level
from bayesvet.results.remedy import Advice
from bayesvet.results.result import CheckResult
from bayesvet.runtime.tasks import run_tasks
from bayesvet.stats.row_blocks import select_evenly
from bayesvet.stats.uniformity import UniformityTest, check_rank_uniformity
from bayesvet.validation import validate_integer, validate_types

MAX_RANK = 63  # eight draws from each of a refit's eight chains
MAX_QUANTITIES = 100
FAILING_P_VALUE, WARNING_P_VALUE = 0.005, 0.05
MAX_FAILED_FRACTION = 0.05


@dataclass(eq=False, repr=False)
class SbcResult(CheckResult):
    """`ranks[label]` holds, for each simulation, how many of `MAX_RANK` draws lay below the true value.

    Fits that did not converge are included, since dropping them would hide the errors that SBC tests for.
    `failed_count` is the number of simulated data sets that could not be fitted.
    """

    ranks: dict[str, np.ndarray]
    unconverged_count: int
    failed_count: int

    @cached_property
    def _tests(self) -> dict[str, UniformityTest]:
        return {label: check_rank_uniformity(ranks, MAX_RANK) for label, ranks in self.ranks.items()}

    @property
    def _worst_label(self) -> str:
        return min(self._tests, key=lambda label: self._tests[label].p_value)

    @property
    def p_value(self) -> float:
        """The smallest p-value of uniformity, times the number of quantities (Bonferroni)."""
        return min(self._tests[self._worst_label].p_value * len(self.ranks), 1.0)

    @property
    def table(self) -> DataFrame:
        """One row for each quantity. Under uniformity, `mean_rank` and the coverage `inside_50` are both 0.5."""
        import pandas as pd

        rows = {label: [*self._summarise_ranks(label), test.p_value] for label, test in self._tests.items()}
        return pd.DataFrame.from_dict(rows, orient="index", columns=["mean_rank", "inside_50", "p_value"])

    def _summarise_ranks(self, label: str) -> tuple[float, float]:
        """Return the mean fractional rank, and the coverage of central 50% credible intervals."""
        fractions = (self.ranks[label] + 0.5) / (MAX_RANK + 1)
        return float(fractions.mean()), float(np.mean(np.abs(fractions - 0.5) < 0.25))

    @property
    def findings(self) -> list[Finding]:
        return [self._check_ranks(), self._check_fits()]

    def _check_ranks(self) -> Finding:
        label, p_value = self._worst_label, self.p_value
        evidence = f"Over {len(self.ranks[label]):,} simulations and {len(self.ranks)} quantities, "
        evidence += f"the adjusted p = {p_value:.2g}."
        if p_value >= WARNING_P_VALUE:
            return Finding("sbc", "ok", p_value, "The ranks appear uniform.", evidence=evidence)
        mean_rank, coverage = self._summarise_ranks(label)
        if abs(mean_rank - 0.5) * 12**0.5 > abs(coverage - 0.5) * 2:  # each in its standard deviations
            direction = "low" if mean_rank > 0.5 else "high"
        else:
            direction = "narrow" if coverage < 0.5 else "wide"
        level: Level = "fail" if p_value < FAILING_P_VALUE else "warn"
        headline = f"Miscalibration: the posterior of `{label}` is too {direction}."
        advice = Advice("Check that the density describes the simulated process, and diagnose single fits.")
        return Finding("sbc", level, p_value, headline, [advice], evidence=evidence, subject=(label,))

    def _check_fits(self) -> Finding:
        unconverged, failed = self.unconverged_count, self.failed_count
        fraction = (unconverged + failed) / (len(self.ranks[self._worst_label]) + failed)
        evidence = f"{unconverged:,} fits did not converge, and {failed:,} data sets could not be fitted."
        if fraction <= MAX_FAILED_FRACTION:
            return Finding("sbc.fits", "ok", fraction, evidence)
        headline = f"Non-convergence: {fraction:.0%} of the simulations gave no reliable fit."
        advice = Advice("The priors may generate extreme data; see bv.prior_check.")
        return Finding("sbc.fits", "warn", fraction, headline, [advice], evidence=evidence)

    def _format_table(self) -> DataFrame:
        return self.table

    def plot(self, label: str | None = None, *, ax: Axes | None = None) -> Axes:
        """Plot the rank ECDF of `label`, by default the least uniform quantity, in its 95% band. Return the axes."""
        from bayesvet.plots.residuals import plot_pit

        label = self._worst_label if label is None else label
        if label not in self.ranks:
            raise OptionError(f"No ranks of `{label}` were kept; use one of {', '.join([*self.ranks][:30])}.")
        test, fractions = self._tests[label], (self.ranks[label] + 1) / (MAX_RANK + 1)
        return plot_pit(fractions, test.grid, *test.band(), label=f"rank of {label}", ax=ax)


def sbc(
    model: Model,
    *,
    simulations: int = 200,
    simulator: Model | None = None,
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> SbcResult:
    """Run simulation-based calibration: fit data simulated from the priors, and test the ranks of the true values.

    Args:
        model: The model to fit by NUTS. Its observed values give only the size of the data; covariates are fixed.
        simulations: The number of simulated data sets, at least 10.
        simulator: The model to simulate from, with the same parameters and observed variables; by default, `model`.
        seed: Makes the result reproducible.
        executor: Runs the fits; by default, threads.
        progress: Whether to show progress, as for `bv.fit`.

    Returns:
        The ranks of at most about 100 elements and of the log likelihood, and the tests of their uniformity.
    """
    validate_types(seed=seed, executor=executor, progress=progress)
    simulator = model if simulator is None else simulator
    _validate_models(model, simulator)
    weights = {name: y.weights for name, y in model.observed.items() if y.weights is not None}
    model, simulator = build_replicable_model(model), build_replicable_model(simulator.with_weights(weights))
    rng = create_generator(create_seed_sequence(seed), 0)
    true_values = sample_prior(simulator, validate_integer("simulations", simulations, 10), rng)
    items = [
        ({name: values[[index]] for name, values in true_values.items()}, int(rng.integers(2**63)))
        for index in range(simulations)
    ]
    quantities = _compute_quantities(model, true_values)
    draws = {name: values[None] for name, values in model.split_named_elements(quantities).items()}
    labelled = Fit(draws, dims=model.dims, coords=model.coords)
    labels = [*(label for name in draws for label in labelled.labels(name)), "log likelihood"]
    sizes = [values[0].size for values in quantities.values()]
    indices = np.append(_select_quantities(sizes, labels), len(labels) - 1)
    task = partial(_run_simulation, model, simulator, indices)
    attempts = run_tasks(task, items, executor=executor, progress=progress, label="Simulating")
    results = [result for result in attempts if result]
    if len(results) < simulations / 2:
        raise InferenceError(
            f"Only {len(results)} of {simulations} simulated data sets could be fitted; see bv.prior_check."
        )
    ranks, has_converged = zip(*results, strict=True)
    by_label = dict(zip([labels[index] for index in indices], np.transpose(ranks), strict=True))
    return SbcResult(by_label, has_converged.count(False), simulations - len(results))


def _validate_models(model: Model, simulator: Model) -> None:
    for argument in (model, simulator):
        if not isinstance(argument, Model):
            raise OptionError(
                f"bv.sbc needs a Model, not {type(argument).__name__}; call the function with its data."
            )
    if name := next(iter(simulator.factors), None):
        raise ModelError(f"The factor `{name}` cannot be simulated; pass a `simulator=` without factors.")

    def get_shapes(model: Model) -> tuple[object, object]:
        parameter_shapes = [(name, parameter.shape) for name, parameter in model.parameters.items()]
        return parameter_shapes, {name: observed.value.shape for name, observed in model.observed.items()}

    if get_shapes(model) != get_shapes(simulator):
        raise ModelError(
            "`simulator` must have the same parameters and observed variables as the model, in the same shapes."
        )


def _compute_quantities(model: Model, draws: Draws) -> dict[str, np.ndarray]:
    """Return the parameters to rank, with a formula's correlations instead of their Cholesky factors."""
    values = {name: draws[name] for name in model.parameters if not is_cholesky_name(name)}
    if names := [name for name in model.derived if get_parameter(model, name)]:
        values |= zip(
            names, evaluate_at_draws(model, [model.derived[name] for name in names], draws), strict=True
        )
    return values


def _select_quantities(sizes: list[int], labels: list[str]) -> np.ndarray:
    """Return the flat indices of the elements to rank: all, or some of each parameter, evenly spaced by label."""
    max_count = max(sizes) if sum(sizes) <= MAX_QUANTITIES else max(MAX_QUANTITIES // len(sizes), 1)
    selections = [
        start + np.sort(np.argsort(labels[start : start + size])[select_evenly(size, max_count)])
        for start, size in zip(np.cumsum(sizes) - sizes, sizes, strict=True)
    ]
    return np.concatenate(selections)


def _run_simulation(
    model: Model, simulator: Model, indices: np.ndarray, item: tuple[Draws, int]
) -> tuple[np.ndarray, bool] | None:
    """Return the ranks, with ties broken at random, and whether the fit converged; None if fitting failed."""
    true_values, seed = item
    rng = create_generator(np.random.SeedSequence(seed), 5)
    data = {
        name: values[0]
        for name, values in simulate_responses(simulator, true_values, mean=False, rng=rng).items()
    }
    if not all(np.isfinite(values).all() for values in data.values()):
        return None
    target = model.with_values(data)
    try:
        fit = refit_model(WarmStart({}), target, seed)
    except InferenceError:
        return None
    thinned = select_evenly(fit.shape[0] * fit.shape[1], MAX_RANK)
    draws = {name: np.concatenate([true_values[name], x[thinned]]) for name, x in fit.parameter_draws.items()}
    terms = evaluate_at_draws(
        target, [reduce_sum(y.sequential.log_likelihood) for y in target.observed.values()], draws
    )
    log_likelihood = sum(terms, np.zeros(MAX_RANK + 1))
    values = flatten_points([*_compute_quantities(model, draws).values(), log_likelihood], MAX_RANK + 1)[
        :, indices
    ]
    below_count, tie_count = (values[1:] < values[0]).sum(axis=0), (values[1:] == values[0]).sum(axis=0)
    return below_count + rng.integers(tie_count + 1), has_converged(fit)
