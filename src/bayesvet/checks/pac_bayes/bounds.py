"""`bv.pac_bayes`: a generalisation bound on the expected loss of posterior draws.

For n independent rows, a loss in [0, 1] and a prior P fixed in advance, with probability 1 - delta every
distribution Q of the parameters, with average loss r on the rows and expected loss R, has

    kl(r, R) <= (KL(Q, P) + log(2 sqrt(n) / delta)) / n                 (Maurer 2004, arXiv cs/0411099)
    R <= (1 - exp(-c r - (KL(Q, P) + log(1 / delta)) / n)) / (1 - exp(-c))      (Catoni 2007, for a fixed c > 0)

where kl is the KL divergence between two Bernoulli distributions. Both hold under misspecification.
"""

import math
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri, rel_entr

from bayesvet.checks.diagnostics.posterior_draws import require_posterior_draws
from bayesvet.checks.pac_bayes.assumptions import validate_data_independent_priors, validate_independent_rows
from bayesvet.checks.pac_bayes.losses import LOSS_NAMES, Loss, compute_mean_losses, validate_loss_range
from bayesvet.checks.sensitivity.log_components import validate_choices
from bayesvet.errors import InferenceError, ModelError, OptionError
from bayesvet.fits.fit import Fit, validate_fit
from bayesvet.fits.sources import get_source
from bayesvet.fits.survey import refuse_survey_weights
from bayesvet.inference.normalising_constant import (
    estimate_log_normaliser,
    require_normalised_priors,
    unconstrain_draws,
)
from bayesvet.models.evaluation import GraphFunction
from bayesvet.models.model import Draws, Model
from bayesvet.models.variables import Observed
from bayesvet.results.finding import Finding
from bayesvet.results.formatting import format_number
from bayesvet.results.remedy import Advice
from bayesvet.results.result import CheckResult
from bayesvet.runtime.tasks import spawn_task_seeds
from bayesvet.stats.bridge import fit_proposal
from bayesvet.stats.convergence import mcse
from bayesvet.validation import validate_types

MONTE_CARLO_FRACTION = 0.1  # of delta, for each of the two simulated terms: the empirical risk and the KL
MIN_ROW_COUNT = 8  # for Maurer's inequality
GAUSSIAN_DRAW_COUNT = 4000
_CATONI_GRID_SIZE = 12


@dataclass(eq=False, repr=False)
class PacBayes(CheckResult):
    """`bound` is the PAC-Bayes-kl bound and `catoni` Catoni's, on the scale of the loss.

    Each holds with probability 1 - `delta`; their minimum holds only with 1 - 2 `delta`. `empirical_risk` and `kl`
    are estimates, with the Monte Carlo errors `empirical_risk_se` and `kl_se`. `n` is the number of observations.
    """

    bound: float
    catoni: float
    empirical_risk: float
    empirical_risk_se: float
    kl: float
    kl_se: float
    n: int
    delta: float
    loss: str
    loss_range: tuple[float, float]
    posterior: str

    @property
    def findings(self) -> list[Finding]:
        low, high = self.loss_range
        source = "the posterior" if self.posterior == "exact" else "a normal approximation to the posterior"
        headline = (
            f"With probability {100 * (1 - self.delta):g}%, the expected {self.loss} of a draw from {source} on new "
            f"rows is at most {format_number(self.bound)}."
        )
        evidence = f"On the {self.n:,} fitted rows it is {format_number(self.empirical_risk)}."
        if self.bound < high - 0.01 * (high - low):
            return [Finding("pac_bayes", "ok", self.bound, headline, evidence=evidence)]
        evidence += f" The bound is vacuous, since the loss cannot exceed {high:g}."
        advice = Advice(
            "The KL term must be well below the number of rows: use more rows, narrower priors or tempering."
        )
        return [Finding("pac_bayes", "warn", self.bound, headline, [advice], evidence=evidence)]

    def _format_sentences(self) -> list[str]:
        detail = (
            f"KL(posterior, prior) is {format_number(self.kl)} ± {self.kl_se:.2g}, and Catoni's bound is "
            f"{format_number(self.catoni)}. The range of the loss is {self.loss_range[0]:g} to {self.loss_range[1]:g}."
        )
        return [*super()._format_sentences(), detail]


