"""Checks of the statistics of Hamiltonian samplers: divergent transitions, E-BFMI and tree depth."""

import math
from dataclasses import asdict, dataclass
from statistics import NormalDist

import numpy as np

from bayesvet.checks.diagnostics.elements import Element, format_labels, get_parameter_names, select_elements
from bayesvet.fits.fit import Fit
from bayesvet.inference.methods import METHODS
from bayesvet.models.metadata import get_display_name
from bayesvet.models.roles import Role
from bayesvet.results.finding import Finding, Level
from bayesvet.results.formatting import format_number
from bayesvet.results.remedy import Advice, ChangeLink, Remedy, SetOption
from bayesvet.stats.row_blocks import select_evenly

MAX_DIVERGENT_FRACTION, MAX_SATURATED_FRACTION = 1 / 2000, 1 / 1000
LOW_EBFMI, FAILING_EBFMI = 0.3, 0.2
_MAX_ELEMENTS, _REFERENCE_DRAW_COUNT = 300, 1000
_MIN_SHIFT = 0.4  # in normal scores; a smaller shift does not locate the divergences
# By the default link of a family and the link in use: the most similar link whose predictor has no bound.
_UNBOUNDED_LINKS = {
    ("log", "identity"): "softplus",
    ("log", "sqrt"): "softplus",
    ("log", "inverse"): "log",
    ("logit", "log"): "cloglog",
    ("logit", "identity"): "logit",
}


def _report_missing_statistic(check: str, statistic: str) -> Finding:
    return Finding(check, "skipped", None, f"This fit has no record of {statistic}.")


@dataclass(frozen=True)
class DivergenceCluster:
    """An element in which divergent draws have the mean normal score `shift`, with its adjusted `p_value`."""

    element: Element
    shift: float
    p_value: float


def check_divergences(fit: Fit) -> Finding:
    """Warn for up to 1 divergent transition in 2,000 draws. Fail for more, or for a cluster."""
    check = "divergences"
    if "diverging" not in fit.stats:
        return _report_missing_statistic(check, "divergent transitions")
    is_divergent = np.asarray(fit.stats["diverging"], dtype=bool)
    count = float(np.count_nonzero(is_divergent))
    if not count:
        return Finding(check, "ok", count, "There were no divergent transitions.")
    evidence = f"{count:,.0f} of {is_divergent.size:,} draws ended in a divergence."
    cluster, remedies = _find_cluster(fit, is_divergent), [_recommend_smaller_steps(fit)]
    if count <= MAX_DIVERGENT_FRACTION * is_divergent.size and (cluster is None or cluster.p_value > 0.01):
        headline = "Divergent transitions: so few, with no clear cluster, are unlikely to bias the estimates."
        return Finding(check, "warn", count, headline, remedies, evidence=evidence)
    headline = "Divergent transitions: the sampler misses part of the posterior."
    if link := _find_unbounded_link(fit):
        evidence += " The link lets the mean reach a bound of its range, where trajectories diverge."
        return Finding(check, "fail", count, headline, [ChangeLink(link), *remedies], evidence=evidence)
    if cluster is None:
        plot = Advice("Look at bv.diagnose(fit).plot('pairs').", "Look at the plots of --report.")
        return Finding(check, "fail", count, headline, [plot, *remedies], evidence=evidence)
    element, draws = cluster.element, cluster.element.draws
    region = "large" if cluster.shift > 0 else "small" if draws.min() > 0 else "low"
    evidence += (
        f" They cluster at {region} `{element.label}` (median {format_number(np.median(draws[is_divergent]))}, "
        f"against {format_number(np.median(draws))} in all draws)."
    )
    if cluster.shift < 0 and _is_scale(element):
        evidence += f" That {'is' if fit.model else 'suggests'} the neck of a funnel."
        remedies = [recommend_reparameterisation(element)]
    else:
        remedies = [_recommend_prior(element), *remedies]
    return Finding(check, "fail", count, headline, remedies, evidence=evidence, subject=(element.label,))


def _find_unbounded_link(fit: Fit) -> str | None:
    """Return a link that keeps the mean within its range, if that of the regression `fit` does not."""
    if fit.model is None or (regression := fit.model.metadata.regression) is None:
        return None
    return _UNBOUNDED_LINKS.get((regression.family_links[0], regression.link))


