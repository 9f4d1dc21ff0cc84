"""Elementwise operations, each with its NumPy implementation and partial derivatives. Booleans are 1.0 and 0.0."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.errors import ModelError
from bayesvet.graph.node import Node, Op, Shape, as_node, get_scalar_value, make_node
from bayesvet.graph.traits import UNIT_COST, Cost, Trait
from bayesvet.results.remedy import SetOption

_PREDICATE = Trait.PIECEWISE_CONSTANT | Trait.UNIT_INTERVAL
_ELEMENTARY_COST, _LOGISTIC_COST, _SPECIAL_COST = Cost(15, 2), Cost(15, 8), Cost(50, 80)

BROADCAST = Op(
    "broadcast",
    build=lambda node, args: broadcast(args[0], node.shape),
    evaluate=lambda node, x: np.broadcast_to(x, node.shape + x.shape[-1:]),
    pull_back=lambda node, cotangent: [cotangent],
    traits=Trait.MOVES_DATA | Trait.LINEAR,
    cost=Cost(0, 0),
)


def broadcast_shapes(*shapes: Shape) -> Shape:
    distinct = {shape for shape in shapes if shape}
    if len(distinct) <= 1:
        return distinct.pop() if distinct else ()
    try:
        return np.broadcast_shapes(*distinct)
    except ValueError:
        shapes_text = " and ".join(str(shape) for shape in shapes if shape)
        raise ModelError(
            f"The shapes {shapes_text} do not match. Give the arrays equal lengths, or index the shorter one, "
            "as in effect[group]."
        ) from None


def broadcast(x: ArrayLike, shape: Shape) -> Node:
    x = as_node(x)
    if x.shape == shape:
        return x
    if broadcast_shapes(x.shape, shape) != shape:
        raise ModelError(f"Cannot broadcast `{x!r}` from shape {x.shape} to shape {shape}.")
    return make_node(BROADCAST, [strip_broadcast(x)], shape, fold=False)


def strip_broadcast(x: Node) -> Node:
    return x.args[0] if x.op is BROADCAST else x


class Elementwise:
    """Declares an elementwise operation. Calling it builds a node, with broadcasts hoisted out of the operands."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        partials: Callable[..., Sequence[Any]],
        simplify: Callable[..., Node | None] = lambda *args: None,
        traits: Trait = Trait.NONE,
        cost: Cost = UNIT_COST,
    ) -> None:
        self.simplify = simplify

        def evaluate(node: Node, *values: np.ndarray) -> np.ndarray:
            return np.asarray(function(*values), dtype=np.float64)

        self.op = Op(name, lambda node, args: self(*args), evaluate, None, partials, traits, cost)

    def __call__(self, *values: ArrayLike) -> Node:
        nodes = [as_node(value) for value in values]
        shape = broadcast_shapes(*(node.shape for node in nodes))
        args = [strip_broadcast(node) for node in nodes]
        result = self.simplify(*args)
        if result is None:
            result = make_node(self.op, args, broadcast_shapes(*(arg.shape for arg in args)))
        return broadcast(result, shape)


