"""Infers the role of each parameter from the graph of a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from bayesvet.distributions import LKJ, LKJCholesky
from bayesvet.distributions.correlations import SharedCorrelation
from bayesvet.distributions.supports import REAL
from bayesvet.graph.node import Node, find_inputs, sort_nodes
from bayesvet.graph.ops.elementwise import multiply
from bayesvet.graph.ops.scan import RESULT, SCAN
from bayesvet.graph.ops.structure import CONTRACT, TAKE
from bayesvet.graph.traits import Trait
from bayesvet.models.variables import Factor, Observed, Parameter

# An array of this many unscaled standard normal values is a random effect, as are the abilities of a Rasch model.
_MIN_UNSCALED_EFFECT_SIZE = 30


class Role(Enum):
    POPULATION = auto()  # any parameter without one of the other roles
    COEFFICIENTS = auto()  # the vector of fixed effects and cutpoints of a formula
    SCALE = auto()  # sets the spread of other parameters
    CORRELATION = auto()  # a correlation matrix or its Cholesky factor
    GROUP_EFFECT = auto()  # an array of exchangeable random effects
    LATENT_PROCESS = auto()  # an array of dependent values, such as a Gaussian process or a random walk
    BASIS_COEFFICIENTS = auto()  # the penalised coefficients of a formula's smooth or Gaussian process
    SMOOTHING = auto()  # a scale of those coefficients, or of shrunk slopes. It matters only through them.
    LOCAL_SCALE = (
        auto()
    )  # a part of a shrinkage prior whose distribution defines it, and is no further assumption


@dataclass(frozen=True)
class ParameterMetadata:
    """The `role` of a parameter in the model.

    `is_top_level`: its prior is an assumption in its own right, and is not conditional on other parameters.
    `is_non_centred`: it is a standard normal array that stands for a group effect or a latent process.
    `scale_names`: the parameters that set its spread, through its prior or by multiplying it if it is non-centred.
    """

    role: Role
    is_top_level: bool
    is_non_centred: bool = False
    scale_names: tuple[str, ...] = ()


@dataclass
class _LinearUse:
    """How the model uses the linear functions of one array of parameters."""

    multipliers: set[Node] = field(default_factory=set)  # the other parameters that multiply them
    is_in_matrix_product: bool = False
    is_process: bool = False


def infer_roles(
    parameters: Mapping[str, Parameter], observed: Mapping[str, Observed], factors: Mapping[str, Factor]
) -> dict[str, ParameterMetadata]:
    """Return the metadata of each parameter, by name."""
    roots = [node for variable in observed.values() for node in variable.distribution.get_argument_nodes()]
    roots += [node for parameter in parameters.values() for node in parameter.prior.get_argument_nodes()]
    roots += [factor.log_density for factor in factors.values()]
    order = sort_nodes(roots)
    prior_terms = [factor.log_density for factor in factors.values() if factor.is_prior]
    result = {
        name: _classify_parameter(parameter, order, prior_terms) for name, parameter in parameters.items()
    }
    scale_names = {name for metadata in result.values() for name in metadata.scale_names}
    for name, parameter in parameters.items():
        if isinstance(parameter.prior, LKJ | LKJCholesky):
            # A shared correlation is a hierarchical prior. Its hyperprior is uniform, and is integrated out.
            is_top_level = result[name].is_top_level and not isinstance(parameter.prior, SharedCorrelation)
            result[name] = replace(result[name], role=Role.CORRELATION, is_top_level=is_top_level)
        elif result[name].role is Role.POPULATION and name in scale_names:
            result[name] = replace(result[name], role=Role.SCALE)
    return result


def _classify_parameter(
    parameter: Parameter, order: list[Node], prior_terms: list[Node]
) -> ParameterMetadata:
    """Return the metadata of `parameter` as a group effect, a latent process or a population parameter."""
    node, is_standard = parameter.node, _is_standard_normal_array(parameter)
    if not parameter.is_latent and not is_standard:
        is_process = not parameter.prior.proper and _has_difference_prior(node, prior_terms)
        return ParameterMetadata(Role.LATENT_PROCESS if is_process else Role.POPULATION, not is_process)
    use = _trace_linear_use(node, order) if node.shape else _LinearUse()
    if (
        is_standard
        and not use.multipliers
        and (node.size < _MIN_UNSCALED_EFFECT_SIZE or use.is_in_matrix_product)
    ):
        return ParameterMetadata(Role.POPULATION, is_top_level=True)
    form = parameter.prior.hierarchy()
    scales = use.multipliers if is_standard else find_inputs([form.scale] if form else [])
    # A single multivariate normal vector has no replicates that could be groups.
    is_joint = form is not None and form.matrix and node.ndim == 1
    role = Role.LATENT_PROCESS if use.is_process or is_joint else Role.GROUP_EFFECT
    scale_names = tuple(sorted(str(scale.attr) for scale in scales))
    return ParameterMetadata(role if node.shape else Role.POPULATION, False, is_standard, scale_names)


def _is_standard_normal_array(parameter: Parameter) -> bool:
    """Return whether `parameter` has several unbounded elements with location 0 and scale 1."""
    if parameter.is_latent or parameter.node.size < 2 or parameter.prior.support is not REAL:
        return False
    form = parameter.prior.hierarchy()
    if form is None or form.matrix:
        return False
    return not form.loc.value.any() and bool((form.scale.value == 1).all())


def _trace_linear_use(array: Node, order: list[Node]) -> _LinearUse:
    """Follow `array` through the linear operations in `order`, a topological order of the graph."""
    use, linear = _LinearUse(), {array}
    unindexed = {array}  # the linear functions that do not repeat elements, as indexing by group does
    for node in order:
        other_args = [arg for arg in node.args if arg not in linear]
        if len(other_args) == len(node.args):
            continue
        is_unindexed = not unindexed.isdisjoint(node.args)
        if node.op is SCAN:
            _, sequences, _ = node.attr.split_arguments(node.args)
            if unindexed.isdisjoint(sequences):
                continue
            use.is_process = True
        elif node.op is CONTRACT:
            use.is_in_matrix_product = True
            use.is_process |= is_unindexed and any(_is_covariance_factor(arg, array) for arg in other_args)
        elif not (node.op is multiply.op or node.op is RESULT or Trait.LINEAR in node.op.traits):
            continue
        # One element times a column, as in `b[2] * f(x, knot)`, is a coefficient rather than a scaled effect.
        is_coefficient = node.size > 1 and all(arg.size == 1 for arg in node.args if arg in linear)
        if node.op in (SCAN, CONTRACT, multiply.op) and not is_coefficient:
            use.multipliers |= set(find_inputs(other_args)) - {array}
        linear.add(node)
        if is_unindexed and (node.op is not TAKE or node.size <= node.args[0].size):
            unindexed.add(node)
    return use


def _is_covariance_factor(matrix: Node, vector: Node) -> bool:
    """Return whether `matrix` is square for `vector`, and either depends on parameters or is a dense triangle."""
    if vector.ndim != 1 or matrix.shape[-2:] != vector.shape * 2:
        return False
    if not matrix.is_constant:
        return True
    return bool(np.triu(matrix.value, 1).any() != np.tril(matrix.value, -1).any())


def _has_difference_prior(array: Node, prior_terms: list[Node]) -> bool:
    """Return whether a prior factor relates different selections of `array`, as in an intrinsic random walk."""
    selections = [node for node in sort_nodes(prior_terms) if node.op is TAKE and node.args[0] is array]
    return sum(node.size > 1 for node in selections) > 1