class _PosteriorSample(NamedTuple):
    """`draws` from a distribution Q, and the estimate of KL(Q, P) with its Monte Carlo error."""

    draws: Draws
    chain_count: int
    kl: float
    kl_se: float


def pac_bayes(
    fit: Fit,
    loss: Loss = "error",
    *,
    delta: float = 0.05,
    loss_range: tuple[float, float] | None = None,
    posterior: str | None = None,
    observed: str | None = None,
    seed: int | None = None,
) -> PacBayes:
    """Bound the expected loss, on new rows from the same population, of predicting with one posterior draw.

    The empirical risk and the KL term are simulated, so each is replaced by its upper normal confidence limit, which
    uses a fraction of `delta`.

    Args:
        fit: A fit with its model, whose priors were fixed before seeing the data.
        loss: "error" or "brier"; "absolute", "squared" or "log", clipped to `loss_range`; or a function of the data
            and one draw, `loss(y, theta)`, that returns a loss for each row.
        delta: The probability that the bound does not hold.
        loss_range: The minimum and maximum of the loss; by default, (0, 1).
        posterior: "exact", or "gaussian" for a normal fitted to the unconstrained draws, which needs no bridge
            sampling. By default, "gaussian" only for a fit that is itself an approximation.
        observed: The observed variable to predict, if the model has several.
        seed: The seed of the simulation; by default, that of the fit.

    Returns:
        The PAC-Bayes-kl bound, Catoni's bound and their terms.
    """
    validate_types(posterior=posterior, observed=observed, seed=seed)
    validate_fit(fit, "bv.pac_bayes")
    if not (isinstance(delta, Real) and 0 < delta < 1):
        raise OptionError(f"`delta` is {delta!r}, but must lie between 0 and 1, such as 0.05.")
    validate_choices(posterior, ["exact", "gaussian"], "posterior")
    low, high = validate_loss_range(loss, loss_range)
    model = fit.require_model("A PAC-Bayes bound")
    target = _select_variable(model, observed)
    n = _count_observations(target)
    refuse_survey_weights(model, "A PAC-Bayes bound")
    require_normalised_priors(model, "a PAC-Bayes bound")
    validate_independent_rows(model, target)
    validate_data_independent_priors(model, target)

    posterior = posterior or ("gaussian" if fit.approximate else "exact")
    (seed,) = spawn_task_seeds(fit.run.seed if seed is None else seed, 1)
    sample = _sample_exact(fit, seed) if posterior == "exact" else _sample_gaussian(fit, model, seed)
    losses = compute_mean_losses(model, target, loss, (low, high), sample.draws)
    risk, risk_se = float(losses.mean()), _compute_mcse(losses.reshape(sample.chain_count, -1))

    z, remaining_delta = -float(ndtri(MONTE_CARLO_FRACTION * delta)), (1 - 2 * MONTE_CARLO_FRACTION) * delta
    upper_risk, upper_kl = (
        min((risk + z * risk_se - low) / (high - low), 1),
        max(sample.kl + z * sample.kl_se, 0),
    )
    bound, catoni = (
        low + (high - low) * compute_bound(upper_risk, upper_kl, n, remaining_delta)
        for compute_bound in (compute_kl_bound, compute_catoni_bound)
    )
    name = LOSS_NAMES[loss] if isinstance(loss, str) else "loss"
    return PacBayes(
        bound, catoni, risk, risk_se, sample.kl, sample.kl_se, n, float(delta), name, (low, high), posterior
    )


def compute_kl_bound(risk: float, kl: float, n: int, delta: float) -> float:
    """Return the largest R with kl(risk, R) <= (KL + log(2 sqrt(n) / delta)) / n."""
    complexity = (kl + math.log(2 * math.sqrt(n) / delta)) / n

    def compute_excess(candidate: float) -> float:
        return float(rel_entr(risk, candidate) + rel_entr(1 - risk, 1 - candidate)) - complexity

    upper = 1 - 1e-12
    return (
        1.0
        if risk >= upper or compute_excess(upper) <= 0
        else brentq(compute_excess, risk, upper, xtol=1e-14)
    )