def _import_special(name: str, *leading_args: Any) -> Callable[..., Any]:
    """Return `scipy.special.<name>` with `leading_args` bound, imported on the first call."""

    def call(*values: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(*leading_args, *values)

    return call


# Simplifications must hold for infinities, so x * 0 and x - x are not folded.


def _simplify_add(a: Node, b: Node) -> Node | None:
    if get_scalar_value(a) == 0:
        return b
    return a if get_scalar_value(b) == 0 else None


def _simplify_subtract(a: Node, b: Node) -> Node | None:
    if get_scalar_value(b) == 0:
        return a
    if get_scalar_value(a) == 1 and b.op is expit.op:
        return expit(-b.args[0])
    return -b if get_scalar_value(a) == 0 else None


def _simplify_multiply(a: Node, b: Node) -> Node | None:
    for factor, other in ((a, b), (b, a)):
        if get_scalar_value(factor) in (1, -1):
            return other if get_scalar_value(factor) == 1 else -other
    return square(a) if a is b else None


def _simplify_guarded_multiply(a: Node, b: Node) -> Node | None:
    is_nonzero = a.is_constant and a.value.all()
    return a * b if is_nonzero or (b.is_constant and np.isfinite(b.value).all()) else None


def _simplify_log(x: Node) -> Node | None:
    if x.op is exp.op:
        return x.args[0]
    return -softplus(-x.args[0]) if x.op is expit.op else None


def _simplify_log1p(x: Node) -> Node | None:
    if x.op is negative.op and x.args[0].op is expit.op:
        return -softplus(x.args[0].args[0])
    return softplus(x.args[0]) if x.op is exp.op else None


def _simplify_power(x: Node, y: Node) -> Node | None:
    exponent = get_scalar_value(y)
    if exponent == 0.5:
        return sqrt(x)
    if exponent is None or not exponent.is_integer() or abs(exponent) > 64:
        return None
    if exponent <= 1:
        return 1 / power(x, -exponent) if exponent < 0 else x if exponent else as_node(1.0)
    return x * power(x, exponent - 1) if exponent % 2 else square(power(x, exponent / 2))


def _simplify_where(condition: Node, a: Node, b: Node) -> Node | None:
    if condition.is_constant and condition.value.all():
        return a
    return b if a is b or (condition.is_constant and not condition.value.any()) else None


def _numpy_expit(x: np.ndarray) -> np.ndarray:
    exp_negative = np.exp(-np.abs(x))
    return np.where(x < 0, exp_negative, 1.0) / (1 + exp_negative)


def _numpy_lgamma(x: np.ndarray) -> np.ndarray:
    """Use `math.lgamma` for few distinct values, where importing SciPy would cost more than a fit."""
    values, inverse = np.unique(x, return_inverse=True) if x.shape[-1] == 1 else (x.ravel(), slice(None))
    if values.size > 100_000 or not ((values > 0) & (values < 1e300)).all():
        return np.asarray(_import_special("gammaln")(x))
    return np.fromiter(map(math.lgamma, values.tolist()), float, values.size)[inverse].reshape(x.shape)


def _reject_derivative(out: Node, x: Node) -> NoReturn:
    raise ModelError(
        "The log gamma function can be differentiated three times at most.", SetOption("method", ("nuts",))
    )


def _zero_partials(out: Node, *args: Node) -> list[None]:
    return [None] * len(args)


add = Elementwise("add", np.add, lambda out, a, b: (1, 1), _simplify_add, Trait.LINEAR)
subtract = Elementwise("subtract", np.subtract, lambda out, a, b: (1, -1), _simplify_subtract, Trait.LINEAR)
multiply = Elementwise("multiply", np.multiply, lambda out, a, b: (b, a), _simplify_multiply, Trait.BILINEAR)
divide = Elementwise(
    "divide",
    np.divide,
    lambda out, a, b: (1 / b, -out * (1 / b)),
    lambda a, b: a if get_scalar_value(b) == 1 else None,
)
negative: Elementwise = Elementwise(
    "negative",
    np.negative,
    lambda out, x: (-1,),
    lambda x: x.args[0] if x.op is negative.op else None,
    traits=Trait.LINEAR,
    cost=Cost(0, 1),
)
# a * b, but 0 where a is 0 even if b is NaN or infinite: the chain rule through a `where`.
guarded_multiply = Elementwise(
    "guarded_multiply",
    lambda a, b: np.where(a == 0, 0.0, a * b),
    lambda out, a, b: (b, a),
    _simplify_guarded_multiply,
    traits=Trait.SELECTS,
    cost=Cost(1, 8),
)
square = Elementwise("square", np.square, lambda out, x: (x + x,), traits=Trait.NON_NEGATIVE)
sqrt = Elementwise("sqrt", np.sqrt, lambda out, x: (0.5 / out,), traits=Trait.NON_NEGATIVE)
power: Elementwise = Elementwise(
    "power",
    np.power,
    lambda out, x, y: (guarded_multiply(y, power(x, y - 1)), guarded_multiply(out, log(x))),
    _simplify_power,
    cost=_SPECIAL_COST,
)
absolute = Elementwise(
    "absolute", np.abs, lambda out, x: (less(0, x) - less(x, 0),), traits=Trait.NON_NEGATIVE
)
floor = Elementwise("floor", np.floor, _zero_partials, traits=Trait.PIECEWISE_CONSTANT)

less: Elementwise = Elementwise("less", np.less, _zero_partials, traits=_PREDICATE)
less_equal = Elementwise("less_equal", np.less_equal, _zero_partials, traits=_PREDICATE)
equal = Elementwise("equal", np.equal, _zero_partials, traits=_PREDICATE)
where = Elementwise(
    "where",
    np.where,
    lambda out, condition, a, b: (None, 1 - equal(condition, 0), equal(condition, 0)),
    _simplify_where,
    traits=Trait.SELECTS,
    cost=Cost(1, 2),
)
maximum = Elementwise(
    "maximum", np.maximum, lambda out, a, b: (less_equal(b, a), less(a, b)), traits=Trait.SELECTS
)
minimum = Elementwise(
    "minimum", np.minimum, lambda out, a, b: (less_equal(a, b), less(b, a)), traits=Trait.SELECTS
)

exp = Elementwise("exp", np.exp, lambda out, x: (out,), traits=Trait.NON_NEGATIVE, cost=_ELEMENTARY_COST)
expm1 = Elementwise("expm1", np.expm1, lambda out, x: (exp(x),), cost=_ELEMENTARY_COST)
log: Elementwise = Elementwise("log", np.log, lambda out, x: (1 / x,), _simplify_log, cost=_ELEMENTARY_COST)
log1p = Elementwise("log1p", np.log1p, lambda out, x: (1 / (1 + x),), _simplify_log1p, cost=_ELEMENTARY_COST)
expit: Elementwise = Elementwise(
    "expit", _numpy_expit, lambda out, x: (out * expit(-x),), traits=Trait.UNIT_INTERVAL, cost=_LOGISTIC_COST
)
softplus = Elementwise(
    "softplus",
    lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    lambda out, x: (expit(x),),
    traits=Trait.NON_NEGATIVE,
    cost=_LOGISTIC_COST,
)
exp_minus_abs = Elementwise(  # the common subexpression of softplus, expit and logaddexp
    "exp_minus_abs", lambda x: np.exp(-np.abs(x)), lambda out, x: (out * (less(x, 0) - less(0, x)),)
)
tanh = Elementwise("tanh", np.tanh, lambda out, x: (4 * expit(2 * x) * expit(-2 * x),), cost=_ELEMENTARY_COST)
sin: Elementwise = Elementwise("sin", np.sin, lambda out, x: (cos(x),), cost=_SPECIAL_COST)
cos: Elementwise = Elementwise("cos", np.cos, lambda out, x: (-sin(x),), cost=_SPECIAL_COST)
arctan = Elementwise("arctan", np.arctan, lambda out, x: (1 / (1 + square(x)),))

# Riemannian HMC needs at most three derivatives of lgamma.
lgamma = Elementwise("lgamma", _numpy_lgamma, lambda out, x: (digamma(x),), cost=_SPECIAL_COST)
digamma: Elementwise = Elementwise(
    "digamma", _import_special("digamma"), lambda out, x: (trigamma(x),), cost=_SPECIAL_COST
)
trigamma: Elementwise = Elementwise(
    "trigamma", _import_special("polygamma", 1), lambda out, x: (tetragamma(x),)
)
tetragamma: Elementwise = Elementwise("tetragamma", _import_special("polygamma", 2), _reject_derivative)

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
log_ndtr = Elementwise(
    "log_ndtr",
    _import_special("log_ndtr"),
    lambda out, x: (exp(-0.5 * square(x) - LOG_SQRT_2PI - out),),
    cost=_SPECIAL_COST,
)


logaddexp = Elementwise(
    "logaddexp",
    np.logaddexp,
    lambda out, a, b: (expit(difference(a, b)), expit(-difference(a, b))),
    traits=Trait.SELECTS,
    cost=_LOGISTIC_COST,
)
# a - b, but 0 where both are the same infinity, which keeps the derivative of logaddexp finite there.
difference: Elementwise = Elementwise(
    "difference", lambda a, b: np.where(a == b, 0.0, a - b), lambda out, a, b: (1, -1)
)


def xlogy(x: ArrayLike, y: ArrayLike) -> Node:
    """Return x log y, defined as 0 where x is 0."""
    return guarded_multiply(x, log(y))


def xlog1py(x: ArrayLike, y: ArrayLike) -> Node:
    return guarded_multiply(x, log1p(y))
