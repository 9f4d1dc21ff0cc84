import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import signal, stats

from bayesvet.errors import DataError, OptionError
from bayesvet.stats.convergence import autocorrelation, compute_convergence, ess, mcse, rhat, summarise_draws
from bayesvet.stats.row_blocks import sort_rows

DATA = Path(__file__).parent / "data"
DRAWS = dict(np.load(DATA / "draws.npz"))
EXPECTED = json.loads((DATA / "expected.json").read_text())["draws"]
RECORDED = json.loads((DATA / "recorded.json").read_text())
NORMAL_DRAWS = np.random.default_rng(1).normal(size=(4, 100))


def compute_diagnostic(name, x):
    function, _, kind = name.partition("_")
    return rhat(x) if function == "rhat" else {"ess": ess, "mcse": mcse}[function](x, kind)


def simulate_ar1(rng, correlation, shape):
    return signal.lfilter([1], [1, -correlation], rng.normal(size=shape), axis=1)


def split_chains(x):
    half = x.shape[1] // 2
    return np.concatenate([x[:, :half], x[:, -half:]])


def compute_normal_scores(x):
    return stats.norm.ppf((stats.rankdata(x).reshape(x.shape) - 3 / 8) / (x.size + 1 / 4))


def compute_reference_rhat(x):
    return np.sqrt(1 - 1 / x.shape[1] + x.mean(axis=1).var(ddof=1) / x.var(axis=1, ddof=1).mean())


def compute_reference_ess(x):
    length = x.shape[1]
    centred = x - x.mean(axis=1, keepdims=True)
    covariance = np.mean([np.correlate(c, c, "full")[length - 1 :] for c in centred], axis=0) / length
    rho = 1 - (x.var(axis=1, ddof=1).mean() - covariance) / (covariance[0] + x.mean(axis=1).var(ddof=1))
    rho[0], lag, tau, cap = 1, 0, -1, np.inf
    while lag < length - 5 and rho[lag] + rho[lag + 1] > 0:
        cap = min(cap, rho[lag] + rho[lag + 1])
        tau, lag = tau + 2 * cap, lag + 2
    tau += rho[lag] if rho[lag] + rho[lag + 1] >= 0 else max(rho[lag], 0)
    return x.size / max(tau, 1 / np.log10(x.size))


@pytest.mark.parametrize("name", EXPECTED)
def test_diagnostics_equal_r(name):
    # R's values are recorded to 13 digits.
    x, expected = DRAWS[name], EXPECTED[name] | RECORDED["draws"][name]
    assert {key: compute_diagnostic(key, x) for key in expected} == pytest.approx(expected, rel=1e-10)
    for result in summarise_draws(x), compute_convergence(x)._asdict():
        for key in result.keys() & expected.keys():
            assert result[key] == pytest.approx(expected[key], rel=1e-10)


@pytest.mark.parametrize("length", RECORDED["short"])
def test_very_short_chains_equal_r(length):
    expected, x = RECORDED["short"][length], DRAWS["sticky"][:, : int(length)]
    assert {key: compute_diagnostic(key, x) for key in expected} == pytest.approx(expected, rel=1e-10)


@given(
    st.integers(0, 10**6),
    st.integers(1, 5),
    st.integers(20, 700),
    st.sampled_from([-0.7, 0, 0.9, 0.999]),
    st.sampled_from([0, 1, 15]),
)
def test_fast_path_equals_the_definitions(seed, chains, length, correlation, decimals):
    x = simulate_ar1(np.random.default_rng(seed), correlation, (chains, length)).round(decimals)
    bulk, folded = (
        compute_normal_scores(split_chains(x)),
        compute_normal_scores(split_chains(np.abs(x - np.median(x)))),
    )
    result = compute_convergence(x)
    assert result.rhat == pytest.approx(
        max(compute_reference_rhat(bulk), compute_reference_rhat(folded)), rel=1e-9
    )
    assert result.ess_bulk == pytest.approx(compute_reference_ess(bulk), rel=1e-9)
    assert ess(x, "mean") == pytest.approx(compute_reference_ess(split_chains(x)), rel=1e-9)


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=40), st.integers(0, 100))
def test_packed_sort_is_exact_for_neighbouring_floats(values, seed):
    with np.errstate(all="ignore"):
        row = np.random.default_rng(seed).permutation(np.append(values, np.nextafter(values, 0)))
        ordered, order = sort_rows(row[None])
    np.testing.assert_array_equal(ordered[0], np.sort(row))
    assert sorted(order[0]) == list(range(len(row)))


def test_constant_draws_are_flagged_and_give_nan():
    x = np.full((4, 100), 0.1)
    result = compute_convergence(x)
    assert result.constant
    assert np.isnan(
        [*result[:3], ess(x, "mean"), ess(x, "sd"), mcse(x), mcse(x, "sd"), mcse(x, "median")]
    ).all()
    assert [summarise_draws(x)[name] for name in ("mean", "sd", "q05", "q95")] == [0.1, 0, 0.1, 0.1]