def compute_catoni_bound(risk: float, kl: float, n: int, delta: float) -> float:
    """Return the minimum of Catoni's bounds over a grid of c that depends only on n, by a union bound."""
    c = np.geomspace(1 / math.sqrt(n), 10, _CATONI_GRID_SIZE)
    bounds = np.expm1(-c * risk - (kl + math.log(len(c) / delta)) / n) / np.expm1(-c)
    return float(min(bounds.min(), 1))


def _select_variable(model: Model, name: str | None) -> Observed:
    names = validate_choices(name, list(model.observed), "observed") or list(model.observed)
    if not names:
        raise ModelError("The model has no bv.observe, so it has no rows on which to measure a loss.")
    if len(names) > 1:
        raise ModelError(f"The model observes {', '.join(names)}; choose one with `observed=`.")
    return model.observed[names[0]]


def _count_observations(observed: Observed) -> int:
    """Return the number of observations, in which a row of weight w counts w times. Raise if there are too few."""
    weights = np.broadcast_to(observed.powers, observed.shape)
    if (fractional := weights[weights % 1 != 0]).size:
        raise ModelError(
            f"A row of `{observed.name}` has the weight {fractional[0]:g}, but a PAC-Bayes bound counts independent "
            "observations. Use whole frequency weights; to raise the likelihood to a power, use `temper=`."
        )
    if (count := int(weights.sum())) < MIN_ROW_COUNT:
        raise ModelError(
            f"A PAC-Bayes bound needs at least {MIN_ROW_COUNT} rows, and `{observed.name}` has {count}."
        )
    return count


def _compute_mcse(values: np.ndarray) -> float:
    """Return the Monte Carlo error of the mean of `values` (chain, draw), which is 0 for a constant."""
    return float(mcse(values)) if np.ptp(values) > 1e-12 * np.abs(values).max() else 0.0


def _sample_exact(fit: Fit, seed: int) -> _PosteriorSample:
    """Return the draws of `fit`. The posterior Q = P exp(L) / Z has KL(Q, P) = E[L] - log Z.

    Both terms come from the same draws, so their errors are added, which is valid for any correlation.
    """
    try:
        require_posterior_draws(fit, "the KL term of the exact posterior")
        log_evidence, evidence_se = estimate_log_normaliser(fit, seed)
    except InferenceError as error:
        advice = Advice('A bound for posterior="gaussian" does not need this.')
        raise InferenceError(error.message, *error.remedies, advice) from None
    log_likelihood = get_source(fit).compute_total_log_likelihood().reshape(fit.shape)
    kl = max(float(log_likelihood.mean()) - log_evidence, 0)
    return _PosteriorSample(
        fit.parameter_draws, fit.shape[0], kl, evidence_se + _compute_mcse(log_likelihood)
    )


def _sample_gaussian(fit: Fit, model: Model, seed: int) -> _PosteriorSample:
    """Draw from a normal Q fitted to the draws. The bound holds for any Q, so `fit` need not have converged.

    KL(Q, P) = -entropy(Q) - E[log P], which is invariant under the transformation to unconstrained coordinates.
    """
    posterior, centring, positions = unconstrain_draws(fit, model)
    if len(positions) < 4 or not (np.isfinite(positions).all() and np.ptp(positions, axis=0).all()):
        raise InferenceError(
            "The draws are too few, constant or not finite, so no normal fits them; see bv.diagnose."
        )
    normal, count = fit_proposal(positions), GAUSSIAN_DRAW_COUNT
    points = (
        normal.mean + np.random.default_rng(seed).standard_normal((count, posterior.size)) @ normal.colour
    )
    (log_prior,) = GraphFunction([posterior.log_prior], count)(posterior.bind_inputs(points, centring), count)
    if not np.isfinite(log_prior).all():
        raise InferenceError(
            'The normal approximation has mass outside the support of the prior; use posterior="exact".'
        )
    kl = -normal.log_normaliser - posterior.size / 2 - float(log_prior.mean())
    values = posterior.constrain(points, centring)
    draws = {name: values[name] for name in model.parameters}
    return _PosteriorSample(draws, 1, max(kl, 0), _compute_mcse(log_prior[None]))
