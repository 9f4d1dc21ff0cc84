"""The vector functions against mpmath, NumPy and SciPy, with and without fused multiply-add."""

import ctypes
import itertools
import math
import subprocess
import sys
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, strategies as st

from bayesvet.compiler import coefficients, elementary_math, jit
from bayesvet.compiler.ir import FLOAT, LANES, FunctionBuilder
from bayesvet.compiler.special_math import MAX_ANGLE
from bayesvet.compiler.vector_math import FUNCTIONS
from bayesvet.graph.ops import elementwise

TINY, HUGE = 5e-324, sys.float_info.max
BINARY_FUNCTIONS = ("logaddexp", "difference", "power")
GAMMA_FUNCTIONS = ("lgamma", "digamma", "trigamma", "tetragamma")


def build_module(function, arity):
    builder = FunctionBuilder()
    with builder.loop("%count") as i:
        *inputs, output = (
            builder.emit_pure(f"getelementptr {FLOAT}, ptr %p{j}, i64 {i}") for j in range(arity + 1)
        )
        builder.store(function(*map(builder.load, inputs)), output)
    return builder.format_module(f"void @f(i64 %count, {', '.join(f'ptr %p{j}' for j in range(arity + 1))})")


@cache
def compile_function(function, arity, fused):
    ir = build_module(function, arity)
    return jit.MachineCode(ir if fused else ir.replace(" contract", ""), "f")


def run_compiled(function, *args, fused=True):
    size = np.size(args[0])
    count = math.ceil(size / LANES)
    arrays = [np.resize(np.asarray(arg, dtype=float), count * LANES) for arg in (*args, 0)]
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(arrays))
    signature(compile_function(function, len(args), fused).address)(count, *(a.ctypes.data for a in arrays))
    return arrays[-1][:size]


def exact_log_ndtr(x):
    if abs(x) > 1e10:  # the next term of the asymptotic series is under 1e-40 of the whole
        return -x * x / 2 - mp.log(-x * mp.sqrt(2 * mp.pi)) if x < 0 else mp.mpf(0)
    return mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x))


def exact_softplus(x):
    return max(x, 0) + mp.log1p(mp.exp(-abs(x)))


# name: (exact function, tolerance in ulp, intervals). Each tolerance allows for the roundings of its formula.
CASES = {
    "exp": (mp.exp, 2, [(-746, 710), (-2, 2), (-746, -705), (709, 710)]),
    "expm1": (mp.expm1, 3, [(-45, 45), (-1, 1), (700, 710)]),
    "log": (mp.log, 2, [(0.5, 2), (0, 20), (1 - 1e-9, 1 + 1e-9), (0, 1e-307)]),
    "log1p": (mp.log1p, 2, [(-1, 2), (-1, -1 + 1e-12), (0, 1e17), (0, HUGE)]),
    "expit": (lambda x: 1 / (1 + mp.exp(-x)), 4, [(-746, 40), (-5, 5)]),
    "softplus": (exact_softplus, 4, [(-746, 40), (-5, 5)]),
    "tanh": (mp.tanh, 4, [(-20, 20), (-1, 1)]),
    "sin": (mp.sin, 3, [(-7, 7), (-1e8, 1e8), (-MAX_ANGLE, MAX_ANGLE)]),
    "cos": (mp.cos, 3, [(-7, 7), (-1e8, 1e8), (-MAX_ANGLE, MAX_ANGLE)]),
    "arctan": (mp.atan, 3, [(-3, 3), (0.4, 0.6), (-50, 50)]),
    "floor": (mp.floor, 0, [(-5, 5), (-1e16, 1e16)]),
    "lgamma": (mp.loggamma, 4, [(0, 1), (1, 5), (5, 12), (0, 1000)]),
    "digamma": (mp.digamma, 4, [(0, 1), (1, 5), (5, 12), (0, 1000)]),
    "trigamma": (lambda x: mp.psi(1, x), 4, [(0, 5), (0, 100)]),
    "tetragamma": (lambda x: mp.psi(2, x), 6, [(0, 5), (0, 100)]),
    "log_ndtr": (exact_log_ndtr, 6, [(-40, 40), (-3, 3), (36, 39)]),
}


def is_in_domain(name, x):
    if name in ("sin", "cos"):
        return np.abs(x) <= MAX_ANGLE
    return x > (0 if name in ("log", *GAMMA_FUNCTIONS) else -1 if name == "log1p" else -np.inf)


