import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import integrate, special, stats

from bayesvet.errors import DataError
from bayesvet.stats.weights import compute_pseudo_bma_weights, compute_stacking_weights

EXPECTED = json.loads((Path(__file__).parent / "data" / "expected.json").read_text())


def test_stacking_equals_r():
    expected = EXPECTED["compare_r_eff_1"]["stacking"]
    pointwise = [EXPECTED["log_likelihood"][name]["loo_r_eff_1"]["pointwise"] for name in expected]
    # R's optimiser stops within about 1e-4 of the optimum.
    assert compute_stacking_weights(pointwise) == pytest.approx(list(expected.values()), abs=1e-4)


@given(st.integers(0, 10**6), st.integers(1, 12), st.integers(1, 300), st.sampled_from([1e-3, 1, 30, 3000]))
def test_stacking_satisfies_the_optimality_conditions(seed, model_count, row_count, scale):
    rng = np.random.default_rng(seed)
    pointwise = scale * (rng.normal(size=(model_count, row_count)) + rng.normal(size=(model_count, 1))) - 1e4
    weights = compute_stacking_weights(pointwise)
    density = special.softmax(pointwise, axis=0)
    assert weights.sum() == pytest.approx(1)
    assert weights.min() >= 0
    # By concavity, the largest slope minus one bounds the distance from the optimum, per row.
    assert (density / (weights @ density)).mean(axis=1).max() < 1 + 1e-8


def test_stacking_weights_equal_row_fractions_and_duplicates_split_equally():
    first = np.where(np.arange(10) < 3, 0, -1000)
    assert compute_stacking_weights([first, -1000 - first, first]) == pytest.approx(
        [0.15, 0.7, 0.15], abs=1e-4
    )


@pytest.mark.parametrize(("row_count", "step"), [(10, 0.5), (6000, 0.02)])
def test_pseudo_bma_equals_quadrature(row_count, step):
    # With differences of +step and -step, the bootstrap weight of the positive rows is beta distributed.
    positive_count = row_count // 2 + int(row_count**0.5 / 2)
    weight_distribution = stats.beta(positive_count, row_count - positive_count)
    expected = integrate.quad(
        lambda u: special.expit(row_count * step * (2 * weight_distribution.ppf(u) - 1)), 0, 1
    )[0]
    pointwise = [np.where(np.arange(row_count) < positive_count, step, -step), np.zeros(row_count)]
    # A weight has sd under 0.5, so this is 4 standard errors.
    assert compute_pseudo_bma_weights(pointwise, replicates=40_000) == pytest.approx(
        [expected, 1 - expected], abs=0.01
    )


@pytest.mark.parametrize("function", [compute_stacking_weights, compute_pseudo_bma_weights])
def test_invalid_pointwise_raises(function):
    with pytest.raises(DataError, match="Model 1 has elpd nan for observation 0"):
        function([[0, 1], [np.nan, 1]])
    with pytest.raises(DataError, match="same observations"):
        function([[0, 1], [1]])
