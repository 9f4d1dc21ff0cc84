"""A row order that comes from the response is recognised, and a time order is not mistaken for one."""

import numpy as np
import pandas as pd
import pytest
from misfit_study import simulate_autoregression

import bayesvet as bv
from bayesvet.checks.predictive.replicates import SimulatedReplicates
from bayesvet.checks.predictive.row_order import is_ordered_by_response
from bayesvet.checks.predictive.standard_checks import run_standard_checks

ROW_COUNT = 300


def detect_order(formula, table, family="normal"):
    """Detect at all-zero coefficients and unit scales, which needs no fit."""
    model = bv.regression(formula, table.reset_index(drop=True), family)
    draws = {
        name: np.full((8, *parameter.shape), float(parameter.prior.support.low is not None))
        for name, parameter in model.parameters.items()
    }
    return is_ordered_by_response(SimulatedReplicates(model, "y", draws, (1, 8), np.random.SeedSequence(0)))


def simulate_table(family, seed):
    rng = np.random.default_rng(seed)
    y = {
        "normal": rng.normal(size=ROW_COUNT),
        "poisson": rng.poisson(1, ROW_COUNT),
        "bernoulli": rng.integers(2, size=ROW_COUNT),
        "categorical": rng.choice(list("abc"), ROW_COUNT),
    }[family]
    g, h = rng.choice(list("pqrs"), ROW_COUNT), rng.choice(list("uv"), ROW_COUNT)
    return pd.DataFrame({"y": y, "x": rng.normal(size=ROW_COUNT), "g": g, "h": h})


ORDERS = {
    "response": lambda table: table.sort_values("y"),
    "response descending, then predictor": lambda table: table.sort_values(["y", "x"], ascending=False),
    "cell, then response": lambda table: table.sort_values(["g", "h", "y"]),
    "one factor, then response": lambda table: table.sort_values(["h", "y"]),
    "factor, response, factor": lambda table: table.sort_values(["g", "y", "h"]),
    "first appearance": lambda table: (
        table.iloc[np.argsort(pd.factorize(table.y)[0], kind="stable")]
        if table.y.duplicated().any()
        else table.sort_values("y")
    ),
    "copies": lambda table: table.loc[table.index.repeat(1 + table.index % 3)],
}


@pytest.mark.parametrize("family", ["normal", "poisson", "bernoulli", "categorical"])
@pytest.mark.parametrize("formula", ["y ~ g + h", "y ~ x + g + h"])
def test_orders_from_the_response_are_detected(family, formula):
    table = simulate_table(family, 0)
    assert [
        name for name, reorder in ORDERS.items() if not detect_order(formula, reorder(table), family)
    ] == []
    for keys in ([], ["x"], ["g", "h"], ["g", "x"]):
        assert not detect_order(formula, table.sort_values(keys), family)


@pytest.mark.parametrize("family", ["normal", "poisson", "bernoulli"])
def test_sorting_within_cells_that_the_model_omits_is_detected(family):
    assert detect_order("y ~ x", simulate_table(family, 1).sort_values(["g", "y"]), family)


def test_sorting_by_a_proportion_is_detected():
    rng = np.random.default_rng(0)
    trials = rng.integers(5, 50, ROW_COUNT)
    table = pd.DataFrame({"n": trials, "y": rng.binomial(trials, 0.5)})
    assert detect_order("y | trials(n) ~ 1", table.iloc[np.argsort(table.y / trials)], "binomial")