def measure_max_ulp_error(name, exact, *args):
    """Return the largest error in ulp of the exact value, with and without fused multiply-add."""
    results = np.transpose([run_compiled(FUNCTIONS[name], *args, fused=fused) for fused in (True, False)])
    errors = []
    with mp.workprec(100):
        for values, *point in zip(results, *args, strict=True):
            expected = exact(*map(mp.mpf, point))
            if np.isinf(float(expected)):
                errors += [0 if value == float(expected) else np.inf for value in values]
            else:
                unit = np.spacing(min(abs(float(expected)), 1e308))
                errors += [float(abs(value - expected) / unit) for value in values]
    return np.max(errors)


def sample_arguments(name, count):
    rng = np.random.default_rng(0)
    magnitudes = np.concatenate(
        [2 ** rng.uniform(-1074, 1024, count // 2), 2 ** rng.uniform(-60, 60, count // 2)]
    )
    x = np.concatenate([magnitudes, -magnitudes, *(rng.uniform(*bounds, count) for bounds in CASES[name][2])])
    return x[is_in_domain(name, x)]


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_is_within_a_few_ulp_of_mpmath(name, count):
    exact, tolerance, _ = CASES[name]
    assert measure_max_ulp_error(name, exact, sample_arguments(name, count)) <= tolerance


@pytest.mark.parametrize("name", CASES)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=LANES))
def test_is_accurate_for_any_double(name, values):
    exact, tolerance, _ = CASES[name]
    x = np.array([1.0, *values])
    assert measure_max_ulp_error(name, exact, x[is_in_domain(name, x)]) <= tolerance


@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("sin", np.pi * np.array([1, 2, 113, 33215, 2**24, 3**20, 3**29])),
        ("cos", np.pi / 2 * np.array([1, 3, 29, 2**25 - 1, 3**20, 3**30])),
        ("lgamma", [1, 2, 5]),
        ("digamma", [1, 1.4616321449683623, 5]),
        ("log", [2**-1022, 0.5**0.5, 1, 2**0.5]),
        ("floor", [-(2.0**52), -1, -0.5, 0, 0.5, 1, 2.0**51, 2.0**52]),
        ("exp", [np.log(HUGE), np.log(2**-1022), np.log(TINY)]),
    ],
)
def test_is_accurate_near_zeros_and_branch_boundaries(name, points):
    exact, tolerance, _ = CASES[name]
    x = np.concatenate([np.nextafter(points, -np.inf), points, np.nextafter(points, np.inf)])
    assert measure_max_ulp_error(name, exact, x) <= tolerance


def sample_power_arguments(count):
    """Return arguments whose results span all doubles, where an error in log x is magnified 700 times."""
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(0.5, 2, count), 2 ** rng.uniform(-1074, 1024, count)])
    x = np.concatenate([x, 1 + rng.uniform(-1e-8, 1e-8, count)])
    y = rng.uniform(-750, 715, x.size) / np.log(x)
    return np.append(x, rng.uniform(-9, 0, count)), np.append(y, rng.integers(-99, 99, count))


def test_power_is_within_a_few_ulp_of_mpmath():
    assert measure_max_ulp_error("power", mp.power, *sample_power_arguments(500)) <= 4


@given(st.floats(-800, 800), st.floats(-50, 50))
def test_logaddexp_is_accurate_on_the_scale_of_its_terms(a, difference):
    b = a + difference
    with mp.workprec(100):
        error = abs(run_compiled(FUNCTIONS["logaddexp"], a, b)[0] - mp.log(mp.exp(a) + mp.exp(b)))
    assert error <= 4 * np.spacing(max(abs(max(a, b)), 0.5))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_values_equal_those_of_the_numpy_evaluator(name, fused):
    magnitudes = [0, TINY, 1e-310, 1e-300, 0.5, 1, 2, 3, 1000, 2.0**53 - 1, 2.0**53, 1e300, HUGE, np.inf]
    values = np.array([*magnitudes, *np.negative(magnitudes), np.nan])
    if name in GAMMA_FUNCTIONS:  # SciPy overflows on subnormals
        values = np.array([0, 1, 2, 3, 1000, 1e100, HUGE / 2, np.inf, np.nan])
    elif name in ("sin", "cos"):
        values = values[is_in_domain(name, values) | ~np.isfinite(values)]
    args = np.transpose(list(itertools.product(values, repeat=2 if name in BINARY_FUNCTIONS else 1)))
    with np.errstate(all="ignore"):
        expected = getattr(elementwise, name).op.evaluate(None, *args)
    np.testing.assert_allclose(
        run_compiled(FUNCTIONS[name], *args, fused=fused), expected, rtol=2e-15, atol=1e-322
    )