def _find_cluster(fit: Fit, is_divergent: np.ndarray) -> DivergenceCluster | None:
    """Test whether the ranks of divergent draws are uniform in each element. A scale is preferred as the cause.

    Consecutive divergences repeat one position, so a run of them counts once. With k runs at random, the mean
    normal score of their ranks is Normal(0, 1 / k). The p-values have a Bonferroni correction.
    """
    is_run_start = is_divergent & ~np.pad(is_divergent, ((0, 0), (1, 0)))[:, :-1]
    run_count = int(is_run_start.sum())
    if run_count < 3:
        return None
    indices = select_evenly(is_divergent.size, _REFERENCE_DRAW_COUNT)
    denominator = 2 * len(indices) + 2  # ranks are doubled, so that ties have integer mid-ranks
    scores = np.array([NormalDist().inv_cdf(rank / denominator) for rank in range(1, denominator)])
    elements = select_elements(fit, get_parameter_names(fit), _MAX_ELEMENTS)
    clusters = []
    for element in elements:
        draws = element.draws
        reference, values = np.sort(draws.flat[indices]), draws[is_run_start]
        shift = scores[reference.searchsorted(values) + reference.searchsorted(values, side="right")].mean()
        p_value = len(elements) * math.erfc(abs(shift) * math.sqrt(run_count / 2))
        if p_value < 0.05 and abs(shift) > _MIN_SHIFT:
            clusters.append(DivergenceCluster(element, float(shift), p_value))
    threshold = -0.7 * max((abs(cluster.shift) for cluster in clusters), default=0.0)
    funnels = [cluster for cluster in clusters if cluster.shift < threshold and _is_scale(cluster.element)]
    return max(funnels or clusters, key=lambda cluster: abs(cluster.shift), default=None)


def _get_correlation_name(element: Element) -> str | None:
    """Return the name under which `element` gets its prior, if it is a correlation."""
    model, parameter = element.fit.model, element.parameter
    if model and parameter and model.metadata.parameters[parameter.name].role is Role.CORRELATION:
        return get_display_name(parameter.name)
    return None


def get_scaled_effects(element: Element) -> list[str]:
    """Return the parameters, in centred form, whose prior has a scale that depends on the variable of `element`."""
    model, parameter = element.fit.model, element.parameter
    if model is None or parameter is None or _get_correlation_name(element):
        return []
    centred = {name: entry for name, entry in model.metadata.parameters.items() if not entry.is_non_centred}
    return [name for name, entry in centred.items() if parameter.name in entry.scale_names]


def _is_scale(element: Element) -> bool:
    """Return whether `element` is the scale of other parameters. Without a model, any positive element may be."""
    return bool(get_scaled_effects(element) if element.fit.model else element.draws.min() > 0)


def recommend_reparameterisation(scale: Element) -> Remedy:
    """Return the remedy for a funnel between `scale` and its random effects."""
    run, names = scale.fit.run, get_scaled_effects(scale)
    effects = format_labels(names) if names else "the effects that it scales"
    if run.options.get("recentre") is False:
        if run.method in METHODS and not asdict(METHODS[run.method].parse_options({}))["recentre"]:
            return SetOption("method", ("nuts",), purpose=f"for NUTS's reparameterisation of {effects}")
        return Advice(f"Leave out recentre=False, which turns off the reparameterisation of {effects}.")
    if run.options.get("recentre"):
        return Advice(
            f"The sampler has already reparameterised {effects}. Give `{scale.name}` a more informative prior, or "
            "one that avoids zero, or simplify the hierarchy."
        )
    return Advice(
        f"If `{scale.name}` is a group-level scale, use the non-centred reparameterisation of {effects}: "
        "mean + scale * z, with z standard normal. bayesvet's own sampler does that automatically."
    )


def _recommend_prior(element: Element) -> Remedy:
    if name := _get_correlation_name(element):
        return Advice(
            f"Correlations near -1 or 1 are hard to sample. Give `{name}` a prior that avoids them, such as an LKJ "
            "with a larger eta."
        )
    return Advice(
        f"The posterior has a boundary or high curvature there. Give `{element.name}` a prior that restricts it to "
        "plausible values, and declare any bound through that prior."
    )


