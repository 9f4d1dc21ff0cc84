import llvmlite.binding as llvm
import numpy as np
import pytest
from random_graphs import generate_program

from bayesvet.compiler import jit
from bayesvet.compiler.instructions import build_library_module
from bayesvet.compiler.kernel import Kernel, generate_kernel
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.evaluate import evaluate, evaluate_batch
from bayesvet.graph.node import as_node, make_node, variable
from bayesvet.graph.ops.functions import logsumexp
from bayesvet.graph.ops.structure import SUM_OF_LOGS
from bayesvet.graph.passes.simplification import fuse_log_sums, simplify
from bayesvet.graph.passes.weighted_sums import optimise_sum


def flatten_arrays(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def check_random_graph(seed):
    arrays, run = generate_program(seed)
    inputs = [variable("x", array.shape) for array in arrays]
    scalar, array_output = map(as_node, run(*inputs))
    outputs = [scalar, array_output, *gradient(scalar, inputs)]
    evaluated = evaluate(outputs, dict(zip(inputs, arrays, strict=True)))

    # Sums of up to thousands of terms are taken in different orders, hence 1e-9.
    expected = run(*arrays)
    assert evaluated[1].shape == expected[1].shape
    np.testing.assert_allclose(flatten_arrays(evaluated[:2]), flatten_arrays(expected), rtol=1e-9, atol=1e-9)

    rng = np.random.default_rng(seed)
    batch = [array + 0.1 * rng.normal(size=(11, *array.shape)) for array in arrays]
    points = np.hstack([values.reshape(11, values[0].size) for values in batch])
    reference = evaluate_batch(outputs, dict(zip(inputs, batch, strict=True)), 11)
    reference = np.hstack([values.reshape(11, values[0].size) for values in reference])
    np.testing.assert_allclose(Kernel(inputs, outputs)(points), reference, rtol=1e-9, atol=1e-9)

    # A central difference with step 1e-7 has a rounding error near 1e-9 times the size of the sum.
    direction = [rng.normal(size=array.shape) for array in arrays]
    perturbed = [
        run(*(x + step * d for x, d in zip(arrays, direction, strict=True)))[0] for step in (1e-7, -1e-7)
    ]
    derivative = flatten_arrays(evaluated[2:]) @ flatten_arrays(direction)
    assert derivative == pytest.approx((perturbed[0] - perturbed[1]) / 2e-7, rel=1e-5, abs=1e-5)


def check_second_derivatives(seed):
    """Compare the compiled Hessian-vector product with a central difference of gradients."""
    arrays, run = generate_program(seed, steps=6)
    inputs = [variable("x", array.shape) for array in arrays]
    direction = [np.random.default_rng(seed).normal(size=array.shape) for array in arrays]
    gradients = gradient(as_node(run(*inputs)[0]), inputs)
    hessian_products = gradient(
        sum(np.sum(derivative * d) for derivative, d in zip(gradients, direction, strict=True)), inputs
    )
    points = flatten_arrays(arrays) + np.array([[0], [1e-7], [-1e-7]]) * flatten_arrays(direction)
    first, second = np.hsplit(Kernel(inputs, gradients + hessian_products)(points), 2)
    scale = 1 + np.abs(second[0]).max(initial=0)
    np.testing.assert_allclose(second[0], (first[1] - first[2]) / 2e-7, atol=1e-5 * scale, equal_nan=False)


def check_rewritten_sum(seed):
    """Compare a weighted sum of a random array with its optimised, compiled form."""
    arrays, run = generate_program(seed)
    inputs = [variable("x", array.shape) for array in arrays]
    rng, array_output = np.random.default_rng(seed), as_node(run(*inputs)[1])
    weights = rng.choice([0, 1, -0.5] if seed % 2 else [1.0], array_output.shape)
    reference, optimised = np.sum(array_output * weights), optimise_sum(simplify([array_output])[0], weights)
    expected = evaluate([reference, *gradient(reference, inputs)], dict(zip(inputs, arrays, strict=True)))
    (actual,) = Kernel(inputs, [fuse_log_sums(optimised), *gradient(optimised, inputs)])(
        flatten_arrays(arrays)[None]
    )
    np.testing.assert_allclose(actual, flatten_arrays(expected), rtol=1e-8, atol=1e-8, equal_nan=False)


CHECKS = [check_random_graph, check_second_derivatives, check_rewritten_sum]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("seed", range(50))
def test_random_graphs_agree_with_numpy_the_evaluator_and_finite_differences(check, seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("seed", range(50, 1000))
def test_random_graphs_agree_over_many_seeds(check, seed):
    check(seed)


def test_unoptimised_code_gives_the_same_results(monkeypatch):
    monkeypatch.setattr(jit, "_MAX_OPTIMISED_LINES", 0)
    for seed in range(5000, 5010):
        check_random_graph(seed)


def test_minus_infinity_propagates_with_a_finite_gradient():
    x = variable("x", (3,))
    value = np.logaddexp(x[0], x[1]) + logsumexp(x)
    result = Kernel([x], [value, *gradient(value, [x])])(np.array([[-np.inf, 0, 0], [-np.inf, -np.inf, 0]]))
    np.testing.assert_allclose(result[0], [np.log(2), 0, 1.5, 0.5])
    assert result[1, 0] == -np.inf
    assert np.isfinite(result[1, 1:]).all()


def test_a_running_product_gives_the_sum_of_logs_or_nan():
    x = variable("x", (5000,))
    points = np.exp(np.random.default_rng(0).normal(20, 100, size=(5, 5000)))
    points[1:, 7] = [0, -1, np.inf, np.nan]
    result = Kernel([x], [make_node(SUM_OF_LOGS, [x], ())])(points)[:, 0]
    assert result[0] == pytest.approx(np.log(points[0]).sum(), rel=1e-13)
    assert np.isnan(result[1:]).all()


def generate_logistic_kernel(rows, seed=0):
    rng = np.random.default_rng(seed)
    beta, effect = variable("beta", (3,)), variable("effect", (50,))
    eta = rng.normal(size=(rows, 3)) @ beta + effect[rng.integers(0, 50, rows)]
    value = np.sum(rng.normal(size=rows) * eta - np.log1p(np.exp(eta)))
    return generate_kernel([beta, effect], [value, *gradient(value, [beta, effect])])


def test_a_regression_fuses_into_one_data_independent_loop():
    ir, allocator = generate_logistic_kernel(77_777)
    assert ir.count(", 77777\n") == 1  # one loop over the rows
    assert allocator.scratch_size < 200  # no per-row storage
    assert ir == generate_logistic_kernel(77_777, seed=1)[0]
    assert ir.replace("77777", "999") == generate_logistic_kernel(999)[0]


@pytest.mark.parametrize(
    "triple", ["aarch64-apple-darwin", "x86_64-pc-windows-msvc", "x86_64-unknown-linux-gnu"]
)
def test_cross_compiled_code_calls_no_maths_library(triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = jit.create_target_machine(triple)
    for ir in (generate_logistic_kernel(100)[0], build_library_module("bayesvet_lgamma", 1)):
        assembly = machine.emit_assembly(jit.optimise_module(ir, machine, llvm.get_global_context()))
        calls = [line for line in assembly.splitlines() if line.split()[:1] in (["bl"], ["callq"])]
        assert len(assembly) > 1000
        assert not calls


@pytest.mark.parametrize("count", [0, 1, 8, 1003])
def test_parallel_evaluation_preserves_the_order_of_points(count):
    rng, x = np.random.default_rng(0), variable("x", (3,))
    data, points = rng.normal(size=(3000, 3)), rng.normal(size=(count, 3))
    np.testing.assert_allclose(Kernel([x], [np.tanh(data @ x)])(points), np.tanh(points @ data.T), atol=1e-13)
