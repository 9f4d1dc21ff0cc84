"""Builds a fit from a normal approximation: independent draws, their importance ratios, and diagnostics."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from bayesvet.errors import InferenceError
from bayesvet.fits.fit import Fit
from bayesvet.fits.record import Run
from bayesvet.inference.approximate.gaussians import Gaussian
from bayesvet.inference.approximate.variational import ElboOptimiser
from bayesvet.inference.collector import DrawCollector, Window
from bayesvet.inference.density import Density, describe_non_finite_term
from bayesvet.inference.methods import MethodOptions
from bayesvet.models.model import Model
from bayesvet.posterior.posterior import Posterior
from bayesvet.results.finding import Finding, Level
from bayesvet.results.remedy import Advice, SetOption
from bayesvet.runtime.progress import Progress
from bayesvet.runtime.threads import split_row_blocks
from bayesvet.stats.psis import get_k_threshold, is_nearly_constant, psis
from bayesvet.validation import validate_integer

MAX_DRAWS, MIN_DRAWS = 4000, 400  # when the number is automatic
MAX_MEAN_SHIFT, MAX_SD_CHANGE = 0.2, 0.15
_DRAW_BUDGET = 1e10  # operations
_MAX_RATIOS, _RATIO_BUDGET = 64_000, 1e9  # for Pareto k; the budget is in operations
_USE_MCMC = Advice(
    "Use these draws only to explore, and finish with bv.fit(model, start=fit).",
    "Use these draws only to explore, and finish with --method nuts.",
)


@dataclass(frozen=True, kw_only=True)
class ApproximationOptions(MethodOptions):
    """The options of every normal approximation. With `draws` None, 400 to 4,000 are drawn, depending on cost."""

    draws: int | None = None
    recentre: bool = True

    def __post_init__(self) -> None:
        if self.draws is not None:
            validate_integer("draws", self.draws, 100, 10**8)

    @abstractmethod
    def validate_size(self, posterior: Posterior) -> None:
        """Raise `LimitError` if `posterior` has too many dimensions."""

    @abstractmethod
    def fit_gaussian(self, optimiser: ElboOptimiser, run: Run) -> Gaussian:
        """Return the approximation of `optimiser.full_density`, and describe it in `run`."""

    def fit_model(self, model: Model, run: Run, start: Fit | None, progress: bool | None) -> Fit:
        posterior, rng = Posterior(model, self.recentre), np.random.default_rng(run.seed)
        self.validate_size(posterior)
        with Progress(progress) as bar, np.errstate(all="ignore"):
            optimiser = ElboOptimiser(posterior, rng, bar)
            density = optimiser.full_density
            count = self.draws or np.clip(100 * (_DRAW_BUDGET // density.cost // 100), MIN_DRAWS, MAX_DRAWS)
            collector = DrawCollector(posterior, 1, int(count))
            q = self.fit_gaussian(optimiser, run)
            optimiser.label, run.findings = "Drawing", optimiser.findings
            return build_approximate_fit(density, q, collector, int(count), run, rng)


def build_approximate_fit(
    density: Density, q: Gaussian, collector: DrawCollector, count: int, run: Run, rng: Generator
) -> Fit:
    """Return one chain of `count` draws from `q`, with `lp`, `log_weight` = log p - log q, and `run.findings`."""
    posterior = density.posterior
    block_count = np.clip(count * max(posterior.size, collector.element_count) // 2**21, 1, count // 40)
    for block in np.array_split(np.arange(count), block_count):
        noise = _draw_centred_noise(len(block), posterior.size, rng)
        positions = q.transform(noise)
        lp = density.evaluate_log_density(positions)
        stats = {"lp": lp[None], "log_weight": (lp - q.log_density(noise))[None]}
        collector.add_window(Window(positions[None], None, stats), density.centring)
    log_ratios = collector.stats["log_weight"][0]
    if not np.isfinite(log_ratios).any():
        reason = describe_non_finite_term(posterior, positions[0], density.centring)
        raise InferenceError(f"No draw of the approximation has a finite density: {reason}. Use MCMC.")

    fit = collector.build_fit(run)
    centring = posterior.centring_adapter.compute_fractions(positions[:64], density.centring)
    run.tuned["centring"] = {name: fractions.round(3).tolist() for name, fractions in centring.items()}
    log_ratios = _extend_ratios(log_ratios, density, q, rng)
    run.findings += [*_check_importance_ratios(fit, log_ratios), _build_variance_caveat(q)]
    return fit


def _extend_ratios(log_ratios: np.ndarray, density: Density, q: Gaussian, rng: Generator) -> np.ndarray:
    """Return `log_ratios`, followed by those of further draws if the ratios vary and are cheap to evaluate.

    From 4,000 ratios, Pareto k has a standard error near 0.1, so a poor approximation could pass by chance.
    """
    count = min(_MAX_RATIOS - len(log_ratios), int(_RATIO_BUDGET / density.cost))
    if count <= 0 or not np.isfinite(log_ratios).all() or is_nearly_constant(log_ratios):
        return log_ratios
    noise = rng.standard_normal((count, len(q.mean)))
    return np.append(log_ratios, density.evaluate_log_density(q.transform(noise)) - q.log_density(noise))


def _draw_centred_noise(count: int, size: int, rng: Generator) -> np.ndarray:
    """Return standard normal draws that sum to zero, with correlation -1 / (count - 1), so that means are exact."""
    noise = rng.standard_normal((count, size))
    noise -= noise.mean(axis=0)
    noise *= np.sqrt(count / (count - 1))
    return noise


def _check_importance_ratios(fit: Fit, log_ratios: np.ndarray) -> list[Finding]:
    """Check Pareto k of the ratios p / q (Yao et al. 2018, arXiv:1802.02538) and, if it passes, the moments.

    `log_ratios` starts with the ratios of the fit's draws.
    """
    check, count = "approximation.pareto_k", fit.shape[1]
    if outside_count := int(np.sum(~np.isfinite(log_ratios[:count]))):
        headline = f"Support mismatch: {outside_count:,} of {count:,} draws have zero posterior density."
        remedies = [Advice("Declare the limit as the parameter's support, or use MCMC.")]
        return [Finding("approximation.support", "fail", outside_count / count, headline, remedies)]
    k, limit = float(psis(log_ratios).pareto_k), get_k_threshold(len(log_ratios))
    if not k <= min(0.5, limit) and is_nearly_constant(log_ratios):
        headline = f"Pareto k is {k:.2f}, but the ratios are nearly constant: the approximation is close."
        finding = Finding(check, "ok", k if np.isfinite(k) else None, headline)
    elif k <= min(0.5, limit):
        finding = Finding(check, "ok", k, f"Pareto k is {k:.2f}: the approximation covers the posterior.")
    elif k <= limit:
        headline = "High Pareto k: the approximation misses some of the posterior's tails."
        finding = Finding(
            check, "warn", k, headline, [_USE_MCMC], evidence=f"Pareto k is {k:.2f}, above 0.5."
        )
    else:
        headline = "High Pareto k: the approximation is not close to the posterior."
        evidence = (
            f"Pareto k is {k:.2f}, above the limit of {limit:.2f}. Credible intervals are likely too narrow, and "
            "means may be biased."
        )
        return [Finding(check, "fail", k, headline, [_USE_MCMC], evidence=evidence)]
    smoothed = psis(log_ratios[:count])
    return [finding, _check_moments(fit, np.exp(np.ravel(smoothed.log_weights)))]


def _check_moments(fit: Fit, weights: np.ndarray) -> Finding:
    """Check whether importance weighting changes a mean or an sd by more than its limit and Monte Carlo error.

    The value is the largest change as a multiple of its limit. A small Pareto k does not exclude this, since an
    overdispersed approximation has bounded ratios.
    """
    check, draws = (
        "approximation.moments",
        fit.require_model("This").split_named_elements(fit.parameter_draws),
    )
    # For weights independent of an element, its mean shift has this variance, and its sd ratio half of it.
    variance = np.sum((weights - 1 / len(weights)) ** 2)
    comparison_count = 2 * sum(values[0].size for values in draws.values())
    noise_limits = np.sqrt(2 * np.log(1000 * comparison_count) * variance * np.array([[1], [0.5]]))
    limits = np.maximum([[MAX_MEAN_SHIFT], [MAX_SD_CHANGE]], noise_limits)
    score, label, worst_shift, worst_sd_ratio = 0.0, "", 0.0, 1.0
    for name, values in draws.items():
        columns = values.reshape(len(weights), -1)
        for block in split_row_blocks(columns.shape[1], len(weights)):
            z = (columns[:, block] - columns[:, block].mean(axis=0)) / columns[:, block].std(axis=0)
            shift = weights @ z
            sd_ratio = np.sqrt(np.maximum(weights @ z**2 - shift**2, 0))
            scores = np.nan_to_num(np.abs([shift, sd_ratio - 1]) / limits).max(axis=0)  # a constant scores 0
            if scores[i := int(scores.argmax())] > score:
                score, worst_shift, worst_sd_ratio = float(scores[i]), shift[i], sd_ratio[i]
                (label,) = fit.labels(name, [block.start + i])
    if score <= 1:
        return Finding(
            check, "ok", score, "Importance weighting changes no mean or standard deviation clearly."
        )
    headline = f"Approximation bias: the mean or standard deviation of `{label}` is inaccurate."
    evidence = (
        f"Importance weighting moves its mean by {worst_shift:+.2f} standard deviations, and changes its standard "
        f"deviation by {worst_sd_ratio - 1:+.0%}."
    )
    level: Level = "fail" if score > 3 else "warn"
    return Finding(check, level, score, headline, [_USE_MCMC], evidence=evidence, subject=(label,))


def _build_variance_caveat(q: Gaussian) -> Finding:
    """Return the caveat that every approximation carries, since its checks cover only the region of its draws."""
    family = "normal approximation" if q.is_full_rank else "mean-field approximation with no correlations"
    headline = f"The draws come from a {family}, which may understate variance and miss tails or modes."
    use_mcmc = SetOption("method", ("nuts",), purpose="(MCMC)", condition="for final results")
    return Finding("approximation.variance", "ok", None, headline, [use_mcmc])