@pytest.mark.parametrize("seed", range(3))
def test_time_orders_are_not_classified_as_sorted(seed):
    rng, t = np.random.default_rng(seed), np.arange(ROW_COUNT)
    noise, table = simulate_autoregression(rng, ROW_COUNT, 0.8), simulate_table("normal", seed).assign(t=t)
    panel = table.assign(t=t % 10, g=t // 10, y=5 * (t % 10) + noise)
    assert not detect_order("y ~ 1", table.assign(y=noise))
    assert not detect_order("y ~ 1", table.assign(y=rng.normal(size=ROW_COUNT).cumsum().round()))
    assert not detect_order("y ~ t", table.assign(y=10 * t + noise))
    assert not detect_order("y ~ t + (1 | g)", panel)
    for formula in ("y ~ 1", "y ~ h", "y ~ x + g"):
        assert not detect_order(formula, table.assign(y=1 * (noise > 0)), "bernoulli")
        assert not detect_order(formula, table.assign(y=rng.poisson(np.exp(noise / 2))), "poisson")


def get_autocorrelation_level(model):
    results = run_standard_checks(bv.fit(model, chains=8, draws=100, seed=1), seed=1)
    return {result.findings[0].check: result.findings[0].level for result in results}["ppc.autocorrelation"]


def test_serial_correlation_around_a_steep_trend_fails():
    t = np.arange(100)
    table = {"t": t, "y": 10 * t + simulate_autoregression(np.random.default_rng(0), 100, 0.7)}
    assert (np.diff(table["y"]) > 0).all()
    assert get_autocorrelation_level(bv.regression("y ~ t", table)) == "fail"


@pytest.mark.parametrize("item_count", [4, 15])
def test_a_matrix_sorted_by_pattern_or_by_total_is_detected(item_count):
    @bv.model
    def items(y):
        bv.observe("y", bv.Bernoulli(logit=bv.param("b", bv.Normal(0, 2), shape=item_count)), y)

    def detect(y):
        draws = {"b": np.zeros((8, item_count))}
        return is_ordered_by_response(
            SimulatedReplicates(items(y), "y", draws, (1, 8), np.random.SeedSequence(0))
        )

    y = np.random.default_rng(0).integers(2, size=(200, item_count))
    orders = np.lexsort(y.T), np.lexsort(y.T[::-1]), np.argsort(y.sum(axis=1))
    assert all(detect(y[order]) for order in orders) and not detect(y)


def count_detections(simulate_response, family="normal"):
    """Return how many of 20 simulated responses are classified as sorted."""
    tables = ({"y": simulate_response(np.random.default_rng(seed))} for seed in range(20))
    return sum(detect_order("y ~ 1", pd.DataFrame(table), family) for table in tables)


@pytest.mark.parametrize("level_count", [2, 3, 5])
@pytest.mark.parametrize("group_count", [3, 8])
def test_a_discrete_response_sorted_within_omitted_groups_is_detected(level_count, group_count):
    def simulate_response(rng):
        y, groups = rng.integers(level_count, size=ROW_COUNT), rng.integers(group_count, size=ROW_COUNT)
        return y[np.lexsort((rng.choice([-1, 1]) * y, groups))]

    assert count_detections(simulate_response, "poisson") >= 19


@pytest.mark.parametrize("compute_key", [np.sign, np.round, lambda y: y < 1])
def test_sorting_by_a_binned_response_is_detected(compute_key):
    def simulate_response(rng):
        y = rng.normal(size=ROW_COUNT)
        return y[np.argsort(compute_key(y), kind="stable")]

    assert count_detections(simulate_response) >= 19


SERIES = {
    "AR(1)": lambda rng: simulate_autoregression(rng, ROW_COUNT, 0.9),
    "random walk": lambda rng: rng.normal(size=ROW_COUNT).cumsum(),
    "trend": lambda rng: rng.normal(np.linspace(0, 10, ROW_COUNT)),
    "overlapping level shift": lambda rng: rng.normal(3 * (np.arange(ROW_COUNT) > 100)),
    "distant level shift": lambda rng: rng.normal(10 * (np.arange(ROW_COUNT) > 100)),
    "binary AR(1)": lambda rng: 1.0 * (simulate_autoregression(rng, ROW_COUNT, 0.9) > 0),
    "binary Markov chain": lambda rng: (rng.random(ROW_COUNT) < 0.07).cumsum() % 2,
    "ordinal AR(1)": lambda rng: np.digitize(simulate_autoregression(rng, ROW_COUNT, 0.95), [-2, 2]),
}


@pytest.mark.parametrize("name", SERIES)
def test_stochastic_series_are_not_classified_as_sorted(name):
    assert count_detections(SERIES[name]) <= 1
