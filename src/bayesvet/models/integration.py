"""Expectations over latent scalars in each draw: in closed form where the graph allows, and else by quadrature."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayesvet.compiler.ir import LANES
from bayesvet.distributions import Distribution, Normal, StudentT
from bayesvet.errors import InferenceError
from bayesvet.graph.node import Node, as_node, find_dependents, find_inputs, sort_nodes, substitute, variable
from bayesvet.graph.ops import elementwise as e
from bayesvet.models.evaluation import BLOCK_ELEMENTS, GraphFunction
from bayesvet.runtime.threads import share_thread_pool, split_row_blocks

MAX_QUADRATURE_DIMENSION = 2
SOBOL_POINT_COUNT = 1024
_TYPICAL_NODE_COUNT = 30
_MAX_ABSCISSA = 37  # The normal density underflows beyond it.
_TAIL_TOLERANCE = 1e-11
_STEP_TOLERANCE = 1e-5  # between two step sizes. Halving the step squares the error of an analytic integrand.
_KINK_TOLERANCE = 2e-4  # at the smallest step, for a link that is cut off at the bound of the mean
_NEGLIGIBLE_FRACTION = 1e-3  # of an outer integral. A smaller inner one needs less relative accuracy.
_MIN_STEP = 2.0**-7
_PILOT_DRAW_COUNT = 16

type _Values = dict[Node, np.ndarray]


class UndefinedMeanError(InferenceError):
    """An expectation is infinite or undefined."""


@dataclass(frozen=True)
class Latent:
    """The scalar input `node`, with the symmetric distribution `standard`. With None, it has Lebesgue measure."""

    node: Node
    standard: Distribution | None


@dataclass(frozen=True)
class Integral:
    """The integral of `integrand` over the real scalars `abscissae`. It diverges if one of `limits` is infinite."""

    integrand: Node
    abscissae: tuple[Node, ...] = ()
    limits: tuple[Node, ...] = ()


class _Dependence:
    """The algebraic form of the graph `root` in its scalar input `x`."""

    def __init__(self, root: Node, x: Node) -> None:
        self.x, self.dependents = x, find_dependents(sort_nodes([root]), [x])

    def split_affine(self, node: Node) -> tuple[Node, Node] | None:
        """Return a and b if `node` is a + b x."""
        if node not in self.dependents:
            return node, as_node(0.0)
        if node is self.x:
            return as_node(0.0), as_node(1.0)
        if not self._is_linear(node):
            return None
        forms = [self.split_affine(arg) for arg in node.args]
        pairs = [form for form in forms if form is not None]
        if len(pairs) < len(forms):
            return None
        is_product = node.op in (e.multiply.op, e.divide.op)
        if is_product and any(arg is self.x for arg in node.args):  # The graph does not fold 0 * factor.
            return e.broadcast(0.0, node.shape), substitute([node], {self.x: as_node(1.0)})[0]
        slopes = [
            slope if arg in self.dependents or not (is_product or self._is_condition(node, index)) else arg
            for index, (arg, (_, slope)) in enumerate(zip(node.args, pairs, strict=True))
        ]
        return node.with_args([intercept for intercept, _ in pairs]), node.with_args(slopes)

    def find_log_slope(self, node: Node) -> Node | None:
        """Return b if `node` is a exp(b x)."""
        if node not in self.dependents:
            return as_node(0.0)
        if node.op is e.exp.op:
            return None if (form := self.split_affine(node.args[0])) is None else form[1]
        powers = {e.multiply.op: (1, 1), e.divide.op: (1, -1), e.square.op: (2,)}.get(node.op, ())
        slopes = [slope for arg in node.args if powers and (slope := self.find_log_slope(arg)) is not None]
        if not powers or len(slopes) < len(powers):
            return None
        return sum((power * slope for power, slope in zip(powers, slopes, strict=True)), as_node(0.0))

    def find_expectation(self, node: Node, is_normal: bool) -> Node | None:
        """Return the mean of `node` over a symmetric, or a standard normal, x. None if there is no closed form."""
        if (form := self.split_affine(node)) is not None:
            return e.broadcast(form[0], node.shape)
        if self._is_linear(node):
            means = [mean for arg in node.args if (mean := self.find_expectation(arg, is_normal)) is not None]
            return node.with_args(means) if len(means) == len(node.args) else None
        if is_normal and (slope := self.find_log_slope(node)) is not None:
            return substitute([node], {self.x: as_node(0.0)})[0] * e.exp(0.5 * e.square(slope))
        if is_normal and node.op is e.square.op and (form := self.split_affine(node.args[0])) is not None:
            return e.square(form[0]) + e.square(form[1])
        return None

    def has_pole(self) -> bool:
        """Return whether the graph divides by a + b x, or by its square."""
        divisors = (node.args[1] for node in self.dependents if node.op is e.divide.op)
        bases = (node.args[0] if node.op is e.square.op else node for node in divisors)
        return any(node in self.dependents and self.split_affine(node) is not None for node in bases)

    def _is_linear(self, node: Node) -> bool:
        """Return whether `node` is an affine function of those of its arguments that depend on x."""
        is_dependent = [arg in self.dependents for arg in node.args]
        return (
            node.op in (e.add.op, e.subtract.op, e.negative.op, e.BROADCAST)
            or (node.op is e.multiply.op and not all(is_dependent))
            or (node.op is e.divide.op and not is_dependent[1])
            or (node.op is e.where.op and not is_dependent[0])
        )

    @staticmethod
    def _is_condition(node: Node, index: int) -> bool:
        return node.op is e.where.op and index == 0


def is_affine(function: Callable[[Node], Node]) -> bool:
    output = function(x := variable("x"))
    return _Dependence(output, x).split_affine(output) is not None


def build_integral(value: Node, latents: Sequence[Latent]) -> Integral:
    """Return the expectation of `value` over the independent `latents`, without those that have a closed form."""
    remaining = []
    for latent in latents:
        is_normal = isinstance(latent.standard, Normal)
        dependence = _Dependence(value, latent.node)
        if (mean := dependence.find_expectation(value, is_normal)) is None:
            if latent.standard is not None and dependence.has_pole():
                raise UndefinedMeanError("It is the mean of the reciprocal of a variable that can be 0.")
            remaining.append(latent)
        else:
            value = mean
    centre = {latent.node: as_node(0.0) for latent in remaining}
    limits = [
        substitute([value], centre | {latent.node: as_node(sign * extreme)})[0]
        for latent in remaining
        if latent.standard is not None
        for extreme in [1e12 if isinstance(latent.standard, StudentT) else 30.0]
        for sign in (-1, 1)
    ]
    for latent in remaining:
        t, standard = latent.node, latent.standard
        if isinstance(standard, Normal):
            value = value * e.exp(standard.log_density(t))
        elif standard is not None:  # With x = sinh t, polynomial tails decay exponentially.
            x, derivative = evaluate_sinh(t)
            value = e.guarded_multiply(
                e.exp(standard.log_density(x)) * derivative, substitute([value], {t: x})[0]
            )
    return Integral(value, tuple(latent.node for latent in remaining), tuple(limits))


def evaluate_sinh(t: Node) -> tuple[Node, Node]:
    """Return sinh t and its derivative."""
    return 0.5 * (e.exp(t) - e.exp(-t)), 0.5 * (e.exp(t) + e.exp(-t))


def evaluate_integral(integral: Integral, values: _Values, draw_count: int) -> np.ndarray:
    """Return `integral` as (draw, ...), for the `values` (draw, ...) of its other inputs.

    Raise `UndefinedMeanError` if it diverges.
    """
    integrand, abscissae = integral.integrand, integral.abscissae
    function = GraphFunction([integrand], draw_count * _TYPICAL_NODE_COUNT ** len(abscissae))
    inputs = [node for node in find_inputs([integrand, *integral.limits]) if node in values]

    def integrate_draws(draws: slice) -> np.ndarray:
        selected, count = {node: values[node][draws] for node in inputs}, len(range(draw_count)[draws])

        def evaluate_point(point: Sequence[float]) -> np.ndarray:
            position = {node: np.full(count, t) for node, t in zip(abscissae, point, strict=True)}
            return function(selected | position, count)[0]

        if len(abscissae) > MAX_QUADRATURE_DIMENSION:
            return _integrate_by_sobol(evaluate_point, len(abscissae))
        return _integrate_by_trapezoids(evaluate_point, len(abscissae))

    result = np.empty((draw_count, *integrand.shape))
    batch_size = LANES * sum(node.size for node in [integrand, *inputs])
    with share_thread_pool(), np.errstate(all="ignore"):
        if abscissae:  # A few draws reveal most divergent integrals, at a fraction of the cost.
            pilot = slice(0, draw_count, math.ceil(draw_count / _PILOT_DRAW_COUNT))
            count = len(range(draw_count)[pilot])
            limits = GraphFunction(integral.limits, count)(
                {node: values[node][pilot] for node in inputs}, count
            )
            if any(np.isinf(limit).any() for limit in limits):
                raise UndefinedMeanError(
                    "It grows faster in the tails than their probability falls, as the exponential of a Student t "
                    "error or group effect does."
                )
            integrate_draws(pilot)
        for batches in split_row_blocks(math.ceil(draw_count / LANES), batch_size, 2 * BLOCK_ELEMENTS):
            draws = slice(batches.start * LANES, batches.stop * LANES)
            result[draws] = integrate_draws(draws)
    return result


def _integrate_by_trapezoids(
    evaluate: Callable[[Sequence[float]], np.ndarray],
    dimension: int,
    outer_point: tuple[float, ...] = (),
    outer_magnitude: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Integrate over the coordinates after `outer_point`, by nested trapezoidal rules.

    For an analytic integrand the error falls exponentially with the number of nodes (Trefethen and Weideman 2014,
    SIAM Review 56, 385-458). The range grows until the tails are negligible, and then the step is halved until
    every element has converged, relative to its integral of absolute values or to `outer_magnitude`.
    """
    if len(outer_point) == dimension:
        return evaluate(outer_point)
    total = _integrate_by_trapezoids(evaluate, dimension, (*outer_point, 0.0), outer_magnitude)
    magnitude = np.abs(total) + outer_magnitude

    def evaluate_node(t: float) -> np.ndarray:
        value = _integrate_by_trapezoids(
            evaluate, dimension, (*outer_point, t), _NEGLIGIBLE_FRACTION * magnitude
        )
        if not np.isfinite(value).all():
            raise UndefinedMeanError("The integrand is not finite.")
        return value

    ends = []
    for sign in (-1, 1):
        for distance in range(1, _MAX_ABSCISSA + 1):
            value = evaluate_node(sign * distance)
            total, magnitude = total + value, magnitude + np.abs(value)
            if distance >= 3 and np.all(np.abs(value) <= _TAIL_TOLERANCE * magnitude):
                break
        else:
            raise UndefinedMeanError("The tails of its distribution are too heavy.")
        ends.append(sign * distance)
    step = 1.0
    while step > _MIN_STEP:
        midpoints = step * sum(map(evaluate_node, np.arange(ends[0] + step / 2, ends[1], step).tolist()))
        change, total, step = np.abs(midpoints - total) / 2, (total + midpoints) / 2, step / 2
        if np.all(change <= _STEP_TOLERANCE * magnitude):
            return total
    if np.all(change <= _KINK_TOLERANCE * magnitude):
        return total
    raise UndefinedMeanError("The integral does not converge, as at a pole.")


def _integrate_by_sobol(evaluate: Callable[[Sequence[float]], np.ndarray], dimension: int) -> np.ndarray:
    """Integrate by quasi-Monte Carlo, with antithetic pairs of standard normal points as the proposal."""
    from scipy.stats import norm, qmc

    points = norm.ppf(qmc.Sobol(dimension, rng=0).random(SOBOL_POINT_COUNT // 2))
    points = np.concatenate([points, -points])
    weights = np.exp(-norm.logpdf(points).sum(axis=1)) / len(points)
    return np.asarray(sum(weight * evaluate(point) for point, weight in zip(points, weights, strict=True)))
