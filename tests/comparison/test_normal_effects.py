"""Leave-one-out scores with normal effects integrated out, against the closed form for known variances."""

import copy

import numpy as np
import pytest
from exact_normal import build_grouped_covariance, compute_conditional_log_density, grouped

import bayesvet as bv

GROUP = np.repeat(np.arange(30), 1 + np.arange(30) % 3)
RNG = np.random.default_rng(0)
Y = RNG.normal(0, 2, 30)[GROUP] + RNG.normal(0, 0.3, len(GROUP))


@pytest.mark.parametrize(("weight", "temper"), [(1, 1.0), (0.5, 1.0), (1, 0.6)])
def test_small_groups_need_no_refit(weight, temper):
    model = copy.replace(grouped(Y, GROUP, 2, 0.3).with_weights({"y": weight}), temper=temper)
    result = bv.loo(bv.fit(model, seed=1))
    rows = np.flatnonzero(result.method == "integration")
    assert result.refits == 0 and not result.unreliable.any()
    assert set(rows) >= set(np.flatnonzero(GROUP % 3 == 0))
    for row in rows:
        covariance = build_grouped_covariance(GROUP, 2, 0.3 / np.sqrt(weight * temper))
        covariance[row, row] = 9 + 2**2 + 0.3**2
        expected = compute_conditional_log_density(Y, covariance, [row], np.delete(np.arange(len(Y)), row))
        assert result.pointwise[row] == pytest.approx(expected, abs=4.5 * result.mcse[row])
    assert result.mcse[rows].max() < 0.02