@pytest.mark.parametrize("chains", [2, 4])
def test_distinct_constant_chains_have_infinite_rhat(chains):
    result = compute_convergence(np.arange(chains)[:, None] * np.ones(100))
    assert result.rhat == np.inf
    assert not result.constant


def test_binary_draws_lack_only_tail_ess():
    result = compute_convergence(NORMAL_DRAWS > 0.5)
    assert result.rhat == pytest.approx(1.003756, abs=1e-6)
    assert result.ess_bulk == pytest.approx(459.73, abs=0.01)
    assert np.isnan(result.ess_tail)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_draw_is_counted_and_affects_only_its_quantity(value):
    x = np.stack([NORMAL_DRAWS, NORMAL_DRAWS], axis=-1)
    x[0, 5, 0] = value
    result = compute_convergence(x)
    assert result.non_finite.tolist() == [1, 0]
    assert np.isnan([result.rhat[0], result.ess_bulk[0], result.ess_tail[0], rhat(x)[0], mcse(x)[0]]).all()
    assert np.isnan(summarise_draws(x)["q50"][0]) == np.isnan(value)
    assert [field[1] for field in result[:3]] == pytest.approx([0.995209, 589.01, 412.72], rel=2e-5)


def test_one_chain_and_odd_lengths_are_split():
    drifting = np.random.default_rng(1).normal(size=(1, 101)) + np.linspace(0, 3, 101)
    assert compute_convergence(drifting)[:2] == pytest.approx([1.45317, 2.141], rel=3e-4)
    odd = np.random.default_rng(1).normal(size=(4, 101))
    assert compute_convergence(odd)[:3] == pytest.approx([0.998321, 591.20, 413.48], rel=2e-5)


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5])
def test_too_few_draws_give_nan(length):
    result = summarise_draws(NORMAL_DRAWS[:, :length])
    assert np.isnan(result["ess_bulk"])
    assert np.isnan(result["rhat"]) == (length < 4)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_diagnostics_are_scale_equivariant(scale):
    assert ess(NORMAL_DRAWS * scale, "sd") == pytest.approx(ess(NORMAL_DRAWS, "sd"))
    assert mcse(NORMAL_DRAWS * scale, "sd") / scale == pytest.approx(mcse(NORMAL_DRAWS, "sd"))
    assert summarise_draws(NORMAL_DRAWS * scale)["mcse_mean"] / scale == pytest.approx(mcse(NORMAL_DRAWS))


def test_views_keep_their_shape_and_are_not_changed(monkeypatch):
    x = np.random.default_rng(0).normal(size=(30, 1000, 9, 4)).transpose(3, 1, 0, 2)[:, :, ::2, :5]
    original = x.copy()
    result = summarise_draws(x)
    np.testing.assert_array_equal(x, original)
    np.testing.assert_allclose(result["mean"], x.mean(axis=(0, 1)), atol=1e-14)
    np.testing.assert_allclose(result["sd"], x.std(axis=(0, 1), ddof=1))
    np.testing.assert_allclose(
        [result[q] for q in ("q05", "q50", "q95")], np.quantile(x, [0.05, 0.5, 0.95], (0, 1))
    )
    assert result["ess_tail"][14, 3] == pytest.approx(ess(x[:, :, 14, 3], "tail"))
    monkeypatch.setattr("os.process_cpu_count", lambda: 1)
    np.testing.assert_equal(summarise_draws(x), result)
    assert compute_convergence(x[:, :, :0]).rhat.shape == (0, 5)


def test_memory_does_not_grow_with_the_quantities(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)
    x = np.broadcast_to(np.random.default_rng(0).normal(size=(4, 1000, 1, 50)), (4, 1000, 60, 50))
    compute_convergence(NORMAL_DRAWS)
    tracemalloc.start()
    compute_convergence(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_autocorrelation_equals_direct_sums():
    x = simulate_ar1(np.random.default_rng(0), 0.8, (2, 57, 3))
    centred = x - x.mean(axis=1, keepdims=True)
    sums = np.stack([(centred[:, lag:] * centred[:, : 57 - lag]).sum(axis=1) for lag in range(57)], axis=1)
    np.testing.assert_allclose(autocorrelation(x), sums / sums[:, :1], atol=1e-12)
    assert autocorrelation(x[..., 0], 5).shape == (2, 6)


def test_invalid_input_error_names_the_argument():
    with pytest.raises(OptionError, match="'middle'.*'bulk'"):
        ess(NORMAL_DRAWS, "middle")
    for invalid in 3.0, [["a", "b"]], [[1, 2], [3]], np.empty((4, 0)):
        with pytest.raises(DataError, match="`x`"):
            rhat(invalid)


def test_diagnostics_do_not_import_scipy_statistics():
    program = (
        "import sys, numpy; from bayesvet.stats.convergence import summarise_draws; summarise_draws(numpy.arange(50.));"
        "sys.exit('scipy.stats' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
