"""Finds the elements of the random effects that belong to one held-out group, whatever their parameterisation.

Each term of the log posterior gets a multiplier: that of its group, or a random one if it belongs to none. An element
belongs to a group if the multipliers scale its gradient by exactly that group's. So the cost does not grow with the
number of groups.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bayesvet.distributions.array_supports import RealVectors
from bayesvet.distributions.serial.autoregression import Autoregression
from bayesvet.distributions.supports import Interval
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.passes.weighted_sums import sum_weighted
from bayesvet.models.evaluation import count_draws, get_input_values
from bayesvet.models.model import Draws, Model
from bayesvet.models.variables import Parameter

SHARED, ABSENT = -1, -2  # in place of a group: a term that is in no group; one that is not in the posterior
_TOLERANCE = 1e-9


@dataclass
class _MarkedSum:
    """A sum of terms, `plain` and with the multipliers 1 + (group + 1) / (`group_count` + 1)."""

    group_count: int
    plain: Node
    marked: Node

    def add_term(self, term: Node, groups: np.ndarray | int) -> _MarkedSum:
        groups = np.broadcast_to(groups, term.shape)
        shared = np.random.default_rng(term.size).uniform(3, 4, term.shape)
        multipliers = np.where(groups >= 0, 1 + (groups + 1) / (self.group_count + 1), shared)
        is_present = 1.0 * (groups != ABSENT)
        plain, marked = sum_weighted(term, is_present), sum_weighted(term, is_present * multipliers)
        return _MarkedSum(self.group_count, self.plain + plain, self.marked + marked)

    def find_owners(self, node: Node, values: dict[Node, np.ndarray], draw_count: int) -> np.ndarray:
        """Return the only group whose terms use each element of `node`, at all `values`; else `SHARED` or `ABSENT`."""
        gradients = [gradient(total, [node])[0] for total in (self.plain, self.marked)]
        plain, marked = evaluate_batch(gradients, values, draw_count)
        with np.errstate(all="ignore"):
            codes = np.rint(
                np.nan_to_num((marked[0] / plain[0] - 1) * (self.group_count + 1) - 1, nan=SHARED)
            )
            errors = np.abs(marked / plain - 1 - (codes + 1) / (self.group_count + 1))
        is_owned = (errors < _TOLERANCE).all(axis=0) & (codes >= 0) & (codes < self.group_count)
        is_unused = ~(plain.any(axis=0) | marked.any(axis=0))
        return np.where(is_owned, codes, np.where(is_unused, ABSENT, SHARED)).astype(np.intp)


def find_group_effects(
    model: Model, terms: Iterable[tuple[Node, np.ndarray | int]], group_count: int, draws: Draws
) -> dict[str, np.ndarray]:
    """Return, by parameter name, the group of each term of its prior, or a negative code.

    `terms` are those of the likelihood, each with the group of its elements. Given all other elements, those of a
    group have exactly their prior terms as their density once that group is held out. A few `draws` suffice.
    """
    total = _MarkedSum(group_count, as_node(0.0), as_node(0.0))
    for term, groups in [*terms, *((factor.log_density, SHARED) for factor in model.factors.values())]:
        total = total.add_term(term, groups)
    values, count, result = get_input_values(model, draws), count_draws(draws), {}
    for name, parameter in reversed(model.parameters.items()):  # a parameter follows those of its prior
        groups = np.full(parameter.log_prior.shape, SHARED)
        if _is_integrable(parameter) and not model.metadata.parameters[name].is_top_level:
            groups = _reduce_owners(parameter, total.find_owners(parameter.node, values, count))
            # The prior may tie a group's elements to others, as that of a process does.
            owners = total.add_term(parameter.log_prior, groups).find_owners(parameter.node, values, count)
            groups = np.where(
                np.isin(groups, groups[_reduce_owners(parameter, owners) != groups]), SHARED, groups
            )
            if (groups >= 0).any():
                result[name] = groups
        total = total.add_term(parameter.log_prior, groups)
    return result


def _is_integrable(parameter: Parameter) -> bool:
    prior = parameter.prior
    has_density = isinstance(prior.support, Interval) or type(prior.support) is RealVectors
    return has_density and prior.proper and prior.normalised and parameter.log_prior.ndim > 0


def _reduce_owners(parameter: Parameter, owners: np.ndarray) -> np.ndarray:
    """Return the group of each term of the prior, from the `owners` of the elements of `parameter`."""
    if isinstance(parameter.prior, Autoregression):  # a missing time belongs with the time before it
        owners = owners[np.maximum.accumulate(np.arange(len(owners)) * (owners != ABSENT))]
    events = owners.reshape(*parameter.log_prior.shape, -1)
    groups = events.max(axis=-1)
    is_owned = ((events == groups[..., None]) | (events == ABSENT)).all(axis=-1) & (groups >= 0)
    return np.where(is_owned, groups, SHARED)
