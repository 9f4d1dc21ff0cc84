"""Instruction selection for elementwise operations, accumulations and dense linear algebra."""

from collections.abc import Callable
from dataclasses import replace

from bayesvet.compiler import elementary_math, vector_math
from bayesvet.compiler.ir import FLOAT, FunctionBuilder, Vector
from bayesvet.compiler.jit import MachineCode
from bayesvet.compiler.memory import View

_LIBRARY_PREFIX = "bayesvet_"
_INLINED_FUNCTIONS = {"exp", "expm1", "log", "log1p", "expit", "softplus", "logaddexp"}


def _maximum(a: Vector, b: Vector) -> Vector:
    return ((a > b) | (a != a)).select(a, b)


_DIRECT_INSTRUCTIONS: dict[str, Callable[..., Vector]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "negative": lambda x: -x,
    "guarded_multiply": lambda a, b: (a == 0.0).select(0.0, a * b),
    "difference": elementary_math.difference,
    "exp_minus_abs": elementary_math.exp_minus_abs,
    "square": lambda x: x * x,
    "sqrt": lambda x: x.call_intrinsic("sqrt"),
    "absolute": abs,
    "less": lambda a, b: (a < b).select(1.0, 0.0),
    "less_equal": lambda a, b: (a <= b).select(1.0, 0.0),
    "equal": lambda a, b: (a == b).select(1.0, 0.0),
    "where": lambda condition, a, b: (condition != 0.0).select(a, b),
    "maximum": _maximum,
    "minimum": lambda a, b: ((a < b) | (a != a)).select(a, b),
}


def elementwise(name: str, args: list[Vector], is_hot: bool) -> Vector:
    """Emit the operation `name`. Transcendental functions are inlined only in hot code, to limit compile time."""
    if name in _DIRECT_INSTRUCTIONS:
        return _DIRECT_INSTRUCTIONS[name](*args)
    if is_hot and name in _INLINED_FUNCTIONS:
        return vector_math.FUNCTIONS[name](*args)
    return args[0].builder.call(_LIBRARY_PREFIX + name, *args)


def build_library_module(symbol: str, arity: int) -> str:
    builder = FunctionBuilder()
    args = [Vector(builder, FLOAT, f"%x{i}") for i in range(arity)]
    result = vector_math.FUNCTIONS[symbol.removeprefix(_LIBRARY_PREFIX)](*args)
    return builder.format_module(f"{FLOAT} @{symbol}({', '.join(map(str, args))})", str(result))


_library: dict[str, MachineCode] = {}


def compile_library_functions(builder: FunctionBuilder) -> dict[str, int]:
    """Return the address of each function that `code` calls, compiled once per process and never freed."""
    for symbol, arity in builder.callee_arities.items():
        if symbol.startswith(_LIBRARY_PREFIX) and symbol not in _library:
            _library.setdefault(symbol, MachineCode(build_library_module(symbol, arity), symbol))
    return {symbol: _library[symbol].address for symbol in builder.callee_arities if symbol in _library}


def _subtract_dot(initial: Vector, a: View, b: View, start: int | str, stop: int | str) -> Vector:
    """Return `initial` - sum(a[k] b[k]) over start <= k < stop."""
    builder = a.builder
    accumulator = builder.allocate_stack()
    builder.store(initial, accumulator)
    with builder.loop(stop, start) as k:
        builder.store(builder.load(accumulator) - a[k].load() * b[k].load(), accumulator)
    return builder.load(accumulator)


def cholesky(matrix: View, factor: View) -> None:
    """Fill the lower triangle of `factor` with the Cholesky factor of `matrix` (Cholesky-Crout)."""
    builder, size = factor.builder, factor.shape[0]
    with builder.loop(size) as j:
        pivot = _subtract_dot(matrix[j, j].load(), factor[j], factor[j], 0, j)
        inverse_root = 1.0 / pivot.call_intrinsic("sqrt")
        with builder.loop(size, start=j) as i:
            remainder = _subtract_dot(matrix[i, j].load(), factor[i], factor[j], 0, j)
            factor[i, j].store(remainder * inverse_root)


def solve_lower(factor: View, right: View, solution: View, transposed: bool) -> None:
    """Emit forward substitution. L' X = B reduces to it by reversing the rows and columns."""
    builder, size = solution.builder, solution.shape[0]
    if transposed:
        reversal = range(size - 1, -1, -1)
        factor = factor.transpose((1, 0)).slice_axis(reversal, 0).slice_axis(reversal, 1)
        right, solution = right.slice_axis(reversal, 0), solution.slice_axis(reversal, 0)
    with builder.loop(size) as i:
        inverse_pivot = 1.0 / factor[i, i].load()
        with builder.loop(solution.shape[1]) as j:
            remainder = _subtract_dot(right[i, j].load(), factor[i], solution.index_axis(j, axis=1), 0, i)
            solution[i, j].store(remainder * inverse_pivot)


def accumulate(mode: str, target: View, value: Vector) -> None:
    if mode == "set":
        target.store(value)
    elif mode == "sum":
        target.store(target.load() + value)
    elif mode == "max":
        target.store(_maximum(target.load(), value))
    else:
        _update_product(_get_product_state(target), value)


# The state of a sum of logarithms: the mantissa and binary exponent of the running product, the minimum partial
# product, and a flag that becomes NaN if any partial product is not finite.
INITIAL_PRODUCT_STATE = (1.0, 0.0, 1.0, 0.0)


def _get_product_state(base: View) -> list[View]:
    return [replace(base, offset=base.offset + k) for k in range(len(INITIAL_PRODUCT_STATE))]


def _update_product(state: list[View], value: Vector) -> None:
    mantissa, exponent, minimum, nan_flag = state
    product = mantissa.load() * value
    new_mantissa, exponent_increment = elementary_math.split_exponent(product)
    mantissa.store(new_mantissa)
    exponent.store((exponent.load().bitcast() + exponent_increment).bitcast())
    previous = minimum.load()
    minimum.store((product < previous).select(product, previous))
    nan_flag.store(nan_flag.load() + product * 0.0)


def finalise_log_product(base: View) -> Vector:
    mantissa, exponent, minimum, nan_flag = (view.load() for view in _get_product_state(base))
    binary_exponent = elementary_math.integer_to_float(exponent.bitcast())
    result = elementwise("log", [mantissa], is_hot=False) + binary_exponent * 0.6931471805599453 + nan_flag
    return (minimum > 2.3e-308).select(result, float("nan"))