def _recommend_smaller_steps(fit: Fit) -> Remedy:
    if (target := fit.run.tuned.get("target_accept") or 0) >= 0.99:
        return Advice(f"The target acceptance is already {target}, so try tighter priors, not smaller steps.")
    template = "A target acceptance of 0.99 (target_accept{}, or adapt_delta in Stan) may remove them."
    return Advice(template.format(""), template.format(" of bv.fit in Python"))


def compute_ebfmi(energy: np.ndarray) -> np.ndarray:
    """Return each chain's sum of squared energy changes over its sum of squared deviations (Betancourt 2016)."""
    changes, deviations = np.diff(energy, axis=1), energy - energy.mean(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        return np.vecdot(changes, changes) / np.vecdot(deviations, deviations)


def check_ebfmi(fit: Fit) -> Finding:
    """Check the mean E-BFMI of the chains, since that of one short chain is noisy. One chain under 0.2 is a warning."""
    if "energy" not in fit.stats:
        return _report_missing_statistic("ebfmi", "the energy")
    energy = np.asarray(fit.stats["energy"], dtype=float)
    by_chain = compute_ebfmi(energy)
    if fit.shape[1] < 10 or not np.isfinite(by_chain).all():
        headline = "E-BFMI is undefined: the chains are too short, or their energy is constant or not finite."
        return Finding("ebfmi", "skipped", None, headline)
    value, minimum = float(by_chain.mean()), float(by_chain.min())
    evidence = f"E-BFMI is {value:.2f} on average, and {minimum:.2f} in the worst chain."
    if value >= LOW_EBFMI and minimum >= FAILING_EBFMI:
        return Finding("ebfmi", "ok", value, evidence)
    headline = "Low E-BFMI: the sampler moves slowly between the centre and the tails of the posterior."
    evidence += f" It should be at least {LOW_EBFMI}."
    remedy: Remedy = Advice("Heavy tails or a funnel cause this. Use priors with lighter tails.")
    if element := _find_energy_correlate(fit, energy):
        evidence += f" The energy is correlated with `{element.label}`."
        if _is_scale(element):
            evidence += " For a scale, that indicates a funnel."
            remedy = recommend_reparameterisation(element)
    level: Level = "fail" if value < FAILING_EBFMI else "warn"
    subject = (element.label,) if element else ()
    return Finding("ebfmi", level, value, headline, [remedy], evidence=evidence, subject=subject)


def _find_energy_correlate(fit: Fit, energy: np.ndarray) -> Element | None:
    """Return the element with the largest absolute rank correlation with `energy`, if that exceeds 0.5."""
    indices = select_evenly(energy.size, _REFERENCE_DRAW_COUNT)
    elements = select_elements(fit, get_parameter_names(fit), _MAX_ELEMENTS)
    rows = np.array([energy.flat[indices], *(element.draws.flat[indices] for element in elements)])
    correlations = np.abs(compute_rank_correlations(rows)[0, 1:])
    return elements[correlations.argmax()] if correlations.max() > 0.5 else None


def compute_rank_correlations(rows: np.ndarray) -> np.ndarray:
    """Return Spearman's correlations between `rows`, and 0 for a constant row."""
    ranks = np.array([np.sort(row).searchsorted(row) for row in rows])
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.corrcoef(ranks))


def check_tree_depth(fit: Fit) -> Finding:
    """Check how often NUTS reached its maximum tree depth. That causes no bias, so the check never fails."""
    method = METHODS.get(fit.run.method)
    if "reached_max_treedepth" not in fit.stats or (method and "max_tree_depth" in method.ignored_options):
        return _report_missing_statistic("tree_depth", "trajectories that reached the maximum tree depth")
    is_saturated = fit.stats["reached_max_treedepth"]
    count = float(np.count_nonzero(is_saturated))
    evidence = f"{count:,.0f} of {is_saturated.size:,} trajectories reached the maximum tree depth."
    if count <= MAX_SATURATED_FRACTION * is_saturated.size:
        return Finding("tree_depth", "ok", count, evidence)
    headline = "Tree depth saturation: the sampler is slow, but not biased."
    template = (
        "Long trajectories come from heavy tails, or from correlations that the mass matrix does not capture. "
        "Centre the predictors, tighten vague priors, or raise the maximum (max_tree_depth{})."
    )
    advice = Advice(template.format(""), template.format(" of bv.fit in Python"))
    return Finding("tree_depth", "warn", count, headline, [advice], evidence=evidence)