def test_arguments_outside_the_domain_give_nan():
    for name in GAMMA_FUNCTIONS:
        assert np.isnan(run_compiled(FUNCTIONS[name], [-TINY, -1e-20, -0.5, -7.25, 0.5 - 2.0**52])).all()
    for name in ("sin", "cos"):
        assert np.isnan(run_compiled(FUNCTIONS[name], [1.01 * MAX_ANGLE, -1e300])).all()


@pytest.mark.parametrize("name", ["lgamma", "trigamma"])
def test_poles_are_infinite(name):
    assert (run_compiled(FUNCTIONS[name], [0, -0.0, -1, -2, -171, -1 - 2.0**52, -1e300]) == np.inf).all()


@given(st.floats(allow_nan=False))
def test_probabilities_stay_within_bounds(x):
    assert 0 <= run_compiled(FUNCTIONS["expit"], x)[0] <= 1
    assert abs(run_compiled(FUNCTIONS["tanh"], x)[0]) <= 1
    assert run_compiled(FUNCTIONS["softplus"], x)[0] >= max(x, 0)
    assert run_compiled(FUNCTIONS["log_ndtr"], x)[0] <= 0


def extract_mantissa(x):
    return elementary_math.split_exponent(x)[0]


def extract_exponent(x):
    return elementary_math.integer_to_float(elementary_math.split_exponent(x)[1])


def convert_bits_to_float(x):
    return elementary_math.integer_to_float(x.bitcast())


@given(st.floats(sys.float_info.min, HUGE))
def test_split_exponent_agrees_with_frexp(x):
    mantissa, exponent = np.frexp(x)
    assert (run_compiled(extract_mantissa, x)[0], run_compiled(extract_exponent, x)[0]) == (
        2 * mantissa,
        exponent - 1,
    )


@given(st.integers(1 - 2**51, 2**51 - 1))
def test_integer_to_float_is_exact(integer):
    assert run_compiled(convert_bits_to_float, np.array([integer]).view(float))[0] == integer


def test_logistic_functions_share_one_exponential_and_one_division():
    def logistic(x):
        return sum(FUNCTIONS[name](arg) for name in ("expit", "softplus") for arg in (x, -x))

    def mixture(a, b):
        difference = elementary_math.difference(a, b)
        return FUNCTIONS["logaddexp"](a, b) + FUNCTIONS["expit"](difference) + FUNCTIONS["expit"](-difference)

    for ir in (build_module(logistic, 1), build_module(mixture, 2)):
        assert (ir.count("= fdiv"), ir.count("= shl")) == (1, 1)


@pytest.mark.parametrize(
    ("triple", "cpu"),
    [
        *(("x86_64-unknown-linux-gnu", cpu) for cpu in ("x86-64", "haswell", "skylake-avx512")),
        ("aarch64-unknown-linux-gnu", "generic"),
    ],
)
def test_no_target_calls_the_c_library(triple, cpu):
    def call_all_functions(x, y):
        return sum(
            function(x, y) if name in BINARY_FUNCTIONS else function(x)
            for name, function in FUNCTIONS.items()
        )

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = jit.create_target_machine(triple, cpu)
    except RuntimeError:
        pytest.skip(f"this build of LLVM cannot compile for {triple}")
    assembly = machine.emit_assembly(
        jit.optimise_module(build_module(call_all_functions, 2), machine, llvm.get_global_context())
    )
    mnemonics = {line.split()[0] for line in assembly.splitlines() if line.strip()}
    assert mnemonics & {"divpd", "vdivpd", "fdiv"}
    assert not mnemonics & {"call", "callq", "bl", "blr"}


def test_coefficients_match_the_generating_script():
    script = Path(__file__).parents[2] / "tools" / "derive_coefficients.py"
    derived = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert derived == Path(coefficients.__file__).read_text()
