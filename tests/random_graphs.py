"""Random NumPy programs that run both on arrays and on graph nodes, so that NumPy itself is the reference."""

import numpy as np
import scipy.linalg
import scipy.special

from bayesvet.graph.node import Node
from bayesvet.graph.ops import functions, linalg, scan

UNARY_FUNCTIONS = [
    np.tanh,
    np.sin,
    np.cos,
    np.arctan,
    np.negative,
    scipy.special.expit,
    lambda x: np.exp(np.sin(x)),
    lambda x: np.expm1(np.tanh(x)),
    lambda x: np.log(1 + x**2),
    lambda x: np.log1p(x * x),
    lambda x: np.sqrt(x**2 + 0.5),
    lambda x: (1.5 + np.sin(x)) ** 1.7,
    lambda x: scipy.special.gammaln(2 + np.sin(x)),
    lambda x: scipy.special.log_ndtr(np.sin(x)),
    lambda x: np.where(x > 0.123, np.log(x), x),
    lambda x: np.abs(x - 0.321),
]
BINARY_FUNCTIONS = [
    np.add,
    np.subtract,
    np.multiply,
    np.logaddexp,
    lambda a, b: a / (2 + np.cos(b)),
    lambda a, b: np.maximum(a, b + 0.0123),
    lambda a, b: np.minimum(a, b + 0.0123),
]


def _scan(step, carry, xs):
    if isinstance(xs, Node):
        return scan.scan(step, carry, xs)
    outputs = []
    for x in xs:
        carry, output = step(carry, x)
        outputs.append(output)
    return np.array(outputs)


def _run_recurrence(x, weight):
    def step(carry, item):
        return (np.tanh(carry[0] * weight + item), carry[1] * 0.5 + np.sum(item)), carry[0] + carry[1]

    return _scan(step, (np.zeros(x.shape[1:]), weight), x)


def _run_nested_recurrence(x, weight):
    def outer(carry, row):
        inner = _scan(lambda level, item: (np.sin(level * carry + item) * weight, level + item), carry, row)
        return np.tanh(np.sum(inner)), inner

    return _scan(outer, weight, x)


def _run_indexed_recurrence(x, index):
    def step(carry, i):
        return np.sin(carry + carry[i]), carry[i] * x[i]

    return (scan.scan if isinstance(x, Node) else _scan)(step, x, index)


def _solve_general(x, use_solve):
    matrix = np.sin(x) @ np.cos(x).T / x.shape[1] + 2 * len(x) * np.eye(len(x))[::-1]
    sign, log_determinant = np.linalg.slogdet(matrix)
    return np.linalg.solve(matrix, x) if use_solve else sign * log_determinant * x


def _assign_items(x, key):
    modified = x.copy()
    modified[key] = np.cos(modified[key]) * np.sum(np.sin(x))
    return modified + 0


def _solve_triangular(x, lower):
    factor = np.linalg.cholesky(x @ x.T + np.eye(len(x)))
    solve = linalg.solve_triangular if isinstance(x, Node) else scipy.linalg.solve_triangular
    return solve(factor if lower else factor.T, x, lower=lower)


def _draw_index(rng, shape):
    def draw_item(length):
        options = [slice(None), slice(1, None), slice(None, None, -1), slice(None, None, 2)]
        if length:
            options += [
                int(rng.integers(-length, length)),
                rng.integers(0, length, 3),
                rng.random(length) < 0.6,
            ]
        return options[rng.integers(len(options))]

    key = [draw_item(length) for length in shape[: rng.integers(1, len(shape) + 1)]]
    if rng.random() < 0.2:
        key.insert(rng.integers(len(key) + 1), None)
    return tuple(key)


