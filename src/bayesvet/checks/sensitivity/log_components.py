"""The log priors and the log likelihood at each draw, and the selection of the priors to power-scale.

Only top-level priors are scaled by default (Kallioinen et al. 2023). The distribution of random effects is
part of the model's structure, whether it is written in centred or non-centred form.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesvet.errors import ModelError, OptionError
from bayesvet.fits.fit import Fit
from bayesvet.fits.record import ATTACH_MODEL
from bayesvet.fits.sources import get_source
from bayesvet.graph.node import Node
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.models.evaluation import evaluate_at_draws
from bayesvet.models.metadata import get_display_name
from bayesvet.models.model import Model
from bayesvet.results.remedy import Advice

_MAX_SPLIT_ELEMENTS = 200
_NON_CENTRED_NAME = re.compile(r"(^|_)(z|raw|offset|tilde|std|eta)(_|$)")


@dataclass(frozen=True)
class Prior:
    """One prior at S draws: its `log_density` (S, term), and the `values` (S, element) of its parameter.

    With `names`, each term is the prior of one named coefficient. `graph` computes the terms, if there is a model.
    """

    name: str
    log_density: np.ndarray
    values: np.ndarray | None
    names: tuple[str, ...] = ()
    graph: Node | None = None

    @property
    def is_elementwise(self) -> bool:
        """Whether there is one term for each element of `values`."""
        return self.values is not None and self.values.shape == self.log_density.shape

    def split_by_name(self) -> list[Prior]:
        """Return one prior for each reported name."""
        if not self.names or self.graph is None:
            return [self]
        return [
            Prior(name, self.log_density[:, index, None], self.values, (name,), self.graph[index])
            for index, name in enumerate(self.names)
        ]


@dataclass(frozen=True)
class LogComponents:
    """The `priors` to scale, the log `likelihood` (S,), and the names of the `unscaled` priors.

    `unclassified` names the stored priors that are scaled, but may be distributions of random effects.
    """

    priors: list[Prior]
    likelihood: np.ndarray
    unscaled: list[str]
    unclassified: tuple[str, ...] = ()

    @property
    def named_priors(self) -> list[Prior]:
        return [part for prior in self.priors for part in prior.split_by_name()]


def has_log_components(fit: Fit) -> bool:
    source = get_source(fit)
    return source.model is not None or bool(source.likelihood_names and source.compute_log_priors())


def compute_log_components(fit: Fit, requested: Sequence[str] | None) -> LogComponents:
    """Return the components of the log posterior. `requested` names the priors to scale (default: top-level)."""
    return (
        _read_components(fit, requested)
        if fit.model is None
        else _evaluate_components(fit, fit.model, requested)
    )


def _evaluate_components(fit: Fit, model: Model, requested: Sequence[str] | None) -> LogComponents:
    draw_count, aliases = math.prod(fit.shape), model.aliases
    parameters = {get_display_name(name): parameter for name, parameter in model.parameters.items()}
    factors = {
        name: reduce_sum(factor.log_density) for name, factor in model.factors.items() if factor.is_prior
    }
    graphs = {name: parameter.log_prior for name, parameter in parameters.items()} | factors
    default = [*map(get_display_name, model.metadata.top_level_names), *factors]
    selected = validate_choices(requested, [*graphs, *aliases]) or default
    scaled = list(dict.fromkeys(aliases[name][0] if name in aliases else name for name in selected))
    priors = []
    for name, density in zip(
        scaled, evaluate_at_draws(model, [graphs[x] for x in scaled], fit.parameter_draws), strict=True
    ):
        density, graph, parameter = density.reshape(draw_count, -1), graphs[name], parameters.get(name)
        names = parameter.names if parameter and len(parameter.names) == density.shape[1] else ()
        if names and name not in selected:
            indices = np.flatnonzero([alias in selected for alias in names])
            density, graph, names = density[:, indices], graph[indices], tuple(names[i] for i in indices)
        values = fit.parameter_draws[parameter.name].reshape(draw_count, -1) if parameter else None
        priors.append(Prior(name, density, values, names, graph))
    unscaled = [name for name in graphs if name not in scaled]
    if "total log likelihood" not in fit.cache:
        fit.cache["total log likelihood"] = get_source(fit).compute_total_log_likelihood()
    return LogComponents(priors, fit.cache["total log likelihood"], unscaled)


def _read_components(fit: Fit, requested: Sequence[str] | None) -> LogComponents:
    source = get_source(fit)
    stored = source.compute_log_priors()
    if not stored or not source.likelihood_names:
        raise ModelError(
            f"Power-scaling needs the log {'likelihood' if stored else 'prior'} of each draw, and this fit has "
            "neither that nor a model.",
            Advice("Save the groups `log_prior` and `log_likelihood` with the draws."),
            ATTACH_MODEL,
        )
    priors, unclassified = {}, []
    for name, density in stored.items():
        values = fit[name].reshape(len(density), -1) if name in fit and name != "lprior" else None
        prior = Prior(get_display_name(name), density, values)
        priors[prior.name] = split = _split_quadratic_prior(prior)
        is_total = values is not None and not prior.is_elementwise
        if is_total and (not split.is_elementwise or _is_standard_normal(split)):
            unclassified.append(prior.name)
    if requested is not None or fit.top_level_names is not None:
        scaled = validate_choices(requested, list(priors)) or list(
            map(get_display_name, fit.top_level_names or ())
        )
        unclassified = []
    else:
        scaled = [name for name in priors if name in unclassified or not _is_random_effect(priors[name])]
    unscaled = [name for name in priors if name not in scaled]
    likelihood = source.compute_total_log_likelihood()
    return LogComponents([priors[name] for name in scaled], likelihood, unscaled, tuple(unclassified))


def _split_quadratic_prior(prior: Prior) -> Prior:
    """Return `prior` with one term for each element, if its stored total is exactly a sum of quadratics in them.

    That holds for normal, half-normal, exponential and uniform priors. The terms lack their constants.
    """
    values, density = prior.values, prior.log_density
    if values is None or density.shape[1] != 1 or not np.isfinite(density).all():
        return prior
    if not 1 < values.shape[1] <= min(_MAX_SPLIT_ELEMENTS, len(values) // 8):
        return prior
    z, centred = standardise_columns(values), density[:, 0] - density[0, 0]
    basis = np.stack([z, z**2], axis=1) - np.stack([z[0], z[0] ** 2])
    coefficients = np.linalg.lstsq(basis.reshape(len(values), -1), centred)[0]
    terms = (basis * coefficients.reshape(2, -1)).sum(axis=1)
    is_exact = np.abs(terms.sum(axis=1) - centred).max() <= 1e-7 * np.ptp(centred)
    return replace(prior, log_density=terms) if is_exact else prior


def _is_standard_normal(prior: Prior) -> bool:
    return prior.values is not None and np.ptp(prior.log_density[:, 0] + prior.values[:, 0] ** 2 / 2) < 1e-4


def _is_random_effect(prior: Prior) -> bool:
    """Return whether a stored log prior depends on other parameters, or is named like a non-centred vector."""
    if prior.values is None or not prior.is_elementwise:
        return False
    if _is_standard_normal(prior):
        return prior.values.shape[1] > 1 and bool(_NON_CENTRED_NAME.search(prior.name.lower()))
    # Along the sorted values, only a function of those values has a total variation of a few times its range.
    density = prior.log_density[np.argsort(prior.values[:, 0]), 0]
    return bool(np.abs(np.diff(density)).sum() > 6 * np.ptp(density))


def validate_choices(
    requested: str | Sequence[str] | None, choices: list[str], argument: str = "priors"
) -> list[str]:
    """Return the distinct `requested` names, or [] for None. Raise `OptionError` unless all are among `choices`."""
    if requested is None:
        return []
    names = [requested] if isinstance(requested, str) else list(dict.fromkeys(requested))
    unknown = [name for name in names if name not in choices]
    if unknown or not names:
        problem = f"names {unknown[0]!r}" if unknown else "is empty"
        raise OptionError(f"`{argument}` {problem}; choose from {', '.join(choices[:30])}.")
    return names


def standardise_columns(values: np.ndarray) -> np.ndarray:
    """Return the columns of `values` with mean 0 and sd 1; those that are constant or not finite become 0."""
    with np.errstate(all="ignore"):
        centred = values - values.mean(axis=0)
        sd = np.sqrt(np.einsum("sq,sq->q", centred, centred) / len(values))
        centred /= sd
    centred[:, ~(np.isfinite(sd) & (sd > 0))] = 0
    return centred