def _draw_operation(rng, a, b):
    """Return a random binary function that suits the shapes of the arrays `a` and `b`."""
    choice = rng.integers(19)
    axis = int(rng.integers(a.ndim)) if a.ndim else None
    flag = bool(rng.integers(2))
    if choice < 2 or (not a.ndim and choice > 4):
        function = UNARY_FUNCTIONS[rng.integers(len(UNARY_FUNCTIONS))]
        return lambda a, b: function(a)
    if choice < 4:
        return BINARY_FUNCTIONS[rng.integers(len(BINARY_FUNCTIONS))]
    if choice == 4:
        data = rng.normal(size=(*rng.choice([1, 2, 50], rng.integers(2)), *a.shape))
        return lambda a, b: a * data
    if choice == 5:
        key = _draw_index(rng, a.shape)
        return lambda a, b: a[key]
    if choice == 6:
        reduce = [np.sum, np.sum, np.max, np.min][rng.integers(4)]
        axes = None if rng.random() < 0.3 else axis
        jitter = 0.01 * rng.normal(size=a.shape)
        return lambda a, b: reduce(a + jitter, axis=axes, keepdims=flag)
    if choice == 7:
        data = rng.normal(size=(rng.choice([1, 3, 45]), a.shape[max(a.ndim - 2, 0)]))
        return (lambda a, b: data @ a) if flag else (lambda a, b: a @ b)
    if choice == 8:
        order = rng.permutation(a.ndim).tolist()
        return lambda a, b: a.transpose(order)
    if choice == 9:
        shape = [(a.size,), a.shape[::-1], (*a.shape, 1)][rng.integers(3)]
        return lambda a, b: a.reshape(shape)
    if choice == 10:
        combine = np.stack if flag else np.concatenate
        return lambda a, b: combine([a, np.sin(a), np.ones(a.shape)], axis=axis)
    if choice == 11:
        return lambda a, b: (functions if isinstance(a, Node) else scipy.special).logsumexp(a, axis=axis)
    if choice == 12:
        return (
            (lambda a, b: np.cumsum(a, axis=axis))
            if flag
            else (lambda a, b: _run_recurrence(a, np.tanh(np.sum(b))))
        )
    if choice == 13:
        index = rng.integers(0, max(len(a), 1), (60,) if flag else (2, 3))
        return lambda a, b: a[index]
    if choice == 14 and a.ndim > 1 and a.size:
        return lambda a, b: _run_nested_recurrence(a, 0.5 * np.tanh(np.sum(b)))
    if choice == 15 and a.size:
        index = rng.integers(0, len(a), rng.choice([1, 4]))
        return lambda a, b: _run_indexed_recurrence(a, index)
    if choice == 16 and a.ndim == 2 and a.size and len(a) < 6:
        return lambda a, b: _solve_general(a, flag)
    if choice == 17:
        key = _draw_index(rng, a.shape)
        return lambda a, b: _assign_items(a, key)
    return lambda a, b: _solve_triangular(np.tanh(a), flag) if a.ndim == 2 and 0 < len(a) < 6 else a


def generate_program(seed, steps=10):
    """Return random input arrays, and a function of them that returns a scalar and an array."""
    rng = np.random.default_rng(seed)
    lengths = [0, 1, 2, 3, 3, 4, 4, 45]
    inputs = [rng.normal(size=rng.choice(lengths, rng.integers(3))) for _ in range(3)]
    values, program = list(inputs), []
    while len(program) < steps:
        i, j = len(values) - 1 - min(rng.geometric(0.5) - 1, len(values) - 1), rng.integers(len(values))
        step = _draw_operation(rng, values[i], values[j])
        try:
            with np.errstate(all="ignore"):
                result = np.asarray(step(values[i], values[j]))
        except ValueError, IndexError:
            continue
        is_small = result.size < 3000 and result.ndim < 5 and np.all(np.abs(result) < 100)
        if is_small and (values[i].size or result.shape[1:] == values[i].shape[1:]):
            values.append(result)
            program.append((step, i, j))

    def run(*inputs):
        values = list(inputs)
        with np.errstate(all="ignore"):
            for step, i, j in program:
                value = step(values[i], values[j])
                values.append(value if isinstance(value, Node) else np.asarray(value))
        return sum(np.sum(np.sin(value)) for value in values[-4:]), values[-1]

    return inputs, run
